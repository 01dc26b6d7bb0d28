"""A crowd's last minute: `python -m benchmarks.crowd`. Exits with 1 if a forecast is lost or p99 is too slow.

Each participant loads the round and submits every location, at random times within the minute, while others
log in. In a second round the daemon is killed halfway and restarted, and the participants retry.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests

from calibd.connectors.median_width import HUB_LEVELS
from calibd.store.connection.database import Database
from calibd.store.times import SECOND, parse_time
from tests.support.crowd import INVITE_CODE, MONDAY, CrowdClient, write_series_file
from tests.support.daemons import Daemon
from tests.support.helpers import load_stored_facts

MAX_P99_SECONDS = 0.5
LOGIN_COUNT = 50

type Acknowledged = dict[tuple[str, str], float]  # the median, by pseudonym and question


def submit_round(client: CrowdClient, start_time: float, latencies: list[float]) -> Acknowledged:
    """Submit each series from `start_time` on, and retry while the daemon is down."""

    def send_request(method: str, path: str, **options: object) -> dict:
        for _ in range(240):
            started_at = time.monotonic()
            try:
                response = client.session.request(method, client.url + path, timeout=60, **options)
            except requests.ConnectionError, requests.exceptions.ChunkedEncodingError:
                time.sleep(0.5)
                continue
            response.raise_for_status()
            if method == "POST":
                latencies.append(time.monotonic() - started_at)
            return response.json()
        raise TimeoutError("the daemon did not come back")

    time.sleep(max(start_time - time.monotonic(), 0))
    document, acknowledged = send_request("GET", "round.json"), {}
    for series in document["series"]:
        median = random.uniform(1e4, 1e5)
        horizons = [{"horizon": task["horizon"], "median": median, "width": 0.1} for task in series["tasks"]]
        body = {"round": document["round"], "series": series["id"], "distribution": "lognormal"}
        send_request("POST", "forecast.json", json=body | {"horizons": horizons})
        acknowledged |= {(document["participant"], task["question"]): median for task in series["tasks"]}
    return acknowledged


def run_last_minute(daemon: Daemon, clients: list[CrowdClient], seconds: float, *, restart: bool) -> bool:
    """Run the end of the open round, print its figures, and return whether they meet the targets."""
    deadline = parse_time(clients[0].get_round()["deadline"])
    daemon.set_time(deadline - 30 * SECOND)
    start, latencies = time.monotonic() + 0.5, []
    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [
            pool.submit(submit_round, client, start + random.uniform(0, seconds), latencies)
            for client in clients
        ]
        time.sleep(seconds / 2)
        if restart:
            daemon.stop(signal.SIGKILL)
            daemon.start()
        else:
            with ThreadPoolExecutor(LOGIN_COUNT) as login_pool:
                logins = login_pool.map(
                    lambda index: CrowdClient(daemon.url).log_in(f"user{index % len(clients)}"),
                    range(LOGIN_COUNT),
                )
                assert all(response.ok for response in logins)
        acknowledged = {**future.result() for future in futures}
    daemon.set_time(deadline + 60 * SECOND)
    daemon.wait_until_evaluated("c")
    with Database(str(daemon.directory / "calibd.db")) as database:
        forecasts = load_stored_facts(database, "c")["forecasts"]
    median_index = HUB_LEVELS.index(0.5)
    stored = {
        (row.forecaster, row.question): np.frombuffer(row.vector)[median_index]
        for row in forecasts.itertuples()
    }
    lost_count = sum(stored.get(key) != median for key, median in acknowledged.items())
    p50, p99 = np.quantile(latencies, [0.5, 0.99])
    scenario = "killed and restarted" if restart else f"with {LOGIN_COUNT} logins at once"
    print(
        f"{scenario}: {len(latencies)} submissions, {lost_count} of {len(acknowledged)} forecasts lost, "
        f"p50 {p50 * 1000:.0f} ms, p99 {p99 * 1000:.0f} ms",
        flush=True,
    )
    return not lost_count and (restart or p99 < MAX_P99_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--participants", type=int, default=200)
    parser.add_argument("--locations", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    source = {"kind": "crowd", "truth": "cases.csv", "deadline": "Tue 13:00", "invite_code": INVITE_CODE}
    config = {"sources": {"c": source | {"every": "2s", "signups_per_hour": args.participants}}}
    with tempfile.TemporaryDirectory() as directory:
        locations = {f"L{index}": f"Location {index}" for index in range(args.locations)}
        write_series_file(Path(directory, "cases.csv"), locations=locations)
        with Daemon(directory, config, now=parse_time(MONDAY)) as daemon:
            daemon.wait_until_evaluated("c")
            clients = [CrowdClient(daemon.url) for _ in range(args.participants)]
            for index, client in enumerate(clients):
                client.sign_up(f"user{index}").raise_for_status()
                client.session.headers["X-CSRF-Token"] = client.fetch_csrf_token()
            results = [
                run_last_minute(daemon, clients, args.seconds, restart=restart) for restart in (False, True)
            ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
