"""Results as Arrow tables and data frames, beside the input's passthrough columns."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from dfcm.dataflow.map_reduce import create_unique_name
from dfcm.scoring.executor import BlockScorer, score_arrays
from dfcm.scoring.scorer import Results, RowScorer
from dfcm.sources.matrix.matrix_source import SelectedMatrixSchema
from dfcm.sources.table import arrow_types
from dfcm.sources.table.frame_reader import ArrowSchema, FrameChunk, FrameSchema
from dfcm.sources.table.schema import TableSchema
from dfcm.sources.table.table_source import TableBlock, TableSource


def build_result_schema(passthrough: Sequence[pa.Field], scorer: RowScorer) -> pa.Schema:
    """Passthrough columns, then results. A name that a result has gets the prefix `input_`."""
    results = [(name, pa.from_numpy_dtype(f.dtype)) for f in scorer.fields for name in f.columns]
    if scorer.cluster_names:
        results.insert(1, ("label_name", pa.dictionary(pa.int32(), pa.string())))
    result_names, input_names = {name for name, _ in results}, {f.name for f in passthrough}
    fields = []
    for field in passthrough:
        name = field.name
        while name in result_names or (name != field.name and name in input_names):
            name = f"input_{name}"
        fields.append((name, field.type))
    return pa.schema([*fields, *results])


def build_result_table(
    results: Results,
    passthrough: pa.Table | None,
    schema: pa.Schema,
    cluster_names: Sequence[str] = (),
) -> pa.Table:
    """`results` have shape (n_rows, ...), and `schema` is from `build_result_schema`."""
    input_columns = () if passthrough is None else passthrough.columns
    result_columns = [column for array in results.values() for column in np.atleast_2d(array.T)]
    if cluster_names:
        codes = pa.array(results["label"], mask=results["label"] < 0)
        result_columns.insert(1, pa.DictionaryArray.from_arrays(codes, pa.array(cluster_names)))
    return pa.Table.from_arrays([*input_columns, *result_columns], schema=schema)


def score_table(source: TableSource, scorer: RowScorer) -> Any:
    """The results as the input's type of frame, or as a dask frame for a table in files."""
    source = source.with_unseen_category_warning()
    if isinstance(source.schema, FrameSchema):
        return _score_pandas_frame(source, source.schema, scorer)
    if isinstance(source.schema, SelectedMatrixSchema) and source.in_memory:
        return _score_pandas_frame(source, source.schema.columns, scorer)
    input_schema, schema = source.schema, build_result_schema(source.passthrough_fields, scorer)
    blocks = source.plan_layout(scorer.row_bytes, streaming=False).blocks
    arrow_dtypes = {
        field.name: pd.ArrowDtype(field.type)
        for field, name in zip(schema, source.passthrough_columns, strict=False)
        if not _is_exact_in_numpy(field.type, input_schema, name)
    }
    if isinstance(input_schema, ArrowSchema):
        table = pa.concat_tables(_score_to_arrow(scorer, schema, block) for block in blocks.nodes)
        if input_schema.is_polars:
            return input_schema.to_polars(table)
        return _to_pandas(table, arrow_dtypes)

    import dask.dataframe

    empty = _to_pandas(schema.empty_table(), arrow_dtypes)
    meta = dask.dataframe.utils.clear_known_categories(empty)
    score = functools.partial(
        _score_to_pandas, scorer, schema, arrow_dtypes, create_unique_name("assign")
    )
    if blocks.graph or input_schema.is_local:  # from_map needs hashable, self-contained blocks
        name = create_unique_name("assign")
        tasks = {(name, i): Task((name, i), score, block) for i, block in enumerate(blocks.nodes)}
        graph = HighLevelGraph.from_collections(name, blocks.graph | tasks)
        partitions = [Delayed(key, graph, layer=name) for key in tasks]
        frame = dask.dataframe.from_delayed(partitions, meta, verify_meta=False)
    else:
        frame = dask.dataframe.from_map(score, blocks.nodes, meta=meta, enforce_metadata=False)
    if (check_unchanged := source.deferred_change_check) is None:
        return frame
    checked = dask.delayed(check_unchanged, pure=False)()
    return frame.map_partitions(_wait_for_check, checked, meta=meta, enforce_metadata=False)


