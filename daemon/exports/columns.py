"""The columns of exported tables, with the headers that `calibd import` reads."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from calibd.calibration.arrays.table import NEVER, Array, Table
from calibd.calibration.model.facts import SCHEDULES, STATUSES, Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.reasons import ExclusionReason
from calibd.daemon.exports.reimport import format_histories, format_steps
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View, describe_questions
from calibd.store.records import to_json

_TIME = pa.timestamp("us", "UTC")
_TYPES = frozendict(
    probability=pa.float64(),
    weight=pa.float64(),
    step=pa.float64(),
    scored_outcome=pa.float64(),
    by_date=pa.bool_(),
)
_METADATA = ("title", "link", "group", "tags", "opened_at", "by_date", "target", "spec", "segments")
_OUTCOME = ("outcome", "resolved_at", "published_at")
_FORECAST = ("forecaster", "kind", "probability", "axis", "values", "forecast_at", "claimed_at", "due_at")
_SCORING = ("weight", "excluded", "scored_outcome")
_REIMPORT = ("version", "metadata", "style", "step", "withdrawn_at", "closes_at", "detail", "history")
COLUMNS = frozendict(
    forecasts=("source", "question", *_FORECAST, *_OUTCOME, *_SCORING, *_METADATA, *_REIMPORT),
    questions=("source", "question", "due_at", "closes_at", "schedule", *_METADATA),
    outcomes=("source", "question", *_OUTCOME),
)

type Columns = dict[str, Any]


def get_export_schema(table_name: str) -> pa.Schema:
    return pa.schema(
        (column, _TIME if column.endswith("_at") else _TYPES.get(column, pa.string()))
        for column in COLUMNS[table_name]
    )


def build_forecast_columns(facts: Facts, rows: Table) -> Columns:
    is_counted = rows.reason == ExclusionReason.COUNTED
    axes = [to_json(axis) if axis else None for axis in facts.build_axis_array()]
    return {
        "forecaster": pa.array(facts.forecasters["name"], pa.string()).take(rows.forecaster),
        "version": pa.array(facts.forecasters["version"], pa.string()).take(rows.forecaster),
        "style": pa.array(facts.forecasters["style"], pa.string()).take(rows.forecaster),
        "step": format_steps(facts, rows),
        "withdrawn_at": _to_timestamps(rows.withdrawn_at),
        "history": format_histories(facts, rows),
        "kind": _decode_strings(KINDS, rows.kind),
        "tags": _decode_strings(facts.tag_sets, rows.tags),
        "probability": pa.array(rows.value, from_pandas=True),
        "axis": _decode_strings(axes, rows.axis),
        "values": [vector and json.dumps(np.frombuffer(vector, "<f8").tolist()) for vector in rows.vector],
        "forecast_at": _to_timestamps(rows.published_at),
        "claimed_at": _to_timestamps(rows.made_at),
        "due_at": _to_timestamps(np.where(rows.lost, NEVER, rows.due_at)),
        "weight": np.where(is_counted, rows.weight, 0.0),
        "excluded": _decode_strings(
            [reason.name.lower() for reason in ExclusionReason], np.where(is_counted, -1, rows.reason)
        ),
        "scored_outcome": pa.array(rows.outcome, from_pandas=True),
    }


def build_question_columns(database: Database, source: str, facts: Facts, view: View) -> Columns:
    ids = facts.questions.index.tolist()
    with database.read() as sql:
        descriptions = describe_questions(sql, ids, view)
    get_latest = _make_latest_getter(facts.versions, len(ids))
    owners = zip(facts.questions["source"], facts.questions["key"], strict=True)
    return {
        "source": pa.repeat(source, len(ids)),
        "question": [key if owner == source else f"{owner}:{key}" for owner, key in owners],
        **{name: [descriptions[question_id][name] for question_id in ids] for name in ("title", "link")},
        **{name: _to_timestamps(get_latest(name, NEVER)) for name in ("opened_at", "due_at", "closes_at")},
        "by_date": get_latest("by_date", False),
        "schedule": _decode_strings(SCHEDULES, get_latest("schedule", -1)),
        "group": _decode_strings(facts.groups, get_latest("group", -1)),
        "tags": _decode_strings(facts.tag_sets, get_latest("tags", -1)),
        "segments": _decode_strings(facts.segment_sets, get_latest("segments", -1)),
        "target": _decode_strings(facts.targets, get_latest("target", -1)),
        "spec": _decode_strings([to_json(spec) for spec in facts.specs], get_latest("spec", -1)),
    }


def build_outcome_columns(facts: Facts, states: Table) -> Columns:
    """Return each question's current outcome. A corrected one keeps the original's hindsight cutoff."""
    get_latest = _make_latest_getter(facts.resolutions, len(states))
    published = np.where(states.cutoff < states.happened_at, states.cutoff, get_latest("published_at", NEVER))
    return {
        "outcome": _format_outcomes(states, None),
        "detail": pa.array(states.detail, pa.string(), mask=states.detail == ""),
        "resolved_at": _to_timestamps(states.happened_at),
        "published_at": _to_timestamps(np.where(states.cutoff == NEVER, NEVER, published)),
    }


def build_resolution_columns(resolutions: Table) -> Columns:
    times = {
        "resolved_at": _to_timestamps(resolutions.happened_at),
        "published_at": _to_timestamps(resolutions.published_at),
    }
    return {"outcome": _format_outcomes(resolutions, "withdrawn"), **times}


def _make_latest_getter(versions: Table, question_count: int) -> Callable[[str, object], Array]:
    """Return a function that gets a column of each question's last version, or `default` if it has none."""
    last_versions = versions[versions.runs("question").ends - 1]

    def get_column(name: str, default: object) -> Array:
        cells = np.full(question_count, default, dtype=last_versions.columns[name].dtype)
        cells[last_versions.question] = last_versions.columns[name]
        return cells

    return get_column


def _format_outcomes(rows: Table, withdrawn_label: str | None) -> pa.Array:
    """Format each outcome as a number, a list of winning options, or the status if it is not resolved."""
    status_labels = {**dict(enumerate(STATUSES)), STATUSES.index("withdrawn"): withdrawn_label}
    cells = zip(rows.status.tolist(), rows.label, rows.outcome.tolist(), strict=True)
    return pa.array(
        [
            label or repr(number).removesuffix(".0")
            if status_labels[status] == "resolved"
            else status_labels[status]
            for status, label, number in cells
        ],
        pa.string(),
    )


def _decode_strings(names: Sequence[str | None], codes: Array) -> pa.Array:
    """Return `names[code]` for each of `codes`, and null for a negative code."""
    return pa.array(names, pa.string()).take(pa.array(codes, mask=codes < 0))


def _to_timestamps(microseconds: Array) -> pa.Array:
    return pa.array(microseconds, _TIME, mask=microseconds == NEVER)
