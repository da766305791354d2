"""`known_labels`, under plain FCM and the multi-center variant, from each kind of input."""

import dask.array as da
import dask.dataframe as dd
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
from support.helpers import CountedRows, make_blobs

X, Y, _ = make_blobs(spread=0.7)
RINGS, RING_CLASSES = make_circles(1200, noise=0.05, factor=0.5, random_state=0)
NAMES = np.array(["ash", "elm", "oak"], object)


def keep_first_labels(labels, count=3):
    return np.where(pd.Series(labels).groupby(labels).cumcount() < count, labels, -1)


KNOWN = keep_first_labels(Y)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
TEXT = np.where(KNOWN >= 0, NAMES[KNOWN], None)


def fit_labeled(data, labels, k=3, sample_weight=None, **params):
    model = dfcm.FuzzyCMeans(k, random_state=0, **params)
    return model.fit(data, sample_weight=sample_weight, known_labels=labels)


@pytest.mark.parametrize("solver", ["auto", "plain"])
@pytest.mark.parametrize("fraction", [0.05, 0.9, 1])
def test_centers_are_the_fixed_point_with_known_rows_held(solver, fraction, small_blocks):
    rows, classes, _ = make_blobs(spread=5)
    rng = np.random.default_rng(0)
    is_known, weights = rng.random(len(rows)) < fraction, rng.uniform(0.5, 2, len(rows))
    labels = np.where(is_known, classes, -1)
    model = fit_labeled(rows, labels, 3, weights, m=2, tol=1e-12, solver=solver)
    squares = cdist(rows, model.cluster_centers_, "sqeuclidean")
    u = np.where(is_known[:, None], np.eye(3)[classes], memberships(squares, 2))
    center_weights = weights * u.T**2
    expected = center_weights @ rows / center_weights.sum(axis=1)[:, None]
    assert_allclose(model.cluster_centers_, expected, atol=1e-4)
    assert model.objective_ == pytest.approx((center_weights * squares.T).sum())
    assert model.n_rows_ == len(rows)


@pytest.mark.parametrize(
    "labels",
    [
        KNOWN.tolist(),
        np.where(KNOWN < 0, np.nan, KNOWN),
        pd.Series(KNOWN, dtype="Int64").mask(KNOWN < 0),
        np.ma.masked_array(Y, KNOWN < 0),
        da.from_array(KNOWN, chunks=77),
        TEXT,
        np.where(KNOWN >= 0, TEXT, -1),
        pd.Series(TEXT, dtype="category"),
    ],
    ids=["list", "nan", "nullable", "masked", "dask", "text", "text-and-minus-one", "category"],
)
def test_cluster_j_is_class_j(labels):
    model = fit_labeled(X, labels)
    assert_array_equal(model.labels_, Y)
    assert_array_equal(model.cluster_centers_, fit_labeled(X, KNOWN).cluster_centers_)


@pytest.mark.parametrize("format_name", ["frame", "dask", "csv", "parquet"])
@pytest.mark.parametrize("labels", [KNOWN, TEXT], ids=["numbers", "text"])
def test_label_column_is_not_a_feature(format_name, labels, tmp_path, small_blocks):
    data = frame = FRAME.assign(label=labels)
    if format_name == "dask":
        data = dd.from_pandas(frame, npartitions=3)
    elif format_name != "frame":
        getattr(frame, f"to_{format_name}")(data := tmp_path / f"rows.{format_name}", index=False)
    model = fit_labeled(data, "label")
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    assert model.cluster_names_ == (list(NAMES) if labels is TEXT else None)
    assert_array_equal(model.predict(FRAME), Y)


def test_labels_reach_the_workers(cluster, tmp_path):
    FRAME.assign(species=TEXT).to_parquet(path := tmp_path / "rows.parquet", row_group_size=200)
    assert_array_equal(fit_labeled(path, "species").labels_, Y)
    assert_array_equal(fit_labeled(da.from_array(X, chunks=250), KNOWN).labels_, Y)


def test_sparse_rows_take_labels():
    assert_array_equal(fit_labeled(sparse.csr_array(X), KNOWN).labels_, Y)


@pytest.mark.parametrize("variant", ["fcm", "multi-center"])
def test_further_cluster_finds_the_unlabeled_class(variant):
    model = fit_labeled(X, np.where(KNOWN == 0, None, TEXT), variant=variant)
    assert_array_equal(model.labels_, (Y + 2) % 3)
    assert model.cluster_names_ == ["elm", "oak", "cluster 2"]


@pytest.mark.parametrize("count", [1, 600])
@pytest.mark.parametrize("classes", [RING_CLASSES, 1 - RING_CLASSES], ids=["outer", "inner"])
def test_labels_spread_along_rings(classes, count):
    model = fit_labeled(RINGS, keep_first_labels(classes, count), 2, variant="multi-center")
    assert_array_equal(model.labels_, classes)


def test_labels_join_separate_groups_into_one_class():
    labels = np.where(KNOWN == 2, 0, KNOWN)
    assert_array_equal(fit_labeled(X, labels, 2, variant="multi-center").labels_, Y % 2)


