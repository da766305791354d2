"""Independent images under one model: `combine="samples"` and `input_scale`."""

import glob
import json
import warnings

import dask
import nibabel
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.errors import OutputExistsError, SuspectClustersWarning
from dfcm.jobs.fitting import RunningFit
from dfcm.outputs.nifti_writer import NiftiWriter
from dfcm.sources.grid.median import compute_median
from support.helpers import fit_estimator, hash_files
from support.rasters import AFFINE, BANDS, read_bands, save_raster, save_volume

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

GAINS = (0.6, 1.0, 1.5)
NAMES = [f"sub-0{number}_anat_T1w" for number in (1, 2, 3)]
FIT = ("--combine", "samples", "--na-values", 0, "-k", 3)


def make_tissues(shape, seed=0):
    """Return classes, with −1 for the background, and their intensities, which are 0 there."""
    rng = np.random.default_rng(seed)
    classes = rng.choice([-1, 0, 1, 2], shape, p=[0.6, 0.1, 0.2, 0.1])
    return classes, np.where(classes < 0, 0, 60 * (classes + 1) + rng.normal(0, 3, shape))


def read_volume(path):
    return np.asarray(nibabel.load(path).dataobj)


def open_samples(paths, **options):
    return dfcm.open_data(paths, combine="samples", **options)


