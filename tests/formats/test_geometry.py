"""The georeference of a GeoTIFF output, and the areas and volumes of cells, against pyproj."""

import nibabel
import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose
from rasterio.control import GroundControlPoint
from rioxarray.enum import Convention

import dfcm
from dfcm.diagnostics.raster_summaries import measure_cells
from support.helpers import fit_estimator

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

VALUES = np.arange(120.0).reshape(10, 12)
ROTATED = Affine(10, 0, 500_000, 0, -10, 5_000_000) @ Affine.rotation(30)
LAEA = "+proj=laea +lat_0=52 +lon_0=10 +ellps=GRS80 +units="
GEOSTATIONARY = "+proj=geos +h=35786023 +lon_0=-75 +sweep=x +ellps=GRS80"


def create_map(crs, x, y, units=""):
    coords = {dim: (dim, values, {"units": units}) for dim, values in (("y", y), ("x", x))}
    coords["spatial_ref"] = (), 0, pyproj.CRS(crs).to_cf()
    return xr.DataArray(np.broadcast_to(0.0, (len(y), len(x))), coords, ("y", "x"))


def write_raster(path, **georeference):
    with rasterio.open(path, "w", "GTiff", 12, 10, 1, dtype="float64", **georeference) as file:
        file.write(VALUES, 1)
    return path


def open_labels(data, directory):
    fit_estimator(data, 2).write(data, directory / "labels.tif")
    return rasterio.open(directory / "labels.tif")


def compute_total_size(data):
    """Return the total area or volume of the cells of `data`, or None if it is undefined."""
    source = dfcm.open_data(data)
    if (extents := measure_cells(source.coords, source.dims, source.shape)) is None:
        return None
    labels, region = np.zeros(np.prod(source.shape), int), [slice(0, n) for n in source.shape]
    return extents.sum_by_cluster(labels, np.array([len(labels)]), tuple(region)).item()


def compute_hectares(crs, west, south, east, north):
    crs, positions = pyproj.CRS(crs), np.linspace(0, 4, 400, endpoint=False)
    x = np.interp(positions, range(5), [west, east, east, west, west])
    y = np.interp(positions, range(5), [south, south, north, north, south])
    outline = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True).transform(x, y)
    return abs(crs.get_geod().polygon_area_perimeter(*outline)[0]) / 1e4


@pytest.mark.parametrize(
    ("crs", "units", "step", "crs_step"),
    [
        (GEOSTATIONARY, "rad", 1e-3, 35786.023),
        (LAEA + "km", "km", 30, 30),
        (LAEA + "km", "m", 30_000, 30),
        (LAEA + "m", "kilometers", 30, 30_000),
    ],
)
def test_coordinates_are_converted_to_the_unit_of_the_crs(tmp_path, crs, units, step, crs_step):
    array = create_map(crs, step * np.arange(12), -step * np.arange(10), units).copy(data=VALUES)
    with open_labels(array, tmp_path) as labels:
        actual = pyproj.Proj(labels.crs)(*labels.xy(3, 5), inverse=True)
    assert_allclose(actual, pyproj.Proj(crs)(5 * crs_step, -3 * crs_step, inverse=True))
    expected = compute_hectares(crs, *crs_step * np.array([-0.5, -9.5, 11.5, 0.5]))
    assert compute_total_size(array) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("row_step", [1, 2, 99])
def test_subset_of_rotated_raster_keeps_its_position(tmp_path, row_step):
    path = write_raster(tmp_path / "scene.tif", crs="EPSG:32633", transform=ROTATED)
    subset = rioxarray.open_rasterio(path)[:, 5::row_step, 8:].transpose("band", "x", "y")
    with open_labels(subset, tmp_path) as labels:
        rows, columns = np.indices(labels.shape).reshape(2, -1)
        expected = ROTATED @ (8.5 + columns, 5.5 + row_step * rows)
        assert labels.shape == (subset.sizes["y"], 4)
        assert_allclose(labels.xy(rows, columns), expected, atol=1e-3, rtol=0)
    assert compute_total_size(path) == pytest.approx(1.2)


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
def test_opened_zarr_store_keeps_the_transform_of_its_attributes(tmp_path):
    transform, convention = Affine(10, 0, 500_000, 0, -10, 5_000_000), Convention.ZARR
    array = xr.DataArray(VALUES, dims=("y", "x"), name="v")
    array = array.rio.write_crs(32633, convention=convention)
    array.rio.write_transform(transform, convention=convention).to_zarr(tmp_path / "scene.zarr")
    with open_labels(opened := xr.open_zarr(tmp_path / "scene.zarr"), tmp_path) as labels:
        assert (labels.crs.to_epsg(), labels.transform) == (32633, transform)
    assert "x" not in dfcm.open_data(opened.isel(x=slice(3, None))).coords


