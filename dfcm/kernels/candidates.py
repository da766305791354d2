"""Candidate lists: each row's nearest centers, and plain FCM's sums over those centers alone."""

from typing import NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels import stages
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.kernels.cpu.candidate_loops import (
    CANDIDATE_COUNT,
    build_candidate_loop,
    build_search_loop,
)
from dfcm.kernels.cpu.compilation import VECTOR_BYTES, get_kernel
from dfcm.kernels.cpu.dispatch import rescale_weights, run_in_narrowest_dtype
from dfcm.kernels.cpu.narrow_layout import NarrowLayout
from dfcm.kernels.cpu.tile import KernelModel, TileBuffers, allocate_buffers
from dfcm.kernels.cpu.wide_layout import WideLayout

LIST_BYTES = 2 * CANDIDATE_COUNT + 8  # per row


class Candidates(NamedTuple):
    indices: Array  # (n, CANDIDATE_COUNT) uint16: the nearest centers, nearest first
    tail: Array  # (n,): the squared distance of one center that is equivalent to all the others


class _CandidateLayout(WideLayout):
    def get_tile_rows(self, k: int) -> int:
        return VECTOR_BYTES // 4  # one vector of rows, which stay in the L1 cache

    def pack_cluster_table(self, cluster_table: Array) -> Array:
        (packed,) = allocate_buffers(self.dtype, self.d, len(cluster_table))
        packed[: len(cluster_table), : self.d] = cluster_table
        return packed


def find_candidates(
    clusters: Clusters, rows: Array, weights: Array | None
) -> tuple[Sums, Candidates]:
    """Return `clusters.compute_sums(rows, weights)`, and the rows' candidate lists."""
    k, d, (weights, weight_scale) = clusters.k, clusters.d, rescale_weights(weights)
    lists = Candidates(np.empty((len(rows), CANDIDATE_COUNT), np.uint16), np.empty(len(rows)))

    def search(rows: Array, layout: NarrowLayout, tile: TileBuffers, model: KernelModel) -> Sums:
        loop = get_kernel(build_search_loop, layout.dtype, *clusters.get_stages(layout))
        values, totals = layout.allocate_sums(k, d + 1), np.zeros(4)
        layout.run_loop(loop, rows, weights, k, tile, model, values, totals, *lists)
        return clusters.create_sums(values[:k, : d + 1], totals, weight_scale)

    return clusters.run_on_tiles(rows, search), lists


def compute_candidate_sums(
    clusters: Clusters, rows: Array, weights: Array | None, lists: Candidates
) -> Sums:
    """The sums over each row's candidates, in the kernel's dtype. The tail affects only u and J."""
    k, d, (weights, weight_scale) = clusters.k, clusters.d, rescale_weights(weights)
    # An unpickled array may be read-only, and the compiled loop accepts only one type.
    indices, tail = (np.broadcast_to(array, array.shape) for array in lists)

    def sum_in_dtype(dtype: np.dtype) -> Sums:
        layout = _CandidateLayout(clusters.transform, dtype)
        loop = get_kernel(build_candidate_loop, dtype, layout.load_tile, stages.compute_memberships)
        model = clusters.get_kernel_model(layout)._replace(
            k=CANDIDATE_COUNT, candidate_count=CANDIDATE_COUNT + 1
        )
        tile = layout.allocate_tile(rows, k, d + 1, CANDIDATE_COUNT + 1)
        (values,), totals = allocate_buffers(dtype, d + 1, k), np.zeros(4)
        layout.run_loop(loop, rows, weights, k, tile, model, values, totals, indices, tail)
        return clusters.create_sums(values[:k, : d + 1], totals, weight_scale)

    return run_in_narrowest_dtype(rows, clusters.transform, sum_in_dtype)
