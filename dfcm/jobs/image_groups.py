"""`group_by="input"`: fit each image of a collection alone, in one task if it is small."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfcm.errors import InputError
from dfcm.jobs.fitting import FitRequest, RunningFit, open_checkpoint
from dfcm.jobs.reading import guard_passes
from dfcm.model.fitted_model import FittedModel
from dfcm.model.grouped_model import GroupedModel
from dfcm.model.serialization import parse_model, serialize_model
from dfcm.sources.grid.grid_source import GridSource
from dfcm.sources.grid.image_collection import ImageCollection, sum_over_images
from dfcm.storage.checkpoint import Checkpoint

# These errors leave one image without a model. Any other, such as a corrupt file, fails the job.
_TOO_FEW_ROWS = re.compile(r"n_clusters=\d+ needs at least|None of the .* rows is usable")
_is_quiet = ContextVar("is_quiet", default=False)  # the caller logs once for all images
logging.getLogger("dfcm").addFilter(lambda _: not _is_quiet.get())


@dataclass(frozen=True, repr=False)
class _ImageFitter:
    requests: Sequence[FitRequest]  # by image, and without their source
    checkpoint: Checkpoint | None

    def __call__(self, index: int, image: GridSource) -> list[tuple[int, FittedModel | str]]:
        """The image's model, or why it has none."""
        request = self.requests[index]
        name = f"image-{index}-{request.parameters.max_iter}"
        if self.checkpoint and (stored := self.checkpoint.load(name)):
            return [(index, parse_model(stored["model"].tobytes(), self.checkpoint.directory))]
        token = _is_quiet.set(True)
        try:
            with guard_passes(image):
                fit = RunningFit.start(replace(request, source=image.load_if_small()), None)
                (problem,) = fit.driver.problems.values()
                fit.driver.finish_problem(problem)
                model = fit.build_result(problem, is_quiet=True).model
        except InputError as error:
            if not _TOO_FEW_ROWS.match(str(error)):
                raise
            return [(index, str(error))]
        finally:
            _is_quiet.reset(token)
        if self.checkpoint:
            self.checkpoint.save(name, {"model": np.frombuffer(serialize_model(model), np.uint8)})
        return [(index, model)]


def fit_each_image(
    request: FitRequest, refits: Mapping[str, FitRequest], checkpoint_path: Any
) -> GroupedModel:
    """`refits` replace `request` for the images that continue from an earlier model."""
    source, checkpoint, seed = request.source, None, request.resolved_parameters.seed
    assert isinstance(source, ImageCollection)
    if checkpoint_path is not None:
        if source.get_job_identity() is None:
            raise InputError("checkpoint= with group_by='input' needs masks that are files.")
        checkpoint = open_checkpoint(request, checkpoint_path)
        checkpoint.save("images", {})  # records the job and the seed before any task does
        seed = checkpoint.seed
    source.log_summary()
    requests = []
    for own in (refits.get(name, request) for name in source.input_names):
        values = {name: getattr(own, name) for name in FitRequest.__dataclass_fields__}
        values["resolved_parameters"] = replace(own.resolved_parameters, seed=seed)
        requests.append(FitRequest(**values | {"source": None}))  # type: ignore[arg-type]
    images = source.images
    with guard_passes(source):
        pairs = sum_over_images("fitting", _ImageFitter(requests, checkpoint), images)
    results = dict(sorted((source.input_names[index], result) for index, result in pairs))
    models = {name: item for name, item in results.items() if isinstance(item, FittedModel)}
    unfitted = {name: item for name, item in results.items() if isinstance(item, str)}
    if not models:
        name, reason = next(iter(unfitted.items()))
        raise InputError(f"No image can be fitted. {name!r}: {reason}")
    skipped_count = sum(math.prod(images[i].shape) for i, item in pairs if isinstance(item, str))
    requested: dict[Any, Any] = {"m": request.parameters.m, "scale": request.parameters.scale}
    fraction = skipped_count / source.shape[0]
    return GroupedModel("input", "string", models, unfitted, requested, fraction)
