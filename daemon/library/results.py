"""A query's response, as a dict, a DataFrame, a plot or a notebook's output."""

import html
import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from calibd.daemon.queries.responses import Document
lazy from calibd.daemon.render.plot import plot_reliability_figure
lazy from calibd.daemon.render.text.report import print_report

type Row = dict[str, Any]

_SUBJECT_FIELDS = ("source", "forecaster", "version", "target", "kind")
_COUNT_FIELDS = ("questions", "forecasts", "groups")


class QueryResult:
    """The response to a query, with `iter_rows` to lay it out as a table."""

    def __init__(self, document: Document, iter_rows: Callable[[Document], Iterator[Row]]) -> None:
        self._json, self._iter_rows = json.dumps(document, allow_nan=False), iter_rows

    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints with `--json`."""
        return dict(json.loads(self._json))

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each result, entry or alert. A figure that is unknown is NaN."""
        return pd.DataFrame(self._iter_rows(self.to_dict()))

    def __repr__(self) -> str:
        return repr(self.to_frame())

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=100)


class Report(QueryResult):
    """A calibration report. After `evaluate`, `imported` is what `calibd import --json` prints."""

    def __init__(
        self, document: Document, annotate: Callable[[], Document], render_page: Callable[[], str]
    ) -> None:
        super().__init__(document, _iter_report_rows)
        self._annotate, self._render_page = annotate, render_page
        self.imported: dict[str, Any] | None = None

    def plot(self) -> Figure:
        """Return the reliability diagrams as a Matplotlib figure."""
        return plot_reliability_figure([self.to_dict()])

    def to_html(self) -> str:
        """Return the page that `calibd report --html` writes."""
        return self._render_page()

    def __repr__(self) -> str:
        with redirect_stdout(io.StringIO()) as text:
            print_report(self._annotate())
        return text.getvalue()

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        style = "width: 100%; height: 720px; border: 0"
        return (
            f'<iframe sandbox title="Report" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def _select_fields(document: Document, *names: str) -> Row:
    return {name: document[name] for name in names if name in document}


def _flatten_interval(name: str, value: float | None, interval: list[float] | None) -> Row:
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _flatten_summary(summary: Document) -> Row:
    row = _select_fields(summary, *_COUNT_FIELDS)
    for name, value in summary["scores"].items():
        row |= _flatten_interval(name, value, summary["intervals"].get(name))
    return row | {"verdict": summary.get("verdict", {}).get("finding")}


def _iter_report_rows(report: Document) -> Iterator[Row]:
    """Yield each result, and then each of its parts, whose value is in a column named after `by`."""
    for result in report["results"]:
        subject = _select_fields(result, *_SUBJECT_FIELDS) | ({result["by"]: None} if result["by"] else {})
        yield {**subject, **_flatten_summary(result), "excluded": sum(result["excluded"].values())}
        for part in result["parts"]:
            yield {**subject, result["by"]: part["part"], **_flatten_summary(part)}


def iter_leaderboard_rows(leaderboard: Document) -> Iterator[Row]:
    for board in leaderboard["boards"]:
        for ranking in (board, *board["parts"]):
            labels = _select_fields(board, "target", "kind") | (
                {board["by"]: ranking.get("part")} if board["by"] else {}
            )
            for entry in ranking["entries"]:
                skill = entry["skill"].get(ranking["ranked_by"], {}).get("relative") or {}
                yield {
                    **labels,
                    **_select_fields(entry, "rank", *_SUBJECT_FIELDS, *_COUNT_FIELDS),
                    **_flatten_interval("relative_skill", skill.get("value"), skill.get("interval")),
                    **entry["scores"],
                }


def iter_list_rows(key: str, document: Document) -> Iterator[Row]:
    """Yield each item of the list `key`, with the fields of nested objects as PARENT_FIELD."""
    return (dict(_iter_nested_fields(item, "")) for item in document[key])


def _iter_nested_fields(item: Document, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in item.items():
        if isinstance(value, Mapping):
            yield from _iter_nested_fields(value, f"{prefix}{name}_")
        else:
            yield prefix + name, value
