"""Takes one task through its attempts: starts one, applies its nodes' reports, and then retries or ends the task."""

from dataclasses import replace
from datetime import datetime, timedelta

from jobs.models import Allocation, Attempt, UnsavedOutput
from jobs.outputs import unsaved
from jobs.planner import recovery
from jobs.planner.placement import Placement
from jobs.routing.shapes import shape_of
from jobs.scheduler import workers
from jobs.scheduler.state import AttemptResult, LiveJob, LiveTask, PassState
from jobs.states import EndReason, Status, TaskState
from pools.ports import take_master_port
from skyweb.base.db import bulk
from skyweb.base.wording import listed
from skyweb.protocol import LIVE, Cause, Phase, Want

# The base priority of a group's member that is queued for another attempt, and of a task whose saved environments were
# out of date. It is above any that a user can set.
RESTART_PRIORITY = 10_000
NOT_THE_WORKERS = (Cause.DISPLACED, Cause.UNSAVED)  # Failures that another job or the server has caused.


def start(starts: list[tuple[LiveJob, LiveTask, list[Placement]]], pass_state: PassState) -> None:
    """Creates an attempt for each task, with an allocation for each of its placements."""
    new = [
        Attempt(task_id=task.row.id, number=task.row.attempt_count + 1, created_at=pass_state.now)
        for _, task, _ in starts
    ]
    bulk.insert(new)
    for (job, task, placements), attempt in zip(starts, new, strict=True):
        _stop_nodes(task, pass_state)  # The previous attempt may still be running on a lost worker. It must stop now.
        task.move(TaskState.ACTIVE)
        task.attempt, task.row.attempt_count = attempt, attempt.number
        task.row.priority = job.row.priority
        task.nodes = [
            _allocate(task, rank, placement, len(placements), pass_state) for rank, placement in enumerate(placements)
        ]
        # The time is part of the start, so that the jobs of two servers on one machine seldom get the same port.
        machines = [placement.room.used_ports for placement in placements]
        master_port = take_master_port(machines, attempt.id + pass_state.now.microsecond)
        for node in task.nodes:
            node.master_port = master_port
        job.row.wait_reason = _starting_text(task, pass_state)
        pass_state.add_event(job, task, job.row.wait_reason, "SUBMITTED STARTING" if attempt.number == 1 else "")
    for job, task, _ in starts:
        _share_addresses(job, task, pass_state)


