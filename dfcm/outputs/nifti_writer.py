"""Write one field as a NIfTI volume, with the input's affine."""

import contextlib
from collections.abc import Sequence
from typing import Any

import nibabel
import numpy as np
from isal.igzip import IGzipFile

from dfcm.dataflow import progress
from dfcm.errors import InputError
from dfcm.outputs.image_tiles import FieldImage
from dfcm.scoring.executor import OutputTiling
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.grid.coordinates import METERS_PER_UNIT, VOXEL_SPACE, get_units
from dfcm.sources.regions import iter_regions, plan_tiles
from dfcm.sources.source import RowSource
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location

_UNIT_NAMES = {1.0: "meter", 1e-3: "mm", 1e-6: "micron"}  # by length in meters
_INT16_MAX = np.iinfo(np.int16).max


class NiftiWriter:
    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        axis_order = range(len(source.shape))[::-1]  # NIfTI uses Fortran order
        label_dtype = np.int16 if scorer.clusters.k <= _INT16_MAX else np.int32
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
        max_size = self.image.max_window_size
        slabs = plan_tiles(tuple((size,) for size in self.image.shape), max_size, max_size)
        with (
            self.image.open_reader(blocks) as read_window,
            files.create_file(name) as file,
            IGzipFile("", "wb", 1, file, mtime=0)
            if name.lower().endswith(".gz")
            else contextlib.nullcontext(file) as stream,
        ):
            self._build_header(source).write_to(stream)
            for slab in progress.track_items(f"making {name}", iter_regions(slabs)):
                stream.write(read_window(slab).data)

    def _build_header(self, source: RowSource) -> nibabel.Nifti1Header:
        shape, geometry = tuple(source.shape), _derive_geometry(source)
        if self.image.field == "membership":
            shape = (*shape, *[1] * (3 - len(shape)), self.image.band_count)
        header = nibabel.Nifti1Header() if max(shape) <= _INT16_MAX else nibabel.Nifti2Header()
        header.set_data_shape(shape)
        header.set_data_dtype(self.image.dtype)
        header.set_qform(np.reshape(geometry["qform"], (4, 4)), int(geometry["qform_code"]))
        header.set_sform(np.reshape(geometry["affine"], (4, 4)), int(geometry["sform_code"]))
        header.set_xyzt_units(geometry["xyz_units"])
        header.set_intent("label" if self.image.field == "label" else "none")
        return header


def require_volume(source: RowSource) -> None:
    if not 2 <= len(source.shape) <= 4 or 0 in source.shape:
        raise InputError(
            f"A NIfTI file holds an image or a volume, but the rows of {source.name} lie along "
            f"{' and '.join(source.dims)}. Write a .parquet or .zarr output."
        )


def _derive_geometry(source: RowSource) -> dict[str, Any]:
    """The header's affines, codes and unit: a NIfTI input's, or else from the coordinates."""
    variables = {} if source.coords is None else source.coords.variables
    if VOXEL_SPACE in variables and source.dims[:2] == ("i", "j"):
        return variables[VOXEL_SPACE].attrs
    axes = {
        index: source.coords[dim]
        for index, dim in enumerate(source.dims[:3])
        if dim in variables and variables[dim].size > 1 and variables[dim].dtype.kind in "iuf"
    }
    unit_lengths = {index: METERS_PER_UNIT.get(get_units(axis), 0) for index, axis in axes.items()}
    min_length = min(unit_lengths.values(), default=0)
    # The header has one unit for all axes: the largest that does not exceed any axis's unit.
    header_length = max((u for u in _UNIT_NAMES if u <= min_length), default=min(_UNIT_NAMES))
    affine, unit = np.eye(4), _UNIT_NAMES[header_length] if min_length else "unknown"
    for index, axis in axes.items():
        factor = unit_lengths[index] / header_length if min_length else 1
        first, second = axis.to_numpy()[:2].astype(float) * factor
        affine[index, [index, 3]] = second - first or 1, first
    return {"affine": affine, "qform": affine, "sform_code": 2, "qform_code": 0, "xyz_units": unit}
