"""Parsing of hubs' files, including the mistakes found in real submissions."""

import io
import json
import random

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from calibd.connectors.base import SourceError
from calibd.connectors.hub import is_hub
from calibd.store.connection.database import Database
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

EXPECTED_FORECASTS = [(make_key(), "team-a", "01-09 04:00", [1, 2, 3])]
ORACLE = "target-data/oracle-output.csv"


@pytest.fixture
def read_hub(tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:

        def read(files, poll_time="2025-03-01T00:00:00Z", **settings):
            poller = HubPoller(database, write_files(tmp_path / "hub", files), **settings)
            poller.poll(poll_time)
            return poller

        yield read


def convert_to_parquet(text, **types):
    options = pyarrow.csv.ConvertOptions(column_types=types)
    content = io.BytesIO()
    pq.write_table(pyarrow.csv.read_csv(io.BytesIO(text.encode()), convert_options=options), content)
    return content.getvalue()


def test_question_has_round_and_deadline_plus_grace(read_hub):
    question = read_hub(make_config() | {SUBMISSION_PATH: HEADER + make_rows()}).get_question(make_key())
    times = [format_minute(question.pop(name)) for name in ("opened_at", "closes_at", "due_at")]
    assert times == ["01-05 05:00", "01-11 04:00", "01-11 23:59"]
    spec = {"horizon": 0, "location": "01", "round": "2025-01-11", "date": "2025-01-11", "task": {}}
    assert question == {"kind": "quantile", "target": "cases", "group": "2025-01-11", "spec": spec}


FILE_VARIANTS = {
    "BOM and CRLF": "\ufeff" + (HEADER + make_rows()).replace("\n", "\r\n"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in (HEADER + make_rows()).splitlines()),
    "padding and capitals": (HEADER.upper() + make_rows()).replace(",", ", "),
    "blank rows": "\n" + HEADER + make_rows() + ",,,,,,,\n,,,,,,,\n \n",
    "a location without its zero": HEADER + make_rows("1"),
    "spellings of levels": HEADER + make_rows(ids=["0.25000000000000006", " 0.500", "7.500000e-01"]),
    "one cell retyped": HEADER + make_rows().replace("cases", "Cases.\u00a0", 1),
    "repeated rows": HEADER + make_rows() + make_rows(),
    "row numbers and notes": "".join(
        f"{number or ''},{line},{f'note {number}' if number == 0 else 'fine'}\n"
        for number, line in enumerate((HEADER + make_rows()).splitlines())
    ),
    "no end date": HEADER.replace("target_end_date,", "") + make_rows().replace("0,2025-01-11,", "0.0,"),
}


@pytest.mark.parametrize("text", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_formatting_variants_parse_like_a_clean_file(read_hub, text):
    poller = read_hub(make_config() | {SUBMISSION_PATH: text})
    assert (poller.get_forecasts(), poller.get_rejects()) == (EXPECTED_FORECASTS, [])
    assert poller.get_axes() == [{"kind": "quantile", "levels": [0.25, 0.5, 0.75]}]


def test_parquet_with_numeric_locations_and_float32_levels_matches_csv(read_hub):
    content = convert_to_parquet(HEADER + make_rows(ids=[0.025, 0.35, 0.9]), output_type_id=pa.float32())
    poller = read_hub(make_config() | {SUBMISSION_PATH.replace(".csv", ".snappy.parquet"): content})
    assert poller.get_forecasts() == EXPECTED_FORECASTS
    assert poller.get_axes()[0]["levels"] == [0.025, 0.35, 0.9]


@pytest.mark.parametrize("seed", range(3))
def test_row_and_column_order_is_ignored(read_hub, seed):
    levels, trend = (
        [0, 0.35000000000000003, 1],
        make_rows("01", [0.5, 0.3, 0.2], ["up", "down", "flat"], "pmf"),
    )
    header, *lines = [line.split(",") for line in (HEADER + make_rows(ids=levels) + trend).splitlines()]
    rng = random.Random(seed)
    order = rng.sample(range(8), 8)
    shuffled = [header, *rng.sample(lines, len(lines))]
    poller = read_hub(
        make_config() | {SUBMISSION_PATH: "\n".join(",".join(line[i] for i in order) for line in shuffled)}
    )
    assert [vector for *_, vector in poller.get_forecasts()] == [[1, 2, 3], [0.3, 0.2, 0.5]]
    axes = {axis["kind"]: axis for axis in poller.get_axes()}
    assert axes["quantile"]["levels"] == [0, 0.35, 1]
    assert (axes["categorical"]["options"], axes["categorical"]["ordered"]) == (["down", "flat", "up"], True)


@pytest.mark.parametrize(
    ("invalid_rows", "reason"),
    [
        (make_rows("02", [1, 3, 2]), "crossing quantiles"),
        (make_rows("02", [1, "NA", 3]), "value missing or infinite"),
        (make_rows("02", [1, "two", 3]), "a value is not a plain, finite number"),
        (make_rows("02").replace("cases", ""), "a row names no target"),
        (make_rows("02", ids=[0.25, 0.5, "0.50"]), "a level or category has two values"),
        (make_rows("02", ids=[0.25, 0.5, "high"]), "a quantile level is not a number"),
        (make_rows("02", ids=[25, 50, 75]), "quantile levels repeated or outside 0 to 1"),
        (make_rows("02", [0.5, 0.4], ["up", "down"], "pmf"), "probabilities do not sum to 1"),
        (make_rows("02", round_="01/11/2025"), "a date is not written as YYYY-MM-DD"),
    ],
)
def test_invalid_forecast_is_rejected_and_rest_of_file_is_stored(read_hub, invalid_rows, reason):
    poller = read_hub(make_config() | {SUBMISSION_PATH: HEADER + invalid_rows + make_rows()})
    assert (poller.get_forecasts(), poller.get_rejects()) == (EXPECTED_FORECASTS, [reason])


def test_unscored_output_types_are_counted_per_forecast(read_hub):
    others = make_rows(output="mode") + make_rows("02", output="mode") + make_rows("01", [2], ["NA"], "range")
    poller = read_hub(
        make_config() | {SUBMISSION_PATH: HEADER + make_rows() + others + make_rows("US", ["NULL"] * 3)}
    )
    assert poller.get_forecasts() == EXPECTED_FORECASTS
    expected = {"unknown output type": 3, "every value NULL": 1}
    assert poller.pages[-1].skipped == expected


def test_unlisted_target_is_stored_with_a_note(read_hub):
    poller = read_hub(make_config() | {SUBMISSION_PATH: HEADER + make_rows().replace("cases", "deaths")})
    assert poller.get_forecasts() == [(make_key().replace("cases", "deaths"), *EXPECTED_FORECASTS[0][1:])]
    assert any('does not list the target "deaths"' in note for note in poller.pages[-1].notes)


def test_na_is_a_location_if_the_hub_lists_it(read_hub):
    poller = read_hub(
        make_config(["NA"]) | {SUBMISSION_PATH: HEADER + make_rows("NA"), SERIES_PATH: make_series("NA,7")}
    )
    assert poller.get_outcomes(make_key("NA")) == [("03-01 00:00", 7)]


def test_distinguishing_column_is_part_of_the_question_key(read_hub):
    text = (
        HEADER.replace("\n", ",age\n")
        + make_rows().replace("\n", ",0|4\n")
        + make_rows().replace("\n", ",5+\n")
    )
    poller = read_hub(make_config() | {SUBMISSION_PATH: text})
    assert poller.get_question(make_key() + "|age=0%7C4")["spec"]["task"] == {"age": "0|4"}
    read_hub({SERIES_PATH: make_series("01,7")})
    assert poller.get_outcomes(make_key() + "|age=0%7C4") == [("03-01 00:00", 7)]


def test_named_round_uses_its_own_submission_dates(read_hub):
    due = {"start": "2025-01-02", "end": "2025-01-06"}
    text = "target,location,output_type,output_type_id,value\ncases,01,quantile,0.5,2\n"
    named_config = make_config(round_id="first-wave", round_id_from_variable=False, submissions_due=due)
    poller = read_hub(named_config | {"model-output/team-a/first-wave-team-a.csv": text}, grace="0s")
    question = poller.get_question("cases|01|2025-01-06|||quantile|round_id=first-wave")
    assert (format_minute(question["closes_at"]), question["group"]) == ("01-07 04:00", "2024-2025")


def test_file_read_before_its_window_opens_is_stored(read_hub):
    poller = read_hub(
        make_config() | {SUBMISSION_PATH: HEADER + make_rows()}, poll_time="2024-12-01T00:00:00Z"
    )
    assert poller.get_forecasts() == [(make_key(), "team-a", "12-01 00:00", [1, 2, 3])]


def test_partitioned_truth_is_dated_by_as_of_and_stores_only_changes(read_hub):
    parts = {
        f"target-data/time-series/as_of={day}/part-0.parquet": convert_to_parquet(make_series(f"01,{value}"))
        for day, value in (("2025-01-15", 7), ("2025-01-22", 7), ("2025-01-29", 9), ("2025-02-05", "NA"))
    }
    poller = read_hub(make_config() | {SUBMISSION_PATH: HEADER + make_rows()} | parts, as_of_lag="1d")
    assert poller.get_outcomes(make_key()) == [
        ("01-16 23:59", 7),
        ("01-30 23:59", 9),
        ("02-06 23:59", "withdrawn"),
    ]


def test_flusight_saturday_as_of_moves_to_release_wednesday(read_hub):
    truth = make_series("01,7,2025-01-11", header="target,date,location,observation,as_of")
    files = make_config() | {SUBMISSION_PATH: HEADER + make_rows(), SERIES_PATH: truth}
    poller = read_hub({path: text.replace("cases", "wk inc flu hosp") for path, text in files.items()})
    assert poller.get_outcomes(make_key().replace("cases", "wk inc flu hosp")) == [("01-15 23:59", 7)]


def test_oracle_resolves_categories_and_ignores_as_of(read_hub):
    oracle = "as_of,target,target_end_date,location,output_type,output_type_id,oracle_value\n" + "".join(
        f"2025-01-15,{target},2025-01-11,01,{rest}\n"
        for target, rest in [("cases", "quantile,NA,7"), ("trend", "pmf,down,0"), ("trend", "pmf,up,1")]
    )
    poller = read_hub(
        make_config()
        | {SUBMISSION_PATH: HEADER + make_rows() + make_rows("01", [1], ["up"], "pmf"), ORACLE: oracle}
    )
    assert poller.get_outcomes(make_key()) == [("03-01 00:00", 7)]
    assert poller.get_outcomes("trend|01|2025-01-11|0|2025-01-11|pmf") == [("03-01 00:00", ["up"])]
    assert any("past views lack it" in note for note in poller.pages[-1].notes)


def test_oracle_peak_resolves_only_the_latest_season(read_hub):
    peaks = "".join(f"{day},peak,NA,NA,01,quantile,0.5,2\n" for day in ("2024-01-13", "2025-01-11"))
    poller = read_hub(
        make_config() | {SUBMISSION_PATH: HEADER + peaks, ORACLE: "target,location,oracle_value\npeak,01,9\n"}
    )
    assert poller.get_outcomes("peak|01|2024-01-13|||quantile") == []
    assert poller.get_outcomes("peak|01|2025-01-11|||quantile") == [("03-01 00:00", 9)]


US_HEADER = "forecast_date,target,target_end_date,location,type,quantile,value\n"
US_KEY = "inc death|01|2021-01-04|1|2021-01-09|quantile"


def make_daily_truth(value, last=15):
    return "date,location,location_name,value\n" + "".join(
        f"2021-01-{day:02},01,Alabama,{value * day}\n" for day in range(3, last + 1)
    )


def make_us_hub():
    def make_file(day, hospital_days):
        targets = ["1 wk ahead inc death,2021-01-09", "2 wk ahead inc death,2021-01-16"]
        targets += ["1 wk ahead cum death,2021-01-09", f"{hospital_days} day ahead inc hosp,2021-01-05"]
        return US_HEADER + "".join(f"{day},{target},1,quantile,0.500,5\n" for target in targets)

    return {
        "data-processed/a-sunday/2021-01-03-a-sunday.csv": make_file("2021-01-03", 2),
        "data-processed/b-monday/2021-01-04-b-monday.csv": make_file("2021-01-04", 1),
        "data-truth/truth-Incident Deaths.csv": make_daily_truth(1),
        "data-truth/truth-Cumulative Deaths.csv": make_daily_truth(100),
        "data-truth/truth-Incident Hospitalizations.csv": make_daily_truth(2),
        "data-truth/nytimes/truth_nytimes-Incident Deaths.csv": make_daily_truth(10),
    }


def test_us_teams_share_a_round_and_only_complete_weeks_are_summed(read_hub):
    poller = read_hub(make_us_hub(), undated_truth_lag="1d")
    outcomes = {question: poller.get_outcomes(question) for question, *_ in poller.get_forecasts()}
    assert outcomes == {
        US_KEY: [("01-10 23:59", sum(range(3, 10)))],
        "inc death|01|2021-01-04|2|2021-01-16|quantile": [],
        "cum death|01|2021-01-04|1|2021-01-09|quantile": [("01-10 23:59", 900)],
        "inc hosp|01|2021-01-04|1|2021-01-05|quantile": [("01-06 23:59", 10)],
    }


def test_truth_setting_selects_the_truth_source(read_hub):
    assert read_hub(make_us_hub(), truth="NYTimes").get_outcomes(US_KEY) == [("03-01 00:00", 420)]
    with pytest.raises(AssertionError, match="It has: jhu, nytimes"):
        read_hub({}, truth="ECDC")


def test_deleting_a_duplicate_file_keeps_its_forecasts(read_hub):
    files = make_us_hub()
    read_hub(files | {"data-processed/a-sunday/2021-01-04-a-sunday.csv": next(iter(files.values()))})
    poller = read_hub({"data-processed/a-sunday/2021-01-03-a-sunday.csv": None})
    assert [vector for *_, vector in poller.get_forecasts()] == [[5]] * 8


def make_bin_rows(target, location, probabilities):
    return "".join(
        f"{location},{target},Bin,x,{edge},NA,{probability}\n" for edge, probability in probabilities.items()
    )


def test_bins_are_rescaled_or_marked_invalid_and_tied_peaks_all_win(read_hub):
    text = "Location,Target,Type,Unit,Bin_start_incl,Bin_end_notincl,Value\n"
    text += make_bin_rows("Season peak week", "US National", {"1.0": 0.38, "52": 0.57})
    text += make_bin_rows("Season onset", "US National", {"none": 0.9})
    text += make_bin_rows("1 wk ahead", "US National", {"0.30000000000000004": 1.05, "13": -0.05})
    truth = "target,location,forecast_week,bin_start_incl\n1 wk ahead,US National,52,14.26\n"
    truth += "Season peak week,US National,NA,52.0\nSeason peak week,US National,NA,6\n"
    poller = read_hub({"2017-2018/A team/EW52-A-2017-01-09.csv": text, "scores/target-20172018.csv": truth})
    facts = poller.load_facts()
    axes = [facts["axes"][axis]["options"] for axis in facts["forecasts"].sort_values("question")["axis"]]
    keys, _, _, vectors = zip(*poller.get_forecasts(), strict=True)
    probabilities = [
        {name: round(probability, 12) for name, probability in zip(axis, vector, strict=True) if probability}
        for axis, vector in zip(axes, vectors, strict=True)
    ]
    assert probabilities == [{"invalid": 1}, {"invalid": 1}, {"52": 0.6, "1": 0.4}]
    assert (axes[1][-3:], axes[2][12:14]) == (["20", "none", "invalid"], ["52", "1"])
    assert keys[0] == "1 wk ahead|US National|2017-12-30|1|2018-01-06|pmf|forecast_week=52"
    assert [poller.get_question(key)["spec"]["window"] for key in keys] == [5, 1, 1]
    assert [[label for _, label in poller.get_outcomes(key)] for key in keys] == [[["13"]], [], [["52", "6"]]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "hubverse hub with 1 file of 1 model; truth from target-data/time-series.csv; no git"),
        ({SERIES_PATH: None}, "no truth.*time-series.csv"),
        ({SERIES_PATH: "target,date,location\n"}, "no column observation"),
        ({SERIES_PATH: make_series("01,7", "01,8")}, "two values for one observation.*01"),
        ({SUBMISSION_PATH: None}, "no model has a file"),
        ({SUBMISSION_PATH: (HEADER + make_rows()).replace(",", ";")}, "with commas between them"),
        ({SUBMISSION_PATH: (HEADER + make_rows()).encode("utf-16")}, "not valid UTF-8"),
        (
            {"hub-config/tasks.json": json.dumps({"round": []})},
            "tasks.json cannot be read: 'rounds' is missing",
        ),
        ({"hub-config/tasks.json": None, SUBMISSION_PATH: None}, "holds no hub"),
    ],
)
def test_check_reports_found_or_missing_files(tmp_path, files, message):
    write_files(
        tmp_path,
        make_config() | {SUBMISSION_PATH: HEADER + make_rows(), SERIES_PATH: make_series("01,7")} | files,
    )
    connector = HubPoller(None, tmp_path).connect()
    if files:
        with pytest.raises(SourceError, match=message):
            connector.check()
    else:
        assert connector.check().startswith(message)


def test_is_hub_rejects_an_ordinary_directory(tmp_path):
    assert not is_hub(write_files(tmp_path, {"2024-2025/forecasts.csv": "", ".git/HEAD": ""}))
    assert is_hub(write_files(tmp_path, {"2017-2018/Team A/EW01-a.csv": ""}))
