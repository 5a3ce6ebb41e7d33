"""A volume whose worker or pool is removed, and what brings it back."""

import asyncio

import pytest

from jobs.agents.admission import admit_agents
from jobs.models import Job, Task
from jobs.scheduler.loop import run_pass
from jobs.storage import actions as storage_actions
from jobs.storage.api.volumes import visible_out
from pools.actions import bring_down, create_pool, remove_worker
from pools.apply import apply_pool
from pools.models import Pool, PoolEvent, Volume
from pools.removal import found_volumes
from pools.volumes.actions import NewVolume, create_volume
from skyweb.agent.data import held_volumes
from skyweb.agent.system.folder import Folder
from skyweb.base.errors import Conflict
from skyweb.protocol import HeldVolume
from users.workspaces.actions import create_workspace

USES_DATA = "volumes: {~/data: data}\nrun: work"


def create(caller, name="data", **fields):
    return create_volume(caller, NewVolume(name, **fields))


def places(world):
    return [(row["status"], row["worker"]) for row in visible_out(world.admin, Volume)]


def remove(world, agent):
    remove_worker(world.admin, agent.row)
    world.settle()


def down(world, name):
    bring_down(world.admin, Pool.objects.get(name=name, removed_at=None))
    world.settle()


def join_with(world, name, *volumes, pool="default"):
    agent = world.join(name, pool, cpus=8)
    agent.hello.volumes = [volume.key for volume in volumes]
    agent.connect()
    world.settle()
    return agent


def reason(world, job):
    return Job.objects.get(id=job).pending_reason


def test_waiting_jobs_say_why_and_follow_the_volume_to_its_machine_alone(world):
    first = world.join("first", cpus=2)
    volume = create(world.admin)
    running, waiting = world.submit(USES_DATA, num_jobs=2)
    group = world.submit(f"name: g\nexecution: parallel\n---\nname: a\nrun: a\n---\nname: b\n{USES_DATA}")
    stages = world.submit(f"name: p\n---\nname: a\nrun: a\n---\nname: b\n{USES_DATA}")
    remove(world, first)
    assert first.refusal.volumes == [HeldVolume(volume.key, volume.path, True)]
    stranger = join_with(world, "first")  # It has the name, and not the files.
    assert places(world) == [("LOST", "first")] and stranger.job_ids == [stages]
    for job in (running, waiting, group):
        assert reason(world, job).startswith("Waiting for a volume that was lost when worker first was removed.")
    with pytest.raises(Conflict, match="comes back when its machine joins pool default again"):
        world.submit(USES_DATA)

    back = join_with(world, "renamed", volume)
    stranger.end(stages)
    assert places(world) == [("IN_USE", "renamed")]
    assert {running, waiting, group, stages} == set(back.job_ids)
    assert not any(one.volumes for one in stranger.running)
    assert not any(mount.create for one in back.running for mount in one.volumes)


def test_a_pass_moves_only_a_batch_of_the_waiting_jobs(world, monkeypatch):
    monkeypatch.setattr("jobs.routing.lost_volumes.BATCH_SIZE", 2)
    first = world.join("first", cpus=1)
    volume = create(world.admin)
    jobs = world.submit(USES_DATA, num_jobs=5)
    remove(world, first)
    waiting = Task.objects.filter(shape=Task.objects.first().shape)
    back = world.join("back", cpus=8)
    found_volumes.record(back.row, [volume.key])
    left = []
    for _ in range(4):
        assert run_pass(world.now)
        left.append(waiting.count())
    assert left == [5, 3, 1, 0]
    world.settle()
    assert sorted(back.job_ids) == list(jobs)


def test_a_job_names_the_absent_worker_that_holds_its_volume(world, settings):
    holder, _ = world.join("holder"), world.join("idle")
    create(world.admin, worker="holder")
    holder.cut_off()
    world.wait(2 * settings.WORKER_LOST_AFTER)
    job = world.submit(USES_DATA)
    assert reason(world, job) == "Waiting for worker holder, which holds its volume: silent for too long."
    assert places(world) == [("IN_USE", "holder")]  # Silence never removes it.


def test_a_job_waits_until_one_worker_has_all_its_volumes(world):
    first = world.join("first")
    data, more = create(world.admin), create(world.admin, "more")
    job = world.submit("volumes: {~/a: data, ~/b: more}\nrun: work")
    remove(world, first)
    back = join_with(world, "back", data)
    assert places(world) == [("IN_USE", "back"), ("LOST", "first")] and not back.running
    back.hello.volumes.append(more.key)
    back.connect()
    world.settle()
    assert back.job_ids == [job]


