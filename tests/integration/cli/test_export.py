"""Tables, and past scores as OpenMetrics."""

import csv
import random
import subprocess
import sys
from collections import Counter

import pandas as pd
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics
from prometheus_client.parser import text_string_to_metric_families

from calibd.daemon.config.models import Config
from calibd.daemon.service.scheduler import Service
from calibd.store.connection.database import Database
from calibd.store.times import DAY, SECOND, format_iso_time
from tests.support.daemons import ROOT
from tests.support.fakes.server import START
from tests.support.helpers import run_calibd, write_page
from tests.support.kinds import write_every_kind
from tests.support.servers import find_program

NOW = START + 200 * DAY


def run_cli(*arguments, db, now=NOW):
    return run_calibd(*arguments, "--db", db, clock=lambda: now)


def export_to_file(path, *arguments, db):
    result = run_cli("export", *arguments, "--output", path, db=db)
    assert result.code == 0, result.err
    return path


@pytest.fixture(scope="module")
def irregular_db(tmp_path_factory):
    """Source "s" has early, corrected, void and missing outcomes, moved deadlines, and late edits."""
    rng, pages = random.Random(4), {}

    def add_record(day, fact_type, **record):
        pages.setdefault(day // 20 * 20 + 20, {}).setdefault(fact_type, []).append(record)

    for number in range(90):
        name, opened = {"question": f"q{number}"}, rng.randrange(100)
        due = opened + rng.randrange(20, 130)
        metadata = {
            "group": f"g{number // 2}",
            "by_date": number % 2 == 0,
            "title": f'Will "{number}",\nhappen?',
        }
        add_record(
            opened, "questions", **name, **metadata, opened_at=START + opened * DAY, due_at=START + due * DAY
        )
        for forecaster in ("ann", "bob"):
            for day in rng.sample(range(opened + 1, min(due + 9, 179)), 3):
                for published_day in (day, day + 20) if rng.random() < 0.2 else (day,):
                    forecast_fields = {"made_at": START + day * DAY, "value": rng.random()}
                    add_record(published_day, "forecasts", **name, forecaster=forecaster, **forecast_fields)
        if number % 2:
            add_record(
                opened + 20, "questions", **name, tags="added", published_at=START + (opened + 20) * DAY
            )
        if number % 7 == 0:
            add_record(due + 20, "questions", **name, due_at=START + (due + 50) * DAY)
        day = rng.randrange(opened + 5, due + 30)
        for published_day in (day, day + 20)[: rng.choice([0, 1, 1, 1, 1, 1, 2])]:
            status = "void" if rng.random() < 0.05 else "resolved"
            happened = START + (day - 2) * DAY if number % 3 else None
            times = {"published_at": START + published_day * DAY, "happened_at": happened}
            add_record(
                published_day,
                "resolutions",
                **name,
                status=status,
                outcome=rng.choice([0, 0, 1, 1, 0.5]),
                **times,
            )
    path = tmp_path_factory.mktemp("export") / "calibd.db"
    with Database(str(path)) as database:
        for day in sorted(day for day in pages if day <= 200):
            write_page(database, START + day * DAY, **pages[day])
        write_every_kind(database, NOW)
        for day in range(3):
            quotes = [
                {"question": "m", "forecaster": "market", "style": "price", "value": min(0.3 + day / 5, 0.5)}
            ]
            metadata = [{"question": "m", "opened_at": NOW, "due_at": NOW + 10 * DAY}]
            write_page(
                database,
                NOW + day * DAY,
                "prices",
                step=DAY,
                swept=True,
                questions=metadata,
                forecasts=quotes,
            )
    return path


@pytest.mark.parametrize("correction", ["none", "scheduled", "settled", "marked"])
def test_exported_rows_sum_to_report(irregular_db, tmp_path, correction):
    options = ("--correction", correction, "--sample", "life" if correction == "settled" else "every")
    table = pd.read_parquet(export_to_file(tmp_path / "all.parquet", *options, db=irregular_db))
    results = run_cli("report", "--json", *options, db=irregular_db).json["results"]
    groups = table.groupby(["source", "forecaster", "kind"])
    assert len(results) == len(groups) == 7
    for result in results:
        rows = groups.get_group((result["source"], result["forecaster"], result["kind"]))
        assert Counter(rows["excluded"].dropna()) == result["excluded"]
        included = rows[rows["excluded"].isna()]
        assert (len(included), included["weight"].sum()) == (
            result["forecasts"],
            pytest.approx(rows["weight"].sum()),
        )
        if "gap" in result["scores"]:
            gap = (included["weight"] * (included["scored_outcome"] - included["probability"])).sum()
            assert gap / included["weight"].sum() == pytest.approx(result["scores"]["gap"])


def test_exported_forecast_has_tags_as_of_forecast_time(irregular_db, tmp_path):
    table = pd.read_parquet(export_to_file(tmp_path / "all.parquet", db=irregular_db)).dropna(subset="group")
    tagged = table["claimed_at"] >= table["opened_at"] + pd.Timedelta(days=20)
    tagged &= table["question"].str[-1].astype(int) % 2 == 1
    assert 0 < tagged.sum() < len(table)
    assert table["tags"].notna().equals(tagged)


def test_exported_price_is_weighted_by_observed_days(irregular_db, tmp_path):
    path = tmp_path / "prices.csv"
    result = run_cli("export", "--source=prices", "--correction=marked", "-o", path, db=irregular_db)
    assert pd.read_csv(path)[["probability", "weight"]].to_numpy().round(6).tolist() == [
        [0.3, 0.1],
        [0.5, 0.2],
    ]
    assert pd.read_csv(path)["step"].tolist() == [86_400, 2 * 86_400]
    assert not result.err


@pytest.mark.parametrize(("suffix", "day"), [("csv", 200), ("parquet", 130)])
def test_binary_export_round_trips_through_import(irregular_db, tmp_path, suffix, day):
    now, reimported_db = START + day * DAY, tmp_path / "again.db"
    view = ("--source", "s", "--as-of", format_iso_time(now))
    for table_name in ("forecasts", "questions"):
        path = export_to_file(tmp_path / f"{table_name}.{suffix}", table_name, *view, db=irregular_db)
        result = run_cli("import", path, "--source", "s", db=reimported_db, now=now - 9)
        assert result.code == 0, result.err
    for options in (["--correction=none"], ["--correction=marked"], ["--sample=first"], []):
        before, after = (
            run_cli("report", "--json", *view, *options, db=db).json["results"]
            for db in (irregular_db, reimported_db)
        )
        for old, new in zip(before, after, strict=True):
            assert old["questions"] > 5
            assert new["scores"] == pytest.approx(old["scores"])
            assert new["intervals"].get("gap") == pytest.approx(old["intervals"].get("gap"))
            assert (new["questions"], new["forecasts"]) == (old["questions"], old["forecasts"])
            assert sum(new["excluded"].values()) == sum(old["excluded"].values())


def test_export_lists_outcomes_as_published_and_escapes_formulas(tmp_path):
    titles = ["=1+1", "+x", "-x", "@x", "\tx", " =x", "a=b", "-1.5"]
    db = tmp_path / "calibd.db"
    with Database(str(db)) as database:
        questions = [{"question": f"q{number}", "title": title} for number, title in enumerate(titles)]
        forecasts = [
            {"question": question["question"], "forecaster": "f", "value": 0.5} for question in questions
        ]
        write_page(database, "2026-01-01", questions=questions, forecasts=forecasts)
        for day, status in enumerate(["resolved", "withdrawn", "void"], start=2):
            write_page(
                database, f"2026-01-0{day}", resolutions=[{"question": "q0", "status": status, "outcome": 1}]
            )

    command = [sys.executable, "-m", "calibd", "export", "questions", "--db", db]
    stdout = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    exported_titles = [row["title"] for row in csv.DictReader(stdout.splitlines())]
    assert exported_titles == ["'=1+1", "'+x", "'-x", "'@x", "'\tx", "' =x", "a=b", "-1.5"]
    assert (
        pd.read_parquet(export_to_file(tmp_path / "q.parquet", "questions", db=db))["title"].tolist()
        == titles
    )

    outcomes = pd.read_csv(export_to_file(tmp_path / "o.csv", "outcomes", "--as-of=2026-01-03", db=db))
    assert outcomes["outcome"].tolist() == ["1", "withdrawn"]
    assert outcomes["published_at"].str[:10].tolist() == ["2026-01-02", "2026-01-03"]
    for table_name in ("forecasts", "questions", "outcomes"):
        assert pd.read_csv(
            export_to_file(tmp_path / f"{table_name}.csv", table_name, "--as-of=2020-01-01", db=db)
        ).empty


def test_metrics_export_matches_past_reports_and_loads_into_prometheus(irregular_db, tmp_path):
    period = ("--from", format_iso_time(NOW - 100 * DAY), "--as-of", format_iso_time(NOW), "--every=50d")
    path = export_to_file(tmp_path / "past.om", "metrics", *period, "--label=job=calibd", db=irregular_db)
    past = [sample for family in parse_openmetrics(path.read_text()) for sample in family.samples]
    times = sorted({float(sample.timestamp) for sample in past})
    assert len(times) >= 2
    for seconds in times:
        report = run_cli(
            "report",
            "--json",
            "--source=s",
            "--as-of",
            format_iso_time(int(seconds) * SECOND),
            db=irregular_db,
        )
        briers = [
            sample
            for sample in past
            if sample.name == "calibd_score_brier" and float(sample.timestamp) == seconds
        ]
        assert {
            sample.labels["forecaster"]: sample.value for sample in briers if sample.labels["source"] == "s"
        } == {
            result["forecaster"]: pytest.approx(result["scores"]["brier"])
            for result in report.json["results"]
        }

    blocks = tmp_path / "blocks"
    tsdb = [find_program("promtool"), "tsdb"]
    subprocess.run(
        [*tsdb, "create-blocks-from", "openmetrics", path, blocks], check=True, capture_output=True
    )
    (blocks / "wal").mkdir()
    assert len(subprocess.check_output([*tsdb, "dump", blocks]).splitlines()) == len(past)


def test_metrics_export_matches_daemon_exposition(tmp_path):
    db = tmp_path / "calibd.db"
    with Database(str(db)) as database:
        write_every_kind(database, NOW)
        service = Service(database, Config(), lambda: NOW)
        assert service.run_once()
        live = text_string_to_metric_families(service.metrics.render_exposition().decode())
        service.stop()
    past = parse_openmetrics(
        export_to_file(tmp_path / "m.om", "metrics", "--from", format_iso_time(NOW), db=db).read_text()
    )

    def index_samples(families):
        samples = (sample for family in families for sample in family.samples if "kind" in sample.labels)
        return {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for sample in samples
            if "alert" not in sample.labels
        }

    exported_samples = index_samples(past)
    assert len(exported_samples) > 100
    assert exported_samples == index_samples(live)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["metrics", "--every=1s"], "choose from 1 to 10,000"),
        (["metrics", "--from=2030-01-01"], "give 0 times"),
        (["metrics", "--from=soon"], "is not a time"),
        (["metrics", "--label=job"], "NAME=VALUE"),
        (["metrics", "--pool"], "config's monitors"),
        (["forecasts", "--round=2026-01-03"], "--round has no use"),
        (["submission"], "takes one --source"),
    ],
)
def test_invalid_export_reports_error_and_writes_no_file(irregular_db, tmp_path, arguments, message):
    assert message in run_cli("export", *arguments, "-o", tmp_path / "out.csv", db=irregular_db).err
    assert not list(tmp_path.iterdir())


def test_export_overwrites_only_with_force_and_never_the_database(irregular_db, tmp_path):
    (path := tmp_path / "out.csv").write_text("mine")
    assert "--force" in run_cli("export", "outcomes", "-o", path, db=irregular_db).err
    assert path.read_text() == "mine"
    assert "outcome" in export_to_file(path, "outcomes", "--force", db=irregular_db).read_text()
    assert "is the database" in run_cli("export", "--force", "-o", irregular_db, db=irregular_db).err
