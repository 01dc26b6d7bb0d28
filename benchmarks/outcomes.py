"""The parts of `benchmarks.alarms` on overdue questions, hub coverage, skill and shared news.

Each run reads only the detector that it measures, which keeps it cheap.
"""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks import early_worlds, worlds
from calibd.alerts.rules.coverage import evaluate_coverage_rules
from calibd.alerts.settings import AlertSettings
from calibd.calibration.arrays.table import DAY
from calibd.calibration.detectors import dependence
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.detectors.suite import build_detector_suite
from calibd.calibration.model.monitor import Monitor
from tests.support.evaluation import evaluate_facts

FAULT_WEEK = 26
FAULT_QUESTION, SKILL_QUESTIONS_PER_DAY = 501, 3


def build_replay_suite(case, last_day):
    end = last_day * DAY
    tables = ReplayAggregator(case.monitor).aggregate(case.facts.as_of(end), end)
    [suite] = build_replay_suites(tables, case.monitor, end)
    return suite


def find_first_day(case, name, days):
    """Return the first of `days` at whose start the detector `name` is triggered, or infinity."""
    suite = build_replay_suite(case, days[-1])
    detector = suite.get_detector(name)
    triggered = (
        day for day in days if detector.evaluate(suite.advance(day * DAY).settled_until).is_triggered
    )
    return next(triggered, np.inf)


def _collect_runs(pool, run, run_count):
    return np.array(list(pool.map(run, range(run_count), chunksize=10)))


def _run_overdue(overdue_day, seed):
    case = worlds.simulate_overdue_question(np.random.default_rng(seed), overdue_day=overdue_day)
    return find_first_day(case, "Miscalibrated", range(101, 140)) - 100


def measure_overdue(pool, run_count):
    print("one question is overdue from   median days (questions) from a gross fault to the alarm")
    delays = []
    for label, overdue_day in (("never", 0), ("the day before the fault", 99), ("its second day", 101)):
        delays.append(np.median(_collect_runs(pool, partial(_run_overdue, overdue_day), run_count)))
        print(f"{label:30} {delays[-1]:g} ({20 * delays[-1]:g})", flush=True)
    return max(delays) <= 10


def _run_hub(coverages, first_week, options, seed):
    """Return the weeks from `first_week` to the first page and first alert, and the number of starts."""
    case = worlds.simulate_hub(np.random.default_rng(seed), coverages, **options)
    suite = build_replay_suite(case, 7 * len(coverages))
    page_week = alert_week = np.inf
    is_firing, start_count = False, 0
    for week in range(1, len(coverages) - first_week + 1):
        suite.advance(7 * (first_week + week) * DAY)
        [result] = evaluate_coverage_rules("m", [suite], [suite], AlertSettings().min_coverage, {})
        start_count += result.starts and not is_firing
        is_firing = result.should_fire(is_firing)
        if result.starts:
            alert_week = min(alert_week, week)
            page_week = min(page_week, week if result.severity == "critical" else np.inf)
    return page_week, alert_week, start_count


def measure_coverage(pool, run_count):
    print(f"{'hub, coverage 0.95, 156 weeks':36} {'paged':>6} {'or warned':>10}")
    targets_met = True
    for correlation, persistence in ((0.3, 0), (0.6, 0), (0.9, 0), (0.6, 0.5)):
        options = {"correlation": correlation, "persistence": persistence}
        runs = _collect_runs(pool, partial(_run_hub, [0.95] * 156, 0, options), run_count)
        paged, warned, _ = np.isfinite(runs).mean(axis=0)
        print(
            f"{f'correlation {correlation}, persistence {persistence}':36} {paged:6.1%} {warned:10.1%}",
            flush=True,
        )
        targets_met &= paged <= 0.05
    print("coverage, correlation   median weeks (days) to the page   runs in which it starts twice in a year")
    for coverage, correlation in ((0.5, 0.3), (0.65, 0.3), (0.75, 0.3), (0.75, 0.6)):
        coverages = [0.95] * FAULT_WEEK + [coverage] * 52
        run = partial(_run_hub, coverages, FAULT_WEEK, {"correlation": correlation})
        runs = _collect_runs(pool, run, run_count)
        weeks, restart_rate = np.median(runs[:, 0]), np.mean(runs[:, 2] > 1)
        print(
            f"{f'{coverage}, {correlation}':23} {f'{weeks:g} ({7 * weeks:g})':33} {restart_rate:.0%}",
            flush=True,
        )
        targets_met &= weeks <= 10 or correlation > 0.3
    return targets_met


