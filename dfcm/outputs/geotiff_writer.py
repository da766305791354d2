"""Write one field as a tiled, georeferenced GeoTIFF with overviews, a PNG or a TIFF stack."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import tifffile
import xarray as xr
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import Resampling
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetWriter, MemoryFile

from dfcm.dataflow import memory, progress, thread_executor
from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.errors import InputError
from dfcm.outputs.image_tiles import PALETTE, FieldImage
from dfcm.scoring.executor import OutputTiling
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.grid.coordinates import (
    find_axis,
    get_crs,
    get_crs_unit_factor,
    get_declared_transform,
    get_grid_mapping_attributes,
    get_pixel_transform,
    get_units,
    is_x_axis,
)
from dfcm.sources.regions import Region, get_regular_chunks, iter_regions, plan_tiles
from dfcm.sources.source import RowSource
from dfcm.storage import temporary_files
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location

_REMEDY = "Write a .nc or .zarr output."
_TILE_SIZE = 256  # the height and width of the TIFF's tiles
_CACHE_BYTES = 64 << 20  # GDAL's default is 5% of the machine's memory


class _TiffGeoreference(NamedTuple):
    axis_order: list[int]  # a permutation of the source's axes that ends with y and x
    crs: str | None
    transform: Affine | None
    gcps: list[GroundControlPoint] | None = None


class GeoTiffWriter:
    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        self.georeference, self.k = _derive_georeference(source), scorer.clusters.k
        # Only unsigned dtypes support a colormap. −1 wraps to their maximum, which is nodata.
        label_dtype, axis_order = np.min_scalar_type(self.k).type, self.georeference.axis_order
        self.image = FieldImage.from_scorer(scorer, tiling, axis_order, label_dtype)
        self.open_block = self.image.open_block

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        with self.image.open_reader(blocks) as read_window, files.create_file_by_path(name) as path:
            try:
                with _create_gdal_env(), suppress_warnings(NotGeoreferencedWarning):
                    self._write_tiff(path, read_window)
            except Exception as error:
                if not type(error).__module__.startswith("rasterio"):  # no public base class
                    raise
                raise OSError(f"{name} could not be written ({error}). Is the disk full?") from None

    def _write_tiff(self, path: str, read_window: Callable[[Region], np.ndarray]) -> None:
        band_count, *unit_axes, height, width = self.image.shape
        max_pixels = max(self.image.max_window_size // band_count, _TILE_SIZE**2)
        tile_sizes = get_regular_chunks(height, _TILE_SIZE), get_regular_chunks(width, _TILE_SIZE)
        windows = plan_tiles(tile_sizes, max_pixels, max_pixels)
        reduction = max((max(height, width) - 1) // _TILE_SIZE, 1)
        levels = range(reduction.bit_length() if height * width > 1 else 0)
        leading_slices = (slice(0, band_count), *(slice(0, 1) for _ in unit_axes))
        with rasterio.open(path, "w", **self._build_profile()) as file:
            self._write_band_metadata(file)
            for rows, columns in progress.track_items(
                f"making {Path(path).name}", iter_regions(windows)
            ):
                values = read_window((*leading_slices, rows, columns))
                window = (rows.start, rows.stop), (columns.start, columns.stop)
                file.write(values.reshape(band_count, *values.shape[-2:]), window=window)
        progress.listener.get()(f"making the overviews of {Path(path).name}", 0.0)
        _require_all_tiles(path, [None])  # GDAL can crash on building a truncated file's overviews
        with rasterio.open(path, "r+") as file:
            file.build_overviews([2 << level for level in levels], Resampling.nearest)
        _require_all_tiles(path, levels)

    def _build_profile(self) -> dict[str, Any]:
        image, is_label = self.image, self.image.field == "label"
        return {
            "driver": "GTiff",
            "count": image.band_count,
            "height": image.shape[-2],
            "width": image.shape[-1],
            "dtype": image.dtype,
            "nodata": np.iinfo(image.dtype).max if is_label else np.nan,
            "crs": self.georeference.crs,
            "transform": self.georeference.transform,
            "gcps": self.georeference.gcps,
            "tiled": True,
            "blockxsize": _TILE_SIZE,
            "blockysize": _TILE_SIZE,
            "interleave": "band",
            "compress": "deflate",
            "zlevel": 1,
            "predictor": 1 if is_label else 3,
            "bigtiff": "if_safer",
        }

    def _write_band_metadata(self, file: DatasetWriter) -> None:
        field, labels = self.image.field, range(self.k)
        file.descriptions = [f"{field}_{i}" for i in labels] if field == "membership" else [field]
        if field == "label":
            file.write_colormap(1, _create_colormap(self.k))


class PngWriter(GeoTiffWriter):
    """Labels as palette indices, or 16-bit gray. GDAL puts any georeference in a sidecar file."""

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        keys = ("count", "height", "width", "dtype", "nodata", "crs", "transform", "gcps")
        profile = {key: value for key, value in self._build_profile().items() if key in keys}
        with (
            self.image.open_reader(blocks) as read_window,
            tempfile.TemporaryDirectory(dir=temporary_files.get_process_directory()) as directory,
            suppress_warnings(NotGeoreferencedWarning),
            rasterio.Env(GDAL_PAM_ENABLED=bool(profile["transform"] or profile["gcps"])),
        ):
            with rasterio.open(Path(directory, name), "w", "PNG", zlevel=1, **profile) as file:
                file.write(read_window(tuple(slice(0, size) for size in self.image.shape)))
                if self.image.dtype == np.uint8:
                    file.write_colormap(1, _create_colormap(255) | {255: (0, 0, 0, 0)})
            files.write_files({path.name: path.read_bytes() for path in Path(directory).iterdir()})


class TiffStackWriter:
    """An ImageJ hyperstack with the input's voxel size. Memberships are its channels."""

    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        label_dtype = np.min_scalar_type(scorer.clusters.k).type
        self.image = FieldImage.from_scorer(scorer, tiling, range(len(source.shape)), label_dtype)
        self.open_block = self.image.open_block

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        band_count, *stack_shape, height, width = self.image.shape
        dtype = np.dtype(np.float32) if self.image.dtype.kind == "f" else self.image.dtype
        axes = "T" if source.dims[:-2] == ("time",) else "TZ"[-len(stack_shape) :]
        metadata, steps = dict[str, object](axes=f"{axes}CYX"), {"page": 1.0, "y": 1.0, "x": 1.0}
        for dim, key in (("page", "zunit"), ("y", "yunit"), ("x", "unit")):
            if dim in source.coords and len(axis := source.coords[dim]) > 1:
                steps[dim] = abs(float(axis[1] - axis[0]))
                metadata[key] = get_units(axis).replace("µ", "u")  # ImageJ's metadata is ASCII
        with self.image.open_reader(blocks) as read_window, files.create_file_by_path(name) as path:
            windows = (
                (slice(0, band_count), *(slice(i, i + 1) for i in index), *np.s_[0:height, 0:width])
                for index in np.ndindex(*stack_shape)
            )
            pages = (
                b.reshape(height, width).astype(dtype) for w in windows for b in read_window(w)
            )
            tifffile.imwrite(
                path,
                pages,
                shape=(*stack_shape, band_count, height, width),
                dtype=dtype,
                imagej=True,
                compression="zlib",
                resolution=(1 / steps["x"], 1 / steps["y"]),
                metadata=metadata | {"spacing": steps["page"]},
            )


