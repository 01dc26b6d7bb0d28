"""The `questions` query, which searches, and the `question` query, which returns one question's history."""

import json
import math
from typing import cast

import numpy as np

from calibd.daemon.engine.engine import Engine
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models.requests import QuestionRequest, QuestionsRequest
from calibd.daemon.queries.models.response_types import (
    QuestionResponse,
    QuestionsResponse,
    QuestionSummary,
    Record,
)
from calibd.daemon.queries.question_ensembles import derive_ensemble_forecasts
from calibd.daemon.queries.responses import serialize_view
from calibd.store.reading import search
from calibd.store.times import format_iso_time


class QuestionNotFoundError(UserError):
    """The requested question does not exist in the view."""


def run_questions(engine: Engine, request: QuestionsRequest, now: int) -> QuestionsResponse:
    plan = engine.plan(request, now)
    with engine.database.read() as sql:
        question_ids = search.search_questions(sql, list(plan.monitors), request.search, plan.view)
        page_ids = question_ids[request.offset : request.offset + request.limit]
        rows = search.load_question_summaries(sql, page_ids, plan.view)
    return {
        **serialize_view(plan.view),
        "total": len(question_ids),
        "questions": [cast("QuestionSummary", _serialize_row(row)) for row in rows],
        "notes": plan.notes,
    }


def run_question(engine: Engine, request: QuestionRequest, now: int) -> QuestionResponse:
    plan = engine.plan(request, now)
    view, limit, offset = plan.view, request.limit, request.offset
    with engine.database.read() as sql:
        question_id = search.find_question(sql, request.source, request.id)
    if question_id is None:
        raise QuestionNotFoundError(
            f"{request.source} has no question {request.id!r}; search for it among the questions"
        )
    derived_rows, ensembles = derive_ensemble_forecasts(engine, plan, question_id, request.forecaster)
    stored_offset = 0 if derived_rows else offset  # merging with `derived_rows` needs the earlier pages too
    with engine.database.read() as sql:
        [summary] = search.load_question_summaries(sql, [question_id], view)
        versions = search.load_question_versions(sql, question_id, view)
        resolutions = search.load_question_resolutions(sql, question_id, view)
        stored_count, stored_rows = search.load_question_forecasts(
            sql, question_id, view, request.forecaster, limit + offset - stored_offset, stored_offset
        )
    forecasts = sorted(derived_rows + stored_rows, key=lambda row: -row["published_at"])
    forecast_count = stored_count + len(derived_rows)
    if not (versions or resolutions or forecast_count or request.forecaster):
        raise QuestionNotFoundError(
            f"nothing about {request.id!r} had been published by "
            f"{format_iso_time(view.as_of)}; try a later time"
        )
    return {
        **serialize_view(view),
        **cast("QuestionSummary", _serialize_row(summary)),
        "versions": [_serialize_row(row) for row in versions],
        "resolutions": [_serialize_row(row) for row in resolutions],
        "ensembles": ensembles,
        "total": forecast_count,
        "forecasts": [_serialize_row(row) for row in forecasts[offset - stored_offset :][:limit]],
        "notes": plan.notes,
    }


def _serialize_row(row: Record) -> Record:
    return {column: _serialize_value(column, value) for column, value in row.items()}


def _serialize_value(column: str, value: object) -> object:
    """Convert a stored `value` to its JSON form."""
    if column == "tags":
        return str(value).split(",") if value else []
    if isinstance(value, int) and column.endswith("_at"):
        return format_iso_time(value)
    if isinstance(value, str) and column in ("spec", "label", "metadata"):
        return json.loads(value)
    if isinstance(value, bytes):
        return np.frombuffer(value, dtype="<f8").tolist()
    if isinstance(value, float) and math.isinf(value):  # past an open bound; JSON has no infinity
        return "above" if value > 0 else "below"
    return value
