"""Iteration on each row's nearest centers, between evaluations of all centers.

An evaluation at c₀ gives the sums F(c₀), and each row's candidate list. With S the sums over the
candidates alone, the inner iterations seek the fixed point of S(c) + F(c₀) − S(c₀). If that is c₀
itself, c₀ is an exact fixed point. An inner iteration's cost hardly depends on k.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import issparse

from dfcm.array_types import Array
from dfcm.dataflow import progress
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.engine import cost_model
from dfcm.engine.accelerators import Accelerator, TargetFunction
from dfcm.engine.convergence import Evaluation
from dfcm.engine.geometry import project_to_sphere
from dfcm.engine.sampling import Sample
from dfcm.kernels import candidates
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.candidates import Candidates
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.kernels.cpu.wide_layout import WIDE_FEATURES
from dfcm.variants.base import FCM

MIN_CLUSTERS = 64  # with fewer, an inner iteration costs over a quarter of an evaluation
PEAK_BYTES_PER_ROW = 2 * candidates.LIST_BYTES  # while a block's lists are joined
_MIN_WORK = 1 << 27  # of one evaluation; below it, the calls outweigh the arithmetic
_MIN_CANDIDATE_MASS = 0.8  # the fraction of Σ w uᵐ that the lists must hold
_PROBE_ROWS = 1024
_MOMENTUM = 0.9
_MAX_STEPS = 12  # after so many, rows have moved on to centers that are not in their lists
_DAMPING = 1e-4  # keeps a center in place if it loses all its rows

# Returns the recorded result of the inner iterations from some clusters, or else computes it.
StepRunner = Callable[[Clusters, Callable[[], Evaluation]], Evaluation]


def is_suitable_shape(k: int, d: int) -> bool:
    return k >= MIN_CLUSTERS and d >= WIDE_FEATURES


def is_wide(sample: Sample, k: int, row_count: int) -> bool:
    """Whether k clusters on `row_count` rows like those of `sample` are bound by dense products."""
    d = sample.points.shape[1]
    is_costly = cost_model.estimate_work(row_count, k, d) >= _MIN_WORK
    return is_suitable_shape(k, d) and is_costly and not issparse(sample.points)


def is_suitable(sample: Sample, clusters: Clusters, row_count: int) -> bool:
    """Whether candidate lists speed up `clusters` on `row_count` rows like those of `sample`."""
    transform = clusters.transform
    if (
        not is_wide(sample, clusters.k, row_count)
        or clusters.variant != FCM()
        or transform.partial
        or transform.standardize_rows
    ):
        return False
    if clusters.m == 1:
        return True
    probe = sample[:: max(len(sample) // _PROBE_ROWS, 1)]
    arguments = replace(clusters, transform=probe.transform), probe.points, probe.weights
    full, lists = candidates.find_candidates(*arguments)
    partial = candidates.compute_candidate_sums(*arguments, lists)
    return bool(partial.values[:, -1].sum() >= _MIN_CANDIDATE_MASS * full.values[:, -1].sum())


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The sums of some batches, and their lists by block index, in row order. It merges by `+`."""

    sums: Sums
    lists: list[tuple[int, Candidates]]

    def __add__(self, other: Self) -> SearchResult:
        return SearchResult(self.sums + other.sums, self.lists + other.lists)


def search_batch(clusters: Clusters, batch: RowBatch) -> SearchResult:
    sums, lists = candidates.find_candidates(clusters, batch.rows, batch.weights)
    return SearchResult(sums, [(batch.block_index, lists)])


def _sum_candidates(clusters: Clusters, batch: RowBatch) -> Sums:
    span = slice(batch.start, batch.start + len(batch.rows))
    lists = Candidates(*(array[span] for array in batch.attachment))
    return candidates.compute_candidate_sums(clusters, batch.rows, batch.weights, lists)


class CandidateAccelerator(Accelerator):
    """Proposes the result of the inner iterations. It holds the lists of the last evaluation.

    `get_blocks(k)` returns the rows, for an evaluation that costs as much as one of k clusters,
    and `transform` applies to them. The iterations end at a step shorter than `tolerance`.
    """

    def __init__(
        self,
        get_blocks: Callable[[int], Blocks],
        transform: AffineTransform,
        tolerance: float,
        run_step: StepRunner = lambda clusters, compute: compute(),
    ) -> None:
        self._get_blocks, self._tolerance, self._run_step = get_blocks, tolerance, run_step
        self._transform = transform
        self._lists: list[tuple[int, Candidates]] | None = None
        self._prediction: Evaluation | None = None
        self._max_steps, self._was_rejected = _MAX_STEPS, False

    def compute_sums(self, clusters: Clusters, previous: Clusters | None = None) -> Sums:
        """Evaluate `clusters` outside a pass, and keep the lists."""
        return self.keep_lists(self._reduce(self._get_blocks(clusters.k), search_batch, clusters))

    def keep_lists(self, result: SearchResult) -> Sums:
        self._lists = result.lists
        return result.sums

    def propose_state(
        self, current: Evaluation, update: Array, predict_target: TargetFunction | None
    ) -> Array:
        self._prediction = None
        if not self._was_rejected and current.mass.all():
            self._prediction = self._run_step(current.clusters, lambda: self._iterate(current))
        self._lists = None
        return update if self._prediction is None else self._prediction.clusters.state

    def extrapolate_objective(self, current: Evaluation, proposal: Array) -> Evaluation | None:
        return self._prediction

    def record_trial(self, current: Evaluation, trial: Evaluation, is_better: bool) -> None:
        self._was_rejected = not is_better
        self._max_steps = self._max_steps if is_better else max(self._max_steps // 2, 2)

    def _reduce[Result](
        self, blocks: Blocks, function: Callable[[Clusters, RowBatch], Result], clusters: Clusters
    ) -> Result:
        cost_model.report_step()
        bound = functools.partial(function, replace(clusters, transform=self._transform))
        with progress.use_listener(progress.ignore_event):
            return blocks.reduce("", bound)

    def _attach_lists(self, anchor: Clusters) -> Blocks:
        if self._lists is None:  # the pass came from a checkpoint
            self.compute_sums(anchor)
        blocks = self._get_blocks(2 * candidates.CANDIDATE_COUNT)
        by_block: list[list[Candidates]] = [[] for _ in blocks.nodes]
        for block_index, lists in self._lists or ():
            by_block[block_index].append(lists)
        self._lists = None
        return blocks.attach_values(
            [tuple(map(np.concatenate, zip(*parts, strict=True))) for parts in by_block]
        )

    def _iterate(self, current: Evaluation) -> Evaluation:
        """Run the textbook update with momentum. Return the predicted evaluation at its end."""
        anchor = current.clusters
        with cost_model.track_stage("iterating on the nearest centers"):
            compute_sums = functools.partial(
                self._reduce, self._attach_lists(anchor), _sum_candidates
            )
            evaluate = current.create_corrected_evaluator(compute_sums(anchor), _DAMPING)
            inner, updated = current, anchor.apply_update(current.sums)
            state = updated.state
            for _ in range(self._max_steps):
                clusters = anchor.with_state(state)
                inner = evaluate(clusters, compute_sums(clusters))
                previous, updated = updated, clusters.apply_update(inner.sums)
                if inner.compute_step_lengths(updated.state).max() < self._tolerance:
                    break
                velocity = updated.state - previous.state
                has_overshot = np.vecdot(velocity, updated.state - state) < 0
                velocity *= np.where(has_overshot, 0, _MOMENTUM)[:, None]
                state = project_to_sphere(updated.state + velocity, anchor.transform)
        return inner.extrapolate_to(updated.state)
