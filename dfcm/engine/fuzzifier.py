"""Choose m: the largest, up to 2, that keeps the centers apart."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dfcm.engine.accelerators import Accelerator, create_accelerator
from dfcm.engine.candidate_lists import is_wide
from dfcm.engine.convergence import Evaluation, SolverResult, StoppingCriteria
from dfcm.engine.geometry import compute_min_separation, measure_separation
from dfcm.engine.sampling import Sample
from dfcm.engine.solvers import solve_on_sample
from dfcm.kernels.clusters import Clusters

FUZZIFIER_GRID = (2.0, 1.8, 1.6, 1.5, 1.4, 1.3, 1.2, 1.15, 1.1, 1.07, 1.05, 1.03, 1.02, 1.01, 1.0)
_MIN_MEMBER_FRACTION = 0.55
_MAX_REPEATS = 3


def estimate_mfuzz_m(n: int, d: int) -> float:
    """Schwämmle and Jensen's estimate, as in Mfuzz's `mestimate`."""
    exponent = -0.0406 * math.log(n) - 0.1134
    return 1 + (1418 / n + 22.05) / d**2 + (12.33 / n + 0.243) * d**exponent


def _create_overlap_test(hard: Clusters, sample: Sample) -> Callable[[Clusters], bool]:
    """Return a test for clusters with covariances that stay apart but cover each other's rows.

    It fires when a well-separated cluster of `hard` has lost a third of its weight.
    """
    if not hard.variant.has_covariances:
        return lambda clusters: False
    labels, sizes, boundary_fractions = measure_separation(sample, hard)

    def has_overlap(clusters: Clusters) -> bool:
        has_left = sample.rank_clusters(clusters)[0] != labels
        lost = np.bincount(labels, sample.weights * has_left, hard.k)
        return bool(((boundary_fractions < 0.03) & (lost > sizes / 3)).any())

    return has_overlap


def _compute_min_member_fraction(sample: Sample, clusters: Clusters) -> float:
    """Return the smallest fraction of a cluster's mass that comes from the rows nearest to it."""
    member_mass, mass = (
        np.zeros(clusters.k),
        Evaluation(clusters, sample.compute_sums(clusters)).mass,
    )
    for span in clusters.split_rows(len(sample)):
        memberships, ranking = clusters.evaluate_rows(
            sample.points[span], "memberships", "ranking"
        )[2:]
        weights = memberships.max(axis=0) ** clusters.m * sample.weights[span]
        member_mass += np.bincount(ranking[0].astype(np.intp), weights, clusters.k)
    return float((member_mass[member_mass > 0] / mass.max(axis=1)[member_mass > 0]).min())


def estimate_safe_m(sample: Sample, hard: Clusters, max_m: float) -> float:
    """Estimate the largest safe m. A center drifts once other clusters' rows outweigh its own."""
    candidates = _list_candidates(max_m)

    def is_safe(m: float) -> bool:
        return _compute_min_member_fraction(sample, replace(hard, m=m)) >= _MIN_MEMBER_FRACTION

    first = bisect.bisect_left(candidates, True, key=is_safe)
    return candidates[min(first, len(candidates) - 1)] if candidates else max_m


def _list_candidates(max_m: float) -> list[float]:
    return [m for m in sorted({*FUZZIFIER_GRID, max_m}, reverse=True) if 1 < m <= max_m]


def _solve_until_stable(
    sample: Sample,
    start: Clusters,
    criteria: StoppingCriteria,
    accelerator: Accelerator,
    hard_separation: float,
) -> SolverResult:
    """A coarse solve on candidate lists is short, so repeat it while two centers approach."""
    result = solve_on_sample(sample, start, criteria, accelerator)
    old_separation = hard_separation
    for _ in range(_MAX_REPEATS if is_wide(sample, start.k, len(sample)) else 0):
        separation = compute_min_separation(result.last.clusters)
        if not hard_separation / 2 <= separation < 0.75 * old_separation:
            break
        result = solve_on_sample(sample, result.last.clusters, criteria, accelerator)
        old_separation = separation
    return result


def find_largest_safe_m(
    trials: Sequence[tuple[Sample, StoppingCriteria]],
    create_start: Callable[[float], Clusters],
    hard: Clusters,
    max_m: float,
) -> tuple[SolverResult, Accelerator] | None:
    """Solve at the largest m ≤ `max_m` that keeps half of the minimum separation of `hard`.

    The samples in `trials` go from small to large. The small ones reject values cheaply, and the
    last decides, because noise in few rows can keep centers apart. None means that no m > 1 does.
    """
    hard_separation, has_overlap = (
        compute_min_separation(hard),
        _create_overlap_test(hard, trials[0][0]),
    )

    def is_degenerate(clusters: Clusters, fraction: float = 0.25) -> bool:
        return (
            has_overlap(clusters) or compute_min_separation(clusters) < fraction * hard_separation
        )

    for m in _list_candidates(max_m):
        clusters = create_start(m)
        accelerator = create_accelerator(clusters)
        for sample, criteria in trials:
            criteria = replace(criteria, should_abort=is_degenerate)
            accelerator = accelerator.create_warm_start()
            result = _solve_until_stable(sample, clusters, criteria, accelerator, hard_separation)
            clusters = result.last.clusters
            if is_degenerate(clusters, 0.5):
                break
        else:
            return result, accelerator
    return None
