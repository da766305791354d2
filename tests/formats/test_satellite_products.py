"""Landsat and Sentinel-2 scenes, in their distribution file layouts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from support.helpers import build_profile, fit_estimator
from support.rasters import save_raster

SIDE = 12
NOISE = np.random.default_rng(0).integers(0, 50, (SIDE, SIDE), dtype="u2")
# By column: fill, cloud, shadow, and then clear.
QA_PIXEL = np.tile(np.uint16([1, 22280, 23888, *[21824] * 9]), (SIDE, 1))
SCL = np.tile(np.uint8([0, 9, 3, 4, 5, 6]), (SIDE // 2, 1))
JPEG_2000 = {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True}
LEVEL_2_BANDS = [f"SR_B{number}" for number in range(1, 8)]
SENTINEL_BANDS = ["B02", "B03", "B04", "B05", "B08", "B11"]
R10M_BANDS = ["B02", "B03", "B04", "B08"]


def get_band_level(band):
    return sum(1000 * int(digit) for digit in band if digit.isdigit()) + 100 * len(band)


def save_band(path, band, step=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = (NOISE + get_band_level(band))[::step, ::step]
    values = np.stack([values] * 3) if band == "TCI" else values
    return save_raster(path, values, step=step, **options)


def save_landsat(directory, product, bands, date="20240601", quality=QA_PIXEL):
    directory /= f"{product}_190027_{date}_20240710_02_T1"
    for band in bands:
        shift = 0.25 if band == "B8" else 0  # the panchromatic band's pixels are not aligned
        save_band(directory / f"{directory.name}_{band}.TIF", band, left=shift)
    save_raster(directory / f"{directory.name}_QA_PIXEL.TIF", quality, nodata=1)
    (directory / f"{directory.name}_MTL.txt").write_text("GROUP = LANDSAT_METADATA_FILE\n")
    return directory


@pytest.fixture(scope="module")
def safe_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("sentinel") / "S2A_MSIL2A_20240601T100031_N0510_T33UUP.SAFE"
    granule, prefix = root / "GRANULE/L2A_T33UUP_A046700_20240601T100406", "T33UUP_20240601T100031"
    for resolution, bands in {
        10: ["B02", "B03", "B04", "B08", "TCI", "AOT", "WVP"],
        20: ["B01", "B02", "B05", "B11", "TCI"],
        60: ["B02", "B09", "SCL"],
    }.items():
        for band in bands:
            path = granule / f"IMG_DATA/R{resolution}m/{prefix}_{band}_{resolution}m.jp2"
            save_band(path, band, resolution // 10, **JPEG_2000)
    save_raster(granule / f"IMG_DATA/R20m/{prefix}_SCL_20m.jp2", SCL, step=2, **JPEG_2000)
    for name in ("MSK_DETFOO_B02", "MSK_CLDPRB_20m", f"{prefix}_PVI"):
        save_band(granule / f"QI_DATA/{name}.jp2", "", **JPEG_2000)
    (root / "MTD_MSIL2A.xml").write_text("<Level-2A_User_Product/>")
    return root


def assert_scene_is_read(data, expected_bands, masked_columns, **options):
    source = dfcm.open_data(data, **options)
    assert source.features == expected_bands
    values = source.stack.read(tuple(map(slice, (0, 0), source.shape)))
    assert np.isnan(values[:, :masked_columns]).all()
    levels = [get_band_level(band) + 25 for band in expected_bands]
    assert_allclose(values[:, masked_columns:] - levels, 0, atol=25)
    return source


@pytest.mark.parametrize(
    ("product", "expected", "excluded", "rgb"),
    [
        ("LC09_L2SP", LEVEL_2_BANDS, ["ST_B10", "ST_EMIS", "SR_QA_AEROSOL"], [3, 2, 1]),
        ("LC08_L1TP", [f"B{n}" for n in range(1, 8)], ["B8", "B9", "B10", "SZA"], [3, 2, 1]),
        ("LT05_L2SP", [f"SR_B{n}" for n in "123457"], ["ST_B6", "SR_ATMOS_OPACITY"], [2, 1, 0]),
        ("LE07_L1TP", [f"B{n}" for n in "123457"], ["B6_VCID_1", "B8", "GM_B1"], [2, 1, 0]),
    ],
)
def test_landsat_directory_gives_masked_reflectance(tmp_path, product, expected, excluded, rgb):
    directory = save_landsat(tmp_path, product, [*expected, *excluded])
    source = assert_scene_is_read(directory, expected, 3)
    (note,) = [str(note) for note in source.note_records if note.is_warning]
    assert all(text in note for text in [*excluded, "QA_PIXEL", "36 of 144 pixels"])
    assert source.rgb_indexes == rgb
    assert_scene_is_read(sorted(directory.glob("*.TIF")), expected, 3)
    selection = dfcm.open_data([directory / f"{directory.name}_{band}.TIF" for band in expected])
    assert (selection.is_masked, selection.rgb_indexes) == (False, rgb)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", SENTINEL_BANDS),
        ("GRANULE/*/IMG_DATA", SENTINEL_BANDS),
        ("*/*/*/R10m", R10M_BANDS),
        ("*/*/*/R10m/*.jp2", R10M_BANDS),
    ],
)
def test_sentinel_level_2_gives_masked_reflectance(safe_directory, pattern, expected):
    source = assert_scene_is_read(safe_directory / pattern, expected, 6)
    assert source.shape == (SIDE, SIDE)
    assert source.rgb_indexes == [2, 1, 0]


def test_explicit_quality_band_replaces_the_detected_one(safe_directory):
    (scl,) = safe_directory.rglob("*SCL_20m.jp2")
    for mask in (scl, None):
        options = {"mask": mask, "mask_exclude_values": [0, 9]}
        source = assert_scene_is_read(safe_directory, SENTINEL_BANDS, 4, **options)
        assert len(source.stack.masks) == 1


def test_sentinel_level_1_masks_fill_and_cloud_but_not_snow(tmp_path):
    images = tmp_path / "GRANULE/L1C_T33UUP/IMG_DATA"
    images.mkdir(parents=True)
    values = NOISE + 1000
    values[0] = 0
    for band in ("B02", "B03", "B10", "TCI"):
        save_raster(images / f"T33UUP_20240601T100031_{band}.jp2", values, **JPEG_2000)
    assert "clouds are not masked" in dfcm.open_data(tmp_path).notes[-1]
    classes = np.uint8([[[1, 0], [0, 0]], [[0, 0], [1, 0]], [[0, 1], [0, 0]]])
    save_raster(images.parent / "QI_DATA/MSK_CLASSI_B00.jp2", classes, step=6, **JPEG_2000)
    model = fit_estimator(images, 1)
    assert list(model.feature_names_in_) == ["B02", "B03"]
    assert_allclose(model.cluster_centers_, values[1:, 6:].mean(), rtol=1e-6)


def test_cloud_optimized_band_files_are_a_scene(tmp_path):
    for band in ("B01", "B02", "B03", "TCI", "AOT"):
        save_band(tmp_path / "a" / f"{band}.tif", band)
    save_raster(tmp_path / "a" / "SCL.tif", SCL, step=2)
    assert_scene_is_read(tmp_path, ["B02", "B03"], 6)
    with pytest.raises(dfcm.InputError, match="is not part of this Sentinel-2 scene"):
        dfcm.open_data([*tmp_path.glob("a/*"), save_band(tmp_path / "dem.tif", "")])
    save_band(tmp_path / "b" / "B02.tif", "B02")
    with pytest.raises(dfcm.InputError, match="holds 2 scenes"):
        dfcm.open_data(tmp_path)


def test_quality_band_is_warped_to_the_reference_grid(tmp_path):
    directory = save_landsat(tmp_path, "LC08_L2SP", LEVEL_2_BANDS[:2])
    reference = save_raster(tmp_path / "grid.tif", NOISE[:8, :9], top=2, left=1)
    source = assert_scene_is_read(directory, LEVEL_2_BANDS[:2], 2, reference_grid=reference)
    assert source.shape == (8, 9)
    assert str(reference) in source.files


def test_columns_override_the_default_bands(tmp_path):
    directory = save_landsat(tmp_path, "LC08_L2SP", [*LEVEL_2_BANDS, "ST_B10"])
    assert_scene_is_read(directory, ["ST_B10", "SR_B4", "SR_B5"], 3, columns=["ST_*", "SR_B[45]"])
    assert_scene_is_read(directory, LEVEL_2_BANDS[1:], 3, exclude_columns="SR_B1")
    with pytest.raises(dfcm.InputError, match=r"no band 'B4'.*'ST_B10'"):
        dfcm.open_data(directory, columns="B4")


@pytest.mark.parametrize("columns", [None, ["ST_B10", "SR_B4"]])
def test_prediction_uses_the_other_scenes_quality_band(tmp_path, columns):
    bands = [*LEVEL_2_BANDS, "ST_B10"]
    june = save_landsat(tmp_path, "LC08_L2SP", bands)
    july = save_landsat(tmp_path, "LC09_L2SP", bands, "20240703", QA_PIXEL.T)
    fit_estimator(dfcm.open_data(june, columns=columns), 2).save(tmp_path / "model.json")
    model = dfcm.load(tmp_path / "model.json")
    expected, labels = (np.asarray(model.predict(data)) for data in (june, dfcm.open_data(july)))
    assert_array_equal(labels >= 0, QA_PIXEL.T == 21824)
    assert_array_equal(labels[3:, 3:], expected[3:, 3:])
    overcast = save_landsat(tmp_path, "LC08_L2SP", bands, "20240719", np.full_like(QA_PIXEL, 22280))
    assert_array_equal(model.predict(overcast), -1)


def test_overview_shows_red_green_and_blue(tmp_path):
    directory = save_landsat(tmp_path, "LC08_L2SP", LEVEL_2_BANDS)
    model = fit_estimator(directory, 2)
    (thumbnails,) = build_profile(model, dfcm.open_data(directory)).overview.assemble_thumbnails()
    expected = [get_band_level(band) + NOISE[0, 5] for band in ("SR_B4", "SR_B3", "SR_B2")]
    assert_array_equal(thumbnails.source[0, 5], expected)


def test_prediction_keeps_the_rule_for_the_quality_band(tmp_path):
    directory = save_landsat(tmp_path, "LC08_L2SP", LEVEL_2_BANDS[:2])
    model = fit_estimator(dfcm.open_data(directory, mask_exclude_bits=[0, 3]), 2)
    assert_array_equal(model.predict(directory) >= 0, np.isin(QA_PIXEL, [21824, 23888]))


def test_model_rule_applies_only_to_a_mask_of_the_same_type(tmp_path):
    directory = save_landsat(tmp_path, "LC08_L2SP", LEVEL_2_BANDS)
    land_cover = save_raster(tmp_path / "cover.tif", np.tile(np.uint8([5, 7]), (SIDE, SIDE // 2)))
    model = fit_estimator(dfcm.open_data(directory, mask=land_cover, mask_exclude_values=7), 2)
    assert_array_equal(model.predict(directory) >= 0, QA_PIXEL == 21824)
    labels = model.predict(dfcm.open_data(directory, mask=land_cover))
    assert_array_equal(labels >= 0, (QA_PIXEL == 21824) & (np.arange(SIDE) % 2 == 0))


def test_prediction_on_another_sensor_raises_input_error(tmp_path):
    model = fit_estimator(save_landsat(tmp_path, "LE07_L2SP", LEVEL_2_BANDS[:4]), 2)
    with pytest.raises(dfcm.InputError, match="fitted on Landsat 4-7 L2"):
        model.predict(save_landsat(tmp_path, "LC08_L2SP", LEVEL_2_BANDS))


def test_model_of_band_files_predicts_on_their_directory(tmp_path):
    directory = save_landsat(tmp_path, "LC08_L2SP", LEVEL_2_BANDS)
    model = fit_estimator(directory / "*_SR_B[2-4].TIF", 2)
    expected = np.asarray(model.predict(directory / "*_SR_B[2-4].TIF"))
    assert_array_equal(model.predict(directory), np.where(QA_PIXEL == 21824, expected, -1))
