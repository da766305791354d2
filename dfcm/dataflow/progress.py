"""Progress events, sent to a context-local listener."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

Listener = Callable[[str, float], None]  # receives a stage's label and its completed fraction


def ignore_event(label: str, fraction: float) -> None:
    """Discard the event. This is the default listener."""


listener: ContextVar[Listener] = ContextVar("listener", default=ignore_event)


@contextlib.contextmanager
def use_listener(new_listener: Listener) -> Iterator[None]:
    token = listener.set(new_listener)
    try:
        yield
    finally:
        listener.reset(token)


def track_items[Item](label: str, items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, and report the fraction that has been consumed."""
    report, items = listener.get(), list(items)
    for done, item in enumerate(items):
        report(label, done / len(items))
        yield item
    report(label, 1.0)


@contextlib.contextmanager
def track_steps(label: str, typical_step_count: int = 30) -> Iterator[Callable[[], None]]:
    """Yield a callback for each of an unknown number of steps. The fraction tends to 1."""
    report, steps = listener.get(), itertools.count(1)
    report(label, 0.0)
    yield lambda: report(label, 1 - 0.5 / (0.5 + next(steps) / typical_step_count))
    report(label, 1.0)
