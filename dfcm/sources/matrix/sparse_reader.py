"""The reader for scipy's sparse arrays and matrices, dask arrays of them, and .npz files."""

import functools
import itertools
import os
import uuid
import zipfile
import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from scipy import sparse

from dfcm.array_types import to_canonical_csr
from dfcm.dataflow import memory
from dfcm.errors import InputError, translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.grid.array_reader import is_sparse_array, open_npy_file
from dfcm.sources.matrix.matrix_source import (
    DEFAULT_MATRIX_NAME,
    MAX_COLUMN_COUNT,
    MatrixSchema,
    OpenedMatrix,
)
from dfcm.sources.options import ReadOptions
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file, get_or_build_directory

_CSR_ARRAYS = ("data", "indices", "indptr")
_CONTENT_ERRORS = (ValueError, LookupError, TypeError, OverflowError, NotImplementedError)
# CSR allocates an offset per row. Above this row count, 1 row in 100 must store a value.
_MAX_EMPTY_ROWS = 1 << 24


@dataclass(frozen=True, repr=False)
class _StoredCsr:
    """A CSR matrix whose three arrays stay on disk. Indexing reads a slice of rows."""

    name: str
    shape: tuple[int, ...]
    data: Any
    indices: Any
    indptr: Any

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __getitem__(self, rows: slice) -> sparse.csr_array:
        start, stop, _ = rows.indices(self.shape[0])
        indptr = np.array(self.indptr[slice(start, stop + 1),])
        span = (slice(int(indptr[0]), int(indptr[-1])),)
        arrays = np.array(self.data[span]), np.array(self.indices[span]), indptr - indptr[0]
        with translate_read_errors(self.name, ValueError):
            return sparse.csr_array(arrays, (stop - start, self.shape[1]))


def _save_csr(matrix: Any, directory: Location) -> None:
    for key in (*_CSR_ARRAYS, "shape"):
        np.save((directory / f"{key}.npy").path, getattr(matrix, key))


def _open_csr(directory: Location, name: str) -> _StoredCsr:
    shape = tuple(np.load((directory / "shape.npy").path).tolist())
    return _StoredCsr(
        name, shape, *(open_npy_file(directory / f"{key}.npy") for key in _CSR_ARRAYS)
    )


@dataclass(frozen=True, repr=False)
class _CsrColumnBlocks:
    """A matrix stored as CSR blocks of adjacent columns."""

    blocks: list[_StoredCsr]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> sparse.csr_array:
        return sparse.hstack([block[rows] for block in self.blocks], format="csr")


def convert_csc_to_csr(
    values: Any, column_edges: list[int], name: str, cache_key: Hashable
) -> OpenedMatrix:
    """Write CSC `values` to temporary CSR files, one for each interval of `column_edges`."""
    spans = list(itertools.pairwise(column_edges))

    def write_blocks(directory: Location) -> None:
        for start, stop in spans:
            os.mkdir((block_directory := directory / str(start)).path)
            (block,) = dask.compute(values[:, start:stop], scheduler="synchronous")
            _save_csr(to_canonical_csr(block), block_directory)

    directory = get_or_build_directory(("csc", cache_key, *column_edges), write_blocks)
    blocks = [_open_csr(directory / str(start), name) for start, _ in spans]
    rows = _CsrColumnBlocks(blocks, values.shape, values.dtype)
    return OpenedMatrix(rows, sum(block.data.shape[0] for block in blocks), stored_at=directory)


def create_matrix(values: Any) -> OpenedMatrix:
    """`values` is an in-memory array or a dask array, dense or sparse."""
    if dask.is_dask_collection(values) and values.ndim == 2:
        values = values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
        if is_sparse_array(values) and values.numblocks[0] == 1 < values.numblocks[1]:
            edges = [0, *itertools.accumulate(values.chunks[1])]  # as anndata reads CSC lazily
            return convert_csc_to_csr(values, edges, "The sparse dask array", uuid.uuid4())
        values = values.rechunk({1: -1})
        if not is_sparse_array(values):
            return OpenedMatrix(values)
        block = values.blocks[int(np.argmax(values.chunks[0]))].compute()  # to estimate nnz
        return OpenedMatrix(values, block.nnz * values.shape[0] // max(block.shape[0], 1))
    if sparse.issparse(values) and values.ndim == 2:
        return OpenedMatrix(rows := to_canonical_csr(values), rows.nnz, in_memory=True)
    return OpenedMatrix(values, in_memory=True)


def describe_sparse_matrix(values: Any) -> MatrixSchema:
    input_type = "sparse dask array" if dask.is_dask_collection(values) else "sparse matrix"
    return MatrixSchema(
        format_name=input_type,
        matrices={DEFAULT_MATRIX_NAME: functools.partial(create_matrix, values)},
    )


def get_single_file(files: list[DataFile]) -> Location:
    if len(files) > 1:
        raise InputError(
            f"{files[0].location} is one of {len(files):,} files, and files of this format are "
            "read one at a time. Name one, or join them first."
        )
    return files[0].location


def _check_declared_shape(file: Location, shape: list[int], value_count: int) -> None:
    row_count, column_count = shape[0], shape[-1] if shape[1:] else 1
    if row_count > max(_MAX_EMPTY_ROWS, 100 * value_count) or column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{file} declares shape {tuple(shape)} and stores {value_count:,} values. The limits "
            f"are {MAX_COLUMN_COUNT:,} columns, and {_MAX_EMPTY_ROWS:,} rows or 100 for each "
            "stored value. Save it without its empty rows and columns."
        )


def _extract_npz(file: Location, directory: Location) -> None:
    """Extract to .npy files, for random access. Any format but CSR is loaded and converted."""
    path = ensure_local_file(file).path
    with zipfile.ZipFile(path) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        if "format.npy" not in sizes:
            raise InputError(
                f"{file} is not from scipy.sparse.save_npz. Save a dense array as .npy."
            )
        archive.extractall(directory.path)
    # Mapping an array checks the shape in its header against its size, and allocates nothing.
    arrays = {name: np.load((directory / name).path, mmap_mode="r") for name in sizes}
    shape = arrays["shape.npy"].tolist()
    _check_declared_shape(file, shape, arrays["data.npy"].size)
    if arrays["format.npy"].item() not in ("csr", b"csr"):
        del arrays
        required_bytes = 3 * sum(sizes.values()) + 8 * shape[0]
        description = f"Converting {file} to CSR"
        memory.require_bytes(required_bytes, description, "save it as CSR", reserve_samples=False)
        _save_csr(to_canonical_csr(sparse.load_npz(path)), directory)
    elif len(shape) == 2 and arrays["indptr.npy"].shape != (shape[0] + 1,):
        raise ValueError(f"indptr has shape {arrays['indptr.npy'].shape}, for {shape[0]:,} rows")


def describe_files(files: list[DataFile], inputs: InputFiles, options: ReadOptions) -> MatrixSchema:
    file = get_single_file(files)
    with translate_read_errors(file, zipfile.BadZipFile, zlib.error, EOFError, *_CONTENT_ERRORS):
        cache_key = ("npz", file, *file.list_files().items())
        directory = get_or_build_directory(cache_key, functools.partial(_extract_npz, file))
    rows = _open_csr(directory, repr(file))
    matrices = {DEFAULT_MATRIX_NAME: functools.partial(OpenedMatrix, rows, rows.data.shape[0])}
    return MatrixSchema(format_name="sparse .npz file", matrices=matrices, stored_at=directory)
