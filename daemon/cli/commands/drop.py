"""`calibd drop`: delete a source."""

import argparse

from calibd.daemon.cli.context import Context
from calibd.daemon.errors import UserError
from calibd.daemon.text import format_count
lazy from calibd.daemon.engine.cache import TableCache
lazy from calibd.daemon.engine.planner import require_known_name
lazy from calibd.store.ids import list_source_names
lazy from calibd.store.maintenance import count_dependent_forecasts, drop_source
lazy from calibd.store.reading.health import count_stored_records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("--yes", action="store_true", help="do not ask")


def run(args: argparse.Namespace, context: Context) -> int:
    database = context.database()
    with database.read() as sql:
        require_known_name("source", args.source, list_source_names(sql))
        fact_counts, dependent_counts = (
            count_stored_records(sql, args.source),
            count_dependent_forecasts(sql, args.source),
        )
    facts_text = " and ".join(
        format_count(fact_counts[f"{noun}s"], noun) for noun in ("forecast", "question")
    )
    if not args.yes:
        print(f"This deletes {facts_text} for good. Past views that included them will change.")
        for name, count in dependent_counts.items():
            print(
                f"{format_count(count, 'forecast')} of {name} will stay, but lose their questions' outcomes."
            )
        try:
            answer = input(f"Type {args.source} to go on: ")
        except EOFError:
            raise UserError("nothing was deleted. In a script, confirm with --yes") from None
        if answer.strip() not in (args.source, "y", "yes"):
            raise UserError("nothing was deleted")
    with database.write() as sql:
        drop_source(sql, args.source, context.clock())
    if context.config.cache:
        TableCache(context.config.cache, database.name).clear()
    print(f"Deleted {facts_text} of {args.source}.")
    if args.source in context.config.sources:
        print("It is still in the config, so `calibd run` will read it again.")
    return 0
