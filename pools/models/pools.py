import secrets
from functools import cached_property
from typing import Any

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
    """One row. Its key is in the name of every machine that we make, so that we never touch another server's."""

    key = models.CharField(max_length=16)
    # Not in the home, since a backup holds the home's keys only if it is asked to.
    receipt_key = models.CharField(max_length=64, default=new_receipt_key, editable=False)
    restored_at = models.DateTimeField(null=True, blank=True)
    catching_up_since = models.DateTimeField(null=True, blank=True)  # See jobs/restoring.

    @classmethod
    def get(cls) -> "Deployment":
        return cls.objects.get_or_create(id=1)[0]


class Pool(models.Model):
    name = models.CharField(max_length=63)
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="pools")
    owner = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="pools")
    job_id = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="For a job's own machines: that job, or the first of its array."
    )
    stands_for = models.JSONField(default=list, blank=True, help_text="Pinned clouds and GPU names that it serves.")
    created_at = models.DateTimeField(default=timezone.now)

    # Wishes, written by the API.
    infra = models.CharField(max_length=100, blank=True, help_text="`local` or `ssh/NAME`; empty when joined by hand.")
    version = models.ForeignKey("PoolVersion", models.PROTECT, null=True, blank=True, related_name="+")
    min_workers = models.PositiveIntegerField(default=0)
    max_workers = models.PositiveIntegerField(default=0)
    health_check = models.TextField(blank=True, help_text="A script. While it fails, the worker takes no new job.")
    health_interval = models.FloatField(default=60)
    preemption = models.BooleanField(default=False, help_text="A higher priority may evict preemptible jobs.")
    down_requested_at = models.DateTimeField(null=True, blank=True)
    purge = models.BooleanField(default=False, help_text="Forget machines that cannot be reached.")

    # State, written by the scheduler.
    serving_version = models.ForeignKey("PoolVersion", models.PROTECT, null=True, blank=True, related_name="+")
    size = models.PositiveIntegerField(default=0, help_text="How many workers it should have now.")
    wanted_size = models.PositiveIntegerField(default=0)
    wanted_since = models.DateTimeField(null=True, blank=True)
    recent_use = models.JSONField(default=list, editable=False)  # [as of when, [[user, workspace, amount], ...]]
    turns = models.JSONField(default=dict, editable=False)  # Blocked job -> from when it goes first.
    removed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["name"], condition=Q(removed_at=None), name="one_live_pool")]

    def __str__(self) -> str:
        return self.name

    def unfinished_tasks(self) -> "models.QuerySet[Any]":
        return self.tasks.filter(state__in=["blocked", "queued", "active", "resting"])


class PoolVersion(models.Model):
    """One applied pool file. What its workers get is frozen; its sizes and health settings follow later files."""

    class Mode(models.TextChoices):
        ROLLING = "rolling"
        BLUE_GREEN = "blue_green"

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField()
    created_at = models.DateTimeField(default=timezone.now)
    author = models.ForeignKey(User, models.PROTECT, related_name="+")
    mode = models.CharField(max_length=10, choices=Mode, default=Mode.ROLLING)
    infra = models.CharField(max_length=100, blank=True)
    yaml = models.TextField()
    spec_json = models.JSONField()
    sealed_secrets = models.TextField(blank=True)
    uploads = models.JSONField(default=dict, blank=True)  # Local path -> digest.
    sources = models.JSONField(default=list, blank=True)  # Where its machines may come from; see pools/infra/offers.py.
    foreseen_rooms = models.JSONField(default=list, blank=True)  # Its workers' sizes, if its provider can tell.
    failures = models.PositiveIntegerField(default=0, help_text="Workers that have failed since one was last ready.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["pool", "number"], name="one_version_per_number")]

    def __str__(self) -> str:
        return f"version {self.number}"

    @cached_property
    def spec(self) -> Spec:
        return from_json(Spec, self.spec_json)

    @property
    def prepares_home(self) -> bool:
        if self.spec.kind != "pool":  # A job's own machines, where the job does its own setup.
            return False
        task = self.spec.tasks[0]
        return bool(task.setup or task.workdir or task.git or task.destinations or image_of(task.resources[0]))

    @property
    def home(self) -> str:
        """Which home its jobs get, as protocol.Assignment names them."""
        if self.spec.pool and self.spec.pool.real_home:
            return "user"
        return "worker" if self.prepares_home else "private"


class PoolEvent(models.Model):
    pool = models.ForeignKey(Pool, models.CASCADE, related_name="events")
    worker = models.ForeignKey("Worker", models.CASCADE, null=True, blank=True, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=150, blank=True)
    message = models.TextField()

    def __str__(self) -> str:
        return self.message
