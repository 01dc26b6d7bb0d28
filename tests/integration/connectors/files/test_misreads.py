"""Files that could be misread silently produce the correct scores, or advice that works."""

import csv
import gzip
import io
import json
import random
import re
import shlex
from pathlib import Path

import pytest

from calibd.connectors.base import SourceError
from calibd.connectors.files import FileOptions, loader, read_file
from calibd.connectors.files.formats import delimited, parquet_json, table
from calibd.store.times import parse_time
from tests.support.helpers import ManualClock, load_stored_facts, run_calibd

NOW = "2027-01-01"
HEADER = "question,probability,forecast_at,due_at,outcome,resolved_at"
TIMES = "2026-03-05,2026-03-14,yes,2026-03-13"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(*lines, name="f.csv"):
    Path(name).write_text("\n".join(lines) + "\n")
    return Path(name)


def read_page(*lines, **options):
    [page] = read_file(write_file(*lines), FileOptions(**options), "s", parse_time(NOW)).iter_pages()
    return page


def import_file(*arguments):
    return run_calibd("import", *arguments, "--source", "s", clock=ManualClock(NOW))


def get_count_and_brier():
    [result] = run_calibd("report", "--json", clock=ManualClock(NOW)).json["results"]
    return result["forecasts"], round(result["scores"]["brier"], 9)


def test_published_at_of_question_is_ignored(db):
    path = write_file(
        f"{HEADER},published_at",
        "ferry,0.8,2026-02-03 10:00,2026-03-01,yes,2026-03-02 09:00,2026-02-01 12:00",
        "canal,0.3,2026-02-04 10:00,2026-03-01,no,2026-03-02 09:00,2026-02-01 12:00",
    )
    summary = import_file(path, "--json").json
    assert "'published_at' was ignored" in summary["notes"][0]
    assert summary["columns"] == {"f.csv": {field: field for field in HEADER.split(",")}}
    assert get_count_and_brier() == (2, 0.065)
    assert load_stored_facts(db, as_of=parse_time("2026-02-10"))["resolutions"].empty


def test_outcome_is_never_published_before_resolution():
    times = ["2026-03-04 08:00", "2026-03-05 08:00", "2026-02-01 08:00", "2026-03-02 08:00"]
    rows = [f"q{index},yes,2026-03-02,{time}" for index, time in enumerate(times)]
    resolutions = read_page("question,outcome,resolved_at,published_at", *rows).resolutions
    end_of_day = parse_time("2026-03-03") - 1
    assert list(resolutions["published_at"]) == [
        parse_time(times[0]),
        parse_time(times[1]),
        end_of_day,
        parse_time(times[3]),
    ]
    assert list(resolutions["happened_at"]) == [end_of_day, end_of_day, end_of_day, parse_time(times[3])]


def test_ambiguous_published_at_is_ignored_or_refused():
    lines = [
        "question,probability,forecast_at,due_at,outcome,published_at",
        "a,0.8,2026-02-01 10:00,2026-03-01,yes,2026-02-01",
    ]
    with pytest.raises(SourceError, match=r"line 2 .*--column published_at= .*published_at=published_at"):
        read_page(*lines)
    for page in (
        read_page(*lines, columns={"published_at": ""}),
        read_page(*lines, "open,0.3,2026-02-04,2026-03-01,,2026-02-02"),
        read_page(*lines, columns={"forecast_at": "published_at"}),
    ):
        assert page.resolutions["published_at"].isna().tolist() == [True]
    confirmed = read_page(*lines, columns={"published_at": "published_at"})
    assert list(confirmed.resolutions["published_at"]) == [parse_time("2026-02-02") - 1]


