"""Detect an input's format and dispatch to its reader, which is imported on first use."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import unquote

from dfcm.errors import InputError, require_library
from dfcm.sources import file_listing
from dfcm.sources.file_listing import DataFile, InputFiles, list_possible_sidecars
from dfcm.sources.grid.array_reader import describe_array, is_sparse_array
from dfcm.sources.grid.schema import (
    GridSchema,
    Mask,
    MaskRule,
    apply_rule_options,
    get_default_rule,
)
from dfcm.sources.options import TEXT_OPTIONS, ReadOptions
from dfcm.sources.partition_filter import (
    Partition,
    PartitionFilter,
    is_partition_selected,
    resolve_where,
)
from dfcm.sources.schema import Note, SourceSchema
from dfcm.storage.location import Location


class InputFormat(NamedTuple):
    suffix_pattern: str  # a regular expression for the end of a file name
    module: str  # in dfcm.sources; defines `describe_files(files, inputs, options)`
    extra: str = ""  # the package extra that installs `library`
    library: str = ""


_PARQUET = InputFormat(r"\.(parquet|parq|pq)(\.\w+)?", "table.parquet_reader")
_RASTER = InputFormat(
    r"\.(tiff?|vrt|jp2|img|bsq|bil|bip)", "grid.gdal_reader", "geotiff", "rioxarray"
)
_TEXT = InputFormat(r"\.(csv|tsv|tab|txt|data?)(\.(gz|bz2|xz|zst|zip))?", "table.text_reader")
# In order of precedence, for a directory that contains several formats.
_FORMATS = (
    _PARQUET,
    InputFormat(r"\.npy", "grid.array_reader"),
    InputFormat(r"\.h5ad", "matrix.anndata_reader", "anndata", "anndata"),
    InputFormat(r"\.(nc4?|cdf)", "grid.netcdf_reader", "netcdf", "netCDF4"),
    InputFormat(r"\.nii(\.gz)?", "grid.nifti_reader", "nifti", "nibabel"),
    _RASTER,
    _TEXT,
    InputFormat(r"\.xlsx", "table.xlsx_reader", "xlsx", "python_calamine"),
    InputFormat(r"\.npz", "matrix.sparse_reader"),
    _RASTER._replace(suffix_pattern=r"\.(png|jpe?g|asc|hgt|gri?b2?)"),
)
_10X_MATRIX_NAME = re.compile(r"(matrix\.mtx(\.gz)?|_bc_matri(x|ces_h5)\.h5)$")
_POSSIBLE_ENVI_NAME = re.compile(r"[^.]*|.*\.(dat|raw|bin|envi)", re.IGNORECASE)
POLYGON_SUFFIXES = (".gpkg", ".shp", ".shp.zip", ".geojson", ".json", ".fgb", ".kml", ".gml")
PATH_TYPES = (str, os.PathLike, Location)
_XARRAY_CLASSES = ("DataArray", "Dataset", "DataTree")


def describe_input(target: Any, options: ReadOptions) -> SourceSchema:
    """Describe a path, a list of paths or an object, and reject options that do not apply to it."""
    paths = target if isinstance(target, list | tuple) else [target]
    if paths and all(isinstance(path, PATH_TYPES) for path in paths):
        locations = [Location.from_path(path, options.storage_options) for path in paths]
        schema = _describe_locations(locations, options)
    else:
        schema = _describe_object(target, options)
        may_wrap_zarr = "zarr" in sys.modules and (
            _is_instance(target, "xarray", *_XARRAY_CLASSES)
            or _is_instance(target, "dask.array", "Array")
        )
        if may_wrap_zarr and isinstance(schema, GridSchema):
            from dfcm.sources.grid.zarr_reader import add_zarr_chunk_checks

            schema = add_zarr_chunk_checks(schema, options)
    description = f"a {schema.format_name}"
    if schema.format_name not in ("text table", "spreadsheet"):
        options.reject_options(description, *TEXT_OPTIONS)
    if not schema.is_table or schema.inputs is None:
        options.reject_options(f"{description}, which has no partitions", "where")
    if schema.format_name != "raster":
        options.reject_options(description, "reference_grid")
    if schema.is_table or schema.is_matrix or schema.inputs is None:
        options.reject_options(description, "combine")
    if isinstance(schema, GridSchema):
        schema = replace(schema, masks=_describe_masks(schema, options))
    else:
        options.reject_options(description, "mask_exclude_values", "mask_exclude_bits")
    return replace(schema, origin=schema.inputs.origin) if schema.inputs else schema


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Like `isinstance`, but False if the module has not been imported."""
    # A module that another thread is still importing may lack these attributes.
    module = sys.modules.get(module_name)
    return isinstance(value, tuple(getattr(module, name, ()) for name in class_names))


