"""The context of every command: logging, progress, signals, and exit codes for errors."""

import contextlib
import enum
import json
import logging
import math
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from typer import Exit

from dfcm.cli.options import ExecutionFlags
from dfcm.errors import ClusterError, InputError, escape_control_characters, redact_urls

log = logging.getLogger("dfcm")

Summary = dict[str, Any]


class ExitCode(enum.IntEnum):  # the lowercase names are the values of "status" in --json
    DONE = 0
    INTERNAL_ERROR = 1
    BAD_INPUT = 2
    NOT_CONVERGED = 3
    CLUSTER_FAILURE = 4
    STORAGE_FAILURE = 5
    DRIFTED = 6
    INTERRUPTED = 130
    TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that the stack unwinds as it does on Ctrl-C."""


def _handle_sigterm(signal_number: int, frame: object) -> None:
    signal.signal(signal_number, signal.SIG_IGN)  # a second signal must not interrupt the cleanup
    raise _Terminated


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(
            escape_control_characters(redact_urls(record.getMessage())), file=sys.stderr, flush=True
        )


def _classify_error(error: BaseException) -> tuple[ExitCode, str]:
    hint = "Run the same command again to resume."
    if isinstance(error, KeyboardInterrupt):
        code = ExitCode.TERMINATED if isinstance(error, _Terminated) else ExitCode.INTERRUPTED
        return code, f"Stopped. {hint}"
    if isinstance(error, InputError):
        return ExitCode.BAD_INPUT, str(error)
    if isinstance(error, ClusterError):
        return ExitCode.CLUSTER_FAILURE, str(error)
    if isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "aiohttp")):
        return ExitCode.STORAGE_FAILURE, f"Storage failed: {error}. Fix the cause. {hint}"
    return ExitCode.INTERNAL_ERROR, "".join(traceback.format_exception(error)).rstrip()


def _replace_nonfinite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _configure_output() -> Iterator[None]:
    from dfcm.cli.display import show_progress

    handler, level = _StderrHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        with warnings.catch_warnings(), show_progress():
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
        log.setLevel(level)


def _apply_limits(flags: ExecutionFlags | None) -> contextlib.AbstractContextManager[None]:
    from dfcm.cli import connection

    return connection.apply_limits(flags) if flags else contextlib.nullcontext()


@contextlib.contextmanager
def run_command(
    as_json: bool, flags: ExecutionFlags | None = None
) -> Iterator[Callable[[Summary], None]]:
    """Yield the callback for the command's summary. On exit, print it and raise `Exit`."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # dask owns the cores
    summary: Summary = {}
    try:
        with _configure_output(), _apply_limits(flags):
            yield summary.update
    except (Exception, KeyboardInterrupt) as error:
        code, message = _classify_error(error)
        summary = {"error": redact_urls(message)}
        print(f"Error: {escape_control_characters(summary['error'])}", file=sys.stderr)
    else:
        is_unconverged_job = summary.get("converged") is False and "outputs" in summary
        code = ExitCode.NOT_CONVERGED if is_unconverged_job else ExitCode.DONE
        code = ExitCode.DRIFTED if summary.get("drifted") else code
        if not as_json:
            from dfcm.cli.display import print_summary

            print_summary(summary)
    if as_json:
        print(
            json.dumps(
                _replace_nonfinite({"status": code.name.lower(), "exit_code": code} | summary)
            )
        )
    raise Exit(int(code))
