"""xarray objects and NetCDF files: stale attributes, series, declared sizes and threads."""

from concurrent.futures import ThreadPoolExecutor

import netCDF4
import numpy as np
import pandas as pd
import pytest
import rioxarray
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from support.helpers import fit_estimator

STORED = np.arange(24, dtype="int16").reshape(4, 6) * 100
PACKING = {"scale_factor": 0.5, "add_offset": -300.0}
UNPACKED = STORED * 0.5 - 300


def read_values(data, **options):
    source = dfcm.open_data(data, **options)
    return source.stack.read(tuple(slice(0, size) for size in source.shape)).squeeze()


def write_netcdf(path, values=STORED, coords=None, **attrs):
    xr.Dataset({"v": (("y", "x"), values, attrs)}, coords).to_netcdf(path)
    return path


@pytest.mark.parametrize(
    "compute",
    [
        lambda packed: packed * packed.scale_factor + packed.add_offset,
        lambda packed: (packed * packed.scale_factor + packed.add_offset).astype("int16"),
        lambda packed: packed.copy(data=UNPACKED),
        lambda packed: packed.chunk() * packed.scale_factor + packed.add_offset,
    ],
)
def test_unpacked_values_are_not_scaled_again(tmp_path, compute):
    path = write_netcdf(tmp_path / "data.nc", valid_range=np.int16([0, 3000]), **PACKING)
    unpacked = compute(xr.load_dataset(path, mask_and_scale=False)["v"])
    assert_array_equal(read_values(unpacked), UNPACKED)
    assert "add_offset, scale_factor" in str(dfcm.open_data(unpacked).notes[0]).replace("'", "")


@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}])
def test_raster_object_is_unpacked_once(tmp_path, options):
    coords = {"y": -np.arange(4.0), "x": np.arange(6.0)}
    array = xr.DataArray(STORED, coords, attrs=PACKING)
    array.rio.write_crs(32633).rio.to_raster(tmp_path / "scene.tif")
    with rioxarray.open_rasterio(tmp_path / "scene.tif", **options) as scene:
        assert_array_equal(read_values(scene), UNPACKED)
        assert_array_equal(read_values(scene.load()[:, 1:]), UNPACKED[1:])


def test_valid_range_does_not_apply_to_computed_values(tmp_path):
    path = write_netcdf(tmp_path / "data.nc", valid_range=np.int16([0, 3000]), **PACKING)
    decoded = xr.load_dataset(path)["v"]
    for computed in (decoded.where(decoded < 0), -decoded, decoded.copy(data=UNPACKED - 900)):
        assert_array_equal(read_values(computed), computed)


@pytest.mark.parametrize(
    ("scale", "valid_range"),
    [(0.5, [100.0, 500.0]), (1e-4, [200.0, 1000.0]), (-0.5, [-500.0, -100.0])],
)
def test_float_valid_range_is_in_unpacked_units_if_within_the_unpacked_range(
    tmp_path, scale, valid_range
):
    path = write_netcdf(tmp_path / "data.nc", scale_factor=scale, valid_range=valid_range)
    expected = np.where((STORED >= 200) & (STORED <= 1000), STORED * scale, np.nan)
    with xr.open_dataset(path) as decoded:
        for data in (path, decoded):
            assert_allclose(read_values(data), expected)


def test_netcdf4_variable_keeps_its_mask(tmp_path):
    path = write_netcdf(tmp_path / "data.nc", _FillValue=np.int16(700), **PACKING)
    with netCDF4.Dataset(path) as file:
        assert_array_equal(read_values(file["v"]), np.where(STORED == 700, np.nan, UNPACKED))


def test_nodata_attribute_marks_missing_values():
    array = xr.DataArray(STORED, dims=("y", "x"), attrs={"nodata": 700})
    assert_array_equal(np.isnan(read_values(array)), array == array.rio.nodata)


@pytest.mark.parametrize("na_value", [900, 150], ids=["stored", "unpacked"])
def test_na_values_match_stored_or_unpacked_values(tmp_path, na_value):
    with xr.open_dataset(path := write_netcdf(tmp_path / "data.nc", **PACKING)) as decoded:
        for data in (path, decoded):
            assert_array_equal(np.isnan(read_values(data, na_values=na_value)), STORED == 900)


def test_fill_value_masks_no_neighbor_that_unpacks_to_the_same_float(tmp_path):
    packing = {"scale_factor": np.float32(1e-9), "add_offset": np.float32(300)}
    path = write_netcdf(tmp_path / "data.nc", _FillValue=np.int16(700), **packing)
    assert_array_equal(np.isnan(read_values(path)), STORED == 700)


