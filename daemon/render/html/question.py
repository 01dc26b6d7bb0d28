"""Text and charts for one question's forecasts and outcome."""

import json
from collections import defaultdict

import numpy as np

from calibd.calibration.scoring import cdf
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.html.svg import PERCENT_SCALE, AxisScale, Plot, build_linear_scale, build_time_scale
from calibd.daemon.text import format_count
from calibd.store.times import EARLIEST, LATEST, SECOND, format_iso_time, parse_time

_SERIES_STYLES = ("first", "second", "third", "fourth", "fifth")

_LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)


def _is_date_question(question: Document) -> bool:
    """Return whether the question's values are dates, in seconds since the Unix epoch."""
    return bool(question["spec"]) and question["spec"].get("unit") == "date"


def _format_value(value: float, question: Document) -> str:
    if _is_date_question(question):
        return format_iso_time(int(value) * SECOND)[:10]
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def format_outcome(resolution: Document, question: Document) -> str:
    status, outcome = resolution["status"], resolution["outcome"]
    if status != "resolved":
        return str(status or "open").capitalize()
    if resolution["label"]:
        return ", ".join(map(str, resolution["label"]))
    if not isinstance(outcome, int | float):
        return f"{outcome} the range".capitalize() if outcome else "None of the options"
    if question["kind"] in ("binary", None) and outcome in (0, 1):
        return "Yes" if outcome else "No"
    return _format_value(outcome, question)


def _get_quantiles(forecast: Document) -> list[float | None]:
    """Return the forecast's quantile at each of `_LEVELS`, or None where it has none."""
    axis, vector = forecast["axis"], forecast["vector"]
    if not vector or axis["kind"] == "categorical":
        return [None] * len(_LEVELS)
    if axis["kind"] in ("mean", "median"):
        return [vector[0] if level == 0.5 else None for level in _LEVELS]
    if axis["kind"] == "sample":
        return list(np.quantile(vector, _LEVELS).tolist())
    if axis["kind"] == "quantile":
        return list(map(dict(zip(axis["levels"], vector, strict=True)).get, _LEVELS))
    values = cdf.denormalize_position(
        np.interp(_LEVELS, vector, np.linspace(0, 1, len(vector))), axis
    ).tolist()
    return [
        value if vector[0] <= level <= vector[-1] else None
        for level, value in zip(_LEVELS, values, strict=True)
    ]


def format_forecast(forecast: Document, question: Document) -> str:
    if forecast["value"] is not None:
        return f"{forecast['value']:.1%}"
    if not forecast["vector"]:
        return "withdrawn"
    if forecast["axis"]["kind"] == "categorical":
        ranked_options = sorted(
            zip(forecast["vector"], forecast["axis"]["options"], strict=True), reverse=True
        )
        return "; ".join(
            f"{option}: {probability:.0%}" for probability, option in ranked_options[:3]
        ) + "; …" * (len(ranked_options) > 3)
    low, _, median, _, high = _get_quantiles(forecast)
    if median is None:
        return (
            "no median in range"
            if forecast["axis"]["kind"] == "cdf"
            else format_count(len(forecast["vector"]), "quantile")
        )
    bounds = [_format_value(bound, question) for bound in (low, high) if bound is not None]
    return _format_value(median, question) + (
        f" (95%: {bounds[0]} to {bounds[1]})" if len(bounds) == 2 else ""
    )


def format_metadata(forecast: Document) -> list[tuple[str, str]]:
    """Return the names and values of the forecast's metadata, as text."""
    return [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in (forecast["metadata"] or {}).items()
    ]


def _group_by_forecaster(question: Document) -> dict[str, list[Document]]:
    """Return each forecaster's forecasts in time order, starting with the forecaster who has most."""
    series = defaultdict(list)
    for forecast in reversed(question["forecasts"]):
        source_prefix = f"{forecast['source']} / " * (forecast["source"] != question["source"])
        series[source_prefix + forecast["forecaster"]].append(forecast)
    return dict(sorted(series.items(), key=lambda item: (-len(item[1]), item[0])))


