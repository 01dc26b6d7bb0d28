"""The `sql` source and `import --query`, on real SQLite and PostgreSQL tables."""

import random
import threading
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from calibd.connectors.sql import Source, changes, connection, query
from calibd.daemon.ingest.poll import poll_source
from calibd.store.connection.database import Database
from tests.support.helpers import ManualClock, load_stored_facts, run_calibd

TIMES = "'2026-01-01 09:00:00', '2026-02-01 12:00:00'"


@pytest.fixture
def url(db_url):
    return db_url if "://" in db_url else f"sqlite:///{db_url}"


@pytest.fixture
def execute(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)

    def execute_statement(statement, parameters=None):
        with engine.begin() as session:
            result = session.execute(sa.text(statement), parameters)
            return result.all() if result.returns_rows else None

    execute_statement(
        "CREATE TABLE p (id integer, question text, probability numeric, forecast_at timestamp, "
        "due_at timestamp, outcome boolean, updated_at timestamptz)"
    )
    execute_statement(
        f"INSERT INTO p VALUES (1, 'a', 0.8, {TIMES}, true, NULL), (2, 'b', 0.1, {TIMES}, false, NULL), "
        f"(3, 'c', 0.5, {TIMES}, NULL, NULL)"
    )
    return execute_statement


class Poller:
    def __init__(self, database, **settings):
        self.database, self.clock = database, ManualClock("2026-01-10")
        self.settings = Source.model_validate({"kind": "sql", **settings}, context={"name": "s"})

    def poll(self):
        """Poll through a new connector, as after a restart."""
        self.clock.now += 60_000_000
        return poll_source(
            self.database, "s", self.settings, self.settings.connect(threading.Event()), self.clock
        )

    def get_stored(self):
        facts = load_stored_facts(self.database)
        outcomes = dict(facts["resolutions"][["question", "outcome"]].to_numpy())
        return {question: outcomes.get(question) for question in facts["forecasts"]["question"]}


@pytest.fixture
def store(tmp_path):
    with Database(str(tmp_path / "store.db")) as database:
        yield database


@pytest.fixture
def read_row_counts(monkeypatch):
    """Return a list that receives the number of rows in each batch that is read."""
    counts, original = [], query.ParsedFile

    def parse_batch(path, table, *arguments, **options):
        counts.append(len(table.lines))
        return original(path, table, *arguments, **options)

    monkeypatch.setattr(query, "ParsedFile", parse_batch)
    return counts


def test_import_scores_two_queries(url, execute, tmp_path):
    options = ("--db", tmp_path / "store.db", "--source", "s")
    forecasts = "SELECT question, probability, forecast_at, due_at FROM p WHERE question <> ' :x%' -- all"
    arguments = ("import", url, *options, "--query", forecasts, "--query", "SELECT question, outcome FROM p;")
    assert run_calibd(*arguments).code == 0
    assert run_calibd(*arguments, "--json").json["forecasts"]["unchanged"] == 3
    (result,) = run_calibd("report", *options, "--json").json["results"]
    assert result["scores"]["brier"] == pytest.approx((0.2**2 + 0.1**2) / 2)


def test_cursor_poll_reads_only_changed_questions(url, execute, store, read_row_counts, monkeypatch):
    monkeypatch.setattr(changes, "RANGE_ROWS", 1)
    poller = Poller(store, url=url, query="SELECT * FROM p", cursor_column="id")
    assert (poller.poll().error, poller.poll().added, read_row_counts) == (None, 0, [3])
    execute(f"INSERT INTO p VALUES (9, 'd', 0.3, {TIMES}, NULL, NULL)")
    poller.poll()
    execute("UPDATE p SET outcome = true WHERE id = 3")
    poller.poll()
    execute(f"INSERT INTO p VALUES (8, 'late commit', 0.3, {TIMES}, NULL, NULL)")
    poller.poll()
    assert read_row_counts == [3, 1, 1, 2]
    assert poller.get_stored() == {"a": 1, "b": 0, "c": 1, "d": None, "late commit": None}
    published = load_stored_facts(store)["forecasts"].set_index("question")["published_at"]
    assert published["a"] == ManualClock("2026-01-01T09:00").now
    assert published["d"] > ManualClock("2026-01-10").now


