"""The statistics pass: row counts, moments, and samples drawn from every block."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from dfcm.array_types import Array, SparseRows, decode_rows, encode_rows, take_rows
from dfcm.dataflow import memory
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.engine import candidate_lists
from dfcm.engine.sampling import MergeableSample, SampleChunk, draw_importance_samples
from dfcm.engine.scaling import create_base_transform
from dfcm.kernels.affine_transform import FLOAT64, get_float_dtype
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.moments import Moments, compute_moments
from dfcm.model.parameters import FitParameters

SAMPLE_ROWS = 1 << 16
SAMPLE_BYTES = 1 << 27
LARGE_SAMPLE_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class InputStatistics:
    moments: Moments
    counts: Array  # (3,): all rows, the usable rows, and the usable rows with positive weight
    sample: MergeableSample
    large_sample: MergeableSample  # drawn independently; empty unless the input is much larger

    def __add__(self, other: Self) -> InputStatistics:
        return InputStatistics(
            *(getattr(self, f.name) + getattr(other, f.name) for f in fields(self))
        )

    @property
    def is_complete(self) -> bool:
        """Whether the sample is the whole input."""
        return bool(len(self.sample) == self.counts[2])

    def merge_chunks(self) -> Self:
        samples = self.sample.merge_chunks(), self.large_sample.merge_chunks()
        return replace(self, sample=samples[0], large_sample=samples[1])

    def to_arrays(self) -> dict[str, Array]:
        """Encode all but the large sample, which adds nothing to the input's identity."""
        rows, weights, row_indices, _ = self.sample.merged
        moments = self.moments
        # The keys are part of the checkpoint format, and their order decides its digest.
        return {
            "gaps": moments.missing_counts,
            "mass": moments.mass,
            "mean": moments.mean,
            "scatter": moments.scatter,
            "low": moments.low,
            "high": moments.high,
            "counts": self.counts,
            **encode_rows("rows", rows),
            "weights": weights,
            "places": row_indices,
        }

    def large_sample_to_arrays(self) -> dict[str, Array]:
        rows, weights, *_ = self.large_sample.merged
        return encode_rows("large-rows", rows) | {"large-weights": weights}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self:
        moments = Moments(
            missing_counts=arrays["gaps"],
            mass=arrays["mass"],
            mean=arrays["mean"],
            scatter=arrays["scatter"],
            low=arrays["low"],
            high=arrays["high"],
        )
        rows = decode_rows("rows", arrays)
        drawn = MergeableSample.from_rows(rows, arrays["weights"], arrays["places"])
        weights = arrays.get("large-weights", np.empty(0))
        rows = decode_rows("large-rows", arrays) if len(weights) else rows[:0]
        large = MergeableSample.from_rows(rows, weights, np.empty((len(weights), 0)))
        return cls(moments, arrays["counts"], drawn, large)


def choose_sample_size(k: int, blocks: Blocks) -> int:
    row_bytes = blocks.get_row_bytes(
        FLOAT64 if blocks.nonzeros_per_row else get_float_dtype(blocks.dtype)
    )

    def get_max_rows(multiple: int) -> int:
        return memory.cap_to_budget(memory.SAMPLE_FRACTION, multiple * SAMPLE_BYTES) // row_bytes

    size, n_rows = max(min(max(SAMPLE_ROWS, 128 * k), get_max_rows(1)), 4 * k), blocks.n_rows or 0
    # Where arithmetic outweighs reading, correcting a sample of most rows costs more than it saves.
    is_costly = k * blocks.n_features >= 4096
    return n_rows if is_costly and size < n_rows <= min(2 * size, get_max_rows(2)) else size


