"""A model stores its parameters, and an explicit parameter is applied or raises an error."""

import inspect
import logging
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dfcm
from dfcm import FuzzyCMeans, InputError
from dfcm.metrics import fuzzy_silhouette_scorer
from support.helpers import fit_estimator, make_blobs

TABLE = pd.DataFrame(make_blobs(300)[0] + 20, columns=list("abc"))
INCOMPLETE_TABLE = TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < 0.2)
DEFAULTS = FuzzyCMeans().get_params()
# For each parameter, a value other than its default.
NON_DEFAULTS = {
    "n_clusters": {"n_clusters": 4},
    "m": {"m": 1.3},
    "solver": {"solver": "plain"},
    "stop": {"stop": "membership"},
    "tol": {"tol": 1e-8},
    "max_iter": {"max_iter": 200},
    "scale": {"scale": "minmax"},
    "log": {"log": ["a"]},
    "missing": {"missing": "partial"},
    "max_missing": {"max_missing": 0.9, "missing": "partial"},
    "metric": {"metric": "cosine"},
    "variant": {"variant": "noise"},
    "random_state": {"random_state": 7},
}


def save_and_load(model, directory):
    model.save(directory / "model.json")
    return dfcm.load(directory)


def test_every_parameter_is_covered():
    assert {*NON_DEFAULTS, "init", "checkpoint"} == set(inspect.signature(FuzzyCMeans).parameters)


@pytest.mark.parametrize("solver", ["auto", "plain", "sample"])
@pytest.mark.parametrize("name", NON_DEFAULTS)
def test_parameter_applies_to_predict_score_and_refit(name, solver, tmp_path):
    parameters = {"n_clusters": 3, "random_state": 0, "solver": solver} | NON_DEFAULTS[name]
    original = FuzzyCMeans(**parameters).fit(INCOMPLETE_TABLE)
    model = save_and_load(original, tmp_path)
    assert_array_equal(model.predict(INCOMPLETE_TABLE), original.labels_)
    assert model.score(INCOMPLETE_TABLE) == pytest.approx(-original.objective_, rel=1e-6)

    refit = FuzzyCMeans(init=model).fit(INCOMPLETE_TABLE)
    assert {key: refit.model_.stored_parameters[key] for key in parameters} == parameters
    assert refit.n_rows_ == original.n_rows_
    assert_allclose(refit.cluster_centers_, original.cluster_centers_, rtol=0.01)


@pytest.mark.parametrize("name", sorted(NON_DEFAULTS.keys() - {"n_clusters"}))
def test_explicit_default_overrides_initial_model(name):
    initial_model = fit_estimator(TABLE, **NON_DEFAULTS[name])
    explicit = FuzzyCMeans(init=initial_model, **{name: DEFAULTS[name]})
    reset = FuzzyCMeans(init=initial_model).set_params(**{name: DEFAULTS[name]})
    for estimator in (clone(explicit), pickle.loads(pickle.dumps(reset))):
        assert estimator.fit(TABLE).model_.stored_parameters[name] == DEFAULTS[name]


def test_explicit_auto_scale_is_resolved_again():
    initial_model = fit_estimator(TABLE * [1, 1, 100])
    assert FuzzyCMeans(init=initial_model).fit(TABLE).scale_ == "standard"
    assert FuzzyCMeans(init=initial_model, scale="auto").fit(TABLE).scale_ is None


