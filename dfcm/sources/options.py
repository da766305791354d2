"""`ReadOptions`: the validated options of `open_data`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from dfcm.errors import InputError, format_names, require_choice
from dfcm.sources.partition_filter import parse_conditions
from dfcm.storage.location import Location

TEXT_OPTIONS = ("separator", "decimal", "header", "skip_rows", "encoding")


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """`open_data` documents the fields that have no comment here."""

    columns: tuple[str, ...] | None = None
    exclude_columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    inherits_keep: bool = True  # `keep` was not given, so a fitted model supplies it
    weight: str | None = None  # the column that `sample_weight` names
    group_by: str | None = None  # a passthrough column that is never a feature
    variable: tuple[str, ...] | None = None
    nested_variables: tuple[str, ...] = ()  # a model's variables, which may be in subgroups
    feature_dim: str | int | None = None
    mask: Any = field(default=None, repr=False)  # one mask, or a list of them
    mask_exclude_values: tuple[float, ...] | None = None
    mask_exclude_bits: tuple[int, ...] | None = None
    reference_grid: Any = field(default=None, repr=False)  # a raster's path or URL
    combine: str = "auto"
    input_scale: str | None = "auto"
    where: dict[str, tuple[str, ...]] | None = None  # as `partition_filter.Conditions`
    absent_chunks: str = "error"
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str = "utf-8"
    na_values: tuple[str, ...] = ()
    model_na_values: tuple[str, ...] = ()  # those of `na_values` that a fitted model added
    storage_options: dict[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Normalize and validate the keyword arguments of `open_data`."""
        arguments["inherits_keep"] = arguments.get("keep") is None
        for name in ("columns", "exclude_columns", "keep", "variable", "na_values"):
            arguments[name] = _parse_names(name, arguments.get(name)) or getattr(cls, name)
        for name, convert in (("mask_exclude_values", float), ("mask_exclude_bits", _parse_bit)):
            arguments[name] = _parse_numbers(name, arguments.get(name), convert)
        if not isinstance(where := arguments.get("where") or {}, Mapping):
            where = parse_conditions(where if isinstance(where, list | tuple) else [where])
        arguments["where"] = {str(k): _parse_names("where", v) for k, v in where.items()} or None
        if arguments.get("separator") in ("\\t", "tab"):
            arguments["separator"] = "\t"
        options = cls(**arguments)
        require_choice("absent_chunks", options.absent_chunks, ("error", "fill"))
        require_choice("combine", options.combine, ("auto", "features", "samples"))
        require_choice("input_scale", options.input_scale, ("auto", "median", None))
        require_choice("decimal", options.decimal, (None, ".", ","))
        separator = options.separator
        if separator is not None and (len(separator) != 1 or not separator.isascii()):
            raise InputError(f"separator must be one ASCII character; got {separator!r}.")
        try:
            "".encode(options.encoding)
        except LookupError:
            raise InputError(
                f"There is no encoding {options.encoding!r}. Try cp1252 or utf-16."
            ) from None
        return options

    def get_job_identity(self) -> dict[str, Any]:
        """The options under their stored keys. Sources add the masks, which are files themselves.

        A key that format version 2 lacked appears only if its option is set, so that the jobs of
        that version keep their identity.
        """
        grid = self.reference_grid
        optional = {
            "reference_grid": grid and repr(Location.from_path(grid, self.storage_options)),
            "exclude_columns": self.exclude_columns or None,
            "mask_exclude_values": self.mask_exclude_values,
            "mask_exclude_bits": self.mask_exclude_bits,
            "combine": None if self.combine == "auto" else self.combine,
        }
        return {
            "keep": self.keep,
            "weight": self.weight,
            "variable": self.variable,
            "feature_dim": self.feature_dim,
            "where": self.where,
            "absent_chunks": self.absent_chunks,
            "separator": self.separator,
            "decimal": self.decimal,
            "header": self.header,
            "skip_rows": self.skip_rows,
            "encoding": self.encoding,
            "na_values": self.na_values,
        } | {key: value for key, value in optional.items() if value is not None}

    def reject_options(self, format_name: str, *names: str) -> None:
        """Raise `InputError` if one of the options `names` differs from its default."""
        for name in names:
            value, default = getattr(self, name), getattr(ReadOptions, name)
            is_set = value is not None if default is None else value != default
            if is_set:
                raise InputError(f"{name}= has no meaning for {format_name}. Leave it out.")

    def parse_numeric_na_values(self, format_name: str) -> tuple[float, ...]:
        """`na_values` as numbers. A model's text values cannot occur in numeric input."""
        numbers = []
        for value in self.na_values:
            try:
                numbers.append(float(value))
            except ValueError:
                if value not in self.model_na_values:
                    raise InputError(
                        f"na_values must be numbers for {format_name}; "
                        f"got {format_names(self.na_values)}."
                    ) from None
        return tuple(numbers)


def _parse_bit(text: str) -> int:
    if not 0 <= (bit := int(text)) < 64:
        raise ValueError(text)
    return bit


def _parse_numbers[Number](
    option: str, values: Any, convert: Callable[[str], Number]
) -> tuple[Number, ...] | None:
    try:
        return None if values is None else tuple(map(convert, _parse_names(option, values)))
    except ValueError:
        expected = "bit numbers from 0 to 63" if convert is _parse_bit else "numbers"
        raise InputError(f"{option} must be {expected}; got {values!r}.") from None


def _parse_names(option: str, names: Any) -> tuple[str, ...]:
    is_sequence = isinstance(names, Iterable) and not isinstance(names, str)
    parsed = () if names is None else tuple(map(str, names if is_sequence else [names]))
    if len(set(parsed)) < len(parsed):
        raise InputError(f"{option} repeats a name: {format_names(parsed)}. Give each once.")
    return parsed
