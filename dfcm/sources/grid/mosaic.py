"""Combine several rasters: stack their bands, mosaic their tiles, or warp them to one grid.

A box is (top, left, bottom, right), in pixels of the finest raster's grid.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from rasterio import CRS, Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import Resampling
from rasterio.merge import merge
from rasterio.rpc import RPC

from dfcm.errors import InputError, format_names
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.feature_selection import (
    SAMPLES_REMEDY,
    create_band_names,
    derive_names_from_paths,
    require_one_image,
)
from dfcm.sources.grid.gdal_bands import RASTER_DIMS, DecodedBands, resolve_window
from dfcm.sources.grid.layers import read_along_axis
from dfcm.sources.grid.schema import GridVariable
from dfcm.sources.grid.warping import PixelGrid, WarpedArray, copy_to_dataset
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note
from dfcm.storage.location import Location

_ALIGNMENT_TOLERANCE = 0.01  # in pixels
_MIN_COVERAGE = 0.01  # the fraction of a mosaic's area that its tiles must cover
_MIN_CHUNK_HEIGHT = 512  # of a mosaic, to amortize the cost of opening each tile's file
_WARPED_CHUNK_SIZE = 512  # a warped raster's stored blocks do not align with the target grid
_WARP_REMEDY = (
    "To warp them onto one grid, name a file that has it: reference_grid= (--reference-grid). "
    + SAMPLES_REMEDY
)


@dataclass(frozen=True, repr=False)
class Raster:
    """One raster file, or several combined."""

    file: Location  # if combined, the one with the smallest pixels
    variable: GridVariable
    grid: PixelGrid
    band_numbers: list[int] | None = None  # None if combined
    gcps: tuple[Sequence[GroundControlPoint], CRS | None] = ((), None)
    rpcs: RPC | None = None  # rational polynomial coefficients
    is_discrete: bool = False  # whether it holds unscaled integers
    notes: Sequence[Note] = ()
    is_mosaic: bool = False


class _MosaicLayer:
    """Tiles with the same bands. Where they overlap, the first valid value is used."""

    def __init__(
        self, tiles: list[GridVariable], boxes: np.ndarray, shape: tuple[int, ...]
    ) -> None:
        self.tiles = [(tile.values, tile.decoding) for tile in tiles]
        self.boxes = boxes  # (tiles, 4)
        self.band_count = tiles[0].shape[0]
        self.dtype = np.result_type(*{tile.decoding.dtype for tile in tiles})
        clipped_boxes = _intersect_boxes(boxes, np.array([0, 0, *shape]))
        if _bound_covered_area(clipped_boxes) < math.prod(shape):
            self.dtype = np.result_type(self.dtype, np.float32)  # uncovered pixels are NaN

    def read_box(self, bands: list[int], box: np.ndarray) -> np.ndarray | float:
        """Return (band, y, x) values, or a scalar NaN if no tile intersects `box`."""
        overlaps = _intersect_boxes(self.boxes, box)
        indices = np.flatnonzero(_compute_areas(overlaps)).tolist()
        if not indices:
            return np.nan
        if len(indices) == 1 and (overlaps[indices[0]] == box).all():
            return self._read_tile(indices[0], bands, box)
        dtype = np.result_type(self.dtype, np.float32)
        with contextlib.ExitStack() as stack:  # in pixel units, since merge needs north-up rasters
            datasets = []
            for index, overlap in zip(indices, overlaps[indices], strict=True):
                values = self._read_tile(index, bands, overlap).astype(dtype, copy=False)
                transform = Affine(1, 0, overlap[1], 0, -1, -overlap[0])
                dataset = copy_to_dataset(values, transform=transform, nodata=np.nan)
                datasets.append(stack.enter_context(dataset))
            top, left, bottom, right = box.tolist()
            return merge(datasets, bounds=(left, -bottom, right, -top))[0]

    def _read_tile(self, index: int, bands: list[int], box: np.ndarray) -> np.ndarray:
        values, decoding = self.tiles[index]
        top, left, bottom, right = (box - np.tile(self.boxes[index, :2], 2)).tolist()
        return decoding(read_along_axis(values, np.s_[:, top:bottom, left:right], 0, bands))


class _MosaicArray:
    """A lazy (band, y, x) array that concatenates the bands of `layers`."""

    takes_lists = True  # the band index may be a list

    def __init__(self, layers: list[_MosaicLayer], shape: tuple[int, ...]) -> None:
        self.layers = layers
        self.bands = [(i, b) for i, layer in enumerate(layers) for b in range(layer.band_count)]
        self.shape = (len(self.bands), *shape)
        self.dtype = np.result_type(*{layer.dtype for layer in layers})

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        layer_indices, bands = np.array(self.bands)[index[0]].T
        box = np.transpose([(s.start, s.stop) for s in resolve_window(index, self.shape)]).ravel()
        values = np.empty((len(bands), *(box[2:] - box[:2])), self.dtype)
        for i in np.unique(layer_indices) if values.size else ():
            is_in_layer = layer_indices == i
            values[is_in_layer] = self.layers[i].read_box(bands[is_in_layer].tolist(), box)
        return values


def _intersect_boxes(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    return np.hstack([np.maximum(boxes[:, :2], box[:2]), np.minimum(boxes[:, 2:], box[2:])])


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1)


def _bound_covered_area(boxes: np.ndarray) -> int:
    """Return a lower bound on the area of the union: all areas minus all pairwise overlaps."""
    overlaps = (_intersect_boxes(boxes[:i], box) for i, box in enumerate(boxes))
    return _compute_areas(boxes).sum() - sum(_compute_areas(pairs).sum() for pairs in overlaps)


def _reject_pair(a: Raster, b: Raster, problem: str, remedy: str = _WARP_REMEDY) -> NoReturn:
    raise InputError(f"{a.file} and {b.file} {problem}. {remedy}")


def _get_sensor_model(raster: Raster) -> tuple[Any, ...]:
    """Return the ground control points, their CRS and the RPCs, in a form that compares."""
    points, crs = raster.gcps
    return [(p.row, p.col, p.x, p.y) for p in points], crs, raster.rpcs and raster.rpcs.to_dict()


def _locate_raster(raster: Raster, finest: Raster) -> tuple[list[int], tuple[float, ...]]:
    """Return the box of `raster`, and its pixel (height, width) in pixels of `finest`."""
    (crs, transform, shape), grid = raster.grid, finest.grid
    if transform.is_identity and _get_sensor_model(raster) != _get_sensor_model(finest):
        remedy = f"Orthorectify them with gdalwarp. {SAMPLES_REMEDY}"
        _reject_pair(finest, raster, "differ in their ground control points or RPCs", remedy)
    if crs != grid.crs:
        _reject_pair(finest, raster, f"differ in CRS: {grid.crs or 'none'} and {crs or 'none'}")
    if transform.is_identity and shape != grid.shape:
        _reject_pair(finest, raster, "differ in size, and have no georeference", SAMPLES_REMEDY)
    relative, extent = ~grid.transform @ transform, np.array(shape)
    corner, scale = np.array([relative.f, relative.c]), np.array([relative.e, relative.a])
    is_integer = abs(scale - scale.round()) * extent < _ALIGNMENT_TOLERANCE
    scale = np.where(is_integer, scale.round(), scale)
    errors = [*(corner - corner.round()), *(extent * [relative.b, relative.d])]
    if np.abs(errors).max() > _ALIGNMENT_TOLERANCE or scale.min() < 1:
        _reject_pair(finest, raster, "are not aligned: their pixels are shifted or rotated")
    box = [*corner.round(), *(corner.round() + (extent * scale).round())]
    return [int(edge) for edge in box], tuple(scale.tolist())


def _group_by_footprint(
    rasters: Sequence[Raster], boxes: np.ndarray, pixel_sizes: Sequence[tuple[float, ...]]
) -> dict[int, list[int]]:
    """Group the indices of rasters whose boxes agree within a pixel, by each group's finest."""
    groups = dict[int, list[int]]()
    for i in sorted(range(len(rasters)), key=pixel_sizes.__getitem__):
        keys = np.array(list(groups), int)
        is_same = (abs(boxes[keys] - boxes[i]) < np.tile(pixel_sizes[i], 2)).all(axis=1)
        if is_same.any():
            groups[keys[is_same][0]].append(i)
            continue
        # Rasters that mostly overlap are more likely differently cropped bands than tiles.
        overlap_areas = _compute_areas(_intersect_boxes(boxes[keys], boxes[i]))
        areas = _compute_areas(boxes[[i, *keys]])
        is_nested = overlap_areas == np.minimum(areas[0], areas[1:])
        is_ambiguous = is_nested | (2 * overlap_areas > np.maximum(areas[0], areas[1:]))
        if is_ambiguous.any():
            problem = "are not aligned: they are neither on one footprint nor side by side"
            remedy = f"{_WARP_REMEDY} If they are tiles, join them with gdalbuildvrt."
            _reject_pair(rasters[keys[is_ambiguous][0]], rasters[i], problem, remedy)
        groups[i] = [i]
    return {key: sorted(groups[key]) for key in sorted(groups, key=lambda i: min(groups[i]))}


