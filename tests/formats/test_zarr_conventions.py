"""Zarr stores that third-party libraries write or open, and stores served over HTTP."""

import contextlib
import functools
import http.server
import importlib.util
import json
import sys
import threading

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
import zarr
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from rioxarray.enum import Convention

import dfcm
from support.helpers import fit_estimator

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
]

ROWS = np.random.default_rng(1).uniform(10, 20, (600, 2))
PIXELS = np.random.default_rng(1).integers(0, 4, (2, 16, 24), "u2")
OPENERS = {
    "dask": lambda path: da.from_zarr(path / "values"),
    "dask, inlined": lambda path: da.from_zarr(path / "values", inline_array=True),
    "xarray": lambda path: xr.open_zarr(path, consolidated=False),
    "xarray without dask": lambda path: xr.open_zarr(path, consolidated=False, chunks=None),
}


def assert_count_and_mean(data, expected, **options):
    model = fit_estimator(dfcm.open_data(data, **options), 1)
    assert model.n_rows_ == len(expected)
    assert_allclose(model.cluster_centers_[0], expected.mean(axis=0), rtol=1e-5)


def write_group(path, values=ROWS, **options):
    options = {"chunks": (200, 2), "dimension_names": ("row", "feature")} | options
    return zarr.create_group(path).create_array("values", data=values, **options)


@pytest.mark.parametrize("opener", OPENERS)
def test_absent_chunk_of_opened_store_raises_input_error(tmp_path, opener):
    array = write_group(tmp_path)
    (tmp_path / "values/c/2/0").unlink()
    data = OPENERS[opener](tmp_path)
    with pytest.raises(dfcm.InputError, match=r"Chunk c/2/0 .* is absent.*absent_chunks='fill'"):
        fit_estimator(data)
    assert_count_and_mean(data, array[:], absent_chunks="fill")
    assert_array_equal(data if "dask" in opener[:4] else data["values"], array[:])


def test_absent_chunk_raises_only_if_the_graph_reads_it(tmp_path):
    write_group(tmp_path)
    (tmp_path / "values/c/2/0").unlink()
    doubled = da.from_zarr(tmp_path / "values").map_blocks(lambda block: 2 * block)
    assert_count_and_mean(doubled[:400], 2 * ROWS[:400])
    with pytest.raises(dfcm.InputError, match="is absent"):
        fit_estimator(doubled)


@pytest.mark.parametrize("opener", ["path", *OPENERS])
def test_format_3_fill_value_is_missing(tmp_path, opener):
    write_group(tmp_path, np.where(np.arange(600)[:, None] < 350, ROWS, -9999), fill_value=-9999)
    assert_count_and_mean(tmp_path if opener == "path" else OPENERS[opener](tmp_path), ROWS[:350])


def test_computed_value_that_equals_the_fill_value_is_kept(tmp_path):
    values = np.arange(1200).reshape(600, 2) % 3
    write_group(tmp_path, values, fill_value=-1)
    assert_count_and_mean(da.from_zarr(tmp_path / "values") - 1, values - 1)


def test_zarr_config_is_neither_required_nor_modified(tmp_path):
    write_group(tmp_path)
    (tmp_path / "values/c/0/0").unlink()
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}):
        config_before = zarr.config.to_dict()
        with pytest.raises(dfcm.InputError, match="is absent"):
            fit_estimator(tmp_path)
        assert zarr.config.to_dict() == config_before


def test_rectilinear_chunk_grid_is_read_if_enabled_in_zarr(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        chunks = [[90, 10, 500], [2]]
        zarr.create_array(tmp_path, shape=ROWS.shape, dtype="f8", chunks=chunks)[:] = ROWS
        assert_count_and_mean(tmp_path, ROWS)
    with pytest.raises(dfcm.InputError, match="ZARR_ARRAY__RECTILINEAR_CHUNKS=True"):
        fit_estimator(tmp_path)


@pytest.mark.parametrize(("text", "row_count"), [("NaN", 600), ("", 600), ("-9999", 599)])
def test_fill_value_attribute_may_be_text(tmp_path, text, row_count):
    values = np.vstack([ROWS[1:], [-9999, -9999]])
    write_group(tmp_path, values, attributes={"_FillValue": text})
    assert_count_and_mean(tmp_path, values[:row_count])


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((10**15, 2), (10**8, 2)), ((10**12, 2), (1, 2)), ((600, 2), (10**14, 2))],
    ids=["shape", "chunk count", "chunk size"],
)
def test_excessive_declared_size_raises_input_error(tmp_path, shape, chunks):
    zarr.create_array(tmp_path, data=ROWS, zarr_format=2)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(metadata | {"shape": shape, "chunks": chunks}))
    with pytest.raises(dfcm.InputError, match="declares shape"):
        dfcm.open_data(tmp_path)


