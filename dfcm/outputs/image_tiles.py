"""The staged tiles from which a single-field image is assembled, and its label colors."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dfcm.dataflow import memory
from dfcm.scoring.executor import OutputTiling, ScoredBatch
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.regions import Region, get_region_shape, get_relative_overlap
from dfcm.storage import temporary_files
from dfcm.storage.checksums import ManifestWriter
from dfcm.storage.location import Location, map_in_threads

# Tableau's colors without its grays, which are reserved for noise.
PALETTE = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22"),
    *("#17becf", "#393b79", "#e7ba52", "#637939", "#ad494a", "#7b4173", "#6baed6", "#74c476"),
    *("#fb9a99", "#00796b"),
)
_WINDOW_BYTES = 16 << 20


@dataclass(frozen=True)
class FieldImage:
    """A field with shape (band_count, ...), whose other axes are the source's in `axis_order`."""

    field: str
    result_name: str  # the result array from which `field` is computed
    band_count: int
    dtype: np.dtype
    tiling: OutputTiling
    axis_order: tuple[int, ...]

    @classmethod
    def from_scorer(
        cls, scorer: RowScorer, tiling: OutputTiling, axis_order: Sequence[int], label_dtype: type
    ) -> Self:
        field, (label, membership, *_) = scorer.field or "label", scorer.fields
        if field == "label":
            return cls(field, label.name, 1, np.dtype(label_dtype), tiling, tuple(axis_order))
        band_count = membership.width if field == "membership" else 1
        return cls(field, membership.name, band_count, membership.dtype, tiling, tuple(axis_order))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.band_count, *(self.tiling.shape[axis] for axis in self.axis_order))

    @property
    def max_window_size(self) -> int:
        """The number of values to hold in memory at a time."""
        return memory.cap_to_budget(1 / 32, _WINDOW_BYTES) // self.dtype.itemsize

    @contextlib.contextmanager
    def open_block(
        self, index: int, files: ManifestWriter
    ) -> Iterator[Callable[[ScoredBatch], None]]:
        with files.create_file(str(index)) as stream:
            yield lambda batch: np.save(stream, self._to_bands(batch.results[self.result_name]))

    def _to_bands(self, values: np.ndarray) -> np.ndarray:
        values = values[..., None] if self.field == "label" else values
        bands = np.ascontiguousarray(values.transpose(-1, *self.axis_order), self.dtype)
        return bands.max(axis=0, keepdims=True) if self.field == "confidence" else bands

    @contextlib.contextmanager
    def open_reader(self, blocks: Sequence[Location]) -> Iterator[Callable[[Region], np.ndarray]]:
        """On the driver: yields a function that reads any window of the image from `blocks`."""
        with tempfile.TemporaryDirectory(dir=temporary_files.get_process_directory()) as directory:
            local_paths = map_in_threads(
                lambda block: _download_if_remote(block, directory), blocks
            )
            paths = {int(block.name): path for block, path in zip(blocks, local_paths, strict=True)}
            yield lambda window: self._read_window(paths, window[0], window[1:])

    def _read_window(self, paths: dict[int, str], bands: slice, window: Region) -> np.ndarray:
        values = np.empty(get_region_shape((bands, *window)), self.dtype)
        tile_ranges = [
            range(window[axis].start // tile_size, -(-window[axis].stop // tile_size))
            for axis, tile_size in zip(
                np.argsort(self.axis_order), self.tiling.tile_shape, strict=True
            )
        ]
        for index in map(self.tiling.get_block_index, itertools.product(*tile_ranges)):
            region = tuple(self.tiling.get_region(index)[axis] for axis in self.axis_order)
            # Mapped again for each window, so that pages already read do not stay resident.
            tile = np.load(paths[index], mmap_mode="r")
            values[:, *get_relative_overlap(window, region)] = tile[
                bands, *get_relative_overlap(region, window)
            ]
        return values


def _download_if_remote(block: Location, directory: str) -> str:
    if block.is_local:
        return block.path
    block.download_to(path := f"{directory}/{block.name}")
    return path
