"""Opening an input: describe its schema, select its features, and create its source."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dfcm.errors import InputError, format_names
from dfcm.sources.grid.schema import apply_model_rule, record_row_filters
from dfcm.sources.options import ReadOptions
from dfcm.sources.registry import describe_input
from dfcm.sources.schema import FeatureSignature, Note, SourceSchema, expand_patterns
from dfcm.sources.source import RowSource
from dfcm.sources.weights import convert_weights

Names = str | Iterable[str] | None

_MISSING_MASK_WARNING = (
    "The model was fitted with a mask and this input has none, so every row counts. Give its mask "
    "with mask= (--mask)."
)


def open_data(
    source: Any,
    columns: Names = None,
    keep: Names = None,
    variable: Names = None,
    feature_dim: str | int | None = None,
    storage_options: dict[str, Any] | None = None,
    *,
    exclude_columns: Names = None,
    mask: Any = None,
    mask_exclude_values: Iterable[float] | float | None = None,
    mask_exclude_bits: Iterable[int] | int | None = None,
    reference_grid: Any = None,
    combine: str = "auto",
    input_scale: str | None = "auto",
    where: Mapping[str, Any] | Names = None,
    na_values: Any = None,
    absent_chunks: str = "error",
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str = "utf-8",
) -> RowSource:
    """Open an input with reading options, to pass wherever dfcm takes `X`.

    Parameters
    ----------
    source : path, URL, list of them, array, data frame, xarray object, AnnData or RowSource
        The input. A list of paths, a directory or a glob pattern is one input. A `RowSource` is
        opened again with only the options of this call.
    columns : str or list of str, default=None
        The columns or bands to use as features, by name or by a pattern such as `"pca*"`. An exact
        name wins over a pattern. By default, a table's numeric columns that are not keys.
    keep : str or list of str, default=None
        Names or patterns of the columns to copy to the output, beside the index and the keys. By
        default, a fitted model keeps those of its fit; `[]` keeps none.
    variable : str or list of str, default=None
        The arrays to read from a zarr group, NetCDF file or Dataset; a spreadsheet's sheet; or
        AnnData's matrix, such as `"obsm/X_pca"` or `"layers/counts"`, by default `"X"`.
    feature_dim : str or int, default=None
        The name or index of the array dimension that holds the features. `"none"` makes every
        element a row. By default it is inferred from the dimensions' names and sizes.
    storage_options : dict, default=None
        Options for fsspec, such as credentials. They are never stored in a model or logged.
    exclude_columns : str or list of str, default=None
        Names or patterns of the columns or bands that are not features.
    mask : array, path or list of them, default=None
        Arrays, raster files or polygon files. A row is left out where any mask is 0 or outside all
        of its polygons. A quality band such as `SCL` or `QA_PIXEL` leaves out clouds instead.
    mask_exclude_values : float or list of float, default=None
        The mask values that leave a row out, in place of the mask's default rule.
    mask_exclude_bits : int or list of int, default=None
        The mask bits, from 0 to 63, that leave a row out, in place of the mask's default rule.
    reference_grid : path or URL, default=None
        A raster file onto whose grid every input raster is warped.
    combine : {"auto", "features", "samples"}, default="auto"
        `"features"` stacks several images of one shape as the bands of one image. `"samples"` pools
        the pixels of independent images of any shapes, and pairs a pattern in `mask` with them.
    input_scale : {"auto", "median"} or None, default="auto"
        Under `"samples"`, `"median"` divides each image by its median. `"auto"` does so for NIfTI
        files, and for a fitted model it repeats what the fit did.
    where : dict, str or list of str, default=None
        The partitions to read, such as `{"day": ["mon", "tue"]}`, or conditions that must all hold,
        such as `["dt>=2027-01-01", "dt<2027-02-01"]`. The operators are =, !=, <, <=, > and >=.
    na_values : scalar or list, default=None
        Values that mean missing, beside those that the format declares.
    absent_chunks : {"error", "fill"}, default="error"
        `"fill"` reads an absent zarr chunk as the fill value. With `"error"` it is an error,
        unless the fill value means missing.
    separator : str, default=None
        A text table's delimiter: one ASCII character, or `"tab"`. By default it is detected.
    decimal : {".", ","}, default=None
        A text table's decimal mark. By default it is detected.
    header : bool, default=None
        Whether a text table or sheet has a row of column names. By default it is detected.
    skip_rows : int, default=None
        The number of lines before a text table or sheet. By default title lines are detected.
    encoding : str, default="utf-8"
        A text table's character encoding.

    Returns
    -------
    RowSource
        The opened input. Its `notes` list the defaults that were chosen and what was left out.

    Raises
    ------
    InputError
        If an option is invalid or does not apply to the input's format, if the input is
        unsupported, corrupt or has no features, or if it is ambiguous. The message names the
        option that resolves it.
    """
    arguments = dict(locals())
    target = arguments.pop("source")
    target = target.target if isinstance(target, RowSource) else target
    return open_source(UnopenedInput(target, ReadOptions.from_arguments(**arguments)))


class UnopenedInput(NamedTuple):
    """An input and its options, for `open_source` to open with a model's features."""

    target: Any
    options: ReadOptions


