"""The driver of a grouped fit: one `FitDriver` for each group, and passes that serve them all."""

import bisect
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.dataflow import memory, progress, thread_executor
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.dataflow.grouping import reduce_by_group, regroup_blocks, select_groups, view_group
from dfcm.dataflow.map_reduce import sum_terms
from dfcm.engine import cost_model, statistics_pass
from dfcm.engine.convergence import Evaluation, EvaluationRequest
from dfcm.engine.driver import FitDriver, Problem
from dfcm.engine.passes import Arrays, PassRunner
from dfcm.engine.sampling import MergeableSample
from dfcm.engine.statistics_pass import InputStatistics
from dfcm.errors import InputError
from dfcm.kernels.clusters import Clusters, Sums
from dfcm.model.parameters import FitParameters

log = logging.getLogger("dfcm")

_MIN_SAMPLE_ROWS_PER_CLUSTER = 32
_MIN_WORK_PER_THREAD = 2 * cost_model.CALL_OVERHEAD  # of one evaluation on a sample


def _choose_sample_sizes(sizes: Sequence[int], k: int, blocks: Blocks) -> list[tuple[int, int]]:
    """Each group's sample and large sample: a separate fit's, within one fit's memory for all."""
    row_bytes, total = blocks.get_row_bytes() + 25, sum(sizes)
    budget = memory.cap_to_budget(memory.SAMPLE_FRACTION, statistics_pass.SAMPLE_BYTES) // row_bytes
    limit = bisect.bisect(range(total), budget, key=lambda n: np.minimum(sizes, n).sum())
    limit = max(limit, _MIN_SAMPLE_ROWS_PER_CLUSTER * k)
    sample_bytes = 3 * row_bytes * int(np.minimum(sizes, limit).sum())
    memory.require_bytes(sample_bytes, "A sample of each group", "use fewer groups", False)
    chosen = []
    for count in sizes:
        alone = replace(blocks, sizes=[count], total_rows=count)
        size = min(statistics_pass.choose_sample_size(k, alone), limit)
        large_size = min(
            statistics_pass.choose_large_sample_size(k, alone), budget * count // total
        )
        chosen.append((size, large_size if large_size >= 2 * size else 0))
    return chosen


class _DrawnRows(NamedTuple):
    """What a drift baseline needs of the rows that a sample drew from one batch."""

    block_index: int
    sample_indices: Array  # (n, 2), as in `SampleChunk.indices`
    weights: Array | None  # `sample_weight`
    row_indices: Array | None  # within the whole input


def _compute_statistics(
    function: Callable[[RowBatch], InputStatistics], batch: RowBatch, row_indices: Array | None
) -> tuple[InputStatistics, list[_DrawnRows]]:
    statistics = function(batch)
    indices = statistics.sample.merged.indices
    offsets = indices[:, 1] - batch.start
    weights = None if batch.weights is None else batch.weights[offsets]
    row_indices = None if row_indices is None else row_indices[offsets]
    return statistics, [_DrawnRows(batch.block_index, indices, weights, row_indices)]


def _find_sample_rows(drawn: Sequence[_DrawnRows], sample_indices: Array) -> Array:
    """The index in the concatenation of `drawn` of each row that the merged sample has kept."""
    strides = np.array([1 << 40, 1])
    codes = np.concatenate([item.sample_indices for item in drawn]) @ strides
    return codes.searchsorted(sample_indices @ strides)


def _sum_batch(clusters: Clusters, previous: Clusters | None, batch: RowBatch, _: object) -> Sums:
    return clusters.compute_sums(batch.rows, batch.weights, previous)


def pool_statistics(by_group: Mapping[int, InputStatistics]) -> InputStatistics:
    """The counts and moments of all groups together, with empty samples."""
    first = next(iter(by_group.values())).sample.merged
    empty = MergeableSample([first.select_rows(np.zeros(len(first.rows), bool))], 0)
    moments, counts = sum_terms(*((item.moments, item.counts) for item in by_group.values()))
    return InputStatistics(moments, counts, empty, empty)


