"""Time complete fits with default parameters, relative to peer libraries.

python benchmarks/defaults.py NAME... [--small]
"""

import argparse
import math
import signal
import time

import dask.array as da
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
from grown import REAL
from real_data import TABLES
from sklearn import datasets
from sklearn.cluster import KMeans

import dfcm
from dfcm import FuzzyCMeans

SIZE_DIVISOR = 1  # 100 with --small


def print_comparison(name, dfcm_time, peer_time, details=""):
    print_row(name, dfcm_time, peer_time, dfcm_time / peer_time, details)


def call_with_timing(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def warm_up(X, **params):
    """Load the compiled kernels, as a peer's import does."""
    FuzzyCMeans(min(len(X) // 50, 40), random_state=0, **params).fit(X[:2000])


def compare_with_kmeans(name, X, k, repeats=1, **params):
    models = FuzzyCMeans(k, random_state=0), KMeans(k, random_state=0, **params)
    warm_up(X)
    dfcm_time, peer_time = (measure_time(lambda: model.fit(X), repeats) for model in models)
    details = f"m={models[0].m_}, {models[0].n_passes_} reads; {models[1].n_iter_} iterations"
    print_comparison(
        f"{name}, {len(X):,} × {X.shape[1]}, k={k:,}; {models[1]}", dfcm_time, peer_time, details
    )


def benchmark_small_data():
    for name, k in (("iris", 3), ("digits", 10)):
        compare_with_kmeans(name, getattr(datasets, f"load_{name}")().data, k, 10, n_init=10)


def benchmark_forty_clusters():
    for n in (330_000, 3_000_000):
        for name, make_rows in REAL.items():
            compare_with_kmeans(name, make_rows(n // SIZE_DIVISOR), 40)


def benchmark_many_clusters():
    for n, d, k in ((500_000, 16, 1000), (100_000, 1024, 50)):
        compare_with_kmeans("blobs", make_blobs(n // SIZE_DIVISOR, d, k, spread=2), k)


def benchmark_max_clusters():
    compare_with_kmeans(
        "blobs", make_blobs(40_000 // SIZE_DIVISOR, 4, 100, spread=1), 16_000 // SIZE_DIVISOR
    )


def benchmark_real_tables():
    for name, load_rows in TABLES.items():
        for k in (20, 50):
            compare_with_kmeans(name, load_rows()[::SIZE_DIVISOR], k, 2)


def benchmark_scikit_fuzzy():
    import skfuzzy

    X = make_blobs(2_000_000 // SIZE_DIVISOR, 8, 10, spread=5, dtype=np.float64)
    model = FuzzyCMeans(10, random_state=0)
    dfcm_time = measure_time(lambda: model.fit(X))
    # dfcm.cmeans has the same iterates, so it gives the iteration count for scikit-fuzzy.
    objectives = dfcm.cmeans(X.T, 10, model.m_, 0, 300, seed=0)[4]
    steps = int(np.argmax(objectives <= max(model.objective_, objectives[-1]) * (1 + 1e-6))) + 1
    peer_time = measure_time(lambda: skfuzzy.cmeans(X.T, 10, model.m_, 0, steps, seed=0), 1)
    print_comparison(
        f"{len(X):,} × 8 in memory; scikit-fuzzy", dfcm_time, peer_time, f"{steps} iterations"
    )

    data = X[: len(X) // 2].T
    dfcm_time, peer_time = (
        measure_time(lambda: library.cmeans(data, 10, 2, 0, 20, seed=0), repeats)
        for library, repeats in ((dfcm, 2), (skfuzzy, 1))
    )
    print_comparison(
        f"`cmeans`, {len(X) // 2:,} × 8, 20 iterations; scikit-fuzzy", dfcm_time, peer_time
    )


def write_blobs(root, chunks):
    rows, path = (1 << 19) // SIZE_DIVISOR, str(root / "x.zarr")
    array = zarr.create_array(path, shape=(chunks * rows, 16), chunks=(rows, 16), dtype="f4")
    for i in range(chunks):
        array[i * rows : (i + 1) * rows] = make_blobs(rows, 16, 12, spread=3, seed=i)
    return path, f"{array.nbytes >> 20:,} MiB zarr"


def benchmark_select():
    with make_temp_directory() as root, disable_cache():
        path, name = write_blobs(root, 32)
        select_time = measure_time(lambda: dfcm.select(path, range(2, 13), random_state=0), 1)
        separate_fits_time = measure_time(
            lambda: [FuzzyCMeans(k, random_state=0).fit(path) for k in range(2, 13)], 1
        )
        print_comparison(
            f"`select`, 11 values, {name}, not cached; 11 fits", select_time, separate_fits_time
        )


def raise_interrupt(*_):
    raise KeyboardInterrupt


def benchmark_dask_ml(timeout=100):
    """Both times include loading the store into the workers' memory. `timeout` is in seconds."""
    from dask.distributed import Client
    from dask_ml.cluster import KMeans as Peer

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with make_temp_directory() as root, Client(n_workers=2, threads_per_worker=1, **loopback):
        path, name = write_blobs(root, 4)
        dfcm_time = measure_time(lambda: FuzzyCMeans(12, random_state=0).fit(path), 2)
        peer, name = Peer(12, random_state=0), f"{name}, LocalCluster; dask-ml"
        signal.signal(signal.SIGALRM, raise_interrupt)
        signal.alarm(timeout)
        try:
            print_comparison(
                name, dfcm_time, measure_time(lambda: peer.fit(da.from_zarr(path).persist()), 1)
            )
        except KeyboardInterrupt:
            print_comparison(name, dfcm_time, math.nan, f"dask-ml timed out after {timeout} s")
        signal.alarm(0)


JOBS = {
    "small_data": benchmark_small_data,
    "forty_clusters": benchmark_forty_clusters,
    "many_clusters": benchmark_many_clusters,
    "most_clusters": benchmark_max_clusters,
    "real_tables": benchmark_real_tables,
    "scikit_fuzzy": benchmark_scikit_fuzzy,
    "select": benchmark_select,
    "dask_ml": benchmark_dask_ml,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(JOBS))
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    SIZE_DIVISOR = 100 if arguments.small else 1
    print_header("job; peer", "dfcm, s", "peer, s", "dfcm ÷ peer", "dfcm; peer")
    for name in arguments.names:
        JOBS[name]()
