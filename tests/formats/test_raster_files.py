"""Raster metadata, corrupt files, and files that cannot be combined."""

import os
from pathlib import PureWindowsPath

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import rioxarray
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.control import GroundControlPoint

import dfcm
from dfcm.sources.grid import gdal_reader
from dfcm.sources.grid.feature_selection import require_one_image
from dfcm.sources.options import ReadOptions
from dfcm.storage.location import Location
from support.helpers import fit_estimator
from support.rasters import BANDS, GEOREFERENCE, read_bands, save_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

BYTE_BANDS = (BANDS % 200 + 1).astype("uint8")
NO_GEOREFERENCE = {"crs": None, "transform": None}


def test_na_values_match_stored_and_scaled_values(tmp_path):
    with rasterio.open(save_raster(tmp_path / "x.tif", BYTE_BANDS), "r+") as file:
        file.scales, file.offsets = [0.5] * 3, [-200] * 3
    values, _ = read_bands(tmp_path / "x.tif", na_values=[7, -150])
    expected = np.where(np.isin(BYTE_BANDS, [7, 100]), np.nan, BYTE_BANDS * 0.5 - 200)
    assert_array_equal(values, expected)


@pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ across bands")
def test_per_band_scales_of_an_object_follow_its_band_selection(tmp_path):
    with rasterio.open(save_raster(tmp_path / "x.tif", BANDS), "r+") as file:
        file.scales = [1, 2, 4]
    with rioxarray.open_rasterio(tmp_path / "x.tif") as opened:
        assert_array_equal(read_bands(opened.sel(band=[3, 2]))[0], [BANDS[2] * 4, BANDS[1] * 2])
        assert_array_equal(read_bands(opened * 2.0)[0], BANDS * 2)
        with pytest.raises(dfcm.InputError, match="mask_and_scale=True"):
            dfcm.open_data(opened.assign_coords(band=list("abc")))


@pytest.mark.parametrize("through_vrt", [False, True])
@pytest.mark.parametrize(
    ("name", "driver"),
    [
        ("x.png", "PNG"),
        ("x.img", "ENVI"),
        ("x.pix", "PCIDSK"),
        ("x.jpg", "JPEG"),
        ("x.bil", "EHdr"),
    ],
)
def test_truncated_raster_raises_input_error(tmp_path, name, driver, through_vrt):
    target = path = save_raster(tmp_path / name, BYTE_BANDS, driver=driver)
    if through_vrt:
        rasterio.shutil.copy(path, target := tmp_path / "x.vrt", driver="VRT")
    assert read_bands(target)[0].shape == BYTE_BANDS.shape
    os.truncate(path, path.stat().st_size - 600)
    with pytest.raises(dfcm.InputError, match="corrupt, truncated"):
        read_bands(target)


@pytest.mark.parametrize("shape", [(12, 20, 30), (2, 6, 20, 30)])
def test_single_ifd_tiff_stack_is_read_with_all_pages(tmp_path, shape):
    path = tmp_path / "x.tif"
    tifffile.imwrite(path, BANDS.reshape(shape), truncate=True, photometric="minisblack")
    assert_array_equal(read_bands(path)[0], BANDS.reshape(1, 12, 20, 30))


def test_channels_last_tiff_is_read_if_its_pages_are_planes(tmp_path):
    path, stored = tmp_path / "x.tif", np.moveaxis(BANDS[[0, 1, 2, 0, 1]], 0, -1)
    tifffile.imwrite(path, stored, metadata={"axes": "YXC"}, planarconfig="contig", ome=True)
    assert_array_equal(read_bands(path)[0], np.moveaxis(stored, -1, 0))
    tifffile.imwrite(path, stored, metadata={"axes": "YXC"})
    with pytest.raises(dfcm.InputError, match="axes YXC, but its pages are not YX planes"):
        dfcm.open_data(path)


def test_imagej_units_differ_by_axis(tmp_path):
    metadata = {"axes": "ZYX", "unit": "micron", "zunit": "nm", "spacing": 200}
    tifffile.imwrite(tmp_path / "x.tif", BANDS, imagej=True, resolution=(2, 2), metadata=metadata)
    coords = dfcm.open_data(tmp_path / "x.tif").coords
    assert [coords[dim].units for dim in ("page", "y", "x")] == ["nm", "micron", "micron"]


