"""Diagnostics of a fit: cluster profiles, data checks, stability and drift."""

from dfcm.diagnostics.cluster_profile import (
    ClusterProfile,
    ClusterProfiler,
    build_cluster_table,
    build_exemplar_table,
    compute_profile,
)

__all__ = [
    "ClusterProfile",
    "ClusterProfiler",
    "build_cluster_table",
    "build_exemplar_table",
    "compute_profile",
]
