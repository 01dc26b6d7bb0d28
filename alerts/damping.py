"""Flap damping: how long an alert's condition must stay false before the alert resolves.

Near a threshold, noise sometimes ends the condition of a constant fault; see `benchmarks/flapping.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

from calibd.store.alerts import AlertRecord
from calibd.store.times import DAY

type ResolutionLookup = Callable[[AlertRecord], int | None]  # when the previous occurrence resolved


class ResolveDelay(NamedTuple):
    first: int
    recurring: int  # for an alert that fired again within this time of its previous resolution


# A source's first outage resolves at once, since most outages happen only once.
RESOLVE_DELAYS = frozendict(
    dict.fromkeys(
        ["SourceFailing", "ReplyShapeChanged", "SourceStale", "UnknownRecords"], ResolveDelay(0, DAY)
    )
    | dict.fromkeys(
        ["Miscalibrated", "TooGoodToBeTrue", "SkillDropped", "CoverageLow"], ResolveDelay(14 * DAY, 120 * DAY)
    )
    | dict.fromkeys(["CalibrationDrift", "OverduePilingUp"], ResolveDelay(21 * DAY, 120 * DAY))
    | {"RecordsSetAside": ResolveDelay(0, 14 * DAY)}
)
MAX_RESOLVE_DELAY = max(delay.recurring for delay in RESOLVE_DELAYS.values())


def get_resolve_delay(record: AlertRecord, find_resolution: ResolutionLookup) -> int:
    if not (delay := RESOLVE_DELAYS.get(record.name)):
        return 0
    resolved_at = find_resolution(record)
    is_recurring = resolved_at is not None and record.fired_at - resolved_at <= delay.recurring
    return delay.recurring if is_recurring else delay.first
