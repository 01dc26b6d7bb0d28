"""The first step of an evaluation: aggregate each question's forecasts into a few rows.

Rows depend only on the facts, not on the as-of time, so they stay valid until their question changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Runs, Table, concatenate
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring import binary, vectors
from calibd.calibration.scoring.e_values import compute_binary_bets, compute_vector_bets
from calibd.calibration.selection import hazard
from calibd.calibration.selection.crowd_claims import find_crowd_claims
from calibd.calibration.selection.eligibility import assess_eligibility
from calibd.calibration.selection.sampling import assign_weights
from calibd.calibration.selection.segments import exclude_other_segments

SUBJECT_COLUMNS = ("unit", "target", "kind")  # the columns that identify a subject
DUE_DATE_TOLERANCE = DAY  # a due date moved by no more than this was corrected, not extended
_OPTIONAL_KEYS = {"part", "ends_by", "segment"}
_EMPTY_TABLE = Table(question=np.zeros(0, dtype=np.int32))


@dataclass(frozen=True)
class QuestionRows:
    """The aggregated tables of some questions. Their `unit` column is the forecaster, or -1 for a pool.

    `bins` and `points` follow the order of `scores`, whose columns of those names count each row's children.
    """

    scores: Table  # a row for each question, forecaster, due date and reason, or for each vector
    bets: Table = _EMPTY_TABLE  # one row for each question and forecaster, in a pool too
    bins: Table = _EMPTY_TABLE  # the binary forecasts that may count, summed by probability bin
    points: Table = _EMPTY_TABLE  # the same forecasts, one row each

    def where(self, mask: Array) -> QuestionRows:
        """Return the scores that `mask` selects, with their bins and points."""
        counts = {
            name: self.scores.columns[name] for name in ("bins", "points") if name in self.scores.columns
        }
        children = {name: vars(self)[name][np.repeat(mask, count)] for name, count in counts.items()}
        return replace(self, scores=self.scores[mask], **children)


def merge_rows(parts: Sequence[QuestionRows]) -> QuestionRows:
    """Concatenate `parts`, keeping each table sorted by question."""
    if len(parts) == 1:
        return parts[0]
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return QuestionRows(*(concatenate(tables).sorted_by("question") for tables in fields))


@dataclass(frozen=True)
class AggregationOptions:
    """The tables and columns to build in addition to the scores."""

    bets: bool = False
    bins: bool = False
    points: bool = False
    dated: bool = False  # points keep `published_at`, and vector rows that and their `vector`
    parts: Callable[[Table, Facts], Array] | None = None  # gives each forecast a `part`, which rows keep


SCORES_ONLY, WITH_BETS = AggregationOptions(), AggregationOptions(bets=True, bins=True)


def aggregate_by_question(
    facts: Facts, monitor: Monitor, options: AggregationOptions, truncate_at: int = NEVER
) -> QuestionRows:
    """Aggregate the forecasts that `monitor` selects.

    Only the `hazard` correction uses `truncate_at`. It adds rows that are marked `truncated`.
    """
    if options.bets and monitor.include_late:  # alerts must not depend on forecasts that may use hindsight
        on_time = aggregate_by_question(facts, replace(monitor, include_late=False), options, truncate_at)
        return replace(_build_rows(facts, monitor, options, truncate_at), bets=on_time.bets)
    return _build_rows(facts, monitor, options, truncate_at)


def _build_rows(
    facts: Facts, monitor: Monitor, options: AggregationOptions, truncate_at: int
) -> QuestionRows:
    states = compute_question_states(facts, monitor.truth)
    forecasts = sample_forecasts(facts, states, monitor)
    forecasts = forecasts.assign(part=options.parts(forecasts, facts)) if options.parts else forecasts
    binary_forecasts, vector_forecasts = _split_by_representation(forecasts)
    sums = _sum_by_question(binary_forecasts, options, monitor.clip)
    bets = compute_binary_bets(binary_forecasts if options.bets else binary_forecasts[:0], states)
    bets = bets.assign(crowd_claim=find_crowd_claims(bets, facts))
    del bets.columns["forecaster"], bets.columns["claimed_at"]
    parts = [
        replace(
            sums,
            scores=attach_outcomes(sums.scores, states, monitor),
            bets=attach_outcomes(bets, states, monitor),
        )
    ]
    if monitor.correction == "hazard":
        sums = _sum_by_question(
            hazard.truncate_forecasts(forecasts, facts, states, truncate_at), options, monitor.clip
        )
        events = hazard.attach_event_outcomes(
            attach_outcomes(sums.scores, states, monitor), truncate_at, monitor.grace
        )
        parts.append(replace(sums, scores=events.assign(truncated=np.ones(len(events), dtype=bool))))
    elif len(vector_forecasts):
        vector_scores = vectors.score_vectors(vector_forecasts, facts, states, monitor)
        score_rows = _select_key_columns(vector_forecasts, options).assign(
            weight=vector_forecasts.weight,
            forecasts=np.ones(len(vector_forecasts), dtype=np.int32),
            **vector_scores.columns,
        )
        if options.dated:
            score_rows = score_rows.assign(
                **vector_forecasts.select_columns("published_at", "vector").columns
            )
        bets = compute_vector_bets(
            vector_forecasts if options.bets else vector_forecasts[:0], vector_scores, states
        )
        parts.append(
            QuestionRows(attach_outcomes(score_rows, states, monitor), attach_outcomes(bets, states, monitor))
        )
    return merge_rows(parts)


def sample_forecasts(facts: Facts, states: Table, monitor: Monitor) -> Table:
    """Return the monitor's eligible forecasts, with their `weight` and `unit`."""
    forecasts = assign_weights(assess_eligibility(facts, states, monitor), facts, monitor)
    forecasts = exclude_other_segments(forecasts)
    return forecasts.assign(unit=np.full(len(forecasts), -1) if monitor.pool else forecasts.forecaster)


