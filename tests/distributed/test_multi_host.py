"""A scheduler, two workers, a driver and an S3 server, each in a separate network namespace."""

import json
import subprocess
import sys

import pytest

from support import SUPPORT_DIRECTORY
from support.hosts import Network


def can_create_hosts():
    """A container's root may lack the capabilities for namespaces, bridges or veth pairs."""
    try:
        with Network() as network:
            network.add_host("probe")
    except OSError, subprocess.CalledProcessError:
        return False
    return True


def test_results_match_local_run_and_driver_receives_no_rows():
    if not can_create_hosts():
        pytest.skip("needs root and iproute2, for network namespaces")
    dask = [sys.executable, "-m", "dask"]
    with Network() as network:
        hosts = ["s3", "scheduler", "one", "two", "driver"]
        s3, scheduler, *workers, _ = map(network.add_host, hosts)
        network.start_server("s3", sys.executable, "-m", "moto.server", "-H", s3, "-p", 9000)
        network.start_server("scheduler", *dask, "scheduler", "--host", scheduler, "--no-dashboard")
        worker_options = ["--nthreads", 1, "--no-nanny", "--no-dashboard"]
        for host in ("one", "two"):
            network.start_server(host, *dask, "worker", f"{scheduler}:8786", *worker_options)
        driver = [sys.executable, "-m", "support.multi_host_driver"]
        command = network.build_command("driver", *driver, f"{scheduler}:8786", f"http://{s3}:9000")
        result = subprocess.run(
            command, cwd=SUPPORT_DIRECTORY.parent, capture_output=True, text=True, timeout=200
        )
    assert result.returncode == 0, result.stderr
    print(report := json.loads(result.stdout))
    assert report["hosts"] == workers
    assert report["same_centers"]
    assert report["same_memberships"]
    small_input_bytes, tenfold_input_bytes = report["bytes_per_pass"]
    assert tenfold_input_bytes < 2 * small_input_bytes < 100_000
