"""Weighted samples of the rows: drawing, merging and evaluating them."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.sparse import issparse

from dfcm.array_types import Array, SparseRows, compute_sort_keys, stack_rows, to_dense
from dfcm.dataflow import progress, thread_executor
from dfcm.dataflow.blocks import Blocks, RowBatch, persist_on_workers
from dfcm.engine import cost_model
from dfcm.errors import InputError
from dfcm.kernels.affine_transform import AffineTransform, floor_power_of_two
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.kernels.cpu.compilation import get_kernel
from dfcm.kernels.cpu.wide_layout import WIDE_FEATURES
from dfcm.variants.base import create_hard_clusters

_MIN_CHUNK_ROWS = 1024  # smaller chunks are concatenated when samples are added
_THREAD_WORK, _CLUSTER_WORK = 1 << 23, 1 << 29  # the least work for a thread, and a cluster
_MAX_BLOCKS, _MIN_BLOCK_ROWS = 16, 2048


def _create_sampling_loop() -> Callable[..., int]:
    def find_hits(scores: Array, spacing: float, offsets: Array, hits: Array) -> int:
        """Stratified sampling: draw once per `spacing` of the cumulative scores, at `offsets`.

        Fill `hits` with the drawn rows and their multiplicities. Return the number of rows.
        """
        cumulative, previous_total, count, scale = 0.0, 0, 0, 1 / spacing
        for row in range(len(scores)):
            cumulative += scores[row] * scale
            stratum = min(max(int(cumulative), 0), len(offsets) - 1)
            total = stratum + (offsets[stratum] <= cumulative - stratum)
            hits[0, count], hits[1, count] = row, total - previous_total
            count, previous_total = count + (total > previous_total), total
        return count

    return find_hits


def draw_importance_samples(
    weights: Array | None, squared_distances: Array, counts: list[int], rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """For each count, yield about that many row indices, and their importance weights.

    Half of the draws are proportional to weight, and half to weight × `squared_distances` from the
    middle, so that a small far cluster is not missed. Rows whose distance is NaN are never drawn.
    """
    usable = squared_distances == squared_distances
    mass = usable if weights is None else weights * usable
    n_usable = np.count_nonzero(mass)
    if n_usable > min(counts):
        scores = np.fmax(squared_distances, 0, dtype=np.float64)
        scores += (scores.sum() if weights is None else (scores * mass).sum()) / mass.sum() or 1
        scores *= mass
    for count in counts:
        if n_usable <= count:
            indices = np.flatnonzero(mass)
            yield indices, mass[indices].astype(np.float64)
        elif not count:
            yield np.empty(0, np.intp), np.empty(0)
        else:
            spacing, offsets = float(scores.sum()) / count, rng.uniform(1e-9, 1 - 1e-6, count)
            hits = np.empty((2, count + 1), np.intp)
            loop = get_kernel(_create_sampling_loop, scores.dtype)
            indices, multiplicities = hits[:, : loop(scores, spacing, offsets, hits)]
            yield indices, mass[indices] * (multiplicities * spacing / scores[indices])


class SampleChunk(NamedTuple):
    rows: Array  # not transformed
    weights: Array
    indices: Array  # (n, 2) block index and row offset; (n, 0) if not tracked
    sampling_levels: Array  # how many halvings of the sample each row survives: geometric, p = 1/2

    def select_rows(self, mask: Array) -> SampleChunk:
        return SampleChunk(*(array[mask] for array in self))


def _concatenate_chunks(chunks: list[SampleChunk]) -> SampleChunk:
    return (
        chunks[0] if len(chunks) == 1 else SampleChunk(*map(stack_rows, zip(*chunks, strict=True)))
    )


@dataclass(frozen=True, eq=False)
class MergeableSample:
    """A sample that merges by `+`. Above `max_rows`, it drops half and doubles the weights."""

    chunks: list[SampleChunk]
    max_rows: int
    level: int = 0

    @classmethod
    def from_rows(cls, rows: Array, weights: Array, row_indices: Array) -> Self:
        return cls(
            [SampleChunk(rows, weights, row_indices, np.zeros(len(rows), np.uint8))], len(rows)
        )

    def __len__(self) -> int:
        return sum(len(chunk.rows) for chunk in self.chunks)

    def __add__(self, other: Self) -> MergeableSample:
        level = max(self.level, other.level)
        chunks = self._thin_to_level(level).chunks + other._thin_to_level(level).chunks
        total = MergeableSample(chunks, self.max_rows, level)
        while len(total) > self.max_rows:
            total = total._thin_to_level(total.level + 1)
        return total.merge_chunks() if len(total) < _MIN_CHUNK_ROWS * (len(chunks) // 8) else total

    def merge_chunks(self) -> Self:
        return replace(self, chunks=[_concatenate_chunks(self.chunks)])

    @property
    def merged(self) -> SampleChunk:
        return _concatenate_chunks(self.chunks)

    def _thin_to_level(self, level: int) -> Self:
        if level == self.level:
            return self
        chunks = [chunk.select_rows(chunk.sampling_levels >= level) for chunk in self.chunks]
        factor = 2.0 ** (level - self.level)
        chunks = [chunk._replace(weights=chunk.weights * factor) for chunk in chunks]
        return replace(self, chunks=chunks, level=level)


@dataclass(frozen=True, eq=False)
class WeightedRows:
    """Rows in memory whose sums estimate the whole input's."""

    points: Array  # (n, d), with NaN for a missing value
    weights: Array
    transform: AffineTransform  # maps `points` into the working space
    client: Any = None  # the dask client for evaluations of at least `_CLUSTER_WORK`

    def __len__(self) -> int:
        return len(self.points)

    def compute_sums(self, clusters: Clusters, previous: Clusters | None = None) -> Sums:
        """Return the sums at `clusters`, bit-identical on the driver and on the workers."""
        current = self._with_transform(clusters)
        previous = previous and self._with_transform(previous)
        cost_model.report_step()
        if self._choose_block_rows(clusters) >= len(self):
            return current.compute_sums(self.points, self.weights, previous).to_cluster_major()
        blocks = self.get_blocks(clusters, clusters.k)
        with progress.use_listener(progress.ignore_event):
            sums = blocks.reduce("", functools.partial(sum_batch, current, previous))
            return sums.to_cluster_major()

    def get_blocks(self, clusters: Clusters, cost_in_clusters: int) -> Blocks:
        """The blocks for `clusters`: on the workers, if an evaluation of that cost repays it."""
        block_rows = self._choose_block_rows(clusters)
        blocks = Blocks.from_array(self.points, self.weights, block_rows)
        work = cost_model.estimate_work(len(self), cost_in_clusters, clusters.state.shape[1])
        if self.client is None or work < _CLUSTER_WORK:
            return blocks
        if block_rows not in self._worker_blocks:
            nbytes = self.points.nbytes + self.weights.nbytes
            self._worker_blocks[block_rows] = persist_on_workers(blocks, nbytes, self.client)
        return self._worker_blocks[block_rows]

    @cached_property
    def _worker_blocks(self) -> dict[int, Blocks]:
        return {}

    def _choose_block_rows(self, clusters: Clusters) -> int:
        """Split into a power of two of blocks, which most thread counts divide evenly."""
        if (n := len(self.points)) < 2 * _MIN_BLOCK_ROWS:
            return n
        work = cost_model.estimate_work(n, clusters.k, clusters.state.shape[1])
        max_blocks = min(work / _THREAD_WORK, n / _MIN_BLOCK_ROWS, _MAX_BLOCKS)
        if issparse(self.points):  # each block's sums are as large as the centers
            max_blocks = min(max_blocks, self.points.size / (8 * clusters.d))
        return math.ceil(n / floor_power_of_two(max(max_blocks, 1)))

    def _with_transform(self, clusters: Clusters) -> Clusters:
        return (
            clusters
            if clusters.transform is self.transform
            else replace(clusters, transform=self.transform)
        )


