"""The results of `assign`, in the container type that matches the input."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dfcm.scoring.executor import score_arrays
from dfcm.scoring.scorer import RowScorer
from dfcm.sources.source import RowSource

if TYPE_CHECKING:
    from dfcm.sources.table.table_source import TableSource


def assign_results(source: RowSource, scorer: RowScorer) -> Any:
    """A frame for a table, an xarray Dataset for named dimensions, or else a Bunch of arrays."""
    if source.is_table:
        from dfcm.scoring.tables import score_table

        return score_table(cast("TableSource", source), scorer)
    results = score_arrays(source, scorer)
    if source.coords is None:
        from sklearn.utils import Bunch

        if scorer.cluster_names:
            look_up = np.array([*scorer.cluster_names, None], object).take  # label −1 takes None
            labels = results["label"]
            results["label_name"] = (
                look_up(labels) if source.in_memory else labels.map_blocks(look_up, dtype=object)
            )
        return Bunch(**results)

    from dfcm.sources.grid.coordinates import rename_conflicting_coords

    dataset, row_dims = rename_conflicting_coords(source.coords, source.dims, scorer.fields)
    for field in scorer.fields:
        if field.dim:
            dataset.coords[field.dim] = np.arange(field.width)
        dims = (*row_dims, field.dim) if field.dim else tuple(row_dims)
        dataset[field.name] = dims, results[field.name], scorer.get_label_attributes(field)
        if grid_mapping := source.coords.encoding.get("grid_mapping"):
            dataset[field.name].encoding["grid_mapping"] = grid_mapping
    dataset.encoding = {}
    return dataset
