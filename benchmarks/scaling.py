"""Time two workers relative to one, and the graph and scheduler overhead per block."""

import resource
import sys
from functools import partial

import dask
import numpy as np
import zarr
from common import (
    disable_cache,
    make_blobs,
    make_temp_directory,
    measure_pass_time,
    measure_time,
    print_header,
    print_row,
)
from dask.distributed import Client

import dfcm
from dfcm.dataflow.blocks import Blocks
from dfcm.dataflow.map_reduce import LazySequence


def create_client(worker_count):
    return Client(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )


def benchmark_empty_blocks(block_count):
    """Must run first: `ru_maxrss` is the peak over the lifetime of the process."""
    blocks = Blocks(LazySequence(block_count, lambda _: ()), None, 4, np.dtype("f4"))
    print_header("empty blocks", "ms a block, 2 workers", "driver and scheduler, peak MiB")
    with create_client(2):
        elapsed = measure_time(partial(blocks.reduce, "", len), 2)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print_row(f"{block_count:,}", elapsed / block_count * 1e3, peak_mib)


def main(root):
    X = make_blobs(1 << 22, 64, 64)
    zarr.create_array(root / "x.zarr", data=X, chunks=(1 << 16, 64))
    print_header("workers", "a pass over 1 GiB, k=64, s")
    times = []
    for worker_count in (1, 2):
        with create_client(worker_count):
            times.append(measure_pass_time(root / "x.zarr", X[:64], 4, 2))
        print_row(worker_count, times[-1])
    print(f"\n2 workers are {times[0] / times[1]:.2f}× one.")

    print_header("blocks of 16 rows", "ms a block, 2 workers")
    with create_client(2), dask.config.set({"dfcm.block-size": 16 * 4 * 4}):
        for block_count in (1000, 5000, 20_000):
            X, path = make_blobs(16 * block_count, 4, 3), root / f"{block_count}.npy"
            np.save(path, X)
            model = dfcm.FuzzyCMeans(3).fit(X[:100])
            print_row(
                f"{block_count:,}", measure_time(partial(model.score, path), 2) / block_count * 1e3
            )


if __name__ == "__main__":
    is_small = "--small" in sys.argv
    benchmark_empty_blocks(10_000 if is_small else 1_000_000)
    if not is_small:
        with make_temp_directory() as root, disable_cache():
            main(root)
