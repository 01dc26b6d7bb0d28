"""`calibd import`: store the contents of files or of an epidemic hub's directory."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError
lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress

from calibd.connectors.base import SourceError, SourceSettings, parse_duration
from calibd.connectors.files.options import FileOptions, quote_value
from calibd.daemon.cli.context import Context
from calibd.daemon.cli.options import refuse_options
from calibd.daemon.config.loader import SOURCE_NAME_PATTERN, SOURCE_NAME_REQUIREMENT, format_validation_error
from calibd.daemon.errors import UserError
from calibd.daemon.text import sanitize_text
from calibd.store.errors import MissingStoreError
lazy from calibd.connectors.files.loader import list_data_files
lazy from calibd.connectors.files.order import FileDeferred, FileQueue
lazy from calibd.connectors.hub import is_hub
lazy from calibd.daemon.ingest.file_import import FileImport
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.import_summary import print_import_summary
lazy from calibd.store.connection.database import Database
lazy from calibd.store.connection.dry_run import open_dry_run
lazy from calibd.store.writing.ingest import Transactions

_FILE_OPTIONS = (
    *("restore", "column", "outcome", "timezone", "date_order", "probabilities", "encoding", "sheet"),
    *("forecaster", "question_source", "by_date", "step", "wide", "set", "segment"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="CSV, Parquet, JSON Lines or a workbook; a directory; a hub; or a database URL",
    )
    add("--source", required=True, metavar="NAME", help="the name to store it under")
    add("--dry-run", action="store_true", help="show what would be added, and store nothing")
    add("--restore", action="store_true", help="let the files' values replace stored corrections")
    add("--json", action="store_true", help="print the summary as JSON")
    add("--query", action="append", metavar="SQL", help="to run on the database; repeat it for outcomes")
    add("--timeout", type=_validate_duration, metavar="5m", help="the longest wait for a query's rows")
    add = parser.add_argument_group("how to read files").add_argument
    add(
        "--column",
        action="append",
        type=_parse_key_value,
        metavar="FIELD=HEADER",
        help="a+b joins several headers; FIELD= leaves the field unread",
    )
    add(
        "--outcome",
        action="append",
        type=_parse_key_value,
        metavar="MEANING=WORD",
        help="such as void=-1 or yes=won",
    )
    add(
        "--wide",
        action="append",
        type=_parse_key_value,
        metavar="FIELD=PATTERN",
        help="each matching header is a forecaster, version, question, lead, option, quantile or sample",
    )
    add(
        "--set",
        action="append",
        type=_parse_key_value,
        metavar="FIELD=VALUE",
        help="for a missing column: a constant, due_at=forecast_at+30d, or 'question=#row'",
    )
    add("--segment", action="append", metavar="COLUMN", help="keep it as a dimension, for --where and --by")
    add("--timezone", action="append", metavar="[FIELD=]ZONE", help="of times without one; default: UTC")
    add("--date-order", choices=["dmy", "mdy"], help="for dates such as 01/02/2026")
    add("--probabilities", choices=["fraction", "percent"], help="for numbers without a percent sign")
    add("--encoding", help="of text that is not UTF-8, UTF-16 or Windows-1252")
    add("--sheet", metavar="NAME", help="of a workbook in which several have data")
    add("--forecaster", metavar="NAME", help="for rows that name none (default: the source's name)")
    add("--question-source", metavar="NAME", help="another source that follows and resolves the questions")
    add("--by-date", action="store_const", const=True, help="questions ask if something happens by due_at")
    add("--step", type=_validate_duration, metavar="1h", help="the rows are prices, observed this regularly")
    add = parser.add_argument_group("how to read a hubverse hub's truth").add_argument
    add("--truth-file", action="append", metavar="PATTERN", help="such as 'target-data/latest-*.csv'")
    add(
        "--truth-column",
        action="append",
        type=_parse_key_value,
        metavar="NAME=HEADER",
        help="such as target_end_date=truth_date",
    )


def _parse_key_value(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{quote_value(text)} needs an equals sign")
    return name.strip(), value


def _validate_duration(text: str) -> str:
    try:
        parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def run(args: argparse.Namespace, context: Context) -> int:
    if not SOURCE_NAME_PATTERN.fullmatch(args.source):
        raise UserError(f"{quote_value(args.source)} cannot name a source: {SOURCE_NAME_REQUIREMENT}")
    source_settings = context.config.sources.get(args.source)
    options = _build_file_options(args, source_settings)
    if (args.query or any("://" in path for path in args.paths)) and (not args.query or len(args.paths) > 1):
        raise UserError("to import from a database, give one URL and --query 'SELECT ...'")
    if not args.query:
        refuse_options(args, ["timeout"], "an import without --query")
    paths = [] if args.query else [*_expand_path(Path(path)) for path in args.paths]
    if not any(path.is_dir() for path in paths):
        refuse_options(args, ["truth_file", "truth_column"], "an import of files")
    if paths and all(path.is_dir() for path in paths):
        refuse_options(args, _FILE_OPTIONS, "an import of a hub")
    with ExitStack() as stack:
        importer = FileImport(
            args.source,
            source_settings,
            context.clock,
            lambda: _open_store(context, stack, args.source, dry_run=args.dry_run),
            lambda: _find_store(context),
        )
        if args.query:
            with _collect_errors(importer.errors):
                timeout = parse_duration(args.timeout) if args.timeout else None
                importer.add_queries(args.paths[0], args.query, options, timeout, restore=args.restore)
        for path in (queue := FileQueue(paths)):
            with suppress(FileDeferred), _collect_errors(importer.errors), _show_progress(path) as advance:
                if path.is_dir():
                    importer.add_hub(path, _get_truth_settings(args), advance)
                else:
                    importer.add_file(
                        path,
                        options,
                        advance,
                        allow_missing_columns=len(paths) > 1,
                        restore=args.restore,
                        queue=queue,
                    )
        summary = importer.finish()
    if summary and args.json:
        print_json({"source": args.source, "dry_run": args.dry_run, **summary})
    elif summary:
        print_import_summary(summary, args.source, dry_run=args.dry_run)
    for message in importer.errors:
        print(f"calibd: {sanitize_text(message)}", file=sys.stderr)
    return 1 if importer.errors else 0


@contextmanager
def _collect_errors(messages: list[str]) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        messages.append(str(error))


def _get_truth_settings(args: argparse.Namespace) -> dict[str, Any]:
    overrides = {"truth_files": tuple(args.truth_file or ()), "truth_columns": dict(args.truth_column or ())}
    return {name: value for name, value in overrides.items() if value}


def _build_file_options(args: argparse.Namespace, source_settings: SourceSettings | None) -> FileOptions:
    """Return the source's configured file options, overridden by the command line."""
    base = source_settings if isinstance(source_settings, FileOptions) else FileOptions()
    overrides = {
        name: value for name, value in vars(args).items() if name in FileOptions.model_fields and value
    }
    overrides["columns"] = base.columns | dict(args.column or ())
    overrides["set"] = base.set | dict(args.set or ())
    overrides["segments"] = list(dict.fromkeys([*base.segments, *(args.segment or ())]))
    overrides["wide"] = base.wide | {
        field: [pattern for name, pattern in args.wide if name == field] for field, _ in args.wide or ()
    }
    overrides["outcomes"] = outcomes = defaultdict(
        list, {key: [*words] for key, words in base.outcomes.items()}
    )
    for meaning, word in args.outcome or ():
        outcomes[meaning].append(word)
    zones = {name: zone for name, _, zone in (text.rpartition("=") for text in args.timezone or ())}
    overrides["timezone"], overrides["timezones"] = zones.pop("", base.timezone), base.timezones | zones
    try:
        validated = FileOptions.model_validate(overrides)
    except ValidationError as error:
        raise UserError(format_validation_error(error)) from None
    return base.model_copy(update={name: getattr(validated, name) for name in overrides})


def _expand_path(path: Path) -> list[Path]:
    """Return a file or a hub unchanged, and the data files of any other directory."""
    if not path.is_dir():
        return [path]
    if is_hub(path):
        return [path]
    if files := list_data_files(path):
        return files
    raise UserError(f"{path} is no epidemic hub, and holds no CSV, Parquet, JSON Lines or workbook file")


def _find_store(context: Context) -> Transactions | None:
    try:
        return context.database()
    except MissingStoreError:
        return None


def _open_store(context: Context, stack: ExitStack, source: str, *, dry_run: bool) -> Transactions:
    if not dry_run:
        return context.database(create=True)
    try:
        return stack.enter_context(open_dry_run(context.database(), source))
    except MissingStoreError:
        return stack.enter_context(Database(f"{stack.enter_context(TemporaryDirectory())}/dry-run.db"))


@contextmanager
def _show_progress(path: Path) -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(sanitize_text(path.name)), total=None)
        yield lambda fraction: bar.update(task, total=1, completed=fraction)
