"""A large workdir is unpacked once, and each job has it to itself."""

import os
import subprocess
from pathlib import Path

import pytest

from skyweb.agent.checkpoints.folder import OutputFolder
from skyweb.agent.data import workdirs
from skyweb.protocol import Phase, Want

LARGE = {"weights": bytes(workdirs.LARGE_BYTES), "data/a": "a", "data/b": "b", "data/deep/c": "c", "notes": "n"}
KIND = "stat -f -c %T .;"


@pytest.fixture(scope="module")
def large(worker):
    return worker.upload(LARGE)


def saved_copies(worker, owner):
    return sorted(worker.jobs.glob(f"saved/*-workdir-{owner}-*.*/files"))


def test_jobs_share_its_files_but_not_their_changes_and_an_edit_stores_only_itself(worker, large):
    change = "cat notes data/*/c; echo + >>notes; rm -r data; mkdir data; cat notes; ls data"
    for _ in "12":
        assert worker.run(KIND + change, owner="ann", mounts=[large])[1] == "overlayfs\nncn+\n"
    edited = worker.upload(LARGE | {"notes": "edited"})
    job = worker.submit("cat notes data/a", Want.SETUP, owner="ann", mounts=[edited])
    worker.reaches(job, Phase.READY)
    assert len(list(worker.jobs.glob(f"{job}.data/uses/*"))) == 1  # The earlier one can give way meanwhile.
    worker.update_want(job, want=Want.RUN)
    assert worker.reaches(job, Phase.ENDED).succeeded and worker.log(job) == "editeda"
    assert [
        len({(copy / name).stat().st_ino for copy in saved_copies(worker, "ann")}) for name in ("weights", "notes")
    ] == [1, 2]


@pytest.mark.parametrize(
    ("run", "fields"), [("ln notes $SKYWEB_OUTPUT/ && rm $_/notes", {}), ("gzip data/a", {}), ("", {"no_cache": True})]
)
def test_it_is_copied_for_a_job_that_needs_that(worker, large, run, fields):
    end, log = worker.run(KIND + run, owner="ann", mounts=[large], **fields)
    assert end.succeeded and "overlayfs" not in log


def test_an_output_that_links_into_it_has_the_uploaded_files_too(worker, large):
    links = "ln -s $PWD/data $PWD/notes $SKYWEB_OUTPUT/"
    job = worker.submit(setup=f"rm data/a; echo new >data/d; {links}", owner="ann", mounts=[large], want=Want.SETUP)
    worker.reaches(job, Phase.READY)
    folder = OutputFolder(worker.jobs / str(job), worker.jobs / str(job))
    files = {name: folder.head(file, 9) for name, file in folder.scan().items() if name not in ("data", "data/deep")}
    assert files == {"data/b": b"b", "data/d": b"new\n", "data/deep/c": b"c", "notes": b"n"}


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_reflinks_serve_a_worker_without_overlays(new_worker, tmp_path):
    image = tmp_path / "disk"
    new_worker.dir.mkdir()
    subprocess.run(
        f"truncate -s 2G {image}; mkfs.xfs -q {image}; mount {image} {new_worker.dir}", shell=True, check=True
    )
    try:
        new_worker.start("--sandbox=none", "--job-user=root")
        run = "cat notes; echo + >>notes; filefrag -v weights | grep -c -m1 shared"
        mounts = [new_worker.upload(LARGE | {"weights": b"x" * workdirs.LARGE_BYTES})]
        assert [new_worker.run(f"PATH+=:/sbin; {run}", owner="ann", mounts=mounts)[1] for _ in "12"] == ["n1\n"] * 2
        assert Path(*saved_copies(new_worker, "ann"), "notes").read_text() == "n"
    finally:
        new_worker.stop_all()
        subprocess.run(["umount", "-l", new_worker.dir], check=True)
