"""Two nodes' schedules, stepped in turn against the server's routes."""

import time

import pytest

from skyweb.agent.checkpoints import gang
from skyweb.agent.checkpoints.folder import REQUESTS
from skyweb.protocol import Cause, Observation, Phase
from tests.agent.checkpoints.test_saver import Node
from tests.support.outputs import saved


class Member(Node):
    def __init__(self, agent, jobs):
        super().__init__(agent, jobs)
        self.schedule = gang.GangSchedule(self.saver)

    def call(self):
        (self.folder / REQUESTS).mkdir()
        (self.folder / REQUESTS / "call").touch()

    def step(self):
        self.schedule._poll_at = 0
        self.schedule._step(self.schedule._requests())

    @property
    def answer(self):
        return next((self.folder / REQUESTS).iterdir()).suffix


@pytest.fixture
def job(world):
    world.join("a"), world.join("b")
    return world.submit("num_nodes: 2\nrun: work")


@pytest.fixture
def nodes(world, job, tmp_path):
    made = [Member(agent, tmp_path) for agent in world.agents]
    for number, node in enumerate(made):
        node.write(**{f"shard-{number}": "x" * 600})
    yield made
    for node in made:
        node.schedule._drop_capture()


def run(nodes):
    for _ in range(6):
        for node in nodes:
            node.step()
    return [node.answer for node in nodes]


def test_calls_return_only_once_every_nodes_part_is_published(job, nodes):
    nodes[0].call()
    assert run(nodes[:1]) == [".seen"] and not saved(job)
    nodes[1].call()
    assert run(nodes) == [".saved"] * 2 and saved(job).keys() == {"shard-0", "shard-1"}


def test_every_call_fails_if_the_merged_folder_is_over_the_limit(job, nodes, settings):
    settings.MAX_OUTPUT_BYTES = 1000
    nodes[0].call(), nodes[1].call()
    assert run(nodes) == [".failed"] * 2 and not saved(job)


def test_a_call_fails_once_another_node_has_failed(nodes):
    nodes[0].call()
    nodes[0].step()
    nodes[1].saver.save_last(Observation(0, Phase.ENDED, cause=Cause.EXITED, exit_code=1), None)
    assert run(nodes[:1]) == [".failed"]


def test_a_call_waits_through_a_short_outage_and_is_skipped_in_a_long_one(nodes, monkeypatch):
    def refuse(*request):
        raise ConnectionRefusedError

    nodes[0].wire.open = refuse
    nodes[0].call()
    assert run(nodes[:1]) == [".seen"]
    monkeypatch.setattr(gang, "SKIP_CALL_AFTER", 0)
    assert run(nodes[:1]) == [".skipped"]


@pytest.mark.parametrize("change", ["write", "delete"])
def test_a_node_that_hears_of_an_instant_late_vouches_for_it_only_if_nothing_has_changed_since(nodes, change):
    node = nodes[0]
    node.write(other="1")
    node.capture().close()
    window = (time.monotonic(),) * 2
    node.saver.capture(0, window).close()
    time.sleep(0.02)  # A file's times are coarser than the clock.
    node.write(other="2") if change == "write" else (node.folder / "other").unlink()
    node.capture().close()
    assert node.saver.capture(0, window) is None
