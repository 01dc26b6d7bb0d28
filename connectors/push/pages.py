"""Convert a request body to a page. A request is stored completely or not at all."""

import json
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json

from calibd.connectors.distributions import DATE_SPEC, build_vectors
from calibd.connectors.json_fields import exceeds_depth
from calibd.connectors.median_width import HUB_LEVELS, compute_hub_quantiles
from calibd.connectors.push.models import (
    PushedForecast,
    PushedQuestion,
    PushedRecord,
    PushedResolution,
    format_validation_error,
    parse_date_in_seconds,
)
from calibd.connectors.push.outcomes import Axes, build_resolution
from calibd.store.records import (
    Forecast,
    Kind,
    OutcomeKind,
    Page,
    Question,
    Resolution,
    build_options_axis,
    build_quantile_axis,
    join_tags,
    pack_vector,
    to_json,
)
from calibd.store.validation import validate_page

MAX_BYTES = 2**20
MAX_RECORDS = 1000
MAX_NESTING = 3  # a list of objects that hold options, quantiles or tags

# Forecasts can share a question if they take the same type of outcome.
_OUTCOME_TYPES = frozendict(
    {
        "binary": "yes or no",
        "categorical": "an option",
        "quantile": "a number",
        **dict.fromkeys(["cdf", "sample", "mean", "median"], "a number"),
        "date": "a date",
    }
)
_QUESTION_FIELDS = PushedQuestion.model_fields.keys() - {"question"}

# Takes a source name and question keys. Returns the kind of each question that the source has described, or
# None if there is no such source. A question's kind is None until it has a forecast.
type KindLookup = Callable[[str, Sequence[str]], Mapping[str, OutcomeKind | None] | None]


