"""`evaluate` keeps a frame in memory, and gives what a stored import of the same rows gives."""

import warnings

import numpy as np
import pandas as pd
import pytest

import calibd
from calibd.connectors.files import pages
from calibd.daemon.library import frames, store
from calibd.store.times import parse_time

ROW_COUNT = 300


def build_frame(seed):
    """Rows with duplicates, edits, versions, corrected outcomes, moved deadlines and invalid cells."""
    generator = np.random.default_rng(seed)

    def choose(*values):
        return np.array(values, dtype=object)[generator.integers(len(values), size=ROW_COUNT)]

    def choose_days(*days):
        return pd.to_timedelta(generator.choice(days, ROW_COUNT), unit="D")

    question = generator.integers(80, size=ROW_COUNT)
    start = pd.Timestamp("2026-01-01 09:00", tz="UTC") + pd.to_timedelta(question, unit="D")
    outcome = np.array(["1", "0", "0", "1", "void", "", "0"])[question % 7]
    frame = pd.DataFrame(
        {
            "question": question,
            "title": choose("first title", "second title", None),
            "group": np.where(question % 3 == 0, None, question % 20),
            "tags": choose("x", "x,y", None),
            "country": choose("de", "de", "fr", None),
            "forecaster": choose("a", "b"),
            "version": choose("1", "2", None),
            "forecast_at": start + choose_days(0, 0, 1, 3, 12),
            "due_at": start + choose_days(*[10] * 9, 20),
            "probability": np.where(generator.random(ROW_COUNT) < 0.03, 7, generator.random(ROW_COUNT)),
            "outcome": np.where(generator.random(ROW_COUNT) < 0.03, "withdrawn", outcome),
            "resolved_at": start + pd.Timedelta(days=9),
            "published_at": start + choose_days(9, 9, 11),
            "metadata": choose('{"cost": 1}', None),
        }
    )
    return pd.concat([frame, frame[:20], frame[20:40].assign(probability=0.5)], ignore_index=True)


def build_unversioned_frame(seed):
    return build_frame(seed).drop(columns="version")


def build_quantile_frame(seed):
    frame = build_frame(seed).drop_duplicates("question").drop(columns=["probability", "metadata"])
    frame["outcome"] = frame["question"] % 11
    return pd.concat(frame.assign(quantile=level, value=10 * level) for level in (0.25, 0.5, 0.75))


@pytest.mark.parametrize(
    ("build", "seed", "options"),
    [
        (build_frame, 0, {"by": "country"}),
        (build_frame, 1, {"by": "tag", "as_of": "2026-02-10", "forecaster": "a"}),
        (build_frame, 2, {"where": {"country": "de"}, "recorded_by": "2", "correction": "none"}),
        (build_unversioned_frame, 4, {"by": "lead", "as_of": "2026-02-28"}),
        (build_quantile_frame, 3, {"as_of": "2026-03-01"}),
    ],
)
def test_memory_equals_database(build, seed, options, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_ROWS", 40 if build is build_quantile_frame else 130)
    for module in (frames, store):
        monkeypatch.setattr(module, "system_clock", lambda: parse_time("2026-12-01"))
    with warnings.catch_warnings(action="ignore"):
        actual = calibd.evaluate(build(seed), segments=["country"], **options)
        monkeypatch.setattr(frames, "_is_self_contained", lambda *_: False)
        expected = calibd.evaluate(build(seed), segments=["country"], **options)
    assert expected.to_dict()["recorded_by"] > 1
    assert any(result["questions"] for result in expected.to_dict()["results"])
    if build is build_unversioned_frame:
        assert any(result["provisional"]["held_by"] for result in expected.to_dict()["results"])
    assert actual.to_dict() == expected.to_dict()
    assert actual.imported == expected.imported


def test_display_ignores_later_changes_to_the_frame():
    frame = build_frame(0).query("probability <= 1").drop_duplicates("question").drop(columns="version")
    reports = [calibd.evaluate(frame, as_of="2026-12-01") for _ in range(2)]
    expected = repr(reports[0])
    frame.loc[:, "probability"] = 7
    assert repr(reports[1]) == expected


def test_unknown_segment_lists_the_names():
    frame = build_frame(0)[["question", "country", "forecast_at", "probability"]]
    with pytest.raises(calibd.UserError, match="no segment 'county'; try 'country'"):
        calibd.evaluate(frame, segments=["country"], by="county")
