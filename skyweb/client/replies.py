"""The types that the client returns: the API's JSON as plain dicts, to which a newer server may add keys.

Times are ISO 8601 in UTC, and durations are in seconds.
"""

from typing import Any, NamedTuple, NotRequired, TypedDict


class Submitted(TypedDict):
    job_ids: list[int]
    array: str | None
    warnings: list[str]
    # Only a retry fills the rest.
    notes: list[str]
    already_retried: list[int]
    cancelled_dependents: list[int | str]


class Matched(TypedDict):
    users: dict[str, int]
    others: int
    counted: str


class Cancelled(TypedDict):
    job_ids: list[int]
    already_ended: int
    running_retries: list[int]
    matched: Matched | None


class Changed(TypedDict):
    job_ids: list[int]
    not_waiting: int
    matched: Matched | None


class Progress(TypedDict):
    total: int
    done: int
    succeeded: int
    failed: int
    cancelled: int
    running: int
    starting: int
    waiting: int
    held: int  # Those of `waiting` that are on hold.
    rate: float | None  # Jobs per second.
    time_left: float | None


class Waited(TypedDict):
    done: bool
    status_counts: dict[str, int]
    # These two are missing if the server gave no answer before the timeout.
    progress: NotRequired[Progress]
    pending_reason: NotRequired[str | None]


class ErrorGroup(TypedDict):
    error_key: str
    count: int
    message: str
    varies: bool
    job_id: int


class WorkerGroup(TypedDict):
    worker: str
    pool: str
    gone: bool
    count: int
    message: str
    job_id: int
    verdict: str | None


class Failures(TypedDict):
    by_error: list[ErrorGroup]
    by_worker: list[WorkerGroup]
    errors: int
    workers: int


class VersionUse(TypedDict):
    pool: str
    version: int
    jobs: int


class Array(TypedDict):
    array: str
    part_of: str | None
    name: str
    user: str
    workspace: str
    submitted_at: str
    status: str
    status_counts: dict[str, int]
    pending_reason: str | None
    progress: Progress
    failures: Failures
    pool_versions: list[VersionUse]
    mixed_versions: bool


class Startup(TypedDict):
    """Where a node's time went before `run`. The worker's parts are None until it has reported them."""

    queue: float | None
    machine: float
    download: float | None
    files: float | None
    container: float | None
    setup: float | None
    saving: float | None
    other_nodes: float
    environments: str | None


class Node(TypedDict):
    node: int
    worker: str
    pool_version: int | None
    cpus: float
    memory: float
    gpus: list[int]
    alternative: int
    resources: str
    exit_code: int | None
    error_line: str | None
    log_size: int
    startup: Startup


class Attempt(TypedDict):
    attempt: int
    start_at: str | None
    end_at: str | None
    end_reason: str | None
    end_message: str | None
    nodes: list[Node]


class _Outcome(TypedDict):
    name: str
    status: str
    pool: str
    resources: str
    start_at: str | None
    end_at: str | None
    job_duration: float
    recovery_count: int
    exit_code: int | None
    failure_reason: str | None
    error_line: str | None


class Task(_Outcome):
    task_id: int
    num_nodes: int
    errors: int
    evictions: int
    lost_workers: list[str]
    ran_in: int | None
    attempts: list[Attempt]


class JobSummary(_Outcome):
    job_id: int
    kind: str
    user: str
    workspace: str
    priority: int
    submitted_at: str
    pending_reason: str | None
    held: bool
    idle_since: str | None
    array: str | None
    array_counts: dict[str, int] | None
    progress: Progress | None
    rank: int
    sweep: dict[str, str]
    labels: dict[str, str]
    retry_of: int | None


class UnsavedOutput(TypedDict):
    task: str
    node: int
    worker: str
    path: str
    size: int
    why: str | None
    kept_until: str
    machine_kept_until: str | None
    hourly_cost: float | None
    max_cost: float | None
    message: str


class Job(JobSummary):
    yaml: str
    command: str
    git_commit: str
    secret_files: list[str]
    warnings: list[str]
    after: list[int]
    output_error: str | None
    output_progress: str | None
    unsaved: list[UnsavedOutput]
    origin: int | None
    latest_try: int | None
    cost: float | None
    tasks: list[Task]


