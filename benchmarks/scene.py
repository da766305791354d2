"""Time `dfcm fit` on a Sentinel-2 scene in four band files, relative to GDAL.

GDAL's time is that of reading the scene once for each of the job's reads, and of writing the same
GeoTIFFs with the same settings and as many threads. Where the job also writes a zarr store, the
time that zarr takes to write the same arrays is added. The baseline excludes the masks.

python benchmarks/scene.py          10,980 × 10,980 pixels
python benchmarks/scene.py SIDE     another size
python benchmarks/scene.py SIDE N   only the first N jobs
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyogrio
import pyproj
import rasterio
import shapely
import zarr
from common import make_temp_directory, measure_time, print_header, print_row
from rasterio.enums import Resampling

K, BLOCK_SIZE, FIELD_SIZE = 6, 1024, 180  # the sizes are side lengths in pixels
CRS, TRANSFORM = "EPSG:32632", rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)
LAYOUT = {"tiled": True, "blockxsize": BLOCK_SIZE, "blockysize": BLOCK_SIZE, "compress": "deflate"}
JOBS = {
    "default": [],
    "cloud mask and polygon": ["--mask", "SCL_20m.tif", "--mask", "district.gpkg"],
    "--smooth 5": ["--smooth", "5"],
    "--variant spatial": ["--variant", "spatial"],
    "--format tif": ["--format", "tif"],
}


def list_row_windows(side):
    return [((top, min(top + BLOCK_SIZE, side)), (0, side)) for top in range(0, side, BLOCK_SIZE)]


def write_bands(root, side):
    rng = np.random.default_rng(0)
    fields = rng.integers(K, size=[side // FIELD_SIZE + 1] * 2)
    field_indexes = np.arange(side) // FIELD_SIZE
    grid = (side, side, 1, CRS, TRANSFORM, "uint16", 0)
    paths = [root / f"{band}.tif" for band in ("B02", "B03", "B04", "B08")]
    for path in paths:
        levels = rng.uniform(1000, 4000, K).astype("f4")
        with rasterio.open(path, "w", "GTiff", *grid, **LAYOUT) as file:
            for window in list_row_windows(side):
                means = levels[fields[np.ix_(field_indexes[slice(*window[0])], field_indexes)]]
                values = means + 250 * rng.standard_normal(means.shape, "f4")
                file.write(values.clip(1).astype("uint16"), 1, window=window)
    return paths


def write_masks(directory, side):
    """Write a 20 m mask with 20% clouds, and a polygon of 20,000 vertices in degrees.

    Both are spread over the scene, so that few tiles are fully masked and skipped.
    """
    cells = np.arange(-(-side // 2)) // 50
    codes = np.uint8([4, 4, 4, 4, 5, 5, 5, 6, 3, 9])
    classes = np.random.default_rng(1).choice(codes, [cells[-1] + 1] * 2)[np.ix_(cells, cells)]
    grid = (*classes.shape, 1, CRS, TRANSFORM @ TRANSFORM.scale(2), "uint8")
    with rasterio.open(directory / "SCL_20m.tif", "w", "GTiff", *grid, **LAYOUT) as file:
        file.write(classes, 1)
    angles = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
    radii = side * (0.56 + 0.05 * np.sin(40 * angles))
    x, y = TRANSFORM @ (side / 2 + radii * np.cos(angles), side / 2 + radii * np.sin(angles))
    outline = pyproj.Transformer.from_crs(CRS, 4326, always_xy=True).transform(x, y)
    shapes = shapely.to_wkb([shapely.Polygon(np.column_stack(outline))])
    path = directory / "district.gpkg"
    pyogrio.raw.write(path, shapes, [], [], crs="EPSG:4326", geometry_type="Polygon")


def read_with_gdal(path):
    with rasterio.open(path) as file:
        for _, window in file.block_windows():
            file.read(window=window)


def write_with_gdal(source_path, target_path):
    """Return the time to copy `source_path` to `target_path`, excluding the reads."""
    read_time, start = 0, time.perf_counter()
    with rasterio.Env(GDAL_NUM_THREADS="ALL_CPUS"), rasterio.open(source_path) as source:
        predictor = int(source.tags(ns="IMAGE_STRUCTURE").get("PREDICTOR", 1))
        profile = source.profile | {"zlevel": 1, "predictor": predictor, "bigtiff": "if_safer"}
        with rasterio.open(target_path, "w", **profile) as file:
            for window in list_row_windows(source.height):
                read_time -= time.perf_counter()
                values = source.read(window=window)
                read_time += time.perf_counter()
                file.write(values, window=window)
            file.build_overviews(source.overviews(1), Resampling.nearest)
    target_path.unlink()
    return time.perf_counter() - start - read_time


def write_with_zarr(source_path, target_path):
    elapsed = 0
    for name in ("label", "membership"):
        source = zarr.open_array(source_path / name)
        target = zarr.from_array(target_path / name, data=source, write_data=False)
        step = (source.shards or source.chunks)[0]
        for top in range(0, source.shape[0], step):
            values, start = source[top : top + step], time.perf_counter()
            target[top : top + step] = values
            elapsed += time.perf_counter() - start
    shutil.rmtree(target_path)
    return elapsed


def run_fit(paths, output_dir, options):
    """Return the job's summary, its time in seconds and its peak memory in MiB."""
    command = [
        sys.executable,
        "-m",
        "dfcm",
        "fit",
        *paths,
        "-k",
        str(K),
        "-o",
        output_dir,
        "--json",
    ]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [*command, "--overwrite", *options], stdout=subprocess.PIPE, cwd=output_dir.parent
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    return json.load(process.stdout), time.perf_counter() - start, peak / 2**20


def main(side=10_980, n_jobs=None):
    with make_temp_directory() as root, ThreadPoolExecutor(os.cpu_count()) as pool:
        paths, default_time = write_bands(root, side), None
        write_masks(root, side)
        read_time = measure_time(lambda: list(pool.map(read_with_gdal, paths)), repeats=2)
        print_header(
            "Job", "Reads", "Seconds", "Baseline, s", "× baseline", "× default", "Peak MiB"
        )
        for name, options in list(JOBS.items())[:n_jobs]:
            summary, elapsed, peak = run_fit(paths, output_dir := root / "out", options)
            read_count, default_time = summary["n_passes"] + 1, default_time or elapsed
            write_time = sum(
                write_with_gdal(file, root / "copy.tif") for file in output_dir.glob("*.tif")
            )
            write_time += sum(
                write_with_zarr(store, root / "copy") for store in output_dir.glob("*.zarr")
            )
            baseline_time = read_count * read_time + write_time
            print_row(
                name,
                read_count,
                elapsed,
                baseline_time,
                elapsed / baseline_time,
                elapsed / default_time,
                peak,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
