"""Charts of results. They plot a response's values, and compute no statistics."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median_low

from calibd.calibration.scoring.registry import FORECAST_KINDS
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.curves import format_share
from calibd.daemon.render.html.labels import IDEAL_VALUES, format_score_estimate, get_score_name
from calibd.daemon.render.html.svg import (
    PERCENT_SCALE,
    AxisScale,
    Plot,
    build_linear_scale,
    build_time_scale,
    format_compact_number,
)
from calibd.store.times import parse_time

WIS_PARTS = ("underprediction", "dispersion", "overprediction")

_MIN_LOG_EVIDENCE = -4  # as a power of ten
_UNIT_SCALE = AxisScale(0, 1)


def plot_reliability(
    curve: Sequence[Document],
    kind: str,
    style: str,
    reference_curve: Sequence[Document] = (),
    scale: AxisScale = PERCENT_SCALE,
) -> Plot:
    plot = Plot(scale, scale, "Reliability diagram", "square")
    is_by_level = FORECAST_KINDS[kind].has_intervals
    plot.label_axes(*(("quantile level", "share at or below") if is_by_level else ("forecast", "happened")))
    plot.draw_segment((0, 0), (1, 1), "ideal")
    plot.draw_line(
        [(curve_bin["forecast"], curve_bin["observed"]) for curve_bin in reference_curve], "reference first"
    )
    _draw_curve(plot, curve, style)
    for curve_bin in curve:
        interval_text = (
            " ({} to {})".format(*map(format_share, curve_bin["interval"])) if curve_bin["interval"] else ""
        )
        forecast, observed = (format_share(curve_bin[field]) for field in ("forecast", "observed"))
        tooltip = f"Forecast {forecast}, observed {observed}{interval_text}"
        point_style = style if curve_bin["interval"] else f"{style} hollow"
        plot.draw_point(
            (curve_bin["forecast"], curve_bin["observed"]),
            point_style,
            f"{tooltip}; questions: {curve_bin['questions']:,}",
        )
    return plot


def plot_isotonic(curve: Sequence[Document], scale: AxisScale) -> Plot:
    plot = plot_reliability([], "binary", "first", scale=scale)
    _draw_curve(plot, curve, "first")
    return plot


def _draw_curve(plot: Plot, curve: Sequence[Document], style: str) -> None:
    _draw_bands(plot, [(curve_bin["forecast"], curve_bin["interval"]) for curve_bin in curve], style)
    plot.draw_line([(curve_bin["forecast"], curve_bin["observed"]) for curve_bin in curve], style)


def _draw_bands(plot: Plot, intervals: Sequence[tuple[float, Sequence[float] | None]], style: str) -> None:
    """Draw interval bands, with a gap at each point that has no interval."""
    for _, run in groupby(intervals, key=lambda pair: pair[1] is None):
        plot.draw_band([(x, interval[0], interval[1]) for x, interval in run if interval], style)


def plot_thumbnail(curve: Sequence[Document]) -> Plot:
    plot = Plot(_UNIT_SCALE, _UNIT_SCALE, "Reliability curve", "thumbnail")
    plot.draw_segment((0, 0), (1, 1), "ideal")
    _draw_curve(plot, curve, "first")
    return plot


def _to_log_evidence(level: float) -> float:
    return math.log10(max(level, 10.0**_MIN_LOG_EVIDENCE))


def plot_evidence_meter(level: float) -> Plot:
    plot = Plot(
        AxisScale(_MIN_LOG_EVIDENCE, 0), _UNIT_SCALE, "Evidence, on a log scale up to the threshold", "meter"
    )
    plot.draw_rectangle((_MIN_LOG_EVIDENCE, 0), (0, 1), "track")
    plot.draw_rectangle(
        (_MIN_LOG_EVIDENCE, 0), (_to_log_evidence(level), 1), "fill critical" if level >= 1 else "fill first"
    )
    return plot


def plot_share_bar(share: float) -> Plot:
    plot = Plot(_UNIT_SCALE, _UNIT_SCALE, f"{share:.0%}", "meter")
    plot.draw_rectangle((0, 0), (1, 1), "track")
    plot.draw_rectangle((0, 0), (share, 1), "fill quiet")
    return plot


def _to_log_ratio(ratio: float) -> float:
    return math.log(min(max(ratio, 1e-3), 1e3))


def build_skill_scale(skills: Sequence[Document]) -> AxisScale:
    """Return a log scale for `skills`. Very wide intervals are clipped, to keep the others readable."""
    values = [0, *(_to_log_ratio(skill["value"]) for skill in skills)]
    bounds = [*values, *(_to_log_ratio(bound) for skill in skills for bound in skill["interval"] or ())]
    return AxisScale(max(min(bounds), min(values) - 1) - 0.02, min(max(bounds), max(values) + 1) + 0.02)


def plot_skill_bar(skill: Document, axis: AxisScale) -> Plot:
    plot = Plot(axis, _UNIT_SCALE, "Relative loss, against 1", "forest")
    plot.draw_vertical_line(0, "ideal")
    if interval := skill["interval"]:
        plot.draw_segment(
            (_to_log_ratio(interval[0]), 0.5), (_to_log_ratio(interval[1]), 0.5), "error-bar first"
        )
    plot.draw_point((_to_log_ratio(skill["value"]), 0.5), "first", radius=4.5)
    return plot


def select_score_alerts(history: Document) -> list[Document]:
    """Return the alerts on a monitor's scores, and not those on a forecaster's inactivity."""
    return [alert for alert in history["alarms"] if alert["monitor"]]


def build_due_date_scale(history: Document) -> AxisScale | None:
    """Return the time scale that all of a result's charts share, or None if `history` is empty."""
    times = [period[field] for period in history["periods"] for field in ("from", "to")]
    times += [point["at"] for point in history["evidence"]]
    alert_times = [
        alert[field]
        for alert in select_score_alerts(history)
        for field in ("fired_at", "resolved_at")
        if alert[field]
    ]
    version_times = [version["began_at"] for version in history["versions"]]
    return build_time_scale(map(parse_time, times + alert_times + version_times)) if times else None


