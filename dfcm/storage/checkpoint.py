"""A fit's checkpoint: a directory with the job record and one small .npz file for each pass."""

import io
import re
import zipfile
from typing import Annotated

import numpy as np
from msgspec import Meta, field

from dfcm.errors import InputError
from dfcm.storage import job_record
from dfcm.storage.job_record import MAX_ITER_KEY, JobRecord, Record
from dfcm.storage.location import Location

Arrays = dict[str, np.ndarray]

_VERSION_1_PASS_NAME = re.compile(r"pass-[0-9a-f]{8}-\d+\.npz")


class _CheckpointRecord(JobRecord, kw_only=True, omit_defaults=False):
    """`checkpoint.json`."""

    seed: Annotated[int, Meta(ge=0)] = field(name="seed")
    version_1_job: Record | None = field(name="earlier_job", default=None)


class Checkpoint:
    """Named groups of arrays that belong to one job and seed. Use `Checkpoint.open`."""

    def __init__(self, directory: Location, job: Record, seed: int) -> None:
        self.directory, self.job, self.seed = directory, job_record.normalize_json(job), seed
        self.has_input_fingerprint = "files" in job
        self.version_1_job: Record | None = None  # the job, if format version 1 started it
        self._file_names: set[str] = set()
        self._is_record_current = False

    @classmethod
    def open(cls, directory: Location, job: Record, seed: int) -> Checkpoint:
        """The recorded seed replaces `seed`, so that a fit without `random_state` can resume."""
        self, record_file = cls(directory, job, seed), directory / "checkpoint.json"
        self._file_names = set(directory.list_names())
        record = job_record.read_record(record_file, _CheckpointRecord)
        # File names hold the digest of the job and seed, which overrides a corrupt record.
        has_job_files = self._has_files(seed)
        if record is None:
            if directory.fs.isfile(directory.path) or not (
                has_job_files or job_record.is_record_or_blank(record_file)
            ):
                raise InputError(f"{directory} is not a dfcm checkpoint. Name a new directory.")
            return self
        conflicts = job_record.describe_resume_conflicts(record, self.job)
        if conflicts and not (has_job_files or self._has_files(record.seed)):
            raise InputError(
                f"The checkpoint in {directory} is from another job: {conflicts}. "
                "Delete it, or name another."
            )
        self.seed = seed if has_job_files else record.seed
        if record.format_version == 1:
            self.version_1_job = record.job
        else:
            self.version_1_job = record.version_1_job
            self._is_record_current = not conflicts and record.seed == self.seed
        return self

    def load(self, name: str) -> Arrays | None:
        """None if the file is missing or damaged, so that its pass is run again."""
        return self._read_arrays(name + self._get_suffix(self.seed))

    def save(self, name: str, arrays: Arrays) -> None:
        if not self._is_record_current:
            record = _CheckpointRecord(
                job=self.job, seed=self.seed, version_1_job=self.version_1_job
            )
            job_record.write_record(self.directory / "checkpoint.json", record)
            self._is_record_current = True
        (self.directory / (name + self._get_suffix(self.seed))).write(encode_arrays(arrays))

    def discard_passes(self, prefix: str, first_number: int) -> None:
        """Delete in descending order, so that a kill leaves no missing pass before a stale one."""
        pattern = re.compile(rf"{re.escape(prefix)}-(\d+){re.escape(self._get_suffix(self.seed))}")
        numbers = {name: int(m[1]) for name in self._file_names if (m := pattern.fullmatch(name))}
        for name in sorted(numbers, key=numbers.__getitem__, reverse=True):
            if numbers[name] >= first_number:
                (self.directory / name).remove()
                self._file_names.remove(name)

    def load_version_1_pass(self) -> Arrays | None:
        """The last `state-K`, `sums-K` and `totals-K` of each K that format version 1 recorded.

        They may come from several files, since the fits of a sweep stop at different passes.
        """
        names = filter(
            _VERSION_1_PASS_NAME.fullmatch, self._file_names if self.version_1_job else ()
        )
        arrays: Arrays = {}
        for name in sorted(names, key=lambda name: name.split("-")[::-1]):
            stored = self._read_arrays(name) or {}
            arrays |= {key: stored[key] for key in stored if re.match("state-|sums-|totals-", key)}
        return arrays or None

    def _get_suffix(self, seed: int) -> str:
        """Distinguishes this job's files from those of other jobs and other programs."""
        return f".{job_record.compute_job_digest(self.job | {'seed': seed}, [MAX_ITER_KEY])}.npz"

    def _has_files(self, seed: int) -> bool:
        suffix = self._get_suffix(seed)
        return any(name.endswith(suffix) for name in self._file_names)

    def _read_arrays(self, file_name: str) -> Arrays | None:
        content = (self.directory / file_name).read() if file_name in self._file_names else None
        return decode_arrays(content) if content else None


def encode_arrays(arrays: Arrays) -> bytes:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()


def decode_arrays(content: bytes) -> Arrays | None:
    """The arrays of an .npz file; None if it is corrupt."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # `read` checks a member's CRC before numpy trusts the shape in its header.
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
                for name in archive.namelist()
            }
    except Exception:  # zipfile and its codecs raise many types; the bytes are already in memory
        return None
