"""Trends in relative skill across the leaderboards of successive periods."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import stdtrit

from calibd.calibration.analyses.leaderboard import Board, Participant


@dataclass(frozen=True)
class Trend:
    participant: Participant
    periods: int
    change: float  # in relative skill from one period to the next, as a share; below 0 is improving
    interval: tuple[float, float] | None


def compute_trends(periods: Sequence[Board]) -> list[Trend]:
    """Return the slope of each participant's log relative skill over `periods`, most improved first.

    The margin is the larger of two: one from the boards' own errors, and one from the regression residuals.
    """
    points = defaultdict(list)
    for period, board in enumerate(periods):
        if skill := next(iter(board.skills.values()), None):
            for participant, value, error in zip(
                board.participants, skill.relative.value, skill.relative.error, strict=False
            ):
                if not np.isnan(value):
                    points[participant].append((period, value, error))
    results = []
    for participant, series in points.items():
        if len(series) < 2:
            continue
        period, value, error = np.array(series).T
        period -= period.mean()
        sum_of_squares, degrees_of_freedom = period @ period, len(series) - 2
        slope = period @ value / sum_of_squares
        margins = [1.96 * np.sqrt(period**2 @ error**2) / sum_of_squares]
        if degrees_of_freedom >= 2:
            residual = value - value.mean() - slope * period
            margins.append(
                stdtrit(degrees_of_freedom, 0.975)
                * np.sqrt(residual @ residual / degrees_of_freedom / sum_of_squares)
            )
        margin = max((candidate for candidate in margins if candidate > 1e-12), default=None)
        interval = margin and (float(np.expm1(slope - margin)), float(np.expm1(slope + margin)))
        results.append(Trend(participant, len(series), float(np.expm1(slope)), interval))
    return sorted(results, key=lambda trend: (round(trend.change, 12), trend.participant))
