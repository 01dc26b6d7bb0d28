"""`calibd report`: show calibration as text, JSON, a web page or a plot."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from calibd.daemon.cli import options
from calibd.daemon.cli.context import Context
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models.requests import ReportRequest
from calibd.daemon.text import sanitize_text
lazy from calibd.daemon.queries.report import run_report
lazy from calibd.daemon.render.annotated_report import annotate_report
lazy from calibd.daemon.render.html.standalone import render_report_file
lazy from calibd.daemon.render.plot import encode_figure, plot_reliability_figure
lazy from calibd.daemon.render.terminal import print_json
lazy from calibd.daemon.render.text.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request_options(parser, ReportRequest, repeatable={"as_of"})
    options.add_json_option(parser)
    parser.add_argument(
        "--html", type=_require_suffix("html", "htm"), metavar="FILE", help="write it as one web page"
    )
    parser.add_argument(
        "--plot",
        type=_require_suffix("png", "svg", "pdf"),
        metavar="FILE",
        help="write the reliability diagrams as PNG, SVG or PDF, with a curve for each --as-of",
    )


def _require_suffix(*suffixes: str) -> Callable[[str], Path]:
    """Return an argparse type that requires one of `suffixes`, so a typo cannot overwrite the database."""

    def parse_path(text: str) -> Path:
        if Path(text).suffix[1:].lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"expected a name that ends in .{' or .'.join(suffixes)}")
        return Path(text)

    return parse_path


def run(args: argparse.Namespace, context: Context) -> int:
    times = list(dict.fromkeys(args.as_of or [None]))
    if len(times) > 1 and (args.json or args.html or not args.plot):
        raise UserError("several --as-of times go only with --plot; for anything else, give one")
    if args.by and args.plot and not (args.json or args.html):
        raise UserError("--plot does not draw the parts of --by; add --html or --json, or remove --by")
    requests = [options.build_request(ReportRequest, args, as_of=time) for time in times]
    engine, now = context.engine, context.clock()
    reports = [run_report(engine, request, now) for request in requests]
    if args.html:
        _write_file(
            args.html,
            render_report_file(engine, requests[0], reports[0], now).encode(),
        )
    if args.plot:
        _write_file(args.plot, encode_figure(plot_reliability_figure(reports), args.plot.suffix[1:].lower()))
    if args.json:
        print_json(reports[0])
    elif args.html or args.plot:
        for note in dict.fromkeys(note for report in reports for note in report["notes"]):
            print(sanitize_text(note), file=sys.stderr)
    else:
        print_report(annotate_report(engine, requests[0], reports[0], now))
    return 0


def _write_file(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {path}.", file=sys.stderr)
