"""Split per-row results by partition into parquet files, in bounded memory.

A block's results are buffered in *runs*. A run with few partitions is written as one file for each.
Any other run would give tiny files, so it is spilled to one file, grouped by a hash *bucket* of the
partition. A second pass then merges each bucket of many runs into parquet files.
"""

import contextlib
import functools
import itertools
import re
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfcm.dataflow import map_reduce, memory
from dfcm.errors import InputError, format_names
from dfcm.outputs.parquet_writer import build_output_schema, open_parquet_file
from dfcm.outputs.schemas import BlockIndex
from dfcm.outputs.staging import choose_sync_mode
from dfcm.scoring.executor import ScoredBatch, ScoringPlan
from dfcm.scoring.scorer import RowScorer
from dfcm.scoring.tables import build_result_table
from dfcm.sources.source import RowSource
from dfcm.sources.table.arrow_types import is_text
from dfcm.storage.checksums import Manifest, ManifestWriter
from dfcm.storage.location import Location, map_in_threads

MAX_PARTITIONS = 10_000  # in one job
_BUCKET_COUNT, _RUN_BYTES = 128, 32 * memory.MIB
_MAX_NAME_BYTES = 255  # of a directory, on most file systems
NULL_TEXT = "__HIVE_DEFAULT_PARTITION__"


def _format_value(value: object) -> str:
    """Equal for all types of one value: a nullable integer column may be read as floats."""
    if value is None or value != value:
        return NULL_TEXT
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else quote(str(value), safe="")
    is_reserved = text == NULL_TEXT or text.upper() == "NULL"
    return f"%{ord(text[0]):X}{text[1:]}" if is_reserved else text


def _get_bucket(partition: str) -> int:
    return zlib.crc32(partition.encode()) % _BUCKET_COUNT


