"""The data of jobs: uploads, outputs, named storage, and which tasks use which volumes and buckets."""

from django.db import models
from django.db.models import Q
from django.utils import timezone

from jobs.models.jobs import Task
from jobs.models.submissions import Submission
from pools.models.volumes import Volume, new_key
from skyweb.protocol import SnapshotKind
from users.models import User, Workspace


class Upload(models.Model):
    """A snapshot of local files. It belongs to one user, so knowing its digest gives others no access."""

    owner = models.ForeignKey(User, models.PROTECT, related_name="uploads")
    digest = models.CharField(max_length=64)
    snapshot = models.CharField(max_length=64, help_text="Equal to the digest, unless it came as a tar.")
    packed_bytes = models.PositiveBigIntegerField()
    unpacked_bytes = models.PositiveBigIntegerField()
    created_at = models.DateTimeField(default=timezone.now)
    used_at = models.DateTimeField(default=timezone.now, help_text="Retention counts its age from this time.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["digest", "owner"], name="one_upload_per_owner")]

    def __str__(self) -> str:
        return self.digest[:12]


class Output(models.Model):
    """The state of the saves of one task's $SKYWEB_OUTPUT."""

    task = models.OneToOneField(Task, models.CASCADE, related_name="output")
    size = models.PositiveBigIntegerField(default=0, help_text="The bytes that its snapshots take on disk.")
    error = models.TextField(blank=True, help_text="Why a later save failed.")
    progress = models.JSONField(default=dict, blank=True, help_text="Of long saves and restores, by allocation.")
    behind = models.JSONField(
        default=dict, blank=True, help_text="The bytes, by allocation, of a last save under way or of a failed save."
    )
    deleted_at = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return f"output {self.pk}"


class Snapshot(models.Model):
    """One save of a task's $SKYWEB_OUTPUT. Of a task's snapshots, the newest has the highest id."""

    task = models.ForeignKey(Task, models.CASCADE, related_name="snapshots")
    lineage = models.PositiveBigIntegerField(db_index=True, help_text="The job whose folder has the chunks.")
    attempt = models.PositiveIntegerField(null=True, blank=True)
    carried_from = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="The earlier try that saved it, if a retry carried it over."
    )
    kind = models.CharField(max_length=16, choices=[(kind.value, kind.value) for kind in SnapshotKind])
    digest = models.CharField(max_length=64)
    with_newer_logs = models.CharField(
        max_length=64, blank=True, help_text="The digest of the same files, with the logs of a later snapshot."
    )
    size = models.PositiveBigIntegerField(help_text="Of its files, in bytes.")
    files = models.PositiveIntegerField(help_text="Files and links.")
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"snapshot {self.pk}"

    @property
    def start_digest(self) -> str:
        """What an attempt that starts from this snapshot gets."""
        return self.with_newer_logs or self.digest

    @property
    def roots(self) -> set[str]:
        """The manifests whose chunks must be kept."""
        return {self.digest, self.start_digest}


class GangSave(models.Model):
    """The progress of the saves of a task with several nodes, in its latest attempt that has saved."""

    task = models.OneToOneField(Task, models.CASCADE, related_name="+")
    lineage = models.PositiveBigIntegerField(db_index=True, help_text="The job whose folder has the chunks.")
    attempt = models.PositiveIntegerField()
    state = models.JSONField()

    def __str__(self) -> str:
        return f"gang save {self.pk}"


class Storage(models.Model):
    """A bucket that a task file has named.

    skyweb deletes the bucket only if it holds a marker object with this row's `key`, as proof that skyweb created it.
    """

    name = models.CharField(max_length=255)
    url = models.CharField(max_length=300)
    workspace = models.ForeignKey(Workspace, models.PROTECT, related_name="storage")
    owner = models.ForeignKey(User, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)
    key = models.CharField(max_length=32, default=new_key, editable=False)
    persistent = models.BooleanField(default=True)
    cleanup_job = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="The job that is deleting the bucket."
    )
    error = models.TextField(blank=True, help_text="Why the bucket could not be deleted.")
    removed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        verbose_name_plural = "storage"
        constraints = [
            models.UniqueConstraint(fields=["workspace", "name"], condition=Q(removed_at=None), name="one_live_storage")
        ]

    def __str__(self) -> str:
        return self.name


class Use(models.Model):
    """Records that one task of a submission uses a volume or a named bucket."""

    submission = models.ForeignKey(Submission, models.CASCADE, related_name="uses")
    stage = models.PositiveIntegerField()
    volume = models.ForeignKey(Volume, models.CASCADE, null=True, blank=True, related_name="uses")
    storage = models.ForeignKey(Storage, models.CASCADE, null=True, blank=True, related_name="uses")

    def __str__(self) -> str:
        return f"use {self.pk}"
