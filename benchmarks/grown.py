"""Large inputs resampled from scikit-learn's bundled data sets, and synthetic inputs."""

import numpy as np
from common import make_blobs
from sklearn import datasets


def resample_rows(rows, n):
    """Draw `n` of `rows` with replacement, and add noise of 3% of each standard deviation."""
    rows, rng = np.asarray(rows, np.float32), np.random.default_rng(0)
    result = rng.standard_normal((n, rows.shape[1]), np.float32)
    result *= 0.03 * rows.std(axis=0)
    for batch in np.array_split(result, n // 1_000_000 + 1):
        batch += rows[rng.integers(len(rows), size=len(batch))]
    return result


def _load_photo(name):
    return datasets.load_sample_image(f"{name}.jpg")


def _extract_patches(name):
    """Return each 2 × 2 patch of pixels as a row of 12 features."""
    patches = np.lib.stride_tricks.sliding_window_view(_load_photo(name), (2, 2), axis=(0, 1))
    return patches.reshape(-1, 12)


def _load_pixels_with_coordinates(name):
    """Return each pixel's color and coordinates."""
    photo = _load_photo(name)
    return np.column_stack([photo.reshape(-1, 3), np.indices(photo.shape[:2]).reshape(2, -1).T / 3])


def _load_standardized_table(name, d):
    table = getattr(datasets, f"load_{name}")().data[:, :d]
    return (table - table.mean(axis=0)) / table.std(axis=0)


REAL = {
    "china": lambda n: resample_rows(_load_photo("china").reshape(-1, 3), n),
    "flower": lambda n: resample_rows(_load_photo("flower").reshape(-1, 3), n),
    "china-patches": lambda n: resample_rows(_extract_patches("china"), n),
    "flower-places": lambda n: resample_rows(_load_pixels_with_coordinates("flower"), n),
    "cancer": lambda n: resample_rows(_load_standardized_table("breast_cancer", 8), n),
    "diabetes": lambda n: resample_rows(_load_standardized_table("diabetes", 10), n),
}
FLAT = {
    "six-blobs": lambda n: make_blobs(n, 4, 6, spread=1),
    "cube": lambda n: np.random.default_rng(0).random((n, 3), np.float32),
}


def make_embeddings(n, d, k, out=None, overlaps=False):
    """Return unit vectors around `k` correlated topics of unequal size, and their labels."""
    rng = np.random.default_rng(0)
    groups = rng.standard_normal((k // 8 + 1, d), np.float32)
    shared, own, noise = (0.8, 0.6, 2.5) if overlaps else (0.6, 0.8, 1)
    topics = shared * groups[rng.integers(len(groups), size=k)]
    topics += own * rng.standard_normal((k, d), np.float32)
    labels = rng.choice(k, n, p=rng.dirichlet([4] * k))
    rows = np.empty((n, d), np.float32) if out is None else out
    for start in range(0, n, 50_000):
        batch = topics[labels[start : start + 50_000]]
        batch += noise * rng.standard_normal(batch.shape, np.float32)
        rows[start : start + 50_000] = batch / np.linalg.norm(batch, axis=1, keepdims=True)
    return rows, labels
