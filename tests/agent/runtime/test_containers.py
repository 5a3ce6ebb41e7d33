"""Jobs in containers, with a real Podman."""

import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from skyweb.agent.data import cleanup
from skyweb.agent.runtime import discovery
from skyweb.agent.runtime.containers import images
from skyweb.agent.runtime.containers.registry import LENT_LOGINS
from skyweb.agent.system.folder import Folder
from skyweb.protocol import Cause, Phase, Volume, Want
from tests.agent.conftest import serving
from tests.support.stores import IMAGE, IMAGE_FILE

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]


@pytest.fixture(scope="module")
def worker(tmp_path_factory, podman):
    with serving(tmp_path_factory.mktemp("worker")) as worker:
        yield worker.start(env=podman.env)
    assert not podman.containers()


def test_a_container_has_the_jobs_files_and_secrets_and_none_of_the_hosts_rights(worker, podman):
    job = worker.submit(
        "cat /tmp/from-setup code /data/set /etc/key ~/key; echo $TEXT $CUDA_VISIBLE_DEVICES; id -u;"
        " getent hosts peer-0.team; test -e /etc/debian_version -a ! -e /usr/bin/podman; exit 7",
        Want.SETUP,
        {"peer-0": "192.0.2.7"},
        setup="echo -n 'setup ' >/tmp/from-setup",
        image=IMAGE,
        group="team",
        gpus=[1],
        env={"TEXT": "it's $HOME `id`"},
        secrets={"KEY": "hidden-value"},
        secret_files={"/etc/key": "KEY", "~/key": "KEY"},
        mounts=[worker.upload({"code": "code "}), worker.upload({"set": "data "}, "/data")],
    )
    worker.reaches(job, Phase.READY)
    assert {"containers", "podman"} <= set(worker.hellos[0].abilities)
    assert "hidden-value" not in podman("inspect", *podman.containers())
    worker.update_want(job, want=Want.RUN)
    assert worker.reaches(job, Phase.ENDED).exit_code == 7
    expected = "setup code data ******it's $HOME `id` 1 65534 192.0.2.7 peer-0.team"
    assert " ".join(worker.log(job).split()) == expected
    assert not podman.containers()


def test_a_container_has_the_same_surroundings_as_a_sandbox(worker, scratch):
    for name in ("open", "fixed", "volume/part"):
        (scratch / name).mkdir(parents=True)
        (scratch / name).chmod(0o777)
    worker.run("echo cached >~/.cache/file", owner="1")
    run = f"""echo $PWD $SKYWEB_OUTPUT $(getent passwd $UID | cut -d: -f6); cat ~/.cache/file 2>&-
        touch file /tmp/own {scratch}/open/$UID /part/$UID; mv file $SKYWEB_OUTPUT; ls /skyweb/tmp/own /var/tmp/own
        touch {scratch}/fixed/file 2>&- || echo fixed; ls {worker.dir}/token 2>&-"""
    fields = {"shared_paths": [f"{scratch}/open", f"{scratch}/fixed:ro", str(worker.dir.parent)], "image": IMAGE}
    fields["volumes"] = [Volume("data", "/part", f"{scratch}/volume", "part")]
    paths = "/skyweb/home/sky_workdir /skyweb/output /skyweb/home\n"
    rest = "/skyweb/tmp/own\n/var/tmp/own\nfixed\n"
    assert worker.run(run, owner="1", **fields)[1] == f"{paths}cached\n{rest}"
    assert worker.run(run, owner="2", run_options=["--user=0"], **fields)[1] == paths + rest
    for folder in ("open", "volume/part"):
        assert {path.name for path in (scratch / folder).iterdir()} == {"0", "65534"}
    assert str(scratch) not in Path("/proc/self/mountinfo").read_text()


def test_sudo_works_in_an_image_without_it_and_gives_no_rights_over_the_hosts_files(
    worker, podman, scratch, monkeypatch
):
    run = "echo made | xargs sudo -E A=by bash -c 'echo $0 $A $UID >/usr/bin/tool' && cat /usr/bin/tool"
    assert worker.run(run, image=IMAGE, run_options=["--user=0"])[1] == "made by 0\n"
    (scratch / "secret").write_text("secret")
    (scratch / "secret").chmod(0o600)
    scratch.chmod(0o777)
    run += f"; sudo mkdir /data; cd {scratch}; sudo cat secret 2>&-"
    run += "; sudo install -o 0 -m 4755 /bin/bash planted; getent passwd $UID"
    first, second = (worker.run(run, image=IMAGE, shared_paths=[str(scratch)])[1] for _ in range(2))
    assert re.fullmatch(r"made by 0\nnobody:.*:/skyweb/home:.*\n", second)
    assert first == f"[skyweb: preparing the image for sudo, once on this worker]\n{second}"
    assert (scratch / "planted").stat().st_uid == 65534
    [copy] = (name for name in names(podman) if "-owned:" in name)
    assert "keeps for its own use" in refusal(worker, copy)
    [stamp] = (worker.jobs / images.PULLED_FOLDER).iterdir()
    os.utime(stamp, (0, 0))
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    images.remove_image(stamp)
    assert copy not in names(podman)
    assert IMAGE in names(podman)


