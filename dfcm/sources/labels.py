"""`known_labels` from an array, a column or a raster, read block by block beside the rows."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import dask
import numpy as np
import pandas as pd
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dfcm.dataflow.blocks import Blocks, extract_task_graph
from dfcm.dataflow.map_reduce import Graph
from dfcm.errors import InputError, format_names
from dfcm.sources.grid.coordinates import are_indexes_different, find_georeference_mismatch
from dfcm.sources.grid.layers import DecodedArray
from dfcm.sources.grid.schema import GridSchema
from dfcm.sources.opening import UnopenedInput
from dfcm.sources.options import ReadOptions
from dfcm.sources.regions import Region, iter_regions
from dfcm.sources.registry import describe_input
from dfcm.sources.source import RowSource
from dfcm.storage.location import compute_digest


def keep_label_column(data: Any, labels: Any) -> Any:
    """`data`, with the column that `labels` names as a passthrough column and not a feature."""
    if not isinstance(labels, str):
        return data
    is_opened = isinstance(data, RowSource | UnopenedInput)
    target, options = (data.target, data.options) if is_opened else (data, ReadOptions())
    if not describe_input(target, options).is_table:
        return data
    return UnopenedInput(target, replace(options, keep=(*dict.fromkeys([*options.keep, labels]),)))


@dataclass(frozen=True, eq=False)
class LabelInput:
    """Labels that have not been read yet."""

    values: Any  # a column's name, or an array with the rows' shape after any leading axes of 1
    identity: str

    @classmethod
    def from_argument(cls, labels: Any, source: RowSource) -> Self:
        if isinstance(labels, str) and source.is_table:
            if labels in (source.columns or ()):
                raise InputError(
                    f"known_labels={labels!r} is also a feature. Remove it from columns=, or add "
                    "it to exclude_columns=."
                )
            return cls(labels, f"column {labels}")
        if hasattr(labels, "dims") and set(labels.dims) == set(source.dims):
            labels = labels.transpose(*source.dims)
        if isinstance(labels, str | os.PathLike):
            schema = describe_input(
                labels, ReadOptions(storage_options=source.options.storage_options)
            )
            if (
                not isinstance(schema, GridSchema)
                or len(schema.variables) != 1
                or not schema.inputs
            ):
                raise InputError(
                    f"known_labels must be one array, and {schema.description} is not."
                )
            (variable,) = schema.variables.values()
            _require_same_grid(variable.coords, source)
            variable = variable.palette_indices or variable
            values = DecodedArray(variable.values, variable.decoding)
            return cls(values, compute_digest(schema.inputs.files))
        if hasattr(labels, "dims"):
            _require_same_grid(labels.coords.to_dataset(), source)
            labels = labels.data
        if isinstance(labels, np.ma.MaskedArray):
            dtype = float if labels.dtype.kind in "iuf" else object
            labels = np.ma.filled(labels.astype(dtype), np.nan)
        if hasattr(labels, "to_dask_array"):
            labels = labels.to_dask_array()
        labels = (
            labels if hasattr(labels, "chunks") and hasattr(labels, "ndim") else np.asarray(labels)
        )
        return cls(labels, tokenize(labels))

    def find_classes(self, source: RowSource, k: int) -> BlockLabels:
        """Read the labels once. Raises `InputError` unless they have from 1 to `k` classes."""
        if not isinstance(self.values, str) and not source.is_sized:
            source.count_rows()
        blocks, chunks = source.plan_layout()
        graph: Graph = {}
        if isinstance(values := self.values, str):
            graph = blocks.graph
            nodes: list[Any] = [Task(None, _read_column, node, values) for node in blocks.nodes]
        elif dask.is_dask_collection(values):
            values = values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
            values = values[_get_leading_index(values, source)].rechunk(chunks, method="tasks")
            graph, keys = extract_task_graph(values)
            nodes = list(map(TaskRef, keys))
        else:
            leading = tuple(slice(1) for _ in _get_leading_index(values, source))
            nodes = [
                values[*leading, *region]
                if isinstance(values, np.ndarray)
                else Task(None, _read_region, values, (*leading, *region))
                for region in iter_regions(chunks)
            ]
        na_values = source.options.na_values
        arguments = [(node, na_values, k) for node in nodes]
        found = replace(blocks, graph=graph).map_reduce("classes", _find_block_classes, arguments)
        if not found.classes:
            raise InputError("known_labels has no known label: every value is −1 or null.")
        classes = found.classes
        if any(isinstance(name, str) for name in classes):
            ordered = sorted(classes, key=lambda name: (isinstance(name, str), name))
            names = tuple(name if isinstance(name, str) else f"{name:.15g}" for name in ordered)
            return BlockLabels(nodes, graph, dict(zip(ordered, range(k), strict=False)), names)
        if invalid := sorted(classes.difference(range(k))):
            raise InputError(
                f"known_labels holds {format_names(f'{value:g}' for value in invalid)}, but with "
                f"n_clusters={k} a class is an integer from 0 to {k - 1}, and −1 or null is "
                "unknown. Number the classes from 0, give them as text, or raise n_clusters."
            )
        return BlockLabels(nodes, graph, {int(j): int(j) for j in sorted(classes)}, ())


@dataclass(frozen=True, eq=False)
class BlockLabels:
    nodes: Sequence[Any]  # each evaluates to the labels of one block
    graph: Graph
    cluster_indices: dict[Any, int]  # by class
    class_names: tuple[str, ...]  # of text labels, in the clusters' order

    def attach_to_blocks(self, blocks: Blocks) -> Blocks:
        """`blocks` with (n, 2) weights: each row's weight, and its class's cluster index or −1."""
        pairs = zip(self.nodes, blocks.weights or [1.0] * len(self.nodes), strict=True)
        nodes = [Task(None, _encode_labels, *pair, self.cluster_indices) for pair in pairs]
        return replace(blocks, weights=nodes, graph={**blocks.graph, **self.graph})

    def create_cluster_names(self, k: int) -> tuple[str, ...]:
        """The classes' names and one for each further cluster, or none for numbered classes."""
        names = self.class_names
        others = [name for j in range(len(names), 2 * k) if (name := f"cluster {j}") not in names]
        return names and (*names, *others)[:k]


