"""Read Excel workbooks. A sheet is exported to CSV, to reuse title, total and header detection.

calamine allocates the bounding box of a sheet's non-empty cells, and aborts the process if that
allocation fails. The sheet's `dimension` element is unusable: it includes empty formatted cells.
"""

import csv
import functools
import json
import re
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from dfcm.dataflow import memory
from dfcm.errors import InputError, format_names, translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.options import ReadOptions
from dfcm.sources.table import text_reader
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file, get_or_build_directory

MAX_CELLS = 50_000_000
MAX_PART_BYTES = 4 << 30  # of one XML part, decompressed
_CELL_BYTES = 72  # calamine's list of cells, plus its dense bounding box
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')
_REMEDY = "Clear any stray cells far from the table, or save the sheet as CSV."
_ISOLATED_CELLS_FILE = "stray-cells.json"


def _find_last_cell(xml: IO[bytes]) -> tuple[str, int]:
    """The last column and the last row that hold a value."""
    columns, row_count, tail = {b"A"}, 0, b""
    while chunk := xml.read(memory.MIB):
        if cells := _FILLED_CELL.findall(tail + chunk):
            letters, rows = zip(*cells, strict=True)
            columns, row_count = columns.union(letters), max(row_count, *map(int, set(rows)))
        tail = chunk[-256:]  # a tag may span two chunks
    return max(columns, key=lambda letters: (len(letters), letters)).decode(), row_count


def require_workbook_size(path: str, name: str) -> None:
    max_cells = memory.cap_to_budget(1 / 2, MAX_CELLS * _CELL_BYTES) // _CELL_BYTES
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            is_strings = member.filename.endswith("sharedStrings.xml")  # loaded into memory in full
            limit = memory.cap_to_budget(1 / 2, MAX_PART_BYTES) if is_strings else MAX_PART_BYTES
            if member.file_size > limit:
                raise InputError(
                    f"{name} declares {member.file_size:,} bytes in {member.filename}, and the "
                    f"limit is {limit:,}. {_REMEDY}"
                )
            if not re.search(r"worksheets/[^/]*\.xml$", member.filename):
                continue
            with archive.open(member) as xml:
                column, row_count = _find_last_cell(xml)
            width = sum((ord(letter) - 64) * 26**power for power, letter in enumerate(column[::-1]))
            if width * row_count > max_cells:
                raise InputError(
                    f"A sheet of {name} spans A1:{column}{row_count}, which is "
                    f"{width * row_count:,} cells, and the limit is {max_cells:,}. {_REMEDY}"
                )


@dataclass(frozen=True, repr=False)
class _ExportedSheet(Location):
    """A temporary CSV file, which error messages show under the name of its workbook."""

    workbook: str = field(kw_only=True)

    def __repr__(self) -> str:
        return self.workbook


def _restore_integer(value: Any) -> Any:
    """Excel stores integers as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _format_column_letters(index: int) -> str:
    """0 is A, and 26 is AA."""
    return (_format_column_letters(index // 26 - 1) if index >= 26 else "") + chr(
        ord("A") + index % 26
    )


def _write_rows(sheet: CalamineSheet, path: str) -> dict[int, str]:
    """Write CSV to `path`. Return the cell address of each single-cell column, by column index."""
    first_rows, repeated = dict[int, int](), set[int]()
    with open(path, "w", encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        for row_number, row in enumerate(sheet.iter_rows(), 1):
            writer.writerow(map(_restore_integer, row))
            if len(repeated) < len(row):
                filled = {index for index, value in enumerate(row) if value != ""} - repeated
                repeated |= filled & first_rows.keys()
                first_rows |= dict.fromkeys(filled, row_number)
    offset = (sheet.start or (0, 0))[1]
    return {
        index: f"{_format_column_letters(offset + index)}{first_rows[index]}"
        for index in first_rows.keys() - repeated
    }


def _export_sheet(file: Location, requested: tuple[str, ...] | None, directory: Location) -> None:
    path = ensure_local_file(file).path
    with translate_read_errors(file, CalamineError, zipfile.BadZipFile, zlib.error, EOFError):
        require_workbook_size(path, repr(file))
        with CalamineWorkbook.from_path(path) as workbook:
            get_sheet = functools.partial(workbook.get_sheet_by_name, load_merged_cells=False)
            load_sheet = functools.lru_cache(1)(get_sheet)  # one in memory at a time
            filled = (name for name in workbook.sheet_names if load_sheet(name).height)
            names = requested or list(filled)
            if len(names) != 1 or names[0] not in workbook.sheet_names:
                available = format_names(filled if requested else names)
                raise InputError(
                    f"The sheets of {file} are: {available or 'all empty'}. Choose one with "
                    "variable= (--variable)."
                )
            addresses = _write_rows(load_sheet(names[0]), (directory / file.name).path)
    Path(directory.path, _ISOLATED_CELLS_FILE).write_text(json.dumps(addresses))


def describe_files(
    files: list[DataFile], inputs: InputFiles, options: ReadOptions
) -> text_reader.TextSchema:
    options.reject_options("a spreadsheet", "separator", "decimal", "encoding")
    sheets, cell_errors = [], {}
    for file, partition in files:
        key = (file, inputs.files[file.path], options.variable)
        directory = get_or_build_directory(
            key, functools.partial(_export_sheet, file, options.variable)
        )
        sheet = _ExportedSheet(directory.fs, (directory / file.name).path, workbook=repr(file))
        sheets.append(DataFile(sheet, partition))
        for index, address in json.loads(
            Path(directory.path, _ISOLATED_CELLS_FILE).read_text()
        ).items():
            cell_errors[f"column_{index}"] = (
                f"Cell {address} of {file} is a stray value, alone in a column with no name. "
                "Clear it, or name the features with columns= (--columns)."
            )
    csv_options = replace(options, separator=",", decimal=".")
    schema = text_reader.describe_files(sheets, inputs, csv_options)
    has_several_rows = schema.n_rows > 1
    errors = {
        name: message
        for name, message in cell_errors.items()
        if has_several_rows and schema.types.get(name) == pa.float64()
    }
    return replace(
        schema, format_name="spreadsheet", column_errors={**schema.column_errors, **errors}
    )
