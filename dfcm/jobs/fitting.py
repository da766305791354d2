"""From an input to a model: open it, run the statistics pass, solve, and build the result."""

import functools
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dfcm.array_types import Array
from dfcm.diagnostics import fit_messages
from dfcm.diagnostics.baseline import Baseline
from dfcm.diagnostics.fit_checks import check_clusters, check_table_layout, collect_evidence
from dfcm.diagnostics.partition_variation import PartitionSizes
from dfcm.diagnostics.sketch import Sketch, create_sketch
from dfcm.engine.driver import FitDriver, Problem, ProblemPlanner
from dfcm.engine.scaling import choose_transform, infer_units, resolve_scale
from dfcm.engine.statistics_pass import run_statistics_pass
from dfcm.errors import InputError, SuspectClustersWarning, format_names
from dfcm.jobs import fit_dispatch
from dfcm.jobs.reading import create_pass_runner, guard_passes, open_for_refit
from dfcm.kernels.moments import Moments
from dfcm.model.fitted_model import FittedModel, create_display_clusters
from dfcm.model.parameters import FitParameters
from dfcm.model.preprocessing import Preprocessing
from dfcm.sources.opening import open_weighted_source
from dfcm.sources.regions import Chunks
from dfcm.sources.schema import Note
from dfcm.sources.source import RowSource
from dfcm.storage.checkpoint import Checkpoint
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location, compute_digest
from dfcm.variants import registry
from dfcm.variants.base import FCM
from dfcm.variants.multi_center import MultiCenter
from dfcm.variants.spatial import Neighborhood, Spatial

if TYPE_CHECKING:
    from dfcm.sources.labels import LabelInput

log = logging.getLogger("dfcm")


@dataclass(frozen=True, eq=False)
class FitRequest:
    """What to fit and how, validated. Creating one reads only the input's metadata."""

    source: RowSource
    weights: Any  # an array; None if there are none, or if they are a column of `source`
    cluster_counts: list[int]
    parameters: FitParameters  # as requested, which is what the model stores
    resolved_parameters: FitParameters  # with `init`, `scale` and `units` resolved for `source`
    initial_model: FittedModel | None
    cluster_names: tuple[str, ...] = ()
    known_labels: LabelInput | None = None
    finds_range: bool = False  # a sweep proposes its values of k; `cluster_counts` is then [2]

    @classmethod
    def from_data(
        cls,
        data: Any,
        sample_weight: Any,
        parameters: FitParameters,
        cluster_counts: list[int],
        initial_model: FittedModel | None,
        known_labels: Any = None,
    ) -> Self:
        if has_labels := known_labels is not None:
            from dfcm.sources.labels import LabelInput, keep_label_column  # imports pandas

            data = keep_label_column(data, known_labels)
        if initial_model is None:
            source, weights = open_weighted_source(data, sample_weight, None)
        else:
            source, weights = open_for_refit(initial_model, data, sample_weight)
        checked_counts = cluster_counts or [2, 3]  # a sweep that finds its range has several k
        fit_dispatch.require_supported_fit(parameters, source, checked_counts, has_labels)
        finds_range, cluster_counts = not cluster_counts, cluster_counts or [2]
        if finds_range and parameters.has_initial_centers:
            raise InputError(
                "init gives the centers of one k, but select tries several. Omit init."
            )
        parameters.check_size(cluster_counts, source.n_features)
        if isinstance(parameters.variant, Spatial):
            source.require_neighbors("variant='spatial'")
        source = source.with_preprocessing(
            Preprocessing.from_log_parameter(parameters.log, source.signature.get_feature_names(""))
        )
        resolved = parameters
        if not isinstance(parameters.init, str):
            resolved = replace(
                resolved, init=source.preprocessing.transform_centers(parameters.init)
            )
        keeps_scale = (
            _was_standardized(parameters, initial_model) and "scale" not in parameters.given
        )
        resolved = _resolve_units(resolved, source, keeps_scale)
        names = initial_model.cluster_names if initial_model else ()
        labels = LabelInput.from_argument(known_labels, source) if has_labels else None
        request = cls(source, weights, cluster_counts, parameters, resolved, initial_model, names)
        return replace(request, known_labels=labels, finds_range=finds_range)

    def get_job_identity(self) -> Record:
        """Everything that decides the result, under the keys that markers and checkpoints store."""
        parameters, source, counts = self.parameters, self.source, self.cluster_counts
        init = self.resolved_parameters.init
        job = {
            "m": parameters.m,
            "init": init if isinstance(init, str) else f"centres {compute_digest(init.tolist())}",
            "solver": parameters.solver,
            "stop": parameters.stop,
            "tol": parameters.tol,
            "max_iter": parameters.max_iter,
            "scale": parameters.scale,
            "missing": parameters.missing,
            "metric": parameters.metric,
            "variant": registry.to_stored(parameters.variant),
            "seed": parameters.random_state,
            "max_missing": parameters.max_missing,
            "n_clusters": counts[0] if len(counts) == 1 else counts,
            "log": parameters.log,
        }
        if _was_standardized(parameters, self.initial_model) and "scale" in parameters.given:
            job["overrides_scale"] = True
        if self.known_labels:
            job["known_labels"] = self.known_labels.identity
        if self.finds_range:
            job["n_clusters"] = "auto"
        identity = source.get_job_identity()
        if identity is None or self.weights is not None:  # the statistics pass compares the data
            return job | {"features": source.features or source.n_features}
        return job | identity


