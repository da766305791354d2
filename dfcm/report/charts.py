"""Each chart's contents and style, computed once for the page and for matplotlib."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dfcm.array_types import Array, to_dense
from dfcm.engine.validity import HIGHER_IS_BETTER
from dfcm.errors import InputError, require_choice
from dfcm.outputs.image_tiles import PALETTE
from dfcm.report.estimates import (
    SampleEstimates,
    compute_z_scores,
    find_visible_rows,
    get_feature_names,
    project_sample,
    require_sketch,
    select_separated_points,
    standardize_centers,
)

if TYPE_CHECKING:
    from dfcm.estimator import FuzzyCMeans
    from dfcm.selection import Selection


NOISE, ACCENT, HIGHLIGHT, MUTED = "#8a8f98", "#3b6ea5", "#d9480f", "#5c6470"
DIVERGING_COLORS = ("#053061", "#4393c3", "#f7f7f7", "#d6604d", "#67001f")
MEMBERSHIP_COLORS = ("#cfe8a9", "#41b6c4", "#3b4cc0", "#c51b8a", "#e31a1c")
CONFIDENCE_COLORS = ("#1b0c41", "#932667", "#f3771a", "#fcf4c8")
MAX_PAIRS = 8
_MAX_FEATURES = 48  # the number of names that fit along an axis
INDEX_NAMES = {
    "fuzzy_silhouette": "fuzzy silhouette",
    "xie_beni": "Xie-Beni",
    "davies_bouldin": "Davies-Bouldin",
    "fukuyama_sugeno": "Fukuyama-Sugeno",
    "partition_coefficient": "partition coefficient",
    "modified_partition_coefficient": "modified partition coefficient",
    "partition_entropy": "partition entropy",
    "objective": "objective",
}
_MIN_OPACITY = 0.12  # of a row whose memberships are all 1/k
_BADGE_SIZE = np.array([0.05, 0.07])  # of a center's number, as a fraction of each axis
_PANEL_POINTS, _PANEL_FEATURES = 1500, 100


def get_label_color(label: int) -> str:
    return NOISE if label < 0 else PALETTE[label % len(PALETTE)]


def hex_to_rgba(*colors: str) -> Array:
    """Convert "#rrggbb" colors to (n, 4) values in [0, 1]."""
    return np.array([[*bytes.fromhex(color[1:]), 255] for color in colors]) / 255


_ACCENT, _BLACK = hex_to_rgba(ACCENT), hex_to_rgba("#000000")


def labels_to_rgba(labels: Array) -> Array:
    """Return RGBA values along a new last axis."""
    return hex_to_rgba(*PALETTE, NOISE)[np.where(labels < 0, -1, labels % len(PALETTE))]


def interpolate_colors(fractions: Array, scale: tuple[str, ...]) -> Array:
    """Interpolate the colors of `scale` at `fractions` in [0, 1]. RGBA is a new last axis."""
    stops = np.linspace(0, 1, len(scale))
    return np.stack(
        [np.interp(fractions, stops, channel) for channel in hex_to_rgba(*scale).T], axis=-1
    )


def shorten_text(text: str, max_length: int) -> str:
    """Elide the middle of `text`, since long names tend to differ at their ends."""
    tail = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[: max_length - 1 - tail]}…{text[-tail:]}"


def format_percent(fraction: float) -> str:
    if math.isnan(fraction):
        return "–"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def format_number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "–"
    is_whole = 10 ** (digits - 1) <= abs(value) < 1e12
    return f"{value:,.0f}" if is_whole else f"{value:.{digits}g}"


def count_required_digits(values: Array) -> int:
    """Return the significant digits that distinguish close, large values such as timestamps."""
    values = values[np.isfinite(values)]
    spread = np.ptp(values) if len(values) else 0
    return int(np.clip(3 + np.log10(np.abs(values).max() / spread), 4, 15)) if spread else 4


class Axis(NamedTuple):
    name: str
    start: float
    end: float
    ticks: dict[float, str]

    @classmethod
    def from_limits(
        cls, name: str, start: float, end: float, max_ticks: int = 6, integer: bool = False
    ) -> Axis:
        """Create an axis with at most `max_ticks` ticks, at round numbers."""
        low, high = sorted((start, end))
        min_step = max((high - low) / (max_ticks - 1), 1 if integer else 0)
        power = 10.0 ** math.floor(math.log10(min_step))
        step = power * next(factor for factor in (1, 2, 5, 10, 20) if factor * power >= min_step)
        positions = (
            np.arange(math.ceil(low / step), math.floor(high / step) + 1, dtype=float) * step
        )
        digits = count_required_digits(positions)
        return cls(
            name,
            start,
            end,
            {position: format_number(position, digits) for position in positions.tolist()},
        )

    @classmethod
    def from_values(
        cls, name: str, values: Array, max_ticks: int = 6, integer: bool = False
    ) -> Axis:
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        size = max(abs(low), abs(high))
        margin = max((high - low) / 20, size * 1e-14) if high > low else size / 20 or 0.5
        return cls.from_limits(name, low - margin, high + margin, max_ticks, integer)


class Lines(NamedTuple):
    x: Array
    y: Array  # (lines, points), with NaN for a break
    colors: Array  # RGBA for each line
    width: float = 1.5  # in points, as is `marker_size`
    marker_size: float = 0.0


class Dots(NamedTuple):
    points: Array  # (n, 2)
    colors: Array
    size: float


class Bars(NamedTuple):
    positions: Array
    lengths: Array
    width: float
    colors: Array
    is_horizontal: bool = False


class ColorScale(NamedTuple):
    """The color bar of an image."""

    name: str
    low: float
    high: float
    colors: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Chart:
    x: Axis
    y: Axis
    title: str = ""
    annotation: str = ""
    rule: float | None = None  # a dashed line at this x
    lines: Sequence[Lines] = ()
    dots: Sequence[Dots] = ()
    bars: Bars | None = None
    badges: Sequence[tuple[int, float, float]] = ()  # (label, x, y) of each numbered center
    image: Array | None = None  # RGBA, from the axes' start to their end
    scale: ColorScale | None = None
    has_name_ticks: bool = False  # the x ticks are names, drawn vertically
    is_map: bool = False  # pixels are square, unless a side is over 8 times the other


def create_convergence_chart(model: FuzzyCMeans) -> Chart:
    history, name = np.array(model.model_.objective_history), "objective"
    if history[-1] > 0:
        history, name = 100 * (history / history[-1] - 1), "objective, % above final"
    updates = np.arange(len(history))
    line = Lines(updates, history[None], _ACCENT, marker_size=4 if len(history) <= 40 else 0)
    return Chart(
        Axis.from_values("update", updates, 8, True), Axis.from_values(name, history), lines=[line]
    )


def create_centers_chart(model: FuzzyCMeans) -> Chart:
    offsets, names = standardize_centers(model), get_feature_names(model)
    k, d = offsets.shape
    shown = np.sort(np.argsort(-offsets.std(axis=0), kind="stable")[:_MAX_FEATURES])
    offsets = offsets[:, shown]
    limit = max(float(np.quantile(np.abs(offsets), 0.99)), 0.5)  # robust to one distant center
    title = f"the {len(shown)} of {d:,} features in which the centers differ most"
    return Chart(
        Axis("", -0.5, len(shown) - 0.5, {i: names[j] for i, j in enumerate(shown)}),
        Axis.from_limits("cluster", k - 0.5, -0.5, 24, integer=True),
        title if len(shown) < d else "",
        image=interpolate_colors((offsets / limit + 1) / 2, DIVERGING_COLORS),
        scale=ColorScale("standard deviations from the mean", -limit, limit, DIVERGING_COLORS),
        has_name_ticks=True,
    )


def create_index_chart(selection: Selection, index: str) -> Chart:
    require_choice("index", index, INDEX_NAMES)
    table = selection.table
    ks, values = table["k"].to_numpy(), table[index].to_numpy(float)
    # Coincident centers send some indices towards infinity, which would flatten the rest.
    values = np.where(np.isfinite(values) & ~table["coincident"].to_numpy(bool), values, np.nan)
    direction = {True: "\nhigher is better", False: "\nlower is better", None: ""}
    return Chart(
        Axis.from_values("k", ks, 8, integer=True),
        Axis.from_values("", values),
        INDEX_NAMES[index] + direction[HIGHER_IS_BETTER.get(index)],
        rule=selection.best.model_.k,
        lines=[Lines(ks, values[None], _ACCENT, marker_size=3)],
    )


def create_sizes_chart(estimates: SampleEstimates) -> Chart:
    labels, fractions = np.arange(estimates.k), estimates.cluster_fractions
    if estimates.noise_fraction:
        labels, fractions = np.append(-1, labels), np.append(estimates.noise_fraction, fractions)
    return Chart(
        Axis.from_limits("cluster", labels[0] - 0.6, labels[-1] + 0.6, 14, integer=True),
        Axis.from_limits("% of rows", 0, 105 * fractions.max()),
        bars=Bars(labels, 100 * fractions, 0.8, labels_to_rgba(labels)),
    )


def create_projection_chart(model: FuzzyCMeans, estimates: SampleEstimates) -> Chart:
    plane, k = project_sample(model, estimates), estimates.k
    certainty = (
        (k * estimates.max_memberships - 1) / (k - 1) if k > 1 else estimates.max_memberships
    )
    colors = labels_to_rgba(estimates.labels)
    colors[:, 3] = np.where(
        estimates.labels < 0, 0.6, np.interp(certainty, [0, 1], [_MIN_OPACITY, 1])
    )
    visible = find_visible_rows(plane, estimates.weights)
    size = float(np.clip(600 / np.sqrt(len(visible)), 6, 30)) ** 0.5
    x, y = map(
        Axis.from_values,
        plane.axis_names,
        np.vstack([plane.rows[visible], plane.centers]).T,
        [9, 8],
    )
    # Number larger clusters first. With many clusters, number fewer, so the rows stay visible.
    min_distance = _BADGE_SIZE * [x.end - x.start, y.end - y.start] * (1 if k <= 30 else 1.8)
    numbered = select_separated_points(
        plane.centers, np.argsort(-estimates.cluster_fractions, kind="stable"), min_distance
    )
    return Chart(
        x,
        y,
        annotation="" if visible.all() else f"far rows not shown: {np.count_nonzero(~visible):,}",
        dots=[Dots(plane.rows[visible], colors[visible], size), Dots(plane.centers, _BLACK, 2.6)],
        badges=[(j, plane.centers[j, 0], plane.centers[j, 1]) for j in numbered],
    )


def create_ambiguity_chart(estimates: SampleEstimates) -> Chart:
    largest = np.clip(estimates.max_memberships, 0, 1)
    fractions, edges = np.histogram(largest, 25, (0, 1), weights=100 * estimates.weights)
    return Chart(
        Axis.from_limits("largest membership", 0, 1),
        Axis.from_limits("% of rows", 0, 1.05 * fractions.max()),
        bars=Bars(edges[:-1] + 0.02, fractions, 0.04, _ACCENT),
    )


def create_overlap_chart(estimates: SampleEstimates) -> Chart:
    pairs = estimates.find_overlaps(MAX_PAIRS)
    fractions = np.array([100 * pair.fraction for pair in pairs])
    names: dict[float, str] = {i: f"{p.first} and {p.second}" for i, p in enumerate(pairs)}
    longest = 1.05 * fractions[0] if pairs else 1
    return Chart(
        Axis.from_limits("% of the pair's rows that are ambiguous", 0, longest),
        Axis("clusters", max(len(pairs), 1) - 0.4, -0.6, names),
        annotation="" if pairs else "no clusters overlap",
        bars=Bars(np.arange(len(pairs)), fractions, 0.8, _ACCENT, is_horizontal=True),
    )


def create_profile_charts(
    model: FuzzyCMeans, estimates: SampleEstimates, max_panels: int | None = None
) -> list[Chart]:
    """Return one chart per cluster: its center, and evenly sampled rows, the most typical last."""
    rows, centers = require_sketch(model).sample.points, model.model_.display_clusters.centers
    names = get_feature_names(model)
    features = np.unique(np.linspace(0, len(names) - 1, _PANEL_FEATURES).round().astype(int))
    if is_normalized := model.model_.transform.normalizes_rows:
        rows, centers = to_dense(rows[:, features]), centers[:, features]
    else:
        rows, centers = (
            compute_z_scores(model, rows, features),
            compute_z_scores(model, centers, features),
        )
    tick_features = features[
        np.linspace(0, len(features) - 1, min(len(features), 3)).astype(int)
    ].tolist()
    x = Axis("", -0.3, len(names) - 0.7, {j: shorten_text(names[j], 11) for j in tick_features})
    bulk = np.append(np.nanquantile(rows, [0.001, 0.999]), centers)
    y = Axis.from_values("normalised" if is_normalized else "standard score", bulk)
    panels = []
    for j, center in enumerate(centers[:max_panels]):
        members = np.flatnonzero(estimates.labels == j)
        members = members[np.argsort(estimates.max_memberships[members], kind="stable")]
        members = members[:: -1 - len(members) * len(features) // _PANEL_POINTS][::-1]
        colors = interpolate_colors(estimates.max_memberships[members], MEMBERSHIP_COLORS)
        marker_size = 3 if len(features) == 1 else 0
        lines = [
            Lines(features, rows[members], colors, 0.6, marker_size),
            Lines(features, center[None], _BLACK),
        ]
        title = f"cluster {j}: {format_percent(estimates.cluster_fractions[j])}"
        panels.append(Chart(x, y, title, lines=lines))
    return panels


def create_label_map_chart(model: FuzzyCMeans) -> Chart:
    sketch = require_sketch(model)
    if sketch.label_map is None:
        raise InputError(
            "Only a raster has a label map, and this model was fitted to a table. "
            "Use plot_projection."
        )
    labels, (height, width) = fill_label_map(model), sketch.shape[-2:]
    return Chart(
        Axis(f"{sketch.dims[-1]} ({width:,})", 0, width, {}),
        Axis(f"{sketch.dims[-2]} ({height:,})", height, 0, {}),
        image=labels_to_rgba(labels) * (labels >= 0)[..., None],
        is_map=True,
    )


def fill_label_map(model: FuzzyCMeans) -> Array:
    """Return the label map, filling isolated blank cells, which the sample probably missed."""
    sketch = require_sketch(model)
    labels, (height, width) = np.asarray(sketch.label_map), sketch.shape[-2:]
    if labels.size == height * width or model.model_.display_clusters.variant.has_noise_cluster:
        return labels
    padded = np.pad(labels, 1, constant_values=-1)
    neighbors = [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
    ordered = np.sort(neighbors, axis=0)
    return np.where((labels < 0) & (ordered[1] >= 0), ordered[2], labels)