def save_paletted(path, indices, palette, **options):
    with rasterio.open(save_raster(path, indices, **options), "r+") as file:
        file.write_colormap(1, dict(enumerate(palette)))
    return path


def test_paletted_raster_is_rgb_as_data_and_indices_as_mask(tmp_path):
    indices, palette = BYTE_BANDS[0] % 3, [(250, 9, 9), (0, 0, 0), (9, 9, 250)]
    path = save_paletted(tmp_path / "codes.tif", indices, palette, nodata=2)
    values, source = read_bands(path)
    assert_array_equal(values, np.where(indices == 2, np.nan, np.transpose(palette)[:, indices]))
    assert any("palette" in note for note in source.notes)
    values, _ = read_bands(save_raster(tmp_path / "x.tif", BANDS), mask=path)
    assert_array_equal(values, np.where(indices == 1, BANDS, np.nan))


def test_gray_palette_gives_one_band(tmp_path):
    path = save_paletted(tmp_path / "x.tif", BYTE_BANDS[0], [(level,) * 3 for level in range(256)])
    assert_array_equal(read_bands(path)[0], BYTE_BANDS[:1])


def save_with_gcps(path, longitude):
    corners = [(0, 0), (0, 60), (40, 0), (40, 60)]
    gcps = [GroundControlPoint(r, c, longitude + c / 100, 45 - r / 100) for r, c in corners]
    return save_raster(path, BANDS[0], crs="EPSG:4326", transform=None, gcps=gcps)


def test_ground_control_points_are_preserved_and_must_match(tmp_path):
    vv, vh = (save_with_gcps(tmp_path / name, 10) for name in ("vv.tif", "vh.tif"))
    for data in (vv, [vv, vh]):
        coords = dfcm.open_data(data).coords
        assert [point.x for point in coords.rio.get_gcps()] == [10, 10.6, 10, 10.6]
        assert coords.rio.crs == "EPSG:4326"
    with pytest.raises(dfcm.InputError, match="differ in their ground control points"):
        dfcm.open_data([vv, save_with_gcps(tmp_path / "far.tif", 100)])


def test_subset_of_an_object_drops_stale_ground_control_points(tmp_path):
    with rioxarray.open_rasterio(save_with_gcps(tmp_path / "x.tif", 10)) as opened:
        assert len(dfcm.open_data(opened).coords.rio.get_gcps()) == 4
        assert dfcm.open_data(opened[:, 5:]).coords.rio.get_gcps() is None


def test_uppercase_world_file_on_s3_is_read(tmp_path, s3):
    tifffile.imwrite(tmp_path / "SCENE.TIF", BANDS[0])
    (tmp_path / "SCENE.TFW").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    s3.fs.put(f"{tmp_path}/", s3.url, recursive=True)
    source = dfcm.open_data(f"{s3.url}/SCENE.TIF", storage_options=s3.options)
    assert source.coords.rio.transform() == GEOREFERENCE


def test_remote_vrt_resolves_source_paths_with_backslashes(tmp_path, monkeypatch):
    monkeypatch.setattr(gdal_reader, "PurePath", PureWindowsPath)
    vrt, part = (
        Location.from_path(f"memory://{tmp_path.name}/{n}") for n in ("x.vrt", "parts/x.tif")
    )
    for file in (vrt, part):
        file.fs.pipe(file.path, b"content")
    _, stored = gdal_reader.localize_raster(
        vrt, lambda path: [str(PureWindowsPath(path).parent / "parts" / "x.tif")]
    )
    assert stored == [vrt, part]


def test_bands_in_the_envi_bad_band_list_are_excluded(tmp_path):
    path = save_raster(tmp_path / "x.img", BANDS, driver="ENVI")
    (tmp_path / "x.img.aux.xml").unlink(missing_ok=True)
    with open(tmp_path / "x.hdr", "a") as header:
        header.write("bbl = {1.0, 0.000e+00,\n 1}\n")
    values, source = read_bands(path)
    assert_array_equal(values, BANDS[[0, 2]])
    assert "Left out, marked as bad in the ENVI header: '2'." in source.notes
    assert_array_equal(read_bands(path, columns=["2"])[0], BANDS[[1]])


