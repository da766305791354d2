"""A matrix input's schema, the selection of its features, and its blocks of rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.task_spec import Task, TaskRef
from scipy import sparse

from dfcm.array_types import to_canonical_csr
from dfcm.dataflow import memory
from dfcm.dataflow.blocks import extract_task_graph
from dfcm.errors import InputError, format_names
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import (
    FeatureSignature,
    Note,
    SourceSchema,
    deduplicate_names,
    expand_patterns,
    match_feature_names,
)
from dfcm.sources.source import BlockLayout
from dfcm.sources.table import arrow_types
from dfcm.sources.table.column_selection import TableSelection
from dfcm.sources.table.features import FeatureEncoder
from dfcm.sources.table.frame_reader import FrameChunk, FrameSchema, describe_frame
from dfcm.sources.table.schema import ChunkPlan, ColumnTypes, TableSchema
from dfcm.sources.table.table_source import TableSource
from dfcm.storage.location import Location

DEFAULT_MATRIX_NAME = "X"
MAX_COLUMN_COUNT = 1 << 24
# The target for a sparse block, whose sums cost as much as one stored value for each feature.
_NONZEROS_PER_FEATURE = 16


class OpenedMatrix(NamedTuple):
    values: Any  # a dask array, or an object with a shape, a dtype and row slicing
    n_stored: int | None = None  # the number of stored values if sparse; None if dense
    names: Sequence[str] | None = None  # of its columns
    in_memory: bool = False
    stored_at: Location | None = None  # the temporary copy that is read instead of the input

    @property
    def nonzeros_per_row(self) -> int | None:
        return None if self.n_stored is None else self.n_stored // max(self.values.shape[0], 1) + 1


@dataclass(frozen=True)
class MatrixFeatures(FeatureEncoder):
    """Features that are columns of the matrix, and not of its annotation table."""

    column_indices: np.ndarray | None = None  # None for all, in their order

    def encode_rows(self, table: Any) -> Any:
        is_sparse = sparse.issparse(table)
        rows: Any = to_canonical_csr(table) if is_sparse else np.asarray(table)
        if self.column_indices is not None:
            rows = rows[:, self.column_indices]
        rows = rows.astype(self.dtype, copy=False)
        if not is_sparse:
            return self.mask_sentinels(rows)
        rows = rows.with_values(self.mask_sentinels(rows.data))
        return rows if self.column_indices is None else rows.sorted_indices()


@dataclass(frozen=True, repr=False)
class _MatrixPartition(FrameChunk):
    values: Any
    span: slice | None  # None if `values` holds only this partition's rows

    def read(
        self, features: FeatureEncoder, passthrough: ColumnTypes
    ) -> Iterator[tuple[np.ndarray, pa.Table]]:
        if not isinstance(features, MatrixFeatures):  # a column of weights
            yield from super().read(features, passthrough)
        elif len(self.frame):
            values = self.values if self.span is None else self.values[self.span]
            yield features.encode_rows(values), self.read_passthrough(passthrough)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MatrixSchema(SourceSchema):
    """Named matrices with annotation columns. Each is opened only if it is selected."""

    is_table = is_matrix = True

    matrices: Mapping[str, Callable[[], OpenedMatrix]]
    list_columns: Callable[[], list[str]] = list
    read_columns: Callable[[list[str]], pd.DataFrame] | None = None  # indexed by the rows' names


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SelectedMatrixSchema(TableSchema):
    """One matrix and the selected annotation columns, as a table."""

    is_matrix = True

    parent: MatrixSchema
    matrix: OpenedMatrix
    columns: FrameSchema

    def plan_chunks(self, types: ColumnTypes, row_bytes: int, streaming: bool) -> ChunkPlan:
        matrix, columns = self.matrix, self.columns
        values, frame, (n, d) = matrix.values, columns.frame, matrix.values.shape
        width = matrix.nonzeros_per_row or d  # all columns are read, selected or not
        value_bytes = values.dtype.itemsize + (4 if matrix.nonzeros_per_row else 0)  # and its index
        row_bytes = max(row_bytes, width * value_bytes)
        if dask.is_dask_collection(values):
            (graph, keys), sizes = extract_task_graph(values), list(values.chunks[0])
            frames = [
                frame.iloc[end - size : end]
                for size, end in zip(sizes, np.cumsum(sizes), strict=True)
            ]
            tasks = [
                Task(None, _MatrixPartition, rows, columns.names, dict(types), TaskRef(key), None)
                for rows, key in zip(frames, keys, strict=True)
            ]
            return ChunkPlan(tasks, sizes, 0, graph)
        block_rows = memory.choose_block_rows(n, row_bytes)
        if matrix.nonzeros_per_row:
            efficient_rows = _NONZEROS_PER_FEATURE * d // width
            block_rows = max(
                block_rows, min(efficient_rows, memory.get_max_task_rows(row_bytes) // 4)
            )
        spans = [slice(start, start + block_rows) for start in range(0, n, block_rows)]
        nodes = [_MatrixPartition(frame.iloc[s], columns.names, types, values, s) for s in spans]
        task_bytes = min(block_rows, n) * memory.estimate_task_bytes_per_row(row_bytes)
        return ChunkPlan(nodes, [len(node.frame) for node in nodes], task_bytes)

    def find_lossless_types(self, names: Sequence[str]) -> ColumnTypes:
        return self.columns.find_lossless_types(names)

    def has_nulls(self, name: str) -> bool:
        frame = self.columns.frame
        return name in frame and bool(frame[name].isna().any())


class MatrixSource(TableSource):
    schema: SelectedMatrixSchema

    @property
    def unit_groups(self) -> None:  # type: ignore[override]
        return None

    @property
    def row_bytes(self) -> int:
        return 1  # `SelectedMatrixSchema` computes the size of a row

    def plan_layout(self, row_bytes: int = 0, streaming: bool = True) -> BlockLayout:
        blocks, chunks = super().plan_layout(row_bytes, streaming)
        blocks = replace(blocks, nonzeros_per_row=self.schema.matrix.nonzeros_per_row)
        return BlockLayout(blocks, chunks)


def _select_matrix_name(
    schema: MatrixSchema, options: ReadOptions, model: FeatureSignature | None
) -> str:
    if schema.read_columns is None:
        options.reject_options(f"a {schema.format_name}", "variable")
        return DEFAULT_MATRIX_NAME
    model_variables = [name for name in (model and model.variable) or () if "/" in name]
    requested = options.variable or model_variables or [DEFAULT_MATRIX_NAME]
    matches = [n for n in schema.matrices if n == requested[0]]
    matches = matches or [n for n in schema.matrices if n.partition("/")[2] == requested[0]]
    if len(requested) > 1 or len(matches) != 1:
        raise InputError(
            f"{schema.description} has no single matrix {format_names(requested)}. Name one of "
            f"these with variable= (--variable): {format_names(schema.matrices, 30)}."
        )
    return matches[0]


def _validate_matrix(matrix: OpenedMatrix, description: str) -> None:
    shape, dtype = matrix.values.shape, matrix.values.dtype
    if len(shape) != 2 or dtype.kind not in "biuf":
        raise InputError(
            f"{description} has shape {shape} and holds {dtype}. Give it rows of real numbers."
        )
    if not shape[0]:
        raise InputError(f"Found 0 sample(s): {description} has no rows.")
    if shape[1] > MAX_COLUMN_COUNT:
        raise InputError(
            f"{description} declares {shape[1]:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. "
            "Save it with fewer columns."
        )
    if matrix.names is not None and len(matrix.names) != shape[1]:
        raise InputError(
            f"{description} names {len(matrix.names):,} columns, and its matrix has "
            f"{shape[1]:,}. Save it again."
        )


def _read_annotations(
    schema: MatrixSchema, options: ReadOptions, n_rows: int
) -> tuple[FrameSchema, list[str]]:
    """The index, weight and passthrough columns as a frame, and the passthrough names."""
    weight = [options.weight] if options.weight else []
    available = schema.list_columns() if options.keep or weight else []
    keep = [name for name in expand_patterns(options.keep, available) if available or name != "*"]
    if missing := [name for name in (*keep, *weight) if name not in available]:
        raise InputError(
            f"{schema.description} has no column {format_names(missing)} beside its matrix. It "
            f"has: {format_names(available, 30) or 'none'}."
        )
    if schema.read_columns is None:
        return describe_frame(pd.DataFrame(index=pd.RangeIndex(n_rows))), []
    frame = schema.read_columns(list(dict.fromkeys([*keep, *weight])))
    if len(frame) != n_rows:
        raise InputError(
            f"{schema.description} names {len(frame):,} rows, and its matrix has {n_rows:,}. Save "
            "it again."
        )
    columns = describe_frame(frame)
    if weight and not arrow_types.is_number(dtype := columns.types[weight[0]]):
        raise InputError(f"The weights in {weight[0]!r} are {dtype}, not numbers.")
    return columns, list(dict.fromkeys([*columns.index, *keep]))


def _select_columns(available: list[str], description: str, options: ReadOptions) -> list[str]:
    """The names that `columns` and `exclude_columns` select."""
    known = dict.fromkeys(available)
    included = expand_patterns(options.columns or (), known)
    excluded = dict.fromkeys(expand_patterns(options.exclude_columns, known))
    if missing := [name for name in (*included, *excluded) if name not in known]:
        raise InputError(
            f"{description} has no feature {format_names(missing)}. It has: "
            f"{format_names(available)}."
        )
    if not (selected := [name for name in included or available if name not in excluded]):
        raise InputError(f"exclude_columns leaves no feature of {description}. Exclude fewer.")
    return selected


def _select_features(
    matrix: OpenedMatrix,
    variable: str,
    description: str,
    options: ReadOptions,
    model: FeatureSignature | None,
) -> tuple[FeatureSignature, np.ndarray | None, list[Note]]:
    """The signature, the features' column indices (None for all, in order), and notes."""
    d, stem = matrix.values.shape[1], variable.partition("/")[2]
    names, notes = deduplicate_names(() if matrix.names is None else map(str, matrix.names))
    model_names, selected, indices = model.features if model else None, None, None
    is_embedding = bool(stem) and not names  # named like a table's list column: X_pca[0]
    available = names
    if is_embedding or (not names and (model_names or options.columns or options.exclude_columns)):
        available = [f"{stem}[{index}]" if is_embedding else str(index) for index in range(d)]
    if options.columns or options.exclude_columns:
        selected = _select_columns(available, description, options)
    requested = (
        match_feature_names(model_names, dict.fromkeys(selected or names), description, "feature")
        or selected
    )
    index_of = {name: index for index, name in enumerate(available)}
    if (
        model_names
        and not selected
        and (is_embedding or len(model_names) != d)
        and index_of.keys() >= {*model_names}
    ):
        requested = model_names  # the model was fitted on a subset of these columns
    names = available if is_embedding else names
    if requested:
        names, indices = requested, np.array([index_of[name] for name in requested])
        indices = None if np.array_equal(indices, np.arange(d)) else indices
    columns = [stem] if is_embedding and indices is None else None
    signature = FeatureSignature(
        len(names) or d, names or None, columns, [variable] if stem else None
    )
    return signature, indices, notes


