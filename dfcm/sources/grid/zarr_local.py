"""Fast reads of a zarr array on a local disk. tensorstore has no Python overhead for each chunk."""

import collections
import contextlib
import functools
import itertools
import json
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import numcodecs
import numpy as np
import tensorstore as ts
import zarr
from zarr.codecs import BytesCodec, ZstdCodec

from dfcm.sources.regions import Region, get_region_shape, get_relative_region

_BATCH_BYTES = 2 << 20  # of decoded chunks; a batch's buffers stay in the CPU cache
_MAX_READ_AHEAD_BYTES = 16 << 20  # larger chunks are read one at a time, to bound memory
_SENTINEL_BYTE = 0xA5  # rare as the last byte of a number
_IMPORTING_PROCESS_ID = os.getpid()


def iter_batches(region: Region, chunk_shape: tuple[int, ...], itemsize: int) -> Iterator[Region]:
    """Split `region` at chunk boundaries, into at most `_BATCH_BYTES` of chunks or a single one."""
    max_chunks, spans = max(_BATCH_BYTES // (math.prod(chunk_shape) * itemsize), 1), []
    for span, length in zip(region[::-1], chunk_shape[::-1], strict=True):
        start = span.start // length * length
        chunk_count = min(math.ceil((span.stop - start) / length), max_chunks)
        step, max_chunks = chunk_count * length, max_chunks // chunk_count
        edges = [span.start, *range(start + step, span.stop, step), span.stop]
        spans.append([slice(*pair) for pair in itertools.pairwise(edges)])
    return itertools.product(*spans[::-1])


@functools.lru_cache(256)
def _get_context(thread_id: int) -> ts.Context:
    """Each reading thread waits for one decoding thread, so the job's thread limit holds."""
    limits = {"data_copy_concurrency": {"limit": 1}, "file_io_concurrency": {"limit": 2}}
    return ts.Context(limits)


@functools.lru_cache(1024)
def _open_tensorstore(spec: str, thread_id: int) -> ts.TensorStore | None:
    """Return None if tensorstore does not support the array's codecs, dtype or chunk grid."""
    context = _get_context(thread_id)
    try:
        return ts.open(
            json.loads(spec), read=True, open=True, assume_metadata=True, context=context
        ).result()
    except ValueError:
        return None


def _is_plain_zstd(array: zarr.Array) -> bool:
    """Whether decompressing a chunk's file with zstd gives its values in C order."""
    if array.filters or array.shards or len(array.compressors) != 1:
        return False
    if array.metadata.zarr_format == 2:
        return array.order == "C" and isinstance(array.compressors[0], numcodecs.Zstd)
    is_native = array.serializer == BytesCodec() and array.dtype.isnative
    return is_native and isinstance(array.compressors[0], ZstdCodec)


class LocalReader:
    """Reads the numeric `array` whose chunks are in `directory`. `array` has a regular grid."""

    def __init__(self, array: zarr.Array, directory: Path, allow_absent: bool) -> None:
        self.array, self.directory, self.chunk_shape = array, directory, array.chunks
        self.is_plain_zstd = _is_plain_zstd(array)
        ignored_keys = ("attributes", "dimension_names")
        metadata = {k: v for k, v in array.metadata.to_dict().items() if k not in ignored_keys}
        self.spec = json.dumps(
            {
                "driver": "zarr" if array.metadata.zarr_format == 2 else "zarr3",
                "kvstore": {"driver": "file", "path": f"{directory.resolve()}/"},
                "metadata": metadata,
                "fill_missing_data_reads": allow_absent,
            },
            default=str,
        )

    def read_region(self, region: Region) -> np.ndarray | None:
        """Return None if the array is unsupported, or a chunk is absent or cannot be decoded."""
        try:
            if self.is_plain_zstd and self._is_one_chunk(region):
                with contextlib.suppress(FileNotFoundError):
                    return self._decompress_chunk(region)
            return self._read_batches(region)
        except OSError, RuntimeError, ValueError:
            return None

    def _is_one_chunk(self, region: Region) -> bool:
        pairs = zip(region, self.chunk_shape, strict=True)
        return all(not span.start % n and span.stop - span.start == n for span, n in pairs)

    def _decompress_chunk(self, region: Region) -> np.ndarray | None:
        """Decompress into the result. tensorstore and zarr would each copy the chunk once more."""
        position = tuple(span.start // n for span, n in zip(region, self.chunk_shape, strict=True))
        file = self.directory / self.array.metadata.encode_chunk_key(position)
        buffer = np.empty(math.prod(self.chunk_shape) * self.array.dtype.itemsize, np.uint8)
        buffer[-1] = _SENTINEL_BYTE  # numcodecs does not report a chunk that is too short
        numcodecs.Zstd().decode(np.fromfile(file, np.uint8), buffer)
        if buffer[-1] == _SENTINEL_BYTE:
            return self._read_batches(region)
        return buffer.view(self.array.dtype).reshape(self.chunk_shape)

    def _read_batches(self, region: Region) -> np.ndarray | None:
        thread_id, dtype = threading.get_ident(), self.array.dtype
        is_forked = os.getpid() != _IMPORTING_PROCESS_ID  # tensorstore aborts in a forked child
        if is_forked or (store := _open_tensorstore(self.spec, thread_id)) is None:
            return None
        values = np.empty(get_region_shape(region), dtype.newbyteorder("="))
        target = ts.array(values, context=_get_context(thread_id), copy=False, write=True)
        # The files of the next batch are read while the current one is decoded.
        is_large = math.prod(self.chunk_shape) * dtype.itemsize > _MAX_READ_AHEAD_BYTES
        pending = collections.deque[ts.WriteFutures]()
        for batch in iter_batches(region, self.chunk_shape, dtype.itemsize):
            if len(pending) == (1 if is_large else 2):
                pending.popleft().result()
            source = store[batch].translate_to[0]
            pending.append(target[get_relative_region(batch, region)].translate_to[0].write(source))
        for future in pending:
            future.result()
        self.directory.stat()  # a deleted store would read as fill values
        return values.astype(dtype, copy=False)