def choose_large_sample_size(k: int, blocks: Blocks) -> int:
    """Return an eighth of the rows, falling to a twentieth once that is ample for k; or 0."""
    if (
        candidate_lists.is_suitable_shape(k, blocks.n_features)
        and blocks.n_rows
        and not blocks.nonzeros_per_row
    ):
        return _choose_wide_sample_size(k, blocks, blocks.n_rows)
    size = memory.cap_to_budget(memory.SAMPLE_FRACTION, LARGE_SAMPLE_BYTES) // (
        blocks.get_row_bytes() + 9
    )
    if (n_rows := blocks.n_rows) is not None:
        size = min(size, n_rows // 8, max(n_rows // 20, max(16, k) * SAMPLE_ROWS))
    return size if size >= 2 * choose_sample_size(k, blocks) else 0


def _choose_wide_sample_size(k: int, blocks: Blocks, n_rows: int) -> int:
    """Candidate lists make a larger sample affordable. It replaces a cache that is too small."""
    is_resident = blocks.is_resident(n_rows, candidate_lists.PEAK_BYTES_PER_ROW)
    nbytes = memory.cap_to_budget(memory.SAMPLE_FRACTION, 6 * LARGE_SAMPLE_BYTES)
    row_bytes = blocks.get_row_bytes() + 9 + candidate_lists.PEAK_BYTES_PER_ROW
    size = min(nbytes // row_bytes, n_rows // (8 if is_resident else 2), 2048 * k)
    return size if size >= 2 * choose_sample_size(k, blocks) else 0


class _SampleQuota(NamedTuple):
    """How many rows to draw from each batch."""

    rate: float
    min_rows: int
    max_rows: float
    max_total_rows: int  # over all batches

    def get_row_count(self, n_rows: int) -> int:
        return math.ceil(min(max(self.rate * n_rows, self.min_rows), self.max_rows))


def run_statistics_pass(
    blocks: Blocks, k: int, parameters: FitParameters
) -> InputStatistics | None:
    """Run the statistics pass, with samples sized for k clusters. Return None for no rows."""
    if (
        blocks.nonzeros_per_row
    ):  # raise for options that sparse rows do not support, before any read
        transform = create_base_transform(d := blocks.n_features, parameters)
        state = np.ones((1, d + parameters.variant.count_extra_columns(d)))
        clusters = Clusters(parameters.variant, transform, 2.0, state)
        clusters.run_on_tiles(SparseRows((1, d)), lambda *_: None)
    large_size = choose_large_sample_size(k, blocks) if parameters.solver == "auto" else 0
    function = create_statistics_function(
        parameters, blocks.n_rows, len(blocks.nodes), choose_sample_size(k, blocks), large_size
    )
    statistics = replace(blocks, sum_on_driver=True).reduce("statistics", function)
    return statistics and statistics.merge_chunks()


def create_statistics_function(
    parameters: FitParameters, n_rows: int | None, n_blocks: int, size: int, large_size: int
) -> Callable[[RowBatch], InputStatistics]:
    """The function of one batch, for samples of about `size` and `large_size` rows in all."""
    n_blocks = max(n_blocks, 1)
    if n_rows is None:
        quota = _SampleQuota(0, math.ceil(size / n_blocks), math.inf, 2 * size)
        large_quota = _SampleQuota(1 / 16, 0, large_size / n_blocks, large_size + large_size // 4)
    else:
        n_rows = max(n_rows, 1)
        quota = _SampleQuota(size / n_rows, math.ceil(min(size / n_blocks, 16)), math.inf, 2 * size)
        large_quota = _SampleQuota(large_size / n_rows, 0, math.inf, large_size + large_size // 4)
    parameters = replace(parameters, init="auto")  # do not send initial centers to the workers
    return functools.partial(_compute_batch_statistics, parameters, quota, large_quota)


def _compute_batch_statistics(
    parameters: FitParameters, quota: _SampleQuota, large_quota: _SampleQuota, batch: RowBatch
) -> InputStatistics:
    rows, weights = batch.rows, batch.weights
    transform = create_base_transform(rows.shape[1], parameters)
    if parameters.scales_features:  # the moments must be those of the raw rows
        transform = replace(transform, cosine=False)
    moments, squares = compute_moments(rows, weights, transform, parameters.scales_features)
    usable = squares == squares
    has_weight = usable if weights is None else usable & (weights > 0)
    counts = np.array([len(rows), np.count_nonzero(usable), np.count_nonzero(has_weight)])

    rng = parameters.create_generator(0, batch.block_index, batch.start)
    quotas = [quota.get_row_count(len(rows)), large_quota.get_row_count(len(rows))]
    (indices, drawn_weights), (large_indices, large_weights) = draw_importance_samples(
        weights, squares, quotas, rng
    )
    random_bits = rng.integers(1 << 32, size=len(indices) + len(large_indices), dtype=np.uint32)
    levels = np.bitwise_count(random_bits & ~(random_bits + 1))  # count the trailing one bits
    row_indices = np.column_stack([np.full(len(indices), batch.block_index), batch.start + indices])
    drawn = take_rows(rows, indices).astype(get_float_dtype(rows.dtype), copy=False)
    small = SampleChunk(drawn, drawn_weights, row_indices, levels[: len(indices)])
    untracked = np.empty((len(large_indices), 0))
    large = SampleChunk(
        take_rows(rows, large_indices), large_weights, untracked, levels[len(indices) :]
    )
    large_sample = MergeableSample([large], large_quota.max_total_rows)
    return InputStatistics(
        moments, counts, MergeableSample([small], quota.max_total_rows), large_sample
    )
