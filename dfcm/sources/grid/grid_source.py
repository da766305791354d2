"""`GridSource`: an array's rows or a raster's pixels, read tile by tile."""

import copy
import functools
import math
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dfcm.dataflow import memory, thread_executor
from dfcm.dataflow.blocks import Blocks, create_dependent_task, extract_task_graph
from dfcm.dataflow.map_reduce import LazySequence
from dfcm.errors import InputError
from dfcm.sources.file_listing import InputOrigin
from dfcm.sources.grid.feature_selection import GridFeatureSelection
from dfcm.sources.grid.layers import (
    GridTile,
    Layer,
    LayerStack,
    TileProcessor,
    convert_chunk_to_block,
    is_loadable,
    merge_thin_chunks,
)
from dfcm.sources.grid.masks import RowGrid, align_mask, align_variable, check_mask
from dfcm.sources.grid.schema import GridSchema, GridVariable, MaskRule
from dfcm.sources.regions import (
    Chunks,
    Region,
    get_region_shape,
    get_regular_chunks,
    iter_regions,
    plan_thick_tiles,
    plan_tiles,
)
from dfcm.sources.schema import Note
from dfcm.sources.source import BlockLayout, RowSource
from dfcm.storage.location import Location, compute_digest
from dfcm.storage.temporary_files import get_or_build_directory

_COPY_FILE_NAME = "values"
_MAX_DECODES_PER_CHUNK = 2  # in one pass; beyond this, an uncompressed copy is faster
_RGB_NAMES, _SENTINEL_RGB_NAMES = ["red", "green", "blue"], ["b04", "b03", "b02"]


