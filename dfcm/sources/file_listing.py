"""List an input's files, partitions and sidecars. Only this module expands glob patterns."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from glob import has_magic
from typing import TYPE_CHECKING, NamedTuple, Self

from dask.utils import natural_sort_key
from fsspec.utils import glob_translate

from dfcm.errors import InputError, InputNotFoundError, format_names, redact_urls
from dfcm.sources.options import ReadOptions
from dfcm.sources.partition_filter import Partition
from dfcm.storage.location import FileVersions, Location, compute_digest

if TYPE_CHECKING:
    from deltalake import DeltaTable

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# GDAL's sidecar suffixes: those appended to a raster's name, and those that replace its suffix.
_SIDECAR_SUFFIXES = (
    (".msk", ".aux.xml", ".hdr"),
    (".hdr", ".prj", ".tfw", ".tifw", ".tiffw", ".j2w", ".pgw", ".pngw", ".jgw", ".jpgw", ".wld"),
)
_TABLE_LOG_DIRECTORIES = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
# deltalake's names for s3fs's options and botocore's client_kwargs.
_DELTA_OPTION_NAMES = {
    "key": "AWS_ACCESS_KEY_ID",
    "secret": "AWS_SECRET_ACCESS_KEY",
    "token": "AWS_SESSION_TOKEN",
    "anon": "AWS_SKIP_SIGNATURE",
    "endpoint_url": "AWS_ENDPOINT_URL",
    "region_name": "AWS_REGION",
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
}


class DataFile(NamedTuple):
    location: Location
    partition: Partition


def _is_pattern(location: Location) -> bool:
    return has_magic(location.path) and not location.is_web and not location.exists()


def _expand_pattern(location: Location) -> list[Location]:
    if not _is_pattern(location):
        return [location]
    return [location.with_path(path) for path in location.fs.glob(location.path)]


def get_pattern_root(location: Location) -> Location:
    """Return the longest prefix of `location` that is not a glob pattern."""
    while _is_pattern(location):
        location = location.parent
    return location


def get_path_sort_key(path: str) -> list[list[str | int]]:
    """Return a key for natural order, which sorts part-2 before part-10."""
    return [natural_sort_key(component) for component in path.split("/")]


def sort_by_file_name(files: list[DataFile]) -> list[Location]:
    return sorted((file.location for file in files), key=lambda file: get_path_sort_key(file.name))


def list_possible_sidecars(file: Location) -> list[Location]:
    """Return every location at which GDAL looks for a sidecar of `file`, existing or not."""
    pairs = zip((file.path, os.path.splitext(file.path)[0]), _SIDECAR_SUFFIXES, strict=True)
    paths = [stem + case for stem, suffixes in pairs for s in suffixes for case in (s, s.upper())]
    return [file.with_path(path) for path in dict.fromkeys(paths)]


@dataclass(frozen=True, repr=False)
class InputOrigin:
    """The paths and patterns that name an input, and a filter on the paths of their files."""

    locations: Sequence[Location]
    file_filter: Callable[[str], bool] | None = None

    def __repr__(self) -> str:
        first, *others = self.locations
        return f"{first!r} and {len(others):,} more" if others else repr(first)

    def list_files(self) -> FileVersions:
        """List the files in the order of `locations`, and in natural order within each."""
        files = FileVersions()
        for location in self.locations:
            matches = _expand_pattern(location)
            listing = {path: info for match in matches for path, info in match.list_files().items()}
            files |= {path: listing[path] for path in sorted(listing, key=get_path_sort_key)}
        return {
            path: info
            for path, info in files.items()
            if not self.file_filter or self.file_filter(path)
        }

    def contains_location(self, other: Location) -> bool:
        return any(location.contains(other) for location in self.locations)

    def overlaps_location(self, other: Location) -> bool:
        """True if either contains the other, or a dataset at `other` would match a pattern."""
        output_paths = (other.path, f"{other.path}/part-0.parquet")
        return any(
            any(match.overlaps(other) for match in _expand_pattern(location))
            or (
                location.fs.protocol == other.fs.protocol
                and _is_pattern(location)
                and any(map(re.compile(glob_translate(location.path)).match, output_paths))
            )
            for location in self.locations
        )

    def require_same_digest(self, expected_digest: str) -> None:
        """Raise if the files have changed. A lazy result keeps only the digest of their listing."""
        if not (listing := self.list_files()):
            raise InputNotFoundError(f"{self} has vanished or cannot be seen from here.")
        if compute_digest(listing) != expected_digest:
            raise InputError(f"{self} has changed since it was opened. Open or fit it again.")


@dataclass(frozen=True, repr=False)
class InputFiles:
    """An origin and the listing of its files at the time that it was opened."""

    origin: InputOrigin
    files: FileVersions

    @classmethod
    def from_locations(cls, locations: Sequence[Location]) -> Self:
        first, files = locations[0], FileVersions()
        for location in locations:
            if location.fs != first.fs:
                raise InputError(f"{first} and {location} are on different stores. Use one.")
            if not (listing := InputOrigin([location]).list_files()):
                problem = "is empty" if location.exists() else "does not exist"
                problem = "matches no file" if _is_pattern(location) else problem
                raise InputNotFoundError(f"{location} {problem}. Check the path.")
            if duplicate := min(listing.keys() & files.keys(), default=None):
                raise InputError(
                    f"{location.with_path(duplicate)} is named twice. Name each file once."
                )
            files |= listing
        return cls(InputOrigin(tuple(locations)), files)

    @property
    def first_location(self) -> Location:
        """The origin's first location, which may be a directory or a pattern."""
        return self.origin.locations[0]

    @property
    def locations(self) -> list[Location]:
        """The location of each file."""
        return [self.first_location.with_path(path) for path in self.files]

    def filter_files(self, file_filter: Callable[[str], bool]) -> Self:
        """Keep the paths that pass a picklable filter. Changes to other files are then ignored."""
        files = {path: info for path, info in self.files.items() if file_filter(path)}
        return replace(self, origin=replace(self.origin, file_filter=file_filter), files=files)

    def require_unchanged(self) -> None:
        if (listing := self.origin.list_files()) != self.files:
            changed = sorted({path for path, _ in listing.items() ^ self.files.items()})
            raise InputError(
                f"{self.origin} changed while it was being read: {format_names(changed, 3)}. "
                "Results would mix two versions of the data. Run again once nothing is writing to "
                "it."
            )


