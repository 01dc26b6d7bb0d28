"""Scores of a probability p for an outcome y of 1 (Yes) or 0 (No).

- `brier`: (p − y)², from 0 to 1; lower is better (Brier, 1950).
- `log_loss`: −ln of the outcome's probability, clipped to [`clip`, 1 − `clip`]; lower is better.
- `gap`: y − p, from −1 to 1; 0 is best, and a positive gap means that the forecasts were too low.

All are linear in y, so a question's forecasts are summed once and scored for any outcome. A y between
0 and 1 gives the expected score.
"""

import numpy as np

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.model.monitor import DEFAULT_CLIP
from calibd.calibration.scoring.forecast_kind import ForecastKind, PeerLoss

CLIP = DEFAULT_CLIP
BIN_COUNT = 10
GRID_RESOLUTION = 1000  # diagnostics round probabilities to multiples of the reciprocal


def get_bin_index(probability: Array) -> Array:
    """Return each probability's bin. Bins include their lower edge, and 1 is in the last bin."""
    position = probability * BIN_COUNT + 1e-9  # the epsilon keeps a rounded 0.3 out of the bin below 0.3
    position = np.fmin(position, BIN_COUNT - 1)
    return np.asarray(position, dtype=np.int8)


def get_grid_index(probability: Array) -> Array:
    """Return the nearest multiple of 1 / `GRID_RESOLUTION` to each probability, as that multiple."""
    return np.asarray(np.rint(probability * GRID_RESOLUTION), dtype=np.int16)


def compute_statistics(forecasts: Table, clip: float = CLIP) -> dict[str, Array]:
    """Return each forecast's additive statistics, from which the scores for any outcome follow."""
    p, weight = forecasts.value, forecasts.weight
    clipped = np.clip(p, clip, 1 - clip)
    return {
        "weight": weight,
        "p": weight * p,
        "p_squared": weight * p * p,
        "loss_if_yes": weight * -np.log(clipped),
        "loss_if_no": weight * -np.log(1 - clipped),
        "clipped": clipped != p,
    }


def sum_statistics_by_row(forecasts: Table, row_count: int, clip: float = CLIP) -> dict[str, Array]:
    """Return the statistics summed by the `row` column of `forecasts`, as arrays of length `row_count`."""
    runs = forecasts.runs("row")  # summing runs first is several times faster than one bincount
    row_indices = forecasts.row[runs.starts]
    return {
        name: np.bincount(row_indices, runs.sum(values), row_count)
        for name, values in compute_statistics(forecasts, clip).items()
    }


def compute_score_sums(rows: Table, outcome: Array) -> dict[str, Array]:
    """Return each row's weighted sum of each score, given its `outcome`."""
    return {
        "brier": rows.p_squared + outcome * (rows.weight - 2 * rows.p),
        "log_loss": outcome * rows.loss_if_yes + (1 - outcome) * rows.loss_if_no,
        "gap": outcome * rows.weight - rows.p,
    }


def compute_baseline_score(log_loss: float) -> float:
    """Return Metaculus's baseline score: 0 for even odds, and 100 for certainty in the outcome."""
    return float(100 * (1 - log_loss / np.log(2)))


KIND = ForecastKind(
    score_ranges=frozendict({"brier": (0.0, 1.0), "log_loss": (0.0, np.inf), "gap": (-1.0, 1.0)}),
    losses=("brier", "log_loss"),
    shift_score="gap",
    headline_scores=("gap", "brier"),
    table_scores=("brier", "log_loss", "gap"),
    fault_templates=frozendict(
        too_low="events happened {size} more often than forecast",
        too_high="events happened {size} less often than forecast",
        underconfident="the favoured side won {size} more often than forecast",
        overconfident="the favoured side won {size} less often than forecast",
    ),
    peer_loss=PeerLoss("log_loss"),
    is_markable=True,
)
