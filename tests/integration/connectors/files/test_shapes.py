"""Wide files, missing columns, versions, segments, and every kind of forecast."""

import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scoringrules
from scipy.stats import norm

from calibd.connectors.files import Source
from calibd.connectors.files.numbers import parse_values
from calibd.daemon.ingest.poll import poll_source
from calibd.store.times import parse_time
from tests.support.helpers import ManualClock, load_stored_facts, run_calibd

DATES = ("--set", "forecast_at=2026-01-01", "--set", "due_at=forecast_at+30d")
LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


def run(*arguments):
    return run_calibd(*arguments, "--source", "s", clock=ManualClock("2026-09-01"))


def import_text(text, *arguments, name="f.csv"):
    Path(name).write_text(text.to_csv(index=False) if isinstance(text, pd.DataFrame) else text)
    return run("import", name, "--json", *arguments)


def get_results(*arguments):
    return run("report", "--json", *arguments).json["results"]


def get_score(name, *arguments):
    [result] = get_results(*arguments)
    return result["scores"][name]


def test_wide_leads_are_read_in_one_import(db):
    text = "day,wet,lead0,lead1\n2026-04-01,True,80,60\n2026-04-02,False,10,30\n"
    columns = ("--column=question=day", "--column=due_at=day", "--column=outcome=wet")
    assert import_text(text, "--wide=lead=lead*", *columns).json["forecasts"]["added"] == 4
    briers = [get_score("brier", f"--sample=lead:{days}d") for days in (0, 1)]
    assert briers == pytest.approx([0.025, 0.125])


def test_wide_questions_skip_blank_cells(db):
    text = "who,Bridge opens,Fair is cancelled\nash,80,10\nelm,60,\n"
    assert not import_text(text, "--wide=question=*", "--column=forecaster=who", *DATES).json["set_aside"]
    forecasts = load_stored_facts(db)["forecasts"]
    assert sorted(forecasts[["forecaster", "question", "value"]].to_numpy().tolist()) == [
        ["ash", "Bridge opens", 0.8],
        ["ash", "Fair is cancelled", 0.1],
        ["elm", "Bridge opens", 0.6],
    ]
    assert set(forecasts["due_at"]) == {parse_time("2026-02-01") - 1}


def test_row_numbers_of_different_batches_are_different_questions(db):
    options = (
        "--set=question=#row",
        "--set=due_at=forecast_at+1d",
        "--wide=forecaster=m_*",
        "--segment=land",
    )
    for day, outcome in (("2026-01-01", 1), ("2026-01-02", 0), ("2026-01-02", 0)):
        text = f"forecast_at,land,m_a,m_b,outcome\n{day},NA,0.9,0.6,{outcome}\n,,,,\n{day},de,0.2,,0\n"
        summary = import_text(text, *options).json
        assert not summary["set_aside"]
    assert summary["forecasts"]["added"] == 0
    briers = {result["forecaster"]: result["scores"]["brier"] for result in get_results()}
    assert briers == pytest.approx({"m_a": (0.01 + 0.81 + 2 * 0.04) / 4, "m_b": (0.16 + 0.36) / 2})
    assert set(load_stored_facts(db)["versions"]["segments"]) == {'{"land":"NA"}', '{"land":"de"}'}


@pytest.mark.parametrize("shape", ["wide", "long", "indicator", "json", "lists"])
def test_class_probabilities_give_reference_log_score(db, shape):
    rng, names = np.random.default_rng(0), ["0", "1", "open"]
    probabilities, winners = rng.dirichlet([2, 2, 2], 12), np.arange(12) % 3
    frame = pd.DataFrame({"question": range(12), "outcome": np.take(names, winners)})
    long = frame.loc[frame.index.repeat(3)].assign(option=names * 12, probability=probabilities.ravel())
    objects = [dict(zip(names, row, strict=True)) for row in probabilities.tolist()]
    content, options = {
        "wide": (frame.join(pd.DataFrame(objects).add_prefix("p_")), ["--wide=option=p_*"]),
        "long": (long.sample(frac=1, random_state=0), []),
        "indicator": (long.assign(outcome=(long["option"] == long["outcome"]).astype(int)), []),
        "json": (
            frame.assign(options=objects).to_json(orient="records", lines=True, double_precision=15),
            [],
        ),
        "lists": (frame.assign(options=[names] * 12, values=probabilities.tolist()), []),
    }[shape]
    assert not import_text(content, *options, *DATES).json["set_aside"]
    expected = scoringrules.log_score(np.ones(12), probabilities[np.arange(12), winners]).mean()
    assert get_score("log_score") == pytest.approx(expected)


