"""The reader for zarr arrays and groups, with their declared coordinates and missing values."""

import itertools
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore, ZipStore

from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.errors import InputError, require_library, translate_read_errors
from dfcm.sources.file_listing import ZARR_MARKERS, InputFiles
from dfcm.sources.grid import zarr_chunks
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema, GridVariable
from dfcm.sources.grid.zarr_conventions import (
    add_georeference,
    add_ome_metadata,
    get_cf_fill_value,
    get_dim_names,
    get_ome_level_paths,
    get_ome_series_paths,
    has_sentinel_fill,
)
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import SourceSchema
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file

type _Node = zarr.Array | zarr.Group

# Matches the start of the names of the dask layers that leave stored values unchanged.
_VALUE_PRESERVING_LAYER = "original|from-zarr|array|open_dataset|getitem|transpose|rechunk"


def open_zarr_store(location: Location, read_only: bool) -> LocalStore | FsspecStore:
    if location.is_local:
        return LocalStore(location.path, read_only=read_only)
    return FsspecStore.from_mapper(location.fs.get_mapper(location.path), read_only=read_only)


def _read_attributes(array: zarr.Array, is_coordinate: bool = False) -> dict[str, Any]:
    attrs = {**array.attrs, "_FillValue": get_cf_fill_value(array), "_ARRAY_DIMENSIONS": None}
    if attrs["_FillValue"] is None and has_sentinel_fill(array) and not is_coordinate:
        attrs["_FillValue"] = array.fill_value
    return {key: value for key, value in attrs.items() if value is not None}


def _is_fill_missing(array: zarr.Array, decoding: Decoding) -> bool:
    """Whether an absent chunk decodes to missing values, and so cannot be mistaken for data."""
    if array.dtype.kind not in "biuf":
        return False
    return bool(np.isnan(decoding(np.full(1, array.fill_value or 0, array.dtype))[0]))


def _describe_array(
    array: zarr.Array, name: str, options: ReadOptions, attrs: Mapping[str, Any]
) -> GridVariable:
    zarr_chunks.check_declared_size(array, name)
    decoding = Decoding.from_attributes(array.dtype, options, attrs)
    allow_absent = options.absent_chunks == "fill" or _is_fill_missing(array, decoding)
    values = zarr_chunks.CheckedArray(array, name, allow_absent)
    return GridVariable(values, decoding, get_dim_names(array), zarr_chunks.get_chunk_shape(array))


def _apply_cf_conventions(
    group: zarr.Group, arrays: dict[str, zarr.Array], variables: dict[str, GridVariable]
) -> dict[str, GridVariable]:
    """Return the variables that are not coordinates, each with the group's coordinates."""
    import xarray as xr

    from dfcm.sources.grid import xarray_reader

    attributes = [dict(node.attrs) for node in (group, *arrays.values())]
    declared = {name for attrs in attributes for name in str(attrs.get("coordinates", "")).split()}
    raw_coords = {
        name: _read_coordinate(array)
        for name, array in arrays.items()
        if (dims := get_dim_names(array)) == (name,)
        or not array.ndim
        or (dims and name in declared)
    }
    coords = xarray_reader.decode_coordinates(xr.Dataset(coords=raw_coords))
    auxiliary = xarray_reader.find_auxiliary_variables(attributes)
    described = {}
    for name in (name for name in variables if name not in raw_coords):
        array, array_coords = arrays[name], coords
        if dims := get_dim_names(array):
            sizes = dict(zip(dims, array.shape, strict=True))
            array_coords = add_georeference(coords, sizes, group.attrs, array.attrs)
        described[name] = replace(
            variables[name],
            coords=array_coords,
            grid_mapping=xarray_reader.find_grid_mapping(array.attrs, array_coords.variables),
            exclusion_reason=auxiliary.get(name, ""),
        )
    return described


