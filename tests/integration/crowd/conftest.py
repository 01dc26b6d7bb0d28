import pytest
from argon2 import PasswordHasher

from calibd.store.connection.database import Database
from tests.support.crowd import serve_crowd


@pytest.fixture(scope="module", autouse=True)
def cheap_hashing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("calibd.daemon.crowd.accounts._HASHER", PasswordHasher(1, 8, 1))
        yield


@pytest.fixture
def sqlite_database(tmp_path):
    with Database(str(tmp_path / "calibd.db")) as database:
        yield database


@pytest.fixture
def site(sqlite_database, tmp_path):
    with serve_crowd(sqlite_database, tmp_path) as site:
        yield site
