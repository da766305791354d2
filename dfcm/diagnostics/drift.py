"""Test whether new rows differ from the fitted ones, both significantly and materially."""

import io
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.diagnostics import units
from dfcm.diagnostics.baseline import (
    FIRST_CLUSTER_INDEX,
    NOISE_INDEX,
    Baseline,
    DriftScaler,
    DriftStatistics,
    DriftTotals,
    SampleMoments,
)
from dfcm.diagnostics.partition_variation import PartitionVariation, choose_variation
from dfcm.errors import InputError, escape_control_characters, format_count, require_number
from dfcm.kernels.clusters import Clusters

if TYPE_CHECKING:
    import pandas as pd

    from dfcm.scoring.executor import ScoredBatch
    from dfcm.sources.source import RowSource

_FALSE_ALARM_RATE = 0.01  # an upper bound over all comparisons together
_DEFAULT_THRESHOLDS = {
    "share": 0.2,  # of a cluster's fraction of the rows, or of the rest if that is smaller
    "mean": 0.2,  # standard deviations
    "spread": 0.2,  # of the fitted value
    "distance": 0.2,  # of the fitted value
    "missing": 0.01,  # of the rows
    "category": 0.01,  # of the rows, for one column's new categories together
}
_MAX_TABLE_ROWS = 20

UnseenCounts = dict[str, dict[str, int]]
Thresholds = Mapping[str, float]


class DriftFinding(NamedTuple):
    """One detected change.

    Attributes
    ----------
    kind : {"share", "mean", "spread", "distance", "missing", "category"}
        The key of `thresholds` that limits it.
    feature : str or None
        The feature or column; "cluster 2" or "noise" for a share; None if it concerns whole rows.
    expected, actual : float
        The value in the fitted rows, and in the new rows.
    """

    kind: str
    feature: str | None
    expected: float
    actual: float


