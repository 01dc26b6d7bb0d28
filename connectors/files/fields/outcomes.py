"""Read each outcome as its question's forecasts need it: yes or no, an option, a number or a date."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from calibd.connectors.base import StoredFacts
from calibd.connectors.distributions import DATE_SPEC
from calibd.connectors.files import numbers
from calibd.connectors.files.fields.vectors import Vectors, parse_quantities
from calibd.connectors.files.formats.table import IntArray, Mask, factorize, match_pattern, to_mask
from calibd.connectors.files.numbers import OPEN, UNREADABLE, VOID, WITHDRAWN, WITHHELD, FloatArray
from calibd.connectors.files.rows import NO_TEXT, EncodedText, ParsedRows
from calibd.store.records import Kind, to_json

_KINDS: tuple[str, ...] = get_args(Kind)
_BINARY, _CATEGORICAL = _KINDS.index("binary"), _KINDS.index("categorical")
_FIRST_CODE = 2  # the codes from 0 to 1 are binary outcomes


@dataclass
class Outcomes:
    """`codes` is as from `parse_outcomes`, or else `_FIRST_CODE` plus an index into the distinct outcomes."""

    codes: FloatArray
    errors: NDArray[np.object_]
    _numbers: FloatArray = field(default_factory=lambda: np.zeros(0))
    _labels: list[str | None] = field(default_factory=list)
    details: NDArray[np.object_] | None = None

    def set_numbers(self, indices: IntArray, values: FloatArray) -> None:
        codes, unique_values = pd.factorize(values)
        self._append(indices, codes, unique_values, [None] * len(unique_values))

    def set_labels(self, indices: IntArray, labels: NDArray[np.object_]) -> None:
        codes, unique_labels = pd.factorize(labels)
        self._append(indices, codes, np.full(len(unique_labels), np.nan), unique_labels.tolist())

    def _append(
        self, indices: IntArray, codes: IntArray, values: FloatArray, labels: list[str | None]
    ) -> None:
        self.codes[indices] = np.where(codes < 0, UNREADABLE, _FIRST_CODE + len(self._labels) + codes)
        self._numbers, self._labels = np.append(self._numbers, values), self._labels + labels

    def build_columns(self, indices: IntArray) -> dict[str, Any]:
        codes = self.codes[indices]
        columns: dict[str, Any] = {"outcome": np.where(codes >= 0, codes, np.nan)}
        if (is_typed := codes >= _FIRST_CODE).any():
            positions = np.where(is_typed, codes - _FIRST_CODE, 0).astype(np.int64)
            columns["outcome"] = np.where(is_typed, self._numbers[positions], columns["outcome"])
            labels = [self._labels[position] for position in positions.tolist()]
            columns["label"] = pd.Series(labels, dtype="str").where(is_typed)
        if self.details is not None:
            columns["detail"] = pd.Series(self.details[indices], dtype="str")
        return columns


def parse_typed_outcomes(
    rows: ParsedRows, vectors: Vectors, forecasts: Mask, stored: StoredFacts | None
) -> Outcomes:
    """Parse the outcome column, and give `rows` the text fields `kind` and `spec`."""
    kinds, is_date, axes = _find_kinds(rows, vectors, forecasts, stored)
    is_typed = (kinds != _BINARY) & rows.has_question
    if is_typed.any():
        rows.texts["kind"] = EncodedText(pa.array(_KINDS), kinds)
    else:
        rows.texts["kind"] = EncodedText(pa.array([], pa.string()), np.broadcast_to(NO_TEXT, len(rows)))
    if rows.is_export and "spec" in rows.cells:
        rows.texts["spec"] = _encode_objects(rows, "spec")
    elif is_date.any():
        rows.texts["spec"] = EncodedText(pa.array([DATE_SPEC]), np.where(is_date, 0, NO_TEXT))
    if "outcome" not in rows.cells:
        return Outcomes(np.full(len(rows), OPEN), np.broadcast_to(np.array(None), len(rows)))
    cells = rows.cells["outcome"]
    outcomes = Outcomes(
        numbers.parse_outcomes(cells, rows.options.outcomes), np.full(len(rows), None, dtype=object)
    )
    if rows.is_export:
        _parse_exported(rows, outcomes, is_typed)
        return outcomes
    # A totals row has no time, so it cannot make a file ambiguous.
    is_dated = rows.has_question & (rows.times["forecast_at"].known | ("forecast_at" not in rows.cells))
    numbers.check_outcome_codes(np.where(is_dated & ~is_typed, outcomes.codes, OPEN), cells, rows.lines)
    is_status = np.isin(outcomes.codes, (OPEN, VOID, WITHDRAWN))
    if len(indices := np.flatnonzero(is_typed & (kinds != _CATEGORICAL) & ~is_status)):
        values, has_date = parse_quantities(rows, cells.take(indices), rows.lines[indices])
        is_never = match_pattern(cells.take(indices), "(?i:never)")
        values[is_never], has_date[is_never] = np.inf, True
        for word, bound in (("above_upper_bound", np.inf), ("below_lower_bound", -np.inf)):
            is_beyond = to_mask(pc.equal(cells.take(indices), word))
            values[is_beyond], has_date[is_beyond] = bound, is_date[indices[is_beyond]]
        outcomes.set_numbers(indices, np.where(has_date == is_date[indices], values, np.nan))
    if (is_categorical := is_typed & (kinds == _CATEGORICAL)).any():
        _parse_labels(rows, outcomes, is_categorical, vectors, axes)
    return outcomes


def _find_kinds(
    rows: ParsedRows, vectors: Vectors, forecasts: Mask, stored: StoredFacts | None
) -> tuple[IntArray, Mask, pd.DataFrame]:
    """Return the kind of each row's question, a mask of the date questions, and each question's axes."""
    question_count = len(rows.texts["question"].values)
    kinds, is_date = np.full(question_count + 1, _BINARY), np.zeros(question_count + 1, dtype=bool)
    if "kind" in rows.cells:
        stated = pc.index_in(rows.cells["kind"], pa.array(_KINDS)).fill_null(-1).to_numpy()
        if not rows.is_export and (stated < 0).all():
            del rows.headers["kind"]
        is_stated = (stated >= 0) & ~forecasts
        kinds[rows.question[is_stated]] = stated[is_stated]
    indices = (
        np.flatnonzero(pd.notna(vectors.axis)) if vectors.is_vector.any() else np.zeros(0, dtype=np.int64)
    )
    axes = pd.DataFrame({"question": rows.question[indices], "axis": vectors.axis[indices]})
    is_date[rows.question[vectors.is_date]] = True
    has_forecast = np.zeros(question_count + 1, dtype=bool)
    has_forecast[rows.question[forecasts | vectors.is_vector]] = True
    lacks_forecast = rows.has_question & ~has_forecast[rows.question]
    unknown = np.unique(rows.question[lacks_forecast])
    if stored and len(unknown):
        codes = dict(
            zip(rows.texts["question"].values.take(unknown).to_pylist(), unknown.tolist(), strict=True)
        )
        if facts := stored.load_axes(list(codes)):
            is_date[[codes[key] for key, _, has_dates in facts if has_dates]] = True
            found = pd.DataFrame(
                [(codes[key], to_json(axis)) for key, axis, _ in facts], columns=axes.columns
            )
            axes = pd.concat([found, axes])
    # Forecasts that were all rejected have no axis, but their outcome is still not yes or no.
    is_unread = vectors.is_vector & rows.times["forecast_at"].known
    is_unread &= ~np.isin(rows.question, axes["question"], kind="table")
    has_options = rows.headers.keys() & {"option", "options"} and not rows.headers.keys() & {
        "quantiles",
        "cdf",
        "samples",
    }
    kinds[rows.question[is_unread]] = _CATEGORICAL if has_options else _KINDS.index("quantile")
    axis_codes, texts = pd.factorize(axes["axis"])
    axis_kinds = np.array([_KINDS.index(json.loads(text)["kind"]) for text in texts], dtype=np.int64)
    kinds[axes["question"].to_numpy()] = axis_kinds[axis_codes]
    return kinds[rows.question], is_date[rows.question], axes


def _normalize_label(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold().removesuffix(".0")


def _parse_labels(
    rows: ParsedRows, outcomes: Outcomes, is_categorical: Mask, vectors: Vectors, axes: pd.DataFrame
) -> None:
    is_categorical = is_categorical & ~_parse_indicators(rows, outcomes, is_categorical, vectors)
    indices = np.flatnonzero(is_categorical)
    texts, text_codes = factorize(rows.cells["outcome"].take(indices))
    # Most questions share their options, so each pair of options and outcome is matched once.
    axes = axes.drop_duplicates()
    is_repeated = axes["question"].duplicated(keep=False)
    joined = axes[is_repeated].groupby("question")["axis"].agg(",".join)
    by_question = pd.concat([axes[~is_repeated].set_index("question")["axis"], joined])
    set_codes, axis_sets = pd.factorize(by_question.reindex(rows.question[indices]).fillna(""))
    pair_codes, pairs = pd.factorize(set_codes * len(texts) + text_codes)
    aliases = (
        dict(zip(rows.wide_points.headers, rows.wide_points.names, strict=True)) if rows.wide_points else {}
    )
    cells, option_sets = texts.to_pylist(), [json.loads(f"[{text}]") for text in axis_sets]
    status_codes = numbers.parse_outcomes(texts, rows.options.outcomes)
    labels = [
        _match_options(
            cells[code],
            option_sets[set_code],
            aliases,
            is_status=status_codes[code] in (OPEN, VOID, WITHDRAWN),
        )
        for set_code, code in (divmod(pair, len(texts)) for pair in pairs.tolist())
    ]
    row_labels = np.array(labels, dtype=object)[pair_codes]
    has_label = pd.notna(row_labels)
    is_unmatched = ~has_label & ~np.isin(outcomes.codes[indices], (OPEN, VOID, WITHDRAWN))
    outcomes.errors[indices[is_unmatched]] = "outcome is not an option"
    outcomes.codes[indices[is_unmatched]] = UNREADABLE
    outcomes.set_labels(indices[has_label], row_labels[has_label])


def _match_options(
    cell: str, axes: list[dict[str, Any]], aliases: dict[str, str], *, is_status: bool
) -> str | None:
    """Return the label of the options that `cell` names, or None. An option's name is never a status."""
    options = [*axis.get("options", ()) for axis in axes]
    by_name = {_normalize_label(name): aliases.get(name, name) for name in (*aliases, *options)}
    winners = [cell]
    if cell.startswith("[") and cell not in options:
        with suppress(ValueError, RecursionError):
            winners = [str(winner) for winner in json.loads(cell)]
    matches = [winner if winner in options else by_name.get(_normalize_label(winner)) for winner in winners]
    is_open_ended = not options or any(axis.get("other") for axis in axes)
    if not matches or (None in matches and (is_status or not is_open_ended)):
        return None
    return to_json(sorted({match or winner for match, winner in zip(matches, winners, strict=True)}))


