"""Summaries of a labelled raster or volume: the area or volume of each cluster, and thumbnails."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dfcm.array_types import Array
from dfcm.sources.grid import coordinates
from dfcm.sources.grid.coordinates import X_AXIS_NAMES
from dfcm.sources.regions import Region, get_region_shape

if TYPE_CHECKING:
    import pyproj
    import xarray as xr


_HECTARES, _MILLILITERS = 1e-4, 1e6  # per square meter, per cubic meter
_AREA_TOLERANCE = 0.004  # the largest relative error of a cell's area
_MAX_SAMPLED_CELLS = 20_000
_MIN_MEASURED_AREA = 1e4  # square meters. A smaller cell is enlarged, for Geod's rounding error.
_MAX_THUMBNAIL_SIDE, _MAX_SLICE_SIDE = 800, 400


@dataclass(frozen=True, eq=False)
class _AreaScale:
    """The ratio of ground area to map area, interpolated between a lattice of cells."""

    axes: tuple[int, int]  # of y and x among the dimensions of rows
    indices: list[Array]  # of the lattice's rows and columns
    ratios: Array

    def interpolate(self, rows: Array, columns: Array) -> Array:
        row_weights, column_weights = (
            np.array([np.interp(requested, known, basis) for basis in np.eye(len(known))])
            for requested, known in zip((rows, columns), self.indices, strict=True)
        )
        return row_weights.T @ self.ratios @ column_weights

    def get_ratios(self, region: Region) -> Array:
        """Return an array that broadcasts to the shape of `region`."""
        rows, columns = (np.r_[region[axis]] for axis in self.axes)
        sampled = self.interpolate(
            *(np.linspace(indices[0], indices[-1], 9) for indices in (rows, columns))
        )
        if np.allclose(sampled, sampled.mean(), _AREA_TOLERANCE / 4, 0):
            return sampled.mean()  # a scalar avoids a weighted count of the labels
        ratios = self.interpolate(rows, columns)
        return np.moveaxis(np.expand_dims(ratios, (*range(2, len(region)),)), (0, 1), self.axes)


@dataclass(frozen=True, eq=False)
class CellExtents:
    """A cell's size is the product of its widths along each dimension, times `scale`."""

    unit: str  # "hectares" or "millilitres"
    widths: list[Array]  # per dimension; of length 1 if the cells are uniform
    scale: _AreaScale | None = None

    def sum_by_cluster(self, labels: Array, sizes: Array, region: Region) -> Array:
        """Return each cluster's area or volume in `region`. `sizes` (k,) counts its `labels`."""
        widths = [
            w if len(w) == 1 else w[axis_slice]
            for w, axis_slice in zip(self.widths, region, strict=True)
        ]
        cells = functools.reduce(np.multiply.outer, widths)
        if self.scale:
            cells = cells * self.scale.get_ratios(region)
        if cells.size == 1:
            return sizes * cells.item()
        cells = np.broadcast_to(cells, get_region_shape(region))
        return np.bincount(labels + 1, cells.ravel(), len(sizes) + 1)[1:]


def measure_cells(
    coords: xr.Dataset | None, dims: tuple[str, ...], shape: tuple[int, ...]
) -> CellExtents | None:
    """Measure the cells, or return None if `coords` cannot. Non-spatial axes are averaged."""
    if coords is None:
        return None
    sizes, crs = dict(zip(dims, shape, strict=True)), coordinates.get_crs(coords)
    if coordinates.VOXEL_SPACE in coords and {"i", "j"} <= sizes.keys():
        space = coords[coordinates.VOXEL_SPACE].attrs
        unit_length = coordinates.METERS_PER_UNIT.get(space["xyz_units"], 1e-3)
        volume = abs(np.linalg.det(unit_length * np.reshape(space["affine"], (4, 4))[:3, :3]))
        widths = {dim: np.ones(1) for dim in "ijk"}
        return _create_extents("millilitres", volume * _MILLILITERS, widths, sizes)
    y, x = (coordinates.find_axis(coords, dims, name) for name in ("latitude", "longitude"))
    # rioxarray labels every geographic axis as degrees, also one in grads.
    if y and x and not (crs and crs.axis_info and crs.axis_info[0].unit_name == "grad"):
        return _measure_graticule(coords, sizes, y, x, crs)
    if crs is not None and crs.geodetic_crs is not None:
        y, x = ("y", "x") if {"y", "x"} <= sizes.keys() else dims[-2:]
        y, x = (x, y) if coordinates.is_x_axis(coords, y) else (y, x)
        return _measure_map(coords, sizes, y, x, crs) if coordinates.is_x_axis(coords, x) else None
    widths = {}
    for dim in (dim for dim in dims if dim in coords.coords and sizes[dim] > 1):
        if meters := coordinates.METERS_PER_UNIT.get(coordinates.get_units(coords[dim])):
            if (bounds := _get_bounds(coords, dim)) is None:
                return None
            widths[dim] = np.ptp(bounds, axis=1) * meters
    if len(widths) == 2:
        return _create_extents("hectares", _HECTARES, widths, sizes)
    return _create_extents("millilitres", _MILLILITERS, widths, sizes) if len(widths) == 3 else None


