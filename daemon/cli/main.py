"""The CLI entry point. Only the selected command's module is imported, which keeps `--help` fast."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import override

from calibd.daemon import VERSION
from calibd.daemon.clock import Clock, system_clock
from calibd.daemon.errors import UserError
lazy from calibd.connectors.base import SourceError
lazy from calibd.daemon.cli.context import Context
lazy from calibd.store.errors import StoreError

# Command name -> (module in `commands`, summary).
# Each module defines `add_arguments(parser)` and `run(args, context) -> int`.
COMMANDS = frozendict(
    {
        "demo": ("demo", "run the real daemon on a simulated platform, offline"),
        "init": ("init", "write a commented config file"),
        "check": ("check", "validate the config and try each source"),
        "run": ("run", "poll, evaluate, alert and serve metrics"),
        "import": ("import_", "store the forecasts in a file"),
        "report": ("report", "show calibration, now or as of any time"),
        "leaderboard": ("leaderboard", "rank forecasters on the questions they share"),
        "compare": ("compare", "say which of two forecasters, or versions, is better"),
        "audit": ("audit", "show how far the usual shortcuts would mislead, and what came out of turn"),
        "recalibrate": ("recalibrate", "adjust open forecasts by the forecaster's track record"),
        "backtest": ("backtest", "replay history day by day and list the alerts"),
        "status": ("status", "show the health of sources, monitors and alerts"),
        "ack": ("actions", "acknowledge firing alerts"),
        "silence": ("actions", "send no notifications about alerts for a time"),
        "unsilence": ("actions", "end silences"),
        "reset": ("actions", "restart the evidence with the forecasts made from now on"),
        "export": ("export", "write a view as a table, past scores as metrics, or a hub submission"),
        "backup": ("backup", "copy the store, even a live one, to a new file or database"),
        "drop": ("drop", "delete everything stored for a source"),
    }
)
_DAEMON_COMMANDS = ("run", "demo")
_GC_THRESHOLD = 50_000


def main(argv: Sequence[str] | None = None, *, clock: Clock = system_clock) -> int:
    """Run a command and return its exit code: 0 on success, 1 on failure. A usage error exits with 2."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # BLAS threads would only compete with the engine's
    arguments = list(sys.argv[1:] if argv is None else argv)
    with _freeze_allocated_objects() if argv is None else nullcontext():
        args = _build_parser(arguments[0] if arguments else None).parse_args(arguments or ["--help"])

    if argv is None and arguments[0] not in _DAEMON_COMMANDS:
        # Most imports are lazy, so their objects are not frozen yet. Collect rarely, and not at exit.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)
    try:
        with Context(args.config, args.db, clock) as context:
            return int(args.run(args, context))
    except (UserError, SourceError, StoreError) as error:
        print(f"calibd: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 141


@contextmanager
def _freeze_allocated_objects() -> Iterator[None]:
    """Exempt imported modules from garbage collection, which otherwise takes 20% of a short command."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


class _StoreOnce(argparse.Action):
    """Reject a repeated option. argparse's default action silently keeps the last value."""

    _is_set = False

    @override
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self._is_set and getattr(namespace, self.dest) != values:
            raise argparse.ArgumentError(self, "takes one value; give it once")
        self._is_set = True
        setattr(namespace, self.dest, values)


def _build_parser(selected_command: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="calibd", description="Can these forecasts still be taken at face value?"
    )
    parser.add_argument("--version", action="version", version=f"calibd {VERSION}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name != selected_command:
            continue
        module = import_module(f"calibd.daemon.cli.commands.{module_name}")
        for action in (None, "store"):
            subparser.register("action", action, _StoreOnce)
        module.add_arguments(subparser)
        subparser.add_argument(
            "--config", type=Path, metavar="FILE", help="default: calibd.toml, if there is one"
        )
        subparser.add_argument(
            "--db", metavar="PATH_OR_URL", help="default: $CALIBD_DB, the config's, or calibd.db"
        )
        subparser.set_defaults(run=module.run)
    return parser