def _describe_object(data: Any, options: ReadOptions) -> SourceSchema:
    if _is_instance(data, "anndata", "AnnData"):
        from dfcm.sources.matrix.anndata_reader import describe_anndata_object

        return describe_anndata_object(data, options)
    if is_sparse_array(data):
        from dfcm.sources.matrix.sparse_reader import describe_sparse_matrix

        return describe_sparse_matrix(data)
    if _is_instance(data, "xarray", *_XARRAY_CLASSES):
        from dfcm.sources.grid.xarray_reader import describe_xarray_object

        return describe_xarray_object(data, options)
    if _is_instance(data, "nibabel.spatialimages", "SpatialImage"):
        from dfcm.sources.grid.nifti_reader import describe_nifti_image

        return describe_nifti_image(data, options)
    if _is_instance(data, "deltalake", "DeltaTable"):
        from dfcm.sources.table.delta_reader import describe_opened_table

        return describe_opened_table(data, options)
    if _is_instance(data, "zarr", "Array", "Group"):
        from dfcm.sources.grid.zarr_reader import describe_zarr_node

        return describe_zarr_node(data, options)
    if (
        _is_instance(data, "pyarrow", "Table", "RecordBatch")
        or _is_instance(data, "polars", "DataFrame", "LazyFrame")
        or _is_instance(data, "duckdb", "DuckDBPyRelation")
    ):
        from dfcm.sources.table.frame_reader import describe_arrow

        return describe_arrow(data)
    if (
        isinstance(data, Mapping)
        or _is_instance(data, "pandas", "DataFrame")
        or _is_instance(data, "dask.dataframe", "DataFrame", "Series")
        or (_is_instance(data, "pandas", "Series") and data.dtype.kind == "O")  # holds vectors
    ):
        from dfcm.sources.table.frame_reader import describe_frame

        return describe_frame(data)
    return describe_array(data, options)


def _describe_locations(locations: list[Location], options: ReadOptions) -> SourceSchema:
    first = locations[0]
    markers = [first / name for name in file_listing.ZARR_MARKERS]
    if first.is_web and ".zarr" in first.path.lower():
        # An HTTP server may not list directories, so probe for the store's metadata files.
        inputs = InputFiles.from_locations(
            [marker for marker in markers if marker.exists()] or locations
        )
    else:
        inputs = InputFiles.from_locations(locations)
    is_zarr = any(file.path in inputs.files or file.path[1:] in inputs.files for file in markers)
    if (is_zarr and len(locations) == 1) or first.name.lower().endswith(".zarr.zip"):
        from dfcm.sources.grid.zarr_reader import describe_zarr_store

        return describe_zarr_store(first, inputs, options)
    from dfcm.sources.grid.satellite_products import describe_scene_or_files

    return describe_scene_or_files(inputs, options, _describe_files)


def _describe_files(inputs: InputFiles, options: ReadOptions) -> SourceSchema:
    """Describe the files of the format with the highest precedence, and note the others."""
    if file_listing.is_delta_table(inputs):
        require_library("deltalake", "delta", f"Reading {inputs.origin}")
        from dfcm.sources.table import delta_reader

        return delta_reader.describe_table(inputs, options)
    inputs, files = _select_data_files(inputs, options)
    formats = [_detect_format(file.location) for file in files]
    if files and not any(formats) and _is_gdal_readable(files[0].location):
        suffixes = [os.path.splitext(file.location.name)[1] for file in files]
        formats = [_RASTER if suffix == suffixes[0] else None for suffix in suffixes]
    input_format = next((candidate for candidate in _FORMATS if candidate in formats), None)
    # The text files beside a 10x matrix hold only the names of its rows and columns.
    if input_format in (None, _TEXT) and any(map(_10X_MATRIX_NAME.search, inputs.files)):
        raise InputError(
            f"{inputs.origin} holds a 10x Genomics matrix: read it with scanpy (read_10x_mtx or "
            "read_10x_h5), and pass the AnnData or save it as .h5ad."
        )
    if input_format is None:
        raise InputError(
            f"{inputs.origin} is not in a format that dfcm reads. Give it a zarr store, parquet "
            "files, or .csv, .tsv, .xlsx, .npy, .npz, .h5ad, .nc, .nii or raster files such as "
            ".tif."
        )
    pairs = list(zip(files, formats, strict=True))
    selected = [file for file, file_format in pairs if file_format == input_format]
    skipped = [file.location for file, file_format in pairs if file_format != input_format]
    if input_format.module == _RASTER.module:
        sidecars = {
            sidecar.path for file in selected for sidecar in list_possible_sidecars(file.location)
        }
        sidecars |= {f"{file.location.path}.ovr" for file in selected}
        skipped = [file for file in skipped if file.path not in sidecars]
    if named := set(skipped) & set(inputs.origin.locations):
        first = selected[0].location
        raise InputError(f"{named.pop()} is not of {first}'s format. Use one format.")
    require_library(input_format.library, input_format.extra, f"Reading {inputs.origin}")
    reader = importlib.import_module(f"dfcm.sources.{input_format.module}")
    schema: SourceSchema = reader.describe_files(selected, inputs, options)
    notes = [*schema.notes, *Note.from_names("passed over", (file.name for file in skipped))]
    return replace(schema, inputs=schema.inputs or inputs, notes=notes)


