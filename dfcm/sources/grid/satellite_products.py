"""Recognize Landsat and Sentinel-2 scenes, and find their reflectance and quality bands."""

import functools
import operator
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dfcm.errors import InputError, format_names
from dfcm.sources.file_listing import InputFiles, get_path_sort_key
from dfcm.sources.grid.schema import UNNAMED_VARIABLE, GridSchema
from dfcm.sources.options import ReadOptions
from dfcm.sources.schema import FeatureSignature, SourceSchema, expand_patterns
from dfcm.storage.location import Location

DescribeFiles = Callable[[InputFiles, ReadOptions], SourceSchema]  # the registry's format dispatch


class _Product(NamedTuple):
    name: str
    file_pattern: str  # of a file's stem, with the groups `scene` and `band`
    reflectance_pattern: str  # of the bands that are features by default
    rgb_bands: tuple[str, ...]
    quality_paths: tuple[str, ...]  # relative to a band's directory, in order of preference


_LANDSAT = r"(?P<scene>{}\w\w_\w+?_(T1|T2|RT)_)(?P<band>\w+)"
_SENTINEL = r"(?!MSK_)(?P<scene>[^\W_].*_|)(?P<band>B[01]\d|B8A|SCL|TCI|AOT|WVP)(_\d0m)?"
_OLI_RGB, _TM_RGB, _QA = ("B4", "B3", "B2"), ("B3", "B2", "B1"), ("{}QA_PIXEL",)
_SCL = ("{}SCL_20m", "{}SCL", "../R20m/{}SCL_20m", "../R20m/{}SCL", "{}SCL_60m", "{}SCL_10m")
_PRODUCTS = (
    _Product("Landsat 8-9 L2", _LANDSAT.format("L[CO]0[89]_L2"), "SR_B[1-7]", _OLI_RGB, _QA),
    _Product("Landsat 8-9 L1", _LANDSAT.format("L[CO]0[89]_L1"), "B[1-7]", _OLI_RGB, _QA),
    _Product("Landsat 4-7 L2", _LANDSAT.format("L[TE]0[457]_L2"), "SR_B[1-57]", _TM_RGB, _QA),
    _Product("Landsat 4-7 L1", _LANDSAT.format("L[TE]0[457]_L1"), "B[1-57]", _TM_RGB, _QA),
    _Product("Landsat MSS", _LANDSAT.format("LM0[1-5]_L1"), "B[1-7]", (), _QA),
    _Product(
        "Sentinel-2",
        _SENTINEL,
        "B0[2-8]|B8A|B1[12]",  # B01, B09 and B10 measure the atmosphere
        ("B04", "B03", "B02"),
        (*_SCL, "../QI_DATA/MSK_CLASSI_B00"),
    ),
)
_RASTER_SUFFIXES = (".tif", ".tiff", ".jp2")
# A list of files that includes one of these is a whole scene rather than a selection of bands.
_ANCILLARY_BAND = re.compile(r".*QA.*|[SV][AZ]A|SCL|TCI")
# The fill value of these bands is 0, which JPEG 2000 cannot declare.
_SPECTRAL_BAND = re.compile(r"(S[RT]_)?B\d.*")
_SCENE_ID = re.compile(r"L[COTEM]0\d_|T\d\d[A-Z]{3}_")
_RESOLUTION_DIRECTORY = re.compile(r"/R\d0m$")


