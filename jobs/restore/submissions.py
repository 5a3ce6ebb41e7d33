"""Recreates the jobs that were submitted after the backup from their receipts, with their original ids."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.db import transaction

from jobs.models import Event, Inventory, Job, Label, Leftover, Shape, Submission, Task
from jobs.planner.request import Request
from jobs.restore import queries, retries
from jobs.routing.shapes import shape_of
from jobs.states import Status
from jobs.storage.buckets import record_uses
from pools.workers import receipts
from skyweb.base.db import bulk
from skyweb.base.db.json_values import from_json
from skyweb.base.errors import Refused


def restore_jobs(described: dict[str, Any], node: dict[str, Any]) -> None:
    """Recreates a submission's jobs, as unstarted, from the decrypted receipts of the submission and of one node."""
    if described.get("submission", {}).get("id") != node["submission"]:
        return
    for pool in described["pools"]:
        receipts.restore_pool(pool)
    submission = Submission.objects.filter(id=node["submission"]).first() or _restore_submission(
        described["submission"]
    )
    job_id, rank = node["allocation"]["job_id"], node["rank"]
    # An array's jobs have consecutive ids, so one job's id and rank give the ids of all. A retry may cover only some
    # ranks, so for a retry only this job is recreated.
    ranks = [rank] if node["retry_of"] else range(submission.num_jobs)
    members = {job_id - rank + one: one for one in ranks}
    for taken in Job.objects.filter(id__range=(min(members), max(members))).values_list("id", flat=True):
        del members[taken]  # A new job has this id, because `restore --next-job-id` was too low.
    retry_of = Job.objects.filter(id=node["retry_of"] or 0).first()
    _add_jobs(submission, members, _restore_shapes(submission, described["shapes"]), retry_of)
    if "earlier_tries" in node and job_id in members:
        retries.record(job_id, node, 0 if submission.spec.kind == "group" else node["stage"])


def _restore_submission(columns: dict[str, Any]) -> Submission:
    submission = receipts.row_from(Submission, columns)
    if Submission.objects.filter(owner=submission.owner_id, idempotency_key=submission.idempotency_key).exists():
        submission.idempotency_key = ""
    submission.save(force_insert=True)
    with suppress(Refused), transaction.atomic():  # Refused if the job uses a volume that the backup lacks.
        record_uses(submission)
    labels = {key: value for task in submission.spec.tasks for key, value in task.labels.items()}
    bulk.insert([Label(submission=submission, key=key, value=value) for key, value in labels.items()])
    return submission


def _restore_shapes(submission: Submission, described: list[tuple[int, Any]]) -> list[Shape]:
    requests = [from_json(Request, request) for _, request in described]
    if submission.spec.kind == "group":  # Until a group starts, its first task requests room for all members.
        requests[0] = replace(requests[0], parts=tuple(request.parts[0] for request in requests))
    return [shape_of(pool_id, request) for (pool_id, _), request in zip(described, requests, strict=True)]


def _add_jobs(submission: Submission, members: dict[int, int], shapes: list[Shape], retry_of: Job | None) -> None:
    spec, at = submission.spec, submission.created_at
    job = Job(
        submission=submission,
        name=spec.name,
        owner_id=submission.owner_id,
        workspace_id=submission.workspace_id,
        priority=spec.priority,
        submitted_at=at,
        retry_of=retry_of,
        pool_id=shapes[0].pool_id,
        admitted=not submission.gated,
        due_at=at,
    )
    bulk.insert_copies(job, id=members.keys(), rank=members.values())
    queries.skip_job_ids(max(members))
    for stage, shape in enumerate(shapes):
        row = Task.of(submission, stage, shape, held=True)
        bulk.insert_copies(row, job_id=members.keys())
    message = "Submitted after the backup, and brought back by a worker."
    bulk.insert_copies(Event(at=at, status=Status.PENDING, message=message), job_id=members.keys())
    # Retention scans jobs in id order. Add the entries for ids that it has already passed, or it would never see them.
    for inventory in Inventory.objects.exclude(name="setup logs"):
        bulk.insert([Leftover(inventory=inventory, key=key) for key in members if key <= inventory.last_key])
