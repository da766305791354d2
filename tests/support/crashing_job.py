"""A job that is killed while it reads."""

import itertools
import os
import signal
import time

import dask

from dfcm.sources.grid.layers import GridTile
from support.processes import run_dfcm


def run_until_killed(failure_index, config, *arguments):
    """Run dfcm under dask's `config`, and send this process SIGKILL at read `failure_index`."""
    read_counter, read = itertools.count(1), GridTile.__iter__

    def read_or_crash(tile):
        if next(read_counter) == failure_index:
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
        return read(tile)

    GridTile.__iter__ = read_or_crash
    with dask.config.set(config):
        run_dfcm(*arguments)
