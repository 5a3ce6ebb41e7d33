"""The table of what a job can reach, on a local worker. The tests of the other providers run it on theirs."""

import os

import pytest

from tests.system.sandbox import table
from tests.system.sandbox.machine import Machine


def check(server, pool, kind, as_root=False, sudo=False):
    with Machine(as_root, server.folder, in_memory=sudo) as machine, table.listening(machine.root / "run/docker.sock"):
        os.chown(machine.root / "run/docker.sock", machine.uid, -1)
        machine.join(server, pool, *[f"--sandbox={kind}"] * (kind != "namespaces"))
        more = {
            "account: its SSH key, by the home's other name": ["read", f"{machine.home}/.ssh/id_ed25519"],
            "account: its container engine's socket in /run": ["connect", "/run/docker.sock"],
            "open: write there through a supplementary group": ["create", f"{machine.disk}/team"],
        }
        left_out = table.check(
            server, pool, kind, home=machine.real_home, disk=machine.disk, volume=True, more=more, sudo=sudo
        )
    assert left_out == table.ONLY_SLURM | table.ONLY_PODS


@pytest.mark.parametrize(
    "kind", ["namespaces", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("landlock", "none"))]
)
def test_a_job_under_an_ordinary_account_reaches_only_what_the_table_says(server, kind):
    server.api("POST", "/pools", {"name": f"reach-{kind}"})
    check(server, f"reach-{kind}", kind)
    server.api("DELETE", f"/pools/reach-{kind}")


@pytest.mark.slow
def test_a_job_under_root_reaches_only_what_the_table_says(deployment):
    check(deployment.apart(), "default", "namespaces", as_root=True)


@pytest.mark.slow
def test_a_job_that_uses_sudo_reaches_no_more(server):
    server.api("POST", "/pools", {"name": "reach-sudo"})
    check(server, "reach-sudo", "namespaces", as_root=True, sudo=True)
    server.api("DELETE", "/pools/reach-sudo")
