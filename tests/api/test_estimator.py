import json
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import MinMaxScaler, StandardScaler, normalize, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import dfcm
from support import STORED_DIRECTORY
from support.helpers import CountedRows, fit_estimator, make_blobs

X, _, _ = make_blobs(spread=2)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(  # the sparse checks assume that predict_proba has four columns
    [dfcm.FuzzyCMeans(4), dfcm.FuzzyCMeans(4, m=2, solver="plain", missing="error")]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("data", "params", "message"),
    [
        (X, {"m": 0.8}, "m must be a number ≥ 1; got m=0.8"),
        (X, {"m": 1000}, "m below 249"),
        (X, {"m": "soft"}, "'mfuzz'"),
        (X, {"k": 0}, "n_clusters must be a whole number ≥ 1"),
        (X, {"k": 2.5}, "n_clusters=2.5"),
        (X, {"k": 20_000}, "limits are 16,384 clusters"),
        (X, {"tol": np.nan}, "tol"),
        (X, {"max_iter": 0}, "max_iter"),
        (X, {"scale": "z"}, "'standard', 'minmax', 'row'"),
        (X, {"init": X[:2]}, "init has 2 centers"),
        (X, {"init": dfcm.FuzzyCMeans()}, "not been fitted"),
        (X, {"variant": "other"}, "'gustafson-kessel'"),
        (X, {"metric": "cosine", "missing": "partial"}, "no direction"),
        (X, {"sample_weight": -np.ones(600)}, "≥ 0, but holds -1"),
        (X, {"sample_weight": np.ones(5)}, "one weight for each row"),
        (X, {"sample_weight": np.zeros(600)}, "zero for every"),
        (X[:4], {"k": 5}, "n_clusters=5 needs at least 5 distinct rows, but the data has 4"),
        (np.tile(X[:2], (100_000, 1)), {}, "the data has 2"),
        (X[:0], {}, "no rows"),
        (X[:, 0], {}, "Reshape your data"),
        (np.vstack([X, [0, -np.inf, 0]]), {}, "Feature 1 .* holds -inf"),
        (X * np.nan, {}, "None of the 600 rows"),
        (np.vstack([X, [0, np.nan, 0]]), {"missing": "error"}, "'feature 1' \\(1\\)"),
        (X * [1, 1, np.nan], {"missing": "partial"}, "Feature 2 has no values"),
        ("no/such/file.zarr", {}, "does not exist"),
    ],
)
def test_invalid_input_raises_input_error_with_the_cause(data, params, message):
    with pytest.raises(dfcm.InputError, match=message):
        fit_estimator(data, **params)


def test_predict_rejects_infinite_values():
    with pytest.raises(dfcm.InputError, match="inf"):
        fit_estimator(X).predict([[0, np.inf, 0]])


@pytest.mark.parametrize("solver", ["auto", "plain"])
def test_stopping_at_max_iter_warns(solver):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model = fit_estimator(X, solver=solver, max_iter=2, tol=0)
    assert (model.n_iter_, model.converged_, len(model.objective_history_)) == (2, False, 3)


@pytest.mark.filterwarnings("ignore")
def test_large_m_in_float32_matches_the_reference():
    parameters = {"m": 60, "init": X[:5] + 0.5, "tol": 0, "max_iter": 3}
    model = fit_estimator(X.astype(np.float32), 5, solver="plain", **parameters)
    assert_allclose(
        model.cluster_centers_, dfcm.reference.fcm(X, 5, **parameters).centers, atol=1e-4
    )


@pytest.mark.parametrize("solver", ["auto", "plain"])
@pytest.mark.parametrize("stop", ["objective", "membership"])
@pytest.mark.parametrize("n", [600, 100_000])
def test_tolerance_below_float32_precision_converges(solver, stop, n):
    assert fit_estimator(
        make_blobs(n, spread=3, dtype=np.float32)[0], solver=solver, stop=stop, tol=1e-14
    ).converged_


@pytest.mark.parametrize("solver", ["auto", "plain"])
def test_m_1_matches_lloyd_kmeans(solver):
    expected = KMeans(5, init=X[:5], n_init=1, tol=0).fit(X)
    model = fit_estimator(X, 5, m=1, init=X[:5], solver=solver, tol=1e-12)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert model.objective_ == pytest.approx(expected.inertia_)


def test_methods_and_fitted_attributes_are_consistent():
    model = fit_estimator(X)
    assert_allclose(model.transform(X), cdist(X, model.cluster_centers_))
    assert_array_equal(model.labels_, model.predict_proba(X).argmax(axis=1))
    assert_array_equal(model.assign(X).label, model.labels_)
    assert model.score(X) == pytest.approx(-model.objective_)
    assert model.objective_history_[-1] == model.objective_


def test_results_are_lazy_until_computed(small_blocks):
    rows = CountedRows(X)
    model = fit_estimator(rows)
    results = model.labels_, model.predict(rows), model.predict_proba(rows), model.transform(rows)
    assert rows.pass_count == model.n_passes_
    assert all(isinstance(result, da.Array) and result.npartitions > 1 for result in results)
    assert_allclose(
        results[2].blocks[0].compute(), model.predict_proba(X)[: results[2].chunks[0][0]]
    )
    assert rows.pass_count < model.n_passes_ + 0.5


