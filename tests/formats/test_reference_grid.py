"""`reference_grid=`: rasters of any CRS and resolution on one grid."""

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

import dfcm
from support.helpers import fit_estimator
from support.rasters import BANDS, GEOREFERENCE, read_bands, save_raster

pytestmark = pytest.mark.usefixtures("small_blocks")

GEOGRAPHIC = {"crs": "EPSG:4326", "georeference": Affine(2e-4, 0, 14.9991, 0, -2e-4, 36.1451)}
FLOAT_BANDS = BANDS.astype("float32")


@pytest.fixture
def reference(tmp_path):
    return save_raster(tmp_path / "yield.tif", FLOAT_BANDS[0])


def warp_with_rasterio(path, resampling):
    grid = {"crs": "EPSG:32633", "transform": GEOREFERENCE, "height": 40, "width": 60}
    with (
        rasterio.open(path) as file,
        WarpedVRT(file, resampling=Resampling[resampling], tolerance=1e-6, **grid) as warped,
    ):
        return warped.read(1, masked=True).astype(float).filled(np.nan)


@pytest.mark.parametrize(
    ("values", "profile", "resampling"),
    [
        (BANDS[1], GEOGRAPHIC, "nearest"),
        (FLOAT_BANDS[1], GEOGRAPHIC, "bilinear"),
        (FLOAT_BANDS[1], {"step": 3, "left": -0.4}, "bilinear"),
        (np.tile(FLOAT_BANDS[1], (3, 3)), {"step": 1 / 3}, "average"),
    ],
)
def test_warped_raster_matches_rasterio(tmp_path, reference, values, profile, resampling):
    values = values.copy()
    values[6:12, 6:12] = 0
    path = save_raster(tmp_path / "other.tif", values, nodata=0, **profile)
    actual, source = read_bands([path, reference], reference_grid=reference)
    assert_allclose(actual, [warp_with_rasterio(path, resampling), FLOAT_BANDS[0]], rtol=1e-3)
    assert np.isnan(actual[0]).any()
    assert source.features == ["other", "yield"]
    assert source.coords.rio.transform() == GEOREFERENCE
    assert f"Warped other.tif onto the grid of yield.tif ({resampling} resampling)." in source.notes


def test_tiles_are_warped_as_one_mosaic(tmp_path):
    tiles = [
        save_raster(tmp_path / f"{i}.tif", BANDS[..., i : i + 20], left=i) for i in (0, 20, 40)
    ]
    reference = save_raster(tmp_path / "field.tif", BANDS[0, :10, :20], top=5, left=10)
    assert_array_equal(read_bands(tiles, reference_grid=reference)[0], BANDS[:, 5:15, 10:30])


def test_files_on_different_parts_of_the_grid_are_stacked_only_on_request(tmp_path, reference):
    west = save_raster(tmp_path / "west.tif", BANDS[0, :, :32])
    east = save_raster(tmp_path / "east.tif", BANDS[0, :, 28:], left=28.25)
    with pytest.raises(dfcm.InputError, match="cover different parts"):
        dfcm.open_data([west, east], reference_grid=reference)
    values, _ = read_bands([west, east], reference_grid=reference, combine="features")
    assert np.isfinite(values).all(axis=0).sum() == 40 * 4


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"left": 60}, "lies outside the reference grid"),
        ({"crs": "EPSG:32632"}, "lies outside the reference grid"),
        ({"crs": None}, "needs the CRS and transform of .*other.tif"),
    ],
)
def test_raster_that_cannot_be_warped_raises_input_error(tmp_path, reference, profile, message):
    path = save_raster(tmp_path / "other.tif", BANDS[1], **profile)
    with pytest.raises(dfcm.InputError, match=message):
        dfcm.open_data(path, reference_grid=reference)


def test_reference_must_be_one_file(tmp_path, reference):
    for grid, message in (
        (BANDS, "path of"),
        (tmp_path, "one raster"),
        ("absent.tif", "not exist"),
    ):
        with pytest.raises(dfcm.InputError, match=message):
            dfcm.open_data(reference, reference_grid=grid)


def test_misaligned_rasters_error_suggests_reference_grid(tmp_path, reference):
    with pytest.raises(dfcm.InputError, match="--reference-grid"):
        dfcm.open_data([reference, save_raster(tmp_path / "other.tif", BANDS[1], **GEOGRAPHIC)])


def test_reference_is_part_of_the_job_identity(tmp_path, reference):
    other = save_raster(tmp_path / "other.tif", BANDS[1], **GEOGRAPHIC)
    first, second = (dfcm.open_data(tmp_path, reference_grid=path) for path in (reference, other))
    assert first.get_job_identity() != second.get_job_identity()
    source = dfcm.open_data(other, reference_grid=reference)
    save_raster(reference, FLOAT_BANDS[0], left=1)
    reopened = dfcm.open_data(other, reference_grid=reference)
    assert reopened.get_job_identity() != source.get_job_identity()
    with pytest.raises(dfcm.InputError, match=r"changed .*yield.tif"):
        source.require_unchanged()


def test_labels_are_written_on_the_reference_grid(tmp_path, reference):
    other = save_raster(tmp_path / "other.tif", FLOAT_BANDS[1], **GEOGRAPHIC)
    source = dfcm.open_data([other, reference], reference_grid=reference)
    fit_estimator(source).write(source, tmp_path / "labels.tif")
    with rasterio.open(tmp_path / "labels.tif") as labels:
        assert (labels.crs, labels.transform) == ("EPSG:32633", GEOREFERENCE)
        assert labels.shape == (40, 60)
