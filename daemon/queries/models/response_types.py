"""The JSON shape of each query's response. Times are ISO 8601 text in UTC."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from calibd.daemon.queries.models.comparison_types import VersionChangeJson, VersionStartJson

type Record = dict[str, Any]  # a stored row or a dataclass, whose fields are declared where it is defined


class ViewHeader(TypedDict):
    as_of: str
    recorded_by: int


class ResponseHeader(ViewHeader):
    notes: list[str]


class DigestHeader(ViewHeader):
    segment_names: NotRequired[list[str]]  # only if the sources have segments
    digest: str
    notes: list[str]


class SubjectLabels(TypedDict):
    forecaster: str | None  # None for a pool; NAME@VERSION if it has a version
    version: str | None
    target: str | None
    kind: str


class SegmentLabel(TypedDict, total=False):
    segment: str  # only under a monitor with `by`


class ScoringOptions(TypedDict):
    truth: str
    scale: str
    include_late: bool


class EstimateJson(TypedDict):
    value: float
    interval: Sequence[float] | None


class QuestionLabels(TypedDict):
    question: str
    title: str | None
    link: str | None


class EnsembleJson(TypedDict):
    source: str
    method: str
    trim: float | None
    members: list[str]
    exclude: list[str]
    text: str


class ScoresJson(TypedDict):
    questions: int
    forecasts: int
    groups: int
    scores: dict[str, float]
    intervals: Mapping[str, Sequence[float]]
    partial: dict[str, int]


class VerdictJson(TypedDict):
    finding: str
    text: str
    size: EstimateJson | None
    detectable_gap: float | None


class SummaryJson(ScoresJson):
    """What a result and each part of its breakdown have in common."""

    verdict: VerdictJson
    excluded: dict[str, int]
    curve: list[Record]


class HorizonScores(ScoresJson):
    horizon: int


class OverdueQuestion(QuestionLabels):
    due_at: str


class ProvisionalJson(TypedDict):
    marked: ScoresJson
    history: Record | None
    waiting: int
    next_due: str | None
    watermark: str
    holding_back: int
    held_by: list[OverdueQuestion]


class ExtremeCounts(TypedDict, total=False):
    """Only for categorical and CDF forecasts."""

    zero_probability: int
    clipped_multibin: int


class ResultJson(SubjectLabels, SegmentLabel, ScoringOptions, SummaryJson, ExtremeCounts):
    source: str
    correction: str
    sample: str
    baseline: EstimateJson | None
    clip: float | None  # of the log loss
    clipped: int
    notes: list[str]
    by_horizon: list[HorizonScores]
    uncorrected: ScoresJson | None
    shift: EstimateJson | None
    overdue: Record | None
    provisional: ProvisionalJson


# report


class CalibrationErrorJson(EstimateJson):
    squared: float


class DiagnosticsJson(TypedDict):
    auc: EstimateJson | None
    adaptive_curve: list[Record]  # empty unless the first or last bin of `curve` is crowded
    isotonic: list[Record]
    decomposition: dict[str, float]
    intercept: EstimateJson | None
    slope: EstimateJson | None
    calibration_error: CalibrationErrorJson | None


class ReportPart(SummaryJson):
    part: str
    diagnostics: DiagnosticsJson | None
    pit_histogram: list[Record]


class ReportResult(ResultJson):
    version_change: VersionChangeJson | None
    ensemble: EnsembleJson | None
    diagnostics: DiagnosticsJson | None
    pit_histogram: list[Record]
    by: str | None
    parts: list[ReportPart]
    crowd: Record | None
    platform_scores: dict[str, Record]


class ReportResponse(DigestHeader):
    results: list[ReportResult]


# alerts and backtest


class AlertLabels(SegmentLabel):
    name: str
    source: str
    monitor: str | None
    forecaster: str | None
    target: str | None
    kind: str | None
    severity: str
    acknowledged: NotRequired[Record]  # each of these three is an action that applies
    silenced: NotRequired[Record]
    reset: NotRequired[Record]


class AlertJson(AlertLabels):
    """An alert that fired."""

    fired_at: str
    resolved_at: str | None
    message: str
    questions: list[Record]


class AlertsResponse(ResponseHeader):
    total: int
    alerts: list[AlertJson]
    actions: list[Record]


class BacktestResponse(ResponseHeader):
    alerts: list[AlertJson]
    actions: list[Record]


# status


class AlertStateJson(AlertLabels):
    """The state of one alert rule for one subject. The optional fields are those of an alert that fires."""

    firing: bool
    pending: bool  # its condition holds, but no daemon has evaluated it yet
    armed: bool
    lacking: str | None  # why it is not armed
    evidence: float | None
    fired_at: NotRequired[str]
    resolved_at: NotRequired[str | None]
    message: NotRequired[str]
    notified_message: NotRequired[str]
    questions: NotRequired[list[Record]]


class MonitoredResult(ResultJson):
    monitor: str


class SourceHealthJson(TypedDict, total=False):
    """Only for the present view."""

    polls: int
    outcome: str | None
    last_poll: str | None
    last_success: str | None
    last_change: str | None
    failures: int
    failing_since: str | None
    error: str | None
    skipped: dict[str, int]
    notes: list[str]
    added_in_a_day: int
    set_aside_in_a_day: dict[str, int]
    newest_records: Record
    last_evaluation: str | None


class SourceStatus(SourceHealthJson):
    source: str
    kind: str | None  # None for an imported source
    unmonitored: int
    alerts: list[AlertStateJson]
    actions: list[Record]
    monitors: list[MonitoredResult]


class StoreStatus(TypedDict):
    clock_errors: list[Record]
    refused_pushes: list[Record]


class StatusResponse(ViewHeader):
    """A past view has `notes`, and none of the other optional fields."""

    version: str
    sources: list[SourceStatus]
    notes: NotRequired[list[str]]
    database: NotRequired[Record]
    false_alarms_a_year: NotRequired[float]
    undelivered: NotRequired[dict[str, Record]]
    refused_alerts: NotRequired[list[Record]]
    clock_errors: NotRequired[list[Record]]
    refused_pushes: NotRequired[list[Record]]


# history


class FanChartJson(TypedDict):
    location: str | None
    locations: list[str]
    location_names: dict[str, str]
    levels: Sequence[float]
    forecasts: list[Record]


class HistoryResult(SubjectLabels):
    versions: list[VersionStartJson]
    source: str
    uncorrected_curve: list[Record]
    period: str
    periods: list[Record]
    evidence: list[Record]
    clears_at: float
    alarms: list[AlertJson]
    changes: list[Record]  # the forecasts before and after, for each early warning
    against_truth: FanChartJson | None


class HistoryResponse(ResponseHeader):
    results: list[HistoryResult]


# leaderboard


class LeaderboardEntry(TypedDict):
    version: str | None
    rank: int | None  # None with too few shared questions
    source: str | None  # None for a cohort
    forecaster: str
    questions: int
    forecasts: int
    scores: dict[str, float]
    skill: dict[str, Record]
    peer_score: EstimateJson | None
    ensemble: EnsembleJson | None


class RankingJson(TypedDict):
    ranked_by: str | None
    baseline: str | None
    entries: list[LeaderboardEntry]
    excluded: NotRequired[list[Record]]  # not in a part
    pairwise: NotRequired[Record]


class BoardPart(RankingJson):
    part: str | int | None
    location_name: str | None


class BoardJson(ScoringOptions, RankingJson):
    sources: list[str]
    target: str | None
    kind: str
    correction: str
    min_questions: int
    notes: list[str]
    by: str | None
    parts: list[BoardPart]
    trends: list[Record]


class LeaderboardResponse(DigestHeader):
    boards: list[BoardJson]


# audit


class AuditRecipeJson(ScoresJson):
    name: str
    against: str | None
    shift: EstimateJson | None


class AuditResult(SubjectLabels):
    source: str
    ensemble: EnsembleJson | None
    recipes: list[AuditRecipeJson]


class AnomalyList(TypedDict):
    count: int
    latest: list[Record]


class AuditSource(TypedDict):
    source: str
    after_outcome: AnomalyList
    moved_deadlines: AnomalyList
    changed_outcomes: AnomalyList
    lag_days: dict[str, dict[str, float]]


class AuditResponse(DigestHeader):
    results: list[AuditResult]
    sources: list[AuditSource]


# recalibrate


class RecalibratedForecast(QuestionLabels):
    forecaster: str
    probability: NotRequired[float]
    options: NotRequired[dict[str, float]]
    quantiles: NotRequired[dict[str, float]]
    recalibrated: float | dict[str, float]


class RecalibrateResult(SubjectLabels):
    source: str
    ensemble: EnsembleJson | None
    withheld: str | None  # why there is no fit
    tested_questions: int
    gain: dict[str, EstimateJson | None]
    fit: Record | None
    open_forecasts: int
    forecasts: list[RecalibratedForecast]


class RecalibrateResponse(DigestHeader):
    results: list[RecalibrateResult]


# rejects


class RejectsResponse(ResponseHeader):
    total: int
    reasons: dict[str, int]
    rejects: list[Record]


# questions and question


class QuestionSummary(QuestionLabels):
    source: str
    kind: str | None
    tags: list[str]
    spec: Record | None
    due_at: str | None
    status: str | None
    outcome: float | str | None  # `above` or `below` if it is past an open bound
    label: object


class QuestionsResponse(ResponseHeader):
    total: int
    questions: list[QuestionSummary]


class QuestionResponse(ResponseHeader, QuestionSummary):
    versions: list[Record]
    resolutions: list[Record]
    ensembles: dict[str, EnsembleJson]
    total: int
    forecasts: list[Record]
