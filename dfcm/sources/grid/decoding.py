"""Decode stored array values by the CF conventions, with NaN for declared missing values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dfcm.errors import InputError
from dfcm.sources.options import ReadOptions

SCALE_ATTRIBUTES = {"scale_factor": 1, "add_offset": 0}  # with their identity values
RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
_FILL_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals", "fill_value")


def _decode_cf(values: np.ndarray, packing: Mapping[str, Any]) -> np.ndarray:
    if not packing:
        return values
    import xarray as xr

    dims = [f"dim_{axis}" for axis in range(values.ndim)]
    return xr.decode_cf(xr.Dataset({"values": (dims, values, dict(packing))}))["values"].to_numpy()


def get_scaling(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `scale_factor` and `add_offset`, or nothing if they change no value."""
    scaling = {key: attrs[key] for key in SCALE_ATTRIBUTES if attrs.get(key) is not None}
    for key, value in scaling.items():
        if len(_to_numbers([value])) != 1:
            raise InputError(f"The attribute {key} must be one number; got {value!r}. Correct it.")
    return scaling if any(value != SCALE_ATTRIBUTES[key] for key, value in scaling.items()) else {}


def _get_signedness(attrs: Mapping[str, Any], dtype: np.dtype) -> dict[str, str]:
    flag = str(attrs.get("_Unsigned")).lower()
    return {"_Unsigned": flag} if (dtype.kind, flag) in (("i", "true"), ("u", "false")) else {}


def _to_numbers(values: Iterable[Any]) -> list[float]:
    arrays = (np.ravel(value) for value in values if value is not None)
    return [x for array in arrays if array.dtype.kind in "iuf" for x in array.tolist() if x == x]


def _cast_numbers(numbers: Iterable[float], dtype: np.dtype) -> np.ndarray:
    """Cast to `dtype`. An integer `dtype` drops the numbers that it cannot represent."""
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        numbers = [int(x) for x in numbers if low <= x <= high and x == int(x)]
    with np.errstate(over="ignore"):
        return np.array(numbers, dtype)


@dataclass(frozen=True, eq=False)
class Decoding:
    """The steps, in order: `signedness`, `fill_values` and `limits`, `scaling`, `na_values`."""

    dtype: np.dtype  # of the result
    signedness: Mapping[str, str] = field(default_factory=dict)
    fill_values: tuple[Any, ...] = ()
    limits: tuple[Any, Any] | None = None
    scaling: Mapping[str, Any] = field(default_factory=dict)
    na_values: tuple[Any, ...] = ()

    @classmethod
    def from_attributes(
        cls,
        dtype: np.dtype,
        options: ReadOptions,
        attrs: Mapping[str, Any] | None = None,
        applied: Mapping[str, Any] | None = None,
    ) -> Self:
        """`attrs` are CF attributes. `applied` is the encoding that xarray has already undone."""
        if dtype.kind not in "biuf" or not (attrs or options.na_values):
            return cls(dtype)
        attrs, applied = attrs or {}, applied or {}
        signedness, scaling = _get_signedness(attrs, dtype), get_scaling(attrs)
        unscaled = _decode_cf(np.zeros(0, dtype), signedness)
        stored_dtype, applied_scaling = np.dtype(applied.get("dtype", dtype)), get_scaling(applied)
        stored_signedness = _get_signedness({**applied, **attrs}, stored_dtype)
        if not applied_scaling and not stored_signedness:
            stored_dtype = dtype

        def convert_stored(numbers: list[float]) -> np.ndarray:
            """Decode `numbers` exactly as the values were, so that equal numbers stay equal."""
            converted = _decode_cf(_cast_numbers(numbers, stored_dtype), stored_signedness)
            converted = np.union1d(converted, _cast_numbers(numbers, converted.dtype))
            return _decode_cf(converted, applied_scaling).astype(unscaled.dtype)

        na_values = list(options.parse_numeric_na_values("an array"))
        fill_values = {
            *convert_stored([*_to_numbers(map(attrs.get, _FILL_ATTRIBUTES)), *na_values])
        }
        limits = _get_valid_range(attrs, stored_dtype, scaling, applied_scaling, convert_stored)
        dtype = _decode_cf(unscaled, scaling).dtype
        scaled_na_values = _cast_numbers(na_values if scaling or applied_scaling else [], dtype)
        if fill_values or limits:
            dtype = np.result_type(dtype, np.float32)
        return cls(
            dtype, signedness, (*sorted(fill_values),), limits, scaling, (*scaled_na_values,)
        )

    @property
    def is_identity(self) -> bool:
        return not any(
            (self.signedness, self.fill_values, self.limits, self.scaling, self.na_values)
        )

    def find_missing(self, values: np.ndarray) -> np.ndarray:
        """Return True where `values`, before `scaling`, equal a fill value or exceed `limits`."""
        is_missing = np.zeros_like(values, bool)
        for fill_value in self.fill_values:
            is_missing |= values == fill_value
        if self.limits:
            is_missing |= (values < self.limits[0]) | (values > self.limits[1])
        return is_missing

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        if isinstance(stored, np.ma.MaskedArray):
            stored = np.ma.filled(stored.astype(np.result_type(stored, np.float32)), np.nan)
        unscaled = _decode_cf(stored, self.signedness)
        values = _decode_cf(unscaled, self.scaling)
        if not (self.fill_values or self.limits or self.na_values):
            return values
        is_missing = self.find_missing(unscaled)
        for na_value in self.na_values:
            is_missing |= values == na_value
        if not is_missing.any():
            return values.astype(self.dtype, copy=False)
        values = values.astype(self.dtype)  # copy, since `values` may be a view of user data
        values[is_missing] = np.nan
        return values


def _get_valid_range(
    attrs: Mapping[str, Any],
    stored_dtype: np.dtype,
    scaling: Mapping[str, Any],
    applied_scaling: Mapping[str, Any],
    convert_stored: Callable[[list[float]], np.ndarray],
) -> tuple[Any, Any] | None:
    """Return the valid range in the units of the values before `scaling`."""
    bounds = [attrs.get("valid_min"), attrs.get("valid_max")]
    if np.size(attrs.get("valid_range", ())) == 2:
        bounds = list(attrs["valid_range"])
    numbers = {side: x for side, bound in enumerate(bounds) for x in _to_numbers([bound])}
    packing = {**SCALE_ATTRIBUTES, **applied_scaling, **scaling}
    scale, offset = (np.ravel(packing[key]).item() for key in SCALE_ATTRIBUTES)
    # CF states the range in stored units, but some products give floats in unpacked units.
    is_unpacked = (
        stored_dtype.kind in "iu"
        and any(isinstance(x, float) for x in numbers.values())
        and all(
            abs(x - offset) <= abs(scale) * 256**stored_dtype.itemsize for x in numbers.values()
        )
    )
    limits = [-np.inf, np.inf]
    for side, number in numbers.items():
        if is_unpacked and scaling:
            limits[side ^ (scale < 0)] = np.round((number - offset) / scale)
        elif is_unpacked:
            limits[side] = number + (side - 0.5) * abs(scale) if applied_scaling else number
        elif len(converted := convert_stored([number])):
            limits[side ^ (scale < 0 and not scaling)] = converted[0]
    return (limits[0], limits[1]) if any(abs(limit) != np.inf for limit in limits) else None
