"""Measure false alarms and delays in calendar days on long questions, through calibd's selection and rules.

    python -m benchmarks.early [--runs 100] [--match TEXT] [false] [delay]

Exits 1 if a target is missed.
"""

import argparse
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import worlds
from benchmarks.early_worlds import DAYS, FAULT_DAY, WORLDS, build_case, inject_fault
from calibd.alerts.rule_result import Labels
from calibd.alerts.rules.early import evaluate_early_rules
from calibd.alerts.rules.statistical import evaluate_statistical_rules
from calibd.alerts.settings import AlertSettings
from calibd.calibration.arrays.table import DAY
from calibd.calibration.detectors.early.series import build_series
from calibd.calibration.detectors.early.suite import EARLY_DETECTORS, EarlySuite
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.model.kinds import KINDS

MAX_FALSE_ALARM_RATE, MAX_DEPENDENT_RATE = 0.05, 0.1  # the latter where questions share news
BIASES = ("overconfident", "too_high", "too_low")


class Scenario(NamedTuple):
    """A fault in a world. The target for the median delay of the first early alert is `max_days`."""

    world: str
    fault: str
    max_days: float = np.inf
    ramp_days: int = 1
    follow_days: int = 300

    def __str__(self):
        return f"{self.world} {self.fault}" + " gradually" * (self.ramp_days > 1)


SCENARIOS = (
    *(Scenario("daily_news", fault, 3) for fault in (*BIASES, "noisy", "frozen")),
    *(
        Scenario("daily_news", fault, days / 1.4, ramp_days=60)
        for fault, days in zip(BIASES, (170, 213, 205), strict=True)  # the delays of calibd 0.2.0
    ),
    *(Scenario("single_forecasts", fault, 7) for fault in ("stuck", "stuck_at_median")),
    Scenario("single_forecasts", "inverted", 14),
    Scenario("single_forecasts", "overconfident", 45),
    *(Scenario("single_forecasts", fault) for fault in ("too_high", "too_low", "noisy")),
    *(Scenario("better_crowd", fault, 20) for fault in BIASES),
    Scenario("better_crowd", "noisy"),
    *(Scenario("worse_crowd", fault, 50) for fault in BIASES),
    Scenario("worse_crowd", "noisy"),
    *(
        Scenario(world, fault, 400 / 3, follow_days=600)
        for world in ("shared_deadlines", "shared_deadlines_crowd")
        for fault in BIASES
    ),
    *(Scenario("demo", fault) for fault in BIASES),
)


def list_alert_starts(case, days, step=7):
    """Return the days on which each alert started, for a case with one subject, up to day `days`.

    The early rules are read at every midnight, and the others every `step` days.
    """
    end, monitor = days * DAY, case.monitor
    facts = case.facts.as_of(end)
    series = build_series(facts, monitor)
    early = EarlySuite(series, monitor, KINDS[series.kind[0]], end)
    [suite] = build_replay_suites(ReplayAggregator(monitor).aggregate(facts, end), monitor, end)
    firing_days, starts = early.list_firing_days(), defaultdict(list)
    early_days = sorted(day for day in firing_days | {day + 1 for day in firing_days} if day <= days)
    for evaluation_days, evaluate_rules in (
        (early_days, partial(evaluate_early_rules, early, Labels())),
        (
            range(days % step, days + 1, step),
            lambda time: evaluate_statistical_rules("m", [suite.advance(time)], [suite], AlertSettings()),
        ),
    ):
        firing = set()
        for day in evaluation_days:
            previous = firing
            results = evaluate_rules(day * DAY)
            firing = {result.name for result in results if result.should_fire(result.name in previous)}
            for name in firing - previous:
                starts[name].append(day)
    return dict(starts)


def _run_fault_free(name, seed):
    rng = np.random.default_rng(seed)
    case = build_case(WORLDS[name](rng)) if name in WORLDS else worlds.FAULT_FREE[name](rng)
    return set(list_alert_starts(case, DAYS, step=14))


def measure_false_alarms(pool, run_count, match):
    print(f"{'no fault, three years':28} {'any alarm':>9}  by alert")
    targets_met = True
    for name in (name for name in (*WORLDS, *worlds.FAULT_FREE) if match in name):
        runs = list(pool.map(partial(_run_fault_free, name), range(run_count), chunksize=5))
        expected = {"ForecastsChanged"} if name == "monthly_mix" else set()  # its questions do change
        rate = np.mean([bool(run - expected) for run in runs])
        rates = [
            f"{alert} {np.mean([alert in run for run in runs]):.1%}" for alert in sorted(set().union(*runs))
        ]
        print(f"{name:28} {rate:9.1%}  {', '.join(rates)}", flush=True)
        targets_met &= rate <= (MAX_DEPENDENT_RATE if "shared_news" in name else MAX_FALSE_ALARM_RATE)
    return targets_met


def _run_scenario(scenario, seed):
    """Return the days from the fault to each start of each alert. Earlier false alarms are left out."""
    rng, days = np.random.default_rng(seed), FAULT_DAY + scenario.follow_days
    world = inject_fault(WORLDS[scenario.world](rng, days), scenario.fault, rng, ramp_days=scenario.ramp_days)
    starts = list_alert_starts(build_case(world), days, step=3)
    return {name: [day - FAULT_DAY for day in days] for name, days in starts.items() if days[0] > FAULT_DAY}


def _compute_median_delay(runs, names):
    """Return the median days until the first of the alerts in `names`."""
    return np.median([min((run[name][0] for name in run.keys() & names), default=np.inf) for run in runs])


def measure_delays(pool, run_count, match):
    print(f"{'median days':42} {'early':>5} {'other':>5} {'refired':>7}  by alert")
    targets_met = True
    for scenario in (scenario for scenario in SCENARIOS if match in str(scenario)):
        runs = list(pool.map(partial(_run_scenario, scenario), range(run_count), chunksize=5))
        names = set().union(*runs)
        early, other = (
            _compute_median_delay(runs, group)
            for group in (set(EARLY_DETECTORS), names - set(EARLY_DETECTORS))
        )
        refired = np.mean([any(len(run.get(name, ())) > 1 for name in EARLY_DETECTORS) for run in runs])
        delays = sorted((_compute_median_delay(runs, {name}), name) for name in names)
        is_met = early <= scenario.max_days
        print(
            f"{scenario!s:42} {early:5g} {other:5g} {refired:7.0%}  "
            + ", ".join(f"{name} {delay:g}" for delay, name in delays if np.isfinite(delay))
            + "  MISSED" * (not is_met),
            flush=True,
        )
        targets_met &= is_met
    return targets_met


def main():
    parts = {"false": measure_false_alarms, "delay": measure_delays}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--match", default="", help="run only the rows whose name contains this")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        return int(not all([parts[part](pool, args.runs, args.match) for part in args.parts]))  # noqa: C419


if __name__ == "__main__":
    raise SystemExit(main())