def test_python_and_pip_work_in_an_image_that_has_only_the_systems_python3(worker):
    run = "ln -s $(type -P python3) .; PATH=$PWD; python -c 'print(1)'; echo $PIP_BREAK_SYSTEM_PACKAGES"
    assert worker.run(run, image=IMAGE)[1] == "1\n1\n"


def test_a_container_outlives_the_agent_and_a_stop_gives_its_processes_term_then_kill(worker, podman):
    run = "setsid bash -c 'trap \"sleep 0.3; echo saved; exit\" TERM; echo up; sleep 999 & wait' &"
    job = worker.submit(f"{run} trap '' TERM; echo on; sleep 999", image=IMAGE, stop_grace=3)
    worker.prints(job, "(?s)up.*on|on.*up")
    worker.kill()
    worker.start(env=podman.env)
    worker.update_want(job, want=Want.STOP)
    assert worker.reaches(job, Phase.ENDED).cause == Cause.STOPPED
    assert "saved" in worker.log(job)
    assert not podman.containers()


def test_a_container_that_passes_its_memory_is_out_of_memory(worker):
    seen, _ = worker.run("python3 -c 'b\"x\" * 2**29'", image=IMAGE, memory=0.0625)
    assert (seen.cause, seen.detail) == (Cause.OUT_OF_MEMORY, "the limit is 0.0625 GiB")


def test_a_container_goes_with_its_supervisor_and_a_job_with_its_container(worker, podman):
    job = worker.submit("echo on; sleep 999", image=IMAGE)
    worker.prints(job, "on")
    os.kill(worker.supervisor_of(job), signal.SIGKILL)
    assert worker.reaches(job, Phase.ENDED).cause == Cause.VANISHED
    assert not podman.containers()
    job = worker.submit("echo on; sleep 999", image=IMAGE)
    worker.prints(job, "on")
    podman("kill", *podman.containers())
    assert worker.reaches(job, Phase.ENDED).cause == Cause.VANISHED


def login(registry, password="open-sesame"):
    values = {"USERNAME": "ada", "PASSWORD": password, "SERVER": registry}
    return {f"SKYPILOT_DOCKER_{name}": value for name, value in values.items()}


def refusal(worker, image, **fields):
    seen, log = worker.run("true", image=image, **fields)
    assert (seen.cause, seen.started_at) == (Cause.BAD_FILES, None)
    return f"{seen.detail}\n{log}"


def names(podman):
    return podman("images", "--format={{.Repository}}:{{.Tag}}").split()


def test_a_private_image_needs_its_password_and_nothing_but_bash_and_goes_when_old(
    worker, podman, registry, monkeypatch
):
    assert re.match(
        "cannot pull team/bash:1: .*unauth", refusal(worker, "team/bash:1", secrets=login(registry, "guess"))
    )
    assert re.match("cannot pull team/bash:2: .*unknown", refusal(worker, "team/bash:2", secrets=login(registry)))
    seen, log = worker.run("true", image="team/bash:1", secrets=login(registry))
    assert seen.exit_code == 0
    assert "Copying blob" in log
    assert not list(Path("/dev/shm").glob(f"skyweb-*-{seen.id}/config.json"))
    assert not podman("volume", "ls", "--quiet")

    [jobs] = discovery.jobs_folders(Folder(worker.dir))
    [stamp] = (jobs / images.PULLED_FOLDER).iterdir()  # IMAGE gets no stamp file, since the machine already had it.
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    os.utime(stamp, (0, 0))
    cleanup.prune([stamp], images.remove_image)
    assert (names(podman), stamp.exists()) == ([IMAGE], False)


