"""The examples, and the manual's code blocks, run as written."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from support import REPOSITORY_ROOT
from support.helpers import make_blobs, save_zarr
from support.processes import run_dfcm, run_in_child

EXAMPLES = sorted((REPOSITORY_ROOT / "examples").glob("*.py"))
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
EXPECTED_OUTPUT = {
    "cells.py": "cell4",
    "embeddings.py": "top_cluster_2",
    "genes.py": "peak at 12h",
    "imagery.py": "of the pixels are right",
    "iris.py": "flowers lie between",
    "out_of_core.py": "Clustered 5,000,000 rows",
    "table.py": "Kept: 'bottle_id', 'grower'.",
    "towards_kmeans.py": "m=1: centers within 0.0000",
    "volume.py": "millilitres",
}


def check_output(result):
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


def run_command(command, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"capture_output": True, "text": True, "env": os.environ | {"PATH": path}}
    return check_output(subprocess.run(command, cwd=directory, **options))


def run_script(script, directory):
    if "__main__" in script.read_text():  # it starts workers, which import the main module
        return run_command([sys.executable, script], directory)
    arguments = runpy.run_path, str(script), None, "__main__"
    return check_output(run_in_child(*arguments, directory=directory))


def run_shell_code(code, directory):
    """Start a shell only for code that is more than a list of dfcm commands."""
    commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]
    if re.search(r"[|&;<>$*`]", code) or any(words[:1] != ["dfcm"] for words in commands):
        run_command(["sh", "-ec", code], directory)
        return
    for words in commands:
        check_output(run_in_child(run_dfcm, *words[1:], directory=directory))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_prints_expected_output(example, tmp_path):
    if example.name == "cells.py":
        pytest.importorskip("anndata")
    assert EXPECTED_OUTPUT[example.name] in run_script(example, tmp_path)


def extract_code_blocks(page):
    """Return the (language, code) pairs. `bash` blocks install or need a cluster: skip them."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES_WITH_CODE = [page for page in PAGES if extract_code_blocks(page)]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path):
    X = make_blobs(3000, 3, 10, spread=0.5)[0]
    save_zarr(tmp_path / "big.zarr", X)
    table = pd.DataFrame(X, columns=["age", "spend", "visits"]).assign(
        id=range(3000), region="north"
    )
    table.to_parquet(tmp_path / "big.parquet")
    python_code, shell_code = (
        "".join(text for tag, text in extract_code_blocks(page) if tag == language)
        for language in ("python", "sh")
    )
    if python_code:
        (script := tmp_path / "page.py").write_text(python_code)
        run_script(script, tmp_path)
    if page.name == "README.md":  # covers the installed `dfcm` executable
        run_command(["sh", "-ec", shell_code], tmp_path)
    else:
        run_shell_code(shell_code, tmp_path)


def test_relative_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
