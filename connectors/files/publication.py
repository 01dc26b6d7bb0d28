"""Determine when each outcome was published. In many exports `published_at` is the question's date."""

import numpy as np

from calibd.connectors.base import SourceError
from calibd.connectors.files.formats.table import IntArray, Mask
from calibd.connectors.files.options import format_column_hint, format_unread_column_hint, quote_value
from calibd.connectors.files.rows import ParsedRows
from calibd.connectors.files.times import NO_TIME


def compute_outcome_times(rows: ParsedRows, has_outcome: Mask) -> tuple[IntArray, IntArray]:
    """Return each row's resolution time and publication time. The second is never before the first."""
    resolved, published = rows.times["resolved_at"].values, rows.times["published_at"]
    if "published_at" not in rows.cells or not has_outcome.any():
        return resolved, resolved
    if rows.is_export:
        return resolved, np.where(published.known, published.values, resolved)
    stated_times = np.where(_find_ignored_rows(rows, has_outcome), NO_TIME, published.values)
    # On the day that a date-only resolved_at names, the event precedes its publication.
    resolved = np.where(resolved == NO_TIME, NO_TIME, np.minimum(resolved, stated_times))
    return resolved, np.where(stated_times == NO_TIME, resolved, stated_times)


def _find_ignored_rows(rows: ParsedRows, has_outcome: Mask) -> Mask:
    resolved, published = rows.times["resolved_at"], rows.times["published_at"]
    dated = has_outcome & published.known
    early = dated & resolved.known & (published.values < resolved.earliest)
    consistent = dated & resolved.known & (published.earliest >= resolved.values)
    if early.sum() > consistent.sum():
        _note_ignored_column(rows, f"it is before resolved_at, as on line {rows.get_first_line(early)}")
        return ~rows.create_empty_mask()
    if (early & rows.is_new).any():
        rows.notes.append(
            f"An outcome cannot be published before it is resolved, so published_at was ignored where it is "
            f"before resolved_at (rows: {early.sum():,}, first on line {rows.get_first_line(early)})."
        )
    if consistent.any() or "published_at" in rows.options.columns:
        return early
    premature = rows.has_question & published.known & (published.values < rows.times["due_at"].values)
    unresolved = rows.has_question & ~np.isin(rows.question, rows.question[has_outcome], kind="table")
    if 2 * (premature & unresolved).sum() > unresolved.sum():
        line = rows.get_first_line(premature & unresolved)
        _note_ignored_column(rows, f"questions without an outcome have one too, as on line {line}")
        return ~rows.create_empty_mask()
    _raise_if_before_forecasts(rows, dated, dated & premature & (published.values < resolved.values))
    return early


def _note_ignored_column(rows: ParsedRows, reason: str) -> None:
    header = quote_value(rows.headers.pop("published_at"))
    rows.notes.append(
        f"The column {header} was ignored: it cannot be when outcomes were published, since {reason}."
    )


def _raise_if_before_forecasts(rows: ParsedRows, dated: Mask, premature: Mask) -> None:
    """Raise `SourceError` if most publication times precede the question's first forecast.

    Then either the column is not the outcome's time, or the forecasts were made with hindsight.
    """
    first_forecast = np.full(rows.question.max(initial=0) + 1, NO_TIME)
    np.minimum.at(
        first_forecast, rows.question[rows.has_question], rows.times["forecast_at"].values[rows.has_question]
    )
    first_forecast = first_forecast[rows.question]
    comparable = dated & (first_forecast != NO_TIME)
    suspect = comparable & premature & (rows.times["published_at"].earliest <= first_forecast)
    if 2 * suspect.sum() > comparable.sum():
        header = rows.headers["published_at"]
        raise SourceError(
            f"the column {quote_value(header)} is ambiguous: on line {rows.get_first_line(suspect)} it is no "
            "later than the question's first forecast. If it is when the question or forecast was published, "
            f"leave it unread with {format_unread_column_hint('published_at')}. If it is when the outcome "
            f"was, confirm that with {format_column_hint('published_at', header)}."
        )
