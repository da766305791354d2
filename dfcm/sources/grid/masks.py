"""Align masks with a grid's rows, and report how many rows they exclude."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np

from dfcm.errors import InputError
from dfcm.sources.grid.coordinates import (
    are_indexes_different,
    find_axis,
    find_georeference_mismatch,
    get_crs,
    get_crs_unit_factor,
    is_x_axis,
)
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.layers import Layer, is_loadable
from dfcm.sources.grid.schema import GridSchema, GridVariable, Mask, MaskRule
from dfcm.sources.regions import Region, get_regular_chunks, iter_regions, plan_tiles

if TYPE_CHECKING:
    import xarray as xr

    from dfcm.sources.grid.warping import PixelGrid

_FLAG_DTYPE = np.dtype(np.uint8)  # GDAL has no bool
_SCAN_TILE_SIZE = 2048  # pixels along each side of the tiles that `check_mask` reads


class _MapGrid(NamedTuple):
    grid: PixelGrid
    dims: tuple[str, ...]  # (y, x)


class RowGrid(NamedTuple):
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coords: xr.Dataset | None

    def find_map_grid(self) -> _MapGrid | None:
        """Return the georeference, if the last two dimensions are evenly spaced and have a CRS."""
        if self.coords is None or len(self.dims) < 2 or not find_spec("rioxarray"):
            return None
        from rasterio import CRS

        from dfcm.sources.grid.warping import PixelGrid

        order = -1 if is_x_axis(self.coords, self.dims[-2]) else 1
        dims, shape = self.dims[-2:][::order], self.shape[-2:][::order]
        axes = [self.coords[dim] for dim in dims if dim in self.coords.indexes]
        if any(
            axis.dtype.kind not in "iuf"
            or are_indexes_different(
                axis.to_index(), np.linspace(axis.data[0], axis.data[-1], axis.size)
            )
            for axis in axes
        ):
            return None
        crs, transform, _ = PixelGrid.from_coords(self.coords, dims, shape)
        if not crs and find_axis(self.coords, dims, "longitude"):
            crs = CRS.from_epsg(4326)
        if not crs or transform.is_identity:
            return None
        factor = get_crs_unit_factor(axes[0], get_crs(self.coords)) if axes else 1
        return _MapGrid(PixelGrid(crs, transform.scale(factor) @ transform, shape), dims)

    def create_layer(self, flags: Any, dims: Sequence[str]) -> Layer:
        axes = tuple(dims.index(dim) if dim in dims else None for dim in self.dims)
        return Layer(flags, Decoding(_FLAG_DTYPE), axes)


@dataclass(frozen=True, repr=False)
class _FlagArray:
    """1 where `rule` includes a row. The leading axes, such as a single band, are reduced."""

    dtype = _FLAG_DTYPE

    array: Any
    decoding: Decoding
    rule: MaskRule
    leading_count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[self.leading_count :])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Region) -> np.ndarray:
        bands = [slice(self.rule.band_count)] * self.leading_count
        return self.compute_flags(np.asanyarray(self.array[*bands, *index]))

    def compute_flags(self, stored: np.ndarray) -> np.ndarray:
        is_included = self.rule.find_included(self.decoding(stored))
        return is_included.all(axis=tuple(range(self.leading_count))).view(self.dtype)

    def to_dask(self) -> Any:
        """Requires a dask `array`, which the tasks' function must not reference."""
        evaluate = _FlagArray(None, self.decoding, self.rule, self.leading_count).compute_flags
        stored = self.array[(slice(self.rule.band_count),) * self.leading_count]
        meta = np.empty((0,) * self.ndim, self.dtype)
        return stored.map_blocks(evaluate, drop_axis=list(range(self.leading_count)), meta=meta)


