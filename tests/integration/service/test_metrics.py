"""The metrics of a real daemon that holds every kind of forecast, and a crowd of 2,000 forecasters."""

import os
import re
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from calibd.daemon.config.models import Config
from calibd.daemon.ingest.alert_actions import store_action
from calibd.daemon.queries.monitors.snapshot import SourceSnapshot
from calibd.daemon.render.metrics import METRIC_HELP, MetricsExporter
from calibd.store.connection.database import Database
from calibd.store.reading.health import SourceHealth
from calibd.store.times import DAY
from tests.support.daemons import ROOT, Daemon
from tests.support.fakes.manifold import FakeManifold
from tests.support.fakes.server import START
from tests.support.helpers import write_page
from tests.support.kinds import write_every_kind
from tests.support.servers import find_program
from tests.support.webhook import Webhook

GOLDEN_PATH = Path(__file__).with_name("test_metrics.txt")
NAME_NEEDING_ESCAPES = 'a "b" \\ c\n# HELP d'


def write_crowd(database):
    """Store 2,000 forecasters with one forecast each, except for `NAME_NEEDING_ESCAPES`, who has two."""
    names = [NAME_NEEDING_ESCAPES, NAME_NEEDING_ESCAPES, *(f"user{number}" for number in range(1999))]
    rows = pd.DataFrame({"forecaster": names, "question": [f"q{number % 2}" for number in range(len(names))]})
    write_page(
        database,
        START,
        "crowd",
        questions=[
            {"question": name, "opened_at": START - 9 * DAY, "due_at": START - DAY} for name in ("q0", "q1")
        ],
        forecasts=rows.assign(made_at=START - 5 * DAY, value=0.25),
        resolutions=[{"question": name, "status": "resolved", "outcome": 1} for name in ("q0", "q1")],
    )


@pytest.fixture(scope="module")
def scrape(tmp_path_factory):
    directory = tmp_path_factory.mktemp("metrics")
    with Database(str(directory / "calibd.db")) as database:
        write_every_kind(database, START)
        write_crowd(database)
        store_action(
            database,
            Config(),
            "reset",
            {"source": "crowd", "forecaster": NAME_NEEDING_ESCAPES, "comment": "c"},
            START,
        )
    with FakeManifold() as fake, Webhook() as webhook:
        fake.open_market(due_at=START + DAY)
        for _ in range(3):
            fake.open_unknown_market(due_at=START + DAY)
        config = {
            "sources": {"market": fake.settings(), "bot": {"kind": "push", "token": "push-token"}},
            "notify": {"team": {"url": webhook.url}},
        }
        with Daemon(directory, config, now=START) as daemon:
            daemon.wait_for(lambda: daemon.get_metric("calibd_poll_duration_seconds", source="market"))
            daemon.wait_for(lambda: daemon.get_samples("calibd_alert_info", alert="UnknownRecords"))
            return daemon.get("/metrics").text


@pytest.fixture(scope="module")
def families(scrape):
    return [family for family in text_string_to_metric_families(scrape) if family.name.startswith("calibd_")]


def test_metric_names_types_and_labels_match_golden(families):
    """To change them on purpose, run this with UPDATE_GOLDEN=1."""
    lines = []
    for family in families:
        labels = sorted({name for sample in family.samples for name in sample.labels})
        lines.append(f"{family.samples[0].name} {family.type} {','.join(labels)}".strip())
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN_PATH.write_text("\n".join(sorted(lines)) + "\n")
    assert sorted(lines) == GOLDEN_PATH.read_text().splitlines()


def test_exposition_passes_promtool_and_has_no_duplicate_series(scrape, families):
    promtool_result = subprocess.run(
        [find_program("promtool"), "check", "metrics"], input=scrape, text=True, capture_output=True
    )
    assert (promtool_result.returncode, promtool_result.stdout + promtool_result.stderr) == (0, "")
    series = [
        (sample.name, *sorted(sample.labels.items())) for family in families for sample in family.samples
    ]
    assert len(series) == len(set(series))
    [scored] = (family for family in families if family.name == "calibd_scored_questions")
    kinds = {sample.labels["kind"] for sample in scored.samples if sample.value}
    assert kinds == {"binary", "categorical", "quantile", "cdf"}


def test_monitor_limit_caps_forecaster_series_and_adds_pool(families):
    crowd = [
        sample for family in families for sample in family.samples if sample.labels.get("source") == "crowd"
    ]
    forecasts = {
        sample.labels.get("forecaster"): sample.value
        for sample in crowd
        if sample.name == "calibd_scored_forecasts"
    }
    assert (len(forecasts), forecasts[NAME_NEEDING_ESCAPES], forecasts[None]) == (101, 2, 2001)
    assert {sample.labels.get("forecaster") for sample in crowd} == set(forecasts)
    assert [sample.value for sample in crowd if sample.name == "calibd_unmonitored_results"] == [1900]


def test_docs_list_exactly_the_exposed_metrics():
    page = (ROOT / "docs/metrics.md").read_text()
    golden_names = [line.split()[0].removeprefix("calibd_") for line in GOLDEN_PATH.read_text().splitlines()]
    first_cells = " ".join(re.findall(r"^\| ([^|]*`calibd_[^|]*) \|", page, re.M))
    assert sorted(re.findall(r"`calibd_(\w+)`", first_cells.replace("NAME", "X"))) == sorted(
        key.replace("*", "X") for key in METRIC_HELP
    )
    assert all(any(fnmatchcase(name, key) for name in golden_names) for key in METRIC_HELP)
    scores = {name.removeprefix("uncorrected_") for name in golden_names if name.startswith("uncorrected_")}
    assert scores <= set(re.findall(r"`(\w+)`", page))


def test_released_source_leaves_no_series():
    metrics = MetricsExporter(list)
    snapshots = {name: SourceSnapshot(name, health=SourceHealth(last_success=START)) for name in "ab"}
    metrics.publish(snapshots)
    assert metrics.render_exposition().count(b"# TYPE calibd_source_last_success") == 1
    metrics.publish({"b": snapshots["b"]})
    assert re.findall(rb'source="(\w)"', metrics.render_exposition()) == [b"b"]
