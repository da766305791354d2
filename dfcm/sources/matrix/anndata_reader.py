"""The reader for AnnData objects, .h5ad files and zarr stores. anndata decodes every layout."""

import math
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anndata
import dask
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata.abc import CSCDataset, CSRDataset
from anndata.experimental import read_dispatched, read_elem_lazy

from dfcm.dataflow import memory
from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.errors import InputError, translate_read_errors
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.grid.zarr_chunks import CheckedGroup, copy_with_chunk_checks
from dfcm.sources.matrix.matrix_source import DEFAULT_MATRIX_NAME, MatrixSchema, OpenedMatrix
from dfcm.sources.matrix.sparse_reader import convert_csc_to_csr, create_matrix, get_single_file
from dfcm.sources.options import ReadOptions
from dfcm.storage.location import compute_digest
from dfcm.storage.temporary_files import ensure_local_file

_Opener = Callable[[], AbstractContextManager[Any]]  # yields the root group or one element
_RAW_KEY = "raw/X"
_DEFAULT_OPTIONS = ReadOptions()
_MAX_COMPRESSION_RATIO = 10_000  # gzip reaches 1,000


def _load_columns(frame: Any, names: list[str]) -> pd.DataFrame:
    """`frame` is a DataFrame or anndata's lazy Dataset2D."""
    if isinstance(frame, pd.DataFrame):
        return frame[names]
    return type(frame)(frame[names].ds.compute(scheduler="synchronous")).to_memory()


def _load_obs(obs: Any, names: list[str]) -> pd.DataFrame:
    frame = _load_columns(obs, names)
    return frame.rename_axis(frame.index.name or "obs_names")


def _open_matrix(values: Any, name: str, cache_key: Hashable) -> OpenedMatrix:
    """`values` is any type of array or data frame that AnnData holds."""
    if hasattr(values, "columns"):
        frame = _load_columns(values, list(values.columns))
        is_numeric = all(map(pd.api.types.is_numeric_dtype, frame.dtypes))
        values = frame.to_numpy(float, na_value=np.nan) if is_numeric else frame.to_numpy()
        return OpenedMatrix(values, names=list(frame.columns), in_memory=True)
    if isinstance(values, CSCDataset):
        indptr = np.asarray(values.group["indptr"][:])
        block_indices = indptr[:-1] // memory.get_max_task_rows(2 * (values.dtype.itemsize + 8))
        starts = np.unique(block_indices, return_index=True)[1].tolist()
        return convert_csc_to_csr(values, [*starts, values.shape[1]], name, cache_key)
    if isinstance(values, CSRDataset):
        return OpenedMatrix(values, values.group["data"].shape[0])
    if isinstance(values, h5py.Dataset | zarr.Array):
        return OpenedMatrix(values)
    if not hasattr(values, "dtype"):
        raise InputError(f"{name} is not a matrix. Choose another with variable= (--variable).")
    return create_matrix(values)


def describe_anndata_object(data: Any, options: ReadOptions = _DEFAULT_OPTIONS) -> MatrixSchema:
    def open_matrix(key: str) -> OpenedMatrix:
        group, _, name = key.partition("/")
        owner = data.raw if key == _RAW_KEY else data
        values = owner.X if key in (DEFAULT_MATRIX_NAME, _RAW_KEY) else getattr(data, group)[name]
        if dask.is_dask_collection(values) or isinstance(values, zarr.Array):
            values = copy_with_chunk_checks(values, options)
        matrix = _open_matrix(values, f"{key} of the AnnData object", uuid.uuid4())
        return matrix if group == "obsm" else matrix._replace(names=owner.var_names.tolist())

    has_main = (
        DEFAULT_MATRIX_NAME in data.file if data.isbacked else data.is_view or data.X is not None
    )
    keys = [
        key
        for key, exists in ((DEFAULT_MATRIX_NAME, has_main), (_RAW_KEY, data.raw is not None))
        if exists
    ]
    keys += [f"{g}/{name}" for g in ("layers", "obsm") for name in getattr(data, g) if name]
    return MatrixSchema(
        format_name="AnnData object",
        is_local=data.isbacked,
        matrices={key: partial(open_matrix, key) for key in keys},
        list_columns=lambda: list(data.obs.columns),
        read_columns=partial(_load_obs, data.obs),
    )


def _find_matrix_paths(root: Any) -> dict[str, str]:
    """Return the path in the file of each matrix, by its key, without loading any."""

    def get_path(read: Any, path: str, element: Any, iospec: Any) -> Any:
        if iospec.encoding_type in ("dict", "null"):
            return read(element)
        return path.removeprefix(root.name).lstrip("/")

    paths: dict[str, Any] = {
        key: read_dispatched(root[key], get_path)
        for key in (DEFAULT_MATRIX_NAME, _RAW_KEY)
        if key in root
    }
    for group in (group for group in ("layers", "obsm") if group in root):
        members: Any = read_dispatched(root[group], get_path) or {}
        paths |= {f"{group}/{name}": members[name] for name in sorted(members)}
    return {key: path for key, path in paths.items() if isinstance(path, str)}


def _open_element(element: Any) -> Any:
    """Open a dense or sparse matrix lazily. Load any other element."""
    if hasattr(element, "dtype"):
        return element
    if element.attrs["encoding-type"] in ("csr_matrix", "csc_matrix"):
        return anndata.io.sparse_dataset(element, should_cache_indptr=False)
    return anndata.io.read_elem(element)


