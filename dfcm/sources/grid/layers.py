"""Lazy array wrappers, and the conversion of a grid's selected variables to a tile's rows."""

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dask
import numpy as np
from zict import LRU

from dfcm.dataflow import memory
from dfcm.model.preprocessing import Preprocessing
from dfcm.sources.grid.decoding import Decoding
from dfcm.sources.regions import (
    Chunks,
    Region,
    expand_region,
    get_region_shape,
    get_regular_chunks,
    get_relative_overlap,
    get_relative_region,
    intersect_regions,
)

_Borders = list[tuple[Region, np.ndarray]]  # the four edges of a stored block

_MIN_BLOCK_TO_HALO_RATIO = 16  # a wider halo bypasses the border cache
_MAX_CACHE_BYTES = 64 << 20
# Shared by all threads of the process.
_border_cache = LRU[Hashable, _Borders](
    _MAX_CACHE_BYTES, {}, weight=lambda _, borders: sum(values.nbytes for _, values in borders)
)


def read_along_axis(array: Any, region: Region, axis: int, indices: list[int]) -> np.ndarray:
    """Return `array[region]` with `indices` along `axis`, reading as little as `array` allows."""
    if axis == 0 and getattr(array, "takes_lists", False):
        return array[(indices, *region[1:])]
    span = slice(min(indices), max(indices) + 1)
    values = np.asanyarray(array[(*region[:axis], span, *region[axis + 1 :])])
    return values.take(np.subtract(indices, span.start), axis)


class ConcatenatedArray:
    """A lazy concatenation of `arrays` along `axis`."""

    def __init__(self, arrays: Sequence[Any], axis: int) -> None:
        self.arrays, self.axis = arrays, axis
        self.edges = list(itertools.accumulate((array.shape[axis] for array in arrays), initial=0))
        self.shape = (*arrays[0].shape[:axis], self.edges[-1], *arrays[0].shape[axis + 1 :])
        self.dtype = np.result_type(*{array.dtype for array in arrays})

    def __getitem__(self, index: Region) -> np.ndarray:
        axis, edges = self.axis, self.edges
        start, stop, _ = index[axis].indices(edges[-1])
        segments = []
        for i in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            span = slice(max(start - edges[i], 0), min(stop, edges[i + 1]) - edges[i])
            segments.append(self.arrays[i][(*index[:axis], span, *index[axis + 1 :])])
        values = segments[0] if len(segments) == 1 else np.concatenate(segments, axis)
        return values.astype(self.dtype, copy=False)


@dataclass(frozen=True, repr=False)
class DecodedArray:
    """Decodes on read, so that arrays with different packings or sentinels can be concatenated."""

    array: Any
    decoding: Decoding
    new_axis_count: int = 0  # leading axes of length 1 to add

    @property
    def shape(self) -> tuple[int, ...]:
        return (*[1] * self.new_axis_count, *self.array.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.decoding.dtype

    def __getitem__(self, index: Region) -> np.ndarray:
        values = self.decoding(np.asanyarray(self.array[index[self.new_axis_count :]]))
        return values[(None,) * self.new_axis_count]


@dataclass(frozen=True, repr=False)
class Layer:
    """An array that provides some of the features, or a mask."""

    array: Any
    decoding: Decoding
    row_axes: tuple[int | None, ...]  # the axis of `array` for each grid dimension; None broadcasts
    feature_axis: int | None = None
    feature_indices: list[int] | None = None  # along `feature_axis`; None selects all
    chunk_shape: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.array.shape[axis] for axis in self.row_axes)

    @property
    def feature_count(self) -> int:
        if self.feature_axis is None:
            return 1
        return len(self.feature_indices or range(self.array.shape[self.feature_axis]))

    @property
    def stored_chunks(self) -> Chunks:
        shape, sizes = self.array.shape, self.chunk_shape or self.array.shape
        return tuple(
            get_regular_chunks(shape[a], sizes[a] or 1) for a in self.row_axes if a is not None
        )

    def read(self, region: Region) -> np.ndarray:
        spans = dict(zip(self.row_axes, region, strict=True))
        index = tuple(spans.get(axis, slice(None)) for axis in range(len(self.array.shape)))
        if self.feature_indices is None or self.feature_axis is None:
            values = np.asanyarray(self.array[index])
        else:
            values = read_along_axis(self.array, index, self.feature_axis, self.feature_indices)
        return self.decoding(self._move_features_last(values))

    def to_dask(self, row_chunks: Chunks | None = None) -> Any:
        """`row_chunks` gives a mask that is not a dask array the chunks of the data."""
        import dask.array

        values = self.array
        if row_chunks and not dask.is_dask_collection(values):
            chunks = {a: c for a, c in zip(self.row_axes, row_chunks, strict=True) if a is not None}
            meta = np.empty(0, values.dtype)
            values = dask.array.from_array(values, chunks, name=False, meta=meta)
        elif not hasattr(values, "ndim"):  # a file's lazy array, beside a mask that is a dask array
            meta = np.empty((0,) * len(values.shape), values.dtype)
            values = dask.array.from_array(values, "auto", name=False, fancy=False, meta=meta)
        values = self._move_features_last(dask.array.asanyarray(values))
        values = values if self.feature_indices is None else values[..., self.feature_indices]
        if self.decoding.is_identity:
            return values
        return values.map_blocks(self.decoding, dtype=self.decoding.dtype)

    def _move_features_last(self, values: Any) -> Any:
        axes = (*self.row_axes, self.feature_axis)
        values = values.transpose([axis for axis in axes if axis is not None])
        if None in axes:
            values = values[tuple(None if axis is None else slice(None) for axis in axes)]
        return values


