"""A partitioned write against a plain one: time, files and peak memory.

python benchmarks/partitions.py [ROW_COUNT]
"""

import functools
import itertools
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import make_blobs, make_temp_directory, measure_interleaved, print_header, print_row

import dfcm

FEATURES, GROUP_ROWS = [f"x{i}" for i in range(8)], 100_000
# Input, partition_by, and the layout of the partitions in the input.
CASES = [
    ("days", "dt", "30, as in the input"),
    ("flat", "label", "5 labels, interleaved"),
    ("flat", "sorted", "2,000, sorted"),
    ("flat", "shuffled", "2,000, interleaved"),
]
# ru_maxrss would include the peak of the parent process.
PEAK_MEMORY_SCRIPT = """
import re, sys, dfcm
model, data, output, key = sys.argv[1:]
dfcm.load(model).write(data, output, partition_by=key or None)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def create_inputs(directory, row_count):
    rng = np.random.default_rng(0)
    ids = np.arange(row_count)
    table = pa.table(dict(zip(FEATURES, make_blobs(row_count, 8, 5, dtype=float).T, strict=True)))
    table = table.append_column("id", [ids])
    for day in range(30):
        (partition := directory / "days" / f"dt=2027-01-{day + 1:02}").mkdir(parents=True)
        rows = table[day * row_count // 30 : (day + 1) * row_count // 30]
        pq.write_table(rows, partition / "0.parquet", row_group_size=GROUP_ROWS)
    table = table.append_column("sorted", [ids * 2000 // row_count])
    table = table.append_column("shuffled", [rng.integers(2000, size=row_count)])
    pq.write_table(table, directory / "flat", row_group_size=GROUP_ROWS)
    model = dfcm.FuzzyCMeans(5, m=2, random_state=0)
    model.fit(table.select(["id", *FEATURES])[:GROUP_ROWS]).save(directory / "model.json")
    return model


def measure_peak_memory(directory, name, output, key):
    arguments = directory / "model.json", directory / name, output, key or ""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *arguments]
    return int(subprocess.run(command, capture_output=True, check=True).stdout)


def main(row_count=6_000_000):
    with make_temp_directory() as directory:
        model = create_inputs(directory, row_count)
        outputs = (directory / f"out-{number}.parquet" for number in itertools.count())

        def write_results(name, key, partition_by):
            keep = [] if key == "label" else [key]
            data = dfcm.open_data(directory / name, FEATURES, keep)
            model.write(data, next(outputs), partition_by=partition_by)

        print_header("Partitions", "Plain, s", "Partitioned, s", "Ratio", "Files", "Peak MiB")
        print_row("None", *[""] * 4, measure_peak_memory(directory, "flat", next(outputs), None))
        for name, key, description in CASES:
            writes = [functools.partial(write_results, name, key, by) for by in (None, key)]
            plain, partitioned = measure_interleaved(*writes, repeats=3)
            peak = measure_peak_memory(directory, name, output := next(outputs), key)
            file_count = len(list(output.glob("*/*.parquet")))
            print_row(description, plain, partitioned, partitioned / plain, file_count, peak)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
