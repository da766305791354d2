"""Write per-row results as one CSV file that is safe to open in a spreadsheet."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dfcm.dataflow import progress
from dfcm.outputs.parquet_writer import build_output_schema
from dfcm.scoring.executor import OutputTiling, ScoredBatch
from dfcm.scoring.scorer import RowScorer
from dfcm.scoring.tables import build_result_table
from dfcm.sources.source import RowSource
from dfcm.sources.table import arrow_types
from dfcm.storage.checksums import ManifestWriter, copy_stream
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location

_FORMULA_PATTERN = r"^([\t\r]|[\s\p{Z}]*[-=+@＝＋－＠])"
_NUMBER_PATTERN = r"^ *[-+]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?$"
_FORMATTED_BY_ARROW = arrow_types.is_number, arrow_types.is_date, pa.types.is_time, pa.types.is_null


class CsvWriter:
    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        self.schema, self.cluster_names = build_output_schema(source, scorer), scorer.cluster_names

    @contextlib.contextmanager
    def open_block(
        self, index: int, files: ManifestWriter
    ) -> Iterator[Callable[[ScoredBatch], None]]:
        with files.create_file(str(index)) as stream:
            yield lambda batch: write_table(
                build_result_table(*batch[:2], self.schema, self.cluster_names), stream, False
            )

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        with files.create_file(name) as stream:
            write_table(pa.table([pa.nulls(0)] * len(self.schema), self.schema.names), stream)
            for block in progress.track_items(f"making {name}", blocks):
                with block.open() as block_stream:
                    copy_stream(block_stream, stream)


def write_table(table: pa.Table, stream: IO[bytes], include_header: bool = True) -> None:
    names = _escape_formulas(pa.array(table.column_names, pa.large_string())).to_pylist()
    options = pyarrow.csv.WriteOptions(include_header=include_header, batch_size=8192)
    columns = [_format_column(column) for column in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, names), stream, options)


def to_arrow_column(series: Any) -> pa.Array:
    """A pandas Series for `write_table`. Objects become strings, so that keys stay exact."""
    if series.dtype != object:
        return pa.array(series)
    is_missing = series.isna().to_numpy()
    return pa.array(list(map(_format_value, series)), pa.large_string(), mask=is_missing)


def _format_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if getattr(column.type, "extension_name", "").startswith("pandas."):  # periods, intervals
        column = pa.chunked_array([pa.array(column.to_pandas().astype("string"))])
    if pa.types.is_floating(column.type):  # NaN is written as an empty cell
        return pc.if_else(pc.is_nan(column), None, column)
    if any(is_type(column.type) for is_type in _FORMATTED_BY_ARROW):
        return column
    if not arrow_types.is_text(column.type):
        column = pa.chunked_array([map(_format_value, column.to_pylist())], pa.large_string())
    return _escape_formulas(column.cast(pa.large_string()))


def _format_value(value: object) -> str | None:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_format_value)
    return None if value is None else value.hex() if isinstance(value, bytes) else str(value)


def _escape_formulas(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    has_formula_prefix = pc.match_substring_regex(text, _FORMULA_PATTERN)
    if not pc.any(has_formula_prefix).as_py():
        return text
    is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(text, _NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
