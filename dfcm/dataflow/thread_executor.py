"""Run tasks on this machine's threads, and manage the process-wide state that they share.

`warnings.catch_warnings` swaps the whole process's filter list. It hides other threads' warnings,
and two overlapping uses restore each other's list, which leaves a filter in place permanently.
"""

import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import dask.config
import dask.local
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

_this_thread = threading.local()
_max_threads = contextvars.ContextVar("max_threads", default=sys.maxsize)
_blas_lock, _process_limits, _job_count = threading.Lock(), contextlib.ExitStack(), 0
_suppressed_categories = ContextVar[tuple[type[Warning], ...]]("suppressed_categories", default=())
_filter_lock = threading.Lock()


def get_max_threads() -> int:
    """Return the thread count that dask's configuration and `limit_threads` allow."""
    scheduler = dask.config.get("scheduler", None)
    is_synchronous = scheduler is dask.local.get_sync or (
        isinstance(scheduler, str)
        and scheduler.lower() in ("sync", "synchronous", "single-threaded")
    )
    requested = 1 if is_synchronous else int(dask.config.get("num_workers", None) or CPU_COUNT)
    return min(requested, _max_threads.get())


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    token = _max_threads.set(thread_count)
    try:
        yield
    finally:
        _max_threads.reset(token)


def get_thread_count() -> int:
    """Return the number of threads to use. It is 1 on a pool thread, so that pools never nest."""
    return 1 if getattr(_this_thread, "is_pooled", False) else get_max_threads()


@functools.cache
def _get_pool(thread_count: int, process_id: int) -> concurrent.futures.Executor:
    """Cached per `process_id`, because a forked child inherits no threads."""
    initargs = (_this_thread, "is_pooled", True)
    return concurrent.futures.ThreadPoolExecutor(thread_count, "dfcm", setattr, initargs)


def map_in_order(function: Callable[[Any], Any], items: Sequence[Any]) -> Generator[Any]:
    """`map` on threads, with bounded look-ahead and the caller's context variables.

    Unlike `Executor.map(buffersize=)`, closing the generator waits for the calls that are running.
    """
    thread_count = get_thread_count()
    if thread_count == 1 or len(items) == 1:
        yield from map(function, items)
        return
    pool, futures = _get_pool(thread_count, os.getpid()), collections.deque[Any]()
    try:
        for item in items:
            futures.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(futures) > 2 * thread_count:
                yield futures[0].result()
                futures.popleft()
        while futures:
            yield futures[0].result()
            futures.popleft()
    finally:
        concurrent.futures.wait([future for future in futures if not future.cancel()])


def prefetch_items(items: Iterator[Any]) -> Generator[Any]:
    """Yield `items`, which must not be None, while another thread produces the next ones."""
    # For a single item, a thread costs more than it saves.
    if (first := next(items, None)) is None:
        return
    yield first
    if get_thread_count() == 1 or (second := next(items, None)) is None:
        yield from items
        return
    items = itertools.chain([second], items)
    pool, context = concurrent.futures.ThreadPoolExecutor(1, "dfcm"), contextvars.copy_context()
    requests = (pool.submit(context.run, lambda: next(items, None)) for _ in itertools.count())
    try:
        # Keep three requests queued: a thread woken per item is scheduled on its waker's core.
        pending = collections.deque(itertools.islice(requests, 3))
        while (item := pending.popleft().result()) is not None:
            pending.append(next(requests))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def compute_graph(graph: dict[Any, Any], keys: Any, report: Callable[[float], None]) -> Any:
    """Compute `keys` of `graph` locally, and `report` the fraction of finished tasks."""
    finished = itertools.count(1)
    hooks = (None, None, None, lambda *_: report(next(finished) / len(graph)), None)
    get = dask.local.get_sync if get_thread_count() == 1 else dask.threaded.get
    return get(graph, keys, callbacks=[hooks, *Callback.active], num_workers=get_thread_count())


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The first job sets a process-wide limit; the last restores it."""
    global _job_count
    with contextlib.ExitStack() as thread_limits:
        with _blas_lock:
            for library in _find_blas_libraries():
                if _has_per_thread_limit(library):
                    thread_limits.enter_context(_limit_library(library))
                elif not _job_count:
                    _process_limits.enter_context(_limit_library(library))
            _job_count += 1
        try:
            yield
        finally:
            with _blas_lock:
                _job_count -= 1
                if not _job_count:
                    _process_limits.close()


@functools.cache
def _find_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _has_per_thread_limit(library: LibController) -> bool:
    is_openblas = isinstance(library, OpenBLASController)
    return library.threading_layer == "openmp" if is_openblas else library.internal_api == "mkl"


@contextlib.contextmanager
def _limit_library(library: LibController) -> Iterator[None]:
    original_count = library.num_threads
    _set_thread_count(library, 1)
    try:
        yield
    finally:
        _set_thread_count(library, original_count)


def _set_thread_count(library: LibController, thread_count: int) -> None:
    """threadpoolctl ignores every thread but the one that first set OpenBLAS's limit."""
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()


class _ContextualCategory(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return issubclass(category, _suppressed_categories.get())


class SuppressedWarning(Warning, metaclass=_ContextualCategory):
    """As a filter's category, matches the warnings that the current context suppresses."""


@contextlib.contextmanager
def suppress_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore `category` in this thread and in the asyncio tasks that it starts."""
    with _filter_lock:
        if not warnings.filters or warnings.filters[0][2] is not SuppressedWarning:
            warnings.simplefilter("ignore", SuppressedWarning)
    token = _suppressed_categories.set((*_suppressed_categories.get(), category))
    try:
        yield
    finally:
        _suppressed_categories.reset(token)
