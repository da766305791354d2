"""Write per-row results to a hive table, and replace only the partitions that the job writes.

Each selection of an input has its own work directory beside the table, so jobs run concurrently.
Each partition has its own commit marker, and the table has no other state.
"""

import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from dfcm.errors import InputError, OutputExistsError, format_count, format_names
from dfcm.outputs.partition_commit import FILE_NAME, MARKER, ExistingPartition, PartitionReplacement
from dfcm.outputs.partition_writer import NULL_TEXT, PartitionWriter
from dfcm.outputs.registry import find_output_format
from dfcm.outputs.replacement import fsync_files
from dfcm.outputs.schemas import CommitMarker
from dfcm.outputs.staging import NamedAccumulator, stage_blocks
from dfcm.outputs.workspace import Workspace
from dfcm.scoring.executor import ScoringPlan
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.partition_filter import (
    NoPartitionError,
    Partition,
    is_partition_selected,
    resolve_where,
)
from dfcm.sources.source import RowSource
from dfcm.sources.table.table_source import TableSource
from dfcm.storage import local_files
from dfcm.storage.checksums import Manifest, find_damaged_files
from dfcm.storage.job_record import Record, normalize_json, read_record
from dfcm.storage.location import Location, compute_digest, map_in_threads

log = logging.getLogger("dfcm")

_RESULT_KEYS = ("label", "label_name")
_FILES_DIRECTORY = "files.parquet"  # in the staging directory; named as a dataset, so it is synced


def _parse_partition(path: str) -> Partition:
    pairs = (name.split("=", 1) for name in path.split("/"))
    return {key: None if value == NULL_TEXT else unquote(value) for key, value in pairs}


def _remove_result_keys(path: str) -> tuple[str, ...]:
    return tuple(name for name in path.split("/") if name.partition("=")[0] not in _RESULT_KEYS)


