"""The multi-center variant and known labels: accuracy, time, reads and memory.

python benchmarks/shapes.py [accuracy] [time] [store] [--rows 20000] [--store-rows 20000000]
python benchmarks/shapes.py picture     redraws docs/pictures/shapes.png

The variant's constants were tuned on the even seeds of `make_shapes`. These tables use odd ones.
"""

import argparse
import itertools
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import zarr
from common import disable_cache, make_temp_directory, measure_time, print_header, print_row
from shape_data import FAMILIES, draw_known_labels, make_shapes
from sklearn.cluster import SpectralClustering
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier

from dfcm import FuzzyCMeans


def fit_labels(X, k, variant="multi-center", known_labels=None):
    return FuzzyCMeans(k, variant=variant, random_state=0).fit_predict(X, known_labels=known_labels)


def score_methods(X, classes):
    k, known = classes.max() + 1, draw_known_labels(classes, 3, seed=1)
    results = (
        fit_labels(X, k, "fcm"),
        fit_labels(X, k),
        KNeighborsClassifier(1).fit(X[known >= 0], known[known >= 0]).predict(X),
        fit_labels(X, k, "fcm", known),
        fit_labels(X, k, known_labels=known),
    )
    return [adjusted_rand_score(classes, labels) for labels in results]


def report_accuracy():
    with_labels = (f"3 labels a class: {name}" for name in ("nearest", "FCM", "multi-center"))
    print_header("mean adjusted Rand index", "sets", "FCM", "multi-center", *with_labels)
    cases = list(itertools.product((2, 3, 8, 16, 32, 64), ((1, 500), (3, 2000), (5, 8000))))
    scores = {
        family: np.array(
            [score_methods(*make_shapes(family, n, d, seed)) for d, (seed, n) in cases]
        )
        for family in FAMILIES
    }
    scores["not convex"] = np.vstack([scores[family] for family in FAMILIES[:3]])
    scores["all"] = everything = np.vstack([scores["not convex"], scores["blobs"]])
    for name, values in scores.items():
        print_row(name, len(values), *(f"{mean:.2f}" for mean in values.mean(axis=0)))
    loss_count = np.count_nonzero(everything[:, 1] < everything[:, 0] - 0.1)
    print(f"\nMulti-center is more than 0.1 below FCM on {loss_count} of {len(everything)} sets.")


def measure_fit(fit, classes, repeats):
    results = []
    seconds = measure_time(lambda: results.append(fit()), repeats)
    return adjusted_rand_score(classes, results[0]), seconds


def report_time(n):
    """The peer uses its sparse affinity: the default one is a dense (n, n) matrix, and slower."""
    names = itertools.product(("dfcm", "SpectralClustering"), ("index", "seconds"))
    print_header(f"{n:,} rows", "d", *map(" ".join, names), "time ratio")
    rows = []
    for family, d in itertools.product(FAMILIES, (2, 8, 64)):
        X, classes = make_shapes(family, n, d, seed=7)
        peer = SpectralClustering(classes.max() + 1, affinity="nearest_neighbors", random_state=0)
        if family == "blobs" and d > 2:  # its default solver's factorization takes minutes here
            peer.set_params(eigen_solver="lobpcg")
        rows.append(
            measure_fit(lambda: fit_labels(X, peer.n_clusters), classes, 3)
            + measure_fit(lambda: peer.fit_predict(X), classes, 1)
        )
        print_row(family, d, *rows[-1], rows[-1][1] / rows[-1][3])
    means = np.mean(rows, axis=0).tolist()
    print_row("mean", "", *means, means[1] / means[3])


def fit_store(path):
    with disable_cache():
        model = FuzzyCMeans(2, variant="multi-center", random_state=0)
        seconds = measure_time(lambda: model.fit(path), 1)
    # `ru_maxrss` would include the parent's peak.
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return model, seconds, int(peak_kib) >> 10


def report_store(max_rows):
    print_header("rows of 8 features in zarr", "reads", "seconds", "peak MiB", "index")
    X, classes = make_shapes("moons", 250_000, 8, seed=7)
    rng = np.random.default_rng(0)
    for n in (max_rows // 4, max_rows):
        with make_temp_directory() as root:
            path = root / "moons.zarr"
            store = zarr.create_array(path, shape=(n, 8), chunks=X.shape, dtype="f4")
            for start in range(0, n, len(X)):
                store[start : start + len(X)] = rng.normal(X, 0.01)[: n - start]
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                model, seconds, peak = pool.submit(fit_store, path).result()
        index = adjusted_rand_score(classes, model.predict(X))
        print_row(f"{n:,}", model.n_passes_, seconds, peak, index)


def draw_picture():
    from matplotlib.figure import Figure
    from PIL import Image

    figure = Figure((8, 4), dpi=100, layout="constrained")
    axes = figure.subplots(2, len(FAMILIES), subplot_kw={"xticks": [], "yticks": []})
    for column, family, seed in zip(axes.T, FAMILIES, (1, 3, 1, 1), strict=True):
        X, classes = make_shapes(family, 4000, 2, seed)
        column[0].set_title(family)
        for ax, variant in zip(column, ("fcm", "multi-center"), strict=True):
            labels = fit_labels(X, classes.max() + 1, variant)
            ax.scatter(*X.T, s=2, c=labels, cmap="tab10", vmin=-0.5, vmax=9.5, linewidths=0)
            ax.set_aspect("equal", "datalim")
            ax.set_ylabel(variant if family == FAMILIES[0] else "")
    figure.savefig(path := Path(__file__).parents[1] / "docs/pictures/shapes.png")
    Image.open(path).convert("RGB").quantize(48).save(path, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["accuracy", "time", "store"])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--store-rows", type=int, default=20_000_000)
    arguments = parser.parse_args()
    functions = {
        "accuracy": report_accuracy,
        "time": lambda: report_time(arguments.rows),
        "store": lambda: report_store(arguments.store_rows),
        "picture": draw_picture,
    }
    for part in arguments.parts:
        functions[part]()
