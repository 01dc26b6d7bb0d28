"""Hubs that depart from the CDC's conventions: windows, time units, horizons, file types and truth files."""

import io
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from calibd.connectors.hub import tables
from calibd.connectors.hub.horizons import MISMATCH_REASON
from calibd.connectors.hub.layout import Layout
from calibd.connectors.hub.layouts.hubverse import Hubverse
from calibd.connectors.hub.truth import _override_rows
from calibd.store.connection.database import Database
from calibd.store.times import parse_time
from tests.support.helpers import run_calibd
from tests.support.hub_slices import add_commits
from tests.support.small_hub import (
    HEADER,
    SERIES_PATH,
    SUBMISSION_PATH,
    HubPoller,
    format_minute,
    make_config,
    make_key,
    make_rows,
    make_series,
    write_files,
)

ORACLE = "target-data/oracle-output.csv"
AS_OF_HEADER = "target,target_end_date,location,observation,as_of"
TRUTH = {SERIES_PATH: make_series("01,7,2025-01-15", header=AS_OF_HEADER)}
LOCATIONS = {"auxiliary-data/locations.csv": "location,location_name\n1,Alabama\n"}
LONG_WINDOW = {"relative_to": "reference_date", "start": -6, "end": 360}
# Quartiles 1, 2, 3 against 7: (2 × 0.25 × 6 + 2 × 0.5 × 5 + 2 × 0.75 × 4) / 3
WIS = pytest.approx(14 / 3)


