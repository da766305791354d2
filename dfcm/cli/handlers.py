"""What each command does: from its options to library calls, and back to a summary."""

import contextlib
import json
import logging
import math
import re
import time
from dataclasses import asdict, fields, replace
from typing import Any

from dask.system import CPU_COUNT

from dfcm import selection
from dfcm.cli import connection
from dfcm.cli.options import ExecutionFlags, FitFlags, ReadFlags, WriteFlags
from dfcm.cli.session import Summary
from dfcm.dataflow import memory
from dfcm.dataflow.blocks import fits_in_cache
from dfcm.diagnostics.group_tables import summarize_groups
from dfcm.engine.statistics_pass import choose_large_sample_size, choose_sample_size
from dfcm.errors import InputError, format_names
from dfcm.estimator import FuzzyCMeans
from dfcm.grouped import GroupedFuzzyCMeans, load
from dfcm.jobs import batch_fit, evaluation, fit_dispatch, prediction
from dfcm.jobs.reading import open_for_model
from dfcm.kernels.affine_transform import get_float_dtype
from dfcm.model.fitted_model import parse_cluster_names
from dfcm.model.grouped_model import GroupedModel, load_any_model
from dfcm.scoring.scorer import OutputOptions
from dfcm.sources.opening import UnopenedInput, open_source
from dfcm.sources.options import ReadOptions
from dfcm.sources.partition_filter import NoPartitionError
from dfcm.sources.source import RowSource
from dfcm.storage.location import Location
from dfcm.variants.base import FCM
from dfcm.variants.registry import resolve_variant

log = logging.getLogger("dfcm")

_INIT_NAMES = ("auto", "k-means++", "random")
_LIST_OPTIONS = (
    *("columns", "exclude_columns", "keep", "variable", "na_values"),
    *("mask_exclude_values", "mask_exclude_bits"),
)


def _parse_storage_options(reading: ReadFlags) -> dict[str, Any] | None:
    if reading.storage_options is None:
        return None
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(reading.storage_options), dict):
            return options
    raise InputError("""--storage-options must be a JSON object, such as '{"anon": true}'.""")


def _resolve_location(path: str, reading: ReadFlags) -> Location:
    return Location.from_path(path, _parse_storage_options(reading))


def _split_names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",")] if text else None


def _create_read_options(reading: ReadFlags) -> ReadOptions:
    values = asdict(reading)
    values["storage_options"] = _parse_storage_options(reading)
    for name in _LIST_OPTIONS:
        values[name] = _split_names(values[name])
    if reading.mask is not None and len(reading.mask) == 1:
        values["mask"] = reading.mask[0]
    if reading.input_scale == "none":
        values["input_scale"] = None
    if reading.feature_dim and re.fullmatch(r"-?\d+", reading.feature_dim):
        values["feature_dim"] = int(reading.feature_dim)
    if reading.keep == "":
        values["keep"] = []
    return ReadOptions.from_arguments(**values)


def _create_output_options(
    writing: WriteFlags, field: str | None = None, partition_by: str | None = None
) -> OutputOptions:
    include = _split_names(writing.include)
    return OutputOptions(
        writing.top,
        writing.smooth,
        field,
        include,
        writing.min_membership,
        _split_names(partition_by),
    )


def parse_cluster_counts(text: str) -> list[int]:
    if match := re.fullmatch(r"(\d{1,6}):(\d{1,6})(?::([1-9]\d*))?", text):
        if cluster_counts := list(range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))):
            return cluster_counts
    elif re.fullmatch(r"\d+(,\d+)*", text):
        return [int(k) for k in text.split(",")]
    raise InputError(f"-k must be a rising range such as 2:12 or 10:50:5, or a list; got {text!r}.")


def require_cluster_count(n_clusters: int | None, fitting: FitFlags) -> None:
    if n_clusters is None and fitting.init in _INIT_NAMES:
        raise InputError("Give the number of clusters with -k, or a model to refit with --init.")


