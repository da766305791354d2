"""A fit's errors, warnings and notes about missing values, scaling, m and convergence."""

import logging
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dfcm.engine.driver import Problem
from dfcm.engine.geometry import compute_min_separation
from dfcm.engine.scaling import compute_unit_group_spreads, resolve_scale
from dfcm.engine.statistics_pass import InputStatistics
from dfcm.errors import CoincidentCentresWarning, InputError, format_names
from dfcm.kernels.moments import Moments
from dfcm.model.parameters import FitParameters
from dfcm.sources.schema import Note
from dfcm.sources.source import RowSource
from dfcm.variants.multi_center import count_subclusters

log = logging.getLogger("dfcm")

_MAX_LISTED = 20  # clusters in one message


def count_missing_values(source: RowSource, statistics: InputStatistics) -> dict[str, int]:
    """By feature name, largest count first, for the features that have any."""
    counts, names = statistics.moments.missing_counts, source.signature.get_feature_names()
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return {names[f]: int(counts[f]) for f in order}


def _format_missing_counts(counts: dict[str, int]) -> str:
    worst = ", ".join(f"{name!r} ({count:,})" for name, count in list(counts.items())[:5])
    rest = f" and {len(counts) - 5:,} more" if len(counts) > 5 else ""
    return f"missing values (NaN) in {worst}{rest}"


def _explain_skipped_rows(
    source: RowSource, missing_counts: dict[str, int], skipped_count: int, parameters: FitParameters
) -> str:
    causes, is_partial = [], parameters.missing == "partial"
    if missing_counts and not is_partial:
        causes.append(_format_missing_counts(missing_counts))
    elif missing_counts and parameters.max_missing == 1:
        causes.append("having no values")
    elif missing_counts:
        causes.append(f"lacking over {parameters.max_missing:.0%} of their values (max_missing)")
    is_unexplained = is_partial or skipped_count > sum(missing_counts.values())
    if is_unexplained and parameters.scale == "row":
        causes.append("being constant")
    elif is_unexplained and parameters.metric == "cosine":
        causes.append("being all zero")
    if not source.is_masked:
        return " or ".join(causes)
    are_whole_rows = list(missing_counts.values()) == [skipped_count] * source.n_features
    return f"the mask, or {'nodata' if are_whole_rows else ' or '.join(causes)}"


def require_usable_rows(
    source: RowSource, statistics: InputStatistics, parameters: FitParameters
) -> None:
    """Raise `InputError` if the missing values prevent a fit, and log the rows that they skip."""
    row_count, usable_count, weighted_count = statistics.counts.tolist()
    missing_counts, skipped_count = (
        count_missing_values(source, statistics),
        row_count - usable_count,
    )
    cause = _explain_skipped_rows(source, missing_counts, skipped_count, parameters)
    if missing_counts and parameters.missing == "error":
        raise InputError(
            f"The data has {_format_missing_counts(missing_counts)}, and missing='error'. Use "
            "missing='skip' to leave those rows out, or missing='partial' to cluster them on the "
            "values that they have."
        )
    if not usable_count:
        remedy = "raise max_missing" if parameters.missing == "partial" else "use missing='partial'"
        raise InputError(
            f"None of the {row_count:,} rows is usable, because of {cause}. Leave out the worst "
            f"features, or {remedy}."
        )
    if not weighted_count:
        raise InputError("sample_weight is zero for every usable row. Give some rows a weight.")
    if not statistics.moments.mass.all():
        masses = zip(
            source.features or range(source.n_features), statistics.moments.mass, strict=True
        )
        empty = [name for name, mass in masses if not mass]
        raise InputError(f"Feature {format_names(empty)} has no values at all. Leave it out.")
    if skipped_count:
        # Partial distances cannot use rows that lack every feature, as nodata pixels do.
        has_partial_rows = bool(missing_counts) and (
            min(missing_counts.values()) < 0.9 * skipped_count
            or len(missing_counts) < source.n_features
        )
        is_advised = has_partial_rows and parameters.missing == "skip"
        log.warning(
            "%s rows are left out and get label -1, because of %s.%s",
            f"{skipped_count:,} of {row_count:,}",
            cause,
            " missing='partial' would use them." if is_advised else "",
        )


