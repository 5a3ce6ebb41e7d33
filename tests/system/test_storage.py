"""Outputs, volumes and named storage, with real agents."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.harness import Deployment, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]
EXAMPLE = Path(__file__).parents[2] / "examples/checkpoints"
AS_ANOTHER_USER = ["--job-user=nobody"] if os.geteuid() == 0 else []


@pytest.fixture(scope="module")
def lab():
    with Deployment(OUTPUT_INTERVAL=1, MAX_OUTPUT_GIB=0.01, WORKER_LOST_AFTER=5) as made:
        made.apart().agent("one", *AS_ANOTHER_USER)
        yield made


def files_of(lab, job):
    return {file["path"]: file for file in lab.api("GET", f"/jobs/{job}/outputs")["files"]}


def test_an_output_passes_through_stages_and_is_downloaded(lab, tmp_path):
    job = lab.launch("""
name: stages
---
run: cd $SKYWEB_OUTPUT; mkdir data; head -c 9000000 /dev/urandom > data/big; sha256sum data/big > sum; ln -s /etc etc
---
run: cd $SKYWEB_OUTPUT; sha256sum -c sum && echo more >> sum && touch data/new
""")
    lab.until(job, "SUCCEEDED")
    (folder := tmp_path / "fetched").mkdir()
    (folder / "sum").symlink_to(tmp_path / "not-followed")
    listing = json.loads(lab.cli("jobs", "download", job, folder, "-o", "json", check=True).stdout)
    assert [file["path"] for file in listing["files"]] == ["data/big", "data/new", "etc", "sum"]
    assert (folder / "sum").read_text() == f"{listing['files'][0]['sha256']}  data/big\nmore\n"
    assert (folder / "data/big").stat().st_size == 9_000_000 and (folder / "etc").is_symlink()
    assert not (tmp_path / "not-followed").exists()
    assert json.loads(lab.cli("jobs", "outputs", job, "--delete", "-o", "json", check=True).stdout)["freed"] > 9e6
    assert not files_of(lab, job)


def test_a_job_whose_output_cannot_be_saved_does_not_succeed(lab):
    job = lab.until(lab.launch("run: truncate -s 20M $SKYWEB_OUTPUT/big"), "FAILED")
    assert "could not be saved: it is over the limit of 0.01 GiB" in job["failure_reason"]
    assert "it is over the limit" in lab.cli("jobs", "outputs", job["job_id"], check=True).stderr


def test_what_is_written_while_the_server_and_the_agent_are_down_arrives(lab, scratch):
    job = lab.launch(f"""run: |
  echo early > $SKYWEB_OUTPUT/early
  until [ -e {scratch}/go ]; do sleep 0.05; done
  mv $SKYWEB_OUTPUT/early $SKYWEB_OUTPUT/late; touch {scratch}/done
