"""The package's import structure: layers, cycles, private names and class names."""

import ast
import collections
import graphlib

import pytest

from support import REPOSITORY_ROOT

PACKAGE = REPOSITORY_ROOT / "dfcm"
FORMAT_LIBRARIES = {"zarr", "pyarrow", "xarray", "fsspec", "pandas"}
DASK = {"dask", "distributed"}
NUMERICS = {"kernels", "variants"}
INPUT = {"storage", "dataflow", "sources"}
CORE = {*NUMERICS, *INPUT, "engine", "model", "scoring", "diagnostics"}
# For each layer: the packages or modules of dfcm that it may import, besides `errors` and
# `array_types`, and the libraries that it must not import.
RULES = {
    "errors.py": (set(), DASK | FORMAT_LIBRARIES | {"numpy"}),
    "array_types.py": (set(), DASK | FORMAT_LIBRARIES | {"numba"}),
    "reference.py": (set(), DASK | FORMAT_LIBRARIES | {"numba"}),
    "kernels": (set(), DASK | FORMAT_LIBRARIES),
    "variants": ({"kernels"}, DASK | FORMAT_LIBRARIES),
    "dataflow": (set(), FORMAT_LIBRARIES | {"numba"}),
    "engine": ({*NUMERICS, "dataflow", "model.parameters"}, DASK | FORMAT_LIBRARIES),
    "storage": (set(), {"numba"}),
    "sources": ({"storage", "dataflow", "model.preprocessing"}, {"numba"}),
    "scoring": ({"sources", "dataflow", "kernels", "model.preprocessing"}, {"numba"}),
    "outputs": ({*INPUT, "scoring"}, {"numba"}),
    "diagnostics": (CORE, DASK | {"numba"}),
    "model": ({*NUMERICS, *INPUT, "diagnostics"}, DASK | FORMAT_LIBRARIES),
    "jobs": ({*CORE, "outputs", "estimator", "grouped", "selection", "report"}, DASK),
    "compat.py": ({*CORE, "jobs"}, FORMAT_LIBRARIES),
    "estimator.py": ({*CORE, "jobs"}, FORMAT_LIBRARIES - {"pandas"}),  # for return annotations
    "grouped.py": ({*CORE, "jobs", "estimator"}, FORMAT_LIBRARIES),
    "metrics.py": ({"estimator"}, DASK | FORMAT_LIBRARIES),
    "selection.py": ({"engine", "jobs", "estimator"}, DASK),
    "report": ({*CORE, "outputs", "estimator", "selection"}, DASK),
    "cli": ({*CORE, "jobs", "estimator", "grouped", "selection"}, FORMAT_LIBRARIES),
}


def walk_nodes(path):
    for file in [path] if path.is_file() else path.rglob("*.py"):
        yield from ((file, node) for node in ast.walk(ast.parse(file.read_text())))


def list_imports(path):
    """The dotted name of each import, local and `TYPE_CHECKING` imports included."""
    return [
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for _, node in walk_nodes(path)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_every_top_level_name_has_a_rule():
    names = {path.name for path in PACKAGE.iterdir() if not path.name.startswith("__")}
    assert names == {*RULES, "py.typed"}


@pytest.mark.parametrize("layer", RULES)
def test_a_layer_imports_only_its_allowed_dependencies(layer):
    allowed, forbidden_libraries = RULES[layer]
    imports = list_imports(PACKAGE / layer)
    prefixes = tuple(f"dfcm.{name}." for name in {*allowed, layer, "errors", "array_types"})
    internal = [name for name in imports if name.startswith("dfcm.")]
    assert not [name for name in internal if not f"{name}.".startswith(prefixes)]
    assert not {name.partition(".")[0] for name in imports} & forbidden_libraries


def test_modules_have_no_import_cycle():
    files = {
        ".".join(file.relative_to(REPOSITORY_ROOT).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {n for name in list_imports(file) for n in (name, name.rpartition(".")[0])}
        for module, file in files.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= files.keys()


def test_class_names_are_unique():
    counts = collections.Counter(
        node.name.lstrip("_") for _, node in walk_nodes(PACKAGE) if isinstance(node, ast.ClassDef)
    )
    assert not [name for name, count in counts.items() if count > 1]


def test_nothing_private_is_imported():
    assert not [name for name in list_imports(PACKAGE) if any(map(is_private, name.split(".")))]


def test_a_private_attribute_is_used_only_in_the_file_that_defines_it():
    defined, used = set(), set()
    for file, node in walk_nodes(PACKAGE):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add((file, node.name))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_on_self = getattr(node.value, "id", "") in ("self", "cls")
            (defined if is_on_self else used).add((file, node.attr))
    named_tuple_api = {"_replace", "_asdict", "_fields"}  # public despite the underscore
    assert not {(file, name) for file, name in used - defined if name not in named_tuple_api}
    assert "._" not in (PACKAGE / "report" / "page.html").read_text()