def test_empty_column_mapping_skips_column(db):
    forecasts = write_file(
        "question,outcome,Probability,forecast_at,due_at",
        "mill,Yes,0.1,2026-02-01,2026-03-01",
        "weir,Yes,0.2,2026-02-01,2026-03-01",
    )
    results = write_file("question,winner,resolved_at", "mill,No,2026-03-02", name="results.csv")
    assert "--column outcome= " in import_file(forecasts, "--dry-run").out
    output = import_file(forecasts, "--column", "outcome=").out
    assert "f.csv: question='question', probability='Probability', forecast_at='forecast_at', due" in output
    assert "outcome='winner'" in import_file(results, "--column", "outcome=winner").out
    assert get_count_and_brier() == (1, 0.01)


def test_reused_id_becomes_one_question_per_deadline(db):
    path = write_file(
        HEADER,
        "Bus on time?,0.9,2026-02-02 07:00,2026-02-03 00:00,YES,2026-02-03 08:00",
        "Bus on time?,0.2,2026-02-09 07:00,2026-02-10 00:00,NO,2026-02-10 08:00",
    )
    assert "'Bus on time?' is also 'Bus on time? (due 2026-02-10 00:00)'" in import_file(path).out
    assert get_count_and_brier() == (2, 0.025)


@pytest.mark.parametrize(
    ("first", "second", "question_count"),
    [
        ("yes,2026-02-03", "yes,2026-02-10", 2),
        ("yes,", "no,", 2),
        ("yes,2026-02-03", ",", 2),
        ("yes,2026-02-10", "yes,2026-02-10", 1),
        (",", "yes,2026-02-10", 1),
        ("yes,2026-02-10", ",", 1),
        ("yes,", "yes,", 1),
    ],
)
def test_reused_id_is_distinguished_from_extended_deadline(first, second, question_count):
    rows = [f"q,0.9,2026-02-02,2026-02-03,{first}", f"q,0.2,2026-02-09,2026-02-10,{second}"]
    for ordered in (rows, rows[::-1]):
        forecasts = read_page(HEADER, *ordered).forecasts.sort_values("made_at")
        assert (forecasts["question"].nunique(), forecasts["question"].iloc[0]) == (question_count, "q")


@pytest.mark.parametrize("title_index", range(7))
@pytest.mark.parametrize("titles", [['"Dune wins', "b", 'Snow over 6"', "d"], ["a", '"', '"', '"x, y"']])
def test_stray_quote_drops_no_row(title_index, titles):
    rows = [HEADER.split(","), *([f"q{index}", "0.2", *TIMES.split(",")] for index in range(4))]
    for row, title in zip(rows, ["title", *titles], strict=True):
        row.insert(title_index, title)
    page = read_page(*map(",".join, rows))
    assert list(page.forecasts["question"]) == ["q0", "q1", "q2", "q3"]
    assert list(page.questions["title"]) == [title.replace('"x, y"', "x, y") for title in titles]
    assert any("Unmatched quotes" in note for note in page.notes)


def test_stray_quote_in_id_or_header_is_reported():
    page = read_page(HEADER, f'"a,0.1,{TIMES}', f"b,0.2,{TIMES}", f'c 6",0.3,{TIMES}')
    assert list(page.forecasts["question"]) == ["b", 'c 6"']
    assert [reject.reason for reject in page.rejects] == ["quote never closed"]
    with pytest.raises(SourceError, match="header on line 1 has a stray quote"):
        read_page(f'{HEADER},"note', f'a,0.1,{TIMES},6"', f"b,0.2,{TIMES},")


