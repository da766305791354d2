"""Mergeable per-cluster summaries: column means, value counts and exemplar rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfcm.array_types import Array
from dfcm.kernels.cpu.compilation import get_kernel
from dfcm.sources.table import arrow_types
from dfcm.sources.table.text_dialect import mask_missing_cells

_NUMBER_PATTERN = r"^[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"
_MAX_COUNTS = 1 << 16  # (cluster, value) pairs stored per column
_KEY_PROBE_ROWS = 1024  # a column is taken for a key if this many evenly spaced values are distinct
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
EXEMPLAR_TYPES = ("typical", "ambiguous")


@dataclass(frozen=True, eq=False)
class ColumnMeans:
    """Per-cluster sums of a numeric column. Receipts store the fields by position."""

    sums: Array
    present_counts: Array  # (k,): the rows with a non-missing value

    def __add__(self, other: Self) -> ColumnMeans:
        return ColumnMeans(self.sums + other.sums, self.present_counts + other.present_counts)

    @property
    def means(self) -> Array:
        return self.sums / np.where(self.present_counts > 0, self.present_counts, np.nan)


@dataclass(frozen=True, eq=False)
class ValueCounts:
    """Top value counts, sorted by cluster and descending count. Receipts store them by position."""

    values: pa.Array
    clusters: Array
    counts: Array
    present_counts: Array
    error_bounds: Array  # (k,): an upper bound on any one value's rows that truncation dropped
    numeric_means: ColumnMeans | None = (
        None  # set while every value parses as a number or as missing
    )

    def __add__(self, other: Self) -> ValueCounts:
        encoded = pa.concat_arrays([self.values, other.values]).dictionary_encode()
        clusters = np.concatenate([self.clusters, other.clusters])
        counts = np.concatenate([self.counts, other.counts])
        total = _count_encoded(encoded, clusters + 1, len(self.present_counts), counts)
        error_bounds = total.error_bounds + self.error_bounds + other.error_bounds
        numbers = (
            self.numeric_means and other.numeric_means and self.numeric_means + other.numeric_means
        )
        return replace(
            total,
            present_counts=self.present_counts + other.present_counts,
            error_bounds=error_bounds,
            numeric_means=numbers,
        )

    def find_modes(self) -> tuple[pa.Array, Array]:
        """Return each cluster's mode, and its fraction of the non-missing rows.

        They are null and NaN if truncation leaves the mode uncertain, or no value repeats.
        """
        k = len(self.present_counts)
        first = np.searchsorted(self.clusters, np.arange(k))
        value_counts, counts = (
            np.bincount(self.clusters, minlength=k),
            np.append(self.counts, [0, 0]),
        )
        largest, second = counts[first] * (value_counts > 0), counts[first + 1] * (value_counts > 1)
        is_known = (largest >= second + self.error_bounds) & (
            largest >= np.clip(self.present_counts, 1, 2)
        )
        fractions = largest / np.where(is_known, self.present_counts, np.nan)
        return self.values.take(pa.array(first, mask=~is_known)), fractions

    @property
    def is_mostly_unique(self) -> bool:
        """True if most rows have a value that is rare in their cluster, as keys and texts do."""
        is_common = (self.counts > 1) & (self.counts > self.present_counts[self.clusters] / 200)
        return bool(2 * self.counts[is_common].sum() < self.present_counts.sum())

    def find_minority_rates(self) -> tuple[object, Array] | None:
        """Return a binary column's minority value and its (k,) rates. None for other columns."""
        encoded = self.values.dictionary_encode()
        if len(encoded.dictionary) != 2 or self.error_bounds.any():
            return None
        table = np.zeros((2, len(self.present_counts)))
        table[encoded.indices.to_numpy(), self.clusters] = self.counts
        minority = int(table.sum(axis=1).argmin())
        return encoded.dictionary[minority].as_py(), ColumnMeans(
            table[minority], self.present_counts
        ).means


