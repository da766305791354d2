"""The commit protocol, which replaces an output atomically and never deletes a user's files.

1. `OutputTransaction.acquire` checks that the output may be replaced, and locks the work directory.
2. The job writes its files to the staging directory.
3. `OutputTransaction.commit` fsyncs them, repeats the checks, and records its intent in ready.json.
4. `Replacement` moves them into place. The commit marker, with the job and manifest, moves last.
"""

import contextlib
import logging
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

from dfcm.errors import OutputExistsError, format_names
from dfcm.outputs import manifest
from dfcm.outputs.manifest import (
    ExistingFiles,
    FileChange,
    PartialManifest,
    StoredMarker,
    get_entry_names,
    read_markers,
)
from dfcm.outputs.partitioned_table import PartitionedTable
from dfcm.outputs.registry import get_output_format, is_dataset
from dfcm.outputs.replacement import (
    Replacement,
    fsync_files,
    get_permission_mask,
    restore_staged_entries,
)
from dfcm.outputs.schemas import CommitIntent, CommitMarker, is_valid_summary
from dfcm.outputs.staging import (
    Accumulator,
    AccumulatorPair,
    LabelCountAccumulator,
    NamedAccumulator,
    stage_results,
)
from dfcm.outputs.workspace import Workspace
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.source import RowSource
from dfcm.storage import checksums, job_record, location
from dfcm.storage.checksums import Manifest, ManifestWriter
from dfcm.storage.job_record import MAX_ITER_KEY, Record, read_record, write_record
from dfcm.storage.location import Location

log = logging.getLogger("dfcm")


