"""Outputs that are still on their workers: how long they keep a worker, and how their keeping ends.

jobs/agents/unsaved.py creates the records from the agents' reports. An agent deletes its copy once the record has an
outcome.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Max, Q, QuerySet
from django.utils import timezone
from typing_extensions import TypedDict

from jobs.models import Event, Job, UnsavedOutput
from jobs.models.queries import mark_due
from pools.models import Worker
from skyweb.base import clock_jumps
from skyweb.base.database import writing
from skyweb.base.db import wakeups
from skyweb.base.wording import count

Outcome = UnsavedOutput.Outcome
BATCH = 200
ENDINGS = {
    Outcome.SAVED: "The output that was kept on worker {} has now been saved.",
    Outcome.DISCARDED: "The output that was kept on worker {} was discarded.",
    Outcome.UNWANTED: "The output that was kept on worker {} is no longer wanted, and was deleted.",
    Outcome.EXPIRED: "The output that was kept on worker {} was not saved by its deadline, and was deleted.",
    Outcome.LOST: "The output that was kept on worker {} is lost: the worker, or its copy, is gone.",
}


class UnsavedOut(TypedDict):
    """An output that is still on its worker, as the API returns it."""

    task: str
    node: int
    worker: str
    path: str
    size: int
    why: str | None
    kept_until: datetime
    machine_kept_until: datetime | None  # For a rented machine, which may be released, with the output, from then on.
    hourly_cost: float | None
    max_cost: float | None
    message: str


def of_job(job: Job) -> list[UnsavedOut]:
    return [
        UnsavedOut(
            task=row.allocation.task.name if row.allocation.task else "",
            node=row.allocation.rank,
            worker=row.worker.name,
            path=row.path,
            size=row.size,
            why=row.why or None,
            kept_until=row.kept_until,
            machine_kept_until=row.machine_kept_until,
            hourly_cost=row.hourly_cost,
            max_cost=row.max_cost,
            message=row.notice,
        )
        for row in kept(job=job).select_related("allocation__task")
    ]


def kept(**filters: object) -> QuerySet[UnsavedOutput]:
    """The outputs that are on their workers now, oldest first."""
    return UnsavedOutput.objects.kept().filter(**filters).select_related("worker").order_by("since", "pk")


def workers_kept_until(worker_ids: Collection[int] | None = None) -> dict[int, datetime]:
    """Maps the id of each worker that holds an output to the time until which it must not be removed."""
    rows = UnsavedOutput.objects.kept().filter(Q() if worker_ids is None else Q(worker__in=worker_ids))
    jump, deadlines = clock_jumps.detector.forward_jump(), dict[int, datetime]()
    for worker_id, rented, since in rows.values_list("worker", "rented").annotate(Max("since")):
        until = UnsavedOutput(since=since, rented=rented).worker_kept_until + jump
        deadlines[worker_id] = max(until, deadlines.get(worker_id, until))
    return deadlines


def close(rows: QuerySet[UnsavedOutput], outcome: Outcome, now: datetime, actor: str = "") -> int:
    """Ends the keeping of these outputs, tells their jobs, and returns how many. Call it inside `writing()`."""
    closed = list(rows.filter(outcome="").select_related("worker", "job", "allocation"))
    for row in closed:
        UnsavedOutput.objects.filter(pk=row.pk).update(outcome=outcome)
        add_event(row, ENDINGS[outcome].format(row.worker), now, actor)
    if closed:
        mark_due([row.awaited_by_id for row in closed], now)
        wakeups.send("scheduler")  # It may now remove the worker.
        wakeups.send("web")  # The agent may now delete its copy.
    return len(closed)


def add_event(row: UnsavedOutput, message: str, now: datetime, actor: str = "") -> Event:
    """Adds an event to the output's job, and brings the message of a job that has ended up to date."""
    job = Job.objects.get(id=row.job_id)
    if job.ended_at and job.failure_reason:
        quote_in_message(job)
        job.save(update_fields=["failure_reason"])
    return Event.objects.create(job=job, task_id=row.allocation.task_id, at=now, message=message, actor=actor)


def quote_in_message(job: Job) -> None:
    """Makes `job.failure_reason` end with the state of the job's unsaved outputs. It does not save the job."""
    rows = list(job.unsaved_outputs.select_related("worker").order_by("since", "pk"))
    if still_kept := [row for row in rows if not row.outcome]:
        others = len(still_kept) - 1
        text = still_kept[0].terms + f" So is that of {count(others, 'more node')}." * bool(others)
    elif rows := [row for row in rows if row.outcome != Outcome.UNWANTED or row.quoted]:
        worst = max(rows, key=lambda row: row.outcome != Outcome.SAVED)
        text = ENDINGS[Outcome(worst.outcome)].format(worst.worker)
    else:
        return
    earlier = next((row.quoted for row in rows if row.quoted), "")
    job.failure_reason = f"{job.failure_reason.removesuffix(earlier).rstrip()} {text}"
    job.unsaved_outputs.update(quoted=text)


def expire(now: datetime | None = None) -> bool:
    """Closes a batch of the outputs whose deadline has passed or whose worker is gone. Returns whether more may be."""
    now = now or timezone.now()
    cutoff = now - clock_jumps.detector.forward_jump() - timedelta(seconds=settings.UNSAVED_KEPT)
    overdue = Q(since__lte=cutoff)
    if not (due := list(kept().filter(overdue | Q(worker__state=Worker.State.GONE)).values_list("pk")[:BATCH])):
        return False
    with writing(wake=None):
        rows = kept(pk__in=[key for (key,) in due])
        close(rows.filter(overdue), Outcome.EXPIRED, now)
        close(rows, Outcome.LOST, now)
    return len(due) == BATCH
