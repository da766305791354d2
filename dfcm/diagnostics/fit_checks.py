"""Detect clusters that reflect units, sentinel values or a table's layout, and not groups."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import coo_array, issparse
from scipy.special import entr

from dfcm.array_types import Array, to_dense
from dfcm.engine.driver import SampledData
from dfcm.engine.sampling import Sample
from dfcm.engine.scaling import MAX_SPREAD_RATIO, resolve_scale
from dfcm.errors import format_count
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.moments import Moments
from dfcm.model.parameters import FitParameters
from dfcm.sources.grid.image_collection import ImageCollection
from dfcm.sources.regions import Chunks
from dfcm.sources.source import RowSource
from dfcm.variants.base import create_hard_clusters

_MAX_OUTLIER_ROWS = 5  # or 0.01% of the rows, if that is more
_MIN_OUTLIER_DISTANCE = 5  # in RMS distances from a row to its center
_MAX_SKEWNESS = 2.5
_MAX_SPARSE_FEATURES = 64
_MAX_CANDIDATES = 64  # features that a check examines one by one
_MAX_COLUMNS = 16  # of each role, in the search for a long table's key and step
_RARE_FRACTION = 0.05
_MAX_INPUT_INFORMATION = 0.1  # the normalized mutual information of the labels and the inputs
_SENTINEL_REMEDY = "If it stands for nodata, pass na_values={0} (--na-values={0})."


@dataclass(frozen=True, eq=False)
class Evidence:
    """A fit's sample and clusters, with the derived arrays that the checks share."""

    sample: Sample
    clusters: Clusters
    n_rows: int
    names: Sequence[str]  # of the features
    to_input_units: Callable[[Array], Array]  # working space to input units
    format_row: Callable[[Array], str]  # a point's " in data row N", or "" if unknown
    can_log: Sequence[bool]  # per feature: non-negative and not yet logged
    logged: Sequence[int] = ()  # the indices of the logged features
    check_inputs: Callable[[], str | None] = lambda: None  # for a collection of images

    @cached_property
    def ranking(self) -> Array:
        return self.sample.rank_clusters(self.clusters)

    @cached_property
    def labels(self) -> Array:
        return self.clusters.compute_labels(self.ranking)

    @cached_property
    def weights(self) -> Array:
        """Row weights: 0 for noise, and normalized to sum to 1."""
        weights = self.sample.weights * (self.labels >= 0)
        return weights / (weights.sum() or 1)

    @cached_property
    def fractions(self) -> Array:
        return np.bincount(self.labels + 1, self.weights, self.clusters.k + 1)[1:]

    @cached_property
    def features(self) -> Array:
        """Indices of the checked features: all, or if sparse those with the widest centers."""
        if not issparse(self.sample.points):
            return np.arange(self.clusters.d)
        return np.argsort(-np.ptp(self.clusters.centers, axis=0), kind="stable")[
            :_MAX_SPARSE_FEATURES
        ]

    @cached_property
    def centers(self) -> Array:
        return self.clusters.centers[:, self.features]

    @cached_property
    def points(self) -> Array:
        """The dense sample, with missing values imputed from the assigned center."""
        if issparse(points := self.sample.points):
            return to_dense(points[:, self.features])
        if not self.clusters.transform.partial:
            return points
        return np.where(points == points, points, self.centers[self.labels])

    @cached_property
    def extremes(self) -> Array:
        """(2, features): the minima and the maxima of `points`."""
        return np.array([self.points.min(axis=0), self.points.max(axis=0)])

    def format_feature_name(self, feature: int) -> str:
        name = self.names[self.features[feature]]
        return f"Feature {name}" if name.isdecimal() else repr(name)

    def get_point(self, row: int) -> Array:
        """Return a sample row with all d features, also those that are not checked."""
        points = self.sample.points
        return to_dense(points[[row]])[0] if issparse(points) else self.points[row]

    def format_value(self, row: int, feature: int) -> str:
        value = self.to_input_units(self.get_point(row)[None].astype(np.float64))[
            0, self.features[feature]
        ]
        # The inverse transform loses the last digit of these sentinels, and na_values needs it.
        for sentinel in (np.finfo(np.float32).min, np.finfo(np.float32).max, 9.969209968386869e36):
            if abs(value / sentinel - 1) < 1e-6:
                return repr(float(sentinel))
        return f"{value:.6g}"


