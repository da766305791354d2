"""Runs and counts the passes over the input, and checkpoints each so that a rerun can skip it."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from dfcm.array_types import Array, decode_rows
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.engine import candidate_lists
from dfcm.engine.convergence import Evaluation, EvaluationRequest
from dfcm.engine.sampling import sum_batch
from dfcm.engine.statistics_pass import InputStatistics
from dfcm.errors import InputError
from dfcm.kernels.clusters import Clusters, Sums

Arrays = dict[str, Array]

# Relative to the largest value of a state: what another processor's float32 rounding may change.
_STATE_TOLERANCE = 1e-5


class PassCheckpoint(Protocol):
    @property
    def has_input_fingerprint(self) -> bool:
        """Whether the checkpoint has verified, without reading it, that the input is the same."""

    def load(self, name: str) -> Arrays | None: ...

    def save(self, name: str, arrays: Arrays) -> None: ...

    def discard_passes(self, prefix: str, first_number: int) -> None:
        """Delete the passes named `prefix`-N, for every N from `first_number` on."""

    def load_version_1_pass(self) -> Arrays | None:
        """Return the last pass of a version 1 checkpoint, whose solver took different steps."""


class PassRunner:
    """Runs passes. Solvers are deterministic, so replaying recorded passes restores their state."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = self._uncached_blocks = blocks
        self._list_bytes = 0.0  # per row
        self.checkpoint: PassCheckpoint | None = None
        self.n_passes, self.was_replayed = 0, False
        self.n_rows = blocks.n_rows
        self._may_cache, self._prefix = True, "pass"
        self._has_stored_sample = self._has_computed_pass = self._has_adopted_start = False

    @property
    def blocks(self) -> Blocks:
        """The blocks for a pass that is not replayed. The first access caches them if they fit."""
        if self._may_cache and self.n_rows is not None:
            self._blocks, self._may_cache = self._blocks.cache_if_fits(self.n_rows), False
        return self._blocks

    @property
    def client(self) -> Any:
        """The dask client that runs the passes, or None for local threads."""
        return self._blocks.client

    @property
    def is_weighted(self) -> bool:
        return self._blocks.weights is not None

    def disable_cache(self) -> PassRunner:
        """Read the blocks only in passes, and do not cache them. Return `self`."""
        self._may_cache, self._list_bytes = False, math.inf
        return self

    def reserve_candidate_lists(self) -> bool:
        """Reserve memory for one more solver's lists. False if the rows do not fit beside them."""
        list_bytes = self._list_bytes + candidate_lists.PEAK_BYTES_PER_ROW
        if fits := self._uncached_blocks.is_resident(self.n_rows or 0, list_bytes):
            self._list_bytes = list_bytes
        return fits

    def run_step(self, start: Clusters, compute: Callable[[], Evaluation]) -> Evaluation:
        """Run or replay the iterations from `start` that follow a pass."""
        if self.checkpoint is None:
            return compute()
        digest = _compute_digest({"start": np.append(start.state, start.m)})
        name = f"{self._prefix}-step-{digest.tobytes().hex()[:16]}"
        if recorded := _decode_evaluation(self.checkpoint.load(name) or {}, start, start.k):
            return recorded
        self.checkpoint.save(name, _encode_evaluation(*(result := compute())))
        return result

    def load_or_compute_statistics(
        self, compute: Callable[[Blocks], InputStatistics | None]
    ) -> InputStatistics | None:
        self.n_passes += 1
        stored = self.checkpoint and self.checkpoint.load("survey")
        statistics = _decode_statistics(stored, self._blocks.n_features) if stored else None
        self._has_stored_sample = statistics is not None
        statistics = statistics or compute(self.blocks)
        if statistics is not None:
            self.n_rows = int(statistics.counts[0])
        return statistics

    def record_statistics(self, statistics: InputStatistics, sums_version: int = 1) -> None:
        """Record `statistics` that proved usable, or check them against the recorded digest.

        Passes are replayed only under the variant's `sums_version` that recorded them.
        """
        if self.checkpoint is None:
            return
        arrays = statistics.to_arrays()
        digest = _compute_digest(arrays)
        # Statistics recomputed on another processor may round differently and change the transform.
        self._prefix = f"pass-{digest.tobytes().hex()[:8]}"
        if sums_version > 1:
            self._prefix += f"-v{sums_version}"
        if self._has_stored_sample:
            return
        stored = self.checkpoint.load("survey") or {}
        # Store the sample only if it is tiny relative to the input that would be read again.
        if (
            self.checkpoint.has_input_fingerprint
            and 200 * len(arrays["rows"]) <= statistics.counts[0]
        ):
            large_arrays = statistics.large_sample_to_arrays()
            self.checkpoint.save("survey", {"digest": digest} | arrays | large_arrays)
        elif "digest" not in stored or stored["digest"].shape != digest.shape:
            self.checkpoint.save("survey", {"digest": digest})
        elif not self.checkpoint.has_input_fingerprint and not np.array_equal(
            stored["digest"], digest
        ):
            raise InputError(
                "The checkpoint is from other data: the rows' values, weights or chunks differ. "
                "Delete the checkpoint, or name another. A lower memory limit can change chunks."
            )

    def load_version_1_evaluation(self, template: Clusters, k: int) -> Evaluation | None:
        """Return a version 1 checkpoint's last evaluation for k clusters like `template`."""
        arrays = self.checkpoint and self.checkpoint.load_version_1_pass()
        return _decode_evaluation(arrays, template, k) if arrays else None

    def run_pass(
        self,
        compute: Callable[[Blocks], Arrays],
        names: list[str],
        answers_request: Callable[[Arrays], bool] = lambda arrays: True,
    ) -> Arrays:
        """Run or replay one pass, which returns at least the float64 arrays with these `names`.

        If the recorded pass fails `answers_request`, the run has diverged from the recorded one, as
        under another `max_iter`. That pass and all later ones are then discarded.
        """
        self.n_passes += 1
        name = f"{self._prefix}-{self.n_passes:05}"
        self.was_replayed = False
        if self.checkpoint is None:
            return compute(self.blocks)
        arrays = self.checkpoint.load(name) or {}
        if all(key in arrays and arrays[key].dtype == np.float64 for key in names):
            if answers_request(arrays):
                self.was_replayed = True
                return arrays
            self.checkpoint.discard_passes(self._prefix, self.n_passes)
        self._has_computed_pass = True
        self.checkpoint.save(name, arrays := compute(self.blocks))
        return arrays

    def run_pass_at(
        self, requested: Sequence[Clusters], compute: Callable[[Blocks], Arrays], names: list[str]
    ) -> Arrays:
        """Run or replay one pass whose arrays are valid only at the `requested` clusters."""
        request = {f"request-{item.k}": np.append(item.state, item.m) for item in requested}

        def answers_request(arrays: Arrays) -> bool:
            return all(np.array_equal(arrays[key], value) for key, value in request.items())

        return self.run_pass(
            lambda blocks: compute(blocks) | request, [*names, *request], answers_request
        )

    def evaluate_requests(self, requests: list[EvaluationRequest]) -> list[Evaluation]:
        """Evaluate all `requests` in one pass."""

        def compute(blocks: Blocks) -> Arrays:
            tasks = [(r.clusters, r.previous, r.candidates is not None) for r in requests]
            results = blocks.reduce(
                f"pass {self.n_passes}", functools.partial(_evaluate_batch, tasks)
            )
            if results is None:
                raise InputError("The data has no rows.")
            arrays: Arrays = {}
            for request, result in zip(requests, results, strict=True):
                sums = request.candidates.keep_lists(result) if request.candidates else result
                arrays |= _encode_evaluation(request.clusters, sums)
            return arrays

        def answers_requests(arrays: Arrays) -> bool:
            return all(self._answers_request(arrays, request) for request in requests)

        names = [name for request in requests for name in _get_keys(request.clusters.k)]
        arrays = self.run_pass(compute, names, answers_requests)
        return [_restore_evaluation(arrays, clusters, clusters.k) for clusters, *_ in requests]

    def _answers_request(self, arrays: Arrays, request: EvaluationRequest) -> bool:
        """Whether the recorded pass evaluated the requested m and state.

        Another release may have chosen another start. Any start is valid, so the recorded one is
        adopted, with the steps that follow from it, for as long as m is the requested one.
        """
        requested = request.clusters
        recorded = _decode_evaluation(arrays, requested, requested.k)
        if recorded is None or recorded.clusters.m != requested.m:
            return False
        error = np.abs(recorded.clusters.state - requested.state).max()
        if error <= _STATE_TOLERANCE * np.abs(requested.state).max():
            return True
        self._has_adopted_start |= request.partial_result is None
        return self._has_adopted_start and not self._has_computed_pass


