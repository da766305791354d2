"""The graph of overlapping subclusters, and its partition by eigenvectors or by known labels."""

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.linalg import eigh
from scipy.spatial.distance import pdist, squareform

from dfcm.array_types import Array

_BACKGROUND_FRACTION = 1e-4  # of the mean degree
_KNOWN_ROW_WEIGHT = 10  # in mean degrees


def compute_affinity(overlap: Array, centers: Array) -> Array:
    """The symmetric edge weights, with a mean degree of about 1 and no self-loops.

    A few stray rows can link subclusters across a gap, so an edge decays with its length relative
    to the local spacing. Weak background edges attach isolated subclusters to their neighbors.
    """
    squares = squareform(pdist(centers, "sqeuclidean"))
    squares = squares / (squares.max() or 1) + 1e-30
    np.fill_diagonal(squares, np.inf)
    spacings = np.sqrt(np.sort(squares, axis=1)[:, : min(2, len(centers) - 1)][:, -1])
    affinity = (overlap + overlap.T) * np.exp(-2 * squares / np.outer(spacings, spacings))
    background = (squares.min(axis=1, keepdims=True) / squares) ** 2
    background /= background.sum(axis=1, keepdims=True)
    affinity /= affinity.sum(axis=1).mean() or 1
    return affinity + _BACKGROUND_FRACTION * (background + background.T)


def partition_graph(affinity: Array, k: int) -> Array:
    """Label each node by Ward's linkage of its spectral embedding (Ng, Jordan and Weiss, 2001)."""
    scales, node_count = affinity.sum(axis=1) ** -0.5, len(affinity)
    normalized = affinity * np.outer(scales, scales)
    embedding = eigh(normalized, subset_by_index=[node_count - k, node_count - 1])[1]
    embedding /= np.linalg.norm(embedding, axis=1, keepdims=True)
    return cut_tree(linkage(pdist(embedding), "ward"), k)[:, 0]


def propagate_labels(affinity: Array, class_counts: Array) -> Array:
    """Label each node by harmonic interpolation (Zhu, Ghahramani and Lafferty, 2003).

    `class_counts` is (nodes, k): each node's known rows. A cluster that has none starts at the node
    from which a random walk takes longest to reach a labeled one.
    """
    degrees, sources = affinity.sum(axis=1), _KNOWN_ROW_WEIGHT * class_counts

    def solve_laplacian(right_side: Array) -> Array:
        return np.linalg.solve(np.diag(degrees + sources.sum(axis=1)) - affinity, right_side)

    for j in np.flatnonzero(~class_counts.any(axis=0)):
        sources[solve_laplacian(degrees).argmax(), j] = _KNOWN_ROW_WEIGHT
    return solve_laplacian(sources).argmax(axis=1)


def compute_conductances(affinity: Array, labels: Array, k: int) -> Array:
    """The fraction of each cluster's edge weight that leaves it; 1 for an empty cluster."""
    leaving = np.bincount(labels, (affinity * (labels[:, None] != labels)).sum(axis=1), k)
    volumes = np.bincount(labels, affinity.sum(axis=1), k)
    return np.divide(leaving, volumes, out=np.ones(k), where=volumes > 0)
