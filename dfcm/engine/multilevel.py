"""Multilevel solving: on the sample, then the large sample, then all rows with a correction."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from dfcm.array_types import Array
from dfcm.engine import candidate_lists, cost_model
from dfcm.engine.accelerators import Accelerator, create_accelerator
from dfcm.engine.convergence import COARSE_CRITERIA, Evaluation, StoppingCriteria
from dfcm.engine.passes import PassRunner
from dfcm.engine.sampling import Sample, WeightedRows
from dfcm.engine.solvers import Solver, create_sample_solver, iterate_accelerated, run_solver
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.model.parameters import FitParameters
from dfcm.variants.base import FCM

# About the large sample's accuracy.
_LARGE_SAMPLE_CRITERIA = StoppingCriteria(1e-7, 200, precision=1e-3, min_predicted_gain=1e-3)
_SAMPLING_NOISE = 2e-3  # the relative gain that a solution may owe to its sample alone
_AMPLE_ROWS_PER_CLUSTER = 6000
_STALL_WORK_LIMIT = 32 * cost_model.NEGLIGIBLE_WORK  # below this, stalls do not stop a fit


class _InvalidCorrectionError(Exception):
    """The corrected sums give a cluster no positive mass."""


class MultilevelCorrection:
    """With F the full sums and S the sample's, solves for the fixed point of S(c) + F(c₀) − S(c₀).

    If that is c₀ itself, c₀ is an exact fixed point of the full data. `damping` adds a fraction of
    F(c₀), which biases towards the textbook update. It starts at the sample's noise level, since
    noise would otherwise decide the flattest directions, and grows after a rejected step.
    """

    def __init__(
        self,
        rows: WeightedRows,
        sample: Sample,
        criteria: StoppingCriteria,
        accelerator: Accelerator,
        start: Clusters,
    ) -> None:
        self.rows, self.sample = rows, sample
        self.criteria, self.accelerator = criteria, accelerator
        self.damping, self.failure_count = 1.5 * math.sqrt(start.k / len(rows)), 0
        self.variant = start.variant  # the variant to evaluate on `rows`
        self._anchor: tuple[Clusters, Sums] | None = None  # c₀ and S(c₀)

    def predict_target(self, current: Evaluation) -> Array | None:
        while self.failure_count < 3:
            accelerator = self.accelerator.create_warm_start()
            solver = iterate_accelerated(current.clusters, self.criteria, self.sample, accelerator)
            try:
                with cost_model.track_stage("correcting the sample"):
                    result = run_solver(solver, self._create_corrected_evaluator(current))
            except _InvalidCorrectionError:
                self.record_trial(is_better=False)
            else:
                self.accelerator = accelerator
                return result.last.clusters.state
        return None

    def record_trial(self, is_better: bool) -> None:
        if is_better:
            self.damping, self.failure_count = self.damping / 1.5, 0
        else:
            self.damping = min(max(4 * self.damping, 0.005), 1.0)
            self.failure_count += 1

    def _compute_sample_sums(self, clusters: Clusters) -> Sums:
        if clusters.variant is not self.variant:
            clusters = replace(clusters, variant=self.variant)
        return self.rows.compute_sums(clusters)

    def _create_corrected_evaluator(
        self, current: Evaluation
    ) -> Callable[[Clusters, Clusters | None], Sums]:
        anchor, has_mass = current.clusters, current.mass > 0
        if self._anchor is None or self._anchor[0] is not anchor:
            self._anchor = anchor, self._compute_sample_sums(anchor)
        sampled = self._anchor[1]
        correct_sums = current.create_corrected_evaluator(sampled, self.damping)

        def evaluate(clusters: Clusters, _: Clusters | None) -> Sums:
            sums = sampled if clusters is anchor else self._compute_sample_sums(clusters)
            corrected = correct_sums(clusters, sums)
            if not has_mass.any(axis=1).all() or (corrected.mass[has_mass] <= 0).any():
                raise _InvalidCorrectionError
            return corrected.sums

        return evaluate


@dataclass(frozen=True, eq=False)
class MultilevelSolver:
    """The samples of one input, and the solver and stopping criteria for each level."""

    sample: Sample
    large_sample: WeightedRows | None
    n_rows: int  # the usable rows of a pass
    transform: AffineTransform
    parameters: FitParameters

    @property
    def criteria(self) -> StoppingCriteria:
        parameters = self.parameters
        return StoppingCriteria(
            parameters.tol, parameters.max_iter, parameters.stop == "membership"
        )

    @property
    def accepts_coarse_solution(self) -> bool:
        """Whether the parameters ask for no more than the sampling error of wide rows allows."""
        parameters = self.parameters
        is_plain = parameters.variant == FCM() and parameters.stop == "objective"
        return (
            is_plain and parameters.tol >= 1e-6 and parameters.max_iter >= COARSE_CRITERIA.max_iter
        )

    @property
    def _precision(self) -> float:
        """The step tolerance: near the fixed point, the objective is quadratic in the distance."""
        return 0.1 * math.sqrt(self.parameters.tol)

    def create_sample_criteria(self, k: int, is_approximate: bool) -> StoppingCriteria:
        """Criteria for a fit that ends on the sample, which is all rows unless `is_approximate`."""
        if is_approximate:  # at the default `tol`, the sampling error exceeds this precision
            return replace(
                self.criteria,
                precision=30 * self._precision,
                min_evaluations_if_stalled=9,
                min_predicted_gain=3000 * self.parameters.tol,
            )
        # Between two kinks, a small gradient gives short steps however far the minimum is.
        float32_divisor = 10 if self.parameters.variant.is_nonsmooth else 2
        precision = self._precision / (float32_divisor if self.sample.points.itemsize == 4 else 100)
        min_evaluations = self._get_min_evaluations(len(self.sample), k)
        return replace(
            self.criteria, precision=precision, min_evaluations_if_stalled=min_evaluations
        )

    def solve_large_sample(
        self, solution: Evaluation, accelerator: Accelerator
    ) -> tuple[Evaluation, Accelerator]:
        """Refine the sample's `solution` on the large sample, with a warm-started accelerator."""
        if self.large_sample is None:
            return solution, accelerator
        accelerator = accelerator.create_warm_start()
        solver = create_sample_solver(
            self.large_sample, self.sample, solution.clusters, _LARGE_SAMPLE_CRITERIA, accelerator
        )
        with cost_model.track_stage("solving on the sample"):
            return run_solver(solver, self.large_sample.compute_sums).last, accelerator

    def prefer_initial_clusters(self, initial: Clusters, solution: Evaluation) -> Evaluation:
        """Keep `initial` if within sampling noise of `solution`, so a refit keeps its minimum."""
        evaluation = Evaluation(initial, (self.large_sample or self.sample).compute_sums(initial))
        is_as_good = evaluation.sums.surrogate <= (1 + _SAMPLING_NOISE) * solution.sums.surrogate
        return evaluation if is_as_good else solution

    def create_full_solver(
        self, solution: Evaluation, accelerator: Accelerator, runner: PassRunner | None = None
    ) -> Solver:
        """Return a solver that converges from a sample's `solution` by passes over all rows.

        `runner` provides the rows between passes too, if it can hold their candidate lists.
        """
        sample, k, d = self.sample, solution.clusters.k, solution.clusters.d
        start = replace(
            solution.clusters, transform=self.transform, variant=self.parameters.variant
        )
        rows = self.large_sample or sample
        radius = self._precision * min(sample.radius, 10 * solution.spread)
        min_evaluations = self._get_min_evaluations(self.n_rows, k)
        slack = 4 if start.variant.is_nonsmooth else 1  # a sample predicts medians less well
        # With few rows per cluster, slow progress is no evidence of a plateau.
        plateau_evaluations = 11 if len(rows) >= _AMPLE_ROWS_PER_CLUSTER * k else 60
        criteria = replace(
            self.criteria,
            radius=radius * slack,
            min_evaluations_if_stalled=min_evaluations,
            min_evaluations_on_plateau=plateau_evaluations,
        )
        if criteria.allows_candidate_lists and candidate_lists.is_suitable(
            sample, start, self.n_rows
        ):
            if runner is not None and runner.reserve_candidate_lists():
                accelerator = candidate_lists.CandidateAccelerator(
                    lambda k: runner.blocks, self.transform, radius / 4, runner.run_step
                )
                criteria = criteria.allow_slopes(self.n_rows, start, window=1)
                return iterate_accelerated(start, criteria, sample, accelerator)
            criteria = criteria.allow_slopes(self.n_rows, start, window=2)

        # Spend at most the work of one pass on each correction.
        width = rows.points.size // len(rows)  # stored values per row: d, unless they are sparse
        pass_work = cost_model.estimate_work(
            self.n_rows, k + cost_model.READ_COST_IN_CLUSTERS, width
        )
        step_work = (
            cost_model.estimate_work(len(rows), k, width) + cost_model.UPDATE_COST_IN_ROWS * k * d
        )
        max_steps = int(max(pass_work, cost_model.NEGLIGIBLE_WORK) / step_work)
        # With only a few inner steps, acceleration alone does as well as the correction.
        min_steps = 10 if 2 * len(rows) >= _AMPLE_ROWS_PER_CLUSTER * k else 40
        has_cheap_passes = k >= 16 and width <= 16 and self.n_rows < 8 * len(rows)
        if max_steps < min_steps or has_cheap_passes:
            # With fewer rows per cluster than features, the accelerator's history is noise.
            accelerator = (
                accelerator.create_warm_start() if len(rows) > k * d else create_accelerator(start)
            )
            return iterate_accelerated(start, criteria, sample, accelerator)
        inner = StoppingCriteria(
            1e-3, min(max_steps, 100), radius=radius / 8, displacement_fraction=0.01
        )
        correction = MultilevelCorrection(rows, sample, inner, accelerator, solution.clusters)
        return iterate_accelerated(start, criteria, sample, create_accelerator(start), correction)

    def _get_min_evaluations(self, n_rows: int, k: int) -> float:
        return max(
            9, _STALL_WORK_LIMIT / cost_model.estimate_work(n_rows, k, len(self.transform.origin))
        )
