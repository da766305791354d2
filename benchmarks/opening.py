"""Time opening wide tables and many files, and parsing text, relative to pyarrow's read."""

import itertools
import os

import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
from common import make_blobs, make_temp_directory, measure_time, print_header, print_row

import dfcm


def make_table(n, d):
    return pa.table({f"g{i}": column for i, column in enumerate(make_blobs(n, d, 3).T.round(4))})


def compare_with_pyarrow(name, path, read):
    modification_times = itertools.count(1)

    def open_uncached():  # a new mtime invalidates the parsed copy of a text table
        os.utime(path, (0, next(modification_times)))
        dfcm.open_data(path)

    dfcm_time, peer_time = measure_time(open_uncached), measure_time(lambda: read(path))
    print_row(name, dfcm_time, peer_time, dfcm_time / peer_time)


with make_temp_directory() as root:
    print_header("input", "`open_data`, s", "pyarrow's read, s", "ratio")
    for n, d in ((300, 2000), (300, 20_000), (2_000_000, 8)):
        pq.write_table(make_table(n, d), root / "x.parquet")
        pyarrow.csv.write_csv(make_table(n, d), root / "x.csv")
        compare_with_pyarrow(f"parquet, {n:,} × {d:,}", root / "x.parquet", pq.read_table)
        compare_with_pyarrow(f"CSV, {n:,} × {d:,}", root / "x.csv", pyarrow.csv.read_csv)
    for count in (500, 5000):
        (directory := root / str(count)).mkdir()
        for i in range(count):
            pq.write_table(make_table(50, 4), directory / f"{i}.parquet")
        compare_with_pyarrow(
            f"{count:,} parquet files",
            directory,
            lambda path: pyarrow.dataset.dataset(path).to_table(),
        )
