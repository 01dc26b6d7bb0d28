"""Measure false alarm rates and detection delays, through calibd's own selection, detectors and alert rules.

    python -m benchmarks.alarms [--runs 500] [PART ...]

The parts are false, delay, bunched, overdue, coverage, skill and dependence, for the alerts on outcomes;
all_false and early_delay, for all alerts on long questions; and peer, for NannyML on the same histories.
Exits 1 if a target is missed.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import beta

from benchmarks import early, outcomes, peer_alarms, worlds
from benchmarks.worlds import DAYS, FAULT_DAY, FAULTS, QUESTION_COUNT, QUESTIONS_PER_DAY
from calibd.alerts.rules.statistical import evaluate_statistical_rules
from calibd.alerts.settings import AlertSettings
from calibd.calibration.arrays.table import DAY
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.simulation import transform_log_odds

CHUNK_SIZE = 300


def find_first_alarms(case, every=None):
    """Return the day on which each (alert, severity) first fired.

    The detectors are read after every due day. With `every`, all rules are also run that many days apart,
    each time on what was known then.
    """
    days = np.arange(DAYS + 40, 0, -(every or 2 * DAYS))[::-1]
    end = days[-1] * DAY
    [suite] = build_replay_suites(
        ReplayAggregator(case.monitor).aggregate(case.facts.as_of(end), end), case.monitor, end
    )
    first_days = {}
    for day in days.tolist():
        for rule_result in evaluate_statistical_rules(
            "m", [suite.advance(day * DAY)], [suite], AlertSettings()
        ):
            if rule_result.starts:
                first_days.setdefault((rule_result.name, rule_result.severity), day)
    for name in ("Miscalibrated", "CalibrationDrift"):
        for reading in suite.get_detector(name).list_states(suite.settled_until):
            if reading.firing:
                key = name, "critical" if reading.robust else "warning"
                first_days[key] = min(first_days.get(key, np.inf), reading.day + 1)
    return first_days


def _run_fault_free(world, seed):
    return set(find_first_alarms(world(np.random.default_rng(seed)), every=14))


def measure_false_alarms(pool, run_count):
    print(f"{'world':20} {'any alarm':>10} {'critical':>8}  by alert")
    targets_met = True
    for name, world in {
        **worlds.FAULT_FREE,
        "lost_noes": worlds.simulate_unpublished_no_outcomes,
        "standing_bias": worlds.simulate_constant_bias,
    }.items():
        fired = list(pool.map(partial(_run_fault_free, world), range(run_count), chunksize=10))
        alarm_rate = np.mean([bool(run) for run in fired])
        critical_rate = np.mean([any(severity == "critical" for _, severity in run) for run in fired])
        names = sorted({alert for run in fired for alert, _ in run})
        rates_by_alert = {alert: np.mean([alert in dict(run) for run in fired]) for alert in names}
        print(
            f"{name:20} {alarm_rate:10.1%} {critical_rate:8.1%}  "
            + ", ".join(f"{alert} {rate:.1%}" for alert, rate in rates_by_alert.items()),
            flush=True,
        )
        targets_met &= {
            "lost_noes": critical_rate,
            "standing_bias": rates_by_alert.get("CalibrationDrift", 0),
        }.get(name, alarm_rate) <= 0.05
    return targets_met


def compute_cusum(questions, shift, slope):
    """Return the end-of-day values of Page's CUSUM, given the true `shift` and `slope`."""
    p, y = questions.stated, questions.outcome
    p = np.clip(p, 1e-12, 1 - 1e-12)
    q = np.clip(transform_log_odds(p, shift=shift, slope=slope), 1e-15, 1 - 1e-15)
    walk = np.cumsum(np.where(y == 1, np.log(q / p), np.log((1 - q) / (1 - p))))
    return (walk - np.minimum.accumulate(np.minimum(walk, 0)))[QUESTIONS_PER_DAY - 1 :: QUESTIONS_PER_DAY]


