"""The early detectors of one subject."""

import numpy as np

from calibd.calibration.arrays.table import Table
from calibd.calibration.detectors.early.base import EarlyDetector
from calibd.calibration.detectors.early.history import SeriesHistory
from calibd.calibration.detectors.early.moves import FreezeDetector, JumpDetector
from calibd.calibration.detectors.early.ranks import CrowdDetector, ShapeDetector
from calibd.calibration.detectors.early.updates import UpdateDetector
from calibd.calibration.model.monitor import Monitor

# Each key is the name of the detector's alert, and must also be listed in `alerts.settings.AlertName`.
EARLY_DETECTORS = frozendict[str, type[EarlyDetector]](
    ForecastsJumped=JumpDetector,
    ForecastsFrozen=FreezeDetector,
    DivergedFromCrowd=CrowdDetector,
    UpdatesDrift=UpdateDetector,
    ForecastsChanged=ShapeDetector,
)


class EarlySuite:
    """The detectors on one subject's `series`. They answer for any time up to `until`, as of that time."""

    def __init__(self, series: Table, monitor: Monitor, kind: str, until: int) -> None:
        self._monitor = monitor
        self._history = SeriesHistory(series, monitor.baseline_from, until)
        self._detectors = {
            name: create(self._history, monitor, kind) for name, create in EARLY_DETECTORS.items()
        }

    def resume(self, previous: EarlySuite) -> None:
        """Reuse the state of `previous` for the days whose facts are unchanged."""
        if self._monitor == previous._monitor:
            day_count = self._history.resume(previous._history)
            for name, detector in self._detectors.items():
                detector.resume(previous._detectors[name], day_count)

    def select_detectors(self, as_of: int) -> dict[str, EarlyDetector]:
        """Return the detectors that apply to the subject at `as_of`, by alert name."""
        return {name: detector for name, detector in self._detectors.items() if detector.applies_at(as_of)}

    def list_firing_days(self) -> set[int]:
        """Return the days, counted from the Unix epoch, throughout which some alert fires."""
        is_firing = np.any([detector.states.firing for detector in self._detectors.values()], axis=0)
        return set((np.flatnonzero(is_firing) + self._history.first_day + 1).tolist())
