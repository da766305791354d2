"""Convert and format feature means in input units: dates as dates, categories as fractions."""

from typing import Protocol

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.clusters import Clusters
from dfcm.model.preprocessing import Preprocessing
from dfcm.sources.schema import FeatureSignature

_SECONDS_PER_DAY = 86_400


class FittedModelProtocol(Protocol):
    """The attributes of `FittedModel` that the diagnostics read."""

    @property
    def signature(self) -> FeatureSignature: ...
    @property
    def preprocessing(self) -> Preprocessing: ...
    @property
    def clusters(self) -> Clusters: ...
    @property
    def cluster_centers(self) -> Array: ...
    @property
    def cluster_names(self) -> tuple[str, ...]: ...


def _is_date(model: FittedModelProtocol, feature: int) -> bool:
    dates = model.signature.date_columns
    return bool(dates and model.signature.features and model.signature.features[feature] in dates)


def _is_indicator(model: FittedModelProtocol, feature: int) -> bool:
    """True if `feature` is the one-hot indicator of a category."""
    name = model.signature.features[feature] if model.signature.features else ""
    return any(
        name.startswith(f"{column}=") and name[len(column) + 1 :] in values
        for column, values in model.signature.categories.items()
    )


def convert_means(model: FittedModelProtocol, feature: int, values: Array) -> Array:
    """Convert means of `feature`: to datetime64 for a date, into [0, 1] for an indicator."""
    if _is_date(model, feature):
        return np.round(values * _SECONDS_PER_DAY).astype("datetime64[s]")
    return values.clip(0, 1).round(7) + 0 if _is_indicator(model, feature) else values


def format_means(model: FittedModelProtocol, feature: int, values: Array) -> list[str] | None:
    """Format means of a date or an indicator feature. Return None for a numeric feature."""
    converted = convert_means(model, feature, values)
    if converted.dtype.kind == "M":  # show minutes only if distinct values fall on one day
        days = np.datetime_as_string(converted, "D")
        needs_minutes = len(set(days)) < len(set(converted)) and np.ptp(values) < 7
        return list(map(str, np.datetime_as_string(converted, "m") if needs_minutes else days))
    return [f"{fraction:.1%}" for fraction in converted] if _is_indicator(model, feature) else None


def convert_centers(model: FittedModelProtocol) -> list[Array]:
    """Return one (k,) array per feature, in input units unless rows are normalized."""
    columns = list(model.cluster_centers.T)
    if model.clusters.transform.normalizes_rows:
        return columns
    return [convert_means(model, feature, values) for feature, values in enumerate(columns)]


def format_centers(model: FittedModelProtocol) -> dict[int, list[str]]:
    """Map the index of each date or indicator feature to its k formatted center values."""
    signature = model.signature
    if model.clusters.transform.normalizes_rows or not (
        signature.date_columns or signature.categories
    ):
        return {}
    formatted = (
        (f, format_means(model, f, values)) for f, values in enumerate(model.cluster_centers.T)
    )
    return {f: texts for f, texts in formatted if texts}