@pytest.mark.parametrize("cursor_column", ["id", "updated_at"])
def test_polls_follow_random_writes(url, execute, store, monkeypatch, cursor_column):
    monkeypatch.setattr(changes, "RANGE_ROWS", 2)
    monkeypatch.setattr(changes, "MAX_RANGES", 4)
    monkeypatch.setattr(changes, "_RECENT_RANGE_COUNT", 1)
    poller = Poller(store, url=url, query="SELECT * FROM p", cursor_column=cursor_column)
    generator, expected = random.Random(1), {"a": 1, "b": 0, "c": None}
    for step in range(1, 9):
        time = {"time": str(datetime(2026, 1, step, tzinfo=UTC))}
        for number in range(10 * step, 10 * step + 3):
            execute(f"INSERT INTO p VALUES ({number}, 'q{number}', 0.5, {TIMES}, NULL, :time)", time)
            expected[f"q{number}"] = None
        for question in generator.sample([key for key, outcome in expected.items() if outcome is None], 2):
            execute(f"UPDATE p SET outcome = true, updated_at = :time WHERE question = '{question}'", time)
            expected[question] = 1
        assert poller.poll().error is None
        assert poller.get_stored() == expected


def test_outcome_query_and_rescan(url, execute, store):
    forecasts = "SELECT id, question, probability, forecast_at, due_at FROM p"
    poller = Poller(
        store, url=url, query=forecasts, outcome_query="SELECT question, outcome FROM p", cursor_column="id"
    )
    poller.poll()
    execute("UPDATE p SET outcome = false, probability = 0.4 WHERE id = 3")
    assert (poller.poll().added, poller.get_stored()["c"]) == (1, 0)
    poller.clock.now += poller.settings.rescan
    assert poller.poll().added == 1


def test_batches_keep_a_question_together(url, execute, store, read_row_counts, monkeypatch):
    monkeypatch.setattr(connection, "FETCH_ROWS", 2)
    monkeypatch.setattr(query, "BATCH_ROWS", 2)
    rows = "SELECT * FROM p UNION ALL SELECT * FROM p UNION ALL SELECT * FROM p"
    assert Poller(store, url=url, query=rows).poll().error is None
    assert read_row_counts == [3, 6]


def test_errors_name_the_cause_and_nothing_is_written(url, execute, store):
    endless = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)
        SELECT i AS question, 1 AS outcome FROM n"""
    for settings, expected in [
        ({"query": "SELECT * FROM missing"}, "the query failed"),
        ({"query": "DELETE FROM p RETURNING *"}, "the query failed"),
        ({"query": "SELECT id FROM p"}, "no column for question"),
        ({"query": "SELECT * FROM p", "cursor_column": "x"}, "the query has no column 'x'"),
        ({"query": endless, "timeout": "0.1s"}, "the query took over 0.1 s"),
    ]:
        assert expected in Poller(store, url=url, **settings).poll().error
    assert execute("SELECT COUNT(*) FROM p") == [(3,)]


@pytest.mark.parametrize("password", ["hunter2", "x@hunter2", "x/hunter2", "x:hunter2@y/z"])
def test_errors_omit_the_password(postgres, tmp_path, password):
    url = f"postgresql://nobody:{password}@127.0.0.1:{postgres.port}/missing"
    for arguments in ([], ["--query", "SELECT 1"]):
        result = run_calibd("import", url, "--db", tmp_path / "store.db", "--source", "s", *arguments)
        assert result.code != 0
        assert "URL" in result.err
        assert "hunter2" not in result.err
