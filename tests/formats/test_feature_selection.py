"""Automatic key detection and scaling, and matching of a model's features in new data."""

import decimal
import logging
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import RobustScaler

import dfcm
from support.helpers import fit_estimator, make_blobs

X, TRUE_LABELS, _ = make_blobs(300, 2, 2)
FRAME = pd.DataFrame(X, columns=["a", "b"])
RNG = np.random.default_rng(0)
UNIQUE_INTS = RNG.choice(np.arange(10**5, 10**6), 300, replace=False)
SMALL_INTS = RNG.integers(0, 12, 300)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(
            (name, UNIQUE_INTS)
            for name in (
                "account_no",
                "InvoiceNo",
                "ENTREZID",
                "customerid",
                "CustomerKey",
                "index",
            )
        ),
        ("CustomerID", np.append(UNIQUE_INTS[1:], np.nan)),
        ("CUSTOMER_ID", [decimal.Decimal(int(value)) for value in UNIQUE_INTS]),
        ("InvoiceNo", UNIQUE_INTS[:30].repeat(10)),
        ("zip_code", UNIQUE_INTS[:3].repeat(100)),
        ("store_id", SMALL_INTS),
        ("Unnamed: 0", range(300)),
        ("customer", RNG.permutation(300) + 17),
        ("user_id", pd.Categorical(UNIQUE_INTS.astype(str))),
        ("guid", [uuid.UUID(int=int(value)).bytes for value in UNIQUE_INTS]),
    ],
)
def test_key_column_is_passthrough_and_not_a_feature(name, values):
    source = dfcm.open_data(FRAME.assign(**{name: values}))
    assert (source.features, source.passthrough_columns) == (["a", "b"], [name])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, UNIQUE_INTS) for name in ("salary", "amount_paid", "lipid", "Turkey")),
        *((name, SMALL_INTS) for name in ("uv_index", "atomic_number", "number_of_children", "NO")),
        ("drain_id", UNIQUE_INTS / 7),
        ("plan_basic", SMALL_INTS > 5),
    ],
)
def test_measurement_with_key_like_name_is_a_feature(name, values):
    assert dfcm.open_data(FRAME.assign(**{name: values})).features == ["a", "b", name]


@pytest.mark.parametrize(
    ("name", "values"), [("region_code", SMALL_INTS), ("cell_number", UNIQUE_INTS)]
)
def test_ambiguous_key_column_raises_input_error(name, values):
    frame = FRAME.assign(**{name: values})
    with pytest.raises(dfcm.InputError, match=f"'{name}' .* keep= .* columns="):
        fit_estimator(frame)
    assert fit_estimator(dfcm.open_data(frame, columns=list(frame))).n_features_in_ == 3
    assert name in fit_estimator(dfcm.open_data(frame, keep=name)).assign(frame)


def test_genomic_coordinate_columns_are_excluded():
    counts = FRAME.assign(Chr="1", Start=UNIQUE_INTS, End=UNIQUE_INTS + 9, Length=SMALL_INTS)
    assert dfcm.open_data(counts).features == ["a", "b"]


def test_automatic_selection_is_logged_once(caplog):
    caplog.set_level(logging.WARNING)
    frame = FRAME.assign(income=UNIQUE_INTS, account_no=UNIQUE_INTS, town="Oslo")
    model = fit_estimator(frame)
    model.predict(frame)
    for message in ("not features: 'account_no'", "not numeric: 'town'", "'income' varies"):
        assert caplog.text.count(message) == 1
        assert any(message in note for note in model.notes_)


def test_columns_in_different_units_are_standardized():
    wine = load_wine(as_frame=True)
    model = fit_estimator(wine.data)
    assert model.scale_ == "standard"
    assert_allclose(
        model.cluster_centers_, fit_estimator(wine.data, scale="standard").cluster_centers_
    )
    assert adjusted_rand_score(wine.target, model.labels_) > 0.89
    weather = xr.Dataset({"rain": ("day", UNIQUE_INTS / 1.1), "heat": ("day", X[:, 0])})
    assert adjusted_rand_score(TRUE_LABELS, fit_estimator(weather, 2).labels_) > 0.9


@pytest.mark.parametrize(
    "data",
    [
        load_iris(as_frame=True).data,
        load_iris(as_frame=True).data.assign(is_odd=np.arange(150) == 7),
        X * [1, 1000],
        pd.DataFrame(X * [1, 1000], columns=["pca0", "pca1"]),
        pd.DataFrame({"embedding": list(X * [1, 1000])}),
        xr.DataArray(X * [1, 1000], {"band": ["red", "heat"]}, ("pixel", "band")),
    ],
)
def test_features_with_a_common_unit_are_not_scaled(data):
    assert fit_estimator(data).scale_ is None


def test_rare_flag_is_unscaled_and_unit_group_has_one_scale_factor():
    frame = pd.DataFrame(X * [1, 50], columns=["pc1", "pc2"]).assign(
        income=UNIQUE_INTS, vip=np.arange(300) < 3
    )
    factors = fit_estimator(frame).model_.transform.factor
    assert_allclose(factors[2:], [1 / UNIQUE_INTS.std(), 1])
    assert factors[0] == factors[1]


def test_robust_scaling_equals_scikit_learn():
    raw, scaler = np.exp(X / 4), RobustScaler()
    expected = fit_estimator(scaler.fit_transform(raw), tol=1e-13).cluster_centers_
    model = fit_estimator(raw, scale="robust", tol=1e-13)
    assert_allclose(model.cluster_centers_, scaler.inverse_transform(expected), rtol=1e-6)


