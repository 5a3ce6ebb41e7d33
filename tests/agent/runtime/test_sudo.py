"""A job's sudo and its private layer over the system folders, under a root agent and under an ordinary user's."""

import os
import re
import shutil
import socket
import tempfile
from pathlib import Path

import pytest
import yaml

from skyweb.protocol import Cause, HealthCheck, Phase, Want
from tests.agent.conftest import serving
from tests.system.sandbox.machine import Machine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt-get"),
    pytest.mark.xdist_group("sudo"),
]
# Makes /tmp/repo the only source. It has `figlet`, a newer `hostname`, and a package with a user and a service.
# `statoverride` names groups that a `Machine` lacks.
REPOSITORY = r"""
mkdir -p /tmp/repo; cd /tmp/repo
package() {
    mkdir -p $1/DEBIAN $1/$(dirname $2); printf '#!/bin/sh\necho new\n' >$1/$2; chmod 755 $1/$2
    printf 'Package: %s\nVersion: 99\nArchitecture: all\nMaintainer: a\nDescription: b\n' $1 | tee -a Packages \
        >$1/DEBIAN/control
    printf '#!/bin/sh -e\n%s\n' "$3" >$1/DEBIAN/postinst; chmod 755 $1/DEBIAN/postinst
    dpkg-deb --root-owner-group -b $1 $1.deb >/dev/null
    printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n\n' $1.deb $(stat -c%s $1.deb) $(sha256sum <$1.deb | cut -c-64) \
        >>Packages
}
package hostname $(dpkg -L hostname | grep bin/hostname)
package figlet /usr/bin/figlet
package served /etc/init.d/served 'useradd -r served; chown served /etc/init.d/served; invoke-rc.d served start'
sudo rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* /var/lib/dpkg/statoverride
echo 'deb [trusted=yes] file:/tmp/repo ./' | sudo tee /etc/apt/sources.list >/dev/null
"""


@pytest.fixture(scope="module", params=[True, False], ids=["root", "account"])
def worker(request, tmp_path_factory):
    """`worker.var` is a folder in /var."""
    with Machine(request.param, in_memory=True) as machine, tempfile.TemporaryDirectory(dir="/var/local") as var:
        Path(var).chmod(0o755)
        with machine.scripted(tmp_path_factory.mktemp("worker")) as worker:
            worker.machine, worker.var = machine, Path(var)
            yield worker


def succeeds(worker, script, **fields):
    seen, log = worker.run(f"set -e\n{script}", **fields)
    assert (seen.cause, seen.exit_code) == (Cause.EXITED, 0), seen.detail + log
    return log


def test_what_setup_installs_is_there_in_run_and_nowhere_else(worker):
    status = Path("/var/lib/dpkg/status").read_bytes()
    setup = f"set -e; {REPOSITORY} sudo apt install -y served; apt-get install -y hostname; sudo mkdir /data /opt/new"
    log = succeeds(worker, "echo == $(hostname; id -nu served; ls -d /data /opt/new; id -nu)", setup=setup)
    assert log.endswith("== new served /data /opt/new account\n")
    assert "policy-rc.d denied" in log
    assert Path("/var/lib/dpkg/status").read_bytes() == status
    for script in ("", "sudo true;"):
        assert succeeds(worker, f"{script} hostname; test ! -e /data -a ! -e /opt/new") == f"{socket.gethostname()}\n"
    worker.wait_for(lambda: not list((worker.dir / "jobs").glob("*.data")))


@pytest.mark.skipif(bool(shutil.which("lspci")), reason="needs a machine without pciutils")
def test_a_basic_program_that_the_worker_lacks_is_installed_when_it_is_called(worker):
    setup = REPOSITORY.replace("figlet /usr/bin/figlet", "pciutils /usr/bin/lspci")
    log = succeeds(worker, "command -v lspci || echo missing; lspci -n; other || echo $?", setup=setup)
    assert re.search(
        r"^missing\n\[skyweb: installing pciutils.*^new\n.*other: command not found\n127$", log, re.M | re.S
    )
    assert succeeds(worker, "mkdir -p /workspace/runs; touch /usr/local/bin/tool") == ""


def test_a_path_in_envs_leaves_the_package_managers_first(worker):
    script = REPOSITORY + "apt-get install -y figlet; figlet"
    assert succeeds(worker, script, env={"PATH": "/usr/bin:/bin"}).endswith("\nnew\n")


def test_the_example_runs(worker):
    task = yaml.safe_load((Path(__file__).parents[3] / "examples" / "apt.yaml").read_text())
    assert succeeds(worker, task["run"], setup=REPOSITORY + task["setup"]).endswith("\nnew\n")


