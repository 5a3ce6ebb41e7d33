"""A submission makes jobs; a job has tasks; a task is tried in attempts; an attempt has an allocation per node."""

from datetime import datetime
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import Q
from django.utils import timezone

from jobs.planner.recovery import NodeEnd
from jobs.planner.request import Request
from jobs.states import FINAL_STATUS, EndReason, Status, TaskState
from pools.models import Pool, PoolVersion, Worker
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import from_json, to_json
from skyweb.protocol import Cause, Phase, Want
from skyweb.spec.values import Spec
from users.models import User, Workspace

# For a key that is copied from a submission or a shape, where the database has checked it. PostgreSQL would check it
# again for each job, which took a quarter of an array's submit.
COPIED: dict[str, Any] = {"db_index": False, "db_constraint": False}


class Upload(models.Model):
    """A checked archive of local files. It is kept per user, so that knowing a digest gives nobody the files."""

    owner = models.ForeignKey(User, models.PROTECT, related_name="uploads")
    digest = models.CharField(max_length=64)
    packed_bytes = models.PositiveBigIntegerField()
    unpacked_bytes = models.PositiveBigIntegerField()
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["digest", "owner"], name="one_upload_per_owner")]

    def __str__(self) -> str:
        return self.digest[:12]


class Submission(models.Model):
    """What was asked for, frozen. With more than one job it is an array, known to users as `A` and its id."""

    owner = models.ForeignKey(User, models.PROTECT, related_name="submissions")
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="submissions")
    created_at = models.DateTimeField()
    idempotency_key = models.CharField(max_length=200, blank=True)
    fingerprint = models.CharField(max_length=64, blank=True, help_text="Tells a repeat from a reused key.")
    yaml = models.TextField()
    spec_json = models.JSONField()  # Packed; see skyweb/base/db/json_dedup.py.
    sweep_order = models.JSONField(default=list, blank=True)  # Its names. PostgreSQL reorders a mapping's keys.
    overrides_json = models.JSONField(default=dict, blank=True)  # The flags, but for secrets, for an edit and rerun.
    sealed_secrets = models.TextField(blank=True)
    uploads = models.JSONField(default=dict, blank=True)  # Local path -> digest.
    command = models.TextField(blank=True)
    git_commit = models.CharField(
        max_length=100, blank=True, help_text="With `-dirty` the tree had changes; with `-unverified` it may have had."
    )
    warnings = models.JSONField(default=list, blank=True)
    named_pool = models.CharField(max_length=63, blank=True)
    # What that name meant at the launch. Once the pool is deleted, anyone may give the name to another.
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    num_jobs = models.PositiveIntegerField(help_text="Of the original array: a retry may hold fewer.")
    is_array = models.BooleanField()
    after: "models.ManyToManyField[Job, Any]" = models.ManyToManyField("Job", blank=True, related_name="dependents")

    # A gated submission's jobs wait for the scheduler to admit them: it has dependencies or array limits.
    gated = models.BooleanField(default=False)
    gate_reason = models.TextField(blank=True)

    # Large or costly columns that running a job does not need.
    FOR_PEOPLE = ("yaml", "overrides_json", "command", "warnings", "created_at")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "idempotency_key"], condition=~Q(idempotency_key=""), name="one_submission_per_key"
            )
        ]

    def __str__(self) -> str:
        return f"submission {self.pk}"

    @cached_property
    def spec(self) -> Spec:
        return from_json(Spec, self.spec_json)

    def set_spec(self, spec: Spec) -> None:
        self.spec_json = pack(to_json(spec))
        self.__dict__.pop("spec", None)

    def set_pool(self, pool: Pool | None) -> None:
        self.pool, self.named_pool = pool, pool.name if pool else ""

    @property
    def array_id(self) -> str | None:
        return f"A{self.pk}" if self.is_array else None

    def sweep_values(self, rank: int) -> dict[str, str]:
        values = {}
        for name in reversed(self.sweep_order or self.spec.array.sweep):
            choices = self.spec.array.sweep[name]
            rank, choice = divmod(rank, len(choices))
            values[name] = choices[choice]
        return dict(reversed(values.items()))


