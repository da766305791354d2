"""Detect a text table's separator, decimal mark and header, and parse its numeric cells."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfcm.dataflow import memory
from dfcm.errors import InputError
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note, deduplicate_names
from dfcm.sources.table.arrow_types import FLOAT_PATTERN, ArrowColumn, parse_numbers
from dfcm.sources.table.column_selection import is_key_name

WHITESPACE = " "  # as a separator: any run of spaces and tabs
BLOCK_BYTES_PER_COLUMN = 2048  # minimum for each block that pyarrow parses
_SEPARATORS = ("\t", ";", "|", ",")  # the comma is last, since it may be a decimal mark
_NA_STRINGS = {
    "", "na", "n/a", "nan", "null", "NA", "N/A", "NAN", "NULL", "NaN", "None", "#N/A", "<NA>"
}  # fmt: skip
_BOOLEAN_STRINGS = pa.array(["False", "True", "FALSE", "TRUE", "false", "true"])
_COMMON_HEADERS = {"gene", "genes", "sample", "name", "probe", "symbol", "id", "time", "wavelength"}
# Numbers with display formatting: $1,234.50, (12), 7 %, <0.1, 1'000, 5.1 cm
_FORMATTED_NUMBER = (
    r"^[-+(<>=~'$€£¥\s\x{a0}]*\d+([,.'\s\x{a0}\x{202f}]\d{3})*([.,]\d+)?[-)%$€£¥\s\x{a0}]*$"
    r"|^\s*-?\d+[.,]\d+\s*[\pL°/]{1,5}\s*$"
)
# Strings that are unchanged by a round trip through int64 or float64.
_CANONICAL_INTEGER = r"^(0|-?[1-9]\d{0,17})?$"
_CANONICAL_FLOAT = r"^(-?(0|[1-9]\d{0,14})(\.(0|\d*[1-9]))?(e[-+]\d\d)?)?$"
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+−]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_MAX_SAMPLED_COLUMNS = 200  # for header detection
_MAX_SAMPLED_CELLS = 50_000  # for dialect detection, unless three rows hold more

type NumberedRows = list[tuple[int, list[str]]]  # zero-based line index and cells


class Dialect(NamedTuple):
    separator: str
    has_quotes: bool
    decimal: str
    names: list[str]
    skip_lines: int  # before the first data row
    index_columns: list[str]  # the unnamed first column that pandas and R write
    notes: list[Note]
    head: np.ndarray  # (columns, rows): the first cells


class ParsedCells(NamedTuple):
    values: np.ndarray  # (columns, rows), with NaN for a missing or invalid cell
    numeric_scores: np.ndarray  # per column: plain and formatted numbers minus other strings
    first_invalid_rows: dict[int, int]  # by column index; invalid is neither number nor missing


def mask_missing_cells(cells: ArrowColumn, na_values: Sequence[str] = ()) -> pa.Array:
    """Trim `cells`, and replace the standard missing-value strings and `na_values` by null."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array([*_NA_STRINGS, *na_values])), None, cells)


def _normalize_cells(cells: ArrowColumn, decimal: str, na_values: Sequence[str]) -> Iterator[Any]:
    """Yield increasingly normalized versions of `cells`, cheapest first."""
    if decimal == "." and not na_values:
        yield cells
    cells = mask_missing_cells(cells, na_values)
    if decimal == ",":  # a point is then a thousands separator, which must fail to parse
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "·"), ",", ".")
    yield cells
    booleans = pc.bit_wise_and(pc.index_in(cells, _BOOLEAN_STRINGS), 1).cast("str")
    yield pc.coalesce(booleans, pc.replace_substring(cells, "−", "-"))


