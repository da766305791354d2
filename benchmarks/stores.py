"""For each format, time a pass relative to a read, and `write` relative to a read and a write.

python benchmarks/stores.py [ROUTE...]

A zarr array's read is the fastest of zarr's two pipelines, zarrs and tensorstore. It needs:
pip install zarrs
"""

import functools
import shutil
import sys

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import rasterio
import rioxarray  # noqa: F401
import tensorstore
import xarray as xr
import zarr
import zarrs  # noqa: F401
from common import (
    disable_cache,
    make_blobs,
    make_temp_directory,
    measure_pass_time,
    measure_time,
    print_header,
    print_row,
)

import dfcm

N, D, K = 1 << 22, 16, 10
CHUNK_ROWS = 1 << 18
ZARR_PIPELINES = (
    "zarr.core.codec_pipeline.BatchedCodecPipeline",
    "zarr.core.codec_pipeline.FusedCodecPipeline",
    "zarrs.ZarrsCodecPipeline",
)


def run_in_threads(function, items):
    """Call `function` on each item in the thread pool that dfcm uses. Discard the results."""
    dask.compute([dask.delayed(lambda item: function(item) is None)(item) for item in items])


def read_array(array, axis=0, step=CHUNK_ROWS):
    leading_slices = (slice(None),) * axis
    run_in_threads(
        lambda i: np.array(array[*leading_slices, i : i + step], copy=None).flat[::1024].max(),
        range(0, array.shape[axis], step),
    )


def find_fastest_zarr_read(path):
    arrays = [tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()]
    for pipeline in ZARR_PIPELINES:
        with zarr.config.set({"codec_pipeline.path": pipeline}):
            arrays.append(zarr.open_array(path, mode="r"))
    return min((functools.partial(read_array, array) for array in arrays), key=measure_time)


def read_row_window(path, top):
    """Reopen the file for each window, as dfcm does, so that GDAL's block cache is empty."""
    with rasterio.open(path) as file:
        return file.read(window=((top, top + 256), (0, file.width)))


def read_parquet(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    groups = [
        (file, group_index)
        for file in files
        for group_index in range(1 if len(files) > 1 else pq.ParquetFile(file).num_row_groups)
    ]
    run_in_threads(
        lambda batch: [
            pq.ParquetFile(file).read_row_group(group_index, use_threads=False).num_rows
            for file, group_index in batch
        ],
        [groups[i::16] for i in range(16)],
    )


def generate_routes(root, X):
    """Yield each route's name, its path, and a baseline function that reads and decodes it."""
    for name, options in {
        "zarr": {"chunks": (CHUNK_ROWS, D)},
        "zarr, 4,096-row chunks": {"chunks": (4096, D)},
        "zarr, sharded": {"chunks": (CHUNK_ROWS // 8, D), "shards": (CHUNK_ROWS, D)},
        "zarr, one column to a chunk": {"chunks": (CHUNK_ROWS, 1)},
    }.items():
        zarr.create_array(path := root / f"{name.replace(' ', '_')}.zarr", data=X, **options)
        yield name, path, find_fastest_zarr_read(path)

    scene = xr.DataArray(X.T.reshape(D, 2048, -1), dims=("band", "y", "x"), name="scene")
    packed = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32768}
    scene.to_zarr(
        path := root / "raster.zarr", encoding={"scene": packed | {"chunks": (1, 512, 512)}}
    )
    yield (
        "raster: packed zarr",
        path,
        lambda: read_array(xr.open_zarr(path, chunks=None)["scene"], 1, 512),
    )
    scene.to_netcdf(
        path := root / "x.nc",
        encoding={"scene": packed | {"zlib": True, "complevel": 1, "chunksizes": (1, 512, 512)}},
    )
    yield "raster: NetCDF", path, lambda: read_array(xr.open_dataarray(path), 1, 512)
    scene.rio.to_raster(path := root / "x.tif", tiled=True, compress="zstd", zstd_level=1)
    yield (
        "raster: GeoTIFF",
        path,
        lambda: run_in_threads(functools.partial(read_row_window, path), range(0, 2048, 256)),
    )

    table = pa.table(list(X.T), names=[f"f{i}" for i in range(D)])
    for name, size in (("parquet", CHUNK_ROWS), ("parquet, one row group", N)):
        pq.write_table(table, path := root / f"{name}.parquet", row_group_size=size)
        yield name, path, lambda path=path: read_parquet(path)
    (path := root / "tiny").mkdir()
    for i, start in enumerate(range(0, N, N // 5000 + 1)):
        pq.write_table(table.slice(start, N // 5000 + 1), path / f"part-{i}.parquet")
    yield "parquet, 5,000 files", path, lambda: read_parquet(path)
    vectors = pa.FixedSizeListArray.from_arrays(X.astype(np.float16).ravel(), 256)
    pq.write_table(
        pa.table({"v": vectors}), path := root / "vectors.parquet", row_group_size=1 << 14
    )
    yield "parquet, float16 lists", path, lambda: read_parquet(path)
    np.save(path := root / "x.npy", X)
    yield (
        ".npy",
        path,
        lambda: run_in_threads(
            lambda i: np.fromfile(path, "f4", CHUNK_ROWS * D, offset=128 + i * D * 4),
            range(0, N, CHUNK_ROWS),
        ),
    )


def write_baseline(root, results, suffix):
    shutil.rmtree(out := root / "plain", ignore_errors=True)
    if suffix == "zarr":
        for name, values in results.items():
            da.from_array(values, chunks={0: CHUNK_ROWS}, name=False).to_zarr(out / name)
    else:
        out.mkdir()
        columns = [results["label"], *np.asfortranarray(results["membership"]).T]
        table = pa.table(columns, names=[str(i) for i in range(len(columns))])
        step = len(table) // 16
        run_in_threads(
            lambda i: pq.write_table(
                table.slice(i, step), out / f"{i}.parquet", use_dictionary=False
            ),
            range(0, len(table), step),
        )


def main(root):
    X = make_blobs(N, D, K)
    print_header("route, 256 MiB", "read, s", "pass ÷ read", "`write` ÷ (read + plain write)")
    for name, path, read in generate_routes(root, X):
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        source = dfcm.open_data(path)
        model = dfcm.FuzzyCMeans(K, m=2, init=X.reshape(-1, source.n_features)[:K], max_iter=1).fit(
            source
        )
        read_time = measure_time(read)
        pass_time = measure_pass_time(source, model.cluster_centers_, 3, 2)
        suffix = "parquet" if source.is_table else "zarr"
        results = model.assign(X.reshape(-1, source.n_features))
        output_paths = (root / f"out/{i}.{suffix}" for i in range(9))
        write_time = measure_time(lambda: model.write(source, next(output_paths)), 2)
        print_row(
            name,
            read_time,
            pass_time / read_time,
            write_time
            / (read_time + measure_time(lambda: write_baseline(root, results, suffix), 2)),
        )
        shutil.rmtree(root / "out")


if __name__ == "__main__":
    with make_temp_directory() as root, disable_cache():
        main(root)
