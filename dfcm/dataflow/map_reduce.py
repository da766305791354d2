"""Map a function over blocks and reduce the results in a fixed tree, on threads or a cluster.

The tree adds each eight consecutive results from left to right, then each eight of those sums, and
so on. Its shape depends only on the number of blocks. A task takes a *run* of blocks that forms a
complete subtree, so the sum is bit-identical for any run length.
"""

import contextlib
import functools
import operator
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from dfcm.dataflow import memory, progress, thread_executor

Graph = dict[Any, Any]
Arguments = Sequence[tuple[Any, ...]]
_Report = Callable[[float], None]  # receives the completed fraction

_FAN_IN = 8
_MIN_RUNS_PER_THREAD = 16  # keeps threads from idling at the end of a pass
_MAX_RUN_LENGTH = _FAN_IN**3  # longer runs would leave no tasks for workers that join later
_MAX_PROGRESS_KEYS = 512
_LARGE_BYTES = 8 * memory.MIB


class LazySequence[Item](Sequence[Item]):
    """The sequence `item(0)` … `item(length − 1)`. It pickles if `item` does; slices are lazy."""

    def __init__(self, length: int | range, item: Callable[[int], Item]) -> None:
        self.indices = length if isinstance(length, range) else range(length)
        self.item = item

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        selected = self.indices[index]
        return (
            LazySequence(selected, self.item)
            if isinstance(selected, range)
            else self.item(selected)
        )

    def __iter__(self) -> Iterator[Item]:
        return map(self.item, self.indices)


def zip_lazily(*columns: Sequence[Any] | None) -> Sequence[tuple[Any, ...]]:
    """Zip `columns`, where None is a column of Nones. The result is lazy if every column is."""
    (length,) = {len(column) for column in columns if column is not None}
    tuples = LazySequence(length, functools.partial(_get_tuple, columns))
    is_lazy = all(isinstance(column, LazySequence | range | None) for column in columns)
    return tuples if is_lazy else list(tuples)


def _get_tuple(columns: Sequence[Sequence[Any] | None], index: int) -> tuple[Any, ...]:
    return tuple([None if column is None else column[index] for column in columns])


def create_unique_name(purpose: str) -> str:
    """Return a unique name: a cluster would serve a reused key from memory, even if stale."""
    return f"dfcm_{purpose}-{uuid.uuid4().hex}"


def get_current_client() -> Any:
    """The `distributed.Client` that dask would compute with, or None."""
    if "distributed" not in sys.modules:
        return None
    from dfcm.dataflow import distributed_executor

    return distributed_executor.get_current_client()


def sum_terms(*terms: Any) -> Any:
    """Sum `terms` from left to right, skipping None. Tuples are added elementwise."""
    present = [term for term in terms if term is not None]
    if present and type(present[0]) is tuple:
        return tuple(sum_terms(*items) for items in zip(*present, strict=True))
    return functools.reduce(operator.add, present) if present else None


def _sum_in_tree(terms: Iterable[Any]) -> Any:
    """Sum `terms` in the fixed tree, holding one partial sum per level."""
    sums: list[Any] = [None]
    for count, term in enumerate(terms, 1):
        sums[0], level = sum_terms(sums[0], term), 0
        del term  # free it before the next term is computed
        while count % _FAN_IN == 0:
            if level + 1 == len(sums):
                sums.append(None)
            sums[level : level + 2] = None, sum_terms(sums[level + 1], sums[level])
            count, level = count // _FAN_IN, level + 1
    return functools.reduce(lambda lower, higher: sum_terms(higher, lower), sums)


