"""`calibd.evaluate` and `calibd.open` give what the command line gives."""

import gc
import os
import runpy
import tempfile
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import brier_score_loss

import calibd
from tests.support.daemons import ROOT
from tests.support.helpers import run_calibd

OPTIONS = {"columns": {"question": "id"}, "set": {"due_at": "forecast_at+7d"}, "segments": ["country"]}
CLI_OPTIONS = ("--column", "question=id", "--set", "due_at=forecast_at+7d", "--segment", "country")
AS_OF = "2026-12-01"


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    probability = generator.uniform(0.05, 0.95, 200)
    times = pd.date_range("2026-01-01 09:00", periods=200, freq="D", tz="Europe/Berlin")
    questions = pd.DataFrame(
        {
            "id": np.arange(200),
            "country": pd.Categorical(generator.choice(["de", "fr"], 200)),
            "forecast_at": times,
            "resolved_at": times + pd.Timedelta(days=7),
            "outcome": generator.random(200) < probability,
        }
    )
    versions = [
        questions.assign(forecaster="a", probability=probability),
        questions.assign(forecaster="b", probability=0.5),
    ]
    return pd.concat(versions, ignore_index=True)


@pytest.fixture(scope="module")
def store_path(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("library")
    frame.to_csv(directory / "f.csv", index=False)
    assert (
        run_calibd(
            "import", directory / "f.csv", "--source", "data", "--db", directory / "c.db", *CLI_OPTIONS
        ).code
        == 0
    )
    return directory / "c.db"


@pytest.mark.parametrize(
    "convert",
    [lambda frame: frame.set_index("id"), lambda frame: pa.table(frame).to_reader()],
    ids=["pandas", "Arrow stream"],
)
def test_evaluate_equals_import_and_report(frame, store_path, convert):
    report = calibd.evaluate(convert(frame), **OPTIONS, by="country", as_of=AS_OF)
    expected = run_calibd("report", "--json", "--db", store_path, "--by", "country", "--as-of", AS_OF).json
    assert report.to_dict() == expected
    table = report.to_frame().set_index(["forecaster", "country"])
    german = frame.query("forecaster == 'a' and country == 'de'")
    assert table.loc[("a", "de"), "brier"] == pytest.approx(
        brier_score_loss(german["outcome"], german["probability"])
    )


def test_report_displays_and_its_database_is_deleted_with_it(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    forecasts, outcomes = (
        frame.drop(columns=["outcome", "resolved_at"]),
        frame[["id", "outcome", "resolved_at"]],
    )
    report = calibd.evaluate(forecasts, outcomes, **OPTIONS, forecaster="a", where={"country": "de"})
    assert report.to_frame()["questions"].tolist() == [(frame["country"] == "de").sum() / 2]
    assert "Brier" in repr(report)
    assert "&lt;svg" in report._repr_html_()
    assert len(report.plot().axes) == 1
    del report
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_bad_input_names_the_cause(frame):
    broken = frame.assign(probability=frame["probability"].astype(object).mask(frame.index == 2, "high"))
    with pytest.warns(UserWarning, match="unreadable probability: 1, such as frame line 3"):
        assert calibd.evaluate(broken, **OPTIONS).imported["forecasts"]["added"] == 399
    for arguments, options, message in [
        ([frame], {}, "no column for question"),
        ([frame], {"colums": {}}, "did you mean columns"),
        ([frame], {**OPTIONS, "as_of": "soon"}, "as-of"),
        ([frame[:0]], OPTIONS, "it has no forecast"),
        ([[1, 2]], {}, "expected a DataFrame"),
    ]:
        with pytest.raises(calibd.UserError, match=message):
            calibd.evaluate(*arguments, **options)


def test_store_queries_equal_the_commands(store_path, tmp_path):
    def run_command(*arguments):
        return run_calibd(*arguments, "--json", "--db", store_path).json

    with calibd.open(store_path) as store:
        board = store.leaderboard(as_of=datetime(2026, 12, 1, tzinfo=UTC), source="data")
        assert board.to_dict() == run_command("leaderboard", "--as-of", AS_OF, "--source", "data")
        assert board.to_frame()[["rank", "forecaster"]].to_numpy().tolist() == [[1, "a"], [2, "b"]]
        comparison = store.compare("a", "b", as_of=AS_OF)
        assert comparison.to_dict() == run_command("compare", "a", "b", "--as-of", AS_OF)
        assert comparison.to_frame()["better"].tolist() == ["a"]
        backtest = store.backtest(from_="2026-03-01", to=AS_OF)
        assert (
            backtest.to_dict()["alerts"]
            == run_command("backtest", "--from", "2026-03-01", "--to", AS_OF)["alerts"]
        )
        counts = [
            len(load(as_of="2026-01-11")) for load in (store.forecasts, store.questions, store.outcomes)
        ]
        assert counts == [20, 10, 3]
    with pytest.raises(calibd.StoreError):
        calibd.open(tmp_path / "missing.db")


def test_classifier_example_ends_in_an_alert_on_the_changed_segment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(os.environ, "PYTHONPATH", str(ROOT))
    runpy.run_path(ROOT / "examples" / "churn_classifier.py")
    output = capsys.readouterr().out
    assert "Firing: Miscalibrated on country=de" in output
    assert "country=fr" not in output
