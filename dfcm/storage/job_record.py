"""Read, write and compare the JSON records that identify a job; recognize dfcm's other files."""

import json
import logging
import os
import re
from collections.abc import Collection
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from dfcm.errors import InputError, OutputExistsError
from dfcm.storage.location import Location, compute_digest

log = logging.getLogger("dfcm")

Record = dict[str, Any]
FileType = Literal["model", "report"]

FORMAT_VERSION = 2
# Jobs that differ only in this key share a checkpoint, up to the pass at which they diverge.
MAX_ITER_KEY = "max_iter"

_RECORD_PREFIX = b'{\n "dfcm": {'
_FILE_PREFIXES = {  # the same in every format version
    "model": re.compile(rb'\s*\{\s*"format": *"dfcm model"'),
    "report": re.compile(rb"\s*<!doctype html>.*?<title>dfcm(: |</title>)", re.DOTALL | re.I),
}
_DIFFERENCE_MESSAGES = {  # for keys whose values are digests or random ids
    "files": "the input's files have changed",
    "model": "the model differs",
    "weights": "the weights differ",
    "run": "data held in memory or in a dask collection cannot be recognised",
}


class StoredRecord(Struct, kw_only=True, omit_defaults=True):
    """Subclasses pin each stored key with `field(name=...)`, so that a rename changes no file."""

    format_version: Literal[1, 2] = field(name="format_version", default=2)


class JobRecord(StoredRecord, kw_only=True):
    job: Record = field(name="job")


class ChecksummedRecord(StoredRecord, kw_only=True, forbid_unknown_fields=True):
    """For values that nothing else can verify. dfcm 0.2.0 wrote these without the checksum."""

    checksum: str | None = field(name="checksum", default=None)


def write_record(file: Location, record: StoredRecord, durable: bool = True) -> None:
    file.write(encode_record(record), durable)


def encode_record(record: StoredRecord | Record) -> bytes:
    values = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(record, enc_hook=float)}
    if isinstance(record, ChecksummedRecord):
        values["checksum"] = compute_job_digest(normalize_json(values), ignored_keys=["checksum"])
    return json.dumps({"dfcm": values}, indent=1).encode()


def read_record[Schema: StoredRecord](file: Location, schema: type[Schema]) -> Schema | None:
    """None if `file` is missing, was not written by dfcm, or does not match `schema`."""
    try:
        document = json.loads(file.read() or "")
        values = document.get("attributes", document)["dfcm"]  # zarr nests its attributes
        version = values["format_version"]
    except ValueError, KeyError, TypeError, AttributeError, IsADirectoryError:
        return None
    checksum = values.get("checksum")
    if checksum is not None and checksum != compute_job_digest(values, ignored_keys=["checksum"]):
        log.warning("Ignoring %s, which does not match its checksum.", file)
        return None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} has format version {version}, from a later dfcm. Upgrade dfcm.")
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        log.warning("Ignoring %s, which is damaged: %s.", file, error)
        return None


def is_blank(file: Location) -> bool:
    """True if `file` is missing, empty or all zeros, as it may be after a power failure."""
    if file.is_directory():
        return False
    try:
        with file.open() as stream:
            return not any(chunk.strip(b"\0") for chunk in iter(lambda: stream.read(1 << 16), b""))
    except FileNotFoundError, NotADirectoryError:
        return True


def is_record_or_blank(file: Location) -> bool:
    """Only the prefix is checked, so a damaged record counts."""
    if is_blank(file):
        return True
    return not file.is_directory() and file.read(len(_RECORD_PREFIX)) == _RECORD_PREFIX


def normalize_json(job: Record) -> Record:
    """`job` after a JSON round trip, so that it compares equal to its stored form."""
    return dict(json.loads(json.dumps(job)))


def compute_job_digest(job: Record, ignored_keys: Collection[str] = ()) -> str:
    values = {key: value for key, value in job.items() if key not in ignored_keys}
    return compute_digest(json.dumps(values, sort_keys=True))


def describe_differences(record: JobRecord, job: Record, ignored_keys: Collection[str] = ()) -> str:
    """A message that lists how `record.job` differs from `job`; empty if they are equal."""
    old_job, is_version_1 = record.job, record.format_version == 1
    return "; ".join(
        _DIFFERENCE_MESSAGES.get(key)
        or f"{key} was {old_job.get(key)!r:.200} and is now {job.get(key)!r:.200}"
        for key in {**old_job, **job}
        if key not in ignored_keys
        and not (_is_equal_in_version_1 if is_version_1 else _is_equal)(key, old_job, job)
    )


def describe_resume_conflicts(record: JobRecord, job: Record) -> str:
    """The differences that prevent `job` from reusing the passes of `record.job`."""
    # Version 1's passes only initialize the fit, so its input files need not be the same.
    ignored_keys = [MAX_ITER_KEY, "files"] if record.format_version == 1 else [MAX_ITER_KEY]
    return describe_differences(record, job, ignored_keys)


def _is_equal(key: str, old_job: Record, new_job: Record) -> bool:
    return bool(old_job.get(key) == new_job.get(key))


def _is_equal_in_version_1(key: str, old_job: Record, new_job: Record) -> bool:
    """Compares only the keys that both format versions store, in version 1's representation."""
    if key not in old_job or key not in new_job:
        return key != "run"
    old, new = old_job[key], new_job[key]
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_is_equal_in_version_1(nested_key, old, new) for nested_key in old)
    if key == "files":
        return bool(old == new.partition("-")[0])
    return old == new or (old in (None, []) and new in (None, [], "auto"))


def is_dfcm_file(file: Location, file_type: FileType) -> bool:
    return bool(_FILE_PREFIXES[file_type].match(file.read(2048) or b""))


def save_dfcm_file(file: Location, content: bytes, file_type: FileType) -> None:
    """Replaces only an empty file or one of `file_type`. Symlinks and modes are preserved."""
    if file.is_directory():
        raise InputError(f"{file} is a directory. Name a file for the {file_type}.")
    is_device = file.is_local and file.exists() and not os.path.isfile(file.path)
    if is_device or (file.read(1) and not is_dfcm_file(file, file_type)):
        raise OutputExistsError(f"{file} exists and is not a dfcm {file_type}. Name another file.")
    file.resolve_symlinks().write(content)
