"""Resumable writing of per-row results, block by block, to a staging directory that holds:

NAME          an output, as it will be published
pieces/NAME   the blocks of an output that is a single file
done/N        block N's receipt: the checksums of its files, and its accumulator state
plan          the digest of the job, the output names and the block sizes
"""

import contextlib
import functools
import logging
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from dfcm.dataflow import map_reduce
from dfcm.errors import ClusterError
from dfcm.outputs.registry import OutputWriter, get_output_format, is_dataset
from dfcm.outputs.schemas import Receipt
from dfcm.scoring.executor import ScoredBatch, ScoringPlan, score_blocks
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.source import RowSource
from dfcm.storage import job_record
from dfcm.storage.checksums import (
    Manifest,
    ManifestWriter,
    SyncMode,
    compute_checksum,
    get_recorded_size,
    prefix_manifest,
)
from dfcm.storage.location import Location, compute_digest, map_in_threads

log = logging.getLogger("dfcm")

# The release that last changed a fit's staged blocks. Later releases resume from them.
_BLOCK_FORMAT_VERSION = "0.2.0"


class Accumulator(Protocol):
    """Summarizes results during a write. States are added in row order, also after a resume."""

    @property
    def needs_input(self) -> bool:
        """Whether it uses a batch's `rows` and `passthrough`, which may otherwise be None."""

    def summarize_batch(self, batch: ScoredBatch) -> Any:
        """The state for one nonempty batch."""

    def encode(self, state: Any, /) -> bytes: ...

    def decode(self, content: bytes, /) -> Any: ...


class NamedAccumulator(Accumulator, Protocol):
    @property
    def stored_name(self) -> str:
        """Identifies its encoding in the plan digest. Changing it discards staged blocks."""


@dataclass(frozen=True)
class LabelCountAccumulator:
    """Counts the rows of each label, in an array of shape (k + 1,) with label −1 first."""

    k: int
    needs_input = False
    stored_name = "LabelCounts"

    def summarize_batch(self, batch: ScoredBatch) -> np.ndarray:
        return np.bincount(batch.results["label"].ravel() + 1, minlength=self.k + 1)

    def encode(self, counts: np.ndarray) -> bytes:
        return counts.astype("<i8").tobytes()

    def decode(self, content: bytes) -> np.ndarray:
        return np.frombuffer(content, "<i8").reshape(self.k + 1)


@dataclass(frozen=True)
class AccumulatorPair:
    """Two accumulators as one, whose state is the pair of their states."""

    first: Accumulator
    second: Accumulator
    stored_name = "Both"

    @property
    def needs_input(self) -> bool:
        return self.first.needs_input or self.second.needs_input

    def summarize_batch(self, batch: ScoredBatch) -> tuple[Any, Any]:
        return self.first.summarize_batch(batch), self.second.summarize_batch(batch)

    def encode(self, states: tuple[Any, Any]) -> bytes:
        first = self.first.encode(states[0])
        return len(first).to_bytes(8) + first + self.second.encode(states[1])

    def decode(self, content: bytes) -> tuple[Any, Any]:
        end = 8 + int.from_bytes(content[:8])
        return self.first.decode(content[8:end]), self.second.decode(content[end:])


class BlockWriter(Protocol):
    """The part of `OutputWriter` that runs in the tasks."""

    def open_block(
        self, index: int, files: ManifestWriter
    ) -> contextlib.AbstractContextManager[Callable[[ScoredBatch], None]]: ...


class StagedResults(NamedTuple):
    files: Manifest  # with paths relative to the staging directory
    total: Any  # the sum of the accumulator's states; None if there are no rows


