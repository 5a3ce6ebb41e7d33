"""The table of volumes."""

import secrets

from django.db import models
from django.db.models import Q
from django.utils import timezone

from pools.models.pools import Pool
from pools.models.workers import Worker
from users.models import User, Workspace


def new_key() -> str:
    return secrets.token_hex(16)


class Volume(models.Model):
    """A folder or Kubernetes claim that outlives jobs, and that a task file mounts by name."""

    class Type(models.TextChoices):
        FOLDER = "folder"  # On one worker.
        SHARED = "shared"  # The same path on every worker of a pool.
        PVC = "k8s-pvc"

    name = models.CharField(max_length=63)
    workspace = models.ForeignKey(Workspace, models.CASCADE, related_name="volumes")
    owner = models.ForeignKey(User, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)
    key = models.CharField(max_length=32, default=new_key, editable=False)
    type = models.CharField(max_length=10, choices=Type)
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="volumes")
    worker = models.ForeignKey(Worker, models.PROTECT, null=True, blank=True, related_name="volumes")
    found_on = models.ForeignKey(
        Worker,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="Another worker that has its files. The volume moves there once it is lost.",
    )
    # While the jobs that mount it are following it to another worker, the id of the last job that has.
    redirected_up_to = models.BigIntegerField(null=True, editable=False)
    infra = models.CharField(max_length=100, blank=True)
    path = models.TextField(help_text="The path on the worker. A relative path is inside the worker folder.")
    existing = models.BooleanField(default=False, help_text="skyweb did not create it, and never deletes its data.")
    size = models.FloatField(null=True, blank=True, help_text="GiB.")
    config = models.JSONField(default=dict, blank=True)
    labels = models.JSONField(default=dict, blank=True)

    cleanup_job = models.PositiveBigIntegerField(null=True, blank=True, help_text="The job that is deleting its data.")
    error = models.TextField(blank=True, help_text="Why the volume could not be deleted.")
    removed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["workspace", "name"], condition=Q(removed_at=None), name="one_live_volume")
        ]

    def __str__(self) -> str:
        return self.name
