"""From a table with a group column to one model for each group."""

import copy
import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sklearn.exceptions import ConvergenceWarning

from dfcm.diagnostics import fit_messages
from dfcm.diagnostics.fit_checks import check_table_layout
from dfcm.diagnostics.sketch import Sketch
from dfcm.engine.grouped_driver import GroupedDriver, pool_statistics
from dfcm.errors import (
    CoincidentCentresWarning,
    InputError,
    SuspectClustersWarning,
    format_count,
    format_names,
)
from dfcm.jobs.fitting import FitRequest, FitResult, RunningFit, open_checkpoint
from dfcm.jobs.reading import guard_passes
from dfcm.model.grouped_model import GroupedModel
from dfcm.sources.source import RowSource
from dfcm.sources.table.grouping import GroupedSource, parse_group_values
from dfcm.sources.weights import plan_weighted_layout
from dfcm.storage.job_record import Record
from dfcm.storage.location import compute_digest
from dfcm.variants import MultiCenter

log = logging.getLogger("dfcm")


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedRequest(FitRequest):
    """The request of every group, except for those that continue from their own earlier model."""

    refits: Mapping[str, FitRequest]

    def __post_init__(self) -> None:
        if isinstance(self.parameters.variant, MultiCenter):
            raise InputError(
                "variant='multi-center' cannot be used with group_by. Drop one of them."
            )

    def get_job_identity(self) -> Record:
        identity = super().get_job_identity() | {"group_by": self.source.options.group_by}
        starts = [
            (key, r.initial_model.compute_digest())
            for key, r in self.refits.items()
            if r.initial_model
        ]
        return identity | {"init": f"groups {compute_digest(starts)}"} if starts else identity


class GroupedResult(NamedTuple):
    model: GroupedModel
    sketches: Mapping[str, Sketch | None]
    source: RowSource


def fit_groups(request: GroupedRequest, checkpoint_path: Any) -> GroupedResult:
    if request.source.input_names:
        from dfcm.jobs.image_groups import fit_each_image

        model = fit_each_image(request, request.refits, checkpoint_path)
        result = GroupedResult(model, {}, request.source)
    else:
        result = _fit_table_groups(request, GroupedSource(request.source), checkpoint_path)
    _warn_about_groups(result.model)
    return result


def _fit_table_groups(
    request: GroupedRequest, source: GroupedSource, checkpoint_path: Any
) -> GroupedResult:
    parameters, value_type = request.resolved_parameters, source.value_type
    checkpoint = None if checkpoint_path is None else open_checkpoint(request, checkpoint_path)
    seed = checkpoint.seed if checkpoint else parameters.seed
    source.log_summary()
    with guard_passes(source):
        sizes = _list_groups(source, refuses_missing=parameters.missing == "error")
        keys, requests = list(sizes), [request.refits.get(key, request) for key in sizes]
        if request.weights is not None and not source.is_sized:
            source.count_rows()
        blocks = plan_weighted_layout(
            source.with_groups(keys, (), value_type), request.weights
        ).blocks
        partitions = [
            ({key: value for key, value in partition.items() if key != source.column}, size)
            for partition, size in source.schema.list_partitions()
        ]
        run_sizes = [size for _, size in partitions] if partitions and partitions[0][0] else []
        working_bytes = parameters.check_size(request.cluster_counts, source.n_features)
        driver = GroupedDriver(blocks, list(sizes.values()), run_sizes, working_bytes)
        driver.runner.checkpoint = checkpoint
        own_parameters = [replace(own.resolved_parameters, seed=seed) for own in requests]
        statistics = driver.run_statistics_pass(own_parameters)
        pooled = pool_statistics(statistics)
        fit_messages.require_usable_rows(source, pooled, parameters)
        driver.runner.record_statistics(pooled, parameters.variant.sums_version)
        fit_drivers, reasons = driver.start_groups(statistics, own_parameters)
        unfitted = {keys[group]: reason for group, reason in reasons.items()}
        if not fit_drivers:
            key, reason = next(iter(unfitted.items()))
            raise InputError(f"No group of {source.column!r} can be fitted. {key!r}: {reason}")
        driver.finish_groups(fit_drivers)

        group_source = copy.copy(source)
        group_source.shape = (math.nan,)  # a group's rows are neither all rows nor consecutive

        def build_result(group: int) -> FitResult:
            own = replace(requests[group], source=group_source, cluster_names=request.cluster_names)
            problem, runs = driver.detach_problem(group, fit_drivers[group])
            chunks, moments = (group_source.shape,), statistics[group].moments
            fit = RunningFit(
                own, fit_drivers[group], chunks, moments, [partitions[i] for i in runs]
            )
            return fit.build_result(problem, is_quiet=True)

        built = driver.map_groups("checking the groups", build_result, fit_drivers)
    results = {keys[group]: result for group, result in built.items()}
    models = {key: result.model for key, result in results.items()}
    requested: Any = {"m": request.parameters.m, "scale": request.parameters.scale}
    unmodeled = 1 - sum(sizes[key] for key in models) / sum(source.group_sizes.values())
    model = GroupedModel(source.column, value_type, models, unfitted, requested, unmodeled)
    for finding in check_table_layout(source, pooled.moments, parameters, request.parameters.scale):
        warnings.warn(finding, SuspectClustersWarning, stacklevel=5)
    return GroupedResult(model, {key: result.sketch for key, result in results.items()}, source)


def _list_groups(source: GroupedSource, refuses_missing: bool) -> dict[str, int]:
    """Each group's row count, in ascending order of their values."""
    sizes = dict(source.group_sizes)
    ungrouped_count = sizes.pop("", 0)
    if not sizes:
        raise InputError(f"group_by={source.column!r} has no values in {source.name}.")
    if ungrouped_count:
        message = f"{source.column!r} is missing in {format_count(ungrouped_count, 'row')}"
        if refuses_missing:
            raise InputError(f"{message}, and missing='error'. Use missing='skip'.")
        log.warning("%s. They are in no group, and get label -1.", message)
    try:
        values = parse_group_values([*sizes], source.value_type)
    except ValueError as error:  # such as a time of day
        raise InputError(
            f"group_by={source.column!r} must hold text, numbers, booleans or dates without a "
            f"time of day ({error}). Convert it to one of those."
        ) from None
    return dict(item for _, item in sorted(zip(values, sizes.items(), strict=True)))


def _warn_about_groups(model: GroupedModel) -> None:
    """One message of each kind for all groups."""

    def summarize(reasons: Mapping[str, str]) -> str:
        key, reason = next(iter(reasons.items()))
        names = (
            f"{format_count(len(reasons), 'group')} of {model.column!r} ({format_names(reasons)})"
        )
        return f"{names}. {f'In {key!r}: ' if len(reasons) > 1 else ''}{reason}"

    if model.unfitted:
        log.warning("There is no model, so label -1, for %s", summarize(model.unfitted))
    models = model.models.items()
    if scaled := {key: str(n) for key, m in models for n in m.notes if n.kind == "scaled"}:
        log.warning("Scaling was chosen for %s", summarize(scaled))
    reasons_by_category = {
        ConvergenceWarning: {
            key: "It stopped at max_iter. Raise that." for key, m in models if not m.converged
        },
        CoincidentCentresWarning: {
            key: "Centers coincide. Lower m." for key, m in models if m.has_coincident_centers
        },
        SuspectClustersWarning: {key: m.findings[0] for key, m in models if m.findings},
    }
    for category, reasons in reasons_by_category.items():
        if reasons:
            warnings.warn(f"Check {summarize(reasons)}", category, stacklevel=5)
