"""The loop that scores a source's blocks, and the ways to run it: as a pass, in place or lazily.

`BlockScorer.iter_batches` is the only loop over row batches. `score_blocks` feeds its results to
a consumer in one pass, and `score_arrays` collects them in numpy or dask arrays.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from dask.task_spec import Task, TaskRef

from dfcm.dataflow.blocks import Blocks, UnfusedTask
from dfcm.dataflow.map_reduce import LazySequence, create_unique_name, map_reduce, zip_lazily
from dfcm.scoring.scorer import Results, RowScorer
from dfcm.sources.regions import (
    Chunks,
    Region,
    get_region_shape,
    get_relative_overlap,
    iter_regions,
)
from dfcm.sources.source import BlockLayout, RowSource


class ScoredBatch(NamedTuple):
    """The results of a batch of rows, or of one tile."""

    results: Results  # shape (n_rows, ...), or (*region's shape, ...) for a tile
    passthrough: Any = None  # an Arrow table of the passthrough columns
    rows: np.ndarray | None = None  # the input rows, if they were requested and are still held
    region: Region | None = None  # a tile's slices of the input


@dataclass(frozen=True)
class OutputTiling:
    """How an output is split: into regular tiles in C order, or as the input if `shape` is ()."""

    n_blocks: int
    shape: tuple[int, ...] = ()
    tile_shape: tuple[int, ...] = ()

    @classmethod
    def from_tile_shape(cls, shape: tuple[int, ...], tile_shape: tuple[int, ...]) -> Self:
        return cls(math.prod(_count_tiles(shape, tile_shape)), shape, tile_shape)

    def get_position(self, index: int) -> tuple[int, ...]:
        """A block's tile index along each dimension."""
        return tuple(map(int, np.unravel_index(index, _count_tiles(self.shape, self.tile_shape))))

    def get_block_index(self, position: tuple[int, ...]) -> int:
        return int(np.ravel_multi_index(position, _count_tiles(self.shape, self.tile_shape)))

    def get_region(self, index: int) -> Region:
        axes = zip(self.get_position(index), self.tile_shape, self.shape, strict=True)
        return tuple(slice(i * step, min((i + 1) * step, size)) for i, step, size in axes)


