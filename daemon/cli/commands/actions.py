"""`calibd ack`, `silence`, `unsilence` and `reset`: act on alerts."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.queries.models.actions import ACTION_MODELS
from calibd.daemon.queries.models.parameters import get_parameters
from calibd.daemon.text import format_count
lazy from calibd.daemon.ingest.alert_actions import store_action
lazy from calibd.daemon.render.actions import format_action
lazy from calibd.daemon.render.terminal import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action_name = parser.prog.split()[-1]
    for name, parameter in get_parameters(ACTION_MODELS[action_name]).items():
        if name == "alert":
            parser.add_argument(name, nargs="?", metavar="ALERT", help=parameter.description)
        else:
            options.add_option(parser, parameter)
    options.add_json_option(parser)
    parser.set_defaults(action_name=action_name)


def run(args: argparse.Namespace, context: Context) -> int:
    names = get_parameters(ACTION_MODELS[args.action_name])
    fields = {name: value for name, value in vars(args).items() if name in names and value is not None}
    receipt = store_action(context.database(), context.config, args.action_name, fields, context.clock())
    if args.json:
        print_json(receipt)
    else:
        print(*map(format_action, receipt["actions"]), sep="\n")
        print(f"It matches {format_count(len(receipt['alerts']), 'firing alert')}.")
    return 0
