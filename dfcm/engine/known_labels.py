"""Plain FCM in which each known row has a membership of 1 in its class's cluster.

Those rows add the same sums at every update. So one pass sums them by class, and later passes give
them a weight of 0.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from dfcm.array_types import Array
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.engine import cost_model, solvers
from dfcm.engine.accelerators import create_accelerator
from dfcm.engine.convergence import COARSE_CRITERIA, Evaluation
from dfcm.engine.driver import Problem
from dfcm.engine.fuzzifier import FUZZIFIER_GRID
from dfcm.engine.geometry import compute_min_separation
from dfcm.engine.passes import Arrays, PassRunner
from dfcm.engine.sampling import Sample
from dfcm.errors import InputError, format_names
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.variants.base import FCM, create_hard_clusters


class LabelProvider(Protocol):
    @property
    def cluster_indices(self) -> Mapping[Any, int]:
        """By class."""

    def attach_to_blocks(self, blocks: Blocks) -> Blocks:
        """`blocks` with (n, 2) weights: each row's weight, and its class's cluster index or −1."""


@dataclass(frozen=True, eq=False)
class KnownRows:
    labels: LabelProvider
    at_origin: Evaluation  # their sums by class, at centers that are all 0

    @classmethod
    def from_pass(cls, runner: PassRunner, problem: Problem, labels: LabelProvider) -> Self:
        transform = problem.data.transform
        origin = create_hard_clusters(np.zeros((problem.k, len(transform.origin))), transform)
        function = functools.partial(_sum_known_rows, origin)
        sums = run_sums_pass(runner, origin, "known labels", function, labels)
        if unused := [
            name for name, j in labels.cluster_indices.items() if not sums.values[j].any()
        ]:
            raise InputError(
                f"In known_labels, every row of class(es) {format_names(unused)} is left out or "
                "has a weight of 0. Label usable rows, or remove those labels."
            )
        return cls(labels, Evaluation(origin, sums))

    @property
    def classes(self) -> Array:
        """The indices of the clusters that have known rows."""
        return np.sort(list(self.labels.cluster_indices.values()))

    @property
    def means(self) -> Array:
        """The mean of each of `classes`."""
        return self.at_origin.clusters.apply_update(self.at_origin.sums).centers[self.classes]

    def compute_sums(self, clusters: Clusters) -> Sums:
        sums = self.at_origin.sums
        change = FCM().compute_upper_bound(sums.values, clusters.state, clusters.transform)
        cost = max(sums.surrogate + change, 0)
        return replace(sums, objective=cost, surrogate=cost)

    def find_displaced_classes(self, clusters: Clusters) -> Array:
        """The classes whose mean is nearest to another cluster's center."""
        return self.classes[cdist(self.means, clusters.centers).argmin(axis=1) != self.classes]


def _sum_known_rows(origin: Clusters, batch: RowBatch) -> Sums:
    assert batch.weights is not None
    (weights, classes), single = batch.weights.T, origin.with_state(origin.state[:1])
    values = np.zeros((origin.k, FCM().count_sum_columns(origin.d, origin.transform.partial)))
    cost = 0.0
    for j in np.unique(classes[classes >= 0]).astype(np.intp):
        indices = np.flatnonzero(classes == j)
        sums = single.compute_sums(batch.rows[indices], weights[indices])
        values[j], cost = sums.values[0], cost + sums.surrogate
    return Sums(values, cost, cost, 0)


def _sum_unknown_rows(clusters: Clusters, previous: Clusters | None, batch: RowBatch) -> Sums:
    assert batch.weights is not None
    weights, classes = batch.weights.T
    return clusters.compute_sums(batch.rows, weights * (classes < 0), previous)


