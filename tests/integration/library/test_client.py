"""`calibd.Client` against the real push routes, through a proxy that injects faults."""

import subprocess
import sys
from datetime import date

import numpy as np
import pytest
import requests

import calibd
from calibd.daemon.config.loader import load_config
from calibd.daemon.library import client as client_module
from calibd.store.connection.database import Database
from tests.support.daemons import ROOT, format_toml
from tests.support.fakes.server import FakeResponse, FakeServer, close_connection, hang
from tests.support.helpers import load_stored_facts
from tests.support.site import serve_site

TOKEN = "a-token-of-at-least-16-characters"
FORECAST = {"probability": np.float32(0.5), "due_at": date(2099, 1, 1)}


class Proxy(FakeServer):
    """Forwards each request. A fault in `lost_replies` replaces the reply after the daemon has stored it."""

    def __init__(self, target):
        super().__init__()
        self.target, self.lost_replies = target, []

    def route(self, request):
        headers = {"Authorization": request.headers["Authorization"]}
        reply = requests.post(self.target + request.path, json=request.body, headers=headers, timeout=30)
        return FakeResponse(reply.status_code, reply.content)

    def _handle_request(self, request):
        response = super()._handle_request(request)
        return self.lost_replies.pop() if self.lost_replies else response


@pytest.fixture
def proxy(tmp_path):
    (path := tmp_path / "calibd.toml").write_text(
        format_toml({"sources": {"s": {"kind": "push", "token": TOKEN}}})
    )
    with (
        Database(str(tmp_path / "calibd.db")) as database,
        serve_site(database, load_config(path)) as site,
        Proxy(site.url) as server,
    ):
        server.load_values = lambda: load_stored_facts(database)["forecasts"]["value"].tolist()
        yield server


def test_retries_store_each_forecast_once_and_in_order(proxy):
    proxy.lost_replies = [close_connection, hang, FakeResponse(503, {"detail": "busy"})]
    with calibd.Client(proxy.url, TOKEN, timeout=1, backoff=0) as client:
        records = [{**FORECAST, "question": "q", "probability": value} for value in (0.2, 0.7, 0.2)]
        assert client.push_forecasts(records).received == 3
        assert client.push_outcome("q", np.True_).added["resolutions"] == 1
    assert proxy.load_values() == [0.2, 0.7, 0.2]


def test_batches_fit_the_limits_and_an_error_says_what_was_stored(proxy, monkeypatch):
    client = calibd.Client(proxy.url, TOKEN, backoff=0)
    assert (
        client.push_forecasts({"question": number, **FORECAST} for number in np.arange(1001)).added[
            "forecasts"
        ]
        == 1001
    )
    assert [len(request.body) for request in proxy.requests] == [1000, 1]
    monkeypatch.setattr(client_module, "MAX_BATCH_BYTES", 150)
    with pytest.raises(calibd.PushError, match=r"422: Record 1.*first 2 records were stored") as failure:
        client.push_forecasts(
            [{"question": name, **FORECAST} for name in "ab"] + [{"question": "c", "probability": 7}]
        )
    assert (failure.value.stored_count, len(proxy.requests)) == (2, 4)


def test_wrong_token_is_not_retried_or_shown(proxy):
    with pytest.raises(calibd.PushError, match="401") as failure:
        calibd.Client(proxy.url, "wrong-secret").push_forecast("q", **FORECAST)
    assert "wrong-secret" not in str(failure.value)
    assert len(proxy.requests) == 1


def test_client_loads_no_pandas_or_numpy():
    code = "import sys, calibd; calibd.Client('http://127.0.0.1', 't'); print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
