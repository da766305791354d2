"""Davé's noise cluster: one more cluster, at the same distance δ from every row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dfcm.array_types import Array, to_dense
from dfcm.errors import require_number
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.variants.base import FCM, create_hard_clusters

_INLIER_FRACTION = 0.8  # at least this fraction of the data is assumed not to be noise
_LANDMARK_COUNT, _MIN_NEIGHBORS = 256, 8  # this many neighboring landmarks form a cluster


def _compute_quantile(values: Array, weights: Array, fraction: float) -> float:
    return float(np.quantile(values, fraction, weights=weights, method="inverted_cdf"))


def _estimate_squared_radius(labels: Array, squares: Array, weights: Array) -> float:
    """The `_INLIER_FRACTION` quantile of `squares`: over all rows, or within a wider cluster."""
    largest = _compute_quantile(squares, weights, _INLIER_FRACTION)
    mass = np.bincount(labels, weights)
    for j in np.flatnonzero(mass >= _MIN_NEIGHBORS / _LANDMARK_COUNT * mass.sum()):
        members, member_weights = squares[labels == j], weights[labels == j]
        # Most of a cluster's rows may be noise, so use only those near its lower quartile.
        is_close = members <= 5**2 * _compute_quantile(members, member_weights, 0.25)
        quantile = _compute_quantile(members[is_close], member_weights[is_close], _INLIER_FRACTION)
        largest = max(largest, quantile / 1.2**2)  # so that similar clusters do not raise it
    return largest


@dataclass(frozen=True)
class Noise(FCM):
    """Rows farther than `delta` from every center get label −1 and barely move the centers.

    Parameters
    ----------
    delta : float, optional
        Positive, or InputError is raised. The default is 2.5 times the distance from a center that
        contains 80% of the rows or, if one cluster is much wider, about twice that for its rows.
    """

    delta: float | None = None

    name = "noise"
    has_noise_cluster = True

    def __post_init__(self) -> None:
        if self.delta is not None:
            require_number("delta", self.delta, 0, exclusive=True)

    def count_extra_columns(self, d: int) -> int:
        return 1

    def select_inliers(self, points: Array, weights: Array, transform: AffineTransform) -> Array:
        """Exclude rows that are unusually far from their second nearest landmark row.

        Rows of a wide cluster remain, because they are much nearer to each other than to the rest.
        """
        cumulative = np.cumsum(weights)
        targets = (np.arange(_LANDMARK_COUNT) + 0.5) * cumulative[-1] / _LANDMARK_COUNT
        indices = np.unique(np.searchsorted(cumulative, targets))
        landmarks = create_hard_clusters(np.nan_to_num(to_dense(points[indices])), transform)
        isolation = landmarks.evaluate_rows(points, "ranking").ranking[2]
        is_inlier = isolation <= 3**2 * _compute_quantile(isolation, weights, _INLIER_FRACTION)
        is_dense, outliers = is_inlier[indices], np.flatnonzero(~is_inlier)
        if is_dense.any() and np.count_nonzero(~is_dense) >= _MIN_NEIGHBORS:
            for span in landmarks.split_rows(len(outliers)):
                squares = landmarks.evaluate_rows(points[outliers[span]], "distances").distances
                partitioned = np.partition(squares[~is_dense], _MIN_NEIGHBORS - 1, axis=0)
                neighbor_squares = partitioned[_MIN_NEIGHBORS - 1]
                is_inlier[outliers[span]] = 3**2 * neighbor_squares < squares[is_dense].min(axis=0)
        return is_inlier

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """δ², repeated for each cluster."""
        if self.delta is not None:
            square = (self.delta / fcm_clusters.transform.unit) ** 2
        else:
            labels, squares, _ = fcm_clusters.evaluate_rows(points, "ranking").ranking
            square = 2.5**2 * _estimate_squared_radius(labels.astype(np.intp), squares, weights)
            if square < 1e-12 * (separation := min(fcm_clusters.compute_min_separation(), 1) ** 2):
                square = separation / 4  # most rows lie on a center
        return np.full((fcm_clusters.k, 1), square)

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        return {"delta_": float(np.sqrt(state[0, -1])) * transform.unit}
