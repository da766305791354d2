"""Entropy-regularized c-means (Miyamoto and Mukaidono, 1997): J = Σ w u (D + T ln u)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.errors import require_number
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import load_scalar
from dfcm.kernels.cpu.tile import TileSize
from dfcm.variants.base import FCM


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
    stages.compute_softmax_memberships(
        distances, row_state, load_scalar(cluster_table, 0, size.d), size, is_fitting, memberships
    )


@dataclass(frozen=True)
class Entropy(FCM):
    """Memberships u ∝ exp(−D / temperature), and centers weighted by u.

    Parameters
    ----------
    temperature : float, optional
        Positive, or InputError is raised. The default is m − 1 times the mean squared distance to
        the nearest center: about as fuzzy as plain FCM, and lowered with m if centers would merge.
    """

    temperature: float | None = None

    name = "entropy"
    compute_memberships = staticmethod(compute_memberships)

    def __post_init__(self) -> None:
        if self.temperature is not None:
            require_number("temperature", self.temperature, 0, exclusive=True)

    def count_extra_columns(self, d: int) -> int:
        return 1

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """The temperature, repeated for each cluster."""
        if self.temperature is not None:
            return np.full((fcm_clusters.k, 1), self.temperature / fcm_clusters.transform.unit**2)
        nearest = fcm_clusters.evaluate_rows(points, "ranking").ranking[1]
        temperature = (fcm_clusters.m - 1) * np.average(nearest, weights=weights)
        return np.full((fcm_clusters.k, 1), temperature)

    def compute_objective(self, cost: float, weight: float, clusters: Clusters) -> float:
        return cost - weight * float(clusters.state[0, -1]) * math.log(clusters.k)

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        return {"temperature_": float(state[0, -1]) * transform.unit**2}