def to_basic_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to a type that Arrow can hash, concatenate and take from."""
    dtype = column.type
    if isinstance(dtype, pa.BaseExtensionType):
        return to_basic_type(
            pa.chunked_array([chunk.storage for chunk in column.chunks], dtype.storage_type)
        )
    return column.cast(_replace_view_types(dtype))


def _replace_view_types(dtype: pa.DataType) -> pa.DataType:
    fields = [dtype.field(i) for i in range(dtype.num_fields)]
    new_fields = [field.with_type(_replace_view_types(field.type)) for field in fields]
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _replace_view_types(dtype.value_type), dtype.ordered)
    if pa.types.is_map(dtype):
        return dtype if new_fields == fields else pa.map_(*new_fields[0].type)
    if new_fields != fields:
        return pa.struct(new_fields) if pa.types.is_struct(dtype) else pa.large_list(*new_fields)
    return _VIEW_REPLACEMENTS.get(dtype, dtype)


def summarize_column(
    column: pa.ChunkedArray, label_bins: Array, sizes: Array
) -> ColumnMeans | ValueCounts | None:
    """Summarize by cluster. `label_bins` is label + 1; `sizes` is (k,). None for nested or null."""
    dtype, types = column.type, pa.types
    if types.is_nested(dtype) or types.is_null(dtype):
        return None
    if arrow_types.is_number(dtype):
        return _sum_by_cluster(column, label_bins, sizes)
    counts = _count_values(column, label_bins, sizes)
    numbers = _extract_numeric_text(column) if dtype in (pa.string(), pa.large_string()) else None
    return (
        counts
        if numbers is None
        else replace(counts, numeric_means=_sum_by_cluster(numbers, label_bins, sizes))
    )


def _sum_by_cluster(column: pa.ChunkedArray, label_bins: Array, sizes: Array) -> ColumnMeans:
    values, k = column.cast(pa.float64(), safe=False).to_numpy(), len(sizes)
    if (is_missing := np.isnan(values)).any():
        label_bins = np.where(is_missing, 0, label_bins)
        sizes = np.bincount(label_bins, minlength=k + 1)[1:]
    return ColumnMeans(np.bincount(label_bins, values, k + 1)[1:], sizes)


def _extract_numeric_text(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Null the missing-value tokens. None if any other cell is text or a code such as "02134"."""
    for subset in (column[:64], column):
        cells = mask_missing_cells(subset)
        if not pc.all(pc.match_substring_regex(cells, _NUMBER_PATTERN), min_count=0).as_py():
            return None
    return cells


