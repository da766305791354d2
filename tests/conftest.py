import functools
import gc
import logging
import os
import tempfile
import threading
import uuid

# Before dask is imported: no user's configuration, and no way to a real cloud.
os.environ.update(
    DASK_CONFIG=tempfile.mkdtemp(prefix="dfcm-test-config-"),
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    MPLBACKEND="agg",
)
os.environ.pop("DASK_SCHEDULER_ADDRESS", None)

import dask
import fsspec
import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from dfcm import report
from dfcm.cli.commands import app
from dfcm.engine import statistics_pass
from support.helpers import STUB_REPORT, start_client
from support.processes import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)
settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Run each file's cluster tests last, or both workers would compile the same kernels."""
    first_indices = {}
    for index, item in enumerate(items):
        first_indices.setdefault(item.path, index)
    items.sort(key=lambda item: (first_indices[item.path], "cluster" in item.fixturenames))


@pytest.fixture(scope="session")
def cluster_client():
    with start_client(2) as client:
        yield client


@pytest.fixture
def cluster(cluster_client):
    """A real multi-process LocalCluster, as the current client."""
    with cluster_client.as_current():
        yield cluster_client


@pytest.fixture
def small_blocks():
    """Split even a small input into many blocks, and disable the block cache."""
    with dask.config.set({"dfcm.block-size": "4KiB", "dfcm.cache-fraction": 0}):
        yield


@pytest.fixture
def uncached():
    with dask.config.set({"dfcm.cache-fraction": 0}):
        yield


@pytest.fixture
def report_stub(monkeypatch):
    """Replace the HTML report, which takes longer to render than a small job takes to run."""
    monkeypatch.setattr(report, "render", lambda *_, **__: STUB_REPORT)


@pytest.fixture
def set_sample_rows(monkeypatch):
    """A function that sets the size of the sample, so that a small input is sampled."""
    return functools.partial(monkeypatch.setattr, statistics_pass, "SAMPLE_ROWS")


@pytest.fixture
def cli():
    def run_command(*arguments, code=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments])
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return result

    return run_command


class S3Server:
    """moto on loopback. `fault(environ)` may return a status to fail a request with."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.backend, self.fault = create_backend_app("s3"), None
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.server.port}",
            "key": "dummy-key",
            "secret": "a-very-private-secret",
        }
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **self.options)

    def __call__(self, environ, start_response):
        if status := self.fault and self.fault(environ):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(status, [("Content-Type", "application/xml")])
            return [b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>"]
        return self.backend(environ, start_response)


@pytest.fixture(scope="session")
def s3_server():
    s3 = S3Server()
    threading.Thread(target=s3.server.serve_forever, daemon=True).start()
    yield s3
    s3.server.shutdown()


@pytest.fixture
def s3(s3_server):
    s3_server.url = f"s3://bucket-{uuid.uuid4().hex}"
    s3_server.fs.mkdir(s3_server.url)
    yield s3_server
    s3_server.fault = None
