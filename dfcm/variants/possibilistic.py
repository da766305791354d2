"""Possibilistic fuzzy c-means (Pal, Pal, Keller and Bezdek, 2005)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.errors import require_number
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import count_lanes, load, load_scalar, store
from dfcm.kernels.cpu.simd_math import power
from dfcm.kernels.cpu.tile import COST, WEIGHT, TileSize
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
    """Store w·(a uᵐ + b t^η) if `is_fitting`, else the memberships and then the typicalities t."""
    stages.compute_memberships(
        distances, row_state, cluster_table, parameters, size, is_fitting, memberships
    )
    a, b, eta = parameters[1], parameters[2], parameters[3]
    for i in range(0, size.width, count_lanes(distances)):
        cost, weight = load(row_state, COST, i) * a, load(row_state, WEIGHT, i)
        for j in range(size.k):
            distance = load(distances, j, i) * b
            ratio = distance * (1 / load_scalar(cluster_table, j, size.d))
            t = 1 / (1 + (ratio if eta == 2 else power(ratio, 1 / (eta - 1))))
            t_power = t if eta == 2 else power(t, eta - 1)
            cost += distance * t_power  # equals b t^η D + γ (1 − t)^η at this t
            if is_fitting:
                store(memberships, j, i, load(memberships, j, i) * a + t_power * t * weight * b)
            else:
                store(memberships, size.k + j, i, t)
        store(row_state, COST, i, cost)


@dataclass(frozen=True)
class Possibilistic(FCM):
    """Adds each row's typicality t = 1 / (1 + (b D / γ)^(1/(η−1))), which is low for outliers.

    Parameters
    ----------
    a, b, eta : float, default 1.0, 1.0, 2.0
        Centers weight rows by a·uᵐ + b·t^η. InputError is raised unless a ≥ 0, b > 0 and eta > 1.
    gamma : float, optional
        Positive. The default is each cluster's uᵐ-weighted mean squared distance under plain FCM.
    """

    a: float = 1.0
    b: float = 1.0
    eta: float = 2.0
    gamma: float | None = None

    name = "possibilistic"
    compute_memberships = staticmethod(compute_memberships)
    output_names = ("membership", "typicality")

    def __post_init__(self) -> None:
        require_number("a", self.a, 0)
        require_number("b", self.b, 0, exclusive=True)
        require_number("eta", self.eta, 1, exclusive=True)
        if self.gamma is not None:
            require_number("gamma", self.gamma, 0, exclusive=True)

    def get_kernel_parameters(self) -> tuple[float, ...]:
        return self.a, self.b, self.eta

    def count_extra_columns(self, d: int) -> int:
        return 1

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """Each cluster's γ."""
        if self.gamma is not None:
            return np.full((fcm_clusters.k, 1), self.gamma / fcm_clusters.transform.unit**2)
        mass, scatter = np.zeros((2, fcm_clusters.k))
        for span in fcm_clusters.split_rows(len(points)):
            evaluation = fcm_clusters.evaluate_rows(points[span], "distances", "memberships")
            fuzzy_weights = evaluation.memberships**fcm_clusters.m * weights[span]
            mass += fuzzy_weights.sum(axis=1)
            scatter += (fuzzy_weights * evaluation.distances).sum(axis=1)
        return np.maximum(scatter / np.where(mass > 0, mass, 1), 1e-24)[:, None]

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        return {"gamma_": state[:, -1] * transform.unit**2}
