"""Read parquet datasets: plan chunks from the footers, and read each with pyarrow in a task."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dfcm.dataflow import memory, thread_executor
from dfcm.errors import InputError, format_names, translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.options import ReadOptions
from dfcm.sources.partition_filter import Partition
from dfcm.sources.table import arrow_types
from dfcm.sources.table.features import CategoryEncoding, FeatureEncoder
from dfcm.sources.table.schema import (
    ChunkBatches,
    ChunkPlan,
    ColumnTypes,
    TableChunk,
    TableSchema,
    cast_column,
    get_head_length,
)
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file

_UNNAMED_INDEX = "__index_level_0__"
_BATCH_BYTES = 8 * memory.MIB
_FILE_OVERHEAD_BYTES = 64 << 10  # opening a file takes about as long as reading this much
_PAGE_BYTES = 3 * memory.MIB  # for each column: a buffer, a page and a dictionary
_MAX_HEAD_FILES, _MAX_HEAD_BYTES = 64, 256 * memory.MIB


def is_index_name(name: str) -> bool:
    return bool(re.fullmatch(r"__index_level_\d+__|__null_dask_index__", name))


def open_file(file: Location, int96_unit: str = "us", **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        file.path,
        filesystem=None if file.is_local else file.fs,
        pre_buffer=False,  # without this and `buffer_size`, pyarrow buffers the whole file
        buffer_size=1 << (16 if file.is_local else 20),  # for each column
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


def _register_pandas_types() -> None:
    """Until pandas has converted a period to Arrow, pyarrow reads periods as integers."""
    import pandas as pd

    pa.array(pd.PeriodIndex([], freq="D"))


@dataclass(frozen=True)
class ParquetFooter:
    file: Location
    schema: pa.Schema
    group_rows: list[int]
    partition: Partition
    index: list[str]  # pandas index columns
    index_ranges: dict[str, range]  # each RangeIndex, which only the metadata stores
    geo_metadata: bytes | None

    @classmethod
    def from_file(cls, data_file: DataFile) -> Self:
        location, partition = data_file
        file = ensure_local_file(location) if location.is_web else location
        with translate_read_errors(location, pa.ArrowException), open_file(file) as reader:
            metadata, schema = reader.metadata, reader.schema_arrow
        rows = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        pandas_metadata = schema.pandas_metadata or {}
        dtypes = (str(column.get("numpy_type")) for column in pandas_metadata.get("columns", ()))
        if any(dtype.startswith(("period", "interval")) for dtype in dtypes):
            _register_pandas_types()
            schema = metadata.schema.to_arrow_schema()
        index = pandas_metadata.get("index_columns", [])
        ranges = {
            str(item["name"] or _UNNAMED_INDEX): range(item["start"], item["stop"], item["step"])
            for item in index
            if isinstance(item, dict)
        }
        ranges = {n: r for n, r in ranges.items() if len(r) == sum(rows) and n not in schema.names}
        stored = [name for name in index if isinstance(name, str)]
        geo = (schema.metadata or {}).get(b"geo")
        return cls(file, schema.remove_metadata(), rows, partition, stored, ranges, geo)


def read_footers(files: list[DataFile]) -> list[ParquetFooter]:
    if all(file.location.is_local for file in files):
        return list(map(ParquetFooter.from_file, files))
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(ParquetFooter.from_file, files))


def _find_common_type(name: str, dtypes: list[pa.DataType]) -> pa.DataType | None:
    try:
        schemas = [pa.schema([(name, dtype)]) for dtype in dtypes]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        if all(map(arrow_types.is_number, dtypes)):
            return pa.float64()
        return pa.large_string() if all(map(arrow_types.is_text, dtypes)) else None


@dataclass(frozen=True)
class _UnifiedColumns:
    types: dict[str, pa.DataType]
    index: list[str]
    partition_columns: list[str]
    column_errors: dict[str, str]


def _unify_columns(footers: list[ParquetFooter]) -> _UnifiedColumns:
    """Match columns by name. A numeric column that a file lacks gets a `column_errors` entry."""
    examples = [footers[0]]  # about one file per distinct schema
    for footer in footers:
        if not any(footer.schema.equals(example.schema) for example in examples[-8:]):
            examples.append(footer)
    files_by_type: dict[str, dict[pa.DataType, Location]] = {}
    names = [set(example.schema.names) for example in examples]
    for example, columns in zip(examples, names, strict=True):
        if len(columns) < len(example.schema):
            raise InputError(f"{example.file} repeats a column name. Rename the columns.")
        for field in example.schema:
            files_by_type.setdefault(field.name, {}).setdefault(field.type, example.file)

    types, errors = {}, {}
    remedy = "Rewrite it, or name the features with columns= (--columns)."
    for name, files in files_by_type.items():
        common = _find_common_type(name, list(files)) if len(files) > 1 else next(iter(files))
        types[name] = pa.string() if common is None else common
        absent = [e.file for e, columns in zip(examples, names, strict=True) if name not in columns]
        is_numeric = (absent or not common) and any(
            arrow_types.is_number(dtype) or arrow_types.is_list(dtype) for dtype in files
        )
        if is_numeric and absent:
            errors[name] = f"{absent[0]} has no column {name!r}, which other files have. {remedy}"
        elif is_numeric and common is None:
            conflicts = format_names(f"{dtype} in {file}" for dtype, file in files.items())
            errors[name] = f"Column {name!r} differs in type between files: {conflicts}. {remedy}"

    partition_keys = list(dict.fromkeys(key for footer in footers for key in footer.partition))
    for key in partition_keys:
        values = {footer.partition.get(key) or "0" for footer in footers}
        is_integer = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values)
        types.setdefault(key, pa.int64() if is_integer else pa.string())

    index = {name for footer in footers for name in footer.index}
    for footer in footers:
        for name, labels in footer.index_ranges.items():
            if name != _UNNAMED_INDEX or labels != range(len(labels)):  # not the default index
                types.setdefault(name, pa.int64())
                index.add(name)
    index_columns = [name for name in types if name in index or is_index_name(name)]
    return _UnifiedColumns(types, index_columns, partition_keys, errors)


class RowSpan(NamedTuple):
    """Consecutive rows of one file."""

    file: Location
    partition: Partition
    index_ranges: dict[str, range]  # starting at the first row of `groups`
    groups: list[int]  # row group indices
    offset: int  # from the first row of `groups`
    row_count: int

    @classmethod
    def from_footer(
        cls, footer: ParquetFooter, groups: list[int], first_row: int, offset: int, count: int
    ) -> Self:
        index_ranges = {name: values[first_row:] for name, values in footer.index_ranges.items()}
        return cls(footer.file, footer.partition, index_ranges, groups, offset, count)


@dataclass(frozen=True, repr=False)
class ParquetChunk(TableChunk):
    spans: list[RowSpan]
    types: ColumnTypes
    batch_rows: int
    int96_unit: str = "us"
    prefetch: bool = False  # on an otherwise idle thread
    dictionary_columns: tuple[str, ...] = ()  # string columns to read dictionary-encoded

    def read_columns(self, names: Sequence[str]) -> Iterator[pa.Table]:
        tables = (table for span in self.spans for table in self._read_span(span, names))
        batches = thread_executor.prefetch_items(tables) if self.prefetch else tables
        return _coalesce_tables(batches, self.batch_rows // 2)

    def read_categories(self, names: Sequence[str]) -> Iterator[pa.Table]:
        return replace(self, dictionary_columns=tuple(names)).read_columns(names)

    def read(self, features: FeatureEncoder, passthrough: ColumnTypes) -> ChunkBatches:
        if len(self.spans) == 1:
            features = replace(features, input_name=repr(self.spans[0].file))
        categorical = (
            name for name, e in features.columns.items() if isinstance(e, CategoryEncoding)
        )
        names = tuple(name for name in categorical if name not in passthrough)
        return TableChunk.read(replace(self, dictionary_columns=names), features, passthrough)

    def _open_file(self, file: Location) -> pq.ParquetFile:
        reader = open_file(file, self.int96_unit)
        requested = self.dictionary_columns
        if not requested or not (names := {*requested} & {*reader.schema_arrow.names}):
            return reader
        with reader:
            return open_file(file, self.int96_unit, metadata=reader.metadata, read_dictionary=names)

    def read_row_groups(
        self, reader: pq.ParquetFile, span: RowSpan, names: Sequence[str]
    ) -> Iterator[pa.Table]:
        """Yield every row of `span.groups`, with the columns in `names` that the file has."""
        stored = set(reader.schema_arrow.names)
        present = [name for name in names if name in stored]
        # Selecting many thousands of columns by name takes longer than reading them.
        columns = None if len(present) == len(stored) else present
        for batch in reader.iter_batches(self.batch_rows, span.groups, columns, use_threads=False):
            yield pa.Table.from_batches([batch])

    def _read_span(self, span: RowSpan, names: Sequence[str]) -> Iterator[pa.Table]:
        with (
            translate_read_errors(span.file, pa.ArrowException),
            self._open_file(span.file) as reader,
        ):
            offset, read_count = span.offset, 0
            for batch in self.read_row_groups(reader, span, names):
                table = batch.slice(min(offset, len(batch)), span.row_count - read_count)
                for name in sorted(set(names).difference(batch.column_names)):
                    column = self.create_implied_column(span, name, read_count, len(table))
                    table = table.append_column(name, column)
                offset, read_count = max(offset - len(batch), 0), read_count + len(table)
                if len(table):
                    yield table if table.column_names == names else table.select(names)
                if read_count == span.row_count:
                    return
            raise InputError(f"{span.file} has lost rows since the job began. Run it again.")

    def create_implied_column(self, span: RowSpan, name: str, start: int, count: int) -> pa.Array:
        """Create a column that the file does not store: a RangeIndex, partition key or nulls."""
        if (values := span.index_ranges.get(name)) is not None:
            return pa.array(values.start + values.step * (span.offset + start + np.arange(count)))
        if (value := span.partition.get(name)) is None:
            return pa.nulls(count, self.types[name])
        return pa.repeat(pa.scalar(value).cast(self.types[name]), count)


def _coalesce_tables(tables: Iterable[pa.Table], min_rows: int) -> Iterator[pa.Table]:
    """Concatenate consecutive small tables of equal schema, to amortize per-batch overhead."""
    pending: list[pa.Table] = []
    count = 0
    for table in tables:
        if pending and not table.schema.equals(pending[0].schema):
            yield pa.concat_tables(pending)
            pending, count = [], 0
        pending.append(table)
        count += len(table)
        if count >= min_rows:
            yield pa.concat_tables(pending)
            pending, count = [], 0
    if pending:
        yield pa.concat_tables(pending)


def _count_nanosecond_overflows(table: pa.Table) -> int:
    years = [pc.min_max(pc.year(column)).as_py().values() for column in table.columns]
    return sum(not 1678 <= year <= 2261 for bounds in years for year in bounds if year is not None)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ParquetSchema(TableSchema):
    footers: list[ParquetFooter]

    def create_chunk(self, spans: list[RowSpan], *arguments: Any) -> ParquetChunk:
        return ParquetChunk(spans, *arguments)

    def list_partitions(self) -> list[tuple[Partition, int]]:
        footers = self.footers if self.partition_columns else []
        return [(footer.partition, sum(footer.group_rows)) for footer in footers]

    def load_head(self) -> Self:
        spans, count = list[RowSpan](), get_head_length(len(self.types))
        footers = [footer for footer in self.footers if any(footer.group_rows)]
        for footer in footers[:_MAX_HEAD_FILES]:
            if rows := min(sum(footer.group_rows), count - sum(span.row_count for span in spans)):
                groups = list(range(len(footer.group_rows)))
                spans.append(RowSpan.from_footer(footer, groups, 0, 0, rows))
        chunk, names = self.create_chunk(spans, self.types, count), list(self.types)
        column_bytes = _estimate_page_bytes(footers, 8) + 1
        step = max(memory.cap_to_budget(1 / 2, _MAX_HEAD_BYTES) // column_bytes, 1)
        heads = (_read_head(chunk, names[i : i + step]) for i in range(0, len(names), step))
        return replace(self, head={name: head[name] for head in heads for name in head})

    def plan_chunks(self, types: ColumnTypes, row_bytes: int, streaming: bool) -> ChunkPlan:
        if not self.n_rows:
            return ChunkPlan([self.create_chunk([], types, 1)], [0])
        equivalent_rows = self.n_rows + len(self.footers) * _FILE_OVERHEAD_BYTES / row_bytes
        target_bytes = memory.choose_block_rows(equivalent_rows, row_bytes) * row_bytes
        # A reader cannot seek within a row group, so split one only if results must be buffered.
        max_rows = int(self.n_rows) if streaming else memory.get_max_task_rows(row_bytes)
        blocks: list[list[RowSpan]] = []
        free_bytes = 0
        for footer in self.footers:
            free_bytes, first_row = free_bytes - _FILE_OVERHEAD_BYTES, 0
            for group, size in enumerate(footer.group_rows):
                for offset in range(0, size, max_rows):
                    rows = min(size - offset, max_rows)
                    if rows * row_bytes > free_bytes or offset:
                        blocks.append([])
                        free_bytes = target_bytes
                    free_bytes -= rows * row_bytes
                    spans = blocks[-1]
                    if spans and spans[-1].file is footer.file:
                        spans[-1].groups.append(group)
                        spans[-1] = spans[-1]._replace(row_count=spans[-1].row_count + rows)
                    else:
                        spans.append(RowSpan.from_footer(footer, [group], first_row, offset, rows))
                first_row += size
        batch_rows = min(_BATCH_BYTES, target_bytes) // row_bytes
        batch_rows = max(min(batch_rows, memory.get_max_task_rows(row_bytes) // 4), 256)
        sizes = [sum(span.row_count for span in spans) for spans in blocks]
        unit = "ns" if any(dtype != self.types[name] for name, dtype in types.items()) else "us"
        prefetch = len(blocks) == 1 and sizes[0] > 2 * batch_rows
        chunks = [self.create_chunk(spans, types, batch_rows, unit, prefetch) for spans in blocks]
        buffered_rows = (4 if prefetch else 2) * batch_rows if streaming else max(sizes)
        batch_bytes = min(buffered_rows, max(sizes)) * memory.estimate_task_bytes_per_row(row_bytes)
        page_bytes = len(types) * _estimate_page_bytes(self.footers, row_bytes // len(types) + 1)
        return ChunkPlan(chunks, sizes, batch_bytes + page_bytes)

    def find_lossless_types(self, names: Sequence[str]) -> ColumnTypes:
        """Spark's INT96 has nanoseconds in any year; Arrow's timestamp[ns] covers 1678 to 2261."""
        types = dict(super().find_lossless_types(names))
        if timestamps := {name for name, dtype in types.items() if dtype == pa.timestamp("us")}:
            with open_file(self.footers[0].file) as reader:
                paths = [c.path for c in reader.schema if c.physical_type == "INT96"]
            int96_columns = [path for path in paths if path in timestamps]
            if int96_columns and not self.reduce_columns(
                int96_columns, _count_nanosecond_overflows
            ):
                types |= dict.fromkeys(int96_columns, pa.timestamp("ns"))
        return types

    def has_nulls(self, name: str) -> bool:
        return any(_may_hold_nulls(footer, name) for footer in self.footers)


def _may_hold_nulls(footer: ParquetFooter, name: str) -> bool:
    if name not in footer.schema.names:
        return name not in footer.index_ranges and footer.partition.get(name) is None
    with translate_read_errors(footer.file, pa.ArrowException), open_file(footer.file) as reader:
        index, metadata = [column.path for column in reader.schema].index(name), reader.metadata
    chunks = (metadata.row_group(i).column(index) for i in range(metadata.num_row_groups))
    return any(getattr(chunk.statistics, "null_count", 1) != 0 for chunk in chunks)


def _estimate_page_bytes(footers: list[ParquetFooter], cell_bytes: int) -> int:
    """The memory needed to read one column, however few rows are requested."""
    max_group_rows = max((n for footer in footers for n in footer.group_rows), default=0)
    return min(_PAGE_BYTES, 2 * cell_bytes * max_group_rows)


def _read_head(chunk: ParquetChunk, names: list[str]) -> dict[str, pa.Array | np.ndarray]:
    head, tables = {}, chunk.read_columns(names)
    for name, *batches in zip(names, *(table.columns for table in tables), strict=True):
        dtype = chunk.types[name]
        if arrow_types.is_number(dtype):
            numbers = list(map(arrow_types.to_floats, batches))
            head[name] = numbers[0] if len(numbers) == 1 else np.concatenate([[], *numbers])
        else:
            first_type = batches[0].type if batches else dtype
            arrays = [c for batch in batches if batch.type == first_type for c in batch.chunks]
            head[name] = cast_column(pa.chunked_array(arrays, first_type), dtype)
    return head


def describe_files(
    files: list[DataFile], inputs: InputFiles, options: ReadOptions
) -> ParquetSchema:
    footers = read_footers(files)
    footers = [footer for footer in footers if any(footer.group_rows)] or footers
    columns = _unify_columns(footers)
    return ParquetSchema(
        format_name="parquet dataset",
        stored_at=footers[0].file,
        head={},
        geo_metadata=footers[0].geo_metadata,
        n_rows=sum(sum(footer.group_rows) for footer in footers),
        footers=footers,
        **vars(columns),
    ).load_head()
