"""Decide whether a `version` column names versions of the forecaster. Other programs number rows with it."""

import numpy as np
import pandas as pd

from calibd.connectors.base import SourceError, StoredFacts
from calibd.connectors.files.formats.table import IntArray, match_pattern
from calibd.connectors.files.numbers import FloatArray
from calibd.connectors.files.options import (
    format_column_hint,
    format_unread_column_hint,
    quote_value,
    quote_values,
)
from calibd.connectors.files.rows import NO_TEXT, ParsedRows
from calibd.store.times import SECOND

_SAMPLE_ROWS = 200
_MIN_STORED_SHARE = 0.9
_MAX_UNCONFIRMED_VERSIONS = 50


def check_version_column(rows: ParsedRows, probabilities: FloatArray, stored: StoredFacts | None) -> None:
    """Leave `version` unread if it would store forecasts twice. Raise `SourceError` if it is ambiguous."""
    versions = rows.texts["version"]
    indices = np.flatnonzero(
        rows.has_question & rows.times["forecast_at"].known & (versions.codes != NO_TEXT)
    )
    if rows.is_export or not len(indices):
        return
    is_confirmed = "version" in (*rows.options.columns, *rows.options.set, *rows.options.wide)
    header = rows.headers["version"]
    versioned_count, unversioned_share = _match_stored(rows, indices[:_SAMPLE_ROWS], probabilities, stored)
    if versioned_count:
        return
    if unversioned_share >= _MIN_STORED_SHARE:
        cause = f"its forecasts are already stored without this version, as on line {rows.lines[indices[0]]}"
        remedy = f"run `calibd drop {rows.source}` and read it again, or put new forecasts in a new file"
        if is_confirmed:
            raise SourceError(f"{cause}, and would be stored twice. Read it as before, or {remedy}.")
        rows.drop_field("version")
        rows.notes.append(
            f"The column {quote_value(header)} was not read: {cause}. To score versions apart, {remedy}."
        )
        return
    if is_confirmed:
        return
    names = versions.values.take(np.unique(versions.codes[indices])).to_pylist()
    unread_hint = format_unread_column_hint("version")
    if len(names) > _MAX_UNCONFIRMED_VERSIONS or _counts_revisions(rows, indices):
        raise SourceError(
            f"the column {quote_value(header)} is ambiguous: {quote_values(names[:3])} may number the "
            f"revisions of a row. If so, leave it unread with {unread_hint}. If they are versions of the "
            f"forecaster, confirm that with {format_column_hint('version', header)}."
        )
    rows.notes.append(
        f"Each version of the forecaster is scored apart: {quote_values(names)}. If {quote_value(header)} "
        f"means something else, run `calibd drop {rows.source}` and leave it unread with {unread_hint}."
    )


def _match_stored(
    rows: ParsedRows, indices: IntArray, probabilities: FloatArray, stored: StoredFacts | None
) -> tuple[int, float]:
    """Return the count of rows stored under their version, and a share of those stored without one.

    It is the share that has the stored probability too. Another version, run at the same times, has others.
    """
    questions, forecasters, versions = (
        rows.texts[field].to_series(rows.texts[field].codes[indices])
        for field in ("question", "forecaster", "version")
    )
    facts = stored.load_forecasts(questions.unique().tolist()) if stored else []
    minute = 60 * SECOND  # a spreadsheet may have dropped the seconds since
    keys = {(question, key, time // minute) for question, key, time, _ in facts}
    values = {
        (question, key, time // minute, value and round(value, 6)) for question, key, time, value in facts
    }
    if "version" in rows.options.set:  # changing the option would repeat every row under the new version
        keys |= {(question, key.rpartition("@")[0], time) for question, key, time in keys}
        values |= {(question, key.rpartition("@")[0], time, value) for question, key, time, value in values}
    names = forecasters.fillna(rows.options.forecaster or rows.source)
    minutes = (rows.times["forecast_at"].values[indices] // minute).tolist()
    versioned_count, matches = 0, []
    for question, name, version, time, value in zip(
        questions, names, versions, minutes, probabilities[indices].tolist(), strict=True
    ):
        versioned_count += (question, f"{name}@{version}", time) in keys
        if (question, name, time) in keys:
            matches.append((question, name, time, round(value, 6)) in values)
    return versioned_count, float(np.mean(matches)) if matches else 0.0


def _counts_revisions(rows: ParsedRows, indices: IntArray) -> bool:
    """Return whether each series numbers its forecasts 0 or 1 and up, in the order of their times."""
    versions = rows.texts["version"]
    is_integer = match_pattern(versions.values, r"\d{1,6}")
    if not is_integer[versions.codes[indices]].all():
        return False
    numbers = np.zeros(len(is_integer), dtype=np.int64)
    numbers[is_integer] = versions.values.filter(is_integer).cast("int64").to_numpy()
    times = pd.Series(rows.times["forecast_at"].values[indices])
    ranks = times.groupby([rows.question[indices], rows.texts["forecaster"].codes[indices]]).rank(
        method="dense"
    )
    offsets = numbers[versions.codes[indices]] - ranks.to_numpy()
    return bool(ranks.max() > 1 and offsets[0] in (-1, 0) and (offsets == offsets[0]).all())