class Label(models.Model):
    submission = models.ForeignKey(Submission, models.CASCADE, related_name="labels")
    key = models.CharField(max_length=320)
    value = models.CharField(max_length=320, blank=True)

    class Meta:
        indexes = [models.Index(fields=["key", "submission", "value"])]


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


class Attempt(models.Model):
    task = models.ForeignKey(Task, models.CASCADE, related_name="attempts", db_index=False)
    number = models.PositiveIntegerField()
    created_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)
    # Set when the scheduler interrupts it: what happened, and on which worker.
    interruption = models.CharField(max_length=20, choices=EndReason, blank=True)
    interrupted_on = models.CharField(max_length=100, blank=True)
    end_reason = models.CharField(max_length=20, choices=EndReason, blank=True)
    end_message = models.TextField(blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["task", "number"], name="one_attempt_per_number"),
            models.UniqueConstraint(fields=["task"], condition=Q(ended_at=None), name="one_unended_attempt"),
        ]

    def __str__(self) -> str:
        return f"attempt {self.number}"


class Allocation(models.Model):
    """Something that a worker is asked to run, with a log: mostly one node of an attempt."""

    class Purpose(models.TextChoices):
        NODE = "node"
        CALLBACK = "callback"  # A task's event_callback. It has no worker until its turn comes.
        POOL_SETUP = "pool_setup"

    purpose = models.CharField(max_length=10, choices=Purpose, default=Purpose.NODE)
    worker = models.ForeignKey(
        Worker, models.PROTECT, null=True, blank=True, related_name="allocations", db_index=False
    )
    pool_version = models.ForeignKey(
        PoolVersion, models.PROTECT, null=True, blank=True, related_name="+", db_index=False
    )
    job = models.ForeignKey(Job, models.CASCADE, null=True, blank=True, related_name="allocations")
    task = models.ForeignKey(Task, models.CASCADE, null=True, blank=True, related_name="allocations", db_index=False)
    attempt = models.ForeignKey(Attempt, models.CASCADE, null=True, blank=True, related_name="nodes", db_index=False)
    rank = models.PositiveIntegerField(default=0)
    callback_event = models.CharField(max_length=20, blank=True)

    # Written by the scheduler.
    alternative = models.PositiveIntegerField(default=0, help_text="Which of the task's resources was chosen.")
    cpus = models.FloatField(default=0)
    memory = models.FloatField(default=0)
    gpus = models.JSONField(default=list, blank=True)
    gpu_fraction = models.FloatField(default=1)
    whole_worker = models.BooleanField(default=False)
    lane = models.PositiveBigIntegerField(null=True, blank=True, help_text="The allocation whose share it inherits.")
    address = models.CharField(max_length=255, blank=True)
    peers = models.JSONField(default=dict, blank=True)  # Task name -> its nodes' addresses, for a gang or a group.
    desired = models.PositiveSmallIntegerField(
        choices=[(want.value, want.name) for want in Want], default=Want.RUN.value
    )

    idle_below = models.FloatField(default=0, help_text="Percent of GPU use; 0 if it is not watched.")

    # Written by the worker's socket.
    idle_since = models.DateTimeField(null=True, blank=True)  # The first and last of an unbroken run of idle readings.
    idle_until = models.DateTimeField(null=True, blank=True)
    observed = models.PositiveSmallIntegerField(choices=[(phase.value, phase.name) for phase in Phase], default=0)
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)
    cause = models.CharField(max_length=20, blank=True)
    in_setup = models.BooleanField(default=False)
    exit_code = models.IntegerField(null=True, blank=True)
    signal = models.CharField(max_length=20, blank=True)
    detail = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["attempt", "rank"], name="one_allocation_per_rank")]
        indexes = [
            models.Index(fields=["observed", "worker"]),
            models.Index(fields=["worker"], condition=Q(purpose="pool_setup"), name="pool_setups"),
        ]

    def __str__(self) -> str:
        return f"allocation {self.pk}"

    @property
    def ended(self) -> bool:
        return self.observed == Phase.ENDED

    def end(self, worker_name: str) -> NodeEnd:
        cause, at = self.cause or Cause.VANISHED, self.ended_at.timestamp() if self.ended_at else 0
        return NodeEnd(self.rank, worker_name, cause, at, self.in_setup, self.exit_code, self.signal, self.detail)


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
