"""The bands of one raster file, as lazy (band, y, x) arrays that GDAL reads and masks.

A band number is GDAL's, and starts at 1. A band index is a position in an array, and starts at 0.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np
import rasterio
from rasterio import DatasetReader
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.errors import InputError, translate_read_errors
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.feature_selection import get_band_labels
from dfcm.sources.grid.layers import (
    ConcatenatedArray,
    DecodedArray,
    read_along_axis,
    read_window_with_halo,
)
from dfcm.sources.grid.schema import GridVariable
from dfcm.sources.options import ReadOptions
from dfcm.sources.regions import Region, get_regular_chunks, iter_regions

RASTER_DIMS = ("band", "y", "x")
_SEQUENTIAL_DRIVERS = ("PNG", "JPEG", "GIF", "BIGGIF", "WEBP", "AAIGrid", "XYZ")
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_GDAL_OPTIONS = {
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # that decoder accepts a truncated file
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # probe for sidecars: listing is O(files) for each open
}
_MAX_SCAN_VALUES = 1 << 22  # per read of `exclude_empty_bands`


@contextlib.contextmanager
def open_raster(path: str) -> Iterator[DatasetReader]:
    """Open once per tile: a handle is not thread-safe, and closing it frees GDAL's block cache."""
    with translate_read_errors(path, rasterio.errors.RasterioError), rasterio.Env(**_GDAL_OPTIONS):
        with suppress_warnings(rasterio.errors.NotGeoreferencedWarning):
            file = rasterio.open(path)
        with file:
            yield file


def require_complete_file(file: DatasetReader) -> None:
    """Raise OSError if `file` is truncated. Some drivers would read the missing end as zeros."""
    header = file.tags(ns="ENVI")
    if file.driver == "ENVI" and header.get("file_compression", "0") == "0":
        band_bytes = file.width * file.height * np.dtype(file.dtypes[0]).itemsize
        declared_size = int(header.get("header_offset", 0)) + file.count * band_bytes
    elif file.driver == "GPKG":  # SQLite's page size × page count
        declared_size = int(np.fromfile(file.files[0], ">u2", 1, offset=16)[0])
        declared_size *= int(np.fromfile(file.files[0], ">u4", 1, offset=28)[0])
    elif file.driver == "PCIDSK":
        declared_size = 512 * int(np.fromfile(file.files[0], "S16", 1, offset=16)[0])
    else:
        if file.block_shapes[0][0] == 1 and file.driver not in (*_SEQUENTIAL_DRIVERS, "GTiff"):
            with rasterio.Env(GDAL_ONE_BIG_READ="NO"):  # otherwise a raw format does not raise
                for row in (0, file.height - 1):
                    file.read(window=Window(file.width - 1, row, 1, 1))
        return
    if (file_size := os.path.getsize(file.files[0])) < declared_size:
        raise OSError(f"it has {file_size:,} bytes, and its header declares {declared_size:,}")


def resolve_window(index: tuple[Any, ...], shape: tuple[int, ...]) -> Region:
    """Return the last two slices of `index`, with explicit bounds within `shape`."""
    return tuple(slice(*s.indices(n)[:2]) for s, n in zip(index[-2:], shape[-2:], strict=True))


def find_alpha_band(file: DatasetReader) -> int | None:
    """Return the number of the alpha band, unless it is the only band."""
    has_alpha = ColorInterp.alpha in file.colorinterp and file.count > 1
    return file.colorinterp.index(ColorInterp.alpha) + 1 if has_alpha else None


def has_mask_band(file: DatasetReader) -> bool:
    """Whether anything but a nodata value marks missing pixels."""
    plain_flags = [MaskFlags.all_valid], [MaskFlags.nodata]
    return bool(find_alpha_band(file)) or any(f not in plain_flags for f in file.mask_flag_enums)


def has_color_key(file: DatasetReader) -> bool:
    """Whether a pixel is missing only if all its bands have their nodata values, as in a PNG."""
    return {MaskFlags.per_dataset, MaskFlags.nodata} <= {*file.mask_flag_enums[0]}