def _parse_variant(text: str) -> str | FCM:
    """From NAME or NAME:KEY=NUMBER,…"""
    name, _, assignments = text.partition(":")
    variant_class = type(resolve_variant(name))
    if not assignments:
        return name
    try:
        pairs = (assignment.split("=") for assignment in assignments.split(","))
        return variant_class(
            **{key: int(v) if key in ("window", "n_subclusters") else float(v) for key, v in pairs}
        )
    except InputError:
        raise
    except TypeError, ValueError:
        keys = format_names(field.name for field in fields(variant_class)) or "none"
        raise InputError(
            f"--variant {text} is not NAME:KEY=NUMBER,…. The keys of {name} are: {keys}."
        ) from None


def _create_parameters(fitting: FitFlags, reading: ReadFlags) -> dict[str, Any]:
    """The `FuzzyCMeans` parameters that the command line gives. `--init` supplies the others."""
    values = {name: value for name, value in asdict(fitting).items() if value is not None}
    values["random_state"] = values.pop("seed")
    for name in ("sample_weight", "known_labels", "stability"):
        values.pop(name, None)
    if fitting.variant is not None:
        values["variant"] = _parse_variant(fitting.variant)
    if fitting.scale == "none":
        values["scale"] = None
    if fitting.log is not None:
        values["log"] = _split_names(fitting.log)
    with contextlib.suppress(ValueError):  # the estimator validates any other text
        values["m"] = float(fitting.m or "")
    if fitting.init not in _INIT_NAMES:
        if not (model := _resolve_location(fitting.init, reading)).exists():
            raise InputError(
                f"--init must be auto, k-means++, random or a model's path; {model} does not exist."
            )
        values["init"] = load(model)
    return values


def run_fit(
    paths: list[str],
    n_clusters: int | list[int] | None,
    output_directory: str,
    format_name: str | None,
    fitting: FitFlags,
    reading: ReadFlags,
    writing: WriteFlags,
    running: ExecutionFlags,
) -> Summary:
    """Fit one k, or choose among a list of them. An empty list leaves the range to the sweep."""
    start_time = time.monotonic()
    cluster_counts = (
        (n_clusters and selection.validate_cluster_counts(n_clusters))
        if isinstance(n_clusters, list)
        else None
    )
    is_sweep = cluster_counts is not None
    parameters = _create_parameters(fitting, reading)
    if n_clusters is not None and not is_sweep:
        parameters["n_clusters"] = n_clusters
    if isinstance(parameters["init"], GroupedFuzzyCMeans):
        parameters.setdefault("group_by", parameters["init"].group_by)
    if "group_by" in parameters and fitting.stability:
        raise InputError("--stability cannot be used with --group-by. Drop one of the two.")
    estimator = (GroupedFuzzyCMeans if "group_by" in parameters else FuzzyCMeans)(**parameters)
    data = UnopenedInput(paths, _create_read_options(reading))
    request = estimator.create_request(
        data, fitting.sample_weight, cluster_counts, known_labels=fitting.known_labels
    )
    options = {"select": is_sweep, "--stability": fitting.stability}
    fit_dispatch.reject_options(request.parameters.variant, bool(request.known_labels), options)
    if writing.cluster_names is not None:
        if is_sweep:
            raise InputError("--cluster-names needs a known k. Give it to dfcm fit or predict.")
        names = parse_cluster_names(_split_names(writing.cluster_names), request.cluster_counts[0])
        request = replace(request, cluster_names=names)
    job = batch_fit.BatchFit(
        estimator,
        request,
        _resolve_location(output_directory, reading),
        is_sweep,
        _create_output_options(writing),
        format_name,
        fitting.stability,
    )
    return job.run(writing.overwrite, connection.connect_to_cluster(running)) | _summarize_duration(
        start_time
    )


def _parse_thresholds(text: str | None, fail_on_drift: bool) -> dict[str, float]:
    if text is not None and not fail_on_drift:
        raise InputError("--thresholds sets the limits of --fail-on-drift. Add that option.")
    try:
        pairs = (assignment.split("=") for assignment in _split_names(text) or ())
        return {kind.strip(): float(limit) for kind, limit in pairs}
    except ValueError:
        raise InputError(f"--thresholds must be like mean=0.5,share=1; got {text!r}.") from None


