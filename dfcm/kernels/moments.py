"""Per-feature counts, means, variances and ranges of a block, computed in one pass."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse

from dfcm.array_types import Array
from dfcm.kernels.affine_transform import AffineTransform, estimate_medians, floor_power_of_two
from dfcm.kernels.cpu import narrow_layout, sparse_layout
from dfcm.kernels.cpu.compilation import get_kernel
from dfcm.kernels.cpu.dispatch import (
    DtypeOverflowError,
    create_range_error,
    rescale_weights,
    run_in_narrowest_dtype,
)
from dfcm.kernels.cpu.loops import Stage, copy_to_output
from dfcm.kernels.cpu.simd import (
    broadcast,
    count_lanes,
    load,
    load_scalar,
    maximum,
    minimum,
    reduce_sum,
    store,
    where,
)
from dfcm.kernels.cpu.tile import COST, MAX_LANES, WEIGHT, TileBuffers, TileConfig

_MAX_MAGNITUDE = 1e145


@dataclass(frozen=True, eq=False)
class Moments:
    """Per-feature statistics, each of shape (d,), over the rows that are not skipped."""

    missing_counts: Array  # counted over all rows, including skipped ones
    mass: Array  # Σ w
    mean: Array
    scatter: Array  # Σ w (x − mean)²
    low: Array
    high: Array

    def __add__(self, other: Self) -> Moments:
        mass = self.mass + other.mass
        fraction = other.mass / np.where(mass > 0, mass, 1)
        delta = other.mean - self.mean
        return Moments(
            self.missing_counts + other.missing_counts,
            mass,
            np.where(self.mass > 0, self.mean + delta * fraction, other.mean),
            self.scatter + other.scatter + delta * (delta * self.mass * fraction),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )


def _build_moments_loop() -> Stage:
    def accumulate_moments(
        rows: Array,
        config: TileConfig,
        offset: int,
        tile: TileBuffers,
        affine: Array,
        sums: Array,
        extremes: Array,
        out_squares: Array,
    ) -> bool:
        """Accumulate per-lane extremes and, after `affine`, Σw, Σwx, Σwx² and each row's |x|²."""
        points, row_state, d = tile.points, tile.row_state, rows.shape[1]
        for start in range(0, config.n, config.tile_rows):
            size = narrow_layout.load_tile(rows, config, start, tile, d, d)
            if not size.in_range:
                return False
            for i in range(0, size.width, count_lanes(points)):
                store(row_state, COST, i, 0)
            for f in range(d):
                mass = first = second = broadcast(points, 0)
                low, high = load(extremes, f, 0), load(extremes, d + f, 0)
                for i in range(0, size.width, count_lanes(points)):
                    weight = load(row_state, WEIGHT, i) * load(points, d + f * size.partial, i)
                    value = where(weight > 0, load(points, f, i), np.nan)
                    low, high = minimum(value, low), maximum(value, high)
                    x = where(
                        weight > 0,
                        (value - load_scalar(affine, 0, f)) * load_scalar(affine, 1, f),
                        0,
                    )
                    mass += weight
                    first += weight * x
                    second += weight * x * x
                    store(row_state, COST, i, load(row_state, COST, i) + x * x)
                store(extremes, f, 0, low)
                store(extremes, d + f, 0, high)
                sums[0, f] += reduce_sum(mass)
                sums[1, f] += reduce_sum(first)
                sums[2, f] += reduce_sum(second)
            for i in range(0, size.width, count_lanes(points)):
                store(points, 0, i, load(row_state, COST, i))
            copy_to_output(points, row_state, offset + start, size.row_count, out_squares)
        return True

    return accumulate_moments


