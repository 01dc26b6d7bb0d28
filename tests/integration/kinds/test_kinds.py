"""CDFs, samples, dates, point forecasts and metadata, from a push or a hub to a report."""

import json

import numpy as np
import pytest
import scoringrules

from calibd.connectors import push
from calibd.connectors.push.models import PushedForecast, PushedResolution
from calibd.connectors.push.pages import PushRefusedError, parse_body
from calibd.daemon.ingest.push import store_push
from calibd.store.connection.database import Database
from calibd.store.maintenance import drop_source
from calibd.store.records import to_json
from calibd.store.times import parse_time
from tests.support import small_hub
from tests.support.helpers import ManualClock, run_calibd, write_page
from tests.support.site import MARKUP, serve_site

SAMPLES = [7.0, 1.0, 4.0, 2.5]
QUESTION = {"question": "q", "due_at": "2025-01-31"}


@pytest.fixture
def sqlite(tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:
        yield database


def send(database, time, body, model=PushedForecast):
    clock, sources = ManualClock(time), {"bot": push.Source(kind="push", token="token")}
    return store_push(parse_body(json.dumps(body).encode(), model), "bot", sources, database, clock, clock())


def run_cli(database, *arguments, time="2025-06-01"):
    return run_calibd(*arguments, "--db", database.name, clock=ManualClock(time))


def get_scores(database, *arguments, time="2025-06-01"):
    results = run_cli(database, "report", "--json", *arguments, time=time).json["results"]
    return {result["kind"]: result["scores"] for result in results}


def write_hub(directory):
    rows = small_hub.make_rows() + small_hub.make_rows(values=SAMPLES, ids="abcd", output="sample")
    rows += small_hub.make_rows(values=[0.1, 0.4, 1], ids=[0, 3, 10], output="cdf")
    rows += "".join(small_hub.make_rows(values=[5], ids=["NA"], output=name) for name in ("mean", "median"))
    files = {
        small_hub.SUBMISSION_PATH: small_hub.HEADER + rows,
        small_hub.SERIES_PATH: small_hub.make_series("01,3"),
    }
    return small_hub.write_files(directory, small_hub.make_config() | files)


@pytest.mark.parametrize("is_upgrade", [False, True])
def test_each_output_type_of_a_hub_is_scored_once(sqlite, tmp_path, is_upgrade):
    poller = small_hub.HubPoller(sqlite, write_hub(tmp_path / "hub"))
    poller.poll()
    if is_upgrade:
        cursor = {name: value for name, value in poller.cursor.items() if name != "all_outputs"}
        with sqlite.write() as sql:
            sql.execute(
                "DELETE FROM forecasts WHERE question IN (SELECT id FROM questions WHERE key NOT LIKE ?)",
                "%quantile",
            )
            sql.execute("UPDATE sources SET cursor = ?", to_json(cursor))
        poller.poll("2025-04-01")
    assert [row[2] for row in poller.get_forecasts()] == ["01-09 04:00"] * 5
    scores = get_scores(sqlite)
    assert scores["sample"]["crps"] == pytest.approx(
        scoringrules.crps_ensemble(3.0, np.array(SAMPLES), estimator="nrg")
    )
    assert scores["mean"] == {"se_mean": 4, "ae_mean": 2, "mean_error": 2}
    assert scores["median"] == {"ae_median": 2, "mean_error": 2}
    assert scores["cdf"]["log_score"] == pytest.approx(-np.log(0.3))
    draws = np.interp((np.arange(2000) + 0.5) / 2000, [0.1, 0.4, 1], [0, 3, 10])
    assert scores["cdf"]["crps_censored"] == pytest.approx(scoringrules.crps_ensemble(3.0, draws), rel=2e-3)
    assert scores["quantile"]["ae_median"] == 1


def test_pages_and_commands_show_every_kind(sqlite, tmp_path):
    small_hub.HubPoller(sqlite, write_hub(tmp_path / "hub")).poll()
    for command in (["report"], ["leaderboard", "--min-questions", 1]):
        output = run_cli(sqlite, *command)
        assert output.code == 0, output.err
        assert "median" in output.out
    assert run_cli(sqlite, "export", "forecasts", "-o", tmp_path / "forecasts.csv").code == 0
    with serve_site(sqlite) as site:
        site.evaluate("2025-06-01")
        assert 'kind="mean"' in site.get("/metrics").text
        assert "no fault seen" not in site.get_page("/").text
        assert "states no uncertainty" in site.get_page("/report", source="s", kind="mean").text
        assert (
            "3.25"
            in site.get_page(
                "/question", source="s", id=small_hub.make_key().replace("quantile", "sample")
            ).text
        )
        assert "Squared error of the mean" in site.get_page("/leaderboard", min_questions=1).text
        for kind in ("sample", "mean", "cdf"):
            assert kind in site.get_page("/report", source="s", kind=kind).text


@pytest.mark.parametrize(
    "forecast",
    [
        {"cdf": {"2025-01-01": 0, "2025-01-10": 0.25, "2025-01-31": 1}},
        {"samples": ["2025-01-05", "2025-01-20", "2025-01-21", "2025-01-22"]},
    ],
)
def test_hazard_scores_pushed_dates_before_and_after_the_event(sqlite, forecast):
    send(sqlite, "2025-01-01", QUESTION | forecast)
    arguments, time = ("--correction", "hazard"), "2025-01-10T23:59:59Z"
    assert get_scores(sqlite, *arguments, time=time)["binary"]["brier"] == pytest.approx(0.25**2, abs=1e-4)
    with pytest.raises(PushRefusedError, match="expected a date"):
        send(sqlite, "2025-01-09", {"question": "q", "outcome": 3}, PushedResolution)
    send(sqlite, "2025-01-09", {"question": "q", "outcome": "2025-01-08"}, PushedResolution)
    assert get_scores(sqlite, *arguments, time=time)["binary"]["brier"] == pytest.approx(0.75**2, abs=1e-4)


def test_push_finds_a_coming_round(database, tmp_path):
    small_hub.HubPoller(database, write_hub(tmp_path / "hub")).poll("2025-01-12")
    forecast = {
        "question_source": "s",
        "target": "cases",
        "location": "01",
        "horizon": 0,
        "quantiles": {"0.5": 1},
    }
    assert send(database, "2025-01-13", forecast | {"round": "2025-01-18"}).notes == []
    with database.read() as sql:
        assert (
            sql.fetch_value("SELECT key FROM questions ORDER BY id DESC")
            == "cases|01|2025-01-18|0|2025-01-18|quantile"
        )
    with pytest.raises(PushRefusedError, match="weekday"):
        send(database, "2025-01-13", forecast | {"round": "2025-01-19"})


def test_metadata_is_versioned_without_adding_a_forecast(database):
    for time, text, added_count in [
        ("2025-01-01", "first", 1),
        ("2025-01-03", MARKUP, 0),
        ("2025-01-04", MARKUP, 0),
    ]:
        receipt = send(database, time, QUESTION | {"probability": 0.5, "metadata": {"rationale": text}})
        assert receipt.added["forecasts"] == added_count
    assert receipt.batch is None
    with serve_site(database) as site:
        [forecast] = site.get_json("question", source="bot", id="q", as_of="2025-01-02")["forecasts"]
        assert forecast["metadata"] == {"rationale": "first"}
        assert f"rationale: {MARKUP}" in site.get_page("/question", source="bot", id="q").text


def test_legacy_covid_submission_reads_back(sqlite, tmp_path):
    levels = (0.01, 0.025, *(step / 20 for step in range(1, 20)), 0.975, 0.99)
    rows = "".join(
        f"2020-10-11,2 wk ahead inc death,2020-10-24,01,quantile,{level},{index}\n"
        for index, level in enumerate(levels)
    )
    path, header = (
        "data-processed/t-m/2020-10-12-t-m.csv",
        "forecast_date,target,target_end_date,location,type,quantile,value\n",
    )
    original = small_hub.HubPoller(sqlite, small_hub.write_files(tmp_path / "hub", {path: header + rows}))
    original.poll()
    options = ["--source", "s", "--forecaster", "t-m", "--round", "2020-10-12", "--hub", tmp_path / "hub"]
    assert run_cli(sqlite, "export", "submission", *options, "-o", tmp_path / "out.csv").code == 0
    exported = (tmp_path / "out.csv").read_text()
    assert "2020-10-12,2 wk ahead inc death,2020-10-24,01,point,NA,11.0" in exported
    copy = small_hub.HubPoller(sqlite, small_hub.write_files(tmp_path / "copy", {path: exported}), "copy")
    copy.poll()
    assert copy.get_forecasts() == original.get_forecasts()


def test_metadata_added_to_a_stored_forecast_is_not_backdated(database):
    made_at = parse_time("2025-01-01")
    forecast = {"question": "q", "forecaster": "a", "made_at": made_at, "value": 0.5}
    write_page(
        database, "2025-02-01", forecasts=[forecast, forecast | {"question": "r", "metadata": '{"a":1}'}]
    )
    write_page(database, "2025-03-01", forecasts=[forecast | {"metadata": '{"a":2}'}])
    with database.write() as sql:
        rows = sql.fetch_rows("SELECT content, published_at FROM forecast_metadata ORDER BY content")
        assert rows == [('{"a":1}', made_at), ('{"a":2}', parse_time("2025-03-01"))]
        drop_source(sql, "s", parse_time("2025-04-01"))
        assert sql.fetch_value("SELECT COUNT(*) FROM forecast_metadata") == 0


def test_calibrated_small_samples_are_revised_and_reported_without_a_fault(sqlite):
    random = np.random.default_rng(0)
    questions = [{"question": index, "due_at": f"2025-01-{10 + index % 20}"} for index in range(300)]
    for time in ("2025-01-01", "2025-01-02"):
        send(sqlite, time, [question | {"samples": random.normal(size=4).tolist()} for question in questions])
    outcomes = [{"question": index, "outcome": random.normal()} for index in range(300)]
    send(sqlite, "2025-02-01", outcomes, PushedResolution)
    [result] = run_cli(sqlite, "report", "--json").json["results"]
    assert result["verdict"]["finding"] == "calibrated"
    assert result["scores"]["coverage_90"] == pytest.approx(0.9, abs=0.03)
    assert run_cli(sqlite, "backtest", "--json").json["alerts"] == []
