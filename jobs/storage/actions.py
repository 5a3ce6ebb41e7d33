"""Finds and deletes volumes and named storage.

The data is deleted by an ordinary job, called a cleanup job, so a deletion waits for its worker, survives crashes and
has a log.
"""

from dataclasses import replace
from typing import Any

from cryptography.fernet import InvalidToken
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from jobs.actions.cancel import cancel
from jobs.actions.submit import create_jobs
from jobs.models import Job, Storage, Submission
from jobs.states import UNFINISHED, Status
from jobs.storage.buckets import CLEANUP
from jobs.storage.volumes import nodes_using
from pools.models import Pool, Volume
from pools.volumes import rules as volume_rules
from pools.volumes.actions import call_volume_provider
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import Resources, Spec, TaskSpec, VolumeMount
from users import audit
from users.access import Caller, get_workspace, visible_workspaces
from users.encryption import seal, unseal

VolumeOrStorage = Volume | Storage
MAX_LISTED = 100  # The most job ids that `used_by` returns.


def visible(caller: Caller, kind: type[VolumeOrStorage]) -> QuerySet[Any]:
    live = kind.objects.filter(removed_at=None, workspace__in=visible_workspaces(caller)).order_by("name", "id")
    return live.select_related("owner", "workspace", *(("pool", "worker") if kind is Volume else ()))


def get(caller: Caller, kind: type[VolumeOrStorage], name: str, workspace: str | None = None) -> Any:
    named = visible(caller, kind).filter(name=name)
    found = list(named.filter(workspace=get_workspace(caller, workspace)) if workspace else named)
    if len(found) > 1:
        raise Refused(
            f"Workspaces {listed(one.workspace for one in found)} each have one named {name}. Give --workspace."
        )
    if not found:
        noun, command = ("volume", "volumes") if kind is Volume else ("storage", "storage")
        raise NotFound(f"There is no {noun} named {name!r}. `skyweb {command}` lists what there is.")
    return found[0]


def used_by(item: VolumeOrStorage) -> tuple[list[int], list[str]]:
    """Returns the ids of unfinished jobs that use the volume or storage, and the names of pools that mount it."""
    jobs = Job.objects.filter(submission__in=item.uses.values("submission"), status__in=UNFINISHED).order_by("id")
    pools = Pool.objects.filter(workspace=item.workspace, removed_at=None).select_related("version", "serving_version")
    names = [pool.name for pool in pools if volume_rules.mounted_by(pool, item)] if isinstance(item, Volume) else []
    return list(jobs.values_list("id", flat=True)[:MAX_LISTED]), names


def require_may_delete(caller: Caller, item: VolumeOrStorage) -> None:
    noun = type(item).__name__.lower()
    if not caller.may_change(item.owner_id):
        raise Forbidden(f"Only its owner or an admin may delete {noun} {item}.")
    if item.removed_at:
        raise NotFound(f"{noun.capitalize()} {item} has been deleted already.")
    jobs, pools = used_by(item)
    if users := [*(f"job {job}" for job in jobs if job != item.cleanup_job), *(f"pool {one}" for one in pools)]:
        raise Conflict(f"{noun.capitalize()} {item} is in use by {listed(users)}. Wait, or cancel them.")


def delete(caller: Caller, item: VolumeOrStorage, purge: bool = False) -> str:
    """Deletes a volume or named storage, and returns a message for the user.

    With `purge`, skyweb only forgets the item and leaves its data, which is useful if the data cannot be reached.
    """
    noun = type(item).__name__.lower()
    with writing():
        item.refresh_from_db()
        require_may_delete(caller, item)
        audit.record(caller, f"{noun}.{'purge' if purge else 'delete'}", f"{item} in {item.workspace}")
        if purge or (isinstance(item, Volume) and (item.existing or volume_rules.is_lost(item))):
            if item.cleanup_job:
                cancel(caller, [item.cleanup_job])
            _forget(item)
            return f"Forgot {noun} {item}. Its data stays where it is."
        if job_id := item.cleanup_job or _start_cleanup(caller, item):
            return f"Job {job_id} is deleting {noun} {item}{', if skyweb created its bucket' * (noun == 'storage')}."
        if isinstance(item, Storage):
            return f"Forgot storage {item}. No job of its owner has reached a worker, so no bucket was touched."
    try:
        call_volume_provider(item, "remove_volume")
    except Refused as error:
        with writing(wake=None):
            Volume.objects.filter(id=item.id).update(removed_at=None, error=str(error))
        raise
    return f"Deleted {noun} {item}."


