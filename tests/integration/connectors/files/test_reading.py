"""A file in any common variant is read like a clean one, or refused with a remedy."""

import csv
import gzip
import io
import json
import random
from datetime import UTC, date, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from calibd.connectors.base import SourceError
from calibd.connectors.files import FileOptions, loader, read_file
from calibd.store.times import parse_time

CLEAN = """\
question,probability,forecast_at,due_at,title,outcome
7,0.7,2024-01-15T09:30:00Z,2024-02-20,Rain in Zürich?,yes
8,0.125,2024-02-03T14:00:00Z,2024-03-31,Snow,no
9,0.5,2024-03-14T00:00:00Z,2024-12-31,Hail,
"""
EXPECTED = {
    "question": ["7", "8", "9"],
    "value": [0.7, 0.125, 0.5],
    "made_at": [parse_time("2024-01-15T09:30"), parse_time("2024-02-03T14:00"), parse_time("2024-03-14")],
    "due_at": [parse_time("2024-02-21") - 1, parse_time("2024-04-01") - 1, parse_time("2025-01-01") - 1],
    "title": ["Rain in Zürich?", "Snow", "Hail"],
    "outcome": [1, 0],
}
HEADER, *LINES = CLEAN.splitlines()
RECORDS = list(csv.DictReader(io.StringIO(CLEAN)))


