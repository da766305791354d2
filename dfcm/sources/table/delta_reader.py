"""Read Delta tables. deltalake provides the schema, files, partitions and deleted rows.

Its scan has no defined row order and cannot be split, so tasks read the files as parquet.
"""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dfcm.errors import InputError
from dfcm.sources import file_listing
from dfcm.sources.file_listing import DataFile, InputFiles
from dfcm.sources.options import ReadOptions
from dfcm.sources.partition_filter import Partition, is_partition_selected, resolve_where
from dfcm.sources.table.arrow_types import ArrowColumn
from dfcm.sources.table.parquet_reader import (
    ParquetChunk,
    ParquetFooter,
    ParquetSchema,
    RowSpan,
    is_index_name,
    read_footers,
)
from dfcm.sources.table.schema import ColumnTypes
from dfcm.storage.location import Location, compute_digest

if TYPE_CHECKING:
    from deltalake import DeltaTable

# By file path and row group: the indices of the deleted rows within that row group.
DeletedRows = Mapping[tuple[str, int], np.ndarray]


def _map_field(field: pa.Field, physical: bool) -> pa.Field:
    """Strip the metadata of `field`; if `physical`, use the names that the data files have."""
    name, data_type = field.name, field.type
    if physical:
        name = (field.metadata or {}).get(b"delta.columnMapping.physicalName", name)
    if pa.types.is_struct(data_type):
        data_type = pa.struct([_map_field(child, physical) for child in data_type])
    elif pa.types.is_map(data_type):
        entries = (data_type.key_field, data_type.item_field)
        data_type = pa.map_(*(_map_field(entry, physical).type for entry in entries))
    elif pa.types.is_list(data_type):
        data_type = pa.list_(_map_field(data_type.value_field, physical))
    return pa.field(name, data_type)


@dataclass(frozen=True, repr=False, kw_only=True)
class _DeltaChunk(ParquetChunk):
    fields: Mapping[str, pa.Field]  # as the table declares them; none for a partition column
    mapping_mode: str
    deleted_rows: DeletedRows

    def read_row_groups(
        self, reader: pq.ParquetFile, span: RowSpan, names: Sequence[str]
    ) -> Iterator[pa.Table]:
        stored = self._find_stored_fields(reader.schema_arrow, names)
        live_mask, start = self._build_live_mask(reader.metadata, span), 0
        for table in super().read_row_groups(reader, span, [f.name for f in stored.values()]):
            columns = [
                self._convert_column(table[stored[name].name], name, stored[name].type)
                if name in stored
                else self.create_implied_column(span, name, 0, len(table))
                for name in names
            ]
            table, end = pa.table(columns, list(names)), start + len(table)
            yield table if live_mask is None else table.filter(live_mask[start:end])
            start = end

    def _find_stored_fields(self, schema: pa.Schema, names: Sequence[str]) -> dict[str, pa.Field]:
        """By column name. A file has none for a column that was added after it was written."""
        file_names = set(schema.names)
        names_by_id = {(f.metadata or {}).get(b"PARQUET:field_id"): f.name for f in schema}
        stored = {}
        for name in self.fields.keys() & names:
            field = _map_field(declared := self.fields[name], self.mapping_mode != "none")
            if self.mapping_mode == "id":
                field_id = declared.metadata[b"delta.columnMapping.id"]
                field = field.with_name(names_by_id.get(field_id, field.name))
            if field.name in file_names:
                stored[name] = field
        return stored

    def _convert_column(
        self, column: pa.ChunkedArray, name: str, stored_type: pa.DataType
    ) -> ArrowColumn:
        if name in self.dictionary_columns or column.type == stored_type == self.types[name]:
            return column
        return column.cast(stored_type).combine_chunks().view(self.types[name])

    def _build_live_mask(self, metadata: pq.FileMetaData, span: RowSpan) -> np.ndarray | None:
        no_rows = np.empty(0, np.uint32)
        deleted = [self.deleted_rows.get((span.file.path, group), no_rows) for group in span.groups]
        if not any(map(len, deleted)):
            return None
        masks = [np.ones(metadata.row_group(group).num_rows, bool) for group in span.groups]
        for mask, indices in zip(masks, deleted, strict=True):
            mask[indices] = False
        return np.concatenate(masks)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DeltaSchema(ParquetSchema):
    fields: Mapping[str, pa.Field]
    mapping_mode: str
    deleted_rows: DeletedRows

    def create_chunk(self, spans: list[RowSpan], *arguments: Any) -> ParquetChunk:
        groups = {(span.file.path, group) for span in spans for group in span.groups}
        deleted_rows = {key: self.deleted_rows[key] for key in groups if key in self.deleted_rows}
        return _DeltaChunk(
            spans,
            *arguments,
            fields=self.fields,
            mapping_mode=self.mapping_mode,
            deleted_rows=deleted_rows,
        )

    def find_lossless_types(self, names: Sequence[str]) -> ColumnTypes:
        return {name: self.types[name] for name in names}

    def has_nulls(self, name: str) -> bool:
        return self.mapping_mode != "none" or super().has_nulls(name)

    def get_job_identity(self) -> dict[str, str]:
        """A commit can delete rows or change the schema without touching a data file."""
        is_unmodified = self.mapping_mode == "none" and not self.deleted_rows
        if is_unmodified and all({*f.schema.names} == {*self.fields} for f in self.footers):
            return {}
        fields = [(name, str(_map_field(field, True))) for name, field in self.fields.items()]
        deleted = [
            (key, compute_digest(rows.tolist())) for key, rows in sorted(self.deleted_rows.items())
        ]
        return {"delta": compute_digest([fields, deleted])}


