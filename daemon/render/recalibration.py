"""Format a recalibration's fit and forecasts, for both the terminal and the page."""

from calibd.daemon.queries.responses import Document
from calibd.daemon.text import format_count

_MAX_LISTED_OPTIONS = 5


def describe_fit(result: Document) -> str:
    """Return what the result's fit does, or why it is withheld."""
    if not (fit := result["fit"]):
        return f"withheld, as {result['withheld']}"
    if result["kind"] == "binary":
        text = f"log-odds become {fit['intercept']:+.2f} {fit['slope']:+.2f} × those stated"
    elif result["kind"] == "categorical":
        text = f"probabilities are raised to the power {fit['slope']:.2f}, reweighted by option and rescaled"
    else:
        text = "each quantile moves by a multiple of its forecast's range"
    return f"{text}, for {format_count(result['open_forecasts'], 'open forecast')}"


def format_forecast_pair(forecast: Document) -> tuple[str, str]:
    """Return the stated and the recalibrated forecast: the likeliest options, or three of the quantiles."""
    recalibrated = forecast["recalibrated"]
    if "probability" in forecast:
        return f"{forecast['probability']:6.1%}", f"{recalibrated:6.1%}"
    if stated := forecast.get("options"):
        names, template = sorted(stated, key=stated.get, reverse=True)[:_MAX_LISTED_OPTIONS], "{} {:.1%}"
    else:
        stated, levels = forecast["quantiles"], list(forecast["quantiles"])
        nearest = (min(levels, key=lambda level: abs(float(level) - goal)) for goal in (0.05, 0.5, 0.95))
        names, template = list(dict.fromkeys(nearest)), "q{} {:,.6g}"
    before, after = (
        ", ".join(template.format(name, side[name]) for name in names) for side in (stated, recalibrated)
    )
    return before, after
