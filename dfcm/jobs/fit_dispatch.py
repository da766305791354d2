"""Finish a fit with known labels or the multi-center variant, and refuse what they lack."""

from collections.abc import Mapping

from dfcm.engine.driver import FitDriver, Problem
from dfcm.engine.known_labels import KnownRows, LabelProvider, fit_with_known_rows
from dfcm.engine.subclusters import fit_multi_center
from dfcm.errors import InputError
from dfcm.model.parameters import FitParameters
from dfcm.sources.source import RowSource
from dfcm.variants import FCM, MultiCenter
from dfcm.variants.multi_center import MAX_SUBCLUSTERS


def reject_options(variant: FCM, has_labels: bool, options: Mapping[str, bool]) -> None:
    """Raise `InputError` if one of `options` is set together with either feature."""
    if has_labels or isinstance(variant, MultiCenter):
        feature = "known_labels" if has_labels else "variant='multi-center'"
        for option in (option for option, is_set in options.items() if is_set):
            raise InputError(f"{feature} cannot be used with {option}. Drop one of the two.")


def require_supported_fit(
    parameters: FitParameters, source: RowSource, cluster_counts: list[int], has_labels: bool
) -> None:
    variant, k = parameters.variant, max(cluster_counts)
    options = {
        "select": len(cluster_counts) > 1,
        "a model or centers in init": parameters.has_initial_centers,
        "solver='sample'": has_labels and parameters.solver == "sample",
        "metric='manhattan'": parameters.metric == "manhattan",
        f"variant={variant.name!r}": type(variant) is not FCM
        and not isinstance(variant, MultiCenter),
        "combine='samples'": has_labels and source.options.combine == "samples",
    }
    reject_options(variant, has_labels, options)
    if isinstance(variant, MultiCenter):
        is_sparse = bool(source.plan_layout().blocks.nonzeros_per_row)
        reject_options(variant, False, {"sparse rows": is_sparse})
        if k > (limit := variant.n_subclusters or MAX_SUBCLUSTERS):
            raise InputError(
                f"variant='multi-center' needs a subcluster for each of n_clusters={k}, and has "
                f"n_subclusters={limit}. Lower n_clusters, or raise n_subclusters up to "
                f"{MAX_SUBCLUSTERS:,}."
            )


def finish_problem(
    driver: FitDriver, problem: Problem, variant: FCM, labels: LabelProvider | None
) -> list[str]:
    """Returns notes for the user. Under `MultiCenter`, `problem` was started as plain FCM."""
    known = KnownRows.from_pass(driver.runner, problem, labels) if labels else None
    if isinstance(variant, MultiCenter):
        return fit_multi_center(driver, problem, variant, known)
    if known:
        return fit_with_known_rows(driver.runner, problem, known)
    driver.finish_problem(problem)
    return []