def _get_plain_type(dtype: pa.DataType) -> pa.DataType:
    """Each file would repeat a whole dictionary, and Arrow cannot reorder views."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(dtype, dtype)


class PartitionWriter:
    """Writes numbered files to one directory, and for each block N their index, `N.json`."""

    def __init__(
        self, source: RowSource, scorer: RowScorer, plan: ScoringPlan, keys: Sequence[str]
    ) -> None:
        self.keys, self.cluster_names = list(keys), scorer.cluster_names
        self.result_schema = schema = build_output_schema(source, scorer)
        fields = [field.with_type(_get_plain_type(field.type)) for field in schema]
        self.plain_schema = pa.schema(fields, schema.metadata)
        for key in keys:
            _require_key_column(self.plain_schema.field(key))
        self.first_rows: np.ndarray | None = None  # of each block, for the column `row`
        if set(source.passthrough_columns) <= set(keys) and "row" not in keys and source.is_sized:
            self.first_rows = np.cumsum([0, *plan.input_chunks[0]])
        # If the input has these partitions too, the files are about as large as the input's.
        self.is_presorted = set(keys) <= set(getattr(source.schema, "partition_columns", ()))
        self.min_file_bytes = memory.MIB // 4 if plan.tiling.n_blocks <= 64 else 4 * memory.MIB
        self.run_bytes = memory.cap_to_budget(1 / 32, _RUN_BYTES)
        self.driver_host = socket.gethostname()

    @contextlib.contextmanager
    def open_block(
        self, index: int, files: ManifestWriter
    ) -> Iterator[Callable[[ScoredBatch], None]]:
        block_index, run = BlockIndex(), list[pa.Table]()
        next_row = 0 if self.first_rows is None else int(self.first_rows[index])
        run_size, run_names = 0, (f"{index}-{number}" for number in itertools.count())

        def write_batch(batch: ScoredBatch) -> None:
            nonlocal next_row, run_size
            table = build_result_table(*batch[:2], self.result_schema, self.cluster_names)
            if self.plain_schema != self.result_schema:
                table = table.cast(self.plain_schema)
            if self.first_rows is not None:
                table = table.add_column(0, "row", [np.arange(next_row, next_row + len(table))])
            run.append(table)
            next_row, run_size = next_row + len(table), run_size + table.nbytes
            if run_size >= self.run_bytes:
                self._write_run(run, next(run_names), files, block_index)
                run_size = 0

        yield write_batch
        self._write_run(run, next(run_names), files, block_index)
        temporary_files = ManifestWriter(files.directory, "never")
        temporary_files.write_file(f"{index}.json", msgspec.json.encode(block_index))
        files.manifest |= temporary_files.manifest

    def _write_run(
        self, run: list[pa.Table], name: str, files: ManifestWriter, block_index: BlockIndex
    ) -> None:
        """Write and empty `run`."""
        if not sum(map(len, run)):
            return
        table, spans = self._group_rows(run)
        if self.is_presorted or len(spans) <= max(table.nbytes // self.min_file_bytes, 2):
            block_index.files |= self._write_files(table, spans, name, files)
            return
        spill, sizes = ManifestWriter(files.directory, "never"), np.zeros(_BUCKET_COUNT, np.int64)
        with spill.create_file(name) as stream:
            for bucket, partitions in itertools.groupby(spans, _get_bucket):
                bucket_spans, start = [spans[partition] for partition in partitions], stream.tell()
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                    writer.write_table(table[bucket_spans[0].start : bucket_spans[-1].stop])
                stream.write(sink.getvalue())
                sizes[bucket] = stream.tell() - start
        files.manifest |= spill.manifest
        block_index.spills[name] = [0, *sizes.cumsum().tolist()]
        block_index.spilled_partitions = sorted({*block_index.spilled_partitions, *spans})

    def _group_rows(self, tables: list[pa.Table]) -> tuple[pa.Table, dict[str, slice]]:
        """Move `tables` into one, ordered by bucket and partition, with each partition's rows."""
        table = pa.concat_tables(tables)
        tables.clear()
        codes, partitions = self._encode_key(table, self.keys[0])
        for key in self.keys[1:]:
            key_codes, names = self._encode_key(table, key)
            pairs = pa.array(codes * np.int64(len(names)) + key_codes).dictionary_encode()
            self._require_few_partitions(len(pairs.dictionary))
            indices = (divmod(pair, len(names)) for pair in pairs.dictionary.to_pylist())
            partitions = [f"{partitions[first]}/{names[second]}" for first, second in indices]
            codes = pairs.indices.to_numpy()
        if len(partitions) == 1:
            return table, {partitions[0]: slice(0, len(table))}
        ordered = sorted(set(partitions), key=lambda partition: (_get_bucket(partition), partition))
        ranks = {partition: rank for rank, partition in enumerate(ordered)}
        codes = np.array([ranks[partition] for partition in partitions], np.uint16).take(codes)
        order = np.argsort(codes, kind="stable")  # a radix sort, for 16 bits
        edges = np.searchsorted(codes.take(order), np.arange(len(ordered) + 1, dtype=np.uint16))
        spans = itertools.starmap(slice, itertools.pairwise(edges.tolist()))
        return pc.take(table, order, boundscheck=False), dict(zip(ordered, spans, strict=True))

    def _encode_key(self, table: pa.Table, key: str) -> tuple[np.ndarray, list[str]]:
        """Each row's index in a list of directory names."""
        encoded = pc.dictionary_encode(table[key], null_encoding="encode").combine_chunks()
        self._require_few_partitions(len(encoded.dictionary))
        names = [f"{key}={_format_value(value)}" for value in encoded.dictionary.to_pylist()]
        if len((longest := max(names, key=len)).encode()) > _MAX_NAME_BYTES:
            raise InputError(
                f"The partition {longest[:60]!r}… is over {_MAX_NAME_BYTES} bytes when escaped, "
                "too long for a directory's name. Partition by a column of shorter values."
            )
        return encoded.indices.to_numpy(), names

    def _require_few_partitions(self, count: int) -> None:
        if count > MAX_PARTITIONS:
            raise InputError(
                f"partition_by= (--partition-by) {format_names(self.keys)} gives over "
                f"{MAX_PARTITIONS:,} partitions. Use coarser columns, or select fewer with where=."
            )

    def _write_files(
        self, table: pa.Table, spans: dict[str, slice], stem: str, files: ManifestWriter
    ) -> dict[str, str]:
        """Write one parquet file for each partition. Returns the partitions by file name."""
        table, partitions = table.drop_columns(self.keys), {}
        for number, (partition, span) in enumerate(spans.items()):
            partitions[name := f"{stem}-{number}"] = partition
            with open_parquet_file(files, name, table.schema) as writer:
                writer.write_table(table[span])
        return partitions

    def merge_spills(
        self, plan: ScoringPlan, directory: Location, manifest: Manifest
    ) -> dict[str, Manifest]:
        """On the driver: run the second pass. Returns each partition's files in `directory`."""
        partitions, spills, all_partitions = dict[str, str](), dict[str, np.ndarray](), set[str]()
        for indices in itertools.batched(range(plan.tiling.n_blocks), 64, strict=False):
            for content in map_in_threads(lambda i: (directory / f"{i}.json").read(), indices):
                block_index = msgspec.json.decode(content or b"", type=BlockIndex)
                partitions |= block_index.files
                spills |= {name: np.array(edges) for name, edges in block_index.spills.items()}
                all_partitions.update(block_index.files.values(), block_index.spilled_partitions)
                self._require_few_partitions(len(all_partitions))
        if spills:
            tasks = _plan_merges(list(spills), np.array(list(spills.values())), self.run_bytes)
            merge = functools.partial(self._merge_ranges, directory)
            arguments = [(number, *task) for number, task in enumerate(tasks)]
            with memory.limit_concurrency(3 * self.run_bytes):
                merged = map_reduce.map_reduce("merging", merge, arguments, {}, plan.blocks.client)
            partitions |= {name: partition for name, partition, _ in merged}
            manifest = manifest | {name: checksum for name, _, checksum in merged}
        files: dict[str, Manifest] = {partition: {} for partition in sorted(all_partitions)}
        for name, partition in partitions.items():
            files[partition][name] = manifest[name]
        return files

    def _merge_ranges(
        self, directory: Location, number: int, names: list[str], ranges: np.ndarray
    ) -> list[tuple[str, str, str]]:
        """Merge one byte range of each spill. Returns each file's name, partition and checksum."""

        def read_range(index: int) -> Iterator[pa.Table]:
            (start, end), path = ranges[index].tolist(), (directory / names[index]).path
            reader = pa.BufferReader(directory.fs.cat_file(path, start=start, end=end))
            while reader.tell() < end - start:
                yield pa.ipc.open_stream(reader).read_all()

        nonempty = np.flatnonzero(ranges[:, 1] > ranges[:, 0]).tolist()
        map_function = map if directory.is_local else map_in_threads
        tables = list(itertools.chain(*map_function(lambda i: list(read_range(i)), nonempty)))
        files = ManifestWriter(directory, choose_sync_mode(self.driver_host))
        partitions = self._write_files(*self._group_rows(tables), f"merged-{number}", files)
        return [(name, partition, files.manifest[name]) for name, partition in partitions.items()]


