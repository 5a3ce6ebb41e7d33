"""The destinations of notifications, and the outbox of notifications to send."""

import uuid

from django.db import models

from jobs.models.jobs import Job
from users.models import Workspace


class Destination(models.Model):
    """An address for notifications. Only admins create destinations, and members refer to them by name."""

    WEBHOOK = "webhook"

    name = models.CharField(max_length=63, unique=True)
    kind = models.CharField(max_length=100, help_text="`webhook`, or the name of an Apprise service.")
    workspace = models.ForeignKey(Workspace, models.CASCADE, null=True, blank=True, related_name="destinations")
    sealed_address = models.TextField()  # The URL and the secret that signs notifications, encrypted.

    def __str__(self) -> str:
        return self.name


class Notification(models.Model):
    destination = models.ForeignKey(Destination, models.CASCADE, related_name="notifications", db_index=False)
    occasion = models.CharField(max_length=100, help_text="Identifies the event, so that it is sent only once.")
    event_id = models.UUIDField(default=uuid.uuid4)
    job = models.ForeignKey(Job, models.SET_NULL, null=True, blank=True, related_name="+")
    payload = models.JSONField()
    created_at = models.DateTimeField()
    due_at = models.DateTimeField(
        null=True, blank=True, db_index=True, help_text="When to try next. Empty after delivery or the last try."
    )
    tries = models.PositiveIntegerField(default=0)
    delivered_at = models.DateTimeField(null=True, blank=True)
    error = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["destination", "occasion"], name="one_notice_per_occasion")]

    def __str__(self) -> str:
        return str(self.event_id)
