"""Test the early detectors on simulated facts, without a database."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, ndtr, ndtri

from benchmarks import early_worlds
from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.detectors.early.features import compute_features
from calibd.calibration.detectors.early.ranks import compute_normal_scores, count_earlier_smaller
from calibd.calibration.detectors.early.series import build_series, unpack_points
from calibd.calibration.detectors.early.suite import EarlySuite
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from tests.support.simulated_facts import build_facts

FAULT_DAY, DAY_COUNT = 150, 260
FAULT_DATE = "1970-05-31"
LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]
GRID = np.linspace(-8, 8, 81)
AXES = {
    "categorical": {"kind": "categorical", "options": ["b", "a", "c"], "other": None, "ordered": False},
    "quantile": {"kind": "quantile", "levels": LEVELS},
    "cdf": {"kind": "cdf", "low": -8, "high": 8, "zero_point": None},
}


def simulate_world(name, fault=None, *, days=DAY_COUNT, **options):
    rng = np.random.default_rng(0)
    world = early_worlds.WORLDS[name](rng, days, **options)
    return early_worlds.inject_fault(world, fault, rng, start=FAULT_DAY) if fault else world


def simulate_facts(name, fault=None, **options):
    return early_worlds.build_case(simulate_world(name, fault, **options)).facts


def build_suite(facts, day=DAY_COUNT, **settings):
    monitor = Monitor(**settings)
    series = build_series(facts.as_of(day * DAY), monitor)
    return EarlySuite(series, monitor, KINDS[series.kind[0]], day * DAY)


def list_firing_days(suite, last_day=DAY_COUNT):
    """Return the days on which each alert fires, counted from the fault."""
    firing = {}
    for day in sorted(suite.list_firing_days() & set(range(last_day + 1))):
        for name, detector in suite.select_detectors(day * DAY).items():
            if detector.evaluate(day * DAY).is_triggered:
                firing.setdefault(name, []).append(day - FAULT_DAY)
    return firing


def read_state(suite, day):
    detections = {
        name: detector.evaluate(day * DAY) for name, detector in suite.select_detectors(day * DAY).items()
    }
    explanations = [
        detector.explain(day * DAY)
        for name, detector in suite.select_detectors(day * DAY).items()
        if detections[name].is_triggered
    ]
    return detections, explanations


def pack_rows(matrix):
    return np.array([row.tobytes() for row in np.asarray(matrix, dtype=float)], dtype=object)


def convert_to_vectors(facts, kind, *, width_after=1):
    """Return `facts` with each probability p as options, or as a normal distribution of mean probit(p)."""
    forecasts, resolutions = facts.forecasts, facts.resolutions
    p = np.clip(forecasts.value, 1e-6, 1 - 1e-6)[:, None]
    width = np.where(forecasts.published_at >= FAULT_DAY * DAY, width_after, 1)[:, None]
    width = width * (1 + forecasts.question[:, None] % 7 / 10)
    vectors = {
        "categorical": lambda: np.hstack([p, 0.7 * (1 - p), 0.3 * (1 - p)]),
        "quantile": lambda: ndtri(p) + width * ndtri(LEVELS),
        "cdf": lambda: ndtr((GRID - ndtri(p)) / width),
    }[kind]()
    return replace(
        facts,
        axes={1: AXES[kind]},
        forecasts=forecasts.assign(
            value=p[:, 0] * np.nan, axis=forecasts.axis + 1, vector=pack_rows(vectors)
        ),
        resolutions=resolutions[:0],
        crowds={name: convert_to_vectors(crowd, kind) for name, crowd in facts.crowds.items()},
    )


@pytest.mark.parametrize("count", [0, 1, 2, 7, 64, 301])
def test_count_earlier_smaller_matches_brute_force(count):
    ranks = np.random.default_rng(count).permutation(count)
    assert count_earlier_smaller(ranks).tolist() == [
        (ranks[:index] < rank).sum() for index, rank in enumerate(ranks)
    ]


@pytest.mark.parametrize(
    ("world", "fault", "name", "max_days", "text"),
    [
        ("daily_news", "too_high", "ForecastsJumped", 1, f"changed abruptly on {FAULT_DATE}"),
        ("daily_news", "noisy", "ForecastsJumped", 1, "updates moved by"),
        ("daily_news", "frozen", "ForecastsFrozen", 3, f"stopped changing since {FAULT_DATE}: 100%"),
        ("daily_news", "overconfident", "UpdatesDrift", 100, "disagree with earlier forecasts since"),
        ("single_forecasts", "stuck", "ForecastsChanged", 7, "have changed since about"),
        ("single_forecasts", "stuck_at_median", "ForecastsChanged", 7, "previous question's forecast is 0 "),
        ("single_forecasts", "inverted", "ForecastsChanged", 25, "median probability is 0."),
        ("better_crowd", "overconfident", "DivergedFromCrowd", 20, "relation to the crowd has changed"),
    ],
)
def test_fault_fires_once_and_in_time(world, fault, name, max_days, text):
    suite = build_suite(simulate_facts(world, fault))
    days = list_firing_days(suite)[name]
    assert 0 < days[0] <= max_days
    assert days == list(range(days[0], days[-1] + 1))
    assert 14 <= len(days) <= 20 if name == "ForecastsJumped" else days[-1] == DAY_COUNT - FAULT_DAY
    time = (FAULT_DAY + days[0]) * DAY
    detector = suite.select_detectors(time)[name]
    assert text in detector.explain(time).text
    assert len(detector.explain(time).questions) == 5
    assert abs(detector.compare(time).since // DAY - FAULT_DAY) <= (30 if name == "UpdatesDrift" else 5)


@pytest.mark.parametrize("world", ["daily_news", "noisy_by_date", "weekly_shared_news", "worse_crowd"])
def test_fault_free_world_fires_nothing(world):
    assert not build_suite(simulate_facts(world)).list_firing_days()


@pytest.mark.parametrize(
    ("world", "settings", "expected"),
    [
        ("daily_news", {}, ["ForecastsJumped", "ForecastsFrozen", "UpdatesDrift", "ForecastsChanged"]),
        ("single_forecasts", {"forecasts_changed": False}, []),
        ("better_crowd", {}, ["DivergedFromCrowd"]),
        ("better_crowd", {"forecasts_changed": True}, ["DivergedFromCrowd", "ForecastsChanged"]),
    ],
)
def test_detectors_apply_only_with_their_data(world, settings, expected):
    assert (
        list(build_suite(simulate_facts(world, days=20), 20, **settings).select_detectors(20 * DAY))
        == expected
    )


def test_bias_from_the_first_day_disagrees_with_the_crowd():
    world = early_worlds.inject_fault(simulate_world("better_crowd"), "too_high", None, start=0)
    suite = build_suite(early_worlds.build_case(world).facts, 70)
    _, [explanation] = read_state(suite, 70)
    assert "disagrees with the crowd since about 1970-01-0" in explanation.text


def test_outage_is_not_a_jump():
    world = simulate_world("daily_news")
    world = world.select_updates((world.forecasts.day < FAULT_DAY) | (world.forecasts.day >= FAULT_DAY + 12))
    assert not build_suite(early_worlds.build_case(world).facts).list_firing_days()


def test_alert_clears_after_the_fault_is_fixed():
    sound, faulty = (simulate_world("single_forecasts", fault) for fault in (None, "stuck"))
    values = np.where(sound.forecasts.day < FAULT_DAY + 10, faulty.forecasts.value, sound.forecasts.value)
    facts = early_worlds.build_case(replace(sound, forecasts=sound.forecasts.assign(value=values))).facts
    days = list_firing_days(build_suite(facts))["ForecastsChanged"]
    assert days == list(range(days[0], days[-1] + 1))
    assert 10 < days[-1] < 90


def test_alert_clears_when_forecasts_end():
    suite = build_suite(simulate_facts("single_forecasts", "stuck"), 500)
    assert max(suite.list_firing_days()) == DAY_COUNT + 59


@pytest.mark.parametrize(("world", "fault"), [("daily_news", "too_high"), ("single_forecasts", "inverted")])
def test_evidence_starts_at_baseline_from(world, fault):
    suite = build_suite(simulate_facts(world, fault), FAULT_DAY + 40, baseline_from=FAULT_DAY * DAY + 1)
    assert not suite.select_detectors(FAULT_DAY * DAY)
    assert suite.select_detectors((FAULT_DAY + 40) * DAY)
    assert not suite.list_firing_days()


def test_group_counts_once():
    facts = simulate_facts("single_forecasts", "stuck")
    group = np.where(facts.versions.opened_at >= FAULT_DAY * DAY, 0, -1)
    grouped = replace(facts, groups=["event"], versions=facts.versions.assign(group=group))
    assert not build_suite(grouped).list_firing_days()


@pytest.mark.parametrize(("world", "fault"), [("daily_news", "overconfident"), ("better_crowd", "too_low")])
def test_resumed_and_replayed_states_equal_a_fresh_evaluation(world, fault):
    facts = simulate_facts(world, fault, rate=2)
    # Events are dated long before they are announced, which must not change earlier days.
    facts = replace(
        facts, resolutions=facts.resolutions.assign(happened_at=facts.resolutions.published_at - 20 * DAY)
    )
    replay, previous = build_suite(facts), build_suite(facts, 1)
    for day in (40, 41, 41, 149, 151, 190, 250, 170):
        resumed = build_suite(facts, day)
        resumed.resume(previous)
        assert read_state(resumed, day) == read_state(build_suite(facts, day), day) == read_state(replay, day)
        previous = resumed


def test_resume_recomputes_from_a_backfilled_day():
    facts = simulate_facts("daily_news", "overconfident", rate=2)
    previous = build_suite(
        replace(facts, forecasts=facts.forecasts[facts.forecasts.published_at // DAY != 120])
    )
    previous_state, resumed = read_state(previous, DAY_COUNT), build_suite(facts)
    resumed.resume(previous)
    assert previous_state != read_state(resumed, DAY_COUNT) == read_state(build_suite(facts), DAY_COUNT)


def test_series_keeps_the_first_forecast_of_each_day_until_the_resolution():
    hours = np.array([1, 5, 25, 30, 73, 97])
    questions = Table(
        **{
            name: np.array([value])
            for name, value in {
                "question": 0,
                "opened_at": 0,
                "due_at": 9 * DAY,
                "published_at": 4 * DAY,
                "outcome": 1.0,
            }.items()
        }
    )
    forecasts = Table(question=hours * 0, made_at=hours * DAY // 24, value=np.arange(1, 7) / 8)
    series = build_series(build_facts(questions, forecasts), Monitor())
    points = unpack_points(series)
    assert (points.day.tolist(), points.probability.tolist()) == ([0, 1, 3], [1 / 8, 3 / 8, 5 / 8])
    assert (series.closed_day.tolist(), series.outcome.tolist(), len(series.points[0])) == ([4], [1], 24)


@pytest.mark.parametrize(
    ("kind", "vector", "expected"),
    [
        ("categorical", [0.5, 0.2, 0.3], [np.log(0.5), np.log(2), np.log(2)]),
        ("quantile", [0, 1, 2, 5, 9], [2, -np.log(4), 0.5]),
        ("cdf", ndtr((GRID - 1) / 2), [1, -np.log(2 * 1.34898), 0]),
    ],
)
def test_features_match_worked_examples(kind, vector, expected):
    forecasts = Table(value=np.array([np.nan]), axis=np.array([1]), vector=pack_rows([vector]))
    features = compute_features(forecasts, {1: AXES[kind]})
    assert [*features.location, *features.confidence, *features.skew] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", AXES)
def test_vector_series_tracks_one_event_to_its_outcome(kind):
    facts = simulate_facts("daily_news", days=5)
    resolutions = facts.resolutions.assign(
        label=np.full(len(facts.resolutions), json.dumps(["b"]), dtype=object)
    )
    vectors = replace(convert_to_vectors(facts, kind), resolutions=resolutions)
    series, first = build_series(vectors, Monitor()), facts.forecasts.runs("question")
    p, width = np.clip(facts.forecasts.value, 1e-6, 1 - 1e-6), 1 + np.arange(len(series)) % 7 / 10
    if kind == "categorical":
        is_b = p[first.starts] >= 0.7 * (1 - p[first.starts])
        expected, outcome = np.where(first.repeat_per_row(is_b), p, 0.7 * (1 - p)), is_b
    else:
        threshold = ndtri(p[first.starts]) + width * ndtri(np.where(series.seed & 1, 0.8, 0.2))
        expected = ndtr((first.repeat_per_row(threshold) - ndtri(p)) / first.repeat_per_row(width))
        outcome = resolutions.outcome <= threshold
    assert unpack_points(series).probability == pytest.approx(expected, abs=1e-4)
    assert series.outcome.tolist() == outcome.tolist()


@pytest.mark.parametrize("kind", AXES)
@pytest.mark.parametrize(
    ("world", "fault", "name", "max_days"),
    [
        ("constant_hazard", "noisy", "ForecastsJumped", 1),
        ("constant_hazard", "frozen", "ForecastsFrozen", 3),
        ("single_forecasts", "stuck", "ForecastsChanged", 10),
        ("better_crowd", "inverted", "DivergedFromCrowd", 20),
    ],
)
def test_vector_forecasts_fire(kind, world, fault, name, max_days):
    facts = simulate_facts(world, fault, days=FAULT_DAY + 20, lifetimes=(20, 40)).as_of(
        (FAULT_DAY + 20) * DAY
    )
    suite = build_suite(convert_to_vectors(facts, kind), FAULT_DAY + 20)
    assert 0 < list_firing_days(suite)[name][0] <= max_days


def test_narrower_intervals_change_the_shape():
    suite = build_suite(convert_to_vectors(simulate_facts("single_forecasts"), "quantile", width_after=0.5))
    _, [explanation] = read_state(suite, FAULT_DAY + 10)
    assert f"since about {FAULT_DATE}: the median interquartile range is 0." in explanation.text


def test_comparison_has_the_shares_before_and_after():
    world = simulate_world("single_forecasts")
    values = np.where(
        world.forecasts.day < FAULT_DAY, world.forecasts.value, expit(logit(world.forecasts.value) + 9)
    )
    facts = early_worlds.build_case(replace(world, forecasts=world.forecasts.assign(value=values))).facts
    time = (FAULT_DAY + 20) * DAY
    comparison = build_suite(facts).select_detectors(time)["ForecastsChanged"].compare(time)
    days, since = world.forecasts.day, comparison.since // DAY
    assert comparison.after_count == np.count_nonzero((since <= days) & (days < FAULT_DAY + 20))
    assert comparison.before_count == np.count_nonzero((since - 90 <= days) & (days < since))
    assert (sum(comparison.before), sum(comparison.after)) == pytest.approx((1, 1))
    assert max(comparison.after) > 0.9 > 0.5 > max(comparison.before)


def test_normal_scores_lie_within_each_rank_and_are_uniform_under_ties():
    values, seeds = np.random.default_rng(0).integers(0, 4, 2000) * 1.0, np.arange(2000)
    scores = compute_normal_scores(values, values[:0], seeds)
    for index, position in enumerate(ndtr(scores[:100])):
        assert (
            (values[: index + 1] < values[index]).mean()
            < position
            < (values[: index + 1] <= values[index]).mean()
        )
    assert np.quantile(ndtr(scores), [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.03)
    assert compute_normal_scores(values[700:], values[:700], seeds[700:]).tolist() == scores[700:].tolist()


def test_second_fault_is_dated_from_its_own_start():
    world = simulate_world("single_forecasts", days=420)
    days = world.forecasts.day
    values = np.where(((days >= 100) & (days < 140)) | (days >= 400), 0.5, world.forecasts.value)
    facts = early_worlds.build_case(replace(world, forecasts=world.forecasts.assign(value=values))).facts
    suite = build_suite(facts, 420)
    assert {120, 420} <= suite.list_firing_days() - {399}
    assert 399 not in suite.list_firing_days()
    assert (
        abs(suite.select_detectors(420 * DAY)["ForecastsChanged"].compare(420 * DAY).since // DAY - 400) <= 3
    )


def test_evidence_does_not_survive_a_long_pause():
    world = simulate_world("single_forecasts")
    days = world.forecasts.day
    forecasts = world.forecasts.assign(
        value=np.where((days >= 100) & (days < 120), 0.5, world.forecasts.value)
    )
    facts = early_worlds.build_case(replace(world, forecasts=forecasts[(days < 120) | (days >= 200)])).facts
    assert max(build_suite(facts).list_firing_days()) == 179
