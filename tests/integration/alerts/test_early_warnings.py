"""Test the early warnings through the store, the daemon, backtests, metrics and pages."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import early_worlds
from calibd.calibration.detectors.early.suite import EARLY_DETECTORS
from calibd.daemon.config.loader import load_config
from calibd.daemon.config.models import Config
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.monitors.evaluator import MonitorEvaluator
from calibd.store.batches import get_last_batch
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View
from calibd.store.times import DAY, HOUR, format_iso_time, parse_time
from tests.support.daemons import format_toml
from tests.support.helpers import run_calibd, write_page
from tests.support.site import run_command, serve_site

START, FAULT_DAY, DAY_COUNT = parse_time("2025-01-01"), 70, 100
END = START + DAY_COUNT * DAY


def write_world(database, source, name, faults):
    """Store a forecaster for each of `faults`, by name, and the world's crowd if it has one."""
    rng = np.random.default_rng(1)
    world = early_worlds.WORLDS[name](rng, DAY_COUNT, rate=4, lifetimes=(20, 40))
    keys, opened = np.arange(len(world.questions)).astype(str), START + world.questions.opened * DAY
    tables = []
    for forecaster, fault in faults.items():
        rows = (early_worlds.inject_fault(world, fault, rng, start=FAULT_DAY) if fault else world).forecasts
        columns = {
            "question": keys[rows.question],
            "made_at": START + rows.day * DAY + HOUR,
            "value": rows.value,
        }
        tables.append(pd.DataFrame(columns).assign(forecaster=forecaster, style="stated"))
    if "crowd" in world.questions.columns:
        prices = pd.DataFrame({"question": keys, "made_at": opened, "value": world.questions.crowd})
        tables.append(prices.assign(forecaster="crowd", style="price"))
    published_at = START + world.questions.published * DAY + 2 * HOUR
    resolutions = pd.DataFrame(
        {"question": keys, "outcome": world.questions.outcome, "published_at": published_at}
    )
    write_page(
        database,
        END,
        source,
        questions=pd.DataFrame(
            {"question": keys, "opened_at": opened, "due_at": opened + world.questions.lifetime * DAY}
        ),
        forecasts=pd.concat(tables).query(f"made_at < {END}"),
        resolutions=resolutions[published_at < END].assign(status="resolved"),
    )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Database(str(tmp_path_factory.mktemp("early") / "calibd.db")) as database:
        write_world(
            database, "daily", "daily_news", {"sound": None, "inverted": "inverted", "frozen": "frozen"}
        )
        write_world(database, "once", "single_forecasts", {"stuck": "stuck"})
        write_world(database, "market", "better_crowd", {"sound": None, "inverted": "inverted"})
        yield database


def get_view(database, time):
    with database.read() as sql:
        return View(time, get_last_batch(sql).number)


def list_early_results(evaluator, view):
    return [result for result in evaluator.evaluate(view).rule_results if result.name in EARLY_DETECTORS]


@pytest.fixture(scope="module")
def backtest(store):
    response = run_calibd("backtest", "--json", "--db", store.name, clock=lambda: END).json
    return [alert for alert in response["alerts"] if alert["name"] in EARLY_DETECTORS]


def test_backtest_warns_of_each_fault(backtest):
    fired = {
        (alert["source"], alert["forecaster"], alert["name"]): alert["fired_at"][:10] for alert in backtest
    }
    assert len(fired) == len(backtest)
    assert fired["daily", "inverted", "ForecastsJumped"] == "2025-03-13"
    assert fired["daily", "frozen", "ForecastsFrozen"] == "2025-03-15"
    assert "2025-03-12" < fired["once", "stuck", "ForecastsChanged"] <= "2025-03-19"
    assert "2025-03-12" < fired["market", "inverted", "DivergedFromCrowd"] <= "2025-04-01"
    assert {alert["forecaster"] for alert in backtest} == {"inverted", "frozen", "stuck"}
    assert {alert["severity"] for alert in backtest} == {"warning"}


