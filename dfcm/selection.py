"""Fit every k in a range from shared passes, and select the best."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dfcm.engine.driver import FitDriver, Problem
from dfcm.engine.fuzzifier import FUZZIFIER_GRID
from dfcm.engine.geometry import find_tiny_clusters
from dfcm.engine.sweep import MIN_ELBOW, ScreenedProblem, SweepPlanner, create_full_problem
from dfcm.engine.validity import compute_validity_indices
from dfcm.errors import InputError, require_number
from dfcm.estimator import FuzzyCMeans
from dfcm.jobs.fitting import FitRequest, RunningFit
from dfcm.jobs.reading import guard_passes

log = logging.getLogger("dfcm")

_MAX_SHARED_PASSES = 3  # a wrong k splits clusters along flat directions, and converges slowly
_XIE_BENI_JUMP = 3.0  # the ratio at the next k above which the best k stands out
# Ratios of the best k's (1 − silhouette) to another k's, and to the median of the others'.
_NEAR_TIE_RATIO, _STANDS_OUT_RATIO = 0.9, 0.85
_ELBOW_TIE_RATIO = 0.6  # of the best k's elbow
_MIN_SILHOUETTE = 0.2  # of a k that stands out; the tails of skewed features also make an elbow

type _TableRows = dict[int, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Selection:
    """The result of `dfcm.select`.

    Attributes
    ----------
    table : pandas.DataFrame
        One row for each k: `k`, `m`, `objective`, `elbow` (under plain FCM), the validity indices,
        `converged` and `coincident`.
    best : FuzzyCMeans
        The fitted model with the sharpest elbow or, if none reaches 4, the highest silhouette.
    runners_up : list of int
        Up to three other local maxima of that score, highest first.
    stands_out : bool
        Whether the best k is clearly better than the others.
    near_ties : list of int
        Up to three other values of k that score almost as high.
    """

    table: pd.DataFrame
    best: FuzzyCMeans
    runners_up: list[int]
    stands_out: bool
    near_ties: list[int]

    @property
    def verdict(self) -> str:
        """The choice and how clear it is, in a few sentences."""
        k, tried = self.best.n_clusters, self.table["k"]
        is_by_elbow = "elbow" in self.table and self.table.loc[k, "elbow"] >= MIN_ELBOW
        choice = f"k={k} has the {'sharpest elbow' if is_by_elbow else 'highest fuzzy silhouette'}."
        sentences = [choice if self.stands_out else f"No k stands out; {choice}"]
        if self.near_ties:
            sentences.append(f"Almost as high: {', '.join(f'k={tie}' for tie in self.near_ties)}.")
        if self.runners_up:
            sentences.append(f"Other peaks: {', '.join(f'k={peak}' for peak in self.runners_up)}.")
        if k == tried.max() > tried.min():
            sentences.append("It is the largest k tried, so try larger ones too.")
        return " ".join(sentences)

    def __repr__(self) -> str:
        return f"{self.table.to_string(index=False)}\n{self.verdict}"


def select(
    X: Any, n_clusters: Iterable[int] | None = None, *, sample_weight: Any = None, **params: Any
) -> Selection:
    """Fit each of `n_clusters` at one m, and choose k by the elbow and the fuzzy silhouette.

    Every pass over `X` serves all values of k. The chosen k is then fitted at its own m, which may
    be larger than the table's.

    Parameters
    ----------
    X : any input of `FuzzyCMeans.fit`
    n_clusters : iterable of int, default=None
        The values of k, each at least 2. None tries those that a sample suggests, up to 256.
    sample_weight : array-like of the rows' shape, or a column name, default=None
    **params
        The other parameters of `FuzzyCMeans`.

    Returns
    -------
    Selection

    Raises
    ------
    InputError
        If `X` or a parameter is unusable.
    """
    estimator = FuzzyCMeans(**params)
    cluster_counts = [] if n_clusters is None else validate_cluster_counts(n_clusters)
    return run_sweep(estimator, estimator.create_request(X, sample_weight, cluster_counts))


def validate_cluster_counts(n_clusters: Iterable[int]) -> list[int]:
    """Sorted, and without repeats."""
    if not isinstance(n_clusters, Iterable) or not (counts := list(n_clusters)):
        raise InputError(
            f"n_clusters must be several values, such as range(2, 13); got {n_clusters!r}."
        )
    for k in counts:
        require_number("n_clusters", k, 2, integer=True)
    return sorted({int(k) for k in counts})


def run_sweep(estimator: FuzzyCMeans, request: FitRequest) -> Selection:
    """Run a `request` that `estimator` created. `estimator` then becomes the best model."""
    parameters = request.parameters
    is_limited = parameters.solver != "plain" and parameters.tol >= FuzzyCMeans().tol
    has_auto_init = isinstance(parameters.init, str) and parameters.init == "auto"
    planner = SweepPlanner(request.finds_range, may_screen=is_limited and has_auto_init)
    with guard_passes(request.source):
        fit = RunningFit.start(request, estimator.checkpoint, planner.plan_problems)
        driver, problems = fit.driver, list(fit.driver.problems.values())
        driver.run_solvers(problems, _MAX_SHARED_PASSES if is_limited else math.inf)
        rows = _compute_table_rows(driver, problems)
        elbows = {k: float(pair.mean()) for k, pair in planner.elbows.items()}
        scores, is_by_elbow = _choose_scores(rows, elbows)
        best_k, *other_peaks = _find_peaks(scores)
        best = driver.problems[best_k]
        shared_m, shared_result = best.m, best.result
        if isinstance(best, ScreenedProblem):
            best = create_full_problem(best)
            is_auto_m = parameters.m == "auto"
            best.start_solver(
                best.initializer.find_safe_m(FUZZIFIER_GRID[0]) if is_auto_m else shared_m
            )
            driver.finish_problem(best)
        else:
            driver.finish_selected_problem(best)
        if best.result is not shared_result and best.m == shared_m:  # rows compare only at one m
            rows |= _compute_table_rows(driver, [best])
        estimator.set_params(n_clusters=best_k).set_result(fit.build_result(best))

    others = {k: score for k, score in scores.items() if k != best_k}
    if is_by_elbow:
        ties = [k for k, score in others.items() if score > _ELBOW_TIE_RATIO * scores[best_k]]
        other_peaks = [k for k in other_peaks if scores[k] >= MIN_ELBOW]
        is_repeatable = bool(planner.elbows[best_k].min() >= MIN_ELBOW)
        is_separated = rows[best_k]["fuzzy_silhouette"] >= _MIN_SILHOUETTE
        has_outlier_cluster = find_tiny_clusters(best.result.last.mass.max(axis=1)).any()
        stands_out = is_repeatable and is_separated and not has_outlier_cluster and not ties
        # A sharp elbow beside the best one is no peak, but is as plausible as the other peaks.
        ties += [
            k for k in (best_k - 1, best_k + 1) if scores.get(k, 0) >= MIN_ELBOW and k not in ties
        ]
    else:
        ties = [k for k, s in others.items() if 1 - scores[best_k] > _NEAR_TIE_RATIO * (1 - s)]
        stands_out = not elbows and _has_clear_silhouette(rows, scores, best_k)
    ties = sorted(ties, key=lambda k: -scores[k])[:3]
    table = pd.DataFrame(rows.values(), pd.Index(list(rows), name="n_clusters"))
    if elbows:
        table.insert(3, "elbow", elbows.values())
    selection = Selection(table, estimator, other_peaks[:3], stands_out, ties)
    log.log(logging.INFO if stands_out else logging.WARNING, "%s", selection.verdict)
    return selection


def _choose_scores(rows: _TableRows, elbows: dict[int, float]) -> tuple[dict[int, float], bool]:
    """Each k's elbow and True, if any is sharp; otherwise each k's silhouette and False."""
    separated = [k for k, row in rows.items() if not row["coincident"]]
    is_by_elbow = any(elbows.get(k, 0) >= MIN_ELBOW for k in separated)
    scores = {k: elbows[k] if is_by_elbow else rows[k]["fuzzy_silhouette"] for k in separated}
    return {k: float(np.nan_to_num(scores.get(k, -1), nan=-1)) for k in rows}, is_by_elbow


def _has_clear_silhouette(rows: _TableRows, scores: dict[int, float], best_k: int) -> bool:
    losses = [1 - score for k, score in scores.items() if k != best_k]
    if losses and 1 - scores[best_k] < _STANDS_OUT_RATIO * np.median(losses):
        return True
    # A surplus center has to split a cluster, which raises Xie-Beni.
    next_row = rows.get(best_k + 1)
    return next_row is not None and next_row["xie_beni"] > _XIE_BENI_JUMP * rows[best_k]["xie_beni"]


def _find_peaks(scores: dict[int, float]) -> list[int]:
    """The values of k that score at least as well as their neighbors, best first."""
    padded = [-math.inf, *scores.values(), -math.inf]
    peaks = [k for i, k in enumerate(scores) if padded[i + 1] >= max(padded[i], padded[i + 2])]
    return sorted(peaks, key=lambda k: -scores[k])


def _compute_table_rows(driver: FitDriver, problems: list[Problem]) -> _TableRows:
    all_clusters = [problem.result.last.clusters for problem in problems]
    all_indices = compute_validity_indices(driver.runner, all_clusters, with_scatter=True)
    rows = {}
    for problem, indices in zip(problems, all_indices, strict=True):
        scatter = indices.pop("scatter")  # the objective of plain FCM, on all rows
        is_screened = isinstance(problem, ScreenedProblem)
        objective = scatter if is_screened else problem.result.last.sums.objective
        rows[problem.k] = {
            "k": problem.k,
            "m": problem.m,
            "objective": objective * problem.data.transform.unit**2,
            **indices,
            "converged": problem.result.converged,
            "coincident": problem.has_coincident_centers,
        }
    return rows
