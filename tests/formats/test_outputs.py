"""Every format stores the correct results, and a commit marker implies a complete output."""

import contextlib
import csv
import datetime
import decimal
import io
import itertools
import os
import shutil
import uuid
from pathlib import Path

import dask
import dask.array
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.jobs.prediction import create_scorer
from dfcm.jobs.reading import open_for_model
from dfcm.outputs import commit, registry
from dfcm.outputs.csv_writer import write_table
from dfcm.outputs.staging import LabelCountAccumulator, stage_results
from dfcm.scoring.scorer import RowScorer
from dfcm.storage.location import Location
from support.helpers import fit_estimator, hash_files, make_blobs

X = make_blobs(600)[0]
MODEL = fit_estimator(X)
SUFFIXES = [output_format.suffix for output_format in registry.FORMATS]
CORRUPTIONS = {
    "deleted": os.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}


@pytest.fixture
def data(request, tmp_path, small_blocks):
    """Rows, or an image for a format that holds only images."""
    suffix = request.getfixturevalue("suffix") if "suffix" in request.fixturenames else ".zarr"
    is_image = registry.get_output_format(suffix).has_one_field
    np.save(tmp_path / "x.npy", X.reshape(30, 20, 3) if is_image else X)
    return tmp_path / "x.npy"


@pytest.fixture
def batch_sizes(monkeypatch):
    """The sizes of the scored batches. Batch number `failure_index` (1-based) raises."""

    class BatchSizes(list):
        failure_index = None

    sizes, score = BatchSizes(), RowScorer.__call__

    def record_batch(scorer, rows, out):
        if len(sizes) + 1 == sizes.failure_index:
            sizes.failure_index = None
            raise KeyboardInterrupt
        sizes.append(len(rows))
        score(scorer, rows, out)

    monkeypatch.setattr(RowScorer, "__call__", record_batch)
    with dask.config.set(num_workers=1):
        yield sizes


