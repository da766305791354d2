"""Hard clusterings for every k at once: Ward's merges of many small clusters of a subsample."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dfcm.array_types import Array
from dfcm.engine import cost_model
from dfcm.engine.geometry import project_to_sphere
from dfcm.engine.initialization import seed_kmeans_plus_plus
from dfcm.engine.local_search import run_local_search
from dfcm.engine.sampling import Sample
from dfcm.variants.base import create_hard_clusters

_MIN_ROWS = 4096
_LEAVES_PER_CLUSTER, _EXTRA_LEAVES = 1.5, 16  # so that each true cluster almost surely has its own


def get_max_k(leaf_count: int) -> int:
    return int((leaf_count - _EXTRA_LEAVES) / _LEAVES_PER_CLUSTER)


@dataclass(frozen=True, eq=False)
class MergeTree:
    sample: Sample
    centers: Array  # of the leaves
    masses: Array
    labels: Array  # (leaves + 1, leaves): row k has each leaf's cluster among k
    costs: Array  # (leaves + 1,): the k-means objective of each row of `labels`

    @classmethod
    def from_sample(
        cls, sample: Sample, max_k: int, rng: np.random.Generator, is_thorough: bool
    ) -> Self:
        """It has fewer than `max_k` leaves only if the subsample has fewer distinct rows."""
        leaf_count = int(_LEAVES_PER_CLUSTER * max_k) + _EXTRA_LEAVES
        sample = sample.draw_subsample(
            max((48 if is_thorough else 16) * leaf_count, _MIN_ROWS), rng
        )
        with cost_model.track_stage("seeding"):
            seeds = seed_kmeans_plus_plus(sample, leaf_count, rng)
            if is_thorough:  # in many dimensions, the seeds alone miss small clusters
                seeds = run_local_search(sample, seeds, rng, max_failed_swaps=1)
            leaves = create_hard_clusters(seeds, sample.transform)
            leaves = leaves.apply_update(sample.compute_sums(leaves))
            nearest, squares, _ = sample.rank_clusters(leaves)
        masses = np.bincount(nearest.astype(np.intp), sample.weights, leaves.k)
        masses = np.maximum(masses, 1e-9 * masses.mean())
        labels, merge_costs = _merge_leaves(leaves.centers, masses)
        costs = sample.weights @ squares + np.cumsum(merge_costs[::-1])[::-1]
        return cls(sample, leaves.centers, masses, labels, costs)

    def compute_centers(self, k: int) -> Array:
        weights = (np.unique(self.labels[k])[:, None] == self.labels[k]) * self.masses
        centers = weights @ self.centers / weights.sum(axis=1, keepdims=True)
        return project_to_sphere(centers, self.sample.transform)


def _merge_leaves(centers: Array, masses: Array) -> tuple[Array, Array]:
    """For each k: the leaves' labels, and the cost of the merge from k + 1 clusters to k."""
    count, masses, products = len(centers), masses.copy(), centers @ centers.T
    squares = np.maximum(products.diagonal()[:, None] + products.diagonal() - 2 * products, 0)
    costs = squares / (1 / masses[:, None] + 1 / masses)
    np.fill_diagonal(costs, np.inf)
    labels, merge_costs = np.tile(np.arange(count), (count + 1, 1)), np.zeros(count + 1)
    for k in range(count - 1, 0, -1):
        i, j = divmod(int(costs.argmin()), count)
        merge_costs[k], labels[k] = costs[i, j], np.where(labels[k + 1] == j, i, labels[k + 1])
        # The Lance-Williams update. It leaves `costs[i, i]` and removed clusters infinite.
        merged = (masses + masses[i]) * costs[i] + (masses + masses[j]) * costs[j]
        masses[i] += masses[j]
        costs[i] = costs[:, i] = (merged - masses * merge_costs[k]) / (masses + masses[i])
        costs[j] = costs[:, j] = np.inf
    return labels, merge_costs
