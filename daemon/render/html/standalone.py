"""`report --html`: a report as one self-contained HTML file."""

from collections import Counter
from collections.abc import Sequence

from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.distributions import SourceDistributions
from calibd.daemon.queries.history import MAX_RESULTS, run_history
from calibd.daemon.queries.leaderboard import run_leaderboard
from calibd.daemon.queries.models.requests import HistoryRequest, LeaderboardRequest, ReportRequest
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.annotated_report import annotate_report
from calibd.daemon.render.html.labels import get_subject_key, sort_worst_first
from calibd.daemon.render.html.rendering import render_template

_MAX_TARGETS = 8


def render_report_file(engine: Engine, request: ReportRequest, report: Document, now: int) -> str:
    """Return the HTML for `report`, the response to `request`. Only the worst results are shown in full."""
    report = annotate_report(engine, request, report, now)
    results = report["results"]
    # The other queries are pinned to the report's view, in case a batch is stored meanwhile.
    view_fields = {"as_of": report["as_of"], "recorded_by": str(report["recorded_by"])}
    fields = request.model_dump(exclude={"by"}) | view_fields
    histories: Sequence[Document] = ()
    boards: Sequence[Document] = ()
    if results:
        worst_subjects = {get_subject_key(result) for result in sort_worst_first(results)[:MAX_RESULTS]}
        histories = run_history(engine, HistoryRequest(**fields), now, worst_subjects)["results"]
    if len({result["forecaster"] for result in results} - {None}) > 1:
        boards = run_leaderboard(engine, LeaderboardRequest(**fields), now)["boards"]
    return render_template(
        "report",
        None,
        document=report,
        histories=histories,
        boards=boards,
        distributions=_select_distributions(engine, ReportRequest(**fields), results, now),
        sources=report["sources"],
    )


def _select_distributions(
    engine: Engine, request: ReportRequest, results: Sequence[Document], now: int
) -> list[Document]:
    """Return the latest round of each target that several forecasters in `results` forecast."""
    plan, selections = engine.plan(request, now), list[Document]()
    for source, monitor in plan.monitors.items():
        counts = Counter(result["target"] for result in results if result["source"] == source)
        targets = [target for target, count in counts.most_common(_MAX_TARGETS) if target and count > 1]
        distributions = SourceDistributions(engine, plan, source) if targets else None
        for target in sorted(targets):
            if distributions and (selection := distributions.select_latest(target, monitor)):
                selections.append(selection)
    return selections
