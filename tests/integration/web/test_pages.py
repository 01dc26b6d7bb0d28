"""The content of the pages, and the files that `report` writes."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibd.daemon.config.loader import parse_config
from calibd.daemon.render.html.svg import build_linear_scale, build_time_scale
from calibd.daemon.render.plot import plot_reliability_figure
from calibd.store.records import build_quantile_axis, clean_text, pack_vector, to_json
from calibd.store.times import DAY, EARLIEST, LATEST, parse_time
from calibd.store.writing.ingest import Ingest
from tests.support.helpers import run_calibd, write_page
from tests.support.site import NOW, SANITIZED_TEXT, START, UNSAFE_TEXT, HtmlPage, write_coin_tosses

LEVELS = [0.025, 0.25, 0.5, 0.75, 0.975]


def run_report_command(site, *options):
    return run_calibd("report", "--db", site.database.name, *options, clock=site.clock)


def contains_in_order(text, *phrases):
    return re.search(".*".join(map(re.escape, phrases)), text)


def test_overview_sorts_worst_first(site):
    assert contains_in_order(
        site.get_page("/").text, "firing", "Critical", "Monitors", "sure coins", "Too high", "fair coins"
    )


def test_monitor_page_shows_verdict_scores_and_alert(site):
    text = site.get_page("/report", source="coins", forecaster="sure").text
    [result] = site.get_json("report", source="coins", forecaster="sure")["results"]
    assert contains_in_order(
        text, result["verdict"]["text"], "Miscalibrated", "−45.0", "0.4525", f"fired {NOW}"
    )
    assert "Forecast 95.0%, observed 50.0%" in text


def test_report_page_shows_uncorrected_curve_and_exclusions(own_site):
    write_coin_tosses(own_site.database)
    early = {"question": "early"}
    write_page(
        own_site.database,
        NOW,
        "coins",
        questions=[{**early, "opened_at": START, "due_at": parse_time("2026-01-01")}],
        forecasts=[{**early, "forecaster": "fair", "made_at": START, "value": 0.5}],
        resolutions=[{**early, "status": "resolved", "outcome": 1, "published_at": START + DAY}],
    )
    text = own_site.get_page("/report", forecaster="fair").text
    assert contains_in_order(
        text, "Corrected 120 questions", "observed 50.0%", "All 121 resolved", "observed 50.4%"
    )
    assert contains_in_order(text, "1 of 121 forecasts", "Not yet due", "Provisional", "1 question waiting")


def test_links_resolve_and_preserve_as_of(site):
    pending_links, shapes = ["./?as_of=2025-03-01"], set()
    while pending_links:
        url = urlsplit(pending_links.pop())
        parameters = parse_qs(url.query)
        shape = (url.path, *sorted(parameters))
        if shape in shapes or len(parameters) > 4 or "api/" in url.path:
            continue
        shapes.add(shape)
        page = site.get_page(url.path.removeprefix("."), **parameters)
        internal_links = [
            link
            for link in page.links
            if link.startswith("./") and link not in ("./metrics", "./openapi.json")
        ]
        dated_links = [link for link in internal_links if "as_of=2025-03-01" in link]
        assert len(internal_links) - len(dated_links) == 1  # the link to the present view
        assert "published by 2025-03-01 00:00 UTC" in page.text
        pending_links += reversed(dated_links)
    assert {shape[0] for shape in shapes} == {
        "./",
        "./report",
        "./leaderboard",
        "./compare",
        "./recalibrate",
        "./alerts",
        "./questions",
        "./question",
    }


def test_leaderboard_sorts_by_requested_column(own_site):
    def get_forecaster_order(**sort):
        return re.findall(r"\d (fair|sure|bold)", own_site.get_page("/leaderboard", **sort).text)

    write_coin_tosses(own_site.database)
    # Certain, and wrong one time in five: a Brier score of 0.2, but a log loss of 1.38.
    bold = [
        {"question": f"q{n}", "forecaster": "bold", "made_at": START - 1, "value": n % 2 ^ (n % 5 == 0)}
        for n in range(120)
    ]
    write_page(own_site.database, NOW, "coins", forecasts=bold)
    assert get_forecaster_order() == get_forecaster_order(sort="nonsense") == ["bold", "fair", "sure"]
    assert get_forecaster_order(sort="skill.log_loss") == ["fair", "bold", "sure"]


def test_pages_show_empty_state_messages(own_site):
    assert "calibd demo" in own_site.get_page("/").text
    for path, expected_text in (
        ("/report", "No forecasts match"),
        ("/leaderboard", "nobody to rank"),
        ("/alerts", "None had"),
    ):
        assert expected_text in own_site.get_page(path).text
    own_site.service.configure(
        parse_config({"sources": {"bot": {"kind": "push", "token": "t" * 20}}}, Path())
    )
    assert contains_in_order(own_site.get_page("/").text, "No forecasts yet", "bot push Not read yet")
    question = {"question": "q", "opened_at": START, "due_at": parse_time("2026-01-01")}
    forecast = {"question": "q", "forecaster": "f", "made_at": START, "value": 0.3}
    write_page(own_site.database, NOW, "bot", questions=[question], forecasts=[forecast])
    assert contains_in_order(
        own_site.get_page("/report").text, "Too little data", "Provisional", "next is due 2026-01-01"
    )


def test_failing_source_is_listed_first_with_escaped_error(own_site):
    write_coin_tosses(own_site.database)
    Ingest(own_site.database, "zebra", own_site.clock).finish("failed", UNSAFE_TEXT)
    assert contains_in_order(
        own_site.get_page("/").text, "Sources", "zebra", "Failing", SANITIZED_TEXT, "coins"
    )


def test_markup_formulas_and_control_characters_are_escaped(site, tmp_path):
    assert run_report_command(site, "--source", "odd", "--html", tmp_path / "odd.html").code == 0
    name = clean_text(UNSAFE_TEXT)
    pages = [
        *map(site.get_page, ("/", "/leaderboard", "/report")),
        site.get_page("/report", source="odd", forecaster=name),
        site.get_page("/report", source="odd", tag=name),
        site.get_page("/questions", search="planted"),
        *(site.get_page("/question", source="odd", id=key) for key in (name, "options", "flat", "when")),
        HtmlPage(site.get("/report", **{"<b>": "x"}).text + site.get("/questions", search=UNSAFE_TEXT).text),
        HtmlPage((tmp_path / "odd.html").read_text(encoding="utf-8")),
    ]
    for page in pages:
        assert SANITIZED_TEXT in page.text
        assert not re.search("[\x00\x1b\u202e]", page.text)
        assert not [
            element
            for element in page.elements
            if element[0] in ("img", "script") or element[1].get("id") == "planted"
        ]
        assert all(link.startswith(("./", "#")) for link in page.links)


def test_question_page_links_platform_url(own_site):
    link = 'https://example.org/?q="1"&r=<2>'
    write_page(own_site.database, NOW, questions=[{"question": "q", "link": link}])
    assert link in own_site.get_page("/question", source="s", id="q").links


def test_date_question_shows_dates(site):
    assert contains_in_order(
        site.get_page("/question", source="odd", id="when").text, "Above the range", "2025-01-11"
    )


def test_hub_model_is_plotted_against_truth_as_of_view(own_site):
    names = {"city": {"location_name": "Zürich"}, "nation": {}}
    tasks = {
        f"{location}{week}{horizon}": (location, START + 7 * week * DAY, horizon, size)
        for location, size in (("city", 1), ("nation", 100))
        for week in range(3)
        for horizon in (0, 1)
    }
    write_page(
        own_site.database,
        NOW,
        "hub",
        questions=[
            {
                "question": key,
                "kind": "quantile",
                "target": "cases",
                "opened_at": START - 9 * DAY,
                "due_at": due,
            }
            | {"spec": to_json({"location": location, "horizon": horizon, "round": "r"} | names[location])}
            for key, (location, due, horizon, _) in tasks.items()
        ],
        forecasts=[
            {"question": key, "forecaster": "model", "style": "round", "made_at": START - 8 * DAY}
            | {
                "axis": build_quantile_axis(LEVELS),
                "vector": pack_vector([size * n for n in (1, 2, 3, 4, 5)]),
            }
            for key, (*_, size) in tasks.items()
        ],
        resolutions=[
            {"question": key, "status": "resolved", "outcome": 4.5 * size, "published_at": due + DAY}
            for key, (_, due, _, size) in tasks.items()
        ],
    )
    fan = own_site.get_json("history", as_of="2025-01-10")["results"][0]["against_truth"]
    assert (fan["location"], fan["locations"]) == ("nation", ["city", "nation"])
    assert [forecast["truth"] for forecast in fan["forecasts"]] == [450, 450, None] * 2
    assert fan["forecasts"][0]["quantiles"] == [100, 200, 300, 400, 500]
    assert fan["location_names"] == {"city": "Zürich"}
    page = own_site.get_page("/report", location="city")
    text = page.text
    assert contains_in_order(
        text, "location: Zürich (city) ×", "Narrow this page to All locations nation Zürich"
    )
    assert {"./report#result-1-truth", "./report?location=nation#result-1-truth"} <= set(page.links)
    assert "location: Zürich (city) ×" in own_site.get_page("/leaderboard", location="city").text
    assert contains_in_order(
        text, "95% coverage: 100.0%", "50% coverage: 0.0%", "underprediction: 0.5", "location Zürich (city)"
    )
    assert contains_in_order(text, "Horizon 0", "2025-01-15: 4.5", "Horizon 1")


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=3),
    st.lists(st.integers(EARLIEST, LATEST), min_size=1, max_size=2),
)
def test_axis_has_at_most_seven_ticks_for_any_values(values, times):
    for scale, inputs in ((build_linear_scale(values), values), (build_time_scale(times), times)):
        assert len(scale.ticks) <= 7
        positions = [scale(value) for value in sorted(inputs)]
        assert positions == sorted(positions) and positions[0] >= 0 and positions[-1] <= 100


def test_html_file_is_self_contained(site, tmp_path):
    assert run_report_command(site, "--source", "coins", "--html", tmp_path / "r.html").out == ""
    page = HtmlPage((tmp_path / "r.html").read_text(encoding="utf-8"))
    digest = site.get_json("report", source="coins")["digest"]
    assert contains_in_order(
        page.text, "too high", "Evidence", "No sign of miscalibration", "Leaderboard", digest
    )
    assert {link.removeprefix("#") for link in page.links} <= {
        attributes.get("id") for _, attributes in page.elements
    }


def test_plot_overlays_curve_for_each_date(site):
    dates = ["2025-01-04", "2025-05-01"]
    figure = plot_reliability_figure([site.get_json("report", source="coins", as_of=date) for date in dates])
    _, early, late = figure.axes[1].lines
    assert early.get_label() == "2025-01-04, 3 questions"
    assert [*early.get_xydata()[0], *late.get_xydata()[0]] == pytest.approx([0.95, 1 / 3, 0.95, 0.5])


def test_plot_escapes_formula_in_name(site, tmp_path):
    options = [
        "--source",
        "odd",
        "--forecaster",
        clean_text(UNSAFE_TEXT),
        "--as-of",
        "2025-02-01",
        "--as-of",
        NOW,
    ]
    assert run_report_command(site, *options, "--plot", tmp_path / "odd.svg").code == 0
    assert ElementTree.parse(tmp_path / "odd.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--html", "calibd.db"], "ends in .html"),
        (["--plot", "figure.txt"], "ends in .png"),
        (["--as-of", "2025-02-01", "--as-of", "2025-03-01"], "only with --plot"),
        (["--as-of", "2020-01-01", "--plot", "figure.png"], "no curve to plot"),
        (["--source", "coins", "--html", "directory.html"], "directory.html"),
    ],
)
def test_invalid_output_file_reports_error(site, tmp_path, monkeypatch, options, expected_error):
    monkeypatch.chdir(tmp_path)
    Path("directory.html").mkdir()
    result = run_report_command(site, *options)
    assert result.code and expected_error in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["directory.html"]


def test_idle_daemon_imports_neither_jinja_nor_matplotlib():
    script = (
        "import sys, calibd.daemon.cli.process, calibd.daemon.cli.commands.report;"
        "print({'jinja2', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