def test_another_user_needs_a_login_of_their_own_for_a_private_image(worker, new_worker, podman, registry, tmp_path):
    name, auth = f"{registry}/team/bash:1", {"auths": {registry: {"auth": "YWRhOm9wZW4tc2VzYW1l"}}}
    for path in (".docker/config.json", ".config/containers/auth.json"):  # The account has logged in to the registry.
        (tmp_path / "home" / path).parent.mkdir(parents=True)
        (tmp_path / "home" / path).write_text(json.dumps(auth))
    new_worker.start(env=podman.env | {"HOME": str(tmp_path / "home")})
    assert worker.run("true", image=name, owner="1", secrets=login(registry))[0].succeeded
    [image] = json.loads(podman("image", "inspect", name))
    by_digest, [mark] = f"{registry}/team/bash@{image['Digest']}", set(image["RepoTags"]) - {name}
    assert "unauthorized" in refusal(worker, name, owner="2", secrets=login(registry, "guess"))
    assert "unauthorized" in refusal(new_worker, by_digest, owner="1")  # On another server, user 1 is someone else.
    assert "keeps for its own use" in refusal(worker, mark, owner="2")
    settings = SimpleNamespace(jobs=str(tmp_path))
    engine = images._Engine("podman", os.environ | podman.env)
    assert images._usable_image(settings, engine, image["Id"][:12], "localhost/other") is None

    assert worker.run("true", image=name, owner="2", secrets=login(registry))[0].succeeded
    assert "cannot pull" in refusal(worker, f"{registry}/open/empty:1", owner="3")

    lent = tmp_path / "home" / LENT_LOGINS
    lent.mkdir(parents=True)
    (lent / "config.json").write_text(json.dumps(auth))
    assert new_worker.run("true", image=name, owner="3")[0].succeeded
    podman("rmi", name)


def test_an_image_is_private_from_the_start_of_its_pull_and_its_name_is_never_a_local_file(worker, podman, tmp_path):
    settings, engine = SimpleNamespace(jobs=str(tmp_path)), images._Engine("podman", os.environ | podman.env)
    assert images._usable_image(settings, engine, IMAGE, "localhost/other")
    podman("volume", "create", pending := images._pending_prefix(IMAGE) + "1")
    assert not images._usable_image(settings, engine, IMAGE, "localhost/other")
    podman("volume", "rm", pending)
    assert "not the name of an image" in refusal(worker, f"docker-archive:{IMAGE_FILE}")
    assert "not the name of an image" in refusal(worker, "x", secrets=login(f"dir:{tmp_path}"))


def test_a_pools_jobs_start_from_the_container_that_its_setup_left(worker):
    data = [worker.upload({"set": "data\n"}, "/data")]
    script = "echo made | tee /run/lock/made /tmp/made >~/made; mkfifo ~/pipe; echo served >~/pipe &"
    setup = worker.submit(want=Want.SETUP, setup=script, image=IMAGE, prepares_home=True, mounts=data)
    assert worker.reaches(setup, Phase.READY).phase == Phase.READY
    in_pool = {"image": IMAGE, "pool_image": True, "pool_mounts": True, "home": "worker"}
    _, log = worker.run("cat /data/set ~/pipe; echo changed | tee /run/lock/made /tmp/made >~/made", **in_pool)
    assert log + worker.run("cat /run/lock/made /tmp/made ~/made", **in_pool)[1] == "data\nserved\n" + "made\n" * 3
    assert "keeps for its own use" in refusal(worker, images.pool_image(discovery.tag(Folder(worker.dir))))
    worker.update_want(setup, want=Want.STOP)
    worker.reaches(setup, Phase.ENDED)


def test_output_that_passes_through_a_filter_in_a_container_is_not_cut_off(worker):
    seen, log = worker.run("exec > >(sleep 1; cat); sleep 600 & echo last", image=IMAGE, stop_grace=0.1)
    assert (seen.exit_code, log) == (0, "last\n")
    trainer = "trap 'sleep 0.3; echo saved; exit' TERM; echo training; while :; do sleep 0.05 & wait; done"
    job = worker.submit(f'bash -c "{trainer}" | tee copy', image=IMAGE, stop_grace=600)
    worker.prints(job, "training")
    worker.update_want(job, want=Want.STOP)
    assert (worker.reaches(job, Phase.ENDED).cause, worker.log(job)) == (Cause.STOPPED, "training\nsaved\n")


def test_a_container_has_the_machines_zone_and_extends_its_images_path(new_worker, podman):
    new_worker.start(env=podman.env | {"TZ": "Asia/Kolkata"})
    usual = new_worker.run("echo $PATH", image=IMAGE)[1].strip()
    run = "set -e; . ~/.bashrc; date +%Z; echo $PATH $OMP_NUM_THREADS; [ $(ulimit -Sn) = $(ulimit -Hn) ]"
    seen, log = new_worker.run(run, image=IMAGE, cpus=2, env={"PATH": "~/x:$PATH"})
    assert (seen.exit_code, log) == (0, f"IST\n/skyweb/home/x:{usual} 2\n")
    own = ["--ulimit=nofile=100:200", "--ulimit=nproc=4096"]
    assert new_worker.run("ulimit -Sn", image=IMAGE, run_options=own)[1] == "100\n"