def advance(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Updates the task from its nodes' reports and the state of their workers."""
    if task.row.state in (TaskState.RESTING, TaskState.QUEUED) and can_resume(task, pass_state):
        _resume(job, task, pass_state)
    if task.row.state == TaskState.ACTIVE and task.nodes[0].cause == Cause.HANDED_BACK:
        _requeue_prefetched(job, task, pass_state)
    if task.row.state == TaskState.ACTIVE:
        _record_start(job, task, pass_state)
        _coordinate_nodes(job, task, pass_state)
        if _all_nodes_done(task, pass_state):
            _finish_attempt(job, task, pass_state)
    if task.row.state == TaskState.RESTING:
        _wait_to_retry(job, task, pass_state)


def stop(job: LiveJob, task: LiveTask, pass_state: PassState, reason: EndReason, message: str) -> None:
    """Tells the task's nodes to stop, and ends the task if all have ended or are lost. Call it until the task ends."""
    if task.ended:
        return
    if task.row.state == TaskState.ACTIVE:
        _record_start(job, task, pass_state)
        if not task.row.stopping:
            task.row.stopping = True
            pass_state.add_event(job, task, f"Stopping on {_workers_text(task, pass_state)}.", "CANCELLING")
        _stop_nodes(task, pass_state)
        if not _all_nodes_done(task, pass_state):
            return
    end_now(job, task, pass_state, reason, message)


def end_now(job: LiveJob, task: LiveTask, pass_state: PassState, reason: EndReason, message: str) -> None:
    """Ends the task and its attempt without waiting for the nodes to stop."""
    if task.row.state == TaskState.ACTIVE:
        _end_attempt(task, pass_state, reason, message)
    if not task.ended:
        end_task(job, task, pass_state, reason, message)


def end_task(
    job: LiveJob, task: LiveTask, pass_state: PassState, reason: EndReason, message: str, exit_code: int | None = None
) -> None:
    _stop_nodes(task, pass_state)
    task.move(TaskState.ENDED)
    task.row.end_reason, task.row.ended_at, task.row.exit_code = reason, pass_state.now, exit_code
    task.row.failure_reason = "" if reason == EndReason.SUCCEEDED else message
    callback = "FAILED" if task.row.status.startswith("FAILED") else task.row.status.value
    if task.row.status == Status.CANCELLED and not task.row.stopping:
        callback = "CANCELLING CANCELLED"
    pass_state.add_event(job, task, message, callback)


def can_resume(task: LiveTask, pass_state: PassState) -> bool:
    """Whether the task's last attempt ended as WORKER_LOST, but can be reopened as its workers have reported again."""
    if not task.attempt or task.attempt.end_reason != EndReason.WORKER_LOST:
        return False
    if all(node.ended and _end_of(node, pass_state).succeeded for node in task.nodes):
        return True  # Every node succeeded before an order to stop could reach it.
    node = task.nodes[0]
    if len(task.nodes) > 1 or node.desired == Want.STOP or node.cause == Cause.VANISHED:
        return False
    return node.ended or not pass_state.worker(node.worker_id).is_lost_or_gone


def set_timer(job: LiveJob, at: datetime) -> None:
    """Makes the job due no later than `at`."""
    job.row.due_at = min(at, job.row.due_at or at)


def _allocate(task: LiveTask, rank: int, placement: Placement, nodes: int, pass_state: PassState) -> Allocation:
    assert task.attempt
    worker, share = pass_state.worker(placement.room.worker_id), placement.share
    worker.revision += 1
    node = Allocation(
        job_id=task.row.job_id,
        task_id=task.row.id,
        attempt_id=task.attempt.id,
        rank=rank,
        worker_id=worker.id,
        pool_version_id=worker.version_id,
        address=worker.address,
        alternative=placement.alternative,
        cpus=share.cpus,
        memory=share.memory,
        gpus=list(share.gpus),
        gpu_fraction=share.gpu_fraction,
        whole_worker=share.whole_worker,
        ports=list(map(list, share.ports)),
        lane=placement.lane,
        desired=Want.RUN if nodes == 1 else Want.SETUP,
    )
    pass_state.add(node)
    return node


def _share_addresses(job: LiveJob, started: LiveTask, pass_state: PassState) -> None:
    """Gives each node of a multi-node task, or of a group, the addresses of all the nodes."""
    if not job.is_group and len(started.nodes) == 1:
        return
    members = job.tasks if job.is_group else [started]
    peers = {task.row.name: [node.address for node in task.nodes] for task in members}
    for task in members:
        for node in task.nodes:
            if not node.ended and node.peers != peers:
                node.peers = peers
                pass_state.worker(node.worker_id).revision += 1
    if job.is_group and started.row.stage == 0 and started.row.attempt_count == 1:
        # The group's first task was queued with a shape that covered every member. Give it a shape for itself alone,
        # because a member that needs another attempt is queued on its own.
        request = started.row.shape.request
        started.row.shape_id = shape_of(started.row.pool_id, replace(request, parts=request.parts[:1])).id


def _record_start(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Marks the attempt as running once any of its nodes has started."""
    assert task.attempt
    started_at = min((node.started_at for node in task.nodes if node.started_at), default=None)
    if started_at and not task.attempt.started_at:
        task.attempt.started_at = task.row.running_since = started_at
        task.row.started_at = task.row.started_at or started_at
        callback = "STARTED" if task.attempt.number == 1 else "RECOVERED"
        if 0 < task.row.outdated_attempt == task.attempt.number - 1:
            callback = ""
        pass_state.add_event(
            job, task, f"Attempt {task.attempt.number} is running on {_workers_text(task, pass_state)}.", callback
        )
        for node in task.nodes:
            if node.started_at:
                workers.record_launch(pass_state.worker(node.worker_id), pass_state)
            if task.row.setup_key:
                keys = filter(None, (task.row.setup_key, task.row.workdir_key))
                pass_state.warmed.update((key, node.worker_id or 0) for key in keys)
    elif not started_at:
        job.row.wait_reason = _starting_text(task, pass_state)


def _coordinate_nodes(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Stops all nodes if one has failed, is lost or is evicted. Otherwise starts `run` once all finish `setup`."""
    attempt = task.attempt
    assert attempt
    for node in task.nodes:
        worker = pass_state.worker(node.worker_id)
        if node.ended or attempt.interruption:
            continue
        # A single-node attempt on a lost worker is not told to stop. It continues if the worker returns before the next
        # attempt starts.
        if worker.is_lost_or_gone and len(task.nodes) > 1:
            attempt.interruption, attempt.interrupted_on = EndReason.WORKER_LOST, worker.name
        elif worker.must_evict(pass_state.now) and node.desired != Want.STOP:
            attempt.interruption, attempt.interrupted_on = EndReason.EVICTED, worker.name
            why = worker.effective_notice or (worker.drain_reason and f"Reason: {worker.drain_reason}")
            pass_state.add_event(job, task, f"Worker {worker} is being drained; stopping the attempt. {why}".strip())
    if attempt.interruption or any(node.ended and not _end_of(node, pass_state).succeeded for node in task.nodes):
        _stop_nodes(task, pass_state)
    elif all(node.observed >= Phase.READY for node in task.nodes):
        for node in task.nodes:
            pass_state.set_desired(node, Want.RUN)


def _finish_attempt(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Ends an attempt whose nodes are all done, and then either ends the task or schedules another attempt."""
    assert task.attempt
    row, policy = task.row, task.spec.recovery
    ends = [_end_of(node, pass_state) for node in task.nodes]
    outcome = recovery.attempt_outcome(ends, task.attempt.interruption, task.attempt.interrupted_on)
    _end_attempt(task, pass_state, outcome.reason, outcome.message)
    counts = recovery.FailureCounts(
        row.errors, row.evictions, row.launch_failures, tuple(row.lost_workers), row.outdated_attempt
    )
    excused = any(_is_excused(node, pass_state) for node in task.nodes)
    decision = recovery.decide(outcome, counts, policy, row.attempt_count, excused)
    if outcome.reason == EndReason.RUN_FAILED and _only_lacks_save(task):
        decision = recovery.Decision(counts, outcome.message)
    row.errors, row.evictions = decision.counts.errors, decision.counts.evictions
    row.launch_failures, row.lost_workers = decision.counts.launch_failures, list(decision.counts.lost_workers)
    row.outdated_attempt = decision.counts.outdated_attempt
    for node in task.nodes:
        if node.cause == Cause.LAUNCH_FAILED:
            workers.record_launch(
                pass_state.worker(node.worker_id), pass_state, failure=node.detail or "no cause given"
            )
    _record_result(job, task, outcome, pass_state)
    if decision.retry_in is None:
        pairs = zip(task.nodes, ends, strict=True)
        if failed := [(end.at, node) for node, end in pairs if end.worker == outcome.worker and not end.succeeded]:
            _, first = min(failed, key=lambda pair: pair[0])
            row.error_line, row.failed_on_id = first.error_line, first.worker_id
        end_task(job, task, pass_state, outcome.reason, decision.message, outcome.exit_code)
        return
    task.move(TaskState.RESTING)
    row.retry_at = pass_state.now + timedelta(seconds=decision.retry_in)
    if is_outdated := outcome.reason == EndReason.OUTDATED:
        # The task is not at fault, so it loses neither its turn for its workers nor any of its time limit.
        row.priority, row.ran_for = RESTART_PRIORITY, max(0, row.ran_for - _running_time(task.attempt))
    row.aversions = {
        str(node.worker_id): recovery.aversion(outcome.reason, policy)
        for node, end in zip(task.nodes, ends, strict=True)
        if end.worker == outcome.worker or policy.strategy == "FAILOVER" or is_outdated
    }
    pass_state.add_event(job, task, decision.message, "" if is_outdated else "RECOVERING")


def _record_result(job: LiveJob, task: LiveTask, outcome: recovery.Outcome, pass_state: PassState) -> None:
    """Keeps what the attempt says about its worker. Where several nodes run together, one can make the others fail."""
    succeeded = outcome.reason == EndReason.SUCCEEDED
    is_expected = outcome.exit_code in task.spec.recovery.recover_on_exit_codes
    failed = outcome.reason in recovery.TASK_ERRORS and not is_expected and task.nodes[0].cause not in NOT_THE_WORKERS
    if (succeeded or failed) and len(task.nodes) == 1 and not job.is_group:
        pass_state.results.append(AttemptResult(job, task.row.stage, task.nodes[0], succeeded))


def _only_lacks_save(task: LiveTask) -> bool:
    """Whether the task's result is whole, but still on its workers. Another attempt would make them delete it."""
    unsuccessful = [node for node in task.nodes if not node.end("").succeeded]
    if any(node.cause != Cause.UNSAVED for node in unsuccessful):
        return False
    return unsaved.kept(allocation__in=unsuccessful).exists()


def _is_excused(node: Allocation, pass_state: PassState) -> bool:
    """Whether the node's failure does not count against the task, because other jobs filled the worker's disk."""
    if node.cause == Cause.DISPLACED:
        displaced = Allocation.objects.filter(job=node.job_id, task=node.task_id, rank=node.rank, cause=node.cause)
        return displaced.count() <= recovery.MAX_DISPLACEMENTS
    if node.cause != Cause.NO_ROOM:
        return False
    worker = pass_state.worker(node.worker_id)
    if worker.unhealthy or worker.id in pass_state.kept_until:
        return True
    return worker.allocations.filter(observed__in=LIVE).exclude(attempt=None).exists()


def _requeue_prefetched(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Requeues a prefetched task that its agent returned without starting it. Nothing ran, so deletes the attempt."""
    assert task.attempt
    workers_text = _workers_text(task, pass_state)
    Attempt.objects.filter(id=task.attempt.id).delete()
    task.move(TaskState.QUEUED)
    task.attempt, task.nodes, task.row.attempt_count = None, [], 0
    pass_state.add_event(job, task, f"Queued again: it was next on {workers_text}, but did not start.")


def _wait_to_retry(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Queues a task that is between attempts, unless it must still wait for its backoff or for a lost worker."""
    assert task.row.retry_at and task.attempt
    if task.spec.recovery.exclusive and (unconfirmed := [node for node in task.nodes if not node.ended]):
        names = listed(pass_state.worker(node.worker_id).name for node in unconfirmed)
        job.row.wait_reason = (
            f"The task is exclusive, and attempt {task.attempt.number} may still be running on lost worker {names};"
            " waiting for that worker to return or be removed."
        )
    elif awaited := _awaited_output(task, pass_state):
        job.row.wait_reason = (
            f"Waiting for lost worker {awaited.worker}, since another attempt would discard what it has not saved."
            f" {awaited.terms} To go on without it:"
            f" `skyweb pool remove {awaited.worker.pool} {awaited.worker} --discard-unsaved`."
        )
        set_timer(job, awaited.worker_kept_until)
    elif task.row.retry_at > pass_state.now:
        until = f"{task.row.retry_at:%Y-%m-%d %H:%M:%S} UTC"
        job.row.wait_reason = f"Waiting until {until} to try again: {task.attempt.end_message}"
        set_timer(job, task.row.retry_at)
    else:
        task.move(TaskState.QUEUED)
        if job.is_group:
            # The group's other members keep their workers while this task waits. If it queued behind a job that needs
            # those workers, the two would deadlock, so it gets a priority above all ordinary tasks. Among restarting
            # members the one with the newest attempt goes first, because it is known to fit beside the other running
            # groups.
            task.row.priority = RESTART_PRIORITY + task.attempt.id % 10**9


def _awaited_output(task: LiveTask, pass_state: PassState) -> UnsavedOutput | None:
    """Returns an output on a lost, rented machine that the task waits for. Gives up any that cannot complete it."""
    assert task.attempt
    silent = [node for node in task.nodes if not node.ended and node.worker_id in pass_state.kept_until]
    if not silent or not (rows := list(unsaved.kept(allocation__in=silent).in_place())):
        return None
    can_succeed = task.attempt.end_reason == EndReason.WORKER_LOST and not any(
        not node.end("").succeeded if node.ended else len(task.nodes) == 1 and node.desired == Want.STOP
        for node in task.nodes
    )
    first = min(rows, key=lambda row: row.since)
    if can_succeed and first.worker_kept_until > pass_state.now:
        return first
    outcome = unsaved.Outcome.EXPIRED if can_succeed else unsaved.Outcome.UNWANTED
    unsaved.close(unsaved.kept(allocation__in=silent).in_place(), outcome, pass_state.now)
    pass_state.forget_kept()
    return None


def _resume(job: LiveJob, task: LiveTask, pass_state: PassState) -> None:
    """Reopens an attempt that had ended as WORKER_LOST, and stops counting that loss against the task's budget."""
    attempt, row = task.attempt, task.row
    assert attempt
    task.move(TaskState.ACTIVE)
    row.ran_for -= _running_time(attempt)
    row.running_since, row.lost_workers = attempt.started_at, row.lost_workers[:-1]
    attempt.ended_at, attempt.end_reason, attempt.end_message = None, "", ""
    message = f"Back in contact with {_workers_text(task, pass_state)}; attempt {attempt.number} still counts."
    pass_state.add_event(job, task, message, "RECOVERED")


def _end_attempt(task: LiveTask, pass_state: PassState, reason: EndReason, message: str) -> None:
    attempt = task.attempt
    assert attempt
    # A node on a lost worker counts as running until that worker was last heard from.
    last = max(node.ended_at or pass_state.worker(node.worker_id).last_seen for node in task.nodes)
    attempt.ended_at = min(pass_state.now, max(last, attempt.started_at or attempt.created_at))
    attempt.end_reason, attempt.end_message = reason, message
    task.row.ran_for += _running_time(attempt)
    task.row.running_since = None


def _running_time(attempt: Attempt) -> float:
    if not attempt.started_at or not attempt.ended_at:
        return 0
    return max(0, (attempt.ended_at - attempt.started_at).total_seconds())


def _all_nodes_done(task: LiveTask, pass_state: PassState) -> bool:
    return all(node.ended or pass_state.worker(node.worker_id).is_lost_or_gone for node in task.nodes)


def _stop_nodes(task: LiveTask, pass_state: PassState) -> None:
    for node in task.nodes:
        pass_state.set_desired(node, Want.STOP)


def _end_of(node: Allocation, pass_state: PassState) -> recovery.NodeEnd:
    return node.end(pass_state.worker(node.worker_id).name)


def _starting_text(task: LiveTask, pass_state: PassState) -> str:
    if task.nodes[0].lane:
        return f"Next in line on {_workers_text(task, pass_state)}."
    return f"{'Starting again' if task.row.attempt_count > 1 else 'Starting'} on {_workers_text(task, pass_state)}."


def _workers_text(task: LiveTask, pass_state: PassState) -> str:
    names = listed(pass_state.worker(node.worker_id).name for node in task.nodes)
    return f"workers {names}" if len(task.nodes) > 1 else f"worker {names}"
