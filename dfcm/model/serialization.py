"""A model to and from its JSON file."""

import msgspec
import numpy as np

import dfcm
from dfcm.array_types import Array
from dfcm.diagnostics.baseline import (
    FIRST_CLUSTER_INDEX,
    Baseline,
    ColumnSums,
    DriftScaler,
    DriftTotals,
)
from dfcm.diagnostics.partition_variation import PartitionVariation
from dfcm.errors import InputError, InputNotFoundError
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.model import schema as schema
from dfcm.model.fitted_model import FittedModel, parse_cluster_names
from dfcm.model.parameters import FitParameters
from dfcm.model.preprocessing import Preprocessing
from dfcm.model.schema import StoredModel
from dfcm.sources.schema import FeatureSignature, Note, RowFilters
from dfcm.storage.job_record import save_dfcm_file
from dfcm.storage.location import Location
from dfcm.variants import registry
from dfcm.variants.spatial import Neighborhood, Spatial


def serialize_model(model: FittedModel) -> bytes:
    return schema.encode_model(_convert_to_stored(model)).encode()


def save_model(model: FittedModel, file: Location) -> None:
    save_dfcm_file(file, serialize_model(model), "model")


def read_model_file(file: Location) -> tuple[Location, bytes]:
    """`file` is a model file, or a directory that holds `model.json`."""
    file = file / "model.json" if file.fs.isdir(file.path) else file
    content = file.read()
    if content is None:
        raise InputNotFoundError(f"{file} does not exist. Check the path.")
    return file, content


def parse_model(content: bytes, file: Location) -> FittedModel:
    stored = None
    try:
        stored = schema.decode_model(content, file)
        model = _convert_from_stored(stored)
        _validate_model(model)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        if isinstance(error, InputError):
            raise error if stored is None else InputError(f"{file}: {error}") from None
        raise InputError(
            f"{file} is damaged or is not a dfcm model ({type(error).__name__}: {error}). Use "
            "a file that `save` or `dfcm fit` wrote."
        ) from None
    return model


def _convert_to_stored(model: FittedModel) -> StoredModel:
    signature, filters, transform = model.signature, model.signature.row_filters, model.transform
    step = model.preprocessing.neighborhood
    return StoredModel(
        format="dfcm model",
        format_version=schema.FORMAT_VERSION,
        dfcm_version=dfcm.__version__,
        n_features=signature.n_features,
        features=signature.features,
        columns=signature.columns,
        variable=signature.variable,
        feature_dim=signature.feature_dim,
        key_columns=list(signature.key_columns),
        date_columns=list(signature.date_columns),
        categories=dict(signature.categories),
        na_values=filters.na_values,
        weight_column=model.weight_column,
        masked=filters.is_masked,
        mask_exclude_values=filters.mask_exclude_values,
        mask_exclude_bits=filters.mask_exclude_bits,
        mask_band=filters.mask_band,
        combine=filters.combine,  # type: ignore[arg-type]
        input_scale=filters.input_scale,  # type: ignore[arg-type]
        logged=model.preprocessing.log_features,
        neighbourhood=_store_neighbourhood(step) if isinstance(step, Neighborhood) else None,
        parameters=schema.StoredParameters(**model.stored_parameters),
        scale=model.scale,  # type: ignore[arg-type]
        m=model.m,
        m_reason=model.m_reason,
        objective=float(model.objective),
        objective_history=list(map(float, model.objective_history)),
        n_iter=model.n_iter,
        n_passes=model.n_passes,
        converged=bool(model.converged),
        n_rows=model.n_rows,
        n_rows_skipped=model.n_rows_skipped,
        missing_values=model.missing_values,
        cluster_centers=model.cluster_centers.tolist(),
        cluster_extras=model.cluster_extras.tolist(),
        space=schema.StoredSpace(
            origin=transform.origin.tolist(),
            factor=transform.factor.tolist(),
            unit=float(transform.unit),
            standardise_rows=transform.standardize_rows,
            cosine=transform.cosine,
            partial=transform.partial,
            needs_float64=bool(transform.needs_float64),
            min_cover=float(transform.min_coverage),
        ),
        notes=[schema.StoredNote(note.kind, note.names, note.detail) for note in model.notes],
        findings=model.findings,
        unpinned=model.unpinned,
        approximate=model.approximate,
        coincident=model.has_coincident_centers,
        masses=None if model.masses is None else model.masses.tolist(),
        baseline=None if model.baseline is None else _store_baseline(model.baseline),
        moved=model.moved,
        stability=model.stability,
        fitted_inputs=model.fitted_inputs,
        kept_columns=signature.kept_columns,
        cluster_names=model.cluster_names,
    )


