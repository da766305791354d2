"""dfcm called from several threads of one process."""

import subprocess
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal
from threadpoolctl import ThreadpoolController

from dfcm.dataflow import distributed_executor
from dfcm.dataflow.thread_executor import limit_blas_threads, suppress_warnings
from support.helpers import fit_estimator, make_blobs, save_zarr

TIMEOUT = 120


def run_concurrently(function, arguments):
    barrier = threading.Barrier(len(arguments), timeout=TIMEOUT)

    def call_after_barrier(argument):
        barrier.wait()
        return function(argument)

    with ThreadPoolExecutor(len(arguments)) as executor:
        return list(executor.map(call_after_barrier, arguments))


def test_concurrent_fits_predictions_and_writes_equal_serial_ones(tmp_path, small_blocks):
    X = make_blobs(spread=3)[0]
    frame = pd.DataFrame(X, columns=list("abc"))
    frame.to_csv(tmp_path / "x.csv", index=False)
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=200)
    inputs = [X, frame, save_zarr(tmp_path / "x.zarr", X), tmp_path / "x.parquet"]
    inputs += [tmp_path / "x.csv"] * 2  # both need the same temporary copy
    shared_model = fit_estimator(X)

    def run_job(index):
        model = fit_estimator(data := inputs[index], k=2 + index % 3)
        model.write(data, tmp_path / f"{index}.parquet")
        shared_model.write(X, tmp_path / f"{index}.zarr")
        return model.cluster_centers_, np.asarray(model.predict(data))

    for index, (centers, labels) in enumerate(run_concurrently(run_job, range(len(inputs)))):
        expected = fit_estimator(inputs[index], k=2 + index % 3)
        assert_array_equal(centers, expected.cluster_centers_)
        assert_array_equal(labels, expected.labels_)
        assert_array_equal(pd.read_parquet(tmp_path / f"{index}.parquet")["label"], labels)
        written_labels = zarr.open_array(tmp_path / f"{index}.zarr/label", mode="r")[:]
        assert_array_equal(written_labels, shared_model.labels_)


def test_first_calls_from_several_threads_import_the_package_safely(tmp_path):
    script = """
import pathlib, sys
from concurrent.futures import ThreadPoolExecutor
import dfcm

pathlib.Path("x.csv").write_text("a,b\\n" + "0.5,1.5\\n8.5,9.5\\n0.1,1.1\\n" * 20)
rows = [[0.0, 1.0], [0.1, 1.1], [8.0, 9.0], [8.1, 9.1]]
calls = [
    lambda: dfcm.FuzzyCMeans(2).fit(rows).write(rows, "out.zarr"),
    lambda: dfcm.FuzzyCMeans(2).fit("x.csv").write("x.csv", "out.parquet"),
    lambda: dfcm.open_data("x.csv"),
    lambda: dfcm.variants.FCM,
    lambda: dfcm.cmeans,
    lambda: dfcm.select,
]
with ThreadPoolExecutor(len(calls)) as executor:
    for future in list(map(executor.submit, calls)):
        future.result()
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("module_name", ["zarr", "xarray", "polars", "anndata", "dask.dataframe"])
def test_a_fit_runs_while_another_thread_imports_a_library(module_name, monkeypatch):
    X = make_blobs()[0]
    expected = fit_estimator(X)
    monkeypatch.setitem(sys.modules, module_name, types.ModuleType(module_name))
    assert_array_equal(fit_estimator(X).predict(X), expected.labels_)


def test_blas_is_limited_until_the_last_of_overlapping_jobs_ends():
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    first_job, second_job = limit_blas_threads(), limit_blas_threads()
    with blas.limit(limits=2), ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(first_job.__enter__).result()
        second.submit(second_job.__enter__).result()
        first.submit(first_job.__exit__, None, None, None).result()
        counts_during_job = second.submit(get_thread_counts).result()
        second.submit(second_job.__exit__, None, None, None).result()
        assert counts_during_job == {1}
        assert first.submit(get_thread_counts).result() == get_thread_counts() == {2}


def test_suppressed_warnings_are_still_raised_in_other_threads_and_afterwards():
    def emit_warning(category=UserWarning):
        warnings.warn("example", category, stacklevel=1)

    with ThreadPoolExecutor(1) as other_thread, warnings.catch_warnings(action="error"):
        other_thread.submit(int).result()  # a thread started later could inherit the context
        with suppress_warnings(UserWarning):
            emit_warning()
            assert isinstance(other_thread.submit(emit_warning).exception(), UserWarning)
            with pytest.raises(RuntimeWarning):
                emit_warning(RuntimeWarning)
        with pytest.raises(UserWarning):
            emit_warning()


def test_overlapping_submissions_restore_dasks_configuration():
    key = "distributed.admin.large-graph-warning-threshold"
    expected = dask.config.get(key)
    entered = [threading.Event(), threading.Event()]
    first_has_returned = threading.Event()

    def get(graph, keys, sync):
        """Unless submissions are serialized, the first returns while the second is running."""
        (index,) = keys
        entered[index].set()
        if index == 0:
            entered[1].wait(0.2)
        else:
            first_has_returned.wait(TIMEOUT)
        return keys

    client = types.SimpleNamespace(get=get)
    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(distributed_executor.submit_graph, client, {}, [0])
        entered[0].wait(TIMEOUT)
        second = executor.submit(distributed_executor.submit_graph, client, {}, [1])
        first.result()
        first_has_returned.set()
        second.result()
    assert dask.config.get(key) == expected
