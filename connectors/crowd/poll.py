"""One poll of a crowd: open the next round, refresh the series, and store the outcomes."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from calibd.connectors.base import PollRequest, SourceError
from calibd.connectors.crowd.state import MAX_SERIES, CrowdState, Round, Series
from calibd.connectors.hub.tasks import Task
from calibd.connectors.plurals import format_count
from calibd.store.records import Page, Question
from calibd.store.times import HOUR, SECOND

if TYPE_CHECKING:
    from calibd.connectors.crowd import Source


class Feed(Protocol):
    """The origin of a crowd's rounds, series and truth."""

    def refresh(self, state: CrowdState, now: int | None) -> str:
        """Read the origin, and return a version that changes with it. A check passes None as `now`."""

    def list_series_keys(self) -> list[tuple[str, str]]:
        """Return the (target, location) of each selected series."""

    def find_next_round(self, state: CrowdState, now: int) -> Round | None:
        """Return the first round that has not opened before, and whose deadline is after `now`."""

    def reschedule_round(self, current: Round, now: int) -> Round:
        """Return the open round `current`, with the deadline that the settings give now."""

    def build_series(
        self, current: Round, state: CrowdState, now: int
    ) -> tuple[list[Series], list[Question]]:
        """Return the series as known at `now`, and the questions of `current`."""

    def build_outcome_page(
        self, tasks: Sequence[Task], request: PollRequest, state: CrowdState, now: int
    ) -> Page:
        """Return the outcomes of `tasks`, with the rejects and notes of the last `refresh`."""


class CrowdConnector:
    def __init__(self, settings: Source, feed: Feed) -> None:
        self._settings = settings
        self._feed = feed

    def poll(self, request: PollRequest) -> Iterator[Page]:
        state, now = CrowdState.model_validate(request.cursor), request.now()
        version = self._feed.refresh(state, now)
        self._check_series_count()
        state.round = current = self._select_round(state, now)
        is_open = current is not None and current.opens_at <= now
        # The hour is an input because an observation counts only once its date has come.
        inputs = (version, current, is_open, now // HOUR, self._settings)
        digest = hashlib.blake2b(repr(inputs).encode(), digest_size=12).hexdigest()
        if digest == state.digest:
            return
        state.digest, state.series = digest, []
        questions: list[Question] = []
        if current and is_open:
            state.deadlines[current.id] = current.deadline
            state.series, questions = self._feed.build_series(current, state, now)
        keys = sorted({*request.known_ids, *(question["question"] for question in questions)})
        tasks = [task for task in map(Task.from_key, keys) if task]
        page = self._feed.build_outcome_page(tasks, request, state, now)
        state.truth_time = now
        notes = [*page.notes, *["The hub lists no coming round."] * (current is None)]
        yield replace(page, questions=questions, notes=notes, cursor=state.model_dump(mode="json"))

    def check(self) -> str:
        self._feed.refresh(CrowdState(), None)
        targets, locations = (set(column) for column in zip(*self._check_series_count(), strict=True))
        return f"{format_count(len(targets), 'target')} in {format_count(len(locations), 'location')}"

    def _check_series_count(self) -> list[tuple[str, str]]:
        keys = self._feed.list_series_keys()
        for index, name in enumerate(("targets", "locations")):
            if unknown := sorted(set(getattr(self._settings, name)) - {key[index] for key in keys}):
                raise SourceError(f"{name}: there is no series for {unknown[0]!r}. Correct it, or remove it.")
        if not 0 < len(keys) <= MAX_SERIES:
            raise SourceError(
                f"The crowd has {len(keys):,} series, and takes 1 to {MAX_SERIES:,}. "
                "Check targets, locations and horizons."
            )
        return keys

    def _select_round(self, state: CrowdState, now: int) -> Round | None:
        """An open round's deadline may move, but a round that has closed never reopens."""
        if current := state.get_open_round(now):
            rescheduled = self._feed.reschedule_round(current, now)
            return rescheduled if rescheduled.deadline >= now else current
        if state.round and 0 < now - state.round.deadline < SECOND:
            return state.round  # a submission that arrived in time may not have read the state yet
        return self._feed.find_next_round(state, now)
