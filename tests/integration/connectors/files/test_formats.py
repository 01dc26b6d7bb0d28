"""Workbooks, space-separated text and partitioned Parquet give the same report as CSV."""

import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest

from calibd.connectors.files.formats import workbook
from tests.support.helpers import run_calibd

FRAME = pd.DataFrame(
    {
        "question": ["rain in Köln", "snow", "hail"],
        "forecaster": ["model a", "model a", "model a"],
        "outcome": ["yes", "no", ""],
        "probability": [0.8, 0.1, 0.25],
        "forecast_at": pd.to_datetime(["2026-04-01 09:30", "2026-04-02 00:00", "2026-04-03 18:00"]),
        "due_at": pd.to_datetime(["2026-04-08 00:00", "2026-04-09 12:00", "2026-04-10 12:00"]),
    }
)


def import_rows(path, *options):
    """Import `path` into a source of its own, and return the stored forecasts and outcomes."""
    source = path.name.replace(".", "-")
    summary = run_calibd("import", path, "--source", source, "--json", *options).json
    assert summary["set_aside"] == {}
    run_calibd("export", "forecasts", "--source", source, "--output", exported := f"{source}.csv")
    forecasts = pd.read_csv(exported).replace(":00.000000Z", "", regex=True)
    columns = ["question", "forecaster", "probability", "forecast_at", "due_at"]
    return sorted(forecasts[columns].to_numpy().tolist()), summary["outcomes"]["added"]


EXPECTED = (
    [
        ["hail", "model a", 0.25, "2026-04-03 18:00", "2026-04-10 12:00"],
        ["rain in Köln", "model a", 0.8, "2026-04-01 09:30", "2026-04-08 00:00"],
        ["snow", "model a", 0.1, "2026-04-02 00:00", "2026-04-09 12:00"],
    ],
    2,
)


def write_xlsx(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


ROWS = [[*FRAME.columns], *FRAME.to_numpy().tolist()]


def test_xlsx_finds_the_sheet_with_data_and_keeps_midnight(db, tmp_path):
    path = write_xlsx(tmp_path / "f.xlsx", notes=[["read me"]], data=[["Forecasts"], [], *ROWS])
    assert import_rows(path) == EXPECTED


def test_xlsx_with_two_data_sheets_requires_sheet_option(db, tmp_path):
    path = write_xlsx(tmp_path / "f.xlsx", old=ROWS[:2], new=ROWS)
    assert (
        "'old', 'new' all have data. Choose one with --sheet"
        in run_calibd("import", path, "--source", "s").err
    )
    assert "no sheet 'x'" in run_calibd("import", path, "--source", "s", "--sheet", "x").err
    assert import_rows(path, "--sheet", "new") == EXPECTED


def test_xlsx_error_cell_is_set_aside_with_its_row_number(db, tmp_path):
    broken = ["fog\nat noon", "m", "no", "#DIV/0!", date(2026, 4, 1), date(2026, 4, 2)]
    path = write_xlsx(tmp_path / "f.xlsx", data=[[], *ROWS, broken])
    set_aside = run_calibd("import", path, "--source", "s", "--json").json["set_aside"]
    assert "line 6" in set_aside["unreadable probability"]["examples"][0]


def test_oversized_workbooks_are_refused(db, tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(path := tmp_path / "f.xlsx")
    assert "Cell limit exceeded" in run_calibd("import", path, "--source", "s").err
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 100)
    assert "it unpacks to over" in run_calibd("import", path, "--source", "s").err


def test_ods(db, tmp_path):
    def format_cell(cell):
        if isinstance(cell, datetime):
            return f'<table:table-cell office:value-type="date" office:date-value="{cell.isoformat()}"/>'
        if isinstance(cell, float):
            return f'<table:table-cell office:value-type="percentage" office:value="{cell}"/>'
        return f'<table:table-cell office:value-type="string"><text:p>{cell}</text:p></table:table-cell>'

    rows = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in ROWS)
    with zipfile.ZipFile(path := tmp_path / "f.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="data">{rows}</table:table>')
    assert import_rows(path) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_string(),
        FRAME.to_string(index=False),
        FRAME.to_csv(sep=" ", index=False, quoting=1),
        "My forecasts\n\n" + "".join("".join(f"{cell!s:22}" for cell in row).rstrip() + "\n" for row in ROWS),
    ],
    ids=["pandas", "pandas without index", "quoted", "left-aligned"],
)
def test_space_separated_text(db, tmp_path, text):
    (path := tmp_path / "f.txt").write_text(text)
    assert import_rows(path) == EXPECTED


def test_partitioned_parquet_takes_columns_from_directory_names(db, tmp_path):
    frame = FRAME.assign(outcome=["yes", "no", None])
    frame.to_parquet(path := tmp_path / "table", partition_cols=["forecaster", "outcome"])
    (path / "_SUCCESS").touch()
    assert import_rows(path) == EXPECTED
