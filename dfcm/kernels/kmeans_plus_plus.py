"""Greedy k-means++ seeding for an arbitrary cost function."""

import math
from collections.abc import Callable

import numpy as np

from dfcm.array_types import Array


def _sample_indices(weights: Array, count: int, generator: np.random.Generator) -> Array:
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (1 - generator.random(count)) * cumulative[-1])


def select_seed_rows(
    weights: Array, k: int, compute_costs: Callable[[Array], Array], generator: np.random.Generator
) -> Array:
    """The indices of `k` seed rows, or fewer if fewer rows are distinct.

    `compute_costs(indices)` returns (len(indices), n): each row's cost under each candidate seed.
    """
    trial_count, seeds = 2 + int(math.log(k)), [_sample_indices(weights, 1, generator)[0]]
    min_costs = compute_costs(np.array(seeds))[0]
    min_costs[seeds], scaled_weights = 0, (weights / weights.max()).astype(min_costs.dtype)
    while len(seeds) < k and min_costs.any():
        # Late seeds barely change the sampling probabilities, so draw several rounds at once.
        round_count = min(len(seeds) // 16 + 1, 16, k - len(seeds))
        draws = _sample_indices(weights * min_costs, round_count * trial_count, generator)
        draws = draws.reshape(round_count, trial_count)
        costs = compute_costs(draws.ravel()).reshape(round_count, trial_count, -1)
        for candidates, trial_costs in zip(draws, costs, strict=True):
            best = (np.minimum(trial_costs, min_costs, out=trial_costs) @ scaled_weights).argmin()
            if min_costs[candidates[best]] > 0:
                seeds.append(candidates[best])
                min_costs = trial_costs[best]
                min_costs[seeds[-1]] = 0
    return np.array(seeds)
