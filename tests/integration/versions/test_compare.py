"""`calibd compare`, its page, and how reports, ensembles, pools and alerts treat versions."""

import csv
import json

import numpy as np
import pytest

from calibd.alerts.rules.activity import evaluate_silent_forecasters
from calibd.store.connection.database import Database
from calibd.store.records import (
    build_cdf_axis,
    build_options_axis,
    build_quantile_axis,
    clean_text,
    pack_vector,
    to_json,
)
from calibd.store.times import DAY, HOUR
from tests.support.helpers import run_calibd, write_page
from tests.support.site import MARKUP, NOW, START, UNSAFE_TEXT, run_command, serve_site, write_edge_cases

COUNT = 100


def build_forecasts(name, version, value, days=range(COUNT), *, lead=DAY, **fields):
    return [
        {
            "question": f"q{day}",
            "forecaster": name,
            "forecaster_version": version,
            "made_at": START + day * DAY - lead,
            **(value if isinstance(value, dict) else {"value": value}),
            **fields,
        }
        for day in days
    ]


def write_source(database, source, forecasts, resolve=lambda day: {"outcome": day % 2}, **fields):
    """Store one question due each day. By default the outcomes alternate between No and Yes."""
    due_times = {day: START + day * DAY for day in range(COUNT)}
    questions = [
        {"question": f"q{day}", "opened_at": START - 99 * DAY, "due_at": due_at}
        | {name: get_value(day) for name, get_value in fields.items()}
        for day, due_at in due_times.items()
    ]
    resolutions = [
        {"question": f"q{day}", "status": "resolved", "published_at": due_at + 1, **resolve(day)}
        for day, due_at in due_times.items()
    ]
    result = write_page(
        database, NOW, source, questions=questions, forecasts=forecasts, resolutions=resolutions
    )
    assert not result.rejects


