"""The row-major layout for many features, in which both products are blocked matrix products.

`points[i]` is row i in the working space, padded with zeros. With μ a pivot among the centers,

    D = |x − μ|² − 2 x·(c − μ) + (|c − μ|² + 2 μ·(c − μ))

That cancels where D is small relative to its terms, so those distances are recomputed from
differences. The packed table has a row per cluster, as many rows of −2 (c − μ), then μ, then ones.
"""

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.cpu.compilation import VECTOR_REGISTERS, stage
from dfcm.kernels.cpu.narrow_layout import NarrowLayout
from dfcm.kernels.cpu.simd import (
    GROUP,
    add_dot_products,
    add_vector,
    broadcast,
    count_lanes,
    count_set_bits,
    find_first_bit,
    load,
    load_scalar,
    mask_to_bits,
    prefetch,
    reduce_sum,
    store,
    transpose_square,
    where,
)
from dfcm.kernels.cpu.tile import (
    CACHE_LINE,
    COST,
    COVERAGE,
    MAX_LANES,
    UNIT_ROWS,
    TileBuffers,
    TileConfig,
    TileSize,
    allocate_buffers,
    get_square_limit,
    initialize_row_state,
    prefetch_row,
    round_up,
    zero_skipped_weights,
)

WIDE_FEATURES = 128  # rows with fewer use NarrowLayout; at least MAX_LANES
WIDE_TILE_ROWS = 128  # a multiple of MAX_LANES
FEW_CLUSTERS = 16  # with fewer, a tile has MAX_LANES rows, to fit a faster cache level
DEPTH_BYTES = 3072  # bytes of a row that one dot product covers
L1_ROWS = 8  # rows kept in the L1 cache while looping over centers; a multiple of 4
L2_CLUSTERS = 64  # centers kept in the L2 cache while looping over rows; a multiple of GROUP
SCATTER_COST = 12  # the cost of adding one row to one cluster, in elements of the dense product
# D is recomputed below this fraction of its terms, so it loses at most 4 bits in float32.
CANCELLATION_FLOAT32, CANCELLATION_FLOAT64 = 1 / 16, 1 / 1024

_CONSTANT, _MAGNITUDE = 1, 2  # columns from the table's end: D's last term, and its magnitude


@stage
def _copy_strided_rows(rows: Array, start: int, count: int, points: Array) -> None:
    """Copy rows whose features are not contiguous into `points`."""
    d, side, copied = rows.shape[1], count_lanes(points) // VECTOR_REGISTERS, 0
    if rows.strides[0] == rows.itemsize:
        copied, by_feature = count - count % side, rows.T
        for f in range(0, d, side):
            first = min(f, d - side)
            for i in range(0, copied, side):
                transpose_square(by_feature, first, start + i, points, i, first)
    for i in range(copied, count):
        for f in range(d):
            points[i, f] = load_scalar(rows, start + i, f)


@stage
def _transform_span(
    source: Array, row: int, span: range, affine: Array, points: Array, i: int
) -> float:
    """Transform the features `span` of a row to the working space. Returns their sum of squares."""
    squares = broadcast(points, 0)
    for f in span:
        value = (load(source, row, f) - load(affine, 0, f)) * load(affine, 1, f)
        store(points, i, f, value)
        squares += value * value
    return reduce_sum(squares)


@stage
def _clear_row(points: Array, i: int, d: int) -> float:
    """Zero a skipped row. Returns the sum of squares of its non-missing values."""
    squares = broadcast(points, 0)
    for f in range(0, d, count_lanes(points)):
        value = load(points, i, f)
        squares += where(value == value, value * value, 0)
        store(points, i, f, 0)
    return reduce_sum(squares)


