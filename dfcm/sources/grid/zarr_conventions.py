"""Metadata conventions of zarr stores: CF fill values, `proj:` and `spatial:`, and OME-Zarr."""

import base64
import contextlib
import struct
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr

from dfcm.sources.grid.coordinates import create_regular_coordinate
from dfcm.sources.grid.schema import GridVariable

if TYPE_CHECKING:
    import xarray as xr


def get_dim_names(array: zarr.Array) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(dims) if dims and all(dims) else None


def has_sentinel_fill(array: zarr.Array) -> bool:
    """Whether the fill value marks missing cells. 0 and 1 do not: `zeros` and `ones` set them."""
    return array.dtype.kind in "iuf" and array.fill_value not in (None, 0, 1)


def _parse_fill_attribute(text: str) -> float | None:
    """Parse a decimal number or xarray's base64 form of a float. Return None for other text."""
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError, struct.error):
        return struct.unpack("<d", base64.b64decode(text, validate=True))[0]
    return None


def get_cf_fill_value(array: zarr.Array) -> Any:
    """Return CF's `_FillValue`, or None. In format 2, xarray stores it as zarr's fill value."""
    if array.dtype.kind not in "biuf":
        return None
    if (fill := array.attrs.get("_FillValue")) is not None:
        return _parse_fill_attribute(fill) if isinstance(fill, str) else fill
    return array.fill_value if array.metadata.zarr_format == 2 and get_dim_names(array) else None


def add_georeference(
    coords: xr.Dataset, sizes: Mapping[Any, int], *attributes: Mapping[str, Any]
) -> xr.Dataset:
    """Add the declared CRS and transform. `attributes` are the group's, then the array's."""
    attrs, conventions = dict[str, Any](), list[Any]()
    for node_attrs in attributes:
        if any(str(key).startswith("proj:") for key in node_attrs):  # overrides all inherited ones
            attrs = {key: value for key, value in attrs.items() if not str(key).startswith("proj:")}
        conventions += node_attrs.get("zarr_conventions", ())
        attrs |= {**node_attrs, "zarr_conventions": conventions}
    if not conventions or "spatial_ref" in coords or not find_spec("rioxarray"):
        return coords
    import xarray as xr
    from rioxarray.enum import Convention
    from rioxarray.rioxarray import affine_to_coords

    template = xr.DataArray(np.broadcast_to(0, [*sizes.values()]), dims=[*sizes], attrs=attrs)
    if crs := template.rio.crs:
        coords = coords.rio.write_crs(crs, convention=Convention.CF)
    y_dim, x_dim = list(attrs.get("spatial:dimensions") or ("y", "x"))[-2:]
    shape = [sizes.get(y_dim), sizes.get(x_dim)]
    # xarray keeps attributes through slicing, which makes the transform stale.
    is_current = all(shape) and list(attrs.get("spatial:shape", shape)) == shape
    if "spatial:transform" in attrs and is_current and x_dim not in coords:
        transform = template.rio.transform()
        coords = coords.rio.write_transform(transform, convention=Convention.CF)
        if not (transform.b or transform.d):
            axes = affine_to_coords(transform, sizes[x_dim], sizes[y_dim], x_dim=x_dim, y_dim=y_dim)
            coords = coords.assign_coords(axes)
    return coords


def _get_ome_attributes(group: zarr.Group) -> Any:
    return group.attrs.get("ome", group.attrs)  # nested since OME-Zarr 0.5


def get_ome_level_paths(group: zarr.Group) -> list[str]:
    """Return the paths of an OME-Zarr image's levels, finest first; [] for any other group."""
    images = _get_ome_attributes(group).get("multiscales")
    has_levels = isinstance(images, list) and images and "datasets" in images[0]
    return [level["path"] for level in images[0]["datasets"]] if has_levels else []


def get_ome_series_paths(group: zarr.Group) -> list[str]:
    """Return the paths of the images in a bioformats2raw container; [] for any other group."""
    if "bioformats2raw.layout" not in _get_ome_attributes(group):
        return []
    metadata = group.get("OME")
    if isinstance(metadata, zarr.Group) and "series" in _get_ome_attributes(metadata):
        return list(_get_ome_attributes(metadata)["series"])
    paths = list[str]()
    while str(len(paths)) in group:
        paths.append(str(len(paths)))
    return paths


def _compute_ome_coords(
    axes: list[Any], variable: GridVariable, *entries: Mapping[str, Any]
) -> Any:
    """Compose the transformations of `entries`, for each spatial axis that has a unit."""
    import xarray as xr

    steps, starts = np.ones(len(axes)), np.zeros(len(axes))
    for transform in (t for entry in entries for t in entry.get("coordinateTransformations", ())):
        steps *= transform.get("scale", 1)
        starts = starts * transform.get("scale", 1) + transform.get("translation", 0)
    coords = {
        axis["name"]: create_regular_coordinate(axis["name"], count, step, axis["unit"], start)
        for axis, count, step, start in zip(axes, variable.shape, steps, starts, strict=True)
        if axis.get("type") == "space" and "unit" in axis
    }
    return xr.Dataset(coords=coords) if coords else variable.coords


def add_ome_metadata(
    group: zarr.Group, variables: dict[str, GridVariable]
) -> dict[str, GridVariable]:
    """Add an OME-Zarr image's axes, channel names and coordinates to its levels, by path."""
    attrs = _get_ome_attributes(group)
    image = attrs["multiscales"][0]
    axes = [{"name": a} if isinstance(a, str) else a for a in image.get("axes", "tczyx")]
    dims = tuple(axis["name"] for axis in axes)
    roles = {a["name"]: a["type"] for a in axes if a.get("type") in ("space", "channel")}
    channels = [channel.get("label") for channel in attrs.get("omero", {}).get("channels", ())]
    labels = {d: channels for d in dims if roles.get(d) == "channel" and all(channels or [None])}
    return variables | {
        path: replace(
            variables[path],
            coords=_compute_ome_coords(axes, variables[path], level, image),
            dims=dims,
            roles=roles,
            labels=labels,
            exclusion_reason="lower resolution" if index else "",
        )
        for index, level in enumerate(image["datasets"])
        if (path := level["path"]) in variables and len(variables[path].shape) == len(dims)
    }
