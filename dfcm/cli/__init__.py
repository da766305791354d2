"""The `dfcm` command."""

import gc


def main() -> None:
    # Garbage collection during imports and at exit would take longer than a small job.
    gc.set_threshold(100_000)
    from dfcm.cli.commands import app

    try:
        app(prog_name="dfcm")
    finally:
        gc.freeze()
