"""Print a report as text: the verdict, then the scores, then the exclusions."""

from collections import Counter

from calibd.calibration.model.reasons import EXPLANATIONS, ExclusionReason
from calibd.calibration.scoring.categorical import MAX_LOG_SCORE
from calibd.calibration.scoring.registry import FORECAST_KINDS
from calibd.daemon.queries.responses import Document
from calibd.daemon.render.curves import format_share, get_adaptive_curve
from calibd.daemon.render.formatting import (
    DIAGNOSTIC_HINTS,
    MAX_DETAILED_RESULTS,
    format_alert,
    format_estimate,
    format_provisional_lines,
    format_range,
    format_score,
    format_score_cell,
    format_score_label,
    format_subject,
    get_diagnostics,
)
from calibd.daemon.render.headlines import describe_missing_due_dates, format_part_finding
from calibd.daemon.render.terminal import print_table
from calibd.daemon.text import format_brief_time, format_count, sanitize_text

_BAR_WIDTH = 20
_UNCORRECTED_HINT = "For the uncorrected figures, run this report with `--correction none`."


def print_report(report: Document) -> None:
    """Print `report`, which is from `annotate_report`."""
    results = report["results"]
    _print_sources(report)
    if not results:
        print("No forecasts match in this view. `calibd status` shows what is stored.\n")
    elif len(results) > MAX_DETAILED_RESULTS and not results[0]["by"]:
        _print_overview(results)
    else:
        for result in results:
            _print_result(result)
    print_view(report)


def print_view(report: Document) -> None:
    """Print the view, digest and notes that identify a response."""
    as_of = format_brief_time(report["as_of"])
    print(f"As of {as_of}, batch {report['recorded_by']}, digest {report['digest']}.")
    for note in report["notes"]:
        print(sanitize_text(note))


def _print_sources(report: Document) -> None:
    lines = []
    for name, source in report["sources"].items():
        if failure := source["failure"]:
            lines.append(f"{name} is FAILING since {format_brief_time(failure['since'])}: {failure['error']}")
        if selection := source["selections"].get(report["monitor"] or name):
            lines.append(selection)
    if lines:
        print(*map(sanitize_text, lines), sep="\n", end="\n\n")


def _print_overview(results: list[Document]) -> None:
    labels = Counter(result["headline"].label for result in results)
    totals = ", ".join(f"{count:,} {label}" for label, count in labels.most_common())
    print(f"{len(results):,} results: {totals}.\n")
    for kind in dict.fromkeys(result["kind"] for result in results):
        kind_results = [result for result in results if result["kind"] == kind]
        names = [
            name
            for name in FORECAST_KINDS[kind].table_scores
            if any(name in result["scores"] for result in kind_results)
        ]
        print_table(
            ["", "verdict", "questions", *map(format_score_label, names)],
            [
                [
                    format_subject(result),
                    result["headline"].label,
                    f"{result['questions']:,}",
                    *(format_score_cell(result, name) for name in names),
                ]
                for result in kind_results
            ],
        )
        print()
    print_exclusions(sum((Counter(result["excluded"]) for result in results), Counter()))
    for note in dict.fromkeys(note for result in results for note in result["notes"]):
        print(note)
    for change in dict.fromkeys(
        result["version_change"]["text"] for result in results if result["version_change"]
    ):
        print(sanitize_text(change))
    for result in results:
        if result["ensemble"]:
            print(sanitize_text(result["ensemble"]["text"]))
    if undated := [result for result in results if result["headline"].suggests_uncorrected]:
        undated_count = sum(result["excluded"]["no_due_date"] for result in undated)
        print(describe_missing_due_dates(undated_count), _UNCORRECTED_HINT)
    if any(result["raised"] for result in results):
        print("`calibd status` explains the alerts of the present.")
    print("Name one with --forecaster (and --target) to see it in full, or merge them with --pool.")


