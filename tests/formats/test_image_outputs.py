"""GeoTIFF, NetCDF and NIfTI outputs, read back with rasterio, xarray and nibabel."""

import json
import resource

import dask
import nibabel
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.jobs import batch_fit
from dfcm.outputs import image_tiles
from dfcm.report.charts import get_label_color
from dfcm.scoring.scorer import RowScorer
from support.helpers import fit_estimator
from support.rasters import AFFINE, BANDS, GEOREFERENCE, VOXELS, save_raster, save_volume

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
]

SCENE = BANDS * (np.arange(60) > 4).astype("u2")  # columns 0 to 4 are nodata
PIXELS = np.moveaxis(np.where(SCENE, SCENE, np.nan).astype("f4"), 0, -1)
MODEL = fit_estimator(PIXELS)
LABELS, MEMBERSHIPS = MODEL.labels_, MODEL.predict_proba(PIXELS)


@pytest.fixture
def scene(tmp_path):
    return save_raster(
        tmp_path / "x.tif", SCENE, nodata=0, tiled=True, blockxsize=16, blockysize=16
    )


def read_labels(file):
    return file.read(1, masked=True).astype(int).filled(-1)


@pytest.mark.parametrize(
    "georeference", [GEOREFERENCE, GEOREFERENCE @ rasterio.Affine.rotation(20)]
)
def test_each_field_is_written_as_geotiff(tmp_path, georeference):
    data = save_raster(tmp_path / "x.tif", SCENE, georeference=georeference, nodata=0)
    memberships = np.moveaxis(MEMBERSHIPS, -1, 0)
    fields = {"membership": memberships, "confidence": [MEMBERSHIPS.max(-1)], None: None}
    for field, expected in fields.items():
        MODEL.write(data, output := tmp_path / f"{field}.tif", field=field)
        with rasterio.open(output) as file:
            assert (file.crs.to_epsg(), file.transform) == (32633, georeference)
            assert (file.profile["tiled"], file.profile["compress"]) == (True, "deflate")
            assert file.overviews(1) == [2]
            if field:
                assert_allclose(file.read(), expected, atol=1e-6)
                assert np.isnan(file.nodata)
            else:
                assert_array_equal(read_labels(file), LABELS)
                colors = ["#" + bytes(file.colormap(1)[i][:3]).hex() for i in range(3)]
                assert colors == [get_label_color(i) for i in range(3)]


def test_image_is_assembled_from_multiple_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(image_tiles, "_WINDOW_BYTES", 50_000)
    image, labels = np.tile(PIXELS, (7, 9, 1)), np.tile(LABELS, (7, 9))
    coords = {"lon": np.arange(280) / 10, "lat": 50 - np.arange(540, dtype="f4") / 10}
    data = xr.DataArray(image, coords, ("lon", "lat", "band")).chunk(lon=100, lat=200)
    with dask.config.set({"dfcm.block-size": "400KiB"}):
        MODEL.write(data.expand_dims("time"), tmp_path / "a.tiff")
        MODEL.write(data, tmp_path / "a.nii", field="membership")
    with rasterio.open(tmp_path / "a.tiff") as file:
        assert_array_equal(read_labels(file), labels.T)
        assert (file.crs.to_epsg(), file.overviews(1)) == (4326, [2, 4])
        assert_allclose(file.xy(539, 279), (27.9, -3.9), atol=1e-4)
    written = nibabel.load(tmp_path / "a.nii").get_fdata()
    assert_allclose(written[:, :, 0], np.tile(MEMBERSHIPS, (7, 9, 1)), atol=1e-6)


def test_label_255_is_not_nodata(tmp_path):
    values, path = np.arange(256.0).reshape(16, 16, 1), tmp_path / "a.tif"
    fit_estimator(values, 256, init=values.reshape(-1, 1), m=1).write(values, path)
    with pytest.warns(UserWarning, match="no geotransform"), rasterio.open(path) as file:
        assert_array_equal(read_labels(file), values[..., 0])


