"""Split rows by group, and run passes in which each group has its own function.

The last column of a grouped input's rows is the index of the row's group, or NaN if it has none.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task

from dfcm.array_types import Array
from dfcm.dataflow import memory
from dfcm.dataflow.blocks import Block, Blocks, RowBatch
from dfcm.dataflow.map_reduce import sum_terms

_GROUP_BATCH_ROWS = 1 << 15  # amortizes the Python code around one call of a kernel
_MIN_BLOCKS = 8


def sort_by_group(rows: Array) -> tuple[Array, Array | slice, dict[int, slice]]:
    """Stable counting sort. Return the sorted features, their order, and each group's slice."""
    codes = np.fmax(rows[:, -1] + 1, 0).astype(np.uint16)  # numpy sorts 16 bits by radix
    order: Array | slice
    if (codes[1:] >= codes[:-1]).all():
        features, order = rows[:, :-1], slice(None)
    else:
        order = np.argsort(codes, kind="stable")
        features = np.empty((len(rows), rows.shape[1] - 1), rows.dtype, order="F")
        for column, out in zip(rows.T, features.T, strict=False):
            column.take(order, out=out, mode="clip")
    edges = np.cumsum(counts := np.bincount(codes)).tolist()
    groups = np.flatnonzero(counts[1:]).tolist()
    return features, order, {group: slice(edges[group], edges[group + 1]) for group in groups}


class GroupBatch(NamedTuple):
    group: int
    rows: Array
    weights: Array | None
    row_indices: Array | None  # within the whole input


@dataclass(frozen=True, repr=False)
class _RegroupedBlock:
    """Consecutive blocks as `GroupBatch`es: one for each group in about `buffer_rows` rows."""

    buffer_rows: int
    first_row: int | None
    blocks: Sequence[tuple[Block, Array | None]]

    def __iter__(self) -> Iterator[GroupBatch]:
        parts, row_count, flushed_count = defaultdict[int, list[Any]](list), 0, 0
        for block, weights in self.blocks:
            block_start = row_count
            for rows in block:
                features, order, spans = sort_by_group(rows)
                start, row_count = row_count, row_count + len(rows)
                arrays: list[Any] = [features, None, None]
                if weights is not None:
                    arrays[1] = weights[start - block_start : row_count - block_start][order]
                if self.first_row is not None:
                    arrays[2] = np.arange(start, row_count)[order] + self.first_row
                for group, span in spans.items():
                    parts[group].append([None if a is None else a[span] for a in arrays])
                if row_count - flushed_count >= self.buffer_rows:
                    flushed_count = row_count
                    yield from _flush_parts(parts)
        yield from _flush_parts(parts)


def _flush_parts(parts: dict[int, list[Any]]) -> Iterator[GroupBatch]:
    for group in sorted(parts):
        columns = zip(*parts.pop(group), strict=True)
        arrays: list[Any] = [None if c[0] is None else np.concatenate(c) for c in columns]
        yield GroupBatch(group, *arrays)


def _create_block(buffer_rows: int, first_row: int | None, *nodes: Any) -> _RegroupedBlock:
    return _RegroupedBlock(buffer_rows, first_row, list(zip(nodes[::2], nodes[1::2], strict=True)))


def regroup_blocks(blocks: Blocks, row_count: int, group_count: int, tracks_rows: bool) -> Blocks:
    """Blocks of `GroupBatch`es. Many groups get larger blocks, so that their batches stay long."""
    row_bytes, block_count = blocks.get_row_bytes() + 16, len(blocks.nodes)
    buffer_rows = min(group_count * _GROUP_BATCH_ROWS, memory.get_max_task_rows(row_bytes) // 2)
    step = max(min(buffer_rows * block_count // max(row_count, 1), block_count // _MIN_BLOCKS), 1)
    first_rows = np.cumsum([0, *blocks.sizes]).tolist() if tracks_rows and blocks.sizes else None
    pairs = list(zip(blocks.nodes, blocks.weights or [None] * block_count, strict=True))
    nodes = []
    for start in range(0, block_count, step):
        members = itertools.chain.from_iterable(pairs[start : start + step])
        first_row = first_rows[start] if first_rows else None
        nodes.append(Task(None, _create_block, buffer_rows, first_row, *members))
    task_bytes = blocks.task_bytes + 2 * row_bytes * min(buffer_rows, row_count)
    return replace(blocks, nodes=nodes, sizes=None, weights=None, task_bytes=task_bytes)


def _filter_batches(groups: Collection[int], block: Iterable[GroupBatch]) -> Iterator[GroupBatch]:
    return (batch for batch in block if batch.group in groups)


def select_groups(blocks: Blocks, groups: Collection[int], block_indices: set[int]) -> Blocks:
    """Only `groups`, which occur only in `block_indices`. The other blocks are not read."""
    select = functools.partial(_filter_batches, frozenset(groups))
    nodes = [
        Task(None, select, n) if i in block_indices else () for i, n in enumerate(blocks.nodes)
    ]
    return replace(blocks, nodes=nodes)


def _list_rows(group: int, block: Iterable[GroupBatch]) -> list[Array]:
    return [batch.rows for batch in block if batch.group == group]


def _join_weights(group: int, block: Iterable[Any]) -> Array:
    return np.concatenate([batch.weights for batch in block if batch.group == group])


def view_group(blocks: Blocks, group: int, block_indices: list[int], is_weighted: bool) -> Blocks:
    """One group's rows as ordinary, lazy blocks."""
    nodes, weights = (
        [Task(None, function, group, blocks.nodes[i]) for i in block_indices]
        for function in (_list_rows, _join_weights)
    )
    return replace(blocks, nodes=nodes, weights=weights if is_weighted else None)


type GroupFunctions = Mapping[int, Callable[[RowBatch, Array | None], Any]]


def _reduce_block(functions: GroupFunctions, block: Iterable[GroupBatch], index: int) -> Any:
    totals, starts = dict.fromkeys(functions), Counter[int]()
    for group, rows, weights, row_indices in _filter_batches(functions, block):
        term = functions[group](RowBatch(rows, weights, index, starts[group]), row_indices)
        totals[group] = sum_terms(totals[group], term)
        starts[group] += len(rows)
    return tuple(totals.values())


def reduce_by_group(blocks: Blocks, label: str, functions: GroupFunctions) -> dict[int, Any]:
    """One pass: sum each group's `function(batch, row indices)`. Omits groups without rows."""
    arguments = [(node, index) for index, node in enumerate(blocks.nodes)]
    totals = blocks.map_reduce(label, functools.partial(_reduce_block, functions), arguments)
    return {g: total for g, total in zip(functions, totals, strict=True) if total is not None}
