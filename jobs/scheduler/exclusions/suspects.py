"""Keeps an array off the workers that it suspects or blames.

Arrays share a shape with their owner's other jobs, which such a worker may still run. So an array gets a shape of its
own, but only when a plan first gives one of its members to a worker that is paused for it.
"""

import math
from collections import Counter
from dataclasses import replace

from jobs.access import members_of
from jobs.models import Job, Shape, Suspicion, Task
from jobs.planner import suspicion
from jobs.planner.placement import fits_a_node
from jobs.planner.request import Request
from jobs.routing.shapes import shape_of
from jobs.scheduler import queries
from jobs.scheduler.exclusions.base import Exclusion
from jobs.scheduler.state import LiveJob, PassState
from jobs.scheduler.suspects.records import ArrayTask
from jobs.states import TaskState
from pools.models import Pool, Worker, WorkerStatus
from skyweb.base.wording import listed


class SuspectExclusions:
    def __init__(self, pool: Pool, pass_state: PassState) -> None:
        self.pool, self.pass_state = pool, pass_state
        self.planned_workers: set[int] = set()  # The ids of the workers that this pass's plan gives a task.
        self._max_starts: dict[ArrayTask, dict[int, float]] = {}
        self._started = Counter[tuple[ArrayTask, int]]()
        self._to_separate: set[tuple[ArrayTask, Shape]] = set()

    def of(self, request: Request) -> list[Exclusion]:
        if not (task := request.array):
            return []
        rows, workers = self.pass_state.suspicions.of(task), self.pass_state.workers
        held = [rows[worker_id] for worker_id, left in self._max_starts_of(task, request).items() if not left]
        self.pass_state.suspected_workers.update(row.worker_id for row in held if suspicion.is_paused(row))
        exclusions = []
        if waiting := [row.worker_id for row in held if not row.blamed_on]:
            names = listed((workers[one].name for one in waiting), 3)
            note = f"Its array has just failed on worker {names}, and first has to succeed on another."
            exclusions.append(Exclusion(frozenset(waiting), note, "the array has just failed there"))
        for row in held:
            if row.blamed_on:
                worker = workers[row.worker_id]
                note = (
                    f"Its array keeps off worker {worker}: {row.verdict}."
                    f" `skyweb pool undrain {self.pool} {worker}` ends that."
                )
                exclusions.append(Exclusion(frozenset([worker.id]), note, f"the array keeps off it: {row.verdict}"))
        return exclusions

    def admits(self, job: LiveJob, stage: int, shape: Shape, worker_id: int) -> bool:
        """Whether a member may start on the worker that a plan has given it. If so, it counts as started."""
        task = job.row.array_number, stage
        if not (row := self.pass_state.suspicions.of(task).get(worker_id)):
            return True
        max_starts = self._max_starts_of(task, shape.request).get(worker_id, math.inf)
        if self._started[task, worker_id] < max_starts:
            self._started[task, worker_id] += 1
            if max_starts < math.inf and suspicion.is_paused(row):
                row.probes, row.probed_at = row.probes + 1, self.pass_state.now
            return True
        worker = self.pass_state.workers[worker_id]
        shape.wait_reason = shape.wait_reason or f"Waiting a moment, since a job has just failed on worker {worker}."
        if suspicion.is_paused(row):
            self.pass_state.run_again = True
            if not shape.request.array:
                self._to_separate.add((task, shape))
        return False

    def separate_arrays(self) -> None:
        """Moves each array that `admits` has kept off a paused worker to a shape of its own."""
        for (array, stage), shape in self._to_separate:
            self.pass_state.save()
            stored = Shape.objects.get(id=shape.id).request  # This pass may have changed the request in memory.
            own = shape_of(self.pool.id, replace(stored, array=(array, stage)))
            members = Job.objects.filter(members_of([array]), ended_at=None)
            tasks = Task.objects.filter(job__in=members, stage=stage, shape=shape)
            tasks.exclude(state=TaskState.ENDED).update(shape=own)
            members.filter(queued_as=shape, tasks__shape=own, tasks__state=TaskState.QUEUED).update(queued_as=own)

    def _max_starts_of(self, task: ArrayTask, request: Request) -> dict[int, float]:
        """Returns how many members the pool's suspected workers may start in this pass, by worker id."""
        if task not in self._max_starts:
            rows, now = self.pass_state.suspicions.of(task), self.pass_state.now
            workers = self.pass_state.workers_of(self.pool.id) if rows else []
            held = [row for worker in workers if (row := rows.get(worker.id)) and suspicion.may_hold_back(row, now)]
            self._max_starts[task] = {}
            if held:
                running = queries.running_members(*task)
                peers = self._peers(request, workers, held, running)
                for row in held:
                    max_starts = suspicion.max_starts(row, row.worker_id, running[row.worker_id], peers, now)
                    self._max_starts[task][row.worker_id] = max_starts
        return self._max_starts[task]

    def _peers(
        self, request: Request, workers: list[Worker], held: list[Suspicion], running: Counter[int]
    ) -> suspicion.Peers:
        rooms, paused = self.pass_state.rooms, {row.worker_id for row in held if suspicion.is_paused(row)}
        ids, will_run = set(), False
        for worker in workers:
            if worker.id in paused or not _is_in_service_soon(worker):
                continue
            if not worker.token_digest or fits_a_node(request, rooms[worker.id].emptied()):
                ids.add(worker.id)
                is_free = not self.pass_state.takes_jobs(worker) or fits_a_node(request, rooms[worker.id])
                will_run |= is_free or worker.id in self.planned_workers
        unblamed = sum(row.worker_id in paused and not row.blamed_on for row in held)
        return suspicion.Peers(frozenset(ids), any(running[one] for one in ids), will_run, unblamed)


def _is_in_service_soon(worker: Worker) -> bool:
    status = worker.status
    is_reconnecting = status == WorkerStatus.NOT_READY and not worker.connected
    return is_reconnecting or status in (WorkerStatus.READY, WorkerStatus.STARTING, WorkerStatus.PROVISIONING)
