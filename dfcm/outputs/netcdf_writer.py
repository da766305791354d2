"""Write per-row results as one NetCDF file, with CF coordinates and grid mapping."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from dfcm.dataflow import progress
from dfcm.outputs.array_metadata import ResultMetadata, build_result_metadata
from dfcm.scoring.executor import OutputTiling, ScoredBatch
from dfcm.scoring.scorer import ResultField, RowScorer
from dfcm.sources.source import RowSource
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location


class NetCdfWriter:
    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        self.scorer, self.fields, self.tiling = scorer, scorer.fields, tiling

    @contextlib.contextmanager
    def open_block(
        self, index: int, files: ManifestWriter
    ) -> Iterator[Callable[[ScoredBatch], None]]:
        def write_batch(batch: ScoredBatch) -> None:
            for field in self.fields:
                np.save(stream, batch.results[field.name])

        with files.create_file(str(index)) as stream:
            yield write_batch

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        metadata = build_result_metadata(source, self.fields)
        # netCDF-C and HDF5 are not thread-safe. xarray holds this reentrant lock when it reads.
        with files.create_file_by_path(name) as path, NETCDF4_PYTHON_LOCK:
            try:
                self._build_coordinate_dataset(metadata.coords).to_netcdf(path, engine="netcdf4")
                with netCDF4.Dataset(path, "a") as file:
                    for dim, size in zip(metadata.row_dims, source.shape, strict=True):
                        if dim not in file.dimensions:
                            file.createDimension(dim, size)
                    variables = [self._create_variable(file, f, metadata) for f in self.fields]
                    for block in progress.track_items(f"making {name}", blocks):
                        stream = io.BytesIO(block.read() or b"")
                        for variable in variables:
                            variable[self.tiling.get_region(int(block.name))] = np.load(stream)
            except RuntimeError as error:  # how netCDF-C reports a full disk
                raise OSError(f"{name} could not be written: {error}") from None

    def _build_coordinate_dataset(self, coords: xr.Dataset | None) -> xr.Dataset:
        dataset = xr.Dataset() if coords is None else coords.reset_coords()
        dataset = dataset.assign_coords({f.dim: np.arange(f.width) for f in self.fields if f.dim})
        dataset.attrs = {"Conventions": "CF-1.8"}
        for variable in dataset.variables.values():
            variable.encoding = {"_FillValue": None}
            variable.attrs = {k: v for k, v in variable.attrs.items() if _is_copyable(k, v)}
        return dataset

    def _create_variable(self, file: Any, field: ResultField, metadata: ResultMetadata) -> Any:
        is_label = field.dtype.kind != "f"
        variable = file.createVariable(
            field.name,
            field.dtype,
            (*metadata.row_dims, field.dim) if field.dim else tuple(metadata.row_dims),
            compression="zlib" if is_label else None,  # memberships hardly compress
            complevel=1,
            chunksizes=(*self.tiling.tile_shape, *field.trailing_shape),
            fill_value=False if is_label else np.nan,  # with one, xarray decodes labels as floats
        )
        variable.setncatts(metadata.attributes | ({"valid_min": np.int32(0)} if is_label else {}))
        variable.setncatts(self.scorer.get_label_attributes(field))
        return variable


def _is_copyable(attribute_name: str, value: Any) -> bool:
    """True if NetCDF can store the attribute, and it remains valid in the output."""
    is_storable = np.ndim(value) < 2 and np.asarray(value).dtype.kind in "iufU"
    return is_storable and attribute_name not in ("bounds", "climatology", "_FillValue")
