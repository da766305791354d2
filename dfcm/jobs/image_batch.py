"""Score an `ImageCollection` image by image: a result file for each, and statistics by input."""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from dfcm.array_types import Array
from dfcm.diagnostics import ClusterProfile, ClusterProfiler, compute_profile
from dfcm.diagnostics.cluster_profile import unravel_exemplar_indices
from dfcm.errors import ClusterError, InputError, OutputExistsError
from dfcm.jobs.reading import open_for_model
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.outputs import csv_writer
from dfcm.outputs.commit import OutputTransaction
from dfcm.outputs.image_formats import choose_image_writer, get_directory_name
from dfcm.outputs.registry import OutputWriter, find_output_format
from dfcm.outputs.schemas import Receipt
from dfcm.scoring.executor import ScoredBatch, ScoringPlan, score_blocks
from dfcm.scoring.grouped_scorer import GroupedScorer
from dfcm.scoring.scorer import OutputOptions, RowScorer
from dfcm.sources.grid.grid_source import GridSource
from dfcm.sources.grid.image_collection import ImageCollection, sum_over_images
from dfcm.sources.opening import UnopenedInput
from dfcm.sources.source import RowSource
from dfcm.storage import job_record, temporary_files
from dfcm.storage.checksums import Manifest, ManifestWriter, find_damaged_files, prefix_manifest
from dfcm.storage.job_record import Record
from dfcm.storage.location import Location

log = logging.getLogger("dfcm")

CLUSTERS_BY_INPUT = "clusters_by_input.csv"
_UNITS = ("hectares", "millilitres")

# Terms of a sum: [(image index, row count by cluster, extents by unit, files)], and a profile.
type _ImageTotals = tuple[list[tuple[int, Array, dict[str, Array], Manifest]], ClusterProfile]


def plan_entries(options: OutputOptions, format_name: str | None = None) -> list[str]:
    """The names of the entries that `score_images` writes. Raises for an unsupported option."""
    given = vars(options) | {"format": format_name}
    for name in filter(given.get, ("format", "top", "include", "partition_by")):
        raise InputError(
            f'Under combine="samples", each image gets one file of labels in its own format. Leave '
            f"out {name}= (--{name.replace('_', '-')}). For memberships, use write or dfcm predict "
            'with field="membership" (--field membership).'
        )
    return [get_directory_name(options.field), CLUSTERS_BY_INPUT]


def _select_scorer(scorer: RowScorer, groups: Sequence[int], index: int) -> RowScorer:
    """The scorer of image `index`, which under group_by has that image's clusters."""
    if not isinstance(scorer, GroupedScorer):
        return scorer
    own = RowScorer(**{field.name: getattr(scorer, field.name) for field in fields(RowScorer)})
    if (group := groups[index]) < 0:
        return replace(own, refuses_missing=False)
    return replace(own, clusters=scorer.group_clusters[group])


def map_images[T](
    function: Callable[[RowSource, RowScorer], T], source: ImageCollection, scorer: RowScorer
) -> dict[str, T]:
    """`function` of each image and its scorer, by input name."""
    return {
        name: function(image, _select_scorer(scorer, source.groups, index))
        for index, (name, image) in enumerate(zip(source.input_names, source.images, strict=True))
    }


def _offset_clusters(profile: ClusterProfile, group: int, group_count: int) -> ClusterProfile:
    """A grouped model's profile numbers cluster j of `group` as group × k + j."""
    k, exemplars = len(profile.membership_sums), profile.exemplars
    padding = group * k, (group_count - group - 1) * k
    return replace(
        profile,
        counts=np.append(profile.counts[0], np.pad(profile.counts[1:], padding)),
        membership_sums=np.pad(profile.membership_sums, padding),
        exemplars=replace(exemplars, groups=exemplars.groups + 2 * k * group),
        extents={unit: np.pad(sizes, padding) for unit, sizes in profile.extents.items()},
    )


