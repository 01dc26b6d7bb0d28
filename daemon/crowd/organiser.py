"""What the organiser sees of a round, before its deadline too: participation, forecasts and ensembles."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from calibd.calibration.selection.ensembles import Ensemble, EnsembleMethod, combine_members
from calibd.connectors.crowd.state import CrowdState
from calibd.connectors.hub.tables import format_day
from calibd.connectors.hub.tasks import Task
from calibd.connectors.median_width import HUB_LEVELS
from calibd.daemon.config.monitors import EnsembleSettings
from calibd.daemon.crowd.baselines import is_non_negative
from calibd.daemon.crowd.charts import DatedQuantiles, plot_round
from calibd.daemon.crowd.context import Crowd, CrowdError, load_state
from calibd.daemon.crowd.entry import list_assigned_series, select_latest
from calibd.daemon.crowd.release import is_withheld
from calibd.daemon.crowd.results import parse_submission
from calibd.daemon.engine.engine import Engine
from calibd.daemon.errors import UserError
from calibd.daemon.exports.formats import write_csv
from calibd.daemon.exports.submission import TaskForecast, format_submission_csv
from calibd.daemon.queries.leaderboard import run_leaderboard
from calibd.daemon.queries.models.requests import LeaderboardRequest
from calibd.daemon.queries.models.response_types import LeaderboardResponse
from calibd.store import crowds
from calibd.store.connection.sql import Sql
from calibd.store.crowds import Account, Submission

METHODS: tuple[EnsembleMethod, ...] = ("mean", "median", "trimmed")


def rank_ensembles(engine: Engine, request: LeaderboardRequest, now: int) -> LeaderboardResponse:
    """Return the leaderboard of the three ensembles of the crowd `request.source`, named by method."""
    ensembles = {method: EnsembleSettings(source=request.source[0], method=method) for method in METHODS}
    engine = replace(engine, config=engine.config.model_copy(update={"ensembles": ensembles}))
    return run_leaderboard(
        engine, request.model_copy(update={"forecaster": METHODS, "baseline": "median"}), now
    )


def _load_members(
    sql: Sql, crowd: Crowd, state: CrowdState, round_id: str, **filters: str
) -> list[Submission]:
    """Return the last revisions that are facts, or will be."""
    accounts = {account.id: account for account in crowds.list_accounts(sql, crowd.name)}
    rows = select_latest(crowds.list_submissions(sql, crowd.name, round=round_id, **filters)).values()
    return [
        row
        for row in rows
        if row.state == "released"
        or (row.state == "pending" and not is_withheld(accounts[row.account], state.deadlines[round_id]))
    ]


def _combine_submissions(rows: Sequence[Submission], method: EnsembleMethod) -> dict[Task, DatedQuantiles]:
    """Return the ensemble's forecast for each task, as `[ensembles]` computes it from the facts."""
    by_task: dict[Task, list[DatedQuantiles]] = defaultdict(list)
    for task, forecast in map(parse_submission, rows):
        by_task[task].append(forecast)
    combined = {}
    for task, forecasts in sorted(by_task.items()):
        values = np.sort([[forecast.quantiles for forecast in forecasts]], axis=1)
        quantiles = combine_members(values, Ensemble(method=method))[0]
        combined[task] = DatedQuantiles(forecasts[0].day, quantiles.tolist())
    return combined


def _select_round(state: CrowdState, round_id: str) -> str | None:
    """Return `round_id`, or by default the latest round, or None if no round has opened."""
    if round_id and round_id not in state.deadlines:
        raise CrowdError("This crowd has no such round.", 404)
    return round_id or max(state.deadlines, key=state.deadlines.__getitem__, default=None)


