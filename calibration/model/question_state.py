"""Each question's latest state: its outcome, when that was announced, and its current due date."""

import numpy as np

from calibd.calibration.arrays.hashing import hash_texts
from calibd.calibration.arrays.table import NEVER, Array, Table
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.calibration.model.monitor import Truth


def compute_question_states(facts: Facts, truth: Truth = "latest") -> Table:
    """Return a table with one row for each question.

    A forecast made at or after `cutoff` could have known the outcome. `cluster` is the latest known group,
    used for confidence intervals; `group` is the first known group, used for bets. Both are hashes of the
    group name, and a question without a group forms its own. `scheduled` is true for hub questions, whose
    resolution time does not depend on the outcome.
    """
    question_count, group_hashes = len(facts.questions), hash_texts([*facts.groups, ""])

    def index_by_question(table: Table, column: Array, default: object) -> Array:
        values = np.full(question_count, default, dtype=column.dtype)
        values[table.question] = column
        return values

    def hash_groups(table: Table) -> Array:
        group_codes = index_by_question(table, table.group, -1)
        return np.where(group_codes >= 0, group_hashes[group_codes], facts.identities)

    runs = facts.versions.runs("question")
    first, latest = facts.versions.take_shared(runs.starts), facts.versions.take_shared(runs.ends - 1)

    history = facts.resolutions
    unresolved = history.status == STATUSES.index("withdrawn")
    # A correction does not reopen a question, but a withdrawal does.
    periods = history.assign(unresolved=unresolved).runs("question", "unresolved")
    history = history.assign(
        announced_at=np.where(unresolved, NEVER, periods.repeat_per_row(history.published_at[periods.starts]))
    )
    current = history.take_shared(history.runs("question").ends - 1)
    resolutions = current
    if truth == "first":
        question_runs = history.runs("question")
        resolved = history.status == STATUSES.index("resolved")
        row_indices = question_runs.repeat_marked_value(
            question_runs.mark_first(resolved), np.arange(len(history)), -1
        )[question_runs.starts]
        resolutions = history[np.where(row_indices >= 0, row_indices, question_runs.ends - 1)]
    spec = index_by_question(latest, latest.spec, -1)
    return Table(
        status=index_by_question(resolutions, resolutions.status, STATUSES.index("withdrawn")),
        outcome=index_by_question(resolutions, resolutions.outcome, np.nan),
        label=index_by_question(resolutions, resolutions.label, ""),
        detail=index_by_question(resolutions, resolutions.detail, ""),
        spec=spec,
        scheduled=np.array(["round" in question_spec for question_spec in (*facts.specs, {})])[spec],
        happened_at=index_by_question(current, current.happened_at, NEVER),
        cutoff=index_by_question(current, np.minimum(current.happened_at, current.announced_at), NEVER),
        due_at=index_by_question(latest, latest.due_at, NEVER),
        by_date=index_by_question(latest, latest.by_date, False),
        cluster=hash_groups(latest),
        group=hash_groups(first),
    )