@pytest.mark.parametrize("still_has_files", [True, False])
def test_a_volume_moves_only_once_its_own_worker_is_gone(world, still_has_files):
    first = world.join("first")
    volume = create(world.admin)
    second = join_with(world, "second", volume)
    assert places(world) == [("READY", "first")]
    second.hello.volumes = [volume.key] * still_has_files + ["\0", "no key"]
    second.connect()
    remove(world, first)
    assert places(world) == [("READY", "second") if still_has_files else ("LOST", "first")]


def test_a_machine_that_was_off_at_its_removal_is_told_of_its_volumes(world):
    agent = world.join("first")
    volume = create(world.admin, path="/mnt/disk", worker="first")
    agent.cut_off()
    remove(world, agent)
    assert admit_agents([agent.hello], world.now)[0].volumes == [HeldVolume(volume.key, "/mnt/disk", False)]


@pytest.mark.parametrize("fields", [{}, {"path": "/mnt/nfs"}])
@pytest.mark.parametrize(
    ("maker", "name", "workspace", "comes_back"),
    [
        ("ann", "lab", "default", True),
        ("bob", "lab", "default", False),
        ("ann", "lab", "other", False),
        ("ann", "elsewhere", "default", False),
        ("admin", "lab", "default", None),  # Ann may not name a path on an admin's machines.
    ],
)
def test_a_volume_returns_only_to_the_same_pool_made_again(world, fields, maker, name, workspace, comes_back):
    users = {"ann": world.user("ann"), "bob": world.user("bob"), "admin": world.admin}
    create_workspace(world.admin, "other")
    create_pool(users["ann"], "lab")
    world.join("rig", "lab")
    volume = create(users["ann"], pool="lab", **fields)
    down(world, "lab")
    create_pool(users[maker], name, workspace)
    back = join_with(world, "rig", volume, pool=name)
    if comes_back or (comes_back is None and not fields):
        job = world.submit(USES_DATA, users["ann"])
        assert back.job_ids == [job]
    else:
        assert places(world)[0][0] == "LOST"


def test_a_pool_that_is_applied_again_on_the_same_machines_has_its_shared_volume(world):
    file = "pool: {workers: 0}\nresources: {infra: local}\n"
    apply_pool(world.admin, "lab", file)
    create(world.admin, pool="lab", path="/mnt/nfs")
    down(world, "lab")
    assert places(world) == [("LOST", None)]
    pool, _ = apply_pool(world.admin, "lab", file + "volumes: {~/data: data}")
    assert Volume.objects.get().pool == pool


def test_the_default_pools_events_do_not_name_a_private_volume(world):
    create_workspace(world.admin, "team", private=True)
    first = world.join("first")
    volume = create(world.admin, "secret-plans", workspace="team")
    remove(world, first)
    join_with(world, "back", volume)
    assert PoolEvent.objects.filter(message="A volume is back, on worker back.").exists()


def test_deleting_a_lost_volume_ends_its_cleanup_job_and_it_never_returns(world):
    first = world.join("first")
    volume, _ = create(world.admin), world.submit(USES_DATA)
    first.end()
    storage_actions.delete(world.admin, volume)
    remove(world, first)
    storage_actions.delete(world.admin, volume)
    back = join_with(world, "back", volume)
    assert world.status(volume.cleanup_job) == "CANCELLED" and not back.running and not places(world)


def test_no_volume_is_created_on_what_is_being_removed(world):
    pool = create_pool(world.admin, "lab")
    remove_worker(world.admin, world.join("rig", "lab").row)
    with pytest.raises(Conflict, match="rig is being removed"):
        create(world.admin, pool="lab")
    bring_down(world.admin, pool)
    with pytest.raises(Conflict, match="lab is being brought down"):
        create(world.admin, pool="lab", path="/mnt/nfs")


def test_an_agent_reports_only_the_volumes_whose_files_it_has(tmp_path):
    def found():
        return sorted(asyncio.run(held_volumes.find(folder)))

    folder = Folder(tmp_path)
    assert found() == []
    for path in ("volumes/made", "disk", "unmounted"):
        (tmp_path / path).mkdir(parents=True)
    (tmp_path / "disk/file").touch()
    (tmp_path / "volumes/junk").write_text("[")
    held = [HeldVolume(key, f"volumes/{key}", key != "unused") for key in ("made", "unused", "wiped")]
    held += [HeldVolume(key, str(tmp_path / key), True) for key in ("disk", "unmounted", "missing")]
    held_volumes.remember(folder, held)
    assert found() == ["disk", "made", "unused"]
    (tmp_path / "disk").rename(tmp_path / "away")
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/other").touch()
    assert found() == ["made", "unused"]
