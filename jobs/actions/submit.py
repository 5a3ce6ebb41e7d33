"""Launches a task file: validates it, then creates its submission, jobs and tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from django.utils import timezone
from django.utils.crypto import salted_hmac

from jobs.access import Target, select_jobs
from jobs.actions import queries
from jobs.models import Event, Job, Label, Submission, Task
from jobs.notifications import outbox
from jobs.planner.request import Request
from jobs.routing import limits, router
from jobs.routing.requirements import check_run_options
from jobs.states import FAILURES, EndReason, Status, TaskState
from jobs.storage.buckets import record_uses
from jobs.storage.uploads import require_stored
from pools.access import get_pool_to_launch_in
from pools.models import Pool
from skyweb.agent.logs.masking import printed_forms
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, NotFound, Refused
from skyweb.base.wording import listed
from skyweb.spec import MAX_JOBS, REDACTED, Problem, parse
from skyweb.spec.values import Overrides, Parsed, Spec, SpecError
from users import audit, policy
from users.access import Caller, get_workspace, owned_uploads, visible_workspaces
from users.models import DEFAULT_WORKSPACE, User
from users.secrets.references import seal_secrets


@dataclass(frozen=True)
class Launch:
    """A launch request: a task file and the options given with it."""

    yaml: str
    file_name: str = "task.yaml"
    overrides: Overrides = field(default_factory=Overrides)
    pool: str | None = None
    workspace: str | None = None
    num_jobs: int | None = None
    after: Sequence[Target] = ()
    uploads: dict[str, str] = field(default_factory=dict)
    command: str = ""
    git_commit: str = ""
    secret_files: Sequence[str] = ()


@dataclass(frozen=True)
class Submitted:
    job_ids: list[int]
    array: str | None
    warnings: list[str]
    # Only a retry fills the rest.
    notes: list[str] = field(default_factory=list)  # Where the new jobs start, for users.
    already_retried: list[int] = field(default_factory=list)  # Earlier retries that have not ended.
    cancelled_dependents: list[Target] = field(default_factory=list)  # What to retry to bring those back.


class Continuation(NamedTuple):
    """How a retry continues earlier tries."""

    origin: int
    ran_in: list[int]  # For each stage that has succeeded, the id of the job that ran it.


def submit(caller: Caller, launch: Launch, idempotency_key: str = "") -> Submitted:
    """Creates the launch's jobs and commits them. If it raises SpecError or Refused, nothing has been created."""
    caller.require_member("launch jobs")
    # `secret_files` does not change what runs.
    fingerprint = fingerprint_of({name: value for name, value in to_json(launch).items() if name != "secret_files"})
    if earlier := earlier_result(caller.user, idempotency_key, fingerprint):
        return earlier
    submission, after = draft(caller, launch)
    submission.idempotency_key, submission.fingerprint = idempotency_key, fingerprint
    with writing():
        if earlier := earlier_result(caller.user, idempotency_key, fingerprint):
            return earlier
        return create_jobs(caller, submission, dict.fromkeys(range(submission.num_jobs)), after)


def draft(caller: Caller, launch: Launch, dry_run: bool = False) -> tuple[Submission, list[int]]:
    """Validates a launch. Returns the unsaved submission, and the ids of the jobs that it must wait for."""
    parsed = parse(launch.yaml, launch.file_name, launch.overrides)
    spec = runnable_spec(parsed)
    pool = get_pool_to_launch_in(caller, launch.pool) if launch.pool else None
    workspace = get_workspace(caller, launch.workspace or spec.workspace or _default_workspace(caller, pool))
    num_jobs = array_size(spec, launch.num_jobs)
    spec, changes = policy.review(caller, "launch", spec, workspace.name, pool.name if pool else None, num_jobs)
    outbox.require_allowed(spec.notify, workspace)
    submission = Submission(
        owner=caller.user,
        workspace=workspace,
        yaml=parsed.shown_yaml,
        sweep_order=list(spec.array.sweep),
        overrides_json=stored_overrides(launch.overrides, parsed),
        sealed_secrets=seal_secrets(caller, workspace, parsed),
        uploads={} if dry_run else owned_uploads(caller, spec, launch.uploads),
        command=without_secrets(launch.command, parsed),
        git_commit=launch.git_commit,
        secret_files=list(launch.secret_files),
        num_jobs=num_jobs,
        is_array=num_jobs > 1,
    )
    submission.set_spec(spec)
    submission.set_pool(pool)
    submission.set_warnings([*parsed.warnings, *map(Problem, changes)])
    return submission, _dependencies(caller, launch.after)


