"""Serialize the results of a comparison, with the sentences that text and pages show."""

import math

import numpy as np

from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.comparison.losses import COMPARED_SCORES
from calibd.calibration.comparison.results import PairedResult, UnpairedResult
from calibd.calibration.stats.estimates import MIN_GROUPS
from calibd.daemon.queries.models.comparison_types import ComparedResultJson, DifferencePointJson
from calibd.daemon.text import format_count
from calibd.store.times import format_iso_time

MAX_HISTORY_POINTS = 120

type Names = tuple[str, str]


def serialize_paired_result(result: PairedResult, names: Names) -> ComparedResultJson:
    serialized = _build_empty_result(result.target, result.kind, is_paired=True)
    serialized["waiting"] = result.waiting_count
    waiting = f"{result.waiting_count:,} waiting for a due date or an outcome"
    if not (test := result.test) or not result.losses:
        serialized["text"] = f"No shared question counts yet; {waiting}."
        return serialized
    shared = format_count(result.question_count, "shared question")
    needed_count = None
    if test.groups_needed is not None:
        needed_count = _round_up(test.groups_needed * result.question_count / result.group_count)
    if test.better is not None:
        text = f"{names[test.better]} is better than {names[1 - test.better]}, over {shared}."
        if test.interval[0] <= 0 <= test.interval[1]:
            text += " Learning by how much takes longer, so the interval still includes 0."
    elif test.interval == (0, 0):
        text = f"The two made the same forecasts on {shared}."
    elif needed_count is None:
        text = f"No verdict after {shared}, and neither leads, so more questions may not bring one."
    else:
        text = (
            f"No verdict after {shared}. If the lead of {names[test.difference > 0]} so far is real, "
            f"it takes about {format_count(needed_count, 'more question')}"
        )
        text += f"; {waiting}." if result.waiting_count else "."
    return {
        **serialized,
        "questions": result.question_count,
        "groups": result.group_count,
        "a": result.losses[0],
        "b": result.losses[1],
        "difference": {"value": test.difference, "interval": test.interval},
        "better": None if test.better is None else names[test.better],
        "decided_at": None if test.decided_day is None else format_iso_time(test.decided_day * DAY),
        "evidence": test.evidence,
        "questions_needed": needed_count,
        "text": text,
        "history": _serialize_path(test.path),
    }


def serialize_unpaired_result(result: UnpairedResult, names: Names) -> ComparedResultJson:
    first_count, second_count = (format_count(count, "question") for count in result.question_counts)
    text = f"{names[0]} was scored on {first_count}, and {names[1]} separately on {second_count}. "
    if min(result.question_counts) >= MIN_GROUPS and (interval := result.difference.interval()):
        margin = (interval[1] - interval[0]) / 2
        text += (
            f"Chance alone moves the difference by up to {margin:.2g}, and easier questions by any amount."
        )
    else:
        text += "These are too few to say how far chance moves the difference."
    return {
        **_build_empty_result(result.target, result.kind, is_paired=False),
        "a": result.losses[0],
        "b": result.losses[1],
        "difference": {"value": result.difference.value, "interval": None},
        "text": text,
    }


def summarize_results(
    results: list[ComparedResultJson], names: Names, *, has_crowd: bool
) -> tuple[str | None, int | None, str]:
    """Return the side that is better in every result, the questions that all still need, and a summary."""
    if not any(result["paired"] for result in results):
        remedy = (
            "Forecast the crowd's open questions, with their ids and a question_source."
            if has_crowd
            else "Run both side by side on the same new questions, each under its own name or version, then "
            "run this comparison again."
        )
        text = (
            f"{names[0]} and {names[1]} have no shared questions with comparable, simultaneous forecasts. "
            "A comparison on different questions is weak: it cannot tell a better forecaster from easier "
            f"questions, so it gives no verdict. {remedy}"
        )
        return None, None, text
    # Requiring agreement keeps the error rate at that of one result, however many there are.
    results = [result for result in results if result["questions"]] or results
    winners = {result["better"] for result in results}
    better = next(iter(winners)) if len(winners) == 1 else None
    counts = [count for result in results if (count := result["questions_needed"]) is not None]
    needed_count = sum(counts) if len(counts) == len(results) else None
    if len(results) == 1:
        return better, needed_count, results[0]["text"]
    wins = [sum(result["better"] == name for result in results) for name in names]
    text = f"Of {len(results)} results, {names[0]} is better in {wins[0]}, and {names[1]} in {wins[1]}."
    return better, needed_count, text


def _build_empty_result(target: str | None, kind: str, *, is_paired: bool) -> ComparedResultJson:
    return {
        "target": target,
        "kind": kind,
        "score": COMPARED_SCORES[kind],
        "paired": is_paired,
        "questions": 0,
        "groups": 0,
        "waiting": 0,
        "a": None,
        "b": None,
        "difference": None,
        "better": None,
        "decided_at": None,
        "evidence": None,
        "questions_needed": None,
        "text": "",
        "history": [],
    }


def _round_up(count: float) -> int:
    """Round `count` up to two significant digits."""
    unit = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / unit) * unit)


def _serialize_path(path: Table) -> list[DifferencePointJson]:
    path = path[np.unique(np.linspace(0, len(path) - 1, MAX_HISTORY_POINTS).round().astype(int))]
    columns = (path.day.tolist(), path.difference.tolist(), path.low.tolist(), path.high.tolist())
    return [
        {"at": format_iso_time(day * DAY), "value": value, "interval": (low, high)}
        for day, value, low, high in zip(*columns, strict=True)
    ]
