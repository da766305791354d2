"""Conformance suite: each input format gives the same rows, features, centers and labels."""

import functools
import http.server
import threading
import zipfile

import dask.array as da
import dask.dataframe as dd
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rasterio
import rioxarray
import xarray as xr
import zarr
from deltalake import write_deltalake
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.enums import ColorInterp

import dfcm
from dfcm.dataflow import memory
from dfcm.sources.grid.zarr_local import LocalReader
from support.helpers import fit_estimator, make_blobs, record_calls

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]

FEATURE_NAMES, FILL = ["red", "green", "nir"], -9999
X = (make_blobs(600)[0] * 10 + 300).round()
X[40:70] = np.nan
FILLED, IS_MISSING = np.nan_to_num(X, nan=FILL), np.isnan(X[:, 0]).reshape(20, 30)
FRAME = pd.DataFrame(X, columns=FEATURE_NAMES)
EXPECTED = fit_estimator(X)
INPUT_FACTORIES = {}


def register_input(function=None, has_names=True):
    """Register a factory that takes a directory and returns an input containing `X`."""
    if function is None:
        return functools.partial(register_input, has_names=has_names)
    INPUT_FACTORIES[function.__name__.removeprefix("create_")] = function, has_names
    return function


def make_cube(rows=X, dtype=float):
    return rows.T.reshape(3, 20, 30).astype(dtype)


def make_scene(rows=X, dtype=float):
    coords = {"band": FEATURE_NAMES, "y": -np.arange(20.0), "x": np.arange(30.0)}
    return xr.DataArray(make_cube(rows, dtype), coords, ("band", "y", "x"), name="scene")


def open_geotiff(path, bands, **options):
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    size = {"count": len(bands), "height": 20, "width": 30, "dtype": bands.dtype}
    file = rasterio.open(path, "w", driver="GTiff", **size, **georeference, **options)
    file.descriptions = [*FEATURE_NAMES, "alpha"][: len(bands)]
    return file


def write_netcdf(path, values, group="/", **attrs):
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(("band", "lat", "lon"), values.shape, strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable(f"{group}v", values.dtype, ("band", "lat", "lon"))
        variable[:] = values
        variable.setncatts(attrs)
    return path


for name, factory in {
    "masked array": lambda _: np.ma.masked_equal(FILLED, FILL),
    "array with na_values": lambda _: dfcm.open_data(FILLED.astype("i2"), na_values=FILL),
    "array with a mask": lambda _: dfcm.open_data(FILLED, mask=~IS_MISSING.ravel()),
    "dask array with na_values": lambda _: dfcm.open_data(
        da.from_array(FILLED, 99), na_values=FILL
    ),
    "series of vectors": lambda _: pd.Series(list(X)),
    "vectors as text": lambda _: pd.DataFrame(
        {"n": 1.5, "v": [None if np.isnan(row[0]) else str(row.tolist()) for row in X]}
    ),
    "tensor column": lambda _: pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}),
}.items():
    INPUT_FACTORIES[name] = factory, False
for name, factory in {
    "pandas": lambda _: FRAME,
    "pandas with na_values": lambda _: dfcm.open_data(FRAME.fillna(FILL), na_values=FILL),
    "pandas, sparse and nullable": lambda _: FRAME.astype({"red": "Sparse[float]", "nir": "Int64"}),
    "dask frame": lambda _: dd.from_pandas(FRAME.assign(empty=np.nan), 4),
    "dict": lambda _: dict(zip(FEATURE_NAMES, X.T, strict=True)),
    "arrow": lambda _: pa.table(FRAME),
    "polars": lambda _: pl.from_pandas(FRAME),
    "lazy polars": lambda _: pl.from_pandas(FRAME).lazy(),
    "data array": lambda _: make_scene(),
    "data array with _FillValue": lambda _: make_scene(FILLED, "i2").assign_attrs(_FillValue=FILL),
    "chunked, with nodata": lambda _: make_scene(FILLED).assign_attrs(nodata=FILL).chunk(y=7),
    "dataset with a quality flag": lambda _: (
        make_scene()
        .to_dataset("band")
        .assign(qc=make_scene()[0].drop_vars("band") * 1e6)
        .pipe(lambda ds: ds.assign(red=ds["red"].assign_attrs(ancillary_variables="qc")))
    ),
}.items():
    INPUT_FACTORIES[name] = factory, True


@register_input
def create_csv(directory):
    FRAME.to_csv(directory / "x.csv", index=False)
    return directory / "x.csv"


@register_input
def create_csv_file_list(directory):
    FRAME[:200].to_csv(directory / "b.csv", index=False)
    FRAME[200:].iloc[:, ::-1].to_csv(directory / "a.csv", index=False)
    return [directory / "b.csv", directory / "a.csv"]


