"""The reader for GeoTIFF, multi-page TIFF stacks and the other raster formats of GDAL."""

import math
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import PurePath
from typing import Any

import numpy as np
import tifffile
import xarray as xr

from dfcm.errors import InputError, translate_read_errors
from dfcm.sources.file_listing import (
    DataFile,
    InputFiles,
    InputOrigin,
    list_possible_sidecars,
    sort_by_file_name,
)
from dfcm.sources.grid import gdal_bands
from dfcm.sources.grid.coordinates import create_regular_coordinate
from dfcm.sources.grid.gdal_bands import describe_bands, expand_palette, open_raster
from dfcm.sources.grid.mosaic import Raster, combine_rasters, warp_to_reference
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema, GridVariable
from dfcm.sources.grid.warping import PixelGrid
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note
from dfcm.storage.location import Location, map_in_threads
from dfcm.storage.temporary_files import get_or_build_directory

DependencyLister = Callable[[str], list[str]]  # a local raster's path -> the paths that it reads

_URL_ROOT = re.compile(r"^(?:\w+://[^/]*)?/?")
_STACK_MARKERS = ("ImageJ=", "<OME", '"truncated"')  # in a TIFF's image description
_downloaded_versions: dict[str, object] = {}  # by local path: the listing of the remote file
_download_locks: dict[str, threading.Lock] = {}  # by local path


@dataclass(frozen=True, repr=False)
class _OriginWithCompanions(InputOrigin):
    display_name: str = ""  # without the companion files

    def __repr__(self) -> str:
        return self.display_name


def add_companion_files(inputs: InputFiles, companions: Iterable[Location]) -> InputFiles:
    """Add `companions`, so that changes to them are detected and no output overwrites them."""
    new_files = [file for file in dict.fromkeys(companions) if file.path not in inputs.files]
    if not new_files:
        return inputs
    origin = inputs.origin
    origin = _OriginWithCompanions(
        (*origin.locations, *new_files), origin.file_filter, repr(origin)
    )
    return InputFiles(
        origin, inputs.files | InputOrigin(new_files, origin.file_filter).list_files()
    )


def localize_raster(
    file: Location, list_dependencies: DependencyLister
) -> tuple[str, list[Location]]:
    """Download `file` if remote. Return its local path, and the locations of all that it reads."""
    if file.is_local:
        return file.path, [
            file.with_path(path) for path in _walk_files(file.path, list_dependencies)
        ]
    # The copies keep the remote directory structure, because the paths in a VRT are relative.
    local_root = (
        get_or_build_directory((file, *file.list_files().items()), lambda directory: None).path
        + "/"
    )
    url_root, remote_files = _URL_ROOT.findall(file.path)[0], list[Location]()

    def get_local_path(remote: Location) -> str:
        return _normalize_path(local_root + remote.path.removeprefix(url_root))

    def download_and_list(path: str) -> list[str]:
        if not path.startswith(local_root):
            raise InputError(f"{file} refers to {path}, which is not beside it. Copy both here.")
        original = file.with_path(url_root + path.removeprefix(local_root))
        sidecars = list_possible_sidecars(original)
        existing = [original, *compress(sidecars, map_in_threads(lambda s: s.exists(), sidecars))]
        map_in_threads(
            lambda remote: _download_if_changed(remote, get_local_path(remote)), existing
        )
        remote_files.extend(existing)
        return list_dependencies(path) if _is_vrt(path) else []

    _walk_files(get_local_path(file), download_and_list, visit_all=True)
    return get_local_path(file), remote_files


def _is_vrt(path: str) -> bool:
    return path.lower().endswith(".vrt")


def _normalize_path(path: str) -> str:
    """Use forward slashes on Windows too, as a `Location` does."""
    return posixpath.normpath(PurePath(path).as_posix())


def _walk_files(root: str, visit: DependencyLister, visit_all: bool = False) -> list[str]:
    """Return `root` and its transitive dependencies. By default, visit only `root` and VRTs."""
    paths = [root]
    for path in paths:
        if visit_all or path == root or _is_vrt(path):
            dependencies = dict.fromkeys(map(_normalize_path, visit(path)))
            paths += [new for new in dependencies.keys() - {*paths} if not new.endswith(".ovr")]
    return [root, *sorted(paths[1:])]


