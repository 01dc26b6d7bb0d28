"""The app's charts that need no script."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from calibd.connectors.crowd.state import Observation
from calibd.connectors.hub.tables import format_day
from calibd.connectors.median_width import HUB_LEVELS
from calibd.daemon.render.html.labels import use_unicode_minus
from calibd.daemon.render.html.svg import AxisScale, Plot, build_linear_scale, build_time_scale
from calibd.store.times import DAY

ENSEMBLE_STYLES = frozendict(mean="second", median="first", trimmed="third")
_MAX_RANK_TICKS = 5


class DatedQuantiles(NamedTuple):
    """One forecast's quantiles at `HUB_LEVELS`, for the target date `day`."""

    day: int
    quantiles: Sequence[float]

    def get_quantile(self, level: float) -> float:
        return self.quantiles[HUB_LEVELS.index(level)]


def format_value(value: float) -> str:
    return use_unicode_minus(f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.3g}")


def _draw_observations(plot: Plot, observations: Sequence[Observation]) -> None:
    plot.draw_line([(day * DAY, value) for day, value in observations], "thin foreground")
    for day, value in observations:
        plot.draw_point((day * DAY, value), "foreground", f"{format_day(day)}: {format_value(value)}")


def plot_past_intervals(forecasts: Sequence[DatedQuantiles], outcomes: Mapping[int, float]) -> Plot:
    """Return the 50% and 90% intervals at one horizon, against `outcomes` by day."""
    bounds = [forecast.get_quantile(level) for forecast in forecasts for level in (0.05, 0.95)]
    days = [forecast.day for forecast in forecasts]
    x = build_time_scale([(min(days) - 4) * DAY, (max(days) + 4) * DAY])
    plot = Plot(x, build_linear_scale([*bounds, *outcomes.values()]), "Your intervals against the truth")
    half_width = min(2 * DAY, (x.high - x.low) / 50)
    for forecast in forecasts:
        left, right = forecast.day * DAY - half_width, forecast.day * DAY + half_width
        for level in (0.05, 0.25):
            low, high = forecast.get_quantile(level), forecast.get_quantile(round(1 - level, 2))
            tooltip = f"{1 - 2 * level:.0%} between {format_value(low)} and {format_value(high)}"
            plot.draw_rectangle((left, low), (right, high), "band first", tooltip)
        median = forecast.get_quantile(0.5)
        plot.draw_segment((left, median), (right, median), "line first")
    plot.draw_line(
        [(day * DAY, value) for day, value in sorted(outcomes.items())], "thin reference foreground"
    )
    for forecast in forecasts:
        if (outcome := outcomes.get(forecast.day)) is not None:
            is_covered = forecast.get_quantile(0.05) <= outcome <= forecast.get_quantile(0.95)
            tooltip = f"{format_day(forecast.day)}: {format_value(outcome)}"
            plot.draw_point(
                (forecast.day * DAY, outcome), "foreground" if is_covered else "critical", tooltip, 4.5
            )
    return plot


def plot_round(
    observations: Sequence[Observation],
    members: Mapping[str, Sequence[DatedQuantiles]],
    ensembles: Mapping[str, Sequence[DatedQuantiles]],
) -> Plot:
    """Return each member's medians beside the ensembles', with the median ensemble's intervals."""
    central = ensembles["median"]
    observations = [item for item in observations if central[0].day - 70 <= item[0] <= central[-1].day]
    values = [row.get_quantile(level) for row in central for level in (0.05, 0.95)]
    values += [row.get_quantile(0.5) for rows in members.values() for row in rows]
    days = [*(day for day, _ in observations), central[0].day - 7, central[-1].day]
    y = build_linear_scale([*values, *(value for _, value in observations)])
    plot = Plot(build_time_scale(day * DAY for day in days), y, "Each forecast and the ensembles", "tall")
    for low, high in ((0.05, 0.95), (0.25, 0.75)):
        plot.draw_band(
            [(row.day * DAY, row.get_quantile(low), row.get_quantile(high)) for row in central], "first"
        )
    lines = [(name, rows, "thin reference quiet", 2.5) for name, rows in members.items()]
    lines += [(name, rows, ENSEMBLE_STYLES[name], 4.0) for name, rows in ensembles.items()]
    for name, rows, style, radius in lines:
        medians = [(row.day * DAY, row.get_quantile(0.5)) for row in rows]
        plot.draw_line(medians, style)
        for point in medians:
            plot.draw_point(point, style.split()[-1], f"{name}: {format_value(point[1])}", radius)
    _draw_observations(plot, observations)
    return plot


def plot_ranks(ranks: Mapping[str, Sequence[tuple[int, int]]], highlighted: str | None) -> Plot:
    """Return each forecaster's (forecast day, rank), with rank 1 at the top."""
    points = [*history for history in ranks.values()]
    last_rank = max(rank for _, rank in points)
    ticks = [(-rank, str(rank)) for rank in range(1, last_rank + 1, -(-last_rank // _MAX_RANK_TICKS))]
    x = build_time_scale([(min(points)[0] - 2) * DAY, (max(points)[0] + 2) * DAY])
    plot = Plot(x, AxisScale(-last_rank - 0.3, -0.7, ticks), "Rank by forecast date")
    for name in sorted(ranks, key=lambda name: name == highlighted):
        style, radius = ("first", 5.0) if name == highlighted else ("quiet", 2.5)
        if name == highlighted:
            plot.draw_line([(day * DAY, -rank) for day, rank in ranks[name]], style)
        for day, rank in ranks[name]:
            plot.draw_point((day * DAY, -rank), style, f"{name}: rank {rank} on {format_day(day)}", radius)
    return plot
