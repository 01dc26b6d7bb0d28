"""Versions, segments, forecast metadata, alert actions and crowd accounts. No fact is rewritten."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _create_forecast_metadata() -> None:
    key = ("source", "question", "forecaster", "made_at", "forecast_version", "version")
    op.create_table(
        "forecast_metadata",
        *(
            sa.Column(name, sa.BigInteger() if name == "made_at" else sa.Integer(), nullable=False)
            for name in key
        ),
        sa.Column("batch", sa.Integer(), nullable=False),
        sa.Column("published_at", sa.BigInteger(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint(*key),
    )


def _add_alert_actions() -> None:
    op.add_column("alerts", sa.Column("notified", sa.Text(), nullable=True))
    op.add_column("alerts", sa.Column("held_at", sa.BigInteger(), nullable=True))
    op.create_table(
        "alert_actions",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("source", sa.Integer(), nullable=False),
        sa.Column("batch", sa.Integer(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("comment", sa.Text(), nullable=False),
        sa.Column("duration", sa.BigInteger(), nullable=True),
        sa.Column("silence_id", sa.Integer(), nullable=True),
    )


def _create_crowd_tables() -> None:
    op.create_table(
        "crowd_accounts",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("source", sa.Integer(), nullable=False),
        sa.Column("pseudonym", sa.Text(), nullable=False),
        sa.Column("username", sa.Text(), nullable=True),
        sa.Column("password_hash", sa.Text(), nullable=True),
        sa.Column("is_expert", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("disabled_at", sa.BigInteger(), nullable=True),
        sa.UniqueConstraint("source", "username"),
    )
    op.create_table(
        "crowd_sessions",
        sa.Column("token_hash", sa.Text(), primary_key=True),
        sa.Column("source", sa.Integer(), nullable=False),
        sa.Column("account", sa.Integer(), nullable=False),
        sa.Column("expires_at", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "crowd_assignments",
        sa.Column("source", sa.Integer(), primary_key=True),
        sa.Column("round", sa.Text(), primary_key=True),
        sa.Column("account", sa.Integer(), primary_key=True),
        sa.Column("baseline", sa.Text(), nullable=False),
        sa.Column("locations", sa.Text(), nullable=False),
    )
    op.create_table(
        "crowd_submissions",
        sa.Column("source", sa.Integer(), primary_key=True),
        sa.Column("round", sa.Text(), primary_key=True),
        sa.Column("account", sa.Integer(), primary_key=True),
        sa.Column("series", sa.Text(), primary_key=True),
        sa.Column("made_at", sa.BigInteger(), primary_key=True),
        sa.Column("question", sa.Text(), primary_key=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("vector", sa.LargeBinary(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
    )
    op.create_index("crowd_submissions_by_state", "crowd_submissions", ["source", "state", "account"])


def upgrade() -> None:
    _create_forecast_metadata()
    _add_alert_actions()
    _create_crowd_tables()
    op.add_column("forecasters", sa.Column("version", sa.Text(), nullable=True))
    op.add_column("question_versions", sa.Column("segments", sa.Text(), nullable=True))
