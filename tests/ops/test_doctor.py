"""`skyweb doctor`, on servers and on clients."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from skyweb import __version__
from skyweb.ops.backup import key_check
from skyweb.ops.doctor import remote
from skyweb.ops.doctor import server as server_checks
from skyweb.ops.doctor.__main__ import NON_SERVER_VARIABLES
from tests.support import nginx
from tests.support.harness import BIN, eventually
from users import encryption


def doctor(deployment, **variables):
    """Returns the exit code, and each check's status and detail."""
    env = deployment.env | {f"SKYWEB_{name}": str(value) for name, value in variables.items()}
    command = [BIN / "skyweb", "doctor", "-o", "json"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert not result.stderr
    reply = json.loads(result.stdout)
    assert reply["ok"] == (result.returncode == 0)
    return result.returncode, {one["check"]: f"{one['status']}: {one['detail']}" for one in reply["checks"]}


def test_a_working_server_has_no_fault(server):
    eventually(lambda: server.api("GET", "/health")["scheduler"] == "alive")
    code, found = doctor(server, LOCAL_URL=server.url)
    assert code == 0, found
    assert {"home", "disk", "database", "migrations", "keys", "scheduler", "local URL", "workers"} < found.keys()
    assert (found["login"], found["versions"]) == ("ok: admin (admin)", f"ok: Both are {__version__}.")


def test_it_names_a_misspelt_variable_and_makes_no_home(deployment, tmp_path):
    code, found = doctor(deployment, HOME=tmp_path / "home", STOP_GRACE=5, DATABSE_URL="postgres://")
    assert code == 1 and not list(tmp_path.iterdir())
    assert found["settings"].endswith("Did you mean SKYWEB_DATABASE_URL?")
    assert found["home"].startswith(f"fault: {tmp_path}/home: No such file") and "down" in found["scheduler"]


def test_a_client_alone_learns_of_its_server_and_its_token(server, monkeypatch):
    monkeypatch.setenv("SKYWEB_URL", server.url)
    monkeypatch.setenv("SKYWEB_TOKEN", "sky_wrong")
    found = {result.check: result for result in remote.client_checks(on_server=False)}
    assert list(found) == ["server", "scheduler", "versions", "login"] and found["server"].status == "ok"
    assert found["login"].status == "fault" and "skyweb login" in found["login"].detail


def test_keys_that_others_can_read_are_a_fault(settings, tmp_path):
    settings.HOME = tmp_path
    (tmp_path / "encryption.key").touch()
    (tmp_path / "encryption.key").chmod(0o644)
    tmp_path.chmod(0o700)
    assert next(server_checks._home()).status == "ok"
    tmp_path.chmod(0o755)
    assert f"can read {tmp_path}/encryption.key" in next(server_checks._home()).detail


def test_it_says_which_secrets_a_missing_key_loses(world, settings, tmp_path):
    world.submit(secrets={"WORD": "hunter22"})
    assert not key_check.find_problem()
    right, path = settings.ENCRYPTION_KEY_FILE.read_text(), tmp_path / "encryption.key"
    settings.ENCRYPTION_KEY_FILE = path
    assert "submissions (1)" in key_check.find_problem() and not path.exists()
    for content, problem in {encryption.new_key(): "No key", "rubbish": "damaged"}.items():
        path.write_text(content)
        assert problem in key_check.find_problem()
    path.write_text(f"{encryption.new_key()}\n{right}")
    assert not key_check.find_problem()


def test_it_knows_every_setting_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    cells = " ".join(re.findall(r"^\| (`SKYWEB_[^|]*)", manual, re.MULTILINE))
    names = {name for name in re.findall(r"`SKYWEB_([A-Z_]+)`", cells) if not name.startswith(("OIDC_", "LOGS_"))}
    assert names and not names - server_checks.variables() - NON_SERVER_VARIABLES


@pytest.mark.slow
@pytest.mark.parametrize("omitted", [(), ("Upgrade", "client_max_body_size", "X-Forwarded-Proto")])
def test_it_finds_what_a_proxy_does_not_pass(deployment, monkeypatch, tmp_path, omitted):
    lines = [line for line in nginx.CONF.read_text().splitlines(True) if not any(word in line for word in omitted)]
    monkeypatch.setattr(nginx, "CONF", tmp_path / "nginx.conf")
    nginx.CONF.write_text("".join(lines))
    with nginx.Nginx([deployment.port]) as proxy:
        deployment.env |= proxy.env
        monkeypatch.setenv("SSL_CERT_FILE", str(proxy.ca_file))
        deployment.up("--no-worker")
        [result] = remote.address_checks("public URL", proxy.url)
    assert result.status == ("fault" if omitted else "ok")
    assert all(word in result.detail for word in omitted)