def test_netcdf_has_coordinates_and_a_grid_mapping(scene, tmp_path):
    MODEL.write(scene, tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc") as written:
        assert_array_equal(written["label"], LABELS, strict=True)
        assert_allclose(written["membership"], MEMBERSHIPS, atol=1e-6)
        assert written["x"].attrs["standard_name"] == "projection_x_coordinate"
    with rasterio.open(f"netcdf:{tmp_path}/a.nc:label") as file:
        assert (file.crs.to_epsg(), file.transform) == (32633, GEOREFERENCE)


@pytest.mark.parametrize("suffix", [".tif", ".nii.gz", ".nc"])
def test_dask_cluster_writes_images_to_s3(scene, tmp_path, cluster, s3, suffix):
    with dask.config.set({"dfcm.block-size": "16KiB"}):
        MODEL.write(scene, f"{s3.url}/a{suffix}", storage_options=s3.options)
    s3.fs.get_file(f"{s3.url}/a{suffix}", local_path := str(tmp_path / f"a{suffix}"))
    if suffix == ".tif":  # open_data would expand the palette to RGB
        with rasterio.open(local_path) as file:
            assert_array_equal(read_labels(file), LABELS)
        return
    written = dfcm.open_data(local_path, variable="label" if suffix == ".nc" else None)
    labels = written.stack.read((slice(0, 40), slice(0, 60)))[..., 0]
    assert_array_equal(np.nan_to_num(labels, nan=-1), LABELS)


@pytest.mark.parametrize("suffix", [".tif", ".nc"])
def test_write_failure_leaves_no_output(scene, tmp_path, suffix):
    options = {"field": "membership"} if suffix == ".tif" else {}
    MODEL.write(scene, complete := tmp_path / f"whole{suffix}", **options)
    limits, output = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / f"a{suffix}"
    for missing_bytes in range(10, 14_000, 3000):
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (complete.stat().st_size - missing_bytes, limits[1])
        )
        try:
            with pytest.raises(OSError, match="could not be written"):
                MODEL.write(scene, output, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not output.exists()


def test_cli_writes_geotiffs_for_band_files(cli, tmp_path, monkeypatch, report_stub):
    layout = {"nodata": 0, "tiled": True, "blockxsize": 16, "blockysize": 16}
    files = [save_raster(tmp_path / f"B{i}.tif", band, **layout) for i, band in enumerate(SCENE)]
    row_counts, score = [], RowScorer.__call__
    monkeypatch.setattr(RowScorer, "__call__", lambda *a: row_counts.append(len(a[1])) or score(*a))
    command = ["fit", *files, "-k", 3, "--smooth", 3, "-o", output := tmp_path / "out", "--json"]
    outputs = json.loads(cli(*command, "--format", "tif").stdout)["outputs"]
    assert sum(row_counts) == 40 * 60
    with (
        rasterio.open(outputs["labels"]) as labels,
        rasterio.open(outputs["memberships"]) as memberships,
    ):
        assert_array_equal(read_labels(labels)[:, 5:], memberships.read().argmax(0)[:, 5:])
        expected = dfcm.load(output).assign(PIXELS, smooth=3)["membership"]
        assert_allclose(memberships.read(), np.moveaxis(expected, -1, 0), atol=1e-6)
        counts = np.bincount(read_labels(labels)[:, 5:].ravel())
    assert_allclose(pd.read_csv(output / "clusters.csv")["hectares"], counts / 100)
    predicted_path = tmp_path / "again.tif"
    cli("predict", output, *files, "--smooth", 3, "--field", "confidence", "-o", predicted_path)
    assert predicted_path.read_bytes() == (output / "confidence.tif").read_bytes()
    assert "format was 'tif'" in cli(*command, code=2).output
    cli(*command, "--overwrite")
    names = {file.name for file in output.glob("[lm]*s.*")}
    assert names == {"labels.tif", "memberships.zarr"}
    assert not (output / "confidence.tif").exists()


def test_cli_writes_nifti_and_netcdf_for_a_volume(cli, tmp_path, report_stub):
    data = save_volume(tmp_path / "t1.nii.gz")
    mask = save_volume(tmp_path / "brain.nii.gz", included := (VOXELS % 3 > 0).astype("u1"))
    cli("fit", data, "--mask", mask, "-k", 3, "--format", "nii", "-o", output := tmp_path / "out")
    expected = dfcm.load(output).assign(np.where(included, VOXELS, np.nan))
    for field, stem in (("label", "labels"), ("membership", "memberships")):
        image = nibabel.load(output / f"{stem}.nii.gz")
        assert_allclose(image.get_fdata(), expected[field], atol=1e-5)
        assert_array_equal(image.affine, AFFINE)
        assert image.header.get_xyzt_units()[0] == "mm"
        assert image.header.get_zooms()[:3] == (1.5, 2, 3)
    volumes = pd.read_csv(output / "clusters.csv")["millilitres"]
    assert volumes.sum() == pytest.approx(included.sum() * 0.009)
    cli("fit", data, "-k", 3, "--format", "nc", "-o", tmp_path / "nc")
    with xr.open_dataset(tmp_path / "nc/memberships.nc") as written:
        assert_array_equal(nibabel.load(tmp_path / "nc/labels.nii.gz").dataobj, written["label"])


def test_incompatible_format_is_rejected_before_the_fit(cli, scene, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_fit, "fit_model", None)
    pd.DataFrame(MEMBERSHIPS[0, 5:], columns=list("abc")).to_csv(
        table := tmp_path / "t.csv", index=False
    )
    uneven = xr.DataArray(BANDS[0], {"y": np.arange(40) ** 2, "x": range(60)}, name="a")
    uneven.to_netcdf(tmp_path / "uneven.nc")
    for data, options, message in (
        (table, ["tif"], "holds a map"),
        (table, ["nii"], "holds an image or a volume"),
        (table, ["nc", "--keep", "a"], "cannot hold keep="),
        (scene, ["csv"], "are maps"),
        (scene, ["png"], "format must be"),
        (scene, ["tif", "--top", 2], "Leave out top="),
        (tmp_path / "uneven.nc", ["tif"], "even steps"),
        (save_volume(tmp_path / "x.nii"), ["tif"], "holds a map"),
    ):
        result = cli("fit", data, "-k", 2, "-o", tmp_path / "out", "--format", *options, code=2)
        assert message in " ".join(result.output.split())
    assert not (tmp_path / "out").exists()
    with pytest.raises(dfcm.InputError, match="holds every field"):
        MODEL.write(scene, tmp_path / "a.zarr", field="label")