def _create_extents(
    unit: str,
    factor: float,
    widths: dict[str, Array],
    sizes: dict[str, int],
    scale: _AreaScale | None = None,
) -> CellExtents:
    axis_widths = [widths.get(dim, np.array([1 / size])) for dim, size in sizes.items()]
    axis_widths = [
        w.mean(keepdims=True) if np.allclose(w, w[0], 1e-6, 0) else w for w in axis_widths
    ]
    return CellExtents(unit, [axis_widths[0] * factor, *axis_widths[1:]], scale)


def _get_bounds(coords: xr.Dataset, dim: str, period: float | None = None) -> Array | None:
    """Return the cells' bounds along `dim` as (cells, 2), or None if they are unknown."""
    if dim not in coords.coords or coords[dim].dtype.kind not in "iuf":
        return None
    if set(names := coordinates.get_bounds_names(dim)) <= coords.coords.keys():
        bounds = np.column_stack([coords[name] for name in names]).astype(float)
        bounds = np.unwrap(bounds, period=period) if period and len(bounds) > 1 else bounds
        return bounds if np.isfinite(bounds).all() else None
    centers = coords[dim].to_numpy().astype(float)
    if len(centers) < 2 or not np.isfinite(centers).all():
        return None
    if period:  # start after the widest gap, as a subset across the prime meridian requires
        wrapped = np.sort(centers % period)
        start = wrapped[np.diff(wrapped, prepend=wrapped[-1] - period).argmax()]
        centers = (centers % period - start) % period + start
    centers, inverse = np.unique(centers, return_inverse=True)
    if len(steps := np.diff(centers)) == 0:
        return None
    neighbors = np.pad(steps, 1, "reflect")
    has_gap = (steps > 1.9 * np.maximum(neighbors[:-2], neighbors[2:])).any()
    # Bounds that were declared but not passed cannot be inferred on an uneven axis.
    if has_gap or ("bounds" in coords[dim].attrs and np.ptp(steps) > 0.02 * steps.max()):
        return None
    half_steps = np.pad(steps, 1, "edge") / 2
    return np.column_stack([centers - half_steps[:-1], centers + half_steps[1:]])[inverse]


def _measure_graticule(
    coords: xr.Dataset, sizes: dict[str, int], y: str, x: str, crs: pyproj.CRS | None
) -> CellExtents | None:
    """Measure cells that lie between the parallels `y` and the meridians `x`, in degrees."""
    latitudes, longitudes = _get_bounds(coords, y), _get_bounds(coords, x, period=360)
    if latitudes is None or longitudes is None or not find_spec("pyproj"):
        return None
    import pyproj

    geod = (crs.get_geod() if crs else None) or pyproj.Geod(ellps="WGS84")
    width = 1e-3  # in degrees: so narrow that a geodesic follows the parallel
    areas = [
        geod.polygon_area_perimeter([0, width, width, 0], [south, south, north, north])[0]
        for south, north in np.clip(latitudes, -90, 90).tolist()
    ]
    widths = {y: np.abs(areas), x: np.ptp(longitudes, axis=1) / width}
    return _create_extents("hectares", _HECTARES, widths, sizes)


