"""Accounts, tokens and secrets, against a real server and worker."""

import hashlib
import json
import secrets
import sqlite3
import subprocess
import urllib.request
from contextlib import closing

import pytest
from click.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from skyweb.cli import skyweb
from tests.support.harness import ApiError, Deployment, eventually
from tests.support.live_files import command_lines, contents_under

PASSWORD = "quite some new words"
no_proxy = urllib.request.ProxyHandler({})


@pytest.fixture(scope="module")
def site():
    """The private workspace `lab`, whose pool `desk` has a worker. `owner` is a member, and `outsider` is not."""
    with Deployment() as site:
        site.up("--no-worker")
        site.tokens = {}
        for name in ("owner", "outsider"):
            site.api("POST", "/users", {"username": name, "role": "user"})
            site.tokens[name] = site.api("POST", "/tokens", {"name": "test", "user": name})["token"]
        site.api("POST", "/workspaces", {"name": "lab", "private": True, "members": ["owner"]})
        site.api("POST", "/pools", {"name": "desk", "workspace": "lab"})
        site.agent("machine", pool="desk")
        yield site


def run(site, user, *arguments, **options):
    return site.cli(*arguments, env={"SKYWEB_URL": site.url, "SKYWEB_TOKEN": site.tokens[user]}, **options)


def command(site, *arguments, token=None, exit_code=0, **options):
    """Runs a `skyweb` command in this process, which is faster than starting an interpreter."""
    env = {"SKYWEB_URL": site.url, "SKYWEB_TOKEN": token or site.token}
    result = CliRunner().invoke(skyweb, list(map(str, arguments)), env=env, catch_exceptions=False, **options)
    assert result.exit_code == exit_code, result.output
    return result


def follow(site, job_id, token):
    headers = {"Authorization": f"Bearer {token}"}
    request = urllib.request.Request(f"{site.url}/api/v1/jobs/{job_id}/logs?follow=true", headers=headers)
    return urllib.request.build_opener(no_proxy).open(request, timeout=60)


def pages(site, token, paths):
    browser = urllib.request.build_opener(no_proxy, urllib.request.HTTPCookieProcessor())
    browser.open(site.api("POST", "/login-links", token=token)["url"]).close()
    for path in paths:
        with browser.open(site.url + path) as reply:
            assert reply.url == site.url + path
            yield path, reply.read()


def database_dump(site):
    if site.postgres:
        return subprocess.run(["pg_dump", site.env["SKYWEB_DATABASE_URL"]], capture_output=True, check=True).stdout
    with closing(sqlite3.connect(site.home / "skyweb.sqlite3")) as database:
        return "\n".join(database.iterdump()).encode()


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_member_reads_their_own_log_and_an_outsider_is_refused(site):
    """A non-admin runs `echo hi`, and sees it in the client and the download; others get a refusal, not silence."""
    launched = run(site, "owner", "jobs", "launch", "echo hi", "--pool=desk", "-d", "-o", "json", check=True)
    [job] = json.loads(launched.stdout)["job_ids"]
    site.until(job, "SUCCEEDED")
    assert run(site, "owner", "jobs", "logs", job, check=True).stdout == "hi\n"
    assert site.log(job, token=site.tokens["owner"], download="true") == "hi\n"
    refused = run(site, "outsider", "jobs", "logs", job)
    assert (refused.returncode, refused.stdout, refused.stderr) == (102, "", f"Error: There is no job {job}.\n")
    with pytest.raises(ApiError, match=f"404.*There is no job {job}"):
        site.log(job, token=site.tokens["outsider"], download="true")


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_secret_reaches_the_job_and_nothing_else(site, scratch):
    """Secret markers are in no page, reply, log, process list, file or dump; a token in envs gets a warning."""
    markers = {name: f"marker-{secrets.token_hex(12)}" for name in ("INLINE", "FLAG", "STORED")}
    run(site, "owner", "secrets", "set", "STORED", "--workspace=lab", input=markers["STORED"] + "\n", check=True)
    yaml = f"""
        envs: {{HF_TOKEN: plain}}
        secrets: {{INLINE: {markers["INLINE"]}, FLAG: , STORED: }}
        run: |
          echo "$INLINE $FLAG $STORED"
          printf %s "$INLINE$FLAG$STORED" | sha256sum
          until [ -e {scratch}/go ]; do sleep 0.05; done
          exit 3
    """
    token = site.tokens["owner"]
    launched = site.api("POST", "/jobs", {"yaml": yaml, "pool": "desk", "secrets": {"FLAG": markers["FLAG"]}}, token)
    assert any("HF_TOKEN: looks like a credential" in warning for warning in launched["warnings"])
    [job] = launched["job_ids"]
    expected = f"*** *** ***\n{hashlib.sha256(''.join(markers.values()).encode()).hexdigest()}  -\n"
    eventually(lambda: site.log(job).count("\n") == 2)
    assert site.log(job) == expected
    places = [*command_lines().items(), *contents_under(site.folder).items()]

    site.cli("manage", "rotate_key", check=True)
    site.cli("manage", "rotate_key", "--forget-old", check=True)
    (scratch / "go").touch()
    site.until(job, "FAILED")
    [retried] = site.api("POST", "/jobs/retry", {"job_ids": [job]}, token)["job_ids"]
    site.until(retried, "FAILED")
    assert site.log(retried) == expected

    routes = ["/jobs", f"/jobs/{job}", f"/jobs/{job}/events", "/secrets", "/audit", "/pools/desk", "/pools/desk/events"]
    places += [(route, str(site.api("GET", route)).encode()) for route in routes]
    places += pages(site, token, ["/", "/jobs/", f"/jobs/{job}/", f"/jobs/{job}/rerun/", "/secrets/", "/pools/desk/"])
    places += pages(site, site.token, ["/settings/", "/admin/users/secret/", "/admin/users/auditentry/"])
    places += [("reply", str(launched).encode()), ("dump", database_dump(site)), *contents_under(site.folder).items()]
    assert [place for place, content in places if any(one.encode() in content for one in markers.values())] == []
    assert {"dump", f"/jobs/{job}/", "/secrets"} <= {place for place, content in places if b"STORED" in content}


