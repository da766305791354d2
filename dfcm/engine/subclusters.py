"""The multi-center fit: k-means with many centers on the sample, one pass for their overlap, the
merge into k clusters, and one pass for those clusters' sums."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dfcm.array_types import Array
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.engine import cost_model, overlap_graph
from dfcm.engine.convergence import Evaluation, SolverResult
from dfcm.engine.driver import FitDriver, Problem
from dfcm.engine.geometry import find_tiny_clusters
from dfcm.engine.initialization import seed_kmeans_plus_plus
from dfcm.engine.known_labels import KnownRows, fit_with_known_rows, run_sums_pass
from dfcm.engine.passes import Arrays, PassRunner
from dfcm.engine.sampling import Sample, sum_batch
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import get_kernel
from dfcm.variants.base import create_hard_clusters
from dfcm.variants.multi_center import MAX_SUBCLUSTERS, MultiCenter

_OVERLAP_M = 1.25  # memberships at a larger m overlap across gaps
_AUTOMATIC_M_GRID = (_OVERLAP_M, 1.1, 1.05, 1.02)
_MIN_AGREEMENT = 0.99  # of labels with those of the nearest subcluster, under m="auto"
_MAX_CONDUCTANCE = 0.1
_MIN_CONDUCTANCE_RATIO = 4  # of plain FCM's clusters to the merged ones


def fit_multi_center(
    driver: FitDriver, problem: Problem, variant: MultiCenter, known: KnownRows | None
) -> list[str]:
    """Finish `problem`, whose plain solver has not had an evaluation. Returns notes."""
    data, k, runner = problem.data, problem.k, driver.runner
    default_count = min(max(10 * k, 200), len(data.sample) // 5, MAX_SUBCLUSTERS)
    subclusters = _fit_subclusters(problem, variant.n_subclusters or default_count)
    labels = _merge_subclusters(runner, problem, subclusters, known)
    if labels is None:
        notes = [
            f"Merging {subclusters.k:,} subclusters found no gaps of low density that plain FCM "
            "misses, so the fit fell back on plain FCM, with one center for each cluster."
        ]
        if known is None:
            driver.finish_problem(problem)
        else:
            notes += fit_with_known_rows(runner, problem, known)
        last = problem.result.last
        last = last._replace(clusters=variant.merge_clusters(last.clusters, np.arange(k)))
        problem.result = problem.result._replace(last=last)
        return notes

    if known is not None:  # a class that is outvoted in every subcluster gets one at its mean
        is_absent = ~np.isin(known.classes, labels)
        subclusters = subclusters.with_state(np.r_[subclusters.state, known.means[is_absent]])
        labels = np.r_[labels, known.classes[is_absent]]
    if data.parameters.m == "auto":
        problem.m = _choose_m(data.sample, variant, subclusters, labels)
    clusters = variant.merge_clusters(replace(subclusters, m=problem.m), labels)
    if data.needs_passes:
        sums = run_sums_pass(
            runner, clusters, "clusters", functools.partial(sum_batch, clusters, None)
        )
    else:
        sums = data.sample.compute_sums(clusters)
    last = Evaluation(clusters.apply_update(sums), sums)
    problem.result = SolverResult(last, [sums.objective], converged=True)
    return []


def _fit_subclusters(problem: Problem, count: int) -> Clusters:
    """At most `count` centers. They only have to cover the rows, so a few iterations suffice."""
    sample, rng = problem.data.sample, problem.data.parameters.create_generator(8)
    count = max(count, problem.k)
    with cost_model.track_stage("fitting subclusters"):
        centers = seed_kmeans_plus_plus(sample.draw_subsample(12 * count, rng), count, rng)
        clusters = create_hard_clusters(centers, sample.transform)
        rows = sample.draw_subsample(48 * count, rng)
        for _ in range(8):
            clusters = clusters.apply_update(rows.compute_sums(clusters))
    return replace(clusters, transform=problem.data.transform, m=_OVERLAP_M)


def _merge_subclusters(
    runner: PassRunner, problem: Problem, subclusters: Clusters, known: KnownRows | None
) -> Array | None:
    """Each subcluster's cluster, or None if plain FCM is the better model."""
    k, count, sample = problem.k, subclusters.k, problem.data.sample
    if not 1 < k < count:
        return None

    def sum_overlaps(blocks: Blocks) -> Arrays:
        blocks = known.labels.attach_to_blocks(blocks) if known else blocks
        return {
            "overlap": blocks.reduce("overlap", functools.partial(_sum_overlap, subclusters, k))
        }

    if known or problem.data.needs_passes:
        sums = runner.run_pass_at([subclusters], sum_overlaps, ["overlap"])["overlap"]
    else:
        on_sample = replace(subclusters, transform=sample.transform)
        blocks = sample.get_blocks(on_sample, count)
        sums = blocks.reduce("overlap", functools.partial(_sum_overlap, on_sample, k))
    affinity = overlap_graph.compute_affinity(sums[:, :count], subclusters.centers)
    if known:
        labels = overlap_graph.propagate_labels(affinity, sums[:, count:])
        is_separated = overlap_graph.compute_conductances(affinity, labels, k) <= _MAX_CONDUCTANCE
        is_separated |= find_tiny_clusters(np.bincount(labels, sums.sum(axis=1), k))
        # With a known row for each subcluster on average, the labels need no gaps to guide them.
        is_guided = is_separated.all() or sums[:, count:].sum() >= count
        return labels if is_guided and len(np.union1d(labels, known.classes)) == k else None
    labels = overlap_graph.partition_graph(affinity, k)
    is_better = _improves_on_plain_fcm(problem, subclusters, labels, affinity, sums.sum(axis=1))
    return labels if is_better else None


