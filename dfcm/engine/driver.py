"""The driver of a fit: it chooses m, starts a solver for each problem, and shares the passes."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dfcm.array_types import Array, stack_rows
from dfcm.engine import cost_model, solvers
from dfcm.engine.accelerators import create_accelerator
from dfcm.engine.convergence import Evaluation, EvaluationRequest, SolverResult
from dfcm.engine.fuzzifier import FUZZIFIER_GRID, estimate_mfuzz_m
from dfcm.engine.initialization import Initializer
from dfcm.engine.multilevel import MultilevelSolver
from dfcm.engine.passes import PassRunner
from dfcm.engine.precision import tolerates_float32
from dfcm.engine.sampling import (
    Sample,
    WeightedRows,
    create_sample,
    create_too_few_rows_error,
    deduplicate_rows,
    find_distinct_rows,
)
from dfcm.engine.scaling import choose_transform
from dfcm.engine.solvers import Solver
from dfcm.engine.statistics_pass import InputStatistics
from dfcm.errors import InputError
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.model.parameters import FitParameters

log = logging.getLogger("dfcm")


@dataclass(frozen=True, eq=False)
class SampledData:
    """What the statistics pass yields for a set of rows: its working space and its samples."""

    parameters: FitParameters
    statistics: InputStatistics
    transform: AffineTransform
    drawn_sample: Sample  # in the input's row order
    drawn_indices: Array  # (len(drawn_sample), 2): the block and offset of each drawn row
    sample: (
        Sample  # what the solvers use: `drawn_sample` in canonical order, with enough distinct rows
    )
    levels: MultilevelSolver

    @classmethod
    def from_statistics(
        cls, runner: PassRunner, statistics: InputStatistics, k: int, parameters: FitParameters
    ) -> Self:
        """Raises `InputError` if the input has fewer than `k` distinct rows."""
        rows, weights, indices, _ = statistics.sample.merged
        # In a canonical order, a small input's result cannot depend on chunks, order or repeats.
        canonical = deduplicate_rows(rows, weights) if statistics.is_complete else (rows, weights)
        transform = choose_transform(statistics.moments, *canonical, parameters)
        transform = parameters.variant.adapt_transform(transform, canonical[0])
        drawn, is_usable = create_sample(rows, weights, transform)
        sample = create_sample(*canonical, transform)[0] if statistics.is_complete else drawn
        sample = replace(
            _ensure_distinct_rows(sample, k, runner, statistics, transform), client=runner.client
        )
        for_solvers = transform
        if not statistics.is_complete and tolerates_float32(sample, k, parameters):
            for_solvers = replace(transform, rounds_rows=True)
            sample = replace(sample, points=sample.points.astype(np.float32))
        large = WeightedRows(*statistics.large_sample.merged[:2], for_solvers, runner.client)
        larger = large if len(large) > len(sample) else None
        levels = MultilevelSolver(
            sample, larger, int(statistics.counts[1]), for_solvers, parameters
        )
        return cls(parameters, statistics, transform, drawn, indices[is_usable], sample, levels)

    @property
    def is_approximate(self) -> bool:
        """True if the solvers see only a sample, although the input has more rows."""
        return self.parameters.solver == "sample" and not self.statistics.is_complete

    @property
    def needs_passes(self) -> bool:
        """False if the solvers run on `sample` alone, which may be the whole input."""
        solver = self.parameters.solver
        return solver == "plain" or (solver == "auto" and not self.statistics.is_complete)


@dataclass(eq=False)
class Problem:
    """One clustering in progress: its data, k, m and solver. `key` tells it from the others."""

    key: int
    data: SampledData
    initializer: Initializer
    runner: PassRunner | None = None  # if its blocks hold this problem's rows and no others
    m: float = math.nan
    request: EvaluationRequest | None = None  # what the solver waits for; None unless it is running
    result: SolverResult = field(init=False)  # so far, once the solver has had an evaluation
    _solver: Solver = field(init=False)

    @property
    def k(self) -> int:
        return self.initializer.k

    @property
    def has_coincident_centers(self) -> bool:
        return self.initializer.has_merged_centers(self.result.last)

    def start_solver(self, m: float) -> None:
        data, initializer = self.data, self.initializer
        if data.is_approximate and initializer.is_wide and data.levels.accepts_coarse_solution:
            self.m, self.request, self.result = m, None, initializer.solve_sample(m)[0]
        else:
            self._set_solver(m, self._create_solver(m))

    def resume_solver(self, last: Evaluation) -> None:
        """Continue from the last pass of a version 1 checkpoint."""
        clusters, levels = last.clusters, self.data.levels
        if self.data.parameters.solver == "plain":
            self._set_solver(
                clusters.m, solvers.iterate_plain(clusters, levels.criteria, self.data.sample)
            )
        else:
            self._set_solver(
                clusters.m, levels.create_full_solver(last, create_accelerator(clusters))
            )

    def send_evaluation(self, evaluation: Evaluation) -> None:
        self.m = evaluation.clusters.m  # an earlier release's checkpoint may have chosen another m
        try:
            self.request = self._solver.send(evaluation)
        except StopIteration as finished:
            self.request, self.result = None, finished.value
        else:
            self.result = self.request.partial_result or self.result

    def count_used_rows(self) -> int:
        """How many rows took part, or would have in a pass."""
        _, usable_count, weighted_count = self.data.statistics.counts.tolist()
        if self.data.needs_passes:
            return int(self.result.last.sums.row_count)
        if self.data.is_approximate:
            return int(usable_count)
        return int(len(self.data.drawn_sample) + usable_count - weighted_count)

    def _set_solver(self, m: float, solver: Solver) -> None:
        self.m, self._solver, self.request = m, solver, next(solver)

    def _create_solver(self, m: float) -> Solver:
        data, initializer, levels = self.data, self.initializer, self.data.levels
        variant, has_centers = data.parameters.variant, data.parameters.has_initial_centers
        if data.parameters.solver == "plain":
            clusters = replace(initializer.create_clusters(m), variant=variant)
            return solvers.iterate_plain(clusters, levels.criteria, data.sample)
        if not data.needs_passes:
            is_smoothed = initializer.parameters.variant != variant
            if not has_centers and (is_smoothed or initializer.is_wide):
                clusters = initializer.solve_sample(m)[0].last.clusters
            else:
                clusters = initializer.create_clusters(m)
            clusters = replace(clusters, variant=variant, transform=data.transform)
            criteria = levels.create_sample_criteria(self.k, data.is_approximate)
            return solvers.create_sample_solver(
                data.sample, data.sample, clusters, criteria, create_accelerator(clusters)
            )
        sample_result, accelerator = initializer.solve_sample(m)
        estimate, accelerator = levels.solve_large_sample(sample_result.last, accelerator)
        if has_centers:
            estimate = levels.prefer_initial_clusters(initializer.create_clusters(m), estimate)
        return levels.create_full_solver(estimate, accelerator, self.runner)


type ProblemPlanner = Callable[[list[Problem]], list[Problem]]  # may replace the requested ones


class FitDriver:
    """Runs one `Problem` for each k, starting at a common m. Every pass serves all of them."""

    def __init__(
        self,
        runner: PassRunner,
        statistics: InputStatistics,
        cluster_counts: list[int],
        parameters: FitParameters,
        plan_problems: ProblemPlanner = list,
    ) -> None:
        self.runner, self._chooses_m = runner, parameters.m == "auto"
        data = SampledData.from_statistics(runner, statistics, max(cluster_counts), parameters)
        runner.record_statistics(statistics, parameters.variant.sums_version)
        variant = parameters.variant.create_sample_variant(
            data.sample.points, statistics.is_complete
        )
        row_count, on_sample = data.levels.n_rows, replace(parameters, variant=variant)
        self.problems = {}
        for k in cluster_counts:
            fraction = 1 / len(cluster_counts)
            initializer = Initializer(
                data.sample, row_count, data.transform, k, on_sample, budget_fraction=fraction
            )
            self.problems[k] = Problem(k, data, initializer, runner=runner)

        problems = plan_problems(list(self.problems.values()))
        self.problems = {problem.key: problem for problem in problems}
        if last_passes := self._load_version_1_passes(data):
            for problem, last in zip(problems, last_passes, strict=True):
                problem.resume_solver(last)
        elif self._chooses_m:
            self._start_solvers(problems, _find_common_m(problems, FUZZIFIER_GRID[0]))
        elif parameters.m == "mfuzz":
            self._start_solvers(problems, estimate_mfuzz_m(row_count, len(data.transform.origin)))
        else:
            self._start_solvers(problems, float(parameters.m))

    def run_solvers(self, problems: Sequence[Problem], max_passes: float = math.inf) -> None:
        """Iterate until every one of `problems` stops, or for `max_passes` passes."""
        last_pass = self.runner.n_passes + max_passes
        needs_passes = any(problem.data.needs_passes for problem in problems)
        with contextlib.nullcontext() if needs_passes else cost_model.track_stage("solving"):
            while self.runner.n_passes < last_pass:
                pending = {problem: problem.request for problem in problems if problem.request}
                if not pending:
                    return
                evaluations = (
                    self._run_pass(pending) if needs_passes else _evaluate_on_samples(pending)
                )
                for problem, evaluation in zip(pending, evaluations, strict=True):
                    problem.send_evaluation(evaluation)
                    if problem.request and needs_passes:
                        self._stop_if_coincident(problem)

    def _stop_if_coincident(self, problem: Problem) -> None:
        """Wide passes are too costly to converge at an m that will be lowered."""
        initializer = problem.initializer
        has_moved = initializer.is_auto_init and len(problem.result.history) > 1
        if has_moved and initializer.is_wide and self._can_separate_centers(problem):
            problem.request, problem.result = None, problem.result._replace(converged=True)

    def finish_problem(self, problem: Problem) -> None:
        """Iterate to the end. Under m="auto", restart at a lower m while centers coincide."""
        self.run_solvers([problem])
        while self.restart_if_coincident(problem):
            self.run_solvers([problem])

    def restart_if_coincident(self, problem: Problem) -> bool:
        """Restart a finished `problem` at a lower m if that is needed. Return whether it was."""
        if is_needed := self._should_lower_m(problem):
            max_m = max(m for m in FUZZIFIER_GRID if m < problem.m)
            self._start_solvers([problem], _find_common_m([problem], max_m))
        return is_needed

    def finish_selected_problem(self, problem: Problem) -> None:
        """Finish at its own m and restart budget, which it has shared with the other problems."""
        m = problem.m
        if self._chooses_m and m < FUZZIFIER_GRID[0]:
            m = max(_find_common_m([problem], FUZZIFIER_GRID[0]), m)
        if problem.initializer.use_full_budget(m) or m > problem.m:
            self._start_solvers([problem], m)
        self.finish_problem(problem)

    def _should_lower_m(self, problem: Problem) -> bool:
        # Before convergence, close centers prove nothing: a random start begins with them.
        return problem.result.converged and self._can_separate_centers(problem)

    def _can_separate_centers(self, problem: Problem) -> bool:
        return self._chooses_m and problem.m > 1.01 and problem.has_coincident_centers

    def _start_solvers(self, problems: Sequence[Problem], m: float) -> None:
        max_m = 150 / math.log10(max(problem.k for problem in self.problems.values()) + 1)
        if m > max_m:
            raise InputError(f"m={m:g} is so large that uᵐ underflows. Use an m below {max_m:.0f}.")
        for problem in problems:
            problem.start_solver(m)

    def _load_version_1_passes(self, data: SampledData) -> list[Evaluation]:
        """Each problem's last pass in a version 1 checkpoint, if the sample confirms them all."""
        template = Clusters(data.parameters.variant, data.transform, 1.0, np.empty(0))
        width = template.d + template.variant.count_extra_columns(template.d)
        last_passes = []
        for problem in self.problems.values():
            last = self.runner.load_version_1_evaluation(template, problem.k)
            if last is None or last.clusters.state.shape[1] != width:
                return []
            if not math.isclose(
                data.sample.compute_sums(last.clusters).surrogate, last.sums.surrogate, rel_tol=0.1
            ):
                return []
            last_passes.append(last)
        return last_passes

    def _run_pass(self, requests: dict[Problem, EvaluationRequest]) -> list[Evaluation]:
        evaluations = self.runner.evaluate_requests(list(requests.values()))
        if self.runner.was_replayed:
            log.info("Pass %d: taken from the checkpoint", self.runner.n_passes)
        elif len(evaluations) == 1:
            objective = (
                evaluations[0].sums.objective * next(iter(requests)).data.transform.unit ** 2
            )
            log.info("Pass %d: objective %.9g", self.runner.n_passes, objective)
        else:
            log.info("Pass %d: %d values of k", self.runner.n_passes, len(evaluations))
        return evaluations


