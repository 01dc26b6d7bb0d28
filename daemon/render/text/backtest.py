"""The text output of `calibd backtest`."""

from calibd.alerts.delivery.messages import format_alert_subject
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.actions import format_action
from calibd.daemon.text import format_brief_time, format_count, sanitize_text


def print_backtest(backtest: Document) -> None:
    alerts = backtest["alerts"]
    for alert in alerts:
        period = f"{alert['fired_at'][:10]} to {(alert['resolved_at'] or 'the end')[:10]}"
        print(
            sanitize_text(f"{period}: {alert['name']} ({alert['severity']}) on {format_alert_subject(alert)}")
        )
        print(f"  {sanitize_text(alert['message'])}\n")
    for action in backtest["actions"]:
        print(format_action(action))
    for note in backtest["notes"]:
        print(f"Note: {sanitize_text(note)}")
    view_text = f"{format_brief_time(backtest['as_of'])}, batch {backtest['recorded_by']}"
    print(f"{format_count(len(alerts), 'alert')} up to {view_text}.")
