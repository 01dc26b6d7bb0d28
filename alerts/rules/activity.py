"""Alert rules on the activity of a source and its forecasters, independent of forecast quality."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from calibd.alerts.rule_result import Labels, RuleResult
from calibd.alerts.rules.version_activity import merge_version_days
from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.detectors.activity import MAX_PUBLICATION_DELAY
from calibd.calibration.detectors.base import TOP_QUESTION_COUNT, Explanation
from calibd.calibration.evaluation.messages import format_count
from calibd.calibration.model.reasons import ExclusionReason
from calibd.store.times import format_iso_date

WEEK = 7 * DAY
BASELINE_WEEKS = 8
REWRITE_WINDOW = (BASELINE_WEEKS + 1) * WEEK
BASELINE_MULTIPLIER = 3  # applied to the highest weekly count in the baseline
MIN_REWRITTEN_FILES = 5  # hubs routinely accept a few late corrections

MIN_ACTIVE_DAYS = 6
MIN_ROUNDS = 3
RETIRED_AFTER_DAYS = 60

OVERDUE_WINDOW = 90 * DAY
MIN_OVERDUE = 20
OVERDUE_SHARE = 0.25  # real platforms leave about one question in ten unresolved


def exclude_publication_lag(rewrites: Table, lag: int) -> Table:
    """Drop the rewrites that `lag`, the source's declared publication delay, explains."""
    return rewrites[
        rewrites.published_at > rewrites.made_at + lag + MAX_PUBLICATION_DELAY * ~rewrites.hindsight
    ]