@pytest.mark.parametrize("shape", ["long", "wide", "json"])
def test_quantiles_give_reference_score_with_outcomes_in_another_file(db, shape):
    values, observed = norm.ppf(LEVELS, np.arange(4)[:, None], 3), np.array([-1, 2, 1, 7.5])
    wide = pd.DataFrame(values, columns=LEVELS).rename_axis("question")
    lines = [{"question": index, "quantiles": row.to_dict()} for index, row in wide.iterrows()]
    content, options = {
        "long": (wide.reset_index().melt("question", var_name="quantile"), []),
        "wide": (
            wide.rename(columns=lambda level: f"q{100 * level:g}").reset_index(),
            ["--wide=quantile=q*"],
        ),
        "json": ("".join(json.dumps(line) + "\n" for line in lines), []),
    }[shape]
    assert import_text(content, *options, *DATES).json["forecasts"]["added"] == 4
    assert not import_text(pd.DataFrame({"question": range(4), "outcome": observed}), name="o.csv").json[
        "set_aside"
    ]
    assert get_score("wis") == pytest.approx(scoringrules.crps_quantile(observed, values, LEVELS).mean())


def test_samples_give_reference_crps(db):
    draws, observed = np.random.default_rng(0).normal(size=(3, 20)), np.array([0.5, -2, 1])
    columns = {"question": np.repeat(range(3), 20), "sample": [*range(20)] * 3, "value": draws.ravel()}
    import_text(pd.DataFrame(columns).assign(outcome=observed.repeat(20)), *DATES)
    expected = scoringrules.crps_ensemble(observed, draws, estimator="nrg").mean()
    assert get_score("crps") == pytest.approx(expected)


def test_cdf_over_dates_is_scored_in_days(db):
    text = "question,value,cdf,outcome\na,2026-01-10,0,2026-01-13\na,2026-01-22,100%,2026-01-13\n"
    assert not import_text(text, *DATES).json["set_aside"]
    assert get_score("crps_censored") == pytest.approx(scoringrules.crps_uniform(3.0, 0.0, 12.0))


@pytest.mark.parametrize(
    ("header", "cells", "reason"),
    [
        ("quantile,value", ["0.1,1", "0.9,2", "0.1,5", "0.9,4"], "crossing quantiles"),
        ("quantile,value", ["0.1,1", "0.9,2", "0.1,5", "0.9,many"], "unreadable value"),
        ("quantile,value", ["0.1,1", "0.9,2", "0.1,5", "0.1,6"], "the same quantile level has two values"),
        ("option,probability", ["x,0.5", "y,0.5", "x,0.5", "y,0.2"], "probabilities do not sum to 1"),
        (
            "option,probability,outcome",
            ["x,0.5,X", "y,0.5,X", "x,0.5,z", "y,0.5,z"],
            "outcome is not an option",
        ),
    ],
)
def test_invalid_distribution_is_rejected_with_its_lines(db, header, cells, reason):
    lines = [f"{question},{row}\n" for question, row in zip("aabb", cells, strict=True)]
    rejects = import_text(f"question,{header}\n" + "".join(lines), *DATES).json["set_aside"]
    assert list(rejects) == [reason]
    assert [example[:12] for example in rejects[reason]["examples"]] == ["f.csv line 4", "f.csv line 5"]


def test_unrelated_columns_of_binary_file_are_not_read(db):
    text = (
        "question,probability,option,value,sample,target,kind,metadata,options\na,0.7,Yes,3,x,1,big,hi,u/v\n"
    )
    assert import_text(text, *DATES).json["forecasts"]["added"] == 1
    facts = load_stored_facts(db)
    assert (facts["forecasts"]["value"].tolist(), facts["versions"]["target"].isna().all()) == ([0.7], True)