def compute_moments(
    rows: Any, weights: Array | None, transform: AffineTransform, per_feature: bool
) -> tuple[Moments, Array]:
    """The block's moments, and each row's squared distance from its center (NaN if skipped).

    `transform` determines row normalization and the handling of missing values. Distances are in
    arbitrary units: one for each feature if `per_feature`, else one for all.
    """
    if issparse(rows):
        rows = sparse_layout.validate_sparse_rows(rows, transform)
        return _compute_sparse_moments(rows, weights, transform, per_feature)
    n, d = rows.shape
    origin = np.zeros(d) if transform.normalizes_rows else estimate_medians(rows, 64)
    extent = np.fmax.reduce(np.abs(rows[:: -(-n // 64)] - origin), axis=0, initial=0)
    extent = np.where(np.isfinite(extent), extent, 0)
    units = _select_units(extent, origin, per_feature and not transform.normalizes_rows)
    reference = replace(transform, origin=origin, factor=1 / units)
    if transform.normalizes_rows:  # rescale first, so that squares cannot overflow or underflow
        return _compute_dense_moments(rows, weights, reference, transform)
    moments, squares = _compute_dense_moments(rows, weights, transform, reference)
    # The 64 probed rows may have negligible weight (fill values). If so, redo about the mean.
    extent = np.maximum(moments.high - moments.low, 0)
    is_off_center = (moments.mean - origin) ** 2 * moments.mass > 64 * moments.scatter
    if ((extent > 0) & (is_off_center | (extent < 1e-12 * units))).any():
        factor = 1 / _select_units(extent, moments.mean, per_feature)
        reference = replace(transform, origin=moments.mean, factor=factor, needs_float64=True)
        return _compute_dense_moments(rows, weights, transform, reference)
    return moments, squares


def _select_units(extent: Array, origin: Array, per_feature: bool) -> Array:
    common = floor_power_of_two(extent.max() or np.abs(origin).max())
    return np.where(extent > 0, extent, common) if per_feature else np.full(len(extent), common)


def _compute_dense_moments(
    rows: Array, weights: Array | None, transform: AffineTransform, reference: AffineTransform
) -> tuple[Moments, Array]:
    """Moments of the rows under `transform`, accumulated relative to `reference.origin`."""
    n, d = rows.shape
    weights, weight_scale = rescale_weights(weights)

    def compute(dtype: np.dtype) -> tuple[Moments, Array]:
        if dtype not in reference.coefficients:
            raise DtypeOverflowError
        layout = narrow_layout.NarrowLayout(transform, dtype)
        affine = reference.coefficients[dtype].copy()
        tile = layout.allocate_tile(rows, 0, 2 * d, 0)
        extremes = np.full((2 * d, MAX_LANES), np.inf, dtype)
        extremes[d:] = -np.inf
        sums, squares = np.zeros((3, d)), np.empty((1, n), dtype)
        loop = get_kernel(_build_moments_loop, dtype)
        layout.run_loop(loop, rows, weights, 0, tile, affine, sums, extremes, squares)
        if not np.isfinite(sums).all() or np.isinf(squares).any():
            raise DtypeOverflowError
        (mass, first, second), (origin, factor) = sums, affine.astype(np.float64)
        low, high = extremes[:d].min(axis=1).astype(float), extremes[d:].max(axis=1).astype(float)
        shift = first / np.where(mass > 0, mass, 1)
        mean = np.where(mass > 0, np.clip(origin + shift / factor, low, high), origin)
        scatter = np.where(low < high, np.maximum(second - first * shift, 0), 0) / factor / factor
        mass, scatter = mass * weight_scale, scatter * weight_scale
        return Moments(tile.missing_counts, mass, mean, scatter, low, high), squares[0]

    return run_in_narrowest_dtype(rows, transform, compute)


def _compute_sparse_moments(
    rows: Any, weights: Array | None, transform: AffineTransform, per_feature: bool
) -> tuple[Moments, Array]:
    (n, d), features, values = rows.shape, rows.indices, rows.data.astype(np.float64)
    row_indices = np.repeat(np.arange(n, dtype=np.int32), np.diff(rows.indptr))
    is_missing = np.isnan(values)
    values[is_missing] = 0
    if not max(values.max(initial=0), -values.min(initial=0)) < _MAX_MAGNITUDE:
        raise create_range_error(rows)
    usable = np.bincount(row_indices[is_missing], minlength=n) == 0
    missing_counts = _sum_by_index(features[is_missing], None, d)
    if transform.cosine:
        lengths = np.sqrt(_sum_by_index(row_indices, values**2, n))
        usable &= lengths > 0
        values /= np.where(usable, lengths, 1)[row_indices]
    weights = np.where(usable, 1.0 if weights is None else weights, 0.0)
    if not (has_weight := weights > 0).all():
        is_included = has_weight[row_indices]
        features, values = features[is_included], values[is_included]
        row_indices = row_indices[is_included]

    mass, value_weights = weights.sum(dtype=np.float64), weights[row_indices]
    has_zeros = _sum_by_index(features, None, d) < has_weight.sum()
    mean = _sum_by_index(features, value_weights * values, d) / (mass or 1)
    offsets = (values - mean[features]) ** 2
    zero_offsets = np.where(has_zeros, mean**2, 0)  # a zero's squared offset
    scatter = _sum_by_index(features, value_weights * offsets, d)
    scatter += np.maximum(mass - _sum_by_index(features, value_weights, d), 0) * zero_offsets
    low, high = np.where(has_zeros, 0, np.inf), np.where(has_zeros, 0, -np.inf)
    np.minimum.at(low, features, values)
    np.maximum.at(high, features, values)

    scales = _select_units(np.maximum(high - low, 0), mean, per_feature) ** -2
    squares = _sum_by_index(row_indices, (offsets - zero_offsets[features]) * scales[features], n)
    squares = np.where(usable, np.maximum(squares + (zero_offsets * scales).sum(), 0), np.nan)
    return Moments(missing_counts, np.full(d, mass), mean, scatter, low, high), squares


def _sum_by_index(indices: Array, values: Array | None, count: int) -> Array:
    return np.bincount(indices, values, count).astype(np.float64, copy=False)
