"""A rerun repairs corrupt files, and replaces files that a user edited only with --overwrite."""

import json
import os
import stat
import uuid

import numpy as np
import pandas as pd
import pytest
import zarr

import dfcm
from dfcm.scoring.scorer import RowScorer
from dfcm.storage.location import Location
from support.helpers import fit_estimator, hash_files, make_blobs

ROWS = make_blobs(60)[0]
FRAME = pd.DataFrame(ROWS, columns=list("abc"))
PART = "memberships.parquet/part-00000.parquet"
REPORT = "<!doctype html><title>dfcm: a report</title><html><p>Three clusters.</p></html>"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(dfcm.report, "render", lambda *_, **__: REPORT)
    monkeypatch.chdir(tmp_path)
    FRAME.to_parquet("in.parquet")
    np.save("in.npy", ROWS)
    np.save("image.npy", ROWS.reshape(6, 10, 3))
    umask = os.umask(0o022)
    yield
    os.umask(umask)


@pytest.fixture(scope="module")
def model():
    return fit_estimator(ROWS)


def create_command(path, *options):
    input_name = "in.npy" if "zarr" in path else "in.parquet"
    return ["fit", input_name, "-k", 3, "-o", "out", *options]


def append_row(file):
    file.write_bytes(file.read_bytes() + b"reviewed\n")


def delete_last_row(file):
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-1]))


def edit_and_strip_newline(file):
    header, _, *rows = file.read_bytes().splitlines()
    file.write_bytes(b"\n".join([header, *rows]))


def update_model(file):
    dfcm.load(file).partial_fit(FRAME + 1).save(file)


def add_column(file):
    pd.read_parquet(file).assign(comment="checked").to_parquet(file)


def drop_rows(file):
    pd.read_parquet(file)[:3].to_parquet(file)


def shift_values(chunk):
    zarr.open_array(chunk.parents[1], mode="r+")[0] += 1


def add_attribute(file):
    metadata = json.loads(file.read_text())
    metadata["attributes"]["reviewed"] = True
    file.write_text(json.dumps(metadata))


