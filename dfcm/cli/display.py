"""Plain-text terminal output: progress, and a command's summary."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dask.utils import format_bytes

from dfcm.dataflow import progress
from dfcm.errors import escape_control_characters, format_names

log = logging.getLogger("dfcm")

_LOG_INTERVAL_SECONDS = 5
_MAX_CLUSTERS, _MAX_FEATURES = 20, 6


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Show a progress bar on a terminal, and periodic log lines elsewhere."""
    display = _show_progress_bar() if sys.stderr.isatty() else _log_progress()
    with display as listener, progress.use_listener(listener):
        yield


@contextlib.contextmanager
def _show_progress_bar() -> Iterator[progress.Listener]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True, highlight=False), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("opening", total=None)

        def update_progress(label: str, fraction: float) -> None:
            if fraction == 0:
                bar.reset(task, total=1)
            bar.update(task, description=label, completed=fraction)

        yield update_progress


@contextlib.contextmanager
def _log_progress() -> Iterator[progress.Listener]:
    """Log from a background thread, since a library call may run long without reporting."""
    latest, is_finished = "Opening", threading.Event()

    def update_progress(label: str, fraction: float) -> None:
        nonlocal latest
        latest = f"{label[:1].upper()}{label[1:]}: {fraction:.0%}" if fraction < 1 else "Working"

    def log_periodically() -> None:
        while not is_finished.wait(_LOG_INTERVAL_SECONDS):
            log.info("%s", latest)

    (thread := threading.Thread(target=log_periodically, daemon=True)).start()
    try:
        yield update_progress
    finally:
        is_finished.set()
        thread.join()


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return (
        f"{value:,}" if type(value) is int else escape_control_characters(value).replace("\n", " ")
    )


def _format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    cells = [[_format_cell(value) for value in row] for row in [header, *rows]]
    cells[0] = [name if len(name) <= 16 else f"{name[:15]}…" for name in cells[0]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.rjust, row, widths)) for row in cells)]


def _format_clusters(summary: dict[str, Any]) -> list[str]:
    centers, sizes = summary.get("cluster_centers"), summary.get("cluster_sizes")
    k, d = len(centers or sizes or ()), summary["n_features"] if centers else 0
    names = summary.get("features") or [f"feature {f}" for f in range(d)]
    names = names[: min(d, _MAX_FEATURES)]
    center_texts = summary.get("centres_in_words", {})
    columns: list[tuple[str, Any]] = [
        ("cluster", range(k)),
        *([("name", summary["cluster_names"])] if "cluster_names" in summary else []),
        *([("rows", sizes)] if sizes else []),
        *((name, summary[name]) for name in ("stability", "moved") if name in summary),
        *(
            (name, center_texts.get(name) or [c[f] for c in centers or ()])
            for f, name in enumerate(names)
        ),
    ]
    rows = [[values[j] for _, values in columns] for j in range(min(k, _MAX_CLUSTERS))]
    counts = {"clusters": k - len(rows), "features": d - len(names)}
    omitted = " and ".join(f"{count:,} more {noun}" for noun, count in counts.items() if count)
    lines = _format_table([name for name, _ in columns], rows)
    lines += [f"({omitted} not shown)"] if omitted else []
    return lines if k else []


def _format_groups(summary: dict[str, Any]) -> list[str]:
    if not (groups := summary.get("groups")):
        return []
    names = ["group", "n_rows", "m", "scale", "objective", "converged"]
    rows = [[group[name] for name in names] for group in groups[:_MAX_CLUSTERS]]
    lines = _format_table([summary["group_by"], "rows", *names[2:]], rows)
    if len(groups) > len(rows):
        lines.append(f"({len(groups) - len(rows):,} more groups not shown)")
    if unfitted := summary.get("unfitted_groups"):
        lines.append(f"No model: {format_names(unfitted)}")
    return lines


def _format_indices(summary: dict[str, Any]) -> list[str]:
    if "indices" not in summary:
        return []
    names = ["k", "objective", "fuzzy_silhouette", "xie_beni", "davies_bouldin"]
    if all("elbow" in row for row in summary["indices"]):
        names.insert(2, "elbow")
    rows = [[row[name] for name in names] for row in summary["indices"]]
    return [*_format_table(names, rows), summary["verdict"]]


def _iterate_summary_fields(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    get = summary.get
    yield from ((name, summary[name]) for name in ("input", "model") if name in summary)
    if "format" in summary:
        yield "format", f"{get('format')}, {get('n_files'):,} file(s), {get('dtype')}"
    if "n_rows" in summary:
        shape = " × ".join(f"{size:,} {dim}" for dim, size in get("shape", {}).items())
        skipped = f" used, {get('n_rows_skipped'):,} left out" if get("n_rows_skipped") else ""
        yield "rows", f"{get('n_rows'):,}{skipped}" + (f" ({shape})" if "×" in shape else "")
    if get("n_rows_unlabelled", 0) > get("n_rows_skipped", 0):
        yield "label -1", f"{get('n_rows_unlabelled'):,} rows"
    if "n_features" in summary:
        names = f": {format_names(summary['features'], 6)}" if get("features") else ""
        yield "features", f"{get('n_features'):,}{names}"
    if "n_blocks" in summary:
        caching = "kept in memory between passes" if get("cached") else "read again on each pass"
        yield "blocks", f"{get('n_blocks'):,}, {format_bytes(get('data_bytes'))} in all, {caching}"
        total, per_thread = (
            format_bytes(summary[key]) for key in ("memory_bytes", "bytes_per_thread")
        )
        yield "memory", f"about {total} here; {per_thread} for each thread"
    yield from (("note", note) for note in get("notes", ()))
    if "parameters" in summary:
        parameters = {
            k: "given" if isinstance(v, list) else v for k, v in summary["parameters"].items()
        }
        yield "parameters", ", ".join(f"{name}={value}" for name, value in parameters.items())
    if "m" in summary:
        status = "converged" if get("converged") else "NOT converged"
        yield "m", f"{get('m'):g}. {get('m_reason')}"
        yield "objective", f"{get('objective'):.7g}, {status} after {get('n_iter')} update(s)"
        yield "passes", str(get("n_passes"))
    if "seconds" in summary:
        yield "time", f"{get('seconds'):g} s"


def _format_fields(pairs: Iterable[tuple[str, Any]]) -> list[str]:
    return [f"{name:<11} {_format_cell(value)}" for name, value in pairs]


def print_summary(summary: dict[str, Any]) -> None:
    outputs = _format_fields(summary.get("outputs", {}).items())
    lines = [
        *_format_fields(_iterate_summary_fields(summary)),
        *_format_indices(summary),
        *_format_groups(summary),
        *_format_clusters(summary),
    ]
    lines += ["", escape_control_characters(summary["drift"])] if "drift" in summary else []
    print("\n".join([*lines, "", *outputs] if outputs else lines))
