"""The PIT histogram, and reliability diagrams on log-odds axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from calibd.daemon.queries.responses import Document
from calibd.daemon.render.curves import format_share, list_log_odds_ticks
from calibd.daemon.render.html.svg import PERCENT_SCALE, AxisScale, Plot, build_linear_scale


@dataclass(frozen=True)
class LogOddsScale(AxisScale):
    """A scale of probabilities on which those near 0 and 1 are spread out."""

    @override
    def __call__(self, value: float) -> float:
        low, high, position = (
            math.log(share / (1 - share))
            for share in (self.low, self.high, min(max(value, self.low), self.high))
        )
        return round(100 * (position - low) / (high - low), 2)


def build_probability_scale(adaptive_curve: Sequence[Document]) -> AxisScale:
    """Return a log-odds scale that encloses `adaptive_curve`, or the linear scale if it is empty."""
    if not adaptive_curve:
        return PERCENT_SCALE
    ticks = list_log_odds_ticks(adaptive_curve)
    return LogOddsScale(ticks[0][0], ticks[-1][0], ticks[:: math.ceil(len(ticks) / 6)])


def plot_pit_histogram(bins: Sequence[Document]) -> Plot:
    tops = [pit_bin["interval"][1] if pit_bin["interval"] else pit_bin["share"] for pit_bin in bins]
    y = build_linear_scale([0, 0.15, *tops], lambda share: f"{share:.0%}")
    plot = Plot(PERCENT_SCALE, y, "PIT histogram", "square")
    plot.label_axes("level of the outcome", "share of outcomes")
    for pit_bin in bins:
        low, high, share = pit_bin["low"], pit_bin["high"], pit_bin["share"]
        tooltip = f"Levels {low:.0%} to {high:.0%}: {format_share(share)} of outcomes"
        plot.draw_rectangle((low + 0.006, 0), (high - 0.006, share), "fill quiet", tooltip)
        if interval := pit_bin["interval"]:
            plot.draw_band([((low + high) / 2, interval[0], interval[1])], "first")
    plot.draw_horizontal_line(1 / len(bins), "ideal")
    return plot