def test_sudo_takes_its_usual_options_and_changes_the_systems_files_in_place(worker):
    script = """
        sudo -nEH A=1 bash -c 'echo $A $UID $SUDO_USER'; sudo -u root -- id -u; sudo -uaccount id -nu
        sudo -s echo 'a  b'; echo x | xargs sudo echo; python3 -c 'import os; os.system("/usr/bin/sudo id -u")'
        echo '# end' | sudo tee -a /etc/bash.bashrc /usr/bin/zcat >/dev/null; tail -qn1 /etc/bash.bashrc /usr/bin/zcat
        sudo chmod 777 -R /var/tmp /usr/share/doc/bash; sudo mv /usr/bin/awk /usr/bin/moved; getent passwd $UID
        sudo --chroot / true || sudo -u stranger true || sudo absent || sudo shutdown -h now
    """
    *lines, user, option, stranger, absent, shutdown = succeeds(worker, script).splitlines()
    assert lines == ["1 0 account", "0", "account", "a  b", "x", "0", "# end", "# end"]
    assert ":/skyweb/home:" in user
    assert option.endswith("no option --chroot")
    assert (stranger, absent) == ("sudo: unknown user stranger", "sudo: absent: command not found")
    assert "does nothing in a job" in shutdown


def test_the_layer_opens_nothing_that_was_closed_and_keeps_what_was_shared(worker):
    var = worker.var
    for name in ("closed", "closing", "hidden", "open", "service"):
        (var / name).mkdir()
        (var / name / "file").write_text(f"{name}\n")
    (var / "closed").chmod(0o700)
    (var / "open").chmod(0o777)
    worker.kill()
    worker.start(f"--hide={var}/hidden")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{var}/service/socket")
        listener.listen()
        (var / "service/socket").chmod(0o777)
        job = worker.submit(
            f"""sudo cat /etc/shadow {var}/*/file {worker.dir}/token 2>&-; sudo touch {var}/open/made {var}/made
            python3 -c "import socket; socket.socket(socket.AF_UNIX).connect('{var}/service/socket'); print('ok')" """,
            Want.SETUP,
            setup="true",
        )
        worker.reaches(job, Phase.READY)
        (var / "closing").chmod(0o700)
        worker.update_want(job, want=Want.RUN)
        worker.reaches(job, Phase.ENDED)
    assert worker.log(job).split() == ["open", "service", "ok"]
    assert (var / "open/made").exists()
    assert not (var / "made").exists()


def test_the_skeleton_follows_the_machine_and_an_unused_one_goes(worker):
    succeeds(worker, "sudo true")
    worker.wait_for(lambda: not list((worker.dir / "jobs").glob("*.data")))
    (worker.var / "later").mkdir()
    succeeds(worker, f"sudo touch {worker.var}/later/file")
    assert len(list((worker.dir / "jobs/system/skeletons").glob("var-*"))) == 1


def test_sudo_in_an_uploaded_script_works_and_one_that_was_not_seen_says_how_to_ask(worker):
    files = worker.upload({"a.sh": "sudo id -u", "a.py": "import os; exit(os.system('sudo id -u') > 0)"})
    assert succeeds(worker, "bash a.sh", mounts=[files]) == "0\n"
    seen, log = worker.run("python3 a.py", mounts=[files])
    assert seen.exit_code == 1
    assert "Add the line `sudo true` to setup" in log


def test_what_a_pools_setup_installs_is_beneath_its_jobs_and_its_health_script(worker):
    script = f"""set -e; {REPOSITORY} sudo dpkg -i hostname.deb; sudo rm /usr/bin/zcat
        sudo mkdir /data /opt/new; echo pool | sudo tee /data/a /opt/new/a /etc/a /a; sudo ln -s /data /link"""
    setup = worker.submit(setup=script, want=Want.SETUP, home="worker", prepares_home=True)
    assert worker.reaches(setup, Phase.READY).phase == Phase.READY, worker.log(setup)
    look = "hostname; cat /link/a /opt/new/a /etc/a /a; test ! -e /usr/bin/zcat"
    change = "echo job | sudo tee /data/a /opt/new/a /etc/a /a /usr/bin/zcat >/dev/null"
    for _ in range(2):
        assert succeeds(worker, f"{look}; {change}", home="worker").split() == ["new", *["pool"] * 4]
    assert succeeds(worker, look, home="worker").split() == ["new", *["pool"] * 4]
    checked = worker.machine.disk / "checked"
    worker.health_check = HealthCheck(f"hostname >{checked}.new; mv {checked}.new {checked}", 600, [])
    worker.push()
    worker.wait_for(checked.exists)
    worker.health_check = None
    assert checked.read_text() == "new\n"
    worker.update_want(setup, want=Want.STOP)
    worker.reaches(setup, Phase.ENDED)
    worker.run(setup="true", home="worker", prepares_home=True)
    succeeds(worker, "test ! -e /data", home="worker")


def test_a_worker_that_cannot_give_root_says_so_before_the_job_starts(scratch):
    with serving(scratch) as worker:
        worker.start("--sandbox=landlock")
        assert "no-sudo" in worker.hellos[0].abilities
        seen, _ = worker.run("true", setup="sudo apt-get install -y sl")
        assert (seen.cause, seen.started_at, seen.detail[:13]) == (Cause.NO_TOOL, None, "it needs sudo")
        assert worker.run("sudo true || true")[0].exit_code == 0
        assert "sudo does not work on this worker" in worker.run("bash -c 'sudo -n true'")[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_in_a_pod_has_sudo_though_the_image_lacks_it(new_worker):
    new_worker.start("--image=image")
    assert succeeds(new_worker, "sudo -E id -u; sudo -u nobody id -nu", owns_machine=True) == "0\nnobody\n"
