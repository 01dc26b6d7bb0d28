"""The entry page in Chromium, with a mouse at 1280 px and by touch at 390 px."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from calibd.connectors.median_width import HUB_LEVELS
from calibd.store import crowds
from calibd.store.times import parse_time
from tests.support.browser import run_chromium
from tests.support.crowd import (
    DEADLINE,
    INVITE_CODE,
    PASSWORD,
    WRITE_TOKEN,
    join_crowd,
    poll_sources,
    write_series_file,
)

FIRST_MEDIAN, LAST_WIDTH = ".horizon:first-child [name=median]", ".horizon:last-child [name=width]"


class AppPage:
    """The crowd app in a browser. Elements are named by CSS selectors."""

    def __init__(self, browser, site, width):
        self.browser, self.site, self.width, self.is_touch = browser, site, width, width < 500
        browser.call("Network.clearBrowserCookies")
        browser.call("Emulation.setTouchEmulationEnabled", enabled=self.is_touch)

    def open(self, path=""):
        self.browser.open(f"{self.site.url}/crowd/c/{path}", self.width)

    def query(self, selector, expression):
        return self.browser.evaluate_script(f"document.querySelector({json.dumps(selector)}).{expression}")

    def get_text(self, selector):
        return self.query(selector, "innerText")

    def get_number(self, selector):
        return float(self.query(selector, "value").replace(",", ""))

    def evaluate_promise(self, expression):
        reply = self.browser.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait_for_text(self, selector, text):
        self.evaluate_promise(
            f"""(async () => {{
                const deadline = Date.now() + 30000;
                const getText = () => document.querySelector("{selector}").innerText;
                while (!getText().includes({json.dumps(text)})) {{
                    if (Date.now() > deadline) throw Error(getText());
                    await new Promise((resolve) => setTimeout(resolve, 20));
                }}
            }})()"""
        )

    def get_center(self, selector):
        box = self.query(selector, "getBoundingClientRect().toJSON()")
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def drag(self, selector, distance):
        """Press `selector`, move down by `distance` pixels, and release. With no distance it is a click."""
        self.query(selector, "scrollIntoView({block: 'nearest'})")
        x, y = self.get_center(selector)
        moves = [("touchMove", "mouseMoved", y + distance * share) for share in (0.5, 1) if distance]
        for touch, mouse, step_y in [
            ("touchStart", "mousePressed", y),
            *moves,
            ("touchEnd", "mouseReleased", y + distance),
        ]:
            if self.is_touch and distance:
                points = [] if touch == "touchEnd" else [{"x": x, "y": step_y}]
                self.browser.call("Input.dispatchTouchEvent", type=touch, touchPoints=points)
            else:
                self.browser.call(
                    "Input.dispatchMouseEvent", type=mouse, x=x, y=step_y, button="left", clickCount=1
                )

    def click(self, selector):
        self.drag(selector, 0)

    def type_text(self, selector, text):
        self.query(selector, "focus()")
        self.query(selector, "select()")
        self.browser.call("Input.insertText", text=text)

    def select_option(self, selector, value):
        self.query(selector, f"value = {json.dumps(value)}")
        self.query(selector, "dispatchEvent(new Event('change'))")

    def submit_form(self, **fields):
        for name, value in fields.items():
            self.type_text(f"main [name={name}]", value)
        with self.browser.expect_page_load():
            self.browser.press_keys("Enter")

    def check_layout(self):
        assert self.browser.evaluate_script("document.documentElement.scrollWidth") <= self.width
        assert not self.browser.get_events("Log.entryAdded")  # such as a CSP violation


@pytest.fixture(scope="module")
def browser():
    with run_chromium() as browser:
        yield browser


def list_stored_vectors(site):
    with site.database.read() as sql:
        return {row.question: np.frombuffer(row.vector) for row in crowds.list_submissions(sql, "c")}


@pytest.mark.parametrize("width", [1280, 390])
def test_participant_joins_drags_and_submits(browser, site, tmp_path, width):
    page = AppPage(browser, site, width)
    page.open("signup")
    page.check_layout()
    page.click("[name=expert][value=yes]")
    page.submit_form(invite_code=INVITE_CODE, username="ada", password=PASSWORD)
    page.wait_for_text("#progress-text", "0 of 2 submitted")
    assert "on 31 May 2025" in page.get_text("#description")
    page.check_layout()

    browser.events.clear()
    median_handle, upper_handle = "[aria-label='Median for 7 Jun']", "[aria-label='Upper bound for 7 Jun']"
    start_median, start_width = page.get_number(FIRST_MEDIAN), page.get_number(".horizon [name=width]")
    gridlines = browser.evaluate_script(
        "[...document.querySelectorAll('#plot .y')].map(tick => [tick.textContent, +tick.getAttribute('y')])"
    )
    (low_label, low_y), (high_label, high_y) = gridlines[0], gridlines[-1]
    low, high = (float(label.replace("K", "e3")) for label in (low_label, high_label))
    page.drag(median_handle, -40)
    median = page.get_number(FIRST_MEDIAN)
    assert median - start_median == pytest.approx(40 * (high - low) / (low_y - high_y), rel=0.03)
    assert (page.get_number(".horizon [name=width]"), page.query("#hint", "hidden")) == (start_width, True)
    page.drag(upper_handle, -60)
    width_value = page.get_number(".horizon [name=width]")
    assert (page.get_number(FIRST_MEDIAN), width_value > start_width) == (median, True)
    assert "more certain about 14 Jun than about 7 Jun" in page.get_text("#hint")
    assert browser.evaluate_script("scrollY") == 0
    drawn_bound = float(page.query(upper_handle, "ariaValueNow"))
    words = re.search(r"90% between ([\d,]+) and ([\d,]+)", page.get_text("#readout")).groups()
    for selector in ("[value=daily]", "#log-scale", "#intervals [value='98']"):
        page.click(selector)
    assert browser.evaluate_script("document.querySelectorAll('#plot .band').length") == 3
    assert browser.evaluate_script("document.querySelectorAll('#plot .dot').length") > 30
    assert not browser.get_events("Network.requestWillBeSent")

    page.click("#submit")
    page.wait_for_text("#location", "Poland")
    stored = list_stored_vectors(site)["cases|DE|2025-06-03|1|2025-06-07|quantile"]
    assert stored == pytest.approx(stats.lognorm(width_value, scale=median).ppf(HUB_LEVELS), rel=1e-12)
    assert drawn_bound == pytest.approx(stored[20], rel=1e-12)
    assert [float(word.replace(",", "")) for word in words] == pytest.approx(stored[[2, 20]], rel=0.005)
    page.click("#submit")
    page.wait_for_text("#message", "All done")

    assert join_crowd(site, "bob").submit(50_000.0).ok
    write_series_file(tmp_path / "cases.csv", "2025-06-15")
    poll_sources(site, "2025-06-16")
    page.open("organiser")
    page.submit_form(token=WRITE_TOKEN)
    pages = {"organiser?round=2025-06-03": "Trimmed mean", "feedback": "held the truth", "board": "Your rank"}
    for path, expected_text in pages.items():
        page.open(path)
        page.check_layout()
        assert expected_text in page.get_text("main")


def test_typed_draft_survives_a_reload_and_an_expired_login(browser, site):
    join_crowd(site, "ada")
    page = AppPage(browser, site, 1280)
    page.open()
    page.submit_form(username="ada", password=PASSWORD)
    page.wait_for_text("#location", "Germany")
    page.click("#next")
    page.type_text(FIRST_MEDIAN, "134,000")
    page.type_text(".horizon [name=width]", "0,068")
    assert page.get_text(".horizon output") == "90% between 120,000 and 150,000"
    page.type_text(LAST_WIDTH, "-1")
    page.click("#submit")
    assert page.get_text(".horizon:last-child output") == "The width must be above 0."
    page.query(".handle.median", "focus()")
    for key in ("ArrowRight", "ArrowLeft", "ArrowUp"):
        browser.call("Input.dispatchKeyEvent", type="keyDown", key=key)
    median = page.get_number(FIRST_MEDIAN)
    assert 134_000 < median < 137_000
    page.select_option("#distribution", "heavy")

    page.open()
    page.wait_for_text("#location", "Poland")
    assert (page.get_number(FIRST_MEDIAN), page.get_text("#state")) == (median, "Draft")
    browser.call("Network.clearBrowserCookies")
    page.click("#submit")
    page.wait_for_text("#message", "Your login has expired")
    assert not list_stored_vectors(site)
    with browser.expect_page_load():
        page.click("#message a")
    page.submit_form(username="ada", password=PASSWORD)
    page.wait_for_text("#location", "Poland")
    page.click("#submit")
    page.wait_for_text("#progress-text", "1 of 2")
    t = stats.t(4, scale=1 / stats.t(4).std()).ppf(HUB_LEVELS)
    stored = list_stored_vectors(site)["cases|PL|2025-06-03|1|2025-06-07|quantile"]
    assert stored == pytest.approx(median * np.exp(0.068 * t))

    script_quantiles = page.evaluate_promise(
        """(async () => {
            const { QuantileTable } = await import("./static/forecast.js");
            const table = new QuantileTable(await (await fetch("round.json")).json());
            return ["normal", "lognormal", "t", "log_t"].map((distribution) => table.levels.map((level) =>
                table.computeQuantile({ distribution, medians: [50], widths: [0.3] }, 0, level)));
        })()"""
    )
    normal, lognormal = stats.norm(50, 0.3).ppf(HUB_LEVELS), stats.lognorm(0.3, scale=50).ppf(HUB_LEVELS)
    expected = np.array([normal, lognormal, 50 + 0.3 * t, 50 * np.exp(0.3 * t)])
    assert np.array(script_quantiles) == pytest.approx(expected, rel=1e-10)

    site.clock.now = parse_time(DEADLINE) + 1
    page.click("#submit")
    page.wait_for_text("#message", "closed at 2025-06-03 13:00 UTC, so this forecast was not stored")
