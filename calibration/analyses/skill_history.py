"""Each forecaster's relative skill as it was known at a series of times.

Forecasts are scored on each outcome's first release, so a later revision cannot change a past figure.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from calibd.calibration.analyses.leaderboard import MIN_QUESTIONS
from calibd.calibration.arrays.table import Array, Table, concatenate
from calibd.calibration.evaluation.results import Result
from calibd.calibration.scoring.registry import FORECAST_KINDS, compute_score_sums
from calibd.calibration.stats.relative_skill import MIN_LOSS, compare_loss_totals


class SkillHistory(NamedTuple):
    """Arrays of times × forecasters. `skill` is NaN where a forecaster has too few scored questions."""

    skill: Array
    question_counts: Array


@dataclass(frozen=True)
class BoardLosses:
    """The loss of each `forecaster` and `question` of one target and kind, with the time it is `known_at`."""

    target: str | None
    cells: Table


def collect_losses(results: list[Result]) -> list[BoardLosses]:
    """Group the counted rows of `results`, which must have a `known_at` column, by target and kind."""
    parts = defaultdict(list)
    for result in results:
        rows, (_, target, kind, _) = result.counted, result.subject
        sums = compute_score_sums(rows) if len(rows) else {}
        if name := next((loss for loss in FORECAST_KINDS[kind].losses if loss in sums), None):
            cells = rows.select_columns("forecaster", "question", "known_at", "weight").assign(
                loss=sums[name]
            )
            parts[target, kind].append(cells[np.isfinite(cells.loss) & (cells.weight > 0)])
    return [BoardLosses(target, _average_cells(concatenate(tables))) for (target, _), tables in parts.items()]


def _average_cells(rows: Table) -> Table:
    rows = rows.sorted_by("forecaster", "question")
    runs = rows.runs("forecaster", "question")
    mean_loss = runs.sum(rows.loss) / runs.sum(rows.weight)
    return rows[runs.starts].assign(loss=np.maximum(mean_loss, MIN_LOSS))


def compute_skill_history(boards: list[BoardLosses], times: Array, forecaster_count: int) -> SkillHistory:
    """Return the geometric mean of a forecaster's relative skills on `boards`, at the ascending `times`."""
    shape = (len(times), forecaster_count)
    log_sums, board_counts, question_counts = (
        np.zeros(shape),
        np.zeros(shape),
        np.zeros(shape, dtype=np.int64),
    )
    for board in boards:
        members, participant = np.unique(board.cells.forecaster, return_inverse=True)
        first_time_index = np.searchsorted(times, board.cells.known_at)
        cells = board.cells.assign(participant=participant, time_index=first_time_index)
        totals, counts = np.zeros((len(members), len(members))), np.zeros(len(members), dtype=np.int64)
        for time_index in range(len(times)):
            new_cells = cells[cells.time_index == time_index]
            if len(new_cells):
                totals += _sum_shared_losses(new_cells, len(members))
                counts += np.bincount(new_cells.participant, minlength=len(members))
            question_counts[time_index, members] += counts
            ranked = np.flatnonzero(counts >= MIN_QUESTIONS)
            log_skill = compare_loss_totals(totals[np.ix_(ranked, ranked)]).log_skills
            is_known = ~np.isnan(log_skill)
            ranked_members = members[ranked][is_known]
            log_sums[time_index, ranked_members] += log_skill[is_known]
            board_counts[time_index, ranked_members] += 1
    board_counts[board_counts == 0] = np.nan
    return SkillHistory(np.exp(log_sums / board_counts), question_counts)


def _sum_shared_losses(cells: Table, participant_count: int) -> Array:
    question = np.unique(cells.question, return_inverse=True)[1]
    shape, coordinates = (question.max() + 1, participant_count), (question, cells.participant)
    losses = csr_array((cells.loss, coordinates), shape)
    present = csr_array((np.ones(len(cells)), coordinates), shape)
    return np.asarray((losses.T @ present).toarray())
