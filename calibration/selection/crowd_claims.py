"""Look up the crowd's probability at the time of each bet's claim."""

import numpy as np

from calibd.calibration.arrays.table import Array, Table, concatenate
from calibd.calibration.model.facts import Facts


def find_crowd_claims(bets: Table, facts: Facts) -> Array:
    """Return the crowd's standing probability at each bet's `claimed_at`; NaN if none, or for a price."""
    claims = np.full(len(bets), np.nan)
    rows = np.flatnonzero(~facts.has_style("price")[bets.forecaster])
    if not (facts.crowds and len(rows)):
        return claims
    tables = []
    for crowd in facts.crowds.values():
        prices, questions = crowd.forecasts, facts.questions.index.get_indexer(crowd.questions.index)
        value = np.where(prices.axis == 0, prices.value, np.nan)
        row = np.full(len(prices), -1)
        tables.append(
            Table(question=questions[prices.question], time=prices.published_at, value=value, row=row)
        )
    tables.append(Table(question=bets.question[rows], time=bets.claimed_at[rows], row=rows))
    events = concatenate(tables).sorted_by("question", "time")
    is_price = events.row < 0
    latest = np.maximum.accumulate(np.where(is_price, np.arange(len(events)), 0))
    is_paired = ~is_price & is_price[latest] & (events.question[latest] == events.question)
    claims[events.row[is_paired]] = events.value[latest[is_paired]]
    return claims
