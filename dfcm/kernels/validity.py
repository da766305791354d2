"""The per-block sums from which the validity indices are computed.

The first pass gives every index except the silhouette, and each hard cluster's size, mean and
variance. A row's mean squared distance to a cluster's rows is |x − mean|² + variance, so a second
pass gives the exact silhouette without a pairwise distance matrix.
"""

from typing import Any, NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu import loops
from dfcm.kernels.cpu.compilation import borrow_arrays, get_kernel, stage
from dfcm.kernels.cpu.dispatch import rescale_weights
from dfcm.kernels.cpu.loops import Stage
from dfcm.kernels.cpu.narrow_layout import NarrowLayout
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
from dfcm.kernels.cpu.simd_math import log2, power
from dfcm.kernels.cpu.tile import (
    WEIGHT,
    KernelModel,
    TileBuffers,
    TileConfig,
    TileSize,
    allocate_buffers,
)

# Columns of the per-cluster accumulators: Σw u², Σw u log₂u, Σw uᵐ, Σw uᵐ D; over the hard cluster,
# Σw and Σw |x − c|²; and over all rows, Σw.
(
    SQUARED_MEMBERSHIPS,
    ENTROPY,
    MASS,
    SCATTER,
    HARD_MASS,
    HARD_SCATTER,
    TOTAL_WEIGHT,
    ACCUMULATOR_COUNT,
) = range(8)


class HardClusterMoments(NamedTuple):
    means: Array
    variances: Array  # inf for an empty cluster
    sizes: Array


@stage
def _accumulate_fuzzy_sums(
    distances: Array,
    memberships: Array,
    row_state: Array,
    ranking: Array,
    m: float,
    size: TileSize,
    out: Array,
) -> None:
    """Add the fuzzy sums to `out`. Overwrites `memberships` with the one-hot labels × weights."""
    for j in range(size.k):
        squares = entropy = mass = scatter = hard_mass = total_weight = broadcast(row_state, 0)
        for i in range(0, size.width, count_lanes(row_state)):
            u, weight = load(memberships, j, i), load(row_state, WEIGHT, i)
            fuzzy_weight = weight * (u * u if m == 2 else power(u, m))
            hard_weight = where(load(ranking, 0, i) == j, weight, 0)
            squares += weight * u * u
            entropy += weight * u * log2(u)
            mass += fuzzy_weight
            scatter += fuzzy_weight * load(distances, j, i)
            hard_mass += hard_weight
            total_weight += weight
            store(memberships, j, i, hard_weight)
        out[j, SQUARED_MEMBERSHIPS] += reduce_sum(squares)
        out[j, ENTROPY] += reduce_sum(entropy)
        out[j, MASS] += reduce_sum(mass)
        out[j, SCATTER] += reduce_sum(scatter)
        out[j, HARD_MASS] += reduce_sum(hard_mass)
        out[j, TOTAL_WEIGHT] += reduce_sum(total_weight)


@stage
def _accumulate_silhouettes(
    mean_distances: Array,
    memberships: Array,
    row_state: Array,
    ranking: Array,
    hard_table: Array,
    size: TileSize,
    out: Array,
) -> None:
    """Add Σ w·margin·silhouette and Σ w·margin. `hard_table` holds means, variances and sizes."""
    for i in range(0, size.width, count_lanes(row_state)):
        label, weight = load(ranking, 0, i), load(row_state, WEIGHT, i)
        intra = count = top = second = broadcast(row_state, 0)
        inter = broadcast(row_state, np.inf)
        for j in range(size.k):
            mean_distance = load(mean_distances, j, i) + load_scalar(hard_table, j, size.d)
            intra = where(label == j, mean_distance, intra)
            count = where(label == j, load_scalar(hard_table, j, size.d + 1), count)
            inter = where(label == j, inter, minimum(mean_distance, inter))
            second = maximum(second, minimum(top, load(memberships, j, i)))
            top = maximum(top, load(memberships, j, i))
        # The cluster's size without this row.
        remaining = count - minimum(weight, load_scalar(hard_table, 0, size.d + 2))
        intra = intra * count / remaining
        score = where(remaining > count * 1e-6, (inter - intra) / maximum(intra, inter), 0)
        margin = where(label < size.k, weight * (top - second), 0)
        out[0, 0] += reduce_sum(where(score == score, score * margin, 0))
        out[0, 1] += reduce_sum(margin)


