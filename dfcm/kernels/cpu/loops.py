"""The compiled loops over a block's tiles. Each builder closes over the stages of a layout and
a variant. Each loop returns whether every value was small enough to square.

`offset` is the index of `rows[0]` in the block. `k > 0` and `k < 0` pass True and False as
`is_fitting` with the type bool, where numba would give a constant a literal type.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.cpu import narrow_layout
from dfcm.kernels.cpu.compilation import borrow_arrays, stage
from dfcm.kernels.cpu.simd import (
    broadcast,
    count_lanes,
    load,
    load_scalar,
    maximum,
    minimum,
    reduce_sum,
    store,
    where,
)
from dfcm.kernels.cpu.tile import (
    COST,
    COVERAGE,
    SMOOTHING,
    WEIGHT,
    KernelModel,
    TileBuffers,
    TileConfig,
    TileSize,
)

Stage = Callable[..., Any]


@stage
def compute_all_distances(
    compute_distances: Stage, tile: TileBuffers, cluster_table: Array, size: TileSize
) -> None:
    """Distances to the centers, then to the noise cluster, if any: `cluster_table[0, d]`."""
    compute_distances(tile.points, tile.row_state, cluster_table, size, tile.distances)
    for j in range(size.k, size.candidate_count):
        for i in range(0, size.width, count_lanes(tile.row_state)):
            store(tile.distances, j, i, load_scalar(cluster_table, 0, size.d))


@stage
def add_totals(row_state: Array, size: TileSize, totals: Array) -> None:
    """Add the tile's cost, surrogate, weight and row count to `totals`."""
    objective = surrogate = weight = row_count = broadcast(row_state, 0)
    for i in range(0, size.width, count_lanes(row_state)):
        cost = load(row_state, COST, i) * load(row_state, WEIGHT, i)
        coverage = load(row_state, COVERAGE, i)
        objective += cost
        smoothing = load(row_state, SMOOTHING, i)
        surrogate += cost * coverage + smoothing * load(row_state, WEIGHT, i)
        weight += load(row_state, WEIGHT, i)
        row_count += where(coverage > 0, 1, 0)
    totals[0] += reduce_sum(objective)
    totals[1] += reduce_sum(surrogate)
    totals[2] += reduce_sum(weight)
    totals[3] += reduce_sum(row_count)


def build_sum_loop(
    load_tile: Stage, compute_distances: Stage, compute_memberships: Stage, accumulate_sums: Stage
) -> Stage:
    def sum_tiles(
        rows: Any,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        model: KernelModel,
        sums: Array,
        totals: Array,
    ) -> bool:
        """Add the rows to `sums`, and their cost, surrogate, weight and count to `totals`."""
        rows, config, tile, model, sums = borrow_arrays((rows, config, tile, model, sums))
        row_state, (cluster_table, parameters, k, candidate_count) = tile.row_state, model
        for start in range(0, config.n, config.tile_rows):
            size = load_tile(rows, config, start, tile, k, candidate_count)
            if not size.in_range:
                return False
            compute_all_distances(compute_distances, tile, cluster_table, size)
            compute_memberships(
                tile.distances, row_state, cluster_table, parameters, size, k > 0, tile.memberships
            )
            accumulate_sums(tile.points, tile.memberships, cluster_table, size, sums)
            add_totals(row_state, size, totals)
        return True

    return sum_tiles


