"""A georeferenced pixel grid, and a lazy array that GDAL warps to one, window by window."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyproj
import rasterio
from rasterio import CRS, Affine
from rasterio.enums import Resampling
from rasterio.warp import reproject
from rasterio.windows import Window

from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.sources.grid.coordinates import get_crs
from dfcm.sources.grid.gdal_bands import resolve_window
from dfcm.sources.grid.layers import read_along_axis
from dfcm.sources.regions import Region, get_region_shape

_MAX_SOURCE_VALUES = 1 << 23  # per read; a window that needs more is split
_LATTICE_SIZE = 33  # points per side of the lattice that locates a grid in another CRS
_WARP_TOLERANCE = 1e-3  # of GDAL's approximate coordinate transformation, in source pixels
_PLACEHOLDER_CRS = CRS.from_wkt('LOCAL_CS["unknown"]')

_get_transformer = functools.cache(functools.partial(pyproj.Transformer.from_crs, always_xy=True))


def copy_to_dataset(values: np.ndarray, **profile: Any) -> rasterio.DatasetReader:
    """Copy (band, y, x) `values` to an in-memory GDAL dataset."""
    sizes = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with suppress_warnings(rasterio.errors.NotGeoreferencedWarning):
        dataset = rasterio.open("", "w+", driver="MEM", dtype=values.dtype, **sizes, **profile)
    dataset.write(values)
    return dataset


class PixelGrid(NamedTuple):
    crs: CRS | None
    transform: Affine
    shape: tuple[int, ...]  # (height, width)

    @classmethod
    def from_coords(cls, coords: Any, dims: tuple[str, ...], shape: tuple[int, ...]) -> Self:
        """`dims` and `shape` end with y and x. The transform defaults to the identity."""
        import rioxarray  # noqa: F401  (registers the `rio` accessor)

        crs, accessor = get_crs(coords), coords.copy().rio
        if set(dims[-2:]) <= set(coords.dims):
            accessor.set_spatial_dims(x_dim=dims[-1], y_dim=dims[-2])
        transform = accessor.transform()
        if transform.b == transform.d == 0:  # a strided slice makes the stored transform stale
            transform = accessor.transform(recalc=True)
        return cls(crs and CRS.from_user_input(crs), transform, tuple(shape[-2:]))

    def crop_to_window(self, window: Region) -> PixelGrid:
        offset = Affine.translation(window[1].start, window[0].start)
        return PixelGrid(self.crs, self.transform @ offset, get_region_shape(window))

    def project_lattice(self, other: PixelGrid) -> np.ndarray:
        """Return (2, n, n) rows and columns on this grid of a lattice over `other`, or NaN."""
        rows, columns = (np.linspace(0, size, _LATTICE_SIZE) for size in other.shape)
        x, y = other.transform @ np.meshgrid(columns, rows)
        if self.crs and other.crs and self.crs != other.crs:
            x, y = _get_transformer(other.crs.wkt, self.crs.wkt).transform(x, y)
        x, y = np.where(np.isfinite(x) & np.isfinite(y), [x, y], np.nan)
        if self.crs and self.crs.is_geographic:  # longitudes may start at 0 or at -180
            center, _ = self.transform @ (self.shape[1] / 2, self.shape[0] / 2)
            x = x - 360 * np.round((x - center) / 360)
        return np.array(~self.transform @ (x, y))[::-1]

    def find_window(self, other: PixelGrid, margin: int = 0) -> Region | None:
        """Return a window that contains the overlap with `other`, plus `margin` pixels, if any."""
        points, window = self.project_lattice(other), []
        if np.isnan(points).all():
            return None
        for positions, size in zip(points, self.shape, strict=True):
            padding = margin - _WARP_TOLERANCE
            if margin and self.crs != other.crs:  # edges curve between the lattice points
                padding += np.nan_to_num(np.abs(np.gradient(positions))).max()
            start, stop = np.nanmin(positions) - padding, np.nanmax(positions) + padding
            window.append(slice(max(math.floor(start), 0), min(math.ceil(stop), size)))
        return tuple(window) if min(get_region_shape(tuple(window))) > 0 else None


@dataclass(frozen=True, repr=False)
class WarpedArray:
    """`array`, which is (y, x) or (band, y, x) on `source`, as a lazy array on `target`.

    The dtype is unchanged, and NaN is missing. Pixels outside `source` are NaN, or 0 for integers.
    """

    takes_lists = True  # the band index may be a list

    array: Any
    source: PixelGrid
    target: PixelGrid
    resampling: Resampling = Resampling.nearest

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.array.shape[:-2], *self.target.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        bands = np.arange(self.shape[0])[index[0]].tolist() if self.ndim == 3 else [0]
        values = self._warp_bands(
            bands, self.target.crop_to_window(resolve_window(index, self.shape))
        )
        return values if self.ndim == 3 else values[0]

    def _read_source(self, bands: list[int], window: Region) -> np.ndarray:
        if self.ndim == 2:
            return np.asarray(self.array[window])[None]
        return np.asarray(read_along_axis(self.array, (slice(None), *window), 0, bands))

    def _warp_bands(self, bands: list[int], target: PixelGrid) -> np.ndarray:
        nodata = np.nan if self.dtype.kind == "f" else None
        values = np.full((len(bands), *target.shape), nodata or 0, self.dtype)
        is_nearest = self.resampling == Resampling.nearest
        margin = 0 if is_nearest and self.source.crs == target.crs else 2
        if not values.size or not (window := self.source.find_window(target, margin)):
            return values
        source, (height, width) = self.source.crop_to_window(window), target.shape
        if len(bands) * math.prod(source.shape) > _MAX_SOURCE_VALUES and height * width > 1:
            halves: tuple[Region, Region]
            if height > width:
                halves = np.s_[: height // 2, :], np.s_[height // 2 :, :]
            else:
                halves = np.s_[:, : width // 2], np.s_[:, width // 2 :]
            for half in halves:
                half_grid = target.crop_to_window(resolve_window(half, target.shape))
                values[:, *half] = self._warp_bands(bands, half_grid)
            return values
        source_values = self._read_source(bands, window)
        if is_nearest and (bounds := _find_enclosed_bounds(source, target)):
            with copy_to_dataset(source_values) as dataset:  # 3 times as fast as `reproject`
                return dataset.read(window=Window.from_slices(*bounds), out=values)
        crs = source.crs or target.crs or _PLACEHOLDER_CRS
        profile = {"crs": crs, "transform": source.transform, "nodata": nodata}
        with (
            copy_to_dataset(source_values, **profile) as original,
            copy_to_dataset(values, crs=target.crs or crs, transform=target.transform) as warped,
        ):
            # One band at a time, or GDAL would interpolate over a NaN that only some bands have.
            for band_number in original.indexes:
                reproject(
                    rasterio.band(original, band_number),
                    rasterio.band(warped, band_number),
                    dst_nodata=nodata,
                    resampling=self.resampling,
                    tolerance=_WARP_TOLERANCE,
                    XSCALE=1,  # otherwise the kernel width varies by window, which leaves seams
                    YSCALE=1,
                )
            return warped.read(out=values)


def _find_enclosed_bounds(source: PixelGrid, target: PixelGrid) -> list[list[float]] | None:
    """Return `target`'s fractional row and column ranges, if it is axis-aligned in `source`."""
    relative = ~source.transform @ target.transform
    if source.crs != target.crs or relative.b or relative.d or min(relative.a, relative.e) < 0:
        return None
    bounds = np.transpose([relative @ (0, 0), relative @ target.shape[::-1]])[::-1].round(6)
    return bounds.tolist() if bounds.min() >= 0 and (bounds[:, 1] <= source.shape).all() else None