def truncate(file):
    os.truncate(file, file.stat().st_size * 2 // 3)
    assert not file.read_bytes().endswith(b"\n") or file.suffix != ".csv"


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


def get_published_digests(directory):
    return {name: digest for name, digest in hash_files(directory).items() if name[0] != "."}


@pytest.mark.parametrize(
    ("path", "edit"),
    [
        ("model.json", update_model),
        ("report.html", append_row),
        ("clusters.csv", append_row),
        ("clusters.csv", delete_last_row),
        ("exemplars.csv", edit_and_strip_newline),
        (PART, add_column),
        (PART, drop_rows),
        ("memberships.zarr/label/c/0", shift_values),
        ("memberships.zarr/cluster/c/0", shift_values),
        ("memberships.zarr/label/zarr.json", add_attribute),
        ("memberships.zarr/zarr.json", add_attribute),
    ],
)
def test_edited_file_is_replaced_only_with_overwrite(cli, tmp_path, path, edit):
    cli(*(command := create_command(path)))
    original = hash_files("out")
    edit(tmp_path / "out" / path)
    expected = hash_files("out")
    message = cli(*command, code=2).stderr
    assert "--overwrite" in message
    assert path in message
    assert get_published_digests("out") == expected
    cli(*command, "--overwrite")
    assert hash_files("out") == original


@pytest.mark.parametrize(
    ("path", "corrupt_file"),
    [
        ("model.json", truncate),
        ("report.html", truncate),
        ("exemplars.csv", truncate),
        (PART, truncate),
        (PART, flip_bit),
        ("memberships.zarr/label/c/0", flip_bit),
        ("memberships.zarr/cluster/c/0", truncate),
        ("memberships.zarr/label/zarr.json", truncate),
    ],
)
def test_unparsable_file_is_rewritten_and_added_files_remain(cli, tmp_path, path, corrupt_file):
    cli(*(command := create_command(path)))
    (next((tmp_path / "out").glob("memberships.*")) / "_notes").write_text("mine")
    expected = hash_files("out")
    corrupt_file(tmp_path / "out" / path)
    cli(*command)
    actual = hash_files("out")
    for digests in (actual, expected):  # zarr.json is reconsolidated if a user added files
        digests.pop("memberships.zarr/zarr.json", None)
    assert actual == expected


@pytest.mark.parametrize("trigger", ["larger max_iter", "missing part"])
@pytest.mark.filterwarnings("default")
def test_continuation_or_repair_preserves_an_edited_model(cli, tmp_path, trigger):
    command = create_command("", "--solver", "plain", "--init", "random", "--m", 2, "--max-iter")
    cli(*command, 1, code=3)
    update_model(tmp_path / "out" / "model.json")
    if trigger == "missing part":
        os.unlink(f"out/{PART}")
    expected = hash_files("out")
    assert "--overwrite" in cli(*command, 1 if trigger == "missing part" else 99, code=2).stderr
    assert hash_files("out") == expected


def test_edit_during_a_repair_is_preserved(cli, tmp_path, monkeypatch):
    cli(*(command := create_command(PART)))
    os.unlink(f"out/{PART}")
    report, score = tmp_path / "out" / "report.html", RowScorer.__call__
    monkeypatch.setattr(RowScorer, "__call__", lambda *args: append_row(report) or score(*args))
    assert "--overwrite" in cli(*command, code=2).stderr
    assert report.read_text().endswith("reviewed\n")


@pytest.mark.parametrize("suffix", [".csv", ".tif", ".nc", ".nii.gz"])
@pytest.mark.parametrize("edit", [append_row, flip_bit, "shorten"])
def test_edited_single_file_output_needs_overwrite(model, tmp_path, suffix, edit):
    data, output = "in.npy" if suffix == ".csv" else "image.npy", tmp_path / f"out{suffix}"
    model.write(data, output)
    original = output.read_bytes()
    if edit == "shorten":  # shorter, but no prefix of the original
        output.write_bytes(original[:60] + original[70:-1])
    else:
        edit(output)
    expected = output.read_bytes()
    with pytest.raises(FileExistsError, match="Pass --overwrite"):
        model.write(data, output)
    assert output.read_bytes() == expected
    model.write(data, output, overwrite=True)
    assert output.read_bytes() == original


@pytest.mark.parametrize("protocol", ["memory", "s3"])
def test_remote_part_is_preserved_if_edited_and_rewritten_if_truncated(model, request, protocol):
    s3 = request.getfixturevalue("s3") if protocol == "s3" else None
    url = f"{s3.url if s3 else f'memory://{uuid.uuid4().hex}'}/out.parquet"
    options = s3.options if s3 else None
    model.write("in.npy", url, storage_options=options)
    part = Location.from_path(url, options) / "part-00000.parquet"
    original = part.read()
    part.write(edited := FRAME.to_parquet())
    with pytest.raises(FileExistsError, match="Pass --overwrite"):
        model.write("in.npy", url, storage_options=options)
    assert part.read() == edited
    part.write(original[:-20])
    model.write("in.npy", url, storage_options=options)
    assert part.read() == original


def get_nonowner_bits(paths):
    return {path.name: stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths}


@pytest.mark.parametrize("new_format", ["csv", "parquet", "zarr"])
@pytest.mark.parametrize("restricted_path", ["memberships.parquet", PART])
def test_new_results_have_no_wider_permissions(cli, tmp_path, restricted_path, new_format):
    cli(*create_command(PART))
    (tmp_path / "out" / restricted_path).chmod(0o700)
    cli(*create_command(PART, "--overwrite", "--format", new_format))
    entry = tmp_path / "out" / f"memberships.{new_format}"
    files = [path for path in [entry, *entry.rglob("*")] if path.is_file()]
    assert files
    assert not any(get_nonowner_bits([entry]).values()) or not any(
        get_nonowner_bits(files).values()
    )
    assert get_nonowner_bits([tmp_path / "out" / "model.json"]) == {"model.json": 0o044}


def test_new_entry_and_staging_directory_have_no_wider_permissions(cli, tmp_path, monkeypatch):
    cli(*create_command(PART))
    (tmp_path / "out" / "model.json").chmod(0o640)
    staging_bits, score = {}, RowScorer.__call__

    def record_staging_bits(*arguments):
        staging_bits.update(get_nonowner_bits([tmp_path / "out" / ".dfcm"]))
        score(*arguments)

    monkeypatch.setattr(RowScorer, "__call__", record_staging_bits)
    cli("select", "in.parquet", "-k", "2:3", "-o", "out", "--overwrite")
    assert staging_bits == {".dfcm": 0o050}
    assert get_nonowner_bits([tmp_path / "out" / "indices.csv"]) == {"indices.csv": 0o040}


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="chown to any group needs root")
@pytest.mark.parametrize("is_group_member", [True, False])
def test_new_format_inherits_group_or_clears_its_bits(cli, tmp_path, monkeypatch, is_group_member):
    def deny_chown(*_):
        raise PermissionError

    cli(*create_command(PART))
    for path in (tmp_path / "out").rglob("*"):
        os.chown(path, -1, 4321)
        path.chmod(0o750 if path.is_dir() else 0o640)
    if not is_group_member:
        monkeypatch.setattr(os, "chown", deny_chown)
    cli(*create_command(PART, "--overwrite", "--format", "csv"))
    statuses = [path.stat() for path in (tmp_path / "out").iterdir()]
    expected = (4321, 0o640) if is_group_member else (os.getegid(), 0o600)
    assert {(status.st_gid, stat.S_IMODE(status.st_mode)) for status in statuses} == {expected}