def _parse_indicators(rows: ParsedRows, outcomes: Outcomes, is_categorical: Mask, vectors: Vectors) -> Mask:
    """Read the forecasts of a long table whose outcome is Yes on the winner's row only. Return their rows."""
    if vectors.first_rows is None:
        return rows.create_empty_mask()
    first_rows, codes = vectors.first_rows, outcomes.codes
    is_winner = is_categorical & (codes == 1)
    yes_counts, no_counts = (
        np.bincount(first_rows, mask, len(rows)) for mask in (is_winner, (codes == 0) | (codes == OPEN))
    )
    is_indicator = ((yes_counts > 0) & (no_counts > 0))[first_rows] & (
        (codes == 0) | (codes == OPEN) | is_winner
    )
    # In such a table, No on every row leaves the question open.
    is_indicator |= is_categorical & (yes_counts[first_rows] == 0) & (codes == 0) & is_indicator.any()
    indices = np.flatnonzero(is_indicator & is_winner)
    winners: dict[int, list[str]] = defaultdict(list)
    options = rows.texts["option"]
    for first_row, option in zip(
        first_rows[indices].tolist(), options.to_series(options.codes[indices]), strict=True
    ):
        winners[first_row].append(option)
    labels = {first_row: to_json(sorted(set(options))) for first_row, options in winners.items()}
    codes[is_indicator] = OPEN
    outcomes.set_labels(
        indices, np.array([labels[row] for row in first_rows[indices].tolist()], dtype=object)
    )
    return np.asarray(is_indicator)


