"""The `skyweb` command, run as a subprocess with no server."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from skyweb import __version__
from skyweb.cli.launch import _is_task_file, launch
from skyweb.spec import Overrides


@pytest.fixture
def skyweb(tmp_path, closed_port):
    env = os.environ | {
        "SKYWEB_HOME": str(tmp_path / "home"),
        "SKYWEB_URL": f"http://127.0.0.1:{closed_port}",
        "FROM_SHELL": "yes",
    }

    def run(*arguments, python=(), stdout=subprocess.PIPE):
        command = [sys.executable, *python, "-m", "skyweb", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, stdout=stdout, stderr=subprocess.PIPE, text=True)
        assert "Traceback" not in done.stderr
        return done

    return run


def test_version(skyweb):
    assert skyweb("--version").stdout == f"skyweb {__version__}\n"


def test_the_queue_starts_without_heavy_imports(skyweb):
    imported = {
        line.split("|")[-1].strip() for line in skyweb("jobs", "queue", python=["-X", "importtime"]).stderr.splitlines()
    }
    assert "http.client" in imported
    assert not imported & {"yaml", "django", "pydantic", "tarfile"}


def test_the_queue_does_not_load_the_dataclasses_of_task_files(skyweb):
    imported = skyweb("jobs", "queue", "--help", python=["-X", "importtime"]).stderr
    assert "skyweb.cli.formatting" in imported
    assert "skyweb.spec" not in imported


@pytest.mark.parametrize("command", ["jobs queue", "jobs launch true", "jobs logs 1", "jobs wait 1 --timeout 0"])
def test_a_server_that_is_not_running_gets_one_helpful_line(skyweb, command):
    done = skyweb(*command.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "skyweb up" in done.stderr


def test_a_syntax_error_has_its_place_and_the_name_is_never_run(skyweb, tmp_path):
    """A colon is left out on line 3."""
    (tmp_path / "task.yaml").write_text("name: a\nresources:\n  cpus 2\n  memory: 4\nrun: echo\n")
    done = skyweb("jobs", "launch", "task.yaml")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: task.yaml:3:")
    assert skyweb("jobs", "launch", "typo.YML").stderr == "Error: Cannot read typo.YML: No such file or directory.\n"
    assert skyweb("jobs", "launch", "task.yaml", "extra").returncode == 2


@pytest.mark.parametrize(
    ("word", "is_file"),
    [
        ("missing.yaml", True),
        ("my tasks/missing.yaml", True),
        ("plain.txt", True),
        ("./script", False),
        ("cat conf.yaml", False),
        ("no-such-launcher --config conf.yaml", False),
        ("no-such-launcher train.py conf.yaml", False),
        pytest.param("echo " + "x" * 5000, False, id="long"),
    ],
)
def test_a_file_is_told_from_a_command(tmp_path, monkeypatch, word, is_file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.txt").touch()
    (tmp_path / "script").touch(0o755)
    assert _is_task_file(word) == is_file


def test_validate_applies_flags_and_only_warns_of_a_missing_path(skyweb, tmp_path):
    (tmp_path / "task.yaml").write_text("workdir: $A/$B\nenvs: {A: file, B: file, C: null}\nrun: echo\n")
    (tmp_path / "vars").write_bytes("A=dotenv\r\nB=dotenv\r\nC=1\r\n".encode("utf-8-sig"))
    assert skyweb("validate", "task.yaml").returncode == 1
    flags = ["--env", "B=flag", "--env-file", "vars", "--secret", "FROM_SHELL", "--gpus", "L4:2"]
    summary = json.loads(skyweb("validate", "task.yaml", *flags, "-o", "json").stdout)
    assert summary["tasks"][0]["secret_names"] == ["FROM_SHELL"]
    assert summary["tasks"][0]["resources"][0]["accelerators"] == {"L4": 2}
    assert "no folder 'dotenv/flag'" in summary["warnings"][0]
    done = skyweb("validate", "task.yaml", *flags)
    assert (done.returncode, done.stdout) == (0, "task.yaml is a valid task.\n")
    assert done.stderr.startswith("Warning: ")


def test_every_override_for_jobs_has_a_flag():
    fields = {field.name for field in dataclasses.fields(Overrides)} - {
        "health_check",
        "health_interval",
        "real_home",
        "on_demand_base",
        "on_demand_fallback",
    }
    assert fields - {parameter.name for parameter in launch.params} == {"envs", "secrets"}  # --env and --secret.


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("jobs cancel", "either IDs"),
        ("jobs cancel 1 --all", "either IDs"),
        ("jobs events A1", "queue --array A1"),
        ("jobs wait x", "not an id"),
        ("jobs wait 1 --timeout soon", "not a duration"),
        ("jobs logs 1 -n a", "not both"),
        ("jobs launch true --env NOT_SET_ANYWHERE", "not set"),
        ("jobs launch true --sweep A=1 --sweep A=2", "twice"),
        ("jobs launch python train.py --lr 3", "put `--` before"),
        ("jobs launch -", "/dev/stdin"),
        ("jobs launch .", "--workdir ."),
        ("jobs logs 1 -o json", "--controller"),
        ("jobs lanuch", "launch"),
    ],
)
def test_bad_usage_exits_2(skyweb, command, complaint):
    done = skyweb(*command.split())
    assert done.returncode == 2
    assert complaint in done.stderr


def test_the_schema_is_json_and_a_closed_pipe_is_quiet(skyweb):
    assert "$schema" in json.loads(skyweb("schema").stdout)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        assert skyweb("schema", stdout=closed).stderr == ""
