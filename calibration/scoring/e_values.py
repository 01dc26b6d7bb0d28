"""E-values, computed as the returns of twelve bets against a forecaster.

Each bet is a likelihood ratio for one kind and size of miscalibration. If the forecasts are calibrated, the
expected return of every bet is at most 1.
"""

import zlib
from typing import Literal

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring import vectors
from calibd.calibration.scoring.binary import CLIP
from calibd.calibration.scoring.binary_events import BinaryEvents
from calibd.calibration.scoring.weekly_steps import WEEK_COUNT, compute_weekly_steps

Fault = Literal["too_low", "too_high", "underconfident", "overconfident"]

# Bet i moves the log-odds x by SHIFTS[i] + SLOPE_OFFSETS[i]·x.
SHIFTS = np.array([0.25, 0.5, 1, -0.25, -0.5, -1, 0, 0, 0, 0, 0, 0])
SLOPE_OFFSETS = np.array([0, 0, 0, 0, 0, 0, 0.3, 0.8, 2, -0.25, -0.45, -0.7])
_FAULTS: tuple[Fault, ...] = ("too_low", "too_high", "underconfident", "overconfident")
FAULTS = [fault for fault in _FAULTS for _ in range(3)]

TOLERANCE = 0.05  # in log-odds; a smaller error yields no evidence, regardless of the number of questions
PRICE_FLOOR = 0.01  # platforms keep prices this far from 0 and 1
MAX_HORIZON = 1  # some hubs count from 0, and some from 1
_KEY_COLUMNS = ("question", "unit", "target", "kind", "group", "due_at", "made_at", "entered_at")
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # its multiples modulo 1 are evenly distributed
_CHUNK_SIZE = 4096  # forecasts per chunk, so that their twelve columns fit in the CPU cache


def compute_payoffs(
    probability: Array, tolerance: Array | float = TOLERANCE, neutral_probability: float = 0.5
) -> tuple[Array, Array]:
    """Return the payoff of a unit stake on each bet if the outcome is Yes, and if it is No.

    The payoff is the likelihood ratio of the moved probability to the edge of the tolerance band. `tolerance`
    may be a column vector. Bets on confidence scale the log-odds about those of `neutral_probability`.
    """
    p = np.clip(probability, CLIP, 1 - CLIP)[:, None]
    odds = p / (1 - p)
    move = SHIFTS + SLOPE_OFFSETS * (np.log(odds) - np.log(neutral_probability / (1 - neutral_probability)))
    odds_factor = np.exp(tolerance)
    upper, lower = odds * odds_factor / (1 + odds * odds_factor), odds / (odds_factor + odds)
    floored_upper, floored_lower = np.maximum(upper, p + PRICE_FLOOR), np.minimum(lower, p - PRICE_FLOOR)
    floored_upper, floored_lower = np.minimum(floored_upper, 1), np.maximum(floored_lower, 0)
    upper, lower = np.where(p > 0.5, floored_upper, upper), np.where(p < 0.5, floored_lower, lower)
    edge = np.where(move > 0, upper, lower)
    gain = np.exp(move)
    if_no = 1 / (1 + edge * (gain - 1))
    return gain * if_no, if_no


