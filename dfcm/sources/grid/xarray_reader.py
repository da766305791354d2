"""The reader for xarray objects, which applies the CF and rioxarray conventions."""

import contextlib
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import dask
import numpy as np
import xarray as xr

from dfcm.errors import InputError, format_names, translate_read_errors
from dfcm.sources.file_listing import InputOrigin
from dfcm.sources.grid.coordinates import get_bounds_names
from dfcm.sources.grid.decoding import RANGE_ATTRIBUTES, SCALE_ATTRIBUTES, Decoding, get_scaling
from dfcm.sources.grid.feature_selection import get_band_labels
from dfcm.sources.grid.layers import DecodedArray
from dfcm.sources.grid.netcdf_classic import require_complete_if_classic
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema, GridVariable
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note
from dfcm.storage.location import Location

_MAX_EXACT_NODATA = 1e38  # a larger nodata value may be a rounded limit of float32
# By attribute: the reason why the variables that it names are not features.
_AUXILIARY_ATTRIBUTES = {
    "ancillary_variables": "about other variables",
    "cell_measures": "about other variables",
    "bounds": "cell bounds",
    "climatology": "cell bounds",
}
# xarray moves these attributes to the encoding when it converts values to another dtype.
_DECODING_KEYS = {*SCALE_ATTRIBUTES, "_FillValue", "missing_value", "_Unsigned"}


@dataclass(frozen=True, repr=False)
class _RasterFileMask:
    """A lazy (y, x) array that is 1 where GDAL finds all of `band_numbers` valid."""

    dtype = np.dtype(np.uint8)

    path: str
    band_numbers: list[int]
    pixel_indices: tuple[np.ndarray, ...]  # the selected rows and columns of the file

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.pixel_indices))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        from dfcm.sources.grid.gdal_bands import open_raster, read_valid_mask

        rows, columns = (axis[span] for axis, span in zip(self.pixel_indices, index, strict=True))
        if not (len(rows) and len(columns)):
            return np.empty((len(rows), len(columns)), self.dtype)
        window = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
        with open_raster(self.path) as file:
            is_valid = read_valid_mask(file, self.band_numbers, window).all(axis=0)
        return is_valid[np.ix_(rows - rows.min(), columns - columns.min())].view(self.dtype)


def _find_pixel_indices(array: xr.DataArray, file: Any) -> tuple[np.ndarray, ...] | None:
    """Return the rows and columns of `file` that `array` holds, or None if they are unknown."""
    names = next((n for n in (("xc", "yc"), ("x", "y")) if set(n) <= set(array.coords)), None)
    if names is None:
        is_full_extent = (array.sizes["y"], array.sizes["x"]) == file.shape
        return tuple(map(np.arange, file.shape)) if is_full_extent else None
    column, row = array.isel(x=0), array.isel(y=0)
    _, rows = ~file.transform @ tuple(column[name].to_numpy() for name in names)
    columns, _ = ~file.transform @ tuple(row[name].to_numpy() for name in names)
    pairs = zip((rows, columns), file.shape, strict=True)
    is_inside = all(0 <= indices.min() <= indices.max() < size for indices, size in pairs)
    return (rows.astype(int), columns.astype(int)) if is_inside else None


def _expand_palette(array: xr.DataArray, variable: GridVariable, file: Any) -> GridVariable:
    """rioxarray reads a paletted file's indices. Return their colors, as the file's path gives."""
    from dfcm.sources.grid.gdal_bands import RASTER_DIMS, expand_palette

    indices = variable
    if array.dims == RASTER_DIMS[1:]:  # squeezed
        values, decoding = variable.values, Decoding(array.dtype)
        indices = replace(
            variable,
            values=values[None] if array.chunks else DecodedArray(values, decoding, 1),
            dims=RASTER_DIMS,
            chunk_shape=variable.chunk_shape and (1, *variable.chunk_shape),
        )
    if indices.dims != RASTER_DIMS or (colors := expand_palette(file, indices)) is indices:
        return variable
    coords = variable.coords.drop_vars("band", errors="ignore").assign_coords(band=[1, 2, 3])
    return replace(colors, coords=coords, grid_mapping=variable.grid_mapping, mask=variable.mask)


