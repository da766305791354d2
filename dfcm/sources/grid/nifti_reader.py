"""The reader for NIfTI volumes. It keeps the file's voxel order, as nibabel does."""

import math
import os
import shutil
import zlib
from dataclasses import dataclass, replace
from typing import Any, cast

import nibabel
import numpy as np
import xarray as xr
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from dfcm.errors import InputError, translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles, InputOrigin, sort_by_file_name
from dfcm.sources.grid.coordinates import (
    VOXEL_SPACE,
    create_regular_coordinate,
    find_georeference_mismatch,
)
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.grid.feature_selection import (
    SAMPLES_REMEDY,
    create_band_names,
    derive_names_from_paths,
    require_one_image,
)
from dfcm.sources.grid.layers import ConcatenatedArray, DecodedArray
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema, GridVariable
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import Note
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file, get_or_build_directory

_GZIP_ERRORS = (zlib.error, cast(type[Exception], isal_zlib.error))
_READ_ERRORS = (ImageFileError, HeaderDataError, EOFError, ValueError, *_GZIP_ERRORS)
_VOLUME_DIM = "volume"
_MAX_DEFLATE_RATIO = 1032
_MAX_AXIS_LENGTH = 1 << 24  # each axis's coordinates are held in memory


@dataclass(frozen=True, repr=False)
class _StoredVoxels:
    """Undecoded voxels. gzip has no random access, so a partial read uses a temporary copy."""

    path: str
    file_version: tuple[Any, ...]  # the cache key of the decompressed copy
    shape: tuple[int, ...]
    stored_dtype: np.dtype
    offset: int

    @property
    def dtype(self) -> np.dtype:
        return self.stored_dtype.newbyteorder("=")

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        path, layout = self.path, (self.shape, self.stored_dtype, self.offset)
        is_whole = all(s.indices(n) == (0, n, 1) for s, n in zip(index, self.shape, strict=True))
        with translate_read_errors(path, *_READ_ERRORS):
            if path.lower().endswith(".gz") and is_whole:
                with igzip.open(path) as stream:
                    values = ArrayProxy(stream, layout, mmap=False)[index]
                    while stream.read(1 << 20):  # the checksum is verified at the end
                        pass
                return values.astype(self.dtype, copy=False)
            if path.lower().endswith(".gz"):
                directory = get_or_build_directory(
                    ("unpacked", self.file_version), self._decompress_to
                )
                path = (directory / "voxels.nii").path
            voxels = ArrayProxy(path, layout, mmap=False)
            return voxels[index].astype(self.dtype, copy=False)

    def _decompress_to(self, directory: Location) -> None:
        with igzip.open(self.path) as source, open((directory / "voxels.nii").path, "wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 20)


def _create_coords(image: Any, dims: tuple[str, ...]) -> xr.Dataset:
    header = image.header
    affine = header.get_best_affine() if image.affine is None else image.affine
    unit = str(nibabel.nifti1.unit_codes.label.get(int(header["xyzt_units"]) % 8, "unknown"))
    voxel_sizes = nibabel.affines.voxel_sizes(affine)
    coords = {
        dim: create_regular_coordinate(dim, n, size, "mm" if unit == "unknown" else unit)
        for dim, n, size in zip(dims, image.shape, voxel_sizes, strict=False)
    }
    attrs = {
        "affine": affine.ravel().tolist(),
        "qform": (header.get_qform() if header["qform_code"] else affine).ravel().tolist(),
        "sform_code": int(header["sform_code"]),
        "qform_code": int(header["qform_code"]),
        "xyz_units": unit,
    }
    return xr.Dataset(coords=coords | {VOXEL_SPACE: xr.Variable((), 0, attrs)})


def _require_complete_file(proxy: ArrayProxy, path: str) -> None:
    """Raise ValueError if the file at `path` is too small for the shape that it declares."""
    size = os.path.getsize(path)
    capacity = size * _MAX_DEFLATE_RATIO if path.lower().endswith(".gz") else size
    declared_size = proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize
    if min(proxy.shape) < 0 or declared_size > capacity:
        raise ValueError(f"its {size:,} bytes cannot hold the declared shape {proxy.shape}")


def _create_variable(
    image: Any, name: object, options: ReadOptions, keep_volume_dim: bool
) -> GridVariable:
    """With `keep_volume_dim`, a single volume also has a last dimension, of length 1."""
    if not isinstance(image, nibabel.Nifti1Pair) or sum(n > 1 for n in image.shape[3:]) > 1:
        raise InputError(f"{name} is not a volume or a series of volumes. Save it as one.")
    grid_shape, volume_count, data = image.shape[:3], math.prod(image.shape[3:]), image.dataobj
    dims = tuple("ijk"[: len(grid_shape)])
    feature_shape = (volume_count,) if keep_volume_dim or volume_count > 1 else ()
    shape = (*grid_shape, *feature_shape)
    path, scaling = str(getattr(data, "file_like", "")), {}
    values: _StoredVoxels | np.ndarray
    with translate_read_errors(name, *_READ_ERRORS):
        if isinstance(data, ArrayProxy) and path.lower().endswith((".nii", ".img", ".gz")):
            _require_complete_file(data, path)
            file = Location.from_path(path)
            values = _StoredVoxels(
                file.path, tuple(file.list_files().items()), shape, data.dtype, data.offset
            )
            to_float = np.float32 if values.dtype.itemsize <= 2 else np.float64
            scaling = {"scale_factor": to_float(data.slope), "add_offset": to_float(data.inter)}
        else:
            values = np.asanyarray(data).reshape(shape)
        if max(grid_shape) > _MAX_AXIS_LENGTH:
            raise InputError(
                f"{name} has the shape {image.shape}, but an axis can have at most "
                f"{_MAX_AXIS_LENGTH:,} voxels. Save it as a zarr array."
            )
        coords = _create_coords(image, dims)
    return GridVariable(
        values,
        Decoding.from_attributes(values.dtype, options, scaling),
        (*dims, _VOLUME_DIM) if feature_shape else dims,
        (*grid_shape[:-1], 1, *feature_shape),  # the file is in Fortran order
        coords,
        roles=dict.fromkeys(dims, "space") | {_VOLUME_DIM: "channel"},
    )


def _describe_file(
    location: Location, options: ReadOptions, keep_volume_dim: bool = False
) -> GridVariable:
    with translate_read_errors(location, *_READ_ERRORS):
        image = nibabel.load(ensure_local_file(location).path)
    return _create_variable(image, location, options, keep_volume_dim)


def describe_nifti_image(
    image: nibabel.spatialimages.SpatialImage, options: ReadOptions
) -> GridSchema:
    file = image.get_filename()
    variable = _create_variable(image, file or "The nibabel image", options, keep_volume_dim=False)
    return GridSchema(
        format_name="NIfTI image",
        variables={UNNAMED_VARIABLE: variable},
        origin=InputOrigin([Location.from_path(file)]) if file and os.path.exists(file) else None,
        is_local=True,
    )


def _stack_files(files: list[Location], options: ReadOptions) -> GridVariable:
    require_one_image([file.path for file in files], options)
    variables = [_describe_file(file, options, keep_volume_dim=True) for file in files]
    first, names, file_names = (
        variables[0],
        list[str](),
        derive_names_from_paths([file.path for file in files]),
    )
    for file, file_name, variable in zip(files, file_names, variables, strict=True):
        has_same_shape = variable.shape[:-1] == first.shape[:-1]
        if (
            problem := find_georeference_mismatch(first.coords, variable.coords)
            if has_same_shape
            else "shape"
        ):
            raise InputError(
                f"{files[0]} and {file} differ in {problem}, so their voxels are not aligned. "
                f"Resample one to the other's grid. {SAMPLES_REMEDY}"
            )
        names += create_band_names(file_name, variable.shape[-1])
    values = ConcatenatedArray(
        [DecodedArray(v.values, v.decoding) for v in variables], len(first.shape) - 1
    )
    return replace(
        first, values=values, decoding=Decoding(values.dtype), labels={_VOLUME_DIM: names}
    )


def describe_files(files: list[DataFile], inputs: InputFiles, options: ReadOptions) -> GridSchema:
    first, *others = locations = sort_by_file_name(files)
    variable = _stack_files(locations, options) if others else _describe_file(first, options)
    return GridSchema(
        format_name="NIfTI file",
        variables={UNNAMED_VARIABLE: variable},
        notes=Note.from_names("stacked", variable.labels.get(_VOLUME_DIM, ())),
        stored_at=ensure_local_file(first),
    )
