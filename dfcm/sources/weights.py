"""Validation of `sample_weight`, and its alignment with a source's blocks."""

from dataclasses import replace
from typing import Any

import numpy as np

from dfcm.dataflow.blocks import create_dependent_task, extract_task_graph
from dfcm.dataflow.map_reduce import Graph
from dfcm.errors import InputError, format_names
from dfcm.sources.regions import iter_regions
from dfcm.sources.source import BlockLayout, RowSource


def validate_weights(weights: Any) -> np.ndarray:
    """`weights` as a flat float64 array. Raises `InputError` unless all are finite and ≥ 0."""
    flat = np.asarray(weights, np.float64).reshape(-1)
    if len(flat) and not 0 <= flat.min() <= flat.max() < np.inf:
        invalid = flat[~((flat >= 0) & (flat < np.inf))][0]
        raise InputError(f"sample_weight must be finite and ≥ 0, but holds {invalid}.")
    return flat


def convert_weights(weights: Any, source: RowSource) -> Any:
    """`weights` as a numpy array, or as a dask array with known chunk sizes."""
    if source.input_names:
        raise InputError('combine="samples" takes no sample_weight. Use mask= to leave pixels out.')
    if hasattr(weights, "dims"):
        weights = _align_data_array(weights, source)
    if hasattr(weights, "to_dask_array"):
        return _convert_dask_series(weights)
    if hasattr(weights, "chunks"):
        import dask.array

        weights = dask.array.asarray(weights)
        return weights.copy().compute_chunk_sizes() if np.isnan(weights.shape).any() else weights
    try:
        weights = np.asarray(weights, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must be numbers: {error}.") from None
    return np.broadcast_to(weights, source.shape) if weights.ndim == 0 else weights


def _align_data_array(weights: Any, source: RowSource) -> Any:
    """A DataArray's values, selected by the source's coordinates and broadcast to its shape."""
    sizes = dict(zip(source.dims, source.shape, strict=True))
    if source.coords is None or not sizes.keys() & set(weights.dims):
        return weights.data
    if extra_dims := set(weights.dims) - set(sizes):
        raise InputError(
            f"sample_weight has the dimension {format_names(extra_dims)}, but the rows have only "
            f"{format_names(sizes)}. Give one weight for each row."
        )
    for dim, index in source.coords.indexes.items():
        if dim in weights.indexes and dim in sizes and not index.equals(weights.indexes[dim]):
            try:
                weights = weights.sel({dim: index})
            except ValueError, LookupError:
                raise InputError(
                    f"sample_weight lacks some of the data's coordinates along {dim!r}. Put it on "
                    "the data's grid, as with reindex_like or interp_like."
                ) from None
    if missing_dims := {dim: size for dim, size in sizes.items() if dim not in weights.dims}:
        weights = weights.drop_vars(missing_dims, errors="ignore")
        weights = (weights if source.in_memory else weights.chunk()).expand_dims(missing_dims)
    return weights.transpose(*source.dims).data


def _convert_dask_series(series: Any) -> Any:
    """dask may repartition a series in each query, so `to_delayed` fixes its partitions first."""
    import dask.array

    chunks = [dask.delayed(np.asarray)(partition, np.float64) for partition in series.to_delayed()]
    pairs = zip(chunks, dask.compute(*map(dask.delayed(len), chunks)), strict=True)
    return dask.array.concatenate([dask.array.from_delayed(c, (n,), float) for c, n in pairs])


def plan_weighted_layout(source: RowSource, weights: Any) -> BlockLayout:
    """The source's layout with `weights`, which come from `convert_weights` or are None."""
    blocks, chunks = layout = source.plan_layout()
    if weights is None:
        return layout
    if weights.shape != source.shape:
        raise InputError(
            f"sample_weight has shape {weights.shape}, but the rows have shape {source.shape}. "
            "Give one weight for each row."
        )
    if isinstance(weights, np.ndarray):
        graph, nodes = (
            Graph(),
            [validate_weights(weights[region]) for region in iter_regions(chunks)],
        )
    else:
        graph, keys = extract_task_graph(weights.rechunk(chunks, method="tasks"))
        nodes = [create_dependent_task(key, validate_weights) for key in keys]
    return BlockLayout(replace(blocks, weights=nodes, graph=blocks.graph | graph), chunks)
