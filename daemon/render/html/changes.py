"""The chart of an early warning: the forecasts before a change, beside those after it."""

from itertools import pairwise

from calibd.daemon.queries.responses import Document
from calibd.daemon.render.html.labels import use_unicode_minus
from calibd.daemon.render.html.svg import Plot, build_linear_scale, format_compact_number

# Each period's style, and the part of a bin's width that its bar covers.
_BARS = frozendict(before=("quiet", 0.08, 0.5), after=("second", 0.5, 0.92))


def _format_percent(value: float) -> str:
    return use_unicode_minus(f"{100 * value:z.3g}%")


def plot_change(change: Document) -> Plot:
    """Plot one of a history's `changes`, as two bars for each bin."""
    values = [value for period in _BARS for value in change[period] if value is not None]
    plot = Plot(
        build_linear_scale(change["edges"], lambda edge: use_unicode_minus(format_compact_number(edge))),
        build_linear_scale([0, *values], _format_percent),
        f"The {change['measure']} by {change['quantity']}, before {change['since'][:10]} and since",
        "labelled",
    )
    plot.label_axes(change["quantity"], change["measure"])
    for period, (style, left, right) in _BARS.items():
        for (low, high), value in zip(pairwise(change["edges"]), change[period], strict=True):
            if value:
                plot.draw_rectangle(
                    (low + left * (high - low), 0),
                    (low + right * (high - low), value),
                    f"fill {style}",
                    f"{period.capitalize()}, from {low:z.3g} to {high:z.3g}: {_format_percent(value)}",
                )
    return plot
