"""`calibd demo`: run the daemon on a simulated platform, and then a crowd with synthetic members."""

import argparse
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty

from pydantic import SecretStr

from calibd.connectors.base import SourceSettings
from calibd.daemon.cli import demo_source
from calibd.daemon.cli.context import Context
from calibd.daemon.cli.process import bind_listener, catch_signals, serve
from calibd.daemon.config.models import Address, Config, parse_address
from calibd.daemon.errors import UserError
from calibd.daemon.logs import configure_logs
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.formatting import format_estimate
from calibd.daemon.service.scheduler import Service
from calibd.store.connection.database import Database
from calibd.store.ids import list_source_names
from calibd.store.times import DAY, format_iso_time, parse_time
lazy from calibd.daemon.cli import demo_crowd

SOURCE = "demo"
SECONDS_PER_STEP = 0.3
TIMEOUT_SECONDS = 120

_INTRODUCTION = f"""\
This is the real daemon on a simulated platform, a month a line. Questions ask "will X happen in time?".
"perfect" states the true probability. So does "drifting", until month {demo_source.DRIFT_MONTH} ends.
Figures are the gap: how much more often things happened than forecast, in points (95% interval). 0 is right.

month  perfect, uncorrected       perfect, corrected         drifting, corrected"""
_CONCLUSION = """
Uncorrected, the perfect forecaster looks too low: a Yes is known early, while a No waits for its deadline.
Counting each question only once it is due removes that bias, and leaves the real fault standing alone.
Its first warning needed no outcome: the forecasts had jumped. The outcomes confirmed it months later."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", type=parse_address, metavar="HOST:PORT", help="default: a port on loopback"
    )
    parser.add_argument(
        "--exit", action="store_true", help="stop when the simulation ends, rather than at Ctrl-C"
    )


def run(args: argparse.Namespace, context: Context) -> int:
    """Run the demo. Only an explicit `--config` or `--db` is used, to keep clear of real data and sinks."""
    configure_logs("error")
    signals, platform = catch_signals(), demo_source.Platform()
    config = context.load_daemon_config() if context.config_path else Config()
    write_token = config.write_token or SecretStr(secrets.token_hex(8))

    def build_config(every: str, **other_sources: SourceSettings) -> Config:
        source = demo_source.Source.model_validate(
            {"kind": "simulated", "every": every, "platform": platform}
        )
        sources, listen = {SOURCE: source, **other_sources}, args.listen or config.listen
        return config.model_copy(update={"sources": sources, "listen": listen, "write_token": write_token})

    with (
        tempfile.TemporaryDirectory() as directory,
        Database(args.db or str(Path(directory, "demo.db"))) as database,
    ):
        with database.read() as sql:
            if list_source_names(sql):
                raise UserError(f"the demo needs an empty database, and {database.name} is in use")
        service = Service(database, build_config("0.1s"), platform.now)
        try:
            listener = bind_listener(service.config.listen)
        except UserError:
            if args.listen or context.config_path:
                raise
            listener = bind_listener(Address("127.0.0.1", 0))
        with closing(listener), serve(service, listener) as address:
            print(
                f"Web page: http://{address}/   Metrics: http://{address}/metrics\n\n{_INTRODUCTION}",
                flush=True,
            )
            for delay_seconds in _run_simulation(service, platform, address):
                with suppress(Empty):
                    signals.get(timeout=delay_seconds)
                    return 0
            print(_CONCLUSION, flush=True)
            if not args.exit:
                service.configure(build_config("10s"))
                password = secrets.token_hex(4)
                crowd = demo_crowd.create_crowd(database, Path(directory), platform.now, password)
                service.configure(build_config("10s", **{demo_crowd.NAME: crowd}))
                token_text = (
                    "the config's write_token" if config.write_token else write_token.get_secret_value()
                )
                print(_describe_crowd(address, password, token_text))
                print(f"\nStill running at http://{address}/. Press Ctrl-C to stop.", flush=True)
                signals.get()
    return 0


def _describe_crowd(address: Address, password: str, token_text: str) -> str:
    url = f"http://{address}/crowd/{demo_crowd.NAME}"
    return f"""
A crowd of {demo_crowd.MEMBER_COUNT} synthetic members has forecast for {demo_crowd.ROUND_COUNT} weeks, \
and this week's round is open.
  Join it:             {url}/signup
  A member's feedback: {url}/feedback (username {demo_crowd.GUEST_USERNAME}, password {password})
  The organiser's:     {url}/organiser (token: {token_text})
  Each distribution:   http://{address}/distributions?source={demo_crowd.NAME}"""


def _run_simulation(service: Service, platform: demo_source.Platform, address: Address) -> Iterator[float]:
    """Print each simulated month and each new alert, and yield each delay in seconds to wait."""
    printed_alerts = set()
    for day in demo_source.STEP_DAYS:
        started_at, timestamp = time.monotonic(), platform.advance(day)
        while not _is_evaluated_at(service, timestamp):
            if time.monotonic() > started_at + TIMEOUT_SECONDS:
                raise UserError("the demo has stalled; the errors above say why")
            yield 0.02
        snapshot = service.snapshots[SOURCE]
        results = {result["forecaster"]: result for result in snapshot.results}
        uncorrected: Document = results["perfect"]["uncorrected"] or {}
        cells = [_format_gap(summary) for summary in (uncorrected, results["perfect"], results["drifting"])]
        if day % 30 == 0:
            print(f"{day // 30:5}  " + "".join(f"{cell:27}" for cell in cells).rstrip(), flush=True)
        for alert in snapshot.alerts:
            if alert["firing"] and (key := (alert["name"], alert["forecaster"])) not in printed_alerts:
                printed_alerts.add(key)
                print(_describe_alert(alert, platform, address), flush=True)
        yield max(started_at + SECONDS_PER_STEP - time.monotonic(), 0)


def _describe_alert(alert: Document, platform: demo_source.Platform, address: Address) -> str:
    """The link is to the view at the alert's start, because an early warning clears before the demo ends."""
    fired_at = parse_time(alert["fired_at"])
    day = (fired_at - platform.start) // DAY - 30 * demo_source.DRIFT_MONTH
    return (
        f"       ALERT {alert['name']} fires for {alert['forecaster']}: {alert['severity']}, "
        f"by day {day} of the fault. {alert['message']}\n"
        f"       http://{address}/?as_of={format_iso_time(fired_at)}"
    )


def _is_evaluated_at(service: Service, timestamp: int) -> bool:
    snapshot = service.snapshots.get(SOURCE)
    if not (snapshot and snapshot.view and snapshot.results):
        return False
    last_change = snapshot.health.last_change or 0
    return (
        last_change >= timestamp
        and snapshot.view.as_of >= timestamp
        and not service.has_unevaluated_batches(SOURCE)
    )


def _format_gap(summary: Document) -> str:
    scores, intervals = summary["scores"], summary["intervals"]
    return format_estimate("gap", scores["gap"], intervals.get("gap")) if "gap" in scores else "none due yet"
