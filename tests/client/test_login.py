"""How the client finds the server's URL and its token."""

import pytest

from skyweb.client import ClientError
from skyweb.client.login import find_login, home, save_login


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYWEB_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SKYWEB_URL", raising=False)
    monkeypatch.delenv("SKYWEB_TOKEN", raising=False)


def test_a_saved_login_is_private_and_replaces_the_last():
    save_login("http://old.example", "sky_old")
    save_login("http://one.example/team/", "sky_saved")
    assert [(path.name, path.stat().st_mode & 0o777) for path in home().iterdir()] == [("client.json", 0o600)]
    assert find_login(None, None) == ("http://one.example/team", "sky_saved")


def test_arguments_beat_the_environment_which_beats_the_file(monkeypatch):
    save_login("http://one.example", "sky_saved")
    monkeypatch.setenv("SKYWEB_TOKEN", " sky_env\r\n")
    assert find_login(None, None) == ("http://one.example", "sky_env")
    monkeypatch.setenv("SKYWEB_URL", "http://two.example")
    assert find_login(None, None) == ("http://two.example", "sky_env")
    assert find_login("http://three.example", "sky_given") == ("http://three.example", "sky_given")


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("HTTPS://One.example/", "sky_saved"),
        ("http://one.example", ""),
        ("https://one.example:8443", ""),
        ("https://one.example/other", ""),
        ("https://two.example", ""),
    ],
)
def test_the_saved_token_goes_to_its_own_server_only(monkeypatch, url, token):
    save_login("https://one.example", "sky_saved")
    monkeypatch.setenv("SKYWEB_URL", url)
    assert find_login(None, None)[1] == token


@pytest.mark.parametrize("text", ["", "[]", '{"url": 1, "token": 2}', '{"url": "http://one.example"}'])
def test_a_broken_file_is_named(text):
    home().mkdir()
    (home() / "client.json").write_text(text)
    with pytest.raises(ClientError, match=r"client\.json must hold"):
        find_login(None, None)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://a", "http://", "http://a:port", "http://a b", "http://u:p@a"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ClientError, match="must look like"):
        find_login(url, "sky_token")


def test_with_nothing_set_the_error_says_how_to_start():
    with pytest.raises(ClientError, match="skyweb up"):
        find_login(None, None)
