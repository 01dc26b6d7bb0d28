"""The facts stored from real hubs, compared with an independent parse of their files."""

import csv
import json
from collections import defaultdict
from datetime import date, timedelta
from functools import cache

import numpy as np
import pandas as pd
import pytest

from calibd.store.connection.database import Database
from calibd.store.times import parse_time
from tests.support import hub_slices
from tests.support.hub_slices import BINS, COVID, FLUSIGHT, GERMAN
from tests.support.small_hub import HubPoller

NOW = "2026-09-01T00:00:00Z"


@pytest.fixture(scope="module")
def import_slice(shared, tmp_path_factory):
    with Database(str(tmp_path_factory.mktemp("hubs") / "calibd.db")) as database:

        @cache
        def import_hub(name, get_path):
            poller = HubPoller(database, get_path(shared, name), f"{name}-{get_path.__name__}")
            poller.poll(NOW)
            return poller

        yield import_hub


def read_rows(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path).astype(object).map(str).to_dict("records")
    with path.open() as file:
        return [{name.lower(): cell for name, cell in row.items()} for row in csv.DictReader(file)]


def drop_unchanged(versions):
    return [
        version
        for previous, version in zip([(0, None), *versions], versions, strict=False)
        if version[1] != previous[1]
    ]


def collect_outcomes(poller):
    actual = defaultdict(list)
    for row in poller.load_facts()["resolutions"].itertuples():
        actual[row.question].append((row.published_at, row.outcome if pd.isna(row.label) else row.label))
    return actual


def test_every_flusight_quantile_version_is_stored_at_its_merge_time(shared, import_slice):
    expected = defaultdict(list)
    for version in hub_slices.read_history(shared, FLUSIGHT):
        forecasts = defaultdict(dict)
        for row in read_rows(hub_slices.extract_slice(shared, FLUSIGHT) / version["stored_at"]):
            if row["output_type"] == "quantile" and row["target"] == "wk inc flu hosp":
                cells = [row[name] for name in ("target", "location", "reference_date")]
                cells += [str(int(float(row["horizon"]))), row["target_end_date"], "quantile"]
                forecasts["|".join(cells)][float(row["output_type_id"])] = float(row["value"])
        for key, values in forecasts.items():
            vector = [values[level] for level in sorted(values)]
            expected[key, version["path"].split("/")[1]].append((parse_time(version["landed_at"]), vector))
    actual = defaultdict(list)
    table = (
        import_slice(FLUSIGHT, hub_slices.build_repository)
        .load_facts()["forecasts"]
        .sort_values("published_at")
    )
    for row in (
        table[table["question"].str.fullmatch(r"wk inc.*\|quantile")].dropna(subset="vector").itertuples()
    ):
        actual[row.question, row.forecaster].append((row.published_at, np.frombuffer(row.vector).tolist()))
    assert len(actual) > 8000
    assert actual == {key: drop_unchanged(versions) for key, versions in expected.items()}


def test_flusight_truth_matches_every_valid_commit(shared, import_slice):
    expected = defaultdict(list)
    for version in hub_slices.read_history(shared, FLUSIGHT, "truth-history"):
        if version["landed_at"] != "2024-11-27T17:01:18Z":
            for row in read_rows(hub_slices.extract_slice(shared, FLUSIGHT) / version["stored_at"]):
                value = None if row["value"] == "NA" else float(row["value"])
                expected[row["location"], row["date"]].append((parse_time(version["landed_at"]), value))
    poller = import_slice(FLUSIGHT, hub_slices.build_repository)
    counts = {key: history for key, history in collect_outcomes(poller).items() if key.startswith("wk inc")}
    assert len(counts) > 800
    assert counts == {key: drop_unchanged(expected[key.split("|")[1], key.split("|")[4]]) for key in counts}
    national = counts["wk inc flu hosp|US|2025-02-08|0|2025-02-08|quantile"]
    assert (national[0][1], national[-1][1]) == (48_796, 54_271)
    assert poller.get_rejects() == ["truth has two values for one observation"]


