"""The command line's options, in groups that the commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Text = str | None


def _list_option(description: str) -> Any:
    return Option(metavar="A,B", help=description)


@dataclass(frozen=True)
class ReadFlags:
    columns: Annotated[Text, _list_option("Names or patterns. Default: numeric non-keys.")] = None
    exclude_columns: Annotated[Text, _list_option("Columns, bands or patterns to omit.")] = None
    keep: Annotated[Text, _list_option("Columns to output besides keys; '*' for all.")] = None
    variable: Annotated[Text, _list_option("Arrays to read from a group or NetCDF file.")] = None
    feature_dim: Annotated[
        Text, Option(help="The feature dimension: a name, an index or none.")
    ] = None
    mask: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="A grid or polygons of the rows to use. May be repeated."),
    ] = None
    mask_exclude_values: Annotated[Text, _list_option("Mask values that exclude a row.")] = None
    mask_exclude_bits: Annotated[Text, _list_option("Mask bits that exclude a row.")] = None
    reference_grid: Annotated[
        Text, Option(metavar="FILE", help="Warp every raster onto this raster's grid.")
    ] = None
    combine: Annotated[
        str,
        Option(metavar="auto|features|samples", help="Images are bands of one, or independent."),
    ] = "auto"
    input_scale: Annotated[
        str,
        Option(
            metavar="auto|median|none", help="Divide each sample by its median; auto: if NIfTI."
        ),
    ] = "auto"
    where: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B", help="Partitions to read; also !=, <, <=, >, >=. May be repeated."
        ),
    ] = None
    absent_chunks: Annotated[str, Option(metavar="error|fill", help="For absent zarr chunks.")] = (
        "error"
    )
    separator: Annotated[Text, Option(help="A text table's separator.")] = None
    decimal: Annotated[Text, Option(metavar=".|,", help="A text table's decimal mark.")] = None
    header: Annotated[bool | None, Option(help="Whether a text table has a header.")] = None
    skip_rows: Annotated[int | None, Option(min=0, help="Leading lines to skip.")] = None
    encoding: Annotated[str, Option(help="A text table's encoding.")] = "utf-8"
    na_values: Annotated[Text, _list_option("Additional values to treat as missing.")] = None
    storage_options: Annotated[Text, Option(metavar="JSON", help="fsspec options for URLs.")] = None


@dataclass(frozen=True)
class FitFlags:
    """None means that the option was omitted. A model in `init` then supplies its value."""

    m: Annotated[
        Text,
        Option(
            "--m", metavar="auto|mfuzz|NUMBER", help="The fuzzifier, at least 1. Default: auto."
        ),
    ] = None
    init: Annotated[
        str,
        Option(
            metavar="auto|k-means++|random|MODEL",
            help="The initialization. A model also supplies omitted options.",
        ),
    ] = "auto"
    solver: Annotated[
        Text,
        Option(
            metavar="auto|plain|sample",
            help="plain: one update per pass. sample: one pass, approximate. Default: auto.",
        ),
    ] = None
    stop: Annotated[
        Text, Option(metavar="objective|membership", help="Stopping criterion. Default: objective.")
    ] = None
    tol: Annotated[float | None, Option(help="The stopping tolerance. Default: 1e-6.")] = None
    max_iter: Annotated[int | None, Option(help="Maximum update count. Default: 300.")] = None
    scale: Annotated[
        Text,
        Option(
            metavar="auto|none|standard|minmax|robust|row",
            help="The default, auto, standardises columns of very different spreads.",
        ),
    ] = None
    log: Annotated[Text, _list_option("Features to transform by log(1 + x); '*' for all.")] = None
    missing: Annotated[
        Text,
        Option(metavar="skip|partial|error", help="For rows with missing values. Default: skip."),
    ] = None
    max_missing: Annotated[
        float | None, Option(help="Maximum missing fraction of a 'partial' row. Default: 0.5.")
    ] = None
    metric: Annotated[
        Text, Option(metavar="euclidean|cosine|manhattan", help="The distance. Default: euclidean.")
    ] = None
    variant: Annotated[
        Text,
        Option(
            help="fcm (the default), entropy, gath-geva, gustafson-kessel, multi-center, noise, "
            "possibilistic or spatial; with parameters as in noise:delta=2."
        ),
    ] = None
    group_by: Annotated[Text, Option(metavar="COLUMN", help="Fit one model for each value.")] = None
    known_labels: Annotated[
        Text, Option(metavar="COLUMN|RASTER", help="Some rows' classes; -1 or empty for unknown.")
    ] = None
    sample_weight: Annotated[Text, Option(metavar="COLUMN", help="A column of weights.")] = None
    stability: Annotated[
        bool, Option("--stability", help="Report each cluster's bootstrap stability.")
    ] = False
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0


@dataclass(frozen=True)
class WriteFlags:
    top: Annotated[
        int | None, Option(min=1, help="Write only each row's N largest memberships.")
    ] = None
    smooth: Annotated[
        int | None, Option(metavar="WIDTH", help="Average an image's memberships over this window.")
    ] = None
    include: Annotated[
        Text, Option(metavar="distance,confidence", help="Further results for each row.")
    ] = None
    min_membership: Annotated[
        float | None, Option(help="Label a row -1 if its largest membership is lower.")
    ] = None
    cluster_names: Annotated[Text, _list_option("One for each cluster, for label_name.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another dfcm job's output.")] = (
        False
    )


@dataclass(frozen=True)
class ExecutionFlags:
    workers: Annotated[
        int | None, Option(min=1, help="Start this many local worker processes.")
    ] = None
    threads: Annotated[int | None, Option(min=1, help="Threads in total, or per worker.")] = None
    memory_limit: Annotated[Text, Option(help="Total, or per worker; such as 4GB.")] = None
    scheduler: Annotated[
        Text, Option(metavar="ADDRESS", help="A dask scheduler. Default: $DASK_SCHEDULER_ADDRESS.")
    ] = None
    cluster_config: Annotated[Path | None, Option(metavar="FILE", help="Cluster YAML.")] = None
    worker_timeout: Annotated[Text, Option(help="Timeout for workers. Default: 60s.")] = None


AsJson = Annotated[bool, Option("--json", help="Print one JSON summary.")]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each field of the command's dataclass parameters to typer as a separate option."""
    parameters = inspect.signature(command).parameters
    types = {name: parameter.annotation for name, parameter in parameters.items()}
    groups: dict[str, Any] = {name: cls for name, cls in types.items() if is_dataclass(cls)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run_with_groups(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{member: values.pop(member) for member in members[name]})
        command(**values)

    flat_parameters = [
        option.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for option in members.get(name, {name: parameter}).values()
    ]
    vars(run_with_groups)["__signature__"] = inspect.Signature(flat_parameters)
    run_with_groups.__annotations__ = {option.name: option.annotation for option in flat_parameters}
    return run_with_groups
