import decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.dataflow import memory
from support.helpers import fit_estimator, make_blobs

pytestmark = pytest.mark.usefixtures("small_blocks")

X = make_blobs(1200)[0].round(3)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(user_id=np.arange(1200) + 2**60, note="text")
EXPECTED = fit_estimator(X)
MEMBERSHIPS = ["membership_0", "membership_1", "membership_2"]


def assert_fit_and_output(source, output_path, order=slice(None)):
    model = fit_estimator(source)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_allclose(model.cluster_centers_, EXPECTED.cluster_centers_)
    model.write(source, output_path)
    scored = pd.read_parquet(output_path)
    assert_array_equal(scored["user_id"], FRAME["user_id"][order])
    assert_array_equal(scored["label"], EXPECTED.labels_[order])
    assert_allclose(scored[MEMBERSHIPS], EXPECTED.predict_proba(X)[order], atol=1e-7)
    return model


def write_parts(directory, part_count=12, modify=lambda i, part: part):
    directory.mkdir()
    for i, rows in enumerate(np.split(np.arange(1200), part_count)):
        modify(i, FRAME.iloc[rows]).to_parquet(directory / f"part.{i}.parquet", index=False)
    return directory


@pytest.mark.parametrize("rows_per_group", [7, 1200])
def test_single_parquet_file_equals_array(tmp_path, rows_per_group):
    FRAME.to_parquet(file := tmp_path / "x.parquet", row_group_size=rows_per_group)
    model = assert_fit_and_output(file, tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet")) == ["user_id", "label", *MEMBERSHIPS]
    assert (
        model.assign(file)
        .compute()
        .reset_index(drop=True)
        .equals(pd.read_parquet(tmp_path / "out.parquet"))
    )
    model.write(file, tmp_path / "out.zarr")
    assert_array_equal(xr.open_zarr(tmp_path / "out.zarr")["label"], EXPECTED.labels_)


def test_large_row_group_is_streamed_and_split_for_lazy_results(tmp_path, monkeypatch):
    FRAME.to_parquet(file := tmp_path / "x.parquet")
    (block,) = dfcm.open_data(file).plan_layout().blocks.nodes
    assert max(map(len, block)) <= 256
    monkeypatch.setattr(memory, "MAX_BLOCK_BYTES", 10_000)
    labels = EXPECTED.predict(file)
    assert labels.npartitions == 3
    assert_array_equal(labels, EXPECTED.labels_)


def test_spark_directory_is_read_in_natural_order(tmp_path):
    directory = write_parts(
        tmp_path / "x", modify=lambda i, part: part[part.columns[:: -1 if i % 2 else 1]]
    )
    (directory / "_temporary").mkdir()
    FRAME.to_parquet(directory / "_temporary" / "part.0.parquet")
    FRAME[:0].to_parquet(directory / "part.12.parquet")
    for name in ("_SUCCESS", "_metadata", ".part.0.parquet.crc", "README.md"):
        (directory / name).write_text("not data")
    assert_fit_and_output(directory, tmp_path / "out.parquet")
    assert_fit_and_output(directory / "part.*.parquet", tmp_path / "glob.parquet")


def test_hive_keys_index_and_empty_columns_are_not_features(tmp_path):
    frame = FRAME.assign(year=2000 + np.arange(1200) % 3, empty=np.nan).set_axis(
        np.arange(1200) ** 2
    )
    frame.to_parquet(tmp_path / "x", partition_cols=["year"])
    order = np.argsort(frame["year"].to_numpy(), kind="stable")
    assert_fit_and_output(
        source := dfcm.open_data(tmp_path / "x", keep=["year", "note"]),
        tmp_path / "out.parquet",
        order,
    )
    scored = pd.read_parquet(tmp_path / "out.parquet")
    assert_array_equal(scored["year"], frame["year"].iloc[order])
    assert_array_equal(scored["__index_level_0__"], frame.index[order])
    assert "Left out, empty: 'empty'." in source.notes


def test_statistics_pass_excludes_all_nan_column(tmp_path):
    table = pa.table(FRAME).append_column("empty", pa.array(np.full(1200, np.nan)))
    pq.write_table(table, tmp_path / "x.parquet")
    assert_fit_and_output(tmp_path / "x.parquet", tmp_path / "out.parquet")


def test_types_may_differ_between_files(tmp_path):
    columns = [
        pa.array([0, 1], pa.int8()),
        pa.array([2.5, None], pa.float32()),
        pa.array([decimal.Decimal("10.25")]),
        pa.nulls(1),
    ]
    for i, column in enumerate(columns):
        pq.write_table(pa.table({"a": column}), tmp_path / f"{i}.parquet")
    model = fit_estimator(tmp_path, 4)
    assert_allclose(model.cluster_centers_[:, 0], [0, 1, 2.5, 10.25])
    assert model.labels_.compute().tolist() == [0, 1, 2, -1, 3, -1]


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda part: part.drop(columns="b"), r"part\.3\.parquet has no column 'b'"),
        (lambda part: part.astype({"b": str}), r"'b' differs in type.*part\.3\.parquet"),
    ],
)
def test_schema_mismatch_error_names_the_file(tmp_path, modify, message):
    directory = write_parts(tmp_path / "x", modify=lambda i, part: modify(part) if i == 3 else part)
    with pytest.raises(dfcm.InputError, match=message):
        fit_estimator(directory)
    assert fit_estimator(dfcm.open_data(directory, columns=["a", "c"])).n_features_in_ == 2


