"""Distances and overlap between clusters, without a (k, k) matrix for large k."""

from typing import NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.engine.sampling import Sample
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.variants.base import create_hard_clusters

_MAX_PAIRWISE_CLUSTERS = 128  # up to here, `pdist` is faster than a kernel call
_TINY_FRACTION = 0.05  # of the mean cluster's weight


def project_to_sphere(centers: Array, transform: AffineTransform) -> Array:
    """Return `centers`, normalized to unit length if the metric is cosine."""
    if not transform.cosine:
        return centers
    lengths = np.linalg.norm(centers, axis=1, keepdims=True)
    return centers / np.where(lengths > 0, lengths, 1)


def compute_min_separation(clusters: Clusters) -> float:
    """Return the distance between the two most similar clusters."""
    if clusters.k <= _MAX_PAIRWISE_CLUSTERS:
        return clusters.compute_min_separation()
    positions = clusters.variant.embed_clusters(clusters.state, clusters.d)
    hard = create_hard_clusters(positions, AffineTransform.create_identity(positions.shape[1]))
    return float(np.sqrt(hard.evaluate_rows(positions, "ranking").ranking[2].min()))


def find_neighbor_clusters(
    clusters: Clusters, indices: Array, count: int, dtype: np.dtype
) -> Array:
    """Return the `count` nearest other clusters of each of `indices`, unordered, one row each."""
    centers, neighbors = clusters.centers.astype(dtype), np.empty((len(indices), count), np.intp)
    for start in range(0, len(indices), _MAX_PAIRWISE_CLUSTERS):
        batch = indices[start : start + _MAX_PAIRWISE_CLUSTERS]
        distances = (
            clusters.with_state(clusters.state[batch]).evaluate_rows(centers, "distances").distances
        )
        distances[np.arange(len(batch)), batch] = np.inf
        nearest = distances.argmin(axis=1)[:, None] if count == 1 else distances.argpartition(count)
        neighbors[start : start + _MAX_PAIRWISE_CLUSTERS] = nearest[:, :count]
    return neighbors


def find_tiny_clusters(sizes: Array) -> Array:
    """Return a mask of the clusters whose weight is so low that they may hold only outliers."""
    return sizes < _TINY_FRACTION * sizes.mean()


class ClusterSeparation(NamedTuple):
    labels: Array
    sizes: Array  # each cluster's weight
    boundary_fractions: Array  # the fraction of it that is almost as near to another cluster


def measure_separation(sample: Sample, hard: Clusters) -> ClusterSeparation:
    nearest, first, second = sample.rank_clusters(hard)
    sizes = np.bincount(labels := nearest.astype(np.intp), sample.weights, hard.k)
    boundary_weights = np.bincount(labels, sample.weights * (first > 0.75 * second), hard.k)
    fractions = np.divide(boundary_weights, sizes, out=np.ones(hard.k), where=sizes > 0)
    return ClusterSeparation(labels, sizes, fractions)
