"""Scorers for scikit-learn's model selection."""

import math
from typing import Any

from sklearn.pipeline import Pipeline

from dfcm.estimator import FuzzyCMeans


def fuzzy_silhouette_scorer(estimator: FuzzyCMeans | Pipeline, X: Any, y: Any = None) -> float:
    """The fuzzy silhouette of `X`, for `scoring=` in `GridSearchCV` and `cross_val_score`.

    `FuzzyCMeans.score` is the negated objective, which always favours a larger `m` or
    `n_clusters`. The silhouette does not.

    Parameters
    ----------
    estimator : FuzzyCMeans, or a Pipeline that ends in one
        A fitted model.
    X : any input that the model's `predict` accepts
    y : ignored

    Returns
    -------
    float
        From -1 to 1; higher is better. It is -1 if the model has coincident centers or only one.
    """
    while isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        estimator = estimator[-1]
    if estimator.model_.has_coincident_centers:
        return -1.0
    silhouette = estimator.validity(X)["fuzzy_silhouette"]
    return -1.0 if math.isnan(silhouette) else silhouette
