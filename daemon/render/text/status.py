"""The text output of `calibd status`."""

from collections import Counter
from collections.abc import Iterable, Sequence

from calibd.alerts.delivery.messages import format_alert_subject
from calibd.connectors.recognition import Recognition
from calibd.daemon.config.models import Config
from calibd.daemon.queries.annotations import describe_monitors
from calibd.daemon.queries.responses import Document
from calibd.daemon.queries.store_status import format_store_status
from calibd.daemon.render.actions import format_action, select_effective_actions
from calibd.daemon.render.formatting import format_alert, format_counts, format_provisional_lines
from calibd.daemon.render.headlines import (
    NO_DUE_DATES,
    add_headlines,
    describe_missing_due_dates,
    is_shared,
    select_raised,
)
from calibd.daemon.render.terminal import print_table
from calibd.daemon.text import format_brief_time, format_count, sanitize_text

MAX_DETAILED_MONITORS = 3  # a source with more monitors gets only the table
MAX_LISTED_ROWS = 20


def print_status(status: Document, config: Config) -> None:
    _print_alerts([alert for source in status["sources"] for alert in source["alerts"]])
    for source in status["sources"]:
        for action in select_effective_actions(source["actions"], status["as_of"]):
            print(format_action(action))
        _print_source(source, describe_monitors(config, source["source"]).values())
    for name, queue in status["undelivered"].items():
        count_text = format_count(queue["messages"], "message")
        print(f"Not yet delivered to {name}: {count_text}. {queue['error'] or ''}")
    _print_refused_alerts(status["refused_alerts"])
    for line in format_store_status(status):
        print(line)
    if rate := status["false_alarms_a_year"]:
        noun = "false alarm" if f"{rate:.2g}" == "1" else "false alarms"
        print(f"With no fault, the armed detectors would raise at most {rate:.2g} {noun} a year.")
    database = status["database"]
    print(f"{database['name']}: {database['size_bytes'] / 1e6:,.1f} MB, batch {status['recorded_by']}.")


def print_rejects(rejects: Sequence[Document]) -> None:
    if rejects:
        print_table(["source", "seen", "reason", "record"], [list(reject.values()) for reject in rejects])
    else:
        print("No record has been set aside.")


def _print_alerts(alerts: list[Document]) -> None:
    raised = select_raised(alerts)
    for alert in raised:
        print(*format_alert(alert), sep="\n")
    print("" if raised else "No alert is firing.\n")


def _print_refused_alerts(refusals: list[Document]) -> None:
    for refusal in refusals[:MAX_LISTED_ROWS]:
        alert, refused_at = refusal["alert"], format_brief_time(refusal["refused_at"])
        print(
            sanitize_text(
                f"REFUSED by {refusal['destination']} at {refused_at}, not retried: "
                f"{alert['name']} on {format_alert_subject(alert)} ({alert['status']}); {refusal['error']}."
            )
        )
    if len(refusals) > MAX_LISTED_ROWS:
        print(f"And {len(refusals) - MAX_LISTED_ROWS:,} more; --json lists them.")


def _print_source(source: Document, selections: Iterable[str]) -> None:
    print(f"{source['source']} ({source['kind'] or 'imported'}): {sanitize_text(_format_health(source))}")
    for note in source["notes"]:
        print(f"  {sanitize_text(note)}")
    recognition = Recognition(source["newest_records"]["read"], source["newest_records"]["unknown"])
    if recognition.exceeds_threshold:
        print(f"  {sanitize_text(recognition.format_message())}")
    for heading, counts_key in (
        ("Set aside in the last day", "set_aside_in_a_day"),
        ("Last skipped", "skipped"),
    ):
        if source[counts_key]:
            print(sanitize_text(f"  {heading}: " + format_counts(source[counts_key])))
    failing_sources = [source["source"]] if source["failing_since"] else []
    monitors = add_headlines(source["monitors"], source["alerts"], failing_sources)
    if monitors:
        rows = [_build_monitor_row(monitor) for monitor in monitors[:MAX_LISTED_ROWS]]
        print_table(["monitor", "scored", "waiting", "verdict", "alarm"], rows, indent=2)
    if len(monitors) > MAX_LISTED_ROWS:
        print(f"  And {len(monitors) - MAX_LISTED_ROWS:,} more; --json lists them.")
    if source["unmonitored"]:
        count_text = format_count(source["unmonitored"], "result")
        print(f"  Beyond the limit, with a stricter threshold: {count_text}.")
    for selection in selections:
        print(f"  {sanitize_text(selection)}")
    undated = [monitor for monitor in monitors if monitor["headline"].suggests_uncorrected]
    if undated:
        counts_by_monitor: Counter[str] = Counter()  # monitors may overlap, so their counts are not summed
        for monitor in undated:
            counts_by_monitor[monitor["monitor"]] += monitor["excluded"]["no_due_date"]
        print(f"  {describe_missing_due_dates(max(counts_by_monitor.values()))}")
        command = f"calibd report --source {source['source']} --correction none"
        print(f"  For the uncorrected figures, run `{command}`.")
    for monitor in monitors if len(monitors) <= MAX_DETAILED_MONITORS else ():
        if lines := format_provisional_lines(monitor["provisional"]):
            print(
                f"  Provisional, for {sanitize_text(monitor['forecaster'] or 'the pool')}",
                *lines,
                sep="\n    ",
            )
    print()


def _format_health(source: Document) -> str:
    if not source["polls"]:
        return "not polled yet"
    if source["failing_since"]:
        return f"FAILING since {format_brief_time(source['failing_since'])}: {source['error']}"
    state = "a poll is under way or was cut short" if source["outcome"] == "unfinished" else "ok"
    added = format_count(source["added_in_a_day"], "fact")
    return f"{state}, last read {format_brief_time(source['last_poll'])}, {added} in a day"


def _build_monitor_row(monitor: Document) -> list[object]:
    main_alert = next((alert for alert in monitor["alerts"] if alert["name"] == "Miscalibrated"), None)
    alarm = ", ".join(alert["name"] for alert in monitor["raised"] if not is_shared(alert))
    if monitor["headline"].label == NO_DUE_DATES:
        alarm = alarm or "needs due dates"
    elif main_alert and not alarm:
        alarm = main_alert["lacking"] or f"evidence at {main_alert['evidence']:.1%} of the threshold"
    name = format_alert_subject({**monitor, "forecaster": monitor["forecaster"] or "pool"}).partition(" / ")[
        2
    ]
    name += "" if monitor["kind"] == "binary" else f" ({monitor['kind']})"
    return [
        name,
        f"{monitor['questions']:,}",
        f"{monitor['provisional']['waiting']:,}",
        monitor["headline"].label,
        alarm,
    ]
