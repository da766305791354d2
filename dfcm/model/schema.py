"""The schema of a model file, for every format version.

The field names in this module are the stored keys. Renaming one breaks every saved model, so
`FittedModel` and the classes that it holds are mapped to them field by field.
"""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dfcm.errors import InputError

FORMAT_VERSION = 3

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Matrix = list[list[float]]


class StoredParameters(Struct, kw_only=True, forbid_unknown_fields=True):
    """A version 1 model lacks `log` and `max_missing`, even after dfcm 0.2.0 saved it again."""

    init: str | Matrix
    log: str | int | list[str | int] | None = None
    m: str | int | float
    max_iter: int
    max_missing: int | float | None = None
    metric: str
    missing: str
    n_clusters: int
    random_state: int | None
    scale: str | None
    solver: str
    stop: str
    tol: int | float
    variant: str | dict[str, Any]


class StoredSpace(Struct):
    origin: list[float]
    factor: list[Positive]
    unit: Positive
    standardise_rows: bool
    cosine: bool
    partial: bool
    needs_float64: bool
    min_cover: Annotated[float, Meta(ge=0, le=1)]


class StoredNeighbourhood(Struct):
    window: int
    alpha: int | float
    factors: tuple[Positive, ...]


class StoredNote(Struct):
    kind: str
    names: tuple[str, ...]
    detail: str


class StoredRuler(Struct):
    middle: list[float]
    reach: list[Positive]


class StoredTotals(Struct):
    labels: list[float]
    sums: Matrix
    weight_squares: float


class StoredVariation(Struct):
    keys: tuple[str, ...]
    is_temporal: bool
    partition_count: Count
    median_rows: Positive
    margins: Matrix


class StoredBaseline(Struct, omit_defaults=True):
    ruler: StoredRuler
    totals: StoredTotals
    variations: list[StoredVariation] = []


class StoredModel(Struct, omit_defaults=True):
    """A key without a default is required. `decode_model` first adds those of a later version."""

    format: Literal["dfcm model"]
    format_version: int
    dfcm_version: str
    n_features: Count
    features: list[str] | None
    columns: list[str] | None
    variable: list[str] | None
    feature_dim: str | int | None
    key_columns: list[str]
    date_columns: list[str]
    categories: dict[str, list[str]]
    na_values: tuple[str, ...]
    weight_column: str | None
    masked: bool
    mask_exclude_values: tuple[float, ...] | None
    mask_exclude_bits: tuple[Annotated[int, Meta(ge=0, lt=64)], ...] | None
    mask_band: str
    logged: tuple[tuple[Count, str], ...]
    neighbourhood: StoredNeighbourhood | None
    parameters: StoredParameters
    scale: Literal["standard", "minmax", "robust", "row"] | None
    m: Annotated[float, Meta(ge=1)]
    m_reason: str
    objective: float
    objective_history: Annotated[list[float], Meta(min_length=1)]
    n_iter: Count
    n_passes: Count
    converged: bool
    n_rows: Count
    n_rows_skipped: Count
    missing_values: dict[str, Count]
    cluster_centers: Annotated[Matrix, Meta(min_length=1)]
    cluster_extras: Matrix
    space: StoredSpace
    notes: list[StoredNote]
    findings: list[str]
    unpinned: list[Count]
    approximate: bool
    coincident: bool
    masses: Matrix | None
    baseline: StoredBaseline | None
    moved: list[float] | None
    stability: list[float] | None
    fitted_inputs: list[str]
    kept_columns: tuple[str, ...] = ()
    cluster_names: tuple[str, ...] = ()
    combine: Literal["auto", "samples"] = "auto"
    input_scale: Literal["median"] | None = None


class _Header(Struct):
    format_version: Annotated[int, Meta(ge=1)]


def encode_model(stored: StoredModel) -> str:
    """JSON with one line for each top-level key."""
    entries = msgspec.to_builtins(stored).items()
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def decode_model(content: bytes, file: object) -> StoredModel:
    """Raises ValueError, LookupError or TypeError if `content` does not follow the schema."""
    document = json.loads(content)
    version = msgspec.convert(document, _Header).format_version
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format_version {version}, and this dfcm reads up to {FORMAT_VERSION}. "
            "Upgrade dfcm."
        )
    for migrate in (_migrate_from_version_1, _migrate_from_version_2)[version - 1 :]:
        document = migrate(document)
    stored = msgspec.convert(document, StoredModel)
    if stored.parameters.max_missing is None:  # version 1 used every row that had any value
        stored.parameters.max_missing = 1 if stored.space.partial else 0.5
    return stored


def _migrate_from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    return {
        "n_features": len(document["cluster_centers"][0]),
        "scale": document["parameters"]["scale"],
        "categories": {},
        "approximate": False,
        **dict.fromkeys(("key_columns", "date_columns", "logged", "notes", "findings"), ()),
        "unpinned": (),
        **dict.fromkeys(("neighbourhood", "masses", "baseline", "moved", "stability")),
        **document,
        "space": {"min_cover": 0.0, **document["space"]},
    }


def _migrate_from_version_2(document: dict[str, Any]) -> dict[str, Any]:
    return {
        **dict.fromkeys(("na_values", "fitted_inputs"), ()),
        **dict.fromkeys(("masked", "coincident"), False),
        **dict.fromkeys(("weight_column", "mask_exclude_values", "mask_exclude_bits")),
        "mask_band": "",
        **document,
    }
