"""Acknowledgements, silences and resets, through the CLI, the API and the forms."""

from pathlib import Path

import pytest
import requests

from calibd.daemon.config.loader import parse_config
from calibd.daemon.errors import UserError
from calibd.store.connection.database import Database
from calibd.store.times import DAY, format_iso_time
from tests.integration.alerts.test_delivery import TODAY, store_days
from tests.support.helpers import run_calibd
from tests.support.site import MARKUP, TOKEN, HtmlPage, run_command, serve_site
from tests.support.webhook import Webhook

WRITE_TOKEN = "planted-write-token-0123"
FIRING, RESOLVED = ("Miscalibrated", "s", "firing"), ("Miscalibrated", "s", "resolved")


def get_time(day):
    return format_iso_time(TODAY + int(day * DAY))


@pytest.fixture
def site(tmp_path):
    """Serve a source whose forecaster `wrong` is miscalibrated. Nothing has been evaluated."""
    with Database(str(tmp_path / "calibd.db")) as database, Webhook() as webhook:
        store_days(database, -30, 0, 1.5)
        config = parse_config({"write_token": WRITE_TOKEN, "notify": {"hook": {"url": webhook.url}}}, Path())
        with serve_site(database, config) as site:
            site.clock.now, site.notified = TODAY + 1, webhook.received_alerts
            yield site


def get_alert_state(site, **params):
    [source] = site.get_json("status", **params)["sources"]
    return next(
        alert
        for alert in source["alerts"]
        if (alert["name"], alert["forecaster"]) == ("Miscalibrated", "wrong")
    )


def post_action(site, name, token=WRITE_TOKEN, **fields):
    return requests.post(
        f"{site.url}/api/v1/{name}", json=fields, headers={"Authorization": f"Bearer {token}"}
    )


def test_silence_defers_notification_until_it_expires(site):
    run_command(
        site, "silence", "Miscalibrated", "--forecaster", "wrong", "--for", "10m", "--comment", "known"
    )
    site.evaluate(get_time(0.001))
    assert (get_alert_state(site)["firing"], site.notified) == (True, [])
    assert any(
        line.startswith("calibd_alert_silenced") and line.endswith(" 1.0")
        for line in site.get("/metrics").text.splitlines()
    )
    assert "Silenced until" in run_command(site, "status")
    site.evaluate(get_time(0.01))
    assert site.notified == [FIRING]
    assert "silenced" not in get_alert_state(site)
    assert get_alert_state(site, as_of=get_time(0.002))["silenced"]["comment"] == "known"


def test_reset_resolves_alert_and_only_new_forecasts_fire_it_again(site):
    site.evaluate(get_time(0.1))
    site.clock.now = TODAY + DAY // 5
    assert post_action(site, "reset", forecaster="wrong", comment="fixed").status_code == 200
    site.evaluate(get_time(0.201))
    assert site.notified == [FIRING, RESOLVED]
    assert (get_alert_state(site)["evidence"], get_alert_state(site)["reset"]["comment"]) == (0, "fixed")
    assert get_alert_state(site, as_of=get_time(0.15))["evidence"] > 1
    store_days(site.database, 1, 30, 1.5)
    site.evaluate(get_time(30))
    assert site.notified == [FIRING, RESOLVED, FIRING]
    for recorded, resolved_day in (("false", 1), ("true", 0.201)):
        backtest = site.get_json("backtest", recorded=recorded)
        assert [alert["resolved_at"] for alert in backtest["alerts"] if alert["name"] == "Miscalibrated"] == [
            get_time(resolved_day),
            None,
        ]
        assert [action["comment"] for action in backtest["actions"]] == ["fixed"]


def test_forms_acknowledge_silence_and_end_silence(site):
    def submit_form(path, action, **fields):
        hidden = {
            attributes["name"]: attributes["value"]
            for _, attributes in site.get_page(path).elements
            if attributes.get("type") == "hidden"
        }
        data = {**hidden, "action": action, "comment": MARKUP, "write_token": WRITE_TOKEN, **fields}
        response = requests.post(f"{site.url}/act", data)
        assert (response.status_code, response.url) == (200, f"{site.url}/alerts")
        return HtmlPage(response.text)

    site.evaluate(get_time(0.1))
    [path] = [link[1:] for link in site.get_page("/alerts").links if link.startswith("./act")]
    assert f"Acknowledged at {get_time(0)[:10]} 02:24 UTC: {MARKUP}" in submit_form(path, "ack").text
    page = submit_form(path, "silence", **{"for": "2d"})
    [end_path] = [link[1:] for link in page.links if "id=2" in link and link.startswith("./act")]
    assert "Silenced until" in page.text
    assert "Silenced until" not in submit_form(end_path, "unsilence").text
    assert "Evidence reset" in submit_form(path, "reset").text
    assert site.get_json("alerts", recorded_by=1)["actions"] == []


def test_only_write_token_gives_write_access(site):
    form = {"action": "reset", "comment": "c"}
    site.service.configure(parse_config({"token": TOKEN, "write_token": WRITE_TOKEN}, Path()))
    assert post_action(site, "reset", TOKEN, comment="c").status_code == 401
    assert requests.post(f"{site.url}/act", form, auth=("", WRITE_TOKEN)).status_code == 403
    cross_site = {"Sec-Fetch-Site": "cross-site"}
    assert (
        requests.post(f"{site.url}/act", form | {"write_token": WRITE_TOKEN}, headers=cross_site).status_code
        == 403
    )
    site.service.configure(parse_config({"public": True}, Path()))
    assert post_action(site, "reset", comment="c").status_code == 403
    assert site.get_json("alerts")["actions"] == []
    with pytest.raises(UserError, match="write_token: it equals `token`"):
        parse_config({"token": TOKEN, "write_token": TOKEN}, Path())


def test_invalid_action_is_refused_with_its_cause(site):
    for name, fields, cause in (
        ("ack", {}, "no firing alert"),
        ("reset", {"comment": " "}, "comment:"),
        ("reset", {"forecaster": "wrang"}, "try 'wrong'"),
        ("silence", {}, "for: required"),
        ("silence", {"for": "999d"}, "at most 366d"),
        ("silence", {"for": "1d", "alert": "Miscal"}, "there is no alert"),
        ("unsilence", {}, "no active silence"),
    ):
        response = post_action(site, name, **{"comment": "c", **fields})
        assert (response.status_code, cause in response.json()["detail"]) == (400, True), response.text


def test_alert_is_disabled_for_one_monitor(site):
    site.service.configure(
        parse_config({"monitors": {"s": {"disabled": ["Miscalibrated"]}, "other": {"source": "s"}}}, Path())
    )
    site.evaluate(get_time(0.1))
    for query in ("alerts", "backtest"):
        assert {
            alert["monitor"] for alert in site.get_json(query)["alerts"] if alert["name"] == "Miscalibrated"
        } == {"other"}


def test_actions_are_backed_up_and_dropped(database, db_url, tmp_path):
    store_days(database, -1, 0, 0)
    [action] = run_calibd("silence", "--for", "1d", "--comment", "c", "--json", "--db", db_url).json[
        "actions"
    ]
    assert run_calibd("backup", tmp_path / "copy.db", "--db", db_url).code == 0
    assert run_calibd("status", "--json", "--db", tmp_path / "copy.db").json["sources"][0]["actions"] == [
        action
    ]
    assert run_calibd("drop", "s", "--yes", "--db", db_url).code == 0
    with database.read() as sql:
        assert sql.fetch_value("SELECT COUNT(*) FROM alert_actions") == 0
