"""An input's schema, the features selected from it, notes on that selection, and name matching."""

import fnmatch
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from dfcm.errors import InputError, format_names
from dfcm.sources.file_listing import InputFiles, InputOrigin, Partition
from dfcm.sources.options import ReadOptions
from dfcm.storage.location import Location

# By note kind, which model files store: (message template, whether it is logged as a warning).
_NOTE_TEMPLATES = {
    "features": ("Features: {names}.", False),
    "along": ("Features: {detail} along {names}.", False),
    "one feature": ("Each element is a row with one feature.", False),
    "kept": ("Kept: {names}.", False),
    "keys": ("Taken as keys, not features: {names}. columns= (--columns) can override that.", True),
    "left out": ("Left out, {detail}: {names}.", True),
    "numbers in text": (
        "Column {names} is mostly numbers but is stored as text, so it is not a feature. Convert "
        "it with pandas.to_numeric to cluster on it.",
        True,
    ),
    "renamed": ("Repeated names are told apart as {names}.", True),
    "passed over": ("Skipped other files: {names}.", True),
    "stacked": (
        "The files are stacked as the features {names}. For independent images, pass "
        'combine="samples" (--combine samples).',
        True,
    ),
    "samples": ("The pixels of {detail} are pooled.", False),
    "median": (
        "Each image is divided by its median. input_scale=None (--input-scale none) leaves them as "
        "they are.",
        True,
    ),
    "mosaic": ("These files lie side by side, and are read as one mosaic: {names}.", True),
    "resampled": ("Resampled to the finer grid of {detail}, by the nearest pixel: {names}.", True),
    "title": ("Skipped the title line {names}.", True),
    "summary": ("Skipped the last row of {names}, which totals the others.", True),
    "blank end": ("Skipped the empty rows at the end of {names}.", True),
    "no header": ("There is no header, so the columns are texts column_0, column_1, ….", True),
    "text": ("{detail}", True),
    "scaled": (
        "The features were standardised, as {detail}. scale=None (--scale none) leaves them as "
        "they are.",
        True,
    ),
}


