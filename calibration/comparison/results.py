"""Compare two forecasters as of a time: one result for each target and kind, and every exclusion."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Table, concatenate
from calibd.calibration.comparison.losses import (
    COMPARED_SCORES,
    UNBOUNDED_SCORES,
    compute_binary_losses,
    compute_vector_losses,
    find_common_kind,
)
from calibd.calibration.comparison.pairing import find_pairs
from calibd.calibration.comparison.sequential import SequentialComparison, compare_sequentially
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.selection.corrections import apply_correction
from calibd.calibration.stats.estimates import Clusters, Estimate

# The reasons that only a comparison has. Their codes follow those of `ExclusionReason`.
PAIRING_REASONS = frozendict(
    not_shared="the other side has no eligible forecast on the question",
    not_simultaneous="the two sides forecast too far apart in time, or for different deadlines",
    not_comparable="the two forecasts share no kind, quantile level or range",
    later_in_group="an earlier due day of its group counts, and the two are not independent",
)
_REASON_NAMES = (*(reason.name.lower() for reason in ExclusionReason), *PAIRING_REASONS)
_NOT_SHARED, _NOT_SIMULTANEOUS, _NOT_COMPARABLE, _LATER_IN_GROUP = map(_REASON_NAMES.index, PAIRING_REASONS)
_PENDING_REASONS = (
    *(ExclusionReason.UNRESOLVED, ExclusionReason.NO_TRUTH),
    *(ExclusionReason.NOT_YET_DUE, ExclusionReason.BEHIND_WATERMARK),
)


@dataclass(frozen=True)
class PairedResult:
    target: str | None
    kind: str
    question_count: int
    group_count: int
    waiting_count: int
    losses: tuple[float, float] | None  # means over groups; None until a pair counts
    test: SequentialComparison | None


@dataclass(frozen=True)
class UnpairedResult:
    """Each side's mean loss on its own questions."""

    target: str | None
    kind: str
    question_counts: tuple[int, int]
    losses: tuple[float, float]
    difference: Estimate


@dataclass(frozen=True)
class Comparison:
    paired: list[PairedResult]
    unpaired: list[UnpairedResult]  # empty if any question is paired
    excluded: list[dict[str, int]]  # forecast counts by reason, for each side


def compare_candidates(first: Table, second: Table, monitor: Monitor, as_of: int) -> Comparison:
    """Compare two tables from `build_candidates`."""
    indices = find_pairs(first, second)
    pair_reasons, results = np.full(len(indices[0]), _NOT_COMPARABLE), []
    pairs = _build_pairs(first[indices[0]], second[indices[1]], monitor)
    for target, kind, rows in _split_by_subject(pairs):
        rows = _exclude_later_days(apply_correction(rows, monitor.correction, as_of, monitor))
        pair_reasons[rows.pair] = rows.reason
        results.append(_summarize_pairs(target, kind, rows, monitor))
    excluded = [
        _count_exclusions(side, other, side_indices, pair_reasons)
        for side, other, side_indices in zip((first, second), (second, first), indices, strict=True)
    ]
    unpaired = [] if results else list(_compare_unpaired(first, second, monitor, as_of))
    return Comparison(results, unpaired, excluded)


def _build_pairs(first: Table, second: Table, monitor: Monitor) -> Table:
    """Return a row for each comparable pair, with the schedule and state of the side that is not a price."""
    names = ("due_at", "cutoff", "reason", "state", "outcome", "own_state", "own_outcome", "target", "group")
    uses_second = first.is_price | (~second.is_price & (second.due_at > first.due_at))
    shared = {name: np.where(uses_second, second.columns[name], first.columns[name]) for name in names}
    is_unscorable = (first.state == ExclusionReason.UNSCORABLE) | (second.state == ExclusionReason.UNSCORABLE)
    for name in ("state", "own_state"):
        shared[name][is_unscorable] = ExclusionReason.UNSCORABLE
    pairs = Table(**shared, pair=np.arange(len(first)), identity=first.identity, kind=first.kind)
    pairs = pairs.assign(first_value=first.value, second_value=second.value)
    blocks = [pairs[:0]]
    for _, block in Table(first=first.axis, second=second.axis, pair=pairs.pair).split("first", "second"):
        sides = first[block.pair], second[block.pair]
        if kind := find_common_kind(sides[0].scale[0], sides[1].scale[0]):
            rows = pairs[block.pair].assign(kind=np.full(len(block), KINDS.index(kind), dtype=np.int8))
            if kind != "binary":  # binary losses depend on the outcome that the correction chooses
                with np.errstate(invalid="ignore"):  # an infinite outcome, which is excluded
                    rows = rows.assign(**compute_vector_losses(*sides, kind, monitor.scale).columns)
            blocks.append(rows)
    return concatenate(blocks)


