"""Exact statistics of each cluster, accumulated block by block, and their data frames."""

import functools
import io
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pyarrow as pa

from dfcm.array_types import Array
from dfcm.dataflow import map_reduce
from dfcm.diagnostics import units
from dfcm.diagnostics.accumulators import (
    EXEMPLAR_TYPES,
    ColumnMeans,
    Exemplars,
    ValueCounts,
    scan_memberships,
    summarize_column,
    to_basic_type,
)
from dfcm.diagnostics.raster_summaries import (
    CellExtents,
    Overview,
    Plane,
    measure_cells,
    plan_overview,
)
from dfcm.scoring.executor import ScoredBatch, ScoringPlan, score_blocks
from dfcm.scoring.grouped_scorer import GroupedScorer
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.regions import Region, get_region_shape, iter_regions
from dfcm.sources.source import RowSource

if TYPE_CHECKING:
    import pandas as pd

    from dfcm.sources.grid.grid_source import GridSource

type Frame = "pd.DataFrame"

# With more features than a spreadsheet has columns, only those whose centers differ most are shown.
_MAX_FEATURE_COLUMNS, _TRUNCATED_FEATURE_COLUMNS = 16_000, 1000


@dataclass(frozen=True, eq=False)
class ClusterProfile:
    """Per-cluster statistics of some rows. Profiles must be added in row order.

    Receipts store the fields by position.
    """

    counts: Array  # (k + 1,): the row count of each label, −1 first
    membership_sums: Array  # (k,): over the rows with each cluster's label
    exemplars: Exemplars
    columns: dict[str, ColumnMeans | ValueCounts | None]  # by passthrough column
    grid: dict[str, int]  # a raster's sizes by dimension; empty for a table
    extents: dict[str, Array]  # each cluster's "hectares" or "millilitres", where known
    overview: Overview | None

    def __add__(self, other: Self) -> ClusterProfile:
        later = other.exemplars
        if not self.grid:  # a table's row indices are relative to the block
            later = replace(later, row_indices=later.row_indices + self.counts.sum())
        return ClusterProfile(
            self.counts + other.counts,
            self.membership_sums + other.membership_sums,
            self.exemplars + later,
            {
                name: map_reduce.sum_terms(v, other.columns[name])
                for name, v in self.columns.items()
            },
            self.grid,
            {unit: extent + other.extents[unit] for unit, extent in self.extents.items()},
            map_reduce.sum_terms(self.overview, other.overview),
        )

    @property
    def row_fractions(self) -> Array:
        """Each cluster's fraction of the labeled rows."""
        return self.counts[1:] / max(self.counts[1:].sum(), 1)

    @property
    def summaries(self) -> dict[str, ColumnMeans | ValueCounts | None]:
        """`columns`, with means in place of counts for text columns that hold only numbers."""
        numbers = {
            n: c.numeric_means for n, c in self.columns.items() if isinstance(c, ValueCounts)
        }
        return self.columns | {n: m for n, m in numbers.items() if m and m.present_counts.any()}

    @property
    def mean_memberships(self) -> Array:
        return ColumnMeans(self.membership_sums, self.counts[1:]).means

    def to_bytes(self) -> bytes:
        arrays: list[Array] = []
        header, stream = json.dumps(_encode_value(self, arrays)).encode(), io.BytesIO()
        for array in (np.frombuffer(header, np.uint8), *arrays):
            np.save(stream, array, allow_pickle=False)
        return stream.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> ClusterProfile:
        stream = io.BytesIO(content)
        return _decode_value(json.loads(np.load(stream).tobytes()), stream)


