"""Recurring launches, and what happened each time that one was due."""

from django.db import models
from django.utils import timezone

from jobs.models.submissions import Submission
from pools.models import Pool
from users.models import User, Workspace


class Schedule(models.Model):
    class Overlap(models.TextChoices):
        SKIP = "skip", "Skip the new run"
        ALLOW = "allow", "Run both"
        REPLACE = "replace", "Cancel the old run"

    class Missed(models.TextChoices):
        ONCE = "once", "Make up the latest run"
        SKIP = "skip", "Make up none"

    owner = models.ForeignKey(User, models.PROTECT, related_name="schedules", db_index=False)
    workspace = models.ForeignKey(Workspace, models.CASCADE, related_name="schedules")
    name = models.CharField(max_length=255)
    cron = models.CharField(max_length=255)
    time_zone = models.CharField(max_length=255)
    overlap = models.CharField(max_length=10, choices=Overlap)
    missed = models.CharField(max_length=10, choices=Missed)
    next_at = models.DateTimeField(
        null=True, blank=True, db_index=True, help_text="Empty while the schedule is paused."
    )
    # `planned_at` and `active_since` let the launcher detect and handle a clock that has jumped.
    planned_at = models.DateTimeField(default=timezone.now, help_text="When the next run time was computed.")
    active_since = models.DateTimeField(
        null=True, blank=True, help_text="When the schedule was created, or last resumed or given new times."
    )
    latest = models.ForeignKey(Submission, models.SET_NULL, null=True, blank=True, related_name="+")

    sealed_launch = models.TextField()  # The encrypted launch request, which each run submits. It may hold secrets.
    # The pool that the launch request named, and the owners of the volumes and secrets that it named, when the schedule
    # was created. A run checks these, because a deleted name can be reused by someone else. See
    # jobs/actions/ownership.py.
    pool = models.ForeignKey(Pool, models.PROTECT, null=True, blank=True, related_name="+", db_index=False)
    owners = models.JSONField(default=dict, blank=True)
    yaml = models.TextField()  # The task file without its secrets, for display.
    # A path on the client's machine -> its upload's digest. Retention must keep these uploads for later runs.
    uploads = models.JSONField(default=dict, blank=True)
    notify = models.JSONField(default=list, blank=True, help_text="The destinations to notify of a refused run.")

    refused_at = models.DateTimeField(null=True, blank=True, help_text="When a run was last refused.")
    refusal = models.TextField(blank=True, help_text="Why. Empty once a run is launched, or what it runs is edited.")
    edited_at = models.DateTimeField(null=True, blank=True)
    edited_by = models.CharField(max_length=150, blank=True)
    # These identify the request that created the schedule, as they do for a Submission.
    idempotency_key = models.CharField(max_length=200, blank=True)
    fingerprint = models.CharField(max_length=64, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "name"], name="one_schedule_per_name")]

    def __str__(self) -> str:
        return f"schedule {self.pk} ({self.name})"


class ScheduledRun(models.Model):
    class Outcome(models.TextChoices):
        LAUNCHED = "LAUNCHED"
        SKIPPED = "SKIPPED"
        MISSED = "MISSED"
        REFUSED = "REFUSED"

    schedule = models.ForeignKey(Schedule, models.CASCADE, related_name="runs", db_index=False)
    due_at = models.DateTimeField()
    outcome = models.CharField(max_length=10, choices=Outcome)
    message = models.TextField(blank=True)
    target = models.CharField(max_length=20, blank=True, help_text="The job or array that this run launched.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["schedule", "due_at"], name="one_run_per_time")]

    def __str__(self) -> str:
        return f"run of {self.due_at:%Y-%m-%d %H:%M} UTC"
