"""Smoothing and the spatial variant, against a whole-array computation with scipy."""

import json

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import uniform_filter

import dfcm
from dfcm.reference import memberships
from dfcm.variants import Spatial
from support.helpers import fit_estimator, make_blobs

pytestmark = pytest.mark.usefixtures("small_blocks")


def make_image(*shape):
    values = make_blobs(np.prod(shape), 2, spread=3)[0].reshape(*shape, 2)
    values[3:9, 5:8] = values[..., -1, 2, 0] = np.nan
    return values


def compute_window_mean(values, is_valid, window):
    size, weights = [window] * is_valid.ndim + [1], is_valid[..., None].astype(float)
    sums, counts = (
        uniform_filter(array, size, mode="constant")
        for array in (np.where(weights, values, 0), weights)
    )
    return np.where(weights, sums / np.maximum(counts, 1e-9), np.nan)


def create_input_variants(values, directory):
    chunks = (*[4] * (values.ndim - 1), 1)
    zarr.create_array(directory / "x.zarr", data=values, chunks=chunks, fill_value=np.nan)
    return values, da.from_array(values, chunks=(*[7] * (values.ndim - 1), 2)), directory / "x.zarr"


@pytest.mark.parametrize(("shape", "window"), [((43, 37), 5), ((12, 11, 10), 3), ((9, 30), 21)])
def test_smoothing_equals_scipy_across_block_boundaries(shape, window, tmp_path):
    values, mask = make_image(*shape), np.ones(shape, bool)
    mask[-2] = False
    model = fit_estimator(values)
    unsmoothed = model.predict_proba(values)
    expected = compute_window_mean(unsmoothed, ~np.isnan(unsmoothed[..., 0]) & mask, window)
    expected_labels = np.where(np.isnan(expected[..., 0]), -1, expected.argmax(axis=-1))
    for data in create_input_variants(values, tmp_path):
        source = dfcm.open_data(data, mask=mask)
        model.write(source, tmp_path / "out.zarr", smooth=window, overwrite=True)
        for result in (model.assign(source, smooth=window), xr.open_zarr(tmp_path / "out.zarr")):
            assert_allclose(result["membership"], expected, atol=1e-12)
            assert_array_equal(result["label"], expected_labels)


def test_smoothing_preserves_noise_label_and_top_memberships():
    values = make_image(20, 20)
    values[12:, 12:] = 500
    model = fit_estimator(values, 2, variant=dfcm.variants.Noise(20), init=[[0, 0], [5, 5]])
    full_result, top_result = model.assign(values, smooth=3), model.assign(values, top=1, smooth=3)
    assert (full_result.label[13:, 13:] == -1).all()
    assert_array_equal(top_result.membership[..., 0], full_result.membership.max(axis=-1))


def fit_reference_spatial(values, centers, variant, step_count, scale=1.0):
    is_valid = ~np.isnan(values).any(axis=-1)
    x, alpha = values[is_valid], variant.alpha
    mean = compute_window_mean(values, is_valid, variant.window)[is_valid]
    for step in range(step_count + 1):
        distances = sum(
            weight * (((points[:, None] - centers) / scale) ** 2).sum(axis=2)
            for weight, points in ((1, x), (alpha, mean))
        )
        u = memberships(distances, 2)
        if step < step_count:
            centers = (u**2).T @ (x + alpha * mean) / (1 + alpha) / (u**2).sum(axis=0)[:, None]
    return centers, u, (u**2 * distances).sum(), is_valid


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("shape", "variant", "scale"),
    [((23, 19), Spatial(5, 2.5), None), ((10, 9, 8), Spatial(), "standard")],
)
def test_spatial_variant_equals_reference(cluster, tmp_path, shape, variant, scale):
    values, initial_centers = make_image(*shape) * [1, 3], np.array([[-5.0, 0], [0, 9], [5, -9]])
    feature_scale = values[~np.isnan(values).any(axis=-1)].std(axis=0) if scale else 1
    centers, u, objective, is_valid = fit_reference_spatial(
        values, initial_centers, variant, 2, feature_scale
    )
    parameters = {"m": 2, "init": initial_centers, "solver": "plain", "tol": 0, "max_iter": 2}
    for data in create_input_variants(values, tmp_path):
        fit_estimator(data, variant=variant, scale=scale, **parameters).save(
            tmp_path / "model.json"
        )
        model = dfcm.load(tmp_path / "model.json")
        assert_allclose(model.cluster_centers_, centers, atol=1e-9)
        assert model.objective_ == pytest.approx(objective, rel=1e-9)
        assert (model.n_rows_, model.scale_) == (is_valid.sum(), scale)
    assert_allclose(np.asarray(model.predict_proba(data))[is_valid], u, atol=1e-9)
    smoothed = compute_window_mean(model.predict_proba(values), is_valid, 3)
    assert_allclose(model.assign(values, smooth=3).membership, smoothed, atol=1e-9)


@pytest.fixture(scope="module")
def noisy_scene():
    rng = np.random.default_rng(0)
    true_labels = np.kron(rng.integers(4, size=(6, 6)), np.ones((50, 50), int))
    spectra = np.array([[0, 0, 0], [3.4, 0, 0], [0, 3.4, 0], [0, 0, 3.4]])
    values = spectra[true_labels] + rng.normal(size=(300, 300, 3))
    return values.astype("f4"), true_labels, spectra


def score_labels(centers, labels, true_labels, spectra):
    """Return the accuracy and the pixel count of each class."""
    nearest = ((np.array(centers)[:, None] - spectra) ** 2).sum(axis=2).argmin(axis=1)
    return (nearest[labels] == true_labels).mean(), np.bincount(nearest[labels].ravel())


def test_smoothing_and_spatial_variant_improve_accuracy_on_noisy_image(noisy_scene, cli, tmp_path):
    values, true_labels, spectra = noisy_scene
    np.save(tmp_path / "x.npy", values)
    arguments, scores = ("fit", tmp_path / "x.npy", "-k", 4, "--seed", 0, "--json"), []
    for i, options in enumerate([[], ["--smooth", 5], ["--variant", "spatial:window=5,alpha=4"]]):
        with dask.config.set({"dfcm.block-size": "1MiB"}):
            result = cli(*arguments, "-o", tmp_path / str(i), *options)
        assert "could not be drawn" not in (tmp_path / str(i) / "report.html").read_text()
        labels = xr.open_zarr(tmp_path / str(i) / "memberships.zarr")["label"].to_numpy()
        scores.append(
            score_labels(json.loads(result.stdout)["cluster_centers"], labels, true_labels, spectra)
        )
    assert scores[0][0] < 0.95 < 0.98 < scores[2][0]
    assert scores[1][0] > 0.99
    assert_allclose(scores[1][1], np.bincount(true_labels.ravel()), rtol=0.03)


def test_table_input_or_even_window_raises_input_error():
    rows = make_blobs()[0]
    with pytest.raises(dfcm.InputError, match="smooth= works on a pixel's neighbours"):
        fit_estimator(rows).assign(rows, smooth=3)
    with pytest.raises(dfcm.InputError, match="variant='spatial' works on a pixel's neighbours"):
        fit_estimator(rows, variant="spatial")
    with pytest.raises(dfcm.InputError, match="must be odd"):
        Spatial(4)
