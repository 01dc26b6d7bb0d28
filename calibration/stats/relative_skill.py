"""Pairwise relative skill (Cramer et al., 2022), with confidence intervals clustered by group.

r_ij is the ratio of i's mean loss to j's on the questions that both forecast. Participant i's relative skill
is the geometric mean of r_ij over every j who shares a question with i, including i. Lower is better.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.special import stdtrit

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.stats.estimates import MIN_GROUPS

MAX_PARTICIPANTS = 5000  # memory use is quadratic in the number of participants
MAX_PAIRWISE = 200
MAX_RATIO = 1e6  # so that a loss of 0 gives a finite skill
MIN_LOSS = np.finfo(float).tiny ** 0.5  # distinguishes a shared question with loss 0 from no shared question
_BLOCK_SIZE = 1 << 22  # elements in a dense block of questions × participants


class TooManyParticipantsError(ValueError):
    """The number of participants to rank exceeds `MAX_PARTICIPANTS`."""


@dataclass(frozen=True)
class ParticipantEstimates:
    """Arrays with one element per participant. `value` and `error` are NaN where they are undefined."""

    value: Array
    error: Array
    groups: Array

    @property
    def margin(self) -> Array:
        """The half-width of the 95% confidence interval."""
        return np.asarray(stdtrit(np.maximum(self.groups - 1, 1), 0.975) * self.error)


@dataclass(frozen=True)
class RelativeSkill:
    ratios: Array | None  # r_ij, or NaN without a shared question; None above MAX_PAIRWISE participants
    relative: ParticipantEstimates  # the logarithm of relative skill
    scaled: ParticipantEstimates | None  # the logarithm of the ratio to the baseline's relative skill


def compute_relative_skill(
    cells: Table, loss: Array, participant_count: int, baseline: int | None
) -> RelativeSkill:
    """Return each participant's relative skill, also scaled by that of the participant at index `baseline`.

    `cells` has a row per `participant` index and `question`, with its `cluster` and `weight`.
    `loss` is each row's weighted sum of losses.
    """
    if participant_count > MAX_PARTICIPANTS:
        raise TooManyParticipantsError(
            f"{participant_count:,} forecasters qualify, and a board ranks at most {MAX_PARTICIPANTS:,}"
        )
    log_ratios, value, influence = _compare_totals(cells, loss, participant_count)
    if (cells.weight != 1).any():  # ratio of means = ratio of sums / ratio of weights
        weight_terms = _compare_totals(cells, cells.weight, participant_count)
        log_ratios, value, influence = map(
            np.subtract, (log_ratios, value, influence), weight_terms, strict=True
        )
    relative = _estimate_clustered_errors(cells, value, influence, None)
    scaled = None
    if baseline is not None and not np.isnan(value[baseline]):
        scaled = _estimate_clustered_errors(cells, value - value[baseline], influence, baseline)
    return RelativeSkill(np.exp(log_ratios) if participant_count <= MAX_PAIRWISE else None, relative, scaled)


class PairwiseComparison(NamedTuple):
    floored_totals: Array
    log_ratios: Array  # 0 without a shared question
    log_skills: Array  # NaN for a participant that shares no question


def compare_loss_totals(totals: Array) -> PairwiseComparison:
    """Compare the participants, given each one's total loss on the questions shared with each other."""
    has_overlap = totals > 0
    floored_totals = np.where(has_overlap, totals, 1)
    floored_totals = np.maximum(floored_totals, floored_totals.T / MAX_RATIO)
    log_ratios = np.log(floored_totals)
    log_ratios = log_ratios - log_ratios.T
    comparison_counts = has_overlap.sum(axis=1)
    means = log_ratios.sum(axis=1) / np.maximum(comparison_counts, 1)
    log_skills = np.where(comparison_counts > (len(totals) > 1), means, np.nan)
    return PairwiseComparison(floored_totals, log_ratios, log_skills)


def _compare_totals(cells: Table, loss: Array, participant_count: int) -> tuple[Array, Array, Array]:
    """Return the pairwise log ratios, each participant's mean log ratio, and each cell's influence on it."""
    question = np.unique(cells.question, return_inverse=True)[1]
    shape, coordinates = (question.max() + 1, participant_count), (question, cells.participant)
    losses, present = (
        csr_array((loss, coordinates), shape),
        csr_array((np.ones(len(loss)), coordinates), shape),
    )
    totals = np.zeros((participant_count, participant_count))  # i's loss on the questions shared with j
    block_rows = max(_BLOCK_SIZE // participant_count, 1)
    blocks = [slice(start, start + block_rows) for start in range(0, shape[0], block_rows)]
    positive_losses = csr_array((np.maximum(loss, MIN_LOSS), coordinates), shape)
    for block in blocks:
        totals += positive_losses[block].T @ present[block].toarray()
    has_overlap = totals > 0
    floored_totals, log_ratios, value = compare_loss_totals(totals)
    comparison_counts = has_overlap.sum(axis=1)

    # The delta method: each question's influence on the log skill of each of its participants.
    inverse = has_overlap / floored_totals
    influence = np.empty(len(loss))
    for block in blocks:
        rows = np.flatnonzero((question >= block.start) & (question < block.stop))
        block_coordinates = question[rows] - block.start, cells.participant[rows]
        own_terms, other_terms = np.asarray(present[block] @ inverse.T), np.asarray(losses[block] @ inverse)
        influence[rows] = loss[rows] * own_terms[block_coordinates] - other_terms[block_coordinates]
    return np.where(has_overlap, log_ratios, np.nan), value, influence / comparison_counts[cells.participant]


def compute_peer_scores(cells: Table, log_loss: Array, participant_count: int) -> ParticipantEstimates:
    """Return 100 × the mean of (the other participants' log loss − own log loss). Higher is better."""
    question = np.unique(cells.question, return_inverse=True)[1]
    is_shared = np.bincount(question)[question] > 1
    other_loss, other_weight = (
        (np.bincount(question, values)[question] - values)[is_shared] for values in (log_loss, cells.weight)
    )
    cells = cells[is_shared]
    peer = 100 * (cells.weight * other_loss / other_weight - log_loss[is_shared])
    total = np.bincount(cells.participant, cells.weight, participant_count)
    mean = np.bincount(cells.participant, peer, participant_count) / np.where(total > 0, total, np.nan)
    return _estimate_clustered_errors(
        cells, mean, (peer - mean[cells.participant] * cells.weight) / total[cells.participant], None
    )


def _estimate_clustered_errors(
    cells: Table, value: Array, influence: Array, baseline: int | None
) -> ParticipantEstimates:
    """Return `value` with cluster-robust standard errors, relative to the participant `baseline` if given."""
    clusters, cluster = np.unique(cells.cluster, return_inverse=True)
    shape, coordinates = (len(value), len(clusters)), (cells.participant, cluster)
    by_group = csr_array((influence, coordinates), shape)
    group_counts = np.diff(by_group.indptr)
    variance = (by_group * by_group).sum(axis=1)
    if baseline is not None:
        baseline_influence = by_group[[baseline]].toarray()[0]
        variance = variance - 2 * (by_group @ baseline_influence) + baseline_influence @ baseline_influence
        variance[baseline] = 0
    error = np.sqrt(np.maximum(variance, 0) * group_counts / np.maximum(group_counts - 1, 1))
    return ParticipantEstimates(
        value, np.where((group_counts >= MIN_GROUPS) & (error > 1e-9), error, np.nan), group_counts
    )
