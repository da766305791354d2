"""The reader for polygon files as masks, which are rasterized one tile at a time."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyogrio
import pyproj
import shapely
from rasterio.features import rasterize

from dfcm.errors import InputError, format_names, translate_read_errors
from dfcm.sources.file_listing import InputFiles
from dfcm.sources.grid.gdal_bands import resolve_window
from dfcm.sources.grid.warping import PixelGrid, copy_to_dataset
from dfcm.sources.regions import Region
from dfcm.sources.schema import SourceSchema
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import get_or_build_directory

_SHAPEFILE_SIDECARS = (".shx", ".dbf", ".prj")
_SEGMENT_COUNT = 256  # along the polygons' extent, so that edges can curve in another CRS
_LONGITUDE_SHIFTS = (-360, 0, 360)  # longitudes may run from 0 or from -180


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PolygonSchema(SourceSchema):
    is_table = False

    polygons: np.ndarray
    crs: str | None


def describe_polygons(file: Location) -> PolygonSchema:
    inputs, path = InputFiles.from_locations([file]), file.path
    if path.lower().endswith(".shp"):
        suffixes = [case for suffix in _SHAPEFILE_SIDECARS for case in (suffix, suffix.upper())]
        sidecars = (file.with_path(path[:-4] + suffix) for suffix in suffixes)
        inputs = InputFiles.from_locations(
            [file, *(sidecar for sidecar in sidecars if sidecar.exists())]
        )

    def download_files(directory: Location) -> None:
        for member in inputs.locations:
            member.download_to((directory / member.name).path)

    if not file.is_local:
        path = (
            get_or_build_directory((file, *inputs.files.items()), download_files) / file.name
        ).path
    errors = pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, shapely.GEOSException
    with translate_read_errors(file, *errors):
        layers = [str(name) for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
        if len(layers) != 1:
            raise InputError(
                f"A polygon mask needs one layer, and {file} has: "
                f"{format_names(layers) or 'none'}. Extract one with ogr2ogr."
            )
        metadata, _, shapes, _ = pyogrio.raw.read(path, layer=layers[0], columns=[], force_2d=True)
        polygons = _extract_polygons(shapely.make_valid(shapely.from_wkb(shapes, on_invalid="fix")))
    if not len(polygons):
        raise InputError(f"{file} has no polygons. Buffer points or lines to use them as a mask.")
    return PolygonSchema(
        format_name="polygon file",
        polygons=polygons,
        crs=metadata["crs"],
        inputs=inputs,
        origin=inputs.origin,
    )


def _extract_polygons(shapes: np.ndarray) -> np.ndarray:
    members = shapely.get_parts(shapely.get_parts(shapes))  # collections may hold multipolygons
    return members[shapely.area(members) > 0]


def _get_bounds(grid: PixelGrid) -> tuple[float, float, float, float]:
    height, width = grid.shape
    x, y = grid.transform @ (np.array([0, 0, width, width]), np.array([0, height, 0, height]))
    return x.min(), y.min(), x.max(), y.max()


def _clip_polygons(
    polygons: np.ndarray, bounds: tuple[float, ...], is_geographic: bool
) -> np.ndarray:
    """Clip `polygons` to `bounds` plus a margin, in the longitude range that `bounds` uses."""
    left, bottom, right, top = bounds
    right += 360 if is_geographic and right < left else 0
    box = shapely.box(left, bottom, right, top).buffer((top - bottom) / 16, join_style="mitre")
    if is_geographic:
        shifted = [shapely.transform(polygons, partial(np.add, (x, 0))) for x in _LONGITUDE_SHIFTS]
        polygons = np.concatenate(shifted)
    return _extract_polygons(shapely.intersection(polygons, box))


def project_polygons(schema: PolygonSchema, grid: PixelGrid) -> PolygonArray:
    if not schema.crs or not grid.crs:
        input_name = "The data" if schema.crs else schema.description
        raise InputError(f"{input_name} has no CRS, so the polygons cannot be aligned. Assign one.")
    source, target = pyproj.CRS(schema.crs), pyproj.CRS(grid.crs.wkt)
    polygons, bounds = schema.polygons, _get_bounds(grid)
    if not source.equals(target, ignore_axis_order=True):
        try:
            transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
            source_bounds = transformer.transform_bounds(*bounds, direction="INVERSE")
        except pyproj.exceptions.ProjError:
            raise InputError(
                f"The CRS of {schema.name}, {source.name}, cannot be transformed to the data's, "
                f"{target.name}. Assign the right one."
            ) from None
        # Far from the data, the data's projection may be undefined.
        if source.is_geographic and np.isfinite(source_bounds).all():
            polygons = _clip_polygons(polygons, source_bounds, is_geographic=True)
        if len(polygons):
            extent = np.ptp(shapely.total_bounds(polygons).reshape(2, 2), axis=0).max()
            polygons = shapely.segmentize(polygons, extent / _SEGMENT_COUNT)
            polygons = shapely.transform(polygons, transformer.transform, interleaved=False)
            polygons = shapely.make_valid(polygons[np.isfinite(shapely.area(polygons))])
    polygons = _clip_polygons(polygons, bounds, target.is_geographic)
    return PolygonArray(polygons, shapely.bounds(polygons), grid)


@dataclass(frozen=True, eq=False, repr=False)
class PolygonArray:
    """A lazy array of shape (y, x) that is 1 where a pixel's center is in a polygon."""

    ndim = 2
    dtype = np.dtype(np.uint8)

    polygons: np.ndarray  # in the CRS of `grid`
    bounds: np.ndarray  # (polygons, 4)
    grid: PixelGrid

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    def __getitem__(self, index: Region) -> np.ndarray:
        tile = self.grid.crop_to_window(resolve_window(index, self.shape))
        left, bottom, right, top = _get_bounds(tile)
        is_near = (self.bounds[:, :2] <= (right, top)) & (self.bounds[:, 2:] >= (left, bottom))
        values = np.zeros(tile.shape, self.dtype)
        if not values.size:
            return values
        # Clipping is much faster than handing every vertex to GDAL for every tile.
        polygons = shapely.clip_by_rect(
            self.polygons[is_near.all(axis=1)], left, bottom, right, top
        )
        if not len(polygons := _extract_polygons(polygons)):
            return values
        # For an ndarray, rasterio swaps the process's warning filters, which is not thread-safe.
        with copy_to_dataset(values[None], transform=tile.transform) as dataset:
            rasterize(polygons, dst_path=dataset, transform=tile.transform)
            return dataset.read(1, out=values)
