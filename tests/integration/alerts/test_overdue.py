"""Overdue questions, `max_brier` and the false-alarm sum, through the CLI."""

import numpy as np
import pytest

from calibd.store.connection.database import Database
from calibd.store.times import DAY, HOUR, parse_time
from tests.support.daemons import format_toml
from tests.support.helpers import run_calibd, write_page

START = parse_time("2025-01-01")
END = START + 12 * DAY


@pytest.fixture(scope="module")
def database_path(tmp_path_factory):
    """Three forecasters say 90% of events that happen half of the time. The first question is overdue."""
    questions, forecasts, resolutions = [], [], []
    for day, number in np.ndindex(10, 12):
        key, opened = f"q{day}-{number}", START + day * DAY + HOUR
        questions.append({"question": key, "opened_at": opened, "due_at": opened + DAY})
        forecasts += [
            {"question": key, "forecaster": name, "value": 0.9, "made_at": opened} for name in "abc"
        ]
        outcome = {"status": "resolved", "outcome": float(number % 2), "published_at": opened + DAY + HOUR}
        resolutions.append({"question": key, **outcome})
    path = tmp_path_factory.mktemp("outcomes") / "calibd.db"
    with Database(str(path)) as database:
        write_page(database, END, questions=questions, forecasts=forecasts, resolutions=resolutions[1:])
    return path


def run_json(database_path, command, *options, **monitor):
    config_path = database_path.with_name("calibd.toml")
    config_path.write_text(format_toml({"monitors": {"s": monitor}}))
    paths = "--config", config_path, "--db", database_path
    return run_calibd(command, "--json", *paths, *options, clock=lambda: END).json


def test_verdict_and_alerts_do_not_wait_for_overdue_question(database_path):
    [result] = run_json(database_path, "report", "--forecaster", "a")["results"]
    assert (result["questions"], result["verdict"]["finding"]) == (0, "too_high")
    assert "over 119 questions. This holds for any outcome of 1 overdue question" in result["verdict"]["text"]
    alerts = run_json(database_path, "backtest", "--forecaster", "a", "--max-brier", "0.2")["alerts"]
    assert {(alert["name"], alert["severity"]) for alert in alerts} == {
        ("Miscalibrated", "critical"),
        ("SkillDropped", "critical"),
    }


def test_false_alarm_sum_counts_subjects_beyond_limit_once(database_path):
    status = run_json(database_path, "status", limit=1, max_brier=0.2, forecasts_changed=False)
    # "a" and the pool have Miscalibrated and SkillDropped armed; "b" and "c" share one Miscalibrated.
    assert status["false_alarms_a_year"] == pytest.approx(2 * (1 / 40 + 1 / 200) + 1 / 40)