@dataclass(frozen=True, repr=False)
class _ImageScorer:
    """Profiles one image. With a `directory`, it also stages the image's file and a receipt."""

    scorer: RowScorer
    input_names: Sequence[str]
    groups: Sequence[int]
    dims: Sequence[str]  # of all images
    exemplar_count: int
    directory: Location | None
    plan_digest: str

    def __call__(self, index: int, image: GridSource) -> _ImageTotals:
        files, scorer = Manifest(), _select_scorer(self.scorer, self.groups, index)
        if self.directory is None:
            profile = compute_profile(image.load_if_small(), scorer, self.exemplar_count)
            profile = self._identify_rows(index, profile)
        else:
            files, profile = self._stage_image(self.directory, index, image, scorer)
        row = index, profile.counts[1:], profile.extents, files
        if isinstance(self.scorer, GroupedScorer):
            group_count = len(self.scorer.group_clusters)
            profile = _offset_clusters(profile, max(self.groups[index], 0), group_count)
        zeros = np.zeros_like(profile.membership_sums)
        return [row], replace(profile, extents={u: profile.extents.get(u, zeros) for u in _UNITS})

    def _identify_rows(self, index: int, profile: ClusterProfile) -> ClusterProfile:
        """A profile that adds to any other image's. Only the first keeps its thumbnails."""
        name, count = self.input_names[index], len(profile.exemplars.groups)
        indices = unravel_exemplar_indices(profile)
        columns = {dim: pa.array(indices.get(dim, [None] * count), pa.int64()) for dim in self.dims}
        table = pa.table({"input": pa.repeat(name, count)} | columns)
        if overview := None if index else profile.overview:
            planes = [replace(p, title=f"{name} {p.title}".strip()) for p in overview.planes]
            overview = replace(overview, planes=planes)
        exemplars = replace(profile.exemplars, passthrough=table)
        return replace(profile, exemplars=exemplars, grid={}, overview=overview)

    def _stage_image(
        self, directory: Location, index: int, image: GridSource, scorer: RowScorer
    ) -> tuple[Manifest, ClusterProfile]:
        if (directory / "plan").read() != self.plan_digest.encode():
            raise ClusterError(
                f"A worker cannot see {directory}. Write to storage that all workers share, and "
                "run one job at a time."
            )
        receipt = job_record.read_record(receipt_file := directory / f"done/{index}", Receipt)
        is_current = receipt and receipt.plan_digest == self.plan_digest
        if receipt and is_current and not find_damaged_files(directory, receipt.files):
            return receipt.files, ClusterProfile.from_bytes(receipt.accumulator_state or b"")
        suffix, writer_class = choose_image_writer(image, self.scorer.field)
        profiler = ClusterProfiler.from_source(image, scorer, self.exemplar_count)
        plan = ScoringPlan.from_source(
            image.load_if_small(), scorer, is_tiled=True, with_input=not index
        )
        writer = writer_class(image, scorer, plan.tiling)
        files = ManifestWriter(directory / (entry := get_directory_name(self.scorer.field)), "wait")
        with _open_tile_directory(directory, image) as tiles:
            write_tile = functools.partial(_write_tile, writer, profiler, tiles)
            profile = self._identify_rows(index, score_blocks(plan, "writing", write_tile))
            blocks = [tiles / str(block) for block in range(plan.tiling.n_blocks)]
            writer.assemble_output(image, files, self.input_names[index] + suffix, blocks, {})
        manifest, state = prefix_manifest(entry, files.manifest), profile.to_bytes()
        receipt = Receipt(plan_digest=self.plan_digest, files=manifest, accumulator_state=state)
        job_record.write_record(receipt_file, receipt, durable=False)
        return manifest, profile


@contextlib.contextmanager
def _open_tile_directory(staging_directory: Location, image: GridSource) -> Iterator[Location]:
    """One task scores a loadable image, so its tiles need no shared storage."""
    if image.is_loadable:
        with tempfile.TemporaryDirectory(dir=temporary_files.get_process_directory()) as path:
            yield Location.from_path(path)
    else:
        yield (directory := staging_directory / "pieces")
        directory.remove()


