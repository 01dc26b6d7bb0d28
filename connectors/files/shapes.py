"""Advice for a file that lacks a required field, based on its first rows."""

import re
from collections.abc import Sequence
from itertools import takewhile, zip_longest

from calibd.connectors.files.options import ROW_NUMBER, format_column_hint, format_field_hint, quote_values

SAMPLE_ROWS = 20
_NUMBER = re.compile(r"(\d{1,3}(?:[.,]\d*)?|[.,]\d+) ?%?")
_TIME = re.compile(r"\d{4}|\d[-/.]\d\d?[-/.]\d|\d[- ][^\W\d]{3}|[^\W\d]{3}\.? \d")
_LEAD_HEADER = re.compile(r"(?i).*(lead|horizon|days?|weeks?)[\W_]*\d+|\d+[\W_]*(d|w|days?|weeks?)\b.*")
_DATE_HINT = format_field_hint("set", "forecast_at", "YYYY-MM-DD")


def advise_on_missing_fields(
    missing: Sequence[str], unread: dict[int, str], sample: Sequence[Sequence[str]]
) -> str:
    """Return advice on the `missing` fields. `unread` maps each unused column's index to its header."""
    columns = [
        [cell.strip() for cell in cells if cell.strip()] for cells in zip_longest(*sample, fillvalue="")
    ]
    numeric = [name for index, name in unread.items() if index < len(columns) and _is_numeric(columns[index])]
    lacks_time = "forecast_at" in missing and bool(sample) and not any(map(_has_times, columns))
    mapping = f"name the right one with {format_column_hint(missing[0])}."
    if "probability" in missing and len(numeric) > 1:
        is_lead = all(map(_LEAD_HEADER.fullmatch, numeric))
        shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*numeric, strict=False))
        pattern = "".join(letters[0] for letters in shared).rstrip("0123456789.") + "*"
        hint = format_field_hint("wide", "lead" if is_lead else "FIELD", pattern)
        advice = f"It looks wide. If {quote_values(numeric)} hold a probability each, use {hint}"
        if is_lead:
            return f"{advice}, and name the columns of question and due_at."
        advice += ", where FIELD is what the headers name: forecaster, question, lead or option."
        if lacks_time:
            return f"{advice} Date the forecasts with {_DATE_HINT}."
        return f"{advice} If a row holds one forecast, {mapping}"
    if lacks_time and "probability" not in missing:
        return f"No column holds a date. Add a forecast_at column, or date every row with {_DATE_HINT}."
    if missing[0] == "question":
        mapping += f" If rows have no id, use {format_field_hint('set', 'question', ROW_NUMBER)}."
    return mapping[0].upper() + mapping[1:]


def _is_numeric(cells: Sequence[str]) -> bool:
    """Return whether a column could hold probabilities, and not just outcomes."""
    matches = [match for cell in cells if (match := _NUMBER.fullmatch(cell))]
    values = {float(match[1].replace(",", ".")) for match in matches}
    return 2 * len(matches) > len(cells) and max(values) <= 100 and not values <= {0, 1}


def _has_times(cells: Sequence[str]) -> bool:
    return any(_TIME.search(cell) and not _NUMBER.fullmatch(cell) for cell in cells)
