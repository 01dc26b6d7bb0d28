"""Serialize results to the JSON from which text, metrics and pages are all rendered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any, cast

from calibd.calibration.evaluation.messages import format_fault
from calibd.calibration.evaluation.results import Result, SelectedRows
from calibd.calibration.evaluation.summary import ScoreSummary
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.subject import Subject
from calibd.calibration.scoring.binary import compute_baseline_score
from calibd.calibration.scoring.registry import list_caveats
from calibd.calibration.selection.ensembles import HUB_MODEL_PATTERNS
from calibd.calibration.stats.estimates import MIN_GROUPS, Estimate
from calibd.daemon.config.monitors import EnsembleSettings
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.models.response_types import (
    EnsembleJson,
    EstimateJson,
    ExtremeCounts,
    ProvisionalJson,
    QuestionLabels,
    Record,
    ResultJson,
    ScoresJson,
    ScoringOptions,
    SegmentLabel,
    SubjectLabels,
    SummaryJson,
    VerdictJson,
    ViewHeader,
)
from calibd.daemon.text import format_count
from calibd.store.reading.facts import View
from calibd.store.times import format_iso_time

type Document = Mapping[str, Any]  # any response, or part of one, for code that only reads it
type QuestionDescriber = Callable[[Sequence[int]], list[Record]]  # from store ids to `QuestionLabels` fields

MAX_LISTED_OVERDUE_QUESTIONS = 5


def serialize_view(view: View) -> ViewHeader:
    return {"as_of": format_iso_time(view.as_of), "recorded_by": view.batch}


def create_question_describer(engine: Engine, view: View) -> QuestionDescriber:
    """Return a function that looks up the key, title and link of each question id as of `view`."""

    def describe(question_ids: Sequence[int]) -> list[Record]:
        if not question_ids:
            return []
        labels_by_id = engine.describe_questions(question_ids, view)
        return [labels_by_id[question_id] for question_id in question_ids]

    return describe


def serialize_question_labels(labels: Record) -> QuestionLabels:
    return {"question": labels["question"], "title": labels["title"], "link": labels["link"]}


def serialize_subject(subject: Subject, version: str | None) -> SubjectLabels:
    return {
        "forecaster": subject.forecaster,
        "version": version,
        "target": subject.target,
        "kind": subject.kind,
    }


def serialize_scoring_options(monitor: Monitor) -> ScoringOptions:
    return {"truth": monitor.truth, "scale": monitor.scale, "include_late": monitor.include_late}


def serialize_scores(summary: ScoreSummary) -> ScoresJson:
    return cast("ScoresJson", asdict(summary))


def serialize_estimate(estimate: Estimate | None) -> EstimateJson | None:
    return {"value": estimate.value, "interval": estimate.interval()} if estimate else None


def serialize_summary(selected: SelectedRows, subject: Subject) -> SummaryJson:
    """Return the verdict, scores, exclusions and reliability curve of a result, or of one part of it."""
    return {
        "verdict": _serialize_verdict(selected, subject),
        **serialize_scores(selected.figures),
        "excluded": selected.excluded,
        "curve": [asdict(curve_bin) for curve_bin in selected.curve],
    }


def serialize_result(result: Result, source: str, describer: QuestionDescriber) -> ResultJson:
    is_corrected = result.monitor.correction != "none"
    segment: SegmentLabel = {"segment": result.subject.segment} if result.subject.segment else {}
    return {
        "source": source,
        **segment,
        **serialize_subject(result.subject, result.version),
        "correction": result.monitor.correction,
        "sample": result.sample,
        **serialize_scoring_options(result.monitor),
        **serialize_summary(result, result.subject),
        "baseline": _serialize_baseline(result.figures),
        "clip": result.monitor.clip if result.subject.kind == "binary" else None,
        "clipped": result.clipped,
        **cast("ExtremeCounts", result.extremes),
        "notes": list_caveats(result.counted, result.monitor),
        "by_horizon": [
            {"horizon": horizon, **serialize_scores(summary)}
            for horizon, summary in result.by_horizon.items()
        ],
        "uncorrected": serialize_scores(result.uncorrected) if is_corrected else None,
        "shift": serialize_estimate(result.shift) if is_corrected else None,
        "overdue": asdict(result.overdue) if result.overdue else None,
        "provisional": _serialize_provisional(result, describer),
    }


def is_all_clear(result: Document) -> bool:
    """Return whether the result's verdict reports no miscalibration; a borderline one reports none either."""
    return result["verdict"]["finding"] in ("calibrated", "borderline")