def create_jobs(
    caller: Caller,
    submission: Submission,
    members: dict[int, int | None],
    after: list[int],
    continued: dict[int, Continuation] | None = None,
) -> Submitted:
    """Saves the submission and its jobs. Call this inside a `writing()` transaction.

    `members` has a key for each rank to create. The value is the id of the job that the new job retries, or None.
    `after` lists the ids of the jobs that must succeed first. `continued` has the ranks that do not start from nothing.
    """
    require_stored(submission.uploads)
    spec, now = submission.spec, timezone.now()
    starts = [(continued or {}).get(rank) for rank in members]
    ran_in = [start.ran_in if start else () for start in starts]
    first_stage = min(min(map(len, ran_in)), len(spec.tasks) - 1)
    shapes = router.shapes_for(caller, submission, first_stage)
    check_routed(caller, submission, [(shape.request, shape.pool) for shape in shapes], first_stage)
    submission.created_at = now
    submission.gated = bool(after or spec.array.max_parallel or spec.array.max_failures)
    bulk.insert([submission])
    record_uses(submission)
    if after:
        bulk.insert_copies(Submission.after.through(submission_id=submission.id), job_id=after)
    labels = {key: value for task in spec.tasks for key, value in task.labels.items()}
    bulk.insert([Label(submission=submission, key=key, value=value) for key, value in labels.items()])

    # A job that is gated, has no `run` script, skips stages or is an exclusive retry is left for the scheduler to
    # advance. Any other is created already queued, which saves the scheduler from loading it to queue it.
    is_exclusive_retry = any(task.recovery.exclusive for task in spec.tasks) and any(members.values())
    queued = bool(spec.tasks[0].run) and not (submission.gated or any(ran_in) or is_exclusive_retry)
    job = Job(
        submission=submission,
        name=spec.name,
        owner_id=submission.owner_id,
        workspace_id=submission.workspace_id,
        priority=spec.priority,
        submitted_at=now,
        pool_id=shapes[0].pool_id,
        admitted=not submission.gated,
        queued_as=shapes[0] if queued else None,
        due_at=None if queued or submission.gated else now,
    )
    origins = {"origin_id": [start.origin if start else None for start in starts]} if continued else {}
    job_ids = bulk.insert_copies(job, rank=members.keys(), retry_of_id=members.values(), **origins)
    router.name_job_pool(shapes, job_ids[0])
    if submission.gated:
        Job.objects.filter(id=job_ids[0]).update(due_at=now)
    for stage, shape in enumerate(shapes):
        state = TaskState.QUEUED if queued and stage == 0 else TaskState.BLOCKED
        row = Task.of(submission, stage, shape, state=state)
        skipped = {job_id: jobs[stage] for job_id, jobs in zip(job_ids, ran_in, strict=True) if stage < len(jobs)}
        if to_run := [job_id for job_id in job_ids if job_id not in skipped]:
            bulk.insert_copies(row, job_id=to_run)
        if skipped:
            row.state, row.end_reason, row.ended_at, row.exit_code = TaskState.ENDED, EndReason.SUCCEEDED, now, 0
            bulk.insert_copies(row, job_id=skipped.keys(), ran_in_id=skipped.values())
    message = f"Submitted to pool {shapes[0].pool}{', which is made for it' * bool(shapes[0].pool.job_id)}."
    bulk.insert_copies(
        Event(at=now, status=Status.PENDING, actor=caller.user.username, message=message), job_id=job_ids
    )
    audit.record(caller, "job.submit", f"{submission.array_id or job_ids[0]} ({spec.name})")
    return Submitted(job_ids, submission.array_id, submission.warning_texts)


def check_routed(
    caller: Caller, submission: Submission, places: Sequence[tuple[Request, Pool | None]], first_stage: int = 0
) -> None:
    """Makes the last checks of a launch and of its preview. A preview has no pool for a task that gets a job pool."""
    if submission.owner.removed_at:
        raise Conflict(f"{submission.owner} has been removed, so nothing runs in their name. Launch it as your own.")
    limits.check_submission(caller, submission, places)
    for task, (_, pool) in list(zip(submission.spec.tasks, places, strict=True))[first_stage:]:
        if task.run_options:
            check_run_options(task, pool or Pool(name="of its own machines"))


