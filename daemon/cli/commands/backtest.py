"""`calibd backtest`: replay history and list the alerts that would have fired."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.queries.models.requests import BacktestRequest
lazy from calibd.daemon.queries.backtest import run_backtest
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.backtest import print_backtest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request_options(parser, BacktestRequest)
    options.add_json_option(parser)


def run(args: argparse.Namespace, context: Context) -> int:
    request = options.build_request(BacktestRequest, args)
    response = run_backtest(context.engine, request, context.clock())
    if args.json:
        print_json(response)
    else:
        print_backtest(response)
    return 0
