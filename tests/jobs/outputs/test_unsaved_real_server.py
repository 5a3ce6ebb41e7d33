"""No result is lost to a full disk or a limit, with real processes. Each full disk is a small mount of its own."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import pooling
from tests.support.disks import fill, filled
from tests.support.harness import Deployment, eventually

pytestmark = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
SIZE = 3_000_000
WRITE = f"head -c {SIZE} /dev/urandom > $SKYWEB_OUTPUT/model"


@contextmanager
def small_disk(folder):
    """Moves the folder's files, if it has any, to a small disk that is mounted in its place."""
    folder.mkdir(exist_ok=True)
    files = folder.rename(folder.with_suffix(".before"))
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m,mode=711", "tmpfs", folder], check=True)
    try:
        for file in files.iterdir():
            shutil.copy(file, folder)
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def downloaded_size(deployment, job_id):
    deployment.cli("jobs", "download", job_id, "download", check=True)
    return (deployment.folder / "download" / "model").stat().st_size


def only_copy(deployment, job_id):
    (output,) = deployment.until(job_id, "FAILED")["unsaved"]
    assert output["size"] == SIZE == Path(output["path"], "model").stat().st_size
    return Path(output["path"])


def says(deployment, job_id, words):
    return any(words in event["message"] for event in deployment.events(job_id))


def restart_without_limit(deployment):
    del deployment.env["SKYWEB_MAX_OUTPUT_GIB"]
    deployment.restart("web")
    eventually(deployment.answers)


@needs_root
def test_a_job_that_ends_while_the_server_is_full_succeeds_once_with_its_output(scratch):
    with Deployment() as deployment, small_disk(deployment.home) as disk:
        deployment.apart().agent("worker")
        job_id = deployment.launch(f"run: {pooling.held_until(scratch / 'go')}; {WRITE}; echo once >> {scratch}/runs")
        deployment.until(job_id, "RUNNING")
        with filled(disk):
            (scratch / "go").touch()
            eventually(lambda: "waits for the server" in deployment.output("worker"))
            assert deployment.job(job_id)["status"] == "RUNNING"
        deployment.until(job_id, "SUCCEEDED")
        assert downloaded_size(deployment, job_id) == SIZE
        assert (scratch / "runs").read_text() == "once\n"


@needs_root
@pytest.mark.parametrize("limit", [1, 0.001])
def test_a_job_succeeds_only_with_its_output_though_both_disks_fill_and_its_agent_dies(scratch, limit):
    with ExitStack() as stack:
        deployment = stack.enter_context(Deployment(MAX_OUTPUT_GIB=limit))
        server_disk, worker_disk = (stack.enter_context(small_disk(deployment.folder / n)) for n in ("home", "worker"))
        deployment.apart().agent("worker")
        stack.callback(deployment.lose_machine, "worker")
        talk, end = (pooling.held_until(scratch / name) for name in ("talk", "end"))
        job_id = deployment.launch(f"run: {talk}; {WRITE}; seq 500000; touch {scratch}/talked; {end}")
        deployment.until(job_id, "RUNNING")
        with filled(server_disk):
            (scratch / "talk").touch()
            eventually((scratch / "talked").exists)
            with filled(worker_disk):
                eventually(lambda: fill(worker_disk) or not (worker_disk / "reserve").exists())
                fill(worker_disk)
                (scratch / "end").touch()
                eventually(lambda: any(words in deployment.output("worker") for words in ("waits for", "not saved")))
                deployment.kill("worker")
        deployment.restart("worker")
        if limit == 1:
            deployment.until(job_id, "SUCCEEDED")
        else:
            only_copy(deployment, job_id)
            restart_without_limit(deployment)
            eventually(lambda: says(deployment, job_id, "has now been saved"))
            (snapshot,) = deployment.api("GET", f"/jobs/{job_id}/snapshots")["snapshots"]
            assert snapshot["kind"] == "final"
        assert downloaded_size(deployment, job_id) == SIZE


@needs_root
def test_a_cancel_does_not_wait_for_a_full_server_and_the_output_follows_later():
    with Deployment() as deployment:
        deployment.home.mkdir(exist_ok=True)
        with small_disk(deployment.home / "outputs") as disk:
            deployment.apart().agent("worker")
            with filled(disk):
                job_id = deployment.launch(f"run: {WRITE}; echo written; sleep 600")
                eventually(lambda: "written" in deployment.log(job_id))
                deployment.cli("jobs", "cancel", job_id, "-y", check=True)
                (output,) = deployment.until(job_id, "CANCELLED")["unsaved"]
                assert "disk is full" in output["why"]
            eventually(lambda: says(deployment, job_id, "has now been saved"))
            assert downloaded_size(deployment, job_id) == SIZE


