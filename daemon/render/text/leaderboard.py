"""The text output of `calibd leaderboard`."""

from collections import Counter

from calibd.daemon.queries.responses import Document
from calibd.daemon.render.formatting import format_score
from calibd.daemon.render.headlines import describe_missing_due_dates
from calibd.daemon.render.terminal import print_table
from calibd.daemon.render.text.report import print_exclusions, print_view
from calibd.daemon.text import format_count, sanitize_text

_EXTRA_SCORES = frozendict(
    {
        **dict.fromkeys(["quantile", "sample"], ("coverage_50", "coverage_95")),
        "categorical": ("skill", "skill_multibin"),
    }
)


def print_leaderboard(leaderboard: Document, top: int | None) -> None:
    """Print each board with at most `top` rows per table, or with all rows if `top` is None."""
    if not leaderboard["boards"]:
        print("No forecasts match in this view. `calibd status` shows what is stored.\n")
    for board in leaderboard["boards"]:
        _print_board(board, top)
    print_view(leaderboard)


def _print_board(board: Document, top: int | None) -> None:
    title = " / ".join(filter(None, [" + ".join(board["sources"]), board["target"]]))
    print(sanitize_text(f"{title} ({board['kind']})"))
    _print_ranking(board, board, top)
    for part in board["parts"]:
        suffix = f" ({part['location_name']})" if part["location_name"] not in (None, part["part"]) else ""
        print(sanitize_text(f"{title}, {board['by']} {part['part']}{suffix}"))
        _print_ranking(part, board, top)
    if board["trends"]:
        print(f"  Change in relative skill from one {board['by']} to the next; below 0 is improving")
        rows = [
            [
                _format_name(trend, board),
                f"{trend['change']:+.1%}",
                trend["interval"] and "({:+.1%} to {:+.1%})".format(*trend["interval"]),
                trend["finding"].replace("_", " "),
            ]
            for trend in board["trends"][:top]
        ]
        print_table([], rows, indent=4)
        print()
    print_exclusions(sum((Counter(exclusion["reasons"]) for exclusion in board["excluded"]), Counter()))
    definitions = [entry["ensemble"]["text"] for entry in board["entries"] if entry["ensemble"]]
    for note in (*definitions, *board["notes"]):
        print(f"  {sanitize_text(note)}\n")


def _print_ranking(ranking: Document, board: Document, top: int | None) -> None:
    entries = ranking["entries"]
    if not entries:
        if undated_count := sum(
            exclusion["reasons"].get("no_due_date", 0) for exclusion in board["excluded"]
        ):
            print(f"  {describe_missing_due_dates(undated_count)} `--correction none` ranks without it.\n")
        else:
            print("  No forecast counts yet.\n")
        return
    losses = list(dict.fromkeys(name for entry in entries for name in entry["skill"]))
    score_names = list(dict.fromkeys(name for entry in entries for name in entry["scores"]))
    extra_scores = (
        [name for name in _EXTRA_SCORES.get(board["kind"], ()) if name in score_names]
        if losses
        else score_names[:3]
    )
    has_peer_scores = any(entry["peer_score"] for entry in entries)
    reference = f"to {ranking['baseline']}" if ranking["baseline"] else "to the field"
    if losses:
        print(sanitize_text(f"  Losses relative {reference} on shared questions; lower is better."))

    def build_row(entry: Document) -> list[object]:
        means = {name: format_score(name, value) for name, value in entry["scores"].items()}
        cells = [entry["rank"], _format_name(entry, board), f"{entry['questions']:,}"]
        for name in losses:
            skill = entry["skill"].get(name)
            cells += [skill and skill["rank"]] * (name != losses[0])
            cells += [
                skill and _format_estimate(skill["scaled"] or skill["relative"], ".3f"),
                means.get(name),
            ]
        return [
            *cells,
            *map(means.get, extra_scores),
            *[_format_estimate(entry["peer_score"], "+.1f")] * has_peer_scores,
        ]

    header = [label for name in losses for label in ("rank", f"relative {name}", name)][1:]
    header = ["rank", "", "questions", *header, *extra_scores, *["peer score"] * has_peer_scores]
    print_table(header, map(build_row, entries[:top]), indent=2)
    if top and len(entries) > top:
        print(f"  And {len(entries) - top:,} more; `--top 0` shows them.")
    if unranked_count := sum(entry["rank"] is None for entry in entries):
        print(
            f"  Not ranked: {format_count(unranked_count, 'forecaster')} with none shared or fewer than "
            f"{format_count(board['min_questions'], 'question')} (--min-questions)."
        )
    print()
    if pairs := ranking.get("pairwise"):
        rows = [
            [f"{number} {name}", *(ratio and f"{ratio:.2f}" for ratio in ratios)]
            for number, (name, ratios) in enumerate(
                zip(pairs["forecasters"], pairs["ratios"], strict=True), 1
            )
        ]
        print_table(
            [f"{losses[0]}, over that of", *(str(index + 1) for index in range(len(rows)))], rows, indent=2
        )
        print()


def _format_name(entry: Document, board: Document) -> str:
    needs_source = len(board["sources"]) > 1 and entry["source"]
    return f"{entry['source']} / {entry['forecaster']}" if needs_source else str(entry["forecaster"])


def _format_estimate(estimate: Document | None, format_spec: str) -> str | None:
    if estimate is None:
        return None
    interval_text = " to ".join(format(bound, format_spec) for bound in estimate["interval"] or ())
    return format(estimate["value"], format_spec) + (f" ({interval_text})" if interval_text else "")
