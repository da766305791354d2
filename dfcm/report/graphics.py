"""The HTML page's graphics: embedded map images, and the SVG layout of a chart."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dfcm.array_types import Array
from dfcm.diagnostics.raster_summaries import Overview, Thumbnails
from dfcm.report import charts
from dfcm.report.charts import Chart

_LEVELS = np.linspace(0, 1, 64)
_POINT_SIZE, _CHARACTER_WIDTH, _LINE_HEIGHT = 1.39, 6.2, 14  # in pixels
SvgPath = tuple[str, float, str]  # color, stroke width and path commands


class MapImage(NamedTuple):
    description: str
    url: str  # a data URL
    aspect: float  # width / height


def _encode_data_url(pixels: Array, palette: Array | None = None) -> str:
    """Encode RGBA values in [0, 1] or `palette` indices as a PNG data URL; RGB values as JPEG."""
    from PIL import Image

    def to_uint8(values: Array) -> Array:
        return (values * 255 + 0.5).astype(np.uint8)

    image = Image.fromarray(to_uint8(pixels) if palette is None else pixels.astype(np.uint8))
    if palette is not None:
        image.putpalette(to_uint8(palette).tobytes(), "RGBA")
    image_format, stream = "jpeg" if image.mode == "RGB" else "png", io.BytesIO()
    image.save(stream, image_format, compress_level=1, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(stream.getvalue()).decode()}"


def create_label_map(labels: Array, pixel_aspect: float = 1.0) -> MapImage:
    palette_indices = np.where(labels < 0, 0, labels % len(charts.PALETTE) + 1)
    url = _encode_data_url(
        palette_indices, _prepend_transparent(charts.hex_to_rgba(*charts.PALETTE))
    )
    return MapImage("the labels", url, _compute_aspect(labels, pixel_aspect))


def create_planes(overview: Overview) -> list[tuple[str, list[MapImage]]]:
    """Return each plane's title and maps."""
    return [(images.plane.title, _create_maps(images)) for images in overview.assemble_thumbnails()]


def _create_maps(thumbnails: Thumbnails) -> list[MapImage]:
    """Return the maps of the input, the labels and the largest membership."""
    plane, labels, confidence, source = thumbnails
    aspect, shades = (
        _compute_aspect(labels, plane.aspect),
        charts.interpolate_colors(_LEVELS, charts.CONFIDENCE_COLORS),
    )
    levels = np.where(labels < 0, 0, 1.5 + np.nan_to_num(confidence).clip(0, 1) * (len(shades) - 1))
    inputs = (
        []
        if source is None
        else [MapImage("the input", _encode_data_url(_stretch_contrast(source)), aspect)]
    )
    certainty = MapImage(
        "the largest membership", _encode_data_url(levels, _prepend_transparent(shades)), aspect
    )
    return [*inputs, create_label_map(labels, plane.aspect), certainty]


def _prepend_transparent(colors: Array) -> Array:
    return np.vstack([np.zeros(4), colors])


def _compute_aspect(pixels: Array, pixel_aspect: float) -> float:
    return float(np.clip(pixels.shape[1] / (pixels.shape[0] * pixel_aspect), 1 / 4, 8))


