"""Gath-Geva, or maximum-likelihood FCM: each cluster is a Gaussian with a prior.

With L = −ln(prior · density), it minimizes J = Σ w u (L + (m − 1) ln u). So u ∝ exp(−L / (m − 1)),
as in the paper, and at m=2 J is the mixture's negative log-likelihood.

A state row holds the center, the covariance, the prior, and the variance floor. The stages use L
shifted to be positive and scaled to the magnitude of a squared distance.

The model is equivariant under a change of units. The initialization and the variance floor are not,
so each feature has its own scale in the working space.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from dfcm.array_types import Array
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform, floor_power_of_two
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import count_lanes, load, load_scalar, store
from dfcm.kernels.cpu.tile import TileSize
from dfcm.kernels.kmeans_plus_plus import select_seed_rows
from dfcm.variants import gustafson_kessel
from dfcm.variants.base import create_hard_clusters

_MAX_MERGE_COST = 1 << 30  # pairs of components × d³
_PRIOR, _FLOOR = -2, -1
_FLOOR_FRACTION = 1e-10  # of the initial variance; stops a cluster from collapsing onto one row
_MIN_VARIANCE = 1e-24  # above the squared rounding error of a center
_SCALE = 2 / (_FLOOR_FRACTION * (1 - math.log(_FLOOR_FRACTION)))  # a unit of L ÷ the floor


def _compute_kmeans_labels(points: Array, weights: Array, count: int) -> Array:
    """Labels from a few steps of k-means."""
    generator = np.random.default_rng(count)
    seeds = select_seed_rows(
        weights, count, lambda indices: cdist(points[indices], points, "sqeuclidean"), generator
    )
    clusters = create_hard_clusters(points[seeds], AffineTransform.create_identity(points.shape[1]))
    for _ in range(5):
        clusters = clusters.apply_update(clusters.compute_sums(points, weights))
    return clusters.compute_labels(clusters.evaluate_rows(points, "ranking").ranking)


def _compute_gaussian_costs(moments: Array, ridge: Array) -> Array:
    """The negative log-likelihood of Gaussians, each given as Σ w [x, 1]ᵀ [x, 1]."""
    mass = moments[..., -1, -1]
    regularized = moments + ridge  # keeps a small component's covariance nonsingular
    return mass * (np.linalg.slogdet(regularized / mass[..., None, None])[1] / 2 - np.log(mass))


def _merge_components(points: Array, weights: Array, labels: Array, k: int) -> Array:
    """Repeatedly merge the two components that lose the least likelihood, until `k` remain."""
    d, rows = points.shape[1], np.column_stack([points, np.ones(len(points))])
    labels = np.unique(labels, return_inverse=True)[1]
    masks = [labels == label for label in range(labels.max() + 1)]
    moments = np.array([(rows[mask].T * weights[mask]) @ rows[mask] for mask in masks])
    sums, masses = moments[:, :d, d], moments[:, d, d]
    within = np.maximum(weights @ points**2 - (sums**2).T @ (1 / masses), 0) / len(points)
    ridge = np.diag([*(within + 1e-12 * weights.mean()), 0])
    costs, is_active = _compute_gaussian_costs(moments, ridge), np.ones(len(masks), bool)

    def compute_merge_losses(a: int) -> Array:
        losses = _compute_gaussian_costs(moments + moments[a], ridge) - costs - costs[a]
        return np.where(is_active & (np.arange(len(masks)) != a), losses, np.inf)

    losses = np.array([compute_merge_losses(a) for a in range(len(masks))])
    for _ in range(len(masks) - k):
        a, b = divmod(int(losses.argmin()), len(masks))
        moments[a] += moments[b]
        labels[labels == b] = a
        is_active[b] = False
        costs[a] = _compute_gaussian_costs(moments[a], ridge)
        losses[b] = losses[:, b] = np.inf
        losses[a] = losses[:, a] = compute_merge_losses(a)
    return np.unique(labels, return_inverse=True)[1]


def _create_merged_partitions(points: Array, weights: Array, k: int) -> list[Array]:
    """Partitions into `k` Gaussians, each made by over-clustering and then merging."""
    (n, d), points = points.shape, points - np.average(points, axis=0, weights=weights)
    counts = [
        c for c in (3 * k, 8 * k) if 4 * c * (d + 1) <= n and c * c * (d + 8) ** 3 < _MAX_MERGE_COST
    ]
    partitions = [
        _merge_components(points, weights, _compute_kmeans_labels(points, weights, count), k)
        for count in counts
    ]
    return [labels for labels in partitions if labels.max() == k - 1]


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    gustafson_kessel.compute_distances(points, row_state, cluster_table, size, distances)
    for j in range(size.k):
        for i in range(0, size.width, count_lanes(points)):
            offset = load_scalar(cluster_table, j, size.d * (size.d + 1))
            store(distances, j, i, load(distances, j, i) + offset)


@stage
def compute_memberships(
    distances: Array,
    row_state: Array,
    cluster_table: Array,
    parameters: Array,
    size: TileSize,
    is_fitting: bool,
    memberships: Array,
) -> None:
    temperature = (parameters[0] - 1) * load_scalar(cluster_table, 0, size.d * (size.d + 1) + 1)
    stages.compute_softmax_memberships(
        distances, row_state, temperature, size, is_fitting, memberships
    )


def _get_priors(state: Array) -> Array:
    priors = np.maximum(state[:, _PRIOR], 1e-300)
    return priors / priors.sum()


def _estimate_scales(rows: Array) -> Array:
    """Each feature's within-cluster spread, roughly; 0 for a constant feature.

    For a Gaussian, 20 × the median spacing of 64 quantiles is the standard deviation. Unlike the
    standard deviation, it does not grow with the distance between clusters.
    """
    rows = rows.astype(np.float64)
    spacings = np.diff(np.quantile(rows, np.linspace(0, 1, 65), axis=0), axis=0)
    scales = np.zeros(rows.shape[1])
    for feature in np.flatnonzero(spacings.any(axis=0)):
        spacing, extent = spacings[:, feature], np.ptp(rows[:, feature])
        deviation = extent * np.std(rows[:, feature] / extent)  # the raw squares could underflow
        scales[feature] = min(20 * np.median(spacing[spacing > 0]), deviation)
    return scales


@dataclass(frozen=True)
class GathGeva(gustafson_kessel.Shaped):
    """Clusters of unequal size, shape and density."""

    name = "gath-geva"
    compute_distances = staticmethod(compute_distances)
    compute_memberships = staticmethod(compute_memberships)

    def count_extra_columns(self, d: int) -> int:
        return d * d + 2

    def adapt_transform(self, transform: AffineTransform, rows: Array) -> AffineTransform:
        """Equalize the features' scales. `unit` takes the change of volume, which preserves J."""
        scales = _estimate_scales(rows) * transform.factor
        if not (is_varying := scales > 0).any():
            return transform
        scales[~is_varying] = np.exp(np.log(scales[is_varying]).mean())
        extents = np.abs(rows - transform.origin).max(axis=0) * transform.factor
        scales *= floor_power_of_two((extents / scales).max())
        unit = transform.unit * math.exp(np.log(scales).mean())
        return replace(transform, factor=transform.factor / scales, unit=unit)

    def create_initial_partitions(self, points: Array, weights: Array, k: int) -> list[Array]:
        """k-means splits a large cluster before it finds a small one, so over-cluster and merge."""
        return _create_merged_partitions(points, weights, k)

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """Identical spherical covariances, equal priors, and the variance floor."""
        nearest = fcm_clusters.evaluate_rows(points, "ranking").ranking[1]
        variance = max(np.average(nearest, weights=weights) / fcm_clusters.d, _MIN_VARIANCE)
        floor = max(variance * _FLOOR_FRACTION, _MIN_VARIANCE)
        covariance = variance * np.eye(fcm_clusters.d)
        return np.tile([*covariance.ravel(), 1 / fcm_clusters.k, floor], (fcm_clusters.k, 1))

    def build_cluster_table(self, state: Array, d: int) -> Array:
        """The center, the norm matrix's triangular factor, L at the center, and the scale of L."""
        values, axes = np.linalg.eigh(gustafson_kessel.get_covariances(state, d))
        floor = state[:, [_FLOOR]]
        values, scale = np.maximum(values, floor), floor * _SCALE
        offset = np.log(values / floor).sum(axis=1) / 2 - np.log(_get_priors(state))
        factors = gustafson_kessel.compute_norm_factors(axes, scale / 2 / values)
        return np.hstack([state[:, :d], factors, offset[:, None] * scale, scale])

    def update_state(self, sums: Array, state: Array, transform: AffineTransform) -> Array:
        updated, mass = super().update_state(sums, state, transform), sums[:, len(transform.origin)]
        if mass.any():
            updated[:, _PRIOR] = mass / mass.sum()
        return updated

    def compute_upper_bound(self, sums: Array, state: Array, transform: AffineTransform) -> float:
        d = len(transform.origin)
        offsets = self.build_cluster_table(state, d)[:, -2]
        return super().compute_upper_bound(sums, state, transform) + float(sums[:, d] @ offsets)

    def compute_objective(self, cost: float, weight: float, clusters: Clusters) -> float:
        floor, square = float(clusters.state[0, _FLOOR]), clusters.transform.unit**2
        offset = clusters.d / 2 * math.log(2 * math.pi * floor * square)
        offset -= (clusters.m - 1) * math.log(clusters.k)
        return (cost / (floor * _SCALE) + weight * offset) / square  # J itself has no units

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        return super().get_fitted_attributes(state, transform) | {"priors_": _get_priors(state)}
