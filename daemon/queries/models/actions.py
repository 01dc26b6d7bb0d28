"""The request model of each action on alerts. The CLI, the API and the forms share them."""

from typing import Annotated

from pydantic import Field, StringConstraints

from calibd.daemon.queries.models.requests import ForecastKindName, Metavar, Request

MAX_TEXT_LENGTH = 500

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_LENGTH)]
_Label = Annotated[str, StringConstraints(min_length=1, max_length=MAX_TEXT_LENGTH)]


class ActionRequest(Request):
    """The subjects that an action applies to. A label that is not set matches every value."""

    comment: Annotated[_Text, Metavar("TEXT")] = Field(description="the reason, which is stored; required")
    source: Annotated[_Label | None, Metavar("S")] = Field(
        default=None, description="default: the only source"
    )
    monitor: Annotated[_Label | None, Metavar("NAME")] = Field(default=None, description="default: all")
    forecaster: Annotated[_Label | None, Metavar("F")] = Field(default=None, description="default: all")
    target: Annotated[_Label | None, Metavar("NAME")] = Field(default=None, description="default: all")
    kind: ForecastKindName | None = Field(default=None, description="default: all")
    segment: Annotated[_Label | None, Metavar("SEGMENT")] = Field(default=None, description="default: all")


class AckRequest(ActionRequest):
    alert: _Label | None = Field(default=None, description="the alert's name; default: all")


class SilenceRequest(AckRequest):
    duration: Annotated[_Text, Metavar("TIME")] = Field(
        validation_alias="for", description="how long, such as 12h or 7d; required"
    )


class UnsilenceRequest(AckRequest):
    id: Annotated[int | None, Metavar("N")] = Field(default=None, description="only the silence with this id")


ACTION_MODELS: frozendict[str, type[ActionRequest]] = frozendict[str, type[ActionRequest]](
    ack=AckRequest, silence=SilenceRequest, unsilence=UnsilenceRequest, reset=ActionRequest
)
