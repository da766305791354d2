"""The layout for sparse rows, which are never densified: float64, O(stored values × k).

In the working space a row is v + s·z: v is sparse, z is the image of an all-zero row, and s is 1
or, under cosine, the factor that gives the row length 1. So D = |x|² − 2 v·c − 2 s z·c + |c|².

The cluster table is feature-major, so the centers' values for one feature are contiguous.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dfcm.array_types import Array, to_canonical_csr
from dfcm.errors import InputError
from dfcm.kernels.affine_transform import FLOAT64, AffineTransform
from dfcm.kernels.cpu.compilation import REGISTER_BYTES, get_kernel, stage
from dfcm.kernels.cpu.narrow_layout import NarrowLayout
from dfcm.kernels.cpu.simd import add_multiple, count_lanes, load_scalar, store
from dfcm.kernels.cpu.tile import (
    CACHE_LINE,
    COVERAGE,
    TILE_ROWS,
    UNIT_ROWS,
    TileBuffers,
    TileConfig,
    TileSize,
    allocate_aligned,
    get_square_limit,
    initialize_row_state,
    prefetch_row,
    round_up,
    zero_skipped_weights,
)

CANCELLATION = 1e-6  # D is recomputed exactly below this fraction of its terms
PREFETCH_DISTANCE = 48  # stored values
_REGISTER_LANES = REGISTER_BYTES // 8  # float64 values in a register

# Columns from the table's end: |c|², z·c, and |z − c|² as a sum of two floats.
_SQUARE, _DOT, _HIGH, _LOW = range(1, 5)


class CsrArrays(NamedTuple):
    """The three arrays of CSR."""

    starts: Array
    features: Array
    values: Array


class SparsePoints(NamedTuple):
    rows: CsrArrays  # the tile's v
    scales: Array  # s
    squares: Array  # |x|²
    zero: Array  # z
    origin: Array  # a cluster table with one center, at 0
    has_shared_zero: bool  # whether s·z is the same for all rows
    is_uniform: bool  # z is 0 and all features share one factor, so `load_tile` needs no lookups


def validate_sparse_rows(rows: Any, transform: AffineTransform) -> sparse.csr_array:
    """`rows` as canonical CSR. Raises InputError if `transform` needs dense rows."""
    if transform.partial:
        raise InputError(
            "missing='partial' cannot be used with sparse rows, where a value that is not stored "
            "is a zero. Use missing='skip', or make the rows dense."
        )
    if transform.standardize_rows:
        raise InputError(
            "scale='row' cannot be used with sparse rows: it would turn every zero into another "
            "number. Use metric='cosine', or make the rows dense."
        )
    return to_canonical_csr(rows)


@stage
def _add_exactly(high: float, low: float, term: float) -> tuple[float, float]:
    """Knuth's two-sum: add `term` to `high`, and the rounding error to `low`."""
    rounded = high + term
    increment = rounded - high
    return rounded, low + ((high - (rounded - increment)) + (term - increment))


@stage
def _compute_exact_distance(
    rows: CsrArrays, i: int, zero: Array, cluster_table: Array, j: int
) -> float:
    """|v + z − c|²: differences at the stored features, plus the remainder of |z − c|²."""
    end = cluster_table.shape[1]
    high = load_scalar(cluster_table, j, end - _HIGH)
    low = load_scalar(cluster_table, j, end - _LOW)
    squares = 0.0
    for index in range(rows.starts[i], rows.starts[i + 1]):
        f = rows.features[index]
        diff = zero[f] - load_scalar(cluster_table, j, f)
        high, low = _add_exactly(high, low, -(diff * diff))
        squares += (rows.values[index] + diff) ** 2
    return squares + max(high + low, 0.0)


@stage
def load_tile(
    rows: CsrArrays, config: TileConfig, start: int, tile: TileBuffers, k: int, candidate_count: int
) -> TileSize:
    points, row_state, in_range = tile.points, tile.row_state, True
    (starts, features, values), first = points.rows, rows.starts[start]
    count, width = initialize_row_state(config, start, row_state)
    for i in range(count):
        starts[i + 1] = rows.starts[start + i + 1] - first
        span, squares, scale = range(starts[i], starts[i + 1]), 0.0, 1.0
        for index in span:
            f = features[index] = rows.features[first + index]
            factor = load_scalar(config.affine, 1, 0 if points.is_uniform else f)
            value = rows.values[first + index] * factor
            if value != value:
                row_state[COVERAGE, i] = value = 0.0
            values[index], squares = value, squares + value * value
        if not points.is_uniform:
            squares = _compute_exact_distance(points.rows, i, points.zero, points.origin, 0)
        in_range &= squares < get_square_limit(row_state)
        if config.mode & UNIT_ROWS:
            row_state[COVERAGE, i] *= squares > 0
            scale = 1 / np.sqrt(squares) if squares > 0 else 0.0
            for index in span:
                values[index] *= scale
        points.scales[i], points.squares[i] = scale, squares * scale * scale
    zero_skipped_weights(row_state, width)
    return TileSize(count, width, k, candidate_count, len(points.zero), False, in_range, (0, 0, 0))


