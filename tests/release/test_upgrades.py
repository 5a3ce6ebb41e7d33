"""Each earlier release really runs and stores a team's work. Today's code must then find all of it."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.release.releases import SKYWEB, SOURCES, Release, run
from tests.release.team import RunningJob, Team
from tests.support.harness import Deployment, eventually
from tests.support.postgres import Postgres, find_programs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
TODAY = Path(__file__).parents[2]
WORKER = ("--cpus=4", "--memory=8")
LOCAL_POOL = "pool: {workers: 1}\nresources: {infra: local, cpus: 1}\nsetup: echo prepared"
OLD_COMMANDS = [
    "jobs launch --pool=bench --workdir=code -- cat note.txt",
    "jobs queue --all-users --skip-finished",
    "jobs download 1 fetched",
    "pool logs bench --controller",
    "pool status",
    "tokens",
    "usage",
]


@pytest.fixture(params=SOURCES, ids=lambda source: source.name.partition(".")[0])
def release(request, tmp_path):
    return Release(request.param, tmp_path.resolve())


@pytest.fixture(params=["sqlite", "postgres"])
def deployment(request, monkeypatch):
    """With an empty database of that kind, whichever the other tests use."""
    url = os.environ.get("SKYWEB_TEST_POSTGRES")
    monkeypatch.delenv("SKYWEB_TEST_POSTGRES", raising=False)
    if request.param == "sqlite" or url:
        with Deployment(postgres=url if request.param == "postgres" else None, fresh=True) as made:
            yield made
    elif find_programs():
        with Postgres() as own, Deployment(postgres=own.url, fresh=True) as made:
            yield made
    else:
        pytest.skip("needs PostgreSQL's initdb")


def start_old_server(deployment, *flags):
    server = deployment.spawn("up", *SKYWEB, "up", f"--port={deployment.port}", *flags)
    eventually(lambda: "skyweb is ready" in deployment.output("up") or server.poll() is not None, within=180)
    assert server.poll() is None, deployment.output()


def test_an_upgrade_keeps_everything_and_running_jobs_finish_once(release, deployment, scratch):
    (installed := deployment.folder / "installed").symlink_to(release.code)
    with release.installed(deployment, installed):
        start_old_server(deployment, *WORKER)
    with release.installed(deployment):
        team = Team(deployment, scratch)
    team.admin("PUT", "/pools/warm", {"yaml": LOCAL_POOL, "workspace": "lab"})
    # Their agents: one that the upgrade restarts, one that updates itself, and one that stays the release's.
    going_on = [RunningJob(team, pool) for pool in ("default", "warm", "bench")]
    ends_meanwhile = RunningJob(team, "default")
    waiting = team.launch("run: echo its turn", after=[job.id for job in team.running])
    team.note_last_job()

    deployment.kill("up", signal.SIGTERM)
    installed.unlink()
    installed.symlink_to(TODAY)  # As `git pull` does, under the supervisors that still run.
    for job in team.running:
        job.do("during")
    ends_meanwhile.do("after")
    deployment.up(*WORKER)

    team.check_all_is_there()
    ends_meanwhile.check_it_ran_once()
    assert [deployment.job(job.id)["status"] for job in going_on] == ["RUNNING"] * 3
    assert deployment.job(waiting)["status"] == "PENDING"
    for job in going_on:
        job.do("after")
        job.check_it_ran_once()
    deployment.until(waiting, "SUCCEEDED")
    for pool in ("default", "warm"):
        deployment.until(team.launch("run: 'true'", pool), "SUCCEEDED")
    with release.installed(deployment):
        for command in OLD_COMMANDS:
            run(deployment, *command.split())
    team.check_work_goes_on()


def test_a_backup_restores_everything_and_its_running_job_finishes_once(release, deployment, scratch):
    backup = deployment.folder / "backup.tar.gz"
    with release.installed(deployment):
        start_old_server(deployment, "--no-worker")
        team = Team(deployment, scratch)
        running = RunningJob(team, "bench")
        waiting = team.launch("run: echo its turn", after=[running.id])
        run(deployment, "manage", "backup", "--with-key", backup)
    team.note_last_job()

    deployment.kill("up", signal.SIGTERM)
    shutil.rmtree(deployment.home)
    if deployment.postgres:
        deployment._sql(f"DROP DATABASE {deployment.database} WITH (FORCE)")
        deployment._sql(f"CREATE DATABASE {deployment.database}")
    running.do("during")
    deployment.cli("manage", "restore", "-y", backup, check=True)
    deployment.up("--no-worker")

    team.check_all_is_there()
    running.do("after")
    running.check_it_ran_once()
    deployment.until(waiting, "SUCCEEDED")
    team.check_work_goes_on()
