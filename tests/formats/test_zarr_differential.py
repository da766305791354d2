"""Differential tests of the Zarr reader against zarr and xarray, over the format's options."""

import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from zarr import codecs

import dfcm
from dfcm.sources.grid import zarr_local
from support.helpers import fit_estimator

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Combining a `sharding"),
]

FEATURE_COUNT = 3


@pytest.fixture(scope="module")
def model():
    """The distances to 4 centers in general position determine a row's 3 values."""
    return fit_estimator(
        np.random.default_rng(0).uniform(0, 100, (40, FEATURE_COUNT)), 4, scale=None
    )


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def draw_format_2_options(rng):
    compressors = (None, numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.Zlib(), numcodecs.LZ4())
    return {
        "zarr_format": 2,
        "compressors": choose_option(rng, *compressors),
        "filters": choose_option(rng, None, [numcodecs.Shuffle(1)]),
        "order": choose_option(rng, "C", "F"),
        "chunk_key_encoding": {"name": "v2", "separator": choose_option(rng, ".", "/")},
    }


def draw_format_3_options(rng, chunk_shape):
    transposes = choose_option(
        rng, [], [codecs.TransposeCodec(order=range(len(chunk_shape))[::-1])]
    )
    serializer = codecs.BytesCodec(endian=choose_option(rng, "little", "big"))
    compressors = choose_option(
        rng, [], [codecs.ZstdCodec()], [codecs.BloscCodec()], [codecs.GzipCodec()]
    )
    compressors += choose_option(rng, [], [codecs.Crc32cCodec()])
    key_encoding = {
        "name": choose_option(rng, "default", "v2"),
        "separator": choose_option(rng, ".", "/"),
    }
    options = {"filters": transposes, "serializer": serializer, "compressors": compressors}
    if choose_option(rng, False, True):
        index_codec = codecs.BytesCodec(endian=choose_option(rng, "little", "big"))
        sharding = codecs.ShardingCodec(
            chunk_shape=chunk_shape,
            codecs=[*transposes, serializer, *compressors],
            index_codecs=[index_codec, *choose_option(rng, [], [codecs.Crc32cCodec()])],
            index_location=choose_option(rng, "start", "end"),
        )
        shard_shape = [length * int(rng.integers(1, 6)) for length in chunk_shape]
        options = {"serializer": sharding, "compressors": None, "chunks": shard_shape}
    return options | {"chunk_key_encoding": key_encoding}


def draw_options(rng, shape):
    chunk_shape = [int(rng.integers(length // 5 + 1, length + 2)) for length in shape]
    if choose_option(rng, 2, 3, 3) == 2:
        return {"chunks": chunk_shape} | draw_format_2_options(rng)
    return {"chunks": chunk_shape} | draw_format_3_options(rng, chunk_shape)


def assert_same_rows(model, data, expected, **options):
    actual = np.asarray(model.transform(dfcm.open_data(data, **options)))
    assert_allclose(actual, model.transform(expected.astype(np.float64)), rtol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_array_matches_zarr_reader(tmp_path, monkeypatch, model, seed):
    monkeypatch.setattr(zarr_local, "_BATCH_BYTES", 256)
    rng, shape = np.random.default_rng(seed), (300, FEATURE_COUNT)
    options = draw_options(rng, shape)
    dtype = np.dtype(choose_option(rng, "f2", "f4", "f8", "i1", "u1", "i2", "u4", "i8"))
    if "zarr_format" in options:
        dtype = dtype.newbyteorder(choose_option(rng, "<", ">"))
    fill_value = choose_option(rng, 0, 1, 127, np.nan if dtype.kind == "f" else 127)
    array = zarr.create_array(tmp_path, shape=shape, dtype=dtype, fill_value=fill_value, **options)
    array[:200] = rng.uniform(0, 100, (200, FEATURE_COUNT)).astype(dtype)  # the rest is absent

    expected = array[:].astype(np.float64)
    expected[expected == 127] = np.nan
    absent_chunks = "fill" if fill_value in (0, 1) else "error"
    for data in (tmp_path, array, da.from_zarr(tmp_path)):
        assert_same_rows(model, data, expected, absent_chunks=absent_chunks)


@pytest.mark.parametrize("seed", range(12))
def test_group_matches_xarray_reader(tmp_path, model, seed):
    rng, shape = np.random.default_rng(seed), (12, 20, FEATURE_COUNT)
    values = rng.uniform(0, 100, shape)
    values[rng.random(shape) < 0.05] = values[:6] = np.nan if seed % 2 else 50
    times = np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(6, "h")
    coords = {"time": times, "station": [f"s{index}" for index in range(20)], "height": 2.0}
    encoding = choose_option(
        rng,
        {},
        {"dtype": "f4", "_FillValue": -9999},
        {"dtype": "i2", "_FillValue": -32768, "scale_factor": 0.01, "add_offset": 50},
        {"dtype": "u2", "_FillValue": 0, "scale_factor": 0.002},
    )
    zarr_format = choose_option(rng, 2, 3)
    encoding["chunks"] = (3, 10, int(rng.integers(1, 4)))
    if zarr_format == 3:
        encoding["shards"] = choose_option(rng, None, (6, 20, encoding["chunks"][2]))
    dataset = xr.Dataset({"values": (("time", "station", "feature"), values)}, coords)
    dataset["station"] = dataset["station"].astype(object)
    dataset.to_zarr(
        tmp_path, zarr_format=zarr_format, encoding={"values": encoding}, write_empty_chunks=True
    )

    expected = xr.load_dataset(tmp_path, engine="zarr")["values"]
    lazy = [xr.open_zarr(tmp_path, chunks=chunks) for chunks in ({}, None)]
    for data in (tmp_path, tmp_path / "values", zarr.open_group(tmp_path, mode="r"), *lazy):
        assert_same_rows(model, data, expected.to_numpy())
        labels = model.assign(data)["label"]
        for name in coords:
            xr.testing.assert_equal(labels[name], expected[name])
