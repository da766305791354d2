"""Read CSV and TSV files from the temporary Arrow file that `text_parsing` writes."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfcm.dataflow import memory
from dfcm.errors import translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles, Partition
from dfcm.sources.options import TEXT_OPTIONS, ReadOptions
from dfcm.sources.table.arrow_types import to_floats
from dfcm.sources.table.features import FeatureEncoder, NumberEncoding
from dfcm.sources.table.schema import (
    ChunkBatches,
    ChunkPlan,
    ColumnTypes,
    TableChunk,
    TableSchema,
    get_head_length,
)
from dfcm.sources.table.text_dialect import count_lossy_cells, mask_missing_cells
from dfcm.sources.table.text_parsing import ParsedText, parse_files
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import get_or_build_directory

_MAX_LOCAL_BYTES = 64 * memory.MIB  # up to this size, workers need no access to the temporary file
_REMEDY = (
    "Correct it; or mark it as missing with na_values= (--na-values); or set decimal= (--decimal); "
    "or leave the column out with columns= (--columns) or keep= (--keep)."
)
_parsed_by_directory: dict[Location, ParsedText] = {}


@dataclass(frozen=True, repr=False)
class _TextChunk(TableChunk):
    file: Location
    batches: range
    number_fields: Mapping[str, int]  # column name -> index of its float64 field
    text_fields: Mapping[str, int]  # column name -> index of the field with its original text
    na_values: Sequence[str]

    def read_fields(self, indices: list[int]) -> Iterator[list[pa.Array]]:
        included = sorted(set(indices))
        options = pa.ipc.IpcReadOptions(included_fields=included, use_threads=False)
        with (
            translate_read_errors(self.file, pa.ArrowException),
            pa.memory_map(self.file.path) as file,
        ):
            for batch in map(pa.ipc.open_file(file, options=options).get_batch, self.batches):
                columns = dict(zip(included, batch.columns, strict=True))
                yield [columns[index] for index in indices]

    def read_columns(self, names: Sequence[str]) -> Iterator[pa.Table]:
        mask = functools.partial(mask_missing_cells, na_values=self.na_values)
        indices = {**self.text_fields, **self.number_fields}
        for columns in self.read_fields([indices[name] for name in names]):
            yield pa.table([mask(c) if c.type == pa.string() else c for c in columns], list(names))

    def read_categories(self, names: Sequence[str]) -> Iterator[pa.Table]:
        return replace(self, number_fields={}).read_columns(names)

    def read(self, features: FeatureEncoder, passthrough: ColumnTypes) -> ChunkBatches:
        # A numeric column that a model encodes as categories must be matched as text.
        encodings = features.columns
        fields = {
            n: i for n, i in self.number_fields.items() if type(encodings.get(n)) is NumberEncoding
        }
        texts = self.read_fields([self.text_fields[name] for name in passthrough])
        for table in replace(self, number_fields=fields).read_columns(list(encodings)):
            columns = map(_cast_cells, next(texts), passthrough.values()) if passthrough else ()
            yield features.encode_rows(table), pa.table(list(columns), list(passthrough))


def _cast_cells(cells: pa.Array, dtype: pa.DataType) -> pa.Array:
    if dtype == pa.string():
        return cells
    return pc.if_else(pc.equal(cells, ""), None, cells).cast(dtype)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TextSchema(TableSchema):
    applies_na_values = True
    all_rows: _TextChunk
    batch_sizes: list[int]
    reparse: Callable[[Collection[str]], TextSchema]  # takes the columns whose text is required

    def ensure_text_columns(self, names: Collection[str]) -> Self:
        has_text = self.all_rows.text_fields.keys() >= set(names)
        return self if has_text else replace(self, all_rows=self.reparse(names).all_rows)

    def plan_chunks(self, types: ColumnTypes, row_bytes: int, streaming: bool) -> ChunkPlan:
        step = max(memory.choose_block_rows(self.n_rows, row_bytes) // max(1, *self.batch_sizes), 1)
        spans = [slice(start, start + step) for start in range(0, len(self.batch_sizes), step)]
        sizes = [sum(self.batch_sizes[span]) for span in spans]
        chunks = [replace(self.all_rows, batches=self.all_rows.batches[span]) for span in spans]
        task_bytes = max(sizes) * memory.estimate_task_bytes_per_row(max(row_bytes, 8 * len(types)))
        return ChunkPlan(chunks, sizes, task_bytes)

    def find_lossless_types(self, names: Sequence[str]) -> ColumnTypes:
        """A column is numeric only if all its cells round-trip, unlike 01234, NA or 1.50."""
        types = dict.fromkeys(names, pa.string())
        if numeric := [name for name in names if name in self.all_rows.number_fields]:
            batches = self.all_rows.read_fields([self.all_rows.text_fields[n] for n in numeric])
            counts = np.sum([list(map(count_lossy_cells, columns)) for columns in batches], axis=0)
            for name, (lossy_as_integer, lossy_as_float) in zip(numeric, counts, strict=True):
                if not (lossy_as_integer and lossy_as_float):
                    types[name] = pa.float64() if lossy_as_integer else pa.int64()
        return types

    def list_partitions(self) -> list[tuple[Partition, int]]:
        if not (names := list(self.partition_columns)):
            return []
        batches = (batch for batch in self.all_rows.read_categories(names) if len(batch))
        return [(batch[:1].to_pylist()[0], len(batch)) for batch in batches]  # each is of one file

    def has_nulls(self, name: str) -> bool:
        return bool(self.count_present_values([name])[0] < self.n_rows)


def describe_files(
    files: list[DataFile],
    inputs: InputFiles,
    options: ReadOptions,
    text_columns: Collection[str] = (),
) -> TextSchema:
    """Parse `files`, or reuse an earlier parse. `text_columns` also keep their original text."""

    def parse_into(directory: Location) -> None:
        output_file = directory / "table.arrow"
        _parsed_by_directory[directory] = parse_files(files, options, text_columns, output_file)

    option_values = tuple(getattr(options, name) for name in (*TEXT_OPTIONS, "na_values"))
    paths = (file.location.path for file in files)
    cache_key = (*paths, repr(files), *inputs.files.items(), option_values, *text_columns)
    parsed = _parsed_by_directory[get_or_build_directory(cache_key, parse_into)]
    reparse = functools.partial(describe_files, files, inputs, options)
    invalid, numeric = parsed.invalid_cells, parsed.numeric_columns
    if missing_text := invalid.keys() - set(parsed.text_columns):  # strings only after the head
        return reparse([*text_columns, *sorted(missing_text)])
    numbers = {name: i for i, name in enumerate(numeric) if name not in invalid}
    texts = {name: i for i, name in enumerate(parsed.text_columns, len(numeric))}
    batches = range(len(parsed.batch_sizes))
    all_rows = _TextChunk(parsed.file, batches, numbers, texts, options.na_values)
    names = list(dict.fromkeys([*parsed.dialect.names, *texts]))
    head = next(all_rows.read_columns(names))[: get_head_length(len(names))].columns
    return TextSchema(
        format_name="text table",
        notes=[*parsed.dialect.notes, *parsed.notes],
        is_local=sum(size for size, _ in inputs.files.values()) <= _MAX_LOCAL_BYTES,
        stored_at=parsed.file,
        types={name: pa.float64() if name in numbers else pa.string() for name in names},
        head={n: to_floats(c) if n in numbers else c for n, c in zip(names, head, strict=True)},
        n_rows=sum(parsed.batch_sizes),
        index=parsed.dialect.index_columns,
        partition_columns=names[len(parsed.dialect.names) :],
        column_errors={
            name: f"Column {name!r} is mostly numbers, but holds {invalid[name]}. {_REMEDY}"
            for name, score in zip(numeric, parsed.numeric_scores, strict=True)
            if name in invalid and score >= 0
        },
        all_rows=all_rows,
        batch_sizes=parsed.batch_sizes,
        reparse=reparse,
    )