""")
    eventually(lambda: "early" in files_of(lab, job))
    lab.kill("web"), lab.kill("one", signal.SIGTERM)
    (scratch / "go").touch()
    eventually((scratch / "done").exists)
    lab.restart("one")
    eventually(lambda: "waits for the server" in lab.output("one"))
    lab.restart("web")
    eventually(lab.answers)
    lab.until(job, "SUCCEEDED")
    assert list(files_of(lab, job)) == ["late"]


def test_a_cancelled_job_saves_what_it_writes_as_it_stops(lab):
    job = lab.launch("run: trap 'echo bye > $SKYWEB_OUTPUT/last; exit' TERM; echo ready; sleep 600 & wait")
    eventually(lambda: "ready" in lab.log(job))
    lab.api("POST", "/jobs/cancel", {"job_ids": [job]})
    lab.until(job, "CANCELLED")
    assert list(files_of(lab, job)) == ["last"]


def test_a_volume_keeps_its_files_until_it_is_deleted(lab):
    lab.cli("volumes", "create", "data", "--worker=one", check=True)
    lab.until(lab.launch("volumes: {~/d: {name: data, sub_path: a/b}}\nrun: echo kept > ~/d/file"), "SUCCEEDED")
    reader = lab.launch("volumes: {~/d: data, ~/t: {size: 1Gi}}\nrun: cp ~/d/a/b/file ~/t && cat ~/t/file")
    lab.until(reader, "SUCCEEDED")
    assert lab.log(reader) == "kept\n"

    [folder] = (lab.folder / "one/volumes").iterdir()
    folder.rename(lab.folder / "away")
    job = lab.until(lab.launch("volumes: {~/d: data}\nrun: echo ran"))
    assert "volume data cannot be opened" in job["failure_reason"] and not folder.exists()
    (lab.folder / "away").rename(folder)

    lab.cli("volumes", "delete", "data", check=True)
    eventually(lambda: not lab.api("GET", "/volumes")["volumes"])
    assert not folder.exists()


def test_volumes_come_back_with_their_machine(lab, scratch):
    def statuses():
        return {one["name"]: one["status"] for one in lab.api("GET", "/volumes")["volumes"]}

    def join(name, folder):
        lab.agent_dirs.append(lab.folder / folder)
        lab.agent(name, f"--dir={lab.folder / folder}", pool="rigs")

    lab.api("POST", "/pools", {"name": "rigs"})
    join("rig", "rig")
    lab.api("POST", "/volumes", {"name": "made", "pool": "rigs"})
    lab.api("POST", "/volumes", {"name": "disk", "pool": "rigs", "worker": "rig", "path": str(scratch)})
    mounts = "volumes: {~/a: made, ~/b: disk}\nrun: "
    lab.until(lab.launch(mounts + "echo one > ~/a/file; echo two > ~/b/file"), "SUCCEEDED")
    warned = lab.cli("pool", "down", "rigs", check=True).stderr
    assert warned.count("Volume made of workspace default will be lost to jobs. Its files stay on worker rig") == 1
    lab.processes["rig"].wait(60)
    assert statuses() == {"made": "LOST", "disk": "LOST"}

    lab.api("POST", "/pools", {"name": "rigs"})
    join("renamed", "rig")
    eventually(lambda: statuses() == {"made": "READY", "disk": "READY"})
    lab.until(reader := lab.launch(mounts + "cat ~/a/file ~/b/file"), "SUCCEEDED")
    assert lab.log(reader) == "one\ntwo\n"
    warned = lab.cli("volumes", "delete", "made", "disk", check=True).stderr
    assert "All files of volume made on worker renamed of pool rigs will be destroyed" in warned
    eventually(lambda: not statuses())
    assert (scratch / "file").exists() and [path.is_file() for path in (lab.folder / "rig/volumes").iterdir()] == [True]


def launch_with_storage(lab, s3, mounts, run):
    task = {"envs": s3.variables, "file_mounts": mounts, "run": run}
    (lab.folder / "task.yaml").write_text(json.dumps(task))
    return json.loads(lab.cli("jobs", "launch", "-d", "task.yaml", "-o", "json", check=True).stdout)["job_ids"][0]


def buckets_in(s3):
    return set(s3.rclone("lsf", ":s3:").stdout.replace("/", "").split())


def test_named_storage_is_made_filled_and_deleted_but_a_strangers_bucket_is_left(lab, s3):
    empty, full = s3.bucket(), s3.bucket(theirs="precious")
    (lab.folder / "data").mkdir()
    for name in ("data/a", "b"):
        (lab.folder / name).write_text(f"{name}\n")
    mounts = {
        "~/kept": {"name": "kept-bucket", "source": "data", "mode": "COPY"},
        "~/brief": {"name": "brief-bucket", "source": ["data", "b"], "persistent": False},
        **{f"~/{name}": {"name": name, "persistent": False, "mode": "COPY"} for name in (empty, full)},
    }
    job = launch_with_storage(lab, s3, mounts, "cat ~/kept/a ~/brief/data/a ~/brief/b; echo ready; sleep 600")
    lab.until(job, "RUNNING")
    eventually(lambda: "ready" in lab.log(job))
    assert "data/a\ndata/a\nb\n" in lab.log(job)
    assert "in use by job" in lab.cli("storage", "delete", "kept-bucket").stderr

    lab.api("POST", "/jobs/cancel", {"job_ids": [job]})
    eventually(lambda: [one["name"] for one in lab.api("GET", "/storage")["storage"]] == ["kept-bucket"], 120)
    assert buckets_in(s3) & {empty, full, "kept-bucket", "brief-bucket"} == {empty, full, "kept-bucket"}
    assert s3.read(f"{full}/theirs") == "precious"
    lab.until(lab.api("DELETE", "/storage/kept-bucket")["job_id"], "SUCCEEDED")
    assert "kept-bucket" not in buckets_in(s3)


def test_the_example_resumes_on_another_worker_with_its_output_alone(lab):
    lab.api("POST", "/pools", {"name": "spot"})
    lab.agent("doomed", pool="spot")
    flags = ["-d", "-o", "json", "--pool=spot", "--env=STEPS=1000000", "--env=STEP_SECONDS=0.05"]
    launched = lab.cli("jobs", "launch", "output.yaml", *flags, cwd=EXAMPLE, check=True)
    [job] = json.loads(launched.stdout)["job_ids"]
    eventually(lambda: "checkpoint.json" in files_of(lab, job))
    lab.lose_machine("doomed")
    lab.until(job, "RECOVERING")
    lab.cli("jobs", "download", job, fetched := lab.folder / "checkpoint", check=True)
    step = json.loads((fetched / "checkpoint.json").read_text())["step"]

    lab.agent("spare", *AS_ANOTHER_USER, pool="spot")
    eventually(lambda: lab.job(job)["recovery_count"] and f"step {step + 2}:" in lab.log(job, attempt=2))
    assert step > 0 and lab.log(job, attempt=2).startswith(f"Resuming from step {step}\nstep {step + 1}:")
    lab.api("POST", "/jobs/cancel", {"job_ids": [job]})
