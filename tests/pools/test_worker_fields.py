"""Each field of Worker has one writer. The `world` fixture and the simulation check that in every test."""

import pytest

from jobs.agents import reports
from pools import actions
from pools.maintenance.actions import drain
from pools.models import Worker
from pools.providers.base import Fault, Machine, ProviderError
from skyweb.protocol import Report
from tests.pools.clouds import Cloud
from tests.support import worker_writers


def test_every_field_is_in_a_writers_group():
    owners = worker_writers.owners()
    assert owners.keys() == {field.name for field in Worker._meta.concrete_fields} - {"id"}
    assert set(owners.values()) == {None, *worker_writers.EXCEPTIONS}
    assert [name for name, writer in owners.items() if not writer] == ["pool", "name", "number", "created_at"]


@pytest.mark.parametrize("writer", ["actions", "the socket", "the scheduler"])
def test_a_write_to_another_writers_field_is_caught(world, monkeypatch, writer):
    agent = world.join("a")
    field, write = {
        "actions": ("drained_at", lambda: drain(world.admin, agent.row)),
        "the socket": ("last_seen", lambda: world.wait(1)),
        "the scheduler": ("revision", world.submit),
    }[writer]
    with monkeypatch.context() as patch:
        outer = list(worker_writers.connection.execute_wrappers)
        worker_writers.connection.execute_wrappers.clear()  # The fixture's own check would fail this test.
        patch.setitem(worker_writers.owners(), field, "the provisioner")
        with pytest.raises(AssertionError, match=f"{writer} wrote Worker.{field}"), worker_writers.watching():
            write()
        worker_writers.connection.execute_wrappers.extend(outer)


def test_the_agents_notice_outlasts_the_providers_list(world, sky):
    sky.add("aws/main", price=1)
    job = sky.submit("infra: aws")
    [(name, agent)] = sky.agents.items()
    agent.slow_stop = True
    pending = reports.PendingReports(world.now)
    pending.add(Report(world.now.timestamp(), [], notice="It ends in 2 min."), world.now)
    reports.record_reports({agent.connection: pending}, world.now)
    sky.machines[name] = Machine(True, why="All is well.")
    sky.run(15)

    assert agent.row.condition == ("SHUTTING_DOWN", "It ends in 2 min.")
    assert agent.row.effective_fault == Fault.PREEMPTED and list(Worker.objects.preempted()) == [agent.row]
    assert any("stopping the attempt. It ends in 2 min." in event for event in world.events(job))


def test_what_a_machine_waited_for_is_not_shown_once_its_agent_has_joined(world, sky):
    sky.add("kubernetes/lab")
    sky.at_birth = {"kubernetes/lab/a": Machine(True, why="No node is free.", queued=True)}
    sky.submit("infra: kubernetes")
    sky.run(15)
    worker = Worker.objects.get()
    assert worker.condition == ("PROVISIONING", "No node is free.")
    assert worker.last_seen == worker.created_at < worker.last_active_at

    agent = world.join(worker.name, worker=worker)
    actions.remove_worker(world.admin, worker)
    assert agent.row.condition == ("SHUTTING_DOWN", "being removed")


def test_a_worker_that_waits_at_one_infras_limit_does_not_count_against_another(world, sky):
    sky.add("aws/main", price=1, max_workers=1)
    sky.add("kubernetes/lab", max_workers=1)
    jobs = [sky.submit(f"infra: {infra}") for infra in ("aws", "aws", "kubernetes")]
    assert world.status(*jobs) == ["RUNNING", "PENDING", "RUNNING"]
    assert list(Worker.objects.filter(waiting_for="limit").values_list("full_infra", flat=True)) == [["aws/main"]]


def test_an_error_that_repeats_adds_one_event(world, sky):
    sky.add("aws/main", price=1)
    sky.submit("infra: aws")
    sky.errors["aws/main"] = ProviderError("The API is down.")
    sky.finish()
    sky.run(100)
    assert Worker.objects.get().events.filter(message__endswith="The API is down.").count() == 1


def test_an_error_from_create_is_dropped_once_the_agent_has_joined(world, sky, monkeypatch):
    def create_and_time_out(provider, order, join_token):
        create(provider, order, join_token)
        raise ProviderError("The reply timed out.")

    create = Cloud.create
    monkeypatch.setattr(Cloud, "create", create_and_time_out)
    sky.add("aws/main", price=1)
    job = world.submit("run: work\nresources: {infra: aws}")
    sky.provisioner.poll()
    assert Worker.objects.get().machine_error == "The reply timed out."
    world.join("a", worker=Worker.objects.get())  # Before the scheduler has seen the error.
    sky.run(15)
    assert world.status(job) == "RUNNING"
    worker = Worker.objects.get()

    actions.remove_worker(world.admin, worker)
    assert Worker.objects.get().removal_problem == ""
    assert worker.machine_state == "up" and worker.made_at  # So the machine is listed, and its cost is metered.
