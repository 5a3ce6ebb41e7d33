"""Which scripts need sudo or apt, and where their tasks go."""

import pytest

from pools.apply import apply_pool
from skyweb.agent.runtime.sudo.calls import plainly_needed
from skyweb.base.errors import Refused

INSTALL = "setup: sudo apt-get install -y unzip\nrun: work"


@pytest.mark.parametrize(
    ("script", "needed"),
    [
        ("sudo apt-get update && sudo apt-get install -y unzip", "apt sudo"),
        ("apt -y install git", "apt sudo"),
        ("A=b sudo -E DEBIAN_FRONTEND=noninteractive \\\n apt install -y a 2>&1 >/dev/null", "apt sudo"),
        ("cd src &&\n sudo make install", "sudo"),
        ("echo a | sudo tee /etc/a", "sudo"),
        ("if a; then b; fi; case $a in b) c;; esac; f() { g; }; a=$(b)\ncat <<'E'\nit's\nE\nsudo mkdir /a", "sudo"),
        ("test -f a || exit 1\nsudo mkdir /a", "sudo"),
        ("sudo apt-get update && sudo apt-get install a || true", ""),
        ("command -v sudo && sudo apt-get install a", ""),
        ("which git || sudo apt-get install git", ""),
        ("if command -v sudo; then\n sudo a\nfi", ""),
        ("if sudo -n true; then a; fi", ""),
        ("case $a in\n b) sudo c ;;\nesac", ""),
        ("f() {\n sudo a\n}\nfunction g {\n sudo a\n}", ""),
        ("(\nsudo a\n) || true; {\nsudo a\n} || true", ""),
        ("# sudo a\necho sudo a; echo 'b\nsudo a' \"\nsudo a\" # sudo", ""),
        ("cat >a <<-E\nsudo a\n\tE", ""),
        ("which git && exit 0\nsudo apt-get install git", ""),
        ("sudo() { env $@; }\nsudo a", ""),
        ("sudo a &\nsudo shutdown -h +60", ""),
        ("apt list; apt-cache search a; $SUDO apt-get install a; adapt install", ""),
        ("echo 'unclosed\nsudo a", ""),
    ],
)
def test_only_a_plain_call_needs_sudo_or_apt(script, needed):
    assert sorted(plainly_needed(script)) == needed.split()


def test_a_task_that_calls_sudo_goes_to_a_worker_that_has_it(world):
    lacking = [world.join(name, abilities=("private", f"no-{name}")) for name in ("sudo", "apt")]
    able = world.join("able")
    jobs = world.submit(INSTALL, num_jobs=3)
    assert sorted(able.job_ids) == jobs
    assert not any(worker.job_ids for worker in lacking)


def test_where_no_worker_has_sudo_the_launch_says_what_to_do(world):
    world.join("plain", abilities=("containers", "no-sudo"))
    with pytest.raises(Refused, match=r"\(without sudo\).*image_id: docker:IMAGE"):
        world.submit(INSTALL)
    jobs = world.submit("run: sudo true || true"), world.submit(f"{INSTALL}\nresources: {{image_id: docker:debian}}")
    assert world.status(*jobs) == ["RUNNING"] * 2


def test_a_job_in_its_pools_container_needs_no_sudo_of_the_worker(world):
    world.join("server", on_server=True, abilities=("containers", "no-sudo"))
    apply_pool(world.admin, "lab", "pool: {workers: 1}\nresources: {cpus: 1, image_id: docker:debian}")
    world.settle()
    assert world.status(world.submit(INSTALL, pool="lab")) == "PENDING"
