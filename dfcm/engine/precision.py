"""Decides whether a fit of float64 data may compute in float32, which is twice as fast."""

import numpy as np

from dfcm.engine.sampling import Sample
from dfcm.kernels.affine_transform import FLOAT64
from dfcm.model.parameters import FitParameters
from dfcm.variants.base import FCM, create_hard_clusters

_MIN_CLUSTERS = 16  # with fewer, converting the rows costs about what it saves
_MIN_TOL = 1e-7
_MIN_RADIUS = 1e-3  # of a cluster, relative to the rows' distance from the origin


def tolerates_float32(sample: Sample, k: int, parameters: FitParameters) -> bool:
    """Whether rounding the working space's rows to float32 changes less than `tol` allows."""
    if (
        not isinstance(sample.points, np.ndarray)
        or sample.points.dtype != FLOAT64
        or sample.transform.needs_float64
        or not _MIN_CLUSTERS <= k <= len(sample) // 8
        or parameters.variant != FCM()
        or parameters.solver == "plain"
        or parameters.stop != "objective"
        or parameters.tol < _MIN_TOL
    ):
        return False
    # A cluster's radius exceeds the typical distance from a row to the nearest of 4 k others.
    indices = np.random.default_rng(0).permutation(len(sample))
    probe, centers = sample[indices[-min(256, 4 * k) :]], sample.take_centers(indices[: 4 * k])
    distances = probe.rank_clusters(create_hard_clusters(centers, sample.transform))[1]
    squared_lengths = np.nansum(probe.points**2, axis=1)
    return bool(np.median(distances) > _MIN_RADIUS**2 * squared_lengths.mean())