def _select_key_columns(forecasts: Table, options: AggregationOptions) -> Table:
    """Select the columns that a row's forecasts share. With bets, a row keeps its first `published_at`."""
    return forecasts.select_columns(
        "question",
        "forecaster",
        "due_at",
        "reason",
        *SUBJECT_COLUMNS,
        *["published_at"] * options.bets,
        *sorted(forecasts.columns.keys() & _OPTIONAL_KEYS),
    )


def _sum_by_question(forecasts: Table, options: AggregationOptions, clip: float) -> QuestionRows:
    keys = _select_key_columns(forecasts, options)
    key_runs = forecasts.runs(
        "question", "forecaster", "due_at", "target", *keys.columns.keys() & _OPTIONAL_KEYS
    )
    # Numbering the rows directly avoids a sort of every column.
    sort_keys = key_runs.repeat_per_row(np.arange(len(key_runs)) * len(ExclusionReason)) + forecasts.reason
    order = np.argsort(sort_keys, kind="stable")
    rows = Runs(sort_keys[order])
    first_indices, row = order[rows.starts], np.empty(len(forecasts), dtype=np.int64)
    row[order] = rows.repeat_per_row(np.arange(len(rows)))
    needed = forecasts.select_columns(
        "question", "reason", "value", "weight", *["published_at"] * options.dated
    )
    weighted = needed.assign(row=row)[forecasts.weight > 0]
    series = forecasts.runs("question", "forecaster")
    scores = keys.take_shared(first_indices).assign(
        forecasts=rows.lengths.astype(np.int32),
        latest=forecasts.value[series.repeat_per_row(series.ends - 1)[first_indices]],
        **binary.sum_statistics_by_row(weighted, len(rows), clip),
    )
    counted, children = weighted[weighted.reason == ExclusionReason.COUNTED], {}
    if options.bins:
        cell = counted.row * binary.BIN_COUNT + binary.get_bin_index(counted.value)
        counts = np.bincount(cell)
        used_cells = np.flatnonzero(counts)
        scores = scores.assign(
            bins=np.bincount(used_cells // binary.BIN_COUNT, minlength=len(rows)).astype(np.int8)
        )
        children["bins"] = Table(
            question=scores.question[used_cells // binary.BIN_COUNT],
            bin=(used_cells % binary.BIN_COUNT).astype(np.int8),
            forecasts=counts[used_cells].astype(np.int32),
            weight=np.bincount(cell, counted.weight)[used_cells],
            p=np.bincount(cell, counted.weight * counted.value)[used_cells],
        )
    if options.points:
        scores = scores.assign(points=np.bincount(counted.row, minlength=len(rows)))
        points = counted.select_columns("question", "weight", *["published_at"] * options.dated)
        children["points"] = points.assign(
            value=counted.value.astype(np.float32), grid=binary.get_grid_index(counted.value)
        )
    return QuestionRows(scores, **children)


def attach_outcomes(rows: Table, states: Table, monitor: Monitor) -> Table:
    """Add each row's current outcome (`outcome`, `state`) and its outcome by its own due date (`own_…`).

    A state is COUNTED if there is an outcome to score. An UNRESOLVED row whose `own_outcome` is 0 had its
    deadline extended: if nothing is announced within the grace period, the event did not happen in time.
    Vector forecasts are already scored, so their outcome is 1 if the `fits` column is true.
    """
    question = states.take_shared(rows.question)
    if "fits" in rows.columns:
        question = question.assign(outcome=np.where(rows.fits, 1, np.nan), by_date=np.zeros_like(rows.fits))
    conditions = {
        ExclusionReason.NO_TRUTH: (question.status == STATUSES.index("withdrawn")) & question.scheduled,
        ExclusionReason.UNRESOLVED: question.status == STATUSES.index("withdrawn"),
        ExclusionReason.VOID: question.status == STATUSES.index("void"),
        ExclusionReason.OUTCOME_WITHHELD: question.status == STATUSES.index("withheld"),
        ExclusionReason.UNSCORABLE: ~((question.outcome >= 0) & (question.outcome <= 1)),
        ExclusionReason.PARTIAL_OUTCOME: (question.outcome != 0) & (question.outcome != 1),
    }
    state = np.select(
        list(conditions.values()),
        [np.int8(reason) for reason in conditions],
        np.int8(ExclusionReason.COUNTED),
    )
    own_state, own_outcome = _resolve_by_own_due_date(rows, question, state, monitor.grace)
    if "claim" in rows.columns:
        rows = rows.assign(claim_outcome=own_outcome * rows.columns.get("claim_outcome", 1))
    return rows.assign(
        cluster=question.cluster,
        cutoff=question.cutoff,
        state=state,
        outcome=question.outcome,
        own_state=own_state,
        own_outcome=own_outcome,
    )


def attach_forecast_outcomes(forecasts: Table, facts: Facts, states: Table, monitor: Monitor) -> list[Table]:
    """Return sampled `forecasts` with the outcomes that their aggregated rows get, one row per forecast.

    The first table has the binary forecasts. A second has the vector forecasts, if there are any.
    """
    binary_forecasts, vector_forecasts = _split_by_representation(forecasts)
    series = binary_forecasts.runs("question", "forecaster")
    tables = [binary_forecasts.assign(latest=series.repeat_per_row(binary_forecasts.value[series.ends - 1]))]
    if len(vector_forecasts):
        tables.append(
            vector_forecasts.assign(**vectors.score_vectors(vector_forecasts, facts, states, monitor).columns)
        )
    return [attach_outcomes(table, states, monitor) for table in tables]


def _split_by_representation(forecasts: Table) -> tuple[Table, Table]:
    """Return the binary forecasts and the vector forecasts."""
    is_binary = forecasts.kind == KINDS.index("binary")
    return forecasts[is_binary], forecasts[~is_binary]


def _resolve_by_own_due_date(rows: Table, question: Table, state: Array, grace: int) -> tuple[Array, Array]:
    """Return each row's state and outcome for the due date that applied when it was forecast."""
    extended = (question.due_at != NEVER) & (question.due_at > rows.due_at + DUE_DATE_TOLERANCE)
    open_past_due = (
        extended
        & (question.cutoff > rows.due_at)
        & np.isin(state, (ExclusionReason.COUNTED, ExclusionReason.UNRESOLVED))
    )
    has_event_time = (question.happened_at != NEVER) | (question.cutoff >= rows.due_at + grace)
    missed_deadline = open_past_due & question.by_date & ((question.outcome == 0) | has_event_time)
    is_ambiguous = open_past_due & ~missed_deadline
    own_outcome = np.select(
        [missed_deadline, is_ambiguous | (state != ExclusionReason.COUNTED)], [0, np.nan], question.outcome
    )
    return np.where(is_ambiguous, np.int8(ExclusionReason.DEADLINE_EXTENDED), state), own_outcome
