"""Fuzzes every API route with Schemathesis, on a real server."""

import subprocess
from pathlib import Path

import pytest

from tests.support.harness import BIN

OWN_TOKEN_ID = 1
SEED = """
from django.core.management import call_command
call_command("migrate", verbosity=0)
from pools.actions import create_pool
from tests.support.world import World
from users.workspaces.actions import create_workspace
world = World()
world.user("teammate")
create_workspace(world.admin, "lab")
create_pool(world.admin, "team")
agent = world.join("one", "team")
agent.end(world.submit(pool="team"), exit_code=1, output=b"first\\nsecond\\n")
world.submit(pool="team", num_jobs=3)
"""
OPTIONS = [
    "--checks=not_a_server_error",
    "--phases=coverage,fuzzing",
    "--max-examples=2",
    "--seed=1",
    "--generation-database=none",
    "--no-shrink",
    "--suppress-health-check=all",
    "--warnings=off",
    "--request-timeout=60",
    r"--exclude-path-regex=/logout$|/infra/.*/check$|/gpus$",  # Logout revokes the token. The others contact hosts.
]


@pytest.mark.slow
@pytest.mark.fuzz
@pytest.mark.timeout(600)  # The test is CPU-bound, so it takes longer on a loaded machine.
def test_no_request_gets_a_server_error(deployment):
    deployment.cli("manage", "shell", "-v0", "-c", SEED, check=True)
    deployment.apart()
    deployment.kill("scheduler")  # Only the scheduler acts on infra and pools, so no made-up host is contacted.
    assert [token["id"] for token in deployment.api("GET", "/tokens")["tokens"]] == [OWN_TOKEN_ID]

    (deployment.folder / "schemathesis.toml").write_text("[phases.coverage]\nunexpected-methods = []")
    hooks = {"SCHEMATHESIS_HOOKS": "tests.system.fuzz_hooks", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [BIN / "schemathesis", "run", f"{deployment.url}/api/v1/openapi.json", *OPTIONS]
    result = subprocess.run(
        [*command, f"--header=Authorization: Bearer {deployment.token}"],
        env=deployment.env | hooks | {"no_proxy": deployment.host, "PYTHONHASHSEED": "0"},
        cwd=deployment.folder,
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "Traceback" not in deployment.output("web")  # A streamed reply can fail after its status of 200.
    assert deployment.api("GET", "/me")["role"] == "admin"