def list_files(directory):
    return sorted(file for file in Path(directory).rglob("*") if file.is_file())


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rerun_recovers_from_any_corrupt_staged_file(
    data, tmp_path, batch_sizes, suffix, corruption
):
    MODEL.write(data, tmp_path / "uninterrupted" / f"out{suffix}")
    expected, batch_count = hash_files(tmp_path / "uninterrupted"), len(batch_sizes)
    directory, snapshot = tmp_path / "run[1]", tmp_path / "snapshot"
    batch_sizes.failure_index = batch_count + 3
    with pytest.raises(KeyboardInterrupt):
        MODEL.write(data, directory / f"out{suffix}")
    directory.rename(snapshot)
    assert len(list_files(snapshot)) >= 7
    for file in list_files(snapshot):
        CORRUPTIONS[corruption](shutil.copytree(snapshot, directory) / file.relative_to(snapshot))
        batch_sizes.clear()
        MODEL.write(data, directory / f"out{suffix}")
        assert hash_files(directory) == expected
        is_block_file = file.name not in ("lock", "claim.json", "plan")
        assert len(batch_sizes) == batch_count - 2 + is_block_file
        shutil.rmtree(directory)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_finished_output_is_verified_against_its_marker(
    data, tmp_path, batch_sizes, suffix, corruption
):
    MODEL.write(data, out := tmp_path / "in" / f"out{suffix}")
    expected = hash_files(out.parent)
    parts = [f for f in list_files(out.parent) if not f.name.endswith(("_SUCCESS", ".dfcm.json"))]
    for file in {parts[0], parts[len(parts) // 2], parts[-1]}:
        CORRUPTIONS[corruption](file)
        MODEL.write(data, out)
        assert hash_files(out.parent) == expected
    batch_sizes.clear()
    MODEL.write(data, out)
    assert not batch_sizes
    MODEL.write(data, out, overwrite=True)
    assert sum(batch_sizes) == len(X)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_deleted_output_can_be_written_by_another_job(data, tmp_path, suffix):
    MODEL.write(data, out := tmp_path / f"out{suffix}")
    with pytest.raises(FileExistsError, match="top was None and is now 1"):
        MODEL.write(data, out, top=1)
    Location.from_path(out).remove()
    MODEL.write(data, out, top=1)
    assert out.exists()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_file_is_synced_before_any_is_published(data, tmp_path, monkeypatch, suffix):
    out, synced_inodes, fsync = tmp_path / "in" / f"out{suffix}", set(), os.fsync

    def record_fsync(descriptor):
        if not out.exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    MODEL.write(data, out)
    assert {path.stat().st_ino for path in out.parent.rglob("*")} <= synced_inodes


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_variable_added_to_a_zarr_output_remains_readable(data, tmp_path, batch_sizes):
    MODEL.write(data, out := tmp_path / "out.zarr")
    xr.Dataset({"checked": ("row", np.arange(600))}).to_zarr(out, mode="a")
    for overwrite in (False, True, False):
        batch_sizes.clear()
        MODEL.write(data, out, overwrite=overwrite)
        assert_array_equal(xr.open_zarr(out)["checked"], np.arange(600))
    assert not batch_sizes


def test_block_deleted_during_the_write_prevents_the_commit(data, tmp_path, monkeypatch):
    def delete_part(source):
        for file in tmp_path.rglob("part-00001.parquet"):
            file.unlink()

    with monkeypatch.context() as patch, pytest.raises(OSError, match="now missing"):
        patch.setattr(type(dfcm.open_data(data)), "require_unchanged", delete_part)
        MODEL.write(data, tmp_path / "out.parquet")
    MODEL.write(data, tmp_path / "out.parquet")
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet")["label"], MODEL.labels_)


class LabelsWriter:
    """A writer of one tiled file that needs a local path, like the image writers."""

    def __init__(self, source, scorer, tiling):
        self.tiling = tiling

    @contextlib.contextmanager
    def open_block(self, index, files):
        yield lambda batch: files.write_file(str(index), batch.results["label"].tobytes())

    def assemble_output(self, source, files, name, blocks, record):
        with files.create_file_by_path(name) as path:
            labels = np.lib.format.open_memmap(path, "w+", np.int32, source.shape)
            for index, block in enumerate(blocks):
                labels[self.tiling.get_region(index)].flat = np.frombuffer(block.read(), np.int32)
            labels.flush()


@pytest.mark.parametrize("storage", ["disk", "memory"])
def test_one_pass_writes_several_outputs(tmp_path, monkeypatch, small_blocks, batch_sizes, storage):
    npy = registry.OutputFormat(".npy", f"{__name__}:LabelsWriter", is_tiled=True)
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, npy])
    frame = pd.DataFrame(X, columns=list("abc"), index=pd.Index([f"r{i}" for i in range(600)]))
    (tmp_path / "in").mkdir()
    for i, (start, stop) in enumerate(itertools.pairwise([0, 7, 130, 190, 600])):
        frame[start:stop].rename_axis("key").to_parquet(tmp_path / "in" / f"{i}.parquet")
    source = open_for_model(MODEL.model_, tmp_path / "in")
    staging_directory = Location.from_path(
        tmp_path / "staging" if storage == "disk" else f"memory://{uuid.uuid4().hex}"
    )
    names = dict.fromkeys(["a.npy", "b.csv", "c.parquet"])
    scorer = create_scorer(MODEL.model_, source)
    staged = stage_results(source, scorer, LabelCountAccumulator(3), staging_directory, names, {})
    assert sum(batch_sizes) == len(X)
    assert_array_equal(staged.total[1:], np.bincount(MODEL.labels_))
    assert_array_equal(np.load(io.BytesIO((staging_directory / "a.npy").read())), MODEL.labels_)
    text = pd.read_csv(io.BytesIO((staging_directory / "b.csv").read()))
    table = pq.read_table((staging_directory / "c.parquet").path, filesystem=staging_directory.fs)
    assert text.to_dict("list") == table.to_pydict()
    assert list(text["key"]) == list(frame.index)


