"""Logistic recalibration: the outcome's log-odds as intercept + slope × the forecast's log-odds."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import expit

from calibd.calibration.arrays.table import Array
from calibd.calibration.scoring.binary import CLIP

_IDENTITY = np.array([0.0, 1.0])
_PRIOR_PRECISION = (
    0.25  # a weak ridge penalty towards the identity, so that perfectly separated outcomes have a fit
)


def compute_clipped_logit(probability: Array) -> Array:
    """Return the log-odds of `probability`, clipped to [CLIP, 1 − CLIP] so that they are finite."""
    clipped = np.clip(probability, CLIP, 1 - CLIP)
    return np.asarray(np.log(clipped / (1 - clipped)))


@dataclass(frozen=True)
class LogisticFit:
    """A fitted recalibration. Calling it maps forecast probabilities to recalibrated ones."""

    intercept: float
    slope: float
    covariance: Array  # as if each unit of weight were one independent outcome

    def __call__(self, probability: Array) -> Array:
        log_odds = self.intercept + self.slope * compute_clipped_logit(probability)
        return np.asarray(expit(log_odds))

    def error(self, probability: Array) -> Array:
        """Return the standard error of the fitted log-odds at `probability`."""
        x, ((intercept_variance, covariance), (_, slope_variance)) = (
            compute_clipped_logit(probability),
            self.covariance,
        )
        return np.asarray(np.sqrt(intercept_variance + 2 * covariance * x + slope_variance * x * x))


def fit_logistic(
    probability: Array, outcome: Array, weight: Array, prior: float = _PRIOR_PRECISION
) -> LogisticFit:
    """Fit the intercept and slope by Newton's method, limiting the step size to prevent overshooting."""
    design = np.column_stack([np.ones(len(probability)), compute_clipped_logit(probability)])
    coefficients = np.zeros(2)
    for _ in range(100):
        fitted = expit(design @ coefficients)
        information = (design.T * (weight * fitted * (1 - fitted))) @ design + prior * np.eye(2)
        step = np.linalg.solve(
            information, design.T @ (weight * (outcome - fitted)) - prior * (coefficients - _IDENTITY)
        )
        step_size = float(np.abs(step).max())
        coefficients += step / max(2 * step_size, 1)
        if step_size < 1e-10:
            break
    return LogisticFit(float(coefficients[0]), float(coefficients[1]), np.linalg.inv(information))