def write_ome_image(path, level_path="0", pixels=PIXELS):
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    scale = [{"type": "scale", "scale": [1, 0.5, 0.5]}]
    image = {"axes": axes, "datasets": [{"path": level_path, "coordinateTransformations": scale}]}
    group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [image]})
    group.create_array(level_path, data=pixels, attributes={"_ARRAY_DIMENSIONS": [*"cyx"]})


@pytest.mark.parametrize("level_path", ["0", "scale0/image"])
def test_ome_level_is_found_and_keeps_pixels_of_intensity_0(tmp_path, level_path):
    write_ome_image(tmp_path, level_path)
    for path in (tmp_path, tmp_path / level_path):
        assert_count_and_mean(path, PIXELS.reshape(2, -1).T)
        assert_array_equal(dfcm.open_data(path).coords["x"], np.arange(24) / 2)


def test_bioformats2raw_container_with_several_images_requires_variable(tmp_path):
    zarr.create_group(tmp_path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    write_ome_image(tmp_path / "0")
    assert_count_and_mean(tmp_path, PIXELS.reshape(2, -1).T)
    write_ome_image(tmp_path / "1", pixels=PIXELS + 7)
    with pytest.raises(dfcm.InputError, match=r"0/0.*1/0.*variable="):
        dfcm.open_data(tmp_path)
    assert_count_and_mean(tmp_path, PIXELS.reshape(2, -1).T + 7, variable="1/0")


@pytest.mark.parametrize("owner", ["array", "group"])
@pytest.mark.parametrize("shear", [0, 3])
def test_proj_and_spatial_attributes_are_written_to_geotiff(tmp_path, owner, shear):
    transform = Affine(30, shear, 300_000, shear, -30, 4_000_000)
    image = xr.DataArray(PIXELS, dims=("band", "y", "x"), name="image")
    declared = image.rio.write_crs(32611, convention=Convention.ZARR)
    declared = declared.rio.write_transform(transform, convention=Convention.ZARR)
    dataset = declared if owner == "array" else image.to_dataset().assign_attrs(declared.attrs)
    dataset.to_zarr(path := tmp_path / "image.zarr")
    for index, data in enumerate([path, path / "image", xr.open_zarr(path)]):
        fit_estimator(data, 2).write(data, output := tmp_path / f"{index}.tif")
        with rasterio.open(output) as labels:
            assert (labels.crs.to_epsg(), labels.transform) == (32611, transform)


def test_stacked_index_is_written_as_its_levels(tmp_path):
    image = xr.DataArray(PIXELS, {"y": range(16), "x": range(24)}, ("band", "y", "x"))
    stacked = image.stack(pixel=("y", "x"))
    model = fit_estimator(stacked, 2)
    model.write(stacked, tmp_path / "out.zarr")
    labels = xr.open_zarr(tmp_path / "out.zarr")["label"].set_index(pixel=["y", "x"]).unstack()
    assert_array_equal(labels, model.predict(image))


@contextlib.contextmanager
def serve_directory(directory):
    """A loopback server without listings or ranges, which labels .gz files as gzip-encoded."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            if self.path.endswith(".gz"):
                self.send_header("Content-Encoding", "gzip")
            super().end_headers()

        def list_directory(self, path):
            self.send_error(404)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_ome_image_is_read_from_a_server_without_listings(tmp_path):
    write_ome_image(tmp_path / "image.zarr")
    with serve_directory(tmp_path) as url:
        assert_count_and_mean(f"{url}/image.zarr", PIXELS.reshape(2, -1).T)


def test_server_that_ignores_range_is_named_as_the_cause(tmp_path):
    zarr.create_array(tmp_path / "rows.zarr", data=ROWS, chunks=(60, 2), shards=(600, 2))
    with serve_directory(tmp_path) as url, pytest.raises(dfcm.InputError, match="ignores Range"):
        fit_estimator(f"{url}/rows.zarr")


def test_gz_file_served_with_gzip_content_encoding_is_read(tmp_path):
    pd.DataFrame(ROWS, columns=["a", "b"]).to_csv(tmp_path / "rows.csv.gz", index=False)
    with serve_directory(tmp_path) as url:
        assert_count_and_mean(f"{url}/rows.csv.gz", ROWS)


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_anndata_error_on_python_3_15_recommends_3_14(tmp_path, monkeypatch, name):
    (tmp_path / "cells.h5ad").write_bytes(b"\x89HDF\r\n\x1a\n")
    zarr.create_group(tmp_path / "cells.zarr", attributes={"encoding-type": "anndata"})
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda n: None if n == "anndata" else find_spec(n)
    )
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(dfcm.InputError, match=r"Use Python 3\.14"):
        dfcm.open_data(tmp_path / name)
