"""The schemas of jobs, tasks and events, and the functions that fill them. The API and the pages share them."""

from datetime import datetime

from django.db.models import F
from typing_extensions import TypedDict

from jobs import startup
from jobs.listing import arrays
from jobs.listing.progress import JobProgress, JobSet, hold_reason, progress_of
from jobs.logs import files as log_files
from jobs.models import Allocation, Event, Job, Submission, Task
from jobs.outputs import status as output_status
from jobs.outputs import unsaved
from jobs.routing.shapes import part_of
from jobs.usage.meter import cost_of
from pools.capacity import Need
from pools.ports import addresses_of, parse_ports
from skyweb.spec.values import Accelerator, TaskSpec

# Only this many of a task's latest attempts are shown, because a task that restarts without limit can make a thousand a
# day.
MAX_ATTEMPTS = 100


class NodeOut(TypedDict):
    node: int
    worker: str
    pool_version: int | None
    cpus: float
    memory: float
    gpus: list[int]
    alternative: int
    resources: str
    ports: dict[str, str]  # While the node runs: each declared port or range -> the HOST:PORT at which it is reached.
    exit_code: int | None
    error_line: str | None
    log_size: int
    startup: startup.StartupOut


class AttemptOut(TypedDict):
    attempt: int
    start_at: datetime | None
    end_at: datetime | None
    end_reason: str | None
    end_message: str | None
    nodes: list[NodeOut]


class Outcome(TypedDict, total=False):
    name: str
    status: str
    pool: str
    resources: str
    start_at: datetime | None
    end_at: datetime | None
    job_duration: float
    recovery_count: int
    exit_code: int | None
    failure_reason: str | None
    error_line: str | None  # The line of the failed script's log that best says why.


class TaskOut(Outcome):
    task_id: int
    num_nodes: int
    errors: int
    evictions: int
    lost_workers: list[str]
    ran_in: int | None  # The earlier try in which the task succeeded, if a retry skipped it.
    attempts: list[AttemptOut]


class JobOut(Outcome, total=False):
    job_id: int
    kind: str
    user: str
    workspace: str
    priority: int
    held: bool
    submitted_at: datetime
    pending_reason: str | None
    idle_since: datetime | None
    array: str | None
    array_counts: dict[str, int] | None
    progress: JobProgress | None  # Set in a row that stands for an array.
    rank: int
    sweep: dict[str, str]
    labels: dict[str, str]
    retry_of: int | None


class JobDetail(JobOut):
    yaml: str
    command: str
    git_commit: str
    secret_files: list[str]  # Left out of uploads. Each is a name in the workdir, or an absolute path.
    cost: float | None  # The job's cost so far, in US dollars. None if none of its workers has a price.
    warnings: list[str]
    after: list[int]
    unsaved: list[unsaved.UnsavedOut]
    output_error: str | None  # Why the latest save of $SKYWEB_OUTPUT failed, or what it waits for.
    output_progress: str | None  # Of a long save or restore.
    origin: int | None  # The first of the tries that this job continues.
    latest_try: int | None
    tasks: list[TaskOut]


class JobList(TypedDict):
    jobs: list[JobOut]
    total: int
    total_no_filter: int
    status_counts: dict[str, int]
    next: str | None


class EventOut(TypedDict):
    at: datetime
    status: str
    message: str
    actor: str
    task: str | None


def job_out(job: Job, now: datetime, array_counts: dict[str, int] | None = None) -> JobOut:
    submission = job.submission
    return {
        "job_id": job.id,
        **_outcome(job, now),
        "status": str(arrays.status_of(array_counts) if array_counts else job.status),
        "resources": " | ".join(
            dict.fromkeys(requested_resources(submission, stage) for stage in range(len(submission.spec.tasks)))
        ),
        "kind": submission.spec.kind,
        "user": job.owner.username,
        "workspace": job.workspace.name,
        "priority": job.priority,
        "held": job.held,
        "submitted_at": job.submitted_at,
        "pending_reason": job.pending_reason or None,
        "idle_since": job.idle_since if "RUNNING" in (array_counts or [job.status]) else None,
        "array": job.array_id,
        "array_counts": array_counts,
        "progress": None,
        "rank": job.rank,
        "sweep": submission.sweep_values(job.rank),
        "labels": {key: value for task in submission.spec.tasks for key, value in task.labels.items()},
        "retry_of": job.retry_of_id,
    }


