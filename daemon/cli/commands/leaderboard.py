"""`calibd leaderboard`: rank forecasters on the questions that they share."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models.parameters import Parameter
from calibd.daemon.queries.models.requests import LeaderboardRequest
lazy from calibd.daemon.queries.leaderboard import run_leaderboard
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.leaderboard import print_leaderboard

_DEFAULT_TOP = 50
_TOP = Parameter(
    "top",
    int,
    bounds=(0, 10**9),
    metavar="N",
    description=f"lines in each printed table; default: {_DEFAULT_TOP}, 0 for all",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request_options(parser, LeaderboardRequest)
    options.add_option(parser, _TOP)
    options.add_json_option(parser)


def run(args: argparse.Namespace, context: Context) -> int:
    if args.json and args.top:
        raise UserError("--top shortens printed tables, and --json has every entry; remove one")
    request = options.build_request(LeaderboardRequest, args)
    response = run_leaderboard(context.engine, request, context.clock())
    if args.json:
        print_json(response)
    else:
        print_leaderboard(response, _DEFAULT_TOP if args.top is None else args.top or None)
    return 0
