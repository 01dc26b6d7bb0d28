"""Every query gives the same response, and the same error, through `run_X`, HTTP and the CLI."""

import gzip
import json
from pathlib import Path

import pytest

from calibd.daemon.cli.main import COMMANDS
from calibd.daemon.config.loader import load_config
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.registry import QUERIES
from calibd.daemon.web.routes.api import ROUTE_DESCRIPTIONS
from calibd.store.connection.database import Database
from calibd.store.records import Reject
from calibd.store.times import parse_time
from tests.support.helpers import run_calibd, write_page
from tests.support.site import serve_site
from tests.support.weekly_hub import QUARTILES, WeeklySource

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "acceptance/golden"
CONFIG_PATH = GOLDEN_DIRECTORY / "calibd.toml"
NOW = "2026-06-02"
PARAMETERS = {
    "alerts": {"source": ["s"], "limit": 10},
    "audit": {"source": ["s"], "limit": 2},
    "backtest": {"source": ["s"], "from": "2026-01-01", "to": "2026-06-01", "false_alarm_years": 5},
    "compare": {"a": "high", "b": "right", "source": ["s"]},
    "distributions": {"source": "hub"},
    "history": {"source": ["s"], "forecaster": ["high"], "kind": "binary"},
    "leaderboard": {"source": ["s"], "by": ["tag", "cohort"], "pairwise": True, "min_questions": 5},
    "question": {"source": "s", "id": "q7", "forecaster": ["high"]},
    "questions": {"search": "q1", "limit": 3, "offset": 1},
    "recalibrate": {"source": ["s"], "forecaster": ["high"]},
    "rejects": {"source": ["s"]},
    "report": {"source": ["s"], "pool": True, "as_of": "2026-05-15", "sample": "lead:7d", "by": "tag"},
    "status": {"source": ["s"]},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    path = tmp_path_factory.mktemp("parity") / "calibd.db"
    path.write_bytes(gzip.decompress((GOLDEN_DIRECTORY / "format-0001.db.gz").read_bytes()))
    with Database(str(path)) as database, serve_site(database, load_config(CONFIG_PATH)) as running_site:
        write_page(database, NOW, rejects=[Reject("unreadable", "{")])
        hub = WeeklySource(path.parent, "hub")
        hub.add_forecast(hub.add_hub_question(0, 2), [1, 2, 3], QUARTILES)
        write_page(database, NOW, "hub", **hub.pending_records)
        running_site.clock.now = parse_time(NOW)
        yield running_site


def run_cli(site, command, parameters):
    options = [
        value
        if name in ("a", "b")
        else f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, values in parameters.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return run_calibd(
        command, *options, "--json", "--db", site.database.name, "--config", CONFIG_PATH, clock=site.clock
    )


@pytest.mark.parametrize("name", QUERIES)
def test_query_response_is_equal_in_every_frontend(site, name):
    query, parameters = QUERIES[name], PARAMETERS[name]
    engine = Engine(site.database, site.service.config)
    response = query.load_function()(engine, query.request_model(**parameters), site.clock())
    expected = json.loads(json.dumps(response))
    assert expected[ROUTE_DESCRIPTIONS[name].main_list]
    assert site.get_json(name, **parameters) == expected
    if name in COMMANDS:
        assert run_cli(site, name, parameters).json == expected


@pytest.mark.parametrize(
    ("name", "parameter", "value", "exit_code"),
    [
        ("report", "correction", "best", 2),
        ("report", "horizon", "x", 2),
        ("report", "as_of", "yesterday", 1),
        ("leaderboard", "by", "colour", 1),
        ("audit", "limit", "-1", 2),
        ("backtest", "day_cap", "0", 1),
    ],
)
def test_invalid_value_has_the_same_message_in_cli_and_http(site, name, parameter, value, exit_code):
    response = site.get(f"/api/v1/{name}", **{parameter: value})
    prefix, _, message = response.json()["detail"].partition(": ")
    assert (response.status_code, prefix) == (400, parameter)
    result = run_cli(site, name, {parameter: value})
    assert result.code == exit_code
    assert f"--{parameter.replace('_', '-')}: {message}\n" in result.err
