"""Encode table columns as features, and report categories that a model has not seen."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self
from uuid import UUID, uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from dfcm.array_types import to_canonical_csr
from dfcm.errors import InputError, format_count, format_names
from dfcm.sources.table import arrow_types
from dfcm.sources.table.arrow_types import to_floats, to_storage_array, to_trimmed_strings

log = logging.getLogger("dfcm")

MAX_UNSEEN_VALUES = 1000  # per column; above it, the rarest are dropped and counts are lower bounds
_MILLISECONDS_PER_DAY = 86_400_000

Categories = Mapping[str, Sequence[str]]

_logged_warnings: dict[UUID, object] = {}


class ColumnEncoding(Protocol):
    def get_feature_names(self, column: str) -> list[str]: ...

    def __call__(self, values: pa.Array, dtype: np.dtype) -> np.ndarray:
        """Return (rows, features), castable to `dtype`. Raise ValueError for invalid `values`."""


@dataclass(frozen=True)
class NumberEncoding:
    def get_feature_names(self, column: str) -> list[str]:
        return [column]

    def __call__(self, values: pa.Array, dtype: np.dtype) -> np.ndarray:
        return to_floats(values, dtype)[:, None]


@dataclass(frozen=True)
class DateEncoding(NumberEncoding):
    """Days since 1970-01-01."""

    def __call__(self, values: pa.Array, dtype: np.dtype) -> np.ndarray:
        return to_floats(_to_timestamps(values).cast(pa.int64()))[:, None] / _MILLISECONDS_PER_DAY


def _to_timestamps(values: pa.Array) -> pa.Array:
    """In milliseconds. Strings must be ISO 8601, since 01/02/2024 is ambiguous."""
    if not arrow_types.is_text(values.type):
        return values.cast(pa.timestamp("ms", getattr(values.type, "tz", None)), safe=False)
    text = to_trimmed_strings(values)
    has_zone = pc.any(pc.match_substring_regex(text, r":\d\d(\.\d+)?(Z|[-+][\d:]+)$")).as_py()
    return _to_timestamps(text.cast(pa.timestamp("us", "UTC" if has_zone else None)))


@dataclass(frozen=True)
class CategoryEncoding:
    """One-hot encoding of `values`. Any other value is 0 in all features."""

    values: tuple[str, ...]

    def get_feature_names(self, column: str) -> list[str]:
        return [f"{column}={value}" for value in self.values]

    def __call__(self, values: pa.Array, dtype: np.dtype) -> np.ndarray:
        encoded = values if isinstance(values, pa.DictionaryArray) else values.dictionary_encode()
        labels, codes = to_trimmed_strings(encoded.dictionary).dictionary_encode(), encoded.indices
        if len(labels.dictionary) < len(labels):  # one is blank, or two differ only in whitespace
            codes = labels.indices.take(codes)
        category_codes = pc.index_in(pa.array(self.values, pa.large_string()), labels.dictionary)
        row_codes = codes.to_numpy(zero_copy_only=False)  # floats, if any value is missing
        flags = row_codes == category_codes.fill_null(-1).to_numpy()[:, None]
        return (np.where(np.isnan(row_codes), row_codes, flags) if codes.null_count else flags).T


@dataclass(frozen=True)
class VectorEncoding:
    width: int
    nonzeros_per_row: int | None = (
        None  # estimated stored values per sparse row; None for dense rows
    )

    def get_feature_names(self, column: str) -> list[str]:
        return [f"{column}[{i}]" for i in range(self.width)]

    def __call__(self, values: pa.Array, dtype: np.dtype) -> np.ndarray:
        is_spark = arrow_types.is_spark_vector(values.type)
        lists = values if is_spark else parse_vectors(values)
        if other_widths := set(find_unique_widths(lists)) - {self.width}:
            raise ValueError(
                f"is ragged: it has lists of {self.width} and of {other_widths.pop()} values. Pad "
                "them to one length, or replace the lists of other lengths by null"
            )
        if is_spark:
            return self._convert_spark_vectors(values, dtype)
        rows = to_floats(lists.flatten(), dtype).reshape(-1, self.width)
        if not lists.null_count:
            return rows
        padded = np.full((len(lists), self.width), np.nan, dtype)  # flatten drops the null rows
        padded[lists.is_valid().to_numpy(zero_copy_only=False)] = rows
        return padded

    def _convert_spark_vectors(self, vectors: pa.Array, dtype: np.dtype) -> Any:
        if self.nonzeros_per_row:
            return arrow_types.convert_to_csr(vectors, self.width, dtype)
        lists = pc.struct_field(vectors, "values")
        if find_unique_widths(lists) in ([], [self.width]):  # every value is stored
            return self(lists, dtype)
        rows = arrow_types.convert_to_csr(vectors, self.width, dtype).toarray()
        rows[np.asarray(lists.is_null())] = np.nan
        return rows


def find_unique_widths(vectors: pa.Array) -> list[int]:
    is_spark = arrow_types.is_spark_vector(vectors.type)
    get_sizes = arrow_types.get_spark_vector_sizes if is_spark else pc.list_value_length
    return pc.unique(get_sizes(vectors)).drop_null().to_pylist()


def parse_vectors(values: arrow_types.ArrowColumn) -> pa.Array:
    """Parse strings such as "[0.1, 0.2]" into lists. Other vectors are returned unchanged."""
    values = to_storage_array(values)
    if not arrow_types.is_text(values.type):
        return values
    contents = pc.utf8_trim(to_trimmed_strings(values), "[] \n")
    elements = pc.ascii_split_whitespace(pc.replace_substring(contents, ",", " "))
    return elements.cast(pa.list_(pa.float64()))


@dataclass(frozen=True)
class FeatureEncoder:
    """Converts the selected columns of a table batch to rows of features."""

    columns: Mapping[str, ColumnEncoding]
    dtype: np.dtype
    input_name: str  # for error messages
    sentinels: tuple[float, ...] = ()  # numbers other than NaN that mean missing
    _: KW_ONLY
    na_strings: tuple[str, ...] = ()
    struct_parents: Mapping[str, str] = field(default_factory=dict)  # flattened field -> struct
    unseen_warning: UnseenWarning | None = None

    @property
    def feature_names(self) -> list[str]:
        columns = self.columns.items()
        return [name for column, encoding in columns for name in encoding.get_feature_names(column)]

    @property
    def stored_columns(self) -> list[str]:
        return list(dict.fromkeys(self.struct_parents.get(name, name) for name in self.columns))

    @cached_property
    def nonzeros_per_row(self) -> int | None:
        """Estimated number of stored values per row, or None if the rows are dense."""
        counts = [getattr(encoding, "nonzeros_per_row", None) for encoding in self.columns.values()]
        return sum(count or 1 for count in counts) if any(counts) else None

    def encode_rows(self, table: Any) -> Any:
        """Encode an Arrow table, or a mapping of names to arrays, as dense or CSR (n, d) rows."""
        if self.unseen_warning:
            self.unseen_warning.check_batch(table)
        arrays = [self._encode_column(name, self._get_column(table, name)) for name in self.columns]
        if self.nonzeros_per_row:
            blocks = list(map(sparse.csr_array, arrays))
            return to_canonical_csr(sparse.hstack(blocks, format="csr", dtype=self.dtype))
        if len(arrays) == 1:
            return arrays[0].astype(self.dtype, copy=False)
        n, d = len(arrays[0]), sum(array.shape[1] for array in arrays)
        stride = n if n % 512 else n + 16  # a power of two maps all columns to the same cache sets
        buffer = pa.allocate_buffer(d * stride * self.dtype.itemsize)  # Arrow's pool reuses pages
        transposed = np.ndarray((d, stride), self.dtype, buffer)[:, :n]
        np.concatenate([array.T for array in arrays], out=transposed, casting="unsafe")
        return transposed.T

    def mask_sentinels(self, rows: np.ndarray) -> np.ndarray:
        """Replace `sentinels` by NaN."""
        sentinels = np.array(self.sentinels, rows.dtype)
        return np.where(np.isin(rows, sentinels), np.nan, rows) if self.sentinels else rows

    def _get_column(self, table: Any, name: str) -> pa.Array:
        if parent := self.struct_parents.get(name):
            return to_storage_array(pc.struct_field(table[parent], [name[len(parent) + 1 :]]))
        return to_storage_array(table[name])

    def _encode_column(self, name: str, values: pa.Array) -> Any:
        encoding = self.columns[name]
        is_sparse = isinstance(encoding, VectorEncoding) and encoding.nonzeros_per_row
        if not (is_sparse or isinstance(values, np.ndarray)) and values.null_count == len(values):
            return np.full((len(values), len(encoding.get_feature_names(name))), np.nan, self.dtype)
        try:
            rows: Any = encoding(arrow_types.mask_na_strings(values, self.na_strings), self.dtype)
            if is_sparse:
                return rows.with_values(self.mask_sentinels(rows.data))
            return (
                rows
                if isinstance(encoding, CategoryEncoding | DateEncoding)
                else self.mask_sentinels(rows)
            )
        except pa.ArrowException as error:
            problem = f"holds a value of another type than its first values ({error}). Correct it"
        except ValueError as error:
            problem = str(error)
        raise InputError(f"Column {name!r} of {self.input_name} {problem}.")


@dataclass(frozen=True)
class UnseenCounts:
    """Row counts by column and value, most frequent first."""

    by_column: dict[str, dict[str, int]]

    def __add__(self, other: Self) -> UnseenCounts:
        merged = {}
        for name in self.by_column | other.by_column:
            counts = Counter(self.by_column.get(name)) + Counter(other.by_column.get(name))
            merged[name] = dict(counts.most_common(MAX_UNSEEN_VALUES))
        return UnseenCounts(merged)


def count_unseen_values(categories: Categories, table: pa.Table) -> UnseenCounts:
    by_column = {}
    for name, known in categories.items():
        counts = Counter[str]()
        for value, row_count in _iterate_unseen_values(table[name], known):
            counts[value] += row_count  # two values may differ only in surrounding whitespace
        if counts:
            by_column[name] = dict(counts.most_common(MAX_UNSEEN_VALUES))
    return UnseenCounts(by_column)


def _iterate_unseen_values(column: pa.Array, known: Sequence[str]) -> Iterator[tuple[str, int]]:
    values, counts = pc.value_counts(to_storage_array(column)).flatten()
    values = to_trimmed_strings(values)
    is_unseen = pc.and_not(values.is_valid(), pc.is_in(values, pa.array(known, values.type)))
    return zip(*(array.filter(is_unseen).to_pylist() for array in (values, counts)), strict=True)


def log_unseen_values(by_column: Mapping[str, Mapping[str, int]], with_counts: bool) -> None:
    if not by_column:
        return
    names = (
        f"{name}={value}" + (f" ({format_count(row_count, 'row')})" if with_counts else "")
        for name, counts in by_column.items()
        for value, row_count in counts.items()
    )
    log.warning(
        "The model has not seen the categories %s. Such a value is equally far from all known "
        "categories. Fit again to include it.",
        format_names(names),
    )


@dataclass(frozen=True)
class UnseenWarning:
    """For a lazy result: each process logs only the first batch that has an unseen value."""

    categories: Categories
    key: UUID = field(default_factory=uuid4)

    def check_batch(self, table: pa.Table) -> None:
        if self.key in _logged_warnings:
            return
        unseen, token = count_unseen_values(self.categories, table).by_column, object()
        if unseen and _logged_warnings.setdefault(self.key, token) is token:  # atomic
            log_unseen_values(unseen, with_counts=False)