def test_only_all_nodata_bands_are_excluded(tmp_path):
    bands = BANDS.copy()
    bands[1:] = 0
    bands[2, -1, -1] = 5
    path = save_raster(tmp_path / "x.tif", bands, nodata=0)
    with rioxarray.open_rasterio(path) as opened:
        for source in map(dfcm.open_data, (path, opened)):
            assert source.features == ["1", "3"]
            assert "Left out, nodata everywhere: '2'." in source.notes


def test_alpha_band_is_named_in_a_note(tmp_path):
    path = save_raster(tmp_path / "x.tif", BYTE_BANDS[[0, 1, 2, 0]], photometric="RGB", alpha="YES")
    model = fit_estimator(path)
    assert any("Band 4 is marked as alpha" in note for note in model.notes_)
    assert dfcm.open_data(path).rgb_indexes == [0, 1, 2]
    with rioxarray.open_rasterio(path) as opened:
        assert_array_equal(model.predict(opened), model.labels_)


def test_complex_integer_raster_raises_input_error(tmp_path):
    with rasterio.open(tmp_path / "x.tif", "w", "GTiff", 4, 4, 1, dtype="complex_int16") as file:
        file.write(np.ones((1, 4, 4), "complex64"))
    with pytest.raises(dfcm.InputError, match=r"complex_int16 values. Convert them"):
        dfcm.open_data(tmp_path / "x.tif")


def test_photographs_are_stacked_only_on_request(tmp_path):
    for name in ("cat.png", "dog.png"):
        save_raster(tmp_path / name, BYTE_BANDS, driver="PNG", **NO_GEOREFERENCE)
    with pytest.raises(dfcm.InputError, match=r'one at a time.*combine="features"'):
        dfcm.open_data(tmp_path)
    assert_array_equal(read_bands(tmp_path, combine="features")[0], [*BYTE_BANDS, *BYTE_BANDS])


@pytest.mark.parametrize(
    ("paths", "reason"),
    [
        ("sub-01_T1w.nii.gz sub-02_T1w.nii.gz", "different subjects"),
        ("sub-a/anat/T1w.nii sub-b/anat/T2w.nii", "different subjects"),
        ("alice_t1.nii bob_t1.nii", "same MRI contrast"),
        ("IMG_0001.png IMG_0002.png", "only by a number"),
        ("sub-01_T1w.nii.gz sub-01_T2w.nii.gz sub-01_FLAIR.nii.gz", None),
        ("t1.nii t2.nii", None),
        ("t1.nii t1ce.nii", None),
        ("echo-1_T1w.nii echo-2_T1w.nii", None),
        ("x_B1.tif x_B2.tif", None),
        ("cells_ch00.tif cells_ch01.tif", None),
        ("450nm.png 550nm.png", None),
        ("red.png nir.png", None),
    ],
)
def test_file_names_distinguish_independent_images_from_features(paths, reason):
    assert require_one_image(paths.split(), ReadOptions(combine="features")) is None
    if reason is None:
        assert require_one_image(paths.split(), ReadOptions()) is None
    else:
        with pytest.raises(dfcm.InputError, match=reason):
            require_one_image(paths.split(), ReadOptions())


@pytest.mark.parametrize(
    "transform",
    [GEOREFERENCE @ rasterio.Affine.rotation(30), GEOREFERENCE @ rasterio.Affine.scale(1, -1)],
)
def test_rotated_and_south_up_tiles_form_a_mosaic(tmp_path, transform):
    save_raster(tmp_path / "a.tif", BANDS[:, :25], georeference=transform)
    save_raster(tmp_path / "b.tif", BANDS[:, 20:], top=20, georeference=transform)
    values, source = read_bands(tmp_path)
    assert_array_equal(values, BANDS)
    assert_allclose(source.coords.rio.transform(), transform)
