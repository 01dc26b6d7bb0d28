"""A participant's feedback, and the performance board. The figures are `report`'s and `leaderboard`'s."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calibd.connectors.hub.tables import parse_iso_day
from calibd.connectors.hub.tasks import Task
from calibd.daemon.crowd.charts import DatedQuantiles, plot_past_intervals, plot_ranks
from calibd.daemon.crowd.context import Crowd, load_state
from calibd.daemon.crowd.entry import select_latest
from calibd.daemon.queries.responses import Document
from calibd.store import crowds
from calibd.store.crowds import Account, Submission

RECENT_ROUND_COUNT = 26  # in the feedback's charts
BOARD_ROUND_COUNT = 8  # in the board's table
MIN_HINT_FORECASTS = 4
MIN_HINT_BIAS = 0.3
MIN_HINT_COVERAGE_DEVIATION = 0.15

_FAULT_PHRASES = frozendict(
    overconfident=("too narrow", "The truth fell outside them too often. Try wider ones."),
    underconfident=("too wide", "The truth fell well inside them too often. You can be bolder."),
    too_low=("too low", "The truth was usually above your median."),
    too_high=("too high", "The truth was usually below your median."),
)


def parse_submission(row: Submission) -> tuple[Task, DatedQuantiles]:
    task = Task.from_key(row.question)
    assert task and task.date is not None
    return task, DatedQuantiles(task.date, np.frombuffer(row.vector, "<f8").tolist())


def get_display_names(accounts: Sequence[Account]) -> dict[str, str]:
    """Return the name to show for each pseudonym. A deleted account has only its pseudonym."""
    return {account.pseudonym: account.username or account.pseudonym for account in accounts}


def describe_faults(result: Document) -> list[dict[str, Any]]:
    """Return each fault of a report's `result` in words. Only the verdict's finding is `is_significant`."""
    scores, finding = result["scores"], result["verdict"]["finding"]
    faults = [finding] if finding in _FAULT_PHRASES else []
    if result["forecasts"] >= MIN_HINT_FORECASTS:
        if abs(deviation := scores["coverage_deviation"]) >= MIN_HINT_COVERAGE_DEVIATION:
            faults.append("overconfident" if deviation < 0 else "underconfident")
        if abs(scores["bias"]) >= MIN_HINT_BIAS:
            faults.append("too_low" if scores["bias"] < 0 else "too_high")
    return [
        {
            "subject": "forecasts" if fault.startswith("too_") else "intervals",
            "phrase": _FAULT_PHRASES[fault][0],
            "advice": _FAULT_PHRASES[fault][1],
            "is_significant": fault == finding,
        }
        for fault in dict.fromkeys(faults)
    ]


def build_feedback(crowd: Crowd, account: Account, report: Document, horizon_text: str) -> dict[str, Any]:
    """Return the participant's results by target, each with a chart for each location at one horizon."""
    with crowd.database.read() as sql:
        state = load_state(sql, crowd.name)
        rounds = sorted(state.deadlines)[-RECENT_ROUND_COUNT:]
        rows = crowds.list_submissions(sql, crowd.name, round=rounds, account=account.id, state="released")
        latest = select_latest(rows).values()
        outcomes = crowds.read_outcomes(sql, crowd.name, [row.question for row in latest], crowd.clock())
    parsed = [(row, *parse_submission(row)) for row in latest]
    horizons = sorted({task.horizon or 0 for _, task, _ in parsed})
    horizon = next((value for value in horizons if str(value) == horizon_text), min(horizons, default=0))
    location_names = {series.id: series.location_name for series in state.series}
    forecasts: dict[tuple[str, str, str], list[DatedQuantiles]] = defaultdict(list)
    truths: dict[str, dict[int, float]] = defaultdict(dict)
    for row, task, forecast in parsed:
        if task.horizon == horizon:
            forecasts[task.target, location_names.get(row.series, task.location), row.series].append(forecast)
            if (outcome := outcomes.get(row.question, (0, None))[1]) is not None:
                truths[row.series][forecast.day] = outcome
    results = {result["target"]: result for result in report["results"] if result["forecasts"]}
    sections = [
        {
            "target": target,
            "result": results.get(target),
            "faults": describe_faults(results[target]) if target in results else [],
            "charts": [
                (name, plot_past_intervals(dated, truths[series]))
                for (chart_target, name, series), dated in sorted(forecasts.items())
                if chart_target == target
            ],
        }
        for target in sorted({*results, *(key[0] for key in forecasts)})
    ]
    return {"sections": sections, "horizons": horizons, "horizon": horizon}


def build_boards(crowd: Crowd, leaderboard: Document, viewer: Account | None) -> list[dict[str, Any]]:
    """Return a board for each target, from a leaderboard by round."""
    with crowd.database.read() as sql:
        accounts = crowds.list_accounts(sql, crowd.name)
    names = get_display_names(accounts)
    experts = {account.pseudonym for account in accounts if account.is_expert}
    boards = []
    for board in (board for board in leaderboard["boards"] if board["entries"]):
        ranks: dict[str, dict[str, int]] = defaultdict(dict)
        for part in board["parts"]:
            for entry in (entry for entry in part["entries"] if entry["rank"]):
                ranks[entry["forecaster"]][part["part"]] = entry["rank"]
        histories: Mapping[str, list[tuple[int, int]]] = {
            names.get(key, key): [(parse_iso_day(date), rank) for date, rank in by_round.items()]
            for key, by_round in ranks.items()
        }
        entries = [
            {
                **entry,
                "name": names.get(entry["forecaster"], entry["forecaster"]),
                "is_expert": entry["forecaster"] in experts,
                "is_viewer": viewer is not None and entry["forecaster"] == viewer.pseudonym,
                "ranks": ranks.get(entry["forecaster"], {}),
            }
            for entry in board["entries"]
        ]
        boards.append(
            {
                "target": board["target"],
                "entries": entries,
                "rounds": [part["part"] for part in board["parts"]][-BOARD_ROUND_COUNT:],
                "chart": plot_ranks(histories, viewer.username if viewer else None) if histories else None,
            }
        )
    return boards
