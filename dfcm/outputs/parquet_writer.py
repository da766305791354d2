"""Write per-row results as a parquet dataset: one file for each block, in the input's order."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dfcm.errors import InputError
from dfcm.scoring.executor import OutputTiling, ScoredBatch
from dfcm.scoring.scorer import RowScorer
from dfcm.scoring.tables import build_result_schema, build_result_table
from dfcm.sources.source import RowSource
from dfcm.sources.table.table_source import TableSource
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location


class ParquetWriter:
    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        self.schema, self.cluster_names = build_output_schema(source, scorer), scorer.cluster_names
        self.digit_count = max(len(str(tiling.n_blocks)), 5)

    @contextlib.contextmanager
    def open_block(
        self, index: int, files: ManifestWriter
    ) -> Iterator[Callable[[ScoredBatch], None]]:
        name = f"part-{index:0{self.digit_count}}.parquet"
        with open_parquet_file(files, name, self.schema) as writer:
            yield lambda batch: writer.write_table(
                build_result_table(*batch[:2], self.schema, self.cluster_names)
            )

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        """A parquet dataset needs no file besides its blocks."""


@contextlib.contextmanager
def open_parquet_file(
    files: ManifestWriter, name: str, schema: pa.Schema
) -> Iterator[pq.ParquetWriter]:
    # Memberships neither repeat nor compress, and trying costs more than computing them.
    non_floats = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with (
        files.create_file(name) as stream,
        pa.output_stream(stream, None, buffer_size=1 << 16) as buffered,  # batches page headers
        pq.ParquetWriter(
            buffered,
            schema,
            use_dictionary=non_floats,
            write_statistics=non_floats,
            compression=dict.fromkeys(non_floats, "snappy") or "none",
            write_page_checksum=True,
        ) as writer,
    ):
        yield writer


def require_one_dimension(source: RowSource) -> None:
    if len(source.shape) > 1:
        raise InputError(
            "A raster's results are maps. Write them to a .zarr, .nc, .tif or .nii.gz output."
        )


def build_output_schema(source: RowSource, scorer: RowScorer) -> pa.Schema:
    if not isinstance(source, TableSource):
        return build_result_schema([], scorer)
    schema, geo_json = (
        build_result_schema(source.passthrough_fields, scorer),
        source.schema.geo_metadata,
    )
    geo = geo_json and _select_geo_columns(json.loads(geo_json), source.passthrough_columns)
    return schema.with_metadata({"geo": json.dumps(geo)}) if geo else schema


def _select_geo_columns(geo: dict[str, Any], names: Collection[str]) -> dict[str, Any] | None:
    """GeoParquet's metadata for the columns `names`, without the keys specific to one file."""
    columns: dict[str, Any] = {
        name: {key: value for key, value in column.items() if key not in ("bbox", "covering")}
        | {"geometry_types": []}
        for name, column in geo["columns"].items()
        if name in names
    }
    if not columns:
        return None
    primary = geo["primary_column"] if geo["primary_column"] in columns else next(iter(columns))
    return geo | {"columns": columns, "primary_column": primary}