@pytest.fixture
def sqlite(tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:
        yield database


@pytest.fixture
def read_hub(sqlite, tmp_path):
    def read(files, poll_time="2025-03-01T00:00:00Z", **settings):
        poller = HubPoller(sqlite, write_files(tmp_path / "hub", files), **settings)
        poller.poll(poll_time)
        return poller

    return read


def run_json(database, *arguments):
    return run_calibd(
        *arguments, "--json", "--db", database.path, clock=lambda: parse_time("2025-06-01")
    ).json


def get_wis(database, *options):
    results = run_json(database, "report", *options)["results"]
    return {entry["forecaster"]: entry["scores"].get("wis") for entry in results}


def get_notes(poller):
    return " ".join(note for page in poller.pages for note in page.notes)


def make_submission(model, *horizons_and_dates, round_="2025-01-11"):
    lines = [f"{round_},cases,{horizon},{date},01,quantile,0.5,2\n" for horizon, date in horizons_and_dates]
    return {f"model-output/{model}/{round_}-{model}.csv": HEADER + "".join(lines)}


def make_oracle(value):
    return {ORACLE: f"target,target_end_date,location,oracle_value\ncases,2025-01-11,01,{value}\n"}


def convert_to_arrow(text):
    table, content = pyarrow.csv.read_csv(io.BytesIO(text.encode())), io.BytesIO()
    table = table.set_column(1, "target", table["target"].dictionary_encode())
    with pa.ipc.new_file(content, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table)
    return content.getvalue()


@pytest.mark.parametrize(
    "due", [LONG_WINDOW, LONG_WINDOW | {"end": 10}, {"start": "2020-01-01", "end": "2900-01-01"}]
)
def test_long_submission_window_does_not_move_the_due_date(read_hub, sqlite, due):
    poller = read_hub(make_config(submissions_due=due) | {SUBMISSION_PATH: HEADER + make_rows()} | TRUTH)
    assert (
        format_minute(poller.get_question(make_key())["due_at"]) == "01-12 04:00"
    )  # 23:00 on the day, in New York
    assert get_wis(sqlite, "--as-of", "2025-01-16") == {"team-a": WIS}


def test_file_in_a_long_window_counts_until_the_outcome_is_published(sqlite, tmp_path):
    def submit(model):
        return {SUBMISSION_PATH.replace("team-a", model): HEADER + make_rows()}

    history = [
        ("2025-01-08T12:00:00Z", make_config(submissions_due=LONG_WINDOW) | submit("early")),
        ("2025-01-20T12:00:00Z", submit("nowcast")),
        ("2025-01-25T12:00:00Z", {SERIES_PATH: make_series("01,7")}),
        ("2025-01-26T12:00:00Z", submit("hindsight")),
    ]
    add_commits(tmp_path / "hub", history)
    HubPoller(sqlite, tmp_path / "hub").poll()
    assert get_wis(sqlite) == {"early": WIS, "nowcast": WIS, "hindsight": None}


@pytest.mark.parametrize(
    ("invalid_rows", "reason"),
    [
        ("cases,2023-04-01,US,7,2025-01-15\ncases,2023-04-01,US,6,2025-01-15\n", "truth has two values"),
        ("cases,2025-01-11,US,many,2025-01-15\n", "truth has a value that is not a number"),
        ("cases,11 January,US,7,2025-01-15\n", "a date is not written"),
        ("cases,2025-01-11,US,7,today\n", "a date is not written"),
    ],
)
def test_invalid_truth_row_rejects_only_its_observation(read_hub, invalid_rows, reason):
    poller = read_hub(
        make_config()
        | {
            SUBMISSION_PATH: HEADER + make_rows() + make_rows("US"),
            SERIES_PATH: TRUTH[SERIES_PATH] + invalid_rows,
        }
    )
    assert (poller.get_outcomes(make_key()), poller.get_outcomes(make_key("US"))) == (
        [("01-15 23:59", 7)],
        [],
    )
    assert [entry[: len(reason)] for entry in poller.get_rejects()] == [reason]
    read_hub(
        {SERIES_PATH: make_series("01,8,2025-01-15", header=AS_OF_HEADER) + invalid_rows},
        "2025-03-02T00:00:00Z",
    )
    assert poller.get_outcomes(make_key())[1:] == [("03-02 00:00", 8)]


def test_conflict_in_daily_truth_rejects_only_its_week(read_hub):
    days = "".join(f"2021-01-{day:02},01,Alabama,1\n" for day in range(3, 17))
    targets = ["1 wk ahead inc death,2021-01-09", "2 wk ahead inc death,2021-01-16"]
    forecasts = "".join(f"2021-01-04,{target},01,quantile,0.5,5\n" for target in targets)
    poller = read_hub(
        {
            "data-processed/a/2021-01-04-a.csv": "forecast_date,target,target_end_date,location,type,"
            f"quantile,value\n{forecasts}",
            "data-truth/truth-Incident Deaths.csv": "date,location,location_name,value\n"
            f"{days}2021-01-05,01,Alabama,9\n",
        }
    )
    assert [poller.get_outcomes(question) for question, *_ in poller.get_forecasts()] == [
        [],
        [("03-01 00:00", 7)],
    ]
    assert poller.get_rejects() == ["truth has two values for one observation"]


def test_arrow_submission_matches_csv_and_other_file_types_are_noted(read_hub):
    files = {SUBMISSION_PATH.replace(".csv", ".arrow"): convert_to_arrow(HEADER + make_rows())}
    files |= {
        SUBMISSION_PATH.replace(".csv", ".xlsx"): "",
        "model-output/README.md": "",
        SUBMISSION_PATH[:-4] + "-v2.arrow": "no",
    }
    poller = read_hub(make_config() | files)
    assert poller.get_forecasts() == [(make_key(), "team-a", "01-09 04:00", [1, 2, 3])]
    assert poller.get_rejects() == ["file is not valid UTF-8 CSV, Parquet or Arrow"]
    assert "not read: 1, such as model-output/team-a/2025-01-11-team-a.xlsx" in get_notes(poller)


def test_arrow_file_over_the_row_limit_is_rejected(read_hub, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    poller = read_hub(
        make_config() | {SUBMISSION_PATH.replace(".csv", ".arrow"): convert_to_arrow(HEADER + make_rows())}
    )
    assert poller.get_rejects() == ["file has more than 2 rows"]


def make_monthly_hub(truth_day):
    forecasts = (HEADER + make_rows()).replace("target_end_date,", "").replace("0,2025-01-11,", "1,")
    truth = f"{AS_OF_HEADER}\ncases,{truth_day},01,7,2025-03-01\ncases,2025-01-31,01,99,2025-03-01\n"
    return make_config(time_unit="month") | {SUBMISSION_PATH: forecasts, SERIES_PATH: truth}


@pytest.mark.parametrize("truth_day", ["2025-02-01", "2025-02-11", "2025-02-28"])
def test_monthly_horizon_resolves_with_the_observation_of_its_month(read_hub, sqlite, truth_day):
    poller = read_hub(make_monthly_hub(truth_day), "2025-03-05T00:00:00Z")
    question = poller.get_question("cases|01|2025-01-11|1||quantile")
    assert (format_minute(question["due_at"]), question["group"]) == ("02-28 23:59", "2025-02-28")
    assert get_wis(sqlite) == {"team-a": WIS}


def test_oracle_without_dates_resolves_by_round_and_horizon(read_hub):
    oracle = "reference_date,horizon,target,location,oracle_value\n2025-01-11,0,cases,01,7\n"
    poller = read_hub(make_config() | {SUBMISSION_PATH: HEADER + make_rows(), ORACLE: oracle})
    assert poller.get_outcomes(make_key()) == [("03-01 00:00", 7)]


def test_forecast_with_the_date_of_another_horizon_is_rejected(read_hub):
    files = make_submission("a-off", (1, "2025-01-11")) | make_submission("b-ok", (0, "2025-01-11"))
    files |= make_submission("c-mixed", (0, "2025-01-11"), (1, "2025-01-25"))
    poller = read_hub(make_config() | files)
    assert [entry[:2] for entry in poller.get_forecasts()] == [(make_key(), "b-ok"), (make_key(), "c-mixed")]
    assert poller.get_rejects() == [MISMATCH_REASON] * 2


def test_hub_whose_horizon_1_ends_before_the_round_keeps_its_own_convention(read_hub):
    files = {}
    for model in "abc":
        files |= make_submission(model, (1, "2025-01-08"), (2, "2025-01-15"))
    poller = read_hub(make_config() | files | make_submission("d-off", (1, "2025-01-15")))
    assert [forecaster for _, forecaster, *_ in poller.get_forecasts()] == [*"abcabc"]
    assert poller.get_rejects() == [MISMATCH_REASON]


def test_target_dates_in_tasks_json_set_the_horizon_offset(read_hub):
    files = make_config()
    tasks = json.loads(files["hub-config/tasks.json"])
    tasks["rounds"][0]["model_tasks"][0]["task_ids"] |= {
        "horizon": {"optional": [1, 2]},
        "target_end_date": {"optional": ["2025-01-11", "2025-01-18", "2025-01-25"]},
    }
    files["hub-config/tasks.json"] = json.dumps(tasks)
    poller = read_hub(files | make_submission("a", (1, "2025-01-11")))
    assert (len(poller.get_forecasts()), poller.get_rejects()) == (1, [])


def test_oracle_replaces_the_time_series_from_its_own_publication(sqlite, tmp_path):
    history = [
        ("2025-01-08T12:00:00Z", make_config() | {SUBMISSION_PATH: HEADER + make_rows() + make_rows("US")}),
        ("2025-01-15T12:00:00Z", {SERIES_PATH: make_series("01,5", "US,50")}),
        ("2025-01-22T12:00:00Z", make_oracle(7)),
        ("2025-01-29T12:00:00Z", {SERIES_PATH: make_series("01,9", "US,90")}),
    ]
    stepwise, single_import = (HubPoller(sqlite, tmp_path / "hub", name) for name in ("stepwise", "whole"))
    for step in history:
        add_commits(tmp_path / "hub", [step])
        stepwise.poll()
    single_import.poll()
    for poller in (stepwise, single_import):
        assert poller.get_outcomes(make_key()) == [("01-15 12:00", 5), ("01-22 12:00", 7)]
        assert poller.get_outcomes(make_key("US")) == [("01-15 12:00", 50), ("01-29 12:00", 90)]


def test_row_dropped_from_the_oracle_stops_overriding_the_time_series(sqlite, tmp_path):
    history = [
        (
            "2025-01-07T12:00:00Z",
            make_config() | make_oracle(0),
        ),  # a placeholder, which makes no forecast late
        ("2025-01-08T12:00:00Z", {SUBMISSION_PATH: HEADER + make_rows()}),
        ("2025-01-10T12:00:00Z", {ORACLE: make_oracle(0)[ORACLE].replace(",01,", ",US,")}),
        ("2025-01-15T12:00:00Z", {SERIES_PATH: make_series("01,7")}),
    ]
    add_commits(tmp_path / "hub", history)
    poller = HubPoller(sqlite, tmp_path / "hub")
    poller.poll()
    assert poller.get_outcomes(make_key()) == [("01-15 12:00", 7)]
    assert get_wis(sqlite) == {"team-a": WIS}


def test_undated_oracle_changes_the_present_but_no_past_view(read_hub):
    poller = read_hub(
        make_config() | {SUBMISSION_PATH: HEADER + make_rows()} | TRUTH | make_oracle(6),
        undated_truth_lag="1d",
    )
    read_hub({SERIES_PATH: TRUTH[SERIES_PATH] + "cases,2025-01-11,01,9,2025-03-02\n"}, "2025-03-03T00:00:00Z")
    assert poller.get_outcomes(make_key()) == [("01-15 23:59", 7), ("03-01 00:00", 6)]


@pytest.mark.parametrize("seed", range(5))
def test_override_rows_prefers_the_latest_override(seed):
    generator = random.Random(seed)

    def make_frame():
        cells = [(task, time) for task in range(4) for time in sorted(generator.sample(range(8), 3))]
        outcomes = [generator.choice([float("nan"), generator.random()]) for _ in cells]
        return pd.DataFrame(cells, columns=["task", "time"]).assign(
            outcome=outcomes, label=None, is_removed=False
        )

    def get_latest(frame, task, time):
        value = [None, *frame["outcome"][(frame["task"] == task) & (frame["time"] <= time)]][-1]
        return None if pd.isna(value) else value

    base, overrides = make_frame(), make_frame()
    merged = _override_rows(base, overrides, only_latest=False)
    for point in ((task, time) for task in range(4) for time in range(8)):
        assert get_latest(merged, *point) == (get_latest(overrides, *point) or get_latest(base, *point))


@pytest.mark.parametrize(
    ("truth", "columns"),
    [
        ("target,location,truth_date,value\ncases,01,2025-01-11,7\n", {"target_end_date": "truth_date"}),
        ("Time,Geo,flu,rsv\n2025-01-11,01,7,3\n", {"date": "Time", "location": "Geo", "cases": "flu"}),
        ("date,location,value,count\n2025-01-11,01,0.1,7\n", {"observation": "count"}),
    ],
)
def test_unconventional_truth_file_is_suggested_and_read_once_configured(read_hub, sqlite, truth, columns):
    poller = read_hub(
        make_config() | {SUBMISSION_PATH: HEADER + make_rows(), "target-data/latest-cases.csv": truth}
    )
    assert "look like truth: target-data/latest-cases.csv." in get_notes(poller)
    read_hub({}, truth_files=["target-data/latest-*.csv"], truth_columns=columns)
    assert get_wis(sqlite) == {"team-a": WIS}


def test_wrong_truth_settings_are_explained(read_hub):
    files = make_config() | {SUBMISSION_PATH: HEADER + make_rows()} | TRUTH
    assert "no file matches 'latest.csv'" in get_notes(read_hub(files, truth_files=["latest.csv"]))
    poller = read_hub({}, truth_files=[SERIES_PATH], truth_columns={"target_end_date": "day"})
    assert poller.get_rejects() == ["file has no column day"]
    with pytest.raises(AssertionError, match="'truth_date' is neither a column nor a target"):
        read_hub({}, truth_columns={"truth_date": "target_end_date"})


def test_target_keys_may_hold_a_list(read_hub):
    files = {
        path: text.replace('{"target": "cases"}', '{"target": ["cases"]}')
        for path, text in make_config().items()
    }
    assert files != make_config()
    assert "does not list" not in get_notes(read_hub(files | {SUBMISSION_PATH: HEADER + make_rows()} | TRUTH))


@pytest.mark.parametrize(
    "files",
    [
        LOCATIONS | TRUTH,
        {SERIES_PATH: make_series("01,7,Alabama", header="target,date,location,value,location_name")},
    ],
)
def test_location_names_are_stored_and_label_boards(read_hub, sqlite, files):
    poller = read_hub(make_config() | {SUBMISSION_PATH: HEADER + make_rows()} | files)
    assert poller.get_question(make_key())["spec"]["location_name"] == "Alabama"
    assert poller.pages[-1].questions[0]["title"] == "cases, Alabama (01), 2025-01-11 (round of 2025-01-11)"
    [board] = run_json(sqlite, "leaderboard", "--by", "location")["boards"]
    assert [(part["part"], part["location_name"]) for part in board["parts"]] == [("01", "Alabama")]


def poll_as_format_1(poller, monkeypatch):
    """Poll as format 1 did: the deadline as due date, and no Arrow files, location names or horizon check."""
    make_question, is_forecast = Layout.build_question, Hubverse.is_forecast

    def make_old_question(layout, task, _):
        question = make_question(layout, task, None)
        return question | {"due_at": max(question["due_at"], question["closes_at"])}

    with monkeypatch.context() as patch:
        patch.setattr(Layout, "build_question", make_old_question)
        patch.setattr(Hubverse, "get_offset", lambda *_: None)
        patch.setattr(Hubverse, "is_forecast", lambda self, path: is_forecast(self, path) and ".csv" in path)
        poller.poll()
    added = ("format", "settings", "voided", "offsets", "all_outputs")
    cursor = {name: value for name, value in poller.cursor.items() if name not in added} | {"read": "old"}
    with poller.database.write() as sql:
        sql.execute("UPDATE sources SET cursor = ?", json.dumps(cursor))


def test_first_poll_after_an_upgrade_corrects_a_stored_hub(sqlite, tmp_path, monkeypatch):
    files = make_config(submissions_due=LONG_WINDOW) | LOCATIONS | {SUBMISSION_PATH: HEADER + make_rows()}
    files |= make_submission("off", (1, "2025-01-11"))
    files |= {"model-output/arrow/2025-01-11-arrow.arrow": convert_to_arrow(HEADER + make_rows())}
    add_commits(tmp_path / "hub", [("2025-01-08T12:00:00Z", files), ("2025-01-15T12:00:00Z", TRUTH)])
    poller = HubPoller(sqlite, tmp_path / "hub")
    poll_as_format_1(poller, monkeypatch)
    before = run_json(sqlite, "report")
    assert get_wis(sqlite) == {"off": None, "team-a": None}

    poller.poll("2025-03-02T00:00:00Z")
    assert get_wis(sqlite) == {"arrow": WIS, "off": None, "team-a": WIS}
    assert get_wis(sqlite, "--as-of", "2025-01-16")["team-a"] == WIS
    assert poller.get_rejects() == [MISMATCH_REASON]
    pinned = ("--as-of", before["as_of"], "--recorded-by", before["recorded_by"])
    assert run_json(sqlite, "report", *pinned) == before

    add_commits(tmp_path / "hub", [("2025-03-03T12:00:00Z", {SERIES_PATH: make_series("01,8")})])
    assert poller.poll("2025-03-04T00:00:00Z").added == 1  # the voided question gets no outcome


def test_upgrade_notes_that_directory_files_cannot_be_redated(sqlite, tmp_path, monkeypatch):
    files = make_config(submissions_due=LONG_WINDOW) | TRUTH | {SUBMISSION_PATH: HEADER + make_rows()}
    poller = HubPoller(sqlite, write_files(tmp_path / "hub", files))
    poll_as_format_1(poller, monkeypatch)
    poller.poll("2025-03-02T00:00:00Z")
    assert "Import it under a new source name" in get_notes(poller)


def test_upgrade_reads_the_arrow_files_of_a_directory_as_on_a_first_read(sqlite, tmp_path, monkeypatch):
    files = (
        make_config()
        | TRUTH
        | {SUBMISSION_PATH.replace(".csv", ".arrow"): convert_to_arrow(HEADER + make_rows())}
    )
    poller = HubPoller(sqlite, write_files(tmp_path / "hub", files))
    poll_as_format_1(poller, monkeypatch)
    poller.poll("2025-03-02T00:00:00Z")
    assert poller.get_forecasts() == [(make_key(), "team-a", "01-09 04:00", [1, 2, 3])]
