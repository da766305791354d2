"""Translate a fitted model to one SELECT statement that both PostgreSQL and DuckDB run.

Each step selects from the previous one. Columns are named c (input cells), x (feature values),
z (working space), d (distances) and v (unnormalized memberships), each followed by an index.
"""

import contextlib
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dfcm.errors import InputError
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.sources.group_keys import ZERO_SUFFIX, KeySpelling
from dfcm.variants.base import FCM
from dfcm.variants.entropy import Entropy
from dfcm.variants.manhattan import Manhattan
from dfcm.variants.noise import Noise
from dfcm.variants.possibilistic import Possibilistic

_DOUBLE = "DOUBLE PRECISION"
_TINY = 1e-100  # smaller values become 0, since PostgreSQL raises an error on any underflow
_MAX_COLUMNS, _MAX_TERMS = 1500, 50_000
_DOUBLE_LITERAL = re.compile(rf"(CAST\('[-+.\w]+' AS {_DOUBLE}\))")
_Step = dict[str, str]  # SQL expressions by column name


def quote_identifier(name: str) -> str:
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"{name!r} cannot be a name in SQL. Rename it.")
    return '"' + name.replace('"', '""') + '"'


def _quote_text(value: str) -> str:
    """Write a backslash as CHR(92), since a server may be configured to treat it as an escape."""
    if "\0" in value:
        raise InputError(f"SQL cannot hold the category {value!r}. Rename it, and fit again.")
    literals = []
    for is_plain, run in itertools.groupby(value, lambda c: c.isprintable() and c != "\\"):
        quoted = "".join(run).replace("'", "''")
        literals += [f"'{quoted}'"] if is_plain else [f"CHR({ord(c)})" for c in quoted]
    return _join_terms(" || ", literals)


def _format_double(value: float) -> str:
    return f"CAST('{float(value)!r}' AS {_DOUBLE})"


def _join_terms(operator: str, terms: Iterable[str]) -> str:
    """Nest the terms as a balanced tree, since a long chain exceeds the expression depth limit."""
    terms = list(terms)
    if len(terms) <= 16:
        return terms[0] if len(terms) == 1 else f"({operator.join(terms)})"
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return _join_terms(operator, (_join_terms(operator, half) for half in halves))


def _build_error(message: str, value: str) -> str:
    """Return a cast that fails and quotes `message`, since a SELECT cannot raise an error."""
    return f"CAST('{message}: ' || {value} AS INTEGER)"


def _pass_through(names: Iterable[str]) -> _Step:
    return {name: name for name in names}


def to_sql(model: FittedModel | GroupedModel, table: str | Sequence[str], prefix: str = "") -> str:
    first = model.first if isinstance(model, GroupedModel) else model
    _require_expressible(first)
    path = table.split(".") if isinstance(table, str) else list(table) or [""]
    results = {name: f"scored.{name}" for name in ["label", *_name_memberships(first)]}
    if model.cluster_names:
        cases = " ".join(
            f"WHEN {j} THEN {_quote_text(n)}" for j, n in enumerate(model.cluster_names)
        )
        results = {
            "label": "scored.label",
            "label_name": f"CASE scored.label {cases} END",
        } | results
    columns = ", ".join(f"{e} AS {quote_identifier(prefix + name)}" for name, e in results.items())
    select = f"SELECT given.*, {columns}\nFROM {'.'.join(map(quote_identifier, path))} AS given\n"
    if isinstance(model, GroupedModel):
        return "\nUNION ALL\n".join(select + join for join in _build_group_joins(model))
    return f"{select}CROSS JOIN LATERAL ({_build_row_query(model)}) AS scored"


def _name_memberships(model: FittedModel) -> list[str]:
    return [f"membership_{j}" for j in range(model.k)]


def _build_row_query(model: FittedModel) -> str:
    steps = [*_build_feature_steps(model), *_build_transform_steps(model)]
    steps += _build_membership_steps(model)
    query = ""
    for number, step in enumerate(steps):
        columns = ",\n    ".join(n if n == e else f"{e} AS {n}" for n, e in step.items())
        # OFFSET keeps PostgreSQL from inlining each step's expressions into the next.
        query = f"SELECT\n    {columns}{query and f' FROM ({query}) AS step{number}'}\n  OFFSET 0"
    return query


def _convert_to_group(model: GroupedModel) -> tuple[str, list[str]]:
    """The expression of a row's group, and its value for each of `model.models`."""
    cell, keys = f"given.{quote_identifier(model.column)}", [*model.models, *model.unfitted]
    key = _convert_to_category(cell, keys, model.signature.row_filters.na_values)
    spelling = KeySpelling.from_keys(keys)
    if spelling.ignores_case:
        key = f"LOWER({key})"
    if spelling.ignores_zeros:
        key = f"REGEXP_REPLACE({key}, {', '.join(map(_quote_text, ZERO_SUFFIX))})"
    return key, spelling.keys[: len(model.models)]