def _measure_map(
    coords: xr.Dataset, sizes: dict[str, int], y: str, x: str, crs: pyproj.CRS
) -> CellExtents | None:
    """Measure cells that are rectangles or parallelograms in `crs`."""
    import pyproj

    unit, bounds = crs.axis_info[0].unit_conversion_factor, []
    transform = [0, 1, 0, 0, 0, 1.0]
    if {y, x} <= coords.coords.keys():
        for dim in (y, x):
            factor = coordinates.get_crs_unit_factor(coords[dim], crs)
            period = 2 * np.pi / unit / factor if crs.is_geographic and dim == x else None
            if (axis_bounds := _get_bounds(coords, dim, period)) is None:
                return None
            bounds.append(axis_bounds * factor)
    elif y == "y" and (transform := coordinates.get_pixel_transform(coords, y, x)):
        bounds = [np.arange(sizes[dim])[:, None] + [0.0, 1.0] for dim in (y, x)]
    else:
        return None
    matrix = np.reshape(transform, (2, 3))
    heights, widths = (np.ptp(axis_bounds, axis=1) for axis_bounds in bounds)
    unit_area = abs(np.linalg.det(matrix[:, 1:])) * unit**2
    geod, geodetic_crs = crs.get_geod(), crs.geodetic_crs
    if geod is None or geodetic_crs is None:
        return None
    degrees = pyproj.crs.GeographicCRS(datum=geodetic_crs.datum)
    try:
        transformer = pyproj.Transformer.from_crs(crs, degrees, always_xy=True)
    except pyproj.exceptions.ProjError:  # the projection has no inverse
        return None
    positions = np.linspace(0, 4, 16, endpoint=False)
    min_area = _MIN_MEASURED_AREA / geod.a**2 if crs.is_geographic else _MIN_MEASURED_AREA

    @functools.cache
    def measure_ratio(row: int, column: int) -> float:
        outline_x = np.interp(positions, range(5), bounds[1][column, [0, 1, 1, 0, 0]])
        outline_y = np.interp(positions, range(5), bounds[0][row, [0, 0, 1, 1, 0]])
        outline = matrix[:, :1] + matrix[:, 1:] @ [outline_x, outline_y]
        map_area = heights[row] * widths[column] * unit_area
        zoom = np.sqrt(max(1, min_area / map_area))
        longitudes, latitudes = transformer.transform(*outline * zoom + outline[:, :1] * (1 - zoom))
        if crs.is_geographic:  # a cell that is centered on a pole ends there
            latitudes = np.clip(latitudes, -90, 90)
        area = geod.polygon_area_perimeter(longitudes, latitudes)[0]
        return abs(area) / (map_area * zoom**2)

    axes = list(sizes).index(y), list(sizes).index(x)
    scale = _sample_scale(measure_ratio, axes, (sizes[y], sizes[x]))
    if scale is None:
        return None
    finite = scale.ratios[np.isfinite(scale.ratios)]
    if len(finite) and (abs(finite - 1) < _AREA_TOLERANCE).all():  # as in UTM, or equal-area
        scale = None
    elif len(finite) < scale.ratios.size:  # some cells are off the globe
        return None
    return _create_extents("hectares", unit_area * _HECTARES, {y: heights, x: widths}, sizes, scale)


def _sample_scale(
    measure_ratio: Callable[[int, int], float], axes: tuple[int, int], shape: tuple[int, int]
) -> _AreaScale | None:
    """Refine the lattice until it predicts a finer one. None past `_MAX_SAMPLED_CELLS`."""

    def sample_lattice(intervals: Array) -> _AreaScale:
        rows, columns = (
            np.unique(np.linspace(0, size - 1, count + 1).round().astype(int))
            for size, count in zip(shape, intervals, strict=True)
        )
        ratios = np.array([[measure_ratio(row, column) for column in columns] for row in rows])
        return _AreaScale(axes, [rows, columns], ratios)

    intervals = np.array([4, 4])
    while (scale := sample_lattice(intervals)).ratios.size <= _MAX_SAMPLED_CELLS / 4:
        for factors in ([2, 1], [1, 2]):
            finer = sample_lattice(intervals * factors)
            if not np.isfinite(finer.ratios).all():
                return finer
            if not np.allclose(
                scale.interpolate(*finer.indices), finer.ratios, _AREA_TOLERANCE / 2, 0
            ):
                intervals *= factors
                break
        else:
            return scale
    return None


@dataclass(frozen=True, eq=False)
class Plane:
    """A 2-d slice of the grid, for a thumbnail. Receipts store the fields by position."""

    title: str
    ranges: list[list[int]]  # per dimension: start, stop and step
    axes: list[int]  # the vertical and the horizontal dimension
    is_flipped: bool  # so that north is up
    aspect: float  # pixel height / pixel width

    def intersect_region(self, region: Region) -> tuple[Region, Array]:
        """Return the slices of `region` on this plane, and their flat indices in the thumbnail."""
        index, pixel_indices = [], np.zeros((), np.int32)
        for (start, stop, step), axis_slice in zip(self.ranges, region, strict=True):
            count = len(range(start, stop, step))
            first, end = (
                min(len(range(start, edge, step)), count)
                for edge in (axis_slice.start, axis_slice.stop)
            )
            offset = max(start + first * step - axis_slice.start, 0)
            index.append(slice(offset, offset + (end - first) * step, step))
            pixel_indices = np.add.outer(
                pixel_indices * count, np.arange(first, end, dtype=np.int32)
            )
        return tuple(index), pixel_indices.ravel()

    def to_image(self, pixels: Array) -> Array:
        """Reshape (size, ...) `pixels` to a (height, width, ...) image."""
        counts = [len(range(*self.ranges[axis])) for axis in sorted(self.axes)]
        image = pixels.reshape(*counts, *pixels.shape[1:])
        image = image if self.axes[0] < self.axes[1] else image.swapaxes(0, 1)
        return image[::-1] if self.is_flipped else image

    @property
    def size(self) -> int:
        return math.prod(len(range(*pick)) for pick in self.ranges)