def _was_standardized(parameters: FitParameters, initial_model: FittedModel | None) -> bool:
    """True if scale="auto" would repeat a decision that standardized `initial_model`."""
    return parameters.scale == "auto" and getattr(initial_model, "scale", None) == "standard"


def _resolve_units(parameters: FitParameters, source: RowSource, is_forced: bool) -> FitParameters:
    """Tell the engine which features may differ in unit, and which indicate categories.

    `is_forced` makes scale="auto" standardize whatever the spreads.
    """
    categorical = source.signature.categories
    if categorical and parameters.scale == "row":
        raise InputError(
            f"scale='row' compares a row's values, and {format_names(categorical)} holds "
            "categories. Move it from columns= to keep=."
        )
    has_header = all(note.kind != "no header" for note in source.note_records)
    feature_units = infer_units(source.unit_groups or (), categorical, is_forced, has_header)
    has_several_units = len(set(feature_units.unit_groups.tolist()) - {-1}) > 1
    if parameters.scale == "auto" and (parameters.metric == "cosine" or not has_several_units):
        parameters = replace(parameters, scale="standard" if is_forced else None)
    return replace(parameters, units=feature_units if categorical or has_several_units else None)


class FitResult(NamedTuple):
    model: FittedModel
    sketch: Sketch | None
    source: RowSource


def fit_model(request: FitRequest, checkpoint: Any = None) -> FitResult:
    variant, labels = request.parameters.variant, None
    with guard_passes(request.source):
        if request.known_labels:
            labels = request.known_labels.find_classes(
                request.source, k := request.cluster_counts[0]
            )
            names = request.cluster_names or labels.create_cluster_names(k)
            request = replace(request, cluster_names=names)
        if isinstance(variant, MultiCenter):  # plain FCM is its fallback
            plain = replace(request.resolved_parameters, variant=FCM())
            request = replace(request, resolved_parameters=plain)
        fit = RunningFit.start(request, checkpoint)
        (problem,) = fit.driver.problems.values()
        notes = fit_dispatch.finish_problem(fit.driver, problem, variant, labels)
        return fit.build_result(problem, notes)


def open_checkpoint(request: FitRequest, path: Any) -> Checkpoint:
    directory, origin = Location.from_path(path), request.source.origin
    if origin is not None and origin.contains_location(directory):
        raise InputError(f"The checkpoint {directory} lies inside the input. Put it elsewhere.")
    return Checkpoint.open(directory, request.get_job_identity(), request.resolved_parameters.seed)


