"""The coordinates and CF attributes that the zarr and NetCDF writers share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dfcm.errors import InputError
from dfcm.scoring.scorer import ResultField
from dfcm.sources.grid.coordinates import rename_conflicting_coords
from dfcm.sources.source import RowSource

if TYPE_CHECKING:
    import xarray as xr


class ResultMetadata(NamedTuple):
    coords: xr.Dataset | None
    row_dims: tuple[str, ...]
    attributes: dict[str, str]  # the CF attributes of every result array


def require_no_passthrough(source: RowSource) -> None:
    if source.options.keep and not source.options.inherits_keep:
        raise InputError("A zarr or NetCDF output cannot hold keep= columns. Write a .parquet one.")


def build_result_metadata(source: RowSource, fields: Sequence[ResultField]) -> ResultMetadata:
    if source.coords is None:
        return ResultMetadata(None, source.dims, {})
    (coords, dims), attributes = rename_conflicting_coords(source.coords, source.dims, fields), {}
    coords = _to_plain_arrays(coords.drop_encoding().compute())
    if auxiliary_names := [str(name) for name in coords.coords if name not in dims]:
        attributes["coordinates"] = " ".join(auxiliary_names)
    if grid_mapping := source.coords.encoding.get("grid_mapping"):
        attributes["grid_mapping"] = grid_mapping
    return ResultMetadata(coords, dims, attributes)


def _to_plain_arrays(coords: xr.Dataset) -> xr.Dataset:
    """Replace a MultiIndex by its levels, and pandas extension dtypes by storable ones."""
    indexes = coords.indexes
    coords = coords.reset_index([d for d in coords.dims if d in indexes and indexes[d].nlevels > 1])
    for name, coordinate in coords.variables.items():
        values = coordinate.to_numpy()
        # xarray encodes str objects, and cftime's dates, which have a calendar.
        if values.dtype == object and not all(
            isinstance(value, str) or hasattr(value, "calendar") for value in values.flat
        ):
            values = np.vectorize(str, [object])(values)
        if values.dtype == object or not isinstance(coordinate.dtype, np.dtype):
            coords = coords.assign_coords({name: (coordinate.dims, values, coordinate.attrs)})
    return coords
