"""The JSON shape of versions and of comparisons. Times are ISO 8601 text in UTC."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict


class VersionStartJson(TypedDict):
    forecaster: str
    version: str | None
    began_at: str


class VersionChangeJson(TypedDict):
    began_at: str
    previous: str | None
    next: str | None
    shared_questions: int
    mean_move: float | None  # in probability; for quantiles, as a fraction of their range
    text: str


class SideJson(TypedDict):
    name: str  # as requested
    sources: list[str]
    forecasters: list[str]
    excluded: dict[str, int]


class DifferenceJson(TypedDict):
    value: float  # A's loss minus B's
    interval: Sequence[float] | None


class DifferencePointJson(DifferenceJson):
    at: str


class ComparedResultJson(TypedDict):
    target: str | None
    kind: str
    score: str
    paired: bool
    questions: int  # shared and counted
    groups: int
    waiting: int
    a: float | None
    b: float | None
    difference: DifferenceJson | None
    better: str | None
    decided_at: str | None
    evidence: float | None
    questions_needed: int | None
    text: str
    history: list[DifferencePointJson]


class CompareResponse(TypedDict):
    segment_names: NotRequired[list[str]]
    as_of: str
    recorded_by: int
    digest: str
    notes: list[str]
    a: SideJson
    b: SideJson
    correction: str
    paired: bool
    better: str | None
    questions_needed: int | None
    text: str
    results: list[ComparedResultJson]