def compute_binary_bets(forecasts: Table, states: Table) -> Table:
    """Return one row per question and forecaster, with the bets' returns in `if_yes` and `if_no`.

    `claim` is the first staked probability, made at `made_at`. It represents the question, because a mean
    would depend on how long the question stayed open. `detectors/pooling.py` combines the rows of a pool.
    """
    forecasts = forecasts[forecasts.kind == KINDS.index("binary")]
    staked = _assign_stakes(forecasts, states)
    weighted_yes, weighted_no = np.empty((2, len(staked), len(SHIFTS)))
    for start in range(0, len(staked), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        if_yes, if_no = compute_payoffs(staked.value[chunk])
        stake = staked.stake[chunk, None]
        weighted_yes[chunk], weighted_no[chunk] = stake * (if_yes - 1), stake * (if_no - 1)
    runs = staked.runs("question", "forecaster")
    side = np.sign(staked.value - 0.5)
    return _select_key_columns(staked)[runs.starts].assign(
        if_yes=1 + runs.sum(weighted_yes),
        if_no=1 + runs.sum(weighted_no),
        weight=runs.sum(staked.stake),
        p=runs.sum(staked.stake * staked.value),
        side=runs.sum(staked.stake * side),
        side_p=runs.sum(staked.stake * side * staked.value),
        claim=staked.value[runs.starts],
        forecaster=staked.forecaster[runs.starts],
        claimed_at=staked.published_at[runs.starts],
        **compute_weekly_steps(staked[runs.starts], forecasts),
    )


def compute_vector_bets(forecasts: Table, scores: Table, states: Table) -> Table:
    """Return the columns of `compute_binary_bets` for vector forecasts, whose events share the stake equally.

    `if_yes` is the return on the current outcome. `p` and `side_p` are set so that an outcome of 1 reproduces
    the measured gaps. A missing outcome cannot default to No, so `if_no` is 1.
    """
    forecasts = forecasts.assign(
        row=np.arange(len(forecasts)),
        reason=np.where(
            (forecasts.weight > 0) | (forecasts.reason == ExclusionReason.OTHER_VERSION),
            forecasts.reason,
            ExclusionReason.UNSCORABLE,
        ),  # these were not scored
    )
    staked = _assign_stakes(forecasts[_mark_shortest_horizon(forecasts, scores, states)], states, "row")
    fits = scores.fits[staked.row]
    scorable_rows = np.flatnonzero(fits)
    gains = np.zeros((len(staked), len(SHIFTS)))
    gap, outward = np.zeros((2, len(staked)))
    claim, claim_outcome = np.full((2, len(staked)), np.nan)
    checksums = [zlib.crc32(vector) for vector in forecasts.vector[staked.row[scorable_rows]]]
    seeds = checksums + staked.due_at[scorable_rows] // DAY
    for block_indices, events in vectors.iter_binary_events(scores[staked.row[scorable_rows]]):
        rows = scorable_rows[block_indices]
        gains[rows] = _compute_event_returns(events) - 1
        gap[rows], outward[rows] = (
            np.mean(events.compute_gap_bounds(), axis=0),
            np.mean(events.compute_outward_bounds(), axis=0),
        )
        uniform_draws = seeds[block_indices] * _GOLDEN_RATIO_CONJUGATE % 1
        claim[rows], claim_outcome[rows] = events.sample_event(uniform_draws)
    runs = staked.runs("question", "forecaster")
    weight = runs.sum(staked.stake)
    total_stake = np.where(weight > 0, weight, np.nan)
    covered = scores.columns.get("coverage_95", np.full(len(scores), np.nan))[staked.row]
    return _select_key_columns(staked)[runs.starts].assign(
        if_yes=1 + runs.sum(staked.stake[:, None] * gains),
        if_no=np.ones((len(runs), len(SHIFTS))),
        weight=weight,
        p=weight - runs.sum(staked.stake * gap),
        side=weight,
        side_p=weight - runs.sum(staked.stake * outward),
        claim=claim[runs.starts],
        claim_outcome=claim_outcome[runs.starts],
        covered=runs.sum(staked.stake * covered) / total_stake,
        steps=np.zeros((len(runs), WEEK_COUNT), dtype=np.float16),
        latest=1 - runs.sum(staked.stake * gap) / total_stake,
        fits=runs.sum(fits.astype(np.int64)) > 0,
    )


def _select_key_columns(staked: Table) -> Table:
    return staked.select_columns(*_KEY_COLUMNS, *staked.columns.keys() & {"segment"})


def _compute_event_returns(events: BinaryEvents) -> Array:
    """Return each bet's mean return over `events`, taking the lower one if the outcome equals a quantile."""
    returns = np.zeros((len(events.min_outcome), len(SHIFTS)))
    for p, min_outcome, max_outcome in zip(
        events.p.T, events.min_outcome.T, events.max_outcome.T, strict=True
    ):
        if_yes, if_no = compute_payoffs(p, neutral_probability=events.neutral_probability)
        yes_premium = if_yes - if_no
        returns += if_no + np.minimum(min_outcome[:, None] * yes_premium, max_outcome[:, None] * yes_premium)
    if not events.ordered:
        returns[:, SHIFTS != 0] = 0  # probabilities that sum to 1 cannot all be too low
    return np.asarray(returns / events.p.shape[1])


def _mark_shortest_horizon(forecasts: Table, scores: Table, states: Table) -> Array:
    """Return a mask of the forecasts at each target date's shortest horizon, up to `MAX_HORIZON`.

    Longer horizons overlap earlier target dates, so one unexpected outcome would be counted several times.
    """
    horizon = np.nan_to_num(scores.horizon[forecasts.row])
    ordered = forecasts.select_columns("forecaster", "target", "kind", "row").assign(
        group=states.group[forecasts.question], horizon=np.where(forecasts.weight > 0, horizon, np.inf)
    )
    ordered = ordered.sorted_by("forecaster", "target", "kind", "group", "horizon")
    dates = ordered.runs("forecaster", "target", "kind", "group")
    shortest = np.empty(len(forecasts))
    shortest[ordered.row] = dates.repeat_per_row(ordered.horizon[dates.starts])
    return np.asarray(horizon <= np.minimum(shortest, MAX_HORIZON))


def _assign_stakes(forecasts: Table, states: Table, *extra_columns: str) -> Table:
    """Return the forecasts to bet on, with stakes that sum to at most 1 per question and forecaster.

    `entered_at` is the publication time of the forecaster's first candidate forecast. A pool member with no
    stake keeps that row, so that no later fact about the outcome changes the order or number of members.
    """
    scheduled = ~forecasts.lost & (forecasts.due_at != NEVER) & (forecasts.published_at <= forecasts.due_at)
    scheduled &= forecasts.reason != ExclusionReason.OTHER_VERSION  # not a member of the pool
    key_columns = ("question", "unit", "forecaster", "target", "kind", "made_at", "published_at", "due_at")
    forecasts = forecasts.select_columns(
        *key_columns,
        "reason",
        "splits_stake",
        "weight",
        "value",
        *extra_columns,
        *forecasts.columns.keys() & {"segment"},
    )
    forecasts = forecasts[scheduled].sorted_by("question", "unit", "published_at")
    forecasts = forecasts.assign(group=states.group[forecasts.question])
    units = forecasts.runs("question", "unit")
    first_rows = forecasts[units.starts]
    is_candidate = (forecasts.due_at == units.repeat_per_row(first_rows.due_at)) & (
        forecasts.published_at >= units.repeat_per_row(_find_earliest_bet_times(first_rows))
    )
    forecasts = forecasts[is_candidate].sorted_by("question", "forecaster")
    runs = forecasts.runs("question", "forecaster")
    usable = np.isin(forecasts.reason, (ExclusionReason.COUNTED, ExclusionReason.NOT_SAMPLED))
    # Fixed point with 32 fractional bits, so that a cumulative sum over all questions has no rounding error.
    weight = np.where(
        forecasts.splits_stake, np.minimum(forecasts.weight, 1) * usable, runs.mark_first(usable)
    )
    fixed_weights = (weight * 2**32).astype(np.int64)
    prior_total = np.cumsum(fixed_weights) - fixed_weights
    prior_total -= runs.repeat_per_row(prior_total[runs.starts])
    stake = np.clip(2**32 - prior_total, 0, fixed_weights) / 2**32
    is_kept = stake > 0
    is_kept[runs.starts] |= (forecasts.unit[runs.starts] < 0) & (runs.sum(stake) == 0)
    return forecasts.assign(stake=stake, entered_at=runs.repeat_per_row(forecasts.published_at[runs.starts]))[
        is_kept
    ]


def _find_earliest_bet_times(questions: Table) -> Array:
    """Return, for each question, the end of the previous due day in its group.

    Earlier forecasts are correlated with an outcome that has already been bet on.
    """
    ordered = questions.select_columns("unit", "group").assign(
        day=questions.due_at // DAY, row=np.arange(len(questions))
    )
    ordered = ordered.sorted_by("unit", "group", "day")
    days = ordered.runs("unit", "group", "day")
    is_group_start = ordered.runs("unit", "group").is_start[days.starts]
    earliest_times = np.empty(len(questions), dtype=np.int64)
    earliest_times[ordered.row] = days.repeat_per_row(
        np.where(is_group_start, -NEVER, (ordered.day[days.starts - 1] + 1) * DAY)
    )
    return earliest_times