@dataclass(frozen=True, eq=False, repr=False)
class Drift:
    """The result of `FuzzyCMeans.drift`. It is truthy if the rows have drifted.

    Attributes
    ----------
    n_rows : int
        The number of new rows.
    drifted : bool
        True if `reasons` is not empty.
    reasons : list of str
        One sentence per detected change. `verdict` joins the first eight.
    shares : pandas.DataFrame
        Per cluster (−1 is noise): its fraction of the rows, `fitted` and `now`, and `drifted`.
    features : pandas.DataFrame
        Per feature: its mean in the centers' units, `fitted` and `now`; its missing fraction,
        `missing_fitted` and `missing_now`; and `drifted`.
    distance : tuple of (float, float)
        The mean distance to the nearest center, in the fitted and in the new rows.
    unseen_categories : dict of str to dict of str to int
        Per column, the row count of each category that the fit did not see.
    findings : list of DriftFinding
        One record of `kind`, `feature`, `expected` and `actual` for each of `reasons`.
    partition_keys : list of str
        The default limits allowed for the variation between the fitted partitions by these keys.
    """

    n_rows: int
    reasons: list[str]
    shares: pd.DataFrame
    features: pd.DataFrame
    distance: tuple[float, float]
    unseen_categories: UnseenCounts
    findings: list[DriftFinding]
    partition_keys: list[str]

    @property
    def drifted(self) -> bool:
        return bool(self.reasons)

    def __bool__(self) -> bool:
        return self.drifted

    @property
    def verdict(self) -> str:
        if not self.drifted:
            return f"No drift in {self.n_rows:,} rows."
        more = [f"And {len(self.reasons) - 8:,} more."] if len(self.reasons) > 8 else []
        return "\n  ".join([f"Drift in {self.n_rows:,} rows:", *self.reasons[:8], *more])

    def to_summary(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {"drifted": self.drifted, "drift": self.verdict, "findings": findings}

    def __repr__(self) -> str:
        tables = [
            table.sort_values("drifted", ascending=False, kind="stable")[:_MAX_TABLE_ROWS]
            .rename(index=lambda name: escape_control_characters(name).replace("\n", " "))
            .map(lambda value: f"{value:.4g}" if isinstance(value, float) else value)
            .to_string()
            for table in (self.shares, self.features)
            if len(table)
        ]
        distance = "Mean distance to the nearest center: {:.4g} fitted, {:.4g} now."
        if self.partition_keys:
            keys = escape_control_characters("/".join(self.partition_keys))
            tables.insert(
                0, f"The default limits allow for the variation between partitions by {keys}."
            )
        return "\n\n".join([self.verdict, *tables, distance.format(*self.distance)])


def _detect_changes(
    old: SampleMoments, new: SampleMoments, span: float, min_change: Array, log_odds: float
) -> Array:
    """Flag means that differ by more than `min_change` and by more than sampling error.

    The two-sample Bernstein bound for values within a range of `span` holds at any sample size.
    """
    new_fraction = new.effective_rows / (old.effective_rows + new.effective_rows)
    mean, mean_square = (a + new_fraction * (b - a) for a, b in zip(old[:2], new[:2], strict=True))
    variance = SampleMoments(mean, mean_square, None).variance * (
        1 / old.effective_rows + 1 / new.effective_rows
    )
    range_term = span * log_odds / (3 * np.minimum(old.effective_rows, new.effective_rows))
    error_bound = range_term + np.sqrt(range_term**2 + 2 * log_odds * variance)
    return np.abs(new.mean - old.mean) > np.maximum(error_bound, min_change)


def resolve_thresholds(thresholds: Thresholds | None) -> dict[str, float]:
    """Raise `InputError` for an unknown kind, or a limit that is not a number ≥ 0."""
    if not isinstance(thresholds := {} if thresholds is None else thresholds, Mapping):
        raise InputError(f"thresholds must be a dict such as {{'mean': 0.5}}; got {thresholds!r}.")
    for kind, limit in thresholds.items():
        if kind not in _DEFAULT_THRESHOLDS:
            kinds = ", ".join(_DEFAULT_THRESHOLDS)
            raise InputError(f"thresholds= (--thresholds) has no kind {kind!r}. Use {kinds}.")
        if limit != math.inf:
            require_number(f"thresholds[{kind!r}]", limit, 0)
    return {kind: min(float(limit), 1e30) for kind, limit in thresholds.items()}  # inf × 0 is NaN


def _flag_changes(
    old: DriftStatistics,
    new: DriftStatistics,
    variation: PartitionVariation | None,
    thresholds: Thresholds,
    parameters_per_feature: float,
) -> dict[str, Array]:
    """For each kind but "category", which of its statistics have drifted."""
    limits = {**_DEFAULT_THRESHOLDS, **thresholds}
    log_odds = math.log(2 * (len(old.fractions.mean) + 3 * len(old.means)) / _FALSE_ALARM_RATE)
    is_ordinary = np.zeros(len(deviations := new.measure_deviations(old)), bool)
    if variation:
        is_ordinary = (-variation.margins[0] <= deviations) & (deviations <= variation.margins[1])
    parts = np.split(is_ordinary, len(old.fractions.mean) + len(old.means) * np.arange(3))
    ordinary = dict(zip(("fractions", "missing", "offsets", "magnitudes"), parts, strict=True))

    def detect(kind: str, name: str, min_change: Array, span: float = 1) -> Array:
        flags = _detect_changes(getattr(old, name), getattr(new, name), span, min_change, log_odds)
        return flags if kind in thresholds else flags & ~ordinary[name]

    fractions, magnitudes = old.fractions.mean, old.magnitudes.mean
    deviations, new_deviations = np.sqrt(old.offsets.variance), np.sqrt(new.offsets.variance)
    # Magnitudes are measured from the fitted median, so a mere shift of the mean raises them too.
    is_only_shifted = (abs(new.offsets.mean - old.offsets.mean) > 0.2 * deviations) & (
        abs(new_deviations - deviations) <= limits["spread"] * deviations
    )
    # Allow for overfitting: centers are closer to the fitted rows than to new, similar rows.
    overfit = parameters_per_feature / old.magnitudes.effective_rows[-1]
    min_missing = np.maximum(
        0.2 * old.missing.mean * ("missing" not in thresholds), limits["missing"]
    )
    return {
        "share": detect(
            "share", "fractions", limits["share"] * np.minimum(fractions, 1 - fractions)
        ),
        "missing": detect("missing", "missing", min_missing)
        & (new.missing.mean > old.missing.mean),
        "mean": detect("mean", "offsets", limits["mean"] * deviations, span=2)[:-1],
        "spread": (
            detect("spread", "magnitudes", limits["spread"] * magnitudes) & ~is_only_shifted
        )[:-1],
        "distance": detect("distance", "magnitudes", (limits["distance"] + overfit) * magnitudes)[
            -1
        ],
    }


def detect_drift(
    model: units.FittedModelProtocol,
    baseline: Baseline,
    totals: DriftTotals,
    source: RowSource,
    thresholds: Thresholds,
) -> Drift:
    """Compare the `totals` of `source` with `baseline`, under resolved `thresholds`."""
    import pandas as pd

    old, new = DriftStatistics(baseline.totals), DriftStatistics(totals)
    partitions = source.schema.list_partitions() if baseline.variations else []
    variation = choose_variation(baseline.variations, partitions, totals.n_rows)
    parameters_per_feature = model.clusters.state.size / model.signature.n_features
    flags = _flag_changes(old, new, variation, thresholds, parameters_per_feature)

    d, first = len(flags["mean"]), int(not model.clusters.variant.has_noise_cluster)
    names = model.signature.get_feature_names("feature_")[:d]
    means = np.array([old.means[:-1], new.means[:-1]])
    if d:
        padded = np.pad(means, ((0, 0), (0, model.clusters.d - d)))
        means = model.preprocessing.inverse_transform_centers(padded)
    shares = pd.DataFrame(
        {"fitted": old.fractions.mean, "now": new.fractions.mean, "drifted": flags["share"]},
        pd.RangeIndex(NOISE_INDEX - FIRST_CLUSTER_INDEX, model.clusters.k, name="cluster"),
    ).iloc[first:]
    features = pd.DataFrame(
        {
            "fitted": means[0],
            "now": means[1],
            "missing_fitted": old.missing.mean[:-1],
            "missing_now": new.missing.mean[:-1],
            "drifted": flags["mean"] | flags["spread"] | flags["missing"][:-1],
        },
        pd.Index(names, name="feature"),
    )

    findings, reasons, unseen = [], [], source.count_unseen_categories()

    def add_finding(kind: str, feature: str | None, values: Iterable[float], reason: str) -> None:
        findings.append(DriftFinding(kind, feature, *map(float, values)))
        reasons.append(reason)

    for finding, reason in find_new_categories(unseen, totals.n_rows, thresholds):
        findings.append(finding)
        reasons.append(reason)
    for j, *values, _ in shares[shares["drifted"]].itertuples():
        name, (before, now) = "noise" if j < 0 else f"cluster {j}", map(_format_percent, values)
        reason = f"{name.capitalize()} has {now} of the rows, and had {before}."
        add_finding("share", name, values, reason)
    for f in np.flatnonzero(flags["missing"]).tolist():
        prefix = f"{names[f]!r} is missing in" if f < d else "The model leaves out"
        before, now = map(_format_percent, values := [old.missing.mean[f], new.missing.mean[f]])
        reason = f"{prefix} {now} of the rows, up from {before}."
        add_finding("missing", names[f] if f < d else None, values, reason)
    spreads = np.array([old.magnitudes.mean, new.magnitudes.mean]) * baseline.scaler.scales
    for f in np.flatnonzero(flags["mean"] | flags["spread"]).tolist():
        texts = units.format_means(model, f, means[:, f])
        before, now = texts or [f"{mean:.4g}" for mean in means[:, f]]
        direction = "more" if spreads[1, f] > spreads[0, f] else "less"
        spread = "" if flags["mean"][f] or texts else f" varies {direction} than it did. It"
        kind, columns = ("mean", means) if flags["mean"][f] else ("spread", spreads)
        reason = f"{names[f]!r}{spread} averages {now}, and averaged {before}."
        add_finding(kind, names[f], columns[:, f], reason)
    distance = float(old.means[-1]), float(new.means[-1])
    if flags["distance"]:
        reason = "Rows lie {1:.4g} from their centers, and lay {0:.4g}.".format(*distance)
        add_finding("distance", None, distance, reason)
    keys = list(variation.keys) if variation else []
    return Drift(round(totals.n_rows), reasons, shares, features, distance, unseen, findings, keys)


def find_new_categories(
    unseen: UnseenCounts, n_rows: float, thresholds: Thresholds
) -> Iterable[tuple[DriftFinding, str]]:
    """Each column whose `unseen` values pass the "category" limit, with its sentence."""
    for column, counts in unseen.items():
        count, limit = sum(counts.values()), {**_DEFAULT_THRESHOLDS, **thresholds}["category"]
        if count >= max(limit * n_rows, 1 if "category" in thresholds else 2):
            finding = DriftFinding("category", column, 0.0, count / n_rows)
            yield finding, _format_unseen_categories(column, counts)


def _format_unseen_categories(column: str, counts: dict[str, int]) -> str:
    shown = [
        f"{value!r} in {format_count(count, 'row')}" for value, count in list(counts.items())[:5]
    ]
    rest = f" and {len(counts) - 5:,} more" if len(counts) > 5 else ""
    return f"{column!r} has values that the model was not fitted on: {', '.join(shown)}{rest}."


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


@dataclass(frozen=True, repr=False)
class DriftAccumulator:
    """Accumulates `DriftTotals` during a write, from the batches that carry their input rows."""

    scaler: DriftScaler
    clusters: Clusters
    needs_input = True

    def summarize_batch(self, batch: ScoredBatch) -> DriftTotals:
        rows = np.empty((0, self.clusters.d)) if batch.rows is None else batch.rows
        return self.scaler.compute_totals(self.clusters, rows)

    def encode(self, totals: DriftTotals) -> bytes:
        content = io.BytesIO()
        np.savez(
            content,
            labels=totals.label_counts,
            sums=totals.sums,
            weight_squares=totals.weight_squares,
        )
        return content.getvalue()

    def decode(self, content: bytes) -> DriftTotals:
        with np.load(io.BytesIO(content)) as stored:
            return DriftTotals.from_stored(stored)
