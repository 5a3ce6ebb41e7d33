import shlex
import subprocess
import sys

import pytest

from skyweb import protocol
from skyweb.agent import options
from skyweb.protocol import Gpu, Refusal
from tests.support.harness import identity

LOCAL = ["--url", "http://127.0.0.1:1"]


def agent(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "skyweb.agent", *arguments], capture_output=True, text=True, timeout=60
    )


@pytest.mark.slow
def test_hello_says_what_the_flags_say_and_a_folder_has_one_agent(new_worker):
    flags = ["--name", "box", "--cpus", "8", "--memory", "1.5", "--gpus", "H100:1,NVIDIA L4", "--gpu-indexes", "2,3"]
    hello = new_worker.start(*flags, env={"http_proxy": new_worker.url + "/not-a-proxy", "no_proxy": ""}).hellos[0]
    assert (hello.name, hello.cpus, hello.memory, hello.address) == ("box", 8, 1.5, "127.0.0.1")
    assert (hello.gpus, hello.join_token) == ([Gpu(2, "H100"), Gpu(3, "NVIDIA L4")], "join-token")
    assert (new_worker.dir / "token").stat().st_mode & 0o777 == 0o600
    second = agent("--url", new_worker.url, "--dir", new_worker.dir)
    assert (second.returncode, "already running" in second.stderr) == (1, True)


@pytest.mark.parametrize("removed", [False, True])
def test_a_refused_agent_exits_and_a_removed_one_takes_its_jobs_with_it(new_worker, removed):
    worker = new_worker.start()
    (worker.dir / "notes").touch()
    pid = worker.pid_of(worker.submit(f"echo pid {identity()}.; sleep 600"))
    worker.socket.send(protocol.encode(Refusal("Not wanted here.", removed)))
    assert worker.process.wait() == 3
    assert "Not wanted here." in worker.output.read_text()
    assert worker.is_alive(pid) != removed
    assert ([path.name for path in worker.dir.iterdir()] == ["notes"]) == removed


def test_a_folder_that_has_not_joined_needs_a_token(new_worker):
    refused = agent("--url", new_worker.url, "--dir", new_worker.dir)
    assert (refused.returncode, "--token" in refused.stderr, new_worker.dir.exists()) == (3, True, False)


def test_plain_http_off_loopback_must_be_allowed(tmp_path):
    arguments = ["--url", "http://server.invalid", "--dir", tmp_path, "--systemd"]  # --systemd never connects.
    refused = agent(*arguments)
    assert (refused.returncode, "--allow-http" in refused.stderr) == (3, True)
    assert "--allow-http" in agent(*arguments, "--allow-http").stdout


def test_the_systemd_unit_starts_the_same_worker_without_the_token():
    chosen = options.parse([*LOCAL, "--dir", "a folder", "--token", "join-secret", "--gpus", "L4:2", "--cpus", "2.5"])
    unit = options.systemd_unit(chosen)
    command = shlex.split(unit.partition("ExecStart=")[2].partition("\n")[0])
    assert vars(options.parse(command[3:])) == vars(chosen) | {"token": None}
    assert "join-secret" not in unit
    assert "KillMode=process" in unit


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--url", "server:8000"),
        ("--url", "http://server:port"),
        ("--cpus", "0"),
        ("--memory", "nan"),
        ("--gpus", "H100:many"),
        ("--gpus", "H100:9999"),
        ("--gpu-indexes", "1,1"),
        ("--dir", ""),
    ],
)
def test_a_bad_flag_is_named_with_what_it_should_be(capsys, flag, value):
    with pytest.raises(SystemExit):
        options.parse([*LOCAL, "--dir", "folder", flag, value])
    assert f"argument {flag}: expected" in capsys.readouterr().err