def test_outvoted_class_gets_a_subcluster():
    labels = RING_CLASSES.copy()
    labels[0] = 2
    model = fit_labeled(RINGS, labels, 3, variant=dfcm.variants.MultiCenter(50))
    assert model.labels_[0] == 2
    assert adjusted_rand_score(RING_CLASSES, model.labels_) > 0.95


@pytest.mark.parametrize("variant", ["fcm", "multi-center"])
def test_class_of_three_distant_rows_keeps_its_cluster(variant):
    classes = np.r_[2, 2, 2, np.arange(600) % 2]
    rows = (
        np.random.default_rng(0).normal(size=(603, 2))
        + np.array([[0, 0], [8, 8], [30, 0]])[classes]
    )
    weights = np.where(classes == 2, 1, 500)
    model = fit_labeled(rows, keep_first_labels(classes), 3, weights, variant=variant)
    assert_array_equal(model.labels_, classes)


def test_class_that_plain_fcm_cannot_hold_is_noted():
    labels = np.where(np.arange(len(X)) < 200, Y % 2, -1)
    rows = np.c_[Y * 10.0, X[:, 0] / 100]
    assert "multi-center" in fit_labeled(rows, labels, 3).notes_[-1]


@pytest.mark.parametrize("variant", ["fcm", dfcm.variants.MultiCenter(24)])
def test_one_label_a_class_reaches_a_large_fit_and_its_checkpoint(variant, tmp_path, uncached):
    rows, classes, _ = make_blobs(70_000, spread=0.7)
    labels, params = keep_first_labels(classes, 1), {"variant": variant, "checkpoint": tmp_path}
    model = fit_labeled(counted := CountedRows(rows), labels, **params)
    assert counted.pass_count == model.n_passes_ <= 6
    assert_array_equal(model.predict(rows), classes)
    resumed = fit_labeled(counted := CountedRows(rows), labels, **params)
    assert counted.pass_count == 1
    assert_array_equal(resumed.cluster_centers_, model.cluster_centers_)
    with pytest.raises(dfcm.InputError, match="known_labels"):
        fit_labeled(CountedRows(rows), labels[::-1], **params)


def test_raster_of_training_pixels(cli, tmp_path):
    pytest.importorskip("rioxarray")
    coords = {"y": 50.0 - np.arange(20), "x": np.arange(30.0)}
    scene = xr.DataArray(X.T.reshape(3, 20, 30), coords, ("band", "y", "x")).rio.write_crs(4326)
    training = scene[0].copy(data=KNOWN.reshape(20, 30).astype(np.uint8)).rio.write_nodata(255)
    scene.rio.to_raster(tmp_path / "scene.tif")
    training.rio.to_raster(tmp_path / "training.tif")
    training.assign_coords(x=training.x + 5).rio.to_raster(tmp_path / "shifted.tif")
    arguments = "fit", tmp_path / "scene.tif", "-k", 3, "-o", tmp_path / "out", "--known-labels"
    assert "grid" in cli(*arguments, tmp_path / "shifted.tif", code=2).output
    cli(*arguments, tmp_path / "training.tif")
    assert_array_equal(dfcm.load(tmp_path / "out").predict(scene).ravel(), Y)
    assert_array_equal(fit_labeled(scene, training.where(training < 255).T).labels_.ravel(), Y)


def test_command_line_names_the_clusters(cli, tmp_path):
    FRAME.assign(species=TEXT).to_csv(path := tmp_path / "rows.csv", index=False, na_rep="NA")
    arguments = path, "--known-labels", "species", "-k", 3, "-o", tmp_path / "out"
    assert "with select" in cli("select", *arguments, code=2).output
    cli("fit", *arguments, "--format", "csv")
    assert_array_equal(pd.read_csv(tmp_path / "out/memberships.csv")["label_name"], NAMES[Y])


@pytest.mark.parametrize(
    ("labels", "params", "message"),
    [
        (KNOWN, {"k": 2}, "more classes than n_clusters=2"),
        (X[:, 0], {}, "more classes than n_clusters=3"),
        (np.where(KNOWN == 2, 7, KNOWN), {}, "holds '7'"),
        (np.where(KNOWN == 2, 0.5, KNOWN), {}, "holds '0.5'"),
        (np.full(len(X), -1), {}, "no known label"),
        (KNOWN[1:], {}, "one label for each row"),
        (KNOWN, {"sample_weight": KNOWN < 0}, "weight of 0"),
        (KNOWN, {"sample_weight": KNOWN != 1}, "class.* 1 .*weight of 0"),
        (KNOWN, {"variant": "noise"}, "known_labels cannot be used with variant='noise'"),
        (KNOWN, {"metric": "manhattan"}, "metric='manhattan'"),
        (KNOWN, {"solver": "sample"}, "solver='sample'"),
        (KNOWN, {"init": X[:3]}, "init"),
        ("species", {}, "no column 'species'"),
    ],
)
def test_unusable_labels_raise_input_error(labels, params, message):
    with pytest.raises(dfcm.InputError, match=message):
        fit_labeled(FRAME, labels, **params)


def test_label_column_among_the_features_is_refused():
    with pytest.raises(dfcm.InputError, match="also a feature"):
        fit_labeled(dfcm.open_data(FRAME.assign(d=KNOWN), columns="?"), "d")