@dataclass(frozen=True, eq=False, repr=False)
class ClusterProfiler:
    """Computes the `ClusterProfile` of a batch of table rows, or of a region of a raster."""

    k: int
    exemplar_count: int  # of typical rows, and of ambiguous rows, for each cluster
    is_ranked: bool  # the memberships are only the `top` largest, in descending order
    grid: dict[str, int]
    extents: CellExtents | None = None
    overview: Overview | None = None
    group_count: int = 0  # if set, rows end in a group index g, and its cluster j is g × k + j

    @classmethod
    def from_source(cls, source: RowSource, scorer: RowScorer, exemplar_count: int = 5) -> Self:
        profiler = cls(scorer.clusters.k, exemplar_count, scorer.top is not None, {})
        if isinstance(scorer, GroupedScorer):
            return replace(profiler, group_count=len(scorer.group_clusters))
        if len(source.shape) == 1:
            return profiler
        geometry = (source.coords, source.dims, source.shape)
        default_channels = [0, 1, 2] if source.n_features >= 3 else [0]
        channels = cast("GridSource", source).rgb_indexes or default_channels
        return replace(
            profiler,
            grid={str(dim): int(n) for dim, n in zip(source.dims, source.shape, strict=True)},
            extents=measure_cells(*geometry),
            overview=plan_overview(*geometry, channels),
        )

    def __call__(
        self,
        results: dict[str, Array],
        passthrough: pa.Table | None = None,
        rows: Array | None = None,
        region: Region | None = None,
    ) -> ClusterProfile:
        labels, memberships = results["label"].reshape(-1), results["membership"]
        memberships = memberships.reshape(len(labels), memberships.shape[-1])
        k, is_ranked = self.k * max(self.group_count, 1), self.is_ranked or bool(self.group_count)
        if self.group_count and rows is not None:
            memberships = memberships.max(axis=1, keepdims=True)
            labels = np.where(labels < 0, -1, labels + self.k * np.fmax(rows[:, -1], 0).astype(int))
        counts, sums, best = scan_memberships(
            labels, memberships, is_ranked, k, self.exemplar_count
        )
        columns, extents, overview = {}, {}, None
        if passthrough is not None and passthrough.num_columns:
            table = pa.table(
                list(map(to_basic_type, passthrough.columns)), names=passthrough.column_names
            )
            bins, best = np.add(labels, 1, dtype=np.intp), best.attach_passthrough(table)
            columns = {n: summarize_column(table[n], bins, counts[1:]) for n in table.column_names}
        if self.overview and region:
            in_region = np.unravel_index(best.row_indices, get_region_shape(region))
            in_grid = [index + span.start for index, span in zip(in_region, region, strict=True)]
            best = replace(best, row_indices=np.ravel_multi_index(in_grid, [*self.grid.values()]))
            candidates = memberships[:, :1] if self.is_ranked else memberships
            overview = self.overview.extract_patches(region, labels, candidates, rows)
            if self.extents:
                extents[self.extents.unit] = self.extents.sum_by_cluster(labels, counts[1:], region)
        return ClusterProfile(counts, sums, best, columns, self.grid, extents, overview)


def compute_profile(
    source: RowSource, scorer: RowScorer, exemplar_count: int = 5
) -> ClusterProfile:
    """Score `source` in one pass, and return only its profile."""
    profiler = ClusterProfiler.from_source(source, scorer, exemplar_count)
    plan = ScoringPlan.from_source(source, scorer, is_tiled=False, with_input=True)
    block_regions = list(iter_regions(plan.input_chunks)) if profiler.grid else None
    plan = plan._replace(blocks=plan.blocks.check_resources(), regions=block_regions)
    profile = score_blocks(plan, "describing", functools.partial(_profile_block, profiler))
    return profile or profiler(scorer.allocate_results([0]))


def _profile_block(
    profiler: ClusterProfiler, _index: int, batches: Iterator[ScoredBatch] | None
) -> ClusterProfile | None:
    profiles = (profiler(*batch) for batch in batches or ())
    return functools.reduce(map_reduce.sum_terms, profiles, None)


# Receipts store these names, each with its class's fields by position.
_STORED_CLASSES: dict[str, type] = {
    "Profile": ClusterProfile,
    "Exemplars": Exemplars,
    "Means": ColumnMeans,
    "Counts": ValueCounts,
    "Overview": Overview,
    "Plane": Plane,
}
_STORED_NAMES = {cls: name for name, cls in _STORED_CLASSES.items()}


