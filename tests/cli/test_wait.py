"""What `jobs wait` shows while it waits, and when an array has failed."""

import json
import os
import pty
import re
import subprocess
import termios
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from skyweb.cli import wait
from skyweb.cli.output import width
from tests.support.harness import BIN

PROGRESS = {"total": 200, "done": 100, "failed": 3, "cancelled": 0, "running": 6, "starting": 0}
PROGRESS |= {"rate": 4.21, "time_left": 23.8}


def reply(reason=None):
    return {"status_counts": {"RUNNING": 6}, "progress": PROGRESS, "pending_reason": reason}


def test_the_bar_marks_failures():
    assert wait.bar_line(reply(), 79) == "[####x     ] 100 of 200 done, 3 failed, about 24s left, 4.2/s, 6 running"


@pytest.mark.parametrize("reason", [None, "Drained: \x1b[2J更换\n内存 " * 20])
def test_the_line_fits_any_width(reason):
    for columns in range(200):
        line = wait.bar_line(reply(reason), columns)
        assert width(line) <= columns
        assert line.isprintable()


def test_a_log_gets_a_line_only_now_and_then(capsys, monkeypatch):
    lines = wait.Lines()
    for now, reason in [(10, None), (20, "A."), (40, "B."), (100, "B."), (640, "B.")]:
        monkeypatch.setattr(wait.time, "monotonic", lambda now=now: now)
        lines.update(reply(reason))
    printed = capsys.readouterr()
    assert (printed.out, [line[-2:] for line in printed.err.splitlines()]) == ("", ["ng", "B.", "B."])


def test_an_array_that_succeeded_on_several_versions_gets_a_warning(monkeypatch):
    versions = [{"pool": "lab", "version": number, "jobs": 3} for number in (1, 2)]
    array = {"array": "A1", "mixed_versions": True, "pool_versions": versions}
    client = Mock()
    client.wait.return_value = {"done": True, "status_counts": {"SUCCEEDED": 6}}
    client.array.return_value = array | {"failures": {"by_error": [], "by_worker": []}}
    monkeypatch.setattr(wait, "Client", lambda on_notice: client)
    result = CliRunner().invoke(wait.wait, ["A1"])
    assert (result.exit_code, "lab version 1 (3 jobs), lab version 2 (3 jobs)" in result.stderr) == (0, True)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_then_commands_that_work(server, scratch):
    script = f"""[ $SKYPILOT_JOB_RANK = 0 ] && {{ until [ -e {scratch}/go ]; do sleep 0.1; done; exit; }}
        [ -e {scratch}/go ] || {{ echo "OSError: shard $SKYPILOT_JOB_RANK is unreadable"; exit 1; }}"""
    array = json.loads(server.cli("jobs", "launch", "--num-jobs", 3, "-o", "json", script).stdout)["array"]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command, env = [BIN / "skyweb", "jobs", "wait", array, "-o", "json"], server.env | {"TERM": "xterm"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = ""
        try:
            while "[xxxxxx    ] 2 of 3 done, 2 failed, 1 running" not in shown:
                shown += os.read(screen, 4096).decode()
        finally:
            (scratch / "go").touch()
        while f"retry {array}\r\n" not in shown:
            shown += os.read(screen, 4096).decode()
        assert json.load(process.stdout)["progress"]["done"] == 3
    os.close(screen)
    assert process.returncode == 100
    assert "\r\x1b[KAll have ended: 2 FAILED, 1 SUCCEEDED." in shown
    assert "2  OSError: shard 1 is unreadable (and similar)" in shown

    listing = re.search(r"skyweb (jobs queue .*)\r", shown)[1].split()
    assert server.cli(*listing).stdout.count("Log: OSError: shard") == 2
    worker = re.search(r"By worker:\n +2  (\S+)", server.cli("jobs", "show", array).stdout)[1]
    assert len(server.cli("jobs", "retry", array, "--worker", worker, check=True).stdout.split()) == 2
    assert server.cli("jobs", "wait", array).returncode == 0
