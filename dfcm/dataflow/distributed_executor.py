"""Run a task graph on a distributed cluster, with a timeout if it has no running workers."""

import asyncio
import collections
import concurrent.futures
import contextlib
import importlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import dask.config
import distributed
from dask.utils import format_bytes
from distributed.protocol import pickle

import dfcm
from dfcm.dataflow import memory, tls
from dfcm.errors import ClusterError

log = logging.getLogger("dfcm")

_POLL_SECONDS = 0.25
_STALL_SECONDS = 2.0  # without progress before the costly query of the workers' status
_MIN_TRANSFER_COUNT = 16  # results are fetched in at least this many batches, to bound each one
_LOST_MESSAGE = "The scheduler was lost or cancelled the job. Rerun it once the cluster is back."
_config_lock = threading.Lock()  # overlapping `dask.config.set` blocks restore each other's values


def get_current_client() -> distributed.Client | None:
    scheduler = dask.config.get("scheduler", None) or "distributed"
    client = getattr(scheduler, "__self__", scheduler)  # dask takes a client, or its `get`
    if isinstance(scheduler, str) and scheduler.lower() in ("distributed", "dask.distributed"):
        with contextlib.suppress(ValueError):
            client = distributed.get_client()
    if not isinstance(client, distributed.Client):
        return None
    if client.asynchronous:
        raise ClusterError(
            "The dask client is asynchronous, and dfcm would block its event loop. Call dfcm from "
            "another thread, as in `await asyncio.to_thread(model.fit, X)`."
        )
    return client


def _release_worker_thread() -> contextlib.AbstractContextManager[Any]:
    """Inside a task, secede from the worker's thread pool, which may have only one thread."""
    try:
        distributed.get_worker()
    except ValueError:
        return contextlib.nullcontext()
    return distributed.worker_client()


@contextlib.contextmanager
def _translate_cluster_errors(client: distributed.Client) -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker as error:
        raise ClusterError(
            "Workers kept dying on the same block, most likely for lack of memory. Give each "
            "worker more memory or fewer threads, and run the job again."
        ) from error
    except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
        raise ClusterError(_LOST_MESSAGE) from error
    except Exception as error:
        if client.status != "running":
            raise ClusterError(_LOST_MESSAGE) from error
        raise


def _get_workers(client: distributed.Client) -> dict[str, Any]:
    return dict(client.scheduler_info(n_workers=-1).get("workers", {}))


class _WorkerWatchdog:
    """Raises `ClusterError` once no worker has been running for dfcm.worker-timeout seconds."""

    def __init__(self, client: distributed.Client) -> None:
        self.client = client
        self.idle_since: float | None = None
        self.progress_time = time.monotonic()

    def record_poll(self, has_progressed: bool) -> None:
        if has_progressed:
            self.idle_since, self.progress_time = None, time.monotonic()
        elif time.monotonic() - self.progress_time > min(
            _STALL_SECONDS, memory.get_worker_timeout()
        ):
            self.has_workers()

    def has_workers(self) -> bool:
        workers = _get_workers(self.client).values()
        if any(worker["status"] == "running" for worker in workers):
            self.idle_since = None
            return True
        problem = "All workers are paused or closing" if workers else "The cluster has no workers"
        timeout = memory.get_worker_timeout()
        if self.idle_since is None:
            self.idle_since = time.monotonic()
            log.warning("%s; waiting up to %g s.", problem, timeout)
        if time.monotonic() - self.idle_since >= timeout:
            remedy = "Workers pause when short of memory: give them more" if workers else "Add some"
            raise ClusterError(
                f"{problem} after {timeout:g} s. {remedy}, or wait longer with --worker-timeout "
                "(dfcm.worker-timeout in dask's configuration)."
            )
        return False


def check_workers(
    client: distributed.Client, probe: Callable[[], str | None] | None, task_bytes: int
) -> None:
    """Require workers that have this dfcm version, pass `probe`, and have `task_bytes` a thread."""

    def get_version() -> str | None:  # nested, so it is pickled by value and runs without dfcm
        try:
            return str(importlib.import_module("dfcm").__version__)
        except ImportError:
            return None

    with _translate_cluster_errors(client):
        watchdog, trigger_task = _WorkerWatchdog(client), None
        while not watchdog.has_workers():
            # An adaptive cluster starts workers only for a task that is waiting.
            trigger_task = trigger_task or client.submit(int, pure=False)
            time.sleep(_POLL_SECONDS)
        # A worker that dies during these checks does not fail the job.
        versions = client.run(get_version, on_error="ignore")
        for address, version in versions.items():
            if version != dfcm.__version__:
                status = f"has dfcm {version}" if version else "cannot import dfcm"
                raise ClusterError(
                    f"Worker {address} {status}. Install dfcm {dfcm.__version__} on every worker "
                    "and on the scheduler."
                )
        if client.scheduler.address.startswith("tls://"):
            _isolate_tls_errors(client)
        for address, problem in (client.run(probe, on_error="ignore") if probe else {}).items():
            if problem:
                raise ClusterError(f"Worker {address} {problem}")
        _require_memory(client, task_bytes)


