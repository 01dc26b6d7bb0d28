"""The activity of a forecaster across its versions, so that a replaced version does not count as silent."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from calibd.calibration.detectors.activity import ACTIVITY_WINDOW_DAYS


def merge_version_days(
    days: Mapping[str, Sequence[int]], names: Mapping[str, str]
) -> dict[str, Sequence[int]]:
    """Return each forecaster's active days in any version, under the key of the version last active.

    `days` and `names` are by key. A key that is not in `names` is its own name.
    """
    keys_by_name = defaultdict(list)
    for key in days:
        keys_by_name[names.get(key, key)].append(key)
    merged = {}
    for keys in keys_by_name.values():
        latest = max(keys, key=lambda key: (days[key][-1], days[key][0], key))
        merged[latest] = days[latest]
        if len(keys) > 1:
            start = days[latest][-1] - ACTIVITY_WINDOW_DAYS
            merged[latest] = sorted({day for key in keys for day in days[key] if day > start})
    return merged
