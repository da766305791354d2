"""Fuzzy c-medians: J = Σ w uᵐ ‖x − c‖₁, whose centers are weighted medians.

Medians cannot be computed from sums. So the fit applies Huber smoothing to each |x − c| within a
small width, and takes Weiszfeld steps, which converge to within that width of the medians.
Memberships and the objective use the exact distance.

With p = w uᵐ, a cluster's sums are c Σ p plus the negative gradient, then Σ p, then each feature's
curvature for an upward and for a downward step. Rows that a step moves away from add no curvature,
so a center does not stall at a value that many rows share.
"""

from dataclasses import dataclass

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import (
    absolute,
    broadcast,
    count_lanes,
    load,
    load_scalar,
    maximum,
    reduce_sum,
    sqrt,
    store,
    where,
)
from dfcm.kernels.cpu.tile import COST, SMOOTHING, TileSize
from dfcm.kernels.kmeans_plus_plus import select_seed_rows
from dfcm.variants.base import FCM

_SMOOTHING_FRACTION = 2e-3  # the smoothing width, as a fraction of a typical |x − c|
_COST_SCALE = 3 / _SMOOTHING_FRACTION  # in widths: gives J about the curvature of a sum of squares
_SAMPLE_SMOOTHING = 50  # in widths, for the variant that is solved on the sample
_PROBE_ROWS, _MAX_TIES = 8192, 12  # a value with more ties among these rows is a true kink


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """Store k squared L1 distances, then k smoothed ones scaled to the magnitude of a square."""
    unit, d = load_scalar(cluster_table, 0, size.d) * _COST_SCALE, size.d
    for i in range(0, size.width, count_lanes(points)):
        for j in range(size.k):
            exact = smoothing = broadcast(points, 0)
            for f in range(size.d):
                diff = absolute(load(points, f, i) - load_scalar(cluster_table, j, f))
                a = load_scalar(cluster_table, 0, 2 * d + 1 + f)
                inside = maximum(a - diff * load_scalar(cluster_table, 0, 3 * d + 1 + f), 0)
                exact += diff
                smoothing += inside * inside
            store(distances, j, i, exact * exact)
            store(distances, size.k + j, i, (exact + smoothing) * unit)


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
    for j in range(size.k):
        for i in range(0, size.width, count_lanes(row_state)):
            distance = sqrt(load(distances, j, i))
            store(memberships, j, i, distance * load_scalar(cluster_table, 0, size.d) * _COST_SCALE)
    stages.compute_memberships(
        memberships, row_state, cluster_table, parameters, size, is_fitting, memberships
    )
    if is_fitting:
        for i in range(0, size.width, count_lanes(row_state)):
            store(row_state, SMOOTHING, i, load(row_state, COST, i))
        stages.compute_memberships(
            distances[size.k :], row_state, cluster_table, parameters, size, is_fitting, memberships
        )
        for i in range(0, size.width, count_lanes(row_state)):
            exact, smoothed = load(row_state, SMOOTHING, i), load(row_state, COST, i)
            store(row_state, COST, i, exact)
            store(row_state, SMOOTHING, i, smoothed - exact)


@stage
def accumulate_sums(
    points: Array, memberships: Array, cluster_table: Array, size: TileSize, sums: Array
) -> None:
    unit, d = load_scalar(cluster_table, 0, size.d) * _COST_SCALE / 2, size.d
    for j in range(size.k):
        mass = broadcast(points, 0)
        for i in range(0, size.width, count_lanes(points)):
            mass += load(memberships, j, i)
        sums[j, d] += reduce_sum(mass)
        for f in range(d):
            smoothing_width = load_scalar(cluster_table, 0, d + 1 + f)
            signs = up = down = broadcast(points, 0)
            for i in range(0, size.width, count_lanes(points)):
                diff = load(points, f, i) - load_scalar(cluster_table, j, f)
                weight = load(memberships, j, i) / maximum(absolute(diff), smoothing_width)
                signs += weight * diff
                up += where(diff < -smoothing_width, 0, weight)
                down += where(diff > smoothing_width, 0, weight)
            sums[j, f] += (
                reduce_sum(mass) * load_scalar(cluster_table, j, f) + reduce_sum(signs) * unit
            )
            sums[j, d + 1 + f] += reduce_sum(up) * unit
            sums[j, 2 * d + 1 + f] += reduce_sum(down) * unit


