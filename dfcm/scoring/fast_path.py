"""Scoring of a small array or one dict without the overhead of opening it as a source."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from dfcm.array_types import Array
from dfcm.kernels.affine_transform import FLOAT32, FLOAT64
from dfcm.model.preprocessing import Preprocessing
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.schema import FeatureSignature

_MAX_ROWS = 256


class FastPathScorer:
    """Accepts only rows that a source would pass to the scorer unchanged."""

    def __init__(
        self,
        signature: FeatureSignature,
        preprocessing: Preprocessing,
        create_scorer: Callable[[np.dtype, str], RowScorer],
    ) -> None:
        self._signature, self._preprocessing = signature, preprocessing
        self._create_scorer, self._na_values = create_scorer, signature.row_filters.na_values
        self._scorers: dict[tuple[np.dtype, str], RowScorer] = {}

    def try_score_field(self, data: Any, field_name: str) -> Array | None:
        """One result field, or None if the caller must open `data` as a source."""
        rows = self._encode_dict(data) if type(data) is dict else data
        if (
            type(rows) is not np.ndarray
            or rows.shape[1:] != (self._signature.n_features,)
            or not 0 < rows.shape[0] <= _MAX_ROWS
            or rows.dtype not in (FLOAT64, FLOAT32)
            or self._signature.feature_dim is not None
            or self._preprocessing.neighborhood
            or (self._na_values and self._contains_na_value(data, rows))
        ):
            return None
        if type(data) is dict and self._signature.categories:
            self._warn_unseen_categories(data)
        if (key := (rows.dtype, field_name)) not in self._scorers:
            self._scorers[key] = self._create_scorer(*key)
        scorer = self._scorers[key]
        (field,) = scorer.fields
        result = np.empty((rows.shape[0], *field.trailing_shape), field.dtype)
        scorer(self._preprocessing(rows), {field_name: result})
        return result

    def _warn_unseen_categories(self, row: dict[Any, Any]) -> None:
        texts = (
            (name, row[name].strip(), known) for name, known in self._signature.categories.items()
        )
        if unseen := {name: {text: 1} for name, text, known in texts if text and text not in known}:
            from dfcm.sources.table.features import log_unseen_values

            log_unseen_values(unseen, with_counts=False)

    def _contains_na_value(self, data: Any, rows: Array) -> bool:
        """A one-hot value may equal an `na_values` number, which only costs the slow path."""
        values = data.values() if type(data) is dict else ()
        has_text = any(type(value) is str and value.strip() in self._na_values for value in values)
        return has_text or any((rows == number).any() for number in self._na_numbers)

    @cached_property
    def _na_numbers(self) -> tuple[float, ...]:
        from dfcm.sources.table.arrow_types import parse_numbers

        return parse_numbers(self._na_values)

    @cached_property
    def _encodings(self) -> dict[str, Any]:
        """The encodings of the date and categorical columns, by name."""
        from dfcm.sources.table.features import CategoryEncoding, DateEncoding

        signature = self._signature
        dates: dict[str, Any] = dict.fromkeys(signature.date_columns, DateEncoding())
        return dates | {
            name: CategoryEncoding(tuple(v)) for name, v in signature.categories.items()
        }

    def _encode_dict(self, row: dict[Any, Any]) -> Array | None:
        """`row` with shape (1, n_features), or None if a value needs the table reader."""
        values, has_number = list[Any](), False
        for name in self._signature.columns or ():
            value, encoding = row.get(name), self._encodings.get(name)
            if encoding is None and type(value) in (float, int, np.float64):
                values.append(value)
                has_number = True
            elif encoding is not None and type(value) is str:
                import pyarrow as pa

                try:
                    values += list(encoding(pa.array([value], pa.string()), FLOAT64)[0])
                except ValueError:
                    return None
            else:
                return None
        return np.array([values], FLOAT64) if has_number else None