@pytest.fixture
def read(tmp_path):
    def read(content, name="f.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        contents = read_file(path, FileOptions(**options), "s", parse_time("2040-01-01"))
        [page] = contents.iter_pages()
        return page

    return read


@pytest.fixture
def read_column(read):
    """Return a function that reads a page of rows that differ in one field."""

    def read_column(field, cells, **options):
        base = {"probability": "0.5", "forecast_at": "2020-01-01"}
        rows = pd.DataFrame(
            [{"question": f"q{index}", **base, field: cell} for index, cell in enumerate(cells)]
        )
        return read(rows.to_csv(index=False), **options)

    return read_column


def extract_fields(page):
    forecasts = page.forecasts[["question", "value", "made_at", "due_at"]].to_dict("list")
    return forecasts | {"title": list(page.questions["title"]), "outcome": list(page.resolutions["outcome"])}


def list_rejects(page):
    return sorted((json.loads(reject.payload)["line"], reject.reason) for reject in page.rejects)


def build_parquet(**changes):
    columns = {
        "question": [7.0, 8.0, 9.0],
        "probability": pa.array([0.7, 0.125, 0.5], pa.float32()),
        "forecast_at": pa.array(EXPECTED["made_at"], pa.timestamp("us", "Asia/Tokyo")),
        "due_at": [date(2024, 2, 20), date(2024, 3, 31), date(2024, 12, 31)],
        "title": pa.array(EXPECTED["title"]).dictionary_encode(),
        "outcome": [True, False, None],
    }
    pyarrow.parquet.write_table(pa.table(columns | changes), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


FILE_VARIANTS = {
    "clean": CLEAN,
    "a byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("0.", "0,"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title rows": "Prévisions 2024,,,,,\nquestion,\n\n" + CLEAN,
    "other header case": CLEAN.replace(HEADER, "Question,PROBABILITY,Forecast At, due-at,Title,Outcome"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "spaces before quotes": "\n".join('"' + line.replace(",", '", "') + '"' for line in (HEADER, *LINES)),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "blank last cells left out": CLEAN.replace("Hail,", "Hail"),
    "an index column": pd.DataFrame(RECORDS).to_csv(),
    "percent signs": CLEAN.replace("0.7", "70%").replace("0.125", "12.5 %"),
    "percentages": CLEAN.replace("0.7", "70").replace("0.125", "12.5").replace("0.5", "50"),
    "TRUE and FALSE": CLEAN.replace("yes", "TRUE").replace(",no", ",False").replace("Hail,", "Hail,N/A"),
    "ones and zeros": CLEAN.replace("yes", "1.0").replace(",no", ",0"),
    "ids as floats": CLEAN.replace("\n7,", "\n7.0,").replace("\n8,", "\n\uff18,"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON Lines": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "a JSON array": json.dumps(RECORDS, indent=2),
    "Parquet": build_parquet(),
    "Parquet with nanoseconds": build_parquet(
        forecast_at=pd.to_datetime(EXPECTED["made_at"], unit="us").as_unit("ns")
    ),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_read_file_gives_same_records_for_every_variant(read, variant):
    page = read(FILE_VARIANTS[variant])
    assert (extract_fields(page), page.rejects) == (EXPECTED, [])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_excel_encodings_need_no_option(read, encoding):
    page = read(CLEAN.encode(encoding))
    assert extract_fields(page) == EXPECTED
    assert any("read as Windows-1252" in note for note in page.notes) == (encoding == "cp1252")


def test_encoding_option_is_strict(read):
    assert extract_fields(read(CLEAN.encode("mac-roman"), encoding="mac-roman")) == EXPECTED
    with pytest.raises(SourceError, match=r"line 2 is not utf-8 text.*--encoding"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")


def test_decoding_handles_block_boundaries(read, monkeypatch):
    monkeypatch.setattr(loader, "_BLOCK_SIZE", 3)
    assert extract_fields(read(FILE_VARIANTS["a byte order mark and CRLF"])) == EXPECTED


@pytest.mark.parametrize(
    ("cell", "time"),
    [
        ("2024-03-14 15:09", "2024-03-14T15:09"),
        ("2024-03-14T15:09:26.535897+05:30", "2024-03-14T09:39:26.535897"),
        ("2024-03-14T15:09:26.123456789Z", "2024-03-14T15:09:26.123456"),
        ("2024-03-14 15:09:26 UTC", "2024-03-14T15:09:26"),
        ("2024/3/14", "2024-03-14"),
        ("20240314", "2024-03-14"),
        ("14.03.2024 15:09", "2024-03-14T15:09"),
        ("1.2.2024", "2024-02-01"),
        ("14/03/24", "2024-03-14"),
        ("3/14/2024 12:05 AM", "2024-03-14T00:05"),
        ("14-Mar-24", "2024-03-14"),
        ("March 14th, 2024 at 3pm", "2024-03-14T15:00"),
        ("Thu, 14 Mar 2024 15:09:26 -0500", "2024-03-14T20:09:26"),
        ("1710428966", "2024-03-14T15:09:26"),
        ("1710428966500", "2024-03-14T15:09:26.5"),
        ("45365.75", "2024-03-14T18:00"),
        ("0139-01-01", "0139-01-01"),
    ],
)
def test_time_parser_accepts_common_formats(read_column, cell, time):
    page = read_column("forecast_at", [cell, "2020-01-01"])
    assert list(page.forecasts["made_at"]) == [parse_time(time), parse_time("2020-01-01")]


@pytest.mark.parametrize("cell", ["2024-02-30", "soon", "2024-03-14 25:00", "2024-03-14 09:00 CST", "2024"])
def test_unparseable_time_rejects_row(read_column, cell):
    assert list_rejects(read_column("forecast_at", ["2020-01-01", cell])) == [(3, "unreadable forecast_at")]


def test_date_order_is_inferred_or_required(read_column):
    def parse_first_time(cells, **options):
        return read_column("forecast_at", cells, **options).forecasts["made_at"][0]

    assert (
        parse_first_time(["01/02/2024", "13/02/2024"])
        == parse_first_time(["01/02/2024"], date_order="dmy")
        == parse_time("2024-02-01")
    )
    assert (
        parse_first_time(["01/02/2024", "02/13/2024"])
        == parse_first_time(["01/02/2024"], date_order="mdy")
        == parse_time("2024-01-02")
    )
    with pytest.raises(SourceError, match=r"'01/02/2024' on line 2 is ambiguous.*--date-order"):
        parse_first_time(["01/02/2024"])
    with pytest.raises(SourceError, match=r"line 2 has the day first, but .* line 3 has the month first"):
        parse_first_time(["13/02/2024", "02/13/2024"])


def test_timezone_option_applies_only_to_naive_times(read_column):
    cells = ["2024-01-15 12:00", "2024-07-15 12:00", "2024-07-15 12:00Z", "2024-07-15", "2024-10-27 02:30"]
    page = read_column("forecast_at", cells, timezone="Europe/Berlin")
    utc = ["2024-01-15T11", "2024-07-15T10", "2024-07-15T12", "2024-07-14T22", "2024-10-27T01:30"]
    assert list(page.forecasts["made_at"]) == [parse_time(time) for time in utc]
    assert any("change of the clocks" in note and "line 6" in note for note in page.notes)


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["0", "1", "1e-3", ".5"], {}, [0, 1, 0.001, 0.5]),
        (["12.3%", "0.4", "0,5 %"], {}, [0.123, 0.4, 0.005]),
        (["70", "1", "0", "100"], {}, [0.7, 0.01, 0, 1]),
        (["70", "0.5"], {"probabilities": "percent"}, [0.7, 0.005]),
        (["0.1", "0.2", "0.3", "1.2"], {}, [0.1, 0.2, 0.3]),
    ],
)
def test_probability_scale_is_inferred(read_column, cells, options, values):
    assert list(read_column("probability", cells, **options).forecasts["value"]) == values


@pytest.mark.parametrize("cells", [["70", "0.5", "30"], ["70%", "1"], ["2.5", "3"], ["1", "1", "70", "80"]])
def test_ambiguous_scale_error_names_option(read_column, cells):
    with pytest.raises(SourceError, match=r"ambiguous.*line \d has.*--probabilities"):
        read_column("probability", cells)


def test_ambiguous_outcome_codes_require_option(read_column):
    with pytest.raises(SourceError, match=r"'-1' on line 3 is ambiguous.*--outcome no=-1"):
        read_column("outcome", ["1", "-1"])
    page = read_column("outcome", ["1", "-1.0", "Annulled", "0.5", "pending"], outcomes={"no": ["-1"]})
    assert list(page.resolutions["status"]) == ["resolved", "resolved", "void", "resolved"]
    assert list(page.resolutions["outcome"].dropna()) == [1, 0, 0.5]


def test_invalid_rows_are_rejected_with_line_numbers(read):
    invalid_rows = [
        "a,likely,2024-01-01,,,",
        ",0.5,2024-01-01,,,",
        '"open quote,0.5,2024-01-01,,,',
        "c,0,5,2024-01-01,,title,yes",
        "Total,1.325,,,,",
        "1.23457E+17,0.5,2024-01-01,,,",
    ]
    page = read("\n".join([HEADER, LINES[0], *invalid_rows, *LINES[1:], "d,0.5,2024-01-01,2024-0"]))
    assert extract_fields(page) == EXPECTED
    assert list_rejects(page) == [
        (3, "unreadable probability"),
        (4, "no question"),
        (5, "quote never closed"),
        (6, "more cells than headers"),
        (7, "no forecast_at"),
        (8, "question id rounded by a spreadsheet"),
        (11, "last row cut short"),
    ]


def test_joined_columns_produce_distinct_keys(read):
    text = "a,b,probability,forecast_at\nx+y,z,0.1,2024-01-01\nx,y+z,0.2,2024-01-01\nx,y,0.3,2024-01-01\n"
    questions = list(read(text, columns={"question": "a+b"}).forecasts["question"])
    assert (len(set(questions)), questions[2]) == (3, "x+y")


def test_changed_due_date_is_versioned_from_first_forecast_with_it(read):
    rows = ["q,0.3,2024-03-01,2024-09-30", "q,0.1,2024-01-01,2024-06-30", "q,0.2,2024-02-01,2024-06-30"]
    versions = read("\n".join(["question,probability,forecast_at,due_at", *rows])).questions
    assert list(versions["published_at"]) == [parse_time("2024-01-01"), parse_time("2024-03-01")]
    assert list(versions["due_at"]) == [parse_time("2024-07-01") - 1, parse_time("2024-10-01") - 1]


def test_conflicting_outcomes_are_both_rejected(read):
    page = read("question,outcome,resolved_at\nq,yes,2024-01-01\nq,no,2024-01-01\nr,no,2024-01-01\n")
    assert list(page.resolutions["question"]) == ["r"]
    assert [line for line, _ in list_rejects(page)] == [2, 3]


def test_names_differing_only_in_case_add_note(read_column):
    notes = read_column("forecaster", ["ana", "bob", "Ana"]).notes
    assert any("'ana' and 'Ana' are two forecasters" in note for note in notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no forecast, question or outcome"),
        ("id,p,when\n1,0.5,2024-01-01\n", "no column for question.*'id', 'p', 'when'.*--column question="),
        ("question,probability,probability,forecast_at\n", "two columns are named 'probability'"),
        (f"{HEADER}\nq,high,2024-01-01,,,\n", "no row is usable. Line 2: unreadable probability"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip file is cut short"),
        (build_parquet()[:-9], "Parquet file is cut short"),
        ('[{"a":' + "[" * 100_000, "not a whole JSON array"),
        (gzip.compress(b"0" * 2_000_000), "Split it"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_unreadable_file_error_names_file_and_cause(read, monkeypatch, content, message):
    monkeypatch.setattr(loader, "MAX_BYTES", 1_000_000)
    with pytest.raises(SourceError, match=f"f.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize("seed", range(20))
def test_csv_writer_output_round_trips(read, seed):
    rng = random.Random(seed)
    times = [rng.randrange(10**9, 2 * 10**9) for _ in range(30)]
    values = [rng.random() for _ in times]
    titles = ["<" + "".join(rng.choices("ab ,;|\t\"'é猫\n"[: 8 + seed % 5], k=9)) + ">" for _ in times]
    time_format = rng.choice(["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%b %d, %Y %I:%M:%S %p"])
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.writer(file := io.StringIO(), delimiter=rng.choice(",;\t|"), quoting=quoting)
    writer.writerow(["question", "title", "probability", "forecast_at"])
    formatted_times = [datetime.fromtimestamp(time, UTC).strftime(time_format) for time in times]
    writer.writerows(zip(range(30), titles, values, formatted_times, strict=True))
    page = read(file.getvalue())
    assert list(page.forecasts["value"]) == values
    assert list(page.forecasts["made_at"] // 10**6) == times
    assert list(page.questions["title"]) == titles


@pytest.mark.parametrize("variant", ["clean", "semicolons and decimal commas", "JSON Lines"])
def test_corrupted_file_yields_rows_or_source_error(read, variant):
    rng = random.Random(variant)
    for _ in range(40):
        text = list(FILE_VARIANTS[variant])
        for _ in range(rng.randint(1, 6)):
            text[rng.randrange(len(text))] = rng.choice(['"', "\n", ",", "\x00", "", "9999", "é", "-", "%"])
        try:
            page = read("".join(text))
        except SourceError as error:
            assert "f.csv: " in str(error)
        else:
            assert page.forecasts["value"].between(0, 1).all()