def read_valid_mask(file: DatasetReader, band_numbers: list[int], window: Region) -> np.ndarray:
    """Return (band, y, x) booleans. Unlike GDAL, apply alpha even if there is a nodata value."""
    with suppress_warnings(rasterio.errors.NodataShadowWarning):
        is_valid = file.read_masks(band_numbers, window=Window.from_slices(*window)) != 0
    if alpha_band := find_alpha_band(file):
        is_valid &= file.read(alpha_band, window=Window.from_slices(*window)) != 0
    return is_valid


@dataclass(frozen=True, repr=False)
class _StoredBands:
    """Undecoded values. If `is_masked`, `dtype` is a float type and masked pixels are NaN."""

    takes_lists = True  # the band index may be a list

    path: str
    band_numbers: list[int]
    shape: tuple[int, ...]
    dtype: np.dtype
    is_masked: bool
    cache_id: uuid.UUID = field(default_factory=uuid.uuid4)  # the file may change between opens

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        band_numbers = np.array(self.band_numbers)[index[0]].tolist()
        with open_raster(self.path) as file:
            return read_window_with_halo(
                lambda window: self._read_bands(file, band_numbers, window),
                (self.cache_id, self.path, *band_numbers),
                resolve_window(index, self.shape),
                file.block_shapes[0],
                file.shape,
            )

    def _read_bands(self, file: DatasetReader, numbers: list[int], window: Region) -> np.ndarray:
        values = file.read(numbers, window=Window.from_slices(*window))
        if self.is_masked:
            values = values.astype(self.dtype, copy=False)
            values[~read_valid_mask(file, numbers, window)] = np.nan
        return values


@dataclass(frozen=True, repr=False)
class DecodedBands:
    """`array` after `decoding` and `scales`: floats, with NaN for missing values."""

    takes_lists = True  # the band index may be a list

    array: Any
    decoding: Decoding
    scales: np.ndarray | None = None  # (2, bands): factors and offsets

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.decoding.dtype, np.float32)

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        band_indices = np.arange(self.shape[0])[index[0]].tolist()
        values = self.decoding(read_along_axis(self.array, index, 0, band_indices))
        if self.scales is None:
            return values.astype(self.dtype, copy=False)
        factors, offsets = self.scales[:, band_indices, None, None].astype(self.dtype)
        return values * factors + offsets


@dataclass(frozen=True, repr=False)
class PaletteColors:
    """Red, green and blue, with NaN for a missing or transparent palette entry."""

    palette_indices: GridVariable  # of shape (1, y, x)
    palette: np.ndarray  # (3, entries + 1), whose last entry is NaN
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, *self.palette_indices.shape[1:])

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.look_up(self.palette_indices.values[:, *index[1:]])[index[0]]

    def look_up(self, stored: np.ndarray) -> np.ndarray:
        indices = np.nan_to_num(self.palette_indices.decoding(stored)[0], nan=self.palette.shape[1])
        return self.palette.take(indices.astype(np.intp), axis=1, mode="clip")


def expand_palette(file: DatasetReader, indices: GridVariable) -> GridVariable:
    """Return the RGB bands of a paletted band; `indices` if its palette is absent or identity."""
    if file.colorinterp[0] != ColorInterp.palette or indices.shape[0] != 1:
        return indices
    rgba = np.array([*file.colormap(1).values(), (0, 0, 0, 0)], np.float32).T
    if (rgba[:3, :-1] == np.arange(rgba.shape[1] - 1)).all():
        return indices
    values: Any = PaletteColors(indices, np.where(rgba[3], rgba[:3], np.nan))
    if dask.is_dask_collection(stored := indices.values):  # its tasks must not reference it
        look_up = PaletteColors(GridVariable(None, indices.decoding), values.palette).look_up
        chunks = ((3,), *stored.chunks[1:])
        values = stored.map_blocks(look_up, chunks=chunks, meta=np.empty((0, 0, 0), np.float32))
    return GridVariable(
        values,
        Decoding(values.dtype),
        indices.dims,
        indices.chunk_shape and (3, *indices.chunk_shape[1:]),
        rgb_features=("1", "2", "3"),
        palette_indices=indices,
    )


