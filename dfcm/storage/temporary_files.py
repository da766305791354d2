"""Temporary local copies of inputs that cannot be read in blocks at their own location.

Each process has one private directory. It is removed only at exit, since lazy results may use it.
"""

import atexit
import contextlib
import functools
import os
import shutil
import socket
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

import dask.config
import psutil

from dfcm.storage.location import Location, compute_digest

_OWNER_FILE = "dfcm-owner"
_MAX_AGE_SECONDS = 30 * 24 * 3600  # of a directory whose process is on another host or container

_directories: dict[Hashable, Location] = {}
_build_locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
_process_directory_lock = threading.Lock()


def get_or_build_directory(key: Hashable, build: Callable[[Location], object]) -> Location:
    """A directory that `build` fills once for each `key`, which should hold the files' versions."""
    key = (parent := get_process_directory(), key)
    with _build_locks[key]:
        if key not in _directories or not _directories[key].exists():
            directory = Location.from_path(tempfile.mkdtemp(dir=parent))
            try:
                build(directory)
            except BaseException:
                directory.remove()
                raise
            _directories[key] = directory
        return _directories[key]


def ensure_local_file(file: Location) -> Location:
    """`file` if it is local, and otherwise a cached download of it."""
    if file.is_local:
        return file
    key = ("copy", file, *file.list_files().items())
    return (
        get_or_build_directory(
            key, lambda directory: file.download_to((directory / file.name).path)
        )
        / file.name
    )


def get_process_directory() -> Path:
    parent = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    with _process_directory_lock:  # `functools.cache` lets concurrent first calls both run
        if not _create_process_directory(parent, os.getpid()).exists():  # a tmp cleaner removed it
            _create_process_directory.cache_clear()
        return _create_process_directory(parent, os.getpid())


@functools.cache
def _create_process_directory(parent: str, pid: int) -> Path:
    """Also removes the directories that killed processes left in `parent`."""
    os.makedirs(parent, exist_ok=True)
    for owner_file in Path(parent).glob(f"dfcm-*/{_OWNER_FILE}"):
        with contextlib.suppress(OSError, ValueError):  # another user's, or in transition
            if _is_abandoned(owner_file):
                shutil.rmtree(owner_file.parent)
    directory = Path(tempfile.mkdtemp(prefix="dfcm-", dir=parent)).absolute()
    (directory / _OWNER_FILE).write_text(f"{_get_pid_namespace_id()} {pid} end")
    atexit.register(_remove_at_exit, directory, pid)
    return directory


def _remove_at_exit(directory: Path, pid: int) -> None:
    if os.getpid() == pid:  # not in a forked child
        shutil.rmtree(directory, ignore_errors=True)


def _get_pid_namespace_id() -> str:
    """Equal for processes that can see each other's pids: same host, and same container."""
    namespace = Path("/proc/self/ns/pid")
    return compute_digest([socket.gethostname(), namespace.exists() and namespace.stat().st_ino])


def _is_abandoned(owner_file: Path) -> bool:
    namespace_id, pid, _ = owner_file.read_text().split()
    if namespace_id == _get_pid_namespace_id():
        return not psutil.pid_exists(int(pid))
    return time.time() - owner_file.stat().st_mtime > _MAX_AGE_SECONDS