def _store_neighbourhood(step: Neighborhood) -> schema.StoredNeighbourhood:
    return schema.StoredNeighbourhood(int(step.window), np.array(step.alpha).item(), step.factors)


def _store_baseline(baseline: Baseline) -> schema.StoredBaseline:
    scaler, totals = baseline.scaler, baseline.totals
    return schema.StoredBaseline(
        schema.StoredRuler(scaler.medians.tolist(), scaler.scales.tolist()),
        schema.StoredTotals(
            totals.label_counts.tolist(), totals.sums.tolist(), float(totals.weight_squares)
        ),
        [
            schema.StoredVariation(
                v.keys, v.is_temporal, v.partition_count, v.median_rows, v.margins.tolist()
            )
            for v in baseline.variations
        ],
    )


def _convert_from_stored(stored: StoredModel) -> FittedModel:
    space, step, k = stored.space, stored.neighbourhood, len(stored.cluster_centers)
    return FittedModel(
        parameters=_restore_parameters(stored.parameters),
        signature=FeatureSignature(
            n_features=stored.n_features,
            features=stored.features,
            columns=stored.columns,
            variable=stored.variable,
            feature_dim=stored.feature_dim,
            key_columns=stored.key_columns,
            kept_columns=stored.kept_columns,
            date_columns=stored.date_columns,
            categories=stored.categories,
            row_filters=RowFilters(
                stored.na_values,
                stored.masked,
                stored.mask_exclude_values,
                stored.mask_exclude_bits,
                stored.mask_band,
                stored.combine,
                stored.input_scale,
            ),
        ),
        preprocessing=Preprocessing(
            stored.logged,
            None if step is None else Neighborhood(step.window, step.alpha, step.factors),
        ),
        scale=stored.scale,
        m=stored.m,
        m_reason=stored.m_reason,
        objective=stored.objective,
        objective_history=stored.objective_history,
        n_iter=stored.n_iter,
        n_passes=stored.n_passes,
        converged=stored.converged,
        n_rows=stored.n_rows,
        n_rows_skipped=stored.n_rows_skipped,
        missing_values=stored.missing_values,
        cluster_centers=_create_array("cluster_centers", stored.cluster_centers, k),
        cluster_extras=_create_array("cluster_extras", stored.cluster_extras, k),
        transform=AffineTransform(
            origin=np.array(space.origin, float),
            factor=_create_array("space.factor", space.factor, len(space.origin)),
            unit=space.unit,
            standardize_rows=space.standardise_rows,
            cosine=space.cosine,
            partial=space.partial,
            needs_float64=space.needs_float64,
            min_coverage=space.min_cover,
        ),
        notes=[Note.from_stored(note.kind, note.names, note.detail) for note in stored.notes],
        findings=stored.findings,
        unpinned=stored.unpinned,
        approximate=stored.approximate,
        has_coincident_centers=stored.coincident,
        masses=None if stored.masses is None else _create_array("masses", stored.masses, k),
        baseline=None if stored.baseline is None else _restore_baseline(stored.baseline, k),
        moved=stored.moved,
        stability=stored.stability,
        weight_column=stored.weight_column,
        fitted_inputs=stored.fitted_inputs,
        cluster_names=parse_cluster_names(stored.cluster_names or None, k),
    )


