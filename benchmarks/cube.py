"""Time a fit of a cube with one chunk per time step, relative to one read of the cube."""

import numpy as np
import zarr
from common import (
    disable_cache,
    make_blobs,
    make_temp_directory,
    measure_time,
    print_header,
    print_row,
)

import dfcm

SIDE = 512

print_header(f"steps of {SIDE} × {SIDE}", "fit, s", "one read, s", "ratio")
dfcm.FuzzyCMeans(6).fit(make_blobs(1000, 250, 6))  # loads the compiled kernels
for steps in (250, 1000):
    with make_temp_directory() as root, disable_cache():
        layout = {"chunks": (1, SIDE, SIDE), "dimension_names": ("time", "y", "x"), "dtype": "f4"}
        cube = zarr.create_array(root / "x.zarr", shape=(steps, SIDE, SIDE), **layout)
        rng = np.random.default_rng(0)
        labels, starts = rng.integers(6, size=(SIDE, SIDE)), range(0, steps, 25)
        for start in starts:
            noise = rng.standard_normal((25, SIDE, SIDE), "f4")
            cube[start : start + 25] = rng.standard_normal((25, 6), "f4")[:, labels] + noise
        read_time = measure_time(lambda: [len(cube[start : start + 25]) for start in starts], 2)
        data = dfcm.open_data(root / "x.zarr", feature_dim="time")
        fit_time = measure_time(lambda: dfcm.FuzzyCMeans(6, random_state=0).fit(data), 1)
        print_row(steps, fit_time, read_time, fit_time / read_time)
