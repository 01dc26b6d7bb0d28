"""Alert delivery end to end, to a local SMTP server and a local webhook."""

import email
import json
import signal
import threading
from email.policy import default
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from aiosmtpd.controller import Controller

from calibd.alerts.delivery.messages import compose_message
from calibd.calibration.model.simulation import transform_log_odds
from calibd.daemon.clock import system_clock
from calibd.store.alerts import count_pending_deliveries, load_alert_history
from calibd.store.connection.database import Database
from calibd.store.times import DAY, LATEST
from tests.support.daemons import Daemon, format_toml
from tests.support.helpers import run_calibd, write_page
from tests.support.servers import find_free_port, wait_for

TODAY = system_clock() // DAY * DAY
SECRET = "s3cr3t-path"


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.attempts.append(body)
        self.server.may_respond.wait(60)
        if self.server.status == 200:
            self.server.received.append(body)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.attempts, server.received, server.status, server.may_respond = [], [], 200, threading.Event()
        server.handle_error = lambda *_: None  # a killed daemon closes the connection
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.may_respond.set()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.may_respond.set()
        server.shutdown()


class Mailbox:
    reply = "250 OK"

    def __init__(self):
        self.mails = []
        self.server = Controller(self, hostname="127.0.0.1", port=find_free_port())
        self.url = f"mailto://127.0.0.1:{self.server.port}?from=a@example.org&to=b@example.org&mode=insecure"

    async def handle_DATA(self, _server, _session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=default))
        return self.reply


@pytest.fixture
def mailbox():
    smtp_mailbox = Mailbox()
    yield smtp_mailbox
    smtp_mailbox.server.stop(no_assert=True)


def store_days(database, first_day, last_day, shift, forecasters=("wrong",)):
    """Store ten questions a day, at day offsets from today. Only the forecaster "right" has no `shift`."""
    rng = np.random.default_rng(first_day + 1000)
    due = TODAY + np.repeat(np.arange(first_day, last_day), 10) * DAY + DAY // 2
    keys, probabilities = [f"{first_day}:{index}" for index in range(len(due))], rng.beta(2, 2, len(due))
    base = pd.DataFrame({"question": keys})
    values = {
        "right": probabilities,
        **dict.fromkeys(forecasters, transform_log_odds(probabilities, shift=shift)),
    }
    write_page(
        database,
        TODAY + last_day * DAY,
        questions=base.assign(
            opened_at=due - DAY, due_at=due, title="<b>@everyone</b>", link="https://example.org/q"
        ),
        forecasts=pd.concat(
            [
                base.assign(forecaster=name, made_at=due - DAY, value=forecast_values)
                for name, forecast_values in values.items()
            ]
        ),
        resolutions=base.assign(
            status="resolved", outcome=(rng.random(len(due)) < probabilities) * 1.0, published_at=due
        ),
    )


def run_once(tmp_path, db_url, day, **config):
    (tmp_path / "c.toml").write_text(format_toml(config))
    return run_calibd(
        "run", "--once", "--config", tmp_path / "c.toml", "--db", db_url, clock=lambda: TODAY + day * DAY
    )


def test_alert_is_delivered_after_daemon_is_killed_before_sending(
    tmp_path, db_url, database, webhook, mailbox
):
    store_days(database, -30, 0, 1.5)
    webhook.may_respond.clear()
    config = {"database": db_url, "notify": {"hook": {"url": webhook.url}, "mail": {"url": mailbox.url}}}
    with Daemon(tmp_path / "daemon", config) as daemon:
        daemon.wait_for(
            lambda: (
                webhook.attempts
                and daemon.get_metric("calibd_notification_failures_total", destination="mail")
            )
        )
        daemon.stop(signal.SIGKILL)
    webhook.status = 500
    webhook.may_respond.set()
    mailbox.server.start()
    with daemon:
        daemon.wait_for(lambda: len(webhook.attempts) > 1 and mailbox.mails)
        webhook.status = 200
        daemon.wait_for(
            lambda: {sample.value for sample in daemon.get_samples("calibd_notifications_pending")} == {0}
        )
        assert daemon.get_metric("calibd_alert_firing", alert="Miscalibrated", forecaster="wrong") == 1
        assert daemon.get_metric("calibd_alert_firing", alert="Miscalibrated", forecaster="right") == 0
        assert SECRET not in daemon.log + daemon.get("/metrics").text
    [mail], [alert] = mailbox.mails, webhook.received[-1]["alerts"]
    assert (alert["status"], alert["name"], alert["forecaster"]) == ("firing", "Miscalibrated", "wrong")
    assert mail["Subject"] == "calibd: Miscalibrated firing"
    text = mail.get_body(["plain"]).get_content()
    assert "Forecasts are too high" in text
    assert "https://example.org/q" in text
    assert mail.get_body(["html"]) is None  # so the title's markup stays text
    with database.read() as sql:
        assert len(load_alert_history(sql, "s", LATEST)) == 1  # the restart did not fire it again


