"""Chooses the working space's affine transform from the input statistics and `scale`."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csc_array, issparse

from dfcm.array_types import Array, get_stored_values, to_dense
from dfcm.errors import InputError
from dfcm.kernels.affine_transform import (
    FLOAT32,
    AffineTransform,
    estimate_medians,
    floor_power_of_two,
)
from dfcm.kernels.moments import Moments
from dfcm.model.parameters import FeatureUnits, FitParameters

MAX_SPREAD_RATIO = 10  # spreads that differ by more than this are taken to be in different units
_MIN_VECTOR_WIDTH = 64  # this many unnamed columns are taken as one vector, such as pixels


def infer_units(
    sources: Sequence[str], categorical: Collection[str], is_forced: bool, has_header: bool = True
) -> FeatureUnits:
    """Group features by unit, from their columns' or variables' names: `pca0` goes with `pca1`.

    Without a header, the names were generated and say nothing about units.
    """
    group_ids: dict[str, int] = {}
    ignores_digits = has_header or len(sources) >= _MIN_VECTOR_WIDTH
    stems = {
        name: re.sub(r"(?i)(?<=^b)8a$|[-+]?\d+(\.\d+)?", "#", name) if ignores_digits else name
        for name in dict.fromkeys(sources)
    }
    unit_groups = [
        -1 if name in categorical else group_ids.setdefault(stems[name], len(group_ids))
        for name in sources
    ]
    return FeatureUnits(np.array(unit_groups), is_forced)


def create_base_transform(d: int, parameters: FitParameters) -> AffineTransform:
    is_partial = parameters.missing == "partial"
    return AffineTransform.create_identity(
        d,
        standardize_rows=parameters.scale == "row",
        cosine=parameters.metric == "cosine",
        partial=is_partial,
        min_coverage=1 - parameters.max_missing if is_partial else 0.0,
    )


def _compute_std(moments: Moments) -> Array:
    return np.sqrt(moments.scatter / moments.mass)


def compute_unit_group_spreads(moments: Moments, units: FeatureUnits) -> Array:
    """Return each feature's unit group's standard deviation; 0 if constant or categorical.

    A two-valued feature counts by its range, or scaling would inflate a rare flag.
    """
    variances, ranges = moments.scatter / moments.mass, moments.high - moments.low
    # A variance reaches this bound only if every value lies at one end or the other.
    bound = (moments.high - moments.mean) * (moments.mean - moments.low)
    squares = np.where(variances >= 0.999 * bound, ranges**2, variances)
    is_counted = (units.unit_groups >= 0) & (ranges > 0)
    sums, sizes = (
        np.bincount(units.unit_groups + 1, is_counted * values) for values in (squares, 1)
    )
    return np.sqrt(sums / np.maximum(sizes, 1))[units.unit_groups + 1]


def resolve_scale(moments: Moments, parameters: FitParameters) -> str | None:
    """Return `parameters.scale`, with "auto" resolved to "standard" or None."""
    if parameters.scale != "auto":
        return parameters.scale
    if parameters.units is None:
        return None
    spreads = compute_unit_group_spreads(moments, parameters.units)
    spreads = spreads[spreads > 0]
    have_different_units = len(spreads) and spreads.max() > MAX_SPREAD_RATIO * spreads.min()
    return "standard" if have_different_units or parameters.units.is_forced else None


def _compute_quartiles(rows: Array, weights: Array) -> Array:
    """Return (3, d) quartiles, interpolated as numpy's if integer weights were repeated rows."""
    weights, quartiles = weights / min(weights.min(), 1), np.zeros((3, rows.shape[1]))
    features = np.arange(rows.shape[1])
    if issparse(rows):  # a feature that is mostly zeros has all quartiles 0
        features, rows = features[weights @ (rows != 0) >= weights.sum() / 5], csc_array(rows)
    for feature in features:
        values = to_dense(rows[:, feature : feature + 1])[:, 0]
        order = np.argsort(values)[: np.count_nonzero(values == values)]
        cumulative = np.cumsum(weights[order]) if len(order) else np.ones(1)
        positions = np.array([0.25, 0.5, 0.75]) * (cumulative[-1] - 1)
        bounds = np.floor(positions) + np.array([[0], [1]])
        ranks = np.searchsorted(cumulative, bounds, side="right")
        low, high = np.append(values[order], 0)[ranks.clip(max=len(cumulative) - 1)].astype(float)
        quartiles[:, feature] = low + (high - low) * (positions % 1)
    return quartiles


