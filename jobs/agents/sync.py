"""Agents' reports into the database, and what they should run out of it. No sockets here."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from django.conf import settings

from jobs.agents import clock
from jobs.agents.assignments import assignments_for
from jobs.agents.receipts import Issuer
from jobs.logs import files as log_files
from jobs.models import Allocation, Event
from jobs.monitoring import idle_gpus
from jobs.planner import recovery
from pools.models import Deployment, Listening, Worker
from pools.workers import join, receipts
from pools.workers.join import printable
from skyweb import protocol
from skyweb.base.database import writing
from skyweb.base.db import bulk, sql, wakeups
from skyweb.protocol import LIVE, Cause, Desired, Observation, Phase, Refusal, Report, Want, Wanted

MAX_DETAIL = 1000
MOST_GPUS_READ = 256
WORKER_REVISIONS = """SELECT worker.id, epoch, revision, state, unreported, health_check, health_interval
    FROM pools_worker AS worker JOIN pools_pool AS pool ON pool.id = pool_id WHERE worker.id IN %s"""
CANCELS = "SELECT id, cancel_reason FROM jobs_job WHERE id IN %s"


@dataclass(eq=False)
class Link:
    """One connection of one worker."""

    worker_id: int
    epoch: int
    heard_at: datetime
    revision: int = -1  # Of the last Desired sent.
    allocations: frozenset[int] = frozenset()  # Those in it. The worker may write to these logs and no others.
    health: tuple[str, float] | None = None
    verdict: str | None = None  # What it last said of its health.
    sent: int = 0
    issuer: Issuer | None = None  # If its agent keeps a journal.
    receipt: str = ""  # The worker's own, until it has been sent.


Greeted = tuple[Link, Worker] | Refusal


@dataclass
class News:
    """All that a link has said since its last record. Later reports overwrite earlier ones."""

    heard_at: datetime
    observations: dict[int, tuple[Observation, float]] = field(default_factory=dict)  # With the agent's clock skew.
    samples: list[protocol.Sample] = field(default_factory=list)
    health: str | None = None
    closed: bool = False
    notice: str = ""  # An agent that has one repeats it in every report.

    def add(self, report: Report, now: datetime) -> None:
        self.heard_at = now
        skew = now.timestamp() - report.clock
        for observation in report.observations:
            earlier = self.observations.get(observation.id)
            if not earlier or earlier[0].phase < observation.phase:
                self.observations[observation.id] = observation, skew
        for sample in report.samples:
            sample.at += skew
        self.samples += report.samples
        self.notice = report.notice
        self.health = self.health if report.health is None else report.health

    def followed_by(self, later: "News") -> "News":
        health = self.health if later.health is None else later.health
        return News(
            later.heard_at, self.observations | later.observations, later.samples, health, later.closed, later.notice
        )


def greet(hellos: Sequence[protocol.Hello], now: datetime) -> list[Greeted]:
    """One transaction for all, since after a restart a whole fleet comes at once."""
    greeted: list[Greeted] = []
    with writing(wake=None):
        key = Deployment.get().receipt_key
        for hello in hellos:
            try:
                worker = join.admit(hello, now)
            except join.TurnedAway as error:
                greeted.append(error.refusal)
            else:
                issuer = Issuer(key) if hello.keeps_journal else None
                greeted.append((Link(worker.id, worker.epoch, now, issuer=issuer), worker))
        if not all(isinstance(one, Refusal) for one in greeted):
            wakeups.send("scheduler")
    keepers = dict(one for one in greeted if not isinstance(one, Refusal) and one[0].issuer)
    own = receipts.for_workers(key, list(keepers.values()))
    for link in keepers:
        link.receipt = own[link.worker_id]
    return greeted


def beat(now: datetime, fresh: bool = False) -> None:
    """Records that the server can hear its workers. After a start or a gap, their silence counts afresh."""
    gap = timedelta(seconds=3 * settings.HEARTBEAT)
    with writing(wake=None):
        if ahead := sql.select(Listening, "until > %s", now + gap):
            clock.set_back(ahead[0].until - now, now)
        unbroken = Listening.objects.filter(until__gte=now - gap)
        if fresh or not unbroken.update(until=now):
            Listening.objects.update_or_create(id=1, defaults={"since": now, "until": now})


def record(news: dict[Link, News], now: datetime) -> bool:
    """One transaction for all. Returns whether it has woken the scheduler.

    An exit is committed only after the last byte of its log is on disk.
    """
    observed = {}
    for link, said in sorted(news.items(), key=lambda item: item[0].epoch):  # A newer connection has the last word.
        for allocation_id in said.observations.keys() & link.allocations:
            observed[allocation_id] = link, *said.observations[allocation_id]
            if said.observations[allocation_id][0].phase == Phase.ENDED:
                log_files.make_durable(allocation_id)
    with writing(wake=None):
        changes = bulk.Changes()
        workers = sql.by_id(Worker, [link.worker_id for link in news], defer=("gpus", "created_at"))
        current = {link for link in news if workers[link.worker_id].epoch == link.epoch}
        notable = False
        for link in current:
            notable |= _note_contact(changes.track(workers[link.worker_id]), news[link], now)
        idle_gpus.note([one for link in current for one in news[link].samples if one.id in link.allocations], now)
        due = set()
        for allocation in sql.by_id(Allocation, observed).values():
            link, observation, skew = observed[allocation.id]
            if link in current and observation.phase > allocation.observed:
                observe(changes.track(allocation), observation, skew, workers[link.worker_id], now)
                notable = True
                if allocation.attempt_id:
                    due.add(allocation.job_id)
        changes.save()
        if due:
            sql.values("UPDATE jobs_job SET due_at = %s WHERE id IN %s AND ended_at IS NULL", now, due)
        if notable:
            wakeups.send("scheduler")
    return notable


def updates(links: Collection[Link]) -> list[tuple[Link, Desired | Refusal | None]]:
    """What to send on each link that is out of date. None means that a newer connection has replaced it."""
    workers = {row[0]: row[1:] for row in sql.values(WORKER_REVISIONS, [link.worker_id for link in links])}
    replies: list[tuple[Link, Desired | Refusal | None]] = []
    stale = {}
    for link in links:
        epoch, revision, state, unreported, script, interval = workers[link.worker_id]
        health = (script, interval) if script else None
        if state == Worker.State.GONE:
            replies.append((link, Refusal("This worker has been removed from its pool.", removed=True)))
        elif epoch != link.epoch:
            replies.append((link, None))
        elif (revision, health) != (link.revision, link.health) and not unreported:
            stale[link.worker_id] = link, revision, health
    if not stale:
        return replies
    # Read after the revisions: a commit in between is sent now and again, never missed.
    live = sql.select(Allocation, "observed IN %s AND worker_id IN %s ORDER BY id", LIVE, stale)
    unsent = [one for one in live if one.id not in stale[one.worker_id or 0][0].allocations]
    assignments = assignments_for([one for one in unsent if not one.observed and one.desired != Want.STOP])
    stopped = {one.job_id for one in live if one.desired == Want.STOP and one.attempt_id}
    cancels = dict(sql.values(CANCELS, stopped)) if stopped else {}
    submissions: dict[int, str] = {}
    by_worker = defaultdict(list)
    for allocation in live:
        by_worker[allocation.worker_id].append(allocation)
    for worker_id, (link, revision, health) in stale.items():
        link.revision, link.health = revision, health
        desired = _desired(link, by_worker[worker_id], assignments, cancels)
        if link.issuer:
            link.issuer.add_to(desired, [one for one in by_worker[worker_id] if one.id in assignments], submissions)
        replies.append((link, desired))
    return replies


def _desired(
    link: Link, own: Sequence[Allocation], assignments: dict[int, protocol.Assignment], cancels: dict[int | None, str]
) -> Desired:
    link.sent += 1
    desired = Desired(link.sent, health=protocol.HealthCheck(*link.health) if link.health else None)
    for allocation in own:
        wanted = Wanted(allocation.id, Want(allocation.desired), Phase(allocation.observed), lane=allocation.lane or 0)
        wanted.log_size = 0 if allocation.id in link.allocations else log_files.size_of(allocation.id)
        wanted.cancelled = cancels.get(allocation.job_id, "") if allocation.desired == Want.STOP else ""
        wanted.hosts = {
            f"{name}-{rank}": address
            for name, addresses in allocation.peers.items()
            for rank, address in enumerate(addresses)
        }
        desired.allocations.append(wanted)
        if allocation.id in assignments:
            desired.assignments.append(assignments[allocation.id])
    link.allocations = frozenset(allocation.id for allocation in own)
    return desired


def _note_contact(worker: Worker, news: News, now: datetime) -> bool:
    """Returns whether the scheduler should know at once."""
    before = worker.connected, worker.unhealthy
    heard_at = min(max(worker.last_seen, news.heard_at), now)  # The clock may have been set back.
    worker.last_seen, worker.connected = heard_at, not news.closed
    if gpus := {gpu.index: (gpu.index, gpu.use, gpu.memory) for sample in news.samples for gpu in sample.gpus}:
        worker.gpu_readings = json.dumps([news.heard_at.timestamp(), list(gpus.values())[:MOST_GPUS_READ]])
    if news.health is not None:
        worker.unhealthy = printable(news.health, MAX_DETAIL)
    if news.notice and worker.fault != Worker.Fault.PREEMPTED:
        worker.notice, worker.evict_at = printable(news.notice, MAX_DETAIL), news.heard_at
        worker.fault = Worker.Fault.PREEMPTED
        return True
    return before != (worker.connected, worker.unhealthy) or worker.lost_at is not None


def observe(allocation: Allocation, seen: Observation, skew: float, worker: Worker, now: datetime) -> None:
    def moment(reading: float | None) -> datetime | None:
        ago = now.timestamp() - (reading + skew) if reading else None
        return None if ago is None else now - timedelta(seconds=ago if 0 < ago < 1e9 else 0)

    if seen.cause == Cause.HANDED_BACK and (allocation.observed or not allocation.lane):
        seen = replace(seen, cause=Cause.VANISHED)
    allocation.observed = seen.phase
    allocation.started_at = allocation.started_at or moment(seen.started_at)
    if seen.phase != Phase.ENDED:
        return
    allocation.ended_at, allocation.cause = moment(seen.ended_at) or now, seen.cause or Cause.VANISHED
    allocation.in_setup, allocation.signal = seen.in_setup, printable(seen.signal, 20)
    allocation.exit_code = seen.exit_code if seen.exit_code is None or 0 <= seen.exit_code < 1000 else 255
    allocation.detail = printable(seen.detail, MAX_DETAIL)
    worker.revision += 1  # The next Desired lets the agent forget it.
    if allocation.callback_event and not (end := allocation.end(worker.name)).succeeded:
        assert allocation.job_id
        why = recovery.explain(end)[1].replace("`run`", "it")
        message = f"The event_callback for {allocation.callback_event}: {why}"
        if output := printable(log_files.last_bytes(allocation.id, 200).decode(errors="replace")):
            message += f" Its last output: {output}"
        Event.objects.create(job_id=allocation.job_id, task_id=allocation.task_id, at=now, message=message)