def _build_score_scale(name: str, values: list[float]) -> AxisScale:
    if name.startswith("coverage_"):
        return PERCENT_SCALE
    if name == "gap":
        return build_linear_scale(
            [*values, 0], lambda gap: f"{100 * gap:+g}".replace("-", "−") if gap else "0"
        )
    return build_linear_scale([*values, 0])


def plot_score_history(history: Document, name: str, x: AxisScale) -> Plot:
    periods = [period for period in history["periods"] if name in period["scores"]]
    periods_with_interval = [period for period in periods if name in period["intervals"]]
    if len(periods_with_interval) > 0.8 * len(periods):  # a few sparse periods must not determine the scale
        periods = periods_with_interval
    midpoints = [(parse_time(period["from"]) + parse_time(period["to"])) / 2 for period in periods]
    values = [period["scores"][name] for period in periods]
    intervals = [period["intervals"].get(name) for period in periods]
    y = _build_score_scale(name, values + [bound for interval in intervals for bound in interval or ()])
    plot = Plot(x, y, f"{get_score_name(name)} by {history['period']} of the due date")
    _draw_alerts(plot, select_score_alerts(history))
    _draw_versions(plot, history["versions"])
    if name in IDEAL_VALUES:
        plot.draw_horizontal_line(IDEAL_VALUES[name], "ideal")
    _draw_bands(plot, list(zip(midpoints, intervals, strict=True)), "first")
    plot.draw_line(zip(midpoints, values, strict=True), "first")
    for period, midpoint, value, interval in zip(periods, midpoints, values, intervals, strict=True):
        estimate = format_score_estimate(name, value, interval)
        tooltip = f"{period['from'][:10]}: {estimate}; n = {period['questions']:,}"
        plot.draw_point(
            (midpoint, value),
            "first hollow" if periods_with_interval and not interval else "first",
            tooltip,
            3,
        )
    return plot


def plot_evidence_history(history: Document, x: AxisScale) -> Plot:
    ticks = [(-4, "≤.0001"), (-2, "0.01"), (0, "1"), (2, "100")]
    plot = Plot(
        x,
        AxisScale(_MIN_LOG_EVIDENCE, 2, ticks),
        "Evidence of miscalibration by due day; an alarm fires at 1",
    )
    alerts = [alert for alert in history["alarms"] if alert["name"] == "Miscalibrated"]
    _draw_alerts(plot, alerts)
    _draw_versions(plot, history["versions"])
    plot.draw_horizontal_line(0, "threshold")
    plot.draw_label((x.low, 0), "alarm threshold", "critical")
    points = [(parse_time(point["at"]), _to_log_evidence(point["level"])) for point in history["evidence"]]
    plot.draw_line(points, "first thin")
    plot.draw_point(points[-1], "first", f"{history['evidence'][-1]['level']:.3g} times the threshold", 3)
    if alerts:
        latest = alerts[-1]
        plot.draw_label((parse_time(latest["fired_at"]), 2), f"fired {latest['fired_at'][:10]}", "critical")
    return plot


def _draw_versions(plot: Plot, versions: Sequence[Document]) -> None:
    for index, version in enumerate(versions):  # its own start, then its successor's on a lower line
        time, label = parse_time(version["began_at"]), f"@{version['version'][:16]} began"
        plot.draw_vertical_line(time, "ideal second")
        plot.draw_label((time, plot.y.low if index else plot.y.high), label, "second", below=not index)


