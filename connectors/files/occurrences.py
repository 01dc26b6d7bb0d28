"""Split an id that a file reuses for several questions, such as a title that is repeated every week."""

import numpy as np
import pandas as pd
import pyarrow as pa

from calibd.connectors.files import numbers
from calibd.connectors.files.formats.table import Mask, factorize
from calibd.connectors.files.options import quote_value
from calibd.connectors.files.rows import EncodedText, ParsedRows, find_constant_rows, to_nullable
from calibd.store.times import format_iso_time


def split_reused_ids(rows: ParsedRows, is_own_question: Mask, outcomes: numbers.FloatArray) -> None:
    """Give each later question its own id.

    The first keeps the file's id, so appending rows renames nothing.
    """
    due = rows.times["due_at"]
    if rows.is_export or not {"outcome", "forecast_at", "due_at"} <= rows.cells.keys():
        return
    candidates = is_own_question & due.known & rows.times["forecast_at"].known
    candidates &= ~find_constant_rows(rows.question, candidates, [due.values])[0]
    candidates &= ~find_constant_rows(
        rows.question, candidates, [outcomes, rows.times["resolved_at"].values]
    )[0]
    if not candidates.any():
        return
    indices = np.flatnonzero(candidates)
    outcome = outcomes[indices]
    by_deadline = pd.DataFrame(
        {
            "question": rows.question[indices],
            "due_at": due.values[indices],
            "forecast_at": rows.times["forecast_at"].values[indices],
            "resolved_at": to_nullable(rows.times["resolved_at"].values[indices]),
            "outcome": np.where((outcome >= 0) | (outcome == numbers.VOID), outcome, np.nan),
        }
    ).groupby(["question", "due_at"])
    deadlines = by_deadline.agg({"forecast_at": "min", "resolved_at": "min", "outcome": "last"}).reset_index()
    first_due_at = _find_first_due_dates(deadlines)
    is_later = first_due_at.notna().to_numpy()
    if not is_later.any():
        return
    ids = rows.texts["question"].values
    original_ids = ids.take(deadlines["question"][is_later].to_numpy()).to_pylist()
    new_ids = [
        f"{original} (due {format_iso_time(time)[:16].replace('T', ' ')})"  # no seconds: re-saving drops them
        for original, time in zip(original_ids, first_due_at[is_later].tolist(), strict=True)
    ]
    values, codes = factorize(pa.concat_arrays([ids, pa.array(new_ids, pa.string())]))
    deadlines.loc[is_later, "question"] = codes[len(ids) :]
    question = rows.question.copy()
    question[indices] = deadlines["question"].to_numpy()[by_deadline.ngroup().to_numpy()]
    renamed = question != rows.question
    rows.question, rows.texts["question"] = question, EncodedText(values, question)
    if (renamed & rows.is_new).any():
        rows.notes.append(
            f"One id has several deadlines with different outcomes or resolution times, so it was read as "
            f"several questions: {quote_value(original_ids[0])} is also {quote_value(new_ids[0])} (ids: "
            f"{len(set(original_ids)):,}, first on line {rows.get_first_line(renamed)}). Keep the earlier "
            "rows in the file, since they decide these ids, or give each question its own id."
        )


def _find_first_due_dates(deadlines: pd.DataFrame) -> pd.Series[int]:
    """Return, for each deadline, the first deadline of its question, or NA within an id's first question."""
    ids, outcome = deadlines["question"], deadlines["outcome"]
    resolved_at = deadlines["resolved_at"].where(outcome.notna())
    earlier_outcome, earlier_time = (
        column.groupby(ids).ffill().groupby(ids).shift() for column in (outcome, resolved_at)
    )
    has_other_outcome = outcome.notna() & earlier_outcome.notna() & (outcome != earlier_outcome)
    has_other_time = (resolved_at != earlier_time).fillna(False)
    is_asked_again = outcome.isna() & (deadlines["forecast_at"] >= earlier_time).fillna(False)
    is_reused = (has_other_outcome | has_other_time | is_asked_again).astype(bool)
    # A deadline that was only extended shares its resolution with the one before.
    shares_resolution = (resolved_at == resolved_at.groupby(ids).shift()).fillna(False) & ~has_other_outcome
    is_first = ~ids.duplicated()
    starts = is_reused.groupby(ids).transform("any") & ~shares_resolution.astype(bool) & ~is_first
    return deadlines["due_at"].astype("Int64").where(starts).groupby(ids).ffill()
