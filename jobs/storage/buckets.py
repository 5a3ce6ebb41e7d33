"""Records which volumes and named storage a submission uses, and prepares named storage for assignments."""

import posixpath

from django.db.models import Q

from jobs.models import Allocation, Job, Storage, Submission, Task, Use
from pools.volumes.rules import named_in
from skyweb import protocol
from skyweb.base.errors import Conflict
from skyweb.spec.values import BucketMount

# The `Submission.fingerprint` of a job that skyweb launches to delete a volume or named storage. Only such a job may
# erase a bucket. A user's retry of it gets a different fingerprint, and so cannot.
CLEANUP = "cleanup"


def check_uses(submission: Submission) -> None:
    """Raises what `record_uses` would raise, and saves nothing."""
    for task in submission.spec.tasks:
        for bucket in (bucket for bucket in task.buckets if bucket.name):
            existing = Storage.objects.filter(workspace=submission.workspace, name=bucket.name, removed_at=None)
            _require_usable(submission, bucket, existing.first())


def record_uses(submission: Submission) -> None:
    for stage, task in enumerate(submission.spec.tasks):
        for volume in named_in(task, submission.workspace_id):
            Use.objects.create(submission=submission, stage=stage, volume=volume)
        for bucket in task.buckets:
            if bucket.name:
                Use.objects.create(submission=submission, stage=stage, storage=_storage_for(submission, bucket))


def add_storage_details(sent: protocol.Bucket, bucket: BucketMount, submission: Submission, task: Task) -> None:
    """Sets the fields of `sent` that tell the worker to create, fill or erase the bucket of named storage."""
    storage = Storage.objects.filter(uses__submission=submission, name=bucket.name)[0]
    sent.claim, sent.erase = storage.key, bucket.erase
    if bucket.sources and not _is_filled(storage, bucket, submission, task):
        for source in bucket.sources:
            name = posixpath.basename(posixpath.normpath(source)) if bucket.listed else ""
            sent.fill.append(protocol.Mount(submission.uploads[source], f"~/{'' if name in ('~', '..') else name}"))


def _is_filled(storage: Storage, bucket: BucketMount, submission: Submission, task: Task) -> bool:
    """Whether a node of this task, or of a try that it continues, has copied the same uploads into the bucket.

    Copying them again would undo the job's own changes.
    """
    same = [submission.id]
    if origin := task.job.origin_id:
        tries = Job.objects.filter(Q(id=origin) | Q(origin=origin)).values("submission")
        for earlier, uploads in storage.uses.filter(submission__in=tries).values_list(
            "submission", "submission__uploads"
        ):
            same += [earlier] * all(uploads.get(source) == submission.uploads[source] for source in bucket.sources)
    nodes = Allocation.objects.filter(job__submission__in=same, task__stage=task.stage, purpose="node")
    return nodes.exclude(started_at=None).exists()


def _require_usable(submission: Submission, bucket: BucketMount, storage: Storage | None) -> None:
    if bucket.erase and submission.fingerprint != CLEANUP:
        raise Conflict(f"This job deletes storage. To try again, run `skyweb storage delete {bucket.name}`.")
    if storage and storage.cleanup_job:
        raise Conflict(f"file_mounts: job {storage.cleanup_job} is deleting storage {storage}. Wait for it to end.")
    if storage and storage.url != bucket.url:
        raise Conflict(f"file_mounts: storage {storage} is {storage.url}, not {bucket.url}. Change `store` or `name`.")


def _storage_for(submission: Submission, bucket: BucketMount) -> Storage:
    new = {"url": bucket.url, "owner": submission.owner, "persistent": bucket.persistent}
    storage, _ = Storage.objects.get_or_create(new, workspace=submission.workspace, name=bucket.name, removed_at=None)
    _require_usable(submission, bucket, storage)
    if storage.persistent and not bucket.persistent:
        submission.warnings.append(f"file_mounts: storage {storage} is persistent already, so it will be kept.")
        submission.save(update_fields=["warnings"])
    storage.persistent, storage.error = storage.persistent or bucket.persistent, ""
    storage.save()
    return storage
