"""A round from submission to scores: the embargo, the deadline, the release and the ensembles."""

import csv
import io
import json
import re

import numpy as np
import pytest
from scipy import stats

from calibd.connectors.median_width import HUB_LEVELS, compute_hub_quantiles
from calibd.daemon.crowd import entry
from calibd.store import crowds
from calibd.store.connection.database import Database
from calibd.store.errors import StoreError
from calibd.store.times import SECOND, parse_time
from tests.support.crowd import (
    DEADLINE,
    MONDAY,
    ROUND,
    CrowdClient,
    build_config,
    export_forecasts,
    join_crowd,
    log_in_organiser,
    poll_sources,
    serve_crowd,
    write_series_file,
)
from tests.support.helpers import load_stored_facts, run_calibd
from tests.support.site import TOKEN, HtmlPage, run_command

AFTER_DEADLINE = "2025-06-03T13:00:01Z"


def sum_week(path, location, first_day, last_day):
    rows = csv.DictReader(io.StringIO(path.read_text()))
    return sum(
        int(row["value"])
        for row in rows
        if row["location"] == location and first_day <= row["date"] <= last_day
    )


def test_quantiles_match_scipy():
    t = stats.t(4, scale=0.3 / stats.t(4).std())
    expected = {
        "normal": stats.norm(50, 0.3).ppf(HUB_LEVELS),
        "lognormal": stats.lognorm(0.3, scale=50).ppf(HUB_LEVELS),
        "t": 50 + t.ppf(HUB_LEVELS),
        "log_t": 50 * np.exp(t.ppf(HUB_LEVELS)),
    }
    for name, quantiles in expected.items():
        assert compute_hub_quantiles(name, 50, 0.3) == pytest.approx(quantiles, rel=1e-10)


def test_round_survives_downtime_and_is_scored(database, db_url, tmp_path):
    with serve_crowd(database, tmp_path) as site:
        ada, bob = join_crowd(site, "ada", expert="yes"), join_crowd(site, "bob")
        document = ada.get_round()
        assert ada.submit(10.0).ok
        site.clock.now = parse_time(DEADLINE)
        assert ada.submit(100_000.0).ok
        assert ada.submit(100_000.0).ok  # a retry
        assert bob.submit(50_000.0).ok
        site.clock.now += 1
        refusal = bob.submit(100_000.0)
        assert refusal.status_code == 409
        assert "closed at 2025-06-03 13:00 UTC" in refusal.json()["detail"]
    write_series_file(tmp_path / "cases.csv", "2025-07-20")
    with serve_crowd(database, tmp_path, "2025-07-21") as site:
        site.evaluate("2025-07-21T00:01:00Z")
        forecasts = load_stored_facts(database, "c")["forecasts"]
        assert len(forecasts) == 12
        assert set(forecasts["made_at"]) == {parse_time(MONDAY), parse_time(DEADLINE)}
        assert set(forecasts["published_at"]) == {parse_time(DEADLINE)}
        assert not [alert for alert in site.service.snapshots["c"].alerts if alert["firing"]]
        # A view before the deadline shows what it showed then.
        assert load_stored_facts(database, "c", parse_time(DEADLINE) - 1)["forecasts"].empty

        pseudonym = document["participant"]
        parameters = {"forecaster": pseudonym, "horizon": 1}
        (result,) = site.get("/api/v1/report", auth=("", TOKEN), **parameters).json()["results"]
        truth = sum_week(tmp_path / "cases.csv", "DE", "2025-06-01", "2025-06-07")
        errors = stats.lognorm(0.1, scale=100_000).ppf(HUB_LEVELS) - truth
        assert result["scores"]["wis"] == pytest.approx(
            2 * np.mean(((errors > 0) - np.array(HUB_LEVELS)) * errors)
        )
        assert not [reason for reason in result["excluded"] if "late" in reason]

        with database.read() as sql:
            details = json.loads(crowds.list_submissions(sql, "c")[0].details)
        baseline = document["series"][0]["baseline"]
        assert (details["expert"], details["baseline"]) == (True, baseline["name"])
        assert details["baseline_medians"][baseline["name"]] in baseline["medians"]

        bob = CrowdClient(site.url)
        bob.log_in("bob")
        feedback = HtmlPage(bob.get("feedback").text).text
        assert "forecasts look too low" in feedback
        assert "intervals look too narrow" in feedback
        assert "Your 90% intervals held the truth 0%" in feedback
        board = HtmlPage(bob.get("board").text).text
        assert board.index("1 ada expert") < board.index("2 bob you")
        assert "tied" in HtmlPage(log_in_organiser(site).get("organiser", round=ROUND).text).text

    backup = tmp_path / "backup.db"
    assert run_calibd("backup", backup, "--db", db_url).code == 0
    with Database(str(backup)) as copy, copy.read() as sql:
        assert all(
            account.password_hash.startswith("$argon2id$") for account in crowds.list_accounts(sql, "c")
        )
    assert run_calibd("drop", "c", "--yes", "--db", backup).code == 0
    with Database(str(backup)) as copy, copy.read() as sql:
        assert not any(sql.fetch_value(f"SELECT COUNT(*) FROM {table}") for table in crowds.CROWD_TABLES)


