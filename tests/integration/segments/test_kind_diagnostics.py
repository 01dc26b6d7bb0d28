"""AUC, adaptive bins, PIT histograms and vector recalibration, against references and known faults."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.metrics import brier_score_loss, roc_auc_score

from calibd.calibration.arrays.table import Table
from calibd.calibration.evaluation.ranking import RankedEvents
from calibd.store.connection.database import Database
from calibd.store.records import build_options_axis, build_quantile_axis, pack_vector, to_json
from calibd.store.times import DAY, HOUR, format_iso_time, parse_time
from tests.support.helpers import run_calibd, write_page
from tests.support.site import serve_site

START = parse_time("2025-01-01")
QUESTION_COUNT = 1200
END = START + 59 * DAY + 2 * HOUR  # 20 questions a day, of which those of the last day are open
LEVELS = np.array([0.05, *np.arange(1, 10) / 10, 0.95])


def write_source(database, source, forecasts, outcomes):
    keys = [f"q{index}" for index in range(QUESTION_COUNT)]
    opened_at = START + np.arange(QUESTION_COUNT) // 20 * DAY
    questions = pd.DataFrame({"question": keys, "opened_at": opened_at, "due_at": opened_at + 12 * HOUR})
    resolutions = pd.DataFrame(
        {"question": keys, "status": "resolved", "published_at": questions["due_at"], **outcomes}
    )
    forecasts = pd.DataFrame({"question": keys, "forecaster": "model", "made_at": opened_at, **forecasts})
    write_page(database, END, source, questions=questions, forecasts=forecasts, resolutions=resolutions[:-20])


def write_sources(database):
    """Store rare events, a classifier with doubled logits, and quantiles of a half and of the right width."""
    rng = np.random.default_rng(0)
    rare = rng.beta(0.4, 7, QUESTION_COUNT)
    events = (rng.random(QUESTION_COUNT) < rare) * 1.0
    write_source(database, "rare", {"value": rare}, {"outcome": events})
    logits = rng.normal(size=(QUESTION_COUNT, 3))
    classes, stated = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), softmax(2 * logits, axis=1)
    forecasts = {"axis": build_options_axis("abc"), "vector": list(map(pack_vector, stated))}
    write_source(database, "classes", forecasts, {"label": [to_json(["abc"[index]]) for index in classes]})
    observed = rng.normal(size=QUESTION_COUNT)
    for source, width in (("narrow", 0.5), ("calibrated", 1)):
        forecasts = {"axis": build_quantile_axis(LEVELS), "vector": pack_vector(width * norm.ppf(LEVELS))}
        write_source(database, source, forecasts, {"outcome": observed})
    return Table(rare=rare, events=events, classes=classes, stated=stated, observed=observed)[:-20]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("kinds") / "calibd.db"
    with Database(str(path)) as database:
        return path, write_sources(database)


def get_result(stored, command, source, *options):
    arguments = command, "--db", stored[0], "--source", source, "--json", *options
    return run_calibd(*arguments, clock=lambda: END).json["results"][0]


def compute_auc(value, outcome, weight, cluster):
    ones = np.ones(len(value), dtype=np.int64)
    rows = Table(
        kind=0 * ones, points=ones, first_point=np.arange(len(value)), outcome=outcome, cluster=cluster
    )
    return RankedEvents(rows, Table(value=value.astype(np.float32), grid=ones, weight=weight)).compute_auc()


def test_auc_respects_weights_ties_and_groups():
    rng = np.random.default_rng(1)
    value, weight, cluster = rng.random(400).round(2), rng.exponential(size=400), np.arange(400)
    outcome = (rng.random(400) < value) * 1.0
    auc = compute_auc(value, outcome, weight, cluster)
    assert auc.value == pytest.approx(roc_auc_score(outcome, value, sample_weight=weight), abs=1e-12)
    copies = compute_auc(*(np.tile(column, 5) for column in (value, outcome, weight, cluster)))
    assert copies.interval == pytest.approx(auc.interval)
    samples = rng.integers(400, size=(200, 400))
    resampled = [roc_auc_score(outcome[rows], value[rows], sample_weight=weight[rows]) for rows in samples]
    assert auc.interval == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.015)
    assert compute_auc(value, 0 * outcome, weight, cluster) is None


def test_bins_follow_rare_forecasts(stored):
    result, data = get_result(stored, "report", "rare"), stored[1]
    assert result["diagnostics"]["auc"]["value"] == pytest.approx(roc_auc_score(data.events, data.rare))
    assert result["curve"][0]["forecasts"] > 0.8 * len(data)
    curve = result["diagnostics"]["adaptive_curve"]
    assert sum(curve_bin["forecasts"] for curve_bin in curve) == len(data)
    for curve_bin in curve:
        values = data.rare.astype(np.float32)
        members = data[(values >= np.float32(curve_bin["low"])) & (values < np.float32(curve_bin["high"]))]
        assert curve_bin["forecasts"] == len(members) < 0.13 * len(data)
        assert curve_bin["observed"] == pytest.approx(members.events.mean())


def test_categorical_diagnostics_match_references(stored):
    diagnostics, data = get_result(stored, "report", "classes")["diagnostics"], stored[1]
    expected_auc = roc_auc_score(np.eye(3)[data.classes], data.stated, average="micro")
    assert diagnostics["auc"]["value"] == pytest.approx(expected_auc)
    parts = diagnostics["decomposition"]
    brier = parts["uncertainty"] - parts["discrimination"] + parts["miscalibration"]
    assert brier == pytest.approx(brier_score_loss(data.classes, data.stated))
    assert parts["uncertainty"] == pytest.approx(2 / 3)
    assert diagnostics["slope"]["interval"][1] < 0.7


def test_pit_histogram_counts_outcomes_between_deciles(stored):
    histogram = get_result(stored, "report", "narrow")["pit_histogram"]
    expected, _ = np.histogram(norm.cdf(stored[1].observed / 0.5), np.arange(11) / 10)
    assert [pit_bin["share"] for pit_bin in histogram] == pytest.approx(expected / expected.sum())


def test_recalibration_recovers_known_faults(stored):
    classes = get_result(stored, "recalibrate", "classes")
    assert classes["fit"]["slope"] == pytest.approx(0.5, abs=0.06)
    assert sum(classes["forecasts"][0]["recalibrated"].values()) == pytest.approx(1)
    narrow = get_result(stored, "recalibrate", "narrow")
    assert narrow["open_forecasts"] == 20
    assert list(narrow["forecasts"][0]["recalibrated"].values()) == pytest.approx(norm.ppf(LEVELS), abs=0.15)
    # The first fit has the 100 questions of five days, none of which is tested.
    assert narrow["tested_questions"] == classes["tested_questions"] == QUESTION_COUNT - 20 - 100
    calibrated = get_result(stored, "recalibrate", "calibrated")
    assert (calibrated["fit"], calibrated["forecasts"]) == (None, [])


def test_recalibration_of_a_past_view_uses_only_its_outcomes(stored):
    past = get_result(stored, "recalibrate", "narrow", "--as-of", format_iso_time(START + 30 * DAY + HOUR))
    assert past["forecasts"][0]["recalibrated"]["0.5"] == pytest.approx(
        np.sort(stored[1].observed[:600])[299]
    )


def test_text_and_pages_show_each_kind(stored):
    text = run_calibd("report", "--source=rare", "--source=narrow", "--db", stored[0], clock=lambda: END).out
    assert "flat if calibrated" in text
    assert "auc" in text
    assert "q0.95" in run_calibd("recalibrate", "--source=narrow", "--db", stored[0], clock=lambda: END).out
    with Database(str(stored[0])) as database, serve_site(database) as site:
        page = site.get("/report", source=["rare", "narrow"]).text
        assert all(heading in page for heading in ("PIT histogram", "ROC AUC", "log-odds axes"))
        assert (
            "raised to the power 0."
            in site.get("/recalibrate", source="classes", as_of=format_iso_time(END)).text
        )