def _draw_alerts(plot: Plot, alerts: Sequence[Document]) -> None:
    for alert in alerts:
        start = parse_time(alert["fired_at"])
        end = parse_time(alert["resolved_at"]) if alert["resolved_at"] else plot.x.high
        plot.draw_rectangle(
            (start, plot.y.low),
            (end, plot.y.high),
            "alarm",
            f"{alert['name']} fired {alert['fired_at'][:10]}",
        )
        plot.draw_vertical_line(start, "fired")


def _build_horizon_scale(rows: Sequence[Document]) -> AxisScale:
    tick_step = math.ceil(len(rows) / 10)
    return AxisScale(
        -0.5, len(rows) - 0.5, [(index, str(row["horizon"])) for index, row in enumerate(rows)][::tick_step]
    )


def plot_coverage_by_horizon(rows: Sequence[Document]) -> Plot:
    plot = Plot(
        _build_horizon_scale(rows),
        PERCENT_SCALE,
        "Coverage of the 50% and 95% intervals by horizon",
        "columns",
    )
    for name, style, x_offset in (("coverage_95", "first", 0.04), ("coverage_50", "second", -0.04)):
        scored_rows = [(index + x_offset, row) for index, row in enumerate(rows) if name in row["scores"]]
        plot.draw_horizontal_line(IDEAL_VALUES[name], f"ideal {style}")
        plot.draw_line([(x, row["scores"][name]) for x, row in scored_rows], style)
        for x, row in scored_rows:
            value, interval = row["scores"][name], row["intervals"].get(name)
            plot.draw_band([(x, interval[0], interval[1])] if interval else [], style)
            plot.draw_point(
                (x, value), style, f"{get_score_name(name)}: {format_score_estimate(name, value, interval)}"
            )
    return plot


def plot_wis_by_horizon(rows: Sequence[Document]) -> Plot:
    parts = [[row["scores"].get(name, 0) for name in WIS_PARTS] for row in rows]
    plot = Plot(
        _build_horizon_scale(rows),
        build_linear_scale([0, *map(sum, parts)]),
        "The three parts of WIS by horizon",
        "columns",
    )
    for index, sizes in enumerate(parts):
        top = 0.0
        for name, style, size in zip(WIS_PARTS, ("first", "quiet", "second"), sizes, strict=True):
            plot.draw_rectangle(
                (index - 0.28, top),
                (index + 0.28, top + size),
                f"fill {style}",
                f"{name}: {format_compact_number(size)}",
            )
            top += size
    return plot


def plot_fan_charts(fan_chart: Document) -> list[tuple[int | None, Plot]]:
    """Return each horizon with its chart of forecasts and outcomes. The charts share their scales."""
    forecasts = [{**forecast, "time": parse_time(forecast["date"])} for forecast in fan_chart["forecasts"]]
    truths = {forecast["time"]: forecast for forecast in forecasts if forecast["truth"] is not None}
    numbers = [
        value
        for forecast in forecasts
        for value in (*forecast["quantiles"], forecast["truth"])
        if value is not None
    ]
    x, y, charts = (
        build_time_scale(forecast["time"] for forecast in forecasts),
        build_linear_scale([0, *numbers]),
        [],
    )
    for horizon, horizon_forecasts in groupby(forecasts, key=lambda forecast: forecast["horizon"]):
        plot = Plot(x, y, f"Forecasts at horizon {horizon} against the truth")
        for run in _split_at_gaps(list(horizon_forecasts)):
            for low, high in ((0, 4), (1, 3)):
                spans = [
                    (forecast["time"], [forecast["quantiles"][low], forecast["quantiles"][high]])
                    for forecast in run
                ]
                _draw_bands(
                    plot,
                    [(time, None if None in interval else interval) for time, interval in spans],
                    "first",
                )
            medians = [
                (forecast["time"], forecast["quantiles"][2])
                for forecast in run
                if forecast["quantiles"][2] is not None
            ]
            plot.draw_line(medians, "first")
            if len(medians) == 1:
                plot.draw_point(medians[0], "first", radius=2.75)
        for time, forecast in truths.items():
            plot.draw_point(
                (time, forecast["truth"]), "foreground", f"{forecast['date']}: {forecast['truth']:,g}", 2.75
            )
        charts.append((horizon, plot))
    return charts


def _split_at_gaps(forecasts: list[Document]) -> Iterator[list[Document]]:
    """Split `forecasts` at missed rounds, so that no line is drawn across one."""
    steps = [later["time"] - earlier["time"] for earlier, later in pairwise(forecasts)]
    median_step = median_low(steps or [0])
    breaks = [index for index, step in enumerate(steps, 1) if step > 1.5 * median_step]
    for start, end in pairwise([0, *breaks, len(forecasts)]):
        yield forecasts[start:end]