@dataclass(frozen=True, repr=False)  # a task's arguments can reach logs, and stores hold secrets
class LayerStack:
    """The feature layers and the masks of a grid."""

    layers: Sequence[Layer]
    masks: Sequence[Layer] = ()  # 1 where a row is included, 0 elsewhere

    @property
    def dtype(self) -> np.dtype:
        dtypes = [layer.decoding.dtype for layer in self.layers]
        return np.result_type(*dtypes, np.float32) if self.masks else np.result_type(*dtypes)

    @property
    def is_lazy(self) -> bool:
        return any(dask.is_dask_collection(layer.array) for layer in (*self.layers, *self.masks))

    def read(self, region: Region) -> np.ndarray:
        """Return an array of shape (*region shape, features), with NaN in masked rows."""
        is_included: Any = np.True_
        for mask in self.masks:
            is_included = is_included & mask.read(region).view(bool)
            if not is_included.any():
                feature_count = sum(layer.feature_count for layer in self.layers)
                return np.full((*get_region_shape(region), feature_count), np.nan, self.dtype)
        arrays = [layer.read(region) for layer in self.layers]
        values = arrays[0]
        if len(arrays) > 1:  # keep each feature contiguous, as it is stored
            values = np.empty((sum(a.shape[-1] for a in arrays), *values.shape[:-1]), self.dtype)
            np.concatenate([np.moveaxis(array, -1, 0) for array in arrays], out=values)
            values = np.moveaxis(values, 0, -1)
        if not self.masks:
            return values
        if is_included.all():
            return values.astype(self.dtype, copy=False)
        values = values.astype(self.dtype, copy=len(arrays) == 1)  # may be a view of user data
        np.copyto(values, np.nan, where=~is_included)
        return values

    def load_values(self) -> LayerStack:
        """Read the whole grid at once, and return a stack that holds it."""
        values = self.read(tuple(slice(0, size) for size in self.layers[0].shape))
        axis = values.ndim - 1
        return LayerStack([Layer(values, Decoding(values.dtype), tuple(range(axis)), axis)])

    def to_dask(self) -> Any:
        import dask.array

        arrays = [layer.to_dask() for layer in self.layers]
        values = arrays[0] if len(arrays) == 1 else dask.array.concatenate(arrays, axis=-1)
        for mask in self.masks:
            values = np.where(mask.to_dask(values.chunks[:-1]), values, self.dtype.type(np.nan))
        return values


def is_loadable(shape: Sequence[int], row_bytes: int) -> bool:
    """Whether one task may read a grid whole: up to 2**24 rows and 128 MiB, if memory allows."""
    return math.prod(shape) <= 4 * memory.choose_block_rows(math.inf, row_bytes)


class HaloTile(np.ndarray):
    """A tile's rows, with the tile and its halo as attributes."""

    padded_values: np.ndarray  # (*grid, features), including the halo
    inner_region: Region  # of the tile in `padded_values`

    @classmethod
    def from_padded(cls, padded_values: np.ndarray, inner_region: Region) -> Self:
        rows: Self = padded_values[inner_region].reshape(-1, padded_values.shape[-1]).view(cls)
        rows.padded_values, rows.inner_region = padded_values, inner_region
        return rows


def _flatten_to_rows(values: np.ndarray) -> np.ndarray:
    return np.asarray(values).reshape(math.prod(values.shape[:-1]), values.shape[-1])


