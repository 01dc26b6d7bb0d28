"""Count how often each alert fires again while its fault is constant: `python -m benchmarks.flapping`.

Each rule is evaluated on a seeded history, and its results go through the daemon's own transitions.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import worlds
from calibd.alerts.rules import activity, pipeline
from calibd.alerts.rules.statistical import evaluate_statistical_rules
from calibd.alerts.settings import AlertSettings
from calibd.alerts.transitions import compute_transitions, get_alert_key
from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.detectors.base import Explanation
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.simulation import transform_log_odds
from calibd.store.reading.facts import View
from calibd.store.reading.health import SourceHealth

POLL_INTERVAL = DAY // 96
POLL_COUNT = 30 * 96


def count_firings(series):
    """Return the number of times that each alert fires in `series`, which yields (time, rule results)."""
    firing, resolution_times, counts = {}, {}, Counter()
    for time, results in series:
        results = [replace(result, explain=partial(Explanation, "")) for result in results]
        for status, record in list(
            compute_transitions(
                firing,
                results,
                "s",
                View(time, 1),
                lambda _: [],
                lambda record: resolution_times.get(record.name),
            )
        ):
            firing[get_alert_key(record)] = record
            counts.update([record.name] * (status == "firing"))
            if status == "resolved":
                resolution_times[record.name] = firing.pop(get_alert_key(record)).resolved_at
    return counts


def replay_case(case):
    end = worlds.DAYS * DAY
    tables = ReplayAggregator(case.monitor).aggregate(case.facts.as_of(end), end)
    [suite] = build_replay_suites(tables, case.monitor, end)
    for time in range(DAY, end, DAY):
        yield time, evaluate_statistical_rules("m", [suite.advance(time)], [suite], AlertSettings())


def simulate_bias(rng, shift=0.0, slope=1.0, daily_count=10, first_day=0):
    questions = worlds.draw_questions(rng, np.arange(worlds.DAYS * daily_count) // daily_count)
    biased = transform_log_odds(questions.chance, shift=shift, slope=slope)
    forecasts = np.where(questions.due_at >= first_day * DAY, biased, questions.chance)
    return replay_case(worlds.build_case(questions, forecast=lambda _: forecasts))


def simulate_low_coverage(rng):
    """Each week's misses are correlated. The mean coverage is about 65%."""
    width = 0.5 * rng.lognormal(0, 0.5, worlds.DAYS)
    return replay_case(
        worlds.simulate_quantiles(rng, width=lambda questions: width[questions.due_at // (7 * DAY)])
    )


def simulate_overdue_questions(rng):
    """One question is due each day, and a quarter never resolve."""
    days = np.arange(worlds.DAYS)
    state = np.where(rng.random(len(days)) < 0.25, ExclusionReason.UNRESOLVED, ExclusionReason.COUNTED)
    reason, outcome = np.full(len(days), ExclusionReason.COUNTED), np.ones(len(days))
    rows = Table(question=days, due_at=days * DAY, reason=reason, own_state=state, own_outcome=outcome)
    for time in rows.due_at.tolist():
        yield time, [activity.evaluate_overdue_questions([rows], time, 30 * DAY)]


def simulate_rewrites(rng):
    """A forecast is backdated every ten days on average."""
    times = np.flatnonzero(rng.random(worlds.DAYS) < 0.1) * DAY
    zeros, is_false = np.zeros(len(times), dtype=int), np.zeros(len(times), dtype=bool)
    rows = Table(question=zeros, forecaster=zeros, day=zeros, in_round=is_false, hindsight=is_false)
    rows = rows.assign(made_at=times - 5 * DAY, published_at=times)
    for time in range(0, worlds.DAYS * DAY, DAY):
        yield time, [activity.evaluate_history_rewritten(rows[times <= time], time, 0)]


def simulate_silence(rng):
    days = {"bot": np.flatnonzero(rng.random(60) < 0.7).tolist()}
    for time in range(60 * DAY, 200 * DAY, DAY):
        yield time, activity.evaluate_silent_forecasters(days, (), days, time)


def simulate_polls(rng, failure_rate, outcome="failed", *, is_frozen=False):
    failure_count = 0
    for time in range(0, POLL_COUNT * POLL_INTERVAL, POLL_INTERVAL):
        failure_count = failure_count + 1 if rng.random() < failure_rate else 0
        health = SourceHealth(
            outcome=outcome if failure_count else "ok",
            failures=failure_count,
            last_success=time - failure_count * POLL_INTERVAL,
            last_change=0 if is_frozen else time,
        )
        yield (
            time,
            pipeline.evaluate_pipeline_rules(health, time, every=POLL_INTERVAL, idle_for=0, quoted=True),
        )


def simulate_rejects(rng):
    """Twenty records arrive each day, and 6% of them are invalid."""
    for time in range(0, 90 * DAY, DAY):
        count = int(rng.binomial(20, 0.06))
        health = SourceHealth(added_in_a_day=20 - count, set_aside_in_a_day={"invalid": count})
        yield time, pipeline.evaluate_pipeline_rules(health, time, every=DAY, idle_for=0, quoted=False)


def simulate_unknown_records(rng):
    for time in range(0, POLL_COUNT * POLL_INTERVAL, POLL_INTERVAL):
        share = rng.binomial(50, 0.1) / 50
        yield time, [pipeline.evaluate_unknown_records("", share, exceeds_threshold=share >= 0.1)]


FAULTS = {
    "shift 0.7": partial(simulate_bias, shift=0.7),
    "shift 0.3": partial(simulate_bias, shift=0.3),
    "shift 0.5, 2 questions a day": partial(simulate_bias, shift=0.5, daily_count=2),
    "shift 0.4 after a year": partial(simulate_bias, shift=0.4, first_day=365),
    "slope 0.4": partial(simulate_bias, slope=0.4),
    "low coverage": simulate_low_coverage,
    "overdue questions": simulate_overdue_questions,
    "backdating": simulate_rewrites,
    "silence": simulate_silence,
    "70% of polls fail": partial(simulate_polls, failure_rate=0.7),
    "50% have a bad shape": partial(simulate_polls, failure_rate=0.5, outcome="bad_shape"),
    "frozen, 2% of polls fail": partial(simulate_polls, failure_rate=0.02, is_frozen=True),
    "invalid records": simulate_rejects,
    "unknown records": simulate_unknown_records,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    run_count = parser.parse_args().runs
    for fault, simulate in FAULTS.items():
        counts_by_alert = defaultdict(list)
        for seed in range(run_count):
            for name, count in count_firings(simulate(np.random.default_rng(seed))).items():
                counts_by_alert[name].append(count)
        for name, counts in counts_by_alert.items():
            print(
                f"{fault:30} {name:18} fired in {len(counts)} runs, {np.mean(counts):.2f} times each",
                flush=True,
            )


if __name__ == "__main__":
    main()
