"""Parse text tables once, into a temporary Arrow file of their numbers and strings."""

import codecs
import contextlib
import csv
import importlib
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dfcm.dataflow import memory, progress, thread_executor
from dfcm.dataflow.memory import MIB
from dfcm.errors import InputError, format_names, translate_read_errors
from dfcm.sources.file_listing import DataFile
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note, expand_patterns
from dfcm.sources.table import text_dialect
from dfcm.sources.table.column_selection import is_key_name
from dfcm.sources.table.text_dialect import BLOCK_BYTES_PER_COLUMN, WHITESPACE, Dialect, parse_cells
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file

_MAX_LINE_LENGTH = 16 * MIB  # in characters, for lines that Python splits
_BLOCK_MEMORY_FRACTION = 1 / 256  # pyarrow prefetches 32 blocks
_SUMMARY_LABEL = r"(?i)^\s*((grand )?totals?|sum|average|mean):?\s*$"
_ERRORS = [pa.ArrowException, csv.Error, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile]
with contextlib.suppress(ImportError):  # fsspec decompresses with isal if it is installed
    _ERRORS.append(importlib.import_module("isal.isal_zlib").error)


@dataclass
class ParsedText:
    """`file` has one field for each of `numeric_columns`, then one for each of `text_columns`."""

    file: Location
    dialect: Dialect  # of the first input file
    numeric_columns: list[str]
    text_columns: list[str]  # stored verbatim
    has_row_labels: bool
    numeric_scores: np.ndarray  # of `numeric_columns`; see ParsedCells
    invalid_cells: dict[str, str] = field(default_factory=dict)  # describes each column's first
    batch_sizes: list[int] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


@contextlib.contextmanager
def _open_decompressed(file: Location, encoding: str) -> Iterator[IO[bytes]]:
    """Read and decoding errors in the `with` block are raised as InputError."""
    decompress = fsspec.compression.compr[fsspec.utils.infer_compression(file.name)]
    with (
        translate_read_errors(file, *_ERRORS),
        (ensure_local_file(file) if file.is_web else file).open() as raw,
    ):
        try:
            yield decompress(raw, mode="r")
        except (UnicodeError, pa.ArrowInvalid) as error:
            if isinstance(error, pa.ArrowInvalid) and "UTF8" not in str(error):
                raise
            raise InputError(
                f"{file} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding "
                "with encoding= (--encoding), such as cp1252 or utf-16."
            ) from None


def _build_long_line_error(file: Location, limit: int) -> InputError:
    return InputError(
        f"{file} has a line of over {limit:,} characters, which is the limit. Check its line "
        "endings and look for an unclosed quote, or convert it to parquet."
    )


def _build_ragged_error(file: Location, width: int, expected_width: int, line: str) -> InputError:
    return InputError(
        f"A line of {file} has {width} cells where the others have {expected_width}: "
        f"{line[:80]!r}. Correct or remove it, or set separator= (--separator); ' ' stands for any "
        "run of spaces and tabs."
    )


def _read_lines(stream: IO[bytes], file: Location, encoding: str) -> Iterator[str]:
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    text = io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding, newline="")
    limit = max(memory.cap_to_budget(_BLOCK_MEMORY_FRACTION, _MAX_LINE_LENGTH), 2 * MIB)
    while line := text.readline(limit + 1):
        if len(line) > limit:
            raise _build_long_line_error(file, limit)
        yield line


def _read_dialect(file: Location, options: ReadOptions) -> Dialect:
    lines, length = list[str](), 0
    with _open_decompressed(file, options.encoding) as stream:
        for line in _read_lines(stream, file, options.encoding):
            lines.append(line)
            if (length := length + len(line)) > MIB and len(lines) >= 4:
                break
    return text_dialect.detect_dialect(lines, options, repr(file))


def _read_delimited(file: Location, dialect: Dialect, encoding: str) -> Iterator[pa.RecordBatch]:
    errors = []

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f' \t"{dialect.separator}') or row.text.startswith("!series_matrix"):
            return "skip"
        errors.append(_build_ragged_error(file, row.actual_columns, row.expected_columns, row.text))
        return "error"

    min_block_bytes = BLOCK_BYTES_PER_COLUMN * len(dialect.names)
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=max(memory.cap_to_budget(_BLOCK_MEMORY_FRACTION, 4 * MIB), min_block_bytes),
        skip_rows=dialect.skip_lines,
        column_names=dialect.names,
        encoding=encoding,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator, newlines_in_values=True, invalid_row_handler=handle_ragged_row
    )
    as_strings = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(dialect.names, pa.string()))
    with _open_decompressed(file, encoding) as stream:
        try:
            yield from pyarrow.csv.open_csv(stream, read_options, parse_options, as_strings)
        except pa.ArrowInvalid as error:
            if errors:
                raise errors[0] from None
            if "straddl" in str(error):
                raise _build_long_line_error(file, read_options.block_size) from None
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise


