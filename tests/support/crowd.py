"""A synthetic crowd on a served site, and HTTP clients for its participants and organiser."""

import re
from contextlib import contextmanager
from datetime import date, timedelta
from math import exp, sin

import requests

from calibd.daemon.config.loader import parse_config
from calibd.store.times import parse_time
from tests.support.site import TOKEN, run_command, serve_site

WRITE_TOKEN, INVITE_CODE, PASSWORD = "write-token-0123456789", "open sesame", "planted-password"
MONDAY, DEADLINE, ROUND = "2025-06-02T09:00:00Z", "2025-06-03T13:00:00Z", "2025-06-03"
LOCATIONS = {"DE": "Germany", "PL": "Poland"}


def write_series_file(path, last_day="2025-06-01", locations=LOCATIONS):
    """Write synthetic daily case counts, with a slow wave and a dip on each weekend."""
    first, rows = date(2025, 1, 5), ["date,location,location_name,target,value"]
    for index, (code, name) in enumerate(locations.items()):
        for offset in range((date.fromisoformat(last_day) - first).days + 1):
            day = first + timedelta(offset)
            level = 14000 / (1 + index) * exp(0.55 * sin(offset / 24 + index) + 0.05 * sin(offset / 2.9))
            rows.append(f"{day},{code},{name},cases,{round(level * (0.7 if day.weekday() > 4 else 1.1))}")
    path.write_text("\n".join(rows) + "\n")


def build_config(directory, sources=None, top_level=None, **settings):
    table = {"kind": "crowd", "truth": "cases.csv", "deadline": "Tue 13:00", "invite_code": INVITE_CODE}
    table = {key: value for key, value in (table | settings).items() if value is not None}
    document = {"token": TOKEN, "write_token": WRITE_TOKEN, "sources": {**(sources or {}), "c": table}}
    return parse_config(document | (top_level or {}), directory)


@contextmanager
def serve_crowd(database, directory, time=MONDAY, **settings):
    """Serve the crowd `c`, polled at `time`. By default its round `ROUND` is open."""
    if not (directory / "cases.csv").exists():
        write_series_file(directory / "cases.csv")
    with serve_site(database, build_config(directory, **settings)) as site:
        poll_sources(site, time)
        yield site


def poll_sources(site, time):
    """Set the clock and poll every source, without the cost of an evaluation."""
    site.clock.now = parse_time(time)
    site.service._update_leases(single_run=True)
    for poller in site.service._pollers.values():
        assert poller.poll()


class CrowdClient:
    def __init__(self, site_url, name="c"):
        self.url, self.session = f"{site_url}/crowd/{name}/", requests.Session()
        self.session.trust_env = False

    def get(self, path="", **params):
        return self.session.get(self.url + path, params=params, timeout=60)

    def fetch_csrf_token(self):
        return re.search(r'name="csrf_token" value="(\w+)"', self.get("login").text)[1]

    def post_form(self, path, **fields):
        return self.session.post(
            self.url + path, {"csrf_token": self.fetch_csrf_token(), **fields}, timeout=60
        )

    def sign_up(self, username, expert="no", **fields):
        fields = {"password": PASSWORD, "invite_code": INVITE_CODE, **fields}
        return self.post_form("signup", username=username, expert=expert, **fields)

    def log_in(self, username, password=PASSWORD):
        return self.post_form("login", username=username, password=password)

    def get_round(self):
        response = self.get("round.json")
        assert response.status_code == 200, response.text
        return response.json()

    def submit(
        self, median, width=0.1, *, series="cases|DE", round_id=ROUND, horizons=(1, 2, 3, 4), **fields
    ):
        entries = [{"horizon": horizon, "median": median, "width": width} for horizon in horizons]
        body = {
            "round": round_id,
            "series": series,
            "distribution": "lognormal",
            "horizons": entries,
            **fields,
        }
        headers = {"X-CSRF-Token": self.fetch_csrf_token()}
        return self.session.post(self.url + "forecast.json", json=body, headers=headers, timeout=60)


def join_crowd(site, username, expert="no"):
    client = CrowdClient(site.url)
    response = client.sign_up(username, expert)
    assert response.status_code == 200, response.text
    return client


def log_in_organiser(site):
    client = CrowdClient(site.url)
    response = client.post_form("organiser-login", token=WRITE_TOKEN)
    assert response.status_code == 200, response.text
    return client


def export_forecasts(site, directory):
    run_command(site, "export", "--output", directory / "export.csv")
    return (directory / "export.csv").read_text()
