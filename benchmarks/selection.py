"""`select`: how often it finds k without a range, and its time.

    python benchmarks/selection.py [accuracy] [time]

The choice of k was tuned on the generated sets with even seeds. Odd seeds are reported here.
"""

import sys
from functools import partial

import numpy as np
from common import make_blobs, measure_time, print_header, print_row
from sklearn import datasets

import dfcm

CLUSTER_COUNTS = 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100


def make_convex_set(seed):
    """Gaussian clusters of unequal size, width and elongation, in 2 to 64 dimensions, and k."""
    rng = np.random.default_rng(seed)
    k, d = CLUSTER_COUNTS[seed // 2 % len(CLUSTER_COUNTS)], rng.choice([2, 2, 3, 4, 8, 16, 32, 64])
    widths = rng.choice([1, 1.5, 2.5]) ** rng.random(k)
    sizes = rng.choice([1, 3, 8]) ** rng.random(k)
    # No two centers are closer than `separation` times the sum of their widths.
    separation, centers, side = rng.uniform(2, 4) * max(d / 8, 1) ** 0.25, np.empty((0, d)), 1.0
    while (count := len(centers)) < k:
        center = rng.uniform(-side, side, d)
        distances = np.linalg.norm(centers - center, axis=1)
        if (distances >= separation * (widths[:count] + widths[count])).all():
            centers = np.vstack([centers, center])
        else:
            side *= 1 + 0.02 / max(count, 4) ** 0.5
    labels = rng.choice(k, max(rng.choice([600, 3000]), 100 * k), p=sizes / sizes.sum())
    scales = widths[:, None] * rng.choice([1, 1, 0.5]) ** rng.random((k, d))
    return centers[labels] + scales[labels] * rng.standard_normal((len(labels), d)), k


def make_scattered_set(seed):
    """scikit-learn's blobs, whose random centers may overlap, and k."""
    k, d = CLUSTER_COUNTS[seed // 2 % len(CLUSTER_COUNTS)], (4, 6, 10, 24, 3)[seed % 5]
    return datasets.make_blobs(max(2000, 100 * k), d, centers=k, random_state=seed)[0], k


def make_unclustered_set(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([300, 3000]), rng.choice([1, 2, 2, 3, 6, 20])
    draw = rng.uniform, rng.normal, rng.exponential, partial(rng.standard_t, 5)
    return draw[seed // 2 % 4](size=shape) * rng.choice([1, 3]) ** rng.random(shape[1]), 1


def list_real_sets():
    for load in (
        datasets.load_iris,
        datasets.load_wine,
        datasets.load_breast_cancer,
        datasets.load_digits,
    ):
        X, labels = load(return_X_y=True)
        is_scaled = load in (datasets.load_wine, datasets.load_breast_cancer)
        yield X / X.std(axis=0) if is_scaled else X, len(set(labels))


def benchmark_accuracy():
    print_header(
        "Sets",
        "Count",
        "True k",
        "Of those, stand out",
        "Misses (true→chosen)",
        "Misses that stand out",
    )
    for name, sets in {
        "Convex": map(make_convex_set, range(1, 96, 2)),
        "Scattered": map(make_scattered_set, range(1, 48, 2)),
        "Real": list_real_sets(),
        "No clusters": map(make_unclustered_set, range(1, 48, 2)),
    }.items():
        hits, misses = [], []
        for X, k in sets:
            selection = dfcm.select(X, random_state=0)
            chosen = selection.best.n_clusters
            (hits if chosen == k else misses).append((selection.stands_out, f"{k}→{chosen}"))
        hit_count, miss_count = (sum(flag for flag, _ in results) for results in (hits, misses))
        details = " ".join(text for _, text in misses) if hits else ""
        print_row(name, len(hits + misses), len(hits), hit_count, details, miss_count)


def benchmark_time():
    dfcm.select(X := make_blobs(50_000, 6, 8, 1.5, np.float64), [2, 3])  # loads the kernels
    print_header("`select` on 50,000 × 6", "Seconds")
    for last in (12, 60):
        print_row(
            f"2:{last}",
            measure_time(partial(dfcm.select, X, range(2, last + 1), random_state=0), 2),
        )
    print_header("Rows", "k", "Chosen", "`select`, seconds", "One fit", "Ratio (target 10)")
    for n, d, k in [(3000, 4, 3), (50_000, 6, 8), (20_000, 32, 20), (50_000, 8, 100)]:
        X = make_blobs(n, d, k, 1, np.float64)
        select_k = partial(dfcm.select, X, random_state=0)
        chosen = select_k().best.n_clusters
        times = (
            measure_time(select_k),
            measure_time(partial(dfcm.FuzzyCMeans(k, random_state=0).fit, X)),
        )
        print_row(f"{n:,} × {d}", k, chosen, *times, times[0] / times[1])


if __name__ == "__main__":
    for name in sys.argv[1:] or ["time", "accuracy"]:
        {"accuracy": benchmark_accuracy, "time": benchmark_time}[name]()
