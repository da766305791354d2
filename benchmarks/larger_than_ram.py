"""Time `dfcm fit`, write and report included, on a zarr store a third larger than RAM.

python benchmarks/larger_than_ram.py [DIRECTORY]    a directory keeps the store for the next run
"""

import concurrent.futures
import os
import shutil
import sys
from pathlib import Path

import psutil
import zarr
from common import make_temp_directory, measure_time, print_header, print_row
from memory import CHUNK_ROWS, D, measure_peak_mib, write_store

CHUNK_COUNT = int(psutil.virtual_memory().total * 4 / 3) // (CHUNK_ROWS * D * 4)


def create_store(path):
    """Copy the files of 8 chunks, which is much faster than compressing them all."""
    zarr.open_array(write_store(path, 8)).resize((CHUNK_COUNT * CHUNK_ROWS, D))
    for index in range(8, CHUNK_COUNT):
        shutil.copytree(path / "c" / str(index % 8), path / "c" / str(index))
    os.sync()


def evict_from_page_cache(path):
    for file in path.glob("c/*/*"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_store(path):
    array = zarr.open_array(path, mode="r")
    with concurrent.futures.ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(lambda index: array.blocks[index].size, range(CHUNK_COUNT)))


if __name__ == "__main__":
    with make_temp_directory() as temporary:
        path = Path(sys.argv[1] if sys.argv[1:] else temporary) / "x.zarr"
        if not path.exists():
            create_store(path)
        evict_from_page_cache(path)
        read_seconds = measure_time(lambda: read_store(path), 1)
        evict_from_page_cache(path)
        shutil.rmtree(f"{path}.out", ignore_errors=True)
        results = []
        seconds = measure_time(lambda: results.extend(measure_peak_mib(path)), 1)
    peak, summary = results
    print_header("GiB", "passes of the fit", "cold read, s", "job, s", "ratio", "peak MiB")
    gib = CHUNK_COUNT * CHUNK_ROWS * D * 4 / 2**30
    print_row(gib, summary["n_passes"], read_seconds, seconds, seconds / read_seconds, peak)
