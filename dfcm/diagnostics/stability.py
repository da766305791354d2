"""Bootstrap stability of each cluster (Hennig, 2007)."""

from dataclasses import replace
from typing import cast

import numpy as np

from dfcm.array_types import Array
from dfcm.dataflow import progress
from dfcm.engine.convergence import StoppingCriteria
from dfcm.engine.initialization import Initializer
from dfcm.engine.sampling import Sample, draw_importance_samples
from dfcm.engine.solvers import solve_on_sample
from dfcm.kernels.clusters import Clusters
from dfcm.model.parameters import FitParameters
from dfcm.variants.base import FCM

_REFIT_CRITERIA = StoppingCriteria(1e-4, 20)
_EVALUATION_ROWS = 8192


def compute_bootstrap_stability(
    sample: Sample, clusters: Clusters, parameters: FitParameters, n: int
) -> Array:
    """Return each cluster's mean Jaccard index with its best match in `n` bootstrap refits."""
    k, rng, listener = clusters.k, parameters.create_generator(7), progress.listener.get()
    sample = sample.draw_subsample(max(_EVALUATION_ROWS, 32 * k), rng)
    labels, jaccards = _compute_label_bins(sample, clusters), []
    with progress.use_listener(progress.ignore_event):
        for refit_index in range(n):
            listener("refitting", refit_index / n)
            rows = _draw_bootstrap_sample(sample, max(len(sample) // 8, 32 * k, 256), rng)
            refit_parameters = replace(
                parameters, init="auto", variant=cast(FCM, clusters.variant), seed=_draw_seed(rng)
            )
            refit = _refit_clusters(rows, clusters, refit_parameters)
            jaccards.append(
                _compute_best_jaccards(
                    labels, _compute_label_bins(sample, refit), sample.weights, k
                )
            )
    listener("refitting", 1.0)
    return np.mean(jaccards, axis=0)


def _refit_clusters(rows: Sample, clusters: Clusters, parameters: FitParameters) -> Clusters:
    """Fit `rows`; retry with a thorough initialization if `clusters` has a lower surrogate."""
    fitted_surrogate = rows.compute_sums(clusters).surrogate
    for is_thorough in (False, True):
        initializer = Initializer(
            rows, len(rows), rows.transform, clusters.k, parameters, is_thorough
        )
        last = solve_on_sample(rows, initializer.create_clusters(clusters.m), _REFIT_CRITERIA).last
        if last.sums.surrogate <= fitted_surrogate:
            break
    return last.clusters


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(1 << 62))


def _draw_bootstrap_sample(sample: Sample, max_rows: int, rng: np.random.Generator) -> Sample:
    """Bootstrap `sample` to `max_rows` rows. Importance sampling keeps small distant clusters."""
    multiplicities = np.bincount(rng.integers(len(sample), size=len(sample)), minlength=len(sample))
    ((indices, weights),) = draw_importance_samples(
        sample.weights * multiplicities, sample.squared_distances, [max_rows], rng
    )
    return replace(sample[indices], weights=weights)


def _compute_label_bins(sample: Sample, clusters: Clusters) -> Array:
    """Return each row's label + 1, so that noise is 0."""
    return clusters.compute_labels(sample.rank_clusters(clusters)).astype(np.int64) + 1


def _compute_best_jaccards(fitted_bins: Array, refit_bins: Array, weights: Array, k: int) -> Array:
    """Return each fitted cluster's largest weighted Jaccard index with a refitted cluster."""
    pairs, pair_indices = np.unique(fitted_bins * (k + 1) + refit_bins, return_inverse=True)
    intersections, (fitted, refitted) = np.bincount(pair_indices, weights), np.divmod(pairs, k + 1)
    unions = (
        np.bincount(fitted_bins, weights)[fitted]
        + np.bincount(refit_bins, weights)[refitted]
        - intersections
    )
    best = np.zeros(k + 1)
    np.maximum.at(best, fitted, np.minimum(intersections / unions, 1) * (refitted > 0))
    return best[1:]
