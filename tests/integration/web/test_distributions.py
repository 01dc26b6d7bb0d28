"""Distributions by skill: the API route, the page and the standalone report."""

from datetime import date, timedelta

import numpy as np
import pytest
from scipy.stats import norm

from calibd.calibration.analyses.shared_axis import Distribution, build_shared_axis
from calibd.store.connection.database import Database
from calibd.store.records import build_options_axis, build_quantile_axis
from tests.support.site import serve_site
from tests.support.weekly_hub import LEVELS, WeeklySource

ROUNDS = [str(date(2017, 10, 7) + timedelta(7 * week)) for week in range(12)]
WEEKS = [str(week) for week in (*range(40, 53), *range(1, 21))]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """`early` is the best model for six weeks, and then the worst."""
    source, generator = WeeklySource(tmp_path_factory.mktemp("hub")), np.random.default_rng(0)
    for week, round_ in enumerate(ROUNDS):
        biases = {"early": 0 if week < 6 else 90, "steady": 10, "<b>wide</b>": 20}
        for location in ("01", "02", "US"):
            key = source.add_hub_question(week, generator.normal(100, 5), location=location, round=round_)
            for name, bias in biases.items():
                source.add_forecast(
                    key, norm.ppf(LEVELS, 100 + bias, 5), build_quantile_axis(LEVELS), by=name
                )
            source.add_forecast(key, norm.ppf(LEVELS, 100, 1), build_quantile_axis(LEVELS), by="late", days=1)
    key = source.add_hub_question(20, ["2"], horizon=15, target="peak week", round=ROUNDS[5])
    for name in ("steady", "early"):
        source.add_forecast(key, np.full(33, 1 / 33), build_options_axis(WEEKS, ordered=True), by=name)
    return source.flush()


@pytest.fixture(scope="module")
def hub_site(hub):
    with Database(str(hub.path)) as database, serve_site(database) as running_site:
        yield running_site


@pytest.mark.parametrize(("week", "best"), [(5, "early"), (11, "steady")])
def test_skill_is_that_of_the_leaderboard_at_the_cut_off(hub, hub_site, week, best):
    response = hub_site.get_json("distributions", round=ROUNDS[week])
    options = ("--json", "--target", "cases", "--truth", "first", "--as-of", response["closes_at"])
    (board,) = hub.run("leaderboard", *options).json["boards"]
    expected = {entry["forecaster"]: entry["skill"]["wis"]["relative"]["value"] for entry in board["entries"]}
    assert {row["forecaster"]: row["skill"] for row in response["forecasts"]} == pytest.approx(expected)
    assert response["forecasts"][0]["forecaster"] == best
    assert len(response["forecasts"][0]["skill_history"]) == week + 1
    assert (response["location"], response["excluded"]) == ("US", {"late": "published_late"})


def test_past_view_has_no_outcome_and_no_later_round(hub_site):
    present = hub_site.get_json("distributions", round=ROUNDS[5])
    past = hub_site.get_json("distributions", as_of=present["closes_at"])
    assert (past["round"], past["truth"]) == (ROUNDS[5], None)
    assert present["truth"]["value"] == pytest.approx(100, abs=20)
    assert [row["skill"] for row in past["forecasts"]] == [row["skill"] for row in present["forecasts"]]


def test_peak_week_uses_the_calendar_and_the_other_targets_skill(hub_site):
    response = hub_site.get_json("distributions", target="peak week")
    assert (response["skill_basis"], response["forecasts"][0]["forecaster"]) == ("all_targets", "early")
    page = hub_site.get("/distributions", target="peak week").text
    assert "week ending 13 Jan 2018" in page  # MMWR week 2
    assert ">Nov</text>" in page


def test_page_overlays_the_chosen_forecasters_and_is_linked(hub, hub_site, tmp_path):
    page = hub_site.get("/distributions", round=ROUNDS[3], overlay=["early", "<b>wide</b>"]).text
    assert page.count('class="plot strip"') == 3
    assert '<li class="second">&lt;b&gt;wide' in page or '<li class="first">&lt;b&gt;wide' in page
    assert "<b>wide" not in page
    assert f"round={ROUNDS[4]}" in page
    assert "there is no round" in hub_site.get("/distributions", round="x").text
    assert "distributions?source=s" in hub_site.get("/report", source="s").text
    assert hub.run("report", "--html", path := tmp_path / "report.html").code == 0
    assert path.read_text().count('class="plot strip"') == 3 + 2


def test_kinds_of_one_distribution_share_their_cell_probabilities():
    starts = np.arange(0, 200, 2)
    cdf_axis = {"kind": "cdf", "low": 0, "high": 200, "zero_point": None}
    distributions = [
        Distribution({"kind": "quantile", "levels": LEVELS}, norm.ppf(LEVELS, 100, 10)),
        Distribution({"kind": "sample"}, norm.ppf(np.arange(0.5, 2000) / 2000, 100, 10)),
        Distribution(cdf_axis, norm.cdf(np.arange(201), 100, 10)),
        Distribution(
            {"kind": "categorical", "ordered": True, "options": [*map(str, starts)]},
            norm.cdf(starts + 2, 100, 10) - norm.cdf(starts, 100, 10),
        ),
    ]
    shared = build_shared_axis(distributions, 130)
    assert shared.edges[0] < 80 < 130 < shared.edges[-1]
    for probabilities, quantiles in zip(shared.probabilities, shared.quantiles, strict=True):
        assert probabilities == pytest.approx(np.diff(norm.cdf(shared.edges, 100, 10)), abs=0.004)
        assert quantiles == pytest.approx(norm.ppf([0.05, 0.25, 0.5, 0.75, 0.95], 100, 10), abs=0.1)
