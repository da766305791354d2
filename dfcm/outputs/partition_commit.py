"""Replace one partition of a hive table whole, and never a file that dfcm did not write.

A local partition is exchanged with a staged directory in one rename. Elsewhere files are copied one
by one, while `_PENDING` replaces the commit marker and lists the old and new files as dfcm's.
"""

import contextlib
import os
import uuid
from dataclasses import dataclass
from typing import Self

from dfcm.errors import OutputExistsError, format_names
from dfcm.outputs.manifest import is_readable_parquet
from dfcm.outputs.replacement import fsync_files, get_permission_mask, move_file, try_rename
from dfcm.outputs.schemas import CommitIntent, CommitMarker
from dfcm.storage import local_files, location
from dfcm.storage.checksums import Manifest, compute_checksum, get_recorded_size
from dfcm.storage.job_record import encode_record, read_record, write_record
from dfcm.storage.location import Location, map_in_threads

MARKER, _INTENT, FILE_NAME = "_SUCCESS", "_PENDING", "part-{:05}.parquet"


@dataclass(frozen=True)
class ExistingPartition:
    """A partition's directory, which need not exist, and the files in it."""

    directory: Location
    owned: dict[str, list[str | None]]  # name: its checksum in each manifest that lists it
    foreign: set[str]

    @classmethod
    def from_directory(cls, directory: Location) -> Self:
        """Raises if the partition holds another program's data."""
        names, manifests = set(directory.list_names()), list[dict[str, str | None]]()
        if MARKER in names and (marker := read_record(directory / MARKER, CommitMarker)):
            manifests.append({**marker.files, MARKER: None})
        if _INTENT in names and (intent := read_record(directory / _INTENT, CommitIntent)):
            manifests += [*intent.manifests, {_INTENT: None}]
        owned = {n: found for n in names if (found := [m[n] for m in manifests if n in m])}
        foreign = names - owned.keys()
        collisions = [
            name
            for name in sorted(foreign)
            if name in (MARKER, _INTENT)
            or (name[0] not in "._" and (not manifests or name.endswith(".parquet") or "=" in name))
        ]
        if collisions or (directory.is_local and os.path.isfile(directory.path)):
            raise OutputExistsError(
                f"{directory / collisions[0] if collisions else directory} is not part of a "
                "partition that dfcm wrote, so even --overwrite does not replace it. Remove it "
                "yourself, or write somewhere else."
            )
        return cls(directory, owned, foreign)

    @property
    def is_committed(self) -> bool:
        return MARKER in self.owned and _INTENT not in self.owned

    def require_unedited(self) -> None:
        """A changed file that no longer parses is damaged, and may be replaced."""

        def is_edited(name: str) -> bool:
            file = self.directory / name
            return compute_checksum(file) not in self.owned[name] and is_readable_parquet(file)

        names = sorted(self.owned.keys() - {MARKER, _INTENT})
        if edited := [n for n, e in zip(names, map_in_threads(is_edited, names), strict=True) if e]:
            raise OutputExistsError(
                f"{self.directory} has changed since dfcm wrote it: {format_names(edited, 3)}. "
                "Pass --overwrite (overwrite=True) to discard the changes, or write elsewhere."
            )


class PartitionReplacement:
    """Replaces `old` by the `files` in `source`, or removes it if there are none.

    `staged` is an unused path, where a local partition is assembled and the old one ends up.
    """

    def __init__(
        self,
        old: ExistingPartition,
        source: Location,
        files: Manifest,
        staged: Location,
        marker: CommitMarker,
    ) -> None:
        names = list(map(FILE_NAME.format, range(len(files))))
        self._old, self._staged = old, staged
        self._sources = {new: source / name for new, name in zip(names, files, strict=True)}
        self._files = dict(zip(names, files.values(), strict=True))
        self._marker = CommitMarker(job=marker.job, summary=marker.summary, files=self._files)

    def prepare(self) -> list[str]:
        """Assemble a local partition. Returns the paths to fsync, from `staged`'s parent."""
        staged, directory = self._staged, self._old.directory
        if not (staged.is_local and self._files):
            return []
        os.makedirs(staged.path)
        for name, file in self._sources.items():
            os.rename(file.path, (staged / name).path)
        self._sources = {name: staged / name for name in self._files}
        with open((staged / MARKER).path, "wb") as stream:
            stream.write(encode_record(self._marker))
        names = [*self._files, MARKER]
        if self._old.owned:
            mask = get_permission_mask(directory, self._old.owned)
            for name in names:
                mask.restrict_path((staged / name).path)
        local_files.copy_permissions(directory.path, staged.path)
        return [f"{staged.name}/{name}" for name in names]

    def run(self) -> None:
        directory = self._old.directory
        is_movable = directory.is_local and not (
            self._old.foreign or os.path.islink(directory.path)
        )
        if not (is_movable and self._try_rename_directories()):
            self._replace_files()

    def _try_rename_directories(self) -> bool:
        staged, directory = self._staged, self._old.directory
        os.makedirs(directory.parent.path, exist_ok=True)
        if self._old.owned:
            if self._files and local_files.try_exchange_paths(staged.path, directory.path):
                return True
            os.makedirs(staged.parent.path, exist_ok=True)
            if not try_rename(directory, staged.parent / f"old-{staged.name}"):
                return False
        return not self._files or try_rename(staged, directory)

    def _replace_files(self) -> None:
        directory, old = self._old.directory, self._old.owned
        manifests = [{name: checksum} for name in old for checksum in dict.fromkeys(old[name])]
        manifests.append({**self._files, MARKER: None})
        intent = CommitIntent(job={"run": uuid.uuid4().hex}, manifests=manifests)
        write_record(directory / _INTENT, intent)
        self._remove_files({MARKER} & old.keys())

        def move_staged_file(name: str) -> None:
            move_file(self._sources[name], directory / name, get_recorded_size(self._files[name]))

        map_in_threads(move_staged_file, self._files)
        self._remove_files(old.keys() - {*self._files, MARKER, _INTENT})
        if read_record(directory / _INTENT, CommitIntent) != intent:
            self._abort_replacement(intent)
        if self._files:
            write_record(directory / MARKER, self._marker)
        self._remove_files({_INTENT})
        if directory.is_local and not self._files:
            with contextlib.suppress(OSError):  # it holds foreign files
                os.rmdir(directory.path)

    def _abort_replacement(self, intent: CommitIntent) -> None:
        """Without locks, two jobs' files may now be mixed, so no marker may vouch for them."""
        directory = self._old.directory
        if other := read_record(directory / _INTENT, CommitIntent):
            intent.manifests += other.manifests
        if marker := read_record(directory / MARKER, CommitMarker):
            intent.manifests.append(dict(marker.files))
        write_record(directory / _INTENT, intent)
        self._remove_files({MARKER})
        raise OutputExistsError(f"Another job wrote {directory} at the same time. Run one again.")

    def _remove_files(self, names: set[str]) -> None:
        map_in_threads(lambda name: location.delete_object(self._old.directory / name), names)
        fsync_files(self._old.directory, ["."])
