"""The statistical rules on simulations with known faults. `benchmarks/alarms.py` measures error rates."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from benchmarks import worlds
from benchmarks.alarms import find_first_alarms
from calibd.alerts.rules.statistical import evaluate_statistical_rules
from calibd.alerts.settings import ALERT_NAMES, AlertSettings
from calibd.calibration.arrays.table import DAY, Table, concatenate
from calibd.calibration.detectors.registry import DETECTORS
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.detectors.suite import build_detector_suite
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.simulation import (
    SimulationModel,
    simulate_perfect_forecasts,
    transform_log_odds,
)
from calibd.calibration.scoring.e_values import compute_payoffs
from calibd.calibration.stats.logistic import fit_logistic
from tests.support.evaluation import evaluate_facts
from tests.support.simulated_facts import build_facts

END = worlds.DAYS


def make_rng(seed=1):
    return np.random.default_rng(seed)


def evaluate_rules(case, day):
    suites = [build_detector_suite(result) for result in evaluate_facts(case.facts, case.monitor, day * DAY)]
    return {
        result.name: result for result in evaluate_statistical_rules("m", suites, suites, AlertSettings())
    }


def list_triggered(case, day):
    return {name for name, result in evaluate_rules(case, day).items() if result.starts}


def test_every_detector_has_an_alert_name():
    assert set(DETECTORS) <= set(ALERT_NAMES)


def test_no_bet_has_expected_gain_within_tolerance_band():
    p = np.linspace(0.001, 0.999, 999)
    if_yes, if_no = compute_payoffs(p)
    for shift in (-0.05, 0, 0.05):
        truth = expit(logit(p) + shift)[:, None]
        assert (truth * if_yes + (1 - truth) * if_no).max() <= 1 + 1e-12


def test_level_after_two_days_matches_manual_recursion():
    questions = worlds.draw_questions(make_rng(), np.array([5, 7]), np.array([0.3, 0.3]), np.zeros(2))

    def compute_band_edge(shift):
        return expit(logit(0.3) + 0.05 * np.sign(shift))

    shifts = [0.25, 0.5, 1, -0.25, -0.5, -1, *(s * logit(0.3) for s in (0.3, 0.8, 2, -0.25, -0.45, -0.7))]
    null_probabilities = [
        compute_band_edge(shift) if shift > 0 else min(compute_band_edge(shift), 0.29) for shift in shifts
    ]
    gains = np.array(
        [expit(logit(q) + shift) / q for q, shift in zip(null_probabilities, shifts, strict=True)]
    )
    wealth = (7 / 365.25 * gains + 2 / 365.25) * gains
    assert evaluate_rules(worlds.build_case(questions), 9)["Miscalibrated"].level == pytest.approx(
        wealth.mean() / 40
    )


@pytest.mark.parametrize("world", worlds.FAULT_FREE.values())
def test_fault_free_simulation_raises_no_alert(world):
    assert find_first_alarms(world(make_rng()), every=60) == {}


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [((0.7, 1), "too low"), ((-0.7, 1), "too high"), ((0, 0.5), "overconfident"), ((0, 2), "underconfident")],
)
def test_explanation_gives_fault_type_size_and_start_date(fault, expected_text):
    case = worlds.build_stated_case(worlds.draw_faulty_questions(make_rng(), *fault))
    assert list_triggered(case, 365) == set()
    results = evaluate_rules(case, 465)
    for name in ("Miscalibrated", "CalibrationDrift"):
        text, questions = results[name].explain()
        assert (results[name].starts, results[name].severity, len(questions)) == (True, "critical", 5)
        assert f" {expected_text}: " in text
        assert " points (" in text
        assert "1970-12-10" < text[-11:-1] < "1971-01-25"  # the fault began on 1971-01-01


def test_alert_clears_after_fault_is_fixed():
    questions = worlds.draw_daily_questions(make_rng())
    is_faulty = (questions.due_at > 100 * DAY) & (questions.due_at < 200 * DAY)
    case = worlds.build_case(
        questions, forecast=lambda questions: transform_log_odds(questions.chance, shift=1.0 * is_faulty)
    )
    assert [evaluate_rules(case, day)["Miscalibrated"].holds for day in (99, 200, 400)] == [
        False,
        True,
        False,
    ]


def test_constant_bias_triggers_miscalibration_but_not_drift():
    assert set(find_first_alarms(worlds.simulate_constant_bias(make_rng()))) == {
        ("Miscalibrated", "critical")
    }


def test_drift_uses_configured_baseline_period():
    case = worlds.build_stated_case(worlds.draw_faulty_questions(make_rng(), 0.9, 1))

    def evaluate_drift(day, **baseline):
        return evaluate_rules(replace(case, monitor=Monitor(**baseline)), day)["CalibrationDrift"]

    assert evaluate_drift(600).starts
    assert not evaluate_drift(600, baseline_from=400 * DAY).starts
    assert (
        evaluate_drift(405, baseline_from=400 * DAY).unarmed_reason
        == "needs about 60 more independent questions for its baseline"
    )
    assert evaluate_drift(600, baseline_from=0, baseline_to=300 * DAY).starts
    assert not evaluate_drift(600, baseline_from=400 * DAY, baseline_to=500 * DAY).starts


@pytest.mark.parametrize("baseline_to", [None, 230 * DAY])
def test_baseline_reset_ignores_earlier_forecasts_that_are_due_later(baseline_to):
    def make_case(*biased_periods):
        questions = worlds.draw_questions(make_rng(), np.arange(6000) // 10 + 120, lead=120 * DAY)
        day = questions.opened_at // DAY
        is_biased = np.any([(start <= day) & (day < end) for start, end in biased_periods], axis=0)
        case = worlds.build_case(
            questions, forecast=lambda questions: transform_log_odds(questions.chance, shift=1.2 * is_biased)
        )
        return replace(case, monitor=Monitor(baseline_from=200 * DAY, baseline_to=baseline_to))

    fixed_case = make_case((0, 200))
    assert ("CalibrationDrift", "critical") not in find_first_alarms(fixed_case)
    # The first forecasts of the new model are due on day 320.
    assert evaluate_rules(fixed_case, 319)["CalibrationDrift"].unarmed_reason is not None
    assert evaluate_rules(fixed_case, 335)["CalibrationDrift"].unarmed_reason is None
    assert 520 < find_first_alarms(make_case((0, 200), (400, 600)))["CalibrationDrift", "critical"] < 560


def test_logistic_fit_recovers_known_distortion():
    p = make_rng().beta(2, 2, 50_000)
    fit = fit_logistic(p, (make_rng(2).random(len(p)) < expit(0.4 + 0.6 * logit(p))) * 1.0, np.ones(len(p)))
    assert (fit.intercept, fit.slope) == pytest.approx((0.4, 0.6), abs=0.03)
    assert np.isfinite(fit_logistic(p[:100], np.zeros(100), np.ones(100))(p)).all()


def test_alert_that_depends_on_unresolved_questions_is_a_warning():
    case = worlds.simulate_unpublished_no_outcomes(make_rng())
    [(alert, day)] = find_first_alarms(case).items()
    assert alert == ("Miscalibrated", "warning")
    assert "if those were all No" in evaluate_rules(case, day + 31)["Miscalibrated"].explain().text


def test_stale_evidence_starts_no_alert():
    case = worlds.build_stated_case(worlds.draw_faulty_questions(make_rng(), 0.7, 1))
    assert list_triggered(case, END + 50) == {"Miscalibrated", "CalibrationDrift"}
    assert list_triggered(case, END + 70) == set()


def test_narrow_quantiles_trigger_miscalibration_drift_and_coverage():
    case = worlds.simulate_quantiles(
        make_rng(), width=lambda questions: np.where(questions.due_at > 365 * DAY, 0.35, 1)
    )
    assert list_triggered(case, 365) == set()
    assert list_triggered(case, 420) == {"Miscalibrated", "CalibrationDrift", "CoverageLow"}
    assert "too narrow" in evaluate_rules(case, 420)["CalibrationDrift"].explain().text


@pytest.mark.parametrize(
    ("leak_size", "expected_text"), [(0.25, "own probabilities imply"), (0.49, "before")]
)
def test_outcome_leakage_triggers_too_good_to_be_true(leak_size, expected_text):
    def forecast(questions):
        return np.where(
            questions.due_at > 365 * DAY, 0.5 + leak_size * (2 * questions.outcome - 1), questions.chance
        )

    case = worlds.build_case(worlds.draw_daily_questions(make_rng()), forecast=forecast)
    assert "TooGoodToBeTrue" not in list_triggered(case, 365)
    result = evaluate_rules(case, 390)["TooGoodToBeTrue"]
    assert result.starts
    assert expected_text in result.explain().text


def test_new_monitor_reports_unarmed_reasons():
    results = evaluate_rules(worlds.simulate_independent(make_rng()), 2)
    assert {name: result.unarmed_reason.split()[1:3] for name, result in results.items()} == {
        "Miscalibrated": ["outcomes", "on"],
        "CalibrationDrift": ["about", "80"],
        "TooGoodToBeTrue": ["about", "180"],
        "SkillDropped": ["about", "30"],
    }


@pytest.mark.parametrize("seed", range(3))
def test_replay_matches_evaluation_on_each_day(seed):
    """The facts include groups, late outcomes, late corrections and moved deadlines."""
    rng = make_rng(seed)
    questions = SimulationModel(1500, 0, 200, life_days=(5, 60), no_lag_days=12, seed=seed).draw_questions()
    forecasts = simulate_perfect_forecasts(questions, 5 * DAY)
    forecasts = forecasts.assign(
        value=transform_log_odds(forecasts.value, shift=1.0 * (forecasts.made_at > 120 * DAY))
    )
    facts = build_facts(
        questions.assign(group=rng.integers(0, 1200, 1500)), forecasts, style=["stated", "price"][seed % 2]
    )

    def add_revisions(table: Table, **changes):
        later = table.assign(
            version=table.version + 1, published_at=table.published_at + rng.integers(1, 90, 1500) * DAY
        )
        return concatenate([table, later.assign(**changes)[rng.random(1500) < 0.05]]).sorted_by(
            "question", "version"
        )

    facts = replace(
        facts,
        versions=add_revisions(facts.versions, due_at=facts.versions.due_at + 20 * DAY),
        resolutions=add_revisions(facts.resolutions, outcome=1 - facts.resolutions.outcome),
    )

    def get_state(suite):
        until = suite.settled_until
        drift = suite.get_detector("CalibrationDrift")
        states = (*suite.miscalibration.get_state(until), *drift.get_state(until))
        accuracy = suite.get_detector("TooGoodToBeTrue").get_accuracy(until)
        detections = [suite.get_detector(name).evaluate(until) for name in DETECTORS]
        return until, states, detections, accuracy and accuracy.brier

    days = np.arange(10, 330) * DAY
    [replayed] = build_replay_suites(
        ReplayAggregator(Monitor()).aggregate(facts, days[-1]), Monitor(), days[-1]
    )
    states = {day: get_state(replayed.advance(day)) for day in days.tolist()}
    assert any(state[1][6] for state in states.values())
    for day in days[::11].tolist():
        assert states[day] == get_state(build_detector_suite(evaluate_facts(facts, Monitor(), day)[0]))
