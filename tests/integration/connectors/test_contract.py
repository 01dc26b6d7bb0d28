"""The contract of every platform connector, tested against its fake and the real store."""

from pkgutil import resolve_name

import pytest

from calibd.connectors.base import SourceError
from calibd.store.connection.database import Database
from calibd.store.times import DAY, HOUR
from tests.support.daemons import format_toml
from tests.support.fakes.harness import PollHarness
from tests.support.fakes.registry import FAKES
from tests.support.fakes.server import (
    FakeResponse,
    make_html_response,
    make_rate_limit_response,
    send_truncated_body,
)
from tests.support.helpers import run_calibd


@pytest.fixture(params=FAKES)
def fake(request):
    with resolve_name(FAKES[request.param])() as platform:
        yield platform


@pytest.fixture
def harness(fake, tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:
        yield PollHarness(fake, database)


def open_markets(fake, market_count, days=30):
    """Open `market_count` markets, and return their prices by key."""
    prices = [(20 + 2 * index) / 100 for index in range(market_count)]
    return {fake.open_market(due_at=fake.now + days * DAY, price=price): price for price in prices}


def test_full_sync_stores_every_market_and_is_idempotent(fake, harness):
    due = fake.now + 30 * DAY
    prices = open_markets(fake, 25)
    assert harness.poll().reject_count == 0
    assert harness.get_prices() == prices
    schedule = "declared" if fake.keeps_schedule else "observed"
    assert {key: versions[-1] for key, versions in harness.get_schedules().items()} == dict.fromkeys(
        prices, (schedule, due)
    )
    assert harness.get_outcomes() == {}
    assert harness.poll().added == 0


def test_incremental_sync_adds_only_changes(fake, harness):
    moved, unchanged = prices = open_markets(fake, 2)
    harness.poll()
    before = harness.get_series()
    fake.now += HOUR
    fake.set_price(moved, 0.9)
    new = fake.open_market(due_at=fake.now + 9 * DAY, price=0.7)
    harness.poll()
    assert harness.get_prices() == prices | {moved: 0.9, new: 0.7}
    after = harness.get_series()
    assert (after[moved], after[unchanged]) == ([*before[moved], 0.9], before[unchanged])


def test_poll_killed_after_any_page_resumes_to_the_same_facts(fake, harness):
    prices = open_markets(fake, 25)
    killed_harnesses = []
    for page_count in range(3):
        killed = PollHarness(fake, harness.database, f"killed after {page_count}")
        killed_harnesses += [killed] if killed.poll_until_killed(page_count) else []
    harness.poll(0)
    assert killed_harnesses
    assert harness.get_prices() == prices
    for killed in killed_harnesses:
        killed.poll(0)
        assert (killed.get_series(), killed.get_schedules()) == (
            harness.get_series(),
            harness.get_schedules(),
        )


def test_rate_limits_and_dropped_connections_are_retried(fake, harness):
    prices = open_markets(fake, 3)
    fake.inject(make_rate_limit_response(), make_rate_limit_response("0.01"))
    fake.inject(send_truncated_body, make_html_response(503), after=1)
    harness.poll()
    assert harness.get_prices() == prices


def test_outage_fails_the_poll_and_the_next_poll_catches_up(fake, harness):
    first, *_ = prices = open_markets(fake, 10)
    harness.poll()
    fake.now += HOUR
    fake.resolve(first, 1)
    new = fake.open_market(due_at=fake.now + 9 * DAY, price=0.7)
    fake.inject(*[make_rate_limit_response()] * 50, after=1)
    assert "429" in harness.poll(outcome="failed").error
    fake.clear_faults()
    harness.poll()
    assert (harness.get_prices(), harness.get_outcomes()) == (prices | {new: 0.7}, {first: 1})


def test_rows_that_move_between_pages_are_not_lost(fake, harness):
    prices = open_markets(fake, 25)
    fake.after_request = lambda request: fake.move_rows()
    harness.poll()
    harness.poll()
    assert harness.get_prices() == prices
    fake.now += HOUR
    for key in prices:
        fake.resolve(key, 0)
    harness.poll()
    assert harness.get_outcomes() == dict.fromkeys(prices, 0)


def test_early_resolution_keeps_the_due_date_and_leaks_no_price(fake, harness):
    due = fake.now + 30 * DAY
    (key,) = prices = open_markets(fake, 1)
    harness.poll()
    fake.now += 3 * DAY
    resolved_at = fake.now
    fake.resolve(key, 1)
    harness.poll()
    harness.poll()
    assert {due_at for _, due_at in harness.get_schedules()[key]} == {due}
    assert (harness.get_outcomes(), harness.get_outcomes(as_of=resolved_at - 1)) == ({key: 1}, {})
    assert set(harness.get_series()[key]) - {None} == {prices[key]}


def test_resolution_long_after_the_close_is_found(fake, harness):
    (key,) = open_markets(fake, 1, days=2)
    harness.poll()
    harness.poll(5 * DAY)
    assert harness.get_outcomes() == {}
    fake.now += 40 * DAY
    resolved_at = fake.now
    fake.resolve(key, 0)
    harness.poll()
    assert (harness.get_outcomes(), harness.get_outcomes(as_of=resolved_at - 1)) == ({key: 0}, {})


def test_changed_outcome_is_a_new_version_and_past_views_are_unchanged(fake, harness):
    (key,) = open_markets(fake, 1)
    harness.poll()
    fake.now += DAY
    fake.resolve(key, 1)
    harness.poll()
    first_seen = fake.now
    fake.now += 10 * DAY
    fake.resolve(key, 0)
    harness.poll()
    assert (harness.get_outcomes(), harness.get_outcomes(as_of=first_seen)) == ({key: 0}, {key: 1})
    if fake.can_unresolve:
        fake.now += DAY
        fake.unresolve(key)
        harness.poll()
        assert (harness.get_outcomes(), harness.get_outcomes(as_of=first_seen)) == (
            {key: "withdrawn"},
            {key: 1},
        )


def test_void_market_has_no_outcome(fake, harness):
    key, _ = open_markets(fake, 2)
    harness.poll()
    fake.now += DAY
    fake.void(key)
    harness.poll()
    assert harness.get_outcomes() == {key: "void"}


def test_deleted_market_keeps_its_outcome_and_gains_none(fake, harness):
    resolved, unresolved, kept = prices = open_markets(fake, 3)
    harness.poll()
    fake.now += DAY
    fake.resolve(resolved, 1)
    harness.poll()
    fake.delete(resolved)
    fake.delete(unresolved)
    fake.set_price(kept, 0.9)
    harness.poll()
    outcomes = harness.get_outcomes()
    assert outcomes[resolved] == 1
    assert outcomes.get(unresolved) not in (0, 1)
    assert outcomes.get(unresolved) == "void" or harness.get_series()[unresolved][-1] is None
    assert harness.get_prices() == prices | {kept: 0.9}


def test_unknown_fields_change_nothing(fake, harness):
    prices = open_markets(fake, 3)
    fake.add_unknown_fields()
    assert harness.poll().reject_count == 0
    assert harness.get_prices() == prices
    fake.clear_faults()
    assert harness.poll().added == 0


def test_record_without_a_required_field_is_rejected_alone(fake, harness):
    invalid_key, *_ = prices = open_markets(fake, 4)
    fake.drop_field(fake.required_field, lambda record: fake.is_about(record, invalid_key))
    assert harness.poll().reject_count >= 1
    assert harness.get_prices() == {key: price for key, price in prices.items() if key != invalid_key}
    fake.clear_faults()
    harness.poll(DAY)
    assert harness.get_prices() == prices


def test_field_missing_from_every_record_fails_poll_and_check(fake, harness):
    open_markets(fake, 4)
    assert harness.connector.check()
    assert len(fake.requests) == 1
    fake.drop_field(fake.required_field)
    assert fake.required_field in harness.poll(outcome="bad_shape").error
    with pytest.raises(SourceError, match=fake.required_field):
        harness.connector.check()


def test_malformed_response_fails_the_poll(fake, harness):
    open_markets(fake, 2)
    harness.poll()
    for fault in (make_html_response(), FakeResponse(200, {"error": "maintenance"})):
        fake.inject(*[fault] * 50)
        assert harness.poll(outcome="bad_shape").added == 0
        fake.clear_faults()


@pytest.mark.parametrize("status", [405, 410, 422, 501])
def test_permanent_http_error_is_not_retried(fake, harness, status):
    fake.inject(*[FakeResponse(status, {"error": "refused"})] * 50)
    error = harness.poll(outcome="failed").error
    assert len(fake.requests) == 1
    assert "url" in error
    assert "next poll" not in error


@pytest.mark.parametrize("fake", [kind for kind in FAKES if kind != "fatebook"], indirect=True)
def test_invalid_watchlist_id_is_reported_without_failing_the_poll(fake, harness):
    watched_key, _ = prices = open_markets(fake, 2)
    harness.configure(watchlist=[*fake.invalid_ids, watched_key.partition(":")[0]])
    harness.poll()
    assert harness.get_prices() == prices
    with pytest.raises(SourceError) as failure:
        harness.connector.check()
    for invalid_id in fake.invalid_ids:
        assert invalid_id in " ".join(harness.get_last_poll("notes"))
        assert invalid_id in str(failure.value)


def test_unknown_record_share_appears_in_check_status_and_alerts(fake, tmp_path):
    config_path = tmp_path / "calibd.toml"
    config_path.write_text(format_toml({"sources": {"s": fake.settings()}}))

    def run(*command):
        return run_calibd(*command, "--config", config_path, clock=lambda: fake.now)

    def poll_and_list_alerts():
        fake.now += HOUR
        assert run("run", "--once").code == 0
        [source] = run("status", "--json").json["sources"]
        return [alert["name"] for alert in source["alerts"] if alert["firing"]]

    open_markets(fake, 8)
    fake.open_unknown_market(due_at=fake.now + 9 * DAY)
    for _ in range(3):  # one record stays below the threshold, however often it is read
        assert poll_and_list_alerts() == []
    assert run("check").code == 0

    for _ in range(3):
        fake.open_unknown_market(due_at=fake.now + 9 * DAY)
    message = "4 of the 12 newest records (33%) were skipped as unknown"
    check = run("check")
    assert (check.code, message in check.out) == (1, True)
    assert poll_and_list_alerts() == ["UnknownRecords"]
    assert message in run("status").out
