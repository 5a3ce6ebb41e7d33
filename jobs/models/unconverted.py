"""Uploads and outputs from before snapshots, until `migrate` has converted their files. See jobs/upgrade.py."""

from django.db import models

from jobs.models.jobs import Task
from users.models import User


class OldUpload(models.Model):
    """Its file is `uploads/DIGEST.tar.gz`, which all owners of the digest share."""

    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, db_index=True)
    created_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.digest[:12]


class OldOutput(models.Model):
    """Its files are `outputs/JOB_ID/SHA256`, which all tasks of the job share."""

    task = models.OneToOneField(Task, models.CASCADE, related_name="+")
    # JSON: a name -> its mode, size, mtime, and a file's SHA-256 or a link's target.
    manifest = models.TextField()
    attempt = models.PositiveIntegerField(null=True, blank=True)
    saved_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"old output {self.pk}"
