"""Open a table with a group column: list its groups, and append each row's group index."""

import copy
import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfcm.errors import InputError, format_count, format_names
from dfcm.sources.group_keys import MIDNIGHT, ZERO_SUFFIX, KeySpelling
from dfcm.sources.source import RowSource
from dfcm.sources.table import arrow_types, features
from dfcm.sources.table.table_source import TableSource

log = logging.getLogger("dfcm")

MAX_GROUPS = 10_000
# The Arrow types of `GroupedFuzzyCMeans.models_`'s keys, each with the test of a column's type.
_VALUE_TYPES = {
    "string": arrow_types.is_text,
    "int64": pa.types.is_signed_integer,
    "uint64": pa.types.is_unsigned_integer,
    "double": pa.types.is_floating,
    "bool": pa.types.is_boolean,
    "date32": lambda dtype: pa.types.is_date(dtype) or _is_naive_timestamp(dtype),
}


def _is_naive_timestamp(dtype: pa.DataType) -> bool:
    return pa.types.is_timestamp(dtype) and dtype.tz is None


def _format_numbers(text: pa.Array) -> pa.Array:
    """Give each number one spelling: 7.0 becomes 7, and 1.50 becomes 1.5. NaN becomes null."""
    is_integer = pc.match_substring_regex(text, r"^(0|-?[1-9]\d*)$")  # may not fit a double
    is_float = pc.and_not(pc.match_substring_regex(text, arrow_types.FLOAT_PATTERN), is_integer)
    numbers = pc.if_else(is_float, text, None).cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
    integers = pc.if_else(is_whole, numbers, None).cast(pa.int64())
    text = pc.coalesce(integers.cast(text.type), numbers.cast(text.type), text)
    return pc.if_else(pc.equal(text, "nan"), None, text)


def _format_keys(values: pa.Array, value_type: str, na_values: Sequence[str]) -> pa.Array:
    """The text of each value, for groups of `value_type`. A missing value becomes null."""
    keys = arrow_types.mask_na_strings(arrow_types.to_trimmed_strings(values), na_values)
    is_floating = pa.types.is_floating(arrow_types.unwrap_type(values.type))
    if is_floating or value_type in ("int64", "uint64", "double"):
        return arrow_types.mask_na_strings(_format_numbers(keys), na_values)
    return pc.replace_substring_regex(keys, f"{MIDNIGHT}$", "") if value_type == "date32" else keys


@dataclass(frozen=True)
class GroupEncoding(features.CategoryEncoding):
    """The index in `values` of a row's group, or NaN."""

    unfitted: tuple[str, ...]
    value_type: str
    na_values: Sequence[str]

    def get_feature_names(self, column: str) -> list[str]:
        return [column]

    def __call__(self, values: pa.Array, dtype: np.dtype) -> np.ndarray:
        encoded = values if isinstance(values, pa.DictionaryArray) else values.dictionary_encode()
        codes = self._find_keys(_format_keys(encoded.dictionary, self.value_type, self.na_values))
        codes = pc.if_else(pc.less(codes, len(self.values)), codes, None)
        return arrow_types.to_floats(codes.take(encoded.indices), dtype)[:, None]

    def count_unseen_values(self, table: pa.Table) -> features.UnseenCounts:
        keys, counts = _count_keys(self.value_type, self.na_values, table)
        is_unseen = pc.and_not(keys.is_valid(), self._find_keys(keys).is_valid())
        unseen = _sum_counts(keys.filter(is_unseen), counts.filter(is_unseen))
        most_frequent = dict(unseen.most_common(features.MAX_UNSEEN_VALUES))
        return features.UnseenCounts({table.column_names[0]: most_frequent})

    @functools.cached_property
    def _spelling(self) -> KeySpelling:
        return KeySpelling.from_keys([*self.values, *self.unfitted])

    @functools.cached_property
    def _value_set(self) -> pa.Array:
        return pa.array(self._spelling.keys, pa.large_string())

    def _find_keys(self, keys: pa.Array) -> pa.Array:
        """The index of each of `keys` among `values` and then `unfitted`, or null."""
        if self._spelling.ignores_case:
            keys = pc.utf8_lower(keys)
        if self._spelling.ignores_zeros:
            keys = pc.replace_substring_regex(keys, *ZERO_SUFFIX)
        return pc.index_in(keys, self._value_set)


