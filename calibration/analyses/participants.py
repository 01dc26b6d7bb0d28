"""Four research questions about a crowd's participants. docs/sources/crowd.md describes the methods.

Each function takes a table with a row for each participant's last forecast on a question:

- `participant` and `question`: non-negative indices; `round` and `date` (the target date): days;
- `is_expert`, `median`, and `dispersion`, the WIS if the outcome were the median;
- `wis`, and `reference_error`, the absolute error of a baseline's median: NaN unless the forecast is scored;
- `shown_median` of the assigned baseline, and the `expected_median` and `baseline_range` of all baselines
  that could have been assigned: NaN if there was no randomization.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import atanh, expm1, log, sqrt, tanh
from typing import Literal

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.stats.estimates import Clusters, Estimate, Interval
from calibd.calibration.stats.panel import MIN_ERROR, compute_group_means, estimate_slope

MIN_GROUP_SIZE = 3  # of experts, of non-experts, and of returning participants
MIN_RANKED_PARTICIPANTS = 6
MIN_HALF_ROUNDS = 2  # of a participant, in each half
MAX_RATIO = 5  # bounds the influence of one mistyped forecast


@dataclass(frozen=True)
class Finding:
    """An effect that is 0 under the null hypothesis. `value` is None if there is not enough data."""

    participant_count: int
    round_count: int
    value: float | None = None
    interval: Interval | None = None
    reference: Literal["peers", "baseline"] = "peers"
    points: dict[int, tuple[float, float]] = field(default_factory=dict)  # by participant: a score per half

    @property
    def sign(self) -> int | None:
        """1 or -1 if the interval excludes 0, 0 if it includes 0, and None without one."""
        return None if self.interval is None else (self.interval[0] > 0) - (self.interval[1] < 0)


def _count_distinct(values: Array) -> int:
    return len(pd.unique(values))


def _build_finding(rows: Table, estimate: Estimate | None = None) -> Finding:
    counts = _count_distinct(rows.participant), _count_distinct(rows.round)
    if estimate is None or (interval := estimate.interval()) is None:
        return Finding(*counts)
    return Finding(*counts, estimate.value, interval)


def _transform_finding(finding: Finding, transform: Callable[[float], float]) -> Finding:
    if finding.value is None or finding.interval is None:
        return finding
    low, high = map(transform, finding.interval)
    return replace(finding, value=transform(finding.value), interval=(low, high))


def _compute_question_medians(values: Array, questions: Array) -> Array:
    """Return the lower median for each row's question, so that of two values it is not the outlier."""
    order = np.lexsort((values, questions))
    counts = np.bincount(questions)
    positions = counts.cumsum() - counts + (counts - 1) // 2
    question_positions = positions[questions]
    row_indices = order[question_positions]
    return np.asarray(values[row_indices])


def _add_scale(rows: Table) -> Table:
    """Add each question's `scale`. It does not depend on the outcome, so WIS / `scale` is a proper score."""
    deviations = np.abs(rows.median - _compute_question_medians(rows.median, rows.question))
    scale = _compute_question_medians(rows.dispersion + deviations, rows.question)
    return rows.assign(scale=scale)[scale > 0]


def _select_compared(rows: Table) -> Table:
    """Return the scored rows of shared questions, with a scale-free `loss` whose mean is 1."""
    rows = _add_scale(rows[np.isfinite(rows.wis)])
    rows = rows[np.bincount(rows.question)[rows.question] > 1]
    limit = MAX_RATIO * np.maximum(_compute_question_medians(rows.wis, rows.question), rows.scale)
    loss = np.minimum(rows.wis, limit) / rows.scale
    return rows.assign(loss=loss / loss.mean() if loss.any() else loss)


def compare_experts(rows: Table) -> Finding:
    """Return the experts' WIS minus the non-experts' on the same questions, as a share of the latter."""
    rows = _select_compared(rows)
    expert_share = compute_group_means(rows.is_expert.astype(float), rows.question)
    rows = rows[(expert_share > 0) & (expert_share < 1)]
    groups = rows.participant[rows.is_expert], rows.participant[~rows.is_expert]
    if min(map(_count_distinct, groups)) < MIN_GROUP_SIZE:
        return _build_finding(rows)
    x, y = rows.is_expert.astype(float), rows.loss / max(rows.loss[~rows.is_expert].mean(), MIN_ERROR)
    estimate = estimate_slope(x, y, [rows.question], rows.participant, rows.round)
    return _transform_finding(_build_finding(rows, estimate), partial(max, -1.0))


def estimate_anchoring(rows: Table) -> Finding:
    """Return the share of a change in the shown baseline's median that the participant's median follows.

    The regressor is the shown median minus its expectation over the random assignment, so nothing confounds
    it. Errors are clustered by the unit of assignment: a participant's round.
    """
    rows = _add_scale(rows[np.abs(rows.shown_median - rows.expected_median) > 0])
    if not len(rows):
        return _build_finding(rows)
    scale = rows.scale + rows.baseline_range
    x = (rows.shown_median - rows.expected_median) / scale
    y = (rows.median - rows.expected_median) / scale
    center = _compute_question_medians(y, rows.question) * (np.bincount(rows.question)[rows.question] > 2)
    y = np.clip(y, center - MAX_RATIO, center + MAX_RATIO)
    # The others' mean is independent of this assignment, and subtracting it removes shared noise.
    other_count = np.bincount(rows.question)[rows.question] - 1
    other_sum = np.bincount(rows.question, y)[rows.question] - y
    y = y - other_sum / np.maximum(other_count, 1)
    estimate = Clusters(rows.round * (rows.participant.max() + 1) + rows.participant, x**2).mean(x * y)
    if estimate.error is None:
        return _build_finding(rows)
    return _build_finding(
        rows, Estimate(estimate.value, max(estimate.error, MIN_ERROR), estimate.degrees_of_freedom)
    )


