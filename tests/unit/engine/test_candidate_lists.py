"""Iteration on each row's nearest centers, which fits of many clusters on wide rows use."""

import dask.array
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from dfcm import reference
from dfcm.engine import candidate_lists, statistics_pass
from dfcm.engine.convergence import Evaluation, StoppingCriteria
from dfcm.kernels import candidates
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.variants import FCM
from support.helpers import CountedRows, fit_estimator, make_blobs, record_calls

K, D = 64, 130


@pytest.fixture(scope="module")
def topics():
    return make_blobs(16_000, D, K, spread=14, dtype=np.float32)[0]


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(statistics_pass, "SAMPLE_BYTES", 7000 * D * 4)
    monkeypatch.setattr(candidate_lists, "_MIN_WORK", 0)


@pytest.mark.parametrize("m", [1, 1.07, 2])
@pytest.mark.parametrize("cosine", [False, True])
def test_lists_and_sums_equal_their_definitions(topics, m, cosine):
    rows, weights = topics[:333].copy(), np.random.default_rng(0).uniform(0, 1e8, 333)
    rows[5, 7] = np.nan
    points = np.delete(rows, 5, axis=0).astype(float)
    points /= np.linalg.norm(points, axis=1, keepdims=True) if cosine else 1
    centers = (points[:K] + points[K : 2 * K]) / 2
    clusters = Clusters(FCM(), AffineTransform.create_identity(D, cosine=cosine), m, centers)
    full, lists = candidates.find_candidates(clusters, rows, weights)
    np.testing.assert_allclose(
        full.values,
        clusters.compute_sums(rows, weights).values,
        atol=1e-5 * np.abs(full.values).max(),
    )
    distances, indices = cdist(points, centers, "sqeuclidean"), np.delete(lists.indices, 5, axis=0)
    nearest = np.take_along_axis(distances, indices, axis=1)
    np.testing.assert_allclose(nearest, np.sort(distances)[:, :8], rtol=1e-5)

    partial = candidates.compute_candidate_sums(clusters, rows, weights, lists)
    assert partial.objective == pytest.approx(full.objective, rel=1e-6)  # the tail is equivalent
    assert partial.row_count == 332
    powers = reference.memberships(distances, m) ** m
    is_listed = (indices[:, :, None] == np.arange(K)).any(axis=1)  # near ties go either way
    is_used = is_listed & (powers > 5e-3)
    expected = (powers * is_used).T * np.delete(weights, 5) @ np.c_[points, np.ones(332)]
    np.testing.assert_allclose(partial.values, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "f4"), ("cosine", "f8")])
def test_fit_reaches_the_fixed_point_in_few_passes(topics, metric, dtype, monkeypatch):
    topics = topics.astype(dtype)
    monkeypatch.setattr(statistics_pass, "SAMPLE_BYTES", 7000 * topics[0].nbytes)
    inner_calls = record_calls(monkeypatch, candidate_lists.CandidateAccelerator, "_iterate")
    model = fit_estimator(topics, K, metric=metric)
    assert inner_calls
    assert 2 <= model.n_passes_ <= 6
    assert not model.model_.unpinned
    rows = topics / np.linalg.norm(topics, axis=1, keepdims=True) if metric == "cosine" else topics
    settings = {"m": model.m_, "metric": metric, "solver": "plain", "tol": 0, "max_iter": 12}
    with pytest.warns(ConvergenceWarning):
        exact = fit_estimator(topics, K, init=model.cluster_centers_, **settings)
    radius = np.sqrt(rows.var(axis=0).sum())
    errors = np.linalg.norm(exact.cluster_centers_ - model.cluster_centers_, axis=1)
    assert errors.max() < 2e-4 * radius
    assert model.objective_ == pytest.approx(exact.objective_history_[0], rel=1e-6)


def test_result_is_identical_on_one_thread_and_on_a_cluster(topics, cluster):
    chunked = dask.array.from_array(topics, (3000, D))
    on_cluster = fit_estimator(chunked, K)
    with dask.config.set(scheduler="synchronous"):
        local = fit_estimator(chunked, K)
    np.testing.assert_array_equal(on_cluster.cluster_centers_, local.cluster_centers_)


@pytest.mark.parametrize("lost_files", ["", "*step*", "*00003*"])
def test_resumed_fit_is_identical(topics, tmp_path, lost_files, monkeypatch):
    first = fit_estimator(topics, K, checkpoint=tmp_path)
    for file in list(tmp_path.glob(lost_files)) if lost_files else ():
        file.unlink()
    steps = record_calls(monkeypatch, candidate_lists.CandidateAccelerator, "_iterate")
    resumed = fit_estimator(topics, K, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.cluster_centers_, first.cluster_centers_)
    assert resumed.objective_history_ == pytest.approx(first.objective_history_, rel=0, abs=0)
    repeated = [current for _, current in steps if current.sums.row_count == len(topics)]
    assert bool(repeated) == (lost_files == "*step*")


def test_rows_that_exceed_the_cache_are_read_only_in_passes(topics, uncached):
    rows = CountedRows(topics)
    model = fit_estimator(rows, K)
    assert rows.pass_count == model.n_passes_
    with dask.config.set({"dfcm.cache-fraction": 0.25}):
        assert model.objective_ == pytest.approx(fit_estimator(topics, K).objective_, rel=1e-5)


def test_a_shallow_slope_ends_the_fit_with_one_short_note(monkeypatch):
    monkeypatch.setattr(candidate_lists.cost_model, "NEGLIGIBLE_WORK", 1 << 24)
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal((16_000, 24)) @ rng.standard_normal((24, D))).astype(np.float32)
    model = fit_estimator(rows, K, m=1.05)
    assert model.converged_
    assert model.n_passes_ <= 7
    (note,) = [finding for finding in model.model_.findings if "still falling" in finding]
    assert len(note) < 200
    further = fit_estimator(rows, K, m=1.05, init=model.cluster_centers_, tol=1e-8)
    assert 0 < 1 - further.objective_ / model.objective_ < 2e-3


@pytest.mark.parametrize(
    ("decreases", "expected"),
    [((1e-3, 4e-4), (0, 1)), ((1e-3, 1e-5), ()), ((1e-2, 4e-3), ())],
    ids=["shallow", "converging", "steep"],
)
def test_slope_needs_a_small_decrease_that_persists(decreases, expected):
    history = list(1 - np.cumsum([0, *decreases]))
    template = Clusters(FCM(), AffineTransform.create_identity(1), 2.0, np.zeros((2, 1)))
    recent = [
        Evaluation(
            template.with_state(template.state + step), Sums(np.ones((2, 2)), value, value, 2)
        )
        for step, value in enumerate(history)
    ]
    criteria = StoppingCriteria(1e-6, 100, min_evaluations_on_slope=3)
    assert criteria.find_clusters_on_slope(3, history, recent, 0.1) == expected