def test_only_the_organiser_sees_forecasts_before_the_deadline(site, tmp_path):
    ada, bob = join_crowd(site, "ada"), join_crowd(site, "bob")
    assert ada.submit(987_654.0).ok
    site.evaluate(DEADLINE)
    assert load_stored_facts(site.database, "c")["forecasts"].empty
    assert "987" not in export_forecasts(site, tmp_path)
    for path in ("", "round.json", "feedback", "board", "organiser", "submission.csv"):
        for client in (bob, CrowdClient(site.url)):
            text = client.get(path).text
            assert "987654" not in text
            assert "987,654" not in text
    text = HtmlPage(log_in_organiser(site).get("organiser").text).text
    assert "ada 987,654" in text
    assert "1 of 2 participants have submitted" in text
    assert ada.get_round()["series"][0]["submitted"]["medians"] == [987_654] * 4
    poll_sources(site, AFTER_DEADLINE)
    assert len(load_stored_facts(site.database, "c")["forecasts"]) == 4
    assert ada.get_round()["round"] == "2025-06-10"


def test_moved_deadline_moves_the_release_and_reopens_nothing(site, tmp_path):
    ada = join_crowd(site, "ada")
    assert ada.submit(1.0).ok
    site.service.configure(build_config(tmp_path, deadline="Thu 08:00", timezone="Europe/Berlin"))
    poll_sources(site, MONDAY)
    poll_sources(site, AFTER_DEADLINE)
    assert load_stored_facts(site.database, "c")["forecasts"].empty
    assert ada.submit(2.0).ok
    site.clock.now = parse_time("2025-06-05T06:00:00Z") + SECOND
    site.service.configure(build_config(tmp_path, deadline="Fri 08:00"))
    poll_sources(site, "2025-06-05T06:01:00Z")
    assert ada.submit(3.0).status_code == 409
    forecasts = load_stored_facts(site.database, "c")["forecasts"]
    assert (len(forecasts), set(forecasts["published_at"])) == (8, {parse_time("2025-06-05T06:00:00Z")})


def test_hub_file_has_each_ensemble_without_disabled_accounts(site):
    medians = {"aa": 100.0, "bb": 200.0, "cc": 400.0, "dd": 900.0, "ee": 5000.0, "vandal": 1e9}
    for name, median in medians.items():
        assert join_crowd(site, name).submit(median).ok
    organiser = log_in_organiser(site)
    assert organiser.post_form("organiser", action="disable", username="vandal").ok
    for method, median in {"mean": 1320, "median": 400, "trimmed": 500}.items():
        rows = list(csv.DictReader(io.StringIO(organiser.get("submission.csv", method=method).text)))
        assert len(rows) == 4 * 23
        assert [float(row["output_type_id"]) for row in rows[:23]] == list(HUB_LEVELS)
        expected = stats.lognorm(0.1, scale=median).ppf(HUB_LEVELS)
        assert [float(row["value"]) for row in rows[:23]] == pytest.approx(expected)
    assert list(rows[0].values())[:6] == [ROUND, "cases", "1", "2025-06-07", "DE", "quantile"]
    poll_sources(site, AFTER_DEADLINE)
    organiser.post_form("organiser", action="enable", username="vandal")
    poll_sources(site, "2025-06-03T14:00:00Z")
    assert load_stored_facts(site.database, "c")["forecasts"]["forecaster"].nunique() == 5