class OutputTransaction:
    """Writes the top-level `entries` of `directory`. `target` is the path that the user named."""

    def __init__(
        self,
        target: Location,
        directory: Location,
        entries: list[str],
        marker_path: str,
        work_directory: Location,
        job: Record,
    ) -> None:
        self.target, self.directory, self.marker_path = target, directory, marker_path
        self.entries = get_entry_names([*entries, marker_path])
        if "files" not in job:  # without an input fingerprint, it must equal no earlier job
            job = job | {"run": uuid.uuid4().hex}
        self.job = job_record.normalize_json(job)
        self.workspace = Workspace(work_directory, self.job, target)
        self.completed_marker: CommitMarker | None = (
            None  # set if this job's output exists and is intact
        )
        self.damaged_marker: CommitMarker | None = (
            None  # set if it exists, with missing or damaged files
        )
        self._markers: list[StoredMarker] = []
        self._overwrite = False

    @classmethod
    def from_directory(cls, directory: Location, entries: list[str], job: Record) -> Self:
        """Several entries, in a directory that may hold other files too."""
        return cls(directory, directory, entries, "_SUCCESS", directory / ".dfcm", job)

    @classmethod
    def from_single_entry(cls, target: Location, job: Record) -> Self:
        """One dataset, which holds its marker, or one file, with a hidden marker beside it."""
        name, inner_path = target.name, get_output_format(target.name).marker_path
        marker_path = f"{name}/{inner_path}" if inner_path else f".{name}.dfcm.json"
        real = target.resolve_symlinks()  # so that staging is on the same file system
        work_directory = real.parent / f".{real.name}.dfcm"
        return cls(target, target.parent, [name], marker_path, work_directory, job)

    @contextlib.contextmanager
    def acquire(self, source: RowSource, overwrite: bool) -> Iterator[None]:
        """Lock and claim the work directory. If `completed_marker` is set, the job is done."""
        self.workspace.require_writable(source, self.directory, self.entries)
        self._markers, self._overwrite = self._read_markers(), overwrite
        manifests = self._read_manifests()
        existing = ExistingFiles.from_directory(self.directory, self.entries, manifests)
        if not overwrite:
            self._check_earlier_jobs(existing)
        if self.completed_marker and not self.workspace.directory.exists():
            yield
            return
        with self.workspace.hold_lock():
            self._require_same_markers()
            if self.completed_marker:
                # A job may have been killed after its commit. Another job's progress is preserved.
                if not self.workspace.is_claimed_by_other_job(self.completed_marker.job):
                    self.workspace.clear_after_commit(
                        keep_checkpoint=self.completed_marker.is_unconverged
                    )
                yield
                return
            if self.directory.is_local:  # the staged files hold the same data as the output
                mask = get_permission_mask(self.directory, existing.owned)
                mask.restrict_path(self.workspace.directory.path)
            self.workspace.claim_directory(
                overwrite, [marker.record.job for marker in self._markers]
            )
            if self._has_started_replacement() and self.marker_path not in existing.owned:
                restore_staged_entries(self.workspace.staging_directory, existing)
                self._markers = self._read_markers()
            try:
                yield
            finally:
                self.workspace.clear_unless_resumable()

    def commit(self, files: Manifest, summary: Record | None = None) -> None:
        """Move the staged `files` into place, and then a commit marker that holds `summary`."""
        marker_writer = ManifestWriter(self.workspace.staging_directory)
        marker = CommitMarker(job=self.job, summary=summary, files=dict(sorted(files.items())))
        if self.marker_path not in files:
            marker_writer.write_file(self.marker_path, job_record.encode_record(marker))
        files = files | marker_writer.manifest
        fsync_files(self.workspace.staging_directory, files)
        self._require_claim()
        manifests = self._read_manifests()
        existing = ExistingFiles.from_directory(self.directory, self.entries, manifests)
        existing.require_no_collision(files)
        if not self._overwrite:  # a file may also have been edited while the job ran
            self._require_unedited(existing.find_changes(), is_staged=True)
        replacement = Replacement(
            self.workspace.staging_directory, files, existing, self.marker_path
        )
        self._require_claim()
        self._require_same_markers()
        self._write_intent([*manifests, files], {*existing.owned, *files})
        try:
            replacement.run()
        except OSError:
            self._abort_if_taken_over(files)
            raise
        self._abort_if_taken_over(files)
        self.workspace.clear_after_commit(keep_checkpoint=marker.is_unconverged)

    def _read_markers(self) -> list[StoredMarker]:
        return read_markers(self.directory, self.entries, self.marker_path)

    def _read_manifests(self) -> list[PartialManifest]:
        """Those of the commit markers, and of an interrupted commit."""
        manifests = [marker.files for marker in self._markers]
        if intent := read_record(self.workspace.intent_file, CommitIntent):
            manifests += intent.manifests or [
                manifest.infer_intent_manifest(self.directory, intent)
            ]
        if self.target == self.directory:
            return manifests
        # A single entry's marker may be a copy, so it is not trusted for other entries.
        return [
            {path: files[path] for path in files if path.partition("/")[0] in self.entries}
            for files in manifests
        ]

    def _write_intent(self, manifests: list[PartialManifest], paths: Collection[str]) -> None:
        """While no marker is in place, only this record says which `paths` a rerun may replace."""
        distinct: list[dict[str, str | None]] = []
        for files in manifests:
            selected = {path: checksum for path, checksum in files.items() if path in paths}
            if selected and selected not in distinct:
                distinct.append(selected)
        write_record(self.workspace.intent_file, CommitIntent(job=self.job, manifests=distinct))
        fsync_files(self.workspace.directory, [self.workspace.intent_file.name])

    def _has_started_replacement(self) -> bool:
        intent = read_record(self.workspace.intent_file, CommitIntent)
        return intent is not None and intent.job == self.job

    def _check_earlier_jobs(self, existing: ExistingFiles) -> None:
        """Refuse to replace another job's output. If it is this job's, check that it is intact."""
        # A marker whose files are all missing has nothing left to protect.
        markers = [m for m in self._markers if (m.files.keys() - {m.path}) & existing.owned.keys()]
        marker_entry = get_entry_names([self.marker_path])
        primary = next((m for m in markers if get_entry_names([m.path]) == marker_entry), None)
        for marker in () if self._has_started_replacement() else markers:
            if primary and marker is not primary and marker.record.job == primary.record.job:
                continue
            differences = job_record.describe_differences(marker.record, self.job)
            if differences and not self._is_continuation(marker.record):
                raise OutputExistsError(
                    f"{self.target} holds another job's output: {differences}. Pass --overwrite "
                    "(overwrite=True) to replace it, or write somewhere else."
                )
        changes = existing.find_changes()
        self._require_unedited(changes, is_staged=False)
        if primary and not job_record.describe_differences(primary.record, self.job):
            self._check_integrity(primary, existing, changes)
        has_version_1 = any(marker.record.format_version == 1 for marker in markers)
        if has_version_1 and not self.completed_marker and not self.workspace.intent_file.exists():
            raise OutputExistsError(
                f"{self.target} is from dfcm 0.1.0, which stored no checksums, so it may have been "
                "edited. Pass --overwrite (overwrite=True) to replace it, or write somewhere else."
            )

    def _is_continuation(self, record: CommitMarker) -> bool:
        """True if this is the unconverged job of `record` with a larger `max_iter`."""
        is_same = not job_record.describe_differences(record, self.job, ignored_keys=[MAX_ITER_KEY])
        old_max_iter = record.job.get(MAX_ITER_KEY)
        is_larger = isinstance(old_max_iter, int) and old_max_iter < self.job.get(MAX_ITER_KEY, 0)
        return is_same and record.is_unconverged and is_larger

    def _require_unedited(self, changes: dict[str, FileChange], is_staged: bool) -> None:
        """Only its staged replacement shows whether a shortened file was truncated or edited."""

        def is_edited(path: str, change: FileChange) -> bool:
            if change is FileChange.SHORTENED and is_staged:
                return not manifest.is_prefix(
                    self.directory / path, self.workspace.staging_directory / path
                )
            return change is FileChange.EDITED

        if edited := [path for path, change in changes.items() if is_edited(path, change)]:
            raise OutputExistsError(
                f"{self.target} has changed since dfcm wrote it: {format_names(edited, 3)}. Pass "
                "--overwrite (overwrite=True) to discard the changes, or write somewhere else."
            )

    def _check_integrity(
        self, marker: StoredMarker, existing: ExistingFiles, changes: dict[str, FileChange]
    ) -> None:
        """Sets `completed_marker` or `damaged_marker`, unless the marker's summary is invalid."""
        if "model.json" in self.entries and not is_valid_summary(marker.record.summary):
            marker_file = self.directory / marker.path
            log.warning("%s has a damaged summary, so the job is redone.", marker_file)
            return
        # Format version 1 listed only a directory's entries.
        entries = marker.record.entries if "/" not in marker.path else ()
        if damaged_paths := (
            sorted(set(entries) - set(get_entry_names(existing.owned)))
            or sorted(marker.files.keys() - existing.owned.keys())
            or [path for path in changes if not self._is_valid_index(path)]
        ):
            log.warning(
                "%s has lost or damaged files: %s.", self.target, format_names(damaged_paths, 3)
            )
            self.damaged_marker = marker.record
        else:
            self.completed_marker = marker.record

    def _is_valid_index(self, path: str) -> bool:
        """True for a dataset's index that still holds its record. It may list a user's arrays."""
        name, _, inner_path = path.partition("/")
        is_index = is_dataset(name) and inner_path == get_output_format(name).index_path
        return is_index and read_record(self.directory / path, CommitMarker) is not None

    def _require_claim(self) -> None:
        if not self.workspace.is_claimed_by_this_run():
            raise self._create_takeover_error()

    def _require_same_markers(self) -> None:
        if self._read_markers() != self._markers:
            raise self._create_takeover_error()

    def _abort_if_taken_over(self, files: Manifest) -> None:
        """Raise if another job claimed the work directory while this one was moving `files`.

        A late request of this job may have damaged that job's output. Its markers are then deleted.
        """
        if self.workspace.is_claimed_by_this_run():
            return
        markers = self._read_markers()
        expected = {path: c for marker in markers for path, c in marker.files.items() if c}
        is_damaged = not all(
            map(self._is_valid_index, checksums.find_damaged_files(self.directory, expected))
        )
        if is_damaged or not (markers or self.workspace.read_claim()):
            manifests = [*(marker.files for marker in markers), files]
            self._write_intent(manifests, set().union(*manifests))
        for path in _list_marker_and_index_paths(markers) if is_damaged else ():
            location.delete_object(self.directory / path)
        raise self._create_takeover_error()

    def _create_takeover_error(self) -> OutputExistsError:
        return OutputExistsError(f"Another job has taken over {self.target}. Run one at a time.")


