"""A job has what its script would have in a login shell on the worker, but for the account's keys."""

import os
import pwd
import resource
import subprocess
import sys

import pytest

from skyweb.agent.runtime.login import inherited, profiles, search_paths, time_zone
from skyweb.agent.sandbox import devices
from skyweb.agent.system.settings import JobUser
from tests.agent.conftest import serving
from tests.agent.runtime.test_tools import OWN_CONDA
from tests.system.sandbox.machine import Machine

BASHRC = """
case $- in *i*) ;; *) return;; esac
echo welcome
export PATH=~/tools:$PATH NCCL_DEBUG=login NCCL_ALGO=login MKL_NUM_THREADS=64 SCRATCH=/scratch
export HF_TOKEN=marker WANDB=marker https_proxy=http://me:marker@proxy.invalid
"""
PIP_CONF = "[global]\nindex-url = https://mirror.invalid/simple\nextra-index-url = https://me:marker@own.invalid\n"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Its agent has a bare environment, a soft limit of 1,024 open files, and half a CPU."""
    home = tmp_path_factory.mktemp("home")
    tools = {f"tools/{name}": "#!/bin/sh\necho own\n" for name in ("tool", "python", "pip")}
    for name, text in {".profile": ". ~/.bashrc", ".bashrc": BASHRC, ".pip/pip.conf": PIP_CONF, **tools}.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
        (home / name).chmod(0o755)
    bare = ("env", "-i", f"HOME={home}", "PATH=/usr/bin:/bin", "NCCL_DEBUG=agent", "OMP_NUM_THREADS=6")
    program = ("bash", "-c", 'ulimit -Sn 1024; exec "$@"', "bash", *bare, sys.executable, "-m", "skyweb.agent")
    with serving(tmp_path_factory.mktemp("worker")) as worker:
        user = pwd.getpwuid(os.geteuid()).pw_name
        yield worker.start("--token=any", f"--job-user={user}", "--cpus=0.5", "--gpu-indexes=", program=program)


def test_a_job_has_the_logins_programs_and_settings_and_none_of_its_keys(worker):
    run = "tool; python -Sc 'print(1)'; echo $NCCL_DEBUG $NCCL_ALGO $SCRATCH $PIP_INDEX_URL; env | grep -c marker"
    assert worker.run(run)[1] == "own\n1\nagent login /scratch https://mirror.invalid/simple\n0\n"
    assert "do not get the account's PIP_EXTRA_INDEX_URL" in worker.output.read_text()
    assert worker.run("echo >pip.conf; echo [$PIP_INDEX_URL]")[1] == "[]\n"


@pytest.mark.parametrize(
    ("address", "is_passed"),
    [
        ("https://pypi.example.org/artifactory/api/pypi/python-remote-repository/simple", True),
        ("https://dl.example.org/aB3dE6gH9jK2mN5p/team/simple", False),
        ("https://pypi.example.org/simple?key=1", False),
    ],
)
def test_an_index_address_with_a_token_stays_with_the_account(address, is_passed):
    assert bool(inherited.from_login({"PIP_INDEX_URL": address})) == is_passed


@pytest.mark.parametrize("profile", ["exit", "sleep 600"])
def test_a_profile_that_exits_or_hangs_only_causes_a_warning(tmp_path, monkeypatch, caplog, profile):
    (tmp_path / ".profile").write_text(f"export NCCL_ALGO=login; {profile}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(profiles, "TIMEOUT", 0.2)
    user = JobUser("owner", 2**31, 0, [], str(tmp_path), separate=False)
    assert "NCCL_ALGO" not in profiles.of_account(user, "/bin/bash")
    assert "no variables from the account's profile" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("as_root", [False, True])
def test_a_job_has_what_the_machine_sets_for_everyone_but_sees_no_more_for_it(tmp_path, as_root):
    with Machine(as_root) as machine:
        programs, profile = machine.disk / "programs", machine.folder / "profile.d"
        for folder in (programs, profile):
            folder.mkdir()
        programs.chmod(0o777)
        (programs / "tool").symlink_to("/bin/echo")
        (machine.real_home / "private").write_text("marker")
        (machine.real_home / ".profile").write_text("export NCCL_ALGO=account")
        (profile / "site.sh").write_text(
            f"export PATH={programs}:$PATH SCRATCH=/scratch/$USER NAMED={machine.home}/private HF_HOME=/scratch/hf\n"
            'module() { echo "loaded $2"; }; export -f module\n'
        )
        machine.bind(profile, "/etc/profile.d")
        with machine.scripted(tmp_path) as worker:
            run = f"tool $SCRATCH [$HF_HOME] [$NCCL_ALGO]; module load cuda; cat $NAMED; touch {programs}/planted"
            lines = worker.run(run, shared_paths=[])[1].splitlines()
    assert lines[:2] == [f"/scratch/account [] [{'' if as_root else 'account'}]", "loaded cuda"]
    assert "No such file" in lines[2] and "Read-only" in lines[3]


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["auto", "landlock"])
def test_a_login_shows_jobs_its_programs_and_none_of_the_accounts_other_files(tmp_path, sandbox):
    programs = {"bin/backup": "PGPASSWORD=marker", "bin/tool": "echo tool", "project/other": "echo other"}
    programs |= dict.fromkeys(("conda/bin/conda", "conda/condabin/conda"), OWN_CONDA)
    files = {
        ".profile": "export PATH=~/bin:~/project:~/conda/condabin:~/app/bin:$PATH CUDA_HOME=~/conda PIP_LOG=~/log",
        **dict.fromkeys(("log", "project/.env", "project/notes", "project/data/a", "app/main.py"), "marker"),
        **dict.fromkeys(("conda/.condarc", "conda/envs/a/conda-meta/state", "app/bin/activate"), "HF_TOKEN: marker"),
        "app/pyvenv.cfg": "",
    }
    with Machine(as_root=False) as machine:
        for name, text in (programs | files).items():
            (path := machine.real_home / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if name in programs else 0o644)
        subprocess.run(["chown", "-R", str(machine.uid), machine.real_home], check=True)
        machine.flags.append(f"--sandbox={sandbox}")
        with machine.scripted(tmp_path) as worker:
            read = f"cd {machine.home}; grep -s marker {' '.join(programs | files)}; : conda"
            assert worker.run(f"tool; other; {read}", shared_paths=[])[1] == "tool\nother\n"
            assert worker.run("touch ~/bin/new ~/app/bin/new && cat ~/project/notes", home="user")[1] == "marker"


@pytest.mark.parametrize(
    ("fields", "command", "threads"),
    [
        ({"cpus": 0.5}, "", "1"),
        ({"cpus": 2}, "", "2"),
        ({"cpus": 2, "env": {"OMP_NUM_THREADS": "5"}}, "", "5"),
        ({}, "", "1"),  # The whole worker, which is smaller than its machine.
        ({"cpus": 8}, "", "6"),  # The agent's own value.
        ({"cpus": 8}, "torchrun", "1"),
        ({"cpus": 8, "gpus": [0, 1]}, "torchrun", "4"),
    ],
)
def test_threads_follow_the_cpus(worker, fields, command, threads):
    assert worker.run(f": {command}; echo $OMP_NUM_THREADS $MKL_NUM_THREADS", **fields)[1] == f"{threads}\n"


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="needs a higher hard limit")
def test_a_job_can_open_thousands_of_files(worker):
    assert worker.run("for _ in {1..3000}; do exec {last}</dev/null || exit; done; echo $last")[1] == "3009\n"


def test_envs_extend_search_paths_and_nothing_else(worker):
    usual = worker.run("echo $PATH")[1].strip()
    env = {"PATH": "/x:$PATH", "PYTHONPATH": "$PWD/src:${PYTHONPATH}", "DATA_PATH": "$HOME/$PATH"}
    home, path, python_path, data = worker.run("printenv HOME PATH PYTHONPATH DATA_PATH", env=env)[1].split()
    assert (path.split(":")[0], path.count(":")) == ("/x", usual.count(":") + 1)
    assert (python_path, data) == (f"{home}/sky_workdir/src", "$HOME/$PATH")
    assert worker.run("type -P skyweb-checkpoint ls", env={"PATH": "/usr/bin:/bin"})[0].exit_code == 0


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("~/lib:$HOME/more:~x:$CPATH", "/my home/lib:/my home/more:~x:/old"),
        ("$UNSET:/x:${UNSET}:${UNSET:-}", "/x"),
        ("/x${CPATH:+:${CPATH}}", "/x:/old"),
        ("${UNSET:+$UNSET:}/x:${UNSET:-/a b}", "/x:/a b"),
        (":/x:", ":/x:"),
        ("$(id):`id`:it's:*:\"$1;:${UNSET:-`id`}", "$(id):`id`:it's:*:\"$1;:`id`"),
    ],
)
def test_a_search_path_is_expanded_and_never_run(written, value):
    script = f"{search_paths.command('CPATH', written)}; printenv CPATH"
    environment = {"HOME": "/my home", "CPATH": "/old", "PATH": os.defpath}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True) == f"{value}\n"


def test_envs_outrank_bashrc_but_for_search_paths(worker):
    setup = "echo 'export RATE=default OTHER=kept PATH=/first:$PATH' >>~/.bashrc"
    env = {"RATE": "a\nb", "PATH": "/x:$PATH"}
    assert worker.run("echo $RATE $OTHER $PATH", setup=setup, env=env)[1].startswith("a b kept /first:/x:")


def test_a_home_has_the_dot_files_that_scripts_expect(worker):
    setup = "set -eu; source ~/.bashrc; source ~/.profile; echo 'export A=b; . ~/.profile' >>~/.bashrc; : >~/.ssh/key"
    run = """set -e; unset A; bash -lc 'echo $A; [[ $(type -p python) != /usr/* ]]'; cat ~/.ssh/config
        git init -q; git commit -q --allow-empty -m a; git log --format=%an; clear >/dev/null; ls $XDG_RUNTIME_DIR"""
    seen, log = worker.run(run, setup=setup, env={"SKYPILOT_USER": "lab\\d'ann#1"})
    assert (seen.exit_code, log) == (0, "b\nStrictHostKeyChecking accept-new\nlab\\d'ann#1\n")
    assert worker.run("mkdir ~/.ssh && : >~/.ssh/key")[0].exit_code == 0
    keys = worker.upload({"key": "", "known_hosts": ""}, "~/.ssh")
    assert worker.run("cd; ls .s*", mounts=[keys])[1] == "key\nknown_hosts\n"


def test_an_uploaded_bashrc_is_read_past_its_test_for_an_interactive_shell(worker):
    mounts = [worker.upload({".": BASHRC}, "~/.bashrc")]
    assert worker.run("echo $WANDB", mounts=mounts)[1] == "welcome\nmarker\n"


def test_pkill_does_not_match_the_jobs_own_shell(worker):
    log = worker.run("tr '\\0' ' ' </proc/$$/cmdline", env={"PYTHONPATH": "/marker:$PYTHONPATH", "MARKER": "1"})[1]
    assert "run.sh" in log and "marker" not in log.lower()


def test_setup_has_cuda_visible_devices_only_if_there_are_gpus(worker, new_worker):
    setup = "echo [${CUDA_VISIBLE_DEVICES-unset}]"
    assert worker.run(setup=setup)[1] == "[unset]\n" or devices.has_nvidia_driver()
    assert new_worker.start("--gpus=L4:1").run(setup=setup)[1] == "[]\n"


def test_a_script_that_succeeds_without_a_command_says_so(worker):
    seen, log = worker.run("sh -c absent-too; seq 9999", setup="absent-tool; true")
    assert seen.exit_code == 0
    assert "9999\n[skyweb: the script went on although it could not find absent-tool, absent-too." in log
    assert worker.run("echo 'page: not found'")[1] == "page: not found\n"


@pytest.mark.parametrize(("has_files", "zone"), [(True, "Asia/Kolkata"), (False, "IST-5:30")])
@pytest.mark.parametrize("setting", ["Asia/Kolkata", ""])
def test_a_container_gets_the_zones_name_or_else_its_rule(tmp_path, monkeypatch, setting, has_files, zone):
    (tmp_path / "localtime").symlink_to("/usr/share/zoneinfo/Asia/Kolkata")
    monkeypatch.setattr(time_zone, "_LOCAL", str(tmp_path / "localtime"))
    command = time_zone.command(setting)
    script = f"{command if has_files else command.replace('/usr/share', '/nowhere')}; printenv TZ; date +%z"
    assert subprocess.check_output(["bash", "-c", script], env={"PATH": os.defpath}, text=True) == f"{zone}\n+0530\n"
