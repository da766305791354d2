"""Errors for text tables and workbooks that exceed size limits or contain isolated cells."""

import gzip
import re

import dask
import openpyxl
import pytest

import dfcm
from support.helpers import make_blobs

ROWS = make_blobs(60, 2)[0].round(3).tolist()
BODY = "".join(f"{a},{b}\n" for a, b in ROWS)


def write_workbook(path, cells, first_row=1, first_column=1):
    workbook = openpyxl.Workbook()
    for row_number, row in enumerate([["a", "b"], *ROWS], first_row):
        for column_number, value in enumerate(row, first_column):
            workbook.active.cell(row_number, column_number, value)
    for address, value in cells.items():
        workbook.active[address] = value
        workbook.active[address].number_format = "0.0"
    workbook.save(path)
    return path


@pytest.mark.parametrize("name", ["data.csv", "data.csv.gz"])
@pytest.mark.parametrize(
    ("prefix", "cell"),
    [
        ("", "1,"),
        ("a,b\n", "1,"),
        (f"a,b\n{BODY * 1500}", "1,"),
        ("a b\n" + "1.5 2\n" * 200_000, "1 "),
    ],
    ids=["first line", "second line", "late line", "late line of spaces"],
)
def test_line_above_length_limit_raises_input_error(tmp_path, name, prefix, cell):
    content = (prefix + cell * 4_000_000).encode()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    with (
        dask.config.set({"dfcm.memory-limit": "400MB"}),
        pytest.raises(dfcm.InputError, match="has a line of over"),
    ):
        dfcm.open_data(tmp_path / name)


def test_column_count_above_memory_limit_raises_input_error(tmp_path):
    (tmp_path / "data.csv").write_text(("1," * 299_999 + "1\n") * 2)
    with (
        dask.config.set({"dfcm.memory-limit": "400MB"}),
        pytest.raises(dfcm.InputError, match="300,000 cells"),
    ):
        dfcm.open_data(tmp_path / "data.csv")


def test_units_row_error_names_the_cause(tmp_path):
    (tmp_path / "data.csv").write_text(f"a,b\ncm,kg\n{BODY}")
    with pytest.raises(dfcm.InputError, match=r"'cm' in data row 1 .* row of units"):
        dfcm.open_data(tmp_path / "data.csv")


def test_sheet_size_limit_ignores_empty_formatted_cells(tmp_path):
    with pytest.raises(dfcm.InputError, match="A1:XFD1048576"):
        dfcm.open_data(write_workbook(tmp_path / "far.xlsx", {"XFD1048576": 1.5}))
    formatted = write_workbook(tmp_path / "formatted.xlsx", {"XFD1048576": None})
    assert dfcm.open_data(formatted).shape == (60,)


@pytest.mark.parametrize(
    ("address", "origin"), [("Z500", (1, 1)), ("AB30", (3, 2)), ("C70", (1, 1))]
)
def test_isolated_cell_error_names_its_address(tmp_path, address, origin):
    path = write_workbook(tmp_path / "data.xlsx", {address: 1.5}, *origin)
    with pytest.raises(dfcm.InputError, match=f"Cell {address} of"):
        dfcm.open_data(path)
    assert dfcm.open_data(path, columns=["a", "b"]).features == ["a", "b"]


def test_error_in_a_workbook_names_the_workbook(tmp_path):
    path = write_workbook(tmp_path / "data.xlsx", {"B30": "pending"})
    with pytest.raises(dfcm.InputError, match=re.escape(f"data row 29 of {path}. ")):
        dfcm.open_data(path)
