import shutil

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec

import dfcm
from dfcm.sources.regions import plan_tiles
from support.helpers import fit_estimator, hash_files, make_blobs, save_zarr

pytestmark = pytest.mark.usefixtures("small_blocks")

X = make_blobs(1000, 4)[0]
LAYOUTS = {
    "v3": {"chunks": (64, 4)},
    "v2": {"chunks": (64, 4), "zarr_format": 2},
    "v2 Fortran": {"chunks": (64, 4), "zarr_format": 2, "order": "F"},
    "sharded": {"chunks": (32, 2), "shards": (256, 4)},
    "split columns": {"chunks": (300, 1)},
    "one huge chunk": {"chunks": (1000, 4)},
    "uncompressed": {"chunks": (64, 3), "compressors": None},
    "blosc": {"chunks": (64, 4), "compressors": BloscCodec()},
    "gzip": {"chunks": (64, 4), "compressors": GzipCodec()},
    "checksummed": {"chunks": (64, 4), "compressors": [BloscCodec(), Crc32cCodec()]},
    "big-endian": {"chunks": (64, 4), "serializer": BytesCodec(endian="big")},
}


def list_chunk_files(path):
    return sorted(f for f in path.rglob("*") if f.is_file() and f.name[0].isdigit())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_in_memory_result(tmp_path, layout):
    array = zarr.create_array(tmp_path / "x.zarr", data=X, **LAYOUTS[layout])
    hashes_before, expected = hash_files(tmp_path), fit_estimator(X)
    for source in (tmp_path / "x.zarr", array):
        model = fit_estimator(source)
        assert_allclose(model.cluster_centers_, expected.cluster_centers_)
        assert_array_equal(model.labels_, expected.labels_)
    assert hash_files(tmp_path) == hashes_before


@pytest.mark.parametrize(("dtype", "version"), [(">f4", 2), ("f2", 3), ("i2", 3), ("u1", 2)])
def test_uncommon_dtypes_equal_float64(tmp_path, dtype, version):
    values = (X * 5 + 100).astype(dtype)
    model = fit_estimator(save_zarr(tmp_path / "x.zarr", values, zarr_format=version))
    assert_allclose(
        model.cluster_centers_, fit_estimator(values.astype(float)).cluster_centers_, rtol=1e-5
    )


@pytest.mark.parametrize("layout", ["v3", "v2", "v2 Fortran", "sharded"])
def test_absent_chunk_raises_unless_absent_chunks_is_fill(tmp_path, layout):
    array = zarr.create_array(path := tmp_path / "x.zarr", data=X, **LAYOUTS[layout])
    (deleted_chunk := list_chunk_files(path)[1]).unlink()
    with pytest.raises(
        dfcm.InputError, match=f"Chunk {deleted_chunk.relative_to(path)} of .*absent_chunks='fill'"
    ):
        fit_estimator(path)
    model = fit_estimator(dfcm.open_data(path, absent_chunks="fill"))
    assert_allclose(model.cluster_centers_, fit_estimator(array[:]).cluster_centers_)


def test_absent_chunk_with_nan_fill_value_is_skipped(tmp_path):
    path = save_zarr(tmp_path / "x.zarr", X, fill_value=np.nan)
    list_chunk_files(path)[0].unlink()
    assert fit_estimator(path).n_rows_skipped_ == 100


@pytest.mark.parametrize("layout", ["v3", "v2", "sharded", "uncompressed", "gzip", "blosc"])
def test_truncated_chunk_raises_input_error(tmp_path, layout):
    zarr.create_array(path := tmp_path / "x.zarr", data=X, **LAYOUTS[layout])
    chunk_file = list_chunk_files(path)[0]
    chunk_file.write_bytes(chunk_file.read_bytes()[:200])
    with pytest.raises(dfcm.InputError, match=r"x\.zarr.* is corrupt"):
        fit_estimator(path)


