"""Runs the manual's example of a generated client against a real server."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import BIN

MANUAL = Path(__file__).parents[1] / "docs/reference/api.md"


@pytest.mark.slow
def test_a_generated_client_runs_a_workdir_fetches_its_results_and_gets_a_typed_error(server, tmp_path):
    section = MANUAL.read_text().partition("## Generating a client")[2].partition("\n## ")[0]
    commands, program, expected = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    env = {"PATH": f"{BIN}:{os.defpath}", "SKYWEB_URL": server.url, "SKYWEB_TOKEN": server.token}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    assert "warning" not in run("sh", "-ec", commands).lower()
    assert run(BIN / "python", "-c", program) == expected
