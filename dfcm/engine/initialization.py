"""Initial clusters from the sample: k-means++ seeding, local search, choice of m, restarts.

Each restart moves one center of the best solution to a random row and iterates from there. For the
same work, that finds the lowest minimum more often than independent random starts do.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dfcm.array_types import Array
from dfcm.engine import candidate_lists, cost_model, solvers
from dfcm.engine.accelerators import Accelerator, create_accelerator
from dfcm.engine.convergence import COARSE_CRITERIA, Evaluation, SolverResult, StoppingCriteria
from dfcm.engine.fuzzifier import FUZZIFIER_GRID, estimate_safe_m, find_largest_safe_m
from dfcm.engine.geometry import (
    ClusterSeparation,
    compute_min_separation,
    find_tiny_clusters,
    measure_separation,
    project_to_sphere,
)
from dfcm.engine.local_search import reassign_outlier_centers, run_local_search
from dfcm.engine.sampling import Sample, draw_random_centers
from dfcm.engine.solvers import solve_on_sample
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.kernels.kmeans_plus_plus import select_seed_rows
from dfcm.model.parameters import FitParameters
from dfcm.variants.base import FCM, create_hard_clusters

_MIN_GAIN = 2e-4  # relative; two coarse solutions of one minimum may differ by this much

_SMALL_ROW_COUNT = 8192
_SMALL_BUDGET = 0.28 * cost_model.NEGLIGIBLE_WORK  # for up to `_SMALL_ROW_COUNT` rows
_BUDGET_FRACTION = 0.06  # of the fit's estimated work
_MIN_EVALUATIONS = 24  # a smaller budget does not cover the first solve and one restart
_RESTARTS_PER_CLUSTER = 8
_MAX_ITER, _TOL = 100, 2e-5  # of one restart
_RELAXATION = 1.7  # the step's length, in textbook updates
_PRUNING_HORIZON = 10  # a restart ends if so many more steps at its last gain would not win
_SCREENING_CRITERIA = StoppingCriteria(1e-3, 12)  # enough to rank the starts


def get_seeding_row_count(k: int) -> int:
    return max(8192, 32 * k)


def _compute_seed_distances(sample: Sample, indices: Array) -> Array:
    candidates = create_hard_clusters(sample.take_centers(indices), sample.transform)
    return sample.evaluate_field(candidates, "distances")


def seed_kmeans_plus_plus(sample: Sample, k: int, rng: np.random.Generator) -> Array:
    """Return k centers, or fewer if the sample has fewer distinct rows."""
    indices = select_seed_rows(sample.weights, k, partial(_compute_seed_distances, sample), rng)
    return sample.take_centers(indices)


def compute_budget(sample: Sample, row_count: int, k: int) -> float:
    """Return the work that restarts may add to a fit of `row_count` rows."""
    values_per_row = _count_values_per_row(sample)
    pass_work = cost_model.estimate_work(
        row_count, k + cost_model.READ_COST_IN_CLUSTERS, values_per_row
    )
    fit_work = 2 * pass_work + 40 * _estimate_evaluation_work(sample, k)
    return max(_SMALL_BUDGET * min(_SMALL_ROW_COUNT / row_count, 1), _BUDGET_FRACTION * fit_work)


def is_affordable(sample: Sample, k: int, budget: float) -> bool:
    return budget >= _MIN_EVALUATIONS * _estimate_evaluation_work(sample, k)


def _count_values_per_row(sample: Sample) -> int:
    """Return the feature count, or for sparse rows the mean number of stored values."""
    return sample.points.size // len(sample)


def _estimate_evaluation_work(sample: Sample, k: int) -> float:
    kernel_work = cost_model.estimate_work(len(sample), k, _count_values_per_row(sample))
    update_work = cost_model.UPDATE_COST_IN_ROWS * k * sample.points.shape[1]
    return kernel_work + update_work + cost_model.CALL_OVERHEAD


def _count_tiny_clusters(evaluation: Evaluation) -> int:
    return int(find_tiny_clusters(evaluation.mass.max(axis=1)).sum())


@dataclass(eq=False)
class RestartSearch:
    """A search for a lower minimum on `sample`, within a budget of work."""

    sample: Sample
    budget: float  # the work that remains
    rng: np.random.Generator

    def find_local_minimum(self, start: Clusters) -> Evaluation:
        def evaluate(clusters: Clusters, _: Clusters | None) -> Sums:
            self.budget -= 3 * cost_model.CALL_OVERHEAD  # the accelerator's step
            return self._evaluate_clusters(clusters).sums

        solver = solvers.iterate_accelerated(
            start, COARSE_CRITERIA, self.sample, create_accelerator(start)
        )
        return solvers.run_solver(solver, evaluate).last

    def find_best_minimum(self, incumbent: Evaluation, random_start_count: int) -> Evaluation:
        """Return `incumbent` or a lower minimum. The random starts run regardless of the budget."""
        best, k, m = incumbent, incumbent.clusters.k, incumbent.clusters.m
        min_separation = min(compute_min_separation(incumbent.clusters) / 4, incumbent.spread / 2)

        def select_better(trial: Evaluation) -> Evaluation:
            """A lower objective does not count if centers coincide, or one moves to an outlier."""
            is_better = (
                trial.sums.surrogate < (1 - _MIN_GAIN) * best.sums.surrogate
                and compute_min_separation(trial.clusters) > min_separation
                and _count_tiny_clusters(trial) <= _count_tiny_clusters(best)
            )
            return trial if is_better else best

        for _ in range(random_start_count):
            centers = draw_random_centers(self.sample, k, m, self.rng)
            start = best.clusters.with_state(project_to_sphere(centers, self.sample.transform))
            best = select_better(self.find_local_minimum(start))
        for restart_index in range(_RESTARTS_PER_CLUSTER * k):
            if self.budget <= 0 or not best.sums.surrogate > 0:
                break
            start = self._relocate_center(best, restart_index)
            best = select_better(self._run_restart(start, (1 - _MIN_GAIN) * best.sums.surrogate))
        return best

    def _relocate_center(self, best: Evaluation, restart_index: int) -> Clusters:
        """Move the next center, lightest first, to a random row. Half the draws favor far rows."""
        sample, clusters = self.sample, best.clusters
        probabilities = sample.weights
        if self.rng.random() < 0.5:
            self.budget -= _estimate_evaluation_work(sample, clusters.k)
            probabilities = probabilities * sample.rank_clusters(clusters)[1]
        cumulative = np.cumsum(probabilities)
        row_indices = np.searchsorted(cumulative, self.rng.random(1) * cumulative[-1])
        center_index = np.argsort(best.mass.max(axis=1), kind="stable")[restart_index % clusters.k]
        state = clusters.state.copy()
        state[center_index, : clusters.d] = sample.take_centers(row_indices)[0]
        self.budget -= cost_model.CALL_OVERHEAD
        return clusters.with_state(state)

    def _run_restart(self, start: Clusters, target: float) -> Evaluation:
        """Iterate until the objective settles below `target`, or is unlikely to reach it.

        On few rows, an over-relaxed update costs a quarter of an accelerated one.
        """
        current, gain = self._evaluate_clusters(start), math.inf
        for iteration in range(_MAX_ITER):
            surrogate, clusters = current.sums.surrogate, current.clusters
            if surrogate < target:
                if abs(gain) <= _TOL * surrogate:
                    break
            elif self.budget <= 0 or 0 <= _PRUNING_HORIZON * gain <= surrogate - target:
                break
            updated = clusters.apply_update(current.sums)
            if iteration > 1 and gain > 0 and clusters.m > 1:
                centers = clusters.centers + _RELAXATION * (updated.centers - clusters.centers)
                updated.centers[:] = project_to_sphere(centers, clusters.transform)
            current = self._evaluate_clusters(updated)
            gain = surrogate - current.sums.surrogate
        return current

    def _evaluate_clusters(self, clusters: Clusters) -> Evaluation:
        self.budget -= _estimate_evaluation_work(self.sample, clusters.k)
        return Evaluation(clusters, self.sample.compute_sums(clusters))


@dataclass(eq=False)
class Initializer:
    """Computes the initial clusters for one k on the sample. Each stage is lazy and cached."""

    sample: Sample
    n_rows: int
    transform: AffineTransform
    k: int
    parameters: FitParameters
    is_thorough: bool = True  # also try the swaps and restarts that seldom help
    budget_fraction: float = 0.1  # of one fit's restart budget; a sweep or a bootstrap shares it
    seeds: Array | None = None  # k good centers: no seeding or swaps follow, and solves are short

    def __post_init__(self) -> None:
        self._m_trial: tuple[SolverResult, Accelerator] | None = None  # set by `find_safe_m`
        self._default_starts: dict[float, Clusters] = {}
        self._restarts: dict[float, Clusters | None] = {}

    def find_safe_m(self, max_m: float) -> float:
        """Return the largest m ≤ `max_m` that keeps the centers apart on the sample."""
        subsample, kmeans, inliers = self._seeding[0], self._kmeans, self._inliers
        samples = [subsample] if len(subsample) >= len(inliers) else [subsample, inliers]
        samples = samples[-1:] if self.is_wide else samples  # too few rows would accept any m
        trials = [(sample, self._create_coarse_criteria(sample)) for sample in samples]
        with cost_model.track_stage("choosing m"):
            if self._is_costly(self._inliers):
                max_m = estimate_safe_m(subsample, kmeans, max_m)
            self._m_trial = find_largest_safe_m(
                trials, lambda m: replace(kmeans, m=m), kmeans, max_m
            )
            if self.parameters.variant != FCM():  # it may merge centers that plain FCM keeps apart
                self._m_trial = find_largest_safe_m(
                    trials, self._get_default_start, self._hard_clusters, self._searched_m
                )
        return self._searched_m

    def has_merged_centers(self, evaluation: Evaluation) -> bool:
        """Return whether two centers of `evaluation` nearly coincide."""
        separation = compute_min_separation(evaluation.clusters)
        is_close = separation <= 0.25 * evaluation.spread
        return is_close and separation <= 0.1 * compute_min_separation(self._kmeans)

    def create_clusters(self, m: float) -> Clusters:
        """Return the initial clusters that the `init` parameter specifies."""
        init = self.parameters.init
        if not isinstance(init, str):
            clusters = self._create_variant_clusters(self.transform.to_working(init), m)
        elif init == "random":
            clusters = self._create_random_start(m, self.parameters.create_generator(3, self.k))
        elif init == "k-means++":
            clusters = self._create_variant_clusters(self._seeding[1], m)
        else:
            clusters = self._get_better_restart(m) or self._get_default_start(m)
        return replace(clusters, transform=self.transform)

    def solve_sample(self, m: float) -> tuple[SolverResult, Accelerator]:
        """Return a coarse solution on the sample, and the accelerator that reached it."""
        is_reusable = self.is_auto_init and self._searched_m == m
        if self._m_trial and is_reusable and not self._get_better_restart(m):
            if self._inliers is self.sample:
                return self._m_trial
            clusters = self._m_trial[0].last.clusters
        else:
            clusters = self.create_clusters(m)
        accelerator, criteria = (
            create_accelerator(clusters),
            self._create_coarse_criteria(self.sample),
        )
        with cost_model.track_stage("solving on the sample"):
            return solve_on_sample(self.sample, clusters, criteria, accelerator), accelerator

    def use_full_budget(self, m: float) -> bool:
        """Repeat the restarts at `m` with a whole fit's budget. Returns whether the start moved."""
        if not self.is_auto_init or self.budget_fraction == 1:
            return False
        old = self._restarts.get(m)
        self.budget_fraction, self._restarts = 1, {}
        new = self._get_better_restart(m)
        return new is not None and (old is None or not np.array_equal(old.state, new.state))

    @property
    def is_wide(self) -> bool:
        """Whether the sample has many clusters of dense, wide rows, as embeddings do."""
        return candidate_lists.is_wide(self.sample, self.k, len(self.sample))

    @property
    def is_auto_init(self) -> bool:
        return isinstance(self.parameters.init, str) and self.parameters.init == "auto"

    @property
    def _searched_m(self) -> float:
        return self._m_trial[0].last.clusters.m if self._m_trial else 1.0

    def _estimate_work(self, n_rows: int) -> float:
        return cost_model.estimate_work(n_rows, self.k, len(self.transform.origin))

    def _is_costly(self, sample: Sample) -> bool:
        """Return whether a solve on `sample`, about 32 evaluations, takes noticeable time."""
        return 32 * self._estimate_work(len(sample)) > cost_model.NEGLIGIBLE_WORK

    def _create_coarse_criteria(self, sample: Sample) -> StoppingCriteria:
        """Limit `max_iter` so that a solve on `sample` costs about half a pass."""
        budget = max(self._estimate_work(self.n_rows) / 2, 4 * cost_model.NEGLIGIBLE_WORK)
        iterations = int(budget / self._estimate_work(len(sample)))
        min_iterations = 3 if len(sample) > get_seeding_row_count(self.k) else 8
        max_iter = min(max(iterations, min_iterations), COARSE_CRITERIA.max_iter)
        if self.seeds is not None:
            max_iter = min(max_iter, _SCREENING_CRITERIA.max_iter)
        return replace(COARSE_CRITERIA, max_iter=max_iter)

    def _get_better_restart(self, m: float) -> Clusters | None:
        """Return the cached restart solution, if its surrogate is below the default start's."""
        if m not in self._restarts:
            # A variant with covariances compares its own starts, in `_hard_clusters`.
            # Among many wide clusters, the swaps find what a random relocation would.
            may_restart = (
                self.is_thorough
                and self.k > 1
                and not self.parameters.variant.has_covariances
                and not self.is_wide
            )
            self._restarts[m] = self._find_better_restart(m) if may_restart else None
        return self._restarts[m]

    def _find_better_restart(self, m: float) -> Clusters | None:
        """Run the restarts: on plain FCM, unless the variant has its own distance."""
        rows, variant = self._seeding[0], self.parameters.variant
        budget = self.budget_fraction * compute_budget(self.sample, self.n_rows, self.k)
        # On skewed data k-means spends centers on a few far rows, often more than one at a time.
        has_random_starts = (
            variant == FCM() and m > 1 and not self._is_costly(rows) and self._is_unbalanced
        )
        if not has_random_starts and not is_affordable(rows, self.k, budget):
            return None
        if variant.has_custom_distance:
            start = self._get_default_start(m)
        elif variant == FCM() and self._m_trial and self._searched_m == m:
            start = self._m_trial[0].last.clusters
        else:
            start = replace(self._kmeans, m=m)
        search = RestartSearch(rows, budget, self.parameters.create_generator(6, self.k))
        with cost_model.track_stage("trying other starts"):
            incumbent = search.find_local_minimum(start)
            best = search.find_best_minimum(incumbent, 2 if has_random_starts else 0)
        if best is incumbent:
            return None
        if rows is not self._inliers:  # the gain may be the subsample's noise
            old, new = (
                self._inliers.compute_sums(result.clusters).surrogate
                for result in (incumbent, best)
            )
            if new >= (1 - _MIN_GAIN) * old:
                return None
        if variant.has_custom_distance:
            return best.clusters
        return self._create_variant_clusters(best.clusters.centers, m)

    @cached_property
    def _separation(self) -> ClusterSeparation:
        return measure_separation(self._seeding[0], self._kmeans)

    @property
    def _is_unbalanced(self) -> bool:
        return bool(self._separation.sizes.min() < 0.15 * self._separation.sizes.mean())

    def _create_random_start(self, m: float, rng: np.random.Generator) -> Clusters:
        return self._create_variant_clusters(draw_random_centers(self.sample, self.k, m, rng), m)

    @cached_property
    def _inliers(self) -> Sample:
        sample = self.sample
        selection = self.parameters.variant.select_inliers(
            sample.points, sample.weights, sample.transform
        )
        return sample if isinstance(selection, slice) else sample[selection]

    @cached_property
    def _seeding(self) -> tuple[Sample, Array]:
        """The smallest sample that yields k distinct k-means++ centers, and those centers."""
        rng = self.parameters.create_generator(1, self.k)
        subsample = self._inliers.draw_subsample(get_seeding_row_count(self.k), rng)
        if self.seeds is not None:
            return subsample, self.seeds
        for rows in dict.fromkeys([subsample, self._inliers, self.sample]):
            with cost_model.track_stage("seeding"):
                centers = seed_kmeans_plus_plus(rows, self.k, rng)
            if len(centers) == self.k:
                return rows, centers
        # The rows differ only in their missing values, or by rounding.
        return rows, np.resize(centers, (self.k, centers.shape[1]))

    @cached_property
    def _kmeans(self) -> Clusters:
        (subsample, centers), rng = self._seeding, self.parameters.create_generator(2, self.k)
        with cost_model.track_stage("improving the seeds"):
            # With few rows per cluster, the subsample cannot resolve close pairs of clusters.
            needs_more_rows = 2 * len(subsample) < min(len(self._inliers), 256 * self.k)
            is_thorough = self.is_thorough and not (self.is_wide and needs_more_rows)
            max_failed_swaps = 6 if is_thorough else int(self.seeds is None)
            centers = run_local_search(subsample, centers, rng, max_failed_swaps)
            if needs_more_rows:
                larger_sample = self._inliers.draw_subsample(4 * len(subsample), rng)
                centers = run_local_search(larger_sample, centers, rng, 4 if self.is_wide else 1)
            return self._avoid_outlier_centers(
                create_hard_clusters(centers, self.sample.transform), rng
            )

    def _avoid_outlier_centers(self, clusters: Clusters, rng: np.random.Generator) -> Clusters:
        """Move centers off a few outliers, unless that raises the fuzzy objective.

        This precedes the choice of m, whose reference is the minimum separation of k-means.
        """
        rows, m = self._seeding[0], self.parameters.m
        if (reassigned := reassign_outlier_centers(rows, clusters, rng)) is None:
            return clusters
        m = estimate_safe_m(rows, reassigned, FUZZIFIER_GRID[0]) if isinstance(m, str) else m
        return min(
            clusters, reassigned, key=lambda hard: rows.compute_sums(replace(hard, m=m)).surrogate
        )

    @cached_property
    def _hard_clusters(self) -> Clusters:
        """The variant's clusters at m=1, from the best of k-means and the variant's views."""
        first = self._create_variant_clusters(self._kmeans.centers, 1.0)
        rng, min_rows = self.parameters.create_generator(4, self.k), 10 * self.k * (first.d + 1)
        subsample, starts = self._seeding[0].draw_subsample(max(2048, 4 * min_rows), rng), [first]
        # k-means is a poor start if it splits an elongated cluster or puts a center on outliers.
        is_split = (
            first.variant.has_covariances and self._separation.boundary_fractions.max() > 0.002
        )
        if not is_split and not self._is_unbalanced:
            return solve_on_sample(subsample, first, _SCREENING_CRITERIA).last.clusters
        # A few rows can be collinear by chance, so their covariances are uninformative.
        points, weights = subsample.points, subsample.weights
        for view in (
            first.variant.create_seeding_views(points, weights)
            if len(subsample) >= min_rows
            else ()
        ):
            view_sample = Sample(view, weights, AffineTransform.create_identity(view.shape[1]))
            centers = seed_kmeans_plus_plus(view_sample, self.k, rng)
            if len(centers) == self.k:
                centers = run_local_search(view_sample, centers, rng, max_failed_swaps=1)
                hard = create_hard_clusters(centers, view_sample.transform)
                starts.append(_fit_partition(first, subsample, view_sample.rank_clusters(hard)[0]))
        partitions = first.variant.create_initial_partitions(points, weights, self.k)
        starts += [_fit_partition(first, subsample, labels) for labels in partitions]
        results = [solve_on_sample(subsample, start, _SCREENING_CRITERIA).last for start in starts]
        best = min(results, key=lambda result: result.sums.surrogate).clusters
        return solve_on_sample(subsample, best, COARSE_CRITERIA).last.clusters

    def _get_default_start(self, m: float) -> Clusters:
        if self.parameters.variant.has_custom_distance:
            return replace(self._hard_clusters, m=m)
        if m not in self._default_starts:
            self._default_starts[m] = self._create_variant_clusters(self._kmeans.centers, m)
        return self._default_starts[m]

    def _create_variant_clusters(self, centers: Array, m: float) -> Clusters:
        sample, variant = self.sample, self.parameters.variant
        centers = project_to_sphere(centers, self.transform)
        fuzzy = Clusters(FCM(), sample.transform, m, centers)
        if variant == FCM():
            return fuzzy
        if not variant.has_custom_distance:
            fuzzy = solve_on_sample(self._inliers, fuzzy, COARSE_CRITERIA).last.clusters
        state = np.hstack(
            [centers, variant.initialize_extra_state(fuzzy, sample.points, sample.weights)]
        )
        return Clusters(variant, sample.transform, m, state)


def _fit_partition(template: Clusters, sample: Sample, labels: Array) -> Clusters:
    """Return clusters of `template`'s variant, each fitted to the rows that have its label."""
    states = []
    for j, cluster_state in enumerate(template.state):
        cluster = template.with_state(cluster_state[None])
        states.append(cluster.apply_update(sample[labels == j].compute_sums(cluster)).state)
    return template.with_state(np.vstack(states))
