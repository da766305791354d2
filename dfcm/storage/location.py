"""`Location`: a literal path or URL on a local disk, an object store or a web server.

fsspec's `rm`, `cat`, `copy` and `get` expand globs, so only their single-file forms are called.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dfcm.errors import InputError, InputNotFoundError, redact_urls
from dfcm.storage import local_files

# path: (size, version), where the version changes with the content. Digests hash its repr.
FileVersions = dict[str, tuple[int, str]]

_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "created")
# Protocols that cache listings. Others, such as sftp, pass unknown options on to their clients.
_CACHING_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "adl", "oss", "oci", "ftp"}
_MAX_PART_COUNT = 10_000  # of an S3 multipart upload
_DEFAULT_PART_SIZE = 50 << 20  # s3fs's
# With parts of uploaded_size / 1500, an upload reaches 5 TiB within `_MAX_PART_COUNT` parts.
_PART_GROWTH_DIVISOR = 1500


@dataclass(frozen=True, repr=False)
class Location:
    fs: Any  # an fsspec file system
    path: str  # absolute, so that it means the same on every worker
    archive_url: str = ""  # the rest of a chained URL, redacted

    @classmethod
    def from_path(cls, target: Any, storage_options: dict[str, Any] | None = None) -> Location:
        """`target` is a path, a URL or a `Location`."""
        if isinstance(target, Location):
            return target
        url = os.fspath(target)
        if not url:
            raise InputError("The path is empty. Name a file or a directory.")
        if "://" not in url:
            return cls(LocalFileSystem(), Path(os.path.abspath(os.path.expanduser(url))).as_posix())
        if re.search(r"(^|::)s3a?://[^/]*:.*@", url):
            raise InputError(
                f"{redact_urls(url)} holds credentials. Put them in the environment or in "
                "storage_options instead."
            )
        try:
            if re.match("https?://", url, re.IGNORECASE):
                from dfcm.storage import http

                return WebLocation(*http.url_to_fs(url, storage_options or {}))
            fs, path = fsspec.url_to_fs(url, **_disable_listing_caches(url, storage_options or {}))
        except FileNotFoundError as error:  # the archive of a chained URL
            raise InputNotFoundError(f"{redact_urls(str(error))}. Check the path.") from None
        except (ImportError, ValueError) as error:
            extra = "s3" if url.startswith("s3") else "http" if url.startswith("http") else ""
            remedy = f' Run: pip install ".[{extra}]" in a clone of dfcm.' if extra else ""
            raise InputError(redact_urls(f"Cannot open {url}: {error}.") + remedy) from None
        member_url, _, archive_url = url.partition("::")
        archive_url = redact_urls(archive_url) if "://" in member_url else ""
        return cls(fs, path.rstrip("/") or "/", archive_url)

    def __repr__(self) -> str:
        if self.is_local:
            return self.path
        url = redact_urls(self.fs.unstrip_protocol(self.path))
        return f"{url}::{self.archive_url}" if self.archive_url else url

    def __truediv__(self, name: str) -> Self:
        return self.with_path(f"{self.path.rstrip('/')}/{name}")

    def with_path(self, path: str) -> Self:
        return replace(self, path=path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_web(self) -> bool:
        return isinstance(self, WebLocation)

    @property
    def name(self) -> str:
        return PurePosixPath(redact_urls(self.path)).name

    @property
    def parent(self) -> Self:
        if self.is_local:
            return self.with_path(Path(self.path).parent.as_posix())
        return self.with_path(
            self.path.rpartition("/")[0] or ("/" if self.path.startswith("/") else "")
        )

    def resolve_symlinks(self) -> Self:
        return (
            self.with_path(Path(os.path.realpath(self.path)).as_posix()) if self.is_local else self
        )

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def is_directory(self) -> bool:
        return bool(self.fs.isdir(self.path))

    def list_names(self) -> list[str]:
        """The names of this directory's entries; empty if it is not a directory."""
        if not self.is_directory():
            return []
        paths = (path.rstrip("/") for path in self.fs.ls(self.path, detail=False))
        # An object store's console creates a directory as an empty object with the same path.
        return [path.rpartition("/")[2] for path in paths if path != self.path]

    def list_files(self) -> FileVersions:
        """The size and version of every file at or below this path, by absolute path."""
        # Format version 1 used only the part of a version before the "|".
        if not self.is_local:
            return {
                path: (info["size"], f"{list(map(info.get, _VERSION_KEYS))}|{info.get('CRC')}")
                for path, info in self.fs.find(self.path, detail=True).items()
                if not path.endswith("/")
            }
        # A program can reset a file's mtime after rewriting it, but not its ctime.
        stats = ((path, os.stat(path)) for path in local_files.walk_files(self.path))
        return {path: (s.st_size, f"{s.st_mtime_ns}|{s.st_ctime_ns}") for path, s in stats}

    def list_sizes(self) -> dict[str, int]:
        """The size of every file and symlink below this directory, by relative path."""
        if not self.is_local:
            sizes = {
                path: size for path, (size, _) in self.list_files().items() if path != self.path
            }
        else:
            entries = local_files.scan_tree(self.path) if self.is_directory() else ()
            sizes = {
                Path(e.path).as_posix(): e.stat(follow_symlinks=False).st_size for e in entries
            }
        return {path.removeprefix(self.path).lstrip("/"): size for path, size in sizes.items()}

    def contains(self, other: Location) -> bool:
        """True if `other` is this location or lies below it, after resolving symlinks."""
        other_path = PurePosixPath(other.resolve_symlinks().path)
        is_inside = other_path.is_relative_to(self.resolve_symlinks().path)
        is_same_fs = (self.fs.protocol, self.archive_url) == (other.fs.protocol, other.archive_url)
        return is_inside and is_same_fs

    def overlaps(self, other: Location) -> bool:
        return self.contains(other) or other.contains(self)

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Open the file for sequential reading."""
        return self.fs.open(self.path, "rb", block_size=8 << 20)

    def download_to(self, local_path: str) -> None:
        with self.open() as stream, open(local_path, "wb") as copy:
            shutil.copyfileobj(stream, copy, 8 << 20)

    def read(self, max_bytes: int | None = None) -> bytes | None:
        """None if the file does not exist."""
        try:
            if max_bytes is None:
                return bytes(self.fs.cat_file(self.path))
            with self.open() as file:
                return file.read(max_bytes)
        except FileNotFoundError, NotADirectoryError:
            return None

    def write(self, content: bytes, durable: bool = True) -> None:
        """Create or replace the file atomically. With `durable`, fsync a local file first."""
        if not self.is_local:
            self.fs.pipe_file(self.path, content)
            return
        with local_files.open_atomic(self.path, durable) as file:
            file.write(content)

    def remove(self) -> None:
        """Delete the file, or the directory recursively. Symlinks are not followed."""
        if self.is_local:
            local_files.remove_path(self.path)
        else:
            map_in_threads(self.fs.rm_file, self.list_files())

    def check_reachability(self) -> str | None:
        """On a worker: the message that says why it cannot access this location, or None."""
        try:
            if self.exists():
                return None
        except (OSError, ImportError) as error:
            return f"cannot reach {self}: {redact_urls(str(error))}."
        return (
            f"cannot see {self}. Put it on storage that all workers share, or on an object store."
        )


class WebLocation(Location):
    """A file on a web server, which may support neither directory listings nor range requests."""

    def exists(self) -> bool:
        try:
            return bool(self.list_files())
        except PermissionError:  # a server that forbids listing returns 403 for a missing file
            return False

    def is_directory(self) -> bool:
        return False

    def list_files(self) -> FileVersions:
        """Only this file, with size 0 if the server does not report one."""
        if (info := self.fs.stat_file(self.path, str(self))) is None:
            return {}
        # Without an ETag, only the query distinguishes the files that one path may serve.
        version = info.get("ETag") or f"{info.get('Last-Modified')} {compute_digest(self.fs.query)}"
        return {self.path: (info["size"] or 0, version)}

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return self.fs.open_stream(self.path, str(self))

    def read(self, max_bytes: int | None = None) -> bytes | None:
        content = b""
        try:
            with self.open() as stream:
                if max_bytes is None:
                    return stream.read()
                while len(content) < max_bytes and (chunk := stream.read(max_bytes - len(content))):
                    content += chunk
        except FileNotFoundError:
            return None
        return content

    def write(self, content: bytes, durable: bool = True) -> NoReturn:
        raise InputError(f"{self} is on a web server. Write to a disk or an object store.")


def _disable_listing_caches(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """For each protocol of a chained URL. A cached listing would hide later changes to files."""
    protocols = {link.partition("://")[0] for link in url.split("::")} & _CACHING_PROTOCOLS
    return options | {
        protocol: {"use_listings_cache": False} | options.get(protocol, {})
        for protocol in protocols
    }


def _is_s3(location: Location) -> bool:
    return "s3a" in location.fs.protocol


def grow_part_size(stream: Any, uploaded_size: int) -> None:
    """For an upload of unknown size. `fixed_upload_size` is for stores that need equal parts."""
    if not getattr(stream.fs, "fixed_upload_size", True):
        stream.blocksize = max(stream.blocksize, uploaded_size // _PART_GROWTH_DIVISOR)


def copy_object(source: Location, target: Location, size: int) -> None:
    part_size = -(-size // _MAX_PART_COUNT)
    options = {"block": part_size} if _is_s3(source) and part_size > _DEFAULT_PART_SIZE else {}
    source.fs.cp_file(source.path, target.path, **options)


def list_etags(location: Location) -> dict[str, str]:
    """The ETag of each object at or below `location`; empty unless it is on S3."""
    listing = location.fs.find(location.path, detail=True) if _is_s3(location) else {}
    return {path: info["ETag"] for path, info in listing.items() if "ETag" in info}


def delete_object(file: Location, expected_etag: str | None = None) -> None:
    """With `expected_etag`, raise `OSError` if another writer has replaced the object."""
    with contextlib.suppress(FileNotFoundError):
        if expected_etag is not None:
            bucket, _, key = file.path.partition("/")
            try:
                file.fs.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=expected_etag)
                return
            except OSError as error:
                if error.errno != errno.ENOSYS:  # some S3-compatible stores lack If-Match
                    raise
        file.fs.rm_file(file.path)


def compute_fingerprint(files: FileVersions) -> str:
    """Two digests of `files`, joined by "-". The first is format version 1's fingerprint."""
    items = sorted(files.items())
    version_1_items = [(path, (size, version.partition("|")[0])) for path, (size, version) in items]
    return f"{compute_digest(version_1_items)}-{compute_digest(items)}"


def compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For I/O-bound calls. Thousands are submitted in batches, since a future costs as much."""
    if len(pending := list(items)) <= 1:
        return list(map(function, pending))
    batches = itertools.batched(pending, len(pending) // 512 + 1, strict=False)
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda batch: [function(item) for item in batch], batches)
        return list(itertools.chain.from_iterable(results))
