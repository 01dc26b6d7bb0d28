"""The record types that a source passes to the store.

Every time is an integer of UTC microseconds. A page holds each record type as a list of the dictionaries
below or, for bulk data, as a frame with the same columns (times as `Int64`).
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Required, TypedDict

lazy import numpy as np
lazy import pandas as pd
lazy from numpy.typing import ArrayLike

MAX_KEY_LENGTH = 500
MAX_TEXT_LENGTH = 2000
MAX_METADATA_LENGTH = 32_000  # characters of JSON


Kind = Literal["binary", "categorical", "quantile", "cdf", "sample", "mean", "median"]
OutcomeKind = Kind | Literal["date"]  # date: any distribution over dates
# observed: read while the question is open, from a source that later overwrites it; declared: the source
# keeps it.
Schedule = Literal["observed", "declared", "lost"]
# withdrawn: has no outcome (any more); withheld: has an outcome that the source does not disclose.
Status = Literal["resolved", "void", "withdrawn", "withheld"]
# stated: people, bots and files; price: a regularly observed market or crowd; round: a hub's model.
Style = Literal["stated", "price", "round"]
Cursor = dict[str, Any]
type _Records[Record] = Sequence[Record] | pd.DataFrame  # as an alias, it does not load pandas


class Question(TypedDict, total=False):
    """A question's current state, or its state at `published_at`. Absent fields keep their stored value."""

    question: Required[str]
    kind: Kind
    title: str | None
    link: str | None
    group: str | None
    tags: str | None  # from `join_tags`
    segments: str | None  # from `to_json`: {name: value}, within the bounds in `store.segments`
    target: str | None  # a hub's target; results never pool targets
    spec: str | None  # from `to_json`: options, scale, or a hub's horizon, location and round
    opened_at: int | None
    due_at: int | None
    closes_at: int | None  # a submission cut-off, if earlier than the due date
    schedule: Schedule
    by_date: bool  # asks whether something happens by the due date
    published_at: int | None  # absent: the first version dates from the opening, later ones from now


class Forecast(TypedDict, total=False):
    """A probability in `value`, or a `vector` along an `axis`. With neither, a withdrawal.

    Without `made_at` it is a live quote: the store timestamps it, and stores it only if it changed.
    """

    question: Required[str]
    question_source: str | None  # set if another source owns the question
    forecaster: Required[str]
    forecaster_version: str | None  # each version is stored as the forecaster NAME@VERSION
    style: Style
    made_at: int | None
    published_at: int | None  # absent: `made_at`
    due_at: int | None  # absent: the question's due date when the forecast was made
    value: float | None
    axis: str | None  # from `build_quantile_axis`, `build_options_axis` or `build_cdf_axis`
    vector: bytes | None  # from `pack_vector`
    step: int | None  # the planned time to the next observation, if these are regular
    bid: float | None
    ask: float | None
    volume: float | None
    traders: int | None
    metadata: str | None  # from `to_json`: an object, such as a rationale and a cost. Absent: stays as stored


class Resolution(TypedDict, total=False):
    """An outcome. `withdrawn` stores nothing unless there is an outcome to withdraw."""

    question: Required[str]
    status: Required[Status]
    outcome: float | None  # 0 to 1 if binary, else the observed number (infinite past an open bound)
    label: str | None  # from `to_json`: the list of winning options
    happened_at: int | None  # only where the source says when the event itself happened
    detail: str | None  # from `to_json`: {"scores": {forecaster: {name: number}}}, the source's own
    published_at: int | None  # only if attested; absent: now


@dataclass(frozen=True)
class Reject:
    """A rejected record. `reason` is one of a few fixed phrases; the details are in `payload`."""

    reason: str
    payload: str


@dataclass
class Page:
    """The unit of commit: records, and the cursor from which to resume after them."""

    questions: _Records[Question] = ()
    forecasts: _Records[Forecast] = ()
    resolutions: _Records[Resolution] = ()
    rejects: Sequence[Reject] = ()
    skipped: Mapping[str, int] = field(default_factory=Counter)  # counts of valid but unused records
    notes: Sequence[str] = ()  # sentences for the user
    cursor: Cursor | None = None  # None keeps the stored one
    progress: float | None = None  # completed fraction of an import or backfill
    ends_sweep: bool = False  # True: every live price has been read, even if the rest of the poll fails
    attested: bool = True  # False: the records' times are unverified, so they count as published now
    archive: bool = False  # True: may be older than the store, so repeats of old versions restore nothing
    thinned: bool = False  # True: the source rewrites its series, so only newer points are added


def to_json(value: object) -> str:
    """Return canonical JSON, so that equal values have equal text."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def join_tags(tags: Sequence[str]) -> str | None:
    """Return the unique tags, sorted and comma-separated, or None if there are none."""
    return ",".join(sorted({tag.replace(",", " ").strip() for tag in tags} - {""})) or None


def pack_vector(values: ArrayLike) -> bytes:
    """Encode `values` as little-endian float64 bytes."""
    return np.asarray(values, dtype="<f8").tobytes()


def build_quantile_axis(levels: Sequence[float]) -> str:
    """Return the axis of a vector of quantiles at the ascending `levels`."""
    return to_json({"kind": "quantile", "levels": [round(float(level), 9) for level in levels]})


def build_options_axis(options: Sequence[str], *, ordered: bool = False, other: str | None = None) -> str:
    """Return the axis of one probability per option. `other` is the catch-all for unlisted outcomes."""
    return to_json({"kind": "categorical", "options": list(options), "ordered": ordered, "other": other})


def build_cdf_axis(
    points: int, low: float, high: float, *, zero_point: float | None, open_low: bool, open_high: bool
) -> str:
    """Return the axis of a CDF at evenly spaced points from `low` to `high`.

    The scale is logarithmic if `zero_point` is set.
    """
    bounds = {"low": low, "high": high, "open_low": open_low, "open_high": open_high}
    return to_json({"kind": "cdf", "points": points, "zero_point": zero_point, **bounds})


_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def clean_text(text: str) -> str:
    """Replace the NULs and surrogates that PostgreSQL rejects, so that both databases store the same text."""
    return _UNSTORABLE.sub("\ufffd", text)
