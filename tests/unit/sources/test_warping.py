"""Rasters resampled onto another grid."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rasterio import CRS, Affine
from rasterio.enums import Resampling
from rasterio.warp import reproject

from dfcm.sources.grid import warping
from dfcm.sources.grid.warping import PixelGrid, WarpedArray

UTM, WGS84 = CRS.from_epsg(32633), CRS.from_epsg(4326)
ORIGIN = Affine(10, 0, 5e5, 0, -10, 4e6)
TARGET = PixelGrid(UTM, ORIGIN, (40, 60))
SOURCES = {
    "coarser": PixelGrid(UTM, ORIGIN @ Affine.scale(2), (20, 30)),
    "shifted": PixelGrid(UTM, ORIGIN @ Affine(3, 0, 7.25, 0, 3, -4.25), (12, 30)),
    "finer": PixelGrid(UTM, ORIGIN @ Affine.scale(1 / 3), (120, 180)),
    "rotated": PixelGrid(UTM, ORIGIN @ Affine.rotation(17), (50, 50)),
    "geographic": PixelGrid(WGS84, Affine(2e-4, 0, 14.9991, 0, -2e-4, 36.1451), (30, 50)),
}


def warp_whole_raster(values, source, target, resampling):
    expected = np.zeros((len(values), *target.shape), values.dtype)
    for band, output in zip(values, expected, strict=True):
        reproject(
            band,
            output,
            src_transform=source.transform,
            src_crs=source.crs,
            src_nodata=np.nan if values.dtype.kind == "f" else None,
            dst_transform=target.transform,
            dst_crs=target.crs,
            resampling=resampling,
            tolerance=1e-6,
            XSCALE=1,
            YSCALE=1,
        )
    return expected


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(
    ("dtype", "method"),
    [("u2", "nearest"), ("f4", "nearest"), ("f4", "bilinear"), ("f8", "average")],
)
def test_windows_equal_one_warp_of_the_whole_raster(source, dtype, method, monkeypatch):
    monkeypatch.setattr(warping, "_MAX_SOURCE_VALUES", 3000)
    values = np.random.default_rng(0).uniform(1, 100, (2, *source.shape)).astype(dtype)
    if dtype != "u2":
        values[0, 5:8, 5:8] = np.nan
    warped = pickle.loads(pickle.dumps(WarpedArray(values, source, TARGET, Resampling[method])))
    rows, columns = (np.s_[:17], np.s_[17:]), (np.s_[:23], np.s_[23:])
    actual = np.block([[warped[:, y, x] for x in columns] for y in rows])
    assert actual.dtype == dtype
    # Neighbors differ by up to 100, and coordinates are approximated to 0.001 pixels.
    assert_allclose(actual, warp_whole_raster(values, source, TARGET, Resampling[method]), atol=0.1)


def test_longitudes_from_0_to_360_are_warped_across_the_prime_meridian():
    source = PixelGrid(WGS84, Affine(1, 0, 0, 0, -1, 10), (4, 360))
    target = PixelGrid(WGS84, Affine(1, 0, -3, 0, -1, 10), (4, 6))
    warped = WarpedArray(np.tile(np.arange(360, dtype="u2"), (4, 1)), source, target)
    assert warped[:1, :].tolist() == [[357, 358, 359, 0, 1, 2]]
    assert warped[:1, :2].tolist() == [[357, 358]]
