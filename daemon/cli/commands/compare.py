"""`calibd compare`: say which of two forecasters, or versions, is better."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.queries.models.parameters import get_parameters
from calibd.daemon.queries.models.requests import CompareRequest
lazy from calibd.daemon.queries.compare import run_compare
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.comparison import print_comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, parameter in get_parameters(CompareRequest).items():
        if name in ("a", "b"):
            parser.add_argument(name, metavar=name.upper(), help=parameter.description)
        elif name not in ("forecaster", "pool"):
            options.add_option(parser, parameter, is_repeatable=parameter.is_repeatable)
    options.add_json_option(parser)


def run(args: argparse.Namespace, context: Context) -> int:
    response = run_compare(context.engine, options.build_request(CompareRequest, args), context.clock())
    if args.json:
        print_json(response)
    else:
        print_comparison(response)
    return 0