@pytest.mark.parametrize("source", ["daily", "once", "market"])
def test_daemon_equals_backtest_around_each_transition(store, backtest, source):
    alerts = [alert for alert in backtest if alert["source"] == source]
    transitions = {
        parse_time(alert[field]) for alert in alerts for field in ("fired_at", "resolved_at") if alert[field]
    }
    evaluator = MonitorEvaluator(Engine(store, Config()), source)
    for time in sorted({time + offset for time in transitions for offset in (-1, 0)}):
        expected = {
            (alert["name"], alert["forecaster"]): alert["message"]
            for alert in alerts
            if parse_time(alert["fired_at"]) <= time < parse_time(alert["resolved_at"] or "2100-01-01")
        }
        firing = [result for result in list_early_results(evaluator, get_view(store, time)) if result.starts]
        assert {
            (result.name, result.labels.forecaster): result.explain().text for result in firing
        } == expected


@pytest.mark.parametrize(
    ("settings", "monitor", "is_on"),
    [
        ({"kind": "push", "token": "0123456789abcdef" * 2}, {}, True),
        ({"kind": "push", "token": "0123456789abcdef" * 2}, {"forecasts_changed": False}, False),
        ({"kind": "kalshi"}, {}, False),
        ({"kind": "kalshi"}, {"forecasts_changed": True}, True),
    ],
)
def test_forecasts_changed_is_on_by_default_for_own_sources(store, tmp_path, settings, monitor, is_on):
    path = tmp_path / "calibd.toml"
    path.write_text(format_toml({"sources": {"once": settings}, "monitors": {"once": monitor}}))
    results = list_early_results(
        MonitorEvaluator(Engine(store, load_config(path)), "once"), get_view(store, END)
    )
    assert [result.name for result in results if result.starts] == ["ForecastsChanged"] * is_on


def test_site_shows_the_warning_with_its_picture(store):
    with serve_site(store) as site:
        site.evaluate(format_iso_time(END))
        metrics = [
            line for line in site.get("/metrics").text.splitlines() if 'alert="ForecastsChanged"' in line
        ]
        [change] = site.get_json("history", source="once")["results"][0]["changes"]
        page = site.get_page("/report", source="once")
        earlier_page = site.get_page("/report", source="once", as_of="2025-03-12")
    [firing] = [line for line in metrics if line.startswith("calibd_alert_firing") and '"stuck"' in line]
    assert firing.endswith(" 1.0")
    assert (change["name"], change["since"][:10], max(change["after"])) == (
        "ForecastsChanged",
        "2025-03-12",
        1,
    )
    assert "Before and after" in page.text
    assert f"After: {change['after_count']} forecasts" in page.text
    assert sum(attributes.get("class") == "fill second" for _, attributes in page.elements) == 1
    assert "Before and after" not in earlier_page.text


def test_reset_ends_the_warning_in_status_backtest_and_history(tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database, serve_site(database) as site:
        write_world(database, "once", "single_forecasts", {"bot": "stuck"})
        site.evaluate(format_iso_time(END + HOUR))
        run_command(site, "reset", "--source", "once", "--comment", "fixed")
        site.evaluate(format_iso_time(END + 2 * DAY))
        [recorded], [replayed] = (
            [alert for alert in site.get_json(query)["alerts"] if alert["name"] == "ForecastsChanged"]
            for query in ("alerts", "backtest")
        )
        assert recorded["resolved_at"] == format_iso_time(END + 2 * DAY)
        assert replayed["resolved_at"] == format_iso_time(END + DAY)
        assert site.get_json("history")["results"][0]["changes"] == []
        assert site.get_json("history", as_of=format_iso_time(END))["results"][0]["changes"]


def test_pool_that_replaces_results_beyond_the_limit_warns_in_daemon_and_backtest(store, tmp_path):
    path = tmp_path / "calibd.toml"
    path.write_text(
        format_toml(
            {
                "database": store.name,
                "monitors": {"daily": {"limit": 1, "forecasters": ["frozen", "inverted"]}},
            }
        )
    )
    time = START + (FAULT_DAY + 4) * DAY
    arguments = ("backtest", "--json", "--source", "daily", "--to", format_iso_time(time), "--config", path)
    alerts = run_calibd(*arguments, clock=lambda: END).json["alerts"]
    results = list_early_results(
        MonitorEvaluator(Engine(store, load_config(path)), "daily"), get_view(store, time)
    )
    assert (
        {(alert["name"], alert["forecaster"]) for alert in alerts if alert["name"] in EARLY_DETECTORS}
        == {(result.name, result.labels.forecaster) for result in results if result.starts}
        == {("ForecastsFrozen", "frozen"), ("ForecastsJumped", None)}
    )
