"""Resolve a variant from its name, and convert it to and from its form in a model file."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from dfcm.errors import InputError, format_names, require_choice
from dfcm.variants import BY_NAME, FCM
from dfcm.variants.manhattan import Manhattan

_REMEDY = "Use a file that `save` or `dfcm fit` wrote."


def resolve_variant(variant: Any, metric: str = "euclidean") -> FCM:
    if not isinstance(variant, FCM):
        require_choice("variant", variant, BY_NAME)
        variant = BY_NAME[variant]()
    if metric != "manhattan":
        return variant
    if variant != FCM():
        raise InputError(
            f"variant={variant.name!r} cannot be used with metric='manhattan': it is built on "
            "squared distances. Drop one of the two."
        )
    return Manhattan()


def _get_stored_name(cls: type[FCM]) -> str:
    """A custom subclass is stored by qualified name: its inherited `name` would load the parent."""
    return cls.name if BY_NAME.get(cls.name) is cls else f"{cls.__module__}.{cls.__qualname__}"


def _iter_subclasses(cls: type[FCM]) -> Iterator[type[FCM]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _iter_subclasses(subclass)


def to_stored(variant: FCM) -> dict[str, Any]:
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in asdict(variant).items()}
    return {"name": _get_stored_name(type(variant))} | values


def from_stored(stored: dict[str, Any]) -> FCM:
    """Only classes that are already defined can be loaded: a file never causes an import."""
    if not isinstance(stored, dict) or not isinstance(stored.get("name"), str):
        raise InputError(
            f"The model's variant must be an object with a string 'name'; got {stored!r}. {_REMEDY}"
        )
    values = dict(stored)
    name = values.pop("name")
    classes = {_get_stored_name(cls): cls for cls in _iter_subclasses(FCM)}
    if name not in classes:
        raise InputError(
            f"The model's variant is {name!r}, which is not defined here. Import its class before "
            "loading the model, or upgrade dfcm."
        )
    expected_names = [field.name for field in fields(classes[name])]
    if values.keys() != set(expected_names):  # a default in place of a field would change labels
        raise InputError(
            f"The model's variant {name!r} has the parameters [{format_names(values)}]; expected "
            f"[{format_names(expected_names)}]. {_REMEDY}"
        )
    try:
        return classes[name](**values)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"The model's variant {name!r} has an invalid parameter: {error} {_REMEDY}"
        ) from None
