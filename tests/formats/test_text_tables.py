"""Text and spreadsheet dialects parse to the same rows, or raise a specific `InputError`."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dfcm
from dfcm.sources.table import text_parsing
from support.helpers import fit_estimator

CLEAN = "gene,t0,t1,t2\nA,0.5,1,-2.25\nB,1.5,,3\nC,10.25,11,12.5\nD,11,NA,13.75\n"
EXPECTED_ROWS = [[0.5, 1, -2.25], [1.5, np.nan, 3], [10.25, 11, 12.5], [11, np.nan, 13.75]]
SEMICOLON_CSV = CLEAN.replace(",", ";")
BODY = CLEAN.split("\n", 1)[1]


def read_table(tmp_path, content, name="x.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source = dfcm.open_data(tmp_path / name, **options)
    return source, np.vstack(
        [rows for block in source.plan_layout().blocks.nodes for rows in block]
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        SEMICOLON_CSV,
        SEMICOLON_CSV.replace(".", ","),
        "sep=;\n" + SEMICOLON_CSV.replace(".", ","),
        re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
        re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
        "Yeast expression\n\n" + CLEAN,
        "Yeast expression,,,\nExported 2 May,,,\n,,,\n" + CLEAN,
        "# made by a script, version 2\n" + CLEAN,
        CLEAN.replace("\nB", "\n\n,,,\nB") + "\n\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("-", "−").replace("NA", "#N/A"),
        CLEAN.replace("gene,", ","),
        CLEAN.replace("gene,", ""),
        CLEAN + "Total,23.25,12,27\n",
        CLEAN + "Mean,5.81,6,6.75\n",
        CLEAN.replace(",,", ",NA,").replace(",", " "),
        CLEAN.replace(",,", ",NA,").replace(",", "    ").replace("\nB", "\n  B"),
        CLEAN.replace(",,", ",NA,").replace("C,", "C,,").replace(",", "\t"),
        '!Series_title\t"A"\n\n!Sample\t1\t2\t3\n'
        + CLEAN.replace(",", "\t")
        + "!series_matrix_table_end\n",
    ],
)
def test_dialects_give_the_same_rows(tmp_path, content):
    source, rows = read_table(tmp_path, content)
    assert source.features == ["t0", "t1", "t2"]
    assert len(source.passthrough_columns) == 1
    assert_array_equal(rows, EXPECTED_ROWS)


@pytest.mark.parametrize(
    "content",
    [BODY, BODY.replace(",", ";").replace(".", ","), re.sub("[A-D],", "", BODY.replace("NA", ""))],
)
def test_headerless_file_keeps_first_row(tmp_path, content):
    assert_array_equal(read_table(tmp_path, content)[1], EXPECTED_ROWS)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
        (CLEAN.replace("B", "é").encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
        (
            CLEAN.replace("NA", "n.d."),
            r"'t1' is mostly numbers.*'n\.d\.' in data row 4",
            {"na_values": "n.d."},
        ),
        ("x,0,10,20\n" + BODY, "header=True", {"header": True}),
        (
            "ORF,0,0.5,1\n" + re.sub("(?m)^([A-D])", r"Y\g<1>01", BODY),
            "header=True",
            {"header": True},
        ),
        ("Yeast,,,\n" + BODY, "skip_rows=1", {"skip_rows": 1}),
    ],
)
def test_ambiguous_file_error_names_the_required_option(tmp_path, content, message, options):
    with pytest.raises(dfcm.InputError, match=message):
        read_table(tmp_path, content)
    assert_array_equal(read_table(tmp_path, content, **options)[1], EXPECTED_ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("a;b\n1.234;5\n950;6\n", "decimals or thousands"),
        ("a;b\n1,234;5\n2,500;6\n", "decimals or thousands"),
        ('a,b\n"$1,200.50",5\n$80,6\n', r"'a' is mostly numbers.*\$1,200"),
        (CLEAN + "E,1\n" + BODY, "has 2 cells where the others have 4"),
        ("1,2\n3,4,5\n6,7,8\n9,1,2\n", "Line 1 .* has 2 cells"),
        ("a,b\n5.1 cm,5\n4.9 cm,6\n", r"'a' is mostly numbers.*5\.1 cm"),
        ("a\n1,5\n2,25\n", "one cell more"),
        (CLEAN + "Total,23.25,99,99\n", "may sum up the others or be data"),
    ],
)
def test_malformed_file_raises_input_error(tmp_path, content, message):
    with pytest.raises(dfcm.InputError, match=message):
        read_table(tmp_path, content)


def test_column_type_is_inferred_from_all_rows(tmp_path):
    head = "a,b\n" + "1000000,7\n" * 600_000
    assert read_table(tmp_path, head + "1.5,7\n")[1][-1, 0] == 1.5
    with pytest.raises(dfcm.InputError, match="'oops' in data row 600,001"):
        read_table(tmp_path, head + "oops,7\n", "y.csv")


def test_gzip_file_is_read_and_truncation_is_detected(tmp_path):
    assert_array_equal(
        read_table(tmp_path, gzip.compress(CLEAN.encode()), "x.csv.gz")[1], EXPECTED_ROWS
    )
    with pytest.raises(dfcm.InputError, match=" truncated"):
        read_table(tmp_path, gzip.compress(CLEAN.encode())[:-12], "y.csv.gz")


def test_file_is_parsed_once_and_keys_keep_leading_zeros(tmp_path, monkeypatch, uncached):
    calls, read_cells = [], text_parsing.read_cells
    monkeypatch.setattr(text_parsing, "read_cells", lambda *a: calls.append(a) or read_cells(*a))
    (file := tmp_path / "x.csv").write_text("id,a\n007,0\n008,1\n009,10\n010,11\n")
    fit_estimator(file, 2, solver="plain").write(file, tmp_path / "out.parquet")
    assert len(calls) == 1
    assert pd.read_parquet(tmp_path / "out.parquet")["id"].tolist() == ["007", "008", "009", "010"]


@pytest.mark.parametrize("names", ["0,0.5,1", "400.5,410.2,420", "4000,3998,3996", "0,0,6"])
def test_numeric_header_is_not_read_as_data(tmp_path, names):
    source, rows = read_table(tmp_path, f"gene,{names}\n{BODY}")
    assert source.features[0] == names.split(",")[0]
    assert_array_equal(rows, EXPECTED_ROWS)


@pytest.mark.parametrize(
    "content",
    [
        "rating,year,score\ngood,2020,1\npoor,2020,9\nfair,2020,4\naverage,2020,7\n",
        "rating,year,score\naverage,2020,1\npoor,2020,9\nfair,2020,5\naverage,2020,5\n",
        "a,b\n1.5,2\n,\n,\n3,4\n,\n",  # all-NaN rows from pandas; a trailing empty row from Excel
    ],
)
def test_no_data_row_is_dropped(tmp_path, content):
    assert len(read_table(tmp_path, content)[1]) == 4


def test_duplicate_column_names_are_deduplicated(tmp_path):
    source, rows = read_table(tmp_path, "gene,T1,T1,T2\n" + BODY, "part.csv")
    assert source.features == ["T1", "T1.1", "T2"]
    assert_array_equal(rows, EXPECTED_ROWS)


def test_word_vectors_with_punctuation_tokens_are_parsed(tmp_path):
    content = ', 0.5 1.5\n" 2.5 -3.5\nthe 4.5 0.25\n'
    rows = read_table(tmp_path, content, "words.txt", header=False)[1]
    assert rows.tolist() == [[0.5, 1.5], [2.5, -3.5], [4.5, 0.25]]


@pytest.mark.parametrize("name", ["x.csv.gz", "x.csv.zip", "x.csv.xz"])
def test_corrupt_archive_raises_input_error(tmp_path, name):
    pd.DataFrame(np.random.default_rng(0).random((500, 3))).to_csv(tmp_path / name)
    content = (tmp_path / name).read_bytes()
    with pytest.raises(dfcm.InputError, match="corrupt"):
        read_table(tmp_path, content[:100] + b"\xff" * 100 + content[200:], f"bad-{name}")


def test_xlsx_sheet_is_selected_by_variable(tmp_path):
    table = pd.DataFrame(EXPECTED_ROWS, columns=["t0", "t1", "t2"]).assign(id=[7, 8, 9, 10])
    with pd.ExcelWriter(file := tmp_path / "x.xlsx") as workbook:
        table.to_excel(workbook, sheet_name="levels", index=False, startrow=2)
        table[:1].to_excel(workbook, sheet_name="other", index=False)
    with pytest.raises(dfcm.InputError, match=r"'levels', 'other'.*variable="):
        dfcm.open_data(file)
    source, rows = read_table(tmp_path, file.read_bytes(), "y.xlsx", variable="levels")
    assert_array_equal(rows, EXPECTED_ROWS)
    assert fit_estimator(source, 2).assign(source)["id"].compute().tolist() == [7, 8, 9, 10]


DECIMAL_LINES = ["a,grade,b", *(f"{i % 7}.5,{i % 2}.50,{i}.25" for i in range(3000))]


def test_decimal_column_matches_model_categories(tmp_path):
    source, _ = read_table(tmp_path, "\n".join(DECIMAL_LINES))
    graded = pd.DataFrame({"a": [0.5, 6.5] * 9, "grade": ["0.50", "1.50", "x"] * 6})
    model = fit_estimator(dfcm.open_data(graded.astype({"grade": "category"}), ["a", "grade"]), 2)
    expected = model.predict_proba(pd.read_csv(tmp_path / "x.csv", dtype={"grade": str}))
    assert_array_equal(model.predict_proba(source).compute(), expected)


def test_column_with_text_in_late_rows_is_text(tmp_path):
    lines = [*DECIMAL_LINES, *(f"{i}.5,{i}.5,word{i}" for i in range(4000))]
    source, rows = read_table(tmp_path, "\n".join(lines), keep="b")
    assert (source.features, len(rows)) == (["a", "grade"], 7000)
    actual = fit_estimator(source, 2).assign(source).compute()["b"].tolist()
    assert actual == [line.split(",")[2] for line in lines[1:]]
    assert dfcm.open_data(tmp_path / "x.csv").features == ["a", "grade"]