def run_sums_pass(
    runner: PassRunner,
    clusters: Clusters,
    label: str,
    function: Callable[[RowBatch], Sums],
    labels: LabelProvider | None = None,
) -> Sums:
    """Run or replay a pass that sums `function`, which depends only on `clusters`."""

    def sum_known_rows(blocks: Blocks) -> Arrays:
        blocks = labels.attach_to_blocks(blocks) if labels else blocks
        values, *totals = astuple(blocks.reduce(label, function).to_cluster_major())
        return {"sums": values, "totals": np.array(totals, np.float64)}

    arrays = runner.run_pass_at([clusters], sum_known_rows, ["sums", "totals"])
    return Sums(arrays["sums"], *arrays["totals"].tolist())


def fit_with_known_rows(runner: PassRunner, problem: Problem, known: KnownRows) -> list[str]:
    """Finish `problem`, whose solver has not had an evaluation. Returns notes for the user."""
    data, levels = problem.data, problem.data.levels
    # The samples only predict the passes, so they may ignore which of their rows are known.
    fraction = max(1 - known.at_origin.mass.sum(axis=0).max() / data.sample.weights.sum(), 1e-6)
    sample, large = (
        rows and replace(rows, weights=rows.weights * fraction)
        for rows in (levels.sample, levels.large_sample)
    )
    assert problem.request is not None and isinstance(sample, Sample)
    seeds = _seed_clusters(problem.request.clusters, known)
    levels = replace(levels, sample=sample, large_sample=large)

    def evaluate(clusters: Clusters, previous: Clusters | None) -> Sums:
        function = functools.partial(_sum_unknown_rows, clusters, previous)
        label = f"pass {runner.n_passes + 1}"
        sums = run_sums_pass(runner, clusters, label, function, known.labels)
        return sums + known.compute_sums(clusters)

    # Under m="auto", centers must stay apart, and with their classes, about as well as at m = 1.
    hard = _solve_sample(sample, replace(seeds, m=1.0), known).clusters
    min_separation = compute_min_separation(hard) / 2
    max_displaced = len(known.find_displaced_classes(hard))
    candidates = [
        seeds.m,
        *(m for m in FUZZIFIER_GRID if m < seeds.m and data.parameters.m == "auto"),
    ]
    for m in candidates:
        start = _solve_sample(sample, replace(seeds, m=m), known)
        is_displaced = len(known.find_displaced_classes(start.clusters)) > max_displaced
        is_close = compute_min_separation(start.clusters) < min_separation
        if (is_displaced or is_close) and m > candidates[-1]:
            continue
        if data.parameters.solver == "plain":
            solver = solvers.iterate_plain(replace(seeds, m=m), levels.criteria, sample)
        else:
            solver = levels.create_full_solver(start, create_accelerator(start.clusters))
        problem.m, problem.result = m, solvers.run_solver(solver, evaluate)
        if compute_min_separation(problem.result.last.clusters) >= min_separation / 2:
            break
    if not len(displaced := known.find_displaced_classes(problem.result.last.clusters)):
        return []
    return [
        f"The known rows of class(es) {format_names(displaced.tolist(), 20)} are on average nearer "
        "to another cluster's center. variant='multi-center' fits classes that are not round."
    ]


def _seed_clusters(unsupervised: Clusters, known: KnownRows) -> Clusters:
    """The classes' means, and for the other clusters the centers that match no class."""
    centers, means = unsupervised.centers.copy(), known.means
    matched = linear_sum_assignment(cdist(means, centers, "sqeuclidean"))[1]
    centers[np.delete(np.arange(len(centers)), known.classes)] = np.delete(centers, matched, axis=0)
    centers[known.classes] = means
    return replace(unsupervised, state=centers, transform=known.at_origin.clusters.transform)


def _solve_sample(sample: Sample, start: Clusters, known: KnownRows) -> Evaluation:
    start = replace(start, transform=sample.transform)
    solver = solvers.iterate_accelerated(start, COARSE_CRITERIA, sample, create_accelerator(start))
    with cost_model.track_stage("solving on the sample"):
        return solvers.run_solver(
            solver, lambda clusters, _: sample.compute_sums(clusters) + known.compute_sums(clusters)
        ).last
