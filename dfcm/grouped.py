"""The estimator that fits one model for each group, and `load`, which reads either estimator."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from sklearn.utils.validation import check_is_fitted

from dfcm.errors import InputError, format_names, require_number
from dfcm.estimator import FuzzyCMeans, PathLike, UnavailableMethodError
from dfcm.jobs import prediction
from dfcm.jobs.fitting import FitRequest
from dfcm.jobs.reading import open_for_model, request_groups
from dfcm.model.grouped_model import GroupedModel, load_any_model, serialize_grouped_model
from dfcm.storage.job_record import save_dfcm_file
from dfcm.storage.location import Location


def _refuse_attribute(name: str) -> property:
    def raise_error(self: object) -> NoReturn:
        raise UnavailableMethodError(
            f"{name} cannot be used with group_by. Use that of one of models_."
        )

    return property(raise_error)


class GroupedFuzzyCMeans(FuzzyCMeans):
    """One fuzzy c-means model for each value of a table's column, all from the same passes.

    Each group has its own sample, scaling and m, as in a separate fit. Every row is scored by its
    group's model, so a label means another cluster in each group. A row gets label −1 if its group
    is null, unseen or in `unfitted_`. `describe`, `exemplars` and `drift` go by group.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters in each group.
    group_by : str
        A column or partition key of text, numbers or dates, with at most 10,000 different values.
        It is kept in the results, and is never a feature. For image files, "input" fits each
        image alone.
    init : as in `FuzzyCMeans`, or a fitted `GroupedFuzzyCMeans`, default="auto"
        Centers or one model start every group. A grouped model starts each of its own groups.
    **parameters
        The other parameters of `FuzzyCMeans`.

    Attributes
    ----------
    models_ : dict of group value to FuzzyCMeans
        In ascending order of the values.
    unfitted_ : dict of group value to str
        Why a group has no model, such as fewer distinct rows than `n_clusters`.
    labels_, n_passes_, converged_, cluster_names_, n_features_in_, feature_names_in_
        As in `FuzzyCMeans`, for all groups together.
    """

    def __init__(self, *args: Any, group_by: str, **parameters: Any) -> None:
        super().__init__(*args, **parameters)
        self.group_by = group_by

    # scikit-learn reads the parameters from the signature.
    vars(__init__)["__signature__"] = inspect.Signature(
        [
            *inspect.signature(FuzzyCMeans.__init__).parameters.values(),
            inspect.Parameter("group_by", inspect.Parameter.KEYWORD_ONLY, annotation="str"),
        ]
    )

    partial_fit, score, validity, stability = map(
        _refuse_attribute, ("partial_fit", "score", "validity", "stability")
    )
    cluster_centers_, m_, scale_, objective_, n_iter_ = map(
        _refuse_attribute, ("cluster_centers_", "m_", "scale_", "objective_", "n_iter_")
    )

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, known_labels: Any = None
    ) -> Self:
        """Fit each group of the table `X`, as in `FuzzyCMeans.fit`. `known_labels` is refused."""
        return self.fit_request(self.create_request(X, sample_weight, None, known_labels))

    def describe(self, X: Any) -> Any:
        """As `FuzzyCMeans.describe`, indexed by group and cluster. Shares are within a group."""
        from dfcm.diagnostics.group_tables import build_group_tables

        return build_group_tables(self._compute_profile(X, 1), self.model_)[0]

    def exemplars(self, X: Any, n: int = 5) -> Any:
        """As `FuzzyCMeans.exemplars`, for each cluster of each group."""
        from dfcm.diagnostics.group_tables import build_group_tables

        require_number("n", n, 1, integer=True)
        return build_group_tables(self._compute_profile(X, int(n)), self.model_)[1]

    def set_cluster_names(self, names: Sequence[str] | None) -> Self:
        """Give the clusters of every group the same `names`. Return self."""
        check_is_fitted(self, "models_")
        for member in self.models_.values():
            self.cluster_names_ = member.set_cluster_names(names).cluster_names_
        return self

    def save(self, path: PathLike, storage_options: dict[str, Any] | None = None) -> None:
        """Write the models of all groups as one JSON file, as `FuzzyCMeans.save` does."""
        content = serialize_grouped_model(self.model_)
        save_dfcm_file(Location.from_path(path, storage_options), content, "model")

    @property
    def model_(self) -> GroupedModel:  # type: ignore[override]
        """Everything that the fit found. It follows any change made to `models_`."""
        check_is_fitted(self, "models_")
        if added := [str(value) for value in self.models_ if value not in self._keys]:
            raise InputError(
                f"models_ has groups that were not fitted: {format_names(added)}. To add a group, "
                "fit again with this model as init."
            )
        models = {self._keys[value]: member.model_ for value, member in self.models_.items()}
        return replace(self._grouped_model, models=models)

    def create_request(
        self,
        X: Any,
        sample_weight: Any = None,
        cluster_counts: list[int] | None = None,
        known_labels: Any = None,
    ) -> Any:
        """Internal: the validated fit that these parameters ask for."""
        from dfcm.jobs.grouped_fitting import GroupedRequest

        if cluster_counts is not None or known_labels is not None:
            name = "select" if known_labels is None else "known_labels"
            raise InputError(f"{name} cannot be used with group_by. Use it on one group's rows.")
        values, data = self.get_params(deep=False), request_groups(X, self.group_by)
        given = {name: values[name] for name in self._find_given_parameters(values) - {"group_by"}}
        if not isinstance(self.init, GroupedFuzzyCMeans):
            request = FuzzyCMeans(**given).create_request(data, sample_weight)
            return GroupedRequest(**vars(request), refits={})
        earlier, refits = self.init.model_, {}
        if earlier.column != self.group_by:
            raise InputError(f"init is grouped by {earlier.column!r}. Give that as group_by.")
        for key, model in earlier.models.items():
            refits[key] = (
                FuzzyCMeans(**given).set_params(init=model).create_request(data, sample_weight)
            )
            data = refits[key].source
        first = next(iter(refits.values()))
        inherited: dict[str, Any] = {
            name: v for name, v in earlier.requested.items() if name not in given
        }
        parameters = replace(first.parameters, init="auto", **inherited)  # for a new group
        request = FitRequest.from_data(data, first.weights, parameters, first.cluster_counts, None)
        request = replace(request, cluster_names=first.cluster_names)
        return GroupedRequest(**vars(request), refits=refits)

    def fit_request(self, request: Any) -> Self:
        """Internal: run a request from `create_request`, and set the fitted attributes."""
        from dfcm.jobs.grouped_fitting import fit_groups

        model, sketches, source = fit_groups(request, self.checkpoint)
        self.set_grouped_model(model)
        for value, key in self._keys.items():
            self.models_[value].sketch_ = sketches.get(key)
        self._source = open_for_model(model, source)
        if self._source.in_memory:  # the caller may change the data later
            self._labels, self._source = self.labels_, None
        return self

    def set_grouped_model(self, model: GroupedModel) -> Self:
        """Internal: set the fitted attributes."""
        from dfcm.sources.table.grouping import parse_group_values

        values, unfitted = (
            parse_group_values([*k], model.value_type) for k in (model.models, model.unfitted)
        )
        self._grouped_model, self._keys = model, dict(zip(values, model.models, strict=True))
        self._source = self._labels = None
        self.models_ = {
            v: FuzzyCMeans.from_model(model.models[key]) for v, key in self._keys.items()
        }
        first = self.models_[values[0]]
        self.n_features_in_ = first.n_features_in_
        self.__dict__.pop("feature_names_in_", None)
        if hasattr(first, "feature_names_in_"):
            self.feature_names_in_ = first.feature_names_in_
        self.unfitted_ = dict(zip(unfitted, model.unfitted.values(), strict=True))
        self.n_passes_, self._n_features_out = model.first.n_passes, model.first.k
        self.converged_ = all(member.converged for member in model.models.values())
        self.cluster_names_ = list(model.cluster_names) or None
        return self

    def _predict_field(self, X: Any, field_name: str) -> Any:
        model = self.model_
        return prediction.predict_field(model, open_for_model(model, X), field_name)


def load(path: PathLike, storage_options: dict[str, Any] | None = None) -> FuzzyCMeans:
    """Read a fitted model.

    Parameters
    ----------
    path : path or URL
        A file that `FuzzyCMeans.save` wrote, or the output directory of `dfcm fit`.
    storage_options : dict, default=None
        Passed to fsspec.

    Returns
    -------
    FuzzyCMeans or GroupedFuzzyCMeans

    Raises
    ------
    InputError
        If the file is absent, damaged, or from a later release.
    """
    model = load_any_model(Location.from_path(path, storage_options))
    if not isinstance(model, GroupedModel):
        return FuzzyCMeans.from_model(model)
    parameters = model.first.parameters.to_dict() | model.requested | {"init": "auto"}
    return GroupedFuzzyCMeans(group_by=model.column, **parameters).set_grouped_model(model)