def _download_if_changed(file: Location, local_path: str) -> None:
    with _download_locks.setdefault(local_path, threading.Lock()):
        if _downloaded_versions.get(local_path) != (version := file.list_files()):
            os.makedirs(os.path.dirname(local_path), exist_ok=True)
            file.download_to(local_path)
            _downloaded_versions[local_path] = version


@dataclass(frozen=True, repr=False)
class _PageStack:
    """A lazy (band, …, y, x) array, with one band per channel and sample of a page."""

    pages: np.ndarray  # a (channel, …) object array of lazy (sample, y, x) arrays
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        pages = self.pages[:, *index[1:-2]]
        values = np.array([page[:, *index[-2:]] for page in pages.flat], self.dtype)
        values = np.moveaxis(values.reshape(*pages.shape, *values.shape[1:]), -3, 1)
        return values.reshape(-1, *values.shape[2:])[index[0]]


@dataclass(frozen=True, repr=False)
class _RawPage:
    """A page without a TIFF directory. Above 4 GB, ImageJ appends such pages to the first."""

    path: str
    offset: int
    shape: tuple[int, ...]  # (y, x, sample)
    dtype: np.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with translate_read_errors(self.path, ValueError):
            page = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        return np.moveaxis(page, -1, 0)[index]


def _read_page_layout(tiff: Any) -> tuple[dict[str, int], list[Any]]:
    """Return the lengths of the axes that index the pages, by axis code, and the pages."""
    series, path = tiff.series[0], tiff.filehandle.path
    if tiff.is_ome and len(tiff.series) > 1:
        raise InputError(f"{path} holds several images. Save one by itself.")
    if len(tiff.series) == 1 and series.kind in ("imagej", "ome", "shaped"):
        axes = [(axis, n) for axis, n in zip(series.axes, series.shape, strict=True) if n > 1]
        page_count = series.size // series.keyframe.size
        while math.prod(n for _, n in axes) > page_count:
            axes.pop()  # this axis lies within a page
        if {"Y", "X"} & dict(axes).keys():
            raise InputError(
                f"{path} has the axes {series.axes}, but its pages are not YX planes. Save it with "
                'the channels first, or with planarconfig="contig".'
            )
        if len(dict(axes)) == len(axes) and (axes or len(tiff.pages) == 1):
            return {axis.replace("S", "C"): n for axis, n in axes}, list(series)
    if series.is_truncated:
        return {"I": series.size // series.keyframe.size}, list(series)
    pages = [tiff.pages.get(i) for i in range(len(tiff.pages))]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)]
    if len({page.shape for page in pages}) > 1:
        raise InputError(f"The pages of {path} differ in size. Save them as one stack.")
    return {"I": len(pages)}, pages


def _read_calibration(tiff: Any) -> tuple[dict[str, tuple[float, str]], list[str | None]]:
    """Return the voxel's (size, unit) by dimension, and the channel names."""
    if tiff.is_ome:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        return {
            dim: (pixels[key], pixels.get(f"{key}Unit", "µm"))
            for dim, axis in (("page", "Z"), ("y", "Y"), ("x", "X"))
            if (key := f"PhysicalSize{axis}") in pixels
        }, [channel.get("Name") for channel in np.ravel(pixels.get("Channel", []))]
    metadata = tiff.imagej_metadata or {}
    if not metadata.get("unit"):
        return {}, []
    x_resolution, y_resolution = tiff.pages.first.resolution
    return {
        dim: (size, str(metadata.get(unit_key, metadata["unit"])).replace("\\u00B5", "µ"))
        for dim, unit_key, size in (
            ("page", "zunit", metadata.get("spacing", 1)),
            ("y", "yunit", 1 / y_resolution),
            ("x", "unit", 1 / x_resolution),
        )
    }, []