def run_predict(
    model_path: str,
    paths: list[str],
    output_path: str,
    field: str | None,
    partition_by: str | None,
    fail_on_drift: bool,
    thresholds: str | None,
    reading: ReadFlags,
    writing: WriteFlags,
    running: ExecutionFlags,
) -> Summary:
    start_time = time.monotonic()
    estimator = load(_resolve_location(model_path, reading))
    if writing.cluster_names is not None:
        estimator.set_cluster_names(_split_names(writing.cluster_names))
    model = estimator.model_
    target = _resolve_location(output_path, reading)
    options = _create_output_options(writing, field, partition_by)
    limits = _parse_thresholds(thresholds, fail_on_drift)
    counts: list[int] | None
    try:
        source = open_for_model(model, UnopenedInput(paths, _create_read_options(reading)))
    except NoPartitionError as error:
        if not partition_by:
            raise
        log.warning("%s There is nothing to write.", error)
        input_name, counts, drift = error.input_name, [0] * (model.k + 1), None
        outputs = {"memberships": repr(target)}
    else:
        input_name = source.name
        source.log_summary()
        with connection.connect_to_cluster(running):
            counts, drift = prediction.write_predictions(
                model, source, target, options, writing.overwrite, fail_on_drift, limits
            )
        outputs = prediction.list_outputs(source, target, field)
    return {
        "input": input_name,
        **(
            {}
            if counts is None
            else {"n_rows": sum(counts)} | batch_fit.summarize_label_counts(counts)
        ),
        **({"cluster_names": list(model.cluster_names)} if model.cluster_names else {}),
        **({"drifted": False, "findings": []} if fail_on_drift else {}),
        **({} if drift is None else drift.to_summary()),
        "already_done": counts is None,
        **_summarize_duration(start_time),
        "outputs": outputs,
    }


def _summarize_duration(start_time: float) -> Summary:
    return {"seconds": round(time.monotonic() - start_time, 2)}


def _summarize_source(source: RowSource) -> Summary:
    blocks, n_rows = source.plan_layout().blocks, math.prod(source.shape)
    row_bytes = blocks.get_row_bytes()
    is_cached = not blocks.in_memory and fits_in_cache(n_rows * row_bytes, None)
    sample_bytes = min(choose_sample_size(8, blocks), n_rows) * blocks.get_row_bytes(
        get_float_dtype(source.dtype)
    )
    sample_bytes += (
        2 * choose_large_sample_size(8, blocks) * (row_bytes + 9)
    )  # twice while it is joined
    thread_count = min(CPU_COUNT, len(blocks.nodes))
    return {
        "input": source.name,
        "format": source.format_name,
        "n_files": len(source.files or ()),
        "n_rows": n_rows,
        "shape": dict(zip(source.dims, source.shape, strict=True)),
        "n_features": source.n_features,
        "features": source.features,
        "kept": list(source.passthrough_columns),
        "dtype": source.dtype.name,
        "n_blocks": len(blocks.nodes),
        "data_bytes": n_rows * row_bytes,
        "bytes_per_thread": blocks.task_bytes,
        "cached": is_cached,
        "memory_bytes": memory.PROGRAM_BYTES
        + blocks.task_bytes * thread_count
        + 3 * sample_bytes
        + (n_rows * row_bytes if is_cached else 0),
        "notes": [str(note) for note in source.note_records if note.kind != "features"],
    }


def run_inspect(paths: list[str], reading: ReadFlags) -> Summary:
    location = _resolve_location(paths[0], reading)
    if location.name.lower().endswith(".json") or (location / "model.json").exists():
        if isinstance(model := load_any_model(location), GroupedModel):
            return {"model": repr(location)} | summarize_groups(model)
        return {
            "model": repr(location),
            "parameters": model.stored_parameters,
        } | evaluation.summarize_model(model)
    return _summarize_source(open_source(UnopenedInput(paths, _create_read_options(reading))))
