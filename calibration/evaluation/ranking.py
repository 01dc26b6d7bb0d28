"""Statistics of the order of probabilities: the ROC AUC, and bins that follow the forecasts."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import expit, logit

from calibd.calibration.arrays.table import Array, Table, concatenate, factorize_groups
from calibd.calibration.evaluation.events import iter_events
from calibd.calibration.evaluation.reliability import ReliabilityBin, summarize_bin
from calibd.calibration.scoring.binary import BIN_COUNT
from calibd.calibration.stats.estimates import MIN_GROUPS, Estimate, Interval

CROWDED_SHARE = 0.5  # the first or last bin is subdivided if it has more than this share of the weight
MIN_GROUPS_PER_OUTCOME = 5  # for an interval on the AUC


@dataclass(frozen=True)
class Auc:
    value: float
    interval: Interval | None


def _rank_values(chunks: list[Array]) -> tuple[Array, list[Array]]:
    """Return the distinct values of the float32 probabilities in `chunks`, and their indices by chunk."""
    bounds = np.cumsum([0, *map(len, chunks)])
    # The bits of a non-negative float sort as it does. With the index below them, no argsort is needed.
    keys = np.abs(np.concatenate(chunks)).view(np.uint32).astype(np.uint64)
    chunks.clear()
    keys <<= np.uint64(32)
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    indices, bits = keys.astype("<u8", copy=False).view("<u4").reshape(-1, 2).T
    is_first = np.ones(len(keys), dtype=bool)
    is_first[1:] = bits[1:] != bits[:-1]
    ranks = np.empty(len(keys), dtype=np.int32)
    ranks[indices] = is_first.cumsum(dtype=np.int32) - 1
    return bits[is_first].view("<f4"), np.split(ranks, bounds[1:-1])


class RankedEvents:
    """The distinct probabilities of counted rows, ascending, with the weight of Yes and No at each."""

    def __init__(self, rows: Table, points: Table) -> None:
        self._rows, self._points = rows, points
        self._clusters = factorize_groups(rows.cluster)
        self._values, self._ranks = _rank_values([events.value for events in iter_events(rows, points)])
        self._yes, self._no = np.zeros((2, len(self._values)))
        for events, ranks in zip(iter_events(rows, points), self._ranks, strict=True):
            np.add.at(self._yes, ranks, events.weight * events.outcome)
            np.add.at(self._no, ranks, events.weight * (1 - events.outcome))

    def compute_auc(self) -> Auc | None:
        """Return the probability that a Yes ranks above a No, ties counting half; None without both.

        The interval is DeLong's with influences summed by group (Obuchowski, 1997), on the log-odds scale.
        """
        yes_total, no_total = self._yes.sum(), self._no.sum()
        if not yes_total or not no_total:
            return None
        no_below = (self._no.cumsum() - self._no / 2) / no_total
        yes_above = 1 - (self._yes.cumsum() - self._yes / 2) / yes_total
        auc = min(float(self._yes @ no_below / yes_total), 1)
        influence, yes_weight, no_weight = np.zeros((3, int(self._clusters.max()) + 1))
        for events, ranks in zip(iter_events(self._rows, self._points), self._ranks, strict=True):
            clusters = self._clusters[events.row]
            yes = events.weight * events.outcome / yes_total
            no = events.weight * (1 - events.outcome) / no_total
            yes_influence = yes * (no_below[ranks] - auc)
            no_influence = no * (yes_above[ranks] - auc)
            np.add.at(influence, clusters, yes_influence + no_influence)
            np.add.at(yes_weight, clusters, yes)
            np.add.at(no_weight, clusters, no)
        group_count = len(influence)
        rarer_count = min(np.count_nonzero(yes_weight), np.count_nonzero(no_weight))
        if group_count < MIN_GROUPS or rarer_count < MIN_GROUPS_PER_OUTCOME or not 1e-9 < auc < 1 - 1e-9:
            return Auc(auc, None)
        effective_count = 1 / float(max(yes_weight @ yes_weight, no_weight @ no_weight))
        error = float(np.sqrt(influence @ influence * group_count / (group_count - 1)))
        bounds = Estimate(
            float(logit(auc)), error / (auc * (1 - auc)), max(effective_count - 1, 1)
        ).interval()
        return Auc(auc, (float(expit(bounds[0])), float(expit(bounds[1]))) if bounds else None)

    def compute_adaptive_curve(self) -> list[ReliabilityBin]:
        """Return the reliability curve with a crowded first or last bin cut at the deciles of the forecasts.

        It is empty if neither is crowded. The edges do not depend on the outcomes.
        """
        fixed_edges = (np.arange(BIN_COUNT) / BIN_COUNT).astype(np.float32)
        weight = self._yes + self._no
        shares = weight / weight.sum()
        deciles = self._values[shares.cumsum().searchsorted(np.arange(1, BIN_COUNT) / BIN_COUNT + 1e-9)]
        if shares[self._values < fixed_edges[1]].sum() > CROWDED_SHARE:
            deciles = deciles[deciles < fixed_edges[1]]
        elif shares[self._values >= fixed_edges[-1]].sum() > CROWDED_SHARE:
            deciles = deciles[deciles >= fixed_edges[-1]]
        else:
            return []
        edges = np.union1d(fixed_edges, deciles[deciles > self._values[0]])
        bounds = [*(float(str(edge)) for edge in edges), 1.0]  # the shortest decimals of the float32 edges
        cells = concatenate(
            [self._sum_by_bin(events, edges) for events in iter_events(self._rows, self._points)]
        )
        return [
            summarize_bin(part, bounds[index], bounds[index + 1]) for (index,), part in cells.split("bin")
        ]

    def _sum_by_bin(self, events: Table, edges: Array) -> Table:
        """Sum `events` by row and bin."""
        bins = edges.searchsorted(events.value, side="right") - 1
        cells, inverse = np.unique(events.row * len(edges) + bins, return_inverse=True)
        row, weight = cells // len(edges), np.bincount(inverse, events.weight)
        return Table(
            bin=(cells % len(edges)).astype(np.int8),
            question=self._rows.question[row],
            cluster=self._clusters[row],
            forecasts=np.bincount(inverse),
            weight=weight,
            p=np.bincount(inverse, events.weight * events.value),
            outcome=np.bincount(inverse, events.weight * events.outcome) / weight,
        )
