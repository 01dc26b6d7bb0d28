"""Real hubs, imported from their git history, against the scores of scoringutils and the FluSight package."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from calibd.calibration.analyses.leaderboard import LeaderboardAggregator, LeaderboardOptions
from calibd.calibration.arrays.table import unpack_vectors
from calibd.calibration.model.monitor import Monitor
from calibd.daemon.config.models import Config
from calibd.daemon.engine.engine import Engine, SourceTables
from calibd.daemon.engine.planner import get_present_view
from calibd.daemon.engine.reader import SourceReader
from calibd.daemon.queries.leaderboard import build_boards
from calibd.daemon.queries.models.requests import ReportRequest
from calibd.daemon.queries.report import run_report
from calibd.store.connection.database import Database
from calibd.store.times import parse_time
from tests.support import hub_slices
from tests.support.evaluation import evaluate_facts
from tests.support.helpers import run_calibd
from tests.support.hub_slices import BINS, COVID, FLUSIGHT, GERMAN
from tests.support.weekly_hub import NOW

FLU, RATE_CHANGE = "wk inc flu hosp", "wk flu hosp rate change"
ARTICLE_TIME = "2020-11-22T13:00:00Z"  # when the week to 2020-11-21 was known
MODELS = ["--forecaster=epiforecasts-EpiExpert", "--forecaster=epiforecasts-EpiNow2"]
SCORES = ["wis", "dispersion", "overprediction", "underprediction", "bias", "ae_median"]
SCORES += ["coverage_50", "coverage_90", "coverage_95", "coverage_deviation"]
SELECTIONS = {
    "latest": ["--include-late"],
    "latest_log": ["--include-late", "--scale=log"],
    "first_release": ["--include-late", "--truth=first"],
    "as_of_2025-02-15": ["--include-late", "--as-of=2025-02-15T00:00:00Z"],
    "as_of_2026-01-17": ["--include-late", "--as-of=2026-01-17T00:00:00Z"],
    "deadline": [],
    "full": ["--include-late", *MODELS],
    "full_log": ["--include-late", "--scale=log", *MODELS],
    "to_2020-11-21": ["--include-late", f"--as-of={ARTICLE_TIME}", *MODELS],
}


class ImportedHub:
    """A slice, imported with no grace after the deadline."""

    def __init__(self, shared, name, directory):
        self.shared, self.name, self.config, self.db = (
            shared,
            name,
            directory / "calibd.toml",
            directory / "calibd.db",
        )
        repository = hub_slices.build_repository(shared, name)
        self.config.write_text(f'[sources.hub]\nkind = "hub"\nurl = "{repository}"\ngrace = "0s"\n')
        self.run("import", repository, "--source=hub")

    def run(self, *arguments):
        return run_calibd(
            *arguments, "--config", self.config, "--db", self.db, "--json", clock=lambda: NOW
        ).json

    def load_expected(self, table):
        frame = pd.read_csv(self.shared / f"hubs/expected/{self.name}.{table}.csv", dtype={"location": str})
        return frame.rename(columns=lambda name: name.replace("interval_coverage_", "coverage_"))

    def load_facts(self, **ensembles):
        with Database(str(self.db)) as database:
            with database.read() as sql:
                view = get_present_view(sql, NOW)
            return SourceReader(database, Config(ensembles=ensembles), "hub").read(view)

    def score_forecasts(self, *columns):
        """Return the scores of each individual forecast."""
        facts = self.load_facts()
        specs = pd.json_normalize(facts.specs).iloc[facts.versions.spec].set_axis(facts.versions.question)
        specs = specs[~specs.index.duplicated()].rename(columns={"round": "reference_date"})
        return pd.concat(
            specs.loc[result.counted.question].assign(
                model=result.subject.forecaster,
                target=result.subject.target,
                **{name: vars(result.counted)[name] for name in columns},
            )
            for result in evaluate_facts(facts, Monitor(include_late=True), NOW)
            if result.subject.kind != "sample"
        )

    def build_pooled_board(self, time, **settings):
        """Rank with one name for all targets: the reference pools cases and deaths, unlike calibd."""
        facts = self.load_facts()
        facts = replace(
            facts, targets=["all"], versions=facts.versions.assign(target=0 * facts.versions.target)
        )
        facts = facts.select_questions(facts.questions["key"].str.startswith("inc ").to_numpy())
        monitor = Monitor(include_late=True, **settings)
        tallied = SourceTables(
            "hub", monitor, LeaderboardAggregator(monitor, None).aggregate(facts.as_of(time), time)
        )
        return tabulate_entries(build_boards([tallied], time, LeaderboardOptions(min_questions=1)))


@pytest.fixture(scope="session")
def get_hub(shared, tmp_path_factory):
    return cache(lambda name: ImportedHub(shared, name, tmp_path_factory.mktemp(name)))


def tabulate_results(documents):
    return pd.DataFrame(
        {**result, **result["scores"], "model": result["forecaster"], "n": result["forecasts"]}
        for result in documents
        if result["forecasts"] and result.get("kind") != "sample"  # the reference has no samples
    )


def tabulate_entries(boards):
    return tabulate_results(
        {
            **entry,
            "target": board["target"],
            "wis_relative_skill": skill["relative"]["value"],
            "wis_scaled_relative_skill": skill["scaled"] and skill["scaled"]["value"],
        }
        for board in boards
        for entry in board["entries"]
        if (skill := entry["skill"].get("wis"))
    )


def assert_matches(actual, expected, keys, columns, *, same_length=True):
    assert len(expected) and (not same_length or len(actual) == len(expected))
    actual = actual.set_index(keys).loc[expected.set_index(keys).index]
    for column in columns:
        np.testing.assert_allclose(
            actual[column].astype(float),
            expected[column].astype(float),
            rtol=1e-9,
            atol=1e-12,
            err_msg=column,
        )


CASES = [
    *(
        (FLUSIGHT, selection)
        for selection in ("latest", "latest_log", "first_release", "as_of_2025-02-15", "deadline")
    ),
    *((COVID, selection) for selection in ("latest", "first_release", "as_of_2026-01-17")),
    *((GERMAN, selection) for selection in ("full", "full_log", "to_2020-11-21")),
]


@pytest.mark.parametrize(("name", "selection"), CASES)
def test_reports_and_leaderboards_match_scoringutils(get_hub, name, selection):
    hub = get_hub(name)
    expected = hub.load_expected("summary" if name == GERMAN else "quantile.summary")
    assert set(expected["selection"]) == {value for slice_, value in CASES if slice_ == name}
    expected = expected[expected["selection"] == selection]
    pooled, expected = expected[expected["target"] == "all"], expected[expected["target"] != "all"]
    options = [*SELECTIONS[selection], *(f"--target={value}" for value in set(expected["target"]))]
    skills = [column for column in expected if column.endswith("relative_skill")]

    report = tabulate_results(hub.run("report", *options)["results"])
    assert_matches(report, expected, ["model", "target"], ["n", *SCORES])
    boards = tabulate_entries(hub.run("leaderboard", *options)["boards"])
    assert_matches(boards, expected, ["model", "target"], ["n", *SCORES, *skills])
    if len(pooled):
        board = hub.build_pooled_board(
            NOW if selection == "full" else parse_time(ARTICLE_TIME), forecasters=tuple(pooled["model"])
        )
        assert_matches(board, pooled, ["model"], ["n", *SCORES, *skills])


@pytest.mark.parametrize(
    ("name", "table"), [(FLUSIGHT, "quantile.rows"), (COVID, "quantile.rows"), (GERMAN, "rows")]
)
def test_single_quantile_forecasts_match_scoringutils(get_hub, name, table):
    keys, columns = ["model", "target", "location", "reference_date", "horizon"], ["observed", *SCORES]
    assert_matches(
        get_hub(name).score_forecasts(*columns),
        get_hub(name).load_expected(table),
        keys,
        columns,
        same_length=False,
    )


def test_pairwise_ratios_match_scoringutils(get_hub):
    boards = get_hub(FLUSIGHT).run("leaderboard", "--include-late", "--target", FLU, "--pairwise")["boards"]
    (board,) = (board for board in boards if board["kind"] == "quantile")
    names = board["pairwise"]["forecasters"]
    actual = pd.DataFrame(board["pairwise"]["ratios"], names, names).stack()
    actual = actual.rename_axis(["model", "compare_against"]).reset_index(name="mean_scores_ratio")
    expected = get_hub(FLUSIGHT).load_expected("quantile.pairwise")
    assert_matches(actual, expected, ["model", "compare_against"], ["mean_scores_ratio"])


def test_coverage_at_every_level_matches_scoringutils(get_hub):
    expected = get_hub(FLUSIGHT).load_expected("quantile.coverage")
    models = [f"--forecaster={model}" for model in set(expected["model"])]
    actual = pd.DataFrame(
        [result["forecaster"], point["forecast"], point["observed"], point["coverage"]]
        for result in get_hub(FLUSIGHT).run("report", "--include-late", "--target", FLU, *models)["results"]
        for point in result["curve"]
    ).set_axis(["model", "quantile_level", "quantile_coverage", "interval_coverage"], axis=1)
    assert_matches(actual, expected, ["model", "quantile_level"], ["quantile_coverage", "interval_coverage"])


def test_rate_change_categories_match_scoringutils(get_hub):
    hub = get_hub(FLUSIGHT)
    expected = hub.load_expected("pmf.summary")
    report = tabulate_results(hub.run("report", "--include-late", "--target", RATE_CHANGE)["results"])
    report = report.assign(
        log_score_capped_10=report["log_score"], n_zero_probability=report["zero_probability"]
    )
    assert_matches(
        report, expected, ["model"], ["n", "n_zero_probability", "rps", "log_score_capped_10", "skill"]
    )

    rows = hub.score_forecasts("probability", "rps", "shares").query("target == @RATE_CHANGE")
    with np.errstate(divide="ignore"):
        rows = rows.assign(log_score=-np.log(rows["probability"]))
    assert_matches(
        rows.groupby("model", as_index=False)["log_score"].mean(), expected, ["model"], ["log_score"]
    )
    categories = np.array(["large_decrease", "decrease", "stable", "increase", "large_increase"])
    rows = rows.assign(observed=categories[unpack_vectors(rows["shares"].to_numpy()).argmax(axis=1)])
    keys = ["model", "location", "reference_date", "horizon", "observed"]
    assert_matches(rows, hub.load_expected("pmf.rows"), keys, ["log_score", "rps"], same_length=False)


def test_legacy_bins_match_the_flusight_package(get_hub):
    def add_flusight_columns(frame):
        return frame.assign(
            log_score_single=-frame["log_score"], log_score_multibin=-frame["log_score_multibin"]
        )

    hub, log_columns = get_hub(BINS), ["log_score_single", "log_score_multibin"]
    report = add_flusight_columns(tabulate_results(hub.run("report", "--include-late")["results"]))
    report = report.assign(skill_single=report["skill"], n_floored=report["clipped_multibin"])
    by_model = report.groupby("model")  # the reference also pools targets, which here all have equal counts
    assert (by_model["n"].nunique() == 1).all()
    pooled = (
        by_model[log_columns]
        .mean()
        .join(by_model[["n", "n_floored"]].sum())
        .reset_index()
        .assign(target="all")
    )
    pooled[["skill_single", "skill_multibin"]] = np.exp(pooled[log_columns])
    report = pd.concat([report, pooled])
    columns = ["n", "n_floored", *log_columns, "skill_single", "skill_multibin"]
    assert_matches(report, hub.load_expected("summary"), ["model", "target"], columns)

    rows = add_flusight_columns(hub.score_forecasts("log_score", "log_score_multibin"))
    rows = rows.assign(forecast_week=rows["task.forecast_week"].astype(int))
    assert_matches(
        rows,
        hub.load_expected("rows"),
        ["model", "target", "location", "forecast_week"],
        log_columns,
        same_length=False,
    )


def test_ensembles_of_the_teams_match_the_reference(get_hub):
    methods = {"mean": "mean", "median": "median", "trimmed_0.2": "trimmed"}
    config = Config(ensembles={name: {"source": "hub", "method": method} for name, method in methods.items()})
    request = ReportRequest(forecaster=tuple(methods), target=(FLU,), include_late=True)
    with Database(str(get_hub(FLUSIGHT).db)) as database:
        report = tabulate_results(run_report(Engine(database, config), request, NOW)["results"])
    assert_matches(report, get_hub(FLUSIGHT).load_expected("ensembles.summary"), ["model"], ["n", *SCORES])


def test_german_crowd_ranks_as_in_the_reference(get_hub):
    board, expected = (
        get_hub(GERMAN).build_pooled_board(parse_time(ARTICLE_TIME)),
        get_hub(GERMAN).load_expected("crowd.summary"),
    )
    assert_matches(board, expected, ["model"], ["n", *SCORES, "wis_relative_skill"])


def test_german_crowds_mean_is_epiexpert_in_four_rounds(get_hub):
    facts = get_hub(GERMAN).load_facts(crowd={"source": "hub", "exclude": ["epiforecasts-*"]})
    facts = facts.select_questions(
        facts.questions["key"].str.match(r"inc .*\|2020-11-(02|09|16|23)\|\d\|").to_numpy()
    )
    ensemble, reference = (
        facts.select_forecasters([name]).forecasts for name in ("crowd", "epiforecasts-EpiExpert")
    )
    ensemble, reference = (
        forecasts[forecasts.runs("question").ends - 1] for forecasts in (ensemble, reference)
    )
    assert len(ensemble) == 4 * 16 and (ensemble.question == reference.question).all()
    np.testing.assert_allclose(unpack_vectors(ensemble.vector), unpack_vectors(reference.vector), rtol=1e-12)
