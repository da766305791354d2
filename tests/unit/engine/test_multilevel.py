"""The multilevel solver: pass counts, sample levels, flat objectives and fit diagnostics."""

import functools
import operator

import dask
import numpy as np
import pytest
from distributed import get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import dfcm
from dfcm import reference
from dfcm.dataflow import progress
from dfcm.dataflow.blocks import Blocks
from dfcm.engine import sampling
from dfcm.engine.passes import PassRunner
from dfcm.engine.sampling import MergeableSample, SampleChunk
from dfcm.engine.statistics_pass import run_statistics_pass
from dfcm.kernels.cpu import narrow_layout
from dfcm.storage.checkpoint import Checkpoint
from support.helpers import (
    CountedRows,
    fit_estimator,
    make_blobs,
    matches_true_centers,
    record_calls,
    save_zarr,
)


def test_flat_objective_converges_and_reports_unpinned_clusters(tmp_path):
    centers = 40 * np.eye(4, dtype=np.float32)
    X = np.tile(centers, (150_000, 1)) + np.random.default_rng(0).normal(size=(600_000, 4))
    model = fit_estimator(X.astype(np.float32), 6, m=1.3)
    blob_indices = cdist(model.cluster_centers_, centers).argmin(axis=1)
    assert model.converged_
    assert model.n_passes_ <= 13
    shares_blob = np.bincount(blob_indices)[blob_indices] > 1
    assert model.model_.unpinned == np.flatnonzero(shares_blob).tolist()
    assert "does not pin down" in model.model_.findings[-1]
    model.save(tmp_path / "model.json")
    assert dfcm.load(tmp_path / "model.json").model_.unpinned == model.model_.unpinned


def test_sample_solver_makes_one_pass_and_logs_approximation(uncached, caplog):
    X = make_blobs(300_000, 4, 5)[0]
    model = fit_estimator(rows := CountedRows(X), 5, solver="sample")
    exact_model = fit_estimator(X, 5)
    assert rows.pass_count == model.n_passes_ == 1
    assert model.n_rows_ == len(X)
    assert_allclose(model.cluster_centers_, exact_model.cluster_centers_, atol=0.05)
    assert model.objective_ == pytest.approx(exact_model.objective_, rel=0.02)
    assert (model.model_.approximate, exact_model.model_.approximate) == (True, False)
    assert caplog.text.count("are approximate") == 1


def test_sample_solver_is_exact_when_sample_holds_all_rows():
    X = make_blobs()[0]
    model = fit_estimator(X, solver="sample")
    assert not model.model_.approximate
    assert_array_equal(model.cluster_centers_, fit_estimator(X).cluster_centers_)


def test_large_sample_on_workers_gives_bit_identical_centers(
    cluster_client, tmp_path, monkeypatch, set_sample_rows, uncached
):
    set_sample_rows(2000)
    monkeypatch.setattr(sampling, "_THREAD_WORK", 1)
    monkeypatch.setattr(sampling, "_CLUSTER_WORK", 500_000)
    path = save_zarr(tmp_path / "x.zarr", make_blobs(60_000, spread=3)[0], 20_000)
    expected = fit_estimator(path)
    with cluster_client.as_current(), get_task_stream(cluster_client) as stream:
        assert_array_equal(fit_estimator(path).cluster_centers_, expected.cluster_centers_)
    assert len(stream.data) > 5 * expected.n_passes_


def test_sample_size_is_bounded_with_many_blocks(set_sample_rows):
    set_sample_rows(50)
    X = make_blobs(4000)[0]
    request = dfcm.FuzzyCMeans(2, random_state=0).create_request(X)
    blocks = Blocks.from_array(X, None, 4)
    with dask.config.set(scheduler="sync"):
        rows, weights, indices, _ = run_statistics_pass(blocks, 1, request.parameters).sample.merged
    assert 64 < len(rows) <= 2 * 128
    assert weights.sum() == pytest.approx(len(X), rel=0.3)
    assert_array_equal(rows, X[4 * indices[:, 0] + indices[:, 1]])


def test_sample_halving_is_independent_of_merge_order():
    sampling_levels = (np.random.default_rng(0).geometric(0.5, (200, 1)) - 1).astype(np.uint8)
    samples = [
        MergeableSample([SampleChunk(np.array([[i]]), np.ones(1), np.empty((1, 0)), level)], 30)
        for i, level in enumerate(sampling_levels)
    ]
    forward, backward = (
        functools.reduce(operator.add, ordering).merged for ordering in (samples, samples[::-1])
    )
    assert_array_equal(forward.rows, backward.rows[::-1])
    assert_array_equal(forward.weights, backward.weights)


