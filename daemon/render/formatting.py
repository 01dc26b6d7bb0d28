"""Format a response's values as text, for both the terminal and the HTML pages."""

from collections.abc import Mapping

from calibd.alerts.delivery.messages import format_alert_subject
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.actions import format_alert_actions
from calibd.daemon.text import format_brief_time, format_count, sanitize_text

MAX_DETAILED_RESULTS = 4  # a report with more results prints one line for each

DIAGNOSTIC_HINTS = frozendict(
    {
        "miscalibration": "what recalibrating could take off the Brier score",
        "discrimination": "what telling questions apart took off it",
        "uncertainty": "the score of always giving the base rate",
        "auc": "how often an event had a higher probability than a non-event; 0.5 is chance",
        "slope": "1 is right; below 1 is overconfident",
        "intercept": "0 is right; above 0, events happened more often than forecast",
        "calibration_error": "the typical gap in a bin, net of chance",
    }
)

_PERCENTAGE_POINT_SCORES = frozenset({"gap"})
_TARGET_UNIT_SCORES = frozenset(
    {
        "wis",
        "dispersion",
        "overprediction",
        "underprediction",
        "ae_median",
        "crps",
        "crps_censored",
        "se_mean",
        "ae_mean",
    }
)


def format_subject(labels: Document) -> str:
    parts = [
        labels["source"],
        labels["forecaster"] or "all forecasters",
        labels["target"],
        labels.get("segment"),
    ]
    name = " / ".join(part for part in parts if part)
    return sanitize_text(name if labels["kind"] == "binary" else f"{name} ({labels['kind']})")


def format_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in counts.items())


def format_alert(alert: Document) -> list[str]:
    """Return a firing or pending alert as lines for a terminal."""
    since = (
        f"since {format_brief_time(alert['fired_at'])}" if alert["firing"] else "once `calibd run` sees it"
    )
    heading = f"{alert['severity'].upper()} {alert['name']} on {format_alert_subject(alert)}, {since}"
    return [
        sanitize_text(heading),
        f"  {sanitize_text(alert['message'])}",
        *(f"  {line}" for line in format_alert_actions(alert)),
    ]


def format_score(name: str, value: float) -> str:
    if name in _PERCENTAGE_POINT_SCORES:
        return f"{100 * value:+z.2f}"
    if 0 < abs(value) < 0.001 and name in _TARGET_UNIT_SCORES:
        return f"{value:.2e}"  # in the units of the target, which may be a small proportion
    return f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}"


def format_score_label(name: str) -> str:
    return f"{name}, points" if name in _PERCENTAGE_POINT_SCORES else name


def format_range(name: str, interval: list[float]) -> str:
    return " to ".join(format_score(name, bound) for bound in interval)


def format_estimate(name: str, value: float, interval: list[float] | None) -> str:
    return format_score(name, value) + (f" ({format_range(name, interval)})" if interval else "")


def format_score_cell(summary: Document, name: str) -> str | None:
    """Return the score `name` with its interval, or None if `summary` lacks it."""
    if name not in summary["scores"]:
        return None
    return format_estimate(name, summary["scores"][name], summary["intervals"].get(name))


def get_diagnostics(diagnostics: Document) -> dict[str, Document]:
    """Return the available diagnostics by name, each as a `value` and an `interval`."""
    components: dict[str, Document] = {
        name: {"value": value, "interval": None} for name, value in diagnostics["decomposition"].items()
    }
    return components | {name: diagnostics[name] for name in DIAGNOSTIC_HINTS if diagnostics.get(name)}


def format_provisional_lines(provisional: Document) -> list[str]:
    """Return sentences on the questions that do not count yet, and on those that delay the watermark."""
    lines = []
    if provisional["waiting"]:
        upcoming = provisional["next_due"]
        next_due = f"; the next is due {format_brief_time(upcoming)}" if upcoming else ""
        lines.append(f"{format_count(provisional['waiting'], 'question')} waiting to count{next_due}.")
        if "gap" in provisional["marked"]["intervals"]:  # otherwise forecasts are compared with themselves
            gap = format_score_cell(provisional["marked"], "gap")
            lines.append(f"With open questions marked at their latest forecast, the gap is {gap} points.")
    if history := provisional["history"]:
        ranges = (
            f"{format_score_label(name)}: {format_range(name, interval)}"
            for name, interval in history["scores"].items()
        )
        lines.append(
            f"{format_count(history['questions'], 'question')} from before calibd watched "
            f"cannot be corrected. The range is {'; '.join(ranges)}."
        )
    if provisional["holding_back"]:
        lines.append(
            f"Settled up to {format_brief_time(provisional['watermark'])}, "
            f"held back by {format_count(provisional['holding_back'], 'overdue question')}:"
        )
        for question in provisional["held_by"]:
            title, link = question["title"] or question["question"], question["link"] or ""
            lines.append(sanitize_text(f"  due {question['due_at'][:10]}  {title[:80]}  {link}".rstrip()))
    return lines
