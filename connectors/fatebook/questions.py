"""Convert a Fatebook question to records.

Each option of a multiple-choice question is a binary question of its own, in one group. That is how they are
forecast: one at a time, with probabilities that need not sum to 1.
"""

from calibd.connectors.json_fields import (
    InvalidRecord,
    PageBuilder,
    Row,
    UnknownFormat,
    get_optional,
    get_required,
    parse_array,
    parse_flag,
    parse_identifier,
    parse_iso_time,
    parse_probability,
    parse_text,
)
from calibd.store.records import Question, Resolution, join_tags
from calibd.store.times import DAY

_OUTCOMES = frozendict(YES=1.0, NO=0.0)
_SPREADSHEET_PREFIX = "cs_"
_MAX_NAME_LENGTH = 200


class ForecasterNames:
    """Names each user as first seen. Fatebook's names are optional, editable and not unique."""

    def __init__(self, names_by_id: dict[str, str]) -> None:
        self.names_by_id = dict(names_by_id)
        self._used_names = set(names_by_id.values())

    def assign_name(self, user_id: str, display_name: str | None) -> str:
        if user_id not in self.names_by_id:
            name = (display_name or "").strip()[:_MAX_NAME_LENGTH] or user_id
            self.names_by_id[user_id] = f"{name} ({user_id})" if name in self._used_names else name
            self._used_names.add(self.names_by_id[user_id])
        return self.names_by_id[user_id]


def add_question(builder: PageBuilder, names: ForecasterNames, site_url: str, row: Row) -> None:
    key = get_required(row, "id", parse_identifier)
    question_type = get_required(row, "type", parse_text)
    if question_type not in ("BINARY", "MULTIPLE_CHOICE"):
        raise UnknownFormat("unknown question type")
    opened_at = get_required(row, "createdAt", parse_iso_time)
    due_at = get_required(row, "resolveBy", parse_iso_time)
    title = get_required(row, "title", parse_text)
    # A spreadsheet import fills the dates that it lacks with this one.
    placeholder_time = opened_at + DAY if key.startswith(_SPREADSHEET_PREFIX) else None
    tags = [get_required(tag, "name", parse_text) for tag in get_optional(row, "tags", parse_array) or ()]
    question: Question = {
        "question": key,
        "title": title,
        "link": f"{site_url}/q/{key}",
        "tags": join_tags(tags),
        "opened_at": opened_at,
        "due_at": due_at,
        "schedule": "lost" if due_at == placeholder_time else "declared",
    }
    if question_type == "BINARY":
        builder.questions.append(question)
        _add_forecasts(builder, names, key, row)
        builder.resolutions.append(_parse_resolution(key, row, placeholder_time))
        return
    # An annulled question with exclusive options marks them all NO. Otherwise its resolution is an option's.
    is_void = get_optional(row, "exclusiveAnswers", parse_flag) and row.get("resolution") == "AMBIGUOUS"
    for option in get_required(row, "options", parse_array):
        option_key = f"{key}:{get_required(option, 'id', parse_identifier)}"
        option_title = f"{title} [{get_required(option, 'text', parse_text)}]"
        builder.questions.append(question | {"question": option_key, "title": option_title, "group": key})
        _add_forecasts(builder, names, option_key, option)
        builder.resolutions.append(
            _parse_resolution(option_key, row if is_void else option, placeholder_time)
        )


def _add_forecasts(builder: PageBuilder, names: ForecasterNames, key: str, row: Row) -> None:
    for forecast in get_required(row, "forecasts", parse_array):
        made_at = get_required(forecast, "createdAt", parse_iso_time)
        if "forecast" not in forecast:
            raise InvalidRecord("field forecast is missing")
        value = get_optional(forecast, "forecast", parse_probability)
        user_id = get_optional(forecast, "userId", parse_identifier)
        if value is None or user_id is None:
            builder.skipped["forecast still hidden"] += 1
            continue
        name = names.assign_name(user_id, get_optional(forecast, "user.name", parse_text))
        builder.forecasts.append({"question": key, "forecaster": name, "made_at": made_at, "value": value})


def _parse_resolution(key: str, row: Row, placeholder_time: int | None) -> Resolution:
    resolution = get_optional(row, "resolution", parse_text)  # an import can be `resolved` without one
    if resolution is None:
        return {"question": key, "status": "withdrawn"}
    if resolution not in (*_OUTCOMES, "AMBIGUOUS"):
        raise InvalidRecord("field resolution is not YES, NO or AMBIGUOUS")
    resolved_at = get_optional(row, "resolvedAt", parse_iso_time)
    return {
        "question": key,
        "status": "resolved" if resolution in _OUTCOMES else "void",
        "outcome": _OUTCOMES.get(resolution),
        "published_at": None if resolved_at == placeholder_time else resolved_at,
    }