def is_delta_table(inputs: InputFiles) -> bool:
    root, is_single = inputs.first_location, len(inputs.origin.locations) == 1
    return is_single and not root.is_web and (root / "_delta_log").is_directory()


def reject_transactional_table_files(inputs: InputFiles) -> None:
    """Raise if a pattern, parent or partition reaches files of a Delta, Hudi or Iceberg table."""
    first, roots = (
        inputs.first_location,
        {get_pattern_root(path).path for path in inputs.origin.locations},
    )
    if first.is_web or (len(inputs.files) == 1 and roots == set(inputs.files)):
        return
    # Strip the file name, the partitions and Iceberg's data directory to get the table's root.
    tail_pattern = r"(/data)?(/[^/]*=[^/]*)*/[^/]*$"
    directories = {re.sub(tail_pattern, "", path, count=1) for path in inputs.files}
    directories |= {f"{directory}/data" for directory in directories}
    for directory in map(first.with_path, sorted(directories)):
        for log, table_format in _TABLE_LOG_DIRECTORIES.items():
            names = (directory / log).list_names()
            if any(log != "metadata" or name.endswith(".metadata.json") for name in names):
                remedy = "Export a snapshot to plain parquet, or pass a frame read by its library."
                if log == "_delta_log":
                    remedy = "Name the table's own directory, and choose partitions with where=."
                raise InputError(
                    f"{directory} is {table_format} table, whose files include deleted and "
                    f"superseded rows. {remedy}"
                )


def _get_delta_storage_options(table: Location, options: ReadOptions) -> dict[str, str]:
    s3fs_options = {} if table.is_local else options.storage_options or {}
    pairs = [*(s3fs_options.get("client_kwargs") or {}).items(), *s3fs_options.items()]
    renamed = {_DELTA_OPTION_NAMES[k]: str(v) for k, v in pairs if k in _DELTA_OPTION_NAMES and v}
    is_http = renamed.get("AWS_ENDPOINT_URL", "").startswith("http:")
    return renamed | ({"AWS_ALLOW_HTTP": "true"} if is_http else {})


def open_delta_table(root: Location, options: ReadOptions) -> DeltaTable:
    from deltalake import DeltaTable

    return DeltaTable(repr(root), storage_options=_get_delta_storage_options(root, options))


@contextlib.contextmanager
def translate_delta_errors(root: Location) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except DeltaError as error:
        raise InputError(
            f"{root} is a Delta table that cannot be read ({redact_urls(str(error))}). Export a "
            "snapshot to plain parquet."
        ) from None
