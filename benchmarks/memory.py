"""Peak resident memory of `dfcm fit`, including the write, on stores that are not cached.

The first mode disables the block cache, as dfcm does for a store larger than 25% of the memory.

python benchmarks/memory.py        each format at two sizes, tenfold apart
python benchmarks/memory.py limit  each format under --memory-limit, on 8 threads
"""

import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from common import make_blobs, make_temp_directory, print_header, print_row

CHUNK_ROWS, D, K = 1 << 18, 32, 4  # a chunk is 32 MiB
STORES = ("x.zarr", "x.parquet", "giant-row-group.parquet", "x.npy")


def generate_chunks(chunk_count):
    """Cycle through at most 8 distinct chunks: generating all would take longer than the fit."""
    chunks = [make_blobs(CHUNK_ROWS, D, K, seed=seed) for seed in range(min(chunk_count, 8))]
    return (chunks[i % len(chunks)] for i in range(chunk_count))


def write_store(path, chunk_count):
    if path.suffix == ".zarr":
        array = zarr.create_array(
            path, shape=(chunk_count * CHUNK_ROWS, D), chunks=(CHUNK_ROWS, D), dtype="f4"
        )
        for i, chunk in enumerate(generate_chunks(chunk_count)):
            array[i * CHUNK_ROWS : (i + 1) * CHUNK_ROWS] = chunk
    elif path.suffix == ".npy":
        np.save(path, np.concatenate([*generate_chunks(chunk_count)]))
    else:
        table = pa.table(
            list(np.concatenate([*generate_chunks(chunk_count)]).T),
            names=[f"f{i}" for i in range(D)],
        )
        pq.write_table(
            table,
            path,
            row_group_size=len(table) if "giant" in path.name else CHUNK_ROWS,
            use_dictionary=False,
        )
    return path


def measure_peak_mib(path, *options):
    command = [sys.executable, "-m", "dfcm", "fit", path, "-k", str(K), "-o", f"{path}.out"]
    command += ["--json", "--overwrite", *options]
    summary_file = path.with_name(f"{path.name}.json")  # a large summary would fill a pipe
    with summary_file.open("w") as stream:
        process = psutil.Popen(command, stdout=stream, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            members = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in members))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak / 2**20, json.loads(summary_file.read_text())


if __name__ == "__main__":
    if sys.argv[1:] == ["limit"]:
        limits = ("850MiB", "1024MiB", "2048MiB")
        print_header("2.5 GiB store", *(f"peak MiB under {limit}" for limit in limits))
        for name in STORES:
            with make_temp_directory() as root:
                path = write_store(root / name, 80)
                options = "--threads", "8", "--memory-limit"
                print_row(name, *(measure_peak_mib(path, *options, limit)[0] for limit in limits))
    else:
        os.environ["DASK_DFCM__CACHE_FRACTION"] = "0"
        print_header("store", "peak MiB at 256 MiB", "at 2.5 GiB")
        for name in STORES:
            with make_temp_directory() as root:
                print_row(
                    name,
                    *(measure_peak_mib(write_store(root / f"{n}{name}", n))[0] for n in (8, 80)),
                )
