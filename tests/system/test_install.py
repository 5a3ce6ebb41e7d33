"""skyweb installed away from its checkout."""

import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support import harness

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv"))
    return folder


@pytest.mark.parametrize("source", ["wheel", "git URL"])
@pytest.mark.parametrize("deployment", ["fresh"], indirect=True)
def test_an_installed_copy_runs_a_job_and_serves_styled_pages(source, venv, deployment, tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    monkeypatch.setattr(harness, "BIN", venv / "bin")
    run(harness.BIN / "pip", "uninstall", "--yes", "skyweb")
    run(harness.BIN / "pip", "install", "--no-compile", requirement)

    shadowed = "import importlib.util as u; print([name for name in ('jobs', 'pools', 'users') if u.find_spec(name)])"
    assert run(harness.BIN / "python", "-c", shadowed, cwd=tmp_path) == "[]\n"
    deployment.up()
    assert deployment.cli("jobs", "launch", "echo installed", check=True).stdout == "installed\n"
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    browser.open(re.search(r"http\S+/login/link/\S+", deployment.output("up"))[0])
    for page in ("/jobs/1/", "/launch/", "/admin/"):
        files = re.findall(r'"(/static/[^"]+)"', browser.open(deployment.url + page).read().decode())
        assert any(".css" in name for name in files)
        assert all(browser.open(deployment.url + name).read() for name in files)
