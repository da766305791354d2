"""Selection of a table's feature and passthrough columns."""

import json

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import dfcm
from dfcm.jobs.prediction import create_fast_path
from support.helpers import fit_estimator, make_blobs

pytestmark = pytest.mark.usefixtures("small_blocks")

X = make_blobs(120)[0]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
EXPECTED = fit_estimator(FRAME)
SPARK_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


@pytest.mark.parametrize(
    ("options", "features", "passthrough"),
    [
        ({"columns": "x *"}, ["x 2", "x 1"], ["id"]),
        ({"columns": "y[0]"}, ["y[0]"], ["id"]),
        ({"columns": ["y0", "x ?"], "exclude_columns": "*2"}, ["y0", "x 1"], ["id"]),
        ({"exclude_columns": ["x*", "id"]}, ["y[0]", "y0"], ["id"]),
        ({"keep": "y*"}, ["x 2", "x 1"], ["id", "y[0]", "y0"]),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_patterns_select_columns(tmp_path, suffix, options, features, passthrough):
    frame = pd.DataFrame(make_blobs(60, 4)[0], columns=["x 2", "x 1", "y[0]", "y0"]).assign(
        id=range(60)
    )
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"data.{suffix}", index=False)
    data = dfcm.open_data(path, **options)
    assert (data.features, data.passthrough_columns) == (features, passthrough)
    assert_allclose(
        fit_estimator(data).cluster_centers_, fit_estimator(frame[features]).cluster_centers_
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "z*"}, r"no column 'z\*'"),
        ({"exclude_columns": "z"}, "no column 'z'"),
        ({"columns": "a", "exclude_columns": "*"}, "removes every name"),
        ({"na_values": "unknown"}, "na_values must be numbers"),
        ({"mask_exclude_values": 1}, "mask_exclude_values"),
        ({"mask_exclude_bits": 1}, "mask_exclude_bits"),
        ({"reference_grid": "grid.tif"}, "reference_grid"),
        ({"combine": "features"}, "combine"),
    ],
)
def test_unusable_options_raise_input_error(options, message):
    with pytest.raises(dfcm.InputError, match=message):
        dfcm.open_data(FRAME, **options)


def test_excluding_a_model_feature_raises_input_error():
    with pytest.raises(dfcm.InputError, match="exclude_columns= names 'a'"):
        EXPECTED.predict(dfcm.open_data(FRAME, exclude_columns="a"))


def test_cli_fits_maxquant_protein_groups(tmp_path, cli):
    intensities = np.exp(make_blobs(120, 4)[0] / 3 + 20).round()
    intensities[::10, 1] = 0
    columns = {
        "Protein IDs": [f"P{index:05};Q{index:05}-2" for index in range(120)],
        "Peptide counts (all)": ["3;3", "12", "7"] * 40,
        "Fasta headers": "sp|P1|X_HUMAN 5'-nucleotidase, cytosolic OS=Homo sapiens",
        "Intensity": intensities.sum(axis=1),
        **{
            f"LFQ intensity {name}": v
            for name, v in zip("ABCD", intensities.T.astype(int), strict=True)
        },
        "Reverse": [""] * 119 + ["+"],
        "id": range(120),
        "Peptide IDs": "1;2;3;4",
    }
    pd.DataFrame(columns).to_csv(path := tmp_path / "proteinGroups.txt", sep="\t", index=False)
    output = tmp_path / "out"
    cli(
        "fit",
        path,
        "--columns",
        "LFQ intensity *",
        "--na-values",
        0,
        "--log",
        "*",
        "-k",
        3,
        "-o",
        output,
    )
    scored = pd.read_parquet(output / "memberships.parquet")
    assert list(scored)[:3] == ["Protein IDs", "id", "label"]
    assert scored["id"].tolist() == list(range(120))
    assert_array_equal(scored["label"] == -1, intensities[:, 1] == 0)


@pytest.mark.parametrize(
    ("name", "first", "is_shuffled", "is_feature"),
    [
        ("height", 160, True, True),
        ("Height (cm)", 160, False, True),
        ("pulse", 58, True, True),
        ("subject", 101, True, False),
        ("subject", 58, False, False),
        ("n", 0, True, False),
    ],
)
def test_measurement_that_fills_its_range_is_a_feature(name, first, is_shuffled, is_feature):
    values = first + (np.random.default_rng(0).permutation(31) if is_shuffled else np.arange(31))
    assert (name in dfcm.open_data(FRAME[:31].assign(**{name: values})).features) == is_feature