def _split_by_subject(rows: Table) -> Iterator[tuple[str | None, str, Table]]:
    targets, codes = np.unique(rows.target, return_inverse=True)
    for (code, kind), part in rows.assign(target=codes).split("target", "kind"):
        yield targets[code] or None, KINDS[kind], part


def _exclude_later_days(rows: Table) -> Table:
    """Return `rows` with their `day`, and with only the first day of each group counted."""
    days = np.where(rows.due_at == NEVER, rows.cutoff, rows.due_at) // DAY
    rows = rows.assign(day=days, is_excluded=rows.reason != ExclusionReason.COUNTED)
    rows = rows.sorted_by("group", "is_excluded", "day", "identity")
    groups = rows.runs("group")
    is_later = ~rows.is_excluded & (rows.day > groups.repeat_per_row(rows.day[groups.starts]))
    return rows.assign(reason=np.where(is_later, _LATER_IN_GROUP, rows.reason))


def _summarize_pairs(target: str | None, kind: str, rows: Table, monitor: Monitor) -> PairedResult:
    waiting_count = int(np.isin(rows.reason, _PENDING_REASONS).sum())
    rows = rows[rows.reason == ExclusionReason.COUNTED].sorted_by("day", "group")
    if not len(rows):
        return PairedResult(target, kind, 0, 0, waiting_count, None, None)
    if kind == "binary":
        rows = rows.assign(**compute_binary_losses(rows.first_value, rows.second_value, rows.outcome).columns)
    runs = rows.runs("day", "group")

    def average_by_group(values: Array) -> Array:
        return np.asarray(runs.sum(values) / runs.lengths)

    differences = (rows.first_loss - rows.second_loss).clip(-rows.bound, rows.bound)  # rounding errors only
    groups = Table(
        day=rows.day[runs.starts],
        difference=average_by_group(differences),
        bound=average_by_group(rows.bound),
        normalized=average_by_group(differences / np.where(rows.normalizer > 0, rows.normalizer, 1)),
    )
    is_bounded = COMPARED_SCORES[kind] not in UNBOUNDED_SCORES
    test = compare_sequentially(
        groups, is_binary=kind == "binary", is_bounded=is_bounded, day_cap=monitor.day_cap
    )
    losses = float(average_by_group(rows.first_loss).mean()), float(average_by_group(rows.second_loss).mean())
    return PairedResult(target, kind, len(rows), len(groups), waiting_count, losses, test)


def _count_exclusions(side: Table, other: Table, paired_rows: Array, pair_reasons: Array) -> dict[str, int]:
    is_paired = np.isin(side.question, side.question[paired_rows])
    is_shared = np.isin(side.question, other.question[other.reason == ExclusionReason.COUNTED])
    reasons = np.select(
        [side.reason != ExclusionReason.COUNTED, is_paired, is_shared],
        [side.reason, np.int8(ExclusionReason.NOT_SAMPLED), np.int8(_NOT_SIMULTANEOUS)],
        np.int8(_NOT_SHARED),
    )
    reasons[paired_rows] = pair_reasons
    counts = Counter(reasons[reasons != ExclusionReason.COUNTED].tolist())
    return {_REASON_NAMES[reason]: count for reason, count in sorted(counts.items())}


def _compare_unpaired(first: Table, second: Table, monitor: Monitor, as_of: int) -> Iterator[UnpairedResult]:
    first_losses, second_losses = (_score_first_forecasts(side, monitor, as_of) for side in (first, second))
    for (target, kind), own in first_losses.items():
        if (other := second_losses.get((target, kind))) is None:
            continue
        rows = concatenate([own, other])
        is_first = (np.arange(len(rows)) < len(own)).astype(float)
        clusters = Clusters(rows.cluster, np.ones(len(rows)))
        difference = clusters.difference(
            rows.loss * is_first, is_first, rows.loss * (1 - is_first), 1 - is_first
        )
        losses = float(own.loss.mean()), float(other.loss.mean())
        yield UnpairedResult(target, kind, (len(own), len(other)), losses, difference)


def _score_first_forecasts(side: Table, monitor: Monitor, as_of: int) -> dict[tuple[str | None, str], Table]:
    side = side[side.reason == ExclusionReason.COUNTED].sorted_by("identity", "published_at")
    losses = {}
    for target, kind, rows in _split_by_subject(side[side.runs("identity").starts]):
        rows = apply_correction(rows, monitor.correction, as_of, monitor)
        if len(rows := rows[rows.reason == ExclusionReason.COUNTED]):
            loss = (
                (rows.value - rows.outcome) ** 2 if kind == "binary" else rows.columns[COMPARED_SCORES[kind]]
            )
            if (has_loss := ~np.isnan(loss)).any():
                losses[target, kind] = Table(cluster=rows.cluster, loss=loss)[has_loss]
    return losses
