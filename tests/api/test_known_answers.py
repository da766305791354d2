"""Published reference results, and edge-case inputs on which other packages fail."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris, make_blobs

import dfcm
from support.helpers import fit_estimator

TWO_PAIRS = np.array([[0.0], [1], [10], [11]])
TWO_PAIRS_CENTERS = np.array([[0.4998109], [10.5001891]])
SIX_POINTS = np.array([[2, 12], [4, 9], [7, 13], [11, 5], [12, 7], [14, 4]])
IRIS = load_iris().data
IRIS_CENTERS = [
    [5.003966, 3.414089, 1.482816, 0.2535463],
    [5.888932, 2.761069, 4.363952, 1.3973150],
    [6.775011, 3.052382, 5.646782, 2.0535467],
]


@pytest.mark.parametrize("solver", ["auto", "plain"])
@pytest.mark.parametrize("init", ["auto", "k-means++", "random"])
def test_iris_matches_ppclust(solver, init):
    model = fit_estimator(IRIS, solver=solver, init=init, tol=1e-14)
    assert model.m_ == 2
    assert_allclose(model.cluster_centers_, IRIS_CENTERS, atol=2e-6)
    assert_array_equal(np.bincount(model.labels_), [50, 60, 40])
    assert model.objective_ == pytest.approx(60.50571, abs=1e-5)


def test_iris_validity_indices():
    indices = fit_estimator(IRIS, tol=1e-14).validity(IRIS)
    del indices["davies_bouldin"]
    assert indices == pytest.approx(
        {
            "partition_coefficient": 0.7833975,
            "modified_partition_coefficient": 0.6750962,
            "partition_entropy": 0.3954916,
            "fuzzy_silhouette": 0.8091446,
            "xie_beni": 0.1369082,
            "fukuyama_sugeno": -444.5639,
        },
        rel=1e-6,
    )


@pytest.mark.parametrize(
    ("variant", "centers", "objective", "coefficient"),
    [
        ("fcm", [[4.2023, 11.2805], [12.2859, 5.3691]], 28.757460, 0.909483),
        ("gustafson-kessel", [[4.2228, 11.3276], [12.2661, 5.3877]], 25.644644, 0.888484),
    ],
)
def test_six_points_match_octave(variant, centers, objective, coefficient):
    model = fit_estimator(SIX_POINTS, 2, variant=variant, tol=1e-14)
    assert_allclose(model.cluster_centers_, centers, atol=1e-4)
    assert model.objective_ == pytest.approx(objective, abs=1e-5)
    assert model.validity(SIX_POINTS)["partition_coefficient"] == pytest.approx(
        coefficient, abs=1e-5
    )


def test_reference_matches_ppclust():
    result = dfcm.reference.fcm(IRIS, 3, tol=1e-15, random_state=0)
    assert_allclose(sorted(result.centers.tolist()), IRIS_CENTERS, atol=2e-6)


@pytest.mark.parametrize("m", [1, 1.001])
def test_m_near_one_gives_k_means_centers(m):
    model = fit_estimator(TWO_PAIRS, 2, m=m)
    assert_allclose(model.cluster_centers_, [[0.5], [10.5]])
    assert model.objective_ == pytest.approx(1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("factor", "shift"), [(1, 0), (1e-18, 0), (1e18, 0), (1, 1e6)])
def test_fit_is_equivariant_to_scale_and_offset(factor, shift, dtype):
    model = fit_estimator((TWO_PAIRS * factor + shift).astype(dtype), 2)
    assert_allclose((model.cluster_centers_ - shift) / factor, TWO_PAIRS_CENTERS, atol=3e-6)
    assert model.objective_ / factor**2 == pytest.approx(0.99748742, rel=1e-5)


def test_uint8_does_not_overflow():
    model = fit_estimator(np.array([[0], [10], [240], [250]], np.uint8), 2)
    assert_allclose(model.cluster_centers_, [[4.9998642], [245.0001358]], atol=5e-5)


@pytest.mark.parametrize(
    ("X", "k"),
    [
        (np.array([[0], [0], [1], [1]]), 2),
        (np.repeat(np.eye(10), 2, axis=0), 10),
        (np.arange(300)[:, None], 300),
    ],
)
def test_rows_equal_to_centers_get_hard_memberships(X, k):
    model = fit_estimator(X, k)
    assert model.objective_ == 0
    assert model.converged_
    assert model.validity(X)["partition_entropy"] == 0
    assert set(model.predict_proba(X).ravel()) == {0, 1}


def test_empty_and_unknown_chunks():
    lazy_array = da.from_array(TWO_PAIRS, chunks=((0, 2, 2), 1))
    for X in (lazy_array, lazy_array[lazy_array[:, 0] >= 0]):
        model = fit_estimator(X, 2)
        assert_allclose(model.cluster_centers_, TWO_PAIRS_CENTERS, atol=1e-6)
        assert_array_equal(model.labels_.compute(), [0, 0, 1, 1])


def test_image_with_one_band():
    model = fit_estimator(TWO_PAIRS.reshape(2, 2, 1), 2)
    assert_allclose(model.cluster_centers_, TWO_PAIRS_CENTERS, atol=1e-6)
    assert model.predict_proba(TWO_PAIRS.reshape(2, 2, 1)).shape == (2, 2, 2)


def test_missing_row_keeps_its_index():
    X = np.insert(TWO_PAIRS, 2, np.nan, axis=0)
    model = fit_estimator(X, 2)
    assert_allclose(model.cluster_centers_, TWO_PAIRS_CENTERS, atol=1e-6)
    assert_array_equal(model.labels_, [0, 0, -1, 1, 1])
    assert np.isnan(model.predict_proba(X)[2]).all()
    assert (model.n_rows_, model.n_rows_skipped_) == (4, 1)


@pytest.mark.parametrize("solver", ["auto", "plain"])
def test_empty_cluster_is_relocated_within_data_range(solver):
    centers = fit_estimator(
        TWO_PAIRS + 100, init=[[100], [110], [500]], m=1, solver=solver
    ).cluster_centers_
    assert ((centers >= 100) & (centers <= 111)).all()
    assert len(np.unique(centers)) == 3


def test_objective_on_25_blobs():
    X, _ = make_blobs(1000, 8, centers=25, cluster_std=2, center_box=(-100, 100), random_state=0)
    assert fit_estimator(X, 25).objective_ == pytest.approx(29_640, rel=1e-3)


def test_gustafson_kessel_with_constant_column():
    model = fit_estimator(np.hstack([TWO_PAIRS, np.full((4, 1), 7)]), 2, variant="gustafson-kessel")
    assert_allclose(model.cluster_centers_, np.hstack([TWO_PAIRS_CENTERS, [[7], [7]]]), atol=1e-4)
    assert np.isfinite(model.objective_)


def test_extreme_outlier_does_not_reduce_precision_of_other_centers():
    X = np.vstack([np.tile(TWO_PAIRS, (5, 1)), [[-3e38]]]).astype(np.float32)
    assert_allclose(fit_estimator(X).cluster_centers_[1:], TWO_PAIRS_CENTERS, atol=1e-4)


def test_input_and_global_random_state_are_not_modified():
    X, initial_state = IRIS.copy(), np.random.get_state()
    dfcm.FuzzyCMeans(3, scale="standard", init="random").fit(X)
    assert_array_equal(X, IRIS)
    np.testing.assert_equal(np.random.get_state(), initial_state)