def _count_values(column: pa.ChunkedArray, label_bins: Array, sizes: Array) -> ValueCounts:
    dtype, k = column.type, len(sizes)
    if not pa.types.is_dictionary(dtype) and len(column) >= _KEY_PROBE_ROWS:
        probe = column.take(np.arange(_KEY_PROBE_ROWS) * (len(column) // _KEY_PROBE_ROWS))
        if (
            len(pc.unique(probe)) == _KEY_PROBE_ROWS
        ):  # a key: counting would cost more than writing the output
            empty = np.empty(0, np.int64)
            return ValueCounts(pa.array([], dtype), empty, empty, sizes, sizes)
    encoded = column.dictionary_encode().chunks or [pa.nulls(0, dtype).dictionary_encode()]
    return _count_encoded(pa.concat_arrays(encoded), label_bins, k)


def _count_encoded(
    encoded: pa.DictionaryArray, label_bins: Array, k: int, multiplicities: Array | None = None
) -> ValueCounts:
    width = len(encoded.dictionary) + 1  # the last code represents null
    codes = encoded.indices
    codes = codes.cast(pa.int64()).fill_null(width - 1) if codes.null_count else codes
    pairs = label_bins * width + codes.to_numpy().astype(np.intp, copy=False)
    if (k + 1) * width <= max(len(pairs), _MAX_COUNTS):
        counts = np.bincount(pairs, multiplicities)
        pairs = np.flatnonzero(counts)
        counts = counts[pairs]
    else:
        pairs, pair_indices = np.unique(pairs, return_inverse=True)
        counts = np.bincount(pair_indices, multiplicities)
    is_counted = (pairs >= width) & (pairs % width < width - 1)
    (clusters, codes), counts = np.divmod(pairs[is_counted] - width, width), counts[is_counted]
    present = np.bincount(clusters, counts, k).astype(np.int64)
    order, ranks = _rank_within_groups(clusters, counts)
    max_values, error_bounds = int(np.clip(_MAX_COUNTS // k, 32, 1024)), np.zeros(k, np.int64)
    dropped, order = order[ranks == max_values], order[ranks < max_values]
    error_bounds[clusters[dropped]] = counts[dropped]
    values = encoded.dictionary.take(codes[order])
    return ValueCounts(
        values, clusters[order], counts[order].astype(np.int64), present, error_bounds
    )


def _rank_within_groups(groups: Array, scores: Array, *tie_breakers: Array) -> tuple[Array, Array]:
    """Return the sort order by group, descending score and `tie_breakers`, and the group ranks."""
    order = np.lexsort((*tie_breakers, -scores, groups))
    return order, np.arange(len(order)) - np.searchsorted(groups[order], groups[order])


@dataclass(frozen=True, eq=False)
class Exemplars:
    """Each cluster's most typical and most ambiguous rows. Receipts store them by position."""

    max_count: int  # rows per group
    groups: Array  # 2 × cluster for a typical row, 2 × cluster + 1 for an ambiguous one
    scores: Array  # the membership, negated for an ambiguous row
    row_indices: Array  # row indices; the lowest wins a tie
    passthrough: pa.Table | None

    def __add__(self, other: Self) -> Exemplars:
        groups = np.concatenate([self.groups, other.groups])
        scores = np.concatenate([self.scores, other.scores])
        row_indices = np.concatenate([self.row_indices, other.row_indices])
        order, ranks = _rank_within_groups(groups, scores, row_indices)
        best, passthrough = order[ranks < self.max_count], None
        if self.passthrough is not None:
            passthrough = pa.concat_tables([self.passthrough, other.passthrough]).take(best)
        return Exemplars(self.max_count, groups[best], scores[best], row_indices[best], passthrough)

    def attach_passthrough(self, passthrough: pa.Table) -> Self:
        """Attach these rows' passthrough columns, decoded so as not to carry whole dictionaries."""
        columns = [
            column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
            for column in passthrough.take(self.row_indices).columns
        ]
        return replace(self, passthrough=pa.table(columns, names=passthrough.column_names))


def scan_memberships(
    labels: Array, memberships: Array, is_ranked: bool, k: int, max_count: int
) -> tuple[Array, Array, Exemplars]:
    """Return the label counts (k + 1,) with −1 first, the membership sums (k,) and exemplars."""
    counts, sums = np.zeros(k + 1, np.int64), np.zeros(k)
    shape = (2 * k, min(max_count, len(labels)))
    scores, row_indices = np.full(shape, -np.inf), np.full(shape, -1, np.int64)
    loop, labels = (
        get_kernel(_create_scan_loop, memberships.dtype),
        np.require(labels, np.int32, ["C", "W"]),
    )
    loop(memberships, labels, bool(is_ranked), counts, sums, scores, row_indices)
    is_filled = row_indices >= 0
    return (
        counts,
        sums,
        Exemplars(
            max_count, np.nonzero(is_filled)[0], scores[is_filled], row_indices[is_filled], None
        ),
    )


def _create_scan_loop() -> Callable[..., None]:
    def scan_rows(
        memberships: Array,
        labels: Array,
        is_ranked: bool,
        counts: Array,
        sums: Array,
        scores: Array,
        row_indices: Array,
    ) -> None:
        last = scores.shape[1] - 1
        for row in range(len(labels)):
            label = labels[row]
            counts[label + 1] += 1
            if label < 0:
                continue
            membership = memberships[row, 0 if is_ranked else label]
            sums[label] += membership
            for is_ambiguous in range(2):
                group, rank = 2 * label + is_ambiguous, last
                score = -membership if is_ambiguous else membership
                if score > scores[group, last]:
                    while rank > 0 and score > scores[group, rank - 1]:
                        scores[group, rank] = scores[group, rank - 1]
                        row_indices[group, rank] = row_indices[group, rank - 1]
                        rank -= 1
                    scores[group, rank], row_indices[group, rank] = score, row

    return scan_rows