def _find_repeated_value(evidence: Evidence) -> str | None:
    """A cluster of one repeated row, or of one repeated extreme value of a feature."""
    if issparse(evidence.sample.points):  # repeated zeros are not a sentinel in sparse data
        return None
    points, labels, weights = evidence.points, evidence.labels, evidence.weights
    distances = evidence.ranking[1]
    k, min_distinct = evidence.clusters.k, 20 * evidence.clusters.k
    centers, rms_distance = evidence.clusters.centers, np.sqrt(weights @ distances)
    low, high = evidence.extremes
    is_near_extreme = np.minimum(centers - low, high - centers) < 0.01 * (high - low)
    is_populated = evidence.fractions[:, None] * evidence.n_rows > _MAX_OUTLIER_ROWS
    for j, f in np.argwhere(is_near_extreme & is_populated)[:_MAX_CANDIDATES]:
        extreme = low[f] if centers[j, f] - low[f] < high[f] - centers[j, f] else high[f]
        is_extreme = points[:, f] == extreme
        others = np.unique(points[~is_extreme, f])
        is_far = len(others) >= 10 and np.abs(others - extreme).min() > max(
            3 * np.ptp(others), rms_distance
        )
        if is_far and weights[is_extreme & (labels == j)].sum() > 0.9 * evidence.fractions[j]:
            value = evidence.format_value(is_extreme.argmax(), f)
            return (
                f"Cluster {j} is made of one repeated value: "
                f"{evidence.format_feature_name(f)} is {value} in "
                f"{weights[is_extreme].sum():.1%} of the rows. {_SENTINEL_REMEDY.format(value)}"
            )
    if len(np.unique(distances)) < min_distinct:
        return None
    order = np.lexsort([distances, labels])  # equal rows have equal distances
    starts_run = np.append(True, (np.diff(distances[order]) != 0) | (np.diff(labels[order]) != 0))
    run_weights, run_starts = (
        np.add.reduceat(weights[order], np.flatnonzero(starts_run)),
        order[starts_run],
    )
    is_dominant = run_weights > np.maximum(0.9 * evidence.fractions[labels[run_starts]], 0.1 / k)
    if is_dominant.any():
        row = run_starts[is_dominant][0]
        values = {evidence.format_value(row, f) for f in range(min(points.shape[1], 20))}
        is_constant = len(values) == 1
        remedy = (
            _SENTINEL_REMEDY.format(*values) if is_constant else "If they are blanks, remove them."
        )
        return (
            f"Cluster {labels[row]} is made of one repeated row, in which "
            f"{evidence.format_feature_name(0)} is {evidence.format_value(row, 0)}: "
            f"{evidence.fractions[labels[row]]:.1%} of all. {remedy}"
        )
    return None


def _find_rare_sentinel(evidence: Evidence) -> str | None:
    """A repeated extreme value that holds most of a feature's variance but has no cluster."""
    points, weights = evidence.points, evidence.weights
    if issparse(evidence.sample.points) or evidence.clusters.transform.normalizes_rows:
        return None
    for extremes in evidence.extremes:
        is_extreme = points == extremes
        for f in np.flatnonzero(np.count_nonzero(is_extreme, axis=0) > 1)[:_MAX_CANDIDATES]:
            rows, values = is_extreme[:, f], points[:, f].astype(np.float64)
            fraction, others = weights[rows].sum(), values[~rows]
            if not 0 < fraction < _RARE_FRACTION:
                continue
            squares = weights * (values - weights @ values) ** 2
            is_far = np.abs(others - extremes[f]).min() > 3 * np.ptp(others)
            if is_far and squares[rows].sum() > squares.sum() / 2 and len(np.unique(others)) >= 10:
                value = evidence.format_value(rows.argmax(), f)
                return (
                    f"{evidence.format_feature_name(f)} is {value} in {fraction:.2%} of the "
                    "rows, far from its other values, and that distorts its scale. "
                    f"{_SENTINEL_REMEDY.format(value)}"
                )
    return None


