"""The driver process. From tests/: `python -m support.multi_host_driver SCHEDULER S3_ENDPOINT`."""

import json
import sys
import warnings

import dask
import fsspec
import numpy as np
import psutil
import xarray as xr
from distributed import Client, get_task_stream

import dfcm
from dfcm.dataflow import progress
from support.helpers import fit_estimator, make_blobs, save_zarr


def measure_bytes_per_pass(source):
    bytes_received = {}

    def record_bytes_received(label, fraction):
        bytes_received.setdefault(label, psutil.net_io_counters(pernic=True)["eth0"].bytes_recv)

    with progress.use_listener(record_bytes_received), warnings.catch_warnings(action="ignore"):
        fit_estimator(source, solver="plain", tol=0, max_iter=4)
    return (bytes_received["pass 6"] - bytes_received["pass 2"]) / 4


def main(scheduler, endpoint):
    options, sources, report = {"endpoint_url": endpoint}, [], {}
    with Client(scheduler, timeout=60, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        fsspec.filesystem("s3", **options).mkdir("data")
        for row_count in (100_000, 1_000_000):
            X = make_blobs(row_count, 4, spread=3, dtype=np.float32)[0]
            save_zarr(f"s3://data/{row_count}.zarr", X, row_count // 8, storage_options=options)
            sources.append(dfcm.open_data(f"s3://data/{row_count}.zarr", storage_options=options))
        local_model = fit_estimator(sources[1])
        with client.as_current():
            with get_task_stream(client) as stream:
                model = fit_estimator(sources[1])
                model.write(sources[1], "s3://data/out.zarr", storage_options=options)
            report["bytes_per_pass"] = [measure_bytes_per_pass(source) for source in sources]
    written = xr.open_zarr("s3://data/out.zarr", storage_options=options)
    report["hosts"] = sorted({task["worker"].split("/")[2].split(":")[0] for task in stream.data})
    report["same_centers"] = np.array_equal(model.cluster_centers_, local_model.cluster_centers_)
    report["same_memberships"] = np.array_equal(written["membership"], local_model.predict_proba(X))
    print(json.dumps(report))


if __name__ == "__main__":
    with dask.config.set({"dfcm.cache-fraction": 0, "dfcm.block-size": "200kB"}):
        main(*sys.argv[1:])
