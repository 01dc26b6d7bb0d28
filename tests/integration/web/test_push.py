"""Pushing over real HTTP into the real store."""

import http.client
import json
import random
import re
import socket
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
import uvicorn
from fastapi import FastAPI
from pydantic import ValidationError
from scipy import stats
from structlog.testing import capture_logs

from calibd.connectors import push
from calibd.connectors.push.models import PushedForecast, PushedResolution
from calibd.connectors.push.pages import MAX_BYTES, PushRefusedError, build_push_page, parse_body
from calibd.daemon.ingest import push_activity
from calibd.daemon.ingest.push_activity import PushActivity
from calibd.daemon.queries.store_status import build_store_status, format_store_status
from calibd.daemon.web.routes.push import create_router
from calibd.store.batches import get_next_batch, record_batch
from calibd.store.connection.database import Database
from calibd.store.ids import ensure_source_id
from calibd.store.times import DAY, HOUR, SECOND
from calibd.store.times import parse_time as at
from tests.support.fakes.harness import PollHarness
from tests.support.fakes.manifold import FakeManifold
from tests.support.helpers import load_stored_facts, run_calibd, write_page
from tests.support.servers import wait_for

MANUAL_PAGE = (Path(__file__).parents[3] / "docs/sources/push.md").read_text(encoding="utf-8")
TOKEN = "planted-token-0123456789"
NEW_QUESTION = {"question": "q", "due_at": "2026-02-01"}
BINARY_FORECAST = NEW_QUESTION | {"probability": 0.7}


class PushServer:
    """The push routes on a loopback port. `reset` gives each test its own database and sources."""

    def __init__(self):
        self.app = FastAPI()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def reset(self, database):
        self.database, self.now = database, at("2026-01-01")
        self.sources = {"bot": push.Source(kind="push", token=TOKEN)}
        self.app = FastAPI()
        self.activity = PushActivity(database, lambda: self.now)
        self.app.include_router(
            create_router(lambda: self.sources, database, lambda: self.now, self.activity)
        )
        return self

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)

    def post(self, route, body, token=TOKEN):
        data = json.dumps(body) if isinstance(body, dict | list) else body
        return requests.post(f"{self.url}/api/v1/{route}", data, headers={"Authorization": f"Bearer {token}"})

    def count_added(self, route, body):
        self.now += HOUR
        response = self.post(route, body)
        assert response.status_code == 200, response.text
        return response.json()["added"][route]

    def read_rows(self, fact_type, source="bot"):
        return load_stored_facts(self.database, source)[fact_type]


@pytest.fixture(scope="module")
def server():
    api = PushServer()
    uvicorn_server = uvicorn.Server(uvicorn.Config(api, lifespan="off", log_config=None, interface="asgi3"))
    thread = threading.Thread(target=uvicorn_server.run, args=([api.listener],))
    thread.start()
    wait_for(lambda: uvicorn_server.started)
    yield api
    uvicorn_server.should_exit = True
    thread.join()


