"""The chart and the labels of the comparison page."""

from calibd.calibration.comparison.results import PAIRING_REASONS
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.html import labels
from calibd.daemon.render.html.svg import Plot, build_linear_scale, build_time_scale
from calibd.store.times import parse_time


def get_reason_text(reason: str) -> str:
    return PAIRING_REASONS.get(reason) or labels.get_reason_text(reason)


def plot_difference_history(result: Document) -> Plot:
    """Plot the running difference and its interval. The wide intervals of the first days are clipped."""
    history = result["history"]
    times = [parse_time(point["at"]) for point in history]
    limit = max(abs(bound) for point in history[len(history) // 4 :] for bound in point["interval"]) or 1
    x, y = build_time_scale(times), build_linear_scale([-limit, limit])
    plot = Plot(x, y, f"{labels.get_score_name(result['score'])} of A minus that of B, by due day", "tall")
    intervals = (point["interval"] for point in history)
    plot.draw_band([(time, low, high) for time, (low, high) in zip(times, intervals, strict=True)], "first")
    plot.draw_horizontal_line(0, "ideal")
    plot.draw_line(zip(times, (point["value"] for point in history), strict=True), "first")
    plot.draw_point((times[-1], history[-1]["value"]), "first")
    plot.draw_label((x.high, y.high), "↑ B is better", "quiet", below=True)
    plot.draw_label((x.high, y.low), "↓ A is better", "quiet")
    if decided_at := result["decided_at"]:
        plot.draw_vertical_line(parse_time(decided_at), "ideal foreground")
        plot.draw_label((parse_time(decided_at), y.high), f"verdict {decided_at[:10]}", "foreground")
    return plot