def _name_bands(rasters: Sequence[Raster]) -> list[list[str]]:
    """Return the band names of each raster of one footprint. Unnamed bands are numbered."""
    declared = [(r.variable.shape[0], r.variable.labels.get("band")) for r in rasters]
    if len(rasters) == 1:
        return [names or [str(i + 1) for i in range(count)] for count, names in declared]
    file_names = derive_names_from_paths([raster.file.path for raster in rasters])
    return [
        create_band_names(name, *bands) for name, bands in zip(file_names, declared, strict=True)
    ]


def _name_common_bands(rasters: Sequence[Raster], groups: list[list[int]]) -> list[list[str]]:
    """Return the band names of the first footprint, which all `groups` must share."""
    expected, *others = [_name_bands([rasters[i] for i in group]) for group in groups]
    for group, actual in zip(groups[1:], others, strict=True):
        if actual != expected:
            both = " and ".join(format_names([*chain(*names)]) for names in (expected, actual))
            problem = f"lie side by side, but have different bands: {both}"
            remedy = "Give each tile the same bands."
            _reject_pair(rasters[groups[0][0]], rasters[group[0]], problem, remedy)
    return expected


def _upsample_to_box(
    raster: Raster, box: np.ndarray, pixel_size: tuple[float, ...]
) -> GridVariable:
    """Resample to the finest grid by nearest neighbor."""
    variable = raster.variable
    if pixel_size == (1, 1):
        return variable
    source = PixelGrid(None, Affine.scale(pixel_size[1], -pixel_size[0]), variable.shape[1:])
    target = PixelGrid(None, Affine.scale(1, -1), tuple((box[2:] - box[:2]).tolist()))
    chunk_shape = np.multiply(variable.chunk_shape or (), (1, *pixel_size)).round().astype(int)
    values = WarpedArray(variable.values, source, target)
    return replace(variable, values=values, chunk_shape=tuple(chunk_shape))


