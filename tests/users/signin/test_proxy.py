"""Trusting a proxy's headers."""

from ipaddress import ip_network

import pytest
from django.test import Client

from skyweb.base.config.signin_settings import Proxy
from users.models import AuditEntry, User
from users.signin.authentication import authenticate_socket
from users.tokens.issue import issue_token

PROXY, STRANGER, SECRET = "192.0.2.1", "198.51.100.7", "a secret of the proxy"
NETWORKS = (ip_network("192.0.2.0/24"),)


@pytest.fixture
def header_mode(db, settings):
    settings.PROXY = Proxy(NETWORKS, user_header="X-Forwarded-User")


def me(peer=PROXY, **headers):
    return Client().get("/api/v1/me", REMOTE_ADDR=peer, headers=headers)


def socket_user(peer=PROXY, **headers):
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope = {"path": "/ws/jobs/1/logs", "client": [peer, 1], "headers": [(b"host", b"testserver"), *pairs]}
    caller = authenticate_socket(scope)
    return caller and caller.user.username


def test_the_header_means_nothing_by_default(owner, settings):
    assert me("127.0.0.1", x_forwarded_user="owner").status_code == 401
    settings.PROXY = Proxy(NETWORKS)
    assert me(x_forwarded_user="owner").status_code == 401


def test_the_proxy_vouches_for_pages_the_api_and_sockets(owner, header_mode, client):
    assert me(x_forwarded_user="Owner").json()["username"] == "owner"
    assert client.get("/login/", REMOTE_ADDR=PROXY, headers={"X-Forwarded-User": "owner"}).url == "/"
    assert socket_user(x_forwarded_user="owner", origin="http://testserver") == "owner"
    assert list(AuditEntry.objects.values_list("action", "detail")) == [("user.sign-in", f"proxy, from {PROXY}")]


def test_nobody_else_can_vouch(owner, header_mode):
    claims = {"x_forwarded_user": "owner", "x_forwarded_for": PROXY}
    assert me(STRANGER, **claims).status_code == 401
    assert socket_user(STRANGER, **claims, origin="http://testserver") is None


def test_with_a_secret_the_address_is_not_enough(owner, settings):
    settings.PROXY = Proxy(NETWORKS, SECRET, "X-Forwarded-User")
    assert me(x_forwarded_user="owner").status_code == 401
    assert me(x_forwarded_user="owner", x_skyweb_proxy_secret="wrong").status_code == 401
    assert me(STRANGER, x_forwarded_user="owner", x_skyweb_proxy_secret=SECRET).status_code == 401
    assert me(x_forwarded_user="owner", x_skyweb_proxy_secret=SECRET).status_code == 200


def test_another_site_cannot_ride_on_the_proxy(owner, header_mode):
    browser = Client(enforce_csrf_checks=True, REMOTE_ADDR=PROXY, headers={"X-Forwarded-User": "owner"})
    assert browser.post("/api/v1/login-links").status_code == 403
    assert socket_user(x_forwarded_user="owner", origin="http://elsewhere.test") is None


def test_a_new_name_gets_an_account_with_the_configured_role(header_mode, settings):
    settings.SSO_ROLE = "viewer"
    assert me(x_forwarded_user="teammate@team.test").json()["role"] == "viewer"
    user = User.objects.get(username="teammate@team.test")
    assert not user.has_usable_password() and [one.name for one in user.workspaces.all()] == ["default"]


@pytest.mark.parametrize("change", [{"is_active": False}, {"is_service": True}])
def test_the_proxy_cannot_vouch_for_a_deactivated_or_service_account(owner, header_mode, change):
    User.objects.update(**change)
    assert me(x_forwarded_user="owner").status_code == 403
    assert Client().get("/", REMOTE_ADDR=PROXY, headers={"X-Forwarded-User": "owner"}).status_code == 403
    assert socket_user(x_forwarded_user="owner", origin="http://testserver") is None


@pytest.mark.parametrize("name", ["admin,owner", "a\x00b"])
def test_a_malformed_name_gets_no_account(header_mode, name):
    assert me(x_forwarded_user=name).status_code in (400, 403)
    assert not User.objects.exists()


def test_a_token_beats_the_header(owner, header_mode):
    token = f"Bearer {issue_token(owner, 'test')}"
    assert me(x_forwarded_user="teammate", authorization=token).json()["username"] == "owner"
    assert me(x_forwarded_user="teammate", authorization="Bearer its.own.jwt").json()["username"] == "teammate"


@pytest.mark.parametrize(
    ("peer", "forwarded_for", "address"),
    [
        (PROXY, STRANGER, STRANGER),
        (PROXY, f"203.0.113.9, {STRANGER}, 192.0.2.2", STRANGER),
        (f"::ffff:{PROXY}", f"{STRANGER}:4711", STRANGER),
        (PROXY, "[2001:db8::1]:4711", "2001:db8::1"),
        (PROXY, "203.0.113.9, unknown", PROXY),
        (STRANGER, "203.0.113.9", STRANGER),
    ],
)
def test_the_client_is_the_first_address_that_is_no_proxy(header_mode, client, peer, forwarded_for, address):
    reply = client.get("/api/v1/health", REMOTE_ADDR=peer, headers={"X-Forwarded-For": forwarded_for})
    assert reply.wsgi_request.META["REMOTE_ADDR"] == address


@pytest.mark.parametrize(
    ("public_url", "origin", "admitted"),
    [
        ("", "http://testserver", True),
        ("", "http://testserver:81", False),
        ("", "http://testserver.elsewhere.test", False),
        ("", "null", False),
        ("", "", False),
        ("https://skyweb.test", "https://skyweb.test", True),
        ("https://skyweb.test", "http://skyweb.test", False),
        ("https://skyweb.test", "http://testserver", False),
    ],
)
def test_a_cookie_opens_a_socket_only_from_our_own_pages(owner, client, settings, public_url, origin, admitted):
    settings.PUBLIC_ORIGIN, settings.BEHIND_TLS = public_url, bool(public_url)
    client.force_login(owner)
    assert bool(socket_user(cookie=f"skyweb_session={client.session.session_key}", origin=origin)) == admitted
