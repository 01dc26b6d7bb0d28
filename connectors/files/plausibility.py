"""Notes on values that parse but are probably wrong, and on how to fix rejected rows."""

from collections import Counter

import numpy as np

from calibd.connectors.files.formats.delimited import TOO_MANY_CELLS, TRUNCATED_ROW, UNCLOSED_QUOTE
from calibd.connectors.files.formats.table import IntArray, Mask
from calibd.connectors.files.numbers import FloatArray
from calibd.connectors.files.options import (
    TIME_FIELDS,
    format_column_hint,
    format_option_hint,
    format_unread_column_hint,
    quote_value,
)
from calibd.connectors.files.rows import ParsedRows
from calibd.store.times import DAY, HOUR, LATEST

_MIN_REJECTED_FRACTION = 0.1
_MIN_ROWS_FOR_RANGE = 10
_OUTLIER_GAP_DAYS = 300  # suggests a wrong year; doubled for few rows, which are weak evidence of the range
_REMEDIES = {
    TOO_MANY_CELLS: "Quote each cell that contains the delimiter, such as a decimal comma.",
    UNCLOSED_QUOTE: "Remove the stray quote, or double it inside a quoted cell.",
    TRUNCATED_ROW: "Write or export the file again.",
    "no question": f"Give every row an id, or name another column with {format_column_hint('question')}.",
    "no probability": f"Fill the cells, or name another column with {format_column_hint('probability')}.",
    "no forecast_at": f"Fill the cells, or name another column with {format_column_hint('forecast_at')}.",
    "no forecaster": f"Name the forecaster of these rows with {format_option_hint('forecaster', 'NAME')}.",
    "unreadable probability": "Write probabilities as 0.7 or 70%.",
    "probability outside 0 to 1": "Write probabilities from 0 to 1, or from 0% to 100%.",
    "unreadable value": "Write numbers as -1234.5, and dates as 2026-03-14.",
    "probabilities do not sum to 1": "Give every option of a forecast, at the same forecast_at.",
    "quantile levels repeated or outside 0 to 1": "Write levels as 0.05 or 5%.",
    "crossing quantiles": "Sort each forecast's values, so that they do not fall as the level rises.",
    "outcome is not an option": "Spell the outcome as its option is spelled, or as void.",
    "unreadable segments": 'Write them as {"country": "de"}, or name columns with --segment COLUMN.',
    "question id rounded by a spreadsheet": "Format the id column as text, and export it again.",
    **{
        f"unreadable {field}": "Write times as 2026-03-14 or 2026-03-14 15:09, with a zone as Z or +01:00."
        for field in TIME_FIELDS
    },
}


def note_future_times(rows: ParsedRows, has_forecast: Mask, has_outcome: Mask, now: int) -> None:
    outcome_effect = "Such an outcome may not count until then"
    for field, candidates, effect in (
        ("forecast_at", has_forecast, "Such a forecast is set aside, or counts as made then"),
        ("resolved_at", has_outcome, outcome_effect),
        ("published_at", has_outcome, outcome_effect),
    ):
        if field not in rows.headers or field not in rows.cells:
            continue
        future = (
            candidates & rows.is_new & rows.times[field].known & (rows.times[field].earliest > now + HOUR)
        )
        if future.any():
            rows.notes.append(
                f"{field} is in the future {_describe_rows(rows, field, future)}. {effect}. Check the year, "
                "the order of day and month, and the time zone."
            )


def note_outlying_times(rows: ParsedRows, now: int) -> None:
    for field in ("forecast_at", "due_at", "resolved_at"):
        if field not in rows.headers or field not in rows.cells:
            continue
        times = rows.times[field].values
        # The year 9999 means never, and other future times have their own note.
        candidates = rows.has_question & (times < (LATEST - 366 * DAY if field == "due_at" else now + DAY))
        outlying = rows.create_empty_mask()
        outlying[candidates] = _find_outliers(times[candidates], now)
        if (outlying := outlying & rows.is_new).any():
            rows.notes.append(
                f"{field} is far outside the file's others {_describe_rows(rows, field, outlying)}. If "
                "that is a typo, correct it, run `calibd drop` on the source and read the file again: an "
                "edit alone keeps the stored value in past views and counts as published late."
            )


def _find_outliers(times: IntArray, now: int) -> Mask:
    """Return a mask of the times that are further from the largest cluster than its width.

    Among equally large clusters, the one nearest `now` counts.
    """
    gap = _OUTLIER_GAP_DAYS * (1 if len(times) >= _MIN_ROWS_FOR_RANGE else 2)
    if not len(times) or np.ptp(times) <= gap * DAY:
        return np.zeros(len(times), dtype=bool)
    days = (times - times.min()) // DAY
    row_counts = np.bincount(days)
    used_days = np.flatnonzero(row_counts)
    clusters = np.split(used_days, np.flatnonzero(np.diff(used_days) > gap) + 1)
    today = (now - times.min()) // DAY
    main_cluster = max(clusters, key=lambda cluster: (row_counts[cluster].sum(), -abs(cluster[-1] - today)))
    margin = max(gap, int(main_cluster[-1] - main_cluster[0]))
    return np.asarray((days < main_cluster[0] - margin) | (days > main_cluster[-1] + margin))


def _describe_rows(rows: ParsedRows, field: str, selected: Mask) -> str:
    value = quote_value(rows.cells[field][int(selected.argmax())].as_py())
    return f"(rows: {selected.sum():,}, such as {value} on line {rows.get_first_line(selected)})"


def note_uniform_outcomes(rows: ParsedRows, has_forecast: Mask, outcomes: FloatArray) -> None:
    """Add a note if every outcome is Yes: in exports of bets, `outcome` names the side taken."""
    if "outcome" in rows.options.columns or "resolved_at" in rows.cells or not rows.is_new.all():
        return
    if has_forecast.any() and (outcomes[has_forecast] == 1).all() and np.ptp(rows.question[has_forecast]):
        rows.notes.append(
            f"Every outcome is Yes. If {quote_value(rows.headers['outcome'])} names the side that was "
            f"forecast and not the result, run `calibd drop` on the source and leave the column unread with "
            f"{format_unread_column_hint('outcome')}."
        )


def note_remedies(rows: ParsedRows) -> None:
    for reason, count in Counter(reject.reason for reject in rows.rejects).items():
        if reason in _REMEDIES and count >= _MIN_REJECTED_FRACTION * rows.count:
            rows.notes.append(
                f"{count:,} of {rows.count:,} rows were set aside: {reason}. {_REMEDIES[reason]}"
            )