def test_group_with_several_arrays_requires_variable(tmp_path):
    group = zarr.create_group(path := tmp_path / "g.zarr")
    group.create_array("a", data=X)
    assert fit_estimator(path).n_features_in_ == 4
    group.create_array("b", data=X[:, :2])
    with pytest.raises(dfcm.InputError, match=r"g\.zarr is a group.*'a', 'b'.*variable="):
        fit_estimator(path)
    model = fit_estimator(dfcm.open_data(path, variable="b"))
    assert model.predict(path).shape == (1000,)


def test_memory_store_equals_array():
    assert_array_equal(
        fit_estimator(zarr.array(X, chunks=(100, 4))).labels_, fit_estimator(X).labels_
    )


@settings(max_examples=200)
@given(
    stored_chunks=st.lists(
        st.lists(st.integers(0, 50), min_size=1, max_size=8).map(tuple), min_size=1, max_size=3
    ),
    rows=st.integers(1, 500),
)
def test_tiles_cover_the_array_within_the_row_limit(stored_chunks, rows):
    tiles = plan_tiles(tuple(stored_chunks), rows, 2 * rows)
    assert list(map(sum, tiles)) == list(map(sum, stored_chunks))
    assert np.prod(list(map(max, tiles))) <= 2 * rows


def test_small_chunks_merge_and_huge_ones_split():
    for rows in (1, 1000):
        sizes = dfcm.open_data(da.from_array(X, chunks=(rows, 4))).plan_layout().blocks.sizes
        assert 100 <= max(sizes) <= 256


def test_output_of_uneven_blocks_has_every_chunk_and_a_checksum(tmp_path):
    rows = X.copy()
    rows[100:700] = np.nan
    model, lazy = fit_estimator(rows), da.from_array(rows, chunks=((10, 170, 0, 220, 600), 4))
    model.write(
        lazy[da.ones(1000, dtype=bool, chunks=lazy.chunks[:1])],
        output_path := tmp_path / "out.zarr",
    )
    written = xr.open_zarr(output_path)
    assert_array_equal(written["membership"], model.predict_proba(rows))
    assert_array_equal(written["label"], model.labels_)
    assert written["label"].dtype == np.int32
    array = zarr.open_array(output_path / "membership", mode="r")
    assert len(list_chunk_files(output_path / "membership")) == array.nchunks
    assert isinstance(array.compressors[-1], Crc32cCodec)


def test_labels_above_255_round_trip(tmp_path):
    rows = np.arange(300.0)[:, None]
    fit_estimator(rows, 300).write(rows, tmp_path / "out.zarr", top=1)
    assert_array_equal(xr.open_zarr(tmp_path / "out.zarr")["label"], range(300))


def test_npy_files_are_memory_mapped(tmp_path):
    np.save(file := tmp_path / "x.npy", X.astype(np.float16))
    expected = fit_estimator(X.astype(np.float16))
    assert isinstance(fit_estimator(file).labels_, da.Array)
    for source in (file, np.load(file, mmap_mode="r")):
        assert_array_equal(fit_estimator(source).labels_, expected.labels_)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(dfcm.InputError, match=r"x\.npy is truncated"):
        fit_estimator(file)


def test_deleted_store_is_not_read_as_fill_values(tmp_path):
    path = save_zarr(tmp_path / "x.zarr", X, fill_value=np.nan)
    labels = fit_estimator(path).labels_
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError, match="vanished"):
        labels.compute()


@pytest.mark.parametrize("location", ["start", "end"])
def test_empty_shard_raises_but_chunk_absent_from_shard_index_does_not(tmp_path, location):
    values = X.copy()
    values[32:64] = 0
    shards = {"shape": (256, 4), "index_location": location}
    zarr.create_array(tmp_path, data=values, chunks=(32, 2), shards=shards)
    assert_allclose(
        fit_estimator(tmp_path).cluster_centers_, fit_estimator(values).cluster_centers_
    )
    list_chunk_files(tmp_path)[1].write_bytes(b"")
    with pytest.raises(dfcm.InputError, match=r"Chunk c/1/0 .* is corrupt.*read 0 bytes"):
        fit_estimator(tmp_path)