@pytest.fixture
def api(server, tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:
        yield server.reset(database)


def get_code_block(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL_PAGE, re.DOTALL)[1]


@pytest.mark.parametrize("followed", [True, False])
def test_documented_example_is_scored_by_question_source(api, monkeypatch, followed):
    monkeypatch.setenv("CALIBD_PUSH_TOKEN", TOKEN)
    assert len(get_code_block("python").splitlines()) == 5
    with FakeManifold() as fake:
        # A market with too few traders is tracked anyway once a pushed forecast refers to it.
        market = fake.open_market(due_at=fake.now + 9 * DAY, traders=12 if followed else 1)
        watch = PollHarness(fake, api.database, "manifold")
        watch.poll()
        table = tomllib.loads(get_code_block("toml"))["sources"]["mybot"] | {"token": TOKEN}
        api.sources = {"mybot": push.Source(**table), "manifold": watch.settings}
        api.now = fake.now = fake.now + HOUR
        example = (
            get_code_block("python").replace("MARKET_ID", market).replace("http://127.0.0.1:29417", api.url)
        )
        assert api.url in example
        for _ in range(2):
            exec(example, {})
            watch.poll(HOUR // 12)
        fake.now += DAY
        fake.resolve(market, 1)
        watch.poll(9 * DAY)
    report_run = run_calibd(
        "report", "--db", api.database.name, "--source", "mybot", "--json", clock=lambda: fake.now
    )
    (result,) = report_run.json["results"]
    assert (result["forecaster"], result["forecasts"]) == ("mybot", 1)
    assert result["scores"]["brier"] == pytest.approx(0.3**2)
    assert (result["crowd"] and result["crowd"]["scores"]["brier"]["crowd"]) == (0.5**2 if followed else None)


def test_retry_adds_nothing_and_changed_probability_adds_forecast(server, database):
    api = server.reset(database)
    first = BINARY_FORECAST | {"question": "q\0'", "title": "<b>\0", "tags": ["b", "a"]}
    bodies = [first, first, [first, first], first | {"probability": 0.8}, first]
    assert [api.count_added("forecasts", body) for body in bodies] == [1, 0, 0, 1, 1]
    assert api.read_rows("forecasts")["value"].tolist() == [0.7, 0.8, 0.7]
    assert api.read_rows("versions")[["due_at", "tags"]].values.tolist() == [[at("2026-02-02") - 1, "a,b"]]
    outcomes = ["Yes", True, 1, "no", 0.5, "void", "withdrawn"]
    added = [api.count_added("resolutions", {"question": "q\0'", "outcome": outcome}) for outcome in outcomes]
    assert added == [1, 0, 0, 1, 1, 1, 1]
    assert api.read_rows("resolutions")["outcome"].dropna().tolist() == [1, 0, 0.5]


def test_concurrent_retries_store_one_forecast(api):
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: api.post("forecasts", BINARY_FORECAST).json(), range(4)))
    assert sorted(response["added"]["forecasts"] for response in responses) == [0, 0, 0, 1]


def test_client_timestamps_are_ignored(api):
    past = "2020-01-01"
    response = api.post("forecasts", BINARY_FORECAST | {"forecast_at": past, "opened_at": past}).json()
    assert "forecast_at was ignored" in response["notes"][0]
    api.count_added("resolutions", {"question": "q", "outcome": 1, "resolved_at": past, "published_at": past})
    assert api.read_rows("forecasts")[["made_at", "published_at"]].values.tolist() == [[at("2026-01-01")] * 2]
    assert api.read_rows("versions")["published_at"].tolist() == [at("2026-01-01")]
    assert api.read_rows("resolutions")["published_at"].tolist() == [api.now]


def test_changed_due_date_adds_version_with_other_fields_kept(api):
    api.count_added("forecasts", NEW_QUESTION | {"question": 7, "group": "g", "quantiles": {"0.5": 3}})
    moved = {"question": "7", "due_at": "2026-03-01T12:00:00+02:00"}
    assert [api.count_added("questions", moved) for _ in range(2)] == [1, 0]
    assert api.read_rows("versions")[["due_at", "group"]].values.tolist()[1] == [at("2026-03-01T10:00"), "g"]
    assert api.count_added("resolutions", {"question": 7, "outcome": 12}) == 1


def test_documented_forms_are_stored_with_reference_values(api):
    forms = [
        json.loads(form) for form in re.findall(r"^\| [\w -]+ \| `(\{.*?\})` \|", MANUAL_PAGE, re.MULTILINE)
    ]
    assert (
        api.count_added("forecasts", [NEW_QUESTION | form | {"question": n} for n, form in enumerate(forms)])
        == 8
    )
    facts = load_stored_facts(api.database, "bot")
    rows = facts["forecasts"].sort_values("question")[1:]
    axes, vectors = [facts["axes"][axis] for axis in rows["axis"]], list(map(np.frombuffer, rows["vector"]))
    levels = [0.01, 0.025, *(percent / 100 for percent in range(5, 100, 5)), 0.975, 0.99]
    assert dict(zip(axes[0]["options"], vectors[0], strict=True)) == {"red": 0.6, "blue": 0.4}
    assert (axes[1]["levels"], vectors[1].tolist()) == ([0.05, 0.5, 0.95], [80, 100, 140])
    assert axes[2]["levels"] == axes[3]["levels"] == levels
    assert vectors[2] == pytest.approx(stats.norm(100, 15).ppf(levels), rel=1e-12)
    assert vectors[3] == pytest.approx(stats.lognorm(0.2, scale=100).ppf(levels), rel=1e-12)
    assert api.count_added("forecasts", {"question": 1, "options": {"blue": 0.4, "red": 0.6}}) == 0
    api.count_added("resolutions", {"question": 1, "outcome": "red"})
    assert api.read_rows("resolutions")["label"].tolist() == ['["red"]']


