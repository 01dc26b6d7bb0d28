"""Divide one false-alarm budget among the segments of a forecaster, target and kind."""

from collections import Counter
from collections.abc import Collection

from calibd.calibration.model.subject import Subject


def compute_budget_factors(subjects: Collection[Subject]) -> dict[Subject, int]:
    """Return each subject's multiple of `false_alarm_years`, given all `subjects` with a forecast so far.

    The reciprocals sum to at most 1 over sibling segments. A factor is a power of two, so it seldom changes.
    """
    counts = Counter(subject._replace(segment=None) for subject in subjects)
    return {subject: 1 << (counts[subject._replace(segment=None)] - 1).bit_length() for subject in subjects}