def _improves_on_plain_fcm(
    problem: Problem, subclusters: Clusters, labels: Array, affinity: Array, sizes: Array
) -> bool:
    """Whether the merged clusters have clearer gaps between them, and not just around outliers."""
    k, sample = problem.k, problem.data.sample
    plain = replace((problem.request or problem.result.last).clusters, transform=sample.transform)
    plain_labels = plain.compute_labels(plain.evaluate_rows(subclusters.centers, "ranking").ranking)
    (merged, merged_tiny), (unmerged, unmerged_tiny) = (
        (
            overlap_graph.compute_conductances(affinity, candidate, k),
            find_tiny_clusters(np.bincount(candidate, sizes, k)).sum(),
        )
        for candidate in (labels, plain_labels)
    )
    # With few rows in each subcluster, gaps also arise by chance.
    min_ratio = _MIN_CONDUCTANCE_RATIO + 1000 * (subclusters.k / len(sample)) ** 2
    is_clearer = min_ratio * merged.sum() < unmerged.sum() and merged.max() <= _MAX_CONDUCTANCE
    return bool(is_clearer and merged_tiny <= unmerged_tiny)


def _build_overlap_loop() -> Callable[..., None]:
    def add_memberships(memberships: Array, nearest: Array, weights: Array, sums: Array) -> None:
        used = np.flatnonzero(weights).astype(np.uint32)  # unsigned indices need no wraparound
        targets = nearest.astype(np.uint32)
        for j in range(len(memberships)):
            source, totals = memberships[j], sums[j]
            for i in used:
                totals[targets[i]] += weights[i] * source[i]

    return add_memberships


def _sum_overlap(subclusters: Clusters, k: int, batch: RowBatch) -> Array:
    """For each subcluster's nearest rows: Σ w u for all subclusters, then k counts of known rows.

    Unlike UᵀU, this costs one addition for each membership.
    """
    count, n = subclusters.k, len(batch.rows)
    weights: Array = np.ones(n) if batch.weights is None else batch.weights
    weights, classes = (
        (weights[:, 0], weights[:, 1]) if weights.ndim == 2 else (weights, -np.ones(n))
    )
    sums = np.zeros((count + k, count))  # transposed, so that the loop's writes stay in the cache
    for span in subclusters.split_rows(n):
        _, _, memberships, ranking = subclusters.evaluate_rows(
            batch.rows[span], "memberships", "ranking"
        )
        nearest = subclusters.compute_labels(ranking)
        is_used = (nearest >= 0) & (weights[span] > 0)
        add_memberships = get_kernel(_build_overlap_loop, memberships.dtype)
        add_memberships(
            memberships, nearest, np.where(is_used, weights[span], 0.0).astype(float), sums
        )
        is_known = is_used & (classes[span] >= 0)
        np.add.at(sums, (count + classes[span][is_known].astype(np.intp), nearest[is_known]), 1)
    return sums.T


def _choose_m(sample: Sample, variant: MultiCenter, subclusters: Clusters, labels: Array) -> float:
    """At too large an m, a cluster with many subclusters takes the rows of its neighbors."""
    rows = sample[:: len(sample) // 2048 + 1]
    expected = labels[rows.rank_clusters(subclusters)[0].astype(np.intp)]
    for m in _AUTOMATIC_M_GRID:
        actual = rows.rank_clusters(variant.merge_clusters(replace(subclusters, m=m), labels))[0]
        if np.average(actual == expected, weights=rows.weights) >= _MIN_AGREEMENT:
            return m
    return 1.01
