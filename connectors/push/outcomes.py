"""Convert a pushed outcome to a resolution, unless it could score none of the question's forecasts."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from calibd.connectors.push.models import PushedResolution, clip_probability, parse_date_in_seconds
from calibd.store.records import OutcomeKind, Resolution, to_json

MAX_LISTED_OPTIONS = 10

_BINARY_OUTCOMES = frozendict({"yes": 1.0, "true": 1.0, "1": 1.0, "no": 0.0, "false": 0.0, "0": 0.0})

type Axes = Sequence[Mapping[str, Any]]


def build_resolution(
    record: PushedResolution, kind: OutcomeKind | None, axes: Axes, notes: list[str]
) -> Resolution:
    """Return the resolution for `record`, or raise `ValueError`. Appends to `notes`.

    `kind` is None and `axes` is empty until the question has a forecast.
    """
    outcome = clip_probability(record.outcome) if kind in ("binary", None) else record.outcome
    word = str(outcome).lower()
    resolution: Resolution = {"question": record.question, "status": "resolved"}
    if word in ("void", "withdrawn"):
        if any(outcome in axis["options"] for axis in axes):
            notes.append(f"{outcome!r} was taken as a status. To name the option, send it in a list.")
        return resolution | {"status": "void" if word == "void" else "withdrawn"}
    resolution["happened_at"] = record.resolved_at
    if kind == "date":
        try:
            return resolution | {"outcome": inf if word == "never" else parse_date_in_seconds(outcome)}
        except ValueError as error:
            raise ValueError(f'outcome: {error}, "never", "void" or "withdrawn"') from None
    if kind == "categorical" and axes:
        if not isinstance(outcome, str | list):
            raise ValueError("outcome: this question has options, so name the winner in quotes")
        winners = [outcome] if isinstance(outcome, str) else sorted(set(outcome))
        _check_winners(record.question, winners, axes, notes)
        return resolution | {"label": to_json(winners)}
    if kind in ("binary", None) and word in _BINARY_OUTCOMES:
        return resolution | {"outcome": _BINARY_OUTCOMES[word]}
    if isinstance(outcome, float) and (
        kind not in ("binary", "categorical", None) or (kind != "categorical" and 0 <= outcome <= 1)
    ):
        return resolution | {"outcome": outcome}
    if kind == "categorical":
        raise ValueError("outcome: this question's options are unknown. Push a forecast on it first")
    if kind is None:
        raise ValueError(
            'outcome: expected "yes", "no", a number from 0 to 1, "void" or "withdrawn", since this question '
            "has no forecast yet. To resolve it with an option or another number, push a forecast first"
        )
    expected = '"yes", "no", a number from 0 to 1' if kind == "binary" else "the observed number"
    raise ValueError(f'outcome: expected {expected}, "void" or "withdrawn" for this {kind} question')


def _check_winners(question: str, winners: list[str], axes: Axes, notes: list[str]) -> None:
    options = list(dict.fromkeys(option for axis in axes for option in axis["options"]))
    by_normalized_name = {option.strip().casefold(): option for option in options}
    catch_all = next((axis["other"] for axis in axes if axis["other"] is not None), None)
    for winner in winners:
        if winner in options:
            continue
        if similar := by_normalized_name.get(winner.strip().casefold()):
            raise ValueError(
                f"outcome: {winner!r} is not an option of this question; did you mean {similar!r}?"
            )
        if catch_all is None:
            listed = ", ".join(map(repr, options[:MAX_LISTED_OPTIONS]))
            listed += ", ..." if len(options) > MAX_LISTED_OPTIONS else ""
            raise ValueError(
                f'outcome: {winner!r} is not an option of this question; expected one of {listed}, or "void"'
            )
        notes.append(f"{winner!r} is not an option of {question!r}, so {catch_all!r} wins.")
    if any(axis["other"] is None and set(winners).isdisjoint(axis["options"]) for axis in axes):
        notes.append(
            f"Some forecasts on {question!r} do not list this outcome, and are excluded as unscorable."
        )
