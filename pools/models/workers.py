"""Workers, their join tokens, and `Listening`: the period in which the server could receive heartbeats."""

from datetime import datetime
from enum import StrEnum

from django.db import models
from django.db.models import Q
from django.utils import timezone

from pools.models.infra import LOCAL
from pools.models.pools import Pool, PoolVersion
from users.models import Token, User

# Two abilities that an agent reports of its sandbox.
PRIVATE = "private"  # It keeps the jobs of different users apart, so they may run at once.
HIDES_FILES = "hides-files"  # It keeps jobs from the files and sockets of the agent, the server and their account.


class JoinToken(models.Model):
    """Lets an agent become a worker of a pool. Only the token's hash is stored."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="join_tokens")
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_by = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    parent = models.ForeignKey(
        Token,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="join_tokens",
        help_text="The API token that created this join token. Revoking the API token revokes both.",
    )
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    revoked_at = models.DateTimeField(null=True, blank=True)
    # Set if a provider creates the machine, in which case the worker's row exists before its agent joins. The agent
    # that uses this token becomes that worker, instead of adding a new one.
    worker = models.ForeignKey("Worker", models.CASCADE, null=True, blank=True, related_name="+")
    on_server = models.BooleanField(default=False, help_text="The token is for an agent on the server's own machine.")

    def __str__(self) -> str:
        return f"join token {self.pk}"


class WorkerStatus(StrEnum):
    """What users see of a worker. It is derived from the worker's fields, and never stored."""

    PROVISIONING = "PROVISIONING"
    STARTING = "STARTING"
    READY = "READY"
    NOT_READY = "NOT_READY"
    DRAINING = "DRAINING"
    DRAINED = "DRAINED"
    LOST = "LOST"
    FAILED = "FAILED"
    SHUTTING_DOWN = "SHUTTING_DOWN"
    GONE = "GONE"


class WorkerQuerySet(models.QuerySet["Worker"]):
    """Query equivalents of the `Worker` properties `last_active_at` and `effective_fault`."""

    def active_since(self, moment: datetime) -> "WorkerQuerySet":
        """The workers whose `last_active_at` is after `moment`."""
        return self.filter(Q(last_seen__gt=moment) | Q(token_digest=None, join_wait_since__gt=moment))

    def preempted(self) -> "WorkerQuerySet":
        """The workers whose `effective_fault` is PREEMPTED."""
        return self.filter(Q(fault=Worker.Fault.PREEMPTED) | Q(agent_notice_at__isnull=False))


