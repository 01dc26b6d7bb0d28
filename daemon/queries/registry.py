"""Every query by name. A query's module is imported when it first runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from calibd.daemon.queries.models import requests


@dataclass(frozen=True)
class QueryDefinition:
    name: str
    request_model: type[requests.Request]
    module_name: str  # in this package; it defines `run_<name>`

    def load_function(self) -> Callable[..., Mapping[str, Any]]:
        """Return `run_<name>(engine, request, now)`."""
        module = import_module(f"{__package__}.{self.module_name}")
        function: Callable[..., Mapping[str, Any]] = getattr(module, f"run_{self.name}")
        return function


QUERIES = frozendict(
    (definition.name, definition)
    for definition in (
        QueryDefinition("status", requests.StatusRequest, "status"),
        QueryDefinition("report", requests.ReportRequest, "report"),
        QueryDefinition("history", requests.HistoryRequest, "history"),
        QueryDefinition("leaderboard", requests.LeaderboardRequest, "leaderboard"),
        QueryDefinition("compare", requests.CompareRequest, "compare"),
        QueryDefinition("distributions", requests.DistributionsRequest, "distributions"),
        QueryDefinition("audit", requests.AuditRequest, "audit"),
        QueryDefinition("recalibrate", requests.RecalibrateRequest, "recalibrate"),
        QueryDefinition("alerts", requests.AlertsRequest, "alerts"),
        QueryDefinition("rejects", requests.RejectsRequest, "rejects"),
        QueryDefinition("backtest", requests.BacktestRequest, "backtest"),
        QueryDefinition("questions", requests.QuestionsRequest, "questions"),
        QueryDefinition("question", requests.QuestionRequest, "questions"),
    )
)
