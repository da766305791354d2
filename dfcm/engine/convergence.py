"""A solver's evaluations and result, and the criteria that stop it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.engine import cost_model
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.variants.base import get_denominators

STALL_WINDOW = 3  # evaluations over which a stall is detected
_PLATEAU_CURVATURE = 0.01  # relative to the curvature of an isolated cluster
_MAX_SLOPE = 1000  # the largest relative decrease per moving cluster, as a multiple of `tol`
_MIN_SLOPE_RATIOS = {1: 0.03, 2: 0.15}  # of one decrease to the one before, by `slope_window`


class Evaluation(NamedTuple):
    """Clusters, and the sums of some rows evaluated at them."""

    clusters: Clusters
    sums: Sums

    @property
    def mass(self) -> Array:
        """The update's denominators: (k, 1), or (k, d) for partial distances."""
        return get_denominators(self.sums.values, self.clusters.transform)

    @property
    def center_weights(self) -> Array:
        """The weights that multiply the updated centers to give the numerators."""
        if self.clusters.transform.cosine:
            return np.linalg.norm(self.sums.values[:, : self.clusters.d], axis=1, keepdims=True)
        return np.array(self.mass)

    @property
    def spread(self) -> float:
        """The weighted root-mean-square distance from a row to its center."""
        total = self.mass.sum(axis=0).max()
        return math.sqrt(max(self.sums.surrogate, 0) / total) if total > 0 else 0.0

    @property
    def gradient(self) -> Array:
        """(k, d): half the surrogate's gradient; for cosine, its part tangent to the sphere."""
        centers, numerators = self.clusters.centers, self.sums.values[:, : self.clusters.d]
        if self.clusters.transform.cosine:
            return centers * (centers * numerators).sum(axis=1, keepdims=True) - numerators
        return self.mass * centers - numerators

    def compute_step_lengths(self, state: Array) -> Array:
        """Return the (k,) distances from each center to its position in `state`."""
        steps = state[:, : self.clusters.d] - self.clusters.centers
        return np.sqrt(np.vecdot(steps, steps))

    def extrapolate_to(self, state: Array) -> Evaluation:
        """Predict the evaluation at `state`, where the gradient is taken to fall linearly to 0."""
        clusters, sums = self.clusters.with_state(state), self.sums
        decrease = abs(float(np.vdot(self.gradient, clusters.centers - self.clusters.centers)))
        objective, surrogate = sums.objective - decrease, sums.surrogate - decrease
        return Evaluation(clusters, replace(sums, objective=objective, surrogate=surrogate))

    def create_corrected_evaluator(
        self, estimated: Sums, damping: float
    ) -> Callable[[Clusters, Sums], Evaluation]:
        """Return the map from c and S(c) to S(c) + (1 + `damping`) F(c₀) − S(c₀).

        This evaluation is F(c₀). S is a cheaper estimate of F, and `estimated` is S(c₀).
        """
        anchor, full = self
        variant, transform = anchor.variant, anchor.transform
        offset = (1 + damping) * full.values - estimated.values
        anchor_bound = variant.compute_upper_bound(offset, anchor.state, transform)

        def correct_sums(clusters: Clusters, sums: Sums) -> Evaluation:
            recentered = variant.recenter_sums(offset, anchor.centers, clusters.centers)
            shift = (
                variant.compute_upper_bound(recentered, clusters.state, transform) - anchor_bound
            )
            surrogate = full.surrogate + (sums.surrogate - estimated.surrogate + shift)
            corrected = Sums(sums.values + recentered, surrogate, surrogate, sums.row_count)
            return Evaluation(clusters, corrected)

        return correct_sums


class SolverResult(NamedTuple):
    last: Evaluation
    history: list[float]  # the objective at the start and after each update
    converged: bool = False
    unpinned: tuple[int, ...] = ()  # clusters still moving when the objective stalled

    def append_evaluation(self, last: Evaluation, converged: bool = False) -> SolverResult:
        return SolverResult(last, [*self.history, last.sums.objective], converged)


class EvaluationRequest(NamedTuple):
    clusters: Clusters
    previous: Clusters | None = None  # measure the membership change from these clusters
    partial_result: SolverResult | None = None
    candidates: Any = None  # the `CandidateAccelerator` that needs this evaluation's lists