def parse_cells(
    cells: ArrowColumn, shape: tuple[int, int], decimal: str, na_values: Sequence[str]
) -> ParsedCells:
    """`cells` has `shape` (columns, rows), flattened to parse thousands of columns in one call."""
    is_invalid = is_formatted = np.zeros((shape[0], 0), bool)
    for text in _normalize_cells(cells, decimal, na_values):
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = text.cast(pa.float64())
            break
    else:
        is_number = pc.match_substring_regex(text, FLOAT_PATTERN)
        numbers = pc.if_else(is_number, text, None).cast(pa.float64())
        is_invalid = ~np.asarray(is_number.fill_null(True)).reshape(shape)
        matches = pc.match_substring_regex(cells, _FORMATTED_NUMBER)
        is_formatted = is_invalid & np.reshape(matches, shape)
    values = np.asarray(numbers).reshape(shape)
    if sentinels := parse_numbers(na_values):  # "-9999" also matches the cell "-9999.0"
        values = np.where(np.isin(values, sentinels), np.nan, values)
    scores = (values == values).sum(axis=1) + 2 * is_formatted.sum(axis=1) - is_invalid.sum(axis=1)
    invalid_columns = np.flatnonzero(is_invalid.any(axis=1)).tolist()
    return ParsedCells(values, scores, {i: is_invalid[i].argmax() for i in invalid_columns})


def count_lossy_cells(cells: pa.ChunkedArray) -> np.ndarray:
    """Count the cells changed by a round trip through int64, and through float64. Shape (2,)."""
    digits = pc.ascii_ltrim(pc.replace_substring_regex(cells, r"[-.]|e.*", ""), "0")
    fits_precision = pc.less_equal(pc.binary_length(digits), 17)
    is_float = pc.and_(pc.match_substring_regex(cells, _CANONICAL_FLOAT), fits_precision)
    is_integer = pc.match_substring_regex(cells, _CANONICAL_INTEGER)
    return np.array([len(cells) - (pc.sum(mask).as_py() or 0) for mask in (is_integer, is_float)])


def _parse_number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("−", "-")) if _NUMBER.fullmatch(cell) else np.nan


def _to_template(cell: str) -> str:
    """Collapse runs of letters to "a" and of digits to "9": "gene-12" becomes "a-9"."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", cell))


def _is_monotonic(values: np.ndarray) -> Any:
    """Along the last axis. A constant sequence does not count."""
    steps = np.diff(values, axis=-1)
    return ((steps >= 0).all(axis=-1) | (steps <= 0).all(axis=-1)) & steps.any(axis=-1)


def _may_be_numeric_header(first: np.ndarray, body: np.ndarray, has_unusual_label: bool) -> bool:
    """Years, hours, wavelengths and pandas' default names are monotonic, and unlike `body`."""
    low, high = np.fmin.reduce(body), np.fmax.reduce(body)
    is_outside = np.abs(first - (low + high) / 2) > 2 * (high - low)
    is_outlier = len(body) >= 10 and 2 * is_outside.sum() >= len(first)
    if not _is_monotonic(first):
        return is_outlier and has_unusual_label
    is_evenly_spaced = len(first) > 2 and len(set(np.diff(first).round(9))) == 1
    is_integer_row = not (first % 1).any() and np.nanmean(body % 1 > 0) > 0.5
    is_rare = len(first) >= 5 and _is_monotonic(body).mean() < 0.1
    return bool(is_outlier or is_evenly_spaced or is_integer_row or is_rare or has_unusual_label)


def _detect_header(first: list[str], body: list[list[str]], input_name: str) -> bool:
    """Whether the row `first` is a header, judging by the columns that are numeric in `body`."""
    columns = list(zip(*(row[:_MAX_SAMPLED_COLUMNS] for row in body[:200]), strict=True))
    numeric = [
        i
        for i, cells in enumerate(columns)
        if 2 * sum(map(bool, map(_NUMBER.fullmatch, cells)))
        > sum(cell not in _NA_STRINGS for cell in cells)
    ]
    present = [i for i in numeric if first[i] not in _NA_STRINGS]
    textual = [i for i in present if not _NUMBER.fullmatch(first[i])]
    if not numeric or (present and 2 * len(textual) >= len(present)):
        return bool(body) or not all(map(_NUMBER.fullmatch, first))
    label = first[0] if 0 not in numeric or 0 in textual else None
    is_known = label is not None and (label.lower() in _COMMON_HEADERS or is_key_name(label))
    is_unusual = label is not None and _to_template(label) not in map(_to_template, columns[0])
    values = np.array([_parse_number(first[i]) for i in present])
    if is_known and label not in columns[0] and (is_unusual or _is_monotonic(values)):
        return True
    body_values = np.array([list(map(_parse_number, columns[i])) for i in present]).T
    has_unnamed_index = not first[0] and 0 in numeric and len(present) > 1 and _is_monotonic(values)
    if (
        textual
        or has_unnamed_index
        or (present and _may_be_numeric_header(values, body_values, is_unusual or is_known))
    ):
        raise InputError(
            f"The first row of {input_name} ({', '.join(first[:4])}, …) may be names or data. Pass "
            "header=True (--header) or header=False (--no-header)."
        )
    return False


