"""Summarize counted rows as mean scores, differences and bounds."""

from dataclasses import dataclass, field

import numpy as np

from calibd.calibration.arrays.table import Array, Table, concatenate, count_distinct
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring.quantile import COVERAGES
from calibd.calibration.scoring.registry import compute_score_sums, get_forecast_kind, get_kind_name
from calibd.calibration.stats.estimates import Clusters, Estimate, Interval


@dataclass(frozen=True)
class ScoreSummary:
    """Mean scores and their intervals. A score or interval that cannot be computed is omitted."""

    questions: int = 0
    forecasts: int = 0
    groups: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    partial: dict[str, int] = field(default_factory=dict)  # forecast counts of scores that some rows lack


@dataclass(frozen=True)
class ScoreRange:
    """The minimum and maximum that each score could have."""

    questions: int
    scores: dict[str, Interval]


def select_counted_rows(rows: Table) -> Table:
    return rows[rows.reason == ExclusionReason.COUNTED]


def count_questions(rows: Table, mask: Array | slice = slice(None)) -> int:
    """Return the number of distinct questions among the rows that `mask` selects."""
    return count_distinct(rows.question[mask])


def summarize_scores(rows: Table) -> ScoreSummary:
    """Return the mean of each score over the counted `rows`, with cluster-robust intervals."""
    if not len(rows):
        return ScoreSummary()
    clusters = Clusters(rows.cluster, rows.weight)
    kind = get_forecast_kind(rows)
    scores, intervals, partial = {}, {}, {}
    for name, sums in compute_score_sums(rows).items():
        has_score = ~np.isnan(sums)
        scored_clusters = (
            clusters if has_score.all() else Clusters(rows.cluster[has_score], rows.weight[has_score])
        )
        if scored_clusters is not clusters:
            partial[name] = int(rows.forecasts[has_score].sum())
        estimate = scored_clusters.mean(sums[has_score])
        scores[name] = estimate.value
        if (
            interval := scored_clusters.share_interval(estimate)
            if name in COVERAGES
            else estimate.interval(*kind.score_ranges[name])
        ):
            intervals[name] = interval
    for name, skill in kind.skills.items():
        if name in scores:
            scores[skill] = float(np.exp(-scores[name]))
        if name in intervals:
            intervals[skill] = float(np.exp(-intervals[name][1])), float(np.exp(-intervals[name][0]))
    return ScoreSummary(
        count_questions(rows), int(rows.forecasts.sum()), clusters.count, scores, intervals, partial
    )


def count_exclusions(rows: Table) -> dict[str, int]:
    """Return the number of excluded forecasts for each reason."""
    counts = np.bincount(rows.reason, rows.forecasts)
    return {
        ExclusionReason(reason).name.lower(): int(count)
        for reason, count in enumerate(counts)
        if reason and count
    }


def estimate_shift(uncorrected: Table, corrected: Table) -> Estimate | None:
    """Return the difference in the kind's `shift_score` between two tables of counted rows."""
    if not len(uncorrected) or not len(corrected):
        return None
    return estimate_difference(uncorrected, corrected, get_forecast_kind(corrected).shift_score)


def estimate_difference(first: Table, second: Table, score: str) -> Estimate | None:
    """Return the mean `score` of `first` minus that of `second`. The tables may share questions."""
    sides = []
    for rows in (first, second):
        sums = compute_score_sums(rows).get(score, np.full(len(rows), np.nan))
        sides.append(rows.select_columns("cluster", "weight").assign(sums=sums)[~np.isnan(sums)])
    if not all(map(len, sides)):
        return None
    if np.array_equal(sides[0].cluster, sides[1].cluster):  # paired rows need no concatenation
        clusters = Clusters(sides[0].cluster, sides[0].weight + sides[1].weight)
        return clusters.difference(sides[0].sums, sides[0].weight, sides[1].sums, sides[1].weight)
    combined = concatenate(sides)
    is_first = np.arange(len(combined)) < len(sides[0])
    terms = (column * side for side in (is_first, ~is_first) for column in (combined.sums, combined.weight))
    return Clusters(combined.cluster, combined.weight).difference(*terms)


def compute_overdue_bounds(rows: Table) -> ScoreRange | None:
    """Return the scores if every question without an outcome resolved No, and if every one resolved Yes."""
    missing = np.isin(rows.reason, (ExclusionReason.OVERDUE, ExclusionReason.DEADLINE_EXTENDED))
    if not missing.any() or get_kind_name(rows) != "binary":
        return None
    included = missing | (rows.reason == ExclusionReason.COUNTED)
    scenarios = [
        rows.assign(outcome=np.where(missing, outcome, rows.outcome))[included] for outcome in (0, 1)
    ]
    return _compute_score_range(scenarios, count_questions(rows, missing))


def compute_history_range(rows: Table) -> ScoreRange | None:
    """Return bounds on the scores of history whose original due dates are lost.

    All of that history is biased towards Yes, and the part that stayed open until its close towards No.
    """
    history = rows[
        (rows.reason == ExclusionReason.SCHEDULE_LOST)
        & (rows.state == ExclusionReason.COUNTED)
        & (rows.weight > 0)
    ]
    if not len(history):
        return None
    survivors = history[history.due_at < history.cutoff]
    return _compute_score_range(
        [history, survivors] if len(survivors) else [history], count_questions(history)
    )


def _compute_score_range(scenarios: list[Table], questions: int) -> ScoreRange:
    means = [
        {
            name: float(np.nansum(sums) / rows.weight[~np.isnan(sums)].sum())
            for name, sums in compute_score_sums(rows).items()
        }
        for rows in scenarios
    ]
    values = {name: [mean[name] for mean in means if name in mean] for name in means[0]}
    return ScoreRange(questions, {name: (min(scores), max(scores)) for name, scores in values.items()})
