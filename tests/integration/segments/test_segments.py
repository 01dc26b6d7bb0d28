"""Segments through the CLI, the daemon's evaluator, metrics and pages, on one synthetic source."""

import shutil

import numpy as np
import pandas as pd
import pytest

from calibd.alerts.delivery.outbox import build_alert_event
from calibd.alerts.transitions import compute_transitions, get_alert_key
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.segments import format_segment, split_segment
from calibd.daemon.config.loader import load_config
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.monitors.evaluator import MonitorEvaluator
from calibd.daemon.queries.monitors.snapshot import build_page_path
from calibd.store.batches import get_last_batch
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View
from calibd.store.records import Page, to_json
from calibd.store.times import DAY, HOUR, format_iso_time, parse_time
from calibd.store.validation import validate_page
from tests.support.daemons import format_toml
from tests.support.helpers import run_calibd, write_page
from tests.support.site import serve_site

START = parse_time("2025-01-01")
DAY_COUNT = 12
END = START + (DAY_COUNT + 2) * DAY
# Each country's first day, and its probability for events that happen half of the time.
COUNTRIES = {"de": (0, 0.9), "fr": (0, 0.5), "a,b": (6, 0.02)}
CONFIG = {
    "monitors": {
        "countries": {"source": "s", "by": ["country"]},
        "limited": {"source": "s", "by": ["country", "plan"], "limit": 2},
        "pro": {"source": "s", "where": ["plan=pro"]},
    }
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segments")
    (directory / "calibd.toml").write_text(format_toml(CONFIG))
    questions, forecasts, resolutions = [], [], []
    for country, (first_day, value) in COUNTRIES.items():
        for day, number in np.ndindex(DAY_COUNT - first_day, 12):
            key, opened_at = f"{country}-{day}-{number}", START + (first_day + day) * DAY + HOUR
            question = {"question": key, "opened_at": opened_at, "due_at": opened_at + DAY}
            segments = {"country": country, "plan": "pro" if number < 4 else "free"}
            questions.append({**question, "segments": to_json(segments), "published_at": opened_at})
            if number % 2:  # a relabelling after the forecast, which reveals the outcome
                relabelled = to_json({**segments, "country": "churned"})
                questions.append({**question, "segments": relabelled, "published_at": opened_at + HOUR})
            forecasts.append({"question": key, "forecaster": "model", "value": value, "made_at": opened_at})
            outcome = {"status": "resolved", "outcome": float(number % 2)}
            resolutions.append({"question": key, "published_at": opened_at + DAY, **outcome})
    with Database(str(directory / "calibd.db")) as database:
        write_page(
            database, END, questions=questions, forecasts=pd.DataFrame(forecasts), resolutions=resolutions
        )
    return directory


def run_command(directory, *arguments):
    paths = "--config", directory / "calibd.toml", "--db", directory / "calibd.db"
    return run_calibd(*arguments, *paths, clock=lambda: END)


def test_conditions_combine_with_and_and_count_exclusions(directory):
    for options in (["--where", "plan=pro"], ["--monitor", "pro"]):
        [result] = run_command(directory, "report", "--json", "--where", "country=de", *options).json[
            "results"
        ]
        assert (result["forecasts"], result["excluded"]) == (48, {"other_segment": 312})
        assert result["scores"]["brier"] == pytest.approx((0.81 + 0.01) / 2)


def test_breakdowns_ignore_later_relabelling(directory):
    expected = {"a,b": (72, 0.48), "de": (144, -0.4), "fr": (144, 0)}
    [result] = run_command(directory, "report", "--json", "--by", "country").json["results"]
    [board] = run_command(directory, "leaderboard", "--json", "--by", "country").json["boards"]
    for parts in (result["parts"], [part | part["entries"][0] for part in board["parts"]]):
        actual = {part["part"]: (part["forecasts"], round(part["scores"]["gap"], 9)) for part in parts}
        assert actual == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "--where", "contry=de"], "there is no segment 'contry'; try 'country'"),
        (["backtest", "--where", "Plan=pro"], "there is no segment 'Plan'; try 'plan'"),
        (["leaderboard", "--by", "x"], "try 'country', 'plan'. The built-in breakdowns are horizon"),
        (["report", "--where", "country"], "--where: expected NAME=VALUE"),
        (["report", "--where", "plan=a", "--where", "plan=b"], "combine with AND"),
        (["report", "--clip", "0"], "--clip"),
    ],
)
def test_invalid_options_name_the_cause(directory, arguments, message):
    result = run_command(directory, *arguments)
    assert result.code != 0
    assert message in result.err