@dataclass(frozen=True, repr=False)
class TileProcessor:
    """Converts the values of a tile and its margin to preprocessed rows."""

    preprocessing: Preprocessing
    halo: int = 0  # if nonzero, the rows are a `HaloTile` with this halo
    shape: tuple[int, ...] = ()  # of the whole grid
    divisor: float | None = None  # from `input_scale`

    @property
    def margin(self) -> int:
        return self.halo + self.preprocessing.halo

    def add_margin(self, region: Region) -> Region:
        return expand_region(region, self.margin, self.shape) if self.margin else region

    def __call__(self, values: np.ndarray, region: Region) -> np.ndarray:
        if self.divisor is not None:
            values = np.divide(values, self.divisor, dtype=np.result_type(values, np.float32))
        if not self.halo and not self.preprocessing.neighborhood:
            return self.preprocessing(_flatten_to_rows(values))
        padded_region = expand_region(region, self.halo, self.shape)
        inner_region = get_relative_region(padded_region, self.add_margin(region))
        values = self.preprocessing.transform_grid(values, inner_region)
        if not self.halo:
            return _flatten_to_rows(values)
        return HaloTile.from_padded(values, get_relative_region(region, padded_region))


@dataclass(frozen=True, repr=False)
class GridTile:
    """A block that reads `region` when it is iterated, and yields one batch of rows."""

    stack: LayerStack
    region: Region
    processor: TileProcessor

    def __iter__(self) -> Iterator[np.ndarray]:
        yield self.processor(self.stack.read(self.processor.add_margin(self.region)), self.region)


def convert_chunk_to_block(
    chunk: np.ndarray, finish: TileProcessor, region: Region
) -> tuple[np.ndarray]:
    """Convert a dask array's chunk to a block of one batch."""
    return (finish(Decoding(chunk.dtype)(chunk), region),)


def merge_thin_chunks(chunks: Chunks, halo: int) -> Chunks:
    """Merge chunks thinner than `halo`, since dask takes a halo from the adjacent chunk only."""
    merged_chunks = []
    for sizes in chunks:
        merged = [0]
        for size in sizes:
            if min(merged[-1], size) < halo:
                merged[-1] += size
            else:
                merged.append(size)
        merged_chunks.append(tuple(merged))
    return tuple(merged_chunks)


def read_window_with_halo(
    read: Callable[[Region], np.ndarray],
    cache_key: Hashable,
    window: Region,
    block_shape: Sequence[int],
    shape: Sequence[int],
) -> np.ndarray:
    """Return `read(window)`, of shape (band, y, x). `cache_key` must identify what `read` reads.

    A thin halo touches several times as many stored blocks as its tile. The borders of those
    blocks are cached, so that each block is decoded only once for all halos.
    """
    core = tuple(map(_strip_halo, window, block_shape, shape))
    halo = max(max(c.start - w.start, w.stop - c.stop) for c, w in zip(core, window, strict=True))
    if not halo or min(get_region_shape(core)) <= 0:
        return read(window)
    core_values = read(core)
    out = np.empty((len(core_values), *get_region_shape(window)), core_values.dtype)
    out[:, *get_relative_region(core, window)] = core_values
    for block in itertools.product(*map(_list_block_spans, window, block_shape, shape)):
        needed = intersect_regions(block, window)
        if intersect_regions(needed, core) != needed:
            if (borders := _border_cache.get(key := (cache_key, repr(block), halo))) is None:
                _border_cache.n = memory.cap_to_budget(1 / 16, _MAX_CACHE_BYTES)
                _border_cache[key] = borders = _extract_borders(read(block), block, halo)
            edge, values = next(b for b in borders if intersect_regions(needed, b[0]) == needed)
            out[:, *get_relative_overlap(window, needed)] = values[
                :, *get_relative_overlap(edge, needed)
            ]
    return out


def _strip_halo(span: slice, block_size: int, length: int) -> slice:
    """Shrink each end of `span` to a block boundary, if it overhangs one by a thin halo."""
    overhangs = -span.start % block_size, span.stop % block_size if span.stop < length else 0
    before, after = (n if n <= block_size // _MIN_BLOCK_TO_HALO_RATIO else 0 for n in overhangs)
    return slice(span.start + before, span.stop - after)


def _list_block_spans(span: slice, block_size: int, length: int) -> list[slice]:
    starts = range(span.start // block_size * block_size, span.stop, block_size)
    return [slice(start, min(start + block_size, length)) for start in starts]


def _extract_borders(values: np.ndarray, block: Region, halo: int) -> _Borders:
    rows, columns = ([slice(i, i + halo) for i in (s.start, s.stop - halo)] for s in block)
    edges = [*((span, block[1]) for span in rows), *((block[0], span) for span in columns)]
    return [
        (intersect_regions(e, block), values[:, *get_relative_overlap(block, e)].copy())
        for e in edges
    ]