def build_vector(axis, values):
    return {"axis": axis, "vector": pack_vector(values)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Database(str(tmp_path_factory.mktemp("compare") / "calibd.db")) as database:
        forecasts = [
            *build_forecasts("bot", "1", 0.9),
            *build_forecasts("bot", "2", 0.5, range(20, COUNT), lead=DAY - HOUR),
            *build_forecasts("ann@example.org", None, 0.6, range(20)),
            *build_forecasts("early", MARKUP, 0.5, lead=30 * DAY),
        ]
        write_source(database, "s", forecasts)
        prices = [
            *build_forecasts("market", None, 0.1, style="price", lead=40 * DAY),
            *build_forecasts("market", None, 0.5, style="price", lead=20 * DAY),
            *build_forecasts("market", None, 0.99, style="price", lead=HOUR),
        ]
        write_source(database, "exchange", prices, group=lambda day: f"g{day // 2}" if day < 10 else None)
        write_page(
            database, NOW, "own", forecasts=build_forecasts("bot", None, 0.9, question_source="exchange")
        )
        levels, fewer_levels = build_quantile_axis([0.25, 0.5, 0.75]), build_quantile_axis([0.5])
        grid = build_cdf_axis(3, 0, 20, zero_point=None, open_low=False, open_high=False)
        thresholds = to_json(
            json.loads(grid) | {"points": 2, "low": 4, "high": 8, "open_high": True, "thresholds": [4, 8]}
        )
        numeric = [
            *build_forecasts("near", None, build_vector(levels, [9, 10, 11])),
            *build_forecasts("far", None, build_vector(levels, [1e6 + 9, 1e6 + 10, 1e6 + 11])),
            *build_forecasts("median", None, build_vector(fewer_levels, [13])),
            *build_forecasts("uniform", None, build_vector(grid, [0, 0.5, 1])),
            *build_forecasts("few", None, build_vector(to_json({"kind": "sample", "points": 2}), [9, 11])),
            *build_forecasts(
                "many", None, build_vector(to_json({"kind": "sample", "points": 3}), [14, 14, 14])
            ),
            *build_forecasts("ten", None, build_vector(to_json({"kind": "mean", "points": 1}), [10])),
            *build_forecasts("six", None, build_vector(to_json({"kind": "mean", "points": 1}), [6])),
            *build_forecasts("narrow", None, build_vector(thresholds, [0, 1])),
            *build_forecasts("low", None, build_vector(grid, [0, 1, 1])),
        ]
        write_source(database, "numbers", numeric, lambda day: {"outcome": 10}, kind=lambda day: "quantile")
        options = build_options_axis(["x", "y", "z"])
        choices = [
            *build_forecasts("sharp", None, build_vector(options, [0.8, 0.1, 0.1])),
            *build_forecasts("vague", None, build_vector(options, [0.4, 0.3, 0.3])),
        ]
        write_source(database, "choices", choices, lambda day: {"label": to_json(["x"])})
        write_edge_cases(database)
        with serve_site(database) as running_site:
            yield running_site


def run_json(site, *arguments):
    return run_calibd(*arguments, "--json", "--db", site.database.name, clock=site.clock).json


def export_forecasts(site, directory, *options):
    run_command(site, "export", "forecasts", "--output", directory / "forecasts.csv", *options)
    return list(csv.DictReader((directory / "forecasts.csv").read_text().splitlines()))


def test_versions_are_compared_on_shared_questions(site):
    response = run_json(site, "compare", "bot@1", "bot@2")
    [result] = response["results"]
    assert (response["better"], response["questions_needed"], result["questions"]) == ("bot@2", 0, 80)
    assert (result["a"], result["b"], result["difference"]["value"]) == pytest.approx((0.41, 0.25, 0.16))
    assert (response["a"]["excluded"], response["b"]["excluded"]) == ({"not_shared": 20}, {})
    # Here 4m(1 − m) is 0.84, and the Brier scores differ by 0.56 after a No and −0.24 after a Yes.
    wealth = np.mean(
        [((1 + stake * 0.56 / 0.84) * (1 - stake * 0.24 / 0.84)) ** 40 for stake in (0.25, 0.5, 1)]
    )
    assert result["evidence"] == pytest.approx(wealth / 50)
    mirrored = run_json(site, "compare", "bot@2", "bot", "--source", "s")
    assert (mirrored["better"], mirrored["b"]["forecasters"]) == ("bot@2", ["bot@1"])
    assert "bot@2 is better than bot@1" in run_command(site, "compare", "bot@1", "bot@2")


def test_past_view_predicts_when_the_verdict_comes(site):
    response = run_json(site, "compare", "bot@1", "bot@2", "--as-of", "2025-02-09T12:00:00Z")
    [result] = response["results"]
    assert (response["better"], result["questions"], result["waiting"]) == (None, 20, 1)
    assert response["b"]["excluded"] == {"unresolved": 1}
    decided_at = run_json(site, "compare", "bot@1", "bot@2")["results"][0]["decided_at"]
    remaining_days = (np.datetime64(decided_at[:10]) - np.datetime64("2025-02-09")).astype(int)
    assert response["questions_needed"] == pytest.approx(remaining_days, abs=10)


@pytest.mark.parametrize("crowd", ["crowd", "market", "exchange/market"])
def test_crowd_in_another_source_is_read_at_the_time_of_the_forecast(site, crowd):
    response = run_json(site, "compare", "bot", crowd, "--source", "own")
    [result] = response["results"]
    assert (response["better"], result["questions"], result["b"]) == (crowd, 95, 0.25)
    assert response["b"]["excluded"] == {"not_sampled": 200, "later_in_group": 5}


@pytest.mark.parametrize(
    ("first", "second", "score", "expected"),
    [
        ("near", "far", "wis", (1 / 3, 1e6 - 1 / 3)),
        ("near", "median", "wis", (0, 3)),
        ("near", "uniform", "wis", (1 / 3, 5 / 3)),
        ("uniform", "low", "crps_scaled", (1 / 12, 1 / 6)),
        ("few", "many", "crps", (0.5, 4)),
        ("near", "many", "wis", (1 / 3, 4)),
        ("ten", "six", "ae_mean", (0, 4)),
        ("near", "narrow", "wis", (1 / 3, 11 / 3)),
        ("sharp", "vague", "brier", (0.06, 0.54)),
    ],
)
def test_vector_forecasts_get_their_score_and_a_verdict(site, first, second, score, expected):
    response = run_json(site, "compare", first, second)
    [result] = response["results"]
    assert (response["better"], result["score"]) == (first, score)
    assert (result["a"], result["b"]) == pytest.approx(expected)
    low, high = result["difference"]["interval"]
    assert low - 1e-6 <= expected[0] - expected[1] <= high


@pytest.mark.parametrize(
    ("first", "excluded"),
    [("ann@example.org", {"not_shared": 20}), ("early", {"not_shared": 20, "not_simultaneous": 80})],
)
def test_without_pairs_there_is_no_verdict(site, first, excluded):
    response = run_json(site, "compare", first, "bot@2")
    assert (response["paired"], response["better"], response["a"]["excluded"]) == (False, None, excluded)
    assert "is weak" in response["text"] and "side by side" in response["text"]
    assert (response["results"][0]["b"], response["results"][0]["difference"]["interval"]) == (0.25, None)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"a": "bot@3", "b": "bot@1"}, "there is no forecaster 'bot@3'; try"),
        ({"a": "bot@1", "b": "s/bot@1"}, "are the same forecaster"),
        ({"a": "bot", "b": "crowd"}, "write own/bot or s/bot"),
        ({"a": "bot@1", "b": "bot@2", "correction": "marked"}, "use settled"),
    ],
)
def test_invalid_comparison_names_the_remedy(site, parameters, message):
    response = site.get("/api/v1/compare", **parameters)
    assert response.status_code == 400 and message in response.json()["detail"]


