"""Segments from files and pushes, through every query and on both databases."""

import json

import pytest

from calibd.connectors.push.models import PushedForecast
from calibd.connectors.push.pages import PushRefusedError, build_push_page, parse_body
from tests.support.helpers import run_calibd


def test_imported_segments_filter_every_query(db_url, tmp_path):
    rows = [
        f"q{index},{forecaster},0.{index % 9 + 1},2025-01-01,2025-02-01,2025-02-01,{index % 2},{country}"
        for index, country in enumerate(["de", "fr", ""] * 4)
        for forecaster in "ab"
    ]
    header = "question,forecaster,probability,forecast_at,due_at,resolved_at,outcome,l%nd"
    (tmp_path / "churn.csv").write_text("\n".join([header, *rows]))
    assert (
        run_calibd(
            "import", tmp_path / "churn.csv", "--source", "s", "--segment", "l%nd", "--db", db_url
        ).code
        == 0
    )

    def query(*arguments):
        return run_calibd(*arguments, "--db", db_url, "--json").json

    parts = query("report", "--by", "l%nd")["results"][0]["parts"]
    assert {part["part"]: part["questions"] for part in parts} == {"(unlabelled)": 4, "de": 4, "fr": 4}
    assert query("report", "--where", "l%nd=")["results"][0]["questions"] == 4
    assert query("leaderboard", "--where", "l%nd=de")["boards"][0]["entries"][0]["questions"] == 4
    recipes = query("audit", "--where", "l%nd=de")["results"][0]["recipes"]
    assert {recipe["questions"] for recipe in recipes} == {4}
    assert query("recalibrate", "--where", "l%nd=de")["results"][0]["withheld"].endswith("there are 4")
    run_calibd("export", "forecasts", "--where", "l%nd=de", "--db", db_url, "--output", tmp_path / "de.csv")
    assert len((tmp_path / "de.csv").read_text().splitlines()) == 1 + 8
    assert "try 'l%nd'" in run_calibd("report", "--where", "land=de", "--db", db_url).err


def test_push_stores_segments_as_text_within_bounds():
    def build_page(segments):
        record = {"question": "q", "probability": 0.5, "due_at": "2030-01-01", "segments": segments}
        return build_push_page(parse_body(json.dumps(record).encode(), PushedForecast), "s", lambda *_: {})

    assert build_page({"tier": 2, "country": "de"}).questions[0]["segments"] == '{"country":"de","tier":"2"}'
    with pytest.raises(PushRefusedError, match="segment value empty or longer than 200"):
        build_page({"country": "x" * 201})
