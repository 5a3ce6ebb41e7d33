"""Workers that are under way when the server is upgraded."""

from importlib import import_module

from django.apps import apps
from django.db.models import F

from pools.access import visible_pools
from pools.models import PoolEvent, Worker
from pools.providers.base import Machine
from pools.replies import pools_out


def upgrade(world):
    """Rewrites the rows as the release stored them, migrates them, and checks that the API's replies stay."""
    before = pools_out(world.admin, visible_pools(world.admin, jobs_own=True))
    Worker.objects.filter(token_digest=None).update(
        last_seen=F("join_wait_since"), notice=F("start_notice"), abilities=F("offered_abilities")
    )
    Worker.objects.update(join_wait_since=None, start_notice="", offered_abilities=[], waiting_for="", full_infra=[])
    PoolEvent.objects.update(key="")
    import_module("pools.migrations.0005_fill_worker_writers").fill(apps, None)
    assert pools_out(world.admin, visible_pools(world.admin, jobs_own=True)) == before


def test_a_worker_that_waits_to_join_keeps_its_deadline_notice_and_abilities(world, sky):
    sky.add("aws/main", price=1)
    sky.at_birth = {"aws/main/a": Machine(True, why="It is pulling its image.")}
    job = sky.submit("infra: aws")
    for _ in range(3):  # Longer than the time to join, which a pending machine keeps extending.
        sky.run(250)
    since = Worker.objects.get().join_wait_since

    upgrade(world)

    assert Worker.objects.get().join_wait_since == since
    world.wait(1)
    assert Worker.objects.get().condition == ("PROVISIONING", "It is pulling its image.")
    sky.machines = dict.fromkeys(sky.machines, Machine(True))
    sky.run(15)
    assert world.status(job) == "RUNNING"  # It could start only on a worker with its job pool's ability.


def test_workers_that_wait_at_a_limit_or_for_capacity_go_on_waiting(world, sky):
    sky.add("aws/main", price=1, max_workers=1)
    sky.add("kubernetes/lab", zones=["a"])
    sky.room["kubernetes/lab/a"] = 0
    jobs = [sky.submit(f"infra: {infra}") for infra in ("aws", "aws", "aws", "kubernetes")]
    events = PoolEvent.objects.count()

    upgrade(world)

    waiting = Worker.objects.order_by("id").values_list("waiting_for", "full_infra")
    assert list(waiting) == [("", []), ("limit", ["aws/main"]), ("limit", ["aws/main"]), ("capacity", [])]
    sky.run(700)
    assert PoolEvent.objects.count() == events and not Worker.objects.filter(state="failed").exists()
    sky.finish()
    sky.run(30)
    assert world.status(*jobs) == ["SUCCEEDED", "RUNNING", "PENDING", "PENDING"]