@dataclass(frozen=True)
class _DataFileFilter:
    """Rejects markers, checksums, temporary files and partitions that `where` does not select."""

    roots: tuple[str, ...]
    where: PartitionFilter

    def __call__(self, path: str) -> bool:
        components = self._split_relative_path(path)
        if any(name.startswith(("_", ".")) and "=" not in name for name in components):
            return False
        is_selected = is_partition_selected(self.parse_partition(path), self.where)
        return is_selected and not path.endswith("$folder$")

    def parse_partition(self, path: str) -> Partition:
        directories = self._split_relative_path(path)[:-1]
        pairs = [map(unquote, name.split("=", 1)) for name in directories if "=" in name]
        return {key: None if v == "__HIVE_DEFAULT_PARTITION__" else v for key, v in pairs}

    def _split_relative_path(self, path: str) -> list[str]:
        root = next((root for root in self.roots if path.startswith(f"{root}/")), path)
        return path.removeprefix(root).split("/")


def _select_data_files(
    inputs: InputFiles, options: ReadOptions
) -> tuple[InputFiles, list[DataFile]]:
    file_listing.reject_transactional_table_files(inputs)
    directories = [path for path in inputs.origin.locations if path.path not in inputs.files]
    roots = tuple(file_listing.get_pattern_root(directory).path for directory in directories)
    is_data = _DataFileFilter(roots, {})
    partitions = {path: is_data.parse_partition(path) for path in inputs.files if is_data(path)}
    where = resolve_where(options.where or {}, partitions.values(), inputs.origin)
    selected = inputs.filter_files(_DataFileFilter(roots, where))
    return selected, [DataFile(file, partitions[file.path]) for file in selected.locations]


def _detect_format(file: Location) -> InputFormat | None:
    matches = (f for f in _FORMATS if re.search(f"{f.suffix_pattern}$", file.name, re.IGNORECASE))
    if (by_suffix := next(matches, None)) is None and file.read(4) == b"PAR1":
        return _PARQUET  # Hive and Trino write no suffix
    is_envi = _POSSIBLE_ENVI_NAME.fullmatch(file.name) and _has_envi_header(file)
    return _RASTER if is_envi else by_suffix


def _has_envi_header(file: Location) -> bool:
    headers = [
        sidecar for sidecar in list_possible_sidecars(file) if sidecar.path.lower().endswith(".hdr")
    ]
    return any(header.exists() and header.read(4) == b"ENVI" for header in headers)


def _is_gdal_readable(file: Location) -> bool:
    if not file.is_local or importlib.util.find_spec(_RASTER.library) is None:
        return False
    from dfcm.sources.grid import gdal_reader

    return gdal_reader.can_open_raster(file.path)


def _describe_masks(schema: GridSchema, options: ReadOptions) -> list[Mask]:
    """Describe the masks in `options.mask`, preceded by a satellite scene's quality band."""
    targets = [] if options.mask is None else [options.mask]
    if isinstance(options.mask, list | tuple) and all(
        isinstance(item, PATH_TYPES) or getattr(item, "shape", ()) for item in options.mask
    ):
        targets = list(options.mask)  # any other list holds the values of one mask
    masks = [_describe_mask(target, options) for target in targets]
    if schema.scene and (file := schema.scene.find_quality_file()):
        quality_mask = _describe_mask(file, options)
        if quality_mask.rule not in (mask.rule for mask in masks):
            masks.insert(0, replace(quality_mask, is_automatic=True))
    return apply_rule_options(masks, options)


def _describe_mask(target: Any, options: ReadOptions) -> Mask:
    if isinstance(target, PATH_TYPES):
        target = Location.from_path(target, options.storage_options)
        if target.name.lower().endswith(POLYGON_SUFFIXES):
            require_library("rioxarray pyogrio shapely", "geotiff", f"Reading {target}")
            from dfcm.sources.grid.polygon_reader import describe_polygons

            return Mask(describe_polygons(target), target.name, None)
    schema = describe_input(target, ReadOptions(storage_options=options.storage_options))
    is_named = isinstance(target, Location) or _is_instance(target, "xarray", "DataArray")
    name = str(target.name) if is_named and target.name else f"in the {schema.format_name}"
    # A comparison such as `scene.SCL == 4` keeps the name of the quality band.
    is_boolean = str(getattr(target, "dtype", "")) == "bool"
    return Mask(schema, name, MaskRule() if is_boolean else get_default_rule(name))
