"""Object store input and output, tested against an S3 server on loopback."""

import itertools
import json
import logging
import pickle
import sys
import uuid
from types import SimpleNamespace

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dfcm
from dfcm.outputs.manifest import read_markers
from dfcm.storage import checksums, location
from dfcm.storage.location import Location
from support.helpers import fit_estimator, make_blobs, save_zarr
from support.s3_objects import put_object

X = make_blobs(600)[0]
FRAME = pd.DataFrame(X, columns=list("abc"))
EXPECTED_LABELS = fit_estimator(X).labels_
NO_CACHE = {"use_listings_cache": False}


@pytest.fixture
def stores(s3, tmp_path, small_blocks):
    (directory := tmp_path / "stores").mkdir()
    save_zarr(directory / "x.zarr", X)
    FRAME.assign(half=np.arange(600) // 300).to_parquet(
        directory / "x.parquet", partition_cols=["half"]
    )
    FRAME.to_csv(directory / "x.csv", index=False)
    np.save(directory / "x.npy", X)
    for file in directory.rglob("*"):
        if file.is_file():
            put_object(s3.url, file.relative_to(directory).as_posix(), file.read_bytes())
    return s3


@pytest.mark.parametrize("name", ["x.zarr", "x.parquet", "x.parquet/*/*.parquet", "x.csv", "x.npy"])
def test_input_output_and_model_round_trip_through_s3(stores, name):
    source = dfcm.open_data(f"{stores.url}/{name}", storage_options=stores.options)
    fit_estimator(source).save(f"{stores.url}/model.json", stores.options)
    model = dfcm.load(f"{stores.url}/model.json", stores.options)
    for output_name, read_output in (("out.zarr", xr.open_zarr), ("out.parquet", pd.read_parquet)):
        # Only x.zarr uses small blocks: the other inputs would repeat the same write requests.
        with dask.config.set({"dfcm.block-size": "4KiB" if name == "x.zarr" else "1MiB"}):
            model.write(source, f"{stores.url}/{output_name}", storage_options=stores.options)
        assert_array_equal(
            read_output(f"{stores.url}/{output_name}", storage_options=stores.options)["label"],
            EXPECTED_LABELS,
        )
    assert not [path for path in stores.fs.find(stores.url) if "/." in path]


def test_missing_chunk_raises_input_error(stores):
    stores.fs.rm(f"{stores.url}/x.zarr/c/2/0")
    with pytest.raises(dfcm.InputError, match=r"Chunk c/2/0 .* is absent"):
        fit_estimator(dfcm.open_data(f"{stores.url}/x.zarr", storage_options=stores.options))


@pytest.mark.parametrize("name", ["x.zarr", "x.parquet"])
def test_transient_errors_are_retried(stores, cli, name):
    request_counter, failures = itertools.count(1), []
    stores.fault = lambda environ: (
        next(request_counter) % 23 == 0 and (failures.append(environ) or "503 Slow Down")
    )
    options = ["--storage-options", json.dumps(stores.options), "--json"]
    result = cli("fit", f"{stores.url}/{name}", "-k", 3, "-o", f"{stores.url}/out", *options)
    assert json.loads(result.stdout)["cluster_sizes"] == np.bincount(EXPECTED_LABELS).tolist()
    assert len(failures) >= 3


@pytest.mark.parametrize("name", ["x.zarr", "x.parquet"])
def test_credentials_do_not_leak_into_outputs_or_messages(
    stores, cluster, cli, tmp_path, caplog, name
):
    caplog.set_level(logging.DEBUG, "dfcm")
    url, secret = f"{stores.url}/{name}", stores.options["secret"]
    options = [
        "--storage-options",
        json.dumps(stores.options),
        "--scheduler",
        cluster.scheduler.address,
    ]
    messages = [cli("fit", url, "-k", 3, "-o", tmp_path / "out", *options, "--json").output]
    source = dfcm.open_data(url, storage_options=stores.options)
    model = fit_estimator(source)
    messages += [repr(source), repr(source.options), repr(dict(model.labels_.dask))]

    labels = model.labels_
    stores.fs.rm(url, recursive=True)
    with pytest.raises(dfcm.InputError) as error_info:
        cluster.compute(labels).result()
    messages += [str(error_info.value), repr(cluster.get_worker_logs()), caplog.text]
    stored_contents = [
        pickle.dumps(model),
        *(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()),
    ]
    assert not [text for text in messages if secret in text]
    assert not [content for content in stored_contents if secret.encode() in content]


def test_credentials_in_a_url_are_redacted(cli):
    result = cli("inspect", "s3://key:top/secret@bucket/x.zarr", code=2)
    assert "s3://bucket/x.zarr holds credentials" in result.stderr
    assert "secret" not in result.stderr