class GroupedDriver:
    """The rows of `blocks` end in an index into `sizes`, the groups' row counts.

    `run_sizes` are the row counts of the input's consecutive partitions, for drift baselines.
    """

    def __init__(
        self, blocks: Blocks, sizes: Sequence[int], run_sizes: Sequence[int], working_bytes: int
    ) -> None:
        self._run_edges, tracks_rows = np.cumsum([0, *run_sizes]), bool(run_sizes)
        regrouped = regroup_blocks(blocks, sum(sizes), len(sizes), tracks_rows)
        self.runner = PassRunner(regrouped.check_resources(working_bytes))
        self._sizes, self._is_weighted = sizes, blocks.weights is not None
        self._as_one_block = replace(blocks, weights=None, sizes=[sum(sizes)])
        # The cache also holds each row's weight and index, which `Blocks` does not count.
        self._cache_factor = 1 + 8 * (self._is_weighted + tracks_rows) / blocks.get_row_bytes()
        self.runner.n_rows = int(self._cache_factor * sum(sizes))
        self._block_indices: dict[int, list[int]] = {}
        self._drawn_rows: dict[int, list[_DrawnRows]] = {}
        self._evaluation_work = 0.0  # on a group's sample, on average
        self._cached_blocks: Blocks | None = None

    def run_statistics_pass(
        self, parameters: Sequence[FitParameters]
    ) -> dict[int, InputStatistics]:
        blocks, functions = replace(self.runner.blocks, sum_on_driver=True), {}
        sample_sizes = _choose_sample_sizes(self._sizes, parameters[0].n_clusters, blocks)
        for group, (size, large_size) in enumerate(sample_sizes):
            large_size = large_size if parameters[group].solver == "auto" else 0
            function = statistics_pass.create_statistics_function(
                parameters[group], self._sizes[group], len(blocks.nodes), size, large_size
            )
            functions[group] = functools.partial(_compute_statistics, function)
        self.runner.n_passes += 1
        results = reduce_by_group(blocks, "statistics", functions)
        for group, (_, drawn) in results.items():
            self._block_indices[group] = sorted({item.block_index for item in drawn})
            self._drawn_rows[group] = drawn
        mean_rows = float(np.minimum(self._sizes, [size for size, _ in sample_sizes]).mean())
        self._evaluation_work = cost_model.estimate_work(
            mean_rows, parameters[0].n_clusters, blocks.n_features
        )
        return {group: results.pop(group)[0].merge_chunks() for group in list(results)}

    def map_groups[Result](
        self, label: str, function: Callable[[int], Result], groups: Collection[int]
    ) -> dict[int, Result]:
        """Call `function` on each group, on as many threads as the kernels can keep busy.

        Only the kernels release the GIL. With few groups, they split each sample instead.
        """

        def call_quietly(group: int) -> Result:
            with progress.use_listener(progress.ignore_event):
                return function(group)

        useful_threads = 1 + int(self._evaluation_work / _MIN_WORK_PER_THREAD)
        thread_count = min(useful_threads, thread_executor.get_thread_count())
        tracked = progress.track_items(label, groups)
        if thread_count == 1 or len(groups) < thread_count:
            return {group: call_quietly(group) for group in tracked}
        with (
            thread_executor.limit_threads(thread_count),
            closing(thread_executor.map_in_order(call_quietly, list(groups))) as results,
        ):
            return dict(zip(tracked, results, strict=True))

    def start_groups(
        self, statistics: Mapping[int, InputStatistics], parameters: Sequence[FitParameters]
    ) -> tuple[dict[int, FitDriver], dict[int, str]]:
        """Each group's driver, or else the reason why it cannot be fitted."""
        blocks = self.runner.blocks

        def start_group(group: int) -> FitDriver | str:
            if not statistics[group].moments.mass.all():
                return "It has no usable rows of positive weight, or a feature without any value."
            own_blocks = view_group(blocks, group, self._block_indices[group], self._is_weighted)
            runner, own = PassRunner(own_blocks).disable_cache(), parameters[group]
            try:
                return FitDriver(runner, statistics[group], [own.n_clusters], own)
            except InputError as error:
                return str(error)

        results = self.map_groups("starting the groups", start_group, statistics).items()
        drivers = {group: result for group, result in results if isinstance(result, FitDriver)}
        return drivers, {group: result for group, result in results if isinstance(result, str)}

    def finish_groups(self, drivers: Mapping[int, FitDriver]) -> None:
        problems = {g: p for g, driver in drivers.items() for p in driver.problems.values()}
        on_samples = [group for group, problem in problems.items() if not problem.data.needs_passes]
        self.map_groups("solving", lambda g: drivers[g].finish_problem(problems[g]), on_samples)

        def update_group(evaluations: Mapping[int, Evaluation], group: int) -> None:
            problems[group].send_evaluation(evaluations[group])
            if not problems[group].request:
                drivers[group].restart_if_coincident(problems[group])

        while requests := {group: p.request for group, p in problems.items() if p.request}:
            update = functools.partial(update_group, self._run_pass(requests))
            self.map_groups("updating the groups", update, requests)

    def detach_problem(self, group: int, driver: FitDriver) -> tuple[Problem, list[int]]:
        """A finished group's problem, as that of an unweighted input of one block.

        Its drift baseline then needs no pass of its own to read the sample rows' weights. That
        input consists of the runs that the sample has rows of, whose indices are also returned.
        """
        (problem,), drawn = driver.problems.values(), self._drawn_rows.pop(group)
        rows, weights, sample_indices, _ = problem.data.statistics.sample.merged
        kept, edges = _find_sample_rows(drawn, sample_indices), self._run_edges
        if self._is_weighted:
            weights = weights / np.concatenate([item.weights for item in drawn])[kept]
        indices, runs = np.zeros((len(rows), 2), np.intp), np.empty(0, np.intp)
        if len(edges) > 1:
            row_indices = np.concatenate([item.row_indices for item in drawn])[kept]
            row_runs = edges.searchsorted(row_indices, "right") - 1
            runs, inverse = np.unique(row_runs, return_inverse=True)
            indices[:, 1] = np.cumsum([0, *np.diff(edges)[runs]])[inverse]
        sample = MergeableSample.from_rows(rows, weights, indices)
        statistics = replace(problem.data.statistics, sample=sample)
        problem.data = replace(problem.data, statistics=statistics)
        driver.runner = PassRunner(self._as_one_block).disable_cache()
        driver.runner.n_passes = self.runner.n_passes
        return problem, runs.tolist()

    def _run_pass(self, requests: Mapping[int, EvaluationRequest]) -> dict[int, Evaluation]:
        request = np.array([[g, r.clusters.m, *r.clusters.state.flat] for g, r in requests.items()])

        def sum_groups(blocks: Blocks) -> Arrays:
            functions = {g: functools.partial(_sum_batch, *r[:2]) for g, r in requests.items()}
            label = f"pass {self.runner.n_passes}"
            sums = reduce_by_group(self._select_blocks(blocks, [*requests]), label, functions)
            values, *totals = zip(*(vars(item).values() for item in sums.values()), strict=True)
            return {"request": request, "sums": np.array(values), "totals": np.transpose(totals)}

        arrays = self.runner.run_pass(
            sum_groups,
            ["request", "sums", "totals"],
            lambda a: np.array_equal(a["request"], request),
        )
        origin = ", taken from the checkpoint" if self.runner.was_replayed else ""
        log.info("Pass %d: %d group(s)%s", self.runner.n_passes, len(requests), origin)
        sums = map(Sums, arrays["sums"], *arrays["totals"].T.tolist())
        return {
            group: Evaluation(requests[group].clusters, own_sums)
            for group, own_sums in zip(requests, sums, strict=True)
        }

    def _select_blocks(self, blocks: Blocks, groups: list[int]) -> Blocks:
        """Skip the blocks of finished groups, and cache the other groups' rows once they fit."""
        if not blocks.in_memory and self._cached_blocks is None:
            indices = {index for group in groups for index in self._block_indices[group]}
            row_count = int(self._cache_factor * sum(self._sizes[group] for group in groups))
            blocks = select_groups(blocks, groups, indices).cache_if_fits(row_count)
            self._cached_blocks = blocks if blocks.in_memory else None
        return self._cached_blocks or blocks