def test_blocks_are_cached_only_within_the_memory_limit():
    large = np.tile(X, (100, 1))
    for limit, is_cached in (("1GB", True), ("4MB", False)):
        with dask.config.set({"dfcm.memory-limit": limit}):
            model = fit_estimator(rows := CountedRows(large), solver="plain")
        assert rows.pass_count == (1 if is_cached else model.n_passes_)


@pytest.mark.parametrize(
    ("name", "scaler"), [("standard", StandardScaler()), ("minmax", MinMaxScaler())]
)
def test_scaling_equals_scikit_learn(name, scaler, small_blocks):
    raw = np.column_stack([X * [1, 1e4, 1e-3] + 273, np.full(len(X), 0.1)])
    scaled = scaler.fit_transform(raw)
    model, expected = fit_estimator(raw, scale=name, tol=1e-13), fit_estimator(scaled, tol=1e-13)
    assert_allclose(model.cluster_centers_, scaler.inverse_transform(expected.cluster_centers_))
    assert_allclose(model.predict_proba(raw), expected.predict_proba(scaled), atol=1e-6)
    assert model.objective_ == pytest.approx(expected.objective_)
    assert model.n_passes_ == 1


def test_row_scaling_skips_constant_rows():
    raw = np.vstack([make_blobs(d=6)[0], np.full(6, 0.1)])
    model, expected = (
        fit_estimator(raw, scale="row", tol=1e-13),
        fit_estimator(scale(raw[:-1], axis=1), tol=1e-13),
    )
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-7)
    assert (model.labels_[-1], model.n_rows_skipped_) == (-1, 1)


def test_cosine_metric_is_invariant_to_row_norm():
    lengths = np.random.default_rng(0).uniform(0.01, 100, (len(X), 1))
    model = fit_estimator(np.vstack([X * lengths, np.zeros(3)]), metric="cosine", tol=1e-13)
    weights = model.predict_proba(X).T ** model.m_
    assert_allclose(model.cluster_centers_, normalize(weights @ normalize(X)), atol=1e-7)
    assert_array_equal(model.labels_, [*(X @ model.cluster_centers_.T).argmax(axis=1), -1])


def test_partial_distances_follow_hathaway_and_bezdek(small_blocks):
    X_with_nan = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)
    model = fit_estimator(X_with_nan, missing="partial", max_missing=1, tol=1e-14)
    rows = X_with_nan[~np.isnan(X_with_nan).all(axis=1)]
    is_observed = ~np.isnan(rows)
    distances = (
        np.nansum((rows[:, None] - model.cluster_centers_) ** 2, axis=2)
        * 3
        / is_observed.sum(axis=1)[:, None]
    )
    weights = dfcm.reference.memberships(distances, 2).T ** 2
    assert_allclose(
        model.cluster_centers_, weights @ np.nan_to_num(rows) / (weights @ is_observed), atol=1e-6
    )
    assert model.objective_ == pytest.approx((weights.T * distances).sum())
    assert model.n_rows_skipped_ == len(X) - len(rows) > 0


def test_masked_values_are_missing():
    masked = np.ma.masked_equal([[0], [1], [-99], [10], [11]], -99)
    assert fit_estimator(masked, 2).labels_.tolist() == [0, 0, -1, 1, 1]


def test_a_model_file_is_plain_json_and_complete(tmp_path):
    model = fit_estimator(X, scale="standard")
    model.save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text())["format_version"] == 3
    for restored in (dfcm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert restored.get_params() == model.get_params()
        assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
        assert (restored.n_passes_, restored.objective_) == (model.n_passes_, model.objective_)


def test_version_1_model_loads():
    model = dfcm.load(STORED_DIRECTORY / "model-v1.json")
    assert (model.m_, model.n_rows_, model.variant.delta) == (2, 4, 3)
    assert model.predict([[0.0, 0], [11, 22], [500, 500]]).tolist() == [0, 1, -1]
    assert model.feature_names_in_.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("modify_text", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[1, 2]", "not a dfcm model"),
        (lambda text: text.replace('"format_version": 3', '"format_version": 9'), "Upgrade dfcm"),
        (lambda text: text.replace('"fcm"', '"noise"'), "`cluster_extras` does not match"),
    ],
)
def test_invalid_model_file_raises_input_error(tmp_path, modify_text, message):
    fit_estimator(X).save(file := tmp_path / "model.json")
    file.write_text(modify_text(file.read_text()))
    with pytest.raises(dfcm.InputError, match=message):
        dfcm.load(file)


def test_save_does_not_overwrite_a_non_model_file(tmp_path):
    (tmp_path / "data.csv").write_text("a,b\n1,2\n")
    with pytest.raises(FileExistsError):
        fit_estimator(X).save(tmp_path / "data.csv")
    assert (tmp_path / "data.csv").read_text() == "a,b\n1,2\n"
