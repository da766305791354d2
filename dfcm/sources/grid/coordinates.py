"""Read and compare a grid's coordinates: its CRS and transform, or its voxel geometry."""

import json
from collections.abc import Hashable, Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import pyproj
    import xarray as xr

VOXEL_SPACE = "voxel_space"  # a scalar coordinate, whose attributes hold a NIfTI file's affines
X_AXIS_NAMES = ("x", "lon", "long", "longitude", "rlon", "easting")
METERS_PER_UNIT = {  # by the unit's symbol or name
    unit: length
    for symbols, prefix, length in (
        ("km", "kilo", 1e3),
        ("m", "", 1.0),
        ("cm", "centi", 1e-2),
        ("mm", "milli", 1e-3),
        ("um \u00b5m \u03bcm micron microns", "micro", 1e-6),
        ("nm", "nano", 1e-9),
        ("pm", "pico", 1e-12),
    )
    for unit in (
        *symbols.split(),
        *(prefix + name for name in ("metre", "metres", "meter", "meters")),
    )
} | dict.fromkeys(("angstrom", "\u00e5"), 1e-10)
_GRID_MAPPING_KEYS = {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform", "gcps"}
_RADIANS_PER_UNIT = {
    "rad": 1.0,
    "radian": 1.0,
    "radians": 1.0,
    "microradian": 1e-6,
    "microradians": 1e-6,
}


def get_bounds_names(dim: Hashable) -> tuple[str, str]:
    """Return the names of the two coordinates that hold CF's cell bounds along `dim`."""
    return f"{dim} bounds[0]", f"{dim} bounds[1]"


def get_units(axis: xr.DataArray) -> str:
    return str(axis.attrs.get("units", "")).strip().lower()


def get_crs_unit_factor(axis: xr.DataArray, crs: pyproj.CRS | None) -> float:
    """Return the factor that converts the values of `axis` to the unit of `crs`."""
    if crs is None or not crs.axis_info:
        return 1.0
    units, crs_unit = get_units(axis), crs.axis_info[0].unit_conversion_factor
    if units in _RADIANS_PER_UNIT:  # a geostationary projection is the scan angle times the height
        return (
            _RADIANS_PER_UNIT[units] * crs.to_cf().get("perspective_point_height", 1.0) / crs_unit
        )
    return (
        METERS_PER_UNIT[units] / crs_unit
        if units in METERS_PER_UNIT and not crs.is_geographic
        else 1.0
    )


def find_axis(coords: xr.Dataset, dims: Iterable[str], name: str) -> str | None:
    """Return the dimension whose coordinate is the "latitude" or "longitude" in degrees."""
    for dim in (dim for dim in dims if dim in coords.coords):
        units = get_units(coords[dim])
        if units.startswith("degree") and (direction := units.removeprefix("degree").lstrip("s_ ")):
            if direction[0] == {"latitude": "n", "longitude": "e"}[name]:
                return dim
        elif str(dim).lower() in (name, name[:3], name[:4]) and units in ("", "degree", "degrees"):
            return dim
    return None


def is_x_axis(coords: xr.Dataset, dim: str) -> bool:
    attrs = coords[dim].attrs if dim in coords.coords else {}
    return (
        str(dim).lower() in X_AXIS_NAMES
        or attrs.get("axis") == "X"
        or str(attrs.get("standard_name")).endswith(("_x_coordinate", "longitude"))
        or find_axis(coords, [dim], "longitude") is not None
    )


def get_pixel_transform(coords: xr.Dataset, y: str, x: str) -> list[float]:
    """Return the transform of a grid that has no `x` and `y` indexes, in GDAL's order, or [].

    Slicing invalidates the declared transform. rioxarray gives a rotated raster the 2-d coordinates
    `xc` and `yc`, which are sliced with it.
    """
    transform = (
        [] if "gcps" in get_grid_mapping_attributes(coords) else get_declared_transform(coords)
    )
    if transform and all(
        name in coords and {*coords[name].dims} == {y, x} for name in ("xc", "yc")
    ):
        for start, name in ((0, "xc"), (3, "yc")):
            centers = coords[name].transpose(x, y).to_numpy()
            for index, steps in enumerate(map(np.diff, (centers[:, 0], centers[0])), start + 1):
                if len(steps):
                    transform[index] = steps.mean()
                if not np.allclose(steps, transform[index]):
                    return []
            transform[start] = centers[0, 0] - sum(transform[start + 1 : start + 3]) / 2
    return transform


def create_regular_coordinate(
    dim: str, count: int, step: float, unit: str, start: float = 0.0
) -> xr.Variable:
    import xarray as xr

    return xr.Variable(dim, start + float(step) * np.arange(count), {"units": unit})


def get_grid_mapping_attributes(coords: xr.Dataset | None) -> dict[str, Any]:
    """Return the attributes of the CF grid mapping variable, or {} if there is none."""
    if coords is None:
        return {}
    if (named := coords.variables.get(coords.encoding.get("grid_mapping"))) is not None:
        return dict(named.attrs)
    candidates = (variable.attrs for variable in coords.variables.values())
    return next((dict(attrs) for attrs in candidates if _GRID_MAPPING_KEYS & attrs.keys()), {})


def get_crs(coords: xr.Dataset | None) -> pyproj.CRS | None:
    if not (attributes := get_grid_mapping_attributes(coords)) or not find_spec("pyproj"):
        return None
    import pyproj

    try:
        return pyproj.CRS.from_cf(attributes)
    except pyproj.exceptions.CRSError, KeyError:
        return None


def get_declared_transform(coords: xr.Dataset | None) -> list[float]:
    """Return GDAL's GeoTransform or []. Slicing invalidates it, so prefer x and y coordinates."""
    return [
        float(word)
        for word in str(get_grid_mapping_attributes(coords).get("GeoTransform", "")).split()
    ]


def are_indexes_different(left: pd.Index, right: pd.Index | np.ndarray) -> bool:
    """True if two indexes differ, for numeric ones by more than 1% of the first step."""
    if len(left) != len(right) or len(left) < 2 or {left.dtype.kind, right.dtype.kind} - {*"iuf"}:
        return not left.equals(right)
    return not np.allclose(left, right, rtol=0, atol=0.01 * abs(float(left[1]) - float(left[0])))


def _parse_gcps(geojson: str) -> set[tuple[float, ...]]:
    """Return each ground control point as (row, column, x, y), from rioxarray's `gcps`."""
    return {
        (
            point["properties"]["row"],
            point["properties"]["col"],
            *point["geometry"]["coordinates"][:2],
        )
        for point in json.loads(geojson)["features"]
    }


def find_georeference_mismatch(left: xr.Dataset, right: xr.Dataset) -> str:
    """Name the property in which two georeferences differ, or return "". Ignores the indexes."""
    if get_grid_mapping_attributes(left) and repr(get_grid_mapping_attributes(left)) != repr(
        get_grid_mapping_attributes(right)
    ):
        left_crs, right_crs = get_crs(left), get_crs(right)
        if left_crs and right_crs and not left_crs.equals(right_crs, ignore_axis_order=True):
            return "CRS"
        gcps = [get_grid_mapping_attributes(coords).get("gcps", "") for coords in (left, right)]
        if all(gcps) and _parse_gcps(gcps[0]) != _parse_gcps(gcps[1]):
            return "ground control points"
        first, second = get_declared_transform(left), get_declared_transform(right)
        if first and second and any([first[2], first[4], second[2], second[4]]):  # rotated
            tolerance = np.hypot(first[1], first[4]) * np.array([1e-2, 1e-6, 1e-6] * 2)
            return "transform" if (abs(np.subtract(first, second)) > tolerance).any() else ""
    if VOXEL_SPACE in left.variables and VOXEL_SPACE in right.variables:
        affines = [np.reshape(c[VOXEL_SPACE].attrs["affine"], (4, 4)) for c in (left, right)]
        tolerance = abs(affines[0][:3, :3]).max() * np.array([1e-4, 1e-4, 1e-4, 1e-2])
        return "affine" if (abs(affines[0] - affines[1]) > tolerance).any() else ""
    return ""


def rename_conflicting_coords(
    coords: Any, dims: tuple[str, ...], fields: Sequence[Any]
) -> tuple[Any, tuple[str, ...]]:
    """Return `coords` without bounds, and `dims`. A name that `fields` use is prefixed `input_`."""
    bounds = [name for dim in dims for name in get_bounds_names(dim)]
    coords = coords.drop_vars(bounds, errors="ignore")
    result_names = {name for field in fields for name in (field.name, field.dim)}
    coord_names, renamed = {*coords.coords, *coords.dims}, {}
    for name in {*coord_names, *dims} & result_names:
        renamed[name] = f"input_{name}"
        while renamed[name] in {*coord_names, *dims}:
            renamed[name] = f"input_{renamed[name]}"
    coords = coords.rename({name: renamed[name] for name in coord_names & result_names})
    return coords, tuple(renamed.get(dim, dim) for dim in dims)