@dataclass(frozen=True, eq=False, repr=False)
class SatelliteScene:
    product: _Product
    prefix: str  # shared by the file names
    bands: dict[str, Location]  # each at its finest resolution
    other_rasters: list[Location]
    inputs: InputFiles
    describe_files: DescribeFiles

    def find_quality_file(self) -> Location | None:
        band = next(iter(self.bands.values()))
        suffix = posixpath.splitext(band.path)[1]
        paths = [
            posixpath.normpath(f"{band.parent.name}/{path.format(self.prefix)}{suffix}")
            for path in self.product.quality_paths
        ]
        return next((file for path in paths if (file := band.parent.parent / path).exists()), None)

    def has_file(self, file: Location) -> bool:
        is_band = re.fullmatch(self.product.file_pattern, posixpath.splitext(file.name)[0])
        return bool(is_band or (self.prefix and file.name.startswith(self.prefix)))

    def get_default_bands(self) -> list[str]:
        return [name for name in self.bands if re.fullmatch(self.product.reflectance_pattern, name)]

    def describe_selected_bands(self, options: ReadOptions) -> GridSchema:
        """Open only the selected bands, since the others may be on other grids."""
        names = expand_patterns(options.columns or self.get_default_bands(), self.bands)
        if unknown := [name for name in names if name not in self.bands]:
            raise InputError(
                f"{self.inputs.origin} has no band {format_names(unknown)}. It has: "
                f"{format_names(self.bands, 30)}."
            )
        return self._describe_bands({name: self.bands[name] for name in names}, options)

    def describe_for_model(
        self, schema: GridSchema, options: ReadOptions, model: FeatureSignature
    ) -> GridSchema:
        """Return `schema` with the bands that `model` was fitted with."""
        other_products = {product.name for product in _PRODUCTS} - {self.product.name}
        if fitted_on := other_products.intersection(model.variable or ()):
            raise InputError(
                f"The model was fitted on {fitted_on.pop()}, and {self.inputs.origin} is "
                f"{self.product.name}, whose bands differ. Fit a model on this product."
            )
        # A list of Level 2 files names its bands without the prefix that they share.
        files = {n: self.bands.get(n) or self.bands.get(f"SR_{n}") for n in model.features or ()}
        existing = {name: file for name, file in files.items() if file}
        current_bands = schema.variables[self.product.name].labels["band"]
        if options.columns or not existing or existing.keys() == set(current_bands):
            return schema
        return replace(self._describe_bands(existing, options), masks=schema.masks)

    def _describe_bands(self, files: dict[str, Location], options: ReadOptions) -> GridSchema:
        from dfcm.sources.grid.gdal_reader import add_companion_files

        names = sorted(files, key=lambda name: get_path_sort_key(files[name].name))
        if all(map(_SPECTRAL_BAND.fullmatch, names)):
            options = replace(options, na_values=(*options.na_values, "0"))
        schema = self.describe_files(
            InputFiles.from_locations([files[name] for name in names]), options
        )
        assert isinstance(schema, GridSchema) and schema.inputs
        variable = schema.variables[UNNAMED_VARIABLE]
        if variable.shape[0] != len(names):
            raise InputError(
                f"One of {format_names(names)} has several bands. Give its file alone, without "
                "columns=."
            )
        variable = replace(variable, labels={"band": names}, rgb_features=self.product.rgb_bands)
        inputs = self.inputs.filter_files(
            functools.partial(operator.contains, set(schema.inputs.files))
        )
        return replace(
            schema,
            variables={self.product.name: variable},
            notes=[note for note in schema.notes if note.kind != "stacked"],
            inputs=add_companion_files(inputs, schema.inputs.locations),
            scene=self,
        )

    def summarize_selection(self, features: Sequence[str]) -> str:
        unused = [name for name in self.bands if not {name, name.removeprefix("SR_")} & {*features}]
        unused += [file.name for file in self.other_rasters]
        text = f"This is a {self.product.name} scene. Its features are {format_names(features, 13)}"
        if unused:
            text += f", and not {format_names(unused, 20)}"
        return f"{text}. columns= (--columns) can override that."


def _get_resolution(file: Location) -> int:
    """Return the resolution in meters from the name of `file` or its directory, or 0."""
    matches = re.findall(r"[R_](\d0)m\b", f"{file.parent.name}/{file.name}")
    return int(matches[-1]) if matches else 0


def _find_scenes(inputs: InputFiles, describe_files: DescribeFiles) -> list[SatelliteScene]:
    """Return the scenes that have at least one reflectance band."""
    paths = [path for path in inputs.files if path.lower().endswith(_RASTER_SUFFIXES)]
    groups: dict[tuple[_Product, str, str], dict[str, Location]] = {}
    unmatched = []
    for file in sorted(map(inputs.first_location.with_path, paths), key=_get_resolution):
        stem = posixpath.splitext(file.name)[0]
        for product in _PRODUCTS:
            if match := re.fullmatch(product.file_pattern, stem):
                key = product, match["scene"], _RESOLUTION_DIRECTORY.sub("", file.parent.path)
                groups.setdefault(key, {}).setdefault(match["band"], file)
                break
        else:
            unmatched.append(file)
    others = [file for file in unmatched if file.parent.name != "QI_DATA" and file.name[0] != "."]
    scenes = []
    for (product, prefix, _), bands in groups.items():
        ordered = {name: bands[name] for name in sorted(bands, key=get_path_sort_key)}
        scenes.append(SatelliteScene(product, prefix, ordered, others, inputs, describe_files))
    return [scene for scene in scenes if scene.get_default_bands()]


def describe_scene_or_files(
    inputs: InputFiles, options: ReadOptions, describe_files: DescribeFiles
) -> SourceSchema:
    """Describe a whole scene by its product's rules, and other files with `describe_files`."""
    if not (scenes := _find_scenes(inputs, describe_files)):
        return describe_files(inputs, options)
    scene = scenes[0]
    has_ancillary = any(_ANCILLARY_BAND.fullmatch(name) for s in scenes for name in s.bands)
    if has_ancillary and len(scenes) > 1:
        first, second = (next(iter(s.bands.values())) for s in scenes[:2])
        raise InputError(
            f"{inputs.origin} holds {len(scenes)} scenes, such as those of {first} and {second}. "
            "Give one scene, or only band files with a pattern such as '*_B0[2-8]*'."
        )
    is_scene_directory = (
        len(scenes) == len(inputs.origin.locations) == 1
        and _SCENE_ID.match(scene.prefix)
        and inputs.first_location.is_directory()
    )
    if has_ancillary or is_scene_directory:
        named = [file for file in inputs.origin.locations if file.path in inputs.files]
        if unrelated := [file for file in named if not scene.has_file(file)]:
            raise InputError(
                f"{unrelated[0]} is not part of this {scene.product.name} scene. To stack it with "
                "the scene's bands, name only band files, and give the quality band as mask=."
            )
        return scene.describe_selected_bands(options)
    schema = describe_files(inputs, options)
    if isinstance(schema, GridSchema) and (variable := schema.variables.get(UNNAMED_VARIABLE)):
        variable = replace(variable, rgb_features=scene.product.rgb_bands)
        return replace(schema, variables={UNNAMED_VARIABLE: variable})
    return schema
