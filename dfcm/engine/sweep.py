"""Plan a sweep over k from the sample: its range, each k's elbow, and which k to solve in full."""

from dataclasses import dataclass, field, replace

import numpy as np

from dfcm.array_types import Array
from dfcm.dataflow import memory
from dfcm.engine import cost_model
from dfcm.engine.convergence import Evaluation, SolverResult
from dfcm.engine.driver import Problem, SampledData
from dfcm.engine.merge_tree import MergeTree, get_max_k
from dfcm.engine.statistics_pass import SAMPLE_BYTES
from dfcm.variants.base import FCM

MIN_ELBOW = 4.0  # unclustered rows stay below it
_MIN_NOTABLE_ELBOW = 3.0
_MAX_PROPOSED_K, _MAX_TREE_K, _MAX_DEFAULT_K = 256, 512, 12
_MIN_SCREENED_WORK = cost_model.NEGLIGIBLE_WORK / 64  # of one evaluation of every k


class ScreenedProblem(Problem):
    """A k that is solved only on its initializer's subsample, so it requests no pass."""

    def start_solver(self, m: float) -> None:
        clusters, sums = self.initializer.solve_sample(m)[0].last
        last = Evaluation(replace(clusters, transform=self.data.transform), sums)
        self.m, self.result = m, SolverResult(last, [sums.objective])


@dataclass
class SweepPlanner:
    finds_range: bool
    may_screen: bool  # solve only the most promising k in full
    # By k, from each of two independent trees. Empty unless the variant is plain FCM.
    elbows: dict[int, Array] = field(default_factory=dict)

    def plan_problems(self, requested: list[Problem]) -> list[Problem]:
        """Replace the `requested` problems, none of which has started."""
        template, counts = requested[0], [problem.k for problem in requested]
        data, rng = template.data, template.data.parameters.create_generator(8)
        is_plain, d = data.parameters.variant == FCM(), len(data.transform.origin)
        max_leaves = memory.cap_to_budget(memory.SAMPLE_FRACTION, SAMPLE_BYTES) // (8 * d)
        max_tree_k = min(get_max_k(max_leaves), _MAX_TREE_K)
        max_k = _find_max_k(data, max_tree_k, rng) if self.finds_range else max(counts)
        if not self.finds_range and (max_k > max_tree_k or not is_plain):
            return requested
        trees = [MergeTree.from_sample(data.sample, max_k, rng, is_thorough=True) for _ in range(2)]
        elbows = np.array([_compute_elbows(tree, max_k, data) for tree in trees])
        mean_elbows = elbows.mean(axis=0)
        if self.finds_range:
            counts = _propose_counts(mean_elbows, data)
            data.parameters.check_size(counts, d)
        fraction = 1 / len(counts)
        problems = {
            k: Problem(
                k,
                data,
                replace(template.initializer, k=k, budget_fraction=fraction),
                runner=template.runner,
            )
            for k in counts
        }
        if not is_plain:
            return list(problems.values())
        self.elbows = {k: elbows[:, k] for k in counts}
        work = sum(cost_model.estimate_work(len(data.sample), k, d) for k in counts)
        if self.may_screen and (self.finds_range or work > _MIN_SCREENED_WORK):
            for k in counts:
                if k <= len(trees[0].centers):
                    problems[k] = _screen_problem(problems[k], trees[0])
            if mean_elbows[best_k := max(counts, key=lambda k: mean_elbows[k])] >= MIN_ELBOW:
                problems[best_k] = create_full_problem(problems[best_k])
        return list(problems.values())


def _find_max_k(data: SampledData, max_tree_k: int, rng: np.random.Generator) -> int:
    """A little above the largest k that has a notable elbow in one quick tree."""
    max_k = max(min(len(data.sample) // 8, max_tree_k, _MAX_PROPOSED_K), _MAX_DEFAULT_K)
    tree = MergeTree.from_sample(data.sample, max_k, rng, is_thorough=False)
    elbows = _compute_elbows(tree, max_k, data)
    notable = np.flatnonzero(elbows >= max(elbows.max() / 2, _MIN_NOTABLE_ELBOW))
    bound = max(int(1.1 * notable.max(initial=0)) + 3, _MAX_DEFAULT_K)
    return max(min(bound, max_k, len(tree.centers), data.levels.n_rows // 3), 2)


def _compute_elbows(tree: MergeTree, max_k: int, data: SampledData) -> Array:
    """By k: √k × log(the k-means objective's decrease on reaching k ÷ its decrease at k + 1).

    Among many clusters, consecutive decreases differ less by chance, which √k compensates for.
    It is 0 where the clusters would average under three rows.
    """
    decreases = np.maximum(np.append(-np.diff(tree.costs), 0), 1e-9 * tree.costs[1] + 1e-300)
    counts = np.arange(2, min(max_k, len(tree.centers), data.levels.n_rows // 3) + 1)
    elbows = np.zeros(max_k + 1)
    elbows[counts] = np.sqrt(counts) * np.log(decreases[counts - 1] / decreases[counts])
    return elbows


def _propose_counts(elbows: Array, data: SampledData) -> list[int]:
    """The three sharpest elbows, if notable, and their neighbors; and 2 to 12 if none is sharp."""
    counts = set(range(2, _MAX_DEFAULT_K + 1) if elbows.max() < MIN_ELBOW else ())
    for rank, k in enumerate(np.argsort(-elbows, kind="stable")[:3].tolist()):
        if elbows[k] >= max(elbows.max() / 2, _MIN_NOTABLE_ELBOW):
            radius = 1 if rank or data.needs_passes else 2
            counts.update(range(k - radius, k + radius + 1))
    return sorted(k for k in counts if 2 <= k < len(elbows))


def _screen_problem(problem: Problem, tree: MergeTree) -> ScreenedProblem:
    seeds = tree.compute_centers(problem.k)
    initializer = replace(problem.initializer, sample=tree.sample, is_thorough=False, seeds=seeds)
    return ScreenedProblem(problem.k, problem.data, initializer, runner=problem.runner)


def create_full_problem(problem: Problem) -> Problem:
    """The problem of a single fit at the same k."""
    data = problem.data
    initializer = replace(
        problem.initializer, sample=data.sample, is_thorough=True, seeds=None, budget_fraction=1
    )
    return Problem(problem.k, data, initializer, runner=problem.runner)
