"""Child processes that start quickly, forked from a server that has imported the libraries.

The server has not imported dfcm, so each child imports it as a new interpreter would.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED_MODULES = [
    *("dask.array", "dask.dataframe", "distributed", "matplotlib.figure", "numba"),
    *("pyarrow.parquet", "sklearn.base", "typer", "xarray", "zarr"),
]
GC_THRESHOLD = 100_000  # as in dfcm's command; imports and numba allocate millions of objects


def start_fork_server():
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    multiprocessing.forkserver.ensure_running()


def _call_in_child(function, arguments, directory, log_directory):
    gc.set_threshold(GC_THRESHOLD)
    os.chdir(directory)
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        with open(Path(log_directory, name), "w") as log:
            os.dup2(log.fileno(), stream.fileno())
    function(*arguments)


def run_in_child(function, *arguments, directory="."):
    """Call `function(*arguments)` in a new process. Return what `subprocess.run` would."""
    start_fork_server()
    with tempfile.TemporaryDirectory() as log_directory:
        process = multiprocessing.get_context("forkserver").Process(
            target=_call_in_child, args=(function, arguments, directory, log_directory)
        )
        process.start()
        process.join()
        logs = [Path(log_directory, name).read_text() for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess(arguments, process.exitcode, *logs)


def run_dfcm(*arguments):
    """Run the dfcm command in this process, which it then ends."""
    from dfcm.cli import main

    sys.argv[1:] = map(str, arguments)
    main()
