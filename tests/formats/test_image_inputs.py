"""Reading scenes, time series and volumes from raster, NetCDF, NIfTI and microscopy files."""

import itertools

import nibabel
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import tifffile
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.diagnostics.raster_summaries import measure_cells
from dfcm.sources.grid.feature_selection import derive_names_from_paths
from dfcm.sources.grid.layers import read_window_with_halo
from dfcm.sources.regions import expand_region
from support.helpers import fit_estimator
from support.rasters import (
    AFFINE,
    BANDS,
    GEOREFERENCE,
    VOXELS,
    read_bands,
    save_raster,
    save_volume,
)

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
    pytest.mark.filterwarnings("ignore:Use `@` matmul"),
]


def compute_cell_size(source):
    extents = measure_cells(source.coords, source.dims, source.shape)
    return np.prod(extents.widths), extents.unit


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("a/B02.tif a/B11.tif", "B02 B11"),
        ("R10m/T32_0601_B02_10m.jp2 R20m/T32_0601_B11_20m.jp2", "B02 B11"),
        ("ndvi-2024-06-01.tif ndvi-2024-07-01.tif", "2024-06-01 2024-07-01"),
        ("x/red/band.tif x/nir/band.tif", "red nir"),
        ("sub-01_T1w.nii.gz sub-01_T2w.nii.gz", "T1w T2w"),
        ("a.tif a.tiff", "a.tif a.tiff"),
    ],
)
def test_band_names_are_the_differing_path_parts(paths, names):
    assert derive_names_from_paths(paths.split()) == names.split()


def test_band_files_are_stacked_and_matched_at_prediction(tmp_path):
    def save_bands(month):
        bands = zip(("B2", "B3", "B11"), BANDS, strict=True)
        return [save_raster(tmp_path / month / f"T_{month}_{n}.tif", band) for n, band in bands]

    values, source = read_bands(save_bands("06")[::-1])
    assert_array_equal(values, BANDS)
    assert (source.features, source.dtype) == (["B2", "B3", "B11"], np.uint16)
    assert compute_cell_size(source) == (pytest.approx(0.01), "hectares")
    model, _ = fit_estimator(source), save_bands("07")
    save_raster(tmp_path / "07/T_07_B1.tif", BANDS[1])
    for data in (tmp_path / "07", save_raster(tmp_path / "stacked.tif", BANDS)):
        assert_array_equal(model.predict(data), model.labels_)


@pytest.mark.parametrize("width", [60, 59])
def test_coarser_band_is_resampled(tmp_path, width):
    coarse = BANDS[0, ::2, ::2].copy()
    coarse[3, 4] = 0
    save_raster(tmp_path / "a.tif", coarse, step=2, nodata=0)
    save_raster(tmp_path / "b.tif", BANDS[1, :, :width])
    values, source = read_bands(tmp_path)
    upsampled = np.kron(np.where(coarse, coarse, np.nan), np.ones((2, 2)))
    assert_array_equal(values, [upsampled[:, :width], BANDS[1, :, :width]])
    assert "Resampled to the finer grid of b.tif, by the nearest pixel: 'a.tif'." in source.notes


@pytest.mark.parametrize("by_band", [False, True])
def test_mosaic_handles_missing_and_overlapping_tiles(tmp_path, by_band):
    expected, first = BANDS.astype("f4"), BANDS[:, :20, 25:].copy()
    first[:, :5, :5] = 0  # nodata, filled from the second tile
    second = BANDS[:, :20, :30].copy()
    second[:, 5:, 25:] = 7  # overlap, where the first tile takes precedence
    expected[:, 20:, 30:] = np.nan
    tiles = {"a": (first, 0, 25), "b": (second, 0, 0), "c": (BANDS[:, 20:, :30], 20, 0)}
    for name, (bands, top, left) in tiles.items():
        for band, part in zip("xyz", bands if by_band else [bands], strict=False):
            save_raster(tmp_path / f"{name}_{band}.tif", part, top, left, nodata=0)
    values, source = read_bands(tmp_path / "*.tif")
    assert_array_equal(values, expected)
    assert source.coords.rio.transform() == GEOREFERENCE
    assert source.features == list("xyz" if by_band else "123")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"crs": "EPSG:32632"}, "differ in CRS"),
        ({"left": 0.5}, "are not aligned"),
        ({"left": 3}, "are not aligned"),
        ({"georeference": GEOREFERENCE @ rasterio.Affine.rotation(5)}, "are not aligned"),
        ({"left": 60, "bands": BANDS}, "different bands"),
        ({"left": 60_000}, "far apart"),
    ],
)
def test_incompatible_rasters_are_named_in_the_error(tmp_path, overrides, message):
    save_raster(tmp_path / "a.tif", BANDS[0])
    save_raster(tmp_path / "b.tif", **{"bands": BANDS[1]} | overrides)
    with pytest.raises(dfcm.InputError, match=rf"[ab]\.tif and .*[ab]\.tif .*{message}"):
        dfcm.open_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("x.dat", {"driver": "ENVI"}),
        ("x", {"driver": "ENVI"}),
        ("x.jp2", {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
        ("x.pix", {"driver": "PCIDSK"}),
        ("x.png", {"driver": "PNG"}),
        ("x.tif", {"tfw": True, "profile": "baseline"}),
    ],
)
def test_gdal_formats_are_read_with_their_georeference(tmp_path, name, options):
    for target in (save_raster(tmp_path / name, BANDS, **options), tmp_path):
        values, source = read_bands(target)
        assert_array_equal(values, BANDS)
        assert source.coords.rio.transform() == GEOREFERENCE
        assert source.features == ["1", "2", "3"]
        assert not any("Skipped" in note for note in source.notes)


