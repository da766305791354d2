"""Shared benchmark helpers: synthetic data, timing and Markdown tables."""

import contextlib
import logging
import tempfile
import time
import warnings
from pathlib import Path

import dask
import numpy as np

import dfcm
from dfcm.dataflow import progress

warnings.simplefilter("ignore")
logging.getLogger("dfcm").setLevel(logging.ERROR)


def make_blobs(n, d, k, spread=4.0, dtype=np.float32, seed=0):
    """Return `n` rows in `k` overlapping clusters. `seed` changes the rows but not the centers."""
    centers = np.random.default_rng(0).uniform(-10, 10, (k, d)).astype(dtype)
    rng = np.random.default_rng([1, seed])
    rows = rng.standard_normal((n, d), dtype)
    rows *= spread
    rows += centers[rng.integers(k, size=n)]
    return rows


def measure_time(function, repeats=3):
    """Return the minimum time of `repeats` calls, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_step_time(run, steps, repeats=3):
    """Return the marginal time of one step. `run(count)` must run `count` steps."""
    return (
        measure_time(lambda: run(1 + steps), repeats) - measure_time(lambda: run(1), repeats + 1)
    ) / steps


def measure_pass_time(X, init, steps=5, repeats=3, sample_weight=None, **params):
    """Return the mean time between the starts of consecutive passes, including the driver's."""
    parameters = {"m": 2, "init": init, "solver": "plain", "tol": 0, "max_iter": steps + 1} | params

    def run():
        start_times = []

        def record_pass_start(label, fraction):
            if label.startswith("pass") and fraction == 0:
                start_times.append(time.perf_counter())

        model = dfcm.FuzzyCMeans(len(init), random_state=0, **parameters)
        with progress.use_listener(record_pass_start):
            model.fit(X, sample_weight=sample_weight)
        return (start_times[-1] - start_times[1]) / steps  # pass 1 may include compilation

    return min(run() for _ in range(repeats))


def measure_interleaved(*functions, repeats=7):
    """Return each function's median time. Calls alternate, so that all have the same noise."""
    return np.median(
        [[measure_time(function, 1) for function in functions] for _ in range(repeats)], axis=0
    )


def disable_cache():
    return dask.config.set({"dfcm.cache-fraction": 0})


@contextlib.contextmanager
def make_temp_directory():
    with tempfile.TemporaryDirectory(prefix="dfcm-benchmark-") as name:
        yield Path(name)


def print_header(*names):
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


def format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_row(*cells):
    print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)
