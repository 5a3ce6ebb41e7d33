"""An Attempt is one try of a task, and has an Allocation for each of its nodes."""

from django.db import models
from django.db.models import Q

from jobs.models.jobs import Job, Task
from jobs.planner.recovery import NodeEnd
from jobs.states import EndReason
from pools.models import PoolVersion, Worker
from skyweb.protocol import Cause, Phase, Want


class Attempt(models.Model):
    task = models.ForeignKey(Task, models.CASCADE, related_name="attempts", db_index=False)
    number = models.PositiveIntegerField()
    created_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)
    # Set when the scheduler stops the attempt for an eviction or a lost worker. `interrupted_on` names the worker that
    # was lost or drained, and is empty after a preemption for a higher priority.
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
    """One thing that a worker is asked to run, with its own log. Most are one node of an attempt."""

    class Purpose(models.TextChoices):
        NODE = "node"
        CALLBACK = "callback"  # One run of a task's event_callback. It has no worker until the scheduler dispatches it.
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
    alternative = models.PositiveIntegerField(
        default=0, help_text="The position of the chosen alternative in the task's resources."
    )
    cpus = models.FloatField(default=0)
    memory = models.FloatField(default=0)
    gpus = models.JSONField(default=list, blank=True)
    gpu_fraction = models.FloatField(default=1)
    whole_worker = models.BooleanField(default=False)
    # The machine's ports that the node holds, as [first, last] pairs. With a network of its own, it holds none.
    ports = models.JSONField(default=list, blank=True)
    master_port = models.PositiveIntegerField(default=0, help_text="The attempt's $MASTER_PORT.")
    lane = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="For a prefetched job, the allocation whose share it takes over."
    )
    address = models.CharField(max_length=255, blank=True)
    # Task name -> its nodes' addresses, for a multi-node task or a group.
    peers = models.JSONField(default=dict, blank=True)
    desired = models.PositiveSmallIntegerField(
        choices=[(want.value, want.name) for want in Want], default=Want.RUN.value
    )

    timed_since = models.DateTimeField(null=True, blank=True, help_text="When a pool setup's time limit began.")
    idle_below = models.FloatField(
        default=0, help_text="GPU use under this percentage counts as idle. 0 turns the check off."
    )

    # Written by jobs/agents/, from the agent's reports.
    # The first and last times of the latest unbroken series of idle GPU readings.
    idle_since = models.DateTimeField(null=True, blank=True)
    idle_until = models.DateTimeField(null=True, blank=True)
    observed = models.PositiveSmallIntegerField(choices=[(phase.value, phase.name) for phase in Phase], default=0)
    started_at = models.DateTimeField(null=True, blank=True)
    ready_at = models.DateTimeField(null=True, blank=True, help_text="When the server heard that it waits to run.")
    startup = models.JSONField(default=dict, blank=True, help_text="The seconds that its worker spent before `run`.")
    ended_at = models.DateTimeField(null=True, blank=True)
    published_port = models.PositiveIntegerField(
        default=0, help_text="With a network of its own, the worker's port for the first declared port."
    )
    cause = models.CharField(max_length=20, blank=True)
    in_setup = models.BooleanField(default=False)
    exit_code = models.IntegerField(null=True, blank=True)
    signal = models.CharField(max_length=20, blank=True)
    detail = models.TextField(blank=True)
    error_line = models.TextField(blank=True)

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
        """Returns how the allocation ended. One that has not ended counts as VANISHED, as when its worker is lost."""
        cause, at = self.cause or Cause.VANISHED, self.ended_at.timestamp() if self.ended_at else 0
        return NodeEnd(self.rank, worker_name, cause, at, self.in_setup, self.exit_code, self.signal, self.detail)