@register_input
def create_parquet_with_arbitrary_file_names(directory):
    for i, name in enumerate(["000_0", "001_0_copy_1", "a.parquet.gzip", "b-c000"]):
        FRAME[150 * i : 150 * (i + 1)].to_parquet(directory / name, index=False)
    (directory / "002_0").touch()  # Hive writes an empty file for an empty bucket
    return directory


@register_input
def create_parquet_partition(directory):
    pd.concat([FRAME.assign(day="tue"), FRAME[:9].assign(day="mon")]).to_parquet(
        directory, partition_cols=["day"], index=False
    )
    next(directory.glob("day=mon/*")).write_text("never opened")
    return dfcm.open_data(directory, where={"day": "tue"})


@register_input
def create_delta_table(directory):
    write_deltalake(directory, FRAME[:9].assign(day="a b"), partition_by="day")
    write_deltalake(directory, FRAME.assign(day="a b"), mode="overwrite")
    return directory


@register_input(has_names=False)
def create_spark_vectors(directory):
    cells = [
        {"type": 0, "size": 3, "indices": [0, 1, 2], "values": row}
        if i % 2
        else {"type": 1, "values": row}
        for i, row in enumerate(X.tolist())
    ]
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    vectors = pa.array(cells, pa.struct(fields | {"values": pa.list_(pa.float64())}))
    pq.write_table(pa.table({"stars": np.arange(600) % 5, "v": vectors}), directory / "x.parquet")
    return directory / "x.parquet"


@register_input(has_names=False)
def create_npy_shards(directory):
    for i, shard in enumerate(np.split(X, 12)):
        np.save(directory / f"part{i}.npy", shard)
    return directory / "*.npy"


@register_input(has_names=False)
def create_zarr_2_with_fill_value(directory):
    zarr.create_array(directory, data=FILLED, chunks=(10, 3), fill_value=FILL, zarr_format=2)
    return directory


@register_input(has_names=False)
def create_zipped_zarr(directory):
    zarr.create_array(directory / "x", data=X)
    with zipfile.ZipFile(directory / "x.zarr.zip", "w") as archive:
        for file in (directory / "x").rglob("*"):
            archive.write(file, file.relative_to(directory / "x"))
    return directory / "x.zarr.zip"


@register_input(has_names=False)
def create_zarr_with_stale_consolidated_metadata(directory):
    array = zarr.create_group(directory).create_array("X", data=X[:100])
    zarr.consolidate_metadata(directory)
    array.append(X[100:])
    return zarr.open_group(directory, use_consolidated=False)


@register_input(has_names=False)
def create_zarr_in_subgroup(directory):
    group = zarr.create_group(directory, zarr_format=2)
    group.create_array("X", data=np.ones((600, 9)))
    group.create_group("obsm").create_array("X_pca", data=X)
    return dfcm.open_data(directory, variable="obsm/X_pca")


@register_input
def create_ome_zarr_pyramid(directory):
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space"} for n in "yx")]
    image = {"axes": axes, "datasets": [{"path": "0"}, {"path": "1"}]}
    attributes = {
        "multiscales": [image],
        "omero": {"channels": [{"label": n} for n in FEATURE_NAMES]},
    }
    group = zarr.create_group(directory, zarr_format=2, attributes=attributes)
    group.create_array("0", data=make_cube())
    group.create_array("1", data=make_cube()[:, ::2, ::2])
    return directory


@register_input
def create_ome_zarr_level(directory):
    return create_ome_zarr_pyramid(directory) / "0"


@register_input(has_names=False)
def create_netcdf_with_default_fill(directory):
    return write_netcdf(directory / "x.nc", np.ma.masked_invalid(make_cube(X, "f4")), "/inner/")


@register_input(has_names=False)
def create_opened_packed_netcdf_with_valid_range(directory):
    stored = make_cube(np.nan_to_num(2 * X, nan=5000), "i2")
    path = write_netcdf(
        directory / "x.nc", stored, scale_factor=0.5, valid_range=np.int16([0, 2000])
    )
    return xr.open_dataset(path)


@register_input(has_names=False)
def create_netcdf_with_month_units(directory):
    months = xr.Variable("time", [0, 1, 2], {"units": "months since 1960-01-01"})
    make_scene().rename(band="time").assign_coords(time=months).to_netcdf(directory / "x.nc")
    return dfcm.open_data(directory / "x.nc", feature_dim="time")


@register_input
def create_geotiff_with_nodata(directory):
    with open_geotiff(directory / "x.tif", bands := make_cube(FILLED, "i2"), nodata=FILL) as file:
        file.write(bands)
    return directory / "x.tif"


@register_input
def create_geotiff_with_alpha(directory):
    bands = np.concatenate([make_cube(np.nan_to_num(X), "u2"), 255 * ~IS_MISSING[None]])
    with open_geotiff(directory / "x.tif", bands := bands.astype("u2")) as file:
        file.colorinterp = [ColorInterp.gray, *[ColorInterp.undefined] * 2, ColorInterp.alpha]
        file.write(bands)
    return directory / "x.tif"


