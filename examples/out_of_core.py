"""Cluster a zarr store that is larger than the memory of all the workers together."""

import tempfile
from pathlib import Path

import numpy as np
import zarr
from distributed import Client

import dfcm

N_CHUNKS, CHUNK_ROWS, N_FEATURES, WORKER_BYTES = 40, 125_000, 64, 600_000_000


def create_store(path):
    rng = np.random.default_rng(0)
    centers = rng.uniform(-10, 10, (5, N_FEATURES)).astype("f4")
    noise = rng.standard_normal((CHUNK_ROWS, N_FEATURES), "f4")
    shape, chunks = (N_CHUNKS * CHUNK_ROWS, N_FEATURES), (CHUNK_ROWS, N_FEATURES)
    store = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", compressors=None)
    for start in range(0, len(noise) * N_CHUNKS, CHUNK_ROWS):
        store[start : start + CHUNK_ROWS] = noise + centers[rng.integers(5, size=CHUNK_ROWS)]
    return store


if __name__ == "__main__":  # needed by worker processes, not by dfcm
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as directory:
        data, output = Path(directory, "big.zarr"), Path(directory, "memberships.zarr")
        size = create_store(data).nbytes
        print(f"The store holds {size / 1e9:.2f} GB; the workers have {2 * WORKER_BYTES / 1e9} GB.")
        with Client(n_workers=2, threads_per_worker=1, memory_limit=WORKER_BYTES, **loopback):
            model = dfcm.FuzzyCMeans(5, random_state=0).fit(data)
            model.write(data, output)
        print(f"Clustered {model.n_rows_:,} rows in {model.n_passes_} reads.")
        print("Cluster sizes:", np.bincount(zarr.open_array(output / "label", mode="r")[:]))
