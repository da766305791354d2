"""An image's median, by radix selection: two histograms of the bits of its float32 values."""

import functools

import numpy as np

from dfcm.dataflow.blocks import RowBatch
from dfcm.errors import InputError
from dfcm.sources.grid.grid_source import GridSource

_DIGIT_BITS = 16


def _count_digits(high_digits: np.ndarray | None, batch: RowBatch) -> np.ndarray:
    """A histogram of the high digits; or of the low digits, for each of `high_digits`."""
    values = batch.rows[batch.rows == batch.rows].astype(np.float32, copy=False)
    keys = np.maximum(values.view(np.int32), 0)  # positive floats are ordered as their bits are
    high, base = keys >> _DIGIT_BITS, 1 << _DIGIT_BITS
    if high_digits is None:
        return np.bincount(high, minlength=base)
    return np.array([np.bincount(keys[high == d] % base, minlength=base) for d in high_digits])


def compute_median(image: GridSource) -> float:
    """Over all bands' values that are neither masked nor missing. It is 1 if there are none."""
    blocks = image.load_if_small().plan_layout().blocks
    counts = np.cumsum([blocks.reduce("median", functools.partial(_count_digits, None))])
    if not (total := counts[-1]):
        return 1.0
    ranks = np.array([(total - 1) // 2, total // 2])
    high = np.searchsorted(counts, ranks, side="right")
    ranks -= np.where(high > 0, counts[high - 1], 0)
    low_counts = blocks.reduce("median", functools.partial(_count_digits, high)).cumsum(axis=1)
    low = (low_counts <= ranks[:, None]).sum(axis=1)
    middle = (high << _DIGIT_BITS | low).astype(np.int32).view(np.float32)
    if not 0 < middle[0] <= middle[1] < np.inf:
        raise InputError(
            f'input_scale="median" cannot divide {image.name} by its median, as half or more of '
            f"its values are {'infinite' if middle[0] else '0 or negative'}. Leave out its "
            "background with na_values= (--na-values 0) or mask= (--mask), or pass "
            "input_scale=None (--input-scale none)."
        )
    return float(middle.mean(dtype=np.float64))
