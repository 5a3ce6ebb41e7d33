"""A submission makes jobs; a job has tasks; a task is tried in attempts; an attempt has an allocation per node."""

from datetime import datetime
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import Q

from jobs.models.submissions import Submission
from jobs.planner.request import Request
from jobs.states import FINAL_STATUS, EndReason, Status, TaskState
from pools.models import Pool
from skyweb.base.db.json_values import from_json
from users.models import User, Workspace

# For a key that is copied from a submission or a shape, where the database has checked it. PostgreSQL would check it
# again for each job, which took a quarter of an array's submit.
COPIED: dict[str, Any] = {"db_index": False, "db_constraint": False}


class Shape(models.Model):
    """What some tasks ask of a pool. The queue is read shape by shape, and equal tasks wait for the same reason."""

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
    """The outcome and running time that a job and a task both have."""

    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)
    ran_for = models.FloatField(default=0, help_text="Seconds, in attempts that have ended.")
    running_since = models.DateTimeField(null=True, blank=True)
    exit_code = models.IntegerField(null=True, blank=True)
    failure_reason = models.TextField(blank=True)

    class Meta:
        abstract = True

    def duration(self, now: datetime) -> float:
        """Seconds spent in setup and run. Waiting and recovering do not count."""
        return self.ran_for + (max(0, (now - self.running_since).total_seconds()) if self.running_since else 0)


class Job(Timed):
    submission = models.ForeignKey(Submission, models.CASCADE, related_name="jobs", db_index=False)
    rank = models.PositiveIntegerField(default=0)
    name = models.CharField(max_length=255)
    owner = models.ForeignKey(User, models.PROTECT, related_name="jobs", **COPIED)
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="jobs", **COPIED)
    priority = models.IntegerField(default=0)
    held = models.BooleanField(default=False, help_text="It does not start until it is released.")
    submitted_at = models.DateTimeField()
    retry_of = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="retries", db_index=False)

    # The cancel request. It is never cleared.
    cancel_requested_at = models.DateTimeField(null=True, blank=True)
    cancel_reason = models.CharField(max_length=20, choices=EndReason, blank=True)
    cancel_message = models.TextField(blank=True)

    # Whoever changes something that the job depends on sets this to now; the scheduler also uses it as a timer.
    due_at = models.DateTimeField(null=True, blank=True)

    # Rolled up from the tasks.
    admitted = models.BooleanField(default=True)
    status = models.CharField(max_length=20, choices=Status, default=Status.PENDING)
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="jobs", **COPIED)
    recovery_count = models.PositiveIntegerField(default=0)
    queued_as = models.ForeignKey(Shape, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    wait_reason = models.TextField(blank=True, help_text="Why it waits, when that is not for a worker.")
    idle_since = models.DateTimeField(null=True, blank=True, help_text="Set while it is flagged for idle GPUs.")

    tallied = models.BooleanField(default=False, help_text="It has ended, and the tallies include it.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["submission", "rank"], name="one_job_per_rank")]
        # Ids rise with submissions, so these serve lists of jobs and lists that fold arrays alike.
        indexes = [
            *(models.Index(fields=[column, "submission", "id"]) for column in ("status", "owner", "pool", "workspace")),
            models.Index(fields=["name", "submission"]),
            models.Index(fields=["-due_at", "id"], condition=Q(due_at__isnull=False), name="due_jobs"),
            models.Index(fields=["retry_of"], condition=Q(retry_of__isnull=False), name="retries"),
            # Counting what the tallies lack reads only this, and not the rows.
            models.Index(
                fields=["status", "submission", "workspace", "owner", "pool", "name", "tallied"],
                condition=Q(tallied=False),
                name="untallied_jobs",
            ),
            models.Index(fields=["submitted_at"], condition=Q(tallied=True), name="tallied_by_submit_time"),
            models.Index(fields=["ended_at"], condition=Q(tallied=True), name="tallied_by_end_time"),
        ]

    def __str__(self) -> str:
        return f"job {self.pk}"

    @property
    def pending_reason(self) -> str:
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
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="tasks", **COPIED)
    shape = models.ForeignKey(Shape, models.PROTECT, related_name="tasks", db_index=False)
    # The job's, copied so that one index orders the queue.
    priority = models.IntegerField(default=0)
    held = models.BooleanField(default=False)

    state = models.CharField(max_length=10, choices=TaskState, default=TaskState.BLOCKED)
    stopping = models.BooleanField(default=False, help_text="It has been told to end.")
    end_reason = models.CharField(max_length=20, choices=EndReason, blank=True)
    attempt_count = models.PositiveIntegerField(default=0)
    retry_at = models.DateTimeField(null=True, blank=True)
    # Worker id -> how much the next attempt would rather avoid it; negative to prefer it.
    aversions = models.JSONField(default=dict, blank=True)

    # Each kind of trouble has a budget of its own.
    errors = models.PositiveIntegerField(default=0)
    evictions = models.PositiveIntegerField(default=0)
    launch_failures = models.PositiveIntegerField(default=0)
    lost_workers = models.JSONField(default=list, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "stage"], name="one_task_per_stage")]
        indexes = [models.Index(fields=["state", "held", "shape", "-priority", "job", "stage"], name="queue")]

    def __str__(self) -> str:
        return f"task {self.name} of job {self.job_id}"

    @property
    def recovery_count(self) -> int:
        return max(0, self.attempt_count - 1)

    @property
    def status(self) -> Status:
        if self.state == TaskState.ENDED:
            return FINAL_STATUS[self.end_reason]
        if self.stopping:
            return Status.CANCELLING
        if self.running_since:
            return Status.RUNNING
        if self.state == TaskState.ACTIVE and self.attempt_count == 1:
            return Status.STARTING
        return Status.RECOVERING if self.attempt_count else Status.PENDING


class Event(models.Model):
    """One move of a job, written in the move's own transaction."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    task = models.ForeignKey(Task, models.CASCADE, null=True, blank=True, related_name="+", db_index=False)
    at = models.DateTimeField()
    status = models.CharField(max_length=20, choices=Status, blank=True)
    actor = models.CharField(max_length=150, blank=True, help_text="Empty for the scheduler.")
    message = models.TextField()

    def __str__(self) -> str:
        return self.message
