"""Evaluate a fitted model: its summary, and its objective, validity, drift and stability."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dfcm.array_types import Array
from dfcm.dataflow.thread_executor import limit_blas_threads
from dfcm.diagnostics import units
from dfcm.diagnostics.drift import Drift, Thresholds, detect_drift, resolve_thresholds
from dfcm.diagnostics.stability import compute_bootstrap_stability
from dfcm.engine.convergence import EvaluationRequest
from dfcm.engine.passes import PassRunner
from dfcm.engine.sampling import Sample, create_sample
from dfcm.engine.statistics_pass import run_statistics_pass
from dfcm.engine.validity import compute_validity_indices
from dfcm.errors import InputError, require_number
from dfcm.jobs.fit_dispatch import reject_options
from dfcm.jobs.reading import create_pass_runner, guard_passes, open_for_model
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.model.parameters import FitParameters
from dfcm.sources.opening import open_weighted_source


def summarize_model(model: FittedModel) -> dict[str, Any]:
    """The facts that the command line shows, under their `--json` keys."""
    optional = {
        "moved": model.moved,
        "stability": model.stability,
        "cluster_names": list(model.cluster_names),
    }
    center_texts = units.format_centers(model).items()
    return {
        "n_rows": model.n_rows,
        "n_rows_skipped": model.n_rows_skipped,
        "missing_values": model.missing_values,
        "n_features": model.n_features,
        "features": model.features,
        "m": model.m,
        "m_reason": model.m_reason,
        "objective": model.objective,
        "n_iter": model.n_iter,
        "n_passes": model.n_passes,
        "converged": model.converged,
        "scale": model.scale,
        "findings": model.findings,
        "unpinned": model.unpinned,
        "approximate": model.approximate,
        **{key: values for key, values in optional.items() if values},
        "centres_in_words": {(model.features or [])[f]: texts for f, texts in center_texts},
        "n_clusters": model.k,
        "cluster_centers": model.cluster_centers.tolist(),
    }


def compute_objective(model: FittedModel, data: Any, sample_weight: Any) -> float:
    with _open_passes(model, data, sample_weight) as runner:
        sums = runner.disable_cache().evaluate_requests([EvaluationRequest(model.clusters)])[0].sums
    return sums.objective * model.transform.unit**2


def compute_validity(model: FittedModel, data: Any, sample_weight: Any) -> dict[str, float]:
    with _open_passes(model, data, sample_weight) as runner:
        return compute_validity_indices(runner, [model.clusters])[0]


def measure_drift(
    model: FittedModel | GroupedModel, data: Any, thresholds: Thresholds | None = None
) -> Drift:
    thresholds = resolve_thresholds(thresholds)
    if isinstance(model, GroupedModel):
        from dfcm.jobs.grouped_drift import measure_group_drift

        if model.signature.row_filters.combine == "samples":
            raise InputError("drift cannot be used with group_by='input'. Use one of models_.")
        return measure_group_drift(model, data, thresholds)
    scaler, source = model.get_baseline().scaler, open_for_model(model, data)
    with guard_passes(source):  # missing values are counted, even under missing="error"
        totals = scaler.run_totals_pass(
            model.clusters, create_pass_runner(source, None)[0].disable_cache().blocks
        )
    if totals is None:
        raise InputError("The data has no rows.")
    return detect_drift(model, model.get_baseline(), totals, source, thresholds)


def measure_stability(model: FittedModel, data: Any, refit_count: int, sample_weight: Any) -> Array:
    require_number("n", refit_count, 1, integer=True)
    reject_options(model.parameters.variant, False, {"stability": True})
    parameters = _create_refit_parameters(model)
    with _open_passes(model, data, sample_weight) as runner:
        statistics = run_statistics_pass(runner.disable_cache().blocks, model.k, parameters)
        sample = (
            create_sample(*statistics.sample.merged[:2], model.transform)[0] if statistics else None
        )
        if sample is None or len(sample) < model.k:
            raise InputError(f"The data has fewer than {model.k} usable rows. Give more.")
        return compute_bootstrap_stability(sample, model.clusters, parameters, refit_count)


def measure_sketch_stability(model: FittedModel, sample: Sample, refit_count: int = 20) -> Array:
    """From the `sample` of the fit's sketch, without reading the input."""
    with limit_blas_threads():
        return compute_bootstrap_stability(
            sample, model.display_clusters, _create_refit_parameters(model), refit_count
        )


def _create_refit_parameters(model: FittedModel) -> FitParameters:
    return replace(model.parameters, init="auto", m=model.m, solver="sample")


@contextlib.contextmanager
def _open_passes(model: FittedModel, data: Any, sample_weight: Any) -> Iterator[PassRunner]:
    source, weights = open_weighted_source(data, sample_weight, model.signature)
    source, refuses_missing = (
        source.with_preprocessing(model.preprocessing),
        model.parameters.missing == "error",
    )
    with guard_passes(source):
        yield create_pass_runner(source, weights, refuses_missing=refuses_missing)[0]
