"""The drift baseline: totals over the fitted rows, and the same totals over new rows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse

from dfcm.array_types import Array, to_dense
from dfcm.dataflow import map_reduce, progress
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.dataflow.map_reduce import zip_lazily
from dfcm.diagnostics.partition_variation import (
    PartitionSizes,
    PartitionVariation,
    learn_variations,
)
from dfcm.engine.driver import SampledData
from dfcm.engine.passes import PassRunner
from dfcm.kernels.affine_transform import estimate_medians, get_float_dtype
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import get_kernel, stage
from dfcm.kernels.cpu.dispatch import convert_rows
from dfcm.kernels.cpu.simd import (
    absolute,
    broadcast,
    count_lanes,
    load,
    load_scalar,
    maximum,
    minimum,
    reduce_sum,
    where,
)
from dfcm.kernels.cpu.tile import MAX_LANES

_MIN_BLOCK_WORK = 1 << 24  # rows × clusters × features, below which a thread gains nothing
_PROBE_ROWS = 1024  # the number of sample rows that set each column's median and scale
SKIPPED_INDEX, NOISE_INDEX, FIRST_CLUSTER_INDEX = 0, 1, 2  # indices into `DriftTotals.label_counts`


class ColumnSums(NamedTuple):
    """Sums for each feature, and last for the distance to the nearest center.

    An *offset* is (value − median) / scale, clipped to ±1. Because it is bounded, its mean has a
    known sampling error however heavy the tails are. Models store these sums in this order.
    """

    missing_counts: (
        Array  # missing values in all rows; the other fields sum over the rows that take part
    )
    present_weights: Array
    values: Array
    offsets: Array
    magnitudes: Array  # absolute offsets
    squares: Array  # squared offsets


@dataclass(frozen=True, eq=False)
class DriftTotals:
    label_counts: Array  # the row counts: left out, noise, and then each cluster
    sums: Array  # one row for each field of `ColumnSums`
    weight_squares: float  # Σ w², where a sample row has the weight w

    def __add__(self, other: Self) -> DriftTotals:
        weight_squares = self.weight_squares + other.weight_squares
        return DriftTotals(
            self.label_counts + other.label_counts, self.sums + other.sums, weight_squares
        )

    @property
    def columns(self) -> ColumnSums:
        return ColumnSums(*self.sums)

    @property
    def n_rows(self) -> float:
        return float(self.label_counts.sum())

    @property
    def n_used(self) -> float:
        return float(self.label_counts[NOISE_INDEX:].sum())

    @property
    def sampling_efficiency(self) -> float:
        """The effective sample size divided by `n_used`."""
        return self.n_used / self.weight_squares if self.weight_squares else 1.0

    @classmethod
    def from_stored(cls, stored: Mapping[str, Array]) -> Self:
        labels, sums = np.array(stored["labels"], float), np.array(stored["sums"], float)
        return cls(labels, sums, float(stored["weight_squares"]))


class SampleMoments(NamedTuple):
    """The first two sample moments of bounded quantities."""

    mean: Array
    mean_square: Array
    effective_rows: Any  # the effective sample size

    @classmethod
    def from_sums(
        cls, sums: Array, squares: Array, count: Array | float, efficiency: float = 1.0
    ) -> SampleMoments:
        count = np.where(count > 1e-9, count, np.nan)
        return cls(sums / count, squares / count, count * efficiency)

    @property
    def variance(self) -> Array:
        return np.maximum(self.mean_square - self.mean**2, 0)


class DriftStatistics:
    """The compared statistics of one data set: the fitted rows or the new rows."""

    def __init__(self, totals: DriftTotals) -> None:
        columns, labels, efficiency = (
            totals.columns,
            totals.label_counts[NOISE_INDEX:],
            totals.sampling_efficiency,
        )
        self.fractions = SampleMoments.from_sums(labels, labels, totals.n_used, efficiency)
        missing_counts = np.append(columns.missing_counts[:-1], totals.label_counts[SKIPPED_INDEX])
        self.missing = SampleMoments.from_sums(missing_counts, missing_counts, totals.n_rows)
        self.offsets = SampleMoments.from_sums(
            columns.offsets, columns.squares, columns.present_weights, efficiency
        )
        self.magnitudes = SampleMoments.from_sums(
            columns.magnitudes, columns.squares, columns.present_weights, efficiency
        )
        self.means = SampleMoments.from_sums(
            columns.values, columns.values, columns.present_weights
        ).mean

    def measure_deviations(self, fitted: DriftStatistics) -> Array:
        """How the shares, missing fractions, means, spreads and distance differ from `fitted`.

        Shares are compared with the median cluster's change, because one volatile cluster takes
        rows from all the others in proportion. Models store margins in this order.
        """
        shares = _compute_log_ratios(self.fractions.mean, fitted.fractions.mean)
        shares -= np.quantile(shares, 0.5, weights=fitted.fractions.mean, method="inverted_cdf")
        new_spreads, old_spreads = (
            np.append(np.sqrt(s.offsets.variance[:-1]), s.magnitudes.mean[-1])
            for s in (self, fitted)
        )
        return np.hstack(
            [
                shares,
                self.missing.mean - fitted.missing.mean,
                self.offsets.mean - fitted.offsets.mean,
                _compute_log_ratios(new_spreads, old_spreads),
            ]
        )


def _compute_log_ratios(new: Array, old: Array) -> Array:
    """log(new / old), limited to about −3 where `new` is 0."""
    return np.log((new + 0.05 * old + 1e-12) / (1.05 * old + 1e-12))


@dataclass(frozen=True, eq=False)
class DriftScaler:
    """Each column's median and scale. For sparse rows, the only column is the distance."""

    medians: Array
    scales: Array

    @classmethod
    def from_probe(cls, probe: Array, ranges: Array) -> Self:
        """Each scale is 2 × the 90th percentile of the nonzero absolute deviations from the median.

        `probe` is (columns, rows). `ranges` stand in for columns that are constant in it.
        """
        medians = estimate_medians(probe.T, probe.shape[1])
        medians[-1] = 0
        deviations = np.sort(np.nan_to_num(np.abs(probe - medians[:, None])), axis=1)
        percentile_indices = -1 - np.count_nonzero(deviations, axis=1) // 10
        scales = deviations[np.arange(len(deviations)), percentile_indices]
        for fallback in (ranges, np.abs(medians), 1):
            scales = np.where(scales > 0, scales, fallback)
        return cls(medians, 2 * scales)

    def compute_totals(
        self, clusters: Clusters, rows: Any, weights: Array | None = None
    ) -> DriftTotals:
        d = len(self.medians) - 1
        labels, sums = (
            np.zeros(clusters.k + FIRST_CLUSTER_INDEX),
            np.zeros((d + 1, len(ColumnSums._fields))),
        )
        scaling, weight_squares = np.array([self.medians, 1 / self.scales]), 0.0
        for span in clusters.split_rows(rows.shape[0]):
            features, nearest = _find_nearest_clusters(clusters, rows[span], d)
            row_weights = np.ones(len(features)) if weights is None else weights[span].astype(float)
            add_rows, unit = (
                get_kernel(_build_totals_loop, features.dtype),
                float(clusters.transform.unit),
            )
            weight_squares += add_rows(
                features, nearest, row_weights, unit, scaling, (labels, sums)
            )
        return DriftTotals(labels, sums.T.copy(), weight_squares)

    def run_totals_pass(self, clusters: Clusters, blocks: Blocks) -> DriftTotals | None:
        """One pass over `blocks`; None if they have no rows."""
        return blocks.reduce("comparing", functools.partial(self._sum_batch, clusters))

    def _sum_batch(self, clusters: Clusters, batch: RowBatch) -> DriftTotals:
        return self.compute_totals(clusters, batch.rows)


