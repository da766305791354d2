"""Parse the conditions of `where=`, and evaluate them on the values of partition keys."""

import contextlib
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from dfcm.errors import InputError, format_names

Partition = dict[str, str | None]  # from a file's key=value directories
PartitionFilter = Mapping[str, Collection[str]]  # the accepted values of each key
# The operands by key and operator, as in {"dt>=": ["2027-01-01"]}. For "=", by the key alone.
Conditions = Mapping[str, Collection[str]]

_ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*([^<>=]+?)\s*(>=|<=|!=|==?|>|<)\s*(.*)", re.DOTALL)
_KEY_AND_OPERATOR = re.compile(r"(.*?)(>=|<=|!=|>|<|)\Z", re.DOTALL)


class NoPartitionError(InputError):
    """The input has every key that `where=` names, but no partition meets the conditions."""

    input_name = ""


def parse_conditions(texts: Iterable[object]) -> dict[str, list[str]]:
    conditions: dict[str, list[str]] = {}
    for text in texts:
        if not (match := isinstance(text, str) and _CONDITION.fullmatch(text)):
            raise InputError(
                "where= (--where) takes a dict, or conditions such as 'day=mon,tue', 'day!=sun' "
                f"or 'dt>=2027-01-01'; got {text!r}."
            )
        key, sign, operand = match.groups()
        operands = [operand] if sign in _ORDERINGS else operand.split(",")
        conditions.setdefault(key if sign[0] == "=" else key + sign, []).extend(operands)
    return conditions


def is_partition_selected(partition: Partition, where: PartitionFilter) -> bool:
    return all(partition.get(key) in values for key, values in where.items())


def _parse_number(text: str) -> Decimal | None:
    with contextlib.suppress(InvalidOperation):
        return number if (number := Decimal(text)).is_finite() else None
    return None


def _parse_time(text: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        timestamp = datetime.fromisoformat(text)
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return None


def _parse_partition_value(text: str) -> object:
    """Return a value that is equal for all spellings of one boolean, number, date or time."""
    if text.lower() in ("true", "false"):
        return text.lower()
    number = _parse_number(text)
    return (_parse_time(text) or text) if number is None else number


def _match_spellings(requested: Collection[str], stored: set[str]) -> set[str]:
    """An exact match takes precedence."""
    parsed = {_parse_partition_value(text) for text in requested if text not in stored}
    return {text for text in stored if text in requested or _parse_partition_value(text) in parsed}


def _choose_sort_key(key: str, bound: str, stored: set[str]) -> Callable[[str], Any]:
    """Text order would put 10 before 9, so it applies only if no value is a number or a time."""
    parsers, texts = (_parse_number, _parse_time), {bound, *stored}
    for parse in parsers:
        if None not in map(parse, texts):
            return parse
    if not any(parse(text) is not None for parse in parsers for text in texts):
        return str
    raise InputError(
        f"where= (--where) cannot order {bound!r} and the values of {key!r}: "
        f"{format_names(sorted(stored, reverse=True), 3)}. They must be all numbers, all ISO dates "
        f"or all other text. Correct the bound, or exclude a partition with '{key}!=VALUE'."
    )


def resolve_where(
    where: Conditions, partitions: Collection[Partition], origin: object
) -> PartitionFilter:
    """The values in `partitions` that meet all conditions. As in SQL, a null meets none."""
    accepted: dict[str, set[str]] = {}
    pairs: list[tuple[str, str]] = [_KEY_AND_OPERATOR.findall(name)[0] for name in where]
    conditions = [(key, sign, where[key + sign]) for key, sign in pairs]
    for key, sign, operands in sorted(conditions, key=lambda condition: condition[1] in _ORDERINGS):
        values = accepted.get(key, {v for p in partitions if (v := p.get(key)) is not None})
        if sign not in _ORDERINGS:
            matches = _match_spellings(operands, values)
            values = values - matches if sign else matches
        for bound in operands if sign in _ORDERINGS else ():
            sort_key, compare = _choose_sort_key(key, bound, values), _ORDERINGS[sign]
            values = {value for value in values if compare(sort_key(value), sort_key(bound))}
        accepted[key] = values
    if where and not any(is_partition_selected(partition, accepted) for partition in partitions):
        available = dict.fromkeys(f"{key}={value}" for p in partitions for key, value in p.items())
        requested = ", ".join(f"{k}{sign or '='}{'|'.join(v)}" for k, sign, v in conditions)
        has_keys = accepted.keys() <= set().union(*partitions)
        error = NoPartitionError(
            f"{origin} has no partition {requested}. where= (--where) chooses among directories "
            f"named key=value, and there are: {format_names(available) or 'none'}."
        )
        error.input_name = repr(origin)
        raise error if has_keys else InputError(str(error))
    return accepted
