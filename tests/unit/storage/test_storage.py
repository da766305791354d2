"""Locations on an HTTP server or in an archive, and their temporary local copies."""

import functools
import http.server
import os
import signal
import subprocess
import sys
import threading
import zipfile

import dask
import numpy as np
import pytest
import rasterio

import dfcm
from dfcm.storage import local_files
from dfcm.storage.location import Location
from dfcm.storage.temporary_files import ensure_local_file, get_or_build_directory

QUERY = "sig=very%2Fsecret&private"


@pytest.fixture
def http_server(tmp_path):
    """A loopback server that requires `QUERY` and has no directory listings or range requests."""
    downloads = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.path.partition("?")[2] != QUERY:
                return self.send_error(403)
            if self.command == "GET":
                downloads.append(self.path)
            return super().send_head()

        def list_directory(self, path):
            self.send_error(404)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.host, server.downloads = f"127.0.0.1:{server.server_port}", downloads
        yield server
        server.shutdown()


def test_query_and_password_are_sent_but_redacted(http_server, tmp_path):
    (tmp_path / "a.tif").write_text("pixels")
    file = Location.from_path(f"http://me:secret@{http_server.host}/a.tif?{QUERY}")
    assert (repr(file), file.name) == (f"http://{http_server.host}/a.tif", "a.tif")
    assert (file.read(), file.read(3), (file.parent / "b").read()) == (b"pixels", b"pix", None)
    assert (file.exists(), (file.parent / "b").exists()) == (True, False)
    assert file.parent.list_names() == []
    assert "secret" not in repr(file.list_files())

    forbidden_file = Location.from_path(f"http://me:secret@{http_server.host}/a.tif?wrong-secret")
    for method in (forbidden_file.read, forbidden_file.list_files):
        with pytest.raises(PermissionError, match="403") as exception_info:
            method()
        assert "secret" not in str(exception_info.value)
        assert exception_info.value.__cause__ is None


def test_remote_file_is_downloaded_once_per_version(http_server, tmp_path):
    (tmp_path / "a.tif").write_text("pixels")
    url = f"http://{http_server.host}/a.tif?{QUERY}"
    local_file = ensure_local_file(Location.from_path(url))
    assert ensure_local_file(Location.from_path(url)) == local_file
    assert len(http_server.downloads) == 1
    (tmp_path / "a.tif").write_text("more pixels")
    assert ensure_local_file(Location.from_path(url)).read() == b"more pixels"


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_raster_mask_sidecar_is_downloaded(http_server, tmp_path):
    pixels, mask = np.arange(2 * 64, dtype=np.uint8).reshape(2, 8, 8), np.eye(8) == 0
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(tmp_path / "a.tif", "w", "GTiff", 8, 8, 2, dtype="uint8") as file,
    ):
        file.write(pixels)
        file.write_mask(mask)
    assert (tmp_path / "a.tif.msk").exists()
    labels = dfcm.FuzzyCMeans(2).fit(f"http://{http_server.host}/a.tif?{QUERY}").labels_
    assert ((labels.compute() >= 0) == mask).all()


def test_location_in_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a[1].csv", "1,2")
    file = Location.from_path(url := f"zip://in/a[1].csv::{tmp_path}/a.zip")
    assert (repr(file), file.name, ensure_local_file(file).read()) == (url, "a[1].csv", b"1,2")


def test_failed_build_removes_partial_files(tmp_path):
    def build_and_fail(directory):
        (directory / "partial").write(b"1")
        raise OSError("full")

    with dask.config.set({"temporary-directory": str(tmp_path)}):
        with pytest.raises(OSError, match="full"):
            get_or_build_directory("key", build_and_fail)
        assert not list(tmp_path.rglob("partial"))
        assert get_or_build_directory(
            "key", lambda directory: (directory / "complete").write(b"")
        ).list_names() == ["complete"]


def test_temporary_directory_is_reclaimed_after_sigkill_and_removed_at_exit(tmp_path):
    def run_subprocess(final_statement):
        code = "import os; from dfcm.storage.temporary_files import get_or_build_directory; "
        code += "get_or_build_directory(1, id); " + final_statement
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", code], env=environment).returncode

    (tmp_path / "dfcm-unrelated").mkdir()
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        live_directory = get_or_build_directory("live", id).parent.name
    assert run_subprocess("os.kill(os.getpid(), 9)") == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 3
    assert run_subprocess("") == 0
    assert set(os.listdir(tmp_path)) == {"dfcm-unrelated", live_directory}


def test_macos_flushes_the_drive_cache(tmp_path, monkeypatch):
    fcntl, commands = pytest.importorskip("fcntl"), []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
        Location.from_path(tmp_path / "record").write(b"1")
        local_files.fsync_path(str(tmp_path))
    assert commands == [51, 51]