def _list_marker_and_index_paths(markers: list[StoredMarker]) -> list[str]:
    paths = [marker.path for marker in markers]
    datasets = filter(is_dataset, get_entry_names(paths))
    return paths + [
        f"{name}/{path}" for name in datasets if (path := get_output_format(name).index_path)
    ]


def write_results(
    source: RowSource,
    scorer: RowScorer,
    target: Location,
    job: Record,
    overwrite: bool,
    extra_accumulator: Accumulator | None = None,
    partition_by: Sequence[str] | None = None,
) -> tuple[list[int] | None, Any]:
    """Returns the row count of each label, −1 first, and the total of `extra_accumulator`.

    Both are None if this job has already committed `target`.
    """
    counter = LabelCountAccumulator(scorer.clusters.k)
    accumulator = AccumulatorPair(counter, extra_accumulator) if extra_accumulator else counter
    if partition_by:
        table = PartitionedTable(target, partition_by, job, overwrite)
        is_written, total = table.write_results(source, scorer, accumulator)
    else:
        is_written, total = _write_single_entry(source, scorer, target, job, overwrite, accumulator)
    if not is_written:
        log.info("%s is already complete; there is nothing to do.", target)
        return None, None
    counts, extra_total = total if extra_accumulator and total else (total, None)
    return [0] * (counter.k + 1) if counts is None else counts.tolist(), extra_total


def _write_single_entry(
    source: RowSource,
    scorer: RowScorer,
    target: Location,
    job: Record,
    overwrite: bool,
    accumulator: NamedAccumulator,
) -> tuple[bool, Any]:
    """Returns whether anything was left to do, and the total of `accumulator`."""
    get_output_format(target.name).require_compatible(source, scorer.field, scorer.top)
    get_output_format(target.name).require_optional_fields(scorer.include)
    output = OutputTransaction.from_single_entry(target, job)
    with output.acquire(source, overwrite):
        if output.completed_marker:
            return False, None
        fields, record = {target.name: scorer.field}, {"job": output.job}
        files, total = stage_results(
            source, scorer, accumulator, output.workspace.staging_directory, fields, record
        )
        output.commit(files)
    return True, total
