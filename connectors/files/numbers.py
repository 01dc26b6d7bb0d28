"""Parse probabilities, outcomes and boolean cells."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from calibd.connectors.base import SourceError
from calibd.connectors.files.formats.table import (
    IntArray,
    Mask,
    TextArray,
    factorize,
    is_non_ascii,
    map_unique,
    match_pattern,
    to_mask,
    try_cast,
)
from calibd.connectors.files.options import (
    OutcomeMeaning,
    ProbabilityScale,
    format_option_hint,
    format_outcome_hint,
    quote_value,
)
from calibd.store.validation import ROUNDING_TOLERANCE, clip_rounding_errors

type FloatArray = NDArray[np.float64]

# The spellings of an empty cell. Names and ids are exempt, because "NA" may be Namibia.
BLANK = r"(?i:|na|n/a|#n/a|<na>|nan|nat|none|null|nil|\\n|-|--|–|—|\?)"
_NUMBER = r"[+-]?(?:[0-9]{1,30}\.?[0-9]{0,60}|\.[0-9]{1,60})(?:[eE][+]?[0-9]{1,2}|[eE]-[0-9]{1,3})?"
_MAX_OUTLIER_FRACTION = 0.05

# A parsed outcome is a number from 0 to 1, or one of these codes.
OPEN, VOID, WITHDRAWN, UNREADABLE, WITHHELD = -1.0, -2.0, -3.0, -4.0, -5.0
_OUTCOME_CODES: dict[OutcomeMeaning, float] = {
    "yes": 1.0,
    "no": 0.0,
    "void": VOID,
    "withdrawn": WITHDRAWN,
    "open": OPEN,
}
_DEFAULT_WORDS: dict[OutcomeMeaning, Sequence[str]] = {
    "yes": ("yes", "y", "true", "t"),
    "no": ("no", "n", "false", "f"),
    "void": ("void", "voided", "annulled", "ambiguous", "cancel", "canceled", "cancelled", "invalid"),
    "withdrawn": ("withdrawn",),
    "open": ("open", "pending", "unresolved", "unknown", "tbd"),
}


@dataclass(frozen=True)
class Probabilities:
    values: FloatArray  # NaN where blank or unreadable
    blank: Mask
    notes: Sequence[str]


def normalize_text(texts: TextArray) -> TextArray:
    """Convert full-width digits, no-break spaces and minus signs to their ASCII forms."""
    return map_unique(texts, is_non_ascii(texts), _normalize_value)


def _normalize_value(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("−", "-")


def parse_probabilities(
    texts: TextArray, lines: IntArray, valid: Mask, scale: ProbabilityScale | None, header: str
) -> Probabilities:
    """Parse a probability column. Only `valid` rows determine the scale, so a totals row has no effect."""
    numbers, values, has_percent_sign = _parse_numbers(texts)
    values = clip_rounding_errors(values)
    values[(values > 100) & (values <= 100 + 100 * ROUNDING_TOLERANCE)] = 100
    notes: list[str] = []
    if scale is None and re.search(r"%|percent|pct", header, re.IGNORECASE):
        # A spreadsheet saves a column displayed in percent as fractions, so the header alone is not enough.
        scale = "percent" if (values[valid & ~has_percent_sign] > 1).any() else None
        _raise_if_ambiguous(scale is None, valid & ~has_percent_sign & (values > 0), texts, lines)
    if scale is None:
        scale = _infer_scale(
            np.where(valid & ~has_percent_sign, values, np.nan),
            bool(has_percent_sign.any()),
            texts,
            lines,
            notes,
        )
    percent = ~np.isnan(values) & (has_percent_sign | (scale == "percent"))
    values[percent] = _divide_by_100(numbers.filter(percent), values[percent])
    values = clip_rounding_errors(values)
    blank = np.isnan(values)
    blank[blank] = match_pattern(texts.filter(blank), BLANK)
    return Probabilities(values, blank, notes)


def _parse_numbers(texts: TextArray) -> tuple[TextArray, FloatArray, Mask]:
    """Return the cells without percent signs, their values, and a mask of those that had a percent sign."""
    has_percent_sign = np.zeros(len(texts), dtype=bool)
    if (cast := try_cast(texts, pa.float64())) is not None and np.isfinite(cast.to_numpy()).all():
        return texts, cast.to_numpy() + 0.0, has_percent_sign  # adding zero turns -0 into 0
    texts = normalize_text(texts)
    has_percent_sign = to_mask(pc.ends_with(texts, "%"))
    texts = pc.replace_substring(pc.utf8_rtrim(texts, "% "), ",", ".")
    readable = match_pattern(texts, _NUMBER)
    values = np.full(len(texts), np.nan)
    values[readable] = texts.filter(readable).cast(pa.float64()).to_numpy()
    return texts, values + 0.0, has_percent_sign


def parse_values(texts: TextArray, other_columns: Sequence[TextArray] = ()) -> FloatArray:
    """Parse quantities. NaN marks a cell that is blank, unreadable or ambiguous.

    "1,200" and "1.200" are read by the decimal mark that `texts` and `other_columns` use elsewhere.
    """
    columns = (texts, *other_columns)
    has_point = has_comma = False
    if any(pc.any(pc.match_substring(column, ",")).as_py() for column in columns):
        has_point, has_comma = (_has_decimal_mark(columns, mark) for mark in ".,")
    elif (cast := try_cast(texts, pa.float64())) is not None:
        numbers = cast.to_numpy() + 0.0
        return np.asarray(np.where(np.isfinite(numbers), numbers, np.nan))
    texts = normalize_text(texts)
    separators = " '" + ("." if has_comma and not has_point else "," if has_point and not has_comma else "")
    is_grouped = match_pattern(texts, rf"[+-]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:[.,]\d+)?")
    if is_grouped.any():
        texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, f"[{separators}]", ""), texts)
    _, values, has_percent_sign = _parse_numbers(texts)
    if has_point == has_comma:
        values[match_pattern(texts, r"[+-]?[1-9]\d{0,2},\d{3}")] = np.nan
    return np.where(has_percent_sign, values / 100, values)


def _has_decimal_mark(columns: Sequence[TextArray], mark: str) -> bool:
    """Return whether a cell has `mark` where it cannot separate thousands."""
    separator = "," if mark == "." else "."
    integer = rf"0|\d{{4,}}|\d+(?:[ '{separator}]\d{{3}})+"
    pattern = rf"[+-]?(?:(?:{integer})[{mark}]\d+|\d*[{mark}](?:\d\d?|\d{{4,}}))"
    return any(match_pattern(column, pattern).any() for column in columns)


def _divide_by_100(numbers: TextArray, values: FloatArray) -> FloatArray:
    """Divide by 100 by shifting the decimal point in the text, because 12.3 / 100 is not the float 0.123."""
    simple = ~match_pattern(numbers, ".*[eE].*")
    result = values / 100
    shifted = pc.binary_join_element_wise(numbers.filter(simple), "e-2", "")
    result[simple] = shifted.cast(pa.float64()).to_numpy()
    return result


def _infer_scale(
    unitless: FloatArray, any_percent_sign: bool, texts: TextArray, lines: IntArray, notes: list[str]
) -> ProbabilityScale:
    small, large = (unitless > 0) & (unitless <= 1), (unitless > 1) & (unitless <= 100)
    if not large.any():
        _raise_if_ambiguous(any_percent_sign and not (small & (unitless < 1)).any(), small, texts, lines)
        return "fraction"
    # A few 1s are plausible among percentages, but 0.5 may mean 50%. A column below 10 may hold odds.
    if (unitless[small] == 1).all() and small.sum() < large.sum() and unitless[large].max() > 10:
        notes.append("Probabilities run above 1, so they were read as percentages.")
        return "percent"
    are_outliers = large.sum() < small.sum() and large.sum() <= max(1, _MAX_OUTLIER_FRACTION * small.sum())
    _raise_if_ambiguous(not are_outliers, large, texts, lines)
    notes.append(
        f"Probabilities were read as fractions, so those above 1 were set aside (first on line "
        f"{lines[large.argmax()]}). If all are percentages, use "
        f"{format_option_hint('probabilities', 'percent')}."
    )
    return "fraction"


def _raise_if_ambiguous(ambiguous: bool, cells: Mask, texts: TextArray, lines: IntArray) -> None:
    if ambiguous and cells.any():
        row = int(cells.argmax())
        raise SourceError(
            f"it is ambiguous whether probabilities are percentages or fractions (line {lines[row]} has "
            f"{quote_value(texts[row].as_py())}). "
            f"Use {format_option_hint('probabilities', 'percent')}, or fraction."
        )


def is_outcome(text: str) -> bool:
    """Return whether `text` looks like an outcome without any `outcomes` option."""
    return bool(re.fullmatch(r"-?[0-2](?:[.,]\d+)?", text)) or any(
        text.lower() in words for words in _DEFAULT_WORDS.values()
    )


def parse_outcomes(texts: TextArray, words: Mapping[OutcomeMeaning, Sequence[str]]) -> FloatArray:
    """Return each cell's outcome from 0 to 1, or else OPEN, VOID, WITHDRAWN or UNREADABLE."""
    cells, codes = factorize(texts)
    numbers, values, has_percent_sign = _parse_numbers(cells)
    percent = has_percent_sign & ~np.isnan(values)
    values[percent] = _divide_by_100(numbers.filter(percent), values[percent])
    for bound in (0, 1):
        values[np.abs(values - bound) <= ROUNDING_TOLERANCE] = bound
    outcomes = np.where((values >= 0) & (values <= 1), values, UNREADABLE)
    outcomes[match_pattern(cells, BLANK)] = OPEN
    folded = pc.utf8_rtrim(pc.utf8_lower(normalize_text(cells)), ".")
    for meaning, spellings in (*_DEFAULT_WORDS.items(), *words.items()):
        normalized_words = pa.array(
            [_normalize_value(word).strip().lower().rstrip(".") for word in spellings], pa.string()
        )
        is_match = to_mask(pc.is_in(folded, normalized_words)) | np.isin(
            values, _parse_numbers(normalized_words)[1]
        )
        outcomes[is_match] = _OUTCOME_CODES[meaning]
    return outcomes[codes]


