"""The charts on matplotlib axes. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dfcm.errors import InputError, escape_control_characters
from dfcm.report import charts
from dfcm.report.charts import Chart, ColorScale
from dfcm.report.estimates import SampleEstimates, require_single_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from dfcm.estimator import FuzzyCMeans
    from dfcm.selection import Selection

# For text that may hold a user's `$` or backslash.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 9}
_TICK_TEXT: dict[str, Any] = _PLAIN_TEXT | {"fontsize": 8}
_MODEL_DOCS = """

Parameters
----------
model : FuzzyCMeans
ax : matplotlib.axes.Axes, optional
    The axes to draw on, which are returned. By default, those of a new figure.

Raises
------
NotFittedError, InputError
    If `model` is not fitted, or if the plot needs its sample, which a loaded model lacks.
"""


def _append_model_docs[F: Callable[..., Axes]](plot: F) -> F:
    """Append the numpydoc sections that the plots of one model on one Axes share."""
    plot.__doc__ = (plot.__doc__ or "").rstrip() + _MODEL_DOCS
    return plot


@_append_model_docs
def plot_convergence(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot the objective after each update, in percent above its final value unless that is 0."""
    require_single_model(model)
    return _draw_chart(charts.create_convergence_chart(model), ax)


@_append_model_docs
def plot_centres(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot a heat map of the centers, in standard deviations from each feature's mean.

    With over 48 features, it shows those in which the centers differ most. A loaded model has
    no sample, so the mean and the standard deviation are then those of the centers.
    """
    require_single_model(model)
    return _draw_chart(charts.create_centers_chart(model), ax)


def plot_indices(
    selection: Selection, ax: Axes | None = None, index: str = "fuzzy_silhouette"
) -> Axes:
    """Plot a validity index against k. A dashed line marks the chosen k.

    Parameters
    ----------
    selection : Selection
    ax : matplotlib.axes.Axes, optional
        The axes to draw on, which are returned. By default, those of a new figure.
    index : str, default "fuzzy_silhouette"
        "objective" or an index in `selection.table`. Any other raises `InputError`.
    """
    return _draw_chart(charts.create_index_chart(selection, index), ax)


@_append_model_docs
def plot_sizes(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot each cluster's percentage of the rows. Noise is at −1."""
    return _draw_chart(charts.create_sizes_chart(SampleEstimates.from_model(model)), ax)


@_append_model_docs
def plot_projection(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot the sample in two dimensions, with color for cluster and opacity for membership."""
    return _draw_chart(charts.create_projection_chart(model, SampleEstimates.from_model(model)), ax)


@_append_model_docs
def plot_ambiguity(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot a histogram of each row's largest membership."""
    return _draw_chart(charts.create_ambiguity_chart(SampleEstimates.from_model(model)), ax)


@_append_model_docs
def plot_overlap(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot the pairs of clusters with the largest fraction of ambiguous rows.

    A row is ambiguous if its second-largest membership is at least half of its largest.
    """
    return _draw_chart(charts.create_overlap_chart(SampleEstimates.from_model(model)), ax)


@_append_model_docs
def plot_label_map(model: FuzzyCMeans, ax: Axes | None = None) -> Axes:
    """Plot a raster's labels coarsely; noise and nodata are blank. A table raises `InputError`."""
    return _draw_chart(charts.create_label_map_chart(model), ax)


def plot_profiles(model: FuzzyCMeans, ax: Any = None) -> np.ndarray:
    """Plot one panel per cluster: its center, and its rows' profiles colored by membership.

    Parameters
    ----------
    model : FuzzyCMeans
    ax : matplotlib.axes.Axes or array-like of Axes, optional
        One Axes to subdivide, or one per cluster. By default, a new figure is created.

    Returns
    -------
    ndarray of Axes, of shape (k,)

    Raises
    ------
    NotFittedError, InputError
        If `model` is not fitted or has no sample, or `ax` has fewer than k axes.
    """
    panels = charts.create_profile_charts(model, SampleEstimates.from_model(model))
    column_count = math.ceil(math.sqrt(len(panels)))
    row_count = math.ceil(len(panels) / column_count)
    if ax is None:
        ax = _create_axes(figsize=(2.8 * column_count + 1, 2.2 * row_count))
    if not np.ndim(ax):
        cells, figure = ax.get_subplotspec().subgridspec(row_count, column_count), ax.figure
        ax.remove()
        ax = [figure.add_subplot(cells[j]) for j in range(len(panels))]
    if len(axes := np.ravel(ax)[: len(panels)]) < len(panels):
        raise InputError(f"{len(panels)} clusters need as many axes; got {len(axes)}. Give more.")
    for panel, panel_ax in zip(panels, axes, strict=True):
        _draw_chart(panel, panel_ax)
    _add_colorbar(ColorScale("membership", 0, 1, charts.MEMBERSHIP_COLORS), list(axes))
    return axes


def _create_axes(**options: Any) -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained", **options)[1]


def _draw_chart(chart: Chart, ax: Axes | None) -> Axes:
    ax, (x, y) = ax or _create_axes(), (chart.x, chart.y)
    _add_marks(chart, ax)
    ax.spines[["top", "right"]].set_visible(chart.is_map)
    ax.tick_params(length=3)
    for axis, (name, _, _, ticks) in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_label_text(_format_label(name, 50), **_PLAIN_TEXT)
        axis.set_ticks(
            list(ticks), [_format_label(text, 22) for text in ticks.values()], **_TICK_TEXT
        )
    ax.tick_params("x", labelrotation=90 if chart.has_name_ticks else 0)
    ax.set(xlim=(x.start, x.end), ylim=(y.start, y.end))
    if chart.title:
        ax.set_title(chart.title, **_PLAIN_TEXT)
    if chart.annotation:
        corner: dict[str, Any] = {"transform": ax.transAxes, "ha": "right", "va": "top"}
        ax.text(1, 1, chart.annotation, color=charts.MUTED, **corner, **_PLAIN_TEXT)
    if chart.scale:
        _add_colorbar(chart.scale, [ax])
    return ax


def _add_marks(chart: Chart, ax: Axes) -> None:
    if chart.image is not None:
        extent = chart.x.start, chart.x.end, chart.y.start, chart.y.end
        sides = chart.image.shape[:2]
        is_square = chart.is_map and max(sides) <= 8 * min(sides)
        aspect: Any = "equal" if is_square else "auto"
        ax.imshow(chart.image, aspect=aspect, interpolation="nearest", extent=extent)
    if chart.rule is not None:
        ax.axvline(chart.rule, color=charts.HIGHLIGHT, linestyle="--", linewidth=1)
    if bars := chart.bars:
        (ax.barh if bars.is_horizontal else ax.bar)(*bars[:3], color=bars.colors)
    for x, lines, colors, width, marker_size in chart.lines:
        for y, color in zip(lines, colors, strict=True):
            ax.plot(
                x,
                y,
                color=color,
                linewidth=width,
                marker="o" if marker_size else "",
                markersize=marker_size,
            )
    for points, colors, size in chart.dots:
        ax.scatter(points[:, 0], points[:, 1], s=size**2, c=colors, linewidths=0)
    for j, badge_x, badge_y in chart.badges:
        box = {"boxstyle": "round,pad=0.25", "fc": "white", "ec": charts.get_label_color(j)}
        ax.text(
            badge_x,
            badge_y,
            str(j),
            ha="center",
            va="center",
            color="black",
            bbox=box,
            **_TICK_TEXT,
        )


def _add_colorbar(scale: ColorScale, axes: list[Axes]) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap, Normalize

    colors = LinearSegmentedColormap.from_list("", scale.colors)
    mappable = ScalarMappable(Normalize(scale.low, scale.high), colors)
    colorbar = axes[0].figure.colorbar(mappable, ax=axes, fraction=0.03, pad=0.015, aspect=30)
    colorbar.set_label(scale.name, **_PLAIN_TEXT)
    colorbar.ax.tick_params(labelsize=_TICK_TEXT["fontsize"])


def _format_label(name: str, max_length: int) -> str:
    """Return `name` as one short line, escaping characters that the fonts lack."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    families = FontProperties().get_family()
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in families]
    characters = (
        c if any(font.get_char_index(ord(c)) for font in fonts) else ascii(c)[1:-1]
        for c in escape_control_characters(name).replace("\n", " ")
    )
    return charts.shorten_text("".join(characters), max_length)