def fingerprint_of(request: object) -> str:
    """Hashes a request, to detect an idempotency key that is reused for a different request.

    The hash is an HMAC, so that the secrets in a request cannot be guessed from it.
    """
    return salted_hmac("submission", repr(request), algorithm="sha256").hexdigest()


def earlier_result(owner: User, idempotency_key: str, fingerprint: str) -> Submitted | None:
    if not idempotency_key or not (earlier := earlier_submission(owner.id, idempotency_key, fingerprint)):
        return None
    job_ids = list(earlier.jobs.order_by("id").values_list("id", flat=True))
    return Submitted(job_ids, earlier.array_id, earlier.warning_texts)


def earlier_submission(owner_id: int, idempotency_key: str, fingerprint: str) -> Submission | None:
    """Returns what the owner's earlier request with this key made. Raises Conflict if that request differed."""
    earlier = queries.submission_with_key(owner_id, idempotency_key)
    if earlier and earlier.fingerprint != fingerprint:
        raise Conflict("That Idempotency-Key was used for a different request. Use a new key for each submission.")
    return earlier


def runnable_spec(parsed: Parsed) -> Spec:
    if parsed.unsupported:
        raise SpecError(*parsed.unsupported)
    if parsed.spec.kind == "pool":
        raise Refused("This file describes a pool. Apply it with `skyweb pool apply -p NAME FILE`.")
    return parsed.spec


def _default_workspace(caller: Caller, pool: Pool | None) -> str:
    if caller.job_workspace_id is None:
        return pool.workspace.name if pool else DEFAULT_WORKSPACE
    return visible_workspaces(caller).values_list("name", flat=True).first() or DEFAULT_WORKSPACE


def array_size(spec: Spec, num_jobs: int | None) -> int:
    grid = prod(len(values) for values in spec.array.sweep.values())
    if num_jobs is not None and spec.array.sweep and num_jobs != grid:
        raise Refused(f"The sweep makes {grid} jobs, but num_jobs is {num_jobs}. Leave num_jobs out.")
    size = grid if num_jobs is None else num_jobs
    if not 1 <= size <= MAX_JOBS // len(spec.tasks):
        raise Refused(f"num_jobs is {size}. It must be from 1 to {MAX_JOBS // len(spec.tasks):,} for this file.")
    return size


def _dependencies(caller: Caller, targets: Sequence[Target]) -> list[int]:
    if not targets:
        return []
    try:
        jobs = select_jobs(caller, targets)
    except NotFound as error:
        raise Refused(f"after: {error}") from None
    # A job that failed and has been retried stands for its latest try, as a member of an array does.
    if retried := list(jobs.exclude(latest_try=None).exclude(status=Status.SUCCEEDED).values_list("id", "latest_try")):
        earlier, latest = zip(*retried, strict=True)
        jobs = jobs.exclude(id__in=earlier) | Job.objects.filter(id__in=latest)
    if failed := list(jobs.filter(status__in=[*FAILURES, Status.CANCELLED]).values_list("id", flat=True)):
        raise Refused(f"after: job {listed(failed)} did not succeed, so this could never start.")
    return list(jobs.values_list("id", flat=True))


def stored_overrides(overrides: Overrides, parsed: Parsed) -> dict[str, object]:
    """Returns the overrides to store, without secrets or any environment variable that has a secret's name."""
    secret_names = {name for task in parsed.spec.tasks for name in task.secrets}
    envs = {name: value for name, value in overrides.envs.items() if name not in secret_names}
    flags = to_json(replace(overrides, envs=envs, secrets={}))
    return {name: value for name, value in flags.items() if value not in (None, {})}


def without_secrets(command: str, parsed: Parsed) -> str:
    values = {value for secrets in parsed.secret_values for value in secrets.values()}
    forms = {form for value in values if len(value.strip()) <= len(command) for form in printed_forms(value)}
    for form in sorted(forms, key=len, reverse=True):
        # Use NUL as a placeholder. If REDACTED were inserted now, a later secret could match part of that word.
        command = command.replace(form, "\0")
    return command.replace("\0", REDACTED)
