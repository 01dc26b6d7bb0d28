"""The key that identifies one result of a monitor."""

from typing import NamedTuple


class Subject(NamedTuple):
    """The forecaster, target and forecast kind that a result describes. `forecaster` is None for a pool."""

    forecaster: str | None
    target: str | None
    kind: str
    segment: str | None = None  # from `format_segment`; only under a monitor with `by`

    @property
    def sort_key(self) -> list[str]:
        """The sort key, in which None precedes every name."""
        return [name or "" for name in self]
