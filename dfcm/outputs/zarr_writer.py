"""Write per-row results as a zarr group that xarray opens. A block is one chunk of each array.

The zarr library writes only to a memory store, because its fsspec store expands globs on delete.
"""

import contextlib
import functools
import json
from collections.abc import Buffer, Callable, Iterator, Sequence
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import MemoryStore

from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.outputs.array_metadata import build_result_metadata
from dfcm.scoring.executor import OutputTiling, ScoredBatch
from dfcm.scoring.scorer import ResultField, RowScorer
from dfcm.sources.grid.zarr_reader import open_zarr_store
from dfcm.sources.source import RowSource
from dfcm.storage import job_record
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location

_BLOSC_OPTIONS: dict[str, Any] = {"cname": "lz4", "clevel": 1}


class ZarrWriter:
    def __init__(self, source: RowSource, scorer: RowScorer, tiling: OutputTiling) -> None:
        self.scorer, self.fields, self.tiling = scorer, scorer.fields, tiling

    @contextlib.contextmanager
    def open_block(
        self, index: int, files: ManifestWriter
    ) -> Iterator[Callable[[ScoredBatch], None]]:
        yield functools.partial(self._write_chunks, self.tiling.get_position(index), files)

    def _write_chunks(
        self, position: tuple[int, ...], files: ManifestWriter, batch: ScoredBatch
    ) -> None:
        """Even a chunk of only fill values is written, so that a missing chunk means data loss."""
        for field in self.fields:
            if (values := batch.results[field.name]).size:
                key = "/".join(
                    map(str, [field.name, "c", *position, *[0] * len(field.trailing_shape)])
                )
                files.write_file(key, _encode_chunk(values, self._get_chunk_shape(field)))

    def _get_chunk_shape(self, field: ResultField) -> tuple[int, ...]:
        return (*self.tiling.tile_shape, *field.trailing_shape)

    def assemble_output(
        self,
        source: RowSource,
        files: ManifestWriter,
        name: str,
        blocks: Sequence[Location],
        record: Record,
    ) -> None:
        buffers: dict[str, Any] = {}
        # zarr warns that consolidated metadata and string dtypes are not yet in its specification.
        with suppress_warnings():
            self._create_group(
                source, MemoryStore(buffers), json.loads(job_record.encode_record(record))
            )
        files.write_files({key: buffer.as_numpy_array() for key, buffer in buffers.items()})

    def _create_group(
        self, source: RowSource, store: MemoryStore, group_attributes: Record
    ) -> None:
        """Write the metadata and the coordinates: everything except the results' chunks."""
        coords, row_dims, attributes = build_result_metadata(source, self.fields)
        if coords is None:
            group = zarr.create_group(store, zarr_format=3, attributes=group_attributes)
        else:
            coords.to_zarr(store, consolidated=False, zarr_format=3)
            (group := zarr.open_group(store, mode="r+")).attrs.put(group_attributes)
        for dim, width in {field.dim: field.width for field in self.fields if field.dim}.items():
            group.create_array(dim, data=np.arange(width), dimension_names=[dim], fill_value=-1)
        for field in self.fields:
            group.create_array(
                field.name,
                shape=(*source.shape, *field.trailing_shape),
                chunks=self._get_chunk_shape(field),
                dtype=field.dtype,
                fill_value=_get_fill_value(field.dtype),
                compressors=[BloscCodec(**_BLOSC_OPTIONS, shuffle="shuffle"), Crc32cCodec()],
                dimension_names=[*row_dims, field.dim] if field.dim else [*row_dims],
                attributes={**attributes, **self.scorer.get_label_attributes(field)},
            )
        zarr.consolidate_metadata(store)


def _get_fill_value(dtype: np.dtype) -> float:
    return np.nan if dtype.kind == "f" else -1


def _encode_chunk(values: np.ndarray, chunk_shape: tuple[int, ...]) -> Buffer:
    """Calls the codecs directly, since zarr's pipeline would copy the bytes twice."""
    if values.shape != chunk_shape:
        padding = [(0, full - size) for full, size in zip(chunk_shape, values.shape, strict=True)]
        values = np.pad(values, padding, constant_values=_get_fill_value(values.dtype))
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    compressed = numcodecs.Blosc(**_BLOSC_OPTIONS, shuffle=numcodecs.Blosc.SHUFFLE).encode(values)
    return numcodecs.get_codec({"id": "crc32c"}).encode(compressed)


def update_consolidated_metadata(group: Location) -> None:
    """Readers see only the arrays in the consolidated metadata, so it must list the user's too."""
    # If a user's array is unreadable, the metadata stays as it is, and the results still open.
    with suppress_warnings(), contextlib.suppress(ValueError, KeyError, TypeError):
        zarr.consolidate_metadata(open_zarr_store(group, read_only=False), zarr_format=3)
