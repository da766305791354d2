"""The result of a fit, as immutable data. `dfcm.jobs` applies it to inputs."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.diagnostics.baseline import Baseline
from dfcm.errors import InputError
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.model.parameters import FitParameters
from dfcm.model.preprocessing import Preprocessing
from dfcm.sources.schema import FeatureSignature, Note
from dfcm.variants import registry
from dfcm.variants.spatial import Neighborhood


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel:
    """What `FuzzyCMeans.model_` holds, and what a model file stores."""

    parameters: FitParameters
    signature: FeatureSignature  # finds the same features in other inputs
    preprocessing: Preprocessing
    weight_column: str | None
    scale: str | None  # the scaling that was applied, where the parameter is "auto"
    m: float
    m_reason: str
    objective: float
    objective_history: list[float]
    n_iter: int
    n_passes: int
    converged: bool
    n_rows: int
    n_rows_skipped: int
    missing_values: dict[str, int]  # counts by feature, largest first
    cluster_centers: Array  # (k, d), in the input's units
    cluster_extras: Array  # the variant's further state columns, in the working space
    transform: AffineTransform
    notes: list[Note]  # what was chosen on the user's behalf
    findings: list[str]  # reasons to doubt the clusters
    unpinned: list[int]  # clusters whose centers can move with almost no change in the objective
    approximate: bool  # fitted to a sample only
    has_coincident_centers: bool
    masses: Array | None  # each center's total row weight; None in format version 1
    baseline: Baseline | None  # None in format version 1
    moved: list[float] | None  # each center's distance from the starting model's
    stability: list[float] | None = None
    fitted_inputs: list[str] = field(default_factory=list)  # digests of the counted input files
    cluster_names: tuple[str, ...] = ()  # empty, or one for each cluster

    @property
    def k(self) -> int:
        return len(self.cluster_centers)

    @property
    def n_features(self) -> int:
        return self.cluster_centers.shape[1]

    @property
    def features(self) -> list[str] | None:
        return self.signature.features

    @property
    def stored_parameters(self) -> dict[str, Any]:
        """`parameters` as JSON values."""
        init, variant = self.parameters.init, self.parameters.requested_variant
        return self.parameters.to_dict() | {
            "init": init if isinstance(init, str) else init.tolist(),
            "variant": variant if isinstance(variant, str) else registry.to_stored(variant),
        }

    @cached_property
    def clusters(self) -> Clusters:
        centers = self.transform.to_working(
            self.preprocessing.transform_centers(self.cluster_centers)
        )
        state = np.hstack([centers, self.cluster_extras])
        return Clusters(self.parameters.variant, self.transform, self.m, state)

    @cached_property
    def display_clusters(self) -> Clusters:
        return create_display_clusters(self.clusters, self.preprocessing)

    def get_baseline(self) -> Baseline:
        if self.baseline is None:
            raise InputError(
                "This model was saved in format version 1, with nothing to compare new rows to. "
                "Fit it again from its own centers, with init=model (--init MODEL)."
            )
        return self.baseline

    def compute_digest(self) -> str:
        """The model's identity in its outputs' commit markers. The hashed text must not change."""
        clusters, transform, step = self.clusters, self.transform, self.preprocessing.neighborhood
        parts = [
            repr(clusters.state.tolist()),
            repr(clusters.m),
            repr(clusters.variant),  # its class name and parameter names are public
            repr((transform.origin.tolist(), transform.factor.tolist(), transform.mode)),
        ]
        if self.preprocessing != Preprocessing():
            step_text = None
            if isinstance(step, Neighborhood):
                values = f"window={step.window!r}, alpha={step.alpha!r}, factors={step.factors!r}"
                step_text = f"Neighbourhood({values})"
            logged = self.preprocessing.log_features
            parts.append(f"Preparation(logged={logged!r}, neighbourhood={step_text})")
        return hashlib.sha256(f"[{', '.join(parts)}]".encode()).hexdigest()[:16]


def parse_cluster_names(names: Iterable[str] | None, k: int) -> tuple[str, ...]:
    """Validate the names of `k` clusters. None gives ()."""
    if names is None:
        return ()
    parsed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | set) else []
    is_text = all(isinstance(name, str) and name.strip() for name in parsed)
    if not (is_text and len(parsed) == len(set(parsed)) == k):
        raise InputError(
            f"The cluster names (--cluster-names) must be a list of {k} distinct, nonempty "
            f"strings, in the order of the labels; got {names!r:.200}."
        )
    return tuple(map(str, parsed))


def create_display_clusters(clusters: Clusters, preprocessing: Preprocessing) -> Clusters:
    """The clusters in the coordinates of a sketch: without the spatial variant's extra column."""
    step = preprocessing.neighborhood
    return step.drop_auxiliary_feature(clusters) if isinstance(step, Neighborhood) else clusters
