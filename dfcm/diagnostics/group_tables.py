"""The tables and the summary of a grouped model. Its profile numbers the clusters of all groups."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dfcm.diagnostics.cluster_profile import (
    ClusterProfile,
    build_cluster_table,
    build_exemplar_table,
)
from dfcm.model.grouped_model import GroupedModel
from dfcm.sources.table.grouping import parse_group_values

_GROUP_KEYS = "n_rows", "n_rows_skipped", "m", "scale", "objective", "converged", "findings"


def _split_cluster_column(table: pd.DataFrame, model: GroupedModel) -> pd.DataFrame:
    values = pd.Index(parse_group_values([*model.models], model.value_type))
    groups, table["cluster"] = np.divmod(table["cluster"], model.first.k)
    name = f"input_{model.column}" if model.column in table else model.column
    table.insert(0, name, values[groups])
    return table


def build_group_tables(
    profile: ClusterProfile, model: GroupedModel
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of clusters and of exemplars. A share is of the group's labeled rows."""
    members, first = list(model.models.values()), model.first
    rows = profile.exemplars.passthrough
    rows = rows.drop_columns(model.column) if rows and rows.num_columns > 1 else None
    columns = {name: item for name, item in profile.columns.items() if name != model.column}
    profile = replace(
        profile, columns=columns, exemplars=replace(profile.exemplars, passthrough=rows)
    )
    stacked = replace(
        first,
        cluster_centers=np.vstack([member.cluster_centers for member in members]),
        cluster_extras=np.vstack([member.cluster_extras for member in members]),
        cluster_names=first.cluster_names * len(members),
    )
    table, sizes = build_cluster_table(profile, stacked), profile.counts[1:].reshape(-1, first.k)
    table["share"] = (sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1)).ravel()
    table = _split_cluster_column(table.reset_index(), model)
    exemplars = _split_cluster_column(build_exemplar_table(profile), model)
    return table.set_index(list(table.columns[:2])), exemplars


def summarize_groups(model: GroupedModel, profile: ClusterProfile | None = None) -> dict[str, Any]:
    """The facts that the command line shows, under their `--json` keys."""
    first, members = model.first, model.models.values()
    groups = [
        {"group": key, "cluster_centers": member.cluster_centers.tolist()}
        | {name: getattr(member, name) for name in _GROUP_KEYS}
        for key, member in model.models.items()
    ]
    if profile:
        for group, sizes in zip(groups, profile.counts[1:].reshape(-1, first.k), strict=True):
            group["cluster_sizes"] = sizes.tolist()
    return {
        "n_rows": sum(member.n_rows for member in members),
        "n_rows_skipped": sum(member.n_rows_skipped for member in members),
        **({"n_rows_unlabelled": int(profile.counts[0])} if profile else {}),
        "n_features": first.n_features,
        "features": first.features,
        "n_clusters": first.k,
        "n_passes": first.n_passes,
        "converged": all(member.converged for member in members),
        "group_by": model.column,
        "groups": groups,
        "unfitted_groups": model.unfitted,
    }
