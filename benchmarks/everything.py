"""Time every feature through every interface, on small and large inputs, relative to a baseline.

python benchmarks/everything.py [small | large] [options] [INTERFACE...]

Large: a fit's baseline is three plain reads and five iterations of scikit-learn's KMeans (or of
GaussianMixture, for the variants with covariances), whatever the fit's own iteration count.
The baseline of scoring is one read and one iteration, plus a plain write of the results. A CSV is
parsed again in every run, and its baseline includes one parse.
Small: the baseline is one plain read and `KMeans(n_init=10)`, or `GaussianMixture(n_init=3)`.
Large inputs are read again in each pass; small ones are cached, as the peer's rows are.
With `options`, each option is timed against the plain fit or write of the same input instead.
"""

import contextlib
import copy
import functools
import io
import itertools
import logging
import os
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import deltalake
import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import rasterio
import xarray as xr
import zarr
from common import (
    disable_cache,
    make_blobs,
    make_temp_directory,
    measure_interleaved,
    measure_step_time,
    measure_time,
    print_header,
    print_row,
)
from dask.distributed import Client
from moto.server import ThreadedMotoServer
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import dfcm
from dfcm.cli.commands import app
from dfcm.jobs.reading import open_for_model

D, K = 7, 6
FITS = {
    "fit": {},
    "sample": {"solver": "sample"},
    "robust": {"scale": "robust"},
    "log": {"log": "*"},
    "missing": {"missing": "partial"},
    "manhattan": {"metric": "manhattan"},
    **{name: {"variant": name} for name in ("noise", "possibilistic", "entropy")},
    **{name: {"variant": name} for name in ("gustafson-kessel", "gath-geva")},
}
OTHER_FEATURES = ["predict", "write", "describe", "drift", "partial_fit", "validity", "select"]
OPTIONS = ["multi-center", "known_labels", "select", "group_by", "include", "partition_by"]
file_ids = itertools.count()


def measure_iteration_time(create_peer, X):
    # The peer never converges on noise.
    noise = np.random.default_rng(0).standard_normal(X.shape, np.float32)
    return measure_step_time(lambda count: create_peer(noise, count).fit(noise), 8, 3)