def stage_results(
    source: RowSource,
    scorer: RowScorer,
    accumulator: NamedAccumulator,
    directory: Location,
    outputs: Mapping[str, str | None],
    record: job_record.Record,
) -> StagedResults:
    """Write all `outputs` in one pass, skipping the blocks that an earlier run completed.

    `outputs` maps each name to its field, or to None. `record` identifies the job.
    """
    formats = {name: get_output_format(name) for name in outputs}
    are_tiled = [output_format.is_tiled for output_format in formats.values()]
    with_input = accumulator.needs_input or not all(are_tiled)  # tables hold passthrough columns
    plan = ScoringPlan.from_source(source, scorer, is_tiled=any(are_tiled), with_input=with_input)
    writers = {
        name: output_format.load_writer()(source, replace(scorer, field=outputs[name]), plan.tiling)
        for name, output_format in formats.items()
    }
    plan = plan._replace(blocks=plan.blocks.check_resources())
    block_files, total = stage_blocks(source, plan, writers, accumulator, directory, record)
    files: Manifest = {}
    for name, writer in writers.items():
        files |= _assemble_output(source, writer, directory, name, block_files[name], record)
    return StagedResults(files, total)


def stage_blocks(
    source: RowSource,
    plan: ScoringPlan,
    writers: Mapping[str, BlockWriter],
    accumulator: NamedAccumulator,
    directory: Location,
    record: job_record.Record,
) -> tuple[dict[str, Manifest], Any]:
    """Run the resumable pass. Returns the files of each writer's blocks, and the total state."""
    blocks = plan.blocks
    identity = record | {"by": _BLOCK_FORMAT_VERSION} if "by" in record else record
    chunks = [list(sizes) for sizes in plan.input_chunks]
    job_digest = job_record.compute_job_digest(identity)
    plan_digest = compute_digest([job_digest, list(writers), chunks, accumulator.stored_name])
    (directory / "plan").write(plan_digest.encode(), durable=False)

    if complete := _find_complete_blocks(directory, plan_digest, accumulator, blocks.client):
        log.info("%d of %d blocks were already written.", len(complete), plan.tiling.n_blocks)
        nodes = [None if index in complete else node for index, node in enumerate(blocks.nodes)]
        blocks = replace(blocks, nodes=nodes)
    stager = _BlockStager(directory, plan_digest, writers, accumulator, socket.gethostname())
    manifests, total = score_blocks(plan._replace(blocks=blocks), "writing", stager) or ([], None)
    source.require_unchanged()

    files = {}
    for name in writers:
        prefix = f"{_get_blocks_path(name)}/"
        files[name] = {
            path.removeprefix(prefix): checksum
            for manifest in manifests
            for path, checksum in manifest.items()
            if path.startswith(prefix)
        }
    return files, total


def choose_sync_mode(driver_host: str) -> SyncMode:
    """The driver syncs all files at the end, but cannot flush another host's page cache."""
    return "begin" if socket.gethostname() == driver_host else "wait"


def _get_blocks_path(output_name: str) -> str:
    return output_name if is_dataset(output_name) else f"pieces/{output_name}"


