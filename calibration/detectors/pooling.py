"""Divide one question's stake among the members of a pool.

Dividing by the final number of members would bias the bets: a question that resolves early has fewer.
So a member's share depends only on its order of entry and on the sizes of questions that were already due.
"""

import numpy as np

from calibd.calibration.arrays.hashing import hash_rows
from calibd.calibration.arrays.table import NEVER, Array, Runs, Table

HISTORY_QUESTIONS = 50  # the expected number of members comes from this many questions
EXPECTED_SHARE = 0.9  # of the stake, divided equally among the expected members; the rest is for extra ones
PRIOR_MEMBERS = 5  # without a history, this many members take half of the stake


def combine_member_bets(bets: Table) -> Table:
    """Combine the rows per question version and member into one row per question version.

    `bets` belong to one pool and have `start` and `end`. Each returned row has a stake of at most 1.
    """
    if not len(bets):
        return bets
    bets = bets.sorted_by("question", "start", "entered_at")
    versions = bets.runs("question", "start")
    share_before, share = _compute_shares(bets, versions)

    is_staked = bets.weight > 0
    is_scored = is_staked & ~np.isnan(bets.own_outcome)
    # A vector that the outcome does not fit must not give its state to the whole question.
    priority = 2 * is_scored + is_staked
    best = priority == versions.repeat_per_row(np.maximum.reduceat(priority, versions.starts))
    combined = bets[versions.mark_first(best)].assign(
        **{name: 1 + versions.sum(share[:, None] * (bets.columns[name] - 1)) for name in ("if_yes", "if_no")},
        **{name: versions.sum(share * bets.columns[name]) for name in ("weight", "p", "side", "side_p")},
    )

    if "covered" in bets.columns:
        scored_share = np.where(np.isnan(bets.covered), 0, share)
        total_share = versions.sum(scored_share)
        covered = versions.sum(scored_share * np.nan_to_num(bets.covered))
        combined = combined.assign(covered=covered / np.where(total_share > 0, total_share, np.nan))

    # The drift, skill and leakage detectors read one claim per question, from a member drawn by share.
    draw = EXPECTED_SHARE * (hash_rows(bets.group, bets.due_at) % 2**32) / 2**32
    is_drawn = is_staked & versions.mark_first(draw < share_before + share)
    defaults = {"claim": np.nan, "claim_outcome": np.nan, "crowd_claim": np.nan, "made_at": NEVER}
    drawn = {
        name: versions.repeat_marked_value(is_drawn, bets.columns[name], default)[versions.starts]
        for name, default in defaults.items()
    }
    return combined.assign(**drawn)[combined.weight > 0]


def _compute_shares(bets: Table, versions: Runs) -> tuple[Array, Array]:
    """Return the earlier members' total share and each member's own. Simultaneous entries share equally."""
    expected_count = versions.repeat_per_row(_estimate_member_counts(bets, versions))
    entries = bets.runs("question", "start", "entered_at")
    first_index = versions.repeat_per_row(versions.starts)
    before, after = (
        _get_cumulative_share(entries.repeat_per_row(bound) - first_index, expected_count)
        for bound in entries.bounds
    )
    share = (after - before) / entries.repeat_per_row(entries.lengths)
    return before + share * (np.arange(len(bets)) - entries.repeat_per_row(entries.starts)), share


def _estimate_member_counts(bets: Table, versions: Runs) -> Array:
    """Estimate each version's member count from the questions due before its first entry; NaN if none.

    The mean is weighted by size, so that most members of the larger questions are expected too.
    """
    first_rows = bets.select_columns("question", "due_at", "entered_at")[versions.starts].assign(
        count=versions.lengths
    )
    history = first_rows[first_rows.runs("question").ends - 1].sorted_by("due_at")
    end = history.due_at.searchsorted(first_rows.entered_at)
    start = np.maximum(end - HISTORY_QUESTIONS, 0)
    counts, squares = (np.append(0, (history.count**power).cumsum()) for power in (1, 2))
    count_sums = counts[end] - counts[start]
    square_sums = squares[end] - squares[start]
    divisor = np.where(end > 0, count_sums, np.nan)
    return np.asarray((square_sums) / divisor)


def _get_cumulative_share(member_count: Array, expected_count: Array) -> Array:
    """Return the share of the first `member_count` members. It increases strictly, and stays below 1."""
    ratio = member_count / expected_count
    expected_part, further_part = np.minimum(ratio, 1), 1 - 1 / np.maximum(ratio, 1)
    share = EXPECTED_SHARE * expected_part + (1 - EXPECTED_SHARE) * further_part
    prior_share = member_count / (member_count + PRIOR_MEMBERS)
    return np.asarray(np.where(np.isnan(expected_count), prior_share, share))
