"""The server's side of the saves of a task with several nodes, through the agents' routes."""

import json

import pytest
from django.db import connection

from jobs.actions.retry import retry
from jobs.models import GangSave, Job, Snapshot
from jobs.outputs import space
from jobs.outputs.gangs import manifests
from jobs.storage.chunks import Scope
from skyweb.protocol import Cause
from skyweb.snapshots.chunks import CHUNK_BYTES
from tests.support.outputs import Node, age_files, contents, is_on_disk, save, saved, start

GANG = "num_nodes: 2\nresources: {job_recovery: {max_restarts_on_errors: 3}}\nrun: work"


@pytest.fixture
def agents(world):
    return [world.join(name) for name in "ab"]


def nodes_of(agents):
    return sorted((Node(agent) for agent in agents), key=lambda node: node.assignment.run_env["SKYPILOT_NODE_RANK"])


def poll(node, **fields):
    return node.request("POST", "/round", json.dumps(fields)).json()


def capture(nodes):
    """Opens a round in which every node has a capture, and returns its number."""
    number = poll(nodes[0], has_changes=True)["number"]
    assert [poll(node, number=number, vote="captured") for node in nodes][-1]["is_sending"]
    return number


def save_round(nodes, *folders):
    number = capture(nodes)
    assert {node.save(files, round=number) for node, files in zip(nodes, folders, strict=True)} == {204}


def end(node, files, kind="final", has_succeeded=True):
    return node.save(files, kind, is_last=True, has_succeeded=has_succeeded)


def restart(world, agents):
    agents[0].end(exit_code=1)
    world.wait(60)
    return nodes_of(agents)


def given(job, nodes):
    return [contents(Job.objects.get(id=job).lineage, node.terms()["start"]) for node in nodes]


def kinds(job):
    return list(Snapshot.objects.filter(task__job=job).order_by("id").values_list("kind", flat=True))