@dataclass(frozen=True, repr=False)
class _StoredElement:
    """Opens the element for each read, because an open file cannot be pickled."""

    open_element: _Opener
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> Any:
        with self.open_element() as element:
            return element[rows]


def _describe_root(
    open_root: _Opener, make_opener: Callable[[str], _Opener], name: str, inputs: InputFiles | None
) -> MatrixSchema:
    """`make_opener(path)` returns a picklable function that opens the matrix at `path`."""
    version = compute_digest(inputs.files) if inputs else uuid.uuid4()

    def open_matrix(key: str, path: str) -> OpenedMatrix:
        open_element = make_opener(path)
        with open_element() as element:
            matrix = _open_matrix(element, f"{key} of {name}", (version, name, key))
            if matrix.values is element:
                rows = _StoredElement(open_element, element.shape, element.dtype)
                matrix = matrix._replace(values=rows)
        if key.startswith("obsm/"):
            return matrix._replace(in_memory=False)
        with open_root() as root:
            var: Any = anndata.io.read_elem(root["raw/var" if key == _RAW_KEY else "var"])
            return matrix._replace(names=var.index.tolist())

    def list_columns() -> list[str]:
        with open_root() as root:
            obs: Any = read_elem_lazy(root["obs"], chunks=(-1,))
            return list(obs.columns)

    def read_columns(names: list[str]) -> pd.DataFrame:
        with open_root() as root:
            return _load_obs(read_elem_lazy(root["obs"], chunks=(-1,)), names)

    with open_root() as root:
        paths = _find_matrix_paths(root)
    matrices = {key: partial(open_matrix, key, path) for key, path in paths.items()}
    return MatrixSchema(
        format_name="AnnData",
        matrices=matrices,
        list_columns=list_columns,
        read_columns=read_columns,
    )


@contextmanager
def _translate_errors(name: str, value: Any = None) -> Iterator[Any]:
    """Yield `value`. anndata raises many exception types, some of them private, for a bad file."""
    with translate_read_errors(name, Exception):
        yield value


@contextmanager
def _open_h5(file_path: str, name: str, element_path: str | None = None) -> Iterator[Any]:
    with _translate_errors(name), h5py.File(file_path, "r") as file:
        yield file if element_path is None else _open_element(file[element_path])


def _check_h5_dataset(name: str, path: str, dataset: Any) -> None:
    """HDF5 reads storage that was never allocated as zeros, so a tiny file can declare any size."""
    if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
        return
    value_count = max(math.prod(dataset.shape), math.prod(dataset.chunks or ()))
    declared_bytes = value_count * dataset.dtype.itemsize
    stored_bytes = dataset.id.get_storage_size()
    max_bytes = max(memory.MAX_BLOCK_BYTES, _MAX_COMPRESSION_RATIO * stored_bytes)
    if declared_bytes > max_bytes and not dataset.is_virtual:
        raise InputError(
            f"{path} of {name} declares shape {dataset.shape}, or {declared_bytes:,} bytes, and "
            f"stores only {stored_bytes:,}. Restore the file from a good copy."
        )


def describe_files(files: list[DataFile], inputs: InputFiles, options: ReadOptions) -> MatrixSchema:
    name, local_copy = repr(file := get_single_file(files)), ensure_local_file(file)
    open_root = partial(_open_h5, local_copy.path, name)
    with open_root() as root:
        if "obs" not in root:
            raise InputError(f"{name} has no obs, so it is not AnnData. Save it with anndata.")
        root.visititems(partial(_check_h5_dataset, name))
        is_legacy = "encoding-type" not in root.attrs
    if is_legacy:  # anndata < 0.8: only read_h5ad knows the layout
        with _translate_errors(name), suppress_warnings():
            schema = describe_anndata_object(anndata.read_h5ad(local_copy.path, backed="r"))
    else:
        schema = _describe_root(open_root, lambda path: partial(open_root, path), name, inputs)
    return replace(schema, format_name=".h5ad file", stored_at=local_copy, inputs=inputs)


def describe_anndata_group(
    root: zarr.Group, name: str, inputs: InputFiles | None, options: ReadOptions
) -> MatrixSchema:
    """Matrices are read as checked arrays, so that an absent chunk does not read as zeros."""
    allow_absent = options.absent_chunks == "fill"
    for frame in (root.get(key) for key in ("obs", "var", "raw/var")):
        members = frame.members(max_depth=None) if isinstance(frame, zarr.Group) else ()
        if sizes := [member.size for _, member in members if isinstance(member, zarr.Array)]:
            description = f"{name}, which declares {max(sizes):,} names,"
            memory.require_bytes(64 * max(sizes), description, "split it", reserve_samples=False)
    if "encoding-type" not in root.attrs:  # anndata < 0.8: only read_zarr knows the layout
        with _translate_errors(name), suppress_warnings():
            return describe_anndata_object(anndata.read_zarr(root))

    def make_opener(path: str) -> _Opener:
        with _translate_errors(name):
            element: Any = CheckedGroup.from_group(root, name, allow_absent)[path]
            if isinstance(element, zarr.Group) and "shape" in element.attrs:  # a sparse matrix
                element = CheckedGroup.from_group(element, f"{name}/{path}", allow_absent)
            return partial(_translate_errors, name, _open_element(element))

    return _describe_root(partial(_translate_errors, name, root), make_opener, name, inputs)
