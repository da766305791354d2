"""Which other spellings of a group's key match it, in a table and in SQL."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

MIDNIGHT = "[ T]00:00:00(?:[.]0+)?"
# A pattern and its replacement, valid in Python, Arrow, PostgreSQL and DuckDB.
ZERO_SUFFIX = f"^(?:(-?[0-9]+)[.]0+|([-0-9]{{10}}){MIDNIGHT})$", r"\1\2"


class KeySpelling(NamedTuple):
    """A difference is ignored only if the keys stay distinct without it."""

    keys: list[str]  # without the ignored differences
    ignores_case: bool  # True and true
    ignores_zeros: bool  # 7.0 and 7; a date with and without 00:00:00

    @classmethod
    def from_keys(cls, keys: Sequence[str]) -> Self:
        lowercase = [key.lower() for key in keys]
        if sorted(lowercase) in (["false"], ["true"], ["false", "true"]):
            return cls(lowercase, True, False)
        stripped = [re.sub(*ZERO_SUFFIX, key) for key in keys]
        is_numeric = any(re.fullmatch("[-0-9]+", key) for key in stripped)
        if is_numeric and len(set(stripped)) == len(keys):
            return cls(stripped, False, True)
        return cls(list(keys), False, False)
