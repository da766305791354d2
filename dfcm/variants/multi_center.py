"""Clusters of any shape, each a union of subclusters. `engine.subclusters` fits them.

With D = (Σ Dₛ^(−1/(m−1)))^(1−m) over a cluster's subclusters s, plain FCM's formulas give the sum
of their memberships, and their objective. So only the distance differs from plain FCM.

A cluster's state is its center, m, its subcluster count, and their offsets from the center, which
are padded with zeros to the largest count.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.errors import InputError, require_number
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import count_lanes, load, store
from dfcm.kernels.cpu.tile import COST, TileSize
from dfcm.variants.base import FCM

MAX_SUBCLUSTERS = 2048  # their overlap is a dense square matrix
_BATCH_SIZE = 16  # subclusters whose distances fit in the spare rows of a tile's buffer


@stage
def _resize_tile(size: TileSize, k: int) -> TileSize:
    row_count, width, _, _, d, partial, in_range, prefetch_plan = size
    return TileSize(row_count, width, k, k, d, partial, in_range, prefetch_plan)


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """D is FCM's cost over the subclusters. It is associative, so it accumulates in batches."""
    start, exponent = 0, np.float64(cluster_table[0, size.d + 1])
    parameters: Any = (1 + 1 / exponent if exponent else 1.0,)
    for j in range(size.k):
        stop, scratch = int(cluster_table[j, size.d]), distances[j:]
        for i in range(0, size.width, count_lanes(points)):
            store(scratch, 0, i, np.inf)
        for first in range(start, stop, _BATCH_SIZE):
            batch = _resize_tile(size, min(_BATCH_SIZE, stop - first))
            stages.compute_distances(points, row_state, cluster_table[first:], batch, scratch[1:])
            terms = _resize_tile(size, batch.k + 1)
            stages.compute_memberships(
                scratch, row_state, cluster_table, parameters, terms, size.k < 0, scratch
            )
            for i in range(0, size.width, count_lanes(points)):
                store(scratch, 0, i, load(row_state, COST, i))
        start = stop


def _unpack_subclusters(state: Array, d: int) -> tuple[Array, Array]:
    """The subclusters' centers, and the ascending indices of their clusters."""
    centers = state[:, None, :d] + state[:, d + 2 :].reshape(len(state), -1, d)
    is_used = np.arange(centers.shape[1]) < state[:, d + 1, None]
    return centers[is_used], np.nonzero(is_used)[0]


def _pack_subclusters(centers: Array, m: float, subcenters: Array, labels: Array) -> Array:
    counts = np.bincount(labels, minlength=len(centers))
    offsets, order = (
        np.zeros((len(centers), counts.max(), centers.shape[1])),
        labels.argsort(stable=True),
    )
    offsets[np.arange(counts.max()) < counts[:, None]] = (subcenters - centers[labels])[order]
    return np.c_[centers, np.full(len(centers), m), counts, offsets.reshape(len(centers), -1)]


@dataclass(frozen=True)
class MultiCenter(FCM):
    """Clusters of any shape: a row's membership is the sum over a cluster's subclusters.

    Where low density does not separate the merged subclusters, the fit is plain FCM, and a note
    says so.

    Parameters
    ----------
    n_subclusters : int, optional
        From `n_clusters` to 2,048, or InputError is raised. The default is 10 for each cluster and
        at least 200, but at most a fifth of the rows.
    """

    n_subclusters: int | None = None

    name = "multi-center"
    compute_distances = staticmethod(compute_distances)
    has_custom_distance = True

    def __post_init__(self) -> None:
        if self.n_subclusters is not None:
            require_number("n_subclusters", self.n_subclusters, 1, integer=True)
            if self.n_subclusters > MAX_SUBCLUSTERS:
                raise InputError(
                    f"n_subclusters must be at most {MAX_SUBCLUSTERS:,}; got {self.n_subclusters}."
                )

    def merge_clusters(self, subclusters: Clusters, labels: Array) -> Clusters:
        """The clusters that `labels` assigns `subclusters` to, each centered on its first one."""
        subcenters, m = subclusters.centers, subclusters.m
        centers = subcenters[np.unique(labels, return_index=True)[1]]
        state = _pack_subclusters(centers, m, subcenters, labels)
        return Clusters(self, subclusters.transform, m, state)

    def is_valid_extra_state(self, extras: Array, d: int) -> bool:
        max_count, remainder = divmod(extras.shape[1] - 2, d)
        if remainder or max_count < 1:
            return False
        return bool((extras[:, 0] >= 1).all() and np.isin(extras[:, 1] - 1, range(max_count)).all())

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        raise InputError(
            "variant='multi-center' cannot be used with select, stability or group_by, which fit "
            "one center for each cluster. Use FuzzyCMeans.fit, or another variant."
        )

    def embed_clusters(self, state: Array, d: int) -> Array:
        """The first subcluster's center, since concentric clusters have the same mean."""
        return state[:, :d] + state[:, d + 2 : 2 * d + 2]

    def build_cluster_table(self, state: Array, d: int) -> Array:
        """A row for each subcluster. Row j also has the end of cluster j's rows, and 1/(m−1)."""
        (subcenters, _), m = _unpack_subclusters(state, d), state[0, d]
        table = np.c_[subcenters, np.zeros((len(subcenters), 2))]
        table[: len(state), d] = state[:, d + 1].cumsum()
        table[:, d + 1] = 1 / (m - 1) if m > 1 else 0
        return table

    def update_state(self, sums: Array, state: Array, transform: AffineTransform) -> Array:
        """Move the centers to the weighted means. The subclusters stay where they are."""
        d = len(transform.origin)
        centers = super().update_state(sums, state, transform)[:, :d]
        return _pack_subclusters(centers, state[0, d], *_unpack_subclusters(state, d))

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        subcenters, labels = _unpack_subclusters(state, len(transform.origin))
        return {"subcluster_centers_": transform.to_input(subcenters), "subcluster_labels_": labels}


def count_subclusters(clusters: Clusters) -> int:
    """Under any other variant, each cluster counts as one."""
    is_multi_center = isinstance(clusters.variant, MultiCenter)
    return int(clusters.state[:, clusters.d + 1].sum()) if is_multi_center else clusters.k
