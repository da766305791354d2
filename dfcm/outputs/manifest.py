"""Compare an output's files with its manifests: which dfcm wrote, and which have changed since.

An entry is a top-level name in the output directory. A dataset is an entry that is a directory.
"""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import NamedTuple, Self

import numcodecs
import pyarrow as pa
import pyarrow.parquet as pq

from dfcm.errors import OutputExistsError
from dfcm.outputs.registry import find_output_format, get_output_format, is_dataset
from dfcm.outputs.schemas import CommitIntent, CommitMarker
from dfcm.scoring.scorer import OPTIONAL_FIELDS
from dfcm.storage.checksums import compute_checksum, get_recorded_size
from dfcm.storage.job_record import is_blank, is_dfcm_file, read_record
from dfcm.storage.location import Location, map_in_threads

PartialManifest = Mapping[str, str | None]  # relative path: checksum, or None if none is recorded

_RESULT_ARRAYS = {"label", "membership", "typicality", "top_cluster"}
_CSV_COLUMNS = {b"label", b"cluster", b"k"}  # every CSV file that dfcm writes has one of these
_MAGIC_NUMBERS = {
    ".tif": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    ".nc": (b"\x89HDF", b"CDF"),
    ".nii": (b"\x5c\x01\0\0", b"\x1c\x02\0\0"),  # the header's size in NIfTI-1 and NIfTI-2
    ".nii.gz": (b"\x1f\x8b",),
}
_ZSTD_MAGIC_NUMBER = b"\x28\xb5\x2f\xfd"


class FileChange(Enum):
    DAMAGED = auto()  # it no longer parses, so a rerun replaces it
    SHORTENED = auto()  # truncated if it is a prefix of its replacement, and otherwise edited
    EDITED = auto()  # only `overwrite` replaces it
    FOREIGN = auto()  # not the type of file that dfcm wrote, so it is never replaced


class StoredMarker(NamedTuple):
    path: str
    record: CommitMarker
    files: PartialManifest  # includes `path`; all are relative to the output directory


def read_markers(directory: Location, entries: list[str], marker_path: str) -> list[StoredMarker]:
    """The directory's commit marker, then those of the datasets in `entries` or in its manifest."""
    markers = []
    if "/" not in marker_path and (record := read_record(directory / marker_path, CommitMarker)):
        files: PartialManifest = record.files
        if record.format_version == 1:
            files = _infer_summary_manifest(directory, record.entries)
        markers.append(StoredMarker(marker_path, record, {**files, marker_path: None}))
        entries = [*entries, *record.entries, *get_entry_names(files)]
    for name in filter(is_dataset, get_entry_names(entries)):
        if marker := _read_dataset_marker(directory / name, name):
            markers.append(marker)
    return markers


def _read_dataset_marker(dataset: Location, name: str) -> StoredMarker | None:
    for marker_path in filter(
        None, (get_output_format(name).marker_path, get_output_format(name).index_path)
    ):
        if (record := read_record(dataset / marker_path, CommitMarker)) is None:
            continue
        if record.format_version == 1:
            files: PartialManifest = dict.fromkeys(_infer_dataset_paths(dataset, name))
        elif not (files := record.files):
            continue
        files = {f"{name}/{p}": checksum for p, checksum in {**files, marker_path: None}.items()}
        return StoredMarker(f"{name}/{marker_path}", record, files)
    return None


def get_entry_names(paths: Iterable[str]) -> list[str]:
    """The distinct first components of `paths`, without any that could escape the directory."""
    names = dict.fromkeys(path.partition("/")[0] for path in paths)
    return [name for name in names if name not in ("", ".", "..") and "\\" not in name]


def get_parent_directories(paths: Iterable[str]) -> set[str]:
    parents = {path.rpartition("/")[0] for path in paths}
    return parents | {str(ancestor) for path in parents for ancestor in PurePosixPath(path).parents}


