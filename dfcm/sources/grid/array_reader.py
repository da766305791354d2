"""The reader for numpy arrays, dask arrays, array-likes and .npy files."""

import sys
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from scipy.sparse import issparse

from dfcm.errors import InputError
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.layers import ConcatenatedArray
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema, GridVariable
from dfcm.sources.options import ReadOptions
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file


def is_sparse_array(data: object) -> bool:
    """True for a scipy sparse array, or a dask array of them. Does not import dask.array."""
    if isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ())):
        from dask.array.utils import meta_from_array

        data = meta_from_array(data)
    return issparse(data)


def _wrap_array(array: Any, options: ReadOptions) -> dict[str, GridVariable]:
    return {
        UNNAMED_VARIABLE: GridVariable(
            array, Decoding.from_attributes(np.dtype(array.dtype), options)
        )
    }


def describe_array(array: Any, options: ReadOptions) -> GridSchema:
    if dask.is_dask_collection(array):
        return GridSchema(format_name="dask array", variables=_wrap_array(array, options))
    if hasattr(array, "set_auto_mask"):  # a netCDF4.Variable, whose mask np.asarray would drop
        from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

        with NETCDF4_PYTHON_LOCK:
            array = array[...]
    is_on_disk = hasattr(array, "chunks") and hasattr(array, "dtype")  # such as an h5py dataset
    if not is_on_disk and not (isinstance(array, np.ndarray) and array.dtype.kind in "biuf"):
        from sklearn.utils import check_array

        try:
            is_flat = options.feature_dim == "none"
            array = check_array(
                array, allow_nd=True, ensure_2d=not is_flat, ensure_all_finite=False
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        array = array.astype(np.float64) if array.dtype == object else array
    elif not is_on_disk and not isinstance(array, np.memmap | np.ma.MaskedArray):
        array = np.asarray(array)
    return GridSchema(
        format_name="numpy array", variables=_wrap_array(array, options), is_local=True
    )


@dataclass(frozen=True)
class _NpyFile:
    """Memory-maps the file again for each tile, so that pages already read do not stay resident."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return np.load(self.path, mmap_mode="r")[index]


def open_npy_file(location: Location) -> _NpyFile:
    file = ensure_local_file(location)
    try:
        array = np.load(file.path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{location} is truncated, or is not a .npy file of numbers ({error}). Save it again."
        ) from None
    return _NpyFile(file.path, array.shape, array.dtype)


def describe_files(files: list[DataFile], inputs: InputFiles, options: ReadOptions) -> GridSchema:
    """Describe .npy files as shards of one array, concatenated along the first axis."""
    shards = [open_npy_file(file.location) for file in files]
    for file, shard in zip(files, shards, strict=True):
        if shard.shape[1:] != shards[0].shape[1:]:
            raise InputError(
                f"{files[0].location} has shape {shards[0].shape} and {file.location} has "
                f"{shard.shape}, so they are not shards of one array. Name only the shards."
            )
    return GridSchema(
        format_name=".npy file",
        variables=_wrap_array(
            shards[0] if len(shards) == 1 else ConcatenatedArray(shards, 0), options
        ),
        stored_at=Location.from_path(shards[0].path),
        is_memory_mapped=True,
    )
