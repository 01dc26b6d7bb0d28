"""Ensembles: derived forecasters that publish a new forecast whenever one of their members does."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

lazy import numpy as np
lazy import pandas as pd

lazy from calibd.calibration.arrays.table import NEVER, Array, Runs, Table, concatenate, unpack_vectors
lazy from calibd.calibration.model.facts import Facts
lazy from calibd.calibration.model.forecasters import merge_versions
lazy from calibd.calibration.model.question_state import compute_question_states
lazy from calibd.calibration.scoring.categorical import INVALID

EnsembleMethod = Literal["mean", "median", "trimmed"]

HUB_MODEL_PATTERNS = ("FluSight-*", "*hub-*", "*-baseline")
_BLOCK_SIZE = 200_000  # member forecasts combined per block


@dataclass(frozen=True)
class Ensemble:
    """The definition of an ensemble. `members` and `exclude` hold names or glob patterns.

    Empty `members` means all forecasters. If `exclude` is also None, the hub's own models are excluded.
    """

    members: tuple[str, ...] = ()
    exclude: tuple[str, ...] | None = None
    method: EnsembleMethod = "mean"
    trim: float = 0.2


def match_names(names: Iterable[str], patterns: Iterable[str]) -> Array:
    """Return a mask of the `names` that equal or glob-match one of `patterns`, ignoring case."""
    patterns = [pattern.casefold() for pattern in patterns]
    return np.array(
        [
            any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
            for name in map(str.casefold, names)
        ],
        dtype=bool,
    )


def add_ensembles(facts: Facts, ensembles: Mapping[str, Ensemble]) -> Facts:
    """Return `facts` with `ensembles` appended as forecasters with negative ids.

    An ensemble is never a member of another ensemble.
    """
    forecasters, tables = [facts.forecasters], [facts.forecasts]
    for index, (name, ensemble) in enumerate(ensembles.items()):
        members = facts.forecasts[_is_member(facts.forecasters, ensemble)[facts.forecasts.forecaster]]
        members = merge_versions(members, facts.forecasters, ensemble.members)
        styles = set(facts.forecasters["style"].to_numpy()[np.unique(members.forecaster)])
        style = styles.pop() if len(styles) == 1 else "round" if "round" in styles else "stated"
        forecasters.append(
            pd.DataFrame(
                {"key": name, "style": style, "name": name, "version": None}, index=[-1 - index], dtype="str"
            )
        )
        if len(members):
            derived = _derive_forecasts(members, facts, ensemble, in_rounds=style == "round")
            tables.append(derived.assign(forecaster=np.full(len(derived), len(facts.forecasters) + index)))
    forecasts = concatenate(tables).sorted_by("question", "forecaster")
    return replace(facts, forecasts=forecasts, forecasters=pd.concat(forecasters))


def match_forecasters(forecasters: pd.DataFrame, patterns: Collection[str]) -> Array:
    """Return a mask of the `forecasters` whose key or name matches one of `patterns`."""
    return np.asarray(match_names(forecasters["key"], patterns) | match_names(forecasters["name"], patterns))


def _is_member(forecasters: pd.DataFrame, ensemble: Ensemble) -> Array:
    if ensemble.members or ensemble.exclude is not None:
        is_listed = match_forecasters(forecasters, ensemble.members or ["*"])
        return is_listed & ~match_forecasters(forecasters, ensemble.exclude or ())
    is_hub_model = match_forecasters(forecasters, HUB_MODEL_PATTERNS)
    return np.asarray(~(is_hub_model & (forecasters["style"] == "round").to_numpy()))


def _derive_forecasts(members: Table, facts: Facts, ensemble: Ensemble, *, in_rounds: bool) -> Table:
    """Return one row per update time: the combination of the active member forecasts, or a withdrawal."""
    updates, active = _find_updates(members, facts, in_rounds)
    active = active[~active.withdrawn & ~_mark_invalid(active, facts)]
    value, axis = np.full(len(updates), np.nan), np.zeros(len(updates), dtype=np.int64)
    vector = np.full(len(updates), None, dtype=object)
    for pairs in _iter_update_pairs(active):
        selected = _select_most_common_axis(pairs, facts)
        for (axis_id, member_count), part in selected.split("axis", "member_count"):
            rows, update_indices = (
                active.select_columns("value", "vector")[part.row],
                part.update[::member_count],
            )
            values = unpack_vectors(rows.vector) if axis_id else rows.value
            values = np.sort(values.reshape(len(update_indices), member_count, -1), axis=1)
            combined = combine_members(values, ensemble)
            if not axis_id:
                value[update_indices] = combined[:, 0]
                continue
            if facts.axes[axis_id]["kind"] == "categorical":
                # If the members all favour different options, every median can be 0: use the mean.
                combined = np.where(combined.any(axis=1, keepdims=True), combined, values.mean(axis=1))
                combined /= combined.sum(axis=1, keepdims=True)
            axis[update_indices] = axis_id
            vector[update_indices] = [row.tobytes() for row in combined.astype("<f8")]
    return updates.assign(
        made_at=updates.published_at,
        version=np.zeros(len(updates), dtype=np.int64),
        value=value,
        axis=axis,
        vector=vector,
        withdrawn=np.isnan(value) & (axis == 0),
    )


def combine_members(sorted_values: Array, ensemble: Ensemble) -> Array:
    """Return the element-wise mean, median or trimmed mean of `sorted_values` over members (axis 1)."""
    member_count = sorted_values.shape[1]
    trim_counts = {"mean": 0, "median": member_count, "trimmed": int(member_count * ensemble.trim + 1e-9)}
    trim_count = min(trim_counts[ensemble.method], (member_count - 1) // 2)
    return np.asarray(sorted_values[:, trim_count : member_count - trim_count].mean(axis=1))


def _find_updates(members: Table, facts: Facts, in_rounds: bool) -> tuple[Table, Table]:
    """Return the ensemble's update times, and `members` with a range of update indices.

    Each member forecast is active from update `start` up to, but excluding, update `end`.
    """
    order = np.lexsort((members.published_at, members.question))
    changes = members[order]
    runs = changes.runs("question", "published_at")
    updates = changes[runs.starts].assign(
        due_at=np.minimum.reduceat(changes.due_at, runs.starts),
        step=np.maximum.reduceat(changes.step, runs.starts),
    )
    questions = updates.runs("question")
    is_kept = np.ones(len(updates), dtype=bool)
    if in_rounds:  # each member causes an update, but only the last one before the deadline can count
        closes_at = np.full(len(facts.questions), NEVER - 1)
        np.minimum.at(closes_at, facts.versions.question, facts.versions.closes_at)
        closes_at = np.minimum(closes_at, compute_question_states(facts).cutoff - 1)
        is_kept = questions.get_next_values(updates.published_at, NEVER) > closes_at[updates.question]
    kept_before = np.append(0, np.cumsum(is_kept))
    update_index = np.empty(len(members), dtype=np.int64)
    update_index[order] = runs.repeat_per_row(np.arange(len(runs)))
    next_update = members.runs("question", "forecaster").get_next_values(update_index, -1)
    end = np.where(next_update >= 0, next_update, questions.repeat_per_row(questions.ends)[update_index])
    return updates[is_kept], members.assign(start=kept_before[update_index], end=kept_before[end])


def _mark_invalid(forecasts: Table, facts: Facts) -> Array:
    """Return a mask of the malformed submissions, whose probability is all on the `INVALID` option."""
    invalid = np.zeros(len(forecasts), dtype=bool)
    for axis_id, axis in facts.axes.items():
        rows = (
            (forecasts.axis == axis_id) & ~forecasts.withdrawn if INVALID in axis.get("options", ()) else None
        )
        if rows is not None and rows.any():
            invalid[rows] = unpack_vectors(forecasts.vector[rows])[:, axis["options"].index(INVALID)] == 1
    return invalid


def _iter_update_pairs(active: Table) -> Iterator[Table]:
    """Yield tables that pair each `update` with each `row` active then, in blocks of whole questions."""
    update_counts = active.end - active.start
    questions = active.runs("question")
    block = questions.repeat_per_row(
        (np.cumsum(update_counts) - update_counts)[questions.starts] // _BLOCK_SIZE
    )
    blocks = Runs(block)
    for start, end in zip(blocks.starts, blocks.ends, strict=True):
        lengths = update_counts[start:end]
        row = np.repeat(np.arange(start, end), lengths)
        offset = np.arange(len(row)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        yield Table(row=row, update=active.start[row] + offset, axis=active.axis[row])


def _select_most_common_axis(pairs: Table, facts: Facts) -> Table:
    """Return the pairs that use each update's most common axis, with their count in `member_count`."""
    pairs = pairs.sorted_by("update", "axis")
    axis_runs = pairs.runs("update", "axis")
    axis_ids, axis = np.unique(pairs.axis[axis_runs.starts], return_inverse=True)
    # Break ties by the longest description (the most complete axis), independently of storage order.
    descriptions = [str(facts.axes.get(axis_id)) for axis_id in axis_ids.tolist()]
    lengths = np.array([len(description) for description in descriptions])
    axis_rank = np.argsort(np.lexsort((np.array(descriptions, dtype=str), lengths)))
    update = pairs.update[axis_runs.starts]
    ranked = np.lexsort((axis_rank[axis], axis_runs.lengths, update))
    is_selected = np.zeros(len(axis_runs), dtype=bool)
    is_selected[ranked[Runs(update[ranked]).ends - 1]] = True
    return pairs.assign(member_count=axis_runs.repeat_per_row(axis_runs.lengths))[
        axis_runs.repeat_per_row(is_selected)
    ]