@dataclass(frozen=True)
class ExistingFiles:
    """The files in an output's entries: those that dfcm may replace, and foreign ones."""

    directory: Location
    owned: dict[str, list[str | None]]  # path: its checksum in each manifest that lists it
    foreign: set[str]
    changed_entries: Mapping[str, FileChange]  # the owned single files that match no checksum

    @classmethod
    def from_directory(
        cls, directory: Location, entries: list[str], manifests: list[PartialManifest]
    ) -> Self:
        """Raises if one of `entries` is foreign. An owned dataset may contain foreign files."""
        owned, foreign, changed_entries = {}, set(), {}
        listed_entries = get_entry_names(itertools.chain(*manifests))
        for name in get_entry_names([*entries, *listed_entries]):
            for path in _list_entry_paths(directory / name, name):
                checksums = [files[path] for files in manifests if path in files]
                # A dataset's files are matched by path only; `find_changes` reads them.
                change = _classify_entry(directory / name, checksums) if path == name else None
                is_edited = change in (FileChange.SHORTENED, FileChange.EDITED)
                is_foreign = change is FileChange.FOREIGN or (is_edited and name not in entries)
                if checksums and not is_foreign:
                    owned[path] = checksums
                    if change is not None:
                        changed_entries[path] = change
                elif name not in entries or (path != name and name in listed_entries):
                    foreign.add(path)
                else:
                    raise _create_collision_error(directory / name, has_changed=bool(checksums))
        return cls(directory, owned, foreign, changed_entries)

    def find_changes(self) -> dict[str, FileChange]:
        """The owned files that match no recorded checksum. Reads every dataset."""
        paths = [path for path in self.owned if "/" in path]
        changes = zip(paths, map_in_threads(self._find_dataset_change, paths), strict=True)
        return dict(self.changed_entries) | {path: change for path, change in changes if change}

    def _find_dataset_change(self, path: str) -> FileChange | None:
        checksums, file = list(filter(None, self.owned[path])), self.directory / path
        if not checksums or compute_checksum(file) in checksums:
            return None
        name, _, inner_path = path.partition("/")
        is_marker = inner_path == get_output_format(name).marker_path
        is_edited = not (is_marker or is_blank(file)) and _is_edited_dataset_file(file, inner_path)
        return FileChange.EDITED if is_edited else FileChange.DAMAGED

    def require_no_collision(self, new_paths: Iterable[str]) -> None:
        """Raise if writing `new_paths` would replace a foreign file or one of its directories."""
        collisions = {*new_paths, *get_parent_directories(new_paths)} & self.foreign
        if collisions := collisions | (get_parent_directories(self.foreign) & set(new_paths)):
            raise _create_collision_error(self.directory / min(collisions))


def _list_entry_paths(entry: Location, name: str) -> list[str]:
    if is_dataset(name) and entry.is_directory():
        return [f"{name}/{path}" for path in entry.list_sizes()]
    return [name] if entry.exists() else []


def _create_collision_error(file: Location, has_changed: bool = False) -> OutputExistsError:
    problem = "exists and is not a finished dfcm output"
    return OutputExistsError(
        f"{file} {'has changed since dfcm wrote it' if has_changed else problem}, so even "
        "--overwrite does not replace it. Remove it yourself, or write somewhere else."
    )


def _classify_entry(file: Location, checksums: list[str | None]) -> FileChange | None:
    """For a single-file entry. None if it is unchanged, or if a manifest has no checksum for it."""
    if not checksums or file.is_directory():
        return FileChange.FOREIGN
    if None in checksums or compute_checksum(file) in checksums:
        return None
    if is_blank(file):
        return FileChange.DAMAGED
    is_shorter = file.fs.size(file.path) < max(map(get_recorded_size, filter(None, checksums)))
    if file.name.endswith(".json"):
        content = file.read() or b""
        is_parsable = _parse_json(content) is not None
        if is_dfcm_file(file, "model") or b'"dfcm model"' in content:
            return FileChange.EDITED if is_parsable else FileChange.DAMAGED
        is_truncated = content.startswith(b"{") and not is_parsable
        return FileChange.SHORTENED if is_truncated else FileChange.FOREIGN
    if file.name.endswith(".html"):
        content = (file.read() or b"").lower()
        is_truncated = is_shorter and b"</html>" not in content
        if is_dfcm_file(file, "report") or b"written by dfcm" in content:
            return FileChange.DAMAGED if is_truncated else FileChange.EDITED
        return FileChange.SHORTENED if is_truncated and content[:1] == b"<" else FileChange.FOREIGN
    file_format, prefix = find_output_format(file.name), file.read(1 << 20) or b""
    if file_format is not None and file_format.suffix == ".csv":
        return _classify_csv(file, prefix, is_shorter)
    if not prefix.startswith(_MAGIC_NUMBERS.get(file_format.suffix, ()) if file_format else ()):
        return FileChange.FOREIGN
    return FileChange.SHORTENED if is_shorter else FileChange.EDITED


