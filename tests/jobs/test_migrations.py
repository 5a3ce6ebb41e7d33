from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone

from jobs.actions.retry import retry
from jobs.models import Job, Schedule, Submission
from jobs.schedules import launcher
from pools.actions import create_pool
from pools.models import Pool
from skyweb.base.errors import Conflict
from tests.jobs.actions.test_ownership import scheduled, take_over_pool
from tests.jobs.schedules.test_schedules import HOUR, hourly


def upgrade():
    Submission.objects.update(pool=None)
    Schedule.objects.update(pool=None, owners={}, active_since=None, planned_at=timezone.now())
    import_module("jobs.migrations.0003_fill_held_pools").fill(apps, None)


def test_stored_names_are_bound_to_the_pools_that_they_meant(world):
    ann, bob = world.user("ann"), world.user("bob")
    Pool.objects.filter(id=create_pool(bob, "kept").id).update(removed_at=world.now - timedelta(days=1))
    create_pool(ann, "kept"), create_pool(ann, "lab")
    kept, lab = world.join("a", "kept"), world.join("b", "lab")
    runs = {pool: scheduled(world, ann, f"name: to-{pool}\nrun: a", pool=pool) for pool in ("kept", "lab", None)}
    kept.end(in_kept := world.submit(caller=ann, pool="kept"))
    lab.end(in_lab := world.submit(caller=ann, pool="lab"))
    theirs = take_over_pool(world, ann, bob)
    # Before the upgrade, a retry and a run have each followed the name.
    theirs.end(stray_retry := world.submit(caller=ann, pool="lab"))
    Job.objects.filter(id=stray_retry).update(retry_of=in_lab)
    theirs.end(stray_run := world.submit(caller=ann, pool="lab"))
    Schedule.objects.get(name="to-lab").runs.create(due_at=world.now - HOUR, outcome="LAUNCHED", target=stray_run)

    upgrade()

    assert {pool: run().outcome for pool, run in runs.items()} == {
        "kept": "LAUNCHED",
        "lab": "REFUSED",
        None: "LAUNCHED",
    }
    assert Job.objects.get(id=retry(ann, [in_kept]).job_ids[0]).pool == kept.row.pool
    for job_id in (in_lab, stray_retry, stray_run):
        with pytest.raises(Conflict, match="has been deleted"):
            retry(ann, [job_id])


def test_a_schedule_that_a_wrong_clock_has_stopped_goes_on(world):
    hourly(world)
    due = Schedule.objects.get().next_at
    Schedule.objects.update(next_at=due + timedelta(days=7))
    upgrade()
    launcher.launch_due(due)
    assert Job.objects.count() == 1


def test_a_schedule_that_cannot_be_decrypted_is_bound_to_no_pool(world):
    create_pool(world.admin, "lab")
    next_run, sealed = scheduled(world, world.admin, "run: a", pool="lab"), Schedule.objects.get().sealed_launch
    Schedule.objects.update(sealed_launch="garbled")
    upgrade()
    Schedule.objects.update(sealed_launch=sealed)
    assert next_run().outcome == "REFUSED"
