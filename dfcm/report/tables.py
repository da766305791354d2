"""The columns and cells of the HTML page's tables."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.diagnostics import ClusterProfile, units
from dfcm.diagnostics.accumulators import ColumnMeans, ValueCounts
from dfcm.diagnostics.baseline import FIRST_CLUSTER_INDEX
from dfcm.engine.validity import HIGHER_IS_BETTER
from dfcm.estimator import FuzzyCMeans
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.report import charts
from dfcm.report.charts import INDEX_NAMES
from dfcm.report.estimates import SampleEstimates, get_feature_names, standardize_centers
from dfcm.selection import Selection
from dfcm.sources.table.column_selection import is_key_name

_RANK_TITLES = ("most striking feature", "second", "third")
_MAX_IDENTIFIER_COLUMNS = 3
_MAX_GROUP_FEATURES = 12


class TableCell(NamedTuple):
    value: str
    offset: float = 0.0  # from the mean, in standard deviations; sets the shading
    name: str = ""  # user-supplied text, shown before `value`


class TableColumn(NamedTuple):
    name: str
    cells: list[TableCell]  # one for each cluster


class ExemplarRow(NamedTuple):
    text: str
    membership: float


def compute_fractions(
    model: FittedModel, estimates: SampleEstimates, profile: ClusterProfile | None
) -> tuple[float, Array]:
    """Return the noise fraction and the (k,) cluster fractions of the rows that were used."""
    if profile is None:
        return estimates.noise_fraction, estimates.cluster_fractions
    has_noise = model.clusters.variant.has_noise_cluster
    noise = max(profile.counts[0] - model.n_rows_skipped, 0) if has_noise else 0
    total = max(noise + profile.counts[1:].sum(), 1)
    return noise / total, profile.counts[1:] / total


def create_center_columns(model: FuzzyCMeans) -> list[TableColumn]:
    columns, texts, z_scores = [], units.format_centers(model.model_), standardize_centers(model)
    for f, name in enumerate(get_feature_names(model)):
        values, offsets = model.cluster_centers_[:, f], z_scores[:, f]
        cells = _create_cells(texts[f] if f in texts else _format_numbers(values), offsets)
        columns.append(TableColumn(name, cells))
    return columns


def create_fit_columns(model: FittedModel) -> list[TableColumn]:
    """Return the columns of stability and of distance from the initial model, where known."""
    stability = [TableCell(f"{value:.2f}") for value in model.stability or ()]
    moved = [TableCell(charts.format_number(value)) for value in model.moved or ()]
    columns = TableColumn("stability", stability), TableColumn("moved", moved)
    return [column for column in columns if column.cells]


def create_top_feature_columns(model: FuzzyCMeans) -> list[TableColumn]:
    """Return the three features in which each center is farthest from the mean."""
    names, centers, offsets = (
        get_feature_names(model),
        model.cluster_centers_,
        standardize_centers(model),
    )
    texts = units.format_centers(model.model_)

    def create_cell(j: int, feature: int) -> TableCell:
        value = texts[feature][j] if feature in texts else charts.format_number(centers[j, feature])
        return TableCell(f"= {value}", offsets[j, feature], names[feature])

    order = np.argsort(-np.abs(offsets), axis=1, kind="stable")
    return [
        TableColumn(title, [create_cell(*index) for index in enumerate(features)])
        for title, features in zip(_RANK_TITLES, order.T, strict=False)
    ]


def create_passthrough_columns(model: FuzzyCMeans, profile: ClusterProfile) -> list[TableColumn]:
    """Summarize each passthrough column by its mean, its rate if binary, or its mode."""
    columns, excluded = [], {*_find_identifier_columns(model, profile), *get_feature_names(model)}
    for name, summary in profile.summaries.items():
        if name in excluded or summary is None:
            continue
        if isinstance(summary, ColumnMeans):
            offsets = _compute_shading(summary.means, summary.present_counts)
            title, cells = f"mean {name}", _create_cells(_format_numbers(summary.means), offsets)
        elif minority := summary.find_minority_rates():
            title, rates = f"{name} = {minority[0]}", minority[1]
            offsets = _compute_shading(rates, summary.present_counts)
            cells = _create_cells(map(charts.format_percent, rates), offsets)
        else:
            title, (values, fractions) = f"most frequent {name}", summary.find_modes()
            cells = [
                TableCell("–") if value is None else TableCell(f"({fraction:.0%})", name=str(value))
                for value, fraction in zip(values.to_pylist(), fractions, strict=True)
            ]
        columns.append(TableColumn(title, cells))
    return columns


def format_exemplars(model: FuzzyCMeans, profile: ClusterProfile) -> list[list[list[ExemplarRow]]]:
    """Return each cluster's typical and ambiguous rows, if a passthrough column names them."""
    exemplars = profile.exemplars
    names = _find_identifier_columns(model, profile)[:_MAX_IDENTIFIER_COLUMNS]
    if exemplars.passthrough is None or not names:
        return []
    clusters: list[list[list[ExemplarRow]]] = [[[], []] for _ in profile.row_fractions]
    rows = exemplars.passthrough.select(names).to_pylist()
    for group, score, row in zip(exemplars.groups.tolist(), exemplars.scores, rows, strict=True):
        text = " · ".join("–" if value is None else str(value) for value in row.values())
        clusters[group // 2][group % 2].append(ExemplarRow(text, abs(score)))
    return clusters


def create_typical_row_column(clusters: list[list[list[ExemplarRow]]]) -> TableColumn:
    cells = [
        TableCell("", name=typical[0].text) if typical else TableCell("–")
        for typical, _ in clusters
    ]
    return TableColumn("most typical row", cells)


def create_index_rows(selection: Selection) -> list[dict[str, Any]]:
    """Return the sweep's table rows. `best` lists the indices for which that k is best."""
    table = selection.table
    separated = table[~table["coincident"]]
    best = {
        i: separated[i].max() if is_maximized else separated[i].min()
        for i, is_maximized in HIGHER_IS_BETTER.items()
    }
    return [
        row | {"best": [index for index in INDEX_NAMES if row[index] == best.get(index)]}
        for row in table.to_dict("records")
    ]


def create_group_context(model: GroupedModel, profile: ClusterProfile | None) -> dict[str, Any]:
    """The values of `groups.html`. Without a `profile`, sizes are estimated from the samples."""
    k, groups = model.first.k, []
    for index, (key, member) in enumerate(model.models.items()):
        estimated = member.get_baseline().totals.label_counts[FIRST_CLUSTER_INDEX:]
        sizes = profile.counts[1 + index * k :][:k] if profile else estimated
        texts, centers = (
            units.format_centers(member),
            member.cluster_centers.T[:_MAX_GROUP_FEATURES],
        )
        cells = [texts.get(f) or _format_numbers(values) for f, values in enumerate(centers)]
        groups.append((key, member, sizes / max(sizes.sum(), 1), cells))
    features = model.signature.get_feature_names()[:_MAX_GROUP_FEATURES]
    return {
        "grouped": model,
        "model": model.first,
        "groups": groups,
        "features": features,
        "is_exact": bool(profile),
    }


def _find_identifier_columns(model: FuzzyCMeans, profile: ClusterProfile) -> list[str]:
    """Return the passthrough columns that identify rows: mostly unique text, then other keys."""
    keys = {name for note in model.model_.notes if note.kind == "keys" for name in note.names}
    categorical = {
        name: summary
        for name, summary in profile.summaries.items()
        if isinstance(summary, ValueCounts)
    }
    texts = [
        name for name, summary in categorical.items() if name in keys or summary.is_mostly_unique
    ]
    others = (name for name in profile.columns if name not in categorical)
    return texts + [name for name in others if name in keys or is_key_name(name)]


def _format_numbers(values: Array) -> list[str]:
    digits = charts.count_required_digits(values)
    return [charts.format_number(value, digits) for value in values]


def _create_cells(texts: Iterable[str], offsets: Array) -> list[TableCell]:
    return list(map(TableCell, texts, offsets))


def _compute_shading(means: Array, row_counts: Array) -> Array:
    """Return shading offsets in [−2, 2] for the differences of `means` from the overall mean."""
    if not (is_finite := np.isfinite(means)).any():
        return np.zeros(len(means))
    overall = np.average(means[is_finite], weights=row_counts[is_finite])
    differences = np.where(is_finite, means - overall, 0)
    return 2 * differences / (max(np.abs(differences).max(), abs(overall)) or 1)