def _parse_exported(rows: ParsedRows, outcomes: Outcomes, is_typed: Mask) -> None:
    cells = rows.cells["outcome"]
    is_label = to_mask(pc.starts_with(cells, "["))
    texts, codes = factorize(cells.filter(is_label))
    outcomes.set_labels(
        np.flatnonzero(is_label), np.array([*_iter_canonical(texts.to_pylist(), list)], dtype=object)[codes]
    )
    outcomes.codes[to_mask(pc.equal(cells, "withheld"))] = WITHHELD
    indices = np.flatnonzero(
        is_typed & ~is_label & ~np.isin(outcomes.codes, (OPEN, VOID, WITHDRAWN, WITHHELD))
    )
    values = numbers.parse_values(cells.take(indices))
    for text in ("inf", "-inf"):
        values[to_mask(pc.equal(cells.take(indices), text))] = float(text)
    outcomes.set_numbers(indices, values)
    if "detail" in rows.cells:
        details = _encode_objects(rows, "detail")
        outcomes.details = np.array([*details.values.to_pylist(), None], dtype=object)[details.codes]


def _encode_objects(rows: ParsedRows, name: str) -> EncodedText:
    texts, codes = factorize(rows.cells[name])
    canonical_codes, values = pd.factorize(
        np.array([*_iter_canonical(texts.to_pylist(), dict)], dtype=object)
    )
    encoded = EncodedText(pa.array(values, pa.string()), canonical_codes[codes])
    is_unreadable = (encoded.codes == NO_TEXT) & to_mask(pc.not_equal(rows.cells[name], ""))
    rows.filter_valid(rows.has_question, (f"unreadable {name}", is_unreadable))
    return encoded


def _iter_canonical(texts: Iterable[str], expected_type: type) -> Iterable[str | None]:
    for text in texts:
        try:
            value = json.loads(text)
            yield to_json(value) if isinstance(value, expected_type) else None
        except ValueError, RecursionError:
            yield None
