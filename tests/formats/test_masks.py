"""Masks: combinations, quality bands, coarser resolutions and polygons."""

import pickle

import dask.array as da
import numpy as np
import pyogrio
import pyproj
import pytest
import rasterio
import rioxarray
import shapely
import xarray as xr
from numpy.testing import assert_array_equal

import dfcm
from dfcm.sources.regions import iter_regions
from dfcm.storage.location import Location, compute_digest
from support.helpers import CountedRows, fit_estimator
from support.rasters import BANDS, GEOREFERENCE, save_raster

SHAPE = BANDS.shape[1:]
RNG = np.random.default_rng(0)
SCL = RNG.integers(0, 12, (20, 30), dtype="u1")
SCL_INCLUDED = np.isin(SCL, [2, 4, 5, 6, 7, 11]).repeat(2, 0).repeat(2, 1)
CENTERS = GEOREFERENCE @ np.meshgrid(np.arange(60) + 0.5, np.arange(40) + 0.5)
HOLE = shapely.Point(GEOREFERENCE @ (25, 25)).buffer(61)
DISTRICT = shapely.Point(GEOREFERENCE @ (25, 30)).buffer(201) - HOLE
IN_DISTRICT = shapely.contains_xy(DISTRICT, *CENTERS)


def save_polygons(path, shapes, crs="EPSG:32633", **options):
    geometry = shapely.to_wkb(np.atleast_1d(shapes))
    pyogrio.raw.write(path, geometry, [], [], crs=crs, geometry_type="Unknown", **options)
    return path


def project_shape(shape, source, target):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return shapely.transform(shape, transformer.transform, interleaved=False)


def read_included(data, **options):
    """Return True for each unmasked pixel. A non-lazy stack is pickled, then read in tiles."""
    source = dfcm.open_data(data, **options)
    if source.stack.is_lazy:
        return ~np.isnan(source.stack.to_dask().compute()).any(axis=-1)
    stack, included = pickle.loads(pickle.dumps(source.stack)), np.empty(source.shape, bool)
    for region in iter_regions(tuple((7, size - 18, 11) for size in source.shape)):
        included[region] = ~np.isnan(stack.read(region)).any(axis=-1)
    return included


@pytest.fixture
def image(tmp_path):
    return save_raster(tmp_path / "image.tif", BANDS)


@pytest.mark.parametrize(
    ("name", "crs"),
    [("a.gpkg", "EPSG:32633"), ("a.geojson", "EPSG:4326"), ("a.shp", "EPSG:3857")],
)
def test_polygons_include_the_pixel_centers_inside(image, tmp_path, name, crs):
    shapes = [project_shape(DISTRICT, "EPSG:32633", crs)]
    if crs == "EPSG:4326":  # the data's projection is undefined here
        shapes.append(shapely.box(100, -5, 110, 5))
    mask = save_polygons(tmp_path / name, shapes, crs)
    assert_array_equal(read_included(image, mask=mask), IN_DISTRICT)


def test_long_polygon_edge_curves_in_the_data_projection(tmp_path):
    transform = GEOREFERENCE @ GEOREFERENCE.scale(2000)
    image = save_raster(tmp_path / "image.tif", BANDS, georeference=transform)
    mask = save_polygons(tmp_path / "a.geojson", shapely.box(0, 32.1, 40, 60), "EPSG:4326")
    centers = transform @ np.meshgrid(np.arange(60) + 0.5, np.arange(40) + 0.5)
    latitudes, _ = pyproj.Transformer.from_crs(32633, 4326).transform(*centers)
    assert_array_equal(read_included(image, mask=mask), latitudes > 32.1)


@pytest.mark.parametrize("dims", [("lat", "lon"), ("lon", "lat")])
def test_polygons_wrap_onto_longitudes_from_0_to_360(tmp_path, dims):
    coords = {"lat": np.arange(-87.5, 90, 5), "lon": np.arange(2.5, 360, 5)}
    field = xr.DataArray(RNG.normal(size=(36, 72)), coords).transpose(*dims)
    mask = save_polygons(tmp_path / "a.geojson", shapely.box(-20, 10, 30, 50), "EPSG:4326")
    expected = (abs(field.lat - 30) < 20) & ((field.lon < 30) | (field.lon > 340))
    assert_array_equal(read_included(field, mask=mask), expected.transpose(*dims))