def serialize_ensemble(name: str, settings: EnsembleSettings, *, is_hub: bool) -> EnsembleJson:
    """Return an ensemble's definition. `members` and `exclude` are names or patterns, defaults included."""
    uses_defaults = not settings.members and settings.exclude is None
    exclude = HUB_MODEL_PATTERNS if uses_defaults and is_hub else settings.exclude or ()
    trim = settings.trim if settings.method == "trimmed" else None
    statistic = f"mean, without the lowest and highest {100 * trim:g}%," if trim else settings.method
    members = ", ".join(settings.members) or "all forecasters"
    exception = f", except {', '.join(exclude)}" if exclude else ""
    return {
        "source": settings.source,
        "method": settings.method,
        "trim": trim,
        "members": list(settings.members or ["*"]),
        "exclude": list(exclude),
        "text": f"{name} is an ensemble: the {statistic} of the standing forecasts of {members} "
        f"in {settings.source}{exception}.",
    }


def _serialize_provisional(result: Result, describer: QuestionDescriber) -> ProvisionalJson:
    due_times = dict(islice(result.holding_back.items(), MAX_LISTED_OVERDUE_QUESTIONS))
    return {
        "marked": serialize_scores(result.marked),
        "history": asdict(result.history) if result.history else None,
        "waiting": result.waiting,
        "next_due": None if result.next_due is None else format_iso_time(result.next_due),
        "watermark": format_iso_time(result.watermark),
        "holding_back": len(result.holding_back),
        "held_by": [
            {**serialize_question_labels(labels), "due_at": format_iso_time(due_at)}
            for labels, due_at in zip(describer(list(due_times)), due_times.values(), strict=True)
        ],
    }


def _serialize_baseline(summary: ScoreSummary) -> EstimateJson | None:
    """Return Metaculus's baseline score. For a binary forecast it is the log loss on another scale."""
    if "baseline" in summary.scores:
        return {"value": summary.scores["baseline"], "interval": summary.intervals.get("baseline")}
    if "log_loss" not in summary.scores:
        return None
    bounds = sorted(map(compute_baseline_score, summary.intervals.get("log_loss", ())))
    return {"value": compute_baseline_score(summary.scores["log_loss"]), "interval": bounds or None}


def _serialize_verdict(selected: SelectedRows, subject: Subject) -> VerdictJson:
    verdict, summary = selected.verdict, selected.figures
    questions = format_count(summary.questions + verdict.unsettled_count, "question")
    if verdict.finding == "not_testable":
        text = f"A {subject.kind} states no uncertainty, so it has errors but no calibration to test."
    elif verdict.size is None and summary.questions >= MIN_GROUPS and subject.target:
        target_dates = format_count(summary.groups, "target date")
        text = f"Too little data for a verdict: {target_dates}. It takes {MIN_GROUPS}."
    elif verdict.size is None or verdict.detectable_gap is None:
        text = (
            f"Too little data for a verdict: {questions} so far. It takes {MIN_GROUPS} independent ones, "
            "and about 200 to see a plain fault."
        )
    elif verdict.finding == "calibrated":
        text = (
            f"No sign of miscalibration in {questions}. "
            f"A gap of {100 * verdict.detectable_gap:.1f} points would probably have shown."
        )
    else:
        fault = format_fault(subject.kind, verdict.finding, verdict.size)
        text = f"Forecasts are {fault}, over {questions}."
        if verdict.unsettled_count:
            text += (
                f" This holds for any outcome of {format_count(verdict.awaited_count, 'overdue question')}; "
                f"the scores still leave out the {verdict.unsettled_count:,} behind the watermark."
            )
    return {
        "finding": verdict.finding,
        "text": text,
        "size": serialize_estimate(verdict.size),
        "detectable_gap": verdict.detectable_gap,
    }