def _has_quotes(text: str, separator: str) -> bool:
    """In a whitespace-separated file of word vectors, an unpaired quotation mark is a token."""
    return separator != WHITESPACE or not any(line.count('"') % 2 for line in text.splitlines())


def create_csv_reader(lines: Iterable[str], separator: str, has_quotes: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)


def _split_rows(text: str, separator: str) -> NumberedRows:
    """Split the first non-blank rows of `text` into cells."""
    has_quotes = _has_quotes(text, separator)
    reader = create_csv_reader(io.StringIO(text, newline=""), separator, has_quotes)
    rows, line_index, cell_count = [], 0, 0
    with contextlib.suppress(csv.Error):  # an unclosed quote, which the full read will report
        for cells in itertools.islice(reader, 2000):
            if any(cells := [*map(str.strip, cells)]):
                rows.append((line_index, cells))
            line_index, cell_count = reader.line_num, cell_count + len(cells)
            if cell_count > _MAX_SAMPLED_CELLS and len(rows) > 3:
                break
    return [(i, cells) for i, cells in rows if not cells[0].startswith("!") or len(cells) > 1]


def _find_modal_width(rows: NumberedRows) -> tuple[int, float]:
    """The most common number of cells, and the fraction of `rows` that have it."""
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(len(rows), 1)


def _is_rectangular(rows: NumberedRows) -> bool:
    """Whether all `rows` have the same number of cells, and more than one."""
    width, fraction = _find_modal_width(rows)
    return width > 1 and fraction == 1


def _detect_separator(text: str, split_rows: Callable[[str], NumberedRows]) -> str:
    def is_whitespace_separated() -> bool:
        body = [(i, cells) for i, cells in split_rows(WHITESPACE)[1:] if cells[0][:1] != "#"]
        return _is_rectangular(body) and all(_NUMBER.fullmatch(cells[-1]) for _, cells in body)

    for separator in (character for character in _SEPARATORS if character in text):
        rows = split_rows(separator)
        width, fraction = _find_modal_width(rows)
        if width < 2 or fraction < 0.5:
            continue
        if not _is_rectangular(rows[1:]) and is_whitespace_separated():
            return WHITESPACE  # repeated tabs, or a comma that is a token
        # A character that is only punctuation within one column does not occur in the header.
        is_in_header = len(rows[0][1]) >= max(width - 1, 2)
        if separator == "," or is_in_header or not _is_rectangular(split_rows(",")):
            return separator
    return WHITESPACE if is_whitespace_separated() else ","


def _detect_decimal_mark(cells: list[str], separator: str, input_name: str) -> str:
    commas = list(filter(_DECIMAL_COMMA_NUMBER.fullmatch, cells)) if "," in "".join(cells) else []
    if not commas and separator != ";":
        return "."
    points = [cell for cell in cells if "." in cell and _NUMBER.fullmatch(cell)]
    is_mixed = points and any(cell.isdecimal() and 1 < len(cell) < 4 for cell in cells)
    mark, numbers = (",", commas) if len(commas) > len(points) else (".", points)
    may_group_thousands = mark == "," or (is_mixed and not commas)
    if may_group_thousands and all(map(_THOUSANDS_NUMBER.fullmatch, numbers)):
        raise InputError(
            f"In {input_name}, the {mark!r} in {numbers[0]!r} may mark decimals or thousands. Pass "
            f"decimal={mark!r} (--decimal {mark}) if decimals; if thousands, save the file without "
            "them."
        )
    return mark


def _count_title_rows(rows: NumberedRows, width: int) -> int:
    max_filled = max(len(cells) - cells.count("") for _, cells in rows)
    for count, ((_, cells), (_, next_cells)) in enumerate(itertools.pairwise(rows)):
        filled, is_header_next = sum(map(bool, cells)), not any(map(_NUMBER.fullmatch, next_cells))
        is_short = len(cells) < width - 1 or filled < (max_filled + 1) // 2
        is_short |= filled == 1 < max_filled and bool(cells[0]) and is_header_next
        is_comment = cells[0].startswith("#") and (len(cells) != width or is_header_next)
        has_numbers = any(map(_NUMBER.fullmatch, cells if len(cells) == width else cells[:1]))
        if not (is_short or is_comment) or has_numbers:
            return count
    return len(rows) - 1


