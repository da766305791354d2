"""Move staged files into place, in an order that is safe against a kill or a power failure."""

import contextlib
import os
import pkgutil
from collections.abc import Collection, Iterable

from dfcm.outputs.manifest import ExistingFiles, get_entry_names, get_parent_directories
from dfcm.outputs.registry import get_output_format, is_dataset
from dfcm.storage import local_files, location
from dfcm.storage.checksums import Manifest, get_recorded_size
from dfcm.storage.local_files import PermissionMask, copy_permissions
from dfcm.storage.location import Location, map_in_threads


class Replacement:
    """Replaces the files in `existing.owned` by the `new_files` in `staging_directory`.

    No commit marker is in place until all files in its manifest are, and an old file stays until
    its replacement is in place. Symlinks and modes are preserved.

    An object store has no locks, so another job may take over meanwhile. That job deletes this
    one's staging directory, which stops its copies. Where the store has conditional deletes, this
    job deletes only the object versions that the constructor listed.
    """

    def __init__(
        self,
        staging_directory: Location,
        new_files: Manifest,
        existing: ExistingFiles,
        marker_path: str,
    ) -> None:
        self._staging_directory, self._new_files = staging_directory, new_files
        self._directory, self._marker_path = existing.directory, marker_path
        self._old_files, self._foreign_entries = existing.owned, get_entry_names(existing.foreign)
        # Symlinks are resolved now, and stay valid after the file that they point to is removed.
        names = get_entry_names([*self._old_files, *new_files])
        self._targets = {name: (self._directory / name).resolve_symlinks() for name in names}
        self._etags: dict[str, str] = {}
        for name in get_entry_names(self._old_files):
            self._etags |= location.list_etags(self._directory / name)

    def run(self) -> None:
        old_entries = get_entry_names(self._old_files)
        new_entries = get_entry_names(self._new_files)
        obsolete_entries = [name for name in old_entries if name not in new_entries]
        if self._directory.is_local:
            self._inherit_permissions(new_entries, obsolete_entries or old_entries)
        if self._marker_path in old_entries:
            self._remove_entry(self._marker_path)
        for name in new_entries:
            if name != self._marker_path:
                self._move_entry(name)
        for name in obsolete_entries:
            self._remove_entry(name)
        if self._marker_path in new_entries:
            self._move_entry(self._marker_path)
        for name in filter(is_dataset, set(new_entries) & set(self._foreign_entries)):
            if index_updater := get_output_format(name).index_updater:
                pkgutil.resolve_name(index_updater)(self._targets[name])

    def _inherit_permissions(self, new_entries: list[str], replaced_entries: list[str]) -> None:
        """An entry with a new name gets no permission that any of `replaced_entries` lacks."""
        replaced_paths = [
            p for name in replaced_entries for p in _select_paths(name, self._old_files)
        ]
        for name in new_entries if self._old_files else ():
            if old_paths := _select_paths(name, self._old_files):
                mask = get_permission_mask(self._directory, old_paths, skipped_entry=name)
            else:
                mask = get_permission_mask(self._directory, replaced_paths)
            new_paths = _select_paths(name, self._new_files)
            for path in {*new_paths, *get_parent_directories(new_paths)} - {"", "."}:
                mask.restrict_path((self._staging_directory / path).path)
        for name in new_entries:
            copy_permissions(self._targets[name].path, (self._staging_directory / name).path)

    def _remove_entry(self, name: str) -> None:
        target = self._targets[name]
        if not is_dataset(name):
            self._remove_file(target)
        elif not self._try_vacate_dataset(name):
            for group in reversed(_group_by_commit_order(name, self._old_files)):
                self._remove_files(target, group)
        _fsync_parent(target)

    def _move_entry(self, name: str) -> None:
        staged, target = self._staging_directory / name, self._targets[name]
        if not is_dataset(name):
            move_file(staged, target, get_recorded_size(self._new_files[name]))
        elif not (self._try_vacate_dataset(name) and try_rename(staged, target)):
            self._move_dataset_files(name)
        _fsync_parent(target)

    def _try_vacate_dataset(self, name: str) -> bool:
        """Rename an old local dataset into the staging directory, unless it has foreign files."""
        target = self._targets[name]
        if not target.is_local or name in self._foreign_entries:
            return False
        if not _select_paths(name, self._old_files):
            return True
        (backup := self._staging_directory / f"old-{name}").remove()
        return try_rename(target, backup)

    def _move_dataset_files(self, name: str) -> None:
        """The fallback where the dataset's directory cannot be renamed."""
        staged, target = self._staging_directory / name, self._targets[name]
        old_data, *old_markers = _group_by_commit_order(name, self._old_files)
        new_data, *new_markers = _group_by_commit_order(name, self._new_files)
        obsolete = set(old_data) - set(new_data)

        def move_staged_file(path: str) -> None:
            move_file(
                staged / path, target / path, get_recorded_size(self._new_files[f"{name}/{path}"])
            )

        for group in reversed(old_markers):
            self._remove_files(target, group)
        if target.is_local:  # where one path cannot be both a file and a directory
            conflicts, new_paths = get_parent_directories(new_data) & obsolete, set(new_data)
            conflicts |= {path for path in obsolete if get_parent_directories([path]) & new_paths}
            self._remove_files(target, conflicts)
            if not target.exists():
                os.makedirs(target.path)
                copy_permissions(staged.path, target.path)
        map_in_threads(move_staged_file, new_data)
        self._remove_files(target, obsolete)
        fsync_files(target, new_data)
        for group in new_markers:
            map_in_threads(move_staged_file, group)
            fsync_files(target, group)

    def _remove_files(self, dataset: Location, paths: Collection[str]) -> None:
        map_in_threads(lambda path: self._remove_file(dataset / path), paths)
        directories = get_parent_directories(paths) - {"", "."} if dataset.is_local else ()
        for directory in sorted(directories, reverse=True):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir((dataset / directory).path)

    def _remove_file(self, file: Location) -> None:
        if not file.is_local:
            location.delete_object(file, self._etags.get(file.path))
            return
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(file.path):
                os.unlink(file.path)


