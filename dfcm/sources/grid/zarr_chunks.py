"""Checked zarr arrays, which raise InputError for a corrupt or absent chunk."""

import contextlib
import functools
import io
import lzma
import math
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import zarr
from zarr.abc.buffer import Buffer
from zarr.abc.store import Store
from zarr.storage import LocalStore, StorePath, WrapperStore

from dfcm.dataflow import memory
from dfcm.dataflow.thread_executor import suppress_warnings
from dfcm.errors import InputError, translate_read_errors
from dfcm.sources.grid.zarr_conventions import get_cf_fill_value
from dfcm.sources.grid.zarr_local import LocalReader, iter_batches
from dfcm.sources.options import ReadOptions
from dfcm.sources.regions import Region, get_region_shape, get_relative_region

_MAX_ARRAY_BYTES, _MAX_CHUNK_COUNT = 1 << 48, 1 << 26
_DECODE_ERRORS = (ValueError, RuntimeError, EOFError, zlib.error, lzma.LZMAError)
_WRAPPER_PACKAGES = ("dask", "xarray", "anndata", "dfcm")
_PLAIN_TYPES = (dict, list, tuple, set, frozenset, str, int, slice, type(None), functools.partial)
_requested_keys = ContextVar[list[str]]("requested_keys")  # of the current read


class _CheckedStore(WrapperStore):
    """Records the key of each chunk that is read, and calls `on_absent(key)` if there is none."""

    def __init__(self, store: Store, on_absent: Callable[[str], None]) -> None:
        super().__init__(store)
        self.on_absent = on_absent

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Buffer | None:
        return self._check_chunk(key, await super().get(key, *args, **kwargs))

    def get_sync(self, key: str, **kwargs: Any) -> Buffer | None:
        return self._check_chunk(key, super().get_sync(key, **kwargs))

    def _check_chunk(self, key: str, buffer: Buffer | None) -> Buffer | None:
        _requested_keys.get([]).append(key)
        if buffer is None:
            self.on_absent(key)
        return buffer


def _convert_to_region(selection: Any, shape: tuple[int, ...]) -> Region | None:
    """Return None unless `selection` consists of nonempty slices of step 1."""
    spans = selection if isinstance(selection, tuple) else (selection,)
    if not 0 < len(spans) <= len(shape) or not all(isinstance(span, slice) for span in spans):
        return None
    spans += (slice(None),) * (len(shape) - len(spans))
    ranges = [range(length)[span] for span, length in zip(spans, shape, strict=True)]
    is_region = all(indices and indices.step == 1 for indices in ranges)
    return tuple(slice(indices.start, indices.stop) for indices in ranges) if is_region else None


class CheckedArray(zarr.Array):
    """Reads `array`. Raises InputError for a corrupt chunk and, unless allowed, an absent one."""

    unchecked: zarr.Array

    def __init__(self, array: zarr.Array, name: str, allow_absent: bool) -> None:
        array = array.unchecked if isinstance(array, CheckedArray) else array
        store, path, self.directory = array.store, array.path, None
        if type(store) is LocalStore:  # a worker may have another working directory
            self.directory = store.root.absolute() / path
            store, path = LocalStore(self.directory, read_only=True), ""
        self.array_name, self.allow_absent = name, allow_absent
        checked_path = StorePath(_CheckedStore(store, self._check_absent_chunk), path)
        config = {**array.config.to_dict(), "read_missing_chunks": True}
        with suppress_warnings(UserWarning):  # zarrs, if configured, leaves this store to zarr
            self.unchecked = zarr.Array(
                zarr.AsyncArray(array.metadata, StorePath(store, path), config)
            )
            super().__init__(zarr.AsyncArray(array.metadata, checked_path, config))

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedArray, (self.unchecked, self.array_name, self.allow_absent)

    def __getitem__(self, selection: Any) -> Any:
        region = _convert_to_region(selection, self.shape)
        if region is None or self._local_reader is None:
            return super().__getitem__(selection)
        if (values := self._local_reader.read_region(region)) is not None:
            return values
        # zarr supports more codecs, and names what is wrong with a chunk. Batches bound its memory.
        values = np.empty(get_region_shape(region), self.dtype)
        for batch in iter_batches(region, self.chunks, self.dtype.itemsize):
            values[get_relative_region(batch, region)] = super().__getitem__(batch)
        return values

    def get_basic_selection(self, *args: Any, **kwargs: Any) -> Any:
        with self._translate_errors():
            return super().get_basic_selection(*args, **kwargs)

    def get_orthogonal_selection(self, *args: Any, **kwargs: Any) -> Any:
        with self._translate_errors():
            return super().get_orthogonal_selection(*args, **kwargs)

    def get_coordinate_selection(self, *args: Any, **kwargs: Any) -> Any:
        with self._translate_errors():
            return super().get_coordinate_selection(*args, **kwargs)

    @functools.cached_property
    def _local_reader(self) -> LocalReader | None:
        if self.directory and self.dtype.kind in "biuf":
            with contextlib.suppress(NotImplementedError):  # a rectilinear chunk grid
                return LocalReader(self.unchecked, self.directory, self.allow_absent)
        return None

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with _requested_keys.set(keys := list[str]()):
            try:
                yield
            except Exception as error:
                chunks = f"A chunk from {min(keys)} to {max(keys)}" if keys else "A chunk"
                chunks = f"Chunk {keys[0]}" if len(set(keys)) == 1 else chunks
                with translate_read_errors(f"{chunks} of {self.array_name}", *_DECODE_ERRORS):
                    if isinstance(error, ExceptionGroup):  # from the range requests of one shard
                        raise error.exceptions[0] from None
                    raise

    def _check_absent_chunk(self, key: str) -> None:
        if self.directory:
            self.directory.stat()  # raises FileNotFoundError if the store was deleted
        if not self.allow_absent:
            raise InputError(
                f"Chunk {key} of {self.array_name} is absent, and would read as "
                f"{self.fill_value or 0}. It may be lost data. If it was left out because it holds "
                "only that value, pass absent_chunks='fill' to dfcm.open_data (--absent-chunks "
                "fill)."
            )


