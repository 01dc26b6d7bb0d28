"""Recalibration maps for categorical and quantile forecasts. docs/diagnostics.md has the formulas."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import log_softmax, softmax

from calibd.calibration.arrays.table import Array, Table, count_distinct, unpack_vectors
from calibd.calibration.detectors.drift import FIT_GROUP_COUNTS
from calibd.calibration.scoring import categorical, quantile
from calibd.calibration.scoring.forecast_kind import Axis
from calibd.calibration.scoring.vectors import iter_axis_blocks

MIN_GROUPS = FIT_GROUP_COUNTS[0]  # for a fit, for an option's own intercept, and for a set of levels
_PRIOR_PRECISION = 1.0  # a ridge penalty towards the identity


class VectorFit(Protocol):
    @classmethod
    def fit(cls, rows: Table) -> Self:
        """Fit the map to counted `rows`."""

    def apply(self, vectors: Array, axis: Axis) -> Array:
        """Return the recalibrated rows of the matrix `vectors`."""

    @staticmethod
    def compute_losses(vectors: Array, rows: Table, axis: Axis) -> dict[str, Array]:
        """Return the losses of `vectors` on the outcomes of `rows`. The first decides if a fit is used."""

    def describe(self) -> dict[str, Any]:
        """Return the parameters as JSON values."""


@dataclass(frozen=True)
class OptionFit:
    """Maps probabilities p to softmax(intercept + slope × ln p): temperature scaling with option biases."""

    slope: float
    intercepts: dict[str, float]

    @classmethod
    def fit(cls, rows: Table) -> Self:
        blocks = [(block, axis["options"]) for _, block, axis in iter_axis_blocks(rows)]
        clusters: defaultdict[str, set[int]] = defaultdict(set)
        for block, options in blocks:
            sampled_clusters = np.unique(block.cluster)[:MIN_GROUPS].tolist()
            for option in options:
                clusters[option].update(sampled_clusters)
        names = sorted(option for option in clusters if len(clusters[option]) >= MIN_GROUPS)
        parameter_indices = {name: index for index, name in enumerate(names, 1)}
        # Forecasts with equally many options share matrices, so that an axis per question costs no more.
        parts_by_width = defaultdict(list)
        for block, options in blocks:
            logs = -categorical.compute_log_score(unpack_vectors(block.vector))
            indices = np.array([parameter_indices.get(option, 0) for option in options], dtype=np.int32)
            parts_by_width[len(options)].append(
                (
                    logs,
                    unpack_vectors(block.shares),
                    block.weight[:, None],
                    np.broadcast_to(indices, logs.shape),
                )
            )
        matrices = [list(map(np.concatenate, zip(*parts, strict=True))) for parts in parts_by_width.values()]
        identity, total_weight = np.append(1.0, np.zeros(len(names))), float(rows.weight.sum())

        def compute_objective(parameters: Array) -> tuple[float, Array]:
            """The first parameter is the slope. The index 0 marks an option without an intercept."""
            gradient = _PRIOR_PRECISION * (parameters - identity)
            loss, intercepts = float(gradient @ (parameters - identity)) / 2, np.append(0, parameters[1:])
            for logs, shares, weight, indices in matrices:
                fitted = log_softmax(parameters[0] * logs + intercepts[indices], axis=1)
                residuals = weight * (np.exp(fitted) - shares)
                loss -= float((weight * shares * fitted).sum())
                gradient[0] += (residuals * logs).sum()
                gradient[1:] += np.bincount(indices.ravel(), residuals.ravel(), len(parameters))[1:]
            return loss / total_weight, gradient / total_weight

        slope, *intercepts = minimize(compute_objective, identity, jac=True, method="L-BFGS-B").x.tolist()
        return cls(slope, dict(zip(names, intercepts, strict=True)))

    def apply(self, vectors: Array, axis: Axis) -> Array:
        intercepts = np.array([self.intercepts.get(option, 0) for option in axis["options"]])
        return np.asarray(softmax(intercepts - self.slope * categorical.compute_log_score(vectors), axis=1))

    @staticmethod
    def compute_losses(vectors: Array, rows: Table, axis: Axis) -> dict[str, Array]:
        shares = unpack_vectors(rows.shares)
        probability = (vectors * (shares > 0)).sum(axis=1)
        return {
            "log_score": categorical.compute_log_score(probability),
            "brier": categorical.compute_squared_error(vectors, shares),
        }

    def describe(self) -> dict[str, Any]:
        return {"slope": self.slope, "intercepts": self.intercepts}


@dataclass(frozen=True)
class QuantileFit:
    """Moves each quantile by a multiple of its forecast's range, so that its level held in the past.

    Unlike a map from levels to levels, this can widen a forecast beyond its outermost quantiles.
    """

    offsets: dict[tuple[float, ...], Array]  # by set of levels
    is_non_negative: bool  # no past outcome was below 0

    @classmethod
    def fit(cls, rows: Table) -> Self:
        offsets = {}
        for _, part in rows.select_columns("axis", "scale", "vector", "observed", "weight", "cluster").split(
            "axis"
        ):
            quantiles = unpack_vectors(part.vector)
            has_range = quantiles[:, -1] > quantiles[:, 0]
            part, quantiles = part[has_range], quantiles[has_range]
            if count_distinct(part.cluster) < MIN_GROUPS:
                continue
            residuals = (part.observed[:, None] - quantiles) / np.ptp(quantiles, axis=1, keepdims=True)
            levels = tuple(part.scale[0]["levels"])
            offsets[levels] = np.array(
                [
                    np.quantile(column, level, weights=part.weight, method="inverted_cdf")
                    for level, column in zip(levels, residuals.T, strict=True)
                ]
            )
        return cls(offsets, bool((rows.observed >= 0).all()))

    def apply(self, vectors: Array, axis: Axis) -> Array:
        offsets = self.offsets.get(tuple(axis["levels"]), 0)
        moved = np.sort(vectors + offsets * np.ptp(vectors, axis=1, keepdims=True), axis=1)
        is_bounded = self.is_non_negative & (vectors[:, :1] >= 0)
        bounded: Array = np.where(is_bounded, np.maximum(moved, 0), moved)
        return bounded

    @staticmethod
    def compute_losses(vectors: Array, rows: Table, axis: Axis) -> dict[str, Array]:
        return {"wis": quantile.compute_wis(vectors - rows.observed[:, None], np.array(axis["levels"]))}

    def describe(self) -> dict[str, Any]:
        return {
            "offsets": [
                dict(zip(map(str, levels), offsets.tolist(), strict=True))
                for levels, offsets in self.offsets.items()
            ]
        }


VECTOR_FITS: frozendict[str, type[VectorFit]] = frozendict(categorical=OptionFit, quantile=QuantileFit)