def _parse_preamble(lines: list[str], options: ReadOptions) -> tuple[int, str | None]:
    """The number of lines to skip, and the separator if `options` or the file declares one."""
    skipped = options.skip_rows or 0
    if lines and (hint := re.fullmatch(r"sep=(.)\s*", lines[0])):  # Excel's
        return max(skipped, 1), options.separator or hint[1]
    if options.skip_rows is None and lines and lines[0].startswith("!"):  # GEO metadata
        skipped = next((i for i, line in enumerate(lines) if line.strip()[:1] not in "!"), 0)
    return skipped, options.separator


def detect_dialect(lines: list[str], options: ReadOptions, input_name: str) -> Dialect:
    """`lines` are the first lines of the file."""
    skipped, separator = _parse_preamble(lines, options)
    text = "".join(lines[skipped:])
    split_rows = functools.cache(functools.partial(_split_rows, text))
    rows = split_rows(separator := separator or _detect_separator(text, split_rows))
    if not rows:
        raise InputError(f"{input_name} has no rows.")
    if separator == WHITESPACE and rows[0][1][0] == "#":  # numpy.savetxt's header prefix
        rows[0] = rows[0][0], rows[0][1][1:] or ["#"]
    width = _find_modal_width(rows)[0]
    description = f"{input_name}, whose lines have {width:,} cells,"
    memory.require_bytes(
        width * BLOCK_BYTES_PER_COLUMN, description, "convert it to .npy or zarr", False
    )
    title_count = _count_title_rows(rows, width) if options.skip_rows is None else 0
    titles, (line_index, first) = [cells for _, cells in rows[:title_count]], rows[title_count]
    body = [cells for _, cells in rows[title_count + 1 :] if len(cells) == width]
    if len(first) == width - 1 and not any(map(_NUMBER.fullmatch, first)):
        is_trailing = all(not cells[-1] for cells in body)  # each row ends with a separator
        may_split_numbers = separator in ", " and not is_trailing
        if may_split_numbers and all(cell.lstrip("-").isdecimal() for cell in body[0]):
            raise InputError(
                f"The rows of {input_name} have one cell more than its header. If their commas or "
                "spaces are part of numbers, pass separator=';' (--separator ';'); otherwise name "
                "every column."
            )
        first = [*first, ""] if is_trailing else ["", *first]  # R omits the index column's name
    if len(first) != width:
        raise InputError(
            f"Line {skipped + line_index + 1} of {input_name} has {len(first)} cells, and most "
            f"lines have {width}. Pass skip_rows= (--skip-rows) to start at the header, or "
            "separator= (--separator) if the cells are split wrongly."
        )
    if (has_header := options.header) is None:
        has_header = _detect_header(first, body, input_name)
    if not has_header and any(len(cells) == width and cells[0][:1] != "#" for cells in titles):
        raise InputError(
            f"The first line of {input_name} ({titles[0][0]!r}) may be a title or a row with "
            f"missing values. Pass skip_rows={skipped + line_index} (--skip-rows) if a title, or "
            "skip_rows=0 if a row."
        )
    notes = [Note("title", (separator.join(filter(None, cells))[:60],)) for cells in titles]
    if has_header:
        first = [first[0].removeprefix("# "), *first[1:]]
        line_index = rows[title_count + 1][0] if len(rows) > title_count + 1 else len(lines)
    header = first if has_header else [""] * width
    names, rename_notes = deduplicate_names(cell or f"column_{i}" for i, cell in enumerate(header))
    notes += rename_notes if has_header else [Note("no header")]
    index = names[:1] if has_header and first[0] in ("", "Unnamed: 0") and width > 1 else []
    head = np.array(body if has_header else [first, *body], object).reshape(-1, width).T
    decimal = options.decimal or _detect_decimal_mark(head.ravel().tolist(), separator, input_name)
    has_quotes = _has_quotes(text, separator)
    return Dialect(separator, has_quotes, decimal, names, skipped + line_index, index, notes, head)
