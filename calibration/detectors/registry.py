"""The registry of detectors. The suite and the alert rules iterate over it."""

from collections.abc import Callable

from calibd.calibration.detectors.base import Detector
from calibd.calibration.detectors.bet_index import BetIndex
from calibd.calibration.detectors.drift import DriftDetector
from calibd.calibration.detectors.interval_misses import IntervalMissDetector
from calibd.calibration.detectors.leakage import LeakageDetector
from calibd.calibration.detectors.miscalibration import MiscalibrationDetector
from calibd.calibration.detectors.skill import SkillDetector
from calibd.calibration.model.monitor import Monitor

type DetectorFactory = Callable[[BetIndex, Monitor, str], Detector]

# Each key is the name of the detector's alert, and must also be listed in `alerts.settings.AlertName`.
DETECTORS: frozendict[str, DetectorFactory] = frozendict[str, DetectorFactory](
    Miscalibrated=MiscalibrationDetector,
    CalibrationDrift=DriftDetector,
    TooGoodToBeTrue=LeakageDetector,
    SkillDropped=SkillDetector,
)
# `alerts/rules/coverage.py` combines this one with a threshold, and with the other forecasters of a hub.
DETECTOR_FACTORIES = frozendict[str, DetectorFactory](DETECTORS, CoverageLow=IntervalMissDetector)


def list_detector_names(kind: str) -> list[str]:
    """Return the keys of `DETECTORS` that apply to forecasts of `kind`."""
    return [name for name in DETECTORS if kind == "binary" or name != "SkillDropped"]