def combine_rasters(rasters: Sequence[Raster], options: ReadOptions) -> Raster:
    """Stack and mosaic aligned rasters. If there are several, the result has no coordinates."""
    if len(rasters) == 1:
        return rasters[0]
    finest = min(rasters, key=lambda r: float(f"{abs(r.grid.transform.determinant):.6g}"))
    for raster in rasters:
        if len(raster.variable.shape) > 3:
            raise InputError(
                f"{raster.file} is a stack of pages, and cannot be combined. {SAMPLES_REMEDY}"
            )
    box_list, pixel_sizes = zip(*(_locate_raster(r, finest) for r in rasters), strict=True)
    if finest.grid.transform.is_identity and not finest.gcps[0] and not finest.rpcs:
        has_color = sum(bool(raster.variable.rgb_features) for raster in rasters) > 1
        require_one_image([raster.file.path for raster in rasters], options, has_color)
    boxes = np.array(box_list)
    groups_by_finest = _group_by_footprint(rasters, boxes, pixel_sizes)
    groups, footprints = list(groups_by_finest.values()), boxes[list(groups_by_finest)]
    names, is_mosaic = [*chain(*_name_common_bands(rasters, groups))], len(groups) > 1
    corner = footprints[:, :2].min(axis=0)
    shape = tuple((footprints[:, 2:].max(axis=0) - corner).tolist())
    if _compute_areas(footprints).sum() < _MIN_COVERAGE * math.prod(shape):
        by_distance = np.argsort(abs(footprints - footprints[0]).sum(axis=1))
        first, farthest = (rasters[groups[i][0]] for i in by_distance[[0, -1]])
        problem = f"lie so far apart that the files fill under {_MIN_COVERAGE:.0%} of their mosaic"
        _reject_pair(first, farthest, problem, SAMPLES_REMEDY)
    tiles = list(map(_upsample_to_box, rasters, boxes, pixel_sizes, strict=True))
    boxes -= np.tile(corner, 2)
    layers = [
        _MosaicLayer([tiles[i] for i in indices], boxes[list(indices)], shape)
        for indices in zip(*groups, strict=True)
    ]
    values = _MosaicArray(layers, shape)
    _, chunk_height, chunk_width = np.max([tile.chunk_shape or () for tile in tiles], axis=0)
    if is_mosaic:
        chunk_height *= max(min(_MIN_CHUNK_HEIGHT, rasters[0].grid.shape[0]) // chunk_height, 1)
    reasons = [tiles[groups[0][i]].excluded_features.get(band) for i, band in values.bands]
    variable = GridVariable(
        values,
        Decoding(values.dtype),
        RASTER_DIMS,
        (len(names), *np.minimum([chunk_height, chunk_width], shape).tolist()),
        labels={"band": names},
        rgb_features=tiles[0].rgb_features if len(layers) == 1 else (),
        excluded_features={index: reason for index, reason in enumerate(reasons) if reason},
    )
    coarse = [r.file.name for r, size in zip(rasters, pixel_sizes, strict=True) if size != (1, 1)]
    notes = [
        *Note.from_names("stacked", names if len(layers) > 1 else ()),
        *Note.from_names("mosaic", [rasters[g[0]].file.name for g in groups] if is_mosaic else []),
        *Note.from_names("resampled", coarse, finest.file.name),
    ]
    transform = finest.grid.transform @ Affine.translation(*corner[::-1].tolist())
    return replace(
        finest,
        variable=variable,
        grid=PixelGrid(finest.grid.crs, transform, shape),
        band_numbers=None,
        notes=notes,
        is_mosaic=is_mosaic,
        is_discrete=any(raster.is_discrete for raster in rasters),
    )


def _require_georeference(raster: Raster, other: Raster) -> None:
    """`raster` needs a transform, and also a CRS if `other` has one."""
    if raster.grid.transform.is_identity or (other.grid.crs and not raster.grid.crs):
        raise InputError(
            f"reference_grid= needs the CRS and transform of {raster.file}, which lacks them. Set "
            "them with gdal_edit, or apply its ground control points with gdalwarp."
        )


def _select_resampling(raster: Raster, target: PixelGrid) -> Resampling:
    if raster.is_discrete:  # integers may be class codes, which must not be interpolated
        return Resampling.nearest
    points = raster.grid.project_lattice(target)
    spacings = [np.nanmedian(np.hypot(*np.diff(points, axis=axis))) for axis in (1, 2)]
    extent = np.array(spacings) * (points.shape[1] - 1)  # of `target`, in source pixels
    return Resampling.average if (extent / target.shape).max() > 1.25 else Resampling.bilinear


def _warp_raster(raster: Raster, reference: Raster) -> Raster:
    variable, source, target = raster.variable, raster.grid, reference.grid
    if source == target:
        return replace(raster, notes=())
    if len(variable.shape) > 3:
        raise InputError(f"{raster.file} is a stack of pages, which reference_grid= cannot warp.")
    if not source.find_window(target):
        raise InputError(
            f"{raster.file} lies outside the reference grid of {reference.file}. Check the CRS of "
            "both, or leave it out."
        )
    resampling = _select_resampling(raster, target)
    bands = DecodedBands(variable.values, variable.decoding)
    variable = replace(
        variable,
        values=WarpedArray(bands, source, target, resampling),
        decoding=Decoding(bands.dtype),
        chunk_shape=(variable.shape[0], *(min(size, _WARPED_CHUNK_SIZE) for size in target.shape)),
        coords=None,
    )
    name = "the mosaic" if raster.is_mosaic else raster.file.name
    text = f"Warped {name} onto the grid of {reference.file.name} ({resampling.name} resampling)."
    return replace(raster, variable=variable, grid=target, notes=[Note.from_text(text)])


def _require_common_footprint(rasters: Sequence[Raster], target: PixelGrid) -> None:
    """Tiles in different CRSs would otherwise be stacked, and fitted only where they overlap."""
    is_covered = []
    for grid in (raster.grid for raster in rasters):
        points, shape = grid.project_lattice(target), np.reshape(grid.shape, (2, 1, 1))
        is_covered.append(((points >= 0) & (points <= shape)).all(axis=0))
    if 2 * np.all(is_covered, axis=0).sum() < np.sum(is_covered, axis=(1, 2)).min():
        raise InputError(
            f"{format_names([raster.file.name for raster in rasters], 3)} cover different parts of "
            "the reference grid. If they are tiles, join them with gdalwarp. If they are "
            "features, "
            'pass combine="features" (--combine features).'
        )


def warp_to_reference(rasters: Sequence[Raster], reference: Raster, options: ReadOptions) -> Raster:
    """Warp aligned tiles as one mosaic. Warp any other rasters separately, and stack them."""
    for raster in rasters:
        _require_georeference(raster, reference)
        _require_georeference(reference, raster)
    notes: Sequence[Note] = ()
    if options.combine != "features":
        with contextlib.suppress(InputError):  # the rasters are not aligned
            if (combined := combine_rasters(rasters, options)).is_mosaic:
                rasters, notes = [combined], combined.notes
    warped = [_warp_raster(raster, reference) for raster in rasters]
    if options.combine != "features":
        _require_common_footprint(rasters, reference.grid)
    notes = [*notes, *(note for raster in warped for note in raster.notes)]
    combined = combine_rasters([replace(raster, notes=()) for raster in warped], options)
    return replace(combined, notes=[*notes, *combined.notes])
