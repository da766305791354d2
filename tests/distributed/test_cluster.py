"""Fits on a multi-process cluster, compared with local fits and the numpy reference."""

import itertools
import logging
import os
import signal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import SchedulerPlugin, get_task_stream
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.dataflow import progress
from support.helpers import CLUSTER_CONFIG, fit_estimator, make_blobs, save_zarr, start_client

pytestmark = pytest.mark.usefixtures("small_blocks")


def generate_chunk_sizes(length):
    boundaries = st.lists(st.integers(0, length), max_size=6).map(sorted)
    return boundaries.map(
        lambda points: tuple(b - a for a, b in itertools.pairwise([0, *points, length]))
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@given(
    row_chunks=generate_chunk_sizes(600),
    column_chunks=generate_chunk_sizes(4),
    m=st.sampled_from([1, 1.3, 2, 3]),
    is_weighted=st.booleans(),
    has_unknown_chunks=st.booleans(),
)
def test_fit_matches_reference_for_any_chunking(
    cluster, dtype, tolerance, row_chunks, column_chunks, m, is_weighted, has_unknown_chunks
):
    X, _, _ = make_blobs(600, 4, spread=3, dtype=dtype)
    weights = np.random.default_rng(1).uniform(0, 3, 600) if is_weighted else None
    dask_array = da.from_array(X, chunks=(row_chunks, column_chunks))
    if has_unknown_chunks:
        dask_array = dask_array[da.ones(600, dtype=bool, chunks=(row_chunks,))]
    parameters = {"m": m, "init": X[:3], "tol": 0, "max_iter": 3, "sample_weight": weights}
    model, expected = (
        fit_estimator(dask_array, solver="plain", **parameters),
        dfcm.reference.fcm(X, 3, **parameters),
    )
    assert_allclose(model.cluster_centers_, expected.centers, atol=tolerance)
    assert model.objective_ == pytest.approx(expected.objective, rel=tolerance)
    assert_allclose(
        cluster.compute(model.predict_proba(dask_array)).result(),
        expected.memberships,
        atol=tolerance,
    )
    assert model.n_iter_ == 3


@pytest.mark.parametrize("stop", ["objective", "membership"])
def test_iteration_count_matches_reference(cluster, stop):
    X, _, _ = make_blobs(spread=3)
    parameters = {"m": 2, "init": X[:3], "tol": 1e-4, "stop": stop}
    model = fit_estimator(da.from_array(X, chunks=100), solver="plain", **parameters)
    assert model.n_iter_ == dfcm.reference.fcm(X, 3, **parameters).n_iter
    assert model.n_passes_ == model.n_iter_ + 2


@pytest.mark.parametrize("cache_fraction", [0, 0.25])
def test_stores_are_read_and_written_by_the_workers(cluster, tmp_path, monkeypatch, cache_fraction):
    X, _, _ = make_blobs(2000)
    monkeypatch.chdir(tmp_path)  # the workers have another working directory
    save_zarr("x.zarr", X)
    pd.DataFrame(X, columns=list("abc")).to_parquet("x.parquet", row_group_size=100)
    for name in ("x.zarr", "x.parquet"):
        with (
            dask.config.set({"dfcm.cache-fraction": cache_fraction}),
            get_task_stream(cluster) as stream,
        ):
            model = fit_estimator(name, solver="plain")
            model.write(name, f"out-{name}")
        assert len({task["worker"] for task in stream.data}) == 2
        assert_allclose(model.cluster_centers_, fit_estimator(X, solver="plain").cluster_centers_)
    assert_array_equal(pd.read_parquet("out-x.parquet")["label"], model.predict(X))
    assert_array_equal(zarr.open_array("out-x.zarr/label", mode="r")[:], model.predict(X))


def test_a_rewritten_store_is_read_again(cluster, tmp_path):
    X, _, _ = make_blobs()
    original_model = fit_estimator(save_zarr(tmp_path / "x.zarr", X))
    shifted_model = fit_estimator(save_zarr(tmp_path / "x.zarr", X + 5, overwrite=True))
    assert_allclose(shifted_model.cluster_centers_, original_model.cluster_centers_ + 5, atol=1e-3)


def test_bit_identical_on_any_number_of_workers(cluster_client, tmp_path):
    path = save_zarr(tmp_path / "x.zarr", make_blobs(150_000, spread=4, dtype=np.float32)[0], 5000)
    with dask.config.set({"dfcm.block-size": "60KiB"}):
        expected = fit_estimator(path)
        with cluster_client.as_current():  # two worker processes
            assert_array_equal(fit_estimator(path).cluster_centers_, expected.cluster_centers_)
        in_process_options = {"processes": False, "protocol": "tcp://", "memory_limit": 0}
        for worker_count in (1, 4):
            with start_client(worker_count, **in_process_options) as client, client.as_current():
                assert_array_equal(fit_estimator(path).cluster_centers_, expected.cluster_centers_)
    assert expected.n_passes_ > 2


def test_results_are_identical_after_a_worker_is_killed_in_each_stage(tmp_path):
    X, _, _ = make_blobs(4000, spread=3)
    path, kill_log = save_zarr(tmp_path / "x.zarr", X), tmp_path / "kills"
    trigger = tmp_path / "trigger"

    def install_kill_hooks(trigger=str(trigger), kill_log=str(kill_log)):
        """Make the next task that finds the trigger file delete it and kill its own process."""
        from dfcm.dataflow import blocks
        from dfcm.scoring.scorer import RowScorer

        def wrap_with_kill(function):
            def kill_or_call(*arguments, **options):
                try:
                    os.unlink(trigger)
                except FileNotFoundError:
                    return function(*arguments, **options)
                with open(kill_log, "a") as file:
                    file.write("x")
                os.kill(os.getpid(), signal.SIGKILL)

            return kill_or_call

        blocks._iterate_batches = wrap_with_kill(blocks._iterate_batches)
        RowScorer.__call__ = wrap_with_kill(RowScorer.__call__)

    pending_stages = set()

    def arm_trigger(label, fraction):
        if label in pending_stages:
            pending_stages.remove(label)
            trigger.touch()

    expected = fit_estimator(path, solver="plain")
    expected_memberships = expected.predict_proba(X)
    with (
        dask.config.set(CLUSTER_CONFIG),  # also for the restarted workers
        start_client(2) as client,
        client.as_current(),
        progress.use_listener(arm_trigger),
    ):
        client.register_worker_callbacks(lambda: install_kill_hooks())
        for cache_fraction in (0, 0.25):
            pending_stages.update(["statistics", "pass 3", "writing"])
            kill_log.write_text("")
            output = tmp_path / f"out-{cache_fraction}.zarr"
            with dask.config.set({"dfcm.cache-fraction": cache_fraction}):
                model = fit_estimator(path, solver="plain")
                model.write(path, output)
            assert kill_log.read_text() == "xxx"
            assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
            assert_array_equal(zarr.open_array(output / "membership")[:], expected_memberships)


@pytest.mark.parametrize("container", ["array", "frame", "weighted"])
def test_task_keys_are_not_reused_with_different_dependencies(cluster, container, caplog):
    class KeyRetentionPlugin(SchedulerPlugin):
        """Retain all keys: the scheduler detects a collision only with an unreleased key."""

        def update_graph(self, scheduler, *, keys, **_):
            scheduler.client_desires_keys(keys, "retain-keys")

    X, scheduler = make_blobs(200)[0], cluster.cluster.scheduler
    data = da.from_array(X, chunks=(100, 3)) + 1
    weights = da.from_array(X[:, 0] ** 2, chunks=50) if container == "weighted" else None
    if container == "frame":
        data = dd.from_pandas(pd.DataFrame(X, columns=list("abc")), npartitions=2) + 1
    logger = logging.getLogger("distributed.scheduler")
    logger.addHandler(caplog.handler)  # dask's loggers do not propagate
    scheduler.add_plugin(KeyRetentionPlugin(), name="retain-keys")
    try:
        with dask.config.set(scheduler=cluster):
            model = fit_estimator(data, sample_weight=weights)
            memberships, assigned = model.predict_proba(data), model.assign(data)
            expected = memberships.compute()
            assert_array_equal(memberships.compute(), expected)
            assert_array_equal(model.labels_.compute(), expected.argmax(axis=1))
            assert_array_equal(dask.compute(assigned["label"])[0], expected.argmax(axis=1))
            membership_name = "membership_0" if container == "frame" else "membership"
            dask.compute(assigned["label"], assigned[membership_name])
            data.compute()
    finally:
        logger.removeHandler(caplog.handler)
        scheduler.remove_plugin("retain-keys")
        cluster.loop.add_callback(scheduler.remove_client, "retain-keys")
    assert "run_spec" not in caplog.text


def test_persisted_and_shuffled_collections_are_scored(cluster):
    X = make_blobs(200)[0]
    model = fit_estimator(X)
    with dask.config.set(scheduler=cluster):
        persisted = da.from_array(X, chunks=(50, 3)).persist()
        for data in (persisted, persisted.rechunk((200, 1), method="p2p")):
            assert_allclose(fit_estimator(data).cluster_centers_, model.cluster_centers_)
            assert_array_equal(model.predict(data).compute(), model.labels_)


@pytest.fixture
def store(tmp_path):
    with dask.config.set({"dfcm.worker-timeout": 0.3}):
        yield save_zarr(tmp_path / "x.zarr", make_blobs()[0])


def test_cluster_without_workers_times_out(store):
    with (
        start_client(0) as client,
        client.as_current(),
        pytest.raises(dfcm.ClusterError, match="no workers"),
    ):
        fit_estimator(store)


def test_unusable_workers_raise_cluster_error_before_the_fit(store, tmp_path):
    def hide_dfcm(is_hidden):
        import sys

        import numpy

        if is_hidden:
            numpy.saved_dfcm, sys.modules["dfcm"] = __import__("dfcm"), None
        else:
            sys.modules["dfcm"] = numpy.saved_dfcm

    def hide_files():
        from fsspec.implementations.local import LocalFileSystem

        LocalFileSystem.exists = lambda *_: False

    def pause_worker(dask_worker):
        from distributed import Status

        dask_worker.status = Status.paused

    huge_store = tmp_path / "huge.zarr"
    zarr.create_array(huge_store, shape=(10**8, 4), chunks=(10**8, 4), dtype="f4")
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),
        start_client(1) as client,
        client.as_current(),
    ):
        with pytest.raises(dfcm.ClusterError, match=r"block needs 7\.45 GiB.*2\.00 GiB"):
            fit_estimator(huge_store)

        # The block alone fits in 2 GiB, but not with the worker's baseline memory use.
        zarr.create_array(
            huge_store, shape=(24 * 10**6, 4), chunks=(24 * 10**6, 4), dtype="f4", overwrite=True
        )
        with pytest.raises(dfcm.ClusterError, match=r"block needs 1\.79 GiB.*2271MB or more"):
            fit_estimator(huge_store)

        client.run(hide_dfcm, True)
        with pytest.raises(dfcm.ClusterError, match="cannot import dfcm"):
            fit_estimator(store)
        client.run(hide_dfcm, False)

        client.run(hide_files)
        with pytest.raises(dfcm.ClusterError, match=r"cannot see .*x\.zarr"):
            fit_estimator(store)

        client.run(pause_worker)
        while client.scheduler_info()["workers"].popitem()[1]["status"] != "paused":
            pass
        with pytest.raises(dfcm.ClusterError, match="paused"):
            fit_estimator(store)