@dataclass(frozen=True, eq=False)
class Sample(WeightedRows):
    """Rows on the driver that are already in the working space, so they can serve as centers."""

    def __getitem__(self, index: Array | slice) -> Self:
        return replace(self, points=self.points[index], weights=self.weights[index], client=None)

    @cached_property
    def squared_distances(self) -> Array:
        """Each row's squared distance from the mean."""
        mean = create_hard_clusters(np.zeros((1, self.points.shape[1])), self.transform)
        return self.rank_clusters(mean.apply_update(self.compute_sums(mean)))[1]

    @property
    def radius(self) -> float:
        return float(np.sqrt(np.average(self.squared_distances, weights=self.weights)))

    @cached_property
    def resolution(self) -> float:
        """The relative rounding error of the arithmetic on these rows."""
        return float(np.finfo(self.points.dtype).eps)

    def draw_subsample(self, count: int, rng: np.random.Generator) -> Self:
        if len(self) <= count:
            return self
        ((indices, weights),) = draw_importance_samples(
            self.weights, self.squared_distances, [count], rng
        )
        return replace(self, points=self.points[indices], weights=weights)

    def take_centers(self, indices: Array) -> Array:
        return np.nan_to_num(to_dense(self.points[indices]).astype(np.float64))

    def rank_clusters(self, clusters: Clusters) -> Array:
        """Return (3, n): each row's nearest cluster, and the two smallest squared distances."""
        return self.evaluate_field(clusters, "ranking")

    def evaluate_field(self, clusters: Clusters, field: str) -> Array:
        """Return one field of the rows' `RowEvaluation`, computed on threads if that pays."""
        clusters, block_rows = self._with_transform(clusters), self._choose_block_rows(clusters)

        def evaluate_block(rows: Array) -> Array:
            return getattr(clusters.evaluate_rows(rows, field), field)

        cost_model.report_step()
        if block_rows >= len(self):
            return evaluate_block(self.points)
        blocks = [self.points[i : i + block_rows] for i in range(0, len(self), block_rows)]
        return np.hstack(list(thread_executor.map_in_order(evaluate_block, blocks)))


