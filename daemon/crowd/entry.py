"""What a participant forecasts in the open round, and the storing of a submission."""

import json
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from calibd.connectors.crowd.state import CrowdState, Series
from calibd.connectors.median_width import (
    HUB_LEVELS,
    LOGARITHMIC_DISTRIBUTIONS,
    STANDARD_QUANTILES,
    Distribution,
    compute_hub_quantiles,
)
from calibd.daemon.crowd.baselines import build_baseline, is_non_negative
from calibd.daemon.crowd.context import Crowd, CrowdError, load_state
from calibd.daemon.text import format_brief_time
from calibd.store import crowds
from calibd.store.connection.sql import Sql
from calibd.store.crowds import Account, Assignment, Submission
from calibd.store.records import pack_vector, to_json
from calibd.store.times import format_iso_time

MAX_REVISIONS = 100  # of one series in one round
MAX_MAGNITUDE = 1e15

_RANDOM = random.SystemRandom()


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class HorizonEntry(_StrictModel):
    horizon: int
    median: float
    width: Annotated[float, Field(gt=0)]


class SeriesEntry(_StrictModel):
    """A forecast of every horizon of one series."""

    round: str
    series: str
    distribution: Distribution
    horizons: list[HorizonEntry]


def select_latest(submissions: Iterable[Submission]) -> dict[tuple[int, str], Submission]:
    """Return the last revision by (account, question). `submissions` are ordered by time."""
    return {(row.account, row.question): row for row in submissions}


def _find_assignment(
    sql: Sql, crowd: Crowd, state: CrowdState, round_id: str, account: Account
) -> Assignment | None:
    """Return the stored assignment, unless the settings or the locations have changed since."""
    locations, share = {series.location for series in state.series}, crowd.settings.locations_per_participant
    for assignment in crowds.list_assignments(sql, crowd.name, round_id, account.id):
        if assignment.locations is None:
            return None if share else assignment
        if share and len(locations.intersection(assignment.locations)) == min(share, len(locations)):
            return assignment
    return None


def _ensure_assignment(
    sql: Sql, crowd: Crowd, state: CrowdState, round_id: str, account: Account
) -> Assignment:
    """Draw a baseline, and give the participant the locations that the fewest others have.

    Only a participant who comes takes a share. Ties prefer the locations of the participant's previous round.
    """
    if assignment := _find_assignment(sql, crowd, state, round_id, account):
        return assignment
    assignments = {row.account: row for row in crowds.list_assignments(sql, crowd.name, round_id)}
    outdated = assignments.pop(account.id, None)
    locations = None
    if share := crowd.settings.locations_per_participant:
        disabled = {row.id for row in crowds.list_accounts(sql, crowd.name) if not row.is_active}
        counts = Counter(
            [*(row.locations or ()) for row in assignments.values() if row.account not in disabled]
        )
        previous_round = max((other for other in state.deadlines if other < round_id), default="")
        previous = (
            [outdated] if outdated else crowds.list_assignments(sql, crowd.name, previous_round, account.id)
        )
        familiar = {*(row.locations or ()) for row in previous}
        locations = sorted(
            {series.location for series in state.series},
            key=lambda location: (counts[location], location not in familiar, _RANDOM.random()),
        )[:share]
    baseline = outdated.baseline if outdated else _RANDOM.choice(crowd.settings.baselines)
    assignment = Assignment(account.id, baseline, locations)
    crowds.store_assignment(sql, crowd.name, round_id, assignment)
    return assignment


def list_assigned_series(state: CrowdState, assignment: Assignment) -> list[Series]:
    assigned = [
        row for row in state.series if assignment.locations is None or row.location in assignment.locations
    ]
    return sorted(assigned, key=lambda series: (series.location_name, series.target))


def load_entry_document(crowd: Crowd, account: Account) -> dict[str, Any]:
    """Return all that the entry page needs for the round, so that editing makes no request."""
    now = crowd.clock()
    with crowd.database.read() as sql:
        state = load_state(sql, crowd.name)
        if (current := state.get_open_round(now)) is None:
            upcoming = state.round if state.round and state.round.opens_at > now else None
            return {"round": None, "opens_at": upcoming and format_iso_time(upcoming.opens_at)}
        assignment = _find_assignment(sql, crowd, state, current.id, account)
        submitted = select_latest(
            crowds.list_submissions(sql, crowd.name, round=current.id, account=account.id)
        )
    if assignment is None:
        with crowd.database.write() as sql:
            assignment = _ensure_assignment(sql, crowd, state, current.id, account)
    return {
        "round": current.id,
        "deadline": format_iso_time(current.deadline),
        "now": format_iso_time(now),
        "participant": account.pseudonym,
        "levels": HUB_LEVELS,
        "standard_quantiles": dict(STANDARD_QUANTILES),
        "series": [
            {
                **series.model_dump(exclude={"models"}),
                "is_non_negative": is_non_negative(series),
                "baseline": asdict(build_baseline(series, assignment.baseline)),
                "submitted": _serialize_submitted(
                    [submitted.get((account.id, task.question)) for task in series.tasks]
                ),
            }
            for series in list_assigned_series(state, assignment)
        ],
    }