class JobList(TypedDict):
    jobs: list[JobSummary]
    total: int
    total_no_filter: int
    status_counts: dict[str, int]
    next: str | None


class Event(TypedDict):
    at: str
    status: str
    message: str
    actor: str
    task: str | None


class LogMatch(TypedDict):
    offset: int
    text: str


class OutputFile(TypedDict):
    path: str
    size: int
    modified_at: str
    sha256: str | None
    link: str | None


class OutputSource(TypedDict):
    snapshot_id: int
    job_id: int
    digest: str
    folder: str


class Snapshot(TypedDict):
    snapshot_id: int
    task: str
    attempt: int | None
    carried_from: int | None
    kind: str
    saved_at: str
    files: int
    size: int
    retry_starts_here: bool


class Outputs(TypedDict):
    files: list[OutputFile]
    size: int
    saved_at: str | None
    error: str | None
    warning: str | None
    unsaved: list[UnsavedOutput]
    sources: list[OutputSource]


class Gpu(TypedDict):
    index: int
    name: str
    memory: float | None
    free: float


class Worker(TypedDict):
    name: str
    number: int
    status: str
    detail: str
    removal_problem: str  # Why a SHUTTING_DOWN worker is not gone yet, if known. An older server leaves it out.
    version: int | None
    used_by: list[int]
    held_for: int | None
    kept_until: str | None
    cpus: float
    memory: float
    gpus: list[Gpu]
    free_cpus: float
    free_memory: float
    free_gpus: float
    host: str
    address: str
    job_user: str
    limits: str
    limits_advice: str
    # An older server leaves out these four.
    sandbox: str
    sandbox_advice: str
    one_user_at_a_time: bool
    admins_only: bool
    abilities: list[str]
    agent_version: str
    last_seen: str


class Drain(TypedDict):
    pool: str | None  # None if it covers every pool.
    worker: str | None  # None if it covers whole pools.
    starts_at: str
    in_force: bool
    evict: bool
    reason: str
    actor: str


class DrainStatus(TypedDict):
    drain: Drain | None
    safe: bool
    waiting_for: list[str]


class RolloutSetup(TypedDict):
    worker: str
    started_at: str | None
    last_lines: list[str]


class Rollout(TypedDict):
    status: str  # IN_PROGRESS, FAILED or DONE.
    ready: int
    total: int
    old: int
    detail: str
    setup: RolloutSetup | None


class Fault(TypedDict):
    worker: str
    at: str
    gone: bool
    reason: str


class Pool(TypedDict):
    name: str
    status: str
    version: int | None
    serving_version: int | None
    rollout: Rollout | None
    workspace: str
    owner: str | None
    infra: str
    min_workers: int
    max_workers: int
    size: int
    preemption: bool
    health_check: str
    health_interval: float
    shared_paths: list[str]
    yaml: str | None
    drains: list[Drain]  # An older server leaves this out.
    faults: list[Fault]  # And this.
    envs: dict[str, str]  # And this.
    secret_names: list[str] | None  # And this. None unless you may change the pool.
    workers: list[Worker]


class AppliedPool(Pool):
    warnings: list[str]


class PoolEvent(TypedDict):
    at: str
    actor: str
    worker: str | None
    message: str


class JoinToken(TypedDict):
    id: int
    token: str
    expires_at: str
    join_command: str


class ScheduledRun(TypedDict):
    due_at: str
    outcome: str
    message: str
    target: str | None


class ScheduleSummary(TypedDict):
    schedule_id: int
    name: str
    user: str
    workspace: str
    cron: str
    time_zone: str
    overlap: str
    missed: str
    paused: bool
    next_at: str | None
    last_run: ScheduledRun | None
    refusal: str | None
    edited_by: str | None
    edited_at: str | None
    warnings: NotRequired[list[str]]


class Schedule(ScheduleSummary):
    yaml: str
    pool: str | None
    num_jobs: int | None
    overrides: dict[str, Any]
    secret_names: list[str]
    secret_files: list[str]
    runs: list[ScheduledRun]


class LogChunk(NamedTuple):
    """Bytes that one node wrote. A chunk may end in the middle of a line or of a character."""

    task: int
    task_name: str
    attempt: int
    node: int
    num_nodes: int
    data: bytes


class StatusUpdate(NamedTuple):
    status: str
    reason: str
    exit_code: int | None
    done: bool  # Whether this is the last item of the log.
