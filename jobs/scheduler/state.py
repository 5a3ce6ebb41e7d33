"""The rows that one pass works on. The pass changes them in memory, and `PassState.save` writes what has changed."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from jobs.models import Allocation, Attempt, Event, Job, Shape, Submission, Task
from jobs.outputs import awaiting, unsaved
from jobs.scheduler import queries
from jobs.scheduler.suspects.records import Suspicions
from jobs.states import ALLOWED_TRANSITIONS, TaskState
from pools.capacity import Room
from pools.maintenance.coverage import Drains
from pools.maintenance.queries import all_drains
from pools.models import PoolEvent, PoolVersion, Worker, WorkerStatus
from pools.workers.rooms import load_rooms
from skyweb.base.db import bulk
from skyweb.protocol import LIVE, Want
from skyweb.spec.values import TaskSpec

BATCH_SIZE = 500  # The most due jobs that a pass loads at a time, and the most tasks that it starts in one pool.


@dataclass
class LiveTask:
    """A task's row, with its spec and its latest attempt."""

    row: Task
    spec: TaskSpec
    attempt: Attempt | None = None  # The latest attempt, which may have ended.
    nodes: list[Allocation] = field(default_factory=list)  # The latest attempt's allocations, by rank.

    @property
    def ended(self) -> bool:
        return self.row.state == TaskState.ENDED

    def move(self, state: TaskState) -> None:
        assert state in ALLOWED_TRANSITIONS[TaskState(self.row.state)], (
            f"{self.row} cannot go from {self.row.state} to {state}"
        )
        self.row.state = state


@dataclass
class LiveJob:
    """A job's row, with its submission and its tasks by stage."""

    row: Job
    submission: Submission
    tasks: list[LiveTask] = field(default_factory=list)

    @property
    def is_group(self) -> bool:
        return self.submission.spec.kind == "group"

    @property
    def is_member(self) -> bool:
        """Whether the job belongs to an array, perhaps as the retry of one member."""
        return self.submission.is_array or bool(self.row.member_of_id)


class AttemptResult(NamedTuple):
    """An attempt on one worker that has succeeded, or has failed with an error of its task."""

    job: LiveJob
    stage: int
    node: Allocation
    succeeded: bool


