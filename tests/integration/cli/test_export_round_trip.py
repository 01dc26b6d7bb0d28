"""Whatever `export forecasts` writes imports again to the same report."""

import numpy as np
import pandas as pd
import pytest

from calibd.connectors.distributions import DATE_SPEC, build_vectors
from calibd.store.connection.database import Database
from calibd.store.records import build_options_axis, pack_vector, to_json
from calibd.store.times import DAY, HOUR, SECOND
from tests.support.fakes.server import START
from tests.support.helpers import run_calibd, write_page

NOW = START + 100 * DAY
KINDS = ("binary", "categorical", "quantile", "cdf", "sample", "median", "date")
KEYS = (
    "=q",
    "'=q",
    "1001.0",
    "1001",
    "\uff51",
    "NA",
    "1.2E+15",
)  # which a spreadsheet or a reader would change


def run(*arguments, db):
    return run_calibd(*arguments, "--db", db, "--source", "s", clock=lambda: NOW)


def draw_forecast(rng, kind):
    if kind == "binary":
        return {"value": rng.random()}
    if kind == "categorical":
        axis = build_options_axis(["b", "a,c", "void"], ordered=True)
        return {"axis": axis, "vector": pack_vector(rng.dirichlet([1, 1, 1]))}
    points = {"cdf": [-1, 0, 2], "date": START // SECOND + np.array([0, 3e6, 9e6])}.get(kind, [0.1, 0.5, 0.9])
    values = np.sort(rng.random((1, 1 if kind == "median" else 3)))
    axis, vectors = build_vectors("cdf" if kind == "date" else kind, points, values, is_date=kind == "date")
    return {"axis": axis, "vector": pack_vector(vectors[0])}


def draw_outcome(rng, kind):
    if kind == "categorical":
        return {"label": to_json([str(rng.choice(["b", "a,c", "void"]))])}
    outcomes = {"binary": [0, 1], "date": [START // SECOND + 4e6, np.inf]}.get(kind, [-1, 0.3, 2])
    return {"outcome": float(rng.choice(outcomes))}


def write_history(database, rng, style):
    """Poll 28 questions for 8 days. Deadlines move, and forecasts are withdrawn, edited and late."""
    keys = {f"{KEYS[number]}{'x' * copy}": kind for number, kind in enumerate(KINDS) for copy in range(4)}
    for day in range(8):
        now, questions, forecasts, resolutions = START + day * DAY, [], [], []
        for key, kind in keys.items():
            if day == 0 or rng.random() < 0.05:
                spec = {"round": "2026-01-01", "horizon": 1} if style == "round" else None
                questions.append(
                    {
                        "question": key,
                        "kind": "cdf" if kind == "date" else kind,
                        "spec": DATE_SPEC if kind == "date" else spec and to_json(spec),
                        "opened_at": START - DAY,
                        "due_at": START + int(rng.integers(5, 12)) * DAY,
                        "closes_at": START + 6 * DAY if style == "round" else None,
                        "schedule": "observed" if style == "price" else "declared",
                        "group": f"g{rng.integers(20)}",
                        "segments": to_json({"country": str(rng.choice(["de", "NA"]))}),
                    }
                )
            if rng.random() < 0.5:
                forecast = draw_forecast(rng, kind) | {"metadata": to_json({"cost": rng.random()})}
                made_at = None if style == "price" else now - HOUR - DAY * int(rng.random() < 0.3)
                identity = {"question": key, "forecaster": "-bot", "style": style, "made_at": made_at}
                version = str(rng.choice(["1.0", "2"])) if style == "stated" else None
                forecasts.append(
                    identity | {"forecaster_version": version} | ({} if rng.random() < 0.1 else forecast)
                )
            if day > 4 and rng.random() < 0.5:
                status = str(rng.choice(["resolved", "void", "withheld"], p=[0.9, 0.05, 0.05]))
                resolutions.append(
                    {"question": key, "status": status}
                    | (draw_outcome(rng, kind) if status == "resolved" else {})
                )
        sweep = {"step": DAY, "swept": True} if style == "price" else {}
        write_page(database, now, questions=questions, forecasts=forecasts, resolutions=resolutions, **sweep)


@pytest.mark.parametrize(
    ("seed", "style", "suffix"), [(0, "stated", "csv"), (1, "price", "csv"), (2, "round", "parquet")]
)
def test_export_imports_to_same_report(tmp_path, seed, style, suffix):
    original = tmp_path / "original.db"
    with Database(str(original)) as database:
        write_history(database, np.random.default_rng(seed), style)
    expected = run("report", "--json", db=original).json["results"]
    assert len({result["kind"] for result in expected if result["scores"]}) >= 5
    path, copy = tmp_path / f"export.{suffix}", tmp_path / "copy.db"
    assert run("export", "-o", path, db=original).code == 0
    assert not run("import", path, "--json", db=copy).json["set_aside"]
    actual = run("report", "--json", db=copy).json["results"]
    pd.testing.assert_frame_equal(pd.json_normalize(actual), pd.json_normalize(expected))
    assert run("export", "-o", tmp_path / f"again.{suffix}", db=copy).code == 0
    read_table = pd.read_csv if suffix == "csv" else pd.read_parquet
    columns = ["question", "forecaster", "version", "claimed_at", "segments", "metadata", "values", "weight"]
    before, after = (
        read_table(tmp_path / f"{name}.{suffix}")[columns].sort_values(columns, ignore_index=True)
        for name in ("export", "again")
    )
    assert before["metadata"].notna().all()
    pd.testing.assert_frame_equal(after, before)