def _compute_chunk_scores(questions):
    errors = (questions.stated - questions.outcome)[: len(questions) // CHUNK_SIZE * CHUNK_SIZE] ** 2
    return errors.reshape(-1, CHUNK_SIZE).mean(axis=1)


def compute_chunk_statistic(questions, *, oracle=False):
    """Return, by day, how many standard deviations a finished chunk's Brier score is from the baseline.

    The baseline is estimated from a fault-free year or, if `oracle`, is the true mean and deviation.
    """
    if oracle:
        mean, square = (beta(0.8 + a, 0.8 + b) / beta(0.8, 0.8) for a, b in ((1, 1), (4, 1)))
        deviation = np.sqrt((2 * square - mean**2) / CHUNK_SIZE)
    else:
        rng = np.random.default_rng(int(questions.stated[0] * 2**52))
        baseline = _compute_chunk_scores(
            worlds.draw_faulty_questions(
                rng, 0, 1, days=np.arange(365 * QUESTIONS_PER_DAY) // QUESTIONS_PER_DAY
            )
        )
        mean, deviation = baseline.mean(), baseline.std()
    path = np.zeros(DAYS)
    path[CHUNK_SIZE // QUESTIONS_PER_DAY - 1 :: CHUNK_SIZE // QUESTIONS_PER_DAY] = (
        np.abs(_compute_chunk_scores(questions) - mean) / deviation
    )
    return path


def compute_reference_delay(statistic, fault, run_count):
    """Return the median delay in questions, at the threshold for 5% false alarms in three years."""
    peaks = [
        statistic(worlds.draw_faulty_questions(np.random.default_rng([1, seed]), 0, 1)).max()
        for seed in range(4 * run_count)
    ]
    threshold, delays = np.quantile(peaks, 0.95), []
    for seed in range(run_count):
        questions, start = _simulate_fault(fault, seed)
        crossed = np.flatnonzero(statistic(questions)[start:] > threshold)
        delays.append((crossed[0] + 1) * QUESTIONS_PER_DAY if len(crossed) else np.inf)
    return np.median(delays)


def _simulate_fault(fault, seed):
    """Return questions and the fault's first day: after a fault-free year, at any offset in a chunk."""
    start = FAULT_DAY + seed % (CHUNK_SIZE // QUESTIONS_PER_DAY)
    return worlds.draw_faulty_questions(np.random.default_rng(seed), *fault, start=start), start


def _get_first_day(fired, name):
    return min((day for (alert, _), day in fired.items() if alert == name), default=np.inf)


def _run_delay(fault, seed):
    questions, start = _simulate_fault(fault, seed)
    fired = find_first_alarms(worlds.build_stated_case(questions))
    days = [_get_first_day(fired, name) - start for name in ("Miscalibrated", "CalibrationDrift")]
    # A false alarm before the fault is not a detection, so it has no delay.
    return [day * QUESTIONS_PER_DAY if day > 0 else np.nan for day in days]


def measure_delays(pool, run_count):
    columns = ("Miscalibrated", "Drift", "oracle CUSUM", "chunks", "oracle chunks")
    print("median questions (days)" + "".join(f"{column:>15}" for column in columns))
    ratios, targets_met = [], True
    for name, fault in FAULTS.items():
        detector_delay, drift_delay = np.nanmedian(
            list(pool.map(partial(_run_delay, fault), range(run_count), chunksize=10)), axis=0
        )
        cusum_delay = compute_reference_delay(
            partial(compute_cusum, shift=fault[0], slope=fault[1]), fault, run_count
        )
        chunk_delay, oracle_chunk_delay = (
            compute_reference_delay(partial(compute_chunk_statistic, oracle=oracle), fault, run_count)
            for oracle in (False, True)
        )
        delays = detector_delay, drift_delay, cusum_delay, chunk_delay, oracle_chunk_delay
        cells = (f"{delay:.0f} ({delay / QUESTIONS_PER_DAY:.0f})" for delay in delays)
        print(f"{name:23}" + "".join(f"{cell:>15}" for cell in cells), flush=True)
        ratios.append(detector_delay / cusum_delay)
        targets_met &= detector_delay <= chunk_delay / 2
    ratio = np.exp(np.mean(np.log(ratios)))
    print(f"geometric mean against the oracle CUSUM: {ratio:.2f}")
    return targets_met and ratio <= 1.5


def _run_shared_deadlines(interval, day_cap, shift, seed):
    days = (np.arange(QUESTION_COUNT) // (QUESTIONS_PER_DAY * interval) + 1) * interval - 1
    start = FAULT_DAY // interval * interval
    case = worlds.build_stated_case(
        worlds.draw_faulty_questions(np.random.default_rng(seed), shift, 1, days=days, start=start)
    )
    fired = find_first_alarms(replace(case, monitor=Monitor(day_cap=day_cap)))
    return (_get_first_day(fired, "Miscalibrated") - start) / interval


def measure_shared_deadlines(pool, run_count):
    print(
        f"{'deadlines':16} {'day_cap':>8} {'median deadlines to see a shift of 0.7':>39} {'false alarms':>13}"
    )
    for interval in (7, 30, 91):
        for day_cap in (20, 1e6):
            faulty_delays, fault_free_delays = (
                list(
                    pool.map(
                        partial(_run_shared_deadlines, interval, day_cap, shift),
                        range(run_count),
                        chunksize=10,
                    )
                )
                for shift in (0.7, 0)
            )
            false_alarm_rate = np.isfinite(fault_free_delays).mean()
            print(
                f"every {interval:2} days    {day_cap:8g} {np.median(faulty_delays):39g} "
                f"{false_alarm_rate:13.1%}",
                flush=True,
            )
    return True


def main():
    parts = {"false": measure_false_alarms, "delay": measure_delays, "bunched": measure_shared_deadlines}
    parts |= outcomes.PARTS | {
        "all_false": partial(early.measure_false_alarms, match=""),
        "early_delay": partial(early.measure_delays, match=""),
        "peer": peer_alarms.measure_peer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        return int(not all([parts[part](pool, args.runs) for part in args.parts]))  # noqa: C419


if __name__ == "__main__":
    raise SystemExit(main())
