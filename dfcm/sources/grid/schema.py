"""The schema of an array, a raster or a group of them: its variables, masks and mask rules."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from dfcm.errors import InputError, format_names
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import FeatureSignature, RowFilters, SourceSchema
from dfcm.storage.location import Location

UNNAMED_VARIABLE = ""  # the key of the only variable of a bare array


@dataclass(frozen=True)
class MaskRule:
    """Excludes a row whose mask code equals one of `values`, or has one of `bits` set."""

    values: tuple[float, ...] = (0,)
    bits: tuple[int, ...] = ()
    meaning: str = ""  # of the excluded values, for a quality band
    band_count: int = 1  # the rule applies to each of this many leading bands

    def __str__(self) -> str:
        clauses = [
            f"{noun} {', '.join(f'{number:g}' for number in numbers)}"
            for noun, numbers in (("values", self.values), ("bits", self.bits))
            if numbers
        ]
        return ": ".join(filter(None, [self.meaning, " and ".join(clauses) or "no values"]))

    def find_included(self, codes: np.ndarray) -> np.ndarray:
        """Return True where a row is included. A NaN code excludes its row under any rule."""
        is_included = codes == codes
        if self.bits:
            # A quality band with a nodata value is decoded to floats that hold its codes exactly.
            with np.errstate(invalid="ignore"):
                integers: np.ndarray = codes.astype(
                    np.int32 if codes.itemsize <= 4 and max(self.bits) < 32 else np.int64
                )
            flags = np.uint64(sum({1 << bit for bit in self.bits})).astype(integers.dtype)
            is_included &= (integers & flags) == 0
        for value in self.values:  # an integer compares without a float copy of `codes`
            is_included &= codes != (int(value) if float(value).is_integer() else value)
        return is_included


# Keyed by the word in a mask's name that identifies the quality band.
QUALITY_RULES = {
    "QA_PIXEL": MaskRule((), (0, 1, 2, 3, 4), "fill, cloud and shadow"),
    "SCL": MaskRule((0, 1, 3, 8, 9, 10), (), "fill, cloud and shadow"),
    "MSK_CLASSI": MaskRule((1,), (), "opaque cloud and cirrus", band_count=2),
}


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    schema: SourceSchema
    name: str
    rule: MaskRule | None  # None for polygons
    is_automatic: bool = False  # the quality band of a satellite scene, not named in `mask=`
    has_custom_rule: bool = False  # from `mask_exclude_values` or `mask_exclude_bits`

    @property
    def is_quality_band(self) -> bool:
        return self.rule is not None and bool(self.rule.meaning)


def find_quality_band(name: str) -> str:
    """Return the key of `QUALITY_RULES` that is a word of `name`, or ""."""
    pattern = f"(?<![A-Z0-9])({'|'.join(QUALITY_RULES)})(?![A-Z0-9])"
    return match[1] if (match := re.search(pattern, name.upper())) else ""


def get_default_rule(name: str) -> MaskRule:
    return QUALITY_RULES.get(find_quality_band(name), MaskRule())


def apply_rule_options(masks: Sequence[Mask], options: ReadOptions) -> list[Mask]:
    """Apply `mask_exclude_values` and `mask_exclude_bits` to one mask.

    It is the only grid in `mask=`, the only quality band among several, or else the automatic mask.
    """
    if options.mask_exclude_values is None and options.mask_exclude_bits is None:
        return list(masks)
    grids = [mask for mask in masks if mask.rule]
    targets = [mask for mask in grids if not mask.is_automatic] or grids
    targets = [mask for mask in targets if mask.is_quality_band] or targets
    if len(targets) != 1:
        problem = (
            f"there are several: {format_names(m.name for m in targets)}"
            if grids
            else "there is none"
        )
        raise InputError(
            f"mask_exclude_values= and mask_exclude_bits= apply to one raster or array in mask=, "
            f"and {problem}. Give one mask of codes, or leave these options out."
        )
    return _replace_rule(masks, targets[0], options)


def apply_model_rule(masks: Sequence[Mask], filters: RowFilters) -> list[Mask]:
    """Apply a model's rule to the mask that matches `filters.mask_band`, if only one does."""
    has_rule = (filters.mask_exclude_values, filters.mask_exclude_bits) != (None, None)
    targets = [m for m in masks if m.rule and find_quality_band(m.name) == filters.mask_band]
    if not has_rule or len(targets) != 1 or any(mask.has_custom_rule for mask in masks):
        return list(masks)
    return _replace_rule(masks, targets[0], filters)


def record_row_filters(masks: Sequence[Mask], options: ReadOptions) -> RowFilters:
    filters = RowFilters(options.na_values, options.mask is not None)
    for mask in masks:
        if mask.rule and mask.has_custom_rule:
            return replace(
                filters,
                mask_exclude_values=mask.rule.values,
                mask_exclude_bits=mask.rule.bits,
                mask_band=find_quality_band(mask.name),
            )
    return filters


def _replace_rule(
    masks: Sequence[Mask], target: Mask, source: ReadOptions | RowFilters
) -> list[Mask]:
    assert target.rule
    values, bits = source.mask_exclude_values or (), source.mask_exclude_bits or ()
    rule = MaskRule(values, bits, band_count=target.rule.band_count)
    updated_mask = replace(target, rule=rule, has_custom_rule=True)
    return [updated_mask if mask is target else mask for mask in masks]


@dataclass(frozen=True, eq=False, repr=False)  # stores hold secrets
class GridVariable:
    values: Any  # has `shape` and `dtype`, and its slices convert to numpy arrays
    decoding: Decoding
    dims: tuple[str, ...] | None = None
    chunk_shape: tuple[int, ...] | None = None  # the smallest unit that a read decodes
    coords: Any = None  # an xarray.Dataset that holds at least this variable's coordinates
    grid_mapping: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)  # by dimension: "space" or "channel"
    labels: Mapping[str, list[str]] = field(default_factory=dict)  # by dimension: declared names
    mask: GridVariable | None = None  # 0 where `values` has no data
    units: str = ""
    exclusion_reason: str = ""  # if set, the variable is read only on request
    # The bands that are read only on request: the reason, by index along the feature axis.
    excluded_features: Mapping[int, str] = field(default_factory=dict)
    rgb_features: tuple[str, ...] = ()  # the names of the red, green and blue bands, if known
    palette_indices: GridVariable | None = None  # of paletted colors; a mask reads these instead

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


class SceneProtocol(Protocol):
    """What a schema exposes of its satellite scene. `SatelliteScene` implements it."""

    def find_quality_file(self) -> Location | None: ...

    def describe_for_model(
        self, schema: GridSchema, options: ReadOptions, model: FeatureSignature
    ) -> GridSchema: ...

    def summarize_selection(self, features: Sequence[str]) -> str: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GridSchema(SourceSchema):
    is_table = False

    variables: Mapping[str, GridVariable]
    groups: tuple[str, ...] = ()  # subgroups that hold more variables
    masks: Sequence[Mask] = ()
    scene: SceneProtocol | None = None  # if the files are a satellite product
    is_memory_mapped: bool = False  # if True, the operating system's page cache holds the data
