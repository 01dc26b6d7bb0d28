"""Fatebook's own traps. test_contract.py covers what all platforms share."""

import pytest

from calibd.store.connection.database import Database
from calibd.store.times import DAY, HOUR, format_iso_time
from tests.support.fakes.fatebook import FakeFatebook
from tests.support.fakes.harness import PollHarness
from tests.support.helpers import run_calibd


@pytest.fixture
def fake():
    with FakeFatebook() as platform:
        yield platform


@pytest.fixture
def harness(fake, tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:
        yield PollHarness(fake, database)


def test_options_are_binary_questions_with_their_own_outcomes(fake, harness):
    won, annulled, independent = (
        fake.add_question(due_at=fake.now + DAY, options="ab", exclusiveAnswers=is_exclusive)
        for is_exclusive in (True, True, False)
    )
    fake.set_price(won, 0.7, option="a")
    fake.set_price(won, 0.6, option="b")
    fake.now += HOUR
    fake.set_resolution(won, "YES", a="YES", b="NO")
    fake.set_resolution(annulled, "AMBIGUOUS", a="NO", b="NO")
    fake.set_resolution(independent, "AMBIGUOUS", a="YES", b="AMBIGUOUS")
    harness.poll()
    assert harness.get_series() == {"q1:a": [0.7], "q1:b": [0.6]}
    assert harness.get_outcomes() == {
        "q1:a": 1,
        "q1:b": 0,
        "q2:a": "void",
        "q2:b": "void",
        "q3:a": 1,
        "q3:b": "void",
    }
    assert set(harness.load_facts()["versions"]["group"]) == {"q1"}


def test_users_keep_distinct_names_and_hidden_forecasts_keep_their_times(fake, harness):
    key, made_at = fake.open_market(due_at=fake.now + DAY), fake.now
    fake.user_names["u2"], fake.hidden_users = "owner", {"u2", "u3"}
    fake.set_price(key, 0.2, user="u2")
    fake.set_price(key, 0.3, user="u3")
    harness.poll()
    assert harness.get_last_poll("skipped") == {"forecast still hidden": 2}
    fake.user_names["u1"], fake.hidden_users = "renamed", set()
    harness.configure()
    harness.poll()
    forecasts = harness.load_facts()["forecasts"]
    assert dict(forecasts[["forecaster", "value"]].to_numpy()) == {"owner": 0.5, "owner (u2)": 0.2, "u3": 0.3}
    assert set(forecasts["made_at"]) == {made_at}


def test_placeholder_dates_of_spreadsheet_imports_are_not_believed(fake, harness):
    placeholder = fake.now + DAY
    dates = {
        "prefix": "cs_",
        "due_at": placeholder,
        "resolved": True,
        "resolvedAt": format_iso_time(placeholder),
    }
    resolved = fake.add_question(**dates, resolution="YES")
    fake.add_question(**dates)
    harness.poll(9 * DAY)
    assert (harness.get_outcomes(), harness.get_outcomes(as_of=placeholder + DAY)) == ({resolved: 1}, {})
    assert harness.get_schedules()[resolved] == [("lost", placeholder)]


def test_unshared_question_stays_open_and_undone_resolution_is_withdrawn(fake, harness):
    unshared, undone = (fake.open_market(due_at=fake.now + DAY) for _ in range(2))
    harness.poll()
    fake.unshared_ids.add(unshared)
    fake.resolve(undone, 1)
    harness.poll()
    fake.unresolve(undone)
    harness.poll()
    assert harness.get_outcomes() == {undone: "withdrawn"}


def test_errors_omit_the_key(fake, harness):
    harness.configure(token="wrong-secret")
    error = harness.poll(outcome="failed").error
    assert "401" in error
    assert "wrong-secret" not in error


def test_csv_export_imports_without_options(tmp_path):
    header = (
        "Question title,Multiple choice option,Forecast created by,Forecast (scale = 0-1),"
        "Forecast created at,Question created by,Question created at,Question resolve by,Resolution,"
        "Resolved at,"
        "Your Brier score for this question,Your relative Brier score for this question,Question notes,"
        "Question shared with,Question shared publicly,Question comments,Question tags"
    )

    def format_row(title, option, user, value, resolution, day=5):
        times = f"2026-03-0{day} 14:07:3,owner,2026-03-0{day} 14:07:1,2026-03-20 00:00:0"
        resolved_at = resolution and "2026-03-21 09:00:9"
        return (
            f'{title},{option},{user},{value},{times},{resolution},{resolved_at},,,"two\nlines",,false,,a; b'
        )

    rows = [
        format_row("Ship it?", "", "owner", 0.8, "YES"),
        format_row("Ship it?", "", "owner", 0.4, "NO", day=6),
        format_row("Ship it?", "", "", "", "YES"),  # hidden
        format_row("Which?", "red", "owner", 0.7, "YES"),
        format_row("Which?", "blue", "owner", 0.1, "NO"),
        format_row("Vague?", "", "owner", 0.5, "AMBIGUOUS"),
    ]
    (path := tmp_path / "fatebook.csv").write_text("\n".join([header, *rows]))
    db = ("--db", tmp_path / "calibd.db")
    summary = run_calibd("import", path, "--source", "me", "--json", *db).json
    assert {reason: entry["count"] for reason, entry in summary["set_aside"].items()} == {"no probability": 1}
    (result,) = run_calibd("report", "--json", "--tag", "b", *db).json["results"]
    assert (result["questions"], result["groups"], result["excluded"]) == (4, 3, {"void": 1})
    assert result["scores"]["brier"] == pytest.approx((0.04 + 0.16 + 0.09 + 0.01) / 4)
