"""Local search for k-means: Lloyd's iterations, and swaps that escape local minima.

A swap merges two clusters that share one true cluster, and splits another that covers two.
"""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, issparse

from dfcm.array_types import Array, dot_by_label, to_dense
from dfcm.dataflow import thread_executor
from dfcm.engine import candidate_lists
from dfcm.engine.convergence import COARSE_CRITERIA
from dfcm.engine.geometry import (
    find_neighbor_clusters,
    find_tiny_clusters,
    measure_separation,
    project_to_sphere,
)
from dfcm.engine.sampling import Sample, draw_random_centers
from dfcm.engine.solvers import solve_on_sample
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.wide_layout import WIDE_FEATURES
from dfcm.variants.base import create_hard_clusters

_NEIGHBOR_COUNT = 8  # clusters around each swapped center that are refined with it
_MAX_ROUNDS = 40
_WORST_ROWS, _GROUP_ROWS = 384, 12
_SPLIT_VALUES = 1 << 19  # of the rows whose clusters are split together


class _SwapCandidates(NamedTuple):
    """For each cluster, the gain from splitting it and the cost of merging it into its partner."""

    split_gains: Array
    halves: Array  # (k, 2, d): the two centers after a split
    merge_costs: Array
    partners: Array
    merged: Array  # (k, d): the partner's center after a merge
    labels: Array  # each row's cluster
    costs: Array  # each cluster's current cost
    ranking: Array  # see `Sample.rank_clusters`
    centers: Array  # those that the candidates were found for
    is_partial: bool  # whether some candidates date from earlier centers


def _run_lloyd(
    sample: Sample, clusters: Clusters, tol: float, target: float = math.inf, cost: float = math.inf
) -> tuple[Clusters, float]:
    """Iterate from `cost`, if known, until the cost converges or will not reach `target`."""
    if target == math.inf and candidate_lists.is_suitable(sample, clusters, len(sample)):
        criteria = replace(COARSE_CRITERIA, min_predicted_gain=10 * tol)
        result = solve_on_sample(sample, clusters, criteria).last
        return result.clusters, result.sums.surrogate
    for _ in range(50):
        sums = sample.compute_sums(clusters)
        gain, cost = cost - sums.surrogate, sums.surrogate
        clusters = clusters.apply_update(sums)
        if gain <= tol * cost or cost - 8 * gain > target:
            break
    return clusters, cost


def _compute_group_means(
    rows: Array, weights: Array, groups: Array, group_count: int
) -> tuple[Array, Array]:
    """Return each group's total weight and weighted mean."""
    mass = np.bincount(groups, weights, group_count)
    fractions = (weights / np.where(mass > 0, mass, 1)[groups]).astype(rows.dtype)
    grouping = csc_array((fractions, groups, np.arange(len(rows) + 1)), (group_count, len(rows)))
    return mass, to_dense((grouping.tocsr() if issparse(rows) else grouping) @ rows)


def _compute_residuals(sample: Sample, centers: Array, labels: Array) -> tuple[Array, Array]:
    """Return rows minus their centers, and (k, d) offsets still to subtract from sparse rows."""
    if issparse(sample.points):
        return sample.points, centers
    centers = centers.astype(sample.points.dtype)
    residuals = np.subtract(sample.points, centers[labels], order="C")
    residuals = np.nan_to_num(residuals, copy=False) if sample.transform.partial else residuals
    return residuals, np.zeros_like(centers)


