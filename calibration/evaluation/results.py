"""The second step of an evaluation: summarize per-question rows as of a time, present or past."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import NEVER, Table
from calibd.calibration.evaluation import summary
from calibd.calibration.evaluation.aggregation import SUBJECT_COLUMNS, QuestionRows
from calibd.calibration.evaluation.diagnostics import Diagnostics, compute_diagnostics
from calibd.calibration.evaluation.reliability import ReliabilityBin, compute_reliability_curve
from calibd.calibration.evaluation.summary import ScoreRange, ScoreSummary
from calibd.calibration.evaluation.verdict import Verdict, compute_verdict, extend_verdict
from calibd.calibration.model.facts import NameTables
from calibd.calibration.model.forecasters import get_versions
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Correction, Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.subject import Subject
from calibd.calibration.scoring.categorical import MAX_LOG_SCORE
from calibd.calibration.scoring.registry import FORECAST_KINDS, get_kind_name
from calibd.calibration.selection import corrections
from calibd.calibration.selection.breakdowns import Breakdown
from calibd.calibration.stats.estimates import Estimate

_PENDING_REASONS = (
    ExclusionReason.UNRESOLVED,
    ExclusionReason.NO_TRUTH,
    ExclusionReason.NOT_YET_DUE,
    ExclusionReason.BEHIND_WATERMARK,
)
# Copying a million rows takes 8 MB a column, so a copy omits the columns that it does not need.
_CORRECTION_COLUMNS = ("unit", "latest", "cutoff", "state", "own_state", "own_outcome", "clipped", "part")
_CURVE_COLUMNS = ("due_at", "bins", "first_bin", "points", "first_point")


class SelectedRows:
    """Score rows with their final reasons and outcomes. Each statistic is computed on first access."""

    def __init__(self, selection: Table, rows: QuestionRows) -> None:
        self.selection = selection
        self.rows = rows

    @cached_property
    def counted(self) -> Table:
        """The rows that count towards the scores."""
        return summary.select_counted_rows(self.selection)

    @cached_property
    def figures(self) -> ScoreSummary:
        return summary.summarize_scores(self.counted)

    @cached_property
    def curve(self) -> list[ReliabilityBin]:
        return compute_reliability_curve(self.counted, self.rows.bins)

    def compute_diagnostics(self, *, with_bands: bool = True) -> Diagnostics | None:
        """Return None unless the forecasts are binary or categorical. Requires rows with points."""
        if not len(self.counted) or get_kind_name(self.counted) not in ("binary", "categorical"):
            return None
        return compute_diagnostics(self.counted, self.rows.points, with_bands=with_bands)

    @cached_property
    def diagnostics(self) -> Diagnostics | None:
        return self.compute_diagnostics()

    @cached_property
    def excluded(self) -> dict[str, int]:
        return summary.count_exclusions(self.selection)

    @cached_property
    def verdict(self) -> Verdict:
        verdict = compute_verdict(self.counted, self.rows.bins, self.curve)
        return extend_verdict(verdict, self.selection, self.rows.bins)


class Parts:
    """The named parts of a selection. Each is copied only when it is reached, to bound memory."""

    def __init__(self, whole: SelectedRows, breakdown: Breakdown, names: NameTables) -> None:
        self._selection, self._rows = whole.selection.drop_columns(*_CORRECTION_COLUMNS), whole.rows
        indices = Table(part=whole.selection.part, row=np.arange(len(whole.selection)))
        self._indices = [(name, part.row) for name, part in breakdown.split(indices, names)]

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[tuple[str, SelectedRows]]:
        return ((name, SelectedRows(self._selection[rows], self._rows)) for name, rows in self._indices)


class Result(SelectedRows):
    """One subject's rows and statistics as of a time. Question numbers are those of the rows."""

    def __init__(
        self,
        subject: Subject,
        sample: str,
        monitor: Monitor,
        as_of: int,
        rows: QuestionRows,
        version: str | None = None,
    ) -> None:
        self.subject = subject
        self.version = version
        self.sample = sample
        self.monitor = monitor
        self.at = as_of
        scores = rows.scores
        if monitor.correction == "hazard":
            rows, scores = replace(rows, scores=scores[~scores.truncated]), scores[scores.truncated]
        super().__init__(corrections.apply_correction(scores, monitor.correction, as_of, monitor), rows)

    def with_correction(self, correction: Correction) -> SelectedRows:
        """Return the selection that `correction` would make in place of the monitor's."""
        return SelectedRows(
            corrections.apply_correction(self.rows.scores, correction, self.at, self.monitor), self.rows
        )

    def _select_for_scores(self, correction: Correction) -> SelectedRows:
        selection = self.with_correction(correction).selection
        return SelectedRows(selection.drop_columns(*_CORRECTION_COLUMNS, *_CURVE_COLUMNS), self.rows)

    def parts(self, breakdown: Breakdown, names: NameTables) -> Parts:
        """Split the selection by `breakdown`."""
        return Parts(self, breakdown, names)

    @cached_property
    def by_horizon(self) -> dict[int, ScoreSummary]:
        """The scores for each horizon. Empty unless the source is a hub."""
        if "horizon" not in self.counted.columns:
            return {}
        rows = self.counted[~np.isnan(self.counted.horizon)]
        return {int(horizon): summary.summarize_scores(part) for (horizon,), part in rows.split("horizon")}

    @cached_property
    def clipped(self) -> int:
        """The number of counted forecasts whose log score was clipped."""
        return int(self.counted.clipped.sum())

    @cached_property
    def extremes(self) -> dict[str, int]:
        """The numbers of forecasts that gave the outcome probability 0, and that hit the multi-bin cap."""
        columns = self.counted.columns
        if not FORECAST_KINDS[self.subject.kind].has_outcome_probability:
            return {}
        counts = {"zero_probability": int(np.sum(columns.get("probability", np.nan) == 0))}
        if not np.isnan(multibin := columns.get("log_score_multibin", np.nan)).all():
            counts["clipped_multibin"] = int(np.sum(multibin >= MAX_LOG_SCORE - 1e-12))
        return counts

    @cached_property
    def _uncorrected(self) -> tuple[ScoreSummary, Estimate | None]:
        """Both statistics at once, so that the copy of the rows behind them need not be kept."""
        uncorrected = self._select_for_scores("none")
        return uncorrected.figures, summary.estimate_shift(uncorrected.counted, self.counted)

    @property
    def uncorrected(self) -> ScoreSummary:
        return self._uncorrected[0]

    @property
    def shift(self) -> Estimate | None:
        """The bias that the correction removed: the uncorrected score minus the corrected one."""
        return self._uncorrected[1]

    @cached_property
    def overdue(self) -> ScoreRange | None:
        """Bounds on the scores over the possible outcomes of overdue questions."""
        return summary.compute_overdue_bounds(self.selection)

    @cached_property
    def marked(self) -> ScoreSummary:
        """The scores with open questions marked at their latest forecast."""
        return self._select_for_scores("marked").figures

    @cached_property
    def history(self) -> ScoreRange | None:
        """Bounds on the scores of history whose original due dates are lost."""
        return summary.compute_history_range(
            self.rows.scores[corrections.is_in_period(self.rows.scores, self.monitor, self.at)]
        )

    @cached_property
    def waiting(self) -> int:
        """The number of questions that may count later."""
        return summary.count_questions(self.selection, np.isin(self.selection.reason, _PENDING_REASONS))

    @cached_property
    def next_due(self) -> int | None:
        """The earliest future due date among the questions that may count later."""
        due_times = self.selection.due_at[
            np.isin(self.selection.reason, _PENDING_REASONS) & (self.selection.due_at > self.at)
        ]
        return int(due_times.min()) if len(due_times) and due_times.min() < NEVER else None

    @cached_property
    def holding_back(self) -> dict[int, int]:
        """The overdue questions that hold the watermark back, with their due dates, earliest first."""
        rows = self.rows.scores.select_columns("question", "due_at")
        rows = rows[
            corrections.is_blocking_watermark(self.rows.scores, self.at, self.monitor.grace)
        ].sorted_by("due_at")
        return dict(zip(rows.question.tolist(), rows.due_at.tolist(), strict=True))

    @cached_property
    def settled_until(self) -> int:
        return corrections.compute_watermark(self.rows.scores, self.at, self.monitor.grace)

    @property
    def watermark(self) -> int:
        return min(self.settled_until, self.at)


