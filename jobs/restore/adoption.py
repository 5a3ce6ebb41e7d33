"""Applies a worker's journal to a restored database: the results and attempts that the backup lacks.

Workers report in any order. Ids rise with time, so when two attempts at one task are reported, the higher id wins.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.db import InterfaceError, OperationalError
from django.db.models import Max, QuerySet

from jobs.actions.cancel import request_cancel
from jobs.agents.connection import AgentConnection
from jobs.agents.reports import apply_observation
from jobs.logs import files as log_files
from jobs.models import Allocation, Attempt, Event, Forwarding, Job, Meter, Output, Task
from jobs.models.queries import mark_due
from jobs.restore import submissions
from jobs.routing.shapes import shape_of
from jobs.scheduler import attempts
from jobs.scheduler.state import LiveJob, LiveTask, PassState
from jobs.states import EndReason, TaskState
from pools.models import Deployment, PoolVersion, Worker
from pools.workers import receipts
from skyweb.base.database import writing
from skyweb.base.db import wakeups
from skyweb.protocol import Cause, Journal, JournalEntry, Phase, Want

logger = logging.getLogger(__name__)
# The `end_message` of an adopted attempt until all of its nodes are adopted. `catch_up` finds such attempts by this
# exact text.
INCOMPLETE = "The server has been restored, and not all of this attempt's workers have reported."
LOST_OUTPUT = "it ended after the backup that the server was restored from, and its last save is lost"
LOST_LOG = b"\n[skyweb: this ended after the backup that the server was restored from, so its log may be cut short]\n"


def apply_journal_page(connection: AgentConnection, page: Journal, now: datetime) -> None:
    """Saves the results and allocations in one page of a worker's journal. Applying a page twice is harmless.

    An allocation that cannot be adopted has no row, so the next Desired omits it and its agent stops it.
    """
    try:
        _apply_page(connection, page, now)
    except (OperationalError, InterfaceError):
        raise
    except Exception:  # Retry the entries one by one, so that a bad entry cannot block the worker for ever.
        if len(page.entries) == 1:
            logger.exception("Could not adopt allocation %s", page.entries[0].id)
        else:
            for entry in page.entries:
                apply_journal_page(connection, replace(page, entries=[entry], is_last=False), now)
        _apply_page(connection, replace(page, entries=[]), now)


def infer_success(job: LiveJob, task: LiveTask, pass_state: PassState, evidence: str) -> None:
    """Ends the task as SUCCEEDED, unless its nodes' reports already give it a result.

    `evidence` says why the task must have succeeded, and is shown in the job's events.
    """
    attempts.advance(job, task, pass_state)
    if not task.ended:
        attempts.end_now(job, task, pass_state, EndReason.SUCCEEDED, f"Succeeded after the backup: {evidence}.")
        task.row.exit_code = 0
    job.row.admitted, job.row.due_at = True, pass_state.now


def _apply_page(connection: AgentConnection, page: Journal, now: datetime) -> None:
    with writing():
        pass_state = PassState(now)
        worker = pass_state.workers.get(connection.worker_id)
        if not worker or not worker.unreported or worker.epoch != connection.epoch:
            return
        adopter = _Adopter(worker, page, pass_state)
        known = Allocation.objects.in_bulk([entry.id for entry in page.entries])
        for entry in page.entries:
            adopter.apply_entry(entry, known.get(entry.id))
        worker.last_seen = max(worker.last_seen, now)
        if page.is_last:
            worker.unreported = False
            if worker.state == Worker.State.READY and not _pool_setups(worker).exists():
                worker.state = Worker.State.STARTING  # The scheduler then starts the pool's setup, if it has one.
            wakeups.send("web")
        pass_state.save()


class _Adopter:
    """Applies the entries of one journal page."""

    def __init__(self, worker: Worker, page: Journal, pass_state: PassState) -> None:
        self.worker, self.page, self.pass_state = worker, page, pass_state
        self.key = receipts.accepted_key(pass_state.now)

    def apply_entry(self, entry: JournalEntry, row: Allocation | None) -> None:
        if row and (row.worker_id != self.worker.id or row.ended):
            return
        if not entry.observation or not (row := row or self._adopt(entry)):
            return
        seen, now = entry.observation, self.pass_state.now
        if seen.phase == Phase.ENDED and not entry.forgotten:
            # Do not record the end yet. The agent still has the log, and reports the end again after sending it.
            seen = replace(seen, phase=Phase.SETUP if seen.started_at else Phase.ASSIGNED)
        if seen.phase > row.observed:
            apply_observation(
                self.pass_state.changes.track(row), seen, now.timestamp() - self.page.clock, self.worker, now
            )
            self.pass_state.save()
        if not row.attempt_id:
            return
        job = Job.objects.filter(id=row.job_id or 0, ended_at=None)
        mark_due([row.job_id], now)
        if entry.cancelled in EndReason.values and entry.cancelled != EndReason.SUCCEEDED:
            request_cancel(job, EndReason(entry.cancelled), "Cancelled after the backup.", now)
        if entry.forgotten and row.started_at:
            self._record_lost_data(row, entry.had_output)
        if entry.had_output:
            Output.objects.update_or_create(task_id=row.task_id or 0, defaults={"error": LOST_OUTPUT})

    def _record_lost_data(self, node: Allocation, had_output: bool) -> None:
        lost = "log and its output" if had_output else "log"
        message = f"Ended on worker {self.worker} after the backup. The restore has lost the rest of its {lost}."
        Event.objects.create(job_id=node.job_id or 0, task_id=node.task_id, at=self.pass_state.now, message=message)
        with suppress(OSError):
            log_files.write(node.id, log_files.size_of(node.id), LOST_LOG)

    def _adopt(self, entry: JournalEntry) -> Allocation | None:
        """Recreates an allocation from its receipt, with its job if that is missing too. Returns None to skip it."""
        receipt = receipts.unseal(self.key, entry.receipt)
        columns = receipt.get("allocation", {})
        if (columns.get("id"), columns.get("worker_id")) != (entry.id, self.worker.id):
            return None
        if columns["purpose"] == Allocation.Purpose.POOL_SETUP:
            return None if entry.forgotten else self._adopt_setup(receipt)
        assert entry.observation
        if entry.observation.cause == Cause.HANDED_BACK:
            return None
        if not Job.objects.filter(id=columns["job_id"]).exists():
            submissions.restore_jobs(
                receipts.unseal(self.key, self.page.submissions.get(entry.submission, "")), receipt
            )
        self.pass_state.jobs.pop(columns["job_id"], None)
        self.pass_state.load([columns["job_id"]])
        job = self.pass_state.jobs.get(columns["job_id"])
        if not job or job.row.submission_id != receipt["submission"] or job.row.ended_at:
            return None
        node = self._adopt_node(job, job.tasks[receipt["stage"]], receipt)
        job.row.due_at = self.pass_state.now
        self.pass_state.save()
        if node:
            # Make the job wait for the catch-up, and restart the catch-up if it has finished: if this worker reported
            # late, others may too.
            Task.objects.filter(job=job.row.id).update(held=True)
            Deployment.objects.filter(catching_up_since=None).update(catching_up_since=self.pass_state.now)
            _rewind_readers(node)
        return node

    def _adopt_setup(self, receipt: dict[str, Any]) -> Allocation | None:
        """Recreates a pool setup's allocation, so that the setup does not run again and empty the shared job home."""
        if "pool" in receipt:
            receipts.restore_pool(receipt["pool"])
        if not PoolVersion.objects.filter(id=receipt["allocation"]["pool_version_id"]).exists():
            return None
        setup = receipts.row_from(Allocation, receipt["allocation"])
        # A newer setup, created since the restore, has not been sent to the agent yet, so it can be deleted.
        _pool_setups(self.worker).filter(id__gt=setup.id, observed=Phase.ASSIGNED).delete()
        _pool_setups(self.worker).update(desired=Want.STOP.value)
        setup.save(force_insert=True)
        self.worker.version_id = setup.pool_version_id
        if self.worker.state in (Worker.State.READY, Worker.State.FAILED):
            self.worker.state = Worker.State.STARTING
        return setup

    def _adopt_node(self, job: LiveJob, task: LiveTask, receipt: dict[str, Any]) -> Allocation | None:
        pass_state, attempt_id = self.pass_state, receipt["allocation"]["attempt_id"]
        if task.attempt and task.attempt.id > attempt_id:
            return None
        if not task.attempt or task.attempt.id < attempt_id:
            attempts.advance(job, task, pass_state)  # Charges any failure of the earlier attempt to the task's budget.
            if task.ended:
                return None
            self._advance_to_attempt(job, task, receipt["attempt"])
            self._add_attempt(task, attempt_id, receipt["attempt"])
            task.row.outdated_attempt, task.row.priority = receipt.get("outdated_attempt", 0), job.row.priority
        assert task.attempt
        node = receipts.row_from(Allocation, receipt["allocation"] | {"task_id": task.row.id})
        is_stopped = task.ended or any(other.desired == Want.STOP for other in task.nodes)
        node.desired = Want.STOP if is_stopped else node.desired
        node.save(force_insert=True)
        if len(task.nodes) + 1 == task.spec.num_nodes and not task.ended:
            task.move(TaskState.ACTIVE)
            task.attempt.ended_at, task.attempt.end_reason, task.attempt.end_message = None, "", ""
            task.attempt.interruption = EndReason.WORKER_LOST if is_stopped else ""
            task.attempt.interrupted_on = self.worker.name * is_stopped
            pass_state.add_event(
                job, task, f"Attempt {task.attempt.number} began after the backup, and has been adopted."
            )
        return node

    def _advance_to_attempt(self, job: LiveJob, task: LiveTask, number: int) -> None:
        """Puts the job in the state that it had just before attempt `number` of this task began."""
        pass_state = self.pass_state
        job.row.admitted, job.row.held = True, False
        for earlier in () if job.is_group else job.tasks[: task.row.stage]:
            infer_success(job, earlier, pass_state, "a later task has started")
        if job.is_group:  # The group has started, so its first task no longer requests room for all members.
            first = job.tasks[0].row
            first.shape_id = shape_of(
                first.pool_id, replace(first.shape.request, parts=first.shape.request.parts[:1])
            ).id
        for member in job.tasks if job.is_group else [task]:
            if member.row.state == TaskState.BLOCKED:
                member.move(TaskState.QUEUED)
        for node in task.nodes:
            pass_state.set_desired(node, Want.STOP)
        if task.attempt and not task.attempt.ended_at:
            task.attempt.ended_at = task.attempt.started_at or pass_state.now
            task.attempt.end_reason = EndReason.EVICTED
            task.attempt.end_message, task.row.running_since = "A later attempt took its place after the backup.", None
        if task.row.state != TaskState.QUEUED:
            task.move(TaskState.QUEUED)
        pass_state.save()
        # Delete attempts numbered `number` or higher. They were prefetched and returned unstarted, after which the old
        # server reused their numbers.
        Attempt.objects.filter(task=task.row.id, number__gte=number).delete()

    def _add_attempt(self, task: LiveTask, attempt_id: int, number: int) -> None:
        """Creates the attempt as ended, so that the scheduler ignores it until all of its nodes have been adopted."""
        now = self.pass_state.now
        ending = {"ended_at": now, "end_reason": EndReason.EVICTED, "end_message": INCOMPLETE}
        attempt = Attempt.objects.create(id=attempt_id, task=task.row, number=number, created_at=now, **ending)
        task.attempt, task.nodes, task.row.attempt_count = self.pass_state.changes.track(attempt), [], number


def _pool_setups(worker: Worker) -> QuerySet[Allocation]:
    return Allocation.objects.filter(worker=worker, purpose=Allocation.Purpose.POOL_SETUP)


def _rewind_readers(node: Allocation) -> None:
    """Makes usage metering and log forwarding see this allocation. They read in id order, and may be past its id."""
    if (Meter.objects.aggregate(last=Max("worker"))["last"] or 0) > (node.worker_id or 0):
        Meter.objects.get_or_create(worker_id=node.worker_id or 0)
    Meter.objects.filter(worker=node.worker_id, last_allocation__gte=node.id).update(last_allocation=node.id - 1)
    for row in Forwarding.objects.filter(last_allocation__gte=node.id):
        row.open_logs[str(node.id)] = 0
        row.save(update_fields=["open_logs"])
