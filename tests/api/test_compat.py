"""`cmeans` and `cmeans_predict` compared with scikit-fuzzy."""

import dask.array as da
import numpy as np
import pytest
import skfuzzy
from numpy.testing import assert_allclose

import dfcm
from support.helpers import make_blobs

DATA = make_blobs(900, 4, spread=3)[0].T
INIT = np.random.default_rng(0).random((3, 900))


def assert_results_close(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert np.shape(actual_array) == np.shape(expected_array)
        assert_allclose(actual_array, expected_array, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("m", "error", "maxiter"), [(2, 1e-5, 300), (1.3, 5e-3, 300), (3, 0, 7), (2, 0, 1), (2, 1e3, 9)]
)
@pytest.mark.parametrize("initialization", [{"init": INIT}, {"seed": 4}])
def test_results_match_scikit_fuzzy(m, error, maxiter, initialization):
    expected = skfuzzy.cmeans(DATA, 3, m, error, maxiter, **initialization)
    assert_results_close(dfcm.cmeans(DATA, 3, m, error, maxiter, **initialization), expected)
    arguments = (DATA + 1, expected[0], m, error, maxiter)
    assert_results_close(
        dfcm.cmeans_predict(*arguments, **initialization),
        skfuzzy.cmeans_predict(*arguments, **initialization),
    )


def test_dask_input_gives_lazy_per_row_results(small_blocks):
    dask_data = da.from_array(DATA, chunks=(2, 200))
    actual = dfcm.cmeans(dask_data, 3, 2, 1e-4, 100, init=INIT)
    assert isinstance(actual[1], da.Array)
    assert isinstance(actual[3], da.Array)
    assert_results_close(actual, skfuzzy.cmeans(DATA, 3, 2, 1e-4, 100, init=INIT))
    u, u0, *_ = dfcm.cmeans_predict(dask_data, actual[0], 2, 1e-4, 100, seed=0)
    assert isinstance(u0, da.Array)
    assert_allclose(u, actual[1])


def test_global_random_state_is_unchanged():
    initial_state = np.random.get_state()
    dfcm.cmeans(DATA, 3, 2, 1e-3, 50, seed=1)
    np.testing.assert_equal(np.random.get_state(), initial_state)


def test_nan_and_unsupported_metric_raise_value_error():
    data_with_nan = DATA.copy()
    data_with_nan[1, 5] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        dfcm.cmeans(data_with_nan, 3, 2, 1e-3, 50)
    with pytest.raises(ValueError, match="NaN"):
        dfcm.cmeans_predict(data_with_nan, DATA.T[:3], 2, 1e-3, 50)
    with pytest.raises(ValueError, match="'cosine'; got 'chebyshev'"):
        dfcm.cmeans(DATA, 3, 2, 1e-3, 50, metric="chebyshev")


@pytest.mark.parametrize("metric", ["cityblock", "cosine"])
def test_other_metrics_match_scikit_fuzzy(metric):
    data = make_blobs(300)[0].T
    actual, expected = (
        library.cmeans(data, 3, 1.8, 1e-4, 50, metric, seed=0) for library in (dfcm, skfuzzy)
    )
    actual += dfcm.cmeans_predict(data, actual[0], 1.8, 1e-4, 50, metric, seed=0)
    expected += skfuzzy.cmeans_predict(data, expected[0], 1.8, 1e-4, 50, metric, seed=0)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, rtol=1e-8, atol=1e-8)


def test_coincident_centers_emit_a_warning():
    data = np.random.default_rng(0).normal(size=(40, 500))
    with pytest.warns(dfcm.CoincidentCentresWarning, match="coincide at m=2"):
        dfcm.cmeans(data, 4, 2, 0.005, 100, seed=0)
