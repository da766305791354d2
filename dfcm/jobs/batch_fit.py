"""The resumable job behind `dfcm fit` and `dfcm select`: fit, score, report and commit."""

import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

import dfcm
from dfcm import diagnostics, report, selection
from dfcm.array_types import decode_rows, encode_rows
from dfcm.diagnostics import group_tables
from dfcm.diagnostics.sketch import Sketch
from dfcm.engine.sampling import Sample
from dfcm.estimator import FuzzyCMeans
from dfcm.grouped import GroupedFuzzyCMeans, load
from dfcm.jobs import image_batch
from dfcm.jobs.evaluation import measure_sketch_stability, summarize_model
from dfcm.jobs.fitting import FitRequest, fit_model
from dfcm.jobs.prediction import create_scorer
from dfcm.jobs.reading import open_for_model
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel, serialize_grouped_model
from dfcm.model.serialization import serialize_model
from dfcm.outputs import csv_writer
from dfcm.outputs.commit import OutputTransaction
from dfcm.outputs.registry import get_default_format, plan_row_outputs
from dfcm.outputs.schemas import SketchMetadata, StagedFit, SweepChoice, is_valid_summary
from dfcm.outputs.staging import stage_results
from dfcm.scoring.executor import ScoredBatch
from dfcm.scoring.scorer import OutputOptions
from dfcm.selection import Selection
from dfcm.sources.grid.image_collection import ImageCollection
from dfcm.storage.checkpoint import decode_arrays, encode_arrays
from dfcm.storage.checksums import Manifest, ManifestWriter, find_damaged_files
from dfcm.storage.job_record import Record, read_record, write_record
from dfcm.storage.location import Location

log = logging.getLogger("dfcm")

MODEL, REPORT, INDICES = "model.json", "report.html", "indices.csv"
CLUSTERS, EXEMPLARS = "clusters.csv", "exemplars.csv"
_STAGED_FIT, _SKETCH = "fitted.json", "sketch.npz"  # staged, but never committed


