"""Report a default fit's pass count and its distance from the fixed point. Nothing is timed.

python benchmarks/reads.py [few] [many] [flat] [--rows 20000000] [--data china]
"""

import argparse

import numpy as np
from common import print_header, print_row
from grown import FLAT, REAL

from dfcm import FuzzyCMeans

GROUPS = {"few": (REAL, (5, 10)), "many": (REAL, (20, 50)), "flat": (FLAT, (8, 20))}


def report_convergence(name, X, k):
    model = FuzzyCMeans(k, random_state=0).fit(X)
    refined = FuzzyCMeans(k, init=model, tol=1e-10, max_iter=20, random_state=0).fit(X)
    center_errors = np.linalg.norm(refined.cluster_centers_ - model.cluster_centers_, axis=1)
    center_errors[model.model_.unpinned] = 0
    objective = -model.score(X)
    other_models = [
        FuzzyCMeans(k, m=model.m_, random_state=seed) for seed in (1, 2, 3) if name in FLAT
    ]
    min_objective = min(
        fitted.objective_ for fitted in [refined, *(other.fit(X) for other in other_models)]
    )
    errors = (
        center_errors.max() / np.sqrt(X[:1_000_000].var(axis=0, dtype=float).sum()),
        max(1 - min_objective / objective, 0),
        abs(model.objective_ / objective - 1),
    )
    print_row(
        name, k, model.n_passes_, len(model.model_.unpinned), *(f"{error:.0e}" for error in errors)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--data", choices=[*REAL, *FLAT])
    arguments = parser.parse_args()
    print_header(
        f"data, {arguments.rows:,} rows",
        "k",
        "reads",
        "unpinned clusters",
        "max distance of a pinned center from the fixed point, in RMS radii",
        "remaining decrease of J (if flat, also over three other seeds)",
        "error of `objective_`",
    )
    for inputs, cluster_counts in map(GROUPS.__getitem__, arguments.groups):
        for name, make_rows in inputs.items():
            if arguments.data in (None, name):
                X = make_rows(arguments.rows)
                for k in cluster_counts:
                    report_convergence(name, X, k)
