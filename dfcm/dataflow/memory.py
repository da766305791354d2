"""The memory budget of a job, its division, and the block size that follows from it.

A quarter is for cached blocks, a quarter for the samples, and the rest for concurrent tasks.
Temporary copies of the samples are made between passes, so they use the tasks' fraction.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import dask.config
import psutil
from dask.utils import format_bytes, parse_bytes, parse_timedelta

from dfcm.dataflow import thread_executor
from dfcm.errors import InputError

MIB = 1 << 20
PROGRAM_BYTES = 600_000_000  # Python, the libraries, the compiler and the report
WORKER_PROGRAM_BYTES = 350_000_000  # Python, the libraries and the compiler, in a dask worker
SAMPLE_FRACTION, TASK_FRACTION = 1 / 12, 1 / 2
MAX_BLOCK_BYTES = 256 * MIB  # above this, decoding a chunk twice beats holding all its rows
_MIN_BLOCK_ROWS = 4096  # amortizes each block's (k, d) sums, which are large for wide rows
_MAX_BLOCK_ROWS = 1 << 22  # with narrow rows, a task's per-row state outweighs the rows


def _get_configured_limit() -> int | None:
    limit = dask.config.get("dfcm.memory-limit", None)
    return int(parse_bytes(limit)) if limit else None


def get_budget() -> int:
    """Return the bytes to plan with. Other processes' usage does not affect it."""
    return _get_configured_limit() or max(
        get_machine_bytes() - PROGRAM_BYTES, get_machine_bytes() // 8
    )


def cap_to_budget(fraction: float, nbytes: int) -> int:
    """Return `nbytes`, capped at `fraction` of the memory budget."""
    return min(nbytes, int(fraction * get_budget()))


def get_available_bytes(required: float = math.inf) -> int:
    """Return the available bytes, or just `required` if that many are certainly available."""
    if required <= 64 * MIB or _get_configured_limit():
        return math.ceil(min(required, get_budget()))
    return min(get_budget(), psutil.virtual_memory().available)


def require_bytes(
    nbytes: float, description: str, remedy: str, reserve_samples: bool = True
) -> None:
    """Raise `InputError` unless `nbytes` are available, beside the samples if so requested."""
    if reserve_samples:
        nbytes /= 1 - 3 * SAMPLE_FRACTION
    if nbytes > (available := get_available_bytes(nbytes)):
        # block size grows with the limit
        extra = format_bytes(math.ceil(1.5 * (nbytes - available)))
        raise InputError(
            f"{description} needs more memory than there is. Allow {extra} more, or {remedy}."
        )


def limit_concurrency(task_bytes: int) -> contextlib.AbstractContextManager[None]:
    """Limit the thread count so that concurrent tasks of `task_bytes` each fit in memory."""
    threads = thread_executor.get_max_threads()
    available = TASK_FRACTION * get_available_bytes(threads * task_bytes / TASK_FRACTION)
    max_threads = max(int(available // task_bytes), 1) if task_bytes else threads
    return thread_executor.limit_threads(max_threads)


@functools.cache
def get_machine_bytes(root: Path = Path("/")) -> int:
    """Return the bytes of physical memory, or the cgroup limit of a container or batch job."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits(root)])


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """dask reads only the top cgroup's limit, and SLURM sets one on a cgroup further down."""
    listing, top = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group_path = line.split(":", 2)
        if "memory" in controllers.split(","):
            directory, names = top / "memory", ["memory.limit_in_bytes"]
        else:
            directory, names = top, [] if controllers else ["memory.max", "memory.high"]
        group = PurePosixPath(group_path.lstrip("/"))
        for file in (directory / path / name for path in (group, *group.parents) for name in names):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                yield int(file.read_text())


def get_cache_fraction() -> float:
    """Return the largest fraction of memory that blocks cached between passes may use."""
    return float(dask.config.get("dfcm.cache-fraction", 0.25))


def get_max_cache_bytes() -> float:
    """Without a configured limit, cap the cache to leave memory for other programs."""
    is_configured = _get_configured_limit() or dask.config.get("dfcm.cache-fraction", None)
    return math.inf if is_configured else 768 * MIB


def estimate_task_bytes_per_row(row_bytes: int) -> int:
    """Estimate a task's bytes per row: the values, one temporary copy and a few scalars."""
    return 2 * row_bytes + 32


def get_max_task_rows(row_bytes: int) -> int:
    """Return the maximum number of rows that one task may hold at a time."""
    affordable = int(get_budget() * TASK_FRACTION / 2) // estimate_task_bytes_per_row(row_bytes)
    return max(min(MAX_BLOCK_BYTES // row_bytes, affordable), 1)


def choose_block_rows(n_rows: float, row_bytes: int) -> int:
    """Choose the rows per task: enough to amortize its overhead, few enough to run in parallel.

    The result never depends on the workers, so every cluster adds the same sums in the same order.
    """
    if block_size := dask.config.get("dfcm.block-size", None):
        return max(int(parse_bytes(block_size)) // row_bytes, 1)
    nbytes = min(max(n_rows / 32 * row_bytes, _MIN_BLOCK_ROWS * row_bytes, 4 * MIB), 32 * MIB)
    return max(min(int(nbytes) // row_bytes, _MAX_BLOCK_ROWS, get_max_task_rows(row_bytes) // 2), 1)


def get_worker_timeout() -> float:
    """Return the seconds to wait while no worker is running."""
    return float(parse_timedelta(dask.config.get("dfcm.worker-timeout", 60)))
