"""`calibd export`: write a table, past scores as OpenMetrics, or a hub submission."""

import argparse
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

lazy from rich.console import Console
lazy from rich.progress import track

from calibd.connectors.base import parse_duration
from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.config.monitors import Selection
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models.requests import EvaluationRequest
from calibd.daemon.text import sanitize_text
from calibd.store.times import DAY, parse_time
lazy from calibd.daemon.engine.planner import Plan
lazy from calibd.daemon.exports.columns import COLUMNS, get_export_schema
lazy from calibd.daemon.exports.formats import open_atomic_output, write_csv, write_parquet
lazy from calibd.daemon.exports.openmetrics import iter_openmetrics
lazy from calibd.daemon.exports.submission import build_submission_csv
lazy from calibd.daemon.exports.tables import iter_table_partitions
lazy from calibd.store.reading.facts import View

MAX_TIMESTAMPS = 10_000

# Option -> the exports that it applies to. `metrics` rejects every selection option with its own message.
_EXPORTS_BY_OPTION = frozendict(
    {
        "format": COLUMNS,
        **dict.fromkeys(["from", "every", "label"], ("metrics",)),
        **dict.fromkeys(["round", "hub"], ("submission",)),
        **dict.fromkeys(["pool", "sample", "grace", "correction", "scale"], ("forecasts", "metrics")),
        **dict.fromkeys(["window", "due_from", "due_to"], (*COLUMNS, "metrics")),
        "truth": ("forecasts", "questions", "metrics"),
        "include_late": ("forecasts", "submission", "metrics"),
    }
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("export_type", nargs="?", choices=[*COLUMNS, "metrics", "submission"], default="forecasts")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--force", action="store_true", help="replace the file if it exists")
    add("--format", choices=["csv", "parquet"], help="of a table; default: by the file's suffix, or csv")
    options.add_request_options(parser, EvaluationRequest)
    add = parser.add_argument_group("metrics: past scores as OpenMetrics, up to --as-of").add_argument
    add("--from", metavar="T", help="default: a year before")
    add("--every", metavar="TIME", help="default: 1d")
    add("--label", action="append", metavar="NAME=VALUE", help="add it to each series, such as job=calibd")
    add = parser.add_argument_group(
        "submission: one --forecaster's file for a hubverse or legacy COVID hub"
    ).add_argument
    add("--round", metavar="ID", help="such as 2026-01-10")
    add("--hub", type=Path, metavar="DIRECTORY", help="a clone of the hub, whose rules the file must meet")


def run(args: argparse.Namespace, context: Context) -> int:
    inapplicable = (field for field, exports in _EXPORTS_BY_OPTION.items() if args.export_type not in exports)
    options.refuse_options(args, inapplicable, f"an export of {args.export_type}")
    if not args.output:
        options.refuse_options(args, ["force"], "an export without --output")
    plan = context.engine.plan(options.build_request(EvaluationRequest, args), context.clock())
    for note in plan.notes:
        _print_warning(note)
    if args.output and args.output.resolve() == context.database().path:
        raise UserError(f"{args.output} is the database. Name another file")
    with open_atomic_output(args.output, replace=args.force) as file:
        export = {"metrics": _export_metrics, "submission": _export_submission}.get(
            args.export_type, _export_table
        )
        export(args, context, plan, file)
    return 0


def _print_warning(text: str) -> None:
    print(sanitize_text(text), file=sys.stderr)


def _export_table(args: argparse.Namespace, context: Context, plan: Plan, file: BinaryIO) -> None:
    has_parquet_suffix = args.output and args.output.suffix.lower() == ".parquet"
    is_parquet = args.format == "parquet" or (has_parquet_suffix and not args.format)
    if is_parquet and file.isatty():
        raise UserError("Parquet is not for a terminal. Name a file with --output")
    partitions = iter_table_partitions(
        args.export_type, context.engine, replace(plan, notes=[]), _print_warning
    )
    (write_parquet if is_parquet else write_csv)(file, get_export_schema(args.export_type), partitions)


def _export_metrics(args: argparse.Namespace, context: Context, plan: Plan, file: BinaryIO) -> None:
    query = options.build_request(EvaluationRequest, args).to_query()
    if query.monitor is not None or query.selection != Selection():
        raise UserError("metrics follow the config's monitors, as the live ones do; choose by --source alone")
    labels = dict(text.partition("=")[::2] for text in args.label or ())
    if not all(re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) and value for name, value in labels.items()):
        raise UserError("--label: expected NAME=VALUE, such as job=calibd")
    if len(labels) < len(args.label or ()):
        raise UserError("--label: a name is repeated; give each once")
    views = [
        (source, View(time, plan.view.batch)) for source in plan.monitors for time in _list_times(args, plan)
    ]
    tracked_views = track(views, "Evaluating", console=Console(stderr=True), disable=not sys.stderr.isatty())
    file.writelines(iter_openmetrics(context.engine, tracked_views, labels))


def _list_times(args: argparse.Namespace, plan: Plan) -> range:
    """Return the times to evaluate: whole multiples of the step, so that overlapping exports agree."""
    end, start = plan.view.as_of, vars(args)["from"]
    try:
        step = max(parse_duration("1d" if args.every is None else args.every), 1)
        start = end - 365 * DAY if start is None else parse_time(start)
    except ValueError as error:
        raise UserError(f"--from and --every: {error}") from None
    times = range(-(-start // step) * step, end + 1, step)
    if not 0 < len(times) <= MAX_TIMESTAMPS:
        raise UserError(f"--from and --every give {len(times):,} times; choose from 1 to {MAX_TIMESTAMPS:,}")
    return times


def _export_submission(args: argparse.Namespace, context: Context, plan: Plan, file: BinaryIO) -> None:
    if not (args.round and args.hub and len(args.forecaster or ()) == len(plan.monitors) == 1):
        raise UserError("a submission takes one --source, one --forecaster, --round and --hub")
    if args.output and args.output.suffix != ".csv":
        raise UserError("a submission is CSV; name it ROUND-TEAM-MODEL.csv")
    [(source, monitor)] = plan.monitors.items()
    facts = context.engine.load_facts(plan, source, monitor.forecasters)
    file.write(build_submission_csv(facts, monitor, args.round, args.hub, _print_warning))
