"""Select a table's feature, key and passthrough columns."""

import enum
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfcm.errors import InputError, format_names
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import (
    FeatureSelection,
    FeatureSignature,
    Note,
    expand_patterns,
    match_feature_names,
)
from dfcm.sources.table import arrow_types, encoding_inference
from dfcm.sources.table.arrow_types import is_number, to_floats
from dfcm.sources.table.features import CategoryEncoding, DateEncoding, FeatureEncoder
from dfcm.sources.table.schema import TableSchema

ALL_COLUMNS = "*"
# The name patterns are matched against the result of `_normalize_name`.
_CERTAIN_ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid|zip|zipcode|postcode|(zip|post|postal) code|phone( no| number)?)"
    r"|unnamed 0"
)
_LIKELY_ID_NAME = re.compile(
    r"id .*|.*(id|key|code)|.* (no|nr|[fps]k|idx)|index|idx|sku|row"
    r"|(.* )?(account|acct|customer|invoice|order|serial|row) ?(no|nr|num|number)"
)
_POSSIBLE_ID_NAME = re.compile(r"(.* )?(number|num|index)|no|nr")
_FALSE_ID_SUFFIX = re.compile(
    r"(.* )?(.*(paid|acid|lipid|oid)|[abkml]id|fluid|liquid|solid|humid|(in)?valid|grid|hybrid"
    r"|rapid|arid|covid|madrid|(tur|whis|hoc|mon|don|joc)key)"
)
_MEASUREMENT_NAME = re.compile(
    r"(.* )?(age|height|weight|length|width|size|temp|temperature|price|score|cm|mm|kg)( .*)?"
)
_DATE_NAME = re.compile(
    r"(?!.*\b(to|since|from|until|per) )((.* )?(date|datetime|timestamp|dob)|date (of .*|\w+ed)"
    r"|(created|updated|modified) (at|on)|birthdate|birthday)"
)
_DATE_NAME_PREFILTER = re.compile("date|timestamp|dob|created|modified|birth")  # a cheaper test
_MIN_SERIAL_DATE = 1000  # spreadsheets count days from 1900, so a smaller number is not a date
_MIN_COUNTER_LENGTH = 20  # fewer consecutive integers may occur by chance
_RASTER_OPTIONS = ("mask", "mask_exclude_values", "mask_exclude_bits", "reference_grid", "combine")
_GENOMIC_POSITION_NAMES = {"start", "end", "length"}  # as in featureCounts and BED files
_CHROMOSOME_NAMES = {"chr", "chrom", "chromosome", "seqnames"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TableSelection(FeatureSelection):
    schema: TableSchema
    encoder: FeatureEncoder
    passthrough: list[str]
    signature: FeatureSignature
    model_categories: Mapping[str, list[str]] = field(default_factory=dict)


class ColumnRequest(NamedTuple):
    """The column names in `ReadOptions`, with patterns expanded."""

    columns: list[str]
    excluded: list[str]
    keep: list[str]
    keeps_all: bool
    weight: list[str]  # at most one name


class ColumnRole(enum.Enum):
    MEASUREMENT = enum.auto()
    KEY = enum.auto()
    COUNTER = enum.auto()  # a key, unless the table has no other feature
    AMBIGUOUS = enum.auto()


def _flatten_structs(table: TableSchema) -> TableSchema:
    """Replace each struct of numbers by one column per field, such as `point.x`."""
    structs = {name for name, dtype in table.types.items() if arrow_types.is_number_struct(dtype)}
    if not structs:
        return table
    types, head, parents = {}, dict(table.head), {}
    for name, dtype in table.types.items():
        fields = {f"{name}.{field.name}": field for field in dtype} if name in structs else {}
        if not fields or fields.keys() & table.types:
            types[name] = dtype
            continue
        for path, member in fields.items():
            types[path], parents[path] = member.type, name
            head[path] = pc.struct_field(table.head[name], [member.name])
    return replace(table, types=types, head=head, struct_parents=parents)


def _expand_names(table: TableSchema, patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Match `patterns` against `names`. A struct's name expands to all of its fields."""
    parents = table.struct_parents.items()
    fields = ([path for path, parent in parents if parent == name] or [name] for name in patterns)
    return expand_patterns(itertools.chain.from_iterable(fields), names)


def _expand_columns(table: TableSchema, patterns: Iterable[str], weight: list[str]) -> list[str]:
    """Expand `columns=`. Index and weight columns match only their exact names."""
    # Spark displays a vector's numbers as its field `values`.
    aliases = {f"{n}.values": n for n, t in table.types.items() if arrow_types.is_spark_vector(t)}
    requested = [aliases.get(name, name) for name in patterns]
    reserved = {*table.index, *weight}.difference(requested)
    candidates = dict.fromkeys(name for name in table.types if name not in reserved)
    return _expand_names(table, requested, candidates)


def _resolve_request(table: TableSchema, options: ReadOptions) -> ColumnRequest:
    """`table` must have its structs flattened."""
    weight = [options.weight] if options.weight else []
    keeps_all = ALL_COLUMNS in options.keep and ALL_COLUMNS not in table.types
    keep = [name for name in options.keep if name != ALL_COLUMNS or not keeps_all]
    columns = _expand_columns(table, options.columns, weight) if options.columns else []
    excluded = _expand_names(table, options.exclude_columns, table.types)
    if (group_by := options.group_by) is not None:
        if group_by not in table.types or group_by in table.struct_parents:
            raise InputError(
                f"{table.description} has no column {group_by!r} for group_by. On a table, that "
                f"names a column or a partition key: {format_names(table.types, 30)}."
            )
        excluded.append(group_by)
    keep = _expand_names(table, keep, table.types)
    unknown = [name for name in (*columns, *excluded, *keep, *weight) if name not in table.types]
    if unknown := unknown or [name for name in weight if name in table.struct_parents]:
        raise InputError(
            f"{table.description} has no column {format_names(unknown)}. Its columns are: "
            f"{format_names(table.types, 30)}."
        )
    excluded_names = set(excluded)
    remaining = [name for name in columns if name not in excluded_names]
    if columns and not remaining:
        raise InputError("exclude_columns= removes every name in columns=. Exclude fewer.")
    return ColumnRequest(remaining, excluded, keep, keeps_all, weight)


def _normalize_name(name: str) -> str:
    """Lowercase words separated by spaces: "customerID" becomes "customer id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("#", " no ")
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def is_key_name(name: str) -> bool:
    """Whether a non-numeric column called `name` is a key."""
    words = _normalize_name(name)
    is_likely = _LIKELY_ID_NAME.fullmatch(words) and not _FALSE_ID_SUFFIX.fullmatch(words)
    return bool(_CERTAIN_ID_NAME.fullmatch(words) or is_likely)


def _is_numeric_date(name: str, head: np.ndarray) -> bool:
    """Whether a column is named as a date and holds serial dates, 20241231 or Unix times."""
    if not _DATE_NAME_PREFILTER.search(name.lower()):
        return False
    if not _DATE_NAME.fullmatch(_normalize_name(name)):
        return False
    values = to_floats(head)
    values = values[values > 0]  # 0 and -9999 are sentinels for an unknown date
    return bool(len(values) and np.median(values) >= _MIN_SERIAL_DATE)


def _is_counter_range(normalized_name: str, values: np.ndarray) -> bool:
    """Whether the integers `values` cover their range as row numbers do, and not by chance."""
    count, low, high = len(values), values.min(), values.max()
    max_span = 2 * count if count >= 100 else count
    if count < _MIN_COUNTER_LENGTH or not count - 1 <= high - low < max_span:
        return False
    is_likely = count >= 100 or low % 100 <= 1 or low >= 1000 or (np.diff(values) == 1).all()
    return bool(is_likely) and not _MEASUREMENT_NAME.fullmatch(normalized_name)


def _classify_numeric_column(name: str, head: np.ndarray) -> ColumnRole:
    if len(head) and math.isfinite(head[0]) and head[0] % 1:
        return ColumnRole.MEASUREMENT
    values, words = head[np.isfinite(head)], _normalize_name(name)
    if (values % 1).any():
        return ColumnRole.MEASUREMENT
    if _CERTAIN_ID_NAME.fullmatch(words):
        return ColumnRole.KEY
    if not (n := len(values)):
        return ColumnRole.MEASUREMENT
    low, high = values.min(), values.max()
    is_likely_id, is_possible_id = is_key_name(name), _POSSIBLE_ID_NAME.fullmatch(words)
    is_dense = _is_counter_range(words, values)
    if not (is_likely_id or is_possible_id or is_dense):
        return ColumnRole.MEASUREMENT
    is_unique = high > 2**53 or len(np.unique(values)) == n  # larger ids collide in float64
    is_fixed_width = low >= 1000 and len(f"{low:.0f}") == len(f"{high:.0f}")
    if is_likely_id and (is_unique or is_fixed_width):
        return ColumnRole.KEY
    if is_likely_id:
        return ColumnRole.AMBIGUOUS if high > 1 else ColumnRole.MEASUREMENT
    if is_unique and (is_dense or (is_possible_id and n > 2 and (np.diff(values) == 1).all())):
        return ColumnRole.COUNTER
    has_id_values = n >= _MIN_COUNTER_LENGTH if is_unique else is_fixed_width and low >= 10_000
    return ColumnRole.AMBIGUOUS if is_possible_id and has_id_values else ColumnRole.MEASUREMENT


def _find_key_candidates(table: TableSchema, names: Sequence[str]) -> dict[str, ColumnRole]:
    roles = {}
    for name in names:
        dtype = table.types[name]
        if is_number(dtype) and dtype != pa.bool_() and name not in table.column_errors:
            roles[name] = _classify_numeric_column(name, to_floats(table.head[name]))
        elif dtype != pa.bool_() and not arrow_types.is_vector(dtype) and is_key_name(name):
            roles[name] = ColumnRole.KEY
    return {name: role for name, role in roles.items() if role != ColumnRole.MEASUREMENT}


def _find_empty_columns(table: TableSchema, names: Sequence[str]) -> list[str]:
    if not table.n_rows:
        return []
    exempt = table.column_errors.keys() | table.struct_parents.keys()
    candidates = [name for name in names if name not in exempt and not table.has_head_values(name)]
    if candidates and len(table.head[candidates[0]]) != table.n_rows:
        counts = table.count_present_values(candidates)
        return [name for name, count in zip(candidates, counts, strict=True) if not count]
    return candidates


def _select_by_type(table: TableSchema, names: Sequence[str]) -> tuple[list[str], list[Note]]:
    """Select the one vector column, or else the numeric columns, with notes on the others."""
    lowercase = {name.lower() for name in table.types}
    is_genomic = bool(lowercase & _CHROMOSOME_NAMES) and {"start", "end"} <= lowercase
    groups = defaultdict(list)  # the keys of excluded groups are stored as `Note.detail`
    for name in names:
        dtype = table.types[name]
        if is_genomic and name.lower() in _GENOMIC_POSITION_NAMES:
            groups["positions in the genome"].append(name)
        elif arrow_types.is_vector(dtype) or encoding_inference.has_vector_strings(table, name):
            groups["vectors"].append(name)
        elif is_number(dtype) and _is_numeric_date(name, table.head[name]):
            groups["dates stored as numbers"].append(name)
        elif is_number(dtype) or name in table.column_errors:
            groups["numbers"].append(name)
        else:
            groups["empty" if dtype == pa.null() else "not numeric"].append(name)
    vectors, numbers = groups.pop("vectors", []), groups.pop("numbers", [])
    if len(vectors) > 1:
        raise InputError(
            f"{table.description} has several list columns: {format_names(vectors)}. Choose the "
            "features with columns= (--columns)."
        )
    empty = set(_find_empty_columns(table, vectors or numbers))
    groups["empty"] += [name for name in vectors or numbers if name in empty]
    groups["beside the list column"] = numbers if vectors else []
    groups["partition keys"] = list(table.partition_columns)
    notes = [
        note for reason in groups for note in Note.from_names("left out", groups[reason], reason)
    ]
    for name in groups["not numeric"]:
        if encoding_inference.has_numeric_strings(table, name):
            notes.append(Note("numbers in text", (name,)))
    return [name for name in vectors or numbers if name not in empty], notes


def _select_default_features(
    table: TableSchema, reserved: Collection[str], roles: dict[str, ColumnRole]
) -> tuple[list[str], list[Note]]:
    """Select the feature columns when neither `columns=` nor a model names them."""
    available = [name for name in table.types if name not in reserved]
    columns, notes = _select_by_type(table, [name for name in available if name not in roles])
    columns = columns or [name for name in available if roles.get(name) == ColumnRole.COUNTER]
    is_vector = len(columns) == 1 and not is_number(table.types[columns[0]])
    ambiguous = [name for name in available if roles.get(name) == ColumnRole.AMBIGUOUS]
    if ambiguous and not is_vector:
        raise InputError(
            f"Column {format_names(ambiguous)} of {table.name} may identify rows or may measure "
            "them. To carry it to the output, name it in keep= (--keep); to cluster on it, name "
            "all the features in columns= (--columns)."
        )
    if not columns:
        raise InputError(
            f"{table.description} has no numeric column with values to cluster; its columns are "
            f"{format_names(table.types)}. Name the features with columns= (--columns)."
        )
    keys = [n for n in available if n in roles and n not in columns and is_number(table.types[n])]
    return columns, [*Note.from_names("keys", keys), *notes]


def _find_leading_text_key(table: TableSchema, has_key: bool) -> list[str]:
    """A first column of strings is a key if the table has no other, or if it is named "… IDs"."""
    first = next(iter(table.types))
    ineligible = {*table.column_errors, *table.partition_columns}
    is_label = arrow_types.is_text(table.types[first]) and first not in ineligible
    is_needed = not has_key or first.endswith(" IDs")  # such as MaxQuant's "Protein IDs"
    is_key = is_label and is_needed and not encoding_inference.has_vector_strings(table, first)
    return [first] if is_key else []


def _match_model_columns(
    table: TableSchema, request: ColumnRequest, model: FeatureSignature
) -> list[str] | None:
    """The columns that `model` was fitted on, in its order; None to match them by position."""
    available = request.columns or dict.fromkeys(n for n in table.types if n not in table.index)
    aliases = () if request.columns else table.index
    names = match_feature_names(
        model.columns or model.features, available, table.description, "column", aliases
    )
    if conflicts := sorted({*request.excluded}.intersection(names or ())):
        raise InputError(
            f"exclude_columns= names {format_names(conflicts)}, which the model was fitted on. Fit "
            "a new model without it."
        )
    return names


def _build_encoder(
    table: TableSchema, columns: list[str], options: ReadOptions, model: FeatureSignature | None
) -> FeatureEncoder:
    na_strings = () if table.applies_na_values else options.na_values
    encodings = encoding_inference.infer_encodings(table, columns, model, na_strings)
    if na_strings and not any(
        isinstance(e, CategoryEncoding | DateEncoding) for e in encodings.values()
    ):
        sentinels = options.parse_numeric_na_values("numeric columns")
    else:
        sentinels = arrow_types.parse_numbers(na_strings)
    dtypes = {
        np.float32
        if isinstance(e, CategoryEncoding)
        else arrow_types.get_float_dtype(table.types[name])
        for name, e in encodings.items()
    }
    dtype = np.result_type(*dtypes)
    parents = {name: parent for name, parent in table.struct_parents.items() if name in encodings}
    encoder = FeatureEncoder(
        encodings, dtype, table.name, sentinels, na_strings=na_strings, struct_parents=parents
    )
    if encoder.nonzeros_per_row and 0 in sentinels:
        raise InputError("na_values=0 cannot be used with sparse rows. Leave it out.")
    return encoder


def select_columns(
    schema: TableSchema, options: ReadOptions, model: FeatureSignature | None
) -> TableSelection:
    """Select feature and passthrough columns from `options`, `model` or the table's head."""
    options.reject_options("a table", "feature_dim", *_RASTER_OPTIONS)
    if schema.format_name != "spreadsheet":
        options.reject_options("a table", "variable")
    # A model can score an empty table, such as the empty partition that `where` selects.
    if not schema.types or not (schema.n_rows or model or options.where):
        raise InputError(f"{schema.description} has no {'rows' if schema.types else 'columns'}.")
    table = _flatten_structs(schema)
    request = _resolve_request(table, options)
    columns = (model and _match_model_columns(table, request, model)) or request.columns
    reserved = {*table.index, *table.partition_columns, *columns, *request.keep, *request.weight}
    groups = [] if options.group_by is None else [options.group_by]
    reserved.update(groups)
    roles = _find_key_candidates(table, [name for name in table.types if name not in reserved])
    model_keys = [name for name in (model.key_columns if model else ()) if name in table.types]
    has_key = bool(table.index) or any(
        not is_number(table.types[name]) or role == ColumnRole.KEY for name, role in roles.items()
    )
    roles |= dict.fromkeys([*model_keys, *_find_leading_text_key(table, has_key)], ColumnRole.KEY)
    notes = list[Note]()
    if not columns:
        columns, notes = _select_default_features(table, reserved.union(request.excluded), roles)
    feature_columns = set(columns)
    keys = [name for name in table.types if name in roles and name not in feature_columns]
    passthrough = [*table.index, *(table.types if request.keeps_all else keys), *request.keep]
    passthrough += groups
    passthrough = list(dict.fromkeys(table.struct_parents.get(name, name) for name in passthrough))

    for name in (*columns, *request.weight):
        if name in table.column_errors:
            raise InputError(table.column_errors[name])
    for name in request.weight:
        if not is_number(table.types[name]):
            raise InputError(f"The weights in {name!r} are {table.types[name]}, not numbers.")
    encoder = _build_encoder(table, columns, options, model)
    encodings, feature_names = encoder.columns.items(), encoder.feature_names
    signature = FeatureSignature(
        len(feature_names),
        feature_names,
        columns,
        key_columns=keys,
        date_columns=[name for name, encoding in encodings if isinstance(encoding, DateEncoding)],
        categories={
            name: list(e.values) for name, e in encodings if isinstance(e, CategoryEncoding)
        },
    )
    notes = [Note("features", tuple(columns)), *Note.from_names("kept", passthrough), *notes]
    known = signature.categories if model else {}
    return TableSelection(
        schema=schema,
        options=options,
        encoder=encoder,
        passthrough=passthrough,
        signature=signature,
        notes=[*table.notes, *notes],
        model_categories={name: [*values, *options.na_values] for name, values in known.items()},
    )
