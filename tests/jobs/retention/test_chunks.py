"""Retention of snapshots, which share their chunks."""

import os
import time

import pytest
from django.conf import settings

from jobs.actions.retry import retry
from jobs.models import Inventory, Job, Snapshot, UnsavedOutput, Upload
from jobs.models.retention import removal_notices
from jobs.outputs import space
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from tests.jobs.retention.conftest import DAY
from tests.support.outputs import build, bytes_on_disk, is_on_disk, save, saved
from tests.support.stored import store_upload
from users.accounts.actions import remove_user
from users.models import User

LARGE, NO_LIMIT = 100_000, (0, 1e12)
pytestmark = pytest.mark.usefixtures("agent")


def counted():
    return Inventory.objects.get(name="outputs").size


def upload_bytes():
    return sum(path.stat().st_size for path in settings.UPLOAD_DIR.glob("chunks/*/*"))


def is_whole(upload):
    return bool(chunks.require_whole(Scope.of_uploads(upload.owner_id), upload.snapshot))


@pytest.fixture
def failed(world, agent):
    save(job := world.submit(), {"data": "d" * LARGE, "model": "first try"})
    agent.end(job, exit_code=1)
    return job


def retried(world, job):
    [again] = retry(world.admin, [job]).job_ids
    world.settle()
    return again


def test_tries_count_their_shared_chunks_once_and_the_last_to_go_frees_them(world, agent, prune, failed, settings):
    settings.KEEP_SNAPSHOTS = 1
    assert (prune(outputs=NO_LIMIT), counted()) == ([], bytes_on_disk())
    save(again := retried(world, failed), files := {"data": "d" * LARGE, "model": "second try"})
    agent.end(again)
    assert (prune(), counted()) == ([], bytes_on_disk())
    assert prune(outputs=(0, bytes_on_disk() - 1)) == [failed]
    assert (saved(again), is_on_disk("first try")) == (files, False)
    assert (prune(outputs=NO_LIMIT), counted()) == ([], bytes_on_disk())
    assert (prune(outputs=(1, 0)), counted(), bytes_on_disk()) == ([again], 0, 0)


def test_all_tries_stay_while_one_runs_and_then_each_tells_of_its_removal(world, agent, prune, failed):
    agent.end(second := retried(world, failed), exit_code=1)  # It has only the snapshot that it carried over.
    third = retried(world, second)
    assert prune(outputs=(1, 1)) == []
    agent.end(third)
    assert (prune(), counted(), bytes_on_disk()) == ([failed, second, third], 0, 0)
    assert all(removal_notices(job, "outputs") for job in (failed, second, third))


def test_a_try_counts_in_full_again_once_its_retry_is_deleted(world, agent, prune, failed):
    agent.end(again := retried(world, failed))
    prune(outputs=NO_LIMIT)
    space.delete(world.admin, Job.objects.get(id=again))
    assert (prune(), counted()) == ([], bytes_on_disk())


def test_an_output_that_arrives_after_its_job_was_measured_counts(world, agent, prune):
    agent.end(job := world.submit())
    assert (prune(outputs=NO_LIMIT), counted()) == ([], 0)
    save(job, {"model": "late"})
    assert (prune(), counted()) == ([], bytes_on_disk())
    assert prune(outputs=(1, 0)) == [job]


def test_an_output_stays_while_its_last_save_is_on_a_worker(world, agent, prune, failed):
    node = Job.objects.get(id=failed).allocations.get()
    UnsavedOutput.objects.create(allocation=node, job_id=failed, worker=node.worker, size=1, since=world.now)
    assert prune(outputs=(1, 0)) == []
    UnsavedOutput.objects.update(outcome=UnsavedOutput.Outcome.EXPIRED)
    assert prune() == [failed]


def test_a_size_limit_takes_as_many_uploads_as_it_needs_though_they_share_chunks(world, prune):
    owner = world.admin.user
    edits = [store_upload(owner, {"data": "d" * LARGE, "code": str(day)}, days_old=9 - day) for day in range(3)]
    others = [store_upload(owner, {"data": letter * LARGE}, days_old=day) for letter, day in (("e", 5), ("f", 4))]
    assert prune(uploads=(0, upload_bytes())) == []
    assert prune(uploads=(0, 2.5 * LARGE)) == [one.id for one in edits]
    assert 2 * LARGE < upload_bytes() < 2.5 * LARGE and all(map(is_whole, others))


def test_removing_an_upload_spares_the_chunks_that_an_upload_in_flight_counts_on(world, prune):
    store_upload(world.admin.user, {"data": "d" * LARGE, "code": "old"})
    scope = Scope.of_uploads(world.admin.user.id)
    in_flight = build({"data": "d" * LARGE, "code": "new"}, scope.store.add)
    assert len(prune(uploads=(1, 0))) == 1
    assert chunks.require_whole(scope, in_flight)[1] == upload_bytes()


def test_by_default_chunks_that_were_never_published_go_after_a_day(world, prune, failed):
    kept, before = store_upload(world.admin.user, {"code": "published"}), saved(failed)
    sizes = upload_bytes(), bytes_on_disk()
    scopes = Scope.of_uploads(kept.owner_id), Scope.of_outputs(failed), Scope.of_uploads(kept.owner_id + 1)
    for scope in scopes:
        build({"half": "sent"}, scope.store.add)
    assert prune(later=DAY / 2) == []
    for path in settings.UPLOAD_DIR.glob("chunks/*/*"):
        os.utime(path, (time.time() - 2 * DAY,) * 2)
    assert sorted(prune()) == sorted(scope.name for scope in scopes)
    assert ((upload_bytes(), bytes_on_disk()), saved(failed), is_whole(kept)) == (sizes, before, True)
    assert list(chunks.unswept()) == []


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"\0noise")], ids=["missing", "changed"])
def test_a_damaged_snapshot_neither_stops_retention_nor_costs_another_its_chunks(world, prune, failed, damage):
    owner, shared = world.admin.user, {"data": "d" * LARGE}
    old, damaged, sound = (store_upload(owner, shared | {"code": str(days)}, days) for days in (20, 2, 1))
    damage(Scope.of_uploads(owner.id).folder / damaged.snapshot)
    damage(Scope.of_outputs(failed).folder / Snapshot.objects.get().digest)
    assert prune(outputs=(1, 0), uploads=(10, 0)) == [failed, old.id]
    assert is_whole(sound) and not bytes_on_disk()


def test_a_removed_users_uploads_age_like_any_others(world, prune):
    former = User.objects.create(username="former", folded_name="former")
    theirs, ours = store_upload(former, {"code": "same"}), store_upload(world.admin.user, {"code": "same"}, days_old=1)
    remove_user(world.admin, "former")
    assert prune(uploads=(5, 0)) == [theirs.id]
    assert is_whole(Upload.objects.get(id=ours.id)) and not Scope.of_uploads(former.id).folder.exists()
