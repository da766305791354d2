"""Detect a truncated classic NetCDF file.

The netCDF library reads the missing end as zeros, and does not expose the offsets of variables.
"""

import math
import os
from typing import BinaryIO

from dfcm.errors import translate_read_errors

_ITEM_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))  # by type code


def require_complete_if_classic(path: str, display_name: object) -> None:
    """Raise InputError about `display_name` if `path` is a truncated classic NetCDF file."""
    parse_errors = ValueError, LookupError, OverflowError
    with translate_read_errors(display_name, *parse_errors), open(path, "rb") as stream:
        size = os.path.getsize(path)
        if stream.peek(3).startswith(b"CDF") and size < (end := _compute_data_end(stream)):
            raise ValueError(f"it has {size:,} bytes, and its header declares {end:,}")


def _compute_data_end(stream: BinaryIO) -> int:
    """Return the offset at which the values end, from the header in `stream`."""
    version = stream.read(4)[3]

    def read_integer(size: int = 8 if version == 5 else 4) -> int:
        if len(data := stream.read(size)) < size:
            raise ValueError("its header is incomplete")
        return int.from_bytes(data)

    def read_list_length() -> int:
        stream.seek(4, os.SEEK_CUR)  # the list's tag
        return read_integer()

    def skip_array(item_size: int = 1) -> None:
        stream.seek((item_size * read_integer() + 3) // 4 * 4, os.SEEK_CUR)

    def skip_attributes() -> None:
        for _ in range(read_list_length()):
            skip_array()
            skip_array(_ITEM_SIZES[read_integer(4)])

    record_count = read_integer()
    dim_lengths, ends, record_ends, record_sizes = [], [0], [], []
    for _ in range(read_list_length()):
        skip_array()
        dim_lengths.append(read_integer())
    skip_attributes()
    for _ in range(read_list_length()):
        skip_array()
        shape = [dim_lengths[read_integer()] for _ in range(read_integer())]
        skip_attributes()
        size = _ITEM_SIZES[read_integer(4)] * math.prod(filter(None, shape))
        read_integer()  # the padded size, which overflows at 4 GiB
        end = read_integer(4 if version == 1 else 8) + size
        if 0 in shape:  # the record dimension has length 0
            record_ends.append(end)
            record_sizes.append(size)
        else:
            ends.append(end)
    if record_count and record_sizes:
        padding = sum(-size % 4 for size in record_sizes) if len(record_sizes) > 1 else 0
        ends.append(max(record_ends) + (record_count - 1) * (sum(record_sizes) + padding))
    return max(ends)