def test_vrt_sources_and_envi_sidecars_are_part_of_the_input(tmp_path, s3):
    envi_path = save_raster(tmp_path / "parts/x.dat", BANDS, driver="ENVI")
    rasterio.shutil.copy(envi_path, tmp_path / "x.vrt", driver="VRT")
    s3.fs.put(f"{tmp_path}/", s3.url, recursive=True)
    assert_array_equal(read_bands(f"{s3.url}/x.vrt", storage_options=s3.options)[0], BANDS)
    assert_array_equal(read_bands(tmp_path)[0], BANDS)
    source = dfcm.open_data(tmp_path / "x.vrt")
    save_raster(envi_path, BANDS[::-1], driver="ENVI")
    with pytest.raises(dfcm.InputError, match=r"x.vrt changed .*x.dat"):
        source.require_unchanged()


def test_mask_must_match_the_data_grid(tmp_path):
    rotated, included = GEOREFERENCE @ rasterio.Affine.rotation(5), (BANDS[0] > 1000).astype("u1")
    for georeference in (GEOREFERENCE, rotated):
        data = save_raster(tmp_path / "x.tif", BANDS, georeference=georeference)
        mask = save_raster(tmp_path / "m.tif", included, georeference=georeference)
        values, _ = read_bands(data, mask=mask)
        assert_array_equal(values, np.where(included, BANDS, np.nan))
        for overrides in ({"crs": "EPSG:32632"}, {"left": 1}):
            mask = save_raster(tmp_path / "m.tif", included, georeference=georeference, **overrides)
            with pytest.raises(dfcm.InputError, match="The mask and the data differ"):
                dfcm.open_data(data, mask=mask)