def is_publishing_request(environ):
    is_mutation = environ["REQUEST_METHOD"] == "DELETE" or "HTTP_X_AMZ_COPY_SOURCE" in environ
    return is_mutation and ".dfcm/" not in environ["PATH_INFO"]


@pytest.mark.parametrize(
    ("name", "delayed_index"),
    [*(("out.csv", index) for index in range(3)), *(("out.parquet", index) for index in range(3))],
)
def test_committed_output_is_complete_after_two_jobs_race(s3, name, delayed_index):
    """The second job runs from start to end while one request of the first is in flight."""
    url, model, request_counter = f"{s3.url}/{name}", fit_estimator(X), itertools.count()
    marker_path = f".{name}.dfcm.json" if name == "out.csv" else f"{name}/_SUCCESS"
    directory = Location.from_path(s3.url, s3.options)
    options = {"overwrite": True, "storage_options": s3.options}
    model.write(X[:10], url, **options)

    def run_second_job(environ):
        if is_publishing_request(environ) and next(request_counter) == delayed_index:
            s3.fault = None
            model.write(X[:30], url, **options)

    s3.fault = run_second_job
    with pytest.raises(FileExistsError, match="taken over"):
        model.write(X[:20], url, **options)
    read_output = pd.read_csv if name == "out.csv" else pd.read_parquet
    assert len(read_output(url, storage_options=s3.options | NO_CACHE)) == 30
    (marker,) = read_markers(directory, [name], marker_path)
    assert not checksums.find_damaged_files(
        directory, {path: checksum for path, checksum in marker.files.items() if checksum}
    )


def test_late_unconditional_delete_leaves_no_marker_and_a_rerun_repairs_it(monkeypatch):
    output, model = Location.from_path(f"memory://{uuid.uuid4().hex}/out.parquet"), fit_estimator(X)
    delete_object = location.delete_object

    def write_two_parts():
        with dask.config.set({"dfcm.block-size": "8KiB"}):
            model.write(X, output, overwrite=True)

    def run_second_job_then_delete(file, etag=None):
        if file.name == "part-00001.parquet":
            monkeypatch.undo()
            write_two_parts()
        delete_object(file, etag)

    write_two_parts()
    monkeypatch.setattr(location, "delete_object", run_second_job_then_delete)
    with pytest.raises(FileExistsError, match="taken over"):
        model.write(X[:20], output, overwrite=True)
    assert "_SUCCESS" not in output.list_names()
    model.write(X[:20], output, overwrite=True)
    assert sorted(output.list_names()) == ["_SUCCESS", "part-00000.parquet"]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_denied_copy_keeps_the_old_file(s3, name):
    url, model = f"{s3.url}/{name}", fit_estimator(X)
    options = {"overwrite": True, "storage_options": s3.options}
    read_output = pd.read_csv if name == "out.csv" else pd.read_parquet
    model.write(X[:10], url, **options)
    backend = s3.backend

    def deny_copies(environ, start_response):
        if "HTTP_X_AMZ_COPY_SOURCE" not in environ:
            return backend(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>"]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(s3, "backend", deny_copies)
        model.write(X[:20], url, **options)
    assert len(read_output(url, storage_options=s3.options | NO_CACHE)) == 10
    model.write(X[:20], url, **options)
    assert len(read_output(url, storage_options=s3.options | NO_CACHE)) == 20


def test_five_tebibytes_fit_in_ten_thousand_parts(s3, monkeypatch):
    stream = SimpleNamespace(fs=s3.fs, blocksize=s3.fs.default_block_size)
    uploaded_size = 0
    for _ in range(10_000):
        uploaded_size = min(uploaded_size + stream.blocksize, 5 << 40)
        location.grow_part_size(stream, uploaded_size)
    assert uploaded_size == 5 << 40
    assert stream.blocksize <= 5 << 30

    file, copy_options = Location(s3.fs, "bucket/key"), {}
    monkeypatch.setattr(s3.fs, "cp_file", lambda *_, **options: copy_options.update(options))
    location.copy_object(file, file, 5 << 40)
    assert 10_000 * copy_options["block"] >= 5 << 40


def test_listing_cache_is_off_for_azure_and_chained_urls(s3):
    class AzureStub(fsspec.AbstractFileSystem):
        protocol = "az"

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules["fsspec.registry"]._registry, "az", AzureStub)
        assert not Location.from_path("az://container/x").fs.dircache.use_listings_cache
    chained = Location.from_path(f"simplecache::{s3.url}/x", {"s3": s3.options})
    assert not chained.fs.fs.dircache.use_listings_cache