def _find_unmeasured_zeros(evidence: Evidence) -> str | None:
    """A logged feature whose zeros lie far below its other values, as in proteomics intensities."""
    if issparse(evidence.sample.points) or evidence.clusters.transform.normalizes_rows:
        return None
    lowest = evidence.to_input_units(evidence.extremes[:1].astype(np.float64))[0]
    for f in [f for f in evidence.logged if abs(lowest[f]) < 1e-3][:_MAX_CANDIDATES]:
        is_zero = evidence.points[:, f] == evidence.extremes[0, f]
        fraction, others = evidence.weights[is_zero].sum(), np.unique(evidence.points[~is_zero, f])
        if fraction < 0.01 or len(others) < 10:
            continue
        smallest = evidence.format_value(int((evidence.points[:, f] == others[0]).argmax()), f)
        if float(smallest) >= 100 and others[0] - evidence.extremes[0, f] > np.ptp(others) / 2:
            return (
                f"{evidence.format_feature_name(f)} is 0 in {fraction:.0%} of the rows and "
                f"otherwise at least {smallest}, so the zeros decide the clusters. If 0 means not "
                "measured, pass na_values=0 (--na-values 0)."
            )
    return None


def _compute_skewness(values: Array, weights: Array) -> float:
    offsets = values - np.average(values, weights=weights)
    offsets = offsets / (np.abs(offsets).max() or 1)
    second, third = (np.average(offsets**power, weights=weights) for power in (2, 3))
    return float(third / second**1.5) if second > 0 else 0.0


def _find_outlier_cluster(evidence: Evidence) -> str | None:
    """A small cluster of outliers, or of the tail of a skewed feature."""
    fractions, k = evidence.fractions, evidence.clusters.k
    j = int(np.argmin(np.where(fractions > 0, fractions, np.inf)))
    is_member, points, weights = evidence.labels == j, evidence.points, evidence.weights
    if not 0 < fractions[j] < 0.25 / k:
        return None
    other_weights = weights * ~is_member
    spread = np.sqrt(np.average(evidence.ranking[1], weights=other_weights))
    offsets = evidence.centers[j] - np.average(points, axis=0, weights=other_weights)
    f = int(np.abs(offsets).argmax())
    values, row_count = points[:, f].astype(np.float64), round(fractions[j] * evidence.n_rows)
    is_tiny = row_count <= max(_MAX_OUTLIER_ROWS, 1e-4 * evidence.n_rows) and fractions[j] < 0.1 / k
    # Without this cluster, a skewed feature is still skewed; one with outliers is not.
    could_be_tail = evidence.can_log[evidence.features[f]] and offsets[f] > 0
    tail_skewness = (
        _compute_skewness(values[~is_member], other_weights[~is_member]) if could_be_tail else 0
    )
    is_skewed = (
        tail_skewness > (_MAX_SKEWNESS if is_tiny else 1)
        and _compute_skewness(values, weights) > _MAX_SKEWNESS
    )
    if is_skewed and len(np.unique(values)) > 20:
        return (
            f"{evidence.format_feature_name(f)} is so skewed that its tail takes clusters: "
            f"cluster {j} holds only {fractions[j]:.2%} of the rows, and the largest "
            f"{fractions.max():.0%}. Cluster on its logarithm with "
            f"log={evidence.names[evidence.features[f]]!r} (--log)."
        )
    separation = np.sqrt(evidence.ranking[2][is_member].min()) if is_tiny else 0
    if not 0 < _MIN_OUTLIER_DISTANCE * spread < separation:
        return None
    deviations = np.abs(values[is_member] - np.average(values, weights=other_weights))
    farthest_row = np.flatnonzero(is_member)[deviations.argmax()]
    return (
        f"Cluster {j} holds only {format_count(max(row_count, 1), 'row')}, far from all others: "
        f"{evidence.format_feature_name(f)} is {evidence.format_value(farthest_row, f)}"
        f"{evidence.format_row(evidence.get_point(farthest_row))}. Remove "
        "what is not data, mark it with na_values= (--na-values), or use variant='noise' "
        "(--variant noise)."
    )