def _compute_offset_and_scale(
    moments: Moments, rows: Array, weights: Array, parameters: FitParameters
) -> tuple[Array, Array] | None:
    """Return the (d,) values that `scale` subtracts and divides by, or None if it does neither."""
    scale = resolve_scale(moments, parameters)
    if scale == "standard" and parameters.scale == "auto" and parameters.units is not None:
        return moments.mean, compute_unit_group_spreads(moments, parameters.units)
    if scale == "standard":
        return moments.mean, _compute_std(moments)
    if scale == "minmax":
        return moments.low, moments.high - moments.low
    if scale == "robust":
        low, median, high = _compute_quartiles(rows, weights)
        return median, np.where(high > low, high - low, _compute_std(moments))
    return None


def _choose_origin(probe: Array) -> Array:
    """Return the median, unless it is a far sentinel: subtracting that would lose precision."""
    origin, ordered = estimate_medians(probe, len(probe)), np.sort(probe, axis=0).astype(np.float64)
    is_repeat = np.vstack([np.zeros_like(ordered[:1], bool), ordered[1:] == ordered[:-1]])
    if not is_repeat.any():
        return origin
    ordered[is_repeat] = np.nan
    distinct_median = estimate_medians(ordered, len(ordered))
    deviation = estimate_medians(np.abs(ordered - distinct_median), len(ordered))
    return np.where(np.abs(origin - distinct_median) > 100 * deviation, distinct_median, origin)


def choose_transform(
    moments: Moments, rows: Array, weights: Array, parameters: FitParameters
) -> AffineTransform:
    """Center the data and scale it to about unit size, so that float32 keeps its precision."""
    transform = create_base_transform(rows.shape[1], parameters)
    probe = rows[:: -(-len(rows) // 256)]
    is_centered = not (transform.normalizes_rows or issparse(rows))  # sparse rows keep their zeros
    origin = _choose_origin(probe) if is_centered else transform.origin
    factor, unit = transform.factor, 1.0
    if parameters.variant.has_auxiliary_feature:
        origin[-1] = 0
    if scaling := _compute_offset_and_scale(moments, rows, weights, parameters):
        factor = 1 / np.where(scaling[1] > 0, scaling[1], 1)
        if transform.cosine:  # directions are measured from the origin, so use the scaling's offset
            origin = scaling[0].astype(FLOAT32 if rows.dtype == FLOAT32 else float).astype(float)
    if issparse(rows) and origin.any():
        raise InputError(
            f"metric='cosine' with scale={parameters.scale!r} cannot be used with sparse rows: it "
            "would turn their zeros into other numbers. Drop one of the two."
        )
    if parameters.units is not None and (is_category := parameters.units.unit_groups < 0).any():
        deviations = (_compute_std(moments) * factor)[~is_category & (moments.high > moments.low)]
        is_unit = (scaling and parameters.scale != "minmax") or not len(deviations)
        typical_std = 1 if is_unit else np.sqrt(np.mean(deviations**2))
        # two categories differ by 1
        factor = np.where(is_category, typical_std / math.sqrt(2), factor)

    extent = np.maximum(moments.high - origin, origin - moments.low) * factor
    if transform.normalizes_rows and not scaling:
        factor = factor / floor_power_of_two(
            float(np.nanmax(np.abs(get_stored_values(probe)), initial=0))
        )
    elif not scaling:
        unit = floor_power_of_two(extent.max())
        factor = factor / unit
    needs_float64 = parameters.variant.needs_float64
    if is_centered:
        offsets = np.sort(np.fmax.reduce(np.abs(probe - origin) * factor, axis=1))
        offsets = offsets[offsets > 0]
        # In float32, one huge value makes the squares of ordinary ones underflow. With many, the
        # rounding error of their center outweighs the ordinary values.
        min_offset = max(1e-8 * extent.max() / unit, 1e-4 * (_compute_std(moments) * factor).max())
        needs_float64 |= bool(len(offsets) and offsets[len(offsets) // 8] < min_offset)
    return replace(transform, origin=origin, factor=factor, unit=unit, needs_float64=needs_float64)
