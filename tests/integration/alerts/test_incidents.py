"""Incidents, destination filters and flap damping, from rule results to the requests that leave."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import flapping
from calibd.alerts.delivery.outbox import Outbox
from calibd.alerts.delivery.sinks import SinkError, make_sink
from calibd.alerts.rule_result import Labels, RuleResult
from calibd.calibration.detectors.base import Explanation
from calibd.daemon.config.loader import parse_config
from calibd.daemon.ingest.alert_actions import store_action
from calibd.daemon.service.evaluator import SourceEvaluator
from calibd.store.alerts import load_refused_deliveries
from calibd.store.batches import get_last_batch
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View
from calibd.store.times import DAY
from tests.integration.alerts.test_services import PAGERS, TRIGGER_ONLY_URLS, transport  # noqa: F401
from tests.support.fakes.server import START
from tests.support.helpers import write_page

NAMES = ("TooGoodToBeTrue", "Miscalibrated", "CalibrationDrift")
PAGERDUTY = PAGERS["pagerduty"][0]


class AlertDriver:
    """Feeds rule results on one forecaster to the daemon's evaluator, with one destination."""

    def __init__(self, database, stub):
        self.database, self.transport, self.now = database, stub, START
        write_page(database, START)
        self.configure(url=PAGERDUTY)

    def configure(self, **destination):
        self.config, self.url = parse_config({"notify": {"d": destination}}, Path()), destination["url"]

    def evaluate(self, **severities):
        """Evaluate 200 days later, with only the alerts in `severities` firing. Return the new payloads."""
        self.now += 200 * DAY
        explain, labels = partial(Explanation, "A fault."), Labels("s", "bot", None, "binary")
        results = [
            RuleResult(name, labels, name in severities, False, severities.get(name, "warning"), explain)
            for name in NAMES
        ]
        with self.database.write() as sql:
            view = View(self.now, get_last_batch(sql).number)
            SourceEvaluator(self.database, "s", None)._update_alerts(
                sql, self.config, results, view, lambda _: [], is_pipeline=False
            )
        self.transport.clear()
        Outbox(self.database, "d", make_sink(self.url), lambda: self.now).flush()
        return self.transport.payloads

    def store_action(self, name, **fields):
        store_action(self.database, self.config, name, {"comment": "c", **fields}, self.now)


@pytest.fixture
def driver(tmp_path, transport):  # noqa: F811
    with Database(str(tmp_path / "calibd.db")) as database:
        yield AlertDriver(database, transport)


def test_incident_grows_escalates_and_resolves_once(driver):
    [opened] = driver.evaluate(TooGoodToBeTrue="warning")
    [escalated] = driver.evaluate(TooGoodToBeTrue="warning", Miscalibrated="critical")
    assert [page["payload"]["severity"] for page in (opened, escalated)] == ["warning", "critical"]
    assert all(name in escalated["payload"]["summary"] for name in NAMES[:2])
    for severities in (
        {"Miscalibrated": "warning"},
        {"Miscalibrated": "critical", "TooGoodToBeTrue": "warning"},
    ):
        assert driver.evaluate(**severities) == []
    [closed] = driver.evaluate()
    assert closed["event_action"] == "resolve"
    assert opened["dedup_key"] == escalated["dedup_key"] == closed["dedup_key"]
    assert driver.evaluate(Miscalibrated="critical")[0]["dedup_key"] != opened["dedup_key"]


def test_filtered_destination_gets_resolution_of_what_it_was_sent(driver):
    driver.configure(url="https://hook.invalid/", severities=["critical"], sources=["s"], alerts=NAMES[:2])
    assert driver.evaluate(Miscalibrated="warning", CalibrationDrift="critical") == []
    [message] = driver.evaluate(Miscalibrated="critical", CalibrationDrift="critical")
    assert [(alert["name"], alert["status"]) for alert in message["alerts"]] == [("Miscalibrated", "firing")]
    driver.configure(url="https://hook.invalid/", sources=["other"])
    driver.store_action("silence", **{"for": "366d"})
    [message] = driver.evaluate(CalibrationDrift="critical")
    assert [(alert["name"], alert["status"]) for alert in message["alerts"]] == [
        ("Miscalibrated", "resolved")
    ]
    assert driver.evaluate() == []


@pytest.mark.parametrize("is_acknowledged", [True, False])
def test_acknowledged_or_trigger_only_incident_sends_only_escalation(driver, is_acknowledged):
    driver.configure(url=PAGERDUTY if is_acknowledged else TRIGGER_ONLY_URLS["spike"])
    assert len(driver.evaluate(TooGoodToBeTrue="warning")) == 1
    if is_acknowledged:
        driver.store_action("ack")
    assert driver.evaluate(TooGoodToBeTrue="warning", Miscalibrated="warning") == []
    assert len(driver.evaluate(TooGoodToBeTrue="warning", Miscalibrated="critical")) == 1


def test_alert_from_earlier_format_is_not_repeated_and_closes_its_incident(driver):
    [opened] = driver.evaluate(Miscalibrated="critical")
    with driver.database.write() as sql:
        sql.execute("UPDATE alerts SET notified = NULL, held_at = NULL")
    [closed] = driver.evaluate()
    assert (closed["dedup_key"], closed["event_action"]) == (opened["dedup_key"], "resolve")


def test_alert_is_sent_after_wrong_pagerduty_key_is_fixed(driver):
    driver.transport.status = 400
    for _ in range(6):
        with pytest.raises(SinkError, match="answered 400"):
            driver.evaluate(Miscalibrated="critical")
    driver.transport.status = 200
    [page] = driver.evaluate(Miscalibrated="critical")
    with driver.database.read() as sql:
        assert (page["event_action"], load_refused_deliveries(sql)) == ("trigger", [])


@pytest.mark.parametrize(
    ("fault", "name", "expected_count"),
    [("70% of polls fail", "SourceFailing", 2), ("frozen, 2% of polls fail", "SourceStale", 1)],
)
def test_constant_fault_does_not_flap(fault, name, expected_count):
    assert flapping.count_firings(flapping.FAULTS[fault](np.random.default_rng(0)))[name] == expected_count
