"""A daemon that polls all four fake platforms, and a fault-free reference store that polls the same."""

import os
import random
from contextlib import ExitStack
from pkgutil import resolve_name

from calibd.store.alerts import count_pending_deliveries, load_alert_history
from calibd.store.connection.database import Database
from calibd.store.times import DAY, HOUR, LATEST, format_iso_time
from tests.support.daemons import Daemon
from tests.support.fakes.harness import PollHarness
from tests.support.fakes.registry import FAKES
from tests.support.fakes.server import START
from tests.support.webhook import Webhook
from tests.system.soak.launch import ForkedProcess

FULL_LENGTH = os.environ.get("SOAK") == "full"


class ForkedDaemon(Daemon):
    def launch(self):
        return ForkedProcess(self.directory, "run")


class SoakHarness(ExitStack):
    def __init__(self, directory, db_url, every="0.2s"):
        super().__init__()
        self.db_url, self.rng, self.now = db_url, random.Random(0), START
        self.fakes = {kind: self.enter_context(resolve_name(name)()) for kind, name in FAKES.items()}
        self.webhook = self.enter_context(Webhook())
        self.reference = self.enter_context(Database(str(directory / "reference.db")))
        self.reference_pollers = [
            PollHarness(fake, self.reference, kind, every=every) for kind, fake in self.fakes.items()
        ]
        self.open_markets = {kind: [] for kind in FAKES}
        sources = {kind: fake.settings(every=every, timeout="2s") for kind, fake in self.fakes.items()}
        config = {
            "database": db_url,
            "sources": sources,
            "notify": {"team": {"url": f"{self.webhook.url}/planted-secret"}},
        }
        self.daemon = ForkedDaemon(directory / "daemon", config, now=START)
        self.callback(lambda: self.daemon.process and self.daemon.process.kill())

    def advance(self, duration=HOUR, *, new_market_count=2, kinds=FAKES):
        """Advance the clock. Each platform in `kinds` opens markets, reprices one and resolves one."""
        with ExitStack() as locks:  # the daemon must not see a partial update
            self.now += duration
            for kind, fake in self.fakes.items():
                locks.enter_context(fake.lock)
                fake.now, markets = self.now, self.open_markets[kind]
                fake.requests.clear()
                if kind not in kinds:
                    continue
                if len(markets) > 2:
                    fake.resolve(markets.pop(self.rng.randrange(len(markets))), self.rng.randrange(2))
                    fake.set_price(self.rng.choice(markets), self.rng.randrange(10, 90) / 100)
                markets += [fake.open_market(due_at=self.now + 20 * DAY) for _ in range(new_market_count)]
            self.daemon.set_time(self.now)
        for poller in self.reference_pollers:
            poller.poll(0)

    def write_forecasts(self, name, row_count):
        """Write a CSV of forecasts low enough to raise an alert, and return the command that imports it."""
        lines = ["question,probability,forecast_at,due_at,outcome,resolved_at"]
        for index in range(row_count):
            forecast_at, due_at = (format_iso_time(self.now - (index % 20 + days) * DAY) for days in (9, 2))
            lines.append(f"q{index},0.2,{forecast_at},{due_at},{index // 20 % 2},{due_at}")
        (self.daemon.directory / f"{name}.csv").write_text("\n".join(lines) + "\n")
        return ("import", f"{name}.csv", f"--source={name}")

    def run_command(self, *arguments):
        assert ForkedProcess(self.daemon.directory, *arguments).wait(120) == 0, self.daemon.log[-3000:]

    def wait_until_delivered(self):
        """Wait for a fresh poll and evaluation of each source, and for an empty outbox."""
        self.daemon.wait_until_evaluated(*FAKES)
        self.daemon.wait_for(lambda: not self._load_alerts()[1])

    def _load_alerts(self):
        with Database(self.db_url) as database, database.read() as sql:
            names = [name for (name,) in sql.fetch_rows("SELECT name FROM sources")]
            return [
                alert for name in names for alert in load_alert_history(sql, name, LATEST)
            ], count_pending_deliveries(sql)

    def assert_consistent(self):
        """Assert that the facts equal the reference's and all alerts were delivered; return the alerts."""
        with Database(self.db_url) as database:
            for expected in self.reference_pollers:
                actual = PollHarness(expected.fake, database, expected.name)
                for get_facts in (
                    PollHarness.get_series,
                    PollHarness.get_outcomes,
                    PollHarness.get_schedules,
                ):
                    assert get_facts(actual) == get_facts(expected), (expected.name, get_facts.__name__)
        alerts, undelivered = self._load_alerts()
        transitions = {(alert.name, alert.source, "firing") for alert in alerts}
        transitions |= {(alert.name, alert.source, "resolved") for alert in alerts if alert.resolved_at}
        assert not undelivered and transitions <= set(self.webhook.received_alerts)
        return alerts