class PartitionedTable:
    """One job's write to the table at `target`."""

    def __init__(self, target: Location, keys: Sequence[str], job: Record, overwrite: bool) -> None:
        self._target, self._keys, self._overwrite = target, keys, overwrite
        self._job = normalize_json(job if "files" in job else job | {"run": uuid.uuid4().hex})
        real = target.resolve_symlinks()  # so that staging is on the same file system
        selection = [self._job.get(key) for key in ("input", "where", "run")]
        name = f".{real.name}.{compute_digest(selection)}.dfcm"
        self._workspace = Workspace(real.parent / name, self._job, target)

    def _split_where(self, job: Record) -> tuple[Record, Record]:
        """The job's conditions on the table's keys, and its others."""
        keys, where = set(self._keys) - set(_RESULT_KEYS), job.get("where") or {}
        on_keys = {name: where[name] for name in where if name.rstrip("<>!=") in keys}
        return on_keys, {name: where[name] for name in where if name not in on_keys}

    def _has_other_input(self, marker: CommitMarker) -> bool:
        """False if `marker` is for the same rows of its partition, or an earlier version."""
        old, new = (
            (job.get("input"), job.get("run"), self._split_where(job)[1])
            for job in (marker.job, self._job)
        )
        return old != new

    def write_results(
        self, source: RowSource, scorer: RowScorer, accumulator: NamedAccumulator
    ) -> tuple[bool, Any]:
        """Returns whether anything was left to do, and the total of `accumulator`."""
        source, workspace = self._validate_request(source, scorer), self._workspace
        markers = self._read_markers()
        with workspace.hold_lock():
            if not self._overwrite and self._is_complete(markers):
                if not workspace.is_claimed_by_other_job(self._job):
                    workspace.clear_after_commit(keep_checkpoint=False)
                return False, None
            workspace.claim_directory(overwrite=True, committed_jobs=[])
            try:
                plan = ScoringPlan.from_source(source, scorer, is_tiled=False, with_input=True)
                writer, staging = (
                    PartitionWriter(source, scorer, plan, self._keys),
                    workspace.staging_directory,
                )
                plan = plan._replace(blocks=plan.blocks.check_resources(3 * writer.run_bytes))
                files, total = stage_blocks(
                    source,
                    plan,
                    {_FILES_DIRECTORY: writer},
                    accumulator,
                    staging,
                    {"job": self._job},
                )
                directory = staging / _FILES_DIRECTORY
                self._commit(writer.merge_spills(plan, directory, files[_FILES_DIRECTORY]), markers)
                workspace.clear_after_commit(keep_checkpoint=False)
            finally:
                workspace.clear_unless_resumable()
        return True, total

    def _validate_request(self, source: RowSource, scorer: RowScorer) -> RowSource:
        """Returns `source` with the keys among its passthrough columns."""
        target, output_format = self._target, find_output_format(self._target.name)
        if (
            len(source.shape) > 1
            or scorer.field
            or (output_format and output_format.suffix != ".parquet")
        ):
            raise InputError(
                "partition_by= (--partition-by) writes all results of a table or matrix to a "
                "directory of parquet files. It cannot take a raster, field= or another suffix."
            )
        if not target.parent.path:
            raise InputError(f"{target} is a bucket. Name a directory in it for the table.")
        self._workspace.require_writable(source, target, ["/".join(f"{k}=0" for k in self._keys)])
        results = ["label", "label_name"] if scorer.cluster_names else ["label"]
        fields = {*results, *(column for field in scorer.fields for column in field.columns)}
        columns = source.schema.types if isinstance(source, TableSource) else ()
        available = [*results, *(name for name in columns if name not in fields)]
        if unknown := [key for key in self._keys if key not in available]:
            raise InputError(
                f"partition_by= (--partition-by) cannot use {format_names(unknown)}. Choose from: "
                f"{format_names(available, 30)}."
            )
        if isinstance(source, TableSource):
            source = source.with_passthrough([key for key in self._keys if key not in results])
        if set(source.passthrough_columns) <= set(self._keys) and not source.is_sized:
            source.count_rows()  # for the column `row`
        return source

    def _list_partitions(self) -> list[str]:
        """Raises if the table has other keys. Only the first partition's own files are listed."""
        paths = [""]
        for key in (*self._keys, None):
            parents, paths_below = paths if key else paths[:1], []
            listings = map_in_threads(lambda path: (self._target / path).list_names(), parents)
            for path, names in zip(parents, listings, strict=True):
                for name in sorted(name for name in names if name[0] not in "._"):
                    if key and name.startswith(f"{key}="):
                        paths_below.append(f"{path}/{name}".lstrip("/"))
                    elif "=" in name or (key and name.endswith(".parquet")):
                        raise OutputExistsError(
                            f"{self._target / path / name} is not part of a table partitioned by "
                            f"{format_names(self._keys)}. Use its keys, or write somewhere else."
                        )
            paths = paths_below if key else paths
        return paths

    def _read_markers(self) -> dict[str, CommitMarker]:
        """By partition, except those that the job's `where=` excludes."""
        paths, where = self._list_partitions(), self._split_where(self._job)[0]
        partitions = {path: _parse_partition(path) for path in paths}
        try:
            accepted = resolve_where(where, partitions.values(), self._target)
        except NoPartitionError:
            return {}
        except InputError:  # the table is empty, or its values cannot be ordered
            accepted = {}
        paths = [path for path in paths if is_partition_selected(partitions[path], accepted)]
        markers = map_in_threads(
            lambda p: read_record(self._target / p / MARKER, CommitMarker), paths
        )
        return {path: marker for path, marker in zip(paths, markers, strict=True) if marker}

    def _is_complete(self, markers: dict[str, CommitMarker]) -> bool:
        own = {path: marker for path, marker in markers.items() if marker.job == self._job}
        if not own or any(marker.summary != {"partitions": len(own)} for marker in own.values()):
            return False
        files = {f"{p}/{name}": c for p, marker in own.items() for name, c in marker.files.items()}
        existing = map_in_threads(ExistingPartition.from_directory, (self._target / p for p in own))
        is_committed = all(partition.is_committed for partition in existing)
        return is_committed and not find_damaged_files(self._target, files)

    def _find_superseded(self, written: Collection[str]) -> list[str]:
        """Partitions of a label that now has no rows. Their old rows are under other labels."""
        if not set(self._keys) & set(_RESULT_KEYS):
            return []
        rescored = set(map(_remove_result_keys, written))
        return [
            path
            for path, marker in self._read_markers().items()
            if path not in written
            and (input_keys := _remove_result_keys(path)) in rescored
            and (input_keys or not self._has_other_input(marker))
        ]

    def _require_distinct_names(self, paths: Collection[str]) -> None:
        staging = self._workspace.staging_directory
        if staging.is_local and (staging / "PLAN").exists():  # the file is named "plan"
            counts = Counter(path.lower() for path in {*paths, *self._list_partitions()})
            if clashes := [path for path in paths if counts[path.lower()] > 1]:
                raise InputError(
                    f"The file system of {self._target} ignores case, so the partition "
                    f"{clashes[0]!r} would replace another. Write to a case-sensitive one."
                )

    def _warn_about_other_columns(self, written: Collection[str]) -> None:
        """Compare one new partition with the last of the others."""
        if not (others := [path for path in self._list_partitions() if path not in written]):
            return
        with contextlib.suppress(OSError, pa.ArrowException):  # another program's partition
            files = (self._target / p / FILE_NAME.format(0) for p in (min(written), others[-1]))
            new, old = (set(pq.read_schema(f.path, filesystem=f.fs).names) for f in files)
            if new != old:
                log.warning(
                    "The new partitions and %r differ in the columns %s, so readers may refuse the "
                    "table. Write all of its partitions with the same options.",
                    *(others[-1], format_names(sorted(new ^ old))),
                )

    def _inspect_partition(self, path: str) -> ExistingPartition:
        partition = ExistingPartition.from_directory(self._target / path)
        if partition.owned and not self._overwrite:
            partition.require_unedited()
        return partition

    def _commit(self, files: dict[str, Manifest], markers: dict[str, CommitMarker]) -> None:
        """Check every partition, and only then replace each."""
        target, staging = self._target, self._workspace.staging_directory
        if not files:
            log.warning("The input has no rows, so %s is unchanged.", target)
            return
        (ready := staging / "ready").remove()
        marker = CommitMarker(job=self._job, summary={"partitions": len(files)})
        with (
            local_files.lock_directory(target.path) if target.is_local else contextlib.nullcontext()
        ):
            self._require_distinct_names(files)
            superseded = self._find_superseded(files)
            paths = [*superseded, *files]
            replacements = [
                PartitionReplacement(
                    old, staging / _FILES_DIRECTORY, files.get(path, {}), ready / str(i), marker
                )
                for i, (path, old) in enumerate(
                    zip(paths, map_in_threads(self._inspect_partition, paths), strict=True)
                )
            ]
            fsync_files(ready, [path for step in replacements for path in step.prepare()])
            if not self._workspace.is_claimed_by_this_run():
                raise OutputExistsError(f"Another job has taken over {target}. Run one at a time.")
            for group in (replacements[: len(superseded)], replacements[len(superseded) :]):
                map_in_threads(PartitionReplacement.run, group)
            fsync_files(target.parent, {f"{target.name}/{p}".rpartition("/")[0] for p in paths})
        log.info("Wrote %s: %s.", format_count(len(files), "partition"), format_names(files, 3))
        self._warn_about_other_columns(files)
        if replaced := [p for p in files if p in markers and self._has_other_input(markers[p])]:
            log.warning(
                "Replaced %s, which held the rows of another input.", format_names(replaced, 3)
            )
        if superseded:
            log.warning("Removed %s, whose rows now have other labels.", format_names(superseded))