class PushRefusedError(Exception):
    """A push request was refused. `status` is the HTTP status of the response."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(f"{message}. Nothing was stored.")
        self.status = status


def parse_body[P: PushedRecord](body: bytes, model: type[P]) -> list[P]:
    too_deep = PushRefusedError(
        f"The JSON nests over {MAX_NESTING} deep. Send one object or a list of them", 413
    )
    try:
        value = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise (
            too_deep if "recursion" in str(error) else PushRefusedError(f"The body is not JSON: {error}", 400)
        ) from None
    rows = value if isinstance(value, list) else [value]
    if len(rows) > MAX_RECORDS:
        raise PushRefusedError(f"A request may hold {MAX_RECORDS} records. Send them in several", 413)
    if exceeds_depth(value, MAX_NESTING):
        raise too_deep
    records = []
    for number, row in enumerate(rows, 1):
        try:
            records.append(model.model_validate(row))
        except ValidationError as error:
            raise PushRefusedError(
                f"Record {number}: " + "; ".join(map(format_validation_error, error.errors()[:5]))
            ) from None
    return records


def build_push_page(
    records: Sequence[PushedRecord],
    source: str,
    lookup: KindLookup,
    option_axes: Mapping[str, Axes] | None = None,
) -> Page:
    """Build a page from `records`, or refuse the request.

    `option_axes` has the stored options of the questions that `records` resolve.
    """
    builder = _PushPageBuilder(
        source, lookup(source, [record.question for record in records]) or {}, option_axes or {}
    )
    for number, record in enumerate(records, 1):
        try:
            builder.add(record)
        except ValueError as error:
            raise PushRefusedError(f"Record {number}: {error}") from None
    for owner, forecast_kinds in builder.foreign.items():
        keys = [key for key, _ in forecast_kinds]
        if (described := lookup(owner, keys)) is None:
            raise PushRefusedError(f"question_source: there is no source named {owner!r}")
        if unknown_keys := [key for key in keys if key not in described]:
            builder.notes.append(f"{owner} does not follow {unknown_keys[0]!r} yet. Is that its id there?")
        for key, kind in forecast_kinds:
            try:
                _check_kind(kind, described.get(key))
            except ValueError as error:
                raise PushRefusedError(f"Question {key!r} of {owner}: {error}") from None
    page = builder.build_page()
    for reject in validate_page(page).rejects:
        raise PushRefusedError(f"Question {json.loads(reject.payload)['question']!r}: {reject.reason}")
    return page


def _check_kind(forecast_kind: OutcomeKind, question_kind: OutcomeKind | None) -> None:
    if question_kind and _OUTCOME_TYPES[forecast_kind] != _OUTCOME_TYPES[question_kind]:
        raise ValueError(
            f"this question's outcome is {_OUTCOME_TYPES[question_kind]}, which cannot score a "
            f"{forecast_kind} forecast. Send a forecast of its kind, or use another question id"
        )


class _PushPageBuilder:
    def __init__(
        self, source: str, stored_kinds: Mapping[str, OutcomeKind | None], option_axes: Mapping[str, Axes]
    ) -> None:
        self._source = source
        self._stored_kinds = stored_kinds
        self._option_axes = option_axes
        self._questions: dict[str, dict[str, Any]] = {}
        self._forecasts: dict[tuple[str | None, str, str, str | None], Forecast] = {}
        self._resolutions: dict[str, Resolution] = {}
        self.foreign: dict[str, list[tuple[str, OutcomeKind]]] = {}
        self.notes: list[str] = []

    def add(self, record: PushedRecord) -> None:
        for time_field in ("forecast_at", "published_at"):
            if getattr(record, time_field, None):
                self.notes.append(
                    f"{time_field} was ignored: pushes are stamped now. Use `calibd import` for history."
                )
        if isinstance(record, PushedForecast):
            self._add_forecast(record)
        elif isinstance(record, PushedQuestion):
            self._add_question(record, None)
        elif isinstance(record, PushedResolution):
            if record.question not in self._stored_kinds:
                raise ValueError(
                    f"{self._source} has no question {record.question!r}. "
                    "One that was forecast with a question_source is resolved by that source"
                )
            axes = self._option_axes.get(record.question, ())
            resolution = build_resolution(record, self._stored_kinds[record.question], axes, self.notes)
            if self._resolutions.setdefault(record.question, resolution) != resolution:
                raise ValueError("an earlier record gives this question another outcome")

    def _add_forecast(self, record: PushedForecast) -> None:
        kind, forecast = build_forecast(record, record.forecaster or self._source)
        outcome_kind: OutcomeKind = "date" if record.is_date else kind
        if record.metadata is not None:
            forecast["metadata"] = to_json(record.metadata)
        owner = None if record.question_source == self._source else record.question_source
        if owner:
            forecast.update({"question_source": owner, "due_at": record.due_at})
            self.foreign.setdefault(owner, []).append((record.question, outcome_kind))
            if unused := record.model_dump(include=_QUESTION_FIELDS - {"due_at"}, exclude_none=True):
                self.notes.append(f"Ignored, since {owner} describes its questions: {', '.join(unused)}.")
        else:
            _check_kind(outcome_kind, self._stored_kinds.get(record.question))
            self._add_question(record, kind)
            spec = DATE_SPEC if record.is_date else None
            if self._questions[record.question].setdefault("spec", spec) != spec:
                raise ValueError("an earlier record gives this question another type of outcome")
        forecast["forecaster_version"] = record.version
        key = (owner, record.question, forecast["forecaster"], record.version)
        if self._forecasts.setdefault(key, forecast) != forecast:
            raise ValueError("an earlier record gives this forecaster another forecast on this question")

    def _add_question(self, record: PushedQuestion, kind: Kind | None) -> None:
        fields = record.model_dump(include=_QUESTION_FIELDS, exclude_none=True) | (
            {"kind": kind} if kind else {}
        )
        if record.tags is not None:
            fields["tags"] = join_tags(
                record.tags.split(",") if isinstance(record.tags, str) else record.tags
            )
        if record.segments is not None:
            fields["segments"] = to_json(record.segments)
        merged = self._questions.setdefault(record.question, {"question": record.question})
        for field, value in fields.items():
            if merged.setdefault(field, value) != value:
                raise ValueError(f"an earlier record gives this question another {field}")
        if record.question not in self._stored_kinds and "due_at" not in merged:
            raise ValueError("a new question needs a due_at, or its forecast a question_source")

    def build_page(self) -> Page:
        kinds = {key: "cdf" if kind == "date" else kind for key, kind in self._stored_kinds.items()}
        questions: list[Question] = [
            {"kind": kinds.get(key) or "binary", **fields}  # type: ignore[typeddict-item]
            for key, fields in self._questions.items()
        ]
        forecasts, resolutions = list(self._forecasts.values()), list(self._resolutions.values())
        return Page(questions, forecasts, resolutions, notes=list(dict.fromkeys(self.notes)), attested=False)


def build_forecast(record: PushedForecast, forecaster: str) -> tuple[Kind, Forecast]:
    """Return the kind and the forecast. Without `made_at`, the store timestamps it and drops a repeat."""
    forecast: Forecast = {"question": record.question, "forecaster": forecaster}
    if record.probability is not None:
        return "binary", forecast | {"value": record.probability}
    if record.options:
        names = list(record.options) if record.ordered else sorted(record.options)
        axis = build_options_axis(names, ordered=record.ordered, other=record.other)
        return "categorical", forecast | {
            "axis": axis,
            "vector": pack_vector([record.options[name] for name in names]),
        }
    if record.cdf or record.samples:
        numbers = _parse_points(record)
        points, row = (numbers, list(record.cdf.values())) if record.cdf else ([], numbers)
        axis, vectors = build_vectors(record.kind, points, np.array([row]), is_date=record.is_date)
        return record.kind, forecast | {"axis": axis, "vector": pack_vector(vectors[0])}
    levels, values = zip(*_compute_quantiles(record), strict=True)
    return "quantile", forecast | {"axis": build_quantile_axis(levels), "vector": pack_vector(values)}


def _parse_points(record: PushedForecast) -> list[float]:
    """Return the samples or the CDF's thresholds, with dates in seconds."""
    points: list[Any] = list(record.cdf or record.samples or ())
    try:
        return [parse_date_in_seconds(point) if record.is_date else float(point) for point in points]
    except ValueError:
        field = "cdf" if record.cdf else "samples"
        raise ValueError(f'{field}: expected only numbers, or only dates such as "2027-03-01"') from None


def _compute_quantiles(record: PushedForecast) -> list[tuple[float, float]]:
    if record.median is None or record.width is None:
        return sorted((float(level), value) for level, value in (record.quantiles or {}).items())
    quantiles = compute_hub_quantiles(record.distribution or "lognormal", record.median, record.width)
    return list(zip(HUB_LEVELS, quantiles, strict=True))
