"""Charts as inline SVG. Positions are percentages, so a chart resizes without scaling its text."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date

from markupsafe import Markup

from calibd.daemon.text import sanitize_text
from calibd.store.times import DAY, HOUR, format_iso_time, parse_time

type Point = tuple[float, float]

_MAX_MAGNITUDE = 1e300  # so that a difference is finite
_MAX_TIME_TICKS = 5  # the labels must fit a phone's screen


@dataclass(frozen=True)
class AxisScale:
    """Maps data values from `low` to `high` onto 0 to 100 percent. A tick is a value and its label."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()

    def __call__(self, value: float) -> float:
        return round(100 * (min(max(value, self.low), self.high) - self.low) / (self.high - self.low), 2)


PERCENT_SCALE = AxisScale(0, 1, [(n / 4, f"{n / 4:.0%}") for n in range(5)])


def format_compact_number(value: float) -> str:
    for size, suffix in ((1e9, "bn"), (1e6, "m"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def build_linear_scale(
    values: Iterable[float], format_label: Callable[[float], str] = format_compact_number
) -> AxisScale:
    """Return a linear scale whose bounds are round numbers that enclose `values`."""
    bounded = [min(max(value, -_MAX_MAGNITUDE), _MAX_MAGNITUDE) for value in values] or [0]
    low, high = min(bounded), max(bounded)
    if high - low <= max(abs(high) * 1e-9, 1 / _MAX_MAGNITUDE):
        high = low + max(abs(low) / 10, 0.01)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * n for n in (1, 2, 5, 10) if (high - low) / (power * n) <= 5)
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    return AxisScale(steps[0] * step, steps[-1] * step, [(n * step, format_label(n * step)) for n in steps])


def build_time_scale(times: Iterable[float]) -> AxisScale:
    """Return a time scale that encloses `times`, which are in microseconds."""
    timestamps = [int(time) for time in times]
    low, high = min(timestamps), max(timestamps)
    margin = max((high - low) // 50, HOUR)
    low, high = low - margin, high + margin
    return AxisScale(low, high, _compute_time_ticks(low, high))


def _compute_time_ticks(low: int, high: int) -> list[tuple[float, str]]:
    def to_date(time: int) -> date:
        return date.fromisoformat(format_iso_time(time)[:10])

    for step in (HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY, 14 * DAY):
        if (high - low) / step <= _MAX_TIME_TICKS:
            return [
                (
                    time,
                    format_iso_time(time)[11:16] if time % DAY else f"{to_date(time).day} {to_date(time):%b}",
                )
                for time in range(-(-low // step) * step, high + 1, step)
            ]
    first, last = (12 * bound.year + bound.month - 1 for bound in (to_date(low), to_date(high)))
    lengths = (1, 2, 3, 4, 6, *(12 * years for years in (1, 2, 5, 10, 20, 50, 100, 500, 2000)))
    step = next(months for months in lengths if (last - first) / months <= _MAX_TIME_TICKS)
    starts = [
        date(month // 12, month % 12 + 1, 1) for month in range((first // step + 1) * step, last + 1, step)
    ]
    return [
        (parse_time(start.isoformat()), str(start.year) if start.month == 1 else f"{start:%b}")
        for start in starts
    ]


class Plot:
    """An SVG chart. The `draw_` methods take data coordinates, and CSS class names as `style`."""

    def __init__(self, x: AxisScale, y: AxisScale, description: str, style: str = "") -> None:
        self.x, self.y = x, y
        self._description, self._style = description, style
        self._elements: list[Markup] = []
        for value, text in y.ticks:
            self.draw_horizontal_line(value, "grid")
            self._add_element(
                '<text class="y" x="0" dx="-8" y="{}%">{}</text>', self._get_top_percent(value), text
            )
        for value, text in x.ticks:
            self.draw_vertical_line(value, "grid")
            self._add_element('<text class="x" x="{}%" y="100%" dy="18">{}</text>', x(value), text)

    def _add_element(self, element: str, *values: object) -> None:
        self._elements.append(Markup(element).format(*map(sanitize_text, values)))

    def _get_top_percent(self, value: float) -> float:
        return round(100 - self.y(value), 2)

    def _add_path(self, points: Iterable[Point], style: str) -> None:
        """Add a path inside its own stretched viewport, since path coordinates cannot be percentages."""
        if coordinates := "L".join(f"{self.x(x):g} {self._get_top_percent(y):g}" for x, y in points):
            canvas = '<svg viewBox="0 0 100 100" preserveAspectRatio="none"><path class="{}" d="M{}"/></svg>'
            self._add_element(canvas, style, coordinates)

    def draw_line(self, points: Iterable[Point], style: str) -> None:
        self._add_path(points, f"line {style}")

    def draw_area(self, outline: Iterable[Point], style: str) -> None:
        self._add_path(outline, style)

    def draw_band(self, spans: Sequence[tuple[float, float, float]], style: str) -> None:
        """Draw an interval band. Each of `spans` is (x, lower bound, upper bound)."""
        if len(spans) == 1:
            [(x, low, high)] = spans
            self.draw_segment((x, low), (x, high), f"error-bar {style}")
        else:
            edge = [(x, low) for x, low, _ in spans] + [(x, high) for x, _, high in reversed(spans)]
            self._add_path(edge, f"band {style}")

    def draw_segment(self, start: Point, end: Point, style: str) -> None:
        ends = (
            self.x(start[0]),
            self._get_top_percent(start[1]),
            self.x(end[0]),
            self._get_top_percent(end[1]),
        )
        self._add_element('<line class="{}" x1="{}%" y1="{}%" x2="{}%" y2="{}%"/>', style, *ends)

    def draw_horizontal_line(self, y: float, style: str) -> None:
        self.draw_segment((self.x.low, y), (self.x.high, y), style)

    def draw_vertical_line(self, x: float, style: str) -> None:
        self.draw_segment((x, self.y.low), (x, self.y.high), style)

    def draw_rectangle(self, corner: Point, opposite: Point, style: str, tooltip: str = "") -> None:
        left, right = sorted((self.x(corner[0]), self.x(opposite[0])))
        top, bottom = sorted((self._get_top_percent(corner[1]), self._get_top_percent(opposite[1])))
        element = '<rect class="{}" x="{}%" y="{}%" width="{}%" height="{}%"><title>{}</title></rect>'
        self._add_element(element, style, left, top, round(right - left, 2), round(bottom - top, 2), tooltip)

    def draw_point(self, point: Point, style: str, tooltip: str = "", radius: float = 3.5) -> None:
        element = '<circle class="dot {}" cx="{}%" cy="{}%" r="{}"><title>{}</title></circle>'
        self._add_element(element, style, self.x(point[0]), self._get_top_percent(point[1]), radius, tooltip)

    def draw_label(self, point: Point, text: str, style: str, *, below: bool = False) -> None:
        """Draw `text` beside `point`, on the side with more space."""
        side, x_offset = ("end", -5) if self.x(point[0]) > 60 else ("start", 5)
        element = '<text class="label {} {}" x="{}%" y="{}%" dx="{}" dy="{}">{}</text>'
        self._add_element(
            element,
            side,
            style,
            self.x(point[0]),
            self._get_top_percent(point[1]),
            x_offset,
            14 if below else -5,
            text,
        )

    def label_axes(self, x_label: str, y_label: str) -> None:
        self._add_element('<text class="end" x="100%" y="100%" dx="14" dy="36">{} →</text>', x_label)
        self._add_element('<text x="0" y="0" dx="-40" dy="-14">↑ {}</text>', y_label)

    def __html__(self) -> Markup:
        frame = Markup('<div class="plot {}"><svg role="img" aria-label="{}">{}</svg></div>')
        return frame.format(self._style, sanitize_text(self._description), Markup().join(self._elements))
