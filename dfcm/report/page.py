"""Render the report as one self-contained HTML page."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import dfcm
from dfcm.dataflow.thread_executor import limit_blas_threads
from dfcm.diagnostics import ClusterProfile
from dfcm.errors import escape_control_characters, format_count
from dfcm.estimator import FuzzyCMeans, PathLike
from dfcm.model.grouped_model import GroupedModel
from dfcm.report import charts, graphics, tables
from dfcm.report.estimates import SampleEstimates, get_feature_names, require_sketch
from dfcm.selection import Selection
from dfcm.storage.job_record import save_dfcm_file
from dfcm.storage.location import Location

if TYPE_CHECKING:
    from jinja2 import Template

log = logging.getLogger("dfcm")


@limit_blas_threads()
def render(
    model: FuzzyCMeans, selection: Selection | None = None, profile: ClusterProfile | None = None
) -> str:
    """Return the report as HTML. The same fit gives the same text.

    Parameters
    ----------
    model : FuzzyCMeans or GroupedFuzzyCMeans
    selection : Selection, optional
        The sweep that chose `model`. It adds the validity indices.
    profile : Profile, optional
        Exact statistics of all rows. By default they are estimated from the fit's sample.

    Raises
    ------
    NotFittedError, InputError
        If `model` is not fitted, or has no sample because it was loaded.
    """
    if isinstance(grouped := model.model_, GroupedModel):
        return _load_template("groups.html").render(tables.create_group_context(grouped, profile))
    return _load_template("page.html").render(_create_context(model, profile), selection=selection)


def save(model_or_selection: FuzzyCMeans | Selection, path: PathLike) -> None:
    """Write the report as one HTML file.

    Parameters
    ----------
    model_or_selection : FuzzyCMeans or Selection
        A fitted model that has its sample, or a sweep, which is reported with its best model.
    path : str or path-like
        A local path or a URL.

    Raises
    ------
    InputError
        If the model has no sample, or `path` is a directory.
    OutputExistsError
        If `path` holds a file that is not a dfcm report.
    """
    if isinstance(model_or_selection, Selection):
        page = render(model_or_selection.best, model_or_selection)
    else:
        page = render(model_or_selection)
    save_dfcm_file(Location.from_path(path), page.encode(), "report")


def _create_context(estimator: FuzzyCMeans, profile: ClusterProfile | None) -> dict[str, Any]:
    """Read the template's values here, where the type checker sees the attribute names."""
    estimates, model, sketch = (
        SampleEstimates.from_model(estimator),
        estimator.model_,
        require_sketch(estimator),
    )
    noise_fraction, fractions = tables.compute_fractions(model, estimates, profile)
    return {
        "estimator": estimator,
        "model": model,
        "estimates": estimates,
        "features": get_feature_names(estimator),
        "n_features": model.n_features,
        "n_rows": model.n_rows,
        "n_rows_skipped": model.n_rows_skipped,
        "n_iter": model.n_iter,
        "n_passes": model.n_passes,
        "converged": model.converged,
        "objective": model.objective,
        "m_reason": model.m_reason,
        "parameters": model.stored_parameters,
        "findings": model.findings,
        "notes": model.notes,
        "missing_values": model.missing_values,
        "has_stability": bool(model.stability),
        "has_moved": bool(model.moved),
        "has_noise_cluster": model.clusters.variant.has_noise_cluster,
        "standardizes_rows": model.transform.standardize_rows,
        "normalizes_rows": model.transform.normalizes_rows,
        "uses_partial_rows": model.transform.partial,
        "input_name": sketch.input_name,
        "shape": sketch.shape,
        "dims": sketch.dims,
        "sample_size": len(sketch.sample),
        "has_sampled_map": sketch.label_map is not None and not profile,
        "sampled_noise": estimates.noise_fraction,
        "ambiguous_fraction": estimates.ambiguous_fraction,
        "mean_max_membership": estimates.weights.dot(estimates.max_memberships),
        "overlaps": estimates.find_overlaps(charts.MAX_PAIRS),
        "noise_fraction": noise_fraction,
        "fractions": fractions,
        "mean_memberships": profile.mean_memberships if profile else estimates.mean_memberships,
        "is_exact": profile is not None,
        "label_counts": profile.counts if profile else None,
        "extents": profile.extents if profile else {},
        "overview": profile.overview if profile else None,
        "passthrough": tables.create_passthrough_columns(estimator, profile) if profile else [],
        "examples": tables.format_exemplars(estimator, profile) if profile else [],
    }


@functools.cache
def _load_template(name: str) -> Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dfcm", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": charts.format_number, "percent": charts.format_percent}
    environment.filters |= {"counted": format_count, "commas": "{:,}".format}
    environment.filters |= {"shortened": charts.shorten_text, "color": charts.get_label_color}
    environment.globals |= {"charts": charts, "graphics": graphics, "tables": tables}
    environment.globals |= {"guard": _render_figure, "palette_size": len(charts.PALETTE)}
    return environment.get_template(name, globals={"version": dfcm.__version__})


def _escape_text(value: Any) -> Any:
    """Escape the control characters of a plain `str`. `Markup` is left unchanged."""
    return (
        escape_control_characters(value)
        if type(value) is str and not value.isprintable()
        else value
    )


def _render_figure(description: str, caller: Callable[[], str]) -> str:
    """Render a figure. If that fails, return a warning so that the page still renders."""
    from markupsafe import Markup

    try:
        return caller()
    except Exception as error:
        message = (
            f"The figure of {description} could not be drawn ({type(error).__name__}: {error})."
        )
        log.warning("%s", message)
        return Markup('<p class="warning">{}</p>').format(escape_control_characters(message))
