"""Scores of probabilities over options or bins. docs/scores.md has the formulas."""

import json
from typing import Any

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import Array, Table, unpack_vectors
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring.binary_events import BinaryEvents
from calibd.calibration.scoring.forecast_kind import Axis, ForecastKind, PeerLoss

MAX_LOG_SCORE = 10  # FluSight's cap, so that one outcome with probability 0 does not make a mean infinite
INVALID = "invalid"  # the extra last option that holds all of a malformed submission's probability


def compute_log_score(probability: Array) -> Array:
    floor = np.exp(-MAX_LOG_SCORE)
    logarithm = np.log(probability.clip(floor, 1))
    return np.asarray(0 - logarithm)


def is_capped(probability: Array) -> Array:
    return np.asarray(probability <= np.exp(-MAX_LOG_SCORE))


def compute_scores(forecasts: Table, axis: Axis, monitor: Monitor) -> dict[str, Array]:
    """Return the scores of `forecasts`, which share `axis`.

    `shares` is the outcome as a packed vector. Tied winners have equal shares, and an open question uses its
    `mark` (the latest forecast).
    """
    p = unpack_vectors(forecasts.vector)
    case_indices, is_winner, in_window = _decode_outcomes(forecasts, axis)
    case_shares = is_winner / np.maximum(is_winner.sum(axis=1, keepdims=True), 1)
    is_marked = pd.notna(forecasts.mark)
    packed = np.array([row.astype("<f8").tobytes() for row in case_shares], dtype=object)
    packed = np.where(is_marked, forecasts.mark, packed[case_indices])
    shares = unpack_vectors(packed)

    probability = np.where(is_marked, np.nan, (p * is_winner[case_indices]).sum(axis=1))
    scores = {
        "log_score": np.where(
            is_marked, (shares * compute_log_score(p)).sum(axis=1), compute_log_score(probability)
        ),
        "brier": compute_squared_error(p, shares),
    }
    if axis["ordered"]:
        scores["rps"] = compute_squared_error(p.cumsum(axis=1), shares.cumsum(axis=1))
    if in_window.any():
        window_probability = np.where(
            np.asarray(in_window.any(axis=1))[case_indices], (p * in_window[case_indices]).sum(axis=1), np.nan
        )
        scores["log_score_multibin"] = compute_log_score(window_probability)
    elif p.shape[1] > 1:
        scores["baseline"] = 100 * (1 - scores["log_score"] / np.log(p.shape[1]))
    return {
        "fits": np.asarray(is_winner.any(axis=1))[case_indices],
        "latest": np.where(is_marked, 1, np.nan),
        "probability": probability,
        "vector": forecasts.vector,
        "shares": packed,
        **scores,
    }


def compute_squared_error(p: Array, share: Array) -> Array:
    """Return the expected sum of squared errors if each column occurs with probability `share`."""
    return np.asarray(((p - share) ** 2 + np.maximum(share * (1 - share), 0)).sum(axis=1))


def _decode_outcomes(forecasts: Table, axis: Axis) -> tuple[Array, Array, Array]:
    """Return each forecast's case index, and each case's masks of the winners and the multi-bin window.

    A case is a distinct combination of outcome label and FluSight window settings.
    """
    _, first_rows, question_indices = np.unique(forecasts.question, return_index=True, return_inverse=True)
    cases: dict[tuple[Any, ...], int] = {}
    case_indices = [
        cases.setdefault((label, spec.get("window"), spec.get("none")), len(cases))
        for label, spec in zip(forecasts.label[first_rows], forecasts.spec[first_rows], strict=True)
    ]
    options = np.array(axis["options"], dtype=object)
    option_indices = np.arange(len(options))
    is_winner, in_window = np.zeros((2, len(cases), len(options)), dtype=bool)
    for (label, radius, none_option), case_index in cases.items():
        winners = [
            winner if winner in axis["options"] else axis["other"] for winner in json.loads(label or "[]")
        ]
        is_winner[case_index] = [option in winners for option in options]
        if radius is not None:
            is_ordinal = (options != none_option) & (options != INVALID)
            is_near = (
                np.abs(option_indices - option_indices[is_winner[case_index] & is_ordinal, None]) <= radius
            )
            in_window[case_index] = is_winner[case_index] | (is_near.any(axis=0) & is_ordinal)
    return np.array(case_indices)[question_indices], is_winner, in_window


def build_binary_events(rows: Table, axis: Axis) -> BinaryEvents:
    """Return one event per option or, for ordered options, per boundary between options."""
    p, shares = unpack_vectors(rows.vector), unpack_vectors(rows.shares)
    if not axis["ordered"] or p.shape[1] == 1:
        return BinaryEvents(p, shares, shares, ordered=False)
    p, shares = (np.clip(1 - matrix.cumsum(axis=1)[:, :-1], 0, 1) for matrix in (p, shares))
    return BinaryEvents(p, shares, shares)


KIND = ForecastKind(
    score_ranges=frozendict(
        {
            "log_score": (0.0, float(MAX_LOG_SCORE)),
            "brier": (0.0, 2.0),
            "rps": (0.0, np.inf),
            "baseline": (-np.inf, 100.0),
            "log_score_multibin": (0.0, float(MAX_LOG_SCORE)),
        }
    ),
    losses=("log_score", "brier", "rps", "log_score_multibin"),
    shift_score="brier",
    headline_scores=("log_score", "brier"),
    table_scores=("log_score", "brier", "rps", "skill_multibin"),
    fault_templates=frozendict(
        too_low="the higher categories came up {size} more often than forecast",
        too_high="the higher categories came up {size} less often than forecast",
        underconfident="favourites won {size} more often than forecast",
        overconfident="favourites won {size} less often than forecast",
    ),
    peer_loss=PeerLoss("log_score"),
    skills=frozendict(log_score="skill", log_score_multibin="skill_multibin"),
    has_outcome_probability=True,
    is_markable=True,
    compute_scores=compute_scores,
    build_binary_events=build_binary_events,
)
