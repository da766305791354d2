"""The format of each image's results under `combine="samples"`, which is the image's own."""

import math
from typing import NoReturn

from dfcm.errors import InputError
from dfcm.outputs.registry import IMAGE_DIRECTORIES, OutputWriter, get_output_format
from dfcm.sources.source import RowSource


def get_directory_name(field: str | None) -> str:
    return next(name for name, held in IMAGE_DIRECTORIES.items() if held == (field or "label"))


def choose_image_writer(image: RowSource, field: str | None) -> tuple[str, type[OutputWriter]]:
    """The suffix and the writer. JPEG is lossy, so it gets PNG, which holds only integers."""
    assert image.schema.stored_at
    name = image.schema.stored_at.name.lower()
    if image.format_name == "NIfTI file":
        suffix = ".nii.gz" if name.endswith(".gz") else ".nii"
        return suffix, get_output_format(suffix).load_writer()
    from dfcm.outputs import geotiff_writer

    if name.endswith((".png", ".jpg", ".jpeg")) and field in (None, "label"):
        return ".png", geotiff_writer.PngWriter
    is_stack = math.prod(image.shape[:-2]) > 1
    writer = geotiff_writer.TiffStackWriter if is_stack else geotiff_writer.GeoTiffWriter
    return ".tiff" if name.endswith(".tiff") else ".tif", writer


def reject_single_input(source: RowSource) -> NoReturn:
    raise InputError(
        'Only combine="samples" writes a directory of images. Give the output a suffix, such as '
        ".zarr, .parquet or .tif."
    )