def test_a_pool_that_scales_to_zero_keeps_the_worker_until_the_output_is_saved():
    with Deployment(MAX_OUTPUT_GIB=0.001) as deployment:
        deployment.env["SKYWEB_LOCAL_URL"] = deployment.url
        deployment.apart()
        pooling.apply(deployment, "lab", pool={"min_workers": 0, "max_workers": 1, "downscale_delay_seconds": 0})
        job_id = deployment.launch(f"run: {WRITE}", pool="lab")
        path = only_copy(deployment, job_id)
        eventually(lambda: pooling.workers(deployment, "lab", "DRAINING"))
        refused = deployment.cli("pool", "down", "lab", "-y")
        assert refused.returncode and f"only copy of the output of job {job_id}" in refused.stderr
        for command in (["show", job_id], ["outputs", job_id], ["download", job_id, "nothing"]):
            said = deployment.cli("jobs", *command)
            assert str(path) in said.stdout + said.stderr and "until" in said.stdout + said.stderr

        restart_without_limit(deployment)
        eventually(lambda: not pooling.workers(deployment, "lab"))
        assert downloaded_size(deployment, job_id) == SIZE
        job = deployment.job(job_id)
        assert (job["status"], job["unsaved"]) == ("FAILED", []) and "has now been saved" in job["failure_reason"]


@needs_root
def test_a_worker_that_is_short_of_space_keeps_the_output_until_its_owner_discards_it():
    with Deployment(MAX_OUTPUT_GIB=0.001) as deployment, small_disk(deployment.folder / "worker") as disk:
        deployment.apart().agent("worker")
        job_id = deployment.launch(f"run: {WRITE}")
        path = only_copy(deployment, job_id)
        # The agent's first tidying removes this, which shows that it has run.
        (overdue := path.parent.with_name("7-bucket-1")).mkdir()
        os.utime(overdue, (0, 0))
        space = shutil.disk_usage(disk)
        (disk / "ballast").write_bytes(bytes(space.free - space.total * 3 // 100))
        deployment.restart("worker")
        eventually(lambda: not overdue.exists() and deployment.output("worker").count("Connected to") == 2)
        assert only_copy(deployment, job_id) == path

        deployment.cli("jobs", "outputs", job_id, "--delete", "-y", check=True)
        eventually(lambda: not list(disk.glob("jobs/**/model")))
        assert says(deployment, job_id, "was discarded")
        deployment.lose_machine("worker")


def test_a_retry_waits_for_an_output_that_is_over_its_quota_and_then_goes_on_from_it(deployment):
    deployment.apart().agent("worker")
    deployment.cli("limits", "set", "--max-output-gib=0.001", check=True)
    job_id = deployment.launch(
        json.dumps({"run": f"if [ -e $SKYWEB_OUTPUT/model ]; then echo resumed; else {WRITE}; fi"})
    )
    only_copy(deployment, job_id)
    assert "limit of 0.001 GiB" in deployment.job(job_id)["failure_reason"]
    said = deployment.cli("jobs", "retry", job_id, "-d", check=True)
    assert f"Waiting for the last save of job {job_id}" in said.stderr
    retry_id = deployment.job(job_id)["latest_try"]
    eventually(lambda: "Waiting for the last save" in deployment.job(retry_id)["pending_reason"])

    deployment.cli("limits", "set", "--max-output-gib=1", check=True)
    deployment.until(retry_id, "SUCCEEDED")
    assert deployment.log(retry_id) == "resumed\n"
    assert downloaded_size(deployment, job_id) == SIZE


def test_an_output_that_the_release_left_on_a_worker_is_saved(deployment):
    deployment.apart().agent("worker")
    job_id = deployment.launch("run: echo failing; exit 1")
    deployment.until(job_id, "FAILED")
    eventually(lambda: not any((deployment.folder / "worker" / "allocations").iterdir()))
    deployment.kill("worker")
    allocation = next(deployment.home.glob("logs/**/*.log")).stem
    (left := deployment.folder / "worker" / "jobs" / "unsaved" / allocation).mkdir()
    (left / "model").write_bytes(os.urandom(SIZE))
    deployment.restart("worker")
    eventually(lambda: says(deployment, job_id, "has now been saved") and not any(left.parent.iterdir()))
    assert downloaded_size(deployment, job_id) == SIZE