def _classify_csv(file: Location, prefix: bytes, is_shorter: bool) -> FileChange:
    header, newline, _ = prefix.removeprefix(b"\xef\xbb\xbf").partition(b"\n")
    columns = {column.strip(b'"\r ') for column in header.replace(b";", b",").split(b",")}
    is_partial_header = not newline and header.startswith(b'"')
    if not columns & _CSV_COLUMNS and not is_partial_header:
        return FileChange.FOREIGN
    # A file that ends with a complete row still parses: the user may have deleted the other rows.
    ends_with_newline = file.fs.cat_file(file.path, start=file.fs.size(file.path) - 1) == b"\n"
    return FileChange.SHORTENED if is_shorter and not ends_with_newline else FileChange.EDITED


def _is_edited_dataset_file(file: Location, inner_path: str) -> bool:
    """For a changed file in a parquet or zarr dataset: True if it is edited, False if damaged."""
    if inner_path.endswith(".parquet"):
        return is_readable_parquet(file)
    if not inner_path.endswith("zarr.json"):
        return _is_readable_chunk(file.read() or b"", array_name=inner_path.partition("/")[0])
    match metadata := _parse_json(file.read() or b""):
        case {"attributes": dict(attributes)} if inner_path == "zarr.json":
            # Only user attributes count. A repair rebuilds the group's consolidated metadata.
            return not attributes.keys() <= {"dfcm"}
    return metadata is not None


def is_prefix(file: Location, replacement: Location) -> bool:
    with file.open() as old, replacement.open() as new:
        return all(chunk == new.read(len(chunk)) for chunk in iter(lambda: old.read(1 << 20), b""))


def _parse_json(content: bytes) -> object:
    try:
        return json.loads(content)
    except ValueError:
        return None


def is_readable_parquet(file: Location) -> bool:
    with file.open() as stream:
        try:
            reader = pq.ParquetFile(
                stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
            )
            for _ in reader.iter_batches():
                pass
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # an I/O error does not show that the file is damaged
                raise
            return False
    return True


def _is_readable_chunk(content: bytes, array_name: str) -> bool:
    """Results end with a CRC32C, and coordinates are zstd frames. Other codecs count as valid."""
    is_zstd = content.startswith(_ZSTD_MAGIC_NUMBER)
    if not is_zstd and array_name not in (*_RESULT_ARRAYS, *OPTIONAL_FIELDS):
        return True
    try:
        numcodecs.get_codec({"id": "zstd" if is_zstd else "crc32c"}).decode(content)
    except RuntimeError, ValueError:
        return False
    return True


# Format version 1 recorded only entry names, so its manifests are inferred from the files.


def infer_intent_manifest(directory: Location, intent: CommitIntent) -> dict[str, None]:
    """The files that an interrupted commit may have left in `directory`."""
    entries = [*intent.old_entries, *intent.new_entries]
    datasets = [name for name in entries if name.lower().endswith((".parquet", ".zarr"))]
    files = {
        f"{n}/{path}": None for n in datasets for path in _infer_dataset_paths(directory / n, n)
    }
    return files | _infer_summary_manifest(directory, entries)


def _infer_summary_manifest(directory: Location, entries: list[str]) -> dict[str, None]:
    """A fit's single-file `entries` whose content is still of the type that the name implies."""
    checks = {
        "model.json": lambda file: is_dfcm_file(file, "model"),
        "report.html": lambda file: is_dfcm_file(file, "report"),
        "indices.csv": lambda file: file.read(14) == b"k,m,objective,",
        "_SUCCESS": lambda file: read_record(file, CommitMarker),
    }
    names = (name for name in entries if name in checks and not (directory / name).is_directory())
    return {name: None for name in names if checks[name](directory / name)}


def _infer_dataset_paths(dataset: Location, name: str) -> list[str]:
    if name.lower().endswith(".parquet"):
        pattern = r"part-[0-9]{5,}\.parquet|_SUCCESS"
    else:
        arrays = "|".join(map(re.escape, _infer_array_names(dataset)))
        pattern = rf"zarr\.json|({arrays})/(zarr\.json|c(/[0-9]+)*)"
    return [path for path in dataset.list_sizes() if re.fullmatch(pattern, path)]


def _infer_array_names(group: Location) -> set[str]:
    """The results and their coordinates, but no array that the user added later."""
    try:
        metadata = json.loads((group / "membership/zarr.json").read() or "")
        coordinates = metadata["attributes"].get("coordinates", "").split()
        return _RESULT_ARRAYS | {*metadata["dimension_names"], *coordinates}
    except ValueError, KeyError, TypeError, AttributeError:
        return _RESULT_ARRAYS
