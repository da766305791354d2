"""The validated parameters of a fit. Their defaults are in the signature of `FuzzyCMeans`."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from dfcm.array_types import Array
from dfcm.dataflow import memory
from dfcm.errors import InputError, require_choice, require_number
from dfcm.variants import registry
from dfcm.variants.base import FCM

MAX_CLUSTERS = 1 << 14
MAX_SUMS = 1 << 23  # the number of values that one task returns
_DRIVER_SUMS_COPIES = 36  # the driver holds at most this many copies of them


class FeatureUnits(NamedTuple):
    """Which features are known to share a unit."""

    unit_groups: Array  # a group number for each feature; −1 for a category's indicator
    is_forced: bool  # scale="auto" standardizes whatever the spreads, as an earlier model did


@dataclass(frozen=True, eq=False, kw_only=True)
class FitParameters:
    """The estimator's parameters without `checkpoint`, whose URL may hold secrets.

    A model holds them as they were requested. The engine gets a copy in which `init`, `scale` and
    `units` are resolved for the input.
    """

    n_clusters: int
    m: float | str
    init: str | Array
    solver: str
    stop: str
    tol: float
    max_iter: int
    scale: str | None
    log: str | int | list[str | int] | None
    missing: str
    max_missing: float
    metric: str
    requested_variant: str | FCM
    random_state: int | None  # None also stands for a numpy generator
    variant: FCM  # what `requested_variant` and `metric` resolve to
    seed: int
    units: FeatureUnits | None = None
    given: frozenset[str] = frozenset()  # the names that were neither defaulted nor inherited

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], given: frozenset[str] = frozenset()) -> Self:
        """From `FuzzyCMeans.get_params()`, with `init` as a name or as centers."""
        fields = {name: _convert_scalar(v) for name, v in values.items() if name != "checkpoint"}
        require_number("n_clusters", fields["n_clusters"], 1, integer=True)
        if isinstance(log := fields["log"], Iterable) and not isinstance(log, str):
            fields["log"] = list(map(_convert_scalar, log))
        variant, random_state = fields.pop("variant"), fields.pop("random_state")
        fields["init"] = _convert_init(fields["init"])
        return cls(
            **fields,
            requested_variant=variant,
            random_state=int(random_state) if isinstance(random_state, Integral) else None,
            variant=registry.resolve_variant(variant, fields["metric"]),
            seed=_derive_seed(random_state),
            given=given,
        )

    def to_dict(self) -> dict[str, Any]:
        """The keyword arguments of an equivalent `FuzzyCMeans`."""
        return {
            "init": self.init,
            "log": self.log,
            "m": self.m,
            "max_iter": self.max_iter,
            "max_missing": self.max_missing,
            "metric": self.metric,
            "missing": self.missing,
            "n_clusters": self.n_clusters,
            "random_state": self.random_state,
            "scale": self.scale,
            "solver": self.solver,
            "stop": self.stop,
            "tol": self.tol,
            "variant": self.requested_variant,
        }

    def __post_init__(self) -> None:
        if not isinstance(self.m, str):
            require_number("m", self.m, 1)
        elif self.m not in ("auto", "mfuzz"):
            raise InputError(f"m must be 'auto', 'mfuzz' or a number ≥ 1; got m={self.m!r}.")
        if isinstance(self.init, str):
            require_choice("init", self.init, ("auto", "k-means++", "random"))
        elif self.init.ndim != 2 or not np.isfinite(self.init).all():
            raise InputError("init must be a (clusters, features) array of finite centers.")
        require_choice("solver", self.solver, ("auto", "plain", "sample"))
        require_choice("stop", self.stop, ("objective", "membership"))
        require_number("tol", self.tol, 0)
        require_number("max_iter", self.max_iter, 1, integer=True)
        require_choice("scale", self.scale, ("auto", None, "standard", "minmax", "row", "robust"))
        require_number("max_missing", self.max_missing, 0)
        if self.max_missing > 1:
            raise InputError(f"max_missing is a fraction, from 0 to 1; got {self.max_missing}.")
        require_choice("missing", self.missing, ("skip", "partial", "error"))
        require_choice("metric", self.metric, ("euclidean", "cosine", "manhattan"))
        if self.metric == "cosine" and self.missing == "partial":
            raise InputError(
                "metric='cosine' cannot be used with missing='partial': a row with missing values "
                "has no direction. Use missing='skip', or scale='row' with the Euclidean metric."
            )
        for (name, value), reason in self.variant.incompatible_parameters.items():
            if getattr(self, name) == value:
                parameter = "metric" if self.metric == self.variant.name else "variant"
                raise InputError(
                    f"{parameter}={self.variant.name!r} cannot be used with {name}={value!r}: "
                    f"{reason}. Drop one of the two."
                )

    @property
    def scales_features(self) -> bool:
        """True if `scale` rescales features, or is "auto" and may once the variances are known."""
        return self.scale not in (None, "row") and (self.scale != "auto" or self.units is not None)

    @property
    def has_initial_centers(self) -> bool:
        return not isinstance(self.init, str)

    def check_size(self, cluster_counts: list[int], d: int) -> int:
        """Refuse a fit that is past the limits or the memory. Returns one task's working bytes."""
        total, largest = sum(cluster_counts), max(cluster_counts)
        is_sweep = len(cluster_counts) > 1
        if not isinstance(self.init, str) and (is_sweep or self.init.shape != (total, d)):
            raise InputError(
                f"init has {self.init.shape[0]} centers of {self.init.shape[1]} features, but the "
                f"fit has n_clusters={cluster_counts if is_sweep else total} and {d} feature(s). "
                "Make them agree."
            )
        if self.scale == "row" and d < 2:
            raise InputError("scale='row' needs at least 2 features; the data has 1 feature(s).")
        width = self.variant.count_sum_columns(d, self.missing == "partial")
        if largest > MAX_CLUSTERS or total * width > MAX_SUMS or width > MAX_SUMS // 64:
            raise InputError(
                f"{total:,} clusters of {d:,} features need {width:,} sums each. The limits "
                f"are {MAX_CLUSTERS:,} clusters, {MAX_SUMS // 64:,} sums each and {MAX_SUMS:,} in "
                "all. Use fewer clusters, or reduce the features first."
            )
        memory.require_bytes(
            _DRIVER_SUMS_COPIES * 8 * total * width, "The solver", "use fewer clusters"
        )
        return 32 * total * width + 2200 * (width + 3 * largest)

    def create_generator(self, *stream: int) -> np.random.Generator:
        """A generator that depends only on `seed` and on the `stream` numbers."""
        return np.random.default_rng([self.seed, *stream])


def _convert_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _convert_init(init: Any) -> str | Array:
    try:
        return init if isinstance(init, str) else np.array(init, np.float64)
    except TypeError, ValueError:
        raise InputError(f"init must be a name, centers or a fitted model; got {init!r}.") from None


def _derive_seed(random_state: Any) -> int:
    if random_state is None:
        return secrets.randbits(63)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(7))
    require_number("random_state", random_state, 0, integer=True)
    return int(random_state)
