"""Publish the submissions of closed rounds as facts.

Each revision keeps the time at which it was made, and is published at the deadline, when others could first
know it. A view of an earlier time therefore shows what it showed live, and downtime makes nothing late.
"""

import json
from dataclasses import replace
from itertools import batched

from calibd.connectors.median_width import HUB_LEVELS, compute_hub_quantiles
from calibd.daemon.clock import Clock
from calibd.daemon.crowd.context import load_state
from calibd.daemon.ingest.poll import PollResult
from calibd.daemon.logs import log_failure
from calibd.store import crowds
from calibd.store.connection.database import Database
from calibd.store.errors import StoreError
from calibd.store.records import Forecast, Page, build_quantile_axis, pack_vector
from calibd.store.writing.append import IngestResult
from calibd.store.writing.ingest import Ingest

REFERENCE_FORECASTER = "flat-baseline"  # by its name, leaderboards scale to it and ensembles exclude it
WITHHELD_REASON = "forecast of a disabled account"
_UPDATES_PER_TRANSACTION = 4000  # bounds how long a submission waits for the write lock


def is_withheld(account: crowds.Account, deadline: int) -> bool:
    return account.disabled_at is not None and account.disabled_at <= deadline


def release_closed_rounds(
    database: Database, crowd: str, clock: Clock, poll: PollResult | None = None
) -> IngestResult:
    """Publish each pending submission whose deadline has passed. The poll log keeps the outcome of `poll`.

    A repeat after a crash adds nothing twice, because the store keeps only changes.
    """
    now = clock()
    with database.read() as sql:
        deadlines = load_state(sql, crowd).deadlines
        closed_rounds = [round_id for round_id, deadline in deadlines.items() if deadline < now]
        pending = crowds.list_submissions(sql, crowd, state="pending", round=closed_rounds)
        if not pending:
            return IngestResult()
        accounts = {account.id: account for account in crowds.list_accounts(sql, crowd)}
        outcomes = crowds.read_outcomes(sql, crowd, sorted({row.question for row in pending}), now)
    by_state: dict[crowds.SubmissionState, list[crowds.Submission]] = {"released": [], "withheld": []}
    for row in pending:
        by_state[
            "withheld" if is_withheld(accounts[row.account], deadlines[row.round]) else "released"
        ].append(row)
    axis = build_quantile_axis(HUB_LEVELS)
    forecasts: list[Forecast] = []
    for row in by_state["released"]:
        deadline = deadlines[row.round]
        # If the outcome came before the deadline, only the true time shows whether the forecast preceded it.
        has_early_outcome = row.question in outcomes and outcomes[row.question][0] <= deadline
        forecasts.append(
            {
                "question": row.question,
                "forecaster": accounts[row.account].pseudonym,
                "style": "round",
                "made_at": row.made_at,
                "published_at": row.made_at if has_early_outcome else deadline,
                "axis": axis,
                "vector": row.vector,
                "metadata": row.details,
            }
        )
    forecasts += _build_reference_forecasts(forecasts)
    skipped = {WITHHELD_REASON: len(by_state["withheld"])} if by_state["withheld"] else {}
    ingest = Ingest(database, crowd, clock)
    ingest.add(Page(forecasts=forecasts, skipped=skipped))
    ingest.finish(poll.outcome if poll else "ok", poll.error if poll else None)
    for state, rows in by_state.items():
        for chunk in batched(rows, _UPDATES_PER_TRANSACTION, strict=False):
            with database.write() as sql:
                crowds.set_submission_state(sql, crowd, chunk, state)
    return ingest.result


def _build_reference_forecasts(forecasts: list[Forecast]) -> list[Forecast]:
    """Return the flat baseline of each question's last submission, if the participants have shares.

    Participants with disjoint shares have no question in common, and are ranked through this forecaster.
    """
    references: dict[str, Forecast] = {}
    for forecast in forecasts:
        if reference := json.loads(forecast["metadata"] or "{}").get("reference"):
            vector = pack_vector(compute_hub_quantiles(*reference))
            references[forecast["question"]] = forecast | {
                "forecaster": REFERENCE_FORECASTER,
                "vector": vector,
                "metadata": None,
            }
    return list(references.values())


def release_after_poll(database: Database, crowd: str, clock: Clock, poll: PollResult) -> PollResult:
    """Release the closed rounds, even if `poll` failed, and return `poll` with the added facts or the error.

    The poll comes first, because it may move the deadline.
    """
    try:
        result = release_closed_rounds(database, crowd, clock, poll)
    except StoreError as error:
        log_failure("cannot release the crowd's forecasts", error, source=crowd)
        return replace(poll, outcome="failed", error=str(error))
    return replace(poll, added=poll.added + result.added, latest_batch=result.batch or poll.latest_batch)
