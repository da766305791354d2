"""Files written by dfcm 0.1.0 still load. `make_v1.py` generated them."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.storage.checkpoint import Checkpoint
from dfcm.storage.location import Location
from support import STORED_DIRECTORY
from support.helpers import hash_files

STORED = STORED_DIRECTORY / "v1"


def compute_v1_digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@pytest.fixture
def working_copy(tmp_path, monkeypatch, report_stub):
    """A copy of the files, with the input's new path and 0.1.0 fingerprint in its records."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))
    path = os.path.abspath("in.parquet")
    status = os.stat(path)
    fingerprint = compute_v1_digest([(path, (status.st_size, str(status.st_mtime_ns)))])
    for name in ("_SUCCESS", "checkpoint.json", "claim.json"):
        for file in Path().rglob(name):
            document = json.loads(file.read_text())
            previous_digest = compute_v1_digest(job := document["dfcm"]["job"])
            job |= {"input": path, "files": fingerprint}
            file.write_text(json.dumps(document))
            if name == "claim.json":
                (file.parent / previous_digest).rename(file.parent / compute_v1_digest(job))


@pytest.mark.parametrize("name", sorted(file.stem for file in (STORED / "models").iterdir()))
def test_model_scores_unchanged_and_can_be_overwritten(working_copy, name):
    model = dfcm.load(f"models/{name}.json")
    memberships = model.predict_proba(pd.read_parquet("in.parquet").to_numpy()[:12])
    assert_allclose(memberships, np.load("memberships.npz")[name], rtol=1e-9, atol=1e-12)
    model.save("models/plain.json")
    assert_array_equal(dfcm.load("models/plain.json").cluster_centers_, model.cluster_centers_)


def test_checkpoint_loads_its_last_pass_on_every_later_run(working_copy):
    job = json.loads(Path("checkpoint/checkpoint.json").read_text())["dfcm"]["job"]
    job |= {"scale": "auto", "files": "new fingerprint", "log": [], "max_iter": 50}
    last_pass = dict(np.load(max(Path("checkpoint").glob("pass-*"))))
    for _ in range(2):
        checkpoint = Checkpoint.open(Location.from_path("checkpoint"), job, 1)
        assert (checkpoint.seed, checkpoint.version_1_job["scale"]) == (0, None)
        assert checkpoint.load("survey") is None
        assert_array_equal(checkpoint.load_version_1_pass()["state-3"], last_pass["state-3"])
        checkpoint.save("another", {"values": np.ones(2)})


def test_checkpoint_is_accepted_only_by_its_own_job(working_copy):
    parameters = {"random_state": 0, "solver": "plain", "checkpoint": "checkpoint"}
    with pytest.raises(dfcm.InputError, match="n_clusters was 3 and is now 2"):
        dfcm.FuzzyCMeans(2, **parameters).fit("in.parquet")
    model = dfcm.FuzzyCMeans(3, **parameters).fit("in.parquet")
    assert model.objective_ == pytest.approx(dfcm.load("models/plain.json").objective_, rel=1e-5)


def test_unfinished_job_resumes_from_its_last_centers(working_copy, cli):
    cli("fit", "in.parquet", "-k", 2, "-o", "unfinished", "--solver", "plain", code=2)
    result = cli("fit", "in.parquet", "-k", 3, "-o", "unfinished", "--solver", "plain")
    assert "Resuming" in result.stderr
    assert dfcm.load("unfinished").objective_history_[0] == pytest.approx(201.294994, rel=1e-7)
    assert len(pd.read_parquet("unfinished/memberships.parquet")) == 120
    assert not os.path.exists("unfinished/.dfcm")


def test_job_killed_during_its_commit_is_completed(working_copy, cli):
    entries = json.loads(Path("finished/_SUCCESS").read_text())["dfcm"]["entries"]
    ready = {"format_version": 1, "stage": "0" * 16, "new": entries, "old": [], "mark": "_SUCCESS"}
    os.unlink("finished/_SUCCESS")
    os.mkdir("finished/.dfcm")
    Path("finished/.dfcm/ready.json").write_text(json.dumps({"dfcm": ready}))
    cli("fit", "in.parquet", "-k", 3, "-o", "finished")
    assert "already finished" in cli("fit", "in.parquet", "-k", 3, "-o", "finished").stderr


def test_finished_job_is_recognized_until_its_input_changes(working_copy, cli):
    commands = [
        ("fit", "in.parquet", "-k", 3, "-o", "finished"),
        ("predict", "models/plain.json", "in.parquet", "-o", "out.parquet"),
    ]
    before = hash_files(".")
    for command in commands:
        assert "nothing to do" in cli(*command).stderr
    assert hash_files(".") == before
    os.utime("in.parquet", (0, 0))
    for command in commands:
        assert "files have changed" in cli(*command, code=2).stderr


def test_overwrite_preserves_foreign_files(working_copy, cli):
    foreign_paths = ["out.parquet/notes.txt", "out.zarr/label/notes.txt"]
    foreign_paths += ["finished/notes.txt", "finished/memberships.parquet/_notes"]
    for name in foreign_paths:
        Path(name).write_text("mine")
    xr.open_zarr("out.zarr")[["label"]].rename(label="checked").to_zarr(
        "added", consolidated=False, zarr_format=3
    )
    added_digests = hash_files(shutil.move("added/checked", "out.zarr/checked"))
    cli("fit", "in.parquet", "-k", 2, "-o", "finished", "--overwrite")
    for out in ("out.parquet", "out.zarr"):
        cli("predict", "finished", "in.parquet", "-o", out, "--overwrite")
    assert {Path(name).read_text() for name in foreign_paths} == {"mine"}
    assert hash_files("out.zarr/checked") == added_digests
    expected_names = {"checked", "cluster", "label", "membership", "zarr.json"}
    assert set(os.listdir("out.zarr")) == expected_names
    assert zarr.open_group("out.zarr", mode="r")["membership"].shape == (120, 2)
    assert pd.read_parquet("finished/memberships.parquet").shape == (120, 3)
