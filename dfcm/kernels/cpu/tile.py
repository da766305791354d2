"""The buffers of the compiled loops. A tile is a few hundred data rows, sized to fit the cache.

Each buffer has one array row per quantity and one column per data row:

    distances[j]          the squared distance to cluster j
    memberships[j]        the membership of cluster j or, while fitting, the update weight w·uᵐ
    row_state[WEIGHT]     the row's weight; 0 for a skipped row
    row_state[COVERAGE]   the fraction of its features that are present; 0 for a skipped row
    row_state[COST]       its term of the objective, before weighting
    row_state[SMOOTHING]  what the surrogate adds to COST; 0 unless the variant smooths its cost

The layout determines how `points` stores the data rows.
"""

from typing import Any, NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import count_lanes, load, load_scalar, prefetch, store, where

TILE_ROWS = 256
WEIGHT, COVERAGE, COST, SMOOTHING, ROW_STATE_COUNT = range(5)
PARTIAL, STANDARDIZE_ROWS, UNIT_ROWS = 1, 2, 4  # bits of `mode`
MAX_LANES = 64  # in a vector of any dtype, on any processor
CACHE_LINE = 64
_PADDING = 16  # spare array rows, because kernels process groups and may overrun the last


class TileConfig(NamedTuple):
    """The parameters with which `load_tile` reads rows."""

    n: int
    tile_rows: int
    weights: Array  # (1, n), or (1, 0) if all weights are 1
    affine: Array  # a row becomes (row − affine[0]) · affine[1]
    mode: int
    min_present_count: int  # a row with fewer non-missing values is skipped


class TileBuffers(NamedTuple):
    points: Any
    row_state: Array
    distances: Array
    memberships: Array
    missing_counts: Array  # (d,), accumulated over the tiles


class KernelModel(NamedTuple):
    cluster_table: Array  # one row per cluster, starting with its center
    parameters: Array  # m, then the variant's `get_kernel_parameters()`
    k: int
    candidate_count: int  # k, plus 1 if there is a noise cluster


class TileSize(NamedTuple):
    row_count: int
    width: int  # columns in use: `row_count` rounded up to whole vectors
    k: int
    candidate_count: int
    d: int
    partial: bool
    in_range: bool  # whether every value is small enough to square
    # The next tile's address and two byte steps, with which the stages prefetch that tile
    # while they compute on this one.
    prefetch_plan: tuple[Any, int, int]


def round_up(count: int, step: int) -> int:
    return count + -count % step


def allocate_aligned(byte_count: int) -> Array:
    memory = np.zeros(byte_count + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:byte_count]


def allocate_buffers(dtype: np.dtype, column_count: int, *heights: int) -> list[Array]:
    """One zeroed, aligned array per height. Rows are padded to avoid cache conflicts."""
    length = round_up(column_count, MAX_LANES) + CACHE_LINE // dtype.itemsize
    total_height = sum(heights) + _PADDING * len(heights)
    memory, offset, arrays = allocate_aligned(total_height * length * dtype.itemsize), 0, []
    for height in heights:
        arrays.append(np.ndarray((height + _PADDING, length), dtype, memory, offset))
        offset += arrays[-1].nbytes
    return arrays


@stage
def prefetch_row(array: Array, row: int, column: int, max_bytes: int) -> None:
    """Prefetch at most `max_bytes` of `array[row, column:]`."""
    address = np.intp(array.ctypes.data) + row * array.strides[0] + column * array.itemsize
    for offset in range(0, min(array.strides[0], max_bytes), CACHE_LINE):
        prefetch(address + offset)


@stage
def get_square_limit(row_state: Array) -> float:
    return 1e30 if row_state.itemsize == 4 else 1e290


@stage
def initialize_row_state(config: TileConfig, start: int, row_state: Array) -> tuple[int, int]:
    """Load the weights of the tile that begins at `start`. Returns its row count and width."""
    count = min(config.tile_rows, config.n - start)
    width = count + -count % count_lanes(row_state)
    for i in range(0, width, count_lanes(row_state)):
        store(row_state, COVERAGE, i, 1)
        store(row_state, WEIGHT, i, 1)
    for i in range(count, width):
        row_state[COVERAGE, i] = 0
    if config.weights.shape[1]:
        for i in range(count):
            row_state[WEIGHT, i] = load_scalar(config.weights, 0, start + i)
    return count, width


@stage
def zero_skipped_weights(row_state: Array, width: int) -> None:
    """Set the weight to 0 where the coverage is 0."""
    for i in range(0, width, count_lanes(row_state)):
        is_included = load(row_state, COVERAGE, i) > 0
        store(row_state, WEIGHT, i, where(is_included, load(row_state, WEIGHT, i), 0))
