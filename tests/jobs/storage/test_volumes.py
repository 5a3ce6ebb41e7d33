"""Volumes and named storage, as the server sees them. tests/system/test_storage.py has real workers."""

from types import SimpleNamespace

import pytest

from jobs.actions.cancel import cancel
from jobs.actions.retry import retry
from jobs.models import Job, Storage
from jobs.storage import actions as storage_actions
from jobs.storage.api.volumes import visible_out
from pools.actions import create_pool, remove_worker
from pools.apply import apply_pool
from pools.models import Volume, Worker
from pools.volumes import actions as volume_actions
from skyweb import protocol
from skyweb.agent.data.volumes import MARKER, locate
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.snapshots.chunks import SnapshotError
from skyweb.spec import SpecError, parse
from skyweb.spec.volumes import read_volume_file
from tests.support.pages import agree, question_of
from users.workspaces.actions import create_workspace, delete_workspace

USES_DATA = "volumes: {~/data: data}\nrun: work"
TEMPORARY = """
envs: {AWS_ENDPOINT_URL: 'http://store.test'}
secrets: {AWS_SECRET_ACCESS_KEY: hush-hush}
file_mounts: {~/b: {name: scratch, persistent: false}}
run: work
"""


def create(caller, name="data", **fields):
    return volume_actions.create_volume(caller, volume_actions.NewVolume(name, **fields))


def listing(world, kind=Volume):
    return [(row["name"], row["status"], row["used_by"]) for row in visible_out(world.admin, kind)]


@pytest.fixture
def able(world):
    agent = world.join("able")
    agent.hello.abilities = ["fuse", "mounts", "rclone"]
    agent.connect()
    return agent


def test_a_job_goes_where_its_volume_is_and_waits_for_that_worker(world):
    create_pool(world.admin, "lab", "default")
    world.join("elsewhere"), world.join("neighbour", "lab")
    holder = world.join("holder", "lab", cpus=1)
    create(world.admin, pool="lab", worker="holder")
    first, second = world.submit(USES_DATA, num_jobs=2)
    assert holder.job_ids == [first] and world.status(second) == "PENDING"
    assert holder.running[0].volumes[0].create
    assert listing(world) == [("data", "IN_USE", [first, second])]
    holder.end()
    assert not holder.running[0].volumes[0].create  # From now on, a missing folder is a fault.
    with pytest.raises(Refused, match="data is on worker holder of pool lab"):
        world.submit(USES_DATA, pool="default")


def test_jobs_that_could_not_have_their_volumes_are_refused(world):
    world.join("a"), world.join("b")
    with pytest.raises(Refused, match="no volume 'data'"):
        world.submit(USES_DATA)
    create(world.admin, worker="a"), create(world.admin, "more", worker="b")
    with pytest.raises(Refused, match="on different workers"):
        world.submit("volumes: {~/a: data, ~/b: more}\nrun: work")
    with pytest.raises(Refused, match="can never fit"):
        world.submit(f"num_nodes: 2\n{USES_DATA}")
    create_workspace(world.admin, "other")
    with pytest.raises(Refused, match="no volume 'data'"):
        world.submit(f"config: {{active_workspace: other}}\n{USES_DATA}")


def test_deleting_waits_for_its_users_and_then_runs_a_job(world):
    agent = world.join("a")
    volume, job = create(world.admin), world.submit(USES_DATA)
    for purge in (False, True):
        with pytest.raises(Conflict, match=f"in use by job {job}"):
            storage_actions.delete(world.admin, volume, purge)
    assert not agent.running[0].volumes[0].erase
    agent.end()
    storage_actions.delete(world.admin, volume)
    with pytest.raises(Conflict, match="being deleted"):
        world.submit(USES_DATA)
    world.settle()
    assert agent.running[0].volumes[0].erase
    agent.end(exit_code=1)
    assert "did not delete it" in visible_out(world.admin, Volume)[0]["error"]
    storage_actions.delete(world.admin, volume)
    world.settle()
    agent.end()
    assert listing(world) == []

    create(world.admin)  # A retry of the deletion must not reach a new volume of that name.
    retry(world.admin, [volume.cleanup_job])
    world.settle()
    assert not agent.running[0].volumes[0].erase


def test_purging_forgets_a_volume_whose_worker_is_away(world):
    agent = world.join("a")
    volume, _ = create(world.admin), world.submit(USES_DATA)
    agent.end()
    agent.cut_off()
    Worker.objects.update(connected=False)
    storage_actions.delete(world.admin, volume)
    world.settle()
    assert listing(world) == [("data", "DELETING", [volume.cleanup_job])]
    assert "Its data stays" in storage_actions.delete(world.admin, volume, purge=True)
    world.settle()
    assert listing(world) == [] and world.status(volume.cleanup_job) == "CANCELLED"


