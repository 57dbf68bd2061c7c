"""Chart geometry in SVG coordinates. The `figures.html` template renders it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from .media import LatentProjection

WIDTH, HEIGHT = 340, 210
LEFT, RIGHT, TOP, BOTTOM = 46, 324, 10, 186
SCATTER_SIZE, SCATTER_MARGIN = 340, 12
MAX_MARKERS, MAX_BANDS, MAX_LINKS = 12, 6, 60

Series = Mapping[float, Sequence[float]]
"""Maps each x value to the y values of all seeds."""
Point = tuple[float, float]


@dataclass(frozen=True)
class Trace:
    """One series as SVG path data. `style` is the index of its color and dash pattern."""

    name: str
    style: int
    line: str = ""
    band: str = ""
    markers: str = ""


@dataclass(frozen=True)
class Chart:
    """A line chart. Ticks and horizontal `reference_lines` are (SVG coordinate, label) pairs."""

    title: str
    x_label: str
    traces: list[Trace]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    reference_lines: list[tuple[float, str]]


class _Axis:
    """A linear map from the range of `values` to [start, end]. `snap` extends it to tick values."""

    def __init__(self, values: Sequence[float], start: int, end: int, snap: bool) -> None:
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
            low, high = low - abs(low) / 2, high + (abs(low) / 2 if abs(low) > 1e-9 else 1)
        power: float = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(x * power for x in (1, 2, 5, 10, 20) if 5 * x * power >= high - low)
        first, last = round(low / step, 9), round(high / step, 9)
        if snap:
            first, last = math.floor(first), math.ceil(last)
        self._low, self._start, self._scale = first * step, start, (end - start) / (last - first)
        self._step: float = step
        tick_values = (n * step for n in range(math.ceil(first), math.floor(last) + 1))
        self.ticks = [(self.to_coordinate(value), _format_tick(value)) for value in tick_values]

    def to_coordinate(self, value: float) -> float:
        """Convert a data `value` to an SVG coordinate."""
        return round(self._start + (value - self._low) / self._step * self._scale, 1)


def _format_tick(value: float) -> str:
    for factor, si_prefix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if abs(value) >= factor:
            return f"{value / factor:g}{si_prefix}"
    return f"{value:g}"


def build_line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Series],
    order: Sequence[str] = (),
    references: Mapping[str, float] | None = None,
) -> Chart | None:
    """Plot the mean of each of `series`, with a band from the minimum to the maximum seed.

    Args:
        order: Series names in style order. Charts with the same `order` use the same colors.
        references: The y value of each horizontal reference line, by label.

    Returns:
        The chart, or None if `series` has no finite value.
    """
    finite = {name: points for name in series if (points := _filter_finite_points(series[name]))}
    if not finite:
        return None
    references, show_bands = references or {}, len(finite) <= MAX_BANDS
    all_points = [point for points in finite.values() for point in points]
    y_values = [y for _, ys in all_points for y in (ys if show_bands else [fmean(ys)])]
    x_axis = _Axis([0, *(x for x, _ in all_points)], LEFT, RIGHT, snap=False)
    y_axis = _Axis([*y_values, *references.values()], BOTTOM, TOP, snap=True)

    def to_coordinates(points: Iterable[Point]) -> list[Point]:
        return [(x_axis.to_coordinate(x), y_axis.to_coordinate(y)) for x, y in points]

    traces = []
    for name, points in finite.items():
        means = to_coordinates((x, fmean(ys)) for x, ys in points)
        outline = [(x, min(ys)) for x, ys in points] + [(x, max(ys)) for x, ys in reversed(points)]
        has_band = show_bands and any(len(ys) > 1 for _, ys in points)
        band = _format_line(to_coordinates(outline)) if has_band else ""
        markers = _format_markers(means) if len(means) <= MAX_MARKERS else ""
        style = list(order or finite).index(name)
        traces.append(Trace(name, style, _format_line(means), band, markers))
    reference_lines = [(y_axis.to_coordinate(y), label) for label, y in references.items()]
    return Chart(title, x_label, traces, x_axis.ticks, y_axis.ticks, reference_lines)


def _filter_finite_points(series: Series) -> list[tuple[float, list[float]]]:
    return [(x, ys) for x in sorted(series) if (ys := list(filter(math.isfinite, series[x])))]


def build_scatter_plot(latents: LatentProjection) -> tuple[list[Trace], str]:
    """Plot `latents` with equal x and y scales.

    Returns:
        A trace per modality, and an SVG path that links the modalities' points for each of the
        first `MAX_LINKS` samples.
    """
    xs, ys = zip(*(point for points in latents.points.values() for point in points), strict=True)
    scale = (SCATTER_SIZE - 2 * SCATTER_MARGIN) / (max(max(xs) - min(xs), max(ys) - min(ys)) or 1)
    x_mid, y_mid, center = (max(xs) + min(xs)) / 2, (max(ys) + min(ys)) / 2, SCATTER_SIZE / 2

    def to_coordinates(point: Point) -> Point:
        x, y = point
        return round(center + (x - x_mid) * scale), round(center - (y - y_mid) * scale)

    points = {name: list(map(to_coordinates, values)) for name, values in latents.points.items()}
    links = list(zip(*points.values(), strict=False))[:MAX_LINKS]
    traces = [Trace(x, style, markers=_format_markers(points[x])) for style, x in enumerate(points)]
    return traces, "".join(map(_format_line, links))


def _format_line(points: Iterable[Point]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in points)


def _format_markers(points: Iterable[Point]) -> str:
    """Encode `points` as zero-length round-capped strokes, a tenth the size of <circle> tags."""
    return "".join(f"M{x:g},{y:g}h0" for x, y in points)