def test_token_selects_source_and_push_is_off_without_source(api):
    api.sources["second"] = push.Source(kind="push", token="another")
    assert api.post("forecasts", BINARY_FORECAST, "another").json()["source"] == "second"
    assert [api.post("forecasts", BINARY_FORECAST, token).status_code for token in ("", TOKEN[:-1], "é")] == [
        401
    ] * 3
    api.sources["second"] = api.sources["bot"]
    shared = api.post("forecasts", BINARY_FORECAST)
    assert shared.status_code == 409
    assert TOKEN not in shared.text + repr(api.sources)
    api.sources = {}
    assert api.post("forecasts", BINARY_FORECAST).status_code == 404
    assert api.read_rows("forecasts").empty
    with pytest.raises(ValidationError, match="token"):
        push.Source(kind="push", token="")


def test_invalid_request_reports_cause_and_stores_nothing(api):
    other = {"question": "r", "due_at": "2026-02-01"}
    normal = other | {"distribution": "lognormal", "median": 1}
    invalid_records = {
        "Record 2: probability: Input should be less than or equal to 1": other | {"probability": 70},
        "probability: Input should be a valid number": other | {"probability": True},
        "probabilty: unknown field": other | {"probabilty": 0.5},
        "exactly one of": other,
        "tags: expected up to 50 tags. Nothing": BINARY_FORECAST | {"tags": [1]},
        "needs a due_at": {"question": "r", "probability": 0.5},
        "due_at: expected a date": BINARY_FORECAST | {"due_at": "1/2/2026"},
        "no source named 'typo'": BINARY_FORECAST | {"question_source": "typo"},
        "'r': crossing quantiles": other | {"quantiles": {"0.1": 2, "0.9": 1}},
        "levels repeated": other | {"quantiles": {"0.5": 1, "0.50": 1}},
        "expected levels from 0 to 1": other | {"quantiles": {"nan": 1}},
        "do not sum to 1": other | {"options": {"a": 0.5, "b": 0.6}},
        "median and width together": normal,
        "width is too large": normal | {"width": 5000},
        "median must be above 0": normal | {"width": 1, "median": 0},
        "another forecast": BINARY_FORECAST | {"probability": 0.1},
        "another due_at": BINARY_FORECAST | {"forecaster": "b", "due_at": "2027-01-01"},
    }
    for message, record in invalid_records.items():
        response = api.post("forecasts", [BINARY_FORECAST, record])
        assert (response.status_code, message in response.json()["detail"]) == (422, True), response.text
    for body in (b"", b"{", b"\xff", b'{"probability": NaN}', b'{"question": "\\ud800"}'):
        assert api.post("forecasts", body).status_code == 400
    assert "has no question 'q'" in api.post("resolutions", {"question": "q", "outcome": 1}).text
    assert api.read_rows("forecasts").empty
    api.count_added("questions", NEW_QUESTION)
    assert "from 0 to 1" in api.post("resolutions", {"question": "q", "outcome": 2}).text


def test_oversized_request_is_rejected_before_body_arrives(api):
    chunked = iter([b" " * MAX_BYTES, b"{}"])
    for body in ([{}] * 1001, b"[" * 100_000, [[[[1]]]], chunked):
        assert api.post("forecasts", body).status_code == 413
    connection = http.client.HTTPConnection("127.0.0.1", api.port, timeout=20)
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Length": str(2**40)}
    connection.request("POST", "/api/v1/forecasts", headers=headers)
    assert connection.getresponse().status == 413
    connection.close()