def measure_peer_times(X):
    """Return the times of KMeans and GaussianMixture: a fit of a small `X`, else an iteration."""
    if len(X) < 10_000:
        models = KMeans(K, n_init=10), GaussianMixture(K, n_init=3)
        return [measure_time(lambda: model.fit(X), 5) for model in models]
    kmeans_time = measure_iteration_time(
        lambda x, n: KMeans(K, init=x[:K], n_init=1, max_iter=n, tol=0), X
    )
    create_mixture = functools.partial(GaussianMixture, K, tol=0, init_params="random_from_data")
    sample_time = measure_iteration_time(lambda _, n: create_mixture(max_iter=n), X[: len(X) // 10])
    return kmeans_time, 10 * sample_time


def write_zarr(root, X, **options):
    path = f"s3://data/{next(file_ids)}.zarr" if options else str(root / f"{next(file_ids)}.zarr")
    array = zarr.create_array(path, data=X, chunks=(max(len(X) // 16, 1000), D), **options)
    return dfcm.open_data(path, **options) if options else path, lambda: array[:], array


def to_table(X):
    return pa.table(list(X.T), names=[f"f{i}" for i in range(D)])


def write_parquet(root, X):
    pq.write_table(to_table(X), path := root / f"{next(file_ids)}.parquet", max(len(X) // 16, 1000))
    return path, lambda: pq.read_table(path)


def write_csv(root, X):
    pyarrow.csv.write_csv(to_table(X), path := root / f"{next(file_ids)}.csv")
    return path, lambda: pyarrow.csv.read_csv(path)


def write_delta(root, X):
    deltalake.write_deltalake(path := root / str(next(file_ids)), to_table(X))
    return path, lambda: deltalake.DeltaTable(path).to_pyarrow_table()


def write_geotiff(root, X):
    bands = X.T.reshape(D, 1000 if len(X) > 10_000 else 40, -1)
    path = root / f"{next(file_ids)}.tif"
    size = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(path, "w", dtype="float32", tiled=True, compress="zstd", **size) as file:
        file.write(bands)
    return path, lambda: rasterio.open(path).read()


def pair_with_read(collection):
    return collection, lambda: collection.max().compute()


def write_zarr_for_workers(root, X):
    path, _, array = write_zarr(root, X)
    return path, pair_with_read(da.from_zarr(array))[1]


def create_interfaces(storage_options):
    """Map each interface name to a function `(directory, X) -> (input, plain read function)`."""
    return {
        "numpy": lambda _, X: (X, X.max),
        "pandas": lambda _, X: (to_table(X).to_pandas(), X.max),
        "polars": lambda _, X: (pl.from_arrow(to_table(X)), X.max),
        "xarray": lambda _, X: (
            xr.DataArray(X.T.reshape(D, 40, -1).copy(), dims=("band", "y", "x")),
            X.max,
        ),
        "dask array": lambda root, X: pair_with_read(da.from_zarr(write_zarr(root, X)[2])),
        "dask frame": lambda root, X: pair_with_read(
            dd.read_parquet(write_parquet(root, X)[0], split_row_groups=True)
        ),
        "zarr": write_zarr,
        "parquet": write_parquet,
        "Delta": write_delta,
        "CSV": write_csv,
        "GeoTIFF": write_geotiff,
        "zarr on S3": lambda root, X: write_zarr(root, X, storage_options=storage_options),
        "zarr, cluster": write_zarr_for_workers,
    }


def generate_jobs(root, data, incomplete_data):
    """Yield each feature's name, its function, and its baseline's read and iteration counts."""
    for name, params in FITS.items():
        model = dfcm.FuzzyCMeans(K, random_state=0, **params)
        fit_data = incomplete_data if name == "missing" else data
        yield name, lambda: model.fit(fit_data), 1 if name == "sample" else 3, 5
    model = dfcm.FuzzyCMeans(K, random_state=0).fit(data)
    suffix = "parquet" if open_for_model(model.model_, data).is_table else "zarr"
    yield "predict", lambda: np.asarray(model.predict(data)), 1, 1
    yield "write", lambda: model.write(data, root / f"{next(file_ids)}.{suffix}"), 1, 1
    yield "describe", lambda: model.describe(data), 1, 1
    yield "drift", lambda: model.drift(data), 1, 1
    yield "partial_fit", lambda: copy.copy(model).partial_fit(data), 3, 5
    yield "validity", lambda: model.validity(data), 2, 2
    yield "select", lambda: dfcm.select(data, range(2, 7), random_state=0), 6, 25


def run_cli_fit(root, path):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app(
            ["fit", path, "-k", str(K), "-o", str(root / str(next(file_ids)))],
            standalone_mode=False,
        )


def run_in_new_temporary_directory(job):
    """Run `job` as a new process would: with no parsed copy of the CSV before or after it."""
    with (
        make_temp_directory() as directory,
        dask.config.set({"temporary-directory": str(directory)}),
    ):
        job()


def generate_ratios(root, name, create_input, X, peer_times):
    kmeans_time, mixture_time, write_time = peer_times
    incomplete_rows = np.where(np.random.default_rng(1).random(X.shape) < 0.05, np.nan, X)
    data, read, *_ = create_input(root, X)
    incomplete_data = create_input(root, incomplete_rows)[0]
    read_time = measure_time(read, 2)
    for feature, job, read_count, iteration_count in generate_jobs(root, data, incomplete_data):
        run = functools.partial(run_in_new_temporary_directory, job) if name == "CSV" else job
        has_covariances = feature in ("gustafson-kessel", "gath-geva")
        if len(X) < 10_000:
            peer = GaussianMixture(K, n_init=3) if has_covariances else KMeans(K, n_init=10)
            dfcm_time, peer_time = measure_interleaved(run, lambda: peer.fit(X), repeats=5)
            baseline_time = read_time + peer_time * max(iteration_count // 5, 1)
        else:
            dfcm_time = measure_time(run, 2)
            baseline_time = read_time * (1 if name == "CSV" else read_count)
            baseline_time += (mixture_time if has_covariances else kmeans_time) * iteration_count
        yield f"{dfcm_time / (baseline_time + write_time * (feature == 'write')):.1f}"


def generate_option_ratios(root, name, create_input, X):
    """The last column has four groups. Options for tables are blank for other inputs."""
    X = np.column_stack([X[:, :-1], np.arange(len(X), dtype=X.dtype) % 4])
    data, create_model = (
        create_input(root, X)[0],
        functools.partial(dfcm.FuzzyCMeans, K, random_state=0),
    )
    model = create_model().fit(data)
    labels, is_table = np.asarray(model.labels_), open_for_model(model.model_, data).is_table
    known = np.where(np.arange(labels.size).reshape(labels.shape) % 100, -1, labels)

    def measure_job(job):
        return measure_time(
            functools.partial(run_in_new_temporary_directory, job) if name == "CSV" else job, 2
        )

    def measure_write(**options):
        suffix = "parquet" if is_table else "zarr"
        return measure_job(
            lambda: model.write(data, root / f"{next(file_ids)}.{suffix}", **options)
        )

    grouped = dfcm.GroupedFuzzyCMeans(K, group_by=f"f{D - 1}", random_state=0)
    fit_time, write_time = measure_job(lambda: create_model().fit(data)), measure_write()
    ratios = [
        measure_job(lambda: create_model(variant="multi-center").fit(data)) / fit_time,
        measure_job(lambda: create_model().fit(data, known_labels=known)) / fit_time,
        measure_job(lambda: dfcm.select(data, random_state=0)) / fit_time,
        is_table and measure_job(lambda: grouped.fit(data)) / fit_time,
        measure_write(include=["distance", "confidence"], min_membership=0.6) / write_time,
        is_table and measure_write(partition_by="label") / write_time,
    ]
    return [f"{ratio:.1f}" if ratio else "" for ratio in ratios]


def report_ratios(n, interfaces, has_options):
    X = np.abs(make_blobs(n, D, K, spread=2) + 20)
    with make_temp_directory() as root:
        kmeans_time, mixture_time = measure_peer_times(X)
        write_time = measure_time(lambda: write_zarr(root, X))
        peer_times = kmeans_time, mixture_time, write_time
        print_header(f"{n:,} × {D}, k={K}", *(OPTIONS if has_options else [*FITS, *OTHER_FEATURES]))
        for name, create_input in interfaces.items():
            loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            with contextlib.ExitStack() as stack:
                if "cluster" in name:
                    stack.enter_context(Client(n_workers=2, threads_per_worker=1, **loopback))
                if has_options:
                    print_row(name, *generate_option_ratios(root, name, create_input, X))
                else:
                    print_row(name, *generate_ratios(root, name, create_input, X, peer_times))
        path, read, _ = write_zarr(root, X)
        read_count, iteration_count = (1, 1) if n < 10_000 else (4, 6)
        baseline_time = write_time + read_count * measure_time(read) + iteration_count * kmeans_time
        dfcm_time = measure_time(lambda: run_cli_fit(root, path))
        print(
            f"\n`dfcm fit` on zarr without imports: {dfcm_time:.3f} s, "
            f"{dfcm_time / baseline_time:.1f}× its baseline"
        )


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    storage_options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    fsspec.filesystem("s3", **storage_options).mkdir("data")
    sizes, interfaces = {"small": 2000, "large": 2_000_000}, create_interfaces(storage_options)
    selected = {name: interfaces[name] for name in sys.argv if name in interfaces} or interfaces
    try:
        for size in [argument for argument in sys.argv if argument in sizes] or sizes:
            with disable_cache() if size == "large" else contextlib.nullcontext():
                report_ratios(sizes[size], selected, "options" in sys.argv)
    finally:
        server.stop()
