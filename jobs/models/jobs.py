"""Jobs, their tasks and events, and the shapes by which tasks are queued."""

from datetime import datetime
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Coalesce

from jobs.models.submissions import Submission
from jobs.models.warmth import warmth_keys
from jobs.planner.request import Request
from jobs.states import FINAL_STATUS, EndReason, Status, TaskState
from pools.models import Pool, Worker
from skyweb.base.db.json_values import from_json
from users.models import User, Workspace

# Options for a foreign key whose value is copied from a submission or shape, where the database has already checked it.
# On PostgreSQL, checking it again for each job would take a quarter of the time that submitting an array takes.
UNCHECKED_FK: dict[str, Any] = {"db_index": False, "db_constraint": False}
# Options for a link between tries. After a restore, it can name a job that the backup lacks.
OTHER_TRY: dict[str, Any] = UNCHECKED_FK | {
    "on_delete": models.DO_NOTHING,
    "null": True,
    "blank": True,
    "related_name": "+",
}
RAN_TO_ITS_END = Q(ended_at__isnull=False, started_at__isnull=False, cancel_requested_at=None, latest_try=None)


class Shape(models.Model):
    """A stored Request in one pool. Queued tasks that have the same shape form one queue and share a wait reason."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="shapes")
    digest = models.CharField(max_length=64)
    request_json = models.JSONField()
    wait_reason = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["pool", "digest"], name="one_shape_per_request")]
        indexes = [models.Index(fields=["id"], condition=Q(wait_reason__gt=""), name="shapes_with_reasons")]

    def __str__(self) -> str:
        return str(self.request)

    @cached_property
    def request(self) -> Request:
        return from_json(Request, self.request_json)


class Timed(models.Model):
    """The fields for the result and running time, which Job and Task have in common."""

    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)
    ran_for = models.FloatField(default=0, help_text="Seconds of running time in attempts that have ended.")
    running_since = models.DateTimeField(null=True, blank=True)
    exit_code = models.IntegerField(null=True, blank=True)
    failure_reason = models.TextField(blank=True)
    error_line = models.TextField(blank=True, help_text="The line of the failed script's log that best says why.")
    failed_on = models.ForeignKey(Worker, models.DO_NOTHING, null=True, blank=True, related_name="+", **UNCHECKED_FK)

    class Meta:
        abstract = True

    @property
    def failure_text(self) -> str:
        return f"{self.failure_reason} Log: {self.error_line}" if self.error_line else self.failure_reason

    def duration(self, now: datetime) -> float:
        """Returns the seconds spent in `setup` and `run`. Time spent waiting or recovering does not count."""
        return self.ran_for + (max(0, (now - self.running_since).total_seconds()) if self.running_since else 0)


class Job(Timed):
    submission = models.ForeignKey(Submission, models.CASCADE, related_name="jobs", db_index=False)
    rank = models.PositiveIntegerField(default=0)
    name = models.CharField(max_length=255)
    owner = models.ForeignKey(User, models.PROTECT, related_name="jobs", **UNCHECKED_FK)
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="jobs", **UNCHECKED_FK)
    priority = models.IntegerField(default=0)
    held = models.BooleanField(default=False, help_text="A held job does not start until it is released.")
    submitted_at = models.DateTimeField()
    retry_of = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="retries", db_index=False)
    # The first of the tries whose output and task ids this job continues. Null if the job started from nothing.
    origin = models.ForeignKey("self", **OTHER_TRY)
    # The newest retry of this job, or of its retries. Null if there is none. An edited rerun is not a try.
    latest_try = models.ForeignKey("self", **OTHER_TRY)
    # The array that this job is a try in. It is set on every try of a rank that has been retried, and on no other job.
    member_of = models.ForeignKey(Submission, **OTHER_TRY)

    # A request to cancel the job. These fields are never cleared.
    cancel_requested_at = models.DateTimeField(null=True, blank=True)
    cancel_reason = models.CharField(max_length=20, choices=EndReason, blank=True)
    cancel_message = models.TextField(blank=True)

    # When the scheduler must next load this job. Code that changes something the job depends on sets this to now (see
    # `mark_due`). The scheduler sets a later time to use it as a timer.
    due_at = models.DateTimeField(null=True, blank=True)

    # False while the job waits for a dependency, or for its array's `max_parallel` to let it run.
    admitted = models.BooleanField(default=True)

    # The scheduler derives these from the job's tasks. `queued_as` is the shape of the task that is queued, if any.
    status = models.CharField(max_length=20, choices=Status, default=Status.PENDING)
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="jobs", **UNCHECKED_FK)
    recovery_count = models.PositiveIntegerField(default=0)
    queued_as = models.ForeignKey(Shape, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    wait_reason = models.TextField(blank=True, help_text="Why the job waits, when it is not in the queue.")
    idle_since = models.DateTimeField(null=True, blank=True, help_text="Set while the job is flagged for idle GPUs.")
    error_key = models.CharField(max_length=40, blank=True, help_text="The same for jobs that failed in the same way.")

    tallied = models.BooleanField(default=False, help_text="The job has ended, and the stored job counts include it.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["submission", "rank"], name="one_job_per_rank")]
        # Job ids rise with submission ids, so these indexes serve both plain lists and lists with one row per array.
        indexes = [
            *(models.Index(fields=[column, "submission", "id"]) for column in ("status", "owner", "pool", "workspace")),
            models.Index(fields=["name", "submission"]),
            models.Index(fields=["-due_at", "id"], condition=Q(due_at__isnull=False), name="due_jobs"),
            models.Index(fields=["retry_of"], condition=Q(retry_of__isnull=False), name="retries"),
            models.Index(fields=["origin"], condition=Q(origin__isnull=False), name="continued_jobs"),
            models.Index(fields=["latest_try"], condition=Q(latest_try__isnull=False), name="earlier_tries"),
            models.Index(
                fields=["member_of", "status", "tallied", "submission", "latest_try"],
                condition=Q(member_of__isnull=False),
                name="retried_members",
            ),
            # This index covers the query that counts the jobs not yet in a Tally, so that query reads no table rows.
            models.Index(
                fields=["status", "submission", "workspace", "owner", "pool", "name", "tallied"],
                condition=Q(tallied=False),
                name="untallied_jobs",
            ),
            # This one covers the query that counts each array's held members.
            models.Index(
                fields=["status", "submission", "member_of", "held"], condition=Q(held=True), name="held_jobs"
            ),
            models.Index(fields=["submitted_at"], condition=Q(tallied=True), name="tallied_by_submit_time"),
            models.Index(fields=["ended_at"], condition=Q(tallied=True), name="tallied_by_end_time"),
            # An array's rate is measured from the latest of these.
            models.Index(
                Coalesce("member_of", "submission", output_field=models.BigIntegerField()),
                F("ended_at"),
                condition=RAN_TO_ITS_END,
                name="completions",
            ),
        ]

    def __str__(self) -> str:
        return f"job {self.pk}"

    @property
    def lineage(self) -> int:
        """The id that a job shares with the retries that continue it."""
        return self.origin_id or self.pk

    @property
    def array_number(self) -> int:
        """The id of the submission under which lists show the job. For a retried member, that is its array."""
        return self.member_of_id or self.submission_id

    @property
    def array_id(self) -> str | None:
        return f"A{self.member_of_id}" if self.member_of_id else self.submission.array_id

    @property
    def pending_reason(self) -> str:
        """Why the job is not running yet, for users. It is empty if the job is not waiting."""
        if self.status not in (Status.PENDING, Status.STARTING, Status.RECOVERING):
            return ""
        if self.held:
            return f"On hold. `skyweb jobs release {self.pk}` lets it start."
        reason = self.queued_as.wait_reason if self.queued_as else self.wait_reason
        return (reason if self.admitted else self.submission.gate_reason) or "Waiting for the scheduler to look at it."


class Task(Timed):
    job = models.ForeignKey(Job, models.CASCADE, related_name="tasks", db_index=False)
    stage = models.PositiveIntegerField(default=0)
    name = models.CharField(max_length=255)
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="tasks", **UNCHECKED_FK)
    shape = models.ForeignKey(Shape, models.PROTECT, related_name="tasks", db_index=False)
    # Copies of the job's fields, so that one index on this table can order the queue.
    priority = models.IntegerField(default=0)
    held = models.BooleanField(default=False)

    state = models.CharField(max_length=10, choices=TaskState, default=TaskState.BLOCKED)
    stopping = models.BooleanField(default=False, help_text="The task has been told to stop, and will not run again.")
    end_reason = models.CharField(max_length=20, choices=EndReason, blank=True)
    attempt_count = models.PositiveIntegerField(default=0)
    # The earlier try in which this task succeeded, so that a retry did not run it again.
    ran_in = models.ForeignKey(Job, **OTHER_TRY)
    retry_at = models.DateTimeField(null=True, blank=True)
    # Worker id -> 1 if the next attempt should avoid that worker, or -1 if it should prefer it.
    aversions = models.JSONField(default=dict, blank=True)
    # Hashes by which the task finds the workers that are warm for it, or 0. See jobs/models/warmth.py.
    setup_key = models.BigIntegerField(default=0)
    workdir_key = models.BigIntegerField(default=0)

    # Failures so far. Each kind has a separate limit; see jobs/planner/recovery.py.
    errors = models.PositiveIntegerField(default=0)
    evictions = models.PositiveIntegerField(default=0)
    launch_failures = models.PositiveIntegerField(default=0)
    lost_workers = models.JSONField(default=list, blank=True)
    outdated_attempt = models.PositiveIntegerField(
        default=0, help_text="The attempt that found its saved environments out of date. Later ones build them anew."
    )

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "stage"], name="one_task_per_stage")]
        indexes = [models.Index(fields=["state", "held", "shape", "-priority", "job", "stage"], name="queue")]

    def __str__(self) -> str:
        return f"task {self.name} of job {self.job_id}"

    @classmethod
    def of(cls, submission: Submission, stage: int, shape: Shape, **fields: Any) -> "Task":
        """Returns an unsaved row, to be copied for each of the submission's jobs."""
        spec = submission.spec
        fields |= warmth_keys(submission.owner_id, spec.tasks[stage])
        return cls(
            stage=stage,
            name=spec.tasks[stage].name,
            pool_id=shape.pool_id,
            shape=shape,
            priority=spec.priority,
            **fields,
        )

    @property
    def recovery_count(self) -> int:
        return max(0, self.attempt_count - 1 - (0 < self.outdated_attempt < self.attempt_count))

    @property
    def status(self) -> Status:
        if self.state == TaskState.ENDED:
            return FINAL_STATUS[self.end_reason]
        if self.stopping:
            return Status.CANCELLING
        if self.running_since:
            return Status.RUNNING
        if self.state == TaskState.ACTIVE and not self.recovery_count:
            return Status.STARTING
        return Status.RECOVERING if self.attempt_count > bool(self.outdated_attempt) else Status.PENDING


class Event(models.Model):
    """One entry in a job's history. It is written in the same transaction as the change that it records."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    task = models.ForeignKey(Task, models.CASCADE, null=True, blank=True, related_name="+", db_index=False)
    at = models.DateTimeField()
    status = models.CharField(max_length=20, choices=Status, blank=True)
    actor = models.CharField(
        max_length=150, blank=True, help_text="The user who made the change. Empty for the scheduler."
    )
    message = models.TextField()

    def __str__(self) -> str:
        return self.message
