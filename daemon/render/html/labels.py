"""Display names, number formats and sort orders for the HTML pages."""

import re
from collections.abc import Iterable

from calibd.calibration.analyses.leaderboard import BUILT_IN_BREAKDOWNS
from calibd.calibration.model.reasons import EXPLANATIONS, ExclusionReason
from calibd.calibration.selection.breakdowns import BREAKDOWNS, SEGMENT_PREFIX
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.formatting import format_score
from calibd.daemon.render.headlines import get_severity_rank, get_tone, is_shared

_SCORE_DESCRIPTIONS = frozendict(
    {
        "gap": ("Gap, points", "How much more often events happened than forecast. 0 is right."),
        "brier": ("Brier score", "Mean squared error. Lower is better."),
        "log_loss": ("Log loss", "Punishes confident misses. Lower is better."),
        "log_score": ("Log score", "Lower is better."),
        "log_score_multibin": ("Multi-bin log score", "Counts neighbouring bins as right. Lower is better."),
        "rps": ("RPS", "Ranked probability score. Lower is better."),
        "skill": ("Forecast skill", "Higher is better."),
        "skill_multibin": ("Multi-bin skill", "Higher is better."),
        "wis": ("WIS", "Weighted interval score. Lower is better."),
        "dispersion": ("Dispersion", "The part of WIS from the intervals' width."),
        "overprediction": ("Overprediction", "The part of WIS from forecasts that were too high."),
        "underprediction": ("Underprediction", "The part of WIS from forecasts that were too low."),
        "ae_median": ("Error of the median", "Lower is better."),
        "bias": ("Bias", "From −1, always too low, to 1, always too high."),
        "coverage_50": ("50% coverage", "How often the central 50% interval held the outcome."),
        "coverage_90": ("90% coverage", "How often the central 90% interval held the outcome."),
        "coverage_95": ("95% coverage", "How often the central 95% interval held the outcome."),
        "coverage_deviation": ("Coverage deviation", "Below 0, the intervals are too narrow."),
        "crps": ("CRPS", "Lower is better."),
        "crps_scaled": ("Scaled CRPS", "As a share of the question's range. Lower is better."),
        "crps_censored": ("Censored CRPS", "With each tail at its outer threshold. Lower is better."),
        "se_mean": ("Squared error of the mean", "Lower is better."),
        "ae_mean": ("Error of the mean", "Lower is better."),
        "mean_error": ("Mean error", "Forecast minus outcome. Above 0, the forecasts were too high."),
        "auc": ("ROC AUC", "0.5 is chance, and 1 is a perfect ranking."),
        "pit": ("Mean PIT", "The outcome's place in the forecast. 0.5 is right."),
    }
)
IDEAL_VALUES = frozendict(gap=0.0, bias=0.0, coverage_50=0.5, coverage_90=0.9, coverage_95=0.95)

_TONES = ("critical", "warning", "good", "quiet")


def get_subject_key(result: Document) -> tuple[str | None, ...]:
    return tuple(map(result.get, ("source", "forecaster", "target", "kind", "segment")))


def list_segment_breakdowns(document: Document) -> list[tuple[str, str]]:
    """Return the `by` parameter and the label of each segment in a report or leaderboard."""
    reserved = {*BREAKDOWNS, *BUILT_IN_BREAKDOWNS, "cohort"}
    return [(SEGMENT_PREFIX * (name in reserved) + name, name) for name in document.get("segment_names", ())]


def format_location(code: str, name: str | None) -> str:
    return code if name in (None, code) else f"{name} ({code})"


def list_locations(fan_chart: Document) -> list[tuple[str, str]]:
    """Return each location's code and name, sorted by name. The name defaults to the code."""
    pairs = [(code, fan_chart["location_names"].get(code, code)) for code in fan_chart["locations"]]
    return sorted(pairs, key=lambda pair: pair[1].casefold())


def get_score_name(name: str) -> str:
    return (
        _SCORE_DESCRIPTIONS[name][0] if name in _SCORE_DESCRIPTIONS else name.replace("_", " ").capitalize()
    )


def get_score_hint(name: str) -> str:
    return _SCORE_DESCRIPTIONS[name][1] if name in _SCORE_DESCRIPTIONS else ""


def use_unicode_minus(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "−", text)


def format_score_value(name: str, value: float) -> str:
    if name.startswith("coverage_") and name in IDEAL_VALUES:
        return f"{value:.1%}"
    if value == 0:
        return "0"
    return use_unicode_minus(f"{value:,.1f}" if 10 <= abs(value) < 100 else format_score(name, value))


def format_score_interval(name: str, interval: Iterable[float]) -> str:
    return " to ".join(format_score_value(name, bound) for bound in interval)


def format_score_estimate(name: str, value: float, interval: Iterable[float] | None) -> str:
    return format_score_value(name, value) + (
        f" ({format_score_interval(name, interval)})" if interval else ""
    )


def sort_boards_by_size(boards: Iterable[Document]) -> list[Document]:
    return sorted(boards, key=lambda board: -sum(entry["questions"] for entry in board["entries"]))


def get_reason_text(reason: str) -> str:
    return EXPLANATIONS[ExclusionReason[reason.upper()]]


def sort_worst_first(results: Iterable[Document]) -> list[Document]:
    """Sort `results` from `add_headlines`, and add the `evidence` of each one's miscalibration detector."""
    rows: list[Document] = []
    for result in results:
        detector_alert: Document = next(
            (alert for alert in result["alerts"] if alert["name"] == "Miscalibrated"), {}
        )
        rows.append(
            {**result, "evidence": detector_alert.get("evidence"), "lacking": detector_alert.get("lacking")}
        )
    return sorted(rows, key=_get_severity_key)


def _get_severity_key(row: Document) -> tuple[float, ...]:
    """Return the sort key of a result. Shared alerts are ignored, since every row has them."""
    own_alerts = [alert for alert in row["raised"] if not is_shared(alert)]
    verdict = row["verdict"]
    tone = get_tone(verdict["finding"])
    return (
        min(map(get_severity_rank, own_alerts), default=len(_TONES)),
        (row["evidence"] or 0) < 1,
        _TONES.index(tone),
        -abs(verdict["size"]["value"]) if tone == "warning" and verdict["size"] else 0,
        -(row["evidence"] or 0),
        -row["questions"],
    )


def sort_entries(entries: list[Document], key: str) -> list[Document]:
    """Sort a leaderboard's `entries` by `key`, best first. Those without that value go last, in order."""

    def get_sort_key(entry: Document) -> tuple[bool, float | str]:
        name = key.removeprefix("skill.")
        if key == "name":
            return False, entry["forecaster"].casefold()
        if key == "questions":
            return False, -entry["questions"]
        if key == "peer_score":
            return not entry[key], -entry[key]["value"] if entry[key] else 0
        if name != key:
            return name not in entry["skill"], entry["skill"].get(name, {"rank": 0})["rank"]
        value = entry["scores"].get(key)
        if value is None:
            return True, 0
        if key in IDEAL_VALUES:
            return False, abs(value - IDEAL_VALUES[key])
        return False, -value if key.startswith("skill") else value

    return sorted(entries, key=get_sort_key)
