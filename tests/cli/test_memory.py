"""A job stays within its memory limit, or raises an error before it starts."""

import subprocess
import sys
import threading
import time
import tracemalloc

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dfcm
from dfcm.dataflow import memory
from dfcm.dataflow.blocks import Blocks, fits_in_cache
from dfcm.engine.statistics_pass import run_statistics_pass
from dfcm.sources.grid.grid_source import RechunkedCopyArray
from dfcm.sources.regions import plan_tiles
from support.helpers import CountedRows, fit_estimator, make_blobs, save_zarr

# Print VmHWM, because a child's ru_maxrss would include the memory of this process.
PEAK_MEMORY_SCRIPT = """
import atexit, pathlib, dfcm.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1]))
dfcm.cli.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_multithreaded_job_stays_within_the_memory_limit(tmp_path):
    rows = np.tile(make_blobs(20_000, 384, 8, dtype="f4")[0], (10, 1))
    path = save_zarr(tmp_path / "x.zarr", rows, 10_000, compressors=None)
    options = ["-k", "8", "--threads", "8", "--memory-limit", "700MB", "-o", tmp_path / "out"]
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, "fit", path, *options]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    peak = next(int(line.split()[0]) for line in lines if line.endswith(" kB"))
    assert 200e6 < 1024 * peak < 700e6


def test_worker_modules_import_no_large_optional_library():
    script = (
        "import sys, dfcm.engine.sampling, dfcm.engine.statistics_pass\n"
        "print(*{'sklearn', 'pandas', 'xarray', 'matplotlib'} & sys.modules.keys(), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == ""


def test_fit_and_write_allocate_less_than_the_memory_limit(tmp_path):
    rows = make_blobs(1_000_000, 8, 20, dtype="f4")[0]
    path = save_zarr(tmp_path / "x.zarr", rows, 50_000, compressors=None)
    # Import and compile before allocations are traced.
    fit_estimator(rows[:1000], 20).write(rows[:1000], tmp_path / "first.zarr")
    with dask.config.set({"dfcm.memory-limit": "24MB", "num_workers": 8}):
        fit_estimator(rows[:300_000], 2)
        tracemalloc.start()
        try:
            fit_estimator(path, 20).write(path, tmp_path / "out.zarr")
            assert tracemalloc.get_traced_memory()[1] < 24e6
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("limit", "expected"), [("1GB", 4), ("4MB", 2), ("1.5MB", 1)])
def test_memory_limit_caps_the_thread_count(limit, expected):
    blocks = Blocks.from_array(np.zeros((64, 1)), None, 1).check_resources(1_000_000)

    def get_thread_id(batch):
        time.sleep(0.002)
        return [threading.get_ident()]

    with dask.config.set({"dfcm.memory-limit": limit, "num_workers": 4}):
        assert len(set(blocks.reduce("", get_thread_id))) == expected


def test_long_passthrough_text_reduces_the_block_row_count(tmp_path):
    table = pa.table({"x": np.arange(4000.0), "text": [f"{i:1000}" for i in range(4000)]})
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=100)
    source = dfcm.open_data(tmp_path / "x.parquet", keep=["text"])
    with dask.config.set({"dfcm.block-size": "500kB"}):
        assert (source.plan_layout().blocks.sizes, max(source.plan_layout(16).blocks.sizes)) == (
            [4000],
            400,
        )


def test_wide_parquet_file_is_inspected_in_column_batches(tmp_path):
    columns = {f"f{i}": np.arange(5000.0) + i for i in range(20)} | {"name": ["a", "b"] * 2500}
    pq.write_table(pa.table(columns), tmp_path / "x.parquet")
    with dask.config.set({"dfcm.memory-limit": "500kB"}):
        head = dfcm.open_data(tmp_path / "x.parquet").schema.head
    assert list(head) == list(columns)
    assert [head[f"f{i}"][7] for i in range(20)] == list(range(7, 27))


@pytest.mark.parametrize(("chunk_size", "tile_size"), [(512, 128), (509, 170)])
def test_chunks_are_split_into_equal_tiles(chunk_size, tile_size):
    (sizes,) = plan_tiles(((chunk_size,) * 3,), 200, 200)
    assert set(sizes[:-1]) == {tile_size}
    assert sum(sizes) == 3 * chunk_size


def test_centers_above_the_memory_limit_raise_input_error():
    with (
        dask.config.set({"dfcm.memory-limit": "10MB"}),
        pytest.raises(dfcm.InputError, match=r"solver needs more .* fewer clusters"),
    ):
        fit_estimator(np.zeros((200, 500)), 100)


def test_container_memory_limit_caps_the_budget(monkeypatch):
    monkeypatch.setattr(memory, "get_machine_bytes", lambda: memory.PROGRAM_BYTES + 200_000_000)
    assert memory.cap_to_budget(1 / 4, 1 << 30) == 50_000_000


@pytest.mark.parametrize(
    ("line", "file", "unlimited"),
    [
        ("0::", "{}/memory.max", "max"),
        ("4:memory:", "memory/{}/memory.limit_in_bytes", "9223372036854771712"),
    ],
)
def test_nested_cgroup_memory_limit_is_detected(tmp_path, line, file, unlimited):
    for name, text in {
        "proc/self/cgroup": f"3:cpuset:/\n{line}/slurm/job_7/step_0\n",
        "sys/fs/cgroup/" + file.format("slurm/job_7/step_0"): unlimited,
        "sys/fs/cgroup/" + file.format("slurm/job_7"): "123456789\n",
        "sys/fs/cgroup/" + file.format("slurm/job_8"): "5\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.get_machine_bytes(tmp_path) == 123456789


def test_threads_cache_a_large_input_only_with_an_explicit_memory_limit(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda required: 1 << 40)
    assert fits_in_cache(700 << 20, None)
    assert not fits_in_cache(1 << 30, None)
    with dask.config.set({"dfcm.memory-limit": "1TiB"}):
        assert fits_in_cache(1 << 30, None)


def test_block_above_the_memory_limit_raises_input_error():
    with (
        dask.config.set({"dfcm.memory-limit": "30kB"}),
        pytest.raises(dfcm.InputError, match="block needs"),
    ):
        fit_estimator(CountedRows(make_blobs()[0]))


def test_memory_limit_caps_the_sample_sizes():
    X = np.random.default_rng(0).random((1_100_000, 16), np.float32)
    parameters = dfcm.FuzzyCMeans(2).create_request(X).parameters
    blocks = Blocks.from_array(X, None, 1 << 17)

    def measure_sample_bytes():
        statistics = run_statistics_pass(blocks, 2, parameters)
        return statistics.sample.merged.rows.nbytes + statistics.large_sample.merged.rows.nbytes

    with dask.config.set({"dfcm.memory-limit": "16MiB"}):
        assert measure_sample_bytes() < 2.2 * 2**20
    assert measure_sample_bytes() > 12e6


def test_truncated_temporary_copy_of_a_cube_raises_os_error(tmp_path):
    values, index = np.arange(60.0).reshape(3, 4, 5), np.s_[:, 1:3, :]
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        cube = RechunkedCopyArray(values, (1, 4, 5), "cube")
        np.testing.assert_array_equal(cube[index], values[index])
        next(tmp_path.rglob("values")).write_bytes(bytes(100))
        with pytest.raises(OSError, match=" truncated"):
            cube[index]