def _is_exact_in_numpy(dtype: pa.DataType, schema: TableSchema, column: str) -> bool:
    """pandas converts integers with a null to floats, and dask converts objects to strings."""
    if pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):
        return not schema.has_nulls(column)
    tests = (pa.types.is_floating, pa.types.is_timestamp, pa.types.is_duration, arrow_types.is_text)
    return any(test(dtype) for test in tests)


def _wait_for_check(frame: pd.DataFrame, _checked: None) -> pd.DataFrame:
    return frame


def _score_to_arrow(scorer: RowScorer, schema: pa.Schema, block: TableBlock) -> pa.Table:
    batches = BlockScorer(scorer, with_passthrough=True).iter_batches(block)
    tables = [build_result_table(*batch[:2], schema, scorer.cluster_names) for batch in batches]
    return pa.concat_tables([schema.empty_table(), *tables])


def _to_pandas(table: pa.Table, arrow_dtypes: Mapping[str, pd.ArrowDtype]) -> pd.DataFrame:
    """The columns in `arrow_dtypes` stay Arrow-backed."""
    frame = table.drop_columns(list(arrow_dtypes)).to_pandas()
    for name, dtype in arrow_dtypes.items():
        frame.insert(table.schema.get_field_index(name), name, pd.array(table[name], dtype))
    return frame


def _score_to_pandas(
    scorer: RowScorer,
    schema: pa.Schema,
    arrow_dtypes: Mapping[str, pd.ArrowDtype],
    _token: str,
    block: TableBlock,
) -> pd.DataFrame:
    """dask hashes `_token`, so that a rewritten store gets new task keys."""
    return _to_pandas(_score_to_arrow(scorer, schema, block), arrow_dtypes)


def _score_pandas_frame(source: TableSource, schema: FrameSchema, scorer: RowScorer) -> Any:
    """For a pandas or dask frame, whose index and passthrough columns never go through Arrow."""
    passthrough = {
        n: schema.names.index(n) for n in source.passthrough_columns if n not in schema.index
    }
    if schema.in_memory:
        results = score_arrays(source, scorer, order="F")
        frames = [
            pd.DataFrame(results[f.name], columns=f.columns, copy=False) for f in scorer.fields
        ]
        if scorer.cluster_names:
            names = pd.Categorical.from_codes(results["label"], list(scorer.cluster_names))
            frames.insert(1, pd.DataFrame({"label_name": names}))
        return _join_passthrough(pd.concat(frames, axis=1), scorer, passthrough, schema.frame)
    empty_part = FrameChunk(pd.DataFrame(), schema.names, {})
    template = TableBlock(empty_part, source.selected_features, source.preprocessing, {})
    score = functools.partial(_score_partition, scorer, template, passthrough)
    meta = score(dask.dataframe.utils.make_meta(schema.frame))
    if scorer.cluster_names:
        meta["label_name"] = meta["label_name"].cat.set_categories(scorer.cluster_names)
    return schema.frame.map_partitions(score, meta=meta, enforce_metadata=False)


def _score_partition(
    scorer: RowScorer, template: TableBlock, passthrough: Mapping[str, int], frame: pd.DataFrame
) -> pd.DataFrame:
    partition = replace(template.partition, frame=frame)  # type: ignore[type-var]
    block = replace(template, partition=partition)
    results = _score_to_arrow(scorer, build_result_schema([], scorer), block).to_pandas()
    return _join_passthrough(results, scorer, passthrough, frame)


def _join_passthrough(
    results: pd.DataFrame, scorer: RowScorer, passthrough: Mapping[str, int], frame: pd.DataFrame
) -> pd.DataFrame:
    """`passthrough` maps names to column indices of `frame`, whose index the result takes."""
    fields = [pa.field(name, pa.null()) for name in passthrough]
    names = build_result_schema(fields, scorer).names[: len(fields)]
    inputs = frame.iloc[:, list(passthrough.values())].set_axis(names, axis=1)
    return pd.concat([inputs.reset_index(drop=True), results], axis=1).set_axis(frame.index)