@pytest.mark.parametrize(
    ("name", "first", "is_feature"),
    [
        ("order_date", 45_000.25, False),
        ("Date of birth", 29_000, False),
        ("createdAt", 1.7e9, False),
        ("sales to date", 45_000, True),
        ("update", 45_000, True),
        ("flowering date", 120, True),
    ],
)
def test_numeric_date_column_is_excluded(name, first, is_feature):
    frame = FRAME.assign(**{name: first + np.arange(120) % 50})
    data = dfcm.open_data(frame)
    assert (name in data.features) == is_feature
    assert (f"Left out, dates stored as numbers: {name!r}." in data.notes) != is_feature
    assert dfcm.open_data(frame, columns=name).features == [name]


def test_struct_fields_are_features_by_name(tmp_path):
    points = [None, *FRAME[["a", "b"]].to_dict("records")[1:]]
    pq.write_table(table := pa.table({"point": points, "c": X[:, 2]}), tmp_path / "data.parquet")
    model = fit_estimator(tmp_path / "data.parquet")
    assert model.feature_names_in_.tolist() == ["point.a", "point.b", "c"]
    assert_allclose(model.cluster_centers_, fit_estimator(FRAME[1:]).cluster_centers_, atol=1e-3)
    reordered = [point and dict(reversed(point.items())) for point in points]
    assert_array_equal(
        model.predict(pd.DataFrame({"c": X[:, 2], "point": reordered})), model.labels_
    )
    assert dfcm.open_data(table, columns="point").features == ["point.a", "point.b"]
    assert dfcm.open_data(table, keep="point").features == ["c"]
    model.write(dfcm.open_data(table, keep="*"), tmp_path / "scored.parquet")
    assert pq.read_table(tmp_path / "scored.parquet")["point"].to_pylist() == points


def test_wide_spark_vectors_stay_sparse(tmp_path):
    width, rng = 5000, np.random.default_rng(0)
    indices = np.sort([rng.choice(30, 10, replace=False) + 2000 * (i % 3) for i in range(120)])
    vectors = [{"type": 0, "size": width, "indices": row, "values": [1.0] * 10} for row in indices]
    table = pa.table({"tf": pa.array([*vectors, None], SPARK_VECTOR)})
    pq.write_table(table, path := tmp_path / "data.parquet")
    blocks = [rows for block in dfcm.open_data(path).plan_layout().blocks.nodes for rows in block]
    assert sum(rows.nnz for rows in blocks) == 1201
    matrix = sparse.csr_array(
        (np.ones(1200), indices.ravel(), np.arange(0, 1201, 10)), (120, width)
    )
    model, expected = fit_estimator(path, metric="cosine"), fit_estimator(matrix, metric="cosine")
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-3)
    assert_array_equal(model.predict(table), [*expected.labels_, -1])


def test_out_of_range_spark_index_raises_input_error():
    vectors = [{"type": 0, "size": 3, "indices": [index], "values": [1.0]} for index in range(4)]
    with pytest.raises(dfcm.InputError, match="Column 'tf'"):
        fit_estimator(pa.table({"tf": pa.array(vectors, SPARK_VECTOR)}))


def test_polars_int128_and_duckdb_relation_are_read():
    rounded = FRAME.round().astype(int)
    expected = fit_estimator(rounded).cluster_centers_
    assert_allclose(
        fit_estimator(pl.from_pandas(rounded).cast(pl.Int128)).cluster_centers_, expected
    )
    assert_allclose(fit_estimator(duckdb.connect().from_df(rounded)).cluster_centers_, expected)


