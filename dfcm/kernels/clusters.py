"""`Clusters`, which computes a block's sums and per-row results, and the types it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from scipy.sparse import issparse
from scipy.spatial.distance import pdist

from dfcm.array_types import Array
from dfcm.errors import InputError
from dfcm.kernels import stages
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.cpu import loops
from dfcm.kernels.cpu.compilation import get_kernel
from dfcm.kernels.cpu.dispatch import DtypeOverflowError, rescale_weights, run_in_narrowest_dtype
from dfcm.kernels.cpu.narrow_layout import NarrowLayout
from dfcm.kernels.cpu.sparse_layout import SparseLayout, validate_sparse_rows
from dfcm.kernels.cpu.tile import KernelModel, TileBuffers, allocate_buffers
from dfcm.kernels.cpu.wide_layout import WIDE_FEATURES, WideLayout


class VariantProtocol(Protocol):
    """The hooks that are reached through `Clusters.variant`. `variants.FCM` documents them."""

    name: ClassVar[str]
    output_names: ClassVar[tuple[str, ...]]
    distances_per_cluster: ClassVar[int]
    has_noise_cluster: ClassVar[bool]
    has_custom_distance: ClassVar[bool]
    has_covariances: ClassVar[bool]
    is_nonsmooth: ClassVar[bool]

    def compute_distances(self, *args: Any, **kwargs: Any) -> None: ...
    def compute_memberships(self, *args: Any, **kwargs: Any) -> None: ...
    def accumulate_sums(self, *args: Any, **kwargs: Any) -> None: ...
    def count_extra_columns(self, d: int) -> int: ...
    def create_seeding_views(self, points: Array, weights: Array) -> list[Array]: ...
    def create_initial_partitions(self, points: Array, weights: Array, k: int) -> list[Array]: ...
    def get_fitted_attributes(self, state: Array, transform: AffineTransform) -> dict[str, Any]: ...
    def get_kernel_parameters(self) -> tuple[float, ...]: ...
    def count_sum_columns(self, d: int, partial: bool) -> int: ...
    def embed_clusters(self, state: Array, d: int) -> Array: ...
    def build_cluster_table(self, state: Array, d: int) -> Array: ...
    def update_state(self, sums: Array, state: Array, transform: AffineTransform) -> Array: ...
    def recenter_sums(self, sums: Array, old_centers: Array, new_centers: Array) -> Array: ...
    def compute_upper_bound(
        self, sums: Array, state: Array, transform: AffineTransform
    ) -> float: ...
    def compute_objective(self, cost: float, weight: float, clusters: Clusters) -> float: ...


@dataclass(frozen=True, eq=False)
class Sums:
    """The contribution of one or more blocks to an update. All values are float64."""

    values: Array  # (k, columns): numerators, denominators, then variant-specific sums
    objective: float
    surrogate: float  # what solvers minimize: the objective, without rescaling partial distances
    row_count: float  # the number of rows that were not skipped
    max_change: float = 0.0  # the largest absolute membership change, if `previous` was passed
    change_squares: float = 0.0

    def __add__(self, other: Self) -> Sums:
        return Sums(
            self.values + other.values,
            self.objective + other.objective,
            self.surrogate + other.surrogate,
            self.row_count + other.row_count,
            max(self.max_change, other.max_change),
            self.change_squares + other.change_squares,
        )

    def to_cluster_major(self) -> Self:
        """With C-contiguous `values`. Sums of sparse rows are feature-major until reduced."""
        if self.values.flags.c_contiguous:
            return self
        return replace(self, values=np.ascontiguousarray(self.values))


class RowEvaluation(NamedTuple):
    """Per-row results: one column per row, NaN for a skipped row. Distances are squared."""

    points: Array  # (d, n): the rows in the working space
    distances: Array  # (k, n)
    memberships: Array  # (k, n) for each of the variant's `output_names`, memberships first
    ranking: Array  # (3, n): the nearest cluster's index, its distance, the second distance


@dataclass(frozen=True, eq=False)
class Clusters:
    """A variant's state, (k, d + extra columns), in the working space of `transform`."""

    variant: VariantProtocol
    transform: AffineTransform
    m: float
    state: Array

    @property
    def k(self) -> int:
        return len(self.state)

    @property
    def d(self) -> int:
        return len(self.transform.origin)

    @property
    def centers(self) -> Array:
        return self.state[:, : self.d]

    @cached_property
    def _models(self) -> dict[tuple[type, np.dtype], KernelModel]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Clusters, (self.variant, self.transform, self.m, self.state)  # omits the cache

    def with_state(self, state: Array) -> Clusters:
        return Clusters(self.variant, self.transform, self.m, state)

    def apply_update(self, sums: Sums) -> Clusters:
        return self.with_state(self.variant.update_state(sums.values, self.state, self.transform))

    def compute_min_separation(self) -> float:
        """The smallest distance between two clusters' embeddings; inf if k is 1."""
        return float(pdist(self.variant.embed_clusters(self.state, self.d)).min(initial=np.inf))

    def split_rows(self, n: int) -> list[slice]:
        """Slices of `n` rows, each short enough that its `RowEvaluation` fits in the cache."""
        step = max((1 << 18) // (self.k + self.d) // 256, 4) * 256
        return [slice(start, start + step) for start in range(0, n, step)]

    def compute_sums(
        self, rows: Any, weights: Array | None = None, previous: Self | None = None
    ) -> Sums:
        """The block's sums; with `previous`, also the membership change since those clusters."""
        k, column_count = self.k, self.variant.count_sum_columns(self.d, self.transform.partial)
        weights, weight_scale = rescale_weights(weights)

        def compute(rows: Any, layout: NarrowLayout, tile: TileBuffers, model: KernelModel) -> Sums:
            loop = get_kernel(loops.build_sum_loop, layout.dtype, *self.get_stages(layout))
            values, totals = layout.allocate_sums(k, column_count), np.zeros(4)
            layout.run_loop(loop, rows, weights, k, tile, model, values, totals)
            sums = self.create_sums(layout.read_sums(values, k, column_count), totals, weight_scale)
            if previous is None:
                return sums
            loop = get_kernel(loops.build_change_loop, layout.dtype, *self.get_stages(layout)[:3])
            old_table, changes = previous.get_kernel_model(layout).cluster_table, np.zeros(2)
            (old_u,) = allocate_buffers(
                layout.dtype, layout.get_tile_rows(k), len(tile.memberships)
            )
            layout.run_loop(loop, rows, weights, k, tile, model, old_table, old_u, changes)
            return replace(sums, max_change=float(changes[0]), change_squares=float(changes[1]))

        return self.run_on_tiles(rows, compute)

    def create_sums(self, values: Array, totals: Array, weight_scale: float) -> Sums:
        """Convert a loop's outputs, for weights that were divided by `weight_scale`."""
        cost, surrogate, weight, row_count = totals.tolist()
        objective = self.variant.compute_objective(cost * weight_scale, weight * weight_scale, self)
        values = values * np.float64(weight_scale) if weight_scale != 1 else values
        return Sums(values, objective, surrogate * weight_scale, row_count)

    def evaluate_rows(self, rows: Any, *fields: str) -> RowEvaluation:
        """Compute the `RowEvaluation` fields named in `fields`. The others have length 0."""
        k, d = self.k, self.d
        full_lengths = (
            2 * d if self.transform.partial else d,
            k,
            k * len(self.variant.output_names),
            3,
        )
        lengths = dict(zip(RowEvaluation._fields, full_lengths, strict=True))
        counts = [n if name in fields else 0 for name, n in lengths.items()]

        def compute(
            rows: Any, layout: NarrowLayout, tile: TileBuffers, model: KernelModel
        ) -> RowEvaluation:
            loop = get_kernel(loops.build_row_loop, layout.dtype, *self.get_stages(layout)[:3])
            outputs = tuple(np.empty((count, rows.shape[0]), layout.dtype) for count in counts)
            layout.run_loop(loop, rows, None, k, tile, model, outputs)
            points, *others = outputs
            if len(points) > d:
                points = np.where(points[d:] == 1, points[:d], np.nan)
            return RowEvaluation(points, *others)

        return self.run_on_tiles(rows, compute, needs_points="points" in fields)

    def compute_labels(self, ranking: Array) -> Array:
        """Each row's cluster index; −1 for noise and for a skipped row."""
        labels = np.fmax(ranking[0], -1).astype(np.int32)
        return np.where(labels < self.k, labels, -1) if self.variant.has_noise_cluster else labels

    def run_on_tiles[Result](
        self,
        rows: Any,
        compute: Callable[[Any, NarrowLayout, TileBuffers, KernelModel], Result],
        needs_points: bool = False,
    ) -> Result:
        """Call `compute(rows, layout, tile, model)` with the layout and dtype that suit `rows`."""
        variant, transform, k, layout_class = self.variant, self.transform, self.k, NarrowLayout
        is_plain = (
            variant.compute_distances is stages.compute_distances
            and variant.accumulate_sums is stages.accumulate_sums
        )
        if issparse(rows):
            if needs_points:
                raise ValueError("Sparse rows have no dense points.")
            if not is_plain:
                option = "metric" if variant.name == "manhattan" else "variant"
                raise InputError(
                    f"{option}={variant.name!r} cannot be used with sparse rows. Use another "
                    f"{option}, or reduce the rows to a few dense features first."
                )
            layout_class, rows = SparseLayout, validate_sparse_rows(rows, transform)
        elif self.d >= WIDE_FEATURES and is_plain:
            needs_narrow = needs_points or transform.partial or transform.standardize_rows
            layout_class = NarrowLayout if needs_narrow else WideLayout
        if rows.shape[1] != self.d:  # the kernels do not check bounds
            raise InputError(f"The rows have {rows.shape[1]} features, and the centers {self.d}.")
        column_count = variant.count_sum_columns(self.d, transform.partial)
        height = k * max(len(variant.output_names), variant.distances_per_cluster)

        def compute_in_dtype(dtype: np.dtype) -> Result:
            layout = layout_class(transform, dtype)
            model = self.get_kernel_model(layout)
            return compute(rows, layout, layout.allocate_tile(rows, k, column_count, height), model)

        return run_in_narrowest_dtype(rows, transform, compute_in_dtype)

    def get_stages(self, layout: NarrowLayout) -> tuple[loops.Stage, ...]:
        """The stages that load a tile, compute distances and memberships, and accumulate sums."""
        variant = self.variant
        provider = variant if type(layout) is NarrowLayout else layout
        return (
            layout.load_tile,
            provider.compute_distances,
            variant.compute_memberships,
            provider.accumulate_sums,
        )

    def get_kernel_model(self, layout: NarrowLayout) -> KernelModel:
        key, variant, k = (type(layout), layout.dtype), self.variant, self.k
        if key not in self._models:
            cluster_table = variant.build_cluster_table(self.state, self.d)
            # A row equidistant from the centers has uᵐ ≈ k⁻ᵐ, which must not underflow.
            if layout.dtype.itemsize == 4 and (
                self.m * math.log10(k + 1) > 15
                or max(cluster_table.max(), -cluster_table.min()) > 1e15
            ):
                raise DtypeOverflowError
            parameters = np.array([self.m, *variant.get_kernel_parameters()], np.float64)
            packed = layout.pack_cluster_table(cluster_table)
            self._models[key] = KernelModel(packed, parameters, k, k + variant.has_noise_cluster)
        return self._models[key]
