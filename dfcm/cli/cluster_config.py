"""Read a cluster configuration file, and start its cluster with a per-run TLS key."""

import difflib
import importlib.util
import logging
import math
import os
import queue
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
import psutil
import yaml
from dask.system import CPU_COUNT
from dask.utils import parse_bytes, parse_timedelta
from distributed import Client, LocalCluster, Security
from distributed.deploy import ProcessInterface
from distributed.deploy.utils import nprocesses_nthreads

from dfcm.dataflow import memory, tls
from dfcm.errors import ClusterError, InputError, InputNotFoundError, format_names

# dask's HTTP servers have no authentication, and by default bind every interface.
_ANY_LOOPBACK_PORT = "127.0.0.1:0"
# dask logs a traceback for each failed task, which the driver reports anyway.
_LOG_LEVEL = logging.CRITICAL
# A terminal sends SIGINT to the workers too, but the driver must be the one to stop them.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
# A worker that lacks dfcm must still start, so that the driver can report the cause.
_OPTIONAL_TLS_PRELOAD = f"try: from {tls.__name__} import dask_setup\nexcept ImportError: pass"

log = logging.getLogger("dfcm")


class _SettingRule(NamedTuple):
    expected: str
    accepts: Callable[[Any], object]


def _create_pattern_check(pattern: str) -> Callable[[Any], object]:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value)


def _is_size(value: Any) -> bool:
    # Without a unit, dask would read 16 as sixteen bytes.
    return isinstance(value, str) and value[-1].isalpha() and parse_bytes(value) >= 1e6


def _is_duration(value: Any) -> bool:
    return type(value) in (int, float, str) and 0 <= parse_timedelta(value) < math.inf


_COUNT = _SettingRule("a whole number ≥ 1", lambda value: type(value) is int and value >= 1)
_BOOLEAN = _SettingRule("true or false", lambda value: isinstance(value, bool))
_SIZE = _SettingRule('a size of at least 1MB, with its unit, such as "16GiB"', _is_size)
_DURATION = _SettingRule('a number of seconds or a duration such as "30m"', _is_duration)
_TEXT = _SettingRule("text (put a number in quotes)", _create_pattern_check(r".+"))
_STRING_LIST = _SettingRule(
    "a list of strings",
    lambda value: isinstance(value, list) and all(isinstance(line, str) for line in value),
)
_WALLTIME = _SettingRule(
    'a SLURM time in quotes, such as "12:00:00" (without them, YAML reads that as 43200)',
    _create_pattern_check(r"(\d+-)?\d+(:\d+){0,2}|(?i:infinite|unlimited)"),
)

_RULES = {
    "local": {
        "workers": _COUNT,
        "threads": _COUNT,
        "memory_limit": _SIZE,
        "dashboard": _BOOLEAN,
        "worker_timeout": _DURATION,
    },
    # All but the first two are named as in dask_jobqueue.SLURMCluster.
    "slurm": {
        "jobs": _COUNT,
        "worker_timeout": _DURATION,
        "cores": _COUNT,
        "memory": _SIZE,
        "processes": _COUNT,
        "walltime": _WALLTIME,
        "queue": _TEXT,
        "account": _TEXT,
        "interface": _TEXT,
        "python": _TEXT,
        "local_directory": _TEXT,
        "log_directory": _TEXT,
        "shared_temp_directory": _TEXT,
        "job_script_prologue": _STRING_LIST,
        "job_extra_directives": _STRING_LIST,
        "job_directives_skip": _STRING_LIST,
    },
}


