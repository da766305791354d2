"""Base classes of the table readers: a table's schema, and its chunks of rows."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dfcm.dataflow import map_reduce, memory
from dfcm.sources.schema import SourceSchema
from dfcm.sources.table.arrow_types import ArrowColumn, count_present
from dfcm.sources.table.features import FeatureEncoder

ColumnTypes = Mapping[str, pa.DataType]
type ChunkBatches = Iterator[tuple[np.ndarray, pa.Table]]  # feature rows and passthrough columns


def get_head_length(column_count: int) -> int:
    """Rows used to classify columns: equal for all formats, so they select the same features."""
    return min(max((1 << 20) // max(column_count, 1), 64), 4096)


class TableChunk(ABC):
    """Consecutive rows of a table, which one task reads."""

    @abstractmethod
    def read_columns(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the columns `names` in batches, with their stored types."""

    def read_categories(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the columns `names` as `read` passes them to a `CategoryEncoding`."""
        return self.read_columns(names)

    def read(self, features: FeatureEncoder, passthrough: ColumnTypes) -> ChunkBatches:
        for table in self.read_columns([*dict.fromkeys([*features.stored_columns, *passthrough])]):
            columns = [cast_column(table[name], dtype) for name, dtype in passthrough.items()]
            yield features.encode_rows(table), pa.table(columns, names=list(passthrough))


def cast_column(column: ArrowColumn, dtype: pa.DataType) -> ArrowColumn:
    if column.type == dtype:
        return column
    return pa.nulls(len(column), dtype) if column.null_count == len(column) else column.cast(dtype)


class ChunkPlan(NamedTuple):
    nodes: Sequence[Any]  # each a TableChunk, or a dask expression for one
    sizes: Sequence[int] | None  # row counts, if known
    task_bytes: int = 0
    graph: Mapping[Any, Any] = {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TableSchema(SourceSchema, ABC):
    is_table = True
    applies_na_values: ClassVar[bool] = False  # the reader masks `na_values` before parsing numbers

    types: ColumnTypes
    head: Mapping[str, Any]  # each column's first values, as an Arrow or NumPy array
    n_rows: float  # NaN if unknown until the table is read
    index: Collection[str] = ()
    partition_columns: Collection[str] = ()
    struct_parents: Mapping[str, str] = field(default_factory=dict)  # flattened field -> struct
    geo_metadata: bytes | None = None  # GeoParquet's
    column_errors: Mapping[str, str] = field(default_factory=dict)  # of unusable numeric columns

    @abstractmethod
    def plan_chunks(self, types: ColumnTypes, row_bytes: int, streaming: bool) -> ChunkPlan:
        """Plan chunks that can read the columns in `types`, sized for `row_bytes` per row."""

    def ensure_text_columns(self, names: Collection[str]) -> Self:
        """Return a schema that can read the original text of the columns `names`."""
        return self

    def find_lossless_types(self, names: Sequence[str]) -> ColumnTypes:
        """Types that represent every value of the columns `names` without loss."""
        return {name: self.types[name] for name in names}

    def get_job_identity(self) -> dict[str, str]:
        """Any state other than the files and the options that determines the rows."""
        return {}

    def has_nulls(self, name: str) -> bool:
        """False only if the column is known to have no nulls."""
        return True

    def has_head_values(self, name: str) -> bool:
        """Whether `head[name]` has a value that is neither null nor NaN."""
        head = self.head[name]
        first = head[0] if isinstance(head, np.ndarray) and len(head) else np.nan
        return bool(first == first or count_present(head))

    def estimate_row_bytes(self, names: Iterable[str]) -> int:
        """Estimate the bytes per row of the columns `names` from `head`."""
        return sum(_estimate_cell_bytes(self.head[name]) for name in names)

    def count_present_values(self, names: Sequence[str]) -> np.ndarray:
        return self.reduce_columns(names, _count_present_by_column)

    def reduce_columns(
        self, names: Sequence[str], function: Callable[[pa.Table], Any], as_categories: bool = False
    ) -> Any:
        """Read the columns `names` in full, and sum `function` over their batches."""
        types = {name: self.types[name] for name in names}
        plan = self.plan_chunks(types, 2 * self.estimate_row_bytes(names), True)
        task = functools.partial(_reduce_chunk, list(names), function, as_categories)
        client = None if self.is_local else map_reduce.get_current_client()
        arguments = [(node,) for node in plan.nodes]
        with memory.limit_concurrency(plan.task_bytes):
            return map_reduce.map_reduce("opening", task, arguments, dict(plan.graph), client)


def _estimate_cell_bytes(head: ArrowColumn | np.ndarray) -> int:
    is_dictionary = isinstance(getattr(head, "type", None), pa.DictionaryType)
    return 8 if is_dictionary else max(head.nbytes // max(len(head), 1), 8)


def _reduce_chunk(
    names: list[str], function: Callable[[pa.Table], Any], as_categories: bool, chunk: TableChunk
) -> Any:
    tables = chunk.read_categories(names) if as_categories else chunk.read_columns(names)
    return map_reduce.sum_terms(*map(function, tables))


def _count_present_by_column(table: pa.Table) -> np.ndarray:
    return np.array([count_present(column) for column in table.columns])
