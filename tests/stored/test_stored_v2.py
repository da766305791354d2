"""Files written by dfcm 0.2.0 still load and resume. `make_v2.py` generated them."""

import hashlib
import json
import logging
import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.kernels.cpu.compilation import REGISTER_BYTES
from support import (
    STORED_DIRECTORY,
    portable_filesystem,  # noqa: F401
)
from support.helpers import hash_files

STORED = STORED_DIRECTORY / "v2"
INDEX = json.loads((STORED / "index.json").read_text())
TABLE = "portable://inputs/table.parquet"
# With another vector width, the first pass rounds differently and every pass is run again.
HAS_STORED_VECTOR_WIDTH = REGISTER_BYTES == 64


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v2"))


def get_output_path(command):
    return command.partition(" -o ")[2].split()[0]


@pytest.mark.parametrize("name", INDEX["model_inputs"])
def test_model_scores_unchanged_before_and_after_saving(name):
    expected, path = np.load("memberships.npz")[name], f"models/{name}.json"
    for _ in range(2):
        model = dfcm.load(path)
        memberships = np.asarray(model.predict_proba(INDEX["model_inputs"][name]))
        assert_allclose(memberships, expected, rtol=1e-9, atol=1e-12)
        model.save(path)


@pytest.mark.parametrize("name", INDEX["model_inputs"])
def test_saving_a_loaded_model_preserves_every_key(name):
    path = Path(f"models/{name}.json")
    expected = json.loads(path.read_text())
    dfcm.load(path).save(path)
    actual = json.loads(path.read_text())
    keys = expected.keys() - {"format_version", "dfcm_version"}
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}


@pytest.mark.parametrize("command", INDEX["finished"], ids=get_output_path)
def test_finished_output_is_recognized(command, cli):
    expected = hash_files(".")
    assert json.loads(cli(*command.split(), "--json").stdout)["already_done"]
    assert hash_files(".") == expected


def test_finished_output_of_a_local_file_is_recognized_until_the_file_changes(cli):
    def compute_digest(value):
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    path = os.path.abspath("inputs/table.parquet")
    status = os.stat(path)
    stamps = (str(status.st_mtime_ns), f"{status.st_mtime_ns}|{status.st_ctime_ns}")
    fingerprint = "-".join(compute_digest([(path, (status.st_size, stamp))]) for stamp in stamps)
    marker = Path("finished/out.parquet/_SUCCESS")
    document = json.loads(marker.read_text())
    document["dfcm"]["job"] |= {"input": path, "files": fingerprint}
    marker.write_text(json.dumps(document, indent=1))

    arguments = ("predict", "models/plain.json", path, "-o", "finished/out.parquet")
    assert "nothing to do" in cli(*arguments).stderr
    os.utime(path, (0, 0))
    assert "files have changed" in cli(*arguments, code=2).stderr


@pytest.mark.parametrize("name", ["image", "out.csv", "out.parquet", "out.zarr", "out.tif"])
def test_finished_output_is_replaced_only_with_overwrite(name, cli):
    (command,) = (line for line in INDEX["finished"] if get_output_path(line) == f"finished/{name}")
    arguments = (*command.split(), "--top", 1, "--json")
    assert "--overwrite" in cli(*arguments, code=2).stderr
    assert not json.loads(cli(*arguments, "--overwrite").stdout)["already_done"]
    assert json.loads(cli(*arguments).stdout)["already_done"]


@pytest.mark.parametrize("command", INDEX["interrupted"], ids=get_output_path)
def test_interrupted_write_resumes_after_its_written_blocks(command, cli):
    with dask.config.set({"dfcm.block-size": "720B"}):
        assert "2 of 4 blocks were already written" in cli(*command.split()).stderr
    output = get_output_path(command)
    is_fit = command.startswith("fit")
    model = dfcm.load(output if is_fit else "models/plain.json")
    scored = pd.read_parquet(f"{output}/memberships.parquet" if is_fit else output)
    assert_array_equal(scored["label"], model.predict(TABLE))
    assert_allclose(scored.filter(like="membership"), model.predict_proba(TABLE), atol=1e-12)


def test_unconverged_job_continues_with_a_larger_max_iter(cli):
    command = INDEX["unconverged"]
    assert "nothing to do" in cli(*command.split(), code=3).stderr
    result = cli(*command.replace("--max-iter 2", "--max-iter 99").split())
    assert "Pass 3: taken from the checkpoint" in result.stderr or not HAS_STORED_VECTOR_WIDTH
    assert dfcm.load("unconverged").converged_


def test_checkpoint_resumes_to_the_result_of_an_uninterrupted_fit(caplog):
    parameters = {"random_state": 0, "solver": "plain", "init": "random"}
    with pytest.raises(dfcm.InputError, match="n_clusters was 3 and is now 2"):
        dfcm.FuzzyCMeans(2, checkpoint="checkpoint", **parameters).fit(TABLE)
    with caplog.at_level(logging.INFO, "dfcm"):
        resumed = dfcm.FuzzyCMeans(3, checkpoint="checkpoint", **parameters).fit(TABLE)
    expected = dfcm.FuzzyCMeans(3, **parameters).fit(TABLE)
    assert_allclose(resumed.cluster_centers_, expected.cluster_centers_, rtol=1e-9)
    assert "Pass 4: taken from the checkpoint" in caplog.messages or not HAS_STORED_VECTOR_WIDTH