@pytest.mark.parametrize("shape", [(256, 256), (193, 230)])
def test_halo_reads_cache_neighboring_blocks(shape):
    image, decoded = np.random.default_rng(0).random((2, *shape)), []

    def decode(window):
        decoded.append(np.prod([-(-part.stop // 32) - part.start // 32 for part in window]))
        return image[:, *window]

    for max_ratio in (2.3, 1.3):  # decodes per block in passes 1 and 2; 6 without the cache
        decoded.clear()
        for top, left in itertools.product(range(0, shape[0], 32), range(0, shape[1], 64)):
            window = expand_region(np.s_[top : top + 32, left : left + 64], 2, shape)
            assert_array_equal(
                read_window_with_halo(decode, shape, window, (32, 32), shape), image[:, *window]
            )
        assert sum(decoded) <= max_ratio * np.prod(np.ceil(np.divide(shape, 32)))


@pytest.fixture
def sst():
    coords = {"time": pd.date_range("2020", periods=3), "lat": -np.arange(40.0), "lon": range(60)}
    return xr.DataArray(BANDS / 4, coords, name="sst")


def test_netcdf_files_are_unpacked_separately_and_joined(tmp_path, sst):
    for i, (steps, rows) in enumerate(np.ndindex(2, 2)):
        part = sst[[slice(2, 3), slice(2)][steps], [slice(15), slice(15, 40)][rows]]
        packing = {
            "dtype": "i2",
            "scale_factor": 0.25,
            "add_offset": 9.0 * i,
            "_FillValue": -i - 999,
        }
        dataset = xr.Dataset({"sst": part, "land": part[0].drop_vars("time")})
        dataset.to_netcdf(tmp_path / f"sst_{i}.nc", encoding={"sst": packing})
    (-sst).rename("ice").to_netcdf(tmp_path / "ice.nc")
    values, source = read_bands(tmp_path, feature_dim="time")
    assert_array_equal(values, [*-sst, *sst])
    assert_array_equal(source.coords["lat"], sst["lat"])
    assert source.features[-1] == "sst[2020-01-03]"


def test_single_step_netcdf_files_are_joined_in_time_order(tmp_path, sst):
    for i, step in enumerate(sst):
        step.to_netcdf(tmp_path / f"{9 - i}.nc")
    assert_array_equal(read_bands(tmp_path, feature_dim="time")[0], sst)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda sst: sst[:2], "both hold 'sst'"),
        (lambda sst: sst[1:], "overlap"),
        (lambda sst: sst[2:].assign_attrs(units="K"), "give 'sst' different units"),
        (lambda sst: sst[2:].assign_coords(lon=sst.lon + 0.5), "are not aligned along 'lon'"),
        (lambda sst: sst[1:].rename("ice"), "are not aligned along 'time'"),
    ],
)
def test_incompatible_netcdf_files_are_named_in_the_error(tmp_path, sst, modify, message):
    sst[:2].to_netcdf(tmp_path / "a.nc")
    modify(sst).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(dfcm.InputError, match=rf"a\.nc and .*b\.nc {message}"):
        dfcm.open_data(tmp_path, feature_dim="time")


def test_nifti_volumes_are_stacked_masked_and_validated(tmp_path):
    scaled = nibabel.Nifti1Image(
        VOXELS / 7, AFFINE, nibabel.Nifti1Header(endianness=">"), dtype="i2"
    )
    scaled.to_filename(second := tmp_path / "s_t2.nii")
    values, source = read_bands(first := save_volume(tmp_path / "s_t1.nii.gz"))
    assert_array_equal(values, [VOXELS])
    assert compute_cell_size(source) == (pytest.approx(0.009), "millilitres")
    values, source = read_bands([second, first])
    assert_allclose(values, [VOXELS, nibabel.load(second).get_fdata()], 1e-6)
    assert source.features == ["t1", "t2"]
    series = save_volume(tmp_path / "series.nii", np.stack([VOXELS, -VOXELS], -1))
    mask = save_volume(tmp_path / "mask.nii.gz", included := (VOXELS > 1000).astype("u1"))
    expected = np.where(included, [VOXELS, -VOXELS], np.nan)
    assert_array_equal(read_bands(series, mask=mask)[0], expected)
    save_volume(mask, included, AFFINE * [-1, 1, 1, 1])
    for data, options in ((first, {"mask": mask}), ([first, mask], {})):
        with pytest.raises(dfcm.InputError, match="differ in affine"):
            dfcm.open_data(data, **options)
    for file in (first, second):
        file.write_bytes(file.read_bytes()[:-500])
        with pytest.raises(dfcm.InputError, match="corrupt, truncated"):
            read_bands(file)


STACK = BANDS.reshape(3, 4, 20, 30)  # channel, z, y, x
IMAGEJ = {"imagej": True, "resolution": (2, 2)}
OME = {f"PhysicalSize{axis}": size for axis, size in zip("XYZ", (0.5, 0.5, 4), strict=True)}


@pytest.mark.parametrize(
    ("axes", "options", "metadata"),
    [
        ("ZCYX", IMAGEJ, {"spacing": 4, "unit": "um"}),
        ("ZCYX", IMAGEJ | {"truncate": True, "byteorder": ">"}, {"spacing": 4, "unit": "um"}),
        ("CZYX", {"ome": True, "compression": "zlib"}, OME),
        ("ZYXS", {"ome": True, "photometric": "rgb"}, OME),
    ],
)
def test_hyperstack_channels_are_features(tmp_path, axes, options, metadata):
    stored = STACK.transpose(["CZYX".index(axis) for axis in axes.replace("S", "C")])
    tifffile.imwrite(tmp_path / "x.tif", stored, metadata=metadata | {"axes": axes}, **options)
    values, source = read_bands(tmp_path / "x.tif")
    assert_array_equal(values, STACK)
    assert compute_cell_size(source) == (pytest.approx(1e-12, abs=1e-18), "millilitres")


def test_ome_zarr_gives_voxel_sizes(tmp_path):
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 4, 2, 2]}]}
    image = {"axes": [{"name": "c", "type": "channel"}, *axes], "datasets": [level]}
    group = zarr.create_group(tmp_path / "x.zarr", attributes={"ome": {"multiscales": [image]}})
    group.create_array("0", data=STACK)
    values, source = read_bands(tmp_path / "x.zarr")
    assert_array_equal(values, STACK)
    assert compute_cell_size(source) == (pytest.approx(0.016), "millilitres")


def test_skipped_rows_warning_names_the_mask(tmp_path, caplog):
    mask = save_volume(tmp_path / "mask.nii", (VOXELS > 1000).astype("u1"))
    dfcm.FuzzyCMeans(2).fit(dfcm.open_data(save_volume(tmp_path / "t1.nii", VOXELS), mask=mask))
    assert "left out and get label -1, because of the mask" in caplog.text
