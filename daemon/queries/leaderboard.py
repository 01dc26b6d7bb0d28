"""The `leaderboard` query: forecasters ranked by relative skill on shared questions."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from math import isnan

import numpy as np

from calibd.calibration.analyses.leaderboard import (
    BUILT_IN_BREAKDOWNS,
    DEFAULT_COHORT,
    MIN_QUESTIONS,
    Board,
    LeaderboardAggregator,
    LeaderboardOptions,
    build_leaderboards,
)
from calibd.calibration.analyses.trends import Trend, compute_trends
from calibd.calibration.arrays.table import Array
from calibd.calibration.evaluation.provenance import get_location_names
from calibd.calibration.selection.ensembles import match_names
from calibd.calibration.stats.relative_skill import (
    MAX_PAIRWISE,
    ParticipantEstimates,
    RelativeSkill,
    TooManyParticipantsError,
)
from calibd.daemon.engine.engine import Engine, SourceTables
from calibd.daemon.engine.planner import require_known_name
from calibd.daemon.errors import UserError
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.daemon.queries.models.requests import LeaderboardRequest
from calibd.daemon.queries.models.response_types import (
    BoardJson,
    EstimateJson,
    LeaderboardEntry,
    LeaderboardResponse,
    RankingJson,
    Record,
)
from calibd.daemon.queries.responses import serialize_scoring_options
from calibd.daemon.queries.segments import check_breakdown, collect_segment_values


def run_leaderboard(engine: Engine, request: LeaderboardRequest, now: int) -> LeaderboardResponse:
    """Sources that the request names share their boards. If it names none, each source has its own."""
    min_questions = MIN_QUESTIONS if request.min_questions is None else request.min_questions
    if min_questions < 1:
        raise UserError("--min-questions: Input should be greater than or equal to 1")
    breakdown = _get_breakdown(request)
    hint = f". The built-in breakdowns are {', '.join(BUILT_IN_BREAKDOWNS)} and cohort"
    check_breakdown(engine, breakdown, BUILT_IN_BREAKDOWNS, hint)
    if request.pool:
        raise UserError("a pool has nobody to be ranked against; leave out --pool, or try --by cohort")
    cohorts = engine.config.cohorts if "cohort" in request.by else {}
    if "cohort" in request.by and not cohorts:
        raise UserError('there are no cohorts; add a [cohorts] table to the config, with experts = ["NAME"]')
    builder = ResponseBuilder(engine, engine.plan(request, now))
    sources = list(builder.iter_sources(partial(LeaderboardAggregator, by=breakdown)))
    forecasters = [key for source in sources for key in source.tables.names.forecasters["key"]]
    if request.baseline is not None:
        require_known_name(
            "baseline", request.baseline, [*cohorts, DEFAULT_COHORT] if cohorts else forecasters
        )
    for loaded in sources:  # a name in a cohort stands for all its versions
        versions = loaded.tables.names.forecasters.dropna(subset="version")
        cohorts = {
            name: (*members, *versions["key"][match_names(versions["name"], members)])
            for name, members in cohorts.items()
        }
    empty_cohorts = [name for name in cohorts if not match_names(forecasters, cohorts[name]).any()]
    builder.notes += [f"Nobody here is in the cohort {name}." for name in empty_cohorts]
    options = LeaderboardOptions(min_questions, request.baseline, breakdown, cohorts)
    boards: list[BoardJson] = []
    for group in [sources] if request.source else [[source] for source in sources]:
        boards += build_boards(group, builder.as_of, options, request.pairwise)
    for board in boards:
        rankings: list[RankingJson] = [board, *board["parts"]]
        for ranking in rankings:
            for entry in ranking["entries"]:
                entry["version"] = builder.get_version(entry["source"], entry["forecaster"])
                entry["ensemble"] = builder.get_ensemble(entry["source"], entry["forecaster"])
    builder.note_unused_scale(request.scale, (board["kind"] for board in boards))
    return {**builder.build_header(), "boards": boards}


def _get_breakdown(request: LeaderboardRequest) -> str | None:
    """Return the value of `by` other than `cohort`, or raise `UserError` if there are several."""
    breakdowns = {name for name in request.by if name != "cohort"}
    if len(breakdowns) > 1:
        raise UserError("break down by one thing at a time, or by cohort and one other")
    return next(iter(breakdowns), None)


def build_boards(
    sources: list[SourceTables], as_of: int, options: LeaderboardOptions, pairwise: bool = False
) -> list[BoardJson]:
    """Return one board for each target and kind, with the breakdown's boards as its `parts`."""
    try:
        boards = build_leaderboards(sources, as_of, options)
    except TooManyParticipantsError as error:
        raise UserError(f"{error}; raise --min-questions") from None
    serialized_boards: list[BoardJson] = []
    location_names: dict[object, str] = {}
    for source in sources if options.by == "location" else ():
        location_names.update(get_location_names(source.tables).items())
    for (target, kind), group in groupby(boards, key=lambda board: (board.target, board.kind)):
        overall, *parts = group
        notes = list(overall.notes)
        if options.baseline is not None and overall.baseline is None:
            notes.append(f"{options.baseline} is not ranked here, so skill is not scaled to it.")
        if options.by and overall.participants and not parts:
            notes.append(f"These questions have no {options.by}.")
        if options.by in BUILT_IN_BREAKDOWNS and any(
            options.by in collect_segment_values(source.tables) for source in sources
        ):
            notes.append(f"For the segment of that name, use --by segment:{options.by}.")
        has_trends = options.by in ("round", "month")
        serialized_boards.append(
            {
                "sources": [source.source for source in sources],
                "target": target,
                "kind": kind,
                "correction": sources[0].monitor.correction,
                **serialize_scoring_options(sources[0].monitor),
                "min_questions": options.min_questions,
                **_serialize_ranking(overall, pairwise),
                "notes": notes,
                "by": options.by,
                "parts": [
                    {
                        "part": part.part,
                        "location_name": location_names.get(part.part),
                        **_serialize_ranking(part, pairwise),
                    }
                    for part in parts
                ],
                "trends": [_serialize_trend(trend) for trend in compute_trends(parts)] if has_trends else [],
            }
        )
    return serialized_boards


