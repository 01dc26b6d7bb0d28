"""The JSON API over real HTTP."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibd.daemon.config.loader import parse_config
from calibd.daemon.queries import status
from calibd.daemon.queries.models.parameters import get_parameters
from calibd.daemon.queries.registry import QUERIES
from calibd.daemon.web import executor
from calibd.daemon.web.routes.api import ROUTE_DESCRIPTIONS
from calibd.daemon.web.routes.pages import PAGES
from calibd.store.errors import StoreError
from calibd.store.times import DAY, parse_time
from tests.support.helpers import run_calibd, write_page
from tests.support.servers import wait_for
from tests.support.site import NOW, START, serve_site, write_coin_tosses


@pytest.mark.parametrize(
    ("command", "parameters"),
    [
        ("report", {}),
        ("report", {"source": "coins", "forecaster": "sure", "as_of": "2025-02-01", "correction": "none"}),
        ("report", {"recorded_by": "1", "sample": "first", "grace": "2d"}),
        ("leaderboard", {"source": "coins", "by": "month", "min_questions": "5"}),
        ("backtest", {"source": "coins", "from": "2025-01-10", "to": "2025-05-01"}),
        ("backtest", {"source": "coins", "recorded": "true"}),
    ],
)
def test_api_response_equals_cli_json(site, command, parameters):
    options = [
        f"--{name.replace('_', '-')}={value}".removesuffix("=true") for name, value in parameters.items()
    ]
    cli_response = run_calibd(command, *options, "--json", "--db", site.database.name, clock=site.clock).json
    assert cli_response[ROUTE_DESCRIPTIONS[command].main_list]
    assert site.get_json(command, **parameters) == cli_response


def test_present_status_uses_last_evaluation(site, monkeypatch):
    monkeypatch.setattr(status, "MonitorEvaluator", None)
    [coins] = site.get_json("status", source="coins")["sources"]
    assert [monitor["scores"]["gap"] for monitor in coins["monitors"]] == pytest.approx([0, -0.45])


def test_history_groups_scores_by_due_week(site):
    [history] = site.get_json("history", source="coins", forecaster="sure")["results"]
    first = history["periods"][0]  # Wednesday to Saturday: No, Yes, No, Yes
    assert (history["period"], first["from"], first["to"]) == (
        "week",
        "2024-12-29T00:00:00Z",
        "2025-01-05T00:00:00Z",
    )
    assert first["scores"]["brier"] == pytest.approx((0.95**2 + 0.05**2) / 2)
    assert sum(period["questions"] for period in history["periods"]) == 120


def test_history_evidence_ends_at_current_alert_level(site):
    fair, sure = site.get_json("history", source="coins")["results"]
    states = site.get_json("status", source="coins")["sources"][0]["alerts"]
    levels = {state["forecaster"]: state["evidence"] for state in states if state["name"] == "Miscalibrated"}
    assert {history["forecaster"]: history["evidence"][-1]["level"] for history in (fair, sure)} == levels
    assert "Miscalibrated" in [alarm["name"] for alarm in sure["alarms"]]
    assert fair["alarms"] == []


def test_alerts_reflect_state_as_of_view(own_site):
    def list_alert_periods(**view):
        alerts = own_site.get_json("alerts", **view)["alerts"]
        return [
            (alert["fired_at"][:10], alert["resolved_at"])
            for alert in alerts
            if alert["name"] == "Miscalibrated"
        ]

    write_coin_tosses(own_site.database)
    own_site.evaluate("2025-06-02")
    voided = [{"question": f"q{n}", "status": "void"} for n in range(120)]
    write_page(own_site.database, "2025-06-10", "coins", resolutions=voided)
    own_site.evaluate("2025-06-11")
    assert list_alert_periods() == [("2025-06-02", None)]  # within the delay that damps flapping
    own_site.evaluate("2025-06-17")
    assert list_alert_periods() == [("2025-06-02", "2025-06-17T00:00:00Z")]
    assert (
        list_alert_periods(as_of="2025-06-05")
        == list_alert_periods(recorded_by=1, as_of="2025-06-05")
        == [("2025-06-02", None)]
    )
    assert list_alert_periods(as_of="2025-06-01") == list_alert_periods(firing="true") == []
    states = own_site.get_json("status", as_of="2025-06-05")["sources"][0]["alerts"]
    assert {alert["forecaster"] for alert in states if alert["firing"]} == {"sure"}


def test_question_shows_facts_as_of_view(database):
    def get_question_facts(**view):
        question = site.get_json("question", source="s", id="a/b?c", **view)
        due_dates = [version["due_at"][:10] for version in question["versions"]]
        forecasts = [(row["source"], row["value"]) for row in question["forecasts"]]
        return question["title"], due_dates, [row["outcome"] for row in question["resolutions"]], forecasts

    key = {"question": "a/b?c"}
    forecast = {**key, "forecaster": "f", "made_at": parse_time("2025-01-02"), "value": 0.2}
    opened = {**key, "title": "Old", "opened_at": START, "due_at": parse_time("2025-02-01")}
    write_page(database, "2025-01-02", questions=[opened], forecasts=[forecast])
    write_page(
        database, "2025-01-20", questions=[{**key, "title": "New", "due_at": parse_time("2025-03-01")}]
    )
    pushed = {**forecast, "question_source": "s", "made_at": parse_time("2025-01-25"), "value": 0.7}
    write_page(database, "2025-01-25", "bot", forecasts=[pushed])
    for day, outcome in (("2025-03-02", 1), ("2025-03-09", 0)):
        write_page(database, day, resolutions=[{**key, "status": "resolved", "outcome": outcome}])
    with serve_site(database) as site:
        due_dates, all_forecasts = ["2025-02-01", "2025-03-01"], [("bot", 0.7), ("s", 0.2)]
        assert get_question_facts() == ("New", due_dates, [1, 0], all_forecasts)
        assert get_question_facts(as_of="2025-03-05") == ("New", due_dates, [1], all_forecasts)
        assert (
            get_question_facts(as_of="2025-01-10")
            == get_question_facts(recorded_by=1)
            == ("Old", due_dates[:1], [], all_forecasts[1:])
        )
        assert get_question_facts(forecaster="f", limit=1, offset=1)[3] == all_forecasts[1:]
        assert site.get_json("question", source="bot", id="a/b?c")["source"] == "s"
        for missing in ({"id": "a/b?c", "as_of": "2024-01-01"}, {"id": "a\x00"}):
            assert site.get("/api/v1/question", source="s", **missing).status_code == 404


def test_search_matches_all_words_literally_ignoring_case(database):
    def search_questions(words, **parameters):
        return [
            row["question"] for row in site.get_json("questions", search=words, **parameters)["questions"]
        ]

    titles = ["ÉLECTION won by 5%", "Election won by 50", "Rain_fall"]
    questions = [
        {"question": f"q{n}", "title": title, "tags": "news", "opened_at": START + n * DAY}
        for n, title in enumerate(titles)
    ]
    undescribed = {"question": "bare", "forecaster": "f", "made_at": START + 9 * DAY, "value": 0.5}
    write_page(database, NOW, questions=questions, forecasts=[undescribed])
    with serve_site(database) as site:
        assert search_questions("won élection") == search_questions("5%") == ["q0"]
        assert search_questions("_") == search_questions("Q2 NEWS") == ["q2"]
        assert search_questions("") == ["bare", "q2", "q1", "q0"]
        assert search_questions("", limit=1, offset=2) == ["q1"]
        assert search_questions("", as_of="2025-01-02") == ["q1", "q0"]
        assert search_questions("' OR 1=1 --") == search_questions("\x00") == []


@pytest.mark.parametrize(
    ("path_and_query", "expected_error"),
    [
        ("report?as_of=yesterday", "as_of: 'yesterday' is not a time"),
        ("report?asof=2025-01-01", "there is no parameter 'asof'; try as_of"),
        ("report?source=coin", "there is no source 'coin'; try 'coins'"),
        ("report?correction=best", "correction: expected one of none, scheduled"),
        ("report?pool=maybe", "pool: expected true or false"),
        ("report?horizon=x", "horizon: expected a whole number"),
        ("report?grace=1d&grace=2d", "grace: give it once"),
        ("report?recorded_by=99", "recorded_by: there is no batch 99"),
        ("report?html=page.html", "there is no parameter 'html'"),
        ("report?" + "tag=a&" * 201, "a request takes at most 200 values"),
        ("leaderboard?pool=true", "a pool has nobody to be ranked against; leave out pool"),
        ("backtest?from=2026-01-01", "from is later than to"),
        ("backtest?to=never", "to: 'never' is not a time"),
        ("questions?limit=0", "limit: expected a whole number from 1 to 1000"),
        ("question?source=coins", "id: required"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_request_returns_400_with_cause(site, path_and_query, expected_error):
    response = site.get(f"/api/v1/{path_and_query}")
    assert response.status_code == 400
    assert response.json()["detail"].startswith(expected_error)


_EDGE_CASE_VALUES = [
    *("", "0", "-1", "1", "2", "true", "nan", "1e400", "9" * 30, "²", "٣", "\x00", "--", "lead:0s", "99999w"),
    *("0001-01-01", "0001-01-01T00:00+23:59", "9999-12-31T23:59:59-23:59", "2025-02-01", "1970-01-01"),
    *("coins", "odd", "sure", "q1", "when", "flat", "life"),
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_no_parameter_value_causes_server_error(site, data):
    name = data.draw(st.sampled_from(list(QUERIES)))
    options = get_parameters(QUERIES[name].request_model)
    parameters = {"source": data.draw(st.sampled_from(["coins", "odd"]))}
    parameters |= {"id": "when"} if name == "question" else {}
    for key in data.draw(st.lists(st.sampled_from(list(options)), min_size=1, max_size=2)):
        values = st.sampled_from(list(options[key].choices or _EDGE_CASE_VALUES))
        parameters[key] = data.draw(values | st.text(max_size=8))
    page = "/" if name == "status" else f"/{name}"
    for path in (f"/api/v1/{name}", *[page] * (page in PAGES)):
        assert site.get(path, **parameters).status_code in (200, 400, 404)


def test_database_failure_returns_503_without_path(own_site, monkeypatch):
    def raise_store_error():
        raise StoreError("cannot use the database /private/calibd.db")

    with monkeypatch.context() as patch:
        patch.setattr(own_site.database, "read", raise_store_error)
        for path in ("/api/v1/report", "/api/v1/status", "/"):
            response = own_site.get(path)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
            assert "private/" not in response.text
    assert own_site.get_json("report")["results"] == []


class BlockingReportStub:
    """Replaces `run_report` with a stub that blocks until `release` is set."""

    def __init__(self, monkeypatch):
        self.started, self.release = [], threading.Event()
        monkeypatch.setattr("calibd.daemon.queries.report.run_report", self.run_report)

    def run_report(self, engine, request, now):
        self.started.append(request.tag)
        assert self.release.wait(60)
        return {"number": len(self.started)}


def test_slow_queue_runs_two_queues_six_and_rejects_the_rest(own_site, monkeypatch):
    stub = BlockingReportStub(monkeypatch)
    with ThreadPoolExecutor(11) as pool:
        futures = as_completed([pool.submit(own_site.get, "/api/v1/report", tag=n) for n in range(11)])
        try:
            rejected = [next(futures).result() for _ in range(3)]
            wait_for(lambda: len(stub.started) >= 2)
            other_statuses = [
                own_site.get(path).status_code for path in ("/metrics", "/-/healthy", "/", "/alerts")
            ]
            running_count = len(stub.started)
        finally:
            stub.release.set()
        assert [future.result().status_code for future in futures] == [200] * 8
    assert {(response.status_code, response.headers["Retry-After"]) for response in rejected} == {(503, "5")}
    assert (running_count, other_statuses) == (2, [200] * 4)


def test_queue_timeout_frees_slot(own_site, monkeypatch):
    stub = BlockingReportStub(monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        for n in range(2):
            pool.submit(own_site.get, "/api/v1/report", tag=n)
        try:
            wait_for(lambda: len(stub.started) == 2)
            monkeypatch.setattr(executor, "QUEUE_TIMEOUT_SECONDS", 0.02)
            assert [own_site.get("/api/v1/report").status_code for _ in range(8)] == [503] * 8
        finally:
            stub.release.set()
    monkeypatch.setattr(executor, "QUEUE_TIMEOUT_SECONDS", 20)
    assert own_site.get_json("report") == {"number": 3}


def test_response_is_cached_until_facts_clock_or_config_change(own_site, monkeypatch):
    def get_call_numbers():
        return [own_site.get_json("report", **view)["number"] for view in ({}, {"as_of": "2025-01-01"})]

    BlockingReportStub(monkeypatch).release.set()
    assert get_call_numbers() == get_call_numbers() == [1, 2]
    own_site.clock.now += DAY
    assert get_call_numbers() == [3, 2]
    write_page(own_site.database, NOW, questions=[{"question": "q"}])
    assert get_call_numbers() == [4, 5]
    own_site.service.configure(parse_config({"monitors": {"s": {"grace": "1d"}}}, Path()))
    assert get_call_numbers() == [6, 7]
    monkeypatch.setattr(executor, "CACHE_ENTRIES", 1)
    own_site.get_json("report", tag="another")
    assert get_call_numbers() == [9, 10]


def test_openapi_and_manual_list_every_endpoint(site):
    schema = site.get("/openapi.json").json()
    manual = (Path(__file__).parents[3] / "docs/web.md").read_text(encoding="utf-8")
    readable = {path for path, methods in schema["paths"].items() if "get" in methods}
    assert readable == set(re.findall(r"^\| `(/api/v1/\w+)`", manual, re.MULTILINE))
    assert set(schema["paths"]["/api/v1/questions"]) == {"get", "post"}
    declared = {
        parameter["name"]: parameter["schema"]
        for parameter in schema["paths"]["/api/v1/report"]["get"]["parameters"]
    }
    assert declared["horizon"] == {"type": "array", "items": {"type": "integer"}}
    assert set(re.findall(r'"(\w+)": \[\]', json.dumps(schema))) == set(
        schema["components"]["securitySchemes"]
    )
