"""Convert columns that are separated by spaces, as R and pandas print them, to comma-separated text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnMatcher

_OCCUPANCY = bytes(code != ord(" ") for code in range(256))
_RULE = re.compile(r"[-=+ ]*")  # a blank line, or the line under a header


def convert_aligned_text(data: bytes, header_index: int, matcher: ColumnMatcher) -> bytes:
    """Return CSV with a line for each line of `data`. The lines above the header become blank."""
    lines = data.decode().split("\n")[header_index:]
    lines = ["" if _RULE.fullmatch(line) else line for line in lines]
    split_cells: Callable[[str], list[str]] = _split_at_spaces
    bounds, words = _find_column_bounds(lines), _split_at_spaces(lines[0])

    def split_at_bounds(line: str) -> list[str]:
        return [line[start:end].strip() for start, end in bounds]

    headers = split_at_bounds(lines[0])
    # Only positions show which cell is blank, and which space is within a cell.
    if '"' not in lines[0] and (
        headers == words or matcher.count_fields(headers) >= max(1, matcher.count_fields(words))
    ):
        split_cells = split_at_bounds
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_iter_rows(lines, split_cells, header_index + 1))
    return ("\n" * header_index + text.getvalue().removesuffix("\n")).encode()


def _split_at_spaces(line: str) -> list[str]:
    try:
        return next(csv.reader([line.strip()], delimiter=" ", skipinitialspace=True))
    except csv.Error:
        return []


def _iter_rows(
    lines: Sequence[str], split_cells: Callable[[str], list[str]], start: int
) -> Iterator[list[str]]:
    width = len(split_cells(lines[0]))
    for number, line in enumerate(lines, start):
        cells = split_cells(line) if line else []
        if line and len(cells) != width:
            raise SourceError(
                f"its columns are separated by spaces and not aligned, and line {number} has "
                f"{len(cells)} cells for {width} headers. Save it with a comma, semicolon, tab or bar "
                "between columns."
            )
        yield cells


def _find_column_bounds(lines: Sequence[str]) -> list[tuple[int, int]]:
    """Return the start and end of each column: the runs of positions that are not blank in every line."""
    occupied = 0
    for line in lines:
        occupied |= int.from_bytes(line.encode("ascii", "replace").translate(_OCCUPANCY), "little")
    mask = occupied.to_bytes(max(map(len, lines)), "little")
    bounds = [match.span() for match in re.finditer(b"\x01+", mask)]
    # A run without a header, such as the time after a date, joins its nearer neighbour. The first may be
    # row numbers instead.
    index = 0
    while index < len(bounds):
        start, end = bounds[index]
        gap_before = start - bounds[index - 1][1] if index else len(mask)
        gap_after = bounds[index + 1][0] - end if index + 1 < len(bounds) else len(mask)
        is_row_number = index == 0 and all(line[start:end].strip().isdigit() for line in lines[1:] if line)
        if lines[0][start:end].strip() or is_row_number or (index == 0 and gap_after > 1):
            index += 1
            continue
        left = index - 1 if gap_before < gap_after else index
        bounds[left : left + 2] = [(bounds[left][0], bounds[left + 1][1])]
        index = left
    return bounds
