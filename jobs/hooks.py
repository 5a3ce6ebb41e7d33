"""Implements the hooks that the packages below this app declare for jobs, uploads and schedules."""

from collections.abc import Collection
from datetime import datetime

from django.utils import timezone

from jobs import upgrade
from jobs.logs import files as log_files
from jobs.models import Allocation, Job, Schedule, queries
from jobs.notifications import outbox
from jobs.outputs import unsaved
from jobs.scheduler.suspects import blame
from jobs.schedules import uses
from jobs.storage import uploads
from pools import hookspecs as pool_hookspecs
from pools.models import Pool, Worker
from skyweb.agent.logs.terminal import plain_text
from skyweb.base.db import schema
from users import access
from users import hookspecs as user_hookspecs
from users.access import Caller, visible_workspaces
from users.models import User, Workspace

TAIL_BYTES, TAIL_LINES = 4096, 10

schema.has_files_to_convert.implement(upgrade.is_due)
pool_hookspecs.shares_in_use.implement(queries.shares_in_use)
pool_hookspecs.users_on.implement(queries.users_on)
pool_hookspecs.work_on.implement(queries.work_on)
pool_hookspecs.jobs_by_worker.implement(queries.jobs_by_worker)
pool_hookspecs.workers_kept_until.implement(unsaved.workers_kept_until)
pool_hookspecs.forget_suspicions.implement(blame.forget_suspicions)
pool_hookspecs.require_destinations.implement(outbox.require_allowed)
user_hookspecs.schedules_using.implement(uses.schedules_using)


@pool_hookspecs.unsaved_outputs.implement
def unsaved_outputs(workers: Collection[Worker]) -> list[tuple[int, int]]:
    return list(unsaved.kept(worker__in=workers).values_list("job", "size"))


@pool_hookspecs.discard_unsaved_outputs.implement
def discard_unsaved_outputs(caller: Caller, workers: Collection[Worker]) -> None:
    unsaved.close(unsaved.kept(worker__in=workers), unsaved.Outcome.DISCARDED, timezone.now(), caller.user.username)


pool_hookspecs.same_files.implement(uploads.same_files)


@pool_hookspecs.latest_setups.implement
def latest_setups(
    worker_ids: Collection[int], version_ids: Collection[int]
) -> dict[int, tuple[str, datetime | None, list[str]]]:
    setups = Allocation.objects.filter(
        purpose=Allocation.Purpose.POOL_SETUP, worker__in=worker_ids, pool_version__in=version_ids
    )
    rows = setups.order_by("id").values_list("pool_version", "id", "worker__name", "started_at")
    latest = {row[0]: row for row in rows}.values()
    return {version: (worker, started_at, _last_lines(setup)) for version, setup, worker, started_at in latest}


def _last_lines(allocation_id: int) -> list[str]:
    return plain_text(log_files.last_bytes(allocation_id, TAIL_BYTES)).rstrip().splitlines()[-TAIL_LINES:]


@pool_hookspecs.unfinished_job_ids.implement
def unfinished_job_ids_in_pool(pool: Pool) -> list[int]:
    tasks = queries.unfinished_tasks(pool.id).filter(job__cancel_requested_at=None)
    return sorted(set(tasks.values_list("job_id", flat=True)))


@pool_hookspecs.visible_job_ids.implement
def visible_job_ids(caller: Caller, job_ids: Collection[int]) -> set[int]:
    return set(
        Job.objects.filter(id__in=job_ids, workspace__in=visible_workspaces(caller)).values_list("id", flat=True)
    )


@user_hookspecs.job_identity.implement
def job_identity(job_id: int) -> user_hookspecs.JobIdentity | None:
    live = Job.objects.filter(id=job_id, ended_at=None, owner__is_active=True)
    found = live.values_list("owner_id", "workspace_id", "submitted_at").first()
    return user_hookspecs.JobIdentity(*found) if found else None


@user_hookspecs.unfinished_job_ids.implement
def unfinished_job_ids_of_user(owner: User) -> list[int]:
    return list(Job.objects.filter(owner=owner, ended_at=None).order_by("id").values_list("id", flat=True))


@access.uploaded_digests.implement
def uploaded_digests(owner: User | None, digests: Collection[str]) -> set[str]:
    return set(uploads.stored(digests, owner.id if owner else None))


@user_hookspecs.count_jobs.implement
def count_jobs(workspace: Workspace) -> int:
    return Job.objects.filter(workspace=workspace).count()


@user_hookspecs.schedule_labels.implement
def schedule_labels(workspace: Workspace) -> list[str]:
    return [str(schedule) for schedule in Schedule.objects.filter(workspace=workspace)]
