"""The text output of `calibd recalibrate`."""

from calibd.daemon.queries.responses import Document
from calibd.daemon.render.formatting import format_estimate, format_subject
from calibd.daemon.render.recalibration import describe_fit, format_forecast_pair
from calibd.daemon.render.terminal import print_table
from calibd.daemon.render.text.report import print_view
from calibd.daemon.text import format_count, sanitize_text


def print_recalibration(recalibration: Document) -> None:
    if not recalibration["results"]:
        print("No binary, multiple-choice or quantile forecasts match in this view.\n")
    for result in recalibration["results"]:
        _print_result(result)
    print_view(recalibration)


def _print_result(result: Document) -> None:
    print(f"{format_subject(result)}: {describe_fit(result)}.")
    if result["ensemble"]:
        print(f"  {sanitize_text(result['ensemble']['text'])}")
    if result["gain"]:
        gains = ", ".join(f"{name} {format_estimate(name, **gain)}" for name, gain in result["gain"].items())
        print(f"  Gain out of sample, on {format_count(result['tested_questions'], 'question')}: {gains}.")
    if result["forecasts"]:
        rows = [
            [
                *format_forecast_pair(forecast),
                forecast["forecaster"],
                forecast["question"],
                (forecast["title"] or "")[:80],
            ]
            for forecast in result["forecasts"]
        ]
        print_table(["stated", "recalibrated", "forecaster", "question", ""], rows, indent=2)
    print()
