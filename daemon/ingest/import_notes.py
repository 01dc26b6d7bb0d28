"""Notes that explain why imported records were not added or will be excluded, and how to fix that."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from calibd.calibration.evaluation.aggregation import attach_outcomes
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import EXPLANATIONS, ExclusionReason
from calibd.calibration.selection.eligibility import assess_eligibility
from calibd.store.connection.sql import Sql
from calibd.store.reading.facts import View, list_changed_questions, load_facts
from calibd.store.reading.forecast_counts import exceeds_forecast_count
from calibd.store.times import LATEST
from calibd.store.writing.append import IngestResult

_MIN_REPORTED_SHARE = 0.1
_MAX_SAMPLE_FORECASTS = 50_000
_MAX_SAMPLE_QUESTIONS = 1000
_RECORD_TYPE_LABELS = frozendict(forecasts="forecasts", questions="questions", resolutions="outcomes")
_REUSED_ID_HINT = (
    "If one id stands for several questions, join another column to it: --column question=ID+DATE."
)
_REMEDIES = frozendict(
    {
        ExclusionReason.AFTER_OUTCOME: (
            "Check that resolved_at and published_at are the outcome's times (--column FIELD= leaves a "
            f"column unread), and check --timezone and --date-order. {_REUSED_ID_HINT}"
        ),
        ExclusionReason.AFTER_DUE: (
            "Check that due_at is the deadline, and check --timezone and --date-order."
        ),
        ExclusionReason.PUBLISHED_LATE: (
            "An edit, or a row added to a watched file, is published when calibd reads it. To load history, "
            "import it or put it in a new file."
        ),
        ExclusionReason.NO_DUE_DATE: (
            "Add a due_at column, name it with --column due_at=HEADER, or import a file of question and "
            "due_at before the forecasts. `calibd report --correction none` shows the uncorrected figures."
        ),
        ExclusionReason.DEADLINE_EXTENDED: (
            f"If questions ask whether something happens by due_at, use --by-date. {_REUSED_ID_HINT}"
        ),
        ExclusionReason.PARTIAL_OUTCOME: (
            "Check that the outcome column holds the result, and not a price or a score."
        ),
    }
)


def explain_import(sql: Sql, source: str, result: IngestResult, previous_batch: int) -> list[str]:
    """Return the notes on `result`. `previous_batch` is the last batch before the import or poll."""
    notes = list(explain_versions(source, result))
    if result.batch is not None:
        notes += _explain_exclusions(sql, source, result, previous_batch)
    return notes


def explain_versions(source: str, result: IngestResult) -> Iterator[str]:
    for record_type, name in _RECORD_TYPE_LABELS.items():
        counts = result.counts[record_type]
        if counts["superseded"]:
            yield (
                f"Superseded {name} ({counts['superseded']:,}) repeat values that were corrected since, by "
                "another file or a later row, so the corrections stand. If these values are the right ones, "
                "import again with --restore."
            )
        if counts["restored"]:
            yield (
                f"Earlier values of {name} were restored ({counts['restored']:,}). If the file is an "
                "outdated copy, import the current one with --restore."
            )
    counts = result.counts["forecasts"]
    total = sum(counts[disposition] for disposition in ("added", "unchanged", "repeated", "superseded"))
    if counts["aligned"]:
        yield (
            f"Forecasts whose times differ from stored ones only in precision ({counts['aligned']:,}), as "
            "when a spreadsheet drops the seconds, were matched to those."
        )
    if counts["repeated"] > max(1, _MIN_REPORTED_SHARE * total):
        yield (
            f"{counts['repeated']:,} of {total:,} forecasts repeat another row's question, forecaster, time "
            "and probability, and were stored once. If they are different forecasts, name the column that "
            "tells them apart, with --column forecaster=HEADER or --column question=ID+HEADER."
        )
    if counts["replaced"] > max(1, _MIN_REPORTED_SHARE * total):
        yield (
            f"{counts['replaced']:,} of {total:,} forecasts differ from those stored for the same question, "
            "forecaster and time. Each is an edit made now, and the original still counts. If the stored "
            f"ones were misread, run `calibd drop {source}` and read the file again."
        )


def _explain_exclusions(sql: Sql, source: str, result: IngestResult, previous_batch: int) -> Iterator[str]:
    changed_questions = list_changed_questions(sql, source, previous_batch)
    sample = sample_questions(changed_questions.tolist(), partial(exceeds_forecast_count, sql, source))
    reasons_before, reasons_after = (
        count_reasons(load_facts(sql, source, View(LATEST, batch), questions=sample), source)
        for batch in (previous_batch, result.batch or 0)
    )
    is_complete = len(sample) == len(changed_questions)
    return describe_exclusions(source, reasons_before, reasons_after, is_complete=is_complete)


def describe_exclusions(
    source: str,
    reasons_before: Counter[ExclusionReason],
    reasons_after: Counter[ExclusionReason],
    *,
    is_complete: bool,
) -> Iterator[str]:
    """Yield a note on each frequent new reason. The counts are of a sample unless `is_complete`."""
    excluded = {
        reason: count for reason, count in (reasons_after - reasons_before).items() if reason in _REMEDIES
    }
    excluded_count, total = sum(excluded.values()), reasons_after.total() - reasons_before.total()
    if excluded_count > total:  # new outcomes excluded forecasts that were stored before
        total = reasons_after.total()
    if not excluded or excluded_count < _MIN_REPORTED_SHARE * total:
        return
    for reason, count in sorted(excluded.items(), key=lambda item: -item[1]):
        if count >= _MIN_REPORTED_SHARE * excluded_count:
            share = f"{count:,} of {total:,}" if is_complete else f"About {count / total:.0%} of the"
            yield (
                f"{share} forecasts will not count, as {reason.name.lower()}: {EXPLANATIONS[reason]}. "
                f"{_REMEDIES[reason]}"
            )
    yield (
        f"Stored facts keep their times. If they were misread, run `calibd drop {source}` before reading "
        "the corrected file."
    )


def sample_questions(questions: Sequence[int], exceeds_count: Callable[[list[int], int], bool]) -> list[int]:
    """Return all `questions`, or a seeded random sample that bounds the cost of a large import."""
    sample = random.Random(0).sample(questions, min(len(questions), _MAX_SAMPLE_QUESTIONS))
    while len(sample) > 1 and exceeds_count(sample, _MAX_SAMPLE_FORECASTS):
        sample = sample[: len(sample) // 2]
    return sample


def count_reasons(frames: Mapping[str, Any], source: str) -> Counter[ExclusionReason]:
    """Count the forecasts in `frames`, from `load_facts`, by the reason that they get."""
    if frames["forecasts"].empty:
        return Counter()
    facts, monitor = Facts.from_frames(**frames), Monitor()
    states = compute_question_states(facts)
    rows = attach_outcomes(assess_eligibility(facts, states, monitor), states, monitor)
    reasons = np.where(rows.reason == ExclusionReason.COUNTED, rows.own_state, rows.reason)
    # Another source's question gets its due date when that source is next polled.
    is_foreign = (facts.questions["source"] != source).to_numpy()[rows.question]
    reasons[is_foreign & (reasons == ExclusionReason.NO_DUE_DATE)] = ExclusionReason.UNRESOLVED
    return Counter(
        {ExclusionReason(code): count for code, count in enumerate(np.bincount(reasons).tolist()) if count}
    )
