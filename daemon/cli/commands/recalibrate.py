"""`calibd recalibrate`: adjust open forecasts by the forecaster's track record."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.queries.models.requests import RecalibrateRequest
lazy from calibd.daemon.queries.recalibrate import run_recalibrate
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.recalibration import print_recalibration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request_options(parser, RecalibrateRequest)
    options.add_json_option(parser)


def run(args: argparse.Namespace, context: Context) -> int:
    request = options.build_request(RecalibrateRequest, args)
    response = run_recalibrate(context.engine, request, context.clock())
    if args.json:
        print_json(response)
    else:
        print_recalibration(response)
    return 0