def _print_result(result: Document) -> None:
    _print_headline(result)
    summaries = {result["correction"]: result, "uncorrected": result["uncorrected"]}
    if (
        result["target"]
        and summaries["uncorrected"]
        and summaries["uncorrected"]["scores"] == result["scores"]
    ):
        del summaries["uncorrected"]  # as is usual in a hub, whose outcomes are scheduled
    summaries = {name: summary for name, summary in summaries.items() if summary}
    if names := list(dict.fromkeys(name for summary in summaries.values() for name in summary["scores"])):
        print_table(
            [f"sample: {result['sample']}", *summaries],
            [
                *(
                    [count_name, *(f"{summary[count_name]:,}" for summary in summaries.values())]
                    for count_name in ("questions", "forecasts")
                ),
                *(
                    [
                        format_score_label(name),
                        *(format_score_cell(summary, name) for summary in summaries.values()),
                    ]
                    for name in names
                ),
            ],
            indent=2,
        )
        print()
    if not result["questions"]:  # the provisional scores are then the only ones
        _print_provisional(result["provisional"])
    _print_comparisons(result)
    _print_horizons(result)
    _print_crowd(result.get("crowd"))
    _print_platform_scores(result.get("platform_scores"))
    adaptive_curve = get_adaptive_curve(result)
    _print_curve(adaptive_curve or result["curve"], is_precise=bool(adaptive_curve))
    _print_pit_histogram(result["pit_histogram"])
    _print_diagnostics(result["diagnostics"])
    _print_parts(result)
    print_exclusions(result["excluded"])
    if result["questions"]:
        _print_provisional(result["provisional"])


def _print_headline(result: Document) -> None:
    headline = result["headline"]
    lines = [
        headline.detail,
        _UNCORRECTED_HINT if headline.suggests_uncorrected else None,
        result["version_change"] and sanitize_text(result["version_change"]["text"]),
        result["ensemble"] and sanitize_text(result["ensemble"]["text"]),
        *(line for alert in result["raised"] for line in format_alert(alert)),
    ]
    print(f"{format_subject(result)}: {headline.text}", *filter(None, lines), sep="\n  ", end="\n\n")


def _print_comparisons(result: Document) -> None:
    lines = []
    if result["kind"] == "binary" and (shift := result["shift"]):
        size = format_estimate("gap", shift["value"], shift["interval"])
        lines.append(f"Without the correction, the gap shifts by {size} points.")
    elif (shift := result["shift"]) and shift["value"]:
        name = FORECAST_KINDS[result["kind"]].shift_score
        lines.append(f"Without the correction, {name} shifts by {format_estimate(name, **shift)}.")
    if (overdue := result["overdue"]) and "gap" in overdue["scores"]:
        lines.append(
            f"With the {format_count(overdue['questions'], 'overdue question')} all No or all Yes, "
            f"the gap would be {format_range('gap', overdue['scores']['gap'])} points."
        )
    if result["clipped"] and result["kind"] == "binary":
        bounds = f"{result['clip']:g} or {1 - result['clip']:.15g}"
        lines.append(f"Log loss clipped {format_count(result['clipped'], 'forecast')} to {bounds}.")
    elif result["clipped"]:
        lines.append(
            f"The log score was capped at {MAX_LOG_SCORE} for {format_count(result['clipped'], 'forecast')}; "
            f"{result['zero_probability']:,} gave the outcome no chance at all."
        )
    lines += [
        f"{name} is over the {format_count(count, 'forecast')} for which it is defined."
        for name, count in result["partial"].items()
    ]
    if lines := lines + result["notes"]:
        print("".join(f"  {line}\n" for line in lines))


def _print_horizons(result: Document) -> None:
    if len(result["by_horizon"]) > 1:
        names = [name for name in FORECAST_KINDS[result["kind"]].table_scores if name in result["scores"]]
        rows = [
            [
                summary["horizon"],
                f"{summary['forecasts']:,}",
                *(format_score_cell(summary, name) for name in names),
            ]
            for summary in result["by_horizon"]
        ]
        print_table(["horizon", "forecasts", *names], rows, indent=2)
        print()


def _print_diagnostics(diagnostics: Document | None) -> None:
    if diagnostics and diagnostics["calibration_error"]:
        estimates = get_diagnostics(diagnostics).items()
        rows = [
            [name, format_estimate(name, estimate["value"], estimate["interval"]), DIAGNOSTIC_HINTS[name]]
            for name, estimate in estimates
        ]
        print_table([], rows, indent=2)
        print()