def _create_colormap(k: int) -> dict[int, tuple[int, ...]]:
    return {i: (*bytes.fromhex(PALETTE[i % len(PALETTE)][1:]), 255) for i in range(k)}


def require_map(source: RowSource) -> None:
    """Raise unless `source` is a 2-D grid whose georeference a GeoTIFF can store."""
    crs = _derive_georeference(source).crs
    with _create_gdal_env(), suppress_warnings(NotGeoreferencedWarning), MemoryFile() as probe:
        probe.open("GTiff", 1, 1, 1, crs=crs, dtype="uint8").close()
        with probe.open() as written:
            if crs and not written.crs:
                raise InputError(
                    f"A .tif cannot hold the CRS of {source.name}. Write a .nc output."
                )


def _derive_georeference(source: RowSource) -> _TiffGeoreference:
    shape, dims, coords = source.shape, source.dims, source.coords
    order = sorted(range(len(shape)), key=lambda axis: len(shape) > 2 and shape[axis] > 1)
    if len(shape) < 2 or any(shape[axis] > 1 for axis in order[:-2]) or 0 in shape:
        remedy = _REMEDY if len(shape) > 1 else "Write a .parquet or .csv output."
        raise InputError(
            f"A .tif holds a map, but the rows of {source.name} lie along "
            f"{' and '.join(dims)}. {remedy}"
        )
    if coords is None:
        return _TiffGeoreference(order, None, None)
    if (dims[order[-2]] in coords or get_grid_mapping_attributes(coords)) and is_x_axis(
        coords, dims[order[-2]]
    ):
        order[-2:] = order[-1], order[-2]
    y, x = (dims[axis] for axis in order[-2:])
    crs = get_crs(coords)
    crs_text = crs.to_wkt() if crs else "EPSG:4326" if find_axis(coords, [x], "longitude") else None
    has_indexes = all(dim in coords and coords[dim].dtype.kind in "iuf" for dim in (x, y))
    if "gcps" in (attributes := get_grid_mapping_attributes(coords)) and not has_indexes:
        import rioxarray  # noqa: F401  (registers xarray's `rio` accessor)

        gcps = xr.Dataset(coords={"spatial_ref": ((), 0, attributes)}).rio.get_gcps()
        return _TiffGeoreference(order, crs_text, None, gcps)
    if has_indexes:
        stored = Affine.from_gdal(*get_declared_transform(coords) or (0, 1, 0, 0, 0, 1))
        left, dx = _fit_spacing(coords[x], get_crs_unit_factor(coords[x], crs), stored.c, stored.a)
        top, dy = _fit_spacing(coords[y], get_crs_unit_factor(coords[y], crs), stored.f, stored.e)
        return _TiffGeoreference(order, crs_text, Affine(dx, 0, left, 0, dy, top))
    transform = get_pixel_transform(coords, y, x)
    if not transform and any(variable.ndim > 1 for variable in coords.variables.values()):
        raise InputError(f"A .tif cannot hold the coordinates of a curved grid. {_REMEDY}")
    return _TiffGeoreference(order, crs_text, Affine.from_gdal(*transform) if transform else None)