@stage
def load_tile(
    rows: Array, config: TileConfig, start: int, tile: TileBuffers, k: int, candidate_count: int
) -> TileSize:
    points, row_state, affine = tile.points, tile.row_state, config.affine
    d, step, in_range = rows.shape[1], count_lanes(points), True
    count, width = initialize_row_state(config, start, row_state)
    direct = d - d % step  # the features that need no copy first
    if rows.strides[1] != rows.itemsize:
        direct = 0
        _copy_strided_rows(rows, start, count, points)
    for i in range(count):
        if 0 < direct < d:
            store(points, i, d - step, load(rows, start + i, d - step))
        squares = _transform_span(rows, start + i, range(0, direct, step), affine, points, i)
        if direct < d:
            squares += _transform_span(points, i, range(direct, d, step), affine, points, i)
        if squares != squares:
            row_state[COVERAGE, i], squares = 0, _clear_row(points, i, d)
        elif config.mode & UNIT_ROWS:
            row_state[COVERAGE, i] = squares > 0
            factor = broadcast(points, 1 / np.sqrt(squares) if squares > 0 else 0)
            for f in range(0, d, step):
                store(points, i, f, load(points, i, f) * factor)
        in_range &= squares < get_square_limit(row_state)
    zero_skipped_weights(row_state, width)

    next_address = np.intp(rows.ctypes.data) + (start + count) * rows.strides[0]
    is_packed = rows.strides[0] == d * rows.itemsize
    prefetch_plan = (next_address, count * rows.strides[0] * is_packed, 0)  # address, bytes
    return TileSize(count, width, k, candidate_count, d, False, in_range, prefetch_plan)


@stage
def _compute_exact_distance(points: Array, i: int, cluster_table: Array, j: int, d: int) -> float:
    """The squared distance from row `i` to center `j`, from differences."""
    squares, last = broadcast(points, 0), d - d % count_lanes(points)
    for f in range(0, last, count_lanes(points)):
        diff = load(points, i, f) - load(cluster_table, j, f)
        squares += diff * diff
    if last < d:  # the table's last row is 1 for each feature, and masks the extra columns
        diff = load(points, i, last) - load(cluster_table, j, last)
        squares += where(load(cluster_table, len(cluster_table) - 1, last) > 0, diff * diff, 0)
    return reduce_sum(squares)