def evaluate_history_rewritten(rewrites: Table, as_of: int, lag: int) -> RuleResult:
    """Evaluate `HistoryRewritten`: far more backdated forecasts in the last week than in the weeks before."""
    rewrites = exclude_publication_lag(rewrites, lag)
    rewrites = rewrites.assign(week=(as_of - rewrites.published_at) // WEEK)
    counts = [_count_rewrites(rewrites[rewrites.week == week]) for week in range(BASELINE_WEEKS + 1)]
    recent = rewrites[rewrites.week == 0]
    is_unusual = counts[0] > BASELINE_MULTIPLIER * max(counts[1:])
    is_unusual &= counts[0] >= (MIN_REWRITTEN_FILES if recent.in_round.all() else 1)

    def explain() -> Explanation:
        text = (
            f"Since {format_iso_date(recent.published_at.min())}, "
            f"{format_count(len(recent), 'forecast')} on "
            f"{format_count(len(np.unique(recent.question)), 'question')} "
            f"{'was' if len(recent) == 1 else 'were'} changed or added under earlier dates, "
            f"as far back as {format_iso_date(recent.made_at.min())}; "
            f"{int(recent.hindsight.sum()):,} of them after "
            "the outcome was known. calibd dates them from when they appeared, so its figures stand."
        )
        ordered = recent.question[np.argsort(~recent.hindsight, kind="stable")]
        return Explanation(text, list(dict.fromkeys(ordered.tolist()))[:TOP_QUESTION_COUNT])

    return RuleResult("HistoryRewritten", Labels(), is_unusual, counts[0] > 0, "warning", explain)


def _count_rewrites(rewrites: Table) -> int:
    """Count the rewrites. A hub's file counts once, however many forecasts it has."""
    files = rewrites[rewrites.in_round]
    return len(rewrites) - len(files) + len(files.sorted_by("forecaster", "day").runs("forecaster", "day"))


def evaluate_silent_forecasters(
    days: Mapping[str, Sequence[int]],
    in_rounds: Collection[str],
    monitored: Collection[str | None],
    as_of: int,
    names: Mapping[str, str] = frozendict(),
) -> Iterator[RuleResult]:
    """Evaluate `ForecasterSilent` for each `monitored` forecaster.

    `days` has each forecaster's active days, or for those `in_rounds` the closing days of their rounds.
    `names` maps the key of each version to its forecaster's name. Only the version last active can be silent.
    """
    all_keys, days = sorted(days), merge_version_days(days, names)
    for key in all_keys:
        if key in monitored and key not in days:
            explain = partial(Explanation, "Another version of this forecaster has taken over.")
            yield RuleResult("ForecasterSilent", Labels(forecaster=key), False, False, "warning", explain)
    today = as_of // DAY
    missed_rounds = _find_missed_rounds({name: set(days[name]) for name in days if name in in_rounds}, today)
    for name in sorted(name for name in days if name in monitored):
        active_days = days[name]
        idle_days = today - active_days[-1]
        if name in in_rounds:
            missing_count = max(MIN_ROUNDS - len(active_days), 0)
            starts, holds = (
                name in missed_rounds,
                idle_days > 0
                and any(active_days[-1] < other_days[-1] < today for other_days in days.values()),
            )
            closed = format_iso_date(missed_rounds.get(name, 0) * DAY)
            text = f"It has missed the round that closed on {closed}, which most others filed."
        else:
            missing_count = max(MIN_ACTIVE_DAYS - len(active_days), 0)
            longest_gap = max((later - earlier for earlier, later in pairwise(active_days)), default=1)
            starts = holds = not missing_count and idle_days > 2 * longest_gap
            text = f"No forecast for {idle_days} days, since {format_iso_date(active_days[-1] * DAY)}. "
            text += f"Before that, its forecasts were at most {format_count(longest_gap, 'day')} apart."
        is_current = idle_days <= RETIRED_AFTER_DAYS
        yield RuleResult(
            "ForecasterSilent",
            Labels(forecaster=name),
            starts=starts and is_current,
            holds=holds and is_current,
            severity="warning",
            explain=partial(Explanation, text),
            unarmed_reason=f"needs forecasts on {format_count(missing_count, 'more day')} to learn its rhythm"
            if missing_count
            else None,
        )


def _find_missed_rounds(rounds: Mapping[str, set[int]], today: int) -> dict[str, int]:
    """Map the regular forecasters that missed the last closed round to its day.

    If most of them missed it, it is a holiday or the off-season, and the result is empty.
    """
    closed = sorted({day for days in rounds.values() for day in days if day < today})
    if len(closed) <= MIN_ROUNDS or closed[-1] < today - 14:
        return {}
    *earlier, last = closed[-MIN_ROUNDS - 1 :]
    regulars = [name for name, days in rounds.items() if days.issuperset(earlier)]
    absent = [name for name in regulars if max(rounds[name]) < last]
    return dict.fromkeys(absent, last) if 2 * len(absent) <= len(regulars) else {}


def evaluate_overdue_questions(scores: Sequence[Table], as_of: int, grace: int) -> RuleResult:
    """Evaluate `OverduePilingUp`: too many questions whose grace period ended recently have no outcome."""
    due, overdue = set(), set()
    for rows in scores:
        is_recent = (rows.reason == ExclusionReason.COUNTED) & (rows.due_at + grace <= as_of)
        is_recent &= rows.due_at + grace > as_of - OVERDUE_WINDOW
        due.update(rows.question[is_recent].tolist())
        overdue.update(
            rows.question[
                is_recent & (rows.own_state == ExclusionReason.UNRESOLVED) & (rows.own_outcome != 0)
            ].tolist()
        )
    since = format_iso_date(as_of - grace - OVERDUE_WINDOW)
    share = len(overdue) / max(len(due), 1)
    text = (
        f"{len(overdue):,} of the {len(due):,} questions due since {since} "
        f"({share:.0%}) have no outcome after the grace period. Scores leave them out, and may be biased."
    )
    return RuleResult(
        "OverduePilingUp",
        Labels(),
        starts=len(overdue) >= MIN_OVERDUE and share >= OVERDUE_SHARE,
        holds=len(overdue) >= MIN_OVERDUE / 2 and share >= 0.8 * OVERDUE_SHARE,
        severity="warning",
        explain=partial(Explanation, text, sorted(overdue)[:TOP_QUESTION_COUNT]),
    )