def _build_group_joins(model: GroupedModel) -> Iterator[str]:
    """Groups whose queries differ only in numbers share a join with a table of those numbers."""
    first, terms = model.first, model.first.cluster_centers.size
    is_too_wide = (first.k + 3) * first.n_features >= _MAX_COLUMNS
    if is_too_wide or len(model.models) * terms > 4 * _MAX_TERMS:
        raise InputError(
            f"{len(model.models):,} groups of {terms:,} center coordinates are too many for a "
            "query. Call to_sql on each of models_, or score the rows with predict or write."
        )
    key, groups = _convert_to_group(model)
    numbers_by_shape: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for group, member in zip(groups, model.models.values(), strict=True):
        parts = _DOUBLE_LITERAL.split(_build_row_query(member))
        numbers_by_shape.setdefault(tuple(parts[::2]), {})[_quote_text(group)] = parts[1::2]
    for texts, by_group in numbers_by_shape.items():
        names, query = {tuple(by_group): "name"}, texts[0]
        for numbers, text in zip(zip(*by_group.values(), strict=True), texts[1:], strict=True):
            is_shared = len(set(numbers)) == 1
            query += (
                numbers[0] if is_shared else "fitted." + names.setdefault(numbers, f"p{len(names)}")
            )
            query += text
        rows = ",\n  ".join(f"({', '.join(row)})" for row in zip(*names, strict=True))
        yield (
            f"JOIN (VALUES {rows}) AS fitted({', '.join(names.values())}) ON {key} = fitted.name\n"
            f"CROSS JOIN LATERAL ({query}) AS scored"
        )
    nulls = ", ".join(f"CAST(NULL AS {_DOUBLE}) AS {n}" for n in _name_memberships(model.first))
    yield (
        f"CROSS JOIN (SELECT -1 AS label, {nulls}) AS scored\n"
        f"WHERE COALESCE({key}, '') NOT IN ({', '.join(map(_quote_text, groups))})"
    )


def _require_expressible(model: FittedModel) -> None:
    variant, k, d = model.clusters.variant, model.k, model.n_features
    remedy = "Score the rows with predict or write instead."
    if type(variant) not in (FCM, Noise, Possibilistic, Entropy, Manhattan):
        raise InputError(f"to_sql cannot express a {variant.name!r} model. {remedy}")
    if not model.features:
        raise InputError(
            "to_sql needs the names of the model's columns, and it was fitted on a bare array. "
            "Fit it on a table or a data frame."
        )
    if max(k, d) > _MAX_COLUMNS or k * d > _MAX_TERMS:
        raise InputError(
            f"{k:,} clusters of {d:,} features are too many for a query. The limits are "
            f"{_MAX_COLUMNS:,} of each, and {_MAX_TERMS:,} for their product. {remedy}"
        )


def _build_feature_steps(model: FittedModel) -> Iterator[_Step]:
    """Compute each feature as `predict` reads it, with NULL for a missing value."""
    signature, features = model.signature, model.features or []
    na_values = signature.row_filters.na_values
    cells: _Step = {}
    values: list[str] = []
    for column in signature.columns or features:
        reference, cell = f"given.{quote_identifier(column)}", f"c{len(cells)}"
        if column in signature.categories:
            categories = signature.categories[column]
            cells[cell] = _convert_to_category(reference, categories, na_values)
            literals = map(_quote_text, categories)
            values += [f"CAST(CAST({cell} = {s} AS INTEGER) AS {_DOUBLE})" for s in literals]
        elif column in signature.date_columns:
            cells[cell] = _convert_to_days(reference, na_values)
            values.append(cell)
        elif features[len(values) : len(values) + 1] == [column]:
            cells[cell] = reference
            values.append(_convert_to_number(cell, _may_be_boolean(model, len(values)), na_values))
        else:
            cells[cell] = _split_vector(reference)
            width = sum(name.rpartition("[")[0] == column for name in features)
            elements = (f"NULLIF(NULLIF({cell}[{i + 1}], 'NULL'), '')" for i in range(width))
            values += [_convert_to_number(element, False, na_values) for element in elements]
    if len(values) != model.n_features:
        raise InputError("to_sql needs a model that was fitted on a table's columns.")
    yield cells
    yield (step := {f"x{f}": value for f, value in enumerate(values)})
    if log_indices := model.preprocessing.log_indices:
        yield _pass_through(step) | {f"x{f}": _build_log1p(f"x{f}") for f in log_indices}


def _build_type_test(cell: str, pattern: str) -> str:
    """Return a condition that the name of the SQL type of `cell` contains a match of `pattern`."""
    return f"LOWER(CAST(PG_TYPEOF({cell}) AS TEXT)) ~ '^.*({pattern}).*$'"


