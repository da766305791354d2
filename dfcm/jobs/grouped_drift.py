"""The drift of each group of a table from its own model, in one pass."""

import copy
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from dfcm.dataflow.blocks import RowBatch
from dfcm.dataflow.grouping import reduce_by_group, regroup_blocks
from dfcm.diagnostics import drift
from dfcm.diagnostics.baseline import DriftScaler, DriftTotals
from dfcm.errors import InputError
from dfcm.jobs.reading import guard_passes, open_for_model
from dfcm.kernels.clusters import Clusters
from dfcm.model.grouped_model import GroupedModel
from dfcm.sources.table.grouping import GroupedSource, parse_group_values


class GroupFinding(NamedTuple):
    """A `DriftFinding`, and its group's value as text; None if it concerns all rows."""

    kind: str
    feature: str | None
    expected: float
    actual: float
    group: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class GroupedDrift(drift.Drift):
    """A `Drift` whose tables are indexed by group first. `by_group` has each group's own."""

    by_group: dict[Any, drift.Drift]


def _sum_batch(scaler: DriftScaler, clusters: Clusters, batch: RowBatch, _: object) -> DriftTotals:
    return scaler.compute_totals(clusters, batch.rows)


def measure_group_drift(
    model: GroupedModel, data: Any, thresholds: drift.Thresholds
) -> GroupedDrift:
    source = cast(GroupedSource, open_for_model(model, data))
    keys, members, column = list(model.models), list(model.models.values()), model.column
    functions = [
        functools.partial(_sum_batch, m.get_baseline().scaler, m.clusters) for m in members
    ]
    with guard_passes(source):
        if not source.is_sized:
            source.count_rows()
        if not (n_rows := source.shape[0]):
            raise InputError("The data has no rows.")
        blocks = regroup_blocks(source.plan_layout().blocks, n_rows, len(keys), False)
        totals = reduce_by_group(blocks.check_resources(), "comparing", dict(enumerate(functions)))
        unseen, unseen_groups = source.count_unseen_categories(), source.count_unseen_groups()
    unseen |= {column: unseen_groups} if unseen_groups else {}
    found = [
        (GroupFinding(*f), reason)
        for f, reason in drift.find_new_categories(unseen, n_rows, thresholds)
    ]
    counted_rows = sum(item.n_rows for item in totals.values()) + sum(unseen_groups.values())
    before, now = model.unmodeled_fraction, 1 - counted_rows / n_rows
    if now - before > max(
        thresholds.get("missing", max(before / 5, 0.01)), 4 * math.sqrt(before / n_rows)
    ):
        reason = (
            f"{column!r} is missing or has no model in {now:.1%} of the rows, up from {before:.1%}."
        )
        found.append((GroupFinding("missing", column, before, now), reason))

    values, by_group = parse_group_values(keys, model.value_type), {}
    known_source = copy.copy(source)
    known_source.model_categories = {}  # they are tested above, so no group reads them again
    for group, group_totals in totals.items():
        member, key = members[group], keys[group]
        own = drift.detect_drift(
            member, member.get_baseline(), group_totals, known_source, thresholds
        )
        by_group[values[group]], pairs = own, zip(own.findings, own.reasons, strict=True)
        found += [(GroupFinding(*f, key), f"{column} {key!r}: {reason}") for f, reason in pairs]
    shares, features = (
        pd.concat({value: getattr(own, name) for value, own in by_group.items()}, names=[column])
        if by_group
        else pd.DataFrame(columns=["drifted"])
        for name in ("shares", "features")
    )
    row_counts = np.array([own.n_rows for own in by_group.values()])
    distances = np.reshape([own.distance for own in by_group.values()], (-1, 2))
    fitted, current = np.nansum(distances.T * row_counts, axis=1) / (row_counts.sum() or math.nan)
    return GroupedDrift(
        n_rows=n_rows,
        reasons=[reason for _, reason in found],
        shares=shares,
        features=features,
        distance=(float(fitted), float(current)),
        unseen_categories=unseen,
        findings=[finding for finding, _ in found],  # type: ignore[misc]
        partition_keys=sorted({key for own in by_group.values() for key in own.partition_keys}),
        by_group=by_group,
    )
