"""Spatial fuzzy c-means (Chen and Zhang, 2004): a pixel's distance includes its neighbors' mean.

With x̄ the window's mean and z = (x + α x̄) / (1 + α), the distance |x − c|² + α |x̄ − c|² is
(1 + α) |z − c|² + α / (1 + α) |x − x̄|². So this is plain FCM on z, plus a constant for each row.
The constant's square root is appended as an auxiliary feature, divided by `_AUXILIARY_SCALE` so
that it affects only `compute_distances`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dfcm.array_types import Array
from dfcm.errors import require_number
from dfcm.kernels import stages
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import count_lanes, load, store
from dfcm.kernels.cpu.tile import TileSize
from dfcm.kernels.window_means import compute_window_means, get_window_radius
from dfcm.variants.base import FCM

_AUXILIARY_SCALE = 2.0**30


@stage
def compute_distances(
    points: Array, row_state: Array, cluster_table: Array, size: TileSize, distances: Array
) -> None:
    stages.compute_distances(points, row_state, cluster_table, size, distances)
    for i in range(0, size.width, count_lanes(points)):
        root = load(points, size.d - 1, i) * _AUXILIARY_SCALE
        for j in range(size.k):
            store(distances, j, i, load(distances, j, i) + root * root)


@dataclass(frozen=True)
class Spatial(FCM):
    """D = |x − c|² + alpha · |x̄ − c|², with x̄ the mean of the usable pixels in the window.

    Parameters
    ----------
    window : int, default 3
        The window's width in pixels. InputError is raised unless it is odd and at most 101.
    alpha : float, default 1.0
        The non-negative weight of the neighborhood term.
    """

    window: int = 3
    alpha: float = 1.0

    name = "spatial"
    compute_distances = staticmethod(compute_distances)
    has_auxiliary_feature = True
    incompatible_parameters = {  # noqa: RUF012
        ("missing", "partial"): "a window's mean is taken over whole pixels",
        ("metric", "cosine"): "its distance is a sum of Euclidean ones",
        ("scale", "row"): "a mean of standardised pixels is not standardised",
    }

    def __post_init__(self) -> None:
        get_window_radius("window", self.window)
        require_number("alpha", self.alpha, 0)


@dataclass(frozen=True)
class Neighborhood:
    """Converts pixels to the rows that `Spatial` clusters, and scales features by `factors`."""

    window: int
    alpha: float
    factors: tuple[float, ...]

    @property
    def halo(self) -> int:
        return self.window // 2

    @property
    def _scales(self) -> Array:
        return np.array(self.factors) * math.sqrt(1 + self.alpha)

    def __call__(self, values: Array, inner: tuple[slice, ...]) -> Array:
        """From (*grid, d) to (*inner, d + 1)."""
        dtype, alpha = np.result_type(values.dtype, np.float32), self.alpha
        planes = np.moveaxis(values, -1, 0).astype(dtype, order="C", copy=False)
        usable = ~np.isnan(planes).any(axis=0)
        rows = np.zeros((len(planes) + 1, *usable[inner].shape), dtype)
        means = compute_window_means(planes, usable, self.halo, inner)
        for plane, step, scale, row in zip(
            planes, means, self._scales.tolist(), rows, strict=False
        ):
            np.multiply(plane[inner], scale, out=row)
            step *= scale
            step -= row
            step *= alpha / (1 + alpha)
            row += step
            rows[-1] += np.square(step, out=step)
        roots = np.sqrt(np.fmax(rows[-1], 0, out=rows[-1]), out=rows[-1])
        roots *= 1 / (math.sqrt(alpha) * _AUXILIARY_SCALE) if alpha else 0
        return np.moveaxis(rows, 0, -1)

    def transform_centers(self, centers: Array) -> Array:
        return np.column_stack([centers * self._scales, np.zeros(len(centers))])

    def inverse_transform_centers(self, centers: Array) -> Array:
        return centers[:, : len(self.factors)] / self._scales

    def drop_auxiliary_feature(self, clusters: Clusters) -> Clusters:
        """Plain FCM clusters of z, with a transform that maps back to input units."""
        transform, scales = clusters.transform, self._scales
        transform = replace(
            transform, origin=transform.origin[:-1] / scales, factor=transform.factor[:-1] * scales
        )
        return Clusters(FCM(), transform, clusters.m, clusters.state[:, :-1])
