"""A crowd's settings, its series from a file or a hub, and the baselines."""

import csv
import io
import json
import random
import threading
from itertools import pairwise
from math import isfinite, log

import pytest
from scipy import stats

from calibd.connectors.base import SourceError
from calibd.connectors.crowd.state import HorizonTask, Series
from calibd.daemon.crowd.baselines import build_baseline
from calibd.daemon.errors import UserError
from tests.support.crowd import build_config, join_crowd, log_in_organiser, poll_sources, serve_crowd
from tests.support.helpers import load_stored_facts
from tests.support.site import run_command
from tests.support.small_hub import HEADER, SERIES_PATH, make_config, make_rows, write_files

FILE_HEADER = "date,location,target,value\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"invite_code": None}, "set either invite_code, or open_signup"),
        ({"deadline": None}, "truth needs a weekly deadline"),
        ({"deadline": "Tue 25:00"}, "sources.c.deadline: expected a weekday"),
        ({"timezone": "Mars"}, "expected a time zone"),
        ({"hub": "flu"}, "give either hub"),
        ({"hub": "flu", "truth": None}, r"sources.c.hub: there is no \[sources.flu\]"),
        ({"baselines": ["a-model"]}, "a model's name needs hub"),
    ],
)
def test_invalid_settings_name_the_remedy(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        build_config(tmp_path, **settings)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (None, {}, "Cannot read"),
        ("day,value\n2025-01-01,1\n", {}, "no column date"),
        (FILE_HEADER + "2025-01-01,a,x,1\n2025-02-01,a,x,1\n", {}, "neither daily nor weekly"),
        (FILE_HEADER + "2025-01-01,a,x,1\n", {"locations": ["a", "b"]}, "no series for 'b'"),
    ],
)
def test_check_names_what_is_wrong_with_the_file(tmp_path, content, settings, message):
    write_files(tmp_path, {"cases.csv": content})
    with pytest.raises(SourceError, match=message):
        build_config(tmp_path, **settings).sources["c"].connect(threading.Event()).check()


def test_daily_reproduction_number_is_averaged_and_weekly_dates_are_kept(sqlite_database, tmp_path):
    rows = [f"2025-05-{day},DE,rt,{day / 20}" for day in range(24, 32)]  # 25 to 31 May is the only whole week
    rows += ["2025-05-19,DE,growth,-0.5", "2025-05-26,DE,growth,0.25", "2025-06-09,DE,growth,9", "x,DE,rt,1"]
    (tmp_path / "cases.csv").write_text(FILE_HEADER + "\n".join(rows))
    with serve_crowd(sqlite_database, tmp_path, timezone="Europe/Berlin", horizons=[1, 2]) as site:
        ada = join_crowd(site, "ada")
        document = ada.get_round()
        growth, rt = document["series"]
        assert document["deadline"] == "2025-06-03T11:00:00Z"
        assert ([value for _, value in rt["observations"]], len(rt["daily"])) == ([pytest.approx(1.4)], 8)
        assert ([value for _, value in growth["observations"]], growth["daily"]) == ([-0.5, 0.25], [])
        assert growth["tasks"][0]["question"] == "growth|DE|2025-06-03|1|2025-06-09|quantile"
        assert growth["baseline"]["distribution"] == "normal"
        assert ada.submit(-0.1, series="growth|DE", horizons=[1, 2], distribution="t").ok
        assert "a date is not written as YYYY-MM-DD" in run_command(site, "status")
        poll_sources(site, "2025-06-10")
        assert list(load_stored_facts(sqlite_database, "c")["resolutions"]["outcome"]) == [9]


