import http.client
from contextlib import closing

import pytest
from django.core.exceptions import ImproperlyConfigured

from skyweb.base.config import signin_settings
from tests.support.harness import Deployment

OIDC = {"OIDC_ISSUER": "https://provider.test", "OIDC_CLIENT_ID": "skyweb", "OIDC_CLIENT_SECRET": "secret"}


@pytest.fixture
def read(monkeypatch):
    def read_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SKYWEB_{name}", value)
        return {name: getattr(signin_settings, name)() for name in ("public_url", "new_user_role", "proxy", "oidc")}

    return read_all


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"PUBLIC_URL": "skyweb.test"}, "https://HOST"),
        *(({"PUBLIC_URL": f"https://skyweb.test{path}"}, "/PATH") for path in ("/a b", "/a?b", "//a", "/a/..", "/%61")),
        *(({"PUBLIC_URL": f"https://skyweb.test{path}"}, "another path") for path in ("/api", "/ws", "/api/v1/a")),
        ({"SSO_ROLE": "admin"}, "user or viewer"),
        ({"TRUSTED_PROXIES": "proxy.test"}, "List addresses"),
        ({"PROXY_USER_HEADER": "X-User"}, "need SKYWEB_TRUSTED_PROXIES"),
        ({"TRUSTED_PROXIES": "192.0.2.1", "PROXY_USER_HEADER": "HTTP_X_USER"}, "such as X-Forwarded-User"),
        ({"TRUSTED_PROXIES": "192.0.2.1", "PROXY_SECRET": "short"}, "16 or more"),
        ({"TRUSTED_PROXIES": "127.0.0.2", "PROXY_USER_HEADER": "X-User"}, "any job on this machine"),
        ({"TRUSTED_PROXIES": "0.0.0.0/0", "PROXY_USER_HEADER": "X-User"}, "any job on this machine"),
        ({"OIDC_ISSUER": "https://provider.test"}, "SKYWEB_OIDC_CLIENT_ID and SKYWEB_OIDC_CLIENT_SECRET"),
        (OIDC | {"OIDC_ISSUER": "http://provider.test"}, "https://"),
        (OIDC | {"OIDC_ALLOWED_DOMAIN": "team.test"}, "SKYWEB_OIDC_ALLOWED_DOMAIN is not a setting"),
        (OIDC | {"OIDC_ALLOWED_DOMAINS": "team.test, *"}, "alone for everyone"),
        (OIDC | {"OIDC_ALLOWED_DOMAINS": "*.team.test"}, "alone for everyone"),
        (OIDC | {"OIDC_ALLOWED_DOMAINS": "@"}, "alone for everyone"),
    ],
)
def test_an_unsafe_or_malformed_setting_stops_the_start(read, variables, complaint):
    with pytest.raises(ImproperlyConfigured, match=complaint):
        read(variables)


def test_settings_are_read_as_people_write_them(read):
    limits = {"OIDC_ALLOWED_DOMAINS": "@Team.test, b.test", "OIDC_ALLOWED_GROUPS": "ML Team, ops"}
    found = read(OIDC | limits | {"PUBLIC_URL": " https://Skyweb.test:443/ML/queue/ "})
    assert found["public_url"] == ("https://skyweb.test", "/ML/queue")
    assert (found["oidc"].domains, found["oidc"].groups) == ({"team.test", "b.test"}, {"ML Team", "ops"})


def test_single_sign_on_without_its_extra_names_the_extra(read, monkeypatch):
    monkeypatch.setattr(signin_settings, "find_spec", lambda name: None)
    with pytest.raises(ImproperlyConfigured, match=r"\[sso\]"):
        read(OIDC)


def test_single_sign_on_is_not_loaded_while_it_is_off(deployment):
    script = "import sys, skyweb.urls; print(sorted({'allauth', 'requests', 'jwt'} & set(sys.modules)))"
    assert deployment.cli("manage", "shell", "-v0", "-c", script, check=True).stdout.strip() == "[]"


@pytest.mark.parametrize("more", [{}, pytest.param(OIDC, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_djangos_deployment_check_is_clean_behind_tls(more):
    with Deployment(PUBLIC_URL="https://skyweb.test", **more) as deployment:
        result = deployment.cli("manage", "check", "--deploy", "--fail-level=WARNING", check=True)
    assert "no issues (0 silenced)" in result.stdout


def test_behind_tls_pages_need_https_while_local_programs_keep_working():
    def get(path, peer="127.0.0.1", **headers):
        with closing(http.client.HTTPConnection(site.host, site.port, source_address=(peer, 0))) as connection:
            connection.request("GET", path, headers={name.replace("_", "-"): text for name, text in headers.items()})
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read().decode(errors="replace")

    with Deployment(
        "127.0.0.3", PUBLIC_URL="https://skyweb.test", TRUSTED_PROXIES="127.0.0.2", ALLOWED_HOSTS=""
    ) as site:
        site.up("--cpus=1")
        assert "hello" in site.cli("jobs", "launch", "echo hello", check=True).stdout
        assert get("/api/v1/health", host="192.0.2.5:8000")[0] == get("/agent.pyz")[0] == 200
        assert get("/login/")[1]["Location"] == "https://skyweb.test/login/"
        assert get("/login/", "127.0.0.2", x_forwarded_proto="http")[0] == 301

        status, _, text = get("/login/", x_forwarded_proto="https")
        assert status == 400 and "127.0.0.1" in text and "SKYWEB_TRUSTED_PROXIES" in text

        link = site.cli("dashboard", check=True).stdout.strip()
        status, headers, _ = get(link.removeprefix("https://skyweb.test"), "127.0.0.2", x_forwarded_proto="https")
        assert (status, headers["Location"]) == (302, "/") and "max-age" in headers["Strict-Transport-Security"]
        cookies = headers.get_all("Set-Cookie")
        assert len(cookies) == 2 and all(one.startswith("__Host-skyweb_") and "Secure" in one for one in cookies)