def _run_skill(options, max_brier, step, seed):
    options = {"start": FAULT_QUESTION, "per_day": SKILL_QUESTIONS_PER_DAY, **options}
    case = worlds.simulate_skill_loss(np.random.default_rng(seed), **options)
    last_day = len(case.facts.questions) // SKILL_QUESTIONS_PER_DAY
    first_day = min(options["start"], FAULT_QUESTION) // SKILL_QUESTIONS_PER_DAY
    case = replace(case, monitor=Monitor(max_brier=max_brier))
    return find_first_day(case, "SkillDropped", range(first_day + step, last_day, step)) - first_day


def measure_skill(pool, run_count):
    print(f"{'Brier 0.17 to 0.25':44} median outcomes (days)   within 150")
    targets_met = True
    for label, options, max_brier in (
        ("against a baseline of 500", {}, None),
        ("against a baseline of 200", {"start": 201}, None),
        ("against an equal crowd", {"crowd": 0.95}, None),
        ("against a weaker crowd", {"crowd": 0.5}, None),
        ("from the start, against max_brier = 0.2", {"start": 0}, 0.2),
    ):
        days = _collect_runs(pool, partial(_run_skill, options, max_brier, 2), run_count)
        outcomes = days * SKILL_QUESTIONS_PER_DAY
        delay = f"{np.median(outcomes):g} ({np.median(days):g})"
        print(f"{label:44} {delay:24} {np.mean(outcomes <= 150):.0%}", flush=True)
        targets_met &= np.median(outcomes) <= 150
    print(f"{'no loss of skill':44} runs with SkillDropped in three years")
    count = worlds.DAYS * SKILL_QUESTIONS_PER_DAY
    for label, options in (
        ("no crowd", {"start": count}),
        ("an equal crowd", {"start": count, "crowd": 0.95}),
        ("harder for an equal crowd too", {"crowd": 0.95, "is_harder": True}),
        ("harder for a weaker crowd too", {"crowd": 0.3, "is_harder": True}),
    ):
        days = _collect_runs(pool, partial(_run_skill, {**options, "count": count}, None, 14), run_count)
        print(f"{label:44} {np.isfinite(days).mean():.1%}", flush=True)
        targets_met &= np.isfinite(days).mean() <= 0.05
    return targets_met


def _run_dependence(world_name, fault, seed):
    """Return the first firing due day after the fault's start, with tempering and without."""
    rng, start = np.random.default_rng(seed), early_worlds.FAULT_DAY if fault else 0
    days = 2 * start or early_worlds.DAYS
    world = early_worlds.WORLDS[world_name](rng, days)
    case = early_worlds.build_case(early_worlds.inject_fault(world, fault, rng) if fault else world)
    [result] = evaluate_facts(case.facts, case.monitor, days * DAY)

    def find_first_firing_day():
        states = build_detector_suite(result).miscalibration.list_states(result.settled_until)
        day = next((state.day + 1 for state in states if state.firing), np.inf) - start
        return day if day > 0 else np.nan

    with patch.object(dependence, "MIN_GROUPS", np.inf):
        untempered = find_first_firing_day()
    return find_first_firing_day(), untempered


def measure_dependence(pool, run_count):
    print(f"{'Miscalibrated; false alarms, or median due days':50} {'tempered':>9} {'untempered':>11}")
    targets_met = True
    for world_name in ("shared_news", "weekly_shared_news"):
        runs = _collect_runs(pool, partial(_run_dependence, world_name, None), run_count)
        tempered, untempered = np.isfinite(runs).mean(axis=0)
        print(f"{world_name:50} {tempered:9.1%} {untempered:11.1%}", flush=True)
        targets_met &= tempered <= 0.1
    # The target is for independent groups. With shared news, the untempered detector is not valid.
    for world_name in ("daily_news", "shared_news"):
        for fault in ("overconfident", "too_high"):
            runs = _collect_runs(pool, partial(_run_dependence, world_name, fault), run_count)
            tempered, untempered = np.nanmedian(runs, axis=0)
            print(f"{f'{world_name}, {fault}':50} {tempered:9g} {untempered:11g}", flush=True)
            targets_met &= tempered <= 1.2 * untempered or world_name == "shared_news"
    return targets_met


PARTS = frozendict(
    overdue=measure_overdue, coverage=measure_coverage, skill=measure_skill, dependence=measure_dependence
)