def _require_key_column(field: pa.Field) -> None:
    if re.search(r"^[._]|[/\\=%\x00-\x1f]", field.name):
        raise InputError(
            f"partition_by= cannot use {field.name!r}: readers skip or misread a directory whose "
            "key starts with . or _, or holds /, \\, = or %. Rename the column."
        )
    tests = is_text, pa.types.is_primitive, pa.types.is_decimal, pa.types.is_null
    if not any(is_type(field.type) for is_type in tests):
        raise InputError(
            f"partition_by= needs text, numbers, booleans or dates, and {field.name!r} holds "
            f"{field.type}. Name another column."
        )


def _split_by_size(sizes: np.ndarray, max_size: int) -> Iterator[slice]:
    """Consecutive slices whose sum is positive, and at most `max_size` unless one item is more."""
    start = total = 0
    for index, size in enumerate(sizes.tolist()):
        if total and size and total + size > max_size:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def _plan_merges(
    names: list[str], edges: np.ndarray, max_bytes: int
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Each task's spills and byte ranges, from the buckets' `edges` (n_spills, n_buckets + 1)."""
    bucket_sizes = np.diff(edges.sum(axis=0))
    task_bytes = min(max(int(bucket_sizes.sum()) // 16, memory.MIB), max_bytes)
    for buckets in _split_by_size(bucket_sizes, task_bytes):
        ranges = edges[:, [buckets.start, buckets.stop]]
        for spills in _split_by_size(ranges[:, 1] - ranges[:, 0], max_bytes):
            yield names[spills], ranges[spills]
