"""Extract forecasts, resolutions and question versions from a file's rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from calibd.connectors.base import StoredFacts
from calibd.connectors.files import numbers, plausibility
from calibd.connectors.files.fields.annotations import encode_metadata, encode_segments
from calibd.connectors.files.fields.exported import add_question_histories, extend_forecast_frame
from calibd.connectors.files.fields.outcomes import Outcomes, parse_typed_outcomes
from calibd.connectors.files.fields.vectors import Vectors, read_vectors
from calibd.connectors.files.fields.versions import check_version_column
from calibd.connectors.files.formats.table import IntArray, Mask, factorize
from calibd.connectors.files.occurrences import split_reused_ids
from calibd.connectors.files.options import format_column_hint, format_outcome_hint, quote_value
from calibd.connectors.files.publication import compute_outcome_times
from calibd.connectors.files.questions import (
    build_question_frame,
    build_question_versions,
    parse_question_fields,
)
from calibd.connectors.files.rows import NO_TEXT, EncodedText, ParsedRows, find_constant_rows, to_nullable
from calibd.connectors.files.times import NO_TIME
from calibd.store.records import MAX_KEY_LENGTH

type _FrameBuilder = Callable[[IntArray], pd.DataFrame]


@dataclass(frozen=True)
class RecordSet:
    """The records of one type, converted to a frame one page at a time."""

    questions: IntArray  # each record's question code
    _row_indices: IntArray
    _build_frame: _FrameBuilder

    def iter_frames(self, page_of_question: NDArray[np.uint16], page_count: int) -> Iterator[pd.DataFrame]:
        page = page_of_question[self.questions]
        ends = np.cumsum(np.bincount(page, minlength=page_count))
        return map(self._build_frame, np.split(self._row_indices[np.argsort(page, kind="stable")], ends[:-1]))


def _select_records(codes: IntArray, mask: Mask, build_frame: _FrameBuilder) -> RecordSet:
    return RecordSet(codes[mask], np.flatnonzero(mask), build_frame)


class FileRecords:
    """A file's records.

    If the file was only appended to, these are the new forecasts and all other records of their questions.
    """

    def __init__(self, rows: ParsedRows, now: int, stored: StoredFacts | None, *, may_grow: bool) -> None:
        self._rows = rows
        self._is_own_question = rows.has_question & (rows.question_source.codes == NO_TEXT)
        self.skipped: Counter[str] = Counter()
        attempted, forecasts, values, vectors = _parse_forecasts(rows, stored, may_grow=may_grow)
        self.is_long, self.has_unread_tail = vectors.is_long, bool(vectors.is_deferred.any())
        self.rows_without_forecast = int((rows.has_question & ~attempted).sum())
        rows.texts["segments"] = encode_segments(rows)
        self._outcomes = parse_typed_outcomes(rows, vectors, forecasts, stored)
        outcomes = self._outcomes.codes
        has_outcome = rows.has_question & (outcomes != numbers.OPEN)
        split_reused_ids(rows, self._is_own_question, outcomes)
        self._has_new_rows = np.isin(
            rows.question, rows.question[rows.is_new & self._is_own_question], kind="table"
        )
        resolved = rows.reject_errors(has_outcome & self._is_own_question, self._outcomes.errors)
        resolved = _filter_resolutions(rows, resolved, outcomes)
        self.has_dates_only = bool(rows.times["forecast_at"].is_date[forecasts].all())
        # A forecast of several rows is represented by its first.
        is_record = forecasts & rows.is_new & (~vectors.is_vector | pd.notna(vectors.axis))
        build_frame = partial(_build_forecast_frame, rows, values, vectors, encode_metadata(rows, is_record))
        self.forecasts = _select_records(rows.question, is_record, build_frame)
        self.resolutions = self._extract_resolutions(resolved, outcomes)
        self.questions = self._extract_questions(attempted, forecasts, resolved)
        if foreign_count := int(
            (rows.has_question & ~self._is_own_question & rows.is_new & (has_outcome | ~attempted)).sum()
        ):
            self.skipped["outcome or details of another source's question"] = foreign_count
        plausibility.note_future_times(rows, forecasts, resolved, now)
        plausibility.note_outlying_times(rows, now)
        plausibility.note_uniform_outcomes(
            rows, forecasts & self._is_own_question & ~vectors.is_vector, outcomes
        )
        plausibility.note_remedies(rows)

    def _extract_resolutions(self, resolved: Mask, outcomes: numbers.FloatArray) -> RecordSet:
        rows = self._rows
        happened, published = compute_outcome_times(rows, resolved)
        columns: dict[str, NDArray[Any]] = {"outcome": outcomes, "published": published, "happened": happened}
        mask = resolved & self._has_new_rows
        constant, samples = find_constant_rows(rows.question, mask, columns.values())
        row_indices = np.flatnonzero(mask & ~constant)
        candidates = pd.DataFrame(
            {name: column[row_indices] for name, column in columns.items()}, index=row_indices
        )
        candidates["question"] = rows.question[row_indices]
        # Among rows that differ only in event time, keep the earliest, so that no hindsight forecast counts.
        candidates = candidates.sort_values("happened", kind="stable")
        candidates = candidates.drop_duplicates(["question", "outcome", "published"])
        candidates = candidates.sort_values("published", kind="stable")
        candidates = candidates[
            (candidates["published"] != NO_TIME) | ~candidates.duplicated(["question", "outcome"])
        ]
        is_duplicate = candidates.duplicated(["question", "published"], keep=False)
        conflicting, selected = rows.create_empty_mask(), rows.create_empty_mask()
        conflicting[candidates.index[is_duplicate]] = True
        selected[candidates.index] = selected[samples] = True
        selected = rows.filter_valid(selected, ("different outcomes at the same time", conflicting))
        _note_resolutions(rows, selected, conflicting, published)
        return _select_records(
            rows.question,
            selected,
            partial(_build_resolution_frame, rows, self._outcomes, happened, published),
        )

    def _extract_questions(self, attempted: Mask, forecasts: Mask, resolved: Mask) -> RecordSet:
        rows = self._rows
        only_outcomes = "outcome" in rows.cells and not {"forecast_at", "due_at"} & rows.cells.keys()
        details = parse_question_fields(rows, self._is_own_question & (not only_outcomes), attempted)
        has_details = details.drop(columns=["kind", "spec"], errors="ignore").notna().any(axis=1).to_numpy()
        # A forecast row without a readable time may be a row of totals or units, not a question.
        is_data_row = rows.times["forecast_at"].known | ~attempted | resolved
        versions = build_question_versions(
            rows,
            details,
            self._is_own_question & self._has_new_rows & (forecasts | (has_details & is_data_row)),
        )
        build_frame: _FrameBuilder = partial(build_question_frame, rows, versions)
        questions = versions["question"].to_numpy()
        if "history" in rows.cells:
            questions, frame = add_question_histories(rows, questions, build_frame(np.arange(len(versions))))
            build_frame = frame.take
        return _select_records(questions, np.ones(len(questions), dtype=bool), build_frame)


def _parse_forecasts(
    rows: ParsedRows, stored: StoredFacts | None, *, may_grow: bool
) -> tuple[Mask, Mask, numbers.FloatArray, Vectors]:
    """Return masks of the attempted and of the valid forecasts, then the probabilities and the vectors."""
    forecast_times = rows.times["forecast_at"]
    parsed = numbers.Probabilities(np.full(len(rows), np.nan), ~rows.create_empty_mask(), [])
    if "probability" in rows.cells:
        parsed = numbers.parse_probabilities(
            rows.cells["probability"],
            rows.lines,
            rows.has_question & forecast_times.known,
            rows.options.probabilities,
            rows.headers["probability"],
        )
    check_version_column(rows, parsed.values, stored)
    anonymous = rows.texts["forecaster"].codes == NO_TEXT
    time_violations = (rows.check_time("forecast_at"), ("no forecast_at", ~forecast_times.known))
    key_violations = (
        rows.check_time("due_at"),
        ("no forecaster", anonymous & ("forecaster" in rows.cells and not rows.options.forecaster)),
        rows.check_length("forecaster"),
        rows.check_length("question_source"),
    )
    vectors = read_vectors(rows, parsed, (*time_violations, *key_violations), may_grow=may_grow)
    # A wide file has a blank cell wherever no forecast was made.
    has_time = (forecast_times.known | forecast_times.unreadable) & (not rows.is_wide)
    has_time &= "probability" in rows.cells or bool(vectors.is_vector.any()) or "value" in rows.cells
    is_binary = rows.has_question & (~parsed.blank | has_time) & ~vectors.is_vector
    valid = vectors.is_valid | rows.filter_valid(
        is_binary,
        (
            "no probability" if "value" not in rows.cells else "value without a quantile, sample or cdf",
            parsed.blank,
        ),
        ("unreadable probability", np.isnan(parsed.values)),
        *time_violations,
        ("probability outside 0 to 1", (parsed.values < 0) | (parsed.values > 1)),
        *key_violations,
    )
    rows.notes += parsed.notes
    _note_forecasts(rows, valid)
    return is_binary | vectors.is_vector, valid, np.where(vectors.is_vector, np.nan, parsed.values), vectors


def _note_forecasts(rows: ParsedRows, valid: Mask) -> None:
    if (valid & (rows.question_source.codes == NO_TEXT)).any() and "due_at" not in rows.cells:
        rows.notes.append(
            "There is no due_at column. Unless a file read earlier gave these questions a due date, their "
            "forecasts count only in the uncorrected figures: `calibd report --correction none`."
        )
    for field in ("question", "forecaster", "option"):
        if not valid.any():
            break
        names = rows.texts[field].values
        normalized = pc.utf8_rtrim(pc.utf8_lower(names), ".")
        if normalized.equals(names):
            continue
        _, normalized_codes = factorize(normalized)
        if len(collisions := np.flatnonzero(np.bincount(normalized_codes)[normalized_codes] > 1)):
            first, second = names.filter(normalized_codes == normalized_codes[collisions[0]])[:2].to_pylist()
            rows.notes.append(
                f"{quote_value(first)} and {quote_value(second)} are two {field}s. If not, spell them alike."
            )


def _build_forecast_frame(
    rows: ParsedRows,
    values: numbers.FloatArray,
    vectors: Vectors,
    metadata: EncodedText | None,
    row_indices: IntArray,
) -> pd.DataFrame:
    options, forecasters = rows.options, rows.texts["forecaster"]
    frame = pd.DataFrame(
        {
            "question": rows.texts["question"].to_series(rows.question[row_indices]),
            "question_source": rows.question_source.to_series(rows.question_source.codes[row_indices]),
            "forecaster": forecasters.to_series(forecasters.codes[row_indices]).fillna(
                options.forecaster or rows.source
            ),
            "made_at": to_nullable(rows.times["forecast_at"].values[row_indices]),
            "due_at": to_nullable(rows.times["due_at"].values[row_indices]),
            "value": values[row_indices],
        }
    )
    if len((versions := rows.texts["version"]).values):
        frame["forecaster_version"] = versions.to_series(versions.codes[row_indices])
    if metadata:
        frame["metadata"] = metadata.to_series(metadata.codes[row_indices])
    if vectors.is_vector[row_indices].any():
        axes, packed_vectors = vectors.axis[row_indices], vectors.vector[row_indices]
        frame["axis"] = pd.Series(axes, dtype="str")
        frame["vector"] = pd.Series(packed_vectors, dtype=object)
    if rows.is_export:
        return extend_forecast_frame(rows, frame, row_indices)
    return frame.assign(step=options.step, style="price") if options.step else frame


def _filter_resolutions(rows: ParsedRows, has_outcome: Mask, outcomes: numbers.FloatArray) -> Mask:
    unreadable = has_outcome & (outcomes == numbers.UNREADABLE)
    if (unreadable & rows.is_new).any():
        word = rows.cells["outcome"][int((unreadable & rows.is_new).argmax())].as_py()
        rows.notes.append(
            f"The outcome {quote_value(word)} has no known meaning. Give it one with "
            f"{format_outcome_hint(MEANING=word[:MAX_KEY_LENGTH])}, where MEANING is yes, no, void, "
            "withdrawn or open. If it is an option or a quantity, read its question's forecasts first."
        )
    return rows.filter_valid(
        has_outcome,
        ("unreadable outcome", unreadable),
        rows.check_time("resolved_at"),
        rows.check_time("published_at"),
    )


def _note_resolutions(rows: ParsedRows, selected: Mask, conflicting: Mask, published: IntArray) -> None:
    if conflicting.any():
        rows.notes.append(
            f"Different outcomes of one question at the same time were set aside (first on line "
            f"{rows.get_first_line(conflicting)}). "
            "Make them agree, or give the correction a later published_at."
        )
    if undated_count := int((selected & (published == NO_TIME)).sum()):
        rows.notes.append(
            f"Outcomes without a time ({undated_count:,}) are dated when first read, so views of the past "
            "lack them. Give their times in a resolved_at column, or with "
            f"{format_column_hint('resolved_at')}. "
            "Once stored, they keep their dates unless the source is dropped."
        )
    happened = rows.times["resolved_at"]
    timed = selected & happened.known
    if timed.any() and (rows.times["due_at"].values == happened.values)[timed].mean() >= 0.9:
        rows.notes.append(
            "due_at repeats the resolution time. That is right for events with a fixed date. Otherwise it "
            "disables the correction for early resolution: give the date that was scheduled beforehand."
        )


def _build_resolution_frame(
    rows: ParsedRows,
    outcomes: Outcomes,
    happened: IntArray,
    published: IntArray,
    row_indices: IntArray,
) -> pd.DataFrame:
    codes = outcomes.codes[row_indices]
    status_codes = np.select(
        [codes == numbers.VOID, codes == numbers.WITHDRAWN, codes == numbers.WITHHELD], [1, 2, 3], 0
    )
    status = pa.array(["resolved", "void", "withdrawn", "withheld"], pa.large_string()).take(status_codes)
    return pd.DataFrame(
        {
            "question": rows.texts["question"].to_series(rows.question[row_indices]),
            "status": pd.Series(status, dtype="str"),
            **outcomes.build_columns(row_indices),
            "happened_at": to_nullable(happened[row_indices]),
            "published_at": to_nullable(published[row_indices]),
        }
    )
