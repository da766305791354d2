"""Seeded NetCDF files: values, missing cells and coordinates match netCDF4 and xarray."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm

CLASSIC_DTYPES = ["i1", "i2", "i4", "f4", "f8"]
ALL_DTYPES = [*CLASSIC_DTYPES, "u1", "u2", "u4", "i8", "u8"]
DTYPES_BY_FORMAT = {
    "NETCDF3_CLASSIC": CLASSIC_DTYPES,
    "NETCDF3_64BIT_OFFSET": CLASSIC_DTYPES,
    "NETCDF3_64BIT_DATA": ALL_DTYPES,
    "NETCDF4_CLASSIC": CLASSIC_DTYPES,
    "NETCDF4": ALL_DTYPES,
}
DIMS = ("time", "lat", "lon")


def generate_attributes(rng, dtype):
    """Return CF attributes whose fill values and limits occur among the stored values."""
    attrs, to_stored = {}, dtype.type
    float_type = np.dtype(rng.choice(["f4", "f8"])).type
    if rng.random() < 0.5:
        attrs["scale_factor"] = float_type(rng.choice([0.01, 0.5, -2]))
    if rng.random() < 0.4:
        attrs["add_offset"] = float_type(273.15)
    if dtype.kind == "i" and rng.random() < 0.3:
        attrs["_Unsigned"] = "true"
    if rng.random() < 0.4:
        attrs["missing_value"] = to_stored(7)
    if rng.random() < 0.4:
        attrs["_FillValue"] = to_stored(9 if dtype.kind == "u" else -1)
    valid_max = to_stored(-2 if "_Unsigned" in attrs else 17)
    ranges = [{"valid_range": np.array([3, valid_max], dtype)}, {"valid_min": to_stored(3)}]
    return attrs | rng.choice([{}, {}, {"valid_max": valid_max}, *ranges])


def write_random_netcdf(path, rng, file_format, dims, coords):
    dtype = np.dtype(rng.choice(DTYPES_BY_FORMAT[file_format]))
    attrs, options = generate_attributes(rng, dtype), {}
    shape = [len(coords[dim]) for dim in dims]
    stored = rng.integers(0 if dtype.kind == "u" else -3, 20, shape).astype(dtype)
    if "_FillValue" not in attrs:
        stored.flat[0] = netCDF4.default_fillvals[dtype.str[1:]]
    if file_format.startswith("NETCDF4") and rng.random() < 0.5:
        options = {"compression": "zlib", "chunksizes": [min(size, 2) for size in shape]}
    fill_value = attrs.pop("_FillValue", rng.choice([None, None, False]))
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        for dim in dims:
            is_unlimited = dim == dims[0] and rng.random() < 0.5
            file.createDimension(dim, None if is_unlimited else len(coords[dim]))
            file.createVariable(dim, "f8", (dim,))[:] = coords[dim]
        file["time"].units = "days since 2020-01-01"
        variable = file.createVariable("v", dtype, dims, fill_value=fill_value, **options)
        variable[:] = stored
        variable.setncatts(attrs)


def read_with_netcdf4(path):
    """Return an array of shape (lat, lon, time), with NaN for the masked values."""
    with netCDF4.Dataset(path) as file:
        order = [file["v"].dimensions.index(dim) for dim in ("lat", "lon", "time")]
        return np.ma.filled(file["v"][:].astype(float), np.nan).transpose(order)


def assert_read_equals(data, expected_values, expected_coords):
    source = dfcm.open_data(data, feature_dim="time")
    values = source.stack.read(tuple(slice(0, size) for size in source.shape))
    values = values.transpose(source.dims.index("lat"), source.dims.index("lon"), 2)
    assert_allclose(values, expected_values, rtol=1e-6, atol=1e-4)
    for dim in ("lat", "lon"):
        assert_array_equal(source.coords[dim], expected_coords[dim])
    assert source.features == list(expected_coords.indexes["time"].astype(str))


def generate_layout(rng):
    coords = {"time": np.arange(3), "lat": rng.choice([-1, 1]) * np.arange(4), "lon": range(5)}
    return rng.choice(list(DTYPES_BY_FORMAT)), rng.permutation(DIMS).tolist(), coords


@pytest.mark.filterwarnings("ignore:variable 'v' has multiple fill values")
@pytest.mark.parametrize("seed", range(60))
def test_file_matches_netcdf4(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data.nc"
    write_random_netcdf(path, rng, *generate_layout(rng))
    expected = read_with_netcdf4(path)
    with xr.open_dataset(path) as decoded, xr.open_dataset(path, mask_and_scale=False) as packed:
        for data in (path, decoded, packed["v"]):
            assert_read_equals(data, expected, decoded.coords)


@pytest.mark.parametrize("seed", range(8))
def test_series_matches_xarray_combine_by_coords(tmp_path, seed):
    rng = np.random.default_rng(seed)
    file_format, dims, coords = generate_layout(rng)
    split_dim, parts = rng.choice(DIMS), []
    for name, steps in zip(rng.permutation(3), np.array_split(coords[split_dim], 3), strict=True):
        path = tmp_path / f"{name}.nc"
        write_random_netcdf(path, rng, file_format, dims, coords | {split_dim: steps})
        with xr.open_dataset(path, drop_variables="v") as dataset:
            parts.append(dataset.assign(v=(("lat", "lon", "time"), read_with_netcdf4(path))).load())
    expected = xr.combine_by_coords(parts)
    assert_read_equals(tmp_path, expected["v"], expected.coords)


@pytest.mark.parametrize("seed", range(12))
def test_truncated_classic_file_raises_input_error(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data.nc"
    with netCDF4.Dataset(path, "w", format=list(DTYPES_BY_FORMAT)[seed % 3]) as file:
        file.history = "x" * rng.integers(1, 2000)
        file.createDimension("y", None if seed % 2 else 3)
        file.createDimension("x", 5)
        for index in range(rng.integers(1, 4)):
            variable = file.createVariable(f"v{index}", rng.choice(["i1", "i2", "i4"]), ("y", "x"))
            variable[:3], variable.flags = 0x55, np.int16([1, 2, 3])
    content = path.read_bytes()
    end = content.rindex(b"\x55") + 1  # only padding follows the last value
    path.write_bytes(content[:end])
    assert dfcm.open_data(path, feature_dim="none").shape == (3, 5)
    path.write_bytes(content[: end - 1])
    with xr.open_dataset(path) as opened, pytest.raises(dfcm.InputError, match=" truncated"):
        dfcm.open_data(opened["v0"], feature_dim="none")
    for size in (end - 1, 40):
        path.write_bytes(content[:size])
        with pytest.raises(dfcm.InputError, match=" truncated"):
            dfcm.open_data(path, feature_dim="none")
