"""Default parameters find the true clusters and converge in a few passes."""

import warnings

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_sample_image, load_wine
from sklearn.metrics import adjusted_rand_score

import dfcm
from support.helpers import CountedRows, fit_estimator, make_blobs, matches_true_centers

ROW_COUNT = 2_000_000


def create_photo_pixels():
    pixels = load_sample_image("china.jpg").reshape(-1, 3)
    noise = np.random.default_rng(0).random((8 * len(pixels), 3), np.float32)
    return np.tile(pixels, (8, 1)) + noise


LARGE_DATASETS = {
    "overlapping": lambda: make_blobs(ROW_COUNT, 8, 10, spread=5, dtype=np.float32)[0],
    "skewed": lambda: np.random.default_rng(0).lognormal(0, 1, (ROW_COUNT, 4)),
    "photo": create_photo_pixels,
}


def refit_with_plain_solver(X, model, **params):
    with warnings.catch_warnings(action="ignore"):
        parameters = {"solver": "plain", "tol": 0, "max_iter": 150} | params
        return fit_estimator(X, model.n_clusters, init=model, **parameters)


def compute_relative_center_distance(X, a, b):
    distances = np.linalg.norm(a.cluster_centers_ - b.cluster_centers_, axis=1)
    return distances.max() / np.sqrt(X.var(axis=0, dtype=float).sum())


@pytest.mark.parametrize("name", LARGE_DATASETS)
def test_fit_reaches_the_fixed_point_within_four_passes(name, uncached):
    X = LARGE_DATASETS[name]()
    model = fit_estimator(rows := CountedRows(X), 10 if name == "overlapping" else 6)
    assert model.converged_
    assert rows.pass_count == model.n_passes_ <= 4
    assert model.objective_ == pytest.approx(-model.score(X), rel=1e-6)
    assert compute_relative_center_distance(X, model, refit_with_plain_solver(X, model)) <= 2e-4


def test_weights_apply_to_the_sample_and_the_correction(uncached):
    X = make_blobs(400_000, 4, 5, spread=3)[0]
    weights = np.exp(X[:, 0] / 3) * (X[:, 1] > -5)
    model = fit_estimator(X, 5, sample_weight=weights)
    assert model.n_passes_ <= 5
    assert (
        compute_relative_center_distance(
            X, model, refit_with_plain_solver(X, model, sample_weight=weights)
        )
        <= 2e-4
    )


@pytest.mark.parametrize(("d", "k"), [(2, 7), (3, 10), (5, 6)])
def test_fit_converges_monotonically_on_uniform_data(d, k):
    X = np.random.default_rng(d).random((400_000, d))
    model = fit_estimator(X, k)
    history = model.objective_history_
    assert model.converged_
    assert (np.diff(history) <= 1e-14 * history[0]).all()
    with warnings.catch_warnings(action="ignore"):
        plain = fit_estimator(X, k, m=model.m_, solver="plain", tol=0, max_iter=model.n_passes_ - 2)
    assert plain.objective_ >= model.objective_


def make_separated_blobs(sizes, spreads, seed):
    """Isotropic 2-D clusters whose centers are more than 1 apart."""
    rng, centers = np.random.default_rng(seed), np.empty((0, 2))
    while len(centers) < len(sizes):
        candidate = rng.uniform(0, 1.45 * np.sqrt(len(sizes)), 2)
        if (np.linalg.norm(centers - candidate, axis=1) > 1).all():
            centers = np.vstack([centers, candidate])
    labels = np.repeat(range(len(sizes)), sizes)
    noise = rng.normal(size=(len(labels), 2)) * np.array(spreads)[labels, None]
    return centers[labels] + noise, centers