def test_derived_rate_changes_appear_with_counts_and_match_the_oracle(shared, import_slice):
    oracle = {
        (row["location"], row["horizon"], row["target_end_date"]): [row["output_type_id"]]
        for row in read_rows(hub_slices.extract_slice(shared, FLUSIGHT) / "target-data/oracle-output.csv")
        if row["output_type"] == "pmf" and row["oracle_value"] == "1"
    }
    actual = collect_outcomes(import_slice(FLUSIGHT, hub_slices.build_repository))
    derived = {key: history for key, history in actual.items() if "rate change" in key}
    assert len(derived) > 600
    assert any(len(history) > 1 for history in derived.values())
    for key, history in derived.items():
        _, location, round_, horizon, day, _ = key.split("|")
        assert json.loads(history[-1][1]) == oracle[location, horizon, day]
        assert history[0][0] == actual[f"wk inc flu hosp|{location}|{round_}|{horizon}|{day}|quantile"][0][0]


def test_default_grace_keeps_every_hub_ensemble_forecast(import_slice):
    facts = import_slice(FLUSIGHT, hub_slices.build_repository).load_facts()
    ensemble = facts["forecasts"].query("forecaster == 'FluSight-ensemble'")
    published_at = ensemble.groupby("question")["published_at"].min()
    assert len(published_at) > 1000
    assert (published_at <= facts["versions"].set_index("question")["closes_at"][published_at.index]).all()


def test_directory_truth_is_dated_by_as_of(shared, import_slice):
    expected = defaultdict(list)
    table = pd.read_parquet(hub_slices.extract_slice(shared, COVID) / "target-data/time-series.parquet")
    for row in table[table["target_end_date"] > date(2025, 8, 1)].sort_values("as_of").itertuples():
        published = parse_time(f"{row.as_of}T23:59:59.999999Z")
        expected[row.target, row.location, str(row.target_end_date)].append((published, row.observation))
    actual = collect_outcomes(import_slice(COVID, hub_slices.extract_slice))
    assert len(actual) > 1000
    assert actual == {
        key: drop_unchanged(expected[tuple(key.split("|")[i] for i in (0, 1, 4))]) for key in actual
    }


def test_weekly_polls_store_the_same_facts_as_one_import(shared, import_slice, tmp_path):
    single_import = import_slice(GERMAN, hub_slices.build_repository)
    weekly = HubPoller(single_import.database, tmp_path, "weekly")
    history = hub_slices.list_commits(shared, GERMAN)
    for start in range(0, len(history), 8):
        hub_slices.add_commits(tmp_path, history[start : start + 8])
        weekly.poll(NOW)
    assert weekly.get_forecasts() == single_import.get_forecasts()
    assert collect_outcomes(weekly) == collect_outcomes(single_import)


def test_german_weeks_and_forecasters_match_the_reference(shared, import_slice):
    poller = import_slice(GERMAN, hub_slices.build_repository)
    actual = collect_outcomes(poller)
    reference = read_rows(shared / "hubs/expected/de-pl-2020.rows.csv")
    names = ("target", "location", "reference_date", "horizon", "target_end_date")
    observed = [actual["|".join([*(row[name] for name in names), "quantile"])][-1][1] for row in reference]
    assert observed == [float(row["observed"]) for row in reference]
    forecasts = poller.load_facts()["forecasts"].drop_duplicates(["question", "forecaster"])
    forecasts = forecasts[forecasts["question"].str.split("|").str[4] <= "2020-11-21"]
    counts = forecasts[forecasts["question"].str.startswith("inc")]["forecaster"].value_counts().to_dict()
    crowd = read_rows(shared / "hubs/expected/de-pl-2020.crowd.summary.csv")
    assert counts == {row["model"]: int(row["n"]) for row in crowd}


def test_stored_bins_give_the_reference_single_bin_scores(shared, import_slice):
    poller = import_slice(BINS, hub_slices.extract_slice)
    facts, actual = poller.load_facts(), collect_outcomes(poller)
    scores = {}
    for row in facts["forecasts"].itertuples():
        target, location, round_, *_, week = row.question.split("|")
        assert (date.fromisoformat(round_) - timedelta(days=3)).isocalendar().week == int(week[14:])
        (winner,) = json.loads(actual[row.question][-1][1])
        probability = np.frombuffer(row.vector)[facts["axes"][row.axis]["options"].index(winner)]
        scores[row.forecaster, location, target, week[14:]] = np.log(max(probability, np.exp(-10)))
    for row in read_rows(shared / "hubs/expected/flusight-2017-18.rows.csv"):
        score = scores[row["model"], row["location"], row["target"], row["forecast_week"]]
        assert score == pytest.approx(float(row["log_score_single"]), rel=1e-9, abs=1e-12)