def save_picture(path, values):
    driver = "PNG" if path.suffix == ".png" else "JPEG"
    return save_raster(path, values.astype("u1"), driver=driver, crs=None, transform=None)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The scans' pattern, and each scan's classes. Their stems are equal, and their shapes not."""
    root, expected = tmp_path_factory.mktemp("cohort"), []
    for index, gain in enumerate(GAINS):
        classes, values = make_tissues((10 + index, 12, 14), index)
        (directory := root / f"sub-0{index + 1}/anat").mkdir(parents=True)
        save_volume(directory / "T1w.nii.gz", (gain * values).astype("f4"))
        save_volume(directory / "brain.nii.gz", (classes >= 0).astype("u1"))
        expected.append(classes)
    return str(root / "sub-*/anat/T1w.nii.gz"), expected


@pytest.fixture(scope="module")
def model(cohort):
    return fit_estimator(open_samples(cohort[0], na_values=0))


def assert_cohort_labels(directory, expected):
    assert sorted(path.name for path in directory.iterdir()) == [f"{n}.nii.gz" for n in NAMES]
    for name, classes in zip(NAMES, expected, strict=True):
        assert_array_equal(read_volume(directory / f"{name}.nii.gz"), classes)
        assert_allclose(nibabel.load(directory / f"{name}.nii.gz").affine, AFFINE)


def test_fit_and_predict_commands_write_a_label_file_for_each_scan(cohort, cli, tmp_path):
    (pattern, expected), out = cohort, tmp_path / "out"
    cli("fit", pattern, *FIT, "-o", out)
    assert_cohort_labels(out / "labels", expected)
    table = pd.read_csv(out / "clusters_by_input.csv")
    assert list(table) == ["input", "cluster", "rows", "millilitres"]
    rows = [[n, j, (c == j).sum()] for n, c in zip(NAMES, expected, strict=True) for j in range(3)]
    assert table.iloc[:, :3].to_numpy().tolist() == rows
    assert_allclose(table.millilitres, table.rows * 0.009)
    totals = table.groupby("cluster").millilitres.sum()
    assert_allclose(pd.read_csv(out / "clusters.csv").millilitres, totals)
    for row in pd.read_csv(out / "exemplars.csv").itertuples():
        assert expected[NAMES.index(row.input)][row.i, row.j, row.k] == row.cluster
    assert json.loads(cli("fit", pattern, *FIT, "-o", out, "--json").stdout)["already_done"]
    assert (
        "input_scale"
        in cli("fit", pattern, *FIT, "--input-scale", "none", "-o", out, code=2).output
    )

    for is_done in (False, True):  # the model supplies combine, input_scale and na_values
        summary = json.loads(cli("predict", out, pattern, "-o", tmp_path / "p", "--json").stdout)
        assert summary["already_done"] == is_done
    assert hash_files(tmp_path / "p/labels") == hash_files(out / "labels")
    scan = pattern.replace("*", "03")
    summary = json.loads(cli("predict", out, scan, "-o", tmp_path / "one.nii", "--json").stdout)
    assert_array_equal(read_volume(summary["outputs"]["labels"]), expected[2])
    cli("predict", out, scan, "-o", tmp_path / "single")
    assert_array_equal(read_volume(tmp_path / "single/labels/T1w.nii.gz"), expected[2])
    assert "holds a fit" in cli("predict", out, pattern, "-o", out, "--overwrite", code=2).output


def test_fit_equals_a_fit_of_the_pooled_scaled_voxels(cohort, model):
    volumes = [read_volume(cohort[0].replace("*", f"0{number}")) for number in (1, 2, 3)]
    rows = np.concatenate([v[v > 0] / np.median(v[v > 0]) for v in volumes])[:, None]
    assert_allclose(model.cluster_centers_, fit_estimator(rows).cluster_centers_, rtol=1e-4)
    masked = fit_estimator(open_samples(cohort[0], mask=cohort[0].replace("T1w", "brain")))
    assert_allclose(masked.cluster_centers_, model.cluster_centers_)


def test_methods_apply_the_input_scale(cohort, model, caplog):
    pattern, expected = cohort
    for name, classes in zip(NAMES, expected, strict=True):
        assert_array_equal(model.labels_[name], classes)
    assert_array_equal(model.assign(pattern)[NAMES[0]].label, expected[0])
    assert_array_equal(model.predict(nibabel.load(pattern.replace("*", "01"))), expected[0])
    assert_allclose(model.describe(pattern).millilitres, model.describe(pattern).rows * 0.009)
    assert_array_equal(model.predict(model.cluster_centers_.astype("f4")), [0, 1, 2])
    assert "must already be divided" in caplog.text
    unscaled = model.predict(dfcm.open_data(pattern.replace("*", "01"), input_scale=None))
    assert set(np.unique(np.asarray(unscaled))) == {-1, 2}


def test_model_of_one_scan_does_not_scale_a_collection(cohort):
    single = fit_estimator(dfcm.open_data(cohort[0].replace("*", "02"), na_values=0))
    assert_array_equal(single.predict(open_samples(cohort[0]))[NAMES[1]], cohort[1][1])


def test_unequal_gains_warn_only_without_input_scale(cohort):
    with pytest.warns(SuspectClustersWarning, match="separate the inputs.*input_scale"):
        fit_estimator(open_samples(cohort[0], na_values=0, input_scale=None))
    with warnings.catch_warnings(action="error", category=SuspectClustersWarning):
        fit_estimator(open_samples(cohort[0], na_values=0))


@pytest.mark.parametrize("count", [1, 2, 1001, 4000])
def test_median_is_exact_over_tiles(count, small_blocks):
    values = np.full(4000, np.nan, "f4")
    values[:count] = np.random.default_rng(count).normal(0, 1, count) + 9 / count**0.3
    source = dfcm.open_data(values.reshape(40, 100), feature_dim="none")
    assert compute_median(source) == np.nanmedian(values.astype(float))


def test_image_without_values_gets_no_labels(model, tmp_path):
    model.write(save_volume(tmp_path / "empty.nii", np.zeros((4, 5, 6), "f4")), tmp_path / "out")
    assert (read_volume(tmp_path / "out/labels/empty.nii") == -1).all()


def test_each_format_gets_labels_in_its_own_format_and_geometry(tmp_path):
    (classes, values), (stack_classes, stack) = make_tissues((9, 14)), make_tissues((3, 8, 7))
    save_picture(tmp_path / "in/a.png", values)
    save_picture(tmp_path / "in/b.jpg", np.full((8, 16), 120))
    save_raster(tmp_path / "in/c.tif", values.astype("u1")[:7])
    save_raster(tmp_path / "in/d.png", values.astype("u1")[:5], driver="PNG")
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 3}
    options = {"imagej": True, "resolution": (2, 2), "metadata": metadata}
    tifffile.imwrite(tmp_path / "in/e.tiff", stack.astype("u1"), **options)
    source, labels = open_samples(tmp_path / "in", na_values=0), tmp_path / "out/labels"
    (model := fit_estimator(source)).write(source, tmp_path / "out")
    expected = {
        "a.png": classes,
        "b.png": np.ones((8, 16)),
        "c.tif": classes[:7],
        "d.png": classes[:5],
    }
    assert {path.name for path in labels.iterdir()} == {*expected, "d.png.aux.xml", "e.tiff"}
    for name, image in expected.items():
        with rasterio.open(labels / name) as file:
            assert_array_equal(file.read(1, masked=True).astype(int).filled(-1), image)
            assert (file.crs == "EPSG:32633" and file.res == (10, 10)) == (name > "c")
    assert_array_equal(tifffile.imread(labels / "e.tiff").view("i1"), stack_classes)
    assert dfcm.open_data(labels / "e.tiff").coords.equals(source.raw_images[-1].coords)
    table = pd.read_csv(tmp_path / "out/clusters_by_input.csv").groupby("input").sum(min_count=1)
    assert_allclose(table.hectares / table.rows, [np.nan, np.nan, 0.01, 0.01, np.nan])

    model.write(source, tmp_path / "out", field="membership", overwrite=True)
    assert not labels.exists()
    memberships = tifffile.imread(tmp_path / "out/memberships/e.tiff")
    assert_allclose(np.moveaxis(memberships, 1, -1), model.predict_proba(source)["e"], atol=1e-6)


def test_names_that_differ_only_in_suffix_or_case_stay_distinct(tmp_path):
    paths = [save_picture(tmp_path / name, BANDS[0]) for name in ("a.png", "a.jpg", "b/A.png")]
    assert open_samples(paths).input_names == ["a_png", "a_jpg", "b_A_png"]


def test_large_images_are_tiled_and_give_the_same_labels(cohort, model, tmp_path):
    source = open_samples(cohort[0], na_values=0)
    with dask.config.set({"dfcm.block-size": "1800B"}):
        assert [image.is_loadable for image in source.images] == [True, False, False]
        assert_allclose(fit_estimator(source).cluster_centers_, model.cluster_centers_, rtol=1e-4)
        model.write(source, tmp_path)
    assert_cohort_labels(tmp_path / "labels", cohort[1])


def test_interrupted_fit_resumes_at_the_unfinished_image(cohort, cli, tmp_path, monkeypatch):
    assemble_output, written = NiftiWriter.assemble_output, []

    def fail_once(self, source, files, name, *arguments):
        written.append(name)
        if len(written) == 3:
            raise OSError("The disk is full")
        assemble_output(self, source, files, name, *arguments)

    monkeypatch.setattr(NiftiWriter, "assemble_output", fail_once)
    command = ("fit", cohort[0], *FIT, "--threads", 1, "-o", tmp_path)
    cli(*command, code=5)
    assert [path.name for path in tmp_path.iterdir()] == [".dfcm"]
    cli(*command)
    assert written[3:] == [f"{NAMES[2]}.nii.gz"]
    (tmp_path / f"labels/{NAMES[0]}.nii.gz").unlink()
    cli(*command)
    assert_cohort_labels(tmp_path / "labels", cohort[1])


def test_rewrite_keeps_a_users_file_and_removes_obsolete_labels(cohort, model, tmp_path):
    model.write(cohort[0], tmp_path)
    (tmp_path / "labels/notes.txt").write_text("checked")
    with pytest.raises(OutputExistsError, match="another job"):
        model.write(subset := cohort[0].replace("*", "0[12]"), tmp_path)
    model.write(subset, tmp_path, overwrite=True)
    assert len(list(tmp_path.glob("labels/*.gz"))) == 2
    assert (tmp_path / "labels/notes.txt").read_text() == "checked"


def test_cluster_gives_the_same_centers_and_writes_to_s3(cohort, model, cluster, s3, tmp_path):
    fitted = fit_estimator(open_samples(cohort[0], na_values=0))
    assert_array_equal(fitted.cluster_centers_, model.cluster_centers_)
    fitted.write(cohort[0], f"{s3.url}/out", storage_options=s3.options)
    s3.fs.get(f"{s3.url}/out", str(tmp_path / "out"), recursive=True)
    assert_cohort_labels(tmp_path / "out/labels", cohort[1])
    grouped = dfcm.GroupedFuzzyCMeans(3, group_by="input").fit(open_samples(cohort[0], na_values=0))
    grouped.write(cohort[0], tmp_path / "each")
    assert_cohort_labels(tmp_path / "each/labels", cohort[1])


def test_images_are_read_from_s3(cohort, model, s3):
    for name, path in zip(NAMES, sorted(glob.glob(cohort[0])), strict=True):
        s3.fs.put(path, f"{s3.url}/{name}.nii.gz")
    labels = model.predict(open_samples(f"{s3.url}/*.nii.gz", storage_options=s3.options))
    assert_array_equal(labels[NAMES[1]], cohort[1][1])


def test_opens_are_proportional_to_the_image_count(tmp_path, monkeypatch, uncached):
    paths = [save_picture(tmp_path / f"{i}.png", make_tissues((8, 9), i)[1]) for i in range(12)]
    open_raster, opened, counts = rasterio.open, [], []
    monkeypatch.setattr(rasterio, "open", lambda *a, **k: opened.append(a) or open_raster(*a, **k))
    for count in (3, 12):
        source = open_samples(paths[:count], na_values=0, input_scale="median")
        fit_estimator(source).write(source, tmp_path / f"out{count}")
        counts.append(len(opened) / count)
        opened.clear()
    assert counts[0] == counts[1] <= 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "sub-01.*half or more of its values are 0 or negative.*--na-values 0"),
        ({"mask": "sub-0[12]/anat/brain*"}, "2 masks for 3 images"),
        ({"mask": [f"sub-0{n}/anat/brain.nii.gz" for n in (1, 3, 2)]}, "another subject"),
        ({"mask": "sub-01/anat/brain.nii.gz"}, "sub-02/anat/T1w.nii.gz: The mask has shape"),
        ({"input_scale": "mean"}, "input_scale"),
        ({"input_scale": "median", "combine": "auto"}, 'needs combine="samples"'),
        ({"combine": "auto"}, 'combine="samples"'),
    ],
)
def test_invalid_reading_option_raises_input_error(cohort, monkeypatch, options, message):
    monkeypatch.chdir(cohort[0].partition("sub-")[0])
    with pytest.raises(dfcm.InputError, match=message):
        fit_estimator(dfcm.open_data(cohort[0], **{"combine": "samples"} | options))


def test_unsupported_combinations_raise_input_error(cohort, model, tmp_path):
    source = open_samples(cohort[0], na_values=0)
    pictures = [save_picture(tmp_path / "a.png", BANDS), save_picture(tmp_path / "b.png", BANDS[0])]
    for message, call in {
        "has 3 bands, but .*b.png has 1": lambda: open_samples(pictures),
        "this input has none": lambda: open_samples(np.ones((4, 2))),
        "sample_weight": lambda: fit_estimator(source, sample_weight=np.ones(source.shape)),
        "known_labels": lambda: dfcm.FuzzyCMeans(3).fit(source, known_labels=[0, 1, 2]),
        "is a directory": lambda: model.write(source, tmp_path / "out.zarr"),
        "Leave out top=": lambda: model.write(source, tmp_path / "out", top=1),
        "Leave out include=": lambda: model.write(source, tmp_path / "out", include="distance"),
        "Leave out partition_by=": lambda: model.write(source, tmp_path, partition_by="label"),
        "Give the output a suffix": lambda: model.write(np.ones((4, 1)), tmp_path / "labels"),
    }.items():
        with pytest.raises(dfcm.InputError, match=message):
            call()


def test_gray_photographs_are_not_stacked_by_default(tmp_path):
    paths = [save_picture(tmp_path / name, BANDS[0]) for name in ("camera.png", "moon.png")]
    with pytest.raises(dfcm.InputError, match=r'combine="samples".*combine="features"'):
        dfcm.open_data(paths)
    assert dfcm.open_data(paths, combine="features").features == ["camera", "moon"]


@pytest.mark.parametrize("chunks", [None, 16])
@pytest.mark.parametrize("is_squeezed", [False, True])
def test_paletted_rioxarray_object_gives_the_colors_of_its_path(tmp_path, chunks, is_squeezed):
    path = save_raster(tmp_path / "x.tif", (BANDS[0] % 3).astype("u1"), nodata=2)
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {0: (250, 9, 9), 1: (0, 70, 0), 2: (9, 9, 250)})
    with rioxarray.open_rasterio(path, chunks=chunks) as array:
        array = array.squeeze() if is_squeezed else array
        assert_array_equal(read_bands(array)[0], read_bands(path)[0])
        data = save_raster(tmp_path / "data.tif", BANDS)
        assert_array_equal(read_bands(data, mask=array)[0], read_bands(data, mask=path)[0])


def test_group_by_input_fits_each_image_alone(cohort, cli, tmp_path):
    (pattern, expected), out = cohort, tmp_path / "out"
    result = cli("fit", pattern, "--group-by", "input", *FIT[2:], "-o", out)
    assert result.output.count("Reading") == 1
    assert_cohort_labels(out / "labels", expected)
    grouped, table = dfcm.load(out), pd.read_csv(out / "clusters.csv")
    alone = fit_estimator(dfcm.open_data(pattern.replace("*", "03"), na_values=0))
    assert_array_equal(grouped.models_[NAMES[2]].cluster_centers_, alone.cluster_centers_)
    by_input = pd.read_csv(out / "clusters_by_input.csv")
    pd.testing.assert_frame_equal(table[list(by_input)], by_input)
    for row in pd.read_csv(out / "exemplars.csv").itertuples():
        assert expected[NAMES.index(row.input)][row.i, row.j, row.k] == row.cluster
    cli("predict", out, pattern, "-o", tmp_path / "scored")
    assert_cohort_labels(tmp_path / "scored/labels", expected)
    refitted = dfcm.GroupedFuzzyCMeans(group_by="input", init=grouped).fit(pattern)
    assert_array_equal(refitted.labels_[NAMES[0]], expected[0])
    with pytest.raises(dfcm.InputError, match="drift cannot"):
        grouped.drift(pattern)


def test_unfitted_and_unseen_images_get_no_labels(tmp_path, caplog, monkeypatch):
    classes, values = make_tissues((6, 7, 8))
    volumes = {"a": np.full_like(values, 5), "b": values, "c": 0 * values, "new": values}
    *paths, new = (save_volume(tmp_path / f"{n}.nii", v.astype("f4")) for n, v in volumes.items())
    model = dfcm.GroupedFuzzyCMeans(3, group_by="input", checkpoint=tmp_path / "checkpoint")
    centers = model.fit(source := open_samples(paths, na_values=0)).models_["b"].cluster_centers_
    assert (list(model.models_), list(model.unfitted_)) == (["b"], ["a", "c"])
    labels = model.predict([*paths, new])
    assert "for the images 'new'" in caplog.text
    for name in volumes:
        assert_array_equal(labels[name], classes if name == "b" else -1)
    monkeypatch.delattr(RunningFit, "build_result")  # the checkpoint holds the model
    assert_array_equal(model.fit(source).models_["b"].cluster_centers_, centers)


def test_paletted_known_labels_give_their_codes(tmp_path):
    classes, values = make_tissues((20, 30))
    path = save_raster(tmp_path / "classes.tif", (2 - classes).astype("u1"), nodata=3)
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {0: (250, 9, 9), 1: (0, 70, 0), 2: (9, 9, 250)})
    data = save_raster(tmp_path / "data.tif", values.astype("f4"), nodata=0)
    model = dfcm.FuzzyCMeans(3, random_state=0).fit(data, known_labels=path)
    assert_allclose(model.cluster_centers_.ravel(), [180, 120, 60], atol=3)