def test_polygons_are_rasterized_on_coordinates_in_kilometers(image, tmp_path):
    data = rioxarray.open_rasterio(image).load()
    coords = {dim: (dim, data[dim].data / 1000, {"units": "km"}) for dim in ("y", "x")}
    mask = save_polygons(tmp_path / "a.gpkg", DISTRICT)
    assert_array_equal(read_included(data.assign_coords(coords), mask=mask), IN_DISTRICT)


@pytest.mark.parametrize("chunks", [None, {"y": 16, "x": 25}], ids=["path", "dask"])
def test_coarse_quality_band_and_polygons_are_combined(image, tmp_path, chunks):
    masks = [
        save_raster(tmp_path / "T33_SCL_20m.tif", SCL, step=2),
        save_polygons(tmp_path / "district.gpkg", DISTRICT),
    ]
    data = rioxarray.open_rasterio(image, chunks=chunks) if chunks else image
    assert_array_equal(read_included(data, mask=masks), SCL_INCLUDED & IN_DISTRICT)
    expected_note = f"{np.count_nonzero(~SCL_INCLUDED):,} of 2,400 pixels"
    assert expected_note in " ".join(dfcm.open_data(data, mask=masks).notes)


def test_paletted_mask_gives_its_codes(image, tmp_path):
    mask = save_raster(tmp_path / "SCL.tif", SCL, step=2, photometric="palette")
    with rasterio.open(mask, "r+") as file:
        file.write_colormap(1, {code: (20 * code, 255, 7) for code in range(12)})
    assert_array_equal(read_included(image, mask=mask), SCL_INCLUDED)


def test_pixels_outside_a_coarse_mask_are_excluded(image, tmp_path):
    mask = save_raster(tmp_path / "mask.tif", np.ones((5, 5), "u1"), top=3, left=-6, step=3)
    expected = np.zeros(SHAPE, bool)
    expected[3:18, :9] = True
    assert_array_equal(read_included(image, mask=mask), expected)


@pytest.mark.parametrize(
    ("options", "included_codes"),
    [
        ({}, [21824, 21952, 30048]),
        ({"mask_exclude_bits": [3, 5]}, [21824, 21952, 23888, 21762]),
        ({"mask_exclude_bits": 4, "mask_exclude_values": 21952}, [21824, 22280, 30048, 21762]),
    ],
)
def test_qa_pixel_bits_are_excluded(image, tmp_path, options, included_codes):
    # Fill, clear, water, cloud, shadow, snow and dilated cloud.
    codes = RNG.choice(np.uint16([1, 21824, 21952, 22280, 23888, 30048, 21762]), SHAPE)
    mask = save_raster(tmp_path / "LC08_QA_PIXEL.TIF", codes, nodata=1)
    assert_array_equal(read_included(image, mask=mask, **options), np.isin(codes, included_codes))


def test_exclude_values_apply_to_the_quality_band_among_several_masks(image, tmp_path):
    scl = save_raster(tmp_path / "SCL.tif", SCL, step=2)
    included = read_included(image, mask=[IN_DISTRICT, scl], mask_exclude_values=[1, 9])
    assert_array_equal(included, IN_DISTRICT & ~np.isin(SCL, [1, 9]).repeat(2, 0).repeat(2, 1))
    with pytest.raises(dfcm.InputError, match="apply to one raster or array"):
        dfcm.open_data(image, mask=[IN_DISTRICT, ~IN_DISTRICT], mask_exclude_values=1)
    with pytest.raises(dfcm.InputError, match="there is none"):
        dfcm.open_data(image, mask_exclude_bits=1)