@pytest.mark.parametrize(
    ("sizes", "spreads"),
    [
        ([330] * 15, [0.18] * 15),
        ([150] * 50, [0.22] * 50),
        ([2000] * 3 + [100] * 5, [0.04] * 3 + [0.15] * 5),
    ],
    ids=["like S1", "like A3", "like Unbalance"],
)
def test_every_true_cluster_is_found(sizes, spreads):
    X, centers = make_separated_blobs(sizes, spreads, 0)
    models = [fit_estimator(X, len(sizes), random_state=seed) for seed in range(20)]
    assert sum(matches_true_centers(model.cluster_centers_, centers) for model in models) >= 19
    assert {model.m_ for model in models} == {2}


@pytest.mark.parametrize("seed", range(3))
def test_small_distant_cluster_is_found_in_sorted_rows(seed):
    X, labels, centers = make_blobs(ROW_COUNT, 4, 5, dtype=np.float32)
    X = X[np.argsort(labels)]
    X[777_000:777_200] = 300 + np.random.default_rng(0).normal(size=(200, 4))
    expected = fit_estimator(X, 6, init=np.vstack([centers, [300] * 4]), m=2)
    assert fit_estimator(X, 6, random_state=seed).objective_ == pytest.approx(
        expected.objective_, rel=1e-6
    )


def test_rare_value_outside_the_sample_gets_a_cluster():
    X = np.repeat([[0.0], [1000]], 300_000, axis=0)
    X[12_345] = 0.5
    assert_allclose(fit_estimator(X).cluster_centers_[:, 0], [0, 0.5, 1000], atol=1e-6)


def test_digits_do_not_collapse(caplog):
    X, y = load_digits(return_X_y=True)
    model = fit_estimator(X, 10)
    kmeans = KMeans(10, n_init=10, random_state=0).fit(X)
    assert pdist(model.cluster_centers_).min() > pdist(kmeans.cluster_centers_).min() / 2.1
    assert adjusted_rand_score(y, model.labels_) >= adjusted_rand_score(y, kmeans.labels_) - 0.03
    assert 1 < model.m_ < 2
    assert caplog.text.count(f"Using m={model.m_}") == 1


def test_explicit_m_is_used_and_the_warning_suggests_a_lower_m():
    X = load_digits().data
    with pytest.warns(dfcm.CoincidentCentresWarning, match=r"at m=2.*m=1\.\d+ keeps them apart"):
        assert fit_estimator(X, 10, m=2).m_ == 2


@pytest.mark.parametrize("scale", [None, "standard"])
def test_m_stays_2_on_wine(scale):
    assert fit_estimator(load_wine().data, scale=scale).m_ == 2


def test_m_mfuzz_gives_the_expected_estimate():
    assert fit_estimator(make_blobs(3000, 17)[0], m="mfuzz").m_ == pytest.approx(1.149, abs=1e-3)


def test_cluster_order_is_deterministic_and_preserved_by_a_refit():
    X = make_blobs(k=6)[0]
    model = fit_estimator(X, 6, m=1.5)
    assert (np.diff(model.cluster_centers_[:, 0]) > 0).all()
    assert_array_equal(
        fit_estimator(X[::-1], 6, m=1.5, random_state=9).labels_[::-1], model.labels_
    )
    model.cluster_centers_ = model.cluster_centers_[::-1]
    refit = fit_estimator(X + 0.1, 6, init=model)
    assert refit.m_ == 1.5
    assert_allclose(refit.cluster_centers_, model.cluster_centers_ + 0.1, atol=1e-3)


def test_the_sample_grows_with_k_within_a_budget():
    from dfcm.engine.statistics_pass import SAMPLE_BYTES, choose_sample_size
    from dfcm.sources.opening import open_source

    narrow, wide = (
        open_source(dask.array.zeros((10**6, d), dtype="f4")).plan_layout().blocks
        for d in (4, 4096)
    )
    assert choose_sample_size(2000, narrow) > 3 * choose_sample_size(10, narrow)
    assert choose_sample_size(1000, wide) * 4096 * 4 <= SAMPLE_BYTES