def _trim_text(cell: str, na_values: Sequence[str]) -> str:
    """Strip whitespace from `cell`, and give NULL if it is then empty or one of `na_values`.

    The whitespace is written as regular expression escapes, because the database's encoding may
    lack those characters. PostgreSQL and DuckDB have different escapes.
    """
    codes = [code for code in range(0x3001) if chr(code).isspace()]
    postgresql, duckdb = (
        _quote_text("^[{0}]+|[{0}]+$".format("".join(map(escape.format, codes))).replace("\\", "%"))
        for escape in (r"\u{:04x}", r"\x{{{:x}}}")
    )
    is_postgresql = _build_type_test(f"CAST(0 AS {_DOUBLE})", "precision")
    pattern = (
        f"REPLACE(CASE WHEN {is_postgresql} THEN {postgresql} ELSE {duckdb} END, '%', CHR(92))"
    )
    trimmed = f"NULLIF(REGEXP_REPLACE(CAST({cell} AS TEXT), {pattern}, '', 'g'), '')"
    for value in filter(None, na_values):
        trimmed = f"NULLIF({trimmed}, {_quote_text(value)})"
    return trimmed


def _convert_to_category(cell: str, categories: Sequence[str], na_values: Sequence[str]) -> str:
    """Format `cell` as its category is stored. Databases format floats differently: 1 or 1.0."""
    trimmed, numbers = _trim_text(cell, na_values), _parse_numbers(categories)
    if not numbers:
        return trimmed
    number = _convert_to_number(f"CAST({cell} AS TEXT)", False, na_values)
    cases = " ".join(f"WHEN {_format_double(x)} THEN {_quote_text(s)}" for s, x in numbers.items())
    return (
        f"CASE WHEN NOT {_build_type_test(cell, 'double|float|real')} THEN {trimmed} "
        f"WHEN {number} IS NOT NULL THEN CASE {number} {cases} ELSE '' END END"
    )


def _parse_numbers(tokens: Iterable[str]) -> dict[str, float]:
    numbers = {}
    for token in tokens:
        with contextlib.suppress(ValueError):
            numbers[token] = float(token)
    return numbers


def _convert_to_days(cell: str, na_values: Sequence[str]) -> str:
    """Convert to days since 1970. A time without a zone is UTC, whatever the session settings."""

    def extract_epoch(value: str, sql_type: str) -> str:
        return f"EXTRACT(EPOCH FROM CAST({value} AS {sql_type}))"

    trimmed = _trim_text(cell, na_values)
    seconds = (
        f"CASE WHEN {_build_type_test(cell, 'with time zone|tz')} "
        f"THEN {extract_epoch(cell, 'TIMESTAMPTZ')} "
        f"WHEN {_build_type_test(cell, 'date|timestamp')} THEN {extract_epoch(cell, 'TIMESTAMP')} "
        f"WHEN {trimmed} ~ '^.*:.*[-+Z].*$' THEN {extract_epoch(trimmed, 'TIMESTAMPTZ')} "
        f"ELSE {extract_epoch(trimmed, 'TIMESTAMP')} END"
    )
    return f"CAST({seconds} AS {_DOUBLE}) / 86400"


def _split_vector(cell: str) -> str:
    """Split an array, or text such as "[0.1, 0.2]", into an array of text elements."""
    contents = f"TRIM(BOTH {_quote_text('[]{} \n\r\t')} FROM CAST({cell} AS TEXT))"
    return f"REGEXP_SPLIT_TO_ARRAY({contents}, '[,[:space:]]+')"


def _may_be_boolean(model: FittedModel, feature: int) -> bool:
    return (
        model.transform.normalizes_rows or abs(model.cluster_centers[:, feature] - 0.5).max() < 0.51
    )


def _convert_to_number(cell: str, may_be_boolean: bool, na_values: Sequence[str]) -> str:
    numbers = _parse_numbers(na_values)
    for token in filter(None, na_values):
        if token not in numbers:
            cell = f"NULLIF(TRIM(CAST({cell} AS TEXT)), {_quote_text(token)})"
    if may_be_boolean:  # PostgreSQL cannot cast a boolean to a double
        cell = f"REPLACE(REPLACE(CAST({cell} AS TEXT), 'true', '1'), 'false', '0')"
    with np.errstate(over="ignore"):  # a float32 column stores the rounded sentinel
        rounded = np.array(list(numbers.values()), np.float32).tolist()
    cell = f"CAST({cell} AS {_DOUBLE})"
    for value in dict.fromkeys([math.nan, *numbers.values(), *rounded]):
        cell = f"NULLIF({cell}, {_format_double(value)})"
    return cell