def array_out(member: Job, now: datetime, array: arrays.Summary) -> JobOut:
    """Returns one row for a whole array. The job id, rank and sweep values are those of `member`."""
    progress = progress_of(JobSet([member.array_number]), array.counts, now, array)
    on_hold = array.held and hold_reason(f"A{member.array_number}", array.held, progress["waiting"])
    return {
        **job_out(member, now, array.counts),
        "start_at": array.started_at,
        "end_at": array.ended_at,
        "job_duration": round(array.duration, 3),
        "recovery_count": array.recovery_count,
        "exit_code": array.example.exit_code,
        "failure_reason": array.example.failure_reason or None,
        "error_line": array.example.error_line or None,
        "progress": progress,
        "pending_reason": on_hold or array.example.pending_reason or None,
        "held": bool(array.held),
    }


def job_detail(job: Job, now: datetime) -> JobDetail:
    submission = job.submission
    latest = job.allocations.filter(attempt__number__gt=F("task__attempt_count") - MAX_ATTEMPTS)
    nodes = list(latest.select_related("attempt", "worker", "pool_version").order_by("id"))
    tasks = list(job.tasks.select_related("pool", "output").order_by("stage"))
    output = output_status.of_job(job, tasks)
    startups = startup.of_nodes(job, tasks, nodes, now)
    return {
        **job_out(job, now),
        "yaml": submission.yaml,
        "command": submission.command,
        "git_commit": submission.git_commit,
        "secret_files": submission.secret_files,
        "cost": cost_of(job),
        "warnings": submission.warning_texts,
        "unsaved": unsaved.of_job(job),
        "after": list(submission.after.order_by("id").values_list("id", flat=True)),
        "origin": job.origin_id,
        "latest_try": job.latest_try_id,
        "output_error": output.error or None,
        "output_progress": output.progress or None,
        "tasks": [_task_out(task, submission, nodes, startups, now) for task in tasks],
    }


def event_out(event: Event) -> EventOut:
    task = event.task.name if event.task else None
    return {"at": event.at, "status": event.status, "message": event.message, "actor": event.actor, "task": task}


def requested_resources(submission: Submission, stage: int) -> str:
    """Describes the resources that the task at `stage` asks for."""
    return str(part_of(submission.spec.tasks[stage], bool(submission.named_pool)))


def allocated_resources(node: Allocation) -> str:
    """Describes the resources that the node was given on its worker."""
    assert node.worker
    name = next((gpu["name"] for gpu in node.worker.gpus if gpu["index"] in node.gpus), "")
    accelerator = Accelerator(name, len(node.gpus) * node.gpu_fraction) if node.gpus else None
    return str(Need(node.cpus, node.memory, accelerator))


def _outcome(row: Job | Task, now: datetime) -> Outcome:
    """Returns the fields that jobs and tasks have in common."""
    return {
        "name": row.name,
        "status": str(row.status),
        "pool": row.pool.name,
        "start_at": row.started_at,
        "end_at": row.ended_at,
        "job_duration": round(row.duration(now), 3),
        "recovery_count": row.recovery_count,
        "exit_code": row.exit_code,
        "failure_reason": row.failure_reason or None,
        "error_line": row.error_line or None,
    }


def _task_out(
    task: Task, submission: Submission, nodes: list[Allocation], startups: dict[int, startup.StartupOut], now: datetime
) -> TaskOut:
    attempts: dict[int, AttemptOut] = {}
    for node in nodes:
        if node.task_id == task.id and (attempt := node.attempt):
            blank: AttemptOut = {
                "attempt": attempt.number,
                "start_at": attempt.started_at,
                "end_at": attempt.ended_at,
                "end_reason": attempt.end_reason or None,
                "end_message": attempt.end_message or None,
                "nodes": [],
            }
            attempts.setdefault(attempt.number, blank)["nodes"].append(
                _node_out(node, submission.spec.tasks[task.stage], startups[node.id])
            )
    return {
        "task_id": task.stage,
        **_outcome(task, now),
        "resources": requested_resources(submission, task.stage),
        "num_nodes": submission.spec.tasks[task.stage].num_nodes,
        "errors": task.errors,
        "evictions": task.evictions,
        "lost_workers": task.lost_workers,
        "ran_in": task.ran_in_id,
        "attempts": list(attempts.values()),
    }


def _node_out(node: Allocation, spec: TaskSpec, times: startup.StartupOut) -> NodeOut:
    declared = parse_ports(spec.resources[node.alternative].ports) if node.observed and not node.ended else ()
    return {
        "node": node.rank,
        "worker": str(node.worker),
        "pool_version": node.pool_version.number if node.pool_version else None,
        "cpus": node.cpus,
        "memory": node.memory,
        "gpus": node.gpus,
        "alternative": node.alternative,
        "resources": allocated_resources(node),
        "ports": addresses_of(declared, node.address, node.published_port),
        "exit_code": node.exit_code,
        "error_line": node.error_line or None,
        "log_size": log_files.size_of(node.id),
        "startup": times,
    }