def build_overview(crowd: Crowd, requested_round: str, requested_series: str) -> dict[str, Any]:
    with crowd.database.read() as sql:
        state = load_state(sql, crowd.name)
        round_id = _select_round(state, requested_round)
        accounts = crowds.list_accounts(sql, crowd.name)
        submitted = crowds.list_submitted_series(sql, crowd.name, round_id or "")
        assignments = {row.account: row for row in crowds.list_assignments(sql, crowd.name, round_id or "")}
        current = {series.id: series for series in state.series}
        is_current = state.round is not None and state.round.id == round_id
        active_ids = {account.id for account in accounts if account.disabled_at is None or not is_current}
        counts = dict.fromkeys(current if is_current else (), 0)
        times: dict[int, list[int]] = defaultdict(list)
        for account_id, series_id, made_at in submitted:
            counts[series_id] = counts.get(series_id, 0) + (account_id in active_ids)
            times[account_id].append(made_at)
        labels = {
            key: f"{current[key].location_name}: {current[key].target}" if key in current else key
            for key in counts
        }
        ordered = sorted(counts, key=labels.__getitem__)
        selected = (
            requested_series
            if requested_series in counts
            else next((key for key in ordered if counts[key]), "")
        )
        members = _load_members(sql, crowd, state, round_id, series=selected) if round_id else []
    participants: list[dict[str, Any]] = []
    for account in (account for account in accounts if account.username or times[account.id]):
        assignment = assignments.get(account.id)
        participants.append(
            {
                "account": account,
                "baseline": assignment and assignment.baseline,
                "assigned_count": len(list_assigned_series(state, assignment))
                if assignment and is_current
                else None,
                "submitted_count": len(times[account.id]),
                "last_made_at": max(times[account.id], default=None),
            }
        )
    participants.sort(
        key=lambda row: (not row["account"].is_active, row["submitted_count"], row["account"].username or "")
    )
    observations = current[selected].observations if selected in current else []
    return {
        "round": round_id,
        "rounds": sorted(state.deadlines, reverse=True),
        "deadline": state.deadlines.get(round_id or ""),
        "is_open": state.deadlines.get(round_id or "", 0) >= crowd.clock(),
        "participants": participants,
        "series_options": [(key, labels[key], counts[key]) for key in ordered],
        "series": selected,
        "comparison": _compare_members(members, accounts, observations) if members else None,
    }


def _compare_members(
    rows: Sequence[Submission], accounts: Sequence[Account], observations: Sequence[tuple[int, float]]
) -> dict[str, Any]:
    names = {account.id: account.username or account.pseudonym for account in accounts}
    members: dict[str, list[DatedQuantiles]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (names[row.account], parse_submission(row)[0])):
        members[names[row.account]].append(parse_submission(row)[1])
    ensembles: dict[str, list[DatedQuantiles]] = {
        method: list(_combine_submissions(rows, method).values()) for method in METHODS
    }
    return {
        "dates": {forecast.day: format_day(forecast.day) for forecast in ensembles["median"]},
        "members": members,
        "ensembles": ensembles,
        "chart": plot_round(observations, members, ensembles),
    }


def build_hub_file(crowd: Crowd, requested_round: str, method_name: str) -> tuple[str, bytes, list[str]]:
    """Return the name and content of one ensemble's 23 quantiles as a hubverse file, and any warnings."""
    if (method := next((method for method in METHODS if method == method_name), None)) is None:
        raise CrowdError(f"method: expected one of {', '.join(METHODS)}.", 400)
    with crowd.database.read() as sql:
        state = load_state(sql, crowd.name)
        round_id = _select_round(state, requested_round)
        rows = _load_members(sql, crowd, state, round_id) if round_id else []
    if round_id is None or not rows:
        raise CrowdError("Nobody has submitted in this round, so there is no file.", 404)
    forecasts = _combine_submissions(rows, method)
    file_name = f"{round_id}-{crowd.name}-{method}.csv"
    if state.hub_tasks is None:
        return file_name, _format_plain_file(forecasts, state), []
    axis, warnings = {"kind": "quantile", "levels": HUB_LEVELS}, list[str]()
    task_forecasts = [TaskForecast(task, axis, np.array(row.quantiles)) for task, row in forecasts.items()]
    try:
        content = format_submission_csv(
            task_forecasts, "the crowd", round_id, state.hub_tasks.encode(), Counter(), warnings.append
        )
    except UserError as error:
        raise CrowdError(f"The hub would refuse this file: {error}.") from None
    return file_name, content, warnings


def _format_plain_file(forecasts: dict[Task, DatedQuantiles], state: CrowdState) -> bytes:
    """Without a hub's rules, the only one is that a series that was never negative is cut off at 0."""
    non_negative = {(series.target, series.location) for series in state.series if is_non_negative(series)}
    rows = [
        {
            "reference_date": format_day(task.round),
            "target": task.target,
            "horizon": task.horizon,
            "target_end_date": format_day(forecast.day),
            "location": task.location,
            "output_type": task.output,
            "output_type_id": level,
            "value": max(value, 0.0) if (task.target, task.location) in non_negative else value,
        }
        for task, forecast in forecasts.items()
        for level, value in zip(HUB_LEVELS, forecast.quantiles, strict=True)
    ]
    file, table = io.BytesIO(), pa.Table.from_pylist(rows)
    write_csv(file, table.schema, [table])
    return file.getvalue()
