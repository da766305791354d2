"""The subsample and the coarse label map that an estimator keeps for its report."""

import math
from dataclasses import dataclass

import numpy as np

from dfcm.array_types import Array
from dfcm.engine.driver import SampledData
from dfcm.engine.sampling import Sample
from dfcm.kernels.clusters import Clusters
from dfcm.sources.regions import Chunks
from dfcm.sources.source import RowSource

_MAX_SKETCH_ROWS = 8192
_SAMPLE_ROWS_PER_CELL = 4  # of a label map: with fewer, many cells would be empty
_MAX_MAP_SIDE = 1024


@dataclass(frozen=True, eq=False)
class Sketch:
    sample: Sample  # in the working space; its weights represent the whole input
    input_name: str
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    label_map: Array | None = None  # of a raster's last two dimensions; −1 where there is no data


def create_sketch(
    data: SampledData, clusters: Clusters, source: RowSource, chunks: Chunks
) -> Sketch:
    shape = source.shape if source.is_sized else (int(data.statistics.counts[0]),)
    label_map = _create_label_map(data, clusters, source, chunks) if len(shape) > 1 else None
    sample = data.drawn_sample.draw_subsample(_MAX_SKETCH_ROWS, data.parameters.create_generator(5))
    return Sketch(sample, source.name, shape, source.dims, label_map)


def _create_label_map(
    data: SampledData, clusters: Clusters, source: RowSource, chunks: Chunks
) -> Array:
    """Each cell takes the label of the heaviest sample row that falls in it."""
    labels = clusters.compute_labels(data.drawn_sample.rank_clusters(clusters))
    block_indices = np.unravel_index(data.drawn_indices[:, 0], [len(sizes) for sizes in chunks])
    offsets, positions = data.drawn_indices[:, 1], []
    for sizes, block_index in zip(reversed(chunks), reversed(block_indices), strict=True):
        offsets, in_block = np.divmod(offsets, np.array(sizes)[block_index])
        positions.append(np.cumsum([0, *sizes])[block_index] + in_block)
    (x, y, *leading), (height, width) = positions, source.shape[-2:]
    # Of leading dimensions, such as time, show the first step that has any data.
    step = np.ravel_multi_index(leading[::-1], source.shape[:-2]) if leading else np.zeros_like(x)
    rows = np.flatnonzero(step == step.min())
    cell_side = max(1.0, max(height, width) / _MAX_MAP_SIDE)
    if not data.statistics.is_complete:
        pixels_per_row = data.statistics.counts[1] / len(labels)
        cell_side = max(math.sqrt(_SAMPLE_ROWS_PER_CELL * pixels_per_row), cell_side)
    image = np.full((math.ceil(height / cell_side), math.ceil(width / cell_side)), -1, np.int32)
    rows = rows[np.argsort(data.drawn_sample.weights[rows], kind="stable")]
    image[(y[rows] / cell_side).astype(int), (x[rows] / cell_side).astype(int)] = labels[rows]
    northing = source.coords.indexes.get(source.dims[-2]) if source.coords is not None else None
    return image[::-1] if northing is not None and northing.is_monotonic_increasing else image