def _transform_sparse_rows(rows: Any, transform: AffineTransform) -> SparseRows:
    """Map sparse rows into the working space. Its origin is 0, so they stay sparse."""
    # Workers import this module, and scikit-learn would cost each of them about 50 MB.
    from sklearn.preprocessing import normalize

    points = rows.with_values(rows.data * transform.factor[rows.indices])
    return normalize(points, copy=False) if transform.cosine and len(points) else points


def _transform_dense_rows(rows: Array, probe: Clusters) -> tuple[Any, Array]:
    """Return the rows in the working space, ordered as kernels read them, and the usable mask."""

    def transform_span(span: slice) -> tuple[Array, Array]:
        evaluated = probe.evaluate_rows(rows[span], "ranking", "points")
        return np.asarray(evaluated.points.T, order=order), evaluated.ranking[0] == 0

    order: Literal["C", "F"] = "C" if probe.d >= WIDE_FEATURES else "F"
    if order == "F" or len(spans := probe.split_rows(len(rows))) < 2:
        return transform_span(slice(None))
    points, usable = zip(*thread_executor.map_in_order(transform_span, spans), strict=True)
    return np.concatenate(points), np.concatenate(usable)


def create_sample(
    rows: Array, weights: Array, transform: AffineTransform
) -> tuple[Sample, Array | slice]:
    """Map raw rows into the working space. Return the usable ones, and their index in `rows`."""
    probe = create_hard_clusters(np.zeros((1, rows.shape[1])), transform)
    if issparse(rows):
        usable = probe.evaluate_rows(rows, "ranking").ranking[0] == 0
    else:
        points, usable = _transform_dense_rows(rows, probe)
    selection = slice(None) if usable.all() else usable
    points = (
        _transform_sparse_rows(rows[selection], transform) if issparse(rows) else points[selection]
    )
    return Sample(points, weights[selection], transform.create_for_points()), selection


def sum_batch(clusters: Clusters, previous: Clusters | None, batch: RowBatch) -> Sums:
    return clusters.compute_sums(batch.rows, batch.weights, previous)


def deduplicate_rows(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Return the distinct rows, ordered by their values alone, and their total weights."""
    order = np.argsort(keys := compute_sort_keys(rows), kind="stable")
    keys = keys[order]
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]])[: len(rows)]
    totals = np.bincount(np.cumsum(is_first) - 1, weights[order])
    del keys  # as large as the rows
    return rows[order[is_first]], totals


@dataclass(frozen=True, eq=False)
class _DistinctRows:
    """Up to `max_rows` distinct rows, which merge by `+`."""

    rows: Array
    weights: Array
    max_rows: int

    def __add__(self, other: Self) -> _DistinctRows:
        rows, weights = (
            stack_rows([self.rows, other.rows]),
            np.hstack([self.weights, other.weights]),
        )
        return _take_distinct_rows(rows, weights, self.max_rows)


def _take_distinct_rows(rows: Array, weights: Array, max_rows: int) -> _DistinctRows:
    rows, weights = deduplicate_rows(rows, weights)
    return _DistinctRows(rows[:max_rows], weights[:max_rows], max_rows)


def _find_distinct_in_batch(
    transform: AffineTransform, max_rows: int, batch: RowBatch
) -> _DistinctRows | None:
    weights = np.ones(len(batch.rows)) if batch.weights is None else batch.weights
    sample = create_sample(batch.rows, weights, transform)[0]
    sample = sample[sample.weights > 0]
    return _take_distinct_rows(sample.points, sample.weights, max_rows) if len(sample) else None


def find_distinct_rows(blocks: Blocks, transform: AffineTransform, max_rows: int) -> Sample:
    """Find up to `max_rows` distinct rows in one pass, for when the sample has fewer than k."""
    function = functools.partial(_find_distinct_in_batch, transform, max_rows)
    result = blocks.reduce("distinct rows", function)
    return Sample(result.rows, result.weights, transform.create_for_points())


def create_too_few_rows_error(distinct_count: int, k: int, n_rows: int) -> InputError:
    return InputError(
        f"n_clusters={k} needs at least {k} distinct rows, but the data has {distinct_count} "
        f"(n_samples={n_rows}). Lower n_clusters, or give more data."
    )


def draw_random_centers(sample: Sample, k: int, m: float, rng: np.random.Generator) -> Array:
    """Compute k centers from random memberships of few rows; many would all give the mean."""
    subsample = sample.draw_subsample(32 * k, rng)
    memberships = rng.random((k, len(subsample)))
    weights = (memberships / memberships.sum(axis=0)) ** m * subsample.weights
    if not subsample.transform.partial:
        return (weights / weights.sum(axis=1, keepdims=True)) @ subsample.points
    present_mass = weights @ (subsample.points == subsample.points)
    return weights @ np.nan_to_num(subsample.points) / np.where(present_mass > 0, present_mass, 1)
