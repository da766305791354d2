"""`ImageCollection`: independent images of any shapes, whose pixels are the rows of one input."""

import copy
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dfcm.dataflow import map_reduce, progress, thread_executor
from dfcm.dataflow.blocks import Blocks
from dfcm.errors import format_names
from dfcm.sources.file_listing import InputOrigin
from dfcm.sources.grid.grid_source import GridSource
from dfcm.sources.grid.layers import GridTile
from dfcm.sources.grid.median import compute_median
from dfcm.sources.schema import FeatureSelection
from dfcm.sources.source import BlockLayout, RowSource
from dfcm.storage.location import compute_digest

log = logging.getLogger("dfcm")

type ImageFunction = Callable[[int, GridSource], Any]  # takes an image's index and the image


@dataclass(frozen=True, repr=False)
class _ImageBlock:
    """One tile of a large image, or all tiles of a small one, which share one read."""

    tiles: Sequence[GridTile]
    dtype: np.dtype

    def __iter__(self) -> Iterator[np.ndarray]:
        stack = self.tiles[0].stack
        stack = stack.load_values() if len(self.tiles) > 1 else stack
        for tile in self.tiles:
            yield from (rows.astype(self.dtype, copy=False) for rows in replace(tile, stack=stack))


class ImageCollection(RowSource):
    """The input of `combine="samples"`. `input_names` are unique, and valid as file names."""

    def __init__(
        self, selection: FeatureSelection, target: Any, images: dict[str, GridSource]
    ) -> None:
        self.input_names, self.raw_images = list(images), list(images.values())
        self.input_scale, self.halo = selection.signature.row_filters.input_scale, 0
        dtypes = {np.dtype(np.float32)} if self.input_scale else set()
        dtype = np.result_type(*dtypes, *{image.dtype for image in self.raw_images})
        self._row_counts = [math.prod(image.shape) for image in self.raw_images]
        super().__init__(selection, target, (sum(self._row_counts),), dtype)
        self.is_masked = self.raw_images[0].is_masked
        self.groups: Sequence[int] = ()  # under group_by, each image's model; −1 if it has none
        self._medians: list[float] = []  # computed on first use, and shared with copies

    @property
    def images(self) -> list[GridSource]:
        """The scaled and preprocessed images. With `input_scale`, the first use takes a pass."""
        images = self.raw_images
        if self.input_scale:
            if not self._medians:
                pairs = sum_over_images("medians", _compute_indexed_median, images)
                self._medians += [median for _, median in sorted(pairs)]
            images = list(map(GridSource.with_divisor, images, self._medians))
        if self.groups:  # an image without a model reads as missing values
            pairs = zip(images, self.groups, strict=True)
            images = [image.with_divisor(np.nan) if group < 0 else image for image, group in pairs]
        return [i.with_preprocessing(self.preprocessing).with_halo(self.halo) for i in images]

    def with_groups(self, keys: Sequence[str], unfitted: Sequence[str]) -> Self:
        """This input for a grouped model, which has a model for each of `keys`."""
        source, indices = copy.copy(self), {key: index for index, key in enumerate(keys)}
        source.groups = [indices.get(name, -1) for name in self.input_names]
        if unseen := sorted(set(self.input_names) - {*keys, *unfitted}):
            log.warning("There is no model, so label -1, for the images %s.", format_names(unseen))
        return source

    @property
    def block_inputs(self) -> np.ndarray:
        """The index of each block's image."""
        block_ends = np.cumsum(self.plan_layout().chunks[0])
        return np.searchsorted(np.cumsum(self._row_counts), block_ends)

    @property
    def unit_groups(self) -> None:
        return None

    @property
    def origin(self) -> InputOrigin:
        """The patterns, and the sidecars and masks of the images."""
        assert self.schema.origin and self.files
        origins = filter(None, (image.origin for image in self.raw_images))
        others = {f: None for o in origins for f in o.locations if f.path not in self.files}
        return InputOrigin([*self.schema.origin.locations, *others])

    def with_halo(self, halo: int) -> Self:
        source = copy.copy(self)
        source.halo = halo
        return source

    def require_neighbors(self, option: str) -> None:
        """Every image has two or more dimensions."""

    def require_unchanged(self) -> None:
        super().require_unchanged()
        for image in self.raw_images:
            image.require_unchanged()

    def get_job_identity(self) -> dict[str, Any] | None:
        identity, parts = (
            super().get_job_identity(),
            [i.get_job_identity() for i in self.raw_images],
        )
        if identity is None or None in parts:  # a mask is an array
            return None
        return identity | {"images": compute_digest(parts)}

    def compute_input_digests(self) -> list[str]:
        return [digest for image in self.raw_images for digest in image.compute_input_digests()]

    def count_rows(self) -> None:
        """The images' headers give the row count."""

    def plan_layout(self, row_bytes: int = 0, streaming: bool = True) -> BlockLayout:
        nodes, sizes, task_bytes = list[_ImageBlock](), list[int](), 0
        for image in self.images:
            blocks = image.plan_layout(row_bytes).blocks
            if image.is_loadable:
                nodes.append(_ImageBlock(list(blocks.nodes), self.dtype))
                sizes.append(math.prod(image.shape))
            else:
                nodes += [_ImageBlock([tile], self.dtype) for tile in blocks.nodes]
                sizes += blocks.sizes or ()
            task_bytes = max(task_bytes, blocks.task_bytes + _estimate_load_bytes(image))
        width, probe = blocks.n_features, self.access_probe
        blocks = Blocks(nodes, sizes, width, self.dtype, task_bytes=task_bytes, probe=probe)
        return BlockLayout(blocks, (tuple(sizes),))


def _estimate_load_bytes(image: GridSource) -> int:
    """The stored values, and their decoded copy."""
    return 2 * math.prod(image.shape) * image.row_bytes if image.is_loadable else 0


def _compute_indexed_median(index: int, image: GridSource) -> list[tuple[int, float]]:
    return [(index, compute_median(image))]


def _call_in_task(function: ImageFunction, index: int, image: GridSource) -> Any:
    with thread_executor.limit_threads(1), progress.use_listener(progress.ignore_event):
        return function(index, image)


def sum_over_images(
    label: str, function: ImageFunction, images: Sequence[GridSource], row_bytes: int = 0
) -> Any:
    """Sum `function` over `images`. `row_bytes` is the size of a row's results.

    Each loadable image is one task. The others follow one by one, with `function` on the driver,
    so that its passes run in parallel.
    """
    total, arguments = None, [pair for pair in enumerate(images) if pair[1].is_loadable]
    if arguments:
        largest = max((image for _, image in arguments), key=_estimate_load_bytes)
        blocks = largest.plan_layout(row_bytes).blocks.check_resources(
            _estimate_load_bytes(largest)
        )
        total = blocks.map_reduce(label, functools.partial(_call_in_task, function), arguments)
    for index, image in enumerate(images):
        if not image.is_loadable:
            total = map_reduce.sum_terms(total, function(index, image))
    return total