def _find_dominant_feature(evidence: Evidence) -> str | None:
    """A feature that dominates the variance within clusters too, which suggests a large unit."""
    points, clusters = evidence.points, evidence.clusters
    weights = evidence.weights.astype(points.dtype)
    if clusters.d < 2 or clusters.variant.has_custom_distance or len(points) < 10 * clusters.k:
        return None
    variances = weights @ (points - weights @ points) ** 2
    f = int(variances.argmax())
    if not variances[f] > 0.95 * variances.sum():
        return None
    within = weights @ (points - evidence.centers[evidence.labels]) ** 2
    unchecked = weights @ evidence.ranking[1] - within.sum() if len(within) < clusters.d else 0
    total = variances.sum() + unchecked
    if not total > variances[f] > 0.95 * total or within[f] < 0.8 * (within.sum() + unchecked):
        return None
    return (
        f"{evidence.format_feature_name(f)} alone decides the clusters, as it holds "
        f"{min(variances[f] / total, 0.999):.1%} of the variance. If that is only its unit, "
        "use scale='standard' (--scale standard); if it is a key, leave it out."
    )


def check_clusters(evidence: Evidence) -> list[str]:
    """Return at most one finding, since an outlier also makes its feature skewed and dominant."""
    if evidence.clusters.k == 1 or not evidence.weights.any():
        return []
    if evidence.clusters.transform.normalizes_rows:  # the input's values cannot be recovered
        evidence = replace(
            evidence, can_log=[False] * evidence.clusters.d, to_input_units=lambda points: points
        )
    for check in (
        _find_unmeasured_zeros,
        _find_repeated_value,
        _find_rare_sentinel,
        _find_outlier_cluster,
        lambda evidence: evidence.check_inputs(),
        _find_dominant_feature,
    ):
        if finding := check(evidence):
            return [finding]
    return []


def _format_input_row(data: SampledData, source: RowSource, chunks: Chunks, point: Array) -> str:
    """Format the input row nearest to `point`: its number, and its key if the head has it."""
    if len(chunks) > 1 or not source.is_sized:
        return ""
    distances = data.drawn_sample.rank_clusters(
        create_hard_clusters(point[None], data.drawn_sample.transform)
    )[1]
    block, offset = data.drawn_indices[distances.argmin()]
    if isinstance(source, ImageCollection):
        return f" in {source.input_names[source.block_inputs[block]]}"
    row = int(sum(chunks[0][:block]) + offset)
    head = getattr(source.schema, "head", {}).get(next(iter(source.passthrough_columns), None), ())
    key = f" ({str(head[row]).removesuffix('.0')[:40]!r})" if row < len(head) else ""
    return f" in data row {row + 1:,}{key}"


def _find_separated_inputs(data: SampledData, clusters: Clusters, source: RowSource) -> str | None:
    """Labels that depend on the image, so much that one lacks a cluster, as under unequal gains."""
    if not isinstance(source, ImageCollection):
        return None
    points, weights = data.drawn_sample.points[:, : clusters.d], data.drawn_sample.weights
    sample = Sample(points, weights, clusters.transform.create_for_points())
    labels = clusters.compute_labels(sample.rank_clusters(clusters)) + 1
    inputs = source.block_inputs[data.drawn_indices[:, 0]]
    # (images, k + 1) fractions of the rows: as they are, and if the labels were independent.
    actual, by_chance = (
        coo_array((weights / weights.sum(), (codes, labels))).toarray()
        for codes in (inputs, data.parameters.create_generator(25).permutation(inputs))
    )
    by_input, by_label = actual.sum(axis=1), actual.sum(axis=0)
    information = entr(by_chance).sum() - entr(actual).sum()
    max_information = min(entr(by_input).sum(), entr(by_label).sum())
    shortfalls = np.outer(by_input, by_label) / 10 - actual
    if information <= _MAX_INPUT_INFORMATION * max(max_information, 0.1) or shortfalls.max() <= 0:
        return None
    image, label = np.unravel_index(shortfalls.argmax(), actual.shape)
    remedy = 'pass input_scale="median" (--input-scale median)'
    return (
        f"The clusters separate the inputs: cluster {label - 1} holds {by_label[label]:.0%} of all "
        f"pixels, but {actual[image, label] / by_input[image]:.0%} of those of "
        f"{source.input_names[image]!r}. If the images differ only in gain or exposure, "
        f"{'mask their backgrounds alike' if source.input_scale else remedy}, or fit each alone "
        "with --group-by input."
    )


