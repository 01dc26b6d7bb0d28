"""The table definitions. Times are integer UTC microseconds. Fact rows are only inserted or restamped."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Double,
    Index,
    Integer,
    LargeBinary,
    Text,
    UniqueConstraint,
)
from sqlmodel import Field, SQLModel

METADATA = SQLModel.metadata
WITHOUT_ROWID = {"sqlite_with_rowid": False}


def _primary_key(sql_type: type = Integer) -> Any:
    # Ids are assigned under the write lock, so that both databases assign the same ids.
    return Field(primary_key=True, sa_type=sql_type, sa_column_kwargs={"autoincrement": False})


def _typed_field(sql_type: type) -> Any:
    return Field(sa_type=sql_type)


class SourceRow(SQLModel, table=True):
    __tablename__ = "sources"
    __table_args__ = (UniqueConstraint("name"),)
    id: int = _primary_key()
    name: str = _typed_field(Text)
    cursor: str | None = _typed_field(Text)
    dropped_in: int | None  # the batch that last deleted its facts


class BatchRow(SQLModel, table=True):
    __tablename__ = "batches"
    __table_args__ = (Index("batches_by_time", "recorded_at", unique=True),)
    id: int = _primary_key()
    recorded_at: int = _typed_field(BigInteger)
    source: int  # 0 for a clock correction
    nonce: int | None = _typed_field(
        BigInteger
    )  # random; distinguishes histories that diverged after a restore


class ClockCorrectionRow(SQLModel, table=True):
    """The batches from `first_batch` until `batch` were stored under a clock that ran ahead."""

    __tablename__ = "clock_corrections"
    batch: int = _primary_key()
    first_batch: int


class RestampRow(SQLModel, table=True):
    """Facts of `batch` that now have `stored_time` had `former_time` before the batch `correction`."""

    __tablename__ = "restamps"
    __table_args__ = WITHOUT_ROWID
    batch: int = _primary_key()
    correction: int = _primary_key()
    former_time: int = _primary_key(BigInteger)
    stored_time: int = _typed_field(BigInteger)


class QuestionRow(SQLModel, table=True):
    __tablename__ = "questions"
    __table_args__ = (UniqueConstraint("source", "key"),)
    id: int = _primary_key()
    source: int
    key: str = _typed_field(Text)
    last_batch: int  # the latest batch with a fact about the question, for incremental evaluation


class ForecasterRow(SQLModel, table=True):
    __tablename__ = "forecasters"
    __table_args__ = (UniqueConstraint("source", "key"),)
    id: int = _primary_key()
    source: int
    key: str = _typed_field(Text)
    style: str = _typed_field(Text)
    version: str | None = _typed_field(Text)  # if set, `key` is NAME@VERSION


class AxisRow(SQLModel, table=True):
    """The levels, options or scale of a vector, stored once for all forecasts that share them."""

    __tablename__ = "axes"
    __table_args__ = (UniqueConstraint("key"),)
    id: int = _primary_key()
    key: str = _typed_field(Text)  # a hash, since PostgreSQL cannot index long text
    spec: str = _typed_field(Text)


class QuestionVersionRow(SQLModel, table=True):
    __tablename__ = "question_versions"
    __table_args__ = WITHOUT_ROWID
    question: int = _primary_key()
    version: int = _primary_key()
    batch: int
    published_at: int = _typed_field(BigInteger)
    claimed_at: int | None = _typed_field(BigInteger)  # the source's own time, whether or not it was accepted
    kind: str = _typed_field(Text)
    schedule: str = _typed_field(Text)
    opened_at: int | None = _typed_field(BigInteger)
    due_at: int | None = _typed_field(BigInteger)
    closes_at: int | None = _typed_field(BigInteger)
    by_date: bool | None
    group: str | None = _typed_field(Text)
    tags: str | None = _typed_field(Text)
    target: str | None = _typed_field(Text)
    spec: str | None = _typed_field(Text)
    title: str | None = _typed_field(Text)
    link: str | None = _typed_field(Text)
    segments: str | None = _typed_field(Text)


class ForecastRow(SQLModel, table=True):
    __tablename__ = "forecasts"
    __table_args__ = (CheckConstraint("value >= 0 AND value <= 1", name="probability"), WITHOUT_ROWID)
    source: int = _primary_key()
    question: int = _primary_key()
    forecaster: int = _primary_key()
    made_at: int = _primary_key(BigInteger)
    version: int = _primary_key()
    batch: int
    # Both are null where they equal `made_at`, as they nearly always do; that saves a quarter of the size.
    published_at: int | None = _typed_field(BigInteger)
    claimed_at: int | None = _typed_field(BigInteger)
    due_at: int | None = _typed_field(BigInteger)
    value: float | None = _typed_field(Double)
    step: int | None = _typed_field(BigInteger)
    bid: float | None = _typed_field(Double)
    ask: float | None = _typed_field(Double)
    volume: float | None = _typed_field(Double)
    traders: int | None = _typed_field(BigInteger)
    axis: int | None
    vector: bytes | None = _typed_field(LargeBinary)


class ForecastMetadataRow(SQLModel, table=True):
    """A version of one forecast's metadata. It is separate so that scoring does not read it."""

    __tablename__ = "forecast_metadata"
    source: int = _primary_key()
    question: int = _primary_key()
    forecaster: int = _primary_key()
    made_at: int = _primary_key(BigInteger)
    forecast_version: int = _primary_key()
    version: int = _primary_key()
    batch: int
    published_at: int = _typed_field(BigInteger)
    content: str = _typed_field(Text)


