"""Convert rule results to alert state transitions. The daemon stores them, and a backtest only lists them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from calibd.alerts.actions import NO_ACTIONS, ActionLog
from calibd.alerts.damping import RESOLVE_DELAYS, ResolutionLookup, get_resolve_delay
from calibd.alerts.rule_result import AlertKey, Labels, RuleResult
from calibd.store.alerts import AlertRecord
from calibd.store.reading.facts import View

type QuestionDescriber = Callable[
    [Sequence[int]], list[dict[str, Any]]
]  # maps question ids to their JSON objects

_UNMONITORED_SUFFIX = " Monitoring then stopped, so the fault may persist."


class Transition(NamedTuple):
    status: str  # firing, escalated, eased, resolved, unmonitored, or held if only `held_at` changed
    record: AlertRecord


def get_alert_key(record: AlertRecord) -> AlertKey:
    return record.name, Labels(**record.labels)


def compute_transitions(
    firing: Mapping[AlertKey, AlertRecord],
    results: Iterable[RuleResult],
    source: str,
    view: View,
    describe: QuestionDescriber,
    find_resolution: ResolutionLookup = lambda _: None,
    actions: ActionLog = NO_ACTIONS,
) -> Iterator[Transition]:
    """Yield the transitions from the alerts in `firing`. An alert without a rule result resolves."""
    unmatched = dict(firing)
    for result in results:
        previous = firing.get(result.key)
        if not result.should_fire(previous is not None):
            if previous and _is_damped(previous, view.as_of, find_resolution, actions):
                del unmatched[result.key]
            continue
        unmatched.pop(result.key, None)
        previous = previous and replace(previous, held_at=view.as_of)
        if previous and (previous.severity == result.severity or not result.starts):
            if previous.name in RESOLVE_DELAYS:
                yield Transition("held", previous)
            continue
        text, question_ids = result.explain()
        questions = describe(question_ids)
        if previous:
            status = "escalated" if result.severity == "critical" else "eased"
            yield Transition(
                status, replace(previous, severity=result.severity, message=text, questions=questions)
            )
        else:
            labels = result.labels.to_dict()
            fired = AlertRecord(
                source, result.name, labels, result.severity, view.as_of, None, view.batch, text, questions
            )
            yield Transition("firing", fired)
    for record in unmatched.values():
        yield Transition("resolved", replace(record, resolved_at=max(view.as_of, record.fired_at)))


def _is_damped(
    record: AlertRecord, as_of: int, find_resolution: ResolutionLookup, actions: ActionLog
) -> bool:
    """Return whether an alert whose condition is false keeps firing. A reset ends the delay."""
    held_at = record.held_at or record.fired_at
    if actions.was_reset(record.labels, held_at, as_of):
        return False
    return 0 <= as_of - held_at < get_resolve_delay(record, find_resolution)


def mark_unmonitored(change: Transition) -> Transition:
    """Mark an alert that ended by being disabled or losing its monitor. Its fault may persist."""
    return Transition(
        "unmonitored", replace(change.record, message=change.record.message + _UNMONITORED_SUFFIX)
    )


def is_unmonitored(record: AlertRecord) -> bool:
    return record.message.endswith(_UNMONITORED_SUFFIX)
