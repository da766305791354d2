"""Compare a grouped fit with one ungrouped fit, and with a loop of KMeans fits over the groups.

python benchmarks/groups.py [interleaved] [partitioned] [alike] [--groups 200] [--rows 100000]

Every fit starts from parquet files, with the default cache. KMeans reads the table and splits it
with pandas. `reads` are those of an input too large to cache, in decoded values ÷ feature values,
so they include the group column. `--counts` times nothing. `alike` is interleaved, with the
same clusters in every group, so that the ungrouped fit needs fewer passes.
"""

import argparse
import cProfile
import pstats
from unittest import mock

import dask
import numpy as np
import pandas as pd
from common import disable_cache, make_temp_directory, measure_time, print_header, print_row
from sklearn.cluster import KMeans

import dfcm
from dfcm.sources.table.parquet_reader import ParquetChunk

D, K = 8, 5
FEATURES = [f"f{index}" for index in range(D)]


def write_table(path, layout, group_count, group_rows):
    """Each group has its own K overlapping clusters, except in the layout "alike"."""
    rng = np.random.default_rng(0)
    centers = rng.uniform(-10, 10, (group_count, K, D)).astype(np.float32)
    centers[:] = centers[0] if layout == "alike" else centers
    groups = np.repeat(np.arange(group_count, dtype=np.int32), group_rows)
    groups = groups if layout == "partitioned" else rng.permutation(groups)
    rows = 4 * rng.standard_normal((len(groups), D), np.float32)
    rows += centers[groups, rng.integers(K, size=len(groups))]
    partitioning = ["shop"] if layout == "partitioned" else None
    frame = pd.DataFrame(rows, columns=FEATURES).assign(shop=groups)
    frame.to_parquet(path, partition_cols=partitioning, use_dictionary=["shop"], index=False)


def fit_ungrouped(data):
    return dfcm.FuzzyCMeans(K, random_state=0).fit(dfcm.open_data(data, columns=FEATURES))


def fit_grouped(data):
    return dfcm.GroupedFuzzyCMeans(K, group_by="shop", random_state=0).fit(data)


def fit_kmeans_loop(path):
    for _, rows in pd.read_parquet(path).groupby("shop", observed=True):
        KMeans(K, random_state=0).fit(rows[FEATURES])


def count_work(fit, path):
    """Return the model, and the decoded values and function calls of an uncached fit."""
    value_counts, read_row_groups = [], ParquetChunk.read_row_groups

    def count_values(*arguments):
        for table in read_row_groups(*arguments):
            value_counts.append(table.num_rows * table.num_columns)
            yield table

    with (
        disable_cache(),
        dask.config.set(scheduler="sync"),
        mock.patch.object(ParquetChunk, "read_row_groups", count_values),
        cProfile.Profile() as profile,
    ):
        model = fit(path)
    return model, sum(value_counts), pstats.Stats(profile).total_calls


def compare_with_separate_fits(model, path):
    """The largest relative difference of the objective, over three groups."""
    differences = []
    for value in list(model.models_)[:3]:
        alone = fit_ungrouped(pd.read_parquet(path, filters=[("shop", "==", value)]))
        differences.append(abs(model.models_[value].objective_ / alone.objective_ - 1))
    return f"{max(differences):.0e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["interleaved", "partitioned"])
    parser.add_argument("--groups", type=int, default=200)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--counts", action="store_true")
    arguments = parser.parse_args()
    print_header(
        f"{arguments.groups} groups of {arguments.rows:,} × {D}, k={K}",
        *("fit", "passes", "reads", "function calls", "J against separate fits", "seconds"),
    )
    for layout in arguments.layouts:
        with make_temp_directory() as directory:
            write_table(path := directory / "warm-up.parquet", layout, 2, 70_000)
            fit_grouped(path)
            write_table(path := directory / "x.parquet", layout, arguments.groups, arguments.rows)
            for name, fit in ("ungrouped", fit_ungrouped), ("grouped", fit_grouped):
                model, value_count, call_count = count_work(fit, path)
                reads = value_count / (arguments.groups * arguments.rows * D)
                error = compare_with_separate_fits(model, path) if fit is fit_grouped else ""
                seconds = "" if arguments.counts else measure_time(lambda: fit(path), 1)
                print_row(layout, name, model.n_passes_, reads, f"{call_count:,}", error, seconds)
            if not arguments.counts:
                seconds = measure_time(lambda: fit_kmeans_loop(path), 1)
                print_row(layout, "KMeans loop", "", "", "", "", seconds)
