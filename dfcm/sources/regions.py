"""Rectangular regions of a grid, and the planning of its tiles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

Region = tuple[slice, ...]
Chunks = tuple[tuple[Any, ...], ...]  # dask's chunk sizes by axis; NaN for an unknown size


def iter_regions(chunks: Chunks) -> Iterator[Region]:
    """Yield the region of each chunk, in C order."""
    edges = [itertools.pairwise(itertools.accumulate(sizes, initial=0)) for sizes in chunks]
    return itertools.product(*([slice(*pair) for pair in axis] for axis in edges))


def expand_region(region: Region, halo: int, shape: tuple[int, ...]) -> Region:
    """Add `halo` elements to every side of `region`, clipped to `shape`."""
    pairs = zip(region, shape, strict=True)
    return tuple(slice(max(s.start - halo, 0), min(s.stop + halo, size)) for s, size in pairs)


def get_relative_region(region: Region, outer: Region) -> Region:
    """Return `region` relative to the start of `outer`."""
    pairs = zip(region, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def get_region_shape(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)


def intersect_regions(region: Region, other: Region) -> Region:
    pairs = zip(region, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def get_relative_overlap(region: Region, other: Region) -> Region:
    """Return the intersection of the two regions, relative to the start of `region`."""
    return get_relative_region(intersect_regions(region, other), region)


def get_regular_chunks(length: int, chunk_size: int) -> tuple[int, ...]:
    """Split `length` into chunks of `chunk_size` and a remainder. A `length` of 0 gives (0,)."""
    count, remainder = divmod(length, chunk_size)
    return (chunk_size,) * count + ((remainder,) if remainder or not count else ())


def _regroup_chunks(sizes: Sequence[int], max_size: int) -> tuple[int, ...]:
    """Merge consecutive chunks up to `max_size`, and split the chunks that exceed it."""
    groups = [0]
    for size in sizes:
        if groups[-1] + size <= max_size:
            groups[-1] += size
        else:
            groups += get_regular_chunks(size, max_size)
    return tuple(size for size in groups if size) or (0,)


def _find_split_size(size: int, max_size: int) -> int:
    """Return a length <= `max_size` that splits `size` into few chunks, equal ones if possible."""
    min_count = math.ceil(size / max_size)
    divisors = (count for count in range(min_count, 2 * min_count) if not size % count)
    return math.ceil(size / next(divisors, min_count))


def plan_tiles(stored_chunks: Chunks, target_rows: int, max_rows: int) -> Chunks:
    """Plan tiles of about `target_rows` rows. Only chunks of more than `max_rows` are split."""
    tile = [max(*sizes, 1) for sizes in stored_chunks]
    if math.prod(tile) > max_rows:
        for axis in range(len(tile)):
            max_size = max(target_rows, max_rows // 2) // (math.prod(tile) // tile[axis])
            tile[axis] = _find_split_size(tile[axis], max(max_size, 1))
        # With tiles of unequal sizes, a tiled output would have to buffer and rechunk the results.
        return tuple(map(get_regular_chunks, map(sum, stored_chunks), tile))
    for axis in reversed(range(len(tile))):
        grown_size = tile[axis] * max(target_rows // math.prod(tile), 1)
        tile[axis] = max(min(grown_size, sum(stored_chunks[axis])), 1)
    return tuple(map(_regroup_chunks, stored_chunks, tile))


def plan_thick_tiles(
    shape: Sequence[int], chunk_shape: Sequence[int], max_rows: int, min_thickness: int
) -> Chunks:
    """Plan whole-chunk tiles, `min_thickness` wide if `max_rows` allows, to limit halo reads."""
    tile = [max(size, 1) for size in chunk_shape]

    def find_growable_axes(max_size: float) -> list[int]:
        return [
            axis
            for axis, size in enumerate(tile)
            if size < min(max_size, shape[axis])
            and math.prod(tile) * (1 + chunk_shape[axis] / size) <= max_rows
        ]

    while axes := find_growable_axes(min_thickness):
        axis = min(axes, key=tile.__getitem__)
        tile[axis] = min(tile[axis] + chunk_shape[axis], shape[axis])
    while axes := find_growable_axes(math.inf):
        axis = axes[-1]  # values are contiguous along the last axis
        chunk_count = max_rows // (math.prod(tile) // tile[axis]) // chunk_shape[axis]
        tile[axis] = min(chunk_count * chunk_shape[axis], shape[axis])
    return tuple(map(get_regular_chunks, shape, tile))
