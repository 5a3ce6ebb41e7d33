"""Writes agents' reports to the database."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from jobs.agents import queries, unsaved
from jobs.agents.connection import AgentConnection
from jobs.logs import files as log_files
from jobs.models import Allocation, Event
from jobs.models.queries import mark_due
from jobs.monitoring import idle_gpus
from jobs.planner import recovery
from pools.models import Worker
from pools.workers.join import printable
from skyweb.base.database import writing
from skyweb.base.db import bulk, wakeups
from skyweb.protocol import MAX_ERROR_LINE, Cause, Observation, Phase, Report, Sample, Startup, Unsaved

MAX_DETAIL = 1000  # The most characters that are stored of any text from an agent.
MAX_GPU_READINGS = 256
MAX_STARTUP_SECONDS = 1e8


@dataclass
class PendingReports:
    """The reports that one connection has received and that are not yet in the database, merged into one."""

    heard_at: datetime
    # By allocation id: its latest observation, and the seconds by which the server's clock is ahead of the agent's.
    observations: dict[int, tuple[Observation, float]] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    health: str | None = None
    closed: bool = False
    notice: str = ""  # An agent repeats its notice in every report, so the latest report's is enough.
    unsaved: dict[int, Unsaved] = field(default_factory=dict)  # By allocation id.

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
        self.unsaved |= {one.id: one for one in report.unsaved}
        self.health = self.health if report.health is None else report.health

    def merged_with(self, later: "PendingReports") -> "PendingReports":
        """Combines these reports with `later`. Drops the older samples, which would pile up in a database outage."""
        health = self.health if later.health is None else later.health
        observations = self.observations | later.observations
        return replace(later, observations=observations, health=health, unsaved=self.unsaved | later.unsaved)


def record_reports(pending: dict[AgentConnection, PendingReports], now: datetime) -> bool:
    """Writes all the reports in one transaction, and returns whether it woke the scheduler.

    An allocation's log is synced to disk before its end is committed, so an ended job always has its whole log.
    """
    observed = {}
    # In epoch order, so that a worker's newest connection overwrites what its older connections reported.
    for connection, reports in sorted(pending.items(), key=lambda item: item[0].epoch):
        for allocation_id in reports.observations.keys() & connection.allocations:
            observed[allocation_id] = connection, *reports.observations[allocation_id]
            if reports.observations[allocation_id][0].phase == Phase.ENDED:
                log_files.make_durable(allocation_id)
    with writing(wake=None):
        changes = bulk.Changes()
        workers = queries.workers_by_id([connection.worker_id for connection in pending])
        current = {connection for connection in pending if workers[connection.worker_id].epoch == connection.epoch}
        wake_scheduler = False
        for connection in current:
            wake_scheduler |= _update_worker(changes.track(workers[connection.worker_id]), pending[connection], now)
            if pending[connection].unsaved:
                unsaved.record(workers[connection.worker_id], pending[connection].unsaved.values(), now)
        samples = [sample for one in current for sample in pending[one].samples if sample.id in one.allocations]
        idle_gpus.record_idle_periods(samples, now)
        due = set()
        for allocation in queries.allocations_by_id(observed).values():
            connection, observation, skew = observed[allocation.id]
            if connection in current and observation.phase > allocation.observed:
                apply_observation(changes.track(allocation), observation, skew, workers[connection.worker_id], now)
                wake_scheduler = True
                if allocation.attempt_id:
                    due.add(allocation.job_id)
        changes.save()
        mark_due(due, now)
        if wake_scheduler:
            wakeups.send("scheduler")
    return wake_scheduler


def apply_observation(allocation: Allocation, seen: Observation, skew: float, worker: Worker, now: datetime) -> None:
    """Copies an observation to `allocation`, and counts an end in `worker.ends_reported`. Saves neither row.

    `skew` is the seconds by which the server's clock is ahead of the agent's.
    """

    def to_server_time(agent_time: float | None) -> datetime | None:
        ago = now.timestamp() - (agent_time + skew) if agent_time else None
        return None if ago is None else now - timedelta(seconds=ago if 0 < ago < 1e9 else 0)

    # HANDED_BACK (returned without being run) is valid only for a prefetched allocation that never started.
    if seen.cause == Cause.HANDED_BACK and (allocation.observed or not allocation.lane):
        seen = replace(seen, cause=Cause.VANISHED)
    allocation.observed = seen.phase
    allocation.started_at = allocation.started_at or to_server_time(seen.started_at)
    allocation.published_port = seen.published_port if 0 < seen.published_port < 1 << 16 else allocation.published_port
    if seen.phase == Phase.READY:
        allocation.ready_at = now
    if seen.startup:
        allocation.startup = _checked_startup(seen.startup)
    if seen.phase != Phase.ENDED:
        return
    allocation.ended_at, allocation.cause = to_server_time(seen.ended_at) or now, seen.cause or Cause.VANISHED
    allocation.in_setup, allocation.signal = seen.in_setup, printable(seen.signal, 20)
    allocation.exit_code = seen.exit_code if seen.exit_code is None or 0 <= seen.exit_code < 1000 else 255
    allocation.detail = printable(seen.detail, MAX_DETAIL)
    allocation.error_line = printable(seen.error_line, MAX_ERROR_LINE)
    # Raising this count causes a new Desired message without the allocation, so the agent knows that it may forget it.
    worker.ends_reported += 1
    if allocation.callback_event:
        _record_callback_failure(allocation, worker, now)


def _checked_startup(startup: Startup) -> dict[str, float | str]:
    """Replaces any impossible time with 0. An agent could send NaN, which the databases' JSON cannot hold."""
    times = {name: value for name, value in vars(startup).items() if name != "environments"}
    checked = {name: round(value, 3) if 0 < value < MAX_STARTUP_SECONDS else 0 for name, value in times.items()}
    return checked | {"environments": printable(startup.environments, MAX_DETAIL)}


def _update_worker(worker: Worker, reports: PendingReports, now: datetime) -> bool:
    """Copies the heartbeat, health and notice to `worker`, and returns whether to wake the scheduler."""
    before = worker.connected, worker.unhealthy
    heard_at = min(max(worker.last_seen, reports.heard_at), now)  # Capped at `now` in case the clock was set back.
    worker.last_seen, worker.connected = heard_at, not reports.closed
    if gpus := {gpu.index: (gpu.index, gpu.use, gpu.memory) for sample in reports.samples for gpu in sample.gpus}:
        worker.gpu_readings = json.dumps([reports.heard_at.timestamp(), list(gpus.values())[:MAX_GPU_READINGS]])
    if reports.health is not None:
        worker.unhealthy = printable(reports.health, MAX_DETAIL)
    if reports.notice and worker.effective_fault != Worker.Fault.PREEMPTED:
        worker.agent_notice, worker.agent_notice_at = printable(reports.notice, MAX_DETAIL), reports.heard_at
        return True
    return before != (worker.connected, worker.unhealthy) or worker.lost_at is not None


def _record_callback_failure(callback: Allocation, worker: Worker, now: datetime) -> None:
    """Takes a callback that has ended. If it did not succeed, adds an event to its job that says why."""
    if (end := callback.end(worker.name)).succeeded:
        return
    assert callback.job_id
    why = recovery.describe_failure(end, script="it")[1]
    message = f"The event_callback for {callback.callback_event}: {why}"
    if output := printable(log_files.last_bytes(callback.id, 200).decode(errors="replace")):
        message += f" Its last output: {output}"
    Event.objects.create(job_id=callback.job_id, task_id=callback.task_id, at=now, message=message)