class Thumbnails(NamedTuple):
    plane: Plane
    labels: Array
    confidence: Array  # the largest membership
    source: Array | None  # (height, width, 1 or 3), NaN where the label is −1


@dataclass(frozen=True, eq=False)
class Overview:
    """Mergeable thumbnails of a labelled grid. Receipts store the fields by position."""

    planes: list[Plane]
    channels: list[int]  # feature indices of the input image: gray, or red, green and blue
    patches: list[list[Any]]  # [plane index, pixel indices, labels, confidence, channel values]

    def __add__(self, other: Self) -> Self:
        return replace(self, patches=self.patches + other.patches)

    def extract_patches(
        self, region: Region, labels: Array, memberships: Array, rows: Array | None
    ) -> Self:
        """Extract one region's patches. `memberships` is (n, k), or (n, 1) with the largest."""
        shape, patches = get_region_shape(region), []
        for plane_index, plane in enumerate(self.planes):
            index, pixels = plane.intersect_region(region)
            if not len(pixels):
                continue
            axis_indices = [
                np.arange(size)[axis_slice] for size, axis_slice in zip(shape, index, strict=True)
            ]
            row_indices = np.ravel_multi_index(np.ix_(*axis_indices), shape).ravel()
            patch_labels = labels[row_indices]
            confidence = memberships[row_indices, patch_labels if memberships.shape[1] > 1 else 0]
            colors = None
            if rows is not None:
                colors = np.column_stack([rows[row_indices, channel] for channel in self.channels])
            patches.append(
                [plane_index, pixels, patch_labels, confidence.astype(np.float16), colors]
            )
        return replace(self, patches=patches)

    def assemble_thumbnails(self) -> list[Thumbnails]:
        thumbnails = []
        for plane_index, plane in enumerate(self.planes):
            labels, confidence = np.full(plane.size, -1, np.int32), np.zeros(plane.size, np.float32)
            source: Any = np.full((plane.size, len(self.channels)), np.nan)
            for _, pixels, patch_labels, patch_confidence, colors in (
                patch for patch in self.patches if patch[0] == plane_index
            ):
                labels[pixels], confidence[pixels] = patch_labels, patch_confidence
                source[pixels] = np.nan if colors is None else colors
            source[labels < 0] = np.nan
            source = None if np.isnan(source).all() else plane.to_image(source)
            thumbnails.append(
                Thumbnails(plane, plane.to_image(labels), plane.to_image(confidence), source)
            )
        return thumbnails


def plan_overview(
    coords: xr.Dataset | None, dims: tuple[str, ...], shape: tuple[int, ...], channels: list[int]
) -> Overview:
    """Choose the planes: three for a volume, else one. Other axes are fixed at their middle."""
    indexes = {} if coords is None else coords.indexes
    is_time = [
        str(dim).lower() in ("t", "time") or (dim in indexes and indexes[dim].dtype.kind in "MmO")
        for dim in dims
    ]
    spatial = [axis for axis, size in enumerate(shape) if size > 1 and not is_time[axis]]
    spatial = spatial[-3:] if len(spatial) > 1 else [len(shape) - 2, len(shape) - 1]
    axis_pairs = (
        [[a for a in spatial if a != excluded] for excluded in spatial]
        if len(spatial) > 2
        else [spatial]
    )
    max_side = _MAX_THUMBNAIL_SIDE if len(axis_pairs) == 1 else _MAX_SLICE_SIDE

    def get_spacing(axis: int) -> float:
        index: Any = indexes.get(dims[axis])
        is_measured = index is not None and index.dtype.kind in "iuf" and len(index) > 1
        return float(index[-1] - index[0]) / (len(index) - 1) if is_measured else 0.0

    planes = []
    for axes in axis_pairs:
        if str(dims[axes[0]]).lower() in X_AXIS_NAMES or dims[axes[1]] == "z":
            axes.reverse()
        step = -(-max(shape[axis] for axis in axes) // max_side)
        ranges = [
            [0, size, step] if axis in axes else [size // 2, size // 2 + 1, 1]
            for axis, size in enumerate(shape)
        ]
        fixed = [axis for axis, size in enumerate(shape) if axis not in axes and size > 1]
        title = ", ".join(f"{dims[axis]} = {shape[axis] // 2}" for axis in fixed)
        y_spacing, x_spacing = map(get_spacing, axes)
        aspect = abs(y_spacing / x_spacing) if y_spacing and x_spacing else 1.0
        planes.append(
            Plane(title, ranges, axes, y_spacing > 0, aspect if 1 / 8 < aspect < 8 else 1.0)
        )
    return Overview(planes, channels, [])