def _describe_stack(
    path: str, first_page: GridVariable, open_page: Callable[[str], Any]
) -> GridVariable:
    """`open_page` returns the lazy values of a page, given GDAL's name for it."""
    with (
        translate_read_errors(path, ValueError, KeyError, TypeError),
        tifffile.TiffFile(path) as tiff,
    ):
        axes, tiff_pages = _read_page_layout(tiff)
        voxel_sizes, channel_names = _read_calibration(tiff)
        page_count, series = math.prod(axes.values()), tiff.series[0]
        if None in tiff_pages or any(page.parent is not tiff for page in tiff_pages):
            raise InputError(f"Some of {path}'s pages are not in that file. Save them as one.")
        if series.is_truncated:
            dtype = series.dtype.newbyteorder(tiff.byteorder)
            page_shape = (*first_page.shape[1:], first_page.shape[0])
            offsets = series.dataoffset + tiff_pages[0].nbytes * np.arange(page_count)
            pages = [_RawPage(path, offset, page_shape, dtype) for offset in offsets.tolist()]
        else:
            pages = [open_page(f"GTIFF_DIR:off:{page.offset}:{path}") for page in tiff_pages]
        if len(pages) != page_count or page_count < (tiff.imagej_metadata or {}).get("images", 0):
            raise ValueError("it has fewer pages than it states")
    stack_dims = ["time" if axis == "T" else "page" for axis in axes if axis != "C"]
    dims = ("band", *stack_dims, "y", "x")
    if len(set(dims)) < len(dims):
        raise InputError(f"{path} has the axes {''.join(axes)}. Save only T, Z and C.")
    axes.setdefault("C", 1)
    page_grid = np.fromiter(pages, object).reshape(*axes.values())
    page_grid = np.moveaxis(page_grid, list(axes).index("C"), 0)
    shape = (len(page_grid) * first_page.shape[0], *page_grid.shape[1:], *first_page.shape[1:])
    coords = {
        dim: create_regular_coordinate(dim, length, *voxel_sizes[dim])
        for dim, length in zip(dims, shape, strict=True)
        if dim in voxel_sizes and dim not in first_page.coords
    }
    labels = first_page.labels if len(page_grid) == 1 else {}
    if len(channel_names) == shape[0] and all(channel_names):
        labels = {"band": [*map(str, channel_names)]}
    values = first_page.values
    return replace(
        first_page,
        values=values if shape == first_page.shape else _PageStack(page_grid, shape, values.dtype),
        dims=dims,
        chunk_shape=(shape[0], *[1] * len(stack_dims), *(first_page.chunk_shape or ())[1:]),
        coords=first_page.coords.assign_coords(coords | {"band": np.arange(shape[0]) + 1}),
        labels=labels,
    )


def _create_coords(raster: Raster) -> xr.Dataset:
    import rioxarray  # noqa: F401  (registers the `rio` accessor)

    crs, transform, (height, width) = raster.grid
    coords = xr.Dataset(coords={"band": raster.band_numbers} if raster.band_numbers else None)
    if not transform.is_identity:
        if transform.b == transform.d == 0:
            coords["x"] = transform.c + transform.a * (np.arange(width) + 0.5)
            coords["y"] = transform.f + transform.e * (np.arange(height) + 0.5)
        coords = coords.rio.write_transform(transform)
    elif raster.gcps[0]:
        return coords.rio.write_gcps(*raster.gcps)
    if crs:
        coords = coords.rio.write_crs(crs)
    return coords.rio.write_coordinate_system() if crs and "x" in coords else coords


def _georeference_variable(raster: Raster) -> GridVariable:
    coords = _create_coords(raster)
    grid_mapping = "spatial_ref" if "spatial_ref" in coords else None
    return replace(raster.variable, coords=coords, grid_mapping=grid_mapping)