def _serialize_ranking(board: Board, pairwise: bool) -> RankingJson:
    skills = {name: _serialize_skills(skill) for name, skill in board.skills.items()}
    ranked_by = next(iter(skills), None)
    peer_scores = _serialize_estimates(board.peer, np.asarray) if board.peer else []
    scores = {name: values.tolist() for name, values in board.scores.items()}
    entries: list[LeaderboardEntry] = []
    for index, participant in enumerate(board.participants):
        skill = {
            name: values[index] for name, values in skills.items() if index < len(values) and values[index]
        }
        entries.append(
            {
                "rank": skill[ranked_by]["rank"] if ranked_by and ranked_by in skill else None,
                "source": participant.source,
                "forecaster": participant.name,
                "version": None,  # set by `run_leaderboard`
                "questions": int(board.questions[index]),
                "forecasts": int(board.forecasts[index]),
                "scores": {
                    name: values[index] for name, values in scores.items() if not isnan(values[index])
                },
                "skill": skill,
                "peer_score": peer_scores[index] if index < len(peer_scores) else None,
                "ensemble": None,  # set by `run_leaderboard`
            }
        )
    entries.sort(key=lambda entry: (entry["rank"] or np.inf, 0 if entry["rank"] else -entry["questions"]))
    ranking: RankingJson = {
        "ranked_by": ranked_by,
        "baseline": board.baseline.name if board.baseline else None,
        "entries": entries,
    }
    if board.part is None:
        ranking["excluded"] = [
            {"source": participant.source, "forecaster": participant.name, "reasons": reasons}
            for participant, reasons in board.excluded.items()
            if reasons
        ]
    if pairwise and ranked_by:
        ranking["pairwise"] = _serialize_pairwise(board, board.skills[ranked_by].ratios)
    return ranking


def _serialize_skills(skill: RelativeSkill) -> list[Record]:
    """Return each participant's skill, empty if it shares no question. Equal skills share a rank."""
    values = np.round(skill.relative.value, 12)
    ranks = np.searchsorted(np.sort(values), values) + 1
    relative_skills = _serialize_estimates(skill.relative, np.exp)
    scaled_skills = _serialize_estimates(skill.scaled, np.exp) if skill.scaled else [None] * len(values)
    return [
        {"rank": rank, "relative": relative, "scaled": scaled} if relative else {}
        for rank, relative, scaled in zip(ranks.tolist(), relative_skills, scaled_skills, strict=True)
    ]


def _serialize_estimates(
    estimates: ParticipantEstimates, transform: Callable[[Array], Array]
) -> list[EstimateJson | None]:
    margin = estimates.margin
    columns = (
        transform(estimates.value + sign * margin if sign else estimates.value).tolist()
        for sign in (0, -1, 1)
    )
    return [
        None if isnan(value) else EstimateJson(value=value, interval=[low, high] if high < np.inf else None)
        for value, low, high in zip(*columns, strict=True)
    ]


def _serialize_pairwise(board: Board, ratios: Array | None) -> Record:
    if ratios is None:
        raise UserError(
            f"--pairwise shows at most {MAX_PAIRWISE} forecasters; raise --min-questions, or name some"
        )
    return {
        "forecasters": [participant.name for participant in board.participants[: len(ratios)]],
        "ratios": [[None if isnan(ratio) else ratio for ratio in row] for row in ratios.tolist()],
    }


def _serialize_trend(trend: Trend) -> Record:
    low, high = trend.interval or (-1, 1)
    return {
        "source": trend.participant.source,
        "forecaster": trend.participant.name,
        "periods": trend.periods,
        "change": trend.change,
        "interval": trend.interval,
        "finding": "improving" if high < 0 else "worsening" if low > 0 else "no_clear_trend",
    }
