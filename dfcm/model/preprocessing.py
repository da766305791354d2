"""The log transform and neighborhood step that a model applies to rows before it scores them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from scipy.sparse import issparse

from dfcm.errors import InputError, format_names


class WindowStep(Protocol):
    """Combines each pixel with its neighbors into a row that has one extra column."""

    @property
    def halo(self) -> int: ...

    def __call__(self, values: np.ndarray, inner: tuple[slice, ...], /) -> np.ndarray: ...

    def transform_centers(self, centers: np.ndarray) -> np.ndarray: ...

    def inverse_transform_centers(self, centers: np.ndarray) -> np.ndarray: ...


def _create_negative_value_error(feature: str, value: float) -> InputError:
    return InputError(
        f"Feature {feature!r} holds {value:g}, and log needs values ≥ 0. Leave it out of "
        "log= (--log), or mark that value as missing with na_values= (--na-values)."
    )


@dataclass(frozen=True)
class Preprocessing:
    """Applies log(1 + x) to `log_features`, and then the `neighborhood` step."""

    log_features: tuple[tuple[int, str], ...] = ()  # (index, name) pairs
    neighborhood: WindowStep | None = None

    @classmethod
    def from_log_parameter(
        cls, log: str | int | Iterable[str | int] | None, names: Sequence[str]
    ) -> Self:
        """`log` holds names or numbers of features, names of list columns, or "*" for all."""
        requested = [] if log is None else [log] if isinstance(log, str | int) else list(log)
        if not requested:
            return cls()
        columns = [name.partition("[")[0] for name in names]
        if unknown := [name for name in map(str, requested) if name not in {"*", *names, *columns}]:
            raise InputError(
                f"log names {format_names(unknown)}, but the features are "
                f"{format_names(names, 30)}. Name some of those, or '*' for all."
            )
        keys = set(map(str, requested))
        return cls(
            tuple((i, name) for i, name in enumerate(names) if keys & {"*", name, columns[i]})
        )

    @property
    def log_indices(self) -> list[int]:
        return [index for index, _ in self.log_features]

    @property
    def halo(self) -> int:
        return self.neighborhood.halo if self.neighborhood else 0

    def transform_grid(self, values: np.ndarray, region: tuple[slice, ...]) -> np.ndarray:
        """Preprocess `region` of `values`, which has shape (*grid, features) with its halo."""
        if self.log_features:
            values = self(values.reshape(-1, values.shape[-1])).reshape(values.shape)
        return self.neighborhood(values, region) if self.neighborhood else values[region]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Apply only the log transform, to dense or CSR rows of shape (n, features)."""
        if not self.log_features:
            return rows
        if issparse(rows):
            return self._apply_log_to_sparse(rows)
        # Column-major order is faster for both the logarithm and the kernels.
        transformed = rows.astype(np.result_type(rows.dtype, np.float32), order="F")
        for index, name in self.log_features:
            values = transformed[:, index]
            if (minimum := np.fmin.reduce(values, initial=0)) < 0:
                raise _create_negative_value_error(name, minimum)
            np.log1p(values, out=values)
        return transformed

    def _apply_log_to_sparse(self, rows: Any) -> Any:
        """log(1 + 0) is 0, so only the stored values change."""
        transformed = rows.astype(np.result_type(rows.dtype, np.float32))
        values, is_logged = transformed.data, np.isin(transformed.indices, self.log_indices)
        if len(negative := np.flatnonzero(is_logged & (values < 0))):
            name = dict(self.log_features)[transformed.indices[negative[0]]]
            raise _create_negative_value_error(name, values[negative[0]])
        np.log1p(values, out=values, where=is_logged)
        return transformed

    def transform_centers(self, centers: np.ndarray) -> np.ndarray:
        """Convert `centers` from the input's units to those of preprocessed rows."""
        centers = self._apply_to_log_features(np.log1p, centers)
        return self.neighborhood.transform_centers(centers) if self.neighborhood else centers

    def inverse_transform_centers(self, centers: np.ndarray) -> np.ndarray:
        return self.invert_log(
            self.neighborhood.inverse_transform_centers(centers) if self.neighborhood else centers
        )

    def invert_log(self, centers: np.ndarray) -> np.ndarray:
        return self._apply_to_log_features(np.expm1, centers)

    def _apply_to_log_features(self, function: np.ufunc, centers: np.ndarray) -> np.ndarray:
        transformed = np.array(centers, np.float64)
        transformed[:, self.log_indices] = function(transformed[:, self.log_indices])
        return transformed
