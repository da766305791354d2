"""Map-reduce passes: summation order, overhead, and execution on threads and dask clusters."""

import asyncio
import functools
import operator
import os
import pickle
import threading
import weakref

import dask
import dask.array as da
import dask.order
import distributed
import numpy as np
import pytest
from dask.task_spec import DataNode, TaskRef
from numpy.testing import assert_array_equal

import dfcm
from dfcm.dataflow import distributed_executor, map_reduce, thread_executor
from dfcm.dataflow.blocks import Blocks
from dfcm.dataflow.map_reduce import LazySequence, zip_lazily
from support.helpers import fit_estimator, make_blobs, save_zarr, start_client

IN_PROCESS_OPTIONS = {"processes": False, "protocol": "tcp://", "memory_limit": 0}


def sum_with_fan_in_8(terms):
    while len(terms) > 1:
        terms = [functools.reduce(operator.add, terms[i : i + 8]) for i in range(0, len(terms), 8)]
    return terms[0]


@pytest.fixture
def graphs(monkeypatch):
    """The task graphs that are submitted to a cluster, in order."""
    recorded, submit_graph = [], distributed_executor.submit_graph
    monkeypatch.setattr(
        distributed_executor,
        "submit_graph",
        lambda *args: recorded.append(args[1]) or submit_graph(*args),
    )
    return recorded


def test_lazy_sequence_behaves_like_list():
    lazy, expected = pickle.loads(pickle.dumps(LazySequence(10, str))), [str(i) for i in range(10)]
    assert (list(lazy), lazy[-1], len(lazy)) == (expected, "9", 10)
    assert isinstance(lazy[2:][::3], LazySequence)
    assert list(lazy[2:][::3]) == expected[2:][::3]
    assert (
        zip_lazily(lazy, None, range(10))[3]
        == zip_lazily(expected, None, range(10))[3]
        == ("3", None, 3)
    )


@pytest.mark.parametrize("block_count", [1, 8, 9, 65, 300, 2500])
def test_summation_order_is_independent_of_executor(cluster_client, block_count):
    class Sum(str):
        def __add__(self, other):
            return Sum(f"({self}+{other})")

    expected = sum_with_fan_in_8([Sum(i) for i in range(block_count)])
    lazy = zip_lazily(range(block_count))
    graph_indices = range(block_count if block_count < 100 else 0)
    graph = {("input", i): DataNode(("input", i), i) for i in graph_indices}
    cases = [(lazy, {}), (list(lazy), {})]
    if graph_indices:
        cases.append(([(TaskRef(key),) for key in graph], graph))
    for arguments, shared in cases:
        assert map_reduce.map_reduce("", Sum, arguments, shared, cluster_client) == expected
        assert map_reduce.map_reduce("", Sum, arguments, shared, cluster_client, True) == expected
        for n_threads in (1, 2, 30):
            with dask.config.set(num_workers=n_threads):
                assert map_reduce.map_reduce("", Sum, arguments, shared, None) == expected


def test_driver_does_no_work_per_lazy_block(cluster, graphs):
    driver_pid, block_count = os.getpid(), 1 << 17

    def load_block(index):
        assert index == 0 or os.getpid() != driver_pid
        return [[index]]

    blocks = Blocks(LazySequence(block_count, load_block), None, 1, np.dtype("f4"))
    total = blocks.cache_if_fits(block_count).reduce("", lambda batch: batch.block_index)
    assert total == sum(range(block_count))
    assert len(graphs[0]) < block_count / 400
    assert distributed_executor.measure_pickled_size(graphs[0]) < block_count / 2


def test_slow_transfer_is_not_restarted(cluster, monkeypatch):
    gather, requests = cluster._gather, []

    async def gather_slowly(futures, **options):
        requests.append(futures)
        await asyncio.sleep(0.1)
        return await gather(futures, **options)

    monkeypatch.setattr(cluster, "_gather", gather_slowly)
    monkeypatch.setattr(distributed_executor, "_POLL_SECONDS", 0.01)
    assert map_reduce.map_reduce("", int, zip_lazily(range(5)), {}, cluster) == 10
    assert len(requests) == 1


@pytest.mark.parametrize("sum_on_driver", [False, True])
@pytest.mark.parametrize("error_type", [KeyError, TimeoutError])
def test_task_error_propagates_to_caller(cluster, sum_on_driver, error_type):
    def fail_on_last_block(index):
        if index == 4:
            raise error_type("last block")
        return index

    with pytest.raises(error_type, match="last block"):
        map_reduce.map_reduce(
            "", fail_on_last_block, zip_lazily(range(5)), {}, cluster, sum_on_driver
        )


