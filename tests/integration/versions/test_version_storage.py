"""Storing and selecting the versions of a forecaster."""

import json

import pytest

from calibd.connectors.push.models import PushedForecast
from calibd.connectors.push.pages import PushRefusedError, parse_body
from calibd.daemon.ingest.push import store_push
from calibd.store.forecaster_versions import KEY_CONFLICT_REASON
from calibd.store.reading.facts import View, load_facts
from calibd.store.reading.search import load_question_forecasts
from calibd.store.times import LATEST, parse_time
from tests.support.helpers import load_stored_facts, write_page

NOW = parse_time("2026-01-01")


def push_forecasts(database, *forecasters):
    rows = [
        {"question": "q", "due_at": "2026-02-01", "probability": 0.5, "forecaster": name, "version": version}
        for name, version in forecasters
    ]
    records = parse_body(json.dumps(rows).encode(), PushedForecast)
    return store_push(records, "s", {"s": None}, database, lambda: NOW, NOW)


def test_name_selects_its_versions_and_no_email_address(database):
    push_forecasts(database, ("ann", 1), ("ann", "2"), ("ann@example.org", None), ("ann@example.org", "a@b"))
    expected_keys = {
        "ann": ["ann@1", "ann@2"],
        "ann@2": ["ann@2"],
        "ann@example.org": ["ann@example.org", "ann@example.org@a@b"],
        "ann@example.org@a": [],
    }
    view = View(LATEST, 1)
    with database.read() as sql:
        for selector, expected in expected_keys.items():
            assert (
                load_facts(sql, "s", view, forecasters=[selector])["forecasters"]["key"].tolist() == expected
            )
            _, forecasts = load_question_forecasts(sql, 1, view, [selector], 10, 0)
            assert [forecast["forecaster"] for forecast in forecasts] == expected


def test_conflicting_key_is_never_merged(database):
    push_forecasts(database, ("ann@example.org", None))
    with pytest.raises(PushRefusedError, match=r"'ann@example\.org'.*rename the forecaster"):
        push_forecasts(database, ("bob", None), ("ann", "example.org"))
    forecasts = [
        {"question": "q", "forecaster": name, "forecaster_version": version, "value": 0.9, "made_at": NOW}
        for name, version in [("ann", "example.org"), ("bot", "1"), ("bot@1", None), ("bot", "")]
    ]
    result = write_page(database, NOW, forecasts=forecasts)
    assert [reject.reason for reject in result.rejects] == ["empty version", *[KEY_CONFLICT_REASON] * 2]
    assert load_stored_facts(database)["forecasts"]["forecaster"].tolist() == ["ann@example.org", "bot@1"]
