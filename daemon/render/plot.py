"""`report --plot`: reliability diagrams as a figure, with a curve for each as-of time."""

import io
import math
import warnings
from collections.abc import Sequence
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calibd.calibration.scoring.registry import FORECAST_KINDS
from calibd.daemon.errors import UserError
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.curves import get_adaptive_curve, list_log_odds_ticks
from calibd.daemon.render.formatting import format_subject
from calibd.daemon.render.html.labels import get_subject_key
from calibd.daemon.text import format_brief_time, format_count

MAX_PANELS = 24

_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "calibd", "font.size": 9}


def plot_reliability_figure(reports: Sequence[Document]) -> Figure:
    """Return a figure with a panel for each subject, and in it a curve for each of `reports`."""
    reports = sorted(reports, key=lambda report: str(report["as_of"]))
    panels: dict[tuple[str | None, ...], dict[int, Document]] = {}
    for report_index, report in enumerate(reports):
        for result in report["results"]:
            if result["curve"]:
                panels.setdefault(get_subject_key(result), {})[report_index] = result
    if not panels:
        raise UserError("no forecast counts in this view, so there is no curve to plot; `report` says why")
    if len(panels) > MAX_PANELS:
        raise UserError(
            f"a figure holds {MAX_PANELS} results, and there are {len(panels):,}; use --forecaster or --pool"
        )
    column_count = min(len(panels), 2 if len(panels) == 4 else 3)
    row_count = math.ceil(len(panels) / column_count)
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.4 * column_count, 4.5 * row_count), layout="constrained")
        for panel_number, results in enumerate(panels.values(), 1):
            _draw_panel(figure.add_subplot(row_count, column_count, panel_number), results, reports)
    return figure


def _draw_panel(axes: Axes, results: dict[int, Document], reports: Sequence[Document]) -> None:
    adaptive_bins = [curve_bin for result in results.values() for curve_bin in get_adaptive_curve(result)]
    ticks = dict(list_log_odds_ticks(adaptive_bins)) if adaptive_bins else {}
    limits = (min(ticks), max(ticks)) if ticks else (0, 1)
    axes.plot(limits, limits, color="0.6", linestyle="--", linewidth=1)
    for report_index, result in results.items():
        colour = colormaps["viridis"](
            0.25 + 0.55 * (len(reports) - 1 - report_index) / max(len(reports) - 1, 1)
        )
        curve = get_adaptive_curve(result) or result["curve"]
        forecasts = np.clip([curve_bin["forecast"] for curve_bin in curve], *limits)
        low, high = zip(*(curve_bin["interval"] or (math.nan, math.nan) for curve_bin in curve), strict=True)
        as_of_text = format_brief_time(reports[report_index]["as_of"]).removesuffix(" 00:00 UTC")
        label = f"{as_of_text}, {format_count(result['questions'], 'question')}"
        axes.fill_between(
            forecasts, np.clip(low, *limits), np.clip(high, *limits), color=colour, alpha=0.16, linewidth=0
        )
        observed = np.clip([curve_bin["observed"] for curve_bin in curve], *limits)
        axes.plot(forecasts, observed, "o-", color=colour, markersize=3.5, label=label, clip_on=False)
    is_by_level = FORECAST_KINDS[result["kind"]].has_intervals
    axes.set(
        xlim=limits,
        ylim=limits,
        xscale="logit" if ticks else "linear",
        yscale="logit" if ticks else "linear",
        aspect="equal",
        xlabel="Quantile level" if is_by_level else "Forecast probability",
        ylabel="Share at or below" if is_by_level else "Share that happened",
        title=(
            f"{fill(format_subject(result), 48, max_lines=2)}\ncorrection: {result['correction']}; 95% bands"
        ),
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
        if ticks:
            axis.set_ticks(list(ticks), list(ticks.values()))
            axis.set_ticks([], minor=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="As of", frameon=False, loc="upper left", alignment="left")


def encode_figure(figure: Figure, file_format: str) -> bytes:
    output = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(output, format=file_format, dpi=160)
    return output.getvalue()
