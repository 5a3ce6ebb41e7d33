"""What users are told before a worker, a pool, a volume or named storage goes."""

import pytest

from jobs.models import Storage
from jobs.storage import losses as storage_losses
from pools.actions import create_pool, remove_worker
from pools.apply import apply_pool, resize_pool, rollback
from pools.maintenance.actions import drain
from pools.removal import losses
from pools.volumes.actions import NewVolume, create_volume
from pools.volumes.rules import is_lost
from skyweb.base.errors import Refused
from tests.jobs.schedules.test_schedules import hourly
from tests.pools.clouds import Cloud
from tests.pools.test_unsaved_outputs import parked
from tests.support.pages import agree, form_with, forms_of, question_of
from users.tokens.issue import issue_token
from users.workspaces.actions import create_workspace

USES_DATA = "name: nightly\nvolumes: {~/data: data}\nrun: work"


def create(caller, name="data", **fields):
    return create_volume(caller, NewVolume(name, **fields))


def test_a_pool_lists_its_volumes_outputs_and_schedules(world):
    pool = create_pool(world.admin, "lab")
    rig = world.join("rig", "lab")
    job = parked(world, rig, pool="lab")
    spare = world.join("spare", "lab")
    create(world.admin, pool="lab", worker="rig"), create(world.admin, "nfs", pool="lab", path="/mnt/nfs")
    hourly(world, USES_DATA, launch={"pool": "lab"})
    folder, shared, output, schedules = losses.of_pool(world.admin, pool)
    assert "Its files stay on worker rig" in folder and "(nightly) uses it, and its runs will be refused" in folder
    assert "Volume nfs" in shared and "Its files stay in /mnt/nfs" in shared
    assert output == f"The unsaved output of job {job} (3 MiB) will be lost."
    assert schedules.startswith("Pool lab will take no more jobs. Schedule")
    assert losses.of_workers(world.admin, [rig.row]) == [folder, output]
    assert losses.of_workers(world.admin, [spare.row]) == []


def test_what_the_caller_may_not_see_is_only_counted(world):
    create_workspace(world.admin, "team", private=True)
    agent = world.join("rig")
    create(world.admin, "secret-plans", workspace="team")
    parked(world, agent, "config: {active_workspace: team}\nrun: work")
    assert losses.of_workers(world.user("ann"), [agent.row]) == [
        "1 volume, not listed here, will be lost to jobs.",
        "The unsaved output of 1 job in a private workspace will be lost.",
    ]


def test_a_pool_that_replaces_its_machines_holds_no_folder_and_warns_of_a_path(world, sky, monkeypatch):
    monkeypatch.setattr(Cloud, "disposable", True)
    sky.add("aws/main")
    pool, _ = apply_pool(world.admin, "lab", "pool: {workers: 0}\nresources: {infra: aws}")
    with pytest.raises(Refused, match="a folder is lost when a worker of lab is replaced"):
        create(world.admin, pool="lab")
    volume = create(world.admin, pool="lab", path="/mnt/efs")
    assert "when it shrinks or is updated" in losses.of_replaced_machines(volume)[0]
    assert "destroyed with the rented machines" in losses.of_pool(world.admin, pool)[0]


def test_only_a_user_removes_a_worker_that_holds_a_volume(world, settings):
    create_pool(world.admin, "lab")
    agent = world.join("rig", "lab")
    volume = create(world.admin, pool="lab")

    def is_held():
        world.wait(2 * settings.WORKER_LOST_AFTER)
        volume.refresh_from_db()
        return not is_lost(volume)

    for setup in ("one", "two"):
        pool, _ = apply_pool(world.admin, "lab", f"pool: {{workers: 0}}\nresources: {{infra: local}}\nsetup: {setup}")
        assert is_held()
    rollback(world.admin, pool)
    with pytest.raises(Refused, match="no size to set"):
        resize_pool(world.admin, pool, 0)
    assert is_held()
    drain(world.admin, agent.row)
    assert is_held()
    agent.cut_off()
    assert is_held()
    remove_worker(world.admin, agent.row)
    assert not is_held()


def test_the_api_says_what_a_removal_would_lose(world, client):
    headers = {"Authorization": f"Bearer {issue_token(world.admin.user, 'test')}"}
    create_pool(world.admin, "lab")
    world.join("rig", "lab")
    create(world.admin, pool="lab")
    for path, said in [
        ("volumes/data", "has no files"),
        ("pools/lab/workers/rig", "be lost"),
        ("pools/lab", "be lost"),
    ]:
        [warning] = client.get(f"/api/v1/{path}/losses", headers=headers).json()["warnings"]
        assert warning.startswith("Volume data") and said in warning


def test_a_deletion_says_whether_data_is_destroyed(world):
    def fate(item, purge=False):
        return storage_losses.of_deletion(world.admin, item, purge)[0]

    agent = world.join("rig", abilities=["private", "fuse", "mounts", "rclone"])
    made, disk = create(world.admin), create(world.admin, "disk", worker="rig", path="/mnt/disk")
    assert "has no files" in fate(made)
    world.submit(USES_DATA + "\nfile_mounts: {~/b: {name: results}}")
    agent.end()
    assert "will be destroyed" in fate(made) and "are left" in fate(made, purge=True)
    assert "in /mnt/disk, on worker rig of pool default are left" in fate(disk)
    assert "will be destroyed" in fate(Storage.objects.get()) and "is left" in fate(Storage.objects.get(), purge=True)
    remove_worker(world.admin, agent.row)
    world.settle()
    made.refresh_from_db()
    assert "will no longer come back" in fate(made)


def test_the_page_asks_again_if_the_volume_has_been_used_meanwhile(world, client):
    client.force_login(world.admin.user)
    agent = world.join("rig")
    volume = create(world.admin)
    hourly(world, USES_DATA)
    asked = form_with(client, "/volumes/", "Delete").send()
    assert "has no files" in question_of(asked).losses[0] and "(nightly) uses it" in question_of(asked).losses[0]
    agent.end(world.submit(USES_DATA))
    asked = forms_of(asked)[-1].send()
    volume.refresh_from_db()
    assert "will be destroyed" in question_of(asked).losses[0] and not volume.cleanup_job
    agree(asked)
    assert "Its deletion is stopped" in question_of(form_with(client, "/volumes/", "Purge").send()).losses[0]
