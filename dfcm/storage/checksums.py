"""Write files while recording their sizes and checksums in a manifest, and verify them."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Buffer, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal

import xxhash
from fsspec.spec import AbstractBufferedFile

from dfcm.storage import local_files, location, temporary_files
from dfcm.storage.location import Location, map_in_threads

Manifest = dict[str, str]  # relative path: checksum, in the form "SIZE XXH3"

# For a local file: fsync it, only start its writeback, or do neither.
SyncMode = Literal["wait", "begin", "never"]

_COPY_BUFFER_BYTES, _WRITEBACK_INTERVAL_BYTES = 1 << 20, 16 << 20


class _ChecksumStream(io.RawIOBase):
    """Computes the checksum of the bytes written to it, and forwards them to `file`."""

    def __init__(self, file: IO[bytes] | None = None, starts_writeback: bool = False) -> None:
        self._file, self._starts_writeback = file, starts_writeback
        self._size, self._hash = 0, xxhash.xxh3_64()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        self._hash.update(content)
        self._size += (size := memoryview(content).nbytes)
        if self._file is not None:
            self._file.write(content)
            if isinstance(self._file, AbstractBufferedFile):
                location.grow_part_size(self._file, self._size)
            if self._starts_writeback and self._size % _WRITEBACK_INTERVAL_BYTES < size:
                local_files.start_writeback(self._file)
        return size

    @property
    def checksum(self) -> str:
        return f"{self._size} {self._hash.hexdigest()}"


def compute_checksum(file: Location) -> str | None:
    """None if `file` does not exist."""
    checksum_stream = _ChecksumStream()
    try:
        with file.open() as stream:
            copy_stream(stream, checksum_stream)
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return None
    return checksum_stream.checksum


def copy_stream(source: IO[bytes], target: IO[bytes] | io.RawIOBase) -> None:
    shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)


def find_damaged_files(directory: Location, manifest: Manifest) -> list[str]:
    """The paths in `manifest` whose file is missing or has another checksum. Reads every file."""
    actual = map_in_threads(lambda path: compute_checksum(directory / path), manifest)
    return [p for p, checksum in zip(manifest, actual, strict=True) if checksum != manifest[p]]


def get_recorded_size(checksum: str) -> int:
    return int(checksum.partition(" ")[0])


def prefix_manifest(directory_name: str, manifest: Manifest) -> Manifest:
    """The manifest of a subdirectory, with paths relative to its parent."""
    return {f"{directory_name}/{path}": checksum for path, checksum in manifest.items()}


class ManifestWriter:
    """Creates files atomically in `directory`, and records their checksums in `manifest`."""

    def __init__(self, directory: Location, sync_mode: SyncMode = "begin") -> None:
        self.directory, self._sync_mode = directory, sync_mode if directory.is_local else "never"
        self.manifest: Manifest = {}

    @contextlib.contextmanager
    def create_file(self, name: str) -> Iterator[Any]:
        """Yields a write-only stream that cannot seek."""
        file = self.directory / name
        with (
            local_files.open_atomic(file.path, durable=self._sync_mode == "wait")
            if file.is_local
            else file.fs.open(file.path, "wb")
        ) as stream:
            yield (checksum_stream := _ChecksumStream(stream, self._sync_mode != "never"))
            if self._sync_mode == "begin":
                local_files.start_writeback(stream)
        self.manifest[name] = checksum_stream.checksum

    @contextlib.contextmanager
    def create_file_by_path(self, name: str) -> Iterator[str]:
        """Yields a local path to write to, for a library that must open the file itself."""
        if self.directory.is_local:
            file = self.directory / name
            file.remove()
            yield file.path
            self.manifest[name] = str(compute_checksum(file))
            return
        with tempfile.TemporaryDirectory(dir=temporary_files.get_process_directory()) as directory:
            yield str(temporary_path := Path(directory, name))
            with temporary_path.open("rb") as stream, self.create_file(name) as upload:
                copy_stream(stream, upload)

    def write_file(self, name: str, content: Any) -> None:
        with self.create_file(name) as stream:
            stream.write(content)

    def write_files(self, contents: Mapping[str, Buffer]) -> None:
        map_function = map if self.directory.is_local else map_in_threads
        list(map_function(lambda name: self.write_file(name, contents[name]), contents))