def _require_memory(client: distributed.Client, task_bytes: int) -> None:
    """Refuse a worker that would reach dask's pause threshold with a task on each thread."""
    pause_fraction = dask.config.get("distributed.worker.memory.pause") or 1
    for address, worker in _get_workers(client).items():
        peak_bytes = memory.WORKER_PROGRAM_BYTES + task_bytes * worker["nthreads"]
        if 0 < (worker["memory_limit"] or 0) < (min_limit := peak_bytes / pause_fraction):
            raise ClusterError(
                f"A block needs {format_bytes(task_bytes)} of memory, and worker {address} has "
                f"{format_bytes(worker['memory_limit'])} for {worker['nthreads']} thread(s), of "
                f"which Python and its libraries take {format_bytes(memory.WORKER_PROGRAM_BYTES)}. "
                f"Give each worker {math.ceil(min_limit / 1e6)}MB or more, use fewer threads, or "
                "store smaller chunks."
            )


def _isolate_tls_errors(client: distributed.Client) -> None:
    """Patch the running processes of a cluster that may not have preloaded `tls`."""
    tls.install_error_isolation()
    client.run_on_scheduler(tls.install_error_isolation)
    for nanny in (False, True):
        client.run(tls.install_error_isolation, nanny=nanny, on_error="ignore")


def get_total_memory(client: distributed.Client) -> int:
    """Return the workers' bytes for data. Workers without a limit divide this machine's memory."""
    workers = _get_workers(client).values()
    memory_limits = (
        w["memory_limit"] or memory.get_machine_bytes() // len(workers) for w in workers
    )
    return sum(max(limit - memory.WORKER_PROGRAM_BYTES, 0) for limit in memory_limits)


def count_threads(client: distributed.Client) -> int:
    with _translate_cluster_errors(client):
        return sum(client.nthreads().values())


def measure_pickled_size(value: Any) -> int:
    buffers: list[Any] = []
    head = pickle.dumps(value, buffer_callback=buffers.append)
    return len(head) + sum(memoryview(buffer).nbytes for buffer in buffers)


def submit_graph(
    client: distributed.Client, graph: dict[Any, Any], keys: Sequence[Any]
) -> list[Any]:
    """Return futures for `keys`. The scheduler recomputes them if their worker dies."""
    # dask would advise scattering large centers, but scattered data is lost with its worker.
    config = {"distributed.admin.large-graph-warning-threshold": "1GB"}
    with _translate_cluster_errors(client), _config_lock, dask.config.set(config):
        return list(client.get(graph, list(keys), sync=False))


async def _gather_futures(futures: list[distributed.Future]) -> list[Any] | Exception:
    """An error is returned, since asyncio would change the type of a `CancelledError`."""
    try:
        return await asyncio.gather(*futures)
    except Exception as error:
        return error


def _fetch_results(
    client: distributed.Client, futures: list[distributed.Future], poll: Callable[[], None]
) -> list[Any]:
    """Wait for the results of `futures`, and call `poll` periodically meanwhile.

    `Future.result(timeout=)` would restart a slow transfer, and the worker would hold both copies.
    """
    transfer = asyncio.run_coroutine_threadsafe(_gather_futures(futures), client.loop.asyncio_loop)
    try:
        while not concurrent.futures.wait([transfer], _POLL_SECONDS).done:
            poll()
    finally:
        transfer.cancel()
    if isinstance(results := transfer.result(), Exception):
        raise results
    return results


def iterate_results(
    client: distributed.Client,
    graph: dict[Any, Any],
    keys: Sequence[Any],
    progress_keys: Sequence[Any],
    report: Callable[[float], None],
) -> Generator[Any]:
    """Yield the values of `keys` in order, and release each on its worker once it has arrived.

    `report` periodically receives the fraction of `progress_keys` that have finished.
    """
    all_keys = list(dict.fromkeys([*keys, *progress_keys]))
    futures = dict(zip(all_keys, submit_graph(client, graph, all_keys), strict=True))
    unfetched = collections.deque(futures[key] for key in keys)
    pending = [futures[key] for key in progress_keys]
    watchdog, max_batch_size = _WorkerWatchdog(client), math.ceil(len(keys) / _MIN_TRANSFER_COUNT)
    del futures  # a reference would keep a finished progress key's result on its worker
    last_poll_time = time.monotonic()

    def poll() -> None:
        nonlocal pending, last_poll_time
        for future in unfetched:
            if future.status == "error":  # fail at once, not when this result is fetched
                future.result()
        count, pending = len(pending), [future for future in pending if not future.done()]
        report(1 - len(pending) / max(len(progress_keys), 1))
        watchdog.record_poll(len(pending) < count)
        last_poll_time = time.monotonic()

    try:
        with _translate_cluster_errors(client), _release_worker_thread():
            while unfetched:
                candidates = itertools.islice(unfetched, max_batch_size)
                finished = itertools.takewhile(distributed.Future.done, candidates)
                results = _fetch_results(client, list(finished) or [unfetched[0]], poll)
                if time.monotonic() - last_poll_time > _POLL_SECONDS:
                    poll()
                for result in results:
                    unfetched.popleft().release()
                    yield result
    finally:
        for future in (*unfetched, *pending):
            future.release()