@dataclass(frozen=True, eq=False)
class RunningFit:
    """A request whose statistics pass is done, and whose solvers the `driver` runs."""

    request: FitRequest
    driver: FitDriver
    chunks: Chunks
    moments: Moments  # of the features, as they were when the scale was chosen
    partitions: PartitionSizes | None = None  # in place of the source's, for a subset of its rows

    @classmethod
    def start(
        cls, request: FitRequest, checkpoint_path: Any, plan_problems: ProblemPlanner = list
    ) -> Self:
        source, parameters, checkpoint = request.source, request.resolved_parameters, None
        if checkpoint_path is not None:
            checkpoint = open_checkpoint(request, checkpoint_path)
            parameters = replace(parameters, seed=checkpoint.seed)
            if checkpoint.version_1_job and parameters.scale == "auto":  # version 1 never scaled
                parameters = replace(parameters, scale=None)
                request = replace(request, resolved_parameters=parameters)

        source.log_summary()
        counts, pixel_moments = request.cluster_counts, None
        working_bytes = parameters.check_size(counts, source.n_features)
        if isinstance(variant := parameters.variant, Spatial):
            source, parameters, pixel_moments = _add_neighborhood_step(request, parameters, variant)
        runner, chunks = create_pass_runner(source, request.weights, working_bytes)
        runner.checkpoint = checkpoint
        runner.n_passes += pixel_moments is not None
        statistics = runner.load_or_compute_statistics(
            lambda blocks: run_statistics_pass(blocks, max(counts), parameters)
        )
        if statistics is None:
            raise InputError(f"Found 0 sample(s): {source.name} has no rows.")
        fit_messages.require_usable_rows(source, statistics, parameters)
        driver = FitDriver(runner, statistics, counts, parameters, plan_problems)
        moments = pixel_moments or statistics.moments
        return cls(replace(request, source=source), driver, chunks, moments)

    def build_result(
        self, problem: Problem, solver_notes: Sequence[str] = (), is_quiet: bool = False
    ) -> FitResult:
        """The model of a finished `problem`. Logs and warns about what the user has to know.

        With `is_quiet` the caller does that, and checks the table's layout, once for many models.
        """
        request, source, data = self.request, self.request.source, problem.data
        result, transform = problem.result, data.transform
        order = np.arange(problem.k) if request.known_labels else _order_clusters(problem)
        clusters = result.last.clusters
        clusters = replace(clusters, transform=transform, state=clusters.state[order])
        unpinned = np.flatnonzero(np.isin(order, result.unpinned)).tolist()
        history = [objective * transform.unit**2 for objective in result.history]
        used_count, resolved = problem.count_used_rows(), request.resolved_parameters

        sketch = create_sketch(data, clusters, source, self.chunks)
        displayed = create_display_clusters(clusters, source.preprocessing)
        if displayed is not clusters:
            points, point_transform = (
                sketch.sample.points[:, : displayed.d],
                displayed.transform.create_for_points(),
            )
            sketch = replace(
                sketch, sample=replace(sketch.sample, points=points, transform=point_transform)
            )
        findings = check_clusters(
            collect_evidence(data, displayed, sketch.sample, source, self.chunks)
        )
        if not findings and not is_quiet:
            findings = check_table_layout(source, self.moments, resolved, request.parameters.scale)
        caveats = fit_messages.list_caveats(problem, unpinned)
        coincidence_remedy = fit_messages.find_coincidence_remedy(problem)
        notes = fit_messages.explain_scaling(self.moments, resolved, source.unit_groups or [])
        notes += map(Note.from_text, solver_notes)
        initial_model, runner = request.initial_model, self.driver.runner
        model = FittedModel(
            parameters=replace(request.parameters, n_clusters=problem.k),
            signature=source.signature,
            preprocessing=source.preprocessing,
            weight_column=source.options.weight,
            scale=resolve_scale(self.moments, resolved),
            m=problem.m,
            m_reason=fit_messages.explain_m(problem, initial_model.m if initial_model else None),
            objective=history[-1],
            objective_history=history,
            n_iter=len(history) - 1,
            n_passes=runner.n_passes,
            converged=result.converged,
            n_rows=used_count,
            n_rows_skipped=int(data.statistics.counts[0]) - used_count,
            missing_values=fit_messages.count_missing_values(source, data.statistics),
            cluster_centers=source.preprocessing.inverse_transform_centers(
                transform.to_input(clusters.centers)
            ),
            cluster_extras=clusters.state[:, clusters.d :],
            transform=transform,
            notes=[*source.note_records, *notes],
            findings=[*findings, *caveats],
            unpinned=unpinned,
            approximate=data.is_approximate,
            has_coincident_centers=coincidence_remedy is not None,
            masses=result.last.center_weights[order],
            baseline=Baseline.from_sample(
                data,
                runner,
                clusters,
                source.n_features,
                used_count,
                source.schema.list_partitions() if self.partitions is None else self.partitions,
            ),
            moved=_measure_center_moves(problem) if initial_model else None,
            fitted_inputs=source.compute_input_digests(),
            cluster_names=request.cluster_names,
        )
        if is_quiet:
            return FitResult(model, sketch, source)
        if model.moved:
            distances = [float(f"{distance:.3g}") for distance in model.moved]
            log.warning(
                "The centers moved this far from the starting model's: %s.",
                format_names(distances, 20),
            )
        for note in notes:
            log.warning("%s", note)
        if data.parameters.m == "auto" and problem.m < 2 and not fit_messages.is_merged(problem):
            log.warning("Using m=%g. %s", problem.m, model.m_reason)
        for caveat in caveats:
            log.warning("%s", caveat)
        fit_messages.warn_about_solver(problem, coincidence_remedy)
        for finding in findings:
            warnings.warn(finding, SuspectClustersWarning, stacklevel=4)
        return FitResult(model, sketch, source)


