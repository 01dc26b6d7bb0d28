"""Derive each result's headline from its verdict, its alerts and its source's health."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from calibd.calibration.scoring.registry import FORECAST_KINDS
from calibd.daemon.queries.responses import Document, is_all_clear
from calibd.daemon.text import format_brief_time, format_count

LABELS = ("source", "monitor", "forecaster", "target", "kind")
NO_DUE_DATES = "no due dates"
DUE_DATE_REMEDY = (
    "Give each new forecast a due_at. One added to a stored forecast is a late edit, "
    "so import a corrected file under a new --source."
)

_SEVERITY_RANKS = frozendict(critical=0, warning=1)
_INTERVAL_FINDINGS = frozendict(overconfident="too narrow", underconfident="too wide")


class Headline(NamedTuple):
    label: str
    tone: str  # critical, warning, good or quiet
    text: str
    detail: str | None = None
    suggests_uncorrected: bool = False


def get_severity_rank(alert: Document) -> int:
    return _SEVERITY_RANKS[alert["severity"]]


def select_raised(alerts: Iterable[Document]) -> list[Document]:
    """Return the alerts that are firing or pending, critical ones first."""
    raised = [alert for alert in alerts if alert["firing"] or alert.get("pending")]
    return sorted(raised, key=lambda alert: (get_severity_rank(alert), not alert["firing"]))


def add_headlines(
    results: Iterable[Document], alerts: Iterable[Document], failing_sources: Collection[str] = ()
) -> list[Document]:
    """Return each result with its `headline`, the `alerts` in whose scope it is, and those `raised`.

    A result has every field in `LABELS`. An alert's scope is a result, a forecaster, a monitor or a source.
    """
    by_scope = defaultdict(list)
    for alert in alerts:
        by_scope[tuple(map(alert.get, LABELS))].append(alert)
    rows: list[Document] = []
    for result in results:
        source, monitor, forecaster, target, kind = (result[label] for label in LABELS)
        # CoverageLow is raised on a whole hub, and concerns only the kinds that have intervals.
        hub_scopes = [(source, monitor, None, None, None)] if FORECAST_KINDS[kind].has_intervals else []
        scopes = [
            (source, monitor, forecaster, target, kind),
            (source, None, forecaster, None, None),
            *hub_scopes,
            (source, None, None, None, None),
        ]
        in_scope = [alert for scope in dict.fromkeys(scopes) for alert in by_scope.get(scope, ())]
        if segment := result.get("segment"):
            in_scope = [alert for alert in in_scope if alert.get("segment") in (None, segment)]
        raised = select_raised(in_scope)
        headline = _make_headline(result, raised, is_failing=source in failing_sources)
        rows.append({**result, "alerts": in_scope, "raised": raised, "headline": headline})
    return rows


def is_shared(alert: Document) -> bool:
    """Return whether `alert` applies to a whole source or hub."""
    return not (alert["forecaster"] or alert["kind"])


def select_shared_alerts(results: Iterable[Document]) -> list[Document]:
    """Return the shared alerts that are raised on any of `results`, which are from `add_headlines`."""
    shared = {
        (alert["name"], alert["source"], alert["monitor"]): alert
        for result in results
        for alert in result["raised"]
        if is_shared(alert)
    }
    return select_raised(shared.values())


def get_tone(finding: str) -> str:
    return {"calibrated": "good", "too_little_data": "quiet", "not_testable": "quiet"}.get(finding, "warning")


def format_finding(finding: str, kind: str) -> str:
    """Return the label of a finding. "calibrated" is reworded, since a test cannot prove calibration."""
    names = {
        "calibrated": "no fault seen",
        **(_INTERVAL_FINDINGS if FORECAST_KINDS[kind].has_intervals else {}),
    }
    return names.get(finding, finding.replace("_", " "))


def format_part_finding(part: Document, result: Document) -> str:
    """Return the label of a breakdown part, which is never "no fault seen" while `result` has an alert."""
    if part["verdict"]["finding"] == "calibrated" and result["raised"]:
        return "not significant"
    return format_finding(part["verdict"]["finding"], result["kind"])


def _make_headline(result: Document, raised: list[Document], *, is_failing: bool) -> Headline:
    """Return the headline. The result's firing alert overrides any verdict; other alerts, a good one.

    A failing source also overrides a good verdict.
    """
    verdict = result["verdict"]
    overriding = [alert for alert in raised if is_all_clear(result) or (alert["firing"] and alert["kind"])]
    if overriding:
        alert = overriding[0]
        state = (
            f"has been firing since {format_brief_time(alert['fired_at'])}"
            if alert["firing"]
            else "would fire; no daemon has raised it"
        )
        detail = verdict["text"]
        if verdict["finding"] == "calibrated" and any(other["monitor"] for other in raised):
            detail = (
                f"The figures below are over all {format_count(result['questions'], 'question')} selected, "
                "which can hide a recent or partial fault."
            )
        text = f"A {alert['severity']} alert, {alert['name']}, {state}."
        return Headline(alert["name"], alert["severity"], text, detail)
    if is_all_clear(result) and is_failing:
        text = "The source is failing, so these figures may be out of date."
        return Headline("source failing", "warning", text, verdict["text"])
    label, text, detail = format_finding(verdict["finding"], result["kind"]), verdict["text"], None
    tone = get_tone(verdict["finding"])
    undated_count = result["excluded"].get("no_due_date") if tone == "quiet" else None
    if undated_count:
        detail = describe_missing_due_dates(undated_count)
        if not result["questions"] and not result["provisional"]["waiting"]:
            label, text, detail = NO_DUE_DATES, detail, DUE_DATE_REMEDY
    return Headline(label, tone, text, detail, suggests_uncorrected=bool(undated_count))


def describe_missing_due_dates(forecast_count: int) -> str:
    return (
        f"There is no due date (due_at) for {format_count(forecast_count, 'forecast')}; "
        "corrected figures and alerts need one."
    )
