"""Fits and outputs of one scene as xarray objects, Zarr, NetCDF and GeoTIFF."""

import numpy as np
import pytest
import rioxarray  # noqa: F401
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from support.helpers import fit_estimator, make_blobs

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
]

PIXELS = (make_blobs(30 * 40, 3)[0] + 280).round(2).reshape(30, 40, 3)
PIXELS[:12, :20] = np.nan
PACKING = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}


@pytest.fixture
def scene():
    coords = {"band": [1, 2, 3], "y": 500.0 - 10 * np.arange(30), "x": 10.0 * np.arange(40)}
    array = xr.DataArray(PIXELS.transpose(2, 0, 1), coords, ("band", "y", "x"), name="scene")
    return array.rio.write_crs("EPSG:32618")


def assert_fit_and_outputs_match(source, scene, output):
    expected, model = fit_estimator(PIXELS), fit_estimator(source)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-3)
    assert model.n_rows_skipped_ == 240
    model.write(source, output)
    stores = xr.open_zarr(output, decode_coords="all"), xr.open_zarr(output)
    for results in (model.assign(source), *stores):
        assert results["membership"].dims == ("y", "x", "cluster")
        assert_array_equal(results["label"], expected.labels_)
        assert_allclose(results["membership"], expected.predict_proba(PIXELS), atol=1e-4)
        assert_allclose(results["y"], scene["y"])
        assert results["label"].rio.crs == scene.rio.crs


@pytest.mark.parametrize(
    "convert",
    [
        lambda scene: scene,
        lambda scene: scene.transpose("y", "band", "x"),
        lambda scene: scene.chunk(band=1, y=7, x=16),
        lambda scene: scene.assign_coords(band=list("rgb")).to_dataset("band"),
        lambda scene: scene.assign_coords(band=list("rgb")).to_dataset("band").chunk(y=9),
    ],
)
def test_xarray_objects_match_the_array_fit(scene, tmp_path, convert):
    assert_fit_and_outputs_match(convert(scene), scene, tmp_path / "out.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("subpath", ["", "scene"])
def test_packed_zarr_matches_the_array_fit(scene, tmp_path, zarr_format, subpath):
    encoding = PACKING | {"chunks": (1, 12, 20), "grid_mapping": "spatial_ref"}
    scene.encoding = encoding | ({"fill_value": -9999} if zarr_format == 3 else {})
    scene.to_dataset().to_zarr(
        path := tmp_path / "x.zarr", zarr_format=zarr_format, write_empty_chunks=False
    )
    assert len([f for f in (path / "scene").rglob("*") if f.is_file() and f.name[0].isdigit()]) < 18
    assert_fit_and_outputs_match(path / subpath, scene, tmp_path / "out.zarr")


def test_netcdf_matches_the_array_fit(scene, tmp_path):
    scene.encoding |= PACKING
    scene.to_netcdf(file := tmp_path / "x.nc")
    assert_fit_and_outputs_match(file, scene, tmp_path / "out.zarr")
    with xr.open_dataset(file) as unloaded:
        assert not dfcm.open_data(unloaded).in_memory
        assert_fit_and_outputs_match(unloaded, scene, tmp_path / "again.zarr")


def test_geotiff_matches_the_array_fit(scene, tmp_path):
    scene.fillna(0).rio.write_nodata(0).rio.to_raster(
        tmp_path / "x.tif", tiled=True, blockxsize=16, blockysize=16
    )
    assert_fit_and_outputs_match(tmp_path / "x.tif", scene, tmp_path / "out.zarr")


@pytest.mark.parametrize("name", ["x.tif", "x.nc", "classic.nc"])
def test_truncated_file_is_named_in_the_error(scene, tmp_path, name):
    file = tmp_path / name
    if name == "x.tif":
        scene.rio.to_raster(file)
    else:
        scene.to_netcdf(file, format="NETCDF3_CLASSIC" if name == "classic.nc" else "NETCDF4")
    file.write_bytes(file.read_bytes()[:-9000])
    with pytest.raises(dfcm.InputError, match=f"{name} is corrupt"):
        fit_estimator(file)


def test_features_match_by_name(scene):
    named = scene.assign_coords(band=list("rgb"))
    model = fit_estimator(named.to_dataset("band"))
    for data in (
        named.sel(band=list("bgr")),
        named.to_dataset("band")[list("gbr")].assign(extra=named[0].drop_vars("band")),
    ):
        assert_array_equal(model.predict(data), model.labels_)
    assert_array_equal(fit_estimator(scene).predict(scene.sel(band=[3, 1, 2])), model.labels_)
    with pytest.raises(dfcm.InputError, match="no variable 'b'"):
        model.predict(named.to_dataset("band").rename(b="nir"))


def test_ambiguous_feature_dimension_requires_feature_dim(scene):
    series = scene.rename(band="time")
    for data, feature_dim in ((series, "time"), (series.to_numpy(), 0)):
        with pytest.raises(dfcm.InputError, match=f"feature_dim={feature_dim!r}"):
            fit_estimator(data)
        model = fit_estimator(dfcm.open_data(data, feature_dim=feature_dim))
        assert_array_equal(model.predict(data), fit_estimator(PIXELS).labels_)


def test_each_variable_and_time_step_is_a_feature(scene):
    series = scene.rename(band="time")
    dataset = xr.Dataset({"a": series, "b": 2 * series.transpose()})
    model = fit_estimator(dfcm.open_data(dataset, feature_dim="time"))
    assert model.feature_names_in_[[0, -1]].tolist() == ["a[1]", "b[3]"]
    assert_allclose(model.cluster_centers_[:, 3:], 2 * model.cluster_centers_[:, :3])
    assert fit_estimator(dataset).labels_.shape == (3, 30, 40)


def test_weights_follow_dimension_names(scene):
    weights = xr.DataArray(np.random.default_rng(0).random((40, 30)), dims=("x", "y"))
    expected = fit_estimator(PIXELS, sample_weight=weights.to_numpy().T).cluster_centers_
    assert_allclose(
        fit_estimator(scene, sample_weight=weights.chunk(x=7)).cluster_centers_, expected
    )


def test_raster_without_band_dimension_has_one_feature(scene):
    for band in (scene[0], scene[0].to_dataset()):
        assert fit_estimator(band).predict_proba(band).shape == (30, 40, 3)
