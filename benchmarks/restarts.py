"""How often the default initialization matches the best of ten random ones, and its cost.

    python benchmarks/restarts.py [quality] [time]

Times are CPU times. To compare releases, run this file with each one on PYTHONPATH. Restarts
can be disabled only in a release that has `dfcm.engine.initialization`.
"""

import contextlib
import importlib.util
import sys
import time
from functools import partial
from unittest import mock

import numpy as np
from common import make_blobs, print_header, print_row
from scipy.spatial.distance import pdist
from sklearn import datasets
from sklearn.preprocessing import scale

import dfcm

HAS_RESTARTS = importlib.util.find_spec("dfcm.engine.initialization") is not None


def generate_synthetic_cases(row_counts, case_count):
    for seed in range(case_count):
        rng = np.random.default_rng([row_counts[0], seed])
        row_count, feature_count = rng.choice(row_counts), rng.choice([2, 3, 5, 10])
        shape, blob_count = (row_count, feature_count), rng.integers(3, 16)
        centers = rng.uniform(0, 12, (blob_count, feature_count))
        labels = rng.choice(blob_count, row_count, p=rng.dirichlet(np.full(blob_count, 2)))
        match seed % 5:
            case 0:
                rows = rng.normal(centers[labels])
            case 1:
                rows = rng.normal(centers[labels], rng.uniform(0.3, 2, centers.shape)[labels])
            case 2:
                rows = centers[labels] + 0.6 * rng.standard_t(3, shape)
            case 3:
                rows = rng.exponential(size=shape)
            case _:
                rows = datasets.make_swiss_roll(row_count, noise=0.5, random_state=seed)[0]
        yield rows, int(rng.integers(2, 13))


def generate_real_cases():
    pixels = datasets.load_sample_image("flower.jpg").reshape(-1, 3)[::200].astype(float)
    tables = [pixels, datasets.load_digits().data]
    for name in ("iris", "wine", "breast_cancer", "diabetes"):
        rows = getattr(datasets, f"load_{name}")().data
        tables += [rows, scale(rows)]
    return [(rows, k) for rows in tables for k in (2, 3, 4, 6, 8, 10)]


def fit_model(rows, k, random_state=0, **parameters):
    return dfcm.FuzzyCMeans(k, random_state=random_state, **parameters).fit(rows)


def compute_objective_ratio(rows, k):
    """Return the default's J ÷ the min J of ten random starts at its m with distinct centers."""
    model = fit_model(rows, k)
    restarts = [fit_model(rows, k, seed, m=model.m_, init="random") for seed in range(10)]
    min_center_distance = pdist(model.cluster_centers_).min() / 100
    objectives = [
        fit.objective_
        for fit in restarts
        if pdist(fit.cluster_centers_).min() > min_center_distance
    ]
    return model.objective_ / min(objectives, default=model.objective_)


def report_quality(suites):
    print_header(
        "Data", "Fits", "Within 0.1% of the best of ten", "Over 0.1% below it", "Worst excess"
    )
    for name, cases in suites.items():
        ratios = np.array([compute_objective_ratio(rows, k) for rows, k in cases])
        fractions = (f"{np.mean(ratios <= limit):.1%}" for limit in (1.001, 0.999))
        print_row(name, len(ratios), *fractions, f"{ratios.max() - 1:.2%}")


def disable_restarts():
    if not HAS_RESTARTS:
        return contextlib.nullcontext()
    return mock.patch("dfcm.engine.initialization.compute_budget", return_value=0)


def measure_cpu_time(function):
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start)


def report_time():
    iris, table = datasets.load_iris().data, make_blobs(150, 2, 12, spread=1)
    jobs = {f"Iris, k={k}": partial(fit_model, iris, k) for k in (3, 10)}
    jobs["150 × 2, k=7"] = partial(fit_model, table, 7)
    jobs["Digits, k=10"] = partial(fit_model, datasets.load_digits().data, 10)
    jobs["Iris, select k=2..12"] = partial(dfcm.select, iris, random_state=0)
    jobs["150 × 2, k=7, stability"] = partial(fit_model(table, 7).stability, table)
    for n, d, k in [(60_000, 8, 10), (300_000, 2, 50), (300_000, 64, 10), (2_000_000, 8, 10)]:
        jobs[f"{n:,} × {d}, k={k}"] = partial(fit_model, make_blobs(n, d, k), k)
    print_header("Job", "With no restart budget, ms", "Default, ms", "Added, ms", "Added")
    for name, job in jobs.items():
        times = []
        for _ in range(5):
            with disable_restarts():
                baseline_time = measure_cpu_time(job)
            times.append((baseline_time, measure_cpu_time(job)))
        min_baseline_time, min_default_time = np.min(times, axis=0)
        print_row(
            name,
            min_baseline_time,
            min_default_time,
            min_default_time - min_baseline_time,
            f"{min_default_time / min_baseline_time - 1:.0%}",
        )


if __name__ == "__main__":
    sections = sys.argv[1:] or ["quality", "time"]
    if "quality" in sections:
        report_quality(
            {
                "Generated, 100 to 500 rows": generate_synthetic_cases([100, 200, 500], 150),
                "Generated, 2,000 to 8,000 rows": generate_synthetic_cases([2000, 8000], 40),
                "scikit-learn's data sets": generate_real_cases(),
            }
        )
    if "time" in sections:
        report_time()
