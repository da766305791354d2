"""Time the startup of the `dfcm` command."""

import os
import subprocess
import sys
from pathlib import Path

from common import make_temp_directory, measure_time, print_header, print_row
from sklearn.datasets import load_iris

DFCM = Path(sys.executable).with_name("dfcm")
SCRIPT = """
import sys, pandas, sklearn.cluster
rows = pandas.read_parquet(sys.argv[1])
distances = sklearn.cluster.KMeans(3, n_init=10).fit_transform(rows)
pandas.DataFrame(distances).add_prefix("to_").to_parquet(sys.argv[2])
"""


def measure_command_time(*command, repeats=5, **environment):
    return measure_time(
        lambda: subprocess.run(
            command, check=True, capture_output=True, env=os.environ | environment
        ),
        repeats,
    )


with make_temp_directory() as root:
    load_iris(as_frame=True).data.to_parquet(file := root / "iris.parquet")
    cache_environment = {"NUMBA_CACHE_DIR": str(root / "cache")}
    first_time, *later_times = (
        measure_command_time(
            DFCM, "fit", file, "-k", "3", "-o", root / str(i), repeats=1, **cache_environment
        )
        for i in range(5)
    )
    print_header("command; baseline", "s", "baseline, s", "ratio")
    dfcm_time = measure_command_time(DFCM, "--help")
    baseline_time = measure_command_time(sys.executable, "-c", "import dask.array")
    print_row(
        "`dfcm --help`; `import dask.array`", dfcm_time, baseline_time, dfcm_time / baseline_time
    )
    baseline_time = measure_command_time(sys.executable, "-c", SCRIPT, file, root / "plain.parquet")
    print_row(
        "a second `dfcm fit` on Iris; a script that reads, runs `KMeans` and writes",
        min(later_times),
        baseline_time,
        min(later_times) / baseline_time,
    )
    print(f"\nThe first run compiles for {first_time - min(later_times):.1f} s.")