@dataclass(frozen=True, repr=False)  # a task's arguments can reach logs, and stores hold secrets
class _Mapper:
    """The function and arguments that all tasks of a pass share."""

    function: Callable[..., Any]
    arguments: Arguments = ()

    def call_block(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def sum_slice(self, indices: slice) -> Any:
        return self.sum_run(self.arguments[indices])

    def sum_run(self, arguments: Arguments) -> Any:
        return _sum_in_tree(
            self.function(*[node() if isinstance(node, Task) else node for node in nodes])
            for nodes in arguments
        )


def _split_into_runs(block_count: int, n_threads: int, max_length: int) -> Sequence[slice]:
    length = 1
    min_run_count = _MIN_RUNS_PER_THREAD * max(n_threads, 1)
    while length < max_length and block_count >= length * _FAN_IN * min_run_count:
        length *= _FAN_IN
    return LazySequence(-(-block_count // length), lambda i: slice(i * length, (i + 1) * length))


def _refer_to_tasks(arguments: Arguments) -> bool:
    return any(
        isinstance(node, TaskRef) or (isinstance(node, Task) and node.dependencies)
        for nodes in (arguments[:1] if isinstance(arguments, LazySequence) else arguments)
        for node in nodes
    )


def _add_leaves(graph: Graph, leaves: list[Task]) -> list[Any]:
    """Put each of `leaves` in `graph` under a new key. Returns those keys."""
    name = create_unique_name("map")
    # dask starts independent tasks in descending order of their keys' text.
    keys = [(name, f"{len(leaves) - index:09}") for index in range(len(leaves))]
    for key, leaf in zip(keys, leaves, strict=True):
        graph[key] = Task(key, leaf.func, *leaf.args)
    return keys


def _add_reduction_tree(graph: Graph, leaves: list[Task], pairwise: bool) -> tuple[Any, list[Any]]:
    """Add `leaves` and their tree to `graph`. Return the root key, and keys that track progress.

    `pairwise` creates more tasks, but releases each term as soon as the preceding ones are added.
    """

    def add_task(*keys: Any) -> Any:
        key = (name, len(graph))
        graph[key] = Task(key, sum_terms, *map(TaskRef, keys))
        return key

    name = create_unique_name("reduce")
    level = progress_keys = _add_leaves(graph, leaves)
    while len(level) > 1:
        groups = [level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN)]
        level = [
            functools.reduce(add_task, keys) if pairwise else add_task(*keys) for keys in groups
        ]
        if len(progress_keys) > _MAX_PROGRESS_KEYS:
            progress_keys = level
    return level[0], progress_keys


def _reduce_on_threads(mapper: _Mapper, base_graph: Graph, report: _Report) -> Any:
    if _refer_to_tasks(mapper.arguments):
        graph = dict(base_graph)
        leaves = [Task(None, mapper.function, *args) for args in mapper.arguments]
        root, _ = _add_reduction_tree(graph, leaves, pairwise=True)
        return thread_executor.compute_graph(graph, root, report)
    runs = _split_into_runs(len(mapper.arguments), thread_executor.get_thread_count(), _FAN_IN)

    def report_results(results: Iterator[Any]) -> Iterator[Any]:
        for done in range(len(runs)):
            if done:
                report(done / len(runs))
            yield next(results)

    with contextlib.closing(thread_executor.map_in_order(mapper.sum_slice, runs)) as results:
        return _sum_in_tree(report_results(results))


def _reduce_on_cluster(
    mapper: _Mapper, base_graph: Graph, client: Any, report: _Report, sum_on_driver: bool
) -> Any:
    from dfcm.dataflow import distributed_executor

    arguments, graph = mapper.arguments, dict(base_graph)
    n_threads = distributed_executor.count_threads(client)
    runs = _split_into_runs(len(arguments), n_threads, _MAX_RUN_LENGTH)
    calls: list[tuple[Any, ...]]
    if _refer_to_tasks(arguments):
        mapper = _Mapper(mapper.function)
        calls = [(_Mapper.call_block, *args) for args in arguments]
    elif isinstance(arguments, LazySequence):
        calls = [(_Mapper.sum_slice, span) for span in runs]
    else:
        # As a Lazy, dask neither searches a run's arguments nor shows them in a log.
        run_arguments = [arguments[span] for span in runs]
        mapper = _Mapper(mapper.function)
        calls = [
            (_Mapper.sum_run, LazySequence(len(run), run.__getitem__)) for run in run_arguments
        ]
    nbytes, mapper_node = distributed_executor.measure_pickled_size(mapper), mapper
    if nbytes * len(calls) > _LARGE_BYTES:  # send it once; the workers then share it
        key = create_unique_name("work")
        graph[key], mapper_node = DataNode(key, mapper), TaskRef(key)
    leaves = [Task(None, method, mapper_node, *rest) for method, *rest in calls]
    if sum_on_driver:
        keys = progress_keys = _add_leaves(graph, leaves)
    else:  # large centers make large sums
        pairwise = nbytes * _FAN_IN > _LARGE_BYTES
        root, progress_keys = _add_reduction_tree(graph, leaves, pairwise)
        keys = [root]
    with contextlib.closing(
        distributed_executor.iterate_results(client, graph, keys, progress_keys, report)
    ) as results:
        return _sum_in_tree(results)


def map_reduce(
    label: str,
    function: Callable[..., Any],
    arguments: Arguments,
    base_graph: Graph,
    client: Any,
    sum_on_driver: bool = False,
) -> Any:
    """Sum `function(*args)` over `arguments`, which may be lazy or refer to `base_graph`.

    Bind data that all calls need into `function`, which is sent to each worker once if it is large.
    Set `sum_on_driver` if the sum grows with each term, as a sample does: the runs' results then
    stream to the driver, and no worker holds their sum. The tree is the same.
    """
    report = functools.partial(progress.listener.get(), label)
    report(0.0)
    mapper = _Mapper(function, arguments)
    if not arguments:
        result = None
    elif client is None:
        result = _reduce_on_threads(mapper, base_graph, report)
    else:
        result = _reduce_on_cluster(mapper, base_graph, client, report, sum_on_driver)
    report(1.0)
    return result