def _read_coordinate(array: zarr.Array) -> tuple[Any, ...]:
    """Return (dims, values, attrs). Values of two or more dimensions stay lazy."""
    import dask.array

    chunk_shape = zarr_chunks.get_chunk_shape(array)
    values = array[...] if array.ndim < 2 else dask.array.from_array(array, chunk_shape)
    return get_dim_names(array) or (), values, _read_attributes(array, is_coordinate=True)


def _describe_members(
    group: zarr.Group, name: str, options: ReadOptions
) -> tuple[dict[str, GridVariable], list[str]]:
    """Return the variables of `group`, and the names of its subgroups."""
    if paths := get_ome_level_paths(group):  # needs no listing, and has no nodata value
        levels = {path: group.get(path) for path in paths}
        if not isinstance(levels[paths[0]], zarr.Array):
            raise InputError(f"{name} lacks its full-resolution level {paths[0]!r}. Restore it.")
        variables = {
            path: _describe_array(level, f"{name}/{path}", options, {})
            for path, level in levels.items()
            if isinstance(level, zarr.Array)
        }
        return add_ome_metadata(group, variables), []
    if paths := get_ome_series_paths(group):  # several images are not the features of one
        return {
            f"{path}/{key}": replace(level, exclusion_reason="one of several images")
            if paths[1:]
            else level
            for path in paths
            for key, level in _describe_subgroup(group, path, name, options).items()
        }, []
    with suppress_warnings(UserWarning):  # about stray files
        members = dict(sorted(group.members()))
    arrays = {key: member for key, member in members.items() if isinstance(member, zarr.Array)}
    variables = {
        key: _describe_array(array, f"{name}/{key}", options, _read_attributes(array))
        for key, array in arrays.items()
    }
    if any(map(get_dim_names, arrays.values())):
        variables = _apply_cf_conventions(group, arrays, variables)
    return variables, [f"{key}/" for key in members if key not in arrays]


def _describe_subgroup(
    group: zarr.Group, path: str, name: str, options: ReadOptions
) -> dict[str, GridVariable]:
    """Return the variables of the subgroup at `path` by relative path; {} if there is none."""
    if not isinstance(subgroup := group.get(path), zarr.Group):
        return {}
    return _describe_members(subgroup, f"{name}/{path}", options)[0]


def _describe_single_array(
    array: zarr.Array, location: Location | None, name: str, options: ReadOptions
) -> GridVariable:
    """Describe `array`, with the coordinates and dimensions from any enclosing group."""
    variable = _describe_array(array, name, options, _read_attributes(array))
    if get_dim_names(array) and "zarr_conventions" in array.attrs:
        import xarray as xr

        sizes = dict(zip(variable.dims or (), array.shape, strict=True))
        variable = replace(variable, coords=add_georeference(xr.Dataset(), sizes, array.attrs))
    key = ""
    while location and location.parent != location and _is_zarr_node(location.parent):
        key, location = f"{location.name}/{key}".removesuffix("/"), location.parent
        group = _open_node(location)
        if not isinstance(group, zarr.Group):
            break
        if key in get_ome_level_paths(group):
            level = _describe_array(array, name, options, {})
            return replace(add_ome_metadata(group, {key: level})[key], exclusion_reason="")
        if "/" not in key:
            member = _describe_members(group, repr(location), options)[0].get(key, variable)
            variable = replace(member, values=variable.values, exclusion_reason="")
    return variable


def _is_zarr_node(location: Location) -> bool:
    return any((location / marker).exists() for marker in ZARR_MARKERS)


def _is_anndata(group: zarr.Group) -> bool:
    if "encoding-type" in group.attrs:
        return group.attrs["encoding-type"] == "anndata"
    return not group.attrs and all(key in group for key in ("obs", "var", "X"))  # anndata < 0.8


