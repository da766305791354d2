"""Score each row with the clusters of its group."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from dfcm.dataflow.grouping import sort_by_group
from dfcm.kernels.clusters import Clusters
from dfcm.scoring.scorer import Results, RowScorer


@dataclass(frozen=True, repr=False)
class GroupedScorer(RowScorer):
    """For rows that end in an index into `group_clusters`. Without one, a row is left out."""

    group_clusters: Sequence[Clusters] = ()

    @classmethod
    def from_scorer(cls, scorer: RowScorer, group_clusters: Sequence[Clusters]) -> Self:
        options = {field.name: getattr(scorer, field.name) for field in fields(RowScorer)}
        return cls(**options, group_clusters=group_clusters)

    @cached_property
    def _scorers(self) -> list[RowScorer]:
        options = {field.name: getattr(self, field.name) for field in fields(RowScorer)}
        return [replace(RowScorer(**options), clusters=item) for item in self.group_clusters]

    def __call__(self, rows: np.ndarray, out: Results) -> None:
        features, order, spans = sort_by_group(rows)
        results = out if isinstance(order, slice) else self.allocate_results([len(rows)], "F")
        ungrouped_count = min((span.start for span in spans.values()), default=len(rows))
        for array in results.values():
            array[:ungrouped_count] = -1 if array.dtype.kind == "i" else np.nan
        for group, span in spans.items():
            self._scorers[group](features[span], {name: a[span] for name, a in results.items()})
        if results is not out:
            for name, array in results.items():
                out[name][order] = array