@dataclass(frozen=True)
class Note:
    """A message about a default that dfcm chose, or about input that it left out."""

    kind: str  # a key of `_NOTE_TEMPLATES`
    names: tuple[str, ...] = ()
    detail: str = ""

    @classmethod
    def from_names(cls, kind: str, names: Iterable[object], detail: str = "") -> list[Self]:
        """A list of one note about `names`, or an empty list if there are no names."""
        return [cls(kind, texts, detail)] if (texts := tuple(map(str, names))) else []

    @classmethod
    def from_text(cls, text: str) -> Self:
        """A note with no template. `text` is one or more complete sentences."""
        return cls("text", detail=text)

    @classmethod
    def from_stored(cls, kind: str, names: tuple[str, ...], detail: str) -> Self:
        if kind not in _NOTE_TEMPLATES:
            raise ValueError(f"`notes` has the unknown kind {kind!r}")
        return cls(kind, names, detail)

    @property
    def is_warning(self) -> bool:
        return _NOTE_TEMPLATES[self.kind][1]

    def __str__(self) -> str:
        return _NOTE_TEMPLATES[self.kind][0].format(
            names=format_names(self.names), detail=self.detail
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SourceSchema:
    """An input's structure and location, before any features are selected."""

    is_table: ClassVar[bool]
    is_matrix: ClassVar[bool] = False

    format_name: str  # as in messages, such as "pandas frame"
    notes: Sequence[Note] = ()
    in_memory: bool = False
    is_local: bool = False  # only this process can read it
    inputs: InputFiles | None = None  # if it was opened from files
    origin: InputOrigin | None = None  # the locations that an output must not overlap
    stored_at: Location | None = None  # the location that workers read

    @property
    def name(self) -> str:
        return self.format_name if self.inputs is None else repr(self.inputs.origin)

    @property
    def description(self) -> str:
        """`name`, in the form that starts a sentence."""
        return f"The {self.format_name}" if self.inputs is None else self.name

    def list_partitions(self) -> list[tuple[Partition, int]]:
        """The partition and row count of consecutive runs of rows; empty if not partitioned."""
        return []


@dataclass(frozen=True)
class RowFilters:
    """The options that mask or rescale rows, which a model applies to new inputs."""

    na_values: tuple[str, ...] = ()
    is_masked: bool = False
    mask_exclude_values: tuple[float, ...] | None = None
    mask_exclude_bits: tuple[int, ...] | None = None
    mask_band: str = ""  # the quality band that the two rules apply to, such as "SCL", or ""
    combine: str = "auto"  # or "samples"
    input_scale: str | None = None

    def add_na_values(self, options: ReadOptions) -> ReadOptions:
        """`options` with these `na_values` too. It is the same object if it has them all."""
        if added := tuple(value for value in self.na_values if value not in options.na_values):
            return replace(options, na_values=options.na_values + added, model_na_values=added)
        return options


@dataclass(frozen=True)
class FeatureSignature:
    """The part of a feature selection that a model stores, to find its features in new data."""

    n_features: int
    features: list[str] | None = None
    columns: list[str] | None = None  # the columns or variables that the features come from
    variable: list[str] | None = None
    feature_dim: str | int | None = None
    key_columns: Sequence[str] = ()
    kept_columns: tuple[str, ...] = ()  # the names and patterns of `keep=`
    date_columns: Sequence[str] = ()
    categories: Mapping[str, list[str]] = field(default_factory=dict)
    row_filters: RowFilters = field(default_factory=RowFilters)

    def get_feature_names(self, stem: str = "feature ") -> list[str]:
        """The feature names, or `stem` followed by the index if there are none."""
        return self.features or [f"{stem}{index}" for index in range(self.n_features)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FeatureSelection:
    """The features selected from a schema. A source is constructed from it."""

    schema: SourceSchema
    signature: FeatureSignature
    options: ReadOptions
    notes: Sequence[Note]


def deduplicate_names(names: Iterable[str]) -> tuple[list[str], list[Note]]:
    """Number repeated names as pandas does (a, a.1, a.2), with a note if there are any."""
    original = list(names)
    original_set, counts, unique = set(original), Counter[str](), []
    if len(original_set) == len(original):
        return original, []
    for name in original:
        while counts[name] and f"{name}.{counts[name]}" in original_set:
            counts[name] += 1
        unique.append(f"{name}.{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return unique, Note.from_names("renamed", [name for name in unique if name not in original_set])


def expand_patterns(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Each pattern replaced by the `names` that it matches, in their order and without repeats.

    An exact name wins over a pattern. A pattern that matches nothing is returned unchanged, so that
    the caller reports it as an unknown name.
    """
    expanded: list[str] = []
    for pattern in patterns:
        matches = [] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        expanded += matches or [pattern]
    return list(dict.fromkeys(expanded))


def find_numbering_start(names: Collection[str]) -> int | None:
    """0 or 1 if the names are consecutive indices, as in 1, 2 or column_0, column_1; else None."""
    first = next(iter(names), "")
    if first not in ("0", "1", "column_0"):
        return None
    numbered = enumerate(names, start := int(first[-1]))
    return start if all(name == f"{first[:-1]}{i}" for i, name in numbered) else None


def match_feature_names(
    model_names: Sequence[str] | None,
    input_names: Collection[str] | None,
    description: str,
    noun: str,
    aliases: Collection[str] = (),
) -> list[str] | None:
    """The names to read, in the model's order, or None to match the features by position.

    Raises `InputError` if the input, named by `description`, lacks a `noun` of the model.
    """
    if not model_names or not input_names:
        return None
    names = deduplicate_names(model_names)[0]
    if not (missing := [name for name in names if name not in input_names and name not in aliases]):
        return names
    starts = find_numbering_start(names), find_numbering_start(input_names)
    # Bands 1, 2, 3 match red, green, blue by position, but do not match bands 2, 3, 4.
    are_all_numbers = all(name.isdecimal() for name in (*names, *input_names))
    if 0 in starts or (1 in starts and not are_all_numbers):
        return None
    raise InputError(
        f"{description} has no {noun} {format_names(missing)}, which the model was fitted on. It "
        f"has: {format_names(input_names, 30)}. Rename them to match, or pass a bare array to go "
        "by position."
    )