def _read_whitespace_separated(
    file: Location, dialect: Dialect, encoding: str
) -> Iterator[pa.RecordBatch]:
    """Uses the csv module, since pyarrow cannot treat a run of whitespace as one separator."""
    width = len(dialect.names)
    with _open_decompressed(file, encoding) as stream:
        lines = itertools.islice(_read_lines(stream, file, encoding), dialect.skip_lines, None)
        rows = filter(None, text_dialect.create_csv_reader(lines, WHITESPACE, dialect.has_quotes))
        while batch := list(itertools.islice(rows, max((1 << 19) // width, 64))):
            if ragged := next((row for row in batch if len(row) != width), None):
                raise _build_ragged_error(file, len(ragged), width, " ".join(ragged))
            yield pa.record_batch(list(map(pa.array, zip(*batch, strict=True))), dialect.names)


def read_cells(file: Location, dialect: Dialect, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """Yield the data rows in batches of string columns."""
    read = _read_whitespace_separated if dialect.separator == WHITESPACE else _read_delimited
    return read(file, dialect, options.encoding)


def _drop_blank_rows(batch: pa.RecordBatch, has_labels: bool, is_last: bool) -> pa.RecordBatch:
    """Drop rows of only separators: all of them if rows have labels, else those at the file's end.

    The others are rows of missing values, and dropping one would shift the later row indices.
    """
    is_blank = np.full(len(batch), has_labels or is_last)
    for column in batch.columns:
        if not is_blank.any():
            return batch
        is_blank &= pc.equal(pc.ascii_trim_whitespace(column), "").to_numpy(False)
    return batch.filter(~(is_blank if has_labels else np.minimum.accumulate(is_blank[::-1])[::-1]))


def _find_summary_label(batch: pa.RecordBatch) -> str | None:
    """A cell such as "Total" in the last row, unless another row of its column has one too."""
    for name, (cell,) in batch[-1:].to_pydict().items() if len(batch) else ():
        is_label = re.match(_SUMMARY_LABEL, cell)
        if is_label and pc.match_substring_regex(batch[name], _SUMMARY_LABEL).true_count == 1:
            return cell
    return None


def _is_summary_row(
    cells: list[str], last: np.ndarray, batches: Iterable[np.ndarray], description: str
) -> bool:
    """Whether the `last` row of `batches`, written as `cells`, is the sum or mean of the others."""
    totals = (np.nansum([v, v == v, np.abs(v - last[:, None])], axis=2) for v in batches)
    sums, counts, differences = np.sum(list(totals), axis=0)
    varies = differences > 0  # a constant column always equals its mean
    digits = np.array([len(re.sub(r"^[^.,]*[.,]?|[eE].*", "", c.strip())) for c in cells])[varies]
    last, sums, counts = last[varies], (sums - last)[varies], counts[varies] - 1
    tolerance = 0.5001 * 10.0**-digits + 1e-9 * np.abs(last)
    is_sum = np.abs(last - sums) <= tolerance + 1e-3 * np.abs(sums)
    is_mean = np.abs(last - sums / counts) <= tolerance
    if (is_sum.any() and is_sum.all()) or (is_mean.all() and (digits > 0).any()):
        return True
    if is_sum.any() or 2 * is_mean.sum() > len(last):
        raise InputError(
            f"The last row of {description} may sum up the others or be data. Remove it if it is a "
            "summary; otherwise give it another label, or move it up."
        )
    return False


def _plan_fields(
    files: list[DataFile],
    options: ReadOptions,
    text_columns: Collection[str],
    output_file: Location,
) -> ParsedText:
    """Storing text costs more than parsing it, so non-integer numeric columns omit theirs."""
    dialect = _read_dialect(files[0].location, options)
    names, cells = dialect.names, pa.array(dialect.head.ravel(), pa.string())
    values, scores, invalid = parse_cells(
        cells, dialect.head.shape, dialect.decimal, options.na_values
    )
    is_integer = ~(np.abs(np.modf(values)[0]) > 0).any(axis=1)
    requested = {*text_columns, *expand_patterns(options.keep, names)}
    texts = [n for i, n in enumerate(names) if is_integer[i] or i in invalid or n in requested]
    texts += {key: None for file in files for key in file.partition if key not in names}
    numeric = list(itertools.compress(names, scores > -10))  # numbers may follow a few strings
    has_index = bool(dialect.index_columns)
    has_labels = bool(scores.min() < 0) or has_index or any(map(is_key_name, names[:50]))
    return ParsedText(output_file, dialect, numeric, texts, has_labels, np.zeros(len(numeric), int))


def _parse_file(
    file: DataFile, is_first: bool, options: ReadOptions, parsed: ParsedText
) -> Iterator[list[np.ndarray | pa.Array]]:
    """Yield the fields of each batch of `file`, and add its statistics and notes to `parsed`."""
    (location, partition), numeric, row_count = file, parsed.numeric_columns, 0
    dialect = parsed.dialect if is_first else _read_dialect(location, options)
    if names := sorted(set(parsed.dialect.names) ^ set(dialect.names)):
        raise InputError(
            f"{location} and the files before it differ in the columns {format_names(names)}."
        )

    def parse_batch(batch: pa.RecordBatch) -> text_dialect.ParsedCells:
        cells = pa.chunked_array(batch.select(numeric).columns, pa.string())
        return parse_cells(cells, (len(numeric), len(batch)), dialect.decimal, options.na_values)

    batches = thread_executor.prefetch_items(read_cells(location, dialect, options))
    for raw_batch, next_batch in itertools.pairwise(itertools.chain[Any](batches, [None])):
        batch = _drop_blank_rows(raw_batch, parsed.has_row_labels, next_batch is None)
        if len(batch) < len(raw_batch) and not parsed.has_row_labels:
            parsed.notes.append(Note("blank end", (location.name,)))
        if next_batch is None and (label := _find_summary_label(batch)):
            last, description = batch[-1:], f"{location} ({label!r})"
            all_values = (parse_batch(b).values for b in read_cells(location, dialect, options))
            cells = [last[name][0].as_py() for name in numeric]
            if _is_summary_row(cells, parse_batch(last).values[:, 0], all_values, description):
                parsed.notes.append(Note("summary", (location.name,)))
                batch = batch[:-1]
        if len(batch):
            values, scores, invalid_rows = parse_batch(batch)
            for i, row in invalid_rows.items():
                cell = batch[numeric[i]][row].as_py().strip()[:40]
                description = f"{cell!r} in data row {row_count + row + 1:,} of {location}"
                if row_count + row == 0 and not re.search(r"\d[.,]\d|^#", cell):
                    description += ". If that is a row of units under the header, remove it"
                parsed.invalid_cells.setdefault(numeric[i], description)
            for key in set(parsed.text_columns).difference(dialect.names):
                value = pa.scalar(partition.get(key), pa.string())
                batch = batch.append_column(key, pa.repeat(value, len(batch)))
            parsed.numeric_scores += scores
            row_count += len(batch)
            parsed.batch_sizes.append(len(batch))
            yield [*values, *batch.select(parsed.text_columns).columns]


def parse_files(
    files: list[DataFile],
    options: ReadOptions,
    text_columns: Collection[str],
    output_file: Location,
) -> ParsedText:
    """The original text of `text_columns` is stored even if they are numeric."""
    parsed = _plan_fields(files, options, text_columns, output_file)
    types = [pa.float64()] * len(parsed.numeric_columns) + [pa.string()] * len(parsed.text_columns)
    schema = pa.schema([(str(index), dtype) for index, dtype in enumerate(types)])
    batches = (b for file in files for b in _parse_file(file, file is files[0], options, parsed))
    with (
        pa.ipc.new_file(output_file.path, schema) as writer,
        progress.track_steps("parsing", 200) as advance_progress,
    ):
        for columns in thread_executor.prefetch_items(batches):
            writer.write_batch(pa.record_batch(columns, schema=schema))
            advance_progress()
        if not parsed.batch_sizes:
            writer.write_batch(pa.RecordBatch.from_pylist([], schema))
            parsed.batch_sizes.append(0)
    return parsed
