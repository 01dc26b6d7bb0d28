"""The record that describes one forecast kind to the rest of the package."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring.binary_events import BinaryEvents

type Axis = dict[str, Any]  # the options, quantile levels or grid that a forecast vector refers to


class PeerLoss(NamedTuple):
    """The logarithmic loss behind a leaderboard's peer score, and the factor to multiply it by."""

    name: str
    factor: float = 1


@dataclass(frozen=True, kw_only=True)
class ForecastKind:
    """The scores and scoring functions of one forecast kind. `registry.FORECAST_KINDS` lists the records."""

    # The minimum and maximum of each score, in display order.
    score_ranges: Mapping[str, tuple[float, float]]
    # The non-negative scores by which forecasters are compared. The first one sorts a leaderboard.
    losses: tuple[str, ...]
    # The score in which the selection bias of early resolutions is most visible.
    shift_score: str
    # The two scores in the summary at the top of a page.
    headline_scores: tuple[str, str]
    # The scores in the columns of a text table.
    table_scores: tuple[str, ...]
    # For each detector fault, a description of the evidence with a `{size}` field.
    fault_templates: Mapping[str, str]
    peer_loss: PeerLoss | None = None
    # For a score, the name of the skill that is derived from it as exp(−mean score).
    skills: Mapping[str, str] = frozendict()
    # The nominal coverage that a result shows first. None unless the forecasts imply prediction intervals.
    headline_coverage: float | None = None
    # Whether `compute_scores` returns a `probability` column: the probability given to the outcome.
    has_outcome_probability: bool = False
    # Whether the `marked` correction can use the latest forecast in place of a missing outcome.
    is_markable: bool = False
    # Whether a forecast is a single number, which has errors but no calibration to test.
    is_point: bool = False

    # The next two take rows that share an axis. They are None for binary forecasts, which have no vector.
    compute_scores: Callable[[Table, Axis, Monitor], dict[str, Array]] | None = None
    build_binary_events: Callable[[Table, Axis], BinaryEvents] | None = None
    # Returns (levels, outcome is at most the quantile, outcome is in the central interval). Needs intervals.
    evaluate_levels: Callable[[Table, Axis], tuple[Array, Array, Array]] | None = None
    # Returns warnings about comparing the scores of a non-empty table of counted rows.
    list_caveats: Callable[[Table, Monitor], list[str]] | None = None

    @property
    def has_intervals(self) -> bool:
        return self.headline_coverage is not None