def build_results(rows: QuestionRows, names: NameTables, monitor: Monitor, as_of: int) -> list[Result]:
    """Return one result for each subject in `rows`, sorted by subject."""
    styles, columns = names.forecasters["style"].to_numpy(), rows.scores.columns
    child_offsets = {
        f"first_{name}": columns[f"{name}s"].cumsum() - columns[f"{name}s"]
        for name in ("bin", "point")
        if f"{name}s" in columns
    }
    results, versions = [], get_versions(names.forecasters)
    for subject, part in iter_subject_rows(replace(rows, scores=rows.scores.assign(**child_offsets)), names):
        samples = {str(monitor.get_sample(style)) for style in styles[pd.unique(part.scores.forecaster)]}
        results.append(
            Result(subject, "+".join(sorted(samples)), monitor, as_of, part, versions.get(subject.forecaster))
        )
    return sorted(results, key=lambda result: result.subject.sort_key)


def iter_subject_rows(rows: QuestionRows, names: NameTables) -> Iterator[tuple[Subject, QuestionRows]]:
    """Yield each subject that has scores, with its scores and bets. `bins` and `points` are shared."""
    bets = split_by_subject(rows.bets, names)
    for subject, scores in split_by_subject(rows.scores, names).items():
        yield subject, replace(rows, scores=scores, bets=bets.get(subject, rows.bets[:0]))


def split_by_subject(table: Table, names: NameTables) -> dict[Subject, Table]:
    """Split `table` by its subject columns, and decode them with `names`."""
    forecasters, targets = [*names.forecasters["key"], None], [*names.targets, None]
    if "segment" in table.columns:
        codes, segments = pd.factorize(table.segment)
        return {
            Subject(forecasters[unit], targets[target], KINDS[kind], segments[code]): part
            for (unit, target, kind, code), part in table.assign(segment=codes).split(
                *SUBJECT_COLUMNS, "segment"
            )
        }
    return {
        Subject(forecasters[unit], targets[target], KINDS[kind]): part
        for (unit, target, kind), part in (table.split(*SUBJECT_COLUMNS) if len(table) else ())
    }
