"""Look up the forecasters of a source."""

from collections.abc import Sequence

from calibd.store.connection.sql import Sql
from calibd.store.forecaster_versions import load_forecasters
from calibd.store.ids import find_source_id


def list_forecaster_selectors(sql: Sql, sources: Sequence[str]) -> list[str]:
    """Return each NAME and NAME@VERSION that selects a forecaster stored under one of `sources`."""
    frames = [load_forecasters(sql, find_source_id(sql, source)) for source in sources]
    return sorted({text for frame in frames for column in ("key", "name") for text in frame[column]})


def expand_forecaster_selectors(sql: Sql, source: str, selectors: Sequence[str]) -> tuple[str, ...]:
    """Return `selectors`, and the key of each version in `source` of a forecaster that they name."""
    forecasters = load_forecasters(sql, find_source_id(sql, source))
    return tuple(dict.fromkeys([*selectors, *forecasters["key"][forecasters["name"].isin(selectors)]]))


def list_forecaster_styles(sql: Sql, source: str) -> list[str]:
    """Return the distinct styles, such as `price` and `round`, of the forecasters of `source`."""
    statement = "SELECT DISTINCT style FROM forecasters WHERE source = ?"
    return [style for (style,) in sql.fetch_rows(statement, find_source_id(sql, source))]


def list_round_sources(sql: Sql) -> list[str]:
    """Return the sorted names of the sources whose forecasters work in rounds: hubs and crowds."""
    has_rounds = "EXISTS (SELECT 1 FROM forecasters WHERE source = s.id AND style = 'round')"
    return sorted(name for (name,) in sql.fetch_rows(f"SELECT name FROM sources s WHERE {has_rounds}"))