def collect_evidence(
    data: SampledData, clusters: Clusters, sample: Sample, source: RowSource, chunks: Chunks
) -> Evidence:
    can_log = data.statistics.moments.low >= 0
    can_log[source.preprocessing.log_indices] = False
    return Evidence(
        sample,
        clusters,
        int(data.statistics.counts[1]),
        source.signature.get_feature_names(""),
        lambda points: source.preprocessing.invert_log(clusters.transform.to_input(points)),
        functools.partial(_format_input_row, data, source, chunks),
        can_log.tolist(),
        source.preprocessing.log_indices,
        functools.partial(_find_separated_inputs, data, clusters, source),
    )


def check_table_layout(
    source: RowSource, moments: Moments, parameters: FitParameters, requested_scale: str | None
) -> list[str]:
    """At most one finding. `requested_scale` is the estimator's `scale` parameter."""
    head = getattr(source.schema, "head", None)
    if head is None:
        return []
    finding = _find_long_format(source, head)
    is_unscaled = requested_scale == "auto" and not resolve_scale(moments, parameters)
    if not finding and is_unscaled and parameters.metric != "cosine":
        finding = _find_unequal_spreads(source, moments)
    return [finding] if finding else []


def _find_unequal_spreads(source: RowSource, moments: Moments) -> str | None:
    """Numbered columns such as V1, V2 share one scale factor, but may have different units."""
    names = source.features or []
    if names != source.columns or names[0] == "0":
        return None  # vectors, categories, or the positions of a wrapped array
    spreads = np.sqrt(moments.scatter / moments.mass)
    varying = np.flatnonzero(spreads > 0)
    is_descending = len(varying) > 4 and (np.diff(spreads[varying]) <= 0).all()
    if len(varying) < 2 or is_descending:  # principal components come in descending order
        return None
    ordered = varying[np.argsort(spreads[varying])]
    median, widest = ordered[(len(ordered) - 1) // 2], ordered[-1]
    ratio = spreads[widest] / spreads[median]
    is_flag = moments.low[median] == 0 and moments.high[median] == 1
    if ratio <= MAX_SPREAD_RATIO or is_flag:
        return None
    return (
        f"{names[widest]!r} has {ratio:,.0f} times the spread of {names[median]!r}, but numbered "
        "columns are assumed to share a unit and were not scaled. If their units differ, use "
        "scale='standard' (--scale standard); if not, scale=None (--scale none)."
    )


def _find_long_format(source: RowSource, head: Mapping[str, Any]) -> str | None:
    """One row for each pair of a key and a step, where the step is among the features."""
    features = source.columns or []
    used = set(features)
    keys = [
        name for name in dict.fromkeys([*source.passthrough_columns, *head]) if name not in used
    ]
    for key in keys[:_MAX_COLUMNS]:
        key_count, key_codes = _factorize_column(head[key])
        if not 5 <= key_count <= len(key_codes) / 3:
            continue
        for step in features[:_MAX_COLUMNS]:
            step_count, step_codes = _factorize_column(head[step])
            is_full = step_count >= 3 and len(key_codes) >= 0.8 * key_count * step_count
            if is_full and len(np.unique(key_codes * step_count + step_codes)) == len(key_codes):
                return (
                    f"The table has one row for each {key!r} and {step!r}, so single observations "
                    f"are clustered, with {step!r} as a feature. To cluster each {key!r} by its "
                    f"series, pivot the table to one row for each, with a column for each {step!r}."
                )
    return None


def _factorize_column(values: Any) -> tuple[int, Array]:
    """The number of distinct values and each row's code; 0 distinct values for a nested type."""
    import pyarrow as pa

    array = pa.array(values) if isinstance(values, np.ndarray) else values
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    try:
        encoded = array.dictionary_encode()
    except pa.ArrowNotImplementedError:
        return 0, np.zeros(len(array), np.int64)
    return len(encoded.dictionary), encoded.indices.fill_null(0).to_numpy().astype(np.int64)