def _evaluate_on_samples(requests: dict[Problem, EvaluationRequest]) -> list[Evaluation]:
    return [
        solvers.answer_request(request, problem.data.sample.compute_sums)
        for problem, request in requests.items()
    ]


def _find_common_m(problems: Sequence[Problem], max_m: float) -> float:
    """The largest m up to `max_m` that keeps the centers of every problem apart."""
    for problem in sorted(problems, key=lambda problem: -problem.k):  # a large k collapses first
        max_m = problem.initializer.find_safe_m(max_m)
    return max_m


def _ensure_distinct_rows(
    sample: Sample,
    k: int,
    runner: PassRunner,
    statistics: InputStatistics,
    transform: AffineTransform,
) -> Sample:
    """`sample`, extended by a further pass if it has fewer than `k` distinct rows."""
    distinct_count = _count_distinct_rows(sample[:: max(len(sample) // (4 * k), 1)])
    if distinct_count < k:
        distinct_count = _count_distinct_rows(sample)
    if distinct_count < k and not statistics.is_complete:
        runner.n_passes += 1
        rare = find_distinct_rows(runner.blocks, transform, 4 * k)
        distinct_count, rare_weights = len(rare), np.minimum(rare.weights, sample.weights.min())
        points = stack_rows([sample.points, rare.points])
        sample = Sample(points, np.hstack([sample.weights, rare_weights]), sample.transform)
    if distinct_count < k:
        raise create_too_few_rows_error(distinct_count, k, int(statistics.counts[1]))
    return sample


def _count_distinct_rows(sample: Sample) -> int:
    return len(deduplicate_rows(sample.points, sample.weights)[0])