def _describe_raster(location: Location, path: str, options: ReadOptions) -> Raster:
    """`path` is the local copy of `location`."""
    with open_raster(path) as file:
        if not file.count:
            raise InputError(f"{location} holds several rasters: {file.subdatasets}. Extract one.")
        alpha_band, notes = gdal_bands.find_alpha_band(file), list[Note]()
        band_numbers = [number for number in file.indexes if number != alpha_band]
        variable = describe_bands(file, band_numbers, options)
        gdal_bands.require_complete_file(file)
        grid = PixelGrid(file.crs, file.transform, file.shape)
        raster = Raster(location, variable, grid, band_numbers, file.gcps, file.rpcs)
        description = file.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
        has_stack_metadata = any(marker in description for marker in _STACK_MARKERS)
        may_be_stack = file.subdatasets or has_stack_metadata or path.lower().endswith(".stk")
        colors = expand_palette(file, variable)
        if file.driver == "GTiff" and may_be_stack:
            if colors is not variable and not has_stack_metadata:  # ImageJ's is only for display
                raise InputError(f"{location} has several paletted pages. Save them as RGB.")
            variable = _describe_stack(
                path,
                _georeference_variable(raster),
                lambda page_path: describe_bands(file, band_numbers, options, page_path).values,
            )
        elif colors is not variable:
            variable, band_numbers = colors, [1, 2, 3]
            text = f"{location.name} has a palette, so its red, green and blue are the features."
            notes.append(Note.from_text(text))
        else:
            bad_bands = gdal_bands.find_bad_bands(file, band_numbers)
            variable = replace(variable, excluded_features=bad_bands)
        if alpha_band:
            text = (
                f"Band {alpha_band} is marked as alpha, so it is a mask and not a feature. If it "
                f"holds data, run: gdal_edit -colorinterp_{alpha_band} undefined FILE."
            )
            notes.append(Note.from_text(text))
        return replace(
            raster,
            variable=variable,
            band_numbers=band_numbers,
            is_discrete=any("int" in dtype for dtype in file.dtypes) and set(file.scales) == {1},
            notes=notes,
        )


def _list_dependencies(path: str) -> list[str]:
    """Return the local files that GDAL reads for the raster at `path`, starting with `path`."""
    with open_raster(path) as file:
        return [name for name in file.files if not name.startswith("/vsi")]


def can_open_raster(path: str) -> bool:
    try:
        return bool(_list_dependencies(path))
    except InputError:
        return False


def _require_complete_vrt_sources(path: str) -> None:
    for source in filter(can_open_raster, _list_dependencies(path)[1:]) if _is_vrt(path) else ():
        with open_raster(source) as file:
            gdal_bands.require_complete_file(file)
        _require_complete_vrt_sources(source)


def _describe_reference_grid(options: ReadOptions) -> tuple[Raster, list[Location]]:
    """Return the raster of `options.reference_grid`, and the files that it reads."""
    if not isinstance(options.reference_grid, str | os.PathLike | Location):
        type_name = type(options.reference_grid).__name__
        raise InputError(f"reference_grid must be the path of a raster file; got a {type_name}.")
    location = Location.from_path(options.reference_grid, options.storage_options)
    if InputFiles.from_locations([location]).locations != [location]:
        raise InputError(f"reference_grid must be one raster file; got {location}.")
    path, dependencies = localize_raster(location, _list_dependencies)
    return _describe_raster(location, path, ReadOptions()), dependencies


def describe_files(files: list[DataFile], inputs: InputFiles, options: ReadOptions) -> GridSchema:
    paths, companions = dict[Location, str](), list[Location]()
    for file in sort_by_file_name(files):
        paths[file], dependencies = localize_raster(file, _list_dependencies)
        companions += [dependency for dependency in dependencies if dependency != file]
    # A directory may hold a VRT beside its source files, which are then not separate inputs.
    top_level_files = paths.keys() - set(companions)
    paths = {file: path for file, path in paths.items() if file in top_level_files} or paths
    rasters = [_describe_raster(file, path, options) for file, path in paths.items()]
    for path in paths.values():
        _require_complete_vrt_sources(path)
    if options.reference_grid is not None:
        reference, reference_files = _describe_reference_grid(options)
        combined = warp_to_reference(rasters, reference, options)
        companions += reference_files
    else:
        combined = combine_rasters(rasters, options)
    variable = combined.variable
    if variable.coords is None:
        variable = _georeference_variable(combined)
    return GridSchema(
        format_name="raster",
        variables={UNNAMED_VARIABLE: gdal_bands.exclude_empty_bands(variable, options)},
        notes=list(dict.fromkeys(note for raster in (*rasters, combined) for note in raster.notes)),
        inputs=add_companion_files(inputs, companions),
        stored_at=Location.from_path(paths[rasters[0].file]),
    )
