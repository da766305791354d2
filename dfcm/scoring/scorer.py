"""The fields of a model's per-row results, and `RowScorer`, which computes them for a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from dfcm.array_types import get_stored_values
from dfcm.errors import InputError, require_choice, require_number
from dfcm.kernels.affine_transform import get_float_dtype
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.dispatch import ValueOutOfRangeError
from dfcm.kernels.window_means import compute_argmax_labels, compute_window_means, get_window_radius
from dfcm.sources.source import RowSource

if TYPE_CHECKING:
    from dfcm.sources.grid.grid_source import GridSource

_LABEL_DTYPE = np.dtype(np.int32)
OPTIONAL_FIELDS = ("distance", "confidence")  # the values of `include=`
_MAX_TOP_FOR_ARGMAX = 16  # up to this `top`, repeated argmax is faster than a sort

type Results = dict[str, np.ndarray]  # by field name
# (slice of rows, labels (n,), variant outputs (n_outputs * k, n), squared distances (k, n))
type _ScoredSlices = Iterator[tuple[slice, Any, np.ndarray, Any]]


class ResultField(NamedTuple):
    """A per-row result: a scalar, or `width` values along the dimension `dim`."""

    name: str
    dtype: np.dtype
    dim: str | None = None  # "cluster", or "rank" with `top`
    width: int = 1

    @property
    def trailing_shape(self) -> tuple[int, ...]:
        return (self.width,) if self.dim else ()

    @property
    def columns(self) -> list[str]:
        """Its column names in a table. `top_` shows that a suffix is a rank, not a cluster."""
        stem = self.name if self.dim != "rank" else f"top_{self.name.removeprefix('top_')}"
        return [f"{stem}_{i}" for i in range(self.width)] if self.dim else [stem]


@dataclass(frozen=True)
class OutputOptions:
    """The options that select the per-row results."""

    top: int | None = None  # the number of largest memberships to return; None for all
    smooth: int | None = None  # the width in pixels of the window that averages memberships
    field: str | None = None  # the field to write to a format that holds only one
    include: Sequence[str] | None = None  # some of `OPTIONAL_FIELDS`, or one as a str
    min_membership: float | None = None  # a row whose largest membership is lower gets label −1
    partition_by: Sequence[str] | None = None  # the keys of a hive table, or one as a str

    def __post_init__(self) -> None:
        include = self.include or ()
        names = include if isinstance(include, list | tuple | set) else [include]
        for name in names:
            require_choice("include", name, OPTIONAL_FIELDS)
        object.__setattr__(self, "include", tuple(n for n in OPTIONAL_FIELDS if n in names))
        requested: Any = () if self.partition_by is None else self.partition_by
        keys = tuple(requested if isinstance(requested, list | tuple) else [requested])
        if not all(isinstance(key, str) and key for key in keys) or len(set(keys)) < len(keys):
            raise InputError(f"partition_by must be distinct column names; got {keys!r}.")
        object.__setattr__(self, "partition_by", keys)
        if self.min_membership is not None:
            require_number("min_membership", self.min_membership, 0)
            if self.min_membership > 1:
                raise InputError(f"min_membership must be at most 1; got {self.min_membership}.")
        if self.top is not None:
            require_number("top", self.top, 1, integer=True)
        if self.smooth is not None:
            get_window_radius("smooth", self.smooth)
        require_choice("field", self.field, (None, "label", "membership", "confidence"))

    def get_job_identity(self) -> dict[str, Any]:
        optional = {
            "include": self.include,
            "min_membership": float(self.min_membership or 0),
            "partition_by": self.partition_by,
        }
        return {
            "top": None if self.top is None else int(self.top),
            "smooth": None if self.smooth is None else int(self.smooth),
            "field": self.field,
        } | {key: value for key, value in optional.items() if value}

    def add_smoothing_halo(self, source: RowSource) -> RowSource:
        """`source`, with the halo that `smooth` needs."""
        if self.smooth is None:
            return source
        source.require_neighbors("smooth=")
        return cast("GridSource", source).with_halo(int(self.smooth) // 2)


@dataclass(frozen=True, repr=False)
class RowScorer:
    """Computes the result `fields` of a batch of rows."""

    clusters: Clusters
    names: tuple[str, ...]  # "label", "distance", or the variant's outputs
    dtype: np.dtype  # of the input
    top: int | None = None
    refuses_missing: bool = False
    field: str | None = None
    halo: int = 0  # the radius of the smoothing window; if nonzero, batches are `HaloTile`s
    feature_names: Sequence[str] | None = None  # for error messages
    include: tuple[str, ...] = ()  # scalar fields, from `OPTIONAL_FIELDS`
    min_membership: float = 0.0
    cluster_names: tuple[str, ...] = ()  # containers and writers derive `label_name` from them

    @cached_property
    def fields(self) -> list[ResultField]:
        dim, width = ("cluster", self.clusters.k) if self.top is None else ("rank", self.top)
        dtype = get_float_dtype(self.dtype)
        fields = [
            ResultField(name, _LABEL_DTYPE)
            if name == "label"
            else ResultField(name, dtype, dim, width)
            for name in self.names
        ]
        if self.top is not None:
            fields.append(ResultField("top_cluster", _LABEL_DTYPE, dim, width))
        return fields + [ResultField(name, dtype) for name in self.include]

    def get_label_attributes(self, field: ResultField) -> dict[str, list[str]]:
        """The attributes of `field` in a format without string columns, such as zarr."""
        is_named = field.name == "label" and self.cluster_names
        return {"label_names": list(self.cluster_names)} if is_named else {}

    @property
    def row_bytes(self) -> int:
        """The size of one row's results."""
        return sum(field.dtype.itemsize * field.width for field in self.fields)

    def allocate_results(self, shape: Sequence[int], order: Literal["C", "F"] = "C") -> Results:
        return {f.name: np.empty((*shape, *f.trailing_shape), f.dtype, order) for f in self.fields}

    def __call__(self, rows: np.ndarray, out: Results) -> None:
        """Fill each array in `out`, of shape (n_rows, ...), from `rows` of shape (n_rows, d)."""
        try:
            self._score_rows(rows, out)
        except ValueOutOfRangeError as error:
            error.set_feature_name(self.feature_names)
            raise

    def _score_rows(self, rows: np.ndarray, out: Results) -> None:
        output_names = self.clusters.variant.output_names
        if self.refuses_missing and np.isnan(get_stored_values(rows)).any():
            raise create_missing_values_error()
        slices = self._iter_smoothed_slices(rows) if self.halo else self._iter_slices(rows)
        for span, labels, outputs, squared_distances in slices:
            outputs = outputs.reshape(len(output_names), -1, outputs.shape[1])
            if "distance" in self.include:
                own_distances = _select_own_distances(squared_distances, labels)
                out["distance"][span] = np.sqrt(own_distances) * self.clusters.transform.unit
            if self.min_membership or "confidence" in self.include:
                # In the results' dtype, so that the threshold agrees with the written values.
                confidence = outputs[0].max(axis=0).astype(get_float_dtype(self.dtype), copy=False)
                if "confidence" in self.include:
                    out["confidence"][span] = confidence
                if self.min_membership:
                    labels[confidence < self.min_membership] = -1
            if self.top is not None:
                outputs, out["top_cluster"][span] = _select_top_clusters(outputs, self.top)
            for name in self.names:
                if name == "label":
                    out[name][span] = labels
                elif name == "distance":
                    out[name][span] = np.sqrt(squared_distances).T * self.clusters.transform.unit
                else:
                    out[name][span] = outputs[output_names.index(name)].T

    def _iter_slices(self, rows: np.ndarray) -> _ScoredSlices:
        clusters, kernel_outputs = self.clusters, {"label": "ranking", "distance": "distances"}
        requested = [
            kernel_outputs.get(name, "memberships") for name in (*self.names, *self.include)
        ]
        for span in clusters.split_rows(rows.shape[0]):
            evaluated = clusters.evaluate_rows(rows[span], *requested)
            labels = clusters.compute_labels(evaluated.ranking) if "ranking" in requested else None
            yield span, labels, evaluated.memberships, evaluated.distances

    def _iter_smoothed_slices(self, tile: Any) -> _ScoredSlices:
        """Evaluate a `HaloTile` with its halo, and average each output over the window."""
        clusters, padded, inner = self.clusters, tile.padded_values, tile.inner_region
        outputs = clusters.evaluate_rows(
            padded.reshape(-1, padded.shape[-1]), "memberships"
        ).memberships
        planes = outputs.reshape(-1, *padded.shape[:-1])
        is_valid, smoothed = planes[0] == planes[0], outputs[:, : len(tile)]
        missing_rows = np.flatnonzero(~is_valid[inner])
        plane_means = compute_window_means(planes, is_valid, self.halo, inner)
        for values, means in zip(smoothed, plane_means, strict=True):
            values[:] = means.reshape(-1)  # overwrites a plane that has already been averaged
            values[missing_rows] = np.nan
        rows = padded[inner].reshape(len(tile), -1) if "distance" in self.include else None
        for span in clusters.split_rows(len(tile)):
            labels = compute_argmax_labels(
                smoothed[: clusters.k, span], clusters.variant.has_noise_cluster
            )
            evaluated = None if rows is None else clusters.evaluate_rows(rows[span], "distances")
            yield span, labels, smoothed[:, span], evaluated and evaluated.distances


