"""Infer the encoding of each selected column: number, date, category or vector."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from dfcm.errors import InputError
from dfcm.sources.schema import FeatureSignature
from dfcm.sources.table import arrow_types, features
from dfcm.sources.table.arrow_types import NUMBER_PATTERN, mask_na_strings, to_trimmed_strings
from dfcm.sources.table.features import (
    CategoryEncoding,
    ColumnEncoding,
    DateEncoding,
    NumberEncoding,
    VectorEncoding,
)
from dfcm.sources.table.schema import TableSchema

MAX_CATEGORIES = 500


def _get_head_strings(table: TableSchema, name: str) -> pa.Array:
    """The non-blank strings in `table.head[name]`; empty for a column of another type."""
    is_text = arrow_types.is_text(table.types[name])
    return to_trimmed_strings(table.head[name]).drop_null() if is_text else pa.array([], "str")


def _compute_match_fraction(strings: pa.Array, pattern: str) -> float:
    return pc.match_substring_regex(strings, f"^{pattern}$").true_count / max(len(strings), 1)


def has_vector_strings(table: TableSchema, name: str) -> bool:
    if not arrow_types.is_text(table.types[name]):
        return False
    strings = _get_head_strings(table, name)[:100]
    pattern = rf"\[\s*({NUMBER_PATTERN}[,\s]+)+{NUMBER_PATTERN}\s*\]"
    are_lists = _compute_match_fraction(strings, pattern) == 1
    return are_lists and len(features.find_unique_widths(features.parse_vectors(strings))) == 1


def has_numeric_strings(table: TableSchema, name: str) -> bool:
    return _compute_match_fraction(_get_head_strings(table, name), NUMBER_PATTERN) > 0.5


def _has_dates(table: TableSchema, name: str) -> bool:
    if arrow_types.is_date(table.types[name]):
        return True
    return _compute_match_fraction(_get_head_strings(table, name), r"\d{4}-\d\d-\d\d.*") == 1


def _find_first_width(table: pa.Table) -> list[int]:
    """The width of the first non-null vector, in a list that is empty if there is none."""
    return features.find_unique_widths(features.parse_vectors(table[0]))[:1]


def _find_vector_width(table: TableSchema, name: str) -> int:
    if width := getattr(arrow_types.unwrap_type(table.types[name]), "list_size", 0):
        return width
    head = pa.table({name: table.head[name]})
    widths = _find_first_width(head) or table.reduce_columns([name], _find_first_width)
    if not widths or not widths[0]:
        raise InputError(f"Column {name!r} holds no values. Choose another with columns=.")
    return widths[0]


@dataclass(frozen=True)
class _UniqueStrings:
    """Mergeable set of a column's unique values, truncated to MAX_CATEGORIES + 1."""

    values: frozenset[str]

    def __add__(self, other: Self) -> _UniqueStrings:
        return _UniqueStrings(frozenset(sorted(self.values | other.values)[: MAX_CATEGORIES + 1]))


def _find_unique_strings(
    names: Sequence[str], na_values: Sequence[str], table: pa.Table
) -> tuple[_UniqueStrings, ...]:
    uniques = (pc.unique(arrow_types.to_strings(table[name])) for name in names)
    cleaned = (to_trimmed_strings(mask_na_strings(u, na_values)).drop_null() for u in uniques)
    return tuple(_UniqueStrings(frozenset(c[: MAX_CATEGORIES + 1].to_pylist())) for c in cleaned)


def _find_categories(
    table: TableSchema, names: list[str], na_values: Sequence[str]
) -> dict[str, CategoryEncoding]:
    """Reads the columns `names` in full, unless the head already exceeds MAX_CATEGORIES."""
    find_uniques = functools.partial(_find_unique_strings, names, na_values)
    uniques = find_uniques(pa.table({name: table.head[name] for name in names}))
    if all(len(unique.values) <= MAX_CATEGORIES for unique in uniques):
        uniques = table.reduce_columns(names, find_uniques)
    for name, unique in zip(names, uniques, strict=True):
        if not 0 < len(unique.values) <= MAX_CATEGORIES:
            raise InputError(
                f"Column {name!r} of {table.name} has "
                f"{f'over {MAX_CATEGORIES}' if unique.values else 'no'} different values, and each "
                "would be a feature. Group them first, or move it from columns= to keep=."
            )
    return {
        n: CategoryEncoding(tuple(sorted(u.values))) for n, u in zip(names, uniques, strict=True)
    }


def _infer_encoding(table: TableSchema, name: str) -> ColumnEncoding | None:
    """None for a categorical column, whose values `_find_categories` reads."""
    dtype = table.types[name]
    if arrow_types.is_number(dtype) or dtype == pa.null():
        return NumberEncoding()
    if arrow_types.is_spark_vector(dtype):
        width, head = _find_vector_width(table, name), table.head[name]
        stored_count = arrow_types.estimate_nonzeros_per_row(
            arrow_types.to_storage_array(head), width
        )
        return VectorEncoding(width, stored_count)
    if arrow_types.is_vector(dtype) or has_vector_strings(table, name):
        return VectorEncoding(_find_vector_width(table, name))
    if _has_dates(table, name):
        return DateEncoding()
    strings = _get_head_strings(table, name)
    if _compute_match_fraction(strings, r"\d\d?[-./]\d\d?[-./]\d{2,4}.*") > 0.5:
        raise InputError(
            f"Column {name!r} of {table.name} holds dates such as {strings[0].as_py()!r}, in which "
            "the order of day and month is ambiguous. Write them as 2024-12-31."
        )
    is_dictionary = isinstance(dtype, pa.DictionaryType)
    remedy = "Convert it, or leave it out of columns= (--columns)."
    if not is_dictionary and has_numeric_strings(table, name) and len(pc.unique(strings)) > 20:
        raise InputError(f"Column {name!r} of {table.name} holds numbers as text. {remedy}")
    if not is_dictionary and not arrow_types.is_text(dtype):
        raise InputError(f"Column {name!r} of {table.name} holds {dtype}, not numbers. {remedy}")
    return None


def _infer_from_model(name: str, model: FeatureSignature) -> ColumnEncoding:
    """For a table with no rows, where a vector's width cannot be read from the data."""
    width = sum(feature.startswith(f"{name}[") for feature in model.features or ())
    return VectorEncoding(width) if width else NumberEncoding()


def infer_encodings(
    table: TableSchema, names: list[str], model: FeatureSignature | None, na_values: Sequence[str]
) -> dict[str, ColumnEncoding]:
    """The date and categorical columns of `model` keep the encodings that it was fitted with."""
    known: dict[str, ColumnEncoding | None] = {}
    if model is not None:
        known |= {
            name: CategoryEncoding(tuple(values)) for name, values in model.categories.items()
        }
        known |= dict.fromkeys(model.date_columns, DateEncoding())
        if not len(table.head[names[0]]):
            known = {name: _infer_from_model(name, model) for name in names} | known
    if na_values:
        table = replace(table, head={n: mask_na_strings(table.head[n], na_values) for n in names})
    encodings = {name: known.get(name) or _infer_encoding(table, name) for name in names}
    categorical = [name for name, encoding in encodings.items() if encoding is None]
    if categorical and model is not None:
        raise InputError(
            f"Column {categorical[0]!r} of {table.name} holds text, but the model was fitted on "
            "numbers. Convert it."
        )
    categories = _find_categories(table, categorical, na_values) if categorical else {}
    return {name: encoding or categories[name] for name, encoding in encodings.items()}