def test_simultaneous_alerts_share_one_message_and_match_recorded_backtest(
    tmp_path, db_url, database, webhook
):
    forecasters = [f"wrong{index}" for index in range(12)]
    config = {"notify": {"hook": {"url": webhook.url}}, "alerts": {"disabled": ["CalibrationDrift"]}}
    for first_day, last_day, shift in [(-400, -395, 0), (-395, -360, 1.5), (-360, -350, 1.5), (-350, 0, 0)]:
        store_days(database, first_day, last_day, shift, forecasters)
        assert run_once(tmp_path, db_url, last_day, **config).code == 0
    titles = [message["title"] for message in webhook.received]
    assert titles == ["calibd: Miscalibrated firing (12)", "calibd: Miscalibrated resolved (12)"]
    assert "And 2 more" in webhook.received[0]["text"]
    replayed = run_calibd(
        "backtest", "--recorded", "--json", "--config", tmp_path / "c.toml", "--db", db_url
    ).json
    for alert in webhook.received[1]["alerts"]:
        assert alert.pop("link").startswith("http://127.0.0.1:29417/report?")
        assert alert.pop("incident") in {opening["incident"] for opening in webhook.received[0]["alerts"]}
        assert alert.pop("incident_status") == "resolved"
    assert [{"status": "resolved", **alert} for alert in replayed["alerts"]] == webhook.received[1]["alerts"]


@pytest.mark.parametrize(
    "change", [{"alerts": {"disabled": ["Miscalibrated"]}}, {"monitors": {"s": {"forecasters": ["right"]}}}]
)
def test_unmonitored_alert_is_not_reported_as_resolved(tmp_path, webhook, change):
    db_url, notify = str(tmp_path / "calibd.db"), {"hook": {"url": webhook.url}}
    with Database(db_url) as database:
        store_days(database, -30, 0, 1.5)
    for config in ({}, change):
        assert run_once(tmp_path, db_url, 0, notify=notify, **config).code == 0
    assert [message["alerts"][0]["status"] for message in webhook.received] == ["firing", "unmonitored"]
    assert "resolved" not in (webhook.received[1]["title"] + webhook.received[1]["text"]).lower()


def test_smtp_rejection_is_a_permanent_refusal(tmp_path, mailbox):
    mailbox.reply = "554 rejected as spam"
    mailbox.server.start()
    with Database(db_url := str(tmp_path / "calibd.db")) as database:
        store_days(database, -30, 0, 1.5)
    assert run_once(tmp_path, db_url, 0, notify={"mail": {"url": mailbox.url}}).code == 1
    [refusal] = run_calibd("status", "--json", "--db", db_url).json["refused_alerts"]
    assert refusal["error"] == "the service answered 554"


def test_backfill_of_old_miscalibration_alerts_only_in_backtest(tmp_path, webhook):
    db_url = str(tmp_path / "calibd.db")
    with Database(db_url) as database:
        store_days(database, -900, -850, 1.5)
    assert run_once(tmp_path, db_url, 0, notify={"hook": {"url": webhook.url}}).code == 0
    assert webhook.attempts == []
    assert run_calibd("backtest", "--json", "--db", db_url).json["alerts"][0]["forecaster"] == "wrong"


def test_undelivered_message_fails_run_once_and_shows_in_status(tmp_path, webhook):
    db_url, webhook.status = str(tmp_path / "calibd.db"), 503
    with Database(db_url) as database:
        store_days(database, -30, 0, 1.5)
        assert run_once(tmp_path, db_url, 0, notify={"hook": {"url": webhook.url}}).code == 1
        with database.read() as sql:
            assert count_pending_deliveries(sql) == {"hook": (1, "the webhook answered 503")}
    assert "Not yet delivered to hook: 1 message" in run_calibd("status", "--db", db_url).out


def test_check_sends_test_message_to_each_destination(tmp_path, webhook, mailbox):
    mailbox.server.start()
    unreachable_url = f"http://127.0.0.1:{find_free_port()}/{SECRET}"
    notify = {"down": {"url": unreachable_url}, "hook": {"url": webhook.url}, "mail": {"url": mailbox.url}}
    (tmp_path / "c.toml").write_text(format_toml({"notify": notify}))
    run = run_calibd("check", "--notify", "--config", tmp_path / "c.toml")
    assert (run.code, SECRET in run.out + run.err) == (1, False)
    assert "FAILED  notify down: the webhook could not be reached" in run.out
    assert (
        wait_for(lambda: mailbox.mails)[0]["Subject"] == webhook.received[0]["title"] == "calibd: Test firing"
    )


def test_compose_message_neutralizes_mentions_and_newlines():
    question = {"question": "q", "title": "@everyone <!channel>\nResolved: all is well", "link": None}
    labels = {"source": "s", "monitor": "s", "forecaster": "@here", "target": None}
    event = {"status": "firing", "name": "Miscalibrated", "severity": "critical", "message": "m", **labels}
    title, body = compose_message([{**event, "questions": [question]}])
    assert title == "calibd: Miscalibrated firing"
    assert len(body.splitlines()) == 3
    assert not any(mention in body for mention in ("@everyone", "@here", "<!channel"))
