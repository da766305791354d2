"""The stored schemas of commit markers and of the records in a job's work directory.

Every stored key is pinned with `field(name=...)`, so that renaming an attribute changes no file.
"""

from collections.abc import Sized
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from dfcm.storage.job_record import ChecksummedRecord, JobRecord, Record, StoredRecord

Checksum = Annotated[str, Meta(pattern=r"^[0-9]+ [0-9a-f]{16}$")]  # "SIZE XXH3"


class CommitMarker(JobRecord, kw_only=True):
    """A commit marker: `_SUCCESS`, `.NAME.dfcm.json`, or the `dfcm` attribute of a zarr group."""

    # Checked by `is_valid_summary`, so that an output with an invalid one can be repaired.
    summary: Any = field(name="summary", default=None)
    files: dict[str, Checksum] = field(name="files", default_factory=dict)
    entries: list[str] = field(name="entries", default_factory=list)  # format version 1 only

    @property
    def is_unconverged(self) -> bool:
        return isinstance(self.summary, dict) and self.summary.get("converged") is False


class Claim(JobRecord, kw_only=True):
    """`claim.json`: the job, and the run of it, that owns the work directory."""

    run_id: str | None = field(name="run", default=None)  # format version 1 has none


class CommitIntent(StoredRecord, kw_only=True):
    """`ready.json`: the old and new files that dfcm owns while an output has no marker."""

    job: Record | None = field(name="job", default=None)
    manifests: list[dict[str, Checksum | None]] = field(name="lists", default_factory=list)
    old_entries: list[str] = field(name="old", default_factory=list)  # format version 1 only
    new_entries: list[str] = field(name="new", default_factory=list)  # format version 1 only


class Receipt(ChecksummedRecord, kw_only=True):
    """`done/N`: the manifest of block N, and its encoded accumulator."""

    plan_digest: str = field(name="plan")
    files: dict[str, Checksum] = field(name="files")
    accumulator_state: bytes | None = field(name="tally")  # stored in base64


class BlockIndex(Struct, kw_only=True):
    """`N.json`: the files that block N staged for a partitioned table."""

    files: dict[str, str] = field(name="files", default_factory=dict)  # name: its partition
    spills: dict[str, list[int]] = field(name="spills", default_factory=dict)  # name: bucket edges
    spilled_partitions: list[str] = field(name="spilled", default_factory=list)


class SweepChoice(Struct, kw_only=True):
    """How the chosen k of a sweep compares with the others."""

    runners_up: list[int] = field(name="runners_up")
    stands_out: bool = field(name="stands_out")
    near_ties: list[int] = field(name="near_ties")


class StagedFit(ChecksummedRecord, kw_only=True):
    """`fitted.json`: a finished fit whose per-row results are not yet written."""

    summary: Record = field(name="summary")
    choice: SweepChoice | None = field(name="choice")
    files: dict[str, Checksum] = field(name="files")


class SketchMetadata(Struct, kw_only=True):
    """The JSON in the `others` array of `sketch.npz`."""

    source_name: str = field(name="source")
    shape: tuple[int, ...] = field(name="shape")
    dims: tuple[str, ...] = field(name="dims")


class _ValidityIndexRow(Struct, kw_only=True):
    k: int = field(name="k")
    objective: float = field(name="objective")
    fuzzy_silhouette: float = field(name="fuzzy_silhouette")
    xie_beni: float = field(name="xie_beni")
    davies_bouldin: float = field(name="davies_bouldin")


class _FitSummarySchema(Struct, kw_only=True):
    """The keys of a fit's summary that a rerun reads. Any others are passed through."""

    input_name: str = field(name="input")
    row_count: int = field(name="n_rows")
    skipped_row_count: int = field(name="n_rows_skipped")
    unlabeled_row_count: int = field(name="n_rows_unlabelled", default=0)
    feature_count: int = field(name="n_features")
    feature_names: list[str] | None = field(name="features")
    cluster_count: int = field(name="n_clusters")
    m: float = field(name="m")
    m_reason: str = field(name="m_reason")
    objective: float = field(name="objective")
    iteration_count: int = field(name="n_iter")
    pass_count: int = field(name="n_passes")
    is_converged: bool = field(name="converged")
    centers: list[list[float]] = field(name="cluster_centers")
    center_labels: dict[str, list[str]] = field(name="centres_in_words", default_factory=dict)
    cluster_sizes: list[int] | UnsetType = field(name="cluster_sizes", default=UNSET)
    stability: list[float] | UnsetType = field(name="stability", default=UNSET)
    center_shifts: list[float] | UnsetType = field(name="moved", default=UNSET)
    indices: list[_ValidityIndexRow] | UnsetType = field(name="indices", default=UNSET)
    verdict: str = field(name="verdict", default="")

    def __post_init__(self) -> None:
        optional = (self.cluster_sizes, self.stability, self.center_shifts)
        per_cluster: list[Sized] = [self.centers, *self.center_labels.values()]
        per_cluster += [values for values in optional if values is not UNSET]
        per_feature: list[Sized] = [*self.centers]
        if self.feature_names:
            per_feature.append(self.feature_names)
        if any(len(values) != self.cluster_count for values in per_cluster):
            raise ValueError("A list does not have n_clusters items")
        if any(len(values) != self.feature_count for values in per_feature):
            raise ValueError("A list does not have n_features items")
        if self.indices is not UNSET and not self.verdict:
            raise ValueError("`indices` has no `verdict`")


class _GroupSummarySchema(Struct, kw_only=True):
    key: str = field(name="group")
    row_count: int = field(name="n_rows")
    m: float = field(name="m")
    scale: str | None = field(name="scale")
    objective: float = field(name="objective")
    is_converged: bool = field(name="converged")


class _GroupedSummarySchema(Struct, kw_only=True):
    """The keys of a grouped fit's summary that a rerun reads."""

    column: str = field(name="group_by")
    is_converged: bool = field(name="converged")
    groups: list[_GroupSummarySchema] = field(name="groups")


def is_valid_summary(summary: object) -> bool:
    is_grouped = isinstance(summary, dict) and "group_by" in summary
    try:
        msgspec.convert(summary, _GroupedSummarySchema if is_grouped else _FitSummarySchema)
    except msgspec.ValidationError:
        return False
    return True
