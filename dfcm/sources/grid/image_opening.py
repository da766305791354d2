"""Open an input under `combine="samples"` or `input_scale`: list, name and mask its images."""

import logging
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from glob import has_magic
from typing import Any, cast

from dfcm.dataflow import thread_executor
from dfcm.errors import InputError, format_count
from dfcm.sources.file_listing import InputFiles
from dfcm.sources.grid.feature_selection import find_subject, get_file_stem
from dfcm.sources.grid.grid_source import GridSource
from dfcm.sources.grid.image_collection import ImageCollection
from dfcm.sources.grid.median import compute_median
from dfcm.sources.options import ReadOptions
from dfcm.sources.registry import PATH_TYPES, POLYGON_SUFFIXES
from dfcm.sources.schema import FeatureSelection, FeatureSignature, Note, SourceSchema
from dfcm.sources.source import RowSource
from dfcm.storage.location import Location

log = logging.getLogger("dfcm")

type Opener = Callable[[Any, ReadOptions, FeatureSignature | None], RowSource]

_IMAGE_SUFFIX = re.compile(r"\.(nii(\.gz)?|tiff?|png|jpe?g|jp2|vrt)$", re.IGNORECASE)
_MAX_NOTES = 8
_UNSCALED_ROWS_WARNING = (
    "The model was fitted on images divided by their medians. This input is not an image, so its "
    "rows must already be divided."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _CollectionSchema(SourceSchema):
    is_table = False


def open_images(
    target: Any, options: ReadOptions, model: FeatureSignature | None, open_one: Opener
) -> RowSource:
    """For `combine="samples"`, and for any input of a `model` that was fitted so."""
    scale, is_grouped = options.input_scale, options.group_by == "input"
    has_sample_model = model is not None and model.row_filters.combine == "samples"
    if scale == "auto" and (model or is_grouped):  # an image's own model needs no scaling
        scale = model.row_filters.input_scale if model else None
    paths = target if isinstance(target, list | tuple) else [target]
    if paths and options.combine != "features" and all(isinstance(p, PATH_TYPES) for p in paths):
        inputs, files = _list_images(paths, options)
        is_explicit = options.combine == "samples" or (is_grouped and files == inputs.locations)
        if len(files) > (0 if is_explicit else 1) and (is_explicit or has_sample_model):
            return _open_collection(target, inputs, files, options, scale, model, open_one)
    if options.combine == "samples":
        raise InputError(
            'combine="samples" takes NIfTI, GeoTIFF, TIFF, PNG, JPEG, JPEG 2000 or VRT files, and '
            "this input has none. Leave it out, or name such files."
        )
    if scale and model is None:
        raise InputError('input_scale="median" needs combine="samples" (--combine samples).')
    source = open_one(target, options, model)
    if not (scale or has_sample_model):  # a table with a column named "input"
        return source
    source.signature = _record_scale(source.signature, scale)
    if scale and isinstance(source, GridSource) and len(source.shape) > 1:
        return source.with_divisor(compute_median(source))
    if scale and options.input_scale != "auto":
        raise InputError(
            f"input_scale= needs an image, and {source.name} is not one. Leave it out."
        )
    if scale:
        log.warning(_UNSCALED_ROWS_WARNING)
    return source


def _record_scale(signature: FeatureSignature, scale: str | None) -> FeatureSignature:
    filters = replace(signature.row_filters, combine="samples", input_scale=scale)
    # With lists it equals a loaded model's signature, so the input is not opened again.
    return replace(signature, row_filters=filters, key_columns=[], date_columns=[])


def _list_images(paths: Sequence[Any], options: ReadOptions) -> tuple[InputFiles, list[Location]]:
    """The listing of `paths`, and its image files that are not hidden."""
    locations = [Location.from_path(path, options.storage_options) for path in paths]
    inputs, named = InputFiles.from_locations(locations), {file.path for file in locations}
    root = posixpath.commonpath([*inputs.files, *named])
    visible = [f for f in inputs.locations if f.path in named or "/." not in f.path[len(root) :]]
    files = [file for file in visible if _IMAGE_SUFFIX.search(file.name)]
    others = [f for f in visible if f.path in named and not _IMAGE_SUFFIX.search(f.name)]
    if files and others:
        raise InputError(f"{others[0]} is not an image, unlike {files[0]}. Name only images.")
    return inputs, files


def _name_inputs(files: Sequence[Location]) -> list[str]:
    """The files' stems. If two are equal, the directories and then the suffixes are added."""
    paths = [f"{file.parent.path}/{file.name}" for file in files]
    root = posixpath.commonpath(map(posixpath.dirname, paths))
    joined = [path[len(root) :].strip("/").replace("/", "_") for path in paths]
    for names in (
        [get_file_stem(file.name) for file in files],
        [get_file_stem(name) for name in joined],
        [name.replace(".", "_") for name in joined],
    ):
        if len({name.casefold() for name in names}) == len(names):  # as on macOS and Windows
            return names
    return [f"{name}_{number}" for number, name in enumerate(names, 1)]


def _pair_masks(files: Sequence[Location], options: ReadOptions) -> list[list[Any]]:
    """Each image's masks. A pattern, a directory or several grids give one to each image."""
    items = options.mask if isinstance(options.mask, list | tuple) else [options.mask]
    shared, grids, series = list[Any](), list[Any](), list[list[Any]]()
    for item in [] if options.mask is None else items:
        if not isinstance(item, PATH_TYPES):
            grids.append(item)
            continue
        inputs, images = _list_images([item], options)
        location = inputs.first_location
        if location.path not in inputs.files and (images or has_magic(location.path)):
            series.append(images or inputs.locations)
        else:
            (shared if location.name.lower().endswith(POLYGON_SUFFIXES) else grids).append(location)
    shared, series = (shared, [*series, grids]) if len(grids) > 1 else (shared + grids, series)
    for masks in series:
        if len(masks) != len(files):
            raise InputError(
                f"mask= gives {format_count(len(masks), 'mask')} for "
                f"{format_count(len(files), 'image')}. Give one for each image, in the same order, "
                "or one file for all."
            )
        for file, mask in zip(files, masks, strict=True):
            subjects = {find_subject(file.path), find_subject(getattr(mask, "path", ""))}
            if len(subjects - {""}) > 1:
                raise InputError(
                    f"mask= pairs {file} with {mask}, which names another subject. Give one mask "
                    "for each image, in the same order."
                )
    return [[*shared, *(masks[index] for masks in series)] for index in range(len(files))]


def _open_collection(
    target: Any,
    inputs: InputFiles,
    files: list[Location],
    options: ReadOptions,
    scale: str | None,
    model: FeatureSignature | None,
    open_one: Opener,
) -> ImageCollection:
    masks, common = (
        _pair_masks(files, options),
        replace(options, combine="auto", input_scale="auto"),
    )
    if options.group_by == "input":
        common = replace(common, group_by=None)

    def open_image(index: int, signature: FeatureSignature | None = model) -> GridSource:
        try:
            image = open_one(files[index], replace(common, mask=masks[index] or None), signature)
            image.require_neighbors('combine="samples"')
        except InputError as error:
            if files[index].name in str(error):
                raise
            raise InputError(f"{files[index]}: {error}") from None
        return cast(GridSource, image)

    first, *_ = images = list(thread_executor.map_in_order(open_image, range(len(files))))
    for index, image in enumerate(images):
        if image.n_features != first.n_features:
            raise InputError(
                f"{first.name} has {format_count(first.n_features, 'band')}, but {image.name} has "
                f"{image.n_features}. Choose bands that all images have with columns= (--columns), "
                "or fit them separately."
            )
        if model is None and image.features != first.features:  # match the bands by name
            images[index] = open_image(index, first.signature)
    if scale == "auto":
        scale = "median" if all(image.format_name == "NIfTI file" for image in images) else None
    read_paths = {path for image in images for path in image.files or ()}
    skipped = [posixpath.basename(path) for path in inputs.files if path not in read_paths]
    notes = list(dict.fromkeys(note for image in images for note in image.note_records))
    if (excess := len(notes) - _MAX_NOTES) > 0:
        notes[_MAX_NOTES:] = [
            Note.from_text(f"{excess:,} more notes on single images are not shown.")
        ]
    summary = Note("samples", detail=format_count(len(files), "image"))
    notes += [
        summary,
        *Note.from_names("passed over", skipped),
        *([Note("median")] if scale else []),
    ]
    inputs = inputs.filter_files(_IMAGE_SUFFIX.search)  # type: ignore[arg-type]
    schema = _CollectionSchema(
        format_name="collection of images",
        inputs=inputs,
        origin=inputs.origin,
        stored_at=first.schema.stored_at,
    )
    signature = _record_scale(first.signature, scale)
    for image in images:  # a model of one image then matches the collection
        image.signature = signature
    selection = FeatureSelection(schema=schema, signature=signature, options=options, notes=notes)
    return ImageCollection(selection, target, dict(zip(_name_inputs(files), images, strict=True)))