@dataclass(frozen=True, eq=False)
class Baseline:
    scaler: DriftScaler
    totals: DriftTotals
    variations: tuple[PartitionVariation, ...] = ()

    @classmethod
    def from_sample(
        cls,
        data: SampledData,
        runner: PassRunner,
        clusters: Clusters,
        n_features: int,
        used_count: int,
        partitions: PartitionSizes = (),
    ) -> Self:
        """Estimated from the fit's sample. The counts of missing values are exact."""
        statistics = data.statistics
        rows, weights, indices, _ = statistics.sample.merged
        if runner.is_weighted:  # new rows come without `sample_weight`, so divide it out
            is_complete = statistics.is_complete
            weights = weights / (weights if is_complete else _read_weights(runner.blocks, indices))
        d, moments = 0 if issparse(rows) else n_features, statistics.moments
        cumulative_weights = np.cumsum(weights)
        quantiles = (np.arange(_PROBE_ROWS) + 0.5) * cumulative_weights[-1] / _PROBE_ROWS
        probe_indices = np.searchsorted(cumulative_weights, quantiles)
        probe_rows = rows[probe_indices] if len(weights) > _PROBE_ROWS else rows
        features, (_, squares) = _find_nearest_clusters(clusters, probe_rows, d)
        probe = np.vstack([features.T, np.sqrt(np.maximum(squares, 0)) * clusters.transform.unit])
        scaler = DriftScaler.from_probe(probe, np.append((moments.high - moments.low)[:d], 0))
        blocks = Blocks.from_array(
            rows, weights, max(_MIN_BLOCK_WORK // (clusters.k * clusters.d), 8192)
        )
        with progress.use_listener(progress.ignore_event):
            totals = blocks.reduce("", lambda batch: scaler.compute_totals(clusters, *batch[:2]))
        skipped_count = totals.label_counts[SKIPPED_INDEX] = statistics.counts[0] - used_count
        totals.columns.missing_counts[:d] = moments.missing_counts[:d]
        baseline = cls(scaler, totals)
        if not partitions or runner.blocks.sizes is None:
            return baseline
        row_indices = np.cumsum([0, *runner.blocks.sizes])[indices[:, 0]] + indices[:, 1]
        measure = functools.partial(baseline._measure_partition, clusters, rows, weights)
        variations = learn_variations(partitions, row_indices, weights, skipped_count, measure)
        return cls(scaler, totals, variations)

    def _measure_partition(
        self, clusters: Clusters, rows: Any, weights: Array, members: Array, skipped_count: float
    ) -> Array:
        """The deviations of the sample rows `members` of one partition, and their errors."""
        fitted, columns = DriftStatistics(self.totals), self.totals.columns
        # Skipped rows are not in the sample, so each gets their mean number of missing values.
        missing_counts = columns.missing_counts - (self.totals.n_used - columns.present_weights)
        missing_rates = (missing_counts / max(self.totals.label_counts[SKIPPED_INDEX], 1)).clip(
            0, 1
        )
        halves = [
            self.scaler.compute_totals(clusters, rows[half], weights[half])
            for half in (members[::2], members[1::2])
        ]
        for half in halves:
            half.label_counts[SKIPPED_INDEX] = skipped_count / 2
            half.columns.missing_counts[:] = (
                half.n_used - half.columns.present_weights + skipped_count / 2 * missing_rates
            )
        both = halves[0] + halves[1]
        first, second, whole = (
            DriftStatistics(t).measure_deviations(fitted) for t in (*halves, both)
        )
        return np.array([whole, (first - second) / 2 * max(1 - both.sampling_efficiency, 0) ** 0.5])


def _find_nearest_clusters(clusters: Clusters, rows: Any, d: int) -> tuple[Array, Array]:
    """The first `d` features of `rows`, and a (2, n) array of nearest cluster, squared distance."""
    nearest = clusters.evaluate_rows(rows, "ranking").ranking[:2].astype(np.float64)
    features = np.asarray(to_dense(rows))[:, :d] if d else np.empty((rows.shape[0], 0))
    return convert_rows(features, get_float_dtype(features.dtype)), nearest


def _read_weights(blocks: Blocks, indices: Array) -> Array:
    """`sample_weight` at `indices`, which are (block, offset) pairs in block order."""
    boundaries = np.searchsorted(indices[:, 0], np.arange(1, len(blocks.nodes)))
    arguments = zip_lazily(blocks.weights, np.split(indices[:, 1], boundaries))
    graph, client = blocks.graph, blocks.client
    return np.hstack(map_reduce.map_reduce("weights", _take_weights, arguments, graph, client))


def _take_weights(weights: Array, offsets: Array) -> list[Array]:
    return [np.asarray(weights)[offsets]]


@stage
def _accumulate_column(column: Array, median: float, inverse_scale: float, sums: Array) -> None:
    """`column` is (2, n): values and weights. `sums` is in the order of `ColumnSums`."""
    missing = present = values = offsets = magnitudes = squares = broadcast(column, 0)
    for i in range(0, column.shape[1], count_lanes(column)):
        value = load(column, 0, i)
        is_present = value == value
        value, weight = where(is_present, value, 0), where(is_present, load(column, 1, i), 0)
        offset = minimum(maximum((value - median) * inverse_scale, -1), 1)
        missing += where(is_present, 0, 1)
        present += weight
        values += weight * value
        offsets += weight * offset
        magnitudes += weight * absolute(offset)
        squares += weight * offset * offset
    for index, vector in enumerate((missing, present, values, offsets, magnitudes, squares)):
        sums[index] += reduce_sum(vector)


def _build_totals_loop() -> Callable[..., float]:
    def add_rows(
        rows: Array,
        nearest: Array,
        weights: Array,
        unit: float,
        scaling: Array,
        out: tuple[Array, Array],
    ) -> float:
        """Add to the label counts and sums in `out`. Returns Σ w² of the rows that take part."""
        (n, d), (labels, sums), weight_squares = rows.shape, out, 0.0
        column = np.zeros((2, n + -n % MAX_LANES))
        for i in range(n):
            column[0, i] = np.sqrt(abs(nearest[1, i])) * unit
            if nearest[0, i] != nearest[0, i]:
                labels[SKIPPED_INDEX] += weights[i]
                continue
            index = FIRST_CLUSTER_INDEX + int(nearest[0, i])
            labels[index if index < len(labels) else NOISE_INDEX] += weights[i]
            column[1, i], weight_squares = weights[i], weight_squares + weights[i] ** 2
        _accumulate_column(column, scaling[0, d], scaling[1, d], sums[d])
        for f in range(d):
            for i in range(n):
                column[0, i] = load_scalar(rows, i, f)
            _accumulate_column(column, scaling[0, f], scaling[1, f], sums[f])
        return weight_squares

    return add_rows