def _apply_file_metadata(
    array: xr.DataArray, variable: GridVariable, band_numbers: list[int], options: ReadOptions
) -> GridVariable:
    """Apply the masks and band exclusions that rioxarray does not read from the source file."""
    from dfcm.sources.grid import gdal_bands

    with gdal_bands.open_raster(path := array.encoding["source"]) as file:
        gdal_bands.require_complete_file(file)
        excluded = gdal_bands.find_bad_bands(file, band_numbers)
        alpha_band = gdal_bands.find_alpha_band(file)
        if alpha_band in band_numbers and len(band_numbers) > 1:
            excluded[band_numbers.index(alpha_band)] = "marked as alpha"
        is_masked = gdal_bands.has_mask_band(file) or abs(file.nodata or 0) > _MAX_EXACT_NODATA
        pixel_indices = _find_pixel_indices(array, file)
        usable = [n for i, n in enumerate(band_numbers) if i not in excluded and n in file.indexes]
        if is_masked and pixel_indices:
            values = _RasterFileMask(path, usable or [1], pixel_indices)
            variable = replace(
                variable, mask=GridVariable(values, Decoding(values.dtype), ("y", "x"))
            )
            if gdal_bands.has_color_key(file) and "_FillValue" in array.attrs:
                attrs = array.attrs | {"_FillValue": None}
                variable = replace(
                    variable, decoding=Decoding.from_attributes(array.dtype, options, attrs)
                )
        variable = _expand_palette(array, variable, file)
        is_subset = (array.sizes["y"], array.sizes["x"]) != file.shape
    if is_subset and variable.grid_mapping and "gcps" in array[variable.grid_mapping].attrs:
        # rioxarray does not shift ground control points, so they would misplace the outputs.
        coords = variable.coords.drop_vars(variable.grid_mapping)
        variable = replace(variable, coords=coords, grid_mapping=None)
    variable = replace(variable, excluded_features=excluded)
    return variable if array.chunks else gdal_bands.exclude_empty_bands(variable, options)


def _apply_band_scales(
    array: xr.DataArray, variable: GridVariable, band_numbers: list[int], options: ReadOptions
) -> GridVariable:
    """Apply `scales` and `offsets`, which rioxarray sets for all bands of a file if they differ."""
    from dfcm.sources.grid.gdal_bands import RASTER_DIMS, DecodedBands

    attrs = array.attrs
    factors = attrs.get("scales", attrs.get("scale_factor", 1))
    offsets = attrs.get("offsets", attrs.get("add_offset", 0))
    scales = np.array(np.broadcast_arrays(factors, offsets), float)
    if array.dims != RASTER_DIMS or not 0 < max(band_numbers, default=0) <= scales.shape[1]:
        raise InputError(
            "The raster's bands each have a scale or offset of their own, which this array still "
            "lacks. Open it with rioxarray.open_rasterio(path, mask_and_scale=True)."
        )
    decoding = Decoding.from_attributes(
        array.dtype, options, {"_FillValue": attrs.get("_FillValue")}
    )
    values: Any = DecodedBands(variable.values, decoding, scales[:, np.subtract(band_numbers, 1)])
    if dask.is_dask_collection(variable.values):
        factors, offsets = values.scales[:, :, None, None].astype(values.dtype)
        values = variable.values.map_blocks(decoding, dtype=decoding.dtype) * factors + offsets
    return replace(
        variable, values=values, decoding=Decoding.from_attributes(values.dtype, options)
    )


def _apply_raster_metadata(
    array: xr.DataArray, variable: GridVariable, options: ReadOptions
) -> GridVariable:
    """Add the band names, masks and scales of `array` to `variable`, if rioxarray opened it."""
    bands = np.ravel(array.coords["band"]) if "band" in array.coords else np.array([], int)
    band_numbers = bands.tolist() if bands.dtype.kind in "iu" and (bands > 0).all() else []
    names = array.attrs.get("long_name")  # of all the file's bands, whichever are selected
    if isinstance(names, tuple | list) and 0 < max(band_numbers, default=0) <= len(names):
        variable = replace(variable, labels=get_band_labels(names, band_numbers))
    if "rasterio_dtype" not in array.encoding or not find_spec("rasterio"):
        return variable
    has_pixels = {"x", "y"} <= {*array.dims} and array.size
    if has_pixels and os.path.exists(array.encoding.get("source", "")):
        variable = _apply_file_metadata(array, variable, band_numbers, options)
    if array.attrs.keys() & {"scales", "offsets"}:  # arithmetic would have dropped `encoding`
        variable = _apply_band_scales(array, variable, band_numbers, options)
    return variable


