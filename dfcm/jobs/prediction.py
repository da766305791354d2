"""Per-row results of a fitted model: as arrays, in the input's container, or written out."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from dfcm.diagnostics.drift import (
    Drift,
    DriftAccumulator,
    Thresholds,
    detect_drift,
    resolve_thresholds,
)
from dfcm.jobs import image_batch
from dfcm.jobs.evaluation import measure_drift
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.outputs import commit
from dfcm.outputs.image_formats import get_directory_name
from dfcm.outputs.registry import find_output_format
from dfcm.scoring.containers import assign_results
from dfcm.scoring.executor import score_arrays
from dfcm.scoring.fast_path import FastPathScorer
from dfcm.scoring.grouped_scorer import GroupedScorer
from dfcm.scoring.scorer import OutputOptions, RowScorer
from dfcm.sources.grid.image_collection import ImageCollection
from dfcm.sources.source import RowSource
from dfcm.storage.location import Location


def create_scorer(
    model: FittedModel | GroupedModel, source: RowSource, options: OutputOptions | None = None
) -> RowScorer:
    """The scorer of the label and every membership output, for `source` as `options` reads it."""
    if isinstance(model, GroupedModel):
        return GroupedScorer.from_scorer(
            create_scorer(model.first, source, options), model.clusters
        )
    options = options or OutputOptions()
    scorer = _create_field_scorer(
        model, source.dtype, "label", *model.clusters.variant.output_names
    )
    top = options.top and min(int(options.top), model.k)
    return replace(
        scorer,
        top=top,
        field=options.field,
        halo=int(options.smooth or 0) // 2,
        include=tuple(options.include or ()),
        min_membership=float(options.min_membership or 0),
        cluster_names=model.cluster_names,
    )


def create_fast_path(model: FittedModel) -> FastPathScorer:
    return FastPathScorer(
        model.signature, model.preprocessing, functools.partial(_create_field_scorer, model)
    )


def _create_field_scorer(
    model: FittedModel | GroupedModel, dtype: np.dtype, *field_names: str
) -> RowScorer:
    if isinstance(model, GroupedModel):
        return GroupedScorer.from_scorer(
            _create_field_scorer(model.first, dtype, *field_names), model.clusters
        )
    return RowScorer(
        model.clusters,
        field_names,
        dtype,
        refuses_missing=model.parameters.missing == "error",
        feature_names=model.features,
    )


def predict_field(model: FittedModel | GroupedModel, source: RowSource, field_name: str) -> Any:
    """Each row's "label", "membership" or "distance", as a numpy or dask array."""
    scorer = _create_field_scorer(model, source.dtype, field_name)
    if isinstance(source, ImageCollection):
        results = image_batch.map_images(score_arrays, source, scorer)
        return {name: arrays[field_name] for name, arrays in results.items()}
    return score_arrays(source, scorer)[field_name]


def predict_container(model: FittedModel, source: RowSource, options: OutputOptions) -> Any:
    """The labels and memberships in the container type of `source`."""
    source, scorer = options.add_smoothing_halo(source), create_scorer(model, source, options)
    if isinstance(source, ImageCollection):
        return image_batch.map_images(assign_results, source, scorer)
    return assign_results(source, scorer)


def list_outputs(source: RowSource, target: Location, field: str | None) -> dict[str, str]:
    """The paths that `write_predictions` wrote, by what they hold."""
    output_format, name = find_output_format(target.name), get_directory_name(field)
    if output_format is None and source.signature.row_filters.combine == "samples":
        entries = name, image_batch.CLUSTERS_BY_INPUT
        return {entry.partition(".")[0]: repr(target / entry) for entry in entries}
    return {name if output_format and output_format.has_one_field else "memberships": repr(target)}


def write_predictions(
    model: FittedModel,
    source: RowSource,
    target: Location,
    options: OutputOptions,
    overwrite: bool,
    checks_drift: bool = False,
    thresholds: Thresholds | None = None,
) -> tuple[list[int] | None, Drift | None]:
    """Returns each label's row count, −1 first, or None if `target` was complete; and the drift."""
    thresholds = resolve_thresholds(thresholds)
    accumulator = (
        DriftAccumulator(model.get_baseline().scaler, model.clusters)
        if checks_drift and isinstance(model, FittedModel)  # groups take a pass of their own
        else None
    )
    source = image_batch.reopen_for_target(model, source, target)
    scorer = create_scorer(model, source, options)
    job = options.get_job_identity() | {"model": model.compute_digest(), "top": scorer.top}
    job |= source.get_job_identity() or {}
    if model.cluster_names:
        job["cluster_names"] = model.cluster_names
    if isinstance(images := options.add_smoothing_halo(source), ImageCollection):
        drift = measure_drift(model, source, thresholds) if checks_drift else None
        return image_batch.write_images(images, scorer, target, job, options, overwrite), drift
    counts, totals = commit.write_results(
        options.add_smoothing_halo(source),
        scorer,
        target,
        job,
        overwrite,
        accumulator,
        options.partition_by,
    )
    if not checks_drift or (counts and not sum(counts)):  # no rows cannot drift
        if counts:
            source.warn_unseen_categories()
        return counts, None
    if counts and totals and totals.n_rows == sum(counts):
        return counts, detect_drift(model, model.get_baseline(), totals, source, thresholds)
    return counts, measure_drift(model, source, thresholds)
