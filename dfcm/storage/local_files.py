"""Atomic, durable and permission-preserving operations on a local file system."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Self

_GROUP_BITS, _OTHER_BITS = 0o070, 0o007
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's values


def walk_files(path: str) -> Iterator[str]:
    """Every file at or below `path`. fsspec would skip symlinked and unreadable directories."""
    if not os.path.isdir(path):
        if os.path.exists(path):
            yield path
        return
    for directory, _, names in os.walk(path, onerror=_raise_error, followlinks=True):
        directory = Path(directory).as_posix()
        yield from (f"{directory}/{name}" for name in names)


def _raise_error(error: OSError) -> None:
    raise error


def scan_tree(directory: str) -> Iterator[os.DirEntry[str]]:
    """Every file and symlink below `directory`. Symlinks are not followed."""
    for entry in list(os.scandir(directory)):
        yield from scan_tree(entry.path) if entry.is_dir(follow_symlinks=False) else [entry]


@contextlib.contextmanager
def open_atomic(path: str, durable: bool) -> Iterator[IO[bytes]]:
    """Yields a temporary file with the mode of `path`, and renames it to `path` on success."""
    temporary_path = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary_path.open("xb") as file:
            copy_permissions(path, str(temporary_path))
            yield file
            if durable:
                file.flush()
                _fsync_descriptor(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def start_writeback(file: IO[bytes]) -> None:
    """Start writing `file` to disk without blocking, so that a later fsync returns sooner."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fsync_path(path: str) -> None:
    """fsync a file or a directory."""
    is_directory = os.path.isdir(path)
    # Windows cannot open a directory, and some file systems cannot fsync one.
    with contextlib.suppress(OSError) if is_directory else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            _fsync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _fsync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # network file systems support only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def move_file(source: str, target: str) -> None:
    """Rename atomically. Across file systems, copy atomically and leave `source` in place."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with open(source, "rb") as stream, open_atomic(target, durable=True) as copy:
            shutil.copyfileobj(stream, copy)
        copy_permissions(source, target)


def try_exchange_paths(first: str, second: str) -> bool:
    """Swap two directories atomically. False unless on Linux, and on a file system that can."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return bool(libc.renameat2(*paths, _RENAME_EXCHANGE) == 0)


@contextlib.contextmanager
def lock_directory(path: str) -> Iterator[None]:
    """Create the directory, and wait for an exclusive lock on it where the system has one."""
    os.makedirs(path, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def remove_path(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)


class PermissionMask(NamedTuple):
    """An upper bound on the permissions of the group `group_id` and of other users."""

    allowed_bits: int = _GROUP_BITS | _OTHER_BITS
    group_id: int | None = None

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> Self:
        """The intersection. A directory without r-x for a class denies that class everything."""
        allowed_bits, group_ids = _GROUP_BITS | _OTHER_BITS, set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(path)
                group_ids.add(status.st_gid)
                mode = status.st_mode
                allowed_bits &= _get_listable_classes(mode) if stat.S_ISDIR(mode) else mode
        if len(group_ids) > 1:
            return cls(_intersect_group_and_other(allowed_bits))
        return cls(allowed_bits, min(group_ids, default=None))

    def restrict_path(self, path: str) -> None:
        """Clear the permission bits of `path` that exceed this mask."""
        status, allowed_bits = os.stat(path), self.allowed_bits
        if stat.S_ISDIR(status.st_mode):  # a class that may read the files may list and enter it
            allowed_bits = _get_listable_classes(allowed_bits | 0o011)
        if self.group_id not in (None, status.st_gid) and not _try_set_group(path, self.group_id):
            allowed_bits = _intersect_group_and_other(allowed_bits)
        if excess_bits := status.st_mode & (_GROUP_BITS | _OTHER_BITS) & ~allowed_bits:
            _set_mode(path, status.st_mode & ~excess_bits)


def copy_permissions(source: str, target: str) -> None:
    """Give `target` the group and mode of `source`, if that exists."""
    try:
        status = os.stat(source)
    except OSError:
        return
    has_group = os.stat(target).st_gid == status.st_gid or _try_set_group(target, status.st_gid)
    _set_mode(target, status.st_mode if has_group else _intersect_group_and_other(status.st_mode))


def _get_listable_classes(mode: int) -> int:
    """All bits of each class (group, other) that has both read and execute permission."""
    return sum(bits for bits in (_GROUP_BITS, _OTHER_BITS) if mode & bits & 0o055 == bits & 0o055)


def _intersect_group_and_other(mode: int) -> int:
    """The mode for a file of another group: each class gets only what both classes had."""
    shared_bits = mode >> 3 & mode & _OTHER_BITS
    return mode & ~(_GROUP_BITS | _OTHER_BITS) | shared_bits << 3 | shared_bits


def _try_set_group(path: str, group_id: int | None) -> bool:
    try:
        os.chown(path, -1, -1 if group_id is None else group_id)
    except OSError:  # the user is not a member of the group
        return False
    return True


def _set_mode(path: str, mode: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(path, stat.S_IMODE(mode))
