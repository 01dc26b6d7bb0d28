"""The strips, overlay and skill plots of a `distributions` response."""

import math
import re
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import pairwise

from calibd.connectors.hub.bins import get_week_end
from calibd.connectors.hub.tables import parse_day
from calibd.connectors.hub.tasks import get_season_year
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.html.svg import AxisScale, Plot, Point, build_linear_scale, format_compact_number

OVERLAY_TONES = ("first", "second", "third", "fourth", "fifth")
_MAX_NAMED_OPTIONS = 7
_MAX_SKILL_RATIO = 3  # the range of a skill plot, on either side of 1
_UNIT_SCALE = AxisScale(0, 1)


class DistributionPlots:
    def __init__(self, document: Document) -> None:
        self._document, self._edges = document, document["edges"]
        self._dates = _parse_week_options(document)
        self._scale = AxisScale(self._edges[0], self._edges[-1])
        self._ticks = self._build_ticks()

    def format_option(self, option: str) -> str:
        day = self._dates.get(option)
        return f"week ending {day.day} {day:%b %Y}" if day else option.replace("_", " ")

    def format_truth(self) -> str:
        truth = self._document["truth"]
        return ", ".join(map(self.format_option, truth["options"])) or f"{truth['value'] or 0:,.6g}"

    def describe_forecast(self, row: Document) -> str:
        if options := self._document["options"]:
            probability, option = max(zip(row["probabilities"], options, strict=True))
            return f"Most likely {self.format_option(option)}, at {probability:.0%}"
        low, _, median, _, high = (
            value if value is None else format_compact_number(value) for value in row["quantiles"]
        )
        parts = [median and f"median {median}", low and high and f"90% between {low} and {high}"]
        return "; ".join(filter(None, parts)).capitalize()

    def _build_ticks(self) -> list[tuple[float, str]]:
        options = self._document["options"]
        if not options:
            ticks = build_linear_scale([self._scale.low, self._scale.high]).ticks
            return [tick for tick in ticks if self._scale.low <= tick[0] <= self._scale.high]
        if self._dates:
            days = [self._dates.get(option) for option in options]
            return [
                (index + 0.5, f"{day:%b}")
                for index, day in enumerate(days)
                if day and day.day <= 7 and (len(days) < 20 or day.month % 2)
            ] + [(index + 0.5, options[index]) for index, day in enumerate(days) if day is None]
        step = math.ceil(len(options) / _MAX_NAMED_OPTIONS)
        return [(index + 0.5, self.format_option(options[index])) for index in range(0, len(options), step)]

    @property
    def option_labels(self) -> list[str]:
        """The labels of a few named options, which are laid out as text that can wrap."""
        options = self._document["options"]
        return [] if self._dates or len(options) > _MAX_NAMED_OPTIONS else [*map(self.format_option, options)]

    def plot_axis(self) -> Plot:
        return Plot(
            AxisScale(self._scale.low, self._scale.high, self._ticks), _UNIT_SCALE, "Axis", "strip-axis"
        )

    def plot_strip(self, row: Document, tone: str) -> Plot:
        plot = Plot(self._scale, _UNIT_SCALE, self.describe_forecast(row), "strip")
        for value, _ in () if self.option_labels else self._ticks:
            plot.draw_vertical_line(value, "grid")
        # A few options are drawn to one scale. Densities are not, or a sharp one would flatten the rest.
        peak = 1 if self.option_labels else max(row["probabilities"]) or 1
        steps = self._build_steps([0.9 * probability / peak for probability in row["probabilities"]])
        plot.draw_area([(self._scale.low, 0), *steps, (self._scale.high, 0)], f"density {tone}")
        if (median := row["quantiles"][2]) is not None:
            is_within = self._scale.low <= median <= self._scale.high
            if is_within:
                plot.draw_segment((median, 0), (median, 0.9), f"median {tone}")
            else:
                plot.draw_label((median, 0.15), f"median {format_compact_number(median)}", "quiet")
        self._draw_truth(plot)
        return plot

    def plot_overlay(self, rows: Sequence[Document]) -> Plot:
        y_scale = build_linear_scale(
            [0, *(max(row["probabilities"]) for row in rows)], lambda value: f"{100 * value:.3g}%"
        )
        plot = Plot(
            AxisScale(self._scale.low, self._scale.high, self._ticks), y_scale, "The chosen distributions"
        )
        for row, tone in zip(rows, OVERLAY_TONES, strict=False):
            plot.draw_line(self._build_steps(row["probabilities"]), tone)
        self._draw_truth(plot)
        return plot

    def plot_skill(self, row: Document) -> Plot:
        """Plot the skill at each round so far. Better is higher, and the dashes are the average."""
        history, limit = row["skill_history"], math.log(_MAX_SKILL_RATIO)
        plot = Plot(
            AxisScale(0, max(len(history) - 1, 1)), AxisScale(-limit, limit), "Skill by round", "sparkline"
        )
        plot.draw_horizontal_line(0, "ideal")
        points = [(index, -math.log(skill)) for index, skill in enumerate(history) if skill]
        plot.draw_line(points, "thin foreground")
        for point in points[-1:]:
            plot.draw_point(point, "foreground", radius=2.5)
        return plot

    def _build_steps(self, heights: Sequence[float]) -> list[Point]:
        inset = 0.08 if self.option_labels else 0
        steps: list[Point] = []
        for (start, end), height in zip(pairwise(self._edges), heights, strict=True):
            top = [(start + inset, height), (end - inset, height)]
            steps += [(start + inset, 0), *top, (end - inset, 0)] if inset else top
        return steps

    def _draw_truth(self, plot: Plot) -> None:
        truth, options = self._document["truth"] or {"value": None, "options": []}, self._document["options"]
        positions = [options.index(option) + 0.5 for option in truth["options"] if option in options]
        if not options and truth["value"] is not None:
            is_bin = bool(truth["options"]) and all(
                row["kind"] == "categorical" for row in self._document["forecasts"]
            )
            positions = [truth["value"] + is_bin * (self._edges[1] - self._edges[0]) / 2]
        for position in positions:
            plot.draw_vertical_line(position, "observed")


def _parse_week_options(document: Document) -> dict[str, date]:
    """Return the last day of each option that is a week: a date, or the number of a week in the season."""
    options = [option for option in document["options"] if option != "none"]
    try:
        if options and all(re.fullmatch(r"\d\d?", option) for option in options):
            season = get_season_year(parse_day(document["round"]))
            days = {option: get_week_end(season, int(option)) for option in options if 1 <= int(option) <= 53}
            is_season = options[0] == "40" and len(days) == len(options)
            return {option: date(1970, 1, 1) + timedelta(day) for option, day in days.items() if is_season}
        return {option: date.fromisoformat(option) for option in options}
    except ValueError:
        return {}