@dataclass(frozen=True)
class BatchFit:
    """`request` is the `estimator`'s. A sweep selects among its values of k."""

    estimator: FuzzyCMeans
    request: FitRequest
    output_directory: Location
    is_sweep: bool
    options: OutputOptions
    format_name: str | None  # of the per-row results
    with_stability: bool

    @cached_property
    def row_outputs(self) -> dict[str, str | None]:
        """The files that the scoring pass writes, each with its field if it holds only one."""
        if isinstance(self.request.source, ImageCollection):
            return dict.fromkeys(image_batch.plan_entries(self.options, self.format_name))
        return plan_row_outputs(
            self.request.source, self.format_name, self.options.top, self.options.include
        )

    @property
    def entry_names(self) -> list[str]:
        indices = [INDICES] if self.is_sweep else []
        return [*self.row_outputs, CLUSTERS, EXEMPLARS, REPORT, *indices, MODEL]

    def run(self, overwrite: bool, connection: AbstractContextManager[None]) -> Record:
        """Returns the summary. `connection` is entered only if there is something to compute."""
        source, directory = (
            self.options.add_smoothing_halo(self.request.source),
            self.output_directory,
        )
        job = self.request.get_job_identity() | self.options.get_job_identity()
        if self.format_name not in (None, get_default_format(source)):
            job["format"] = self.format_name
        if self.with_stability:
            job["stability"] = True
        if self.request.cluster_names:
            job["cluster_names"] = self.request.cluster_names
        output = OutputTransaction.from_directory(directory, self.entry_names, job)
        with output.acquire(source, overwrite):
            if output.completed_marker:
                log.info("This job has already finished; there is nothing to do.")
                summary = output.completed_marker.summary
            else:
                with connection:
                    staged = _load_staged_fit(output) or _restage_committed_fit(output)
                    files, summary = self._stage_outputs(output, staged or self._stage_fit(output))
                output.commit(files, summary)
        present = [name for name in self.entry_names if (directory / name).exists()]
        paths = {name.partition(".")[0]: repr(directory / name) for name in present}
        return summary | {"already_done": bool(output.completed_marker), "outputs": paths}

    def _stage_fit(self, output: OutputTransaction) -> StagedFit:
        """Fit, and stage the model and the sketch, so that a rerun need not fit again."""
        estimator, files, sweep = (
            self.estimator,
            ManifestWriter(output.workspace.staging_directory),
            None,
        )
        estimator.set_params(checkpoint=output.workspace.checkpoint_directory)
        if isinstance(estimator, GroupedFuzzyCMeans):
            grouped = estimator.fit_request(self.request).model_
            files.write_file(MODEL, serialize_grouped_model(grouped))
            summary = {"input": self.request.source.name} | group_tables.summarize_groups(grouped)
            return _record_staged_fit(files, summary, None)
        if self.is_sweep:
            sweep = selection.run_sweep(estimator, self.request)
        else:
            estimator.set_result(fit_model(self.request, estimator.checkpoint))
        model, sketch = estimator.model_, estimator.sketch_
        assert sketch is not None  # only partial_fit and load leave none
        if self.with_stability:
            model = replace(
                model, stability=measure_sketch_stability(model, sketch.sample).tolist()
            )
        files.write_file(MODEL, serialize_model(model))
        files.write_file(_SKETCH, _encode_sketch(sketch))
        summary, choice = {"input": self.request.source.name} | summarize_model(model), None
        if sweep:
            files.write_file(INDICES, sweep.table.to_csv(index=False).encode())
            choice = SweepChoice(
                runners_up=sweep.runners_up, stands_out=sweep.stands_out, near_ties=sweep.near_ties
            )
            summary |= msgspec.to_builtins(choice) | {
                "indices": sweep.table.to_dict("records"),
                "verdict": sweep.verdict,
            }
        return _record_staged_fit(files, summary, choice)

    def _stage_outputs(
        self, output: OutputTransaction, staged: StagedFit
    ) -> tuple[Manifest, Record]:
        """Score the input, and stage the per-row results, the two tables and the report."""
        directory, fitted_source = output.workspace.staging_directory, self.request.source
        estimator = load(directory / MODEL)
        model = estimator.model_
        source = self.options.add_smoothing_halo(open_for_model(model, fitted_source))
        scorer = create_scorer(model, source, self.options)
        if isinstance(source, ImageCollection):
            row_files, profile = image_batch.score_images(source, scorer, output=output)
        else:
            profiler = diagnostics.ClusterProfiler.from_source(source, scorer)
            record = {"job": output.job, "model": staged.files[MODEL], "by": dfcm.__version__}
            row_files, profile = stage_results(
                source, scorer, _ProfileAccumulator(profiler), directory, self.row_outputs, record
            )
        if source is not fitted_source:
            fitted_source.require_unchanged()

        files = ManifestWriter(directory)
        if isinstance(model, GroupedModel):
            clusters, exemplars = group_tables.build_group_tables(profile, model)
            counts = group_tables.summarize_groups(model, profile)
        else:
            clusters = diagnostics.build_cluster_table(profile, model)
            exemplars = diagnostics.build_exemplar_table(profile)
            counts = summarize_label_counts(profile.counts.tolist())
        _write_frame(files, CLUSTERS, clusters.reset_index())
        _write_frame(files, EXEMPLARS, exemplars)
        if REPORT not in staged.files:
            if _SKETCH in staged.files:
                estimator.sketch_ = _decode_sketch((directory / _SKETCH).read() or b"", model)
            files.write_file(REPORT, _render_report(estimator, staged, profile).encode())
        fit_files = {name: checksum for name, checksum in staged.files.items() if name != _SKETCH}
        return row_files | fit_files | files.manifest, staged.summary | counts


def _record_staged_fit(
    files: ManifestWriter, summary: Record, choice: SweepChoice | None
) -> StagedFit:
    staged = StagedFit(summary=summary, choice=choice, files=files.manifest)
    write_record(files.directory / _STAGED_FIT, staged, durable=False)
    return staged