def _evaluate_batch(
    tasks: list[tuple[Clusters, Clusters | None, bool]], batch: RowBatch
) -> tuple[Any, ...]:
    return tuple(
        candidate_lists.search_batch(clusters, batch)
        if needs_lists
        else sum_batch(clusters, previous, batch)
        for clusters, previous, needs_lists in tasks
    )


def _get_keys(k: int) -> tuple[str, str, str]:
    return f"state-{k}", f"sums-{k}", f"totals-{k}"


def _encode_evaluation(clusters: Clusters, sums: Sums) -> Arrays:
    totals = [
        clusters.m,
        sums.objective,
        sums.surrogate,
        sums.row_count,
        sums.max_change,
        sums.change_squares,
    ]
    arrays = clusters.state, sums.to_cluster_major().values, np.array(totals)
    return dict(zip(_get_keys(clusters.k), arrays, strict=True))


def _restore_evaluation(arrays: Arrays, template: Clusters, k: int) -> Evaluation:
    """Another processor rounds differently, so the recorded state goes with the recorded sums."""
    state, values, totals = (arrays[key] for key in _get_keys(k))
    m, objective, surrogate, rows, change, change_squares = totals.tolist()
    sums = Sums(
        values, objective, surrogate, rows, max_change=change, change_squares=change_squares
    )
    return Evaluation(replace(template, m=m, state=state), sums)