def open_source(
    data: Any, model: FeatureSignature | None = None, weight: str | None = None
) -> RowSource:
    """Open `data` with the features of `model`, if any, and the weights in the column `weight`."""
    if isinstance(data, RowSource) and weight is None and model in (None, data.signature):
        return data
    target, user_options = (
        (data.target, data.options)
        if isinstance(data, RowSource | UnopenedInput)
        else (data, ReadOptions())
    )
    options = user_options if model is None else model.row_filters.add_na_values(user_options)
    can_reuse_schema = isinstance(data, RowSource) and options is user_options
    options = replace(options, weight=weight) if weight else options
    has_sample_model = model is not None and model.row_filters.combine == "samples"
    has_image_option = options.input_scale == "median" or options.group_by == "input"
    if has_sample_model or options.combine == "samples" or has_image_option:
        from dfcm.sources.grid.image_opening import open_images

        return open_images(target, options, model, _open_single_input)
    return _open_single_input(target, options, model, data.schema if can_reuse_schema else None)


def _open_single_input(
    target: Any,
    options: ReadOptions,
    model: FeatureSignature | None,
    schema: SourceSchema | None = None,
) -> RowSource:
    if schema is None:
        # A model's variables may be in subgroups, which are not listed by default.
        nested = tuple(model.variable or ()) if model else ()
        schema = describe_input(target, replace(options, nested_variables=nested))
    source = _create_source(target, schema, options, model)
    if model is not None:
        _require_model_features(source, model)
    elif source.n_features == 0:
        raise InputError(
            f"Found 0 feature(s) (shape={(*source.shape, 0)}) while a minimum of 1 is required."
        )
    return source


def open_weighted_source(
    data: Any, sample_weight: Any, model: FeatureSignature | None
) -> tuple[RowSource, Any]:
    """The source and its weight array. That is None for a column name: the source reads those."""
    if sample_weight is None or isinstance(sample_weight, str):
        return open_source(data, model, sample_weight), None
    source = open_source(data, model)
    return source, convert_weights(sample_weight, source)


def _create_source(
    target: Any, schema: Any, options: ReadOptions, model: FeatureSignature | None
) -> RowSource:
    selection: Any  # a `FeatureSelection` of the type that `create` takes
    create: Callable[[Any, Any], RowSource]
    absent_columns: list[str] = []
    if model is not None and model.kept_columns and options.inherits_keep and schema.is_table:
        options, absent_columns = _inherit_kept_columns(schema, options, model)
    if options.group_by is not None and (schema.is_matrix or not schema.is_table):
        raise InputError(
            f"group_by={options.group_by!r} needs a table with that column and dense features; "
            f"got a {schema.format_name}. To fit each image file alone, pass group_by='input' and "
            'combine="samples".'
        )
    if schema.is_matrix:
        from dfcm.sources.matrix.matrix_source import MatrixSource, select_matrix

        selection, create = select_matrix(schema, options, model), MatrixSource
    elif schema.is_table:
        from dfcm.sources.table import column_selection, table_source

        selection = column_selection.select_columns(schema, options, model)
        create = table_source.create_table_source
    else:
        from dfcm.sources.grid import feature_selection, grid_source

        if model is not None:
            schema = replace(schema, masks=apply_model_rule(schema.masks, model.row_filters))
        selection, create = (
            feature_selection.select_features(schema, options, model),
            grid_source.create_grid_source,
        )
    masks, notes = getattr(selection.schema, "masks", ()), list(selection.notes)
    if model is not None and model.row_filters.is_masked and not masks:
        notes.append(Note.from_text(_MISSING_MASK_WARNING))
    notes += Note.from_names("left out", absent_columns, "kept by the fit but absent here")
    filters = record_row_filters(masks, options)
    signature = replace(selection.signature, row_filters=filters, kept_columns=options.keep)
    return create(replace(selection, signature=signature, notes=notes), target)


def _inherit_kept_columns(
    schema: Any, options: ReadOptions, model: FeatureSignature
) -> tuple[ReadOptions, list[str]]:
    """`options` with the model's `keep=`, and the names or patterns that match no column."""
    names = getattr(schema, "parent", schema).list_columns() if schema.is_matrix else schema.types
    absent = [p for p in model.kept_columns if expand_patterns([p], names)[0] not in names]
    return replace(options, keep=tuple(p for p in model.kept_columns if p not in absent)), absent


def _require_model_features(source: RowSource, model: FeatureSignature) -> None:
    if source.n_features != model.n_features:
        raise InputError(
            f"X has {source.n_features} features, but FuzzyCMeans is expecting {model.n_features} "
            "features as input. Give it the features that it was fitted on."
        )
    if not source.options.exclude_columns:
        return
    names = {*(source.columns or ()), *(source.features or ())}
    if excluded := names.intersection(expand_patterns(source.options.exclude_columns, names)):
        raise InputError(
            f"exclude_columns= names {format_names(sorted(excluded))}, which the model was fitted "
            "on. Remove it from exclude_columns=, or fit a new model without init=."
        )
