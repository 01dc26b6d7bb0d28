"""`calibd.open`: the queries of the command line, on a database, with its options as keyword arguments."""

import os
import warnings
from collections.abc import Callable, Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Self, get_origin

import pandas as pd
import pyarrow as pa
from pydantic import ValidationError
from threadpoolctl import threadpool_limits

from calibd.daemon.cli.context import Context
from calibd.daemon.clock import system_clock
from calibd.daemon.config.loader import format_validation_error
from calibd.daemon.engine.engine import Engine
from calibd.daemon.errors import UserError
from calibd.daemon.library.results import QueryResult, Report, iter_leaderboard_rows, iter_list_rows
from calibd.daemon.queries.models.requests import EvaluationRequest, ReportRequest, Request
from calibd.daemon.queries.registry import QUERIES
from calibd.daemon.queries.responses import Document
lazy from calibd.daemon.exports.columns import get_export_schema
lazy from calibd.daemon.exports.tables import iter_table_partitions
lazy from calibd.daemon.render.annotated_report import annotate_report
lazy from calibd.daemon.render.html.standalone import render_report_file


class Store:
    """A calibd database. Each method takes the options of its command, such as `as_of="2026-07-01"`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.database.close()

    def report(self, **options: Any) -> Report:
        return build_report(self._engine, options, lambda: self._engine)

    def leaderboard(self, **options: Any) -> QueryResult:
        return QueryResult(self._run_query("leaderboard", options), iter_leaderboard_rows)

    def compare(self, a: str, b: str, **options: Any) -> QueryResult:
        """Compare two forecasters, each NAME or NAME@VERSION."""
        document = self._run_query("compare", {**options, "a": a, "b": b})
        return QueryResult(document, partial(iter_list_rows, "results"))

    def backtest(self, **options: Any) -> QueryResult:
        """Replay the alerts. `--from` is `from_`."""
        return QueryResult(self._run_query("backtest", options), partial(iter_list_rows, "alerts"))

    def forecasts(self, **options: Any) -> pd.DataFrame:
        """Return the table that `calibd export forecasts` writes."""
        return self._load_table("forecasts", options)

    def questions(self, **options: Any) -> pd.DataFrame:
        return self._load_table("questions", options)

    def outcomes(self, **options: Any) -> pd.DataFrame:
        return self._load_table("outcomes", options)

    def _run_query(self, name: str, options: Mapping[str, Any]) -> Document:
        query = QUERIES[name]
        return _run_query(self._engine, name, build_request(query.request_model, options), system_clock())

    def _load_table(self, name: str, options: Mapping[str, Any]) -> pd.DataFrame:
        plan = self._engine.plan(build_request(EvaluationRequest, options), system_clock())
        partitions = iter_table_partitions(name, self._engine, plan, partial(warnings.warn, stacklevel=4))
        frame: pd.DataFrame = pa.concat_tables(
            [get_export_schema(name).empty_table(), *partitions]
        ).to_pandas()
        return frame


def _run_query(engine: Engine, name: str, request: Request, now: int) -> Document:
    run_query = QUERIES[name].load_function()
    # As on the command line: BLAS threads compete with the engine's, and change the rounding of sums.
    with threadpool_limits(1, "blas"):
        return run_query(engine, request, now)


def build_report(
    engine: Engine, options: Mapping[str, Any], get_display_engine: Callable[[], Engine]
) -> Report:
    """Run the report on `engine`. `get_display_engine` is called when the report is displayed."""
    request, now = build_request(ReportRequest, options), system_clock()
    document = _run_query(engine, "report", request, now)
    return Report(
        document,
        lambda: annotate_report(get_display_engine(), request, document, now),
        lambda: render_report_file(get_display_engine(), request, document, now),
    )


def open_store(
    database: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None
) -> Store:
    """Open a SQLite path or a PostgreSQL URL. The defaults are those of `--db` and `--config`."""
    return Store(
        Context(
            None if config is None else Path(config),
            None if database is None else os.fspath(database),
            system_clock,
        ).engine
    )


def build_request[Model: Request](model: type[Model], options: Mapping[str, Any]) -> Model:
    """Validate `options`. A repeatable one may be a single value, a time a `datetime`, and `where` a dict."""
    values = {}
    for option, value in options.items():
        name = option.removesuffix("_")
        is_repeatable = (
            name in model.model_fields and get_origin(model.model_fields[name].annotation) is tuple
        )
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        elif isinstance(value, date):
            value = value.isoformat()
        if value is not None:
            values[name] = [value] if is_repeatable and isinstance(value, str | int) else value
    try:
        request = model.model_validate(values)
    except ValidationError as error:
        raise UserError(format_validation_error(error, model=model)) from None
    request.to_query()  # raises before any data is read
    return request