def test_each_kind_in_one_source_is_a_result(site):
    response = site.get_json("compare", a=clean_text(UNSAFE_TEXT), b="w" * 400)
    intervals = {result["kind"]: result["difference"]["interval"] for result in response["results"]}
    assert intervals == {kind: [0, 0] for kind in ("binary", "categorical", "quantile", "cdf")}
    assert (response["better"], response["questions_needed"]) == (None, None)


def test_view_before_any_forecast_has_no_result(site):
    response = site.get_json("compare", a="own/bot", b="crowd", as_of="2020-01-01")
    assert (response["results"], response["better"]) == ([], None)
    assert response["notes"] == ["own/bot has no forecast that matches this view and these filters."]


def test_report_page_marks_the_version_and_links_to_the_comparison(site):
    page = site.get_page("/report", source="s", forecaster="bot@2")
    assert "bot@2 began on 2025-01-20, after bot@1" in page.text and "@2 began" in page.text
    assert "On 80 shared questions, its forecasts moved by 40.0 points" in page.text
    link = next(link for link in page.links if link.startswith("./compare"))
    assert "bot@2 is better than bot@1" in site.get_page(link[1:]).text
    assert "./compare" in site.get_page("/leaderboard").links
    for parameters in ({}, {"a": f"early@{MARKUP}", "b": "bot@1"}):
        assert "img" not in dict(site.get_page("/compare", **parameters).elements)


def test_results_and_exports_name_their_version(site, tmp_path):
    options = ("--source", "s", "--forecaster", "bot")
    for rows in (
        run_json(site, "report", *options)["results"],
        run_json(site, "leaderboard", *options)["boards"][0]["entries"],
    ):
        assert {row["forecaster"]: row["version"] for row in rows} == {"bot@1": "1", "bot@2": "2"}
    [result] = run_json(site, "report", *options, "--as-of", "2025-01-10")["results"]
    assert result["version_change"]["next"] is None
    rows = export_forecasts(site, tmp_path, *options, "--pool")
    assert {(row["forecaster"], row["version"], row["probability"]) for row in rows} == {
        ("bot", "1", "0.9"),
        ("bot", "2", "0.5"),
    }


def test_versions_are_one_member_of_an_ensemble_or_pool(site, tmp_path):
    [pool] = run_json(site, "report", "--source=s", "--forecaster=bot", "--pool")["results"]
    assert (pool["forecasts"], pool["excluded"]) == (COUNT, {"other_version": 80})
    assert pool["scores"]["brier"] == pytest.approx(0.41)
    pooled, alone = (
        site.get_json("history", source="s", forecaster=name, pool=True)["results"][0]["evidence"]
        for name in ("bot", "bot@1")
    )
    assert pooled == alone != []
    config = tmp_path / "calibd.toml"
    config.write_text('[ensembles.e]\nsource = "s"\nmembers = ["bot", "early"]\n')
    exported = export_forecasts(site, tmp_path, "--forecaster=e", "--source=s", "--config", config)
    rows = [row for row in exported if row["question"] == "q50"]
    assert [float(row["probability"]) for row in rows] == [0.5, 0.7, 0.5]


@pytest.mark.parametrize(("today", "expected"), [(21, []), (30, ["bot@2"])])
def test_only_the_latest_version_can_be_silent(today, expected):
    days, names = {"bot": list(range(10)), "bot@2": list(range(10, 21))}, {"bot@2": "bot"}
    results = evaluate_silent_forecasters(days, (), set(days), today * DAY, names)
    assert [result.labels.forecaster for result in results if result.holds] == expected
