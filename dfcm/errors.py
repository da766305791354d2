"""The errors and warnings that dfcm raises, and the checks that raise them."""

import contextlib
import importlib.util
import math
import re
import sys
from collections.abc import Iterable, Iterator
from numbers import Integral, Real


class InputError(ValueError):
    """The data or a parameter is invalid. The message names the cause and the remedy."""


class InputNotFoundError(FileNotFoundError, InputError):
    """An input path does not exist. Both a `FileNotFoundError` and an `InputError`."""


class OutputExistsError(FileExistsError, InputError):
    """An output would replace a path that it may not. A `FileExistsError` and an `InputError`."""


class ClusterError(RuntimeError):
    """The dask cluster is lost, or lacks workers, memory or dfcm. A rerun resumes the job."""


class CoincidentCentresWarning(UserWarning):
    """Some fitted centers coincide, so their labels are arbitrary. Lower `m` or `n_clusters`."""

    @classmethod
    def from_fuzzifier(cls, m: float, remedy: str) -> CoincidentCentresWarning:
        return cls(f"Some centers coincide at m={m:g}, so their labels are arbitrary. {remedy}.")


class SuspectClustersWarning(UserWarning):
    """The clusters seem to reflect one feature's unit or a few outliers, not real groups."""


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Quote and join the first `max_count` names, followed by the number omitted."""
    quoted = [repr(name) for name in names]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural, as in "1,024 rows"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def require_choice(name: str, value: object, choices: Iterable[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise InputError(f"{name} must be one of {format_names(choices)}; got {value!r}.")


def require_number(
    name: str, value: object, minimum: float, *, exclusive: bool = False, integer: bool = False
) -> None:
    """Raise `InputError` unless `value` is finite and ≥ `minimum`, or > it if `exclusive`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral if integer else Real)
        or not minimum <= float(value) < math.inf
        or (exclusive and value == minimum)
    ):
        noun, sign = "whole number" if integer else "number", ">" if exclusive else "≥"
        raise InputError(f"{name} must be a {noun} {sign} {minimum:g}; got {name}={value!r}.")


def redact_urls(text: str) -> str:
    """Remove the credentials and query strings from any URLs in `text`."""
    text = re.sub(r"(?<=://)[^/\s:]*:\S*@|(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def escape_control_characters(text: object) -> str:
    """Escape control characters other than newline, so that a terminal cannot interpret them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


@contextlib.contextmanager
def translate_read_errors(file: object, *corruption_errors: type[Exception]) -> Iterator[None]:
    """Raise `InputError` for `corruption_errors`, and for an `OSError` that has no errno."""
    caught_types: tuple[type[Exception], ...] = (OSError, *corruption_errors)
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputNotFoundError(
            f"{file} has vanished or cannot be seen from here. Restore it and run again."
        ) from None
    except caught_types as error:
        has_errno = isinstance(error, OSError) and (error.errno or 0) > 0
        if has_errno or isinstance(
            error, MemoryError | PermissionError | ConnectionError | TimeoutError
        ):
            raise
        raise InputError(
            f"{file} is corrupt, truncated or not of this format "
            f"({redact_urls(str(error)).strip()}). Restore it from a good copy, or leave it out."
        ) from None


def require_library(libraries: str, extra: str, action: str) -> None:
    """Raise `InputError` unless the space-separated `libraries` of pip's `extra` are installed."""
    for library in libraries.split():
        if importlib.util.find_spec(library) is None:
            if library == "anndata" and sys.version_info >= (3, 15):
                raise InputError(
                    f"{action} needs anndata, whose dependency h5py has no build for Python 3.15. "
                    'Use Python 3.14, and run: pip install ".[anndata]" in a clone of dfcm.'
                )
            raise InputError(
                f'{action} needs {library}. Run: pip install ".[{extra}]" in a clone of dfcm.'
            )
