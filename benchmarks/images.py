"""`dfcm fit --combine samples` on 100 and 1,000 images, beside KMeans on their pooled pixels.

python benchmarks/images.py [COUNT ...]
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import nibabel
import numpy as np
import psutil
import rasterio
from common import make_temp_directory, measure_time, print_header, print_row
from sklearn.cluster import KMeans
from typer.testing import CliRunner

from dfcm.cli.commands import app

SHAPES = {".nii.gz": (32, 32, 28), ".png": (160, 192)}


def save_image(path, values):
    if path.suffix == ".gz":
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(path)
        return
    with rasterio.open(path, "w", "PNG", *values.shape[::-1], 1, dtype="uint8") as file:
        file.write(values, 1)


def load_image(path):
    if path.suffix == ".gz":
        return np.asarray(nibabel.load(path).dataobj)
    with rasterio.open(path) as file:
        return file.read(1)


def create_images(directory, suffix, count):
    """Three classes on a background of 0, with gains from 0.8 to 1.2 and unequal shapes."""
    rng, (length, *others) = np.random.default_rng(0), SHAPES[suffix]
    directory.mkdir()
    for index in range(count):
        classes = rng.integers(4, size=(length + index % 5, *others))
        values = (55 * classes + rng.normal(0, 6, classes.shape)) * rng.uniform(0.8, 1.2)
        save_image(directory / f"scan{index}{suffix}", (values * (classes > 0)).astype("u1"))


def run_dfcm(directory, output):
    options = ["--combine=samples", "--input-scale=median", "--na-values", "0", "-k", "3", "-o"]
    result = CliRunner().invoke(app, ["fit", str(directory), *options, str(output)])
    assert result.exit_code == 0, result.output


def run_kmeans(directory, output):
    images = {path.name: load_image(path) for path in directory.iterdir()}
    values = [image[image > 0].astype("f4") for image in images.values()]
    rows = np.concatenate([pixels / np.median(pixels) for pixels in values])[:, None]
    labels = KMeans(3, random_state=0).fit_predict(rows)
    output.mkdir()
    splits = np.split(labels, np.cumsum([len(pixels) for pixels in values])[:-1])
    for (name, image), own_labels in zip(images.items(), splits, strict=True):
        result = np.full(image.shape, 255, "u1")
        result[image > 0] = own_labels
        save_image(output / name, result)


def measure_job(run, root, name):
    """In a new process, after a warm-up: the seconds, the peak MB and the files left open."""
    run(root / "warm", root / f"warm-{name}-{run.__name__}")
    seconds = measure_time(lambda: run(root / name, root / f"out-{name}-{run.__name__}"), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return seconds, peak, len(psutil.Process().open_files())


def main(counts):
    print_header("Images", "Count", "Program", "Seconds", "ms per image", "Peak MB", "Open files")
    for suffix in SHAPES:
        with make_temp_directory() as root:
            create_images(root / "warm", suffix, 3)
            for count in counts:
                create_images(root / str(count), suffix, count)
                for name, run in (("dfcm", run_dfcm), ("KMeans", run_kmeans)):
                    with ProcessPoolExecutor(1) as pool:
                        seconds, *usage = pool.submit(measure_job, run, root, str(count)).result()
                    print_row(suffix, count, name, seconds, 1000 * seconds / count, *usage)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [100, 1000])
