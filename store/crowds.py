"""A crowd's accounts, sessions, assignments and submissions. None of these rows is a fact.

Submissions become facts only after their round's deadline, so no query of facts can disclose one early.
Facts name a participant only by pseudonym, so deleting an account rewrites none.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from calibd.store.connection.database import Database
from calibd.store.connection.sql import Sql
from calibd.store.ids import ensure_source_id
from calibd.store.records import to_json

CROWD_TABLES = ("crowd_submissions", "crowd_assignments", "crowd_sessions", "crowd_accounts")

# withheld: the account was disabled at the deadline
type SubmissionState = Literal["pending", "released", "withheld"]

_IN_CROWD = "source = (SELECT id FROM sources WHERE name = ?)"


@dataclass(frozen=True)
class Account:
    id: int
    pseudonym: str  # the forecaster's key in facts
    username: str | None  # None once deleted
    is_expert: bool
    created_at: int
    disabled_at: int | None
    password_hash: str | None = field(repr=False)

    @property
    def is_active(self) -> bool:
        return self.username is not None and self.disabled_at is None


@dataclass(frozen=True)
class Assignment:
    account: int
    baseline: str
    locations: list[str] | None  # None: all


@dataclass(frozen=True)
class Submission:
    """One revision of one participant's forecast on one question."""

    round: str
    account: int
    series: str
    question: str
    made_at: int
    vector: bytes
    details: str  # from `to_json`: the forecast's metadata
    state: SubmissionState = "pending"


_ACCOUNT_COLUMNS = ", ".join(column.name for column in fields(Account))
_SUBMISSION_COLUMNS = ", ".join(column.name for column in fields(Submission))


def read_cursor_text(sql: Sql, crowd: str) -> str:
    return str(sql.fetch_value("SELECT cursor FROM sources WHERE name = ?", crowd) or "{}")


def _select_accounts(sql: Sql, crowd: str, clause: str, *parameters: object) -> list[Account]:
    statement = f"SELECT {_ACCOUNT_COLUMNS} FROM crowd_accounts WHERE {_IN_CROWD} {clause}"
    rows = sql.fetch_rows(statement, crowd, *parameters)
    return [Account(row[0], row[1], row[2], bool(row[3]), *row[4:]) for row in rows]


def list_accounts(sql: Sql, crowd: str) -> list[Account]:
    """Return every account, including the disabled and the deleted."""
    return _select_accounts(sql, crowd, "ORDER BY id")


def find_account(sql: Sql, crowd: str, username: str) -> Account | None:
    return next(iter(_select_accounts(sql, crowd, "AND username = ?", username)), None)


def find_session_account(sql: Sql, crowd: str, token_hash: str, now: int) -> Account | None:
    clause = "AND id = (SELECT account FROM crowd_sessions WHERE token_hash = ? AND expires_at > ?)"
    return next((row for row in _select_accounts(sql, crowd, clause, token_hash, now) if row.is_active), None)


def _enable_secure_delete(sql: Sql) -> None:
    """Make SQLite overwrite the old copies of a changed row, which have a username and a password hash."""
    if not sql.postgres:
        sql.fetch_rows("PRAGMA secure_delete = ON")


def insert_account(
    sql: Sql, crowd: str, *, username: str, pseudonym: str, password_hash: str, is_expert: bool, now: int
) -> Account:
    _enable_secure_delete(sql)
    account = Account(sql.next_id("crowd_accounts"), pseudonym, username, is_expert, now, None, password_hash)
    sql.insert("crowd_accounts", source=ensure_source_id(sql, crowd), **asdict(account))
    return account


def _update_account(sql: Sql, account: int, assignments: str, *parameters: object) -> None:
    """Update the account, and end all its sessions."""
    _enable_secure_delete(sql)
    sql.execute(f"UPDATE crowd_accounts SET {assignments} WHERE id = ?", *parameters, account)
    sql.execute("DELETE FROM crowd_sessions WHERE account = ?", account)


def set_password_hash(sql: Sql, account: int, password_hash: str) -> None:
    _update_account(sql, account, "password_hash = ?", password_hash)


def set_disabled_time(sql: Sql, account: int, disabled_at: int | None) -> None:
    _update_account(sql, account, "disabled_at = ?", disabled_at)


def erase_account(sql: Sql, account: int) -> None:
    _update_account(sql, account, "username = NULL, password_hash = NULL")


def truncate_write_ahead_log(database: Database) -> None:
    """Remove the old pages in SQLite's log, which have an erased username, unless a reader needs them."""
    if not database.postgres:
        with database.write_lock.lock_file(), database.connect(reusable=False) as sql:
            sql.fetch_rows("PRAGMA busy_timeout = 200")  # submissions wait for the lock meanwhile
            sql.fetch_rows("PRAGMA wal_checkpoint(TRUNCATE)")