def test_warm_start_inherits_parameters_left_at_defaults(tmp_path):
    frame = FRAME.assign(income=UNIQUE_INTS)
    fit_estimator(frame, 4, scale="minmax", m=1.4, variant="noise", log="income").save(
        tmp_path / "m.json"
    )
    previous_model = dfcm.load(tmp_path / "m.json")
    refit = clone(dfcm.FuzzyCMeans(init=previous_model, tol=1e-8)).fit(frame[["income", "b", "a"]])
    assert_array_equal(refit.labels_, previous_model.predict(frame))
    assert refit.model_.parameters.tol == 1e-8
    assert (refit.scale_, refit.m_, refit.delta_ > 0) == ("minmax", 1.4, True)


def test_warm_start_inherits_resolved_auto_scale():
    similar_scales, different_scales = FRAME, FRAME * [1, 100]
    assert fit_estimator(different_scales, init=fit_estimator(similar_scales)).scale_ is None
    assert fit_estimator(similar_scales, init=fit_estimator(different_scales)).scale_ == "standard"


def make_step_dataset(labels, name="u"):
    values = make_blobs(200, 4)[0]
    return xr.DataArray(values, {"step": labels}, ("place", "step"), name=name).to_dataset()


@pytest.mark.parametrize("labels", [pd.date_range("2020", periods=4), [2, 3, 4, 8], list("rgbn")])
def test_features_are_matched_by_name_in_any_order(labels):
    dataset = make_step_dataset(labels)
    source = dfcm.open_data(dataset.assign(v=dataset["u"] ** 2), feature_dim="step")
    for data in (dataset, source):
        model, target = fit_estimator(data), getattr(data, "target", data)
        assert_array_equal(model.predict(target.isel(step=[3, 1, 0, 2])), model.labels_)
    frame = dataset["u"].to_pandas()
    assert_array_equal(
        fit_estimator(frame).predict(frame.iloc[:, ::-1]), fit_estimator(frame).labels_
    )


def test_duplicate_feature_names_are_matched_by_index():
    data = make_step_dataset(["VV", "VH", "VV", "VH"])
    assert_array_equal(
        fit_estimator(data).predict(data), fit_estimator(data["u"].to_numpy()).labels_
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_step_dataset([3, 4, 8, 11]), "no feature '2'"),
        (make_step_dataset([1, 2, 3, 4]), "no feature '8'"),
        (make_step_dataset([2, 3, 4, 8], "rain"), "no variable 'u'"),
        (pd.DataFrame(np.ones((1, 4)), columns=list("abcd")), "no column '2'"),
    ],
)
def test_mismatched_features_raise_input_error(data, message):
    with pytest.raises(dfcm.InputError, match=message):
        fit_estimator(make_step_dataset([2, 3, 4, 8])).predict(data)


def test_weights_are_aligned_and_broadcast_by_coordinate():
    values = xr.DataArray(X.reshape(15, 20, 2), {"lat": np.arange(15.0)}, ("lat", "lon", "band"))
    expected = fit_estimator(X, sample_weight=np.arange(15.0).repeat(20)).cluster_centers_
    for data in (values, values.chunk(lat=4)):
        assert_allclose(
            fit_estimator(data, sample_weight=values["lat"][::-1]).cluster_centers_, expected
        )
    with pytest.raises(dfcm.InputError, match="lacks some of the data's coordinates"):
        fit_estimator(values, sample_weight=values["lat"][1:])


def test_get_feature_names_out_excludes_key_column():
    frame = FRAME.assign(store_id=SMALL_INTS)
    transformer = ColumnTransformer([("c", dfcm.FuzzyCMeans(2), list(frame))]).fit(frame)
    assert transformer.get_feature_names_out().tolist() == ["c__fuzzycmeans0", "c__fuzzycmeans1"]


def test_row_above_max_missing_is_skipped():
    rows = make_blobs(100, 4)[0]
    rows[0, 1:] = rows[1, 2:] = np.nan
    assert (fit_estimator(rows, missing="partial").labels_[:2] >= 0).tolist() == [False, True]
    assert fit_estimator(rows, missing="partial", max_missing=0.8).n_rows_skipped_ == 0


@pytest.mark.parametrize("scale", [None, "standard"])
@pytest.mark.parametrize("fill_value", [-3.4e38, -9999])
def test_majority_of_fill_values_does_not_shift_other_centers(fill_value, scale):
    rows = (make_blobs(100_000, 3, 2)[0] / 1000).astype("f4")
    rows[:60_000] = fill_value
    centers = fit_estimator(rows, scale=scale, m=2).cluster_centers_[1:]
    expected = fit_estimator(rows[60_000:], 2, m=2).cluster_centers_
    assert_allclose(centers, expected, atol=2e-4 if scale else 1e-5)


def test_custom_variant_survives_save_and_load(tmp_path):
    class ConstantTypicality(dfcm.variants.Possibilistic):
        def get_kernel_parameters(self):
            return self.a, 1e-9, self.eta

    model = fit_estimator(X, variant=ConstantTypicality())
    model.save(file := tmp_path / "model.json")
    for estimator in (model, dfcm.load(file)):
        assert estimator.assign(X).typicality.min() > 0.999
    file.write_text(file.read_text().replace("ConstantTypicality", "UnknownVariant"))
    with pytest.raises(dfcm.InputError, match="Import its class"):
        dfcm.load(file)


def test_arrow_table_preserves_nullable_int64_keys():
    table = pa.table(FRAME).append_column("id", pa.array([None, *range(2**60, 2**60 + 299)]))
    assert fit_estimator(table).assign(table)["id"].nunique() == 299
