"""The affine transform from input units to the working space, in which kernels compute."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.cpu.tile import PARTIAL, STANDARDIZE_ROWS, UNIT_ROWS

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class AffineTransform:
    """Maps a row x to (x − origin) · factor, then optionally to z-scores or to unit length."""

    origin: Array
    factor: Array
    unit: float = 1.0  # the length in input units of a working-space distance of 1
    standardize_rows: bool = False
    cosine: bool = False
    partial: bool = False  # include rows with missing values, by partial distances
    needs_float64: bool = False
    min_coverage: float = 0.0  # if `partial`, the fraction of its features that a row must have
    rounds_rows: bool = False  # map rows in float64, then compute in float32; only while fitting

    @classmethod
    def create_identity(cls, d: int, **options: Any) -> Self:
        """The transform with origin 0 and factor 1 for `d` features."""
        return cls(np.zeros(d), np.ones(d), **options)

    @property
    def mode(self) -> int:
        return (
            PARTIAL * self.partial
            + STANDARDIZE_ROWS * self.standardize_rows
            + UNIT_ROWS * self.cosine
        )

    @property
    def normalizes_rows(self) -> bool:
        return self.standardize_rows or self.cosine

    @property
    def min_present_count(self) -> int:
        """The number of non-missing values below which a row is skipped."""
        d = len(self.origin)
        return max(math.ceil(self.min_coverage * d - 1e-9), 1) if self.partial else d

    @cached_property
    def coefficients(self) -> dict[np.dtype, Array]:
        """The (2, d) array [origin, factor] for each dtype that can represent it."""
        exact = np.array([self.origin, self.factor], FLOAT64)
        if self.rounds_rows:
            return {FLOAT64: exact, FLOAT32: np.indices(exact.shape, FLOAT32)[0]}  # the identity
        with np.errstate(over="ignore"):
            rounded = exact.astype(FLOAT32)
        is_close = (rounded[0] == exact[0]).all() and np.allclose(rounded[1], exact[1], atol=0)
        if is_close and not self.needs_float64:
            return {FLOAT64: exact, FLOAT32: rounded}
        return {FLOAT64: exact}

    def create_for_points(self) -> Self:
        """The transform for rows that are already in this working space."""
        origin, factor = np.zeros_like(self.origin), np.ones_like(self.factor)
        return replace(
            self, origin=origin, factor=factor, standardize_rows=False, rounds_rows=False
        )

    def to_working(self, centers: Array) -> Array:
        return centers if self.normalizes_rows else (centers - self.origin) * self.factor

    def to_input(self, centers: Array) -> Array:
        return centers.copy() if self.normalizes_rows else centers / self.factor + self.origin


def get_float_dtype(dtype: np.dtype) -> np.dtype:
    """float32 if it represents every value of `dtype` exactly, else float64."""
    return FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else FLOAT64


def floor_power_of_two(value: float) -> float:
    """The largest power of two ≤ `value`, by which division is exact; 1 unless 0 < `value` < ∞."""
    return math.ldexp(1.0, math.frexp(value)[1] - 1) if 0 < value < math.inf else 1.0


def estimate_medians(rows: Array, max_rows: int) -> Array:
    """Each feature's median over at most `max_rows` evenly spaced rows, ignoring NaN."""
    sorted_rows = np.sort(rows[:: -(-len(rows) // max_rows)].astype(FLOAT64), axis=0)
    present_counts = (sorted_rows == sorted_rows).sum(axis=0)
    medians = sorted_rows[present_counts // 2, np.arange(rows.shape[1])]
    if not present_counts.all():
        medians = np.where(present_counts, medians, np.fmax.reduce(rows, axis=0))
    return np.where(np.isfinite(medians), medians, 0)