def describe_bands(
    file: DatasetReader, band_numbers: list[int], options: ReadOptions, page_path: str | None = None
) -> GridVariable:
    """`page_path` is GDAL's name for a TIFF page of the same layout, to read instead of `file`."""
    if "complex" in (dtype_name := file.dtypes[band_numbers[0] - 1]):
        raise InputError(
            f"{file.name} holds {dtype_name} values. Convert them to real numbers, such as their "
            "amplitude."
        )
    values: ConcatenatedArray | _StoredBands | DecodedBands
    # The bands of a VRT may differ in dtype and nodata value.
    if len({(file.dtypes[n - 1], repr(file.nodatavals[n - 1])) for n in band_numbers}) > 1:
        bands = [describe_bands(file, [number], options) for number in band_numbers]
        values = ConcatenatedArray([DecodedArray(band.values, band.decoding) for band in bands], 0)
        decoding = Decoding(values.dtype)
    else:
        dtype, nodata = np.dtype(dtype_name), file.nodatavals[band_numbers[0] - 1]
        # GDAL matches a float nodata value approximately. An integer one needs no mask read.
        is_masked = has_mask_band(file) or (dtype.kind == "f" and np.isfinite(nodata or np.nan))
        dtype = np.result_type(dtype, np.float32) if is_masked else dtype
        shape = (len(band_numbers), *file.shape)
        values = _StoredBands(page_path or file.name, band_numbers, shape, dtype, is_masked)
        attrs = {} if has_color_key(file) else {"_FillValue": nodata}
        decoding = Decoding.from_attributes(dtype, options, attrs)
        scales = np.array([file.scales, file.offsets])[:, np.subtract(band_numbers, 1)]
        if (scales != [[1], [0]]).any():  # na_values match both stored and scaled values
            values = DecodedBands(values, decoding, scales)
            decoding = Decoding.from_attributes(values.dtype, options)
    block_shape = file.shape if file.driver in _SEQUENTIAL_DRIVERS else file.block_shapes[0]
    labels = get_band_labels(file.descriptions, band_numbers)
    chunk_shape = (len(band_numbers), *block_shape)
    names = labels.get("band") or map(str, band_numbers)
    by_color = {file.colorinterp[n - 1]: name for n, name in zip(band_numbers, names, strict=True)}
    rgb = tuple(by_color[color] for color in _RGB) if by_color.keys() >= {*_RGB} else ()
    return GridVariable(values, decoding, RASTER_DIMS, chunk_shape, labels=labels, rgb_features=rgb)


def find_bad_bands(file: DatasetReader, band_numbers: list[int]) -> dict[int, str]:
    """Return {index in `band_numbers`: reason} for the zeros of an ENVI bad-band list."""
    flags = file.tags(ns="ENVI").get("bbl", "").strip("{} ").split(",")
    bad = {n for n, flag in enumerate(flags, 1) if re.fullmatch(r"0(\.0*)?(e.*)?", flag.strip())}
    return {i: "marked as bad in the ENVI header" for i, n in enumerate(band_numbers) if n in bad}


def exclude_empty_bands(variable: GridVariable, options: ReadOptions) -> GridVariable:
    """Exclude all-NaN bands. The scan starts at the center, and stops at a band's first value."""
    is_multiband = variable.dims == RASTER_DIMS and variable.shape[0] > 1
    if options.columns or not is_multiband or variable.decoding.dtype.kind != "f":
        return variable
    bands = DecodedBands(variable.values, variable.decoding)
    band_count, height, width = variable.shape
    _, block_height, block_width = variable.chunk_shape or variable.shape
    row_count = max(_MAX_SCAN_VALUES // (band_count * block_width), 1)
    row_count = row_count // block_height * block_height or row_count
    center = tuple(slice(size // 2, size // 2 + 1) for size in (height, width))
    empty = [index for index in range(band_count) if index not in variable.excluded_features]
    candidate_count = len(empty)
    for window in (
        center,
        *iter_regions(
            (get_regular_chunks(height, row_count), get_regular_chunks(width, block_width))
        ),
    ):
        if not empty:
            break
        empty = np.compress(np.isnan(bands[empty, *window]).all(axis=(1, 2)), empty).tolist()
    excluded = dict.fromkeys(empty, "nodata everywhere") if len(empty) < candidate_count else {}
    return replace(variable, excluded_features={**variable.excluded_features, **excluded})
