"""Key and passthrough columns are copied to the output unchanged."""

import csv
import datetime
import decimal
import uuid

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dfcm
from support.helpers import fit_estimator, make_blobs

ROW_COUNT = 12
FRAME = pd.DataFrame(make_blobs(ROW_COUNT, 2)[0], columns=["a", "b"])
MODEL = fit_estimator(FRAME, 2)
INT64, TEXT = st.integers(-(2**63), 2**63 - 1), st.text(max_size=5)
TIMESTAMPS = st.datetimes(datetime.datetime(1, 1, 2), datetime.datetime(9999, 12, 30))
STRATEGIES = {
    pa.int64(): INT64,
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.int8(): st.integers(-128, 127),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.string(): TEXT,
    pa.string_view(): TEXT,
    pa.dictionary(pa.int32(), pa.string()): TEXT,
    pa.binary(): st.binary(max_size=5),
    pa.uuid(): st.builds(lambda bits: uuid.UUID(int=bits).bytes, st.integers(0, 2**128 - 1)),
    pa.decimal128(38, 2): INT64.map(lambda integer: decimal.Decimal(integer) / 100),
    pa.date32(): st.dates(),
    pa.timestamp("us"): TIMESTAMPS,
    pa.timestamp("ns", "Asia/Tokyo"): st.integers(0, 2**62),
    pa.time64("ns"): st.integers(0, 86_399_999_999_999),
    pa.duration("ms"): st.integers(0, 2**40),
    pa.list_(pa.int64()): st.lists(st.none() | INT64, max_size=2),
    pa.struct({"n": pa.int64()}): st.fixed_dictionaries({"n": st.none() | INT64}),
}


def make_column(strategy):
    return st.lists(strategy, min_size=ROW_COUNT, max_size=ROW_COUNT)


def write_and_read(source, directory):
    MODEL.write(source, directory / "out.parquet", overwrite=True)
    return pq.read_table(directory / "out.parquet")


@pytest.mark.parametrize("arrow_type", STRATEGIES, ids=str)
@settings(max_examples=3)
@given(data=st.data())
def test_every_arrow_type_round_trips(tmp_path, arrow_type, data):
    column = pa.array(data.draw(make_column(STRATEGIES[arrow_type] | st.none())), arrow_type)
    pq.write_table(pa.table(FRAME).append_column("c", column), file := tmp_path / "x.parquet", 5)
    source = dfcm.open_data(file, keep="c")
    assert write_and_read(source, tmp_path)["c"].to_pylist() == column.to_pylist()
    assigned = MODEL.assign(source).compute()["c"]
    values = [None if v is None or v is pd.NA or v is pd.NaT or v != v else v for v in assigned]
    assert values == column.to_pylist()


@settings(max_examples=40)
@given(
    column=st.one_of(
        make_column(
            st.sampled_from(["01234", "NA", "", " FR", "None", "1.10", "1e5", "+7", "-0", "3"])
        ),
        make_column(st.integers(0, 10**19).map(str)),
        make_column(st.integers(-99, 99).map(str) | st.just("")),
        make_column(st.floats(0.001, 1e9).map(repr)),
        make_column(st.text(st.sampled_from('ab ,"é'), max_size=4)),
    )
)
def test_csv_cells_round_trip(tmp_path, column):
    with open(file := tmp_path / "x.csv", "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([["a", "b", "c"], *zip(FRAME.a, FRAME.b, column, strict=True)])
    source = dfcm.open_data(file, keep="c")
    for actual in (
        write_and_read(source, tmp_path)["c"].to_pylist(),
        MODEL.assign(source)["c"].compute(),
    ):
        assert ["" if pd.isna(value) else str(value) for value in actual] == column


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1000, 1000 + 3 * ROW_COUNT, 3, name="user"),
        pd.RangeIndex(300, 300 + ROW_COUNT),
        pd.Index([None, *range(2**60, 2**60 + ROW_COUNT - 1)], dtype="Int64", name="user"),
        pd.CategoricalIndex(list("xy") * (ROW_COUNT // 2), name="user"),
        pd.MultiIndex.from_product([["x", "y"], pd.date_range("2020", periods=ROW_COUNT // 2)]),
    ],
    ids=["range", "slice", "nullable", "categories", "levels"],
)
def test_pandas_index_round_trips(tmp_path, index):
    frame = FRAME.set_axis(index)
    assert MODEL.assign(frame).index.equals(index)
    (directory := tmp_path / "parts").mkdir()
    frame[:5].to_parquet(directory / "0.parquet", row_group_size=2)
    frame[5:].to_parquet(directory / "1.parquet", index=True)
    expected = [pa.array(index.get_level_values(i)).to_pylist() for i in range(index.nlevels)]
    for source in (frame, directory):
        actual = write_and_read(source, tmp_path).columns[: index.nlevels]
        assert [column.to_pylist() for column in actual] == expected


@pytest.mark.parametrize(
    "times",
    [
        pa.array([datetime.datetime(9999, 12, 31)] * ROW_COUNT, pa.timestamp("us")),
        pa.array(np.arange(ROW_COUNT) + 10**18, pa.timestamp("ns")),
    ],
)
def test_spark_int96_timestamps_round_trip(tmp_path, times):
    table, file = pa.table(FRAME).append_column("t", times), tmp_path / "x.parquet"
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, store_schema=False)
    assert write_and_read(dfcm.open_data(file, keep="t"), tmp_path)["t"].combine_chunks() == times


@pytest.mark.parametrize("convert", [lambda f: f, lambda f: dd.from_pandas(f, 3), pl.from_pandas])
def test_keep_wildcard_passes_all_columns_through_with_same_features(convert):
    frame = FRAME.assign(town="Oslo", id=range(ROW_COUNT))
    source = dfcm.open_data(data := convert(frame), keep="*")
    scored = fit_estimator(source, 2).assign(source)
    assert source.features == ["a", "b"]
    assert type(scored) is type(data)
    assert list(scored.columns) == [*frame, "label", "membership_0", "membership_1"]
