"""Plain fuzzy c-means, and the hooks that a variant overrides.

A `state` has one row per cluster: its center, then the variant's extra columns.
`sums` has one row per cluster: numerators, denominators, then variant-specific sums.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters

# An override under an old name would be ignored silently, so `FCM.__init_subclass__` rejects it.
_RENAMED_HOOKS = {
    "measure": "compute_distances",
    "weigh": "compute_memberships",
    "gather": "accumulate_sums",
    "outputs": "output_names",
    "distance_lines": "distances_per_cluster",
    "has_own_distance": "has_custom_distance",
    "has_shapes": "has_covariances",
    "carries_constant": "has_auxiliary_feature",
    "has_corners": "is_nonsmooth",
    "refuses": "incompatible_parameters",
    "adapt_space": "adapt_transform",
    "stand_in": "create_sample_variant",
    "options": "get_kernel_parameters",
    "extra_columns": "count_extra_columns",
    "sum_columns": "count_sum_columns",
    "inliers": "select_inliers",
    "views": "create_seeding_views",
    "partitions": "create_initial_partitions",
    "start": "initialize_extra_state",
    "positions": "embed_clusters",
    "table": "build_cluster_table",
    "update": "update_state",
    "bound": "compute_upper_bound",
    "objective": "compute_objective",
    "attributes": "get_fitted_attributes",
}


def get_denominators(sums: Array, transform: AffineTransform) -> Array:
    """The denominator columns of `sums`: (k, 1), or (k, d) for partial distances."""
    d = len(transform.origin)
    return sums[:, d : 2 * d if transform.partial else d + 1]


@dataclass(frozen=True)
class FCM:
    """Bezdek's fuzzy c-means, and the base class of all variants.

    A subclass is a frozen dataclass whose fields are its parameters.
    """

    name: ClassVar[str] = "fcm"
    compute_distances: ClassVar[Callable[..., None]] = staticmethod(stages.compute_distances)
    compute_memberships: ClassVar[Callable[..., None]] = staticmethod(stages.compute_memberships)
    accumulate_sums: ClassVar[Callable[..., None]] = staticmethod(stages.accumulate_sums)
    output_names: ClassVar[tuple[str, ...]] = ("membership",)  # each has k values per row
    distances_per_cluster: ClassVar[int] = 1  # filled by `compute_distances`
    has_noise_cluster: ClassVar[bool] = False  # state column d is its squared distance
    has_custom_distance: ClassVar[bool] = False  # not Euclidean
    has_covariances: ClassVar[bool] = False  # clusters need not be spherical
    has_auxiliary_feature: ClassVar[bool] = False  # a per-row term, last and never centered
    needs_float64: ClassVar[bool] = False
    is_nonsmooth: ClassVar[bool] = False  # the objective has a kink at each row
    sums_version: ClassVar[int] = 1  # a checkpoint's passes are replayed only if this matches
    incompatible_parameters: ClassVar[Mapping[tuple[str, str], str]] = {}  # (name, value): reason

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        renames = [f"{old} to {new}" for old, new in _RENAMED_HOOKS.items() if hasattr(cls, old)]
        if renames:
            raise TypeError(
                f"The variant {cls.__qualname__} defines hooks under their old names. "
                f"Rename {', '.join(renames)}."
            )

    def adapt_transform(self, transform: AffineTransform, rows: Array) -> AffineTransform:
        """The transform to fit with, given the one that `scale` implies and raw sample `rows`."""
        return transform

    def create_sample_variant(self, points: Array, is_complete: bool) -> FCM:
        """The variant to solve on the sample `points`. `is_complete` if they are all the rows."""
        return self

    def get_kernel_parameters(self) -> tuple[float, ...]:
        """The numbers that `compute_memberships` receives in `parameters`, after m."""
        return ()

    def count_extra_columns(self, d: int) -> int:
        """The number of state columns after the center."""
        return 0

    def is_valid_extra_state(self, extras: Array, d: int) -> bool:
        """Whether a model file's `extras` can be the state's columns after the center."""
        return bool(extras.shape[1] == self.count_extra_columns(d))

    def count_sum_columns(self, d: int, partial: bool) -> int:
        return 2 * d if partial else d + 1

    def select_inliers(
        self, points: Array, weights: Array, transform: AffineTransform
    ) -> Array | slice:
        """An index of the sample rows that may become initial centers."""
        return slice(None)

    def create_seeding_views(self, points: Array, weights: Array) -> list[Array]:
        """Transformed copies of the sample rows. Each is seeded as an additional start."""
        return []

    def create_initial_partitions(self, points: Array, weights: Array, k: int) -> list[Array]:
        """(n,) label arrays under the variant's distance. Each is an additional start."""
        return []

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """The state's extra columns, given plain clusters fitted to the sample `points`."""
        return np.empty((len(fcm_clusters.state), 0))

    def embed_clusters(self, state: Array, d: int) -> Array:
        """One point per cluster, such that two clusters coincide if their points do."""
        return state[:, :d]

    def build_cluster_table(self, state: Array, d: int) -> Array:
        """Convert `state` to the `cluster_table` that the compiled stages read."""
        return state

    def update_state(self, sums: Array, state: Array, transform: AffineTransform) -> Array:
        """The state that minimizes `compute_upper_bound`. Centers with no mass do not move."""
        d, mass, updated = len(transform.origin), get_denominators(sums, transform), state.copy()
        if transform.cosine:
            mass = np.linalg.norm(sums[:, :d], axis=1, keepdims=True)
        np.divide(sums[:, :d], mass, out=updated[:, :d], where=mass > 0)
        return updated

    def recenter_sums(self, sums: Array, old_centers: Array, new_centers: Array) -> Array:
        """Convert `sums` taken at `old_centers` to those at `new_centers` for the same uᵐ."""
        return sums

    def compute_upper_bound(self, sums: Array, state: Array, transform: AffineTransform) -> float:
        """Σ w uᵐ D at `state`, up to a constant, with the memberships of `sums` held fixed."""
        centers = state[:, : len(transform.origin)]
        twice_numerators = 2 * sums[:, : centers.shape[1]]
        return float(
            (centers * (get_denominators(sums, transform) * centers - twice_numerators)).sum()
        )

    def compute_objective(self, cost: float, weight: float, clusters: Clusters) -> float:
        """J ÷ `transform.unit`², as a linear function of `cost` = Σ w·cost and `weight` = Σ w.

        The solvers monitor `cost`, which is non-negative and has the scale of a squared distance.
        """
        return cost

    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]:
        """Additional fitted attributes for the estimator, in input units."""
        return {}


def create_hard_clusters(centers: Array, transform: AffineTransform) -> Clusters:
    """k-means clusters (m = 1), used for seeding and for Euclidean distances."""
    return Clusters(FCM(), transform, 1.0, np.asarray(centers, np.float64))