def _split_clusters(
    sample: Sample, centers: Array, labels: Array, seed_scores: Array
) -> tuple[Array, Array]:
    """Run 2-means in all clusters, seeded by their top-scoring rows. Return gains and centers."""
    (k, d), (residuals, offsets) = centers.shape, _compute_residuals(sample, centers, labels)
    seeds, order = np.zeros(k, np.intp), np.argsort(seed_scores)
    seeds[labels[order]] = order

    def project_residuals(directions: Array) -> Array:
        return dot_by_label(residuals, directions, labels) - np.vecdot(offsets, directions)[labels]

    def compute_half_means(weights: Array, is_second: Array) -> tuple[Array, Array]:
        mass, halves = _compute_group_means(residuals, weights, 2 * labels + is_second, 2 * k)
        mass, halves = mass.reshape(k, 2), halves.reshape(k, 2, d)
        return mass, np.subtract(halves, offsets[:, None], out=halves, where=mass[..., None] > 0)

    # In many dimensions one row is mostly noise, and as a center would attract no other row.
    projections = project_residuals(to_dense(residuals[seeds]) - offsets[labels[seeds]])
    projections = np.maximum(projections, 0, dtype=np.float64)
    projections[seeds] *= 1e-6  # a seed's product with itself would outweigh all the other rows
    halves = compute_half_means(sample.weights * projections**2, np.ones_like(labels))[1]
    for _ in range(2 if d >= WIDE_FEATURES else 0):  # hard halves would retain their own noise
        projections = np.maximum(project_residuals(halves[:, 1]), 0, dtype=np.float64)
        halves = compute_half_means(sample.weights * projections, np.ones_like(labels))[1]
    for _ in range(2):
        squares = np.vecdot(halves, halves)
        thresholds = (squares[:, 1] - squares[:, 0])[labels]
        is_second = 2 * project_residuals(halves[:, 1] - halves[:, 0]) > thresholds
        mass, halves = compute_half_means(sample.weights, is_second)
    return (mass * np.vecdot(halves, halves)).sum(axis=1), centers[:, None] + halves