def test_named_array_is_a_quality_band_unless_it_is_boolean(image):
    codes = xr.DataArray(SCL.repeat(2, 0).repeat(2, 1), dims=("y", "x"), name="scl")
    assert_array_equal(read_included(image, mask=codes), SCL_INCLUDED)
    assert_array_equal(read_included(image, mask=(codes == 4).rename("scl")), codes == 4)
    lazy = da.from_array(BANDS.transpose(1, 2, 0), (16, 25, 3))
    assert_array_equal(read_included(lazy, mask=codes.chunk(y=9)), SCL_INCLUDED)


def test_mask_that_excludes_every_pixel_raises_input_error(image, tmp_path):
    masks = [
        np.zeros(SHAPE),
        save_raster(tmp_path / "SCL.tif", SCL, step=2, left=500),
        save_polygons(tmp_path / "far.geojson", shapely.box(100, -5, 110, 5), "EPSG:4326"),
        save_polygons(tmp_path / "around.gpkg", DISTRICT.buffer(2000) - DISTRICT.buffer(1000)),
    ]
    for mask in masks:
        with pytest.raises(dfcm.InputError, match="excludes every pixel"):
            dfcm.open_data(image, mask=mask)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_unusable_polygon_file_raises_input_error(image, tmp_path):
    (tmp_path / "corrupt.gpkg").write_text("no database")
    save_polygons(tmp_path / "layers.gpkg", DISTRICT, layer="a")
    for message, mask in {
        "corrupt": tmp_path / "corrupt.gpkg",
        "has no polygons": save_polygons(tmp_path / "points.gpkg", DISTRICT.centroid),
        "has no CRS": save_polygons(tmp_path / "bare.shp", DISTRICT, None),
        "needs one layer": save_polygons(tmp_path / "layers.gpkg", DISTRICT, layer="b"),
    }.items():
        with pytest.raises(dfcm.InputError, match=message):
            dfcm.open_data(image, mask=mask)
    with pytest.raises(dfcm.InputError, match="evenly spaced map with a CRS"):
        dfcm.open_data(BANDS.T, mask=save_polygons(tmp_path / "a.gpkg", DISTRICT))


def test_each_mask_that_removes_nothing_logs_a_warning(image, tmp_path, caplog):
    enclosing_mask = save_polygons(tmp_path / "all.gpkg", DISTRICT.buffer(1000))
    fit_estimator(dfcm.open_data(image, mask=[IN_DISTRICT, enclosing_mask, np.ones(SHAPE)]), 1)
    assert "The mask all.gpkg leaves out nothing." in caplog.messages
    assert caplog.text.count("leaves out nothing") == 2


def test_counting_and_masked_tiles_read_no_features():
    rows = CountedRows(BANDS.reshape(3, -1).T)
    mask = xr.DataArray(np.arange(2400) // 200, dims="row", name="SCL").expand_dims("band")
    source = dfcm.open_data(rows, mask=mask)
    assert "1,200 of 2,400" in source.notes[0]
    assert np.isnan(source.stack.read((slice(0, 400),))).all()
    assert rows.pass_count == 0


def test_masking_leaves_the_input_array_unchanged():
    values = BANDS.transpose(1, 2, 0).astype("f4")
    assert fit_estimator(dfcm.open_data(values, mask=IN_DISTRICT), 1).n_rows_ == IN_DISTRICT.sum()
    assert not np.isnan(values).any()


def test_job_identity_covers_every_mask(image, tmp_path):
    raster = save_raster(tmp_path / "mask.tif", IN_DISTRICT.astype("u1"))
    polygons = save_polygons(tmp_path / "district.shp", DISTRICT)
    single_identity = dfcm.open_data(image, mask=raster).get_job_identity()
    assert single_identity["mask"] == compute_digest(Location.from_path(raster).list_files())
    source = dfcm.open_data(image, mask=[raster, polygons])
    assert source.get_job_identity() != single_identity
    assert source.origin.contains_location(Location.from_path(polygons))
    projection = polygons.with_suffix(".prj")
    projection.write_text(projection.read_text() + "\n")
    with pytest.raises(dfcm.InputError, match="changed while it was being read"):
        source.require_unchanged()
    reopened = dfcm.open_data(image, mask=[raster, polygons])
    assert reopened.get_job_identity() != source.get_job_identity()
