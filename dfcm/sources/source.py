"""`RowSource`, the interface of every opened input, and the layout of its blocks."""

import copy
import functools
import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dfcm.dataflow.blocks import Blocks
from dfcm.errors import InputError, format_count
from dfcm.model.preprocessing import Preprocessing
from dfcm.sources.file_listing import InputOrigin
from dfcm.sources.regions import Chunks
from dfcm.sources.schema import FeatureSelection
from dfcm.storage.location import compute_digest, compute_fingerprint

log = logging.getLogger("dfcm")

_MAX_FILE_DIGESTS = 10_000


class BlockLayout(NamedTuple):
    blocks: Blocks  # in C order
    chunks: Chunks  # the block sizes along each row dimension; NaN where unknown

    def iter_positions(self) -> Iterator[tuple[int, ...]]:
        """Each block's index along every row dimension."""
        return itertools.product(*(range(len(sizes)) for sizes in self.chunks))


class RowSource(ABC):
    """An opened input, which every method of dfcm accepts as `X`.

    Create one with `dfcm.open_data`. It holds the input's metadata and the selected features, and
    reads the rows block by block in each pass.

    Attributes
    ----------
    name : str
        The input's path or URL, or its type if it is an object.
    shape : tuple
        The sizes of the row dimensions: `(n_rows,)` for a table or matrix, and for example
        `(height, width)` for a raster. A size is NaN if it is unknown before a pass.
    dims : tuple of str
        The names of the row dimensions, `("row",)` for a table or matrix.
    coords : xarray.Dataset or None
        The coordinates along `dims`, or None if the input has no named dimensions.
    n_features : int
        The number of features, after categorical columns are one-hot encoded.
    features : list of str or None
        The `n_features` feature names, or None if the input has none.
    columns : list of str or None
        The columns or variables that the features come from.
    dtype : numpy.dtype
        The dtype in which rows are read.
    notes : list of str
        The defaults that dfcm chose for this input, and what it left out.
    """

    # The geometry of a table. `GridSource` has its own.
    dims: tuple[str, ...] = ("row",)
    coords: Any = None
    is_masked = False
    input_names: Sequence[str] = ()  # of the images, under `combine="samples"`

    def __init__(
        self,
        selection: FeatureSelection,
        target: Any,
        shape: tuple[Any, ...],
        dtype: np.dtype,
        passthrough_columns: Sequence[str] = (),
    ) -> None:
        schema, signature = selection.schema, selection.signature
        self.target = target  # the path or object that was opened
        self.schema, self.signature, self.options = schema, signature, selection.options
        self.note_records = list(selection.notes)
        self.n_features, self.features = signature.n_features, signature.features
        self.columns, self.passthrough_columns = signature.columns, passthrough_columns
        self.shape, self.dtype, self.preprocessing = shape, dtype, Preprocessing()
        self.name, self.format_name, self.is_table = (
            schema.name,
            schema.format_name,
            schema.is_table,
        )
        self.files = schema.inputs.files if schema.inputs else None

    def __repr__(self) -> str:
        return f"<{self.name}: {self.n_features:,} features>"

    @property
    def notes(self) -> list[str]:
        return [str(note) for note in self.note_records]

    @property
    def in_memory(self) -> bool:
        return self.schema.in_memory

    @property
    def is_sized(self) -> bool:
        return not any(map(math.isnan, self.shape))

    @property
    def row_bytes(self) -> int:
        return self.n_features * self.dtype.itemsize

    @property
    def origin(self) -> InputOrigin | None:
        """The input locations, which an output must not overlap."""
        return self.schema.origin

    @property
    def access_probe(self) -> Callable[[], str | None] | None:
        """A function that a worker calls. It returns why the input is unreachable, or None."""
        return None if self.schema.stored_at is None else self.schema.stored_at.check_reachability

    @property
    def deferred_change_check(self) -> Callable[[], None] | None:
        """`require_unchanged` as a task of a lazy result. A temporary copy needs none."""
        inputs, stored_at = self.schema.inputs, self.schema.stored_at
        if inputs is None or stored_at is None:
            return None
        if stored_at.path not in inputs.files and stored_at != inputs.first_location:
            return None
        return functools.partial(inputs.origin.require_same_digest, compute_digest(inputs.files))

    @property
    @abstractmethod
    def unit_groups(self) -> list[str] | None:
        """The column or variable of each feature, or None if all features have the same unit."""

    @abstractmethod
    def plan_layout(self, row_bytes: int = 0, streaming: bool = True) -> BlockLayout:
        """Split the rows into blocks that leave memory for `row_bytes` of results per row.

        If `streaming`, only the size of a batch is limited, and not that of a block.
        """

    @abstractmethod
    def count_rows(self) -> None:
        """Set `shape` in one pass, for a source that is not `is_sized`."""

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """This input, with `preprocessing` applied to each batch as it is read."""
        if preprocessing == self.preprocessing:
            return self
        if preprocessing.neighborhood:
            self.require_neighbors("variant='spatial'")
        source = copy.copy(self)
        source.preprocessing, source.dtype = preprocessing, np.result_type(self.dtype, np.float32)
        return source

    def require_neighbors(self, option: str) -> None:
        """Raise `InputError`, naming `option`, unless the rows have two or more dimensions."""
        if len(self.shape) < 2:
            raise InputError(
                f"{option} works on a pixel's neighbours, and the rows of {self.name} are a table "
                "or a matrix. Leave it out, or give an image or a volume."
            )

    def require_unchanged(self) -> None:
        """Raise if an input file has changed since it was opened."""
        if self.schema.inputs is not None:
            self.schema.inputs.require_unchanged()

    def log_summary(self) -> None:
        """Log the shape and the notes. INFO is hidden by default, so some notes are warnings."""
        rows = " × ".join(f"{size:,}" for size in self.shape) if self.is_sized else "its"
        log.info(
            "Reading %s: %s rows, %s.", self.name, rows, format_count(self.n_features, "feature")
        )
        for note in self.note_records:
            log.log(logging.WARNING if note.is_warning else logging.INFO, "%s", note)

    def get_job_identity(self) -> dict[str, Any] | None:
        """The stored keys that identify this input without reading it; None if it has no files."""
        if self.files is None:
            return None
        content = {
            "input": self.name,
            "columns": self.columns,
            "files": compute_fingerprint(self.files),
        }
        if scale := self.signature.row_filters.input_scale:
            content["input_scale"] = scale
        return self.options.get_job_identity() | content

    def compute_input_digests(self) -> list[str]:
        """Digests by which `partial_fit` recognizes input that a model has already counted.

        A table has one for each file, because its files hold disjoint rows. Any other stored
        input has one in all, and input in memory has none.
        """
        identity = self.get_job_identity()
        if identity is None or self.files is None:
            return []
        options = [identity.get(key) for key in ("variable", "mask")]
        if self.is_table and len(self.files) <= _MAX_FILE_DIGESTS:
            return [compute_digest([options, file]) for file in sorted(self.files.items())]
        return [compute_digest([options, identity["files"]])]

    def count_unseen_categories(self) -> dict[str, dict[str, int]]:
        """By column, the row count of each category value that the model was not fitted on."""
        return {}

    def warn_unseen_categories(self) -> None:  # noqa: B027
        """Log the result of `count_unseen_categories`."""

    def with_unseen_category_warning(self) -> Self:
        """Warn now if the input is in memory; else return a copy that warns when it is read."""
        return self