def _load_staged_fit(output: OutputTransaction) -> StagedFit | None:
    staged = read_record(output.workspace.staging_directory / _STAGED_FIT, StagedFit)
    if staged is None or not is_valid_summary(staged.summary):
        return None
    is_sweep = INDICES in output.entries
    expected_names = {MODEL, _SKETCH, INDICES} if is_sweep else {MODEL, _SKETCH}
    if "group_by" in staged.summary:
        expected_names = {MODEL}
    has_sweep_fields = staged.choice is not None and "indices" in staged.summary
    is_complete = staged.files.keys() == expected_names and has_sweep_fields == is_sweep
    return (
        staged
        if is_complete and not find_damaged_files(output.workspace.staging_directory, staged.files)
        else None
    )


def _restage_committed_fit(output: OutputTransaction) -> StagedFit | None:
    """If only the per-row results of this job's output are damaged, reuse its fit."""
    marker, names = (
        output.damaged_marker,
        [n for n in (MODEL, REPORT, INDICES) if n in output.entries],
    )
    if marker is None or not marker.files.keys() >= set(names):
        return None
    if find_damaged_files(output.directory, {name: marker.files[name] for name in names}):
        return None
    files = ManifestWriter(output.workspace.staging_directory)
    for name in names:
        files.write_file(name, (output.directory / name).read())
    return StagedFit(summary=marker.summary, choice=None, files=files.manifest)


@dataclass(frozen=True, repr=False)
class _ProfileAccumulator:
    """Accumulates the clusters' profile while the per-row results are written."""

    profiler: diagnostics.ClusterProfiler
    needs_input = True
    stored_name = "_Profiles"

    def summarize_batch(self, batch: ScoredBatch) -> diagnostics.ClusterProfile:
        return self.profiler(batch.results, batch.passthrough, batch.rows, batch.region)

    def encode(self, profile: diagnostics.ClusterProfile) -> bytes:
        return profile.to_bytes()

    def decode(self, content: bytes) -> diagnostics.ClusterProfile:
        return diagnostics.ClusterProfile.from_bytes(content)


def _write_frame(files: ManifestWriter, name: str, frame: pd.DataFrame) -> None:
    columns = [csv_writer.to_arrow_column(column) for _, column in frame.items()]
    with files.create_file(name) as stream:
        csv_writer.write_table(pa.table(columns, list(map(str, frame.columns))), stream)


def _encode_sketch(sketch: Sketch) -> bytes:
    shape, dims = tuple(map(int, sketch.shape)), tuple(map(str, sketch.dims))
    metadata = SketchMetadata(source_name=sketch.input_name, shape=shape, dims=dims)
    arrays = encode_rows("points", sketch.sample.points) | {
        "weights": sketch.sample.weights,
        "others": np.array(msgspec.json.encode(metadata).decode()),
    }
    if sketch.label_map is not None:
        arrays["label_map"] = sketch.label_map
    return encode_arrays(arrays)


def _decode_sketch(content: bytes, model: FittedModel) -> Sketch:
    """`content` has been checked against its checksum in `fitted.json`."""
    arrays = decode_arrays(content) or {}
    metadata = msgspec.json.decode(str(arrays["others"]), type=SketchMetadata)
    transform = model.display_clusters.transform.create_for_points()
    sample = Sample(decode_rows("points", arrays), arrays["weights"], transform)
    return Sketch(
        sample, metadata.source_name, metadata.shape, metadata.dims, arrays.get("label_map")
    )


def _render_report(
    estimator: FuzzyCMeans, staged: StagedFit, profile: diagnostics.ClusterProfile
) -> str:
    sweep = None
    if choice := staged.choice:
        table = pd.DataFrame(staged.summary["indices"])
        table = table.set_axis(table["k"].rename("n_clusters"))
        sweep = Selection(table, estimator, choice.runners_up, choice.stands_out, choice.near_ties)
    try:
        return report.render(estimator, sweep, profile=profile)
    except Exception as error:  # a failed report must not lose the model
        log.warning("The report could not be drawn: %s", error)
        return "<!doctype html><title>dfcm</title><p>The report could not be drawn."


def summarize_label_counts(counts: list[int]) -> Record:
    """`counts` are the rows of each label, −1 first."""
    return {"cluster_sizes": counts[1:], "n_rows_unlabelled": counts[0]}