def _add_neighborhood_step(
    request: FitRequest, parameters: FitParameters, variant: Spatial
) -> tuple[RowSource, FitParameters, Moments | None]:
    """Pixels are scaled before they are averaged, so scaling takes a pass of its own."""
    source, factors, moments = request.source, np.ones(request.source.n_features), None
    if parameters.scales_features:
        plain = replace(parameters, variant=FCM(), solver="sample")
        blocks = create_pass_runner(source, request.weights)[0].disable_cache().blocks
        statistics = run_statistics_pass(blocks, 1, plain)
        if statistics is not None and statistics.counts[2]:
            moments = statistics.moments
            transform = choose_transform(moments, *statistics.sample.merged[:2], plain)
            factors = transform.factor * transform.unit
    step = Neighborhood(variant.window, variant.alpha, tuple(factors.tolist()))
    init = (
        parameters.init
        if isinstance(parameters.init, str)
        else step.transform_centers(parameters.init)
    )
    source = source.with_preprocessing(replace(source.preprocessing, neighborhood=step))
    return source, replace(parameters, scale=None, units=None, init=init), moments


def _measure_center_moves(problem: Problem) -> list[float]:
    """Each center's distance from its initial one, in the units of `FuzzyCMeans.transform`."""
    transform = problem.data.transform
    initial = transform.to_working(np.asarray(problem.data.parameters.init))
    return list(map(float, problem.result.last.compute_step_lengths(initial) * transform.unit))


def _order_clusters(problem: Problem) -> Array:
    """Initial centers keep their order. Otherwise the centers are sorted lexicographically."""
    if problem.data.parameters.has_initial_centers:
        return np.arange(problem.k)
    centers = problem.result.last.clusters.centers
    keys = map(functools.cmp_to_key(_compare_rows), np.hstack([centers.round(6), centers]))
    return np.argsort(np.array(list(keys), object), kind="stable")


def _compare_rows(first: Array, second: Array) -> int:
    """By their first unequal column. `np.lexsort` would allocate kilobytes for each column."""
    column = (first != second).argmax()
    return int(np.sign(first[column] - second[column]))