def _print_parts(result: Document) -> None:
    if parts := [part for part in result["parts"] if part["questions"]]:
        names = [name for name in FORECAST_KINDS[result["kind"]].table_scores if name in result["scores"]]
        diagnostics = [part["diagnostics"] or {} for part in parts]
        extra_names = [name for name in ("auc", "slope") if any(values.get(name) for values in diagnostics)]
        rows = [
            [
                part["part"],
                format_part_finding(part, result),
                f"{part['questions']:,}",
                *(format_score_cell(part, name) for name in names),
                *(values.get(name) and format_estimate(name, **values[name]) for name in extra_names),
            ]
            for part, values in zip(parts, diagnostics, strict=True)
        ]
        print_table(
            [result["by"], "verdict", "questions", *map(format_score_label, names), *extra_names],
            rows,
            indent=2,
        )
        print()


def _print_crowd(crowd: Document | None) -> None:
    if crowd and crowd["scores"]:
        print(f"  Against the crowd at the same moments, on {format_count(crowd['questions'], 'question')}")
        rows = [
            [
                name,
                *(format_score(name, comparison[column]) for column in ("own", "crowd")),
                format_estimate(name, **comparison["difference"]),
            ]
            for name, comparison in crowd["scores"].items()
        ]
        print_table(["", "own", "crowd", "difference; below 0 beats the crowd"], rows, indent=4)
        print()


def _print_platform_scores(scores: Document | None) -> None:
    if scores:
        rows = [[name, f"{score['mean']:.4f}", f"{score['questions']:,}"] for name, score in scores.items()]
        print_table(["the platform's own scores", "mean", "questions"], rows, indent=2)
        print()


def _print_curve(curve: list[Document], *, is_precise: bool) -> None:
    if not curve:
        return
    rows = []
    for curve_bin in curve:
        bar = [" "] * (_BAR_WIDTH + 1)
        bar[round(curve_bin["forecast"] * _BAR_WIDTH)] = "|"
        bar[round(curve_bin["observed"] * _BAR_WIDTH)] = "o"
        interval = _format_share_interval(curve_bin["interval"], is_precise=is_precise)
        shares = (f"{format_share(curve_bin[field]):>6}" for field in ("forecast", "observed"))
        rows.append([*shares, interval, f"{curve_bin['questions']:,}", "".join(bar)])
    forecast_label, observed_label = (
        ("level", "at or below") if curve[0]["low"] == curve[0]["high"] else ("forecast", "happened")
    )
    print_table(
        [forecast_label, observed_label, "", "questions", f"| {forecast_label}, o {observed_label}"],
        rows,
        indent=2,
    )
    print()


def _format_share_interval(interval: list[float] | None, *, is_precise: bool) -> str | None:
    if not interval:
        return None
    low, high = (format_share(bound) if is_precise else f"{bound:.0%}" for bound in interval)
    return f"({low} to {high})"


def _print_pit_histogram(bins: list[Document]) -> None:
    if bins:
        highest_share = max(pit_bin["share"] for pit_bin in bins)
        rows = [
            [
                f"{pit_bin['low']:.0%} to {pit_bin['high']:.0%}",
                f"{pit_bin['share']:6.1%}",
                _format_share_interval(pit_bin["interval"], is_precise=True),
                "#" * round(_BAR_WIDTH * pit_bin["share"] / highest_share),
            ]
            for pit_bin in bins
        ]
        print_table(["PIT", "outcomes", "", "flat if calibrated"], rows, indent=2)
        print()


def print_exclusions(excluded: dict[str, int]) -> None:
    if excluded:
        print("  Forecasts excluded")
        rows = [
            [f"{count:,}", reason, EXPLANATIONS[ExclusionReason[reason.upper()]]]
            for reason, count in excluded.items()
        ]
        print_table([], rows, indent=4)
        print()


def _print_provisional(provisional: Document) -> None:
    if lines := format_provisional_lines(provisional):
        print("  Provisional")
        print("".join(f"    {line}\n" for line in lines))