def create_missing_values_error() -> InputError:
    return InputError(
        "The data has missing values (NaN), and the model has missing='error'. Remove those rows, "
        "or fit with missing='skip' to give them label -1."
    )


def _select_own_distances(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """From shape (k, n), each row's distance to its cluster; for noise, to the nearest one."""
    own_distances, is_unlabeled = distances[labels, np.arange(len(labels))], labels < 0
    own_distances[is_unlabeled] = distances[:, is_unlabeled].min(axis=0)
    return own_distances


def _select_top_clusters(outputs: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Reduce `outputs`, of shape (n_outputs, k, n), to the clusters where `outputs[0]` is largest.

    Returns their values (n_outputs, top, n) and their indices (n, top), which are -1 for a NaN row.
    """
    remaining, rows = outputs[0].T.copy(), np.arange(outputs.shape[2])
    if top <= _MAX_TOP_FOR_ARGMAX:
        order = np.empty((len(rows), top), np.intp)
        for rank in range(top):
            order[:, rank] = remaining.argmax(axis=1)
            remaining[rows, order[:, rank]] = -1
    else:
        order = np.argsort(-remaining, axis=1, kind="stable")[:, :top]
    return outputs[:, order.T, rows], np.where(np.isnan(outputs[0, :1].T), -1, order)
