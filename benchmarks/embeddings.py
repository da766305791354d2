"""Fit and label embeddings by cosine, beside faiss's spherical k-means on the same threads.

python benchmarks/embeddings.py PART...

The parts are real, topics, store and workers. They need faiss-cpu and what real_data.py lists.
"""

import argparse
import time

import dask
import dask.array as da
import numpy as np
import zarr
from common import make_temp_directory, print_header, print_row
from grown import make_embeddings
from real_data import EMBEDDINGS
from sklearn.metrics import adjusted_rand_score

from dfcm import FuzzyCMeans

K = 256


def compute_kmeans_cost(X, centers):
    """The mean squared distance from a unit row to its nearest center."""
    centers = (centers / np.linalg.norm(centers, axis=1, keepdims=True)).astype(np.float32)
    batches = np.array_split(X, len(X) // 20_000 + 1)
    return 2 - 2 * np.concatenate([(batch @ centers.T).max(axis=1) for batch in batches]).mean(
        dtype=float
    )


def run_faiss(X, k, **options):
    import faiss

    start, peer = time.perf_counter(), faiss.Kmeans(X.shape[1], k, spherical=True, **options)
    peer.train(X)
    labels = peer.assign(X)[1]
    return time.perf_counter() - start, peer.centroids, labels


def run_dfcm(X, k, **params):
    """Return the seconds, the model, the labels, and the calling thread's part of the CPU time."""
    model = FuzzyCMeans(k, metric="cosine", random_state=0, **params)
    start = np.array([time.perf_counter(), time.thread_time(), time.process_time()])
    labels = np.asarray(model.fit_predict(X))
    seconds, driver, total = [time.perf_counter(), time.thread_time(), time.process_time()] - start
    return seconds, model, labels, driver / total


def describe_fit(model, driver):
    return f"m={model.m_}, J={model.objective_:.7g}, {model.n_passes_} passes, driver {driver:.0%}"


def compare_with_faiss(name, X, true_labels=None):
    def describe_quality(centers, labels):
        cost = f"cost {compute_kmeans_cost(X, centers):.4f}"
        return (
            cost
            if true_labels is None
            else f"{cost}, ARI {adjusted_rand_score(true_labels, labels):.4f}"
        )

    run_dfcm(X[:8000], K), run_faiss(X[:10_000], K)  # load the compiled code
    name = f"{name}, {len(X):,} × {X.shape[1]}"
    peer_seconds, *result = run_faiss(X, K)
    print_row(name, "faiss", peer_seconds, 1.0, describe_quality(*result))
    seconds, *result = run_faiss(X, K, max_points_per_centroid=len(X))
    print_row("", "faiss on all rows", seconds, seconds / peer_seconds, describe_quality(*result))
    for solver in ("auto", "sample"):
        seconds, model, labels, driver = run_dfcm(X, K, solver=solver)
        details = describe_fit(model, driver)
        quality = describe_quality(model.cluster_centers_, labels)
        print_row("", f"dfcm, {solver}", seconds, seconds / peer_seconds, f"{quality}; {details}")


def benchmark_real():
    for name, load_rows in EMBEDDINGS.items():
        compare_with_faiss(name, load_rows())


def benchmark_topics():
    compare_with_faiss("overlapping topics", *make_embeddings(400_000, 384, K, overlaps=True))


def benchmark_store(k=1000):
    X = EMBEDDINGS["XLM-R tokens"]()
    with make_temp_directory() as root:
        zarr.create_array(path := str(root / "x.zarr"), data=X.astype("f2"), chunks=(10_000, 768))
        peer_seconds = run_faiss(X, k)[0]
        print_row(f"XLM-R tokens in zarr, float16, k={k:,}", "faiss", peer_seconds, 1.0, "")
        for name, fraction in (("not cached", 0), ("cached", 0.25)):
            with dask.config.set({"dfcm.cache-fraction": fraction}):
                seconds, model, _, driver = run_dfcm(path, k)
            cost = compute_kmeans_cost(X, model.cluster_centers_)
            details = f"cost {cost:.4f}; {describe_fit(model, driver)}"
            print_row("", f"dfcm, {name}", seconds, seconds / peer_seconds, details)


def benchmark_workers():
    from dask.distributed import Client

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with make_temp_directory() as root:
        X, path = EMBEDDINGS["MiniLM tokens"](), str(root / "x.zarr")
        zarr.create_array(path, data=X, chunks=(16_384, X.shape[1]))
        times = []
        for count in (1, 2):
            with Client(n_workers=count, **loopback):
                run_dfcm(da.from_zarr(path)[:70_000], K)
                seconds, model, *_ = run_dfcm(path, K)
            times.append(seconds)
            name = f"{count} worker(s)"
            print_row(
                "MiniLM tokens in zarr",
                name,
                seconds,
                seconds / times[0],
                f"J={model.objective_!r}",
            )


PARTS = {
    "real": benchmark_real,
    "topics": benchmark_topics,
    "store": benchmark_store,
    "workers": benchmark_workers,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    print_header("data", "program", "s", "ratio", "details")
    for part in parser.parse_args().parts:
        PARTS[part]()
