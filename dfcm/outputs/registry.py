"""The output formats, the protocol of their writers, and the per-row outputs of a fit."""

import contextlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from dfcm.errors import InputError, require_choice, require_library
from dfcm.scoring.executor import OutputTiling, ScoredBatch
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.source import RowSource
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location

# The values of `format=`, with their suffixes.
_SUFFIXES = {name: f".{name}" for name in ("zarr", "parquet", "tif", "nc", "csv")}
_SUFFIXES["nii"] = ".nii.gz"
_FIELDS_BY_STEM = {"labels": "label", "memberships": "membership", "confidence": "confidence"}
IMAGE_DIRECTORIES = _FIELDS_BY_STEM  # under combine="samples", these hold a file for each image
_LABEL_MAPS_BY_INPUT_TYPE = {"raster": "labels.tif", "NIfTI file": "labels.nii.gz"}


class OutputWriter(Protocol):
    """Writes one output. It is sent to the workers, so it holds neither the source nor any data.

    A dataset's blocks are its final files. A single file's blocks are temporary, and
    `assemble_output` joins them. The caller handles checksums, resuming, fsync and the commit.
    """

    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None: ...

    def open_block(
        self, index: int, files: ManifestWriter
    ) -> AbstractContextManager[Callable[[ScoredBatch], None]]:
        """In a task: yields the function that writes this block's batches, in order."""

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        """On the driver: create the file `name` in `files` from the ordered `blocks`, or a
        dataset's metadata. `record` describes the job."""


class OutputFormat(NamedTuple):
    """Code is named as "module:attribute", so that its libraries are imported only on use."""

    suffix: str
    writer: str
    source_check: str | None = None  # raises for a source whose results the format cannot hold
    marker_path: str | None = None  # a dataset's commit marker. None for a single file
    index_path: str | None = None  # the file without which readers cannot open a dataset
    is_tiled: bool = False  # whether blocks must be equal tiles, each of which is one batch
    index_updater: str | None = None  # adds a user's arrays to `index_path` after a commit
    has_one_field: bool = False
    package_extra: str = ""
    libraries: str = ""  # the modules that `package_extra` installs

    def load_writer(self) -> type[OutputWriter]:
        return pkgutil.resolve_name(self.writer)

    def require_compatible(self, source: RowSource, field: str | None, top: int | None) -> None:
        """Raise if this format cannot hold the results. Needs no model, and reads no data."""
        require_library(self.libraries, self.package_extra, f"Writing {self.suffix}")
        if field is not None and not self.has_one_field:
            raise InputError(
                f"A {self.suffix} output holds every field. Leave out field= (--field), or write "
                "a .tif or .nii.gz."
            )
        if field == "membership" and top is not None:
            raise InputError(
                f"A {self.suffix} output of memberships has a band for each cluster. Leave out "
                "top= (--top), or write a .zarr or .nc."
            )
        if self.source_check:
            pkgutil.resolve_name(self.source_check)(source)

    def require_optional_fields(self, include: Sequence[str] | None) -> None:
        if include and self.has_one_field:
            raise InputError(
                f"A {self.suffix} output holds one field. Leave out include= (--include), or write "
                "a .zarr or .nc."
            )


_TABLE_CHECK = "dfcm.outputs.parquet_writer:require_one_dimension"
_ARRAY_CHECK = "dfcm.outputs.array_metadata:require_no_passthrough"
_NIFTI = OutputFormat(
    ".nii",
    "dfcm.outputs.nifti_writer:NiftiWriter",
    "dfcm.outputs.nifti_writer:require_volume",
    is_tiled=True,
    has_one_field=True,
    package_extra="nifti",
    libraries="nibabel isal",
)
FORMATS = [
    OutputFormat(
        ".parquet",
        "dfcm.outputs.parquet_writer:ParquetWriter",
        _TABLE_CHECK,
        marker_path="_SUCCESS",
    ),
    OutputFormat(
        ".zarr",
        "dfcm.outputs.zarr_writer:ZarrWriter",
        _ARRAY_CHECK,
        marker_path="label/_SUCCESS",  # zarr warns of unknown files in groups, not in arrays
        index_path="zarr.json",
        is_tiled=True,
        index_updater="dfcm.outputs.zarr_writer:update_consolidated_metadata",
    ),
    OutputFormat(".csv", "dfcm.outputs.csv_writer:CsvWriter", _TABLE_CHECK),
    OutputFormat(
        ".nc",
        "dfcm.outputs.netcdf_writer:NetCdfWriter",
        _ARRAY_CHECK,
        is_tiled=True,
        package_extra="netcdf",
        libraries="netCDF4",
    ),
    OutputFormat(
        ".tif",
        "dfcm.outputs.geotiff_writer:GeoTiffWriter",
        "dfcm.outputs.geotiff_writer:require_map",
        is_tiled=True,
        has_one_field=True,
        package_extra="geotiff",
        libraries="rioxarray",
    ),
    _NIFTI,
    _NIFTI._replace(suffix=".nii.gz"),
]
# The commit marker of its parent directory lists its files.
_IMAGE_DIRECTORY = OutputFormat("", "", "dfcm.outputs.image_formats:reject_single_input")


def find_output_format(name: str) -> OutputFormat | None:
    name = re.sub(r"\.tiff$", ".tif", name.lower())
    return next((candidate for candidate in FORMATS if name.endswith(candidate.suffix)), None)


def get_output_format(name: str) -> OutputFormat:
    if name in IMAGE_DIRECTORIES:
        return _IMAGE_DIRECTORY
    if output_format := find_output_format(name):
        return output_format
    *others, last = (output_format.suffix for output_format in FORMATS)
    raise InputError(f"The output's name must end in {', '.join(others)} or {last}; got {name!r}.")


def is_dataset(name: str) -> bool:
    """True if an output of this name is a directory of files."""
    if name in IMAGE_DIRECTORIES:
        return True
    return (
        output_format := find_output_format(name)
    ) is not None and output_format.marker_path is not None


def get_default_format(source: RowSource) -> str:
    return "parquet" if source.is_table else "zarr"


def plan_row_outputs(
    source: RowSource,
    format_name: str | None,
    top: int | None,
    include: Sequence[str] | None = None,
) -> dict[str, str | None]:
    """The file name of each per-row output of a fit, with its field, or None for all fields."""
    require_choice(
        "format", format_name := format_name or get_default_format(source), tuple(_SUFFIXES)
    )
    output_format = get_output_format(suffix := _SUFFIXES[format_name])
    output_format.require_optional_fields(include)
    fields = _FIELDS_BY_STEM if output_format.has_one_field else {"memberships": None}
    outputs = {stem + suffix: field for stem, field in fields.items()}
    for field in outputs.values():
        output_format.require_compatible(source, field, top)
    if label_map := _LABEL_MAPS_BY_INPUT_TYPE.get(source.schema.format_name):
        with contextlib.suppress(InputError):  # for example, a multipage TIFF is not a 2-D map
            get_output_format(label_map).require_compatible(source, "label", top)
            outputs = {label_map: "label", **outputs}
    return outputs