@dataclass(frozen=True, repr=False)
class _LazyVariable:
    """A variable that xarray reads from its file on demand. A read error names that file."""

    variable: xr.Variable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.shape

    @property
    def dtype(self) -> np.dtype:
        return self.variable.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with translate_read_errors(self.variable.encoding.get("source", "The file"), RuntimeError):
            return self.variable[index].to_numpy()


def _is_loaded(variable: xr.Variable) -> bool:
    """xarray has no public test for this. Two reads share memory only if `variable` is loaded."""
    corner = (slice(0, 1),) * variable.ndim
    reader = _LazyVariable(variable)
    return not variable.size or np.shares_memory(reader[corner], reader[corner])


def find_auxiliary_variables(attributes: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return {name: reason} for the variables that only describe other variables."""
    return {
        name: reason
        for attrs in attributes
        for key, reason in _AUXILIARY_ATTRIBUTES.items()
        for name in re.sub(r"\S+:", "", str(attrs.get(key, ""))).split()
    }


def find_grid_mapping(attrs: Mapping[str, Any], coord_names: Iterable[Hashable]) -> str | None:
    name = str(attrs.get("grid_mapping") or "spatial_ref").partition(":")[0]
    return name if name in coord_names else None


def decode_coordinates(coords: xr.Dataset) -> xr.Dataset:
    """Apply CF decoding. Times that no calendar defines, such as "months since", stay numbers."""
    decoded = xr.decode_cf(coords, decode_times=False, decode_coords=False)
    for name, coord in coords.variables.items():
        if " since " in str(coord.attrs.get("units")):
            with contextlib.suppress(ValueError, OverflowError):
                times = xr.decode_cf(xr.Dataset(coords={name: coord}), decode_timedelta=False)
                decoded.coords[name] = times[name].variable
    return decoded


def _has_file_values(variable: xr.Variable | xr.DataArray) -> bool:
    """Whether the values are unmodified. Arithmetic keeps `attrs`, but drops `encoding`."""
    encoding = variable.encoding
    stored_dtype = encoding.get("dtype", encoding.get("rasterio_dtype"))
    if stored_dtype is None or variable.dtype.kind not in "iuf":
        return False
    is_decoded = _DECODING_KEYS & encoding.keys() or {"dtype", "rasterio_dtype"} <= encoding.keys()
    return bool(is_decoded) or np.can_cast(stored_dtype, variable.dtype, "equiv")


def _find_stale_attributes(variable: xr.Variable) -> set[str]:
    """Return the attributes that may describe the values from which `variable` was computed."""
    keys = {*RANGE_ATTRIBUTES, *get_scaling(variable.attrs)} & variable.attrs.keys()
    if not _has_file_values(variable):
        return keys | ({"_Unsigned", "scales", "offsets"} & variable.attrs.keys())
    # `copy(data=...)` and in-place operators keep the encoding of decoded values in memory.
    may_be_edited = variable.dtype.kind == "f" and keys.isdisjoint(SCALE_ATTRIBUTES)
    is_stale = keys and may_be_edited and not variable.chunks and _is_loaded(variable)
    return keys if is_stale else set()


def _get_default_fill(variable: xr.Variable) -> dict[str, object]:
    """Return the `_FillValue` that netCDF4 masks in a variable that declares none."""
    declared, source = variable.attrs | variable.encoding, str(variable.encoding.get("source"))
    is_netcdf = "contiguous" in declared or source.endswith((".nc", ".nc4"))
    if not is_netcdf or "_FillValue" in declared or not find_spec("netCDF4"):
        return {}
    from netCDF4 import default_fillvals

    dtype = np.dtype(declared.get("dtype", bool))
    has_default = dtype.kind in "iuf" and dtype.itemsize > 1  # every value of a byte is valid
    return {"_FillValue": default_fillvals.get(dtype.str[1:])} if has_default else {}


def _get_coordinates(dataset: xr.Dataset) -> xr.Dataset:
    """Return the coordinates, the scalars, and each numeric axis's cell bounds as two vectors."""
    variables = dataset.variables
    scalars = [name for name in dataset.data_vars if not variables[name].ndim]
    coords = dataset.set_coords(scalars).coords.to_dataset()
    for dim in dataset.indexes:
        axis = variables[dim]
        bounds = variables.get(str((axis.encoding | axis.attrs).get("bounds")))
        if bounds is not None and axis.dtype.kind in "iuf" and bounds.shape == (axis.size, 2):
            decoded = xr.decode_cf(xr.Dataset({"bounds": bounds}), decode_times=False)["bounds"]
            for name, column in zip(get_bounds_names(dim), decoded.to_numpy().T, strict=True):
                coords.coords[name] = dim, column
    return coords


def describe_data_variables(
    dataset: xr.Dataset, options: ReadOptions, is_raw: bool = False, group: str = "/"
) -> dict[str, GridVariable]:
    """Return the variables by their paths in `group`. `is_raw`: opened by dfcm, undecoded."""
    coords = _get_coordinates(dataset)
    auxiliary = find_auxiliary_variables(v.encoding | v.attrs for v in dataset.variables.values())
    variables = {}
    for name in (name for name in dataset.data_vars if name not in coords):
        array, chunk_shape = dataset.variables[name], None
        if array.chunks is not None or (not is_raw and _is_loaded(array)):
            values = array.data
        else:
            values = _LazyVariable(array)
            if preferred := array.encoding.get("preferred_chunks"):
                chunk_shape = tuple(
                    min(int(np.max(preferred.get(d, n))), n) for d, n in array.sizes.items()
                )
        stale = set() if is_raw else _find_stale_attributes(array)
        attrs = {key: value for key, value in array.attrs.items() if key not in stale}
        array_coords = coords
        if "zarr_conventions" in dataset.attrs | array.attrs:
            from dfcm.sources.grid.zarr_conventions import add_georeference

            array_coords = add_georeference(coords, array.sizes, dataset.attrs, array.attrs)
        variable = GridVariable(
            values,
            Decoding.from_attributes(
                array.dtype, options, attrs | _get_default_fill(array), array.encoding
            ),
            tuple(map(str, array.dims)),
            chunk_shape,
            array_coords,
            find_grid_mapping(array.encoding | array.attrs, array_coords.variables),
            units=str(array.attrs.get("units", "")),
            exclusion_reason=auxiliary.get(str(name), ""),
        )
        if not is_raw:
            variable = _apply_raster_metadata(dataset[name], variable, options)
        variables[f"{group}/{name}".lstrip("/")] = variable
    return variables


def describe_xarray_object(
    data: xr.DataTree | xr.Dataset | xr.DataArray, options: ReadOptions
) -> GridSchema:
    groups: dict[str, xr.Dataset]
    if isinstance(data, xr.DataTree):
        groups = {path.lstrip("."): node.to_dataset() for path, node in data.subtree_with_keys}
    elif isinstance(data, xr.DataArray):
        groups = {"/": data.to_dataset(name="\0")}
    else:
        groups = {"/": data}
    variables, stale = dict[str, GridVariable](), set[str]()
    for group, dataset in groups.items():
        arrays = [dataset.variables[name] for name in dataset.data_vars]
        stale.update(*map(_find_stale_attributes, arrays))
        variables |= describe_data_variables(dataset, options, group=group)
    if isinstance(data, xr.DataArray):
        variables = (
            {UNNAMED_VARIABLE: replace(variables.popitem()[1], exclusion_reason="")}
            if variables
            else {}
        )
    text = (
        f"The values are used as they are, without the attributes {format_names(sorted(stale))}, "
        "which xarray keeps through arithmetic. If they still hold, apply them, or pass the "
        "file's path."
    )
    notes = [Note.from_text(text)] if stale else []
    file = data.encoding.get("source")
    if file and os.path.isfile(file):
        require_complete_if_classic(file, file)
    origin = InputOrigin([Location.from_path(file)]) if file and os.path.exists(file) else None
    return GridSchema(format_name="xarray object", variables=variables, origin=origin, notes=notes)
