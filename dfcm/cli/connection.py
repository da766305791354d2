"""Apply the thread and memory limits, and connect to the cluster that the options specify."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from dfcm.cli.options import ExecutionFlags
from dfcm.dataflow import memory
from dfcm.errors import ClusterError, InputError

_MIN_MEMORY_LIMIT = memory.PROGRAM_BYTES + 100_000_000


def _validate_flags(flags: ExecutionFlags) -> None:
    cluster_flags = {
        "--workers": flags.workers,
        "--scheduler": flags.scheduler,
        "--cluster-config": flags.cluster_config,
    }
    if len(specified := [name for name, value in cluster_flags.items() if value]) > 1:
        raise InputError(f"{' and '.join(specified)} each name a cluster. Give only one of them.")
    if (flags.scheduler or flags.cluster_config) and (flags.threads or flags.memory_limit):
        raise InputError(
            f"With {specified[0]}, the cluster sets --threads and --memory-limit. Leave them out."
        )
    for name, text, parse, example in (
        ("--memory-limit", flags.memory_limit, parse_bytes, "4GB"),
        ("--worker-timeout", flags.worker_timeout, parse_timedelta, "10m"),
    ):
        with contextlib.suppress(ValueError, KeyError, IndexError):
            if text is None or (any(map(str.isdigit, text)) and parse(text) > 0):
                continue
        raise InputError(f"{name} must be a positive amount such as {example}; got {text!r}.")


@contextlib.contextmanager
def apply_limits(flags: ExecutionFlags) -> Iterator[None]:
    """Apply the limits around the whole job, since opening the input uses threads and memory."""
    _validate_flags(flags)
    settings: dict[str, Any] = {"dfcm.worker-timeout": flags.worker_timeout}
    if not flags.workers:
        budget = flags.memory_limit and _compute_memory_budget(flags.memory_limit)
        settings |= {"num_workers": flags.threads, "dfcm.memory-limit": budget}
    with dask.config.set({key: value for key, value in settings.items() if value}):
        yield


def _compute_memory_budget(limit: str) -> int:
    if parse_bytes(limit) < _MIN_MEMORY_LIMIT:
        raise InputError(
            f"--memory-limit {limit} is too low: Python and its libraries alone take up to "
            f"{memory.PROGRAM_BYTES // 10**6} MB. Allow {_MIN_MEMORY_LIMIT // 10**6}MB or more."
        )
    return int(parse_bytes(limit)) - memory.PROGRAM_BYTES


@contextlib.contextmanager
def connect_to_cluster(flags: ExecutionFlags) -> Iterator[None]:
    address = flags.scheduler or os.environ.get("DASK_SCHEDULER_ADDRESS")
    with contextlib.ExitStack() as stack:
        if flags.workers or flags.cluster_config:
            from dfcm.cli import cluster_config

            stack.enter_context(
                cluster_config.start_cluster(flags.cluster_config)
                if flags.cluster_config
                else cluster_config.start_local_cluster(
                    flags.workers, flags.threads, flags.memory_limit
                )
            )
        elif address:
            stack.enter_context(_create_client(address))
        yield


def _create_client(address: str) -> Any:
    from distributed import Client

    from dfcm.dataflow import tls

    tls.install_error_isolation()
    try:
        return Client(address, timeout=min(memory.get_worker_timeout(), 30))
    except ValueError as error:
        raise InputError(
            f"{address!r} is not a scheduler's address such as tcp://host:8786: {error}."
        ) from None
    except (OSError, RuntimeError, TypeError) as error:
        raise ClusterError(
            f"No scheduler answers at {address} ({error}). Check the address."
        ) from None
