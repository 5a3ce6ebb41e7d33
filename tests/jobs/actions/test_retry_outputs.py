"""The output that a retry starts from."""

import pytest

from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.actions.submit import Launch, submit
from jobs.models import Job
from jobs.outputs import space
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.spec import Overrides
from tests.jobs.actions.test_retry import GROUP, PIPELINE, again
from tests.support.outputs import save, saved, start
from tests.support.stored import store_upload


@pytest.fixture
def box(world):
    return world.join("box")


def test_a_retry_starts_from_the_saved_output_unless_it_is_fresh(world, box):
    snapshot = save(first := world.submit(), {"step": "7"})
    box.end(first, 1)
    submitted = again(world, first)
    assert f"It starts from snapshot {snapshot.id} of the output." in submitted.notes[0]
    assert (start(submitted.job_ids[0]), box.running[0].restore_output) == ({"step": "7"}, True)
    box.end(exit_code=1)
    assert start(again(world, first, fresh=True).job_ids[0]) == {}


def test_a_retry_goes_back_to_a_snapshot_and_its_stage_even_after_a_success(world, box):
    first = world.submit(PIPELINE)
    save(first, {"data": "ready"})
    box.end(first)
    early = save(first, {"data": "ready", "step": "1"})
    save(first, {"data": "ready", "step": "2"})
    box.end(first)
    box.end(first)

    [second] = again(world, first, snapshot=early.id).job_ids

    assert ([one.run for one in box.running], start(second, 1)) == (["b"], {"data": "ready", "step": "1"})
    assert (saved(second, "prep"), saved(first)["step"]) == ({"data": "ready"}, "2")
    assert [task["ran_in"] for task in world.job(second)["tasks"]] == [first, None, None]


def test_going_back_past_a_fresh_start_compares_with_the_settings_that_made_the_snapshot(world, box):
    snapshot = save(first := world.submit(envs={"LR": "1"}), {"step": "7"})
    task_id = box.running[0].env["SKYPILOT_TASK_ID"]
    box.end(first, 1)
    box.end(again(world, first, fresh=True, flags={"envs": {"LR": "2"}}).job_ids[0], 1)
    with pytest.raises(Conflict, match=r"changes envs\.LR"):
        again(world, first, snapshot=snapshot.id)
    [third] = again(world, first, snapshot=snapshot.id, flags={"envs": {"LR": "1"}}).job_ids
    assert (start(third), box.running[0].env["SKYPILOT_TASK_ID"]) == ({"step": "7"}, task_id)


def test_each_task_of_a_group_starts_from_its_own_output(world, box):
    first = world.submit(GROUP)
    for stage, text in enumerate(["left", "right"]):
        save(first, {"who": text}, stage=stage)
    box.end(first)
    box.end(first, 1)
    [second] = again(world, first).job_ids
    assert [start(second, stage) for stage in (0, 1)] == [{"who": "left"}, {"who": "right"}]


def test_a_retry_is_refused_if_its_snapshot_is_not_there(world, box):
    first, other = world.submit(), world.submit()
    save(first, {"step": "7"})
    foreign = save(other, {"step": "9"})
    box.end(first, 1)
    box.end(other, 1)
    with pytest.raises(NotFound, match=f"has no snapshot {foreign.id}"):
        again(world, first, snapshot=foreign.id)
    with pytest.raises(Refused, match="only that job's id"):
        again(world, first, other, snapshot=foreign.id)
    space.delete(world.admin, Job.objects.get(id=first))
    with pytest.raises(Conflict, match=r"has been deleted.* --fresh"):
        again(world, first)
    assert world.job(first)["latest_try"] is None


def test_named_storage_is_filled_again_only_for_a_fresh_start_or_other_files(world, box):
    box.hello.abilities = ["rclone"]
    box.connect()
    old, new = (store_upload(world.admin.user, {"rows": text}).digest for text in ("old", "new"))
    yaml = "file_mounts: {~/data: {name: data, store: s3, source: rows, mode: COPY}}\nrun: a"
    [first] = submit(world.admin, Launch(yaml, uploads={"rows": old})).job_ids
    world.settle()
    other_files = Retry(resume=True, edits=Edits(uploads={"rows": new}))
    for options, filled in ((Retry(), False), (Retry(fresh=True), True), (other_files, True)):
        box.end(exit_code=1)
        retry(world.admin, [first], options=options)
        world.settle()
        assert bool(box.running[0].buckets[0].fill) == filled


def test_only_the_owner_uploads_new_files_for_a_job(world, box):
    box.end(job_id := world.submit(caller=world.user("ann")), 1)
    edits = Edits(Overrides(workdir="."), uploads={".": store_upload(world.admin.user, {"code": "new"}).digest})
    with pytest.raises(Forbidden, match="Only ann may upload"):
        retry(world.admin, [job_id], options=Retry(fresh=True, edits=edits))
