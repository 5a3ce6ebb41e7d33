"""examples/plugin, installed by pip into a folder of its own, in a real server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.harness import ApiError, eventually

NOTICE = "/plugins/notice/latest"


def install(folder):
    """Installs the example plugin from a local git URL, and returns its commit."""
    source = shutil.copytree(Path(__file__).parents[2] / "examples/plugin", folder / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Example"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", f"git+{source.as_uri()}"]
    subprocess.run(pip, check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.mark.slow
def test_each_part_of_the_example_works(deployment, browse, scratch):
    if not shutil.which("git"):
        pytest.skip("needs git")
    commit, store = install(deployment.folder), deployment.folder / "store"
    deployment.env |= {
        "PYTHONPATH": str(deployment.folder / "site"),
        "SKYWEB_PLUGIN_APPS": "notice",
        "SKYWEB_ADMIN_POLICY": "one_day",
        "SKYWEB_LOG_STORES": "jsonl",
        "SKYWEB_LOGS_JSONL_FOLDER": str(store),
    }
    deployment.up("--no-worker")

    def cli(*arguments):
        return deployment.cli(*arguments, check=True).stdout

    def refusal(method, token):
        with pytest.raises(ApiError) as caught:
            deployment.api(method, NOTICE, {"text": "x"}, token)
        return caught.value.status, json.loads(caught.value.body)["detail"]

    (machines := deployment.home / "machines").mkdir()  # The harness stops agents that are left there.
    cli("infra", "add", "folder", "--name=here", f"--path={machines}")
    deployment.api("PUT", "/pools/p", {"yaml": "pool: {workers: 1}\nresources: {infra: folder/here}"})
    reply = deployment.api("POST", "/jobs", {"yaml": 'run: printf "key $K"\nsecrets: {K: hunter22}', "pool": "p"})
    assert reply["warnings"] == ["The admin policy changed time_limit."]
    deployment.until(reply["job_ids"][0], "SUCCEEDED")

    # The log store has been unreachable since the start.
    eventually(lambda: deployment.api("GET", "/log-stores")["log_stores"][0]["error"])
    assert "FileNotFoundError" in cli("log-stores")
    store.mkdir()
    eventually(lambda: not deployment.api("GET", "/log-stores")["log_stores"][0]["waiting_bytes"])
    [line] = map(json.loads, next(store.iterdir()).read_text().splitlines())
    assert (line["text"], line["user"]) == ("key ***", "admin")

    ours = [one for one in deployment.api("GET", "/plugins")["plugins"] if one["package"] == "skyweb-example"]
    assert [one["name"] for one in ours] == ["folder", "one_day", "jsonl", "notice"]
    assert {(one["version"], one["commit"], one["in_use"], one["error"]) for one in ours} == {
        ("1.0", commit, True, None)
    }
    assert commit[:12] in cli("plugins")
    operations = deployment.api("GET", "/openapi.json")["paths"][f"/api/v1{NOTICE}"]
    assert operations["get"]["operationId"] == "plugin_notice_get_notice"

    deployment.api("POST", "/users", {"username": "ada", "password": "a long enough phrase", "role": "user"})
    ada = deployment.api("POST", "/tokens", {"name": "t", "user": "ada"})["token"]
    deployment.api("PUT", NOTICE, {"text": "<b>Maintenance</b>"})
    assert deployment.api("GET", NOTICE, token=ada) == {"text": "<b>Maintenance</b>"}
    assert refusal("PUT", "sky_wrong")[0] == 401
    assert refusal("PUT", ada) == (403, "Plugin notice does not let you do this.")
    assert f"no access rule for `DELETE /api/v1{NOTICE}`" in refusal("DELETE", deployment.token)[1]

    page = browse(deployment)
    page.goto("/plugins/")
    expect(page.locator(".alerts")).to_contain_text("<b>Maintenance</b>")
    expect(page.locator("#log-stores")).to_contain_text("FileNotFoundError")
    page.audit()
    page.get_by_role("link", name="Notices").click()
    expect(page.locator("main")).to_contain_text("Maintenance")

    deployment.api("DELETE", "/pools/p")
    eventually(lambda: not any(machines.iterdir()))
