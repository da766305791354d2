"""The hidden work directory in which a job builds its output.

work/lock                  held by the running job, where the file system has locks
work/claim.json            the job and run that own the directory
work/DIGEST/               that job's staging directory
work/DIGEST/checkpoint/    its checkpoint. This digest excludes max_iter
work/ready.json            the commit intent: the old and new files, while they are being replaced
"""

import contextlib
import errno
import logging
import os
import re
import uuid
from collections.abc import Iterator

import filelock

from dfcm.errors import InputError, OutputExistsError
from dfcm.outputs.schemas import Claim, CommitIntent
from dfcm.sources.source import RowSource
from dfcm.storage import job_record
from dfcm.storage.job_record import MAX_ITER_KEY, Record, compute_job_digest, read_record
from dfcm.storage.location import Location, compute_digest

log = logging.getLogger("dfcm")

_SCHEMAS: dict[str, type[Claim | CommitIntent]] = {"claim.json": Claim, "ready.json": CommitIntent}
_OTHER_ENTRY_NAMES = re.compile(r"lock|cleared|[0-9a-f]{16}|\.[0-9a-f]{32}\.partial")
_LOCKS_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Workspace:
    def __init__(self, directory: Location, job: Record, target: Location) -> None:
        self.directory, self._job, self._target = directory, job, target
        self.staging_directory, self.intent_file = (
            directory / compute_job_digest(job),
            directory / "ready.json",
        )
        self.checkpoint_directory = self._get_checkpoint_directory(Claim(job=job))
        self._claim_file, self._run_id = directory / "claim.json", uuid.uuid4().hex

    def require_writable(self, source: RowSource, directory: Location, paths: list[str]) -> None:
        """Raise unless a job on `source` may write the target, and `paths` in `directory`."""
        target = self._target
        if target.is_web:
            raise InputError(f"{target} is on a web server. Write to a disk or an object store.")
        if directory.fs.isfile(directory.path):
            raise InputError(f"{directory} is a file. Name a directory for the output.")
        written = [target, self.directory, *(directory / path for path in paths)]
        if source.origin is not None and any(map(source.origin.overlaps_location, written)):
            raise InputError(
                f"The output {target} is, holds or lies inside the input {source.origin}. "
                "Write it somewhere else."
            )
        self._require_created_by_dfcm()

    def _require_created_by_dfcm(self) -> None:
        directory = self.directory
        foreign_names = [name for name in directory.list_names() if not self._is_dfcm_entry(name)]
        is_symlink = directory.is_local and os.path.islink(directory.path)
        is_usable = not foreign_names or ("lock" not in foreign_names and self.read_claim())
        if is_symlink or directory.fs.isfile(directory.path) or not is_usable:
            raise OutputExistsError(
                f"dfcm would work in {directory}, but did not make what is there. Move it away, or "
                "write somewhere else."
            )

    def _is_dfcm_entry(self, name: str) -> bool:
        file = self.directory / name
        if name in _SCHEMAS:
            return job_record.is_record_or_blank(file) or bool(read_record(file, _SCHEMAS[name]))
        if name == "lock":  # opening it can release it. Without flock, version 1 wrote a pid in it
            return file.fs.size(file.path) == 0 or bool(self.read_claim())
        return bool(_OTHER_ENTRY_NAMES.fullmatch(name))

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """The OS releases the lock if its process dies. Without locks, the later job takes over."""
        if not self.directory.is_local:
            yield
            return
        created = [self.directory]
        while not created[-1].parent.exists():
            created.append(created[-1].parent)
        if not created[-1].parent.is_directory():
            raise InputError(f"{created[-1].parent} is a file. Name a directory for the output.")
        os.makedirs(self.directory.path, self._get_directory_mode(), exist_ok=True)
        lock = filelock.FileLock((self.directory / "lock").path, timeout=0, fallback_to_soft=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise OutputExistsError(
                f"Another job is writing to {self._target}. Wait for it, or write somewhere else."
            ) from None
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED_ERRNOS:
                raise
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a directory that is not empty stays
                if set(self.directory.list_names()) <= {"lock"}:
                    (self.directory / "lock").remove()
                    for directory in created:
                        os.rmdir(directory.path)
            lock.release()

    def _get_directory_mode(self) -> int:
        """A permission class that cannot read the old output gets no access to staged files."""
        mode = os.stat(self._target.path).st_mode if self._target.exists() else 0o777
        return 0o700 | (0o070 if mode & 0o040 else 0) | (0o007 if mode & 0o004 else 0)

    def claim_directory(self, overwrite: bool, committed_jobs: list[Record]) -> None:
        """Delete what this job cannot reuse. Another job's uncommitted work needs `overwrite`."""
        previous = self.read_claim()
        if previous and previous.job not in committed_jobs and self._has_progress(previous):
            conflicts = job_record.describe_resume_conflicts(previous, self._job)
            message = f"{self._target} holds another job's unfinished work: {conflicts}."
            if not conflicts:
                log.info("Resuming the unfinished job in %s.", self._target)
                self._copy_checkpoint(self._get_checkpoint_directory(previous))
            elif overwrite:
                log.warning("%s It is discarded.", message)
            else:
                raise OutputExistsError(
                    f"{message} Rerun that job, or pass --overwrite (overwrite=True) to discard it."
                )
        claim = Claim(job=self._job, run_id=self._run_id)
        job_record.write_record(self._claim_file, claim, durable=False)
        self._clear_except(
            [
                self._claim_file,
                self.intent_file,
                self.staging_directory,
                self.checkpoint_directory.parent,
            ]
        )

    def read_claim(self) -> Claim | None:
        return read_record(self._claim_file, Claim)

    def is_claimed_by_this_run(self) -> bool:
        return (claim := self.read_claim()) is not None and claim.run_id == self._run_id

    def is_claimed_by_other_job(self, job: Record) -> bool:
        return (claim := self.read_claim()) is not None and claim.job != job

    def _get_checkpoint_directory(self, claim: Claim) -> Location:
        is_version_1, job = claim.format_version == 1, claim.job
        name = compute_digest(job) if is_version_1 else compute_job_digest(job, [MAX_ITER_KEY])
        return self.directory / name / "checkpoint"

    def _copy_checkpoint(self, old_directory: Location) -> None:
        if old_directory != self.checkpoint_directory:  # format version 1 used another digest
            for name in old_directory.list_sizes():
                (self.checkpoint_directory / name).write((old_directory / name).read() or b"")

    def _has_progress(self, claim: Claim) -> bool:
        """True if a rerun of `claim.job` could reuse a checkpointed pass or a staged block."""
        if "run" in claim.job:
            return False
        checkpoint = self._get_checkpoint_directory(claim)
        directories = (checkpoint.parent, self.directory / compute_job_digest(claim.job))
        return bool(
            checkpoint.list_names() or any((staged / "done").list_names() for staged in directories)
        )

    def clear_unless_resumable(self) -> None:
        if self.is_claimed_by_this_run() and not self._has_progress(Claim(job=self._job)):
            self._clear_except([self.intent_file])

    def clear_after_commit(self, keep_checkpoint: bool) -> None:
        keep_checkpoint = keep_checkpoint and bool(self.checkpoint_directory.list_names())
        self._clear_except(
            [self._claim_file, self.checkpoint_directory.parent] if keep_checkpoint else []
        )

    def _clear_except(self, preserved: list[Location]) -> None:
        """The lock and foreign files also stay. The claim is deleted last."""
        names = set(self.directory.list_names()) - {"lock", *(entry.name for entry in preserved)}
        for name in sorted(filter(self._is_dfcm_entry, names), key=lambda n: n == "claim.json"):
            (self.directory / name).remove()