def _decode_evaluation(arrays: Arrays, template: Clusters, k: int) -> Evaluation | None:
    """Return None unless `arrays` has the keys, shapes and dtype for k clusters of the variant."""
    d, variant = template.d, template.variant
    shapes = (
        (k, d + variant.count_extra_columns(d)),
        (k, variant.count_sum_columns(d, template.transform.partial)),
        (6,),
    )
    is_valid = all(
        key in arrays and (arrays[key].shape, arrays[key].dtype) == (shape, np.float64)
        for key, shape in zip(_get_keys(k), shapes, strict=True)
    )
    return _restore_evaluation(arrays, template, k) if is_valid else None


def _compute_digest(arrays: Arrays) -> Array:
    content = hashlib.sha256()
    for array in arrays.values():
        content.update(np.ascontiguousarray(array).reshape(-1).data)
    return np.frombuffer(content.digest(), np.uint8)


def _decode_statistics(stored: Arrays, feature_count: int) -> InputStatistics | None:
    """Return None unless `stored` has both samples, with valid shapes and the recorded digest."""
    try:
        row_count = len(stored["weights"])
        expected_shapes = [
            (decode_rows("rows", stored), (row_count, feature_count)),
            (stored["weights"], (row_count,)),
            (stored["places"], (row_count, 2)),
            (stored["counts"], (3,)),
            (decode_rows("large-rows", stored), (stored["large-weights"].size, feature_count)),
        ]
        if any(
            array.shape != shape or array.dtype.kind not in "biuf"
            for array, shape in expected_shapes
        ):
            return None
        statistics = InputStatistics.from_arrays(stored)
        is_intact = np.array_equal(_compute_digest(statistics.to_arrays()), stored["digest"])
    except KeyError, TypeError, ValueError:
        return None
    return statistics if is_intact and stored["large-weights"].dtype.kind == "f" else None
