"""Estimates about the whole input from a fitted model's sample, and its 2-d projection."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.validation import check_is_fitted

from dfcm.array_types import Array, to_dense
from dfcm.diagnostics.sketch import Sketch
from dfcm.errors import InputError
from dfcm.estimator import FuzzyCMeans
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.moments import compute_moments

_TAIL_FRACTION = 0.01  # the fraction of rows at each end of an axis that may be outliers
_COMPONENT_NAMES = ["component 1", "component 2"]


def require_single_model(model: FuzzyCMeans) -> None:
    check_is_fitted(model)
    if hasattr(model, "models_"):
        raise InputError("A plot shows one model, and this one is grouped. Give one of models_.")


def require_sketch(model: FuzzyCMeans) -> Sketch:
    require_single_model(model)
    if model.sketch_ is None:
        raise InputError(
            "This needs the sample that a fit keeps, and a loaded or unpickled model has none. "
            "Use the model that fit returned, or fit again with init=model."
        )
    return model.sketch_


def get_feature_names(model: FuzzyCMeans) -> list[str]:
    """Return display names. A bare number, such as a band's, gets the prefix "feature"."""
    names = model.model_.signature.get_feature_names()
    return [f"feature {name}" if name.isdecimal() else name for name in names]


def standardize_centers(model: FuzzyCMeans) -> Array:
    return compute_z_scores(model, model.model_.display_clusters.centers)


def compute_z_scores(
    model: FuzzyCMeans, rows: Array, features: Array | slice = slice(None)
) -> Array:
    """Return z-scores of working-space `rows`, by the sample's moments or else the centers'."""
    points, weights = model.model_.display_clusters.centers, np.ones(model.model_.k)
    if model.sketch_ is not None:
        points, weights = model.sketch_.sample.points, model.sketch_.sample.weights
    d, has_missing = points.shape[1], model.model_.transform.partial
    moments = compute_moments(
        points, weights, AffineTransform.create_identity(d, partial=has_missing), True
    )[0]
    deviation = np.sqrt(moments.scatter / np.where(moments.mass > 0, moments.mass, 1))
    divisors = np.where(deviation > 0, deviation, np.inf)
    return (to_dense(rows[:, features]) - moments.mean[features]) / divisors[features]


class Overlap(NamedTuple):
    first: int
    second: int
    fraction: float  # of the two clusters' rows, those that are ambiguous between them


@dataclass(frozen=True, eq=False)
class SampleEstimates:
    """The labels and memberships of the sample's rows, as arrays of shape (n,)."""

    k: int
    weights: Array  # normalized to sum to 1
    labels: Array  # −1 for noise
    max_memberships: Array
    second_labels: Array  # the cluster of the second-largest membership
    is_ambiguous: Array  # the second-largest membership is at least half of the largest

    @classmethod
    def from_model(cls, model: FuzzyCMeans) -> Self:
        sample = require_sketch(model).sample
        clusters = replace(model.model_.display_clusters, transform=sample.transform)
        description = clusters.evaluate_rows(sample.points, "memberships", "ranking")
        labels = clusters.compute_labels(description.ranking)
        memberships, rows = description.memberships[: clusters.k], np.arange(len(sample))
        largest = memberships.max(axis=0)
        memberships[labels, rows] = 0
        second_labels = memberships.argmax(axis=0)
        is_ambiguous = (labels >= 0) & (2 * memberships[second_labels, rows] >= largest)
        weights = sample.weights / sample.weights.sum()
        return cls(clusters.k, weights, labels, largest, second_labels, is_ambiguous)

    @property
    def cluster_fractions(self) -> Array:
        return self._sum_by_cluster(self.weights)

    @property
    def noise_fraction(self) -> float:
        return float(self.weights[self.labels < 0].sum())

    @property
    def ambiguous_fraction(self) -> float:
        return float(self.weights[self.is_ambiguous].sum())

    @property
    def mean_memberships(self) -> Array:
        """(k,): the mean over each cluster's assigned rows; NaN for an empty cluster."""
        sizes = self.cluster_fractions
        return self._sum_by_cluster(self.weights * self.max_memberships) / np.where(
            sizes > 0, sizes, np.nan
        )

    def find_overlaps(self, max_count: int) -> list[Overlap]:
        """Return the pairs of clusters with ambiguous rows, by descending fraction."""
        pair_labels = np.sort(
            [self.labels[self.is_ambiguous], self.second_labels[self.is_ambiguous]], axis=0
        )
        pairs, pair_of_row = np.unique(
            pair_labels[0] * self.k + pair_labels[1], return_inverse=True
        )
        (first, second), sizes = np.divmod(pairs, self.k), self.cluster_fractions
        ambiguous_weights = np.bincount(pair_of_row, self.weights[self.is_ambiguous])
        fractions = ambiguous_weights / (sizes[first] + sizes[second])
        order = np.argsort(-fractions, kind="stable")[:max_count]
        return [Overlap(int(first[i]), int(second[i]), float(fractions[i])) for i in order]

    def _sum_by_cluster(self, values: Array) -> Array:
        return np.bincount(self.labels + 1, values, self.k + 1)[1:]