class _GroupSizes(Counter[str]):
    """Row counts by group. They raise `InputError` as soon as there are too many groups."""

    def __add__(self, other: Any) -> Any:
        self.update(other)
        if len(self) - ("" in self) > MAX_GROUPS:
            raise InputError(
                f"The group_by column has over {MAX_GROUPS:,} different values, which is the "
                "limit. Group by a coarser column, or fit a part of the groups at a time."
            )
        return self


def _count_keys(
    value_type: str, na_values: Sequence[str], table: pa.Table
) -> tuple[pa.Array, pa.Array]:
    values, counts = pc.value_counts(arrow_types.to_storage_array(table[0])).flatten()
    return _format_keys(values, value_type, na_values), counts


def _sum_counts(keys: pa.Array, counts: pa.Array) -> Counter[str]:
    """Several values may have one key. Null has the key ""."""
    totals = Counter[str]()
    for key, count in zip(keys.to_pylist(), counts.to_pylist(), strict=True):
        totals[key or ""] += count
    return totals


def _count_group_rows(value_type: str, na_values: Sequence[str], table: pa.Table) -> _GroupSizes:
    return _GroupSizes() + _sum_counts(*_count_keys(value_type, na_values, table))


def parse_group_values(keys: Sequence[str], value_type: str) -> list[Any]:
    """The values whose text is `keys`. Raises `ValueError` unless they are of `value_type`."""
    return pa.array(keys, pa.string()).cast(pa.type_for_alias(value_type)).to_pylist()


class GroupedSource(TableSource):
    """A table whose rows, once `with_groups` is applied, end in the index of their group."""

    _encoding: GroupEncoding

    def __init__(self, table: RowSource) -> None:
        """`table` was opened with `ReadOptions.group_by`."""
        vars(self).update(vars(table))
        self.column = str(table.options.group_by)
        if self.selected_features.nonzeros_per_row:
            raise InputError("group_by cannot be used with sparse rows. Fit each group on its own.")

    @functools.cached_property
    def group_sizes(self) -> dict[str, int]:
        """Row counts by the group's value as text, with "" for null. Reads the group column."""
        count = functools.partial(_count_group_rows, self.value_type, self.options.na_values)
        return dict(self.schema.reduce_columns([self.column], count, as_categories=True) or {})

    @property
    def value_type(self) -> str:
        """The name of the Arrow type of the groups' values."""
        dtype = arrow_types.unwrap_type(pa.schema(self.passthrough_fields).field(self.column).type)
        if name := next((name for name, test in _VALUE_TYPES.items() if test(dtype)), None):
            return name
        raise InputError(
            f"group_by={self.column!r} holds {dtype}. Convert it to text, integers or dates."
        )

    def with_groups(self, keys: Sequence[str], unfitted: Sequence[str], value_type: str) -> Self:
        """A copy that numbers the groups `keys`. The rows of any other group get NaN."""
        source, encoder = copy.copy(self), self.selected_features
        source.dtype = np.result_type(self.dtype, "f4")
        source._encoding = GroupEncoding(
            tuple(keys), tuple(unfitted), value_type, self.options.na_values
        )
        columns = {**encoder.columns, self.column: source._encoding}
        source.selected_features = replace(encoder, columns=columns, dtype=source.dtype)
        return source

    def compute_input_digests(self) -> list[str]:
        return []  # a group's model has counted only a part of each file

    def count_unseen_groups(self) -> dict[str, int]:
        """The row counts of the most frequent groups that `with_groups` was not given."""
        if "group_sizes" in vars(self):  # this is the fitted input
            return {}
        count = self._encoding.count_unseen_values
        total = self.schema.reduce_columns([self.column], count, as_categories=True)
        return total.by_column.get(self.column, {}) if total else {}

    def warn_unseen_groups(self) -> None:
        if unseen := self.count_unseen_groups():
            log.warning(
                "Label -1 goes to %s whose %r the model has not seen: %s.",
                *(format_count(sum(unseen.values()), "row"), self.column, format_names(unseen)),
            )

    def warn_unseen_categories(self) -> None:
        super().warn_unseen_categories()
        self.warn_unseen_groups()

    def with_unseen_category_warning(self) -> Self:
        if self.in_memory and not self.model_categories:
            self.warn_unseen_groups()
        return super().with_unseen_category_warning()
