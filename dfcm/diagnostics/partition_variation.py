"""How much the partitions of the fitted table differ from it, which widens the drift limits."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dfcm.array_types import Array
from dfcm.sources.file_listing import Partition

_MIN_PARTITIONS, _MAX_PARTITIONS, _MIN_SAMPLE_ROWS = 5, 1024, 4
_TAIL_PROBABILITY = 0.05  # on each side, shared among the statistics, if partitions vary normally
_TIME_NAME = r"(.*_)?(year|quarter|month|week|day|hour|date|dt|ds|time|period|batch)"

type PartitionSizes = Sequence[tuple[Partition, int]]  # runs of consecutive rows, in input order


class PartitionVariation(NamedTuple):
    """The ordinary deviations of one partition's statistics from those of all fitted rows."""

    keys: tuple[str, ...]
    is_temporal: bool
    partition_count: int
    median_rows: float
    margins: Array  # (2, statistics): downwards and upwards


def _list_key_sets(partitions: PartitionSizes) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Each prefix of the time keys, then all keys; and whether they are only time keys."""
    first = partitions[0][0]
    time_keys = [
        key
        for key, value in first.items()
        if re.fullmatch(_TIME_NAME, key.lower()) or re.match(r"\d{4}-\d\d\b", value or "")
    ]
    yield from ((tuple(time_keys[: index + 1]), True) for index in range(len(time_keys)))
    if len(time_keys) < len(first):
        yield tuple(first), False


def _number_partitions(partitions: PartitionSizes, keys: Sequence[str]) -> Array:
    codes: dict[tuple[str | None, ...], int] = {}
    return np.array([codes.setdefault(tuple(map(p.get, keys)), len(codes)) for p, _ in partitions])


def learn_variations(
    partitions: PartitionSizes,
    row_indices: Array,
    weights: Array,
    skipped_count: float,
    measure_deviations: Callable[[Array, float], Array],
) -> tuple[PartitionVariation, ...]:
    """Estimate the variation from a sample of the rows at `row_indices`, with `weights`.

    `measure_deviations(sample indices, skipped rows)` returns (2, statistics): one partition's
    deviations from all rows, and estimates of their sampling errors.
    """
    sizes, variations = np.array([size for _, size in partitions]), []
    runs = np.searchsorted(np.cumsum(sizes), row_indices, "right")
    for keys, is_temporal in _list_key_sets(partitions):
        codes = _number_partitions(partitions, keys)
        row_counts, sample_codes = np.bincount(codes, sizes), codes[runs]
        sample_counts = np.bincount(sample_codes, minlength=len(row_counts))
        usable = np.flatnonzero(sample_counts >= _MIN_SAMPLE_ROWS)
        if len(usable) < _MIN_PARTITIONS:
            continue
        # The sample holds no skipped rows. They are the rows that its weights do not account for.
        row_counts *= (weights.sum() + skipped_count) / sizes.sum()
        skipped = np.maximum(row_counts - np.bincount(sample_codes, weights, len(row_counts)), 0)
        skipped *= skipped_count / max(skipped.sum(), 1e-9)
        members = np.split(np.argsort(sample_codes, kind="stable"), np.cumsum(sample_counts))
        chosen = usable[
            np.linspace(0, len(usable) - 1, min(len(usable), _MAX_PARTITIONS), dtype=int)
        ]
        measured = np.stack([measure_deviations(members[p], skipped[p]) for p in chosen], axis=1)
        margins = _estimate_margins(measured[0], measured[1], row_counts[chosen])
        median_rows = float(np.median(row_counts[usable]))
        variations.append(PartitionVariation(keys, is_temporal, len(usable), median_rows, margins))
    return tuple(variations)


def _estimate_margins(deviations: Array, errors: Array, row_counts: Array) -> Array:
    """A prediction interval from each side's own root mean square, since days are skewed."""
    count, statistic_count = deviations.shape
    weights = np.minimum(row_counts, np.median(row_counts))  # a small partition is mostly noise
    sides = np.maximum([-np.nan_to_num(deviations), np.nan_to_num(deviations)], 0)
    variances = 2 * np.average(sides**2, 1, weights)
    variance = variances.mean(axis=0)
    noise = np.average(np.nan_to_num(errors) ** 2, 0, weights) * (1 + 2 / np.sqrt(count))
    variances *= np.maximum(variance - noise, 0) / np.maximum(variance, 1e-300)
    quantile = -stdtrit(count - 1, _TAIL_PROBABILITY / statistic_count)
    return quantile * np.sqrt(variances * (count + 1) / (count - 1))


def choose_variation(
    variations: Sequence[PartitionVariation], partitions: PartitionSizes, row_count: float
) -> PartitionVariation | None:
    """The variation between the partitions that are closest in size to `row_count` new rows.

    Variation by other keys than time applies only if the new `partitions` are one of that kind.
    """
    applicable = [
        variation
        for variation in variations
        if variation.is_temporal
        or (
            partitions
            and partitions[0][0].keys() >= set(variation.keys)
            and not _number_partitions(partitions, variation.keys).any()
        )
    ]
    return min(
        applicable, key=lambda v: abs(np.log(v.median_rows / max(row_count, 1))), default=None
    )
