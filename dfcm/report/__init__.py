"""The HTML report of a fitted model, and its plots. Nothing here reads the input data."""

from dfcm.report.page import render, save
from dfcm.report.plots import (
    plot_ambiguity,
    plot_centres,
    plot_convergence,
    plot_indices,
    plot_label_map,
    plot_overlap,
    plot_profiles,
    plot_projection,
    plot_sizes,
)

__all__ = [
    "plot_ambiguity",
    "plot_centres",
    "plot_convergence",
    "plot_indices",
    "plot_label_map",
    "plot_overlap",
    "plot_profiles",
    "plot_projection",
    "plot_sizes",
    "render",
    "save",
]
