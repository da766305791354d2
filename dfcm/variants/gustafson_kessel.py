"""Gustafson-Kessel, and the base class of the variants whose clusters have a covariance."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.errors import require_number
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import VECTOR_REGISTERS, stage
from dfcm.kernels.cpu.simd import (
    GROUP,
    add_dot_products,
    broadcast,
    count_lanes,
    load,
    load_scalar,
    store,
)
from dfcm.kernels.cpu.tile import TileSize
from dfcm.variants.base import FCM


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """|Lᵀ(x − c)|², where L Lᵀ is the norm matrix and the table holds Lᵀ after the center."""
    d = size.d
    for i in range(0, size.width, count_lanes(points)):
        for j in range(size.k):
            distance = broadcast(points, 0)
            for a in range(d):
                projection = broadcast(points, 0)
                for b in range(a, d):
                    offset = load(points, b, i) - load_scalar(cluster_table, j, b)
                    projection += offset * load_scalar(cluster_table, j, d + a * d + b)
                distance += projection * projection
            store(distances, j, i, distance)


@stage
def accumulate_sums(
    points: Array, memberships: Array, cluster_table: Array, size: TileSize, sums: Array
) -> None:
    """Also sum the second moments about each center. Raw second moments would cancel."""
    d, width = size.d, size.width
    offsets, weighted_offsets = points[d + 1 :], points[2 * d + 1 :]
    for f in range(VECTOR_REGISTERS):  # `add_products` reads these and adds them to the moments
        for i in range(0, width, count_lanes(points)):
            store(offsets, f, i, 0)
    stages.add_products(memberships, size.k, points, d + 1, width, sums)
    products = np.zeros((d + GROUP, d + GROUP))
    for j in range(size.k):
        for f in range(d):
            for i in range(0, width, count_lanes(points)):
                offset = load(points, f, i) - load_scalar(cluster_table, j, f)
                store(offsets, f, i, offset)
                store(weighted_offsets, f, i, offset * load(memberships, j, i))
        for a in range(0, d, GROUP):
            for b in range(a, d, VECTOR_REGISTERS):
                add_dot_products(weighted_offsets, a, offsets, b, 0, width, products)
        column = d + 1
        for a in range(d):
            for b in range(a, d):
                sums[j, column] += products[a, b]
                products[a, b] = 0
                column += 1


@functools.cache
def _get_pair_indices(d: int) -> Array:
    """(d, d): the index of each feature pair's product among the second moments in `sums`."""
    indices, (a, b) = np.empty((d, d), np.intp), np.triu_indices(d)
    indices[a, b] = indices[b, a] = np.arange(len(a))
    return indices


def _get_second_moments(sums: Array, d: int) -> Array:
    return sums[:, d + 1 + _get_pair_indices(d)]


def _recenter_moments(sums: Array, old_centers: Array, new_centers: Array) -> Array:
    """(k, d, d): the second moments about `new_centers`, from `sums` taken at `old_centers`."""
    d, shifts = old_centers.shape[1], new_centers - old_centers
    residuals = sums[:, :d] - sums[:, d, None] * (old_centers + shifts / 2)
    cross_terms = residuals[:, None] * shifts[..., None]
    return _get_second_moments(sums, d) - (cross_terms + cross_terms.mT)


def get_covariances(state: Array, d: int) -> Array:
    return state[:, d : d + d * d].reshape(-1, d, d)


def compute_norm_factors(axes: Array, eigenvalues: Array) -> Array:
    """The flattened Lᵀ of the norm matrices with eigenvectors `axes` and these `eigenvalues`."""
    return np.reshape(np.linalg.qr((axes * np.sqrt(eigenvalues)[:, None]).mT, "r"), (len(axes), -1))


