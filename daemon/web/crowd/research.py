"""The route of the organiser's research page."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from calibd.calibration.analyses import participants
from calibd.calibration.stats.estimates import MIN_GROUPS
from calibd.calibration.stats.panel import MIN_BLOCKS
from calibd.daemon.crowd import research
from calibd.daemon.queries.models.requests import LeaderboardRequest
from calibd.daemon.web.crowd.organiser import require_organiser
from calibd.daemon.web.crowd.server import CrowdRequest
from calibd.daemon.web.executor import QueryContext
from calibd.store.crowds import list_accounts

_MINIMUMS = frozendict(
    group_size=participants.MIN_GROUP_SIZE,
    ranked=participants.MIN_RANKED_PARTICIPANTS,
    half_rounds=participants.MIN_HALF_ROUNDS,
    rounds=MIN_BLOCKS,
    assignments=MIN_GROUPS,
)


def _compute_findings(context: QueryContext, query: LeaderboardRequest) -> Mapping[str, Any]:
    return research.compute_findings(context.engine, query.source[0], context.now)


@require_organiser
async def show_research(request: CrowdRequest) -> Response:
    crowd, executor = request.crowd, request.server.executor

    def read_names() -> dict[int, str]:
        """The names are not cached with the findings, because an account may be deleted meanwhile."""
        with crowd.database.read() as sql:
            return {row.id: row.username or row.pseudonym for row in list_accounts(sql, crowd.name)}

    document = json.loads(await executor.execute(LeaderboardRequest(source=(crowd.name,)), _compute_findings))
    names = await executor.fast_queue.run(read_names)
    return await request.render_large(
        "research", names=names, minimums=_MINIMUMS, charts=research, **document
    )
