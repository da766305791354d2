import json
import os
import pty
import queue
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import get_task_stream
from numpy.testing import assert_array_equal

import dfcm
from support.helpers import fit_estimator, make_blobs, save_zarr

X = make_blobs(spread=2)[0]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_zarr("x.zarr", X)
    save_zarr("inf.zarr", np.vstack([X, [np.inf] * 3]))
    pd.DataFrame(X, columns=list("abc")).assign(id=range(600), w=2.0).to_parquet("x.parquet")


def test_fit_then_predict(cli):
    result = cli(
        "fit", "x.parquet", "-k", 3, "-o", "out", "--sample-weight", "w", "--scale", "minmax"
    )
    assert all(
        word in result.stdout for word in ("rows", "passes", "time", "cluster", "model.json")
    )
    assert "Features: 'a', 'b', 'c'." in result.stderr
    assert sorted(os.listdir("out")) == [
        "_SUCCESS",
        "clusters.csv",
        "exemplars.csv",
        "memberships.parquet",
        "model.json",
        "report.html",
    ]
    expected = fit_estimator(X, scale="minmax").labels_
    assert_array_equal(pd.read_parquet("out/memberships.parquet")["label"], expected)

    cli("predict", "out/model.json", "x.zarr", "-o", "again.zarr", "--top", 2)
    assert_array_equal(xr.open_zarr("again.zarr")["top_cluster"][:, 0], expected)
    assert (
        "already complete" in cli("predict", "out", "x.zarr", "-o", "again.zarr", "--top", 2).stderr
    )


def test_refit_can_overwrite_its_initial_model(cli):
    cli("fit", "x.zarr", "-k", 3, "-o", "out", "--m", 1.5, "--variant", "noise:delta=30")
    cli("fit", "x.zarr", "-k", 3, "-o", "out", "--init", "out/model.json", "--overwrite")
    assert dfcm.load("out").m_ == 1.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit nowhere.zarr -k 3", "does not exist"),
        ("fit inf.zarr -k 3", "holds inf"),
        ("fit x.zarr -k 700", "700 distinct rows"),
        ("fit x.zarr -k 0", "n_clusters"),
        ("fit x.zarr -k 3 --m 0.8", "m=0.8"),
        ("fit x.zarr -k 3 --init nothing", "--init must be"),
        ("fit x.zarr -k 3 --variant noise:radius=2", "'delta'"),
        ("fit x.zarr -k 3 --keep id", "keep= has no meaning"),
        ("fit x.zarr -k 3 --memory-limit lots", "such as 4GB"),
        ("fit x.zarr -k 3 --memory-limit 300MB", "Allow 700MB or more"),
        ("fit x.zarr -k 3 --workers 2 --scheduler tcp://127.0.0.1:1", "only one"),
        ("fit x.zarr -k 3 --storage-options secret", "JSON object"),
        ("fit x.parquet -k 3 --columns a,z", "no column 'z'"),
        ("select x.zarr -k 9:2", "rising range"),
        ("predict x.parquet x.zarr", "not a dfcm model"),
    ],
)
def test_bad_input_gives_one_error_and_writes_nothing(cli, arguments, message):
    before = set(os.listdir())
    result = cli(*arguments.split(), "-o", "new/out.zarr", "--json", code=2)
    assert message in result.stderr.splitlines()[-1]
    assert json.loads(result.stdout)["status"] == "bad_input"
    assert set(os.listdir()) == before


@pytest.mark.filterwarnings("default::sklearn.exceptions.ConvergenceWarning")
def test_non_convergence_has_its_own_exit_code(cli):
    result = cli("fit", "x.zarr", "-k", 3, "-o", "out", "--max-iter", 1, "--json", code=3)
    assert "max_iter=1" in result.stderr
    assert json.loads(result.stdout)["converged"] is False
    assert not dfcm.load("out").converged_


def test_unreachable_scheduler_is_a_cluster_failure(cli):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        options = ["--scheduler", address, "--worker-timeout", "0.3s"]
        cli("fit", "x.zarr", "-k", 3, "-o", "out", *options, code=4)
    assert not os.path.exists("out")


def test_scheduler_address_is_read_from_the_environment(cli, cluster_client, monkeypatch):
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", cluster_client.scheduler.address)
    with get_task_stream(cluster_client) as stream:
        cli("fit", "x.zarr", "-k", 3, "-o", "out")
    assert stream.data


def test_model_is_saved_if_report_rendering_fails(cli, monkeypatch):
    monkeypatch.setattr(dfcm.report, "render", lambda *_: 1 / 0)
    assert "could not be drawn" in cli("fit", "x.zarr", "-k", 3, "-o", "out").stderr
    assert dfcm.load("out").converged_


def test_inspect_summarizes_inputs_and_models(cli):
    summary = json.loads(cli("inspect", "x.parquet", "--json").stdout)
    assert (summary["n_rows"], summary["features"], summary["kept"]) == (600, [*"abcw"], ["id"])
    assert summary["memory_bytes"] > summary["data_bytes"] == 600 * 4 * 8
    assert "memory" in cli("inspect", "x.zarr").stdout
    fit_estimator(X).save("model.json")
    assert "n_clusters=3" in cli("inspect", "model.json").stdout


def test_terminal_shows_a_progress_bar_and_escapes_names():
    pd.DataFrame(X, columns=["[red]a[/]", "\x1b]0;b\x07", "[/c]"]).to_parquet("names.parquet")
    terminal, device = pty.openpty()
    command = [sys.executable, "-m", "dfcm", "fit", "names.parquet", "-k", "3", "-o", "[/]out"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=device, stderr=device, env=environment) as process:
        os.close(device)
        output = b""
        with pytest.raises(OSError):  # EIO when the process closes the terminal
            while chunk := os.read(terminal, 4096):
                output += chunk
    os.close(terminal)
    assert process.returncode == 0
    assert "━" in output.decode()
    assert b"[red]a[/]" in output
    assert b"\x1b]0;" not in output


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "dfcm", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.index("--keep") < result.stdout.index("When to stop:")
    assert result.stdout.index("When to stop:") < result.stdout.index("--max-iter")
    assert not {"numpy", "dask", "numba"} & {
        line.rpartition("|")[2].strip() for line in result.stderr.splitlines()
    }


def test_progress_is_logged_periodically_without_updates(monkeypatch):
    from dfcm.cli import display

    lines = queue.Queue()
    monkeypatch.setattr(display, "_LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(display.log, "info", lambda _, line: lines.put(line))
    with display._log_progress() as report_progress:
        assert lines.get(timeout=30) == "Opening"
        report_progress("seeding", 0.25)
        messages = (lines.get(timeout=30) for _ in range(1000))
        assert "Seeding: 25%" in messages
        assert next(messages) == "Seeding: 25%"