class Worker(models.Model):
    """A member of a pool: one agent, and the resources that it offers.

    Each field is written by only one part of the server, named in the comment above its group ("the socket" is the
    server's end of the agent's connection). Whoever creates the row may set any field. Where the agent and the provider
    report the same fact, each has its own field, and an `effective_` property combines the two.

    These are the only exceptions, and tests/support/worker_writers.py fails a test on any other:

    - The scheduler and the provisioner also set `removal_requested_at`. Nobody clears it, so no write undoes another.
    - Actions reset `unhealthy`, `set_aside_until`, `launch_failures`, `blame`, `blamed_at` and `broken`, so that the
      reply to an undrain or to a new health check already shows the worker in service.
    - The scheduler also sets `drained_at`, `drain_reason` and `evict`, when a drain's time comes or a worker joins
      under one, and actions reset `emptied`. Both use `Drains.apply_to`, which works them out from the `Drain` rows.
    - Removing an infra sets `machine_state` and `gone_at` of its purged workers, because no provider is left to ask.
    - A restore corrects `connected`, `state`, `machine_state` and `gone_at` before the server starts. While it
      replays a worker's journal, it does the work of both the socket and the scheduler.
    - The socket clears `inherited` when the agent connects, since only a connection proves whose machine it is.
    - After the server's clock is set back, `jobs.agents.clock` shifts every stored time in one transaction.
    """

    class State(models.TextChoices):
        PROVISIONING = "provisioning"  # The provider is creating the machine, or the agent has not joined yet.
        STARTING = "starting"  # The agent has joined, and the pool's setup has not finished.
        READY = "ready"
        FAILED = "failed"  # The machine could not be created, or the pool's setup failed.
        STOPPING = "stopping"  # The provider is deleting the machine.
        GONE = "gone"

    class MachineState(models.TextChoices):
        ASKED = "asked"  # `Provider.create` was called, so the machine may exist. Until then, `machine_state` is empty.
        UP = "up"
        GONE = "gone"

    class Fault(models.TextChoices):
        PREEMPTED = "preempted"  # The cloud or cluster took the machine back.
        OUT_OF_MEMORY = "out_of_memory"  # The machine was killed because its jobs used too much memory.
        FATAL = "fatal"  # A retry would fail in the same way, as with an image that does not exist.

    class WaitingFor(models.TextChoices):
        LIMIT = "limit"  # An infra that could supply the machine is at its `max_workers`. See `full_infra`.
        CAPACITY = "capacity"  # The providers have no host or offer for the machine now.

    # Never changed.
    pool = models.ForeignKey(Pool, models.CASCADE, related_name="workers")
    name = models.CharField(max_length=100)
    number = models.PositiveIntegerField(help_text="Counts all the workers that the pool has ever had, from 1.")
    created_at = models.DateTimeField(default=timezone.now)

    # Written by actions.
    drained_at = models.DateTimeField(null=True, blank=True)
    drain_reason = models.TextField(blank=True)
    evict = models.BooleanField(default=False, help_text="A user asked to move the running jobs elsewhere.")
    removal_requested_at = models.DateTimeField(null=True, blank=True)

    # Written by the socket.
    token_digest = models.CharField(max_length=64, unique=True, null=True, blank=True, editable=False)
    joined_at = models.DateTimeField(null=True, blank=True)
    epoch = models.PositiveBigIntegerField(
        default=0, help_text="Counts the agent's connections. Reports on an older connection are ignored."
    )
    connected = models.BooleanField(default=False)
    last_seen = models.DateTimeField(default=timezone.now)  # The latest heartbeat.
    address = models.CharField(max_length=255, blank=True)
    machine = models.CharField(max_length=255, blank=True)
    cpus = models.FloatField(default=0)
    memory = models.FloatField(default=0, help_text="GiB.")
    gpus = models.JSONField(default=list, blank=True)
    abilities = models.JSONField(default=list, blank=True)  # See pools/workers/abilities.py.
    job_user = models.CharField(max_length=255, blank=True)
    separate_user = models.BooleanField(default=False)  # Whether jobs run as another user than the agent.
    # `cgroup v1`, `cgroup v2`, or empty if the agent does not enforce jobs' memory and process limits.
    limits = models.CharField(max_length=255, blank=True)
    limits_advice = models.TextField(blank=True, help_text="Why it has no cgroups, and what to change.")
    sandbox = models.CharField(max_length=255, blank=True, help_text="What keeps jobs apart on the worker.")
    sandbox_advice = models.TextField(blank=True, help_text="Why it has nothing stronger, and what would do better.")
    agent_version = models.CharField(max_length=255, blank=True)
    unhealthy = models.TextField(blank=True, help_text="Why the latest health check failed.")
    # JSON of [Unix time, [[GPU index, utilization in percent, GiB used], ...]]. It is a text field so that loading a
    # worker does not decode it.
    gpu_readings = models.TextField(blank=True, editable=False)
    agent_notice = models.TextField(blank=True, help_text="The agent's warning that its machine is being preempted.")
    agent_notice_at = models.DateTimeField(null=True, blank=True)
    # Counts the allocations that the agent has reported as ended. When this or `revision` rises, the server sends the
    # agent a new Desired message.
    ends_reported = models.PositiveBigIntegerField(default=0, editable=False)

    # Written by the provisioner.
    infra = models.CharField(max_length=100, blank=True, help_text="Empty if the worker was joined by hand.")
    on_server = models.BooleanField(default=False)  # Whether the agent runs on the server's own machine.
    offer = models.JSONField(null=True, blank=True, help_text="The offer that the machine was created from.")
    # The abilities that `offer` promises. They stand in for `abilities` until the agent joins.
    offered_abilities = models.JSONField(default=list, blank=True)
    alternative = models.PositiveIntegerField(
        default=0, help_text="The index of the task's `resources` entry that the offer is for."
    )
    spot = models.BooleanField(default=False)
    hourly_cost = models.FloatField(null=True, blank=True, help_text="US dollars, if the machine is rented.")
    host = models.CharField(max_length=255, blank=True, help_text="Where the provider placed the machine.")
    plan = models.JSONField(null=True, blank=True, help_text="The provider's own details of the machine, such as GPUs.")
    machine_name = models.CharField(max_length=255, blank=True)
    machine_state = models.CharField(max_length=10, choices=MachineState, blank=True, db_index=True)
    machine_error = models.TextField(blank=True, help_text="Why the machine could not be created or deleted.")
    waiting_for = models.CharField(
        max_length=10, choices=WaitingFor, blank=True, help_text="Why the machine has not been requested yet."
    )
    full_infra = models.JSONField(default=list, blank=True, help_text="Each infra whose limit the worker waits for.")
    made_at = models.DateTimeField(null=True, blank=True)
    join_wait_since = models.DateTimeField(
        null=True, blank=True, help_text="The join deadline counts from here. It moves while the machine is pending."
    )
    start_notice = models.TextField(blank=True, help_text="What the machine was waiting for before the agent joined.")
    queued = models.BooleanField(
        default=False, help_text="The machine was waiting for room on its cluster, when last listed before the join."
    )
    notice = models.TextField(blank=True, help_text="The provider's explanation of why the machine is about to end.")
    fault = models.CharField(max_length=13, choices=Fault, blank=True)
    drain_at = models.DateTimeField(null=True, blank=True)
    evict_at = models.DateTimeField(null=True, blank=True)
    gone_at = models.DateTimeField(null=True, blank=True)

    # Written by the scheduler.
    state = models.CharField(max_length=12, choices=State, default=State.STARTING, db_index=True)
    version = models.ForeignKey(PoolVersion, models.PROTECT, null=True, blank=True, related_name="workers")
    retiring = models.BooleanField(default=False, help_text="Takes no new job, because it is outdated or not needed.")
    emptied = models.BooleanField(default=False, help_text="It is drained, runs nothing and holds no unsaved output.")
    lost_at = models.DateTimeField(null=True, blank=True)
    failure = models.TextField(blank=True)
    retry_at = models.DateTimeField(null=True, blank=True, help_text="When a failed worker is retried or replaced.")
    launch_failures = models.PositiveIntegerField(default=0, help_text="How many launches in a row have failed.")
    set_aside_until = models.DateTimeField(null=True, blank=True)  # Launches failed, so it gets no job until this time.
    # See jobs/scheduler/suspects/blame.py.
    blame = models.TextField(blank=True, help_text="Why an array keeps off the worker, or why it is broken.")
    blamed_at = models.DateTimeField(null=True, blank=True)
    broken = models.BooleanField(default=False, help_text="It takes no job until it is put back.")
    held_for = models.PositiveBigIntegerField(null=True, blank=True, help_text="The job that has reserved the worker.")
    revision = models.PositiveBigIntegerField(default=0, help_text="Rises when what the worker should run changes.")

    # Written by a restore.
    inherited = models.BooleanField(default=False, help_text="The machine may still serve another copy of this server.")
    unreported = models.BooleanField(
        default=False, help_text="The agent has not yet sent what it ran after the backup."
    )

    objects = WorkerQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["pool", "name"], condition=~Q(state="gone"), name="one_live_worker")
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def admins_only(self) -> bool:
        """Whether code that runs here could read the server's database and keys, so that only admins may supply it."""
        return self.on_server and self.exposes_server(self.version if self.hides_server else None)

    def exposes_server(self, version: PoolVersion | None) -> bool:
        """Like `admins_only`, for code that runs on that version of the pool."""
        if not self.on_server or self.separate_user:
            return False
        return not self.hides_server or bool(version and version.opens_account)

    @property
    def hides_server(self) -> bool:
        """Whether the worker is on the server's machine, and its sandbox hides the server.

        A Slurm worker may have the server's account on another machine, where the server's files are not known.
        """
        return self.on_server and self.infra in ("", LOCAL) and HIDES_FILES in self.abilities

    @property
    def one_user_at_a_time(self) -> bool:
        """Whether the agent has joined, and cannot keep different users' jobs apart."""
        return PRIVATE not in self.abilities and bool(self.token_digest)

    @property
    def waits_for_place(self) -> bool:
        """Whether the provisioner is still looking for a host or offer for the machine. The worker has not failed."""
        return bool(self.waiting_for and not self.machine_state)

    @property
    def is_lost_or_gone(self) -> bool:
        return self.lost_at is not None or self.state == self.State.GONE

    @property
    def last_active_at(self) -> datetime:
        """The time of the latest heartbeat or, until the agent joins, `join_wait_since`."""
        return self.last_seen if self.token_digest else self.join_wait_since or self.last_seen

    @property
    def effective_abilities(self) -> list[str]:
        return self.offered_abilities if self.infra and not self.token_digest else self.abilities

    @property
    def effective_notice(self) -> str:
        """What the machine is waiting for, or why it is about to end."""
        if self.agent_notice_at:
            return self.agent_notice
        return self.notice if self.token_digest else self.start_notice

    @property
    def effective_fault(self) -> str:
        return self.Fault.PREEMPTED if self.agent_notice_at else self.fault

    @property
    def effective_evict_at(self) -> datetime | None:
        return self.agent_notice_at or self.evict_at

    def must_evict(self, now: datetime) -> bool:
        """Whether the running jobs must move elsewhere, because a user asked or the machine is about to end."""
        evict_at = self.effective_evict_at
        return self.evict or (evict_at is not None and evict_at <= now)

    @property
    def removal_problem(self) -> str:
        """The provider's error or notice for a worker that is being removed. Empty if there is none."""
        # If `waiting_for` is set, `machine_error` only says why no host or offer was found, which is no obstacle to
        # removal. So it is left out, unless the worker had been marked as failed (and so has a `retry_at`).
        is_outdated = self.state == self.State.STOPPING and self.waiting_for and not self.retry_at
        return ("" if is_outdated else self.machine_error) or self.effective_notice

    @property
    def status(self) -> WorkerStatus:
        return self.condition[0]

    @property
    def condition(self) -> tuple[WorkerStatus, str]:
        """The worker's status, and why it takes no new job. Only a READY worker takes jobs, and its reason is empty."""
        state, states = self.state, self.State
        if state in (states.GONE, states.FAILED):
            return WorkerStatus(state.upper()), self.failure
        if state == states.STOPPING or self.removal_requested_at:
            return WorkerStatus.SHUTTING_DOWN, self.removal_problem or "being removed"
        if state == states.PROVISIONING:
            why = self.machine_error or self.effective_notice or "its machine is being prepared"
            return WorkerStatus.PROVISIONING, why
        if self.lost_at:
            return WorkerStatus.LOST, "silent for too long"
        if not self.connected:
            return WorkerStatus.NOT_READY, "not connected"
        if self.unreported:
            return WorkerStatus.NOT_READY, "reporting what it ran after the backup"
        if self.drained_at:
            return WorkerStatus.DRAINED if self.emptied else WorkerStatus.DRAINING, "drained"
        if state == states.STARTING:
            return WorkerStatus.STARTING, self.failure or "running the pool's setup"
        if self.retiring:
            return WorkerStatus.DRAINING, "held back while the pool is updated or resized"
        if self.broken:
            return WorkerStatus.NOT_READY, f"set aside, because {self.blame}"
        if self.set_aside_until:
            return WorkerStatus.NOT_READY, f"set aside after failing to launch jobs: {self.failure}"
        if self.unhealthy:
            return WorkerStatus.NOT_READY, f"its health check fails: {self.unhealthy}"
        return WorkerStatus.READY, ""


class Listening(models.Model):
    """A single row: the latest unbroken period in which the web server could receive and record heartbeats."""

    since = models.DateTimeField()
    until = models.DateTimeField()

    def silence_after(self, last_seen: datetime) -> float:
        """Seconds without a heartbeat since `last_seen`, counting only this period, so a server outage is left out."""
        return (self.until - max(last_seen, self.since)).total_seconds()
