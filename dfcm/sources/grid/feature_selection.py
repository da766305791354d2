"""Select a grid's variables, feature dimension and features, and name features after files."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dfcm.errors import InputError, format_names
from dfcm.sources.grid.coordinates import X_AXIS_NAMES
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema, GridVariable
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import (
    FeatureSelection,
    FeatureSignature,
    Note,
    deduplicate_names,
    expand_patterns,
    find_numbering_start,
    match_feature_names,
)

_FILE_SUFFIX = re.compile(r"(\.ome)?\.[a-z]\w*(\.gz)?$", re.IGNORECASE)
_WORD_SEPARATOR = re.compile(r"[_ /]|(?<!\d)[-.]|[-.](?!\d)")  # does not split a date
_RESOLUTION = re.compile(r"\d+m")
_SUBJECT_ID = re.compile(r"(?<![a-z])(?:sub-[a-z\d]+|(?:sub|subj|subject|patient|case)[-_ ]?\d+)")
_MRI_CONTRAST = re.compile(r"(?<![a-z\d])(?:t[12](?:w|ce|gd)?|flair|pdw?|mprage)(?![a-z\d])")
# The number of a band, channel, echo or contrast; a wavelength; a date.
_FEATURE_NUMBER = re.compile(
    r"(?<![a-z])(?:b|band|c|ch|channel|w|e|echo|te|ti|inv|flip|pc)[-_ ]?\d+"
    r"|(?<![a-z])t[12](?!\d)|\d+ ?nm|\d{4}-\d\d-\d\d"
)
_BAND_WORD = re.compile(
    r"(?<![a-z])(?:[rgb]|red|green|blue|cyan|magenta|yellow|(?:sw|n|t)?ir|uv|rededge|thermal|pan"
    r"|depth|dapi|hoechst|[cegry]+fp|fitc|tritc|mcherry|cy\d|brightfield|phase)(?![a-z])"
)
SAMPLES_REMEDY = 'If they are independent images, pass combine="samples" (--combine samples).'
_SPATIAL_DIMS = {
    *(*X_AXIS_NAMES, "nlon", "west_east", "xi_rho", "ni"),
    *("y", "lat", "latitude", "rlat", "nlat", "northing", "south_north", "eta_rho", "nj"),
    *("z", "col", "row", "page", "slice"),
}
_CHANNEL_DIMS = {
    "band",
    "bands",
    "feature",
    "features",
    "channel",
    "channels",
    "wavelength",
    "variable",
}
_SPATIAL_UNITS = ("degrees_", "degree_", "degreesN", "degreesE")
_MAX_COLOR_COUNT, _MAX_BAND_COUNT = 4, 16  # for an unnamed last axis to count as features
_NO_DIM = "none"  # the `feature_dim` that makes every element a row
_NO_FEATURE_LEFT = "{} has no feature left. Check exclude_columns=, or name some with columns=."


class VariableSelection(NamedTuple):
    name: str
    variable: GridVariable
    feature_indices: list[int] | None = None  # along the feature axis; None selects all


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GridFeatureSelection(FeatureSelection):
    schema: GridSchema
    selections: list[VariableSelection]
    axis: int | None  # the feature axis of the first variable
    signature: FeatureSignature


def select_features(
    schema: GridSchema, options: ReadOptions, model: FeatureSignature | None
) -> GridFeatureSelection:
    """Select the features that `options` request, in the order of the fitted `model`, if any."""
    options.reject_options(f"a {schema.format_name}, which has no columns", "keep", "weight")
    if schema.scene and model:
        schema = schema.scene.describe_for_model(schema, options, model)
    names, notes = _select_variables(schema, options, model)
    first = schema.variables[names[0]]
    axis = _select_feature_axis(first, len(names), options, model)
    width = 1 if axis is None else first.shape[axis]
    if np.isnan(width):
        raise InputError("The number of features is unknown. Call compute_chunk_sizes() first.")
    features, aliases, renaming_notes = _get_feature_names(first, names, axis)
    total_count = len(names) * width

    selected, columns = None, options.columns or ()
    is_variable_list = not _drop_variable_names(schema, columns)
    if not is_variable_list or (options.variable and _match_variables(schema, columns) != names):
        selected = _resolve_features(schema, columns, features, aliases) or None
    patterns = _drop_variable_names(schema, options.exclude_columns)
    excluded = _resolve_features(schema, patterns, features, aliases)
    default_exclusions = {} if selected else _find_default_exclusions(schema, names, axis)
    if model:
        # A model fitted on all of n numbered bands does not identify n bands among a larger number.
        is_numbered = (
            model.columns is None and find_numbering_start(model.features or ()) is not None
        )
        available = selected or features
        has_other_count = model.n_features != len(available or ())
        expected = None if is_numbered and has_other_count else model.features
        selected = (
            match_feature_names(expected, available, schema.description, "feature", aliases)
            or selected
        )
        if selected or model.n_features == total_count:
            default_exclusions = {}
    is_filtered = bool(excluded or default_exclusions)
    if is_filtered:
        features = features or [str(index) for index in range(total_count)]
    indices = {name: i for labels in (aliases, features or ()) for i, name in enumerate(labels)}
    if features and is_filtered:
        dropped = {*default_exclusions, *(indices[name] for name in excluded)}
        selected = [name for name in selected or features if indices[name] not in dropped]
        if not selected:
            raise InputError(_NO_FEATURE_LEFT.format(schema.description))
        for reason in dict.fromkeys(default_exclusions.values()):
            omitted = (features[i] for i in default_exclusions if default_exclusions[i] == reason)
            notes += Note.from_names("left out", omitted, reason)

    selections = [VariableSelection(name, schema.variables[name]) for name in names]
    if selected and [indices[name] for name in selected] != list(range(total_count)):
        runs = itertools.groupby((indices[name] for name in selected), lambda i: i // width)
        selections = [
            selections[i]._replace(
                feature_indices=None if axis is None else [j % width for j in run]
            )
            for i, run in runs
        ]
    dim = first.dims[axis] if first.dims and axis is not None else axis
    variables = None if names == [UNNAMED_VARIABLE] else names
    named = selected if options.columns or is_filtered else model.columns if model else None
    signature = FeatureSignature(
        len(selected) if selected else total_count,
        selected or features,
        columns=variables if axis is None else named,
        variable=variables,
        feature_dim=_NO_DIM if dim is None else None if dim == len(first.shape) - 1 else dim,
    )
    return GridFeatureSelection(
        schema=schema,
        options=options,
        selections=selections,
        axis=axis,
        signature=signature,
        notes=[*schema.notes, *_create_axis_notes(first, dim, signature), *renaming_notes, *notes],
    )


def _create_axis_notes(
    first: GridVariable, dim: str | int | None, signature: FeatureSignature
) -> list[Note]:
    if dim is None:
        return Note.from_names("features", signature.features or ()) or [Note("one feature")]
    if not first.dims and len(first.shape) == 2:
        return []
    suffix = f" of {format_names(signature.variable)}" if signature.variable else ""
    name = dim if isinstance(dim, str) else f"axis {dim}"
    return [Note("along", (name,), f"the {signature.n_features:,} values{suffix}")]


def _select_variables(
    schema: GridSchema, options: ReadOptions, model: FeatureSignature | None
) -> tuple[list[str], list[Note]]:
    available, (default_names, notes) = schema.variables, _find_default_variables(schema)
    if UNNAMED_VARIABLE in available:
        options.reject_options(f"a {schema.format_name}", "variable")
        return [UNNAMED_VARIABLE], []
    requested: Sequence[str] | None = options.variable
    columns = _match_variables(schema, options.columns or ())
    if requested is None and columns and columns[0] in available:
        requested = columns
    if requested is None and model:
        requested = _find_model_variables(schema, default_names, model)
    excluded = _match_variables(schema, options.exclude_columns)
    names = [name for name in requested or default_names if name not in excluded]
    if not names and (requested or default_names):
        raise InputError(_NO_FEATURE_LEFT.format(schema.description))
    missing = [name for name in names if name not in available]
    variables = [available[name] for name in names if name in available]
    grids = {frozenset(zip(v.dims, v.shape, strict=True)) if v.dims else id(v) for v in variables}
    if missing or len(grids) != 1:
        problem = f"has no variable {format_names(missing)}" if missing else "is a group"
        members = [f"{n}({', '.join(v.dims)})" if v.dims else n for n, v in available.items()]
        raise InputError(
            f"{schema.description} {problem}, and holds: "
            f"{format_names([*members, *schema.groups], 20) or 'nothing'}. Choose one, or several "
            "that share their dimensions, with variable= (--variable)."
        )
    return names, [] if requested else notes


def _find_default_variables(schema: GridSchema) -> tuple[list[str], list[Note]]:
    """Return the variables that are read by default, and notes on why the others are not."""
    names_by_reason: dict[str, list[str]] = {"": []}
    for name, variable in schema.variables.items():
        is_numeric = variable.values.dtype.kind in "biuf" or name == UNNAMED_VARIABLE
        reason = variable.exclusion_reason or ("" if is_numeric else "not numeric")
        names_by_reason.setdefault(reason, []).append(name)
    names = names_by_reason.pop("")
    if len(names) > 1 and any(schema.variables[name].dims is None for name in names):
        names = []  # without dimension names, they may not share a grid
    return names, [Note("left out", tuple(n), reason) for reason, n in names_by_reason.items()]


def _find_model_variables(
    schema: GridSchema, default_names: list[str], model: FeatureSignature
) -> Sequence[str] | None:
    """Match the variables, columns or bands of `model` to variables. None selects the default."""
    candidates = [names for names in (model.variable, model.columns, model.features) if names]
    for names in candidates:
        if set(names) <= set(schema.variables):
            return names
    may_be_band_names = not model.variable or model.feature_dim == _NO_DIM
    if not candidates or (len(default_names) == 1 and may_be_band_names):
        return None
    return match_feature_names(candidates[0], schema.variables, schema.description, "variable")


def _match_variables(schema: GridSchema, patterns: Sequence[str]) -> list[str]:
    """Expand `patterns` to variable names. With only one variable, they refer to its bands."""
    is_group = len(schema.variables) > 1
    return expand_patterns(patterns, schema.variables) if is_group else list(patterns)


def _drop_variable_names(schema: GridSchema, patterns: Sequence[str]) -> list[str]:
    return [p for p in patterns if _match_variables(schema, [p])[0] not in schema.variables]


def _select_feature_axis(
    first: GridVariable, variable_count: int, options: ReadOptions, model: FeatureSignature | None
) -> int | None:
    """Return the feature axis of `first`, or None if each variable is one feature."""
    if options.feature_dim is not None:
        axis = _find_axis_index(first, options.feature_dim)
        if axis is None and options.feature_dim != _NO_DIM:
            raise InputError(
                f"feature_dim={options.feature_dim!r} is not in this array, which has "
                f"{_format_dims(first)}."
            )
        return axis
    if model and (dim := model.feature_dim) is not None:
        axis = _find_axis_index(first, dim)
        if axis is not None and (
            isinstance(dim, str) or first.shape[axis] * variable_count == model.n_features
        ):
            return axis
        has_axis = first.shape[1:] == (1,) or "channel" in _infer_dim_roles(first)
        if dim == _NO_DIM and model.n_features == variable_count and not has_axis:
            return None
    if variable_count > 1 or (first.dims and len(first.dims) == 1 and first.coords is not None):
        return None
    return _infer_feature_axis(first, model)


def _find_axis_index(variable: GridVariable, dim: str | int) -> int | None:
    dims, ndim = variable.dims or (), len(variable.shape)
    if isinstance(dim, int):
        return dim % ndim if -ndim <= dim < ndim else None
    return dims.index(dim) if dim in dims else None


def _format_dims(variable: GridVariable) -> str:
    return (
        f"dimensions {format_names(variable.dims)}" if variable.dims else f"shape {variable.shape}"
    )


def _infer_feature_axis(variable: GridVariable, model: FeatureSignature | None) -> int | None:
    """Return the only plausible feature axis, or None for a map or volume of one feature."""
    shape, roles = variable.shape, _infer_dim_roles(variable)
    if len(shape) < 2:
        raise InputError(
            f"Expected 2D array, got {len(shape)}D array of shape {shape}. Reshape your data to "
            "(rows, features): array.reshape(-1, 1) if it has a single feature."
        )
    if roles.count("channel") == 1:
        return roles.index("channel")
    # (x, y) and (row, col) often name the axes of a matrix rather than of a map.
    if set(roles) == {"space"} and variable.dims not in (("x", "y"), ("row", "col")):
        return None
    if roles:
        is_last_plausible = roles[-1] != "space" or variable.dims == ("row", "col")
    else:
        max_count = max(_MAX_COLOR_COUNT, min(_MAX_BAND_COUNT, min(shape[-3:-1]) // 2))
        is_last_plausible = len(shape) == 2 or shape[-1] <= max_count
    # The shape (n, steps, 1) may be n series of one variable, so it is an image only if square.
    may_be_series = (
        len(shape) == 3 and shape[0] != shape[1] > shape[2] == 1 and "space" not in roles
    )
    if is_last_plausible and not may_be_series:
        return len(shape) - 1
    matching_axes = [
        axis
        for axis, size in enumerate(shape)
        if model and size == model.n_features and roles[axis : axis + 1] != ["space"]
    ]
    if len(matching_axes) == 1:
        return matching_axes[0]
    if is_last_plausible:
        raise InputError(
            f"This array of {_format_dims(variable)} may be {shape[0]:,} series of {shape[1]:,} "
            "steps, or an image of one band. Pass feature_dim=1 (--feature-dim) for a row for each "
            "series, or feature_dim=-1 for a row for each element."
        )
    dims = variable.dims or ()
    nonspatial = [dim for dim, role in zip(dims, roles, strict=True) if role != "space"]
    example = (nonspatial or dims)[-1] if dims else -1 if shape[0] >= shape[-1] // 2 else 0
    raise InputError(
        f"It is not clear which dimension holds the features in this array of "
        f"{_format_dims(variable)}. Name it, as in feature_dim={example!r} (--feature-dim), or "
        f"pass feature_dim={_NO_DIM!r} if every element is a row."
    )


def _infer_dim_roles(variable: GridVariable) -> list[str]:
    """Return "space", "channel" or "" for each named dimension."""
    dims, spatial = variable.dims or (), set[str]()
    for name, coordinate in ({} if variable.coords is None else variable.coords.variables).items():
        # A list of stations has latitudes too, but along a dimension that is not a spatial axis.
        if (coordinate.ndim > 1 or coordinate.dims == (name,)) and (
            _has_spatial_attrs(coordinate)
            or str(name).lower().removeprefix("nav_") in _SPATIAL_DIMS
        ):
            spatial.update(coordinate.dims[-2:])
    spatial |= {dim for dim in dims if dim.lower() in _SPATIAL_DIMS}
    is_image = len(spatial) >= 2
    channels = {dim for dim in dims if dim.lower() in _CHANNEL_DIMS or (is_image and dim == "c")}
    inferred = dict.fromkeys(spatial, "space") | dict.fromkeys(channels, "channel")
    return [variable.roles.get(dim) or inferred.get(dim, "") for dim in dims]


def _has_spatial_attrs(coordinate: object) -> bool:
    attrs = getattr(coordinate, "attrs", {})
    standard_name = str(attrs.get("standard_name", ""))
    return (
        attrs.get("axis") in ("X", "Y")
        or str(attrs.get("units", "")).startswith(_SPATIAL_UNITS)
        or standard_name.endswith(("latitude", "longitude", "_x_coordinate", "_y_coordinate"))
    )


def _get_feature_names(
    first: GridVariable, variable_names: list[str], axis: int | None
) -> tuple[list[str] | None, list[str], list[Note]]:
    """Return the feature names, their aliases, and notes on duplicates that were renamed."""
    if axis is None:
        return None if variable_names == [UNNAMED_VARIABLE] else variable_names, [], []
    dim = first.dims[axis] if first.dims else None
    index = None if first.coords is None else first.coords.indexes.get(dim)
    coordinate_values = [] if index is None else [str(value) for value in index.astype(str)]
    declared = first.labels.get(dim or "")
    labels, aliases = (declared, coordinate_values) if declared else (coordinate_values, [])
    names, notes = deduplicate_names(labels) if labels else (None, [])
    if len(variable_names) == 1:
        return names, aliases, notes
    subscripts: Sequence[object] = names or range(first.shape[axis])
    return [f"{name}[{label}]" for name in variable_names for label in subscripts], [], notes


def _find_default_exclusions(
    schema: GridSchema, names: list[str], axis: int | None
) -> dict[int, str]:
    """Return why features are not read by default, by index among those of all the variables."""
    first = schema.variables[names[0]]
    if axis is None or not first.excluded_features:
        return {}
    if "space" in _infer_dim_roles(first)[axis : axis + 1]:
        return {}
    return {
        variable_index * first.shape[axis] + index: reason
        for variable_index, name in enumerate(names)
        for index, reason in schema.variables[name].excluded_features.items()
    }


def _resolve_features(
    schema: GridSchema, patterns: Sequence[str], features: list[str] | None, aliases: list[str]
) -> list[str]:
    """Expand `patterns` to feature names. An alias matches only exactly."""
    known = {*(features or ()), *aliases}
    expanded = [[p] if p in known else expand_patterns([p], features or ()) for p in patterns]
    names = list(dict.fromkeys(itertools.chain(*expanded)))
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{schema.description} has no feature {format_names(unknown)}. It has: "
            f"{format_names(features or (), 30) or 'none with a name'}."
        )
    return names


def derive_names_from_paths(paths: Sequence[str]) -> list[str]:
    """Name files by the words in which their names or paths differ: B02 for T32_0601_B02.tif."""
    stems = [_FILE_SUFFIX.sub("", path) for path in paths]
    name_words = [_WORD_SEPARATOR.split(stem.rpartition("/")[2]) for stem in stems]
    without_resolution = [
        [word for word in words if not _RESOLUTION.fullmatch(word)] or words for words in name_words
    ]
    for word_lists in (without_resolution, name_words, [_WORD_SEPARATOR.split(s) for s in stems]):
        if len(set(names := _join_differing_words(word_lists))) == len(paths):
            return names
    return [path.rpartition("/")[2] for path in paths]


def _join_differing_words(word_lists: list[list[str]]) -> list[str]:
    """Strip the leading and trailing words that all lists share, and join the rest with "_"."""
    for end in (0, -1):
        while min(map(len, word_lists)) > 1 and len({words[end] for words in word_lists}) == 1:
            word_lists = [words[:-1] if end else words[1:] for words in word_lists]
    return ["_".join(words) for words in word_lists]


def create_band_names(prefix: str, count: int, labels: Sequence[str] | None = None) -> list[str]:
    """Name a file's bands `prefix`_label or `prefix`_number, or `prefix` if there is only one."""
    return [prefix] if count == 1 else [f"{prefix}_{s}" for s in labels or range(1, count + 1)]


