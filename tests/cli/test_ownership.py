"""dfcm removes or replaces only files that it wrote, for every writer and file system."""

import json
import os
import stat
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import dfcm.report
from dfcm.cli.commands import app
from dfcm.outputs.registry import FORMATS, find_output_format, is_dataset
from dfcm.storage.checksums import compute_checksum
from dfcm.storage.location import Location
from support.helpers import fit_estimator, hash_files, make_blobs
from support.s3_objects import put_object, read_objects

FRAME = pd.DataFrame(make_blobs(60)[0], columns=list("abc"))
STEM = "r[12] *?%41#"
SIMILAR_STEMS = ["r1 xy%41#", "r2 z%41#", "r[12] *?A#", "r[12] *?%41", "r[12] *", "r"]
SUFFIXES = [output_format.suffix for output_format in FORMATS]
WRITERS = {
    "fit": "",
    "select": "",
    "checkpoint": "",
    "partitions": "",
    "save": ".json",
    "report": ".html",
    **{f"{call}{suffix}": suffix for call in ("write", "predict") for suffix in SUFFIXES},
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A directory of inputs and saved models, and the fitted models by k."""
    directory = tmp_path_factory.mktemp("inputs")
    FRAME.to_parquet(directory / "in.parquet")
    FRAME.assign(key=[STEM, "r"] * 30).to_parquet(directory / "keyed.parquet")
    np.save(directory / "in.npy", FRAME.to_numpy().reshape(6, 10, 3))
    models = {k: fit_estimator(directory / "in.parquet", k) for k in (2, 3)}
    for k, model in models.items():
        model.save(directory / f"{k}.json")
    return directory, models


@pytest.fixture(autouse=True)
def report_stub(monkeypatch):
    for module in (dfcm.report, dfcm.report.page):
        monkeypatch.setattr(
            module, "render", lambda *_, **__: "<!doctype html><title>dfcm: a</title>"
        )


@dataclass
class Store:
    fs: Any
    root: str
    options: dict
    inputs: Any

    def put_foreign_files(self, *names):
        for name in names:
            content = f"foreign content of {name}".encode()
            if "file" in self.fs.protocol:
                os.makedirs(os.path.dirname(f"{self.root}/{name}"), exist_ok=True)
            if "s3" in self.fs.protocol:
                put_object(self.root, name, content)
            else:
                self.fs.pipe_file(f"{self.root}/{name}", content)

    def read_files(self):
        if "s3" in self.fs.protocol:
            return read_objects(self.root)
        paths = [path for path in self.fs.find(self.root) if not path.endswith("/")]
        return {path.removeprefix(f"{self.root}/"): self.fs.cat_file(path) for path in paths}

    def try_write(self, writer, name, k=2):
        """Write with overwrite enabled. Return False if dfcm reports an input error."""
        (directory, models), url = self.inputs, self.fs.unstrip_protocol(f"{self.root}/{name}")
        is_image = getattr(find_output_format(writer), "has_one_field", False)
        data = directory / ("in.npy" if is_image else "in.parquet")
        location = Location.from_path(url, self.options)
        calls = {
            "write": lambda: models[k].write(data, url, None, True, self.options),
            "partitions": lambda: models[k].write(
                directory / "keyed.parquet", url, None, True, self.options, partition_by="key"
            ),
            "save": lambda: models[k].save(url, self.options),
            "report": lambda: dfcm.report.save(models[k], location),
            "checkpoint": lambda: fit_estimator(
                data, 2, solver="plain", tol=0.1, checkpoint=location
            ),
        }
        commands = {
            "fit": ["fit", data, "-k", k],
            "select": ["select", data, "-k", f"{k}:{k + 1}"],
            "predict": ["predict", directory / f"{k}.json", data],
        }
        if (operation := writer.partition(".")[0]) in commands:
            options = ["-o", url, "--overwrite", "--storage-options", json.dumps(self.options)]
            result = CliRunner().invoke(app, [*map(str, commands[operation]), *options])
            assert result.exit_code in (0, 2), result.output
            return result.exit_code == 0
        try:
            calls[operation]()
        except dfcm.InputError:
            return False
        return True


@pytest.fixture(params=["disk", "memory", "s3"])
def store(request, tmp_path, inputs):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return Store(s3.fs, s3.url.removeprefix("s3://"), s3.options, inputs)
    if request.param == "memory":
        return Store(fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}", {}, inputs)
    return Store(fsspec.filesystem("file"), str(tmp_path), {}, inputs)


@pytest.fixture
def disk_store(tmp_path, inputs):
    return Store(fsspec.filesystem("file"), str(tmp_path), {}, inputs)


def is_directory(writer):
    return not WRITERS[writer] or is_dataset(WRITERS[writer])


@pytest.mark.parametrize("writer", WRITERS)
def test_foreign_files_are_preserved_by_write_and_overwrite(store, writer):
    name = STEM + WRITERS[writer]
    for other in (stem + WRITERS[writer] for stem in SIMILAR_STEMS):
        store.put_foreign_files(f"{other}/_SUCCESS" if is_directory(writer) else other)
    store.put_foreign_files(
        f"{name}.bak", f"{name}2/part-00000.parquet", f".{SIMILAR_STEMS[0]}{WRITERS[writer]}.dfcm/x"
    )
    foreign_files = store.read_files()
    assert store.try_write(writer, name, k=3)
    first_files = store.read_files()
    new_paths = first_files.keys() - foreign_files.keys()
    assert all(path.lstrip(".").startswith(name) for path in new_paths)

    if is_directory(writer):
        directories = {path.rpartition("/")[0] for path in new_paths}
        store.put_foreign_files(
            *(f"{directory}/{file}" for directory in directories for file in ("notes [1].txt", "*"))
        )
        files = store.read_files()
        foreign_files |= {path: files[path] for path in files.keys() - first_files.keys()}
    assert store.try_write(writer, name)
    assert foreign_files.items() <= store.read_files().items()
    if store.options:  # the S3 server is slow, and memory:// covers the same code path
        return

    # The remaining files equal those that the second job writes to a new path.
    assert store.try_write(writer, f"fresh/{name}")
    owned = {path: data for path, data in store.read_files().items() if path not in foreign_files}
    expected = {path[6:]: owned.pop(path) for path in list(owned) if path.startswith("fresh/")}
    assert owned == expected


@pytest.mark.parametrize("writer", [name for name in WRITERS if not name.startswith("predict")])
def test_conflicting_foreign_file_is_an_error(store, writer):
    suffix = WRITERS[writer]
    conflicting_paths = {
        "fit": ["model.json", "_SUCCESS", "memberships.parquet/part-00000.parquet", ".dfcm/a.yaml"],
        "select": ["indices.csv", ".dfcm/claim.json"],
        "checkpoint": ["checkpoint.json"],
        "partitions": ["part-00000.parquet", "other=1/part-00000.parquet"],
    }.get(writer, ["zarr.json"])
    paths = [f"{i}{suffix}/{name}" for i, name in enumerate(conflicting_paths)]
    store.put_foreign_files(f"file{suffix}", *paths)
    names = ["file", *map(str, range(len(conflicting_paths)))]
    if suffix in SUFFIXES:
        store.put_foreign_files(f".work{suffix}.dfcm/mine")
        names.append("work")
    foreign_files = store.read_files()
    assert not [name for name in names if store.try_write(writer, name + suffix)]
    assert store.read_files() == foreign_files


@pytest.mark.parametrize("writer", ["fit", "save", "report", "write.csv"])
def test_output_overwritten_by_another_program_is_not_replaced(store, writer):
    name = f"out{WRITERS[writer]}"
    assert store.try_write(writer, name)
    store.put_foreign_files(f"{name}/report.html" if writer == "fit" else name)
    before = store.read_files()
    assert not store.try_write(writer, name, k=3)
    assert store.read_files() == before


@pytest.mark.parametrize("name", ["part-00000.parquet", "000000_0", "_SUCCESS"])
def test_foreign_partition_is_not_replaced(disk_store, name):
    disk_store.put_foreign_files(f"out/key=r/{name}")
    foreign_files = disk_store.read_files()
    assert not disk_store.try_write("partitions", "out")
    files = disk_store.read_files()
    assert {path: files[path] for path in files if path.startswith("out/")} == foreign_files


def test_checkpoint_preserves_foreign_files_with_checkpoint_names(store):
    store.put_foreign_files("both/survey.npz", "both/pass-00000000-00002.npz")
    foreign_files = store.read_files()
    assert store.try_write("checkpoint", "both")
    assert foreign_files.items() < store.read_files().items()


@pytest.mark.parametrize("writer", [name for name in WRITERS if not name.startswith("predict")])
def test_symlinks_and_modes_are_preserved(disk_store, tmp_path, writer):
    link, target = tmp_path / f"link{WRITERS[writer]}", tmp_path / "elsewhere" / "real"
    target.parent.mkdir()
    if is_directory(writer):
        target.mkdir()
    link.symlink_to(target)
    assert disk_store.try_write(writer, link.name, k=3)
    target.chmod(mode := 0o700 if is_directory(writer) else 0o600)
    assert disk_store.try_write(writer, link.name)
    assert link.readlink() == target
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert os.listdir(target.parent) == ["real"]
    assert hash_files(target) if is_directory(writer) else target.read_bytes()


def test_foreign_files_are_never_modified_through_a_symlink(disk_store, tmp_path):
    disk_store.put_foreign_files("foreign/c/0", "foreign/zarr.json", "foreign/0123456789abcdef/x")
    foreign_files = hash_files(tmp_path / "foreign")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".dfcm").symlink_to(tmp_path / "foreign")
    assert not disk_store.try_write("fit", "out")

    assert disk_store.try_write("write.zarr", "a.zarr")
    (tmp_path / "a.zarr" / "cluster").rename(tmp_path / "moved")
    (tmp_path / "a.zarr" / "cluster").symlink_to(tmp_path / "foreign")
    assert not disk_store.try_write("write.zarr", "a.zarr", k=3)

    assert disk_store.try_write("write.parquet", "a.parquet")
    (tmp_path / "a.parquet" / "more").symlink_to(tmp_path / "foreign")
    assert disk_store.try_write("write.parquet", "a.parquet", k=3)
    assert (tmp_path / "a.parquet" / "more").is_symlink()
    assert hash_files(tmp_path / "foreign") == foreign_files


def test_marker_paths_outside_the_output_are_not_removed(disk_store, tmp_path):
    disk_store.put_foreign_files("foreign")
    checksum = compute_checksum(Location.from_path(tmp_path / "foreign"))
    assert disk_store.try_write("fit", "out")
    for marker in (tmp_path / "out").rglob("_SUCCESS"):
        document = json.loads(marker.read_text())
        paths = ["../foreign", "../../foreign", "memberships.parquet/../../foreign"]
        document["dfcm"]["files"] |= dict.fromkeys([*paths, f"{tmp_path}/foreign"], checksum)
        marker.write_text(json.dumps(document))
    assert disk_store.try_write("fit", "out", k=3)
    assert Path(tmp_path, "foreign").exists()


def test_output_path_is_not_expanded_as_a_glob(s3, cli, inputs):
    s3.fs.put_file(inputs[0] / "in.parquet", data := f"{s3.url}/data/in.parquet")
    options = ["--storage-options", json.dumps(s3.options)]
    cli("predict", inputs[0] / "2.json", data, "-o", f"{s3.url}/data/*.parquet", *options)
    assert s3.fs.cat_file(data) == (inputs[0] / "in.parquet").read_bytes()
    assert s3.fs.exists(f"{s3.url}/data/*.parquet/_SUCCESS")


@pytest.mark.parametrize("writer", ["fit", "write.parquet", "write.zarr"])
def test_s3_directory_placeholder_counts_as_an_empty_directory(s3, inputs, writer):
    bucket, name = s3.url.removeprefix("s3://"), f"placeholder{WRITERS[writer]}"
    s3.fs.call_s3("put_object", Bucket=bucket, Key=f"{name}/", Body=b"")
    assert Store(s3.fs, bucket, s3.options, inputs).try_write(writer, name)