def test_non_numeric_scale_factor_raises_input_error(tmp_path):
    with pytest.raises(dfcm.InputError, match="scale_factor must be one number"):
        dfcm.open_data(write_netcdf(tmp_path / "data.nc", scale_factor="0.5"))


DAYS = pd.date_range("2024-06-01", periods=3)


@pytest.mark.parametrize("has_time_dimension", [False, True])
def test_series_with_other_varying_scalars_is_joined_along_time(tmp_path, has_time_dimension):
    for index, orbit in enumerate([30, 10, 20]):
        step = xr.DataArray(STORED + index, {"time": DAYS[index]}, ("y", "x"))
        step = step.expand_dims("time") if has_time_dimension else step
        dataset = xr.Dataset({"orbit": orbit, "processed": DAYS[-index], "sst": step})
        dataset.to_netcdf(tmp_path / f"{orbit}.nc")
    assert_array_equal(read_values(tmp_path, feature_dim="time"), STORED[..., None] + range(3))
    assert "orbit" not in dfcm.open_data(tmp_path, feature_dim="time").coords


def test_ambiguous_concatenation_coordinate_raises_input_error(tmp_path):
    for index in range(2):
        write_netcdf(tmp_path / f"{index}.nc", coords={"depth": index, "member": -index})
    with pytest.raises(dfcm.InputError, match=r"joined along any of .*depth.*member"):
        dfcm.open_data(tmp_path)


def test_curvilinear_files_must_have_the_same_latitudes(tmp_path):
    def write_step(index, latitudes):
        coords = {"time": DAYS[index], "lat": (("y", "x"), latitudes)}
        write_netcdf(tmp_path / f"{index}.nc", coords=coords)

    for index in range(3):
        write_step(index, STORED / 100)
    assert read_values(tmp_path, feature_dim="time").shape == (4, 6, 3)
    write_step(2, STORED / 100 + 40)
    with pytest.raises(dfcm.InputError, match=r"2\.nc differ in the coordinate 'lat'"):
        dfcm.open_data(tmp_path, feature_dim="time")


def test_datatree_variables_are_named_by_their_paths():
    groups = {"/": xr.Dataset(coords={"x": range(6)})} | {
        name: xr.Dataset({"v": (("y", "x"), values)})
        for name, values in (("a", STORED), ("b/c", -STORED))
    }
    tree = xr.DataTree.from_dict(groups)
    assert dfcm.open_data(tree).features == ["a/v", "b/c/v"]
    assert_array_equal(read_values(tree, variable="b/c/v"), -STORED)
    assert_array_equal(dfcm.open_data(tree["a"]).coords["x"], range(6))


@pytest.mark.parametrize("name", ["labels.zarr", "labels.nc"])
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_pandas_indexes_are_written_as_plain_coordinates(tmp_path, name):
    image = xr.DataArray([STORED], {"band": [1], "y": list("abcd"), "x": range(6)})
    stacked = image.stack(pixel=("y", "x")).T.assign_coords(
        month=("pixel", pd.period_range("2020-01", periods=24, freq="M")),
        interval=("pixel", pd.interval_range(0, 24)),
        category=("pixel", pd.Categorical([1, 2] * 12)),
    )
    model = fit_estimator(stacked, 2)
    model.write(stacked, tmp_path / name)
    written = xr.load_dataset(tmp_path / name, **{"consolidated": False} if "zarr" in name else {})
    assert_array_equal(written["label"], model.labels_)
    for coordinate in ("y", "x", "category"):
        assert written[coordinate].to_numpy().tolist() == stacked[coordinate].to_numpy().tolist()
    assert (written["month"][0], written["interval"][0]) == ("2020-01", "(0, 1]")


@pytest.mark.parametrize("name", ["x", "v"], ids=["index", "data"])
def test_declared_shape_far_above_file_size_raises_input_error(tmp_path, name):
    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        file.createVariable(name, "f8", file.createDimension("x", 2_000_000_000), chunksizes=[99])
    with pytest.raises(dfcm.InputError, match=r"declares the shape \(2000000000,\)"):
        dfcm.open_data(tmp_path / "data.nc")


def test_threads_read_and_write_netcdf_files_concurrently(tmp_path):
    paths = [write_netcdf(tmp_path / f"{index}.nc", STORED + index) for index in range(12)]
    model = fit_estimator(paths[0], 2)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda path: model.write(path, path.with_suffix(".labels.nc")), paths))
    for path in paths:
        assert_array_equal(
            xr.load_dataset(path.with_suffix(".labels.nc"))["label"], model.predict(path)
        )