def _list_partitions(table: DeltaTable, root: Location) -> dict[str, Partition]:
    """The partition values of each file in the loaded version, by file path."""
    if not len(actions := pa.table(table.get_add_actions(flatten=True))):
        return {}
    values = {
        key: actions[f"partition.{key}"].cast(pa.string()).to_pylist()
        for key in table.metadata().partition_columns
    }
    paths = [(root / unquote(path)).path for path in actions["path"].to_pylist()]
    return {path: {key: values[key][i] for key in values} for i, path in enumerate(paths)}


def _read_deleted_rows(
    table: DeltaTable, root: Location, footers: list[ParquetFooter]
) -> DeletedRows:
    group_rows = {footer.file.path: footer.group_rows for footer in footers}
    deleted_rows = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, live_mask in zip(batch["filepath"], batch["selection_vector"], strict=True):
            path = (root / unquote(uri.as_py().removeprefix(table.table_uri)).lstrip("/")).path
            if path not in group_rows:  # in a partition that was not selected
                continue
            is_deleted = ~live_mask.values.to_numpy(zero_copy_only=False)
            for group, mask in enumerate(np.split(is_deleted, np.cumsum(group_rows[path])[:-1])):
                if mask.any():
                    deleted_rows[path, group] = np.flatnonzero(mask).astype(np.uint32)
    return deleted_rows


def _count_live_rows(footer: ParquetFooter, deleted_rows: DeletedRows) -> list[int]:
    deleted_counts = (
        len(deleted_rows.get((footer.file.path, group), ()))
        for group in range(len(footer.group_rows))
    )
    return list(map(operator.sub, footer.group_rows, deleted_counts))


def describe_opened_table(table: DeltaTable, options: ReadOptions) -> DeltaSchema:
    """Describe the version that `table` has loaded."""
    root = Location.from_path(unquote(table.table_uri), options.storage_options)
    return describe_table(InputFiles.from_locations([root]), options, table)


def describe_table(
    inputs: InputFiles, options: ReadOptions, table: DeltaTable | None = None
) -> DeltaSchema:
    root = inputs.first_location
    with file_listing.translate_delta_errors(root):
        table = table or file_listing.open_delta_table(root, options)
        table.scan([])  # reads nothing, but raises for a protocol that deltalake does not support
        partitions = _list_partitions(table, root)
        where: Mapping[str, Collection[str]] = {}
        if partitions:
            where = resolve_where(options.where or {}, partitions.values(), inputs.origin)
        paths = {
            path
            for path, partition in partitions.items()
            if is_partition_selected(partition, where)
        }
        if missing := sorted(paths - inputs.files.keys()):
            raise InputError(
                f"{root.with_path(missing[0])} is part of the Delta table, but is missing. Restore "
                "it."
            )
        inputs = inputs.filter_files(functools.partial(operator.contains, paths))
        footers = read_footers([DataFile(file, partitions[file.path]) for file in inputs.locations])
        deleted_rows = _read_deleted_rows(table, root, footers)
    footers = [
        replace(f, group_rows=_count_live_rows(f, deleted_rows), index_ranges={}) for f in footers
    ]
    declared, metadata = pa.schema(table.schema().to_arrow()), table.metadata()
    return DeltaSchema(
        format_name="Delta table",
        inputs=inputs,
        stored_at=footers[0].file if footers else None,
        types={field.name: _map_field(field, False).type for field in declared},
        head={},
        n_rows=sum(sum(footer.group_rows) for footer in footers),
        index=list(filter(is_index_name, declared.names)),
        partition_columns=metadata.partition_columns,
        footers=footers,
        fields={f.name: f for f in declared if f.name not in metadata.partition_columns},
        mapping_mode=metadata.configuration.get("delta.columnMapping.mode", "none"),
        deleted_rows=deleted_rows,
    ).load_head()