def build_change_loop(
    load_tile: Stage, compute_distances: Stage, compute_memberships: Stage
) -> Stage:
    def compare_tiles(
        rows: Any,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        model: KernelModel,
        old_table: Array,
        old_memberships: Array,
        changes: Array,
    ) -> bool:
        """Accumulate in `changes` the largest membership change and the sum of squared changes."""
        rows, config, tile, model, old_table = borrow_arrays((rows, config, tile, model, old_table))
        row_state, (new_table, parameters, k, candidate_count) = tile.row_state, model
        largest = broadcast(row_state, 0)
        for start in range(0, config.n, config.tile_rows):
            size = load_tile(rows, config, start, tile, k, candidate_count)
            if not size.in_range:
                return False
            for table, memberships in ((old_table, old_memberships), (new_table, tile.memberships)):
                compute_all_distances(compute_distances, tile, table, size)
                compute_memberships(
                    tile.distances, row_state, table, parameters, size, k < 0, memberships
                )
            squares = broadcast(row_state, 0)
            for i in range(0, size.width, count_lanes(row_state)):
                has_weight = load(row_state, WEIGHT, i) > 0
                for j in range(k):
                    change = load(tile.memberships, j, i) - load(old_memberships, j, i)
                    change = where(has_weight, change, 0)
                    largest = maximum(largest, change * change)
                    squares += change * change
            changes[1] += reduce_sum(squares)
        store(row_state, COST, 0, largest)
        for lane in range(count_lanes(row_state)):
            changes[0] = max(changes[0], np.sqrt(load_scalar(row_state, COST, lane)))
        return True

    return compare_tiles


@stage
def copy_to_output(source: Array, row_state: Array, start: int, count: int, out: Array) -> None:
    """Copy `source[: len(out), :count]` to `out[:, start:]`, with NaN for skipped rows."""
    vectorized = count - count % count_lanes(source)
    for j in range(out.shape[0]):
        for i in range(0, vectorized, count_lanes(source)):
            is_included = load(row_state, COVERAGE, i) > 0
            store(out, j, start + i, where(is_included, load(source, j, i), np.nan))
        for i in range(vectorized, count):
            has_values = load_scalar(row_state, COVERAGE, i) > 0
            out[j, start + i] = load_scalar(source, j, i) if has_values else np.nan


@stage
def rank_clusters(distances: Array, size: TileSize, ranking: Array) -> None:
    """Store the nearest cluster's index, its distance, and the second smallest distance."""
    for i in range(0, size.width, count_lanes(distances)):
        label = broadcast(distances, 0)
        first = broadcast(distances, np.inf)
        second = broadcast(distances, np.inf)
        for j in range(size.candidate_count):
            distance = load(distances, j, i)
            label = where(distance < first, j, label)
            second = minimum(second, maximum(first, distance))
            first = minimum(first, distance)
        store(ranking, 0, i, label)
        store(ranking, 1, i, first)
        store(ranking, 2, i, second)


def build_row_loop(load_tile: Stage, compute_distances: Stage, compute_memberships: Stage) -> Stage:
    has_points = load_tile is narrow_layout.load_tile

    def evaluate_tiles(
        rows: Any,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        model: KernelModel,
        outputs: tuple[Array, ...],
    ) -> bool:
        """Fill the non-empty `outputs`. Each has one column per row."""
        rows, config, tile, model, outputs = borrow_arrays((rows, config, tile, model, outputs))
        row_state, (cluster_table, parameters, k, candidate_count) = tile.row_state, model
        out_points, out_distances, out_memberships, out_ranking = outputs
        for start in range(0, config.n, config.tile_rows):
            size, first = load_tile(rows, config, start, tile, k, candidate_count), offset + start
            if not size.in_range:
                return False
            if has_points:
                copy_to_output(tile.points, row_state, first, size.row_count, out_points)
            compute_all_distances(compute_distances, tile, cluster_table, size)
            copy_to_output(tile.distances, row_state, first, size.row_count, out_distances)
            if len(out_memberships):
                memberships = tile.memberships
                compute_memberships(
                    tile.distances, row_state, cluster_table, parameters, size, k < 0, memberships
                )
                copy_to_output(memberships, row_state, first, size.row_count, out_memberships)
            if len(out_ranking):
                rank_clusters(tile.distances, size, tile.memberships)
                copy_to_output(tile.memberships, row_state, first, size.row_count, out_ranking)
        return True

    return evaluate_tiles