def test_seeding_and_choosing_m_report_progress():
    events = []
    with progress.use_listener(lambda *event: events.append(event)):
        fit_estimator(make_blobs(k=6)[0], 6)
    active_stages = {label for label, fraction in events if 0 < fraction < 1}
    assert active_stages >= {"seeding", "improving the seeds", "choosing m", "solving"}


def test_cosine_metric_recovers_many_topics_of_unequal_size():
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(48, 128))
    X = topics.repeat(np.geomspace(15, 400, 48).astype(int), axis=0)
    X = (X + rng.normal(size=X.shape)).astype(np.float32)
    model = fit_estimator(X, 48, metric="cosine")
    assert matches_true_centers(
        model.cluster_centers_, topics / np.linalg.norm(topics, axis=1)[:, None]
    )


@pytest.mark.filterwarnings("ignore::dfcm.errors.SuspectClustersWarning")
@pytest.mark.parametrize("seed", range(3))
def test_default_init_is_no_worse_than_random_init_on_skewed_data(seed):
    X = np.random.default_rng(5).lognormal(6, 1.5, (1000, 1))
    baseline = fit_estimator(X, 4, m=2, init="random", random_state=seed).objective_
    assert fit_estimator(X, 4, m=2, random_state=seed).objective_ <= baseline * (1 + 1e-6)


@pytest.mark.parametrize(("d", "width"), [(3, 5), (3, 10), (30, 5)])
def test_high_variance_cluster_is_not_labeled_as_noise(d, width):
    X = np.random.default_rng(0).normal(size=(4000, d))
    X[3400:] = X[3400:] * width + 12 * width
    labels = fit_estimator(np.vstack([X, np.full((5, d), -500)]), 2, variant="noise").labels_
    assert (labels[:3400] == 0).all()
    assert (labels[3400:4000] == 1).mean() > 0.99
    assert (labels[4000:] == -1).all()


@pytest.mark.parametrize("solver", ["auto", "plain"])
def test_version_1_checkpoint_resumes_from_last_centers(solver, tmp_path, monkeypatch):
    X, passes, run_pass = make_blobs(100_000, spread=4)[0], [], PassRunner.run_pass
    with monkeypatch.context() as patch:
        patch.setattr(
            PassRunner, "run_pass", lambda *args: passes.append(run_pass(*args)) or passes[-1]
        )
        uninterrupted = fit_estimator(X, solver="plain", m=1.7, init="random")
    monkeypatch.setattr(Checkpoint, "load_version_1_pass", lambda _: passes[-3])
    resumed = fit_estimator(X, solver=solver, checkpoint=tmp_path)
    assert resumed.m_ == 1.7
    assert resumed.objective_history_[0] == uninterrupted.objective_history_[-3]
    assert resumed.objective_ == pytest.approx(uninterrupted.objective_, rel=1e-5)


def test_refit_starts_from_initial_centers_if_no_worse_than_sample_solution():
    X = np.random.default_rng(0).random((300_000, 2), np.float32)
    model = fit_estimator(X, 12)
    refit = dfcm.FuzzyCMeans(init=model, random_state=1).fit(X)
    assert refit.objective_history_[0] == pytest.approx(model.objective_, rel=1e-7)
    assert refit.moved_.max() < 1e-4


@pytest.mark.parametrize(("spread", "is_rounded"), [(1.0, True), (1e-6, False)])
def test_float64_rows_are_rounded_only_where_the_result_is_as_accurate(
    spread, is_rounded, set_sample_rows, monkeypatch
):
    set_sample_rows(2048)
    rows = make_blobs(20_000, 5, 16, spread)[0] + 1e6
    calls = record_calls(monkeypatch, narrow_layout, "round_rows")
    model = fit_estimator(rows, 16, m=2)
    assert bool(calls) == is_rounded
    calls.clear()
    expected = reference.fcm(rows - 1e6, 16, init=model.cluster_centers_ - 1e6, tol=1e-12)
    assert model.objective_ == pytest.approx(expected.objective, rel=1e-6)
    np.testing.assert_allclose(model.cluster_centers_ - 1e6, expected.centers, atol=1e-3 * spread)
    assert (
        model.predict_proba(rows[:9]).dtype
        == fit_estimator(rows[:99]).predict_proba(rows[:9]).dtype
    )
    assert not calls