def _split_in_parallel(
    sample: Sample, centers: Array, labels: Array, seed_scores: Array, indices: Array
) -> tuple[Array, Array]:
    """`_split_clusters` for the clusters `indices`, in runs whose rows stay in the cache."""
    sizes = np.bincount(labels, minlength=len(centers))[indices] * (
        sample.points.size // len(sample)
    )
    if len(indices) == len(centers) and sizes.sum() < 2 * _SPLIT_VALUES:
        return _split_clusters(sample, centers, labels, seed_scores)
    runs = np.split(indices, np.flatnonzero(np.diff(np.cumsum(sizes) // _SPLIT_VALUES)) + 1)

    def split_run(run: Array) -> tuple[Array, Array]:
        if not len(rows := np.flatnonzero(np.isin(labels, run, kind="table"))):
            return np.zeros(len(run)), np.repeat(centers[run, None], 2, axis=1)
        run_labels = np.searchsorted(run, labels[rows])
        return _split_clusters(sample[rows], centers[run], run_labels, seed_scores[rows])

    gains, halves = zip(*thread_executor.map_in_order(split_run, runs), strict=True)
    return np.concatenate(gains), np.concatenate(halves)


def _find_swap_candidates(
    sample: Sample, clusters: Clusters, rng: np.random.Generator, old: _SwapCandidates | None
) -> _SwapCandidates:
    """Of the `old` candidates, only those of the centers that have moved are computed again."""
    centers, k = clusters.centers, clusters.k
    is_stale = np.ones(k, bool) if old is None else (old.centers != centers).any(axis=1)
    if old is None or is_stale.all():
        ranking = sample.rank_clusters(clusters)
        split_gains, halves = np.empty(k), np.empty((k, 2, clusters.d))
    else:
        ranking, split_gains, halves = old.ranking, old.split_gains, old.halves
        ranking[:, is_stale[old.labels]] = sample[is_stale[old.labels]].rank_clusters(clusters)
    labels, (_, first, second) = ranking[0].astype(np.intp), ranking
    mass, costs = (np.bincount(labels, sample.weights * factor, k) for factor in (1, first))
    if sample.transform.cosine:  # costs refer to the means, which lie inside the sphere
        centers = centers * (1 - costs / np.where(mass > 0, 2 * mass, 1))[:, None]
    # In many dimensions all rows are about equally far, so only the excess marks a missed cluster.
    is_wide = candidate_lists.is_wide(sample, k, len(sample))
    excess = first - (costs / np.where(mass > 0, mass, 1))[labels] if is_wide else first
    split_gains[is_stale], halves[is_stale] = _split_in_parallel(
        sample, centers, labels, excess * rng.random(len(sample)), np.flatnonzero(is_stale)
    )

    partners = find_neighbor_clusters(clusters, np.arange(k), 1, sample.points.dtype)[:, 0]
    steps, fraction = centers - centers[partners], mass / np.maximum(mass + mass[partners], 1e-300)
    ward_costs = fraction * mass[partners] * (steps**2).sum(axis=1)
    removal_costs = np.bincount(labels, sample.weights * (second - first), k)
    merged = centers[partners] + steps * (fraction * (ward_costs < removal_costs))[:, None]
    merge_costs = np.minimum(ward_costs, removal_costs)
    return _SwapCandidates(
        split_gains,
        halves,
        merge_costs,
        partners,
        merged,
        labels,
        costs,
        ranking,
        clusters.centers,
        not is_stale.all(),
    )


def _apply_swaps(clusters: Clusters, swaps: _SwapCandidates, skip_count: int) -> Clusters:
    """Apply all profitable swaps or, if none, the best one after `skip_count` failed ones."""
    centers, used = clusters.centers.copy(), set[int]()
    split_queue = deque(np.argsort(-swaps.split_gains)[skip_count % 2 :])
    for removed in np.argsort(swaps.merge_costs)[skip_count // 2 * 2 :]:
        pair = {removed, swaps.partners[removed]}
        while split_queue and split_queue[0] in used:
            split_queue.popleft()
        target = next((j for j in split_queue if j not in used and j not in pair), None)
        if pair & used or target is None:
            continue
        if used and swaps.split_gains[target] <= swaps.merge_costs[removed]:
            break
        centers[swaps.partners[removed]] = swaps.merged[removed]
        centers[[target, removed]] = swaps.halves[target]
        used |= {*pair, target}
    return clusters.with_state(project_to_sphere(centers, clusters.transform))


def _swap_to_worst_rows(sample: Sample, clusters: Clusters, swaps: _SwapCandidates) -> Clusters:
    """Move the most dispensable center to the densest group among the rows that fit worst.

    In many dimensions, a missed cluster's rows spread over several others; no split finds it.
    """
    rows = sample.take_centers(np.argsort(swaps.ranking[1])[-_WORST_ROWS:])
    squares = np.vecdot(rows, rows)
    distances = squares[:, None] + squares - 2 * rows @ rows.T
    groups = np.argsort(distances)[:, :_GROUP_ROWS]
    group = groups[np.take_along_axis(distances, groups, axis=1).sum(axis=1).argmin()]
    centers, removed = clusters.centers.copy(), swaps.merge_costs.argmin()
    centers[[swaps.partners[removed], removed]] = swaps.merged[removed], rows[group].mean(axis=0)
    return clusters.with_state(project_to_sphere(centers, clusters.transform))


def _refine_after_swap(
    sample: Sample, clusters: Clusters, swapped: Clusters, swaps: _SwapCandidates
) -> tuple[Clusters, float]:
    """Return `swapped` after Lloyd's iterations, and the cost reduction relative to `clusters`.

    A swap moves few centers, so only they, their neighbors and those clusters' rows take part.
    """
    is_near = np.ones(clusters.k, bool)
    if clusters.k > 4 * _NEIGHBOR_COUNT:
        is_near = ~np.isclose(swapped.centers, clusters.centers, rtol=1e-9, atol=0).all(axis=1)
        moved = np.flatnonzero(is_near)
        for side in (clusters, swapped):
            is_near[find_neighbor_clusters(side, moved, _NEIGHBOR_COUNT, sample.points.dtype)] = 1
    rows = sample if is_near.all() else sample[is_near[swaps.labels]]
    old_cost = swaps.costs @ is_near
    if not old_cost > 0:
        return clusters, 0.0
    refined, new_cost = _run_lloyd(
        rows, swapped.with_state(swapped.centers[is_near]), 1e-3, target=old_cost
    )
    centers = clusters.centers.copy()
    centers[is_near] = refined.centers
    return clusters.with_state(centers), old_cost - new_cost


def reassign_outlier_centers(
    sample: Sample, clusters: Clusters, rng: np.random.Generator
) -> Clusters | None:
    """Return a k-means solution with fewer tiny clusters, or None if none is found.

    Their centers restart near the means of the costliest clusters. With heavy tails, a center that
    starts at or towards any one row ends on an outlier again.
    """
    labels, distances, _ = sample.rank_clusters(clusters)
    labels, k = labels.astype(np.intp), clusters.k
    is_tiny = find_tiny_clusters(np.bincount(labels, sample.weights, k))
    costs = np.where(is_tiny, 0, np.bincount(labels, sample.weights * distances, k))
    if not is_tiny.any() or not costs.any():
        return None
    owners = np.arange(k)  # the cluster whose rows each center will share
    for index in np.flatnonzero(is_tiny):
        owners[index] = (costs / np.maximum(np.bincount(owners, minlength=k), 1)).argmax()
    centers = clusters.centers.copy()
    for owner in np.unique(owners[is_tiny]):
        indices = np.flatnonzero(owners == owner)
        centers[indices] = draw_random_centers(sample[labels == owner], len(indices), 1, rng)
    reassigned = _run_lloyd(
        sample, clusters.with_state(project_to_sphere(centers, sample.transform)), 1e-4
    )[0]
    sizes = measure_separation(sample, reassigned).sizes
    return reassigned if find_tiny_clusters(sizes).sum() < is_tiny.sum() else None


def run_local_search(
    sample: Sample, centers: Array, rng: np.random.Generator, max_failed_swaps: int
) -> Array:
    """Return improved centers, after `max_failed_swaps` consecutive swaps have failed to help."""
    clusters, cost = _run_lloyd(sample, create_hard_clusters(centers, sample.transform), 1e-3)
    k, failure_count, swaps, has_gained = len(centers), 0, None, False
    for _ in range(_MAX_ROUNDS):
        if not cost > 0 or failure_count >= min(max_failed_swaps, k - 1):
            break
        if swaps is None or not np.array_equal(swaps.centers, clusters.centers):
            swaps = _find_swap_candidates(sample, clusters, rng, swaps)
        uses_worst_rows = failure_count == 1 and candidate_lists.is_wide(sample, k, len(sample))
        if uses_worst_rows:
            swapped = _swap_to_worst_rows(sample, clusters, swaps)
        elif k > 2:
            swapped = _apply_swaps(clusters, swaps, failure_count)
        else:  # no pair can be merged, so split one cluster and drop the other
            halves = swaps.halves[swaps.split_gains.argmax()]
            swapped = clusters.with_state(project_to_sphere(halves, clusters.transform))
        trial, gain = _refine_after_swap(sample, clusters, swapped, swaps)
        # Recovering a missed cluster gains a sizable fraction of one cluster's cost; less is noise.
        if gain > cost * 0.03 / min(k, 1000):
            failure_count, has_gained = 0, True
        elif has_gained and swaps.is_partial:  # each cluster's split is random, so try them anew
            swaps, has_gained = None, False
        elif not (uses_worst_rows and gain > 0):
            failure_count += 1
        if gain > cost * 1e-9:
            clusters, cost = trial, cost - gain
    if candidate_lists.is_suitable(sample, clusters, len(sample)):  # the next level converges
        return clusters.centers
    return _run_lloyd(sample, clusters, 1e-4, cost=cost)[0].centers