def _build_validity_loop(
    load_tile: Stage,
    compute_distances: Stage,
    compute_memberships: Stage,
    euclidean_distances: Stage,
    euclidean_sums: Stage,
) -> Stage:
    def accumulate_validity(
        rows: Any,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        model: KernelModel,
        is_second_pass: bool,
        hard_table: Array,
        ranking: Array,
        accumulators: Array,
        sums: Array,
    ) -> bool:
        rows, config, tile, model, hard_table = borrow_arrays(
            (rows, config, tile, model, hard_table)
        )
        points, row_state, distances, memberships, _ = tile
        cluster_table, parameters, k, candidate_count = model
        for start in range(0, config.n, config.tile_rows):
            size = load_tile(rows, config, start, tile, k, candidate_count)
            if not size.in_range:
                return False
            loops.compute_all_distances(compute_distances, tile, cluster_table, size)
            compute_memberships(
                distances, row_state, cluster_table, parameters, size, k < 0, memberships
            )
            loops.rank_clusters(distances, size, ranking)
            if not is_second_pass:
                _accumulate_fuzzy_sums(
                    distances, memberships, row_state, ranking, parameters[0], size, accumulators
                )
                euclidean_sums(points, memberships, cluster_table, size, sums)
            euclidean_distances(points, row_state, hard_table, size, distances)
            if is_second_pass:
                _accumulate_silhouettes(
                    distances, memberships, row_state, ranking, hard_table, size, accumulators
                )
                continue
            for j in range(k):
                scatter = broadcast(row_state, 0)
                for i in range(0, size.width, count_lanes(row_state)):
                    scatter += load(memberships, j, i) * load(distances, j, i)
                accumulators[j, HARD_SCATTER] += reduce_sum(scatter)
        return True

    return accumulate_validity


def compute_validity_sums(
    clusters: Clusters, hard: HardClusterMoments | None, rows: Any, weights: Array | None
) -> Array:
    """If `hard` is None: each cluster's accumulators, then its hard numerators and denominators.

    Otherwise: the numerator and the denominator of the fuzzy silhouette.
    """
    k, d, is_second_pass = clusters.k, clusters.d, hard is not None
    column_count = 2 * d if clusters.transform.partial else d + 1
    weights, weight_scale = rescale_weights(weights)
    hard_table = np.zeros((k, d + 3))
    hard_table[:, :d] = clusters.centers if hard is None else hard.means
    if hard is not None:
        hard_table[:, d], hard_table[:, d + 1] = hard.variances, hard.sizes / weight_scale
        hard_table[0, d + 2] = min(1 / weight_scale, 1e30)  # a weight of 1, rescaled

    def sum_in_layout(
        rows: Any, layout: NarrowLayout, tile: TileBuffers, model: KernelModel
    ) -> Array:
        stages = (
            *clusters.get_stages(layout)[:3],
            layout.compute_distances,
            layout.accumulate_sums,
        )
        accumulators, sums = np.zeros((k, ACCUMULATOR_COUNT)), layout.allocate_sums(k, column_count)
        (ranking,) = allocate_buffers(layout.dtype, layout.get_tile_rows(k), 3)
        loop = get_kernel(_build_validity_loop, layout.dtype, *stages)
        buffers = (layout.pack_cluster_table(hard_table), ranking, accumulators, sums)
        layout.run_loop(loop, rows, weights, k, tile, model, is_second_pass, *buffers)
        if is_second_pass:
            return weight_scale * accumulators[0, :2]
        return weight_scale * np.hstack([accumulators, layout.read_sums(sums, k, column_count)])

    return clusters.run_on_tiles(rows, sum_in_layout)
