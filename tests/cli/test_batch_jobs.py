"""After any interruption, rerunning the same command gives the same output."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal

import dfcm
from dfcm.jobs import batch_fit
from dfcm.outputs.commit import Replacement
from dfcm.sources.grid.layers import GridTile
from dfcm.storage.location import Location
from support.crashing_job import run_until_killed
from support.helpers import CountedRows, fit_estimator, hash_files, make_blobs, save_zarr
from support.processes import run_in_child

CONFIG = {"dfcm.block-size": "120kB", "dfcm.cache-fraction": 0}
ENVIRONMENT = os.environ | {"DASK_DFCM__BLOCK_SIZE": "120kB", "DASK_DFCM__CACHE_FRACTION": "0"}
X = make_blobs(100_000, spread=4, dtype=np.float32)[0]
BLOCK_COUNT = 10
SMALL_FILES = {"_SUCCESS", "clusters.csv", "exemplars.csv", "model.json", "report.html"}


class SimulatedCrash(BaseException):
    pass


@pytest.fixture(autouse=True)
def job_config(report_stub):
    with dask.config.set(CONFIG):
        yield


@pytest.fixture
def store(tmp_path):
    return save_zarr(tmp_path / "x.zarr", X, 10_000)


@pytest.fixture
def reads(monkeypatch):
    """The blocks that were read. `reads.hook(count)` is called before each read."""

    class BlockReads(list):
        hook = staticmethod(lambda count: None)

    block_reads, read = BlockReads(), GridTile.__iter__

    def record_read(tile):
        block_reads.append(tile)
        block_reads.hook(len(block_reads))
        return read(tile)

    monkeypatch.setattr(GridTile, "__iter__", record_read)
    with dask.config.set(num_workers=1):
        yield block_reads


def create_failing_hook(failure_index, error):
    def hook(count):
        if count == failure_index:
            raise error

    return hook


def wrap_with_crash(function, steps, failure_index):
    def wrapper(*arguments, **options):
        create_failing_hook(failure_index, SimulatedCrash)(next(steps))
        return function(*arguments, **options)

    return wrapper


def hash_results(directory):
    return {name: digest for name, digest in hash_files(directory).items() if name != "report.html"}


@pytest.mark.parametrize("phase", ["statistics", "pass", "write"])
def test_rerun_after_sigkill_reuses_finished_work(cli, store, tmp_path, reads, phase):
    cli("fit", store, "-k", 3, "-o", tmp_path / "uninterrupted")
    read_count = len(reads)
    cases = {"statistics": (5, 0), "pass": (25, 10), "write": (read_count - 3, read_count - 4)}
    failure_index, saved_count = cases[phase]
    command = ["fit", str(store), "-k", "3", "-o", str(out := tmp_path / "out"), "--threads", "1"]
    process = run_in_child(run_until_killed, failure_index, CONFIG, *command)
    assert process.returncode == -signal.SIGKILL
    assert os.listdir(out) == [".dfcm"]
    assert sum(f.stat().st_size for f in out.rglob("checkpoint/*")) < 20_000

    reads.clear()
    cli(*command)
    assert len(reads) == read_count - saved_count
    assert hash_results(out) == hash_results(tmp_path / "uninterrupted")
    assert "already finished" in cli(*command).stderr
    assert len(reads) == read_count - saved_count


def test_checkpoint_of_a_large_input_stores_the_sample(store, tmp_path, reads, set_sample_rows):
    set_sample_rows(400)
    expected, read_count = fit_estimator(store), len(reads)
    reads.hook = create_failing_hook(read_count + 25, OSError(errno.EIO, "broken"))
    with pytest.raises(OSError, match="broken"):
        fit_estimator(store, checkpoint=tmp_path / "checkpoint")
    reads.clear()
    reads.hook = lambda count: None
    actual = fit_estimator(store, checkpoint=tmp_path / "checkpoint")
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert len(reads) == read_count - 2 * BLOCK_COUNT


def test_checkpoint_stores_a_generated_seed_and_tolerates_corruption(store, tmp_path):
    first = fit_estimator(store, random_state=None, checkpoint=tmp_path / "checkpoint")
    max((tmp_path / "checkpoint").glob("pass-*")).write_bytes(b"PK\x03\x04torn")
    second = fit_estimator(store, random_state=None, checkpoint=tmp_path / "checkpoint")
    assert_array_equal(second.objective_history_, first.objective_history_)


def test_checkpoint_of_another_job_raises_input_error(store, tmp_path):
    fit_estimator(store, checkpoint=tmp_path / "stored")
    with pytest.raises(dfcm.InputError, match=r"m was 'auto' and is now 1\.5"):
        fit_estimator(store, m=1.5, checkpoint=tmp_path / "stored")
    chunk = store / "c" / "0" / "0"
    before = chunk.stat()
    chunk.write_bytes(chunk.read_bytes()[::-1])
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(dfcm.InputError, match="files have changed"):
        fit_estimator(store, checkpoint=tmp_path / "stored")

    fit_estimator(CountedRows(X), checkpoint=tmp_path / "unnamed")
    with pytest.raises(dfcm.InputError, match="from other data"):
        fit_estimator(CountedRows(X[::-1]), checkpoint=tmp_path / "unnamed")


def test_unfinished_job_is_discarded_only_with_overwrite(cli, store, tmp_path, reads):
    reads.hook = create_failing_hook(25, OSError(errno.EIO, "broken"))
    cli("fit", store, "-k", 3, "-o", tmp_path / "out", code=5)
    result = cli("fit", store, "-k", 4, "-o", tmp_path / "out", code=2)
    assert "n_clusters was 3 and is now 4" in result.stderr
    cli("fit", store, "-k", 4, "-o", tmp_path / "out", "--overwrite")
    assert dfcm.load(tmp_path / "out").n_clusters == 4


def test_old_output_is_preserved_until_its_replacement_is_complete(cli, store, tmp_path, reads):
    cli("fit", store, "-k", 3, "-o", out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    before = hash_files(out)
    cli("fit", store, "-k", 2, "-o", out, code=2)
    reads.hook = create_failing_hook(len(reads) + 32, OSError(errno.EIO, "broken"))
    cli("fit", store, "-k", 2, "-o", out, "--overwrite", code=5)
    assert {name: digest for name, digest in hash_files(out).items() if name[0] != "."} == before
    cli("fit", store, "-k", 2, "-o", out, "--overwrite")
    assert set(os.listdir(out)) == {"memberships.zarr", "notes.txt", *SMALL_FILES}


@pytest.mark.parametrize("storage", ["disk", "memory"])
def test_rerun_recovers_from_a_crash_at_any_commit_step(cli, tmp_path, monkeypatch, storage):
    pd.DataFrame(X[:100], columns=list("abc")).to_parquet(file := tmp_path / "x.parquet")
    out = Location.from_path(
        tmp_path / "out" if storage == "disk" else f"memory://{tmp_path.name}/out"
    )
    cli("fit", file, "-k", 2, "-o", out)
    for step in range(1, 1 + 6 + 1):  # remove the marker, then move six entries
        steps, command = itertools.count(1), ["fit", file, "-k", k := 2 + step % 2, "-o", out]
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            for name in ("_remove_entry", "_move_entry"):
                wrapper = wrap_with_crash(getattr(Replacement, name), steps, step)
                patch.setattr(Replacement, name, wrapper)
            cli(*command, "--overwrite")
        assert (out / "_SUCCESS").exists() == (step == 1)
        assert "1 of 1 blocks were already written" in cli(*command, "--overwrite").stderr
        assert set(out.list_names()) == {"memberships.parquet", *SMALL_FILES}
        memberships = pd.read_parquet((out / "memberships.parquet").path, filesystem=out.fs)
        assert memberships.shape == (100, 1 + dfcm.load(out).n_clusters) == (100, 1 + k)


def test_foreign_files_and_inputs_are_never_replaced(cli, store, tmp_path):
    model, other = fit_estimator(store), save_zarr(tmp_path / "other.zarr", X[:10])
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.json").write_text("{}")
    (tmp_path / "link.zarr").symlink_to(store)
    before = hash_files(tmp_path)
    with pytest.raises(FileExistsError, match="not a finished dfcm output"):
        model.write(store, other, overwrite=True)
    result = cli("fit", store, "-k", 3, "-o", tmp_path / "out", "--overwrite", code=2)
    assert "not a finished dfcm" in result.stderr
    for out in (store, store / "inner.zarr", tmp_path / "link.zarr"):
        with pytest.raises(dfcm.InputError, match="inside the input"):
            model.write(store, out, overwrite=True)
    result = cli("fit", store, "-k", 3, "-o", tmp_path, "--overwrite", code=2)
    assert "inside the input" in result.stderr
    assert hash_files(tmp_path) == before


def test_in_memory_input_never_matches_an_earlier_job(tmp_path):
    model, out = fit_estimator(X), tmp_path / "out.parquet"
    model.write(X, out)
    with pytest.raises(FileExistsError):
        model.write(X[:100], out)
    model.write(X[:100], out, overwrite=True)
    assert len(pd.read_parquet(out)) == 100
    assert os.listdir(tmp_path) == ["out.parquet"]


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_only_one_of_two_concurrent_jobs_commits(store, tmp_path, reads, request, storage):
    s3 = request.getfixturevalue("s3") if storage == "s3" else None
    out, options = (f"{s3.url}/out.parquet", s3.options) if s3 else (tmp_path / "out.parquet", None)
    first, second, failed_models = fit_estimator(X), fit_estimator(X, 2), []

    def try_write(model, rows):
        try:
            model.write(rows, out, overwrite=True, storage_options=options)
        except dfcm.OutputExistsError, dfcm.ClusterError:
            failed_models.append(model)

    reads.clear()
    reads.hook = lambda count: count == 3 and try_write(second, X[:100])
    try_write(first, store)
    assert failed_models == [first if s3 else second]
    assert pd.read_parquet(out, storage_options=options).shape == ((100, 3) if s3 else (len(X), 4))


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_rerun_on_another_host_resumes_without_file_locks(
    store, tmp_path, reads, monkeypatch, error_code
):
    def fail_flock(*_):
        raise OSError(error_code, "flock is not supported")

    model, out = fit_estimator(X), tmp_path / "out.parquet"
    monkeypatch.setattr(fcntl, "flock", fail_flock)
    reads.clear()
    # Simulate SIGKILL with a snapshot of the work directory, including its lock file.
    work_directory, snapshot = tmp_path / ".out.parquet.dfcm", tmp_path / "snapshot"
    reads.hook = lambda count: count == 4 and shutil.copytree(work_directory, snapshot)
    model.write(store, out)
    expected, read_count = hash_files(out), len(reads)
    shutil.rmtree(out)
    snapshot.rename(work_directory)
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    model.write(store, out)
    assert (hash_files(out), len(reads)) == (expected, 2 * read_count - 3)


@pytest.mark.filterwarnings("default")
def test_unconverged_job_repeats_its_exit_code_and_resumes_with_a_larger_max_iter(
    cli, store, tmp_path, reads
):
    command, out = ["fit", store, "-k", 3, "--solver", "plain", "-o"], tmp_path / "out"
    cli(*command, tmp_path / "uninterrupted", "--max-iter", 99)
    read_count = len(reads)
    cli(*command, out, "--max-iter", 2, code=3)
    reads.clear()
    assert "already finished" in cli(*command, out, "--max-iter", 2, code=3).stderr
    cli(*command, out, "--max-iter", 1, code=2)
    cli(*command, out, "--max-iter", 99)
    assert len(reads) == read_count - 3 * BLOCK_COUNT
    assert hash_files(out) == hash_files(tmp_path / "uninterrupted")


def test_corrupt_fit_output_is_repaired_without_refitting(cli, store, tmp_path, reads):
    cli(*(command := ["fit", store, "-k", 3, "-o", out := tmp_path / "out"]))
    expected = hash_files(out)
    shutil.rmtree(out / "memberships.zarr")
    reads.clear()
    cli(*command)
    assert (hash_files(out), len(reads)) == (expected, BLOCK_COUNT)
    (out / "model.json").write_bytes(b"")
    cli(*command)
    assert hash_files(out) == expected

    fit_estimator(X, 2).write(X[:10], out / "memberships.zarr", overwrite=True)
    assert "another job's output" in cli(*command, code=2).stderr
    cli(*command, "--overwrite")
    assert hash_files(out) == expected


def test_resumed_sweep_renders_its_report(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(dfcm.report, "render", dfcm.report.page.render)
    pd.DataFrame(X[:300], columns=list("abc")).to_parquet(file := tmp_path / "x.parquet")
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        crash = create_failing_hook(1, SimulatedCrash)
        patch.setattr(batch_fit, "stage_results", lambda *_: crash(1))
        cli("select", file, "-k", "2:3", "-o", tmp_path / "out", "--solver", "plain")
    cli("select", file, "-k", "2:3", "-o", tmp_path / "out", "--solver", "plain")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "could not be drawn" not in page
    assert "silhouette" in page


@pytest.mark.parametrize("mutation", ["deleted", "overwritten"])
def test_input_modified_during_the_job_is_an_error(cli, store, tmp_path, reads, mutation):
    chunk, first_chunk = store / "c" / "7" / "0", store / "c" / "0" / "0"
    mutate = chunk.unlink if mutation == "deleted" else lambda: shutil.copy(first_chunk, chunk)
    reads.hook = lambda count: count == 22 and mutate()
    result = cli("fit", store, "-k", 3, "-o", tmp_path / "out", code=2)
    assert "changed while it was being read" in result.stderr
    assert os.listdir(tmp_path / "out") == [".dfcm"]


def test_job_resumes_after_the_disk_was_full(cli, store, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=700k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        assert "No space left" in cli("fit", store, "-k", 3, "-o", disk / "out", code=5).stderr
        assert os.listdir(disk / "out") == [".dfcm"]
        subprocess.run(["mount", "-o", "remount,size=20m", disk], check=True)
        assert "already written" in cli("fit", store, "-k", 3, "-o", disk / "out").stderr
        cli("fit", store, "-k", 3, "-o", tmp_path / "uninterrupted")
        assert hash_results(disk / "out") == hash_results(tmp_path / "uninterrupted")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)]
)
def test_signal_terminates_the_job_and_its_workers(store, tmp_path, signal_number, exit_code):
    command = [sys.executable, "-m", "dfcm", "fit", store, "-k", "3", "-o", tmp_path / "out"]
    command += ["--solver", "plain", "--tol", "0", "--max-iter", "100000"]  # never converges
    command += ["--workers", "2", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command,
        env=ENVIRONMENT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith("Pass 3"))
            children = psutil.Process(process.pid).children(recursive=True)
            # A terminal sends SIGINT to the whole process group, including the workers.
            (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
            stdout, stderr = process.communicate(timeout=60)
            _, alive = psutil.wait_procs(children, timeout=3)
            running_children = [child for child in alive if child.status() != "zombie"]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == json.loads(stdout)["exit_code"] == exit_code
    assert "Traceback" not in stderr
    assert len(children) >= 2
    assert not running_children
