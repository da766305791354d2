"""Seeded raster files: values, missing cells and coordinates match rasterio."""

import numpy as np
import pytest
import rasterio
import rioxarray
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine
from rasterio.merge import merge

from support.rasters import GEOREFERENCE, read_bands, save_raster

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ across bands"),
]

ALL_DTYPES = ("uint8", "int16", "uint16", "int32", "float32", "float64")
DRIVERS = {  # driver: (suffix, dtypes)
    "GTiff": ("tif", ("int8", *ALL_DTYPES)),
    "ENVI": ("img", ALL_DTYPES),
    "HFA": ("img", ALL_DTYPES),
    "PNG": ("png", ("uint8", "uint16")),
    "JP2OpenJPEG": ("jp2", ("uint8", "int16", "uint16")),
}
TRANSFORMS = (GEOREFERENCE, GEOREFERENCE @ Affine.scale(3, -2), GEOREFERENCE @ Affine.rotation(30))


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def write_random_raster(directory, rng):
    driver = choose_item(rng, ["GTiff"] * 4 + list(DRIVERS))
    suffix, dtypes = DRIVERS[driver]
    path, dtype = directory / f"raster.{suffix}", np.dtype(choose_item(rng, dtypes))
    band_count, shape = choose_item(rng, (1, 3)), tuple(rng.integers(20, 50, 2))
    values = rng.uniform(1, 120, (band_count, *shape)).astype(dtype)
    is_missing = rng.random(values.shape) < 0.1
    profile = {"driver": driver, "transform": choose_item(rng, TRANSFORMS)}
    if driver == "GTiff":
        profile |= {"interleave": choose_item(rng, ("band", "pixel"))}
        profile |= choose_item(rng, ({}, {"tiled": True, "blockxsize": 16, "blockysize": 16}))
        profile |= choose_item(rng, ({}, {"compress": "deflate"}))
    elif driver == "ENVI":
        profile |= {"interleave": choose_item(rng, ("bsq", "bil", "bip"))}
    elif driver == "JP2OpenJPEG":
        profile |= {"reversible": True, "quality": 100}
    methods = ["none", "nodata", "nodata"]
    if driver == "GTiff":
        methods += ["mask", "band masks"]
    if driver in ("GTiff", "PNG") and band_count == 3 and dtype in ("uint8", "uint16"):
        methods += ["alpha"] * 2
    if (method := choose_item(rng, methods)) == "nodata":
        pairs = [(0, 0), (125, 125)]  # (stored value, declared nodata)
        if dtype.kind == "f":
            pairs = [(-9999, -9999), (np.nan, np.nan), (np.finfo("f4").min, np.finfo("f4").min)]
        if dtype == "float32":
            pairs.append((np.finfo("f4").min, -3.40282e38))
        values[is_missing], profile["nodata"] = choose_item(rng, pairs)
    elif method == "alpha":
        values = np.concatenate([values, np.where(is_missing[:1], 0, 200).astype(dtype)])
        profile |= {"photometric": "RGB", "alpha": "YES"} if driver == "GTiff" else {}
    save_raster(path, values, **profile)
    if method == "band masks":
        masks = save_raster(directory / f"{path.name}.msk", np.uint8(255 * ~is_missing))
        with rasterio.open(masks, "r+") as file:
            file.update_tags(**{f"INTERNAL_MASK_FLAGS_{n}": "0" for n in file.indexes})
    if driver == "GTiff":
        with rasterio.open(path, "r+") as file:
            if method == "mask":
                file.write_mask(~is_missing[0])
            if rng.random() < 0.5:
                ones = np.ones(file.count)
                file.scales = rng.uniform(0.1, 2, choose_item(rng, (1, file.count))) * ones
                file.offsets = rng.uniform(1, 5, choose_item(rng, (1, file.count))) * ones
    return path, band_count


def assert_equal_pixels(actual, expected):
    """Compare (band, y, x) arrays. A pixel is missing if any of its bands is NaN."""
    is_missing = np.isnan(expected).any(axis=0)
    assert actual.shape == expected.shape
    assert_array_equal(np.isnan(actual).any(axis=0), is_missing)
    assert_allclose(actual[:, ~is_missing], expected[:, ~is_missing], rtol=1e-6)


@pytest.mark.parametrize("seed", range(30))
def test_raster_matches_rasterio(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path, band_count = write_random_raster(tmp_path, rng)
    with rasterio.open(path) as file:
        stored = file.read(masked=True).astype(float).filled(np.nan)
        expected = (stored.T * file.scales + file.offsets).T[:band_count]
        crs, transform = file.crs, file.transform
        x, _ = file.xy(0, np.arange(file.width))
        _, y = file.xy(np.arange(file.height), 0)
    decoding = choose_item(rng, ({}, {}, {"masked": True}, {"mask_and_scale": True}))
    with rioxarray.open_rasterio(path, chunks=choose_item(rng, (None, 16)), **decoding) as opened:
        assert_array_equal(np.isnan(read_bands(path)[0]), np.isnan(expected))
        for data in (path, opened):
            actual, source = read_bands(data)
            assert_equal_pixels(actual, expected)
            assert source.coords.rio.crs == crs
            assert source.coords.rio.transform().almost_equals(transform)
            if transform.is_rectilinear:
                assert_allclose(source.coords["x"], x, rtol=1e-12)
                assert_allclose(source.coords["y"], y, rtol=1e-12)
        subset = opened.isel(y=slice(3, None), x=slice(2, -4, 2))
        assert_equal_pixels(read_bands(subset)[0], expected[:, 3:, 2:-4:2])


@pytest.mark.parametrize("seed", range(6))
def test_mosaic_matches_rasterio_merge(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, band_count = choose_item(rng, ALL_DTYPES), choose_item(rng, (1, 2))
    nodata, paths = choose_item(rng, (None, 0, 3)), []
    for row, column in rng.permutation(list(np.ndindex(2, 3)))[: rng.integers(2, 7)]:
        values = rng.integers(0, 9, (band_count, *rng.integers(18, 25, 2))).astype(dtype)
        path = tmp_path / f"tile_{len(paths)}.tif"
        paths.append(save_raster(path, values, 20 * row, 20 * column, nodata=nodata))
    expected, transform = merge(paths, dtype="float64", nodata=np.nan)
    actual, source = read_bands(tmp_path)
    assert_array_equal(actual, expected)
    assert source.coords.rio.transform() == transform