def align_variable(
    mask: GridVariable, rule: MaskRule, rows: RowGrid, may_warp: bool = False
) -> Layer:
    """Align `mask` by dimension names if `rows` has them, else with the last dimensions of `rows`.

    A mask of another resolution is resampled. One of the same resolution is resampled only if
    `may_warp`, since a shifted grid or another CRS usually means the wrong file.
    """
    if indices := mask.palette_indices:  # the codes, not their colors
        mask = replace(indices, coords=mask.coords)
    dims, names = rows.dims, mask.dims or ("",) * len(mask.shape)
    leading = 0
    while leading < len(names) - 1 and names[leading] not in dims:
        if mask.shape[leading] > 1 and (leading or rule.band_count == 1):
            break
        leading += 1
    leading = leading if mask.dims else min(leading, max(len(names) - len(dims), 0))
    names, flags = names[leading:], _FlagArray(mask.values, mask.decoding, rule, leading)
    row_dims = names if set(names) <= set(dims) else dims[-len(names) :]
    mask_grid = RowGrid(names, flags.shape, mask.coords)
    if not (problem := _find_mismatch(mask_grid, row_dims, rows)):
        is_lazy = dask.is_dask_collection(mask.values)
        return rows.create_layer(flags.to_dask() if is_lazy else flags, row_dims)
    source = mask_grid.find_map_grid()
    if source and source.dims == names and (target := rows.find_map_grid()):
        pixel_areas = [abs(grid.transform.determinant) for grid in (source.grid, target.grid)]
        if may_warp or not math.isclose(*pixel_areas, rel_tol=1e-3):
            from dfcm.sources.grid.warping import WarpedArray

            return rows.create_layer(WarpedArray(flags, source.grid, target.grid), target.dims)
    raise InputError(f"{problem}. Put it on the data's grid.")


def _find_mismatch(mask: RowGrid, dims: Sequence[str], rows: RowGrid) -> str:
    """Describe a mismatch, or return "". `dims` are the dimensions of `rows` that `mask` spans."""
    sizes = dict(zip(rows.dims, rows.shape, strict=True))
    if tuple(sizes[dim] for dim in dims) != mask.shape:
        return f"The mask has shape {mask.shape}, but the rows have shape {rows.shape}"
    if rows.coords is None or mask.coords is None:
        return ""
    problems = [find_georeference_mismatch(rows.coords, mask.coords)] + [
        f"coordinates along {dim!r}"
        for dim, mask_dim in zip(dims, mask.dims, strict=True)
        if dim in rows.coords.indexes
        and mask_dim in mask.coords.indexes
        and are_indexes_different(rows.coords.indexes[dim], mask.coords.indexes[mask_dim])
    ]
    return next((f"The mask and the data differ in {text}" for text in problems if text), "")


def align_mask(mask: Mask, rows: RowGrid, may_warp: bool) -> Layer:
    if mask.rule is None:
        from dfcm.sources.grid.polygon_reader import PolygonSchema, project_polygons

        assert isinstance(mask.schema, PolygonSchema)
        if not (target := rows.find_map_grid()):
            raise InputError(
                f"The polygons in {mask.name} need data on an evenly spaced map with a CRS. Give a "
                "mask array on the data's grid instead."
            )
        return rows.create_layer(project_polygons(mask.schema, target.grid), target.dims)
    variables = [*mask.schema.variables.values()] if isinstance(mask.schema, GridSchema) else []
    if len(variables) != 1 or variables[0].values.dtype.kind not in "biuf":
        raise InputError(f"{mask.schema.description} cannot be a mask. Give one array of numbers.")
    return align_variable(variables[0], mask.rule, rows, may_warp or mask.is_automatic)


def check_mask(mask: Mask, layer: Layer) -> str:
    """Return a message on what `mask` excludes, or "" for a plain mask that excludes some rows.

    Only the mask is read, and a plain mask only until both outcomes have occurred.
    """
    has_codes = mask.rule not in (None, MaskRule())
    included = excluded = 0
    chunks = tuple(get_regular_chunks(size, _SCAN_TILE_SIZE) for size in layer.shape)
    if len(chunks) > 2 and is_loadable(layer.shape, 8):  # a .nii.gz then needs no temporary copy
        chunks = tuple((size,) for size in layer.shape)
    else:
        chunks = plan_tiles(chunks, _SCAN_TILE_SIZE**2, _SCAN_TILE_SIZE**2)
    for region in iter_regions(chunks):
        flags = layer.read(region)
        included += (count := int(np.count_nonzero(flags)))
        excluded += flags.size - count
        if included and excluded and not has_codes:
            return ""
    label = f"The mask {mask.name} ({mask.rule})" if has_codes else f"The mask {mask.name}"
    if excluded and not included and not mask.is_automatic:
        remedy = ", and set mask_exclude_values= to the codes to leave out" if mask.rule else ""
        raise InputError(
            f"{label} excludes every pixel. Check that it covers the same area{remedy}."
        )
    if excluded:
        total = included + excluded
        return f"{label} leaves out {excluded:,} of {total:,} pixels ({excluded / total:.1%})."
    if mask.rule and not has_codes:
        return (
            f"{label} leaves out nothing, as none of its values is 0. For a mask of codes, use "
            "mask_exclude_values= or mask_exclude_bits= (--mask-exclude-values)."
        )
    return f"{label} leaves out nothing."