def _count_tiles(shape: tuple[int, ...], tile_shape: tuple[int, ...]) -> list[int]:
    return [max(-(-size // step), 1) for size, step in zip(shape, tile_shape, strict=True)]


@dataclass(frozen=True, repr=False)
class BlockScorer:
    """Scores one block inside a task."""

    scorer: RowScorer
    with_passthrough: bool = False
    with_rows: bool = False  # whether `score_into` returns the input rows

    def iter_batches(self, block: Any, out: Results | None = None) -> Iterator[ScoredBatch]:
        """Score each batch of rows into the next rows of `out`, or else into new arrays.

        New arrays are in Fortran order, so that Arrow takes their columns without a copy.
        """
        if self.with_passthrough:
            inputs = block.iter_with_passthrough()
        else:
            inputs = ((rows, None) for rows in block)
        start = 0
        for rows, passthrough in inputs:
            if out is None:
                results = self.scorer.allocate_results([len(rows)], order="F")
            else:
                results = {name: array[start : start + len(rows)] for name, array in out.items()}
            self.scorer(rows, results)
            start += len(rows)
            yield ScoredBatch(results, passthrough, rows)

    def score_into(self, block: Any, out: Results) -> ScoredBatch:
        """Fill `out`, whose arrays have shape (*block's shape, ...), and return it as one batch."""
        flat = {f.name: out[f.name].reshape(-1, *f.trailing_shape) for f in self.scorer.fields}
        tables, inputs = [], list[Any]()
        for batch in self.iter_batches(block, flat):
            tables.append(batch.passthrough)
            if self.with_rows:
                inputs.append(batch.rows)
        for name, array in out.items():
            if not np.may_share_memory(array, flat[name]):  # reshape copied a non-contiguous view
                array[...] = flat[name].reshape(array.shape)
        rows = np.concatenate(inputs) if len(inputs) > 1 else next(iter(inputs), None)
        return ScoredBatch(out, _concatenate_tables(tables), rows)

    def score_region(self, region: Region, block: Any) -> ScoredBatch:
        results = self.scorer.allocate_results(get_region_shape(region))
        return self.score_into(block, results)._replace(region=region)


def _concatenate_tables(tables: Sequence[Any]) -> Any:
    """The Arrow tables that are not None as one table, or None if there are none."""
    if not (tables := [table for table in tables if table is not None]):
        return None
    import pyarrow as pa

    return pa.concat_tables(tables)


class ScoringPlan(NamedTuple):
    """The tasks of one scoring pass."""

    block_scorer: BlockScorer
    blocks: Blocks  # one for each block of `tiling`; after retiling, each is a scored batch
    input_chunks: Chunks
    tiling: OutputTiling
    regions: Sequence[Region] | None = None  # if set, each block is scored as one batch

    @classmethod
    def from_source(
        cls, source: RowSource, scorer: RowScorer, *, is_tiled: bool, with_input: bool
    ) -> Self:
        """`with_input` adds the input rows and the passthrough columns to the batches."""
        if is_tiled and not source.is_sized:
            source.count_rows()
        layout = source.plan_layout(scorer.row_bytes, streaming=not is_tiled)
        blocks, chunks = layout
        block_scorer = BlockScorer(
            scorer, with_input and bool(source.passthrough_columns), with_input
        )
        if not is_tiled:
            return cls(block_scorer, blocks, chunks, OutputTiling(len(blocks.nodes)))
        tile_shape = tuple(max([1, *sizes]) for sizes in chunks)
        tiling = OutputTiling.from_tile_shape(tuple(source.shape), tile_shape)
        axes = zip(chunks, tile_shape, strict=True)
        is_irregular = any(set(sizes[:-1]) - {step} for sizes, step in axes)
        if is_irregular or len(blocks.nodes) != tiling.n_blocks:
            blocks = _retile_blocks(layout, block_scorer, tiling)
        return cls(
            block_scorer, blocks, chunks, tiling, LazySequence(tiling.n_blocks, tiling.get_region)
        )


def _retile_blocks(layout: BlockLayout, block_scorer: BlockScorer, tiling: OutputTiling) -> Blocks:
    """Score irregular blocks and regroup their results, since two tasks must not share a tile."""
    name, graph = create_unique_name("score"), dict(layout.blocks.graph)
    block_scorer = replace(block_scorer, with_rows=False)
    inputs = zip(
        layout.iter_positions(), iter_regions(layout.chunks), layout.blocks.nodes, strict=True
    )
    for position, region, node in inputs:
        key = (name, *position)
        graph[key] = Task(key, functools.partial(block_scorer.score_region, region), node)
    edges = [list(itertools.accumulate(sizes, initial=0)) for sizes in layout.chunks]
    nodes = []
    for region in map(tiling.get_region, range(tiling.n_blocks)):
        overlapping = [
            range(bisect.bisect_right(axis, span.start) - 1, bisect.bisect_left(axis, span.stop))
            for axis, span in zip(edges, region, strict=True)
        ]
        batches = [TaskRef((name, *position)) for position in itertools.product(*overlapping)]
        assemble = functools.partial(_assemble_tile, block_scorer.scorer, region)
        nodes.append(Task(None, assemble, *batches))
    return replace(layout.blocks, nodes=nodes, graph=graph)


def _assemble_tile(scorer: RowScorer, region: Region, *batches: ScoredBatch) -> ScoredBatch:
    results, tables = scorer.allocate_results(get_region_shape(region)), []
    for batch in batches:
        assert batch.region is not None
        in_tile, in_batch = (
            get_relative_overlap(region, batch.region),
            get_relative_overlap(batch.region, region),
        )
        for name, array in results.items():
            array[in_tile] = batch.results[name][in_batch]
        if batch.passthrough is not None:
            tables.append(batch.passthrough[in_batch[0]])
    return ScoredBatch(results, _concatenate_tables(tables), None, region)


type BlockConsumer = Callable[[int, Iterator[ScoredBatch] | None], Any]


def score_blocks(plan: ScoringPlan, label: str, consumer: BlockConsumer) -> Any:
    """Run one pass, and return the sum of `consumer(block index, batches)` in block order.

    The batches are scored as the consumer iterates. They are None for a block whose node is None.
    `label` names the pass in progress reports.
    """
    arguments = zip_lazily(range(plan.tiling.n_blocks), plan.blocks.nodes, plan.regions)
    consume = functools.partial(_consume_block, plan.block_scorer, consumer)
    return plan.blocks.map_reduce(label, consume, arguments)


def _consume_block(
    block_scorer: BlockScorer,
    consumer: BlockConsumer,
    index: int,
    block: Any,
    region: Region | None,
) -> Any:
    def iter_batches() -> Iterator[ScoredBatch]:
        if isinstance(block, ScoredBatch):  # retiled, so other tasks have scored it
            yield block
        elif region is None:
            yield from block_scorer.iter_batches(block)
        else:
            yield block_scorer.score_region(region, block)

    return consumer(index, None if block is None else iter_batches())


def score_arrays(
    source: RowSource, scorer: RowScorer, order: Literal["C", "F"] = "C"
) -> dict[str, Any]:
    """Each field as an array of shape (*source.shape, ...): numpy for in-memory input, else dask.

    `order` is the memory order of the numpy results of a source with one row dimension.
    """
    source = source.with_unseen_category_warning()
    layout = source.plan_layout(scorer.row_bytes, streaming=False)
    if not source.in_memory:
        return _build_dask_arrays(layout, scorer, source.deferred_change_check)
    results = scorer.allocate_results(source.shape, order if len(source.shape) == 1 else "C")
    arguments = [
        (scorer, node, {name: array[region] for name, array in results.items()})
        for node, region in zip(layout.blocks.nodes, iter_regions(layout.chunks), strict=True)
    ]
    map_reduce("scoring", _score_in_place, arguments, {}, None)
    return results


def _score_in_place(scorer: RowScorer, block: Any, out: Results) -> None:
    BlockScorer(scorer).score_into(block, out)


def _score_chunk(_checked: None, scorer: RowScorer, block: Any, shape: tuple[Any, ...]) -> Results:
    """`_checked` only makes this task wait for the check that the input is unchanged."""
    if np.isnan(shape).any():
        block = list(block)
        shape = (sum(map(len, block)),)
    return BlockScorer(scorer).score_into(block, scorer.allocate_results(shape)).results


def _build_dask_arrays(
    layout: BlockLayout, scorer: RowScorer, check_unchanged: Callable[[], None] | None
) -> dict[str, Any]:
    import dask.array

    score_name, check_key = create_unique_name("score"), create_unique_name("unchanged")
    shared_graph = dict(layout.blocks.graph)
    shared_graph[check_key] = Task(check_key, check_unchanged or type(None))
    positions, shapes = list(layout.iter_positions()), itertools.product(*layout.chunks)
    for position, node, shape in zip(positions, layout.blocks.nodes, shapes, strict=True):
        key = (score_name, *position)
        shared_graph[key] = UnfusedTask(key, _score_chunk, TaskRef(check_key), scorer, node, shape)
    arrays = {}
    for field in scorer.fields:
        name, graph = create_unique_name(field.name), dict(shared_graph)
        for position in positions:
            key = (name, *position, 0) if field.dim else (name, *position)
            graph[key] = Task(key, operator.getitem, TaskRef((score_name, *position)), field.name)
        chunks = (*layout.chunks, *((width,) for width in field.trailing_shape))
        meta = np.empty((0,) * len(chunks), field.dtype)
        arrays[field.name] = dask.array.Array(graph, name, chunks, meta=meta)
    return arrays
