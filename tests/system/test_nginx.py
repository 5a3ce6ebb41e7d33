"""skyweb behind deploy/nginx.conf: with TLS, under a path, and with one of its two web processes dead."""

import hashlib
import os
import re
import subprocess

import pytest
import requests
from websockets.sync.client import connect

from tests.support.harness import BIN, Deployment, eventually
from tests.support.nginx import Nginx
from tests.support.ports import unanswered
from tests.support.receiver import SECRET, receiving

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nginx")]
PASSWORD = "correct horse battery"


@pytest.fixture(scope="module")
def site():
    with Deployment() as skyweb, unanswered() as dead, Nginx([dead, skyweb.port], "/ml/queue") as nginx:
        skyweb.env |= nginx.env
        skyweb.apart().agent("far", url=nginx.url)
        yield skyweb, nginx
        assert not skyweb.new_tracebacks(), skyweb.output()


@pytest.fixture
def browser(site):
    with requests.Session() as session:
        session.trust_env, session.verify = False, str(site[1].ca_file)
        yield session


def test_a_browser_signs_in_launches_and_reads_the_log_socket(site, browser):
    skyweb, nginx = site
    skyweb.api("POST", "/users", {"username": "ada", "password": PASSWORD, "role": "user"})
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get(f"{nginx.url}/login/").text)[1]
    form = {"username": "ada", "password": PASSWORD, "csrfmiddlewaretoken": token}
    assert browser.post(f"{nginx.url}/login/", form, headers={"Origin": "https://other.invalid"}).status_code == 403
    browser.headers.update({"Origin": nginx.origin, "X-Forwarded-For": "192.0.2.7"})
    home = browser.post(f"{nginx.url}/login/", form)
    assert (home.status_code, home.url) == (200, f"{nginx.url}/")
    assert "Strict-Transport-Security" not in home.headers
    assert {(cookie.secure, cookie.path) for cookie in browser.cookies} == {(True, "/ml/queue/")}
    audit = str(skyweb.api("GET", "/audit"))
    assert "127.0.0.1" in audit and "192.0.2.7" not in audit

    launch = {"url": f"{nginx.url}/api/v1/jobs", "json": {"yaml": "run: echo through the proxy"}}
    assert browser.post(**launch).status_code == 403
    [job] = browser.post(**launch, headers={"X-CSRFToken": browser.cookies["__Secure-skyweb_csrf"]}).json()["job_ids"]
    cookies = {"Cookie": "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookies)}
    address = f"wss://127.0.0.1:{nginx.port}/ml/queue/ws/jobs/{job}/logs"
    with connect(address, ssl=nginx.tls, origin=nginx.origin, additional_headers=cookies, proxy=None) as log:
        assert any("through the proxy" in str(message) for message in log)


def test_the_cli_uploads_in_pieces_and_sees_the_log_while_the_job_runs(site, tmp_path, scratch):
    skyweb, nginx = site
    (tmp_path / "data").write_bytes(data := os.urandom(9 << 20))
    seen, spooled_at = scratch / "seen", (nginx.folder / "client_body").stat().st_mtime_ns
    run = f"sha256sum data; until [ -e {seen} ]; do sleep 0.1; done"
    env = skyweb.env | {"SKYWEB_URL": nginx.url, "SKYWEB_TOKEN": skyweb.token}
    command = [BIN / "skyweb", "jobs", "launch", run, f"--workdir={tmp_path}"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as cli:
        try:
            assert any(hashlib.sha256(data).hexdigest() in line for line in cli.stdout)
        finally:
            seen.touch()
        assert cli.wait(60) == 0
    assert (nginx.folder / "client_body").stat().st_mtime_ns == spooled_at  # No chunk went to nginx's disk.


def test_only_the_sky_clients_upload_may_be_large(site, browser):
    skyweb, nginx = site
    browser.headers["Authorization"] = f"Bearer {skyweb.token}"
    piece, which = bytes(95_000_000), {"upload_id": "0" * 64, "chunk_index": 0, "total_chunks": 2}
    assert browser.post(f"{nginx.url}/sky/upload_v2", piece, params=which).json() == {"status": "uploading"}
    assert browser.post(f"{nginx.url}/api/v1/jobs", piece[: 9 << 20]).status_code == 413


def test_links_lead_into_the_path_and_nothing_else_is_served(site, browser):
    skyweb, nginx = site
    assert browser.get(f"{nginx.origin}/login/").status_code == 404
    join = skyweb.api("POST", "/pools/default/tokens", {})["join_command"]
    assert f"{nginx.url}/agent.pyz" in join and f"--url {nginx.url} " in join
    assert browser.get(skyweb.cli("dashboard", check=True).stdout.strip()).url == f"{nginx.url}/"
    for outside in ("/other/", "/ml/queue-2/", "/ml/queue/../other", "/ml/queue/%2E%2e\\other"):
        assert browser.get(f"{nginx.url}/login/", params={"next": outside}).url == f"{nginx.url}/"


def test_notifications_link_into_the_path_from_the_web_server_and_the_scheduler(site):
    skyweb, nginx = site
    with receiving() as receiver:
        skyweb.api("PUT", "/destinations/hook", {"url": receiver.url, "secret": SECRET})
        skyweb.cli("destinations", "test", "hook", check=True)
        job = skyweb.launch("run: exit 1", notify="hook")
        eventually(lambda: len(receiver.requests) == 2)
    assert {one.json["url"] for one in receiver.requests} == {f"{nginx.url}/destinations/", f"{nginx.url}/jobs/{job}/"}


def test_a_proxy_may_strip_the_path(site, browser):
    skyweb, _ = site
    reply = browser.get(f"{skyweb.url}/jobs/?a=b", headers={"X-Forwarded-Proto": "https"}, allow_redirects=False)
    assert reply.headers["Location"] == "/ml/queue/login/?next=/ml/queue/jobs/%3Fa%3Db"


def test_plain_http_is_sent_on_to_https(site, browser):
    reply = browser.get(f"http://127.0.0.1:{site[1].plain_port}/jobs/?name=a", allow_redirects=False)
    assert (reply.status_code, reply.headers["Location"]) == (301, "https://127.0.0.1/jobs/?name=a")