class PassState:
    """All live pools and workers, and the jobs that the pass has loaded so far. `changes` tracks each of these rows."""

    def __init__(self, now: datetime) -> None:
        self.now = now
        self.changed = False
        # Set this to start the next pass at once, after a change that this pass will not act on.
        self.run_again = False
        self.changes = bulk.Changes()
        self.jobs: dict[int, LiveJob] = {}
        self.pools = {pool.id: self.changes.track(pool) for pool in queries.live_pools()}
        self.drains = Drains(all_drains())
        live = queries.live_workers()
        self.workers = {worker.id: self.changes.track(worker) for worker in live}
        self.starting_workers = [
            worker for worker in live if worker.state in (Worker.State.PROVISIONING, Worker.State.STARTING)
        ]
        self.silent_workers: set[int] = set()  # The ids of workers that have missed heartbeats. They get no new jobs.
        self.waiting_shapes: defaultdict[int, list[Shape]] = defaultdict(list)  # By pool id.
        self.allowances: dict[int, int] = {}  # Shape id -> how many of its tasks the pool may add workers for.
        # (worker id, user id) for each callback that keeps other users off a worker, by running or by waiting for it.
        self.callback_holds: list[tuple[int, int]] = []
        # The loaded tasks whose attempt had not ended at the time of loading. This pass may have ended it since.
        self.active_tasks: list[tuple[LiveJob, LiveTask]] = []
        self.warmed: set[tuple[int, int]] = set()  # (key, worker id) for each Warmth that `save` is to record.
        self.results: list[AttemptResult] = []  # Of the attempts that this pass has ended.
        self.suspicions = Suspicions(self.workers, self.changes, now)
        self.suspected_workers: set[int] = set()  # The ids of the workers that are paused for a waiting array.
        self._versions: dict[int, PoolVersion] = {}
        self._submissions: dict[int, Submission] = {}
        self._new_rows: defaultdict[type, list[Event | PoolEvent | Allocation]] = defaultdict(list)

    def load_due(self) -> list[LiveJob]:
        return self._load(queries.due_jobs(self.now, BATCH_SIZE))

    def load(self, job_ids: Collection[int]) -> None:
        self._load(list(queries.jobs_by_id(set(job_ids) - set(self.jobs)).values()))

    @cached_property
    def rooms(self) -> dict[int, Room]:
        """Each live worker's Room, by worker id. The planner updates the rooms as it starts tasks."""
        return load_rooms(list(self.workers.values()))

    @cached_property
    def has_one_user_workers(self) -> bool:
        """Whether any worker takes one user at a time."""
        return any(worker.one_user_at_a_time for worker in self.workers.values())

    @cached_property
    def kept_until(self) -> dict[int, datetime]:
        """For each worker that holds an unsaved output, by id, the time until which it must not be removed."""
        return unsaved.workers_kept_until()

    @cached_property
    def awaiting_saves(self) -> set[int]:
        """The ids of the retries that wait for their originals' last saves."""
        return awaiting.waiting_jobs()

    @cached_property
    def unconfirmed_tries(self) -> dict[int, tuple[int, str]]:
        """By a retry's id, an earlier try that may still be running, and the name of its worker."""
        nodes = Allocation.objects.filter(observed__in=LIVE, purpose=Allocation.Purpose.NODE)
        rows = nodes.values_list("job__latest_try", "job", "worker__name")
        return {retry_id: (job_id, worker) for retry_id, job_id, worker in rows if retry_id}

    def forget_kept(self) -> None:
        """Makes `kept_until` be read again, after this pass has changed the records of unsaved outputs."""
        vars(self).pop("kept_until", None)

    def is_kept(self, worker: Worker) -> bool:
        return self.kept_until.get(worker.id, self.now) > self.now

    def worker(self, worker_id: int | None) -> Worker:
        """Returns the worker with that id. A GONE worker is read from the database, and changes to it are not saved."""
        assert worker_id is not None
        return self.workers.get(worker_id) or Worker.objects.get(id=worker_id)

    def version(self, version_id: int) -> PoolVersion:
        if version_id not in self._versions:
            self._versions[version_id] = self.changes.track(queries.pool_version(version_id))
        return self._versions[version_id]

    def workers_of(self, pool_id: int) -> list[Worker]:
        workers = self.workers.values()
        return [worker for worker in workers if worker.pool_id == pool_id and worker.state != Worker.State.GONE]

    def takes_jobs(self, worker: Worker) -> bool:
        return worker.status == WorkerStatus.READY and worker.id not in self.silent_workers

    def set_desired(self, allocation: Allocation, want: Want) -> None:
        """Tells the allocation's worker what to do next. `desired` only moves forward, from SETUP to RUN to STOP."""
        if allocation.desired < want and not allocation.ended:
            allocation.desired = want
            self.worker(allocation.worker_id).revision += 1

    def add_event(self, job: LiveJob, task: LiveTask | None, message: str, callback: str = "") -> None:
        """Adds an Event to the job's history. Call it after the change, since it records the current status.

        `callback` lists the event names, separated by spaces, for which the task's event_callback is to run.
        """
        status, task_id = (task.row.status, task.row.id) if task else (job.row.status, None)
        self.add(Event(job_id=job.row.id, task_id=task_id, at=self.now, status=status, message=message))
        if task and task.spec.event_callback:
            for name in callback.split():
                purpose = Allocation.Purpose.CALLBACK
                self.add(Allocation(purpose=purpose, job_id=job.row.id, task_id=task_id, callback_event=name))

    def add_worker_event(self, worker: Worker, message: str) -> None:
        self.add(PoolEvent(pool_id=worker.pool_id, worker_id=worker.id, at=self.now, message=message))

    def add(self, row: Event | PoolEvent | Allocation) -> None:
        """Queues a new row, which `save` inserts."""
        self._new_rows[type(row)].append(row)

    def save(self) -> None:
        self.changed |= self.changes.save() | bool(self._new_rows)
        while self._new_rows:
            bulk.insert(self._new_rows.popitem()[1])
        self.suspicions.delete_lapsed()
        if self.warmed:
            queries.record_warmth(self.warmed, self.now)
            self.warmed = set()

    def _load(self, jobs: list[Job]) -> list[LiveJob]:
        if not jobs:
            return []
        missing = {job.submission_id for job in jobs} - set(self._submissions)
        self._submissions |= queries.submissions_by_id(missing)
        track = self.changes.track
        loaded = {job.id: LiveJob(track(job), self._submissions[job.submission_id]) for job in jobs}
        tasks = {}
        for row in queries.tasks_of(loaded):
            job = loaded[row.job_id]
            tasks[row.id] = LiveTask(track(row), job.submission.spec.tasks[row.stage])
            job.tasks.append(tasks[row.id])
        if tried := [task_id for task_id, task in tasks.items() if task.row.attempt_count]:
            latest = queries.latest_attempts(tried)
            for attempt in latest:
                task = tasks[attempt.task_id]
                task.attempt = track(attempt)
                if not attempt.ended_at:
                    self.active_tasks.append((loaded[task.row.job_id], task))
            for node in queries.nodes_of([attempt.id for attempt in latest]):
                tasks[node.task_id or 0].nodes.append(track(node))
        self.jobs |= loaded
        return list(loaded.values())