def _stretch_contrast(source: Array) -> Array:
    """Return RGB with each channel scaled to its 2nd to 98th percentile; missing values white."""
    channels = []
    for channel in np.moveaxis(source, -1, 0):
        finite = channel[np.isfinite(channel)]
        finite = finite[:: len(finite) // 50_000 + 1]
        low, high = np.quantile(finite, [0.02, 0.98]) if len(finite) else (0, 1)
        channels.append(np.nan_to_num((channel - low) / (high - low or 1), nan=1).clip(0, 1))
    return np.stack(channels * (3 // len(channels)), axis=-1)


@dataclass(frozen=True, eq=False)
class SvgLayout:
    """A chart's geometry in SVG pixels."""

    chart: Chart
    width: int
    plot_height: int  # of the area inside the axes
    subpixels: int = 4  # paths use integer fractions of a pixel, which are shorter than decimals

    @cached_property
    def left(self) -> int:
        longest = max(map(len, self.chart.y.ticks.values()), default=0)
        return round(10 + _CHARACTER_WIDTH * longest + (18 if self.chart.y.name else 0))

    @property
    def right(self) -> int:
        return self.width - 14

    @property
    def top(self) -> int:
        return 10 + _LINE_HEIGHT * len(self.chart.title.splitlines())

    @property
    def bottom(self) -> int:
        return self.top + self.plot_height

    @property
    def height(self) -> int:
        x, margin = self.chart.x, 22.0
        if self.chart.has_name_ticks:
            margin = 12 + 1.1 * _CHARACTER_WIDTH * min(max(map(len, x.ticks.values())), 22)
        return self.bottom + round(margin) + (16 if x.name else 0)

    def map_x(self, x: Array) -> Array:
        axis = self.chart.x
        fraction = (np.asarray(x, float) - axis.start) / (axis.end - axis.start)
        return np.round(self.left + fraction * (self.right - self.left), 2)

    def map_y(self, y: Array) -> Array:
        axis = self.chart.y
        fraction = (np.asarray(y, float) - axis.start) / (axis.end - axis.start)
        return np.round(self.bottom - np.clip(fraction, 0, 1) * self.plot_height, 2)

    @property
    def image_url(self) -> str:
        return "" if self.chart.image is None else _encode_data_url(self.chart.image)

    def iterate_paths(self) -> Iterator[SvgPath]:
        """Yield the lines and dots. A dot is a zero-length stroke; similar colors share a path."""
        for x, lines, colors, width, marker_size in self.chart.lines:
            for y, color in zip(lines, colors, strict=True):
                is_present = ~np.isnan(y)
                points, code = (
                    self._format_points(x[is_present], y[is_present]),
                    _format_colors(color[None])[0],
                )
                commands = np.where(
                    np.append(False, is_present[:-1])[is_present], "L", "M"
                ).tolist()
                yield code, width * _POINT_SIZE, "".join(map(str.__add__, commands, points))
                if marker_size:
                    yield code, marker_size * _POINT_SIZE, _format_dots(points)
        for positions, colors, size in self.chart.dots:
            dots = np.array(self._format_points(*positions.T))
            levels = np.column_stack([colors[:, :3], np.ceil(colors[:, 3] * 8) / 8])
            codes = np.broadcast_to(_format_colors(levels), len(dots))
            for code in sorted(set(codes.tolist()), key=lambda code: (code[-2:], code)):
                yield code, size * _POINT_SIZE, _format_dots(dots[codes == code].tolist())

    def iterate_bars(self) -> Iterator[tuple[str, float, float, float, float]]:
        """Yield each vertical bar's color, left, top, width and height."""
        if bars := self.chart.bars:
            lefts, rights = (self.map_x(bars.positions + side * bars.width) for side in (-0.5, 0.5))
            tops, codes = (
                self.map_y(bars.lengths),
                np.broadcast_to(_format_colors(bars.colors), len(lefts)),
            )
            sizes = np.round([rights - lefts - 1, self.bottom - tops], 2)
            yield from zip(codes, lefts, tops, *sizes, strict=True)

    def _format_points(self, x: Array, y: Array) -> list[str]:
        coordinates = np.rint(self.subpixels * np.array([self.map_x(x), self.map_y(y)])).astype(int)
        return list(map("{} {}".format, *coordinates.tolist()))


def _format_dots(points: list[str]) -> str:
    return "".join(f"M{point}h0" for point in points)


def _format_colors(colors: Array) -> Array:
    """Return `#rrggbbaa` for each color."""
    packed = np.rint(colors * 255).astype(np.uint8, order="C").view(">u4").ravel()
    distinct, inverse = np.unique(packed, return_inverse=True)
    return np.array([f"#{code:08x}" for code in distinct.tolist()])[inverse]
