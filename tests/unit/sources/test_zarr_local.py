import os

import numpy as np
import pytest
import zarr
from numcodecs import Zstd
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec

import dfcm
from dfcm.sources.grid import zarr_local
from dfcm.sources.grid.zarr_chunks import CheckedArray
from support.helpers import record_calls

X = np.arange(1200.0).reshape(300, 4)


@pytest.mark.parametrize(
    "options",
    [{}, {"zarr_format": 2}, {"shards": (100, 4)}, {"compressors": BloscCodec()}],
    ids=["zstd", "format 2", "sharded", "blosc"],
)
def test_common_layouts_do_not_fall_back_to_zarr(tmp_path, monkeypatch, options):
    checked = CheckedArray(
        zarr.create_array(tmp_path, data=X, chunks=(50, 4), **options), "x", False
    )
    fallback_reads = record_calls(monkeypatch, zarr.Array, "__getitem__")
    for selection in (np.s_[50:100], np.s_[7:290, 1:3]):
        assert_array_equal(values := checked[selection], X[selection])
        assert values.flags.writeable
    assert not fallback_reads


@pytest.mark.parametrize("name", ["a/../x", "é %41#?[1]", os.fsdecode(b"\xff")], ids=ascii)
def test_unusual_path_does_not_read_as_fill_values(tmp_path, name):
    (tmp_path / "a").mkdir()
    array = zarr.create_array(zarr.storage.LocalStore(tmp_path / name), data=X, chunks=(50, 4))
    assert_array_equal(CheckedArray(array, "x", True)[:200], X[:200])


def test_batches_cover_the_region_and_bound_the_decoded_bytes():
    chunk_shape, region = (512, 128), np.s_[700:5000, 100:400]  # 512 KiB of float64 in each chunk
    read_counts, chunk_ids = np.zeros((5000, 400), np.uint8), []
    for rows, columns in zarr_local.iter_batches(region, chunk_shape, 8):
        read_counts[rows, columns] += 1
        ids = {(i // 512, j // 128) for i in range(5000)[rows] for j in range(400)[columns][::4]}
        assert len(ids) <= 4
        chunk_ids += ids
    assert (read_counts[region] == 1).all() and read_counts.sum() == read_counts[region].size
    assert len(chunk_ids) == len(set(chunk_ids))


def test_chunk_with_too_few_values_raises_input_error(tmp_path):
    checked = CheckedArray(zarr.create_array(tmp_path, data=X, chunks=(50, 4)), "x", False)
    (tmp_path / "c/1/0").write_bytes(Zstd().encode(X[:49]))
    with pytest.raises(dfcm.InputError, match="Chunk c/1/0 of x is corrupt"):
        checked[50:100]


@pytest.mark.parametrize("value", [0, 165, 255])
def test_chunk_may_end_in_any_byte(tmp_path, value):
    array = zarr.create_array(tmp_path, data=np.full(8, value, "u1"), chunks=(4,), fill_value=1)
    assert CheckedArray(array, "x", False)[4:].tolist() == [value] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_child_reads_the_array(tmp_path):
    checked = CheckedArray(zarr.create_array(tmp_path, data=X, chunks=(50, 4)), "x", False)
    assert_array_equal(checked[:200], X[:200])
    if not (process_id := os.fork()):
        exit_code = 1
        try:
            exit_code = int(not np.array_equal(checked[:200], X[:200]))
        finally:
            os._exit(exit_code)
    assert os.waitpid(process_id, 0)[1] == 0