@dataclass(frozen=True, repr=False)
class RechunkedCopyArray:
    """A chunked array that is sliced from an uncompressed temporary copy in C order.

    The first read in a process writes the copy, decoding each chunk once. If its directory
    has too little space, slices are read from `array` itself.
    """

    array: Any
    chunk_shape: tuple[int, ...]
    key: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        location = get_or_build_directory(self.key, self._write_copy) / _COPY_FILE_NAME
        if not location.exists():
            return self.array[index]
        region = tuple(slice(*s.indices(n)[:2]) for s, n in zip(index, self.shape, strict=True))
        values = np.empty(get_region_shape(region), self.dtype)
        # With mmap, a tile could page in megabytes of the file for each time step.
        with open(location.path, "rb") as file:
            for offset, run in self._iter_runs(region, values):
                file.seek(offset)
                if file.readinto(run.data) < run.nbytes:
                    raise OSError(f"The temporary copy {location} was truncated")
        return values

    def _iter_runs(self, region: Region, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """(byte offset, view of `values`) for each run of `region` that is contiguous on disk."""
        partial_axes = [axis for axis, size in enumerate(self.shape) if values.shape[axis] < size]
        run_axis = max(partial_axes, default=0)
        outer_indices = [np.arange(span.start, span.stop) for span in region[:run_axis]]
        run_starts = [*np.ix_(*outer_indices), *(span.start for span in region[run_axis:])]
        offsets = np.ravel(np.ravel_multi_index(run_starts, self.shape)) * values.itemsize
        return zip(offsets.tolist(), values.reshape(len(offsets), -1), strict=True)

    def _write_copy(self, directory: Location) -> None:
        required_bytes = 1.2 * math.prod(self.shape) * self.dtype.itemsize
        if shutil.disk_usage(directory.path).free < required_bytes:
            return
        location = directory / _COPY_FILE_NAME
        location.write(b"", durable=False)

        def copy_chunk(region: Region) -> None:
            values = np.ascontiguousarray(self.array[region], self.dtype)
            with open(location.path, "r+b") as file:
                for offset, run in self._iter_runs(region, values):
                    file.seek(offset)
                    file.write(run.data)

        # A separate pool, because the threads of the pass are blocked until the copy is complete.
        with ThreadPoolExecutor(thread_executor.get_max_threads()) as pool:
            list(
                pool.map(
                    copy_chunk,
                    iter_regions(tuple(map(get_regular_chunks, self.shape, self.chunk_shape))),
                )
            )


def create_grid_source(selection: GridFeatureSelection, target: Any = None) -> GridSource:
    first = selection.selections[0].variable
    row_axes = [axis for axis in range(len(first.shape)) if axis != selection.axis]
    dims = tuple(first.dims[axis] for axis in row_axes) if first.dims else ("row",)
    if not first.dims and len(row_axes) > 1:
        dims = tuple(f"dim_{index}" for index in range(len(row_axes)))
    layers = []
    for _, variable, feature_indices in selection.selections:
        if variable.values.dtype.kind not in "biuf":
            raise InputError(
                f"This {selection.schema.format_name} holds {variable.values.dtype} values. "
                "Convert them to real numbers."
            )
        axes = list(range(len(first.shape)))  # this variable's axis for each axis of the first
        if first.dims and variable.dims:
            axes = [variable.dims.index(dim) for dim in first.dims]
        layer = Layer(
            variable.values,
            variable.decoding,
            tuple(axes[axis] for axis in row_axes),
            None if selection.axis is None else axes[selection.axis],
            feature_indices,
            variable.chunk_shape,
        )
        layers.append(layer)
    rows = RowGrid(dims, layers[0].shape, _extract_row_coords(first, dims))
    masks, notes = _load_masks(selection, rows)
    if first.mask:
        masks.append(align_variable(first.mask, MaskRule(), rows))
    selection = replace(selection, notes=[*selection.notes, *notes])
    source = GridSource(selection, target, LayerStack(layers, masks), dims, rows.coords)
    if len(dims) > 1 and not source.is_sized:
        source.count_rows()
    return source


def _load_masks(selection: GridFeatureSelection, rows: RowGrid) -> tuple[list[Layer], list[Note]]:
    """The mask layers, and notes on what they exclude. A scene has one, which names its bands."""
    masks, scene = selection.schema.masks, selection.schema.scene
    layers = [
        align_mask(mask, rows, selection.options.reference_grid is not None) for mask in masks
    ]
    texts = list(filter(None, map(check_mask, masks, layers)))
    if scene:
        if not any(mask.rule and mask.rule != MaskRule() for mask in masks):
            texts.append("It has no quality band, so clouds are not masked.")
        texts = [" ".join([scene.summarize_selection(selection.signature.features or ()), *texts])]
    return layers, [Note.from_text(text) for text in texts]


def _extract_row_coords(variable: GridVariable, dims: tuple[str, ...]) -> Any:
    if variable.dims is None:
        return None
    import xarray as xr

    variables = {} if variable.coords is None else variable.coords.variables
    coords = xr.Dataset(coords={n: c for n, c in variables.items() if set(c.dims) <= set(dims)})
    coords.encoding = {"grid_mapping": variable.grid_mapping}
    return coords


def _get_tile_region(edges: list[np.ndarray], index: int) -> Region:
    """`edges` are the tile boundaries along each axis, and `index` counts tiles in C order."""
    position = np.unravel_index(index, [len(boundaries) - 1 for boundaries in edges])
    return tuple(slice(int(e[i]), int(e[i + 1])) for e, i in zip(edges, position, strict=True))


def _create_tile(
    stack: LayerStack, postprocess: TileProcessor, edges: list[np.ndarray], index: int
) -> GridTile:
    return GridTile(stack, _get_tile_region(edges, index), postprocess)


def _count_tile_rows(edges: list[np.ndarray], index: int) -> int:
    return math.prod(get_region_shape(_get_tile_region(edges, index)))


def _add_overlap(values: Any, margin: int) -> Any:
    import dask.array.overlap

    depth = {axis: margin for axis, count in enumerate(values.numblocks) if count > 1}
    return dask.array.overlap.overlap(values, depth, "none") if margin and depth else values


class GridSource(RowSource):
    """A source whose rows have geometry: dimensions, coordinates, masks and a halo."""

    schema: GridSchema
    divisor: float | None = None

    def __init__(
        self,
        selection: GridFeatureSelection,
        target: Any,
        stack: LayerStack,
        dims: tuple[str, ...],
        coords: Any,
    ) -> None:
        super().__init__(selection, target, stack.layers[0].shape, stack.dtype)
        self.stack, self.dims, self.coords = stack, dims, coords
        self.is_masked, self.halo = bool(self.schema.masks), 0
        self._dask_array: Any = stack.to_dask() if stack.is_lazy else None
        # The options' repr omits `reference_grid` and `mask`. Masks are not in the temporary copy.
        content = self.files, self.options, self.options.reference_grid
        self._copy_key = compute_digest(content) if self.files else uuid.uuid4().hex
        self._variable_names = [selected.name for selected in selection.selections]

    @property
    def in_memory(self) -> bool:
        is_numpy = all(isinstance(layer.array, np.ndarray) for layer in self.stack.layers)
        return is_numpy and self._dask_array is None

    @property
    def origin(self) -> InputOrigin | None:
        schemas = [self.schema, *(mask.schema for mask in self.schema.masks)]
        origins = [schema.origin for schema in schemas if schema.origin]
        locations = [location for origin in origins for location in origin.locations]
        return InputOrigin(locations) if origins else None

    @property
    def unit_groups(self) -> list[str] | None:
        names = self.signature.variable or []
        if len(names) < 2:
            return None
        return [name if name in names else name.rpartition("[")[0] for name in self.features or ()]

    @property
    def rgb_indexes(self) -> list[int] | None:
        """The indices of the red, green and blue features, if their names identify them."""
        names = [name.lower() for name in self.features or ()]
        first = self.schema.variables[self._variable_names[0]]
        declared = [name.lower() for name in first.rgb_features]
        for candidates in (names, [name.rpartition("_")[2] for name in names]):
            for colors in (_RGB_NAMES, declared, _SENTINEL_RGB_NAMES):
                if colors and set(colors) <= set(candidates):
                    return [candidates.index(color) for color in colors]
        return None

    def with_halo(self, halo: int) -> Self:
        """This input, with tiles that also carry `halo` pixels on each side."""
        source = copy.copy(self)
        source.halo = halo
        return source

    def with_divisor(self, divisor: float) -> Self:
        """This input, with its values divided by `divisor` before they are preprocessed."""
        source = copy.copy(self)
        source.divisor, source.dtype = divisor, np.result_type(self.dtype, np.float32)
        return source

    @property
    def is_loadable(self) -> bool:
        return self._dask_array is None and is_loadable(self.shape, self.row_bytes)

    def load_if_small(self) -> Self:
        """This input in memory if it `is_loadable`, so that its passes decode it only once."""
        source = copy.copy(self)
        source.stack = self.stack.load_values() if self.is_loadable else self.stack
        return source

    def get_job_identity(self) -> dict[str, Any] | None:
        identity, masks = super().get_job_identity(), self.schema.masks
        if identity is None or not masks:
            return identity
        digests = sorted(
            compute_digest(mask.schema.inputs.files) for mask in masks if mask.schema.inputs
        )
        if len(digests) < len(masks):
            return None
        # Format version 2 has one digest, and read a quality band as a plain mask.
        rules = sorted(str(mask.rule) for mask in masks if mask.is_quality_band)
        return identity | {"mask": "; ".join([*digests, *rules])}

    def require_unchanged(self) -> None:
        super().require_unchanged()
        for mask in self.schema.masks:
            if mask.schema.inputs:
                mask.schema.inputs.require_unchanged()

    def count_rows(self) -> None:
        self._dask_array = self._dask_array.copy().compute_chunk_sizes()
        self.shape = self._dask_array.shape[:-1]

    def plan_layout(self, row_bytes: int = 0, streaming: bool = True) -> BlockLayout:
        row_bytes, is_sized = max(self.row_bytes, row_bytes), self.is_sized
        postprocess = TileProcessor(self.preprocessing, self.halo, self.shape, self.divisor)
        stack, chunks = self._plan_tiling(row_bytes, postprocess.margin)
        tile_count, graph = math.prod(map(len, chunks)), dict[Any, Any]()
        edges = [np.cumsum([0, *sizes]) for sizes in chunks]
        nodes: Any = LazySequence(
            tile_count, functools.partial(_create_tile, stack, postprocess, edges)
        )
        if self._dask_array is not None:
            array = self._dask_array.rechunk((*chunks, -1) if is_sized else {1: -1}, method="tasks")
            graph, keys = extract_task_graph(_add_overlap(array, postprocess.margin))
            nodes = []
            for index, key in enumerate(keys):
                region = _get_tile_region(edges, index) if is_sized else ()
                to_block = functools.partial(
                    convert_chunk_to_block, finish=postprocess, region=region
                )
                nodes.append(create_dependent_task(key, to_block))
        max_tile_rows = math.prod(map(max, chunks)) if is_sized else 0
        tile_bytes = max_tile_rows * memory.estimate_task_bytes_per_row(
            self._get_peak_row_bytes(row_bytes)
        )
        blocks = Blocks(
            nodes,
            LazySequence(tile_count, functools.partial(_count_tile_rows, edges))
            if is_sized
            else None,
            self.n_features + bool(self.preprocessing.neighborhood),
            self.dtype,
            graph,
            task_bytes=tile_bytes + self._chunk_bytes,
            local=self._dask_array is None and (self.in_memory or self.schema.is_local),
            in_memory=self.in_memory or self.schema.is_memory_mapped or stack is not self.stack,
            probe=self.access_probe,
            total_rows=math.prod(self.shape) if is_sized else None,
        )
        return BlockLayout(blocks, chunks)

    @property
    def _chunk_bytes(self) -> int:
        """The decoded size of the largest stored chunk, or 0 if there are none."""
        if self._dask_array is None:
            value_count = max(math.prod(layer.chunk_shape or [0]) for layer in self.stack.layers)
        else:
            value_count = math.prod(self._dask_array.chunksize) if self.is_sized else 0
        return value_count * self.dtype.itemsize

    def _get_peak_row_bytes(self, row_bytes: int) -> int:
        """With a halo, a tile is converted to floats and copied twice."""
        has_halo = self.halo or self.preprocessing.halo
        return 3 * max(row_bytes, 4 * self.n_features) if has_halo else row_bytes

    def _get_max_tile_rows(self, row_bytes: int) -> int:
        """A chunk is always decoded whole, so a tile may be as large as one."""
        max_rows = memory.get_max_task_rows(self._get_peak_row_bytes(row_bytes))
        return max(max_rows, self._chunk_bytes // row_bytes)

    def _plan_tiling(self, row_bytes: int, margin: int) -> tuple[LayerStack, Chunks]:
        """The stack to read, which may be backed by a temporary copy, and the tile sizes."""
        stack, is_dask = self.stack, self._dask_array is not None
        stored = self._dask_array.chunks[:-1] if is_dask else stack.layers[0].stored_chunks
        if not self.is_sized:
            return stack, stored
        max_rows = self._get_max_tile_rows(row_bytes)
        rows = min(memory.choose_block_rows(math.prod(self.shape), row_bytes), max_rows)
        slabs = plan_tiles(tuple((size,) for size in self.shape), rows, rows)
        if margin:
            slabs = plan_thick_tiles(self.shape, (1,) * len(self.shape), rows, 16 * margin)
        if is_dask:
            return stack, merge_thin_chunks(slabs, margin) if margin else plan_tiles(
                stored, rows, 2 * rows
            )
        if self.in_memory or not self._chunk_bytes:  # unchunked, so all slabs cost the same
            return stack, slabs
        chunk_shape = tuple(map(max, stored))
        # Only the input's row size counts: writing large results costs more than decoding again.
        max_input_rows = self._get_max_tile_rows(self.row_bytes)
        if math.prod(chunk_shape) > _MAX_DECODES_PER_CHUNK * max_input_rows:
            layers = list(map(self._wrap_in_scratch_copy, self._variable_names, stack.layers))
            return replace(stack, layers=layers), slabs
        if margin and math.prod(chunk_shape) <= max_rows:
            rows, thickness = min(2 * rows, max_rows), max(16 * margin, 2 * min(chunk_shape))
            return stack, plan_thick_tiles(self.shape, chunk_shape, rows, thickness)
        return stack, plan_tiles(stored, rows, max_rows)

    def _wrap_in_scratch_copy(self, variable_name: str, layer: Layer) -> Layer:
        if not layer.chunk_shape:
            return layer
        key = f"{self._copy_key}/{variable_name}"
        return replace(layer, array=RechunkedCopyArray(layer.array, layer.chunk_shape, key))
