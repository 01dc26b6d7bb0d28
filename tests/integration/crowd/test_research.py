"""The research page and the demo's crowd."""

import re

import pytest

from calibd.daemon.cli import demo_crowd
from calibd.daemon.config.loader import parse_config
from calibd.daemon.crowd.research import compute_findings
from calibd.daemon.engine.engine import Engine
from calibd.store.connection.database import Database
from calibd.store.times import parse_time
from tests.support.crowd import (
    MONDAY,
    PASSWORD,
    WRITE_TOKEN,
    CrowdClient,
    join_crowd,
    log_in_organiser,
    poll_sources,
)
from tests.support.site import serve_site


@pytest.fixture(scope="module")
def demo_site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    config = parse_config({"write_token": WRITE_TOKEN}, directory)
    with Database(str(directory / "calibd.db")) as database:
        settings = demo_crowd.create_crowd(database, directory, lambda: parse_time(MONDAY), PASSWORD)
        with serve_site(database, config.model_copy(update={"sources": {"crowd": settings}})) as site:
            poll_sources(site, MONDAY)
            yield site


def list_answers(page):
    return re.findall(r'<span class="pill \w+">([^<]+)', page.text)


def test_research_page_needs_the_organiser_and_uses_only_published_forecasts(site):
    participant, organiser = join_crowd(site, "first"), log_in_organiser(site)
    assert participant.submit(100_000).status_code == 200
    assert participant.get("research").status_code == 401
    assert "From 0 forecasts" in organiser.get("research").text
    poll_sources(site, "2025-06-04T00:00:00Z")
    page = log_in_organiser(site).get("research")
    assert "From 4 forecasts of closed rounds, 0 of them scored" in page.text
    assert list_answers(page) == ["Not enough data"] * 4


def test_research_page_finds_the_effects_of_the_demo_crowd(demo_site):
    organiser = CrowdClient(demo_site.url, "crowd")
    organiser.post_form("organiser-login", token=WRITE_TOKEN)
    assert list_answers(organiser.get("research")) == ["Yes", "Yes", "Yes", "No clear effect"]
    service = demo_site.service
    document = compute_findings(Engine(service.database, service.config), "crowd", service.clock())
    low, high = document["findings"]["anchoring"]["interval"]
    assert low < demo_crowd.ANCHORING < high


def test_demo_crowd_has_feedback_a_board_and_distributions(demo_site):
    guest = CrowdClient(demo_site.url, "crowd")
    assert guest.log_in(demo_crowd.GUEST_USERNAME).status_code == 200
    assert "too narrow" in guest.get("feedback").text
    link = re.search(r'href="([^"]*distributions[^"]*)"', guest.get("board").text)[1]
    assert guest.get(link).status_code == 200
    forecasts = guest.get("../../api/v1/distributions").json()["forecasts"]
    assert [row["skill"] is not None for row in forecasts] == [True] * demo_crowd.MEMBER_COUNT


def test_board_has_no_distributions_link_if_that_page_needs_a_token(demo_site, monkeypatch):
    config = demo_site.service.config
    monkeypatch.setattr(demo_site.service, "config", config.model_copy(update={"token": config.write_token}))
    guest = CrowdClient(demo_site.url, "crowd")
    guest.log_in(demo_crowd.GUEST_USERNAME)
    board = guest.get("board").text
    assert ("synthetic-1" in board, "distributions" in board) == (True, False)


def test_visitor_can_join_the_demo_crowd_and_submit(demo_site):
    visitor = CrowdClient(demo_site.url, "crowd")
    assert visitor.sign_up("visitor", invite_code="").status_code == 200
    assert visitor.submit(60_000, series="cases|North").status_code == 200