def test_a_volume_on_a_removed_worker_is_lost(world, client):
    agent = world.join("a")
    create(world.admin)
    remove_worker(world.admin, agent.row)
    world.settle()
    world.join("b")
    assert listing(world) == [("data", "LOST", [])]
    client.force_login(world.admin.user)
    assert "<code>data</code>:  It comes back when" in client.get("/volumes/").text
    with pytest.raises(Conflict, match="which is gone"):
        world.submit(USES_DATA)


def test_only_those_who_own_the_machines_may_name_a_path_and_its_data_is_never_deleted(world):
    owner, member = world.user("owner"), world.user("member")
    create_pool(owner, "lab", "default")
    agent = world.join("a", "lab")
    for caller, pool in [(member, "lab"), (owner, "default")]:
        with pytest.raises(Forbidden, match="may name one"):
            create(caller, pool=pool, path="/mnt/nfs")
    volume = create(owner, pool="lab", path=" /mnt//nfs/ ")
    assert create(owner, pool="lab", path="/mnt/nfs") == volume
    world.submit(USES_DATA, member, "lab")
    assert agent.running[0].volumes == [protocol.Volume("data", "~/data", "/mnt/nfs", create=True, shared=True)]
    agent.end()
    with pytest.raises(Forbidden):
        storage_actions.delete(member, volume)
    assert "Its data stays" in storage_actions.delete(owner, volume) and Job.objects.count() == 1


def test_a_pool_or_workspace_keeps_the_volume_that_it_has(world):
    create_workspace(world.admin, "team")
    create_pool(world.admin, "lab", "default")
    world.join("a")
    volume = create(world.admin, pool="lab", path="/mnt/nfs")
    with pytest.raises(Refused, match="a pool cannot make storage"):
        apply_pool(world.admin, "lab", "pool: {workers: 1}\nfile_mounts: {~/b: {name: bucket}}")
    apply_pool(world.admin, "lab", "pool: {workers: 1}\nvolumes: {~/data: data}")
    with pytest.raises(Conflict, match="in use by pool lab"):
        storage_actions.delete(world.admin, volume)
    volume = create(world.admin, workspace="team")
    with pytest.raises(Conflict, match="has volume data"):
        delete_workspace(world.admin, "team")
    storage_actions.delete(world.admin, volume)
    delete_workspace(world.admin, "team")


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"name": "Bad/Name"}, "name: use up to"),
        ({"type": "runpod"}, "type: use folder"),
        ({"size": 5}, "size: a volume of type folder has none"),
        ({"path": "relative"}, "path: give the absolute"),
        ({"path": "/mnt/.."}, "path: give the absolute"),
        ({}, "worker: name the one"),
        ({"infra": "k8s", "size": 1}, "infra: name one Kubernetes"),
    ],
)
def test_a_bad_volume_is_refused_by_its_field(world, fields, fault):
    with pytest.raises(Refused, match=fault):
        create(world.admin, **fields)


def test_a_volumes_file_is_read_as_skypilot_writes_it():
    source = (
        b"\xef\xbb\xbfname: pvc\r\ntype: k8s-pvc\r\ninfra: k8s/lab\r\nsize: 1Ti\r\nconfig: {access_mode: ReadWriteMany}"
    )
    body = {"name": "mine", "type": "k8s-pvc", "infra": "k8s/lab", "size": 1024}
    assert read_volume_file(source, "v.yaml", {"name": "mine"}) == body | {"config": {"access_mode": "ReadWriteMany"}}
    with pytest.raises(SpecError, match=r"v.yaml:2:1: sise: unknown key; did you mean `size`"):
        read_volume_file(b"name: a\nsise: 1", "v.yaml", {})


@pytest.mark.parametrize(
    ("volumes", "fault"),
    [
        ("{/d: {name: a, sub_path: ../b}}", "inside the volume"),
        ("{/d: {host_path: /etc}}", "name a volume instead"),
        ("{/d: {}}", "needs a volume's name"),
        ("{/d/e: a, /d/: b}", "would hide `/d/e`"),
    ],
)
def test_a_bad_mount_is_refused(volumes, fault):
    with pytest.raises(SpecError, match=fault):
        parse(f"volumes: {volumes}")


def test_a_worker_never_takes_a_plain_folder_for_a_volume(tmp_path):
    def find(path, **fields):
        user = SimpleNamespace(separate=False, chown=id)
        site = SimpleNamespace(folder=str(tmp_path), jobs=str(tmp_path), user=user)
        return locate(site, protocol.Volume("data", "/data", str(path), **fields))

    for path, create in [("volumes/key", False), (tmp_path / "nfs", True)]:
        with pytest.raises(SnapshotError, match="No such file"):
            find(path, create=create)
    assert find("volumes/key", create=True, sub_path="a/b") == str(tmp_path / "volumes/key/a/b")
    (tmp_path / "volumes/key/out").symlink_to(tmp_path)
    for sub_path in ("out", "out/volumes"):
        with pytest.raises(SnapshotError, match="is a link"):
            find("volumes/key", sub_path=sub_path)
    (nfs := tmp_path / "nfs").mkdir()
    assert find(nfs, shared=True, create=True) == find(nfs, shared=True)
    (nfs / MARKER).unlink()  # Simulate a worker on which the share is not mounted.
    with pytest.raises(SnapshotError, match="is not the shared folder"):
        find(nfs, shared=True)


