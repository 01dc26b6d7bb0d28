"""Keep a subject's detector suite between evaluations, for as long as none of its questions changes."""

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.detectors.suite import DetectorSuite
from calibd.calibration.evaluation.aggregation import QuestionRows
from calibd.calibration.evaluation.results import Result


def build_reusable_suite(result: Result, *, is_shared: bool) -> DetectorSuite:
    """Return a suite on the rows of `result`, advanced to its time.

    If `is_shared`, the rows are slices of all subjects' tables. They are copied, or each suite could keep
    another version of those tables in memory.
    """
    scores, bets = result.rows.scores, result.rows.bets
    rows = QuestionRows(_copy_table(scores), _copy_table(bets)) if is_shared else QuestionRows(scores, bets)
    return DetectorSuite(result.subject, rows, result.monitor).advance(result.at)


def is_reusable(suite: DetectorSuite, result: Result, changed_questions: Array | None) -> bool:
    """Return whether `suite` has the rows of `result`. `changed_questions` is sorted, or None for all."""
    if changed_questions is None:
        return False
    tables = suite.rows.scores, suite.rows.bets, result.rows.scores, result.rows.bets
    return not len(changed_questions) or not any(
        _contains_any(changed_questions, table.question) for table in tables
    )


def _contains_any(sorted_values: Array, values: Array) -> bool:
    return bool((sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values).any())


def _copy_table(table: Table) -> Table:
    return Table(**{name: column.copy() for name, column in table.columns.items()})
