"""A fake Fatebook with synthetic data, and the real API's quirks."""

from itertools import count

from calibd.store.times import format_iso_time
from tests.support.fakes.platform import HIGH_RATE_LIMIT
from tests.support.fakes.server import FakeResponse, FakeServer

API_KEY = "fatebook-secret-key"


class FakeFatebook(FakeServer):
    required_field = "resolveBy"
    keeps_schedule = can_unresolve = True
    forecaster = "owner"
    invalid_ids = ()

    def __init__(self):
        super().__init__()
        self.questions = {}
        self.user_names = {"u1": "owner"}
        self.hidden_users = set()
        self.unshared_ids = set()
        self._ids = count(1)
        self._is_tie_order_reversed = False

    def settings(self, **overrides):
        return {
            "kind": "fatebook",
            "url": self.url,
            "token": API_KEY,
            "page_size": 10,
            **HIGH_RATE_LIMIT,
            **overrides,
        }

    def add_question(self, *, due_at, options=(), prefix="q", **fields):
        key = f"{prefix}{next(self._ids)}"
        unresolved = {"createdAt": format_iso_time(self.now), "resolution": None, "resolvedAt": None}
        self.questions[key] = {
            "id": key,
            "title": f"Question {key}",
            "type": "MULTIPLE_CHOICE" if options else "BINARY",
            "exclusiveAnswers": True,
            "resolveBy": format_iso_time(due_at),
            "resolved": False,
            "tags": [{"name": "work"}],
            "options": [{"id": text, "text": text, **unresolved} for text in options],
            "forecasts": [],
            **unresolved,
            **fields,
        }
        return key

    def open_market(self, *, due_at, price=0.5):
        self.set_price(key := self.add_question(due_at=due_at), price)
        return key

    def open_unknown_market(self, *, due_at):
        return self.add_question(due_at=due_at, type="QUANTITY")

    def set_price(self, question, price, user="u1", option=None):
        forecast = {"id": next(self._ids), "forecast": str(price), "userId": user, "optionId": option}
        self.questions[question]["forecasts"].insert(0, {**forecast, "createdAt": format_iso_time(self.now)})

    def set_resolution(self, question, resolution, **option_resolutions):
        row, time = self.questions[question], format_iso_time(self.now)
        row.update(resolved=bool(resolution), resolution=resolution, resolvedAt=resolution and time)
        for option in row["options"]:
            if option["id"] in option_resolutions:
                option.update(resolution=option_resolutions[option["id"]], resolvedAt=time)

    def resolve(self, question, outcome):
        self.set_resolution(question, "YES" if outcome else "NO")

    def unresolve(self, question):
        self.set_resolution(question, None)

    def void(self, question):
        self.set_resolution(question, "AMBIGUOUS")

    def delete(self, question):
        del self.questions[question]

    def move_rows(self):
        self._is_tie_order_reversed ^= True

    def is_about(self, record, question):
        return record.get("id") == question

    def route(self, request):
        if request.param("apiKey") != API_KEY:
            raise FakeResponse(401, {"message": f"No user has the API key {request.param('apiKey')}"})
        if request.path == "/api/v0/getQuestion":
            key = request.param("questionId")
            if key not in self.questions or key in self.unshared_ids:
                raise FakeResponse(401 if key in self.questions else 404, {})
            return {"title": self.questions[key]["title"]}
        if request.path != "/api/v0/getQuestions":
            return super().route(request)
        rows = [row for key, row in self.questions.items() if key not in self.unshared_ids]
        if "resolved" in request.query:  # any value means true
            rows = [row for row in rows if row["resolved"]]
        if self._is_tie_order_reversed:  # the order has no tie-break
            rows = [rows[index ^ 1] if index ^ 1 < len(rows) else row for index, row in enumerate(rows)]
        rows.sort(key=lambda row: row["createdAt"], reverse="sortEarliestFirst" not in request.query)
        offset, limit = int(request.param("cursor", 0)), int(request.param("limit", 100))
        return {"items": [self._serialize_question(row) for row in rows[offset : offset + limit]]}

    def _serialize_question(self, row):
        hidden = {"forecast": None, "userId": None, "user": None}
        forecasts = [
            forecast
            | (
                hidden
                if forecast["userId"] in self.hidden_users
                else {"user": {"name": self.user_names.get(forecast["userId"])}}
            )
            for forecast in row["forecasts"]
        ]
        options = [
            option
            | {"forecasts": [forecast for forecast in forecasts if forecast["optionId"] == option["id"]]}
            for option in row["options"]
        ]
        return row | {"forecasts": forecasts, "options": options}
