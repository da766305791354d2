"""Time one in-memory iteration, relative to scikit-learn's KMeans and other FCM packages.

python benchmarks/iteration.py [PART ...] [--threads N] [--small]

The parts are narrow, wide, sparse, variants and peers. The default is narrow and wide.
"""

import argparse

import dask
import numpy as np
from common import (
    make_blobs,
    measure_pass_time,
    measure_step_time,
    measure_time,
    print_header,
    print_row,
)
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_info, threadpool_limits

from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.variants import BY_NAME, FCM

# (feature count, k) pairs
NARROW = [(1, 2), (4, 5), (8, 8), (16, 10), (3, 50), (32, 16), (64, 32), (128, 16), (1024, 2)]
WIDE = [(20, 1000), (100, 200), (256, 100), (384, 64), (1024, 300), (768, 1000)]


def make_noise(d, k, size_factor):
    """Return rows on which k-means converges slowly, and initial centers."""
    n = max(
        int(size_factor * min(2e6, 3e7 / d, 1.5e9 / (d * k), 1e8 / k)),
        int(size_factor * 40_000),
        8 * k,
    )
    X = np.random.default_rng(0).standard_normal((n, d), np.float32)
    return X, X[:k] * 0.5


def measure_kmeans_step(X, init, steps):
    def run(count):
        return KMeans(len(init), init=init, n_init=1, max_iter=count, tol=0).fit(X).n_iter_

    # A converged fit skips its last assignment step, so stop before convergence.
    return measure_step_time(run, max(run(2 + steps) - 2, 1), repeats=3)


def measure_matrix_products(X, centers):
    """Return sgemm's time for an iteration's two products, at the rate of the faster one."""
    products, sums = np.empty((2048, len(centers)), X.dtype), np.empty_like(centers)
    tile = np.resize(X, (2048, X.shape[1]))
    distance_time = measure_time(lambda: np.matmul(tile, centers.T, out=products), 10)
    sum_time = measure_time(lambda: np.matmul(products.T, tile, out=sums), 10)
    return 2 * min(distance_time, sum_time) * len(X) / len(tile)


def benchmark_narrow(size_factor):
    print("\nd · k ≤ 2,048, m=2. Target in float32: ≤ 1.25× KMeans, and < 1× up to 16 features.")
    print_header("d, k", "ns a row", "÷ KMeans", "float64 ÷ KMeans")
    for d, k in NARROW:
        X, init = make_noise(d, k, size_factor)
        dfcm_time, float64_rows = measure_pass_time(X, init, 10), X[::2].astype(np.float64)
        float64_ratio = measure_pass_time(float64_rows, init, 6, 2) / measure_kmeans_step(
            float64_rows, init.astype(np.float64), 6
        )
        print_row(
            f"{d}, {k}",
            dfcm_time / len(X) * 1e9,
            dfcm_time / measure_kmeans_step(X, init, 10),
            float64_ratio,
        )


def benchmark_wide(size_factor):
    print("\nd · k ≥ 20,000, float32, m=1.2. Target: ≤ 1.8× KMeans, and 0.8 of sgemm's rate.")
    print("1 / (m − 1) is an integer at m=1.2, which is faster than other values such as 1.3.")
    print_header(
        "d, k",
        "ns a row",
        "÷ KMeans",
        "fraction of sgemm's rate",
        "sgemm's two products ÷ KMeans",
        "m=1.3 ÷ 1.2",
    )
    for d, k in WIDE:
        X, init = make_noise(d, k, size_factor)
        dfcm_time = measure_pass_time(X, init, 4, m=1.2)
        peer_time = measure_kmeans_step(X, init, 4)
        sgemm_time = measure_matrix_products(X, init)
        noninteger_exponent_time = measure_pass_time(X, init, 4, 1, m=1.3)
        print_row(
            f"{d}, {k}",
            dfcm_time / len(X) * 1e9,
            dfcm_time / peer_time,
            sgemm_time / dfcm_time,
            sgemm_time / peer_time,
            noninteger_exponent_time / dfcm_time,
        )


