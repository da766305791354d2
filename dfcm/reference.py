"""Textbook fuzzy c-means in numpy, in memory. It shares no code with the rest of the package."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Result(NamedTuple):
    """The result of `fcm`.

    Attributes
    ----------
    centers : ndarray of shape (k, d)
    memberships : ndarray of shape (n, k)
        Evaluated at `centers`. Each row sums to 1.
    objective : float
        Σ w uᵐ ‖x − c‖² at `centers`.
    n_iter : int
        The number of center updates.
    """

    centers: np.ndarray
    memberships: np.ndarray
    objective: float
    n_iter: int


def memberships(distances: np.ndarray, m: float) -> np.ndarray:
    """Compute (n, k) memberships from squared distances. A row on a center gets 1 there."""
    if m == 1:
        return np.eye(distances.shape[1])[distances.argmin(axis=1)]
    nearest = distances.min(axis=1, keepdims=True)
    ratios = np.divide(nearest, distances, out=np.ones_like(distances), where=distances > nearest)
    scores = ratios ** (1 / (m - 1))
    return scores / scores.sum(axis=1, keepdims=True)


def fcm(
    X: ArrayLike,
    n_clusters: int,
    m: float = 2.0,
    *,
    init: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    stop: str = "objective",
    tol: float = 1e-6,
    max_iter: int = 300,
    random_state: int | None = None,
) -> Result:
    """Fit fuzzy c-means by alternating the membership and center updates, in float64.

    Parameters
    ----------
    X : array-like of shape (n, d)
        The rows. No argument is validated.
    n_clusters : int
        The number of clusters, k. Ignored if `init` is given.
    m : float, default=2.0
        The fuzzifier, ≥ 1. At 1 this is k-means.
    init : array-like of shape (k, d), default=None
        The initial centers. None starts from random memberships.
    sample_weight : array-like of shape (n,), default=None
        The row weights. None gives each row weight 1.
    stop : {"objective", "membership"}, default="objective"
        Compare `tol` with the objective's relative change, or the largest membership change.
    tol : float, default=1e-6
        The convergence tolerance. 0 runs all `max_iter` updates.
    max_iter : int, default=300
        The maximum number of center updates.
    random_state : int, default=None
        The seed of the random memberships.

    Returns
    -------
    Result
        The `centers`, `memberships`, `objective` and `n_iter`.
    """
    x = np.asarray(X, np.float64)
    w = np.ones((len(x), 1)) if sample_weight is None else np.asarray(sample_weight)[:, None]

    def update_centers(u: np.ndarray) -> np.ndarray:
        return (w * u**m).T @ x / (w * u**m).sum(axis=0)[:, None]

    def evaluate(centers: np.ndarray, n_iter: int) -> Result:
        distances = np.column_stack([((x - center) ** 2).sum(axis=1) for center in centers])
        u = memberships(distances, m)
        return Result(centers, u, float((w * u**m * distances).sum()), n_iter)

    if init is None:
        u = np.random.default_rng(random_state).random((len(x), n_clusters))
        init = update_centers(u / u.sum(axis=1, keepdims=True))
    current = evaluate(np.asarray(init, np.float64), 0)
    while current.n_iter < max_iter:
        previous, current = (
            current,
            evaluate(update_centers(current.memberships), current.n_iter + 1),
        )
        if stop == "membership":
            converged = np.abs(current.memberships - previous.memberships).max() < tol
        else:
            converged = abs(previous.objective - current.objective) <= tol * current.objective
        if converged and tol > 0:
            break
    return current