@dataclass(frozen=True)
class Manhattan(FCM):
    """The variant that `metric="manhattan"` selects in place of plain FCM."""

    name = "manhattan"
    compute_distances = staticmethod(compute_distances)
    compute_memberships = staticmethod(compute_memberships)
    accumulate_sums = staticmethod(accumulate_sums)
    distances_per_cluster = 2
    is_nonsmooth = True
    has_custom_distance = True  # so it has its own hard start, and Anderson acceleration
    incompatible_parameters = {  # noqa: RUF012
        ("missing", "partial"): "its distance is taken over every feature of a row",
    }

    def count_extra_columns(self, d: int) -> int:
        return 1

    def count_sum_columns(self, d: int, partial: bool) -> int:
        return 3 * d + 1

    def create_sample_variant(self, points: Array, is_complete: bool) -> FCM:
        """Smooth more on a sample: its kinks are not the data's, except at heavily tied values."""
        ordered = np.sort(points[:: len(points) // _PROBE_ROWS + 1].T)
        is_tied = (ordered[:, _MAX_TIES:] == ordered[:, :-_MAX_TIES]).any(axis=1) & (
            not is_complete
        )
        return _Blurred(tuple(np.where(is_tied, 1.0, _SAMPLE_SMOOTHING).tolist()))

    def get_smoothing_widths(self, min_width: float) -> Array | float:
        return min_width

    def build_cluster_table(self, state: Array, d: int) -> Array:
        """The state, then each feature's width, a and b, where smoothing adds (a − b |x − c|)²."""
        cluster_table = np.empty((len(state), 4 * d + 1))
        cluster_table[:, : d + 1] = state
        cluster_table[:, d + 1 : 2 * d + 1] = widths = self.get_smoothing_widths(state[0, d])
        cluster_table[:, 2 * d + 1 : 3 * d + 1] = heights = (widths / 2) ** 0.5
        cluster_table[:, 3 * d + 1 :] = 0.5 / heights
        return cluster_table

    def create_initial_partitions(self, points: Array, weights: Array, k: int) -> list[Array]:
        """Seed by L1 distance, because squared distances would place centers on outliers."""

        def compute_costs(indices: Array) -> Array:
            state = np.column_stack([points[indices], np.ones(len(indices))])
            clusters = Clusters(self, AffineTransform.create_identity(points.shape[1]), 1.0, state)
            return np.sqrt(clusters.evaluate_rows(points, "distances").distances)

        seeds = [
            select_seed_rows(weights, k, compute_costs, np.random.default_rng(seed))
            for seed in range(3)
        ]
        return [compute_costs(indices).argmin(axis=0) for indices in seeds]

    def initialize_extra_state(
        self, fcm_clusters: Clusters, points: Array, weights: Array
    ) -> Array:
        """The smoothing width, repeated for each cluster."""
        nearest = fcm_clusters.evaluate_rows(points, "ranking").ranking[1]
        typical = np.quantile(nearest, 0.5, weights=weights, method="inverted_cdf")
        typical = max(typical, 1e-6 * np.average(nearest, weights=weights), 1e-18)
        return np.full((fcm_clusters.k, 1), _SMOOTHING_FRACTION * np.sqrt(typical / fcm_clusters.d))

    def update_state(self, sums: Array, state: Array, transform: AffineTransform) -> Array:
        d, updated = len(transform.origin), state.copy()
        descent = sums[:, :d] - sums[:, d : d + 1] * state[:, :d]
        curvature = np.where(descent > 0, sums[:, d + 1 : 2 * d + 1], sums[:, 2 * d + 1 :])
        updated[:, :d] += np.divide(
            descent, curvature, out=np.zeros_like(descent), where=curvature > 0
        )
        return updated

    def compute_objective(self, cost: float, weight: float, clusters: Clusters) -> float:
        return cost / (float(clusters.state[0, -1]) * _COST_SCALE * clusters.transform.unit)


@dataclass(frozen=True)
class _Blurred(Manhattan):
    """Wider smoothing, so that a small sample has a smooth objective and converges quickly."""

    widths: tuple[float, ...] = ()

    def get_smoothing_widths(self, min_width: float) -> Array | float:
        return min_width * np.array(self.widths)