def test_no_worker_merges_the_samples_of_different_blocks(cluster, store, graphs, small_blocks):
    fit_estimator(store, solver="sample")
    assert len(graphs[0]) > 1
    assert not any(task.dependencies for task in graphs[0].values())


def test_streamed_tasks_are_scheduled_in_the_order_of_their_results(cluster, graphs):
    assert (
        map_reduce.map_reduce("", int, zip_lazily(range(25)), {}, cluster, sum_on_driver=True)
        == 300
    )
    assert sorted(graphs[0], key=dask.order.order(graphs[0]).get) == list(graphs[0])


def test_large_centers_are_sent_once_and_sums_are_reduced_pairwise(cluster, graphs):
    centers = np.ones(1 << 21)
    total = map_reduce.map_reduce("", lambda i: centers[:2] * i, zip_lazily(range(20)), {}, cluster)
    assert total.tolist() == [190, 190]
    assert (
        sum(map(distributed_executor.measure_pickled_size, graphs[0].values()))
        < 1.01 * centers.nbytes
    )
    assert max(len(task.dependencies) for task in graphs[0].values()) == 2


def test_thread_executor_bounds_live_partial_sums():
    live_sums, counts = weakref.WeakSet(), []

    class Sum:
        def __init__(self, *_):
            live_sums.add(self)
            counts.append(len(live_sums))

        def __add__(self, other):
            return Sum()

    with dask.config.set(num_workers=2):
        map_reduce.map_reduce("", Sum, zip_lazily(range(200)), {}, None)
    assert max(counts) <= 10


def test_passes_can_be_nested():
    def run_nested_pass(_):
        return map_reduce.map_reduce("", int, zip_lazily(range(5)), {}, None)

    with dask.config.set(num_workers=2):
        assert map_reduce.map_reduce("", run_nested_pass, zip_lazily(range(9)), {}, None) == 90


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return save_zarr(tmp_path_factory.mktemp("store") / "x.zarr", make_blobs()[0])


def test_adaptive_cluster_scales_up_from_zero_workers(store):
    with start_client(0, **IN_PROCESS_OPTIONS) as client, client.as_current():
        client.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=20)
        with dask.config.set({"dfcm.worker-timeout": 20}):
            assert fit_estimator(store).n_rows_ == 600


@pytest.mark.parametrize("has_seceded", [False, True])
def test_fit_and_write_run_inside_task_on_single_threaded_worker(
    store, tmp_path, graphs, has_seceded
):
    def fit_and_write():
        distributed.get_client()
        if has_seceded:
            distributed.secede()
        fit_estimator(store).write(store, tmp_path / "out.zarr")

    with start_client(1, **IN_PROCESS_OPTIONS) as client:
        client.submit(fit_and_write).result(timeout=100)
    assert graphs
    assert_array_equal(
        da.from_zarr(tmp_path / "out.zarr/label"), fit_estimator(store).predict(store)
    )


def test_asynchronous_client_error_suggests_working_alternative(store):
    async def fit_with_async_client():
        addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with (
            distributed.LocalCluster(
                1, asynchronous=True, **addresses, **IN_PROCESS_OPTIONS
            ) as cluster,
            distributed.Client(cluster, asynchronous=True),
        ):
            with pytest.raises(dfcm.ClusterError, match=r"asynchronous.*asyncio\.to_thread"):
                fit_estimator(store)
            return await asyncio.to_thread(fit_estimator, store)

    assert asyncio.run(fit_with_async_client()).n_rows_ == 600


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_dask_scheduler_setting_is_respected(cluster, store, graphs, scheduler):
    blocks = Blocks([[[0]]] * 20, None, 1, np.dtype("f4"))
    with dask.config.set(scheduler=scheduler, num_workers=2):
        assert fit_estimator(store).n_rows_ == 600
        thread_ids = blocks.reduce("", lambda _: [threading.get_ident()])
    assert not graphs
    assert (set(thread_ids) == {threading.get_ident()}) == (scheduler == "synchronous")


def test_client_can_be_configured_as_scheduler(cluster_client):
    with dask.config.set(scheduler=cluster_client):
        assert map_reduce.get_current_client() is cluster_client


def test_prefetch_preserves_order_and_propagates_error():
    def generate_items():
        yield from range(5)
        raise KeyError

    actual = []
    with dask.config.set(num_workers=2), pytest.raises(KeyError):
        actual.extend(thread_executor.prefetch_items(generate_items()))
    assert actual == [0, 1, 2, 3, 4]
