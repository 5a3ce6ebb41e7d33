"""`skyweb login` and `skyweb logout`."""

import json
import re
import secrets
import subprocess

import pytest
import requests
from click.testing import CliRunner

from skyweb.cli import login
from tests.support.harness import BIN

PASSWORD = " correct horse é "


@pytest.fixture(scope="module")
def username(server):
    name = f"teammate-{secrets.token_hex(3)}"
    server.api("POST", "/users", {"username": name, "password": PASSWORD, "role": "user"})
    return name


@pytest.fixture
def laptop(server, tmp_path):
    """Runs `skyweb` with a home that knows no server."""
    return lambda *arguments, **options: server.cli(*arguments, env={"SKYWEB_HOME": str(tmp_path)}, **options)


def saved_token(home):
    return json.loads((home / "client.json").read_text())["token"]


def test_login_keeps_a_token_and_logout_revokes_it(server, username, laptop, tmp_path):
    wrong = laptop("login", server.url, "-u", username, "--password-stdin", input="wrong\n")
    assert (wrong.returncode, wrong.stderr) == (1, "Error: Wrong username or password.\n")
    address = f"{server.host}:{server.port}/"
    right = laptop("login", address, "-u", username, "--password-stdin", input=f"\ufeff{PASSWORD}\r\n", check=True)
    assert right.stderr == f"Signed in to {server.url} as {username} (user).\n"
    token = saved_token(tmp_path)
    assert laptop("dashboard", check=True).stdout.startswith(f"{server.url}/login/link/")
    laptop("logout", check=True)
    assert saved_token(tmp_path) == ""
    assert "does not accept that token" in laptop("login", "--token", token).stderr


def test_a_token_is_checked_before_it_replaces_the_saved_one(server, laptop, tmp_path):
    laptop("login", server.url, "--token", "-", input=f" {server.token}\n", check=True)
    assert laptop("login", "--token", "sky_wrong").returncode == 1
    assert saved_token(tmp_path) == server.token


def test_the_browser_approves_without_ever_seeing_the_token(server, username, tmp_path):
    command, env = [BIN / "skyweb", "login", server.url, "--browser"], server.env | {"SKYWEB_HOME": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as terminal:
        try:
            said = "".join(terminal.stderr.readline() for _ in range(3))
            code, link = re.search(r"code (\S+):\s+(\S+)", said).groups()
            browser = requests.Session()
            browser.trust_env = False
            form = {"username": username, "password": PASSWORD}
            page = browser.post(browser.get(link).url, form | {"csrfmiddlewaretoken": browser.cookies["skyweb_csrf"]})
            assert page.url == link and code in page.text
            browser.post(link, {"csrfmiddlewaretoken": browser.cookies["skyweb_csrf"]}).raise_for_status()
            assert terminal.wait(60) == 0
        finally:
            terminal.kill()
    assert server.api("GET", "/me", token=saved_token(tmp_path))["username"] == username
    assert saved_token(tmp_path) not in said + page.text


def test_no_password_goes_over_plain_http_to_another_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("SKYWEB_HOME", str(tmp_path))
    monkeypatch.delattr(login, "Connection")  # So that a failure of the guard reaches no network.
    arguments = ["http://skyweb.test", "-u", "owner", "--password-stdin"]
    assert "--allow-http" in str(CliRunner().invoke(login.login, arguments, input="secret").exception)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--browser", "--token=sky_x"], "Choose one"),
        (["--password-stdin"], "needs --username"),
        (["--browser"], "Name the server"),
    ],
)
def test_a_muddled_login_is_a_usage_error(laptop, arguments, complaint):
    result = laptop("login", *arguments)
    assert result.returncode == 2 and complaint in result.stderr
