"""Read one sheet of an xlsx, xls or ods workbook, as the delimited text that a spreadsheet would save."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from zipfile import BadZipFile, ZipFile

lazy from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnMatcher
from calibd.connectors.files.formats.delimited import read_delimited
from calibd.connectors.files.formats.table import IncompleteFileError, TextTable
from calibd.connectors.files.options import format_option_hint, quote_value, quote_values

WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MAX_UNPACKED_BYTES = 1 << 30


def read_workbook(data: bytes, matcher: ColumnMatcher, sheet: str | None) -> TextTable:
    """Read the sheet named `sheet`, or else the only visible sheet that has the required columns."""
    with _translate_errors():
        _check_unpacked_size(data)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    sheets = [entry for entry in workbook.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
    names = [entry.name for entry in sheets]
    if sheet is not None and sheet not in names:
        raise SourceError(f"it has no sheet {quote_value(sheet)}. Its sheets are {quote_values(names)}.")
    visible = [entry.name for entry in sheets if entry.visible == SheetVisibleEnum.Visible]
    tables, errors = {}, {}
    for name in visible if sheet is None else [sheet]:
        with _translate_errors():
            text = _format_sheet(workbook, name)
        try:
            if text.strip():
                tables[name] = read_delimited(text, matcher, finished=True, allow_spaces=False)
        except SourceError as error:
            errors[name] = f"sheet {quote_value(name)}: {error}"
    hint = format_option_hint("sheet", "NAME")
    if len(tables) > 1:
        raise SourceError(f"the sheets {quote_values([*tables])} all have data. Choose one with {hint}.")
    if tables:
        return next(iter(tables.values()))
    if not errors:
        raise SourceError(f"there are no cells to read. Its sheets are {quote_values(names)}; see {hint}.")
    first_error, others = next(iter(errors.values())), [*errors][1:]
    raise SourceError(first_error + (f" To read {quote_values(others)}, give {hint}." if others else ""))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except PasswordError:
        raise SourceError("the workbook has a password. Save a copy without it.") from None
    except CalamineError as error:
        raise IncompleteFileError(
            f"it is not a readable workbook ({error}). Save the sheet as CSV, or unpack the archive."
        ) from None


def _check_unpacked_size(data: bytes) -> None:
    with suppress(BadZipFile), ZipFile(io.BytesIO(data)) as archive:  # xls is no zip archive
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise SourceError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save the sheet as CSV.")


def _format_sheet(workbook: CalamineWorkbook, name: str) -> bytes:
    """Return the sheet as CSV with one line a row, so that line numbers are the sheet's row numbers."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # calamine returns midnight as a date, and a date alone can mean the end of the day.
    timed_columns = {index for row in rows for index, cell in enumerate(row) if type(cell) is datetime}
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_format_cell(cell, index in timed_columns) for index, cell in enumerate(row)] for row in rows
    )
    return text.getvalue().encode()


def _format_cell(cell: object, has_time: bool) -> str:
    if isinstance(cell, str):
        return cell.replace("\r", "").replace("\n", " ")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if has_time and type(cell) is date:
        return str(datetime.combine(cell, time()))
    return cell.value if isinstance(cell, CellError) else str(cell)
