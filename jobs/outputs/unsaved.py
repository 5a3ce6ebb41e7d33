"""Outputs that are still on their workers: how long they keep a worker, and how their keeping ends.

jobs/agents/unsaved.py creates the records from the agents' reports. An agent deletes its copy once the record has an
outcome. A rented machine also gets a record, without a path, before its agent can report one: when it falls silent
during a last save or after a failed one, and when its last save waits for the server's disk.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import F, Max, Q, QuerySet
from django.utils import timezone
from typing_extensions import TypedDict

from jobs.models import Allocation, Event, Job, Price, UnsavedOutput
from jobs.models.queries import mark_due
from jobs.models.unsaved import UnsavedQuerySet
from jobs.notifications import outbox
from jobs.usage.prices import timeline
from pools.models import Worker
from skyweb.base import clock_jumps
from skyweb.base.database import writing
from skyweb.base.db import wakeups
from skyweb.base.wording import count
from skyweb.protocol import LIVE, Phase, Want

Outcome = UnsavedOutput.Outcome
BATCH = 200
MAX_AGE = 1e9  # Seconds.
CUT_OFF = "its worker has lost contact with the server"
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


def kept(**filters: object) -> UnsavedQuerySet:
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


def new_record(node: Allocation, worker: Worker, age: float, now: datetime) -> UnsavedOutput:
    """Returns a row that is not in the database yet, for an output that has waited for `age` seconds."""
    assert node.job_id
    # A worker that joined by hand is never removed for being idle, so keeping it costs nothing more.
    prices = timeline(worker, list(Price.objects.order_by("id"))) if worker.infra else []
    cost = (prices[-1][1] or None) if prices else None
    since = now - timedelta(seconds=age if 0 < age < MAX_AGE else 0)
    rented = bool(cost or worker.offer)  # Only clouds and clusters make offers.
    return UnsavedOutput(
        allocation=node, job_id=node.job_id, worker=worker, since=since, rented=rented, hourly_cost=cost
    )


def keep_in_place(row: UnsavedOutput, size: int, why: str, now: datetime) -> None:
    """Saves a `new_record` of an allocation that has not ended, and tells the owner. Call it inside `writing()`."""
    if not UnsavedOutput.objects.filter(pk=row.pk).exists():
        row.size, row.why = min(max(size, 0), 1 << 62), why
        row.save()
        outbox.announce_failed_save(row.job, add_event(row, row.notice, now), "unsaved")


def on_last_save(node: Allocation) -> None:
    """Closes the record of an output that has now been saved from its job's folder. No agent would report that."""
    if (rows := kept(pk=node.id).in_place()).exists():
        with writing(wake=None):
            close(rows, Outcome.SAVED, timezone.now())


def on_worker_lost(worker: Worker, now: datetime) -> None:
    """Keeps a rented machine for each of its outputs whose last save was under way, or whose latest save failed."""
    nodes = Allocation.objects.filter(worker=worker, observed__in=LIVE, attempt__number=F("task__attempt_count"))
    for node in nodes.annotate(behind=F("task__output__behind")):
        size = (node.behind or {}).get(str(node.id))
        if size is not None and (row := new_record(node, worker, 0, now)).rented:
            keep_in_place(row, size, CUT_OFF, now)


def on_worker_back(worker: Worker) -> None:
    """Forgets the records of jobs that go on running, so that a later failure gets a deadline of its own."""
    kept(worker=worker, why=CUT_OFF).in_place().exclude(allocation__desired=Want.STOP).delete()


def close(rows: QuerySet[UnsavedOutput], outcome: Outcome, now: datetime, actor: str = "") -> int:
    """Ends the keeping of these outputs, tells their jobs, and returns how many. Call it inside `writing()`."""
    closed = list(rows.filter(outcome="").select_related("worker", "job", "allocation"))
    for row in closed:
        UnsavedOutput.objects.filter(pk=row.pk).update(outcome=outcome)
        add_event(row, ENDINGS[outcome].format(row.worker), now, actor)
    if closed:
        mark_due([key for row in closed for key in (row.awaited_by_id, row.job_id)], now)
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
    """Closes a batch of the outputs that are overdue, superseded or gone. Returns whether there may be more."""
    now = now or timezone.now()
    cutoff = now - clock_jumps.detector.forward_jump() - timedelta(seconds=settings.UNSAVED_KEPT)
    overdue = Q(since__lte=cutoff)
    # The agent would report this too, but not while it is cut off, and its machine may cost money meanwhile.
    superseded = Q(allocation__attempt__number__lt=F("allocation__task__attempt_count"))
    gone = Q(worker__state=Worker.State.GONE) | Q(path="", allocation__observed=Phase.ENDED)
    if not (due := list(kept().filter(overdue | superseded | gone).values_list("pk")[:BATCH])):
        return False
    with writing(wake=None):
        rows = kept(pk__in=[key for (key,) in due])
        close(rows.filter(overdue), Outcome.EXPIRED, now)
        close(rows.filter(superseded), Outcome.UNWANTED, now)
        close(rows.filter(gone), Outcome.LOST, now)
    return len(due) == BATCH