def _fit_spacing(
    axis: xr.DataArray, unit_factor: float, stored_edge: float, stored_step: float
) -> tuple[float, float]:
    """The first pixel's edge and the step, in CRS units. The unrounded stored values come first."""
    centers = axis.to_numpy().astype(float) * unit_factor
    mean_step = (centers[-1] - centers[0]) / (len(centers) - 1) if len(centers) > 1 else stored_step
    rounding_error = np.spacing(abs(axis.to_numpy()).max()) * unit_factor
    candidates = (stored_edge, stored_step, 1e-6), (centers[0] - mean_step / 2, mean_step, 0.01)
    for edge, step, tolerance in candidates:
        residuals = abs(edge + step * (np.arange(len(centers)) + 0.5) - centers)
        if step and residuals.max() <= tolerance * abs(step) + 2 * rounding_error:
            return edge, step
    raise InputError(f"A .tif needs even steps, and those along {axis.name!r} are not. {_REMEDY}")


def _create_gdal_env() -> rasterio.Env:
    return rasterio.Env(
        GDAL_PAM_ENABLED=False,  # no sidecar files, since only the TIFF is committed
        GDAL_CACHEMAX=memory.cap_to_budget(1 / 16, _CACHE_BYTES),
        GDAL_NUM_THREADS=thread_executor.get_thread_count(),
        ZLEVEL_OVERVIEW=1,
    )


def _require_all_tiles(path: str, overview_levels: Iterable[int | None]) -> None:
    """GDAL logs, but does not raise, a write error that occurs on close, as on a full disk."""
    file_size = os.path.getsize(path)
    for level in overview_levels:
        with rasterio.open(path, overview_level=level) as file:
            for band in file.indexes:
                for (row, column), _ in file.block_windows(band):
                    offset, size = (
                        int(file.get_tag_item(f"BLOCK_{tag}_{column}_{row}", "TIFF", band) or 0)
                        for tag in ("OFFSET", "SIZE")
                    )
                    if not size or offset + size > file_size:
                        raise rasterio.RasterioIOError("it lacks some tiles")
