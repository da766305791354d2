"""Sliding-window means on a grid of any dimension, and labels from membership planes."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dfcm.array_types import Array
from dfcm.errors import InputError, require_number
from dfcm.kernels.cpu.compilation import get_kernel

MAX_WINDOW = 101


def get_window_radius(name: str, window: int) -> int:
    """Validate the window width of the parameter `name`, and return its radius in pixels."""
    require_number(name, window, 1, integer=True)
    if window % 2 == 0 or window > MAX_WINDOW:
        raise InputError(
            f"{name} is the width of a window around a pixel, so it must be odd, and at most "
            f"{MAX_WINDOW}; got {name}={window}."
        )
    return int(window) // 2


def _build_window_sum_loop() -> Callable[..., None]:
    def sum_along_axis(values: Array, first: int, radius: int, out: Array) -> None:
        """Arrays are (before, axis, after). The summation order is independent of the tiling."""
        length, count, after = values.shape[1], out.shape[1], out.shape[2]
        step = max(2048 // after, 1)  # indices per batch, so that the sums stay in the cache
        for b in range(out.shape[0]):
            source, target = values[b].reshape(-1), out[b].reshape(-1)
            for start in range(0, count, step):
                stop = min(start + step, count)
                target[start * after : stop * after] = 0
                for shift in range(first - radius, first + radius + 1):
                    low, high = max(start, -shift), min(stop, length - shift)
                    if low < high:
                        sums = target[low * after : high * after]
                        terms = source[(low + shift) * after : (high + shift) * after]
                        for i in range(len(sums)):
                            sums[i] += terms[i]

    return sum_along_axis


def _compute_window_sums(plane: Array, radius: int, inner: tuple[slice, ...]) -> Array:
    loop = get_kernel(_build_window_sum_loop, plane.dtype)
    for axis, axis_slice in enumerate(inner):
        before, after = plane.shape[:axis], plane.shape[axis + 1 :]
        sums = np.empty((*before, axis_slice.stop - axis_slice.start, *after), plane.dtype)
        shape_3d = (math.prod(before), -1, math.prod(after))
        values = np.ascontiguousarray(plane).reshape(shape_3d)
        loop(values, axis_slice.start, radius, sums.reshape(shape_3d))
        plane = sums
    return plane


def compute_window_means(
    planes: Array, usable: Array, radius: int, inner: tuple[slice, ...]
) -> Iterator[Array]:
    """Yield each plane's mean over the `usable` pixels of each window in the `inner` region.

    The mean is 0 at a pixel that is not usable itself.
    """
    is_all_usable, dtype = usable.all(), planes.dtype
    counts = _compute_window_sums(usable.astype(dtype), radius, inner)
    inverse_counts = usable[inner] / np.maximum(counts, 1)
    for plane in planes:
        masked = plane if is_all_usable else np.where(usable, plane, 0)
        sums = _compute_window_sums(masked, radius, inner)
        yield np.multiply(sums, inverse_counts, out=sums)


def _build_argmax_loop() -> Callable[..., None]:
    def find_labels(planes: Array, has_noise_cluster: bool, labels: Array) -> None:
        for i in range(len(labels)):
            label, largest, noise = -1, planes[0, i] - 1, 1.0
            for j in range(planes.shape[0]):
                membership = planes[j, i]
                label, largest = (j, membership) if membership > largest else (label, largest)
                noise -= membership
            labels[i] = -1 if has_noise_cluster and noise > largest else label

    return find_labels


def compute_argmax_labels(planes: Array, has_noise_cluster: bool) -> Array:
    """(n,) labels from (k, n) memberships; −1 for NaN, or if the noise membership is largest."""
    labels = np.empty(planes.shape[1], np.int32)
    get_kernel(_build_argmax_loop, planes.dtype)(planes, has_noise_cluster, labels)
    return labels
