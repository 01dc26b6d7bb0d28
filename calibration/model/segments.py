"""Segment conditions, written NAME=VALUE, and the labels that join them. An empty VALUE means unlabelled."""

import re
from collections.abc import Iterable

_ESCAPED_CONDITION = re.compile(r"(?:\\.|[^\\,])+", re.DOTALL)


def parse_conditions(conditions: Iterable[str]) -> dict[str, str]:
    """Return the value of each name. A later condition replaces an earlier one with the same name."""
    return dict(condition.partition("=")[::2] for condition in conditions)


def merge_conditions(*conditions: str) -> tuple[str, ...]:
    """Return one condition per name, sorted, preferring later ones."""
    return tuple(f"{name}={value}" for name, value in sorted(parse_conditions(conditions).items()))


def are_compatible(first: Iterable[str], second: Iterable[str]) -> bool:
    """Return whether no name has different values in the two lists of conditions."""
    values = parse_conditions(first)
    return all(values.get(name, value) == value for name, value in parse_conditions(second).items())


def format_segment(conditions: Iterable[str]) -> str:
    """Return a subject's segment label, such as `country=de,plan=pro`. A backslash escapes a comma."""
    return ",".join(re.sub(r"([\\,])", r"\\\1", condition) for condition in conditions)


def split_segment(segment: str | None) -> list[str]:
    """Return the conditions of a label from `format_segment`."""
    return [re.sub(r"\\([\\,])", r"\1", condition) for condition in _ESCAPED_CONDITION.findall(segment or "")]