def restore_staged_entries(staging_directory: Location, existing: ExistingFiles) -> None:
    """Undo the moves of an interrupted commit, so that the rerun need not rewrite those entries."""
    names = set(get_entry_names(existing.owned)) - set(get_entry_names(existing.foreign))
    for name in names if staging_directory.is_local else ():
        entry = existing.directory / name
        if not (staging_directory / name).exists() and not os.path.islink(entry.path):
            try_rename(entry, staging_directory / name)


def fsync_files(directory: Location, paths: Iterable[str]) -> None:
    """fsync these files and their directories, concurrently so that they share a disk flush."""
    if directory.is_local:
        with_parents = {*(paths := set(paths)), *get_parent_directories(paths)} - {""}
        map_in_threads(
            lambda path: local_files.fsync_path(f"{directory.path}/{path}"), with_parents
        )


def get_permission_mask(
    directory: Location, paths: Collection[str], skipped_entry: str = ""
) -> PermissionMask:
    """The permissions common to these local files and their parents below `directory`."""
    paths = {*paths, *get_parent_directories(paths)} - {"", ".", skipped_entry}
    return PermissionMask.from_paths((directory / path).path for path in paths)


def _select_paths(entry_name: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.partition("/")[0] == entry_name]


def _group_by_commit_order(name: str, paths: Iterable[str]) -> list[list[str]]:
    """The relative paths in dataset `name`, in groups: the data, the marker, the index."""
    inner = [path.removeprefix(f"{name}/") for path in paths if path.startswith(f"{name}/")]
    last = [
        path
        for path in (get_output_format(name).marker_path, get_output_format(name).index_path)
        if path in inner
    ]
    return [[path for path in inner if path not in last], *([path] for path in last if path)]


def try_rename(source: Location, target: Location) -> bool:
    try:
        os.rename(source.path, target.path)
    except OSError:  # for example, across file systems
        return False
    return True


def move_file(staged: Location, target: Location, size: int) -> None:
    if staged.is_local:
        local_files.move_file(staged.path, target.path)
    else:
        location.copy_object(staged, target, size)


def _fsync_parent(entry: Location) -> None:
    """So that a power failure cannot reorder the renames and deletes."""
    if entry.is_local:
        local_files.fsync_path(entry.parent.path)
