"""Sign-up, login, sessions, their limits, and what a login opens."""

import re
from pathlib import Path

import requests
from structlog.testing import capture_logs

from calibd.daemon.crowd.accounts import SESSION_LIFETIME
from calibd.daemon.web.crowd.server import FAILURE_WINDOW, ORGANISER_SESSION_LIFETIME
from calibd.store.times import HOUR
from tests.support.crowd import (
    PASSWORD,
    WRITE_TOKEN,
    CrowdClient,
    build_config,
    export_forecasts,
    join_crowd,
    log_in_organiser,
    poll_sources,
)
from tests.support.helpers import load_stored_facts
from tests.support.site import MARKUP, TOKEN, HtmlPage


def test_signup_is_validated_and_limited(site, tmp_path):
    join_crowd(site, "Ada")
    client = CrowdClient(site.url)
    cases = [
        (client.sign_up("bob", invite_code="wrong"), 403, "invite code"),
        (client.sign_up("ADA"), 409, "taken"),
        (client.sign_up("bob", password="short"), 422, "8 to 200 characters"),
        (client.sign_up("bob", expert=""), 422, "whether you are an expert"),
        (client.sign_up(MARKUP), 422, "2 to 30 letters"),
        (client.sign_up("member-123abc"), 422, "pseudonyms"),
    ]
    for response, status, cause in cases:
        page = HtmlPage(response.text)
        assert (response.status_code, cause in page.text) == (status, True)
        assert "img" not in dict(page.elements)
    assert client.sign_up("bob", password="x" * 20_000).status_code == 413

    limits = {"invite_code": None, "open_signup": True, "signups_per_hour": 1, "max_participants": 2}
    site.service.configure(build_config(tmp_path, **limits))
    site.clock.now += HOUR
    assert client.sign_up("bob", invite_code="").ok
    assert client.sign_up("eve").status_code == 429
    site.clock.now += HOUR
    assert "This crowd is full" in client.sign_up("eve").text


def test_login_failures_are_limited_and_sessions_expire(site):
    ada, client = join_crowd(site, "ada"), CrowdClient(site.url)
    assert client.log_in("nobody").status_code == 401
    assert [client.log_in("ada", "wrong").status_code for _ in range(10)] == [401] * 10
    assert client.log_in("Ada").status_code == 429
    site.clock.now += FAILURE_WINDOW
    cookie = client.log_in("Ada").history[0].headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    cookies = client.session.cookies.copy()
    assert client.post_form("logout").ok
    assert requests.get(client.url + "round.json", cookies=cookies).status_code == 401
    assert ada.get("round.json").ok
    site.clock.now += SESSION_LIFETIME
    assert ada.get("round.json").status_code == 401


def test_post_needs_this_sessions_csrf_token(site):
    ada, bob = join_crowd(site, "ada"), join_crowd(site, "bob")
    for path in ("forecast.json", "login", "signup", "logout", "account", "organiser", "organiser-login"):
        for token in ("", bob.fetch_csrf_token()):
            assert ada.session.post(ada.url + path, {"csrf_token": token}).status_code == 403
    ada.session.headers["Sec-Fetch-Site"] = "same-site"
    assert ada.submit(1.0).status_code == 403
    policy = ada.get().headers["Content-Security-Policy"]
    assert "script-src 'self'" in policy
    assert "unsafe" not in policy


def test_login_opens_only_its_own_crowd(site, tmp_path):
    other = {"kind": "crowd", "truth": "cases.csv", "deadline": "Tue 13:00", "open_signup": True}
    site.service.configure(build_config(tmp_path, sources={"other": other}))
    cookies = join_crowd(site, "ada").session.cookies.get_dict()
    for path in ("/", "/metrics", "/api/v1/status", "/crowd/other/round.json", "/crowd/c/organiser"):
        assert requests.get(site.url + path, cookies=cookies).status_code == 401
    assert site.get("/crowd/unknown/").status_code == 404
    assert site.get("/crowd/c").url.endswith("/crowd/c/")


def test_organiser_needs_the_write_token(site, tmp_path):
    assert CrowdClient(site.url).post_form("organiser-login", token=TOKEN).status_code == 403
    for token, status in ((TOKEN, 403), (WRITE_TOKEN, 200)):
        assert site.get("/crowd/c/organiser", {"Authorization": f"Bearer {token}"}).status_code == status
    expired = log_in_organiser(site)
    site.clock.now += ORGANISER_SESSION_LIFETIME
    organiser = log_in_organiser(site)
    assert expired.get("organiser").status_code == 401
    site.service.configure(build_config(tmp_path, top_level={"write_token": None}))
    response = organiser.get("organiser")
    assert (response.status_code, "Set write_token" in HtmlPage(response.text).text) == (401, True)


def test_reset_change_and_disable_end_sessions(site):
    ada, organiser = join_crowd(site, "ada"), log_in_organiser(site)
    assert ada.post_form("organiser", action="reset", username="ada").status_code == 401
    page = organiser.post_form("organiser", action="reset", username="ada").text
    password = re.search(r'id="new-password">(.*?)<', page)[1]
    assert ada.get("round.json").status_code == ada.log_in("ada").status_code == 401
    assert ada.log_in("ada", password).ok
    assert ada.post_form("account", password="wrong", new_password=PASSWORD).status_code == 403
    assert "password is changed" in ada.post_form("account", password=password, new_password=PASSWORD).text
    organiser.post_form("organiser", action="disable", username="ada")
    assert (ada.submit(1.0).status_code, ada.log_in("ada").status_code) == (401, 403)
    organiser.post_form("organiser", action="enable", username="ada")
    assert ada.log_in("ada").ok


def test_deleted_account_leaves_only_a_pseudonym(site, tmp_path):
    with capture_logs() as logs:
        client = join_crowd(site, "planted-name")
        pseudonym = client.get_round()["participant"]
        assert client.submit(5.0).ok
        poll_sources(site, "2025-06-04")
        exported = export_forecasts(site, tmp_path)
        assert client.post_form("account", action="delete", password="wrong").status_code == 403
        assert "is deleted" in client.post_form("account", action="delete", password=PASSWORD).text
    assert not re.search("argon2|planted", exported + str(logs))
    assert client.log_in("planted-name").status_code == 401
    assert set(load_stored_facts(site.database, "c")["forecasts"]["forecaster"]) == {pseudonym}
    content = b"".join(path.read_bytes() for path in Path(site.database.name).parent.glob("calibd.db*"))
    assert pseudonym.encode() in content
    assert not re.search(b"argon2|planted", content)
