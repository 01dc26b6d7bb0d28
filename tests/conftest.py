import os
from pathlib import Path

import pytest

from calibd.store.connection.database import Database
from tests.support.servers import run_postgres

RECORDINGS_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
# These run only with SOAK=full, as in `make soak`.
FULL_SOAK_TESTS = (
    "tests/system/soak/test_faults.py::test_many_polls",
    "tests/system/soak/test_faults.py::test_platform_faults",
    "tests/system/soak/test_oversized.py",
)
SLOW_TESTS = (
    "tests/system/soak/",
    "tests/integration/queries/",
    "tests/integration/service/",
    "tests/integration/alerts/test_delivery.py::test_alert_is_delivered_after",
)


def pytest_collection_modifyitems(items):
    """Start with the system tests, so that their waits overlap other work.

    Unless SOAK=full, the slowest tests alternate between the databases: by seed, or else by test function.
    """
    function_indices = {}

    def is_alternated_out(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "db_url" not in parameters or os.environ.get("SOAK") == "full":
            return False
        index = parameters.get("seed")
        if index is None and item.nodeid.startswith(SLOW_TESTS):
            index = function_indices.setdefault(item.originalname, len(function_indices))
        return index is not None and parameters["db_url"] != ("sqlite", "postgres")[index % 2]

    omitted = () if os.environ.get("SOAK") == "full" else FULL_SOAK_TESTS
    selected = [item for item in items if not (item.nodeid.startswith(omitted) or is_alternated_out(item))]
    items[:] = sorted(selected, key=lambda item: not item.nodeid.startswith("tests/system/"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn skips into failures in CI, which installs every server."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep the tests out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CACHE_DIRECTORY", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Return the directory of real recordings, which may not be redistributed."""
    if not RECORDINGS_DIRECTORY.is_dir():
        pytest.skip(f"no recordings at {RECORDINGS_DIRECTORY}")
    return RECORDINGS_DIRECTORY


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def db_url(request, tmp_path):
    """Return the location of an empty database, once for each engine."""
    if request.param == "sqlite":
        return str(tmp_path / "calibd.db")
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def database(db_url):
    with Database(db_url) as database:
        yield database
