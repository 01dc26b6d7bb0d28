"""Store the validated records of one push request."""

from collections.abc import Mapping, Sequence

import pandas as pd
from pydantic import BaseModel, Field

from calibd.connectors.base import SourceSettings
from calibd.connectors.push.models import PushedForecast, PushedRecord, PushedResolution
from calibd.connectors.push.pages import PushRefusedError, build_push_page
from calibd.daemon.clock import Clock
from calibd.store.connection.database import Database
from calibd.store.forecaster_versions import KEY_CONFLICT_REASON, build_forecaster_keys, mark_key_conflicts
from calibd.store.ids import find_source_id, list_source_names
from calibd.store.pushes import list_question_keys, read_option_axes, read_question_kinds
from calibd.store.records import OutcomeKind
from calibd.store.writing.ingest import Ingest
lazy from calibd.connectors.push.hub_questions import HubQuestionFinder


class PushReceipt(BaseModel):
    source: str
    received: int
    added: dict[str, int] = Field(description="New questions, forecasts and resolutions: none on a retry.")
    batch: int | None = Field(description="The batch that holds them, for `--recorded-by`.")
    notes: list[str]


def _identify_hub_questions(
    records: Sequence[PushedRecord], database: Database
) -> tuple[list[PushedRecord], set[tuple[str | None, str]]]:
    """Return `records` with every question's id, and the source and id of those that had none."""
    identified, hub_keys = list(records), set()
    if all(record.question for record in records):
        return identified, set()
    with database.read() as sql:
        finder = HubQuestionFinder(lambda name, prefix: list_question_keys(sql, name, prefix))
        for index, record in enumerate(records):
            if isinstance(record, PushedForecast) and not record.question:
                try:
                    key = finder.find_key(record)
                except ValueError as error:
                    raise PushRefusedError(f"Record {index + 1}: {error}") from None
                identified[index] = record.model_copy(update={"question": key, "target": None})
                hub_keys.add((record.question_source, key))
    return identified, hub_keys


def store_push(
    records: Sequence[PushedRecord],
    source: str,
    configured_sources: Mapping[str, SourceSettings],
    database: Database,
    clock: Clock,
    received_at: int,
) -> PushReceipt:
    """Check `records` against the stored questions, and store them under `source` as of `received_at`."""
    records, hub_keys = _identify_hub_questions(records, database)

    def find_question_kinds(name: str, keys: Sequence[str]) -> dict[str, OutcomeKind | None] | None:
        with database.read() as sql:
            if name not in configured_sources and name not in list_source_names(sql):
                return None
            coming = {key: None for key in keys if (name, key) in hub_keys}
            return {**coming, **read_question_kinds(sql, name, keys)}

    option_axes = {}
    if resolved_keys := [record.question for record in records if isinstance(record, PushedResolution)]:
        with database.read() as sql:
            option_axes = read_option_axes(sql, source, resolved_keys)
    page = build_push_page(records, source, find_question_kinds, option_axes)
    if len(page.forecasts):
        forecasts = pd.DataFrame(page.forecasts, columns=["forecaster", "forecaster_version"], dtype="str")
        with database.read() as sql:
            has_conflict = mark_key_conflicts(sql, find_source_id(sql, source), forecasts)
        if has_conflict.any():
            key = build_forecaster_keys(forecasts)[has_conflict].iloc[0]
            raise PushRefusedError(f"Forecaster {key!r}: {KEY_CONFLICT_REASON}")
    ingest = Ingest(database, source, clock)
    receipt = ingest.add(page, received_at=received_at)
    if receipt.added:
        ingest.finish()
    added = {fact_type: counts["added"] for fact_type, counts in receipt.counts.items()}
    return PushReceipt(
        source=source, received=len(records), added=added, batch=receipt.batch, notes=list(page.notes)
    )