@register_input
def create_geotiff_with_sidecar_mask(directory):
    bands = make_cube(np.nan_to_num(X), "u2")
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        open_geotiff(directory / "x.tif", bands) as file,
    ):
        file.write(bands)
        file.write_mask(~IS_MISSING)
    return directory / "x.tif"


for factory in (
    create_geotiff_with_nodata,
    create_geotiff_with_alpha,
    create_geotiff_with_sidecar_mask,
):
    name = factory.__name__.replace("create_", "opened ")
    INPUT_FACTORIES[name] = (
        lambda path, factory=factory: rioxarray.open_rasterio(factory(path)),
        True,
    )


@register_input(has_names=False)
def create_tiff_pages(directory):
    pages = [Image.fromarray(page) for page in make_cube(X, "f4")]
    pages[0].save(directory / "x.tif", save_all=True, append_images=pages[1:])
    assert dfcm.open_data(directory / "x.tif").shape == (3, 20, 30)
    return dfcm.open_data(directory / "x.tif", feature_dim="page")


def assert_matches_expected(data, has_names):
    model = fit_estimator(data)
    assert (model.n_rows_, model.n_rows_skipped_, model.n_features_in_) == (570, 30, 3)
    assert not has_names or model.feature_names_in_.tolist() == FEATURE_NAMES
    assert_allclose(model.cluster_centers_, EXPECTED.cluster_centers_, rtol=1e-5)
    assert_array_equal(np.ravel(np.asarray(model.predict(data))), EXPECTED.labels_)


@pytest.mark.parametrize("name", INPUT_FACTORIES)
def test_every_input_format_gives_the_same_model(name, tmp_path):
    factory, has_names = INPUT_FACTORIES[name]
    assert_matches_expected(factory(tmp_path), has_names)


@pytest.mark.parametrize("factory", [create_csv, create_geotiff_with_sidecar_mask])
def test_url_is_read_and_its_query_string_is_redacted(factory, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{factory(tmp_path).name}?token=private"
        assert_matches_expected(source := dfcm.open_data(url), True)
        server.shutdown()
    assert "private" not in repr([source, source.get_job_identity()])


def test_lazy_result_detects_modified_input(tmp_path):
    np.save(array := tmp_path / "x.npy", X)
    FRAME.to_parquet(table := tmp_path / "x.parquet")
    lazy = [fit_estimator(array).labels_, EXPECTED.predict(table), EXPECTED.assign(table)]
    np.save(array, X[::-1])
    FRAME[::-1].to_parquet(table, index=False)
    for result in lazy:
        with pytest.raises(dfcm.InputError, match="has changed since it was opened"):
            result.compute()


def test_delta_table_is_never_read_as_plain_files(tmp_path):
    table = create_delta_table(tmp_path / "lake" / "events")
    for path in (
        table.parent,
        table / "*" / "*.parquet",
        table.parent / "ev*",
        table / "day=a%20b",
    ):
        with pytest.raises(dfcm.InputError, match="is a Delta table"):
            dfcm.open_data(path)


@pytest.mark.parametrize(
    "data",
    [
        np.ones((40, 48, 36)),
        xr.DataArray(np.ones((4, 5, 6)), dims=("time", "y", "x")),
        xr.DataArray(np.ones((4, 6)), dims=("time", "lon")),
        xr.DataArray(np.ones((4, 6)), dims=("x", "y")),
    ],
)
def test_ambiguous_spatial_axis_requires_feature_dim(data):
    with pytest.raises(dfcm.InputError, match="feature_dim='none'"):
        dfcm.open_data(data)
    source = dfcm.open_data(data, feature_dim="none")
    assert (source.shape, source.n_features) == (data.shape, 1)


def test_volume_and_curvilinear_grid_have_one_feature():
    degrees = (("j", "i"), np.ones((5, 6)), {"units": "degrees_north"})
    for data in (
        xr.DataArray(np.ones((4, 5, 6)), dims=("z", "y", "x")),
        xr.DataArray(np.ones((5, 6)), {"nav": degrees}, ("j", "i")),
    ):
        assert dfcm.open_data(data).shape == data.shape


def test_cube_with_one_chunk_per_step_is_decoded_once(tmp_path, monkeypatch):
    steps = make_blobs(600, 40)[0]
    zarr.create_array(tmp_path, data=steps.T.reshape(40, 20, 30), chunks=(1, 20, 25))
    chunk_reads = record_calls(monkeypatch, LocalReader, "read_region")
    monkeypatch.setattr(memory, "MAX_BLOCK_BYTES", 10_000)
    model = fit_estimator(dfcm.open_data(tmp_path, feature_dim=0), solver="plain")
    assert_array_equal(model.labels_.ravel(), fit_estimator(steps, solver="plain").labels_)
    assert len(chunk_reads) == 80
