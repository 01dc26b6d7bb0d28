"""calibd: a daemon that snapshots forecasts, scores them as of then, and alerts on calibration drift.

The names here are its Python API. Each is imported on first use, so that `Client` does not load pandas.
"""

lazy from calibd.daemon.errors import UserError
lazy from calibd.daemon.library.client import Client, PushError
lazy from calibd.daemon.library.frames import evaluate
lazy from calibd.daemon.library.results import QueryResult, Report
lazy from calibd.daemon.library.store import Store
lazy from calibd.daemon.library.store import open_store as open
lazy from calibd.store.errors import StoreError

__all__ = [
    "Client",
    "PushError",
    "QueryResult",
    "Report",
    "Store",
    "StoreError",
    "UserError",
    "evaluate",
    "open",
]
