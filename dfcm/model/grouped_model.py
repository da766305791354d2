"""One fitted model for each group of rows, and their common file."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from dfcm.errors import InputError
from dfcm.kernels.clusters import Clusters
from dfcm.model import schema
from dfcm.model.fitted_model import FittedModel
from dfcm.model.serialization import parse_model, read_model_file, serialize_model
from dfcm.sources.schema import FeatureSignature
from dfcm.storage.location import Location, compute_digest

_Requested = dict[Literal["m", "scale"], Any]


@dataclass(frozen=True, eq=False)
class GroupedModel:
    """What `GroupedFuzzyCMeans.model_` holds. Groups are keyed by their value as text."""

    column: str
    value_type: str  # the name of the values' Arrow type
    models: dict[str, FittedModel]
    unfitted: dict[str, str]  # why each other group has no model
    requested: _Requested = field(default_factory=dict)  # `m` and `scale`, for a new group
    unmodeled_fraction: float = 0.0  # of the fitted rows: in no group, or in an unfitted one

    def __post_init__(self) -> None:
        layouts = [
            (m.k, m.features, m.preprocessing, m.parameters.variant, m.cluster_names)
            for m in self.models.values()
        ]
        if not layouts or layouts.count(layouts[0]) < len(layouts):
            raise InputError(
                "The groups' models must agree in features, n_clusters, variant and cluster names."
            )

    @property
    def first(self) -> FittedModel:
        return next(iter(self.models.values()))

    @property
    def signature(self) -> FeatureSignature:
        return self.first.signature

    @property
    def cluster_names(self) -> tuple[str, ...]:
        return self.first.cluster_names

    @property
    def clusters(self) -> list[Clusters]:
        return [model.clusters for model in self.models.values()]

    def compute_digest(self) -> str:
        return compute_digest(
            [self.column, [(k, m.compute_digest()) for k, m in self.models.items()]]
        )


class _StoredGroups(msgspec.Struct):
    """The field names are the stored keys. Each of `groups` is the content of a model file."""

    format: Literal["dfcm model"]
    format_version: Annotated[int, msgspec.Meta(le=schema.FORMAT_VERSION)]
    group_by: str
    group_type: str
    requested: _Requested
    unfitted: dict[str, str]
    unmodeled_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]
    groups: Annotated[dict[str, msgspec.Raw], msgspec.Meta(min_length=1)]


def serialize_grouped_model(model: GroupedModel) -> bytes:
    groups = {key: msgspec.Raw(serialize_model(item)) for key, item in model.models.items()}
    stored = _StoredGroups(
        format="dfcm model",
        format_version=schema.FORMAT_VERSION,
        group_by=model.column,
        group_type=model.value_type,
        requested=model.requested,
        unfitted=model.unfitted,
        unmodeled_fraction=model.unmodeled_fraction,
        groups=groups,
    )
    return msgspec.json.encode(stored)


def load_any_model(file: Location) -> FittedModel | GroupedModel:
    file, content = read_model_file(file)
    if not re.search(rb'[{,]\s*"group_by"\s*:\s*"', content):
        return parse_model(content, file)
    from dfcm.sources.table.grouping import parse_group_values

    try:
        stored = msgspec.json.decode(content, type=_StoredGroups)
        parse_group_values([*stored.groups, *stored.unfitted], stored.group_type)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{file} is damaged, or needs a later dfcm ({error}).") from None
    models = {key: parse_model(bytes(raw), file) for key, raw in stored.groups.items()}
    return GroupedModel(
        stored.group_by,
        stored.group_type,
        models,
        stored.unfitted,
        stored.requested,
        stored.unmodeled_fraction,
    )