def insert_session(sql: Sql, crowd: str, account: int, token_hash: str, *, now: int, expires_at: int) -> None:
    sql.execute("DELETE FROM crowd_sessions WHERE expires_at <= ?", now)
    source = ensure_source_id(sql, crowd)
    sql.insert("crowd_sessions", token_hash=token_hash, source=source, account=account, expires_at=expires_at)


def delete_session(sql: Sql, token_hash: str) -> None:
    sql.execute("DELETE FROM crowd_sessions WHERE token_hash = ?", token_hash)


def list_assignments(sql: Sql, crowd: str, round_id: str, account: int | None = None) -> list[Assignment]:
    statement = f"SELECT account, baseline, locations FROM crowd_assignments WHERE {_IN_CROWD} AND round = ?"
    account_filter = [] if account is None else [account]
    rows = sql.fetch_rows(
        statement + " AND account = ?" * len(account_filter), crowd, round_id, *account_filter
    )
    return [Assignment(account, baseline, json.loads(locations)) for account, baseline, locations in rows]


def store_assignment(sql: Sql, crowd: str, round_id: str, assignment: Assignment) -> None:
    sql.execute(
        """INSERT INTO crowd_assignments (source, round, account, baseline, locations) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (source, round, account) DO UPDATE
        SET baseline = excluded.baseline, locations = excluded.locations""",
        *(ensure_source_id(sql, crowd), round_id, assignment.account),
        *(assignment.baseline, to_json(assignment.locations)),
    )


def insert_submissions(sql: Sql, crowd: str, submissions: Sequence[Submission]) -> None:
    source = ensure_source_id(sql, crowd)
    for submission in submissions:
        sql.insert("crowd_submissions", source=source, **asdict(submission))


def list_submissions(sql: Sql, crowd: str, **filters: Any) -> list[Submission]:
    """Return every revision, oldest first. `filters` gives columns a value, or a list of values."""
    conditions = "".join(
        f" AND {column} {'IN' if isinstance(value, list) else '='} ?" for column, value in filters.items()
    )
    statement = f"SELECT {_SUBMISSION_COLUMNS} FROM crowd_submissions WHERE {_IN_CROWD}{conditions}"
    return [
        Submission(*row) for row in sql.fetch_rows(f"{statement} ORDER BY made_at", crowd, *filters.values())
    ]


def has_released_submissions(sql: Sql, crowd: str, account: int | None = None) -> bool:
    """Return whether `account`, or by default anyone, has a submission that is a fact."""
    account_filter = [] if account is None else [account]
    statement = f"SELECT 1 FROM crowd_submissions WHERE {_IN_CROWD} AND state = 'released'"
    return bool(
        sql.fetch_value(
            f"{statement}{' AND account = ?' * len(account_filter)} LIMIT 1", crowd, *account_filter
        )
    )


def list_submitted_series(sql: Sql, crowd: str, round_id: str) -> list[tuple[int, str, int]]:
    """Return (account, series, time of the last revision) for one round."""
    statement = f"SELECT account, series, MAX(made_at) FROM crowd_submissions WHERE {_IN_CROWD} AND round = ?"
    return sql.fetch_rows(f"{statement} GROUP BY account, series", crowd, round_id)


def set_submission_state(
    sql: Sql, crowd: str, submissions: Sequence[Submission], state: SubmissionState
) -> None:
    source = ensure_source_id(sql, crowd)
    for key in {(row.round, row.account, row.series, row.made_at) for row in submissions}:
        sql.execute(
            """UPDATE crowd_submissions SET state = ?
            WHERE source = ? AND round = ? AND account = ? AND series = ? AND made_at = ?""",
            *(state, source, *key),
        )


def read_outcomes(
    sql: Sql, crowd: str, keys: Sequence[str], now: int
) -> Mapping[str, tuple[int, float | None]]:
    """Return, by question key, when an outcome was first published, and the latest outcome as of `now`."""
    rows = sql.fetch_rows(
        f"""SELECT q.key, r.published_at, r.outcome FROM questions q JOIN resolutions r ON r.question = q.id
        WHERE q.{_IN_CROWD} AND q.key IN ? AND r.published_at <= ? ORDER BY r.version""",
        *(crowd, list(keys), now),
    )
    outcomes: dict[str, tuple[int, float | None]] = {}
    for key, published_at, outcome in rows:
        outcomes[key] = (outcomes[key][0] if key in outcomes else published_at, outcome)
    return outcomes