def test_edge_case_values_are_stored_or_rejected():
    edge_values = [
        None,
        True,
        -1,
        0,
        1e308,
        10**400,
        "",
        "\0",
        "void",
        "9999-12-31",
        "0001-01-01T00:00+14:00",
    ]
    edge_values += [[], ["a"], [None], {}, {"0.5": 1e308, "1": -1e308}, {"a": 1, "": 0}, "normal", "x" * 3000]
    valid_records = [
        (PushedForecast, BINARY_FORECAST),
        (PushedForecast, NEW_QUESTION | {"distribution": "normal", "median": 1, "width": 1}),
        (PushedForecast, NEW_QUESTION | {"quantiles": {"0.5": 1}}),
        (PushedResolution, {"question": "q", "outcome": 1}),
    ]
    rng, statuses = random.Random(1), set()
    for _ in range(150):
        model, record = rng.choice(valid_records)
        fields = rng.choices([*model.model_fields, *record, *record], k=2)
        body = json.dumps(record | {field: rng.choice(edge_values) for field in fields}).encode()
        try:
            build_push_page(parse_body(body, model), "bot", lambda source, keys: {"q": "binary"})
            statuses.add(200)
        except PushRefusedError as refusal:
            statuses.add(refusal.status)
    assert statuses == {200, 422}


def test_locked_database_blocks_no_other_request_and_broken_one_returns_503(api):
    with ThreadPoolExecutor(1) as pool:
        with api.database.write() as sql:
            future = pool.submit(api.post, "forecasts", BINARY_FORECAST)
            assert [api.post("forecasts", b"{").status_code for _ in range(5)] == [400] * 5
            assert not future.done()
            sql.execute("DROP TABLE forecasts")
        assert future.result().status_code == 503


def test_push_waiting_for_write_lock_keeps_arrival_time(server, database):
    api = server.reset(database)
    arrival = api.now
    forecast = {"question": "q", "probability": 0.7, "due_at": "2026-01-01T00:00:02Z"}
    with ThreadPoolExecutor(1) as pool:
        with database.write() as sql:
            response = pool.submit(api.post, "forecasts", forecast)
            wait_for(lambda: database.write_lock._waiting_since)
            api.now += 9 * SECOND
            record_batch(sql, get_next_batch(sql, api.now), ensure_source_id(sql, "other"))
        assert response.result().json()["batch"] == 2
    assert (
        api.read_rows("forecasts")["made_at"].tolist()
        == api.read_rows("versions")["published_at"].tolist()
        == [arrival]
    )
    api.count_added("resolutions", {"question": "q", "outcome": "yes"})
    report = run_calibd(
        "report", "--db", database.name, "--source=bot", "--json", clock=lambda: api.now + 30 * DAY
    )
    assert report.json["results"][0]["scores"]["brier"] == pytest.approx(0.09)


def test_pushes_keep_order_when_clock_stalls_or_steps_back(api):
    start = api.now
    for probability, step in ((0.1, 0), (0.2, 0), (0.3, -SECOND)):
        api.now += step
        api.post("forecasts", NEW_QUESTION | {"probability": probability})
    assert api.read_rows("forecasts")["made_at"].tolist() == [start, start + 1, start + 2]
    api.now -= HOUR // 2
    api.post("forecasts", BINARY_FORECAST | {"question": "unrelated"})
    assert api.read_rows("forecasts")["made_at"].max() == start + 3


def test_push_timestamp_ignores_batch_from_future_clock(api):
    write_page(api.database, api.now + 3652 * DAY, "other", questions=[{"question": "x"}])
    api.count_added("forecasts", BINARY_FORECAST)
    assert api.read_rows("forecasts")["made_at"].tolist() == [api.now]


def test_outcome_must_be_a_forecast_option(server, database):
    api = server.reset(database)

    def resolve(outcome, question="q"):
        response = api.post("resolutions", {"question": question, "outcome": outcome})
        return response.status_code, response.json().get("detail") or " ".join(response.json()["notes"])

    api.count_added("questions", NEW_QUESTION)
    for outcome in ("red", ["red"], 140):
        assert "push a forecast first" in resolve(outcome)[1]
    api.count_added("forecasts", {"question": "q", "options": {"red": 0.6, "blue": 0.4}})
    for outcome, message in (
        ("green", "'green' is not an option of this question; expected one of 'blue', 'red'"),
        (["red", "green"], "'green' is not an option"),
        ("yes", "'yes' is not an option"),
        ("Red ", "did you mean 'red'?"),
        (True, "name the winner in quotes"),
    ):
        status, detail = resolve(outcome)
        assert (status, message in detail) == (422, True), detail
    assert api.read_rows("resolutions").empty
    assert resolve(["red", "blue"]) == (200, "")
    api.count_added("forecasts", {"question": "q", "options": {"red": 0.5, "green": 0.5}})
    assert resolve("green") == (
        200,
        "Some forecasts on 'q' do not list this outcome, and are excluded as unscorable.",
    )
    api.count_added(
        "forecasts", NEW_QUESTION | {"question": "r", "options": {"red": 0.6, "rest": 0.4}, "other": "rest"}
    )
    assert resolve("RED", "r")[0] == 422
    assert resolve("green", "r") == (200, "'green' is not an option of 'r', so 'rest' wins.")