def test_uneven_raster_blocks_are_written_to_their_regions(tmp_path, small_blocks):
    image = dask.array.from_array(X.reshape(20, 30, 3), chunks=((3, 9, 8), (11, 2, 17), 3))
    MODEL.write(image, tmp_path / "out.zarr")
    actual = xr.open_zarr(tmp_path / "out.zarr")
    assert_allclose(actual["membership"].values.reshape(-1, 3), MODEL.predict_proba(X))


def test_distributed_write_resumes_with_uneven_blocks(
    tmp_path, cluster, monkeypatch, caplog, small_blocks
):
    (directory := tmp_path / "in").mkdir()
    for i, (start, stop) in enumerate(itertools.pairwise([0, 7, 130, 190, 600])):
        pd.DataFrame(X[start:stop], columns=list("abc")).to_parquet(directory / f"{i}.parquet")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(commit, "fsync_files", lambda *_: 1 / 0)
        MODEL.write(directory, tmp_path / "out.zarr")
    chunks = list(tmp_path.rglob("label/c/*"))
    chunks[0].write_bytes(b"")
    caplog.set_level("INFO", "dfcm")
    MODEL.write(directory, tmp_path / "out.zarr")
    assert f"{len(chunks) - 1} of {len(chunks)} blocks were already written" in caplog.text
    assert_array_equal(xr.open_zarr(tmp_path / "out.zarr")["label"], MODEL.labels_)


def test_coordinates_named_as_results_are_renamed(tmp_path):
    image = xr.DataArray(
        X.reshape(20, 30, 3),
        dims=["cluster", "x", "band"],
        coords={"label": ("x", np.arange(30) * 2), "input_label": 7, "membership": 1.5},
    )
    MODEL.write(image, tmp_path / "out.zarr")
    for results in (MODEL.assign(image), xr.open_zarr(tmp_path / "out.zarr")):
        assert results["membership"].dims == ("input_cluster", "x", "cluster")
        assert_array_equal(results["label"].values.ravel(), MODEL.labels_)
        assert_array_equal(results["input_input_label"], np.arange(30) * 2)
        assert (results["input_label"], results["input_membership"]) == (7, 1.5)


def round_trip_csv(columns):
    write_table(pa.table(columns), stream := io.BytesIO())
    return list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))


def test_csv_escapes_spreadsheet_formulas():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r1", " =1", "＝1", '=A1,"b"\n']
    safe_values = ["-5", "+1.5e3", "-0,5", "a=b", "01234", "", 'say "a,b"\nand more']
    for arrow_type in (pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())):
        rows = round_trip_csv(
            {"=head": pa.array(formulas + safe_values, arrow_type), "-1": range(-16, 0)}
        )
        assert rows[0] == ["'=head", "-1"]
        assert [row[0] for row in rows[1:]] == [f"'{text}" for text in formulas] + safe_values
        assert [row[1] for row in rows[1:]] == list(map(str, range(-16, 0)))


def test_csv_formats_every_passthrough_type():
    key = uuid.UUID(int=5)
    cells = {
        str(2**64 - 1): pa.array([2**64 - 1, None], pa.uint64()),
        "-1.50": pa.array([decimal.Decimal("-1.50"), None]),
        "-0.5": pa.array([-0.5, np.nan], pa.float16()),
        "true": pa.array([True, None]),
        "9999-12-31": pa.array([datetime.date.max, None]),
        "0:00:05": pa.array([datetime.timedelta(seconds=5), None]),
        str(key): pa.array([key.bytes, None], pa.uuid()),
        "3dff": pa.array([b"=\xff", None]),
        '["=", "a"]': pa.array([["=", "a"], None]),
        '{"a": 1}': pa.array([{"a": 1}, None]),
    }
    assert round_trip_csv(cells)[1:] == [list(cells), [""] * len(cells)]


def test_csv_row_with_missing_values_has_empty_memberships(tmp_path):
    MODEL.write(np.array([X[0], [np.nan] * 3]), tmp_path / "missing.csv")
    assert (tmp_path / "missing.csv").read_text().splitlines()[2] == "-1,,,"
