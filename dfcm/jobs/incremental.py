"""`partial_fit`: solve on new rows only. The earlier rows act as a fixed mass at each center."""

import logging
import warnings
from dataclasses import replace
from typing import Any, cast

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dfcm.array_types import Array
from dfcm.diagnostics.baseline import DriftTotals
from dfcm.engine import solvers
from dfcm.engine.accelerators import create_accelerator
from dfcm.engine.convergence import EvaluationRequest, StoppingCriteria
from dfcm.engine.passes import PassRunner
from dfcm.engine.sampling import Sample
from dfcm.errors import InputError
from dfcm.jobs.fit_dispatch import reject_options
from dfcm.jobs.reading import create_pass_runner, guard_passes, open_for_refit
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import get_float_dtype
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.model.fitted_model import FittedModel
from dfcm.sources.source import RowSource
from dfcm.variants.base import FCM

log = logging.getLogger("dfcm")


def require_updatable(variant: FCM) -> None:
    reject_options(variant, False, {"partial_fit": True})
    is_weighted_mean = (
        type(variant).update_state is FCM.update_state
        and variant.accumulate_sums is stages.accumulate_sums
    )
    if not is_weighted_mean or variant.has_auxiliary_feature:
        raise InputError(
            f"partial_fit cannot update a {variant.name!r} model, whose clusters are more than "
            "means of rows. Fit all of the rows again, starting from init=model."
        )


def update_model(
    model: FittedModel, data: Any, sample_weight: Any
) -> tuple[FittedModel, RowSource]:
    require_updatable(cast(FCM, model.clusters.variant))
    if model.masses is None:
        raise InputError(
            "This model was saved in format version 1, without its clusters' masses. Fit it again "
            "with FuzzyCMeans(init=model).fit(X), and partial_fit can continue from there."
        )
    source, weights = open_for_refit(model, data, sample_weight)
    source, initial, masses = (
        source.with_preprocessing(model.preprocessing),
        model.clusters,
        model.masses,
    )
    input_digests = source.compute_input_digests()
    if _is_already_fitted(model, source, input_digests):
        log.warning(
            "The model has already counted %s, so partial_fit changed nothing.", source.name
        )
        return model, source
    tol, max_iter, transform = model.parameters.tol, model.parameters.max_iter, model.transform
    with guard_passes(source):
        refuses_missing = model.parameters.missing == "error"
        runner = create_pass_runner(source, weights, refuses_missing=refuses_missing)[0]
        criteria = StoppingCriteria(
            tol, max_iter, precision=tol**0.5, min_evaluations_if_stalled=30
        )
        points = initial.centers.astype(get_float_dtype(source.dtype))
        sample = Sample(points, np.ones(model.k), transform.create_for_points())
        solver = solvers.iterate_accelerated(initial, criteria, sample, create_accelerator(initial))
        result = solvers.run_solver(
            solver, lambda now, _: _sum_all_rows(runner, now, initial, masses)
        )
        clusters, baseline = result.last.clusters, model.get_baseline()
        totals = baseline.scaler.run_totals_pass(clusters, runner.blocks)
    assert totals is not None  # a pass over no rows has raised InputError
    if not result.converged and tol:
        message = f"partial_fit stopped at max_iter={max_iter} before it converged."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    history = [model.objective + objective * transform.unit**2 for objective in result.history]
    updated = replace(
        model,
        cluster_centers=model.preprocessing.inverse_transform_centers(
            transform.to_input(clusters.centers)
        ),
        masses=result.last.center_weights,
        baseline=replace(baseline, totals=baseline.totals + totals),
        moved=(result.last.compute_step_lengths(initial.state) * transform.unit).tolist(),
        stability=None,
        objective=history[-1],
        objective_history=history,
        n_iter=len(history) - 1,
        n_passes=runner.n_passes + 1,
        converged=result.converged,
        n_rows=model.n_rows + round(totals.n_used),
        n_rows_skipped=model.n_rows_skipped + round(totals.n_rows - totals.n_used),
        missing_values=_add_missing_counts(model, totals),
        fitted_inputs=model.fitted_inputs + input_digests,
    )
    return updated, source


def _is_already_fitted(model: FittedModel, source: RowSource, input_digests: list[str]) -> bool:
    """True if the model has counted all of the input. Part of it is an error."""
    repeat_count = len(set(input_digests).intersection(model.fitted_inputs))
    if 0 < repeat_count < len(input_digests):
        raise InputError(
            f"The model has already counted {repeat_count:,} of the {len(input_digests):,} files "
            f"of {source.name}. Give partial_fit only the new files, or select them with where=; "
            "or fit all of them again with init=model."
        )
    return repeat_count > 0


def _sum_all_rows(runner: PassRunner, clusters: Clusters, initial: Clusters, masses: Array) -> Sums:
    """The new rows' sums plus the earlier rows', whose cost counts from its value at `initial`."""
    cost = float((masses * (clusters.centers - initial.centers) ** 2).sum())
    earlier_sums = Sums(np.hstack([masses * initial.centers, masses]), cost, cost, 0)
    return runner.evaluate_requests([EvaluationRequest(clusters)])[0].sums + earlier_sums


def _add_missing_counts(model: FittedModel, totals: DriftTotals) -> dict[str, int]:
    counts = dict(model.missing_values)
    for name, count in zip(
        model.signature.get_feature_names(), totals.columns.missing_counts[:-1], strict=False
    ):
        if count:
            counts[name] = counts.get(name, 0) + int(count)
    return dict(sorted(counts.items(), key=lambda entry: -entry[1]))