def explain_scaling(moments: Moments, parameters: FitParameters, names: list[str]) -> list[Note]:
    """One note if scale="auto" standardized the features, else none."""
    feature_units = parameters.units
    if (
        parameters.scale != "auto"
        or feature_units is None
        or not resolve_scale(moments, parameters)
    ):
        return []
    if feature_units.is_forced:
        return [Note("scaled", detail="the starting model's were")]
    spreads = compute_unit_group_spreads(moments, feature_units)
    widest, narrowest = spreads.argmax(), np.where(spreads > 0, spreads, np.inf).argmin()
    ratio = spreads[widest] / spreads[narrowest]
    detail = f"{names[widest]!r} varies {ratio:,.0f} times as much as {names[narrowest]!r}"
    return [Note("scaled", detail=detail)]


def is_merged(problem: Problem) -> bool:
    """Whether the result has more subclusters than clusters."""
    return count_subclusters(problem.result.last.clusters) > problem.k


def explain_m(problem: Problem, initial_model_m: float | None) -> str:
    requested_m = problem.data.parameters.m
    if requested_m == "mfuzz":
        return "It is Mfuzz's estimate for this many rows and features."
    if requested_m != "auto":
        return "It is the starting model's." if initial_model_m == requested_m else "It was given."
    if is_merged(problem):
        return "It keeps each row in the cluster of its nearest subcluster."
    if problem.m == 2:
        return "The usual value keeps the centers apart."
    return "It was lowered from 2, at which the centers drift together on this data."


def list_caveats(problem: Problem, unpinned: list[int]) -> list[str]:
    data, history = problem.data, problem.result.history
    if data.is_approximate:
        return [
            "The centers and the objective are approximate: solver='sample' fitted "
            f"{len(data.sample):,} of {data.levels.n_rows:,} rows. solver='auto' fits them all."
        ]
    if len(unpinned) > _MAX_LISTED:
        decrease = abs(history[-2] - history[-1]) / problem.result.last.sums.surrogate
        return [
            f"The objective was still falling, by {decrease:.2g} of its value in the last "
            f"iteration, as {len(unpinned):,} centers moved along a shallow slope. "
            "A smaller tol follows it further."
        ]
    if unpinned:
        return [
            f"The data does not pin down cluster(s) {format_names(unpinned, _MAX_LISTED)}: their "
            "centers can shift with next to no change in the objective. "
            "Fewer clusters may suit it better."
        ]
    return []


def find_coincidence_remedy(problem: Problem) -> str | None:
    """What would separate the coincident centers; None if there are none."""
    if problem.data.parameters.tol == 0:  # a fixed amount of work was requested: do not search m
        last = problem.result.last
        scale = min(last.spread, problem.data.sample.radius)
        are_coincident = compute_min_separation(last.clusters) <= 0.01 * scale
        return "m='auto' finds an m that keeps them apart" if are_coincident else None
    if not problem.has_coincident_centers:
        return None
    if (safe_m := problem.initializer.find_safe_m(problem.m)) == problem.m:
        return "Start from init='auto', or use fewer clusters"
    return f"m={safe_m:g} keeps them apart, and m='auto' finds such a value"


def warn_about_solver(problem: Problem, coincidence_remedy: str | None) -> None:
    """Warn if the centers coincide, or if the solver stopped at `max_iter`."""
    if coincidence_remedy:
        warnings.warn(
            CoincidentCentresWarning.from_fuzzifier(problem.m, coincidence_remedy), stacklevel=5
        )
    if not problem.result.converged:
        parameters = problem.data.parameters
        message = (
            f"The fit stopped at max_iter={parameters.max_iter} before it converged to "
            f"tol={parameters.tol:g}. Raise max_iter or tol."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=5)
