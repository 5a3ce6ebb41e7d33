"""Two servers with copies of one database must not delete each other's machines."""

import pytest
from django.db import transaction

from pools.apply import apply_pool
from pools.infra.api import listing
from pools.models import Worker
from pools.provisioning import foreign
from pools.provisioning import queries as provisioning_queries
from skyweb.base.errors import Forbidden
from tests.pools.provisioning.test_provisioner import Inline


def shown(world):
    return {machine.name for machine in listing(world.admin).foreign_machines}


def test_a_machine_that_was_rented_after_a_backup_is_left_alone_until_an_admin_removes_it(world, sky):
    sky.add("aws/main", price=1)
    provisioning_queries.name_prefix()
    with transaction.atomic():
        sky.submit("infra: aws")
        [theirs] = sky.machines
        transaction.set_rollback(True)
    world.agents, sky.provisioner = [], Inline(world)
    job = sky.submit("infra: aws")
    assert (len(sky.machines), world.status(job)) == (2, "RUNNING")
    sky.agents[next(name for name in sky.machines if name != theirs)].end(job)
    sky.run(1)
    assert set(sky.machines) == shown(world) == {theirs}
    member = world.user("member")
    assert listing(member).foreign_machines == []
    with pytest.raises(Forbidden):
        foreign.request_removal(member, theirs)
    foreign.request_removal(world.admin, theirs)
    sky.run(10)
    assert not sky.machines and not shown(world)


def test_a_restored_copy_owns_a_machine_only_once_its_agent_has_connected(world, sky):
    sky.add("aws/main", price=1)
    apply_pool(world.admin, "p", "pool: {workers: 2}\nresources: {infra: aws}")
    sky.run()
    (theirs, stays_away), (ours, comes) = sky.agents.items()
    foreign.mark_all_inherited()
    comes.connect()
    for agent in (stays_away, comes):
        agent.cut_off()
    sky.run(500)
    sky.run(1)
    assert [agent.row.state for agent in (stays_away, comes)] == ["gone", "gone"]
    assert theirs in sky.machines and ours not in sky.machines
    assert shown(world) == {theirs}


def test_a_machine_that_was_on_its_way_at_the_backup_is_neither_made_again_nor_removed(world, sky):
    sky.add("aws/main", price=1)
    sky.joins = False
    job = sky.submit("infra: aws")
    [theirs] = sky.machines
    foreign.mark_all_inherited()
    sky.joins, sky.agents[theirs], sky.provisioner = True, None, Inline(world)
    sky.run(1)
    assert (world.status(job), len(sky.machines), shown(world)) == ("RUNNING", 2, {theirs})


def test_a_machine_whose_name_was_never_stored_is_still_its_workers(world, sky):
    sky.add("aws/main", price=1)
    job = sky.submit("infra: aws")
    [(name, agent)] = sky.agents.items()
    for table in (sky.machines, sky.orders, sky.agents):
        table[f"{provisioning_queries.name_prefix()}-{agent.worker_id}"] = table.pop(name)
    Worker.objects.update(machine_name="")
    sky.provisioner = Inline(world)
    sky.run(20)
    assert (world.status(job), shown(world)) == ("RUNNING", set())
    sky.finish()
    assert not sky.machines