def select_matrix(
    schema: MatrixSchema | SelectedMatrixSchema,
    options: ReadOptions,
    model: FeatureSignature | None,
) -> TableSelection:
    parent = schema.parent if isinstance(schema, SelectedMatrixSchema) else schema
    unsupported = "feature_dim", "mask", "where", "mask_exclude_values", "mask_exclude_bits"
    options.reject_options(f"a {parent.format_name}", *unsupported)
    variable = _select_matrix_name(parent, options, model)
    matrix = parent.matrices[variable]()
    _validate_matrix(matrix, parent.description)
    na_numbers = options.parse_numeric_na_values(f"a {parent.format_name}")
    if 0 in na_numbers and matrix.n_stored is not None:
        raise InputError("na_values=0 cannot be used with sparse rows. Leave it out.")
    columns, passthrough = _read_annotations(parent, options, n_rows := matrix.values.shape[0])
    signature, column_indices, notes = _select_features(
        matrix, variable, parent.description, options, model
    )
    base_fields = {field.name: getattr(parent, field.name) for field in fields(SourceSchema)}
    base_fields |= {"in_memory": matrix.in_memory, "is_local": parent.is_local or matrix.in_memory}
    base_fields["stored_at"] = matrix.stored_at or parent.stored_at
    table = SelectedMatrixSchema(
        **base_fields,
        types=columns.types,
        head=columns.head,
        n_rows=n_rows,
        index=columns.index,
        parent=parent,
        matrix=matrix,
        columns=columns,
    )
    if parent.read_columns is not None:
        notes.append(Note("along", (variable,), f"{signature.n_features:,}"))
    dtype = np.result_type(matrix.values.dtype, np.float32)
    return TableSelection(
        schema=table,
        options=options,
        encoder=MatrixFeatures({}, dtype, parent.name, na_numbers, column_indices),
        passthrough=passthrough,
        signature=signature,
        notes=[*parent.notes, *notes, *Note.from_names("kept", passthrough)],
    )
