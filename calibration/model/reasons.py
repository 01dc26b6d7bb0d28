"""The reasons for excluding a forecast. Reports and metrics use the member names in lower case."""

from enum import IntEnum, auto


class ExclusionReason(IntEnum):
    COUNTED = 0
    # Determined by the forecast and its timing
    NEGATIVE_HORIZON = auto()
    AFTER_OUTCOME = auto()
    AFTER_DUE = auto()
    PUBLISHED_LATE = auto()
    SCHEDULE_LOST = auto()
    NO_DUE_DATE = auto()
    NOT_SAMPLED = auto()
    OTHER_VERSION = auto()
    WITHDRAWN = auto()
    NOT_BY_DATE = auto()
    OUTSIDE_PERIOD = auto()
    OTHER_SEGMENT = auto()
    # Determined by the outcome
    VOID = auto()
    PARTIAL_OUTCOME = auto()
    OUTCOME_WITHHELD = auto()
    UNSCORABLE = auto()
    DEADLINE_EXTENDED = auto()
    # Dependent on the evaluation time
    UNRESOLVED = auto()
    NO_TRUTH = auto()
    NOT_YET_DUE = auto()
    BEHIND_WATERMARK = auto()
    OVERDUE = auto()


EXPLANATIONS = frozendict(
    {
        ExclusionReason.NEGATIVE_HORIZON: (
            "about a week that was over already; ask for its horizon to score it"
        ),
        ExclusionReason.AFTER_OUTCOME: "made once the event had happened or its outcome was out",
        ExclusionReason.AFTER_DUE: "made after the due date",
        ExclusionReason.PUBLISHED_LATE: (
            "dated in time, but added or edited after the deadline or the outcome"
        ),
        ExclusionReason.SCHEDULE_LOST: (
            "from before calibd watched, and the platform has destroyed the due date"
        ),
        ExclusionReason.NO_DUE_DATE: "the question has no due date",
        ExclusionReason.NOT_SAMPLED: "not picked by the sampling rule",
        ExclusionReason.OTHER_VERSION: "a pool takes the version that forecast the question first",
        ExclusionReason.WITHDRAWN: "withdrawn before the deadline",
        ExclusionReason.NOT_BY_DATE: (
            "the hazard correction needs a date forecast, or a question marked by_date"
        ),
        ExclusionReason.OUTSIDE_PERIOD: "due outside the period asked for",
        ExclusionReason.OTHER_SEGMENT: "not in the selected segment when it was made",
        ExclusionReason.VOID: "the question was voided",
        ExclusionReason.PARTIAL_OUTCOME: "resolved neither Yes nor No, such as a tie",
        ExclusionReason.OUTCOME_WITHHELD: "the platform does not show this account the outcome",
        ExclusionReason.UNSCORABLE: (
            "the outcome does not fit the forecast, or a value is negative on the log scale"
        ),
        ExclusionReason.DEADLINE_EXTENDED: (
            "the deadline moved later, so the outcome may answer another question"
        ),
        ExclusionReason.UNRESOLVED: "no outcome yet",
        ExclusionReason.NO_TRUTH: "the hub has published no observation for it",
        ExclusionReason.NOT_YET_DUE: "resolved early; counts once its due date has passed",
        ExclusionReason.BEHIND_WATERMARK: (
            "resolved and due, but waits for an overdue question that was due no later"
        ),
        ExclusionReason.OVERDUE: "still no outcome after the grace period",
    }
)