def test_a_round_counts_only_when_every_part_has_arrived_and_waiting_parts_survive_sweeps(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    save_round(nodes, {"1/a": "a1", "latest": "1"}, {"1/b": "b1"})
    number = capture(nodes)
    assert nodes[0].save({"2/a": "a2", "latest": "2"}, round=number) == 204
    assert start(job) == {"1/a": "a1", "1/b": "b1", "latest": "1"}
    age_files(10**6)
    space.sweep(job)
    assert nodes[1].save({"2/b": "b2"}, round=number) == nodes[1].save({"2/b": "b2"}, round=number) == 204
    assert start(job) == {"2/a": "a2", "2/b": "b2", "latest": "2"} and kinds(job) == ["settled"] * 2
    assert not poll(nodes[0])["number"]


def test_both_versions_of_a_name_are_kept_through_attempts_and_the_owner_is_told_once(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    save_round(nodes, {"out": "0"}, {"out": "1"})
    nodes = restart(world, agents)
    nodes[1].terms()
    age_files(10**6)
    space.sweep(job)
    assert given(job, nodes) == [{"out": "0"}, {"out": "1"}]
    save_round(nodes, {"out": "0"}, {"out": "1 again"})
    assert end(nodes[0], {"out": "0 again"}) == end(nodes[1], {"out": "1 again"}) == 204
    assert saved(job) == {"out": "0 again", "skyweb-node-1/out": "1 again"}
    [told] = [event for event in world.events(job) if "different files" in event]
    assert "named out " in told and "skyweb-node-RANK/" in told


def test_the_next_stage_gets_the_merged_folder(world, agents):
    job = world.submit(f"name: p\n---\nname: first\n{GANG}\n---\nname: second\n{GANG}")
    for rank, node in enumerate(nodes_of(agents)):
        end(node, {"out": f"{rank}"})
    for agent in agents:
        agent.end()
    assert given(job, nodes_of(agents)) == [{"out": "0", "skyweb-node-1/out": "1"}] * 2


def test_what_the_survivors_end_with_can_be_downloaded_but_is_not_started_from(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    save_round(nodes, {"a": "1"}, {"b": "1"})
    assert end(nodes[0], {"a": "2"}, has_succeeded=False) == 204
    assert kinds(job) == ["settled", "unfinished"] and start(job) == {"a": "1", "b": "1"}
    assert contents(job, Snapshot.objects.latest("id").digest) == {"a": "2", "b": "1"}
    assert end(nodes[1], {"b": "2"}, has_succeeded=False) == end(nodes[0], {"a": "2"}, has_succeeded=False) == 204
    assert kinds(job) == ["settled", "final"] and start(job) == {"a": "2", "b": "2"}


def test_a_round_in_which_one_node_has_not_begun_its_shard_is_repeated_but_not_for_ever(world, agents, settings):
    job, nodes = world.submit(GANG), nodes_of(agents)
    first = {"step-1/shard-0": "a1"}, {"step-1/shard-1": "b1"}
    save_round(nodes, *first)
    save_round(nodes, {"step-2/shard-0": "a2"}, first[1])
    assert start(job) == first[0] | first[1] and poll(nodes[0])["number"]
    settings.OUTPUT_INTERVAL = 0
    save_round(nodes, {"step-2/shard-0": "a2"}, first[1])
    assert start(job) == {"step-2/shard-0": "a2"} | first[1]


def test_shards_that_all_nodes_wrote_just_before_a_stop_replace_a_settled_snapshot(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    save_round(nodes, {"shard-0": "a1"}, {"shard-1": "b1"})
    end(nodes[0], {"shard-0": "a2"}, has_succeeded=False)
    end(nodes[1], {"shard-1": "b2"}, "mid-work", has_succeeded=False)
    assert start(job) == {"shard-0": "a2", "shard-1": "b2"}


def test_a_node_that_fails_before_it_has_replaced_its_shard_leaves_the_step_before(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    save_round(nodes, {"shard-0": "a1"}, {"shard-1": "b1"})
    end(nodes[0], {"shard-0": "a1"}, has_succeeded=False)
    end(nodes[1], {"shard-1": "b2"}, has_succeeded=False)
    assert start(job) == {"shard-0": "a1", "shard-1": "b1"} and kinds(job) == ["settled", "unfinished"]


def test_a_checkpoint_that_one_node_leaves_out_is_left_out_for_all(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    whole = nodes[1].send(kept := {"step-1/shard-1": "b1"})
    assert nodes[1].save(kept | {"step-2/shard-1": "cut"}, "unfinished", is_last=True, whole=whole) == 204
    age_files(10**6)
    space.sweep(job)
    assert end(nodes[0], {"step-1/shard-0": "a1", "step-2/shard-0": "a2"}, has_succeeded=False) == 204
    assert start(job) == {"step-1/shard-0": "a1"} | kept and kinds(job) == ["mid-work", "unfinished"]


def test_a_first_checkpoint_in_no_folder_is_left_out_for_all_too(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    whole = nodes[1].send({})
    assert nodes[1].save({"model-rank1.pt": "cut"}, "unfinished", is_last=True, whole=whole) == 204
    assert end(nodes[0], {"model-rank0.pt": "a", "optimizer-rank0.pt": "a"}, has_succeeded=False) == 204
    assert start(job) == {}


def test_a_late_save_after_a_refused_one_completes_the_output(world, agents, settings):
    settings.MAX_OUTPUT_BYTES = 1000
    job, nodes = world.submit("num_nodes: 2\nrun: work"), nodes_of(agents)
    assert (end(nodes[0], {"a": "a" * 600}), end(nodes[1], {"b": "b" * 600})) == (204, 413)
    for agent in agents:
        agent.end(**{"cause": Cause.UNSAVED} if agent.running[0] is nodes[1].assignment else {})
    assert Job.objects.get(id=job).status == "FAILED"
    age_files(10**6)
    space.sweep(job)
    settings.MAX_OUTPUT_BYTES = CHUNK_BYTES
    assert end(nodes[1], {"b": "b" * 600}, "unfinished", has_succeeded=False) == 204
    assert kinds(job) == ["final"] and start(job).keys() == {"a", "b"}


def test_a_gang_that_writes_nothing_gets_no_snapshot_and_its_polls_write_nothing(
    world, agents, django_assert_num_queries
):
    job, nodes = world.submit(GANG), nodes_of(agents)
    with django_assert_num_queries(3):
        assert poll(nodes[0])["number"] == 0
    assert not GangSave.objects.exists()
    assert {node.publish("", "final", is_last=True, has_succeeded=True).status_code for node in nodes} == {204}
    assert kinds(job) == []


def test_a_merge_does_not_hold_the_write_lock(world, agents, monkeypatch):
    world.submit(GANG)
    depths, merge_parts = [], manifests.merge_parts
    outside = len(connection.atomic_blocks)
    monkeypatch.setattr(
        manifests, "merge_parts", lambda *given: depths.append(len(connection.atomic_blocks)) or merge_parts(*given)
    )
    save_round(nodes_of(agents), {"a": "1"}, {"b": "1"})
    assert depths == [outside]


def test_a_poll_publishes_a_round_whose_last_request_died(world, agents, monkeypatch):
    job, nodes = world.submit(GANG), nodes_of(agents)
    with monkeypatch.context() as patch:
        patch.setattr("jobs.outputs.gangs.saves._publish_round", lambda node: None)
        save_round(nodes, {"a": "1"}, {"b": "1"})
    assert kinds(job) == []
    poll(nodes[0])
    assert start(job) == {"a": "1", "b": "1"}


def test_parts_that_are_too_large_only_together_fail_the_round_and_the_last_save(world, agents, settings):
    settings.MAX_OUTPUT_BYTES = 1000
    job, nodes = world.submit(GANG), nodes_of(agents)
    save_round(nodes, {"a": "a" * 600}, {"b": "b" * 600})
    assert poll(nodes[0])["has_failed"] and "could not be saved" in world.events(job)[-1]
    assert end(nodes[0], {"a": "a" * 600}) == end(nodes[1], {"b": "b" * 600}) == 413
    settings.MAX_OUTPUT_BYTES = CHUNK_BYTES
    assert end(nodes[1], {"b": "b" * 600}) == 204
    assert kinds(job) == ["final"] and saved(job).keys() == {"a", "b"}


def test_stale_copies_are_freed_when_the_attempt_has_ended(world, agents, settings):
    settings.KEEP_SNAPSHOTS = 1
    job, nodes = world.submit(GANG), nodes_of(agents)
    number = capture(nodes)
    nodes[0].save({"a": "old shard"}, "mid-work", round=number)
    nodes[1].save({}, round=number)
    nodes = restart(world, agents)
    end(nodes[0], {"a": "new shard"})
    end(nodes[1], {"a": "old shard"})
    assert saved(job) == {"a": "new shard"} and not is_on_disk("old shard")


def test_a_gang_that_saved_before_an_upgrade_loses_no_nodes_files(world, agents):
    job, nodes = world.submit(GANG), nodes_of(agents)
    save(job, {"a": "1", "b": "1"}, "mid-work")
    save_round(nodes, {"a": "1"}, {"b": "1"})
    assert start(job) == {"a": "1", "b": "1"}


def test_a_node_that_succeeded_before_an_upgrade_keeps_its_files_and_is_not_waited_for(world, agents, monkeypatch):
    monkeypatch.setattr("jobs.outputs.gangs.saves.OVERDUE", -60)
    job, nodes = world.submit(GANG), nodes_of(agents)
    save(job, {"b": "1"}, "mid-work")
    next(agent for agent in agents if agent.running[0] is nodes[1].assignment).end()
    poll(nodes[0], has_changes=True)
    save_round(nodes[:1], {"a": "1"})
    assert end(nodes[0], {"a": "2"}) == 204
    assert kinds(job)[-2:] == ["settled", "final"] and saved(job) == {"a": "2", "b": "1"}


def test_a_base_that_the_disk_has_lost_does_not_stop_saves(world, agents):
    job = world.submit(GANG)
    save_round(nodes_of(agents), {"a": "1"}, {"b": "1"})
    nodes = restart(world, agents)
    Scope.of_outputs(job).store.delete([nodes[0].terms()["start"]])
    save_round(nodes, {"a": "2"}, {"b": "2"})
    assert start(job) == {"a": "2", "b": "2"}


def test_a_retry_with_as_many_nodes_gives_each_its_own_version(world, agents):
    job = world.submit("num_nodes: 2\nrun: work")
    for rank, node in enumerate(nodes_of(agents)):
        end(node, {"out": f"{rank}"}, has_succeeded=False)
    agents[0].end(exit_code=1)
    retry(world.admin, [job])
    world.settle()
    assert given(job, nodes_of(agents)) == [{"out": "0"}, {"out": "1"}]


def test_a_task_with_one_node_has_no_rounds_and_a_part_needs_a_digest(world, agents):
    world.submit(GANG)
    assert Node(agents[0]).publish("", round=1).status_code == 400
    assert Node(agents[0]).request("POST", "/round", '{"vote": "maybe"}').status_code == 400
    world.submit("run: alone")
    alone = next(Node(agent) for agent in agents if agent.running[-1].run == "alone")
    assert not alone.assignment.in_gang and alone.request("POST", "/round", "{}").status_code == 400
