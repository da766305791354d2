"""An input as a sequence of blocks, each a stream of row batches."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from dask.task_spec import Alias, DataNode, Task, TaskRef

from dfcm.dataflow import map_reduce, memory, progress, thread_executor
from dfcm.dataflow.map_reduce import Arguments, Graph, LazySequence, zip_lazily

Block = Iterable[np.ndarray]  # (rows, features) batches; may be read any number of times

_MAX_CACHED_BLOCKS = 1 << 15  # a pass needs a task per cached block, but groups lazy ones


class RowBatch(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray | None
    block_index: int
    start: int  # the index of the first row within its block
    attachment: Any = None  # the block's item of `Blocks.attachments`


@dataclass(frozen=True, eq=False)
class Blocks:
    """Each of `nodes` is a block, or a dask expression for one that may refer to `graph`.

    `nodes`, `sizes` and `weights` may each be a `LazySequence`.
    """

    nodes: Sequence[Any]
    sizes: Sequence[int] | None  # rows in each block, where known without reading
    n_features: int
    dtype: np.dtype
    graph: Graph = field(default_factory=dict)
    weights: Sequence[Any] | None = None  # nodes that evaluate to each block's 1-D weights
    attachments: Sequence[Any] | None = None  # see `attach_values`
    task_bytes: int = 0  # the peak memory of one task
    local: bool = False  # only this process can read the blocks
    in_memory: bool = False
    probe: Callable[[], str | None] | None = None  # returns why a worker cannot read, or None
    total_rows: int | None = None  # avoids summing lazy `sizes`
    nonzeros_per_row: int | None = None  # estimated stored values per row, if the rows are sparse
    sum_on_driver: bool = False  # for passes whose sum is too large for a worker to hold

    @classmethod
    def from_array(cls, rows: np.ndarray, weights: np.ndarray | None, block_rows: int) -> Self:
        slices = [slice(start, start + block_rows) for start in range(0, rows.shape[0], block_rows)]
        return cls(
            [(rows[span],) for span in slices],
            [min(block_rows, rows.shape[0] - span.start) for span in slices],
            rows.shape[1],
            rows.dtype,
            weights=None if weights is None else [weights[span] for span in slices],
            local=True,
            in_memory=True,
        )

    @functools.cached_property
    def n_rows(self) -> int | None:
        """The row count, or None if it is unknown until the blocks are read."""
        return None if self.sizes is None else self.total_rows or sum(self.sizes)

    def get_row_bytes(self, dtype: np.dtype | None = None) -> int:
        """Return the bytes of one row in `dtype` (default: the input's), with sparse indices."""
        itemsize = (self.dtype if dtype is None else dtype).itemsize
        if self.nonzeros_per_row:
            return self.nonzeros_per_row * (itemsize + 4)
        return self.n_features * itemsize

    @property
    def client(self) -> Any:
        return None if self.local else map_reduce.get_current_client()

    def reduce(self, label: str, function: Callable[[RowBatch], Any]) -> Any:
        """Run one pass: sum `function` over all batches. Return None if there are no rows."""
        arguments = zip_lazily(self.nodes, self.weights, range(len(self.nodes)), self.attachments)
        return self.map_reduce(label, functools.partial(_reduce_block, function), arguments)

    def map_reduce(self, label: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Sum `function(*args)` over `arguments`, running only as many tasks as fit in memory."""
        with memory.limit_concurrency(self.task_bytes):
            return map_reduce.map_reduce(
                label, function, arguments, self.graph, self.client, self.sum_on_driver
            )

    def attach_values(self, values: list[Any]) -> Self:
        """Give each block's batches its item of `values`. A cluster receives each item once."""
        client = self.client
        return replace(
            self, attachments=values if client is None else _submit_values(values, client)
        )

    def check_resources(self, working_bytes: int = 0) -> Self:
        """Add `working_bytes` to `task_bytes`, and raise if a worker could not run such a task."""
        task_bytes = self.task_bytes + working_bytes
        if self.client is not None:
            from dfcm.dataflow import distributed_executor

            distributed_executor.check_workers(self.client, self.probe, task_bytes)
        elif not self.in_memory:
            remedy = "store smaller chunks or row groups"
            memory.require_bytes(task_bytes, "A block", remedy, bool(working_bytes))
        return replace(self, task_bytes=task_bytes)

    def is_resident(self, n_rows: int, extra_row_bytes: float) -> bool:
        """Whether the rows are in memory or fit in the cache, with `extra_row_bytes` each.

        Results may depend on this, so it depends on neither the workers nor the free memory.
        """
        row_bytes = extra_row_bytes + (0 if self.in_memory else self.get_row_bytes() + 8)
        limit = min(memory.get_cache_fraction() * memory.get_budget(), memory.get_max_cache_bytes())
        return n_rows * row_bytes <= limit

    def cache_if_fits(self, n_rows: int) -> Self:
        """Return these blocks loaded into memory, or unchanged if they exceed the cache budget."""
        nbytes, client = n_rows * self.get_row_bytes(), self.client
        if self.weights is not None:
            nbytes += 8 * n_rows
        is_too_many = isinstance(self.nodes, LazySequence) and len(self.nodes) > _MAX_CACHED_BLOCKS
        if self.in_memory or is_too_many or not fits_in_cache(nbytes, client):
            return self
        name, nodes = map_reduce.create_unique_name("block"), [*self.nodes, *(self.weights or [])]
        keys = [(name, i) for i in range(len(nodes))]
        graph = dict(self.graph)
        for i, (key, node) in enumerate(zip(keys, nodes, strict=True)):
            graph[key] = Task(key, _load_block if i < len(self.nodes) else np.asarray, node)
        if client is None:
            report = functools.partial(progress.listener.get(), "loading")
            with memory.limit_concurrency(self.task_bytes):
                loaded = list(thread_executor.compute_graph(graph, keys, report))
        else:
            from dfcm.dataflow import distributed_executor

            loaded = distributed_executor.submit_graph(client, graph, keys)
        count = len(self.nodes)
        return replace(
            self, nodes=loaded[:count], weights=loaded[count:] or None, graph={}, in_memory=True
        )


def fits_in_cache(nbytes: int, client: Any) -> bool:
    if not (fraction := memory.get_cache_fraction()):
        return False
    if client is None:
        required = nbytes / fraction
        return nbytes <= memory.get_max_cache_bytes() and required <= memory.get_available_bytes(
            required
        )
    from dfcm.dataflow import distributed_executor

    return nbytes / fraction <= distributed_executor.get_total_memory(client)


def create_dependent_task(key: Any, convert: Callable[..., Any], *arguments: Any) -> Task:
    """Create a task that computes `convert(value of key, *arguments)`."""
    return Task(None, convert, TaskRef(key), *arguments)


def _load_block(block: Block) -> tuple[np.ndarray, ...]:
    return tuple(block)


def _iterate_batches(block: Block, weights: np.ndarray | None, index: int) -> Iterator[RowBatch]:
    start = 0
    for rows in block:
        stop = start + np.shape(rows)[0]  # a sparse matrix has no length
        if stop > start:
            yield RowBatch(rows, None if weights is None else weights[start:stop], index, start)
        start = stop


def _reduce_block(
    function: Callable[[RowBatch], Any],
    block: Block,
    weights: np.ndarray | None,
    index: int,
    attachment: Any,
) -> Any:
    total = None
    for batch in _iterate_batches(block, weights, index):
        total = map_reduce.sum_terms(total, function(batch._replace(attachment=attachment)))
    return total


class UnfusedTask(Task):
    """A task that dask's optimizer never fuses, so its key has the same dependencies in any graph.

    The scheduler warns of a "different `run_spec`" when a key returns with other dependencies.
    """

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def _return_argument(value: Any) -> Any:
    return value


def _prevent_fusion(key: Any, node: Any) -> Any:
    if type(node) is Alias and node.target != key:  # a future's alias refers to its own key
        return UnfusedTask(key, _return_argument, TaskRef(node.target))
    if type(node) is Task:
        options = node.kwargs | {"_data_producer": node.data_producer}
        return UnfusedTask(key, node.func, *node.args, **options)
    return node


def extract_task_graph(collection: Any) -> tuple[Graph, list[Any]]:
    """Return a dask collection's optimized graph, and its chunks' keys in C order.

    A lazy result that embeds these tasks is optimized again, which must leave them unchanged.
    """
    chunks = np.ravel(np.array(collection.to_delayed(), dtype=object)).tolist()
    graph = {key: _prevent_fusion(key, node) for key, node in chunks[0].__dask_graph__().items()}
    return graph, [chunk.key for chunk in chunks]


def persist_on_workers(blocks: Blocks, nbytes: int, client: Any) -> Blocks:
    """Move in-memory `blocks` to the workers, if `nbytes` is at most an eighth of their memory."""
    from dfcm.dataflow import distributed_executor

    if 8 * nbytes > distributed_executor.get_total_memory(client):
        return blocks
    futures = _submit_values([*blocks.nodes, *(blocks.weights or [])], client)
    count = len(blocks.nodes)
    return replace(blocks, nodes=futures[:count], weights=futures[count:] or None, local=False)


def _submit_values(values: list[Any], client: Any) -> list[Any]:
    """Submit as tasks, and do not scatter, so the scheduler recomputes what a dead worker held."""
    from dfcm.dataflow import distributed_executor

    name = map_reduce.create_unique_name("value")
    graph = {(name, i): DataNode((name, i), value) for i, value in enumerate(values)}
    return distributed_executor.submit_graph(client, graph, list(graph))
