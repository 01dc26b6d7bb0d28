"""`calibd.evaluate`: import a DataFrame into memory or a temporary database, and report on it."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa
from pydantic import ValidationError

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnMatcher
from calibd.connectors.files.options import FileOptions
from calibd.daemon.clock import system_clock
from calibd.daemon.config.loader import format_validation_error
from calibd.daemon.config.models import Config
from calibd.daemon.engine.engine import Engine
from calibd.daemon.errors import UserError
from calibd.daemon.ingest.file_import import FileImport
from calibd.daemon.library.memory import MemoryEngine, MemoryImport
from calibd.daemon.library.results import Report
from calibd.daemon.library.store import Store, build_report, build_request
from calibd.daemon.queries.models.requests import ReportRequest
from calibd.store.connection.database import Database
from calibd.store.writing.memory import MemoryPage, insert_segment_examples

# The command line repeats these options, and a config gives them in the plural.
_CONFIG_NAMES = frozendict(column="columns", outcome="outcomes", segment="segments")


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


type Frame = pd.DataFrame | ArrowStream


def evaluate(frame: Frame, *more_frames: Frame, source: str = "data", **options: Any) -> Report:
    """Return the report on `frame`, which has the columns of a file. `more_frames` may hold the outcomes.

    `options` are those of `calibd import` and `calibd report`. Rows that are set aside raise a warning.
    """
    file_options, report_options = _split_options(options)
    build_request(ReportRequest, report_options)
    now = system_clock()
    # A shallow copy shares its data until the caller changes the original.
    frames = [
        table.copy(deep=False) if isinstance(table, pd.DataFrame) else _convert_to_arrow(table)
        for table in (frame, *more_frames)
    ]
    # Creating the database and loading SciPy overlap with parsing, during which Arrow releases the GIL.
    with ThreadPoolExecutor(1) as executor:
        get_engine = executor.submit(_create_engine).result
        executor.submit(import_module, "scipy.special")
        pages: list[MemoryPage] = []
        is_in_memory = not more_frames and _is_self_contained(frames[0], file_options)
        create_importer = partial(MemoryImport, pages=pages) if is_in_memory else FileImport
        imported = _import_frames(create_importer, get_engine, source, now, frames, file_options)
    engine = get_engine()

    @cache
    def store_frames() -> Engine:
        """Displaying the report takes other queries. With the same `now`, they see the same view."""
        stored = _create_engine()
        _import_frames(FileImport, lambda: stored, source, now, frames, file_options)
        return stored

    if is_in_memory:
        with engine.database.write() as sql:
            insert_segment_examples(sql, pages)
        memory_engine = MemoryEngine(engine.database, engine.config, pages)
        report = build_report(memory_engine, report_options, store_frames)
    else:
        report = Store(engine).report(**report_options)
    for reason, rejects in imported["set_aside"].items():
        warnings.warn(
            f"Set aside, {reason}: {rejects['count']:,}, such as {rejects['examples'][0]}", stacklevel=2
        )
    report.imported = imported
    return report


def _create_engine() -> Engine:
    """Return an engine on a new database, which is deleted with the engine."""
    directory = tempfile.mkdtemp(prefix="calibd-")
    engine = Engine(
        database := Database(str(Path(directory, "frame.db"))), Config.model_validate({"cache": False})
    )
    weakref.finalize(engine, _delete_database, database, directory)
    return engine


def _is_self_contained(frame: Any, options: FileOptions) -> bool:
    """Return whether `frame` has neither another source's questions nor, as an export may, a crowd."""
    try:
        layout = ColumnMatcher(options).build_layout(_convert_to_arrow(frame[:0]).column_names)
    except SourceError:
        return False  # the import reports it
    fields = {*layout.column_indices, *options.set}
    return not (layout.is_export or options.question_source or "question_source" in fields)


def _import_frames(
    create_importer: Callable[..., FileImport],
    get_engine: Callable[[], Engine],
    source: str,
    now: int,
    frames: Sequence[Frame],
    options: FileOptions,
) -> dict[str, Any]:
    is_shared = len(frames) > 1
    importer = create_importer(source, None, lambda: now, lambda: get_engine().database)
    for number, table in enumerate(frames, start=1):
        label = f"frame {number}" if is_shared else "frame"
        try:
            importer.add_table(label, _convert_to_arrow(table), options, is_shared=is_shared)
        except SourceError as error:
            raise UserError(f"{label}: {error}") from None
    return importer.finish() or {}


def _delete_database(database: Database, directory: str) -> None:
    database.close()
    shutil.rmtree(directory, ignore_errors=True)


def _split_options(options: Mapping[str, Any]) -> tuple[FileOptions, dict[str, Any]]:
    named = {_CONFIG_NAMES.get(name, name): value for name, value in options.items() if value is not None}
    report_options = {name: named[name] for name in named.keys() & ReportRequest.model_fields}
    file_values = {name: value for name, value in named.items() if name not in report_options}
    if isinstance(forecaster := named.get("forecaster"), str):  # names the rows that have none, too
        file_values["forecaster"] = forecaster
    try:
        return FileOptions.model_validate(file_values), report_options
    except ValidationError as error:
        raise UserError(format_validation_error(error, model=FileOptions)) from None


def _convert_to_arrow(frame: Frame) -> pa.Table:
    if not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "__arrow_c_stream__"):
            raise UserError(f"expected a DataFrame or an Arrow stream, not {type(frame).__name__}")
        return pa.table(frame)
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_convert_column(frame.iloc[:, index]) for index in range(frame.shape[1])]
    return pa.Table.from_arrays(columns, [str(name) for name in frame.columns])


def _convert_column(column: pd.Series[Any]) -> Any:
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError:  # objects of mixed types, such as True and "void"
        return pa.array(column.astype("str"), from_pandas=True)