@dataclass(frozen=True)
class Shaped(FCM):
    compute_distances = staticmethod(compute_distances)
    accumulate_sums = staticmethod(accumulate_sums)
    has_custom_distance = has_covariances = True
    needs_float64 = True  # covariances may be ill-conditioned
    sums_version = 2  # version 1 had raw second moments
    incompatible_parameters = {  # noqa: RUF012
        ("missing", "partial"): "a covariance distance needs every feature of a row",
        ("metric", "cosine"): "each cluster learns its own distance",
        ("scale", "row"): "standardised rows lie in a plane, so every covariance is singular",
    }

    def count_extra_columns(self, d: int) -> int:
        return d * d

    def count_sum_columns(self, d: int, partial: bool) -> int:
        return d + 1 + d * (d + 1) // 2

    def create_seeding_views(self, points: Array, weights: Array) -> list[Array]:
        """Parallel elongated clusters separate in the whitened data, or along one of its axes."""
        centered = points - np.average(points, axis=0, weights=weights)
        values, axes = np.linalg.eigh((centered.T * weights) @ centered)
        nonzero = values > values[-1] * 1e-10  # the others are rounding error
        whitened = centered @ (axes[:, nonzero] / np.sqrt(values[nonzero] / weights.sum()))
        minor_axes = [whitened[:, [axis]] for axis in range(min(whitened.shape[1], 3))]
        return [whitened, *minor_axes] if nonzero.sum() > 1 else []

    def embed_clusters(self, state: Array, d: int) -> Array:
        """Clusters that cross may share a center, so the covariances' square roots count too."""
        values, axes = np.linalg.eigh(get_covariances(state, d))
        square_roots = (axes * np.sqrt(np.maximum(values, 0))[:, None]) @ axes.mT
        return np.hstack([state[:, :d], square_roots.reshape(-1, d * d)])

    def update_state(self, sums: Array, state: Array, transform: AffineTransform) -> Array:
        d, updated = len(transform.origin), super().update_state(sums, state, transform)
        has_mass = sums[:, d] > 0
        moments = _recenter_moments(sums[has_mass], state[has_mass, :d], updated[has_mass, :d])
        updated[has_mass, d : d + d * d] = moments.reshape(-1, d * d) / sums[has_mass, d, None]
        return updated

    def recenter_sums(self, sums: Array, old_centers: Array, new_centers: Array) -> Array:
        d, recentered = old_centers.shape[1], sums.copy()
        moments = _recenter_moments(sums, old_centers, new_centers)
        recentered[:, d + 1 + _get_pair_indices(d)] = moments
        return recentered

    def compute_upper_bound(self, sums: Array, state: Array, transform: AffineTransform) -> float:
        d = len(transform.origin)
        norm = self.build_cluster_table(state, d)[:, d : d + d * d].reshape(-1, d, d)
        return float((norm.mT @ norm * _get_second_moments(sums, d)).sum())

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        d = len(transform.origin)
        scale = np.outer(transform.factor, transform.factor)
        return {"covariances_": get_covariances(state, d) / scale}


@dataclass(frozen=True)
class GustafsonKessel(Shaped):
    """Elongated clusters of equal volume.

    Parameters
    ----------
    max_condition : float, default 1e10
        The cap on each covariance's condition number. InputError is raised if it is below 1.
    """

    max_condition: float = 1e10

    name = "gustafson-kessel"

    def __post_init__(self) -> None:
        require_number("max_condition", self.max_condition, 1)

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """Spherical covariances, so that the first memberships equal those of plain FCM."""
        return np.tile(1e-3 * np.eye(fcm_clusters.d).ravel(), (fcm_clusters.k, 1))

    def build_cluster_table(self, state: Array, d: int) -> Array:
        values, axes = np.linalg.eigh(get_covariances(state, d))
        values = np.maximum(values, np.maximum(values[:, -1:] / self.max_condition, 1e-28))
        volumes = np.exp(np.log(values).mean(axis=1, keepdims=True))
        return np.hstack([state[:, :d], compute_norm_factors(axes, volumes / values)])
