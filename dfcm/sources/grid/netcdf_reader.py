"""The reader for NetCDF files, which concatenates a variable that is split over several files."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import xarray as xr

from dfcm.errors import InputError, format_names, translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.grid.coordinates import are_indexes_different, find_georeference_mismatch
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.layers import ConcatenatedArray, DecodedArray
from dfcm.sources.grid.netcdf_classic import require_complete_if_classic
from dfcm.sources.grid.schema import GridSchema, GridVariable
from dfcm.sources.grid.xarray_reader import decode_coordinates, describe_data_variables
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file

# The maximum ratio of a variable's declared size to its file's size. HDF5 stores no unwritten
# chunk, so data can exceed deflate's ratio. An index is written in full, and is read into memory.
_MAX_DATA_RATIO, _MAX_INDEX_RATIO = 100_000, 1032


class _Fragment(NamedTuple):
    """A variable as one file holds it, or a concatenation of such fragments."""

    file: Location  # the first, if concatenated
    variable: GridVariable

    @property
    def dims(self) -> tuple[str, ...]:
        return self.variable.dims or ()

    @property
    def coords(self) -> xr.Dataset:
        return self.variable.coords


class _DuplicateVariableError(InputError):
    """Two files hold a variable at the same coordinates."""


def _reject_pair(a: _Fragment, b: _Fragment, problem: str, error: type = InputError) -> NoReturn:
    raise error(f"{a.file} and {b.file} {problem}. Name files that fit together.")


def _differ_along(a: _Fragment, b: _Fragment, dim: str) -> bool:
    """Compare the indexes of `dim`, or its lengths if an index is absent."""
    index_a, index_b = a.coords.indexes.get(dim), b.coords.indexes.get(dim)
    if index_a is None or index_b is None:
        return a.variable.shape[a.dims.index(dim)] != b.variable.shape[b.dims.index(dim)]
    return are_indexes_different(index_a, index_b)


def _require_aligned(a: _Fragment, b: _Fragment, concat_dim: str | None = None) -> None:
    """Require equal georeferences and coordinates, except along `concat_dim`."""
    if problem := find_georeference_mismatch(a.coords, b.coords):
        _reject_pair(a, b, f"differ in {problem}")
    for dim in a.dims:
        if dim != concat_dim and _differ_along(a, b, dim):
            _reject_pair(a, b, f"are not aligned along {dim!r}")
    if a.file == b.file:
        return
    for name, coord_a in a.coords.variables.items():  # such as a curvilinear grid's latitudes
        coord_b = b.coords.variables.get(name)
        if coord_b is None or not coord_a.ndim or {name, concat_dim} & {*coord_a.dims}:
            continue
        if dict(coord_a.sizes) != dict(coord_b.sizes):
            is_equal = False
        elif coord_a.dtype.kind == coord_b.dtype.kind == "f":
            is_equal = np.allclose(coord_a, coord_b.transpose(*coord_a.dims), 1e-6, equal_nan=True)
        else:
            is_equal = coord_a.broadcast_equals(coord_b)
        if not is_equal:
            _reject_pair(a, b, f"differ in the coordinate {name!r}")


def _rank_as_time(name: str, scalar: xr.Variable) -> int:
    """Return 2 for the time coordinate, 1 for another date, and 0 for any other scalar."""
    attrs = scalar.attrs
    if "time" in (name.lower(), attrs.get("standard_name")) or attrs.get("axis") == "T":
        return 2
    return int(scalar.dtype.kind == "M" or " since " in str((scalar.encoding | attrs).get("units")))


def _find_varying_scalars(fragments: list[_Fragment]) -> set[str]:
    """Return the names of the scalar coordinates that all `fragments` have, with unequal values."""
    names = set()
    for name, first in fragments[0].coords.variables.items():
        scalars = [fragment.coords.variables.get(name) for fragment in fragments]
        if (
            all(scalar is not None and not scalar.ndim for scalar in scalars)
            and "grid_mapping_name" not in first.attrs
            and not all(map(first.equals, scalars))
        ):
            names.add(str(name))
    return names


def _prepend_dim(variable: GridVariable, dim: str) -> GridVariable:
    """Turn the scalar coordinate `dim` into a first dimension of length 1."""
    values = DecodedArray(variable.values, variable.decoding, new_axis_count=1)
    return replace(
        variable,
        values=values,
        decoding=Decoding(values.dtype),
        dims=(dim, *(variable.dims or ())),
        chunk_shape=variable.chunk_shape and (1, *variable.chunk_shape),
        coords=variable.coords.expand_dims(dim),
    )


def _expand_scalars(fragments: list[_Fragment]) -> list[_Fragment]:
    """Make dimensions of the scalars that distinguish fragments with equal indexes, time first."""
    groups = defaultdict(list)
    for fragment in fragments:
        key = tuple(tuple(fragment.coords.indexes.get(dim, ())) for dim in fragment.dims)
        groups[key].append(fragment)
    varying = set[str]().union(*map(_find_varying_scalars, groups.values()))
    ranks = {
        name: _rank_as_time(name, fragments[0].coords.variables[name])
        for name in sorted(varying & _find_varying_scalars(fragments))
    }
    if not ranks:
        return fragments
    dims = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    if len(dims) > 1:
        raise InputError(
            f"{fragments[0].file} and the other files could be joined along any of "
            f"{format_names(dims)}. Join them with xarray.open_mfdataset and its concat_dim=, and "
            "pass the result."
        )
    return _expand_scalars([_Fragment(file, _prepend_dim(v, dims[0])) for file, v in fragments])


def _concatenate_along(name: str, fragments: list[_Fragment], dims: Sequence[str]) -> _Fragment:
    """Concatenate the fragments of the variable `name` recursively, along each of `dims`."""
    if len(fragments) == 1:
        return fragments[0]
    if not dims:
        _require_aligned(fragments[0], fragments[1])
        problem = f"both hold {name!r} at the same coordinates"
        _reject_pair(fragments[0], fragments[1], problem, _DuplicateVariableError)
    dim, groups = dims[0], defaultdict(list)
    if not any(_differ_along(fragments[0], fragment, dim) for fragment in fragments):
        return _concatenate_along(name, fragments, dims[1:])
    for fragment in fragments:
        groups[tuple(fragment.coords.indexes[dim])].append(fragment)
    slabs = [_concatenate_along(name, group, dims[1:]) for index, group in groups.items() if index]
    is_descending = any(len(index) > 1 and index[0] > index[-1] for index in groups)
    try:
        slabs.sort(key=lambda slab: slab.coords.indexes[dim][0], reverse=is_descending)
    except TypeError:
        _reject_pair(slabs[0], slabs[-1], f"count {dim!r} in different ways")
    for a, b in itertools.pairwise(slabs):
        _require_aligned(a, b, concat_dim=dim)
        index_a, index_b = a.coords.indexes[dim], b.coords.indexes[dim]
        if index_a.min() <= index_b.max() if is_descending else index_a.max() >= index_b.min():
            _reject_pair(a, b, f"overlap, or are not aligned, along {dim!r}")
        if len({slab.coords[dim].attrs.get("units") for slab in (a, b)}) > 1:
            _reject_pair(a, b, f"count {dim!r} in different units")
    arrays = [DecodedArray(slab.variable.values, slab.variable.decoding) for slab in slabs]
    values = ConcatenatedArray(arrays, slabs[0].dims.index(dim))
    common_names = set.intersection(*(set(slab.coords.variables) for slab in slabs))
    common_names -= _find_varying_scalars(slabs)
    datasets = [s.coords.drop_vars(s.coords.variables.keys() - common_names) for s in slabs]
    coords = xr.concat(datasets, dim, "minimal", "minimal", compat="override", join="override")
    variable = replace(slabs[0].variable, values=values, decoding=Decoding(values.dtype))
    return _Fragment(slabs[0].file, replace(variable, coords=coords))


def _assemble_variable(name: str, fragments: list[_Fragment]) -> _Fragment:
    first = fragments[0]
    for other in fragments:
        if other.dims != first.dims:
            _reject_pair(first, other, f"give {name!r} different dimensions")
        units, other_units = first.variable.units, other.variable.units
        if units != other_units and " since " not in units:  # time bounds have the file's epoch
            problem = f"give {name!r} different units, {units!r} and {other_units!r}"
            _reject_pair(first, other, problem)
    fragments = _expand_scalars(fragments)
    indexed_dims = [d for d in fragments[0].dims if all(d in f.coords.indexes for f in fragments)]
    return _concatenate_along(name, fragments, indexed_dims)


def _drop_unrelated_coords(variable: GridVariable) -> GridVariable:
    dims, coords = set(variable.dims or ()), variable.coords
    unrelated = [name for name, coord in coords.variables.items() if not set(coord.dims) <= dims]
    return replace(variable, coords=coords.drop_vars(unrelated))


def _merge_files(
    files: Mapping[Location, Mapping[str, GridVariable]], requested: Sequence[str] | None
) -> tuple[dict[str, GridVariable], list[Note]]:
    """Assemble the `requested` variables, or by default all that no two files duplicate."""
    fragments = defaultdict(list)
    for file, variables in files.items():
        for name, variable in variables.items():
            fragments[name].append(_Fragment(file, _drop_unrelated_coords(variable)))
    assembled, duplicates = dict[str, _Fragment](), dict[str, InputError]()
    for name in [name for name in requested or () if name in fragments] or fragments:
        try:
            assembled[name] = _assemble_variable(name, fragments[name])
        except _DuplicateVariableError as error:  # for example, a land mask or cell bounds
            if requested:
                raise
            duplicates[name] = error
    features = [
        fragment for fragment in assembled.values() if not fragment.variable.exclusion_reason
    ]
    if duplicates and not features:
        raise next(iter(duplicates.values()))
    for a, b in itertools.combinations(features, 2):
        if set(a.dims) == set(b.dims):
            _require_aligned(a, b)
    notes = Note.from_names("left out", duplicates, "repeated in several files")
    return {name: fragment.variable for name, fragment in assembled.items()}, notes


def _open_groups(path: str) -> dict[str, xr.Dataset]:
    """Open without decoding. Raise ValueError if the file is too small for what it declares."""
    file_size = os.path.getsize(path)
    undecoded = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False}
    groups = xr.open_groups(
        path, engine="netcdf4", cache=False, create_default_indexes=False, **undecoded
    )
    for group in groups.values():
        for name, variable in group.variables.items():
            max_ratio = _MAX_INDEX_RATIO if name in group.dims else _MAX_DATA_RATIO
            if variable.nbytes > max_ratio * file_size:
                raise ValueError(
                    f"{name!r} declares the shape {variable.shape}, which is more than "
                    f"{max_ratio:,} times the file's {file_size:,} bytes"
                )
    return {
        name: group.assign_coords({dim: group.variables[dim] for dim in group.dims if dim in group})
        for name, group in groups.items()
    }


def _describe_file(
    file: Location, local_path: str, options: ReadOptions
) -> dict[str, GridVariable]:
    """Return the variables of all groups by their paths. Groups inherit the root's coordinates."""
    require_complete_if_classic(local_path, file)
    with translate_read_errors(file, ValueError, RuntimeError):
        groups = _open_groups(local_path)
    variables, root_coords = dict[str, GridVariable](), groups["/"].coords
    for path, group in groups.items():
        inherited = {n: c for n, c in root_coords.items() if c.sizes.items() <= group.sizes.items()}
        coords = group.assign_coords(inherited | dict(group.coords)).coords.to_dataset()
        decoded = group.assign_coords(decode_coordinates(coords).coords)
        variables |= describe_data_variables(decoded, options, is_raw=True, group=path)
    return variables


def describe_files(files: list[DataFile], inputs: InputFiles, options: ReadOptions) -> GridSchema:
    copies = {file.location: ensure_local_file(file.location) for file in files}
    by_file = {file: _describe_file(file, copy.path, options) for file, copy in copies.items()}
    first = files[0].location
    variables, notes = by_file[first], list[Note]()
    if len(files) > 1:
        variables, notes = _merge_files(by_file, options.variable)
    return GridSchema(
        format_name="netcdf file", variables=variables, notes=notes, stored_at=copies[first]
    )