def test_revoking_a_token_closes_its_open_streams(site):
    job = site.launch("run: echo started; sleep 600", pool="desk")
    token = site.api("POST", "/tokens", {"name": "streams", "user": "owner"})
    address, headers = f"ws://{site.host}:{site.port}/ws/jobs/{job}/logs", {"Authorization": f"Bearer {token['token']}"}
    with (
        follow(site, job, token["token"]) as stream,
        connect(address, additional_headers=headers, proxy=None) as socket,
    ):
        assert stream.readline() == b"started\n"
        socket.recv(60)
        site.api("DELETE", f"/tokens/{token['id']}")
        assert stream.read() == b""
        with pytest.raises(ConnectionClosed):
            while True:
                socket.recv(60)
    assert site.job(job)["status"] == "RUNNING"
    site.api("POST", "/jobs/cancel", {"job_ids": [job]})


def test_users_from_the_command_line(site):
    def users(*arguments, **options):
        return command(site, "users", *arguments, **options)

    users("create", "guest", "--role=VIEWER", input=f"{PASSWORD}\r\n")
    token = site.api("POST", "/login", {"username": "guest", "password": PASSWORD})["token"]
    users("change-password", token=token, input=f"{PASSWORD}\n{PASSWORD}!\n")
    users("reset-password", "guest", input=PASSWORD)
    (site.folder / "team.csv").write_text("Username;Role;Desk\nvisitor;Admin;4\n", encoding="utf-16")
    assert users("import", site.folder / "team.csv").stderr.startswith("Warning: The column 'Desk' was ignored.")
    assert json.loads(users("update", "visitor", "--role=user", "-o", "json").stdout)["role"] == "user"
    users("deactivate", "visitor")
    assert "visitor,user,,no,no\n" in users("export").stdout
    users("export", site.folder / "all.csv", "--password-hashes")
    assert 'guest,viewer,,yes,no,"$argon2id$' in (site.folder / "all.csv").read_text()
    assert (site.folder / "all.csv").stat().st_mode & 0o777 == 0o600
    users("delete", "visitor")
    assert [line.split()[0] for line in users().stdout.splitlines()] == ["USER", "admin", "guest", "outsider", "owner"]
    latest = command(site, "audit", "--action=user", "--limit=1").stdout
    assert latest.split()[-3:] == ["admin", "user.remove", "visitor"]
    assert "nothing came on stdin" in users("create", "late", input="", exit_code=2).stderr


def test_workspaces_tokens_and_secrets_from_the_command_line(site):
    def output(*arguments, **options):
        return command(site, *arguments, **options).stdout

    output("workspaces", "create", "side", "--private", "--member=owner", "--allowed-infra=local, ssh")
    output("workspaces", "update", "side", "--open")
    output("workspaces", "add-member", "side", "outsider")
    assert output("workspaces").splitlines()[-1].split() == ["side", "open", "local,", "ssh", "outsider,", "owner"]
    (site.folder / "value").write_text("words\r\n", encoding="utf-8-sig")
    output("secrets", "set", "KEY", "--workspace=side", f"--file={site.folder}/value")
    assert ["KEY", "workspace", "side", "admin"] in [line.split()[:4] for line in output("secrets").splitlines()]
    for slip in (["KEY", "marker"], ["KEY=marker"], ["KEY=marker/1"]):
        assert "marker" not in command(site, "secrets", "set", *slip, exit_code=2).stderr
    assert "hold a /" in command(site, "workspaces", "delete", "side/members/owner", exit_code=2).stderr
    output("secrets", "delete", "KEY", "--workspace=side")
    output("workspaces", "delete", "side")

    old = json.loads(output("tokens", "create", "ci", "--user=owner", "--expires-in=90d", "-o", "json"))
    new = output("tokens", "rotate", old["id"]).removesuffix("\n")
    newest = output("tokens", "--user=owner").splitlines()[1].split()
    assert newest[1:4] == ["ci", "owner", "active"] and site.api("GET", "/me", token=new)["username"] == "owner"
    output("tokens", "revoke", newest[0])
    with pytest.raises(ApiError, match="401"):
        site.api("GET", "/me", token=new)
