"""A job's home, variables, virtualenv and user."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from skyweb.agent.runtime import discovery, home, shell, virtualenv
from skyweb.agent.system.settings import JobUser, WorkerSettings
from skyweb.protocol import Cause, Phase, Want

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def variables(log):
    return dict(line.split("=", 1) for line in log.split("\0") if line)


def test_each_script_gets_its_own_variables_and_only_allowed_ones_of_the_agent(worker):
    _, log = worker.run(
        "env -0",
        setup="env -0; printf NEXT=",
        env={"BOTH": "a\nb"},
        setup_env={"STAGE": "setup"},
        run_env={"STAGE": "run"},
        gpus=[2, 3],
        api_access=True,
    )
    setup, run = map(variables, log.split("NEXT="))
    assert (setup["STAGE"], setup["BOTH"], setup.get("CUDA_VISIBLE_DEVICES")) == ("setup", "a\nb", "2,3")
    assert (run["STAGE"], run["BOTH"], run["CUDA_VISIBLE_DEVICES"]) == ("run", "a\nb", "2,3")
    assert run["PWD"] == run["HOME"] + "/sky_workdir"
    assert (run["SKYWEB_URL"], run["SKYPILOT_API_SERVER_ENDPOINT"]) == (worker.url, f"{worker.url}/sky")
    assert (run["NCCL_DEBUG"], run["PYTHONUNBUFFERED"], run["USER"]) == ("WARN", "1", worker.hellos[0].job_user)
    assert not {"cloud-key", "own-token", "join-token"} & set(run.values())
    assert sys.prefix == sys.base_prefix or f"{sys.prefix}/bin" not in run["PATH"].split(":")


def test_a_job_without_gpus_sees_none(worker):
    assert worker.run('echo "[${CUDA_VISIBLE_DEVICES-unset}] $# [$SKYWEB_URL]"')[1] == "[] 0 []\n"


def test_bashrc_carries_over_from_setup_but_not_to_another_job(worker):
    setup = "PLAIN=1; echo 'greet() { echo hello; }; cd /' >>~/.bashrc; echo kept >~/.cache/shared"
    assert worker.run('greet; echo "[$PLAIN]" ${PWD##*/}', setup=setup)[1] == "hello\n[] sky_workdir\n"
    assert worker.run("test -s ~/.bashrc || cat ~/.cache/shared")[1] == "kept\n"


def test_pip_install_in_setup_is_there_for_run_and_for_no_one_else(worker):
    setup = """python -m zipfile -c greeter-1-py3-none-any.whl greeter.py greeter-1.dist-info
    pip install -q --no-index --disable-pip-version-check *.whl >pip.log 2>&1 || cat pip.log; rm greeter.py"""
    wheel = {
        "greeter.py": "def main(): print('hello')",
        "greeter-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1\n",
        "greeter-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeter-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
        "greeter-1.dist-info/RECORD": "",
    }
    run = "greet; for python in python python3; do $python -c 'import greeter; greeter.main()'; done"
    assert worker.run(run, setup=setup, mounts=[worker.upload(wheel)])[1] == "hello\n" * 3
    assert "No module named 'greeter'" in worker.run("python -c 'import greeter'")[1]


def test_pythons_started_at_once_all_get_the_virtualenv(worker):
    run = "for _ in 1 2 3 4 5 6; do python -c 'import sys; sys.exit(sys.prefix[-12:])' & done; wait; ls -A ~"
    assert sorted(worker.run(run)[1].replace(".skyweb-venv", "V").replace("\n", "")) == sorted(
        "V" * 7 + ".cachesky_workdir"
    )


def test_a_job_can_make_a_virtualenv_of_its_own(worker):
    run = "python -m venv --without-pip own && . own/bin/activate && python -c 'import sys; print(sys.prefix)'"
    assert worker.run(run)[1].endswith("/sky_workdir/own\n")


def test_a_python_without_pip_is_given_one(tmp_path):
    version = sys.version.split()[0]
    wheels = tmp_path / "library/ensurepip/_bundled"
    wheels.mkdir(parents=True)
    with zipfile.ZipFile(wheels / "pip-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pip/__init__.py", "")
        wheel.writestr("pip/__main__.py", "print('the bundled pip')")
    folder, python = tmp_path / "python", Path(sys._base_executable).resolve()
    virtualenv._create_template(folder, folder, python, version, tmp_path / "library")
    environment = {"HOME": str(tmp_path), "PATH": os.defpath}
    assert subprocess.check_output([tmp_path / "python/bin/pip"], env=environment) == b"the bundled pip\n"


def test_pool_jobs_share_the_prepared_home_but_not_a_workdir_that_they_bring(worker):
    mounts = [worker.upload({"code": "pool "})]
    setup = 'echo "model $CUDA_VISIBLE_DEVICES" >~/model'
    pool = worker.submit(setup=setup, want=Want.SETUP, home="worker", prepares_home=True, mounts=mounts, gpus=[0, 1])
    worker.reaches(pool, Phase.READY)
    own = [worker.upload({"code": "own "}), worker.upload({".": "extra "}, "~/sky_workdir/extra")]
    assert worker.run("cat code extra ~/model", home="worker", mounts=own)[1] == "own extra model 0,1\n"
    assert worker.run("cat * ~/model", home="worker")[1] == "pool model 0,1\n"


def test_a_pools_next_setup_starts_from_the_uploaded_files(worker):
    first, second = (worker.upload({".": text}, "~/data/file") for text in ("first", "second"))
    logs = [
        worker.run(setup="cat ~/data/file; printf + >>~/data/file", prepares_home=True, mounts=[mount])[1]
        for mount in (first, first, second)
    ]
    assert logs == ["first", "first", "second"]


def test_the_real_home_has_its_interactive_bashrc_read(tmp_path):
    (tmp_path / ".bashrc").write_text(
        "case $- in *i*) ;; *) return;; esac\nexport FOUND=yes\ngreet() { echo hello; }\n"
    )
    user = JobUser("owner", os.getuid(), os.getgid(), [], str(tmp_path), separate=False)
    settings = WorkerSettings(str(tmp_path), str(tmp_path), "", "", user, "bash", {"PATH": os.defpath}, {})
    real = home.Home(
        settings, home.Assignment(1, run="greet; echo $FOUND ~ >&2; kill -TERM $$; echo never", home="user")
    )
    (tmp_path / "caches").mkdir()
    real.create(is_spare=False)
    real.create_workdir()
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    command, variables = shell.command(real, "run"), shell.environment(real, "run")
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, **quiet)
    assert (done.returncode, done.stdout) == (-15, f"hello\nyes {tmp_path}\n")


def test_the_hosts_file_follows_the_group(worker):
    run = "cat $SKYWEB_HOSTS_FILE; until grep 192.0.2.2 $SKYWEB_HOSTS_FILE; do sleep 0.02; done"
    job = worker.submit(run, hosts={"trainer": "192.0.2.1"})
    worker.prints(job, "trainer")
    worker.update_want(job, hosts={"trainer": "192.0.2.2"})
    worker.reaches(job, Phase.ENDED)
    assert worker.log(job) == "192.0.2.1 trainer\n192.0.2.2 trainer\n"


def test_a_job_that_has_ended_is_removed(worker):
    def files():
        return [
            path for top in (worker.jobs, worker.dir / "allocations") for path in top.iterdir() if path.stem == str(job)
        ]

    worker.reaches(job := worker.submit(setup="mkdir -p a/b; chmod 500 a", want=Want.SETUP), Phase.READY)
    assert worker.jobs / str(job) in files()
    worker.update_want(job, want=Want.RUN)
    worker.wait_for(lambda: not files())


@as_root
def test_jobs_of_a_root_agent_have_none_of_its_rights(worker):
    checks = f"cat {worker.dir}/token; ls {worker.dir}/allocations; touch ~/../file; kill -0 $PPID"
    seen, log = worker.run(
        f"{checks}; grep -E '^(Uid|CapPrm)' /proc/self/status; stat -c %U code", mounts=[worker.upload({"code": ""})]
    )
    assert (seen.cause, log.count("Permission denied"), log.count("not permitted")) == (Cause.EXITED, 3, 1)
    assert log.split()[-8:] == ["Uid:", *["65534"] * 4, "CapPrm:", "0" * 16, "nobody"]
    assert worker.hellos[0].separate_user
    assert "Jobs run as nobody" in worker.output.read_text()


@as_root
def test_a_job_cannot_read_the_cache_that_its_files_came_from(worker):
    mount = worker.upload({"code": "own "})
    _, log = worker.run(f"cat code {worker.dir}/uploads/chunks/{mount.digest}; ls -l /proc/self/fd/", mounts=[mount])
    assert log.startswith("own ") and "Permission denied" in log and log.count("uploads/chunks") == 1


@as_root
def test_root_can_opt_to_run_jobs_itself(new_worker):
    new_worker.start("--job-user", "root")
    assert new_worker.run("id -un; echo ~")[1] == "root\n/skyweb/home\n"
    assert not new_worker.hellos[0].separate_user


def test_an_unknown_job_user_is_refused():
    with pytest.raises(discovery.CannotStart, match="no user 'no-such-user'"):
        discovery.choose_user("no-such-user")
