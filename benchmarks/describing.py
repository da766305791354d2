"""Time the overhead of `describe`, `exemplars` and the report's maps in a 1-thread write."""

import sys

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
from common import make_blobs, make_temp_directory, measure_time, print_header, print_row

import dfcm
from dfcm import diagnostics
from dfcm.dataflow.map_reduce import sum_terms
from dfcm.jobs.prediction import create_scorer

BATCH_ROWS = 1 << 18


def measure_profiling_overhead(root, source, name, X, passthrough=None, shape=None):
    """Return the time of a write, the time to profile its results in batches, and their ratio."""
    model = dfcm.FuzzyCMeans(8, random_state=0).fit(source)
    scorer = create_scorer(model.model_, source)
    profiler, batches = diagnostics.ClusterProfiler.from_source(source, scorer), []
    for start in range(0, len(X), BATCH_ROWS):
        rows = X[start : start + BATCH_ROWS]
        scorer(rows, results := scorer.allocate_results([len(rows)]))
        row_slice = shape and slice(start // shape[1], (start + len(rows)) // shape[1])
        region = shape and (row_slice, slice(0, shape[1]))
        batches.append(
            (results, passthrough and passthrough.slice(start, BATCH_ROWS), rows, region)
        )
    profile_time = measure_time(
        lambda: sum_terms(*(profiler(*batch) for batch in batches)).to_bytes(), 3
    )
    write_time = measure_time(lambda: model.write(source, root / f"{np.random.random()}-{name}"), 3)
    return write_time, profile_time, profile_time / write_time


def main(root, n):
    X, rng = make_blobs(n, 8, 8), np.random.default_rng(0)
    passthrough = pa.table(
        {
            "id": np.char.add("customer-", np.arange(n).astype(str)),
            "plan": np.array(["gold", "silver", "tin"])[rng.integers(3, size=n)],
            "churned": rng.random(n) < 0.2,
        }
    )
    table = pa.table(
        dict(zip("abcdefgh", X.T, strict=True))
        | {name: passthrough[name] for name in passthrough.schema.names}
    )
    pq.write_table(table, root / "x.parquet", row_group_size=BATCH_ROWS)
    shape = (n // 1024, 1024)
    coordinates = {"lat": np.linspace(50, 40, shape[0]), "lon": np.linspace(0, 10, shape[1])}
    scene = xr.DataArray(X.reshape(*shape, 8), coordinates, ("lat", "lon", "band"))
    scene.to_dataset(name="scene").to_zarr(root / "x.zarr", zarr_format=2)

    print_header("input", "write, s", "profile, s", "added")
    source = dfcm.open_data(root / "x.parquet", keep=passthrough.schema.names)
    print_row(
        "a table with a key, a text and a flag",
        *measure_profiling_overhead(root, source, "out.parquet", X, passthrough),
    )
    source = dfcm.open_data(root / "x.zarr", feature_dim="band")
    print_row(
        "a latitude-longitude raster",
        *measure_profiling_overhead(root, source, "out.zarr", X, shape=shape),
    )


if __name__ == "__main__":
    with make_temp_directory() as root, dask.config.set(scheduler="synchronous"):
        main(root, 1 << (13 if "--small" in sys.argv else 23))
