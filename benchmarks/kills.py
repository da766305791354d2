"""SIGKILL a job at random times, corrupt its staged files, rerun it, and verify the output.

The expected output is that of an uninterrupted run.

python benchmarks/kills.py [KILLS] [ROWS]
"""

import collections
import contextlib
import hashlib
import json
import multiprocessing
import os
import random
import re
import shutil
import sys
import time

import dask
import zarr
from common import make_blobs, make_temp_directory

from dfcm.cli.commands import app

BLOCK_COUNT = 60

# Preload the libraries, because a kill during the imports does not test recovery.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["__main__", "dfcm.cli.handlers", "dfcm.outputs.zarr_writer", "xarray"]
)


def hash_files(path):
    files = (file for file in path.rglob("*") if file.is_file())
    return {file.relative_to(path): hashlib.sha256(file.read_bytes()).digest() for file in files}


def run_fit(root, output_dir):
    block_bytes = zarr.open_array(root / "x.zarr", mode="r").nbytes // BLOCK_COUNT
    with (
        open(root / "log", "w") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        dask.config.set({"dfcm.block-size": block_bytes, "dfcm.cache-fraction": 0}),
    ):
        app(["fit", str(root / "x.zarr"), "-k", "8", "-o", str(output_dir)])


def run_fit_process(root, output_dir, kill_after=None):
    """Run a fit, kill it after `kill_after` seconds if that is given, and return its log."""
    process = PROCESS_CONTEXT.Process(target=run_fit, args=(root, output_dir))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    return (root / "log").read_text()


def get_job_phase(output_dir):
    if not any(output_dir.glob(".dfcm/*/fitted.json")):
        return (
            "a later pass"
            if count_recorded_passes(output_dir)
            else "the statistics pass or the next"
        )
    return "the write" if count_recorded_blocks(output_dir) < BLOCK_COUNT else "the report"


def corrupt_staged_files(output_dir, rng):
    """Delete or truncate random staged files, as a power failure may. Return their count."""
    files = sorted(file for file in output_dir.glob(".dfcm/**/*") if file.is_file())
    selected = rng.sample(files, rng.randint(1, max(len(files) // 4, 1))) if files else []
    for file in selected:
        rng.choice([os.unlink, lambda file: os.truncate(file, 0)])(file)
    return len(selected)


def is_nonempty(file):
    return file.exists() and file.stat().st_size > 0


def is_intact(staging_dir, record):
    """Return whether `record` and every file that it lists exist and are not empty."""
    names = is_nonempty(record) and json.loads(record.read_text())["dfcm"]["files"]
    return bool(names) and all(is_nonempty(staging_dir / name) for name in names)


def count_recorded_passes(output_dir):
    return sum(map(is_nonempty, output_dir.glob(".dfcm/*/checkpoint/pass-*")))


def count_recorded_blocks(output_dir):
    return sum(is_intact(file.parents[1], file) for file in output_dir.glob(".dfcm/*/done/[0-9]*"))


def rerun_and_check_reuse(root, output_dir):
    is_fitted = any(is_intact(file.parent, file) for file in output_dir.glob(".dfcm/*/fitted.json"))
    pass_count = count_recorded_passes(output_dir)
    block_count = count_recorded_blocks(output_dir)
    messages = run_fit_process(root, output_dir)
    match = re.search(r"(\d+) of \d+ blocks were already written", messages)
    return int(match[1] if match else 0) == block_count and (
        "Pass " not in messages
        if is_fitted
        else messages.count("from the checkpoint") == pass_count
    )


def main(root, kill_count=50, row_count=6_000_000):
    zarr.create_array(
        root / "x.zarr", data=make_blobs(row_count, 8, 8), chunks=(row_count // BLOCK_COUNT, 8)
    )
    input_hashes, output_dir = hash_files(root / "x.zarr"), root / "out"
    run_fit_process(root, root / "warm-up")
    start_time = time.monotonic()
    run_fit_process(root, root / "uninterrupted")
    duration, expected = time.monotonic() - start_time, hash_files(root / "uninterrupted")
    assert len(expected) > 2 * BLOCK_COUNT, (root / "log").read_text()

    phase_counts, rng = collections.Counter(), random.Random(0)
    identical_count = repeated_work_count = corrupted_count = 0
    while phase_counts.total() < kill_count:
        shutil.rmtree(output_dir, ignore_errors=True)
        run_fit_process(root, output_dir, kill_after=rng.uniform(0, duration))
        if (output_dir / "_SUCCESS").exists():  # killed after the commit: not counted
            hashes = hash_files(output_dir)
            assert {path: hashes[path] for path in hashes if path.parts[0] != ".dfcm"} == expected
        elif any(output_dir.glob(".dfcm/*")):  # otherwise killed before staging
            phase_counts[get_job_phase(output_dir)] += 1
            corrupted_count += corrupt_staged_files(output_dir, rng)
            repeated_work_count += not rerun_and_check_reuse(root, output_dir)
            identical_count += hash_files(output_dir) == expected
    print(f"{kill_count} kills, in {dict(phase_counts)}.")
    print(f"{corrupted_count} staged files corrupted; {identical_count} identical results.")
    print(f"{repeated_work_count} reruns repeated work whose files were intact.")
    assert (identical_count, repeated_work_count) == (kill_count, 0)
    assert hash_files(root / "x.zarr") == input_hashes


if __name__ == "__main__":
    with make_temp_directory() as root:
        main(root, *map(int, sys.argv[1:]))
