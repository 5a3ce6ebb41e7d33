"""Writes agents' reports to the database."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from jobs.agents.connection import AgentConnection
from jobs.logs import files as log_files
from jobs.models import Allocation, Event
from jobs.monitoring import idle_gpus
from jobs.planner import recovery
from pools.models import Worker
from pools.workers.join import printable
from skyweb import protocol
from skyweb.base.database import writing
from skyweb.base.db import bulk, sql, wakeups
from skyweb.protocol import Cause, Observation, Phase, Report

MAX_DETAIL = 1000
MOST_GPUS_READ = 256


@dataclass
class PendingReports:
    """All that a connection has said since its last record. Later reports overwrite earlier ones."""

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

    def followed_by(self, later: "PendingReports") -> "PendingReports":
        health = self.health if later.health is None else later.health
        return PendingReports(
            later.heard_at, self.observations | later.observations, later.samples, health, later.closed, later.notice
        )


def record_reports(news: dict[AgentConnection, PendingReports], now: datetime) -> bool:
    """One transaction for all. Returns whether it has woken the scheduler.

    An exit is committed only after the last byte of its log is on disk.
    """
    observed = {}
    for connection, said in sorted(
        news.items(), key=lambda item: item[0].epoch
    ):  # A newer connection has the last word.
        for allocation_id in said.observations.keys() & connection.allocations:
            observed[allocation_id] = connection, *said.observations[allocation_id]
            if said.observations[allocation_id][0].phase == Phase.ENDED:
                log_files.make_durable(allocation_id)
    with writing(wake=None):
        changes = bulk.Changes()
        workers = sql.by_id(Worker, [connection.worker_id for connection in news], defer=("gpus", "created_at"))
        current = {connection for connection in news if workers[connection.worker_id].epoch == connection.epoch}
        notable = False
        for connection in current:
            notable |= _note_contact(changes.track(workers[connection.worker_id]), news[connection], now)
        idle_gpus.note(
            [one for connection in current for one in news[connection].samples if one.id in connection.allocations], now
        )
        due = set()
        for allocation in sql.by_id(Allocation, observed).values():
            connection, observation, skew = observed[allocation.id]
            if connection in current and observation.phase > allocation.observed:
                apply_observation(changes.track(allocation), observation, skew, workers[connection.worker_id], now)
                notable = True
                if allocation.attempt_id:
                    due.add(allocation.job_id)
        changes.save()
        if due:
            sql.values("UPDATE jobs_job SET due_at = %s WHERE id IN %s AND ended_at IS NULL", now, due)
        if notable:
            wakeups.send("scheduler")
    return notable


def _note_contact(worker: Worker, news: PendingReports, now: datetime) -> bool:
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


def apply_observation(allocation: Allocation, seen: Observation, skew: float, worker: Worker, now: datetime) -> None:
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