@pytest.mark.parametrize("title_index", [0, 3, 6])
def test_multi_line_cell_with_delimiters_stays_one_cell(title_index):
    rng = random.Random(title_index)
    words = ["Resolves", "yes", "no", ",", ",", ", ", "\n", '"', "2026", "0.5", "if"]
    titles = ["<" + " ".join(rng.choices(words, k=14)) + ">" for _ in range(200)]
    rows = [HEADER.split(","), *([f"q{index}", "0.2", *TIMES.split(",")] for index in range(200))]
    for row, title in zip(rows, ["title", *titles], strict=True):
        row.insert(title_index, title)
    csv.writer(buffer := io.StringIO()).writerows(rows)
    assert list(read_page(buffer.getvalue()).questions["title"]) == titles


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (
            "2026-03-01,2026-03-12,yes,2062-03-10",
            "resolved_at is in the future (rows: 1, such as '2062-03-10'",
        ),
        (
            "2062-03-01,2026-03-12,yes,2026-03-10",
            "forecast_at is in the future (rows: 1, such as '2062-03-01'",
        ),
        (
            "2026-03-01,2062-03-12,yes,2026-03-10",
            "due_at is far outside the file's others (rows: 1, such as '2062",
        ),
        (
            "2026-03-01,2016-03-12,yes,2026-03-10",
            "due_at is far outside the file's others (rows: 1, such as '2016",
        ),
        ("2026-03-01,2026-03-12,yes,2016-03-10", "resolved_at is far outside"),
        ("2026-03-01,2027-06-30,yes,2027-01-01", None),
        ("2026-03-01,9999-12-31,,", None),
    ],
)
def test_implausible_year_adds_note_with_line_number(times, expected):
    notes = read_page(HEADER, f"a,0.5,{TIMES}", f"b,0.5,{times}").notes
    assert [expected in note and "on line 3" in note for note in notes] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("times", "reason", "remedy"),
    [
        ("2026-03-05,2026-03-14,yes,2026-03-01", "after_outcome", "--column FIELD="),
        ("2026-03-05,2026-03-01,yes,2026-03-13", "after_due", "--date-order"),
        ("2026-03-05,,yes,2026-03-13", "no_due_date", "--correction none"),
        ("2026-03-05,2026-03-14,0.37,2026-03-13", "partial_outcome", "outcome column"),
        (f"5,{TIMES}", "more cells than headers", "decimal comma"),
    ],
)
def test_large_exclusion_is_explained_with_remedy(db, times, reason, remedy):
    rows = [f"q{index},0,{times if index < 3 else TIMES}" for index in range(4)]
    notes = import_file(write_file(HEADER, *rows), "--json").json["notes"]
    assert any("3 of 4" in note and reason in note and remedy in note for note in notes)


def test_exclusion_by_another_file_is_explained_only_if_large(db):
    rows = [f"q{index},0.5,2026-03-{5 if index else 20:02},2026-03-14" for index in range(20)]
    forecasts = write_file("question,probability,forecast_at,due_at", *rows)
    assert import_file(forecasts, "--json").json["notes"] == []
    outcomes = write_file("question,outcome,published_at", *(f"q{n},yes,2026-03-01" for n in range(10)))
    assert "10 of 10 forecasts will not count, as after_outcome" in import_file(outcomes).out


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.2", "1.0000000000000002", "-1e-17", "1.0000001"], [0.2, 1, 0, 1]),
        (["20", "100.00000000000001", "-1e-15"], [0.2, 1, 0]),
        (["20%", "100.00000000000001%"], [0.2, 1]),
        (["0.2", "0.3", "1.001"], [0.2, 0.3]),
    ],
)
def test_rounding_error_in_probability_is_clipped(cells, expected):
    page = read_page(HEADER, *(f"q{index},{cell},{TIMES}" for index, cell in enumerate(cells)))
    assert list(page.forecasts["value"]) == expected


def test_outcome_rounding_error_and_unpadded_times_are_accepted():
    page = read_page(
        "question,outcome,resolved_at",
        "a,1.0000000000000002,2026-03-01 14:07:3",
        "b,0.9999999999999999,2026-03-01T4:7:3Z",
        "c,-1e-17,2026-03-01 14:07:60",
    )
    assert list(page.resolutions["outcome"]) == [1, 1, 0]
    expected = ["2026-03-01T14:07:03", "2026-03-01T04:07:03", "2026-03-01T14:08"]
    assert list(page.resolutions["happened_at"]) == list(map(parse_time, expected))