@dataclass(frozen=True, repr=False)
class _BlockStager:
    """The consumer of the scoring pass, which writes one block to every output."""

    directory: Location
    plan_digest: str
    writers: Mapping[str, BlockWriter]
    accumulator: Accumulator
    driver_host: str

    def __call__(
        self, index: int, batches: Iterator[ScoredBatch] | None
    ) -> tuple[list[Manifest], Any]:
        """Returns ([manifest], accumulator state). `batches` is None for a complete block."""
        if batches is None:
            receipt = _read_receipt(self.directory, index, self.plan_digest)
            if receipt is None:
                raise ClusterError(f"A worker cannot read the receipts in {self.directory}.")
            state = (
                None
                if receipt.accumulator_state is None
                else self.accumulator.decode(receipt.accumulator_state)
            )
            return [receipt.files], state
        # The digest differs if this worker sees another file system, or if the job has ended.
        if (self.directory / "plan").read() != self.plan_digest.encode():
            raise ClusterError(
                f"A worker cannot see {self.directory}. Write to storage that all workers share, "
                "and run one job at a time."
            )
        manifest, state = self._write_block(index, batches)
        encoded = None if state is None else self.accumulator.encode(state)
        receipt = Receipt(plan_digest=self.plan_digest, files=manifest, accumulator_state=encoded)
        job_record.write_record(self.directory / f"done/{index}", receipt, durable=False)
        return [manifest], state

    def _create_file_writer(self, output_name: str) -> ManifestWriter:
        directory = self.directory / _get_blocks_path(output_name)
        if not is_dataset(output_name):  # pieces are never published, so they need no fsync
            return ManifestWriter(directory, "never")
        return ManifestWriter(directory, choose_sync_mode(self.driver_host))

    def _write_block(self, index: int, batches: Iterator[ScoredBatch]) -> tuple[Manifest, Any]:
        files, state = {name: self._create_file_writer(name) for name in self.writers}, None
        with contextlib.ExitStack() as stack:
            sinks = [
                stack.enter_context(w.open_block(index, files[n])) for n, w in self.writers.items()
            ]
            for batch in batches:
                for write_batch in sinks:
                    write_batch(batch)
                if batch.results["label"].size:
                    state = map_reduce.sum_terms(state, self.accumulator.summarize_batch(batch))
        manifest: Manifest = {}
        for name, file_writer in files.items():
            manifest |= prefix_manifest(_get_blocks_path(name), file_writer.manifest)
        return manifest, state


def _read_receipt(directory: Location, index: int, plan_digest: str) -> Receipt | None:
    receipt = job_record.read_record(directory / f"done/{index}", Receipt)
    return receipt if receipt and receipt.plan_digest == plan_digest else None


def _verify_block(
    directory: Location, plan_digest: str, accumulator: Accumulator, index: int
) -> list[int]:
    """`[index]` if the block's receipt is valid and its files match their checksums, else `[]`."""
    receipt = _read_receipt(directory, index, plan_digest)
    # A block with rows has both files and an accumulator state.
    if receipt is None or not receipt.files or receipt.accumulator_state is None:
        return []
    try:
        accumulator.decode(receipt.accumulator_state)
    except Exception:  # decoders raise various types; this is no I/O error, as the bytes are read
        return []
    is_intact = all(compute_checksum(directory / path) == c for path, c in receipt.files.items())
    return [index] if is_intact else []


def _find_complete_blocks(
    directory: Location, plan_digest: str, accumulator: Accumulator, client: Any
) -> set[int]:
    arguments = [(int(name),) for name in (directory / "done").list_names() if name.isdecimal()]
    if not arguments:
        return set()
    verify = functools.partial(_verify_block, directory, plan_digest, accumulator)
    return set(map_reduce.map_reduce("checking", verify, arguments, {}, client))


def _assemble_output(
    source: RowSource,
    writer: OutputWriter,
    staging_directory: Location,
    name: str,
    block_files: Manifest,
    record: job_record.Record,
) -> Manifest:
    """Check the blocks' files, let `writer` complete the output, and write its commit marker."""
    directory, marker = (
        staging_directory / _get_blocks_path(name),
        get_output_format(name).marker_path,
    )
    sizes = directory.list_sizes()
    for path, checksum in block_files.items():
        if sizes.get(path) != get_recorded_size(checksum):
            raise OSError(f"{directory / path} was written, but is now missing or has another size")
    # Killed runs may have left temporary files, or blocks of another tiling.
    map_in_threads(lambda path: (directory / path).remove(), sizes.keys() - block_files.keys())

    files = ManifestWriter(directory if marker else staging_directory)
    writer.assemble_output(source, files, name, [directory / path for path in block_files], record)
    if not marker:
        return files.manifest
    manifest = dict(sorted((block_files | files.manifest).items()))
    files.write_file(marker, job_record.encode_record(record | {"files": manifest}))
    return prefix_manifest(name, manifest | files.manifest)
