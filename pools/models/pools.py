"""Pools, their versions and events, and the `Deployment` row that identifies this installation."""

import hashlib
import secrets
from functools import cached_property

from django.db import models
from django.db.models import Q
from django.utils import timezone

from skyweb.base.db.json_values import from_json
from skyweb.spec.containers import image_of
from skyweb.spec.values import Spec
from users.models import User, Workspace

DEFAULT_POOL = "default"


def new_receipt_key() -> str:
    return secrets.token_hex(32)


class Deployment(models.Model):
    """A single row that identifies this installation."""

    # Part of every machine's name, so that the provisioner never touches the machines of an unrelated server.
    key = models.CharField(max_length=16)
    # Encrypts receipts. It is in the database, so that every backup has it: a backup may omit the key files in
    # $SKYWEB_HOME.
    receipt_key = models.CharField(max_length=64, default=new_receipt_key, editable=False)
    restored_at = models.DateTimeField(null=True, blank=True)
    # When the catch-up after a restore began, or null if none is in progress. See jobs/restore/catch_up.py.
    catching_up_since = models.DateTimeField(null=True, blank=True)

    @classmethod
    def get(cls) -> "Deployment":
        return cls.objects.get_or_create(id=1)[0]


class Pool(models.Model):
    """A named set of workers that share a queue."""

    name = models.CharField(max_length=63)
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="pools")
    owner = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="pools")
    job_id = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="For a job pool: its job, or the first job of its array."
    )
    stands_for = models.JSONField(default=list, blank=True, help_text="The clouds and GPU names mapped to the pool.")
    created_at = models.DateTimeField(default=timezone.now)

    # The desired state, written by actions.
    infra = models.CharField(max_length=100, blank=True, help_text="`local` or KIND/NAME. Empty if joined by hand.")
    version = models.ForeignKey("PoolVersion", models.PROTECT, null=True, blank=True, related_name="+")
    # After a restore, this tells whether a worker's receipt knows of a later apply or rollback.
    version_since = models.DateTimeField(null=True, blank=True, help_text="When `version` was last changed.")
    # Each launch records this as its `Request.min_version`. After a rollback, it is above the number of `version`.
    highest_version = models.PositiveIntegerField(default=0, help_text="The highest number of the pool's versions.")
    min_workers = models.PositiveIntegerField(default=0)
    max_workers = models.PositiveIntegerField(default=0)
    health_check = models.TextField(blank=True, help_text="A script. While it fails, the worker takes no new job.")
    health_interval = models.FloatField(default=60)
    shared_paths = models.JSONField(default=list, blank=True, help_text="Open to its jobs, each as PATH or PATH:ro.")
    preemption = models.BooleanField(default=False, help_text="A higher priority may evict preemptible jobs.")
    down_requested_at = models.DateTimeField(null=True, blank=True)
    purge = models.BooleanField(default=False, help_text="Forget machines that cannot be reached.")

    # The current state, written by the scheduler.
    # The latest version that is known to work. It differs from `version` during an update.
    # A rollback sets it too.
    serving_version = models.ForeignKey("PoolVersion", models.PROTECT, null=True, blank=True, related_name="+")
    size = models.PositiveIntegerField(default=0, help_text="How many workers the pool should have now.")
    # The number of workers that the load calls for. It becomes `size` after the upscale or downscale delay.
    wanted_size = models.PositiveIntegerField(default=0)
    wanted_since = models.DateTimeField(null=True, blank=True)
    # Each payer's recent use of the pool, for fair share. `history_of` in jobs/scheduler/running.py decodes it.
    recent_use = models.JSONField(default=list, editable=False)
    # Maps a blocked job's id to the Unix time at which it is promoted, and so goes first within its priority.
    turns = models.JSONField(default=dict, editable=False)
    removed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["name"], condition=Q(removed_at=None), name="one_live_pool")]

    def __str__(self) -> str:
        return self.name