def test_advice_for_outcome_codes_1_and_2_gives_correct_score(db):
    rows = [f"{cells},2026-01-01,2026-02-01" for cells in ("a,0.2,1", "b,0.9,2", "c,0.1,1")]
    path = write_file("question,probability,outcome,forecast_at,due_at", *rows)
    for incomplete in ("yes=2", "no=1"):
        assert import_file(path, "--outcome", incomplete).code == 1
    advice = re.search(r"2 means Yes.*? use (.*?) \(in a config", import_file(path).err)[1]
    assert import_file(path, *shlex.split(advice)).code == 0
    assert get_count_and_brier() == (3, 0.02)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["who,Bridge opens,Fair is cancelled", "ash,80,10", "elm,60,"], "looks wide.*--wide 'FIELD=\\*'"),
        (
            ["day,wet,lead0,lead1", "2026-04-01,True,80,60", "2026-04-02,False,10,30"],
            "looks wide.*--wide 'lead=lead\\*'",
        ),
        (["question,2026-01-01,2026-01-08", "a,0.2,0.3"], "looks wide"),
        (["question probability forecast_at", "a 0,8 2026-04-01", "bb 2026-04-01"], "line 3 has 2 cells"),
        (["question,probability", "a,0.8"], "Add a forecast_at column"),
    ],
)
def test_unmappable_layout_gets_no_column_advice(lines, expected):
    with pytest.raises(SourceError, match=expected) as error:
        read_page(*lines)
    assert "--column" not in str(error.value)


def test_messages_quote_values_unaltered():
    header = "Forecaster's \\ estimate of the chance that the event happens_by_then "
    with pytest.raises(SourceError, match=re.escape(f"'{header}'")):
        read_page(f"question,forecast_at,{header}", "a,2026-01-01,0.5")
    date = "01/02/2026\u00a09:00"
    with pytest.raises(SourceError, match=date):
        read_page("question,probability,forecast_at", f"a,0.5,{date}")
    notes = read_page("question,outcome", "a,yes", "b,Came True").notes
    assert "--outcome MEANING='Came True'" in notes[0]


@pytest.mark.parametrize(
    ("lines", "bad_line"),
    [([HEADER, f"a,0.5,{TIMES}"], f"q,0,5,{TIMES}"), (['{"question": "a", "outcome": 1}'], "{")],
)
def test_malformed_lines_count_towards_reject_limit(monkeypatch, lines, bad_line):
    monkeypatch.setattr(table, "MAX_REJECTS", 5)
    assert len(read_page(*lines, *[bad_line] * 5).rejects) == 5
    with pytest.raises(SourceError, match=f"over 5 rows are unusable, such as line {len(lines) + 1}"):
        read_page(*lines, *[bad_line] * 6)


def test_json_array_counts_towards_row_limit(monkeypatch):
    monkeypatch.setattr(loader, "MAX_ROWS", 5)
    records = [{"question": index, "outcome": 1} for index in range(6)]
    assert len(read_page(json.dumps(records[:5])).resolutions) == 5
    Path("f.json.gz").write_bytes(gzip.compress(json.dumps(records).encode("utf-8-sig")))
    with pytest.raises(SourceError, match="more than 5 JSON objects"):
        read_file(Path("f.json.gz"), FileOptions(), "s", parse_time(NOW))


def test_rows_are_preserved_across_chunk_boundaries(monkeypatch):
    for module in (parquet_json, delimited):
        monkeypatch.setattr(module, "CHUNK_ROWS", 2)
    records = [
        {"question": index, "due_at": "2026-01-01"} | ({"title": "t"} if index == 3 else {})
        for index in range(5)
    ]
    ragged = ["question,due_at,title", *(",".join(map(str, record.values())) for record in records)]
    for lines in ([json.dumps(records)], map(json.dumps, records), ragged):
        questions = read_page(*lines).questions
        assert list(questions["question"]) == list("01234")
        assert list(questions["title"].fillna("")) == ["", "", "", "t", ""]
