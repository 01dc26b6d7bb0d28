"""Poll Fatebook. It has no change feed, so each poll lists every question, and parses those that differ."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import partial
from itertools import islice
from typing import Any

from calibd.connectors.base import PollRequest, ShapeError
from calibd.connectors.fatebook import Source
from calibd.connectors.fatebook.questions import ForecasterNames, add_question
from calibd.connectors.http import HttpClient, HttpError
from calibd.connectors.json_fields import (
    API_CHANGED_HINT,
    IdentityFields,
    PageBuilder,
    Row,
    check_sample,
    extract_rows,
)
from calibd.connectors.plurals import format_count
from calibd.store.records import Page

LIST_ROUTE = "/api/v0/getQuestions"
MAX_LOOKUPS = 50  # of unlisted questions, in one poll
_SAMPLE_SIZE = 30


class Fatebook:
    def __init__(self, settings: Source, stop: threading.Event) -> None:
        self._settings = settings
        self._site_url = settings.url.rstrip("/").removesuffix("/api")
        key = {"apiKey": settings.token.get_secret_value().strip()}
        self._client = HttpClient(settings, stop, url=self._site_url, secret_params=key)
        self._stored_hashes: dict[str, int] = {}  # of each question's last stored row
        self._unlisted_ids: set[str] = set()  # which still exist, but are no longer shared or selected

    def check(self) -> str:
        builder, names = PageBuilder(), ForecasterNames({})
        rows = self._fetch_rows({"limit": _SAMPLE_SIZE}, retry=False)
        check_sample(rows, partial(add_question, builder, names, self._site_url), LIST_ROUTE)
        return (
            f"Fatebook accepted the key. The newest {format_count(len(rows), 'question')} had "
            f"{format_count(len(builder.forecasts), 'forecast')} by "
            f"{format_count(len(names.names_by_id), 'user')}."
        )

    def poll(self, request: PollRequest) -> Iterator[Page]:
        if "names" not in request.cursor:  # the source is new, or was dropped
            self._stored_hashes = {}
        names, listed_ids = ForecasterNames(request.cursor.get("names", {})), set[str]()
        for rows in self._iter_pages(listed_ids):
            builder = PageBuilder()
            hashes = self._parse_changed_rows(builder, names, rows)
            yield builder.build({"names": dict(names.names_by_id)})
            self._stored_hashes.update(hashes)
        yield self._void_deleted_questions(request, listed_ids)

    def _parse_changed_rows(
        self, builder: PageBuilder, names: ForecasterNames, rows: list[Any]
    ) -> list[tuple[str, int]]:
        def parse_row(row: Row) -> tuple[str, int]:
            key, row_hash = str(row.get("id")), hash(json.dumps(row))
            if self._stored_hashes.get(key) != row_hash:
                add_question(builder, names, self._site_url, row)
            return key, row_hash

        return builder.parse_rows(rows, parse_row, LIST_ROUTE, identity=IdentityFields("id", "createdAt"))

    def _fetch_rows(self, params: dict[str, Any], *, retry: bool = True) -> list[Any]:
        filters = {"filterTournamentId": self._settings.tournament, "filterUserListId": self._settings.team}
        return extract_rows(self._client.get(LIST_ROUTE, params | filters, retry=retry), LIST_ROUTE, "items")

    def _iter_pages(self, listed_ids: set[str]) -> Iterator[list[Any]]:
        """Yield the rows, oldest first, adding their ids to `listed_ids`. Pages overlap, as offsets shift."""
        page_size, offset = self._settings.page_size, 0
        while True:
            rows = self._fetch_rows({"limit": page_size, "cursor": offset, "sortEarliestFirst": "true"})
            ids = [str(row.get("id")) if isinstance(row, dict) else "" for row in rows]
            yield (new_rows := [row for row, key in zip(rows, ids, strict=True) if key not in listed_ids])
            listed_ids.update(ids)
            if len(rows) < page_size:
                return
            if not new_rows:
                raise ShapeError(f"The pages of {LIST_ROUTE} repeat. {API_CHANGED_HINT}")
            offset += page_size - max(1, page_size // 10)

    def _void_deleted_questions(self, request: PollRequest, listed_ids: Set[str]) -> Page:
        keys_by_id = defaultdict(list)
        for key in request.open_ids:
            if (
                question_id := key.partition(":")[0]
            ) not in listed_ids and question_id not in self._unlisted_ids:
                keys_by_id[question_id].append(key)
        builder = PageBuilder()
        for question_id, keys in islice(keys_by_id.items(), MAX_LOOKUPS):
            if self._is_deleted(question_id):
                builder.resolutions += [{"question": key, "status": "void"} for key in keys]
            else:
                self._unlisted_ids.add(question_id)
        return builder.build()

    def _is_deleted(self, question_id: str) -> bool:
        try:
            self._client.get("/api/v0/getQuestion", {"questionId": question_id})
        except HttpError as error:
            if error.status not in (401, 404):  # 401: not shared
                raise
            return error.status == 404 and error.detail == "{}"  # unlike a proxy's error page
        return False