def check_outcome_codes(outcomes: FloatArray, texts: TextArray, lines: IntArray) -> None:
    """Raise `SourceError` if outcomes are coded 1 and -1, or 1 and 2, without a meaning for both codes.

    Applying the default meaning of one code would bias or invert the scores.
    """
    has_yes, has_no = (outcomes == 1).any(), (outcomes == 0).any()
    unreadable = outcomes == UNREADABLE
    if has_yes and has_no:
        return

    def find_code(pattern: str, candidates: Mask) -> IntArray:
        return np.flatnonzero(candidates)[match_pattern(texts.filter(candidates), pattern + r"(?:[.,]0*)?")]

    # With only yes=2 given, the code 1 is Yes too.
    ones, twos = find_code("1", outcomes == 1), find_code("2", unreadable | (outcomes == 1))
    if not has_no and len(twos) and (len(ones) or unreadable[twos[0]]):
        raise SourceError(
            f"the outcome {quote_value(texts[twos[0]].as_py())} on line {lines[twos[0]]} is ambiguous, as is "
            f"1 beside it. If 1 means No and 2 means Yes, as in an R factor, use "
            f"{format_outcome_hint(yes='2', no='1')}. If 1 means Yes and 2 means No, use "
            f"{format_outcome_hint(yes='1', no='2')}. "
            "If 2 is neither, use --outcome void=2 or --outcome open=2."
        )
    if not has_no and len(negatives := find_code("-1", unreadable)):
        word = texts[negatives[0]].as_py()
        raise SourceError(
            f"the outcome {quote_value(word)} on line {lines[negatives[0]]} is ambiguous. "
            f"Say what it means with {format_outcome_hint(no=word)}, or void, or open."
        )
    if not has_yes and len(twos) and len(find_code("1", outcomes == 0)):
        raise SourceError(
            f"the outcome 1 means No, but {quote_value(texts[twos[0]].as_py())} on line {lines[twos[0]]} has "
            f"no meaning. If it means Yes, add {format_outcome_hint(yes='2')}; or else void, or open."
        )