def plot_probabilities(question: Document) -> tuple[Plot, dict[str, str]] | None:
    """Return the chart and its legend, as styles by forecaster; or None if no forecast is binary."""
    if all(forecast["value"] is None for forecast in question["forecasts"]):
        return None
    series = _group_by_forecaster(question)
    due_dates = list(
        dict.fromkeys(version["due_at"] for version in question["versions"] if version["due_at"])
    )
    published = [record["published_at"] for record in (*question["forecasts"], *question["resolutions"])]
    plot = Plot(
        build_time_scale(map(parse_time, published + due_dates)),
        PERCENT_SCALE,
        "Forecasts as they were published",
        "tall",
    )
    for due_date in due_dates:
        plot.draw_vertical_line(parse_time(due_date), "ideal")
    if due_dates:
        plot.draw_label((parse_time(due_dates[-1]), 1), f"due {due_dates[-1][:10]}", "quiet")
    legend = dict(zip(series, _SERIES_STYLES, strict=False))
    for name, forecasts in reversed(series.items()):
        style = legend.get(name, "quiet")
        times = [parse_time(forecast["published_at"]) for forecast in forecasts]
        steps: list[tuple[float, float]] = []
        for time, next_time, forecast in zip(times, times[1:] + times[-1:], forecasts, strict=True):
            if forecast["value"] is None:  # a withdrawal breaks the line
                plot.draw_line(steps, style)
                steps = []
                continue
            steps += [(time, forecast["value"]), (next_time, forecast["value"])]
            if len(forecasts) <= 40:
                plot.draw_point(
                    (time, forecast["value"]), style, f"{name}: {format_forecast(forecast, question)}", 3
                )
        plot.draw_line(steps, style)
    for resolution in question["resolutions"]:
        has_numeric_outcome = resolution["status"] == "resolved" and isinstance(
            resolution["outcome"], int | float
        )
        point = (
            parse_time(resolution["published_at"]),
            resolution["outcome"] if has_numeric_outcome else 0.5,
        )
        plot.draw_point(point, "foreground", format_outcome(resolution, question), 5)
        plot.draw_label(point, format_outcome(resolution, question), "foreground", below=point[1] > 0.5)
    return plot, legend


def plot_latest_intervals(question: Document) -> list[tuple[str, Document, Plot]]:
    """Return each forecaster's name, latest forecast and interval chart, on one scale with the outcome."""
    latest = {name: forecasts[-1] for name, forecasts in _group_by_forecaster(question).items()}
    quantiles_by_name = {
        name: quantiles
        for name, forecast in latest.items()
        if (quantiles := _get_quantiles(forecast))[2] is not None
    }
    is_resolved = question["status"] == "resolved" and isinstance(question["outcome"], int | float)
    truth = [question["outcome"]] * is_resolved
    values = [
        value for quantiles in quantiles_by_name.values() for value in quantiles if value is not None
    ] + truth
    axis = build_linear_scale(values)
    if _is_date_question(question) and values:
        dates = build_time_scale(min(max(value * SECOND, EARLIEST), LATEST) for value in values)
        axis = AxisScale(
            dates.low / SECOND, dates.high / SECOND, [(time / SECOND, text) for time, text in dates.ticks]
        )
    rows = []
    for row_number, (name, quantiles) in enumerate(
        sorted(quantiles_by_name.items(), key=lambda item: item[1][2] or 0), 1
    ):
        is_last = row_number == len(quantiles_by_name)
        x = axis if is_last else AxisScale(axis.low, axis.high)
        plot = Plot(
            x, AxisScale(0, 1), format_forecast(latest[name], question), "forest" + " ruled" * is_last
        )
        for low, high in ((quantiles[0], quantiles[4]), (quantiles[1], quantiles[3])):
            if low is not None and high is not None:
                plot.draw_rectangle((low, 0.3), (high, 0.7), "band first")
        plot.draw_point((quantiles[2] or 0, 0.5), "first")
        for value in truth:
            plot.draw_vertical_line(value, "truth")
        rows.append((name, latest[name], plot))
    return rows
