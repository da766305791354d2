"""The three compiled stages of fuzzy c-means on one tile. A variant overrides some of them.

`cluster_table` has one row per cluster, starting with its center. `parameters[0]` is the fuzzifier.
"""

import math

from dfcm.array_types import Array
from dfcm.kernels.cpu.compilation import VECTOR_REGISTERS, stage
from dfcm.kernels.cpu.simd import (
    GROUP,
    Vector,
    add_dot_products,
    broadcast,
    count_lanes,
    load,
    load_scalar,
    minimum,
    prefetch,
    store,
    where,
)
from dfcm.kernels.cpu.simd_math import exp2, find_integer_exponent, integer_power, log2, power
from dfcm.kernels.cpu.tile import COST, COVERAGE, WEIGHT, TileSize

# How many rows of a tile's arrays fit in the L1 cache, and in the L2 cache.
_PANEL, _BAND = 16, 256


@stage
def _compute_partial_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """Squared distances over each row's non-missing features, divided by its coverage."""
    for i in range(0, size.width, count_lanes(points)):
        coverage = load(row_state, COVERAGE, i)
        scale = where(coverage > 0, 1 / coverage, 1)
        for j in range(0, size.k, 2):
            sum0 = sum1 = broadcast(points, 0)
            for f in range(size.d):
                x, is_present = load(points, f, i), load(points, size.d + f, i)
                diff0 = x - is_present * load_scalar(cluster_table, j, f)
                diff1 = x - is_present * load_scalar(cluster_table, j + 1, f)
                sum0 += diff0 * diff0
                sum1 += diff1 * diff1
            store(distances, j, i, sum0 * scale)
            store(distances, j + 1, i, sum1 * scale)


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    """Squared distances to the centers, from differences: an expanded square would cancel."""
    if size.partial:
        _compute_partial_distances(points, row_state, cluster_table, size, distances)
        return
    next_address, feature_step, group_step = size.prefetch_plan
    for i in range(0, size.width, count_lanes(points)):
        for j in range(0, size.k, GROUP):
            sum0 = sum1 = sum2 = sum3 = broadcast(points, 0)
            for f in range(size.d):
                prefetch(next_address + f * feature_step)
                x = load(points, f, i)
                diff0 = x - load_scalar(cluster_table, j, f)
                diff1 = x - load_scalar(cluster_table, j + 1, f)
                diff2 = x - load_scalar(cluster_table, j + 2, f)
                diff3 = x - load_scalar(cluster_table, j + 3, f)
                sum0 += diff0 * diff0
                sum1 += diff1 * diff1
                sum2 += diff2 * diff2
                sum3 += diff3 * diff3
            store(distances, j, i, sum0)
            store(distances, j + 1, i, sum1)
            store(distances, j + 2, i, sum2)
            store(distances, j + 3, i, sum3)
            next_address += group_step


@stage
def _compute_hard_memberships(
    distances: Array, row_state: Array, size: TileSize, is_fitting: bool, memberships: Array
) -> None:
    """Assign each row entirely to its nearest center; the lowest index wins ties."""
    for i in range(0, size.width, count_lanes(distances)):
        nearest = _find_min_distance(distances, size, i)
        store(row_state, COST, i, nearest)
        remaining = load(row_state, WEIGHT, i) if is_fitting else broadcast(row_state, 1)
        for j in range(size.candidate_count):
            membership = where(load(distances, j, i) > nearest, 0, remaining)
            store(memberships, j, i, membership)
            remaining -= membership


@stage
def _find_min_distance(distances: Array, size: TileSize, i: int) -> Vector:
    nearest = load(distances, 0, i)
    for j in range(1, size.candidate_count):
        nearest = minimum(nearest, load(distances, j, i))
    return nearest


@stage
def compute_memberships(
    distances: Array,
    row_state: Array,
    cluster_table: Array,
    parameters: Array,
    size: TileSize,
    is_fitting: bool,
    memberships: Array,
) -> None:
    """Store the update weights w·uᵐ if `is_fitting`, else the memberships u; and each row's cost.

    With r = D_min / D ≤ 1, v = r^(1/(m−1)) and s = Σ v: u = v / s and uᵐ = v · r · s⁻ᵐ.
    That takes one power per element, and none can overflow.
    """
    m = parameters[0]
    if m == 1:
        _compute_hard_memberships(distances, row_state, size, is_fitting, memberships)
        return
    exponent = 1 / (m - 1)
    int_exponent, min_base = (
        (1, 0.0) if m == 2 else find_integer_exponent(exponent, distances.itemsize)
    )
    for i in range(0, size.width, count_lanes(distances)):
        nearest, s = _find_min_distance(distances, size, i), broadcast(distances, 0)
        for j in range(size.candidate_count):
            distance = load(distances, j, i)
            r = where(distance > nearest, nearest / distance, 1)
            if m == 2:
                v = r
            elif int_exponent:
                v = integer_power(where(r > min_base, r, 0), int_exponent)
            else:
                v = power(r, exponent)
            s += v
            store(memberships, j, i, v * r if is_fitting else v)
        inverse = 1 / s
        damping = inverse if m == 2 else power(inverse, m - 1)
        store(row_state, COST, i, nearest * damping)
        factor = inverse * damping * load(row_state, WEIGHT, i) if is_fitting else inverse
        for j in range(size.k):
            store(memberships, j, i, load(memberships, j, i) * factor)


@stage
def compute_softmax_memberships(
    distances: Array,
    row_state: Array,
    temperature: float,
    size: TileSize,
    is_fitting: bool,
    memberships: Array,
) -> None:
    """Store w·u if `is_fitting`, else u ∝ exp(−D / T). The cost is Σ u (D + T ln(k u)) ≥ 0."""
    if temperature < (1e-37 if row_state.itemsize == 4 else 1e-300):
        _compute_hard_memberships(distances, row_state, size, is_fitting, memberships)
        return
    half_distance = temperature * math.log(2)  # the distance over which u halves
    for i in range(0, size.width, count_lanes(distances)):
        nearest, s = _find_min_distance(distances, size, i), broadcast(distances, 0)
        for j in range(size.k):
            v = exp2((nearest - load(distances, j, i)) * (1 / half_distance))
            s += v
            store(memberships, j, i, v)
        inverse = 1 / s
        store(row_state, COST, i, nearest + log2(inverse * size.k) * half_distance)
        factor = inverse * load(row_state, WEIGHT, i) if is_fitting else inverse
        for j in range(size.k):
            store(memberships, j, i, load(memberships, j, i) * factor)


@stage
def add_products(
    left: Array, k: int, right: Array, right_count: int, width: int, sums: Array
) -> None:
    """sums[:k, :right_count] += left[:k] @ right[:right_count].T"""
    for band in range(0, right_count, _BAND):
        for panel in range(0, k, _PANEL):
            for f in range(band, min(band + _BAND, right_count), VECTOR_REGISTERS):
                for j in range(panel, min(panel + _PANEL, k), GROUP):
                    add_dot_products(left, j, right, f, 0, width, sums)


@stage
def accumulate_sums(
    points: Array, memberships: Array, cluster_table: Array, size: TileSize, sums: Array
) -> None:
    """Add the numerators and, from the presence indicators in `points`, the denominators."""
    right_count = 2 * size.d if size.partial else size.d + 1
    add_products(memberships, size.k, points, right_count, size.width, sums)