def estimate_consistency(rows: Table) -> Finding:
    """Return Spearman's correlation between participants' relative WIS in the earlier and the later rounds.

    The halves share no target date, because one outcome would reward the same opinion in both.
    """
    rows = _select_compared(rows)
    if not len(rows):
        return _build_finding(rows)
    rounds = np.unique(rows.round)
    is_later = rows.round >= rounds[(len(rounds) + 1) // 2 :].min(initial=rounds[-1])
    counts = np.bincount(rows.question)[rows.question]
    excess = rows.loss - compute_group_means(rows.loss, rows.question)
    rows = rows.assign(is_later=is_later, excess=excess * counts / (counts - 1), freedom=1 - 1 / counts)
    rows = rows[is_later | (rows.date < rows.date[is_later].min())]
    halves = (
        pd.DataFrame(rows.columns)
        .groupby(["participant", "is_later"])
        .agg(excess=("excess", "mean"), round_count=("round", "nunique"), freedom=("freedom", "mean"))
    )
    halves = halves[halves["round_count"] >= MIN_HALF_ROUNDS]
    halves = halves[halves.groupby("participant")["excess"].transform("size") == 2]
    participants = halves.index.get_level_values("participant").to_numpy()[::2]
    scores = halves["excess"].to_numpy().reshape(-1, 2)
    ranks = pd.DataFrame(scores).round(12).rank().to_numpy()
    # The scores of k participants who always share their questions sum to 0, and so count as k - 1.
    effective_count = float(halves["freedom"].sum()) / 2 + 1
    if len(scores) < MIN_RANKED_PARTICIPANTS or effective_count <= 4 or not ranks.std(axis=0).all():
        return Finding(len(scores), len(rounds))
    correlation = float(np.corrcoef(ranks.T)[0, 1])
    # Fisher's z with Bonett and Wright's variance. Equal rankings count as one exchange apart.
    bound = 1 - 12 / (len(scores) ** 3 - len(scores))
    z = atanh(min(max(correlation, -bound), bound))
    margin = 1.96 * sqrt((1 + correlation**2 / 2) / (effective_count - 3))
    interval = min(tanh(z - margin), correlation), max(tanh(z + margin), correlation)
    points = {
        index: (pair[0], pair[1]) for index, pair in zip(participants.tolist(), scores.tolist(), strict=True)
    }
    return Finding(len(scores), len(rounds), correlation, interval, points=points)


def estimate_learning(rows: Table) -> Finding:
    """Return the relative change in a participant's own WIS when their number of rounds doubles.

    Peers control best for a round's difficulty, but only if their experience differs. Otherwise the baseline
    does. The result is the estimate with the narrower interval.
    """
    round_numbers = pd.Series(rows.round).groupby(rows.participant).rank(method="dense").to_numpy()
    rows = rows.assign(experience=np.log2(round_numbers))
    findings = _estimate_learning_against_peers(rows), _estimate_learning_against_baseline(rows)

    def get_width(finding: Finding) -> tuple[float, int]:
        low, high = finding.interval or (0, np.inf)
        return high - low, -finding.participant_count

    finding = min(findings, key=get_width)
    if finding.interval and finding.interval[1] - finding.interval[0] > 2 * log(MAX_RATIO):
        return replace(finding, value=None, interval=None)  # wider than the range of plausible effects
    return _transform_finding(finding, expm1)  # both are slopes of the logarithm of WIS


def _has_returning_participants(rows: Table) -> bool:
    return _count_distinct(rows.participant[rows.experience > 0]) >= MIN_GROUP_SIZE


def _estimate_learning_against_peers(rows: Table) -> Finding:
    rows = _select_compared(rows)
    if not _has_returning_participants(rows):
        return _build_finding(rows)
    effects = rows.question, rows.participant
    return _build_finding(
        rows, estimate_slope(rows.experience, rows.loss, effects, rows.participant, rows.round)
    )


def _estimate_learning_against_baseline(rows: Table) -> Finding:
    rows = _add_scale(rows[np.isfinite(rows.wis) & np.isfinite(rows.reference_error)])
    if not _has_returning_participants(rows):
        return _build_finding(rows)
    rows = rows.sorted_by("participant", "round")
    runs = rows.runs("participant", "round")
    loss, reference = (
        runs.sum(values / rows.scale) + MIN_ERROR for values in (rows.wis, rows.reference_error)
    )
    log_ratio = np.log(np.clip(loss / reference, 1 / MAX_RATIO**2, MAX_RATIO))
    rows = rows[runs.starts]
    estimate = estimate_slope(rows.experience, log_ratio, [rows.participant], rows.participant, rows.round)
    return replace(_build_finding(rows, estimate), reference="baseline")
