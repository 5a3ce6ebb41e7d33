"""Finding and deleting volumes and named storage.

Data is deleted by an ordinary job, which therefore waits for its worker, survives crashes and has a log.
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
from skyweb.base.db import sql
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import Resources, Spec, TaskSpec, VolumeMount
from users import audit
from users.access import Caller, get_workspace, visible_workspaces
from users.encryption import seal, unseal

Kept = Volume | Storage
MOST_LISTED = 100
_DUE = """SELECT 'storage', id FROM jobs_storage WHERE removed_at IS NULL
        AND (cleanup_job IS NOT NULL OR (NOT persistent AND error = ''))
        AND NOT EXISTS (SELECT 1 FROM jobs_use JOIN jobs_job ON jobs_job.submission_id = jobs_use.submission_id
            WHERE storage_id = jobs_storage.id AND status IN %s)
    UNION ALL SELECT 'volume', id FROM pools_volume WHERE removed_at IS NULL AND cleanup_job IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM jobs_job WHERE id = cleanup_job AND status IN %s)"""


def visible(caller: Caller, kind: type[Kept]) -> QuerySet[Any]:
    live = kind.objects.filter(removed_at=None, workspace__in=visible_workspaces(caller)).order_by("name", "id")
    return live.select_related("owner", "workspace", *(("pool", "worker") if kind is Volume else ()))


def get(caller: Caller, kind: type[Kept], name: str, workspace: str | None = None) -> Any:
    named = visible(caller, kind).filter(name=name)
    found = list(named.filter(workspace=get_workspace(caller, workspace)) if workspace else named)
    if len(found) > 1:
        raise Refused(f"Workspaces {listed(one.workspace for one in found)} each have a {name}. Give --workspace.")
    if not found:
        noun, command = ("volume", "volumes") if kind is Volume else ("storage", "storage")
        raise NotFound(f"There is no {noun} named {name!r}. `skyweb {command}` lists what there is.")
    return found[0]


def used_by(kept: Kept) -> tuple[list[int], list[str]]:
    """The unfinished jobs that name it, and the pools whose files do."""
    jobs = Job.objects.filter(submission__in=kept.uses.values("submission"), status__in=UNFINISHED).order_by("id")
    pools = Pool.objects.filter(workspace=kept.workspace, removed_at=None).select_related("version", "serving_version")
    names = [pool.name for pool in pools if volume_rules.mounted_by(pool, kept)] if isinstance(kept, Volume) else []
    return list(jobs.values_list("id", flat=True)[:MOST_LISTED]), names


def delete(caller: Caller, kept: Kept, purge: bool = False) -> str:
    """Says what was done. `purge` only forgets it, for when its data cannot be reached."""
    noun = type(kept).__name__.lower()
    if not caller.may_change(kept.owner_id):
        raise Forbidden(f"Only its owner or an admin may delete {noun} {kept}.")
    with writing():
        kept.refresh_from_db()
        if kept.removed_at:
            raise NotFound(f"{noun.capitalize()} {kept} has been deleted already.")
        jobs, pools = used_by(kept)
        if users := [*(f"job {job}" for job in jobs if job != kept.cleanup_job), *(f"pool {one}" for one in pools)]:
            raise Conflict(f"{noun.capitalize()} {kept} is in use by {listed(users)}. Wait, or cancel them.")
        audit.record(caller, f"{noun}.{'purge' if purge else 'delete'}", f"{kept} in {kept.workspace}")
        if purge and kept.cleanup_job:
            cancel(caller, [kept.cleanup_job])
        if purge or (isinstance(kept, Volume) and (kept.existing or volume_rules.is_lost(kept))):
            _forget(kept)
            return f"Forgot {noun} {kept}. Its data stays where it is."
        if job_id := kept.cleanup_job or _start_cleanup(caller, kept):
            return f"Job {job_id} is deleting {noun} {kept}{', if skyweb created its bucket' * (noun == 'storage')}."
        if isinstance(kept, Storage):
            return f"Forgot storage {kept}. No job of its owner has reached a worker, so no bucket was touched."
    try:
        call_volume_provider(kept, "remove_volume")
    except Refused as error:
        with writing(wake=None):
            Volume.objects.filter(id=kept.id).update(removed_at=None, error=str(error))
        raise
    return f"Deleted {noun} {kept}."


def advance_deletions() -> bool:
    """For the scheduler: follows deletions, and starts that of storage which is not persistent and no longer used."""
    due = sql.values(_DUE, UNFINISHED, UNFINISHED)
    for kind, key in due:
        kept: Kept = (Volume if kind == "volume" else Storage).objects.get(id=key)
        job = Job.objects.filter(id=kept.cleanup_job or 0).first()
        try:
            with transaction.atomic():
                if not job:
                    _start_cleanup(Caller(kept.owner), kept)
                elif job.status == Status.SUCCEEDED:
                    _forget(kept)
                else:
                    raise Refused(f"Job {job.id} did not delete it. {job.failure_reason}")
        except Refused as error:
            kept.cleanup_job, kept.error = None, str(error)
            kept.save()
    return bool(due)


def _start_cleanup(caller: Caller, kept: Kept) -> int | None:
    """Returns the job's id, or None if no worker has ever had it, so that there is nothing for one to delete."""
    nodes = nodes_using(**{type(kept).__name__.lower(): kept}).select_related("job__submission", "task__pool")
    if isinstance(kept, Storage):
        nodes = nodes.filter(job__owner=kept.owner)  # Nobody else's credentials are used.
    if not nodes.exists() or (isinstance(kept, Volume) and kept.infra):
        _forget(kept)
        return None
    task = TaskSpec("delete", run="true", resources=(Resources(cpus=0.01),), api_server_access=False)
    submission = Submission(
        owner=caller.user, workspace=kept.workspace, fingerprint=CLEANUP, num_jobs=1, is_array=False
    )
    if isinstance(kept, Volume):
        task = replace(task, volumes=(VolumeMount("~/volume", kept.name),))
        submission.set_pool(kept.pool)  # A member's pool takes no other job unasked.
    else:  # With the credentials that last worked, and in the same pool.
        node = nodes.exclude(started_at=None).order_by("id").last() or nodes.latest("id")
        assert node.job and node.task
        earlier, pool = node.job.submission, node.task.pool
        used = earlier.spec.tasks[node.task.stage]
        bucket = next(bucket for bucket in used.buckets if bucket.name == kept.name)
        bucket = replace(bucket, destination="~/bucket", sources=(), persistent=kept.persistent, erase=True)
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
    submission.set_spec(Spec("task", f"delete-{kept.name}", (task,)))
    submission.yaml = f"# skyweb made this job to delete {type(kept).__name__.lower()} {kept}.\n"
    kept.cleanup_job, kept.error = create_jobs(caller, submission, {0: None}, []).job_ids[0], ""
    kept.save()
    return kept.cleanup_job


def _forget(kept: Kept) -> None:
    kept.removed_at = timezone.now()
    kept.save()
