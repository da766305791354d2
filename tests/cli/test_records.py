"""A stored record that is corrupt, malformed or stale gives a repair or an `InputError`."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import dfcm
from dfcm.cli import display
from dfcm.cli.commands import app
from dfcm.engine.driver import FitDriver
from dfcm.engine.passes import PassRunner
from dfcm.jobs import batch_fit
from dfcm.model.parameters import FitParameters
from dfcm.outputs import commit, schemas
from dfcm.outputs.commit import Replacement
from dfcm.storage import job_record
from dfcm.storage.checkpoint import decode_arrays, encode_arrays
from dfcm.storage.location import Location
from support import STORED_DIRECTORY
from support.helpers import fit_estimator, hash_files, make_blobs

ROWS = make_blobs(60, spread=2)[0]
PLAIN_SOLVER = {"solver": "plain", "init": "random"}
STORED = STORED_DIRECTORY / "v2"
DELETED = object()

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class SimulatedCrash(BaseException):
    pass


def raise_crash(*_):
    raise SimulatedCrash


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch, report_stub):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", ROWS)
    pd.DataFrame(ROWS, columns=list("abc")).to_parquet("in.parquet")


def generate_mutations(value, depth):
    """Copies of `value` with one field deleted or wrongly typed, down to `depth` levels."""
    keys = list(value) if isinstance(value, dict) else range(min(len(value), 1))
    for key in keys:
        child = value[key]
        replacements = [DELETED, [1] if isinstance(child, str | dict) else "text"]
        if depth > 1 and isinstance(child, dict | list):
            replacements += generate_mutations(child, depth - 1)
        for replacement in replacements:
            mutated = value.copy()
            if replacement is DELETED:
                del mutated[key]
            else:
                mutated[key] = replacement
            yield mutated


def count_replayed_passes(caplog):
    return sum("taken from the checkpoint" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("pattern", "crash_target"),
    [
        ("_SUCCESS", None),
        ("memberships.parquet/_SUCCESS", None),
        (".dfcm/claim.json", (commit, "fsync_files")),
        (".dfcm/*/fitted.json", (commit, "fsync_files")),
        (".dfcm/*/done/0", (commit, "fsync_files")),
        (".dfcm/*/checkpoint/checkpoint.json", (batch_fit, "serialize_model")),
        (".dfcm/ready.json", (commit.Replacement, "_move_entry")),
    ],
)
def test_mutated_record_gives_a_repair_or_an_input_error(cli, monkeypatch, pattern, crash_target):
    command = ["fit", "in.parquet", "-k", 3, "-o", "out"]
    cli(*command)
    expected = hash_files("out")
    if crash_target:
        shutil.rmtree("out")
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            patch.setattr(*crash_target, raise_crash)
            cli(*command)
    shutil.copytree("out", "snapshot")
    (file,) = Path("out").glob(pattern)
    record = json.loads(file.read_text())["dfcm"]
    record.pop("checksum", None)  # as dfcm 0.2.0 wrote it, so that only the schema protects it
    for mutated in generate_mutations(record, depth=1):
        shutil.rmtree("out")
        shutil.copytree("snapshot", "out")
        file.write_text(json.dumps({"dfcm": mutated}, indent=1))
        result = CliRunner().invoke(app, list(map(str, command)))
        assert result.exit_code in (0, 2), result.output
        if result.exit_code == 0:
            actual = hash_files("out")
            assert actual.keys() == expected.keys()
            assert {name for name in actual if actual[name] != expected[name]} <= {pattern}


def test_mutated_summary_is_invalid_or_printable(capsys):
    summary = json.loads((STORED / "finished/select/_SUCCESS").read_text())["dfcm"]["summary"]
    mutations = list(generate_mutations(summary, depth=4))
    accepted = list(filter(schemas.is_valid_summary, mutations))
    for mutated in accepted:
        display.print_summary(mutated)
    assert capsys.readouterr().out.count("converged after") == len(accepted)
    assert schemas.is_valid_summary(summary)
    assert 0 < len(accepted) < len(mutations) / 2


def test_mutated_job_or_manifest_raises_only_input_error():
    model = fit_estimator(ROWS)
    model.write("in.npy", "out.csv")
    marker, expected = Path(".out.csv.dfcm.json"), Path("out.csv").read_bytes()
    for mutated in generate_mutations(json.loads(marker.read_text())["dfcm"], depth=3):
        marker.write_text(json.dumps({"dfcm": mutated}, indent=1))
        try:
            model.write("in.npy", "out.csv")
        except dfcm.InputError as error:
            assert "out.csv" in str(error)
        assert Path("out.csv").read_bytes() == expected


@pytest.mark.parametrize(
    ("pattern", "schema"),
    [
        ("finished/select/_SUCCESS", schemas.CommitMarker),
        ("finished/.out.csv.dfcm.json", schemas.CommitMarker),
        ("interrupted/fit/.dfcm/claim.json", schemas.Claim),
        ("interrupted/fit/.dfcm/*/done/0", schemas.Receipt),
        ("interrupted/fit/.dfcm/*/fitted.json", schemas.StagedFit),
    ],
)
def test_record_is_written_with_the_stored_keys_of_version_2(pattern, schema):
    (file,) = STORED.glob(pattern)
    actual = json.loads(
        job_record.encode_record(job_record.read_record(Location.from_path(file), schema))
    )["dfcm"]
    actual.pop("checksum", None)
    assert list(actual.items()) == list(json.loads(file.read_text())["dfcm"].items())


def test_no_flipped_bit_in_a_receipt_is_read_as_other_values(caplog):
    caplog.set_level(logging.ERROR, "dfcm")
    file = Location.from_path("memory://receipt")
    receipt = schemas.Receipt(
        plan_digest="p", files={"a": f"1 {0:016x}"}, accumulator_state=b"counts"
    )
    job_record.write_record(file, receipt)
    original, expected = file.read(), job_record.read_record(file, schemas.Receipt)
    assert expected.accumulator_state == b"counts"
    for index in range(8 * len(original)):
        content = bytearray(original)
        content[index // 8] ^= 1 << index % 8
        file.write(bytes(content))
        assert job_record.read_record(file, schemas.Receipt) in (None, expected)


def test_no_flipped_bit_in_an_npz_file_is_read_as_other_values():
    expected = np.arange(600.0)  # longer than zipfile's read-ahead, which checks a short file's CRC
    original = encode_arrays({"values": expected})
    for index in [*range(8 * 200), *range(-8 * 100, 0)]:
        content = bytearray(original)
        content[index // 8] ^= 1 << index % 8
        for array in (decode_arrays(bytes(content)) or {}).values():
            assert_array_equal(array, expected, strict=True)


def test_corrupt_or_malformed_checkpoint_file_is_recomputed(set_sample_rows):
    # The sample is stored only if the input is much larger than it.
    set_sample_rows(400)
    np.save("large.npy", make_blobs(100_000, d=2)[0])
    parameters = {"m": 2, "max_iter": 1, "checkpoint": "checkpoint"}
    expected = fit_estimator("large.npy", **parameters, **PLAIN_SOLVER).cluster_centers_
    for file in (min(Path("checkpoint").glob("pass-*")), *Path("checkpoint").glob("survey*")):
        original = file.read_bytes()
        arrays = decode_arrays(original)
        assert len(arrays) >= 3
        encrypted = bytearray(original)
        encrypted[encrypted.rindex(b"PK\x01\x02") + 8] ^= 1
        corrupt_contents = [bytes(encrypted)]
        for key, array in arrays.items():
            corrupt_contents.append(encode_arrays({k: v for k, v in arrays.items() if k != key}))
            corrupt_contents.append(encode_arrays(arrays | {key: np.append(array, 1)}))
        for content in corrupt_contents:
            file.write_bytes(content)
            assert_array_equal(
                fit_estimator("large.npy", **parameters, **PLAIN_SOLVER).cluster_centers_, expected
            )
            assert decode_arrays(file.read_bytes()).keys() == arrays.keys()


@pytest.mark.parametrize(
    ("old", "new"), [('"dfcm"', '"dfcl"'), ('"m": 2', '"m": 3'), ('\n  "seed": 0', '\n  "seed": 1')]
)
def test_passes_are_replayed_despite_corrupt_checkpoint_metadata(caplog, old, new):
    expected = fit_estimator("in.npy", m=2, checkpoint="checkpoint", **PLAIN_SOLVER)
    file = Path("checkpoint/checkpoint.json")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    caplog.set_level(logging.INFO, "dfcm")
    actual = fit_estimator("in.npy", m=2, checkpoint="checkpoint", **PLAIN_SOLVER)
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert count_replayed_passes(caplog) == expected.n_passes_ - 1


def test_corrupt_staged_sketch_is_recomputed(cli, monkeypatch):
    command = ["fit", "in.parquet", "-k", 3, "-o"]
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(Replacement, "run", raise_crash)
        cli(*command, "out")
    (sketch,) = Path("out").rglob("sketch.npz")
    sketch.write_bytes(sketch.read_bytes().replace(b"PK\x01\x02", b"PK\x01\x03"))
    cli(*command, "out")
    cli(*command, "uninterrupted")
    assert hash_files("out") == hash_files("uninterrupted")


def test_written_blocks_are_reused_after_an_upgrade(cli, monkeypatch):
    command = ["fit", "in.parquet", "-k", 3, "-o", "out"]
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(commit, "fsync_files", raise_crash)
        cli(*command)
    monkeypatch.setattr(dfcm, "__version__", "99.0")
    assert "1 of 1 blocks were already written" in cli(*command).stderr


def test_passes_after_a_divergence_are_discarded(monkeypatch):
    with monkeypatch.context() as patch:  # restart at max_iter with a lower m, as dfcm 0.2.0 did
        patch.setattr(FitDriver, "_should_lower_m", lambda driver, problem: problem.m == 2)
        assert fit_estimator("in.npy", max_iter=2, checkpoint="checkpoint", **PLAIN_SOLVER).m_ < 2
    expected = fit_estimator("in.npy", **PLAIN_SOLVER)
    evaluate_requests = PassRunner.evaluate_requests

    def crash_after_divergence(runner, requests):
        evaluations = evaluate_requests(runner, requests)
        return evaluations if runner.was_replayed else raise_crash()

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(PassRunner, "evaluate_requests", crash_after_divergence)
        fit_estimator("in.npy", checkpoint="checkpoint", **PLAIN_SOLVER)
    passes = [decode_arrays(file.read_bytes()) for file in Path("checkpoint").glob("pass-*")]
    assert [arrays["totals-3"][0] for arrays in passes] == [2.0] * 4
    actual = fit_estimator("in.npy", checkpoint="checkpoint", **PLAIN_SOLVER)
    assert_array_equal(actual.objective_history_, expected.objective_history_)


def test_checkpointed_initialization_of_another_release_is_reused(monkeypatch, caplog):
    create_generator = FitParameters.create_generator
    with monkeypatch.context() as patch:
        patch.setattr(
            FitParameters,
            "create_generator",
            lambda self, stream, *keys: create_generator(self, stream and stream + 50, *keys),
        )
        expected = fit_estimator("in.npy", m=2, **PLAIN_SOLVER)
        fit_estimator("in.npy", m=2, max_iter=3, checkpoint="checkpoint", **PLAIN_SOLVER)
    assert (
        fit_estimator("in.npy", m=2, **PLAIN_SOLVER).objective_history_[0]
        != expected.objective_history_[0]
    )
    caplog.set_level(logging.INFO, "dfcm")
    actual = fit_estimator("in.npy", m=2, checkpoint="checkpoint", **PLAIN_SOLVER)
    assert count_replayed_passes(caplog) == 4
    assert_array_equal(actual.objective_history_, expected.objective_history_)


def test_sweep_with_a_larger_max_iter_recomputes_its_indices():
    parameters = {"random_state": 0, "m": 2, "init": "random"}
    dfcm.select("in.npy", [2, 3], max_iter=1, checkpoint="checkpoint", **parameters)
    actual = dfcm.select("in.npy", [2, 3], checkpoint="checkpoint", **parameters)
    expected = dfcm.select("in.npy", [2, 3], **parameters)
    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)
