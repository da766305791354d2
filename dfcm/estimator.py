"""The scikit-learn estimator."""

from __future__ import annotations  # so that `inspect.signature` does not need pandas

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted

from dfcm import diagnostics
from dfcm.diagnostics.drift import Drift
from dfcm.diagnostics.sketch import Sketch
from dfcm.errors import InputError, require_number
from dfcm.jobs import evaluation, image_batch, incremental, prediction
from dfcm.jobs.fitting import FitRequest, FitResult, fit_model
from dfcm.jobs.reading import guard_passes, open_for_model
from dfcm.model import sql
from dfcm.model.fitted_model import FittedModel, parse_cluster_names
from dfcm.model.parameters import FitParameters
from dfcm.model.serialization import save_model
from dfcm.scoring.scorer import OutputOptions
from dfcm.sources.grid.image_collection import ImageCollection
from dfcm.sources.schema import find_numbering_start
from dfcm.sources.source import RowSource
from dfcm.storage.location import Location
from dfcm.variants.base import FCM
from dfcm.variants.registry import resolve_variant

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str] | Location


class UnavailableMethodError(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr` tells scikit-learn that there is no such method."""


class _AvailableIfUpdatable:
    """Like scikit-learn's `available_if`, which would replace the error that names the remedy."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, estimator: FuzzyCMeans | None, owner: type) -> Any:
        if estimator is not None:
            try:
                incremental.require_updatable(resolve_variant(estimator.variant, estimator.metric))
            except InputError as error:
                raise UnavailableMethodError(str(error)) from None
        return self.method.__get__(estimator, owner)


def _record_explicit_parameters[**P](initialize: Callable[P, None]) -> Callable[P, None]:
    """Within `__init__`, a default cannot be told from the same value passed explicitly."""

    @functools.wraps(initialize)
    def record_and_initialize(*args: P.args, **kwargs: P.kwargs) -> None:
        initialize(*args, **kwargs)
        positional = ["n_clusters"] if len(args) > 1 else []
        vars(args[0])["_explicit_parameters"] = frozenset([*positional, *kwargs])

    return record_and_initialize


class FuzzyCMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Fuzzy c-means clustering of data of any size.

    In every method, `X` is a numpy, sparse, dask, zarr or xarray array, a data frame, a path or
    URL, or the result of `dfcm.open_data`. It has d features. Its rows have the shape `rows`:
    (n,) for a table or matrix, and (height, width) for an image. Results are numpy arrays if `X`
    is in memory, and else lazy dask arrays. Work runs on the current `distributed.Client`, or on
    threads if there is none. For images opened with `combine="samples"`, per-row results are a
    dict with an entry for each image.

    Every method that takes `X` raises `InputError` if it or a parameter is unusable, and
    `ClusterError` if the cluster cannot run the job. Those that need a fitted model raise
    scikit-learn's `NotFittedError` before `fit`.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters k, at most the number of distinct rows.
    m : "auto", "mfuzz" or float ≥ 1, default="auto"
        The fuzzifier; 1 is k-means. "auto" is 2 unless that makes centers coincide.
    init : "auto", "k-means++", "random", array of shape (k, d) or a fitted model, default="auto"
        Given centers keep their order. A fitted model also supplies every parameter that is not
        given, `n_clusters` included, and its `na_values` and weight column.
    solver : {"auto", "plain", "sample"}, default="auto"
        The first two reach the full data's fixed point: "auto" in a few passes, "plain" with one
        textbook update for each pass. "sample" makes one pass and fits a sample.
    stop : {"objective", "membership"}, default="objective"
        Stop when the objective's relative change, or every membership's change, is within `tol`.
    tol : float, default=1e-6
        0 runs exactly `max_iter` updates.
    max_iter : int, default=300
    scale : {"auto", "standard", "minmax", "robust", "row"} or None, default="auto"
        "auto" standardizes named columns or variables if their spreads differ more than tenfold.
    log : str, list of str or None, default=None
        The features to take as log(1 + x); "*" for all.
    missing : {"skip", "partial", "error"}, default="skip"
        What to do with a row that holds a missing value.
    max_missing : float, default=0.5
        Under "partial", a row that lacks a larger fraction of its features is left out.
    metric : {"euclidean", "cosine", "manhattan"}, default="euclidean"
    variant : str or an object from `dfcm.variants`, default="fcm"
        "fcm", "entropy", "gath-geva", "gustafson-kessel", "multi-center", "noise", "possibilistic"
        or "spatial".
    checkpoint : path or URL of a directory, default=None
        Each pass is recorded there, and the same fit resumes from it.
    random_state : int, numpy generator or None, default=None

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (k, d)
        In the input's units, unless `scale="row"` or the cosine metric normalizes the rows.
    labels_ : array of shape rows
        What `predict` gives for the fitted data. A loaded model has none.
    m_, scale_ : float, and str or None
        The fuzzifier and the scaling that were used.
    objective_, objective_history_ : float, and ndarray of shape (n_iter_ + 1,)
        The objective J in the scaled space: at the end, and at the start and after each update.
    n_iter_, n_passes_, converged_ : int, int, bool
    n_rows_, n_rows_skipped_ : int
        The rows that took part, and those left out.
    moved_ : ndarray of shape (k,)
        How far each center moved from those of `init=model`, or in the last `partial_fit`.
    cluster_names_ : list of str or None
        From `set_cluster_names`, text in `known_labels`, or the model in `init`.
    notes_ : list of str
        What was chosen or left out on your behalf.
    """

    cluster_centers_: np.ndarray
    sketch_: Sketch | None  # the subsample that a report draws
    _model: FittedModel
    _source: RowSource | None  # the fitted input, unless it was in memory
    _labels: Any
    _explicit_parameters: frozenset[str] = frozenset()  # given to `__init__` or `set_params`

    @_record_explicit_parameters
    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float | str = "auto",
        init: Any = "auto",
        solver: str = "auto",
        stop: str = "objective",
        tol: float = 1e-6,
        max_iter: int = 300,
        scale: str | None = "auto",
        log: str | Sequence[str] | None = None,
        missing: str = "skip",
        max_missing: float = 0.5,
        metric: str = "euclidean",
        variant: str | FCM = "fcm",
        checkpoint: PathLike | None = None,
        random_state: int | np.random.Generator | np.random.RandomState | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.m = m
        self.init = init
        self.solver = solver
        self.stop = stop
        self.tol = tol
        self.max_iter = max_iter
        self.scale = scale
        self.log = log
        self.missing = missing
        self.max_missing = max_missing
        self.metric = metric
        self.variant = variant
        self.checkpoint = checkpoint
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, known_labels: Any = None
    ) -> Self:
        """Find the cluster centers of `X`.

        Parameters
        ----------
        X : input of shape (*rows, d)
        y : ignored
        sample_weight : array-like of shape rows, or a column name, default=None
        known_labels : array-like of shape rows, a column name or a raster's path, default=None
            Some rows' classes, with −1 or null for unknown. Cluster j is class j. Text labels are
            sorted, and become `cluster_names_`. There may be fewer classes than clusters.

        Returns
        -------
        self

        Warns
        -----
        ConvergenceWarning, CoincidentCentresWarning, SuspectClustersWarning
        """
        request = self.create_request(X, sample_weight, known_labels=known_labels)
        return self.set_result(fit_model(request, self.checkpoint))

    @_AvailableIfUpdatable
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centers with further rows, which should be a random sample of all rows.

        The first call is a `fit`, and fixes m, the scaling and the categories. The parameters
        are as in `fit`. Files that the model has already counted change nothing.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If the variant's clusters are not weighted means, or only some of the files are new.
        """
        if "_model" not in vars(self):
            return self.fit(X, sample_weight=sample_weight)
        model, source = incremental.update_model(self.model_, X, sample_weight)
        return self.set_result(FitResult(model, None, source))

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, known_labels: Any = None
    ) -> Any:
        """Call `fit` with these parameters, and return `labels_`, an array of shape rows."""
        return self.fit(X, sample_weight=sample_weight, known_labels=known_labels).labels_

    def predict(self, X: Any) -> Any:
        """Label each row of `X` with the cluster of its largest membership.

        Returns
        -------
        int32 array of shape rows
            −1 for a row that is left out, and for noise.
        """
        return self._predict_field(X, "label")

    def predict_proba(self, X: Any) -> Any:
        """Compute the memberships of each row of `X`.

        Returns
        -------
        float array of shape (*rows, k)
            NaN for a row that is left out.
        """
        return self._predict_field(X, "membership")

    def transform(self, X: Any) -> Any:
        """Compute the distances from each row of `X` to the centers, in the scaled space.

        Returns
        -------
        float array of shape (*rows, k)
        """
        return self._predict_field(X, "distance")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the negated objective −J on `X`, in one pass. The parameters are those of `fit`.

        It favors a larger m or k, so search them with `dfcm.metrics.fuzzy_silhouette_scorer`.
        """
        return -evaluation.compute_objective(self.model_, X, sample_weight)

    def validity(self, X: Any, sample_weight: Any = None) -> dict[str, float]:
        """Compute seven exact validity indices on `X`, in two passes.

        Returns
        -------
        dict
            partition_coefficient, modified_partition_coefficient, partition_entropy, xie_beni,
            fukuyama_sugeno, davies_bouldin and fuzzy_silhouette. An undefined index is NaN.
        """
        return evaluation.compute_validity(self.model_, X, sample_weight)

    def describe(self, X: Any) -> pd.DataFrame:
        """Summarize each cluster of `X`, in one pass.

        Returns
        -------
        pandas.DataFrame with k rows
            Each cluster's size, its center, and each kept column's mean or most frequent value.
        """
        return diagnostics.build_cluster_table(self._compute_profile(X, 1), self.model_)

    def exemplars(self, X: Any, n: int = 5) -> pd.DataFrame:
        """Find each cluster's most typical and most ambiguous rows of `X`, in one pass.

        Parameters
        ----------
        X : input of shape (*rows, d)
        n : int, default=5
            How many rows of each of the two kinds, for each cluster.

        Returns
        -------
        pandas.DataFrame with up to 2 · n · k rows
            Their positions, memberships and kept columns.
        """
        require_number("n", n, 1, integer=True)
        return diagnostics.build_exemplar_table(self._compute_profile(X, int(n)))

    def drift(self, X: Any, thresholds: Mapping[str, float] | None = None) -> Drift:
        """Compare `X` with the fitted rows, in one pass.

        Parameters
        ----------
        X : array-like, data frame or path
            The new rows.
        thresholds : dict of str to float, optional
            Limits by kind: "share", "mean", "spread", "distance", "missing" or "category". Each
            replaces the default limit and the one learned from partitions. `math.inf` disables it.

        Returns
        -------
        Drift
            True if `X` has drifted.

        Raises
        ------
        InputError
            If the model was saved in format version 1, which has no baseline.
        """
        return evaluation.measure_drift(self.model_, X, thresholds)

    def stability(self, X: Any, n: int = 20, sample_weight: Any = None) -> np.ndarray:
        """Measure how well each cluster survives bootstrap refits of a sample of `X`.

        Parameters
        ----------
        X : input of shape (*rows, d)
        n : int, default=20
            The number of refits.
        sample_weight : array-like of shape rows, or a column name, default=None

        Returns
        -------
        ndarray of shape (k,)
            The mean Jaccard index with the best-matching cluster. Below about 0.85 is unreliable.
        """
        return evaluation.measure_stability(self.model_, X, n, sample_weight)

    def to_sql(self, table: str | Sequence[str], prefix: str = "") -> str:
        """Express the model as one SELECT for PostgreSQL or DuckDB.

        Parameters
        ----------
        table : str or sequence of str
            "name" or "schema.name", or those parts as a list.
        prefix : str, default=""
            Goes before the names of the new columns.

        Returns
        -------
        str
            A query for the table's columns, `label` and `membership_0` to `membership_{k-1}`.

        Raises
        ------
        InputError
            For a model of a bare array, a variant that SQL cannot express, or too many terms.
        """
        return sql.to_sql(self.model_, table, prefix)

    def set_cluster_names(self, names: Sequence[str] | None) -> Self:
        """Name the fitted clusters, for the column `label_name` of results and for reports.

        The names are saved with the model, and a refit with `init=model` inherits them.

        Parameters
        ----------
        names : sequence of k distinct str, or None
            In the order of the labels. None removes the names.

        Returns
        -------
        self
        """
        model = self.model_
        self._model = replace(model, cluster_names=parse_cluster_names(names, model.k))
        self.cluster_names_ = list(self._model.cluster_names) or None
        return self

    def assign(
        self,
        X: Any,
        top: int | None = None,
        *,
        smooth: int | None = None,
        include: str | Sequence[str] | None = None,
        min_membership: float | None = None,
    ) -> Any:
        """Compute `label` and `membership` in the container type of `X`.

        Parameters
        ----------
        X : input of shape (*rows, d)
        top : int, default=None
            Keep only this many of each row's largest memberships.
        smooth : odd int, default=None
            On an image or a volume, average the memberships over a window of this width.
        include : "distance", "confidence" or a list of them, default=None
            Each row's distance to its own center, as in `transform`, or its largest membership.
        min_membership : float from 0 to 1, default=None
            A row whose largest membership is lower gets label −1. Its other results do not change.

        Returns
        -------
        data frame, xarray.Dataset or sklearn.utils.Bunch
            With the index, kept columns or coordinates of `X`.
        """
        model, options = self.model_, OutputOptions(top, smooth, None, include, min_membership)
        return prediction.predict_container(model, open_for_model(model, X), options)

    def write(
        self,
        X: Any,
        out: PathLike,
        top: int | None = None,
        overwrite: bool = False,
        storage_options: dict[str, Any] | None = None,
        *,
        smooth: int | None = None,
        field: str | None = None,
        include: str | Sequence[str] | None = None,
        min_membership: float | None = None,
        partition_by: str | Sequence[str] | None = None,
    ) -> None:
        """Stream what `assign` gives to a file or store, whole or not at all.

        An interrupted write of a stored input resumes.

        Parameters
        ----------
        X, top, smooth, include, min_membership : as in `assign`
        out : path or URL
            Its suffix gives the format: .zarr, .parquet, .csv, .nc, .tif or .nii.gz. Under
            `combine="samples"` it is a directory, which gets a file for each image.
        overwrite : bool, default=False
            Allow replacing a different or edited output that dfcm wrote.
        storage_options : dict, default=None
            Passed to fsspec for `out`.
        field : {"label", "membership", "confidence"}, default=None
            The one field of a .tif or .nii.gz; by default "label".
        partition_by : str or list of str, default=None
            Columns of `X`, "label" or "label_name". `out` is then the directory of a hive table of
            parquet files, in which only the partitions that have rows in `X` are replaced.

        Raises
        ------
        OutputExistsError
            If `out` holds something that this call may not replace.
        """
        model, options = (
            self.model_,
            OutputOptions(top, smooth, field, include, min_membership, partition_by),
        )
        source, target = open_for_model(model, X), Location.from_path(out, storage_options)
        prediction.write_predictions(model, source, target, options, overwrite)

    def save(self, path: PathLike, storage_options: dict[str, Any] | None = None) -> None:
        """Write the model as one JSON file, which `dfcm.load` reads.

        Parameters
        ----------
        path : path or URL
        storage_options : dict, default=None
            Passed to fsspec.

        Raises
        ------
        OutputExistsError
            If `path` is a file that is not a dfcm model.
        """
        save_model(self.model_, Location.from_path(path, storage_options))

    def set_params(self, **params: Any) -> Self:
        """Set parameters and return self. A model in `init` no longer supplies those set here."""
        super().set_params(**params)
        self._explicit_parameters = self._explicit_parameters.union(params)
        return self

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The k names of the columns of `transform`. `input_features` may also name keys."""
        is_named = input_features is not None and hasattr(self, "feature_names_in_")
        has_others = is_named and set(input_features) > set(self.model_.signature.columns or ())
        return super().get_feature_names_out(None if has_others else input_features)

    @property
    def labels_(self) -> Any:
        """The labels of the fitted rows; lazy unless those were in memory."""
        model = self.model_
        if self._labels is None:
            if self._source is None:
                raise AttributeError("A loaded model has no labels_. Use predict(X).")
            self._labels = prediction.predict_field(model, self._source, "label")
        return self._labels

    @property
    def model_(self) -> FittedModel:
        """Everything that the fit found. It follows any change made to `cluster_centers_`."""
        if "_model" not in vars(self):
            check_is_fitted(self, "_model")
        if not np.array_equal(self.cluster_centers_, self._model.cluster_centers):
            if np.shape(self.cluster_centers_) != self._model.cluster_centers.shape:
                raise InputError("cluster_centers_ has changed shape since the fit. Fit again.")
            centers = np.array(self.cluster_centers_, np.float64)
            self._model = replace(self._model, cluster_centers=centers)
            self._fast_path = prediction.create_fast_path(self._model)
        return self._model

    def create_request(
        self,
        X: Any,
        sample_weight: Any = None,
        cluster_counts: list[int] | None = None,
        known_labels: Any = None,
    ) -> FitRequest:
        """Internal: the validated fit, or sweep over k. With `[]` the sweep finds its range."""
        values, initial_model = self.get_params(deep=False), None
        if hasattr(self.init, "fit"):
            if hasattr(self.init, "models_"):
                raise InputError("init is a grouped model. Give group_by, or one of its models_.")
            if not hasattr(self.init, "cluster_centers_"):
                raise InputError("init is a model that has not been fitted. Fit or load it first.")
            values["init"] = self.init.cluster_centers_
            initial_model = getattr(self.init, "model_", None)
        elif isinstance(self.init, FittedModel):
            values["init"], initial_model = self.init.cluster_centers, self.init
        given = self._find_given_parameters(values) if initial_model else self._explicit_parameters
        if initial_model is not None:
            inherited = initial_model.parameters.to_dict() | {"m": initial_model.m}
            if initial_model.scale is None:  # whatever "auto" would make of the new data
                inherited["scale"] = None
            values |= {name: value for name, value in inherited.items() if name not in given}
        parameters = FitParameters.from_dict(values, given)
        counts = [parameters.n_clusters] if cluster_counts is None else cluster_counts
        return FitRequest.from_data(
            X, sample_weight, parameters, counts, initial_model, known_labels
        )

    @staticmethod
    def from_model(model: FittedModel) -> FuzzyCMeans:
        """Internal: a fitted estimator without a sample or labels."""
        estimator = FuzzyCMeans(**model.parameters.to_dict())
        estimator._set_model(model)
        return estimator

    def set_result(self, result: FitResult) -> Self:
        """Internal: set the fitted attributes from the result of a request."""
        model, sketch, source = result
        self._set_model(model)
        self.sketch_ = sketch
        if source.in_memory:  # the caller may change the data later
            self._labels = prediction.predict_field(model, source, "label")
        else:
            self._source = source
        return self

    def _find_given_parameters(self, values: dict[str, Any]) -> frozenset[str]:
        """Those that were passed explicitly, or assigned a value other than their default."""
        return self._explicit_parameters.union(
            name
            for name, default in FuzzyCMeans().get_params().items()
            if type(values[name]) is not type(default) or values[name] != default
        )

    def _predict_field(self, X: Any, field_name: str) -> Any:
        model = self.model_
        if (result := self._fast_path.try_score_field(X, field_name)) is not None:
            return result
        return prediction.predict_field(model, open_for_model(model, X), field_name)

    def _compute_profile(self, X: Any, exemplar_count: int) -> diagnostics.ClusterProfile:
        model = self.model_
        with guard_passes(source := open_for_model(model, X)):
            scorer = prediction.create_scorer(model, source)
            if isinstance(source, ImageCollection):
                return image_batch.score_images(source, scorer, exemplar_count)[1]
            return diagnostics.compute_profile(source, scorer, exemplar_count)

    def _set_model(self, model: FittedModel) -> None:
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        self._model, self._fast_path = model, prediction.create_fast_path(model)
        self.sketch_ = self._source = self._labels = None
        self.cluster_centers_ = model.cluster_centers.copy()
        self._n_features_out, self.n_features_in_ = model.cluster_centers.shape
        if model.features is not None and find_numbering_start(model.features) != 0:
            self.feature_names_in_ = np.array(model.features, dtype=object)
        self.m_, self.scale_, self.objective_ = model.m, model.scale, model.objective
        self.cluster_names_ = list(model.cluster_names) or None
        self.notes_ = [str(note) for note in model.notes]
        self.objective_history_ = np.array(model.objective_history)
        self.n_iter_, self.n_passes_ = model.n_iter, model.n_passes
        self.converged_ = model.converged
        self.n_rows_, self.n_rows_skipped_ = model.n_rows, model.n_rows_skipped
        if model.moved:
            self.moved_ = np.array(model.moved)
        clusters = model.clusters
        for name, value in clusters.variant.get_fitted_attributes(
            clusters.state, clusters.transform
        ).items():
            setattr(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no rows and no handle to them, since a store's handle may hold secrets."""
        state = dict(super().__getstate__())
        if state.get("_source") is not None:
            state |= {"_source": None, "_labels": None}
        return state | {"sketch_": None} if "sketch_" in state else state

    def __sklearn_clone__(self) -> Self:
        """A model in `init` is a value, so it stays fitted."""
        clone = super().__sklearn_clone__()
        clone.init, clone._explicit_parameters = copy.deepcopy(self.init), self._explicit_parameters
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "error"
        tags.input_tags.sparse = self.missing != "partial" and self.scale != "row"
        # scikit-learn looks here for the width of any `predict_proba`, even a clusterer's.
        tags.classifier_tags = ClassifierTags(multi_class=self.n_clusters != 2)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
