import contextlib
import hashlib
from pathlib import Path

import dask
import numpy as np
import zarr
from distributed import Client, LocalCluster
from scipy.spatial.distance import cdist

from dfcm import FuzzyCMeans
from dfcm.diagnostics import ClusterProfile, compute_profile
from dfcm.jobs.prediction import create_scorer
from dfcm.scoring.scorer import OutputOptions
from support.processes import start_fork_server

STUB_REPORT = "<!doctype html><title>dfcm: a report</title>"
# By default, the monitors of an idle cluster of two workers use a tenth of a core.
CLUSTER_CONFIG = {
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.cycle": "5s",
    "distributed.admin.tick.interval": "1s",
    "distributed.worker.memory.monitor-interval": "1s",
    "distributed.worker.multiprocessing-method": "forkserver",
    "distributed.worker.profile.enabled": False,
}


@contextlib.contextmanager
def start_client(workers, **options):
    settings = {"threads_per_worker": 1, "memory_limit": "2GiB", "processes": True} | options
    if workers and settings["processes"]:
        start_fork_server()
    with dask.config.set(CLUSTER_CONFIG):
        cluster = LocalCluster(
            n_workers=workers,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=False,
            **settings,
        )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


def make_blobs(n=600, d=3, k=3, spread=1.0, seed=0, dtype=np.float64):
    """Rows, their true labels and the true centers."""
    rng = np.random.default_rng(seed)
    centers, labels = rng.uniform(-10, 10, (k, d)), rng.integers(k, size=n)
    rows = centers[labels] + spread * rng.standard_normal((n, d))
    return rows.astype(dtype), labels, centers


def fit_estimator(X, k=3, sample_weight=None, **params):
    return FuzzyCMeans(k, **{"random_state": 0} | params).fit(X, sample_weight=sample_weight)


def build_profile(estimator, source, top=None, exemplar_count=5):
    """The clusters' profile on `source`, after a round trip through its serialized form."""
    scorer = create_scorer(estimator.model_, source, OutputOptions(top))
    return ClusterProfile.from_bytes(compute_profile(source, scorer, exemplar_count).to_bytes())


def matches_true_centers(fitted_centers, true_centers):
    """Whether each true center is the nearest of exactly one fitted center, and the reverse."""
    distances = cdist(fitted_centers, true_centers)
    return (
        len(set(distances.argmin(axis=0)))
        == len(set(distances.argmin(axis=1)))
        == len(true_centers)
    )


def save_zarr(path, X, chunk_rows=100, **options):
    zarr.create_array(path, data=X, chunks=(chunk_rows, *X.shape[1:]), **options)
    return path


def hash_files(directory):
    files = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {
        str(f.relative_to(directory)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files
    }


class CountedRows:
    """An array on disk, as far as dfcm can tell, that counts the rows read and can fail."""

    def __init__(self, X, fail_after=np.inf):
        self.X, self.shape, self.dtype, self.chunks = X, X.shape, X.dtype, None
        self.counts, self.fail_after = [], fail_after

    @property
    def pass_count(self):
        return sum(self.counts) / len(self.X)

    def __getitem__(self, index):
        if self.pass_count >= self.fail_after:
            raise ConnectionError("the link is down")
        self.counts.append(len(self.X[index]))
        return self.X[index]


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of `owner.name`."""
    calls, function = [], getattr(owner, name)

    def record_call(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls
