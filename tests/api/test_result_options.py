"""`include=`, `min_membership=`, cluster names, inherited `keep=` and conditions in `where=`."""

import json

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import dfcm
from support.helpers import fit_estimator, make_blobs

X = make_blobs(300, spread=4)[0]
X[7] = np.nan
FRAME = pd.DataFrame(X, columns=list("abc")).assign(country=["de", "fr", "us"] * 100, churned="no")
NAMES = ["low", "=mid", "high"]
OPTIONS = {"include": ["confidence", "distance"], "min_membership": 0.7}


@pytest.fixture
def model():
    return fit_estimator(X, m=2).set_cluster_names(NAMES)


def assert_results_match(results, model):
    confidence = model.predict_proba(X).max(axis=1)
    labels = np.where(confidence >= 0.7, model.predict(X), -1)
    assert 30 < (labels < 0).sum() < 270
    np.testing.assert_array_equal(np.ravel(results["label"]), labels)
    np.testing.assert_allclose(np.ravel(results["confidence"]), confidence)
    np.testing.assert_allclose(np.ravel(results["distance"]), model.transform(X).min(axis=1))
    if isinstance(results, xr.Dataset):
        assert results["label"].attrs["label_names"] == NAMES
    else:
        names = pd.Series(np.asarray(results["label_name"], object)).fillna("").str.lstrip("'")
        assert names.tolist() == [[*NAMES, ""][label] for label in labels]


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        dask.array.from_array,
        pd.DataFrame,
        lambda X: dask.dataframe.from_pandas(pd.DataFrame(X), 2),
        lambda X: pa.table(dict(zip("abc", X.T, strict=True))),
        lambda X: xr.DataArray(X.reshape(20, 15, 3), dims=["y", "x", "band"]),
    ],
)
def test_assign_gives_optional_results_in_every_container(model, convert):
    assert_results_match(model.assign(convert(X), 1, **OPTIONS), model)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "zarr", "nc"])
def test_write_gives_optional_results_in_every_format(model, tmp_path, suffix):
    model.write(X, path := tmp_path / f"out.{suffix}", **OPTIONS)
    read = {"parquet": pd.read_parquet, "csv": pd.read_csv}.get(suffix, xr.load_dataset)
    assert_results_match(read(path), model)


def test_distance_follows_the_smoothed_label(model):
    image = np.nan_to_num(X).reshape(20, 15, 3)
    results = model.assign(image, smooth=3, include="distance")
    assert (results.label != model.predict(image)).any()
    expected = np.take_along_axis(model.transform(image), results.label[..., None], -1)
    np.testing.assert_allclose(results.distance, expected[..., 0])


def test_noise_has_the_distance_to_the_nearest_center():
    model, rows = fit_estimator(X, m=2, variant="noise"), np.full((1, 3), 500.0)
    results = model.assign(rows, include="distance")
    assert results.label == -1
    np.testing.assert_allclose(results.distance, model.transform(rows).min())


def test_invalid_result_options_raise_input_error(model, tmp_path):
    for options in ({"include": "label"}, {"min_membership": 60}, {"min_membership": np.nan}):
        with pytest.raises(dfcm.InputError, match=next(iter(options))):
            model.assign(X, **options)
    with pytest.raises(dfcm.InputError, match="include="):
        model.write(X.reshape(20, 15, 3), tmp_path / "out.tif", include="distance")
    for names in ("abc", ["a", "b"], ["a", "a", "b"], ["a", "", "b"], [0, 1, 2]):
        with pytest.raises(dfcm.InputError, match="3 distinct"):
            model.set_cluster_names(names)


def test_cluster_names_are_stored_inherited_and_removable(model, tmp_path):
    model.save(tmp_path / "model.json")
    refit = dfcm.FuzzyCMeans(init=dfcm.load(tmp_path / "model.json")).fit(X)
    assert refit.partial_fit(X).describe(X)["label_name"].tolist() == refit.cluster_names_ == NAMES
    assert "label_name" not in refit.set_cluster_names(None).assign(X)


def test_predict_inherits_names_and_kept_columns(cli, tmp_path):
    FRAME.to_parquet(fitted := tmp_path / "fitted.parquet")
    FRAME.drop(columns="churned").assign(plan="x").to_parquet(new := tmp_path / "new.parquet")
    options = ["--keep", "country,churned", "--cluster-names", "a,b,c"]
    cli("fit", fitted, "-k", 3, *options, "-o", model := tmp_path / "model")
    assert pd.read_csv(model / "clusters.csv")["label_name"].tolist() == ["a", "b", "c"]

    def get_columns(*options):
        result = cli("predict", model, new, "-o", tmp_path / "out.csv", "--overwrite", *options)
        return [*pd.read_csv(tmp_path / "out.csv").columns.drop(fields)], result.output

    fields = ["label", "label_name", "membership_0", "membership_1", "membership_2"]
    columns, output = get_columns()
    assert columns == ["country"]
    assert "absent here: 'churned'" in output
    assert get_columns("--keep", "plan", "--include", "distance")[0] == ["plan", "distance"]
    assert get_columns("--keep", "")[0] == []
    summary = json.loads(cli("predict", model, new, "-o", tmp_path / "o.zarr", "--json").stdout)
    assert summary["cluster_names"] == ["a", "b", "c"]
    cli("predict", model, new, "-o", tmp_path / "o.zarr", "--min-membership", 0.5, code=2)


@pytest.mark.parametrize(
    ("values", "where", "expected"),
    [
        (["2026-12-31", "2027-01-01", "2027-02-01"], ["k>=2027-01-01", "k < 2027-02-01"], [1]),
        (["20261231", "20270101"], "k>2026-12-31", [1]),
        (["9", "10", "__HIVE_DEFAULT_PARTITION__"], ["k>9"], [1]),
        (["09", "10", "11"], ["k<=10", "k!=9"], [1]),
        (["2026-12", "2027-01", "2027-02"], ["k>=2027-01"], [1, 2]),
        (["1", "2", "unknown"], ["k>1", "k!=unknown"], [1]),
        (["a", "b", "c"], ["k=a", "k==c"], [0, 2]),
        (["1", "2", "unknown"], ["k>1"], "cannot order"),
        (["2027-01-01", "2027-01-09"], ["k>2027-1-5"], "cannot order"),
        (["1", "2"], ["k>2"], "no partition k>2"),
        (["1", "2"], ["k"], "conditions such as"),
    ],
)
def test_where_compares_partition_values_by_type(tmp_path, values, where, expected):
    for index, value in enumerate(values):
        (tmp_path / f"k={value}").mkdir()
        FRAME[: 2**index].to_parquet(tmp_path / f"k={value}" / "0.parquet")
    if isinstance(expected, str):
        with pytest.raises(dfcm.InputError, match=expected):
            dfcm.open_data(tmp_path, where=where)
    else:
        assert dfcm.open_data(tmp_path, where=where).shape == (sum(2**i for i in expected),)