@stage
def _compute_cross_terms(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """Store the middle term of D in `distances`, and the first term in `row_state[COST]`."""
    padded_k, side = (len(cluster_table) - 2) // 2, count_lanes(points) // VECTOR_REGISTERS
    registers = -(-size.d // side)
    segment_count = -(-registers * side * points.itemsize // DEPTH_BYTES)
    depth = -(-registers // segment_count) * side
    for j in range(size.k + -size.k % GROUP):
        for i in range(0, size.width, count_lanes(points)):
            store(distances, j, i, 0)
    shifted = cluster_table[padded_k:]
    for panel in range(0, size.k, L2_CLUSTERS):
        for first_row in range(0, size.row_count, L1_ROWS):
            end = min(first_row + L1_ROWS, size.row_count)
            for i in range(first_row, end if panel == 0 else first_row):
                row_state[COST, i] = _compute_exact_distance(
                    points, i, cluster_table, len(cluster_table) - 2, size.d
                )
            for f in range(0, size.d, depth):
                stop = min(f + depth, size.d)
                for j in range(panel, min(panel + L2_CLUSTERS, size.k), GROUP):
                    for i in range(first_row, end, VECTOR_REGISTERS):
                        add_dot_products(shifted, j, points, i, f, stop, distances)


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    _compute_cross_terms(points, row_state, cluster_table, size, distances)
    threshold = CANCELLATION_FLOAT32 if points.itemsize == 4 else CANCELLATION_FLOAT64
    end = cluster_table.shape[1]
    for i in range(0, size.width, count_lanes(points)):
        is_included = load(row_state, COVERAGE, i) > 0
        square = where(is_included, load(row_state, COST, i), 0)
        for j in range(size.k):
            distance = load(distances, j, i) + square
            distance = distance + load_scalar(cluster_table, j, end - _CONSTANT)
            distance = where(is_included, distance, 1)
            store(distances, j, i, distance)
            magnitude = square + load_scalar(cluster_table, j, end - _MAGNITUDE)
            inexact = mask_to_bits(distance < where(is_included, magnitude, 0) * threshold)
            while inexact:
                row, inexact = i + find_first_bit(inexact), inexact & (inexact - 1)
                distances[j, row] = _compute_exact_distance(points, row, cluster_table, j, size.d)


@stage
def _scatter_sums(points: Array, memberships: Array, size: TileSize, sums: Array) -> None:
    """Accumulate the sums row by row, for update weights that are mostly zero, as at m = 1."""
    for j in range(size.k):
        for i in range(0, size.width, count_lanes(points)):
            nonzero = mask_to_bits(load(memberships, j, i) > 0)
            while nonzero:
                row, nonzero = i + find_first_bit(nonzero), nonzero & (nonzero - 1)
                for f in range(0, size.d, count_lanes(points)):
                    add_vector(sums, j, f, load(points, row, f) * load_scalar(memberships, j, row))


@stage
def accumulate_sums(
    points: Array, memberships: Array, cluster_table: Array, size: TileSize, sums: Array
) -> None:
    nonzero_count = 0
    for j in range(size.k):
        mass = broadcast(points, 0)
        for i in range(0, size.width, count_lanes(points)):
            mass += load(memberships, j, i)
            nonzero_count += count_set_bits(mask_to_bits(load(memberships, j, i) > 0))
        sums[j, size.d] += reduce_sum(mass)
    if nonzero_count * SCATTER_COST < size.k * size.row_count:
        _scatter_sums(points, memberships, size, sums)
        return

    next_address, next_bytes, _ = size.prefetch_plan
    sweeps = -(-size.d // count_lanes(points)) * -(-size.k // GROUP)
    per_sweep = -(-next_bytes // (sweeps * CACHE_LINE))
    for f in range(0, size.d, count_lanes(points)):
        for j in range(0, size.k, GROUP):
            for _ in range(per_sweep):
                prefetch(next_address)
                next_address += CACHE_LINE
            for row in range(j, j + GROUP):  # `sums` exceeds the cache
                prefetch_row(sums, row, f, 8 * count_lanes(points))
            sum0 = sum1 = sum2 = sum3 = broadcast(points, 0)
            for i in range(size.row_count):
                x = load(points, i, f)
                sum0 += x * load_scalar(memberships, j, i)
                sum1 += x * load_scalar(memberships, j + 1, i)
                sum2 += x * load_scalar(memberships, j + 2, i)
                sum3 += x * load_scalar(memberships, j + 3, i)
            add_vector(sums, j, f, sum0)
            add_vector(sums, j + 1, f, sum1)
            add_vector(sums, j + 2, f, sum2)
            add_vector(sums, j + 3, f, sum3)


class WideLayout(NarrowLayout):
    load_tile = staticmethod(load_tile)
    compute_distances = staticmethod(compute_distances)
    accumulate_sums = staticmethod(accumulate_sums)

    def get_tile_rows(self, k: int) -> int:
        return MAX_LANES if k < FEW_CLUSTERS else WIDE_TILE_ROWS

    def pack_cluster_table(self, cluster_table: Array) -> Array:
        (k, column_count), d = cluster_table.shape, self.d
        padded_k = round_up(k, GROUP)
        (packed,) = allocate_buffers(self.dtype, column_count, 2 * padded_k + 2)
        packed = packed[: 2 * padded_k + 2]
        packed[:k, :column_count], packed[-1, :d] = cluster_table, 1
        centers, shifted = packed[:k, :d], packed[padded_k : padded_k + k, :d]
        if self.transform.normalizes_rows:  # otherwise the origin is already central
            packed[-2, :d] = centers.mean(axis=0)
        pivot = packed[-2, :d].astype(np.float64)
        offsets = centers - pivot
        shifted[:] = -2 * offsets
        squares = np.einsum("jf,jf->j", offsets, offsets)
        packed[:k, -_CONSTANT] = squares - np.einsum("jf,f->j", shifted, pivot)
        packed[:k, -_MAGNITUDE] = squares + 2 * np.sqrt(squares * (pivot**2).sum())
        return packed

    def allocate_tile(self, rows: Array, k: int, column_count: int, height: int) -> TileBuffers:
        (points,) = allocate_buffers(self.dtype, self.d, min(self.get_tile_rows(k), len(rows)))
        return super().allocate_tile(rows, k, 0, height)._replace(points=points)

    def allocate_sums(self, k: int, column_count: int) -> Array:
        return allocate_buffers(np.dtype(np.float64), column_count, k)[0]

    def get_coefficients(self) -> Array:
        affine = np.zeros((2, self.d + MAX_LANES), self.dtype)
        affine[:, : self.d] = self.transform.coefficients[self.dtype]
        return affine
