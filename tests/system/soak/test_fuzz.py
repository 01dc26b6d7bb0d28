"""Fuzz platform replies, files, configs and the API: calibd accepts the input or reports an error."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from calibd.daemon.config.loader import parse_config
from calibd.daemon.ingest.poll import poll_source
from calibd.store.connection.database import Database
from calibd.store.times import DAY, HOUR
from tests.support.daemons import format_toml
from tests.support.fakes.harness import PollHarness
from tests.support.fakes.registry import FAKES
from tests.support.helpers import run_calibd
from tests.support.site import TOKEN, serve_site, write_edge_cases
from tests.system.soak.harness import FULL_LENGTH

fuzz_settings = settings(
    max_examples=600 if FULL_LENGTH else 20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
SCALARS = st.one_of(
    st.sampled_from(
        [None, True, "", "\0", "=1+1", "<b>", "9999-12-31T23:59:59Z", "0001-01-01", "[", "1e999", "NaN"]
    ),
    st.sampled_from([-1, 0, 2, 0.5, 2**63, -(10**30), 1e308]),
    st.text(max_size=8),
)
JSON_VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
)
SOURCE_NUMBERS = itertools.count()


def iter_elements(value):
    """Yield (container, key) for every element nested in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_elements(value[key])


@pytest.fixture(scope="module", params=FAKES)
def platform(request, tmp_path_factory):
    with (
        resolve_name(FAKES[request.param])() as fake,
        Database(str(tmp_path_factory.mktemp("fuzz") / "c.db")) as database,
    ):
        markets = [fake.open_market(due_at=fake.now + days * DAY) for days in (1, 2, 30)]
        fake.now += 3 * DAY
        fake.resolve(markets[0], 1)
        yield fake, database


@fuzz_settings
@given(replacement=JSON_VALUES, element_index=st.integers(0, 10_000), reply_interval=st.integers(1, 3))
def test_corrupted_reply_crashes_neither_poll_nor_report(
    platform, capsys, replacement, element_index, reply_interval
):
    (fake, database), reply_counter = platform, itertools.count()

    def garble(body):
        body = json.loads(json.dumps(body))
        if (elements := list(iter_elements(body))) and next(reply_counter) % reply_interval == 0:
            container, key = elements[element_index % len(elements)]
            container[key] = replacement
        return body

    history = {} if fake.settings()["kind"] == "fatebook" else {"since": "4d", "horizon": "40d"}
    fake.transform_body, watch = garble, PollHarness(fake, database, f"s{next(SOURCE_NUMBERS)}", **history)
    for clock_offset in (0, HOUR):

        def clock(offset=clock_offset):
            return fake.now + offset

        result = poll_source(database, watch.name, watch.settings, watch.connector, clock)
        assert "a bug in calibd" not in (result.error or "")
    capsys.readouterr()  # thousands of failed polls, as expected
    assert run_calibd("report", "--json", "--db", database.name, "--source", watch.name).code == 0


CELLS = st.one_of(
    st.sampled_from(
        ["", "q1", "0.5", "70%", "0,3", "yes", "0", "void", "2026-01-02", "3/4/26", "1e400", '"', ",", "\0"]
    ),
    st.sampled_from(
        ["9999-12-31", "0001-01-01", "1767225600", "2026-02-30", "-1", "inf", "\n", "٣", "x" * 600]
    ),
    st.text(max_size=6),
)
ROW = ["q1", "0.5", "2026-01-01", "2026-02-01", "yes", "2026-02-02", "g", "bot"]


@fuzz_settings
@given(edits=st.dictionaries(st.integers(0, 4 * len(ROW) - 1), CELLS, max_size=4), tail=st.binary(max_size=3))
def test_import_accepts_any_file_or_reports_error(tmp_path, edits, tail):
    cells = [
        "question",
        "probability",
        "forecast_at",
        "due_at",
        "outcome",
        "resolved_at",
        "group",
        "forecaster",
        *ROW * 3,
    ]
    cells = [edits.get(index, cell) for index, cell in enumerate(cells)]
    lines = [",".join(cells[start : start + len(ROW)]) for start in range(0, len(cells), len(ROW))]
    (tmp_path / "f.csv").write_bytes("\n".join(lines).encode() + tail)
    options = ("--db", tmp_path / "calibd.db", "--source", f"s{next(SOURCE_NUMBERS)}")
    result = run_calibd("import", tmp_path / "f.csv", *options)
    if result.code:
        assert result.err.startswith("calibd: ")
    else:
        assert [
            run_calibd(command, "--json", *options).code for command in ("report", "audit", "status")
        ] == [
            0,
            0,
            0,
        ]


CONFIG_KEYS = [
    "database",
    "listen",
    "token",
    "sources",
    "sources.a",
    "monitors.a",
    "alerts",
    "alerts.disabled",
    "cohorts",
    "cache",
]
CONFIG_KEYS += [
    f"sources.a.{key}" for key in ("kind", "url", "every", "tags", "max_questions", "path", "columns")
]
CONFIG_KEYS += [
    f"monitors.a.{key}" for key in ("sample", "grace", "due_from", "limit", "horizons", "day_cap", "source")
]


@fuzz_settings
@given(
    key=st.sampled_from(CONFIG_KEYS),
    replacement=SCALARS | st.lists(SCALARS, max_size=2),
    kind=st.sampled_from(["kalshi", "hub", "file"]),
)
def test_check_accepts_any_config_or_reports_error(tmp_path, key, replacement, kind):
    location = {"path": "a.csv"} if kind == "file" else {"url": "http://127.0.0.1:9"}
    table = config = {"sources": {"a": {"kind": kind, **location}}}
    *parents, leaf_key = key.split(".")
    for name in parents:
        table = table.setdefault(name, {})
    table[leaf_key] = replacement
    (tmp_path / "calibd.toml").write_text(format_toml(config))
    result = run_calibd("check", "--offline", "--config", tmp_path / "calibd.toml")
    assert result.code == 0 or result.err.startswith("calibd: ")


def test_api_returns_no_server_error_and_conforms_to_schema(tmp_path):
    config = parse_config({"sources": {"bot": {"kind": "push", "token": TOKEN}}}, tmp_path)
    with Database(str(tmp_path / "calibd.db")) as database, serve_site(database, config) as site:
        write_edge_cases(database)
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json"),
            "--checks=not_a_server_error,status_code_conformance,response_schema_conformance",
            f"--phases={'coverage,' * FULL_LENGTH}fuzzing",
            f"--max-examples={200 if FULL_LENGTH else 8}",
            *("--generation-deterministic", "--suppress-health-check=all", "--warnings=off"),
            f"--header=Authorization: Bearer {TOKEN}",
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    print(*re.findall(r"[\d,]+ generated.*", result.stdout))
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