def _restore_parameters(stored: schema.StoredParameters) -> FitParameters:
    values = msgspec.structs.asdict(stored)
    if not isinstance(stored.variant, str):
        values["variant"] = registry.from_stored(stored.variant)
    return FitParameters.from_dict(values)


def _create_array(key: str, values: list[float] | schema.Matrix, *leading_shape: int) -> Array:
    array = np.array(values, float)
    if array.shape[: len(leading_shape)] != leading_shape:
        raise ValueError(f"`{key}` has shape {array.shape}, which does not match the other keys")
    return array


def _restore_baseline(stored: schema.StoredBaseline, k: int) -> Baseline:
    ruler, totals, width = stored.ruler, stored.totals, len(stored.ruler.middle)
    margins_shape = 2, k + 1 + 3 * width
    return Baseline(
        DriftScaler(np.array(ruler.middle, float), _create_array("reach", ruler.reach, width)),
        DriftTotals(
            _create_array("labels", totals.labels, k + FIRST_CLUSTER_INDEX),
            _create_array("sums", totals.sums, len(ColumnSums._fields), width),
            totals.weight_squares,
        ),
        tuple(
            PartitionVariation(
                v.keys,
                v.is_temporal,
                v.partition_count,
                v.median_rows,
                _create_array("margins", v.margins, *margins_shape),
            )
            for v in stored.variations
        ),
    )


def _validate_model(model: FittedModel) -> None:
    """Check the keys against each other. The kernels do not check array bounds."""
    parameters, transform = model.parameters, model.transform
    signature, step = model.signature, model.preprocessing.neighborhood
    variant, k, d = parameters.variant, model.k, model.n_features
    width = d + variant.has_auxiliary_feature
    has_expected_step = step is None
    if isinstance(variant, Spatial):
        has_expected_step = isinstance(step, Neighborhood) and len(step.factors) == d
        has_expected_step &= step == Neighborhood(
            variant.window, variant.alpha, getattr(step, "factors", ())
        )
    features, columns = set(signature.features or ()), set(signature.columns or ())
    category_features = {
        f"{column}={value}" for column, values in signature.categories.items() for value in values
    }
    logged = Preprocessing.from_log_parameter(
        parameters.log, signature.get_feature_names("")
    ).log_features
    checks = {
        "n_clusters": parameters.n_clusters == k,
        "n_features": signature.n_features == d > 0,
        "features": signature.features is None or len(signature.features) == d,
        "categories": category_features <= features and all(signature.categories.values()),
        "date_columns": {*signature.date_columns, *signature.categories} <= columns,
        "logged": model.preprocessing.log_features == logged,
        "neighbourhood": has_expected_step,
        "space": len(transform.origin) == width
        and transform.cosine == (parameters.metric == "cosine")
        and transform.partial == (parameters.missing == "partial")
        and transform.standardize_rows == (parameters.scale == "row"),
        "cluster_extras": variant.is_valid_extra_state(model.cluster_extras, width),
        "masses": model.masses is None or model.masses.shape[1] in (1, width),
        "baseline": (model.baseline is None) == (model.masses is None)
        and (model.baseline is None or len(model.baseline.scaler.medians) in (1, d + 1)),
        "unpinned": max(model.unpinned, default=0) < k,
        "moved": model.moved is None or len(model.moved) == k,
        "stability": model.stability is None or len(model.stability) == k,
    }
    for key, is_consistent in checks.items():
        if not is_consistent:
            raise ValueError(f"`{key}` does not match the other keys")
    with np.errstate(all="ignore"):
        if not np.isfinite(model.clusters.state).all():
            raise ValueError("`cluster_centers` or `cluster_extras` is not finite")
