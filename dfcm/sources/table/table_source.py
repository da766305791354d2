"""`TableSource`: a table's selected columns as blocks of rows, with its passthrough columns."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from dask.task_spec import Task

from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.model.preprocessing import Preprocessing
from dfcm.sources.source import BlockLayout, RowSource
from dfcm.sources.table import features
from dfcm.sources.table.column_selection import TableSelection
from dfcm.sources.table.features import FeatureEncoder, NumberEncoding
from dfcm.sources.table.schema import ColumnTypes, TableChunk, TableSchema
from dfcm.sources.weights import validate_weights


def create_table_source(selection: TableSelection, target: Any) -> TableSource:
    schema = _ensure_text_columns(selection.schema, selection.encoder, selection.passthrough)
    return TableSource(replace(selection, schema=schema), target)


def _ensure_text_columns(
    schema: TableSchema, encoder: FeatureEncoder, passthrough: Sequence[str]
) -> TableSchema:
    non_numeric = [name for name, e in encoder.columns.items() if type(e) is not NumberEncoding]
    return schema.ensure_text_columns([*passthrough, *non_numeric])


@dataclass(frozen=True, repr=False)
class TableBlock:
    """One partition of a table, which iterates over batches of shape (n_rows, n_features)."""

    partition: TableChunk
    features: FeatureEncoder
    preprocessing: Preprocessing
    passthrough_types: ColumnTypes

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.preprocessing(rows) for rows, _ in self.partition.read(self.features, {}))

    def iter_with_passthrough(self) -> Iterator[tuple[np.ndarray, pa.Table]]:
        batches = self.partition.read(self.features, self.passthrough_types)
        return ((self.preprocessing(rows), passthrough) for rows, passthrough in batches)


def _read_weights(partition: TableChunk, column: FeatureEncoder) -> np.ndarray:
    batches = (rows for rows, _ in partition.read(column, {}))
    return validate_weights(np.concatenate([np.empty((0, 1)), *batches]))


def _count_batch_rows(batch: RowBatch) -> list[tuple[int, int]]:
    return [(batch.block_index, len(batch.rows))]


class TableSource(RowSource):
    schema: TableSchema

    def __init__(self, selection: TableSelection, target: Any) -> None:
        shape, dtype = (selection.schema.n_rows,), selection.encoder.dtype
        super().__init__(selection, target, shape, dtype, selection.passthrough)
        self.selected_features = selection.encoder
        self.model_categories = selection.model_categories
        self._block_sizes: list[int] | None = None  # set by `count_rows`

    @property
    def unit_groups(self) -> list[str]:
        encodings = self.selected_features.columns
        return [
            column
            for column, encoding in encodings.items()
            for _ in encoding.get_feature_names(column)
        ]

    @property
    def row_bytes(self) -> int:
        nonzero_count = self.selected_features.nonzeros_per_row
        return nonzero_count * (self.dtype.itemsize + 8) if nonzero_count else super().row_bytes

    @cached_property
    def _passthrough_types(self) -> ColumnTypes:
        return self.schema.find_lossless_types(self.passthrough_columns)

    @property
    def passthrough_fields(self) -> list[pa.Field]:
        """Inferring their exact types may take one read of these columns."""
        return [pa.field(name, dtype) for name, dtype in self._passthrough_types.items()]

    def with_passthrough(self, names: Sequence[str]) -> Self:
        """This table, with the columns `names` among its passthrough columns."""
        if not (added := [name for name in names if name not in self.passthrough_columns]):
            return self
        source = copy.copy(self)
        source.passthrough_columns = [*self.passthrough_columns, *added]
        source.schema = _ensure_text_columns(
            self.schema, self.selected_features, source.passthrough_columns
        )
        vars(source).pop("_passthrough_types", None)
        return source

    def get_job_identity(self) -> dict[str, Any] | None:
        identity = super().get_job_identity()
        return identity and identity | self.schema.get_job_identity()

    def count_rows(self) -> None:
        blocks = self.plan_layout().blocks
        self._block_sizes = [0] * len(blocks.nodes)
        for index, row_count in blocks.reduce("counting", _count_batch_rows) or ():
            self._block_sizes[index] += row_count
        self.shape = (sum(self._block_sizes),)

    def plan_layout(self, row_bytes: int = 0, streaming: bool = True) -> BlockLayout:
        """The blocks can read the passthrough columns only if `row_bytes` is nonzero."""
        schema, selected, weight_column = self.schema, self.selected_features, self.options.weight
        passthrough_types = self._passthrough_types if row_bytes else {}
        columns = [*selected.stored_columns, *self.passthrough_columns, weight_column]
        types = {name: schema.types[name] for name in columns if name} | dict(passthrough_types)
        row_bytes = max(row_bytes, self.row_bytes, schema.estimate_row_bytes(passthrough_types))
        partitions = schema.plan_chunks(types, row_bytes, streaming)
        arguments = selected, self.preprocessing, passthrough_types
        nodes: list[Any]
        if partitions.graph:
            nodes = [Task(None, TableBlock, node, *arguments) for node in partitions.nodes]
        else:
            nodes = [TableBlock(node, *arguments) for node in partitions.nodes]
        weight_nodes = None
        if weight_column:
            column = FeatureEncoder(
                {weight_column: NumberEncoding()}, np.dtype(np.float64), self.name
            )
            weight_nodes = [Task(None, _read_weights, node, column) for node in partitions.nodes]
        sizes = partitions.sizes or self._block_sizes
        blocks = Blocks(
            nodes,
            sizes,
            self.n_features,
            self.dtype,
            dict(partitions.graph),
            weights=weight_nodes,
            task_bytes=partitions.task_bytes,
            local=schema.is_local,
            probe=self.access_probe,
            nonzeros_per_row=selected.nonzeros_per_row,
        )
        return BlockLayout(blocks, (tuple(sizes or [np.nan] * len(nodes)),))

    def count_unseen_categories(self) -> dict[str, dict[str, int]]:
        """Takes one read of the categorical columns."""
        if not self.model_categories:
            return {}
        count = partial(features.count_unseen_values, self.model_categories)
        total = self.schema.reduce_columns(list(self.model_categories), count, as_categories=True)
        return total.by_column if total else {}

    def warn_unseen_categories(self) -> None:
        features.log_unseen_values(self.count_unseen_categories(), with_counts=True)

    def with_unseen_category_warning(self) -> Self:
        if not self.model_categories:
            return self
        source = copy.copy(self)
        source.model_categories = {}
        if self.in_memory:
            self.warn_unseen_categories()
        else:
            warning = features.UnseenWarning(self.model_categories)
            source.selected_features = replace(self.selected_features, unseen_warning=warning)
        return source