def _build_log1p(x: str) -> str:
    """A negative `x` raises an error, as it does in `predict`."""
    return (
        f"CASE WHEN {x} < 0 THEN {_build_error('log cannot take a negative value', x)} "
        f"WHEN {x} < 1e-16 THEN {x} "
        f"WHEN {x} < 1e-5 THEN {x} * (1 - {x} / 2) ELSE LN(1 + {x}) END"
    )


def _build_transform_steps(model: FittedModel) -> Iterator[_Step]:
    """Transform to the working space. `n` counts the present values, or is NULL to skip the row."""
    transform, d, step = model.transform, model.n_features, {}
    for f, (origin, factor) in enumerate(zip(transform.origin, transform.factor, strict=True)):
        offset, tiny = f"(x{f} - {_format_double(origin)})", max(_TINY / factor, sys.float_info.min)
        scaled = f"{offset} * {_format_double(factor)}"
        step[f"z{f}"] = f"CASE WHEN ABS{offset} < {_format_double(tiny)} THEN 0 ELSE {scaled} END"
    count = _join_terms(" + ", (f"CAST(x{f} IS NOT NULL AS INTEGER)" for f in range(d)))
    yield step | {"n": f"CAST({count} AS {_DOUBLE})"}

    points, fallback = _pass_through(step), "NULL"
    if model.parameters.missing == "error":
        fallback = _build_error("missing=error, and a row has only this many values", "n")
    yield points | {"n": f"CASE WHEN n >= {transform.min_present_count} THEN n ELSE {fallback} END"}
    if not transform.normalizes_rows:
        return
    mean = f"{_build_sum(points)} / n" if transform.standardize_rows else _format_double(0)
    carried = _pass_through(["n", "mean"])
    yield points | {"n": "n", "mean": mean}
    yield {z: f"{z} - mean" for z in points} | carried
    yield points | carried | {"squares": _build_sum(f"{z} * {z}" for z in points)}
    has_direction, norm_sq = "squares > mean * mean * 1e-28 * n", 1 if transform.cosine else "n"
    factor = f"CASE WHEN {has_direction} THEN SQRT({norm_sq} / squares) END"
    yield points | {"n": f"CASE WHEN {has_direction} THEN n END", "factor": factor}
    yield {z: f"{z} * factor" for z in points} | {"n": "n"}


def _build_sum(terms: Iterable[str]) -> str:
    return _join_terms(" + ", (f"COALESCE({term}, 0)" for term in terms))


def _build_membership_steps(model: FittedModel) -> Iterator[_Step]:
    clusters, k, d = model.clusters, model.k, model.n_features
    template = "ABS({})" if isinstance(clusters.variant, Manhattan) else "POWER({}, 2)"
    step = {}
    for j, center in enumerate(clusters.centers * (abs(clusters.centers) >= _TINY)):
        terms = (template.format(f"z{f} - {_format_double(x)}") for f, x in enumerate(center))
        step[f"d{j}"] = f"{_build_sum(terms)} * ({d} / n)"
    if clusters.variant.has_noise_cluster:
        step[f"d{k}"] = f"{_format_double(clusters.state[0, -1])} + 0 * n"
    yield step
    yield _pass_through(step) | {"nearest": f"LEAST({', '.join(step)})"}

    cases = " ".join(f"WHEN d{j} = nearest THEN {j}" for j in range(k))
    label = f"CASE {cases} ELSE -1 END"
    memberships = {f"v{j}": _build_membership(model, j) for j in range(len(step))}
    yield _pass_through([*step, "nearest"]) | {"label": label}
    yield {"label": "label"} | memberships
    yield _pass_through(["label", *memberships]) | {"total": _join_terms(" + ", memberships)}
    yield {"label": "label"} | {f"membership_{j}": f"v{j} / total" for j in range(k)}


def _build_membership(model: FittedModel, cluster: int) -> str:
    """Return the membership of `cluster` (k for noise), divided by that of the nearest cluster."""
    distance, label = f"d{cluster}", cluster if cluster < model.k else -1
    is_entropy = isinstance(model.clusters.variant, Entropy)
    temperature = model.clusters.state[0, -1] if is_entropy else model.m - 1
    if temperature < 1e-300:
        hard_membership = f"CAST(CAST(label = {label} AS INTEGER) AS {_DOUBLE})"
        return f"CASE WHEN nearest IS NOT NULL THEN {hard_membership} END"
    if is_entropy:
        underflows = f"{distance} - nearest > {_format_double(-temperature * math.log(_TINY))}"
        ratio = f"EXP((nearest - {distance}) / {_format_double(temperature)})"
    else:
        underflows = f"nearest / {distance} <= {_format_double(_TINY**temperature)}"
        ratio = f"POWER(nearest / {distance}, {_format_double(1 / temperature)})"
    return f"CASE WHEN {distance} = nearest THEN 1 WHEN {underflows} THEN 0 ELSE {ratio} END"