class ResolutionRow(SQLModel, table=True):
    __tablename__ = "resolutions"
    __table_args__ = WITHOUT_ROWID
    question: int = _primary_key()
    version: int = _primary_key()
    batch: int
    published_at: int = _typed_field(BigInteger)
    claimed_at: int | None = _typed_field(BigInteger)
    status: str = _typed_field(Text)
    outcome: float | None = _typed_field(Double)
    label: str | None = _typed_field(Text)
    happened_at: int | None = _typed_field(BigInteger)
    detail: str | None = _typed_field(Text)


class SweepRow(SQLModel, table=True):
    """A completed read of every live price, which distinguishes unchanged prices from unobserved ones."""

    __tablename__ = "sweeps"
    __table_args__ = WITHOUT_ROWID
    source: int = _primary_key()
    batch: int = _primary_key()
    started_at: int = _typed_field(BigInteger)
    published_at: int = _typed_field(BigInteger)
    step: int = _typed_field(BigInteger)


class PollRow(SQLModel, table=True):
    """One poll or import. Compaction merges a day's polls with the same outcome into one row."""

    __tablename__ = "polls"
    __table_args__ = WITHOUT_ROWID
    source: int = _primary_key()
    id: int = _primary_key(BigInteger)
    started_at: int = _typed_field(BigInteger)
    finished_at: int = _typed_field(BigInteger)
    outcome: str = _typed_field(Text)
    polls: int
    added: int = _typed_field(BigInteger)
    set_aside: int = _typed_field(BigInteger)
    error: str | None = _typed_field(Text)
    skipped: str | None = _typed_field(Text)
    notes: str | None = _typed_field(Text)


class RejectRow(SQLModel, table=True):
    __tablename__ = "rejects"
    source: int = _primary_key()
    key: str = _primary_key(Text)  # a hash, so that a record rejected at every poll is stored once
    seen_at: int = _typed_field(BigInteger)
    reason: str = _typed_field(Text)
    payload: str | None = _typed_field(Text)


class PushRefusalRow(SQLModel, table=True):
    """One row for each source and HTTP status, so that no caller can grow the table."""

    __tablename__ = "push_refusals"
    source: str = _primary_key(Text)  # a name; empty if the token selected no source
    status: int = _primary_key()
    request_count: int = _typed_field(BigInteger)
    first_at: int = _typed_field(BigInteger)
    last_at: int = _typed_field(BigInteger)
    message: str = _typed_field(Text)  # the latest


