"""After each fault, the daemon's store equals a fault-free one. `make soak` runs these at full length."""

import re
import resource
import sqlite3
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from calibd.store.connection.database import Database
from calibd.store.times import DAY, HOUR
from tests.support.fakes import server as faults
from tests.support.fakes.metaculus import TOKEN
from tests.support.helpers import load_stored_facts, run_calibd
from tests.support.servers import run_postgres
from tests.system.soak.harness import FULL_LENGTH, SoakHarness
from tests.system.soak.launch import ForkedProcess

ROW_COUNT = 30_000 if FULL_LENGTH else 2000


@pytest.fixture
def harness(request, tmp_path, db_url):
    with SoakHarness(tmp_path, db_url, every=getattr(request, "param", "0.2s")) as harness:
        yield harness


def kill_after_random_delay(harness, max_delay, *arguments):
    process = ForkedProcess(harness.daemon.directory, *arguments)
    time.sleep(harness.rng.uniform(0, max_delay))
    process.kill()
    process.wait(30)


# A backfill pauses once its poll has used most of the interval, so a short one would depend on the load.
@pytest.mark.parametrize("harness", ["5m"], indirect=True)
def test_random_kills_lose_and_duplicate_nothing(harness):
    round_count = 20 if FULL_LENGTH else 1
    for index in range(round_count):
        harness.advance(new_market_count=12)
        command = harness.write_forecasts(f"file{index}", ROW_COUNT)
        # The first kills come early, while the tables are being created.
        for max_delay in (0.1, 0.2, 0.4, 0.6):
            kill_after_random_delay(harness, max_delay, *command)
        harness.run_command(*command)
        for max_delay in (0.3, 0.5, 0.8, 1, 1.5, 2):
            kill_after_random_delay(harness, max_delay, "run")
        harness.run_command("run", "--once")
        fired = [alert.source for alert in harness.assert_consistent() if alert.name == "Miscalibrated"]
        assert sorted(fired) == sorted(f"file{earlier}" for earlier in range(index + 1))
        with Database(harness.db_url) as database:
            facts = load_stored_facts(database, f"file{index}")
        assert [len(facts[name]) for name in ("forecasts", "versions", "resolutions")] == [ROW_COUNT] * 3


def test_kill_during_first_migration_leaves_usable_database(tmp_path, postgres):
    (tmp_path / "clock").write_text("0")
    (tmp_path / "calibd.toml").write_text("")
    for index in range(40 if FULL_LENGTH else 4):
        location = postgres.create_database() if index % 2 else str(tmp_path / f"{index}.db")
        process = ForkedProcess(tmp_path, "run", "--once", f"--db={location}")
        time.sleep(0.02 + index % 20 * (0.008 if FULL_LENGTH else 0.03))
        process.kill()
        process.wait(30)
        Database(location).close()
        assert run_calibd("status", "--json", "--db", location).json["recorded_by"] == 0