def _create_schema(
    node: _Node, location: Location | None, inputs: InputFiles | None, options: ReadOptions
) -> SourceSchema:
    name = "the zarr array" if location is None else repr(location)
    schema_fields: dict[str, Any] = {
        "is_local": not isinstance(node.store, LocalStore | FsspecStore),
        "inputs": inputs,
        "stored_at": None if location is None or location.is_web else location,
    }
    if isinstance(node, zarr.Array):
        variable = _describe_single_array(node, location, name, options)
        return GridSchema(
            format_name="zarr array", variables={UNNAMED_VARIABLE: variable}, **schema_fields
        )
    if _is_anndata(node):
        require_library("anndata", "anndata", f"Reading {name}")
        from dfcm.sources.matrix.anndata_reader import describe_anndata_group

        schema = describe_anndata_group(node, name, inputs, options)
        return replace(schema, format_name="zarr store of AnnData", **schema_fields)
    variables, groups = _describe_members(node, name, options)
    for path in set(options.variable or options.nested_variables) - variables.keys():
        # Shortest prefix first: an OME-Zarr level may lie several groups below its image.
        for prefix in itertools.accumulate(path.split("/")[:-1], "{}/{}".format):
            if path not in variables:
                members = _describe_subgroup(node, prefix, name, options)
                variables |= {f"{prefix}/{key}": variable for key, variable in members.items()}
    return GridSchema(
        format_name="zarr store", variables=variables, groups=(*groups,), **schema_fields
    )


def _open_node(location: Location) -> _Node:
    if location.name.lower().endswith(".zip"):
        store = ZipStore(ensure_local_file(location).path, mode="r")
    else:
        store = open_zarr_store(location, read_only=True)
    node = zarr.open(store, mode="r")
    # Consolidated metadata may be stale, so use it only if the store cannot be listed.
    if isinstance(node, zarr.Group) and not location.is_web:
        return zarr.open_group(store, mode="r", use_consolidated=False)
    return node


def describe_zarr_store(
    location: Location, inputs: InputFiles, options: ReadOptions
) -> SourceSchema:
    with translate_read_errors(location, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        try:
            return _create_schema(_open_node(location), location, inputs, options)
        except ValueError as error:
            if "array.rectilinear_chunks" not in str(error):
                raise
            raise InputError(
                f"{location} has a rectilinear chunk grid, which zarr reads only on request. Set "
                "the environment variable ZARR_ARRAY__RECTILINEAR_CHUNKS=True."
            ) from None


def describe_zarr_node(node: _Node, options: ReadOptions) -> SourceSchema:
    """Describe an open array or group from the metadata that it holds, without reopening it."""
    if not isinstance(node.store, LocalStore):
        return _create_schema(node, None, None, options)
    location = Location.from_path(node.store.root / node.path)
    return _create_schema(node, location, InputFiles.from_locations([location]), options)


def _add_chunk_checks(variable: GridVariable, options: ReadOptions) -> GridVariable:
    """If `variable` reads zarr lazily, add the chunk checks and mask a sentinel fill value."""
    values, decoding = variable.values, variable.decoding
    if not (finder := zarr_chunks.ZarrNodeFinder(values)).nodes:
        return variable
    layers = getattr(getattr(values, "dask", None), "layers", ())
    array, *others = finder.nodes
    # After arithmetic, a value that equals the fill value may be a valid one.
    is_fill_missing = bool(
        all(re.match(_VALUE_PRESERVING_LAYER, str(name)) for name in layers)
        and not others
        and getattr(array, "dtype", None) == values.dtype
        and has_sentinel_fill(array)
        and array.fill_value == array.fill_value  # not NaN
    )
    if is_fill_missing:
        dtype = np.result_type(decoding.dtype, np.float32)
        fill_values = (*decoding.fill_values, array.fill_value)
        decoding = replace(decoding, dtype=dtype, fill_values=fill_values)
    values = finder.copy_with_checks(is_fill_missing or options.absent_chunks == "fill")
    return replace(variable, values=values, decoding=decoding)


def add_zarr_chunk_checks(schema: GridSchema, options: ReadOptions) -> GridSchema:
    """Treat the absent chunks and fill values of lazy variables as in a store opened by path."""
    variables = {name: _add_chunk_checks(v, options) for name, v in schema.variables.items()}
    return replace(schema, variables=variables)