@dataclass(frozen=True)
class StoppingCriteria:
    tol: float
    max_iter: int
    uses_membership_change: bool = False
    precision: float = math.inf  # step tolerance, as a multiple of `Evaluation.spread`
    radius: float = math.inf  # absolute step tolerance; the smaller of the two applies
    displacement_fraction: float = 0.0  # floor of the tolerance ÷ the distance from the start
    min_evaluations_if_stalled: float = math.inf  # evaluations before a tiny decrease suffices
    min_evaluations_on_plateau: float = math.inf  # likewise, for a small decrease on a plateau
    min_evaluations_on_slope: float = math.inf  # likewise, for a small decrease that persists
    slope_window: int = 1  # the evaluations per decrease: 1 with candidate lists, else 2
    min_predicted_gain: float = 0.0  # with candidate lists: a smaller relative gain is the last
    should_abort: Callable[[Clusters], bool] = lambda clusters: False

    @property
    def allows_candidate_lists(self) -> bool:
        """Their sums omit tiny weights, which would be noticeable at a smaller `tol`."""
        return self.tol >= 1e-8 and not self.uses_membership_change

    def compute_step_tolerance(self, current: Evaluation, start: Clusters, n_evals: int) -> float:
        """Return the step length below which the centers count as converged."""
        # The slower the convergence, the more a step understates the remaining distance.
        slowness = min(max(n_evals / 4, 1), 5)
        tolerance = min(self.precision * current.spread, self.radius / slowness)
        if self.displacement_fraction:
            displacement = float(current.compute_step_lengths(start.state).max())
            return max(tolerance, self.displacement_fraction * displacement)
        return tolerance

    def meets_tolerance(self, old: Evaluation, new: Evaluation, resolution: float) -> bool:
        """Apply `tol` to the surrogate's relative decrease, or to the membership change."""
        if self.tol == 0:
            return False
        decrease, surrogate = old.sums.surrogate - new.sums.surrogate, abs(new.sums.surrogate)
        if self.uses_membership_change:
            is_met = new.sums.max_change < self.tol
        else:  # an update cannot raise the objective, so a slight rise is only rounding
            is_met = -max(self.tol, resolution) * surrogate <= decrease <= self.tol * surrogate
        return is_met or is_within_rounding(old.clusters.state, new.clusters.state, resolution)

    def has_stalled(self, n_evals: int, recent: Sequence[Evaluation], proposal: Array) -> bool:
        """Return whether the centers still move but the surrogate has almost stopped falling."""
        min_evaluations = min(self.min_evaluations_if_stalled, self.min_evaluations_on_plateau)
        if n_evals < min_evaluations or self.uses_membership_change:
            return False
        old, current = recent[0], recent[-1]
        step = proposal[:, : current.clusters.d] - current.clusters.centers
        next_decrease = abs(np.vdot(current.gradient, step))
        mean_decrease = (old.sums.surrogate - current.sums.surrogate) / STALL_WINDOW
        threshold = self.tol * abs(current.sums.surrogate)
        if not max(mean_decrease, next_decrease) < 40 * threshold:
            return False
        if n_evals >= self.min_evaluations_if_stalled and next_decrease < 3 * threshold:
            return True
        curvatures, max_curvatures = _compute_curvatures(old, current)
        is_plateau = curvatures.sum() <= _PLATEAU_CURVATURE * max_curvatures.sum()
        return bool(n_evals >= self.min_evaluations_on_plateau and is_plateau)

    def accept_prediction(
        self, current: Evaluation, update: Array, predicted: Evaluation, tolerance: float
    ) -> tuple[int, ...] | None:
        """Return the unpinned clusters if iterations on candidate lists may end a solve, or None.

        Those iterations leave at most a fifth of a center's step to go, unless J is flat along it.
        """
        gain = abs(current.sums.surrogate - predicted.sums.surrogate)
        if gain < self.min_predicted_gain * current.sums.surrogate:
            return ()
        steps = current.compute_step_lengths(predicted.clusters.state)
        is_moving = steps > 5 * tolerance
        is_flat = steps > 10 * current.compute_step_lengths(update)
        if gain < self.tol * current.sums.surrogate and is_flat[is_moving].all():
            return tuple(np.flatnonzero(is_moving).tolist())
        return None

    def allow_slopes(self, row_count: int, clusters: Clusters, window: int) -> StoppingCriteria:
        """Return criteria that also stop on a shallow slope, once it has taken noticeable work."""
        work = cost_model.estimate_work(row_count, clusters.k, clusters.d)
        min_evaluations = max(3 * window, 4 * cost_model.NEGLIGIBLE_WORK / work)
        return replace(self, min_evaluations_on_slope=min_evaluations, slope_window=window)

    def find_clusters_on_slope(
        self, n_evals: int, history: list[float], recent: Sequence[Evaluation], tolerance: float
    ) -> tuple[int, ...]:
        """Return the clusters that still move, if the objective's decrease is small but persists.

        Towards a minimum that pins the centers down, the decreases shrink much faster.
        """
        window = self.slope_window
        if n_evals < self.min_evaluations_on_slope or len(history) <= 2 * window:
            return ()
        earlier, later = -np.diff(history[-2 * window - 1 :: window])
        old, current = recent[-window - 1], recent[-1]
        moving = np.flatnonzero(current.compute_step_lengths(old.clusters.state) > tolerance)
        limit = _MAX_SLOPE * self.tol * current.sums.surrogate * len(moving) / current.clusters.k
        return (
            tuple(moving.tolist()) if _MIN_SLOPE_RATIOS[window] * earlier <= later < limit else ()
        )


# About a sample's accuracy.
COARSE_CRITERIA = StoppingCriteria(1e-5, 150, precision=3e-3, min_predicted_gain=1e-2)


def _compute_curvatures(old: Evaluation, new: Evaluation) -> tuple[Array, Array]:
    """Return the (k,) curvatures along the centers' displacements, and an isolated cluster's."""
    step = new.clusters.centers - old.clusters.centers
    return np.vecdot(new.gradient - old.gradient, step), np.vecdot(new.mass * step, step)


def find_moving_clusters(
    recent: Sequence[Evaluation], proposal: Array, tolerance: float
) -> tuple[int, ...]:
    """Return the clusters that may be farther than `tolerance` from the fixed point."""
    old, current = recent[0], recent[-1]
    mean_steps = current.compute_step_lengths(old.clusters.state) / STALL_WINDOW
    steps = np.maximum(current.compute_step_lengths(proposal), mean_steps)
    curvatures, max_curvatures = _compute_curvatures(old, current)
    # Where the curvature is low, a step understates the remaining distance.
    limits = np.where(curvatures < max_curvatures / 2, tolerance / 4, tolerance)
    return tuple(np.flatnonzero(steps > limits).tolist())


def is_within_rounding(old: Array, new: Array, resolution: float) -> bool:
    magnitudes = np.abs(old).max(axis=1, keepdims=True)
    return bool((np.abs(new - old) <= 2 * resolution * magnitudes).all())
