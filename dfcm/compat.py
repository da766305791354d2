"""scikit-fuzzy's `cmeans` and `cmeans_predict`, with the same arguments and results.

As there, `data` is (features, N) and the matrices are (c, N). For a dask array, they are lazy.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from scipy.spatial.distance import pdist

from dfcm.array_types import Array
from dfcm.engine.convergence import Evaluation, EvaluationRequest
from dfcm.errors import CoincidentCentresWarning, InputError, require_choice, require_number
from dfcm.jobs.reading import create_pass_runner
from dfcm.kernels.affine_transform import AffineTransform, estimate_medians, floor_power_of_two
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import absolute, broadcast, count_lanes, load, load_scalar, sqrt, store
from dfcm.kernels.cpu.tile import TileSize
from dfcm.scoring.executor import score_arrays
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.opening import open_source
from dfcm.sources.source import RowSource
from dfcm.variants.base import FCM


@stage
def _compute_cityblock_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    for i in range(0, size.width, count_lanes(points)):
        for j in range(size.k):
            distance = broadcast(points, 0)
            for f in range(size.d):
                distance += absolute(load(points, f, i) - load_scalar(cluster_table, j, f))
            store(distances, j, i, distance * distance)


@stage
def _compute_cosine_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """1 − cos is half the squared distance between the two directions, which does not cancel."""
    for i in range(0, size.width, count_lanes(points)):
        squares = broadcast(points, 0)
        for f in range(size.d):
            squares += load(points, f, i) * load(points, f, i)
        inverse_norm = 1 / sqrt(squares)
        for j in range(size.k):
            distance = broadcast(points, 0)
            for f in range(size.d):
                difference = load(points, f, i) * inverse_norm - load_scalar(cluster_table, j, f)
                distance += difference * difference
            store(distances, j, i, distance * distance * 0.25)


@dataclass(frozen=True)
class _CityblockMeans(FCM):
    compute_distances = staticmethod(_compute_cityblock_distances)


@dataclass(frozen=True)
class _CosineMeans(FCM):
    compute_distances = staticmethod(_compute_cosine_distances)

    def build_cluster_table(self, state: Array, d: int) -> Array:
        return state / np.linalg.norm(state, axis=1, keepdims=True)


_VARIANTS = {"euclidean": FCM(), "cityblock": _CityblockMeans(), "cosine": _CosineMeans()}
_EPS = np.finfo(np.float64).eps  # scikit-fuzzy's floor under memberships and distances


def cmeans(
    data: Any,
    c: int,
    m: float,
    error: float,
    maxiter: int,
    metric: str = "euclidean",
    init: Any = None,
    seed: int | None = None,
) -> tuple[Array, Any, Any, Any, Array, int, float]:
    """Fuzzy c-means with scikit-fuzzy's arguments, iteration and results.

    Parameters
    ----------
    data : numpy or dask array of shape (features, N)
    c : int
        The number of clusters.
    m : float > 1
        The fuzzifier.
    error : float
        Stop when the Frobenius norm of the change in `u` is below this.
    maxiter : int
    metric : {"euclidean", "cityblock", "cosine"}, default="euclidean"
    init : array of shape (c, N), default=None
        The initial memberships; by default, random ones.
    seed : int, default=None

    Returns
    -------
    cntr : ndarray of shape (c, features)
    u, u0, d : arrays of shape (c, N)
        The final and initial memberships, and the distances. Lazy if `data` is.
    jm : ndarray of shape (p,)
        The objective after each iteration.
    p : int
        The number of iterations.
    fpc : float
        The partition coefficient.

    Raises
    ------
    InputError
        If a parameter is out of range, or a value is NaN or infinite.
    """
    require_number("c", c, 1, integer=True)
    data, source, u0 = _prepare_inputs(data, c, m, error, maxiter, metric, init, seed)
    clusters, u, d, first, change = _run_iteration(data, source, u0, m, metric)
    jm, runner, last = [first], create_pass_runner(source, None)[0], None
    while change >= error and len(jm) < maxiter:
        if metric == "euclidean":  # only here does the next objective follow from the sums alone
            last = last or runner.evaluate_requests([EvaluationRequest(clusters)])[0]
            clusters = clusters.apply_update(last.sums)
            objective = _compute_updated_objective(last, clusters)
            last = runner.evaluate_requests([EvaluationRequest(clusters, previous=last.clusters)])[
                0
            ]
            change = np.sqrt(last.sums.change_squares)
        else:
            clusters, u, d, objective, change = _run_iteration(data, source, u, m, metric)
        jm.append(objective)
    if last is not None:
        u, d = _compute_memberships_and_distances(source, clusters)
    centers, fpc = clusters.transform.to_input(clusters.centers), _compute_partition_coefficient(u)
    spread = np.sqrt(jm[-1] / (u.shape[1] * fpc ** (m - 1)))
    # One step from random memberships leaves every center at the mean, whatever m is.
    if len(jm) > 1 and pdist(centers, metric).min(initial=np.inf) <= 0.02 * spread:
        remedy = "Lower m, or use dfcm.FuzzyCMeans, which finds an m that keeps them apart"
        warnings.warn(CoincidentCentresWarning.from_fuzzifier(m, remedy), stacklevel=2)
    return centers, u, u0, d, np.array(jm), len(jm), fpc


def _run_iteration(
    data: Any, source: RowSource, previous: Any, m: float, metric: str
) -> tuple[Clusters, Any, Any, float, float]:
    """One iteration from the `previous` memberships: clusters, u, d, J and the change in u."""
    weights = _compute_weights(previous, m)
    numerators, mass = dask.compute(weights @ data.T, weights.sum(axis=1))
    clusters = _create_clusters(_require_finite(numerators / mass[:, None]), m, metric)
    u, d = _compute_memberships_and_distances(source, clusters)
    objective, change = dask.compute(
        _sum_products(weights, d, d), _compute_frobenius_norm(u - previous)
    )
    return clusters, u, d, float(_require_finite(objective)), float(change)


def cmeans_predict(
    test_data: Any,
    cntr_trained: Any,
    m: float,
    error: float,
    maxiter: int,
    metric: str = "euclidean",
    init: Any = None,
    seed: int | None = None,
) -> tuple[Any, Any, Any, Array, int, float]:
    """The memberships of `test_data` at fixed centers, as scikit-fuzzy computes them.

    Parameters
    ----------
    test_data : numpy or dask array of shape (features, N)
    cntr_trained : array-like of shape (c, features)
    m, error, maxiter, metric, init, seed : as in `cmeans`

    Returns
    -------
    u, u0, d, jm, p, fpc : as in `cmeans`

    Raises
    ------
    InputError
        If the shapes do not match, or a value is NaN or infinite.
    """
    centers = _require_finite(np.asarray(cntr_trained, np.float64))
    data, source, u0 = _prepare_inputs(
        test_data, len(centers), m, error, maxiter, metric, init, seed
    )
    if centers.shape[1:] != data.shape[:1]:
        raise InputError(
            f"cntr_trained has shape {centers.shape}, but the data has {len(data)} features."
        )
    u, d = _compute_memberships_and_distances(source, _create_clusters(centers, m, metric))
    first, second, change = dask.compute(
        _sum_products(_compute_weights(u0, m), d, d),
        _sum_products(u**m, d, d),
        _compute_frobenius_norm(u - u0),
    )
    _require_finite(first)
    # With the centers fixed, the second step changes nothing.
    steps = 1 if change < error else min(2, maxiter) if error > 0 else maxiter
    return (
        u,
        u0,
        d,
        np.array([first] + [second] * (steps - 1)),
        steps,
        _compute_partition_coefficient(u),
    )


def _prepare_inputs(
    data: Any,
    c: int,
    m: float,
    error: float,
    maxiter: int,
    metric: str,
    init: Any,
    seed: int | None,
) -> tuple[Any, RowSource, Any]:
    require_number("m", m, 1, exclusive=True)
    require_number("error", error, 0)
    require_number("maxiter", maxiter, 1, integer=True)
    require_choice("metric", metric, _VARIANTS)
    is_lazy = dask.is_dask_collection(data)
    data = data.astype(np.float64) if is_lazy else np.asarray(data, np.float64)
    if data.ndim != 2 or 0 in data.shape:
        raise InputError(f"data must have the shape (features, N); got {data.shape}.")
    if np.isnan(data.shape).any():
        data = data.copy().compute_chunk_sizes()
    shape = (c, data.shape[1])
    if init is None:
        if is_lazy:
            init = dask.array.random.default_rng(seed).random(shape, chunks=(c, data.chunks[1]))
        else:  # the numbers that scikit-fuzzy draws, without touching the global generator
            init = np.random.RandomState(seed).rand(*shape)
        init /= init.sum(axis=0)
    elif not dask.is_dask_collection(init):
        init = np.asarray(init, np.float64)
    if init.shape != shape:
        raise InputError(f"init must have the shape (c, N) = {shape}; got {init.shape}.")
    return data, open_source(data.T), init


def _require_finite(values: Any) -> Any:
    if not np.isfinite(values).all():
        raise InputError(
            "The data, init or centers hold NaN or inf, or all zeros under cosine. Remove those "
            "samples, or use dfcm.FuzzyCMeans, which handles missing values."
        )
    return values


def _create_clusters(centers: Array, m: float, metric: str) -> Clusters:
    origin = estimate_medians(centers, 256)
    unit = floor_power_of_two(np.abs(centers).max())
    transform = AffineTransform(origin, np.full(len(origin), 1 / unit), unit)
    if metric == "cosine":  # an angle is taken at zero, and has no unit
        transform = AffineTransform(np.zeros_like(origin), transform.factor)
    return Clusters(_VARIANTS[metric], transform, float(m), transform.to_working(centers))


def _compute_weights(u0: Any, m: float) -> Any:
    weights = _clip_to_epsilon(u0 / u0.sum(axis=0))
    weights **= m
    return weights


def _clip_to_epsilon(values: Any) -> Any:
    return np.maximum(values, _EPS, out=None if dask.is_dask_collection(values) else values)


def _compute_memberships_and_distances(source: RowSource, clusters: Clusters) -> tuple[Any, Any]:
    scorer = RowScorer(clusters, ("membership", "distance"), source.dtype)
    results = score_arrays(source, scorer, order="F")
    return results["membership"].T, _clip_to_epsilon(results["distance"].T)


def _compute_updated_objective(last: Evaluation, updated: Clusters) -> float:
    """J for the memberships of `last` and the `updated` centers, which are their weighted means."""
    moves = ((updated.centers - last.clusters.centers) ** 2).sum(axis=1)
    return float(last.sums.objective - last.sums.values[:, -1] @ moves) * updated.transform.unit**2


def _sum_products(*matrices: Any) -> Any:
    return np.einsum(",".join(["ij"] * len(matrices)) + "->", *matrices)


def _compute_frobenius_norm(a: Any) -> Any:
    return np.sqrt(_sum_products(a, a))


def _compute_partition_coefficient(u: Any) -> float:
    return float(_sum_products(u, u)) / u.shape[1]