@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:-20], lambda b: b"", lambda b: b[:4] + bytes(300) + b[304:]]
)
def test_corrupt_file_error_names_the_file(tmp_path, corrupt):
    file = write_parts(tmp_path / "x") / "part.5.parquet"
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(dfcm.InputError, match=r"part\.5\.parquet is corrupt"):
        fit_estimator(tmp_path / "x")


@pytest.mark.parametrize(
    ("marker", "name"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_invalid_delta_and_iceberg_tables_raise_input_error(tmp_path, marker, name):
    write_parts(tmp_path / "data")
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    for path in (tmp_path, tmp_path / "data", tmp_path / "data" / "*.parquet"):
        with pytest.raises(dfcm.InputError, match=f"{name} table"):
            fit_estimator(path)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_frames_keep_their_index(tmp_path, is_lazy):
    frame = FRAME.astype({"a": "Float64"}).set_axis(
        pd.Index([f"r{i:04}" for i in range(1200)], name="row")
    )
    frame["b"] = pd.Series(
        [decimal.Decimal(f"{b:.3f}") for b in X[:, 1]],
        frame.index,
        pd.ArrowDtype(pa.decimal128(9, 3)),
    )
    source = dd.from_pandas(frame, npartitions=5) if is_lazy else frame
    model = assert_fit_and_output(source, tmp_path / "out.parquet")
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet")["row"], frame.index)
    scored = model.assign(source)
    assert type(scored) is type(source)
    scored = scored.compute() if is_lazy else scored
    assert_array_equal(scored.index, frame.index)
    assert_array_equal(
        scored[["user_id", "label"]], np.column_stack([FRAME["user_id"], EXPECTED.labels_])
    )
    model.write(source, tmp_path / "out.zarr")
    assert_array_equal(xr.open_zarr(tmp_path / "out.zarr")["label"], EXPECTED.labels_)


def test_predict_matches_by_name(tmp_path):
    model, shuffled = fit_estimator(FRAME), FRAME[["c", "a", "b"]].assign(extra=1.0)
    shuffled.to_parquet(file := tmp_path / "x.parquet")
    for source in (
        shuffled,
        file,
        dfcm.open_data(file),
        dfcm.open_data(file, columns=list("cab")),
        X,
    ):
        assert_array_equal(model.predict(source), EXPECTED.labels_)
    with pytest.raises(dfcm.InputError, match="no column 'b'"):
        model.predict(shuffled.drop(columns="b"))


def test_passthrough_column_named_label_is_renamed():
    scored = EXPECTED.assign(dfcm.open_data(FRAME.assign(label=7), keep="label"))
    assert set(scored["input_label"]) == {7}


@pytest.mark.parametrize("is_lazy", [False, True])
def test_sample_weight_accepts_column_name_or_series(is_lazy):
    frame = FRAME.assign(w=np.arange(1200) % 4)
    expected = fit_estimator(X, sample_weight=frame["w"]).cluster_centers_
    frame = dd.from_pandas(frame, npartitions=3) if is_lazy else frame
    assert_allclose(fit_estimator(frame, sample_weight="w").cluster_centers_, expected)
    assert_allclose(
        fit_estimator(frame[list("abc")], sample_weight=frame["w"]).cluster_centers_, expected
    )


def test_missing_values_are_counted_by_column(caplog):
    frame = FRAME.astype({"b": "Float64"})
    frame.loc[:9, "b"] = pd.NA
    assert fit_estimator(frame.assign(total=[" ", *["1.5"] * 1199])).n_rows_skipped_ == 10
    assert "10 of 1,200 rows are left out" in caplog.text
    assert "'b' (10)" in caplog.text
    assert "'total' is mostly numbers" in caplog.text


@pytest.mark.parametrize(
    "list_type", [pa.list_(pa.float16(), 3), pa.list_(pa.float32()), pa.large_list(pa.float64())]
)
def test_list_column_is_read_as_embedding(tmp_path, list_type):
    values = X.astype(list_type.value_type.to_pandas_dtype())
    column = pa.array([None if i % 100 == 1 else row for i, row in enumerate(values)], list_type)
    table = pa.table({"id": range(1200), "stars": np.ones(1200), "vector": column})
    pq.write_table(table, file := tmp_path / "x.parquet", row_group_size=500)
    values[1::100] = np.nan
    expected = fit_estimator(values, metric="cosine")
    for source in (table.to_pandas(), file):
        model = fit_estimator(source, metric="cosine")
        assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-5)
    model.write(file, tmp_path / "out.parquet", top=2)
    scored, memberships = pd.read_parquet(tmp_path / "out.parquet"), expected.predict_proba(values)
    assert_allclose(
        scored[["top_membership_0", "top_membership_1"]], -np.sort(-memberships)[:, :2], atol=1e-4
    )
    assert_array_equal(scored["top_cluster_0"], expected.labels_)
    assert_array_equal(
        scored["top_cluster_1"], np.where(expected.labels_ < 0, -1, np.argsort(-memberships)[:, 1])
    )


def test_ragged_lists_raise_input_error(tmp_path):
    pq.write_table(pa.table({"v": [[1.0, 2], [3.0], [4.0, 5, 6]]}), tmp_path / "x.parquet")
    with pytest.raises(dfcm.InputError, match=r"'v' of .*x\.parquet is ragged"):
        fit_estimator(tmp_path / "x.parquet", 2)


@pytest.mark.parametrize("columns", [None, "features", "features.values"])
def test_spark_vector_is_selected_by_column_or_field_name(columns):
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [9.0]}
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
    source = dfcm.open_data(pa.table({"features": [sparse, dense] * 3}), columns)
    assert_allclose(fit_estimator(source, 2).cluster_centers_, [[0, 0, 9], [1, 2, 3]], atol=1e-9)