@pytest.mark.parametrize("ending", ["success", "cancel", "lost worker"])
def test_storage_that_is_not_persistent_is_deleted_after_its_last_user(world, able, settings, ending):
    first, last = world.submit(TEMPORARY, num_jobs=2, max_lost_workers=1)
    claim = able.running[0].buckets[0].claim
    able.end(first)
    assert listing(world, Storage) == [("scratch", "IN_USE", [last])]
    if ending == "success":
        able.end(last)
    elif ending == "cancel":
        cancel(world.admin, [last])
    else:
        able.end(last, None, protocol.Cause.VANISHED)
    world.settle()
    [cleanup] = able.running
    assert [(bucket.url, bucket.claim, bucket.erase) for bucket in cleanup.buckets] == [("s3://scratch", claim, True)]
    assert cleanup.secrets == {"AWS_SECRET_ACCESS_KEY": "hush-hush"} and cleanup.env["AWS_ENDPOINT_URL"]
    with pytest.raises(Conflict, match="is deleting storage"):
        world.submit(TEMPORARY)
    able.end()
    assert listing(world, Storage) == []
    with pytest.raises(Conflict, match="skyweb storage delete"):
        retry(world.admin, [last + 1])


def test_a_failed_deletion_is_shown_and_not_repeated(world, able):
    world.submit(TEMPORARY)
    able.end()
    able.end(cause=protocol.Cause.BAD_FILES, exit_code=None, detail="access denied")
    assert not able.running and "access denied" in visible_out(world.admin, Storage)[0]["error"]


def test_storage_is_kept_if_any_job_wants_it_kept(world, able):
    world.submit(TEMPORARY.replace("false", "true"))
    job = world.submit(TEMPORARY)
    able.end(), able.end()
    assert "will be kept" in world.job(job)["warnings"][-1]
    assert listing(world, Storage) == [("scratch", "READY", [])]
    with pytest.raises(Conflict, match="is s3://scratch, not gs://scratch"):
        world.submit(TEMPORARY.replace("persistent: false", "store: gcs"))


def test_storage_whose_name_fits_no_route_is_listed_without_a_button(world, able, client):
    """The parser does not check `name` beside a `source` that has a misspelt scheme."""
    world.submit("file_mounts: {~/a: {name: My Data, source: 's3_://bucket'}, ~/b: {name: fine}}\nrun: work")
    able.end()
    client.force_login(world.admin.user)
    page = client.get("/volumes/").text
    assert "My Data" in page
    assert page.count(">Delete</button>") == page.count("/storage/fine/delete/") == 1


def test_an_admin_can_delete_a_volume_in_a_members_pool(world):
    create_pool(ann := world.user("ann"), "hers")
    worker = world.join("laptop", "hers")
    volume = volume_actions.create_volume(ann, volume_actions.NewVolume("data", pool="hers"))
    worker.end(world.submit(USES_DATA, ann))
    assert "is deleting volume data" in storage_actions.delete(world.admin, volume)
    world.settle()
    assert worker.running[0].volumes[0].erase


def test_the_admin_deletes_a_volume_once_and_says_why_it_keeps_one(world, able, client):
    client.force_login(world.admin.user)
    ids = [volume_actions.create_volume(world.admin, volume_actions.NewVolume(name)).id for name in ("data", "spare")]
    world.submit(USES_DATA)
    for said in ("Deleted volume spare.", "Volume spare has been deleted already."):
        asked = client.post("/admin/pools/volume/", {"action": "delete", "_selected_action": ids})
        assert "It will be skipped. Volume data is in use by job" in question_of(asked).losses[-1]
        page = client.get(agree(asked).url).text
        assert said in page and "Volume data is in use by job" in page


def test_the_page_creates_lists_and_deletes(world, able, client):
    client.force_login(world.admin.user)
    job = world.submit(TEMPORARY)
    page = client.post("/volumes/", {"form": "volume", "name": "data"}, follow=True).text
    assert "worker able of pool default" in page and "s3://scratch" in page and f'href="/jobs/{job}/"' in page
    assert "Deleted volume data." in client.get(agree(client.post("/volumes/data/delete/")).url).text
    for model in ("pools/volume", "jobs/storage", "jobs/output"):
        assert client.get(f"/admin/{model}/").status_code == 200
