"""Time a fitted model's methods relative to their baselines, on one thread."""

import sys

import dask
import numpy as np
import pandas as pd
from common import (
    disable_cache,
    make_blobs,
    make_temp_directory,
    measure_interleaved,
    print_header,
    print_row,
)
from sklearn.cluster import KMeans

import dfcm


def compare_times(name, function, baseline, target, call_count=1):
    loops = [lambda f=f: [f() for _ in range(call_count)] for f in (function, baseline)]
    dfcm_time, baseline_time = measure_interleaved(*loops) / call_count
    print_row(name, 1000 * dfcm_time, 1000 * baseline_time, dfcm_time / baseline_time, target)


def fit_model(X, **params):
    return dfcm.FuzzyCMeans(8, random_state=0, **params).fit(X)


def benchmark_single_row(frame, call_count):
    X, record = frame.to_numpy(), frame.iloc[0].to_dict()
    array_model = fit_model(X)
    frame_model = fit_model(frame)
    kmeans = KMeans(8, n_init=1).fit(X)
    first_row = X[:1].copy()
    for name, model, data, target in (
        ("numpy", array_model, first_row, 1.5),
        ("a dict", frame_model, record, 3.0),
    ):
        function, baseline = lambda m=model, d=data: m.predict(d), lambda: kmeans.predict(first_row)
        compare_times(
            f"one row from {name} / KMeans.predict", function, baseline, target, call_count
        )


def benchmark_preprocessing(frame, path):
    """Each pass reads the file again. A category's baseline is its stored indicator columns."""
    plan = pd.Series(np.random.default_rng(0).choice(["gold", "silver", "tin"], len(frame)))
    indicators = pd.get_dummies(plan, dtype=np.float32)
    frame.abs().assign(plan=plan, **indicators).to_parquet(path, row_group_size=1 << 18)

    def create_pass(*extra_columns, **params):
        source = dfcm.open_data(path, columns=[*frame, *extra_columns])
        model = fit_model(source, solver="sample", **params)
        return lambda: model.score(source)

    with disable_cache():
        compare_times(
            "a pass with log on two / without", create_pass(log=["a", "b"]), create_pass(), 1.3
        )
        compare_times(
            "a pass with a category / its indicators",
            create_pass("plan"),
            create_pass(*indicators),
            1.3,
        )
        compare_times("a pass with a category / without", create_pass("plan"), create_pass(), 1.3)


def benchmark_stability(X):
    model = fit_model(X)
    compare_times(
        f"stability / a fit, {len(X):,} rows", lambda: model.stability(X), lambda: fit_model(X), 5.0
    )


def main(root, is_small):
    X = make_blobs(1 << (12 if is_small else 22), 8, 8)
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    print_header("operation", "dfcm, ms", "baseline, ms", "ratio", "target")
    benchmark_single_row(frame[:4096].astype(float), 2 if is_small else 1000)
    benchmark_preprocessing(frame, root / "x.parquet")
    for n in [1000] if is_small else [5000, 100_000, len(X)]:
        benchmark_stability(X[:n])


if __name__ == "__main__":
    with make_temp_directory() as root, dask.config.set(scheduler="synchronous"):
        main(root, "--small" in sys.argv)
