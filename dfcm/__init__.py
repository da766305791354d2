"""Fuzzy c-means clustering for data larger than RAM."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dfcm import metrics as metrics
    from dfcm import reference as reference
    from dfcm.compat import cmeans as cmeans
    from dfcm.compat import cmeans_predict as cmeans_predict
    from dfcm.errors import ClusterError as ClusterError
    from dfcm.errors import CoincidentCentresWarning as CoincidentCentresWarning
    from dfcm.errors import InputError as InputError
    from dfcm.errors import OutputExistsError as OutputExistsError
    from dfcm.errors import SuspectClustersWarning as SuspectClustersWarning
    from dfcm.estimator import FuzzyCMeans as FuzzyCMeans
    from dfcm.grouped import GroupedFuzzyCMeans as GroupedFuzzyCMeans
    from dfcm.grouped import load as load
    from dfcm.selection import select as select
    from dfcm.sources.opening import open_data as open_data

__version__ = "0.3.0.dev0"

# Imported on first use, so that `dfcm --help` and workers load only what they need.
_DEFINING_MODULES = {
    "FuzzyCMeans": "estimator",
    "GroupedFuzzyCMeans": "grouped",
    "load": "grouped",
    "open_data": "sources.opening",
    "select": "selection",
    "cmeans": "compat",
    "cmeans_predict": "compat",
    "ClusterError": "errors",
    "CoincidentCentresWarning": "errors",
    "InputError": "errors",
    "OutputExistsError": "errors",
    "SuspectClustersWarning": "errors",
}
_PUBLIC_MODULES = ("metrics", "reference", "report", "variants")
__all__ = list(_DEFINING_MODULES)


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"dfcm.{name}")
    if name in _DEFINING_MODULES:
        return getattr(importlib.import_module(f"dfcm.{_DEFINING_MODULES[name]}"), name)
    raise AttributeError(f"module 'dfcm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_DEFINING_MODULES, *_PUBLIC_MODULES]