def test_ground_control_points_are_written_and_compared(tmp_path):
    def open_scene(east):
        gcps = [GroundControlPoint(r, c, east + c, 45 - r) for r, c in [(0, 0), (0, 12), (10, 0)]]
        return rioxarray.open_rasterio(write_raster(tmp_path / f"{east}.tif", crs=4326, gcps=gcps))

    with open_labels(scene := open_scene(10), tmp_path) as labels:
        gcps, crs = labels.gcps
    assert [(p.row, p.col, p.x, p.y) for p in gcps] == [
        (0, 0, 10, 45),
        (0, 12, 22, 45),
        (10, 0, 10, 35),
    ]
    assert crs.to_epsg() == 4326
    assert compute_total_size(scene) is None
    with pytest.raises(dfcm.InputError, match="differ in ground control points"):
        dfcm.open_data(scene, mask=open_scene(100))


@pytest.mark.parametrize(
    ("crs", "latitude", "step"),
    [
        ("EPSG:3413", 45, 20_000),
        ("ESRI:54003", 60, 20_000),
        ("EPSG:3857", 80, 50_000),
        ("EPSG:32633", 45, 0.01),
        ("EPSG:32633", 45, 5000),
        ("+proj=merc +ellps=intl +towgs84=-87,-98,-121", 60, 1000),
        ("+proj=longlat +R=3396190", 20, 0.1),
    ],
)
def test_area_is_the_geodesic_area(crs, latitude, step):
    west, north = pyproj.Proj(crs)(10, latitude)
    x, y = west + step * np.arange(0.5, 300), north - step * np.arange(0.5, 200)
    expected = compute_hectares(crs, west, north - 200 * step, west + 300 * step, north)
    assert compute_total_size(create_map(crs, x, y)) == pytest.approx(expected, rel=0.004)


def test_cells_outside_the_projection_domain_have_an_area_only_if_equal_area():
    centers = np.linspace(-9e6, 9e6, 19)
    assert compute_total_size(create_map(GEOSTATIONARY, centers, centers)) is None
    mollweide = create_map("+proj=moll +R=6371000", 2 * centers, centers)
    assert compute_total_size(mollweide) == pytest.approx(19**2 * 2e8)


def test_area_allows_wrapped_longitudes_but_not_discontinuous_ones():
    array = xr.DataArray(
        np.ones((10, 360)), {"lat": np.arange(40.5, 50), "lon": np.arange(0.5, 360)}
    )
    expected = compute_hectares(4326, -10, 40, 10, 50)
    assert compute_total_size(array[:, np.r_[:10, 350:360]]) == pytest.approx(expected, rel=1e-4)
    assert compute_total_size(array) == pytest.approx(18 * expected, rel=1e-4)
    assert compute_total_size(array[:, np.r_[:10, 100:110]]) is None


def test_area_uses_cf_bounds_which_outputs_omit(tmp_path):
    edges = np.array([40.0, 46, 47, 48, 49, 55])
    latitude = "lat", (edges[:-1] + edges[1:]) / 2, {"bounds": "lat_bnds"}
    dataset = xr.Dataset({"sst": (("lat", "lon"), VALUES[:5])}, {"lat": latitude, "lon": range(12)})
    dataset["lat_bnds"] = ("lat", "bnds"), np.column_stack([edges[:-1], edges[1:]])
    dataset.to_netcdf(path := tmp_path / "sst.nc")
    expected = compute_hectares(4326, 0, 40, 12, 55)
    for data in (path, dataset):
        assert compute_total_size(data) == pytest.approx(expected, rel=1e-4)
    assert compute_total_size(dataset["sst"]) is None
    assert set(fit_estimator(path, 2).assign(path).coords) == {"lat", "lon", "cluster"}


def test_volume_converts_mixed_length_units(tmp_path):
    steps = {"z": (2, 200, "nm"), "y": (5, 0.5, "µm"), "x": (12, 0.5, "micron")}
    coords = {
        dim: (dim, step * np.arange(n), {"units": unit}) for dim, (n, step, unit) in steps.items()
    }
    volume = xr.DataArray(VALUES.reshape(2, 5, 12), coords)
    assert_allclose(compute_total_size(volume), 120 * 0.2 * 0.5 * 0.5 * 1e-12)
    fit_estimator(volume, 2).write(volume, tmp_path / "labels.nii")
    header = nibabel.load(tmp_path / "labels.nii").header
    assert_allclose(header.get_zooms(), [0.2, 0.5, 0.5])
    assert header.get_xyzt_units()[0] == "micron"