def test_command_line_options_override_initial_model(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    TABLE.to_parquet("in.parquet")
    fit_estimator(TABLE, metric="cosine", variant="noise", tol=1e-7).save("model.json")
    arguments = ("fit", "in.parquet", "--init", "model.json", "-o", "out")
    assert "init has 3 centers" in cli(*arguments, "-k", 8, code=2).stderr
    cli(*arguments, "--metric", "euclidean", "--variant", "fcm")
    model = dfcm.load("out")
    assert (model.n_clusters, model.metric, model.variant, model.tol) == (
        3,
        "euclidean",
        "fcm",
        1e-7,
    )


@pytest.mark.parametrize("container", ["frame", "array", "csv", "opened"])
def test_na_values_apply_to_every_later_input(container, tmp_path):
    table = TABLE.assign(a=TABLE["a"].mask(TABLE.index < 30, -9999))
    table.to_csv(path := tmp_path / "in.csv", index=False)
    original = fit_estimator(dfcm.open_data(path, na_values=[-9999, "unknown"]))
    model = save_and_load(original, tmp_path)
    inputs = {
        "frame": table,
        "array": table.to_numpy(),
        "csv": path,
        "opened": dfcm.open_data(path),
    }
    assert_array_equal(model.predict(inputs[container]), original.labels_)
    assert model.score(inputs[container]) == pytest.approx(-original.objective_)
    refit = FuzzyCMeans(init=model).fit(inputs[container])
    assert refit.n_rows_skipped_ == 30
    assert refit.predict(table.to_numpy()[:1]).tolist() == [-1]
    assert model.predict(table.iloc[0].to_dict()).tolist() == [-1]


def test_refit_without_fitted_mask_adds_note():
    image, mask = TABLE.to_numpy().reshape(15, 20, 3), np.arange(300).reshape(15, 20) > 50
    model = fit_estimator(dfcm.open_data(image, mask=mask))
    assert any("fitted with a mask" in note for note in fit_estimator(image, init=model).notes_)
    refit = fit_estimator(dfcm.open_data(image, mask=mask), init=model)
    assert not any("fitted with a mask" in note for note in refit.notes_)


def test_refit_uses_stored_weight_column_or_raises_input_error(tmp_path):
    table = TABLE.assign(weight=np.where(TABLE["a"] % 2 < 1, 9.0, 0.5))
    model = save_and_load(fit_estimator(table, sample_weight="weight"), tmp_path)
    refit = FuzzyCMeans(init=model).fit(table)
    assert_allclose(refit.cluster_centers_, model.cluster_centers_, atol=1e-4)
    with pytest.raises(InputError, match="weight column 'weight'"):
        FuzzyCMeans(init=model).fit(TABLE)
    with pytest.raises(InputError, match="weight column 'weight'"):
        model.partial_fit(TABLE)
    unweighted = FuzzyCMeans(init=model).fit(table, sample_weight="")
    assert_allclose(unweighted.cluster_centers_, fit_estimator(TABLE).cluster_centers_, atol=1e-4)


def test_columns_that_conflict_with_initial_model_raise_input_error():
    model = fit_estimator(TABLE[["a", "b"]])
    with pytest.raises(InputError, match="names 'c', which the model was not fitted on"):
        fit_estimator(dfcm.open_data(TABLE, columns=["a", "b", "c"]), init=model)
    with pytest.raises(InputError, match="exclude_columns= names 'b'"):
        fit_estimator(dfcm.open_data(TABLE, exclude_columns="b"), init=model)


@pytest.mark.parametrize(
    "method",
    ["predict", "transform", "score", "validity", "stability", "describe", "assign", "partial_fit"],
)
def test_missing_error_applies_to_every_method(method):
    with pytest.raises(InputError, match="missing='error'"):
        getattr(fit_estimator(TABLE, missing="error"), method)(INCOMPLETE_TABLE)


def test_partial_fit_counts_each_file_once(tmp_path, caplog):
    (directory := tmp_path / "lake").mkdir()
    TABLE[:100].to_parquet(directory / "1.parquet", index=False)
    model = fit_estimator(directory)
    TABLE[100:200].to_parquet(directory / "2.parquet", index=False)
    with pytest.raises(InputError, match="already counted 1 of the 2 files"):
        model.partial_fit(directory)
    model = save_and_load(model.partial_fit(directory / "2.parquet"), tmp_path)
    expected = model.cluster_centers_.copy()
    with caplog.at_level(logging.WARNING, "dfcm"):
        model.partial_fit(directory / "2.parquet").partial_fit(directory)
    assert caplog.text.count("changed nothing") == 2
    assert_array_equal(model.cluster_centers_, expected)
    TABLE[200:].to_parquet(directory / "2.parquet", index=False)
    assert model.partial_fit(directory / "2.parquet").n_rows_ == 300


@pytest.mark.filterwarnings("ignore::dfcm.CoincidentCentresWarning")
def test_silhouette_scorer_prefers_neither_a_large_m_nor_a_large_k():
    pipeline = make_pipeline(StandardScaler(), FuzzyCMeans(random_state=0))
    grid = {"fuzzycmeans__n_clusters": [3, 5], "fuzzycmeans__m": [1.5, 6]}
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, grid, scoring=fuzzy_silhouette_scorer, cv=folds)
    best_parameters = search.fit(load_wine().data).best_params_
    assert best_parameters == {"fuzzycmeans__n_clusters": 3, "fuzzycmeans__m": 1.5}
    coincident = fit_estimator(load_wine().data, 5, m=6, scale="standard")
    assert fuzzy_silhouette_scorer(coincident, load_wine().data) == -1


def test_drift_reports_unseen_category_and_count(tmp_path, cli):
    table = TABLE.assign(plan=["free", "pro"] * 150)
    model = fit_estimator(dfcm.open_data(table, columns=["a", "b", "plan"]))
    assert not model.drift(table)
    table.loc[:14, "plan"] = "enterprise"
    drift = model.drift(table)
    assert drift.unseen_categories == {"plan": {"enterprise": 15}}
    assert "'plan' has values that the model was not fitted on: 'enterprise' in 15 rows" in str(
        drift
    )

    model.save(tmp_path / "model.json")
    table.to_parquet(tmp_path / "in.parquet")
    arguments = ("predict", tmp_path / "model.json", tmp_path / "in.parquet", "-o")
    assert "enterprise" in cli(*arguments, tmp_path / "a.csv").stderr
    assert "enterprise" in cli(*arguments, tmp_path / "b.csv", "--fail-on-drift", code=6).stdout
