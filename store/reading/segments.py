"""Look up the names of stored segments."""

import json

from calibd.store.connection.sql import Sql
from calibd.store.records import to_json

_MAX_SAMPLED_SETS = 1000


def has_segment_name(sql: Sql, name: str) -> bool:
    """Return whether any question version has the segment `name`. The scan ends at the first that does."""
    # Unlike LIKE, REPLACE is case-sensitive on both databases, and has no wildcards to escape.
    statement = """SELECT 1 FROM question_versions
        WHERE REPLACE(REPLACE(segments, ?, ''), ?, '') <> segments LIMIT 1"""
    return bool(sql.fetch_value(statement, *(f"{prefix}{to_json(name)}:" for prefix in "{,")))


def sample_segment_names(sql: Sql) -> list[str]:
    """Return the names in the first `_MAX_SAMPLED_SETS` distinct sets of segments, for suggestions."""
    statement = "SELECT DISTINCT segments FROM question_versions WHERE segments IS NOT NULL LIMIT ?"
    return sorted(
        {name for (text,) in sql.fetch_rows(statement, _MAX_SAMPLED_SETS) for name in json.loads(text)}
    )
