"""Classify and convert Arrow types, including Spark ML's vectors."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike
from scipy import sparse

from dfcm.array_types import SparseRows, to_canonical_csr

NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
FLOAT_PATTERN = rf"(?i)^({NUMBER_PATTERN}|[-+]?inf(inity)?)$"
# Narrower or denser vectors are read as dense rows, which every metric and variant accepts.
_MIN_SPARSE_WIDTH, _MAX_SPARSE_DENSITY = 1000, 0.25

type ArrowColumn = pa.Array | pa.ChunkedArray


def unwrap_type(dtype: pa.DataType) -> pa.DataType:
    """The storage type of an extension type, or the value type of a dictionary."""
    dtype = dtype.storage_type if isinstance(dtype, pa.BaseExtensionType) else dtype
    return dtype.value_type if isinstance(dtype, pa.DictionaryType) else dtype


def is_number(dtype: pa.DataType) -> bool:
    return bool(
        pa.types.is_floating(dtype)
        or pa.types.is_integer(dtype)
        or pa.types.is_decimal(dtype)
        or pa.types.is_boolean(dtype)
    )


def is_text(dtype: pa.DataType) -> bool:
    return unwrap_type(dtype) in (pa.string(), pa.large_string(), pa.string_view())


def is_date(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype))


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(unwrap_type(dtype), pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_spark_vector(dtype: pa.DataType) -> bool:
    names = dtype.names if isinstance(dtype, pa.StructType) else ()
    return {*names} == {"type", "size", "indices", "values"}


def is_number_struct(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.StructType) and all(is_number(field.type) for field in dtype)


def is_vector(dtype: pa.DataType) -> bool:
    return (is_list(dtype) and is_number(unwrap_type(dtype).value_type)) or is_spark_vector(dtype)


def get_float_dtype(dtype: pa.DataType) -> type:
    """The narrowest NumPy float type that holds the values of `dtype`."""
    dtype = unwrap_type(dtype).value_type if is_list(dtype) else dtype
    if pa.types.is_floating(dtype):
        return dtype.to_pandas_dtype()
    is_small = dtype == pa.bool_() or (pa.types.is_integer(dtype) and dtype.bit_width <= 16)
    return np.float32 if is_small or dtype == pa.null() else np.float64


def to_storage_array(values: ArrowColumn) -> pa.Array:
    """Combine chunks and unwrap an extension array. A NumPy array is returned unchanged."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def to_strings(values: ArrowColumn) -> pa.Array:
    values = to_storage_array(values)
    values = values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values
    return values.cast(pa.large_string())


def to_trimmed_strings(values: ArrowColumn) -> pa.Array:
    """A blank string becomes null."""
    text = pc.utf8_trim_whitespace(to_strings(values))
    return pc.if_else(pc.equal(text, ""), None, text)


def mask_na_strings(values: ArrowColumn, na_values: Sequence[str]) -> ArrowColumn:
    """Replace `na_values` by null in a string or dictionary column; leave others unchanged."""
    dtype = getattr(values, "type", None)
    if not na_values or not (isinstance(dtype, pa.DictionaryType) or is_text(dtype)):
        return values
    text = to_trimmed_strings(values)
    return pc.if_else(pc.is_in(text, pa.array(na_values, text.type)), None, text)


def parse_numbers(texts: Sequence[str]) -> tuple[float, ...]:
    """Parse the `texts` that are numbers, and skip the others."""
    return tuple(float(text) for text in texts if re.match(FLOAT_PATTERN, text))


def to_floats(values: ArrowColumn | np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Null becomes NaN."""
    if not isinstance(values, np.ndarray):
        values = to_storage_array(values)
        if pa.types.is_decimal(values.type):  # Arrow's direct cast is wrong in the last 1 or 2 bits
            values = values.cast(pa.string()).cast(pa.float64())
        elif not pa.types.is_floating(values.type):
            values = values.cast(pa.from_numpy_dtype(dtype), safe=False)
        values = values.to_numpy(zero_copy_only=False)
    return values.astype(dtype, copy=False)


def count_present(values: ArrowColumn | np.ndarray) -> int:
    """Count the values that are neither null nor NaN."""
    if isinstance(values, np.ndarray):
        return int(np.count_nonzero(values == values))
    return len(values) - pc.is_null(to_storage_array(values), nan_is_null=True).true_count


def _find_sparse_rows(vectors: pa.Array) -> pa.Array:
    return pc.equal(pc.struct_field(vectors, "type"), 0).fill_null(False)


def _count_stored_values(vectors: pa.Array) -> pa.Array:
    return pc.list_value_length(pc.struct_field(vectors, "values"))


def get_spark_vector_sizes(vectors: pa.Array) -> pa.Array:
    """The size of a null vector is null."""
    declared_sizes = pc.struct_field(vectors, "size")
    return pc.if_else(_find_sparse_rows(vectors), declared_sizes, _count_stored_values(vectors))


def estimate_nonzeros_per_row(head: pa.Array, width: int) -> int | None:
    """Mean number of stored values per Spark vector, or None if they are to be read as dense."""
    mean_count = pc.mean(_count_stored_values(head)).as_py() or 0
    is_sparse = width >= _MIN_SPARSE_WIDTH and mean_count <= _MAX_SPARSE_DENSITY * width
    return int(mean_count) + 1 if is_sparse else None


def convert_to_csr(vectors: pa.Array, width: int, dtype: np.dtype) -> SparseRows:
    """A null Spark vector becomes a row with one NaN, which marks the row as missing."""
    lists = pc.struct_field(vectors, "values")
    lists = lists.fill_null(pa.scalar([np.nan], lists.type)) if lists.null_count else lists
    counts, is_sparse = pc.list_value_length(lists).to_numpy(), _find_sparse_rows(vectors)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)  # valid for dense vectors
    if is_sparse.true_count:
        stored_indices = pc.struct_field(vectors, "indices").filter(is_sparse).flatten()
        indices[np.repeat(is_sparse, counts)] = stored_indices
    values = to_floats(lists.flatten(), dtype)
    return to_canonical_csr(sparse.csr_array((values, indices, offsets), (len(vectors), width)))