def get_chunk_shape(array: zarr.Array) -> tuple[int, ...]:
    """Return the chunk shape; for a rectilinear grid, the largest chunk length along each axis."""
    try:
        return array.chunks
    except NotImplementedError:
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def check_declared_size(array: zarr.Array, name: str) -> None:
    """Raise InputError if the declared shape or chunks are too large, before any allocation."""
    chunk_shape, itemsize = get_chunk_shape(array), array.dtype.itemsize
    description = f"{name}, which declares shape {array.shape} in chunks of {chunk_shape},"
    lengths = zip(array.shape, chunk_shape, strict=True)
    chunk_count = math.prod(max(-(-length // max(step, 1)), 1) for length, step in lengths)
    if array.size * itemsize > _MAX_ARRAY_BYTES or chunk_count > _MAX_CHUNK_COUNT:
        raise InputError(
            f"{description} exceeds the limit of {_MAX_ARRAY_BYTES >> 40} TiB or "
            f"{_MAX_CHUNK_COUNT:,} chunks. Correct its metadata, or open it with xarray or dask "
            "and pass a slice."
        )
    chunk_bytes = math.prod(chunk_shape) * itemsize
    memory.require_bytes(chunk_bytes, description, "rechunk it", reserve_samples=False)


@dataclass(frozen=True)
class CheckedGroup(zarr.Group):
    """A group whose arrays are opened as `CheckedArray`s."""

    group_name: str = ""
    allow_absent: bool = False

    @classmethod
    def from_group(cls, group: zarr.Group, name: str, allow_absent: bool) -> Self:
        return cls(zarr.AsyncGroup(group.metadata, group.store_path), name, allow_absent)

    def __getitem__(self, path: str) -> Any:
        member = super().__getitem__(path)
        if not isinstance(member, zarr.Array):
            return member
        check_declared_size(member, name := f"{self.group_name}/{path}")
        return CheckedArray(member, name, self.allow_absent)


class ZarrNodeFinder(pickle.Pickler):
    """Finds the zarr nodes behind lazy `values`, and copies `values` with other nodes.

    None of these libraries exposes the zarr array behind an object, but all support pickling.
    Only their wrappers are pickled. Any other object is a leaf, which the copy shares.
    """

    def __init__(self, values: Any) -> None:
        self.buffer, self.leaves, self.packages = io.BytesIO(), dict[int, Any](), set[str]()
        super().__init__(self.buffer)
        self.dump(values)
        self.nodes = [v for v in self.leaves.values() if isinstance(v, zarr.Array | zarr.Group)]

    def persistent_id(self, obj: Any) -> int | None:
        self.packages.add(package := str(type(obj).__module__).partition(".")[0])
        is_wrapper = package in _WRAPPER_PACKAGES and not isinstance(obj, type | CheckedArray)
        if is_wrapper or type(obj) in _PLAIN_TYPES:
            return None
        self.leaves[id(obj)] = obj
        return id(obj)

    def copy_with_checks(self, allow_absent: bool) -> Any:
        """Return a copy of `values` in which each zarr node is checked."""
        leaves = dict(self.leaves)
        for node in self.nodes:
            name = f"the zarr store at {node.store_path}"
            if isinstance(node, zarr.Group):
                leaves[id(node)] = CheckedGroup.from_group(node, name, allow_absent)
            else:
                fill_value = node.fill_value
                is_masked = "xarray" in self.packages and fill_value == get_cf_fill_value(node)
                is_missing = fill_value is not None and bool(is_masked or fill_value != fill_value)
                leaves[id(node)] = CheckedArray(node, name, allow_absent or is_missing)
        unpickler = pickle.Unpickler(io.BytesIO(self.buffer.getvalue()))
        unpickler.persistent_load = leaves.__getitem__  # type: ignore[method-assign]
        return unpickler.load()


def copy_with_chunk_checks(values: Any, options: ReadOptions) -> Any:
    """If lazy `values` read zarr, return a copy that raises InputError for an absent chunk."""
    finder = ZarrNodeFinder(values)
    return finder.copy_with_checks(options.absent_chunks == "fill") if finder.nodes else values