class PoolVersion(models.Model):
    """An applied pool file. A later file that would build the same workers updates this row in place."""

    class Mode(models.TextChoices):
        ROLLING = "rolling"
        BLUE_GREEN = "blue_green"

    class Fate(models.TextChoices):
        SKIPPED = "skipped"  # It was replaced before it had served, so a rollback passes over it.
        ABANDONED = "abandoned"  # The pool was rolled back from it. Its workers take no job, whatever else fails.

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField()
    created_at = models.DateTimeField(default=timezone.now)
    author = models.ForeignKey(User, models.PROTECT, related_name="+")
    mode = models.CharField(max_length=10, choices=Mode, default=Mode.ROLLING)
    infra = models.CharField(max_length=100, blank=True)
    yaml = models.TextField()
    spec_json = models.JSONField()
    sealed_secrets = models.TextField(blank=True)
    # The ids of the earlier versions' authors whose secrets the editor has kept in this one.
    secrets_from = models.JSONField(default=list, editable=False)
    uploads = models.JSONField(default=dict, blank=True)  # Maps a path on the client's machine to its upload's digest.
    sources = models.JSONField(default=list, blank=True)  # A list of pools.infra.offers.Source.
    # The sizes that the provider expects its workers to have, as a list of `Room`. May be empty.
    foreseen_rooms = models.JSONField(default=list, blank=True)
    failures = models.PositiveIntegerField(default=0, help_text="Workers that have failed since the last success.")
    last_failure = models.TextField(blank=True)

    # Set when another version replaces this one.
    fate = models.CharField(max_length=10, choices=Fate, blank=True)
    serves_up_to = models.PositiveIntegerField(
        null=True, blank=True, help_text="Its workers take the jobs that were launched up to this version, or none."
    )
    # The check that its workers go on running, since a later file's may not suit their setup. Null means the pool's.
    health_check = models.TextField(null=True, blank=True)  # noqa: DJ001
    health_interval = models.FloatField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["pool", "number"], name="one_version_per_number")]

    def __str__(self) -> str:
        return f"version {self.number}"

    @cached_property
    def spec(self) -> Spec:
        return from_json(Spec, self.spec_json)

    @property
    def prepares_home(self) -> bool:
        """Whether each worker must run a setup for this version before it takes jobs."""
        if self.spec.kind != "pool":  # In a job pool, the job runs its own setup.
            return False
        task = self.spec.tasks[0]
        return bool(task.setup or task.workdir or task.git or task.destinations or image_of(task.resources[0]))

    @property
    def has_real_home(self) -> bool:
        # The scheduler asks in every pass, so this does not decode the whole spec.
        return bool((self.spec_json.get("pool") or {}).get("real_home"))

    @property
    def allows_any_run_options(self) -> bool:
        return bool((self.spec_json.get("pool") or {}).get("any_run_options"))

    @property
    def opens_account(self) -> bool:
        """Whether its jobs can reach the files of the workers' account, even from a sandbox."""
        return self.has_real_home or self.allows_any_run_options

    @property
    def is_abandoned(self) -> bool:
        return self.fate == self.Fate.ABANDONED

    @property
    def home(self) -> str:
        """Which job home the version's jobs get, as a value of `protocol.Assignment.home`."""
        if self.has_real_home:
            return "user"
        return "worker" if self.prepares_home else "private"


class PoolEvent(models.Model):
    """A line in the history of a pool or of one of its workers."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="events")
    worker = models.ForeignKey("Worker", models.CASCADE, null=True, blank=True, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=150, blank=True)
    message = models.TextField()
    # For a provider's error or notice, a hash of its text, so that a retry with the same error adds no second event.
    key = models.CharField(max_length=32, blank=True, editable=False)

    def __str__(self) -> str:
        return self.message

    @staticmethod
    def key_for(provider_text: str) -> str:
        return hashlib.sha256(provider_text.encode()).hexdigest()[:32]
