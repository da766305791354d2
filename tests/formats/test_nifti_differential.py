"""Seeded NIfTI files: values, missing voxels and geometry match nibabel."""

import gzip

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import dfcm
from dfcm.diagnostics.raster_summaries import measure_cells

MILLILITERS_BY_UNIT = {"unknown": 1e-3, "mm": 1e-3, "micron": 1e-12, "meter": 1e6}


def generate_affine(rng, shear):
    affine = np.eye(4)
    zooms = np.diag(rng.uniform(0.5, 3, 3) * [rng.choice([-1, 1]), 1, 1])
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() @ zooms
    affine[:3, 2] += shear * affine[:3, 1]
    affine[:3, 3] = rng.uniform(-90, 90, 3)
    return affine


def write_nifti(path, header, voxel_bytes):
    """Write `header` unchanged: nibabel.save would choose its own slope and intercept."""
    header.set_data_offset(header.single_vox_offset)
    content = header.binaryblock + bytes(4) + voxel_bytes
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_random_nifti(directory, rng):
    header_class = rng.choice([nibabel.Nifti1Header, nibabel.Nifti2Header])
    header = header_class(endianness=str(rng.choice(["<", ">"])))
    header.set_data_dtype(str(rng.choice(["u1", "i2", "u2", "i4", "f4", "f8"])))
    shape = (5, 4, rng.choice([1, 3]), *[(), (1,), (2,), (1, 3)][rng.integers(4)])
    header.set_data_shape(shape)
    header.set_slope_inter(*[(None, None), (1, 0), (0.37, 0), (-2.5, 1000.1)][rng.integers(4)])
    header.set_qform(generate_affine(rng, shear=0), int(rng.integers(3)))
    header.set_sform(generate_affine(rng, shear=0.4), int(rng.choice([0, 2, 4])))
    header.set_xyzt_units(str(rng.choice(list(MILLILITERS_BY_UNIT))), "sec")
    stored = rng.uniform(0, 250, shape).astype(header.get_data_dtype())
    if stored.dtype.kind == "f":
        stored[0, 0] = np.nan
    path = directory / rng.choice(["scan.nii", "scan.nii.gz"])
    return write_nifti(path, header, stored.tobytes("F"))


@pytest.mark.parametrize("seed", range(30))
def test_file_matches_nibabel(tmp_path, seed):
    path = write_random_nifti(tmp_path, np.random.default_rng(seed))
    image = nibabel.load(path)
    expected = image.get_fdata(caching="unchanged").reshape(*image.shape[:3], -1)
    in_memory = type(image)(expected, image.affine, image.header)
    volume = (
        abs(np.linalg.det(image.affine)) * MILLILITERS_BY_UNIT[image.header.get_xyzt_units()[0]]
    )
    for data in (path, image, in_memory):
        source = dfcm.open_data(data)
        values = source.stack.read(tuple(slice(0, size) for size in source.shape))
        assert_allclose(values, expected, rtol=1e-6)
        assert_allclose(source.coords["voxel_space"].attrs["affine"], image.affine.ravel())
        extents = measure_cells(source.coords, source.dims, source.shape)
        assert extents.unit == "millilitres"
        assert_allclose(np.prod(extents.widths), volume)


@pytest.mark.parametrize("seed", range(5))
def test_labels_have_the_affine_of_the_input(tmp_path, seed):
    path = write_random_nifti(tmp_path, np.random.default_rng(seed))
    model = dfcm.FuzzyCMeans(2, random_state=0).fit(path)
    model.write(path, tmp_path / "labels.nii")
    labels, image = nibabel.load(tmp_path / "labels.nii"), nibabel.load(path)
    assert_allclose(labels.affine, image.affine, atol=1e-4)
    assert_allclose(labels.get_fdata(), model.predict(path))


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
@pytest.mark.parametrize("shape", [(2_000_000_000, 4, 4), (30_000, 30_000, 30_000)])
def test_declared_shape_above_file_size_raises_input_error(tmp_path, name, shape):
    header = nibabel.Nifti2Header()
    header.set_data_shape(shape)
    with pytest.raises(dfcm.InputError, match="cannot hold the declared shape"):
        dfcm.open_data(write_nifti(tmp_path / name, header, b""))


def test_axis_above_the_length_limit_raises_input_error():
    voxels = np.broadcast_to(np.uint8(0), (2**24 + 1, 1, 1))
    with pytest.raises(dfcm.InputError, match="at most 16,777,216 voxels"):
        dfcm.open_data(nibabel.Nifti2Image(voxels, np.eye(4)))
