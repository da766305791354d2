"""The compiled stages and loops that find and use each row's candidate centers, for wide rows.

`indices[i, slot]` is row i's center of rank `slot`. The other centers, its *tail*, act like one
more center at the constant distance `tail[i]`, just as a noise cluster does.
"""

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.cpu.compilation import borrow_arrays, stage
from dfcm.kernels.cpu.loops import Stage, add_totals
from dfcm.kernels.cpu.simd import (
    GROUP,
    add_vector,
    broadcast,
    count_lanes,
    load,
    load_scalar,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    store,
    where,
)
from dfcm.kernels.cpu.simd_math import get_low_bits, set_low_bits
from dfcm.kernels.cpu.tile import (
    CACHE_LINE,
    COST,
    WEIGHT,
    KernelModel,
    TileBuffers,
    TileConfig,
    TileSize,
)

CANDIDATE_COUNT = 8  # a multiple of GROUP
_MIN_WEIGHT = 5e-3  # smaller values of uᵐ are left to the full pass
_MAX_DROPPED_WEIGHT = 1e-4  # of a row's weight, over all clusters


@stage
def _select_nearest(distances: Array, size: TileSize, nearest: Array) -> None:
    """Store the indices of the nearest centers in `nearest`, by an insertion sort in every lane.

    Each distance carries its index in its lowest bits, so near ties may be in either order.
    """
    mask = 1
    while mask < size.k - 1:
        mask = 2 * mask + 1
    for i in range(0, size.width, count_lanes(distances)):
        for j in range(size.k):
            store(nearest, CANDIDATE_COUNT + j, i, set_low_bits(load(distances, j, i), mask, j))
        for slot in range(0, CANDIDATE_COUNT, GROUP):  # as many as fit in the registers
            best0 = best1 = best2 = best3 = broadcast(distances, np.inf)
            for row in range(CANDIDATE_COUNT, CANDIDATE_COUNT + size.k):
                key = load(nearest, row, i)
                best0, key = minimum(key, best0), maximum(key, best0)
                best1, key = minimum(key, best1), maximum(key, best1)
                best2, key = minimum(key, best2), maximum(key, best2)
                best3, key = minimum(key, best3), maximum(key, best3)
                store(nearest, row, i, key)  # for the next group of slots
            store(nearest, slot, i, get_low_bits(best0, mask))
            store(nearest, slot + 1, i, get_low_bits(best1, mask))
            store(nearest, slot + 2, i, get_low_bits(best2, mask))
            store(nearest, slot + 3, i, get_low_bits(best3, mask))


@stage
def _drop_negligible_weights(row_state: Array, size: TileSize, memberships: Array) -> None:
    """Set them to 0. If few remain, `accumulate_sums` skips its matrix product."""
    for i in range(0, size.width, count_lanes(memberships)):
        threshold = load(row_state, WEIGHT, i) * (_MAX_DROPPED_WEIGHT / size.k)
        for j in range(size.k):
            weight = load(memberships, j, i)
            store(memberships, j, i, where(weight > threshold, weight, 0))


def build_search_loop(
    load_tile: Stage, compute_distances: Stage, compute_memberships: Stage, accumulate_sums: Stage
) -> Stage:
    def search_tiles(
        rows: Array,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        model: KernelModel,
        sums: Array,
        totals: Array,
        indices: Array,
        tail: Array,
    ) -> bool:
        """Add the rows to `sums` and `totals`, and fill `indices` and `tail`."""
        rows, config, tile, model, sums = borrow_arrays((rows, config, tile, model, sums))
        points, row_state, distances, memberships, _ = tile
        table, parameters, k, _ = model
        for start in range(0, config.n, config.tile_rows):
            size, first = load_tile(rows, config, start, tile, k, k), offset + start
            if not size.in_range:
                return False
            compute_distances(points, row_state, table, size, distances)
            compute_memberships(distances, row_state, table, parameters, size, k > 0, memberships)
            _drop_negligible_weights(row_state, size, memberships)
            accumulate_sums(points, memberships, table, size, sums)
            add_totals(row_state, size, totals)
            _select_nearest(distances, size, memberships)
            for slot in range(CANDIDATE_COUNT):
                for i in range(size.row_count):
                    j = indices[first + i, slot] = np.uint16(load_scalar(memberships, slot, i))
                    distances[j, i] = np.inf
            # A row's cost under the tail alone is the distance of the equivalent single center.
            compute_memberships(distances, row_state, table, parameters, size, k > 0, memberships)
            for i in range(size.row_count):
                tail[first + i] = load_scalar(row_state, COST, i)
        return True

    return search_tiles


@stage
def _compute_candidate_distances(
    points: Array, table: Array, size: TileSize, indices: Array, first: int, distances: Array
) -> None:
    next_address, next_bytes, _ = size.prefetch_plan
    lines_per_group = -(-next_bytes * GROUP // (size.row_count * CANDIDATE_COUNT * CACHE_LINE))
    for i in range(size.row_count):
        for slot in range(0, CANDIDATE_COUNT, GROUP):
            for _ in range(lines_per_group):
                prefetch(next_address)
                next_address += CACHE_LINE
            j0 = load_scalar(indices, first + i, slot)
            j1 = load_scalar(indices, first + i, slot + 1)
            j2 = load_scalar(indices, first + i, slot + 2)
            j3 = load_scalar(indices, first + i, slot + 3)
            sum0 = sum1 = sum2 = sum3 = broadcast(points, 0)
            for f in range(0, size.d, count_lanes(points)):
                x = load(points, i, f)
                diff0, diff1 = x - load(table, j0, f), x - load(table, j1, f)
                diff2, diff3 = x - load(table, j2, f), x - load(table, j3, f)
                sum0 += diff0 * diff0
                sum1 += diff1 * diff1
                sum2 += diff2 * diff2
                sum3 += diff3 * diff3
            distances[slot, i], distances[slot + 1, i] = reduce_sum(sum0), reduce_sum(sum1)
            distances[slot + 2, i], distances[slot + 3, i] = reduce_sum(sum2), reduce_sum(sum3)


def build_candidate_loop(load_tile: Stage, compute_memberships: Stage) -> Stage:
    def sum_candidate_tiles(
        rows: Array,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        model: KernelModel,
        sums: Array,
        totals: Array,
        indices: Array,
        tail: Array,
    ) -> bool:
        """Add the rows' terms for their candidates to `sums`, and their costs to `totals`."""
        rows, config, tile, model, indices = borrow_arrays((rows, config, tile, model, indices))
        points, row_state, distances, memberships, _ = tile
        table, parameters, k, candidate_count = model
        for start in range(0, config.n, config.tile_rows):
            first = offset + start
            size = load_tile(rows, config, start, tile, k, candidate_count)
            if not size.in_range:
                return False
            _compute_candidate_distances(points, table, size, indices, first, distances)
            for i in range(size.row_count):
                distances[CANDIDATE_COUNT, i] = tail[first + i]
            compute_memberships(distances, row_state, table, parameters, size, k > 0, memberships)
            add_totals(row_state, size, totals)
            for i in range(size.row_count):
                for slot in range(CANDIDATE_COUNT):
                    weight = load_scalar(memberships, slot, i)
                    if weight > _MIN_WEIGHT * load_scalar(row_state, WEIGHT, i):
                        j = load_scalar(indices, first + i, slot)
                        sums[j, size.d] += weight
                        for f in range(0, size.d, count_lanes(points)):
                            add_vector(sums, j, f, load(points, i, f) * weight)
        return True

    return sum_candidate_tiles