def test_ten_participants_cover_fifty_locations(sqlite_database, tmp_path):
    rows = [f"2025-05-{day},{location:02},cases,{day}" for location in range(50) for day in (24, 31)]
    (tmp_path / "cases.csv").write_text("\n".join(["date,location,target,value", *rows]))
    with serve_crowd(sqlite_database, tmp_path, locations_per_participant=5, horizons=[1]) as site:
        clients = [join_crowd(site, f"user{index}") for index in range(10)]
        shares = [[series["id"] for series in client.get_round()["series"]] for client in clients]
        assert sorted([*ids for ids in shares]) == [f"cases|{location:02}" for location in range(50)]
        assert clients[0].submit(1.0, series=shares[1][0], horizons=[1]).status_code == 404
        for index, (client, ids) in enumerate(zip(clients, shares, strict=True)):
            assert client.submit(40.0 + 5 * index, series=ids[0], horizons=[1]).ok
        baselines = set()
        for time in ("2025-06-04", "2025-06-11", "2025-06-18"):
            poll_sources(site, time)
            for client, ids in reversed(list(zip(clients, shares, strict=True))):
                series = client.get_round()["series"]
                assert [row["id"] for row in series] == ids
                baselines.add(series[0]["baseline"]["name"])
        assert baselines == {"flat", "trend"}
        rows += [f"2025-06-07,{location:02},cases,40" for location in range(50)]
        (tmp_path / "cases.csv").write_text("\n".join(["date,location,target,value", *rows]))
        poll_sources(site, "2025-06-19")
        # No two participants share a question, yet the flat baseline ranks them.
        board = HtmlPage(clients[0].get("board").text).text
        assert "1 user0 you" in board
        assert re.findall(r"user(\d)", board)[1:11] == list("0123456789")
        assert "Mean" in log_in_organiser(site).get("organiser").text


def test_invalid_forecasts_are_refused_with_the_cause(site):
    ada = join_crowd(site, "ada")
    cases = [
        (ada.submit(-1.0), "median must be above 0"),
        (ada.submit(1.0, 0.0), "greater than 0"),
        (ada.submit(1.0, 900.0), "width is too large"),
        (ada.submit(1e300), "reduce the median"),
        (ada.submit("many"), "valid number"),
        (ada.submit(1.0, horizons=[1, 2]), "Expected the horizons [1, 2, 3, 4]"),
        (ada.submit(1.0, distribution="uniform"), "distribution"),
        (ada.submit(1.0, round_id="2025-06-10"), "no such round"),
        (ada.submit(1.0, series="cases|\0"), "not one of yours"),
    ]
    for response, cause in cases:
        assert response.status_code in (404, 422)
        assert cause in response.json()["detail"]
    with site.database.read() as sql:
        assert not crowds.list_submissions(sql, "c")


def test_interrupted_release_is_completed_once(site, monkeypatch):
    def fail_update(*_):
        raise StoreError("the disk is full")

    assert join_crowd(site, "ada").submit(1.0).ok
    with monkeypatch.context() as patch:
        patch.setattr(crowds, "set_submission_state", fail_update)
        site.clock.now = parse_time(AFTER_DEADLINE)
        assert not site.service.run_once()
    poll_sources(site, "2025-06-03T13:05:00Z")
    assert len(load_stored_facts(site.database, "c")["forecasts"]) == 4
    with site.database.read() as sql:
        assert {row.state for row in crowds.list_submissions(sql, "c")} == {"released"}


def test_submission_that_waits_past_the_deadline_counts(site, monkeypatch):
    submit_forecast = entry.submit_forecast

    def submit_after_next_round_opens(*arguments):
        poll_sources(site, AFTER_DEADLINE)
        return submit_forecast(*arguments)

    monkeypatch.setattr(entry, "submit_forecast", submit_after_next_round_opens)
    assert join_crowd(site, "ada").submit(1.0).ok
    poll_sources(site, "2025-06-03T13:05:00Z")
    assert (
        list(load_stored_facts(site.database, "c")["forecasts"]["published_at"]) == [parse_time(DEADLINE)] * 4
    )


def test_nowcast_counts_only_if_made_before_its_outcome(sqlite_database, tmp_path):
    write_series_file(tmp_path / "cases.csv", "2025-05-30")
    with serve_crowd(sqlite_database, tmp_path, horizons=[0]) as site:
        assert join_crowd(site, "early").submit(1.0, horizons=[0]).ok
        write_series_file(tmp_path / "cases.csv", "2025-05-31")
        poll_sources(site, "2025-06-03T08:00:00Z")
        site.clock.now += SECOND
        assert join_crowd(site, "late").submit(2.0, horizons=[0]).ok
        site.evaluate("2025-06-05")
        results = json.loads(run_command(site, "report", "--json"))["results"]
        assert sorted(result["forecasts"] for result in results) == [0, 1]
        assert not [alert for alert in site.service.snapshots["c"].alerts if alert["firing"]]
