"""The request models and the query registry."""

import subprocess
import sys
from typing import get_args

import pytest

from calibd.calibration.analyses.leaderboard import BUILT_IN_BREAKDOWNS, MIN_QUESTIONS
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.selection.breakdowns import BREAKDOWNS
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models import requests
from calibd.daemon.queries.registry import QUERIES


def test_registry_does_not_import_pandas():
    code = "import sys, calibd.daemon.queries.registry; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", QUERIES)
def test_query_function_takes_its_request_model(name):
    assert QUERIES[name].load_function().__annotations__["request"] is QUERIES[name].request_model


def test_request_choices_match_calibration():
    """The models repeat these values, because the modules that define them import pandas."""
    assert get_args(requests.ForecastKindName) == KINDS
    for model, names in (
        (requests.ReportRequest, BREAKDOWNS),
        (requests.LeaderboardRequest, BUILT_IN_BREAKDOWNS),
    ):
        assert all(name in model.model_fields["by"].description for name in names)
    description = requests.LeaderboardRequest.model_fields["min_questions"].description
    assert description.endswith(f"default: {MIN_QUESTIONS}")


def test_to_query_keeps_false_and_zero_but_omits_unset_fields():
    selection = requests.ReportRequest(pool=False, horizon=[0]).to_query().selection
    assert selection.model_dump(exclude_none=True) == {"pool": False, "horizons": (0,)}


def test_to_query_names_invalid_options():
    with pytest.raises(UserError, match="--due-from is not before --due-to"):
        requests.ReportRequest(due_from="2026-02-01", due_to="2026-01-01").to_query()