def advance_deletion(item: VolumeOrStorage) -> None:
    """Records the result of the item's cleanup job, or starts one for non-persistent storage that is no longer used."""
    job = Job.objects.filter(id=item.cleanup_job or 0).first()
    try:
        with transaction.atomic():
            if not job:
                _start_cleanup(Caller(item.owner), item)
            elif job.status == Status.SUCCEEDED:
                _forget(item)
            else:
                raise Refused(f"Job {job.id} did not delete it. {job.failure_reason}")
    except Refused as error:
        item.cleanup_job, item.error = None, str(error)
        item.save()


def _start_cleanup(caller: Caller, item: VolumeOrStorage) -> int | None:
    """Launches the job that deletes the data of a volume or named storage, and returns the job's id.

    No job is needed if no node has used the item, or if it is a Kubernetes claim. Then this marks the item as removed
    and returns None.
    """
    nodes = nodes_using(**{type(item).__name__.lower(): item}).select_related("job__submission", "task__pool")
    if isinstance(item, Storage):
        nodes = nodes.filter(job__owner=item.owner)  # Use only the credentials of the storage's owner.
    if not nodes.exists() or (isinstance(item, Volume) and item.infra):
        _forget(item)
        return None
    task = TaskSpec("delete", run="true", resources=(Resources(cpus=0.01),), api_server_access=False)
    submission = Submission(
        owner=caller.user, workspace=item.workspace, fingerprint=CLEANUP, num_jobs=1, is_array=False
    )
    if isinstance(item, Volume):
        task = replace(task, volumes=(VolumeMount("~/volume", item.name),))
        # Name the volume's pool explicitly. It may belong to another user, and routing would then never pick it.
        submission.set_pool(item.pool)
    else:  # Delete a bucket with the credentials and the pool of the last node that started with it.
        node = nodes.exclude(started_at=None).order_by("id").last() or nodes.latest("id")
        assert node.job and node.task
        earlier, pool = node.job.submission, node.task.pool
        used = earlier.spec.tasks[node.task.stage]
        bucket = next(bucket for bucket in used.buckets if bucket.name == item.name)
        bucket = replace(bucket, destination="~/bucket", sources=(), persistent=item.persistent, erase=True)
        task = replace(task, envs=used.envs | earlier.sweep_values(node.job.rank), buckets=(bucket,))
        submission.owner = earlier.owner
        if pool.job_id or pool.down_requested_at or pool.removed_at:
            task = replace(task, resources=(replace(task.resources[0], infra=used.resources[node.alternative].infra),))
        else:
            submission.set_pool(pool)
        try:
            sealed = earlier.sealed_secrets
            submission.sealed_secrets = sealed and seal([unseal(sealed)[node.task.stage]])
        except InvalidToken:
            raise Conflict("Its secrets cannot be decrypted. Restore encryption.key in SKYWEB_HOME.") from None
    submission.set_spec(Spec("task", f"delete-{item.name}", (task,)))
    submission.yaml = f"# skyweb made this job to delete {type(item).__name__.lower()} {item}.\n"
    item.cleanup_job, item.error = create_jobs(caller, submission, {0: None}, []).job_ids[0], ""
    item.save()
    return item.cleanup_job


def _forget(item: VolumeOrStorage) -> None:
    item.removed_at = timezone.now()
    item.save()
