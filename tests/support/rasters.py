"""Small test rasters and volumes, and functions that write and read them."""

import nibabel
import numpy as np
import rasterio

import dfcm
from dfcm.sources.regions import iter_regions
from support.helpers import make_blobs

BANDS = (make_blobs(40 * 60, 3)[0] * 50 + 1000).astype("u2").reshape(40, 60, 3).transpose(2, 0, 1)
GEOREFERENCE = rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)
VOXELS = BANDS[0].reshape(10, 12, 20).astype("i2")
AFFINE = np.array([[0, -2, 0, 30], [1.5, 0, 0, -9], [0, 0, 3, 4], [0, 0, 0, 1]])


def save_raster(path, bands, top=0, left=0, step=1, georeference=GEOREFERENCE, **options):
    bands = bands.reshape(-1, *bands.shape[-2:])
    georeference = georeference @ rasterio.Affine(step, 0, left, 0, step, top)
    size = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    options = {"driver": "GTiff", "crs": "EPSG:32633", "transform": georeference} | options
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", dtype=bands.dtype, **size, **options) as file:
        file.write(bands)
    return path


def save_volume(path, voxels=VOXELS, affine=AFFINE):
    image = nibabel.Nifti1Image(voxels, affine)
    image.header.set_xyzt_units("mm")
    image.to_filename(path)
    return path


def read_bands(data, **options):
    """Read `data` tile by tile. Return the values, of shape (feature, ...), and the source."""
    source = dfcm.open_data(data, **options)
    values = np.empty((*source.shape, source.n_features), source.dtype)
    for region in iter_regions(source.plan_layout().chunks):
        values[region] = source.stack.read(region)
    return np.moveaxis(values, -1, 0), source