def benchmark_sparse(size_factor):
    n, d, rng = int(200_000 * size_factor), int(100_000 * size_factor), np.random.default_rng(0)
    print(f"\n{n:,} × {d:,} with 40 values a row, in four blocks, m=1.2. Target: ≤ 2× KMeans.")
    index_arrays = (
        rng.integers(d, size=40 * n, dtype=np.int32),
        np.arange(n + 1, dtype=np.int32) * 40,
    )
    X = sparse.csr_array((rng.random(40 * n), *index_arrays), shape=(n, d))
    X.sum_duplicates()
    blocks = [X[i * n // 4 : (i + 1) * n // 4] for i in range(4)]
    print_header(
        "k", "seconds for the kernel's sums and update", "÷ KMeans", "a fit's pass ÷ KMeans"
    )
    for k in (2, 5, 20, 50):
        init = np.array([X[j::k].mean(axis=0) for j in range(k)])

        def run_iteration(init=init):
            clusters = Clusters(FCM(), AffineTransform.create_identity(d), 1.2, init)
            first, *others = map(clusters.compute_sums, blocks)
            clusters.apply_update(sum(others, first))

        dfcm_time = measure_time(run_iteration)
        peer_time = measure_kmeans_step(X, init, 4 if k < 20 else 2)
        print_row(
            k, dfcm_time, dfcm_time / peer_time, measure_pass_time(X, init, 4, m=1.2) / peer_time
        )


def benchmark_variants(size_factor):
    print_header("8 features, k=8", "iteration ÷ plain FCM's", "GaussianMixture's iteration ÷ this")
    X = make_blobs(int(2_000_000 * size_factor), 8, 8)
    sample, fcm_time = X[::10], measure_pass_time(X, X[:8], 10)
    parameters = {"tol": 0, "init_params": "random_from_data", "random_state": 0}
    mixture_time = 10 * measure_step_time(
        lambda n: GaussianMixture(8, max_iter=n, **parameters).fit(sample), 4, 2
    )
    for name in sorted(
        BY_NAME.keys() - {"fcm", "spatial", "multi-center"}
    ):  # see scene.py, shapes.py
        dfcm_time = measure_pass_time(X, X[:8], 10, variant=name)
        print_row(
            name,
            dfcm_time / fcm_time,
            mixture_time / dfcm_time if BY_NAME[name].has_custom_distance else "",
        )


def run_numpy_fcm(X, centers, count):
    squared_norms = (X * X).sum(axis=1, keepdims=True)
    for _ in range(count):
        u = 1 / np.maximum(
            squared_norms - 2 * X @ centers.T + (centers * centers).sum(axis=1), 1e-12
        )
        u /= u.sum(axis=1, keepdims=True)
        u *= u
        centers = u.T @ X / u.sum(axis=0)[:, None]


def measure_peer_iterations(X, init):
    import fcmeans
    import skfuzzy

    runs = [
        lambda n: fcmeans.FCM(n_clusters=len(init), max_iter=n, error=1e-9, random_state=0).fit(X),
        lambda n: skfuzzy.cmeans(X.T, len(init), 2, 0, n, seed=0),
        lambda n: run_numpy_fcm(X, init, n),
    ]
    return [measure_step_time(run, 2, repeats=2) / len(X) for run in runs]


def benchmark_peers(size_factor):
    print_header(
        "d, k", "× faster than fuzzy-c-means", "than scikit-fuzzy", "than vectorized numpy"
    )
    for d, k in [(4, 5), (16, 10), (64, 32), (384, 64)]:
        X, init = make_noise(d, k, size_factor)
        dfcm_time = measure_pass_time(X, init) / len(X)
        print_row(
            f"{d}, {k}",
            *(peer_time / dfcm_time for peer_time in measure_peer_iterations(X[::8].copy(), init)),
        )


if __name__ == "__main__":
    parts = {
        "narrow": benchmark_narrow,
        "wide": benchmark_wide,
        "sparse": benchmark_sparse,
        "variants": benchmark_variants,
        "peers": benchmark_peers,
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=["narrow", "wide"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    print("BLAS:", {pool.get("architecture") for pool in threadpool_info()} - {None})
    with threadpool_limits(arguments.threads), dask.config.set(num_workers=arguments.threads):
        for part in arguments.parts:
            parts[part](0.02 if arguments.small else 1)