def _serialize_submitted(rows: list[Submission | None]) -> dict[str, Any] | None:
    submissions = [row for row in rows if row]
    if len(submissions) < len(rows):
        return None
    entries = [json.loads(row.details) for row in submissions]
    return {
        "distribution": entries[0]["distribution"],
        "medians": [entry["median"] for entry in entries],
        "widths": [entry["width"] for entry in entries],
        "made_at": format_iso_time(submissions[0].made_at),
    }


def _require_open_round(state: CrowdState, round_id: str, received_at: int) -> None:
    if round_id not in state.deadlines:
        raise CrowdError("There is no such round. Reload the page.", 404)
    if received_at > (deadline := state.deadlines[round_id]):
        raise CrowdError(
            f"The round of {round_id} closed at {format_brief_time(format_iso_time(deadline))}, so this "
            "forecast was not stored. What you submitted before then counts.",
            409,
        )


def _compute_vector(distribution: Distribution, entry: HorizonEntry) -> bytes:
    try:
        if distribution in LOGARITHMIC_DISTRIBUTIONS and entry.median <= 0:
            raise ValueError("this distribution's median must be above 0")
        quantiles = compute_hub_quantiles(distribution, entry.median, entry.width)
        if max(map(abs, quantiles)) > MAX_MAGNITUDE:
            raise ValueError(f"a quantile is beyond {MAX_MAGNITUDE:g}; reduce the median or the width")
    except ValueError as error:
        raise CrowdError(f"Horizon {entry.horizon}: {error}.") from None
    return pack_vector(quantiles)


def submit_forecast(
    crowd: Crowd, account: Account, entry: SeriesEntry, received_at: int, state: CrowdState | None = None
) -> dict[str, Any]:
    """Store `entry` durably as of `received_at`, and return a receipt. A retry adds nothing.

    `state` is the crowd's at `received_at`; by default, the stored one.
    """
    with crowd.database.write() as sql:
        state = state or load_state(sql, crowd.name)
        _require_open_round(state, entry.round, received_at)
        assignment = _ensure_assignment(sql, crowd, state, entry.round, account)
        series = next(
            (row for row in list_assigned_series(state, assignment) if row.id == entry.series), None
        )
        if series is None or state.round is None or state.round.id != entry.round:
            raise CrowdError("That series is not one of yours in the open round. Reload the page.", 404)
        horizons = [task.horizon for task in series.tasks]
        if [row.horizon for row in entry.horizons] != horizons:
            raise CrowdError(f"Expected the horizons {horizons}, in that order. Reload the page.")
        stored = crowds.list_submissions(
            sql, crowd.name, round=entry.round, account=account.id, series=series.id
        )
        # Revisions keep their order even if the clock steps back.
        made_at = max([received_at, *(row.made_at + 1 for row in stored)])
        rows = _build_submissions(crowd, account, assignment, series, entry, made_at)
        latest = {row.question: row.vector for row in stored}
        if any(latest.get(row.question) != row.vector for row in rows):
            if len({row.made_at for row in stored}) >= MAX_REVISIONS:
                raise CrowdError(
                    f"A forecast can be revised {MAX_REVISIONS} times. The last one counts.", 429
                )
            crowds.insert_submissions(sql, crowd.name, rows)
        else:
            made_at = stored[-1].made_at
    quantiles = [compute_hub_quantiles(entry.distribution, row.median, row.width) for row in entry.horizons]
    return {"made_at": format_iso_time(made_at), "levels": HUB_LEVELS, "quantiles": quantiles}


def _build_submissions(
    crowd: Crowd, account: Account, assignment: Assignment, series: Series, entry: SeriesEntry, made_at: int
) -> list[Submission]:
    """The metadata has every baseline's median, so that the effect of the assigned one can be estimated."""
    baselines = {
        name: build_baseline(series, name) for name in {*crowd.settings.baselines, assignment.baseline}
    }
    flat, submissions = build_baseline(series, "flat"), []
    for index, (task, horizon) in enumerate(zip(series.tasks, entry.horizons, strict=True)):
        metadata: dict[str, object] = {
            "distribution": entry.distribution,
            "median": horizon.median,
            "width": horizon.width,
            "expert": account.is_expert,
            "baseline": assignment.baseline,
            "baseline_shown": baselines[assignment.baseline].name,
            "baseline_medians": {name: baseline.medians[index] for name, baseline in baselines.items()},
        }
        if assignment.locations is not None:
            metadata["reference"] = [flat.distribution, flat.medians[index], flat.widths[index]]
        vector = _compute_vector(entry.distribution, horizon)
        submissions.append(
            Submission(entry.round, account.id, series.id, task.question, made_at, vector, to_json(metadata))
        )
    return submissions