def _write_tile(
    writer: OutputWriter,
    profiler: ClusterProfiler,
    directory: Location,
    index: int,
    batches: Iterator[ScoredBatch] | None,
) -> ClusterProfile:
    assert batches is not None
    (batch,) = batches
    with writer.open_block(index, ManifestWriter(directory, "never")) as write_batch:
        write_batch(batch)
    return profiler(*batch[:4])


def score_images(
    source: ImageCollection,
    scorer: RowScorer,
    exemplar_count: int = 5,
    output: OutputTransaction | None = None,
) -> tuple[Manifest, ClusterProfile]:
    """The files staged for `output`, if any, and the profile. Finished images are skipped."""
    directory, digest = output.workspace.staging_directory if output else None, ""
    if output and directory:
        clusters = getattr(scorer, "group_clusters", [scorer.clusters])
        centers = [item.state.tolist() for item in clusters]
        digest = job_record.compute_job_digest(output.job | {"centers": centers})
        (directory / "plan").write(digest.encode(), durable=False)
        if directory.is_local:  # GDAL does not create it
            os.makedirs((directory / get_directory_name(scorer.field)).path, exist_ok=True)
    dims = list(dict.fromkeys(dim for image in source.raw_images for dim in image.dims))
    function = _ImageScorer(
        scorer, source.input_names, source.groups, dims, exemplar_count, directory, digest
    )
    rows, profile = sum_over_images("scoring", function, source.images, scorer.row_bytes)
    source.require_unchanged()
    _, counts, extents, manifests = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    k, units = scorer.clusters.k, dict.fromkeys(unit for known in extents for unit in known)
    sizes = {u: np.array([known.get(u, [np.nan] * k) for known in extents]) for u in units}
    totals = {unit: profile.extents[unit] for unit in units if not np.isnan(sizes[unit]).any()}
    files = {path: checksum for manifest in manifests for path, checksum in manifest.items()}
    if directory:
        entry = directory / get_directory_name(scorer.field)
        for path in entry.list_sizes():  # a killed run may have left temporary files
            if f"{entry.name}/{path}" not in files:
                (entry / path).remove()
        keys = {"input": np.repeat(source.input_names, k), "cluster": np.tile(range(k), len(rows))}
        columns = keys | {name: np.ravel(v) for name, v in ({"rows": counts} | sizes).items()}
        with (writer := ManifestWriter(directory)).create_file(CLUSTERS_BY_INPUT) as stream:
            csv_writer.write_table(pa.table(columns), stream)
        files |= writer.manifest
    return files, replace(profile, extents=totals)


def reopen_for_target(
    model: FittedModel | GroupedModel, source: RowSource, target: Location
) -> RowSource:
    """A collection if `target` is a directory for one, and else a single input."""
    is_picture = target.name.lower().endswith((".png", ".jpg", ".jpeg"))
    is_directory = find_output_format(target.name) is None and not is_picture
    if not isinstance(source, ImageCollection):
        has_image_file = source.format_name in ("raster", "NIfTI file")
        is_sample = source.signature.row_filters.combine == "samples" and has_image_file
        if is_directory and is_sample and source.options.combine == "auto":
            options = replace(source.options, combine="samples")
            return open_for_model(model, UnopenedInput(source.target, options))
    elif not is_directory:
        if len(source.input_names) > 1 or source.groups or is_picture:
            raise InputError(
                f'Under combine="samples", each image gets its own file, so the output is a '
                f"directory. Name one without the suffix of {target.name}."
            )
        return source.images[0]
    return source


def write_images(
    source: ImageCollection,
    scorer: RowScorer,
    target: Location,
    job: Record,
    options: OutputOptions,
    overwrite: bool,
) -> list[int] | None:
    """Returns each label's row count, −1 first, or None if the directory `target` was complete."""
    if (target / "model.json").exists():
        raise OutputExistsError(f"{target} holds a fit, which this would replace. Name another.")
    output = OutputTransaction.from_directory(target, plan_entries(options), job)
    with output.acquire(source, overwrite):
        if output.completed_marker:
            log.info("%s is already complete; there is nothing to do.", target)
            return None
        files, profile = score_images(source, scorer, output=output)
        output.commit(files)
    return profile.counts.tolist()