def test_hub_crowd_forecasts_the_coming_round_beside_the_models(sqlite_database, tmp_path):
    def write_truth(*values):
        days = ("2024-12-28", "2025-01-04", "2025-01-11", "2025-01-18")
        rows = [f"cases,{day},01,{value}" for day, value in zip(days, values, strict=False)]
        write_files(
            tmp_path / "hub", {SERIES_PATH: "\n".join(["target,target_end_date,location,observation", *rows])}
        )

    def write_model(round_id, *days):
        rows = [
            f"{round_id},cases,{horizon},{day},01,quantile,{level},{value}\n"
            for horizon, day in enumerate(days)
            for level, value in ((0.05, 20), (0.5, 40 + horizon), (0.95, 80))
        ]
        path = f"model-output/team-a/{round_id}-team-a.csv"
        write_files(tmp_path / "hub", {path: HEADER + "".join(rows) + make_rows("02")})

    files = make_config()
    tasks = json.loads(files["hub-config/tasks.json"])
    task = tasks["rounds"][0]["model_tasks"][0]
    task["task_ids"]["target_end_date"]["optional"] = ["2025-01-11", "2025-01-18", "2025-01-25"]
    task["output_type"]["quantile"]["value"] = {"type": "integer"}
    write_files(tmp_path / "hub", files | {"hub-config/tasks.json": json.dumps(tasks)})
    write_truth(10, 20, 30)
    write_model("2025-01-11", "2025-01-11", "2025-01-18")
    settings = {"hub": "flu", "truth": None, "deadline": None, "locations": ["01"], "baselines": ["team-a"]}
    sources = {"flu": {"kind": "hub", "url": "hub"}}
    with serve_crowd(sqlite_database, tmp_path, "2025-01-14", sources=sources, **settings) as site:
        ada = join_crowd(site, "ada")
        document = ada.get_round()
        (series,) = document["series"]
        assert (document["round"], document["deadline"]) == ("2025-01-18", "2025-01-16T04:00:00Z")
        assert [value for _, value in series["observations"]] == [10, 20, 30]
        assert (series["baseline"]["name"], series["baseline"]["medians"]) == (
            "team-a",
            pytest.approx([41, 41]),
        )
        assert series["baseline"]["widths"][0] == pytest.approx(log(80 / 20) / 2 / stats.norm.ppf(0.95))
        assert ada.submit(50.0, series="cases|01", round_id="2025-01-18", horizons=[0, 1]).ok
        rows = list(csv.DictReader(io.StringIO(log_in_organiser(site).get("submission.csv").text)))
        assert (len(rows), rows[11]["value"], rows[-1]["target_end_date"]) == (46, "50", "2025-01-25")

        write_model("2025-01-18", "2025-01-18", "2025-01-25")
        poll_sources(site, "2025-01-15")
        write_truth(10, 20, 30, 50)
        poll_sources(site, "2025-01-23")
        assert ada.get_round() == {"round": None, "opens_at": None}
        options = ("--source", "c", "--source", "flu", "--min-questions", "1", "--json")
        (board,) = json.loads(run_command(site, "leaderboard", *options))["boards"]
        ranking = [(entry["rank"], entry["forecaster"]) for entry in board["entries"]]
        assert ranking == [(1, document["participant"]), (2, "team-a")]


def build_series(values):
    tasks = [HorizonTask(question="", horizon=week, day=7 * (len(values) + week)) for week in range(4)]
    observations = [(7 * week, value) for week, value in enumerate(values)]
    return Series(id="", target="", location="", location_name="", observations=observations, tasks=tasks)


def test_baselines_of_a_doubling_series():
    series = build_series([10, 20, 40, 80])
    flat, trend = build_baseline(series, "flat"), build_baseline(series, "trend")
    assert flat.medians == pytest.approx([80] * 4)
    assert flat.widths == pytest.approx([log(2) * week**0.5 for week in (1, 2, 3, 4)])
    assert trend.medians[:2] == pytest.approx([80 * 2**0.8, 80 * 2 ** (0.8 + 0.64)])
    assert build_baseline(series, "absent-model") == flat


def test_baseline_of_any_series_is_valid_and_widens():
    generator = random.Random(1)
    for _ in range(200):
        choices = generator.choice([[0], [0, 0, 1], [-3, 0, 2], [-1], [1e-6, 1e9], [0.9, 1.1]])
        series = build_series(generator.choices(choices, k=generator.randrange(12)))
        baseline = build_baseline(series, generator.choice(["flat", "trend"]))
        assert all(
            isfinite(value) and (value > 0 or baseline.distribution == "normal") for value in baseline.medians
        )
        assert all(narrow < wide for narrow, wide in pairwise([0, *baseline.widths]))
