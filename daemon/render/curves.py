"""Choose and format the curves that the terminal, the pages and the figures share."""

import math
from collections.abc import Sequence

from calibd.daemon.queries.responses import Document

_MAX_TICK_POWER = 6


def get_adaptive_curve(result: Document) -> list[Document]:
    """Return the curve whose bins follow the forecasts. It is empty unless a fixed bin is crowded."""
    return list((result.get("diagnostics") or {}).get("adaptive_curve", ()))


def format_share(share: float) -> str:
    """Return a percentage with one decimal, or with two significant digits of its distance from 0 or 100%."""
    distance = min(share, 1 - share)
    decimals = min(-math.floor(math.log10(distance)) - 1, 6) if 1e-12 < distance < 0.01 else 1
    return f"{share:.{decimals}%}"


def list_log_odds_ticks(curve: Sequence[Document]) -> list[tuple[float, str]]:
    """Return the round probabilities, with labels, whose range encloses the points of `curve`."""
    powers = [10.0**-power for power in range(_MAX_TICK_POWER, 0, -1)]
    ticks = [*powers, 0.5, *(1 - power for power in reversed(powers))]
    values = [point[field] for point in curve for field in ("forecast", "observed") if 0 < point[field] < 1]
    first = max(sum(tick <= min(values, default=0.1) for tick in ticks) - 1, 0)
    last = sum(tick < max(values, default=0.9) for tick in ticks)
    first = min(first, len(ticks) - 2)
    return [(tick, f"{100 * tick:.6g}%") for tick in ticks[first : max(last, first + 1) + 1]]
