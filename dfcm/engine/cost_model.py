"""Work estimates and step progress. Work is counted, not timed, so results are reproducible."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from dfcm.dataflow import progress

NEGLIGIBLE_WORK = 1 << 30  # about 0.1 s
READ_COST_IN_CLUSTERS = 64  # reading a row costs about as much as this many more clusters
UPDATE_COST_IN_ROWS = 64  # the driver's update costs about as much as this many more dense rows
CALL_OVERHEAD = 700_000  # the Python code around one evaluation and its update

_on_step: ContextVar[Callable[[], None]] = ContextVar("on_step", default=lambda: None)


def estimate_work(row_count: float, k: int, d: int) -> float:
    """Estimate the cost of one evaluation, in iterations of the kernel's inner loop."""
    return row_count * (k + 8) * (d + 8)


def report_step() -> None:
    """Report one sweep over a sample to the enclosing `track_stage`."""
    _on_step.get()()


@contextlib.contextmanager
def track_stage(label: str) -> Iterator[None]:
    """Report the steps within this context as the progress of the stage `label`."""
    with progress.track_steps(label) as on_step:
        token = _on_step.set(on_step)
        try:
            yield
        finally:
            _on_step.reset(token)
