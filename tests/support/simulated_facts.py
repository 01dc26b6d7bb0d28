"""Build `Facts` from in-memory tables, without a database."""

import numpy as np
import pandas as pd

from calibd.calibration.model.facts import Facts


def build_facts(questions, forecasts, *, style="stated"):
    """Return the `questions` and `forecasts` tables as facts. A question with a NaN outcome is unresolved.

    Questions may have `group` and `by_date` columns; forecasts may have `forecaster`, `due_at` and `step`.
    """
    times = dict.fromkeys(["opened_at", "due_at", "closes_at"], pd.NA)
    texts = dict.fromkeys(["group", "tags", "target", "spec", "segments"])
    versions = _build_frame(questions, {**times, **texts, "by_date": False}, schedule="declared")
    resolutions = _build_frame(
        questions[~np.isnan(questions.outcome)],
        {"outcome": 0, "happened_at": pd.NA, "published_at": 0, "label": None, "detail": None},
        status="resolved",
    )
    forecast_rows = _build_frame(
        forecasts,
        {"forecaster": 0, "made_at": 0, "due_at": pd.NA, "value": 0, "step": 0, "axis": 0, "vector": None},
        published_at=forecasts.made_at,
    )
    forecasters = np.unique(forecast_rows["forecaster"])
    return Facts.from_frames(
        forecasts=forecast_rows,
        versions=versions.assign(published_at=questions.opened_at, group=versions["group"].astype("str")),
        resolutions=resolutions,
        sweeps=pd.DataFrame(columns=["started_at", "published_at", "step"]),
        questions=pd.DataFrame(
            {"source": "simulation", "key": questions.question.astype(str)}, questions.question
        ),
        forecasters=pd.DataFrame({"key": forecasters.astype(str), "style": style}, forecasters),
        axes={},
    )


def _build_frame(table, defaults, **overrides):
    columns = {name: table.columns.get(name, default) for name, default in defaults.items()}
    return pd.DataFrame({"question": table.question, "version": 0, **columns, **overrides})