def _require_same_grid(coords: Any, source: RowSource) -> None:
    if coords is None or source.coords is None:
        return
    difference = find_georeference_mismatch(source.coords, coords)
    for dim in set(source.dims) & set(source.coords.indexes) & set(coords.indexes):
        if are_indexes_different(source.coords.indexes[dim], coords.indexes[dim]):
            difference = difference or f"coordinates along {dim!r}"
    if difference:
        raise InputError(f"known_labels and the data differ in {difference}. Use the data's grid.")


def _get_leading_index(values: Any, source: RowSource) -> tuple[int, ...]:
    """The index that drops the axes, such as a single band, before the rows' dimensions."""
    count = len(values.shape) - len(source.shape)
    if tuple(values.shape) != (1,) * count + tuple(source.shape):
        raise InputError(
            f"known_labels has shape {values.shape}, but the rows have shape {source.shape}. Give "
            "one label for each row, with −1 for unknown."
        )
    return (0,) * count


def _read_column(block: Any, name: str) -> Any:
    columns = [table[name].to_pandas() for table in block.partition.read_categories([name])]
    return pd.concat(columns) if columns else np.empty(0)


def _read_region(values: Any, region: Region) -> np.ndarray:
    return np.asarray(values[region])


def _parse_class(label: object) -> str | float | None:
    """A number if `label` is or spells one, else its text; None if it is unknown."""
    text = (label.decode() if isinstance(label, bytes) else str(label)).strip()
    try:
        return None if (number := float(text)) == -1 or math.isnan(number) else number
    except ValueError:
        return text or None


def _factorize_labels(labels: Any) -> tuple[np.ndarray, Any]:
    return pd.factorize(labels.reshape(-1) if isinstance(labels, np.ndarray) else labels)


@dataclass(frozen=True)
class _ClassSet:
    classes: set[Any]
    k: int

    def __post_init__(self) -> None:
        if len(self.classes) > self.k:
            raise InputError(
                f"known_labels has more classes than n_clusters={self.k}, among them "
                f"{format_names(sorted(map(str, self.classes)))}. Raise n_clusters, or merge "
                "classes. −1 or null is unknown, as is a raster's nodata value."
            )

    def __add__(self, other: Self) -> _ClassSet:
        return _ClassSet(self.classes | other.classes, self.k)


def _find_block_classes(labels: Any, na_values: Sequence[str], k: int) -> _ClassSet:
    distinct = _factorize_labels(labels)[1][: 16 * (k + len(na_values))]  # enough to exceed k
    return _ClassSet(set(map(_parse_class, distinct)) - {None, *map(_parse_class, na_values)}, k)


def _encode_labels(labels: Any, weights: Any, cluster_indices: dict[Any, int]) -> np.ndarray:
    codes, distinct = _factorize_labels(labels)
    indices = [cluster_indices.get(_parse_class(label), -1) for label in distinct]
    return np.array(np.broadcast_arrays(weights, np.array([*indices, -1])[codes]), np.float64).T
