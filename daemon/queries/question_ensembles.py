"""The ensembles' forecasts on one question. They are derived, so the store does not list them."""

from collections.abc import Sequence

import numpy as np

from calibd.calibration.arrays.table import NEVER
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import Plan
from calibd.daemon.queries.models.response_types import EnsembleJson, Record
from calibd.daemon.queries.responses import serialize_ensemble
from calibd.store.ids import list_source_names


def derive_ensemble_forecasts(
    engine: Engine, plan: Plan, question_id: int, forecasters: Sequence[str]
) -> tuple[list[Record], dict[str, EnsembleJson]]:
    """Return rows like the stored forecasts of `question_id`, and their ensembles' definitions by name."""
    with engine.database.read() as sql:
        stored_sources = list_source_names(sql)
    rows: list[Record] = []
    definitions = {}
    for name, settings in engine.config.ensembles.items():
        if settings.source not in stored_sources or name not in (forecasters or [name]):
            continue
        facts = engine.load_facts(plan, settings.source, (name,), [question_id])
        forecasts = facts.forecasts
        if len(forecasts):
            definitions[name] = serialize_ensemble(
                name, settings, is_hub=bool(facts.has_style("round").any())
            )
        columns = (
            forecasts.published_at,
            forecasts.due_at,
            forecasts.value,
            forecasts.axis,
            forecasts.vector,
        )
        rows += [
            {
                "source": settings.source,
                "forecaster": name,
                "made_at": published_at,
                "published_at": published_at,
                "batch": None,
                "due_at": None if due_at == NEVER else due_at,
                "value": None if np.isnan(value) else value,
                "bid": None,
                "ask": None,
                "axis": facts.axes.get(axis),
                "vector": vector,
                "metadata": None,
            }
            for published_at, due_at, value, axis, vector in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
    return rows, definitions
