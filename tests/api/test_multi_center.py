"""The multi-center variant: its formulas, its fallback, and the operations on its models."""

import json

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score

import dfcm
from dfcm.reference import memberships
from dfcm.variants import MultiCenter
from support.helpers import CountedRows, fit_estimator, make_blobs

X, Y = make_circles(1200, noise=0.05, factor=0.5, random_state=0)


def fit_rings(data=X, **params):
    return fit_estimator(data, 2, **{"variant": "multi-center"} | params)


@pytest.fixture(scope="module")
def model():
    return fit_rings()


def test_concentric_rings_are_separated(model):
    assert adjusted_rand_score(Y, model.labels_) == 1
    assert not model.notes_
    assert_allclose(model.predict_proba([[0.75, 0]]), 0.5, atol=0.45)


@pytest.mark.parametrize("m", [1, 1.25, 1.7, 2])
def test_results_equal_the_sums_over_subclusters(m):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X))
    model = fit_rings(variant=MultiCenter(70), m=m, sample_weight=weights)
    squares = cdist(X, model.subcluster_centers_, "sqeuclidean")
    assert squares.shape[1] == 70
    submemberships = memberships(squares, m) if m > 1 else np.eye(70)[squares.argmin(axis=1)]
    expected = submemberships @ np.eye(2)[model.subcluster_labels_]
    assert_allclose(model.predict_proba(X), expected, atol=1e-9)
    assert_array_equal(model.labels_, expected.argmax(axis=1))
    assert model.objective_ == pytest.approx(weights @ (submemberships**m * squares).sum(axis=1))
    assert model.score(X, sample_weight=weights) == pytest.approx(-model.objective_)
    center_weights = weights * expected.T**m
    assert_allclose(
        model.cluster_centers_, center_weights @ X / center_weights.sum(axis=1)[:, None], atol=1e-9
    )


@pytest.mark.parametrize("spread", [0.5, 12], ids=["separated", "overlapping"])
def test_round_clusters_fall_back_on_plain_fcm(spread):
    rows = make_blobs(d=8, spread=spread)[0]
    merged, plain = fit_estimator(rows, variant="multi-center"), fit_estimator(rows)
    assert "fell back on plain FCM" in merged.notes_[-1]
    assert_array_equal(merged.cluster_centers_, plain.cluster_centers_)
    assert_allclose(merged.predict_proba(rows), plain.predict_proba(rows), atol=1e-12)


def test_gaps_that_arise_by_chance_do_not_merge():
    assert "fell back" in fit_rings(np.random.default_rng(0).random((1000, 2))).notes_[-1]


def test_outliers_do_not_take_a_cluster():
    outliers = [[4, 4], [4.1, 4], [4, 4.2], [-3, 2]]
    assert adjusted_rand_score(Y, fit_rings(np.r_[X, outliers]).labels_[: len(X)]) == 1


@pytest.mark.parametrize(("row_count", "k"), [(2, 2), (7, 2), (16, 2), (30, 1)])
def test_tiny_inputs_are_fitted(row_count, k):
    model = fit_estimator(X[:row_count], k, variant="multi-center")
    assert set(model.labels_) == set(range(k))


def test_large_input_takes_three_reads_and_resumes(tmp_path, uncached):
    rows, classes = make_circles(70_000, noise=0.05, factor=0.5, random_state=0)
    rows[::1000, 0] = np.nan
    params = {"variant": MultiCenter(48), "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(Exception, match="the link is down"):
        fit_rings(CountedRows(rows, fail_after=2), **params)
    resumed = fit_rings(counted := CountedRows(rows), **params)
    assert (counted.pass_count, resumed.n_passes_, resumed.n_rows_skipped_) == (2, 3, 70)
    assert_array_equal(
        resumed.predict_proba(X), fit_rings(rows, variant=MultiCenter(48)).predict_proba(X)
    )
    assert adjusted_rand_score(classes, resumed.predict(rows)) > 0.99


def test_fit_is_independent_of_chunks_and_workers(model, cluster):
    assert_array_equal(fit_rings(da.from_array(X, chunks=500)).labels_, model.labels_)


def test_saved_model_predicts_describes_and_drifts(model, tmp_path):
    model.save(tmp_path / "model.json")
    loaded = dfcm.load(tmp_path / "model.json")
    assert loaded.get_params() == model.get_params()
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert loaded.describe(X)["rows"].tolist() == [600, 600]
    assert not loaded.drift(X)
    assert loaded.drift(X * 0.75)


@pytest.mark.parametrize(("column", "value"), [(0, 0.5), (1, 0), (1, 1.5), (1, 10**6)])
def test_damaged_subclusters_are_refused(model, tmp_path, column, value):
    model.save(path := tmp_path / "model.json")
    stored = json.loads(path.read_text())
    stored["cluster_extras"][0][column] = value
    path.write_text(json.dumps(stored))
    with pytest.raises(dfcm.InputError, match="cluster_extras"):
        dfcm.load(path)


def test_smoothing_removes_an_isolated_pixel(model):
    pixels = X[Y == 0].reshape(20, 30, 2).copy()
    pixels[5, 5] = X[Y == 1][0]
    image = xr.DataArray(pixels, dims=("y", "x", "band"))
    assert len(np.unique(model.assign(image)["label"])) == 2
    assert len(np.unique(model.assign(image, smooth=3)["label"])) == 1


def test_command_line_writes_labels_and_a_report(cli, tmp_path):
    pd.DataFrame(X, columns=["a", "b"]).to_parquet(path := tmp_path / "rings.parquet")
    arguments = path, "--variant", "multi-center:n_subclusters=80", "-o", tmp_path / "out"
    assert "--stability" in cli("fit", *arguments, "-k", 2, "--stability", code=2).output
    assert "with select" in cli("select", *arguments, "-k", 2, code=2).output
    cli("fit", *arguments, "-k", 2)
    assert (
        adjusted_rand_score(Y, pd.read_parquet(tmp_path / "out/memberships.parquet")["label"]) == 1
    )
    assert "<svg" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("to_sql", lambda model: model.to_sql("rows")),
        ("partial_fit", lambda model: model.partial_fit(X)),
        ("stability", lambda model: model.stability(X)),
        ("init", lambda model: dfcm.FuzzyCMeans(init=model).fit(X)),
        ("select", lambda _: dfcm.select(X, [2, 3], variant="multi-center")),
        ("select", lambda _: dfcm.select(X, [2], variant="multi-center")),
        ("sparse", lambda _: fit_rings(sparse.csr_array(X))),
        ("n_subclusters", lambda _: fit_rings(variant=MultiCenter(1))),
        ("n_subclusters", lambda _: MultiCenter(5000)),
    ],
)
def test_unsupported_combination_is_refused_by_name(model, name, operation):
    with pytest.raises(dfcm.InputError, match=name):
        operation(model)