def test_unknown_value_is_noted(directory):
    report = run_command(directory, "report", "--json", "--where", "plan=Pro").json
    assert report["notes"] == ["s has no plan 'Pro'; try 'pro'."]


def test_clip_bounds_the_log_loss(directory):
    options = "--json", "--where", "country=de", "--clip", "0.2"
    [result] = run_command(directory, "report", *options).json["results"]
    assert result["scores"]["log_loss"] == pytest.approx(-np.log(0.8 * 0.2) / 2)
    assert (result["clip"], result["clipped"]) == (0.2, 144)


def test_backtest_matches_daemon_under_one_budget(directory):
    with Database(str(directory / "calibd.db")) as database:
        with database.read() as sql:
            batch = get_last_batch(sql).number
        evaluator = MonitorEvaluator(Engine(database, load_config(directory / "calibd.toml")), "s")
        firing, resolved = {}, []
        for time in range(START + DAY, END + 1, DAY):
            evaluation = evaluator.evaluate(view := View(time, batch))
            transitions = compute_transitions(
                firing, evaluation.rule_results, "s", view, evaluation.describer
            )
            for status, record in list(transitions):
                firing[get_alert_key(record)] = record
                if status == "resolved":
                    resolved.append(firing.pop(get_alert_key(record)))
    alerts = run_command(directory, "backtest", "--json").json["alerts"]
    expected = [build_alert_event(record) for record in (*resolved, *firing.values())]
    fields = "name", "monitor", "segment", "severity", "fired_at", "resolved_at", "message"
    actual, expected = (
        sorted(repr([alert.get(field) for field in fields]) for alert in side) for side in (alerts, expected)
    )
    assert actual == expected
    segments = {alert["segment"] for alert in alerts if alert["monitor"] == "countries"}
    assert segments == {"country=de", r"country=a\,b"}
    thresholds = [
        suite.monitor.false_alarm_years
        for (name, _), suite in evaluator._suites.items()
        if name == "countries"
    ]
    assert thresholds == [4 * Monitor.false_alarm_years] * 3
    assert sum(name == "limited" for name, _ in evaluation.results) == 3  # the limit, and the pool


def test_metrics_and_link_name_the_segment(directory):
    config = load_config(directory / "calibd.toml")
    with Database(str(directory / "calibd.db")) as database, serve_site(database, config) as site:
        site.evaluate(format_iso_time(END))
        [alert] = [
            alert
            for alert in site.get_json("alerts")["alerts"]
            if (alert["name"], alert.get("segment")) == ("Miscalibrated", "country=de")
        ]
        samples = [line for line in site.get("/metrics").text.splitlines() if 'segment="country=de"' in line]
        assert {"calibd_alert_firing", "calibd_score_brier"} <= {line.partition("{")[0] for line in samples}
        assert build_page_path(alert).endswith("&where=country%3Dde")
        page = site.get(build_page_path(alert)).text
        assert "Miscalibrated" in page
        assert "country=a" not in page
        assert "where=country%3Da%2Cb" in site.get("/").text
        assert "by=plan" in site.get("/leaderboard").text


def test_segment_label_round_trips():
    conditions = ["a=x,y=z", "b=\\", "c=", "d=\\,\n"]
    assert split_segment(format_segment(conditions)) == conditions


@pytest.mark.parametrize(
    "segments", [{"a=b": "c"}, {"a": ""}, {"a": 1}, {"a": "x" * 201}, dict.fromkeys(map(str, range(21)), "x")]
)
def test_segments_out_of_bounds_are_rejected(segments):
    page = validate_page(Page([{"question": "bad", "segments": to_json(segments)}, {"question": "good"}]))
    assert page.questions["question"].tolist() == ["good"]
    assert "segment" in page.rejects[0].reason


def test_reset_applies_to_one_segment(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    options = "--monitor", "countries", "--segment", "country=de", "--comment", "retrained"
    assert run_command(tmp_path, "reset", *options).code == 0
    [source] = run_command(tmp_path, "status", "--json").json["sources"]
    alerts = [alert for alert in source["alerts"] if alert["monitor"] == "countries"]
    evidence = {
        alert["segment"]: alert["evidence"] or 0 for alert in alerts if alert["name"] == "Miscalibrated"
    }
    assert evidence["country=de"] == 0
    assert evidence[r"country=a\,b"] > 1
    assert {alert["segment"] for alert in alerts if alert["name"] == "ForecastsChanged"} >= {"country=fr"}
