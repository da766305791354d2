"""The four commands. Heavy libraries are imported only when one runs, so --help is fast."""

from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer
from typer.core import TyperCommand

import dfcm
from dfcm.cli.options import (
    AsJson,
    ExecutionFlags,
    FitFlags,
    ReadFlags,
    WriteFlags,
    expand_option_groups,
)
from dfcm.cli.session import run_command

_HELP_SECTIONS = {
    "Common options": "n_clusters output columns keep scale format",
    "What to read": "exclude_columns variable feature_dim where na_values sample_weight "
    "absent_chunks",
    "How to read rasters": "mask mask_exclude_values mask_exclude_bits reference_grid combine "
    "input_scale",
    "How to read a text table": "separator decimal header skip_rows encoding",
    "How to cluster": "log missing max_missing metric variant known_labels m init group_by seed",
    "When to stop": "solver stop tol max_iter",
    "What to write": "partition_by top include min_membership cluster_names smooth field "
    "stability fail_on_drift thresholds overwrite as_json",
    "Where to run": "workers threads memory_limit scheduler cluster_config worker_timeout",
    "Other options": "",
}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        arguments = [param.name for param in self.params if param.param_type_name == "argument"]
        groups = {"Arguments": arguments} | {
            t: names.split() for t, names in _HELP_SECTIONS.items()
        }
        for title, names in groups.items():
            if rows := [records.pop(name) for name in names or list(records) if name in records]:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=26)


app = Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

InputArgument = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="Paths, patterns or URLs of tables, arrays or rasters."),
]
DirectoryOption = Annotated[
    str, Option("--output", "-o", metavar="DIR", help="The directory for the results.")
]
FormatOption = Annotated[
    str | None,
    Option(
        "--format",
        metavar="zarr|parquet|tif|nii|nc|csv",
        help="The memberships' format. Default: parquet for a table, else zarr.",
    ),
]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dfcm {dfcm.__version__}")
        raise Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Fuzzy c-means clustering for data larger than RAM.

    Rerun an interrupted command and it resumes. Exit codes: 0 done, 1 internal error, 2 bad input,
    3 done but not converged, 4 cluster failure, 5 storage failure, 6 done but drifted,
    130 or 143 stopped by a signal.
    """


@app.command(cls=GroupedCommand)
@expand_option_groups
def fit(
    source: InputArgument,
    *,
    n_clusters: Annotated[
        int | None, Option("--n-clusters", "-k", help="The number of clusters.")
    ] = None,
    output: DirectoryOption,
    format_name: FormatOption = None,
    fit_flags: FitFlags,
    read_flags: ReadFlags,
    write_flags: WriteFlags,
    execution_flags: ExecutionFlags,
    as_json: AsJson = False,
) -> None:
    """Cluster INPUT, and write a model, memberships and a report."""
    with run_command(as_json, execution_flags) as set_summary:
        from dfcm.cli import handlers

        handlers.require_cluster_count(n_clusters, fit_flags)
        flags = fit_flags, read_flags, write_flags, execution_flags
        set_summary(handlers.run_fit(source, n_clusters, output, format_name, *flags))


@app.command(cls=GroupedCommand)
@expand_option_groups
def predict(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model.json, or the directory that holds it.")
    ],
    source: InputArgument,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A .zarr, .parquet, .csv, .nc, .tif or .nii.gz path; for many images or a "
            "partitioned table, a directory.",
        ),
    ],
    read_flags: ReadFlags,
    write_flags: WriteFlags,
    execution_flags: ExecutionFlags,
    field: Annotated[
        str | None, Option(metavar="label|membership|confidence", help="For .tif and .nii.gz.")
    ] = None,
    partition_by: Annotated[
        str | None,
        Option(metavar="A,B", help="Write OUT as a hive table with these keys: columns, or label."),
    ] = None,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help="Exit with code 6 if INPUT has drifted.")
    ] = False,
    thresholds: Annotated[
        str | None,
        Option(
            metavar="KIND=LIMIT,…",
            help="Limits for --fail-on-drift, on share, mean, spread, distance, missing, category.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write INPUT's labels and memberships under a fitted model."""
    with run_command(as_json, execution_flags) as set_summary:
        from dfcm.cli import handlers

        flags = read_flags, write_flags, execution_flags
        set_summary(
            handlers.run_predict(
                model, source, output, field, partition_by, fail_on_drift, thresholds, *flags
            )
        )


@app.command(cls=GroupedCommand)
@expand_option_groups
def select(
    source: InputArgument,
    output: DirectoryOption,
    fit_flags: FitFlags,
    read_flags: ReadFlags,
    write_flags: WriteFlags,
    execution_flags: ExecutionFlags,
    n_clusters: Annotated[
        str | None,
        Option(
            "--n-clusters",
            "-k",
            metavar="FIRST:LAST[:STEP]",
            help="Inclusive; or 2,5,9. By default it is found, up to 256.",
        ),
    ] = None,
    format_name: FormatOption = None,
    as_json: AsJson = False,
) -> None:
    """Fit every k in a range, and write the best k's results and the validity indices."""
    with run_command(as_json, execution_flags) as set_summary:
        from dfcm.cli import handlers

        ks = [] if n_clusters is None else handlers.parse_cluster_counts(n_clusters)
        flags = fit_flags, read_flags, write_flags, execution_flags
        set_summary(handlers.run_fit(source, ks, output, format_name, *flags))


@app.command(cls=GroupedCommand)
@expand_option_groups
def inspect(
    source: Annotated[list[str], Argument(metavar="INPUT...|MODEL", help="Data, or a model.json.")],
    read_flags: ReadFlags,
    as_json: AsJson = False,
) -> None:
    """Show what would be read and the memory that it needs, or what a model holds."""
    with run_command(as_json) as set_summary:
        from dfcm.cli import handlers

        set_summary(handlers.run_inspect(source, read_flags))