def read_settings(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the cluster type that the YAML file describes, and its validated settings."""
    document = _read_yaml_mapping(path)
    cluster_type = document.pop("cluster", None)
    if not isinstance(cluster_type, str) or cluster_type not in _RULES:
        raise InputError(
            f"{path} must say `cluster: local` or `cluster: slurm`; got {cluster_type!r}."
        )
    try:
        return cluster_type, _validate_settings(cluster_type, document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _validate_settings(cluster_type: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate every key and value, and return the `settings` that are not None."""
    rules = _RULES[cluster_type]
    for key, value in settings.items():
        if key not in rules:
            nearest = difflib.get_close_matches(str(key), rules, n=1)
            keys = format_names(rules, max_count=len(rules))
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Its keys are {keys}."
            raise InputError(f"A {cluster_type} cluster has no key {key!r}. {remedy}")
        if value is not None and not _satisfies_rule(rules[key], value):
            raise InputError(f"{key} must be {rules[key].expected}; got {value!r}.")
    values = {key: value for key, value in settings.items() if value is not None}
    if cluster_type == "slurm":
        if missing := [key for key in ("jobs", "cores", "memory") if key not in values]:
            raise InputError(f"A slurm cluster needs a value for {format_names(missing)}.")
        if values["cores"] % values.get("processes", 1):
            raise InputError(
                f"processes must divide cores; got {values['processes']} and {values['cores']}."
            )
    return values


def _satisfies_rule(rule: _SettingRule, value: object) -> bool:
    try:
        return bool(rule.accepts(value))
    except ValueError, LookupError, OverflowError:  # raised by dask's parsers
        return False


def _read_yaml_mapping(path: Path) -> dict[str, Any]:
    examples = "The repository's cluster_configs/ directory has examples."
    try:
        with path.open("rb") as file:
            documents = [doc for doc in yaml.safe_load_all(file) if doc is not None]
    except FileNotFoundError:
        raise InputNotFoundError(f"There is no cluster config at {path}. {examples}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a YAML file.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML. Correct this: {error}") from None
    if any(isinstance(document, dict) and "apiVersion" in document for document in documents):
        raise InputError(
            f"{path} is a Kubernetes manifest. Run it with `kubectl apply -f {path}`; "
            "--cluster-config starts local and SLURM clusters only."
        )
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one set of `key: value` lines. {examples}")
    return documents[0]


@contextmanager
def start_cluster(path: Path) -> Iterator[Client]:
    """Start the cluster of a YAML file and yield its default client. Workers may join later."""
    cluster_type, settings = read_settings(path)
    timeout = settings.pop("worker_timeout", None)
    if cluster_type == "slurm":
        cluster = _start_slurm_cluster(**settings)
    else:
        cluster = start_local_cluster(
            settings.get("workers"),
            settings.get("threads"),
            settings.get("memory_limit"),
            dashboard=settings.get("dashboard", False),
        )
    overrides = {} if timeout is None else {"dfcm.worker-timeout": timeout}
    with dask.config.set(overrides), cluster as client:
        yield client


@contextmanager
def start_local_cluster(
    workers: int | None, threads: int | None, memory_limit: str | None, dashboard: bool = False
) -> Iterator[Client]:
    """Start worker processes on loopback, and yield their default client.

    `threads` and `memory_limit` are per worker. `dashboard` serves the scheduler's HTTP pages,
    which every user of this machine can read.
    """
    _validate_settings(
        "local", {"workers": workers, "threads": threads, "memory_limit": memory_limit}
    )
    workers = workers or (max(CPU_COUNT // threads, 1) if threads else nprocesses_nthreads()[0])
    http_routes: dict[str, list[str]] = {"distributed.worker.http.routes": []}
    if not dashboard:
        http_routes["distributed.scheduler.http.routes"] = []
    elif importlib.util.find_spec("bokeh") is None:
        raise InputError(
            '`dashboard: true` needs bokeh. In a clone of dfcm, run `pip install ".[dashboard]"`.'
        )
    tls.install_error_isolation()  # for the client, the scheduler and the nannies
    with (
        dask.config.set(http_routes),
        LocalCluster(
            security=Security.temporary(),  # the workers receive the key through a pipe
            protocol="tls://",
            n_workers=workers,
            threads_per_worker=threads or max(CPU_COUNT // workers, 1),
            processes=True,
            host="127.0.0.1",  # the workers' HTTP servers follow it; the scheduler's does not
            dashboard_address=_ANY_LOOPBACK_PORT,
            scheduler_kwargs={"dashboard": dashboard},
            silence_logs=_LOG_LEVEL,
            preload=[_IGNORE_CTRL_C, tls.__name__],
            memory_limit=memory_limit or memory.get_machine_bytes() // workers,
        ) as cluster,
        Client(cluster) as client,
    ):
        if dashboard:
            log.info("Dashboard, with no authentication: %s", client.dashboard_link)
        yield client


@contextmanager
def _start_slurm_cluster(
    jobs: int, shared_temp_directory: str = "~", **options: Any
) -> Iterator[Client]:
    _require_slurm(options.get("interface"))
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob

    submission_errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    class ReportingJob(SLURMJob):
        """dask submits in the background, where a failure of sbatch would only be logged."""

        async def start(self) -> None:
            try:
                await super().start()
            except Exception as error:
                await ProcessInterface.start(self)  # the cluster asserts that jobs start
                submission_errors.put(error)
            else:
                submission_errors.put(None)

        async def close(self) -> None:
            await super().close()
            await ProcessInterface.close(self)  # the cluster asserts it; SLURMJob omits it

    options = {"processes": 1, "job_name": "dfcm-worker", "job_cls": ReportingJob, **options}
    if "log_directory" in options:
        options["log_directory"] = _create_directory("log_directory", options["log_directory"])
    # Compute nodes are shared, so disable the HTTP routes even on loopback.
    options["job_script_prologue"] = [
        *options.get("job_script_prologue", []),
        "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'",
        f"dfcm_preload={shlex.quote(_OPTIONAL_TLS_PRELOAD)}",
    ]
    worker_arguments = [
        "--no-dashboard",
        f"--dashboard-address={_ANY_LOOPBACK_PORT}",
        '--preload="$dfcm_preload"',
        '--preload-nanny="$dfcm_preload"',
    ]
    tls.install_error_isolation()  # for the client and the scheduler
    with (
        dask.config.set({"distributed.scheduler.http.routes": []}),
        _create_credentials(shared_temp_directory) as security,
        SLURMCluster(
            security=security,
            protocol="tls://",
            scheduler_options={"dashboard": False, "dashboard_address": _ANY_LOOPBACK_PORT},
            worker_extra_args=worker_arguments,
            silence_logs=_LOG_LEVEL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=jobs)
        for _ in range(jobs):
            if error := submission_errors.get():
                raise ClusterError(
                    "sbatch did not accept a worker job. Check that SLURM is up, and that it "
                    f"allows the config's queue, account and sizes.\n{str(error).strip()}"
                ) from error
        yield client


def _require_slurm(interface: str | None) -> None:
    if importlib.util.find_spec("dask_jobqueue") is None:
        raise InputError(
            "A SLURM cluster needs dask-jobqueue. In a clone of dfcm, run "
            '`pip install ".[jobqueue]"`.'
        )
    if interface and interface not in (interfaces := psutil.net_if_addrs()):
        raise InputError(f"interface must be one of {format_names(interfaces)}; got {interface!r}.")
    if shutil.which("sbatch") is None:
        raise ClusterError(
            "sbatch is not on the PATH. Run dfcm on a node that can submit SLURM jobs, or use a "
            "local cluster."
        )


def _create_directory(key: str, name: str) -> str:
    """Create a directory, and return an absolute path that is safe unquoted in the job script."""
    directory = os.path.abspath(os.path.expanduser(os.path.expandvars(name)))
    if shlex.quote(directory) != directory:
        raise InputError(
            f"Set {key} to a path with no spaces or metacharacters; got {directory!r}."
        )
    try:
        os.makedirs(directory, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {directory}: {error.strerror}. Set {key} to a directory that every "
            "node can write in."
        ) from None
    return directory


@contextmanager
def _create_credentials(shared_directory: str) -> Iterator[Security]:
    """Yield a new TLS key for one cluster, in private files that its workers can read."""
    # dask-jobqueue can write these itself, but leaves their removal to the garbage collector.
    parent = _create_directory("shared_temp_directory", shared_directory)
    generated = Security.temporary()
    with tempfile.TemporaryDirectory(prefix=".dfcm-tls-", dir=parent) as directory:
        key, cert = Path(directory, "key.pem"), Path(directory, "cert.pem")
        for file, text in ((key, generated.tls_worker_key), (cert, generated.tls_worker_cert)):
            file.touch(mode=0o600)
            file.write_text(text)
        roles = ("client", "scheduler", "worker")
        yield Security(
            require_encryption=True,
            tls_ca_file=str(cert),
            **{f"tls_{role}_key": str(key) for role in roles},
            **{f"tls_{role}_cert": str(cert) for role in roles},
        )