def test_version_column_never_duplicates_or_silently_splits(db):
    header = "question,probability,forecast_at,version\n"
    revisions = header + "a,0.1,2026-01-01,1\na,0.2,2026-01-02,2\nb,0.3,2026-01-03,1\n"
    assert "--column version= " in import_text(revisions).err
    assert import_text(revisions, "--column=version=").json["forecasts"]["added"] == 3
    summary = import_text(revisions + "b,0.4,2026-01-04,2\n").json
    assert (summary["forecasts"]["added"], "already stored without" in str(summary["notes"])) == (1, True)
    assert "stored twice" in import_text(revisions, "--column=version=version").err
    side_by_side = header + "c,0.1,2026-01-01,1.0\nc,0.2,2026-01-01,1.10\n"
    assert "scored apart" in str(import_text(side_by_side, name="g.csv").json["notes"])
    assert load_stored_facts(db)["forecasters"]["key"].tolist() == ["s", "s@1.0", "s@1.10"]
    undated = "question,probability\nd,0.5\n"
    assert import_text(undated, *DATES, "--set=version=a").code == 0
    assert "stored twice" in import_text(undated, *DATES, "--set=version=b").err
    assert "'soon', which is not a time" in import_text(undated, "--set=forecast_at=soon").err


def test_watched_long_table_stores_no_partial_forecast(db):
    path, clock = Path("f.csv").absolute(), ManualClock("2026-01-02")
    settings = Source(kind="file", path=path, set={"forecast_at": "2026-01-01"}, settle="1h")
    watcher, text = settings.connect(threading.Event()), "question,quantile,value\n"
    for rows, hours in (("a,0.1,1\n", 0), ("a,0.9,2\nb,0.1,3\n", 0), ("b,0.9,4\n", 0), ("", 2)):
        path.write_text(text := text + rows)
        clock.now += 1 + hours * 3_600_000_000
        assert poll_source(db, "file", settings, watcher, clock).error is None
    vectors = load_stored_facts(db, "file")["forecasts"]["vector"]
    assert [np.frombuffer(vector).tolist() for vector in vectors] == [[1, 2], [3, 4]]


def test_cdf_list_is_read_on_its_range(db):
    header = "question,cdf,range_min,range_max,open_lower_bound,open_upper_bound,outcome\n"
    summary = import_text(header + 'a,"[0,0.5,1]",10,20,false,false,12\nb,"[0,1]",,,,,\n', *DATES).json
    assert list(summary["set_aside"]) == ["unreadable cdf"]
    assert "Line 3 has unreadable cdf: a list needs range_min" in str(summary["notes"])
    assert get_score("crps") == pytest.approx(scoringrules.crps_uniform(12.0, 10.0, 20.0))


def test_one_hot_outcome_columns_name_winner(db):
    text = "question,p_a,p_b,p_c,is_a,is_b,is_c\nx,0.5,0.3,0.2,0,1,0\n"
    import_text(text, "--wide=option=p_*", "--column=outcome=is_b+is_a+is_c", *DATES)
    assert get_score("log_score") == pytest.approx(-np.log(0.3))


@pytest.mark.parametrize("is_watched", [False, True])
def test_outcomes_are_read_after_forecasts(db, is_watched):
    directory = Path("data").absolute()
    directory.mkdir()
    (directory / "actuals.csv").write_text("question,outcome\na,1\nb,2\n")
    (directory / "classes.csv").write_text("question,p0,p1,p2\na,0.2,0.5,0.3\nb,0.1,0.4,0.5\n")
    if is_watched:
        dates = {"forecast_at": "2026-01-01", "due_at": "2026-02-01"}
        settings = Source(kind="file", path=directory, wide={"option": "p?"}, set=dates)
        watcher = settings.connect(threading.Event())
        assert "forecasts: 2; set aside: 0" in watcher.check()
        assert poll_source(db, "s", settings, watcher, ManualClock("2026-09-01")).error is None
    else:
        assert run("import", directory, "--wide=option=p?", *DATES).code == 0
    assert get_score("log_score") == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,080.5", "1,200", "1.200"], [1080.5, 1200, 1.2]),
        (["1.080,5", "1,200", "1.200"], [1080.5, 1.2, 1200]),
        (["1\u00a0080,5", "-3", "5%"], [1080.5, -3, 0.05]),
        (["1,200", "7", "inf"], [np.nan, 7, np.nan]),
    ],
)
def test_thousands_separator_follows_decimal_mark(cells, expected):
    np.testing.assert_array_equal(parse_values(pa.array(cells)), expected)
