"""A server or a worker whose disk is full. Each such disk is a small mount of its own."""

import os
import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.support.disks import fill, filled, small_disk
from tests.support.harness import ApiError, Deployment, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")]
LINES = 100_000


@contextmanager
def deployment_with_small_disk(folder_name):
    """Yields a deployment that is not yet started, and its subfolder on which a small disk is mounted."""
    with Deployment(fresh=True) as deployment, small_disk(deployment.folder / folder_name) as disk:
        yield deployment, disk


def printing_later(scratch):
    return f"run: cd {scratch}; until [ -e go ]; do sleep 0.05; done; seq {LINES}; echo once >> runs"


def test_a_full_server_refuses_clearly_and_catches_up(scratch):
    with deployment_with_small_disk("home") as (deployment, disk):
        deployment.apart().agent("worker")
        job_ids = [deployment.launch(printing_later(scratch))]
        deployment.until(job_ids[0], "RUNNING")
        with filled(disk):
            (scratch / "go").touch()
            eventually((scratch / "runs").exists)
            eventually(lambda: "No space left on device" in deployment.output("web"))
            (scratch / "code.py").write_text("print('uploaded')")
            refused = deployment.cli("jobs", "launch", "-d", f"--workdir={scratch}", "python code.py")
            assert refused.returncode == 1
            assert "The server's disk is full" in refused.stderr
            if not deployment.postgres:
                with pytest.raises(ApiError, match=r"507.*The server's disk is full"):
                    for _ in range(500):  # Until SQLite has used up the room in the files that it has.
                        job_ids.append(deployment.launch("run: exit 0"))
            assert deployment.job(job_ids[0])["status"] == "RUNNING"

        for job_id in job_ids:
            assert deployment.until(job_id, "SUCCEEDED")["recovery_count"] == 0
        assert deployment.api("GET", "/jobs")["total"] == len(job_ids)
        assert deployment.log(job_ids[0]).split() == [str(line + 1) for line in range(LINES)]
        assert (scratch / "runs").read_text() == "once\n"
        accepted = deployment.cli("jobs", "launch", f"--workdir={scratch}", "python code.py", check=True)
        assert accepted.stdout == "uploaded\n"
        assert "Traceback" not in deployment.output()
        with closing(sqlite3.connect(disk / "skyweb.sqlite3")) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_full_worker_fails_no_job_and_takes_new_ones_once_it_has_room(scratch):
    with deployment_with_small_disk("worker") as (deployment, disk):
        deployment.up("--no-worker").agent("worker")
        talker = deployment.launch(printing_later(scratch))
        deployment.until(talker, "RUNNING")
        with filled(disk):
            eventually(lambda: fill(disk) or deployment.worker("worker")["status"] == "NOT_READY")
            late = deployment.launch("run: echo late")
            eventually(lambda: f"the disk of {disk} is full" in (deployment.job(late)["pending_reason"] or ""))
            (scratch / "go").touch()
            assert deployment.until(talker, "SUCCEEDED")["recovery_count"] == 0
            assert deployment.log(talker).split() == [str(line + 1) for line in range(LINES)]

        deployment.until(late, "SUCCEEDED")
        assert deployment.log(late) == "late\n"
        assert "Traceback" not in deployment.output()
        deployment.lose_machine("worker")


def test_a_first_checkpoint_that_a_full_disk_cuts_short_is_not_given_to_a_retry(scratch):
    write = "head -c 30000000 /dev/zero > model.pt || { sleep 2; echo failed >> train.log; exit 1; }"
    go = scratch / "go"
    script = f"cd $SKYWEB_OUTPUT; [ -e {go} ] && exec ls; echo ready; until [ -e {go} ]; do sleep 0.05; done"
    with deployment_with_small_disk("worker") as (deployment, disk):
        deployment.up("--no-worker").agent("worker")
        job_id = deployment.launch(f"run: |\n  {script}\n  {write}")
        eventually(lambda: deployment.log(job_id))
        with filled(disk):
            os.truncate(disk / "ballast", (disk / "ballast").stat().st_size - 100_000)
            go.touch()
            deployment.until(job_id, "FAILED")
        assert "model.pt" in deployment.cli("jobs", "outputs", job_id, check=True).stdout
        assert "model.pt" not in deployment.cli("jobs", "retry", job_id, "--follow", check=True).stdout
        deployment.lose_machine("worker")


def test_a_job_that_is_too_large_for_a_workers_disk_holds_up_no_other(scratch):
    with deployment_with_small_disk("worker") as (deployment, _):
        deployment.up("--no-worker").agent("worker")
        (scratch / "weights").write_bytes(bytes(60 << 20))
        deployment.cli("jobs", "launch", "-d", f"--workdir={scratch}", "true", check=True)
        eventually(lambda: sum("on a disk of 48 MiB" in one["message"] for one in deployment.events(1)) >= 3)
        assert deployment.worker("worker")["status"] == "READY"
        deployment.until(deployment.launch("run: exit 0"), "SUCCEEDED")
        assert "Traceback" not in deployment.output()
        deployment.lose_machine("worker")