def get_band_labels(descriptions: Sequence[str | None], numbers: list[int]) -> dict[str, list[str]]:
    """Return `GridVariable.labels` for the 1-based band `numbers`, if all of them have names."""
    names = [descriptions[number - 1] for number in numbers]
    are_names = all(names) and names != [f"Band {n}" for n in numbers]  # ENVI's placeholders
    return {"band": [str(name) for name in names]} if are_names else {}


def get_file_stem(name: str) -> str:
    return _FILE_SUFFIX.sub("", name)


def find_subject(path: str) -> str:
    """The last subject ID in `path` without separators and leading zeros, such as "1", or ""."""
    subject = "".join(_SUBJECT_ID.findall(path.lower())[-1:])
    return re.sub(r"^(subject|subj|sub|patient|case)[-_ ]?0*(?=.)", "", subject)


def require_one_image(paths: Sequence[str], options: ReadOptions, has_color: bool = False) -> None:
    """Raise if same-shaped files without a georeference are probably independent images."""
    if options.combine == "features" or len(paths) < 2:
        return
    stems = [_FILE_SUFFIX.sub("", path).lower() for path in paths]
    contrasts = {tuple(_MRI_CONTRAST.findall(stem.rpartition("/")[2])) for stem in stems}
    if len(set(map(find_subject, stems)) - {""}) > 1:
        reason = "their names give different subjects"
    elif has_color:
        reason = "each is a color image"
    elif len({tuple(_FEATURE_NUMBER.findall(stem)) for stem in stems}) == len(paths):
        return
    elif len({re.sub(r"\d+", "", stem) for stem in stems}) == 1:
        reason = "their names differ only by a number"
    elif len(contrasts) == 1 and any(contrasts):
        reason = "their names give the same MRI contrast"
    elif all(path.lower().endswith((".png", ".jpg", ".jpeg")) for path in paths) and not all(
        _BAND_WORD.search(name.lower()) for name in derive_names_from_paths(paths)
    ):
        reason = "they are pictures whose names give no bands"
    else:
        return
    raise InputError(
        f"{format_names([path.rpartition('/')[2] for path in paths], 3)} seem to be independent "
        f"images: {reason}. Fit them one at a time, or under one model with "
        'combine="samples" (--combine samples). If they are the features of one image, pass '
        'combine="features" (--combine features).'
    )
