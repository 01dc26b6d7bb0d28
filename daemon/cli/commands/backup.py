"""`calibd backup`: copy the store."""

import argparse

from calibd.daemon.cli.context import Context
from calibd.daemon.text import format_count, sanitize_text
lazy from calibd.store.backup import create_backup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "destination",
        metavar="DESTINATION",
        help="a new SQLite file, or the URL of an empty PostgreSQL database",
    )


def run(args: argparse.Namespace, context: Context) -> int:
    name, (batch, row_counts) = create_backup(context.database(), args.destination)
    facts_text = " and ".join(format_count(row_counts[f"{noun}s"], noun) for noun in ("forecast", "question"))
    print(f"Copied {facts_text}, up to batch {batch}, to {sanitize_text(name)}, and verified the copy.")
    return 0
