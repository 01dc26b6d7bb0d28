"""`calibd status`: show the health of sources, monitors and alerts."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.queries.models.requests import SourceFields, StatusRequest
from calibd.store.times import format_iso_time
lazy from calibd.daemon.queries.status import run_status
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.status import print_rejects, print_status
lazy from calibd.store.ids import list_source_names
lazy from calibd.store.reading.health import load_latest_source_rejects

MAX_REJECTS_PER_SOURCE = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request_options(parser, SourceFields)
    parser.add_argument("--rejects", action="store_true", help="list the latest records that were set aside")
    options.add_json_option(parser)


def run(args: argparse.Namespace, context: Context) -> int:
    if args.rejects:
        return _list_rejects(args, context)
    status = run_status(context.engine, options.build_request(StatusRequest, args), context.clock())
    if args.json:
        print_json(status)
    else:
        print_status(status, context.config)
    return 0


def _list_rejects(args: argparse.Namespace, context: Context) -> int:
    with context.database().read() as sql:
        rejects = [
            {"source": source, "seen_at": format_iso_time(seen_at), "reason": reason, "payload": payload}
            for source in args.source or list_source_names(sql)
            for seen_at, reason, payload in load_latest_source_rejects(sql, source, MAX_REJECTS_PER_SOURCE)
        ]
    if args.json:
        print_json({"rejects": rejects})
    else:
        print_rejects(rejects)
    return 0
