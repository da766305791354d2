"""Time the overhead of fsync and checksums in `write`. TMPDIR selects the disk to measure.

python benchmarks/syncing.py [ROWS]
"""

import contextlib
import itertools
import os
import shutil
import sys
import time
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from common import make_blobs, make_temp_directory, print_header, print_row

import dfcm

D, K, REPEATS = 16, 10, 5


class NullHash:
    def update(self, content):
        pass

    def hexdigest(self):
        return ""


def disable_syncing():
    return mock.patch.multiple(os, fsync=lambda _: None, posix_fadvise=lambda *_: None)


def disable_checksums():
    return mock.patch("xxhash.xxh3_64", NullHash)


def measure_write_time(model, source, output_path, create_context):
    os.sync()  # exclude the previous write's dirty pages
    with create_context():
        start = time.perf_counter()
        model.write(source, output_path)
        elapsed = time.perf_counter() - start
    shutil.rmtree(output_path.parent)
    return elapsed


def main(root, row_count=1 << 23):
    X, chunk_rows = make_blobs(row_count, D, K), min(row_count, 1 << 18)
    zarr.create_array(root / "x.zarr", data=X, chunks=(chunk_rows, D))
    table = pa.table(list(X.T), names=[f"f{i}" for i in range(D)])
    pq.write_table(table, root / "x.parquet", row_group_size=chunk_rows)
    model = dfcm.FuzzyCMeans(K, random_state=0).fit(X[:10_000])
    context_factories = [contextlib.nullcontext, disable_syncing, disable_checksums]
    print_header("output", "write, s", "fraction for syncing", "fraction for checksums")
    for suffix, input_suffix in (("zarr", "zarr"), ("parquet", "parquet"), ("csv", "parquet")):
        source = dfcm.open_data(root / f"x.{input_suffix}")
        output_path = root / "out" / f"out.{suffix}"
        runs = itertools.product(range(REPEATS), context_factories)
        times = np.array(
            [
                measure_write_time(model, source, output_path, create_context)
                for _, create_context in runs
            ]
        )
        default_time, *other_times = np.median(times.reshape(REPEATS, -1), axis=0)
        print_row(
            suffix,
            float(default_time),
            *(f"{1 - other_time / default_time:.0%}" for other_time in other_times),
        )


if __name__ == "__main__":
    with make_temp_directory() as root:
        main(root, *map(int, sys.argv[1:]))
