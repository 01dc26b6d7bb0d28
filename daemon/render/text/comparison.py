"""The text output of `calibd compare`."""

from calibd.daemon.queries.responses import Document
from calibd.daemon.render.formatting import format_counts, format_estimate, format_score
from calibd.daemon.render.terminal import print_table
from calibd.daemon.render.text.report import print_view
from calibd.daemon.text import sanitize_text


def print_comparison(comparison: Document) -> None:
    sides = comparison["a"], comparison["b"]
    print(sanitize_text(comparison["text"]), end="\n\n")
    for result in comparison["results"]:
        score, difference = result["score"], result["difference"]
        if not difference and result["text"] == comparison["text"]:
            continue
        print(sanitize_text(" / ".join(filter(None, [result["target"], f"{score} ({result['kind']})"]))))
        if result["text"] != comparison["text"]:
            print(f"  {sanitize_text(result['text'])}")
        if difference:
            remark = "95% interval, valid at every look" if result["paired"] else "on different questions"
            rows = [
                (sides[0]["name"], format_score(score, result["a"]), "lower is better"),
                (sides[1]["name"], format_score(score, result["b"]), None),
                ("difference", format_estimate(score, difference["value"], difference["interval"]), remark),
            ]
            print_table((), rows, indent=2)
        print()
    for side in sides:
        if side["excluded"]:
            counts = {reason.replace("_", " "): count for reason, count in side["excluded"].items()}
            print(
                sanitize_text(f"Forecasts of {side['name']} left out of the pairs: {format_counts(counts)}")
            )
    print_view(comparison)
