"""A fitted model's `describe`, `drift`, refit, `partial_fit`, `stability` and one-row scoring."""

import copy
import cProfile
import json
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans

import dfcm
from dfcm.engine import cost_model
from dfcm.errors import InputError
from dfcm.jobs import evaluation, prediction
from dfcm.kernels.clusters import Clusters
from support import STORED_DIRECTORY
from support.helpers import fit_estimator, make_blobs

VERSION_1_MODEL_PATH = STORED_DIRECTORY / "model-v1.json"


def create_customers(n, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    return pd.DataFrame(
        {
            "age": 30 + 15.0 * group + rng.normal(0, 2, n),
            "balance": rng.standard_normal(n),
            "spend": rng.lognormal(3 * group, 1),
            "tail": rng.lognormal(0, 2, n) / 100,
            "flag": (rng.random(n) < 0.03) * 1.0,
            "plan": rng.choice(["basic", "pro", "rare"], n, p=[0.7, 0.299, 0.001]),
        }
    )


def fit_customers(frame, **params):
    source = dfcm.open_data(frame, columns=list(create_customers(1)))
    return fit_estimator(source, **{"log": "spend", "scale": None} | params)


@pytest.fixture(scope="module")
def model():
    return fit_customers(create_customers(80_000))


def test_centers_are_shown_in_the_users_units(tmp_path, cli):
    frame = pd.DataFrame(
        {
            "day": ["2020-01-01", "2020-01-03"] * 10 + ["2024-06-01", "2024-06-03"] * 10,
            "plan": ["a"] * 20 + ["a", "b", "b", "b"] * 5,
            "paid": ["12.50", "NA"] * 10 + ["1.0", "2"] * 10,
            "zip": "02134",
        }
    )
    frame.to_csv(path := tmp_path / "x.csv", index=False)
    options = ["-k", 2, "--m", 1, "--columns", "day,plan", "--keep", "paid,zip", "--stability"]
    stdout = cli("fit", path, *options, "-o", tmp_path / "out").stdout
    for text in (stdout, (tmp_path / "out/report.html").read_text()):
        assert "2024-06-02" in text and "75.0%" in text and "stability" in text
    assert "2024-06-02" in (tmp_path / "out/clusters.csv").read_text()
    model, source = (
        dfcm.load(tmp_path / "out"),
        dfcm.open_data(path, ["day", "plan"], keep=["paid", "zip"]),
    )
    table = model.describe(source)
    assert table["day"].tolist() == [pd.Timestamp("2020-01-02"), pd.Timestamp("2024-06-02")]
    assert table[["plan=b", "paid"]].to_numpy().tolist() == [[0, 12.5], [0.75, 1.5]]
    assert table["zip"].tolist() == ["02134"] * 2
    assert model.exemplars(source, n=2)["cluster"].tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("n_fitted", [200, 80_000])
def test_new_samples_of_any_size_have_no_drift(model, n_fitted):
    model = model if n_fitted > 200 else fit_customers(create_customers(n_fitted))
    sizes = [1, 2, 5, 20, 100, 500, 3000] * 7 + [200_000]
    assert not [n for seed, n in enumerate(sizes, 1) if model.drift(create_customers(n, seed))]


@pytest.mark.parametrize("name", ["age", "balance", "spend", "tail", "flag"])
def test_a_doubled_feature_is_drift(model, name):
    frame = create_customers(20_000, 1)
    drift = model.drift(frame.assign(**{name: 2 * frame[name]}))
    assert drift.drifted and drift.features["drifted"][name] and repr(name) in str(drift)


def test_halved_cluster_and_more_missing_values_are_drift(model):
    frame = create_customers(2000, 1)
    drift = model.drift(frame[(frame["age"] < 52) | (frame.index % 2 == 0)])
    assert drift.shares["drifted"][2] and drift.shares["now"][2] == pytest.approx(0.11, abs=0.02)
    for fraction in (0.05, 1):
        frame_with_nan = frame.assign(tail=frame["tail"].mask(frame.index < fraction * len(frame)))
        assert "'tail' is missing" in repr(model.drift(frame_with_nan))


@pytest.mark.parametrize("n", [2000, 70_000])
def test_sample_weights_do_not_cause_drift(n):
    X, labels, _ = make_blobs(n)
    assert not fit_estimator(X, sample_weight=1 + 4.0 * (labels == 0)).drift(X)


@pytest.mark.parametrize("output_name", ["out.parquet", "out.zarr"])
def test_fail_on_drift_writes_outputs_and_exits_with_code_6(
    model, tmp_path, cli, output_name, monkeypatch
):
    model.save(model_path := tmp_path / "model.json")
    frame = create_customers(2000, 1)
    frame.to_parquet(unchanged_path := tmp_path / "same.parquet")
    frame.eval("age = 2 * age").to_parquet(drifted_path := tmp_path / "other.parquet")
    base_command = ["predict", model_path, "--fail-on-drift"]
    command = [*base_command, drifted_path, "-o", tmp_path / output_name, "--json"]
    with monkeypatch.context() as patch:
        patch.delattr(prediction, "measure_drift")  # calling it would read the input again
        no_drift_result = cli(*base_command, unchanged_path, "-o", tmp_path / f"same-{output_name}")
        first = json.loads(cli(*command, code=6).stdout)
    rerun = json.loads(cli(*command, code=6).stdout)
    assert "No drift in 2,000 rows." in no_drift_result.stdout
    assert rerun["already_done"] and rerun["drift"] == first["drift"]


def test_drift_and_partial_fit_work_on_a_dask_cluster(cluster):
    X, labels, _ = make_blobs(70_000)
    rows = da.from_array(X, (20_000, 3))
    model = fit_estimator(rows, sample_weight=1 + 4.0 * (labels == 0))
    shares = model.drift(rows).shares
    np.testing.assert_allclose(shares["fitted"], shares["now"], atol=0.01)
    expected = copy.deepcopy(model).partial_fit(X + 1).cluster_centers_
    np.testing.assert_allclose(model.partial_fit(rows + 1).cluster_centers_, expected, atol=1e-9)


def test_version_1_model_raises_input_error_that_suggests_a_refit():
    old_model = dfcm.load(VERSION_1_MODEL_PATH)
    for method in (old_model.drift, old_model.partial_fit):
        with pytest.raises(InputError, match=r"version 1.*init=model"):
            method(old_model.cluster_centers_)


def test_refit_reports_center_displacements(caplog):
    X = make_blobs()[0]
    refit = dfcm.FuzzyCMeans(init=fit_estimator(X)).fit(X + np.array([0.3, 0.4, 0]))
    np.testing.assert_allclose(evaluation.summarize_model(refit.model_)["moved"], 0.5, atol=1e-4)
    assert "0.5, 0.5, 0.5" in caplog.text


@pytest.mark.parametrize(
    "params", [{}, {"metric": "cosine"}, {"missing": "partial"}, {"variant": "noise"}], ids=str
)
def test_partial_fit_on_twenty_batches_matches_a_batch_fit(tmp_path, params):
    X = make_blobs(40_000, 4, 5, spread=2)[0]
    X[::50, 0] = np.nan
    model, batches = dfcm.FuzzyCMeans(5, m=2, random_state=0, **params), np.split(X, 20)
    first = model.partial_fit(batches[0]).predict(X)
    for batch in batches[1:]:
        model.partial_fit(batch).save(tmp_path / "model.json")
        model = dfcm.load(tmp_path / "model.json")
    variant = dfcm.variants.Noise(model.delta_) if "variant" in params else "fcm"
    batch_model = fit_estimator(X, 5, m=2, **params | {"variant": variant})
    assert model.score(X) == pytest.approx(batch_model.score(X), rel=1e-4)
    assert (model.predict(X) == first).mean() > 0.98
    assert model.n_rows_ == batch_model.n_rows_
    assert model.n_rows_skipped_ == batch_model.n_rows_skipped_
    assert not model.drift(X)


def test_partial_fit_error_names_the_unsupported_variant():
    model = fit_estimator(X := make_blobs()[0], variant="gustafson-kessel")
    assert not hasattr(model, "partial_fit")
    with pytest.raises(InputError, match="gustafson-kessel"):
        model.partial_fit(X)


def test_stability_is_high_for_true_clusters_and_low_for_a_split_blob():
    X, labels, _ = make_blobs(5000, spread=0.5)
    assert fit_estimator(X).stability(X).min() > 0.95
    model = fit_estimator(X, 4)
    is_split = np.bincount(model.predict(X)) < 0.7 * np.bincount(labels).min()
    stability = model.stability(X)
    assert stability[is_split].max() < 0.85 and is_split.sum() == 2


@pytest.mark.parametrize(("n", "k"), [(3000, 3), (20_000, 8)])
def test_stability_is_at_most_five_fits_of_work(monkeypatch, n, k):
    work, run_on_tiles, X = [], Clusters.run_on_tiles, make_blobs(n, 8, k)[0]

    def record_work(self, rows, *args, **options):
        work.append(cost_model.estimate_work(rows.shape[0], self.k, self.d))
        return run_on_tiles(self, rows, *args, **options)

    monkeypatch.setattr(Clusters, "run_on_tiles", record_work)
    model, fit_work = fit_estimator(X, k), sum(work)
    assert model.stability(X).min() > 0.95
    assert sum(work) - fit_work <= 5 * fit_work


def test_single_row_scores_match_batch_scores(model):
    frame = create_customers(300, 1)
    rows = pd.get_dummies(frame.astype({"plan": pd.CategoricalDtype(["basic", "pro", "rare"])}))
    rows, copied = rows.to_numpy(float), pickle.loads(pickle.dumps(model))
    for method in (copied.predict, model.predict_proba, model.transform):
        np.testing.assert_allclose(method(rows[:1]), method(frame)[:1], strict=True)
        np.testing.assert_allclose(method(frame.iloc[0].to_dict()), method(frame)[:1], strict=True)
    assert model.predict(frame.iloc[0].to_dict() | {"plan": " "}).tolist() == [-1]
    assert pickle.loads(pickle.dumps(model)).predict(rows[:1]) == model.predict(rows[:1])


def count_calls(function, row):
    function(row)
    with cProfile.Profile() as profile:
        function(row)
    return sum(entry.callcount for entry in profile.getstats())


def test_one_row_takes_about_as_many_calls_as_in_kmeans():
    X = make_blobs(300, 8)[0]
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    kmeans_call_count = count_calls(KMeans(3, n_init=1).fit(X).predict, X[:1])
    assert count_calls(fit_estimator(X).predict, X[:1]) <= 1.5 * kmeans_call_count
    record = frame.iloc[0].to_dict()
    assert count_calls(fit_estimator(frame).predict, record) <= 2 * kmeans_call_count
