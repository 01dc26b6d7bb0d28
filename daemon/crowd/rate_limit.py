"""Limits on attempts in a sliding window. They are kept in memory, separately by each daemon."""

import threading
from collections.abc import Hashable, Mapping
from math import ceil

from cachetools import LRUCache

from calibd.daemon.crowd.context import CrowdError
from calibd.daemon.text import format_count
from calibd.store.times import SECOND

_MAX_KEYS = 20_000


class RateLimiter:
    """`limits` gives the most attempts that each key may have in `window`. Thread-safe."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._attempts: LRUCache[Hashable, list[int]] = LRUCache(_MAX_KEYS)
        self._lock = threading.Lock()

    def check_limits(self, limits: Mapping[Hashable, int], now: int) -> None:
        """Raise `CrowdError` if a key has reached its limit."""
        with self._lock:
            for key, limit in limits.items():
                if len(times := self._list_recent(key, now)) >= limit:
                    wait = format_count(ceil((times[-limit] + self._window - now) / (60 * SECOND)), "minute")
                    raise CrowdError(f"Too many attempts. Try again in {wait}.", 429)

    def record_attempt(self, limits: Mapping[Hashable, int], now: int) -> None:
        with self._lock:
            for key in limits:
                self._attempts[key] = [*self._list_recent(key, now), now]

    def _list_recent(self, key: Hashable, now: int) -> list[int]:
        return [time for time in self._attempts.get(key, ()) if time > now - self._window]
