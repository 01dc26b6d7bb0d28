"""Select the rows that remain evidence after a reset."""

from calibd.calibration.evaluation.aggregation import QuestionRows


def select_rows_since(rows: QuestionRows, reset_at: int) -> QuestionRows:
    """Return the scores and bets whose first forecast was made at or after `reset_at`.

    A row sums a question's forecasts, so a question that was first forecast before `reset_at` is dropped.
    """
    bets = rows.bets[rows.bets.made_at >= reset_at]
    return QuestionRows(rows.scores[rows.scores.published_at >= reset_at], bets)