def test_platform_faults_and_clock_steps_lose_no_facts_and_leak_no_secret(harness):
    def echo_token(wire):
        faults.FakeResponse(401, {"detail": f"bad token {wire.headers['Authorization']}"})(wire)

    fault_sequences = [
        [faults.make_rate_limit_response()] * 20,
        [faults.send_truncated_body] * 8,
        [faults.make_html_response()] * 4,
        [echo_token] * 4,
    ]
    fault_sequences += [
        [fault]
        for fault in (faults.hang, faults.send_slow_body, faults.send_slow_headers, faults.make_gzip_bomb())
    ]
    harness.advance()
    harness.fakes["metaculus"].inject(*[echo_token] * 1000)
    harness.daemon.start().wait_for(
        lambda: ("SourceFailing", "metaculus", "firing") in harness.webhook.received_alerts
    )
    outputs = [harness.daemon.get("/").text]
    harness.fakes["metaculus"].clear_faults()
    harness.wait_until_delivered()
    for round_index in range(len(fault_sequences) if FULL_LENGTH else 2):
        harness.advance(7 * DAY if round_index == 1 else HOUR)
        for index, fake in enumerate(harness.fakes.values()):
            fake.inject(
                *fault_sequences[(4 * round_index + round_index // 2 + index + 2) % len(fault_sequences)]
            )
        harness.daemon.wait_for(
            lambda: (
                outputs.append(harness.daemon.get("/").text)
                or not any(fake.has_pending_faults for fake in harness.fakes.values())
            )
        )
        harness.wait_until_delivered()
        harness.assert_consistent()
    # Only the first batch at each time of this clock is evidence for it, and only if it has live prices.
    harness.advance(kinds=["manifold"])
    harness.wait_until_delivered()
    for step in (-3 * DAY, 0, HOUR // 2, 0):
        harness.daemon.set_time(harness.now + step)
        harness.wait_until_delivered()
    harness.advance(2 * HOUR)
    harness.wait_until_delivered()
    assert "SourceFailing" in {alert.name for alert in harness.assert_consistent()}

    outputs += [
        harness.daemon.log,
        *(harness.daemon.get(path).text for path in ("/metrics", "/alerts", "/api/v1/status")),
    ]
    assert run_calibd("backup", harness.daemon.directory / "copy.db", "--db", harness.db_url).code == 0
    outputs.append((harness.daemon.directory / "copy.db").read_text(errors="replace"))
    assert "[redacted]" in harness.daemon.log
    assert not [secret for secret in (TOKEN, "planted-secret") for text in outputs if secret in text]


def test_endless_pagination_fails_poll_and_loses_no_facts(tmp_path, db_url):
    """Each platform ignores its pagination parameters, so every listing has another page."""
    with SoakHarness(tmp_path, db_url, every="5m") as harness:
        harness.advance(new_market_count=40)
        with ExitStack() as patches:
            for fake in harness.fakes.values():
                patches.enter_context(
                    patch.object(fake, "route", partial(route_without_pagination, fake.route))
                )
            assert ForkedProcess(harness.daemon.directory, "run", "--once").wait(60) == 1
        sources = run_calibd("status", "--json", "--db", db_url).json["sources"]
        assert [source["outcome"] for source in sources] == ["bad_shape"] * len(harness.fakes)
        harness.run_command("run", "--once")
        harness.assert_consistent()


def route_without_pagination(route, request):
    for name in ("cursor", "after_cursor", "beforeTime", "published_at__lte", "offset"):
        request.query.pop(name, None)
    return route(request)


def test_evaluation_recovers_from_clock_years_ahead(harness):
    harness.advance()
    harness.daemon.write_config({"database": harness.db_url})
    harness.run_command(*harness.write_forecasts("file", 100))
    harness.daemon.start()
    for timestamp in (harness.now + 4000 * DAY, harness.now + DAY):
        harness.daemon.set_time(timestamp)
        harness.daemon.wait_for(
            lambda: (
                harness.daemon.get_metric("calibd_evaluation_as_of_timestamp_seconds")
                == harness.daemon.now / 1e6
            )
        )


def assert_recovers_from_outage(harness, start_outage, end_outage):
    """Check recovery when new facts and a notification are pending while the database is unavailable."""
    harness.advance()
    harness.daemon.start()
    harness.wait_until_delivered()
    harness.webhook.refusing = True
    harness.run_command(*harness.write_forecasts("file", 2000))
    harness.daemon.wait_for(lambda: harness.daemon.get_metric("calibd_notification_failures_total"))
    start_outage()
    harness.webhook.refusing = False
    harness.advance()
    time.sleep(35 if FULL_LENGTH else 1.5)  # 35 s exceeds SQLite's busy timeout
    assert harness.daemon.get("/metrics").ok
    end_outage()
    harness.daemon.wait_for(lambda: harness.daemon.get("/-/ready").ok)
    harness.wait_until_delivered()
    assert "Miscalibrated" in {alert.name for alert in harness.assert_consistent()}


def test_daemon_recovers_from_file_size_limit(tmp_path):
    """No file can be written to, the log included."""
    with SoakHarness(tmp_path, str(tmp_path / "calibd.db")) as harness:

        def set_file_size_limit(size):
            resource.prlimit(
                harness.daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY)
            )

        assert_recovers_from_outage(
            harness, lambda: set_file_size_limit(0), lambda: set_file_size_limit(resource.RLIM_INFINITY)
        )


@contextmanager
def mount_small_disk():
    with tempfile.TemporaryDirectory() as directory:
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=200m,mode=755", "calibd", directory], check=False
        ).returncode:
            pytest.skip("mounting a tmpfs requires root")
        try:
            yield Path(directory)
        finally:
            subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_daemon_recovers_from_full_disk(tmp_path, engine):
    with ExitStack() as stack:
        disk = stack.enter_context(mount_small_disk())
        server = engine == "postgres" and stack.enter_context(run_postgres(disk))
        harness = stack.enter_context(
            SoakHarness(tmp_path, server.create_database() if server else str(disk / "calibd.db"))
        )

        def fill_disk():
            with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
                while filler.write(bytes(1 << 16)):
                    pass

        def free_disk():
            assert re.search("disk is full|No space left", harness.daemon.log)
            (disk / "filler").unlink()

        assert_recovers_from_outage(harness, fill_disk, free_disk)


test_daemon_recovers_from_full_disk.__test__ = FULL_LENGTH  # it needs root, which CI may lack


def test_daemon_recovers_from_external_database_lock(tmp_path):
    with (
        SoakHarness(tmp_path, str(tmp_path / "calibd.db")) as harness,
        closing(sqlite3.connect(harness.db_url, timeout=30)) as connection,
    ):
        assert_recovers_from_outage(
            harness, lambda: connection.execute("BEGIN IMMEDIATE"), connection.rollback
        )


def test_daemon_recovers_from_postgres_restart(tmp_path):
    with run_postgres() as server, SoakHarness(tmp_path, server.create_database()) as harness:
        assert_recovers_from_outage(harness, server.stop, server.start)


def test_many_polls_do_not_grow_memory_threads_descriptors_or_wal(tmp_path, db_url):
    target_poll_count, measurements = 10_000 if FULL_LENGTH else 100, []
    with SoakHarness(tmp_path, db_url, every="0.02s") as harness:
        harness.advance(new_market_count=5)
        daemon = harness.daemon.start()
        process, wal_path = Path(f"/proc/{daemon.process.pid}"), Path(f"{db_url}-wal")
        while (
            poll_count := sum(sample.value for sample in daemon.get_samples("calibd_polls_total"))
        ) < target_poll_count or len(measurements) < 4:
            harness.advance(new_market_count=1)
            time.sleep(30 if FULL_LENGTH else 0.3)
            sizes = [len(list((process / name).iterdir())) for name in ("task", "fd")]
            wal_megabytes = wal_path.stat().st_size / 1e6 if wal_path.exists() else 0
            measurements.append(
                [daemon.get_metric("process_resident_memory_bytes") / 1e6, *sizes, wal_megabytes]
            )
    half = len(measurements) // 2
    first_half_peaks, second_half_peaks = (
        [round(max(column)) for column in zip(*part, strict=True)]
        for part in (measurements[:half], measurements[half:])
    )
    print(
        f"{poll_count:,.0f} polls. Peak MB, threads, descriptors and MB of WAL, by half: "
        f"{first_half_peaks}, {second_half_peaks}"
    )
    assert all(
        after <= before + tolerance
        for before, after, tolerance in zip(first_half_peaks, second_half_peaks, (25, 8, 12, 17), strict=True)
    )