@stage
def compute_distances(
    points: SparsePoints, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    starts, features, values = points.rows
    by_feature = cluster_table.T
    dots = np.empty((1, len(cluster_table)))
    squares, dot = by_feature[-_SQUARE], by_feature[-_DOT]
    magnitudes = squares + np.sqrt(squares * points.origin[0, -_HIGH])
    for j in range(size.k):
        store(distances, j, size.width - count_lanes(distances), 1)
    for i in range(size.row_count):
        dots[:] = 0
        for index in range(starts[i], starts[i + 1]):
            prefetch_row(by_feature, features[index + PREFETCH_DISTANCE], 0, 4 * CACHE_LINE)
            f, value = features[index], values[index]
            for j in range(0, size.k, _REGISTER_LANES):
                add_multiple(dots, 0, by_feature, f, j, value)
        square, scale = points.squares[i], points.scales[i]
        for j in range(size.k):
            distance = square - 2 * (dots[0, j] + scale * dot[j]) + squares[j]
            if points.has_shared_zero and distance < CANCELLATION * (square + magnitudes[j]):
                distance = _compute_exact_distance(points.rows, i, points.zero, cluster_table, j)
            distances[j, i] = max(distance, 0.0)


@stage
def accumulate_sums(
    points: SparsePoints, memberships: Array, cluster_table: Array, size: TileSize, sums: Array
) -> None:
    """With p the update weights, `sums` has a row per feature for Σ p·v, then Σ p and Σ p·s."""
    (starts, features, values), weights = points.rows, np.zeros((1, sums.shape[1]))
    for i in range(size.row_count):
        for j in range(size.k):
            weights[0, j] = load_scalar(memberships, j, i)
        for j in range(0, size.k, _REGISTER_LANES):
            add_multiple(sums, size.d, weights, 0, j, 1.0)
            add_multiple(sums, size.d + 1, weights, 0, j, points.scales[i])
        for index in range(starts[i], starts[i + 1]):
            prefetch_row(sums, features[index + PREFETCH_DISTANCE], 0, 4 * CACHE_LINE)
            f, value = features[index], values[index]
            for j in range(0, size.k, _REGISTER_LANES):
                add_multiple(sums, f, weights, 0, j, value)


def _build_table_loop() -> Callable[..., None]:
    def fill_table(centers: Array, zero: Array, by_feature: Array) -> None:
        """Transpose `centers` into `by_feature` and compute its last four rows, in one pass."""
        square, dot = by_feature[-_SQUARE], by_feature[-_DOT]
        high, low = by_feature[-_HIGH], by_feature[-_LOW]
        for f in range(len(zero)):
            row, z = by_feature[f], zero[f]
            for j in range(len(centers)):
                row[j] = load_scalar(centers, j, f)
            for j in range(len(centers)):
                square[j] += row[j] * row[j]
                dot[j] += row[j] * z
            for j in range(len(centers)):
                high[j], low[j] = _add_exactly(high[j], low[j], (z - row[j]) * (z - row[j]))

    return fill_table


def _allocate_rows(count: int, k: int) -> Array:
    """Zeros of shape (count, ≥ k), in whole registers, none of which straddles two cache lines."""
    length = round_up(k, _REGISTER_LANES)
    return allocate_aligned(8 * count * length).view(FLOAT64).reshape(count, length)


class SparseLayout(NarrowLayout):
    load_tile = staticmethod(load_tile)
    compute_distances = staticmethod(compute_distances)
    accumulate_sums = staticmethod(accumulate_sums)

    def get_zero_point(self) -> Array:
        return -self.transform.origin * self.transform.factor

    def pack_cluster_table(self, cluster_table: Array) -> Array:
        k, columns = cluster_table.shape
        by_feature = _allocate_rows(columns + _LOW, k)
        by_feature[self.d : columns, :k] = cluster_table[:, self.d :].T
        get_kernel(_build_table_loop, FLOAT64)(cluster_table, self.get_zero_point(), by_feature)
        return by_feature.T

    def allocate_tile(self, rows: Any, k: int, column_count: int, height: int) -> TileBuffers:
        ends = np.append(rows.indptr[::TILE_ROWS], rows.indptr[-1])
        capacity, zero = int(np.diff(ends).max()) + PREFETCH_DISTANCE, self.get_zero_point()
        buffers = CsrArrays(
            np.zeros(TILE_ROWS + 1, np.int64), np.zeros(capacity, np.uint32), np.zeros(capacity)
        )
        has_shared_zero = not (self.transform.cosine and zero.any())
        is_uniform = not (zero.any() or np.ptp(self.transform.factor))
        origin = _allocate_rows(_LOW, 1).T
        if not is_uniform:
            origin = self.pack_cluster_table(np.zeros((1, self.d)))
        scales, squares = np.zeros(TILE_ROWS), np.zeros(TILE_ROWS)
        points = SparsePoints(buffers, scales, squares, zero, origin, has_shared_zero, is_uniform)
        return super().allocate_tile(rows, k, 0, height)._replace(points=points)

    def allocate_sums(self, k: int, column_count: int) -> Array:
        return _allocate_rows(self.d + 2, k)

    def read_sums(self, sums: Array, k: int, column_count: int) -> Array:
        zero = self.get_zero_point()
        shifted = np.flatnonzero(zero)
        sums[shifted] += np.outer(zero[shifted], sums[-1])
        return sums[:-1, :k].T

    def iter_slabs(self, rows: Any) -> Iterator[tuple[slice, CsrArrays]]:
        components = (rows.indptr, np.int64), (rows.indices, np.int32), (rows.data, FLOAT64)
        arrays = [np.require(array, dtype, ["C", "A"]).view() for array, dtype in components]
        for array in arrays:
            array.flags.writeable = False  # so that all blocks have one type
        yield slice(0, rows.shape[0]), CsrArrays(*arrays)