def test_na_values_apply_to_numbers_and_text_but_not_to_category_flags():
    frame = FRAME.assign(plan=["free", "pro", "unknown", "pro"] * 30, a=[0, *X[1:, 0]])
    data = dfcm.open_data(frame, columns=["a", "plan"], na_values=[0, "unknown"])
    assert data.features == ["a", "plan=free", "plan=pro"]
    model = fit_estimator(data)
    assert_array_equal(model.labels_ == -1, (frame["a"] == 0) | (frame["plan"] == "unknown"))
    for index, row in enumerate(frame[:4].to_dict("records")):
        assert model.predict(row) == model.labels_[index]
        label = create_fast_path(model.model_).try_score_field(row, "label")
        assert label in (None, model.labels_[index])


@pytest.mark.parametrize("value", [True, "true", 1.0, pd.Timestamp("2024-01-02")])
def test_where_matches_typed_partition_values(tmp_path, value):
    is_selected = np.arange(120) < 40
    partition_names = {1.0: ("1", "2")} if type(value) is float else {}
    partition_names = partition_names.get(value) or (
        ("2024-01-02", "2024-01-03") if isinstance(value, pd.Timestamp) else ("true", "false")
    )
    FRAME.assign(key=np.where(is_selected, *partition_names)).to_parquet(
        tmp_path / "data", partition_cols=["key"], index=False
    )
    assert dfcm.open_data(tmp_path / "data", where={"key": value}).shape == (40,)


def test_period_index_round_trips_to_csv(tmp_path):
    frame = FRAME.set_index(pd.period_range("2020-01", periods=120, freq="M", name="month"))
    frame.to_parquet(tmp_path / "data.parquet")
    EXPECTED.write(frame, tmp_path / "frame.csv")
    EXPECTED.write(tmp_path / "data.parquet", tmp_path / "file.csv")
    for name in ("frame.csv", "file.csv"):
        assert pd.read_csv(tmp_path / name)["month"].tolist() == list(map(str, frame.index))


def test_geoparquet_metadata_lists_only_passthrough_geometry(tmp_path):
    column = {"encoding": "WKB", "geometry_types": [], "crs": {"id": {"code": 32633}}}
    geo = {"version": "1.1.0", "primary_column": "shape"}
    stored = geo | {"columns": {"shape": column | {"bbox": [0, 0, 1, 1]}, "other": column}}
    table = pa.table(FRAME.assign(shape=b"\1", other=b"\2"))
    pq.write_table(
        table.replace_schema_metadata({"geo": json.dumps(stored)}), tmp_path / "in.parquet"
    )
    EXPECTED.write(dfcm.open_data(tmp_path / "in.parquet", keep="shape"), tmp_path / "out.parquet")
    metadata = pq.read_table(tmp_path / "out.parquet").schema.metadata
    assert json.loads(metadata[b"geo"]) == geo | {"columns": {"shape": column}}


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.zarr"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_empty_table_gives_empty_output(tmp_path, cli, suffix, output):
    frame = FRAME.assign(id=range(120), plan=["free", "pro"] * 60, v=X.tolist())
    model = fit_estimator(dfcm.open_data(frame, columns=["a", "plan", "v"]))
    model.save(tmp_path / "model.json")
    getattr(frame[:0], f"to_{suffix}")(path := tmp_path / f"empty.{suffix}", index=False)
    cli("predict", tmp_path / "model.json", path, "-o", tmp_path / output)
    if output != "out.zarr":
        scored = getattr(pd, f"read_{output[4:]}")(tmp_path / output)
        assert (len(scored), list(scored)[:3]) == (0, ["id", "label", "membership_0"])
    for empty in (path, frame[:0], pa.table(frame)[:0], dd.from_pandas(frame[:0])):
        assert np.asarray(model.predict_proba(empty)).shape == (0, 3)
        assert len(model.assign(empty)) == 0
    for parameters in ({}, {"init": model}):
        with pytest.raises(dfcm.InputError, match=r"no (usable )?rows"):
            fit_estimator(path, **parameters)


def test_10x_directory_error_names_scanpy(tmp_path):
    for name in ("matrix.mtx", "features.tsv", "barcodes.tsv"):
        (tmp_path / name).write_text("AAAC-1\n")
    with pytest.raises(dfcm.InputError, match="read it with scanpy"):
        dfcm.open_data(tmp_path)


def test_infinite_value_error_names_its_column():
    with pytest.raises(dfcm.InputError, match="Feature 'c' holds -inf"):
        fit_estimator(FRAME.assign(c=[-np.inf, *X[1:, 2]]))