def test_forecast_kind_must_match_question(api):
    options = {"options": {"red": 0.6, "blue": 0.4}}
    api.sources["second"] = push.Source(kind="push", token="another")
    api.count_added("forecasts", BINARY_FORECAST)
    for token, fields in ((TOKEN, {}), ("another", {"question_source": "bot"})):
        response = api.post("forecasts", {"question": "q"} | options | fields, token)
        assert (response.status_code, "outcome is yes or no" in response.text) == (422, True)
    # Only another source's forecast says that this question has options.
    api.count_added("questions", NEW_QUESTION | {"question": "r"})
    assert api.post("forecasts", {"question": "r", "question_source": "bot"} | options, "another").ok
    assert api.post("resolutions", {"question": "r", "outcome": "yes"}).status_code == 422
    assert api.count_added("resolutions", {"question": "r", "outcome": "red"}) == 1


def test_rounding_errors_are_accepted(api):
    forms = [
        {"probability": 1.0000000000000002},
        {"probability": -1e-17},
        {"options": dict.fromkeys("abc", 0.33)},
        {"options": dict.fromkeys("abc", 0.333)},
        {"options": {"a": 1.0000000000000002, "b": 0}},
    ]
    body = [NEW_QUESTION | form | {"question": index} for index, form in enumerate(forms)]
    assert [api.count_added("forecasts", body) for _ in range(2)] == [5, 0]
    rows = api.read_rows("forecasts").sort_values("question")
    assert rows["value"][:2].tolist() == [1, 0]
    assert np.frombuffer(b"".join(rows["vector"][2:])) == pytest.approx([1 / 3] * 6 + [1, 0], abs=1e-15)
    assert api.count_added("resolutions", {"question": 0, "outcome": 1.0000000000000002}) == 1
    assert api.read_rows("resolutions")["outcome"].tolist() == [1]
    assert api.post("forecasts", NEW_QUESTION | {"probability": 1.001}).status_code == 422


def test_refusals_are_counted_logged_and_stored_in_bounded_space_without_tokens(
    server, database, monkeypatch
):
    monkeypatch.setattr(push_activity, "MAX_LOG_LINES_PER_MINUTE", 3)
    api = server.reset(database)

    def read_status():
        with database.read() as sql:
            return build_store_status(sql, api.now)

    with capture_logs() as logs:
        api.count_added("forecasts", BINARY_FORECAST)
        for index in range(12):
            api.post("forecasts", BINARY_FORECAST, f"wrong-token-{index}")
        api.now += HOUR
        api.post("resolutions", {"question": TOKEN, "outcome": 1})
    wait_for(lambda: sum(entry["request_count"] for entry in read_status()["refused_pushes"]) == 13)
    activity, lines = api.activity, list(format_store_status(read_status()))
    assert activity.facts_added == {"bot": 2}
    assert (activity.requests, activity.refusals) == ({"bot": 2, "": 12}, {"bot": 1, "": 12})
    assert len(lines) == 2
    assert lines[0].startswith(
        "Refused 1 push request to bot with status 422, the last at 2026-01-01 02:00 UTC"
    )
    assert lines[1].startswith("Refused 12 push requests without a source with status 401")
    assert 4 <= len(logs) <= 7  # the rate-limit window may roll over during the test
    assert (logs[-1]["event"], logs[-1]["source"], logs[-1]["status"]) == ("push refused", "bot", 422)
    assert not re.search(f"{TOKEN}|wrong-token", str([logs, lines]))


def test_push_routes_are_in_openapi(api):
    paths = requests.get(f"{api.url}/openapi.json").json()["paths"]
    for route, field in {"forecasts": "width", "questions": "due_at", "resolutions": "outcome"}.items():
        operation = paths[f"/api/v1/{route}"]["post"]
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        assert field in schema["anyOf"][0]["properties"]
        assert "$ref" not in json.dumps(schema)
        assert operation["security"] == [{"PushToken": []}]
        assert {"200", "401", "413", "422", "503"} <= set(operation["responses"])
