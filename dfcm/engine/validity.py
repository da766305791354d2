"""Validity indices for any number of models, from two shared passes."""

import functools
import math

import numpy as np
from scipy.spatial.distance import pdist, squareform

from dfcm.array_types import Array
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.engine.passes import Arrays, PassRunner
from dfcm.errors import InputError
from dfcm.kernels import validity
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.validity import HardClusterMoments
from dfcm.variants.base import get_denominators

HIGHER_IS_BETTER = {
    "partition_coefficient": True,
    "modified_partition_coefficient": True,
    "partition_entropy": False,
    "xie_beni": False,
    "fukuyama_sugeno": False,
    "davies_bouldin": False,
    "fuzzy_silhouette": True,
}

_SweepRequests = list[tuple[Clusters, HardClusterMoments | None]]


def _sweep_batch(requests: _SweepRequests, batch: RowBatch) -> tuple[Array, ...]:
    return tuple(
        validity.compute_validity_sums(*request, batch.rows, batch.weights) for request in requests
    )


def _run_sweep(runner: PassRunner, requests: _SweepRequests) -> list[Array]:
    names = [f"validity-{clusters.k}" for clusters, _ in requests]

    def sum_validity_terms(blocks: Blocks) -> Arrays:
        results = blocks.reduce("validity", functools.partial(_sweep_batch, requests))
        if results is None:
            raise InputError("The data has no rows.")
        return dict(zip(names, results, strict=True))

    arrays = runner.run_pass_at([clusters for clusters, _ in requests], sum_validity_terms, names)
    return [arrays[name] for name in names]


def _compute_hard_statistics(clusters: Clusters, first_sums: Array) -> HardClusterMoments:
    sums, sizes = first_sums[:, validity.ACCUMULATOR_COUNT :], first_sums[:, validity.HARD_MASS]
    mass = get_denominators(sums, clusters.transform)
    means = np.divide(sums[:, : clusters.d], mass, out=clusters.centers.copy(), where=mass > 0)
    about_centers = first_sums[:, validity.HARD_SCATTER] / np.where(sizes > 0, sizes, 1)
    variances = np.maximum(about_centers - ((means - clusters.centers) ** 2).sum(axis=1), 0)
    return HardClusterMoments(means, np.where(sizes > 0, variances, np.inf), sizes)


@np.errstate(divide="ignore", invalid="ignore")  # an index that is undefined is NaN or inf
def _compute_indices(clusters: Clusters, first_sums: Array, second_sums: Array) -> dict[str, float]:
    k, n, sums = (
        clusters.k,
        first_sums[0, validity.TOTAL_WEIGHT],
        first_sums[:, validity.ACCUMULATOR_COUNT :],
    )
    if n == 0:
        raise InputError("No row has both a weight and the values that the model needs.")
    mass, scatter = first_sums[:, validity.MASS], first_sums[:, validity.SCATTER]
    coefficient = first_sums[:, validity.SQUARED_MEMBERSHIPS].sum() / n
    mean = sums[:, : clusters.d].sum(axis=0) / get_denominators(sums, clusters.transform).sum(
        axis=0
    )
    separation = mass @ ((clusters.centers - np.nan_to_num(mean)) ** 2).sum(axis=1)
    center_distances = squareform(pdist(clusters.centers))
    np.fill_diagonal(center_distances, np.inf)
    widths = np.sqrt(scatter / np.where(mass > 0, mass, 1))
    pairwise = {
        "modified_partition_coefficient": 1 - k * (1 - coefficient) / np.float64(k - 1),
        "xie_beni": scatter.sum() / (n * center_distances.min() ** 2),
        "davies_bouldin": ((widths[:, None] + widths) / center_distances).max(axis=1).mean(),
        "fuzzy_silhouette": second_sums[0] / second_sums[1],
    }
    values = (pairwise if k > 1 else dict.fromkeys(pairwise, np.nan)) | {
        "partition_coefficient": coefficient,
        "partition_entropy": abs(first_sums[:, validity.ENTROPY].sum() * math.log(2) / n),
        "fukuyama_sugeno": (scatter.sum() - separation) * clusters.transform.unit**2,
    }
    return {name: float(values[name]) for name in HIGHER_IS_BETTER}


def compute_validity_indices(
    runner: PassRunner, models: list[Clusters], with_scatter: bool = False
) -> list[dict[str, float]]:
    """Return the indices in `HIGHER_IS_BETTER` for each of `models`, and optionally Σ w uᵐ D."""
    first_results = _run_sweep(runner, [(clusters, None) for clusters in models])
    pairs = list(zip(models, first_results, strict=True))
    requests: _SweepRequests = [(pair[0], _compute_hard_statistics(*pair)) for pair in pairs]
    second_results = _run_sweep(runner, requests)
    results = [
        _compute_indices(*pair, sums) for pair, sums in zip(pairs, second_results, strict=True)
    ]
    if with_scatter:
        for result, sums in zip(results, first_results, strict=True):
            result["scatter"] = float(sums[:, validity.SCATTER].sum())
    return results
