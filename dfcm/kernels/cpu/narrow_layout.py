"""The transposed layout, in which every inner loop runs across rows. It supports every variant.

points[:d]  the features in the working space, with 0 for a missing value
points[d:]  presence indicators: one array row, or one per feature for partial distances
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import FLOAT32, AffineTransform
from dfcm.kernels.cpu.compilation import REGISTER_BYTES, VECTOR_REGISTERS, stage
from dfcm.kernels.cpu.dispatch import DtypeOverflowError, convert_rows, round_rows
from dfcm.kernels.cpu.simd import (
    GROUP,
    broadcast,
    count_lanes,
    load,
    load_scalar,
    reduce_all,
    reduce_sum,
    sqrt,
    store,
    transpose_square,
    where,
)
from dfcm.kernels.cpu.tile import (
    CACHE_LINE,
    COVERAGE,
    PARTIAL,
    ROW_STATE_COUNT,
    STANDARDIZE_ROWS,
    TILE_ROWS,
    UNIT_ROWS,
    TileBuffers,
    TileConfig,
    TileSize,
    allocate_buffers,
    get_square_limit,
    initialize_row_state,
    zero_skipped_weights,
)

_SLAB_VALUES = 1 << 17  # values converted at a time, so that the copy stays in the cache


@stage
def _transpose_rows(rows: Array, start: int, count: int, width: int, points: Array) -> None:
    n, d = rows.shape
    copied = 0
    if rows.strides[0] == rows.itemsize:  # already feature-major
        copied = count - count % count_lanes(points)
        for f in range(d):
            for i in range(0, copied, count_lanes(points)):
                store(points, f, i, load(rows, start + i, f))
    elif rows.strides[1] == rows.itemsize and rows.strides[0] > 0:
        # A square may read past a row's end into later rows, so the last rows use scalar copies.
        side = count_lanes(points) // VECTOR_REGISTERS
        while copied + side <= count and start + copied + side + REGISTER_BYTES // 4 <= n:
            for f in range(0, d, side):
                transpose_square(rows, start + copied, f, points, f, copied)
            copied += side
    for f in range(d):
        for i in range(copied, count):
            points[f, i] = load_scalar(rows, start + i, f)
        for i in range(count, width):
            points[f, i] = points[f, 0]


@stage
def _normalize_rows(points: Array, row_state: Array, i: int, d: int, mode: int) -> None:
    """Scale one vector of rows to z-scores or length 1. Skip rows where that is undefined."""
    step = 1 if mode & PARTIAL else 0
    coverage = load(row_state, COVERAGE, i)
    present = coverage * d
    mean = broadcast(points, 0)
    if mode & STANDARDIZE_ROWS:
        for f in range(d):
            mean += load(points, f, i)
        mean = where(coverage > 0, mean / present, 0)
    squares = broadcast(points, 0)
    for f in range(d):
        value = (load(points, f, i) - mean) * load(points, d + f * step, i)
        store(points, f, i, value)
        squares += value * value
    rounding = mean * (1e-6 if points.itemsize == 4 else 1e-14)
    is_nonzero = where(coverage > 0, squares, 0) > rounding * rounding * present
    target_squares = broadcast(points, 1) if mode & UNIT_ROWS else present
    factor = where(is_nonzero, sqrt(target_squares / squares), 0)
    for f in range(d):
        store(points, f, i, load(points, f, i) * factor)
    store(row_state, COVERAGE, i, where(is_nonzero, coverage, 0))


@stage
def _plan_prefetch(rows: Array, start: int, k: int, points: Array) -> tuple[Any, int, int]:
    """The next tile's address, and its byte steps per feature and per group of clusters."""
    sweeps = TILE_ROWS // count_lanes(points) * max(-(-k // GROUP), 1)
    next_address = np.intp(rows.ctypes.data) + (start + TILE_ROWS) * rows.strides[0]
    step = min(-(-TILE_ROWS * rows.itemsize // sweeps), CACHE_LINE)
    if rows.strides[0] == rows.itemsize:
        return next_address, rows.strides[1], step
    return next_address, step, step * rows.shape[1]


@stage
def load_tile(
    rows: Array, config: TileConfig, start: int, tile: TileBuffers, k: int, candidate_count: int
) -> TileSize:
    """Load the tile that begins at `start`, and count its missing values."""
    points, row_state, affine, mode = tile.points, tile.row_state, config.affine, config.mode
    d, limit, in_range = rows.shape[1], get_square_limit(row_state), True
    count, width = initialize_row_state(config, start, row_state)
    _transpose_rows(rows, start, count, width, points)
    for i in range(0, width, count_lanes(points)):
        squares = broadcast(points, 0)
        for f in range(d):
            value = (load(points, f, i) - load_scalar(affine, 0, f)) * load_scalar(affine, 1, f)
            store(points, f, i, value)
            squares += value * value
        store(points, d, i, 1)
        if mode & PARTIAL or not reduce_all(squares < limit):
            is_row = load(row_state, COVERAGE, i)
            squares, present = broadcast(points, 0), broadcast(points, 0)
            for f in range(d):
                value = load(points, f, i)
                is_present = where(value == value, is_row, 0)
                value = where(value == value, value, 0)
                store(points, f, i, value)
                if mode & PARTIAL:
                    store(points, d + f, i, is_present)
                tile.missing_counts[f] += reduce_sum(is_row - is_present)
                squares += value * value
                present += is_present
            in_range &= reduce_all(squares < limit)
            store(row_state, COVERAGE, i, where(present < config.min_present_count, 0, present / d))
        if mode & (STANDARDIZE_ROWS | UNIT_ROWS):
            _normalize_rows(points, row_state, i, d, mode)
    zero_skipped_weights(row_state, width)
    prefetch_plan = _plan_prefetch(rows, start, k, points)
    return TileSize(
        count, width, k, candidate_count, d, mode & PARTIAL != 0, in_range, prefetch_plan
    )


@dataclass(frozen=True)
class NarrowLayout:
    """Allocates the loops' arguments and runs the loops. Base class of the other layouts."""

    transform: AffineTransform
    dtype: np.dtype

    load_tile: ClassVar[Callable[..., TileSize]] = staticmethod(load_tile)
    compute_distances: ClassVar[Callable[..., None]] = staticmethod(stages.compute_distances)
    accumulate_sums: ClassVar[Callable[..., None]] = staticmethod(stages.accumulate_sums)

    @property
    def d(self) -> int:
        return len(self.transform.origin)

    def get_tile_rows(self, k: int) -> int:
        return TILE_ROWS

    def pack_cluster_table(self, cluster_table: Array) -> Array:
        """Convert `cluster_table` to the dtype and padding that `compute_distances` reads."""
        padded = np.zeros((len(cluster_table) + GROUP, cluster_table.shape[1]), self.dtype)
        padded[: len(cluster_table)] = cluster_table
        return padded

    def allocate_tile(self, rows: Any, k: int, column_count: int, height: int) -> TileBuffers:
        """Buffers for `column_count` sums per cluster, and `height` distances per row."""
        width = min(self.get_tile_rows(k), rows.shape[0])
        points, row_state, distances, memberships = allocate_buffers(
            self.dtype, width, column_count, ROW_STATE_COUNT, height, height
        )
        return TileBuffers(points, row_state, distances, memberships, np.zeros(self.d))

    def allocate_sums(self, k: int, column_count: int) -> Array:
        return np.zeros((k + GROUP, column_count + GROUP))

    def read_sums(self, sums: Array, k: int, column_count: int) -> Array:
        return sums[:k, :column_count]

    def run_loop(
        self, loop: Callable[..., bool], rows: Any, weights: Array | None, k: int, *arguments: Any
    ) -> None:
        """Call `loop(slab, config, offset, *arguments)` on each slab of `rows`."""
        tile_rows, affine = self.get_tile_rows(k), self.get_coefficients()
        mode, min_count = self.transform.mode, self.transform.min_present_count
        for span, slab in self.iter_slabs(rows):
            row_weights = np.empty((1, 0)) if weights is None else weights[None, span]
            row_weights = row_weights.astype(self.dtype, order="C")
            n = span.stop - span.start
            config = TileConfig(n, tile_rows, row_weights, affine, mode, min_count)
            if not loop(slab, config, span.start, *arguments):
                raise DtypeOverflowError

    def get_coefficients(self) -> Array:
        return self.transform.coefficients[self.dtype].copy()  # an unpickled array may be read-only

    def iter_slabs(self, rows: Any) -> Iterator[tuple[slice, Any]]:
        """Yield consecutive slices of `rows`, converted to the form that `load_tile` reads."""
        step, is_rounded = max(len(rows), 1), self.transform.rounds_rows and self.dtype == FLOAT32
        if rows.dtype != self.dtype or not rows.flags.aligned:
            step = max(_SLAB_VALUES // self.d // TILE_ROWS, 1) * TILE_ROWS
        for start in range(0, len(rows), step):
            span = slice(start, min(start + step, len(rows)))
            slab = rows[span]
            yield (
                span,
                round_rows(slab, self.transform) if is_rounded else convert_rows(slab, self.dtype),
            )
