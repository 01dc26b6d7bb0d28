"""The research questions on simulated crowds. `benchmarks.crowd_research` has the long runs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr, ttest_ind

from benchmarks.crowd_research import CASES, CrowdModel
from calibd.calibration.analyses import participants
from calibd.calibration.arrays.table import Table
from calibd.calibration.scoring.quantile import compute_wis
from calibd.calibration.stats.panel import estimate_slope
from tests.support.hub_slices import GERMAN, extract_slice

ANALYSES = [case[0] for case in CASES]
CASE_IDS = [analyse.__name__ for analyse in ANALYSES]
SMALL = CrowdModel(12, 12, location_count=2, share=2, attendance=(0.7, 1), late_share=0.2)
LARGE = CrowdModel(50, 40)


@pytest.mark.parametrize("case", CASES, ids=CASE_IDS)
def test_false_positive_rate_is_near_five_percent(case):
    analyse, nuisance, *_ = case
    signs = [analyse(replace(SMALL, **nuisance).simulate(seed)).sign for seed in range(60)]
    assert signs.count(0) >= 45
    assert signs.count(1) + signs.count(-1) <= 7  # the 99th percentile at a rate of 5%


@pytest.mark.parametrize("case", CASES, ids=CASE_IDS)
def test_effect_is_found(case):
    analyse, nuisance, effect, expected_sign = case
    assert analyse(replace(LARGE, **nuisance | effect).simulate(0)).sign == expected_sign


def test_anchoring_estimate_is_the_simulated_weight():
    finding = participants.estimate_anchoring(replace(LARGE, anchoring=0.3).simulate(0))
    assert finding.value == pytest.approx(0.3, abs=0.05)


def test_learning_is_found_when_everyone_has_equal_experience():
    rows = CrowdModel(8, 40, attendance=(1, 1), late_share=0, learning=1.5).simulate(0)
    finding = participants.estimate_learning(rows)
    assert (finding.sign, finding.reference) == (-1, "baseline")


def test_overconfident_experts_are_worse():
    assert participants.compare_experts(replace(LARGE, expert_width=0.3).simulate(0)).sign == 1


def test_experts_who_alone_cover_easy_questions_gain_nothing():
    rows = LARGE.simulate(0)
    is_easy = rows.question % 2 == 0
    easy_rows = rows.assign(wis=np.where(is_easy, rows.wis / 10, rows.wis))[rows.is_expert | ~is_easy]
    actual, expected = map(participants.compare_experts, (easy_rows, rows[~is_easy]))
    assert actual.interval == pytest.approx(expected.interval)


@pytest.mark.parametrize("analyse", ANALYSES)
def test_finding_does_not_depend_on_the_units_of_questions(analyse):
    rows = SMALL.simulate(0)
    factors = 10.0 ** (rows.question % 7 - 3)
    names = [name for name, column in rows.columns.items() if column.dtype == float]
    rescaled = rows.assign(**{name: rows.columns[name] * factors for name in names})
    assert analyse(rescaled).interval == pytest.approx(analyse(rows).interval)


def test_one_mistyped_forecast_does_not_hide_an_effect():
    rows = replace(LARGE, expert_noise=0.5).simulate(0)
    expected = participants.compare_experts(rows)
    rows.wis[np.argmax(rows.is_expert)] *= 1e6
    assert participants.compare_experts(rows).interval == pytest.approx(expected.interval, abs=0.01)


@pytest.mark.parametrize("analyse", ANALYSES)
def test_small_crowd_has_not_enough_data(analyse):
    rows = CrowdModel(attendance=(1, 1), late_share=0).simulate(0)
    for mask in (
        rows.round < 0,
        (rows.participant < 2) & (rows.round < 28),
        (rows.participant < 9) & (rows.round == 0),
    ):
        finding = analyse(rows[mask])
        assert (finding.value, finding.interval, finding.sign) == (None, None, None)


def test_consistency_is_spearman_correlation_of_halves_without_shared_target_dates():
    rows = SMALL.simulate(0)
    finding = participants.estimate_consistency(rows)
    assert finding.value == pytest.approx(spearmanr(list(finding.points.values())).statistic)
    # The later half starts at round 6, whose first target date is in week 7.
    changed = rows.assign(wis=np.where((rows.round < 42) & (rows.date >= 49), rows.wis[::-1], rows.wis))
    changed = changed.assign(wis=np.where(np.isnan(rows.wis), np.nan, changed.wis))
    assert participants.estimate_consistency(changed).value == pytest.approx(finding.value)


def test_slope_error_matches_t_test_when_only_participants_differ():
    skills = np.random.default_rng(0).normal(size=200)
    person, week = np.indices((200, 8)).reshape(2, -1)
    estimate = estimate_slope((person < 100) * 1.0, skills[person], [week], person, week)
    expected = ttest_ind(skills[:100], skills[100:]).confidence_interval()
    assert estimate.interval() == pytest.approx(tuple(expected), abs=0.002)


def load_german_crowd(shared):
    """Return the incident forecasts of 2020. They have no baseline medians."""
    root = extract_slice(shared, GERMAN)
    frame = pd.concat(map(pd.read_csv, sorted(root.glob("crowd-forecast/*/*.csv"))))
    frame = frame[frame["target"].str.contains("inc") & frame["quantile"].notna()]
    frame = frame.assign(
        **{
            name: pd.to_datetime(frame[column].str[:10])
            for name, column in (("round", "submission_date"), ("date", "target_end_date"))
        },
        target=frame["target"].str.split().str[-1],
    )
    index = ["board_name", "expert", "round", "date", "location", "target"]
    quantiles = frame.pivot_table("value", index, "quantile", "last")
    keys, levels = quantiles.index.to_frame(index=False), quantiles.columns.to_numpy()
    truth = {}
    for path in root.glob("data-truth/*/*Incident*.csv"):
        daily = pd.read_csv(path, parse_dates=["date"])
        for (location, date), value in (
            daily.groupby(["location", pd.Grouper(key="date", freq="W-SAT")])["value"].sum().items()
        ):
            truth[location, "case" if "Cases" in path.name else "death", date] = value
    outcomes, last_values = (
        np.array([truth[key] for key in zip(keys["location"], keys["target"], dates, strict=True)])
        for dates in (keys["date"], keys["round"] - pd.Timedelta(days=2))
    )
    medians, values, missing = quantiles[0.5].to_numpy(), quantiles.to_numpy(), np.full(len(keys), np.nan)
    return Table(
        participant=pd.factorize(keys["board_name"])[0],
        question=keys.groupby(index[2:]).ngroup().to_numpy(),
        **{name: keys[name].to_numpy("datetime64[D]").astype(int) for name in ("round", "date")},
        is_expert=keys["expert"].to_numpy(bool),
        median=medians,
        dispersion=compute_wis(values - medians[:, None], levels),
        wis=compute_wis(values - outcomes[:, None], levels),
        reference_error=np.abs(last_values - outcomes),
        **dict.fromkeys(("shown_median", "expected_median", "baseline_range"), missing),
    )


def test_german_crowd_of_2020_supports_no_claim(shared):
    rows = load_german_crowd(shared)
    findings = [analyse(rows) for analyse in ANALYSES]
    assert [finding.sign for finding in findings] == [None, None, None, 0]
    # Non-experts forecast in two of the eight rounds.
    assert [finding.round_count for finding in findings] == [len(set(rows.round[~rows.is_expert])), 0, 8, 8]
