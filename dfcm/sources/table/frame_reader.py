"""Read Arrow tables; polars, pandas and dask frames; and objects convertible to them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa

from dfcm.dataflow import memory
from dfcm.dataflow.blocks import create_dependent_task, extract_task_graph
from dfcm.errors import InputError
from dfcm.sources.schema import deduplicate_names
from dfcm.sources.table import arrow_types
from dfcm.sources.table.features import FeatureEncoder, NumberEncoding
from dfcm.sources.table.schema import (
    ChunkBatches,
    ChunkPlan,
    ColumnTypes,
    TableChunk,
    TableSchema,
    cast_column,
    get_head_length,
)


@dataclass(frozen=True, repr=False)
class _ArrowChunk(TableChunk):
    table: pa.Table

    def read_columns(self, names: Sequence[str]) -> Iterator[pa.Table]:
        if len(self.table):
            yield self.table.select(names)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ArrowSchema(TableSchema):
    table: pa.Table
    is_polars: bool

    def plan_chunks(self, types: ColumnTypes, row_bytes: int, streaming: bool) -> ChunkPlan:
        step = memory.choose_block_rows(len(self.table), row_bytes)
        slices = [self.table.slice(start, step) for start in range(0, len(self.table) or 1, step)]
        return ChunkPlan(list(map(_ArrowChunk, slices)), list(map(len, slices)))

    def has_nulls(self, name: str) -> bool:
        return bool(self.table[name].null_count)

    def to_polars(self, results: pa.Table) -> Any:
        import polars

        return polars.from_arrow(results)


def _collect_polars(frame: Any) -> pa.Table:
    import polars

    # Arrow has no 128-bit integers.
    wide_integers = polars.selectors.by_dtype(polars.Int128, polars.UInt128)
    try:
        query = frame.lazy().with_columns(wide_integers.cast(polars.Decimal(38, 0)))
        return query.collect().to_arrow()
    except (polars.exceptions.PolarsError, pa.ArrowException) as error:
        raise InputError(
            f"The polars frame cannot be converted to Arrow ({error}). Correct the query, or cast "
            "that column to Float64 or String."
        ) from None


def describe_arrow(data: Any) -> ArrowSchema:
    """`data` is a polars frame or exports an Arrow stream, as a DuckDB relation does."""
    is_polars = hasattr(type(data), "lazy")
    table = _collect_polars(data) if is_polars else pa.table(data)
    metadata = table.schema.metadata or {}
    pandas_metadata = table.schema.pandas_metadata or {}
    names, notes = deduplicate_names(table.column_names)
    table = table.rename_columns(names)
    stored_index = pandas_metadata.get("index_columns", [])
    return ArrowSchema(
        format_name="polars frame" if is_polars else "Arrow table",
        notes=notes,
        in_memory=True,
        is_local=True,
        types=dict(zip(names, table.schema.types, strict=True)),
        head=dict(zip(names, table.slice(0, get_head_length(len(names))).columns, strict=True)),
        n_rows=len(table),
        index=[name for name in names if name in stored_index],
        table=table,
        is_polars=is_polars,
        geo_metadata=metadata.get(b"geo"),
    )


def _is_numpy_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _find_numeric_columns(frame: pd.DataFrame, names: Sequence[str]) -> dict[str, int]:
    """The index of each column that has a NumPy numeric dtype, by name."""
    pairs = zip(names, frame.dtypes.to_numpy(), strict=True)
    return {name: index for index, (name, dtype) in enumerate(pairs) if _is_numpy_numeric(dtype)}


def _take_columns(frame: pd.DataFrame, indices: list[int]) -> pd.DataFrame:
    if indices != list(range(indices[0], indices[-1] + 1)):
        return frame.iloc[:, indices]  # pandas copies the columns unless they are a slice
    is_all = len(indices) == frame.shape[1]
    return frame if is_all else frame.iloc[:, indices[0] : indices[-1] + 1]


def _name_index_levels(index: pd.Index, columns: Sequence[str]) -> list[str]:
    """Column names for the levels of `index`, distinct from `columns`."""
    names = list[str]()
    for level, name in enumerate(index.names):
        unnamed = "index" if index.nlevels == 1 else f"level_{level}"
        name = unnamed if name is None else str(name)
        while name in columns or name in names:
            name = f"_{name}"
        names.append(name)
    return names


def _to_arrow(values: Any, as_text: bool = False) -> pa.Array:
    """Values of mixed types become strings, as do all objects if `as_text`."""
    if isinstance(values.dtype, pd.SparseDtype):
        values = np.asarray(values)
    elif _is_numpy_numeric(values.dtype):
        values = np.asarray(values, values.dtype.newbyteorder("="))
    if not as_text or values.dtype != object:
        try:
            return pa.array(values, from_pandas=True)
        except pa.ArrowException, TypeError, OverflowError:
            pass
    return pa.array(pd.array(values, "string"), pa.string())


@dataclass(frozen=True, repr=False)
class FrameChunk(TableChunk):
    frame: pd.DataFrame
    names: Sequence[str]  # of the columns of `frame`
    types: ColumnTypes
    _: KW_ONLY
    numeric_indices: Mapping[str, int] | None = None  # precomputed once for all chunks

    def read_columns(self, names: Sequence[str]) -> Iterator[pa.Table]:
        if len(self.frame):
            yield pa.table(self._convert_columns(names))

    def read(self, features: FeatureEncoder, passthrough: ColumnTypes) -> ChunkBatches:
        if (indices := self.numeric_indices) is None:
            indices = _find_numeric_columns(self.frame, self.names)
        if not all(
            type(e) is NumberEncoding and name in indices for name, e in features.columns.items()
        ):
            yield from super().read(features, passthrough)
        elif len(self.frame):
            selected = _take_columns(self.frame, [indices[name] for name in features.columns])
            rows = features.mask_sentinels(selected.to_numpy(features.dtype))
            yield rows, self.read_passthrough(passthrough)

    def read_passthrough(self, passthrough: ColumnTypes) -> pa.Table:
        columns = self._convert_columns(passthrough).items()
        return pa.table({name: cast_column(column, passthrough[name]) for name, column in columns})

    def _convert_columns(self, names: Iterable[str]) -> dict[str, pa.Array]:
        frame, indices = self.frame, {name: index for index, name in enumerate(self.names)}
        levels = _name_index_levels(frame.index, self.names)
        return {
            name: _to_arrow(
                frame.iloc[:, indices[name]]
                if name in indices
                else frame.index.get_level_values(levels.index(name) if len(levels) > 1 else 0),
                name in self.types and arrow_types.is_text(self.types[name]),
            )
            for name in names
        }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FrameSchema(TableSchema):
    frame: Any
    names: list[str]  # of the columns of `frame`

    def plan_chunks(self, types: ColumnTypes, row_bytes: int, streaming: bool) -> ChunkPlan:
        frame, names = self.frame, self.names
        if not self.in_memory:
            indices = [index for index, name in enumerate(names) if name in types]
            graph, keys = extract_task_graph(frame[list(frame.columns[indices])])
            names = [names[index] for index in indices]
            nodes = [create_dependent_task(key, FrameChunk, names, dict(types)) for key in keys]
            return ChunkPlan(nodes, None, 0, graph)
        step = memory.choose_block_rows(len(frame), row_bytes)
        slices = [frame.iloc[start : start + step] for start in range(0, len(frame) or 1, step)]
        numeric_indices = _find_numeric_columns(frame, names)
        chunks = [
            FrameChunk(rows, names, types, numeric_indices=numeric_indices) for rows in slices
        ]
        return ChunkPlan(chunks, list(map(len, slices)))

    def find_lossless_types(self, names: Sequence[str]) -> ColumnTypes:
        """The head does not determine the type of an object or categorical column."""
        if not self.in_memory or not self.n_rows:
            return {name: _widen_type(self.types[name]) for name in names}
        (table,) = FrameChunk(self.frame, self.names, {}).read_columns(names)
        return dict(zip(names, table.schema.types, strict=True))


def _widen_type(dtype: pa.DataType) -> pa.DataType:
    if isinstance(dtype, pa.DictionaryType):
        return pa.dictionary(pa.int32(), dtype.value_type, dtype.ordered)
    return pa.string() if dtype == pa.null() else dtype


def _to_frame(data: Any) -> Any:
    if isinstance(data, Mapping):
        is_one_row = any(np.ndim(value) == 0 for value in data.values())
        try:
            return pd.DataFrame([data] if is_one_row else data)
        except ValueError as error:
            raise InputError(f"This dict is not a table of columns: {error}.") from None
    return data.to_frame(data.name or "values") if data.ndim == 1 else data


def _read_dask_head(frame: Any, row_count: int) -> pd.DataFrame:
    """Read from the first partitions, so that columns are classified as in a pandas frame."""
    heads = [dask.dataframe.utils.make_meta(frame)]
    for partition in frame.to_delayed():
        if len(rows := partition.head(row_count).compute()):
            heads.append(rows)
        if sum(map(len, heads)) >= min(row_count, 100):
            break
    return pd.concat(heads[1:] or heads).iloc[:row_count]


def _convert_head(
    rows: pd.DataFrame, names: list[str], frame: pd.DataFrame | None
) -> dict[str, Any]:
    """Numeric columns are converted once per dtype, since there may be many thousands."""
    dtypes, head = rows.dtypes.to_numpy(), dict[str, Any].fromkeys(names)
    for dtype in filter(_is_numpy_numeric, set(dtypes)):
        indices = np.flatnonzero([other is dtype or other == dtype for other in dtypes])
        columns = rows.iloc[:, indices].to_numpy(dtype.newbyteorder("=")).T
        head.update(zip([names[index] for index in indices], columns, strict=True))
    for index, name in enumerate(names):
        if head[name] is None:
            values = _to_arrow(rows.iloc[:, index])
            if values.type == pa.null() and frame is not None:  # infer it from later rows
                values = pa.nulls(len(values), _to_arrow(frame.iloc[:, index].dropna()[:100]).type)
            head[name] = values
    return head


def describe_frame(data: Any) -> FrameSchema:
    frame = _to_frame(data)
    is_lazy, row_count = dask.is_dask_collection(frame), get_head_length(len(frame.columns))
    first_rows = _read_dask_head(frame, row_count) if is_lazy else frame.iloc[:row_count]
    names, notes = deduplicate_names(map(str, frame.columns))
    head = _convert_head(first_rows, names, None if is_lazy else frame)
    is_unnamed = not is_lazy and frame.index.name is None
    has_default_index = is_unnamed and frame.index.equals(pd.RangeIndex(len(frame)))
    index = [] if has_default_index else _name_index_levels(first_rows.index, names)
    head |= {name: _to_arrow(first_rows.index.get_level_values(i)) for i, name in enumerate(index)}
    return FrameSchema(
        format_name="dask frame" if is_lazy else "pandas frame",
        notes=notes,
        in_memory=not is_lazy,
        is_local=not is_lazy,
        types={
            name: pa.from_numpy_dtype(array.dtype) if isinstance(array, np.ndarray) else array.type
            for name, array in head.items()
        },
        head=head,
        n_rows=np.nan if is_lazy else len(frame),
        index=index,
        frame=frame,
        names=names,
    )
