"""`calibd audit`: measure the bias of common evaluation shortcuts, and list anomalies."""

import argparse

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.queries.models.requests import AuditRequest
lazy from calibd.daemon.queries.audit import run_audit
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.audit import print_audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request_options(parser, AuditRequest)
    options.add_json_option(parser)


def run(args: argparse.Namespace, context: Context) -> int:
    request = options.build_request(AuditRequest, args)
    response = run_audit(context.engine, request, context.clock())
    if args.json:
        print_json(response)
    else:
        print_audit(response)
    return 0