def _encode_value(value: Any, arrays: list[Array]) -> Any:
    """`value` as JSON, with its arrays appended to `arrays`. Unlike a pickle, it holds no code."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": None}
    if isinstance(value, pa.Array):
        return {"column": _encode_value(pa.table([value], names=[""]), arrays)}
    if isinstance(value, pa.Table):
        with pa.ipc.new_stream(sink := io.BytesIO(), value.schema) as writer:
            writer.write_table(value)
        return {"table": _encode_value(np.frombuffer(sink.getvalue(), np.uint8), arrays)}
    if is_dataclass(value):
        values = [getattr(value, field.name) for field in fields(value)]
        return {_STORED_NAMES[type(value)]: _encode_value(values, arrays)}
    if isinstance(value, dict):
        return {"dict": _encode_value([list(entry) for entry in value.items()], arrays)}
    return [_encode_value(item, arrays) for item in value] if isinstance(value, list) else value


def _decode_value(encoded: Any, stream: io.BytesIO) -> Any:
    if isinstance(encoded, list):
        return [_decode_value(item, stream) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, inner),) = encoded.items()
    content = _decode_value(inner, stream)
    match tag:
        case "array":
            return np.load(stream)
        case "column":
            return content.column(0).combine_chunks()
        case "table":
            return pa.ipc.open_stream(content.tobytes()).read_all()
        case "dict":
            return dict(content)
    return _STORED_CLASSES[tag](*content)


def build_cluster_table(profile: ClusterProfile, model: units.FittedModelProtocol) -> pd.DataFrame:
    """One row for each cluster. A feature whose name is in use gets the prefix `centre_`."""
    import pandas as pd

    columns: dict[str, Any] = {
        **({"label_name": model.cluster_names} if model.cluster_names else {}),
        "rows": profile.counts[1:],
        "share": profile.row_fractions,
        "mean_membership": profile.mean_memberships,
        **profile.extents,
    }
    passthrough: dict[str, Any] = {}
    reserved = {"cluster", *columns}
    for name, summary in profile.summaries.items():
        used_names = reserved | ({*passthrough, *profile.columns} - {name})
        name = _make_unique_name(name, "input_", used_names)
        if isinstance(summary, ColumnMeans):
            passthrough[name] = summary.means
        elif isinstance(summary, ValueCounts):
            modes, fractions = summary.find_modes()
            passthrough[name] = _to_series(modes)
            if modes.null_count < len(modes):  # a key column has no mode
                passthrough[_make_unique_name(f"{name}_share", "input_", used_names)] = fractions
        else:
            passthrough[name] = None
    used_names = {*reserved, *passthrough}
    features, centers = model.signature.get_feature_names("feature_"), units.convert_centers(model)
    by_spread = np.argsort(-np.ptp(model.cluster_centers, axis=0), kind="stable")
    if len(by_spread) > _MAX_FEATURE_COLUMNS:
        by_spread = by_spread[:_TRUNCATED_FEATURE_COLUMNS]
    for index in np.sort(by_spread):
        name = _make_unique_name(features[index], "centre_", used_names)
        columns[name] = centers[index]
        used_names.add(name)
    return pd.DataFrame(columns | passthrough).rename_axis("cluster")


def build_exemplar_table(profile: ClusterProfile) -> pd.DataFrame:
    """Each cluster's typical and then ambiguous rows, with passthrough columns or else indices."""
    import pandas as pd

    rows = profile.exemplars
    columns: dict[str, Any] = {
        "cluster": rows.groups // 2,
        "kind": np.array(EXEMPLAR_TYPES, object)[rows.groups % 2],
        "membership": np.abs(rows.scores),
    }
    if rows.passthrough is not None:
        identifiers = {
            name: _to_series(rows.passthrough[name]) for name in rows.passthrough.column_names
        }
    else:
        identifiers = unravel_exemplar_indices(profile)
    for name, values in identifiers.items():
        if name in columns:
            name = _make_unique_name(name, "input_", {*columns, *identifiers})
        columns[name] = values
    return pd.DataFrame(columns)


def unravel_exemplar_indices(profile: ClusterProfile) -> dict[str, Array]:
    """Each exemplar's index along each of the input's row dimensions."""
    flat_indices, grid = profile.exemplars.row_indices, profile.grid
    if not grid:
        return {"row": flat_indices}
    return dict(zip(grid, np.unravel_index(flat_indices, [*grid.values()]), strict=True))


def _to_series(values: pa.Array | pa.ChunkedArray) -> pd.Series:
    """Integers with nulls become objects, because floats would round large keys."""
    return values.to_pandas(integer_object_nulls=True)


def _make_unique_name(name: str, prefix: str, used_names: Collection[str]) -> str:
    while name in used_names:
        name = prefix + name
    return name
