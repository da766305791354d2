"""The array types for rows, and the operations that work on both dense and sparse rows."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from dfcm.errors import InputError

Array = np.ndarray


class SparseRows(sparse.csr_array):
    """A canonical CSR array with an ndarray's `len`, `itemsize`, `nbytes` and slice views."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        """Return a view for a contiguous slice of rows, which scipy would copy."""
        if not isinstance(key, slice) or key.step is not None:
            return super().__getitem__(key)
        selected = range(len(self))[key]
        indptr = self.indptr[selected.start : selected.start + len(selected) + 1]
        view = SparseRows((len(selected), self.shape[1]), dtype=self.dtype)
        span = slice(indptr[0], indptr[-1])
        view.data, view.indices = self.data[span], self.indices[span]
        view.indptr = indptr - indptr[0]
        return view

    def with_values(self, values: Array) -> SparseRows:
        other = copy.copy(self)
        other.data = values
        return other

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.indices.nbytes + self.indptr.nbytes


def to_canonical_csr(rows: Any) -> SparseRows:
    """Return CSR with validated, sorted indices and no duplicate entries."""
    if isinstance(rows, SparseRows):
        return rows
    try:
        if rows.format == "csc":  # neither scipy nor the kernels check bounds
            sparse.csc_array(rows).check_format()
        rows = sparse.csr_array(rows)
        rows.check_format()
    except ValueError as error:
        raise InputError(f"The sparse matrix is damaged: {error}. Build it again.") from None
    if not rows.has_canonical_format:
        rows = rows.astype(rows.dtype if rows.dtype.kind in "fc" else np.float64)  # a copy
        rows.sum_duplicates()
    return SparseRows(rows)


def to_dense(rows: Any) -> Array:
    return rows.toarray() if sparse.issparse(rows) else rows


def get_stored_values(rows: Any) -> Array:
    """Return a dense array unchanged, or the stored values of a sparse one."""
    return rows.data if sparse.issparse(rows) else rows


def take_rows(rows: Any, indices: Array) -> Any:
    """Return `rows[indices]`. `take` is faster, but would first copy a non-contiguous array."""
    is_contiguous = type(rows) is np.ndarray and rows.flags.c_contiguous
    return rows.take(indices, axis=0) if is_contiguous else rows[indices]


def stack_rows(arrays: Sequence[Any]) -> Any:
    if sparse.issparse(arrays[0]):  # scipy would treat an array with `__len__` as a list
        return SparseRows(sparse.vstack(list(map(sparse.csr_array, arrays)), format="csr"))
    return np.concatenate(arrays)


def dot_by_label(rows: Any, vectors: Array, labels: Array) -> Array:
    """Return the (n,) dot products of `rows[i]` and `vectors[labels[i]]`."""
    if not sparse.issparse(rows):
        return np.einsum("ij,ij->i", rows, vectors[labels])
    row_ids = np.repeat(np.arange(len(labels)), np.diff(rows.indptr))
    return np.bincount(row_ids, rows.data * vectors[labels[row_ids], rows.indices], len(labels))


def compute_sort_keys(rows: Any) -> Array:
    """Return (n,) keys that are equal for equal rows and sort as the dense rows' bytes do."""
    if not sparse.issparse(rows):
        rows = np.add(rows, 0, order="C")  # adding 0 turns −0.0 into 0.0
        return rows.reshape(-1).view(np.dtype((np.void, rows.shape[1] * rows.itemsize)))
    rows = rows.copy()
    rows.eliminate_zeros()
    # Zero's bytes sort first, so the row whose next nonzero has the higher column index is less.
    pairs = np.empty(rows.nnz, [("feature", ">u4"), ("value", rows.dtype)])
    pairs["feature"], pairs["value"] = rows.shape[1] - rows.indices, rows.data
    spans = itertools.pairwise(rows.indptr.tolist())
    return np.array([pairs[start:stop].tobytes() for start, stop in spans], object)


def encode_rows(name: str, rows: Any) -> dict[str, Array]:
    """Encode dense or sparse `rows` as ndarrays whose keys start with `name`, for storage."""
    if not sparse.issparse(rows):
        return {name: rows}
    components = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    header = {name: np.empty((len(rows), 0)), f"{name}-shape": np.array(rows.shape)}
    return header | {f"{name}-{suffix}": array for suffix, array in components.items()}


def decode_rows(name: str, arrays: Mapping[str, Array]) -> Any:
    if f"{name}-shape" not in arrays:
        return arrays[name]
    components = tuple(arrays[f"{name}-{suffix}"] for suffix in ("data", "indices", "indptr"))
    return to_canonical_csr(sparse.csr_array(components, tuple(arrays[f"{name}-shape"])))
