"""The false alarms that each e-detector may raise in a year, which `status` adds up."""

from calibd.calibration.detectors import drift, interval_misses, skill
from calibd.calibration.detectors.early.base import THRESHOLD_YEARS
from calibd.calibration.model.monitor import Monitor

# The mean time between an alert's false alarms, as a multiple of the monitor's `false_alarm_years`.
_THRESHOLD_MULTIPLIERS = frozendict[str, float](
    Miscalibrated=1,
    CalibrationDrift=drift.THRESHOLD_MULTIPLIER,
    SkillDropped=skill.THRESHOLD_MULTIPLIER,
    CoverageLow=interval_misses.THRESHOLD_MULTIPLIER,
)
# The families of bets in each early e-detector. Each has its own threshold of `THRESHOLD_YEARS`.
_EARLY_FAMILY_COUNTS = frozendict(DivergedFromCrowd=2, UpdatesDrift=1, ForecastsChanged=1)


def get_false_alarm_rate(name: str, monitor: Monitor) -> float:
    """Return the bound on one subject's false alarms a year, or 0 if the alert `name` is a plain rule."""
    if name not in _THRESHOLD_MULTIPLIERS:
        return _EARLY_FAMILY_COUNTS.get(name, 0) / THRESHOLD_YEARS
    return 1 / (_THRESHOLD_MULTIPLIERS[name] * monitor.false_alarm_years)
