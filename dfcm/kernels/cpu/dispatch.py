"""Convert rows and weights to a dtype that the compiled loops accept."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from dfcm.array_types import Array
from dfcm.errors import InputError
from dfcm.kernels.affine_transform import FLOAT32, FLOAT64, AffineTransform, get_float_dtype
from dfcm.kernels.cpu.compilation import get_kernel


class ValueOutOfRangeError(InputError):
    """`args` are the feature's index, or its name once a caller has supplied it, and the value."""

    def __str__(self) -> str:
        feature, value = self.args
        label = repr(feature) if isinstance(feature, str) else f"{feature} (counting from 0)"
        return (
            f"Feature {label} holds {value}. Values must be finite and small enough to square. "
            "Replace such values with NaN to have their rows left out."
        )

    def set_feature_name(self, feature_names: Sequence[str] | None) -> None:
        feature, value = self.args
        if feature_names and isinstance(feature, int) and feature < len(feature_names):
            self.args = (feature_names[feature], value)


class DtypeOverflowError(Exception):
    """A value is infinite, or too large to square in the current dtype."""


def _build_float16_loop() -> Callable[..., None]:
    def convert_float16(bits: Array, out: Array) -> None:
        """Convert float16 bit patterns to float32. Unlike numpy's cast, this vectorizes."""
        for i in range(len(bits)):
            magnitude = np.int32(bits[i] & 0x7FFF)
            exponent = 0x38000000 if magnitude < 0x7C00 else 0x70000000  # or else infinity or NaN
            value = np.int32((magnitude << 13) + exponent).view(np.float32)
            value = np.float32(magnitude) * np.float32(2.0**-24) if magnitude < 0x400 else value
            out[i] = -value if bits[i] & 0x8000 else value

    return convert_float16


def convert_rows(rows: Array, dtype: np.dtype) -> Array:
    if rows.dtype == np.float16 and rows.flags.c_contiguous and rows.flags.aligned:
        bits, rows = rows.view(np.uint16).ravel(), np.empty(rows.shape, FLOAT32)
        get_kernel(_build_float16_loop, FLOAT32)(bits, rows.ravel())
    return rows.astype(dtype, copy=not rows.flags.aligned)


def _build_rounding_loop() -> Callable[..., None]:
    def map_and_round(rows: Array, affine: Array, out: Array) -> None:
        for i in range(len(rows)):
            for f in range(rows.shape[1]):
                out[i, f] = (rows[i, f] - affine[0, f]) * affine[1, f]

    return map_and_round


def round_rows(rows: Array, transform: AffineTransform) -> Array:
    """Apply the transform's origin and factor in float64, and return float32."""
    out, affine = np.empty(rows.shape, FLOAT32), transform.coefficients[FLOAT64].copy()
    get_kernel(_build_rounding_loop, FLOAT64)(convert_rows(rows, FLOAT64), affine, out)
    return out


def rescale_weights(weights: Array | None) -> tuple[Array | None, float]:
    """Weights in a range that float32 sums safely, and the factor that restores their scale."""
    if weights is None or not len(weights):
        return None, 1.0
    largest = float(weights.max()) or 1.0
    return (weights, 1.0) if 1e-6 < largest < 1e6 else (weights / largest, largest)


def create_range_error(rows: Any) -> InputError:
    if sparse.issparse(rows):
        index = np.nanargmax(np.abs(rows.data))
        feature, value = rows.indices[index], rows.data[index]
    else:
        row, feature = np.unravel_index(np.nanargmax(np.abs(rows)), rows.shape)
        value = rows[row, feature]
    return ValueOutOfRangeError(int(feature), value)


def run_in_narrowest_dtype[Result](
    rows: Any, transform: AffineTransform, compute: Callable[[np.dtype], Result]
) -> Result:
    """Call `compute(dtype)` with float32 if `rows` and `transform` allow it, else with float64."""
    narrowest = FLOAT64 if sparse.issparse(rows) else get_float_dtype(rows.dtype)
    for dtype in dict.fromkeys([FLOAT32 if transform.rounds_rows else narrowest, FLOAT64]):
        if dtype in transform.coefficients:
            try:
                return compute(dtype)
            except DtypeOverflowError:
                continue
    raise create_range_error(rows)
