"""Overdue bounds, tempering, the coverage e-detector and `SkillDropped`, on simulations."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from benchmarks import early_worlds, worlds
from benchmarks.outcomes import build_replay_suite, find_first_day
from calibd.alerts.rules.coverage import evaluate_coverage_rules
from calibd.calibration.arrays.table import DAY, Table, concatenate
from calibd.calibration.detectors.dependence import estimate_inflation
from calibd.calibration.detectors.registry import DETECTORS
from calibd.calibration.detectors.suite import build_detector_suite
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring.weekly_steps import compute_weekly_steps
from tests.support.evaluation import evaluate_facts


def make_rng(seed=1):
    return np.random.default_rng(seed)


def evaluate_case(case, day):
    [result] = evaluate_facts(case.facts, case.monitor, day * DAY)
    return result


def detect(case, day, name):
    suite = build_detector_suite(evaluate_case(case, day))
    return suite.get_detector(name).evaluate(suite.settled_until)


def test_gross_fault_fires_within_ten_days_despite_overdue_question():
    case = worlds.simulate_overdue_question(make_rng())
    assert 100 < find_first_day(case, "Miscalibrated", range(90, 125)) <= 110
    result = evaluate_case(case, 125)
    assert result.settled_until // DAY == 99
    assert (result.verdict.finding, result.verdict.unsettled_count, result.verdict.awaited_count) == (
        "overconfident",
        26 * 20,
        1,
    )


def test_early_yes_outcomes_raise_no_alarm_while_no_outcomes_are_awaited():
    questions = worlds.draw_questions(make_rng(), np.arange(1200) // 20)
    is_late = (questions.outcome == 0) & (questions.due_at > 35 * DAY)
    case = worlds.build_case(questions.assign(published_at=questions.published_at + is_late * 28 * DAY))
    assert not any(detect(case, 60, name).is_triggered for name in DETECTORS)
    assert evaluate_case(case, 60).verdict.finding == "calibrated"


def test_bounded_level_is_below_peak_level_of_every_resolution():
    questions = worlds.draw_faulty_questions(make_rng(), 2, 1, days=np.arange(120) // 10, start=0)

    def get_suite(outcomes):
        outcome = questions.outcome.copy()
        outcome[[5, 47]] = outcomes
        return build_detector_suite(
            evaluate_case(worlds.build_stated_case(questions.assign(outcome=outcome)), 13)
        )

    suite = get_suite([np.nan, np.nan])
    bounded = suite.miscalibration.evaluate(suite.settled_until)
    assert bounded.is_triggered and not suite.miscalibration.get_state(suite.settled_until).firing
    for outcomes in product((0, 1), repeat=2):
        assert bounded.level <= max(
            level for _, level in get_suite(outcomes).miscalibration.list_levels(13 * DAY)
        )


def test_weekly_steps_match_worked_example():
    forecasts = Table(
        question=np.zeros(4, dtype=int),
        forecaster=np.zeros(4, dtype=int),
        reason=np.zeros(4, dtype=int),
        published_at=np.array([1, 3, 8, 22]) * DAY,
        value=np.array([0.5, 0.75, 0.25, 0.375]),
    )
    columns = compute_weekly_steps(forecasts[:1].assign(due_at=np.array([23 * DAY])), forecasts)
    assert columns["steps"][0, :5].tolist() == [0.125, 0, -0.5, 0.25, 0]
    assert columns["latest"].tolist() == [0.375]


def test_inflation_recovers_variance_ratio_and_ignores_bias_and_jump():
    noise, squares = make_rng().normal(size=2000), np.ones(2000)
    assert estimate_inflation(2 * noise, squares) == pytest.approx(4, rel=0.1)
    faulty = noise[:100] + 5 * (np.arange(100) > 50) + 40 * (np.arange(100) == 50)
    assert estimate_inflation(faulty, squares[:100]) == 1


def test_correlated_due_days_raise_no_alarm_once_dependence_is_known():
    rng, days = make_rng(), np.arange(30 * 500) // 30
    draws = worlds.ndtr(np.sqrt(0.5) * (rng.normal(size=500)[days] + rng.normal(size=len(days))))
    case = worlds.build_case(worlds.draw_questions(rng, days, uniform_draws=draws))
    states = build_detector_suite(evaluate_case(case, 501)).miscalibration.list_states(501 * DAY)
    assert max(state.level for state in states[200:]) < 0.5


def test_resumed_and_replayed_detectors_match_fresh_ones():
    """The world has shared news, late outcomes, a crowd on every other question, and a fault."""
    rng = make_rng()
    world = early_worlds.simulate_news(rng, 420, lifetimes=(5, 40), shared_variance=0.3)
    first_values = world.forecasts.value[world.forecasts.runs("question").starts]
    world = replace(world, questions=world.questions.assign(crowd=first_values))
    facts = early_worlds.build_case(early_worlds.inject_fault(world, "inverted", rng, start=250)).facts
    crowd = facts.crowds["simulation"]
    crowd = replace(crowd, forecasts=crowd.forecasts[::2])
    case = worlds.Case(replace(facts, crowds={"simulation": crowd}), Monitor(max_brier=0.3))
    replayed, previous, triggered = build_replay_suite(case, 420), None, set()
    for day in range(60, 421, 30):
        result = evaluate_case(case, day)
        fresh, resumed = build_detector_suite(result), build_detector_suite(result)
        if previous:
            is_changed = facts.resolutions.published_at > previous.at
            resumed.resume(previous, facts.versions.due_at[is_changed].min())
        for name in DETECTORS:
            first, *others = (
                suite.get_detector(name).evaluate(suite.settled_until)
                for suite in (fresh, resumed, replayed.advance(day * DAY))
            )
            assert others == [first, first]
            triggered |= {name} if first.is_triggered else set()
        previous = resumed
    assert triggered >= {"Miscalibrated", "SkillDropped"}
    assert fresh.miscalibration._dependence.inflation.max() > 2


def test_coverage_level_matches_manual_recursion():
    case = worlds.simulate_hub(make_rng(), [0.6, 0.6, 0.6])
    bets, wealth = evaluate_case(case, 21).rows.bets, np.zeros(3)
    outcomes = case.facts.resolutions.outcome.reshape(3, 52)
    for share in (np.abs(outcomes - 100) > worlds.ndtri(0.8)).mean(axis=1):
        wealth = (wealth + 7 / 365.25) * (1 + np.array([0.3, 0.6, 0.9]) * (min(share, 0.5) / 0.1 - 1))
    assert len(bets) == 3 * 52
    assert detect(case, 21, "CoverageLow").level == pytest.approx(wealth.mean() / 20)


def list_coverage_states(coverages):
    """Return the severity with which `CoverageLow` fires after each week, or None."""
    suite = build_replay_suite(
        worlds.simulate_hub(make_rng(), coverages, correlation=0.3), 7 * len(coverages)
    )
    states = [None]
    for week in range(len(coverages)):
        [result] = evaluate_coverage_rules("m", [suite.advance(7 * (week + 1) * DAY)], [suite], 0.65, {})
        states.append(result.severity if result.starts else states[-1] if result.holds else None)
    return states[1:]


def test_coverage_of_75_percent_pages_once_and_clears_after_fix():
    states = list_coverage_states([0.95] * 10 + [0.75] * 40 + [0.95] * 30)
    first = states.index("critical")
    assert 10 < first < 25 and set(states[first:50]) == {"critical"} and states[-1] is None


def test_two_bad_weeks_only_warn():
    assert set(list_coverage_states([0.95] * 10 + [0.1] * 2 + [0.95] * 10)) == {None, "warning"}


@pytest.mark.parametrize(
    ("options", "max_brier", "is_critical", "expected_text"),
    [
        ({}, None, False, "in the baseline. The forecaster got worse"),
        ({"crowd": 0.95}, None, True, "against the crowd's 0.1"),
        ({"start": 0}, 0.2, True, "max_brier of 0.2"),
    ],
)
def test_skill_loss_fires_within_150_outcomes(options, max_brier, is_critical, expected_text):
    case = replace(
        worlds.simulate_skill_loss(make_rng(), count=1500, **options), monitor=Monitor(max_brier=max_brier)
    )
    start_day = options.get("start", 500) // 3
    assert not start_day or not detect(case, start_day, "SkillDropped").holds
    suite = build_detector_suite(evaluate_case(case, start_day + 50))
    detector = suite.get_detector("SkillDropped")
    detection = detector.evaluate(suite.settled_until)
    assert (detection.is_triggered, detection.is_critical) == (True, is_critical)
    assert expected_text in detector.explain(suite.settled_until).text
    assert detect(case, 500, "SkillDropped").is_triggered  # the baseline does not absorb the fault
    assert not detect(case, 500, "Miscalibrated").is_triggered


@pytest.mark.parametrize("crowd", [0.3, 0.95])
def test_skill_is_quiet_if_questions_get_harder_for_crowd_too(crowd):
    case = worlds.simulate_skill_loss(make_rng(), count=2000, crowd=crowd, is_harder=True)
    assert not detect(case, 660, "SkillDropped").holds
    assert detect(worlds.Case(replace(case.facts, crowds={})), 660, "SkillDropped").is_triggered


def test_crowd_claim_ignores_later_prices():
    case = worlds.simulate_skill_loss(make_rng(), count=6, crowd=0.5)
    crowd = case.facts.crowds["simulation"]
    later = crowd.forecasts.assign(published_at=crowd.forecasts.published_at + 1, value=np.ones(6))
    prices = concatenate([crowd.forecasts[1:], later]).sorted_by("question", "published_at")
    facts = replace(case.facts, crowds={"simulation": replace(crowd, forecasts=prices)})
    claims = evaluate_case(worlds.Case(facts), 9).rows.bets.crowd_claim
    np.testing.assert_array_equal(claims, [np.nan, *crowd.forecasts.value[1:]])
