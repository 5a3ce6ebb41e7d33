from datetime import datetime

from django.db import models
from django.db.models import Q
from django.utils import timezone

from pools.models.pools import Pool, PoolVersion
from users.models import Token, User


class JoinToken(models.Model):
    pool = models.ForeignKey(Pool, models.CASCADE, related_name="join_tokens")
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_by = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    parent = models.ForeignKey(
        Token,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="join_tokens",
        help_text="The token that it ends with.",
    )
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    revoked_at = models.DateTimeField(null=True, blank=True)
    # For a machine that a provider makes: the one worker that this token may become.
    worker = models.ForeignKey("Worker", models.CASCADE, null=True, blank=True, related_name="+")
    on_server = models.BooleanField(default=False, help_text="For an agent that the server starts beside itself.")

    def __str__(self) -> str:
        return f"join token {self.pk}"


class Worker(models.Model):
    class State(models.TextChoices):
        PROVISIONING = "provisioning"  # Its provider is making it.
        STARTING = "starting"  # It has joined, and the pool's setup has not finished.
        READY = "ready"
        FAILED = "failed"  # It could not be made or set up.
        STOPPING = "stopping"  # Its provider is removing it.
        GONE = "gone"

    class MachineState(models.TextChoices):
        ASKED = "asked"  # Its provider may have made it. Before this, there is nothing to remove.
        UP = "up"
        GONE = "gone"

    class Fault(models.TextChoices):
        PREEMPTED = "preempted"  # Its engine took it back.
        OUT_OF_MEMORY = "out_of_memory"  # Its jobs' own doing.
        FATAL = "fatal"  # Asking again would end the same way, as with a bad image.

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="workers")
    name = models.CharField(max_length=100)
    number = models.PositiveIntegerField(help_text="Its place among all the workers that the pool has had, from 1.")
    created_at = models.DateTimeField(default=timezone.now)
    infra = models.CharField(max_length=100, blank=True, help_text="Empty when it was joined by hand.")
    on_server = models.BooleanField(default=False)
    token_digest = models.CharField(max_length=64, unique=True, null=True, blank=True, editable=False)

    # Wishes, written by the API.
    drained_at = models.DateTimeField(null=True, blank=True)
    evict = models.BooleanField(default=False, help_text="Also move its running jobs elsewhere.")
    removal_requested_at = models.DateTimeField(null=True, blank=True)

    # Observations, written by its socket.
    epoch = models.PositiveBigIntegerField(default=0, help_text="Rises on each connection; older ones are ignored.")
    connected = models.BooleanField(default=False)
    last_seen = models.DateTimeField(default=timezone.now)
    address = models.CharField(max_length=255, blank=True)
    machine = models.CharField(max_length=255, blank=True)
    cpus = models.FloatField(default=0)
    memory = models.FloatField(default=0, help_text="GiB.")
    gpus = models.JSONField(default=list, blank=True)
    abilities = models.JSONField(default=list, blank=True)  # Words that a job may require, such as `containers`.
    job_user = models.CharField(max_length=255, blank=True)
    separate_user = models.BooleanField(default=False)
    limits = models.CharField(max_length=255, blank=True)
    agent_version = models.CharField(max_length=255, blank=True)
    unhealthy = models.TextField(blank=True, help_text="Why its latest health check failed.")
    # JSON of [when, [[index, percent, GiB], ...]]. It is text, so that no pass decodes it.
    gpu_readings = models.TextField(blank=True, editable=False)

    # Set by a restore, and cleared by its socket.
    inherited = models.BooleanField(default=False, help_text="Its machine may still serve another copy of this server.")
    unreported = models.BooleanField(default=False, help_text="It has yet to say what it ran after the backup.")

    # What its provider says, written by the provisioner.
    machine_name = models.CharField(max_length=255, blank=True)
    host = models.CharField(max_length=255, blank=True, help_text="Where its provider put it.")
    plan = models.JSONField(null=True, blank=True, help_text="What its provider settled before making it.")
    machine_state = models.CharField(max_length=10, choices=MachineState, blank=True, db_index=True)
    machine_error = models.TextField(blank=True, help_text="Why it could not be made, or removed.")
    fault = models.CharField(max_length=13, choices=Fault, blank=True)
    notice = models.TextField(blank=True, help_text="What its machine waits for, or why it is about to end.")
    queued = models.BooleanField(default=False, help_text="Its machine waits for room on its cluster.")
    drain_at = models.DateTimeField(null=True, blank=True)
    evict_at = models.DateTimeField(null=True, blank=True)
    offer = models.JSONField(null=True, blank=True, help_text="The offer that it was made from.")
    alternative = models.PositiveIntegerField(default=0, help_text="Which of its file's resources that offer is for.")
    spot = models.BooleanField(default=False)
    hourly_cost = models.FloatField(null=True, blank=True, help_text="US dollars, if it is rented.")
    made_at = models.DateTimeField(null=True, blank=True)
    joined_at = models.DateTimeField(null=True, blank=True)
    gone_at = models.DateTimeField(null=True, blank=True)

    # State, written by the scheduler.
    state = models.CharField(max_length=12, choices=State, default=State.STARTING, db_index=True)
    version = models.ForeignKey(PoolVersion, models.PROTECT, null=True, blank=True, related_name="workers")
    retiring = models.BooleanField(default=False, help_text="It takes no new job: it is outdated, or one too many.")
    lost_at = models.DateTimeField(null=True, blank=True)
    failure = models.TextField(blank=True)
    retry_at = models.DateTimeField(null=True, blank=True, help_text="After a failure: when it is tried again.")
    launch_failures = models.PositiveIntegerField(default=0, help_text="In a row.")
    set_aside_until = models.DateTimeField(null=True, blank=True)
    held_for = models.PositiveBigIntegerField(null=True, blank=True, help_text="The waiting job that it is kept for.")
    revision = models.PositiveBigIntegerField(default=0, help_text="Rises when what it should run changes.")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["pool", "name"], condition=~Q(state="gone"), name="one_live_worker")
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def admins_only(self) -> bool:
        """A job that runs as the server's user could read its database and keys."""
        return self.on_server and not self.separate_user

    @property
    def waits_for_place(self) -> bool:
        """Any other error before a machine is asked for also marks that machine as gone."""
        return bool(self.machine_error and not self.machine_state)

    @property
    def out_of_reach(self) -> bool:
        return self.lost_at is not None or self.state == self.State.GONE

    @property
    def status(self) -> str:
        return self.condition[0]

    @property
    def condition(self) -> tuple[str, str]:
        """The status that users see, and why it takes no job. Only a READY worker does."""
        states = self.State
        if self.state in (states.GONE, states.FAILED):
            return self.state.upper(), self.failure
        checks: list[tuple[object, str, str]] = [
            (
                self.state == states.STOPPING or self.removal_requested_at,
                "SHUTTING_DOWN",
                self.machine_error or self.notice or "being removed",
            ),
            (
                self.state == states.PROVISIONING,
                "PROVISIONING",
                self.machine_error or self.notice or "its machine is being prepared",
            ),
            (self.lost_at, "LOST", "silent for too long"),
            (not self.connected, "NOT_READY", "not connected"),
            (self.unreported, "NOT_READY", "reporting what it ran after the backup"),
            (self.state == states.STARTING, "STARTING", "running the pool's setup"),
            (self.drained_at, "DRAINING", "drained"),
            (self.retiring, "DRAINING", "held back while the pool is updated or resized"),
            (self.set_aside_until, "NOT_READY", f"set aside after failing to launch jobs: {self.failure}"),
            (self.unhealthy, "NOT_READY", f"its health check fails: {self.unhealthy}"),
        ]
        return next(((status, why) for holds, status, why in checks if holds), ("READY", ""))


class Listening(models.Model):
    """One row: the unbroken stretch for which the web server has been able to hear workers and record it."""

    since = models.DateTimeField()
    until = models.DateTimeField()

    def silence_after(self, last_seen: datetime) -> float:
        """Seconds. The count stands still while the server is down, and starts again when it is back."""
        return (self.until - max(last_seen, self.since)).total_seconds()
