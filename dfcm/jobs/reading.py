"""Open an input for a model, and set up the passes over it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from dfcm.array_types import get_stored_values
from dfcm.dataflow.blocks import Blocks, RowBatch
from dfcm.dataflow.thread_executor import limit_blas_threads
from dfcm.engine.passes import PassRunner
from dfcm.errors import InputError, format_names
from dfcm.kernels.cpu.dispatch import ValueOutOfRangeError
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.scoring.scorer import create_missing_values_error
from dfcm.sources.grid.image_collection import ImageCollection
from dfcm.sources.opening import UnopenedInput, open_source, open_weighted_source
from dfcm.sources.options import ReadOptions
from dfcm.sources.regions import Chunks
from dfcm.sources.schema import expand_patterns
from dfcm.sources.source import RowSource
from dfcm.sources.weights import plan_weighted_layout


def open_for_model(model: FittedModel | GroupedModel, data: Any) -> RowSource:
    """`data` with the features and the preprocessing of `model`."""
    if isinstance(model, GroupedModel):
        from dfcm.sources.table.grouping import GroupedSource

        table = open_for_model(model.first, request_groups(data, model.column))
        if isinstance(table, ImageCollection):
            return table.with_groups([*model.models], [*model.unfitted])
        return GroupedSource(table).with_groups(
            [*model.models], [*model.unfitted], model.value_type
        )
    return open_source(data, model.signature).with_preprocessing(model.preprocessing)


def request_groups(data: Any, column: str) -> RowSource | UnopenedInput:
    """`data` with the option to keep the group column `column` apart from the features."""
    if not isinstance(column, str):
        raise InputError(f"group_by must be the name of one column; got group_by={column!r}.")
    if not isinstance(data, RowSource | UnopenedInput):
        data = UnopenedInput(data, ReadOptions())
    if data.options.group_by == column:
        return data
    return UnopenedInput(data.target, replace(data.options, group_by=column))


def open_for_refit(model: FittedModel, data: Any, sample_weight: Any) -> tuple[RowSource, Any]:
    """The source, not yet preprocessed, and its weights: by default, the model's weight column."""
    if sample_weight is None and model.weight_column is not None:
        data = open_source(data, model.signature)
        if model.weight_column not in getattr(data.schema, "types", ()):
            raise InputError(
                f"The model was fitted with the weight column {model.weight_column!r}, and "
                f"{data.name} has none of that name. Give sample_weight= (--sample-weight), "
                "which is '' for equal weights."
            )
        sample_weight = model.weight_column
    source, weights = open_weighted_source(data, sample_weight, model.signature)
    _require_no_extra_column(source)
    return source, weights


def _require_no_extra_column(source: RowSource) -> None:
    """A model's features are fixed, so further names in `columns=` would be dropped."""
    used, options = source.columns or source.features or [], source.options
    available = getattr(source.schema, "types", used)
    excluded = set(expand_patterns(options.exclude_columns, available))
    requested = [n for n in expand_patterns(options.columns or (), available) if n not in excluded]
    if used and len(requested) > len(used):
        raise InputError(
            f"columns= (--columns) names {format_names(n for n in requested if n not in used)}, "
            f"which the model was not fitted on. Its features are {format_names(used)}. Name only "
            "those, or fit a new model."
        )


@contextlib.contextmanager
def guard_passes(source: RowSource) -> Iterator[None]:
    """Limit BLAS to one thread, and fail if the files of `source` change meanwhile."""
    with limit_blas_threads():
        try:
            yield
        except InputError as error:
            source.require_unchanged()  # a changed file is the likelier cause
            if isinstance(error, ValueOutOfRangeError):
                error.set_feature_name(source.features)
            raise
    source.require_unchanged()


def create_pass_runner(
    source: RowSource, weights: Any, working_bytes: int = 0, refuses_missing: bool = False
) -> tuple[PassRunner, Chunks]:
    """Also returns the extents of the blocks. `working_bytes` is what each task needs besides."""
    needs_row_count = weights is not None and not source.is_sized
    if needs_row_count:
        source.count_rows()
    blocks, chunks = plan_weighted_layout(source, weights)
    if refuses_missing:
        blocks = _CompleteBlocks(**{f.name: getattr(blocks, f.name) for f in fields(blocks)})
    runner = PassRunner(blocks.check_resources(working_bytes))
    runner.n_passes += needs_row_count
    return runner, chunks


class _CompleteBlocks(Blocks):
    """Blocks whose passes raise `InputError` at a missing value."""

    def reduce(self, label: str, function: Callable[[RowBatch], Any]) -> Any:
        return super().reduce(label, functools.partial(_call_if_complete, function))


def _call_if_complete(function: Callable[[RowBatch], Any], batch: RowBatch) -> Any:
    if np.isnan(get_stored_values(batch.rows)).any():
        raise create_missing_values_error()
    return function(batch)