class Projection(NamedTuple):
    rows: Array  # (n, 2)
    centers: Array  # (k, 2)
    axis_names: list[str]


def project_sample(model: FuzzyCMeans, estimates: SampleEstimates) -> Projection:
    """Project to 2-d: by PCA if d > 2, unchanged if d = 2, and against membership if d = 1."""
    clusters, points = model.model_.display_clusters, require_sketch(model).sample.points
    if clusters.transform.partial:  # impute missing values from the assigned center
        imputed = np.where(estimates.labels[:, None] >= 0, clusters.centers[estimates.labels], 0)
        points = np.where(np.isnan(points), imputed, points)
    if clusters.d > 2:
        unit, centers = clusters.transform.unit, clusters.centers
        if is_sparse := issparse(points):  # restrict the PCA to the span of the centers
            axes = np.linalg.qr(np.vstack([centers, np.eye(1, clusters.d)]).T)[0]
            points, centers = points @ axes, centers @ axes
        rows, centers, names = _project_by_pca(points, centers, estimates)
        return Projection(rows * unit, centers * unit, _COMPONENT_NAMES if is_sparse else names)
    points = to_dense(points)
    rows, centers = (
        clusters.transform.to_input(points),
        clusters.transform.to_input(clusters.centers),
    )
    names = get_feature_names(model)
    for feature in model.model_.preprocessing.log_indices:
        names[feature] = f"log(1 + {names[feature]})"
    if clusters.transform.normalizes_rows:
        names = [f"{name} (normalised)" for name in names]
    if clusters.d == 2:
        return Projection(rows, centers, names)
    return Projection(
        np.column_stack([rows, estimates.max_memberships]),
        np.column_stack([centers, np.ones(clusters.k)]),
        [*names, "largest membership"],
    )


def _project_by_pca(points: Array, centers: Array, estimates: SampleEstimates) -> Projection:
    is_noise = estimates.labels < 0  # distant noise would otherwise determine the components
    weights = estimates.weights if is_noise.all() else estimates.weights * ~is_noise
    mean = np.average(points, axis=0, weights=weights)
    weighted = (points - mean) * np.sqrt(weights)[:, None]
    total = float(np.vdot(weighted, weighted))
    if total == 0:
        return Projection(points[:, :2] - mean[:2], centers[:, :2] - mean[:2], _COMPONENT_NAMES)
    _, norms, axes = randomized_svd(weighted, 2, n_iter=4, random_state=0)
    names = [f"component {i + 1} ({norms[i] ** 2 / total:.0%} of the variance)" for i in (0, 1)]
    return Projection((points - mean) @ axes.T, (centers - mean) @ axes.T, names)


def find_visible_rows(projection: Projection, weights: Array) -> Array:
    """Return a mask of the rows to draw, without outliers that would dominate the axis limits."""
    bulk = np.quantile(
        projection.rows,
        [_TAIL_FRACTION, 1 - _TAIL_FRACTION],
        axis=0,
        weights=weights,
        method="inverted_cdf",
    )
    anchors = np.vstack([bulk, projection.centers])
    low, high = anchors.min(axis=0), anchors.max(axis=0)
    margin = np.where(high > low, high - low, np.inf)
    return ((projection.rows >= low - margin) & (projection.rows <= high + margin)).all(axis=1)


def select_separated_points(points: Array, order: Array, min_distance: Array) -> list[int]:
    """Return indices in `order`, skipping each point within `min_distance` of a selected one."""
    selected: list[int] = []
    for i in order.tolist():
        if not (np.abs(points[selected] - points[i]) <= min_distance).all(axis=1).any():
            selected.append(i)
    return selected
