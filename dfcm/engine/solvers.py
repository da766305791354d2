"""The fixed-point solvers: the textbook iteration and the accelerated one.

A solver is a generator that yields an `EvaluationRequest` and is sent the `Evaluation`. So the same
code runs on a sample or on the full data, alone or sharing each pass with other solvers.
"""

import functools
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Protocol

import numpy as np

from dfcm.array_types import Array
from dfcm.engine import candidate_lists
from dfcm.engine.accelerators import Accelerator, create_accelerator
from dfcm.engine.candidate_lists import CandidateAccelerator
from dfcm.engine.convergence import (
    STALL_WINDOW,
    Evaluation,
    EvaluationRequest,
    SolverResult,
    StoppingCriteria,
    find_moving_clusters,
    is_within_rounding,
)
from dfcm.engine.geometry import project_to_sphere
from dfcm.engine.sampling import Sample, WeightedRows
from dfcm.kernels.clusters import Clusters, Sums

Solver = Generator[EvaluationRequest, Evaluation, SolverResult]


class TargetPredictor(Protocol):
    """Predicts the fixed point from more information than one evaluation gives."""

    def predict_target(self, current: Evaluation) -> Array | None: ...

    def record_trial(self, is_better: bool) -> None: ...


def answer_request(
    request: EvaluationRequest, evaluate: Callable[[Clusters, Clusters | None], Sums]
) -> Evaluation:
    """Evaluate outside a pass. A `CandidateAccelerator` does so itself, on the same rows."""
    compute_sums = request.candidates.compute_sums if request.candidates else evaluate
    return Evaluation(request.clusters, compute_sums(request.clusters, request.previous))


def run_solver(
    solver: Solver, evaluate: Callable[[Clusters, Clusters | None], Sums]
) -> SolverResult:
    """Run `solver` to its end, answering its requests with `evaluate(clusters, previous)`."""
    try:
        request = next(solver)
        while True:
            request = solver.send(answer_request(request, evaluate))
    except StopIteration as finished:
        return finished.value


def _compute_update(current: Evaluation, sample: Sample) -> Array:
    """Return the textbook update. Empty clusters move to the sample rows farthest from a center."""
    clusters, is_empty = current.clusters.apply_update(current.sums), current.mass.max(axis=1) <= 0
    if is_empty.any():
        empty = np.flatnonzero(is_empty)
        farthest = np.argsort(-sample.rank_clusters(current.clusters)[1])[: len(empty)]
        clusters.state[empty[: len(farthest)], : clusters.d] = sample.take_centers(farthest)
    return clusters.state


def _create_request(
    state: Array, partial_result: SolverResult, criteria: StoppingCriteria
) -> EvaluationRequest:
    current = partial_result.last.clusters
    previous = current if criteria.uses_membership_change else None
    return EvaluationRequest(current.with_state(state), previous, partial_result)


def iterate_plain(start: Clusters, criteria: StoppingCriteria, sample: Sample) -> Solver:
    """Take one textbook update per evaluation."""
    current = yield EvaluationRequest(start)
    result = SolverResult(current, [current.sums.objective])
    while not result.converged and len(result.history) <= criteria.max_iter:
        current = yield _create_request(_compute_update(current, sample), result, criteria)
        converged = criteria.meets_tolerance(result.last, current, sample.resolution)
        result = result.append_evaluation(current, converged)
    return result


def iterate_accelerated(
    start: Clusters,
    criteria: StoppingCriteria,
    sample: Sample,
    accelerator: Accelerator,
    predictor: TargetPredictor | None = None,
) -> Solver:
    """Take the accelerator's steps, and reject those that raise the surrogate beyond rounding."""
    candidates = accelerator if isinstance(accelerator, CandidateAccelerator) else None
    current = yield EvaluationRequest(start, candidates=candidates)
    result, recent = (
        SolverResult(current, [current.sums.objective]),
        deque([current], STALL_WINDOW + 1),
    )
    n_evals, tolerance_met, resolution = 1, False, sample.resolution
    last_length = last_ratio = 0.0
    predict_target = predictor.predict_target if predictor else None
    while not criteria.should_abort(current.clusters):
        tolerance = criteria.compute_step_tolerance(current, start, n_evals)
        if on_slope := criteria.find_clusters_on_slope(n_evals, result.history, recent, tolerance):
            return result._replace(converged=True, unpinned=on_slope)
        update = _compute_update(current, sample)
        proposal = accelerator.propose_state(current, update, predict_target)
        if proposal is not update and start.transform.cosine:
            proposal[:, : start.d] = project_to_sphere(proposal[:, : start.d], start.transform)
        length = float(current.compute_step_lengths(proposal).max())
        if tolerance_met and (
            length <= tolerance or is_within_rounding(current.clusters.state, update, resolution)
        ):
            return result._replace(converged=True)
        if len(result.history) > criteria.max_iter:
            break
        if candidates and (predicted := candidates.extrapolate_objective(current, proposal)):
            moving = criteria.accept_prediction(current, update, predicted, tolerance)
            if moving is not None:
                return result.append_evaluation(predicted, converged=True)._replace(unpinned=moving)
        # If the steps shrink this fast, extrapolate the last evaluation and save a pass.
        ratio = length / last_length if last_length else 0.0
        is_near = last_length and 3 * length * max(ratio, last_ratio) < tolerance
        if is_near and not criteria.uses_membership_change:
            predicted = accelerator.extrapolate_objective(current, proposal)
            if predicted and criteria.meets_tolerance(current, predicted, resolution):
                return result.append_evaluation(predicted, converged=True)
        if criteria.has_stalled(n_evals, recent, proposal):
            tolerance = criteria.compute_step_tolerance(current, start, 0)
            unpinned = find_moving_clusters(recent, proposal, tolerance)
            return result._replace(converged=True, unpinned=unpinned)

        trial = yield _create_request(proposal, result, criteria)._replace(candidates=candidates)
        increase = trial.sums.surrogate - current.sums.surrogate
        is_better = proposal is update or increase <= resolution / 2 * abs(current.sums.surrogate)
        accelerator.record_trial(current, trial, is_better)
        if predictor:
            predictor.record_trial(is_better)
        if is_better:
            tolerance_met = criteria.meets_tolerance(current, trial, resolution)
            current, result = trial, result.append_evaluation(trial)
        n_evals, last_length, last_ratio = n_evals + 1, length if is_better else 0.0, ratio
        # `recent` holds a copy of the clusters without their cached kernel table.
        recent.append(current._replace(clusters=start.with_state(current.clusters.state)))
    return result


def create_sample_solver(
    rows: WeightedRows,
    sample: Sample,
    start: Clusters,
    criteria: StoppingCriteria,
    accelerator: Accelerator,
) -> Solver:
    """Return a solver for `rows` in memory. Candidate lists replace `accelerator` if they pay."""
    if criteria.allows_candidate_lists and candidate_lists.is_suitable(sample, start, len(rows)):
        get_blocks = functools.partial(rows.get_blocks, start)
        accelerator = CandidateAccelerator(
            get_blocks, rows.transform, criteria.precision * sample.radius / 4
        )
        criteria = criteria.allow_slopes(len(rows), start, window=1)
    return iterate_accelerated(start, criteria, sample, accelerator)


def solve_on_sample(
    sample: Sample,
    start: Clusters,
    criteria: StoppingCriteria,
    accelerator: Accelerator | None = None,
) -> SolverResult:
    start = replace(start, transform=sample.transform)
    accelerator = accelerator or create_accelerator(start)
    solver = create_sample_solver(sample, sample, start, criteria, accelerator)
    return run_solver(solver, sample.compute_sums)