class EvaluationRow(SQLModel, table=True):
    """A view that the daemon evaluated, stored so that its alerts can be replayed."""

    __tablename__ = "evaluations"
    __table_args__ = WITHOUT_ROWID
    source: int = _primary_key()
    as_of: int = _primary_key(BigInteger)
    batch: int


class AlertRow(SQLModel, table=True):
    """One occurrence of an alert, firing while `resolved_at` is null. A new severity replaces the old."""

    __tablename__ = "alerts"
    __table_args__ = (Index("alerts_by_source", "source", "resolved_at"),)
    id: int = _primary_key()
    source: int
    name: str = _typed_field(Text)
    subject: str = _typed_field(Text)  # JSON labels of the monitor
    severity: str = _typed_field(Text)
    fired_at: int = _typed_field(BigInteger)
    resolved_at: int | None = _typed_field(BigInteger)
    batch: int
    message: str = _typed_field(Text)
    questions: str = _typed_field(Text)  # JSON: the questions that contributed most
    notified: str | None = _typed_field(Text)  # JSON: what each destination was sent, until the incident ends
    held_at: int | None = _typed_field(BigInteger)  # the last evaluation at which its condition held


class AlertActionRow(SQLModel, table=True):
    """An acknowledgement, a silence, the end of a silence, or a reset."""

    __tablename__ = "alert_actions"
    id: int = _primary_key()
    source: int
    batch: int
    action: str = _typed_field(Text)
    scope: str = _typed_field(Text)  # JSON: an alert's name and labels
    created_at: int = _typed_field(BigInteger)
    comment: str = _typed_field(Text)
    duration: int | None = _typed_field(BigInteger)
    silence_id: int | None


class DeliveryRow(SQLModel, table=True):
    """The outbox: alert events for one destination, written in the transaction that changes the alerts."""

    __tablename__ = "deliveries"
    __table_args__ = (Index("deliveries_pending", "destination", "delivered_at"),)
    id: int = _primary_key()
    destination: str = _typed_field(Text)
    created_at: int = _typed_field(BigInteger)
    events: str = _typed_field(Text)
    attempts: int
    error: str | None = _typed_field(Text)
    delivered_at: int | None = _typed_field(BigInteger)


class CrowdAccountRow(SQLModel, table=True):
    """A crowd's participant. A deleted account keeps its row, without a username or a password hash."""

    __tablename__ = "crowd_accounts"
    __table_args__ = (UniqueConstraint("source", "username"),)
    id: int = _primary_key()
    source: int
    pseudonym: str = _typed_field(Text)  # the key of its forecaster
    username: str | None = _typed_field(Text)
    password_hash: str | None = _typed_field(Text)
    is_expert: bool
    created_at: int = _typed_field(BigInteger)
    disabled_at: int | None = _typed_field(BigInteger)


class CrowdSessionRow(SQLModel, table=True):
    __tablename__ = "crowd_sessions"
    token_hash: str = _primary_key(Text)
    source: int
    account: int
    expires_at: int = _typed_field(BigInteger)


class CrowdAssignmentRow(SQLModel, table=True):
    """The baseline and the locations that were drawn for a participant in one round."""

    __tablename__ = "crowd_assignments"
    source: int = _primary_key()
    round: str = _primary_key(Text)
    account: int = _primary_key()
    baseline: str = _typed_field(Text)
    locations: str = _typed_field(Text)  # JSON: a list, or null for all


class CrowdSubmissionRow(SQLModel, table=True):
    """One revision of a participant's forecast. It is copied to `forecasts` after the round's deadline."""

    __tablename__ = "crowd_submissions"
    __table_args__ = (Index("crowd_submissions_by_state", "source", "state", "account"),)
    source: int = _primary_key()
    round: str = _primary_key(Text)
    account: int = _primary_key()
    series: str = _primary_key(Text)
    made_at: int = _primary_key(BigInteger)
    question: str = _primary_key(Text)
    state: str = _typed_field(Text)
    vector: bytes = _typed_field(LargeBinary)
    details: str = _typed_field(Text)  # JSON: the forecast's metadata
